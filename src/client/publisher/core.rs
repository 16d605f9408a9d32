//! A publisher's state behind its lock: the batch being filled, and the account of what was sent.
//! Nothing here blocks.

use std::sync::mpsc::Sender;
use std::time::Instant;

use super::link::{Body, Link};
use crate::client::Batch;
use crate::client::outbox::{BatchId, Outbox, Outcome};
use crate::client::watch::{Outage, Watch};
use crate::protocol::records::{self, Prefix};
use crate::protocol::{EndCause, Policy, Refusal, StreamSeq, Tick};
use crate::{Error, ErrorCode, Result};

/// One batch's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The batch.
    pub batch: BatchId,
    /// How many records it had.
    pub records: u32,
    /// What became of it.
    pub outcome: Outcome,
}

/// What has become of a publisher's batches so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Records committed.
    pub records: u64,
    /// The lowest of their stream numbers.
    pub first_seq: Option<StreamSeq>,
    /// The highest.
    pub last_seq: Option<StreamSeq>,
    /// The last batch committed, or zero.
    pub last_committed: BatchId,
    /// Batches declared lost.
    pub lost: u64,
    /// Batches that were refused while their session went on.
    pub refused: u64,
    /// Batches whose outcome nobody can know.
    pub unknown: u64,
    /// Copies sent beyond each batch's first.
    pub resends: u64,
}

pub struct Core {
    pub link: Link,
    pub outbox: Outbox<Body>,
    pub uncommitted: Vec<Batch>,
    policy: Policy,
    /// The size at which `filling` is sent even though earlier batches are on their way.
    batch_size: usize,
    filling: Batch,
    /// Every batch up to this one has been accounted for.
    settled: BatchId,
    totals: Totals,
    reports: Option<Sender<Report>>,
    failure: Option<Error>,
    closed: bool,
    watch: Watch,
    started: Instant,
}

impl Core {
    pub fn new(
        link: Link,
        outbox: Outbox<Body>,
        policy: Policy,
        batch_size: usize,
        reports: Option<Sender<Report>>,
        watch: Watch,
    ) -> Self {
        let batch_size = batch_size.min(policy.max_batch());
        Self {
            link,
            outbox,
            uncommitted: Vec::new(),
            policy,
            batch_size,
            filling: Batch { framed: Vec::with_capacity(batch_size), records: 0 },
            settled: BatchId(0),
            totals: Totals::default(),
            reports,
            failure: None,
            closed: false,
            watch,
            started: Instant::now(),
        }
    }

    pub fn totals(&self) -> Totals {
        Totals { resends: self.link.resends, ..self.totals }
    }

    /// The error that has ended this publisher, if one has.
    #[inline]
    pub fn alive(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    #[inline]
    pub fn is_filling(&self) -> bool {
        !self.filling.is_empty()
    }

    /// Whether anything is waiting for the sequencer.
    pub fn is_busy(&self) -> bool {
        self.failure.is_none()
            && (self.is_filling() || !self.outbox.is_empty() || self.outbox.session().is_none())
    }

    /// The last batch that has been given a record.
    pub fn newest(&self) -> BatchId {
        BatchId(self.outbox.next_id().0 - u64::from(!self.is_filling())).max(self.settled)
    }

    pub fn is_settled(&self, through: BatchId) -> bool {
        self.settled >= through
    }

    /// Adds a record to the batch being filled. That batch goes at once if no other is on its way,
    /// so batches are small when the log is idle and grow with the load.
    #[inline]
    pub fn try_send(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        self.alive()?;
        if self.filling.size() + records::MAX_PREFIX + record.len() > self.batch_size {
            return self.try_send_after_filling(record);
        }
        let id = self.outbox.next_id();
        self.filling.push(record);
        if self.outbox.is_empty() || self.link.has_news() {
            self.advance();
        }
        Ok(Some(id))
    }

    #[inline(never)]
    fn try_send_after_filling(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        if records::MAX_PREFIX + record.len() > self.batch_size {
            let Some(at) = self.try_claim(record.len())? else { return Ok(None) };
            self.link.framed()[at..].copy_from_slice(record);
            return Ok(Some(self.commit(1)));
        }
        if self.try_seal()? { self.try_send(record) } else { Ok(None) }
    }

    pub fn try_send_batch(&mut self, batch: &Batch) -> Result<Option<BatchId>> {
        if batch.is_empty() {
            return Err(Error::invalid("a batch needs a record"));
        }
        if batch.size() > self.policy.max_batch() {
            return Err(too_large("batch", batch.size(), self.policy.max_record));
        }
        if !(self.try_seal()? && self.try_reserve(batch.size())) {
            return Ok(None);
        }
        self.link.framed().copy_from_slice(&batch.framed);
        Ok(Some(self.commit(batch.records)))
    }

    /// Reserves a batch of one record in a lane, and returns where in it the record goes.
    pub fn try_claim(&mut self, len: usize) -> Result<Option<usize>> {
        if len > self.policy.max_record as usize {
            return Err(too_large("record", len, self.policy.max_record));
        }
        let prefix = Prefix::new(len as u32);
        let prefix = prefix.as_bytes();
        if !(self.try_seal()? && self.try_reserve(prefix.len() + len)) {
            return Ok(None);
        }
        self.link.framed()[..prefix.len()].copy_from_slice(prefix);
        Ok(Some(prefix.len()))
    }

    /// Sends the batch that is reserved.
    pub fn commit(&mut self, records: u32) -> BatchId {
        let now = self.now();
        self.link.send(&mut self.outbox, records, now)
    }

    /// Sends the batch being filled, however small, and says whether nothing is left of it.
    pub fn try_seal(&mut self) -> Result<bool> {
        self.advance();
        self.alive()?;
        self.seal();
        Ok(!self.is_filling())
    }

    fn seal(&mut self) {
        if self.is_filling() && self.try_reserve(self.filling.size()) {
            self.link.framed().copy_from_slice(&self.filling.framed);
            self.commit(self.filling.records);
            self.filling.clear();
        }
    }

    fn try_reserve(&mut self, size: usize) -> bool {
        self.outbox.has_room(size) && self.link.reserve(size)
    }

    /// Takes in what the sequencer has said, and does what follows from it.
    #[inline(never)]
    pub fn advance(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let now = self.now();
        self.link.receive(&mut self.outbox, now);
        self.account();
        if let Some(refusal) = self.outbox.end() {
            return self.fail(explain(refusal, self.totals.last_committed));
        }
        if self.outbox.session().is_none() && self.link.is_quiet() {
            self.link.open();
        }
        self.outbox.tick(now);
        self.link.run_errands(&mut self.outbox, now);
        if self.outbox.is_empty() {
            self.seal();
        }
    }

    /// Asks to end the session, once. If the lanes have no room for that, or batches are still on
    /// their way, the server ends it when it finds the lanes without an owner.
    pub fn close(&mut self) {
        if let Some(session) = self.outbox.session().filter(|_| self.outbox.is_empty())
            && !std::mem::replace(&mut self.closed, true)
        {
            self.link.close(session);
        }
    }

    /// Ends the publisher if what it waits for will never come.
    pub fn check_health(&mut self) {
        let (outcome, error) = match self.watch.check() {
            _ if self.failure.is_some() => return,
            // It has committed its last entry, and what is not in the log never will be.
            Some(outage @ (Outage::Stopped | Outage::Died)) => {
                (Outcome::Invalidated, outage.error())
            }
            Some(outage) => (Outcome::Unknown, outage.error()),
            None if self.link.is_quarantined() => {
                let why = "the server found garbage in this publisher's lane, and ignores it";
                (Outcome::Unknown, Error::new(ErrorCode::SessionInvalidated, why))
            }
            None => return,
        };
        let now = self.now();
        self.link.receive(&mut self.outbox, now);
        self.outbox.abandon(outcome);
        self.account();
        self.fail(match self.totals.unknown {
            0 => error,
            unknown => error.recoded(ErrorCode::OutcomeUnknown, unknown_batches(unknown)),
        });
    }

    /// Counts and reports the batches that have their outcomes, oldest first.
    fn account(&mut self) {
        while let Some((batch, outcome, body)) = self.outbox.pop() {
            let (records, totals) = (body.records, &mut self.totals);
            match outcome {
                Outcome::Committed { at } => {
                    totals.records += u64::from(records);
                    totals.last_committed = batch;
                    if let Some((_, first)) = at {
                        let last = StreamSeq(first.0 + u64::from(records) - 1);
                        totals.first_seq = Some(totals.first_seq.map_or(first, |it| it.min(first)));
                        totals.last_seq = totals.last_seq.max(Some(last));
                    }
                }
                Outcome::Refused => totals.refused += 1,
                Outcome::Lost => totals.lost += 1,
                Outcome::Unknown => totals.unknown += 1,
                Outcome::Invalidated => self.uncommitted.push(self.link.hand_back(body)),
            }
            self.report(Report { batch, records, outcome });
        }
    }

    fn fail(&mut self, error: Error) {
        if self.is_filling() {
            let (batch, records) = (self.outbox.next_id(), self.filling.records);
            self.report(Report { batch, records, outcome: Outcome::Invalidated });
            self.uncommitted.push(std::mem::take(&mut self.filling));
        }
        self.failure = Some(error);
    }

    fn report(&mut self, report: Report) {
        self.settled = report.batch;
        // The receiver is free to have lost interest.
        self.reports.take_if(|reports| reports.send(report).is_err());
    }

    fn now(&self) -> Tick {
        Tick(0) + self.started.elapsed()
    }
}

pub fn unknown_batches(count: u64) -> String {
    format!("{count} batches may or may not have been committed")
}

fn too_large(what: &str, size: usize, limit: u32) -> Error {
    Error::new(
        ErrorCode::TooLarge,
        format!("a {what} of {size} bytes is over the limit of {limit}"),
    )
    .with_help(super::TOO_LARGE_HELP)
    .with_number(limit.into())
}

pub fn explain(refusal: Refusal, BatchId(last): BatchId) -> Error {
    let (code, why, help) = match refusal {
        Refusal::UnknownStream | Refusal::AfterRefusal => {
            (ErrorCode::UnknownStream, "a batch was for a stream that does not exist", None)
        }
        Refusal::SequenceGap => (ErrorCode::SequenceGap, "a batch was outside the window", None),
        Refusal::TableFull => (
            ErrorCode::TableFull,
            "the server has no room for another session",
            Some("raise sessions.max, or forget old clients with `embarcadero client delete`"),
        ),
        Refusal::Malformed => {
            (ErrorCode::Invalid, "the server could not read the session's terms", None)
        }
        Refusal::Ended(EndCause::Fenced) => (
            ErrorCode::Fenced,
            "another publisher has opened this client's name",
            Some("give each publisher that runs at once a name of its own"),
        ),
        Refusal::Ended(EndCause::Deleted) => {
            (ErrorCode::Fenced, "this client has been deleted", None)
        }
        Refusal::Ended(EndCause::Banned) => (
            ErrorCode::Banned,
            "this client has lost too many batches",
            Some("wait for order4.ban to pass, or lift the ban with `embarcadero client delete`"),
        ),
        Refusal::Ended(EndCause::Invalidated) => (
            ErrorCode::SessionInvalidated,
            "a batch stayed missing",
            Some("send what was not committed in a new session"),
        ),
        Refusal::UnknownSession | Refusal::Ended(_) => {
            (ErrorCode::SessionInvalidated, "the server has ended the session", None)
        }
    };
    let error = match last {
        0 => Error::new(code, why),
        _ => Error::new(code, format!("{why}; the last batch committed is {last}")),
    };
    help.into_iter().fold(error.with_number(last), Error::with_help)
}
