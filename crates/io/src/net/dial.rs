//! Connects to a broker without ever blocking, not even to resolve its name.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::CloseOnFork;

use super::stream_socket::send_vectored;
use super::{MultiThreadEpoll, ProgressWaitHandle, Socket};
use crate::SharedMutex;

/// A host's name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl HostPort {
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
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        if let Some((host, port)) = text.rsplit_once(':')
            && is_name(host)
            && let Ok(port) = port.parse()
        {
            return Ok(Self {
                host: host.into(),
                port,
            });
        }
        let help = "write HOST:PORT, such as log.example.com:7400, 127.0.0.1:7400 or [::1]:7400";
        Err(Error::invalid(format!("{text:?} is not an address")).with_help(help))
    }

    /// Looks up the host's addresses. This blocks, unless the host is an IP address.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        (self.host.as_str(), self.port)
            .to_socket_addrs()
            .map(Iterator::collect)
    }
}

impl fmt::Display for HostPort {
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
pub trait BrokerNetwork: Send + Sync {
    /// The name of each broker, for messages.
    fn broker_names(&self) -> Vec<String>;
    /// Makes a dialer for one publisher, reader or admin caller.
    fn dialer(&self) -> io::Result<Box<dyn Dialer>>;
}

/// Makes one client's connections.
pub trait Dialer: Send + Sync {
    /// Begins to connect to the broker with this index. A failure to connect is reported by the
    /// socket's first read or write.
    fn dial(&mut self, broker: usize) -> io::Result<Box<dyn Socket>>;
    /// Returns a handle that blocks until one of this dialer's sockets is ready.
    fn wait_handle(&self) -> ProgressWaitHandle;
    /// A random number, which keeps clients from all choosing one broker or retrying together.
    fn jitter(&mut self) -> u64;
}

/// Reaches brokers through the kernel's TCP, with or without TLS.
#[derive(Clone)]
pub struct TcpNetwork {
    pub addresses: Arc<[HostPort]>,
    #[cfg(feature = "tls")]
    pub tls: Option<super::tls::TlsConnector>,
}

impl BrokerNetwork for TcpNetwork {
    fn broker_names(&self) -> Vec<String> {
        self.addresses.iter().map(HostPort::to_string).collect()
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        TcpDialer::boxed(self, false)
    }
}

/// A [`TcpNetwork`] for a client whose connections must not leave this host. It dials only a
/// broker's loopback addresses.
pub struct LoopbackOnlyNetwork(pub TcpNetwork);

/// The error kind of a socket from [`LoopbackOnlyNetwork`] whose broker has no loopback address.
pub const NOT_LOOPBACK: ErrorKind = ErrorKind::Unsupported;

impl BrokerNetwork for LoopbackOnlyNetwork {
    fn broker_names(&self) -> Vec<String> {
        self.0.broker_names()
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        TcpDialer::boxed(&self.0, true)
    }
}

fn keep_loopback(
    address: &HostPort,
    mut addresses: Vec<SocketAddr>,
) -> io::Result<Vec<SocketAddr>> {
    addresses.retain(|resolved| resolved.ip().to_canonical().is_loopback());
    if addresses.is_empty() {
        return Err(io::Error::new(
            NOT_LOOPBACK,
            format!("{address} is not a loopback address"),
        ));
    }
    Ok(addresses)
}

/// The [`Dialer`] of a [`TcpNetwork`].
struct TcpDialer {
    network: TcpNetwork,
    poller: Arc<MultiThreadEpoll>,
    /// How often each broker has been dialled.
    dial_counts: Vec<usize>,
    is_loopback_only: bool,
}

impl TcpDialer {
    fn boxed(network: &TcpNetwork, is_loopback_only: bool) -> io::Result<Box<dyn Dialer>> {
        Ok(Box::new(Self {
            network: network.clone(),
            poller: Arc::new(MultiThreadEpoll::new()?),
            dial_counts: vec![0; network.addresses.len()],
            is_loopback_only,
        }))
    }
}

impl Dialer for TcpDialer {
    fn dial(&mut self, broker: usize) -> io::Result<Box<dyn Socket>> {
        let address = &self.network.addresses[broker];
        let resolving = SharedMutex::new(None);
        let result_slot = resolving.clone();
        let host_port = address.clone();
        let poller = self.poller.clone();
        let dial_count = self.dial_counts[broker];
        self.dial_counts[broker] += 1;
        let is_loopback_only = self.is_loopback_only;
        let resolve = move || {
            let mut resolved = host_port.resolve();
            if is_loopback_only {
                resolved = resolved.and_then(|addresses| keep_loopback(&host_port, addresses));
            }
            // Each dial begins with the host's next address, in case one of them drops packets.
            let resolved = resolved.map(|mut addresses| {
                let first = dial_count % addresses.len().max(1);
                addresses.rotate_left(first);
                addresses
            });
            *result_slot.lock() = Some(resolved);
            poller.wake();
        };
        match address.host.parse::<IpAddr>() {
            Ok(_) => resolve(),
            Err(_) => drop(crate::spawn("emb-resolver", resolve).map_err(io::Error::other)?),
        }
        let socket = Box::new(DialedSocket {
            stage: DialStage::Resolving(resolving),
            poller: self.poller.clone(),
        });
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.network.tls {
            return tls.connect(&address.host, socket);
        }
        Ok(socket)
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        ProgressWaitHandle::Sockets(self.poller.clone())
    }

    fn jitter(&mut self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// An outgoing connection. Reads and writes return `WouldBlock` until the host's name has been
/// resolved and one of its addresses has accepted the connection.
struct DialedSocket {
    stage: DialStage,
    poller: Arc<MultiThreadEpoll>,
}

/// How far a [`DialedSocket`] has got in connecting.
enum DialStage {
    /// The resolver thread stores its result here.
    Resolving(SharedMutex<Option<io::Result<Vec<SocketAddr>>>>),
    /// The socket that is connecting, and the addresses to try if it fails.
    Connecting(CloseOnFork<TcpStream>, std::vec::IntoIter<SocketAddr>),
    Connected(CloseOnFork<TcpStream>),
    Failed(io::Error),
}

impl DialedSocket {
    /// A forked child does not keep the socket, so that the peer notices when this process closes
    /// the socket or dies.
    fn open_socket(&self, address: SocketAddr) -> io::Result<CloseOnFork<TcpStream>> {
        let socket =
            CloseOnFork::open(|| mio::net::TcpStream::connect(address).map(TcpStream::from))?;
        super::configure_socket(socket.get()?)?;
        self.poller.watch(socket.get()?.as_raw_fd())?;
        Ok(socket)
    }

    fn connect(
        &self,
        mut addresses: std::vec::IntoIter<SocketAddr>,
        mut failure: io::Error,
    ) -> DialStage {
        while let Some(address) = addresses.next() {
            match self.open_socket(address) {
                Ok(socket) => return DialStage::Connecting(socket, addresses),
                Err(error) => failure = error,
            }
        }
        DialStage::Failed(failure)
    }

    /// Returns the next stage, and true if that differs from `stage`.
    fn advance(&self, stage: DialStage) -> (DialStage, bool) {
        let next = match stage {
            DialStage::Resolving(resolving) => match resolving.clone().lock().take() {
                Some(Ok(addresses)) => self.connect(
                    addresses.into_iter(),
                    io::Error::other("the host name has no address"),
                ),
                Some(Err(error)) => DialStage::Failed(error),
                None => return (DialStage::Resolving(resolving), false),
            },
            DialStage::Connecting(socket, others) => match socket.get().and_then(is_connected) {
                Ok(true) => DialStage::Connected(socket),
                Ok(false) => return (DialStage::Connecting(socket, others), false),
                Err(error) => self.connect(others, error),
            },
            last => return (last, false),
        };
        (next, true)
    }

    #[inline]
    fn connected(&mut self) -> io::Result<&TcpStream> {
        let mut has_moved = !matches!(self.stage, DialStage::Connected(_));
        while has_moved {
            let stage =
                std::mem::replace(&mut self.stage, DialStage::Failed(ErrorKind::Other.into()));
            (self.stage, has_moved) = self.advance(stage);
        }
        match &self.stage {
            DialStage::Connected(socket) => socket.get(),
            DialStage::Failed(error) => Err(io::Error::new(error.kind(), error.to_string())),
            DialStage::Resolving(_) | DialStage::Connecting(..) => {
                Err(ErrorKind::WouldBlock.into())
            }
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

impl Read for DialedSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.connected()?.read(into)
    }
}

impl Write for DialedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.connected()?.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        send_vectored(self.connected()?, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for DialedSocket {}
