//! Brokers and their clients, on real sockets.

mod abuse;
mod awaiting;
mod certificates;
mod commands;
mod ordering;
mod security;
mod shared_sequencer;
mod striping;
mod vanished;
