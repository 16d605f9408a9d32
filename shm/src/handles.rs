//! The handles through which a server's threads share the right to write its member slot. Each
//! handle keeps the slot's lock, and each cache line of the slot is written through only one
//! handle.

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use crate::counters::AgentCounterWriter;
use crate::dead_owners::DeadOwnerScan;
use crate::doorbell::Doorbell;
use crate::lane::LaneReader;
use crate::layout::{COUNTER_BLOCKS, member, member_slot};
use crate::lock::RegionLock;
use crate::member_slot::{MemberSlotState, MemberSlotView, MemberSlotWriter};
use crate::memory::SharedWords;

/// The write handles for one term of ordering, which the sequencer divides among its agents.
pub struct SequencerRegionHandles {
    /// For the GOI writer.
    pub writer: MemberSlotWriter,
    /// For the collectors: one for each lane.
    pub lanes: Vec<LaneReader>,
    /// One block for each agent that keeps counters.
    pub counters: Vec<AgentCounterWriter>,
    /// A view of the slot that these handles write.
    pub slot: MemberSlotView,
}

/// The handles that a slot's server uses for as long as it runs, whether or not it orders.
pub struct BackgroundRegionHandles {
    /// For a thread that may make system calls.
    pub dead_owner_scan: DeadOwnerScan,
    /// For the journal agent.
    pub durable: DurableSeqWriter,
    /// The journal agent's counters.
    pub counters: AgentCounterWriter,
    /// For the thread that monitors the journal agent, which cannot count while its disk hangs.
    pub monitor_counters: AgentCounterWriter,
    /// For the thread that manages the tokens.
    pub tokens: TokenDigestWriter,
}

/// Every write handle to the one member slot of a lone server.
pub struct LoneServerRegionHandles {
    /// For the sequencer.
    pub sequencer: SequencerRegionHandles,
    /// For the server's other threads.
    pub background: BackgroundRegionHandles,
    /// For the thread that shuts the server down.
    pub guard: MemberSlotLockGuard,
}

impl SequencerRegionHandles {
    /// `writer` has revoked the uncommitted verdicts, which the lane readers must not see.
    pub(crate) fn new(
        writer: MemberSlotWriter,
        slot: MemberSlotView,
        lock: &Arc<RegionLock>,
    ) -> Self {
        let areas = &slot.areas;
        let index = slot.index();
        let lanes =
            (0..areas.geometry.lanes).map(|lane| LaneReader::new(areas, index, LaneId(lane)));
        // The first two blocks belong to the `BackgroundRegionHandles`.
        let counters = (2..COUNTER_BLOCKS)
            .map(|block| AgentCounterWriter::new(&areas.counters(index), block, lock));
        Self {
            writer,
            lanes: lanes.collect(),
            counters: counters.collect(),
            slot,
        }
    }
}

impl BackgroundRegionHandles {
    pub(crate) fn new(
        slot: &MemberSlotView,
        dead_owner_scan: DeadOwnerScan,
        lock: &Arc<RegionLock>,
    ) -> Self {
        let (words, cursors): (_, &[usize]) = if slot.areas.geometry.is_committee {
            (slot.areas.member(slot.index()), &[member::SYNCED])
        } else {
            (slot.control.clone(), &[member_slot::DURABLE])
        };
        let counters = slot.areas.counters(slot.index());
        let doorbells = [slot.areas.progress_doorbell(), slot.areas.work_doorbell()];
        Self {
            dead_owner_scan,
            durable: DurableSeqWriter {
                words,
                cursors,
                last_removal: None,
                doorbells,
                _lock: lock.clone(),
            },
            counters: AgentCounterWriter::new(&counters, 0, lock),
            monitor_counters: AgentCounterWriter::new(&counters, 1, lock),
            tokens: TokenDigestWriter {
                view: slot.clone(),
                _lock: lock.clone(),
            },
        }
    }
}

/// The right to publish the last entry that one server's journal has synced.
pub struct DurableSeqWriter {
    words: SharedWords,
    cursors: &'static [usize],
    /// What has been published as every stream's last removal. `None` unless for a follower.
    last_removal: Option<u64>,
    doorbells: [Doorbell; 2],
    _lock: Arc<RegionLock>,
}

impl DurableSeqWriter {
    /// Adapts the writer for a follower, which orders nothing. A follower's entries are all in its
    /// journal and never in its GOI, so every watermark moves together.
    pub fn for_follower(self) -> Self {
        Self {
            cursors: &[
                member_slot::GOI_RECLAIMED,
                member_slot::COMMITTED,
                member_slot::DURABLE,
            ],
            last_removal: Some(0),
            ..self
        }
    }

    /// Sets [`MemberSlotView::last_removal`] for all streams, in a follower's region. In any other
    /// region the GOI writer does that. This must come before that entry is published.
    pub fn publish_last_removal(&mut self, entry: u64) {
        if self
            .last_removal
            .is_some_and(|published| published != entry)
        {
            self.last_removal = Some(entry);
            for at in member_slot::LAST_REMOVAL_WORDS {
                self.words.publish(at, entry);
            }
        }
    }

    /// Publishes the last synced entry. Wakes the clients, and wakes the GOI writer, which can then
    /// release more space.
    pub fn publish(&mut self, global_seq: u64) {
        for &cursor in self.cursors {
            self.words.publish(cursor, global_seq);
        }
        for doorbell in &self.doorbells {
            doorbell.ring();
        }
    }
}

/// The right to tell brokers that the log's tokens have changed.
pub struct TokenDigestWriter {
    view: MemberSlotView,
    _lock: Arc<RegionLock>,
}

impl TokenDigestWriter {
    /// Publishes the digest of the tokens, if it has changed.
    pub fn publish(&mut self, digest: u64) {
        if self.view.token_digest() != digest {
            self.view.control.publish(member_slot::TOKEN_DIGEST, digest);
        }
    }
}

/// Keeps a lone server's slot locked while its agents stop. Dropping the guard without calling
/// `stop` leaves the slot as a crash would, for the next sequencer.
pub struct MemberSlotLockGuard {
    pub(crate) view: MemberSlotView,
    pub(crate) _lock: Arc<RegionLock>,
}

impl MemberSlotLockGuard {
    /// Tells clients that nothing more will be committed in this region.
    pub fn stop(self) {
        self.view
            .control
            .publish(member_slot::STATE, MemberSlotState::Stopped as u64);
        self.view.areas.progress_doorbell().ring();
    }
}
