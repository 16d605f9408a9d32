//! What a log stores, and the one cursor that reads the log from the region and from the journal.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

pub mod history;
pub mod index;
pub mod journal;
#[cfg(feature = "write")]
pub mod keys;
pub mod local_log;
#[cfg(feature = "write")]
pub mod metadata;
#[cfg(feature = "write")]
pub mod progress;
pub mod read;
pub mod replay;
#[cfg(feature = "write")]
pub mod replication;
pub mod snapshot;
pub mod summary;
