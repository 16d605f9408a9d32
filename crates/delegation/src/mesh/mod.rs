//! The TCP connections between the members of a delegation group. Each connection carries messages
//! one way: a member dials each peer to send, and accepts each peer's connection to receive.

mod handshake;
mod inbound;
mod outbound;

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_io::Idler;
use embarcadero_io::net::tls::Acceptor;
use embarcadero_io::net::{Network, Tcp, Vigil};
use embarcadero_protocol::{Error, Result, Tick};
use embarcadero_shm::fork::CloseOnFork;
use handshake::Verifier;
use inbound::Inbound;
use outbound::Outbound;

use crate::machine::Message;

/// The version of the frames between members, and of the messages in them.
const VERSION: u16 = 1;
pub const MAX_MEMBERS: usize = 64;
/// The largest frame between members. It has room for a whole chain.
const MAX_FRAME: usize = 8 << 20;
/// The time in which a new connection must finish its handshake.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// What a member presents to its peers in a handshake.
#[derive(Clone)]
pub struct Credentials {
    /// A digest of the configuration on which all members must agree.
    pub group: u64,
    pub names: Vec<String>,
    pub me: usize,
    /// The token's secret. Either all members have one, or none has.
    pub token: Option<String>,
}

/// Blocks the member's thread until a socket is ready or another thread wakes it.
pub struct Alarm {
    vigil: Vigil,
    has_rung: AtomicBool,
}

impl Alarm {
    pub fn wait(&self, timeout: Duration) {
        let look = || self.has_rung.swap(false, SeqCst).then_some(());
        self.vigil.wait(&mut Idler::new(false), timeout, look);
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        self.vigil.ring();
    }
}

pub struct Mesh {
    pub alarm: Arc<Alarm>,
    verifier: Verifier,
    inbound: Inbound,
    pub outbound: Outbound,
}

impl Mesh {
    pub fn new(
        credentials: Credentials,
        network: &Tcp,
        (listeners, tls): (Vec<CloseOnFork<TcpListener>>, Option<Acceptor>),
        log: &Log,
    ) -> Result<Self> {
        let dialer = network.dialer().map_err(Error::system("watch sockets"))?;
        let alarm = Arc::new(Alarm {
            vigil: dialer.vigil(),
            has_rung: AtomicBool::new(false),
        });
        let inbound = Inbound::new(credentials.clone(), listeners, tls, &alarm)?;
        let verifier = Verifier::new(log, credentials.token.is_some(), alarm.clone().into())?;
        Ok(Self {
            alarm,
            verifier,
            inbound,
            outbound: Outbound::new(credentials, dialer),
        })
    }

    /// Why each unreachable peer cannot be reached, and why this member last refused a connection.
    pub fn troubles(&self) -> impl Iterator<Item = Error> {
        self.outbound.troubles().chain(
            self.inbound
                .refusal
                .as_ref()
                .map(|(_, error)| error.clone()),
        )
    }

    /// Reads every socket, and passes each message with its sender's index to `deliver`. Returns
    /// true if a socket may have more to read.
    pub fn poll(&mut self, now: Tick, deliver: impl FnMut(usize, Message)) -> bool {
        self.outbound.poll(&self.verifier, now);
        self.inbound.poll(&self.verifier, now, deliver)
    }
}
