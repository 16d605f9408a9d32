//! The sequencer's decisions. Nothing here has a clock, a thread or I/O, so the same code runs in
//! the server and in tests on virtual time.
//!
//! A [`Shard`] puts its sessions' batches in order, and the [`Ledger`] applies the streams' rules to
//! the result. Each keeps its lasting state by applying the entries that it decides, so folding the
//! log through the same `apply` rebuilds that state. The [`ShardModel`] is a plain second opinion.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

mod hold_buffer;
mod model;
mod names;
mod range_sets;
mod refusals;
mod session;
mod sessions;
mod shard;
mod sorted_lists;
mod state;
mod stream_rules;
pub mod streams;
mod timer_heap;

use std::time::Duration;

use embarcadero_protocol::{
    BUCKETS, BatchHeader, ClientIdentity, Entry, LaneHeader, LaneId, SessionId, SessionNotice,
};

pub use model::{ShardModel, StreamRulesModel};
pub use sessions::SessionTable;
pub use shard::{ClientSessionRow, Shard};
pub use state::{
    SavedSequencerState, SavedSequencerStateV2, SavedSequencerStateV3, SequencerState,
};
pub use stream_rules::{EntryStamp, PayloadReader, StreamRules};

/// Everything that bounds a shard and the ledger.
#[derive(Clone, Copy, Debug)]
pub struct SequencerLimits {
    /// From the start of a hold to the first retry request.
    pub first_retry: Duration,
    /// The longest that an Order 4 batch is held.
    pub order4_hold: Duration,
    /// The longest that an Order 5 session holds batches and makes no progress.
    pub order5_deadline: Duration,
    /// Batches held in one shard.
    pub held_per_shard: u32,
    /// Batches held for one session.
    pub held_per_session: u32,
    /// The largest window.
    pub max_window: u16,
    /// Order 4 gaps that a client may have in a minute.
    pub ban_gaps: u32,
    /// Batches that those gaps may hold.
    pub ban_batches: u32,
    /// How long a ban lasts.
    pub ban_seconds: u32,
    /// How long an idle session lasts.
    pub ttl_seconds: u32,
    /// The same, if it is anonymous and has no owner whose death would be noticed. It is no longer.
    pub orphan_seconds: u32,
    /// Sessions and named clients remembered.
    pub max_sessions: u32,
    /// Streams beside the default one.
    pub max_streams: u32,
    /// Members of all streams together.
    pub max_members: u32,
    /// Live idempotency keys.
    pub max_keys: u32,
    /// How long one lives.
    pub key_ttl: Duration,
    /// The region's lanes.
    pub lanes: u16,
    /// Headers in a lane.
    pub lane_slots: u32,
    /// Payload bytes in a lane.
    pub lane_bytes: u64,
}

impl SequencerLimits {
    /// The most effects that a shard has between two looks at [`ShardOutput::room`]. The worst case
    /// is an open that releases one session's holds, with a gap before each, and fences another.
    pub fn max_burst(&self) -> usize {
        3 * self.held_per_session as usize + shard::MAX_RETRY_RANGES + 8
    }

    /// Slots in one bucket: its share of the sessions, and five deviations for an unlucky hash.
    fn bucket_slots(&self) -> usize {
        let share = (self.max_sessions as usize).div_ceil(BUCKETS);
        (share + 5 * share.isqrt() + 8).min(self.max_sessions as usize)
    }
}

/// How far a lane has been drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneProgress {
    /// The lane.
    pub lane: LaneId,
    /// The low half of its next header's position.
    pub position: u32,
    /// Where its last payload ends.
    pub payload_end: u64,
    /// Whether it is quarantined, in which case nothing in it is worth holding.
    pub quarantined: bool,
}

impl LaneProgress {
    /// Whether a held batch has half of this lane behind it, and so is about to block the lane.
    fn is_blocked_by(&self, held: &BatchHeader, limits: &SequencerLimits) -> bool {
        self.quarantined
            || self.position.wrapping_sub(held.source().position) > limits.lane_slots / 2
            || self.payload_end.wrapping_sub(held.payload().offset) > limits.lane_bytes / 2
    }
}

/// Anything that a shard reacts to.
#[derive(Clone, Copy, Debug)]
pub enum ShardInput {
    /// A header. An open or a join comes with the origin in its payload, if that was intact.
    Header(LaneHeader, Option<ClientIdentity>),
    /// A lane has advanced.
    LaneProgress(LaneProgress),
    /// Every lane has been drained past now, so deadlines up to now count.
    Tick,
    /// The lane's owners, up to this generation, are dead, and what they wrote has been drained.
    OwnerDied(LaneId, u32),
    /// An operator declares this session's current gap lost.
    SkipGap(SessionId),
    /// An operator deletes this session's client.
    DeleteClient(SessionId),
}

/// Where a shard's decisions go.
pub trait ShardOutput {
    /// How many effects can be taken, with [`Limits::burst`] to spare before the last of them.
    fn room(&self) -> usize;
    /// It is these batches' turn. The [`Ledger`] has yet to number or refuse them.
    fn batches(&mut self, batches: &[BatchHeader]);
    /// Any other entry.
    fn entry(&mut self, entry: Entry);
    /// A retry request.
    fn notice(&mut self, notice: SessionNotice);
}
