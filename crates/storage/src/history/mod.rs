//! Which incarnations a log has had, and which region holds the current one.

pub mod committee_messages;
pub mod inherited_entries;
pub mod region_file;
