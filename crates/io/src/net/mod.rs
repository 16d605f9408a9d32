//! Non-blocking connections for both ends: dialling, listening, TLS, handshakes and framing.

#[cfg(feature = "server")]
#[allow(unsafe_code)]
mod async_socket;
#[cfg(feature = "tls")]
pub mod committee_key;
mod dial;
mod framed_socket;
pub mod handshake;
#[cfg(feature = "tls")]
mod listener;
mod stream_socket;
#[cfg(feature = "tls")]
pub mod tls;
mod unix;
mod wait_handle;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::BorrowedFd;

#[cfg(feature = "server")]
pub use async_socket::AsyncSocket;
pub use dial::{BrokerNetwork, Dialer, HostPort, LoopbackOnlyNetwork, NOT_LOOPBACK, TcpNetwork};
pub use framed_socket::{FramedSocket, SocketReadiness};
#[cfg(feature = "tls")]
pub use listener::{IncomingConnection, Listener, LoopbackOnlyReason, connected_socket};
use nix::sys::socket::{setsockopt, sockopt};
pub use unix::{UnixNetwork, UnixSocket};
pub use wait_handle::{MultiThreadEpoll, ProgressWaitHandle};

use crate::tcp::TcpInfo;

/// One end of a connection: TCP, TLS around another socket, or a simulation. No call blocks, and a
/// short read or write means that the next one would return `WouldBlock`.
pub trait Socket: Read + Write + Send + Sync {
    /// The file descriptor, if a caller may read and write it directly. That is not so under TLS.
    fn raw_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The file descriptor that reports this socket's readiness, also under TLS.
    fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.raw_fd()
    }

    /// What the kernel knows about the peer, if this is an accepted TCP connection.
    fn tcp_info(&self) -> Option<TcpInfo> {
        None
    }

    /// Tells the peer that nothing more will be written.
    fn shutdown_write(&mut self) {}
}

/// The placeholder while [`FramedSocket::wrap`] has taken the real socket. It reads as closed.
impl Socket for io::Empty {}

/// Makes a new socket non-blocking, and sets `TCP_NODELAY` and keepalive. While the socket is idle,
/// the kernel then notices in about a minute that the peer's host has vanished.
fn configure_socket(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    setsockopt(socket, sockopt::KeepAlive, &true)?;
    setsockopt(socket, sockopt::TcpKeepIdle, &30)?;
    setsockopt(socket, sockopt::TcpKeepInterval, &10)?;
    Ok(setsockopt(socket, sockopt::TcpKeepCount, &3)?)
}
