//! The three threads that feed a member's state machine and carry out its effects: one for the
//! network, one that reads the stream, and one that appends. The thread that has an input takes the
//! lock and steps the machine.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::time::Duration;

use embarcadero_client::Reader;
use embarcadero_io::MonotonicClock;
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};

use crate::group_stream::{DelegatedStream, DelegationReadAheadBuffer};
use crate::machine::{DelegationAppendRequest, DelegationEffect, DelegationStateMachine};
use crate::mesh::{MeshWaker, PeerMesh};
use crate::{End, State};

/// How long an idle member sleeps. It wakes only to close connections that never authenticated.
const IDLE_SLEEP: Duration = Duration::from_secs(1);
/// The lock is not fair, so a thread that has held it for this long sleeps before it locks again.
const MAX_LOCK_HOLD: Duration = Duration::from_millis(2);
/// How long such a thread sleeps.
const LOCK_YIELD: Duration = Duration::from_micros(100);

/// The parts of a member that are dropped when it halts.
pub struct RunningDelegationMember<S> {
    pub machine: DelegationStateMachine<S>,
    pub mesh: PeerMesh,
    appends: Sender<DelegationAppendRequest>,
    /// Why the last append failed. `None` if it only lost a race, or a record has been read since.
    pub append_error: Option<Error>,
}

struct DelegationDriverState<S> {
    /// The member, or the error with which it has halted.
    running: Result<RunningDelegationMember<S>>,
    /// The ends that the program has not taken yet.
    ends: VecDeque<End>,
    /// Whether the network thread sleeps without a timer, and must be woken if work arrives.
    is_idle: bool,
}

/// Shares a member's state machine between its threads and the program's.
pub struct DelegationDriver<S> {
    state: Mutex<DelegationDriverState<S>>,
    end_or_halt: Condvar,
    waker: Arc<MeshWaker>,
    clock: MonotonicClock,
}

impl<S: State> DelegationDriver<S> {
    /// Starts the threads. The reader's thread also calls `chore`, many times a second.
    pub fn start(
        machine: DelegationStateMachine<S>,
        mesh: PeerMesh,
        group_stream: DelegatedStream,
        chore: impl Fn() + Send + 'static,
    ) -> Result<Arc<Self>> {
        let reader = group_stream.reader(machine.height()).follow().open()?;
        let (appends, append_queue) = mpsc::channel();
        let waker = mesh.waker.clone();
        let running = RunningDelegationMember {
            machine,
            mesh,
            appends,
            append_error: None,
        };
        let driver = Arc::new(Self {
            state: Mutex::new(DelegationDriverState {
                running: Ok(running),
                ends: VecDeque::new(),
                is_idle: false,
            }),
            end_or_halt: Condvar::new(),
            waker,
            clock: MonotonicClock::real(),
        });
        driver.spawn("emb-group", Self::network_loop);
        driver.spawn("emb-group-reader", |driver| {
            driver.reader_loop(reader, chore)
        });
        driver.spawn("emb-group-writer", move |driver| {
            group_stream.append_all(&append_queue, |session, error| {
                driver.on_append_failed(session, error)
            });
            Ok(())
        });
        driver.check_running()?;
        Ok(driver)
    }

    /// Starts a thread. The member halts if the thread cannot start, fails or panics.
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) {
        let driver = self.clone();
        let spawned = embarcadero_io::spawn(name, move || {
            match catch_unwind(AssertUnwindSafe(|| work(&driver))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => driver.halt(error),
                Err(_) => driver.halt(panicked()),
            }
        });
        if let Err(error) = spawned {
            self.halt(error);
        }
    }

    fn network_loop(&self) -> Result<()> {
        loop {
            let has_more = self.update(|RunningDelegationMember { machine, mesh, .. }, now| {
                mesh.poll(now, |from, message| machine.receive(from, message, now))
            })?;
            if !has_more {
                let mut state = self.lock();
                let running = state.running.as_ref().map_err(Error::clone)?;
                let next_step_in = running.machine.next_step_in();
                state.is_idle = next_step_in.is_none();
                drop(state);
                self.waker.wait(next_step_in.unwrap_or(IDLE_SLEEP));
            }
        }
    }

    fn reader_loop(&self, mut reader: Reader, chore: impl Fn()) -> Result<()> {
        let mut records = DelegationReadAheadBuffer::default();
        loop {
            chore();
            if !records.refill(&mut reader)? {
                self.check_running()?;
                continue;
            }
            self.update(|running, now| {
                let has_time = || self.clock.now() < now + MAX_LOCK_HOLD;
                while records.deliver_next(&mut running.machine, now) && has_time() {}
                running.append_error = None;
            })?;
        }
    }

    fn on_append_failed(&self, session: u64, error: Error) {
        let is_race = matches!(
            error.code(),
            ErrorCode::SequenceMismatch | ErrorCode::IdempotencyKeyReused
        );
        // This fails only if the member has halted, and then the failure no longer matters.
        let _ = self.update(|running, now| {
            running.machine.on_append_failed(session, now);
            running.append_error = (!is_race).then(|| error.with_context("cannot append"));
        });
    }

    fn lock(&self) -> MutexGuard<'_, DelegationDriverState<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_running(&self) -> Result<()> {
        self.inspect(|_| ())
    }

    /// Calls `look` under the lock. Fails if the member has halted.
    pub fn inspect<T>(&self, look: impl FnOnce(&RunningDelegationMember<S>) -> T) -> Result<T> {
        self.lock().running.as_ref().map(look).map_err(Error::clone)
    }

    /// Gives the machine an input, steps it, and carries out its effects. A panic halts the member.
    pub fn update<T>(
        &self,
        input: impl FnOnce(&mut RunningDelegationMember<S>, MonotonicTime) -> T,
    ) -> Result<T> {
        let mut state = self.lock();
        let DelegationDriverState {
            running,
            ends,
            is_idle,
        } = &mut *state;
        let running = running.as_mut().map_err(|error| error.clone())?;
        let ends_before = ends.len();
        let now = self.clock.now();
        let result = catch_unwind(AssertUnwindSafe(|| {
            let result = input(running, now);
            for effect in running.machine.step(|| self.clock.now()) {
                match effect {
                    DelegationEffect::Send(to, message) => {
                        running.mesh.outbound.send(to, &message, now)
                    }
                    DelegationEffect::Append(append) => {
                        // If the writer's thread is gone, it is about to halt the member.
                        let _ = running.appends.send(append);
                    }
                    DelegationEffect::End(end) => ends.push_back(end),
                }
            }
            result
        }));
        let Ok(result) = result else {
            return Err(self.halt_locked(state, panicked()));
        };
        running.mesh.outbound.flush();
        if *is_idle && running.machine.next_step_in().is_some() {
            *is_idle = false;
            self.waker.wake_by_ref();
        }
        if ends.len() > ends_before {
            self.end_or_halt.notify_all();
        }
        drop(state);
        if self.clock.now() >= now + MAX_LOCK_HOLD {
            std::thread::sleep(LOCK_YIELD);
        }
        Ok(result)
    }

    /// Closes the member's sockets, and makes its threads exit.
    pub fn halt(&self, error: Error) {
        self.halt_locked(self.lock(), error);
    }

    /// Returns the error of the first halt, which is `error` unless the member had halted already.
    fn halt_locked(&self, mut state: MutexGuard<DelegationDriverState<S>>, error: Error) -> Error {
        let error = state.running.as_ref().err().cloned().unwrap_or(error);
        state.running = Err(error.clone());
        self.end_or_halt.notify_all();
        self.waker.wake_by_ref();
        error
    }

    /// Waits for an end. After a halt, the remaining ends are returned before the error.
    pub fn next_end(&self, timeout: Duration) -> Result<Option<End>> {
        let (mut state, _) = self
            .end_or_halt
            .wait_timeout_while(self.lock(), timeout, |state| {
                state.ends.is_empty() && state.running.is_ok()
            })
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(end) = state.ends.pop_front() {
            return Ok(Some(end));
        }
        match &state.running {
            Ok(_) => Ok(None),
            Err(error) => Err(error.clone()),
        }
    }
}

fn panicked() -> Error {
    Error::new(ErrorCode::System, "the member has halted after a panic")
}
