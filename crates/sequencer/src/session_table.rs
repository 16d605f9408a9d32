//! The sessions of one shard, which a replay of the log rebuilds.
//!
//! A running shard and a replay of the log both change the table through [`SessionTable::apply`],
//! so they arrive at the same state. Methods name a session by its `index`, which
//! [`SessionTable::find`] returns. A time called `now` is the log's age in seconds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use embarcadero_protocol::{
    BUCKETS, ClientIdentity, Entry, GapCause, LaneId, LogAge, Order, Refusal, SessionEndCause,
    SessionId, Verdict,
};
use serde::{Deserialize, Serialize};

use crate::limits::SequencerLimits;
use crate::name_index::ClientNameIndex;
use crate::range_sets::RangeSetArena;
use crate::session_slots::{
    ColdSessionState, GapsPerMinute, HotSessionState, OptionalIndex, SessionSlotStatus,
    SessionSlots,
};
use crate::tenant_shares::SessionCounts;

/// The most ranges in all `ahead` sets of a shard together, and likewise in all `lost` sets.
const MAX_RANGES: u32 = 1 << 17;

/// Ties a session to an owner of a lane: the session ends when that owner dies.
#[derive(Clone, Copy)]
pub(crate) struct SessionLaneOwner {
    pub session: SessionId,
    /// The owner's generation.
    pub owner: u32,
}

/// A scheduled check of whether a session has been idle for too long.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct IdleSessionCheck {
    due: u32,
    index: u32,
}

/// The sessions and named clients of one shard.
pub struct SessionTable {
    limits: SequencerLimits,
    slots: SessionSlots,
    /// The top of each bucket's stack of free slots.
    free_stacks: [OptionalIndex; BUCKETS],
    counts: SessionCounts,
    names: ClientNameIndex,
    /// Stores every session's [`ColdSessionState::ahead`].
    ahead: RangeSetArena,
    /// Stores every session's [`ColdSessionState::lost`].
    lost: RangeSetArena,
    /// The number of times that `ahead` or `lost` had no room for a range.
    range_exhaustions: u64,
    /// The next check of each live session. Activity does not move a check: a check that finds its
    /// session active schedules another.
    expiry_queue: BinaryHeap<Reverse<IdleSessionCheck>>,
    /// The time at which this sequencer first looked for idle sessions.
    serving_since: Option<u32>,
    /// The binding for each lane and bucket. Keeping one for each bucket makes the bindings the
    /// same for any number of shards.
    bindings: Vec<[Option<SessionLaneOwner>; BUCKETS]>,
}

impl SessionTable {
    /// Creates the empty table of shard number `shard` out of `shards`, and reserves all the memory
    /// that it will need. Pages are touched only as sessions open.
    pub fn new(limits: SequencerLimits, shard: usize, shards: usize) -> Self {
        let owns_bucket = |bucket| bucket % shards == shard;
        let buckets = (0..BUCKETS).filter(|&bucket| owns_bucket(bucket)).count();
        let capacity = buckets * limits.bucket_slots();
        Self {
            limits,
            slots: SessionSlots::new(limits.bucket_slots(), owns_bucket),
            free_stacks: [OptionalIndex::NONE; BUCKETS],
            counts: SessionCounts::new(),
            names: ClientNameIndex::new(capacity),
            ahead: RangeSetArena::new(MAX_RANGES),
            lost: RangeSetArena::new(MAX_RANGES),
            range_exhaustions: 0,
            expiry_queue: BinaryHeap::with_capacity(capacity),
            serving_since: None,
            bindings: vec![[None; BUCKETS]; limits.lanes.into()],
        }
    }

    /// Adopts the limits of the region that the table is about to serve.
    pub(crate) fn set_limits(&mut self, limits: SequencerLimits) {
        self.limits = limits;
        self.bindings.resize(limits.lanes.into(), [None; BUCKETS]);
    }

    // Applying entries.

    /// Applies one of this shard's entries. An [`Entry::Opened`] comes with the identity from its
    /// payload, unless the payload has been damaged since.
    pub fn apply(&mut self, entry: &Entry, identity: Option<&ClientIdentity>, age: LogAge) {
        let now = age.seconds();
        match *entry {
            Entry::Opened { open, session, .. } => {
                self.open(session, open.terms.order, open.terms.window, identity, now);
                if let Some(owner) = open.terms.owner {
                    self.bind(open.source.lane, session, owner);
                }
            }
            Entry::IncarnationBegan { .. } => self.bindings.fill([None; BUCKETS]),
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
                verdict,
                ..
            } => match verdict {
                Verdict::Returned(_) => self.remember_returned(index, client_seq.0),
                Verdict::Noted => self.forget_returned(index, client_seq.0),
                _ => {}
            },
            Entry::Gap {
                first, last, cause, ..
            } => self.record_loss(index, first.0, last.0, cause, now),
            Entry::Ended { cause, .. } => self.end(index, cause, now),
            Entry::Resumed {
                source,
                session,
                owner,
            } => self.bind(source.lane, session, owner),
            _ => {}
        }
        let (hot, _) = self.slots.both_mut(index);
        hot.active_at = now;
        self.update_slow_path_bit(index);
    }

    fn open(
        &mut self,
        id: SessionId,
        order: Order,
        window: u16,
        identity: Option<&ClientIdentity>,
        now: u32,
    ) {
        let index = id.index() as u32;
        self.slots.prepare_slot(index, order);
        // Only after a hole in the log can another client still occupy the slot.
        if self.slots.is_occupied(index)
            && identity.is_some_and(|identity| *identity != self.cold(index).identity)
        {
            self.end(index, SessionEndCause::Deleted, now);
        }

        let previous = *self.cold(index);
        let is_new_client = previous.status == SessionSlotStatus::Free;
        let mut session = ColdSessionState {
            status: SessionSlotStatus::Open,
            order,
            window,
            is_in_expiry_queue: true,
            ..ColdSessionState::UNUSED
        };
        if is_new_client {
            self.remove_from_free_stack(index);
            session.first_generation = id.generation();
            session.identity = *identity.unwrap_or(&ClientIdentity::UNKNOWN);
        } else {
            session.recent_gaps = previous.recent_gaps;
            session.first_generation = previous.first_generation;
            session.chain = previous.chain;
            session.identity = previous.identity;
        }
        let (hot, cold) = self.slots.both_mut(index);
        *hot = HotSessionState {
            next: 1,
            tagged_generation: id.generation(),
            active_at: now,
        };
        *cold = session;
        if is_new_client {
            self.counts.add(session.identity.actor(), index);
            self.index_name(index);
        }

        // A deleted client leaves its check in the queue, but that check comes too late for an
        // anonymous session, which can expire sooner.
        let is_check_too_late =
            || previous.identity.client().is_some() && session.identity.client().is_none();
        if !previous.is_in_expiry_queue || is_check_too_late() {
            self.schedule_idle_check(index, now);
        }
    }

    /// Adds a slot to the name index, if its client has a name.
    fn index_name(&mut self, index: u32) {
        let identity = self.cold(index).identity;
        if let Some(name) = identity.client() {
            self.names.insert(&mut self.slots, index, name);
        }
    }

    fn push_onto_free_stack(&mut self, index: u32) {
        let top = &mut self.free_stacks[index as usize % BUCKETS];
        self.slots.cold_mut(index).chain = *top;
        *top = OptionalIndex::some(index);
    }

    /// The slot is on top of its stack, unless the slot is new or the log has a hole.
    fn remove_from_free_stack(&mut self, index: u32) {
        let bucket = index as usize % BUCKETS;
        let below = self.cold(index).chain;
        if self.free_stacks[bucket].get() == Some(index) {
            self.free_stacks[bucket] = below;
            return;
        }
        let above = self
            .free_slots(bucket)
            .find(|&other| self.cold(other).chain.get() == Some(index));
        if let Some(above) = above {
            self.slots.cold_mut(above).chain = below;
        }
    }

    /// A bucket's free slots, from the top of its stack.
    fn free_slots(&self, bucket: usize) -> impl Iterator<Item = u32> {
        std::iter::successors(self.free_stacks[bucket].get(), |&index| {
            self.cold(index).chain.get()
        })
    }

    fn bind(&mut self, lane: LaneId, session: SessionId, owner: u32) {
        // An earlier region may have had more lanes.
        if self.bindings.len() <= lane.index() {
            self.bindings.resize(lane.index() + 1, [None; BUCKETS]);
        }
        self.bindings[lane.index()][session.bucket()] = Some(SessionLaneOwner { session, owner });
    }

    /// Records that the batches from `first` to `last` have their outcomes.
    fn settle(&mut self, index: u32, first: u64, last: u64) {
        let (hot, session) = self.slots.both_mut(index);
        if session.order == Order::Unordered && first != hot.next {
            self.ahead.insert(&mut session.ahead, first, last);
            return;
        }
        let mut next = hot.next.max(last + 1);
        if session.order == Order::Unordered
            && let Some((first_ahead, last_ahead)) = self.ahead.first(session.ahead)
            && first_ahead == next
        {
            next = last_ahead + 1;
        }
        self.ahead.remove_below(&mut session.ahead, next);
        session.no_hold_distance =
            u64::from(session.no_hold_distance).saturating_sub(next - hot.next) as u16;
        hot.next = next;
    }

    fn remember_returned(&mut self, index: u32, client_seq: u64) {
        let (hot, session) = self.slots.both_mut(index);
        if session.order == Order::Unordered {
            // An Order 2 batch is returned only if `ahead` has no room for its outcome.
            self.range_exhaustions += 1;
        } else if self.ahead.has_room() {
            self.ahead
                .insert(&mut session.ahead, client_seq, client_seq);
        } else {
            self.range_exhaustions += 1;
            let distance = (client_seq + 1).saturating_sub(hot.next) as u16;
            session.no_hold_distance = session.no_hold_distance.max(distance);
        }
    }

    /// Forgets that a batch was returned, because it has been resent or never will be. This has no
    /// effect unless the batch is the lowest returned one.
    pub(crate) fn forget_returned(&mut self, index: u32, client_seq: u64) {
        if self.lowest_returned(index) == Some(client_seq) {
            let session = self.slots.cold_mut(index);
            self.ahead.remove_below(&mut session.ahead, client_seq + 1);
        }
    }

    fn record_loss(&mut self, index: u32, first: u64, last: u64, cause: GapCause, now: u32) {
        self.settle(index, first, last);
        let (hot, session) = self.slots.both_mut(index);
        // A publisher that has sent a whole window beyond a batch must know that batch's outcome.
        let oldest_needed = hot.next.saturating_sub(session.window.into());
        self.lost.remove_below(&mut session.lost, oldest_needed);
        session.has_lost = true;
        if self.lost.has_room() {
            self.lost.insert(&mut session.lost, first, last);
        } else {
            session.is_lost_set_incomplete = true;
            self.range_exhaustions += 1;
        }
        if session.order == Order::Gapped
            && matches!(cause, GapCause::Timeout | GapCause::CannotRetry)
        {
            let recent = &mut session.recent_gaps;
            if recent.gaps == 0 || now.saturating_sub(recent.since) >= 60 {
                *recent = GapsPerMinute::starting_at(now);
            }
            recent.gaps = recent.gaps.saturating_add(1);
            recent.batches = recent.batches.saturating_add((last - first + 1) as u32);
        }
    }

    /// Ends a session. A named client keeps its slot until the client is deleted.
    fn end(&mut self, index: u32, cause: SessionEndCause, now: u32) {
        let (hot, session) = self.slots.both_mut(index);
        if cause == SessionEndCause::Banned {
            session.recent_gaps = GapsPerMinute::starting_at(now);
        }
        if !cause.is_final() {
            session.status = SessionSlotStatus::Broken(cause);
            return;
        }
        session.status = SessionSlotStatus::Closed(session.end_cause().unwrap_or(cause));
        self.ahead.clear(&mut session.ahead);
        self.lost.clear(&mut session.lost);

        let identity = session.identity;
        let has_generations_left = hot.generation() < SessionId::LAST_GENERATION;
        if let Some(name) = identity.client() {
            if cause != SessionEndCause::Deleted {
                return;
            }
            self.names.remove(&mut self.slots, index, name);
        }
        self.counts.remove(identity.actor(), index);
        self.slots.cold_mut(index).status = SessionSlotStatus::Free;
        if has_generations_left {
            self.push_onto_free_stack(index);
        }
    }

    pub(crate) fn set_gap(&mut self, index: u32, gap: OptionalIndex) {
        self.slots.cold_mut(index).gap = gap;
        self.update_slow_path_bit(index);
    }

    fn update_slow_path_bit(&mut self, index: u32) {
        let (hot, session) = self.slots.both_mut(index);
        hot.tagged_generation = hot.generation();
        if !session.allows_fast_path() {
            hot.tagged_generation |= HotSessionState::SLOW_PATH;
        }
    }

    // Replaying a repaired log, in which a session's batches may be all that is left of it.

    /// Makes up for the lost open of a session that has a batch in the log. `identity` gives the
    /// identity in the batch's payload, or `None` if the batch is void.
    ///
    /// If the whole entry of the open is gone, this records an ended session, so that the id is
    /// never assigned again. If only the open's payload is gone, the client gets its name back.
    #[inline]
    pub(crate) fn recover_from_batch(
        &mut self,
        id: SessionId,
        identity: impl FnOnce() -> Option<ClientIdentity>,
        age: LogAge,
    ) {
        let index = id.index() as u32;
        let is_open_missing = self
            .slots
            .get(id)
            .is_none_or(|hot| hot.generation() < id.generation());
        if is_open_missing {
            self.open(id, Order::Strict, 1, identity().as_ref(), age.seconds());
            self.delete_duplicate_client(index, age);
            self.end(index, SessionEndCause::Abandoned, age.seconds());
            self.update_slow_path_bit(index);
        } else if self.cold(index).identity.is_unknown()
            && self.slots.is_occupied(index)
            && let Some(identity) = identity()
        {
            self.slots.cold_mut(index).identity = identity;
            self.counts.remove(ClientIdentity::UNKNOWN.actor(), index);
            self.counts.add(identity.actor(), index);
            self.index_name(index);
            self.delete_duplicate_client(index, age);
        }
    }

    /// Deletes the client at `index` from any other slot that it occupies. A client changes slots
    /// only after it has been deleted, so a repair must have discarded the entry of that deletion.
    pub(crate) fn delete_duplicate_client(&mut self, index: u32, age: LogAge) {
        let identity = self.cold(index).identity;
        let Some(name) = identity.client() else {
            return;
        };
        let duplicate = self
            .clients_named(name)
            .find(|&other| other != index && self.cold(other).identity == identity);
        if let Some(duplicate) = duplicate {
            self.end(duplicate, SessionEndCause::Deleted, age.seconds());
            self.update_slow_path_bit(duplicate);
        }
    }

    // Expiry of idle sessions. No session is checked before it could have expired.

    /// The next live session that has been idle for too long. The caller must end it.
    pub(crate) fn next_expired(&mut self, now: u32) -> Option<u32> {
        let serving_since = *self.serving_since.get_or_insert(now);
        while let Some(&Reverse(IdleSessionCheck { due, index })) = self.expiry_queue.peek()
            && due < now
        {
            self.expiry_queue.pop();
            self.slots.cold_mut(index).is_in_expiry_queue = false;
            if !self.cold(index).is_live() {
                continue;
            }
            let expires_at = self.expires_at(index, now, serving_since);
            if expires_at < now {
                return Some(index);
            }
            let due = expires_at.min(now.saturating_add(self.shortest_ttl(index)));
            self.expiry_queue
                .push(Reverse(IdleSessionCheck { due, index }));
            self.slots.cold_mut(index).is_in_expiry_queue = true;
        }
        None
    }

    /// The time at which a live session expires if it stays idle.
    fn expires_at(&self, index: u32, now: u32, serving_since: u32) -> u32 {
        let has_held_batches = self.cold(index).gap().is_some();
        let active_at = if has_held_batches {
            now
        } else {
            self.hot(index).active_at
        };
        let expires_at = active_at.saturating_add(self.limits.ttl_seconds);
        if !self.is_orphan(index) {
            return expires_at;
        }
        // Time without a sequencer does not count, because the publisher could not be active then.
        let idle_since = active_at.max(serving_since);
        expires_at.min(idle_since.saturating_add(self.limits.orphan_seconds))
    }

    fn schedule_idle_check(&mut self, index: u32, active_at: u32) {
        let due = active_at.saturating_add(self.shortest_ttl(index));
        self.expiry_queue
            .push(Reverse(IdleSessionCheck { due, index }));
    }

    /// The shortest idle time after which the session could expire.
    fn shortest_ttl(&self, index: u32) -> u32 {
        if self.cold(index).identity.client().is_some() {
            self.limits.ttl_seconds
        } else {
            self.limits.orphan_seconds
        }
    }

    /// True if the session is anonymous, and is not bound to a lane owner whose death would end it.
    fn is_orphan(&self, index: u32) -> bool {
        let id = self.id(index);
        let mut bindings = self.bindings.iter().filter_map(|lane| lane[id.bucket()]);
        self.cold(index).identity.client().is_none()
            && !bindings.any(|binding| binding.session == id)
    }

    // Lookups.

    /// The index of a session, or the refusal for a session that is not in the table.
    pub(crate) fn find(&self, id: SessionId) -> Result<u32, Refusal> {
        let hot = self.slots.get(id).ok_or(Refusal::UnknownSession)?;
        let index = id.index() as u32;
        let session = self.cold(index);
        if session.status == SessionSlotStatus::Free {
            Err(Refusal::UnknownSession)
        } else if id.generation() == hot.generation() {
            Ok(index)
        } else if (session.first_generation..hot.generation()).contains(&id.generation()) {
            Err(Refusal::Ended(SessionEndCause::Fenced))
        } else {
            Err(Refusal::UnknownSession)
        }
    }

    /// The index of the named client with this identity.
    pub(crate) fn find_client(&self, identity: &ClientIdentity) -> Option<u32> {
        self.clients_named(identity.client()?)
            .find(|&index| self.cold(index).identity == *identity)
    }

    /// The indexes of the clients with this name: one for each actor that has used the name.
    pub(crate) fn clients_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = u32> {
        self.names.find(&self.slots, name)
    }

    #[inline]
    pub(crate) fn id(&self, index: u32) -> SessionId {
        SessionId::new(index, self.hot(index).generation())
    }

    #[inline]
    pub(crate) fn hot(&self, index: u32) -> &HotSessionState {
        self.slots.hot(index)
    }

    #[inline]
    pub(crate) fn cold(&self, index: u32) -> &ColdSessionState {
        self.slots.cold(index)
    }

    pub(crate) fn slots(&self) -> &SessionSlots {
        &self.slots
    }

    /// For the shard's fast path, which updates the hot state without [`apply`](Self::apply).
    #[inline]
    pub(crate) fn slots_mut(&mut self) -> &mut SessionSlots {
        &mut self.slots
    }

    #[inline]
    pub(crate) fn limits(&self) -> &SequencerLimits {
        &self.limits
    }

    #[inline]
    pub(crate) fn occupied_slots(&self) -> u32 {
        self.counts.total()
    }

    /// True if a tenant's actor may have one more client in the bucket.
    pub(crate) fn is_below_share(&self, actor: &str, bucket: usize) -> bool {
        self.counts.is_below_share(actor, bucket, &self.limits)
    }

    #[inline]
    pub(crate) fn range_exhaustions(&self) -> u64 {
        self.range_exhaustions
    }

    /// The id of the next session in a slot, unless the slot has used up its generations.
    pub(crate) fn next_id(&self, index: u32) -> Option<SessionId> {
        let generation = self.hot(index).generation();
        (generation < SessionId::LAST_GENERATION).then(|| SessionId::new(index, generation + 1))
    }

    /// The id for a new client's session, if the bucket has room for one.
    pub(crate) fn id_for_new_client(&self, bucket: usize) -> Option<SessionId> {
        if self.counts.total() >= self.limits.max_sessions {
            return None;
        }
        if let Some(index) = self.free_stacks[bucket].get() {
            return self.next_id(index);
        }
        let slot = self.slots.bucket_len(bucket);
        if slot >= self.limits.bucket_slots() {
            return None;
        }
        Some(SessionId::new((slot * BUCKETS + bucket) as u32, 1))
    }

    /// The verdict on a resend of a batch that already has an outcome, or `None` if it has none.
    pub(crate) fn past_outcome(&self, index: u32, client_seq: u64) -> Option<Verdict> {
        let next = self.hot(index).next;
        let session = self.cold(index);
        let is_settled = client_seq < next
            || (session.order == Order::Unordered
                && self.ahead.contains(session.ahead, client_seq));
        if !is_settled {
            None
        } else if session.has_lost && client_seq + u64::from(session.window) < next {
            Some(Verdict::Forgotten)
        } else if self.lost.contains(session.lost, client_seq) {
            Some(Verdict::Lost)
        } else if session.is_lost_set_incomplete {
            Some(Verdict::Forgotten)
        } else {
            Some(Verdict::Duplicate)
        }
    }

    pub(crate) fn was_returned(&self, index: u32, client_seq: u64) -> bool {
        self.ahead.contains(self.cold(index).ahead, client_seq)
    }

    /// The lowest number of a returned batch that has not been resent. If `ahead` had no room to
    /// record a return, this is the cautious answer: the session's next number.
    pub(crate) fn lowest_returned(&self, index: u32) -> Option<u64> {
        let session = self.cold(index);
        if session.order == Order::Unordered {
            None
        } else if session.no_hold_distance > 0 {
            Some(self.hot(index).next)
        } else {
            self.ahead.first(session.ahead).map(|(first, _)| first)
        }
    }

    /// True if there is room to record the outcome of one more early Order 2 batch.
    pub(crate) fn can_settle_ahead(&self) -> bool {
        self.ahead.has_room()
    }

    /// True if the client's recent gaps call for a ban.
    pub(crate) fn is_over_gap_limit(&self, index: u32) -> bool {
        let recent = self.cold(index).recent_gaps;
        recent.gaps > self.limits.ban_gaps || recent.batches > self.limits.ban_batches
    }

    pub(crate) fn is_banned(&self, index: u32, now: u32) -> bool {
        let session = self.cold(index);
        session.end_cause() == Some(SessionEndCause::Banned)
            && now.saturating_sub(session.recent_gaps.since) <= self.limits.ban_seconds
    }

    /// The bucket's live session that is bound to an owner of `lane`.
    pub(crate) fn bound_session(&self, lane: LaneId, bucket: usize) -> Option<SessionLaneOwner> {
        let binding = self.bindings[lane.index()][bucket]?;
        let index = self.find(binding.session).ok()?;
        self.cold(index).is_live().then_some(binding)
    }

    // Snapshots.

    fn save_slot(&self, index: u32) -> SavedSession {
        let hot = self.hot(index);
        let session = self.cold(index);
        SavedSession {
            id: self.id(index),
            next: hot.next,
            active_at: hot.active_at,
            status: session.status,
            order: session.order,
            window: session.window,
            ahead: self.ahead.iter(session.ahead).collect(),
            lost: self.lost.iter(session.lost).collect(),
            no_hold_distance: session.no_hold_distance,
            has_lost: session.has_lost,
            is_lost_set_incomplete: session.is_lost_set_incomplete,
            recent_gaps: session.recent_gaps,
            first_generation: session.first_generation,
            identity: session.identity,
        }
    }

    fn restore_slot(&mut self, saved: &SavedSession) {
        let index = saved.id.index() as u32;
        self.slots.prepare_slot(index, saved.order);
        let (hot, session) = self.slots.both_mut(index);
        *hot = HotSessionState {
            next: saved.next,
            tagged_generation: saved.id.generation(),
            active_at: saved.active_at,
        };
        *session = ColdSessionState {
            status: saved.status,
            order: saved.order,
            window: saved.window,
            no_hold_distance: saved.no_hold_distance,
            has_lost: saved.has_lost,
            is_lost_set_incomplete: saved.is_lost_set_incomplete,
            recent_gaps: saved.recent_gaps,
            first_generation: saved.first_generation,
            identity: saved.identity,
            ..ColdSessionState::UNUSED
        };
        for &(first, last) in &saved.ahead {
            self.ahead.insert(&mut session.ahead, first, last);
        }
        for &(first, last) in &saved.lost {
            self.lost.insert(&mut session.lost, first, last);
        }
        if session.is_live() {
            session.is_in_expiry_queue = true;
            self.schedule_idle_check(index, saved.active_at);
        }
        if saved.status != SessionSlotStatus::Free {
            self.counts.add(saved.identity.actor(), index);
            self.index_name(index);
        }
        self.update_slow_path_bit(index);
    }
}

/// A session slot as a snapshot stores it. [`HotSessionState`] and [`ColdSessionState`] describe
/// the fields. A set of numbers is stored as the first and last number of each range.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedSession {
    pub id: SessionId,
    pub next: u64,
    pub active_at: u32,
    pub status: SessionSlotStatus,
    pub order: Order,
    pub window: u16,
    pub ahead: Vec<(u64, u64)>,
    pub lost: Vec<(u64, u64)>,
    pub no_hold_distance: u16,
    pub has_lost: bool,
    pub is_lost_set_incomplete: bool,
    pub recent_gaps: GapsPerMinute,
    pub first_generation: u32,
    pub identity: ClientIdentity,
}

/// A [`SessionLaneOwner`] as a snapshot stores it.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedSessionLaneOwner {
    pub lane: u16,
    pub session: SessionId,
    pub owner: u32,
}

/// The sessions of all shards as a snapshot stores them. The form is the same for any number of
/// shards.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedSessionTable {
    /// Includes the free slots, whose past generations must never be assigned again.
    pub slots: Vec<SavedSession>,
    /// The stacks of free slots, each from its top.
    free: Vec<u32>,
    pub bindings: Vec<SavedSessionLaneOwner>,
}

impl SavedSessionTable {
    pub fn of(shards: &[SessionTable]) -> Self {
        let mut saved = Self::default();
        for bucket in 0..BUCKETS {
            let table = &shards[bucket % shards.len()];
            let indexes = (0..table.slots.bucket_len(bucket)).map(|slot| slot * BUCKETS + bucket);
            saved
                .slots
                .extend(indexes.map(|index| table.save_slot(index as u32)));
            saved.free.extend(table.free_slots(bucket));
            for (lane, bindings) in table.bindings.iter().enumerate() {
                if let Some(SessionLaneOwner { session, owner }) = bindings[bucket] {
                    let lane = lane as u16;
                    saved.bindings.push(SavedSessionLaneOwner {
                        lane,
                        session,
                        owner,
                    });
                }
            }
        }
        saved
    }

    /// Distributes the saved sessions over `shards`, which must be empty.
    pub fn restore(&self, shards: &mut [SessionTable]) {
        let count = shards.len();
        for slot in &self.slots {
            shards[slot.id.bucket() % count].restore_slot(slot);
        }
        for &index in self.free.iter().rev() {
            let bucket = index as usize % BUCKETS;
            shards[bucket % count].push_onto_free_stack(index);
        }
        for &SavedSessionLaneOwner {
            lane,
            session,
            owner,
        } in &self.bindings
        {
            shards[session.bucket() % count].bind(LaneId(lane), session, owner);
        }
    }
}
