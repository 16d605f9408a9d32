//! Groups: durable subscriptions that several workers share. The server that orders the log also
//! *coordinates* its groups. Workers reach it with administrative calls, so they follow a takeover
//! as any caller does.
//!
//! | file | job |
//! | --- | --- |
//! | `queue.rs` | one group's unfinished records, with their leases and their order by record key |
//! | `source.rs` | reads one group's records from the log into its queue |
//! | `active.rs` | one group that has workers: answers their calls from its queue |
//! | `coordinator.rs` | all such groups in one term; no thread, and no waiting for a write |
//! | `writer.rs` | appends acknowledgements and dead letters to the log |
//! | `service.rs` | the coordinator's thread |
//!
//! A record leaves its queue only when the metadata shows an acknowledgement that is durable. So it
//! makes no difference whether the coordinator or a worker's atomic batch has appended that.

mod active;
mod coordinator;
mod queue;
mod record_table;
mod service;
mod source;
mod writer;

pub use active::{GroupActivity, WorkReplySender};
pub(crate) use coordinator::unknown_group;
pub use coordinator::{CoordinatorAppends, CoordinatorDependencies, GroupCoordinator};
pub use service::GroupInbox;
pub(crate) use service::spawn_coordinator;
pub use writer::DeadLetter;

/// The most groups in a log.
pub(crate) const MAX_GROUPS: usize = 4096;
