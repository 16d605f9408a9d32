//! The thread that tends a publisher while its program is busy elsewhere: it sends a batch that was
//! left half full, answers retry requests, and follows the log to its next server.
//!
//! It naps for as short a time as the work in hand needs. A caller wakes it only when it leaves work
//! that cannot wait out the nap, so a steady stream of sends makes no system call. While tasks of an
//! executor wait, it watches the link for them instead.

use std::task::{Poll, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use embarcadero_io::{BiasedMutex, BiasedMutexGuard, IdleStrategy};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::fork::ForkGeneration;

use super::core::PublisherCore;
use crate::BatchId;

/// The longest that a record waits for others to share its batch.
const LINGER: Duration = Duration::from_micros(200);
/// The nap after something was sent. It doubles while nothing more is.
const SHORT_NAP: Duration = Duration::from_millis(1);
/// The longest nap while anything waits for the sequencer.
const LONG_NAP: Duration = Duration::from_millis(8);
/// The nap of an idle publisher, which still lets go of a region whose server has stopped.
const SLEEP: Duration = Duration::from_millis(200);

pub struct State {
    pub core: PublisherCore,
    /// Once it has started.
    thread: Option<Thread>,
    nap: Duration,
    /// A caller has left a batch half full since the tender last woke.
    lingered: bool,
    dismissed: bool,
    /// The tasks that wait, and the link's stamp before the first of them last looked.
    tasks: Vec<Waker>,
    stamp: u64,
    is_watching: bool,
}

impl State {
    /// Sees to it that whatever a caller has left undone is tended in time.
    #[inline]
    pub fn nudge(&mut self) {
        let lingers = self.core.lingers();
        self.lingered |= lingers;
        if self.nap > LINGER && (lingers || self.nap > LONG_NAP && self.core.is_busy()) {
            self.nap = LINGER;
            if self.is_watching {
                self.core.link.vigil().wake()
            } else {
                self.end_nap()
            }
        }
    }

    fn end_nap(&self) {
        self.thread.iter().for_each(Thread::unpark);
    }
}

/// A handle on the state.
pub struct Tender {
    state: BiasedMutex<State>,
    /// A forked child must not take the lock, which a thread that the child lacks may hold.
    pub owner: ForkGeneration,
}

impl Clone for Tender {
    fn clone(&self) -> Self {
        if self.owner.is_current() {
            // The clone must never have to wait for a favourite that is idle.
            self.state.end_favour();
        }
        Self {
            state: self.state.clone(),
            owner: self.owner,
        }
    }
}

/// The thread, which is dismissed when this is dropped.
pub struct Tenure {
    pub tender: Tender,
    thread: Option<JoinHandle<()>>,
}

impl Tender {
    fn tend(&self) {
        let mut state = self.lock();
        state.thread = Some(thread::current());
        let mut sent = state.core.run.outbox.next_id();
        let mut idler = IdleStrategy::new(state.core.run.policy.spin_only);
        while !state.dismissed {
            let core = &mut state.core;
            if core.is_busy() {
                // A failure stays in the core, for the program's next call.
                let _ = core.try_seal();
                core.push();
            }
            core.check_health();
            let has_sent = std::mem::replace(&mut sent, core.run.outbox.next_id()) != sent;
            state.nap = match core.is_busy() {
                _ if std::mem::take(&mut state.lingered) => LINGER,
                _ if has_sent => SHORT_NAP,
                true => (state.nap * 2).min(LONG_NAP),
                false => SLEEP,
            };
            let nap = state.nap;
            state = if state.tasks.is_empty() {
                drop(state);
                thread::park_timeout(nap);
                self.lock()
            } else {
                self.watch(state, &mut idler)
            };
        }
    }

    /// Wakes the tasks when there is news, or when the nap is over.
    fn watch<'a>(
        &'a self,
        mut state: BiasedMutexGuard<'a, State>,
        idler: &mut IdleStrategy,
    ) -> BiasedMutexGuard<'a, State> {
        let vigil = state.core.link.vigil();
        let nap = state.nap.min(LONG_NAP);
        let stamp = state.stamp;
        state.is_watching = true;
        drop(state);
        vigil.wait(idler, nap, || {
            let state = &mut *self.lock();
            state.core.advance();
            (state.core.link.stamp() != stamp || state.nap < nap).then_some(())
        });
        let mut state = self.lock();
        state.is_watching = false;
        let tasks = std::mem::take(&mut state.tasks);
        // An executor may run a task inside its wake-up.
        drop(state);
        tasks.into_iter().for_each(Waker::wake);
        self.lock()
    }

    /// A program may panic while it holds a claim, which leaves nothing half done.
    #[inline]
    pub fn lock(&self) -> BiasedMutexGuard<'_, State> {
        self.state.lock()
    }

    /// Works on the core, and sees to it that whatever that leaves undone is tended in time.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut PublisherCore) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state.core);
        state.nudge();
        result
    }

    /// Adds a record to a flood's batch without taking the lock, if this handle is favoured.
    #[inline(always)]
    pub fn gather(&mut self, record: &[u8]) -> Option<BatchId> {
        if !self.owner.is_current() {
            return None;
        }
        self.state.if_favoured(
            #[inline(always)]
            |state| state.core.gather(record),
        )
    }

    /// Sends a record under the lock, which would cost a flood more than its records do. So a handle
    /// that `is_alone` is favoured during one.
    pub fn try_send(&self, record: &[u8], is_alone: bool) -> Result<Option<BatchId>> {
        self.owner.require_current().map_err(Error::inherited)?;
        let mut state = self.lock();
        let sent = state.core.try_send(record);
        state.nudge();
        if is_alone && state.core.is_flooded() {
            state.favour();
        }
        sent
    }

    /// Makes an attempt for a task, which is woken to make another if this one finds nothing.
    pub fn poll<T>(
        &self,
        task: &Waker,
        attempt: impl FnOnce(&mut PublisherCore) -> Option<T>,
    ) -> Poll<T> {
        let mut state = self.lock();
        let stamp = state.core.link.stamp();
        let found = attempt(&mut state.core);
        state.nudge();
        if found.is_none() && !state.tasks.iter().any(|waiting| waiting.will_wake(task)) {
            if state.tasks.is_empty() {
                state.stamp = stamp;
                state.end_nap();
            }
            state.tasks.push(task.clone());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Tenure {
    pub fn start(mut core: PublisherCore) -> Result<Self> {
        core.advance();
        let state = BiasedMutex::new(State {
            core,
            thread: None,
            nap: LINGER,
            lingered: false,
            dismissed: false,
            tasks: Vec::new(),
            stamp: 0,
            is_watching: false,
        });
        let tender = Tender {
            state,
            owner: ForkGeneration::current(),
        };
        let its_own = tender.clone();
        Ok(Self {
            tender,
            thread: Some(embarcadero_io::spawn("emb-publisher", move || {
                its_own.tend()
            })?),
        })
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        let mut state = self.tender.lock();
        state.dismissed = true;
        state.end_nap();
        drop(state);
        // A task that it wakes may drop the last handle. If it panicked, it has said so already.
        let _ = self
            .thread
            .take()
            .filter(|it| it.thread().id() != thread::current().id())
            .map(JoinHandle::join);
    }
}
