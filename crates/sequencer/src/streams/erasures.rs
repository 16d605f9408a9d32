//! The records that have been erased from the middle of their streams.
//!
//! An erasure is remembered until a trim or a deletion covers it, and not only until the cleaner
//! has run. Each copy of the log is cleaned at its own time, and an old segment that is put back
//! must not revive a record.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use embarcadero_protocol::{GlobalSeq, StreamId};
use serde::{Deserialize, Serialize};

/// Consecutive records that have been erased.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ErasedRange {
    pub first: u64,
    pub last: u64,
    /// The latest entry that erased any of the records.
    pub entry: GlobalSeq,
}

/// The erased ranges of all streams. No two ranges of a stream overlap or touch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ErasureTable {
    /// By stream and last record.
    ranges: BTreeMap<(StreamId, u64), ErasedRange>,
}

impl ErasureTable {
    pub fn range_count(&self) -> usize {
        self.ranges.len()
    }

    /// The ranges that have any of these records, in ascending order.
    pub fn overlapping(
        &self,
        stream: StreamId,
        records: RangeInclusive<u64>,
    ) -> impl Iterator<Item = ErasedRange> {
        let (first, last) = records.into_inner();
        let later = self.ranges.range((stream, first)..=(stream, u64::MAX));
        let ranges = later.map(|(_, range)| *range);
        ranges.take_while(move |range| range.first <= last)
    }

    /// True if every one of these records has been erased.
    pub fn covers(&self, stream: StreamId, records: RangeInclusive<u64>) -> bool {
        let found = self.overlapping(stream, records.clone()).next();
        found.is_some_and(|it| it.first <= *records.start() && it.last >= *records.end())
    }

    /// Adds a range, and joins it with the ranges that it overlaps or touches.
    pub(super) fn insert(&mut self, stream: StreamId, mut new: ErasedRange) {
        let reach = new.first.saturating_sub(1)..=new.last.saturating_add(1);
        loop {
            let Some(old) = self.overlapping(stream, reach.clone()).next() else {
                break;
            };
            self.ranges.remove(&(stream, old.last));
            new.first = new.first.min(old.first);
            new.last = new.last.max(old.last);
        }
        self.ranges.insert((stream, new.last), new);
    }

    /// Forgets the ranges that end at the record `last` or before it.
    pub(super) fn remove_through(&mut self, stream: StreamId, last: u64) {
        let covered = (stream, 0)..=(stream, last);
        self.ranges.extract_if(covered, |_, _| true).for_each(drop);
    }
}
