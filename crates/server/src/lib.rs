//! The server: it wires the pure decisions to a region, a journal, threads and a data directory.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

mod admin;
pub mod broker;
mod clock;
pub mod committee;
mod data_dir;
pub mod follower;
mod liveness_monitor;
mod liveness_probe;
pub mod maintenance;
mod metrics;
mod persistence;
mod pipeline;
mod recovery;
pub mod region_lifecycle;
mod runner;
mod server;
mod server_core;
pub mod settings;
mod stop_cause;
mod thread_group;
mod topology;

pub use broker::{BoundBroker, Broker};
pub use liveness_probe::LivenessProbe;
pub use metrics::MetricsExporter;
pub use runner::{LifecycleHooks, Server};
pub use server::{Sequencer, SteppedSequencer};
pub use server_core::ServerCore;
pub use settings::Settings;
pub use stop_cause::{RestartReason, StopCause};
pub use topology::Topology;
