//! What clients and brokers both need of a connection: bytes without blocking, TLS, and frames.

#[cfg(feature = "tls")]
pub mod committee_key;
mod dial;
mod framed_socket;
mod listen;
#[cfg(feature = "tls")]
pub mod tls;
mod wait_handle;

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use embarcadero_shm::fork::CloseOnFork;
use nix::sys::socket::{setsockopt, sockopt};

use crate::tcp::TcpInfo;

pub use dial::{Dialer, HostPort, LoopbackOnlyNetwork, NOT_LOOPBACK, Network, TcpNetwork};
pub use framed_socket::{FramedSocket, Readiness};
pub use listen::{MissingProtection, accept, listen};
pub use wait_handle::{SharedPoller, WaitHandle};

/// One end of a connection. It never blocks, and a short read or write means that the next would.
pub trait Socket: Read + Write + Send + Sync {
    /// The socket, if its bytes are the stream's.
    fn raw_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// What the kernel knows about the peer, if this is an accepted TCP connection.
    fn tcp_info(&self) -> Option<TcpInfo> {
        None
    }

    /// Tells the peer that nothing more will be written.
    fn shutdown_write(&mut self) {}
}

/// Stands in for a stream that has been taken away. It is at its end.
impl Socket for io::Empty {}

/// A connection that a listener has accepted.
pub struct AcceptedSocket(pub CloseOnFork<TcpStream>);

impl Read for AcceptedSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.get()?.read(into)
    }

    /// The default would fill only the first part, and a short read means that the socket is empty.
    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        self.0.get()?.read_vectored(parts)
    }
}

impl Write for AcceptedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get()?.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.0.get()?.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for AcceptedSocket {
    fn raw_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.get().ok().map(AsFd::as_fd)
    }

    fn tcp_info(&self) -> Option<TcpInfo> {
        self.0.get().and_then(TcpInfo::of).ok()
    }

    fn shutdown_write(&mut self) {
        let _ = self
            .0
            .get()
            .and_then(|socket| socket.shutdown(Shutdown::Write));
    }
}

/// Sets a new socket up. While it is idle, the kernel then finds a peer whose host has vanished in about a minute.
pub fn configure_socket(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    setsockopt(socket, sockopt::KeepAlive, &true)?;
    setsockopt(socket, sockopt::TcpKeepIdle, &30)?;
    setsockopt(socket, sockopt::TcpKeepInterval, &10)?;
    Ok(setsockopt(socket, sockopt::TcpKeepCount, &3)?)
}
