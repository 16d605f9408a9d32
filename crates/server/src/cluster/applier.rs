//! Applies the entries that are committed and on this member's disk, and publishes them as durable
//! in the member's region.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::Thread;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Entry, GlobalSeq, Result};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::{AgentCounterWriter, DurableSeqWriter, TokenDigestWriter};
use embarcadero_storage::journal::{IncarnationAndClockIndex, LogPosition};
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::replay::replay;
use embarcadero_storage::snapshot::RecentEntryBuffer;
use tokio::sync::watch;

use super::storage::{AppliedPoint, RaftLog};
use super::types::{EntryPayload, RaftProposal, StoredMembership};

/// About the most bytes that are applied between two writes of the journal.
const BYTES_PER_STEP: usize = 4 << 20;
/// A rebuilt state replays its last entries while the applier waits, once this few are left.
const ENTRIES_REPLAYED_IN_LOCK: u64 = 1000;
const MAX_REPLAY_ROUNDS: usize = 8;

/// The entries that one region may show.
///
/// A region shows one incarnation. It also shows nothing new after a truncation, because its
/// readers may have read the removed frames ahead, and would take them for the new ones.
#[derive(Clone, Copy, PartialEq)]
pub struct RegionScope {
    pub incarnation: u64,
    truncations: u64,
}

/// The parts of a region that the journal's thread writes.
pub struct RegionWriters {
    pub scope: RegionScope,
    pub durable: DurableSeqWriter,
    pub tokens: SharedMutex<TokenDigestWriter>,
    pub counters: AgentCounterWriter,
    /// Whether clients can find the region yet.
    pub is_open: bool,
}

/// The indexes of the last Raft entry that has been applied, and that clients can read.
#[derive(Clone, Copy, Default)]
pub struct AppliedIndexes {
    pub applied: Option<u64>,
    pub served: Option<u64>,
}

/// How far the member has applied the log, and the region in which it publishes that.
pub struct AppliedProgress {
    pub indexes: watch::Sender<AppliedIndexes>,
    inner: SharedMutex<ProgressState>,
}

struct ProgressState {
    applied: AppliedPoint,
    scope: RegionScope,
    token_digest: u64,
    last_removal: u64,
    region: Option<RegionWriters>,
}

impl AppliedProgress {
    pub fn applied(&self) -> AppliedPoint {
        self.inner.lock().applied.clone()
    }

    /// The position of the last applied entry, and the scope of a region that shows that entry.
    pub fn position_and_scope(&self) -> (LogPosition, RegionScope) {
        let state = self.inner.lock();
        (state.applied.position, state.scope)
    }

    /// The scope of a region that begins this incarnation now.
    pub fn scope_of_new(&self, incarnation: u64) -> RegionScope {
        RegionScope {
            incarnation,
            ..self.inner.lock().scope
        }
    }

    /// Publishes in this region from now on, or in none.
    pub fn set_region(&self, region: Option<RegionWriters>) {
        let mut state = self.inner.lock();
        state.region = region;
        let state = &mut *state;
        if let Some(region) = &mut state.region {
            region.tokens.lock().publish(state.token_digest);
            region.durable.publish_last_removal(state.last_removal);
        }
        self.publish(state);
    }

    /// Records that clients can find the region.
    pub fn open_region(&self) {
        let mut state = self.inner.lock();
        if let Some(region) = &mut state.region {
            region.is_open = true;
        }
        self.publish(&mut state);
    }

    /// Calls `count` with the region's block of journal counters, if there is a region.
    pub fn with_counters(&self, count: impl FnOnce(&mut AgentCounterWriter)) {
        if let Some(region) = &mut self.inner.lock().region {
            count(&mut region.counters);
        }
    }

    fn publish(&self, state: &mut ProgressState) {
        let applied = state.applied.log_id.map(|id| id.index);
        let mut served = None;
        if let Some(region) = state.region.as_mut().filter(|it| it.scope == state.scope) {
            // The digest comes first, so that a client which has seen a token's creation become
            // durable finds the token at a broker.
            region.tokens.lock().publish(state.token_digest);
            region.durable.publish_last_removal(state.last_removal);
            region.durable.publish(state.applied.position.seq);
            served = applied.filter(|_| region.is_open);
        }
        self.indexes
            .send_replace(AppliedIndexes { applied, served });
    }
}

/// The sequencer's state as of the last applied entry, so that a new leader has nothing to replay.
pub struct StandbyState {
    /// Loaded with Acquire, which pairs with the Release in `take`. So a thread that finds the
    /// state gone also sees why.
    is_ready: AtomicBool,
    slot: SharedMutex<StandbyStateAtPosition>,
}

struct StandbyStateAtPosition {
    /// `None` while a sequencer has the state, and until it has been rebuilt.
    state: Option<SequencerState>,
    position: LogPosition,
}

impl StandbyState {
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Acquire)
    }

    /// Gives the state to a sequencer, with the position up to which it has been applied.
    pub fn take(&self) -> Option<(SequencerState, LogPosition)> {
        let mut slot = self.slot.lock();
        self.is_ready.store(false, Release);
        Some((slot.state.take()?, slot.position))
    }

    /// Takes a state that has been rebuilt up to the entry `seq`, and replays the later entries
    /// from the journal.
    pub fn restore(&self, mut state: SequencerState, mut seq: u64, log: &RaftLog) -> Result<()> {
        let replay_through = |state: &mut SequencerState, after: u64, end: u64| -> Result<()> {
            if after < end {
                let mut cursor = log.files.catalog.journal().cursor_after(after)?;
                replay(&mut cursor, state, end, usize::MAX)?;
            }
            Ok(())
        };
        for _ in 0..MAX_REPLAY_ROUNDS {
            let end = self.slot.lock().position.seq;
            if end - seq <= ENTRIES_REPLAYED_IN_LOCK {
                break;
            }
            replay_through(&mut state, seq, end)?;
            seq = end;
        }
        let mut slot = self.slot.lock();
        replay_through(&mut state, seq, slot.position.seq)?;
        slot.state = Some(state);
        self.is_ready.store(true, Release);
        Ok(())
    }
}

/// Applies committed entries, on the journal's thread.
pub struct EntryApplier {
    pub progress: Arc<AppliedProgress>,
    pub standby: Arc<StandbyState>,
    pub metadata: SharedMutex<MetadataState>,
    pub recent_entries: SharedMutex<RecentEntryBuffer>,
    log: Arc<RaftLog>,
    /// Woken when the member needs another region.
    controller: Thread,
    applied: AppliedPoint,
    scope: RegionScope,
    is_published: bool,
    /// The last change that the file `timeline` is known to have.
    timeline_written: Option<u64>,
}

impl EntryApplier {
    /// `state` and `metadata` must be as of the log's stored applied point.
    pub fn new(
        log: Arc<RaftLog>,
        state: SequencerState,
        metadata: MetadataState,
        controller: Thread,
    ) -> Self {
        let applied = log.files.state().applied;
        let scope = RegionScope {
            incarnation: state.incarnation,
            truncations: 0,
        };
        let progress = AppliedProgress {
            indexes: watch::Sender::default(),
            inner: SharedMutex::new(ProgressState {
                applied: applied.clone(),
                scope,
                token_digest: metadata.tokens.digest(),
                last_removal: metadata.last_removal,
                region: None,
            }),
        };
        let standby = StandbyState {
            is_ready: AtomicBool::new(true),
            slot: SharedMutex::new(StandbyStateAtPosition {
                state: Some(state),
                position: applied.position,
            }),
        };
        Self {
            progress: Arc::new(progress),
            standby: Arc::new(standby),
            metadata: SharedMutex::new(metadata),
            recent_entries: SharedMutex::new(RecentEntryBuffer::after(applied.position.seq)),
            log,
            controller,
            applied,
            scope,
            is_published: false,
            timeline_written: None,
        }
    }

    /// Applies some entries, and returns true if there were any. `truncations` counts the journal's
    /// truncations so far. After `DISK_FULL` the call can be repeated.
    pub fn step(&mut self, truncations: u64) -> Result<bool> {
        self.is_published &= self.scope.truncations == truncations;
        self.scope.truncations = truncations;
        let entries = self.log.take_committed(BYTES_PER_STEP);
        for entry in &entries {
            match &entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(proposal) => self.apply_proposal(proposal),
                EntryPayload::Membership(membership) => {
                    self.applied.membership =
                        StoredMembership::new(Some(entry.log_id), membership.clone());
                }
            }
            self.applied.log_id = Some(entry.log_id);
            self.is_published = false;
        }
        if !self.is_published {
            self.publish()?;
            self.log.shrink_cache(self.applied.log_id, false);
        }
        Ok(!entries.is_empty())
    }

    /// Frees the entries that are kept in memory, once the log has been idle for a while.
    pub fn free_buffers(&self) {
        self.recent_entries.lock().clear();
        self.log.shrink_cache(self.applied.log_id, true);
    }

    fn apply_proposal(&mut self, proposal: &RaftProposal) {
        let mut standby = self.standby.slot.lock();
        let mut metadata = self.metadata.lock();
        let mut recent_entries = self.recent_entries.lock();
        let position = &mut self.applied.position;
        for (words, payload) in proposal.entries().iter() {
            position.advance(words);
            metadata.apply(words, payload);
            recent_entries.push(words, payload);
            let (entry, time) = Entry::decode(*words).expect("a proposal has only valid entries");
            if let Entry::IncarnationBegan { incarnation } = entry {
                self.scope.incarnation = incarnation;
            }
            if let Some(state) = &mut standby.state {
                state.apply(&entry, payload, GlobalSeq(position.seq), time);
            }
        }
        standby.position = *position;
    }

    fn publish(&mut self) -> Result<()> {
        let metadata = self.metadata.lock();
        let token_digest = metadata.tokens.digest();
        let last_removal = metadata.last_removal;
        let timeline_change = Some(metadata.timeline.index.last_change());
        let changed_timeline =
            (timeline_change != self.timeline_written).then(|| metadata.timeline.index.clone());
        drop(metadata);
        // Readers expect the file to cover every durable entry.
        if let Some(timeline) = changed_timeline {
            let journal = self.log.files.catalog.journal();
            let stored = IncarnationAndClockIndex::read(journal.disk())
                .ok()
                .flatten();
            if stored.as_ref() != Some(&timeline) {
                timeline.write(journal.disk())?;
            }
            self.timeline_written = timeline_change;
        }

        let mut state = self.progress.inner.lock();
        if state.scope != self.scope {
            self.controller.unpark();
        }
        state.scope = self.scope;
        state.token_digest = token_digest;
        state.last_removal = last_removal;
        state.applied.log_id = self.applied.log_id;
        state.applied.position = self.applied.position;
        if state.applied.membership.log_id() != self.applied.membership.log_id() {
            state.applied.membership = self.applied.membership.clone();
        }
        self.progress.publish(&mut state);
        self.is_published = true;
        Ok(())
    }
}
