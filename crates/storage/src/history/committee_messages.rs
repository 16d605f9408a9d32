//! The messages that a committee's members leave for each other in their region: the committee's
//! configuration, a summary of each member's journal, and the decision on which journal to
//! continue.
//!
//! They are JSON, so that a later release can add fields and take over from an earlier one.

use std::path::PathBuf;

use embarcadero_protocol::{IncarnationHistory, IncarnationStart, LogTimestamp};
use embarcadero_shm::committee::{CommitteeMemberView, CommitteeSharedState, SharedBlob};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A member's name and its broker's address. It is serialized as a pair.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
pub struct MemberEndpoint {
    pub name: String,
    pub address: String,
}

impl From<(String, String)> for MemberEndpoint {
    fn from((name, address): (String, String)) -> Self {
        Self { name, address }
    }
}

impl From<MemberEndpoint> for (String, String) {
    fn from(member: MemberEndpoint) -> Self {
        (member.name, member.address)
    }
}

/// A committee's configuration. It stays the same for the life of the committee's region.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommitteeConfig {
    /// Sorted by name, which is also the order of the member slots.
    pub members: Vec<MemberEndpoint>,
    /// The number of journals that an entry must be in to be durable.
    pub copies: usize,
    /// The slot of the member that created the region.
    pub founder: usize,
    /// The slots of the members that the founder does not wait for.
    pub without: Vec<usize>,
    /// A process proves to the members' brokers that it can read the region with a key that is
    /// derived from this secret.
    pub secret: String,
}

/// What a member's data directory held when the member joined the region.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MemberJournalSummary {
    /// The directory's path on the member's host.
    #[serde(rename = "home")]
    pub data_dir: PathBuf,
    /// The id of the journal's log, if the journal has any entry.
    pub log: Option<u128>,
    /// The last incarnation that began in the journal.
    pub incarnation: u64,
    /// The number of the journal's last entry.
    pub end: u64,
    /// The timestamp of the journal's last entry.
    pub time: LogTimestamp,
    /// The history that the journal is a part of. It may reach beyond the journal's end.
    #[serde(rename = "lineage")]
    pub history: IncarnationHistory,
    /// The directory was last served alone or repaired, and not served by a member.
    #[serde(rename = "is_stranger")]
    pub is_from_outside: bool,
    /// The directory has no entry and has never been a member's, as when its disk is new or is not
    /// mounted.
    pub is_blank: bool,
    /// The members of the committee that last served from the directory, if that committee made any
    /// entry durable.
    pub earlier_members: Vec<String>,
}

/// The founder's decision on how a new region continues the log: from the end of the best journal.
#[derive(Clone, Serialize, Deserialize)]
pub struct ColdStartDecision {
    /// The log's id.
    pub log: u128,
    /// The log's history, which ends with the new incarnation.
    #[serde(rename = "lineage")]
    pub history: IncarnationHistory,
    /// The best journal's last incarnation. `history` lacks it if that journal's history was lost.
    pub parent: u64,
    /// The timestamp of the best journal's last entry.
    pub time: LogTimestamp,
}

/// Encodes a message for the region.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("a message is plain data")
}

fn decode<T: DeserializeOwned>(blob: &SharedBlob) -> Option<T> {
    serde_json::from_slice(&blob.read()?).ok()
}

impl CommitteeConfig {
    /// Reads the configuration. Returns `None` until the founder has written it.
    pub fn of(committee: &CommitteeSharedState) -> Option<Self> {
        decode(&committee.config())
    }

    /// The name of the member in a slot.
    pub fn name(&self, slot: usize) -> &str {
        &self.members[slot].name
    }
}

impl MemberJournalSummary {
    /// Reads a member's summary. Returns `None` until that member has joined the region.
    pub fn of(member: &CommitteeMemberView) -> Option<Self> {
        decode(&member.journal_summary())
    }
}

impl ColdStartDecision {
    /// Reads the decision. Returns `None` until the founder has made it.
    pub fn of(committee: &CommitteeSharedState) -> Option<Self> {
        decode(&committee.start_decision())
    }

    /// The incarnation that the region holds.
    pub fn new_incarnation(&self) -> IncarnationStart {
        *self
            .history
            .last()
            .expect("the history ends with the new incarnation")
    }
}
