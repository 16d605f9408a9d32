//! How a client's threads block: on a doorbell in the region, or on the client's sockets.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embarcadero_shm::Doorbell;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};

use crate::IdleStrategy;

/// Blocks a client's thread until its transport may have progressed. A handle can keep a region
/// mapped, so get a new one for each wait.
#[derive(Clone)]
pub enum ProgressWaitHandle {
    /// A doorbell that is rung when the log progresses.
    Doorbell(Doorbell),
    /// The poller of a client's connections.
    Sockets(Arc<MultiThreadEpoll>),
}

impl ProgressWaitHandle {
    /// Calls `poll` until it returns a value, for about `timeout` at most. The wait can end early
    /// with `None`.
    pub fn wait<T>(
        &self,
        idle: &mut IdleStrategy,
        timeout: Duration,
        poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        match self {
            Self::Doorbell(doorbell) => idle.wait(doorbell, timeout, poll),
            Self::Sockets(poller) => poller.wait(timeout, poll),
        }
    }

    /// Makes the readiness of another socket end waits too.
    pub fn watch(&self, socket: &impl std::os::fd::AsRawFd) -> io::Result<()> {
        match self {
            Self::Doorbell(_) => Err(io::ErrorKind::Unsupported.into()),
            Self::Sockets(poller) => poller.watch(socket.as_raw_fd()),
        }
    }

    /// Wakes the threads that wait on this handle.
    pub fn wake(&self) {
        match self {
            Self::Doorbell(doorbell) => doorbell.ring(),
            Self::Sockets(poller) => poller.wake(),
        }
    }
}

/// Lets any number of threads wait for a few sockets. One thread calls epoll, and the others wait
/// until that call returns.
pub struct MultiThreadEpoll {
    epoll: Mutex<EpollWithEvents>,
    registry: Registry,
    waker: Waker,
    /// Rung by the thread that called epoll, to wake the other waiting threads.
    poll_finished: Doorbell,
    /// `wait` increments this before it polls its condition, and `wake` loads it after the
    /// condition has changed. Both are `SeqCst`, so at least one of them sees the other.
    waiting_threads: AtomicUsize,
}

struct EpollWithEvents {
    poll: Poll,
    events: Events,
}

impl MultiThreadEpoll {
    pub(super) fn new() -> io::Result<Self> {
        let poll = Poll::new()?;
        Ok(Self {
            registry: poll.registry().try_clone()?,
            waker: Waker::new(poll.registry(), Token(0))?,
            epoll: Mutex::new(EpollWithEvents {
                poll,
                events: Events::with_capacity(16),
            }),
            poll_finished: Doorbell::private(),
            waiting_threads: AtomicUsize::new(0),
        })
    }

    /// Watches a socket until it is closed.
    pub(super) fn watch(&self, socket: RawFd) -> io::Result<()> {
        self.registry.register(
            &mut SourceFd(&socket),
            Token(0),
            Interest::READABLE | Interest::WRITABLE,
        )
    }

    /// Wakes the waiting threads. A thread calls this after it has read a socket, since it may have
    /// consumed the bytes that another thread waits for.
    pub(super) fn wake(&self) {
        if self.waiting_threads.load(SeqCst) > 0 {
            let _ = self.waker.wake();
        }
    }

    fn wait<T>(&self, timeout: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        self.waiting_threads.fetch_add(1, SeqCst);
        let armed = self.poll_finished.arm();
        let found = poll();
        if found.is_none() {
            match self.epoll.try_lock() {
                Ok(mut epoll) => {
                    let EpollWithEvents { poll, events } = &mut *epoll;
                    // A signal only shortens the wait.
                    let _ = poll.poll(events, Some(timeout));
                    drop(epoll);
                    if self.waiting_threads.load(SeqCst) > 1 {
                        self.poll_finished.ring();
                    }
                }
                Err(_) => armed.wait(timeout),
            }
        }
        self.waiting_threads.fetch_sub(1, SeqCst);
        found.or_else(poll)
    }
}
