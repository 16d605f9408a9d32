//! The two clocks: one for timers, and one for the log.

use std::ops::Add;
use std::time::{Duration, SystemTime};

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
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Nanoseconds since 1970, as the log has it: it follows the wall clock, but never backwards.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct LogTime(pub u64);

impl LogTime {
    /// Whole seconds, which is all that expiry and bans need.
    #[inline]
    pub fn seconds(self) -> u32 {
        (self.0 / 1_000_000_000) as u32
    }
}

impl From<SystemTime> for LogTime {
    fn from(time: SystemTime) -> Self {
        Self((Tick(0) + time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()).0)
    }
}

impl From<LogTime> for SystemTime {
    fn from(time: LogTime) -> Self {
        Self::UNIX_EPOCH + Duration::from_nanos(time.0)
    }
}

/// One reading of both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// For holds and retries.
    pub tick: Tick,
    /// For entries, expiry and bans.
    pub time: LogTime,
}

impl Now {
    /// Whether the wall clock has been set forward, by more than its drift could explain.
    pub fn has_leapt_since(self, then: Self) -> bool {
        Tick(self.time.0).since(Tick(then.time.0))
            > self.tick.since(then.tick) + Duration::from_secs(1)
    }
}
