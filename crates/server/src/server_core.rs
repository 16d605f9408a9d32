//! A whole server without its threads and its socket. `Server` gives it threads, and the simulator
//! steps it directly.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{Checkpoint, ClockReading, ErrorCode, Result, SessionId, StreamId};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Disk;
use embarcadero_storage::local_log::LocalLog;

use crate::background_agents::BackgroundAgents;
use crate::groups::{CoordinatorDependencies, GroupCoordinator};
use crate::persistence::{JournalAgent, SnapshotAgent};
use crate::pipeline::Pipeline;
use crate::role::{ActivatedServerRole, RoleAction, RoleController, StartupContext};
use crate::stop_cause::AgentStopCause;
use crate::topology::SequencerTopology;

// The indexes by which `ServerWithoutThreads::step` names the agents.
const JOURNAL_AGENT: usize = 0;
const SNAPSHOT_AGENT: usize = 1;
const INDEX_AGENT: usize = 2;
const CONTROLLER: usize = 4;
const FIRST_PIPELINE_AGENT: usize = 5;

/// A server that has finished start-up, and that no thread runs yet. If it is just dropped, it
/// leaves its directory and region as a crash would.
pub struct ServerWithoutThreads {
    /// `None` for a standby and for a follower.
    pub(crate) pipeline: Option<Pipeline>,
    pub(crate) agents: BackgroundAgents,
    pub(crate) topology: SequencerTopology,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) region: Region,
    pub(crate) controller: Box<dyn RoleController>,
    has_exited: bool,
}

impl ServerWithoutThreads {
    pub(crate) fn new(
        context: &StartupContext,
        region: Region,
        agents: BackgroundAgents,
        role: ActivatedServerRole,
    ) -> Self {
        Self {
            pipeline: role.pipeline,
            agents,
            topology: context.topology.clone(),
            disk: context.disk.clone(),
            region,
            controller: role.controller,
            has_exited: false,
        }
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn controller(&mut self) -> &mut dyn RoleController {
        &mut *self.controller
    }

    pub fn has_sequencer(&self) -> bool {
        self.pipeline.is_some()
    }

    /// True once the controller has asked for the server to be stopped.
    pub fn has_exited(&self) -> bool {
        self.has_exited
    }

    /// The checkpoint that the server would report to a session of a client.
    pub fn checkpoint(&self, session: SessionId, stream: StreamId) -> Option<Checkpoint> {
        let metadata = self.agents.metadata.lock();
        metadata.clients.checkpoint(session, stream)
    }

    /// A coordinator for the current term, if this server orders the log. It reads through `log`.
    pub fn new_coordinator(&self, log: LocalLog) -> Option<GroupCoordinator> {
        Some(GroupCoordinator::new(CoordinatorDependencies {
            log,
            region: self.region.clone(),
            metadata: self.agents.metadata.clone(),
            queries: self.pipeline.as_ref()?.queries.clone(),
        }))
    }

    /// Steps one of the agents that would run on threads side by side, and returns whether that
    /// agent had work. Any index is allowed.
    pub fn step(&mut self, agent: usize, now: ClockReading) -> Result<bool, AgentStopCause> {
        match (agent, &mut self.agents.persistence) {
            (JOURNAL_AGENT, Some(agents)) => agents.journal.step(now, Duration::ZERO),
            (SNAPSHOT_AGENT, Some(agents)) => Ok(agents.snapshot.step(now)?),
            (INDEX_AGENT, Some(agents)) => Ok(agents.index.step(now)?),
            // Only a committee's controller has work of its own.
            (CONTROLLER, _) if self.region.member().is_some() => {
                self.step_controller(now)?;
                Ok(false)
            }
            (..FIRST_PIPELINE_AGENT, _) => {
                self.agents.liveness.step(now.monotonic);
                Ok(false)
            }
            _ => Ok(self.step_pipeline_agent(agent - FIRST_PIPELINE_AGENT, now)),
        }
    }

    fn step_controller(&mut self, now: ClockReading) -> Result<()> {
        match self.controller.step(now)? {
            RoleAction::Wait(_) | RoleAction::Continue => {}
            RoleAction::StartSequencer(pipeline) => self.pipeline = Some(pipeline),
            RoleAction::StopSequencer => self.pipeline = None,
            RoleAction::Exit | RoleAction::DrainAndExit => self.has_exited = true,
        }
        Ok(())
    }

    fn step_pipeline_agent(&mut self, index: usize, now: ClockReading) -> bool {
        let Some(pipeline) = &mut self.pipeline else {
            return false;
        };
        let groups = pipeline.agent_groups.iter_mut();
        let agent = groups.flat_map(|group| &mut group.agents).nth(index);
        agent.is_some_and(|agent| agent.step(now))
    }

    /// Stops cleanly: makes every committed entry durable, and gives up the member slot.
    pub fn stop(mut self) -> Result<()> {
        self.pipeline = None;
        let is_journal_complete = match &mut self.agents.persistence {
            Some(agents) => close_journal(&mut agents.journal, &agents.snapshot, &self.region)?,
            None => true,
        };
        self.controller.release_slot(is_journal_complete)
    }
}

/// Syncs the committed entries and marks the journal as closed, once the sequencer has stopped.
/// Returns whether the journal has every committed entry.
pub(crate) fn close_journal(
    journal: &mut JournalAgent,
    snapshot: &SnapshotAgent,
    region: &Region,
) -> Result<bool> {
    match journal.finish() {
        Ok(is_complete) => {
            snapshot.record_durable(true)?;
            Ok(is_complete)
        }
        Err(error) if error.code() == ErrorCode::DiskFull => {
            let path = region.path();
            tracing::warn!(
                "leaving the region {path:?} for the next server, since it has entries that are \
                 not yet on disk: {error}"
            );
            Ok(false)
        }
        Err(error) => Err(error),
    }
}
