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
use embarcadero_io::Stopwatch;
use embarcadero_protocol::{Error, ErrorCode, Result, Tick};

use crate::ledger::{Ledger, Sheaf};
use crate::machine::{Append, Effect, Machine};
use crate::mesh::{Alarm, Mesh};
use crate::{End, State};

/// How long an idle member sleeps. It wakes only to close connections that never authenticated.
const NAP: Duration = Duration::from_secs(1);
/// The lock is not fair. A thread that has kept it for the first of these times leaves it to others for the second.
const COURTESY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_micros(100));

/// The parts of a member that are dropped when it halts.
pub struct Running<S> {
    pub machine: Machine<S>,
    pub mesh: Mesh,
    appends: Sender<Append>,
    /// Why the last append failed. `None` if it only lost a race, or a record has been read since.
    pub trouble: Option<Error>,
}

struct Inside<S> {
    running: Result<Running<S>>,
    ends: VecDeque<End>,
    is_napping: bool,
}

/// Shares a member's state machine between its threads and the program's.
pub struct Driver<S> {
    inside: Mutex<Inside<S>>,
    has_news: Condvar,
    alarm: Arc<Alarm>,
    stopwatch: Stopwatch,
}

impl<S: State> Driver<S> {
    /// Starts the threads. The reader's thread also calls `chore`, many times a second.
    pub fn start(
        machine: Machine<S>,
        mesh: Mesh,
        ledger: Ledger,
        chore: impl Fn() + Send + 'static,
    ) -> Result<Arc<Self>> {
        let reader = ledger.reader(machine.state().1).follow().open()?;
        let ((appends, queue), alarm) = (mpsc::channel(), mesh.alarm.clone());
        let running = Ok(Running {
            machine,
            mesh,
            appends,
            trouble: None,
        });
        let inside = Mutex::new(Inside {
            running,
            ends: VecDeque::new(),
            is_napping: false,
        });
        let driver = Arc::new(Self {
            inside,
            has_news: Condvar::new(),
            alarm,
            stopwatch: Stopwatch::real(),
        });
        driver.spawn("emb-group", Self::converse);
        driver.spawn("emb-group-reader", |it| it.follow(reader, chore));
        driver.spawn("emb-group-writer", move |it| {
            ledger.append_all(&queue, |run, error| it.note_stop(run, error));
            Ok(())
        });
        driver.look(|_| ()).map(|()| driver)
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

    fn converse(&self) -> Result<()> {
        loop {
            let has_more = self.tell(|Running { machine, mesh, .. }, now| {
                mesh.poll(now, |from, message| machine.receive(from, message, now))
            })?;
            if !has_more {
                let mut inside = self.lock();
                let patience = inside
                    .running
                    .as_ref()
                    .map_err(Error::clone)?
                    .machine
                    .patience();
                inside.is_napping = patience.is_none();
                drop(inside);
                self.alarm.wait(patience.unwrap_or(NAP));
            }
        }
    }

    fn follow(&self, mut reader: Reader, chore: impl Fn()) -> Result<()> {
        let mut sheaf = Sheaf::default();
        loop {
            chore();
            match sheaf.refill(&mut reader)? {
                true => self.tell(|it, now| {
                    let has_time = || self.stopwatch.now() < now + COURTESY.0;
                    while sheaf.show_next(&mut it.machine, now) && has_time() {}
                    it.trouble = None;
                })?,
                false => self.look(|_| ())?,
            }
        }
    }

    fn note_stop(&self, run: u64, error: Error) {
        let is_race = matches!(
            error.code(),
            ErrorCode::SequenceMismatch | ErrorCode::IdempotencyKeyReused
        );
        // This fails only if the member has halted, and then the failure no longer matters.
        let _ = self.tell(|it, now| {
            it.machine.stopped(run, now);
            it.trouble = (!is_race).then(|| error.within("cannot append"));
        });
    }

    fn lock(&self) -> MutexGuard<'_, Inside<S>> {
        self.inside.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn look<T>(&self, at: impl FnOnce(&Running<S>) -> T) -> Result<T> {
        self.lock().running.as_ref().map(at).map_err(Error::clone)
    }

    /// Gives the machine an input, steps it, and carries out its effects. A panic halts the member.
    pub fn tell<T>(&self, news: impl FnOnce(&mut Running<S>, Tick) -> T) -> Result<T> {
        let mut inside = self.lock();
        let Inside {
            running,
            ends,
            is_napping,
        } = &mut *inside;
        let (it, known) = (running.as_mut().map_err(|error| error.clone())?, ends.len());
        let now = self.stopwatch.now();
        let told = catch_unwind(AssertUnwindSafe(|| {
            let told = news(it, now);
            for effect in it.machine.step(|| self.stopwatch.now()) {
                match effect {
                    Effect::Send(to, message) => it.mesh.outbound.send(to, &message, now),
                    Effect::Append(append) => drop(it.appends.send(append)),
                    Effect::End(end) => ends.push_back(end),
                }
            }
            told
        }));
        let Ok(told) = told else {
            return Err(self.halt_inside(inside, panicked()));
        };
        it.mesh.outbound.flush();
        if *is_napping && it.machine.patience().is_some() {
            *is_napping = false;
            self.alarm.wake_by_ref();
        }
        if ends.len() > known {
            self.has_news.notify_all();
        }
        drop(inside);
        if self.stopwatch.now() >= now + COURTESY.0 {
            std::thread::sleep(COURTESY.1);
        }
        Ok(told)
    }

    /// Closes the member's sockets, and makes its threads exit.
    pub fn halt(&self, error: Error) {
        self.halt_inside(self.lock(), error);
    }

    /// Returns the error of the first halt, which is `error` unless the member had halted already.
    fn halt_inside(&self, mut inside: MutexGuard<Inside<S>>, error: Error) -> Error {
        let error = inside.running.as_ref().err().cloned().unwrap_or(error);
        inside.running = Err(error.clone());
        self.has_news.notify_all();
        self.alarm.wake_by_ref();
        error
    }

    pub fn next_end(&self, timeout: Duration) -> Result<Option<End>> {
        let is_idle = |it: &mut Inside<S>| it.ends.is_empty() && it.running.is_ok();
        let waited = self
            .has_news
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
