//! The broker's thread: it accepts connections, steps the core, and sleeps until a socket, a
//! blocking job or the log has an event.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::net::{IncomingConnection, Listener};
use embarcadero_io::{BlockingPool, BlockingTask, HEALTH_CHECK_INTERVAL, IoBackend, tcp};
use embarcadero_protocol::{Error, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::broker_core::{BrokerCore, UPSTREAM_TOKEN};
use super::descriptors::FileDescriptorConsumer;
use super::gateway::PeerGateway;
use super::kafka::{KafkaListener, KafkaListenerSettings};
use super::poller::{self, SocketPoller};
use super::publishing::LaneMux;
use super::stats::BrokerStatsProbe;
use super::{BrokerLimits, ROUND_CONNECTIONS};
use crate::shared_sequencer::SequencerSteppingGuard;

/// The poller's tokens that are not connection ids.
const WAKER_TOKEN: u64 = 1 << 60;
const LISTENER_TOKEN: u64 = WAKER_TOKEN + 1;
/// How long the thread polls for the log's answer before it sleeps. This is longer than a fast
/// disk's sync.
const SPIN_TIME: Duration = Duration::from_micros(500);
/// How long a broker that steps the sequencer polls for the next request, before it leaves the
/// sequencer to its own thread and sleeps.
const STEPPING_SPIN_TIME: Duration = Duration::from_micros(100);
/// How long a stop waits for the verdicts that clients are owed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// About the most bytes that wait in a connection's kernel buffer to be sent. The memory that is
/// allowed for each connection includes them.
const MAX_KERNEL_UNSENT_BYTES: i32 = 128 << 10;

/// Ends the broker thread's wait in its poller, from another thread.
struct BrokerThreadWaker {
    eventfd: EventFd,
    /// Accessed with `Relaxed` ordering: it publishes no other data, and a wake-up follows it.
    is_stopping: AtomicBool,
}

impl Wake for BrokerThreadWaker {
    /// The poller is edge-triggered and reports each write, so the counter is never read.
    fn wake(self: Arc<Self>) {
        let _ = self.eventfd.write(1);
    }
}

/// A handle on a running broker's thread. Dropping the handle stops the broker.
pub struct BrokerThread {
    waker: Arc<BrokerThreadWaker>,
    thread: Option<JoinHandle<()>>,
    /// "io_uring" or "epoll".
    pub backend_name: &'static str,
    pub stats_probe: BrokerStatsProbe,
}

impl BrokerThread {
    /// Returns once the broker has its lane and its poller.
    pub(super) fn start(
        log: &Log,
        listener: Listener,
        limits: BrokerLimits,
        backend: Option<IoBackend>,
        gateway: Option<PeerGateway>,
        kafka: Option<KafkaListenerSettings>,
    ) -> Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(Error::system("make an eventfd"))?;
        let waker = Arc::new(BrokerThreadWaker {
            eventfd,
            is_stopping: AtomicBool::new(false),
        });
        let mut core = BrokerCore::new(log, limits, Some(waker.clone().into()))?;
        core.require_lane()?;
        if let Some(kafka) = kafka {
            core.set_kafka_listener(KafkaListener::new(kafka)?);
        } else if let Some(gateway) = gateway {
            core.set_gateway(gateway);
        }
        let stats_probe = core.stats_probe.clone();

        // The new thread creates the poller, since only its creator may use an io_uring.
        let (started_sender, started) = mpsc::channel();
        let loop_waker = waker.clone();
        let thread = embarcadero_io::spawn("emb-broker", move || {
            match BrokerEventLoop::new(core, listener, loop_waker, backend) {
                Ok(event_loop) => {
                    let _ = started_sender.send(Ok(event_loop.poller.name()));
                    event_loop.run();
                }
                Err(error) => {
                    let _ = started_sender.send(Err(error));
                }
            }
        })?;
        Ok(Self {
            backend_name: started.recv().map_err(Error::system("start a broker"))??,
            stats_probe,
            waker,
            thread: Some(thread),
        })
    }

    /// Fails if the thread has panicked.
    pub fn check(&self) -> Result<()> {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            return Err(Error::system("go on")("a broker's thread has panicked"));
        }
        Ok(())
    }
}

impl Drop for BrokerThread {
    fn drop(&mut self) {
        self.waker.is_stopping.store(true, Relaxed);
        self.waker.wake_by_ref();
        if let Some(thread) = self.thread.take() {
            // A thread that has panicked has printed its message already.
            let _ = thread.join();
        }
    }
}

/// The state of the broker's thread.
struct BrokerEventLoop {
    core: BrokerCore,
    poller: Box<dyn SocketPoller>,
    waker: Arc<BrokerThreadWaker>,
    listener: Listener,
    /// The poller watches this epoll instance in place of the listening sockets. io_uring keeps a
    /// socket that it polls open for a moment after the process has died, which would keep a new
    /// broker from binding the port.
    _listener_epoll: Epoll,
    /// When to accept connections next. `None` until the listener is ready again.
    accept_at: Option<Instant>,
    /// A poller cannot wait on the region's doorbell, so this pool's one thread does that while the
    /// broker's thread sleeps.
    doorbell_pool: BlockingPool,
    doorbell_wait: Option<BlockingTask<()>>,
    /// When a step last found a connection ready.
    worked_at: Instant,
    /// Set while this thread steps the sequencer.
    sequencer: Option<SequencerSteppingGuard>,
}

impl BrokerEventLoop {
    fn new(
        core: BrokerCore,
        listener: Listener,
        waker: Arc<BrokerThreadWaker>,
        backend: Option<IoBackend>,
    ) -> Result<Self> {
        let mut poller = poller::open(backend)?;
        let mut watch = || -> io::Result<Epoll> {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for socket in listener.sockets()? {
                epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            poller.watch(waker.eventfd.as_fd(), WAKER_TOKEN)?;
            poller.watch(epoll.0.as_fd(), LISTENER_TOKEN)?;
            Ok(epoll)
        };
        let listener_epoll = watch().map_err(Error::system("watch sockets"))?;
        let now = Instant::now();
        Ok(Self {
            core,
            poller,
            waker,
            listener,
            _listener_epoll: listener_epoll,
            accept_at: Some(now),
            doorbell_pool: BlockingPool::start("emb-sentry", 1)?,
            doorbell_wait: None,
            worked_at: now,
            sequencer: None,
        })
    }

    fn run(mut self) {
        while !self.waker.is_stopping.load(Relaxed) {
            self.accept_if_due();
            self.step_and_wait();
        }
        self.core.stop_taking_frames();
        let stopped_at = Instant::now();
        while self.core.has_unanswered_requests() && stopped_at.elapsed() < DRAIN_TIMEOUT {
            self.step_and_wait();
        }
        self.sequencer = None;
        self.core
            .close_welcomed(&Error::unavailable("the broker is stopping"));
        while self.core.step(&mut *self.poller) && stopped_at.elapsed() < 2 * DRAIN_TIMEOUT {}
    }

    fn accept_if_due(&mut self) {
        let Some(due) = self.accept_at.filter(|&due| due <= Instant::now()) else {
            return;
        };
        // `ulimit -n` can change while the broker runs.
        self.core
            .set_descriptor_budget(FileDescriptorConsumer::Connection.budget());
        let has_more = self
            .listener
            .accept_pending(ROUND_CONNECTIONS, |peer, incoming| {
                if let Err(error) = admit(incoming, peer, &mut self.core, &mut *self.poller) {
                    self.core
                        .warn(format_args!("refused {peer}: {}", error.message()));
                }
            });
        self.accept_at = match has_more {
            Ok(true) => Some(due),
            Ok(false) => None,
            // The process is out of descriptors or memory, so try again later.
            Err(error) => {
                self.core
                    .warn(format_args!("cannot accept connections for now: {error}"));
                Some(Instant::now() + HEALTH_CHECK_INTERVAL)
            }
        };
    }

    fn step_and_wait(&mut self) {
        let has_worked = self.core.step(&mut *self.poller);
        let now = Instant::now();
        if has_worked {
            self.worked_at = now;
        }
        let has_ordered = self.step_sequencer();
        let timeout = if has_ordered && now - self.worked_at < SPIN_TIME {
            Duration::ZERO
        } else {
            self.prepare_wait(now)
        };
        if !timeout.is_zero() {
            self.sequencer = None;
        }
        self.poller.wait(timeout, &mut |token, events| match token {
            WAKER_TOKEN => {}
            LISTENER_TOKEN => {
                self.accept_at.get_or_insert(now);
            }
            UPSTREAM_TOKEN.. => self.core.set_upstream_ready(token - UPSTREAM_TOKEN, events),
            connection => self.core.set_ready(connection, events),
        });
    }

    /// Steps the sequencer, if this process shares one with its brokers and this broker's lane has
    /// had headers since the thread last slept. Returns true if the sequencer had work.
    fn step_sequencer(&mut self) -> bool {
        if self.sequencer.is_none()
            && let Some(attachment) = self.core.attachment()
            && attachment
                .lane
                .as_ref()
                .is_some_and(LaneMux::has_unanswered)
        {
            self.sequencer = SequencerSteppingGuard::acquire(attachment.region.identity());
        }
        let has_worked = self.sequencer.as_ref().and_then(|it| it.step());
        if has_worked.is_none() {
            self.sequencer = None;
        }
        has_worked == Some(true)
    }

    /// Returns how long the poller may block. If the core waits for the log, this either returns
    /// zero so that the thread spins, or arranges for the log's progress to end the wait.
    fn prepare_wait(&mut self, now: Instant) -> Duration {
        let mut timeout = self.core.max_idle_time();
        if let Some(due) = self.accept_at {
            timeout = timeout.min(due - now);
        }
        let Some(attachment) = self.core.attachment() else {
            return timeout;
        };
        if attachment.policy.spin_only || timeout.is_zero() {
            return Duration::ZERO;
        }
        let stamp = self.core.awaited_stamp();
        let spin_time = match (stamp, &self.sequencer) {
            (Some(_), _) => SPIN_TIME,
            (None, Some(_)) => STEPPING_SPIN_TIME,
            (None, None) => Duration::ZERO,
        };
        if now - self.worked_at < spin_time {
            std::thread::yield_now();
            return Duration::ZERO;
        }
        let Some(stamp) = stamp else {
            return timeout;
        };

        let waker = Waker::from(self.waker.clone());
        if let Some(wait) = &mut self.doorbell_wait
            && wait.try_take(&waker).is_none()
        {
            return timeout;
        }
        let doorbell = attachment.region.progress_doorbell();
        let slot = attachment.region.active_slot();
        let mut wait = self.doorbell_pool.run(move || {
            let armed = doorbell.arm();
            if slot.stamp() == stamp {
                armed.wait(2 * HEALTH_CHECK_INTERVAL);
            }
        });
        if wait.try_take(&waker).is_some() {
            self.doorbell_wait = None;
            return Duration::ZERO;
        }
        self.doorbell_wait = Some(wait);
        timeout
    }
}

/// Gives a new connection to the core and the poller, or refuses it if the broker is full.
fn admit(
    incoming: io::Result<IncomingConnection<'_>>,
    peer: SocketAddr,
    core: &mut BrokerCore,
    poller: &mut dyn SocketPoller,
) -> Result<()> {
    let setup_error = |cause| Error::system("set up the connection's socket")(cause);
    let incoming = incoming.map_err(setup_error)?;
    let tcp_stream = incoming.tcp_stream().map_err(setup_error)?;
    // A sandbox's network stack may lack this option.
    let _ = tcp::limit_unsent_bytes(tcp_stream, MAX_KERNEL_UNSENT_BYTES);
    // An older kernel refuses this option, and then takes longer to notice a peer that vanishes
    // behind a closed window.
    let _ = tcp::limit_probe_interval(tcp_stream, core.limits().timeout);
    let refusal = core.check_capacity().err();
    if let Some(error) = refusal.clone().filter(|_| !core.has_room_for_member()) {
        if !core.speaks_kafka() {
            incoming.refuse(&error);
        }
        return Err(error);
    }
    let id = core.next_id();
    poller.watch(tcp_stream.as_fd(), id).map_err(setup_error)?;
    match incoming.establish() {
        Ok(socket) => {
            core.add_connection(socket, peer.to_string());
            if let Some(error) = refusal {
                core.refuse_unless_member(id, error);
            }
            Ok(())
        }
        Err(cause) => {
            poller.forget(id);
            Err(setup_error(cause))
        }
    }
}
