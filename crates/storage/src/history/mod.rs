//! Which incarnations a log has had, and which region holds the current one.

pub mod ancestry;
pub mod locator;
pub mod notes;
