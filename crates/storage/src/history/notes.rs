//! What the members of a committee write to each other in the region's notes. It is JSON, so that a later
//! release can add fields, and take over from an earlier one.

use std::path::PathBuf;

use embarcadero_protocol::{IncarnationHistory, LogTime};
use embarcadero_shm::committee::{CommitteeMemberView, CommitteeSharedState, SharedBlob};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A member's name and its broker's address.
pub type MemberEndpoint = (String, String);

/// What a committee is. It lasts as long as its region.
#[derive(Clone, Serialize, Deserialize)]
pub struct CommitteeConfig {
    /// By name, which is the order of their seats.
    pub members: Vec<MemberEndpoint>,
    /// The journals that an entry must be in to be durable.
    pub copies: usize,
    /// The member that has made the region, and those that it does not wait for.
    pub founder: usize,
    /// See `founder`.
    pub without: Vec<usize>,
    /// Whoever can read the region proves that to the members' brokers with a key derived from this.
    pub secret: String,
}

/// What a member's directory held when it came.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JournalSummary {
    /// Where it is, on that member's host.
    pub home: PathBuf,
    /// The id of its journal's log, if that has any entry.
    pub log: Option<u128>,
    /// The last incarnation that began in that journal.
    pub incarnation: u64,
    /// Its last entry.
    pub end: u64,
    /// That entry's time.
    pub time: LogTime,
    /// The history that the journal is a part of. It may reach beyond the journal.
    pub lineage: IncarnationHistory,
    /// It was not last a member's: it has been served alone or repaired.
    pub is_stranger: bool,
    /// The directory has no entry and has never been a member's, as when its disk is new or is not mounted.
    #[serde(default)]
    pub is_blank: bool,
    /// The members of the committee that last served from the directory, if that made any entry durable.
    #[serde(default)]
    pub earlier_members: Vec<String>,
}

/// What a new region goes on from: the best journal.
#[derive(Clone, Serialize, Deserialize)]
pub struct HistoryDecision {
    /// The log's id.
    pub log: u128,
    /// It ends with the new incarnation.
    pub lineage: IncarnationHistory,
    /// That journal's last incarnation, which a lineage that was lost does not show.
    pub parent: u64,
    /// Its last entry's time.
    pub time: LogTime,
}

fn read<T: DeserializeOwned>(note: &SharedBlob) -> Option<T> {
    serde_json::from_slice(&note.read()?).ok()
}

/// The bytes for a note.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it is plain data")
}

impl CommitteeConfig {
    /// `None` until the founder has written it.
    pub fn of(committee: &CommitteeSharedState) -> Option<Self> {
        read(&committee.config())
    }

    /// A member's name.
    pub fn name(&self, seat: usize) -> &str {
        &self.members[seat].0
    }
}

impl JournalSummary {
    /// `None` until that member has come.
    pub fn of(member: &CommitteeMemberView) -> Option<Self> {
        read(&member.journal_summary())
    }
}

impl HistoryDecision {
    /// `None` until the founder has made it.
    pub fn of(committee: &CommitteeSharedState) -> Option<Self> {
        read(&committee.start_decision())
    }

    /// The new incarnation, and the last entry that it takes over.
    pub fn beginning(&self) -> (u64, u64) {
        *self.lineage.last().expect("it has the new one")
    }
}
