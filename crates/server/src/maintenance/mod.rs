//! The commands with which an operator checks, repairs and copies a data directory.

mod backup;
mod inspect;
mod ordering_checker;
mod repair;
mod stream_checker;
mod verify;

pub use backup::backup;
pub use repair::RepairPlan;
pub use verify::{VerifyReport, verify};
