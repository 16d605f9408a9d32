//! What every kind of server has: the hold on the directory, the socket, the background threads, and the order
//! in which all of that stops.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::{Idler, Shared, Stopwatch};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{PlainSpool, Spool, UringSpool};

use crate::admin::{Admin, Backlogs, Clerk};
use crate::assembly::{Assembly, Remains, Staff};
use crate::broker::{Backend, DescriptorUser};
use crate::clock::Clock;
use crate::committee::Steward;
use crate::door::Door;
use crate::persistence::{Archivist, Indexer, Scribe};
use crate::pipeline::{Crew, Pipeline};
use crate::settings::{Profile, Settings, Values};
use crate::threads::Threads;
use crate::topology::Topology;
use crate::warden;

/// How long a stop waits for a reliable reader or a full disk that keeps the lanes from being drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it then waits for clients to let go of the region, whose memory the next server needs.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);
/// How often the scribe adds to the next group while one is on its way to the disk.
const GATHER_EVERY: Duration = Duration::from_millis(1);
/// Calls that wait for their turn, each with a descriptor. Any more are refused.
const WAITING_CALLS: usize = 256;

/// The program around a member or a follower, which may start many times in it.
pub trait Host {
    /// It has started, or has started over.
    fn started(&mut self, node: &Node);
    /// Says whether it is to stop, or fails. This is called often.
    fn is_stopping(&mut self) -> Result<bool>;
}

pub struct Node {
    pub log: Log,
    pub region: Region,
    pub clock: Clock,
    pub topology: Topology,
    /// How the journal is written, if there is one.
    pub backend: Option<&'static str>,
    pub threads: Threads,
    pub(super) admin: Arc<Admin>,
    keepers: Option<(Shared<Scribe>, Shared<Archivist>)>,
    /// `None` once it has stopped.
    remains: Option<Remains>,
    door: Door,
}

pub(super) fn spool(settings: &Values) -> Result<Box<dyn Spool>> {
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
    /// A lone server. Returns its crews too, for the caller to run.
    pub fn start(dir: &Path, settings: &Settings) -> Result<(Self, Vec<Crew>)> {
        let (values, clock) = (settings.values(), Clock::new());
        values.roster()?;
        values.require_address_space_for_new_region()?;
        Topology::plan(&values, &embarcadero_io::cores::allowed())?;
        // Before recovery, so that clients can tell a server that is starting from none.
        let door = Door::open(dir, values.mode.0)?;
        let assembly = Assembly::start(
            door.directory.clone(),
            settings,
            spool(&values)?,
            clock.now().time,
        )?;
        let log = Log::on(door.for_clients.clone(), Stopwatch::real());
        Self::run(door, assembly, log, settings, clock)
    }

    /// Gives an assembly its threads, but for the crews'.
    pub(super) fn run(
        door: Door,
        Assembly {
            pipeline,
            staff,
            topology,
            mut remains,
        }: Assembly,
        log: Log,
        settings: &Settings,
        clock: Clock,
    ) -> Result<(Self, Vec<Crew>)> {
        let Staff {
            mut warden,
            keepers,
            indexer,
            registry,
            tokens,
            ..
        } = staff;
        let (crews, office) = pipeline
            .map(|Pipeline { crews, office }| (crews, office))
            .unzip();
        let (region, listener) = (remains.region.clone(), door.listener.clone());
        if settings.values().has_reduced_sizes() {
            let sizes = settings.values().sizes();
            tracing::info!("the process's memory or address space allows only {sizes}");
        }
        let mut spare_cores = Vec::new();
        if settings.values().profile == Profile::Dedicated {
            spare_cores = embarcadero_io::cores::allowed();
            spare_cores.retain(|&core| topology.threads.iter().all(|thread| thread.core != core));
            if let Err(error) = region.lock_memory() {
                tracing::warn!(%error, "cannot lock the region, so it may be swapped out; raise `ulimit -l`, or use huge pages");
            }
        }
        let mut threads = Threads::new(spare_cores);
        threads.bells.push(region.progress_bell());
        let admin = Arc::new(Admin {
            office: Shared::new(office),
            heir: remains
                .steward()
                .map(|steward| steward.heir())
                .unwrap_or_default(),
            clerk: Clerk {
                region: region.clone(),
                is_running: threads.probe(),
            },
            registry,
            catalog: keepers.as_ref().map(|(_, archivist)| archivist.catalog()),
            backlogs: Backlogs::new(remains.disk.clone()),
            mark: Shared::new(tokens),
            clock: clock.clone(),
            settings: settings.to_string(),
        });
        let mut node = Self {
            log,
            region,
            clock: clock.clone(),
            topology,
            backend: keepers.as_ref().map(|(scribe, _)| scribe.backend()),
            admin: admin.clone(),
            threads,
            keepers: keepers
                .map(|(scribe, archivist)| (Shared::new(scribe), Shared::new(archivist))),
            remains: Some(remains),
            door,
        };
        node.log.local()?.remember(&node.region);
        let late = admin.clone();
        node.threads.spawn("emb-warden", move || {
            // A change that its caller has given up waiting for may have come through since.
            late.announce_tokens();
            clock.follow_wall_clock();
            warden.patrol(clock.now().tick);
            thread::park_timeout(warden::ROUND);
            Ok(())
        })?;
        let ((queue, waiting), clerk) = (mpsc::sync_channel(WAITING_CALLS), admin.clone());
        // A caller that has gone away needs no answer.
        node.threads.spawn("emb-admin", move || {
            match listener.accept().map(|socket| admin.receive(socket)) {
                Ok(Ok(Some(call))) => {
                    let Some(descriptor) = DescriptorUser::Call.budget().take(1) else {
                        let _ = call.turn_away();
                        return Ok(());
                    };
                    if let Err(TrySendError::Full((call, _))) = queue.try_send((call, descriptor)) {
                        let _ = call.turn_away();
                    }
                }
                Ok(_) => {}
                Err(_) => thread::park_timeout(warden::ROUND),
            }
            Ok(())
        })?;
        node.threads.spawn("emb-clerk", move || {
            let _ = waiting.recv().map(|(call, _descriptor)| clerk.serve(call));
            Ok(())
        })?;
        node.spawn_keepers()?;
        indexer
            .map_or(Ok(()), |indexer| node.spawn_indexer(indexer))
            .map(|()| (node, crews.unwrap_or_default()))
    }

    fn spawn_indexer(&mut self, mut indexer: Indexer) -> Result<()> {
        let clock = self.clock.clone();
        self.threads.spawn("emb-indexer", move || {
            if !indexer.step(clock.now())? {
                thread::park_timeout(Archivist::ROUND);
            }
            Ok(())
        })
    }

    fn spawn_keepers(&mut self) -> Result<()> {
        let Some((scribe, archivist)) = self.keepers.clone() else {
            return Ok(());
        };
        let (clock, mut idler) = (self.clock.clone(), Idler::new(false));
        self.threads.spawn("emb-journal", move || {
            let mut scribe = scribe.lock();
            let vigil = scribe.vigil();
            let step = || {
                scribe
                    .step(clock.now(), GATHER_EVERY)
                    .map(|worked| worked.then_some(()))
                    .transpose()
            };
            vigil
                .wait(&mut idler, Archivist::ROUND, step)
                .unwrap_or(Ok(()))
        })?;
        // Recovery, like a snapshot, leaves a large heap behind.
        let (clock, mut was_busy) = (self.clock.clone(), true);
        self.threads.spawn("emb-archivist", move || {
            let is_busy = archivist.lock().step(clock.now())?;
            if std::mem::replace(&mut was_busy, is_busy) && !is_busy {
                embarcadero_io::heap::trim();
            }
            if !is_busy {
                thread::park_timeout(Archivist::ROUND);
            }
            Ok(())
        })
    }

    /// A member's.
    pub(super) fn steward(&mut self) -> &mut Steward {
        self.remains
            .as_mut()
            .and_then(Remains::steward)
            .expect("it is a member, and runs")
    }

    /// The failure that has halted it, if one has.
    pub fn check(&self) -> Result<()> {
        self.threads.check()
    }

    /// Lets the crews commit what has been published. They run during each `pause`.
    pub fn drain(&self, pause: impl FnMut()) {
        if (self.admin.clerk.is_running)() && !self.admin.drain(DRAIN_TIMEOUT, pause) {
            tracing::warn!(
                "stopping with batches still in their lanes; their publishers keep them"
            );
        }
    }

    /// After a failure the journal is not touched again, and the region stays for the next server.
    pub fn stop(&mut self) -> Result<()> {
        self.threads.stop(|| self.door.listener.stop());
        let Some(remains) = self.remains.take() else {
            return Ok(());
        };
        let Some((scribe, archivist)) = self.keepers.take() else {
            return remains.close(None).and(self.check());
        };
        self.check()?;
        remains.close(Some((&mut scribe.lock(), &archivist.lock())))?;
        // A member's fellows and its own brokers may well have it mapped.
        let (since, is_alone) = (Instant::now(), self.region.member().is_none());
        while is_alone && self.region.is_shared() && since.elapsed() < RELEASE_TIMEOUT {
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
