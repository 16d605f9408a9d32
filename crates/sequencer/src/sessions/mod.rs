//! A shard's sessions, as a fold of the log: [`Sessions::apply`] is the one way in which they change.

mod expiry;
mod recall;
mod saved;
mod slots;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use embarcadero_protocol::{
    BUCKETS, BatchHeader, ClientIdentity, ClientSeq, Entry, GapCause, LaneId, LogAge, OpenHeader,
    Order, Refusal, SessionEndCause, SessionId, Verdict,
};

use crate::SequencerLimits;
use crate::names::ClientNameIndex;
use crate::range_sets::RangeSetArena;
use crate::session::{
    ColdSessionState, HotSessionState, OptionalIndex, RecentGapCounts, SessionSlotStatus,
};

pub use saved::SavedSessionTable;
pub use slots::SessionSlots;

/// Ranges that a shard can remember of each kind.
const RANGES: u32 = 1 << 17;

/// How many batches ahead a session is fetched. A core has about this many misses on their way at once, and
/// drops any further hints.
const AHEAD: usize = 24;

/// The sessions of one shard.
pub struct SessionTable {
    limits: SequencerLimits,
    slots: SessionSlots,
    /// The top of each bucket's stack of free slots.
    free: [OptionalIndex; BUCKETS],
    len: u32,
    names: ClientNameIndex,
    ahead: RangeSetArena,
    lost: RangeSetArena,
    exhaustions: u64,
    /// When to look next at each live session's idleness. Activity does not move these.
    expiry: BinaryHeap<Reverse<(u32, u32)>>,
    /// When it first looked.
    awake_since: Option<u32>,
    /// For each lane and bucket, the session that ends with an owner of the lane, and that owner's
    /// generation. By bucket, so that it is the same for any number of shards.
    bound: Vec<[Option<(SessionId, u32)>; BUCKETS]>,
}

impl SessionTable {
    /// Reserves all the memory that one of `shards` shards will need. Pages are touched only as
    /// sessions open.
    pub fn new(limits: SequencerLimits, shard: usize, shards: usize) -> Self {
        let is_own = |bucket| bucket % shards == shard;
        let capacity = (0..BUCKETS).filter(|&it| is_own(it)).count() * limits.bucket_slots();
        Self {
            limits,
            slots: SessionSlots::new(limits.bucket_slots(), is_own),
            free: [OptionalIndex::NONE; BUCKETS],
            len: 0,
            names: ClientNameIndex::new(capacity),
            ahead: RangeSetArena::new(RANGES),
            lost: RangeSetArena::new(RANGES),
            exhaustions: 0,
            expiry: BinaryHeap::with_capacity(capacity),
            awake_since: None,
            bound: vec![[None; BUCKETS]; limits.lanes.into()],
        }
    }

    /// Takes the limits of the region that it is to serve.
    pub(super) fn fit(&mut self, limits: SequencerLimits) {
        self.limits = limits;
        self.bound.resize(limits.lanes.into(), [None; BUCKETS]);
    }

    /// Folds in one entry of this shard's. An `Opened` comes with the origin in its payload, unless
    /// that has been damaged since.
    pub fn apply(&mut self, entry: &Entry, origin: Option<&ClientIdentity>, age: LogAge) {
        let now = age.seconds();
        match entry {
            Entry::Opened { open, session, .. } => self.open(open, *session, origin, now),
            Entry::IncarnationBegan { .. } => self.bound.fill([None; BUCKETS]),
            _ => {}
        }
        let Ok(index) = self.find(entry.session()) else {
            return;
        };
        match *entry {
            Entry::Committed { batch, .. } | Entry::Refused { batch, .. } => {
                self.settle(index, batch.client_seq().0, batch.client_seq().0);
            }
            Entry::Answered {
                client_seq,
                verdict: Verdict::Returned(_),
                ..
            } => {
                self.remember_returned(index, client_seq.0);
            }
            Entry::Answered {
                client_seq,
                verdict: Verdict::Noted,
                ..
            } => {
                self.forget_returned(index, client_seq.0);
            }
            Entry::Gap {
                first, last, cause, ..
            } => self.lose(index, first.0, last.0, cause, now),
            Entry::Ended { cause, .. } => self.end(index, cause, now),
            Entry::Resumed {
                source,
                session,
                owner,
            } => self.bind(source.lane, session, owner),
            _ => {}
        }
        self.slots.both_mut(index).0.active_at = now;
        self.set_gate(index);
    }

    /// What `apply` does for batches of plain sessions that arrive in their turn, up to the first
    /// that is not one. Returns how many were.
    #[inline]
    pub(super) fn advance(&mut self, batches: &[BatchHeader], seconds: u32) -> usize {
        let is_large = self.slots.is_large();
        for (at, batch) in batches.iter().enumerate() {
            if is_large && let Some(later) = batches.get(at + AHEAD) {
                self.slots.expect(later.session());
            }
            let id = batch.session();
            match self.slots.hot_mut(id) {
                Some(hot) if hot.gate == id.generation() && hot.next == batch.client_seq().0 => {
                    hot.next += 1;
                    hot.active_at = seconds;
                }
                _ => return at,
            }
        }
        batches.len()
    }

    /// The same for each of at most 64 batches that is one, up to the first other that must not be
    /// overtaken. Returns a bit for each of those, and how many it has looked at. No branch depends on
    /// whether a batch is early, since none could be predicted.
    #[inline]
    pub(super) fn advance_any(&mut self, batches: &[BatchHeader], seconds: u32) -> (u64, usize) {
        if self.slots.all_wait() {
            self.advance_each(batches, seconds, |_, _| true)
        } else {
            self.advance_each(batches, seconds, SessionSlots::waits)
        }
    }

    #[inline(never)]
    fn advance_each(
        &mut self,
        batches: &[BatchHeader],
        seconds: u32,
        waits: impl Fn(&SessionSlots, SessionId) -> bool,
    ) -> (u64, usize) {
        let mut advanced = 0u64;
        let mut seen = 0;
        for batch in batches {
            let (id, ClientSeq(client_seq)) = (batch.session(), batch.client_seq());
            let can_wait = waits(&self.slots, id);
            let Some(hot) = self.slots.hot_mut(id) else {
                break;
            };
            let in_turn = u64::from(hot.gate ^ id.generation()) | (hot.next ^ client_seq) == 0;
            if !(can_wait | in_turn) {
                break;
            }
            hot.next += u64::from(in_turn);
            hot.active_at = std::hint::select_unpredictable(in_turn, seconds, hot.active_at);
            advanced = 2 * advanced + u64::from(in_turn);
            seen += 1;
        }
        (
            advanced.reverse_bits().unbounded_shr(64 - seen as u32),
            seen,
        )
    }

    fn open(
        &mut self,
        open: &OpenHeader,
        id: SessionId,
        origin: Option<&ClientIdentity>,
        now: u32,
    ) {
        let index = id.index() as u32;
        let generation = id.generation();
        self.slots.reach(index, open.terms.order);
        // Only after a hole in the log can a slot be taken from a session that has not ended.
        let before = *self.slots.session(index);
        if before.status != SessionSlotStatus::Free && origin.is_some_and(|it| *it != before.origin)
        {
            self.end(index, SessionEndCause::Deleted, now);
        }
        let before = *self.slots.session(index);
        let status = SessionSlotStatus::Open;
        let order = open.terms.order;
        let window = open.terms.window;
        let mut session = ColdSessionState {
            status,
            order,
            window,
            queued: true,
            ..ColdSessionState::VACANT
        };
        if before.status == SessionSlotStatus::Free {
            self.unfree(index);
            session.first_generation = generation;
            session.origin = *origin.unwrap_or(&ClientIdentity::UNKNOWN);
        } else {
            let ColdSessionState {
                strikes,
                first_generation,
                chain,
                origin,
                ..
            } = before;
            session = ColdSessionState {
                strikes,
                first_generation,
                chain,
                origin,
                ..session
            };
        }
        let (hot_slot, session_slot) = self.slots.both_mut(index);
        *hot_slot = HotSessionState {
            next: 1,
            gate: generation,
            active_at: now,
        };
        *session_slot = session;
        if before.status == SessionSlotStatus::Free {
            self.enrol(index);
        }
        // A deleted client leaves a look behind that comes too late for an anonymous session.
        if !before.queued || before.origin.client().is_some() && session.origin.client().is_none() {
            self.watch_idleness(index, now);
        }
        if let Some(owner) = open.terms.owner {
            self.bind(open.source.lane, id, owner);
        }
    }

    fn enrol(&mut self, index: u32) {
        let origin = self.slots.session(index).origin;
        self.len += 1;
        origin
            .client()
            .inspect(|name| self.names.insert(&mut self.slots, index, name));
    }

    fn free(&mut self, index: u32) {
        let top = std::mem::replace(
            &mut self.free[index as usize % BUCKETS],
            OptionalIndex::to(index),
        );
        self.slots.session_mut(index).chain = top;
    }

    /// Takes a slot off its stack. It is on top, unless it is new or the log has a hole.
    fn unfree(&mut self, index: u32) {
        let top = &mut self.free[index as usize % BUCKETS];
        let below = self.slots.session(index).chain;
        let mut stack = std::iter::successors(top.get(), |&it| self.slots.session(it).chain.get());
        if *top == OptionalIndex::to(index) {
            *top = below;
        } else if let Some(above) =
            stack.find(|&it| self.slots.session(it).chain == OptionalIndex::to(index))
        {
            self.slots.session_mut(above).chain = below;
        }
    }

    fn bind(&mut self, lane: LaneId, session: SessionId, owner: u32) {
        // An earlier region may have had more lanes.
        if self.bound.len() <= lane.index() {
            self.bound.resize(lane.index() + 1, [None; BUCKETS]);
        }
        self.bound[lane.index()][session.bucket()] = Some((session, owner));
    }

    /// The numbers from `first` to `last` have their outcomes.
    fn settle(&mut self, index: u32, first: u64, last: u64) {
        let (hot, session) = self.slots.both_mut(index);
        if session.order == Order::Unordered && first != hot.next {
            return self.ahead.insert(&mut session.ahead, first, last);
        }
        let mut next = hot.next.max(last + 1);
        if session.order == Order::Unordered
            && let Some((_, last)) = self.ahead.first(session.ahead).filter(|run| run.0 == next)
        {
            next = last + 1;
        }
        self.ahead.remove_below(&mut session.ahead, next);
        session.unheld = u64::from(session.unheld).saturating_sub(next - hot.next) as u16;
        hot.next = next;
    }

    fn remember_returned(&mut self, index: u32, client_seq: u64) {
        let (hot, session) = self.slots.both_mut(index);
        if session.order != Order::Unordered && self.ahead.has_room() {
            self.ahead
                .insert(&mut session.ahead, client_seq, client_seq);
            return;
        }
        self.exhaustions += 1;
        if session.order != Order::Unordered {
            session.unheld = session
                .unheld
                .max((client_seq + 1).saturating_sub(hot.next) as u16);
        }
    }

    /// The lowest returned batch has come again, or never will.
    pub(super) fn forget_returned(&mut self, index: u32, client_seq: u64) {
        if self.lowest_returned(index) == Some(client_seq) {
            self.ahead
                .remove_below(&mut self.slots.session_mut(index).ahead, client_seq + 1);
        }
    }

    fn lose(&mut self, index: u32, first: u64, last: u64, cause: GapCause, now: u32) {
        self.settle(index, first, last);
        let (hot, session) = self.slots.both_mut(index);
        // A publisher that has moved a whole window past a batch has its outcome.
        self.lost.remove_below(
            &mut session.lost,
            hot.next.saturating_sub(session.window.into()),
        );
        session.has_lost = true;
        if self.lost.has_room() {
            self.lost.insert(&mut session.lost, first, last);
        } else {
            session.forgot = true;
            self.exhaustions += 1;
        }
        if session.order == Order::Gapped
            && matches!(cause, GapCause::Timeout | GapCause::CannotRetry)
        {
            let strikes = &mut session.strikes;
            if strikes.gaps == 0 || now.saturating_sub(strikes.since) >= 60 {
                *strikes = RecentGapCounts {
                    since: now,
                    ..RecentGapCounts::default()
                };
            }
            strikes.gaps = strikes.gaps.saturating_add(1);
            strikes.batches = strikes.batches.saturating_add((last - first + 1) as u32);
        }
    }

    fn end(&mut self, index: u32, cause: SessionEndCause, now: u32) {
        let (hot, session) = self.slots.both_mut(index);
        if cause == SessionEndCause::Banned {
            session.strikes = RecentGapCounts {
                since: now,
                ..RecentGapCounts::default()
            };
        }
        if !cause.is_final() {
            session.status = SessionSlotStatus::Broken(cause);
            return;
        }
        session.status = SessionSlotStatus::Over(session.end_cause().unwrap_or(cause));
        self.ahead.clear(&mut session.ahead);
        self.lost.clear(&mut session.lost);
        let origin = session.origin;
        let worn_out = hot.generation() == SessionId::LAST_GENERATION;
        match origin.client() {
            Some(_) if cause != SessionEndCause::Deleted => return,
            Some(name) => self.names.remove(&mut self.slots, index, name),
            None => {}
        }
        self.len -= 1;
        self.slots.session_mut(index).status = SessionSlotStatus::Free;
        if !worn_out {
            self.free(index);
        }
    }

    pub(super) fn set_stall(&mut self, index: u32, stall: OptionalIndex) {
        self.slots.session_mut(index).stall = stall;
        self.set_gate(index);
    }

    fn set_gate(&mut self, index: u32) {
        let (hot, session) = self.slots.both_mut(index);
        hot.gate = hot.generation()
            | if session.is_plain() {
                0
            } else {
                HotSessionState::DETOUR
            };
    }

    /// The slot of a session that is remembered, or why there is none.
    pub(super) fn find(&self, id: SessionId) -> Result<u32, Refusal> {
        let hot = self.slots.get(id).ok_or(Refusal::UnknownSession)?;
        let index = id.index() as u32;
        let generation = id.generation();
        match self.slots.session(index) {
            ColdSessionState {
                status: SessionSlotStatus::Free,
                ..
            } => Err(Refusal::UnknownSession),
            _ if generation == hot.generation() => Ok(index),
            session if (session.first_generation..hot.generation()).contains(&generation) => {
                Err(Refusal::Ended(SessionEndCause::Fenced))
            }
            _ => Err(Refusal::UnknownSession),
        }
    }

    pub(super) fn id(&self, index: u32) -> SessionId {
        SessionId::new(index, self.slots.hot(index).generation())
    }

    pub(super) fn hot(&self, index: u32) -> &HotSessionState {
        self.slots.hot(index)
    }

    pub(super) fn session(&self, index: u32) -> &ColdSessionState {
        self.slots.session(index)
    }

    pub(super) fn limits(&self) -> &SequencerLimits {
        &self.limits
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    pub(super) fn exhaustions(&self) -> u64 {
        self.exhaustions
    }

    pub(super) fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = u32> {
        self.names.find(&self.slots, name)
    }

    /// One more than the highest index in use.
    pub(super) fn end_index(&self) -> u32 {
        self.slots.end()
    }

    pub(super) fn exists(&self, index: u32) -> bool {
        self.slots.is_taken(index)
    }

    /// The id of a session that follows the one in this slot.
    pub(super) fn successor(&self, index: u32) -> Option<SessionId> {
        let generation = self.slots.hot(index).generation();
        (generation < SessionId::LAST_GENERATION).then(|| SessionId::new(index, generation + 1))
    }

    /// The id for a new client in a bucket, if there is room for one.
    pub(super) fn vacancy(&self, bucket: usize) -> Option<SessionId> {
        let slots = self.slots.len(bucket);
        match self.free[bucket].get() {
            _ if self.len >= self.limits.max_sessions => None,
            Some(index) => self.successor(index),
            None if slots >= self.limits.bucket_slots() => None,
            None => Some(SessionId::new((slots * BUCKETS + bucket) as u32, 1)),
        }
    }

    /// The outcome that a batch has had already, if it has had one.
    pub(super) fn outcome(&self, index: u32, client_seq: u64) -> Option<Verdict> {
        let next = self.slots.hot(index).next;
        let session = self.slots.session(index);
        let settled = client_seq < next
            || session.order == Order::Unordered && self.ahead.contains(session.ahead, client_seq);
        if !settled {
            return None;
        }
        Some(
            if session.has_lost && client_seq + u64::from(session.window) < next {
                Verdict::Forgotten
            } else if self.lost.contains(session.lost, client_seq) {
                Verdict::Lost
            } else if session.forgot {
                Verdict::Forgotten
            } else {
                Verdict::Duplicate
            },
        )
    }

    pub(super) fn was_returned(&self, index: u32, client_seq: u64) -> bool {
        self.ahead
            .contains(self.slots.session(index).ahead, client_seq)
    }

    pub(super) fn lowest_returned(&self, index: u32) -> Option<u64> {
        let session = self.slots.session(index);
        let first = self.ahead.first(session.ahead).map(|(first, _)| first);
        match session.order {
            Order::Unordered => None,
            _ if session.unheld > 0 => Some(self.slots.hot(index).next),
            _ => first,
        }
    }

    /// Whether an Order 2 session can be told of one more number ahead of its turn.
    pub(super) fn can_settle_ahead(&self) -> bool {
        self.ahead.has_room()
    }

    pub(super) fn deserves_ban(&self, index: u32) -> bool {
        let strikes = self.slots.session(index).strikes;
        strikes.gaps > self.limits.ban_gaps || strikes.batches > self.limits.ban_batches
    }

    pub(super) fn is_banned(&self, index: u32, now: u32) -> bool {
        let session = self.slots.session(index);
        session.end_cause() == Some(SessionEndCause::Banned)
            && now.saturating_sub(session.strikes.since) <= self.limits.ban_seconds
    }

    /// The bucket's live session that ends with an owner of this lane, and that owner's generation.
    pub(super) fn bound_to(&self, lane: LaneId, bucket: usize) -> Option<(u32, u32)> {
        let (id, owner) = self.bound[lane.index()][bucket]?;
        let index = self.find(id).ok()?;
        self.slots
            .session(index)
            .is_live()
            .then_some((index, owner))
    }
}
