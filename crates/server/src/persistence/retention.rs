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
        // A log that is older than its timeline may have counted a jump of the clock as age.
        if position.time <= self.wall {
            age.min(self.wall.since(position.time))
        } else {
            age
        }
    }

    pub fn log_age(&self) -> LogAge {
        self.timeline.age() + self.idle_time
    }
}
