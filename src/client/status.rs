//! A look at a running log, taken from its region at no cost to the sequencer.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use embarcadero_shm::{Coherence, LaneId, LaneLoad, Region};

use super::members::{self, MemberStatus};
use crate::protocol::committee::Charter;
use crate::protocol::{Counter, Counters, GlobalSeq, Latencies, Policy, RefusalCounts, Timed};

/// The name of a lone server, which is a committee of one.
const LONE_MEMBER: &str = "solo";
/// What stands there for a follower, which does not know who is active.
const FOLLOWER: &str = "follower";

/// The state of a log. It serializes to what `embarcadero status --json` prints.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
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
    pub(crate) copies: usize,
    /// A lone server has none.
    #[serde(default)]
    pub(crate) members: Vec<MemberStatus>,
    /// Why nothing becomes durable, while that is so.
    #[serde(default)]
    pub(crate) durable_waits: Option<String>,
    /// The most bytes in one record.
    pub max_record: u32,
    pub(crate) journal: bool,
    pub(crate) log: String,
    pub(crate) incarnation: u64,
    pub(crate) region: RegionStatus,
    pub(crate) reliable_readers: usize,
    /// Entries that the slowest of them has yet to read.
    pub(crate) reliable_lag: u64,
    /// Its process, or that of its broker.
    pub(crate) reliable_process: Option<u32>,
    #[serde(serialize_with = "by_name", deserialize_with = "from_names")]
    pub(crate) counters: Counters,
    /// By error code.
    pub(crate) refusals: BTreeMap<String, u64>,
    pub(crate) commit_latency: Latencies,
    pub(crate) sync_latency: Latencies,
    /// Those that have an owner, or hold something.
    pub(crate) lanes: Vec<LaneStatus>,
    pub(crate) shards: Vec<ShardStatus>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct LaneStatus {
    pub lane: u16,
    pub owned: bool,
    pub quarantined: bool,
    /// Since the region began.
    pub headers: u64,
    pub backlog: u64,
    pub fill: f64,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct ShardStatus {
    pub admitted: u64,
    pub sessions: u64,
    pub held: u64,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct RegionStatus {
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

    pub(crate) fn of(region: &Region) -> Self {
        let (seat, geometry, readers) =
            (region.seat(), region.geometry(), region.reliable_readers());
        // In this order, `durable_seq` is never ahead.
        let (durable, committed, policy) = (seat.durable(), seat.committed(), Policy::of(region));
        let lane = |id: LaneId| {
            let LaneLoad { backlog, fill } = seat.load_of(id);
            let (owned, quarantined, headers) = (
                region.is_owned(id),
                seat.is_quarantined(id),
                region.lane(id).head(),
            );
            LaneStatus {
                lane: id.0,
                owned,
                quarantined,
                headers,
                backlog,
                fill,
            }
        };
        let lanes: Vec<_> = region
            .lane_ids()
            .map(lane)
            .filter(|it| it.owned || it.quarantined || it.fill > 0.0)
            .collect();
        let shard = |it: Counters| ShardStatus {
            admitted: it[Counter::Admitted],
            sessions: it[Counter::Sessions],
            held: it[Counter::Held],
        };
        let charter = region.committee().as_ref().and_then(Charter::of);
        let members = charter
            .as_ref()
            .map_or_else(Vec::new, |it| members::of(region, it));
        let (counters, copies) = (Counters::of(&seat), charter.as_ref().map(|it| it.copies));
        let lone = if policy.is_copy {
            FOLLOWER
        } else {
            LONE_MEMBER
        };
        Self {
            durable_waits: match copies {
                Some(copies) => members::shortage(&members, copies),
                None if Counters::is_disk_stalled(&seat) => {
                    Some("the disk does not respond".into())
                }
                None => (counters[Counter::DiskFull] > 0).then(|| "the disk is full".into()),
            },
            copies: copies.unwrap_or(policy.journal.into()),
            members,
            committed_seq: GlobalSeq(committed),
            durable_seq: GlobalSeq(durable),
            term: seat.term(),
            active: charter
                .as_ref()
                .map_or(lone, |it| it.name(seat.index()))
                .into(),
            max_record: policy.max_record,
            journal: policy.journal,
            log: format!("{:032x}", region.identity().log),
            incarnation: region.identity().incarnation,
            region: RegionStatus {
                path: region.path().into(),
                backing: region.backing().name().into(),
                size: region.size(),
                coherence: match region.coherence() {
                    Coherence::Coherent => "coherent",
                    Coherence::Flush => "flush",
                }
                .into(),
                lanes: geometry.client_lanes(),
                lanes_in_use: lanes
                    .iter()
                    .filter(|it| it.owned && it.lane < geometry.client_lanes())
                    .count(),
                lanes_quarantined: lanes.iter().filter(|it| it.quarantined).count(),
                lane_bytes: geometry.lane_bytes,
                lane_slots: geometry.lane_slots,
                goi_slots: geometry.goi_slots,
            },
            reliable_readers: readers.len(),
            reliable_lag: readers
                .first()
                .map_or(0, |&(at, _)| committed.saturating_sub(at)),
            reliable_process: readers.first().map(|&(_, process)| process),
            counters,
            refusals: RefusalCounts::of(&seat)
                .map(|(code, count)| (code.to_string(), count))
                .collect(),
            commit_latency: Latencies::of(&seat, Timed::Commit),
            sync_latency: Latencies::of(&seat, Timed::Sync),
            lanes,
            shards: Counters::of_shards(&seat).into_iter().map(shard).collect(),
        }
    }
}
