//! Logs the faults of clients at a bounded rate, so that no client can flood the broker's log.

use std::fmt::Display;
use std::time::Duration;

use embarcadero_protocol::MonotonicTime;

const INTERVAL: Duration = Duration::from_secs(1);

/// Writes at most one warning per second, and counts the warnings that it leaves out.
#[derive(Default)]
pub struct RateLimitedLog {
    quiet_until: MonotonicTime,
    /// The first warning that has not been written.
    pending: Option<String>,
    /// How many warnings have followed `pending`.
    suppressed: u64,
}

impl RateLimitedLog {
    pub fn warn(&mut self, warning: impl Display, now: MonotonicTime) {
        if self.pending.is_some() {
            self.suppressed += 1;
        } else {
            self.pending = Some(warning.to_string());
        }
        self.flush(now);
    }

    /// Writes the pending warning, unless another was written within the last second.
    pub fn flush(&mut self, now: MonotonicTime) {
        if now < self.quiet_until {
            return;
        }
        let Some(warning) = self.pending.take() else {
            return;
        };
        match std::mem::take(&mut self.suppressed) {
            0 => tracing::warn!("{warning}"),
            more => tracing::warn!("{warning} (and {more} more within a second)"),
        }
        self.quiet_until = now + INTERVAL;
    }
}
