//! The limits that bound the sequencer's memory and waiting times.

use std::time::Duration;

use embarcadero_protocol::BUCKETS;

/// The most missing ranges that one round of retry requests names. Later rounds name the rest.
pub(crate) const MAX_RETRY_RANGES: usize = 64;

/// The limits and timeouts of the shards and the stream rules.
#[derive(Clone, Copy, Debug)]
pub struct SequencerLimits {
    /// The time from the start of a gap to the first retry request.
    pub first_retry: Duration,
    /// The longest time for which an Order 4 batch is held.
    pub order4_hold: Duration,
    /// The longest time for which an Order 5 session may hold batches without making progress.
    pub order5_deadline: Duration,
    /// The most batches that one shard holds.
    pub held_per_shard: u32,
    /// The most batches that are held for one session.
    pub held_per_session: u32,
    /// The largest window, in batches.
    pub max_window: u16,
    /// The most Order 4 gaps that a client may have in one minute without being banned.
    pub ban_gaps: u32,
    /// The most batches that a client may lose in the gaps of one minute without being banned.
    pub ban_batches: u32,
    /// The length of a ban.
    pub ban_seconds: u32,
    /// The time after which an idle session expires.
    pub ttl_seconds: u32,
    /// The time after which an idle *orphan* expires: an anonymous session with no lane owner whose
    /// death would end it. This is at most `ttl_seconds`.
    pub orphan_seconds: u32,
    /// The most sessions and named clients that are remembered.
    pub max_sessions: u32,
    /// The most streams beside the default one.
    pub max_streams: u32,
    /// The most members, summed over all streams.
    pub max_members: u32,
    /// The most ranges of erased records, summed over all streams.
    pub max_erased_ranges: u32,
    /// The most idempotency keys in memory.
    pub max_keys: u32,
    /// The lifetime of an idempotency key in a stream with no setting of its own.
    pub key_ttl: Duration,
    /// The number of lanes in the region.
    pub lanes: u16,
    /// The number of header slots in a lane.
    pub lane_slots: u32,
    /// The number of payload bytes in a lane.
    pub lane_bytes: u64,
}

impl SequencerLimits {
    /// The most outputs that a shard produces between two calls of
    /// [`ShardOutput::room`](crate::ShardOutput::room). The worst case is an open that releases one
    /// session's held batches, with a gap before each, and also fences another session.
    pub fn max_outputs_per_input(&self) -> usize {
        3 * self.held_per_session as usize + MAX_RETRY_RANGES + 8
    }

    /// The most pairs of a Kafka producer and a stream that are remembered.
    pub(crate) fn max_producers(&self) -> usize {
        (self.max_sessions as usize / 4).max(1024)
    }

    /// The number of session slots in one bucket: an even share of the sessions, plus five standard
    /// deviations for an uneven hash.
    pub(crate) fn bucket_slots(&self) -> usize {
        let share = (self.max_sessions as usize).div_ceil(BUCKETS);
        (share + 5 * share.isqrt() + 8).min(self.max_sessions as usize)
    }
}
