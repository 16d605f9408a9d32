//! The records that every peer carries: a number that counts from 0, then a fixed body.

use anyhow::ensure;

pub const MIN_SIZE: usize = size_of::<u64>();

/// A sender's or a receiver's position in the sequence of records.
pub struct Records {
    body: Vec<u8>,
    count: u64,
}

impl Records {
    pub fn new(size: usize) -> Self {
        Self {
            body: (MIN_SIZE..size).map(|at| (at % 251) as u8).collect(),
            count: 0,
        }
    }

    pub fn size(&self) -> usize {
        MIN_SIZE + self.body.len()
    }

    /// Returns the number of records that have been written or checked.
    pub fn count(&self) -> u64 {
        self.count
    }

    #[inline]
    pub fn write_next(&mut self, record: &mut [u8]) {
        let (number, body) = record.split_at_mut(MIN_SIZE);
        number.copy_from_slice(&self.count.to_le_bytes());
        body.copy_from_slice(&self.body);
        self.count += 1;
    }

    pub fn append_next(&mut self, out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.size(), 0);
        self.write_next(&mut out[start..]);
    }

    #[inline]
    pub fn check_next(&mut self, record: &[u8]) -> anyhow::Result<()> {
        match record.split_first_chunk() {
            Some((&number, body))
                if u64::from_le_bytes(number) == self.count && body == self.body =>
            {
                self.count += 1;
                Ok(())
            }
            _ => self.explain(record),
        }
    }

    #[cold]
    fn explain(&self, record: &[u8]) -> anyhow::Result<()> {
        let due = self.count;
        ensure!(
            record.len() == self.size(),
            "record {due} came with {} bytes",
            record.len()
        );
        let number = u64::from_le_bytes(record[..MIN_SIZE].try_into()?);
        ensure!(number == due, "record {number} came when {due} was due");
        anyhow::bail!("record {due} came with the wrong bytes")
    }
}
