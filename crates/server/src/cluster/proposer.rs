//! Copies the entries that the leader's sequencer has ordered out of the region, and proposes them
//! to Raft, many at a time.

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
use super::types::{LeaderId, RaftProposal};

/// A proposal ends once it has this many bytes.
const PROPOSAL_BYTES: usize = 1 << 20;
/// The most proposals that are not durable yet. Meanwhile the next proposal grows, so Raft's
/// cost for each proposal is shared among more entries as the load rises.
const MAX_PROPOSALS_IN_FLIGHT: usize = 4;
/// The entries that are copied from the GOI at once.
const GOI_COPY_ENTRIES: usize = 256;
/// How long the proposer waits after Raft has refused a proposal.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
const FULL_DISK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Makes proposals of a region's ordered entries.
struct ProposalBuilder {
    slot: MemberSlotView,
    goi: BroadcastRingReader,
    lanes: Box<[LanePayloadView]>,
    /// The position after the last proposal.
    end: LogPosition,
    /// The last entry of each proposal that is not durable yet.
    in_flight: VecDeque<u64>,
}

impl ProposalBuilder {
    fn next_proposal(&mut self) -> Option<RaftProposal> {
        let durable = self.slot.durable();
        self.in_flight.retain(|&last| last > durable);
        let ordered = self.goi.head();
        if ordered == self.end.seq || self.in_flight.len() >= MAX_PROPOSALS_IN_FLIGHT {
            return None;
        }
        let start = self.end;
        let mut chunk = ReplicatedChunkBuilder::default();
        let mut buffer = [EntryWords::default(); GOI_COPY_ENTRIES];
        let is_full =
            |it: &ReplicatedChunkBuilder| it.byte_len() >= PROPOSAL_BYTES && !it.is_within_batch();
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
        Some(RaftProposal::new(start, chunk))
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
    proposals: ProposalBuilder,
    doorbell: Doorbell,
    idle_strategy: IdleStrategy,
    member: Arc<RunningMember>,
    runtime: Handle,
    /// Raft accepts the proposals only while this is its leader.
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
            proposals: ProposalBuilder {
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

    /// Waits for the next proposal, and proposes it.
    pub fn step(&mut self) {
        if self.region_closed.has_changed().is_err() {
            return std::thread::park_timeout(HEALTH_CHECK_INTERVAL);
        }
        let next_proposal = || self.proposals.next_proposal();
        let timeout = 2 * HEALTH_CHECK_INTERVAL;
        if let Some(proposal) = self
            .idle_strategy
            .wait(&self.doorbell, timeout, next_proposal)
        {
            let mut region_closed = self.region_closed.clone();
            self.runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = region_closed.changed() => {}
                    () = self.propose(proposal) => {}
                }
            });
        }
    }

    /// Returns once Raft has logged the proposal. Raft refuses proposals while it doubts its
    /// majority, and if it then took a later proposal, the log would have a gap.
    async fn propose(&self, proposal: RaftProposal) {
        while !self.member.log.space.admit_proposal(&proposal) {
            tokio::time::sleep(FULL_DISK_RETRY_INTERVAL).await;
        }
        let start = Some(proposal.start().seq);
        let appends = &self.member.log.last_proposal_start;
        appends.send_replace(None);
        let mut appended = appends.subscribe();
        loop {
            let (responder, outcome) = ProgressResponder::complete_only();
            let write = self.member.raft.write(proposal.clone());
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
