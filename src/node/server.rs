//! A sequencer inside a program: on threads of its own, or stepped by the caller.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use embarcadero_shm::Bell;
use nix::sys::socket::{Shutdown, shutdown};

use super::admin::Admin;
use super::agents::{Crew, Desk, Pipeline, Wiring};
use super::clock::Clock;
use super::home::Home;
use super::settings::{Profile, Settings};
use super::topology::Topology;
use super::warden::{self, Vacancies, Warden};
use crate::protocol::Now;
use crate::sys::{self, Idler, cores};
use crate::{Error, Log, Result};

/// How long a stop waits for a reliable reader that keeps the lanes from being drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// A sequencer on pinned threads of its own. It serves its directory exactly as
/// `embarcadero serve` does. Dropping it commits what has been published, and removes the region.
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
    node: Node,
    topology: Topology,
}

/// A sequencer that orders only while the caller [`step`](Self::step)s it, so that it can share a
/// thread with the program's own event loop. Two background threads still answer administrative
/// calls and look for dead clients.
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
    // Before the node, so that clients hear of the stop before the region goes.
    crews: Vec<Crew>,
    node: Node,
}

/// What both kinds of sequencer have.
struct Node {
    log: Log,
    admin: Arc<Admin>,
    listener: Arc<UnixListener>,
    halt: Arc<AtomicBool>,
    bells: Vec<Bell>,
    threads: Vec<JoinHandle<()>>,
    _home: Home,
}

/// Halts the whole node when any of its threads ends, as one that panics does.
struct HaltOnExit(Arc<AtomicBool>);

impl Drop for HaltOnExit {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Node {
    /// Returns the crews too: the topology's, then the shadow's.
    fn start(dir: &Path, settings: &Settings) -> Result<(Self, Topology, Vec<Crew>)> {
        let values = settings.values();
        let topology = Topology::plan(&values, &cores::allowed())?;
        let home = Home::create(dir, &values)?;
        // Before the term starts, so that whoever finds the server can also call it.
        let listener = Arc::new(home.listen(values.mode.0)?);
        let (region, clock) = (home.region.clone(), Clock::new());
        let vacancies = Vacancies::new(&region);
        let wiring = Wiring {
            region: &region,
            settings: &values,
            topology: &topology,
            vacancies: &vacancies,
        };
        let Pipeline { mut crews, shadow, desk, pins } = wiring.build()?;
        crews.extend(shadow);
        let mut warden = Warden::new(region.clone(), vacancies, pins, clock.clone());
        let admin =
            Arc::new(Admin { desk: Mutex::new(desk), clock, settings: settings.to_string() });
        let mut node = Self {
            log: Log::new(&home.dir, region)?,
            admin: admin.clone(),
            listener: listener.clone(),
            halt: Arc::default(),
            bells: crews.iter().map(|crew| crew.bell.clone()).collect(),
            threads: Vec::new(),
            _home: home,
        };
        node.spawn("emb-warden", move || {
            warden.patrol();
            thread::park_timeout(warden::ROUND);
        })?;
        node.spawn("emb-admin", move || match listener.accept() {
            // A caller that has gone away needs no answer.
            Ok((socket, _)) => drop(admin.serve(&socket)),
            Err(_) => thread::park_timeout(warden::ROUND),
        })?;
        Ok((node, topology, crews))
    }

    /// Starts a thread that does `round` again and again until the node halts.
    fn spawn(&mut self, name: &str, mut round: impl FnMut() + Send + 'static) -> Result<()> {
        let halt = HaltOnExit(self.halt.clone());
        self.threads.push(sys::spawn(name, move || {
            let halt = halt;
            while !halt.0.load(Relaxed) {
                round();
            }
        })?);
        Ok(())
    }

    fn is_running(&self) -> bool {
        !self.halt.load(Relaxed)
    }

    fn drain(&self, pause: impl FnMut()) {
        if self.is_running() && !self.admin.drain(DRAIN_TIMEOUT, pause) {
            tracing::warn!(
                "stopping with batches still in their lanes; their publishers get them back"
            );
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.halt.store(true, Relaxed);
        self.bells.iter().for_each(Bell::ring);
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            // If it panicked, it has said so already.
            let _ = thread.join();
        }
    }
}

impl Crew {
    #[inline]
    fn step(&mut self, now: Now) -> bool {
        self.agents.iter_mut().fold(false, |worked, agent| agent.step(now) | worked)
    }
}

impl Sequencer {
    /// Begins a new log in `dir`, which is created if need be, and serves it.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let (mut node, topology, crews) = Node::start(dir.as_ref(), settings)?;
        let values = settings.values();
        for (index, mut crew) in crews.into_iter().enumerate() {
            let thread = topology.threads.get(index);
            let spin_only = values.profile == Profile::Dedicated && thread.is_some();
            let mut idler = Idler::new(crew.bell.clone(), spin_only);
            let (clock, park, mut unpinned) =
                (node.admin.clock.clone(), values.park(), thread.map(|it| it.core));
            node.spawn(&thread.map_or("emb-shadow".into(), |it| it.name()), move || {
                if let Some(core) = unpinned.take().filter(|&core| !cores::pin(core)) {
                    tracing::warn!("cannot pin a thread to core {core}, so it runs on any");
                }
                idler.wait(park, || crew.step(clock.now()).then_some(()));
            })?;
        }
        Ok(Self { node, topology })
    }

    /// The log that it serves.
    pub fn log(&self) -> Log {
        self.node.log.clone()
    }

    /// An error if one of its threads has panicked, which stops them all.
    pub fn check(&self) -> Result<()> {
        match self.node.is_running() {
            true => Ok(()),
            false => Err(Error::system("go on")("a thread of the sequencer has panicked")),
        }
    }

    /// Which stages run on which cores, for people to read.
    pub fn topology(&self) -> impl std::fmt::Display {
        &self.topology
    }
}

impl Drop for Sequencer {
    fn drop(&mut self) {
        self.node.drain(Desk::nap);
    }
}

impl SteppedSequencer {
    /// Begins a new log in `dir`, which is created if need be.
    pub fn start(dir: impl AsRef<Path>, settings: &Settings) -> Result<Self> {
        let (node, _, crews) = Node::start(dir.as_ref(), settings)?;
        Ok(Self { crews, node })
    }

    /// The log that it serves.
    pub fn log(&self) -> Log {
        self.node.log.clone()
    }

    /// Does a bounded piece of work without blocking, and says whether there was any. Call it every
    /// few milliseconds even when there is none: it is also the heartbeat, and the timers.
    pub fn step(&mut self) -> bool {
        self.step_at(self.node.admin.clock.now())
    }

    pub(crate) fn step_at(&mut self, now: Now) -> bool {
        step_all(&mut self.crews, now)
    }
}

fn step_all(crews: &mut [Crew], now: Now) -> bool {
    crews.iter_mut().fold(false, |worked, crew| crew.step(now) | worked)
}

impl Drop for SteppedSequencer {
    fn drop(&mut self) {
        let Self { crews, node } = self;
        node.drain(|| _ = step_all(crews, node.admin.clock.now()));
    }
}
