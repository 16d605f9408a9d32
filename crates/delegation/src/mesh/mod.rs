//! The TCP connections between the members of a delegation group. Each connection carries messages
//! one way: a member dials each peer to send, and accepts each peer's connection to receive.

mod inbound;
mod outbound;
mod token_proof;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_io::IdleStrategy;
use embarcadero_io::net::{BrokerNetwork, Listener, ProgressWaitHandle, TcpNetwork};
use embarcadero_protocol::{Error, MonotonicTime, Result};

use self::inbound::InboundPeerConnections;
use self::outbound::OutboundPeerConnections;
use self::token_proof::TokenProofVerifier;
use crate::machine::DelegationMessage;

/// The version of the frames between members, and of the messages in them.
const VERSION: u16 = 1;
pub const MAX_MEMBERS: usize = 64;
/// The largest frame between members. It has room for a whole chain.
const MAX_FRAME_BYTES: usize = 8 << 20;
/// The time in which a new connection must finish its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// What a member presents to its peers in a handshake.
#[derive(Clone)]
pub struct DelegationCredentials {
    /// A digest of the configuration on which all members must agree.
    pub group_digest: u64,
    pub names: Vec<String>,
    pub own_index: usize,
    /// The token's secret. Either all members have one, or none has.
    pub token: Option<String>,
}

/// Blocks the member's thread until a socket is ready or another thread wakes it.
pub struct MeshWaker {
    wait_handle: ProgressWaitHandle,
    /// Accessed with `SeqCst`, like the poller's count of waiting threads: either `wait` sees this
    /// flag, or `wake` sees the waiting thread.
    is_woken: AtomicBool,
}

impl MeshWaker {
    pub fn wait(&self, timeout: Duration) {
        let take_wake_up = || self.is_woken.swap(false, SeqCst).then_some(());
        self.wait_handle
            .wait(&mut IdleStrategy::new(false), timeout, take_wake_up);
    }
}

impl Wake for MeshWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.wait_handle.wake();
    }
}

/// All of a member's connections to and from its peers.
pub struct PeerMesh {
    pub waker: Arc<MeshWaker>,
    verifier: TokenProofVerifier,
    inbound: InboundPeerConnections,
    pub outbound: OutboundPeerConnections,
}

impl PeerMesh {
    pub fn new(
        credentials: DelegationCredentials,
        network: &TcpNetwork,
        listener: Listener,
        log: &Log,
    ) -> Result<Self> {
        let dialer = network.dialer().map_err(Error::system("watch sockets"))?;
        let waker = Arc::new(MeshWaker {
            wait_handle: dialer.wait_handle(),
            is_woken: AtomicBool::new(false),
        });
        let inbound =
            InboundPeerConnections::new(credentials.clone(), listener, dialer.wait_handle())
                .map_err(Error::system("watch sockets"))?;
        let verifier =
            TokenProofVerifier::new(log, credentials.token.is_some(), waker.clone().into())?;
        Ok(Self {
            waker,
            verifier,
            inbound,
            outbound: OutboundPeerConnections::new(credentials, dialer),
        })
    }

    /// Why each unreachable peer cannot be reached, and why this member last refused a connection.
    pub fn errors(&self) -> impl Iterator<Item = Error> {
        self.outbound
            .errors()
            .chain(self.inbound.recent_refusal().cloned())
    }

    /// Reads every socket, and passes each message with its sender's index to `deliver`. Returns
    /// true if a socket may have more to read.
    pub fn poll(
        &mut self,
        now: MonotonicTime,
        deliver: impl FnMut(usize, DelegationMessage),
    ) -> bool {
        self.outbound.poll(&self.verifier, now);
        self.inbound.poll(&self.verifier, now, deliver)
    }
}
