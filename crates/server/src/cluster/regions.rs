//! The regions of a member.
//!
//! A member that does not lead serves a small region, in which nothing is ordered, as a follower
//! does. It also holds a full-sized *spare* region ready, because reserving one takes longer than a
//! failover may. A leader orders in what was its spare, and never uses that region again once it
//! has stopped leading.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_io::{BlockingPool, BlockingTask, HEALTH_CHECK_INTERVAL, SharedMutex};
use embarcadero_protocol::{Error, RegionIdentity, Result, ServerPolicyForClients};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::{
    BackgroundRegionHandles, MemberSlotLockGuard, MemberSlotWriter, Region, RegionGeometry,
};
use embarcadero_storage::history::region_file::{
    MAX_HISTORY_LEN, RegionLocatorFile, incarnation_after,
};
use embarcadero_storage::journal::{Disk, LogPosition};
use embarcadero_storage::metadata::MetadataState;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::applier::{RegionScope, RegionWriters};
use super::member::{RunningMember, ServedRegionHandle};
use super::proposer::Proposer;
use super::status::MemberView;
use super::types::LeaderId;
use crate::admin::{
    AdminEntryAppender, AdminService, CursorLagCache, KafkaState, MAX_QUEUED_CALLS,
};
use crate::clock::ServerClock;
use crate::groups::{GroupInbox, spawn_coordinator};
use crate::liveness_monitor::{self, ClientAndDiskMonitor, DeadLaneOwners, DiskStallMonitor};
use crate::pipeline::PipelineBuilder;
use crate::region_lifecycle::{self, random_id};
use crate::server::RunningServer;
use crate::settings::{ResolvedSettings, TuningProfile};
use crate::thread_group::ThreadGroup;
use crate::topology::SequencerTopology;

/// Freeing a leader's region and reserving the next take a core for a while. So they wait until the
/// handover is over, and until the clients have unmapped the region.
const SPARE_DELAY: Duration = Duration::from_millis(200);
const SPARE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Removes the regions that the directory's last server has left.
pub fn remove_leftover_regions(disk: &dyn Disk) -> Result<()> {
    // A damaged file must not keep the member from copying the log. Its region stays behind.
    for file in [
        RegionLocatorFile::read(disk),
        RegionLocatorFile::read_spare_region(disk),
    ] {
        if let Ok(Some(file)) = file {
            region_lifecycle::remove_previous_region(&file)?;
        }
    }
    Ok(())
}

/// The region that a member holds ready for leading.
pub struct SpareRegion {
    /// The geometry of the first spare, which the next ones will very likely have too.
    pub geometry: RegionGeometry,
    /// True if the last attempt to create a spare has failed.
    pub has_failed: bool,
    ready: Option<Region>,
    creation: Option<BlockingTask<Result<Region>>>,
    retry_at: Instant,
    pool: BlockingPool,
    create: Arc<dyn Fn() -> Result<Region> + Send + Sync>,
}

impl SpareRegion {
    /// Creates the first spare, so that settings which allow no region stop the member at once.
    pub fn new(disk: Arc<dyn Disk>, settings: ResolvedSettings, log: u128) -> Result<Self> {
        let create = Arc::new(move || {
            let identity = RegionIdentity {
                log,
                incarnation: 0,
            };
            let mut file = RegionLocatorFile::new(&*disk, identity, Some(0), None)?;
            let name = format!("embarcadero-{:032x}", random_id()?);
            let region = region_lifecycle::create_region(&settings, &name, identity, |path| {
                file.path = path.into();
                file.write_named(&*disk, RegionLocatorFile::SPARE_REGION_FILE)
            })?;
            region.set_data_dir(disk.location());
            if settings.profile == TuningProfile::Dedicated {
                region_lifecycle::lock_in_memory(&region);
            }
            Ok(region)
        });
        let region = create()?;
        Ok(Self {
            geometry: *region.geometry(),
            has_failed: false,
            ready: Some(region),
            creation: None,
            retry_at: Instant::now(),
            pool: BlockingPool::start("emb-spare", 1)?,
            create,
        })
    }

    /// Begins to replace the spare, whose last user was `used`.
    fn renew(&mut self, used: Option<Region>) {
        let create = self.create.clone();
        self.creation = Some(self.pool.run(move || {
            thread::sleep(SPARE_DELAY);
            drop(used);
            create()
        }));
    }

    /// Returns true if a spare is ready. Call this only while no spare is in use.
    pub fn maintain(&mut self) -> bool {
        let created = self
            .creation
            .as_mut()
            .and_then(|task| task.try_take(Waker::noop()));
        if let Some(created) = created {
            self.creation = None;
            self.ready = created
                .inspect_err(|error| {
                    tracing::warn!("this member has no region to lead in: {error}")
                })
                .ok();
            self.has_failed = self.ready.is_none();
            self.retry_at = Instant::now() + SPARE_RETRY_INTERVAL;
        }
        if self.ready.is_none() && self.creation.is_none() && Instant::now() >= self.retry_at {
            self.renew(None);
        }
        self.ready.is_some()
    }
}

impl Drop for SpareRegion {
    fn drop(&mut self) {
        let created = self.creation.take().and_then(|task| task.wait().ok());
        if let Some(region) = created.or(self.ready.take()) {
            let _ = region.remove();
        }
    }
}

/// A region that the member has claimed, with the threads that go with it.
pub struct ServedRegion {
    pub region: Region,
    pub admin: Arc<AdminService>,
    pub scope: RegionScope,
    pub role: RegionRoleResources,
    guard: MemberSlotLockGuard,
    threads: ThreadGroup,
}

pub enum RegionRoleResources {
    /// The writer is for the heartbeat, which advances only while the member hears from a leader.
    Following(Box<MemberSlotWriter>),
    Leading(Leadership),
}

/// What a leader has beside its region.
pub struct Leadership {
    pub leader: LeaderId,
    /// The last entry before the region's first.
    pub base: u64,
    /// Whether clients can find the region.
    pub is_open: bool,
    /// `None` once the sequencer has been stopped for a handover.
    pub sequencer: Option<ThreadGroup>,
    call_queue: mpsc::SyncSender<crate::admin::QueuedAdminCall>,
    /// Dropping this stops the proposer.
    _proposer: watch::Sender<()>,
}

impl ServedRegion {
    /// Returns the cause that has halted the region's threads, if one has.
    pub fn check(&self) -> Result<(), crate::AgentStopCause> {
        if let RegionRoleResources::Leading(Leadership {
            sequencer: Some(sequencer),
            ..
        }) = &self.role
        {
            sequencer.check()?;
        }
        self.threads.check()
    }
}

/// Creates and closes a member's regions.
pub struct MemberRegions {
    pub member: Arc<RunningMember>,
    pub runtime: Handle,
    pub disk: Arc<dyn Disk>,
    pub client_log: Log,
    pub settings: ResolvedSettings,
    /// The settings, as TOML.
    pub settings_text: String,
    pub topology: SequencerTopology,
    pub spare_cores: Vec<usize>,
    pub clock: ServerClock,
    pub metadata: SharedMutex<MetadataState>,
    pub journal_backend: &'static str,
    pub spare: SpareRegion,
}

impl MemberRegions {
    /// Opens a small region on the entries that have been applied. Returns `None` while the log has
    /// never had an incarnation.
    pub fn open_read_only(&self) -> Result<Option<ServedRegion>> {
        let (position, scope) = self.member.progress.position_and_scope();
        if scope.incarnation == 0 {
            return Ok(None);
        }
        let file = self.region_file(scope.incarnation, position.seq)?;
        let settings = self.settings.clone().for_follower();
        let region = region_lifecycle::replace_region(&*self.disk, &settings, file, None)?;
        region.set_data_dir(self.disk.location());

        let handles = region.claim_lone_slot(Some(position.seq))?;
        let mut background = handles.background;
        background.durable = background.durable.for_follower();
        let (threads, admin, _) = self.start_threads(&region, background, scope)?;
        // Brokers tell their clients the limits of the leader's region.
        let policy = ServerPolicyForClients {
            spin_only: false,
            is_follower: true,
            ..self.settings.policy(&self.spare.geometry)
        };
        let mut writer = Box::new(handles.sequencer.writer);
        writer.start(policy.encode());
        let served = ServedRegion {
            region,
            admin,
            scope,
            role: RegionRoleResources::Following(writer),
            guard: handles.guard,
            threads,
        };
        self.publish(&served)?;
        Ok(Some(served))
    }

    /// Begins a new incarnation in the spare region, which must be ready. `state` is the
    /// sequencer's state at `position`, which must be the end of Raft's log.
    pub fn begin_incarnation(
        &mut self,
        leader: LeaderId,
        mut state: SequencerState,
        position: LogPosition,
    ) -> Result<ServedRegion> {
        let now = self.clock.now().wall;
        let incarnation = match (state.incarnation, position.seq) {
            (0, 0) => 1,
            (last, _) => incarnation_after(last, now, random_id()? as u64),
        };
        let spare = self.spare.ready.take().expect("the spare is ready");
        let identity = RegionIdentity {
            incarnation,
            ..spare.identity()
        };
        let region = spare.with_identity(identity);
        let mut handles = region.claim_lone_slot(Some(position.seq))?;
        region_lifecycle::begin_incarnation(
            &mut handles.sequencer.writer,
            &mut state,
            incarnation,
            now,
        );

        let scope = self.member.progress.scope_of_new(incarnation);
        let (mut threads, admin, dead_owners) =
            self.start_threads(&region, handles.background, scope)?;
        let (proposer_handle, region_closed) = watch::channel(());
        let (member, runtime) = (self.member.clone(), self.runtime.clone());
        let mut proposer = Proposer::new(&region, position, member, runtime, leader, region_closed);
        threads.ring_on_stop(region.progress_doorbell());
        threads.spawn("emb-proposer", move || {
            proposer.step();
            Ok(())
        })?;

        let builder = PipelineBuilder {
            region: &region,
            settings: &self.settings,
            topology: &self.topology,
            dead_owners: &dead_owners,
        };
        let pipeline = builder.build(handles.sequencer, state)?;
        *admin.pipeline.lock() = Some(pipeline.queries);
        let mut sequencer = ThreadGroup::new(self.spare_cores.clone());
        sequencer.spawn_pipeline(
            pipeline.agent_groups,
            identity,
            &self.topology,
            &self.settings,
            &self.clock,
        )?;

        spawn_coordinator(&mut threads, admin.clone())?;
        let (call_queue, calls) = mpsc::sync_channel(MAX_QUEUED_CALLS);
        let service = admin.clone();
        threads.spawn("emb-admin-queue", move || {
            let first = calls.recv_timeout(2 * HEALTH_CHECK_INTERVAL).ok();
            service.serve(
                first
                    .into_iter()
                    .chain(calls.try_iter().take(MAX_QUEUED_CALLS))
                    .collect(),
            );
            Ok(())
        })?;
        Ok(ServedRegion {
            region,
            admin,
            scope,
            role: RegionRoleResources::Leading(Leadership {
                leader,
                base: position.seq,
                is_open: false,
                sequencer: Some(sequencer),
                call_queue,
                _proposer: proposer_handle,
            }),
            guard: handles.guard,
            threads,
        })
    }

    /// Lets clients find a leader's region. Its first entry must be durable, or else clients could
    /// learn of an incarnation that the log goes on without.
    pub fn admit_clients(&self, served: &ServedRegion) -> Result<()> {
        let durable = served.region.active_slot().durable();
        let mut file = self.region_file(served.scope.incarnation, durable)?;
        file.path = served.region.path().into();
        self.client_log.local()?.cache_region(&served.region);
        file.write(&*self.disk)?;
        self.publish(served)
    }

    fn publish(&self, served: &ServedRegion) -> Result<()> {
        self.client_log.local()?.cache_region(&served.region);
        let call_queue = match &served.role {
            RegionRoleResources::Leading(leadership) => Some(leadership.call_queue.clone()),
            RegionRoleResources::Following(_) => None,
        };
        let admin = served.admin.clone();
        self.member
            .region
            .send_replace(Some(ServedRegionHandle { admin, call_queue }));
        self.member.progress.open_region();
        Ok(())
    }

    /// Tells the region's clients that it has stopped, calls `on_stopped`, and stops the region's
    /// threads, which may have to wait for the disk.
    pub fn close(&mut self, served: ServedRegion, on_stopped: impl FnOnce()) -> Result<()> {
        let ServedRegion {
            region,
            mut role,
            guard,
            mut threads,
            ..
        } = served;
        if let RegionRoleResources::Leading(leadership) = &mut role {
            leadership.sequencer = None;
        }
        threads.raise_halt();
        self.member.region.send_replace(None);
        self.member.progress.set_region(None);
        guard.stop();
        on_stopped();
        let was_leading = matches!(role, RegionRoleResources::Leading(_));
        drop(role);
        drop(threads);
        region.remove().map_err(Error::from)?;
        if was_leading {
            self.member.is_ordering.store(false, Relaxed);
            self.spare.renew(Some(region));
        }
        Ok(())
    }

    pub fn view<'a>(&'a self, served: &'a ServedRegion) -> RunningServer<'a> {
        RunningServer {
            log: &self.client_log,
            region: &served.region,
            topology: &self.topology,
            journal_backend: Some(self.journal_backend),
            spare_cores: &self.spare_cores,
            admin: &served.admin,
        }
    }

    /// The file for a region of this incarnation, which began at or before the entry `through`.
    fn region_file(&self, incarnation: u64, through: u64) -> Result<RegionLocatorFile> {
        let log = self.member.log.files.catalog.journal().manifest.log_id;
        let mut file = RegionLocatorFile::new(
            &*self.disk,
            RegionIdentity { log, incarnation },
            Some(0),
            None,
        )?;
        // Raft's log decides the incarnations, on the leader too, and the directory does not.
        file.is_follower = true;
        let mut history = self.metadata.lock().timeline.index.history_through(through);
        if history
            .last()
            .is_some_and(|last| last.incarnation == incarnation)
        {
            history.drain(..history.len().saturating_sub(MAX_HISTORY_LEN));
            file.history = history;
        }
        Ok(file)
    }

    /// Connects a region to the journal's thread, and starts the thread that every region has.
    fn start_threads(
        &self,
        region: &Region,
        handles: BackgroundRegionHandles,
        scope: RegionScope,
    ) -> Result<(ThreadGroup, Arc<AdminService>, DeadLaneOwners)> {
        let mut threads = ThreadGroup::new(self.spare_cores.clone());
        let tokens = SharedMutex::new(handles.tokens);
        let admin = Arc::new(AdminService {
            pipeline: SharedMutex::default(),
            handover_target: SharedMutex::default(),
            writer: AdminEntryAppender {
                region: region.clone(),
                is_running: threads.running_probe(),
                lane_lock: SharedMutex::default(),
            },
            log: self.client_log.local()?.clone(),
            group_inbox: GroupInbox::new(region),
            metadata: self.metadata.clone(),
            catalog: Some(self.member.log.files.catalog.clone()),
            kafka: KafkaState::default(),
            cursor_lag_cache: CursorLagCache::new(self.disk.clone()),
            token_digest: tokens.clone(),
            clock: self.clock.clone(),
            max_cursors: self.settings.sizes().cursors as usize,
            limits: self.settings.replay_limits(),
            settings: self.settings_text.clone(),
            cluster: Some(Box::new(MemberView(Arc::downgrade(&self.member)))),
        });
        self.member.progress.set_region(Some(RegionWriters {
            scope,
            durable: handles.durable,
            tokens,
            counters: handles.counters,
            is_open: false,
        }));

        let disk_monitor =
            DiskStallMonitor::new(self.member.health.clone(), handles.monitor_counters);
        let mut monitor =
            ClientAndDiskMonitor::new(region.clone(), handles.dead_owner_scan, Some(disk_monitor));
        let dead_owners = monitor.dead_owners().clone();
        let clock = self.clock.clone();
        threads.spawn("emb-liveness", move || {
            clock.follow_wall_clock();
            monitor.step(clock.now().monotonic);
            thread::park_timeout(liveness_monitor::CHECK_INTERVAL);
            Ok(())
        })?;
        Ok((threads, admin, dead_owners))
    }
}
