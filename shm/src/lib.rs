//! Embarcadero's shared-memory region: where it lives, its layout, and who may write each part.
//!
//! A [`Region`] holds *lanes*, which producers write, and *member slots*, which sequencers write.
//! A lone server's region has one member slot, and a committee's has one for each member. Apart
//! from the [`Doorbell`]s, every cache line has one writer, and the right to write is a value that
//! holds a kernel lock: [`LaneWriter`], [`MemberSlotWriter`], [`ReaderPin`].
//!
//! This crate moves and checksums bytes without interpreting them. It is a part of the
//! `embarcadero` crate and has no stable API of its own.

#![warn(missing_docs)]

mod areas;
mod backing;
pub mod ballot;
mod broadcast;
mod cache;
pub mod committee;
mod committee_slot;
mod counters;
pub mod crash;
pub mod crc;
mod dead_owners;
mod doorbell;
mod error;
pub mod fork;
mod handles;
pub mod incoherent_hosts;
mod lane;
mod layout;
mod lock;
mod mapping;
mod member_slot;
mod memory;
#[cfg(test)]
mod model_check;
mod pin;
mod region;
mod superblock;
mod verdict;

pub use backing::{
    RegionBackingKind, RegionLocationCandidate, RegionPlacementOptions, huge_page_mounts,
};
pub use broadcast::{BroadcastRingReader, RingOverwrittenError};
pub use cache::prefetch;
pub use committee_slot::CommitteeSlotLock;
pub use counters::{AgentCounterWriter, LatencyKind, RefusalCounts};
pub use dead_owners::DeadOwnerScan;
pub use doorbell::{ArmedDoorbell, Doorbell};
pub use error::RegionError;
pub use handles::{
    BackgroundRegionHandles, DurableSeqWriter, LoneServerRegionHandles, MemberSlotLockGuard,
    SequencerRegionHandles, TokenDigestWriter,
};
pub use lane::{LanePayloadView, LaneReader, LaneWriter};
pub use layout::{READER_SLOTS, RegionGeometry};
pub use member_slot::{
    HeaderAnswer, LaneFillLevel, MemberSlotState, MemberSlotView, MemberSlotWriter,
};
pub use memory::Coherence;
pub use pin::{ReaderLease, ReaderPin};
pub use region::{Region, WeakRegion};
