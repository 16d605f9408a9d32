//! Runs a member's process: it opens the directory, starts Raft and the member's threads, and
//! starts them again whenever the member has had to replace its journal.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::net::{HostPort, UnixSocket};
use embarcadero_io::{HEALTH_CHECK_INTERVAL, SharedMutex, cores};
use embarcadero_protocol::admin::not_a_cluster;
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::{
    CLUSTER_FILE, Directory, Disk, ReadOnlyJournal, ignore_disk_full,
};
use embarcadero_storage::keys::KeyStore;
use embarcadero_storage::replication::finish_pending;
use embarcadero_storage::snapshot::ReplayedState;
use openraft::SnapshotPolicy;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::watch;

use super::applier::EntryApplier;
use super::controller::{ClusterController, ControllerExit};
use super::joining::{JoinReason, Joiner};
use super::journal_agent::MemberJournalAgent;
use super::maintenance::{MemberMaintenance, RaftJournalUsers, Scrubber};
use super::member::{JoiningMember, MemberProcess, Raft, RunningMember};
use super::messages::{LogAndClusterIds, MemberList, within};
use super::peers::Peers;
use super::raft_network::RaftNetwork;
use super::regions::{MemberRegions, SpareRegion, remove_leftover_regions};
use super::storage::{
    JournalLogStore, JournalStateMachine, RaftJournal, RaftLog, RaftLogWriter, StoredMemberState,
};
use super::{calls, membership, peer_monitor, peer_server};
use crate::agent_threads::{spawn_index_thread, spawn_snapshot_thread};
use crate::broker::{FileDescriptorConsumer, PeerGateway};
use crate::clock::{LogIdleTimer, ServerClock};
use crate::data_dir::DataDirLock;
use crate::main_loop::{LifecycleHooks, serve};
use crate::persistence::{IndexAgent, SnapshotAgent};
use crate::pipeline::PipelineBuilder;
use crate::region_lifecycle;
use crate::server::{RunningServer, new_write_backend};
use crate::settings::{ResolvedSettings, Settings};
use crate::startup::ServerRole;
use crate::thread_group::ThreadGroup;
use crate::topology::SequencerTopology;

/// The most threads on which Raft's reads and administrative lookups block.
const BLOCKING_THREADS: usize = 32;
/// How long a call that has no file descriptor to wait with may keep all other callers waiting.
const OVERLOAD_CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// A member of the cluster that the settings describe. It exists before the process's brokers,
/// which pass it the other members' connections.
pub struct ClusterServer {
    process: Arc<MemberProcess>,
    settings: Settings,
    resolved: ResolvedSettings,
    topology: SequencerTopology,
    clock: ServerClock,
    /// These outlive a restart of Raft. Otherwise a member that keeps failing to copy the log would
    /// never see its own records expire.
    idle_timers: SharedMutex<IdleTimers>,
    runtime: Handle,
    /// `None` only while the server is dropped.
    owned_runtime: Option<Runtime>,
}

#[derive(Default)]
struct IdleTimers {
    journal: LogIdleTimer,
    snapshot: LogIdleTimer,
}

impl ClusterServer {
    /// Checks the settings, and touches no file of the log. With `is_insecure`, members beyond
    /// loopback need no TLS.
    pub fn new(settings: &Settings, is_insecure: bool) -> Result<Self> {
        let resolved = settings.resolve();
        let cluster = resolved.cluster()?.ok_or_else(not_a_cluster)?;
        resolved.require_address_space_for_new_region()?;
        let topology = SequencerTopology::plan(&resolved, &cores::allowed())?;
        let process = MemberProcess {
            peers: Arc::new(Peers::new(cluster, is_insecure)?),
            settings: settings.to_string(),
            running: watch::Sender::new(None),
            joining: SharedMutex::default(),
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .max_blocking_threads(BLOCKING_THREADS)
            .thread_name("emb-raft")
            .enable_all()
            .build()
            .map_err(Error::system("start Raft's thread"))?;
        Ok(Self {
            process: Arc::new(process),
            settings: settings.clone(),
            resolved,
            topology,
            clock: ServerClock::new(),
            idle_timers: SharedMutex::default(),
            runtime: runtime.handle().clone(),
            owned_runtime: Some(runtime),
        })
    }

    /// Warns if none of the process's brokers has the port at which the other members call. That is
    /// no error, since the port may be forwarded.
    pub fn check_listen_addresses(&self, listen: &[String]) {
        let cluster = &self.process.peers.settings;
        let own = &cluster.members[&cluster.name];
        let port = |address: &String| HostPort::parse(address).ok().map(|it| it.port);
        if !listen.iter().any(|address| port(address) == port(own)) {
            tracing::warn!(
                "cluster.members has {own} for this member, but --listen has {listen:?}"
            );
        }
    }

    /// The gateway for this process's brokers.
    pub fn gateway(&self) -> PeerGateway {
        let (process, runtime) = (self.process.clone(), self.runtime.clone());
        PeerGateway {
            relay_key: self.process.peers.relay_key,
            accept: Arc::new(move |socket| {
                runtime.spawn(peer_server::serve_peer(process.clone(), socket));
            }),
        }
    }

    /// Serves a data directory, whose log is `log`, until `hooks` asks for a stop or the member
    /// fails.
    pub fn serve(&self, dir: &Path, log: &Log, hooks: &mut dyn LifecycleHooks) -> Result<()> {
        self.settle_lone_region(dir, log)?;
        let data_dir = DataDirLock::acquire(dir, self.resolved.file_mode.0)?;
        let mut admin_thread = self.accept_calls(&data_dir)?;
        let disk: Arc<dyn Disk> = data_dir.disk.clone();
        let outcome = self.run_and_rejoin(&disk, log, hooks);
        admin_thread.stop(|| data_dir.listener.stop());
        outcome
    }

    /// If a lone server has crashed in the directory, its region may have entries that its journal
    /// lacks. A lone server's start and stop put them on disk.
    fn settle_lone_region(&self, dir: &Path, log: &Log) -> Result<()> {
        struct StopAtOnce;
        impl LifecycleHooks for StopAtOnce {
            fn started(&mut self, _: &RunningServer) -> Result<()> {
                Ok(())
            }

            fn should_stop(&mut self) -> Result<bool> {
                Ok(true)
            }
        }

        let directory = Directory::open(dir).map_err(Error::file("open", dir))?;
        if log.local()?.is_cluster_member() {
            return Ok(());
        }
        let Some(file) = RegionLocatorFile::read(&directory)? else {
            return Ok(());
        };
        region_lifecycle::require_members_accounted_for(
            Some(&file),
            &self.resolved.without.0,
            &[],
        )?;
        if region_lifecycle::surviving_region(Some(&file), file.identity().log)?.is_none() {
            return Ok(());
        }
        let settings = self
            .settings
            .clone()
            .with("cluster.member", "off")?
            .with("cluster.members", "{}")?;
        serve(
            &ServerRole::Lone,
            dir,
            Some(log),
            &settings,
            &mut StopAtOnce,
        )
    }

    fn accept_calls(&self, data_dir: &DataDirLock) -> Result<ThreadGroup> {
        let listener = data_dir.listener.clone();
        let (process, runtime) = (self.process.clone(), self.runtime.clone());
        let mut thread = ThreadGroup::new(Vec::new());
        thread.spawn("emb-admin", move || {
            let Ok(socket) = listener.accept().and_then(UnixSocket::new) else {
                thread::park_timeout(HEALTH_CHECK_INTERVAL);
                return Ok(());
            };
            // A call may need a second socket, to the leader. A caller that has gone needs no
            // answer.
            match FileDescriptorConsumer::Call.budget().try_acquire(2) {
                Some(descriptors) => {
                    runtime.spawn(calls::serve_caller(process.clone(), socket, descriptors));
                }
                None => {
                    let answer = calls::serve_or_reject(&process, socket);
                    drop(runtime.block_on(within(OVERLOAD_CALL_TIMEOUT, answer)));
                }
            }
            Ok(())
        })?;
        Ok(thread)
    }

    fn run_and_rejoin(
        &self,
        disk: &Arc<dyn Disk>,
        log: &Log,
        hooks: &mut dyn LifecycleHooks,
    ) -> Result<()> {
        self.runtime
            .spawn(peer_monitor::watch_members(self.process.clone()));
        let joiner = Joiner {
            process: &self.process,
            runtime: &self.runtime,
            disk,
            settings: &self.resolved,
        };
        while !hooks.should_stop()? {
            finish_pending(&**disk)?;
            remove_leftover_regions(&**disk)?;
            let reason = if disk.find(CLUSTER_FILE)?.is_none() {
                match ReadOnlyJournal::open(disk)? {
                    Some(journal) => JoinReason::LoneJournal(journal.manifest.log_id),
                    None => JoinReason::Empty,
                }
            } else {
                match self.recover(disk) {
                    Ok(recovered) => match self.run(recovered, disk, log, hooks) {
                        Ok(RunOutcome::Join(reason)) => reason,
                        Ok(RunOutcome::Restart) => continue,
                        Ok(RunOutcome::Stop) => return Ok(()),
                        Err(error) => self.rejoin_if_damage(error, JoinReason::Damaged)?,
                    },
                    Err(error) => self.rejoin_if_damage(error, JoinReason::Unusable)?,
                }
            };
            joiner.join(reason, &mut || hooks.should_stop())?;
        }
        Ok(())
    }

    /// Returns `reason` if the error is damage that another member can repair.
    fn rejoin_if_damage(&self, error: Error, reason: JoinReason) -> Result<JoinReason> {
        if error.code() != ErrorCode::Damaged {
            return Err(error);
        }
        if self.process.peers.addresses_to_watch().is_empty() {
            return Err(error.with_help("restore a backup, or run `embarcadero cluster recover` and then `embarcadero repair`"));
        }
        tracing::error!(
            "this member's journal is damaged, so it copies the log from the leader: {}",
            error.message()
        );
        Ok(reason)
    }

    /// Checks a member's journal, and replays it up to the stored applied point.
    fn recover(&self, disk: &Arc<dyn Disk>) -> Result<RecoveredMember> {
        let peers = &self.process.peers;
        *self.process.joining.lock() = JoiningMember::default();
        let state = StoredMemberState::read(&**disk)?.expect("the directory is locked");
        if state.name != peers.own_name() {
            let why = format!(
                "{:?} belongs to member {:?}, and not to {:?}",
                disk.location(),
                state.name,
                peers.own_name()
            );
            return Err(Error::invalid(why).with_help("give each member a directory of its own"));
        }
        let list = MemberList::of(&state.applied.membership);
        let mut ids = LogAndClusterIds {
            log: None,
            cluster: Some(state.cluster),
        };
        peers.set_ids(ids, Some(list.clone()));
        for (name, configured) in &peers.settings.members {
            if let Some(address) = list.addresses.get(name).filter(|&it| it != configured) {
                tracing::warn!(
                    "cluster.members has {configured} for member {name}, but the cluster has {address}, \
                     which counts; `embarcadero cluster add` moves a member"
                );
            }
        }

        let end = state.applied.position.seq;
        let backend = new_write_backend(&self.resolved)?;
        let (journal, term_ends) =
            RaftJournal::open(disk, state, backend, self.resolved.segment_bytes())?;
        let stored = journal.files.catalog.journal();
        ids.log = Some(stored.manifest.log_id);
        peers.set_ids(ids, Some(list));
        let limits = self.resolved.replay_limits();
        let mut keys = KeyStore::new(disk.clone(), true);
        let shards = self.topology.shards;
        let replayed = ReplayedState::load(&stored, end, &mut keys, limits, shards, || {})?;
        let log = Arc::new(RaftLog::new(
            journal.files.clone(),
            term_ends,
            journal.synced(),
        ));
        Ok(RecoveredMember {
            journal,
            log,
            replayed,
            keys,
        })
    }

    /// Takes part in Raft until the member stops, or needs another journal.
    fn run(
        &self,
        recovered: RecoveredMember,
        disk: &Arc<dyn Disk>,
        client_log: &Log,
        hooks: &mut dyn LifecycleHooks,
    ) -> Result<RunOutcome> {
        let RecoveredMember {
            journal,
            log,
            mut replayed,
            keys,
        } = recovered;
        let settings = &self.resolved;
        let catalog = log.files.catalog.clone();
        let spare = SpareRegion::new(
            disk.clone(),
            settings.clone(),
            catalog.journal().manifest.log_id,
        )?;
        let limits = settings.limits(&spare.geometry)?;
        PipelineBuilder::prepare(&mut replayed.state, limits)?;
        let index = IndexAgent::new(catalog.clone())?;

        let clock = &self.clock;
        let idle_timers = std::mem::take(&mut *self.idle_timers.lock());
        let journal_backend = journal.writer.backend_name();
        let applier = EntryApplier::new(
            log.clone(),
            replayed.state,
            replayed.metadata,
            thread::current(),
        );
        let (progress, standby) = (applier.progress.clone(), applier.standby.clone());
        let (metadata, recent_entries) = (applier.metadata.clone(), applier.recent_entries.clone());
        let writer = RaftLogWriter::new(journal, log.clone());
        let mut journal_agent =
            MemberJournalAgent::new(writer, applier, clock.clone(), settings.max_segment_age());
        journal_agent.idle = idle_timers.journal;
        let health = journal_agent.health.clone();
        let journal_agent = SharedMutex::new(journal_agent);
        let spare_cores = self.topology.spare_cores(settings);
        let mut threads = ThreadGroup::new(spare_cores.clone());
        spawn_journal_thread(&mut threads, &journal_agent, &log)?;

        let member = Arc::new(RunningMember {
            peers: self.process.peers.clone(),
            raft: self.runtime.block_on(self.start_raft(&log))?,
            founded_at: log.files.state().founded_at,
            log,
            progress,
            standby,
            health,
            leader: watch::Sender::new(None),
            last_leader: SharedMutex::default(),
            region: watch::Sender::new(None),
            membership_lock: tokio::sync::Mutex::default(),
            retain_until: SharedMutex::new(Instant::now()),
            controller: thread::current(),
            requests: SharedMutex::default(),
            controller_steps: AtomicU64::new(0),
            has_spare_region: AtomicBool::new(true),
            has_spare_region_failed: AtomicBool::new(false),
            is_ordering: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
        });
        let users = RaftJournalUsers {
            member: member.clone(),
            runtime: self.runtime.clone(),
        };
        let mut snapshot = SnapshotAgent::new(
            catalog,
            recent_entries,
            metadata.clone(),
            Box::new(users),
            settings,
            replayed.snapshot_segment,
            keys,
        );
        snapshot.idle = idle_timers.snapshot;
        let maintenance = SharedMutex::new(MemberMaintenance::new(
            snapshot,
            member.clone(),
            limits,
            self.topology.shards,
        ));
        let controller = ClusterController::new(MemberRegions {
            member: member.clone(),
            runtime: self.runtime.clone(),
            disk: disk.clone(),
            client_log: client_log.clone(),
            settings: settings.clone(),
            settings_text: self.process.settings.clone(),
            topology: self.topology.clone(),
            spare_cores,
            clock: clock.clone(),
            metadata,
            journal_backend,
            spare,
        });

        let tasks = self.runtime.spawn({
            let member = member.clone();
            async move { tokio::join!(member.follow_raft(), membership::reconcile(&member)) }
        });
        self.process.running.send_replace(Some(member.clone()));
        tracing::info!(
            "serving {:?} as member {}, after entry {}; the journal is written with {journal_backend}",
            disk.location(),
            member.peers.own_name(),
            member.progress.applied().position.seq,
        );
        let outcome = spawn_maintenance_threads(&mut threads, &maintenance, index, &member, clock)
            .and_then(|()| controller.run(&threads, hooks));

        self.process.running.send_replace(None);
        tasks.abort();
        member.leader.send_replace(None);
        threads.stop(|| {});
        *self.idle_timers.lock() = IdleTimers {
            journal: std::mem::take(&mut journal_agent.lock().idle),
            snapshot: std::mem::take(&mut maintenance.lock().snapshot.idle),
        };
        journal_agent.lock().abandon_writes();
        // Raft has stopped either way, and an error only repeats why.
        let _ = self.runtime.block_on(member.raft.shutdown());
        let exit = outcome?;
        let close_journal = || {
            journal_agent.lock().finish()?;
            let mut maintenance = maintenance.lock();
            maintenance.save_applied()?;
            maintenance.snapshot.record_durable(false)
        };
        ignore_disk_full(close_journal())?;
        Ok(match exit {
            ControllerExit::StopRequested => RunOutcome::Stop,
            ControllerExit::Damaged => RunOutcome::Join(JoinReason::Damaged),
            // The entry has arrived meanwhile, so the member may have acknowledged later ones too.
            // Those need not be committed yet, and then no copy would have them.
            ControllerExit::LacksPurgedEntry(entry)
                if member.log.contains_committed(entry.log_id) =>
            {
                RunOutcome::Restart
            }
            ControllerExit::LacksPurgedEntry(missing) => {
                tracing::warn!(
                    "the leader no longer has the entries that this member lacks, so this member \
                     copies the log"
                );
                RunOutcome::Join(JoinReason::BehindRetention {
                    node: member.node(),
                    vote: member.log.vote(),
                    missing,
                })
            }
        })
    }

    async fn start_raft(&self, log: &Arc<RaftLog>) -> Result<Raft> {
        let timeout = self.process.peers.settings.election_timeout.as_millis() as u64;
        let election_timeout_max = timeout * 6 / 5;
        let config = openraft::Config {
            election_timeout_min: timeout * 4 / 5,
            election_timeout_max,
            heartbeat_interval: timeout / 10,
            enable_pre_vote: Some(true),
            // A leader that only hears nothing would keep its followers from electing another.
            quorum_loss_probe_interval: Some(2 * election_timeout_max),
            // A leader that restarts may have lost entries which it had sent but not synced.
            enable_leader_restore: Some(false),
            // Retention decides what is purged.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            // A member that an operator has restored from an old copy must not stop the leader.
            allow_log_reversion: Some(true),
            broadcast_submitted_on_append: Some(true),
            backoff: Some("5ms 10ms 20ms ...200ms".into()),
            ..openraft::Config::default()
        };
        let config = Arc::new(config.validate().map_err(Error::system("configure Raft"))?);
        let network = RaftNetwork(self.process.peers.clone());
        let (store, state_machine) = (
            JournalLogStore(log.clone()),
            JournalStateMachine::new(log.clone()),
        );
        let raft = Raft::new(log.files.node, config, network, store, state_machine).await;
        let raft = raft.map_err(|error| {
            log.failure
                .get()
                .cloned()
                .unwrap_or_else(|| Error::system("start Raft")(error.to_string()))
        })?;
        if raft.voter_ids().eq([log.files.node]) {
            let _ = raft.trigger().elect(false).await;
        }
        Ok(raft)
    }
}

impl Drop for ClusterServer {
    /// Does not wait for a read of a disk that hangs.
    fn drop(&mut self) {
        if let Some(runtime) = self.owned_runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// What a member does after it has taken part in Raft.
enum RunOutcome {
    Stop,
    Restart,
    Join(JoinReason),
}

/// A member's journal that has been found sound.
struct RecoveredMember {
    journal: RaftJournal,
    log: Arc<RaftLog>,
    replayed: ReplayedState,
    keys: KeyStore,
}

fn spawn_journal_thread(
    threads: &mut ThreadGroup,
    agent: &SharedMutex<MemberJournalAgent>,
    log: &RaftLog,
) -> Result<()> {
    let (agent, doorbell) = (agent.clone(), log.doorbell.clone());
    threads.ring_on_stop(doorbell.clone());
    threads.spawn("emb-journal", move || {
        let armed = doorbell.arm();
        if !agent.lock().step()? {
            armed.wait(SnapshotAgent::IDLE_INTERVAL);
        }
        Ok(())
    })
}

fn spawn_maintenance_threads(
    threads: &mut ThreadGroup,
    maintenance: &SharedMutex<MemberMaintenance>,
    index: IndexAgent,
    member: &Arc<RunningMember>,
    clock: &ServerClock,
) -> Result<()> {
    let (maintenance, snapshot_clock) = (maintenance.clone(), clock.clone());
    spawn_snapshot_thread(threads, move || {
        Ok(maintenance.lock().step(snapshot_clock.now())?)
    })?;
    spawn_index_thread(threads, index, clock.clone())?;
    let mut scrubber = Scrubber::new(member.clone());
    threads.spawn("emb-scrubber", move || {
        thread::park_timeout(scrubber.step()?);
        Ok(())
    })
}
