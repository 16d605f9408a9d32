//! The server's clocks, read once for each step.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use crate::protocol::{LogTime, Now, Tick};

/// One reading of the monotonic clock gives both times, since the wall clock is kept as an offset.
#[derive(Clone)]
pub struct Clock {
    started: Instant,
    offset: Arc<AtomicU64>,
}

impl Clock {
    pub fn new() -> Self {
        let clock = Self { started: Instant::now(), offset: Arc::default() };
        clock.follow_wall_clock();
        clock
    }

    /// The time in it may step back. Those who use it for the log keep the highest seen.
    #[inline]
    pub fn now(&self) -> Now {
        let tick = Tick(0) + self.started.elapsed();
        Now { tick, time: LogTime(tick.0.wrapping_add(self.offset.load(Relaxed))) }
    }

    pub fn follow_wall_clock(&self) {
        // In this order, a pause between the two readings makes log time late and never early.
        let wall = LogTime::from(SystemTime::now());
        self.offset.store(wall.0.wrapping_sub(self.now().tick.0), Relaxed);
    }
}

/// The time that counts against a held batch. Overload must expire nobody, so it runs only as far as
/// every lane has been drained, stands still while a lane is blocked, and skips the sequencer's own
/// pauses, in which it could ask for nothing again.
pub struct HoldClock {
    counted: Tick,
    drained: Tick,
    /// The most that one step of this clock counts for.
    longest_step: Duration,
}

impl HoldClock {
    pub fn new(longest_step: Duration) -> Self {
        Self { counted: Tick(0), drained: Tick(0), longest_step }
    }

    /// Every lane has been drained past this.
    pub fn drained(&self) -> Tick {
        self.drained
    }

    /// What this clock will show when the lanes have been drained past `now`.
    #[inline]
    pub fn at(&self, now: Tick) -> Tick {
        self.counted + now.since(self.drained).min(self.longest_step)
    }

    pub fn advance(&mut self, drained: Tick, paused: bool) -> Tick {
        if !paused {
            self.counted = self.at(drained);
        }
        self.drained = drained;
        self.counted
    }
}
