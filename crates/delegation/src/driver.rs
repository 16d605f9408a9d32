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

use crate::group_stream::{GroupStream, ReadAheadRecords};
use crate::machine::{AppendRequest, MemberEffect, MemberMachine};
use crate::mesh::{MeshWaker, PeerMesh};
use crate::{End, State};

/// How long an idle member sleeps. It wakes only to close connections that never authenticated.
const IDLE_SLEEP: Duration = Duration::from_secs(1);
/// The lock is not fair. A thread that has kept it for the first of these times leaves it to others for the second.
const COURTESY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_micros(100));

/// The parts of a member that are dropped when it halts.
pub struct RunningMember<S> {
    pub machine: MemberMachine<S>,
    pub mesh: PeerMesh,
    appends: Sender<AppendRequest>,
    /// Why the last append failed. `None` if it only lost a race, or a record has been read since.
    pub append_error: Option<Error>,
}

struct MemberDriverState<S> {
    running: Result<RunningMember<S>>,
    ends: VecDeque<End>,
    is_idle: bool,
}

/// Shares a member's state machine between its threads and the program's.
pub struct MemberDriver<S> {
    state: Mutex<MemberDriverState<S>>,
    end_or_halt: Condvar,
    alarm: Arc<MeshWaker>,
    stopwatch: MonotonicClock,
}

impl<S: State> MemberDriver<S> {
    /// Starts the threads. The reader's thread also calls `chore`, many times a second.
    pub fn start(
        machine: MemberMachine<S>,
        mesh: PeerMesh,
        ledger: GroupStream,
        chore: impl Fn() + Send + 'static,
    ) -> Result<Arc<Self>> {
        let reader = ledger.reader(machine.state().1).follow().open()?;
        let ((appends, queue), alarm) = (mpsc::channel(), mesh.waker.clone());
        let running = Ok(RunningMember {
            machine,
            mesh,
            appends,
            append_error: None,
        });
        let inside = Mutex::new(MemberDriverState {
            running,
            ends: VecDeque::new(),
            is_idle: false,
        });
        let driver = Arc::new(Self {
            state: inside,
            end_or_halt: Condvar::new(),
            alarm,
            stopwatch: MonotonicClock::real(),
        });
        driver.spawn("emb-group", Self::network_loop);
        driver.spawn("emb-group-reader", |it| it.reader_loop(reader, chore));
        driver.spawn("emb-group-writer", move |it| {
            ledger.append_all(&queue, |run, error| it.on_append_failed(run, error));
            Ok(())
        });
        driver.inspect(|_| ()).map(|()| driver)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) {
        let driver = self.clone();
        let spawned = embarcadero_io::spawn(name, move || {
            let done = catch_unwind(AssertUnwindSafe(|| work(&driver)));
            done.unwrap_or_else(|_| Err(panicked()))
                .unwrap_or_else(|error| driver.halt(error));
        });
        spawned.map_or_else(|error| self.halt(error), drop);
    }

    fn network_loop(&self) -> Result<()> {
        loop {
            let has_more = self.update(|RunningMember { machine, mesh, .. }, now| {
                mesh.poll(now, |from, message| machine.receive(from, message, now))
            })?;
            if !has_more {
                let mut inside = self.lock();
                let patience = inside
                    .running
                    .as_ref()
                    .map_err(Error::clone)?
                    .machine
                    .next_step_in();
                inside.is_idle = patience.is_none();
                drop(inside);
                self.alarm.wait(patience.unwrap_or(IDLE_SLEEP));
            }
        }
    }

    fn reader_loop(&self, mut reader: Reader, chore: impl Fn()) -> Result<()> {
        let mut sheaf = ReadAheadRecords::default();
        loop {
            chore();
            if sheaf.refill(&mut reader)? {
                self.update(|it, now| {
                    let has_time = || self.stopwatch.now() < now + COURTESY.0;
                    while sheaf.deliver_next(&mut it.machine, now) && has_time() {}
                    it.append_error = None;
                })?
            } else {
                self.inspect(|_| ())?
            }
        }
    }

    fn on_append_failed(&self, run: u64, error: Error) {
        let is_race = matches!(
            error.code(),
            ErrorCode::SequenceMismatch | ErrorCode::IdempotencyKeyReused
        );
        // This fails only if the member has halted, and then the failure no longer matters.
        let _ = self.update(|it, now| {
            it.machine.on_append_failed(run, now);
            it.append_error = (!is_race).then(|| error.with_context("cannot append"));
        });
    }

    fn lock(&self) -> MutexGuard<'_, MemberDriverState<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn inspect<T>(&self, at: impl FnOnce(&RunningMember<S>) -> T) -> Result<T> {
        self.lock().running.as_ref().map(at).map_err(Error::clone)
    }

    /// Gives the machine an input, steps it, and carries out its effects. A panic halts the member.
    pub fn update<T>(
        &self,
        news: impl FnOnce(&mut RunningMember<S>, MonotonicTime) -> T,
    ) -> Result<T> {
        let mut inside = self.lock();
        let MemberDriverState {
            running,
            ends,
            is_idle: is_napping,
        } = &mut *inside;
        let it = running.as_mut().map_err(|error| error.clone())?;
        let known = ends.len();
        let now = self.stopwatch.now();
        let told = catch_unwind(AssertUnwindSafe(|| {
            let told = news(it, now);
            for effect in it.machine.step(|| self.stopwatch.now()) {
                match effect {
                    MemberEffect::Send(to, message) => it.mesh.outbound.send(to, &message, now),
                    MemberEffect::Append(append) => drop(it.appends.send(append)),
                    MemberEffect::End(end) => ends.push_back(end),
                }
            }
            told
        }));
        let Ok(told) = told else {
            return Err(self.halt_locked(inside, panicked()));
        };
        it.mesh.outbound.flush();
        if *is_napping && it.machine.next_step_in().is_some() {
            *is_napping = false;
            self.alarm.wake_by_ref();
        }
        if ends.len() > known {
            self.end_or_halt.notify_all();
        }
        drop(inside);
        if self.stopwatch.now() >= now + COURTESY.0 {
            std::thread::sleep(COURTESY.1);
        }
        Ok(told)
    }

    /// Closes the member's sockets, and makes its threads exit.
    pub fn halt(&self, error: Error) {
        self.halt_locked(self.lock(), error);
    }

    /// Returns the error of the first halt, which is `error` unless the member had halted already.
    fn halt_locked(&self, mut inside: MutexGuard<MemberDriverState<S>>, error: Error) -> Error {
        let error = inside.running.as_ref().err().cloned().unwrap_or(error);
        inside.running = Err(error.clone());
        self.end_or_halt.notify_all();
        self.alarm.wake_by_ref();
        error
    }

    pub fn next_end(&self, timeout: Duration) -> Result<Option<End>> {
        let is_idle = |it: &mut MemberDriverState<S>| it.ends.is_empty() && it.running.is_ok();
        let waited = self
            .end_or_halt
            .wait_timeout_while(self.lock(), timeout, is_idle);
        let (mut inside, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match inside.ends.pop_front() {
            None => inside.running.as_ref().map(|_| None).map_err(Error::clone),
            end => Ok(end),
        }
    }
}

fn panicked() -> Error {
    Error::new(ErrorCode::System, "the member has halted after a panic")
}
