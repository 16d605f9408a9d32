//! Connects to a broker without ever blocking, not even to resolve its name.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::CloseOnFork;

use super::{Stream, Vigil, Waiter};
use crate::Shared;

/// A host's name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self {
                host: address.ip().to_string(),
                port: address.port(),
            });
        }
        let is_name = |host: &str| {
            (1..=253).contains(&host.len())
                && host
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
        };
        let parts = text.rsplit_once(':').filter(|(host, _)| is_name(host));
        parts
            .and_then(|(host, port)| {
                Some(Self {
                    host: host.into(),
                    port: port.parse().ok()?,
                })
            })
            .ok_or_else(|| {
                Error::invalid(format!("{text:?} is not an address")).with_help(
                    "write HOST:PORT, such as log.example.com:7400, 127.0.0.1:7400 or [::1]:7400",
                )
            })
    }

    /// Looks up the host's addresses. This blocks, unless the host is an IP address.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        (self.host.as_str(), self.port)
            .to_socket_addrs()
            .map(Iterator::collect)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

/// How a client reaches a fixed list of brokers. The simulator has its own implementation.
pub trait Network: Send + Sync {
    /// The name of each broker, for messages.
    fn brokers(&self) -> Vec<String>;
    /// Makes a dialer for one publisher, reader or admin caller.
    fn dialer(&self) -> io::Result<Box<dyn Dialer>>;
}

/// Makes one client's connections.
pub trait Dialer: Send + Sync {
    /// Begins to connect to the broker with this index. A failure to connect is reported by the
    /// socket's first read or write.
    fn dial(&mut self, broker: usize) -> io::Result<Box<dyn Stream>>;
    /// Returns a handle that blocks until one of this dialer's sockets is ready.
    fn vigil(&self) -> Vigil;
    /// A random number, which keeps clients from all choosing one broker or retrying together.
    fn jitter(&mut self) -> u64;
}

/// Reaches brokers through the kernel's TCP, with or without TLS.
#[derive(Clone)]
pub struct Tcp {
    pub addresses: Arc<[Address]>,
    #[cfg(feature = "tls")]
    pub tls: Option<super::tls::Connector>,
}

impl Network for Tcp {
    fn brokers(&self) -> Vec<String> {
        self.addresses.iter().map(Address::to_string).collect()
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        TcpDialer::boxed(self, false)
    }
}

/// A [`TcpNetwork`] for a client whose connections must not leave this host. It dials only a
/// broker's loopback addresses.
pub struct LoopbackOnly(pub Tcp);

/// The error kind of a socket from [`LoopbackOnlyNetwork`] whose broker has no loopback address.
pub const NOT_LOOPBACK: ErrorKind = ErrorKind::Unsupported;

impl Network for LoopbackOnly {
    fn brokers(&self) -> Vec<String> {
        self.0.brokers()
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        TcpDialer::boxed(&self.0, true)
    }
}

fn keep_loopback(address: &Address, mut all: Vec<SocketAddr>) -> io::Result<Vec<SocketAddr>> {
    all.retain(|it| it.ip().to_canonical().is_loopback());
    if all.is_empty() {
        return Err(io::Error::new(
            NOT_LOOPBACK,
            format!("{address} is not a loopback address"),
        ));
    }
    Ok(all)
}

struct TcpDialer {
    network: Tcp,
    waiter: Arc<Waiter>,
    /// How often each broker has been dialled.
    dials: Vec<usize>,
    is_loopback_only: bool,
}

impl TcpDialer {
    fn boxed(network: &Tcp, is_loopback_only: bool) -> io::Result<Box<dyn Dialer>> {
        Ok(Box::new(Self {
            network: network.clone(),
            waiter: Arc::new(Waiter::new()?),
            dials: vec![0; network.addresses.len()],
            is_loopback_only,
        }))
    }
}

impl Dialer for TcpDialer {
    fn dial(&mut self, broker: usize) -> io::Result<Box<dyn Stream>> {
        let (address, resolving) = (&self.network.addresses[broker], Shared::new(None));
        let found = resolving.clone();
        let (wanted, waiter, turn) = (address.clone(), self.waiter.clone(), self.dials[broker]);
        self.dials[broker] += 1;
        let is_loopback_only = self.is_loopback_only;
        let resolve = move || {
            let mut resolved = wanted.resolve();
            if is_loopback_only {
                resolved = resolved.and_then(|all| keep_loopback(&wanted, all));
            }
            // Each dial begins with the host's next address, in case one of them drops packets.
            let resolved = resolved.map(|mut all| {
                let first = turn % all.len().max(1);
                all.rotate_left(first);
                all
            });
            *found.lock() = Some(resolved);
            waiter.ring();
        };
        match address.host.parse::<IpAddr>() {
            Ok(_) => resolve(),
            Err(_) => drop(crate::spawn("emb-resolver", resolve).map_err(io::Error::other)?),
        }
        let stream = Box::new(Dialing {
            stage: Stage::Resolving(resolving),
            waiter: self.waiter.clone(),
        });
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.network.tls {
            return tls.connect(&address.host, stream);
        }
        Ok(stream)
    }

    fn vigil(&self) -> Vigil {
        Vigil::Sockets(self.waiter.clone())
    }

    fn jitter(&mut self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// An outgoing connection. Reads and writes return `WouldBlock` until the host's name has been
/// resolved and one of its addresses has accepted the connection.
struct Dialing {
    stage: Stage,
    waiter: Arc<Waiter>,
}

enum Stage {
    Resolving(Shared<Option<io::Result<Vec<SocketAddr>>>>),
    /// The socket that is connecting, and the addresses to try if it fails.
    Connecting(CloseOnFork<TcpStream>, std::vec::IntoIter<SocketAddr>),
    Connected(CloseOnFork<TcpStream>),
    Failed(io::Error),
}

impl Dialing {
    /// A forked child does not keep the socket, so that the peer notices when this process closes
    /// the socket or dies.
    fn open_socket(&self, address: SocketAddr) -> io::Result<CloseOnFork<TcpStream>> {
        let socket =
            CloseOnFork::open(|| mio::net::TcpStream::connect(address).map(TcpStream::from))?;
        super::tune(socket.get()?)?;
        self.waiter.watch(socket.get()?.as_raw_fd())?;
        Ok(socket)
    }

    fn connect(
        &self,
        mut addresses: std::vec::IntoIter<SocketAddr>,
        mut failure: io::Error,
    ) -> Stage {
        while let Some(address) = addresses.next() {
            match self.open_socket(address) {
                Ok(socket) => return Stage::Connecting(socket, addresses),
                Err(error) => failure = error,
            }
        }
        Stage::Failed(failure)
    }

    /// Returns the next stage, and true if that differs from `stage`.
    fn advance(&self, stage: Stage) -> (Stage, bool) {
        let next = match stage {
            Stage::Resolving(resolving) => match resolving.clone().lock().take() {
                Some(Ok(all)) => {
                    self.connect(all.into_iter(), io::Error::other("its name has no address"))
                }
                Some(Err(error)) => Stage::Failed(error),
                None => return (Stage::Resolving(resolving), false),
            },
            Stage::Connecting(socket, others) => match socket.get().and_then(is_connected) {
                Ok(true) => Stage::Connected(socket),
                Ok(false) => return (Stage::Connecting(socket, others), false),
                Err(error) => self.connect(others, error),
            },
            last => return (last, false),
        };
        (next, true)
    }

    #[inline]
    fn connected(&mut self) -> io::Result<&TcpStream> {
        let mut has_moved = !matches!(self.stage, Stage::Connected(_));
        while has_moved {
            let stage = std::mem::replace(&mut self.stage, Stage::Failed(ErrorKind::Other.into()));
            (self.stage, has_moved) = self.advance(stage);
        }
        match &self.stage {
            Stage::Connected(socket) => socket.get(),
            Stage::Failed(error) => Err(io::Error::new(error.kind(), error.to_string())),
            Stage::Resolving(_) | Stage::Connecting(..) => Err(ErrorKind::WouldBlock.into()),
        }
    }
}

/// Whether a socket's attempt to connect has succeeded yet. An attempt that has failed is an error.
fn is_connected(socket: &TcpStream) -> io::Result<bool> {
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    let Ok(peer) = socket.peer_addr() else {
        return Ok(false);
    };
    // The kernel may give a socket the very port that it is dialling, if nobody listens there.
    if socket.local_addr().is_ok_and(|local| local == peer) {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(true)
}

impl Read for Dialing {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.connected()?.read(into)
    }
}

impl Write for Dialing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.connected()?.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.connected()?.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Dialing {}
