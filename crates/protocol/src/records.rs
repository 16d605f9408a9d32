//! The framing of records in a payload: each record follows its length, which is in LEB128.

/// The most bytes in a record's length prefix.
pub const MAX_PREFIX: usize = 5;

/// The encoded length of a record.
#[derive(Clone, Copy)]
pub struct RecordLengthPrefix {
    bytes: [u8; MAX_PREFIX],
    len: usize,
}

impl RecordLengthPrefix {
    /// Encodes `len`.
    #[inline]
    pub fn new(len: u32) -> Self {
        let mut bytes = [0; MAX_PREFIX];
        let len = Self::write(len, &mut bytes);
        Self { bytes, len }
    }

    /// Encodes `len` at the start of `into`, and returns the number of bytes written.
    #[inline]
    pub fn write(mut len: u32, into: &mut [u8]) -> usize {
        let mut at = 0;
        while len >= 0x80 {
            into[at] = len as u8 | 0x80;
            at += 1;
            len >>= 7;
        }
        into[at] = len as u8;
        at + 1
    }

    /// The encoded bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The bytes that a record of `len` bytes takes with its length prefix.
#[inline]
pub fn prefixed_len(len: usize) -> usize {
    let prefix = RecordLengthPrefix::new(u32::try_from(len).unwrap_or(u32::MAX));
    prefix.as_bytes().len() + len
}

/// Appends a record with its length prefix. The record must be shorter than 4 GiB.
#[inline]
pub fn append(framed: &mut Vec<u8>, record: &[u8]) {
    match u32::try_from(record.len()).expect("a record is shorter than 4 GiB") {
        short @ ..0x80 => framed.push(short as u8),
        long => framed.extend_from_slice(RecordLengthPrefix::new(long).as_bytes()),
    }
    framed.extend_from_slice(record);
}

/// Appends the first `len` of `bytes` as a record. A short record is copied together with the bytes
/// after it, because a copy of fixed size needs no branch on the length.
#[inline(always)]
pub fn append_first(framed: &mut Vec<u8>, bytes: &[u8], len: usize) {
    let Some(chunk) = bytes.first_chunk::<0x80>().filter(|_| len < 0x80) else {
        return append(framed, &bytes[..len]);
    };
    let end = framed.len() + 1 + len;
    framed.push(len as u8);
    framed.extend_from_slice(chunk);
    framed.truncate(end);
}

/// Takes a number in LEB128 off the front of `bytes`.
pub(crate) fn take_number(bytes: &mut &[u8]) -> Option<u32> {
    let mut number = 0u64;
    for shift in (0..7 * MAX_PREFIX).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return number.try_into().ok();
        }
    }
    None
}

/// Iterates over the length-prefixed records of a batch.
#[derive(Clone, Debug)]
pub struct RecordIter<'a>(pub &'a [u8]);

impl<'a> RecordIter<'a> {
    /// True if the bytes are exactly `count` records, with nothing left over.
    pub fn has_exactly(mut self, count: u32) -> bool {
        self.has_uniform_length(count as usize)
            || (self.by_ref().count() == count as usize && self.0.is_empty())
    }

    /// True if the bytes are `count` records of equal length. This is faster than iterating,
    /// because no load depends on the result of the previous one.
    fn has_uniform_length(&self, count: usize) -> bool {
        let mut rest = self.clone();
        let Some(first) = rest.next() else {
            return false;
        };
        let stride = self.0.len() - rest.0.len();
        // Compares one byte of every record's length prefix with the first record's.
        let matches_first = |at: usize| {
            self.0.chunks_exact(stride).fold(0, |differences, framed| {
                differences | (framed[at] ^ self.0[at])
            }) == 0
        };
        stride.checked_mul(count) == Some(self.0.len())
            && (0..stride - first.len()).all(matches_first)
    }

    /// Splits off the first record, for a length prefix of any size.
    fn split(bytes: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let mut len = 0;
        for (i, &byte) in bytes.iter().take(MAX_PREFIX).enumerate() {
            len |= usize::from(byte & 0x7F) << (7 * i);
            if byte < 0x80 {
                return bytes[i + 1..].split_at_checked(len);
            }
        }
        None
    }
}

/// A buffer that holds a batch's records, each followed by a delimiter byte. Filling the buffer
/// also counts and validates the records, so a program that prints them needs only one pass.
#[derive(Debug)]
pub struct DelimitedRecords {
    end: u8,
    buffer: Vec<u8>,
    len: usize,
    count: u64,
}

impl DelimitedRecords {
    /// Creates an empty buffer that puts `end` after each record.
    pub fn new(end: u8) -> Self {
        Self {
            end,
            buffer: Vec::new(),
            len: 0,
            count: 0,
        }
    }

    /// The byte that follows each record.
    pub fn end(&self) -> u8 {
        self.end
    }

    /// The records with their delimiters.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// The bytes of memory that the buffer holds.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// The number of records in the buffer.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Replaces the buffer's contents with a batch's records. Returns their count, or `None` if
    /// bytes are left over after the last whole record.
    pub fn fill(&mut self, RecordIter(mut framed): RecordIter) -> Option<u64> {
        /// The bytes that are copied at once, in the hope that all their records are short.
        const WINDOW: usize = 2048;
        self.buffer.resize(self.buffer.len().max(framed.len()), 0);
        let into = &mut self.buffer[..];
        let end = self.end;
        let mut at = 0;
        let mut count = 0;
        loop {
            // Records with one-byte prefixes already have the layout of the output: each prefix
            // only has to be replaced by the delimiter of the record before it.
            if let [..0x80, window @ ..] = &framed[..framed.len().min(WINDOW)] {
                let joined = &mut into[at..][..window.len()];
                joined.copy_from_slice(window);
                let mut done = 0;
                let mut next = usize::from(framed[0]);
                while let Some((&len, place)) = window.get(next).zip(joined.get_mut(next)) {
                    *place = end;
                    done = next + 1;
                    count += 1;
                    if len >= 0x80 {
                        break;
                    }
                    next = done + usize::from(len);
                }
                framed = &framed[done..];
                at += done;
            }
            let Some((record, rest)) = RecordIter::split(framed) else {
                break;
            };
            into[at..][..record.len()].copy_from_slice(record);
            into[at + record.len()] = end;
            framed = rest;
            at += record.len() + 1;
            count += 1;
        }
        self.len = at;
        self.count = count;
        framed.is_empty().then_some(count)
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (record, rest) = match self.0.split_first()? {
            (&len @ ..0x80, rest) => rest.split_at_checked(len.into()),
            _ => Self::split(self.0),
        }?;
        self.0 = rest;
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_at_every_prefix_length() {
        let records = [0, 1, 127, 128, 16_383, 16_384, 1 << 21].map(|len| vec![len as u8; len]);
        let mut framed = Vec::new();
        for record in &records {
            append(&mut framed, record);
        }
        assert!(RecordIter(&framed).eq(records.iter().map(Vec::as_slice)));
        assert!(RecordIter(&framed).has_exactly(7));
        assert!(!RecordIter(&framed).has_exactly(6));
        assert!(!RecordIter(&framed[..framed.len() - 1]).has_exactly(6));
        assert!(!RecordIter(&[0xFF; 9]).has_exactly(0));
    }

    #[test]
    fn shortcuts_agree_with_plain_iteration_on_whole_and_damaged_bytes() {
        let mut joined = DelimitedRecords::new(b'\n');
        for seed in 0..5000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let most = if random.bool() { 9 } else { 90 };
            let shortest = random.usize(..200);
            let count = random.u32(..most);
            let longest = shortest + random.usize(..2) * 90;
            let mut framed = Vec::new();
            for _ in 0..count {
                append(
                    &mut framed,
                    &vec![random.u8(..); random.usize(shortest..=longest)],
                );
            }
            if random.bool() && count > 0 {
                let stride = framed.len() / count as usize;
                framed[stride * random.usize(..count as usize) + random.usize(..2.min(stride))] ^=
                    1 << random.u8(..8);
            }
            let mut rest = &framed[..];
            let mut lines = Vec::new();
            let mut found = 0;
            while let Some((record, after)) = RecordIter::split(rest) {
                lines.extend(record.iter().chain(b"\n"));
                rest = after;
                found += 1;
            }
            let is_exact = rest.is_empty() && found == count;
            assert_eq!(
                RecordIter(&framed).has_exactly(count),
                is_exact,
                "seed {seed}"
            );
            let counted = joined.fill(RecordIter(&framed));
            assert_eq!(
                counted,
                rest.is_empty().then_some(found.into()),
                "seed {seed}"
            );
            assert_eq!(
                (joined.bytes(), joined.count()),
                (&lines[..], found.into()),
                "seed {seed}"
            );
        }
    }
}
