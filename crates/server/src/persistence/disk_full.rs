//! Paces a journal's retries and warnings while its disk is full.

use std::fmt::Display;
use std::time::Duration;

use embarcadero_protocol::{Error, MonotonicTime};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DiskFullBackoff {
    retry_at: MonotonicTime,
    next_warning_at: MonotonicTime,
    /// A warning has been logged, and the recovery from it has not.
    has_warned: bool,
}

impl DiskFullBackoff {
    pub fn may_write(&self, now: MonotonicTime) -> bool {
        now >= self.retry_at
    }

    pub fn on_failure(&mut self, error: &Error, now: MonotonicTime) {
        self.warn(error, now);
        self.retry_at = now + RETRY_INTERVAL;
    }

    pub fn warn(&mut self, why: impl Display, now: MonotonicTime) {
        if now >= self.next_warning_at {
            self.next_warning_at = now + WARNING_INTERVAL;
            self.has_warned = true;
            tracing::warn!("publishers wait for space: {why}");
        }
    }

    pub fn on_success(&mut self) {
        if std::mem::take(&mut self.has_warned) {
            tracing::info!("the disk has space again");
        }
    }
}
