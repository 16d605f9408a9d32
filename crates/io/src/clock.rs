//! A client's clock, and the deadline for a sign of life from its server.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embarcadero_protocol::MonotonicTime;

/// How often a waiting client checks the sequencer's health. Each check is a system call.
pub const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How long a client waits, by default, for a sequencer that shows no sign of life.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A monotonic clock, which is real or set by the simulator.
#[derive(Clone)]
pub enum MonotonicClock {
    /// The time that has passed since this instant.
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
            // The simulator stores the time on this same thread, so no ordering is needed.
            Self::Virtual(nanoseconds) => MonotonicTime(nanoseconds.load(Relaxed)),
        }
    }
}

/// Expires once a client has waited for `timeout` without a sign of life from the sequencer.
pub struct ServerSilenceDeadline {
    pub timeout: Duration,
    /// The time of the last call to [`has_expired`](Self::has_expired).
    pub checked_at: MonotonicTime,
    silent_for: Duration,
}

impl ServerSilenceDeadline {
    pub fn new(timeout: Duration, now: MonotonicTime) -> Self {
        Self {
            timeout,
            checked_at: now,
            silent_for: Duration::ZERO,
        }
    }

    /// Starts the timeout again, after a sign of life.
    #[inline]
    pub fn renew(&mut self) {
        self.silent_for = Duration::ZERO;
    }

    /// True if the timeout has run out. Adds the time since the last call if the client
    /// `is_waiting`, and otherwise starts the timeout again.
    pub fn has_expired(&mut self, is_waiting: bool, now: MonotonicTime) -> bool {
        // Cap the step, so that a pause of this process does not count against the sequencer.
        let elapsed = now.since(self.checked_at).min(4 * HEALTH_CHECK_INTERVAL);
        self.checked_at = now;
        self.silent_for = if is_waiting {
            self.silent_for + elapsed
        } else {
            Duration::ZERO
        };
        self.silent_for > self.timeout
    }
}
