//! The sequencer's decisions. Nothing here has a clock, a thread or I/O, so the same code runs in
//! the server and in tests on virtual time.
//!
//! A [`Shard`] puts its sessions' batches in order, and the [`Ledger`] applies the streams' rules to
//! the result. Each keeps its lasting state by applying the entries that it decides, so folding the
//! log through the same `apply` rebuilds that state. The [`Model`] is a plain second opinion.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

mod holds;
mod ledger;
mod lists;
mod model;
mod names;
mod ranges;
mod refusals;
mod session;
mod sessions;
mod shard;
mod state;
pub mod streams;
mod timers;

use std::time::Duration;

use embarcadero_protocol::{BUCKETS, Batch, Entry, Header, LaneId, Notice, Origin, SessionId};

pub use ledger::{Ledger, Payloads, Stamp};
pub use model::{LedgerModel, Model};
pub use sessions::Sessions;
pub use shard::{ClientRow, Shard};
pub use state::{SavedState, SavedStateV2, SavedStateV3, State};

/// Everything that bounds a shard and the ledger.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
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

impl Limits {
    /// The most effects that a shard has between two looks at [`Effects::room`]. The worst case
    /// is an open that releases one session's holds, with a gap before each, and fences another.
    pub fn burst(&self) -> usize {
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
pub struct Mark {
    /// The lane.
    pub lane: LaneId,
    /// The low half of its next header's position.
    pub position: u32,
    /// Where its last payload ends.
    pub payload_end: u64,
    /// Whether it is quarantined, in which case nothing in it is worth holding.
    pub quarantined: bool,
}

impl Mark {
    /// Whether a held batch has half of this lane behind it, and so is about to block the lane.
    fn crowds(&self, held: &Batch, limits: &Limits) -> bool {
        self.quarantined
            || self.position.wrapping_sub(held.source().position) > limits.lane_slots / 2
            || self.payload_end.wrapping_sub(held.payload().at) > limits.lane_bytes / 2
    }
}

/// Anything that a shard reacts to.
#[derive(Clone, Copy, Debug)]
pub enum Input {
    /// A header. An open or a join comes with the origin in its payload, if that was intact.
    Header(Header, Option<Origin>),
    /// A lane has advanced.
    Mark(Mark),
    /// Every lane has been drained past now, so deadlines up to now count.
    Tick,
    /// The lane's owners, up to this generation, are dead, and what they wrote has been drained.
    Vacated(LaneId, u32),
    /// An operator declares this session's current gap lost.
    Skip(SessionId),
    /// An operator deletes this session's client.
    Delete(SessionId),
}

/// Where a shard's decisions go.
pub trait Effects {
    /// How many effects can be taken, with [`Limits::burst`] to spare before the last of them.
    fn room(&self) -> usize;
    /// It is these batches' turn. The [`Ledger`] has yet to number or refuse them.
    fn batches(&mut self, batches: &[Batch]);
    /// Any other entry.
    fn entry(&mut self, entry: Entry);
    /// A retry request.
    fn notice(&mut self, notice: Notice);
}
