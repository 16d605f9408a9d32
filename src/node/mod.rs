//! The server: it wires the pure decisions to a region, threads and a data directory.

mod admin;
mod agents;
mod clock;
mod home;
mod server;
mod settings;
mod topology;
mod warden;

pub use server::{Sequencer, SteppedSequencer};
pub use settings::Settings;
