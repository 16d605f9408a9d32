//! A member slot is everything that one sequencer writes in the region: the GOI (global order
//! index), verdicts, notices, watermarks and counters. This file has the handles through which a
//! server's threads share the right to write a slot.

mod view;
mod writer;

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use crate::layout::{COUNTER_BLOCKS, COUNTERS_PER_BLOCK, member, seat};
use crate::lock::Lock;
use crate::memory::Memory;
use crate::{Bell, LaneReader, Patrol};

pub use view::{LaneLoad, SeatState, SeatView};
pub use writer::SeatWriter;
pub(crate) use writer::announce;
#[cfg(test)]
pub(crate) use writer::past;

/// The write handles for one term of ordering, which the sequencer divides among its agents.
pub struct Term {
    /// For the GOI writer.
    pub writer: SeatWriter,
    /// For the collectors: one for each lane.
    pub lanes: Vec<LaneReader>,
    /// One block for each agent that keeps counters.
    pub counters: Vec<CounterBlock>,
    /// A view of the slot that these handles write.
    pub seat: SeatView,
}

/// The handles that a slot's server uses for as long as it runs, whether or not it orders.
pub struct Duties {
    /// For a thread that may make system calls.
    pub patrol: Patrol,
    /// For the journal agent.
    pub durable: DurableMark,
    /// The journal agent's counters.
    pub counters: CounterBlock,
    /// For the thread that monitors the journal agent, which cannot count while its disk hangs.
    pub monitor_counters: CounterBlock,
    /// For the thread that manages the tokens.
    pub tokens: TokenMark,
}

/// Every write handle to the one member slot of a lone server.
pub struct Seat {
    /// For the sequencer.
    pub term: Term,
    /// For the server's other threads.
    pub duties: Duties,
    /// For the thread that shuts the server down.
    pub tenure: Tenure,
}

impl Term {
    /// `writer` has revoked the uncommitted verdicts, which the lane readers must not see.
    pub(crate) fn new(writer: SeatWriter, seat: SeatView, lock: &Arc<Lock>) -> Self {
        let (parts, index) = (&seat.parts, seat.index());
        let lanes = (0..parts.geometry.lanes).map(|it| LaneReader::new(parts, index, LaneId(it)));
        // The first two blocks belong to the `BackgroundHandles`.
        let counters = (2..COUNTER_BLOCKS).map(|block| CounterBlock::new(&seat, block, lock));
        Self {
            writer,
            lanes: lanes.collect(),
            counters: counters.collect(),
            seat,
        }
    }
}

impl Duties {
    pub(crate) fn new(seat: &SeatView, patrol: Patrol, lock: &Arc<Lock>) -> Self {
        let (words, cursors): (_, &[usize]) = match seat.parts.geometry.is_committee {
            true => (seat.parts.member(seat.index()), &[member::SYNCED]),
            false => (seat.control.clone(), &[seat::DURABLE]),
        };
        let bells = [seat.parts.progress_bell(), seat.parts.work_bell()];
        Self {
            patrol,
            durable: DurableMark {
                words,
                cursors,
                bells,
                _lock: lock.clone(),
            },
            counters: CounterBlock::new(seat, 0, lock),
            monitor_counters: CounterBlock::new(seat, 1, lock),
            tokens: TokenMark {
                view: seat.clone(),
                _lock: lock.clone(),
            },
        }
    }
}

/// The right to publish the last entry that one server's journal has synced.
pub struct DurableMark {
    words: Memory,
    cursors: &'static [usize],
    bells: [Bell; 2],
    _lock: Arc<Lock>,
}

impl DurableMark {
    /// Adapts the writer for a follower, which orders nothing. A follower's entries are all in its
    /// journal and never in its GOI, so every watermark moves together.
    pub fn for_copy(self) -> Self {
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
        self.bells.iter().for_each(Bell::ring);
    }
}

/// The right to tell brokers that the log's tokens have changed.
pub struct TokenMark {
    view: SeatView,
    _lock: Arc<Lock>,
}

impl TokenMark {
    /// Publishes the digest of the tokens, if it has changed.
    pub fn publish(&mut self, digest: u64) {
        if self.view.tokens() != digest {
            self.view.control.publish(seat::TOKENS, digest);
        }
    }
}

/// Keeps a lone server's slot locked while its agents stop. Dropping the guard without calling
/// `stop` leaves the slot as a crash would, for the next sequencer.
pub struct Tenure {
    pub(crate) view: SeatView,
    pub(crate) _lock: Arc<Lock>,
}

impl Tenure {
    /// Tells clients that nothing more will be committed in this region.
    pub fn stop(self) {
        self.view
            .control
            .publish(seat::STATE, SeatState::Stopped as u64);
        self.view.parts.progress_bell().ring();
    }
}

/// One agent's counters.
pub struct CounterBlock {
    words: Memory,
    _lock: Arc<Lock>,
}

impl CounterBlock {
    fn new(seat: &SeatView, index: usize, lock: &Arc<Lock>) -> Self {
        let all = seat.parts.counters(seat.index());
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
