//! The types that clients and the sequencer share, and their encodings in the region and on the
//! wire.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

pub mod admin;
mod batch;
mod conditions;
mod contents;
mod counters;
mod crc;
mod entry;
mod error;
mod event;
mod header;
mod ids;
mod listing;
pub mod member_status;
mod memo;
mod origin;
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

pub use batch::Batch;
pub use conditions::{Conditions, Fingerprint, Key};
pub use contents::{Checkpoint, Contents};
pub use counters::{Counter, Counters};
pub use crc::{crc32c, crc32c_append};
pub use entry::{Entry, GapCause, Notice, Words};
pub use error::{Error, ErrorCode, Result};
pub use event::EventKind;
pub use header::{Change, ChangeKind, Header, Open, Order, Payload, Request, Source, Terms};
pub use ids::{
    BUCKETS, ClientSeq, GlobalSeq, Identity, LaneId, Lineage, Scope, SessionId, StreamId, StreamSeq,
};
pub use listing::StreamRow;
pub use memo::{CursorKey, CursorOwner, Memo};
pub use origin::{Actor, Origin};
pub use policy::{POLICY_WORDS, Policy};
pub use slot::{RawVerdict, Slot};
pub use tallies::Latencies;
pub use time::{Age, LogClock, LogTime, Now, ShardTime, Tick};
pub use token::{Token, TokenHash, TokenProof};
pub use verdict::{EndCause, Original, Refusal, Verdict};
