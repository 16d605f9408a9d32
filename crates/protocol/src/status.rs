//! [`Status`], the state of a running log, and its JSON form.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use crate::member_status::MemberHealth;
use crate::{Counter, CounterValues, GlobalSeq, LatencyHistogram};

/// The state of a log. It serializes to what `embarcadero status --json` prints.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The last ordered entry.
    pub committed_seq: GlobalSeq,
    /// The last entry that is on disk, or zero with the journal off.
    pub durable_seq: GlobalSeq,
    /// The active sequencer's term.
    pub term: u64,
    /// The active member's name.
    pub active: String,
    /// The number of journals that must hold an entry before the entry is durable.
    #[doc(hidden)]
    pub copies: usize,
    /// The members of the committee or the cluster. Empty for a lone server.
    #[doc(hidden)]
    pub members: Vec<MemberHealth>,
    /// In a cluster, the member that was asked for the status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub cluster_member: Option<String>,
    /// Why `durable_seq` cannot advance, or `None` if it can.
    #[doc(hidden)]
    pub durable_waits: Option<String>,
    /// The most bytes in one record.
    pub max_record: u32,
    /// True if the log has a journal.
    #[doc(hidden)]
    pub journal: bool,
    /// The log's id, in hexadecimal.
    #[doc(hidden)]
    pub log: String,
    #[doc(hidden)]
    pub incarnation: u64,
    #[doc(hidden)]
    pub region: RegionStatus,
    #[doc(hidden)]
    pub reliable_readers: usize,
    /// The number of entries that the slowest reliable reader has yet to read.
    #[doc(hidden)]
    pub reliable_lag: u64,
    /// The process id of the slowest reliable reader, or of that reader's broker.
    #[doc(hidden)]
    pub reliable_process: Option<u32>,
    #[serde(
        serialize_with = "serialize_counters",
        deserialize_with = "deserialize_counters"
    )]
    #[doc(hidden)]
    pub counters: CounterValues,
    /// The number of refused batches, by error code.
    #[doc(hidden)]
    pub refusals: BTreeMap<String, u64>,
    #[doc(hidden)]
    pub commit_latency: LatencyHistogram,
    #[doc(hidden)]
    pub sync_latency: LatencyHistogram,
    /// The lanes that have an owner, are quarantined, or hold data.
    #[doc(hidden)]
    pub lanes: Vec<LaneStatus>,
    #[doc(hidden)]
    pub shards: Vec<ShardStatus>,
}

/// The ownership and load of one lane.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct LaneStatus {
    pub lane: u16,
    pub owned: bool,
    pub quarantined: bool,
    /// The number of headers written since the region was created.
    pub headers: u64,
    /// The number of headers that the sequencer has yet to collect.
    pub backlog: u64,
    /// The share of the lane that is in use, from 0 to 1.
    pub fill: f64,
}

/// The counters of one sequencer shard.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ShardStatus {
    pub admitted: u64,
    pub sessions: u64,
    pub held: u64,
}

/// The location, backing and geometry of the region.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct RegionStatus {
    pub path: PathBuf,
    pub backing: String,
    pub size: u64,
    pub coherence: String,
    pub lanes: u16,
    pub lanes_in_use: usize,
    pub lanes_quarantined: usize,
    pub lane_bytes: u64,
    pub lane_slots: u32,
    pub goi_slots: u32,
}

fn serialize_counters<S: serde::Serializer>(
    counters: &CounterValues,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(
        Counter::ALL
            .iter()
            .map(|&(counter, name)| (name, counters[counter])),
    )
}

/// Reads counters by name. Unknown names are ignored, and missing counters are zero.
fn deserialize_counters<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<CounterValues, D::Error> {
    let values: HashMap<String, u64> = serde::Deserialize::deserialize(deserializer)?;
    Ok(CounterValues(std::array::from_fn(|index| {
        let (_, name) = Counter::ALL[index];
        values.get(name).copied().unwrap_or(0)
    })))
}

impl Status {
    /// The status of an empty log in this region, for the caller to fill in.
    #[doc(hidden)]
    pub fn new(region: RegionStatus) -> Self {
        Self {
            committed_seq: GlobalSeq(0),
            durable_seq: GlobalSeq(0),
            term: 0,
            active: String::new(),
            copies: 0,
            members: Vec::new(),
            cluster_member: None,
            durable_waits: None,
            max_record: 0,
            journal: false,
            log: String::new(),
            incarnation: 0,
            region,
            reliable_readers: 0,
            reliable_lag: 0,
            reliable_process: None,
            counters: CounterValues::default(),
            refusals: BTreeMap::new(),
            commit_latency: LatencyHistogram::default(),
            sync_latency: LatencyHistogram::default(),
            lanes: Vec::new(),
            shards: Vec::new(),
        }
    }

    /// True if the region's file has been deleted. Meaningful only on the server's host.
    #[doc(hidden)]
    pub fn is_region_deleted(&self) -> bool {
        let is_on_other_host = self
            .cluster_member
            .as_ref()
            .is_some_and(|name| *name != self.active);
        !is_on_other_host && matches!(self.region.path.try_exists(), Ok(false))
    }

    /// The place of `cluster_member` in `members`.
    #[doc(hidden)]
    pub fn cluster_member_index(&self) -> Option<usize> {
        let name = self.cluster_member.as_ref()?;
        self.members.iter().position(|member| member.name == *name)
    }

    /// Returns one of the sequencer's counters, by its name in `embarcadero status --json`.
    pub fn counter(&self, name: &str) -> Option<u64> {
        let (counter, _) = Counter::ALL.iter().find(|(_, known)| *known == name)?;
        Some(self.counters[*counter])
    }
}
