//! Brokers and their clients, on real sockets.

mod abuse;
mod awaiting;
mod certificates;
mod commands;
mod ordering;
mod security;
mod striping;
mod vanished;
