//! The hold buffer: early batches that wait for the gap before them to be filled.
//!
//! A held batch is on two lists. Its session's list is sorted by `client_seq`, for releasing
//! batches in order. Its lane's list is in order of arrival, for finding the batch that keeps the
//! lane's oldest space from being reused. All memory is allocated at the start. None of this state
//! is in the log: a held batch has no entry yet, and is still in its lane.

use std::time::Duration;

use embarcadero_protocol::{BatchHeader, LaneId, MonotonicTime, SessionId};

use crate::limits::SequencerLimits;
use crate::sorted_lists::{ListNodeId, SortedList, SortedListArena};
use crate::timer_heap::TimerHeap;

/// The held batches and the timers of one session that is waiting for a missing batch.
#[derive(Clone, Copy)]
pub struct SessionGapState {
    pub session: SessionId,
    /// In Order 5, the time at which the session is invalidated. In Order 4, the earliest time at
    /// which a batch can have been held too long.
    pub deadline: MonotonicTime,
    /// The time of the next retry request.
    pub retry_at: MonotonicTime,
    /// The interval before the next retry request.
    pub backoff: Duration,
    /// The number of held batches.
    pub held: u32,
    batches: SortedList,
}

/// The index of a [`SessionGapState`] in its hold buffer.
pub type GapStateId = u32;

/// A batch in the hold buffer.
#[derive(Clone, Copy)]
pub struct HeldBatch {
    pub batch: BatchHeader,
    /// The time at which the batch was put in the buffer.
    pub since: MonotonicTime,
    older_in_lane: Option<ListNodeId>,
    newer_in_lane: Option<ListNodeId>,
}

/// The two ends of the list of one lane's held batches.
#[derive(Clone, Copy, Default)]
struct LaneHeldBatchList {
    oldest: Option<ListNodeId>,
    newest: Option<ListNodeId>,
}

/// The early batches of one shard's sessions.
pub struct HoldBuffer {
    batches: SortedListArena<HeldBatch>,
    lanes: Box<[LaneHeldBatchList]>,
    gaps: Vec<SessionGapState>,
    free_gaps: Vec<GapStateId>,
    /// One timer for each gap, keyed by its [`GapStateId`].
    timers: TimerHeap,
}

impl HoldBuffer {
    pub fn new(limits: &SequencerLimits) -> Self {
        let capacity = limits.held_per_shard;
        Self {
            batches: SortedListArena::new(capacity),
            lanes: vec![LaneHeldBatchList::default(); limits.lanes.into()].into(),
            gaps: Vec::with_capacity(capacity as usize),
            free_gaps: Vec::with_capacity(capacity as usize),
            timers: TimerHeap::new(capacity),
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.batches.has_room()
    }

    /// The sessions that have held batches, roughly in the order of their next timers.
    pub fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.timers.keys().map(|id| self.gap(id).session)
    }

    /// Creates the state for a session's gap. The gap has no timer until the first call of
    /// [`reschedule`](Self::reschedule).
    pub fn begin_gap(&mut self, session: SessionId) -> GapStateId {
        let never = MonotonicTime(u64::MAX);
        let gap = SessionGapState {
            session,
            deadline: never,
            retry_at: never,
            backoff: Duration::ZERO,
            held: 0,
            batches: SortedList::EMPTY,
        };
        if let Some(id) = self.free_gaps.pop() {
            self.gaps[id as usize] = gap;
            id
        } else {
            self.gaps.push(gap);
            self.gaps.len() as GapStateId - 1
        }
    }

    /// Frees the state of a gap that has no held batches left.
    pub fn end_gap(&mut self, id: GapStateId) {
        debug_assert_eq!(self.gap(id).held, 0);
        self.timers.cancel(id);
        self.free_gaps.push(id);
    }

    #[inline]
    pub fn gap(&self, id: GapStateId) -> &SessionGapState {
        &self.gaps[id as usize]
    }

    /// Lets `change` set a gap's deadline and retry time, and moves its timer to the earlier one.
    pub fn reschedule(&mut self, id: GapStateId, change: impl FnOnce(&mut SessionGapState)) {
        let gap = &mut self.gaps[id as usize];
        change(gap);
        self.timers.set(id, gap.deadline.min(gap.retry_at));
    }

    /// The gap with the earliest timer, if that timer is due.
    #[inline]
    pub fn next_due(&self, now: MonotonicTime) -> Option<GapStateId> {
        self.timers.due(now)
    }

    #[inline]
    pub fn contains(&self, id: GapStateId, client_seq: u64) -> bool {
        let floor = self.batches.floor(self.gap(id).batches, client_seq);
        floor.is_some_and(|node| self.batches.key(node) == client_seq)
    }

    /// The lowest `client_seq` among a gap's held batches.
    #[inline]
    pub fn lowest(&self, id: GapStateId) -> Option<u64> {
        let first = self.gap(id).batches.first()?;
        Some(self.batches.key(first))
    }

    /// A gap's held batches, lowest `client_seq` first.
    pub fn batches(&self, id: GapStateId) -> impl Iterator<Item = &HeldBatch> {
        let first = self.gap(id).batches.first();
        std::iter::successors(first, |&node| self.batches.next(node))
            .map(|node| self.batches.value(node))
    }

    /// The batch that has been held longest among those of a lane.
    #[inline]
    pub fn oldest_in(&self, lane: LaneId) -> Option<&BatchHeader> {
        let oldest = self.lanes[lane.index()].oldest?;
        Some(&self.batches.value(oldest).batch)
    }

    /// Holds a batch. The batches of a lane must be inserted in the lane's order, so that the
    /// oldest held batch is the one that blocks the lane.
    pub fn insert(&mut self, id: GapStateId, batch: BatchHeader, since: MonotonicTime) {
        let gap = &mut self.gaps[id as usize];
        let lane = &mut self.lanes[batch.source().lane.index()];
        debug_assert!(lane.newest.is_none_or(|newest| {
            let newest = self.batches.value(newest).batch.source().position;
            batch.source().position.wrapping_sub(newest) as i32 > 0
        }));
        let held = HeldBatch {
            batch,
            since,
            older_in_lane: lane.newest,
            newer_in_lane: None,
        };
        let client_seq = batch.client_seq().0;
        let floor = self.batches.floor(gap.batches, client_seq);
        let node = self
            .batches
            .insert(&mut gap.batches, floor, client_seq, held);
        match lane.newest.replace(node) {
            Some(older) => self.batches.value_mut(older).newer_in_lane = Some(node),
            None => lane.oldest = Some(node),
        }
        gap.held += 1;
    }

    /// Removes a gap's lowest held batch whose number is at least `client_seq`.
    pub fn take_from(&mut self, id: GapStateId, client_seq: u64) -> Option<BatchHeader> {
        let gap = &mut self.gaps[id as usize];
        let below = self
            .batches
            .floor(gap.batches, client_seq.saturating_sub(1));
        let node = self.batches.after(gap.batches, below)?;
        let held = self.batches.remove(&mut gap.batches, node);
        let lane = &mut self.lanes[held.batch.source().lane.index()];
        match held.older_in_lane {
            Some(older) => self.batches.value_mut(older).newer_in_lane = held.newer_in_lane,
            None => lane.oldest = held.newer_in_lane,
        }
        match held.newer_in_lane {
            Some(newer) => self.batches.value_mut(newer).older_in_lane = held.older_in_lane,
            None => lane.newest = held.older_in_lane,
        }
        gap.held -= 1;
        Some(held.batch)
    }
}
