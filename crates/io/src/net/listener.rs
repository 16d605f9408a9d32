//! Accepts TCP connections for a broker or a delegation member, with or without TLS.

use std::io::{self, ErrorKind, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::CloseOnFork;
use nix::sys::socket::{self, Backlog};

use super::stream_socket::StreamSocket;
use super::tls::{TlsAcceptor, TlsConnector};
use super::{HostPort, Socket, configure_socket, handshake};
use crate::tcp::TcpInfo;

/// The reason why a listener may bind only loopback addresses.
pub struct LoopbackOnlyReason {
    /// What any other address needs, such as "TLS and a token".
    pub description: &'static str,
    /// How the user can provide that protection.
    pub help: &'static str,
}

/// Non-blocking sockets that listen on one port, at each of a host name's addresses.
///
/// A forked child keeps neither these sockets nor their connections, so the port is free once this
/// process has closed them or died.
pub struct Listener {
    sockets: Vec<CloseOnFork<TcpListener>>,
    addresses: Vec<SocketAddr>,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    /// Listens on those addresses of `address` that this machine has. If protection is missing,
    /// any address other than loopback is an error.
    pub fn bind(
        address: &HostPort,
        missing_protection: Option<LoopbackOnlyReason>,
        tls: Option<TlsAcceptor>,
    ) -> Result<Self> {
        let cannot_listen = |cause| Error::system(&format!("listen on {address}"))(cause);
        let mut candidates = address.resolve().map_err(cannot_listen)?;
        candidates.sort_unstable();
        candidates.dedup();
        if let Some(LoopbackOnlyReason { description, help }) = missing_protection
            && let Some(exposed) = candidates
                .iter()
                .find(|candidate| !candidate.ip().to_canonical().is_loopback())
        {
            let why = format!("{exposed} is not a loopback address, so it needs {description}");
            return Err(Error::invalid(why).with_help(help));
        }

        let mut sockets = Vec::new();
        let mut addresses = Vec::<SocketAddr>::new();
        let mut first_error = None;
        for mut candidate in candidates {
            // If the kernel chose the first socket's port, the other sockets need the same one.
            if let Some(first) = addresses.first() {
                candidate.set_port(first.port());
            }
            match CloseOnFork::open(|| bind_nonblocking(candidate)) {
                Ok(socket) => {
                    let bound = socket.get().and_then(TcpListener::local_addr);
                    addresses.push(bound.map_err(cannot_listen)?);
                    sockets.push(socket);
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    return Err(cannot_listen(error));
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if sockets.is_empty() {
            let no_address = || io::Error::other("the host name has no address");
            return Err(cannot_listen(first_error.unwrap_or_else(no_address)));
        }
        Ok(Self {
            sockets,
            addresses,
            tls,
        })
    }

    /// The bound address of each socket. There is at least one.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// The listening sockets, for a poller to watch.
    pub fn sockets(&self) -> io::Result<Vec<&TcpListener>> {
        self.sockets.iter().map(CloseOnFork::get).collect()
    }

    /// Accepts up to `max_per_socket` waiting connections from each socket. `on_connection` gets
    /// each peer's address with its connection, or with the error in configuring that connection.
    ///
    /// Returns true if more connections may be waiting. After an error, such as a lack of file
    /// descriptors, the remaining connections stay in the kernel's queue.
    pub fn accept_pending(
        &self,
        max_per_socket: usize,
        mut on_connection: impl FnMut(SocketAddr, io::Result<IncomingConnection<'_>>),
    ) -> io::Result<bool> {
        let mut has_more = false;
        for listener in &self.sockets {
            for attempt in 1..=max_per_socket {
                match accept(listener) {
                    Ok((socket, peer)) => on_connection(peer, self.configure(socket)),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) => return Err(error),
                }
                has_more |= attempt == max_per_socket;
            }
        }
        Ok(has_more)
    }

    fn configure(&self, socket: CloseOnFork<TcpStream>) -> io::Result<IncomingConnection<'_>> {
        configure_socket(socket.get()?)?;
        Ok(IncomingConnection {
            socket: StreamSocket(socket),
            tls: self.tls.as_ref(),
        })
    }
}

fn bind_nonblocking(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn accept(listener: &CloseOnFork<TcpListener>) -> io::Result<(CloseOnFork<TcpStream>, SocketAddr)> {
    let mut peer = None;
    let socket = CloseOnFork::open(|| {
        let (socket, address) = listener.get()?.accept()?;
        peer = Some(address);
        Ok(socket)
    })?;
    Ok((socket, peer.expect("a connection has been accepted")))
}

/// A connection that has been accepted, and that the server has yet to establish or refuse.
pub struct IncomingConnection<'a> {
    socket: StreamSocket<TcpStream>,
    tls: Option<&'a TlsAcceptor>,
}

impl IncomingConnection<'_> {
    /// The TCP socket, for a poller to watch or for further options.
    pub fn tcp_stream(&self) -> io::Result<&TcpStream> {
        self.socket.0.get()
    }

    /// Returns the socket on which the peer's hello will arrive, inside TLS if the listener has a
    /// certificate.
    pub fn establish(self) -> io::Result<Box<dyn Socket>> {
        let socket = Box::new(self.socket);
        match self.tls {
            Some(tls) => tls.accept(socket),
            None => Ok(socket),
        }
    }

    /// Closes the connection. Only a peer without TLS is sent `error`, since a TLS handshake costs
    /// more than an overloaded server can afford.
    pub fn refuse(mut self, error: &Error) {
        if self.tls.is_none() {
            let _ = self.socket.write(&handshake::encode_error(error));
        }
    }
}

/// Makes a socket of a connection to `host` that the caller has opened, inside TLS if `tls` is set.
pub fn connected_socket(
    stream: TcpStream,
    host: &str,
    tls: Option<&TlsConnector>,
) -> io::Result<Box<dyn Socket>> {
    configure_socket(&stream)?;
    let socket = Box::new(StreamSocket(CloseOnFork::open(|| Ok(stream))?));
    match tls {
        Some(tls) => tls.connect(host, socket),
        None => Ok(socket),
    }
}

impl Socket for StreamSocket<TcpStream> {
    fn raw_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.get().ok().map(AsFd::as_fd)
    }

    fn tcp_info(&self) -> Option<TcpInfo> {
        self.0.get().and_then(TcpInfo::of).ok()
    }

    fn shutdown_write(&mut self) {
        if let Ok(socket) = self.0.get() {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}
