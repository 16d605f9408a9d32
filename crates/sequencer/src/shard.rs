//! The ordering decision: a shard puts the batches of its sessions in the order of their
//! `client_seq`, and decides when sessions open and end.
//!
//! A batch is *in order* if it has the number that its session expects next, and *early* if it has
//! a higher one. It takes one of two paths:
//!
//! - The fast path, [`Shard::admit`] or [`Shard::admit_or_defer`], passes an in-order batch
//!   straight to the [`ShardOutput`]. It touches only the 16 bytes of the session's hot state.
//! - The slow path, `ShardSlowPath::admit`, takes every other batch. It holds an early batch
//!   until the gap before it is filled, returns the batch if there is no room to hold it, or
//!   answers with a verdict such as `Duplicate`.
//!
//! While a gap stays open, the shard requests retries. At the deadline it declares the missing
//! batches lost (Order 4) or invalidates the session (Order 5).

use std::ops::RangeInclusive;

use embarcadero_protocol::{
    BUCKETS, BatchHeader, ClientIdentity, ClientSeq, Counter, CounterValues, Entry, GapCause,
    IncomingLaneHeader, LaneHeaderPosition, LaneId, MonotonicTime, Order, Refusal, SessionEndCause,
    SessionId, SessionNotice, SessionOpenHeader, ShardTime, StreamSeq, Verdict,
};

use crate::hold_buffer::{GapStateId, HoldBuffer, SessionGapState};
use crate::limits::{MAX_RETRY_RANGES, SequencerLimits};
use crate::session_slots::{
    HotSessionCells, HotSessionState, OptionalIndex, SessionSlotStatus, SessionSlots,
};
use crate::session_table::SessionTable;

/// The bound on an Order 0 session's numbers. Order 0 has no window to keep them from overflowing.
pub(crate) const MAX_CLIENT_SEQ: u64 = 1 << 62;

/// How many batches ahead the fast path prefetches a session. A core can have about this many cache
/// misses outstanding, and drops further prefetches.
const PREFETCH_DISTANCE: usize = 24;

/// An event that a shard reacts to.
#[derive(Clone, Copy, Debug)]
pub enum ShardInput {
    /// A header from a lane. An open or a join comes with the identity from its payload, unless
    /// the payload was damaged.
    Header(IncomingLaneHeader, Option<ClientIdentity>),
    /// A collector has drained a lane further.
    LaneProgress(LaneDrainProgress),
    /// Every lane has been drained past the current time, so deadlines up to that time apply.
    Tick,
    /// The lane's owners up to this generation are dead, and all that they wrote has been drained.
    OwnerDied(LaneId, u32),
    /// An operator declares the session's current gap lost.
    SkipGap(SessionId),
    /// An operator deletes the session's client.
    DeleteClient(SessionId),
}

/// How far a collector has drained a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneDrainProgress {
    /// The lane.
    pub lane: LaneId,
    /// The position of the lane's next header, modulo 2³².
    pub position: u32,
    /// The offset at which the last drained payload ends.
    pub payload_end: u64,
    /// True if the lane is quarantined, in which case none of its batches is worth holding.
    pub quarantined: bool,
}

impl LaneDrainProgress {
    /// True if half of the lane has been written since a held batch. The batch keeps its space in
    /// the lane from being reused, so the producer would soon have to wait.
    pub(crate) fn is_blocked_by(&self, held: &BatchHeader, limits: &SequencerLimits) -> bool {
        self.quarantined
            || self.position.wrapping_sub(held.source().position) > limits.lane_slots / 2
            || self.payload_end.wrapping_sub(held.payload().offset) > limits.lane_bytes / 2
    }
}

/// Receives a shard's decisions. In the server this is the GOI writer, or a ring that leads to it.
pub trait ShardOutput {
    /// The number of outputs that can be accepted. Whenever this is not zero, there must be room
    /// for [`SequencerLimits::max_outputs_per_input`] more.
    fn room(&self) -> usize;
    /// Accepts batches that are now in order. The [`StreamRuleEnforcer`](crate::StreamRuleEnforcer)
    /// has yet to number or refuse them.
    fn batches(&mut self, batches: &[BatchHeader]);
    /// Accepts any other entry.
    fn entry(&mut self, entry: Entry);
    /// Accepts a retry request.
    fn notice(&mut self, notice: SessionNotice);
}

/// A client and its latest session, as an operator's query returns them.
#[derive(Clone, Copy, Debug)]
pub struct ClientSessionRow {
    /// The client's name and actor.
    pub identity: ClientIdentity,
    /// The client's latest session.
    pub session: SessionId,
    /// The session's order level.
    pub order: Order,
    /// Why the session ended, if it has ended.
    pub ended: Option<SessionEndCause>,
    /// The last batch up to which every batch has an outcome.
    pub last: ClientSeq,
    /// The number of the session's batches in the hold buffer.
    pub held: u32,
    /// The first and last number of the earliest gap that the session is waiting to fill.
    pub gap: Option<(ClientSeq, ClientSeq)>,
}

/// A shard's fast path, for one batch at a time.
#[derive(Clone, Copy)]
pub struct InOrderFilter<'a> {
    sessions: HotSessionCells<'a>,
    seconds: u32,
    /// True if every session's order level lets an early batch wait.
    pub can_defer: bool,
}

impl InOrderFilter<'_> {
    /// Starts to load the state of a session whose batch comes soon.
    #[inline(always)]
    pub fn prefetch(self, session: SessionId) {
        self.sessions.prefetch(session);
    }

    /// Moves the batch's session past the batch, and returns true, if the batch is in order. Any
    /// other batch must be deferred, or be given to [`Shard::admit_or_defer`].
    #[inline(always)]
    pub fn accept(self, batch: &BatchHeader) -> bool {
        let Some(cell) = self.sessions.get(batch.session()) else {
            return false;
        };
        let hot = cell.get();
        let is_in_order = hot.tagged_generation == batch.session().generation()
            && hot.next == batch.client_seq().0;
        if is_in_order {
            cell.set(HotSessionState {
                next: hot.next + 1,
                active_at: self.seconds,
                ..hot
            });
        }
        is_in_order
    }
}

/// Orders the batches of the sessions in some of the buckets.
pub struct Shard {
    sessions: SessionTable,
    holds: HoldBuffer,
    counters: CounterValues,
    last_opened: Option<SessionId>,
}

impl Shard {
    /// Creates a shard with an empty hold buffer. Batches that a previous sequencer held are still
    /// in their lanes, and are collected again.
    pub fn new(sessions: SessionTable) -> Self {
        Self {
            holds: HoldBuffer::new(sessions.limits()),
            sessions,
            counters: CounterValues::default(),
            last_opened: None,
        }
    }

    /// Decides on `batches` for as long as `out` has room, and releases the held batches that they
    /// unblock. Returns the number of batches that were consumed.
    #[inline]
    pub fn admit(
        &mut self,
        batches: &[BatchHeader],
        now: ShardTime,
        out: &mut impl ShardOutput,
    ) -> usize {
        let seconds = now.age.seconds();
        let mut admitted = 0;
        loop {
            let rest = &batches[admitted..];
            let rest = &rest[..rest.len().min(out.room())];
            if rest.is_empty() {
                self.counters[Counter::Admitted] += admitted as u64;
                return admitted;
            }
            let in_order = accept_in_order_prefix(self.sessions.slots_mut(), rest, seconds);
            if in_order > 0 {
                out.batches(&rest[..in_order]);
                admitted += in_order;
            } else {
                self.handler(now, out).admit(rest[0]);
                admitted += 1;
            }
        }
    }

    /// Passes the in-order batches to `out`, which must have room for all of `batches`. Pushes the
    /// early batches onto `deferred`, as if they had not arrived yet.
    ///
    /// Stops before a batch that is not in order and must not be overtaken, because its session
    /// is of Order 0 or 2 and commits batches as they arrive. Returns the admitted batches, which
    /// have been moved to the front of `batches`, and the number of batches that were either
    /// admitted or deferred.
    #[inline]
    pub fn admit_or_defer<'a>(
        &mut self,
        batches: &'a mut [BatchHeader],
        deferred: &mut Vec<BatchHeader>,
        now: ShardTime,
        out: &mut impl ShardOutput,
    ) -> (&'a [BatchHeader], usize) {
        let seconds = now.age.seconds();
        let slots = self.sessions.slots_mut();
        let mut admitted = accept_in_order_prefix(slots, batches, seconds);
        let mut consumed = admitted;
        // After the first early batch, examine up to 64 batches at a time. The result is a mask
        // with a bit for each in-order batch, so the loops below sort the batches without a branch
        // that the processor would mispredict.
        loop {
            let chunk = &batches[consumed..batches.len().min(consumed + 64)];
            let (in_order, examined) = if slots.all_hold_early_batches() {
                accept_each_in_order(slots, chunk, seconds, |_, _| true)
            } else {
                accept_each_in_order(slots, chunk, seconds, SessionSlots::holds_early_batches)
            };
            if examined == 0 {
                break;
            }
            let not_in_order = !in_order & (u64::MAX >> (64 - examined));
            deferred.extend(set_bits(not_in_order).map(|at| chunk[at]));
            for at in set_bits(in_order) {
                batches[admitted] = batches[consumed + at];
                admitted += 1;
            }
            consumed += examined;
        }
        self.counters[Counter::Admitted] += admitted as u64;
        out.batches(&batches[..admitted]);
        (&batches[..admitted], consumed)
    }

    /// Returns the fast path for a caller that commits each in-order batch itself, as it reads the
    /// batch from its lane. The caller must report those with
    /// [`count_admitted`](Self::count_admitted).
    #[inline(always)]
    pub fn in_order_filter(&mut self, now: ShardTime) -> InOrderFilter<'_> {
        let slots = self.sessions.slots_mut();
        InOrderFilter {
            can_defer: slots.all_hold_early_batches(),
            sessions: slots.hot_cells(),
            seconds: now.age.seconds(),
        }
    }

    /// Counts batches that an [`InOrderFilter`] has accepted, and returns the counters.
    #[inline]
    pub fn count_admitted(&mut self, batches: usize) -> &CounterValues {
        self.counters[Counter::Admitted] += batches as u64;
        &self.counters
    }

    /// Counts batches that were deferred and have since been admitted.
    #[inline]
    pub fn count_out_of_order(&mut self, batches: usize) {
        self.counters[Counter::OutOfOrder] += batches as u64;
    }

    /// Handles any input. Returns false if `out` ran out of room first. The caller must then repeat
    /// the call, with the same input and time, before it passes any other input.
    #[must_use]
    pub fn handle(
        &mut self,
        input: &ShardInput,
        now: ShardTime,
        out: &mut impl ShardOutput,
    ) -> bool {
        let mut handler = self.handler(now, out);
        match *input {
            ShardInput::Header(header, ref identity) => match header {
                IncomingLaneHeader::Batch(batch) => return self.admit(&[batch], now, out) == 1,
                IncomingLaneHeader::Open(open) => {
                    self.last_opened = handler.open(open, identity.as_ref())
                }
                IncomingLaneHeader::Close { source, session } => handler.close(source, session),
                IncomingLaneHeader::CannotRetry {
                    source,
                    session,
                    client_seq,
                } => {
                    handler.cannot_retry(source, session, client_seq);
                }
                IncomingLaneHeader::Resume {
                    source,
                    session,
                    owner,
                    broken,
                } => {
                    handler.resume(source, session, owner, broken);
                }
                IncomingLaneHeader::Join {
                    source,
                    session,
                    broken,
                    ..
                } => {
                    handler.join(source, session, broken, identity.as_ref());
                }
                IncomingLaneHeader::Metadata { source, payload } => {
                    handler.emit(Entry::Metadata { source, payload });
                }
                IncomingLaneHeader::ChangeStream(change) => {
                    handler.emit(Entry::StreamChanged(change))
                }
            },
            ShardInput::LaneProgress(progress) => return handler.return_blocking_batches(progress),
            ShardInput::Tick => return handler.fire_timers(),
            ShardInput::OwnerDied(lane, generation) => {
                return handler.end_sessions_of_dead_owner(lane, generation);
            }
            ShardInput::SkipGap(session) => handler.skip_gap(session),
            ShardInput::DeleteClient(session) => {
                if let Ok(index) = handler.sessions.find(session) {
                    handler.end_session(index, SessionEndCause::Deleted);
                }
            }
        }
        true
    }

    /// The header's lane, if handling the header would end a session of the lane's previous owner.
    pub fn displaced_lane(&self, header: &IncomingLaneHeader) -> Option<LaneId> {
        let lane = match *header {
            IncomingLaneHeader::Open(open) if open.terms.owner.is_some() => open.source.lane,
            IncomingLaneHeader::Resume { source, .. } => source.lane,
            _ => return None,
        };
        let is_bound = self.sessions.bound_session(lane, header.bucket()).is_some();
        is_bound.then_some(lane)
    }

    /// The id that the latest open was given, or `None` if that open was refused.
    pub fn last_opened(&self) -> Option<SessionId> {
        self.last_opened
    }

    /// The current values of this shard's counters.
    #[inline]
    pub fn counters(&mut self) -> &CounterValues {
        self.counters[Counter::Sessions] = self.sessions.occupied_slots().into();
        self.counters[Counter::RangesExhausted] = self.sessions.range_exhaustions();
        &self.counters
    }

    /// The clients with this name: one for each actor that has used the name.
    pub fn clients_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = ClientSessionRow> {
        self.sessions
            .clients_named(name)
            .map(|index| self.row(index))
    }

    /// The sessions, named or anonymous, that have batches in the hold buffer.
    pub fn holding_sessions(&self) -> impl Iterator<Item = ClientSessionRow> {
        self.holds
            .sessions()
            .map(|session| self.row(session.index() as u32))
    }

    /// The named clients in the `count` slots from index `from` on, and the index at which the next
    /// page starts, if there is one.
    pub fn client_page(
        &self,
        from: u32,
        count: u32,
    ) -> (impl Iterator<Item = ClientSessionRow>, Option<u32>) {
        let slots = self.sessions.slots();
        let end = slots.index_limit();
        let until = end.min(from + count);
        let rows = (from..until)
            .filter(|&index| slots.is_occupied(index))
            .map(|index| self.row(index))
            .filter(|row| row.identity.client().is_some());
        (rows, (until < end).then_some(until))
    }

    fn row(&self, index: u32) -> ClientSessionRow {
        let session = self.sessions.cold(index);
        let gap = current_gap(&self.sessions, &self.holds, index);
        ClientSessionRow {
            identity: session.identity,
            session: self.sessions.id(index),
            order: session.order,
            ended: session.end_cause(),
            last: self.sessions.hot(index).last(),
            held: session.gap().map_or(0, |gap| self.holds.gap(gap).held),
            gap: gap.map(|gap| (ClientSeq(*gap.start()), ClientSeq(*gap.end()))),
        }
    }

    #[inline]
    fn handler<'a, O>(&'a mut self, now: ShardTime, out: &'a mut O) -> ShardSlowPath<'a, O> {
        ShardSlowPath {
            sessions: &mut self.sessions,
            holds: &mut self.holds,
            counters: &mut self.counters,
            now,
            out,
        }
    }
}

/// The fast path: advances each batch's session, and stops at the first batch that is not in order
/// or whose session needs the slow path. Returns the number of batches accepted.
///
/// This has the effect of [`SessionTable::apply`] on those batches. The loop is short enough for
/// the processor to overlap the cache misses of many sessions.
#[inline]
fn accept_in_order_prefix(
    slots: &mut SessionSlots,
    batches: &[BatchHeader],
    seconds: u32,
) -> usize {
    let should_prefetch = slots.exceeds_cache();
    let filter = InOrderFilter {
        sessions: slots.hot_cells(),
        seconds,
        can_defer: false,
    };
    for (at, batch) in batches.iter().enumerate() {
        if should_prefetch && let Some(later) = batches.get(at + PREFETCH_DISTANCE) {
            filter.prefetch(later.session());
        }
        if !filter.accept(batch) {
            return at;
        }
    }
    batches.len()
}

/// Like [`accept_in_order_prefix`] for at most 64 batches, but skips a batch that it cannot accept
/// if `can_defer` allows that for the batch's session.
///
/// Returns a mask with bit `i` set if `batches[i]` was accepted, and the number of batches
/// examined. No branch depends on whether a batch is early, because the processor could not predict
/// it.
#[inline(never)]
fn accept_each_in_order(
    slots: &mut SessionSlots,
    batches: &[BatchHeader],
    seconds: u32,
    can_defer: impl Fn(&SessionSlots, SessionId) -> bool,
) -> (u64, usize) {
    let mut accepted = 0u64;
    let mut examined = 0;
    for batch in batches {
        let id = batch.session();
        let is_deferrable = can_defer(slots, id);
        let Some(hot) = slots.get_mut(id) else {
            break;
        };
        let wrong_generation = u64::from(hot.tagged_generation ^ id.generation());
        let wrong_number = hot.next ^ batch.client_seq().0;
        let is_in_order = (wrong_generation | wrong_number) == 0;
        if !(is_deferrable | is_in_order) {
            break;
        }
        hot.next += u64::from(is_in_order);
        hot.active_at = std::hint::select_unpredictable(is_in_order, seconds, hot.active_at);
        accepted = 2 * accepted + u64::from(is_in_order);
        examined += 1;
    }
    // The loop has shifted the first batch's bit to the top.
    let accepted = accepted.reverse_bits().unbounded_shr(64 - examined as u32);
    (accepted, examined)
}

/// The positions of the set bits, lowest first.
#[inline]
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    (0..bits.count_ones()).map(move |_| {
        let at = bits.trailing_zeros();
        bits &= bits - 1;
        at as usize
    })
}

/// The missing numbers before the lowest early batch that an open session is known to have sent.
fn current_gap(
    sessions: &SessionTable,
    holds: &HoldBuffer,
    index: u32,
) -> Option<RangeInclusive<u64>> {
    let next = sessions.hot(index).next;
    let session = sessions.cold(index);
    let lowest_held = session.gap().and_then(|gap| holds.lowest(gap));
    let lowest_early = lowest_held.or(sessions.lowest_returned(index))?;
    if session.status == SessionSlotStatus::Open && lowest_early > next {
        Some(next..=lowest_early - 1)
    } else {
        None
    }
}

/// The slow path: a shard's state, the time and the output, borrowed to handle one input. Its
/// methods name a session by its `index` in the [`SessionTable`].
struct ShardSlowPath<'a, O> {
    sessions: &'a mut SessionTable,
    holds: &'a mut HoldBuffer,
    counters: &'a mut CounterValues,
    now: ShardTime,
    out: &'a mut O,
}

impl<O: ShardOutput> ShardSlowPath<'_, O> {
    // Batches that the fast path did not accept.

    /// Passes a batch on, holds it, returns it, or answers it with a verdict.
    #[inline(never)]
    fn admit(&mut self, batch: BatchHeader) {
        let awaiting = self.find_awaiting(batch.session(), batch.client_seq());
        if batch.has_any_flag(BatchHeader::RESENT) {
            self.count_retry(batch, awaiting.is_ok());
        }
        let index = match awaiting {
            Ok(index) => index,
            Err(verdict) => return self.answer_batch(batch, verdict),
        };
        let client_seq = batch.client_seq().0;
        let next = self.sessions.hot(index).next;
        if client_seq == next {
            self.pass_on(batch);
            self.release_held(index);
            return;
        }
        if client_seq > next {
            self.counters[Counter::OutOfOrder] += 1;
        }
        match self.sessions.cold(index).order {
            Order::AtMostOnce => self.pass_on(batch),
            Order::Unordered if self.sessions.can_settle_ahead() => self.pass_on(batch),
            Order::Gapped | Order::Strict if self.may_hold(index, batch) => self.hold(index, batch),
            _ => {
                self.answer_batch(batch, Verdict::Returned(ClientSeq(next)));
                self.return_held_from(index, client_seq);
            }
        }
    }

    /// The index of the session, if it is still waiting for this batch. Otherwise the error is the
    /// verdict on the batch.
    fn find_awaiting(
        &self,
        id: SessionId,
        ClientSeq(client_seq): ClientSeq,
    ) -> Result<u32, Verdict> {
        let index = self
            .sessions
            .find(id)
            .map_err(|refusal| Verdict::Refused(refusal, ClientSeq(0)))?;
        let hot = self.sessions.hot(index);
        let session = self.sessions.cold(index);
        let has_history = session.is_live() && session.order != Order::AtMostOnce && client_seq > 0;
        if has_history && let Some(outcome) = self.sessions.past_outcome(index, client_seq) {
            return Err(outcome);
        }
        if let Some(cause) = session.end_cause() {
            return Err(Verdict::Refused(Refusal::Ended(cause), hot.last()));
        }
        let window_end = match session.order {
            Order::AtMostOnce => MAX_CLIENT_SEQ,
            _ => hot.next + u64::from(session.window),
        };
        if !(1..window_end).contains(&client_seq) {
            return Err(Verdict::Refused(Refusal::SequenceGap, hot.last()));
        }
        if let Some(gap) = session.gap()
            && self.holds.contains(gap, client_seq)
        {
            return Err(Verdict::Pending);
        }
        Ok(index)
    }

    /// Counts a resent Order 5 batch. A batch that is resent because the shard returned it does not
    /// count as a retry.
    fn count_retry(&mut self, batch: BatchHeader, was_missing: bool) {
        let Ok(index) = self.sessions.find(batch.session()) else {
            return;
        };
        let session = self.sessions.cold(index);
        if session.order == Order::Strict
            && !session.allows_fast_path()
            && !self.sessions.was_returned(index, batch.client_seq().0)
        {
            self.counters[Counter::Order5RetriesReceived] += 1;
            self.counters[Counter::Order5RetriesSucceeded] += u64::from(was_missing);
        }
    }

    /// Passes a batch to the output. Its session advances whether the stream rules then commit the
    /// batch or refuse it.
    fn pass_on(&mut self, batch: BatchHeader) {
        let entry = Entry::Committed {
            batch,
            first: StreamSeq::default(),
        };
        self.sessions.apply(&entry, None, self.now.age);
        self.out.batches(&[batch]);
    }

    /// True if an early batch can be held. No batch is held above a returned one, because its
    /// deadline could then declare a batch lost that the shard had only sent back.
    fn may_hold(&self, index: u32, batch: BatchHeader) -> bool {
        let gap = self.sessions.cold(index).gap();
        let held = gap.map_or(0, |gap| self.holds.gap(gap).held);
        self.holds.has_room()
            && held < self.limits().held_per_session
            && self
                .sessions
                .lowest_returned(index)
                .is_none_or(|lowest| batch.client_seq().0 <= lowest)
    }

    fn hold(&mut self, index: u32, batch: BatchHeader) {
        self.sessions.forget_returned(index, batch.client_seq().0);
        let session = self.sessions.cold(index);
        let order = session.order;
        let gap = match session.gap() {
            Some(gap) => gap,
            None => {
                let gap = self.holds.begin_gap(batch.session());
                self.sessions.set_gap(index, OptionalIndex::some(gap));
                self.restart_timers(gap, order);
                gap
            }
        };
        self.holds.insert(gap, batch, self.now.hold_time);
        let expires = self.now.hold_time + self.limits().order4_hold;
        if order == Order::Gapped && expires < self.holds.gap(gap).deadline {
            self.holds.reschedule(gap, |gap| gap.deadline = expires);
        }
        self.counters[Counter::Held] += 1;
        self.counters[Counter::Order5Held] += u64::from(order == Order::Strict);
    }

    /// Restarts the timers of a session that has begun to wait for a different batch.
    fn restart_timers(&mut self, gap: GapStateId, order: Order) {
        let now = self.now.hold_time;
        let limits = self.sessions.limits();
        self.holds.reschedule(gap, |gap| {
            gap.retry_at = now + limits.first_retry;
            gap.backoff = limits.first_retry;
            if order == Order::Strict {
                gap.deadline = now + limits.order5_deadline;
            }
        });
    }

    /// Removes the session's lowest held batch whose number is at least `client_seq`.
    fn take_held(&mut self, index: u32, client_seq: u64) -> Option<BatchHeader> {
        let session = self.sessions.cold(index);
        let gap = session.gap()?;
        let batch = self.holds.take_from(gap, client_seq)?;
        self.counters[Counter::Held] -= 1;
        self.counters[Counter::Order5Held] -= u64::from(session.order == Order::Strict);
        if self.holds.gap(gap).held == 0 {
            self.holds.end_gap(gap);
            self.sessions.set_gap(index, OptionalIndex::NONE);
        }
        Some(batch)
    }

    fn lowest_held(&self, index: u32) -> Option<u64> {
        self.holds.lowest(self.sessions.cold(index).gap()?)
    }

    /// Passes on the held batches that are in order now that their session has advanced.
    fn release_held(&mut self, index: u32) {
        while self.lowest_held(index) == Some(self.sessions.hot(index).next)
            && let Some(batch) = self.take_held(index, 0)
        {
            self.pass_on(batch);
        }
        let session = self.sessions.cold(index);
        if let Some(gap) = session.gap() {
            self.restart_timers(gap, session.order);
        }
    }

    /// Returns the session's held batches from `client_seq` up to their publisher.
    fn return_held_from(&mut self, index: u32, client_seq: u64) {
        let expected = ClientSeq(self.sessions.hot(index).next);
        while let Some(batch) = self.take_held(index, client_seq) {
            self.answer_batch(batch, Verdict::Returned(expected));
        }
    }

    /// Returns the held batches that are about to block a lane to their publishers. The result is
    /// false if the output ran out of room first.
    fn return_blocking_batches(&mut self, progress: LaneDrainProgress) -> bool {
        while let Some(&batch) = self.holds.oldest_in(progress.lane)
            && progress.is_blocked_by(&batch, self.limits())
        {
            if self.out.room() == 0 {
                return false;
            }
            self.return_held_from(batch.session().index() as u32, batch.client_seq().0);
        }
        true
    }

    // Batches that stay missing.

    /// Handles the gap timers that are due, and ends idle sessions. Returns false if the output ran
    /// out of room first.
    fn fire_timers(&mut self) -> bool {
        while self.out.room() > 0 {
            if let Some(gap) = self.holds.next_due(self.now.hold_time) {
                self.fire_gap_timer(gap);
            } else if let Some(index) = self.sessions.next_expired(self.now.age.seconds()) {
                self.end_session(index, SessionEndCause::Expired);
            } else {
                return true;
            }
        }
        false
    }

    fn fire_gap_timer(&mut self, gap: GapStateId) {
        let SessionGapState {
            session, deadline, ..
        } = *self.holds.gap(gap);
        let index = session.index() as u32;
        if deadline > self.now.hold_time {
            self.request_retries(gap, index);
        } else if self.sessions.cold(index).order == Order::Strict {
            self.end_session(index, SessionEndCause::Invalidated);
        } else {
            self.release_overdue(gap, index);
        }
    }

    /// Requests the missing ranges again, and doubles the time until the next request.
    fn request_retries(&mut self, gap: GapStateId, index: u32) {
        let limits = self.sessions.limits();
        let session = self.sessions.id(index);
        let (counter, longest_wait) = match self.sessions.cold(index).order {
            Order::Strict => (Counter::Order5RetryRequests, limits.order5_deadline),
            _ => (Counter::Order4RetryRequests, limits.order4_hold),
        };
        let mut expected = self.sessions.hot(index).next;
        let mut requests = 0;
        for held in self.holds.batches(gap) {
            let held_seq = held.batch.client_seq().0;
            if expected < held_seq {
                self.out.notice(SessionNotice::Retry {
                    session,
                    first: ClientSeq(expected),
                    last: ClientSeq(held_seq - 1),
                });
                self.counters[counter] += 1;
                requests += 1;
                if requests == MAX_RETRY_RANGES {
                    break;
                }
            }
            expected = held_seq + 1;
        }
        let now = self.now.hold_time;
        let max_backoff = (longest_wait / 8).max(limits.first_retry);
        self.holds.reschedule(gap, |gap| {
            gap.backoff = (gap.backoff * 2).min(max_backoff).max(MonotonicTime::EPOCH);
            gap.retry_at = now + gap.backoff;
        });
    }

    /// Releases the Order 4 batches that have been held too long, by declaring the gaps before them
    /// lost. The next deadline is that of the oldest batch that is still held.
    fn release_overdue(&mut self, gap: GapStateId, index: u32) {
        let now = self.now.hold_time;
        let max_hold = self.limits().order4_hold;
        let overdue = self
            .holds
            .batches(gap)
            .filter(|held| held.since + max_hold <= now);
        if let Some(highest) = overdue.last() {
            self.declare_lost_below(index, highest.batch.client_seq().0, GapCause::Timeout);
            self.ban_if_over_limit(index);
        }
        if self.sessions.cold(index).gap().is_some() {
            let oldest = self.holds.batches(gap).map(|held| held.since).min();
            let deadline = oldest.unwrap_or(now) + max_hold;
            self.holds.reschedule(gap, |gap| gap.deadline = deadline);
        }
    }

    /// Declares the batches in `lost` lost, and releases the held batches that this unblocks.
    fn declare_lost(&mut self, index: u32, lost: RangeInclusive<u64>, cause: GapCause) {
        self.emit(Entry::Gap {
            session: self.sessions.id(index),
            first: ClientSeq(*lost.start()),
            last: ClientSeq(*lost.end()),
            cause,
        });
        self.release_held(index);
    }

    /// Declares lost every gap before a held batch whose number is at most `client_seq`.
    fn declare_lost_below(&mut self, index: u32, client_seq: u64, cause: GapCause) {
        while let Some(lowest) = self.lowest_held(index)
            && lowest <= client_seq
        {
            self.declare_lost(index, self.sessions.hot(index).next..=lowest - 1, cause);
        }
    }

    fn ban_if_over_limit(&mut self, index: u32) {
        if self.sessions.is_over_gap_limit(index) {
            self.end_session(index, SessionEndCause::Banned);
        }
    }

    fn skip_gap(&mut self, id: SessionId) {
        if let Ok(index) = self.sessions.find(id)
            && self.sessions.cold(index).order == Order::Gapped
            && let Some(missing) = current_gap(self.sessions, self.holds, index)
        {
            self.declare_lost(index, missing, GapCause::Skipped);
        }
    }

    /// Handles a publisher's statement that it will not send a batch again.
    fn cannot_retry(&mut self, source: LaneHeaderPosition, id: SessionId, client_seq: ClientSeq) {
        if let Ok(index) = self.find_awaiting(id, client_seq) {
            let is_next = client_seq.0 == self.sessions.hot(index).next;
            match self.sessions.cold(index).order {
                Order::Strict => self.end_session(index, SessionEndCause::Invalidated),
                Order::Gapped | Order::Unordered if is_next => self.give_up_on(index, client_seq),
                Order::Unordered if self.sessions.can_settle_ahead() => {
                    self.give_up_on(index, client_seq);
                }
                _ => {}
            }
        }
        let verdict = self.find_awaiting(id, client_seq).err();
        self.answer(source, id, client_seq, verdict.unwrap_or(Verdict::Noted));
    }

    fn give_up_on(&mut self, index: u32, ClientSeq(client_seq): ClientSeq) {
        self.declare_lost(index, client_seq..=client_seq, GapCause::CannotRetry);
        self.ban_if_over_limit(index);
    }

    // Opening and ending sessions.

    /// Opens a session and returns its id, or answers with the reason why it cannot be opened.
    fn open(
        &mut self,
        open: SessionOpenHeader,
        identity: Option<&ClientIdentity>,
    ) -> Option<SessionId> {
        if let Some(replaces) = open.replaces
            && let Some(identity) = identity
            && let Some(index) = self.sessions.find_client(identity)
            && replaces != self.sessions.id(index)
        {
            let latest = self.sessions.id(index);
            let last = self.sessions.hot(index).last();
            self.answer(open.source, latest, last, Verdict::NameTaken(latest));
            return None;
        }
        match self.prepare_open(&open, identity) {
            Ok((session, previous)) => {
                let entry = Entry::Opened {
                    open: SessionOpenHeader {
                        replaces: None,
                        ..open
                    },
                    session,
                    previous,
                };
                self.sessions.apply(&entry, identity, self.now.age);
                self.out.entry(entry);
                Some(session)
            }
            Err(refusal) => {
                self.refuse_without_session(open.source, open.bucket.into(), refusal);
                None
            }
        }
    }

    /// Validates an open, and ends the sessions that it replaces. Returns the new session's id, and
    /// the last batch of the client's previous session.
    fn prepare_open(
        &mut self,
        open: &SessionOpenHeader,
        identity: Option<&ClientIdentity>,
    ) -> Result<(SessionId, ClientSeq), Refusal> {
        let identity = identity.ok_or(Refusal::Malformed)?;
        let bucket = usize::from(open.bucket);
        let is_bucket_valid = identity
            .client()
            .is_none_or(|name| ClientIdentity::bucket_of(name) == bucket);
        let is_window_valid = (1..=self.limits().max_window).contains(&open.terms.window);
        if !is_bucket_valid || !is_window_valid {
            return Err(Refusal::Malformed);
        }
        if open.terms.owner.is_some() {
            self.end_session_of_previous_owner(open.source.lane, bucket);
        }
        let Some(index) = self.sessions.find_client(identity) else {
            if open.terms.is_tenant && !self.sessions.is_below_share(identity.actor(), bucket) {
                return Err(Refusal::TableFull);
            }
            let id = self
                .sessions
                .id_for_new_client(bucket)
                .ok_or(Refusal::TableFull)?;
            return Ok((id, ClientSeq(0)));
        };
        if self.sessions.is_banned(index, self.now.age.seconds()) {
            return Err(Refusal::Ended(SessionEndCause::Banned));
        }
        let id = self.sessions.next_id(index).ok_or(Refusal::TableFull)?;
        if self.sessions.cold(index).is_live() {
            self.end_session(index, SessionEndCause::Fenced);
        }
        Ok((id, self.sessions.hot(index).last()))
    }

    /// Binds a session from an earlier region to the current owner of the header's lane.
    fn resume(&mut self, source: LaneHeaderPosition, session: SessionId, owner: u32, broken: bool) {
        self.end_session_of_previous_owner(source.lane, session.bucket());
        match self.try_continue(session, broken) {
            Ok(()) => self.emit(Entry::Resumed {
                source,
                session,
                owner,
            }),
            Err(verdict) => self.answer(source, session, ClientSeq(0), verdict),
        }
    }

    /// Tells a broker whether a client may send for a session. Any client but the one that opened
    /// the session gets the same answer as for a session that does not exist.
    fn join(
        &mut self,
        source: LaneHeaderPosition,
        id: SessionId,
        broken: bool,
        identity: Option<&ClientIdentity>,
    ) {
        if let Ok(index) = self.sessions.find(id)
            && identity != Some(&self.sessions.cold(index).identity)
        {
            self.refuse_without_session(source, id.bucket(), Refusal::UnknownSession);
            return;
        }
        let refusal = self.try_continue(id, broken).err();
        self.answer(source, id, ClientSeq(0), refusal.unwrap_or(Verdict::Noted));
    }

    /// Checks that a session is still open, after invalidating it if it is `broken`. The error is
    /// the verdict that says why the session cannot continue.
    fn try_continue(&mut self, id: SessionId, broken: bool) -> Result<(), Verdict> {
        let index = self
            .sessions
            .find(id)
            .map_err(|refusal| Verdict::Refused(refusal, ClientSeq(0)))?;
        if broken && self.sessions.cold(index).end_cause().is_none() {
            self.end_session(index, SessionEndCause::Invalidated);
        }
        let last = self.sessions.hot(index).last();
        match self.sessions.cold(index).end_cause() {
            Some(cause) => Err(Verdict::Refused(Refusal::Ended(cause), last)),
            None => Ok(()),
        }
    }

    fn close(&mut self, source: LaneHeaderPosition, id: SessionId) {
        if let Ok(index) = self.sessions.find(id)
            && self.sessions.cold(index).is_live()
        {
            self.end_session(index, SessionEndCause::Closed);
        }
        self.answer(source, id, ClientSeq(0), Verdict::Noted);
    }

    /// Ends the sessions of a lane's owners up to `generation`. Returns false if the output ran out
    /// of room first.
    fn end_sessions_of_dead_owner(&mut self, lane: LaneId, generation: u32) -> bool {
        for bucket in 0..BUCKETS {
            if let Some(binding) = self.sessions.bound_session(lane, bucket)
                && generation.wrapping_sub(binding.owner) as i32 >= 0
            {
                if self.out.room() == 0 {
                    return false;
                }
                self.end_session(binding.session.index() as u32, SessionEndCause::Abandoned);
            }
        }
        true
    }

    /// A lane has one owner at a time, so a header from a new owner shows that nobody is left to
    /// use the previous owner's session.
    fn end_session_of_previous_owner(&mut self, lane: LaneId, bucket: usize) {
        if let Some(binding) = self.sessions.bound_session(lane, bucket) {
            self.end_session(binding.session.index() as u32, SessionEndCause::Abandoned);
        }
    }

    /// Ends a session and refuses its held batches. If an Order 4 publisher has left, its held
    /// batches are committed instead, and the gaps before them are declared lost.
    fn end_session(&mut self, index: u32, cause: SessionEndCause) {
        let has_publisher_left =
            matches!(cause, SessionEndCause::Closed | SessionEndCause::Abandoned);
        if has_publisher_left && self.sessions.cold(index).order == Order::Gapped {
            self.declare_lost_below(index, u64::MAX, GapCause::PublisherLeft);
        }
        let session = self.sessions.id(index);
        let last = self.sessions.hot(index).last();
        // The end goes in the log before the refusals that it causes, because a crash may come
        // between any two entries.
        self.emit(Entry::Ended {
            session,
            last,
            cause,
        });
        while let Some(batch) = self.take_held(index, 0) {
            self.answer_batch(batch, Verdict::Refused(Refusal::Ended(cause), last));
            if cause == SessionEndCause::Invalidated {
                self.counters[Counter::DroppedOnInvalidation] += 1;
            }
        }
    }

    // Producing entries.

    /// Applies an entry to the session table, and passes it to the output.
    fn emit(&mut self, entry: Entry) {
        self.sessions.apply(&entry, None, self.now.age);
        self.out.entry(entry);
    }

    fn answer(
        &mut self,
        source: LaneHeaderPosition,
        session: SessionId,
        client_seq: ClientSeq,
        verdict: Verdict,
    ) {
        self.emit(Entry::Answered {
            source,
            session,
            client_seq,
            verdict,
        });
    }

    fn answer_batch(&mut self, batch: BatchHeader, verdict: Verdict) {
        self.answer(batch.source(), batch.session(), batch.client_seq(), verdict);
    }

    fn refuse_without_session(
        &mut self,
        source: LaneHeaderPosition,
        bucket: usize,
        refusal: Refusal,
    ) {
        let verdict = Verdict::Refused(refusal, ClientSeq(0));
        self.answer(
            source,
            SessionId::placeholder_in(bucket),
            ClientSeq(0),
            verdict,
        );
    }

    fn limits(&self) -> &SequencerLimits {
        self.sessions.limits()
    }
}
