//! The end of a session that spans brokers. Word of it may overtake the commit of an earlier batch, and
//! a copy that a broken connection carried is never answered. So the outbox hears of the end only
//! when every answer is in, and each batch that is still in doubt has been decided.

use embarcadero_protocol::{
    ClientSeq, Error, ErrorCode, GlobalSeq, MonotonicTime, Order, Refusal, SessionEndCause,
};

use super::TcpTransport;
use super::routing::{Standing, Stripe};
use crate::outbox::Outcome;
use crate::publisher::run::SessionState;

#[derive(Clone, Copy)]
pub struct Ending {
    refusal: Refusal,
    /// How far the session got, if any broker has said so.
    last: Option<ClientSeq>,
    entry: GlobalSeq,
    /// Whether the batches in doubt have been sent once more.
    has_asked: bool,
}

impl TcpTransport {
    pub(super) fn note_end(&mut self, refusal: Refusal, last: Option<ClientSeq>, entry: GlobalSeq) {
        let last = last.or(self.expired_after);
        if self
            .ending
            .is_none_or(|ending| ending.last.is_none() && last.is_some())
        {
            self.ending = Some(Ending {
                refusal,
                last,
                entry,
                has_asked: false,
            });
        }
    }

    pub(super) fn conclude(&mut self, run: &mut SessionState, now: MonotonicTime) {
        let owes = |stripe: &Stripe| stripe.owed > 0 && !stripe.is_stalled;
        let Some(ending) = self
            .ending
            .as_mut()
            .filter(|_| !self.stripes.iter().any(owes))
        else {
            return;
        };
        let (
            Ending {
                refusal,
                last,
                entry,
                ..
            },
            order,
        ) = (*ending, run.order());
        let is_plain = run.outbox.commits_a_prefix() && last.is_some();
        // A session that is invalidated or banned still repeats its outcomes, so it is worth asking.
        if !is_plain && refusal != Refusal::UnknownSession {
            // A broker that has stalled is no place to ask. It will answer or be hung up on, or another will come.
            if self.stripes.iter().any(|it| it.owed > 0)
                && !self.stripes.iter().any(Stripe::is_usable)
            {
                ending.has_asked = false;
                return;
            }
            if !std::mem::replace(&mut ending.has_asked, true) {
                let in_doubt = run
                    .outbox
                    .open_batches()
                    .filter(|(_, body)| body.unanswered > 0);
                let in_doubt: Vec<_> = in_doubt.map(|(id, _)| id).collect();
                for id in in_doubt.into_iter() {
                    run.outbox.missing(id);
                }
            }
            if run.outbox.next_resend().is_some() {
                return;
            }
        }
        let in_doubt = run
            .outbox
            .open_batches()
            .filter(|(_, body)| body.unanswered > 0);
        let decided = in_doubt.filter_map(|(id, _)| {
            match (order, last.map(|last| run.outbox.client_seq(id) <= last)) {
                (Order::Strict | Order::Gapped, Some(false)) => None,
                (_, Some(true)) if is_plain => Some((id, Outcome::SOMEWHERE)),
                _ => Some((id, Outcome::Unknown)),
            }
        });
        let decided: Vec<_> = decided.collect();
        for &(id, outcome) in decided.iter() {
            run.outbox.decide(id, outcome);
        }
        if let Some(last) = last.filter(|_| is_plain) {
            run.account.reinstate(run.outbox.id_of(last));
        }
        run.heard = run.heard.max(entry.0);
        self.ending = None;
        let last = last.unwrap_or_default();
        let is_unsure = decided.iter().any(|it| it.1 == Outcome::Unknown);
        if run.is_broken {
            run.outbox
                .close(Refusal::Ended(SessionEndCause::Invalidated), last);
        } else if is_unsure && order != Order::AtMostOnce
            || !matches!(refusal, Refusal::UnknownSession | Refusal::Ended(_))
        {
            run.outbox.close(refusal, last);
        } else {
            run.outbox.refused(run.outbox.next_id(), refusal, last);
        }
        self.start_afresh(run, now);
    }

    /// Another session may follow, and no answer for this one must be taken for its own.
    fn start_afresh(&mut self, run: &mut SessionState, now: MonotonicTime) {
        self.delayed.clear();
        self.expired_after = None;
        run.outbox
            .bodies()
            .for_each(|body| (body.carriers, body.unanswered) = (0, 0));
        for (index, stripe) in self.stripes.iter_mut().enumerate() {
            if stripe.owed > 0 {
                self.fleet.disconnect(
                    index,
                    Error::new(ErrorCode::NoServer, "it has fallen silent"),
                    now,
                );
                stripe.standing = Standing::Away;
            } else if stripe.standing != Standing::Away {
                stripe.standing = Standing::Greeted;
            }
        }
    }
}
