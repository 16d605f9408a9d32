//! The agents that keep the log on disk. They run on threads of their own, off the ordering path.
//!
//! | agent | job |
//! | --- | --- |
//! | [`JournalAgent`] | appends committed entries to the journal, and publishes how far it is durable |
//! | [`SnapshotAgent`] | updates the manifest, takes snapshots, applies retention, and steps the cleaner |
//! | [`IndexAgent`] | writes and merges the index of the streams |
//!
//! On a committee's member or a follower, the journal agent also has a [`ReplicaFetcher`], which
//! copies entries from another server. The files' formats are in the storage crate.

mod cleaner;
mod disk_full;
mod index_agent;
mod journal_agent;
mod replica_fetcher;
mod retention;
mod snapshot_agent;
mod source_auth_monitor;
mod uncleaned_copies;

pub use disk_full::DiskFullBackoff;
pub use index_agent::IndexAgent;
pub use journal_agent::{FREE_BUFFERS_AFTER, JournalAgent, JournalHealth};
pub use replica_fetcher::ReplicaFetcher;
pub use snapshot_agent::{JournalUsers, SnapshotAgent, StandbyStateRequest, save_removals};
pub use source_auth_monitor::FollowedLogAuthMonitor;
pub use uncleaned_copies::UncleanedCopies;
