//! A member slot is everything that one sequencer writes in the region: the GOI (global order
//! index), verdicts, notices, watermarks and counters. This file has the handles through which a
//! server's threads share the right to write a slot.

mod view;
mod writer;

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use crate::layout::{COUNTER_BLOCKS, COUNTERS_PER_BLOCK, member, seat};
use crate::lock::RegionLock;
use crate::memory::SharedWords;
use crate::{DeadOwnerScan, Doorbell, LaneReader};

pub use view::{LaneLoad, MemberSlotState, MemberSlotView};
pub use writer::MemberSlotWriter;
#[cfg(test)]
pub(crate) use writer::distance_past;
pub(crate) use writer::mark_serving;

/// The write handles for one term of ordering, which the sequencer divides among its agents.
pub struct SequencerHandles {
    /// For the GOI writer.
    pub writer: MemberSlotWriter,
    /// For the collectors: one for each lane.
    pub lanes: Vec<LaneReader>,
    /// One block for each agent that keeps counters.
    pub counters: Vec<CounterBlock>,
    /// A view of the slot that these handles write.
    pub slot: MemberSlotView,
}

/// The handles that a slot's server uses for as long as it runs, whether or not it orders.
pub struct BackgroundHandles {
    /// For a thread that may make system calls.
    pub dead_owner_scan: DeadOwnerScan,
    /// For the journal agent.
    pub durable: DurableSeqWriter,
    /// The journal agent's counters.
    pub counters: CounterBlock,
    /// For the thread that monitors the journal agent, which cannot count while its disk hangs.
    pub monitor_counters: CounterBlock,
    /// For the thread that manages the tokens.
    pub tokens: TokenDigestWriter,
}

/// Every write handle to the one member slot of a lone server.
pub struct LoneServerHandles {
    /// For the sequencer.
    pub sequencer: SequencerHandles,
    /// For the server's other threads.
    pub background: BackgroundHandles,
    /// For the thread that shuts the server down.
    pub guard: MemberSlotGuard,
}

impl SequencerHandles {
    /// `writer` has revoked the uncommitted verdicts, which the lane readers must not see.
    pub(crate) fn new(
        writer: MemberSlotWriter,
        seat: MemberSlotView,
        lock: &Arc<RegionLock>,
    ) -> Self {
        let parts = &seat.areas;
        let index = seat.index();
        let lanes = (0..parts.geometry.lanes).map(|it| LaneReader::new(parts, index, LaneId(it)));
        // The first two blocks belong to the `BackgroundHandles`.
        let counters = (2..COUNTER_BLOCKS).map(|block| CounterBlock::new(&seat, block, lock));
        Self {
            writer,
            lanes: lanes.collect(),
            counters: counters.collect(),
            slot: seat,
        }
    }
}

impl BackgroundHandles {
    pub(crate) fn new(
        seat: &MemberSlotView,
        patrol: DeadOwnerScan,
        lock: &Arc<RegionLock>,
    ) -> Self {
        let (words, cursors): (_, &[usize]) = if seat.areas.geometry.is_committee {
            (seat.areas.member(seat.index()), &[member::SYNCED])
        } else {
            (seat.control.clone(), &[seat::DURABLE])
        };
        let bells = [seat.areas.progress_doorbell(), seat.areas.work_doorbell()];
        Self {
            dead_owner_scan: patrol,
            durable: DurableSeqWriter {
                words,
                cursors,
                doorbells: bells,
                _lock: lock.clone(),
            },
            counters: CounterBlock::new(seat, 0, lock),
            monitor_counters: CounterBlock::new(seat, 1, lock),
            tokens: TokenDigestWriter {
                view: seat.clone(),
                _lock: lock.clone(),
            },
        }
    }
}

/// The right to publish the last entry that one server's journal has synced.
pub struct DurableSeqWriter {
    words: SharedWords,
    cursors: &'static [usize],
    doorbells: [Doorbell; 2],
    _lock: Arc<RegionLock>,
}

impl DurableSeqWriter {
    /// Adapts the writer for a follower, which orders nothing. A follower's entries are all in its
    /// journal and never in its GOI, so every watermark moves together.
    pub fn for_follower(self) -> Self {
        Self {
            cursors: &[seat::GOI_RECLAIMED, seat::COMMITTED, seat::DURABLE],
            ..self
        }
    }

    /// Publishes the last synced entry. Wakes the clients, and wakes the GOI writer, which can then
    /// release more space.
    pub fn publish(&mut self, global_seq: u64) {
        self.cursors
            .iter()
            .for_each(|&cursor| self.words.publish(cursor, global_seq));
        self.doorbells.iter().for_each(Doorbell::ring);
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
            self.view.control.publish(seat::TOKENS, digest);
        }
    }
}

/// Keeps a lone server's slot locked while its agents stop. Dropping the guard without calling
/// `stop` leaves the slot as a crash would, for the next sequencer.
pub struct MemberSlotGuard {
    pub(crate) view: MemberSlotView,
    pub(crate) _lock: Arc<RegionLock>,
}

impl MemberSlotGuard {
    /// Tells clients that nothing more will be committed in this region.
    pub fn stop(self) {
        self.view
            .control
            .publish(seat::STATE, MemberSlotState::Stopped as u64);
        self.view.areas.progress_doorbell().ring();
    }
}

/// One agent's counters.
pub struct CounterBlock {
    words: SharedWords,
    _lock: Arc<RegionLock>,
}

impl CounterBlock {
    fn new(seat: &MemberSlotView, index: usize, lock: &Arc<RegionLock>) -> Self {
        let all = seat.areas.counters(seat.index());
        let words = all.window(index * COUNTERS_PER_BLOCK, COUNTERS_PER_BLOCK);
        let mut block = Self {
            words,
            _lock: lock.clone(),
        };
        block.publish(0, [0; COUNTERS_PER_BLOCK]);
        block
    }

    /// Publishes `N` counters, starting at index `at`.
    #[inline]
    pub fn publish<const N: usize>(&mut self, at: usize, values: [u64; N]) {
        self.words.store(at, values);
        self.words.write_back(at, N);
    }
}
