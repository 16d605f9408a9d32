//! A sequencer inside a program: on threads of its own, or stepped by the caller.

use std::path::Path;

use embarcadero_client::Log;
use embarcadero_protocol::{ClockReading, Error, Result};
use embarcadero_shm::fork::ProcessBound;

use crate::pipeline::{AgentGroup, ShardQueryClient};
use crate::runner::Server;
use crate::settings::Settings;
use crate::stop_cause::StopCause;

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
    #[doc(hidden)]
    pub server: ProcessBound<Server>,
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
    agent_groups: ProcessBound<Vec<AgentGroup>>,
    server: ProcessBound<Server>,
}

impl Sequencer {
    /// Serves the log in `dir`, recovering it first. With none there, it begins one.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let (mut node, crews) = Server::start(dir.as_ref(), settings)?;
        node.threads
            .spawn_pipeline(crews, &node.topology, &settings.resolve(), &node.clock)?;
        Ok(Self {
            server: ProcessBound::new(node),
        })
    }

    /// The log that it serves.
    pub fn log(&self) -> Log {
        self.server.log.clone()
    }

    /// The failure that has halted it, if one has: a failed sync, or a thread's panic. Its clients
    /// then wait for it to be dropped, and for another to start.
    pub fn check(&self) -> Result<()> {
        self.server
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.server.check().map_err(into_failure)
    }

    /// Commits what has been published, makes it durable, and removes the region.
    pub fn stop(mut self) -> Result<()> {
        self.server
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.server.drain(ShardQueryClient::sleep_briefly);
        self.server.stop().map_err(into_failure)
    }

    /// Which stages run on which cores, for people to read.
    pub fn topology(&self) -> impl std::fmt::Display {
        &self.server.topology
    }
}

impl Drop for Sequencer {
    fn drop(&mut self) {
        if self.server.owner().is_current() {
            self.server.drain(ShardQueryClient::sleep_briefly);
        }
    }
}

impl SteppedSequencer {
    /// Recovers the log in `dir`, or begins one.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let (node, crews) = Server::start(dir.as_ref(), settings)?;
        Ok(Self {
            agent_groups: ProcessBound::new(crews),
            server: ProcessBound::new(node),
        })
    }

    /// The log that it serves.
    pub fn log(&self) -> Log {
        self.server.log.clone()
    }

    /// See [`Sequencer::check`].
    pub fn check(&self) -> Result<()> {
        self.server
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.server.check().map_err(into_failure)
    }

    /// Does a bounded piece of work without blocking, and says whether there was any. Call it every
    /// few milliseconds even when there is none: it is also the heartbeat, and the timers.
    pub fn step(&mut self) -> bool {
        self.server.owner().is_current() && self.step_at(self.server.clock.now())
    }

    #[doc(hidden)]
    pub fn step_at(&mut self, now: ClockReading) -> bool {
        step_all(&mut self.agent_groups, now)
    }

    #[doc(hidden)]
    pub fn step_agent(&mut self, index: usize) -> bool {
        let agent = self
            .agent_groups
            .iter_mut()
            .flat_map(|crew| &mut crew.agents)
            .nth(index);
        agent.is_some_and(|agent| agent.step(self.server.clock.now()))
    }
}

fn into_failure(cause: StopCause) -> Error {
    match cause {
        StopCause::Failed(error) => error,
        StopCause::Restart(reason) => unreachable!("a lone server never restarts, but {reason}"),
    }
}

fn step_all(crews: &mut [AgentGroup], now: ClockReading) -> bool {
    crews
        .iter_mut()
        .fold(false, |worked, crew| crew.step(now) | worked)
}

impl Drop for SteppedSequencer {
    fn drop(&mut self) {
        let Self {
            agent_groups: crews,
            server: node,
        } = self;
        if node.owner().is_current() {
            node.drain(|| _ = step_all(crews, node.clock.now()));
        }
    }
}
