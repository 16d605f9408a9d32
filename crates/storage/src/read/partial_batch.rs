//! A batch that has lost some of its records. A reader gets each run of survivors as a batch of its
//! own, since the records of a batch are numbered consecutively.

use std::ops::Range;

use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::{BatchHeader, PayloadRef, records};

/// The runs that both lists have. Each list is in ascending order.
pub fn common_runs(ours: &[Range<u32>], theirs: &[Range<u32>]) -> Vec<Range<u32>> {
    let mut common = Vec::new();
    let (mut ours, mut theirs) = (ours.iter().peekable(), theirs.iter().peekable());
    while let (Some(a), Some(b)) = (ours.peek(), theirs.peek()) {
        let overlap = a.start.max(b.start)..a.end.min(b.end);
        if a.end < b.end {
            ours.next();
        } else {
            theirs.next();
        }
        if !overlap.is_empty() {
            common.push(overlap);
        }
    }
    common
}

/// One run of records, and where their bytes are.
struct KeptRun {
    indexes: Range<u32>,
    bytes: Range<usize>,
}

/// A copy of some runs of one batch, which are taken one after another.
pub struct PartialBatch {
    header: BatchHeader,
    runs: Vec<KeptRun>,
    next_run: usize,
    framed: Vec<u8>,
    /// The payload of the run that was taken last.
    payload: Vec<u8>,
    /// The bytes at the start of `payload` that are the same for every run.
    head_len: usize,
}

impl PartialBatch {
    /// Copies the records that `stored` has among the runs `wanted`.
    pub fn new(header: BatchHeader, stored: &StoredRecords, wanted: &[Range<u32>]) -> Self {
        let mut framed = Vec::new();
        let mut runs = Vec::new();
        let mut stored_records = stored.iter();
        for indexes in common_runs(&stored.runs, wanted) {
            let start = framed.len();
            let from_start = stored_records
                .by_ref()
                .skip_while(|it| it.0 < indexes.start);
            for (_, record) in from_start.take(indexes.len()) {
                records::append(&mut framed, record);
            }
            runs.push(KeptRun {
                indexes,
                bytes: start..framed.len(),
            });
        }
        Self {
            header,
            runs,
            next_run: 0,
            framed,
            payload: stored.head.to_vec(),
            head_len: stored.head.len(),
        }
    }

    pub fn has_more(&self) -> bool {
        self.next_run < self.runs.len()
    }

    /// Returns the next run's header, and the index that its first record had in the whole batch.
    pub fn take_run(&mut self) -> Option<(BatchHeader, u32)> {
        let run = self.runs.get(self.next_run)?;
        self.next_run += 1;
        self.payload.truncate(self.head_len);
        self.payload
            .extend_from_slice(&self.framed[run.bytes.clone()]);
        let flags = self.header.flags() & (BatchHeader::CHECKPOINT | BatchHeader::ATTRIBUTES);
        let records = run.indexes.len() as u32;
        let header = self
            .header
            .with_contents(flags, records, PayloadRef::of(&self.payload));
        Some((header, run.indexes.start))
    }

    /// Undoes the last [`take_run`](Self::take_run).
    pub fn put_back_run(&mut self) {
        self.next_run -= 1;
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload
    }
}
