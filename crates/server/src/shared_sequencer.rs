//! On a host with few cores, a busy broker steps the sequencer of its own process, while the
//! sequencer's thread sleeps. One thread then receives a batch, orders it and answers, and no batch
//! waits for a thread to be woken or to get a core.
//!
//! The sequencer's thread takes over again before the broker blocks. It also keeps stepping at the
//! interval of its timers, so the sequencer never depends on a broker.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError, Weak};
use std::thread::{self, Thread};

use embarcadero_io::IdleStrategy;
use embarcadero_protocol::RegionIdentity;
use embarcadero_shm::Doorbell;
use embarcadero_shm::fork::{ForkGeneration, ForkSafeMutex};

use crate::clock::ServerClock;
use crate::pipeline::ThreadAgents;
use crate::settings::ParkTimeouts;

/// The most steps that a broker makes in a row, before it returns to its sockets.
const MAX_STEPS_IN_A_ROW: usize = 16;

/// The shared sequencers of this process. A forked child inherits the list, but not their threads.
static REGISTRY: LazyLock<ForkSafeMutex<Vec<RegisteredSequencer>>> =
    LazyLock::new(ForkSafeMutex::default);

/// One of the sequencers in `REGISTRY`.
struct RegisteredSequencer {
    region: RegionIdentity,
    owner: ForkGeneration,
    sequencer: Weak<SharedSequencer>,
}

/// A fused sequencer that its own thread and brokers take turns to step.
struct SharedSequencer {
    /// `None` once the sequencer's thread has stopped.
    agents: Mutex<Option<ThreadAgents>>,
    clock: ServerClock,
    /// The number of brokers that are stepping the sequencer. Relaxed: it publishes no other data,
    /// and the wake-up that follows a decrement orders the next load.
    brokers: AtomicUsize,
    thread: OnceLock<Thread>,
}

/// The hold of the sequencer's own thread on a shared sequencer. Dropping it drops the sequencer's
/// agents, so that no broker steps them afterwards.
pub(crate) struct SharedSequencerOwner {
    shared: Arc<SharedSequencer>,
    doorbell: Doorbell,
}

impl SharedSequencerOwner {
    /// Lets this process's brokers of `region` find the sequencer.
    pub fn register(region: RegionIdentity, agents: ThreadAgents, clock: ServerClock) -> Self {
        let doorbell = agents.doorbell.clone();
        let shared = Arc::new(SharedSequencer {
            agents: Mutex::new(Some(agents)),
            clock,
            brokers: AtomicUsize::new(0),
            thread: OnceLock::new(),
        });
        let mut registry = REGISTRY.lock();
        registry.retain(|entry| entry.region != region && entry.sequencer.strong_count() > 0);
        registry.push(RegisteredSequencer {
            region,
            owner: ForkGeneration::current(),
            sequencer: Arc::downgrade(&shared),
        });
        Self { shared, doorbell }
    }

    /// Steps the sequencer until it has had work, or until its timers are due. While a broker steps
    /// the sequencer, this makes one step and sleeps. It must always be called on the same thread.
    pub fn step_or_wait(&self, idle: &mut IdleStrategy, timeouts: ParkTimeouts) {
        let shared = &*self.shared;
        shared.thread.get_or_init(thread::current);
        let has_broker = || shared.brokers.load(Relaxed) > 0;
        let step = || self.with_agents(|agents| agents.step(shared.clock.now()));
        if has_broker() {
            step();
            thread::park_timeout(timeouts.with_deadlines);
        } else {
            let timeout = self.with_agents(|agents| agents.park_timeout(timeouts));
            idle.wait(&self.doorbell, timeout, || {
                (has_broker() || step()).then_some(())
            });
        }
    }

    fn with_agents<T>(&self, action: impl FnOnce(&mut ThreadAgents) -> T) -> T {
        let agents = self.shared.agents.lock();
        let mut agents = agents.expect("no broker has panicked in the middle of a step");
        action(agents.as_mut().expect("only `drop` takes the agents"))
    }
}

impl Drop for SharedSequencerOwner {
    fn drop(&mut self) {
        let agents = self.shared.agents.lock();
        agents.unwrap_or_else(PoisonError::into_inner).take();
    }
}

/// A broker's promise to step a sequencer often, for as long as it keeps this value.
pub(crate) struct SequencerSteppingGuard(Arc<SharedSequencer>);

impl SequencerSteppingGuard {
    /// Takes over from the sequencer's thread, if this process has a shared sequencer for `region`.
    pub fn acquire(region: RegionIdentity) -> Option<Self> {
        let shared = REGISTRY
            .lock()
            .iter()
            .find(|entry| entry.region == region && entry.owner.is_current())?
            .sequencer
            .upgrade()?;
        shared.brokers.fetch_add(1, Relaxed);
        Some(Self(shared))
    }

    /// Steps the sequencer while it has work, and returns true if it had any. Returns false at once
    /// if another thread is in a step, and `None` if the sequencer has stopped.
    pub fn step(&self) -> Option<bool> {
        let Ok(mut agents) = self.0.agents.try_lock() else {
            return Some(false);
        };
        let agents = agents.as_mut()?;
        let mut steps = 0;
        while steps < MAX_STEPS_IN_A_ROW && agents.step(self.0.clock.now()) {
            steps += 1;
        }
        Some(steps > 0)
    }
}

impl Drop for SequencerSteppingGuard {
    fn drop(&mut self) {
        if self.0.brokers.fetch_sub(1, Relaxed) == 1
            && let Some(thread) = self.0.thread.get()
        {
            thread.unpark();
        }
    }
}
