//! A lone server inside a program: on threads of its own, or stepped by the caller.

use std::path::Path;

use embarcadero_client::Log;
use embarcadero_protocol::{ClockReading, Error, Result};
use embarcadero_shm::fork::NoDropAfterFork;

use crate::pipeline::{ThreadAgents, ThreadKind};
use crate::server::{Server, StartedServer};
use crate::settings::Settings;
use crate::startup::ServerRole;
use crate::stop_cause::AgentStopCause;

/// A sequencer on pinned threads of its own. It serves its directory exactly as
/// `embarcadero serve` does. Dropping it [`stop`](Self::stop)s it, except in a forked child.
///
/// ```
/// use embarcadero::{Sequencer, Settings};
/// # let dir = tempfile::tempdir()?;
/// let sequencer = Sequencer::start(&dir, &Settings::default().with("region.size", "16MiB")?)?;
/// let mut publisher = sequencer.log().publisher().open()?;
/// publisher.send(b"hello")?;
/// assert_eq!(publisher.close()?.records, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Sequencer {
    pub(crate) server: NoDropAfterFork<Server>,
}

/// A sequencer that orders only while the caller [`step`](Self::step)s it, so that it can share a
/// thread with the program's own event loop. Background threads still write the journal, answer
/// administrative calls and look for dead clients.
///
/// ```
/// use embarcadero::{Settings, SteppedSequencer};
/// # let dir = tempfile::tempdir()?;
/// let settings = Settings::default().with("region.size", "16MiB")?;
/// let mut sequencer = SteppedSequencer::start(&dir, &settings)?;
/// let mut publisher = sequencer.log().publisher().start()?;
/// publisher.try_send(b"hello")?;
/// while publisher.try_flush()?.is_none() {
///     sequencer.step();
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SteppedSequencer {
    agent_groups: NoDropAfterFork<Vec<ThreadAgents>>,
    server: NoDropAfterFork<Server>,
}

impl Sequencer {
    /// Recovers the log in `dir` and serves it. If `dir` has no log, this begins a new one.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let server = start_lone_server(dir.as_ref(), settings)?.spawn_sequencer()?;
        Ok(Self {
            server: NoDropAfterFork::new(server),
        })
    }

    /// The log that this sequencer serves.
    pub fn log(&self) -> Log {
        self.server.log.clone()
    }

    /// Returns the failure that has halted the sequencer, if one has: a failed sync, or a thread's
    /// panic. Clients then wait until this sequencer is dropped and another one starts.
    pub fn check(&self) -> Result<()> {
        require_owning_process(&self.server)?;
        self.server.check().map_err(into_failure)
    }

    /// Commits what has been published, makes it durable, and removes the region.
    pub fn stop(mut self) -> Result<()> {
        require_owning_process(&self.server)?;
        self.server.stop().map_err(into_failure)
    }

    /// Which stages run on which cores, for people to read.
    pub fn topology(&self) -> impl std::fmt::Display {
        &self.server.topology
    }
}

impl SteppedSequencer {
    /// Recovers the log in `dir`. If `dir` has no log, this begins a new one.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let mut started = start_lone_server(dir.as_ref(), settings)?;
        let never_blocks = |group: &mut ThreadAgents| group.kind != ThreadKind::KeyLookup;
        let stepped = started.agent_groups.extract_if(.., never_blocks).collect();
        Ok(Self {
            agent_groups: NoDropAfterFork::new(stepped),
            server: NoDropAfterFork::new(started.spawn_sequencer()?),
        })
    }

    /// The log that this sequencer serves.
    pub fn log(&self) -> Log {
        self.server.log.clone()
    }

    /// See [`Sequencer::check`].
    pub fn check(&self) -> Result<()> {
        require_owning_process(&self.server)?;
        self.server.check().map_err(into_failure)
    }

    /// Does a bounded piece of work without blocking, and returns whether there was any. Call it
    /// every few milliseconds even when there is no work, since it also keeps the heartbeat and
    /// runs the timers.
    pub fn step(&mut self) -> bool {
        self.server.owner().is_current() && self.step_at(self.server.clock.now())
    }

    /// Steps every agent at a time that the caller chooses.
    #[doc(hidden)]
    pub fn step_at(&mut self, now: ClockReading) -> bool {
        step_all(&mut self.agent_groups, now)
    }

    /// Steps only the agent with this index, if there is one.
    #[doc(hidden)]
    pub fn step_agent(&mut self, index: usize) -> bool {
        let groups = self.agent_groups.iter_mut();
        let agent = groups.flat_map(|group| &mut group.agents).nth(index);
        agent.is_some_and(|agent| agent.step(self.server.clock.now()))
    }
}

impl Drop for SteppedSequencer {
    fn drop(&mut self) {
        if self.server.owner().is_current() {
            self.server.drain(|| {
                step_all(&mut self.agent_groups, self.server.clock.now());
            });
        }
    }
}

fn start_lone_server(dir: &Path, settings: &Settings) -> Result<StartedServer> {
    let started = Server::start(&ServerRole::Lone, dir, None, settings, || Ok(false))?;
    Ok(started.expect("nothing cancels this start"))
}

/// Fails in a forked child.
fn require_owning_process(server: &NoDropAfterFork<Server>) -> Result<()> {
    server.owner().require_current().map_err(Error::inherited)
}

fn into_failure(cause: AgentStopCause) -> Error {
    match cause {
        AgentStopCause::Failed(error) => error,
        AgentStopCause::Restart(reason) => {
            unreachable!("a lone server never restarts, but {reason}")
        }
    }
}

fn step_all(groups: &mut [ThreadAgents], now: ClockReading) -> bool {
    let mut has_worked = false;
    for group in groups {
        has_worked |= group.step(now);
    }
    has_worked
}
