//! A session's batches from sending to outcome: what is retained, what is sent again and when, and
//! what each verdict and notice means. It has no clock and no I/O, and never looks inside a body.
//!
//! Its transport tells it of a session's end only after the verdicts that came before that. So the
//! refusal of one copy never hides the commit of another.

mod resends;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use embarcadero_protocol::{
    ClientSeq, Entry, GlobalSeq, MonotonicTime, Order, OriginalAppend, Refusal, SessionEndCause,
    SessionId, SessionNotice, StreamSeq, Verdict,
};

/// Counts a publisher's batches from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(pub u64);

/// What became of a batch. Each gets exactly one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is in the log.
    #[non_exhaustive]
    Committed {
        /// Its entry, and its first record's number. Unknown if only a resend was acknowledged.
        at: Option<(GlobalSeq, StreamSeq)>,
        /// Whether `at` is that of an earlier batch with the same key, so that nothing was appended.
        /// That is unknown too, and false, when `at` is.
        deduplicated: bool,
    },
    /// The stream's rules turned it down. [`Report::error`](crate::Report::error) says why.
    Refused,
    /// It has been declared lost, and will never appear.
    Lost,
    /// It is not in the log, and its session has ended. It is handed back.
    Invalidated,
    /// It may or may not be in the log.
    Unknown,
}

impl Outcome {
    /// It is in the log, and nobody has said where.
    pub(crate) const SOMEWHERE: Self = Self::Committed {
        at: None,
        deduplicated: false,
    };
}

/// How a session sends.
#[derive(Clone, Copy, Debug)]
pub struct OutboxConfig {
    /// Its order level.
    pub order: Order,
    /// Whether a batch that its stream refuses ends it.
    pub stops_on_refusal: bool,
    /// Whether its client has a name.
    pub is_named: bool,
    /// The most batches from the first without an outcome on.
    pub window: u16,
    /// The most bytes in them. One batch may always be sent.
    pub window_bytes: u32,
    /// The first wait for a verdict.
    pub resend_after: Duration,
    /// How often a missing batch is sent again before the publisher says that it cannot.
    pub max_resends: u32,
}

/// How far the transport got with a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendGuarantee {
    /// It is in a lane of ours. It cannot go missing, and its verdict will reach us.
    InLane,
    /// It is in a connection. It needs no timer, as the transport says if it goes [`missing`](Outbox::missing).
    InConnection,
    /// It is on its way.
    Uncertain,
}

/// What the transport is to send next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resend {
    /// Another copy of this batch.
    Batch(BatchId),
    /// Word that there will be none.
    CannotRetry(BatchId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Sent(SendGuarantee),
    /// The sequencer sent it back. It goes again when its turn comes.
    Returned,
    /// It is among the errands.
    Wanted,
    /// A cannot-retry is among the errands, or has been sent.
    GivenUp {
        told: bool,
    },
    /// The cannot-retry came before its turn, and is repeated then.
    Premature,
    Settled(Outcome),
}

struct Slot<B> {
    body: B,
    bytes: u32,
    state: State,
    /// How often it has been taken for missing.
    misses: u32,
    /// How often it has been sent again for any reason. Its timer backs off with this.
    repeats: u32,
    due: MonotonicTime,
}

/// The batches that a publisher retains. `B` is the transport's hold on a batch's bytes.
pub struct Outbox<B> {
    rules: OutboxConfig,
    session: Option<SessionId>,
    end: Option<Refusal>,
    /// The refusal at which the session stops. It ends once the batches before that have their outcomes.
    stop: Option<Refusal>,
    /// The sequencer that knew the session is gone, and the next has yet to take it up.
    suspended: bool,
    /// The id of `slots[0]`, and of the batch before the session's first.
    first: u64,
    base: u64,
    slots: VecDeque<Slot<B>>,
    bytes: u64,
    errands: VecDeque<u64>,
    returned: usize,
    /// Why each batch that is refused was.
    reasons: BTreeMap<u64, Refusal>,
    /// No slot is due before this.
    next_due: Option<MonotonicTime>,
}

impl<B> Outbox<B> {
    /// An outbox that has no session yet.
    pub fn new(rules: OutboxConfig) -> Self {
        Self {
            rules,
            session: None,
            end: None,
            stop: None,
            suspended: false,
            first: 1,
            base: 0,
            slots: VecDeque::new(),
            bytes: 0,
            errands: VecDeque::new(),
            returned: 0,
            reasons: BTreeMap::new(),
            next_due: None,
        }
    }

    /// The session. With none and no [`end`](Self::end), the transport opens one, once no copy from
    /// the one before is on its way.
    pub fn session(&self) -> Option<SessionId> {
        self.session
    }

    /// The refusal that has ended it for good.
    pub fn end(&self) -> Option<Refusal> {
        self.stop.filter(|_| self.is_empty()).or(self.end)
    }

    /// A session has been opened. What is retained becomes its first batches.
    pub fn on_opened(&mut self, session: SessionId) {
        self.session = Some(session);
        self.base = self.first - 1;
        self.send_all_again();
    }

    /// No copy that is on its way will arrive. Nothing is sent until the session has been
    /// [`resumed`](Self::resumed), or another [`opened`](Self::opened).
    pub fn suspend(&mut self) {
        self.suspended = true;
    }

    /// Whether the session waits to be resumed.
    pub fn is_suspended(&self) -> bool {
        self.suspended
    }

    /// Takes in the verdict on a resume. The session `is_broken` if it has lost outcomes.
    pub fn resumed(&mut self, verdict: Verdict, is_broken: bool) {
        match verdict {
            Verdict::Refused(_, last) if is_broken => {
                self.close(Refusal::Ended(SessionEndCause::Invalidated), last)
            }
            Verdict::Refused(refusal, last) => self.refused(BatchId(self.first), refusal, last),
            _ => self.send_all_again(),
        }
    }

    fn send_all_again(&mut self) {
        self.suspended = false;
        self.errands.clear();
        self.ids().for_each(|id| self.want(id, State::Wanted));
    }

    /// The bodies of all the batches that are retained.
    pub fn bodies(&mut self) -> impl Iterator<Item = &mut B> {
        self.slots.iter_mut().map(|slot| &mut slot.body)
    }

    /// The id that the next batch will have.
    #[inline]
    pub fn next_id(&self) -> BatchId {
        BatchId(self.first + self.slots.len() as u64)
    }

    /// A batch's number in the current session.
    pub fn client_seq(&self, id: BatchId) -> ClientSeq {
        ClientSeq(id.0 - self.base)
    }

    /// The batch that has this number in the current session.
    pub fn id_of(&self, client_seq: ClientSeq) -> BatchId {
        BatchId(self.base.saturating_add(client_seq.0))
    }

    /// Keeps to a smaller window from now on.
    pub fn narrow(&mut self, window: u16) {
        self.rules.window = self.rules.window.min(window);
    }

    /// Whether nothing is retained.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Whether a new batch may be sent. While older ones wait to go again, it would only be returned.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.session.is_some()
            && self.stop.is_none()
            && !self.suspended
            && self.returned == 0
            && self.errands.is_empty()
            && self.slots.len() < self.rules.window.into()
            && (self.is_empty() || self.bytes + bytes as u64 <= self.rules.window_bytes.into())
    }

    /// Retains the batch [`next_id`](Self::next_id), whose first copy is then reported [`sent`](Self::sent).
    pub fn push(&mut self, body: B, bytes: u32) {
        self.slots.push_back(Slot {
            body,
            bytes,
            state: State::Wanted,
            misses: 0,
            repeats: 0,
            due: MonotonicTime(0),
        });
        self.bytes += u64::from(bytes);
    }

    /// A retained batch's body.
    pub fn body_mut(&mut self, id: BatchId) -> Option<&mut B> {
        self.slot(id.0).map(|slot| &mut slot.body)
    }

    /// What to send next. It stays the same until it is reported [`sent`](Self::sent).
    pub fn next_resend(&mut self) -> Option<Resend> {
        self.session.filter(|_| !self.suspended)?;
        while let Some(&id) = self.errands.front() {
            match self.slot(id).map(|slot| slot.state) {
                Some(State::Wanted) => return Some(Resend::Batch(BatchId(id))),
                Some(State::GivenUp { told: false }) => {
                    return Some(Resend::CannotRetry(BatchId(id)));
                }
                _ => self.errands.pop_front(),
            };
        }
        None
    }

    /// The errand for this batch has been run.
    pub fn on_sent(&mut self, BatchId(id): BatchId, handover: SendGuarantee, now: MonotonicTime) {
        let fire_and_forget = self.rules.order == Order::AtMostOnce;
        let state = match self.slot(id).map(|slot| slot.state) {
            Some(State::GivenUp { .. }) => State::GivenUp { told: true },
            _ if fire_and_forget && handover == SendGuarantee::Uncertain => {
                State::Settled(Outcome::Unknown)
            }
            _ => State::Sent(handover),
        };
        self.set(id, state);
        if !matches!(
            state,
            State::Sent(SendGuarantee::InLane | SendGuarantee::InConnection)
        ) {
            self.start_timer(id, now);
        }
    }

    /// Takes in the verdict on a copy of a batch, or on its cannot-retry.
    pub fn on_verdict(
        &mut self,
        BatchId(id): BatchId,
        verdict: Verdict,
        entry: GlobalSeq,
        now: MonotonicTime,
    ) {
        let Some(state) = self.unsettled(id) else {
            return;
        };
        match verdict {
            Verdict::Committed(first) => self.settle(
                id,
                Outcome::Committed {
                    at: Some((entry, first)),
                    deduplicated: false,
                },
            ),
            Verdict::Duplicate => self.settle(id, Outcome::SOMEWHERE),
            Verdict::Lost => self.settle(id, Outcome::Lost),
            Verdict::Forgotten => self.settle(id, Outcome::Unknown),
            Verdict::Returned(expected) => {
                self.defer(BatchId(id), now);
                // The hold may have been too short for a retry request, so this stands in for one.
                let expected = self.id_of(expected).0;
                if self.slot(expected).is_some_and(|slot| slot.misses == 0) {
                    self.miss(expected);
                }
            }
            Verdict::Refused(refusal, last) => self.refused(BatchId(id), refusal, last),
            Verdict::Noted if state == (State::GivenUp { told: true }) => {
                self.set(id, State::Premature)
            }
            Verdict::Pending | Verdict::Noted | Verdict::Opened(_) | Verdict::NameTaken(_) => {}
        }
    }

    /// The copy that was on its way may never arrive, or never be answered.
    pub fn missing(&mut self, BatchId(id): BatchId) {
        self.miss(id);
    }

    /// No verdict is to come for the copies that were sent, so another goes when the batch's turn comes.
    pub fn defer(&mut self, BatchId(id): BatchId, now: MonotonicTime) {
        if let Some(State::Sent(_)) = self.unsettled(id) {
            self.set(id, State::Returned);
            self.start_timer(id, now);
        }
    }

    /// Gives a batch an outcome that the transport has worked out, unless it has one.
    pub fn decide(&mut self, BatchId(id): BatchId, outcome: Outcome) {
        self.settle(id, outcome);
    }

    /// Takes back the outcomes that wait for an earlier batch's, which may have been lost with their
    /// region. Those batches are sent again, and `each` is called with their bodies.
    pub fn retract(&mut self, mut each: impl FnMut(&mut B)) {
        for (id, slot) in self.ids().zip(&mut self.slots) {
            if matches!(slot.state, State::Settled(_)) && self.rules.order != Order::AtMostOnce {
                slot.state = State::Wanted;
                self.errands.push_back(id);
                self.reasons.remove(&id);
                each(&mut slot.body);
            }
        }
    }

    /// The batches that have no outcome, oldest first.
    pub fn open_batches(&self) -> impl Iterator<Item = (BatchId, &B)> {
        let slots = self.ids().zip(&self.slots);
        slots
            .filter(|(_, slot)| !matches!(slot.state, State::Settled(_)))
            .map(|(id, slot)| (BatchId(id), &slot.body))
    }

    /// Its stream has refused a batch, or one before it.
    fn turn_down(&mut self, id: u64, refusal: Refusal) {
        if refusal != Refusal::AfterRefusal {
            self.reasons.insert(id, refusal);
            self.settle(id, Outcome::Refused);
        }
        if self.rules.stops_on_refusal {
            self.stop = self
                .stop
                .filter(|&it| it != Refusal::AfterRefusal)
                .or(Some(refusal));
            (id..self.next_id().0).for_each(|id| self.settle(id, Outcome::Invalidated));
        }
    }

    /// Why a batch that has been [popped](Self::pop) was refused.
    pub fn take_reason(&mut self, BatchId(id): BatchId) -> Option<Refusal> {
        self.reasons.remove(&id)
    }

    /// Whether every batch is committed up to where the session has got.
    pub fn commits_a_prefix(&self) -> bool {
        self.rules.order == Order::Strict && self.rules.stops_on_refusal
    }

    /// The sequencer turns a batch down. The session has got as far as `last`.
    pub fn refused(&mut self, BatchId(id): BatchId, refusal: Refusal, last: ClientSeq) {
        match refusal {
            Refusal::Repeat(OriginalAppend { entry, first }) => self.settle(
                id,
                Outcome::Committed {
                    at: Some((entry, first)),
                    deduplicated: true,
                },
            ),
            Refusal::UnknownStream
            | Refusal::AfterRefusal
            | Refusal::NotAMember
            | Refusal::KeyReused
            | Refusal::Mismatch(_)
            | Refusal::KeysFull => self.turn_down(id, refusal),
            // A name outlives its session's expiry, so this one has been deleted.
            Refusal::UnknownSession if self.rules.is_named => {
                self.close(Refusal::Ended(SessionEndCause::Deleted), last)
            }
            // The session went idle and expired. Another can carry the batches that have no
            // outcome, unless a later one has.
            Refusal::UnknownSession | Refusal::Ended(SessionEndCause::Expired)
                if self.stop.is_none()
                    && self
                        .ids()
                        .is_sorted_by_key(|id| self.unsettled(id).is_some()) =>
            {
                self.session = None;
            }
            Refusal::UnknownSession | Refusal::Ended(_) => self.close(refusal, last),
            // We keep to the window, so the two sides disagree, and the session may go on without us.
            Refusal::SequenceGap | Refusal::TableFull | Refusal::Malformed => {
                self.end = Some(refusal);
                self.abandon(Outcome::Unknown);
            }
        }
    }

    /// Takes in a notice for any session.
    pub fn on_notice(&mut self, notice: SessionNotice) {
        if Some(notice.session()) != self.session {
            return;
        }
        match notice {
            SessionNotice::Retry { first, last, .. } => {
                self.ids_of(first, last).for_each(|id| self.miss(id))
            }
            SessionNotice::Event(Entry::Gap { first, last, .. }) => {
                self.ids_of(first, last)
                    .for_each(|id| self.settle(id, Outcome::Lost));
            }
            // An expired session is replaced only when there is something to send: to open one
            // now could fence a newer run of the same client.
            SessionNotice::Event(Entry::Ended {
                cause: SessionEndCause::Expired,
                ..
            }) => {}
            SessionNotice::Event(Entry::Ended { last, cause, .. }) => {
                self.close(Refusal::Ended(cause), last)
            }
            SessionNotice::Event(_) => {}
        }
    }

    /// Ends the session because of a refusal. It got as far as `last`.
    pub fn close(&mut self, refusal: Refusal, last: ClientSeq) {
        if self.rules.order == Order::Strict {
            let outcome = if self.commits_a_prefix() {
                Outcome::SOMEWHERE
            } else {
                Outcome::Unknown
            };
            self.ids_of(ClientSeq(1), last)
                .for_each(|id| self.settle(id, outcome));
        }
        self.end.get_or_insert(refusal);
        self.abandon(Outcome::Invalidated);
    }

    /// Gives every batch that has no outcome this one. Nothing more is sent.
    pub fn abandon(&mut self, outcome: Outcome) {
        self.ids().for_each(|id| self.settle(id, outcome));
        self.session = None;
    }

    /// Lets go of the oldest batch, if it has its outcome.
    #[inline]
    pub fn pop_settled(&mut self) -> Option<(BatchId, Outcome, B)> {
        let State::Settled(outcome) = self.slots.front()?.state else {
            return None;
        };
        let slot = self.slots.pop_front()?;
        self.bytes -= u64::from(slot.bytes);
        self.first += 1;
        Some((BatchId(self.first - 1), outcome, slot.body))
    }

    fn settle(&mut self, id: u64, outcome: Outcome) {
        self.set(id, State::Settled(outcome));
    }

    /// An outcome is final.
    fn set(&mut self, id: u64, state: State) {
        let Some(before) = self.unsettled(id) else {
            return;
        };
        self.returned += usize::from(state == State::Returned);
        self.returned -= usize::from(before == State::Returned);
        self.slots[(id - self.first) as usize].state = state;
    }

    fn slot(&mut self, id: u64) -> Option<&mut Slot<B>> {
        self.slots.get_mut(id.checked_sub(self.first)? as usize)
    }

    fn unsettled(&self, id: u64) -> Option<State> {
        let state = self.slots.get(id.checked_sub(self.first)? as usize)?.state;
        (!matches!(state, State::Settled(_))).then_some(state)
    }

    fn ids(&self) -> std::ops::Range<u64> {
        self.first..self.next_id().0
    }

    /// The retained batches from `first` to `last` of the session.
    fn ids_of(&self, first: ClientSeq, last: ClientSeq) -> std::ops::Range<u64> {
        self.id_of(first).0.max(self.first)
            ..self.id_of(last).0.saturating_add(1).min(self.next_id().0)
    }
}
