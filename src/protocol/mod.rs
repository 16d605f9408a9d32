//! The vocabulary that clients and the sequencer share, and its encoding in the region's words and
//! on the wire.

mod batch;
pub mod committee;
mod conditions;
mod contents;
mod counters;
mod entry;
mod header;
mod ids;
mod memo;
mod origin;
mod policy;
pub mod records;
mod tallies;
mod time;
mod token;
mod verdict;
pub mod wire;

pub use batch::Batch;
pub use conditions::{Conditions, Fingerprint, Key};
pub use contents::{Checkpoint, Contents};
pub use counters::{Counter, Counters};
pub use embarcadero_shm::LaneId;
pub use embarcadero_shm::crc::{crc32c, crc32c_append};
pub use entry::{Entry, GapCause, Notice, Words};
pub use header::{Change, ChangeKind, Header, Open, Order, Payload, Request, Source, Terms};
pub use ids::{BUCKETS, ClientSeq, GlobalSeq, Scope, SessionId, StreamId, StreamSeq};
pub use memo::{CursorKey, CursorOwner, Memo};
pub use origin::{Actor, Origin};
pub use policy::Policy;
pub use tallies::{Latencies, RefusalCounts, Timed};
pub use time::{Age, LogClock, LogTime, Now, ShardTime, Tick};
pub use token::{Token, TokenHash, TokenProof};
pub use verdict::{EndCause, Original, Refusal, Verdict};
