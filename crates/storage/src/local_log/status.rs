//! Reads the status of a running log from its region, at no cost to the sequencer.

use embarcadero_protocol::member_status::{MemberHealth, MemberState};
use embarcadero_protocol::status::{LaneStatus, RegionStatus, ShardStatus, Status};
use embarcadero_protocol::{Counter, GlobalSeq};
use embarcadero_shm::committee::MemberReadinessPhase;
use embarcadero_shm::{Coherence, LatencyKind, MemberSlotView, Region};

use crate::history::committee_messages::CommitteeConfig;

/// The value of `active` for a lone server, which is a committee of one.
const LONE_MEMBER: &str = "solo";

/// The value of `active` for a follower, which does not know the active member.
const FOLLOWER: &str = "follower";

/// Reads the status from `region`, without checking that a server is alive.
pub fn read_status(region: &Region) -> Status {
    let slot = region.active_slot();
    let readers = region.reliable_readers();
    // Read `durable` first, so that `durable_seq` is never ahead of `committed_seq`.
    let durable = slot.durable();
    let committed = slot.committed();
    let policy = region.policy();
    let lanes = read_lanes(region, &slot);
    let counters = slot.total_counters();

    let config = region.committee().as_ref().and_then(CommitteeConfig::of);
    let members = match &config {
        Some(config) => read_members(region, config),
        None => Vec::new(),
    };
    let active = match &config {
        Some(config) => config.name(slot.index()),
        None if policy.is_follower => FOLLOWER,
        None => LONE_MEMBER,
    };
    let copies = match &config {
        Some(config) => config.copies,
        None => usize::from(policy.has_journal),
    };
    let durable_waits = if config.is_some() {
        describe_journal_shortage(&members, copies)
    } else if slot.is_disk_stalled() {
        Some("the disk does not respond".into())
    } else if counters[Counter::DiskFull] > 0 {
        Some("the disk is full".into())
    } else {
        None
    };

    let shards = slot.shard_counters().into_iter().map(|shard| ShardStatus {
        admitted: shard[Counter::Admitted],
        sessions: shard[Counter::Sessions],
        held: shard[Counter::Held],
    });
    let slowest_reader = readers.first();
    let mut status = Status::new(describe_region(region, &lanes));
    status.committed_seq = GlobalSeq(committed);
    status.durable_seq = GlobalSeq(durable);
    status.term = slot.term();
    status.active = active.into();
    status.copies = copies;
    status.members = members;
    status.durable_waits = durable_waits;
    status.max_record = policy.max_record;
    status.journal = policy.has_journal;
    status.log = format!("{:032x}", region.identity().log);
    status.incarnation = region.identity().incarnation;
    status.reliable_readers = readers.len();
    status.reliable_lag =
        slowest_reader.map_or(0, |&(position, _)| committed.saturating_sub(position));
    status.reliable_process = slowest_reader.map(|&(_, process)| process);
    status.counters = counters;
    status.refusals = slot
        .refusal_counts()
        .map(|(code, count)| (code.to_string(), count))
        .collect();
    status.commit_latency = slot.latencies(LatencyKind::Commit);
    status.sync_latency = slot.latencies(LatencyKind::Sync);
    status.lanes = lanes;
    status.shards = shards.collect();
    status
}

/// Describes the lanes that have an owner, are quarantined, or hold data.
fn read_lanes(region: &Region, slot: &MemberSlotView) -> Vec<LaneStatus> {
    let lanes = region.lane_ids().map(|id| {
        let load = slot.load_of(id);
        LaneStatus {
            lane: id.0,
            owned: region.is_lane_owned(id),
            quarantined: slot.is_quarantined(id),
            headers: region.lane(id).head(),
            backlog: load.backlog,
            fill: load.fill,
        }
    });
    lanes
        .filter(|lane| lane.owned || lane.quarantined || lane.fill > 0.0)
        .collect()
}

fn describe_region(region: &Region, lanes: &[LaneStatus]) -> RegionStatus {
    let geometry = region.geometry();
    let coherence = match region.coherence() {
        Coherence::Coherent => "coherent",
        Coherence::Flush => "flush",
    };
    RegionStatus {
        path: region.path().into(),
        backing: region.backing().name().into(),
        size: region.size(),
        coherence: coherence.into(),
        lanes: geometry.client_lanes(),
        lanes_in_use: lanes
            .iter()
            .filter(|lane| lane.owned && lane.lane < geometry.client_lanes())
            .count(),
        lanes_quarantined: lanes.iter().filter(|lane| lane.quarantined).count(),
        lane_bytes: geometry.lane_bytes,
        lane_slots: geometry.lane_slots,
        goi_slots: geometry.goi_slots,
    }
}

/// Describes each member of the region's committee, as the active member sees it.
fn read_members(region: &Region, config: &CommitteeConfig) -> Vec<MemberHealth> {
    let committee = region.committee().expect("the config came from the region");
    let active = region.active_slot().index();
    let mut members = Vec::new();
    for (slot, endpoint) in config.members.iter().enumerate() {
        let member = &committee.members[slot];
        let status = member.status();
        let state = match status.phase {
            _ if slot == active => MemberState::Active,
            _ if !committee.is_up(slot) => MemberState::Down,
            MemberReadinessPhase::Absent => MemberState::Down,
            MemberReadinessPhase::Joining | MemberReadinessPhase::Behind => MemberState::CatchingUp,
            MemberReadinessPhase::Replaying
            | MemberReadinessPhase::Ready
            | MemberReadinessPhase::Claiming
            | MemberReadinessPhase::Leading => MemberState::Standby,
        };
        members.push(MemberHealth {
            name: endpoint.name.clone(),
            address: endpoint.address.clone(),
            state,
            synced_seq: member.synced(),
            disk_full: status.is_full,
            disk_stalled: status.is_stalled,
        });
    }
    members
}

/// Explains why fewer than `copies` journals take new entries. Returns `None` if enough do.
fn describe_journal_shortage(members: &[MemberHealth], copies: usize) -> Option<String> {
    let problems: Vec<_> = members
        .iter()
        .filter_map(|member| Some(format!("{} {}", member.name, member.journal_problem()?)))
        .collect();
    let healthy = members.len() - problems.len();
    if healthy >= copies {
        return None;
    }
    Some(format!(
        "only {healthy} of the {copies} journals that committee.copies asks for take entries: {}",
        problems.join(", ")
    ))
}
