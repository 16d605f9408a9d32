//! A publisher's lock, and the background thread that shares it with the program.
//!
//! While the program is busy elsewhere, the [`FlusherThread`] sends a batch that was left half
//! full, answers retry requests, and follows the log to its next server. It sleeps only as long as
//! the pending work allows. A caller wakes it only for work that cannot wait out the current sleep,
//! so a steady series of sends makes no system call. While async tasks are waiting, the flusher
//! waits on the transport for them in place of sleeping.

use std::sync::MutexGuard;
use std::task::{Poll, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use embarcadero_io::{IdleStrategy, SharedMutex};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::ForkGeneration;

use super::accumulator::BurstAppender;
use super::append_queue::AppendQueue;
use super::core::PublisherCore;

/// The longest that a record waits for others to share its batch.
const LINGER: Duration = Duration::from_micros(200);
/// The sleep after a batch was sent. It doubles while no other is sent.
const MIN_BUSY_SLEEP: Duration = Duration::from_millis(1);
/// The longest sleep while the publisher waits for the sequencer.
const MAX_BUSY_SLEEP: Duration = Duration::from_millis(8);
/// The sleep of an idle publisher, which must still release a region whose server has stopped.
const IDLE_SLEEP: Duration = Duration::from_millis(200);

/// What the publisher's lock guards: the core, and the flusher's schedule.
pub(super) struct PublisherLockedState {
    pub(super) core: PublisherCore,
    /// `None` until the flusher has started.
    flusher: Option<Thread>,
    /// The length of the flusher's current sleep.
    sleep: Duration,
    /// True if a caller has left records lingering since the flusher last woke.
    has_lingered: bool,
    should_stop: bool,
    pub(super) appends: AppendQueue,
    waiting_tasks: Vec<Waker>,
    /// The transport's stamp before the first of `waiting_tasks` made its attempt.
    stamp: u64,
    /// True while the flusher waits on the transport, and is not parked.
    is_waiting_on_transport: bool,
}

impl PublisherLockedState {
    /// Makes an attempt, unless that would overtake an async append which waits for room. The
    /// attempts of one call share a `turn`.
    #[inline]
    pub(super) fn attempt_in_turn<T>(
        &mut self,
        turn: &mut Option<u64>,
        attempt: impl FnOnce(&mut PublisherCore) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !self.appends.send_earlier(&mut self.core, turn) {
            return Ok(None);
        }
        attempt(&mut self.core)
    }

    /// Wakes the flusher if a caller has left work that cannot wait out the flusher's sleep.
    #[inline(always)]
    pub(super) fn wake_flusher_if_needed(&mut self) {
        let is_lingering = self.core.is_lingering();
        self.has_lingered |= is_lingering;
        if self.sleep > LINGER
            && (is_lingering || (self.sleep > MAX_BUSY_SLEEP && self.core.is_busy()))
        {
            self.wake_flusher();
        }
    }

    #[cold]
    pub(super) fn wake_flusher(&mut self) {
        self.sleep = LINGER;
        if self.is_waiting_on_transport {
            self.core.transport.wait_handle().wake();
        } else {
            self.unpark_flusher();
        }
    }

    fn unpark_flusher(&self) {
        if let Some(thread) = &self.flusher {
            thread.unpark();
        }
    }
}

/// One thread's handle on the publisher's lock. A panic while the lock is held is ignored: a
/// program may panic while it holds a claim, which leaves nothing half done.
pub(super) struct PublisherLock {
    pub(super) mutex: SharedMutex<PublisherLockedState>,
    /// Set while this handle adds records to the batch being filled without the lock.
    pub(super) burst: Option<BurstAppender>,
    /// The process that opened the publisher. A forked child must not take the lock, which may be
    /// held by a thread that the child lacks.
    pub(super) owner: ForkGeneration,
}

impl Clone for PublisherLock {
    fn clone(&self) -> Self {
        self.end_burst();
        Self {
            mutex: self.mutex.clone(),
            burst: None,
            owner: self.owner,
        }
    }
}

impl PublisherLock {
    /// Fails in a forked child.
    #[inline]
    pub(super) fn require_same_process(&self) -> Result<()> {
        self.owner.require_current().map_err(Error::inherited)
    }

    /// Closes this handle's appender, so that nobody has to wait for the handle to revoke it.
    #[inline]
    fn end_burst(&self) {
        if let Some(burst) = &self.burst {
            burst.close();
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, PublisherLockedState> {
        self.end_burst();
        self.mutex.lock()
    }

    /// Runs `work` under the lock, and wakes the flusher if `work` leaves anything urgent.
    #[inline]
    pub(super) fn with_core<T>(&self, work: impl FnOnce(&mut PublisherCore) -> T) -> T {
        let mut locked = self.lock();
        let result = work(&mut locked.core);
        locked.wake_flusher_if_needed();
        result
    }

    /// Like [`with_core`](Self::with_core), with [`PublisherLockedState::attempt_in_turn`].
    #[inline]
    pub(super) fn attempt_in_turn<T>(
        &self,
        turn: &mut Option<u64>,
        attempt: impl FnOnce(&mut PublisherCore) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut locked = self.lock();
        let result = locked.attempt_in_turn(turn, attempt);
        locked.wake_flusher_if_needed();
        result
    }

    /// Makes an attempt for an async task. If the attempt gives `None`, the task is woken when
    /// another attempt may succeed.
    pub(super) fn poll<T>(
        &self,
        task: &Waker,
        attempt: impl FnOnce(&mut PublisherLockedState) -> Option<T>,
    ) -> Poll<T> {
        let mut locked = self.lock();
        let stamp = locked.core.transport.stamp();
        let found = attempt(&mut locked);
        locked.wake_flusher_if_needed();
        if let Some(found) = found {
            return Poll::Ready(found);
        }
        if locked.waiting_tasks.is_empty() {
            locked.stamp = stamp;
            locked.unpark_flusher();
        }
        if !locked.waiting_tasks.iter().any(|it| it.will_wake(task)) {
            locked.waiting_tasks.push(task.clone());
        }
        Poll::Pending
    }
}

/// The publisher's background thread. Dropping this stops the thread.
pub(super) struct FlusherThread {
    pub(super) lock: PublisherLock,
    thread: Option<JoinHandle<()>>,
}

impl FlusherThread {
    pub(super) fn start(mut core: PublisherCore) -> Result<Self> {
        core.advance();
        let lock = PublisherLock {
            mutex: SharedMutex::new(PublisherLockedState {
                core,
                flusher: None,
                sleep: LINGER,
                has_lingered: false,
                should_stop: false,
                appends: AppendQueue::default(),
                waiting_tasks: Vec::new(),
                stamp: 0,
                is_waiting_on_transport: false,
            }),
            burst: None,
            owner: ForkGeneration::current(),
        };
        let mutex = lock.mutex.clone();
        let thread = embarcadero_io::spawn("emb-publisher", move || run_flusher(&mutex))?;
        Ok(Self {
            lock,
            thread: Some(thread),
        })
    }
}

impl Drop for FlusherThread {
    fn drop(&mut self) {
        let mut locked = self.lock.mutex.lock();
        locked.should_stop = true;
        locked.unpark_flusher();
        drop(locked);
        // A task that the flusher wakes may drop the last handle, on the flusher's own thread.
        if let Some(flusher) = self.thread.take()
            && flusher.thread().id() != thread::current().id()
        {
            // A panic of the flusher has been printed already.
            let _ = flusher.join();
        }
    }
}

fn run_flusher(mutex: &SharedMutex<PublisherLockedState>) {
    let mut locked = mutex.lock();
    locked.flusher = Some(thread::current());
    let mut next_id = locked.core.session.outbox.next_id();
    let mut idle = IdleStrategy::new(locked.core.session.policy.spin_only);
    while !locked.should_stop {
        let core = &mut locked.core;
        let is_in_burst = core.is_in_burst();
        if core.is_busy() && !is_in_burst {
            // A failure stays in the core, for the program's next call.
            let _ = core.try_send_accumulated();
            core.write_unsent();
        }
        core.check_health();
        let has_sent = core.session.outbox.next_id() != next_id;
        next_id = core.session.outbox.next_id();

        let sleep = if locked.has_lingered || is_in_burst {
            LINGER
        } else if has_sent {
            MIN_BUSY_SLEEP
        } else if locked.core.is_busy() {
            (locked.sleep * 2).min(MAX_BUSY_SLEEP)
        } else {
            IDLE_SLEEP
        };
        locked.has_lingered = false;
        locked.sleep = sleep;
        if locked.waiting_tasks.is_empty() && locked.appends.is_empty() {
            drop(locked);
            thread::park_timeout(sleep);
        } else {
            wait_for_tasks(mutex, locked, &mut idle);
        }
        locked = mutex.lock();
    }
    let state = &mut *locked;
    state.appends.close(&mut state.core);
    wake_tasks(locked);
}

/// Waits until the transport makes progress or the sleep is over, and then wakes the waiting tasks.
fn wait_for_tasks(
    mutex: &SharedMutex<PublisherLockedState>,
    mut locked: MutexGuard<'_, PublisherLockedState>,
    idle: &mut IdleStrategy,
) {
    let wait_handle = locked.core.transport.wait_handle();
    let sleep = locked.sleep.min(MAX_BUSY_SLEEP);
    if locked.waiting_tasks.is_empty() {
        locked.stamp = locked.core.transport.stamp();
    }
    let stamp = locked.stamp;
    locked.is_waiting_on_transport = true;
    drop(locked);
    wait_handle.wait(idle, sleep, || {
        let locked = &mut *mutex.lock();
        locked.core.advance();
        locked.appends.advance(&mut locked.core);
        let has_news = locked.core.transport.stamp() != stamp || !locked.appends.wakers.is_empty();
        (has_news || locked.sleep < sleep).then_some(())
    });
    let mut locked = mutex.lock();
    locked.is_waiting_on_transport = false;
    wake_tasks(locked);
}

fn wake_tasks(mut locked: MutexGuard<'_, PublisherLockedState>) {
    let mut tasks = std::mem::take(&mut locked.waiting_tasks);
    tasks.append(&mut locked.appends.wakers);
    // An executor may run a task inside `wake`, and the task will take the lock.
    drop(locked);
    for task in tasks {
        task.wake();
    }
}
