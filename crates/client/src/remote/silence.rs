//! The timeouts of the readers and calls that share one connection.

use std::time::Duration;

/// Counts what a connection has heard, over all of its brokers.
#[derive(Clone, Copy, Default)]
pub struct ContactCounts {
    /// The frames that have shown that the server is alive.
    pub signs_of_life: u64,
    /// The frames that a broker sends by itself: its welcome, and those about subscriptions.
    pub broker_frames: u64,
}

/// For how long one reader or call has waited without a sign of life.
pub struct SilenceTimer {
    pub timeout: Duration,
    silent_for: Duration,
    signs_of_life: u64,
    /// The counts when the reader or the call began.
    at_start: ContactCounts,
}

impl SilenceTimer {
    pub fn new(timeout: Duration, contact: ContactCounts) -> Self {
        Self {
            timeout,
            silent_for: Duration::ZERO,
            signs_of_life: contact.signs_of_life,
            at_start: contact,
        }
    }

    /// True if a broker has answered since the start. Until then, there is no outage to wait out.
    pub fn has_had_contact(&self, contact: ContactCounts) -> bool {
        contact.signs_of_life > self.at_start.signs_of_life
            || contact.broker_frames > self.at_start.broker_frames
    }

    /// True if the server has shown no sign of life since silence was last counted.
    pub fn is_still_silent(&self, contact: ContactCounts) -> bool {
        self.signs_of_life == contact.signs_of_life
    }

    /// Counts a time in which the server was silent. Returns true once the timeout has run out.
    pub fn add_silence(&mut self, elapsed: Duration, contact: ContactCounts) -> bool {
        if self.signs_of_life != contact.signs_of_life {
            self.signs_of_life = contact.signs_of_life;
            self.silent_for = Duration::ZERO;
        }
        self.silent_for += elapsed;
        self.silent_for > self.timeout
    }
}
