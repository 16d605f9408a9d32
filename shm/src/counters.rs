//! Where the agents' counters, refusal counts and latencies lie in a counter block, and their sums.
//! Refusals and latencies have cache lines of their own, which are written only when they change.

use std::time::Duration;

use embarcadero_protocol::{Counter, CounterValues, ErrorCode, LatencyHistogram, Refusal};

use crate::layout::COUNTERS_PER_BLOCK;
use crate::member_slot::{CounterBlock, MemberSlotView};

/// The index of the flag that is 1 while the disk does not respond. The liveness monitor sets it.
const DISK_STALLED: usize = 46;

/// The index at which a shard's block holds the shard's number plus one.
const SHARD: usize = 47;

const REFUSALS: usize = 48;

const LATENCIES: usize = 64;

const _: () = assert!(Counter::ALL.len() <= DISK_STALLED);
const _: () = assert!(LATENCIES + 2 * (LatencyHistogram::BUCKETS + 1) <= COUNTERS_PER_BLOCK);

/// Reads `N` counters from index `at` on, each summed over the slot's agents.
fn summed<const N: usize>(seat: &MemberSlotView, at: usize) -> [u64; N] {
    let add =
        |sums: [u64; N], block: [u64; N]| std::array::from_fn(|i| sums[i].wrapping_add(block[i]));
    seat.counters(at).fold([0; N], add)
}

/// Counts refused headers by the error code that their publishers receive.
#[derive(Default)]
pub struct RefusalCounts([u64; Self::CODES.len()]);

impl RefusalCounts {
    /// The order of the codes is part of the region's layout.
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

    /// Reads the count for every code, summed over a member slot's agents.
    pub fn of(seat: &MemberSlotView) -> impl Iterator<Item = (ErrorCode, u64)> + use<> {
        Self::CODES.into_iter().zip(Self(summed(seat, REFUSALS)).0)
    }

    /// Counts one refusal, and publishes the new count.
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

/// The operation that a [`LatencyHistogram`] measures.
#[derive(Clone, Copy)]
pub enum LatencyKind {
    /// The time from when a collector first sees a header until the header has its verdict.
    Commit,
    /// The time to write and sync one group of journal entries.
    Sync,
}

impl LatencyKind {
    fn first_counter(self) -> usize {
        LATENCIES + self as usize * (LatencyHistogram::BUCKETS + 1)
    }
}

impl MemberSlotView {
    /// Each counter, summed over all agents.
    pub fn total_counters(&self) -> CounterValues {
        CounterValues(summed(self, 0))
    }

    /// The counters of each shard, in the order of the shards.
    pub fn shard_counters(&self) -> Vec<CounterValues> {
        let blocks = self
            .counters(SHARD)
            .zip(self.counters(0).map(CounterValues));
        let mut shards: Vec<_> = blocks.filter(|([number], _)| *number > 0).collect();
        shards.sort_by_key(|(number, _)| *number);
        shards.into_iter().map(|(_, counters)| counters).collect()
    }

    /// True if this server's journal waits for a disk that does not respond.
    pub fn is_disk_stalled(&self) -> bool {
        summed(self, DISK_STALLED) != [0]
    }

    /// One latency histogram, summed over all agents.
    pub fn latencies(&self, timed: LatencyKind) -> LatencyHistogram {
        let [nanoseconds, counts @ ..] =
            summed::<{ LatencyHistogram::BUCKETS + 1 }>(self, timed.first_counter());
        LatencyHistogram {
            counts,
            nanoseconds,
        }
    }
}

impl CounterBlock {
    /// Sets what [`MemberSlotView::is_disk_stalled`] returns. The flag is not a [`Counter`], because one
    /// more counter would add a cache line to what every commit publishes.
    pub fn publish_disk_stalled(&mut self, is_stalled: bool) {
        self.publish(DISK_STALLED, [is_stalled.into()]);
    }

    /// Marks this block as the block of a shard.
    pub fn assign_to_shard(&mut self, shard: usize) {
        self.publish(SHARD, [shard as u64 + 1]);
    }

    /// Publishes the counters of the agent that owns this block.
    #[inline]
    pub fn publish_counters(&mut self, counters: &CounterValues) {
        self.publish(0, counters.0);
    }

    /// Adds a time to the agent's histogram, and publishes the words that changed.
    #[inline(never)]
    pub fn record_latency(
        &mut self,
        latencies: &mut LatencyHistogram,
        time: Duration,
        timed: LatencyKind,
    ) {
        let nanoseconds = time.as_nanos() as u64;
        let bucket = (nanoseconds.div_ceil(1000).next_power_of_two().ilog2() as usize)
            .min(LatencyHistogram::BUCKETS - 1);
        latencies.counts[bucket] += 1;
        latencies.nanoseconds += nanoseconds;
        self.publish(timed.first_counter(), [latencies.nanoseconds]);
        self.publish(
            timed.first_counter() + 1 + bucket,
            [latencies.counts[bucket]],
        );
    }
}
