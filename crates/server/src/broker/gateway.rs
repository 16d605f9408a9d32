//! The link from a broker to the cluster's member in its process. Members reach each other at their
//! brokers' addresses, so a cluster needs no other port.

use std::sync::Arc;

use embarcadero_io::net::FramedSocket;

use super::budget::BudgetPermit;

/// What a broker needs of the member in its process.
#[derive(Clone)]
pub struct PeerGateway {
    /// Other members prove this key when they relay a publisher.
    pub(crate) relay_key: u128,
    /// Takes over a connection that has begun with a `Peer` frame. This must not block.
    pub(crate) accept: Arc<dyn Fn(PeerSocket) + Send + Sync>,
}

/// A connection that claims to be from another member, and has yet to prove it.
pub struct PeerSocket {
    pub socket: FramedSocket,
    /// The socket's share of the process's file descriptors.
    pub descriptor: Option<BudgetPermit>,
}
