//! The batches that a producer owes the sequencer: overtaken, dropped, or sent back.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use embarcadero::SessionId;
use embarcadero_protocol::MonotonicTime;

/// A header that is to be sent.
#[derive(Clone, Copy)]
pub struct PendingHeader {
    pub session: SessionId,
    pub client_seq: u64,
    /// When the batch was first meant to be sent.
    pub intended: MonotonicTime,
    pub kind: SendAttempt,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendAttempt {
    First,
    Resend,
    CannotRetry,
}

#[derive(Default)]
struct SessionResends {
    /// With when each is answered for: after a retry request, or else after the resend timeout.
    dropped: BTreeMap<u64, (PendingHeader, MonotonicTime)>,
    bounced: BTreeMap<u64, PendingHeader>,
}

#[derive(Default)]
pub struct ResendSchedule {
    /// They go with the next chunk, and so through another lane.
    pub overtaken: Vec<PendingHeader>,
    sessions: HashMap<SessionId, SessionResends>,
    due: Vec<PendingHeader>,
}

impl ResendSchedule {
    /// `debt` is what the client will answer with.
    pub fn dropped(&mut self, debt: PendingHeader, timeout: MonotonicTime) {
        self.sessions
            .entry(debt.session)
            .or_default()
            .dropped
            .insert(debt.client_seq, (debt, timeout));
    }

    pub fn bounced(&mut self, debt: PendingHeader) {
        self.sessions
            .entry(debt.session)
            .or_default()
            .bounced
            .insert(debt.client_seq, debt);
    }

    /// Returns how many batches will now be sent again for a request, and not for their timeout.
    pub fn requested(
        &mut self,
        session: SessionId,
        first: u64,
        last: u64,
        answer_at: MonotonicTime,
    ) -> u64 {
        let dropped = self
            .sessions
            .get_mut(&session)
            .map(|it| it.dropped.range_mut(first..=last));
        let hasten = |(_, (debt, at)): (_, &mut (PendingHeader, MonotonicTime))| {
            let is_sooner = answer_at < std::mem::replace(at, answer_at.min(*at));
            u64::from(is_sooner && debt.kind == SendAttempt::Resend)
        };
        dropped.into_iter().flatten().map(hasten).sum()
    }

    pub fn forget(&mut self, session: SessionId) {
        self.sessions.remove(&session);
    }

    /// Finds what has come due. `next` gives a session's lowest number without an outcome, and
    /// `resumed` hears of each session whose bounced batches are on their way again.
    pub fn review(
        &mut self,
        now: MonotonicTime,
        repeat: Duration,
        next: impl Fn(SessionId) -> u64,
        mut resumed: impl FnMut(SessionId),
    ) {
        self.sessions
            .retain(|&session, SessionResends { dropped, bounced }| {
                let next = next(session);
                dropped.retain(|&client_seq, (debt, at)| {
                    let is_due = client_seq >= next && *at <= now;
                    if is_due {
                        self.due.push(*debt);
                        *at = now + repeat;
                    }
                    // A cannot-retry counts only in its turn, so it is repeated until it has an outcome.
                    client_seq >= next && (!is_due || debt.kind == SendAttempt::CannotRetry)
                });
                if bounced
                    .first_key_value()
                    .is_some_and(|(&lowest, _)| lowest <= next)
                {
                    self.due.extend(std::mem::take(bounced).into_values());
                    resumed(session);
                }
                !(dropped.is_empty() && bounced.is_empty())
            });
    }

    /// Moves the debts that are to be paid now to a queue.
    #[inline]
    pub fn collect(&mut self, queue: &mut Vec<PendingHeader>) {
        queue.append(&mut self.overtaken);
        queue.append(&mut self.due);
    }
}
