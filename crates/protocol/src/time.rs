//! The three clocks: ticks for timers, timestamps for entries, and the log's age for all that expires.
//!
//! The wall clock can be wrong by years, so nothing expires by it. An entry stores only a timestamp. The age is
//! a fold of those: it advances with the timestamps, except across the entries that record a step of the clock.

use std::ops::Add;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Entry;

/// Nanoseconds on a clock that is never set. Only differences mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub u64);

impl Tick {
    /// The sequencer looks at its timers this often. Nothing waits for an epoch to end.
    pub const EPOCH: Duration = Duration::from_micros(500);

    /// The time from `earlier` to this, or zero.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Tick {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(
            self.0
                .saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)),
        )
    }
}

/// An entry's timestamp, in nanoseconds since 1970. It follows the wall clock, and goes back only at an entry that
/// records a step of the clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogTime(pub u64);

impl LogTime {
    /// After the wall clock has been set back by up to this much, timestamps stand still until it has caught up.
    pub const ABSORBED_STEP: Duration = Duration::from_secs(5);

    /// The time from `earlier` to this, or zero.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The timestamp that follows this one when the wall clock shows `wall`.
    #[inline]
    pub fn next(self, wall: Self) -> Self {
        if self.since(wall) > Self::ABSORBED_STEP {
            wall
        } else {
            self.max(wall)
        }
    }
}

impl From<SystemTime> for LogTime {
    fn from(time: SystemTime) -> Self {
        Self(
            (Tick(0)
                + time
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default())
            .0,
        )
    }
}

impl From<LogTime> for SystemTime {
    fn from(time: LogTime) -> Self {
        Self::UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}

/// Nanoseconds for which servers of the log have been running, from an arbitrary start. It never goes back, and
/// never advances faster than real time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Age(pub u64);

impl Age {
    /// Whole seconds, which is all that sessions and bans need.
    #[inline]
    pub fn seconds(self) -> u32 {
        (self.0 / 1_000_000_000) as u32
    }

    /// The time from `earlier` to this, or zero.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Age {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self((Tick(self.0) + duration).0)
    }
}

/// The timestamp and the age of a log at one of its entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogClock {
    /// The entry's timestamp.
    pub time: LogTime,
    /// The log's age at the entry.
    pub age: Age,
}

impl LogClock {
    /// The clock of a log that has recorded no step, as in snapshots before version 4.
    pub fn without_steps(time: LogTime) -> Self {
        Self {
            time,
            age: Age(time.0),
        }
    }

    /// Moves on to a later timestamp, with no step of the clock in between.
    #[inline]
    pub fn advance_to(&mut self, time: LogTime) {
        self.age.0 = self
            .age
            .0
            .saturating_add(time.0.saturating_sub(self.time.0));
        self.time = time;
    }

    /// Folds in an entry that has the timestamp `time`.
    #[inline]
    pub fn apply(&mut self, entry: &Entry, time: LogTime) {
        match *entry {
            Entry::Clock { before, .. } => self.advance_to(before),
            // Nobody has measured the time between two regions, or knows what steps a hole has swallowed.
            Entry::Began { .. } | Entry::Hole { .. } => {}
            _ => self.advance_to(time),
        }
        self.time = time;
    }
}

/// One reading of the monotonic clock and the wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// For timers.
    pub tick: Tick,
    /// For entries' timestamps.
    pub time: LogTime,
}

/// The time as a shard sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardTime {
    /// For holds and retries.
    pub tick: Tick,
    /// For the expiry of sessions and bans.
    pub age: Age,
}
