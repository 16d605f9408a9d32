//! The Raft log as Raft and the journal's thread share it. Raft sees each change at once, and the
//! change waits in a queue until [`RaftLogWriter`](super::RaftLogWriter) has put it on disk.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::Doorbell;
use openraft::storage::IOFlushed;
use tokio::sync::{oneshot, watch};

use super::member_files::{AppliedPoint, MemberFiles};
use super::space_budget::SpaceBudget;
use crate::cluster::types::{EntryPayload, LogId, RaftEntry, RaftTypes, Vote, size_of_entry};

/// The most bytes of applied entries that stay in memory, for members that are a little behind.
const MAX_CACHED_BYTES: usize = 16 << 20;

/// A change that has yet to reach the disk. Raft relies on the changes getting there in order.
pub(super) enum LogWrite {
    Append(VecDeque<RaftEntry>, IOFlushed<RaftTypes>),
    TruncateAfter(Option<u64>),
    SaveVote(Vote, oneshot::Sender<()>),
}

/// One member's Raft log. `memory` is never locked while a thread waits for the disk.
pub struct RaftLog {
    pub files: Arc<MemberFiles>,
    /// Entries must be admitted here before they are given to Raft.
    pub space: SpaceBudget,
    /// Rung when there is something to write or to apply.
    pub doorbell: Doorbell,
    /// The `global_seq` just before the newest proposal in the log. The proposer watches it, to
    /// learn that Raft has accepted its proposal.
    pub last_proposal_start: watch::Sender<Option<u64>>,
    /// The first error that Raft has been given. Raft stops on it, and keeps only its text.
    pub failure: OnceLock<Error>,
    memory: SharedMutex<RaftLogInMemory>,
}

#[derive(Default)]
struct RaftLogInMemory {
    vote: Option<Vote>,
    purged: Option<LogId>,
    /// The last entry of each leader after `purged`.
    term_ends: Vec<LogId>,
    /// The entries after `uncached`, which is the last one that must be read from disk.
    cache: VecDeque<RaftEntry>,
    cached_bytes: usize,
    uncached: Option<u64>,
    writes: VecDeque<LogWrite>,
    is_abandoned: bool,
    /// While this is not zero, the entries up to `synced` may be ones that Raft has replaced.
    pending_truncations: usize,
    synced: Option<u64>,
    /// The committed entries that have yet to be applied.
    committed: VecDeque<RaftEntry>,
    committed_bytes: usize,
}

impl RaftLogInMemory {
    fn last(&self) -> Option<LogId> {
        self.term_ends.last().copied().or(self.purged)
    }

    fn contains(&self, committed: LogId) -> bool {
        let term_end = self
            .term_ends
            .iter()
            .find(|end| end.index >= committed.index);
        self.purged >= Some(committed)
            || term_end.is_some_and(|end| end.leader_id == committed.leader_id)
    }

    fn is_synced(&self, index: u64) -> bool {
        self.pending_truncations == 0 && Some(index) <= self.synced
    }

    fn evict_oldest(&mut self) {
        if let Some(entry) = self.cache.pop_front() {
            self.cached_bytes -= size_of_entry(&entry);
            self.uncached = Some(entry.log_id.index);
        }
    }
}

impl RaftLog {
    /// `term_ends` and `synced` describe the entries on disk.
    pub fn new(files: Arc<MemberFiles>, term_ends: Vec<LogId>, synced: Option<u64>) -> Self {
        let state = files.state();
        let memory = RaftLogInMemory {
            vote: state.vote,
            purged: state.purged,
            term_ends,
            uncached: synced,
            synced,
            ..RaftLogInMemory::default()
        };
        Self {
            files,
            space: SpaceBudget::unlimited(),
            doorbell: Doorbell::private(),
            last_proposal_start: watch::Sender::new(None),
            failure: OnceLock::new(),
            memory: SharedMutex::new(memory),
        }
    }

    pub fn vote(&self) -> Option<Vote> {
        self.memory.lock().vote
    }

    pub fn purged(&self) -> Option<LogId> {
        self.memory.lock().purged
    }

    pub fn last(&self) -> Option<LogId> {
        self.memory.lock().last()
    }

    pub fn term_ends(&self) -> Vec<LogId> {
        self.memory.lock().term_ends.clone()
    }

    /// True if an entry that is known to be committed is in the log, on disk or not.
    pub fn contains_committed(&self, log_id: LogId) -> bool {
        self.memory.lock().contains(log_id)
    }

    /// True if an entry that is known to be committed is on this member's disk.
    pub fn has_synced_committed(&self, log_id: LogId) -> bool {
        let memory = self.memory.lock();
        memory.purged >= Some(log_id) || (memory.contains(log_id) && memory.is_synced(log_id.index))
    }

    /// See [`MemberFiles::save_applied`]. This blocks on the disk.
    pub fn save_applied(
        &self,
        applied: AppliedPoint,
    ) -> Result<(
        AppliedPoint,
        embarcadero_storage::journal::SegmentFrameLocation,
    )> {
        self.files.save_applied(applied, &self.term_ends())
    }

    /// Drops the queued writes and refuses later votes, so that Raft can stop even if the writer
    /// has failed, or waits for a full disk.
    pub(super) fn abandon_writes(&self) {
        let mut memory = self.memory.lock();
        memory.is_abandoned = true;
        memory.writes.clear();
    }

    /// Takes committed entries that are on this member's disk, up to about `max_bytes`.
    pub fn take_committed(&self, max_bytes: usize) -> Vec<RaftEntry> {
        let mut memory = self.memory.lock();
        let mut entries = Vec::new();
        let mut bytes = 0;
        while let Some(next) = memory.committed.front()
            && memory.is_synced(next.log_id.index)
            && bytes < max_bytes
        {
            bytes += size_of_entry(next);
            entries.extend(memory.committed.pop_front());
        }
        memory.committed_bytes -= bytes;
        entries
    }

    /// Frees the oldest entries up to `applied` while the cache is too large, or else all of them.
    pub fn shrink_cache(&self, applied: Option<LogId>, frees_all: bool) {
        let max_bytes = if frees_all { 0 } else { MAX_CACHED_BYTES };
        let mut memory = self.memory.lock();
        while memory.cached_bytes > max_bytes
            && memory
                .cache
                .front()
                .is_some_and(|oldest| Some(oldest.log_id) <= applied)
        {
            memory.evict_oldest();
        }
    }
}

/// The calls of the adapter.
impl RaftLog {
    pub(super) fn append(&self, entries: VecDeque<RaftEntry>, flushed: IOFlushed<RaftTypes>) {
        let mut memory = self.memory.lock();
        let mut last_proposal_start = None;
        for entry in &entries {
            memory
                .term_ends
                .pop_if(|end| end.leader_id == entry.log_id.leader_id);
            memory.term_ends.push(entry.log_id);
            memory.cached_bytes += size_of_entry(entry);
            memory.cache.push_back(entry.clone());
            if let EntryPayload::Normal(proposal) = &entry.payload {
                last_proposal_start = Some(proposal.start().seq);
            }
        }
        memory.writes.push_back(LogWrite::Append(entries, flushed));
        drop(memory);
        self.doorbell.ring();
        if last_proposal_start.is_some() {
            self.last_proposal_start.send_replace(last_proposal_start);
        }
    }

    pub(super) fn truncate_after(&self, last_kept: Option<LogId>) {
        let index = last_kept.map(|id| id.index);
        let mut memory = self.memory.lock();
        if index >= memory.last().map(|id| id.index) {
            return;
        }
        while let Some(entry) = memory
            .cache
            .pop_back_if(|entry| Some(entry.log_id.index) > index)
        {
            memory.cached_bytes -= size_of_entry(&entry);
        }
        memory.uncached = memory.uncached.min(index);
        memory.term_ends.retain(|end| Some(end.index) < index);
        if last_kept > memory.purged {
            memory.term_ends.extend(last_kept);
        }
        memory.pending_truncations += 1;
        memory.writes.push_back(LogWrite::TruncateAfter(index));
        drop(memory);
        self.doorbell.ring();
    }

    /// Returns a receiver that is notified once the vote is on disk.
    pub(super) fn save_vote(&self, vote: Vote) -> oneshot::Receiver<()> {
        let (saved, receiver) = oneshot::channel();
        let mut memory = self.memory.lock();
        if !memory.is_abandoned {
            memory.writes.push_back(LogWrite::SaveVote(vote, saved));
        }
        drop(memory);
        self.doorbell.ring();
        receiver
    }

    pub(super) fn set_purged(&self, purged: LogId) {
        let mut memory = self.memory.lock();
        memory.purged = Some(purged);
        memory.term_ends.retain(|end| end.index > purged.index);
    }

    /// Returns the first entries from `first` to `last`, up to about `max_bytes`, if they are in
    /// memory. The error is the last of the wanted entries that must be read from disk.
    pub(super) fn cached_entries(
        &self,
        first: u64,
        last: u64,
        max_bytes: usize,
    ) -> Result<Vec<RaftEntry>, u64> {
        let memory = self.memory.lock();
        if let Some(uncached) = memory.uncached.filter(|&uncached| uncached >= first) {
            return Err(uncached.min(last));
        }
        let skipped = memory
            .cache
            .partition_point(|entry| entry.log_id.index < first);
        let mut entries = Vec::new();
        let mut bytes = 0;
        for entry in memory.cache.range(skipped..) {
            if entry.log_id.index > last || bytes >= max_bytes {
                break;
            }
            bytes += size_of_entry(entry);
            entries.push(entry.clone());
        }
        Ok(entries)
    }

    /// Queues a committed entry for the applier, and returns the bytes that wait for it.
    pub(super) fn push_committed(&self, entry: RaftEntry) -> usize {
        let mut memory = self.memory.lock();
        memory.committed_bytes += size_of_entry(&entry);
        memory.committed.push_back(entry);
        memory.committed_bytes
    }

    /// The bytes that wait for the applier, or zero if nothing will apply them.
    pub(super) fn committed_bytes(&self) -> usize {
        let memory = self.memory.lock();
        if memory.is_abandoned {
            0
        } else {
            memory.committed_bytes
        }
    }
}

/// The calls of the writer.
impl RaftLog {
    pub(super) fn next_write(&self) -> Option<LogWrite> {
        self.memory.lock().writes.pop_front()
    }

    pub(super) fn on_synced(&self, index: Option<u64>) {
        self.memory.lock().synced = index;
    }

    pub(super) fn on_truncated(&self, synced: Option<u64>) {
        let mut memory = self.memory.lock();
        memory.synced = synced;
        memory.pending_truncations -= 1;
    }

    pub(super) fn on_vote_saved(&self, vote: Vote) {
        self.memory.lock().vote = Some(vote);
    }
}
