//! What both kinds of sequencer have: the hold on the directory, the socket, the background threads,
//! and the order in which all of that stops.

use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TrySendError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use embarcadero_shm::{Bell, Region};
use nix::sys::socket::{Shutdown, shutdown};

use super::admin::{Admin, Clerk};
use super::agents::Crew;
use super::assembly::{Assembly, Remains};
use super::clock::Clock;
use super::settings::{Profile, Settings, Values};
use super::store::{Archivist, Indexer, Scribe};
use super::topology::Topology;
use super::warden;
use crate::broker::Backend;
use crate::client::Stopwatch;
use crate::client::admin::SOCKET;
use crate::journal::{Directory, Exclusive, PlainSpool, Spool, UringSpool};
use crate::sys::{self, Idler, Shared};
use crate::{Error, Log, Result};

/// How long a stop waits for a reliable reader or a full disk that keeps the lanes from being drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it then waits for clients to let go of the region, whose memory the next server needs.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);
/// How often the scribe adds to the next group while one is on its way to the disk.
const GATHER_EVERY: Duration = Duration::from_millis(1);
/// Calls that wait for their turn, each with a descriptor. Any more are refused.
const WAITING_CALLS: usize = 256;

/// Stops all of a node's threads.
#[derive(Default)]
struct Halt {
    is_raised: AtomicBool,
    failure: OnceLock<Error>,
}

/// Halts the whole node when any of its threads ends.
struct HaltOnExit(Arc<Halt>);

impl Drop for HaltOnExit {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self
                .0
                .failure
                .set(Error::system("go on")("a thread of the sequencer has panicked"));
        }
        self.0.is_raised.store(true, Relaxed);
    }
}

/// The directory's lock and its socket.
struct Door {
    directory: Arc<Directory>,
    listener: Arc<UnixListener>,
    _lock: Exclusive,
}

impl Door {
    fn open(dir: &Path, mode: u32) -> Result<Self> {
        let directory = Arc::new(Directory::create(dir, mode)?);
        let (lock, socket) = (directory.lock()?, directory.short_path(SOCKET));
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)
            .and_then(|listener| {
                fs::set_permissions(&socket, Permissions::from_mode(mode)).map(|()| listener)
            })
            .map_err(Error::file("listen on", &dir.join(SOCKET)))?;
        Ok(Self { directory, listener: Arc::new(listener), _lock: lock })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.directory.short_path(SOCKET));
    }
}

pub struct Node {
    pub log: Log,
    pub region: Region,
    pub clock: Clock,
    pub topology: Topology,
    /// How the journal is written, if there is one.
    pub backend: Option<&'static str>,
    /// The cores to which all threads keep that are not pinned. With none, they run on any.
    pub spare_cores: Vec<usize>,
    pub(super) admin: Arc<Admin>,
    halt: Arc<Halt>,
    bells: Vec<Bell>,
    threads: Vec<JoinHandle<()>>,
    keepers: Option<(Shared<Scribe>, Shared<Archivist>)>,
    /// `None` once it has stopped.
    remains: Option<Remains>,
    door: Door,
}

fn spool(settings: &Values) -> Result<Box<dyn Spool>> {
    match (settings.journal && settings.backend != Some(Backend::Poll)).then(UringSpool::new) {
        Some(Ok(spool)) => return Ok(Box::new(spool)),
        Some(Err(why)) if settings.backend.is_some() => {
            return Err(Error::system("use io_uring")(why).with_help("set io.backend=auto"));
        }
        Some(Err(why)) => tracing::info!("not using io_uring: {why}"),
        None => {}
    }
    Ok(Box::new(PlainSpool::default()))
}

impl Node {
    /// Returns the crews too, for the caller to run: the topology's, then the shadow's.
    pub fn start(dir: &Path, settings: &Settings) -> Result<(Self, Vec<Crew>)> {
        let (values, clock, halt) = (settings.values(), Clock::new(), Arc::<Halt>::default());
        Topology::plan(&values, &sys::cores::allowed())?;
        // Before recovery, so that clients can tell a server that is starting from none.
        let door = Door::open(dir, values.mode.0)?;
        let Assembly {
            crews,
            desk,
            window,
            mut warden,
            keepers,
            indexer,
            registry,
            tokens,
            topology,
            remains,
        } = Assembly::start(door.directory.clone(), settings, spool(&values)?, clock.now().time)?;
        let (region, listener) = (remains.region.clone(), door.listener.clone());
        let mut spare_cores = Vec::new();
        if values.profile == Profile::Dedicated {
            spare_cores = sys::cores::allowed();
            spare_cores.retain(|&core| topology.threads.iter().all(|thread| thread.core != core));
            if let Err(error) = region.lock_memory() {
                tracing::warn!(%error, "cannot lock the region, so it may be swapped out; raise `ulimit -l`, or use huge pages");
            }
        }
        let is_running = {
            let halt = halt.clone();
            Box::new(move || !halt.is_raised.load(Relaxed))
        };
        let admin = Arc::new(Admin {
            desk: Shared::new(desk),
            window: Shared::new(window),
            clerk: Clerk { region: region.clone(), is_running },
            registry,
            mark: Shared::new(tokens),
            clock: clock.clone(),
            settings: settings.to_string(),
        });
        let mut node = Self {
            log: Log::on(door.directory.clone(), Stopwatch::real()),
            bells: crews
                .iter()
                .map(|crew| crew.bell.clone())
                .chain([region.progress_bell()])
                .collect(),
            region,
            clock: clock.clone(),
            topology,
            spare_cores,
            backend: keepers.as_ref().map(|(scribe, _)| scribe.backend()),
            admin: admin.clone(),
            halt,
            threads: Vec::new(),
            keepers: keepers
                .map(|(scribe, archivist)| (Shared::new(scribe), Shared::new(archivist))),
            remains: Some(remains),
            door,
        };
        node.log.local()?.remember(&node.region);
        let late = admin.clone();
        node.spawn("emb-warden", move || {
            // A change that its caller has given up waiting for may have come through since.
            late.announce_tokens();
            clock.follow_wall_clock();
            warden.patrol(clock.now().tick);
            thread::park_timeout(warden::ROUND);
            Ok(())
        })?;
        let ((queue, waiting), clerk) = (mpsc::sync_channel(WAITING_CALLS), admin.clone());
        // A caller that has gone away needs no answer.
        node.spawn("emb-admin", move || {
            match listener.accept().map(|(socket, _)| admin.receive(socket)) {
                Ok(Ok(Some(call))) => {
                    if let Err(TrySendError::Full(call)) = queue.try_send(call) {
                        let _ = call.turn_away();
                    }
                }
                Ok(_) => {}
                Err(_) => thread::park_timeout(warden::ROUND),
            }
            Ok(())
        })?;
        node.spawn("emb-clerk", move || {
            let _ = waiting.recv().map(|call| clerk.serve(call));
            Ok(())
        })?;
        node.spawn_keepers()?;
        indexer.map_or(Ok(()), |indexer| node.spawn_indexer(indexer)).map(|()| (node, crews))
    }

    fn spawn_indexer(&mut self, mut indexer: Indexer) -> Result<()> {
        let clock = self.clock.clone();
        self.spawn("emb-indexer", move || {
            if !indexer.step(clock.now())? {
                thread::park_timeout(Archivist::ROUND);
            }
            Ok(())
        })
    }

    fn spawn_keepers(&mut self) -> Result<()> {
        let Some((scribe, archivist)) = self.keepers.clone() else { return Ok(()) };
        let (clock, bell, mut idler) =
            (self.clock.clone(), self.region.progress_bell(), Idler::new(false));
        self.spawn("emb-journal", move || {
            let mut scribe = scribe.lock();
            let step = || {
                scribe
                    .step(clock.now(), GATHER_EVERY)
                    .map(|worked| worked.then_some(()))
                    .transpose()
            };
            idler.wait(&bell, Archivist::ROUND, step).unwrap_or(Ok(()))
        })?;
        // Recovery, like a snapshot, leaves a large heap behind.
        let (clock, mut was_busy) = (self.clock.clone(), true);
        self.spawn("emb-archivist", move || {
            let is_busy = archivist.lock().step(clock.now())?;
            if std::mem::replace(&mut was_busy, is_busy) && !is_busy {
                sys::heap::trim();
            }
            if !is_busy {
                thread::park_timeout(Archivist::ROUND);
            }
            Ok(())
        })
    }

    /// Starts a thread that does `round` again and again, until that fails or the node halts.
    pub fn spawn(
        &mut self,
        name: &str,
        mut round: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (halt, cores) = (HaltOnExit(self.halt.clone()), self.spare_cores.clone());
        self.threads.push(sys::spawn(name, move || {
            let halt = halt;
            sys::cores::confine(sys::cores::THIS_THREAD, &cores);
            while !halt.0.is_raised.load(Relaxed) {
                if let Err(error) = round() {
                    let _ = halt.0.failure.set(error);
                    return;
                }
            }
        })?);
        Ok(())
    }

    /// The failure that has halted it, if one has.
    pub fn check(&self) -> Result<()> {
        self.halt.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Lets the crews commit what has been published. They run during each `pause`.
    pub fn drain(&self, pause: impl FnMut()) {
        if !self.halt.is_raised.load(Relaxed) && !self.admin.drain(DRAIN_TIMEOUT, pause) {
            tracing::warn!(
                "stopping with batches still in their lanes; their publishers keep them"
            );
        }
    }

    /// After a failure the journal is not touched again, and the region stays for the next server.
    pub fn stop(&mut self) -> Result<()> {
        self.halt.is_raised.store(true, Relaxed);
        self.bells.iter().for_each(Bell::ring);
        let _ = shutdown(self.door.listener.as_raw_fd(), Shutdown::Both);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            // If it panicked, it has said so already.
            let _ = thread.join();
        }
        let Some(remains) = self.remains.take() else { return Ok(()) };
        let Some((scribe, archivist)) = self.keepers.take() else {
            return remains.close(None).and(self.check());
        };
        self.check()?;
        remains.close(Some((&mut scribe.lock(), &archivist.lock())))?;
        let since = Instant::now();
        while self.region.is_shared() && since.elapsed() < RELEASE_TIMEOUT {
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::error!("{error}");
        }
    }
}
