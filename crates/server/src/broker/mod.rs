//! The broker: it owns one lane, and serves publishers, readers and administrative calls over TCP.
//! A broker keeps no state that matters, so any broker can die at any time.
//!
//! A batch passes through these files:
//!
//! | file | does |
//! | --- | --- |
//! | `broker_core.rs` | picks the connections of a round, and reads and writes their sockets |
//! | `connection/` | decodes each frame, and dispatches it by the connection's role |
//! | `publishing.rs` | puts a batch into the lane, and routes its verdict back to the connection |
//! | `forwarding.rs` | passes a publisher's bytes on instead, at a cluster's member that does not lead |
//! | `reading.rs` | gives each of a connection's subscriptions its turn |
//! | `subscription.rs` | gets one reader's frames from the dispatcher, or from its own scan |
//! | `kafka/` | does the same for Kafka's clients, at a broker that listens for those |
//!
//! [`BrokerCore`] makes every decision, on sockets and a clock that may be simulated.
//! [`BrokerThread`] gives the core a thread, a listener and a poller, and [`Broker`] is the public
//! handle on that thread.

mod admin_proxy;
mod attachment;
mod auth;
mod broker_core;
mod budget;
mod connection;
mod context;
mod copying;
mod descriptors;
mod forwarding;
mod gateway;
mod handle;
mod kafka;
mod poller;
mod publishing;
mod rate_limit;
mod rate_limited_log;
mod read_barrier;
mod reading;
mod replay_pool;
mod requests;
mod restrictions;
mod stats;
mod subscription;
mod tenant_calls;
mod thread;
mod values_only;
mod vanished_peer;

use std::time::Duration;

pub(crate) use admin_proxy::encode_reply;
pub use broker_core::BrokerCore;
pub use broker_core::UnbatchedSocketIo;
pub(crate) use budget::BudgetPermit;
pub use descriptors::FileDescriptorConsumer;
use embarcadero_protocol::Error;
pub use gateway::PeerGateway;
pub(crate) use gateway::PeerSocket;
pub use handle::{Broker, BrokerWithBoundPort};
pub use stats::{BrokerStats, BrokerStatsProbe};
pub use thread::BrokerThread;

/// The bounds on what a broker's clients may use.
#[derive(Clone, Copy, Debug)]
pub struct BrokerLimits {
    /// Whether the broker requires a token even if its server does not.
    pub needs_tokens: bool,
    pub max_connections: usize,
    pub max_subscriptions: usize,
    /// The time that a client has to authenticate, and to continue a frame that it has begun.
    pub timeout: Duration,
    /// The memory for large frames, in each direction.
    pub large_frame_bytes: usize,
    /// The most frames that the broker takes from one connection in an epoch.
    pub frames_per_epoch: u32,
}

/// A frame with more bytes than this is large: a connection needs a share of
/// [`BrokerLimits::large_frame_bytes`] to buffer it.
const LARGE_FRAME_BYTES: usize = 128 << 10;

/// The most connections that are served in one round.
const ROUND_CONNECTIONS: usize = 64;

/// This many streams in a subscription's list take about as much memory as a subscription.
const STREAMS_PER_SUBSCRIPTION: usize = 32;
/// How long a connection to a cluster's member waits for a region, which may take an election.
const ELECTION_GRACE: Duration = Duration::from_secs(3);
const OWN_FRAMES: &str = "the broker has encoded and checked the frames";

/// Identifies one of a broker's connections. No id is used twice.
pub type ConnectionId = u64;

/// The error for a client that has broken the wire protocol.
fn protocol_error(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("protocol error: {why}"))
}
