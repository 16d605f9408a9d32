//! Snapshots: the result of replaying the log up to the start of a segment.
//!
//! A snapshot is derived from the journal, but once retention has removed the entries that it was
//! built from, nothing can rebuild it. So it is kept twice.

#[cfg(feature = "write")]
mod file;
mod head;
#[cfg(feature = "write")]
mod past_tokens;
#[cfg(feature = "write")]
mod recent_entries;
#[cfg(feature = "write")]
mod replayed_state;

#[cfg(feature = "write")]
pub use file::{Snapshot, no_usable_snapshot};
pub use head::{FILES, SnapshotHeader, StreamTableAtEntry, read_streams};
#[cfg(feature = "write")]
pub use recent_entries::RecentEntryBuffer;
#[cfg(feature = "write")]
pub use replayed_state::ReplayedState;
