//! What a block holds after its [`Counters`](super::Counters): refusals by code, and latencies. Each has
//! lines of its own, which are written only when it changes.

use std::time::Duration;

use embarcadero_shm::{COUNTERS_PER_BLOCK, CounterBlock, SeatView};
use serde::{Deserialize, Serialize};

use super::Refusal;
use crate::ErrorCode;

/// In the warden's block, one while the disk does not respond.
pub(super) const DISK_STALLED: usize = 46;
/// In a shard's block, its number from 1.
pub(super) const SHARD: usize = 47;
const REFUSALS: usize = 48;
const LATENCIES: usize = 64;
const BUCKETS: usize = 23;

const _: () = assert!(LATENCIES + 2 * (BUCKETS + 1) <= COUNTERS_PER_BLOCK);

/// Some counters, each summed over the agents.
pub(super) fn summed<const N: usize>(seat: &SeatView, at: usize) -> [u64; N] {
    let add =
        |sums: [u64; N], block: [u64; N]| std::array::from_fn(|i| sums[i].wrapping_add(block[i]));
    seat.counters(at).fold([0; N], add)
}

/// Refused headers, by the code that their publishers are given.
#[derive(Default)]
pub struct RefusalCounts([u64; Self::CODES.len()]);

impl RefusalCounts {
    /// Their order is a part of the region's layout.
    const CODES: [ErrorCode; 10] = [
        ErrorCode::UnknownStream,
        ErrorCode::NotAMember,
        ErrorCode::IdempotencyKeyReused,
        ErrorCode::SequenceMismatch,
        ErrorCode::SequenceGap,
        ErrorCode::SessionInvalidated,
        ErrorCode::Fenced,
        ErrorCode::Banned,
        ErrorCode::TableFull,
        ErrorCode::Invalid,
    ];

    /// Every code, with its count in a seat.
    pub fn of(seat: &SeatView) -> impl Iterator<Item = (ErrorCode, u64)> + use<> {
        Self::CODES.into_iter().zip(Self(summed(seat, REFUSALS)).0)
    }

    /// Counts one in, and shows that.
    #[inline(never)]
    pub fn record(&mut self, refusal: Refusal, block: &mut CounterBlock) {
        let at = Self::CODES
            .iter()
            .position(|&code| code == refusal.code())
            .expect("each is listed");
        self.0[at] += 1;
        block.publish(REFUSALS + at, [self.0[at]]);
    }
}

/// What is timed.
#[derive(Clone, Copy)]
pub enum Timed {
    /// From a collector's first sight of a header to its verdict.
    Commit,
    /// Writing and syncing one group of the journal.
    Sync,
}

impl Timed {
    fn at(self) -> usize {
        LATENCIES + self as usize * (BUCKETS + 1)
    }
}

/// A histogram of times.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latencies {
    /// Of those up to 1 µs, then up to 2, 4, 8 and so on, and last of any longer.
    pub counts: [u64; BUCKETS],
    /// Their sum.
    pub nanoseconds: u64,
}

impl Latencies {
    /// The sum over a seat's agents.
    pub fn of(seat: &SeatView, timed: Timed) -> Self {
        let [nanoseconds, counts @ ..] = summed::<{ BUCKETS + 1 }>(seat, timed.at());
        Self {
            counts,
            nanoseconds,
        }
    }

    /// Counts one in, and shows that.
    #[inline(never)]
    pub fn record(&mut self, time: Duration, timed: Timed, block: &mut CounterBlock) {
        let nanoseconds = time.as_nanos() as u64;
        let bucket =
            (nanoseconds.div_ceil(1000).next_power_of_two().ilog2() as usize).min(BUCKETS - 1);
        self.counts[bucket] += 1;
        self.nanoseconds += nanoseconds;
        block.publish(timed.at(), [self.nanoseconds]);
        block.publish(timed.at() + 1 + bucket, [self.counts[bucket]]);
    }

    /// Each bucket's bound, which the last has not, and its count.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + use<> {
        let bound =
            |bucket: usize| (bucket + 1 < BUCKETS).then(|| Duration::from_micros(1 << bucket));
        (0..BUCKETS).map(bound).zip(self.counts)
    }
}
