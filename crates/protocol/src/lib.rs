//! The types that clients and the sequencer share, and their encodings in the region and on the
//! wire.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

pub mod admin;
pub mod atomic;
pub mod attributes;
mod conditions;
mod counters;
mod crc;
mod entry;
mod error;
mod event;
pub mod group;
mod header;
mod identity;
mod ids;
mod latency;
mod listing;
mod log_clock;
pub mod member_status;
mod metadata;
mod payload;
mod policy;
mod producer;
pub mod ranking;
mod raw;
pub mod records;
pub mod sparse;
pub mod status;
mod stream_change;
mod stream_settings;
pub mod tenant;
mod time;
mod token;
mod verdict;
pub mod wire;

pub use conditions::{AppendConditions, BatchContentHash, Key};
pub use counters::{Counter, CounterValues};
pub use crc::{crc32c, crc32c_append};
pub use entry::{Entry, EntryWords, GapCause, SessionNotice};
pub use error::{BoxedError, Error, ErrorCode, Result};
pub use event::EventKind;
pub use header::{
    BatchHeader, IncomingLaneHeader, LaneHeaderPosition, Order, OutgoingLaneHeader, PayloadRef,
    SessionOpenHeader, SessionOpenParameters,
};
pub use identity::{ActorName, ClientIdentity};
pub use ids::{
    BUCKETS, Checkpoint, ClientSeq, GlobalSeq, IncarnationHistory, IncarnationStart, LaneId,
    RegionIdentity, SessionId, StreamId, StreamScope, StreamSeq,
};
pub use latency::LatencyHistogram;
pub use listing::StreamDescription;
pub use log_clock::LogTimeAndAge;
pub use metadata::{CursorOwner, KafkaGroupId, MetadataRecord, NamedCursorId};
pub use payload::BatchPayload;
pub use policy::{POLICY_WORDS, ServerPolicyForClients};
pub use producer::{ProducerRefusal, ProducerSequence};
pub use raw::{RawHeader, RawVerdict};
pub use stream_change::{StreamAdminChange, StreamAdminChangeKind};
pub use stream_settings::StreamSettings;
pub use time::{ClockReading, LogAge, LogTimestamp, MonotonicTime, ShardTime};
pub use token::{OldSecret, StoredToken, TokenHash, TokenProof};
pub use verdict::{FirstAppendOfKey, Refusal, SessionEndCause, Verdict};
