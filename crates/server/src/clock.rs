//! The server's clocks: the source of `ClockReading`, which an agent reads once for each step, and
//! the clocks that derive the log's age, the entries' timestamps and hold times from it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use embarcadero_protocol::{ClockReading, LogAge, LogTimeAndAge, LogTimestamp, MonotonicTime};
use nix::time::ClockId;

/// The source of monotonic and wall-clock time. One reading of the monotonic clock gives both,
/// since the wall clock is kept as an offset, which all clones share.
#[derive(Clone)]
pub struct ServerClock {
    /// The kernel's monotonic clock when this clock was made.
    started: u64,
    /// The wall clock minus the monotonic clock. Relaxed: the value publishes no other data.
    wall_offset: Arc<AtomicU64>,
}

impl ServerClock {
    pub fn new() -> Self {
        let clock = Self {
            started: monotonic_nanoseconds(),
            wall_offset: Arc::default(),
        };
        clock.follow_wall_clock();
        clock
    }

    /// Reads the clock. Between two calls, the wall-clock time may step in either direction.
    #[inline]
    pub fn now(&self) -> ClockReading {
        let tick = MonotonicTime(monotonic_nanoseconds().saturating_sub(self.started));
        ClockReading {
            monotonic: tick,
            wall: LogTimestamp(tick.0.wrapping_add(self.wall_offset.load(Relaxed))),
        }
    }

    /// Measures the wall clock's offset again, so that `now` notices that the clock has been set.
    pub fn follow_wall_clock(&self) {
        loop {
            // In this order, a short pause between the readings makes timestamps late and never
            // early.
            let before = self.now().monotonic;
            let wall = LogTimestamp::from(SystemTime::now());
            let after = self.now().monotonic;
            // A long pause would look like a step of the wall clock, so measure again after one.
            if after.since(before) < Duration::from_millis(100) {
                self.wall_offset
                    .store(wall.0.wrapping_sub(after.0), Relaxed);
                return;
            }
        }
    }
}

/// What `Instant::now` reads. A spinning sequencer reads it between any two polls, and the
/// arithmetic of `Instant` and `Duration` would take half as long again.
#[inline]
fn monotonic_nanoseconds() -> u64 {
    let time = ClockId::CLOCK_MONOTONIC
        .now()
        .expect("Linux has a monotonic clock");
    time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64
}

/// The log's age as one sequencer measures it: the age at the start of the sequencer's term, plus
/// the time for which the sequencer has run.
#[derive(Clone, Copy)]
pub struct RunningLogAge {
    at_start: LogAge,
    started: Option<MonotonicTime>,
}

impl RunningLogAge {
    pub fn new(at_start: LogAge) -> Self {
        Self {
            at_start,
            started: None,
        }
    }

    /// Returns the log's age at `now`. The first call starts the measurement.
    #[inline]
    pub fn at(&mut self, now: MonotonicTime) -> LogAge {
        self.at_start + now.since(*self.started.get_or_insert(now))
    }
}

/// Chooses the entries' timestamps, and finds the steps of the wall clock that the log must record.
pub struct TimestampClock {
    log: LogTimeAndAge,
    running: RunningLogAge,
}

impl TimestampClock {
    /// In one term, the log's age gains at most this much on the sequencer's running time. Without
    /// any tolerance, the jitter of the clock's readings would be recorded as steps.
    const TOLERANCE: Duration = Duration::from_secs(1);

    pub fn new(log: LogTimeAndAge) -> Self {
        Self {
            log,
            running: RunningLogAge::new(log.age),
        }
    }

    /// The timestamp and the age of the entries that are written now.
    #[inline]
    pub fn reading(&self) -> LogTimeAndAge {
        self.log
    }

    /// Advances the reading with the wall clock. If the wall clock has stepped, this leaves the
    /// reading unchanged and returns false, and the caller must record the step.
    #[inline]
    pub fn follow(&mut self, now: ClockReading) -> bool {
        // A log without a journal begins with no entry, and so with no timestamp to step from.
        if self.log.time == LogTimestamp(0) {
            self.log.time = now.wall;
        }
        let next = self.log.time.next(now.wall);
        let age = self.log.age + next.since(self.log.time);
        if next < self.log.time || age > self.running.at(now.monotonic) + Self::TOLERANCE {
            return false;
        }
        self.log = LogTimeAndAge { time: next, age };
        true
    }

    /// Adopts the wall clock's time after a step. Returns the timestamp that the log would have
    /// had without the step.
    pub fn accept_step(&mut self, now: ClockReading) -> LogTimestamp {
        let age = self.running.at(now.monotonic).max(self.log.age);
        let before = LogTimestamp(self.log.time.0.saturating_add(age.0 - self.log.age.0));
        self.log = LogTimeAndAge {
            time: now.wall,
            age,
        };
        before
    }
}

/// Measures for how long a log has had no new entry.
#[derive(Default)]
pub struct LogIdleTimer {
    /// The number of the log's last entry, and when this timer first saw that number.
    last: Option<(u64, MonotonicTime)>,
}

impl LogIdleTimer {
    pub fn idle_for(&mut self, last_entry: u64, now: MonotonicTime) -> Duration {
        match self.last {
            Some((entry, seen_at)) if entry == last_entry => now.since(seen_at),
            _ => {
                self.last = Some((last_entry, now));
                Duration::ZERO
            }
        }
    }
}

/// The time that counts against a held batch. Overload must expire no batch, so this clock advances
/// only as far as every lane has been drained, and stands still while a lane is blocked. It also
/// skips the sequencer's own pauses, during which the sequencer could send no retry request.
pub struct BatchHoldClock {
    counted: MonotonicTime,
    drained: MonotonicTime,
    /// The monotonic time that `counted` covers.
    counted_until: MonotonicTime,
    /// Reports of drained lanes are not counted until they reach this time.
    resumes_at: MonotonicTime,
    /// The most that one step of this clock counts for.
    longest_step: Duration,
}

impl BatchHoldClock {
    pub fn new(longest_step: Duration) -> Self {
        Self {
            counted: MonotonicTime(0),
            drained: MonotonicTime(0),
            counted_until: MonotonicTime(0),
            resumes_at: MonotonicTime(0),
            longest_step,
        }
    }

    /// The time up to which every lane has been drained.
    pub fn drained(&self) -> MonotonicTime {
        self.drained
    }

    /// What this clock will show when the lanes have been drained past `now`.
    #[inline]
    pub fn at(&self, now: MonotonicTime) -> MonotonicTime {
        self.counted + now.since(self.counted_until).min(self.longest_step)
    }

    /// Takes in a report, received at `now`, that every lane has been drained past `drained`.
    /// Returns the clock's new reading.
    pub fn advance(
        &mut self,
        drained: MonotonicTime,
        now: MonotonicTime,
        paused: bool,
    ) -> MonotonicTime {
        self.drained = drained;
        if drained >= self.resumes_at {
            if !paused {
                self.counted = self.at(drained);
            }
            self.counted_until = drained;
            // A shard that is behind takes in one collector's newer headers before another's older
            // sweeps. The sweeps must not count against those headers, so the whole backlog is one
            // step.
            if now.since(drained) > self.longest_step {
                self.resumes_at = now;
            }
        }
        self.counted
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::Entry;

    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const START: u64 = 1_800_000_000 * SECOND;

    /// Gives a `TimestampClock` one wall-clock reading for each of the ticks 0, 1 s, 2 s and so on,
    /// and applies the entries that a sequencer would write. Returns the resulting log clock, and
    /// the number of steps that were recorded.
    fn follow(wall_clock: impl IntoIterator<Item = u64>) -> (LogTimeAndAge, usize) {
        let mut replayed = LogTimeAndAge {
            time: LogTimestamp(START),
            age: LogAge(0),
        };
        let mut clock = TimestampClock::new(replayed);
        let mut steps = 0;
        for (second, wall) in (0..).zip(wall_clock) {
            let now = ClockReading {
                monotonic: MonotonicTime(second * SECOND),
                wall: LogTimestamp(wall),
            };
            if clock.follow(now) {
                replayed.advance_to(clock.reading().time);
            } else {
                let entry = Entry::Clock {
                    before: clock.accept_step(now),
                    keys_expired_before: LogAge(0),
                };
                replayed.apply(&entry, now.wall);
                steps += 1;
            }
            assert_eq!(replayed, clock.reading());
        }
        (replayed, steps)
    }

    #[test]
    fn age_ignores_steps_of_years_in_both_directions_and_timestamps_follow_them() {
        let years = 70 * 365 * 86_400 * SECOND;
        let (clock, steps) = follow([START, START + years, 5 * SECOND, START + 3 * SECOND]);
        assert_eq!(
            (clock.age, clock.time, steps),
            (LogAge(3 * SECOND), LogTimestamp(START + 3 * SECOND), 3)
        );
    }

    #[test]
    fn small_step_back_is_absorbed() {
        let (clock, steps) = follow([START, START + SECOND, START - 2 * SECOND]);
        assert_eq!((clock.time, steps), (LogTimestamp(START + SECOND), 0));
    }

    #[test]
    fn many_small_steps_forward_do_not_add_up_to_age() {
        let (clock, _) = follow((0..=1000).map(|second| START + second * 19 * SECOND / 10));
        assert!(
            (1000 * SECOND..=1001 * SECOND).contains(&clock.age.0),
            "{clock:?}"
        );
    }

    #[test]
    fn backlog_of_sweeps_does_not_count_against_a_batch_that_came_after_it() {
        let mut clock = BatchHoldClock::new(Duration::from_nanos(10));
        let now = MonotonicTime(1000);
        let held_at = clock.at(now);
        let shown = (1..=200)
            .map(|sweep| clock.advance(MonotonicTime(5 * sweep), now, false))
            .last()
            .unwrap();
        assert!(shown.since(held_at) <= Duration::from_nanos(10));
        assert_eq!(
            clock.advance(MonotonicTime(1005), MonotonicTime(1005), false),
            MonotonicTime(shown.0 + 5)
        );
    }
}
