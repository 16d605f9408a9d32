//! The batches that a load generator has yet to send or resend, because they were overtaken,
//! dropped or returned.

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
    /// Each dropped batch, with the time of its answer: after a retry request, or else after the
    /// resend timeout.
    dropped: BTreeMap<u64, (PendingHeader, MonotonicTime)>,
    returned: BTreeMap<u64, PendingHeader>,
}

#[derive(Default)]
pub struct ResendSchedule {
    /// Overtaken batches go with the next chunk, and so through another lane.
    pub overtaken: Vec<PendingHeader>,
    sessions: HashMap<SessionId, SessionResends>,
    due: Vec<PendingHeader>,
}

impl ResendSchedule {
    /// Records a dropped batch. `pending` is the header that the client will answer with.
    pub fn dropped(&mut self, pending: PendingHeader, timeout: MonotonicTime) {
        self.sessions
            .entry(pending.session)
            .or_default()
            .dropped
            .insert(pending.client_seq, (pending, timeout));
    }

    pub fn returned(&mut self, pending: PendingHeader) {
        self.sessions
            .entry(pending.session)
            .or_default()
            .returned
            .insert(pending.client_seq, pending);
    }

    /// Handles a retry request. Returns how many batches will now be resent because of the request,
    /// and not their timeout.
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
        let hasten = |(_, (pending, at)): (_, &mut (PendingHeader, MonotonicTime))| {
            let is_sooner = answer_at < std::mem::replace(at, answer_at.min(*at));
            u64::from(is_sooner && pending.kind == SendAttempt::Resend)
        };
        dropped.into_iter().flatten().map(hasten).sum()
    }

    pub fn forget(&mut self, session: SessionId) {
        self.sessions.remove(&session);
    }

    /// Finds the headers that are due. `next` gives a session's lowest number without an outcome.
    /// `resumed` is called for each session whose returned batches are being resent.
    pub fn review(
        &mut self,
        now: MonotonicTime,
        repeat: Duration,
        next: impl Fn(SessionId) -> u64,
        mut resumed: impl FnMut(SessionId),
    ) {
        self.sessions
            .retain(|&session, SessionResends { dropped, returned }| {
                let next = next(session);
                dropped.retain(|&client_seq, (pending, at)| {
                    let is_due = client_seq >= next && *at <= now;
                    if is_due {
                        self.due.push(*pending);
                        *at = now + repeat;
                    }
                    // A cannot-retry counts only in its turn, so it is repeated until it has an
                    // outcome.
                    client_seq >= next && (!is_due || pending.kind == SendAttempt::CannotRetry)
                });
                if returned
                    .first_key_value()
                    .is_some_and(|(&lowest, _)| lowest <= next)
                {
                    self.due.extend(std::mem::take(returned).into_values());
                    resumed(session);
                }
                !(dropped.is_empty() && returned.is_empty())
            });
    }

    /// Moves the headers that are due now to `queue`.
    #[inline]
    pub fn collect(&mut self, queue: &mut Vec<PendingHeader>) {
        queue.append(&mut self.overtaken);
        queue.append(&mut self.due);
    }
}
