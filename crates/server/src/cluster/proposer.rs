//! Copies the entries that the leader's sequencer has ordered out of the region, and proposes them
//! to Raft in groups.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::{Entry, EntryWords};
use embarcadero_shm::{BroadcastRingReader, Doorbell, LanePayloadView, MemberSlotView, Region};
use embarcadero_storage::journal::LogPosition;
use embarcadero_storage::replication::ReplicatedChunkBuilder;
use openraft::impls::ProgressResponder;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::member::RunningMember;
use super::types::{EntryGroup, LeaderId};

/// A group ends once it has this many bytes.
const GROUP_BYTES: usize = 1 << 20;
/// The most groups that are proposed and not yet durable. Meanwhile the next group grows, so Raft's
/// cost for each group is shared among more entries as the load rises.
const MAX_GROUPS_IN_FLIGHT: usize = 4;
/// The entries that are copied from the GOI at once.
const GOI_COPY_ENTRIES: usize = 256;
/// How long the proposer waits after Raft has refused a group.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
const FULL_DISK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Makes groups of a region's ordered entries.
struct GroupBuilder {
    slot: MemberSlotView,
    goi: BroadcastRingReader,
    lanes: Box<[LanePayloadView]>,
    /// The position after the last group.
    end: LogPosition,
    /// The last entry of each group that is not durable yet.
    in_flight: VecDeque<u64>,
}

impl GroupBuilder {
    fn next_group(&mut self) -> Option<EntryGroup> {
        let durable = self.slot.durable();
        self.in_flight.retain(|&last| last > durable);
        let ordered = self.goi.head();
        if ordered == self.end.seq || self.in_flight.len() >= MAX_GROUPS_IN_FLIGHT {
            return None;
        }
        let start = self.end;
        let mut chunk = ReplicatedChunkBuilder::default();
        let mut buffer = [EntryWords::default(); GOI_COPY_ENTRIES];
        let is_full =
            |it: &ReplicatedChunkBuilder| it.byte_len() >= GROUP_BYTES && !it.is_within_batch();
        while self.end.seq < ordered && !is_full(&chunk) {
            let count = (ordered - self.end.seq).min(GOI_COPY_ENTRIES as u64) as usize;
            let copied = self.goi.copy(self.end.seq, &mut buffer[..count]);
            assert!(
                copied.is_ok(),
                "the region keeps each entry until it is durable"
            );
            for words in &buffer[..count] {
                if is_full(&chunk) {
                    break;
                }
                self.end.advance(words);
                chunk.push_copied(*words, |bytes| self.copy_payload(words, bytes));
            }
        }
        self.in_flight.push_back(self.end.seq);
        Some(EntryGroup::new(start, chunk))
    }

    /// Returns false if the payload fails its checksum, which takes a broken publisher.
    fn copy_payload(&self, words: &EntryWords, bytes: &mut [u8]) -> bool {
        let Some((lane, payload)) = Entry::payload(words) else {
            return true;
        };
        let (crc, _) = self.lanes[lane.index()].copy_with_checksum(payload.offset, bytes);
        if crc != payload.crc {
            let seq = self.end.seq;
            tracing::error!("entry {seq} was damaged in its lane, and is journaled as void");
        }
        crc == payload.crc
    }
}

/// Proposes the entries of one region, on a thread of its own.
pub struct Proposer {
    groups: GroupBuilder,
    doorbell: Doorbell,
    idle_strategy: IdleStrategy,
    member: Arc<RunningMember>,
    runtime: Handle,
    /// Raft accepts the groups only while this is its leader.
    leader: LeaderId,
    /// Closed when the region is given up.
    region_closed: watch::Receiver<()>,
}

impl Proposer {
    /// `start` is the position before the region's first entry.
    pub fn new(
        region: &Region,
        start: LogPosition,
        member: Arc<RunningMember>,
        runtime: Handle,
        leader: LeaderId,
        region_closed: watch::Receiver<()>,
    ) -> Self {
        let slot = region.active_slot();
        Self {
            groups: GroupBuilder {
                goi: slot.goi(),
                slot,
                lanes: region.lane_ids().map(|id| region.lane(id)).collect(),
                end: start,
                in_flight: VecDeque::new(),
            },
            doorbell: region.progress_doorbell(),
            idle_strategy: IdleStrategy::yielding(),
            member,
            runtime,
            leader,
            region_closed,
        }
    }

    /// Waits for the next group, and proposes it.
    pub fn step(&mut self) {
        if self.region_closed.has_changed().is_err() {
            return std::thread::park_timeout(HEALTH_CHECK_INTERVAL);
        }
        let next_group = || self.groups.next_group();
        let timeout = 2 * HEALTH_CHECK_INTERVAL;
        if let Some(group) = self.idle_strategy.wait(&self.doorbell, timeout, next_group) {
            let mut region_closed = self.region_closed.clone();
            self.runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = region_closed.changed() => {}
                    () = self.propose(group) => {}
                }
            });
        }
    }

    /// Returns once Raft has put the group in its log. Raft refuses groups while it doubts its
    /// majority, and if it then took a later group, the log would have a gap.
    async fn propose(&self, group: EntryGroup) {
        while !self.member.log.space.admit_group(&group) {
            tokio::time::sleep(FULL_DISK_RETRY_INTERVAL).await;
        }
        let start = Some(group.start().seq);
        let appends = &self.member.log.last_group_start;
        appends.send_replace(None);
        let mut appended = appends.subscribe();
        loop {
            let (responder, outcome) = ProgressResponder::complete_only();
            let write = self.member.raft.write(group.clone());
            if write
                .with_leader(self.leader)
                .responder(responder)
                .await
                .is_ok()
            {
                tokio::select! {
                    biased;
                    _ = appended.wait_for(|appended| *appended == start) => return,
                    _ = outcome => {}
                }
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
            if *appended.borrow() == start {
                return;
            }
        }
    }
}
