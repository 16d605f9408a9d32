//! How records lie in a payload: each after its length, which is LEB128.

/// The most bytes that a record's length takes.
pub const MAX_PREFIX: usize = 5;

/// A record's length, encoded.
#[derive(Clone, Copy)]
pub struct Prefix {
    bytes: [u8; MAX_PREFIX],
    len: usize,
}

impl Prefix {
    /// Encodes `len`.
    #[inline]
    pub fn new(mut len: u32) -> Self {
        let mut prefix = Self { bytes: [0; MAX_PREFIX], len: 1 };
        while len >= 0x80 {
            prefix.bytes[prefix.len - 1] = len as u8 | 0x80;
            prefix.len += 1;
            len >>= 7;
        }
        prefix.bytes[prefix.len - 1] = len as u8;
        prefix
    }

    /// The encoding.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Appends a record, which is shorter than 4 GiB.
#[inline]
pub fn append(framed: &mut Vec<u8>, record: &[u8]) {
    match u32::try_from(record.len()).expect("a record is shorter than 4 GiB") {
        short @ ..0x80 => framed.push(short as u8),
        long => framed.extend_from_slice(Prefix::new(long).as_bytes()),
    }
    framed.extend_from_slice(record);
}

/// The records of a batch, in order.
#[derive(Clone, Debug)]
pub struct Records<'a>(pub(crate) &'a [u8]);

impl Records<'_> {
    /// Whether the bytes are exactly `count` records.
    pub(crate) fn are_exactly(mut self, count: u32) -> bool {
        self.by_ref().count() == count as usize && self.0.is_empty()
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let mut len = 0;
        for (i, &byte) in self.0.iter().take(MAX_PREFIX).enumerate() {
            len |= usize::from(byte & 0x7F) << (7 * i);
            if byte < 0x80 {
                let (record, rest) = self.0[i + 1..].split_at_checked(len)?;
                self.0 = rest;
                return Some(record);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_at_every_prefix_length() {
        let records = [0, 1, 127, 128, 16_383, 16_384, 1 << 21].map(|len| vec![len as u8; len]);
        let mut framed = Vec::new();
        records.iter().for_each(|record| append(&mut framed, record));
        assert!(Records(&framed).eq(records.iter().map(Vec::as_slice)));
        assert!(Records(&framed).are_exactly(7));
        assert!(!Records(&framed).are_exactly(6));
        assert!(!Records(&framed[..framed.len() - 1]).are_exactly(6));
        assert!(!Records(&[0xFF; 9]).are_exactly(0));
    }
}
