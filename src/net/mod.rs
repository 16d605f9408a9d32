//! What clients and brokers both need of a connection: bytes without blocking, TLS, and frames.

mod channel;
mod dial;
mod listen;
#[cfg(feature = "tls")]
pub mod member;
#[cfg(feature = "tls")]
pub mod tls;
mod vigil;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

pub use channel::{Channel, Readiness};
pub use dial::{Address, Dialer, LoopbackOnly, NOT_LOOPBACK, Network, Tcp};
pub use listen::{Exposure, listen};
use nix::sys::socket::{setsockopt, sockopt};
pub use vigil::{Vigil, Waiter};

use crate::sys::tcp::TcpInfo;

/// One end of a connection. It never blocks, and a short read or write means that the next would.
pub trait Stream: Read + Write + Send + Sync {
    /// The socket, if its bytes are the stream's.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// What the kernel knows about the peer, if this is an accepted TCP connection.
    fn tcp_info(&self) -> Option<TcpInfo> {
        None
    }

    /// Tells the peer that nothing more will be written.
    fn finish(&mut self) {}
}

/// Stands in for a stream that has been taken away. It is at its end.
impl Stream for io::Empty {}

impl Stream for TcpStream {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn tcp_info(&self) -> Option<TcpInfo> {
        TcpInfo::of(self).ok()
    }

    fn finish(&mut self) {
        let _ = self.shutdown(Shutdown::Write);
    }
}

/// Sets a new socket up. While it is idle, the kernel then finds a peer whose host has vanished in about a minute.
pub fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    setsockopt(socket, sockopt::KeepAlive, &true)?;
    setsockopt(socket, sockopt::TcpKeepIdle, &30)?;
    setsockopt(socket, sockopt::TcpKeepInterval, &10)?;
    Ok(setsockopt(socket, sockopt::TcpKeepCount, &3)?)
}
