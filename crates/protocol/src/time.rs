//! The three clocks: monotonic time for timers, timestamps for entries, and the log's age for
//! everything that expires.
//!
//! The wall clock can be wrong by years, so nothing expires by it.
//! [`LogTimeAndAge`](crate::LogTimeAndAge) derives the age from the entries.

use std::ops::Add;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Nanoseconds on a clock that is never set. Only differences between two values have a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MonotonicTime(pub u64);

impl MonotonicTime {
    /// The interval at which the sequencer checks its timers. No batch waits for an epoch to end.
    pub const EPOCH: Duration = Duration::from_micros(500);

    /// The time since `earlier`, or zero if `earlier` is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for MonotonicTime {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(saturating_nanos(duration)))
    }
}

/// An entry's timestamp, in nanoseconds since 1970. Timestamps follow the wall clock, and go back
/// only at an entry that records a step of that clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogTimestamp(pub u64);

impl LogTimestamp {
    /// If the wall clock is set back by at most this much, timestamps stand still until the wall
    /// clock has caught up.
    pub const ABSORBED_STEP: Duration = Duration::from_secs(5);

    /// The time since `earlier`, or zero if `earlier` is later.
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

impl From<SystemTime> for LogTimestamp {
    fn from(time: SystemTime) -> Self {
        let since_epoch = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        Self(saturating_nanos(since_epoch))
    }
}

impl From<LogTimestamp> for SystemTime {
    fn from(time: LogTimestamp) -> Self {
        Self::UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}

/// The total running time of the log's servers, in nanoseconds from an arbitrary start. The age
/// never goes back, and never advances faster than real time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogAge(pub u64);

impl LogAge {
    /// The age in whole seconds, which is precise enough for the expiry of sessions and bans.
    #[inline]
    pub fn seconds(self) -> u32 {
        (self.0 / 1_000_000_000) as u32
    }

    /// The time since `earlier`, or zero if `earlier` is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for LogAge {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(saturating_nanos(duration)))
    }
}

/// One reading of the monotonic clock and the wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockReading {
    /// The monotonic time, for timers.
    pub monotonic: MonotonicTime,
    /// The wall clock's time, for the timestamps of entries.
    pub wall: LogTimestamp,
}

/// The clocks that a shard decides by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardTime {
    /// The time that counts against held batches, for their deadlines and retry requests.
    pub hold_time: MonotonicTime,
    /// The log's age, for the expiry of sessions and bans.
    pub age: LogAge,
}

#[inline]
fn saturating_nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
