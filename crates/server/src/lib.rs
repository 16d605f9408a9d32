//! The server: it connects the sequencer's pure decisions to a region, a journal, threads and a
//! data directory.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.
//!
//! Each row of modules imports only from its own row and the rows below it.
//!
//! | modules | job |
//! | --- | --- |
//! | `cluster` | a cluster's member, which has a start-up and a main loop of its own because Raft decides its part |
//! | `main_loop`, `embedded_sequencer`, `metrics`, `liveness_probe` | run a server in a process or a program, and watch it |
//! | `server` | one start of a server, with its threads |
//! | `startup`, `server_core` | the start-up sequence, and the server without threads that it builds |
//! | `lone`, `committee`, `follower` | the roles |
//! | `role`, `background_agents`, `recovery`, `thread_group` | what every role implements and uses |
//! | `admin`, `broker`, `maintenance` | administrative calls; clients over TCP; verify, repair and backup |
//! | `shared_sequencer` | lets a broker step the sequencer of its own process |
//! | `pipeline`, `liveness_monitor`, `persistence` | the agents that order, watch clients, and write the journal |
//! | `settings`, `topology`, `clock`, `data_dir`, `region_lifecycle`, `stop_cause` | the foundations |

#![forbid(unsafe_code)]

mod admin;
mod agent_threads;
mod background_agents;
pub mod broker;
mod clock;
pub mod cluster;
mod committee;
mod data_dir;
mod embedded_sequencer;
mod follower;
pub mod groups;
mod liveness_monitor;
mod liveness_probe;
mod lone;
mod main_loop;
pub mod maintenance;
mod metrics;
mod persistence;
mod pipeline;
mod recovery;
pub mod region_lifecycle;
mod role;
mod server;
mod server_core;
pub mod settings;
mod shared_sequencer;
mod startup;
mod stop_cause;
mod thread_group;
mod topology;

pub use broker::{Broker, BrokerWithBoundPort};
pub use embedded_sequencer::{Sequencer, SteppedSequencer};
pub use liveness_probe::LivenessProbe;
pub use main_loop::{LifecycleHooks, serve};
pub use metrics::MetricsExporter;
pub use role::{RoleAction, RoleController};
pub use server::{RunningServer, Server};
pub use server_core::ServerWithoutThreads;
pub use settings::Settings;
pub use startup::{ServerRole, Startup, ValidatedServerConfig};
pub use stop_cause::{AgentStopCause, RestartReason};
pub use topology::SequencerTopology;
