//! A sequencer inside a program: on threads of its own, or stepped by the caller.

use std::path::Path;

use embarcadero_client::Log;
use embarcadero_protocol::{Error, Now, Result};
use embarcadero_shm::fork::ProcessBound;

use crate::pipeline::{Crew, Desk};
use crate::runner::Node;
use crate::settings::Settings;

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
    pub node: ProcessBound<Node>,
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
    crews: ProcessBound<Vec<Crew>>,
    node: ProcessBound<Node>,
}

impl Sequencer {
    /// Serves the log in `dir`, recovering it first. With none there, it begins one.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let (mut node, crews) = Node::start(dir.as_ref(), settings)?;
        node.threads
            .run(crews, &node.topology, &settings.values(), &node.clock)?;
        Ok(Self {
            node: ProcessBound::new(node),
        })
    }

    /// The log that it serves.
    pub fn log(&self) -> Log {
        self.node.log.clone()
    }

    /// The failure that has halted it, if one has: a failed sync, or a thread's panic. Its clients
    /// then wait for it to be dropped, and for another to start.
    pub fn check(&self) -> Result<()> {
        self.node
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.node.check()
    }

    /// Commits what has been published, makes it durable, and removes the region.
    pub fn stop(mut self) -> Result<()> {
        self.node
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.node.drain(Desk::nap);
        self.node.stop()
    }

    /// Which stages run on which cores, for people to read.
    pub fn topology(&self) -> impl std::fmt::Display {
        &self.node.topology
    }
}

impl Drop for Sequencer {
    fn drop(&mut self) {
        if self.node.owner().is_current() {
            self.node.drain(Desk::nap);
        }
    }
}

impl SteppedSequencer {
    /// Recovers the log in `dir`, or begins one.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let (node, crews) = Node::start(dir.as_ref(), settings)?;
        Ok(Self {
            crews: ProcessBound::new(crews),
            node: ProcessBound::new(node),
        })
    }

    /// The log that it serves.
    pub fn log(&self) -> Log {
        self.node.log.clone()
    }

    /// See [`Sequencer::check`].
    pub fn check(&self) -> Result<()> {
        self.node
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        self.node.check()
    }

    /// Does a bounded piece of work without blocking, and says whether there was any. Call it every
    /// few milliseconds even when there is none: it is also the heartbeat, and the timers.
    pub fn step(&mut self) -> bool {
        self.node.owner().is_current() && self.step_at(self.node.clock.now())
    }

    #[doc(hidden)]
    pub fn step_at(&mut self, now: Now) -> bool {
        step_all(&mut self.crews, now)
    }

    #[doc(hidden)]
    pub fn step_agent(&mut self, index: usize) -> bool {
        let agent = self
            .crews
            .iter_mut()
            .flat_map(|crew| &mut crew.agents)
            .nth(index);
        agent.is_some_and(|agent| agent.step(self.node.clock.now()))
    }
}

fn step_all(crews: &mut [Crew], now: Now) -> bool {
    crews
        .iter_mut()
        .fold(false, |worked, crew| crew.step(now) | worked)
}

impl Drop for SteppedSequencer {
    fn drop(&mut self) {
        let Self { crews, node } = self;
        if node.owner().is_current() {
            node.drain(|| _ = step_all(crews, node.clock.now()));
        }
    }
}
