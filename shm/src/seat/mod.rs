//! A seat: everything that one sequencer writes. The GOI, verdicts, notices, watermarks, counters.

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

/// The right to order for one term, in the pieces that the sequencer's agents take.
pub struct Term {
    /// For the GOI writer.
    pub writer: SeatWriter,
    /// For the collectors: one for each lane.
    pub lanes: Vec<LaneReader>,
    /// For the agents that count.
    pub counters: Vec<CounterBlock>,
    /// What they write to.
    pub seat: SeatView,
}

/// What the holder of a seat does for as long as it runs, whoever orders.
pub struct Duties {
    /// For a thread that may make system calls.
    pub patrol: Patrol,
    /// For the journal.
    pub durable: DurableMark,
    /// For the journal too.
    pub counters: CounterBlock,
    /// For the thread that watches the journal, which cannot count while its disk hangs.
    pub monitor_counters: CounterBlock,
    /// For whoever keeps the tokens.
    pub tokens: TokenMark,
}

/// The right to be a region's only sequencer.
pub struct Seat {
    /// For the sequencer.
    pub term: Term,
    /// For the threads beside it.
    pub duties: Duties,
    /// For whoever stops the others.
    pub tenure: Tenure,
}

impl Term {
    /// The `writer` has revoked what the lanes' readers must not take for verdicts.
    pub(crate) fn new(writer: SeatWriter, seat: SeatView, lock: &Arc<Lock>) -> Self {
        let (parts, index) = (&seat.parts, seat.index());
        let lanes = (0..parts.geometry.lanes).map(|it| LaneReader::new(parts, index, LaneId(it)));
        // The first two blocks are among the `Duties`.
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

/// The right to say what is on one disk.
pub struct DurableMark {
    words: Memory,
    cursors: &'static [usize],
    bells: [Bell; 2],
    _lock: Arc<Lock>,
}

impl DurableMark {
    /// For a lone seat that orders nothing, and whose entries are all in its journal and none in its GOI.
    pub fn for_copy(self) -> Self {
        Self {
            cursors: &[seat::GOI_RECLAIMED, seat::COMMITTED, seat::DURABLE],
            ..self
        }
    }

    /// Publishes the last entry there. It wakes clients, and the GOI writer, which can then release more.
    pub fn publish(&mut self, global_seq: u64) {
        self.cursors
            .iter()
            .for_each(|&cursor| self.words.publish(cursor, global_seq));
        self.bells.iter().for_each(Bell::ring);
    }
}

/// The right to say that the tokens have changed.
pub struct TokenMark {
    view: SeatView,
    _lock: Arc<Lock>,
}

impl TokenMark {
    /// Publishes their digest, if it is new.
    pub fn publish(&mut self, digest: u64) {
        if self.view.tokens() != digest {
            self.view.control.publish(seat::TOKENS, digest);
        }
    }
}

/// Keeps the seat while its agents stop. If it is just dropped, the seat is left as a crash would
/// leave it, for the next sequencer.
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

    /// Publishes `N` counters, from the one numbered `at`.
    #[inline]
    pub fn publish<const N: usize>(&mut self, at: usize, values: [u64; N]) {
        self.words.store(at, values);
        self.words.write_back(at, N);
    }
}
