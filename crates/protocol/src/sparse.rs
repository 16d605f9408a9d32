//! *Sparse* batches: what the cleaner leaves of a batch when it removes some of the records.
//!
//! The entry has the flag [`BatchHeader::SPARSE`], and still counts every record that the batch
//! had, so that each survivor keeps its number. The payload's first record is a table of the *runs*
//! of consecutive survivors, and the survivors follow it. Each run is two numbers in LEB128: the
//! records that are missing before it, and its own records. The payload has no conditions.

use std::ops::Range;

use crate::records::{self, RecordIter, RecordLengthPrefix};
use crate::{BatchHeader, BatchPayload, attributes};

/// The records that a stored batch still has, whether or not the batch is sparse.
pub struct StoredRecords<'a> {
    /// The bytes before the records: the client's identity, and any checkpoint.
    pub head: &'a [u8],
    /// Each run, as indexes among the records that the batch had at first.
    pub runs: Vec<Range<u32>>,
    /// The records of all the runs.
    pub records: RecordIter<'a>,
}

impl<'a> StoredRecords<'a> {
    /// Parses and checks a payload. Returns `None` if it does not have the records that its header
    /// and its table count.
    pub fn parse(batch: &BatchHeader, payload: &'a [u8]) -> Option<Self> {
        let [head, _] = BatchPayload::without_records(batch.flags(), payload)?;
        let mut records = BatchPayload::parse(batch.flags(), payload)?.records;
        let mut runs = Vec::new();
        if batch.has_any_flag(BatchHeader::SPARSE) {
            let mut table = records.next()?;
            let mut end = 0u32;
            while !table.is_empty() {
                let start = end.checked_add(records::take_number(&mut table)?)?;
                end = start.checked_add(records::take_number(&mut table)?)?;
                runs.push(start..end);
            }
            if end > batch.records() {
                return None;
            }
        } else {
            runs.push(0..batch.records());
        }
        let count = runs.iter().map(|run| run.end - run.start).sum();
        let is_valid = records.clone().has_exactly(count)
            && (!batch.has_any_flag(BatchHeader::ATTRIBUTES)
                || attributes::are_valid(records.clone()));
        is_valid.then_some(Self {
            head,
            runs,
            records,
        })
    }

    /// Each record, after its index among the records that the batch had at first.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &'a [u8])> {
        let indexes = self.runs.iter().cloned().flatten();
        indexes.zip(self.records.clone())
    }
}

/// Builds the payload of a sparse batch.
#[derive(Default)]
pub struct SparsePayloadBuilder {
    runs: Vec<Range<u32>>,
    framed: Vec<u8>,
}

impl SparsePayloadBuilder {
    /// Adds a survivor. Indexes must ascend.
    pub fn push(&mut self, index: u32, record: &[u8]) {
        match self.runs.last_mut() {
            Some(run) if run.end == index => run.end += 1,
            _ => self.runs.push(index..index + 1),
        }
        records::append(&mut self.framed, record);
    }

    /// The payload. `head` is [`StoredRecords::head`].
    pub fn finish(self, head: &[u8]) -> Vec<u8> {
        let mut table = Vec::new();
        let mut end = 0;
        for run in self.runs {
            for number in [run.start - end, run.end - run.start] {
                table.extend_from_slice(RecordLengthPrefix::new(number).as_bytes());
            }
            end = run.end;
        }
        let mut payload = head.to_vec();
        records::append(&mut payload, &table);
        payload.extend_from_slice(&self.framed);
        payload
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PayloadRef;

    #[test]
    fn stored_encoding_stays_the_same_and_damage_to_it_causes_no_panic() {
        let mut builder = SparsePayloadBuilder::default();
        let survivors = [(1, &b"a"[..]), (2, b"b"), (200, b"c")];
        for (index, record) in survivors {
            builder.push(index, record);
        }
        let payload = builder.finish(b"\0\x01u");
        assert_eq!(payload, b"\0\x01u\x05\x01\x02\xc5\x01\x01\x01a\x01b\x01c");

        let header = |records| {
            BatchHeader::default().with_contents(
                BatchHeader::SPARSE,
                records,
                PayloadRef::default(),
            )
        };
        let stored = StoredRecords::parse(&header(201), &payload).unwrap();
        assert!(stored.iter().eq(survivors));
        assert!(StoredRecords::parse(&header(200), &payload).is_none());
        for (at, bit) in (0..payload.len()).flat_map(|at| [(at, 1), (at, 128)]) {
            let mut damaged = payload.clone();
            damaged[at] ^= bit;
            if let Some(stored) = StoredRecords::parse(&header(201), &damaged) {
                assert!(stored.iter().all(|(index, _)| index < 201));
            }
        }
    }
}
