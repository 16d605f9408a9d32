//! The file in which the cleaner notes how far it has come. If the file is lost, the cleaner only
//! does some work again.

use std::time::Duration;

use embarcadero_protocol::{ErrorCode, LogAge, Result};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::file_format::VersionedFileCodec;
use embarcadero_storage::journal::{CLEANER_FILE, Disk};
use serde::{Deserialize, Serialize};

use crate::persistence::retention::EntryAges;

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCCLN");
const SPARE: &str = "cleaner.spare";

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedCleanerState {
    /// No file has anything that an entry up to this one has removed.
    pub fully_cleaned_through: u64,
    /// The last request to clean that has been carried out.
    pub answered: u64,
    /// The log's age when the cleaner first left something for the next full clean.
    pub waiting_since: Option<LogAge>,
    /// No record up to this entry is superseded by another one up to this entry.
    pub compacted_through: u64,
    /// `compacted_through` holds for the streams that were compacted as of this entry.
    compaction_start: u64,
    /// True if the last compaction has kept a null value.
    pub has_tombstones: bool,
    pub compactions: CompactionHistory,
}

/// When compaction reached some entries. A null value's delay runs from when the values before it
/// have gone. Otherwise a reader could get such a value, and then find the null value gone too.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CompactionHistory {
    /// The last entry that was compacted, and the log's age then. Oldest first.
    marks: [(u64, LogAge); 16],
}

impl CompactionHistory {
    /// The last entry that had been compacted `delay` before `now`, as far as that is known.
    pub fn compacted_before(&self, now: LogAge, delay: Duration) -> u64 {
        let old_enough = self
            .marks
            .iter()
            .filter(|(_, age)| now.since(*age) >= delay);
        old_enough.map(|(through, _)| *through).max().unwrap_or(0)
    }

    /// Forgets the mark that matters least: the one that is closest to the next, for its age.
    pub fn add(&mut self, through: u64, now: LogAge) {
        let marks = &mut self.marks;
        let last = marks.len() - 1;
        if through <= marks[last].0 {
            return;
        }
        let gap = |index: &usize| match marks[*index] {
            (0, _) => 0,
            _ if *index == 0 => u128::MAX,
            _ => {
                let (earlier, later) = (marks[index - 1].1, marks[index + 1].1);
                (later.since(earlier).as_nanos() << 20) / now.since(later).as_nanos().max(1)
            }
        };
        let forgotten = (0..last).min_by_key(gap).unwrap_or(0);
        marks[forgotten..].rotate_left(1);
        marks[last] = (through, now);
    }
}

impl SavedCleanerState {
    /// `end` is the journal's last entry. A file that is damaged, or is of a longer log, is
    /// ignored.
    pub fn read(disk: &dyn Disk, end: u64) -> Result<Self> {
        let stored: Option<Self> = match FORMAT.read(disk, CLEANER_FILE) {
            Err(error) if error.code() == ErrorCode::Damaged => None,
            stored => stored?,
        };
        let fits = |it: &Self| it.fully_cleaned_through.max(it.compacted_through) <= end;
        Ok(stored.filter(fits).unwrap_or_default())
    }

    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(CLEANER_FILE, SPARE, &FORMAT.encode(self))
    }

    /// Makes compaction start over if it has been turned on for a stream that has records.
    pub fn restart_compaction_if_enabled(&mut self, table: &StreamTable) {
        let start = table.last_compaction_start().0;
        if std::mem::replace(&mut self.compaction_start, start) != start {
            self.compacted_through = 0;
            self.compactions = CompactionHistory::default();
        }
    }

    pub fn begin_waiting(&mut self, ages: &EntryAges) {
        // A restart forgets the time since the last entry, so the log's age can go back.
        let now = ages.log_age();
        self.waiting_since = Some(self.waiting_since.map_or(now, |since| since.min(now)));
    }

    pub fn has_waited(&self, ages: &EntryAges, max_delay: Duration) -> bool {
        let since = self.waiting_since;
        since.is_some_and(|since| ages.log_age().since(since) >= max_delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_is_never_early_and_is_late_by_a_bounded_factor() {
        let mut history = CompactionHistory::default();
        let at = |second| LogAge::default() + Duration::from_secs(second);
        for now in 1..=200_000 {
            history.add(now, at(now));
            for delay in [1, 60, 3600, 86_400] {
                let through = history.compacted_before(at(now), Duration::from_secs(delay));
                assert!(through <= now.saturating_sub(delay));
                assert!(
                    through >= now.saturating_sub(8 * delay),
                    "{now} {delay} {through}"
                );
            }
        }
    }
}
