//! The metrics that a server's agents keep in the region. Each agent writes its own block of
//! counters, refusal counts and latencies, and readers sum the blocks. Refusals and latencies have
//! cache lines of their own, which are written only when they change.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{Counter, CounterValues, ErrorCode, LatencyHistogram, Refusal};

use crate::layout::{COUNTER_BLOCKS, COUNTERS_PER_BLOCK};
use crate::lock::RegionLock;
use crate::memory::SharedWords;

/// The index of the flag that is 1 while the disk does not respond. The liveness monitor sets it.
const DISK_STALLED: usize = 46;

/// The index at which a shard's block holds the shard's number plus one.
const SHARD: usize = 47;

/// The index of the first refusal count.
const REFUSALS: usize = 48;

/// The index of the first latency histogram.
const LATENCIES: usize = 64;

const _: () = assert!(Counter::ALL.len() <= DISK_STALLED);
const _: () = assert!(LATENCIES + 2 * (LatencyHistogram::BUCKETS + 1) <= COUNTERS_PER_BLOCK);

/// Counts refused headers by the error code that their publishers receive.
#[derive(Default)]
pub struct RefusalCounts([u64; Self::CODES.len()]);

impl RefusalCounts {
    /// The order of the codes is part of the region's layout.
    const CODES: [ErrorCode; 12] = [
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
        ErrorCode::Damaged,
        ErrorCode::LeaseLost,
    ];

    /// Counts one refusal, and publishes the new count.
    #[inline(never)]
    pub fn record(&mut self, refusal: Refusal, block: &mut AgentCounterWriter) {
        let at = Self::CODES
            .iter()
            .position(|&code| code == refusal.code())
            .expect("CODES has the code of every refusal");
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

/// Reads the counter blocks of all agents of one member slot.
pub(crate) struct CounterReader(pub SharedWords);

impl CounterReader {
    pub fn totals(&self) -> CounterValues {
        CounterValues(self.sum(0))
    }

    pub fn by_shard(&self) -> Vec<CounterValues> {
        let mut shards = Vec::new();
        for block in 0..COUNTER_BLOCKS {
            let [shard_plus_one] = self.read(block, SHARD);
            if shard_plus_one > 0 {
                shards.push((shard_plus_one, CounterValues(self.read(block, 0))));
            }
        }
        shards.sort_by_key(|(number, _)| *number);
        shards.into_iter().map(|(_, counters)| counters).collect()
    }

    pub fn refusals(&self) -> impl Iterator<Item = (ErrorCode, u64)> + use<> {
        let counts = RefusalCounts(self.sum(REFUSALS));
        RefusalCounts::CODES.into_iter().zip(counts.0)
    }

    pub fn is_disk_stalled(&self) -> bool {
        self.sum(DISK_STALLED) != [0]
    }

    pub fn latencies(&self, kind: LatencyKind) -> LatencyHistogram {
        let [nanoseconds, counts @ ..] =
            self.sum::<{ LatencyHistogram::BUCKETS + 1 }>(kind.first_counter());
        LatencyHistogram {
            counts,
            nanoseconds,
        }
    }

    /// `N` counters of one block, starting at index `at`.
    fn read<const N: usize>(&self, block: usize, at: usize) -> [u64; N] {
        let at = block * COUNTERS_PER_BLOCK + at;
        self.0.invalidate(at, N);
        self.0.load(at)
    }

    /// `N` counters, starting at index `at`, each summed over all blocks.
    fn sum<const N: usize>(&self, at: usize) -> [u64; N] {
        let mut sums = [0u64; N];
        for block in 0..COUNTER_BLOCKS {
            for (sum, value) in sums.iter_mut().zip(self.read::<N>(block, at)) {
                *sum = sum.wrapping_add(value);
            }
        }
        sums
    }
}

/// The right to write one agent's counters.
pub struct AgentCounterWriter {
    words: SharedWords,
    _lock: Arc<RegionLock>,
}

impl AgentCounterWriter {
    /// Takes block `index` of a member slot's `counters`, and zeroes it.
    pub(crate) fn new(counters: &SharedWords, index: usize, lock: &Arc<RegionLock>) -> Self {
        let mut block = Self {
            words: counters.window(index * COUNTERS_PER_BLOCK, COUNTERS_PER_BLOCK),
            _lock: lock.clone(),
        };
        block.publish(0, [0; COUNTERS_PER_BLOCK]);
        block
    }

    /// Publishes `N` counters, starting at index `at`.
    #[inline]
    fn publish<const N: usize>(&mut self, at: usize, values: [u64; N]) {
        self.words.store(at, values);
        self.words.write_back(at, N);
    }

    /// Publishes whether the disk has stopped responding. The flag is not a [`Counter`], because
    /// one more counter would add a cache line to what every commit publishes.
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

    /// Publishes one of the counters, which takes far less time than publishing all.
    #[inline]
    pub fn publish_counter(&mut self, counters: &CounterValues, counter: Counter) {
        self.publish(counter as usize, [counters[counter]]);
    }

    /// Adds a time to the agent's histogram, and publishes the words that changed.
    #[inline(never)]
    pub fn record_latency(
        &mut self,
        latencies: &mut LatencyHistogram,
        time: Duration,
        kind: LatencyKind,
    ) {
        let nanoseconds = time.as_nanos() as u64;
        let bucket = (nanoseconds.div_ceil(1000).next_power_of_two().ilog2() as usize)
            .min(LatencyHistogram::BUCKETS - 1);
        latencies.counts[bucket] += 1;
        latencies.nanoseconds += nanoseconds;
        self.publish(kind.first_counter(), [latencies.nanoseconds]);
        self.publish(
            kind.first_counter() + 1 + bucket,
            [latencies.counts[bucket]],
        );
    }
}
