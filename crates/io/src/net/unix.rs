//! Connections over a Unix socket, on which a cluster's member relays publishers to its leader.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use embarcadero_shm::fork::CloseOnFork;

use super::{BrokerNetwork, Dialer, MultiThreadEpoll, ProgressWaitHandle, Socket};

/// One end of a connection over a Unix socket. A forked child does not keep it.
pub struct UnixSocket(CloseOnFork<UnixStream>);

impl UnixSocket {
    pub fn new(stream: CloseOnFork<UnixStream>) -> io::Result<Self> {
        stream.get()?.set_nonblocking(true)?;
        Ok(Self(stream))
    }
}

impl Read for UnixSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.get()?.read(into)
    }

    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        self.0.get()?.read_vectored(parts)
    }
}

impl Write for UnixSocket {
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

impl Socket for UnixSocket {
    fn raw_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.get().ok().map(AsFd::as_fd)
    }

    fn shutdown_write(&mut self) {
        if let Ok(socket) = self.0.get() {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}

/// Reaches one broker through the sockets that a function opens.
#[derive(Clone)]
pub struct UnixNetwork {
    /// The broker's name, for messages.
    pub name: String,
    pub connect: Arc<dyn Fn() -> io::Result<UnixSocket> + Send + Sync>,
}

impl BrokerNetwork for UnixNetwork {
    fn broker_names(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        Ok(Box::new(UnixDialer {
            network: self.clone(),
            poller: Arc::new(MultiThreadEpoll::new()?),
        }))
    }
}

struct UnixDialer {
    network: UnixNetwork,
    poller: Arc<MultiThreadEpoll>,
}

impl Dialer for UnixDialer {
    fn dial(&mut self, _broker: usize) -> io::Result<Box<dyn Socket>> {
        let socket = (self.network.connect)()?;
        self.poller.watch(socket.0.get()?.as_raw_fd())?;
        Ok(Box::new(socket))
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        ProgressWaitHandle::Sockets(self.poller.clone())
    }

    fn jitter(&mut self) -> u64 {
        RandomState::new().hash_one(())
    }
}
