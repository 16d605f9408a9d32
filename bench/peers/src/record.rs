//! The records that every peer carries: a number that counts from 0, then a fixed body.

use anyhow::ensure;

pub const MIN_SIZE: usize = size_of::<u64>();

/// A sender's or a receiver's position in the sequence of records. Each message has the same number
/// of records, end to end.
pub struct Records {
    body: Vec<u8>,
    per_message: usize,
    count: u64,
}

impl Records {
    pub fn new(size: usize, per_message: usize) -> Self {
        Self {
            body: (MIN_SIZE..size).map(|at| (at % 251) as u8).collect(),
            per_message,
            count: 0,
        }
    }

    fn size(&self) -> usize {
        MIN_SIZE + self.body.len()
    }

    pub fn message_size(&self) -> usize {
        self.size() * self.per_message
    }

    /// Returns the bytes that follow each record's number.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Returns the number of records that have been written or checked.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Returns the number of messages that have been written or checked.
    pub fn messages(&self) -> u64 {
        self.count / self.per_message as u64
    }

    /// Writes the next message.
    #[inline]
    pub fn write_next(&mut self, message: &mut [u8]) {
        // For the small rows' records, a copy of a fixed size saves a call of `memcpy`.
        self.count = match self.body.as_array::<24>() {
            Some(body) => Self::write_from(self.count, body, message),
            None => Self::write_from(self.count, &self.body, message),
        };
    }

    /// Fills `message` with the records from number `count` on, and returns the next number.
    #[inline(always)]
    fn write_from(mut count: u64, body: &[u8], mut message: &mut [u8]) -> u64 {
        while let Some(record) = message.split_off_mut(..MIN_SIZE + body.len()) {
            record[..MIN_SIZE].copy_from_slice(&count.to_le_bytes());
            record[MIN_SIZE..].copy_from_slice(body);
            count += 1;
        }
        count
    }

    pub fn append_next(&mut self, out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.message_size(), 0);
        self.write_next(&mut out[start..]);
    }

    /// Checks the next message.
    #[inline]
    pub fn check_next(&mut self, mut message: &[u8]) -> anyhow::Result<()> {
        ensure!(
            message.len() == self.message_size(),
            "the message with record {} came with {} bytes",
            self.count,
            message.len()
        );
        let body = &self.body[..];
        let mut count = self.count;
        while let Some(record) = message.split_off(..MIN_SIZE + body.len()) {
            if record.split_first_chunk() != Some((&count.to_le_bytes(), body)) {
                return Self::explain(record, count);
            }
            count += 1;
        }
        self.count = count;
        Ok(())
    }

    #[cold]
    fn explain(record: &[u8], due: u64) -> anyhow::Result<()> {
        let number = u64::from_le_bytes(record[..MIN_SIZE].try_into()?);
        ensure!(number == due, "record {number} came when {due} was due");
        anyhow::bail!("record {due} came with the wrong bytes")
    }
}
