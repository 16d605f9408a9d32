//! A client's clock, and the deadline for a sign of life from its server.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embarcadero_protocol::MonotonicTime;

/// How often a waiting client looks at the sequencer's health. A look is a system call.
pub const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How long a client waits for a sequencer that shows no sign of life, unless it is told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A client's clock.
#[derive(Clone)]
pub enum MonotonicClock {
    /// The time since this.
    Real(Instant),
    /// Nanoseconds that the simulator sets.
    Virtual(Arc<AtomicU64>),
}

impl MonotonicClock {
    pub fn real() -> Self {
        Self::Real(Instant::now())
    }

    #[inline]
    pub fn now(&self) -> MonotonicTime {
        match self {
            Self::Real(started) => MonotonicTime(0) + started.elapsed(),
            Self::Virtual(nanoseconds) => MonotonicTime(nanoseconds.load(Relaxed)),
        }
    }
}

/// How long a client has been waiting without a sign of life from the sequencer.
pub struct Deadline {
    pub timeout: Duration,
    pub checked_at: MonotonicTime,
    silent_for: Duration,
}

impl Deadline {
    pub fn new(timeout: Duration, now: MonotonicTime) -> Self {
        Self {
            timeout,
            checked_at: now,
            silent_for: Duration::ZERO,
        }
    }

    /// There has been a sign.
    #[inline]
    pub fn renew(&mut self) {
        self.silent_for = Duration::ZERO;
    }

    /// Counts the time since the last call, if the client `is_waiting`.
    pub fn has_expired(&mut self, is_waiting: bool, now: MonotonicTime) -> bool {
        // If this process was paused too, that time is not held against the sequencer.
        let elapsed = now
            .since(std::mem::replace(&mut self.checked_at, now))
            .min(4 * HEALTH_CHECK_INTERVAL);
        self.silent_for = if is_waiting {
            self.silent_for + elapsed
        } else {
            Duration::ZERO
        };
        self.silent_for > self.timeout
    }
}
