//! What becomes of a batch that arrives: it is passed on, held, returned or answered.

use embarcadero_protocol::{
    BatchHeader, ClientSeq, Counter, Entry, Order, Refusal, SessionId, StreamSeq, Verdict,
};

use super::{MAX_CLIENT_SEQ, ShardInputHandler};
use crate::hold_buffer::GapStateId;
use crate::session::OptionalIndex;
use crate::{LaneProgress, SequencerLimits, ShardOutput};

impl<E: ShardOutput> ShardInputHandler<'_, E> {
    /// Passes a batch on. Whether the ledger numbers or refuses it is all one to its session.
    fn pass(&mut self, batch: BatchHeader) {
        let entry = Entry::Committed {
            batch,
            first: StreamSeq::default(),
        };
        self.sessions.apply(&entry, None, self.now.age);
        self.out.batches(&[batch]);
    }

    /// The slot of a session that is still waiting for this number, or else the verdict on it.
    pub(super) fn awaiting(
        &self,
        id: SessionId,
        ClientSeq(client_seq): ClientSeq,
    ) -> Result<u32, Verdict> {
        let index = self
            .sessions
            .find(id)
            .map_err(|why| Verdict::Refused(why, ClientSeq(0)))?;
        let hot = self.sessions.hot(index);
        let session = self.sessions.session(index);
        let has_history = session.is_live() && session.order != Order::AtMostOnce && client_seq > 0;
        if has_history && let Some(outcome) = self.sessions.outcome(index, client_seq) {
            return Err(outcome);
        }
        let limit = match session.order {
            Order::AtMostOnce => MAX_CLIENT_SEQ,
            _ => hot.next + u64::from(session.window),
        };
        if let Some(cause) = session.end_cause() {
            Err(Verdict::Refused(Refusal::Ended(cause), hot.last()))
        } else if !(1..limit).contains(&client_seq) {
            Err(Verdict::Refused(Refusal::SequenceGap, hot.last()))
        } else if session
            .stall()
            .is_some_and(|stall| self.holds.contains(stall, client_seq))
        {
            Err(Verdict::Pending)
        } else {
            Ok(index)
        }
    }

    #[inline(never)]
    pub(super) fn admit(&mut self, batch: BatchHeader) {
        let awaiting = self.awaiting(batch.session(), batch.client_seq());
        if batch.has_any_flag(BatchHeader::RESENT) {
            self.count_retry(batch, awaiting.is_ok());
        }
        let index = match awaiting {
            Ok(index) => index,
            Err(verdict) => return self.answer_batch(batch, verdict),
        };
        let next = self.sessions.hot(index).next;
        if batch.client_seq().0 == next {
            self.pass(batch);
            return self.release(index);
        }
        self.counters[Counter::OutOfOrder] += u64::from(batch.client_seq().0 > next);
        match self.sessions.session(index).order {
            Order::AtMostOnce => self.pass(batch),
            Order::Unordered if self.sessions.can_settle_ahead() => self.pass(batch),
            Order::Gapped | Order::Strict if self.may_hold(index, batch) => self.hold(index, batch),
            _ => {
                self.answer_batch(batch, Verdict::Returned(ClientSeq(next)));
                self.return_from(index, batch.client_seq().0);
            }
        }
    }

    /// A batch that comes again because it was returned is no retry.
    fn count_retry(&mut self, batch: BatchHeader, was_missing: bool) {
        let Ok(index) = self.sessions.find(batch.session()) else {
            return;
        };
        let session = self.sessions.session(index);
        if session.order == Order::Strict
            && !session.is_plain()
            && !self.sessions.was_returned(index, batch.client_seq().0)
        {
            self.counters[Counter::Order5RetriesReceived] += 1;
            self.counters[Counter::Order5RetriesSucceeded] += u64::from(was_missing);
        }
    }

    /// Nothing is held above a returned batch, or a deadline could lose what was only sent back.
    fn may_hold(&self, index: u32, batch: BatchHeader) -> bool {
        let held = self
            .sessions
            .session(index)
            .stall()
            .map_or(0, |it| self.holds.stall(it).len);
        self.holds.has_room()
            && held < self.limits().held_per_session
            && self
                .sessions
                .lowest_returned(index)
                .is_none_or(|lowest| batch.client_seq().0 <= lowest)
    }

    fn hold(&mut self, index: u32, batch: BatchHeader) {
        self.sessions.forget_returned(index, batch.client_seq().0);
        let session = self.sessions.session(index);
        let order = session.order;
        let stall = session.stall().unwrap_or_else(|| {
            let stall = self.holds.begin(batch.session());
            self.sessions.set_stall(index, OptionalIndex::to(stall));
            self.restart_timers(stall, order);
            stall
        });
        self.holds.insert(stall, batch, self.now.hold_time);
        let expires = self.now.hold_time + self.limits().order4_hold;
        if order == Order::Gapped && expires < self.holds.stall(stall).deadline {
            self.holds.schedule(stall, |stall| stall.deadline = expires);
        }
        self.counters[Counter::Held] += 1;
        self.counters[Counter::Order5Held] += u64::from(order == Order::Strict);
    }

    /// A session has begun to wait for a different batch.
    fn restart_timers(&mut self, stall: GapStateId, order: Order) {
        let (
            now,
            SequencerLimits {
                first_retry,
                order5_deadline,
                ..
            },
        ) = (self.now.hold_time, *self.limits());
        self.holds.schedule(stall, |stall| {
            stall.retry_at = now + first_retry;
            stall.backoff = first_retry;
            if order == Order::Strict {
                stall.deadline = now + order5_deadline;
            }
        });
    }

    /// Takes out a session's lowest held batch from `client_seq` up.
    pub(super) fn unhold(&mut self, index: u32, client_seq: u64) -> Option<BatchHeader> {
        let session = self.sessions.session(index);
        let stall = session.stall()?;
        let batch = self.holds.take_from(stall, client_seq)?;
        self.counters[Counter::Held] -= 1;
        self.counters[Counter::Order5Held] -= u64::from(session.order == Order::Strict);
        if self.holds.stall(stall).len == 0 {
            self.holds.end(stall);
            self.sessions.set_stall(index, OptionalIndex::NONE);
        }
        Some(batch)
    }

    pub(super) fn lowest_held(&self, index: u32) -> Option<u64> {
        self.holds.lowest(self.sessions.session(index).stall()?)
    }

    /// After a session has advanced, passes on the held batches that follow without a gap.
    pub(super) fn release(&mut self, index: u32) {
        while self.lowest_held(index) == Some(self.sessions.hot(index).next)
            && let Some(batch) = self.unhold(index, 0)
        {
            self.pass(batch);
        }
        let session = self.sessions.session(index);
        if let Some(stall) = session.stall() {
            self.restart_timers(stall, session.order);
        }
    }

    fn return_from(&mut self, index: u32, client_seq: u64) {
        let expected = ClientSeq(self.sessions.hot(index).next);
        while let Some(batch) = self.unhold(index, client_seq) {
            self.answer_batch(batch, Verdict::Returned(expected));
        }
    }

    /// Returns the held batches that are about to block a lane.
    pub(super) fn relieve(&mut self, mark: LaneProgress) -> bool {
        while let Some(&batch) = self.holds.oldest_in(mark.lane)
            && mark.is_blocked_by(&batch, self.limits())
        {
            if self.out.room() == 0 {
                return false;
            }
            self.return_from(batch.session().index() as u32, batch.client_seq().0);
        }
        true
    }
}
