//! The role of a lone server: the log's only server, which orders from its start until it stops.
//!
//! After a crash it adopts the region that the previous server has left, with the entries that are
//! not yet on disk. Without such a region, it begins a new incarnation at the journal's end.

use std::sync::Arc;

use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_protocol::{ClockReading, LogTimestamp, RegionIdentity, Result};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::{
    LoneServerRegionHandles, MemberSlotLockGuard, Region, SequencerRegionHandles,
};
use embarcadero_storage::history::region_file::{RegionLocatorFile, incarnation_after};
use embarcadero_storage::journal::Disk;
use embarcadero_storage::read::RegionReplaySource;
use embarcadero_storage::replay::replay;

use crate::background_agents::BackgroundAgents;
use crate::pipeline::PipelineBuilder;
use crate::recovery::{RecoveredJournal, WritableJournal};
use crate::region_lifecycle;
use crate::role::{
    ActivatedServerRole, AgreedLogHistory, ClaimedMemberSlot, RoleAction, RoleController,
    RoleStartup, StartupContext,
};

/// A lone server's steps of the start-up sequence.
#[derive(Default)]
pub(crate) struct LoneStartup {
    /// The region that a crash has left of this log.
    surviving_region: Option<Region>,
    log_id: u128,
    /// True if this start has chosen `log_id`, so that no copy of the log can have been served.
    is_new_log: bool,
    /// True if the previous server closed the journal cleanly.
    was_closed: bool,
    /// The handles that `claim_slot` leaves for `activate`.
    claimed: Option<(SequencerRegionHandles, MemberSlotLockGuard)>,
}

impl RoleStartup for LoneStartup {
    fn check_directory(&mut self, context: &StartupContext, log_id: Option<u128>) -> Result<u64> {
        let region_file = context.region_file.as_ref();
        if context.settings.journal_enabled {
            let without = &context.settings.without.0;
            region_lifecycle::require_members_accounted_for(region_file, without, &[])?;
        }
        if let Some(log_id) = log_id {
            self.surviving_region = region_lifecycle::surviving_region(region_file, log_id)?;
        }
        let surviving_region = self.surviving_region.as_ref();
        Ok(surviving_region.map_or(0, |region| region.active_slot().durable()))
    }

    fn agree_on_history(
        &mut self,
        _context: &StartupContext,
        journal: Option<&RecoveredJournal>,
        _now: ClockReading,
    ) -> Result<Option<AgreedLogHistory>> {
        if let Some(journal) = journal {
            self.log_id = journal.log_id();
            self.was_closed = journal.manifest().is_closed;
        } else {
            self.log_id = region_lifecycle::new_log_id()?;
            self.is_new_log = true;
        }
        Ok(Some(AgreedLogHistory::whole_journal(self.log_id)))
    }

    fn claim_slot(
        &mut self,
        context: &StartupContext,
        journal: Option<&WritableJournal>,
        state: &mut SequencerState,
        now: LogTimestamp,
    ) -> Result<ClaimedMemberSlot> {
        let (region, handles) = match journal {
            Some(journal) => self.continue_log(context, journal.writer.end().seq, state, now)?,
            None => self.begin_log_without_journal(context)?,
        };
        region.set_data_dir(&std::path::absolute(context.disk.location()).unwrap_or_default());
        self.claimed = Some((handles.sequencer, handles.guard));
        Ok(ClaimedMemberSlot {
            region,
            background: handles.background,
        })
    }

    fn activate(
        &mut self,
        context: &StartupContext,
        region: &Region,
        agents: &mut BackgroundAgents,
        state: SequencerState,
    ) -> Result<ActivatedServerRole> {
        let (sequencer, guard) = self.claimed.take().expect("the slot has been claimed");
        let builder = PipelineBuilder {
            region,
            settings: &context.settings,
            topology: &context.topology,
            dead_owners: agents.liveness.dead_owners(),
        };
        Ok(ActivatedServerRole {
            pipeline: Some(builder.build(sequencer, state)?),
            controller: Box::new(LoneOrFollowerController::new(context, region, guard)),
        })
    }
}

impl LoneStartup {
    fn begin_log_without_journal(
        &self,
        context: &StartupContext,
    ) -> Result<(Region, LoneServerRegionHandles)> {
        let disk = &*context.disk;
        let previous = context.region_file.as_ref();
        let identity = RegionIdentity {
            log: self.log_id,
            incarnation: 1,
        };
        let file = RegionLocatorFile::new(disk, identity, None, previous)?;
        let region = region_lifecycle::replace_region(disk, &context.settings, file, previous)?;
        if previous.is_some() {
            tracing::warn!(
                "the last server did not stop cleanly; with the journal off, its log is gone"
            );
        }
        let handles = region.claim_lone_slot(None)?;
        Ok((region, handles))
    }

    /// Continues a log whose journal ends with the entry `end`.
    fn continue_log(
        &mut self,
        context: &StartupContext,
        end: u64,
        state: &mut SequencerState,
        now: LogTimestamp,
    ) -> Result<(Region, LoneServerRegionHandles)> {
        // The `region` file is not this journal's if another history's journal has been copied
        // into the directory.
        let own_file = context
            .region_file
            .as_ref()
            .filter(|file| !file.is_foreign_incarnation(state.incarnation));
        if let Some(region) = self.surviving_region.take()
            && let Some(file) = own_file
            && region.active_slot().committed() >= end
        {
            let handles = adopt_region(context, file, &region, end, state)?;
            return Ok((region, handles));
        }
        if let Some(RegionLocatorFile { path, .. }) = &context.region_file
            && !self.was_closed
        {
            tracing::warn!(
                "the last server did not stop cleanly, and its region {path:?} is gone or \
                 unusable; the log continues from what is on disk"
            );
        }
        self.begin_incarnation(context, own_file, end, state, now)
    }

    /// Creates a region for a new incarnation, whose first entry follows the entry `end`.
    fn begin_incarnation(
        &self,
        context: &StartupContext,
        own_file: Option<&RegionLocatorFile>,
        end: u64,
        state: &mut SequencerState,
        now: LogTimestamp,
    ) -> Result<(Region, LoneServerRegionHandles)> {
        let disk = &*context.disk;
        let previous = context.region_file.as_ref();
        let last = region_lifecycle::last_incarnation(previous, state.incarnation);
        let incarnation = if self.is_new_log && last == 0 {
            1
        } else {
            incarnation_after(last, now, region_lifecycle::random_id()? as u64)
        };
        let identity = RegionIdentity {
            log: self.log_id,
            incarnation,
        };
        let is_history_true =
            own_file.is_none_or(|file| file.matches_journal(state.incarnation, end));
        let base = if is_history_true { end } else { 0 };
        let mut file = RegionLocatorFile::new(disk, identity, Some(base), own_file)?;
        file.set_parent_incarnation(state.incarnation);
        let region = region_lifecycle::replace_region(disk, &context.settings, file, previous)?;
        let mut handles = region.claim_lone_slot(Some(end))?;

        // This entry is committed before the term starts, so every region that can be adopted has
        // it.
        region_lifecycle::begin_incarnation(&mut handles.sequencer.writer, state, incarnation, now);
        Ok((region, handles))
    }
}

/// Claims the slot of a region that has survived a crash, and applies to `state` the region's
/// entries after the entry `end`.
fn adopt_region(
    context: &StartupContext,
    region_file: &RegionLocatorFile,
    region: &Region,
    end: u64,
    state: &mut SequencerState,
) -> Result<LoneServerRegionHandles> {
    // Settings that do not fit the region are refused before anything is changed.
    context.settings.limits(region.geometry())?;
    region_file.record_remount(&*context.disk)?;
    let handles = region.claim_lone_slot(Some(end))?;
    let mut source = RegionReplaySource::new(region, end);
    replay(&mut source, state, u64::MAX, usize::MAX)?;
    let unsynced = handles.sequencer.writer.head() - end;
    tracing::warn!(
        "the last server did not stop cleanly; adopted its region as it is, with {unsynced} \
         entries that are not yet on disk"
    );
    Ok(handles)
}

/// The controller of a server that has a region to itself: a lone server or a follower. Such a
/// server has nobody to hand over to, so it exits as soon as it is asked to.
pub(crate) struct LoneOrFollowerController {
    region: Region,
    disk: Arc<dyn Disk>,
    has_journal: bool,
    guard: MemberSlotLockGuard,
    is_stopping: bool,
}

impl LoneOrFollowerController {
    pub fn new(context: &StartupContext, region: &Region, guard: MemberSlotLockGuard) -> Self {
        Self {
            region: region.clone(),
            disk: context.disk.clone(),
            has_journal: context.settings.journal_enabled,
            guard,
            is_stopping: false,
        }
    }
}

impl RoleController for LoneOrFollowerController {
    fn step(&mut self, _now: ClockReading) -> Result<RoleAction> {
        if self.is_stopping {
            Ok(RoleAction::Exit)
        } else {
            Ok(RoleAction::Wait(HEALTH_CHECK_INTERVAL))
        }
    }

    fn request_stop(&mut self) {
        self.is_stopping = true;
    }

    /// Tells the clients that the server has stopped, and removes the region. If the journal lacks
    /// entries, the region stays for the next server to adopt.
    fn release_slot(self: Box<Self>, is_journal_complete: bool) -> Result<()> {
        if !is_journal_complete {
            return Ok(());
        }
        self.guard.stop();
        self.region.remove()?;
        if !self.has_journal {
            self.disk.discard(RegionLocatorFile::FILE)?;
            self.disk.discard(RegionLocatorFile::SPARE)?;
        }
        Ok(())
    }
}
