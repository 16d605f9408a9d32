//! A whole server, without its threads and its socket. The simulator runs this as it is.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::{SharedMutex, cores};
use embarcadero_protocol::{
    Checkpoint, ClockReading, Error, ErrorCode, LogTime, Result, SessionId, StreamId,
};
use embarcadero_shm::{
    BackgroundHandles, LoneServerHandles, MemberSlotGuard, Region, TokenDigestWriter,
};
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::journal::{Disk, WriteBackend};
use embarcadero_storage::metadata::MetadataState;

use crate::committee::{MemberController, RoleAction};
use crate::liveness_monitor::{DeadLaneOwners, DiskStallMonitor, LivenessMonitor};
use crate::persistence::{IndexAgent, JournalAgent, SnapshotAgent};
use crate::pipeline::{AgentGroup, Pipeline, PipelineBuilder};
use crate::recovery::{self, OpenJournal, Recovered};
use crate::region_lifecycle;
use crate::settings::{ResolvedSettings, Settings};
use crate::stop_cause::StopCause;
use crate::topology::Topology;

/// Its parts beside the sequencer's agents: the scribe, archivist, indexer, warden and steward.
const STAFF: usize = 5;

/// A server that has its seat, and that nothing runs yet. If it is just dropped, it leaves its directory and
/// region as a crash would.
pub struct ServerCore {
    /// A standby and a follower have none.
    pub(super) pipeline: Option<Pipeline>,
    pub(super) staff: BackgroundAgents,
    pub(super) topology: Topology,
    pub(super) remains: Remains,
}

/// What runs whether or not the server orders.
pub struct BackgroundAgents {
    pub warden: LivenessMonitor,
    pub vacancies: DeadLaneOwners,
    pub keepers: Option<(JournalAgent, SnapshotAgent)>,
    pub indexer: Option<IndexAgent>,
    pub registry: SharedMutex<MetadataState>,
    pub tokens: TokenDigestWriter,
}

/// What is left to do once a server's agents have stopped.
pub struct Remains {
    pub disk: Arc<dyn Disk>,
    pub region: Region,
    pub post: Post,
}

pub enum Post {
    Alone(Box<MemberSlotGuard>),
    Member(Box<MemberController>),
}

impl BackgroundAgents {
    pub fn new(
        region: &Region,
        duties: BackgroundHandles,
        stored: Option<OpenJournal>,
        settings: &ResolvedSettings,
    ) -> Result<Self> {
        let BackgroundHandles {
            dead_owner_scan: patrol,
            durable,
            counters,
            monitor_counters,
            mut tokens,
        } = duties;
        let mut keepers = None;
        let mut indexer = None;
        let shared = SharedMutex::new(MetadataState::default());
        if let Some(OpenJournal {
            catalog,
            writer,
            registry,
            secured,
        }) = stored
        {
            // Before the term starts, so that no broker takes the log for one without tokens. A member's seat
            // has the digest of the one that it has taken over from.
            if region.member().is_none() || region.active_slot().term() == 0 {
                tokens.publish(registry.tokens.digest());
            }
            *shared.lock() = registry;
            let segment_age = settings.retain_age.0.map(|age| age / 4);
            let scribe = JournalAgent::new(
                region,
                writer,
                durable,
                shared.clone(),
                segment_age,
                counters,
            );
            indexer = Some(IndexAgent::new(catalog.clone())?);
            let archivist = SnapshotAgent::new(
                catalog,
                scribe.recent_entries(),
                shared.clone(),
                region.clone(),
                settings,
                secured,
            );
            keepers = Some((scribe, archivist));
        }
        let vacancies = DeadLaneOwners::new(region);
        let disk_monitor = keepers
            .as_ref()
            .map(|(scribe, _)| DiskStallMonitor::new(scribe.health.clone(), monitor_counters));
        let warden = LivenessMonitor::new(region.clone(), vacancies.clone(), patrol, disk_monitor);
        Ok(Self {
            warden,
            vacancies,
            keepers,
            indexer,
            registry: shared,
            tokens,
        })
    }
}

impl ServerCore {
    /// Recovers the log in a directory that the caller has to itself, and starts a lone server's term.
    pub fn start(
        disk: Arc<dyn Disk>,
        settings: &Settings,
        spool: Box<dyn WriteBackend>,
        now: LogTime,
    ) -> Result<Self> {
        let settings = &settings.resolve();
        if settings.committee()?.is_some() {
            return Err(
                Error::invalid("a committee's member cannot run inside a program").with_help(
                    "run `embarcadero serve --member NAME`, and attach to its directory",
                ),
            );
        }
        let topology = Topology::plan(settings, &cores::allowed())?;
        let Recovered {
            region,
            seat:
                LoneServerHandles {
                    sequencer: term,
                    background: duties,
                    guard: tenure,
                },
            state,
            stored,
        } = if settings.journal {
            recovery::recover(&disk, settings, topology.shards, spool, now)?
        } else {
            recovery::afresh(&disk, settings, topology.shards)?
        };
        region.set_data_dir(&std::path::absolute(disk.location()).unwrap_or_default());
        let remove_region = |_: &Error| region_lifecycle::remove_if_unused(&region);
        let staff =
            BackgroundAgents::new(&region, duties, stored, settings).inspect_err(remove_region)?;
        let wiring = PipelineBuilder {
            region: &region,
            settings,
            topology: &topology,
            dead_owners: &staff.vacancies,
        };
        let pipeline = Some(wiring.build(term, state).inspect_err(remove_region)?);
        Ok(Self {
            pipeline,
            staff,
            topology,
            remains: Remains {
                disk,
                region,
                post: Post::Alone(tenure.into()),
            },
        })
    }

    /// Its region.
    pub fn region(&self) -> &Region {
        &self.remains.region
    }

    fn crews(&mut self) -> impl Iterator<Item = &mut AgentGroup> {
        self.pipeline
            .iter_mut()
            .flat_map(|pipeline| &mut pipeline.agent_groups)
    }

    /// Steps one of the parts that run beside each other, if it has so many. Says whether that had anything to do.
    pub fn step(&mut self, part: usize, now: ClockReading) -> Result<bool, StopCause> {
        let BackgroundAgents {
            keepers,
            indexer,
            warden,
            ..
        } = &mut self.staff;
        match (part, keepers, &mut self.remains.post) {
            (0, Some((scribe, _)), _) => return scribe.step(now, Duration::ZERO),
            (1, Some((_, archivist)), _) => return Ok(archivist.step(now)?),
            (2, ..) => {
                return indexer
                    .as_mut()
                    .map_or(Ok(false), |indexer| Ok(indexer.step(now)?));
            }
            (4, _, Post::Member(steward)) => match steward.step(now)? {
                RoleAction::Lead(pipeline) => self.pipeline = Some(pipeline),
                RoleAction::StepDown => self.pipeline = None,
                RoleAction::Rest | RoleAction::Again | RoleAction::End => {}
            },
            (..STAFF, ..) => warden.step(now.monotonic),
            _ => {}
        }
        let mut agents = self.crews().flat_map(|crew| &mut crew.agents);
        Ok(part
            .checked_sub(STAFF)
            .and_then(|it| agents.nth(it))
            .is_some_and(|agent| agent.step(now)))
    }

    /// What decides when it orders, if it is a member.
    pub fn controller(&mut self) -> Option<&mut MemberController> {
        self.remains.steward()
    }

    /// Whether it has a sequencer.
    pub fn has_sequencer(&self) -> bool {
        self.pipeline.is_some()
    }

    /// What it would tell a session of its client's checkpoint.
    pub fn checkpoint(&self, session: SessionId, stream: StreamId) -> Option<Checkpoint> {
        self.staff
            .registry
            .lock()
            .clients
            .checkpoint(session, stream)
    }

    /// Stops cleanly.
    pub fn stop(mut self) -> Result<()> {
        self.pipeline = None;
        self.remains.close(
            self.staff
                .keepers
                .as_mut()
                .map(|(scribe, archivist)| (scribe, &*archivist)),
        )
    }
}

impl Remains {
    pub fn steward(&mut self) -> Option<&mut MemberController> {
        if let Post::Member(steward) = &mut self.post {
            Some(steward)
        } else {
            None
        }
    }

    /// Makes all that is committed durable, tells the clients, and removes the region. If the journal cannot
    /// take it all, or other members stay, so does the region.
    pub fn close(self, keepers: Option<(&mut JournalAgent, &SnapshotAgent)>) -> Result<()> {
        let has_journal = keepers.is_some();
        let mut is_whole = true;
        if let Some((scribe, archivist)) = keepers {
            match scribe.finish() {
                Err(error) if error.code() == ErrorCode::DiskFull => {
                    let path = self.region.path();
                    tracing::warn!(
                        "leaving {path:?} for the next server, with entries that are not yet on disk: {error}"
                    );
                    is_whole = false;
                }
                finished => {
                    is_whole = finished?;
                    archivist.record_durable(true)?;
                }
            }
        }
        match self.post {
            Post::Member(steward) => return steward.depart(is_whole),
            Post::Alone(_) if !is_whole => return Ok(()),
            Post::Alone(tenure) => tenure.stop(),
        }
        self.region.remove().map_err(Error::from)?;
        if !has_journal {
            [RegionFile::FILE, RegionFile::SPARE]
                .iter()
                .try_for_each(|name| self.disk.discard(name))?;
        }
        Ok(())
    }
}
