//! The types with which `openraft` is instantiated.

use std::fmt;
use std::sync::Arc;

use embarcadero_storage::journal::LogPosition;
use embarcadero_storage::replication::{
    EncodedReplicatedChunk, ReplicatedChunkBuilder, ReplicatedEntryChunk,
};
pub use openraft::EntryPayload;
use openraft::alias;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

openraft::declare_raft_types!(
    /// A Raft entry carries some of the log's entries, and needs no response.
    pub RaftTypes: D = RaftProposal, R = (), Node = MemberNode
);

/// Raft's name for one life of a member's directory. A member whose journal is lost or damaged
/// takes a new random id, so that nobody relies on the votes and entries which it has forgotten.
pub type NodeId = u64;
pub type LeaderId = alias::CommittedLeaderIdOf<RaftTypes>;
pub type LogId = alias::LogIdOf<RaftTypes>;
pub type Vote = alias::VoteOf<RaftTypes>;
pub type RaftEntry = alias::EntryOf<RaftTypes>;
pub type Membership = openraft::Membership<NodeId, MemberNode>;
pub type StoredMembership = alias::StoredMembershipOf<RaftTypes>;

/// A member, as Raft's membership lists it. While a member replaces its journal, its old and its
/// new id are both listed under its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberNode {
    pub name: String,
    /// The `HOST:PORT` of the member's broker.
    pub address: String,
}

/// Consecutive entries of the log with their payloads. Clones share the bytes.
#[derive(Clone)]
pub struct RaftProposal {
    start: LogPosition,
    chunk: Arc<EncodedReplicatedChunk>,
}

impl RaftProposal {
    /// `start` is the position before the first of the entries.
    pub fn new(start: LogPosition, entries: ReplicatedChunkBuilder) -> Self {
        Self {
            start,
            chunk: Arc::new(entries.finish()),
        }
    }

    pub fn start(&self) -> LogPosition {
        self.start
    }

    pub fn entries(&self) -> ReplicatedEntryChunk<'_> {
        self.chunk.split()
    }

    pub fn byte_len(&self) -> usize {
        self.chunk.bytes.len()
    }
}

/// About the memory that a Raft entry takes.
pub fn size_of_entry(entry: &RaftEntry) -> usize {
    match &entry.payload {
        EntryPayload::Normal(proposal) => size_of::<RaftEntry>() + proposal.byte_len(),
        _ => size_of::<RaftEntry>(),
    }
}

impl Serialize for RaftProposal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.start, &*self.chunk).serialize(serializer)
    }
}

/// Checks every checksum, so that damage in transit ends the connection and reaches no journal.
impl<'de> Deserialize<'de> for RaftProposal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (start, chunk): (_, EncodedReplicatedChunk) = Deserialize::deserialize(deserializer)?;
        if ReplicatedEntryChunk::decode(start, chunk.count, chunk.crc, &chunk.bytes).is_none() {
            return Err(serde::de::Error::custom("the entries fail their checksums"));
        }
        let chunk = Arc::new(chunk);
        Ok(Self { start, chunk })
    }
}

impl fmt::Display for RaftProposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} entries after {}", self.chunk.count, self.start.seq)
    }
}

impl fmt::Debug for RaftProposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
