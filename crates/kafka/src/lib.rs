//! Kafka's wire protocol and consumer groups, without sockets, threads or a clock.
//!
//! | module | runs in | does |
//! | --- | --- | --- |
//! | [`produce`], [`fetch`], [`sasl`] | the broker's thread | decodes and encodes the requests that the broker answers itself |
//! | [`record_batch`] | the broker's thread | converts between Kafka's record batches and the log's records |
//! | [`handlers`] | a thread that may block | answers every other request, with calls to the log's server |
//! | [`coordinator`], [`listeners`] | the log's active server | keeps the groups, and the list of the listeners that are alive |
//!
//! Every decoder of a client's bytes is bounded: none reserves memory from a count on the wire.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

pub mod api;
mod compression;
pub mod coordinator;
mod error;
pub mod fetch;
pub mod handlers;
pub mod listeners;
pub mod produce;
pub mod record_batch;
pub mod sasl;
pub mod server_call;
pub mod topics;
mod wire;

pub use error::{KafkaError, KafkaFailure};
pub use wire::{Decoder, PartitionItem};
