//! [`PublisherSessionState`]: what a publisher knows of its session, whichever transport carries
//! it.

use embarcadero_protocol::{
    BatchHeader, Checkpoint, ClientSeq, Error, GlobalSeq, Order, Refusal, ServerPolicyForClients,
    SessionEndCause, SessionId, SessionOpenParameters, StreamId,
};

use super::errors;
use super::outcomes::{BatchWithOutcome, OutcomeTracker, Report};
use super::retained::{BatchStreams, OutgoingHeader, RetainedBatch};
use crate::outbox::{BatchId, Outbox, Outcome};
use crate::streams::VersionedStreamId;

/// What a publisher asks for when it opens a session.
pub struct SessionConfig {
    pub client: Option<String>,
    pub terms: SessionOpenParameters,
    /// The publisher's own stream, for batches that name none. `None` is the default stream.
    pub stream: Option<VersionedStreamId>,
    pub stops_on_refusal: bool,
    /// Replaces the client's checkpoint in the publisher's own stream when the first session opens.
    pub checkpoint: Option<Checkpoint>,
    /// True if a verdict counts only once its entry is on disk.
    pub durable: bool,
}

/// How a session that spans brokers ended.
pub struct SessionEnd {
    pub refusal: Refusal,
    /// The session's last batch in the log, if any broker has reported it.
    pub last: Option<ClientSeq>,
    /// The entry that the report of the end rests on.
    pub entry: GlobalSeq,
    /// The batches without an outcome that have an unanswered copy, which may be in the log.
    pub in_doubt: Vec<BatchId>,
}

/// A publisher's session: its terms, its batches in flight and their outcomes. An idle session
/// expires and is replaced when there is more to send, and this state carries over.
pub struct PublisherSessionState {
    pub config: SessionConfig,
    /// The current server's limits.
    pub policy: ServerPolicyForClients,
    pub outbox: Outbox<RetainedBatch>,
    pub outcomes: OutcomeTracker,
    /// The last session that was opened, even if it has ended.
    pub latest_session: SessionId,
    /// The entry that opened `latest_session`.
    pub opened_at: u64,
    /// The last entry that has given the outbox an outcome.
    pub last_outcome_entry: u64,
    /// True if outcomes that the outbox was given have been lost with their region.
    pub has_lost_outcomes: bool,
    /// True between the first report of the session's end and the last verdict. Resend timers do
    /// not run meanwhile.
    pub is_ending: bool,
    /// How far the client's session before this publisher's first session got.
    pub previous: Option<ClientSeq>,
    /// The most recently created of the streams that the publisher has used. A log that has this
    /// stream has all the others too.
    pub newest_stream: Option<VersionedStreamId>,
}

impl PublisherSessionState {
    pub fn new(
        config: SessionConfig,
        policy: ServerPolicyForClients,
        outbox: Outbox<RetainedBatch>,
        outcomes: OutcomeTracker,
    ) -> Self {
        Self {
            newest_stream: config.stream,
            config,
            policy,
            outbox,
            outcomes,
            latest_session: SessionId::NONE,
            opened_at: 0,
            last_outcome_entry: 0,
            has_lost_outcomes: false,
            is_ending: false,
            previous: None,
        }
    }

    pub fn order(&self) -> Order {
        self.config.terms.order
    }

    /// The stream of batches that name none.
    #[inline]
    pub fn own_stream(&self) -> StreamId {
        self.config
            .stream
            .map_or(StreamId::DEFAULT, |stream| stream.id)
    }

    /// The header for the next copy of a batch. The session must be open.
    #[inline]
    pub fn header_for(&self, id: BatchId, batch: &RetainedBatch) -> OutgoingHeader {
        let mut header = self.plain_header(id);
        header.stream = batch.stream.unwrap_or(header.stream);
        header.flags |= batch.layout.flags;
        if batch.copies_sent > 0 {
            header.flags |= BatchHeader::RESENT;
        }
        header
    }

    /// The header for the first copy of a batch that has no options, and goes to the publisher's
    /// own stream. The session must be open.
    #[inline]
    pub fn plain_header(&self, id: BatchId) -> OutgoingHeader {
        let flags = if self.config.stops_on_refusal {
            BatchHeader::STOP_ON_REFUSAL
        } else {
            0
        };
        let session = self.outbox.session();
        OutgoingHeader {
            batch: id,
            session: session.expect("batches are sent only in an open session"),
            client_seq: self.outbox.client_seq(id),
            stream: self.own_stream(),
            flags,
            needs_other_route: true,
        }
    }

    pub fn on_opened(&mut self, session: SessionId, entry: GlobalSeq, previous: ClientSeq) {
        self.latest_session = session;
        self.opened_at = entry.0;
        self.config.checkpoint = None;
        self.previous.get_or_insert(previous);
        self.outbox.on_opened(session);
    }

    /// Records that an outcome rests on the log's entries up to `entry`.
    #[inline]
    pub fn note_outcome_entry(&mut self, entry: GlobalSeq) {
        self.last_outcome_entry = self.last_outcome_entry.max(entry.0);
    }

    /// Counts and reports the outcome of the next batch in order.
    #[inline(always)]
    pub fn record_outcome(
        &mut self,
        batch: BatchId,
        records: u32,
        streams: BatchStreams,
        outcome: Outcome,
    ) {
        let refusal = if outcome == Outcome::Refused {
            self.outbox.take_refusal(batch)
        } else {
            None
        };
        let settled = BatchWithOutcome {
            report: Report {
                batch,
                records,
                outcome,
                refusal,
            },
            session: self.latest_session,
            client_seq: self.outbox.client_seq(batch),
        };
        let is_for_own_stream = match streams {
            BatchStreams::OwnStream => true,
            BatchStreams::Stream(stream) => stream == self.own_stream(),
            BatchStreams::SeveralStreams => false,
        };
        self.outcomes
            .record(settled, is_for_own_stream, self.last_outcome_entry);
    }

    /// Decides each batch that is in doubt, and then tells the outbox that the session has ended.
    pub fn on_ended(&mut self, end: SessionEnd) {
        let order = self.order();
        let commits_a_prefix = self.outbox.commits_a_prefix();
        let mut has_unknown = false;
        for id in end.in_doubt {
            let is_up_to_last = end.last.map(|last| self.outbox.client_seq(id) <= last);
            match (order, is_up_to_last) {
                // An ordered session never got this far, so the batch is not in the log.
                (Order::Strict | Order::Gapped, Some(false)) => {}
                (_, Some(true)) if commits_a_prefix => {
                    self.outbox.decide(id, Outcome::COMMITTED_SOMEWHERE);
                }
                _ => {
                    self.outbox.decide(id, Outcome::Unknown);
                    has_unknown = true;
                }
            }
        }
        if commits_a_prefix && let Some(last) = end.last {
            self.outcomes.reinstate(self.outbox.id_of(last));
        }
        self.note_outcome_entry(end.entry);
        self.is_ending = false;

        let last = end.last.unwrap_or_default();
        let may_be_replaced = matches!(end.refusal, Refusal::UnknownSession | Refusal::Ended(_))
            && (!has_unknown || order == Order::AtMostOnce);
        if self.has_lost_outcomes {
            self.outbox
                .close(Refusal::Ended(SessionEndCause::Invalidated), last);
        } else if may_be_replaced {
            self.outbox
                .on_refused(self.outbox.next_id(), end.refusal, last);
        } else {
            self.outbox.close(end.refusal, last);
        }
    }

    /// Takes back the commits after the entry `survivor`, which were lost with their region. Every
    /// outcome that can be recorded must have been recorded first.
    pub fn rewind(&mut self, survivor: u64) -> Result<(), Error> {
        self.outcomes.revoke_after(survivor);
        if self.last_outcome_entry > survivor && self.order() != Order::AtMostOnce {
            self.has_lost_outcomes = true;
        }
        self.last_outcome_entry = self.last_outcome_entry.min(survivor);
        self.is_ending = false;
        if self.has_lost_outcomes && self.outbox.session().is_none() {
            // The session has expired. A new one must not go on as if nothing had been lost.
            self.outbox
                .close(Refusal::Ended(SessionEndCause::Invalidated), ClientSeq(0));
        } else if self.opened_at > survivor {
            return Err(errors::rewound_before_session());
        }
        Ok(())
    }

    /// Adopts the limits of a new server. Fails if a retained batch exceeds them.
    pub fn adopt_policy(&mut self, policy: ServerPolicyForClients) -> Result<(), Error> {
        self.policy = policy;
        self.config.terms.window = self.config.terms.window.min(policy.max_window);
        self.outbox.limit_window(policy.max_window);
        for batch in self.outbox.batches_mut() {
            check_batch_size(&policy, batch.layout.records_len as usize)?;
        }
        Ok(())
    }
}

/// Fails if `records_len` bytes of framed records are too many for one batch.
#[inline]
pub fn check_batch_size(policy: &ServerPolicyForClients, records_len: usize) -> Result<(), Error> {
    if records_len > policy.max_batch() {
        return Err(errors::too_large("batch", records_len, policy.max_record));
    }
    Ok(())
}
