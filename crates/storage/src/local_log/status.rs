//! Reads the status of a running log from its region, at no cost to the sequencer.

use embarcadero_protocol::member_status::{MemberHealth, MemberState};
use embarcadero_protocol::status::{LaneStatus, RegionStatus, ShardStatus, Status};
use embarcadero_protocol::{Counter, CounterValues, GlobalSeq, LaneId};
use embarcadero_shm::committee::{MemberPhase, MemberStatusWord};
use embarcadero_shm::{Coherence, LaneLoad, LatencyKind, Region};

use crate::history::committee_messages::{CommitteeConfig, MemberEndpoint};

/// The value of `active` for a lone server, which is a committee of one.
const LONE_MEMBER: &str = "solo";

/// The value of `active` for a follower, which does not know the active member.
const FOLLOWER: &str = "follower";

pub fn read_status(region: &Region) -> Status {
    let seat = region.active_slot();
    let geometry = region.geometry();
    let readers = region.reliable_readers();
    // Read `durable` first, so that `durable_seq` is never ahead of `committed_seq`.
    let durable = seat.durable();
    let committed = seat.committed();
    let policy = region.policy();
    let lane = |id: LaneId| {
        let LaneLoad { backlog, fill } = seat.load_of(id);
        let owned = region.is_lane_owned(id);
        let quarantined = seat.is_quarantined(id);
        let headers = region.lane(id).head();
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
    let shard = |it: CounterValues| ShardStatus {
        admitted: it[Counter::Admitted],
        sessions: it[Counter::Sessions],
        held: it[Counter::Held],
    };
    let charter = region.committee().as_ref().and_then(CommitteeConfig::of);
    let members = charter
        .as_ref()
        .map_or_else(Vec::new, |it| members_of(region, it));
    let counters = seat.total_counters();
    let copies = charter.as_ref().map(|it| it.copies);
    let lone = if policy.is_follower {
        FOLLOWER
    } else {
        LONE_MEMBER
    };
    Status {
        durable_waits: match copies {
            Some(copies) => describe_journal_shortage(&members, copies),
            None if seat.is_disk_stalled() => Some("the disk does not respond".into()),
            None => (counters[Counter::DiskFull] > 0).then(|| "the disk is full".into()),
        },
        copies: copies.unwrap_or(policy.has_journal.into()),
        members,
        committed_seq: GlobalSeq(committed),
        durable_seq: GlobalSeq(durable),
        term: seat.term(),
        active: charter
            .as_ref()
            .map_or(lone, |it| it.name(seat.index()))
            .into(),
        max_record: policy.max_record,
        journal: policy.has_journal,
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
        refusals: seat
            .refusal_counts()
            .map(|(code, count)| (code.to_string(), count))
            .collect(),
        commit_latency: seat.latencies(LatencyKind::Commit),
        sync_latency: seat.latencies(LatencyKind::Sync),
        lanes,
        shards: seat.shard_counters().into_iter().map(shard).collect(),
    }
}

fn members_of(region: &Region, charter: &CommitteeConfig) -> Vec<MemberHealth> {
    let committee = region.committee().expect("it has a charter");
    let active = region.active_slot().index();
    let describe = |(seat, MemberEndpoint { name, address }): (usize, MemberEndpoint)| {
        let member = &committee.members[seat];
        let state = match member.status().phase {
            _ if seat == active => MemberState::Active,
            _ if !committee.is_up(seat) => MemberState::Down,
            MemberPhase::Absent => MemberState::Down,
            MemberPhase::Joining | MemberPhase::Behind => MemberState::CatchingUp,
            MemberPhase::Replaying
            | MemberPhase::Ready
            | MemberPhase::Claiming
            | MemberPhase::Leading => MemberState::Standby,
        };
        let MemberStatusWord {
            is_full: disk_full,
            is_stalled: disk_stalled,
            ..
        } = member.status();
        MemberHealth {
            name,
            address,
            state,
            synced_seq: member.synced(),
            disk_full,
            disk_stalled,
        }
    };
    charter
        .members
        .iter()
        .cloned()
        .enumerate()
        .map(describe)
        .collect()
}

/// Explains why fewer than `copies` journals take new entries. Returns `None` if enough do.
fn describe_journal_shortage(members: &[MemberHealth], copies: usize) -> Option<String> {
    let trouble = |it: &MemberHealth| Some(format!("{} {}", it.name, it.journal_problem()?));
    let troubles: Vec<_> = members.iter().filter_map(trouble).collect();
    let sound = members.len() - troubles.len();
    (sound < copies).then(|| {
        format!(
            "only {sound} of the {copies} journals that committee.copies asks for take entries: {}",
            troubles.join(", ")
        )
    })
}
