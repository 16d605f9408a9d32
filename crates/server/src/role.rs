//! What a server's role must implement: its steps of the start-up sequence, and the controller
//! that decides, once the server runs, when it orders and when it exits.
//!
//! `startup.rs` has the sequence, and a table of how the roles differ.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ClockReading, LogTimestamp, Result};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::{BackgroundRegionHandles, Doorbell, Region};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::Disk;

use crate::background_agents::BackgroundAgents;
use crate::pipeline::Pipeline;
use crate::recovery::{RecoveredJournal, WritableJournal};
use crate::settings::ResolvedSettings;
use crate::topology::SequencerTopology;

/// A role's steps of the start-up sequence, in the order in which they are called. Each start of a
/// server has a new value, which carries whatever one step leaves for the next.
pub(crate) trait RoleStartup {
    /// Refuses a data directory that the role must not use. `log_id` is the id of the directory's
    /// log, if the directory has a journal.
    ///
    /// Returns the last entry that a surviving region reports as synced to the journal, or zero.
    /// Recovery treats a bad frame up to that entry as damage, and not as a torn write.
    fn check_directory(&mut self, context: &StartupContext, log_id: Option<u128>) -> Result<u64>;

    /// Finds out which history the server continues. Returns `None` while it waits for other
    /// servers, and is then called again. It must not change the journal.
    fn agree_on_history(
        &mut self,
        context: &StartupContext,
        journal: Option<&RecoveredJournal>,
        now: ClockReading,
    ) -> Result<Option<AgreedLogHistory>>;

    /// Makes sure that the directory's `region` file names the region to serve from, and claims a
    /// member slot in that region. `state` is the result of replaying the journal. The role applies
    /// to it any later entries that the sequencer must start from.
    fn claim_slot(
        &mut self,
        context: &StartupContext,
        journal: Option<&WritableJournal>,
        state: &mut SequencerState,
        now: LogTimestamp,
    ) -> Result<ClaimedMemberSlot>;

    /// Connects the role to the background agents, and starts a term if the role begins with one.
    fn activate(
        &mut self,
        context: &StartupContext,
        region: &Region,
        agents: &mut BackgroundAgents,
        state: SequencerState,
    ) -> Result<ActivatedServerRole>;

    /// Withdraws from other servers, after the sequence has failed or has been cancelled.
    fn abandon(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The inputs of every step of start-up.
pub(crate) struct StartupContext {
    pub settings: ResolvedSettings,
    pub topology: SequencerTopology,
    pub disk: Arc<dyn Disk>,
    /// The directory's `region` file, as the previous server left it.
    pub region_file: Option<RegionLocatorFile>,
}

/// The history that a server's journal must become a prefix of.
pub(crate) struct AgreedLogHistory {
    pub log_id: u128,
    /// The journal is truncated after this entry.
    pub last_shared_entry: u64,
}

impl AgreedLogHistory {
    /// Keeps the whole of the journal, or begins an empty journal for this log.
    pub fn whole_journal(log_id: u128) -> Self {
        Self {
            log_id,
            last_shared_entry: u64::MAX,
        }
    }
}

/// A region in which the server holds a member slot.
pub(crate) struct ClaimedMemberSlot {
    pub region: Region,
    pub background: BackgroundRegionHandles,
}

/// A role that has finished start-up.
pub(crate) struct ActivatedServerRole {
    pub controller: Box<dyn RoleController>,
    /// The sequencer, for a role that orders from its start until it stops.
    pub pipeline: Option<Pipeline>,
}

/// Holds a running server's member slot, and decides when the server orders and when it exits. The
/// server's main loop steps it.
pub trait RoleController: Send + Sync {
    /// Does a bounded piece of work. After an error the server must stop.
    fn step(&mut self, now: ClockReading) -> Result<RoleAction>;

    /// Asks the controller to hand over if it must, and then to exit.
    fn request_stop(&mut self);

    /// Gives up the member slot, once the server's agents have stopped. `is_journal_complete` says
    /// that the journal has every committed entry.
    fn release_slot(self: Box<Self>, is_journal_complete: bool) -> Result<()>;

    /// A doorbell that ends a [`RoleAction::Wait`] early.
    fn doorbell(&self) -> Option<Doorbell> {
        None
    }

    /// The place where an administrative call puts the slot of the member to hand over to.
    fn handover_target(&self) -> SharedMutex<Option<usize>> {
        SharedMutex::default()
    }

    /// True if some committed entries are not durable yet, and can still become durable.
    fn awaits_durability(&self) -> bool {
        false
    }
}

/// What a [`RoleController`] asks the server's main loop to do next.
pub enum RoleAction {
    /// Step the controller again after this time.
    Wait(Duration),
    /// Step the controller again at once.
    Continue,
    /// Run this sequencer.
    StartSequencer(Pipeline),
    /// Stop and drop the sequencer before the next step.
    StopSequencer,
    /// Stop the server.
    Exit,
    /// Let the sequencer commit what has been published, wait for other servers to make that
    /// durable, and then stop the server.
    DrainAndExit,
}
