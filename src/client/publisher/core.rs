//! A publisher's state behind its lock: the batch being filled, and the session from one server to
//! the next. Nothing here blocks.

use embarcadero_shm::{LaneWriter, Region};

use super::account::{Account, Report, Totals};
use super::link::{Body, Link};
use crate::client::Batch;
use crate::client::outbox::{BatchId, Outbox, Outcome};
use crate::client::watch::{News, Watch};
use crate::protocol::records::{self, Prefix};
use crate::protocol::{Checkpoint, ClientSeq, EndCause, Order, Policy, Refusal, Tick};
use crate::{Error, ErrorCode, Result};

/// A publisher without its thread.
pub struct Core {
    pub(super) link: Link,
    pub(super) outbox: Outbox<Body>,
    pub(super) account: Account,
    pub(super) watch: Watch,
    pub(super) policy: Policy,
    lanes: usize,
    /// The size at which `filling` is sent even though earlier batches are on their way.
    batch_size: usize,
    filling: Batch,
    /// The last batch that was offered found no room.
    lacks_room: bool,
    failure: Option<Error>,
    closed: bool,
}

/// What a [`Core`] is made of.
pub struct Parts {
    pub link: Link,
    pub outbox: Outbox<Body>,
    pub account: Account,
    pub watch: Watch,
    pub batch_size: usize,
}

impl Core {
    pub(super) fn new(parts: Parts, region: &Region, lanes: Vec<LaneWriter>) -> Self {
        let Parts { mut link, outbox, account, watch, batch_size } = parts;
        let (policy, count) = (Policy::of(region), lanes.len());
        let batch_size = batch_size.min(policy.max_batch());
        let filling = Batch { framed: Vec::with_capacity(batch_size), ..Batch::new() };
        link.attach(region, lanes);
        Self {
            link,
            outbox,
            account,
            watch,
            policy,
            lanes: count,
            batch_size,
            filling,
            lacks_room: false,
            failure: None,
            closed: false,
        }
    }

    /// The session, once it is open.
    pub fn session(&self) -> Option<crate::SessionId> {
        self.outbox.session()
    }

    /// What was handed back.
    pub fn take_uncommitted(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.account.uncommitted)
    }

    /// What has become of the batches so far.
    pub fn totals(&self) -> Totals {
        Totals { resends: self.link.resends, ..self.account.totals }
    }

    /// The error that has ended this publisher, if one has.
    #[inline]
    pub fn alive(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    #[inline]
    pub(super) fn is_filling(&self) -> bool {
        !self.filling.is_empty()
    }

    /// Whether anything is waiting for the sequencer.
    pub fn is_busy(&self) -> bool {
        self.failure.is_none()
            && (self.is_filling()
                || !self.outbox.is_empty()
                || self.outbox.session().is_none()
                || self.is_resuming())
    }

    fn is_resuming(&self) -> bool {
        self.outbox.is_suspended() && self.link.is_attached()
    }

    /// The last batch that has been given a record.
    pub fn newest(&self) -> BatchId {
        BatchId(self.outbox.next_id().0 - u64::from(!self.is_filling())).max(self.account.settled)
    }

    pub(super) fn is_settled(&self, through: BatchId) -> bool {
        self.account.settled >= through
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

    /// Sends a batch, unless there is no room for it now.
    pub fn try_send_batch(&mut self, batch: &Batch) -> Result<Option<BatchId>> {
        if batch.is_empty() {
            return Err(Error::invalid("a batch needs a record"));
        }
        if batch.size() > self.policy.max_batch() {
            return Err(too_large("batch", batch.size(), self.policy.max_record));
        }
        if batch.checkpoint.is_some() {
            self.require_checkpoints()?;
        }
        if !(self.try_seal()? && self.try_reserve(batch.size(), batch.checkpoint.as_ref())) {
            return Ok(None);
        }
        self.link.framed().copy_from_slice(&batch.framed);
        Ok(Some(self.commit(batch.records)))
    }

    pub(super) fn require_checkpoints(&self) -> Result<()> {
        if !self.link.is_named() {
            return Err(Error::invalid("only a named client has a checkpoint"));
        }
        self.policy
            .journal
            .then_some(())
            .ok_or_else(|| crate::client::no_journal("it keeps no checkpoints"))
    }

    /// Reserves a batch of one record in a lane, and returns where in it the record goes.
    pub(super) fn try_claim(&mut self, len: usize) -> Result<Option<usize>> {
        if len > self.policy.max_record as usize {
            return Err(too_large("record", len, self.policy.max_record));
        }
        let prefix = Prefix::new(len as u32);
        let prefix = prefix.as_bytes();
        if !(self.try_seal()? && self.try_reserve(prefix.len() + len, None)) {
            return Ok(None);
        }
        self.link.framed()[..prefix.len()].copy_from_slice(prefix);
        Ok(Some(prefix.len()))
    }

    /// Sends the batch that is reserved.
    pub(super) fn commit(&mut self, records: u32) -> BatchId {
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
        if self.is_filling() && self.try_reserve(self.filling.size(), None) {
            self.link.framed().copy_from_slice(&self.filling.framed);
            self.commit(self.filling.records);
            self.filling.clear();
        }
    }

    fn try_reserve(&mut self, size: usize, checkpoint: Option<&Checkpoint>) -> bool {
        self.lacks_room = !(self.outbox.has_room(size) && self.link.reserve(size, checkpoint));
        !self.lacks_room
    }

    /// Takes in what the sequencer has said, and does what follows from it.
    #[inline(never)]
    pub fn advance(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let now = self.now();
        self.link.receive(&mut self.outbox, now);
        self.settle();
        if let Some(refusal) = self.outbox.end() {
            let error = explain(refusal, self.account.totals.last_committed, self.link.is_broken);
            return self.fail(Outcome::Invalidated, error);
        }
        if (self.outbox.session().is_none() || self.outbox.is_suspended()) && self.link.is_quiet() {
            self.link.open(self.outbox.session());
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
        if let Some(session) =
            self.outbox.session().filter(|_| self.outbox.is_empty() && !self.link.is_broken)
            && !std::mem::replace(&mut self.closed, true)
        {
            self.link.close(session);
        }
    }

    /// Follows the log to its next server, or ends the publisher if what it waits for will never come.
    pub fn check_health(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let now = self.now();
        match self.watch.check(self.is_busy() || self.lacks_room) {
            Some(News::Moved { next, survivor, is_exact: true }) => {
                self.follow(next.as_ref(), survivor)
            }
            Some(News::Moved { .. }) => {
                let why = "the log has been repaired, or restarted too often, since this publisher last saw it";
                let outcome =
                    if self.link.is_attached() { Outcome::Unknown } else { Outcome::Invalidated };
                self.fail(outcome, Error::new(ErrorCode::SessionInvalidated, why));
            }
            Some(News::Failed { error, is_final }) => {
                self.link.receive(&mut self.outbox, now);
                self.fail(if is_final { Outcome::Invalidated } else { Outcome::Unknown }, error);
            }
            None if self.link.is_quarantined() => {
                let why = "the server found garbage in this publisher's lane, and ignores it";
                self.link.receive(&mut self.outbox, now);
                self.fail(Outcome::Unknown, Error::new(ErrorCode::SessionInvalidated, why));
            }
            None => return,
        }
        self.advance();
    }

    fn follow(&mut self, next: Option<&Region>, survivor: u64) {
        let now = self.now();
        self.link.detach(&mut self.outbox, survivor, now);
        self.settle();
        self.account.revoke(survivor);
        self.link.is_broken |= self.link.heard > survivor && self.link.order() != Order::AtMostOnce;
        self.link.heard = self.link.heard.min(survivor);
        if self.link.is_broken && self.outbox.session().is_none() {
            // It has expired, and another must not go on as if nothing had been lost.
            return self.outbox.close(Refusal::Ended(EndCause::Invalidated), ClientSeq(0));
        }
        if self.link.opened_at > survivor {
            return self.fail(
                Outcome::Invalidated,
                Error::new(
                    ErrorCode::SessionInvalidated,
                    "the log has been put back to before the session",
                ),
            );
        }

        let Some(region) = next else { return };
        self.policy = Policy::of(region);
        self.batch_size = self.batch_size.min(self.policy.max_batch());
        let largest =
            self.outbox.bodies().map(|body| body.size).fold(self.filling.size(), usize::max);
        if largest > self.policy.max_batch() {
            return self
                .fail(Outcome::Invalidated, too_large("batch", largest, self.policy.max_record));
        }
        // Fewer lanes than before will do. With none, the watch tells us of the region again.
        let claims = std::iter::from_fn(|| region.claim_lane().ok().flatten());
        let lanes: Vec<_> = claims.take(self.lanes).collect();
        if !lanes.is_empty() {
            self.link.attach(region, lanes);
            self.watch.follow(region);
        }
    }

    /// Accounts for the batches that have their outcomes, oldest first.
    fn settle(&mut self) {
        let before = self.account.settled;
        while let Some((batch, outcome, body)) = self.outbox.pop() {
            self.account.enter(Report { batch, records: body.records, outcome }, self.link.heard);
            if outcome == Outcome::Invalidated {
                self.account.uncommitted.push(self.link.hand_back(body));
            }
        }
        if self.account.settled != before {
            self.account.confirm(self.link.durable());
        }
    }

    /// Gives the batches that are on their way this outcome, and lets go of the region.
    fn fail(&mut self, outcome: Outcome, error: Error) {
        self.outbox.abandon(outcome);
        self.settle();
        if self.is_filling() {
            let (batch, records) = (self.outbox.next_id(), self.filling.records);
            self.account.enter(Report { batch, records, outcome: Outcome::Invalidated }, 0);
            self.account.uncommitted.push(std::mem::take(&mut self.filling));
        }
        self.failure = Some(match self.account.totals.unknown {
            unknown @ 1.. if outcome == Outcome::Unknown => {
                error.recoded(ErrorCode::OutcomeUnknown, unknown_batches(unknown))
            }
            _ => error,
        });
        let now = self.now();
        self.link.detach(&mut self.outbox, 0, now);
        self.watch.let_go();
    }

    fn now(&self) -> Tick {
        self.watch.log().stopwatch.now()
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

pub fn explain(refusal: Refusal, BatchId(last): BatchId, is_broken: bool) -> Error {
    let (code, why, help) = match refusal {
        _ if is_broken => (
            ErrorCode::SessionInvalidated,
            "batches that were acknowledged as ordered have been lost with the region",
            Some("go on after the last batch committed, in a new session; `durable` prevents this"),
        ),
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
