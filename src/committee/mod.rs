//! A committee's decisions, without clocks, threads or I/O: who ranks where, who tries to take over, and what a
//! new region goes on from. What makes a takeover safe is the region's [ballot](embarcadero_shm::committee::ballot).

mod election;
pub mod history;
mod ranking;

pub use election::{Lookout, Outlook, Sighting};
pub use ranking::Ring;
