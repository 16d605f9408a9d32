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
    /// The time up to which it has counted, and the time before which it will not count again.
    counted_to: Tick,
    resumes_at: Tick,
    /// The most that one step of this clock counts for.
    longest_step: Duration,
}

impl HoldClock {
    pub fn new(longest_step: Duration) -> Self {
        Self {
            counted: Tick(0),
            drained: Tick(0),
            counted_to: Tick(0),
            resumes_at: Tick(0),
            longest_step,
        }
    }

    /// Every lane has been drained past this.
    pub fn drained(&self) -> Tick {
        self.drained
    }

    /// What this clock will show when the lanes have been drained past `now`.
    #[inline]
    pub fn at(&self, now: Tick) -> Tick {
        self.counted + now.since(self.counted_to).min(self.longest_step)
    }

    /// Word has come `now` that the lanes have been drained past `drained`.
    pub fn advance(&mut self, drained: Tick, now: Tick, paused: bool) -> Tick {
        self.drained = drained;
        if drained >= self.resumes_at {
            if !paused {
                self.counted = self.at(drained);
            }
            self.counted_to = drained;
            // A shard that is behind takes in one collector's newer headers before another's older
            // sweeps. Those must not count against them, so the whole backlog is one step.
            if now.since(drained) > self.longest_step {
                self.resumes_at = now;
            }
        }
        self.counted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backlog_of_sweeps_does_not_count_against_a_batch_that_came_after_it() {
        let (mut clock, now) = (HoldClock::new(Duration::from_nanos(10)), Tick(1000));
        let held_at = clock.at(now);
        let shown =
            (1..=200).map(|sweep| clock.advance(Tick(5 * sweep), now, false)).last().unwrap();
        assert!(shown.since(held_at) <= Duration::from_nanos(10));
        assert_eq!(clock.advance(Tick(1005), Tick(1005), false), Tick(shown.0 + 5));
    }
}
