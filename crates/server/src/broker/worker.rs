//! A broker's thread: it waits for sockets and for the log, and steps the hub.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::IoBackend;
use embarcadero_io::{BlockingPool, BlockingTask, HEALTH_CHECK_INTERVAL};
use embarcadero_protocol::{Error, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::berth::Berth;
use super::hub::BrokerCore;
use super::poller::{self, Poller};
use super::{BrokerLimits, Listener, outage};

/// Tokens from this one up are not those of connections.
const DOORBELL: u64 = 1 << 60;
const LISTENER: u64 = DOORBELL + 1;
/// How long it keeps looking for the log's answer before it sleeps: longer than a fast disk's sync.
const SPIN: Duration = Duration::from_micros(500);
/// How long a stop waits for the answers that clients are owed.
const DRAIN: Duration = Duration::from_secs(1);

/// Ends the thread's wait.
struct Doorbell {
    counter: EventFd,
    is_stopping: AtomicBool,
}

impl Wake for Doorbell {
    /// Each write is news to the poller, so the counter is never read.
    fn wake(self: Arc<Self>) {
        let _ = self.counter.write(1);
    }
}

/// Dropping it stops the broker.
pub struct BrokerThread {
    doorbell: Arc<Doorbell>,
    thread: Option<JoinHandle<()>>,
    /// How it does its I/O, for people to read.
    pub backend_name: &'static str,
}

struct Loop {
    hub: BrokerCore,
    poller: Box<dyn Poller>,
    doorbell: Arc<Doorbell>,
    listener: Listener,
    /// When to look for new connections.
    accept_at: Option<Instant>,
    /// A poller cannot wait for the region's bell, so while the broker sleeps this does.
    sentry: BlockingPool,
    watch: Option<BlockingTask<()>>,
    worked_at: Instant,
}

impl BrokerThread {
    /// Returns once the broker has its lane.
    pub fn start(
        log: &Log,
        listener: Listener,
        limits: BrokerLimits,
        backend: Option<IoBackend>,
    ) -> Result<Self> {
        let counter = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(Error::system("make an eventfd"))?;
        let doorbell = Arc::new(Doorbell {
            counter,
            is_stopping: AtomicBool::new(false),
        });
        let mut hub = BrokerCore::new(log, limits, Some(doorbell.clone().into()))?;
        hub.commons
            .berth
            .as_mut()
            .filter(|it| !it.policy.is_follower)
            .map(Berth::port)
            .transpose()?;
        let ((started, start), rung) = (mpsc::channel(), doorbell.clone());
        // A ring belongs to the thread that makes it.
        let thread = embarcadero_io::spawn("emb-broker", move || {
            match Loop::new(hub, listener, rung, backend) {
                Ok(broker) => {
                    let _ = started.send(Ok(broker.poller.name()));
                    broker.run();
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        Ok(Self {
            backend_name: start.recv().map_err(Error::system("start a broker"))??,
            doorbell,
            thread: Some(thread),
        })
    }

    /// Fails if its thread has panicked.
    pub fn check(&self) -> Result<()> {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            Err(Error::system("go on")("a broker's thread has panicked"))
        } else {
            Ok(())
        }
    }
}

impl Drop for BrokerThread {
    fn drop(&mut self) {
        self.doorbell.is_stopping.store(true, Relaxed);
        self.doorbell.clone().wake();
        // If it panicked, it has said so already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Loop {
    fn new(
        hub: BrokerCore,
        listener: Listener,
        doorbell: Arc<Doorbell>,
        backend: Option<IoBackend>,
    ) -> Result<Self> {
        let mut poller = poller::open(backend)?;
        (poller
            .watch(doorbell.counter.as_fd(), DOORBELL)
            .and_then(|()| listener.watch(&mut *poller, LISTENER)))
        .map_err(Error::system("watch sockets"))?;
        let sentry = BlockingPool::start("emb-sentry", 1)?;
        let now = Instant::now();
        Ok(Self {
            hub,
            poller,
            doorbell,
            listener,
            accept_at: Some(now),
            sentry,
            watch: None,
            worked_at: now,
        })
    }

    fn run(mut self) {
        while !self.doorbell.is_stopping.load(Relaxed) {
            self.accept();
            self.turn();
        }
        self.hub.commons.is_stopping = true;
        let since = Instant::now();
        while self.hub.owes() && since.elapsed() < DRAIN {
            self.turn();
        }
        self.hub.dismiss_all(&outage("the broker is stopping"));
        while self.hub.step(&mut *self.poller) && since.elapsed() < 2 * DRAIN {}
    }

    fn accept(&mut self) {
        let Some(due) = self.accept_at.filter(|&due| due <= Instant::now()) else {
            return;
        };
        self.accept_at = match self.listener.accept(&mut self.hub, &mut *self.poller) {
            Ok(has_more) => has_more.then_some(due),
            // Out of descriptors or memory. The connection stays in the kernel's queue.
            Err(error) => {
                self.hub
                    .complain(format_args!("cannot accept connections for now: {error}"));
                Some(Instant::now() + HEALTH_CHECK_INTERVAL)
            }
        };
    }

    fn turn(&mut self) {
        let worked = self.hub.step(&mut *self.poller);
        let now = Instant::now();
        if worked {
            self.worked_at = now;
        }
        let mut timeout = self
            .accept_at
            .iter()
            .fold(self.hub.slack(), |slack, due| slack.min(*due - now));
        let spin_only = self
            .hub
            .commons
            .berth
            .as_ref()
            .is_some_and(|berth| berth.policy.spin_only);
        match self.hub.awaited() {
            _ if spin_only || timeout.is_zero() => timeout = Duration::ZERO,
            Some(_) if now - self.worked_at < SPIN => {
                std::thread::yield_now();
                timeout = Duration::ZERO;
            }
            Some((region, stamp)) => {
                let waker = Waker::from(self.doorbell.clone());
                if self
                    .watch
                    .as_mut()
                    .is_none_or(|watch| watch.try_take(&waker).is_some())
                {
                    let bell = region.progress_doorbell();
                    let seat = region.active_slot();
                    let watch = self.watch.insert(self.sentry.run(move || {
                        let alarm = bell.arm();
                        if seat.stamp() == stamp {
                            alarm.wait(2 * HEALTH_CHECK_INTERVAL);
                        }
                    }));
                    if watch.try_take(&waker).is_some() {
                        self.watch = None;
                        timeout = Duration::ZERO;
                    }
                }
            }
            None => {}
        }
        self.poller.wait(timeout, &mut |token, news| match token {
            DOORBELL => {}
            LISTENER => _ = self.accept_at.get_or_insert(now),
            connection => self.hub.set_ready(connection, news),
        });
    }
}
