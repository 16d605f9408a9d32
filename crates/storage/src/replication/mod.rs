//! Makes one journal a copy of another. Followers, and the members of committees and
//! clusters, all use this module.
//!
//! There are three operations, which correspond to Raft's:
//!
//! | to | the source uses | the copy uses |
//! | --- | --- | --- |
//! | append entries | [`ReplicatedChunkBuilder`] | [`ReplicatedEntryChunk`] |
//! | drop entries that conflict with the source's | | [`truncate()`] |
//! | install a snapshot, if the source has trimmed the next entry | [`SnapshotSender`] | [`SnapshotReceiver`] |
//!
//! Nothing here opens a socket, or knows a wire frame or who the source is. The caller carries the
//! bytes, and decides which entries are shared. A truncation and a snapshot install are atomic
//! across a crash, provided that every start calls [`finish_pending`] before it opens the journal.

mod entry_chunk;
mod rewrite_plan;
mod snapshot_transfer;
mod truncate;

pub use entry_chunk::{EncodedReplicatedChunk, ReplicatedChunkBuilder, ReplicatedEntryChunk};
pub use rewrite_plan::finish_pending;
pub use snapshot_transfer::{
    CHUNK_LEN, SnapshotChunk, SnapshotReceiver, SnapshotSender, TransferExtension,
};
pub use truncate::truncate;
