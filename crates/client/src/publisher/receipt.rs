//! Sending one batch and waiting for its own outcome.

use std::sync::{Arc, OnceLock};

use embarcadero_io::BlockingPool;
use embarcadero_protocol::{
    ClientSeq, Error, ErrorCode, GlobalSeq, Order, ReadScope, Refusal, Result, SessionId, StreamId,
    StreamSeq,
};

use super::account::Report;
use super::{Publisher, PublisherCore, explain};
use crate::streams::StreamAddress;
use crate::{Batch, Delivery, Item, Level, Log, Outcome};

/// Where a batch is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Its entry.
    pub global_seq: GlobalSeq,
    /// Its first record's number in its stream. The others follow it.
    pub stream_seq: StreamSeq,
    /// Whether these are the numbers of an earlier batch with the same key, so that nothing was appended.
    pub deduplicated: bool,
}

/// A batch's outcome, with what it is known by in the log.
#[derive(Clone, Copy)]
pub struct Claimed {
    pub report: Report,
    pub session: SessionId,
    pub client_seq: ClientSeq,
}

/// Where that is left for whoever waits for it.
pub type Ticket = Arc<OnceLock<Claimed>>;

/// A batch that has been sent, to this stream, and cannot lie before the entry `after`.
struct Appending {
    ticket: Ticket,
    stream: StreamId,
    after: u64,
}

impl Appending {
    fn begin(core: &mut PublisherCore, batch: &Batch) -> Result<Option<Self>> {
        if core.run.order() == Order::AtMostOnce {
            return Err(Error::invalid("Order 0 has no acknowledgements"));
        }
        let sent = core
            .try_send_batch(batch)
            .map_err(|error| stopped_earlier(core).unwrap_or(error));
        let Some(id) = sent? else { return Ok(None) };
        let run = &mut core.run;
        let ticket = Ticket::default();
        run.account.tickets.push_back((id, ticket.clone()));
        let stream = batch
            .stream
            .map_or(run.stream(), |StreamAddress { id, .. }| id);
        let appending = Self {
            ticket,
            stream,
            after: run.heard.max(run.opened_at),
        };
        core.push();
        Ok(Some(appending))
    }

    /// Its outcome, once it has one. Any but a commit is an error.
    fn check(&self, core: &mut PublisherCore) -> Result<Option<Claimed>> {
        core.advance();
        let Some(&claimed) = self.ticket.get() else {
            return Ok(None);
        };
        let error = match claimed.report.outcome {
            Outcome::Committed { .. } => return Ok(Some(claimed)),
            Outcome::Lost => Some(explain::lost(1)),
            Outcome::Refused => core
                .require_alive()
                .err()
                .filter(|_| core.run.charter.stops)
                .or(claimed.report.error()),
            Outcome::Unknown => core
                .require_alive()
                .err()
                .filter(|it| it.code() == ErrorCode::OutcomeUnknown),
            Outcome::Invalidated => stopped_earlier(core).or(core.require_alive().err()),
        };
        Err(error.unwrap_or_else(|| explain::unknown(1)))
    }

    /// Finds a batch of which only a resend was acknowledged.
    fn look_up(
        &self,
        log: &Log,
        Claimed {
            session,
            client_seq,
            ..
        }: Claimed,
    ) -> Result<Receipt> {
        let is_it = |batch: &Delivery| (batch.session, batch.client_seq) == (session, client_seq);
        let mut found = None;
        let scanned = scan(log, self.stream, self.after, |batch| {
            let &Delivery {
                global_seq,
                stream_seq,
                ..
            } = batch;
            found = is_it(batch).then_some(Receipt {
                global_seq,
                stream_seq,
                deduplicated: false,
            });
            found.is_none()
        });
        found.ok_or_else(|| {
            let why = scanned
                .err()
                .map(|error| format!(": {error}"))
                .unwrap_or_default();
            Error::new(
                ErrorCode::OutcomeUnknown,
                format!("the batch is committed, but cannot be found in its stream{why}"),
            )
            .with_help("if it has a key, appending it again is safe, and says where it is")
        })
    }
}

/// If a refusal has ended the session: an error that no other batch can take for its own refusal.
fn stopped_earlier(core: &PublisherCore) -> Option<Error> {
    let ending = core.require_alive().err().filter(|_| {
        core.run
            .outbox
            .end()
            .is_some_and(Refusal::is_from_stream_rules)
    })?;
    let error = Error::new(
        ErrorCode::SessionInvalidated,
        format!("an earlier batch was refused with {ending}"),
    );
    Some(error.with_number(core.totals().last_committed.0))
}

impl Claimed {
    fn receipt(&self) -> Option<Receipt> {
        let Outcome::Committed { at, deduplicated } = self.report.outcome else {
            return None;
        };
        at.map(|(global_seq, stream_seq)| Receipt {
            global_seq,
            stream_seq,
            deduplicated,
        })
    }
}

/// Shows `each` a stream's batches from an entry on, for as long as it wants more.
fn scan(
    log: &Log,
    stream: StreamId,
    from: u64,
    mut each: impl FnMut(&Delivery) -> bool,
) -> Result<()> {
    let mut reader = log
        .reader()
        .with_scope(ReadScope::Stream(stream))
        .from_entry(from)
        .level(Level::Ordered)
        .open()?;
    while let Some(item) = reader.next_item()? {
        if matches!(item, Item::Batch(batch) if !each(&batch)) {
            break;
        }
    }
    Ok(())
}

impl Publisher {
    /// Sends a batch, waits for its own [acknowledgement](crate::PublisherBuilder::ack), and says where it
    /// is. A refusal is this call's error, and no [`flush`](Self::flush) repeats it unless it has
    /// [ended the session](crate::PublisherBuilder::stop_on_refusal). Later appends then get
    /// [`ErrorCode::SessionInvalidated`].
    ///
    /// Clones of a publisher can append at the same time. To keep many batches on their way from one
    /// thread, use [`send_batch`](Self::send_batch) and [`outcomes`](crate::PublisherBuilder::outcomes).
    pub fn append(&mut self, batch: &Batch) -> Result<Receipt> {
        let appending = self.block_on(|core| Appending::begin(core, batch))?;
        let claimed = self.block_on(|core| appending.check(core))?;
        claimed
            .receipt()
            .map_or_else(|| appending.look_up(&self.log(), claimed), Ok)
    }

    /// Like [`append`](Self::append). If it is dropped before it ends, the batch may have been sent.
    pub async fn append_async(&mut self, batch: &Batch) -> Result<Receipt> {
        let appending = self.until(|core| Appending::begin(core, batch)).await?;
        let claimed = self.until(|core| appending.check(core)).await?;
        match (claimed.receipt(), self.log()) {
            (Some(receipt), _) => Ok(receipt),
            (None, log) => BlockingPool::once(move || appending.look_up(&log, claimed)).await,
        }
    }

    fn log(&self) -> Log {
        self.tender.lock().core.log.clone()
    }

    /// The first and last of its records in its own stream. The answer to a resend has no numbers, so
    /// this may have to find them in the log.
    #[doc(hidden)]
    pub fn stream_seq_range(&self) -> (Option<StreamSeq>, Option<StreamSeq>) {
        let state = self.tender.lock();
        let run = &state.core.run;
        let log = state.core.log.clone();
        let session = run.latest;
        let stream = run.stream();
        let opened = run.opened_at;
        let placed = run.account.last_placed;
        let bounds = run.account.bounds;
        // The scans know only the latest session, and an earlier one may have expired.
        let is_only_session = run.account.first_session == Some(session);
        drop(state);
        let mut first = bounds.first();
        let mut last = bounds.last();
        if bounds.is_first_in_doubt && is_only_session {
            let _ = scan(&log, stream, opened, |batch| {
                first = (batch.session == session).then_some(batch.stream_seq);
                first.is_none()
            });
        }
        if bounds.is_last_in_doubt {
            let scanned = scan(&log, stream, placed.max(opened), |batch| {
                if batch.session == session {
                    last = Some(batch.stream_seq.last_of(batch.records().count() as u32));
                }
                true
            });
            last = last.filter(|_| scanned.is_ok());
        }
        (first, last)
    }
}
