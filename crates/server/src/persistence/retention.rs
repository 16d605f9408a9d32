//! The server's limits on what the journal keeps, and the ages that those limits go by.

use std::time::Duration;

use embarcadero_protocol::{LogAge, LogTimestamp};
use embarcadero_storage::journal::{IncarnationAndClockHistory, LogPosition};

use crate::settings::ResolvedSettings;

/// `journal.retain_size` and `journal.retain_age`.
#[derive(Clone, Copy)]
pub struct RetentionLimits {
    pub size: Option<u64>,
    pub age: Option<Duration>,
}

impl RetentionLimits {
    pub fn of(settings: &ResolvedSettings) -> Self {
        Self {
            size: settings.retain_size.0.map(|size| size.0),
            age: settings.retain_age.0,
        }
    }

    /// True for a segment that has `later_bytes` after it, and whose last entry has this age.
    pub fn has_expired(&self, later_bytes: u64, age: Duration) -> bool {
        self.size.is_some_and(|limit| later_bytes >= limit)
            || self.age.is_some_and(|limit| age > limit)
    }
}

/// The ages of a log's entries at one moment. Only the time in which servers have run counts.
pub struct EntryAges {
    timeline: IncarnationAndClockHistory,
    /// The time since the timeline's last entry.
    idle_time: Duration,
    wall: LogTimestamp,
}

impl EntryAges {
    pub fn new(
        timeline: IncarnationAndClockHistory,
        idle_time: Duration,
        wall: LogTimestamp,
    ) -> Self {
        Self {
            timeline,
            idle_time,
            wall,
        }
    }

    /// The age of the entry before `position`.
    pub fn of(&self, position: LogPosition) -> Duration {
        let age = self.timeline.running_time_since(position) + self.idle_time;
        // A log that is older than its timeline may have counted a jump of the clock as age, until
        // a correction has been logged. Timestamps from before a correction say nothing about age.
        let last_correction = self.timeline.index.corrections.back();
        let is_corrected = last_correction.is_some_and(|it| it.seq > position.seq);
        if position.time <= self.wall && !is_corrected {
            age.min(self.wall.since(position.time))
        } else {
            age
        }
    }

    pub fn log_age(&self) -> LogAge {
        self.timeline.age() + self.idle_time
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::Entry;

    use super::*;

    #[test]
    fn earlier_entry_is_older_also_after_the_clock_has_been_set_back() {
        let hours = |count: u64| LogTimestamp(3600 * count * 1_000_000_000);
        let position = |seq, time| LogPosition {
            seq,
            time,
            records: 0,
        };
        let mut timeline = IncarnationAndClockHistory::starting_at(position(1, hours(100)), 1);
        let entry = Entry::IncarnationBegan { incarnation: 2 };
        timeline.apply(&entry, hours(90));
        let ages = EntryAges::new(timeline, Duration::from_secs(3600 * 11), hours(101));
        assert!(ages.of(position(1, hours(100))) >= ages.of(position(2, hours(90))));
        assert_eq!(ages.of(position(2, hours(90))).as_secs(), 3600 * 11);
    }
}
