//! Finding the sockets that have news, and moving their bytes: with io_uring, which does a whole round's
//! reads or writes in one system call, or with epoll and a call for each.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use embarcadero_io::IoBackend;
use embarcadero_io::net::{FramedSocket, Readiness};
use embarcadero_io::socket_ring::{SocketRing, SocketTransfer};
use embarcadero_protocol::{Error, Result};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::libc;

use super::ConnectionId;
use super::hub::{ROUND, SocketIo};

/// It tells of each change once, and not again while it lasts.
pub trait Poller: SocketIo {
    fn name(&self) -> &'static str;
    /// Watches a descriptor until its token is [forgotten](SocketIo::forget).
    fn watch(&mut self, descriptor: BorrowedFd, token: u64) -> io::Result<()>;
    fn wait(&mut self, timeout: Duration, each: &mut dyn FnMut(u64, Readiness));
}

/// With no backend named, it is io_uring unless that is blocked.
pub fn open(backend: Option<IoBackend>) -> Result<Box<dyn Poller>> {
    match (backend != Some(IoBackend::Poll)).then(|| SocketRing::new(ROUND)) {
        Some(Ok(ring)) => return Ok(Box::new(ring)),
        Some(Err(why)) if backend.is_some() => {
            return Err(
                Error::system("use io_uring for sockets")(why).with_help("set io.backend=auto")
            );
        }
        Some(Err(why)) => tracing::info!("not using io_uring for sockets: {why}"),
        None => {}
    }
    Ok(Box::new(Epoll {
        poll: Poll::new().map_err(Error::system("watch sockets"))?,
        events: Events::with_capacity(1024),
    }))
}

struct Epoll {
    poll: Poll,
    events: Events,
}

impl SocketIo for Epoll {}

impl Poller for Epoll {
    fn name(&self) -> &'static str {
        "epoll"
    }

    fn watch(&mut self, descriptor: BorrowedFd, token: u64) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(
            &mut SourceFd(&descriptor.as_raw_fd()),
            Token(token as usize),
            interest,
        )
    }

    fn wait(&mut self, timeout: Duration, each: &mut dyn FnMut(u64, Readiness)) {
        // A signal only shortens the wait.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        for event in &self.events {
            let closed = event.is_read_closed() || event.is_error();
            each(
                event.token().0 as u64,
                Readiness {
                    read: event.is_readable(),
                    write: event.is_writable(),
                    closed,
                },
            );
        }
    }
}

impl SocketIo for SocketRing {
    fn receive(&mut self, channels: &mut dyn Iterator<Item = (&mut FramedSocket, usize)>) {
        let mut channels: Vec<_> = channels.collect();
        let transfers = channels.iter_mut().map(|(it, len)| {
            it.begin_receive(*len)
                .map(|(socket, room)| SocketTransfer::Receive(socket, room))
        });
        for (index, result) in self.transfer(transfers) {
            let (channel, len) = &mut channels[index];
            channel.complete_receive(result, *len);
        }
    }

    fn send(&mut self, channels: &mut dyn Iterator<Item = &mut FramedSocket>) {
        let mut channels: Vec<_> = channels.collect();
        let transfers = channels.iter_mut().map(|it| {
            it.begin_flush()
                .map(|(socket, bytes)| SocketTransfer::Send(socket, bytes))
        });
        for (index, result) in self.transfer(transfers) {
            channels[index].complete_flush(result);
        }
    }

    fn forget(&mut self, connection: ConnectionId) {
        self.unwatch(connection);
    }
}

impl Poller for SocketRing {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn watch(&mut self, descriptor: BorrowedFd, token: u64) -> io::Result<()> {
        self.watch(descriptor, token);
        Ok(())
    }

    fn wait(&mut self, timeout: Duration, each: &mut dyn FnMut(u64, Readiness)) {
        for (token, events) in self.wait(timeout) {
            let has = |wanted: i16| events & wanted != 0;
            let closed = has(libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR);
            each(
                token,
                Readiness {
                    read: has(libc::POLLIN),
                    write: has(libc::POLLOUT),
                    closed,
                },
            );
        }
    }
}
