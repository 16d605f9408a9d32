//! A histogram of latencies, as a status reports it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A histogram of latencies, with buckets that double in width.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LatencyHistogram {
    /// The number of samples up to 1 µs, up to 2 µs, up to 4 µs, and so on. The last bucket counts
    /// all longer samples.
    pub counts: [u64; LatencyHistogram::BUCKETS],
    /// The sum of all samples.
    pub nanoseconds: u64,
}

impl LatencyHistogram {
    /// The number of buckets.
    pub const BUCKETS: usize = 23;

    /// Each bucket's upper bound and count. The last bucket has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + use<> {
        let bound = |bucket: usize| {
            (bucket + 1 < Self::BUCKETS).then(|| Duration::from_micros(1 << bucket))
        };
        (0..Self::BUCKETS).map(bound).zip(self.counts)
    }
}
