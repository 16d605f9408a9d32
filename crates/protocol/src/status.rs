//! A look at a running log, taken from its region at no cost to the sequencer.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use crate::member_status::MemberStatus;
use crate::{Counter, Counters, GlobalSeq, Latencies};

/// The state of a log. It serializes to what `embarcadero status --json` prints.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Status {
    /// Every entry up to here is ordered.
    pub committed_seq: GlobalSeq,
    /// Every entry up to here is on disk: none, with the journal off.
    pub durable_seq: GlobalSeq,
    /// The active sequencer's term.
    pub term: u64,
    /// The active member's name.
    pub active: String,
    /// The journals that an entry must be in to be durable.
    #[serde(default)]
    #[doc(hidden)]
    pub copies: usize,
    /// A lone server has none.
    #[serde(default)]
    #[doc(hidden)]
    pub members: Vec<MemberStatus>,
    /// Why nothing becomes durable, while that is so.
    #[serde(default)]
    #[doc(hidden)]
    pub durable_waits: Option<String>,
    /// The most bytes in one record.
    pub max_record: u32,
    #[doc(hidden)]
    pub journal: bool,
    #[doc(hidden)]
    pub log: String,
    #[doc(hidden)]
    pub incarnation: u64,
    #[doc(hidden)]
    pub region: RegionStatus,
    #[doc(hidden)]
    pub reliable_readers: usize,
    /// Entries that the slowest of them has yet to read.
    #[doc(hidden)]
    pub reliable_lag: u64,
    /// Its process, or that of its broker.
    #[doc(hidden)]
    pub reliable_process: Option<u32>,
    #[serde(serialize_with = "by_name", deserialize_with = "from_names")]
    #[doc(hidden)]
    pub counters: Counters,
    /// By error code.
    #[doc(hidden)]
    pub refusals: BTreeMap<String, u64>,
    #[doc(hidden)]
    pub commit_latency: Latencies,
    #[doc(hidden)]
    pub sync_latency: Latencies,
    /// Those that have an owner, or hold something.
    #[doc(hidden)]
    pub lanes: Vec<LaneStatus>,
    #[doc(hidden)]
    pub shards: Vec<ShardStatus>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct LaneStatus {
    pub lane: u16,
    pub owned: bool,
    pub quarantined: bool,
    /// Since the region began.
    pub headers: u64,
    pub backlog: u64,
    pub fill: f64,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ShardStatus {
    pub admitted: u64,
    pub sessions: u64,
    pub held: u64,
}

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

impl RegionStatus {
    /// It says that only on the server's host.
    pub fn is_deleted(&self) -> bool {
        matches!(self.path.try_exists(), Ok(false))
    }
}

fn by_name<S: serde::Serializer>(counters: &Counters, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(
        Counter::ALL
            .iter()
            .map(|&(counter, name)| (name, counters[counter])),
    )
}

/// A server of another release may have more counters, or fewer.
fn from_names<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Counters, D::Error> {
    let values: HashMap<String, u64> = serde::Deserialize::deserialize(deserializer)?;
    Ok(Counters(std::array::from_fn(|it| {
        values.get(Counter::ALL[it].1).copied().unwrap_or(0)
    })))
}

impl Status {
    /// One of the sequencer's counters, by the name that it has in `embarcadero status --json`.
    pub fn counter(&self, name: &str) -> Option<u64> {
        Counter::ALL
            .iter()
            .find(|known| known.1 == name)
            .map(|known| self.counters[known.0])
    }
}
