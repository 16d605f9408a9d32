//! What a publisher knows of its session, whichever transport carries that.

use embarcadero_protocol::{
    BatchHeader, Checkpoint, ClientPolicy, ClientSeq, Error, ErrorCode, GlobalSeq, Order, Refusal,
    SessionEndCause, SessionId, SessionTerms, StreamId,
};

use super::account::{Account, Report};
use super::link::{Body, Failure, Faults, InjectedFault, Transport};
use super::receipt::Claimed;
use crate::outbox::{BatchId, Outbox, Outcome};
use crate::streams::StreamAddress;

/// What a publisher asks for when it opens a session.
pub struct SessionConfig {
    pub client: Option<String>,
    pub terms: SessionTerms,
    /// Where the batches go that name no stream, unless that is the default one.
    pub stream: Option<StreamAddress>,
    /// Whether a refusal ends the session.
    pub stops: bool,
    /// Replaces the client's checkpoint there when the first session opens.
    pub checkpoint: Option<Checkpoint>,
    /// Whether a verdict counts only once it is on disk.
    pub durable: bool,
}

pub struct SessionState {
    pub charter: SessionConfig,
    pub policy: ClientPolicy,
    pub outbox: Outbox<Body>,
    pub account: Account,
    pub faults: Option<Faults>,
    /// The last session that was opened, even if it has ended.
    pub latest: SessionId,
    /// The entry that opened the session, and the last that has given the outbox an outcome.
    pub opened_at: u64,
    pub heard: u64,
    /// Outcomes that the outbox was given have been lost with their region.
    pub is_broken: bool,
    /// How far the client's session before the first of ours got.
    pub previous: Option<ClientSeq>,
    /// The last to be created of the streams that the publisher has used. A log that has it has them all.
    pub newest_stream: Option<StreamAddress>,
}

impl SessionState {
    pub fn new(
        charter: SessionConfig,
        policy: ClientPolicy,
        outbox: Outbox<Body>,
        account: Account,
        faults: Option<Faults>,
    ) -> Self {
        Self {
            newest_stream: charter.stream,
            charter,
            policy,
            outbox,
            account,
            faults,
            latest: SessionId::NONE,
            opened_at: 0,
            heard: 0,
            is_broken: false,
            previous: None,
        }
    }

    pub fn order(&self) -> Order {
        self.charter.terms.order
    }

    /// The publisher's own.
    #[inline]
    pub fn stream(&self) -> StreamId {
        self.charter
            .stream
            .map_or(StreamId::DEFAULT, |stream| stream.id)
    }

    /// The stream and the flags of a batch's next copy.
    #[inline]
    pub fn heading(&self) -> impl Fn(&Body) -> (StreamId, u8) + use<> {
        let own = self.stream();
        let stops = u8::from(self.charter.stops) * BatchHeader::STOP_ON_REFUSAL;
        move |body| {
            (
                body.stream.unwrap_or(own),
                body.shape.flags | stops | (u8::from(body.copies > 0) * BatchHeader::RESENT),
            )
        }
    }

    /// What is to become of one copy of a batch.
    #[inline]
    pub fn fate(&mut self, id: BatchId, copy: u32) -> InjectedFault {
        self.account.totals.resends += u64::from(copy > 0);
        self.faults
            .as_mut()
            .map_or(InjectedFault::Deliver, |faults| faults(id, copy))
    }

    pub fn opened(&mut self, session: SessionId, entry: GlobalSeq, previous: ClientSeq) {
        self.latest = session;
        self.opened_at = entry.0;
        self.charter.checkpoint = None;
        self.previous.get_or_insert(previous);
        self.outbox.on_opened(session);
    }

    /// Accounts for the batches that have their outcomes, oldest first.
    pub fn settle(&mut self, link: &mut dyn Transport) {
        let before = self.account.settled;
        while let Some((batch, outcome, mut body)) = self.outbox.pop_settled() {
            self.report(batch, body.records, body.stream, outcome);
            if outcome == Outcome::Invalidated || outcome == Outcome::Refused && self.charter.stops
            {
                link.reclaim(&mut body);
                self.account
                    .uncommitted
                    .push(body.to_batch(self.newest_stream));
            }
            link.retire(body);
        }
        if self.account.settled != before {
            self.account.confirm(link.durable());
        }
    }

    /// Accounts for the next batch.
    #[inline]
    pub fn report(
        &mut self,
        batch: BatchId,
        records: u32,
        stream: Option<StreamId>,
        outcome: Outcome,
    ) {
        let refusal = if outcome == Outcome::Refused {
            self.outbox.take_reason(batch)
        } else {
            None
        };
        let report = Report {
            batch,
            records,
            outcome,
            refusal,
        };
        let client_seq = self.outbox.client_seq(batch);
        let is_for_own_stream = stream.is_none_or(|stream| stream == self.stream());
        self.account.enter(
            Claimed {
                report,
                session: self.latest,
                client_seq,
            },
            is_for_own_stream,
            self.heard,
        );
    }

    /// The log has a new region, and the entries after `survivor` are gone.
    pub fn rewind(&mut self, link: &mut dyn Transport, survivor: u64) -> Result<(), Error> {
        self.settle(link);
        self.account.revoke(survivor);
        self.is_broken |= self.heard > survivor && self.order() != Order::AtMostOnce;
        self.heard = self.heard.min(survivor);
        if self.is_broken && self.outbox.session().is_none() {
            // It has expired, and another must not go on as if nothing had been lost.
            self.outbox
                .close(Refusal::Ended(SessionEndCause::Invalidated), ClientSeq(0));
        } else if self.opened_at > survivor {
            let why = "the log has been put back to before the session";
            return Err(Error::new(ErrorCode::SessionInvalidated, why));
        }
        Ok(())
    }

    /// Takes on the limits of a new server, unless a batch that is retained is over them.
    pub fn adopt(&mut self, policy: ClientPolicy) -> Result<(), Error> {
        self.policy = policy;
        self.charter.terms.window = self.charter.terms.window.min(policy.max_window);
        self.outbox.narrow(policy.max_window);
        self.outbox
            .bodies()
            .try_for_each(|body| check_size(&policy, body.shape.size as usize))
    }
}

#[inline]
pub fn check_size(policy: &ClientPolicy, size: usize) -> Result<(), Error> {
    if size > policy.max_batch() {
        Err(too_large("batch", size, policy.max_record))
    } else {
        Ok(())
    }
}

pub fn too_large(what: &str, size: usize, limit: u32) -> Error {
    Error::new(
        ErrorCode::TooLarge,
        format!("a {what} of {size} bytes is over the limit of {limit}"),
    )
    .with_help(super::TOO_LARGE_HELP)
    .with_number(limit.into())
}

/// Nobody can say how much of what the publisher has heard still stands.
pub fn lost_track(outcome: Outcome) -> Failure {
    let why = "the log has been repaired, replaced by a copy, or restarted too often, and may lack even what it has acknowledged";
    Failure(outcome, Error::new(ErrorCode::SessionInvalidated, why))
}
