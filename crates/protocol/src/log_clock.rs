//! Derives the log's age from the timestamps of its entries.
//!
//! An entry stores only a timestamp. The age advances with the timestamps, except across the
//! entries that record a step of the wall clock.

use serde::{Deserialize, Serialize};

use crate::{Entry, LogAge, LogTimestamp};

/// The timestamp and the age of a log at one of its entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogTimeAndAge {
    /// The entry's timestamp.
    pub time: LogTimestamp,
    /// The log's age at the entry.
    pub age: LogAge,
}

impl LogTimeAndAge {
    /// The clock of a log that has recorded no step of the wall clock, as in snapshots before
    /// version 4.
    pub fn without_steps(time: LogTimestamp) -> Self {
        Self {
            time,
            age: LogAge(time.0),
        }
    }

    /// Advances to a later timestamp, given that the wall clock was not set in between.
    #[inline]
    pub fn advance_to(&mut self, time: LogTimestamp) {
        let elapsed = time.0.saturating_sub(self.time.0);
        self.age = LogAge(self.age.0.saturating_add(elapsed));
        self.time = time;
    }

    /// Folds in an entry that has the timestamp `time`.
    #[inline]
    pub fn apply(&mut self, entry: &Entry, time: LogTimestamp) {
        match *entry {
            Entry::Clock { before, .. } => self.advance_to(before),
            // No server measured the time between two regions, and a hole may have replaced entries
            // that recorded steps of the clock.
            Entry::IncarnationBegan { .. } | Entry::Hole { .. } => {}
            _ => self.advance_to(time),
        }
        self.time = time;
    }
}
