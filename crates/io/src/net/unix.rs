//! Connections over a Unix socket, on which a cluster's member relays publishers to its leader.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use embarcadero_shm::fork::CloseOnFork;

use super::stream_socket::StreamSocket;
use super::{BrokerNetwork, Dialer, MultiThreadEpoll, ProgressWaitHandle, Socket};

/// One end of a connection over a Unix socket.
pub type UnixSocket = StreamSocket<UnixStream>;

impl UnixSocket {
    pub fn new(stream: CloseOnFork<UnixStream>) -> io::Result<Self> {
        stream.get()?.set_nonblocking(true)?;
        Ok(Self(stream))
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
