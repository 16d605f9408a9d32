//! A histogram of latencies, as a status reports it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A histogram of times.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latencies {
    /// Of those up to 1 µs, then up to 2, 4, 8 and so on, and last of any longer.
    pub counts: [u64; Latencies::BUCKETS],
    /// Their sum.
    pub nanoseconds: u64,
}

impl Latencies {
    /// The number of buckets.
    pub const BUCKETS: usize = 23;

    /// Each bucket's bound, which the last has not, and its count.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + use<> {
        let bound = |bucket: usize| {
            (bucket + 1 < Self::BUCKETS).then(|| Duration::from_micros(1 << bucket))
        };
        (0..Self::BUCKETS).map(bound).zip(self.counts)
    }
}
