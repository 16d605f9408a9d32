//! A publisher's state behind its lock: the batch being filled, and the session from one server to
//! the next. Nothing here blocks.

use std::time::Duration;

use embarcadero_protocol::records::LengthPrefix;
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Order, Result, SessionId};
use embarcadero_storage::history::inherited_entries::InheritedEntries;

use super::account::Totals;
use super::explain::{self, unknown_batches};
use super::filling::Filling;
use super::link::{Cargo, Failure, Transport};
use super::run::{SessionState, check_size, too_large};
use crate::outbox::{BatchId, Outcome};
use crate::streams::StreamAddress;
use crate::wrapping::BatchOptions;
use crate::{Batch, Log};

/// A publisher without its thread.
pub struct PublisherCore {
    pub(super) log: Log,
    pub(super) link: Box<dyn Transport>,
    pub(super) run: SessionState,
    filling: Filling,
    /// The last batch that was offered found no room.
    lacks_room: bool,
    failure: Option<Error>,
    closed: bool,
    /// That of the link's incarnation, as of the last look for news.
    ancestry: InheritedEntries,
    /// A later incarnation in which a batch's stream was looked up, and since when the batch has waited for it.
    awaited: Option<(u64, MonotonicTime)>,
    timeout: Duration,
}

impl PublisherCore {
    pub(super) fn new(
        log: Log,
        link: Box<dyn Transport>,
        run: SessionState,
        batch_size: usize,
        timeout: Duration,
    ) -> Self {
        let filling = Filling::new(batch_size.min(run.policy.max_batch()));
        Self {
            log,
            link,
            run,
            filling,
            lacks_room: false,
            failure: None,
            closed: false,
            ancestry: InheritedEntries::default(),
            awaited: None,
            timeout,
        }
    }

    /// The session, once it is open.
    pub fn session(&self) -> Option<SessionId> {
        self.run.outbox.session()
    }

    /// The batch that is the session's first, or will be.
    pub fn first_batch_of_session(&self) -> BatchId {
        self.run.outbox.id_of(embarcadero_protocol::ClientSeq(1))
    }

    /// What was handed back.
    pub fn take_uncommitted(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.run.account.uncommitted)
    }

    /// What has become of the batches so far.
    pub fn totals(&self) -> Totals {
        self.run.account.report_totals()
    }

    /// The error that has ended this publisher, if one has.
    #[inline]
    pub fn require_alive(&self) -> Result<()> {
        self.failure
            .as_ref()
            .map_or(Ok(()), |failure| Err(failure.clone()))
    }

    #[inline]
    pub(super) fn is_filling(&self) -> bool {
        !self.filling.is_empty()
    }

    /// Whether anything waits in this process for more to share its batch, or its write.
    #[inline]
    pub(super) fn lingers(&self) -> bool {
        self.is_filling() || self.link.has_unsent()
    }

    /// Whether anything is waiting for the sequencer.
    pub fn is_busy(&self) -> bool {
        self.failure.is_none()
            && (self.is_filling()
                || !self.run.outbox.is_empty()
                || self.run.outbox.session().is_none()
                || self.link.is_resuming(&self.run))
    }

    /// The last batch that has been given a record.
    pub fn newest(&self) -> BatchId {
        BatchId(self.run.outbox.next_id().0 - u64::from(!self.is_filling()))
            .max(self.run.account.settled)
    }

    pub(super) fn is_settled(&self, through: BatchId) -> bool {
        self.run.account.settled >= through
    }

    /// Whether many more records are likely to need nothing but [`gather`](Self::gather).
    #[inline]
    pub(super) fn is_flooded(&self) -> bool {
        self.filling.is_flooded()
    }

    /// Adds a record to the batch being filled, if it is part of a flood and that is all there is to do.
    #[inline(always)]
    pub(super) fn gather(&mut self, record: &[u8]) -> Option<BatchId> {
        self.filling
            .gather(record)
            .then(|| self.run.outbox.next_id())
    }

    /// Adds a record to the batch being filled. That batch goes at once if no other is on its way,
    /// so batches are small when the log is idle and grow with the load.
    pub fn try_send(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        if let Some(id) = self.gather(record) {
            return Ok(Some(id));
        }
        self.require_alive()?;
        if !self.filling.takes(record) {
            return self.try_send_after_filling(record);
        }
        let id = self.run.outbox.next_id();
        let now = self.now();
        if !self.filling.add(record, now)
            && (self.run.outbox.is_empty() || self.link.has_news(self.run.charter.durable))
        {
            self.catch_up(now);
        }
        Ok(Some(id))
    }

    #[inline(never)]
    fn try_send_after_filling(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        if !self.filling.could_take(record) {
            return Ok(self.try_claim(record.len())?.map(|_| self.commit(record)));
        }
        if self.try_seal()? {
            self.try_send(record)
        } else {
            Ok(None)
        }
    }

    /// Sends a batch, unless there is no room for it now.
    pub fn try_send_batch(&mut self, batch: &Batch) -> Result<Option<BatchId>> {
        if batch.is_empty() {
            return Err(Error::invalid("a batch needs a record"));
        }
        batch.check_setters()?;
        check_size(&self.run.policy, batch.size())?;
        if batch.options.checkpoint.is_some() {
            self.require_checkpoints()?;
        }
        if !(self.try_seal()? && self.try_reserve(batch.size(), &batch.options)) {
            return Ok(None);
        }
        if let Some(stream) = &batch.stream
            && !self.is_known(stream)
            && !self.try_admit(stream)?
        {
            return Ok(None);
        }
        let stream = batch.stream.map(|stream| stream.id);
        Ok(Some(self.send(Cargo {
            stream,
            records: batch.records,
            tail: &batch.framed,
        })))
    }

    /// True if the stream is in the log because the newest that the publisher has used is.
    #[inline]
    fn is_known(&self, stream: &StreamAddress) -> bool {
        self.run.newest_stream.as_ref().is_some_and(|newest| {
            stream.log == newest.log
                && stream.incarnation == newest.incarnation
                && !stream.is_newer_than(newest)
        })
    }

    /// Checks that a stream's number means the same stream in the link's incarnation. Returns false
    /// while the link may have yet to notice the restart after which the stream was looked up.
    fn try_admit(&mut self, stream: &StreamAddress) -> Result<bool> {
        if let Err(error) = stream.require_in(&self.ancestry) {
            let current = self.ancestry.identity;
            if stream.log != current.log || stream.incarnation < current.incarnation {
                return Err(error);
            }
            let now = self.now();
            self.awaited
                .take_if(|(incarnation, _)| *incarnation != stream.incarnation);
            let (_, since) = *self.awaited.get_or_insert((stream.incarnation, now));
            return if now.since(since) < self.timeout {
                Ok(false)
            } else {
                Err(error)
            };
        }
        if self
            .run
            .newest_stream
            .is_none_or(|newest| !newest.is_newer_than(stream))
        {
            self.run.newest_stream = Some(*stream);
        }
        Ok(true)
    }

    pub(super) fn require_checkpoints(&self) -> Result<()> {
        if self.run.charter.client.is_none() {
            return Err(Error::invalid("only a named client has a checkpoint"));
        }
        self.run
            .policy
            .has_journal
            .then_some(())
            .ok_or_else(|| embarcadero_protocol::admin::no_journal("it keeps no checkpoints"))
    }

    /// Reserves a batch of one record, and returns where in it the record goes.
    pub(super) fn try_claim(&mut self, len: usize) -> Result<Option<usize>> {
        if len > self.run.policy.max_record as usize {
            return Err(too_large("record", len, self.run.policy.max_record));
        }
        let prefix = LengthPrefix::new(len as u32);
        let prefix = prefix.as_bytes();
        if !(self.try_seal()? && self.try_reserve(prefix.len() + len, &BatchOptions::NONE)) {
            return Ok(None);
        }
        self.link.framed()[..prefix.len()].copy_from_slice(prefix);
        Ok(Some(prefix.len()))
    }

    /// Sends the record that is claimed. It is in place, but for this `tail`.
    pub(super) fn commit(&mut self, tail: &[u8]) -> BatchId {
        self.send(Cargo {
            stream: None,
            records: 1,
            tail,
        })
    }

    /// Hands back a record that could not be sent, and ends the publisher with `error` if nothing else has.
    pub(super) fn hand_back(&mut self, record: &[u8], error: Error) -> BatchId {
        if self.failure.is_none() {
            self.fail(Failure(Outcome::Unknown, error));
        }
        let id = BatchId(self.newest().0 + 1);
        self.run.report(id, 1, None, Outcome::Invalidated);
        let mut batch = Batch::new();
        batch.push(record);
        self.run.account.uncommitted.push(batch);
        id
    }

    fn send(&mut self, cargo: Cargo) -> BatchId {
        let now = self.now();
        self.link.send(&mut self.run, cargo, now)
    }

    /// Sends the batch being filled, however small, and says whether nothing is left of it.
    pub fn try_seal(&mut self) -> Result<bool> {
        let now = self.now();
        self.catch_up(now);
        self.require_alive()?;
        self.seal(now);
        Ok(!self.is_filling())
    }

    /// Writes out what has been sent, without waiting for more to share the write.
    pub(super) fn push(&mut self) {
        if self.link.has_unsent() {
            self.advance();
        }
    }

    fn seal(&mut self, now: MonotonicTime) {
        self.filling.watch();
        if self.is_filling()
            && self.try_reserve(self.filling.cargo().tail.len(), &BatchOptions::NONE)
        {
            self.link.send(&mut self.run, self.filling.cargo(), now);
            self.filling.clear();
        }
    }

    fn try_reserve(&mut self, size: usize, wrapping: &BatchOptions) -> bool {
        self.lacks_room =
            !(self.run.outbox.has_room(size) && self.link.reserve(&self.run, size, wrapping));
        !self.lacks_room
    }

    /// Like [`advance`](Self::advance), but it spares a stream of sends most of its system calls.
    fn catch_up(&mut self, now: MonotonicTime) {
        if self.lacks_room || !self.link.is_fresh(now) {
            self.advance_at(now);
        } else if self.run.outbox.is_empty() {
            self.seal(now);
        }
    }

    /// Takes in what the sequencer has said, and does what follows from it.
    pub fn advance(&mut self) {
        self.advance_at(self.now());
    }

    #[inline(never)]
    fn advance_at(&mut self, now: MonotonicTime) {
        if self.failure.is_some() {
            return;
        }
        if let Err(failure) = self.receive(now) {
            return self.fail(failure);
        }
        self.link.transmit(&mut self.run, now);
        if self.run.outbox.is_empty() {
            self.seal(now);
        }
    }

    fn receive(&mut self, now: MonotonicTime) -> Result<(), Failure> {
        let Self {
            log,
            link,
            run,
            ancestry,
            ..
        } = self;
        link.receive(run, now)?;
        run.settle(&mut **link);
        self.filling.narrow(run.policy.max_batch());
        if let Some(refusal) = run.outbox.end() {
            // One that has stopped at a refusal is still open.
            run.outbox
                .session()
                .filter(|_| !run.is_broken)
                .into_iter()
                .for_each(|session| link.close(session, now));
            return Err(Failure(
                Outcome::Invalidated,
                explain::ending(refusal, run.account.totals.last_committed, run.is_broken),
            ));
        }
        // This comes before the session opens, which would fence the client's last and replace a
        // checkpoint, and before any batch is sent again. A broken session commits nothing more.
        let identity = link.identity();
        if identity != ancestry.identity {
            *ancestry = log.known_history().inherited_by(identity);
            if let Some(stream) = run.newest_stream.filter(|_| !run.is_broken) {
                let has_sent = run.latest != SessionId::NONE;
                let outcome = if has_sent {
                    link.outcome_if_stopped()
                } else {
                    Outcome::Invalidated
                };
                stream
                    .require_in(ancestry)
                    .map_err(|error| Failure(outcome, error))?;
            }
        }
        // A new server may take less than the last did.
        check_size(&run.policy, self.filling.cargo().tail.len())
            .map_err(|error| Failure(link.outcome_if_stopped(), error))
    }

    /// Asks to end the session, once. If there is no room for that, or batches are still on their way,
    /// the server ends it when it finds the lanes without an owner, or when it expires.
    pub fn close(&mut self) {
        if let Some(session) = self
            .run
            .outbox
            .session()
            .filter(|_| self.run.outbox.is_empty() && !self.run.is_broken)
            && !std::mem::replace(&mut self.closed, true)
        {
            let now = self.now();
            self.link.close(session, now);
        }
    }

    /// Follows the log to its next server, or ends the publisher if what it waits for will never come.
    pub fn check_health(&mut self) {
        self.advance();
        if self.failure.is_none() {
            let now = self.now();
            let is_waiting = self.is_busy() || self.lacks_room;
            match self.link.check_health(&mut self.run, is_waiting, now) {
                Ok(false) => {}
                Ok(true) => self.advance_at(now),
                Err(failure) => self.fail(failure),
            }
        }
    }

    /// Gives the batches that are on their way their outcome, and lets go of the log.
    fn fail(&mut self, Failure(outcome, error): Failure) {
        self.run.outbox.abandon(outcome);
        self.run.settle(&mut *self.link);
        if self.is_filling() {
            let id = self.run.outbox.next_id();
            let batch = self.filling.take();
            self.run
                .report(id, batch.records, None, Outcome::Invalidated);
            self.run.account.uncommitted.push(batch);
        }
        self.failure = Some(match self.run.account.totals.unknown {
            0 => error,
            unknown
                if outcome == Outcome::Unknown && error.code() != ErrorCode::Unauthenticated =>
            {
                error.escalate(ErrorCode::OutcomeUnknown, unknown_batches(unknown))
            }
            _ if self.run.order() == Order::AtMostOnce => error,
            unknown => error.with_consequence(unknown_batches(unknown)),
        });
        self.link.let_go();
    }

    fn now(&self) -> MonotonicTime {
        self.log.clock().now()
    }
}
