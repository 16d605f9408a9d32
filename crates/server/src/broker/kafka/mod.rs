//! Serves Kafka's clients. The crate `embarcadero-kafka` has their protocol, and this module joins
//! it to the broker's sockets, lane, subscriptions and limits.
//!
//! | file | does |
//! | --- | --- |
//! | `connection.rs` | takes a connection's requests in order, and dispatches each |
//! | `authentication.rs` | decides who the client is |
//! | `pacing.rs` | makes requests wait for their token's rate |
//! | `producer.rs` | puts the batches of `Produce` requests into the lane |
//! | `fetcher.rs`, `partition_reader.rs` | answer `Fetch` requests from subscriptions |
//! | `calls.rs` | runs every other request on a thread that may block |
//! | `offset_search.rs` | finds a stream's ends, and its records by their timestamps |
//! | `listener.rs` | has what the connections share, and announces the listener to the server |

mod authentication;
mod calls;
mod connection;
mod fetcher;
mod listener;
mod offset_search;
mod pacing;
mod partition_reader;
mod producer;

use std::task::Waker;

pub use connection::{ConnectionParts, KafkaConnection};
pub use listener::{KafkaListener, KafkaListenerSettings};

use super::ConnectionId;
use super::auth::Principal;

/// The client of a connection that has authenticated.
#[derive(Clone, Copy)]
struct AuthenticatedKafkaPeer<'a> {
    connection: ConnectionId,
    /// The client's address.
    peer: &'a str,
    principal: &'a Principal,
    /// Schedules the connection.
    waker: &'a Waker,
}
