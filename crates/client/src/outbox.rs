//! [`Outbox`]: a session's batches from sending to outcome. It decides what is retained, what is
//! sent again and when, and what each verdict and notice means. It has no clock and no I/O, and
//! never looks inside a batch.
//!
//! The outbox must be told of a session's end only after the verdicts that came before the end. The
//! refusal of one copy then never hides the commit of another.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use embarcadero_protocol::{
    ClientSeq, Entry, FirstAppendOfKey, GlobalSeq, MonotonicTime, Order, Refusal, SessionEndCause,
    SessionId, SessionNotice, StreamSeq, Verdict,
};

/// Resends back off to this many times the first wait.
const MAX_BACKOFF: u32 = 16;

/// A batch's number within its publisher, counted from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(pub u64);

/// What became of a batch. Each batch gets exactly one outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The batch is in the log.
    #[non_exhaustive]
    Committed {
        /// The batch's entry, and its first record's number. `None` if only a resend was
        /// acknowledged.
        at: Option<(GlobalSeq, StreamSeq)>,
        /// True if `at` is the place of an earlier batch with the same key, and nothing was
        /// appended. When `at` is `None`, this is unknown too, and false.
        deduplicated: bool,
    },
    /// The stream's rules refused the batch. [`Report::error`](crate::Report::error) says why.
    Refused,
    /// The batch has been declared lost, and will never appear.
    Lost,
    /// The batch is not in the log, and its session has ended. The batch is handed back.
    Invalidated,
    /// The batch may or may not be in the log.
    Unknown,
}

impl Outcome {
    /// The batch is in the log, at a place that no verdict has named.
    pub(crate) const COMMITTED_SOMEWHERE: Self = Self::Committed {
        at: None,
        deduplicated: false,
    };
}

/// The terms by which an [`Outbox`] sends.
#[derive(Clone, Copy, Debug)]
pub struct OutboxConfig {
    /// The session's order level.
    pub order: Order,
    /// True if a batch that its stream refuses ends the session.
    pub stops_on_refusal: bool,
    /// True if the session's client has a name.
    pub is_named: bool,
    /// The most batches to retain, counted from the first that has no outcome.
    pub window: u16,
    /// The most bytes in the retained batches. A single batch may be larger.
    pub window_bytes: u32,
    /// The first wait for a verdict.
    pub resend_after: Duration,
    /// How often a missing batch is sent again before the publisher sends a cannot-retry.
    pub max_resends: u32,
}

/// What the transport promises about a copy that it has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportDeliveryGuarantee {
    /// The copy is in the publisher's own lane. It cannot go missing, and its verdict will arrive.
    InLane,
    /// The copy is in a connection. It needs no timer, because the transport reports a copy that
    /// goes [missing](Outbox::on_missing).
    InConnection,
    /// The copy may be lost without notice, so it needs a timer. Only an injected fault causes
    /// this.
    Uncertain,
}

/// What must be sent next for a retained batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResendAction {
    /// Another copy of the batch.
    Batch(BatchId),
    /// A cannot-retry, which tells the sequencer that there will be no other copy.
    CannotRetry(BatchId),
}

/// Where a retained batch stands between its first copy and its outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BatchSendState {
    Sent(TransportDeliveryGuarantee),
    /// The sequencer returned the batch, which is sent again when its turn comes.
    Returned,
    /// Another copy is in the resend queue.
    ResendQueued,
    /// A cannot-retry is in the resend queue.
    CannotRetryQueued,
    CannotRetrySent,
    /// The cannot-retry arrived before the batch's turn, and is repeated when the turn comes.
    CannotRetryEarly,
    Settled(Outcome),
}

/// One retained batch, with its state and its resend timer.
struct OutboxSlot<B> {
    batch: B,
    bytes: u32,
    state: BatchSendState,
    /// How often the batch has been taken for missing.
    misses: u32,
    /// How often the batch has been queued again for any reason. Its timer backs off with this.
    repeats: u32,
    due: MonotonicTime,
}

/// The batches that a publisher retains until they have outcomes. `B` holds a batch's contents.
pub struct Outbox<B> {
    config: OutboxConfig,
    session: Option<SessionId>,
    end: Option<Refusal>,
    /// The refusal at which the session stops. The session ends once the batches before the refused
    /// batch have their outcomes.
    stopped_at: Option<Refusal>,
    /// True if the sequencer that knew the session is gone, and the next has yet to resume it.
    is_suspended: bool,
    /// The id of `slots[0]`.
    first_id: u64,
    /// The id of the batch before the session's first.
    session_base: u64,
    slots: VecDeque<OutboxSlot<B>>,
    retained_bytes: u64,
    /// Batch ids. An id whose batch is no longer in a queued state is skipped.
    resend_queue: VecDeque<u64>,
    /// The number of batches in the state `Returned`.
    returned: usize,
    /// The reason for each `Refused` outcome, by batch id.
    refusals: BTreeMap<u64, Refusal>,
    /// No slot's timer is due before this.
    next_due: Option<MonotonicTime>,
}

/// Retaining batches.
impl<B> Outbox<B> {
    /// Creates an outbox that has no session yet.
    pub fn new(config: OutboxConfig) -> Self {
        Self {
            config,
            session: None,
            end: None,
            stopped_at: None,
            is_suspended: false,
            first_id: 1,
            session_base: 0,
            slots: VecDeque::new(),
            retained_bytes: 0,
            resend_queue: VecDeque::new(),
            returned: 0,
            refusals: BTreeMap::new(),
            next_due: None,
        }
    }

    /// The id that the next batch will have.
    #[inline]
    pub fn next_id(&self) -> BatchId {
        BatchId(self.first_id + self.slots.len() as u64)
    }

    /// True if no batch is retained.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// True if a new batch may be sent. While older batches wait to be sent again, the sequencer
    /// would only return a new batch.
    #[inline]
    pub fn has_room(&self, bytes: usize) -> bool {
        self.session.is_some()
            && self.stopped_at.is_none()
            && !self.is_suspended
            && self.returned == 0
            && self.resend_queue.is_empty()
            && self.slots.len() < self.config.window.into()
            && (self.is_empty()
                || self.retained_bytes + bytes as u64 <= self.config.window_bytes.into())
    }

    /// Retains a batch with the id [`next_id`](Self::next_id), whose first copy has been sent.
    #[inline]
    pub fn push_sent(
        &mut self,
        batch: B,
        bytes: u32,
        guarantee: TransportDeliveryGuarantee,
        now: MonotonicTime,
    ) {
        let id = self.next_id();
        self.slots.push_back(OutboxSlot {
            batch,
            bytes,
            state: BatchSendState::Sent(guarantee),
            misses: 0,
            repeats: 0,
            due: MonotonicTime(0),
        });
        self.retained_bytes += u64::from(bytes);
        // Only such a copy needs a timer, or may have its outcome at once.
        if guarantee == TransportDeliveryGuarantee::Uncertain {
            self.on_sent(id, guarantee, now);
        }
    }

    /// Removes the oldest batch, if it has its outcome.
    #[inline]
    pub fn pop_settled(&mut self) -> Option<(BatchId, Outcome, B)> {
        let BatchSendState::Settled(outcome) = self.slots.front()?.state else {
            return None;
        };
        let id = BatchId(self.first_id);
        Some((id, outcome, self.pop_oldest_if(id)?))
    }

    /// Removes the oldest batch, if that is `id`. The caller reports its outcome.
    #[inline]
    pub fn pop_oldest_if(&mut self, id: BatchId) -> Option<B> {
        let slot = self.slots.pop_front_if(|_| id.0 == self.first_id)?;
        self.retained_bytes -= u64::from(slot.bytes);
        self.first_id += 1;
        Some(slot.batch)
    }

    /// True if one batch is retained, and waits in a lane for its verdict.
    #[inline]
    pub fn has_only_batch_in_lane(&self) -> bool {
        self.slots.len() == 1
            && self.slots[0].state == BatchSendState::Sent(TransportDeliveryGuarantee::InLane)
    }

    /// Takes the reason why a [popped](Self::pop_settled) batch was refused.
    pub fn take_refusal(&mut self, id: BatchId) -> Option<Refusal> {
        self.refusals.remove(&id.0)
    }

    /// A retained batch.
    pub fn batch(&self, id: BatchId) -> Option<&B> {
        self.slot(id.0).map(|slot| &slot.batch)
    }

    /// A retained batch.
    pub fn batch_mut(&mut self, id: BatchId) -> Option<&mut B> {
        self.slot_mut(id.0).map(|slot| &mut slot.batch)
    }

    /// All retained batches.
    pub fn batches_mut(&mut self) -> impl Iterator<Item = &mut B> {
        self.slots.iter_mut().map(|slot| &mut slot.batch)
    }

    /// True if the batch is retained and has no outcome.
    pub fn is_unsettled(&self, id: BatchId) -> bool {
        self.unsettled_state(id.0).is_some()
    }

    /// The batches that have no outcome, oldest first.
    pub fn unsettled_ids(&self) -> impl Iterator<Item = BatchId> {
        self.ids().map(BatchId).filter(|&id| self.is_unsettled(id))
    }

    /// Lowers the window to at most `window` batches.
    pub fn limit_window(&mut self, window: u16) {
        self.config.window = self.config.window.min(window);
    }

    fn settle(&mut self, id: u64, outcome: Outcome) {
        self.set_state(id, BatchSendState::Settled(outcome));
    }

    fn settle_all(&mut self, ids: Range<u64>, outcome: Outcome) {
        for id in ids {
            self.settle(id, outcome);
        }
    }

    /// Does nothing to a batch that has an outcome, because an outcome is final.
    fn set_state(&mut self, id: u64, state: BatchSendState) {
        let Some(before) = self.unsettled_state(id) else {
            return;
        };
        self.returned += usize::from(state == BatchSendState::Returned);
        self.returned -= usize::from(before == BatchSendState::Returned);
        self.slots[(id - self.first_id) as usize].state = state;
    }

    fn slot(&self, id: u64) -> Option<&OutboxSlot<B>> {
        self.slots.get(id.checked_sub(self.first_id)? as usize)
    }

    fn slot_mut(&mut self, id: u64) -> Option<&mut OutboxSlot<B>> {
        self.slots.get_mut(id.checked_sub(self.first_id)? as usize)
    }

    fn unsettled_state(&self, id: u64) -> Option<BatchSendState> {
        match self.slot(id)?.state {
            BatchSendState::Settled(_) => None,
            state => Some(state),
        }
    }

    /// The ids of all retained batches.
    fn ids(&self) -> Range<u64> {
        self.first_id..self.next_id().0
    }

    /// The ids of the retained batches whose numbers in the session are `first` to `last`.
    fn ids_between(&self, first: ClientSeq, last: ClientSeq) -> Range<u64> {
        let start = self.id_of(first).0.max(self.first_id);
        let end = self.id_of(last).0.saturating_add(1).min(self.next_id().0);
        start..end
    }
}

/// Opening and ending the session.
impl<B> Outbox<B> {
    /// The open session. With no session and no [`end`](Self::end), the transport opens one, once
    /// no copy from the previous session is in flight.
    pub fn session(&self) -> Option<SessionId> {
        self.session
    }

    /// The refusal that has ended the session for good.
    pub fn end(&self) -> Option<Refusal> {
        self.stopped_at.filter(|_| self.is_empty()).or(self.end)
    }

    /// A batch's number in the current session.
    pub fn client_seq(&self, id: BatchId) -> ClientSeq {
        ClientSeq(id.0 - self.session_base)
    }

    /// The batch that has this number in the current session.
    pub fn id_of(&self, client_seq: ClientSeq) -> BatchId {
        BatchId(self.session_base.saturating_add(client_seq.0))
    }

    /// True if every batch up to the session's last batch in the log is committed.
    pub fn commits_a_prefix(&self) -> bool {
        self.config.order == Order::Strict && self.config.stops_on_refusal
    }

    /// Starts a new session, whose first batches are the retained batches.
    pub fn on_opened(&mut self, session: SessionId) {
        self.session = Some(session);
        self.session_base = self.first_id - 1;
        self.resend_all();
    }

    /// Records that no copy in flight will arrive. Nothing is sent until the session is
    /// [resumed](Self::on_resume_answered), or another is [opened](Self::on_opened).
    pub fn suspend(&mut self) {
        self.is_suspended = true;
    }

    /// True while the session waits to be resumed.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// Applies the verdict on a request to resume the session.
    pub fn on_resume_answered(&mut self, verdict: Verdict, has_lost_outcomes: bool) {
        match verdict {
            Verdict::Refused(_, last) if has_lost_outcomes => {
                self.close(Refusal::Ended(SessionEndCause::Invalidated), last);
            }
            Verdict::Refused(refusal, last) => {
                self.on_refused(BatchId(self.first_id), refusal, last);
            }
            _ => self.resend_all(),
        }
    }

    /// Ends the session because of a refusal. The session's last batch in the log is `last`.
    pub fn close(&mut self, refusal: Refusal, last: ClientSeq) {
        if self.config.order == Order::Strict {
            let outcome = if self.commits_a_prefix() {
                Outcome::COMMITTED_SOMEWHERE
            } else {
                Outcome::Unknown
            };
            self.settle_all(self.ids_between(ClientSeq(1), last), outcome);
        }
        self.end.get_or_insert(refusal);
        self.abandon(Outcome::Invalidated);
    }

    /// Gives `outcome` to every batch that has none. Nothing more is sent.
    pub fn abandon(&mut self, outcome: Outcome) {
        self.settle_all(self.ids(), outcome);
        self.session = None;
    }
}

/// Verdicts and notices.
impl<B> Outbox<B> {
    /// Applies the verdict on a copy of a batch, or on its cannot-retry.
    pub fn on_verdict(
        &mut self,
        batch: BatchId,
        verdict: Verdict,
        entry: GlobalSeq,
        now: MonotonicTime,
    ) {
        let BatchId(id) = batch;
        let Some(state) = self.unsettled_state(id) else {
            return;
        };
        match verdict {
            Verdict::Committed(first) => {
                let outcome = Outcome::Committed {
                    at: Some((entry, first)),
                    deduplicated: false,
                };
                self.settle(id, outcome);
            }
            Verdict::Duplicate => self.settle(id, Outcome::COMMITTED_SOMEWHERE),
            Verdict::Lost => self.settle(id, Outcome::Lost),
            Verdict::Forgotten => self.settle(id, Outcome::Unknown),
            Verdict::Returned(expected) => {
                self.postpone(batch, now);
                // The hold may have been too short for the sequencer to send a retry request, so
                // this verdict stands in for one.
                let expected = self.id_of(expected);
                if self.slot(expected.0).is_some_and(|slot| slot.misses == 0) {
                    self.on_missing(expected);
                }
            }
            Verdict::Refused(refusal, last) => self.on_refused(batch, refusal, last),
            Verdict::Noted if state == BatchSendState::CannotRetrySent => {
                self.set_state(id, BatchSendState::CannotRetryEarly);
            }
            Verdict::Pending | Verdict::Noted | Verdict::Opened(_) | Verdict::NameTaken(_) => {}
        }
    }

    /// Applies the sequencer's refusal of a batch. The session's last batch in the log is `last`.
    pub fn on_refused(&mut self, BatchId(id): BatchId, refusal: Refusal, last: ClientSeq) {
        match refusal {
            Refusal::Repeat(FirstAppendOfKey { entry, first }) => {
                let outcome = Outcome::Committed {
                    at: Some((entry, first)),
                    deduplicated: true,
                };
                self.settle(id, outcome);
            }
            Refusal::UnknownStream
            | Refusal::AfterRefusal
            | Refusal::NotAMember
            | Refusal::KeyReused
            | Refusal::Mismatch(_)
            | Refusal::PartMismatch { .. }
            | Refusal::KeyUnreadable
            | Refusal::LeaseLost
            | Refusal::Producer(_)
            | Refusal::KeysFull => self.on_refused_by_stream(id, refusal),
            // A client's name outlives its session's expiry, so this client has been deleted.
            Refusal::UnknownSession if self.config.is_named => {
                self.close(Refusal::Ended(SessionEndCause::Deleted), last);
            }
            // The session went idle and expired. A new session can carry the batches that have no
            // outcome, unless a later batch has one.
            Refusal::UnknownSession | Refusal::Ended(SessionEndCause::Expired)
                if self.stopped_at.is_none() && self.settled_batches_come_first() =>
            {
                self.session = None;
            }
            Refusal::UnknownSession | Refusal::Ended(_) => self.close(refusal, last),
            // The outbox keeps to the window, so the two sides disagree about the session, and the
            // sequencer may still commit any batch in flight.
            Refusal::SequenceGap | Refusal::TableFull | Refusal::Malformed => {
                self.end = Some(refusal);
                self.abandon(Outcome::Unknown);
            }
        }
    }

    fn settled_batches_come_first(&self) -> bool {
        self.ids()
            .is_sorted_by_key(|id| self.is_unsettled(BatchId(id)))
    }

    /// Handles a batch that its stream has refused, or that follows such a batch.
    fn on_refused_by_stream(&mut self, id: u64, refusal: Refusal) {
        if refusal != Refusal::AfterRefusal {
            self.refusals.insert(id, refusal);
            self.settle(id, Outcome::Refused);
        }
        if self.config.stops_on_refusal {
            // Verdicts may arrive out of order, and the real reason replaces `AfterRefusal`.
            if matches!(self.stopped_at, None | Some(Refusal::AfterRefusal)) {
                self.stopped_at = Some(refusal);
            }
            self.settle_all(id..self.next_id().0, Outcome::Invalidated);
        }
    }

    /// Applies a notice, unless it is for another session.
    pub fn on_notice(&mut self, notice: SessionNotice) {
        if Some(notice.session()) != self.session {
            return;
        }
        match notice {
            SessionNotice::Retry { first, last, .. } => {
                for id in self.ids_between(first, last) {
                    self.on_missing(BatchId(id));
                }
            }
            SessionNotice::Event(Entry::Gap { first, last, .. }) => {
                self.settle_all(self.ids_between(first, last), Outcome::Lost);
            }
            // An expired session is replaced only when there is something to send. Opening one now
            // could fence a newer publisher with the same client name.
            SessionNotice::Event(Entry::Ended {
                cause: SessionEndCause::Expired,
                ..
            }) => {}
            SessionNotice::Event(Entry::Ended { last, cause, .. }) => {
                self.close(Refusal::Ended(cause), last);
            }
            SessionNotice::Event(_) => {}
        }
    }

    /// Gives a batch an outcome that the caller has worked out, unless the batch has one.
    pub fn decide(&mut self, id: BatchId, outcome: Outcome) {
        self.settle(id.0, outcome);
    }

    /// Takes back the outcomes that are waiting behind an earlier batch, because they may have been
    /// lost with their region. Those batches are sent again.
    pub fn retract_outcomes(&mut self) {
        if self.config.order == Order::AtMostOnce {
            return;
        }
        for (id, slot) in self.ids().zip(&mut self.slots) {
            if let BatchSendState::Settled(_) = slot.state {
                slot.state = BatchSendState::ResendQueued;
                self.resend_queue.push_back(id);
                self.refusals.remove(&id);
            }
        }
    }
}

/// Resending.
impl<B> Outbox<B> {
    /// What to send next. The answer stays the same until it is reported with
    /// [`on_sent`](Self::on_sent).
    pub fn next_resend(&mut self) -> Option<ResendAction> {
        if !self.may_send() {
            return None;
        }
        while let Some(&id) = self.resend_queue.front() {
            if let Some(resend) = self.resend_of(id) {
                return Some(resend);
            }
            self.resend_queue.pop_front();
        }
        None
    }

    /// True if [`next_resend`](Self::next_resend) has something to return.
    pub fn has_resend(&self) -> bool {
        let is_queued = |&id| self.resend_of(id).is_some();
        self.may_send() && self.resend_queue.iter().any(is_queued)
    }

    fn may_send(&self) -> bool {
        self.session.is_some() && !self.is_suspended
    }

    fn resend_of(&self, id: u64) -> Option<ResendAction> {
        match self.slot(id)?.state {
            BatchSendState::ResendQueued => Some(ResendAction::Batch(BatchId(id))),
            BatchSendState::CannotRetryQueued => Some(ResendAction::CannotRetry(BatchId(id))),
            _ => None,
        }
    }

    /// Records that the transport has taken a copy of a batch, or its cannot-retry.
    pub fn on_sent(
        &mut self,
        BatchId(id): BatchId,
        guarantee: TransportDeliveryGuarantee,
        now: MonotonicTime,
    ) {
        let never_resends = self.config.order == Order::AtMostOnce;
        let state = match self.slot(id).map(|slot| slot.state) {
            Some(BatchSendState::CannotRetryQueued | BatchSendState::CannotRetrySent) => {
                BatchSendState::CannotRetrySent
            }
            _ if never_resends && guarantee == TransportDeliveryGuarantee::Uncertain => {
                BatchSendState::Settled(Outcome::Unknown)
            }
            _ => BatchSendState::Sent(guarantee),
        };
        self.set_state(id, state);
        if !matches!(
            state,
            BatchSendState::Sent(
                TransportDeliveryGuarantee::InLane | TransportDeliveryGuarantee::InConnection
            )
        ) {
            self.start_timer(id, now);
        }
    }

    /// Handles a batch that the sequencer does not seem to have: its copy in flight may never
    /// arrive, or never be answered. Queues a resend or, past the limit, a cannot-retry.
    pub fn on_missing(&mut self, BatchId(id): BatchId) {
        let config = self.config;
        let Some(slot) = self.slot_mut(id) else {
            return;
        };
        let state = match slot.state {
            BatchSendState::Sent(TransportDeliveryGuarantee::InLane) => return,
            BatchSendState::Sent(_) if config.order == Order::AtMostOnce => {
                return self.settle(id, Outcome::Unknown);
            }
            BatchSendState::Sent(_) if slot.misses < config.max_resends => {
                BatchSendState::ResendQueued
            }
            BatchSendState::Sent(_)
            | BatchSendState::CannotRetrySent
            | BatchSendState::CannotRetryEarly => BatchSendState::CannotRetryQueued,
            BatchSendState::Returned => return self.enqueue(id, BatchSendState::ResendQueued),
            BatchSendState::ResendQueued
            | BatchSendState::CannotRetryQueued
            | BatchSendState::Settled(_) => {
                return;
            }
        };
        slot.misses = slot.misses.saturating_add(1);
        self.enqueue(id, state);
    }

    /// Handles a batch whose copies will get no further verdict. Another copy is sent when the
    /// batch's turn comes.
    pub fn postpone(&mut self, BatchId(id): BatchId, now: MonotonicTime) {
        if let Some(BatchSendState::Sent(_)) = self.unsettled_state(id) {
            self.set_state(id, BatchSendState::Returned);
            self.start_timer(id, now);
        }
    }

    /// Queues the batches whose turn has come, and those whose timers are due.
    pub fn check_timers(&mut self, now: MonotonicTime) {
        if self.unsettled_state(self.first_id) == Some(BatchSendState::CannotRetryEarly) {
            self.on_missing(BatchId(self.first_id));
        }
        let oldest = self.ids().find_map(|id| self.unsettled_state(id));
        if oldest == Some(BatchSendState::Returned) {
            // Queue returned batches in order, and only up to a batch that is still in flight. A
            // batch that overtook another would be returned again.
            for id in self.ids() {
                match self.unsettled_state(id) {
                    Some(BatchSendState::Returned) => {
                        self.enqueue(id, BatchSendState::ResendQueued)
                    }
                    Some(_) => break,
                    None => {}
                }
            }
        }
        if self.next_due.is_none_or(|due| now < due) {
            return;
        }
        self.next_due = None;
        // Returned batches are sent before their turn only so that the sequencer's deadline can end
        // the wait for that turn. There is no need while the oldest batch is on its way.
        let is_oldest_on_its_way = matches!(
            oldest,
            Some(
                BatchSendState::Sent(TransportDeliveryGuarantee::InConnection)
                    | BatchSendState::Returned
            )
        );
        let mut is_resending_returned = false;
        for id in self.ids() {
            let OutboxSlot { state, due, .. } = self.slots[(id - self.first_id) as usize];
            match state {
                BatchSendState::Sent(
                    TransportDeliveryGuarantee::InLane | TransportDeliveryGuarantee::InConnection,
                )
                | BatchSendState::ResendQueued
                | BatchSendState::Settled(_) => {}
                BatchSendState::Returned if is_oldest_on_its_way => self.start_timer(id, now),
                BatchSendState::Returned if is_resending_returned || due <= now => {
                    is_resending_returned = true;
                    self.enqueue(id, BatchSendState::ResendQueued);
                }
                _ if due <= now => self.on_missing(BatchId(id)),
                _ => self.note_due(due),
            }
        }
    }

    fn resend_all(&mut self) {
        self.is_suspended = false;
        self.resend_queue.clear();
        for id in self.ids() {
            self.enqueue(id, BatchSendState::ResendQueued);
        }
    }

    /// Puts a batch into one of the two queued states.
    fn enqueue(&mut self, id: u64, state: BatchSendState) {
        self.set_state(id, state);
        self.resend_queue.push_back(id);
        if let Some(slot) = self.slot_mut(id) {
            slot.repeats = slot.repeats.saturating_add(1);
        }
    }

    fn start_timer(&mut self, id: u64, now: MonotonicTime) {
        let first_wait = self.config.resend_after;
        let Some(slot) = self.slot_mut(id) else {
            return;
        };
        let due = now + first_wait * 2u32.saturating_pow(slot.repeats).min(MAX_BACKOFF);
        slot.due = due;
        self.note_due(due);
    }

    fn note_due(&mut self, due: MonotonicTime) {
        self.next_due = Some(self.next_due.map_or(due, |next| next.min(due)));
    }
}
