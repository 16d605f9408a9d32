//! Logging what peers do wrong, at a rate that they cannot choose.

use std::fmt::Display;
use std::time::Duration;

use embarcadero_protocol::MonotonicTime;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Complaints {
    quiet_until: MonotonicTime,
    /// How many have not been logged, and the first of them.
    withheld: Option<(u64, String)>,
}

impl Complaints {
    pub fn file(&mut self, complaint: impl Display, now: MonotonicTime) {
        self.withheld
            .get_or_insert_with(|| (0, complaint.to_string()))
            .0 += 1;
        self.flush(now);
    }

    pub fn flush(&mut self, now: MonotonicTime) {
        match self.withheld.take_if(|_| now >= self.quiet_until) {
            Some((1, complaint)) => tracing::warn!("{complaint}"),
            Some((count, first)) => {
                tracing::warn!("{first} (and {} more within a second)", count - 1)
            }
            None => return,
        }
        self.quiet_until = now + INTERVAL;
    }
}
