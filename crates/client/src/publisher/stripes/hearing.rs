//! What a publisher makes of what its brokers say, and of their silence.

use embarcadero_protocol::wire::BrokerFrame;
use embarcadero_protocol::{
    ClientSeq, Entry, Error, ErrorCode, GapCause, GlobalSeq, MonotonicTime, Order, Refusal,
    SessionEndCause, SessionNotice, Verdict,
};

use super::TcpTransport;
use super::routing::Standing;
use crate::outbox::{BatchId, Outcome};
use crate::publisher::link::Failure;
use crate::publisher::run::{SessionState, lost_track};
use crate::remote::PoolEvent;

/// Whatever was on its way may have been committed.
fn in_doubt(error: Error) -> Failure {
    Failure(Outcome::Unknown, error)
}

impl TcpTransport {
    pub(super) fn listen(
        &mut self,
        run: &mut SessionState,
        now: MonotonicTime,
    ) -> Result<(), Failure> {
        self.fleet.maintain(now);
        let changed = self.follow_changes(run);
        for index in self.fleet.brokers() {
            while self.stripes[index].standing != Standing::Away
                && let Some(frame) = self.fleet.next_frame(index, now)
            {
                self.hear(index, frame, run, now);
            }
            self.watch_silence(index, run, now);
        }
        changed.and_then(|()| self.follow_changes(run))?;
        self.conclude(run, now);
        Ok(())
    }

    pub(super) fn follow_changes(&mut self, run: &mut SessionState) -> Result<(), Failure> {
        while let Some(change) = self.fleet.next_event().map_err(in_doubt)? {
            match change {
                PoolEvent::Connected(index) => {
                    if self.fleet.policy().has_journal != run.policy.has_journal {
                        let why = "the brokers serve another log than when they were last asked";
                        return Err(in_doubt(Error::new(ErrorCode::NoServer, why)));
                    }
                    run.adopt(self.fleet.policy()).map_err(in_doubt)?;
                    self.stripes[index].standing = Standing::Greeted;
                }
                PoolEvent::Disconnected(index) => self.lose(index, run),
                PoolEvent::RegionReplaced {
                    is_exact: false, ..
                } => return Err(lost_track(Outcome::Unknown)),
                PoolEvent::RegionReplaced { survivor, .. } => {
                    run.rewind(self, survivor).map_err(in_doubt)?;
                    run.outbox.retract(|body| body.unanswered += 1);
                    self.ending = None;
                    self.expired_after = None;
                    self.next_request = 0;
                }
            }
        }
        Ok(())
    }

    pub(super) fn lose(&mut self, index: usize, run: &mut SessionState) {
        let stripe = &mut self.stripes[index];
        self.opening.has_strayed |= stripe.standing == Standing::Asking;
        stripe.standing = Standing::Away;
        stripe.owed = 0;
        stripe.is_stalled = false;
        self.miss_all_of(index, run);
        run.outbox
            .bodies()
            .for_each(|body| body.carriers &= !(1 << index));
    }

    /// Has the batches sent again that this broker carries, and no other that is heard from.
    fn miss_all_of(&self, index: usize, run: &mut SessionState) {
        let is_carried = |carriers: u64| {
            self.fleet
                .brokers()
                .any(|it| carriers >> it & 1 == 1 && self.stripes[it].is_usable())
        };
        let stranded = run
            .outbox
            .open_batches()
            .filter(|(_, body)| body.carriers >> index & 1 == 1 && !is_carried(body.carriers));
        let stranded: Vec<_> = stranded.map(|(id, _)| id).collect();
        for id in stranded.into_iter() {
            run.outbox.missing(id);
        }
    }

    fn watch_silence(&mut self, index: usize, run: &mut SessionState, now: MonotonicTime) {
        let is_silent = self.stripes[index].owed > 0
            && self.fleet.silent_for(index, now) > run.policy.resend_after;
        let is_new =
            !std::mem::replace(&mut self.stripes[index].is_stalled, is_silent) && is_silent;
        if is_new {
            self.stripes[index].bench(now);
        }
        // With no other way for a batch to go, or none that it may, there is nothing to do but wait.
        if is_new
            && run.order() != Order::AtMostOnce
            && self.stripes.iter().any(|it| it.is_usable())
        {
            self.miss_all_of(index, run);
        }
        if is_silent {
            self.fleet.disconnect_if_silent(index, now);
        }
    }

    fn hear(
        &mut self,
        index: usize,
        frame: std::ops::Range<usize>,
        run: &mut SessionState,
        now: MonotonicTime,
    ) {
        let frame = self.fleet.decode_frame(index, frame);
        let stripe = &mut self.stripes[index];
        if let BrokerFrame::Session { .. } | BrokerFrame::Verdict { .. } = frame {
            stripe.owed = stripe.owed.saturating_sub(1);
        }
        match (frame, stripe.standing, run.outbox.session()) {
            (
                BrokerFrame::Session {
                    entry,
                    verdict,
                    previous,
                    seed,
                },
                Standing::Asking,
                _,
            ) => {
                self.seed = seed;
                self.stripes[index].standing = self.hear_of_session(verdict, entry, previous, run);
            }
            (
                BrokerFrame::Verdict {
                    entry,
                    verdict,
                    client_seq,
                    original,
                },
                Standing::Joined,
                Some(_),
            ) if client_seq.0 > 0 => {
                let verdict = verdict.with_original(|| original.0);
                self.hear_verdict(
                    index,
                    run.outbox.id_of(client_seq),
                    verdict,
                    entry,
                    run,
                    now,
                );
            }
            (
                BrokerFrame::Retry {
                    serial,
                    first,
                    last,
                },
                Standing::Joined,
                Some(session),
            ) if serial >= self.next_request => {
                self.next_request = serial.saturating_add(1);
                self.blame(run.outbox.id_of(first), run, now);
                run.outbox.on_notice(SessionNotice::Retry {
                    session,
                    first,
                    last,
                });
            }
            (BrokerFrame::Gap { entry, first, last }, Standing::Joined, Some(session)) => {
                run.heard = run.heard.max(entry.0);
                run.outbox.on_notice(SessionNotice::Event(Entry::Gap {
                    session,
                    first,
                    last,
                    cause: GapCause::Timeout,
                }));
            }
            // An expired session is replaced only when there is something to send.
            (
                BrokerFrame::Ended {
                    verdict: Verdict::Refused(Refusal::Ended(SessionEndCause::Expired), last),
                    ..
                },
                ..,
            ) => self.expired_after = Some(last),
            (
                BrokerFrame::Ended {
                    entry,
                    verdict: Verdict::Refused(refusal, last),
                },
                Standing::Joined,
                Some(_),
            ) => {
                self.note_end(refusal, Some(last), entry);
            }
            _ => {}
        }
    }

    /// Once a batch has been sent another way too, nobody can tell which of those is slow.
    fn blame(&mut self, id: BatchId, run: &mut SessionState, now: MonotonicTime) {
        if let Some(body) = run
            .outbox
            .body_mut(id)
            .filter(|body| body.carriers.is_power_of_two())
        {
            self.stripes[body.carriers.trailing_zeros() as usize].bench(now);
        }
    }

    /// Returns the standing of the broker that has answered an open or a join.
    fn hear_of_session(
        &mut self,
        verdict: Verdict,
        entry: GlobalSeq,
        previous: ClientSeq,
        run: &mut SessionState,
    ) -> Standing {
        let opening = &mut self.opening;
        // A session of our own that never began hides how far the one before it got.
        let previous = if opening.has_strayed && previous.0 == 0 {
            opening.replaces.1
        } else {
            previous
        };
        match (verdict, run.outbox.session()) {
            (Verdict::Opened(session), None) => {
                opening.replaces = (session, ClientSeq(0));
                run.opened(session, entry, previous);
                Standing::Joined
            }
            (Verdict::NameTaken(latest), None) => {
                opening.replaces = (latest, previous);
                Standing::Greeted
            }
            (Verdict::Refused(refusal, last), None) => {
                run.outbox.close(refusal, last);
                Standing::Shunned
            }
            (Verdict::Refused(refusal, last), Some(_)) => {
                self.note_end(refusal, known(refusal, last), entry);
                if refusal == Refusal::UnknownSession {
                    Standing::Shunned
                } else {
                    Standing::Joined
                }
            }
            (Verdict::Noted, Some(_)) => Standing::Joined,
            _ => Standing::Shunned,
        }
    }

    fn hear_verdict(
        &mut self,
        index: usize,
        id: BatchId,
        verdict: Verdict,
        entry: GlobalSeq,
        run: &mut SessionState,
        now: MonotonicTime,
    ) {
        let Some(body) = run.outbox.body_mut(id) else {
            return;
        };
        body.carriers &= !(1 << index);
        body.unanswered = body.unanswered.saturating_sub(1);
        let is_carried = body.carriers != 0;
        match verdict {
            Verdict::Refused(refusal @ (Refusal::UnknownSession | Refusal::Ended(_)), last) => {
                return self.note_end(refusal, known(refusal, last), entry);
            }
            // The copy that is held may be in the lane of a broker that has died.
            Verdict::Pending if !is_carried => run.outbox.defer(id, now),
            Verdict::Returned(expected) => self.blame(run.outbox.id_of(expected), run, now),
            Verdict::Pending | Verdict::Noted => {}
            _ => {
                run.heard = run.heard.max(entry.0);
                self.fleet.note_intact_batch();
                self.stripes[index].credit();
            }
        }
        run.outbox.on_verdict(id, verdict, entry, now);
    }
}

/// The number in a refusal, unless the sequencer has forgotten how far the session got.
fn known(refusal: Refusal, last: ClientSeq) -> Option<ClientSeq> {
    let is_forgotten = matches!(
        refusal,
        Refusal::UnknownSession | Refusal::Ended(SessionEndCause::Fenced)
    ) && last.0 == 0;
    (!is_forgotten).then_some(last)
}
