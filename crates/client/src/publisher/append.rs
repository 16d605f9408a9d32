//! Finding out where batches are in the log: from their verdicts or, if only a resend was
//! acknowledged, by reading their stream.

use std::ops::ControlFlow;

use embarcadero_protocol::{
    Error, ErrorCode, GlobalSeq, Order, Refusal, Result, SessionId, StreamId, StreamScope,
    StreamSeq,
};

use super::core::PublisherCore;
use super::errors;
use super::outcomes::{BatchWithOutcome, CommittedSeqRange, OutcomeCell};
use crate::batch::Batch;
use crate::log::Log;
use crate::outbox::Outcome;
use crate::reader::{Delivery, Item, Level, ReaderBuilder};

/// Where a batch is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The batch's entry.
    pub global_seq: GlobalSeq,
    /// The number of the batch's first record in its stream. The other records follow it.
    pub stream_seq: StreamSeq,
    /// True if these are the numbers of an earlier batch with the same key, and nothing was
    /// appended.
    pub deduplicated: bool,
}

impl Receipt {
    /// The receipt for a committed batch, if its verdict said where the batch is.
    pub(super) fn from_outcome(outcome: Outcome) -> Option<Self> {
        let Outcome::Committed { at, deduplicated } = outcome else {
            return None;
        };
        let (global_seq, stream_seq) = at?;
        Some(Self {
            global_seq,
            stream_seq,
            deduplicated,
        })
    }
}

/// A batch that `append` has sent, and whose outcome it waits for.
pub struct PendingAppend {
    outcome: OutcomeCell,
    stream: StreamId,
    /// The batch cannot lie before this entry.
    earliest_entry: u64,
}

impl PendingAppend {
    /// Sends the batch, or returns `None` if there is no room now.
    pub fn try_begin(core: &mut PublisherCore, batch: &Batch) -> Result<Option<Self>> {
        if core.session.order() == Order::AtMostOnce {
            return Err(errors::no_acknowledgements());
        }
        let id = match core.try_send_batch(batch) {
            Ok(Some(id)) => id,
            Ok(None) => return Ok(None),
            Err(error) => return Err(earlier_refusal_error(core).unwrap_or(error)),
        };
        let session = &mut core.session;
        let pending = Self {
            outcome: session.outcomes.subscribe(id),
            stream: batch
                .stream
                .map_or(session.own_stream(), |stream| stream.id),
            earliest_entry: session.last_outcome_entry.max(session.opened_at),
        };
        core.write_unsent();
        Ok(Some(pending))
    }

    /// Returns the batch's outcome once there is one, and spins up to `spins` times for it. Any
    /// outcome but a commit is an error.
    pub fn try_finish(
        &self,
        core: &mut PublisherCore,
        spins: u32,
    ) -> Result<Option<BatchWithOutcome>> {
        if self.outcome.get().is_none() {
            core.advance_after_spin(spins);
        }
        let Some(&settled) = self.outcome.get() else {
            return Ok(None);
        };
        let failure = || core.require_alive().err();
        let error = match settled.report.outcome {
            Outcome::Committed { .. } => return Ok(Some(settled)),
            Outcome::Lost => Some(errors::lost(1)),
            Outcome::Refused if core.session.config.stops_on_refusal => {
                failure().or(settled.report.error())
            }
            Outcome::Refused => settled.report.error(),
            Outcome::Unknown => failure().filter(|error| error.code() == ErrorCode::OutcomeUnknown),
            Outcome::Invalidated => earlier_refusal_error(core).or_else(failure),
        };
        Err(error.unwrap_or_else(|| errors::unknown_outcomes(1)))
    }

    /// Reads the stream to find a batch of which only a resend was acknowledged.
    pub fn find_in_log(&self, log: &Log, settled: BatchWithOutcome) -> Result<Receipt> {
        let mut found = None;
        let scanned = scan_stream(log, self.stream, self.earliest_entry, |batch| {
            found = receipt_if_same(batch, &settled);
            found.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        });
        found.ok_or_else(|| not_found(scanned.err()))
    }

    /// The async form of [`find_in_log`](Self::find_in_log).
    pub async fn find_in_log_async(&self, log: &Log, settled: BatchWithOutcome) -> Result<Receipt> {
        let failed = |error| not_found(Some(error));
        let reader = stream_reader(log, self.stream, self.earliest_entry);
        let mut reader = reader.open_async().await.map_err(failed)?;
        while let Some(item) = reader.next_item_async().await.map_err(failed)? {
            if let Item::Batch(batch) = item
                && let Some(receipt) = receipt_if_same(&batch, &settled)
            {
                return Ok(receipt);
            }
        }
        Err(not_found(None))
    }
}

fn receipt_if_same(batch: &Delivery, settled: &BatchWithOutcome) -> Option<Receipt> {
    let is_same = batch.session == settled.session && batch.client_seq == settled.client_seq;
    is_same.then_some(Receipt {
        global_seq: batch.global_seq,
        stream_seq: batch.stream_seq,
        deduplicated: false,
    })
}

/// The error for a committed batch that a read has not found, perhaps because the read has failed.
fn not_found(read_error: Option<Error>) -> Error {
    let mut why = "the batch is committed, but cannot be found in its stream".to_owned();
    if let Some(error) = read_error {
        why = format!("{why}: {error}");
    }
    Error::new(ErrorCode::OutcomeUnknown, why)
        .with_help("if the batch has a key, appending it again is safe, and says where it is")
}

/// If a refusal has ended the session, returns an error that the caller of a later `append` cannot
/// mistake for the refusal of its own batch.
fn earlier_refusal_error(core: &PublisherCore) -> Option<Error> {
    let failure = core.require_alive().err()?;
    let end = core.session.outbox.end();
    if !end.is_some_and(Refusal::is_from_stream_rules) {
        return None;
    }
    let why = format!("an earlier batch was refused with {failure}");
    let error = Error::new(ErrorCode::SessionInvalidated, why);
    Some(error.with_number(core.totals().last_committed.0))
}

/// A search for the first and last of a publisher's records in its own stream. It copies what it
/// needs from the core, so that it can read the log without the publisher's lock.
pub struct StreamSeqRangeSearch {
    log: Log,
    stream: StreamId,
    known: CommittedSeqRange,
    session: SessionId,
    /// False if an earlier session, which has expired, committed records too. The search
    /// recognizes only the batches of `session`.
    is_only_session: bool,
    opened_at: u64,
    last_known_entry: u64,
}

impl StreamSeqRangeSearch {
    pub fn new(core: &PublisherCore) -> Self {
        let session = &core.session;
        Self {
            log: core.log.clone(),
            stream: session.own_stream(),
            known: session.outcomes.seq_range,
            session: session.latest_session,
            is_only_session: session.outcomes.first_session == Some(session.latest_session),
            opened_at: session.opened_at,
            last_known_entry: session.outcomes.last_known_entry,
        }
    }

    pub fn first(&self) -> Option<StreamSeq> {
        let mut first = self.known.first();
        if self.known.is_first_in_doubt && self.is_only_session {
            // After an error the number just stays unknown.
            let _ = scan_stream(&self.log, self.stream, self.opened_at, |batch| {
                if batch.session != self.session {
                    return ControlFlow::Continue(());
                }
                first = Some(batch.stream_seq);
                ControlFlow::Break(())
            });
        }
        first
    }

    pub fn last(&self) -> Option<StreamSeq> {
        let mut last = self.known.last();
        if self.known.is_last_in_doubt {
            let from = self.last_known_entry.max(self.opened_at);
            let scanned = scan_stream(&self.log, self.stream, from, |batch| {
                if batch.session == self.session {
                    last = Some(batch.stream_seq.last_of(batch.records().count() as u32));
                }
                ControlFlow::Continue(())
            });
            if scanned.is_err() {
                return None;
            }
        }
        last
    }
}

/// Calls `visit` with each batch of a stream, from the entry `from` until `visit` breaks.
fn scan_stream(
    log: &Log,
    stream: StreamId,
    from: u64,
    mut visit: impl FnMut(&Delivery) -> ControlFlow<()>,
) -> Result<()> {
    let mut reader = stream_reader(log, stream, from).open()?;
    while let Some(item) = reader.next_item()? {
        if let Item::Batch(batch) = item
            && visit(&batch).is_break()
        {
            break;
        }
    }
    Ok(())
}

fn stream_reader(log: &Log, stream: StreamId, from: u64) -> ReaderBuilder {
    let reader = log.reader().with_scope(StreamScope::Stream(stream));
    reader.from_entry(from).level(Level::Ordered)
}
