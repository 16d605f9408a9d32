//! Checks the product's promises from outside. All the tests are in one executable, so that it is
//! linked only once.

mod access;
mod atomic;
mod attributes;
mod cluster;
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
mod groups;
mod kafka;
mod limits;
mod long_reads;
mod model;
mod network;
mod operations;
mod ordering;
mod publisher;
mod reader;
mod recovery;
mod removal;
mod resources;
mod storage;
mod streams;
mod subscriptions;
mod support;
