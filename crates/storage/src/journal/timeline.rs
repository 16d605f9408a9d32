//! The entries at which each incarnation of a log began, and at which its clock was set. These are
//! the few entries that a binary search of the journal cannot find, and that still matter after
//! retention has removed them.
//!
//! The timeline is built by replaying the log, and is a part of each snapshot. The journal agent
//! also keeps its index in the file `timeline`, for readers and brokers in other processes.

use std::collections::VecDeque;
use std::time::Duration;

use embarcadero_protocol::{
    Entry, EntryWords, IncarnationHistory, IncarnationStart, LogAge, LogTimeAndAge, LogTimestamp,
    Result,
};
use serde::{Deserialize, Serialize};

use super::file_format::VersionedFileCodec;
use super::{Disk, LogPosition};

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCTML");
/// Each list keeps this many of its latest rows.
const MAX_ROWS: usize = 1024;

/// An entry whose timestamp is earlier than that of the entry before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockCorrection {
    /// The entry's number.
    pub seq: u64,
    /// The timestamp of the entry before it.
    pub before: LogTimestamp,
    /// The entry's own timestamp.
    pub after: LogTimestamp,
}

/// The entry from which on one incarnation wrote the log.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct IncarnationFirstEntry {
    seq: u64,
    incarnation: u64,
}

/// An entry at which the timestamp and the log's age moved by different amounts.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ClockStepEntry {
    seq: u64,
    /// The clock after that entry.
    clock: LogTimeAndAge,
}

/// The part of the timeline that readers and brokers need. It changes only when an incarnation
/// begins or the clock is corrected.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct IncarnationAndClockIndex {
    /// The first entry of each incarnation, oldest first.
    starts: VecDeque<IncarnationFirstEntry>,
    /// The corrections of the clock, oldest first.
    pub corrections: VecDeque<ClockCorrection>,
}

/// A log's incarnations and clock steps, from which the age of any entry can be computed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct IncarnationAndClockHistory {
    /// The starts and the corrections.
    pub index: IncarnationAndClockIndex,
    /// Oldest first.
    steps: VecDeque<ClockStepEntry>,
    /// The last entry that has been applied, and the clock at that entry.
    seq: u64,
    clock: LogTimeAndAge,
}

fn push_bounded<T>(rows: &mut VecDeque<T>, row: T) {
    if rows.len() == MAX_ROWS {
        rows.pop_front();
    }
    rows.push_back(row);
}

impl IncarnationAndClockIndex {
    /// The name of the index's file.
    pub const FILE: &str = "timeline";

    /// Returns `None` until a server has written the file.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        FORMAT
            .read(disk, Self::FILE)
            .map_err(|error| match error.code() {
                embarcadero_protocol::ErrorCode::Damaged => error
                    .with_consequence("the next start writes that file again")
                    .with_help("restart the server"),
                _ => error,
            })
    }

    /// Replaces the file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(Self::FILE, "timeline.spare", &FORMAT.encode(self))
    }

    /// The entry of the latest row, which changes whenever the index does.
    pub fn last_change(&self) -> u64 {
        let start = self.starts.back().map_or(0, |start| start.seq);
        start.max(
            self.corrections
                .back()
                .map_or(0, |correction| correction.seq),
        )
    }

    /// The incarnations that began up to the entry `through`, as a `region` file lists them. What
    /// the first of them has inherited is unknown.
    pub fn history_through(&self, through: u64) -> IncarnationHistory {
        let mut history = IncarnationHistory::new();
        for start in self.starts.iter().filter(|start| start.seq <= through) {
            history.push(IncarnationStart {
                incarnation: start.incarnation,
                base: if history.is_empty() { 0 } else { start.seq - 1 },
            });
        }
        history
    }

    /// The incarnation that wrote the entry `seq`, if that is still known.
    pub fn incarnation_of(&self, seq: u64) -> Option<u64> {
        let earlier = self.starts.partition_point(|start| start.seq <= seq);
        Some(self.starts[earlier.checked_sub(1)?].incarnation)
    }
}

impl IncarnationAndClockHistory {
    /// The timeline of a log of which only one position is known. `incarnation` wrote the entry at
    /// that position, or is zero if unknown.
    pub fn starting_at(position: LogPosition, incarnation: u64) -> Self {
        let mut timeline = Self {
            seq: position.seq,
            clock: LogTimeAndAge::without_steps(position.time),
            ..Self::default()
        };
        timeline.steps.push_back(ClockStepEntry {
            seq: 0,
            clock: LogTimeAndAge::default(),
        });
        if incarnation > 0 {
            timeline.index.starts.push_back(IncarnationFirstEntry {
                seq: position.seq,
                incarnation,
            });
        }
        timeline
    }

    /// The last entry that has been applied.
    pub fn last_entry(&self) -> u64 {
        self.seq
    }

    /// Applies an entry that is known to be a batch.
    #[inline]
    pub fn apply_batch(&mut self, words: &EntryWords) {
        self.seq += 1;
        self.clock.advance_to(LogTimestamp(words[7]));
    }

    /// Applies an entry of any kind.
    pub fn apply(&mut self, entry: &Entry, time: LogTimestamp) {
        self.seq += match *entry {
            Entry::Hole { entries, .. } | Entry::Removed { entries, .. } => entries,
            _ => 1,
        };
        let seq = self.seq;
        let previous = self.clock;
        self.clock.apply(entry, time);
        if let Entry::IncarnationBegan { incarnation } = *entry {
            push_bounded(
                &mut self.index.starts,
                IncarnationFirstEntry { seq, incarnation },
            );
        }
        if time < previous.time {
            let correction = ClockCorrection {
                seq,
                before: previous.time,
                after: time,
            };
            push_bounded(&mut self.index.corrections, correction);
            // Before its first step, a log has only its timestamps to measure age by, and this
            // correction has just proved them wrong.
            let known_from = self
                .steps
                .get(1)
                .map_or(previous.age, |step| step.clock.age);
            if self.steps.front().is_some_and(|step| step.seq == 0) && time.0 < known_from.0 {
                self.steps.pop_front();
            }
        }
        if time < previous.time || time.since(previous.time) != self.clock.age.since(previous.age) {
            push_bounded(
                &mut self.steps,
                ClockStepEntry {
                    seq,
                    clock: self.clock,
                },
            );
        }
    }

    /// The log's age at the last entry.
    pub fn age(&self) -> LogAge {
        self.clock.age
    }

    /// How long servers have run between a position and the last entry. The result is never more
    /// than the true time.
    pub fn running_time_since(&self, position: LogPosition) -> Duration {
        self.clock.age.since(self.age_at(position))
    }

    /// The log's age at a position. For a position before all of the steps that are kept, this is
    /// the age at the oldest of them.
    fn age_at(&self, position: LogPosition) -> LogAge {
        let earlier = self.steps.partition_point(|step| step.seq <= position.seq);
        let limit = self
            .steps
            .get(earlier)
            .map_or(self.clock.age, |step| step.clock.age);
        let Some(index) = earlier.checked_sub(1) else {
            return limit;
        };
        let step = self.steps[index].clock;
        limit.min(step.age + position.time.since(step.time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> LogTimestamp {
        LogTimestamp(seconds * 1_000_000_000)
    }

    fn position(seq: u64, seconds: u64) -> LogPosition {
        LogPosition {
            seq,
            records: 0,
            time: at(seconds),
        }
    }

    fn clock_entry(before: u64) -> Entry {
        Entry::Clock {
            before: at(before),
            keys_expired_before: LogAge(0),
        }
    }

    #[test]
    fn only_running_time_counts_across_starts_and_steps() {
        let mut timeline = IncarnationAndClockHistory::default();
        timeline.apply(&Entry::IncarnationBegan { incarnation: 1 }, at(1000));
        timeline.apply(&clock_entry(1010), at(1010));
        timeline.apply(&Entry::IncarnationBegan { incarnation: 7 }, at(9_000_000));
        timeline.apply(&clock_entry(9_000_005), at(2000));
        timeline.apply(&clock_entry(2002), at(2002));

        let positions = [
            position(1, 1000),
            position(2, 1010),
            position(3, 9_000_000),
            position(4, 2000),
        ];
        assert_eq!(
            positions.map(|position| timeline.running_time_since(position).as_secs()),
            [17, 7, 7, 2]
        );
        let incarnations = [0, 2, 3, 5].map(|seq| timeline.index.incarnation_of(seq));
        assert_eq!(incarnations, [None, Some(1), Some(7), Some(7)]);
        let correction = ClockCorrection {
            seq: 4,
            before: at(9_000_000),
            after: at(2000),
        };
        assert_eq!(timeline.index.corrections, [correction]);
    }

    #[test]
    fn timestamps_from_before_the_timeline_count_as_age_until_they_are_corrected() {
        for (restart, age) in [(9100, 8000), (2000, 0)] {
            let mut timeline = IncarnationAndClockHistory::starting_at(position(10, 9000), 1);
            timeline.apply(&Entry::IncarnationBegan { incarnation: 2 }, at(restart));
            assert_eq!(
                timeline.running_time_since(position(5, 1000)).as_secs(),
                age
            );
        }
    }

    #[test]
    fn entry_older_than_every_kept_step_counts_as_younger_than_it_is() {
        let mut timeline = IncarnationAndClockHistory::default();
        for start in 1..=2 * MAX_ROWS as u64 {
            timeline.apply(
                &Entry::IncarnationBegan { incarnation: start },
                at(100 * start),
            );
            timeline.apply(&clock_entry(100 * start + 1), at(100 * start + 1));
        }
        assert_eq!(
            timeline.running_time_since(position(1, 100)).as_secs(),
            MAX_ROWS as u64
        );
        assert_eq!(timeline.index.incarnation_of(1), None);
    }
}
