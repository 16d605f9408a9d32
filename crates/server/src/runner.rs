//! What every kind of server has: the hold on the directory, the socket, the background threads, and the order
//! in which all of that stops.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::IoBackend;
use embarcadero_io::{IdleStrategy, MonotonicClock, SharedMutex};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{PwriteBackend, UringWriteBackend, WriteBackend};

use crate::admin::{AdminService, AdminWriter, CursorBacklogCache};
use crate::broker::FileDescriptorClass;
use crate::clock::ServerClock;
use crate::committee::MemberController;
use crate::data_dir::DataDirLock;
use crate::liveness_monitor;
use crate::persistence::{IndexAgent, JournalAgent, SnapshotAgent};
use crate::pipeline::{AgentGroup, Pipeline};
use crate::server_core::{BackgroundAgents, Remains, ServerCore};
use crate::settings::{ResolvedSettings, Settings, TuningProfile};
use crate::stop_cause::StopCause;
use crate::thread_group::ThreadGroup;
use crate::topology::Topology;

/// How long a stop waits for a reliable reader or a full disk that keeps the lanes from being drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it then waits for clients to let go of the region, whose memory the next server needs.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);
/// How often the scribe adds to the next group while one is on its way to the disk.
const GATHER_EVERY: Duration = Duration::from_millis(1);
/// Calls that wait for their turn, each with a descriptor. Any more are refused.
const WAITING_CALLS: usize = 256;

/// The program around a member or a follower, which may start many times in it.
pub trait LifecycleHooks {
    /// It has started, or has started over.
    fn started(&mut self, node: &Server);
    /// Says whether it is to stop, or fails. This is called often.
    fn should_stop(&mut self) -> Result<bool>;
}

pub struct Server {
    pub log: Log,
    pub region: Region,
    pub clock: ServerClock,
    pub topology: Topology,
    /// How the journal is written, if there is one.
    pub journal_backend: Option<&'static str>,
    pub threads: ThreadGroup,
    pub(super) admin: Arc<AdminService>,
    keepers: Option<(SharedMutex<JournalAgent>, SharedMutex<SnapshotAgent>)>,
    /// `None` once it has stopped.
    remains: Option<Remains>,
    door: DataDirLock,
}

pub(super) fn new_write_backend(settings: &ResolvedSettings) -> Result<Box<dyn WriteBackend>> {
    match (settings.journal && settings.backend != Some(IoBackend::Poll))
        .then(UringWriteBackend::new)
    {
        Some(Ok(spool)) => return Ok(Box::new(spool)),
        Some(Err(why)) if settings.backend.is_some() => {
            return Err(Error::system("use io_uring")(why).with_help("set io.backend=auto"));
        }
        Some(Err(why)) => tracing::info!("not using io_uring: {why}"),
        None => {}
    }
    Ok(Box::new(PwriteBackend::default()))
}

impl Server {
    /// A lone server. Returns its crews too, for the caller to run.
    pub fn start(dir: &Path, settings: &Settings) -> Result<(Self, Vec<AgentGroup>)> {
        let values = settings.resolve();
        let clock = ServerClock::new();
        values.committee()?;
        values.require_address_space_for_new_region()?;
        Topology::plan(&values, &embarcadero_io::cores::allowed())?;
        // Before recovery, so that clients can tell a server that is starting from none.
        let door = DataDirLock::acquire(dir, values.mode.0)?;
        let assembly = ServerCore::start(
            door.disk.clone(),
            settings,
            new_write_backend(&values)?,
            clock.now().wall,
        )?;
        let log = Log::on_disk(door.client_directory.clone(), MonotonicClock::real());
        Self::run(door, assembly, log, settings, clock)
    }

    /// Gives an assembly its threads, but for the crews'.
    pub(super) fn run(
        door: DataDirLock,
        ServerCore {
            pipeline,
            staff,
            topology,
            mut remains,
        }: ServerCore,
        log: Log,
        settings: &Settings,
        clock: ServerClock,
    ) -> Result<(Self, Vec<AgentGroup>)> {
        let BackgroundAgents {
            mut warden,
            keepers,
            indexer,
            registry,
            tokens,
            ..
        } = staff;
        let (crews, office) = pipeline
            .map(
                |Pipeline {
                     agent_groups: crews,
                     queries: office,
                 }| (crews, office),
            )
            .unzip();
        let region = remains.region.clone();
        let listener = door.listener.clone();
        if settings.resolve().has_reduced_sizes() {
            let sizes = settings.resolve().sizes();
            tracing::info!("the process's memory or address space allows only {sizes}");
        }
        let mut spare_cores = Vec::new();
        if settings.resolve().profile == TuningProfile::Dedicated {
            spare_cores = embarcadero_io::cores::allowed();
            spare_cores.retain(|&core| topology.threads.iter().all(|thread| thread.core != core));
            if let Err(error) = region.lock_memory() {
                tracing::warn!(%error, "cannot lock the region, so it may be swapped out; raise `ulimit -l`, or use huge pages");
            }
        }
        let mut threads = ThreadGroup::new(spare_cores);
        threads.doorbells.push(region.progress_doorbell());
        let admin = Arc::new(AdminService {
            pipeline: SharedMutex::new(office),
            handover_target: remains
                .steward()
                .map(|steward| steward.heir())
                .unwrap_or_default(),
            writer: AdminWriter {
                region: region.clone(),
                is_running: threads.running_probe(),
            },
            metadata: registry,
            catalog: keepers.as_ref().map(|(_, archivist)| archivist.catalog()),
            backlogs: CursorBacklogCache::new(remains.disk.clone()),
            token_digest: SharedMutex::new(tokens),
            clock: clock.clone(),
            settings: settings.to_string(),
        });
        let mut node = Self {
            log,
            region,
            clock: clock.clone(),
            topology,
            journal_backend: keepers.as_ref().map(|(scribe, _)| scribe.backend_name()),
            admin: admin.clone(),
            threads,
            keepers: keepers
                .map(|(scribe, archivist)| (SharedMutex::new(scribe), SharedMutex::new(archivist))),
            remains: Some(remains),
            door,
        };
        node.log.local()?.cache_region(&node.region);
        let late = admin.clone();
        node.threads.spawn("emb-warden", move || {
            // A change that its caller has given up waiting for may have come through since.
            late.publish_token_digest();
            clock.follow_wall_clock();
            warden.step(clock.now().monotonic);
            thread::park_timeout(liveness_monitor::CHECK_INTERVAL);
            Ok(())
        })?;
        let ((queue, waiting), clerk) = (mpsc::sync_channel(WAITING_CALLS), admin.clone());
        // A caller that has gone away needs no answer.
        node.threads.spawn("emb-admin", move || {
            match listener.accept().map(|socket| admin.receive(socket)) {
                Ok(Ok(Some(call))) => {
                    let Some(descriptor) = FileDescriptorClass::Call.budget().try_acquire(1) else {
                        let _ = call.reject();
                        return Ok(());
                    };
                    if let Err(TrySendError::Full((call, _))) = queue.try_send((call, descriptor)) {
                        let _ = call.reject();
                    }
                }
                Ok(_) => {}
                Err(_) => thread::park_timeout(liveness_monitor::CHECK_INTERVAL),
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

    fn spawn_indexer(&mut self, mut indexer: IndexAgent) -> Result<()> {
        let clock = self.clock.clone();
        self.threads.spawn("emb-indexer", move || {
            if !indexer.step(clock.now())? {
                thread::park_timeout(SnapshotAgent::IDLE_INTERVAL);
            }
            Ok(())
        })
    }

    fn spawn_keepers(&mut self) -> Result<()> {
        let Some((scribe, archivist)) = self.keepers.clone() else {
            return Ok(());
        };
        let clock = self.clock.clone();
        let mut idler = IdleStrategy::new(false);
        self.threads.spawn("emb-journal", move || {
            let mut scribe = scribe.lock();
            let vigil = scribe.wait_handle();
            let step = || {
                scribe
                    .step(clock.now(), GATHER_EVERY)
                    .map(|worked| worked.then_some(()))
                    .transpose()
            };
            vigil
                .wait(&mut idler, SnapshotAgent::IDLE_INTERVAL, step)
                .unwrap_or(Ok(()))
        })?;
        // Recovery, like a snapshot, leaves a large heap behind.
        let clock = self.clock.clone();
        let mut was_busy = true;
        self.threads.spawn("emb-archivist", move || {
            let is_busy = archivist.lock().step(clock.now())?;
            if std::mem::replace(&mut was_busy, is_busy) && !is_busy {
                embarcadero_io::heap::trim();
            }
            if !is_busy {
                thread::park_timeout(SnapshotAgent::IDLE_INTERVAL);
            }
            Ok(())
        })
    }

    /// A member's.
    pub(super) fn steward(&mut self) -> &mut MemberController {
        self.remains
            .as_mut()
            .and_then(Remains::steward)
            .expect("it is a member, and runs")
    }

    /// The failure that has halted it, if one has.
    pub fn check(&self) -> Result<(), StopCause> {
        self.threads.check()
    }

    /// Lets the crews commit what has been published. They run during each `pause`.
    pub fn drain(&self, pause: impl FnMut()) {
        if (self.admin.writer.is_running)() && !self.admin.drain(DRAIN_TIMEOUT, pause) {
            tracing::warn!(
                "stopping with batches still in their lanes; their publishers keep them"
            );
        }
    }

    /// After a failure the journal is not touched again, and the region stays for the next server.
    pub fn stop(&mut self) -> Result<(), StopCause> {
        self.threads.stop(|| self.door.listener.stop());
        let Some(remains) = self.remains.take() else {
            return Ok(());
        };
        let Some((scribe, archivist)) = self.keepers.take() else {
            remains.close(None)?;
            return self.check();
        };
        self.check()?;
        remains.close(Some((&mut scribe.lock(), &archivist.lock())))?;
        // A member's fellows and its own brokers may well have it mapped.
        let since = Instant::now();
        let is_alone = self.region.member().is_none();
        while is_alone && self.region.is_mapped_elsewhere() && since.elapsed() < RELEASE_TIMEOUT {
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(StopCause::Failed(error)) = self.stop() {
            tracing::error!("{error}");
        }
    }
}
