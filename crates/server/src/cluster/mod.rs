//! The role of a cluster's member. A cluster is several servers on ordinary hosts, which replicate
//! one journal with Raft. Elections, replication and changes of membership come from `openraft`.
//!
//! A batch that the leader's sequencer has ordered passes through these files:
//!
//! | file | does |
//! | --- | --- |
//! | `proposer.rs` | copies consecutive entries out of the region, and proposes them as one Raft entry |
//! | `raft_network.rs`, `peer_server.rs` | carry the Raft entry to the other members |
//! | `journal_agent.rs` | steps the next two on each member's journal thread |
//! | `storage/` | appends the Raft entry to the journal, and tells Raft of each sync |
//! | `applier.rs` | applies the committed entry, and publishes it as durable in the member's region |
//!
//! The other files run a member:
//!
//! | file | does |
//! | --- | --- |
//! | `serve.rs`, `joining.rs`, `copy.rs` | start a member, found a cluster, and copy the leader's journal |
//! | `controller.rs`, `regions.rs` | give the member the region that fits its part in Raft |
//! | `maintenance.rs` | takes snapshots, applies retention, and looks for damage |
//! | `member.rs`, `messages.rs`, `types.rs` | define the shared state, the messages between members, and Raft's types |
//! | `calls.rs`, `relay.rs`, `status.rs`, `membership.rs` | answer the admin socket |
//! | `peers.rs`, `peer_monitor.rs` | find, authenticate and watch the other members |
//! | `recover.rs` | takes a directory out of a cluster that has lost its majority |
//!
//! Raft, the connections between members and the relayed publishers run on one tokio thread, off
//! the ordering path.
//!
//! In this module, *committed* has Raft's meaning, which the rest of the code calls *durable*. Only
//! a region's `committed()` means ordered.

mod applier;
mod calls;
mod controller;
mod copy;
mod joining;
mod journal_agent;
mod maintenance;
mod member;
mod membership;
mod messages;
mod peer_monitor;
mod peer_server;
mod peers;
mod proposer;
mod raft_network;
mod recover;
mod regions;
mod relay;
mod serve;
mod status;
pub mod storage;
pub mod types;

pub use recover::ClusterRecovery;
pub use regions::remove_leftover_regions;
pub use serve::ClusterServer;
