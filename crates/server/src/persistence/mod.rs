//! The server's side of the journal: writing it, folding it, indexing it, and keeping it short.

mod client_progress;
mod cursors;
pub mod graft;
mod index_agent;
mod index_merge;
mod journal_agent;
mod key_file;
mod metadata_state;
mod recent_entries;
mod replayed_state;
mod replica_fetcher;
pub mod snapshot;
mod snapshot_agent;
mod source_auth_monitor;
mod tokens;

pub use cursors::SavedCursors;
pub use index_agent::IndexAgent;
pub use journal_agent::{JournalAgent, JournalHealth};
pub use key_file::KeyFile;
pub use metadata_state::MetadataState;
pub use recent_entries::RecentEntries;
pub use replayed_state::ReplayedState;
pub use replica_fetcher::ReplicaFetcher;
pub use snapshot_agent::{ReplayRequest, SnapshotAgent};
pub use source_auth_monitor::SourceAuthMonitor;
pub use tokens::HighestTokenPrivilege;
