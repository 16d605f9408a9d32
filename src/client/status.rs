//! A look at a running log, taken from its region at no cost to the sequencer.

use std::collections::HashMap;
use std::path::PathBuf;

use embarcadero_shm::{Coherence, Region};

use crate::protocol::{Counter, Counters, GlobalSeq, Policy};

/// The name of a lone server, which is a committee of one.
const LONE_MEMBER: &str = "solo";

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
    /// The most bytes in one record.
    pub max_record: u32,
    pub(crate) journal: bool,
    pub(crate) log: String,
    pub(crate) incarnation: u64,
    pub(crate) region: RegionStatus,
    pub(crate) reliable_readers: usize,
    /// Entries that the slowest of them has yet to read.
    pub(crate) reliable_lag: u64,
    #[serde(serialize_with = "by_name", deserialize_with = "from_names")]
    pub(crate) counters: Counters,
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

fn by_name<S: serde::Serializer>(counters: &Counters, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Counter::ALL.iter().map(|&(counter, name)| (name, counters[counter])))
}

/// A server of another release may have more counters, or fewer.
fn from_names<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Counters, D::Error> {
    let values: HashMap<String, u64> = serde::Deserialize::deserialize(deserializer)?;
    Ok(Counters(std::array::from_fn(|it| values.get(Counter::ALL[it].1).copied().unwrap_or(0))))
}

impl Status {
    /// One of the sequencer's counters, by the name that it has in `embarcadero status --json`.
    pub fn counter(&self, name: &str) -> Option<u64> {
        Counter::ALL.iter().find(|known| known.1 == name).map(|known| self.counters[known.0])
    }

    pub(crate) fn of(region: &Region) -> Self {
        let (seat, geometry, readers) =
            (region.seat(), region.geometry(), region.reliable_readers());
        // In this order, `durable_seq` is never ahead.
        let (durable, committed, policy) = (seat.durable(), seat.committed(), Policy::of(region));
        let client_lanes = region.lane_ids().take(geometry.client_lanes().into());
        Self {
            committed_seq: GlobalSeq(committed),
            durable_seq: GlobalSeq(durable),
            term: seat.term(),
            active: LONE_MEMBER.into(),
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
                lanes_in_use: client_lanes.filter(|&lane| region.is_owned(lane)).count(),
                lanes_quarantined: region.lane_ids().filter(|&it| seat.is_quarantined(it)).count(),
                lane_bytes: geometry.lane_bytes,
                lane_slots: geometry.lane_slots,
                goi_slots: geometry.goi_slots,
            },
            reliable_readers: readers.len(),
            reliable_lag: readers.iter().map(|&at| committed.saturating_sub(at)).max().unwrap_or(0),
            counters: Counters::of(&seat),
        }
    }
}
