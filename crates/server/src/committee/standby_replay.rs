//! Keeps a standby's copy of the sequencer's state up to date with the log, so that a takeover has
//! almost nothing to replay.

use std::sync::Arc;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ErrorCode, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Disk;
use embarcadero_storage::read::log_cursor::LogCursor;
use embarcadero_storage::replay::{ReplayStopReason, replay};

use crate::persistence::StandbyStateRequest;
use crate::pipeline::PipelineBuilder;

/// About the most bytes of entries and payloads that one step replays.
const BYTES_PER_STEP: usize = 1 << 20;

/// Replays the log on a standby, from the region or from the member's own journal.
pub(super) struct StandbyReplay {
    /// `None` while a sequencer has the state, or while the snapshot agent rebuilds it.
    state: Option<SequencerState>,
    cursor: LogCursor,
    /// The next entry is neither in the region nor yet in this member's journal.
    is_waiting_for_journal: bool,
    /// Shared with the snapshot agent, which rebuilds the state from the journal on request.
    rebuild: SharedMutex<StandbyStateRequest>,
    limits: SequencerLimits,
    shards: usize,
}

impl StandbyReplay {
    /// `state` is the state as of the entry `end`.
    pub fn new(
        state: SequencerState,
        end: u64,
        disk: Arc<dyn Disk>,
        region: &Region,
        limits: SequencerLimits,
        rebuild: SharedMutex<StandbyStateRequest>,
    ) -> Result<Self> {
        let mut cursor = LogCursor::new(Some(disk), 0, false);
        cursor.switch_region(Some(region), u64::MAX);
        let mut standby = Self {
            state: None,
            cursor,
            is_waiting_for_journal: false,
            rebuild,
            limits,
            shards: state.shards.len(),
        };
        standby.continue_from(state, end)?;
        Ok(standby)
    }

    fn continue_from(&mut self, state: SequencerState, end: u64) -> Result<()> {
        self.cursor.go_to(end);
        PipelineBuilder::prepare(self.state.insert(state), self.limits)
    }

    /// The last entry that has been replayed. `None` if there is no state, or if the replay cannot
    /// continue for now.
    pub fn position(&self) -> Option<u64> {
        let can_continue = self.state.is_some() && !self.is_waiting_for_journal;
        can_continue.then(|| self.cursor.position())
    }

    /// Replays up to the entry `end`, which is the log's last, and gives the state away for a
    /// sequencer to use. Returns `None` if the replay cannot get that far for now.
    pub fn take_state_at(&mut self, end: u64) -> Result<Option<SequencerState>> {
        while self.position().is_some_and(|position| position < end) {
            if !self.step()? {
                break;
            }
        }
        if self.cursor.position() == end {
            Ok(self.state.take())
        } else {
            Ok(None)
        }
    }

    /// Asks the snapshot agent for a new state. A sequencer's state runs ahead of the log, so a
    /// member that steps down cannot take that state back.
    pub fn request_rebuild(&mut self) {
        self.state = None;
        *self.rebuild.lock() = StandbyStateRequest::Pending {
            shards: self.shards,
        };
    }

    /// Replays some entries, and returns true if more are ready.
    pub fn step(&mut self) -> Result<bool> {
        if self.state.is_none() {
            self.take_rebuilt_state()?;
        }
        let Some(state) = &mut self.state else {
            return Ok(false);
        };
        let has_more = match replay(&mut self.cursor, state, u64::MAX, BYTES_PER_STEP) {
            Ok(stop) => stop == ReplayStopReason::BudgetSpent,
            Err(error) if error.code() == ErrorCode::Trimmed => {
                self.request_rebuild();
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        self.is_waiting_for_journal = !has_more && self.cursor.is_waiting_for_journal();
        self.cursor.release_buffers(BYTES_PER_STEP);
        Ok(has_more)
    }

    /// Takes the state that the snapshot agent has rebuilt. If there is none, the request stays.
    fn take_rebuilt_state(&mut self) -> Result<()> {
        let mut request = self.rebuild.lock();
        let StandbyStateRequest::Done { state, end } = std::mem::take(&mut *request) else {
            *request = StandbyStateRequest::Pending {
                shards: self.shards,
            };
            return Ok(());
        };
        drop(request);
        self.continue_from(*state, end)
    }
}
