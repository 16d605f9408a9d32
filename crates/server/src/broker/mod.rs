//! A broker: it owns a lane, and serves publishers, readers and administrative calls over TCP. It keeps
//! nothing that matters, so any broker can die at any time.
//!
//! The [`BrokerCore`] makes every decision, on streams and a clock that may be simulated. The [`BrokerThread`] gives
//! it a thread, sockets and a poller.

mod berth;
mod budget;
mod calls;
mod complaints;
mod connection;
mod copying;
mod descriptors;
mod gate;
mod handle;
mod hub;
mod listener;
mod poller;
mod port;
mod publishing;
mod reading;
mod worker;

use std::time::Duration;

use embarcadero_protocol::{Error, ErrorCode};

pub use descriptors::FileDescriptorClass;
pub use handle::{BoundBroker, Broker};
pub use hub::{BrokerCore, UnbatchedSocketIo};
pub use listener::Listener;

pub use worker::BrokerThread;

/// What bounds a broker.
#[derive(Clone, Copy, Debug)]
pub struct BrokerLimits {
    /// Whether it asks for a token even if its server does not.
    pub needs_tokens: bool,
    /// Connections at once.
    pub max_connections: usize,
    /// To authenticate, and to go on with a frame that has come in part.
    pub timeout: Duration,
    /// The bytes of all the large frames that it holds.
    pub large_frame_bytes: usize,
    /// Frames from one connection in an epoch.
    pub frames_per_epoch: u32,
}

/// A connection needs a share of [`Limits::large_frames`] to hold a frame with more bytes than this.
const LARGE: usize = 128 << 10;

/// Counts a broker's connections. No number is used twice.
pub type ConnectionId = u64;

/// The peer has not kept to the protocol.
fn violation(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("protocol error: {what}"))
}

/// The peer may come back, or go to another broker.
fn outage(why: impl Into<String>) -> Error {
    Error::new(ErrorCode::NoServer, why)
}
