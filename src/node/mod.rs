//! The server: it wires the pure decisions to a region, a journal, threads and a data directory.

mod admin;
mod agents;
mod assembly;
mod broker;
#[cfg(feature = "cli")]
pub mod care;
mod clock;
pub mod home;
mod metrics;
pub mod progress;
mod recovery;
mod runner;
mod server;
pub mod settings;
mod store;
mod topology;
mod warden;

pub use assembly::Assembly;
pub use broker::{Bound, Broker};
pub use metrics::Exporter;
pub use server::{Sequencer, SteppedSequencer};
pub use settings::Settings;
pub use topology::Topology;
