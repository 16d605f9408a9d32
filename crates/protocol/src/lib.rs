//! The types that clients and the sequencer share, and their encodings in the region and on the
//! wire.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

pub mod admin;
mod batch;
mod conditions;
mod counters;
mod crc;
mod entry;
mod error;
mod event;
mod header;
mod identity;
mod ids;
mod listing;
pub mod member_status;
mod metadata;
mod payload;
mod policy;
pub mod ranking;
pub mod records;
mod slot;
pub mod status;
mod tallies;
mod time;
mod token;
mod verdict;
pub mod wire;

pub use batch::BatchHeader;
pub use conditions::{AppendConditions, BatchFingerprint, Key};
pub use counters::{Counter, CounterValues};
pub use crc::{crc32c, crc32c_append};
pub use entry::{Entry, EntryWords, GapCause, SessionNotice};
pub use error::{Error, ErrorCode, Result};
pub use event::EventKind;
pub use header::{
    HeaderId, LaneHeader, LaneRequest, OpenHeader, Order, PayloadRef, SessionTerms, StreamChange,
    StreamChangeKind,
};
pub use identity::{ActorName, ClientIdentity};
pub use ids::{
    BUCKETS, ClientSeq, GlobalSeq, IncarnationHistory, IncarnationStart, LaneId, ReadScope,
    RegionIdentity, SessionId, StreamId, StreamSeq,
};
pub use listing::StreamRow;
pub use metadata::{CursorKey, CursorOwner, MetadataRecord};
pub use payload::{BatchPayload, Checkpoint};
pub use policy::{ClientPolicy, POLICY_WORDS};
pub use slot::{RawHeader, RawVerdict};
pub use tallies::LatencyHistogram;
pub use time::{ClockReading, LogAge, LogClock, LogTime, MonotonicTime, ShardTime};
pub use token::{StoredToken, TokenHash, TokenProof};
pub use verdict::{OriginalAppend, Refusal, SessionEndCause, Verdict};
