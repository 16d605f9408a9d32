//! What a member stores beside the log's entries: the file `cluster`, and a mark in the journal
//! after each Raft entry.

use std::sync::Arc;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::Result;
use embarcadero_storage::journal::file_format::VersionedFileCodec;
use embarcadero_storage::journal::{
    CLUSTER_FILE, CommittedPrefix, Disk, JournalCatalog, JournalTail, LogPosition,
    MarkedWriteGroupCursor, ReadOnlyJournal, SegmentFrameLocation, damaged,
};
use embarcadero_storage::replication::ReplicatedChunkBuilder;
use serde::{Deserialize, Serialize};

use crate::cluster::types::{
    EntryPayload, LogId, Membership, NodeId, RaftEntry, RaftProposal, StoredMembership, Vote,
    size_of_entry,
};

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCCLU");

/// The contents of the file `cluster`.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredMemberState {
    /// Chosen at random when the cluster is founded.
    pub cluster: u128,
    pub node: NodeId,
    pub name: String,
    pub vote: Option<Vote>,
    /// The first segment of this member's Raft log. The earlier ones are a lone server's, or have
    /// been copied from a leader.
    pub first_segment: u64,
    /// The last Raft entry that retention may remove.
    pub purged: Option<LogId>,
    /// A restart applies the committed entries after this point again. No snapshot, index or
    /// manifest is ever ahead of it.
    pub applied: AppliedPoint,
    /// The last entry of each leader, after `purged` and up to `applied`.
    pub term_ends: Vec<LogId>,
    /// On the member that founded the cluster, the log's last entry at that time.
    pub founded_at: Option<u64>,
}

/// A committed Raft entry, and what the Raft log up to it adds up to.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AppliedPoint {
    pub log_id: Option<LogId>,
    pub position: LogPosition,
    pub membership: StoredMembership,
}

impl StoredMemberState {
    /// The file's spare, which its next version is written to.
    pub const SPARE: &str = "cluster.spare";

    /// The state of a member whose Raft log is empty, and begins after `applied`.
    pub fn new(
        cluster: u128,
        node: NodeId,
        name: &str,
        first_segment: u64,
        applied: AppliedPoint,
    ) -> Self {
        Self {
            cluster,
            node,
            name: name.into(),
            vote: None,
            first_segment,
            purged: applied.log_id,
            applied,
            term_ends: Vec::new(),
            founded_at: None,
        }
    }

    /// Returns `None` unless the directory is a member's.
    pub fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        FORMAT.read(disk, CLUSTER_FILE)
    }

    pub fn encode(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    /// Replaces the file, durably.
    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(CLUSTER_FILE, Self::SPARE, &self.encode())
    }
}

/// All of a Raft entry but its proposal, whose frames precede the mark.
#[derive(Serialize, Deserialize)]
pub(super) struct RaftEntryMark {
    pub log_id: LogId,
    kind: RaftEntryKind,
}

#[derive(Serialize, Deserialize)]
enum RaftEntryKind {
    Blank,
    Proposal,
    Membership(Membership),
}

impl RaftEntryMark {
    pub fn encode(entry: &RaftEntry) -> Vec<u8> {
        let kind = match &entry.payload {
            EntryPayload::Blank => RaftEntryKind::Blank,
            EntryPayload::Normal(_) => RaftEntryKind::Proposal,
            EntryPayload::Membership(membership) => RaftEntryKind::Membership(membership.clone()),
        };
        let log_id = entry.log_id;
        postcard::to_allocvec(&Self { log_id, kind }).expect("a vector takes any value")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes)
            .map_err(|why| damaged(format!("a mark in the journal is no Raft entry's: {why}")))
    }
}

/// The last Raft entry that a member has on disk.
pub fn last_raft_entry(
    journal: &ReadOnlyJournal,
    state: &StoredMemberState,
) -> Result<Option<LogId>> {
    let applied = state.applied.log_id;
    let end = JournalTail::read(journal, 0)?.location();
    let mut cursor = seek_entry(journal, state.first_segment, applied.map(|id| id.index))?;
    let mut last = applied;
    while let Some(mark) = cursor.next_group(Some(end), |_, _| {})? {
        last = Some(RaftEntryMark::decode(&mark)?.log_id);
    }
    Ok(last)
}

fn seek_entry(
    journal: &ReadOnlyJournal,
    first_segment: u64,
    index: Option<u64>,
) -> Result<MarkedWriteGroupCursor> {
    let is_early = |mark: &[u8]| {
        RaftEntryMark::decode(mark).is_ok_and(|mark| Some(mark.log_id.index) <= index)
    };
    journal.seek_mark(first_segment, is_early)
}

/// A member's files, for any thread. Every method may block on the disk.
pub struct MemberFiles {
    pub catalog: Arc<JournalCatalog>,
    pub cluster: u128,
    pub node: NodeId,
    first_segment: u64,
    state: SharedMutex<StoredMemberState>,
}

impl MemberFiles {
    pub(super) fn new(catalog: Arc<JournalCatalog>, state: StoredMemberState) -> Self {
        Self {
            catalog,
            cluster: state.cluster,
            node: state.node,
            first_segment: state.first_segment,
            state: SharedMutex::new(state),
        }
    }

    /// The file `cluster` as it is on disk.
    pub fn state(&self) -> StoredMemberState {
        self.state.lock().clone()
    }

    pub fn save_vote(&self, vote: Vote) -> Result<()> {
        self.update(&mut self.state.lock(), |state| state.vote = Some(vote))
    }

    pub fn save_purged(&self, purged: LogId) -> Result<()> {
        self.update(&mut self.state.lock(), |state| {
            state.purged = Some(purged);
            state.term_ends.retain(|end| end.index > purged.index);
        })
    }

    /// Stores a point that is committed and synced, unless a later one is stored. Snapshots, the
    /// index and the manifest may then advance to it. `term_ends` are those of the whole Raft log.
    /// Returns the stored point, and where it is in the journal.
    pub fn save_applied(
        &self,
        applied: AppliedPoint,
        term_ends: &[LogId],
    ) -> Result<(AppliedPoint, SegmentFrameLocation)> {
        let mut state = self.state.lock();
        if let Some(log_id) = applied.log_id.filter(|&id| Some(id) > state.applied.log_id) {
            self.update(&mut state, |state| {
                let is_earlier = |end: &&LogId| end.leader_id < log_id.leader_id;
                state.term_ends = term_ends.iter().filter(is_earlier).copied().collect();
                state.term_ends.push(log_id);
                state.applied = applied;
            })?;
        }
        let location = self.mark_committed(&state.applied)?.location();
        Ok((state.applied.clone(), location))
    }

    fn update(
        &self,
        state: &mut StoredMemberState,
        change: impl FnOnce(&mut StoredMemberState),
    ) -> Result<()> {
        let mut changed = state.clone();
        change(&mut changed);
        changed.write(self.catalog.journal().disk())?;
        *state = changed;
        Ok(())
    }

    /// Tells the catalog that the journal will never be truncated before `applied`, and returns a
    /// cursor at that point.
    pub(super) fn mark_committed(&self, applied: &AppliedPoint) -> Result<MarkedWriteGroupCursor> {
        let cursor = self.cursor_after(applied.log_id.map(|id| id.index))?;
        if cursor.position() != applied.position {
            return Err(damaged(format!(
                "the journal in {:?} lacks entry {}, which was durable",
                self.catalog.journal().disk().location(),
                applied.position.seq
            )));
        }
        self.catalog.set_committed(CommittedPrefix {
            location: cursor.location(),
            position: applied.position,
        });
        Ok(cursor)
    }

    /// A cursor after the Raft entry `index`, or before the first one that the journal has.
    pub fn cursor_after(&self, index: Option<u64>) -> Result<MarkedWriteGroupCursor> {
        seek_entry(&self.catalog.journal(), self.first_segment, index)
    }

    /// The last Raft entry before a segment, or `None` if the Raft log has no entry before it. The
    /// segment must begin at or before the stored applied point.
    pub fn last_index_before(&self, segment: u64) -> Result<Option<u64>> {
        let state = self.state.lock();
        let committed = self.catalog.committed().expect("recovery has set it");
        if segment <= self.first_segment {
            return Ok(None);
        }
        let mut cursor = self.catalog.journal().seek_mark(segment, |_| false)?;
        match cursor.next_group(Some(committed.location), |_, _| {})? {
            Some(mark) => Ok(RaftEntryMark::decode(&mark)?.log_id.index.checked_sub(1)),
            None => Ok(state.applied.log_id.map(|id| id.index)),
        }
    }

    /// Reads the Raft entries from `first` to `last`, which must be on disk. Stops early after
    /// `max_bytes`.
    pub fn read_entries(&self, first: u64, last: u64, max_bytes: usize) -> Result<Vec<RaftEntry>> {
        let mut cursor = self.cursor_after(first.checked_sub(1))?;
        let mut entries = Vec::new();
        let mut bytes = 0;
        loop {
            let start = cursor.position();
            let mut chunk = ReplicatedChunkBuilder::default();
            let mark = cursor.next_group(None, |words, payload| chunk.push(words, payload))?;
            let RaftEntryMark { log_id, kind } =
                RaftEntryMark::decode(&mark.expect("the read has no end"))?;
            let payload = match kind {
                RaftEntryKind::Blank => EntryPayload::Blank,
                RaftEntryKind::Proposal => EntryPayload::Normal(RaftProposal::new(start, chunk)),
                RaftEntryKind::Membership(membership) => EntryPayload::Membership(membership),
            };
            let entry = RaftEntry { log_id, payload };
            if (first..=last).contains(&log_id.index) {
                bytes += size_of_entry(&entry);
                entries.push(entry);
            }
            if log_id.index >= last || bytes >= max_bytes {
                return Ok(entries);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;
    use crate::cluster::types::{LeaderId, MemberNode};

    /// The stored bytes contain `openraft`'s own encodings, which an upgrade of it could change.
    #[test]
    fn stored_encodings_stay_the_same() {
        let leader = LeaderId {
            term: 3,
            node_id: 7,
        };
        let log_id = LogId::new(leader, 9);
        let node = MemberNode {
            name: "a".into(),
            address: "h:1".into(),
        };
        let membership =
            Membership::new(vec![BTreeSet::from([7])], BTreeMap::from([(7, node)])).unwrap();
        let entry = RaftEntry {
            log_id,
            payload: EntryPayload::Membership(membership.clone()),
        };
        assert_eq!(
            RaftEntryMark::encode(&entry),
            b"\x03\x07\x09\x02\x01\x01\x07\x01\x07\x01a\x03h:1"
        );

        let applied = AppliedPoint {
            log_id: Some(log_id),
            position: LogPosition::default(),
            membership: StoredMembership::new(Some(log_id), membership),
        };
        let mut state = StoredMemberState::new(5, 7, "a", 2, applied);
        state.vote = Some(Vote::new_committed(3, 7));
        let expected = b"\x05\x07\x01a\x01\x03\x07\x01\x02\x01\x03\x07\x09\x01\x03\x07\x09\0\0\0\
            \x01\x03\x07\x09\x01\x01\x07\x01\x07\x01a\x03h:1\0\0";
        assert_eq!(&state.encode()[16..], expected);
    }
}
