//! A running server that is in no cluster: its lock on the data directory, its threads, and the
//! order in which they start and stop.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::{IdleStrategy, IoBackend, MonotonicClock, SharedMutex};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{JournalWriteBackend, PwriteBackend, UringWriteBackend};

use crate::admin::{
    AdminEntryAppender, AdminService, CursorLagCache, KafkaState, MAX_QUEUED_CALLS,
};
use crate::agent_threads::{spawn_index_thread, spawn_snapshot_thread};
use crate::background_agents::PersistenceAgents;
use crate::broker::FileDescriptorConsumer;
use crate::clock::ServerClock;
use crate::data_dir::DataDirLock;
use crate::groups::{GroupInbox, spawn_coordinator};
use crate::liveness_monitor::{self, ClientAndDiskMonitor};
use crate::persistence::{JournalAgent, SnapshotAgent};
use crate::pipeline::{Pipeline, ShardQueryClient, ThreadAgents, ThreadKind};
use crate::region_lifecycle;
use crate::role::RoleController;
use crate::server_core::{self, ServerWithoutThreads};
use crate::settings::{ResolvedSettings, Settings, TuningProfile};
use crate::startup::{ServerRole, Startup};
use crate::stop_cause::AgentStopCause;
use crate::thread_group::ThreadGroup;
use crate::topology::SequencerTopology;

/// How often start-up checks whether the servers that it waits for have arrived.
const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How long a stop waits for the lanes to drain. A reliable reader or a full disk can prevent that.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a stop waits for clients to unmap the region, whose memory the next server needs.
const UNMAP_TIMEOUT: Duration = Duration::from_millis(500);
/// How often the journal agent adds to the next group while one is being written.
const GATHER_INTERVAL: Duration = Duration::from_millis(1);

/// One start of a server, with its background threads running. Dropping it stops it.
pub struct Server {
    pub log: Log,
    pub region: Region,
    pub topology: SequencerTopology,
    /// The name of the backend that writes the journal, if there is a journal.
    pub journal_backend: Option<&'static str>,
    pub(crate) settings: ResolvedSettings,
    pub(crate) clock: ServerClock,
    threads: ThreadGroup,
    /// True if `threads` includes a sequencer's.
    runs_sequencer: bool,
    pub(crate) admin: Arc<AdminService>,
    /// `None` with the journal off, and once the server has stopped.
    journal_agents: Option<AgentsNeededAtShutdown>,
    /// `None` once the server has stopped.
    controller: Option<Box<dyn RoleController>>,
    /// The last field, so that the directory stays locked until everything else has been dropped.
    data_dir: DataDirLock,
}

/// What the process around a server of any kind needs to know about the server's latest region.
pub struct RunningServer<'a> {
    pub log: &'a Log,
    pub region: &'a Region,
    pub topology: &'a SequencerTopology,
    /// The name of the backend that writes the journal, if there is a journal.
    pub journal_backend: Option<&'static str>,
    /// See [`Server::spare_cores`].
    pub spare_cores: &'a [usize],
    pub(crate) admin: &'a Arc<AdminService>,
}

/// The agents that a stop needs back from their threads, to close the journal.
struct AgentsNeededAtShutdown {
    journal: SharedMutex<JournalAgent>,
    snapshot: SharedMutex<SnapshotAgent>,
}

/// A server, and the agents of its sequencer, which no thread runs yet.
pub(crate) struct StartedServer {
    pub server: Server,
    /// Empty unless the server's role orders from its start.
    pub agent_groups: Vec<ThreadAgents>,
}

impl StartedServer {
    /// Runs the sequencer on pinned threads, which halt together with the server's other threads.
    pub fn spawn_sequencer(self) -> Result<Server> {
        let mut server = self.server;
        let mut kinds = self.agent_groups.iter().map(|group| group.kind);
        let runs_sequencer = kinds.any(|kind| kind == ThreadKind::Ordering);
        server.threads.spawn_pipeline(
            self.agent_groups,
            server.region.identity(),
            &server.topology,
            &server.settings,
            &server.clock,
        )?;
        server.runs_sequencer = runs_sequencer;
        Ok(server)
    }
}

impl Server {
    /// Locks the directory, goes through start-up, and spawns the background threads. `log` is the
    /// directory's log, if the process has opened it already.
    ///
    /// Start-up polls `is_cancelled` before a member joins and while it waits for other servers,
    /// and returns `None` once that is true.
    pub(crate) fn start(
        role: &ServerRole,
        dir: &Path,
        log: Option<&Log>,
        settings: &Settings,
        is_cancelled: impl FnMut() -> Result<bool>,
    ) -> Result<Option<StartedServer>> {
        let config = role.configure(settings)?;
        let clock = ServerClock::new();
        // The admin socket is bound before recovery, so that clients can tell a server that is
        // starting from no server at all.
        let data_dir = DataDirLock::acquire(dir, config.settings.file_mode.0)?;
        let write_backend = new_write_backend(&config.settings)?;
        let mut startup = Startup::begin(role, config, data_dir.disk.clone(), write_backend)?;
        let core = match finish_startup(role, &mut startup, &clock, is_cancelled) {
            Ok(Some(core)) => core,
            unfinished => {
                startup.abandon()?;
                return unfinished.map(|_| None);
            }
        };
        let log = match log {
            Some(log) => log.clone(),
            None => Log::on_disk(data_dir.client_directory.clone(), MonotonicClock::real()),
        };
        Self::launch(core, data_dir, log, settings, clock).map(Some)
    }

    /// Gives each of the core's background agents a thread.
    fn launch(
        core: ServerWithoutThreads,
        data_dir: DataDirLock,
        log: Log,
        settings: &Settings,
        clock: ServerClock,
    ) -> Result<StartedServer> {
        let resolved = settings.resolve();
        if resolved.has_reduced_sizes() {
            let sizes = resolved.sizes();
            tracing::info!("the process's memory or address space allows only {sizes}");
        }
        if resolved.profile == TuningProfile::Dedicated {
            region_lifecycle::lock_in_memory(&core.region);
        }
        let mut threads = ThreadGroup::new(core.topology.spare_cores(&resolved));
        threads.ring_on_stop(core.region.progress_doorbell());

        let (agent_groups, queries) = match core.pipeline {
            Some(pipeline) => (pipeline.agent_groups, Some(pipeline.queries)),
            None => (Vec::new(), None),
        };
        let agents = core.agents;
        let persistence = agents.persistence.as_ref();
        let admin = Arc::new(AdminService {
            pipeline: SharedMutex::new(queries),
            handover_target: core.controller.handover_target(),
            writer: AdminEntryAppender {
                region: core.region.clone(),
                is_running: threads.running_probe(),
                lane_lock: SharedMutex::default(),
            },
            log: log.local()?.clone(),
            group_inbox: GroupInbox::new(&core.region),
            metadata: agents.metadata,
            catalog: persistence.map(|agents| agents.snapshot.catalog()),
            kafka: KafkaState::default(),
            cursor_lag_cache: CursorLagCache::new(core.disk),
            token_digest: SharedMutex::new(agents.token_digest),
            clock: clock.clone(),
            max_cursors: settings.resolve().sizes().cursors as usize,
            limits: settings.resolve().replay_limits(),
            settings: settings.to_string(),
            cluster: None,
        });
        let journal_backend = persistence.map(|agents| agents.journal.backend_name());
        let mut journal_agents = None;
        let mut index_agent = None;
        if let Some(PersistenceAgents {
            journal,
            snapshot,
            index,
        }) = agents.persistence
        {
            journal_agents = Some(AgentsNeededAtShutdown {
                journal: SharedMutex::new(journal),
                snapshot: SharedMutex::new(snapshot),
            });
            index_agent = Some(index);
        }

        // From here on, a failure drops the server, which stops it cleanly.
        let mut server = Self {
            log,
            region: core.region,
            topology: core.topology,
            journal_backend,
            settings: resolved,
            clock,
            threads,
            runs_sequencer: false,
            admin,
            journal_agents,
            controller: Some(core.controller),
            data_dir,
        };
        server.log.local()?.cache_region(&server.region);
        server.spawn_liveness_thread(agents.liveness)?;
        spawn_coordinator(&mut server.threads, server.admin.clone())?;
        server.spawn_admin_threads()?;
        server.spawn_journal_threads()?;
        if let Some(index_agent) = index_agent {
            spawn_index_thread(&mut server.threads, index_agent, server.clock.clone())?;
        }
        Ok(StartedServer {
            server,
            agent_groups,
        })
    }

    fn spawn_liveness_thread(&mut self, mut monitor: ClientAndDiskMonitor) -> Result<()> {
        let admin = self.admin.clone();
        let clock = self.clock.clone();
        self.threads.spawn("emb-liveness", move || {
            // A change of tokens may have been committed after its caller gave up waiting for it.
            admin.publish_token_digest();
            clock.follow_wall_clock();
            monitor.step(clock.now().monotonic);
            thread::park_timeout(liveness_monitor::CHECK_INTERVAL);
            Ok(())
        })
    }

    /// One thread accepts calls and answers the quick ones. Another answers the rest in turn.
    fn spawn_admin_threads(&mut self) -> Result<()> {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_CALLS);
        let listener = self.data_dir.listener.clone();
        let admin = self.admin.clone();
        self.threads.spawn("emb-admin", move || {
            let Ok(socket) = listener.accept() else {
                thread::park_timeout(liveness_monitor::CHECK_INTERVAL);
                return Ok(());
            };
            let Ok(Some(call)) = admin.receive(socket) else {
                return Ok(());
            };
            let Some(descriptor) = FileDescriptorConsumer::Call.budget().try_acquire(1) else {
                call.reject();
                return Ok(());
            };
            admin.enqueue(call.holding(descriptor), &sender);
            Ok(())
        })?;
        let admin = self.admin.clone();
        self.threads.spawn("emb-admin-queue", move || {
            let first = receiver.recv().ok();
            let waiting = receiver.try_iter().take(MAX_QUEUED_CALLS);
            admin.serve(first.into_iter().chain(waiting).collect());
            Ok(())
        })
    }

    fn spawn_journal_threads(&mut self) -> Result<()> {
        let Some(agents) = &self.journal_agents else {
            return Ok(());
        };
        let journal = agents.journal.clone();
        let clock = self.clock.clone();
        let mut idle_strategy = IdleStrategy::yielding();
        self.threads.spawn("emb-journal", move || {
            let mut journal = journal.lock();
            let wait_handle = journal.wait_handle();
            let step = || match journal.step(clock.now(), GATHER_INTERVAL) {
                Ok(false) => None,
                Ok(true) => Some(Ok(())),
                Err(cause) => Some(Err(cause)),
            };
            wait_handle
                .wait(&mut idle_strategy, SnapshotAgent::IDLE_INTERVAL, step)
                .unwrap_or(Ok(()))
        })?;

        let snapshot = agents.snapshot.clone();
        let clock = self.clock.clone();
        spawn_snapshot_thread(&mut self.threads, move || {
            Ok(snapshot.lock().step(clock.now())?)
        })
    }

    /// Runs a sequencer for one term, on threads that stop when the returned group is dropped.
    pub(crate) fn spawn_term(&self, pipeline: Pipeline) -> Result<ThreadGroup> {
        *self.admin.pipeline.lock() = Some(pipeline.queries);
        let mut threads = ThreadGroup::new(self.spare_cores().to_vec());
        threads.spawn_pipeline(
            pipeline.agent_groups,
            self.region.identity(),
            &self.topology,
            &self.settings,
            &self.clock,
        )?;
        Ok(threads)
    }

    /// Stops the sequencer that [`spawn_term`](Self::spawn_term) has started.
    pub(crate) fn end_term(&self, threads: ThreadGroup) {
        *self.admin.pipeline.lock() = None;
        drop(threads);
    }

    pub(crate) fn view(&self) -> RunningServer<'_> {
        RunningServer {
            log: &self.log,
            region: &self.region,
            topology: &self.topology,
            journal_backend: self.journal_backend,
            spare_cores: self.spare_cores(),
            admin: &self.admin,
        }
    }

    pub(crate) fn controller(&mut self) -> &mut dyn RoleController {
        self.controller
            .as_deref_mut()
            .expect("the server has not stopped")
    }

    /// The cores for threads that must keep off the sequencer's. If there are none, such threads
    /// may run on any core.
    pub fn spare_cores(&self) -> &[usize] {
        self.threads.spare_cores()
    }

    /// Returns the cause that has halted the server's threads, if one has.
    pub(crate) fn check(&self) -> Result<(), AgentStopCause> {
        self.threads.check()
    }

    /// Waits for the sequencer to commit what has been published. It calls `pause` while it waits.
    pub(crate) fn drain(&self, pause: impl FnMut()) {
        if (self.admin.writer.is_running)() && !self.admin.drain(DRAIN_TIMEOUT, pause) {
            tracing::warn!(
                "stopping with batches still in their lanes; their publishers keep them"
            );
        }
    }

    /// Drains the lanes, stops the threads, closes the journal and gives up the member slot. If a
    /// thread has halted, the journal is not touched again, and the region stays for the next
    /// start. A second call does nothing.
    pub(crate) fn stop(&mut self) -> Result<(), AgentStopCause> {
        if self.runs_sequencer {
            self.drain(ShardQueryClient::sleep_briefly);
        }
        self.threads.stop(|| self.data_dir.listener.stop());
        let Some(controller) = self.controller.take() else {
            return Ok(());
        };
        let Some(agents) = self.journal_agents.take() else {
            controller.release_slot(true)?;
            return self.check();
        };
        self.check()?;
        let is_journal_complete = server_core::close_journal(
            &mut agents.journal.lock(),
            &agents.snapshot.lock(),
            &self.region,
        )?;
        controller.release_slot(is_journal_complete)?;
        // A committee's region stays mapped by the other members, and by this member's brokers.
        if self.region.member().is_none() {
            let started = Instant::now();
            while self.region.is_mapped_elsewhere() && started.elapsed() < UNMAP_TIMEOUT {
                thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(AgentStopCause::Failed(error)) = self.stop() {
            tracing::error!("{error}");
        }
    }
}

/// Steps start-up until it returns the server. Returns `None` if it is cancelled first.
fn finish_startup(
    role: &ServerRole,
    startup: &mut Startup,
    clock: &ServerClock,
    mut is_cancelled: impl FnMut() -> Result<bool>,
) -> Result<Option<ServerWithoutThreads>> {
    // Recovery may have taken long. A member that was stopped meanwhile must not join the others.
    if matches!(role, ServerRole::CommitteeMember { .. }) && is_cancelled()? {
        return Ok(None);
    }
    loop {
        if let Some(core) = startup.step(clock.now())? {
            return Ok(Some(core));
        }
        thread::sleep(STARTUP_POLL_INTERVAL);
        if is_cancelled()? {
            return Ok(None);
        }
    }
}

/// Chooses how the journal is written, by the setting `io.backend`.
pub(crate) fn new_write_backend(
    settings: &ResolvedSettings,
) -> Result<Box<dyn JournalWriteBackend>> {
    if settings.journal_enabled && settings.io_backend != Some(IoBackend::Poll) {
        match UringWriteBackend::new() {
            Ok(backend) => return Ok(Box::new(backend)),
            Err(why) if settings.io_backend.is_some() => {
                return Err(Error::system("use io_uring")(why).with_help("set io.backend=auto"));
            }
            Err(why) => tracing::info!("not using io_uring: {why}"),
        }
    }
    Ok(Box::new(PwriteBackend::default()))
}
