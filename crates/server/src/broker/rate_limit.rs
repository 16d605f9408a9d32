//! Paces the bytes of one token's connections.

use std::ops::Range;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::MonotonicTime;

/// An idle token saves up the bytes of this much time. It is several ticks long, because a connection
/// that waits is served again only by a tick.
const BURST: Duration = Duration::from_millis(200);

/// Gives out consecutive spans of time, each as long as its bytes take at the rate. Connections get
/// their spans in the order in which they ask, so none of them starves.
pub struct RateLimiter {
    bytes_per_second: u64,
    /// The end of the last span.
    free_from: SharedMutex<MonotonicTime>,
}

impl RateLimiter {
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second,
            free_from: SharedMutex::default(),
        }
    }

    /// The time that this many bytes take.
    pub fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64)
    }

    /// Returns the span for this many bytes. It may have begun already.
    pub fn reserve(&self, bytes: usize, now: MonotonicTime) -> Range<MonotonicTime> {
        let mut free_from = self.free_from.lock();
        let earliest = MonotonicTime(now.0.saturating_sub(BURST.as_nanos() as u64));
        let start = earliest.max(*free_from);
        *free_from = start + self.time_for(bytes);
        start..*free_from
    }
}
