//! Which incarnations a log has had, and which region holds the current one.

pub mod inherited_entries;
pub mod notes;
pub mod region_file;
