//! The server: it wires the pure decisions to a region, a journal, threads and a data directory.

mod admin;
mod agents;
mod assembly;
mod broker;
#[cfg(feature = "cli")]
pub mod care;
mod clock;
mod door;
pub mod follower;
pub mod home;
mod liveness;
pub mod member;
mod metrics;
pub mod progress;
mod recovery;
mod runner;
mod server;
pub mod settings;
mod store;
mod threads;
mod topology;
mod warden;

pub use assembly::Assembly;
pub use broker::{Bound, Broker};
pub use liveness::Liveness;
pub use metrics::Exporter;
pub use runner::{Host, Node};
pub use server::{Sequencer, SteppedSequencer};
pub use settings::Settings;
pub use topology::Topology;

use crate::{Error, ErrorCode};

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
