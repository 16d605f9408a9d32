//! Finds the broker's sockets that are ready, and moves their bytes. io_uring does a whole round's
//! reads or writes in one system call, and epoll needs a call for each.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use embarcadero_io::IoBackend;
use embarcadero_io::net::{FramedSocket, SocketReadiness};
use embarcadero_io::socket_ring::{SocketIoRequest, SocketUring};
use embarcadero_protocol::{Error, Result};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::libc;

use super::ROUND_CONNECTIONS;
use super::broker_core::SocketIo;

/// An edge-triggered poller: it reports each change of readiness once.
pub trait SocketPoller: SocketIo {
    fn name(&self) -> &'static str;
    /// Waits up to `timeout` for events, and passes each with its token to `on_event`.
    fn wait(&mut self, timeout: Duration, on_event: &mut dyn FnMut(u64, SocketReadiness));
}

/// Opens the poller for `backend`. With `None`, that is io_uring if the kernel allows it.
pub fn open(backend: Option<IoBackend>) -> Result<Box<dyn SocketPoller>> {
    if backend != Some(IoBackend::Poll) {
        match SocketUring::new(ROUND_CONNECTIONS) {
            Ok(ring) => return Ok(Box::new(ring)),
            Err(why) if backend == Some(IoBackend::Uring) => {
                let error = Error::system("use io_uring for sockets")(why);
                return Err(error.with_help("set io.backend=auto"));
            }
            Err(why) => tracing::info!("not using io_uring for sockets: {why}"),
        }
    }
    Ok(Box::new(EpollPoller {
        poll: Poll::new().map_err(Error::system("watch sockets"))?,
        events: Events::with_capacity(1024),
    }))
}

struct EpollPoller {
    poll: Poll,
    events: Events,
}

impl SocketIo for EpollPoller {
    fn watch(&mut self, descriptor: BorrowedFd, token: u64) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(
            &mut SourceFd(&descriptor.as_raw_fd()),
            Token(token as usize),
            interest,
        )
    }

    fn release(&mut self, descriptor: BorrowedFd, _token: u64) {
        // A socket that stays registered only causes needless wake-ups.
        let _ = self
            .poll
            .registry()
            .deregister(&mut SourceFd(&descriptor.as_raw_fd()));
    }
}

impl SocketPoller for EpollPoller {
    fn name(&self) -> &'static str {
        "epoll"
    }

    fn wait(&mut self, timeout: Duration, on_event: &mut dyn FnMut(u64, SocketReadiness)) {
        // A signal only shortens the wait.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        for event in &self.events {
            let closed = event.is_read_closed() || event.is_error();
            on_event(
                event.token().0 as u64,
                SocketReadiness {
                    read: event.is_readable(),
                    write: event.is_writable(),
                    closed,
                },
            );
        }
    }
}

impl SocketIo for SocketUring {
    fn receive(&mut self, sockets: &mut dyn Iterator<Item = (&mut FramedSocket, usize)>) {
        let mut sockets: Vec<_> = sockets.collect();
        let transfers = sockets.iter_mut().map(|(socket, len)| {
            socket
                .begin_receive(*len)
                .map(|(fd, buffer)| SocketIoRequest::Receive(fd, buffer))
        });
        for (index, result) in self.transfer(transfers) {
            let (socket, len) = &mut sockets[index];
            socket.complete_receive(result, *len);
        }
    }

    fn send(&mut self, sockets: &mut dyn Iterator<Item = &mut FramedSocket>) {
        let mut sockets: Vec<_> = sockets.collect();
        let transfers = sockets.iter_mut().map(|socket| {
            socket
                .begin_flush()
                .map(|(fd, bytes)| SocketIoRequest::Send(fd, bytes))
        });
        for (index, result) in self.transfer(transfers) {
            sockets[index].complete_flush(result);
        }
    }

    fn watch(&mut self, descriptor: BorrowedFd, token: u64) -> io::Result<()> {
        self.watch(descriptor, token);
        Ok(())
    }

    fn forget(&mut self, token: u64) {
        self.unwatch(token);
    }
}

impl SocketPoller for SocketUring {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn wait(&mut self, timeout: Duration, on_event: &mut dyn FnMut(u64, SocketReadiness)) {
        for (token, events) in self.wait(timeout) {
            let has = |wanted: i16| events & wanted != 0;
            let closed = has(libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR);
            on_event(
                token,
                SocketReadiness {
                    read: has(libc::POLLIN),
                    write: has(libc::POLLOUT),
                    closed,
                },
            );
        }
    }
}
