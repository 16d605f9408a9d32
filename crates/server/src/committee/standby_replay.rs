//! A standby's fold of the log, which it keeps up with so that a takeover has almost nothing to replay.

use std::sync::Arc;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{BatchHeader, Entry, ErrorCode, GlobalSeq, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Disk;
use embarcadero_storage::read::log_cursor::{LogCursor, LogCursorError};

use crate::persistence::ReplayRequest;
use crate::pipeline::PipelineBuilder;

/// About the most bytes of entries and payloads that one step folds.
const BYTES_PER_STEP: usize = 1 << 20;

pub struct StandbyReplay {
    /// None while the sequencer has it, or the archivist makes another.
    state: Option<SequencerState>,
    feed: LogCursor,
    /// The next entry is neither in the region nor in this member's journal.
    is_stranded: bool,
    refold: SharedMutex<ReplayRequest>,
    region: Region,
    limits: SequencerLimits,
    shards: usize,
}

impl StandbyReplay {
    /// `state` is the fold up to the entry `end`.
    pub fn new(
        (state, end): (SequencerState, u64),
        disk: Arc<dyn Disk>,
        region: &Region,
        limits: SequencerLimits,
        refold: SharedMutex<ReplayRequest>,
    ) -> Result<Self> {
        let mut feed = LogCursor::new(Some(disk), 0, false);
        let shards = state.shards.len();
        feed.switch_region(Some(region), u64::MAX);
        let mut understudy = Self {
            state: None,
            feed,
            is_stranded: false,
            refold,
            region: region.clone(),
            limits,
            shards,
        };
        understudy.adopt(state, end).map(|()| understudy)
    }

    fn adopt(&mut self, state: SequencerState, end: u64) -> Result<()> {
        self.feed.go_to(end);
        PipelineBuilder::prepare(self.state.insert(state), self.limits)
    }

    /// The last entry that it has folded, unless it has no state or cannot go on.
    pub fn position(&self) -> Option<u64> {
        (self.state.is_some() && !self.is_stranded).then(|| self.feed.position())
    }

    /// Gives its state to a sequencer, if that is the fold up to this entry.
    pub fn take_at(&mut self, end: u64) -> Option<SequencerState> {
        self.state.take_if(|_| self.feed.position() == end)
    }

    /// Asks for a new state. A sequencer's runs ahead of the log, so it is never taken back.
    pub fn request_rebuild(&mut self) {
        (self.state, *self.refold.lock()) = (None, ReplayRequest::Pending(self.shards));
    }

    /// Folds some entries, and says whether there are more.
    pub fn step(&mut self) -> Result<bool> {
        if self.state.is_none() {
            let mut refold = self.refold.lock();
            let ReplayRequest::Done(state, end) =
                std::mem::replace(&mut *refold, ReplayRequest::Pending(self.shards))
            else {
                return Ok(false);
            };
            *refold = ReplayRequest::Idle;
            drop(refold);
            self.adopt(*state, end)?;
        }
        let mut bytes = 0;
        while bytes < BYTES_PER_STEP {
            let position = self.feed.position();
            match self.fold_next() {
                Ok(Some(len)) => bytes += 64 + len,
                Ok(None) => break,
                Err(LogCursorError::Lapped | LogCursorError::BadChecksum) => {
                    self.feed.fall_back_to_journal(position)
                }
                Err(LogCursorError::Journal(error)) if error.code() == ErrorCode::Trimmed => {
                    self.request_rebuild();
                    return Ok(false);
                }
                Err(LogCursorError::Journal(error)) => return Err(error),
            }
        }
        self.is_stranded = bytes < BYTES_PER_STEP && self.feed.is_waiting_for_journal();
        self.feed.release_buffers(BYTES_PER_STEP);
        Ok(bytes >= BYTES_PER_STEP)
    }

    /// Returns the bytes of the payload that it has looked at.
    fn fold_next(&mut self) -> Result<Option<usize>, LogCursorError> {
        let Some((entry, time)) = self.feed.advance()? else {
            return Ok(None);
        };
        let is_plain = matches!(entry, Entry::Committed { batch, .. } if !batch.has_any_flag(BatchHeader::KEY));
        let seq = self.feed.position();
        let mut payload = &[][..];
        if !(is_plain && self.feed.is_in_region())
            && let Some((lane, place)) = Entry::payload(&entry.encode(time))
        {
            match self.feed.load_payload(lane, place) {
                Ok(()) => payload = self.feed.payload(),
                // A broken publisher has overwritten it, so the journals have it void.
                Err(LogCursorError::Lapped | LogCursorError::BadChecksum)
                    if self.region.active_slot().durable_in_any() < seq => {}
                Err(flaw) => return Err(flaw),
            }
        }
        let state = self.state.as_mut().expect("it steps only with one");
        state.apply(&entry, payload, GlobalSeq(seq), time);
        Ok(Some(payload.len()))
    }
}
