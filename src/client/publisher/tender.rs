//! The thread that tends a publisher while its program is busy elsewhere: it sends a batch that was
//! left half full, answers retry requests, and follows the log to its next server.
//!
//! It naps for as short a time as the work in hand needs. A caller wakes it only when it leaves work
//! that cannot wait out the nap, so a steady stream of sends makes no system call. While tasks of an
//! executor wait, it watches the link for them instead.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use super::core::Core;
use crate::sys::Idler;
use crate::{Result, sys};

/// The longest that a record waits for others to share its batch.
const LINGER: Duration = Duration::from_micros(200);
/// The nap after something was sent. It doubles while nothing more is.
const SHORT_NAP: Duration = Duration::from_millis(1);
/// The longest nap while anything waits for the sequencer.
const LONG_NAP: Duration = Duration::from_millis(8);
/// The nap of an idle publisher, which still lets go of a region whose server has stopped.
const SLEEP: Duration = Duration::from_millis(200);

pub struct State {
    pub core: Core,
    nap: Duration,
    /// A caller has left a batch half full since the tender last woke.
    lingered: bool,
    dismissed: bool,
    /// The tasks that wait, and the link's stamp before the first of them last looked.
    tasks: Vec<Waker>,
    stamp: u64,
    is_watching: bool,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

pub struct Tender {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Shared {
    /// A program may panic while it holds a claim, which leaves nothing half done.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tend(&self) {
        let mut state = self.lock();
        let mut sent = state.core.run.outbox.next_id();
        let mut idler = Idler::new(state.core.run.policy.spin_only);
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
            state = match state.tasks.is_empty() {
                true => {
                    self.wake.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner).0
                }
                false => self.watch(state, &mut idler),
            };
        }
    }

    /// Wakes the tasks when there is news, or when the nap is over.
    fn watch<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        idler: &mut Idler,
    ) -> MutexGuard<'a, State> {
        let (vigil, nap, stamp) = (state.core.link.vigil(), state.nap.min(LONG_NAP), state.stamp);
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
}

impl Tender {
    pub fn start(mut core: Core) -> Result<Self> {
        core.advance();
        let state = State {
            core,
            nap: LINGER,
            lingered: false,
            dismissed: false,
            tasks: Vec::new(),
            stamp: 0,
            is_watching: false,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), wake: Condvar::new() });
        let tended = shared.clone();
        Ok(Self { shared, thread: Some(sys::spawn("emb-publisher", move || tended.tend())?) })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.shared.lock()
    }

    /// Works on the core, and sees to it that whatever that leaves undone is tended in time.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Core) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state.core);
        self.nudge(&mut state);
        result
    }

    #[inline]
    pub fn nudge(&self, state: &mut State) {
        let lingers = state.core.lingers();
        state.lingered |= lingers;
        if state.nap > LINGER && (lingers || state.nap > LONG_NAP && state.core.is_busy()) {
            state.nap = LINGER;
            match state.is_watching {
                true => state.core.link.vigil().ring(),
                false => self.shared.wake.notify_one(),
            }
        }
    }

    /// Makes an attempt for a task, which is woken to make another if this one finds nothing.
    pub fn poll<T>(&self, task: &Waker, attempt: impl FnOnce(&mut Core) -> Option<T>) -> Poll<T> {
        let mut state = self.lock();
        let stamp = state.core.link.stamp();
        let found = attempt(&mut state.core);
        self.nudge(&mut state);
        if found.is_none() && !state.tasks.iter().any(|waiting| waiting.will_wake(task)) {
            if state.tasks.is_empty() {
                state.stamp = stamp;
                self.shared.wake.notify_one();
            }
            state.tasks.push(task.clone());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Tender {
    fn drop(&mut self) {
        self.lock().dismissed = true;
        self.shared.wake.notify_one();
        // A task that it wakes may drop the last handle. If it panicked, it has said so already.
        let _ = self
            .thread
            .take()
            .filter(|it| it.thread().id() != std::thread::current().id())
            .map(JoinHandle::join);
    }
}
