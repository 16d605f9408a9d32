//! `openraft`'s storage adapter. The journal is the Raft log, so a member writes each byte once.
//!
//! | file | has |
//! | --- | --- |
//! | `member_files.rs` | the file `cluster`, with the vote and the applied point, and reads of old Raft entries |
//! | `raft_journal.rs` | the blocking writes of Raft entries, and recovery after a crash |
//! | `raft_log.rs` | the newest Raft entries in memory, and the queue of writes |
//! | `log_writer.rs` | the consumer of that queue |
//! | `space_budget.rs` | the rule by which a member refuses entries before its disk is full |
//! | `adapter.rs` | the traits that `openraft` calls |

mod adapter;
mod log_writer;
mod member_files;
mod raft_journal;
mod raft_log;
mod space_budget;

pub(super) use adapter::{JournalLogStore, JournalStateMachine};
pub(super) use log_writer::RaftLogWriter;
pub use member_files::{AppliedPoint, MemberFiles, StoredMemberState, last_raft_entry};
pub use raft_journal::{RaftJournal, SYNCED_FILE};
pub(super) use raft_log::RaftLog;
