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
pub enum WaitHandle {
    /// A doorbell that is rung when the log progresses.
    Doorbell(Doorbell),
    /// The poller of a client's connections.
    Sockets(Arc<SharedPoller>),
}

impl WaitHandle {
    /// Calls `poll` until it returns a value, for about `timeout` at most. The wait can end early
    /// with `None`.
    pub fn wait<T>(
        &self,
        idler: &mut IdleStrategy,
        timeout: Duration,
        look: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        match self {
            Self::Doorbell(bell) => idler.wait(bell, timeout, look),
            Self::Sockets(waiter) => waiter.wait(timeout, look),
        }
    }

    /// Makes the readiness of another socket end waits too.
    pub fn watch(&self, socket: &impl std::os::fd::AsRawFd) -> io::Result<()> {
        match self {
            Self::Doorbell(_) => Err(io::ErrorKind::Unsupported.into()),
            Self::Sockets(waiter) => waiter.watch(socket.as_raw_fd()),
        }
    }

    /// Wakes the threads that wait on this handle.
    pub fn wake(&self) {
        match self {
            Self::Doorbell(bell) => bell.ring(),
            Self::Sockets(waiter) => waiter.wake(),
        }
    }
}

/// Lets any number of threads wait for a few sockets. One thread calls epoll, and the others wait
/// until that call returns.
pub struct SharedPoller {
    poll: Mutex<(Poll, Events)>,
    registry: Registry,
    waker: Waker,
    poll_finished: Doorbell,
    waiting_threads: AtomicUsize,
}

impl SharedPoller {
    pub(super) fn new() -> io::Result<Self> {
        let poll = Poll::new()?;
        Ok(Self {
            registry: poll.registry().try_clone()?,
            waker: Waker::new(poll.registry(), Token(0))?,
            poll: Mutex::new((poll, Events::with_capacity(16))),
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

    fn wait<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        self.waiting_threads.fetch_add(1, SeqCst);
        let alarm = self.poll_finished.arm();
        let found = look();
        if found.is_none() {
            match self.poll.try_lock() {
                Ok(mut leader) => {
                    let (poll, events) = &mut *leader;
                    // A signal only shortens the wait.
                    let _ = poll.poll(events, Some(timeout));
                    drop(leader);
                    if self.waiting_threads.load(SeqCst) > 1 {
                        self.poll_finished.ring();
                    }
                }
                Err(_) => alarm.wait(timeout),
            }
        }
        self.waiting_threads.fetch_sub(1, SeqCst);
        found.or_else(look)
    }
}
