//! Read-only access to a member slot: the GOI, notices, watermarks and counters of one sequencer.

use embarcadero_protocol::{
    CounterValues, ErrorCode, LaneId, LatencyHistogram, POLICY_WORDS, StreamId,
};

use crate::areas::RegionAreas;
use crate::broadcast::BroadcastRingReader;
use crate::counters::{CounterReader, LatencyKind};
use crate::layout::member_slot::{LAST_REMOVAL_WORDS, last_removal_word};
use crate::layout::{lane, member, member_slot, reply};
use crate::memory::{LINE, SharedWords};

/// The state that a slot's sequencer last published. A dead sequencer may still show `Serving`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberSlotState {
    /// No sequencer has started.
    Vacant,
    /// The sequencer is ordering.
    Serving,
    /// The sequencer has committed its last entry, and the region is closed.
    Stopped,
}

/// How full a lane is at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct LaneFillLevel {
    /// The number of headers that the sequencer has yet to collect.
    pub backlog: u64,
    /// The share of the header slots or payload bytes, whichever is larger, that is not reusable.
    pub fill: f64,
}

/// Read-only access to the part of the region that one sequencer writes.
#[derive(Clone)]
pub struct MemberSlotView {
    pub(crate) areas: RegionAreas,
    index: usize,
    pub(crate) control: SharedWords,
    /// The control words of every slot of a committee. Empty for a lone server.
    all_slots: Box<[SharedWords]>,
    /// The status words of the member on this host, whose journal this process reads.
    local_member: Option<SharedWords>,
}

impl MemberSlotView {
    pub(crate) fn new(areas: &RegionAreas, index: usize, member: Option<usize>) -> Self {
        let committee_size = if areas.geometry.is_committee {
            areas.geometry.member_slots.into()
        } else {
            0
        };
        Self {
            areas: areas.clone(),
            index,
            control: areas.slot_control(index),
            all_slots: (0..committee_size)
                .map(|slot| areas.slot_control(slot))
                .collect(),
            local_member: member.map(|member| areas.member(member)),
        }
    }

    /// The view of the slot with the highest started term.
    pub(crate) fn active(areas: &RegionAreas, member: Option<usize>) -> Self {
        let mut view = Self::new(areas, 0, member);
        view.follow();
        view
    }

    /// The slot's index, which is also its member's index.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Switches to the slot with the highest started term, and returns true if that is a different
    /// slot. Watermarks, entries and verdicts must all be read from the same slot.
    #[inline]
    pub fn follow(&mut self) -> bool {
        let slots = self.all_slots.iter().enumerate();
        match slots.max_by_key(|&(index, control)| {
            (control.observe(member_slot::TERM), index == self.index)
        }) {
            Some((index, control)) if index != self.index => {
                self.index = index;
                self.control = control.clone();
                true
            }
            _ => false,
        }
    }

    /// The last term that the slot's sequencer has started, or zero.
    pub fn term(&self) -> u64 {
        self.control.observe(member_slot::TERM)
    }

    /// The state that the slot's sequencer last published.
    pub fn state(&self) -> MemberSlotState {
        match self.control.observe(member_slot::STATE) {
            state if state == MemberSlotState::Serving as u64 => MemberSlotState::Serving,
            state if state == MemberSlotState::Stopped as u64 => MemberSlotState::Stopped,
            _ => MemberSlotState::Vacant,
        }
    }

    /// A counter that moves while the sequencer runs. Observers time it by their own clocks.
    pub fn heartbeat(&self) -> u64 {
        self.control.observe(member_slot::HEARTBEAT)
    }

    /// `committed_seq`: the last entry that is ordered.
    #[inline]
    pub fn committed(&self) -> u64 {
        self.control.observe(member_slot::COMMITTED)
    }

    /// `durable_seq`: the last entry that is on disk, in as many journals as are required.
    #[inline]
    pub fn durable(&self) -> u64 {
        self.control.observe(member_slot::DURABLE)
    }

    /// In a committee, the last entry in the journal of the member on this host.
    #[inline]
    pub fn synced(&self) -> Option<u64> {
        self.local_member
            .as_ref()
            .map(|words| words.observe(member::SYNCED))
    }

    /// The last entry that is durable, and is also in the journal of the member on this host.
    pub fn durable_and_synced(&self) -> u64 {
        self.durable().min(self.synced().unwrap_or(u64::MAX))
    }

    /// The highest `durable_seq` of any slot. A member that was just deposed may have the highest.
    pub fn durable_in_any(&self) -> u64 {
        self.all_slots
            .iter()
            .map(|control| control.observe(member_slot::DURABLE))
            .fold(self.durable(), u64::max)
    }

    /// The last entry whose space may be reused.
    #[inline]
    pub fn released(&self) -> u64 {
        self.control.observe(member_slot::RELEASED)
    }

    /// A value that changes whenever a watermark moves, a notice is added, or a term starts.
    #[inline]
    pub fn stamp(&self) -> u64 {
        let cursors = [
            member_slot::COMMITTED,
            member_slot::RELEASED,
            member_slot::NOTICES_HEAD,
            member_slot::DURABLE,
        ];
        let terms = self
            .all_slots
            .iter()
            .map(|control| control.observe(member_slot::TERM) << 32);
        let own = cursors
            .into_iter()
            .map(|cursor| self.control.observe(cursor));
        own.chain(terms)
            .chain(self.synced())
            .fold(0, u64::wrapping_add)
    }

    /// A digest of the log's tokens, which tells brokers when to ask for them again.
    pub fn token_digest(&self) -> u64 {
        self.control.observe(member_slot::TOKEN_DIGEST)
    }

    /// An entry after which no record of the stream has been removed, and its settings have not
    /// changed. A reader needs to ask about removals only for the batches before this entry.
    #[inline]
    pub fn last_removal(&self, stream: StreamId) -> u64 {
        self.control.observe(last_removal_word(stream))
    }

    /// The highest [`last_removal`](Self::last_removal) of any stream.
    pub fn last_removal_in_any(&self) -> u64 {
        let words = LAST_REMOVAL_WORDS.map(|at| self.control.observe(at));
        words.max().unwrap_or(0)
    }

    /// The settings that the sequencer started its term with.
    pub fn policy(&self) -> [u64; POLICY_WORDS] {
        std::array::from_fn(|i| self.control.observe(member_slot::POLICY + i))
    }

    /// The GOI. The entry at position `n` has `global_seq` `n + 1`.
    pub fn goi(&self) -> BroadcastRingReader {
        self.ring(
            self.areas.goi(self.index),
            member_slot::COMMITTED,
            member_slot::GOI_RECLAIMED,
        )
    }

    /// The notices to all sessions.
    pub fn notices(&self) -> BroadcastRingReader {
        self.ring(
            self.areas.notices(self.index),
            member_slot::NOTICES_HEAD,
            member_slot::NOTICES_RECLAIMED,
        )
    }

    /// Each counter, summed over all agents.
    pub fn total_counters(&self) -> CounterValues {
        self.counters().totals()
    }

    /// The counters of each shard, in the order of the shards.
    pub fn shard_counters(&self) -> Vec<CounterValues> {
        self.counters().by_shard()
    }

    /// The number of refused headers for each error code, summed over all agents.
    pub fn refusal_counts(&self) -> impl Iterator<Item = (ErrorCode, u64)> + use<> {
        self.counters().refusals()
    }

    /// True if this server's journal waits for a disk that does not respond.
    pub fn is_disk_stalled(&self) -> bool {
        self.counters().is_disk_stalled()
    }

    /// One latency histogram, summed over all agents.
    pub fn latencies(&self, kind: LatencyKind) -> LatencyHistogram {
        self.counters().latencies(kind)
    }

    fn counters(&self) -> CounterReader {
        CounterReader(self.areas.counters(self.index))
    }

    /// How full a lane is. An owner frees space only when it needs some, so this reads the verdicts
    /// to find what could be freed.
    pub fn load_of(&self, id: LaneId) -> LaneFillLevel {
        let lane = self.areas.lane(id);
        let replies = self.areas.replies(self.index, id);
        let [free, head, payload_head] =
            [lane::FREE, lane::HEAD, lane::PAYLOAD_HEAD].map(|cursor| lane.control.observe(cursor));
        let backlog = head.saturating_sub(replies.control.observe(reply::COLLECTED));
        if self.is_quarantined(id) || backlog > lane.slots() || free > head {
            return LaneFillLevel::default();
        }
        let in_use = free.max(head.saturating_sub(lane.slots()))..head;
        let (first, _) = replies
            .verdicts()
            .read_consecutive(in_use, self.released(), |_, _| {});
        let payload_at = lane.headers.observe((first % lane.slots()) as usize * LINE);
        let bytes = if first < head {
            payload_head.saturating_sub(payload_at)
        } else {
            0
        };
        let fill = f64::max(
            (head - first) as f64 / lane.slots() as f64,
            bytes as f64 / lane.bytes() as f64,
        );
        LaneFillLevel {
            backlog,
            fill: fill.min(1.0),
        }
    }

    /// True if the sequencer ignores the lane because it found garbage there.
    pub fn is_quarantined(&self, lane: LaneId) -> bool {
        self.areas
            .replies(self.index, lane)
            .control
            .observe(reply::QUARANTINE)
            != 0
    }

    fn ring(&self, slots: SharedWords, head_at: usize, reclaimed_at: usize) -> BroadcastRingReader {
        BroadcastRingReader {
            slots,
            control: self.control.clone(),
            head_at,
            reclaimed_at,
        }
    }
}
