//! What happens while a batch stays missing: retry requests, then a declared gap or an invalidation.

use embarcadero_protocol::{
    ClientSeq, Counter, Entry, GapCause, HeaderId, MonotonicTime, Order, SessionEndCause,
    SessionId, SessionNotice, Verdict,
};

use super::ShardInputHandler;
use crate::hold_buffer::{GapState, GapStateId, HoldBuffer};
use crate::session::SessionSlotStatus;
use crate::{SessionTable, ShardOutput};

/// The most missing ranges that one round of retry requests names. The next round names more.
pub const MAX_RETRY_RANGES: usize = 64;

/// The numbers below the first batch that an open session is known to have sent beyond its turn.
pub(super) fn current_gap(
    sessions: &SessionTable,
    holds: &HoldBuffer,
    index: u32,
) -> Option<(u64, u64)> {
    let next = sessions.hot(index).next;
    let session = sessions.session(index);
    let held = session.stall().and_then(|stall| holds.lowest(stall));
    let seen = held.or(sessions.lowest_returned(index))?;
    (session.status == SessionSlotStatus::Open && seen > next).then_some((next, seen - 1))
}

impl<E: ShardOutput> ShardInputHandler<'_, E> {
    fn lose(&mut self, index: u32, first: u64, last: u64, cause: GapCause) {
        let session = self.sessions.id(index);
        let first = ClientSeq(first);
        let last = ClientSeq(last);
        self.emit(Entry::Gap {
            session,
            first,
            last,
            cause,
        });
        self.release(index);
    }

    /// Declares lost whatever is missing below `client_seq`, and releases what that unblocks.
    pub(super) fn lose_below(&mut self, index: u32, client_seq: u64, cause: GapCause) {
        while let Some(lowest) = self
            .lowest_held(index)
            .filter(|&lowest| lowest <= client_seq)
        {
            self.lose(index, self.sessions.hot(index).next, lowest - 1, cause);
        }
    }

    fn ban_if_deserved(&mut self, index: u32) {
        if self.sessions.deserves_ban(index) {
            self.end(index, SessionEndCause::Banned);
        }
    }

    pub(super) fn skip(&mut self, id: SessionId) {
        if let Ok(index) = self.sessions.find(id)
            && self.sessions.session(index).order == Order::Gapped
            && let Some((first, last)) = current_gap(self.sessions, self.holds, index)
        {
            self.lose(index, first, last, GapCause::Skipped);
        }
    }

    pub(super) fn cannot_retry(&mut self, source: HeaderId, id: SessionId, client_seq: ClientSeq) {
        let verdict = self.awaiting(id, client_seq).map_or_else(Some, |index| {
            let in_turn = client_seq.0 == self.sessions.hot(index).next;
            match self.sessions.session(index).order {
                Order::Strict => self.end(index, SessionEndCause::Invalidated),
                Order::Gapped | Order::Unordered if in_turn => self.give_up(index, client_seq),
                Order::Unordered if self.sessions.can_settle_ahead() => {
                    self.give_up(index, client_seq)
                }
                _ => return None,
            }
            self.awaiting(id, client_seq).err()
        });
        self.answer(source, id, client_seq, verdict.unwrap_or(Verdict::Noted));
    }

    fn give_up(&mut self, index: u32, ClientSeq(client_seq): ClientSeq) {
        self.lose(index, client_seq, client_seq, GapCause::CannotRetry);
        self.ban_if_deserved(index);
    }

    pub(super) fn expire(&mut self) -> bool {
        while self.out.room() > 0 {
            if let Some(stall) = self.holds.due(self.now.hold_time) {
                self.time_out(stall);
            } else if let Some(index) = self.sessions.next_idle(self.now.age.seconds()) {
                self.end(index, SessionEndCause::Expired);
            } else {
                return true;
            }
        }
        false
    }

    fn time_out(&mut self, id: GapStateId) {
        let GapState {
            session, deadline, ..
        } = *self.holds.stall(id);
        let index = session.index() as u32;
        let now = self.now.hold_time;
        let hold = self.limits().order4_hold;
        if deadline > now {
            return self.request_retries(id, index);
        }
        if self.sessions.session(index).order == Order::Strict {
            return self.end(index, SessionEndCause::Invalidated);
        }
        if let Some(overdue) = self
            .holds
            .iter(id)
            .filter(|held| held.since + hold <= now)
            .last()
        {
            self.lose_below(index, overdue.batch.client_seq().0, GapCause::Timeout);
            self.ban_if_deserved(index);
        }
        if self.sessions.session(index).stall().is_some() {
            let oldest = self
                .holds
                .iter(id)
                .map(|held| held.since)
                .min()
                .unwrap_or(now);
            self.holds
                .schedule(id, |stall| stall.deadline = oldest + hold);
        }
    }

    fn request_retries(&mut self, id: GapStateId, index: u32) {
        let limits = *self.limits();
        let session = self.sessions.id(index);
        let (counter, patience) = match self.sessions.session(index).order {
            Order::Strict => (Counter::Order5RetryRequests, limits.order5_deadline),
            _ => (Counter::Order4RetryRequests, limits.order4_hold),
        };
        let mut next = self.sessions.hot(index).next;
        let missing = self.holds.iter(id).filter_map(|held| {
            let ClientSeq(held) = held.batch.client_seq();
            let first = std::mem::replace(&mut next, held + 1);
            (first < held).then_some((ClientSeq(first), ClientSeq(held - 1)))
        });
        for (first, last) in missing.take(MAX_RETRY_RANGES) {
            self.out.notice(SessionNotice::Retry {
                session,
                first,
                last,
            });
            self.counters[counter] += 1;
        }
        let now = self.now.hold_time;
        let longest = (patience / 8).max(limits.first_retry);
        self.holds.schedule(id, |stall| {
            stall.backoff = (stall.backoff * 2).min(longest).max(MonotonicTime::EPOCH);
            stall.retry_at = now + stall.backoff;
        });
    }
}
