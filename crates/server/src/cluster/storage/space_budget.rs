//! Keeps a member from taking Raft entries for which its disk has no room.
//!
//! Raft answers no heartbeat, saves no vote and purges nothing while an earlier append waits for
//! the disk. A write that finds the disk full would therefore also stop reads and retention. So a
//! member counts its disk as full while a margin is still free, and then refuses new entries.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use embarcadero_protocol::Entry;
use embarcadero_storage::journal::DiskSpace;

use crate::cluster::types::{EntryPayload, RaftEntry, RaftProposal, Vote, size_of_entry};

/// The margin is this part of the disk, up to `MAX_MARGIN`. It takes the entries that have been
/// admitted and not yet written, with their snapshots and indexes. After an election it also takes
/// the proposals that the last leader had in flight, which are up to about 20 MiB by default.
const MARGIN_DIVISOR: u64 = 4;
const MAX_MARGIN: u64 = 64 << 20;

/// The bytes of entries that a member may still take. The atomics publish no other data.
pub struct SpaceBudget {
    /// The free bytes beyond the margin when the disk was last measured, less what has been
    /// admitted since.
    remaining: AtomicI64,
    margin: AtomicU64,
}

impl SpaceBudget {
    /// A budget that admits everything, until the disk has been measured.
    pub fn unlimited() -> Self {
        Self {
            remaining: AtomicI64::new(i64::MAX),
            margin: AtomicU64::new(0),
        }
    }

    /// Renews the budget from a measurement. Returns true if the disk counts as full.
    pub fn renew(&self, space: DiskSpace) -> bool {
        let margin = (space.total_bytes / MARGIN_DIVISOR).min(MAX_MARGIN);
        let free = i64::try_from(space.free_bytes).unwrap_or(i64::MAX);
        self.margin.store(margin, Relaxed);
        self.remaining.store(free - margin as i64, Relaxed);
        space.free_bytes <= margin
    }

    /// On the leader: returns true if Raft may be given the proposal now.
    pub fn admit_proposal(&self, proposal: &RaftProposal) -> bool {
        begins_incarnation(proposal) || self.admit(proposal.byte_len(), 0)
    }

    /// On a member that does not lead: returns true if the entries from the leader with this vote
    /// may be appended.
    ///
    /// A new leader serves reads only once the entries of earlier leaders and its own first
    /// proposal are committed. The earlier entries may therefore take most of the margin.
    pub fn admit_entries(&self, entries: &[RaftEntry], leader: Vote) -> bool {
        let needs_room = |entry: &&RaftEntry| match &entry.payload {
            EntryPayload::Normal(proposal) => !begins_incarnation(proposal),
            _ => false,
        };
        let Some(last) = entries.iter().rfind(needs_room) else {
            return true;
        };
        let bytes = entries.iter().map(size_of_entry).sum();
        let mut threshold = 0;
        if last.log_id.leader_id != *leader.leader_id() {
            let overdraft = self.margin.load(Relaxed) * 3 / 4;
            threshold = (bytes as i64 - overdraft as i64).min(0);
        }
        self.admit(bytes, threshold)
    }

    /// Takes `bytes` from the budget, if more than `threshold` remain.
    fn admit(&self, bytes: usize, threshold: i64) -> bool {
        let has_room = self.remaining.load(Relaxed) > threshold;
        if has_room {
            self.remaining.fetch_sub(bytes as i64, Relaxed);
        }
        has_room
    }
}

/// True for a leader's first proposal, which is tiny because no client can publish yet.
fn begins_incarnation(proposal: &RaftProposal) -> bool {
    let first = proposal.entries().entries.first().copied();
    matches!(
        first.and_then(Entry::decode),
        Some((Entry::IncarnationBegan { .. }, _))
    )
}
