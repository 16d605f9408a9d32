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
pub mod progress;
mod recovery;
pub mod region_lifecycle;
mod runner;
mod server;
mod server_core;
pub mod settings;
mod thread_group;
mod topology;

pub use broker::{BoundBroker, Broker};
pub use liveness_probe::LivenessProbe;
pub use metrics::MetricsExporter;
pub use runner::{LifecycleHooks, Server};
pub use server::{Sequencer, SteppedSequencer};
pub use server_core::ServerCore;
pub use settings::Settings;
pub use topology::Topology;

use embarcadero_protocol::{Error, ErrorCode};

/// Tells the failure that follows from any other.
const START_OVER: u64 = u64::MAX;

/// The failure with which a member or a follower ends, to be started again at once.
fn start_over(why: &str) -> Error {
    Error::new(ErrorCode::NoServer, why).with_number(START_OVER)
}

/// Whether a failure is that one.
pub fn is_start_over(error: &Error) -> bool {
    error.code() == ErrorCode::NoServer && error.number() == Some(START_OVER)
}
