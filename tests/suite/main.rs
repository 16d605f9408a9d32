//! The product's promises, checked from outside. It is one program, so that it links once.

mod access;
mod commands;
mod committee;
mod confined;
mod cursors;
mod damage;
mod decoders;
#[cfg(feature = "delegation")]
mod delegation;
mod faults;
mod forks;
mod format;
mod full_disk;
mod limits;
mod model;
mod network;
mod operations;
mod ordering;
mod publisher;
mod reader;
mod recovery;
mod resources;
mod storage;
mod streams;
mod support;
