//! The hold buffer: batches that arrived before their turn, in fixed arrays.
//!
//! A held batch is on two lists. Its session's is sorted by `client_seq`, for releasing. Its lane's
//! is in order of arrival, for finding the one that pins the lane's tail. None of this is in the
//! log: a held batch has no entry yet, and is still in its lane.

use std::time::Duration;

use embarcadero_protocol::{BatchHeader, LaneId, MonotonicTime, SessionId};

use crate::SequencerLimits;
use crate::sorted_lists::{ListNodeId, SortedList, SortedListArena};
use crate::timer_heap::TimerHeap;

/// A session that holds something.
#[derive(Clone, Copy)]
pub struct GapState {
    pub session: SessionId,
    /// Order 5: when it is invalidated. Order 4: no batch has been held too long before this.
    pub deadline: MonotonicTime,
    pub retry_at: MonotonicTime,
    pub backoff: Duration,
    pub len: u32,
    batches: SortedList,
}

/// A stall's place in the buffer.
pub type GapStateId = u32;

#[derive(Clone, Copy)]
pub struct HeldBatch {
    pub batch: BatchHeader,
    pub since: MonotonicTime,
    older: Option<ListNodeId>,
    newer: Option<ListNodeId>,
}

#[derive(Clone, Copy, Default)]
struct LaneHoldList {
    oldest: Option<ListNodeId>,
    newest: Option<ListNodeId>,
}

pub struct HoldBuffer {
    batches: SortedListArena<HeldBatch>,
    lanes: Box<[LaneHoldList]>,
    stalls: Vec<GapState>,
    free_stalls: Vec<GapStateId>,
    timers: TimerHeap,
}

impl HoldBuffer {
    pub fn new(limits: &SequencerLimits) -> Self {
        let capacity = limits.held_per_shard;
        Self {
            batches: SortedListArena::new(capacity),
            lanes: vec![LaneHoldList::default(); limits.lanes.into()].into(),
            stalls: Vec::with_capacity(capacity as usize),
            free_stalls: Vec::with_capacity(capacity as usize),
            timers: TimerHeap::new(capacity),
        }
    }

    pub fn has_room(&self) -> bool {
        self.batches.has_room()
    }

    /// The sessions that have a stall, roughly by their next timer.
    pub fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.timers
            .keys()
            .map(|stall| self.stalls[stall as usize].session)
    }

    /// Begins a stall. It has no timer until it is [`schedule`](Self::schedule)d.
    pub fn begin(&mut self, session: SessionId) -> GapStateId {
        let never = MonotonicTime(u64::MAX);
        let backoff = Duration::ZERO;
        let stall = GapState {
            session,
            deadline: never,
            retry_at: never,
            backoff,
            len: 0,
            batches: SortedList::EMPTY,
        };
        match self.free_stalls.pop() {
            Some(id) => {
                self.stalls[id as usize] = stall;
                id
            }
            None => {
                self.stalls.push(stall);
                self.stalls.len() as GapStateId - 1
            }
        }
    }

    /// Ends a stall that holds nothing any more.
    pub fn end(&mut self, id: GapStateId) {
        debug_assert_eq!(self.stall(id).len, 0);
        self.timers.cancel(id);
        self.free_stalls.push(id);
    }

    pub fn stall(&self, id: GapStateId) -> &GapState {
        &self.stalls[id as usize]
    }

    /// Changes a stall's times, and moves its timer to the earlier of them.
    pub fn schedule(&mut self, id: GapStateId, change: impl FnOnce(&mut GapState)) {
        let stall = &mut self.stalls[id as usize];
        change(stall);
        self.timers.set(id, stall.deadline.min(stall.retry_at));
    }

    pub fn due(&self, now: MonotonicTime) -> Option<GapStateId> {
        self.timers.due(now)
    }

    pub fn contains(&self, id: GapStateId, client_seq: u64) -> bool {
        let floor = self.batches.floor(self.stall(id).batches, client_seq);
        floor.is_some_and(|node| self.batches.key(node) == client_seq)
    }

    pub fn lowest(&self, id: GapStateId) -> Option<u64> {
        self.stall(id)
            .batches
            .first()
            .map(|node| self.batches.key(node))
    }

    /// A stall's batches, lowest first.
    pub fn iter(&self, id: GapStateId) -> impl Iterator<Item = &HeldBatch> {
        std::iter::successors(self.stall(id).batches.first(), |&node| {
            self.batches.next(node)
        })
        .map(|node| self.batches.value(node))
    }

    /// The batch that has been held longest in a lane.
    #[inline]
    pub fn oldest_in(&self, lane: LaneId) -> Option<&BatchHeader> {
        self.lanes[lane.index()]
            .oldest
            .map(|node| &self.batches.value(node).batch)
    }

    /// A lane's batches must come in the lane's order, so that the oldest is the one that blocks it.
    pub fn insert(&mut self, id: GapStateId, batch: BatchHeader, since: MonotonicTime) {
        let stall = &mut self.stalls[id as usize];
        let lane = &mut self.lanes[batch.source().lane.index()];
        debug_assert!(lane.newest.is_none_or(|newest| {
            let newest = self.batches.value(newest).batch.source().position;
            batch.source().position.wrapping_sub(newest) as i32 > 0
        }));
        let held = HeldBatch {
            batch,
            since,
            older: lane.newest,
            newer: None,
        };
        let floor = self.batches.floor(stall.batches, batch.client_seq().0);
        let node = self
            .batches
            .insert(&mut stall.batches, floor, batch.client_seq().0, held);
        match lane.newest.replace(node) {
            Some(older) => self.batches.value_mut(older).newer = Some(node),
            None => lane.oldest = Some(node),
        }
        stall.len += 1;
    }

    /// Takes out a stall's lowest batch from `client_seq` up.
    pub fn take_from(&mut self, id: GapStateId, client_seq: u64) -> Option<BatchHeader> {
        let stall = &mut self.stalls[id as usize];
        let below = self
            .batches
            .floor(stall.batches, client_seq.saturating_sub(1));
        let node = self.batches.after(stall.batches, below)?;
        let HeldBatch {
            batch,
            older,
            newer,
            ..
        } = self.batches.remove(&mut stall.batches, node);
        let lane = &mut self.lanes[batch.source().lane.index()];
        match older {
            Some(older) => self.batches.value_mut(older).newer = newer,
            None => lane.oldest = newer,
        }
        match newer {
            Some(newer) => self.batches.value_mut(newer).older = older,
            None => lane.newest = older,
        }
        stall.len -= 1;
        Some(batch)
    }
}
