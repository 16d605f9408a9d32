//! [`PublisherCore`]: the publisher without its lock and thread. Nothing here blocks.
//!
//! A record goes from [`PublisherCore::try_send`] into the [`RecordAccumulator`]. When that batch
//! is due, [`PublisherCore::send_accumulated`] has the transport `reserve` room for it, `seal` it
//! and `send` it. Those three methods are in `shm.rs` for lanes, and in `tcp.rs` for brokers. The
//! batch then stays in the session's outbox until [`PublisherCore::advance`] receives its verdict.

use std::time::Duration;

use embarcadero_protocol::admin::no_journal;
use embarcadero_protocol::atomic::AtomicParts;
use embarcadero_protocol::attributes::{NO_ATTRIBUTES, NewRecord};
use embarcadero_protocol::records::{RecordLengthPrefix, prefixed_len};
use embarcadero_protocol::{
    BatchHeader, ClientIdentity, ClientSeq, Error, ErrorCode, MonotonicTime, Order, Refusal,
    RegionIdentity, Result, SessionId, Verdict,
};
use embarcadero_storage::history::inherited_entries::InheritedEntriesByIncarnation;

use super::accumulator::{BurstAppender, RecordAccumulator};
use super::errors::{self, PublisherFailure};
use super::outcomes::Totals;
use super::retained::{BatchRef, BatchStreams, RetainedPayloadLocation};
use super::session::{PublisherSessionState, check_batch_size};
use super::transport::{
    SendResult, SessionControlRequest, Transport, TransportEvent, TransportStatus,
};
use crate::batch::{Batch, BatchOptions};
use crate::log::Log;
use crate::outbox::{BatchId, Outcome, ResendAction, TransportDeliveryGuarantee};
use crate::streams::VersionedStreamId;

/// A publisher's state machine. It drives a transport, and follows the log from one server to the
/// next. [`Publisher`](crate::Publisher) adds the lock, the waiting and a background thread.
pub struct PublisherCore {
    pub(super) log: Log,
    pub(super) transport: Box<dyn Transport>,
    pub(super) session: PublisherSessionState,
    accumulator: RecordAccumulator,
    /// A reused buffer for one record with its attributes.
    encoded_record: Vec<u8>,
    /// True if the last attempt to reserve room for a batch failed.
    lacks_room: bool,
    /// See [`TransportStatus::needs_clock`].
    needs_clock: bool,
    /// The time of the last poll of the transport.
    polled_at: MonotonicTime,
    failure: Option<Error>,
    has_sent_close: bool,
    /// The log and incarnation that the transport has reached. Both are zero until it has.
    identity: RegionIdentity,
    /// The entries that `identity` inherited from earlier incarnations, as of the last poll.
    inherited: InheritedEntriesByIncarnation,
    incarnation_wait: Option<StreamIncarnationWait>,
    timeout: Duration,
}

const WITH_ATTRIBUTES: BatchOptions = BatchOptions {
    has_attributes: true,
    ..BatchOptions::NONE
};

/// A batch is waiting for the transport to reach the incarnation in which the batch's stream was
/// looked up.
#[derive(Clone, Copy)]
struct StreamIncarnationWait {
    incarnation: u64,
    since: MonotonicTime,
}

/// Sending.
impl PublisherCore {
    pub(super) fn new(
        log: Log,
        transport: Box<dyn Transport>,
        identity: RegionIdentity,
        session: PublisherSessionState,
        batch_size: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            accumulator: RecordAccumulator::new(batch_size.min(session.policy.max_batch())),
            needs_clock: transport.status(&session).needs_clock,
            log,
            transport,
            session,
            encoded_record: Vec::new(),
            lacks_room: false,
            polled_at: MonotonicTime(0),
            failure: None,
            has_sent_close: false,
            identity,
            inherited: InheritedEntriesByIncarnation::default(),
            incarnation_wait: None,
            timeout,
        }
    }

    /// Adds a record to the batch being filled, or returns `None` if there is no room now. That
    /// batch is sent at once if no other is in flight, unless records arrive in a burst. So batches
    /// are small when the log is idle, and grow with the load.
    #[inline]
    pub fn try_send(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        match self.try_send_lone_record(record) {
            Some(id) => Ok(Some(id)),
            None => self.try_send_in_batch(record),
        }
    }

    /// The shortest way, for a small record of a publisher that has nothing else in flight.
    #[inline]
    fn try_send_lone_record(&mut self, record: &[u8]) -> Option<BatchId> {
        let may_send = self.can_send_without_poll()
            && self.session.outbox.has_room(record.len())
            && record.len() <= self.session.policy.max_record as usize;
        if !may_send {
            return None;
        }
        let id = self.session.outbox.next_id();
        let header = self.session.plain_header(id);
        let batch = self.transport.send_lone_record(&header, record)?;
        let payload_len = batch.payload_len;
        let guarantee = TransportDeliveryGuarantee::InLane;
        self.session
            .outbox
            .push_sent(batch, payload_len, guarantee, self.polled_at);
        Some(id)
    }

    #[inline(never)]
    fn try_send_in_batch(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        if self.can_send_without_poll()
            && let Some(id) = self.try_send_alone(record)?
        {
            return Ok(Some(id));
        }
        self.accumulator.revoke_appender();
        if self.accumulator.push_in_burst(record) {
            return Ok(Some(self.session.outbox.next_id()));
        }
        self.require_alive()?;
        if !self
            .accumulator
            .has_room_for(record.len() + NO_ATTRIBUTES.len())
        {
            return self.try_send_in_next_batch(record);
        }
        if self.accumulator.has_attributes {
            return Ok(Some(
                self.accumulate_with_attributes(&NewRecord::new(record)),
            ));
        }
        Ok(Some(self.accumulate(record)))
    }

    /// Like [`try_send`](Self::try_send), for a record that may have attributes.
    pub fn try_send_record(&mut self, record: &NewRecord) -> Result<Option<BatchId>> {
        if let Some(data) = record.plain_data() {
            return self.try_send(data);
        }
        let len = record.checked_len()?;
        let max_record = self.session.policy.max_record;
        if len > max_record as usize {
            return Err(errors::too_large("record", len, max_record));
        }
        self.accumulator.revoke_appender();
        if self.accumulator.push_record_in_burst(record) {
            return Ok(Some(self.session.outbox.next_id()));
        }
        self.require_alive()?;
        let can_join = self.accumulator.has_attributes && self.accumulator.has_room_for(len);
        if !(can_join || self.accumulator.is_empty() || self.try_send_accumulated()?) {
            return Ok(None);
        }
        if self.accumulator.has_room_for(len) {
            return Ok(Some(self.accumulate_with_attributes(record)));
        }
        if !self.try_reserve(prefixed_len(len), &WITH_ATTRIBUTES) {
            return Ok(None);
        }
        let mut batch = Batch::new();
        batch.push_record(record)?;
        Ok(Some(self.commit_claim(&batch.framed)))
    }

    /// The accumulator must have room for the record, and be empty or have attributes.
    fn accumulate_with_attributes(&mut self, record: &NewRecord) -> BatchId {
        let mut encoded = std::mem::take(&mut self.encoded_record);
        encoded.clear();
        record.encode(&mut encoded);
        self.accumulator.has_attributes = true;
        let id = self.accumulate(&encoded);
        self.encoded_record = encoded;
        id
    }

    /// Adds a record to the accumulator, which must have room, and sends the batch if that is due.
    #[inline]
    fn accumulate(&mut self, record: &[u8]) -> BatchId {
        let id = self.session.outbox.next_id();
        let now = self.now();
        let should_linger = self.accumulator.push(record, now);
        let durable = self.session.config.durable;
        if !should_linger
            && (self.session.outbox.is_empty() || self.transport.has_unread_verdict(durable))
        {
            self.advance_if_stale(now);
        }
        id
    }

    /// True if nothing waits to be sent or answered, so that a poll would only delay a new batch.
    /// If the session has ended meanwhile, the batch is refused and handed back.
    #[inline]
    fn can_send_without_poll(&self) -> bool {
        !self.needs_clock
            && !self.lacks_room
            && self.accumulator.is_empty()
            && self.session.outbox.is_empty()
            && self.session.outbox.session().is_some()
    }

    /// During a sustained burst, lets the caller add the next records to the batch being filled
    /// without calling the core. Any later call that needs the batch revokes the appender.
    #[inline]
    pub(super) fn burst_appender(&mut self) -> Option<BurstAppender> {
        self.accumulator
            .burst_appender(self.session.outbox.next_id())
    }

    /// Sends a record that does not fit into the batch being filled.
    #[inline(never)]
    fn try_send_in_next_batch(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        if !self.accumulator.could_hold(record) {
            self.try_send_alone(record)
        } else if self.try_send_accumulated()? {
            self.try_send(record)
        } else {
            Ok(None)
        }
    }

    /// Sends the batch being filled, however small. Returns true if the accumulator is then empty.
    #[inline]
    pub fn try_send_accumulated(&mut self) -> Result<bool> {
        if self.can_send_without_poll() {
            return Ok(true);
        }
        self.poll_and_send_accumulated()
    }

    fn poll_and_send_accumulated(&mut self) -> Result<bool> {
        self.accumulator.revoke_appender();
        let now = self.now();
        self.advance_if_stale(now);
        self.require_alive()?;
        self.send_accumulated(now);
        Ok(self.accumulator.is_empty())
    }

    /// Sends the batch being filled, if there is room for it and no appender is adding to it.
    fn send_accumulated(&mut self, now: MonotonicTime) {
        self.accumulator.leave_fast_path();
        let len = self.accumulator.buffer.len;
        if len > 0 && self.try_reserve(len, &self.accumulator.options()) {
            let batch = self.accumulator.as_batch();
            Self::send_reserved(&mut *self.transport, &mut self.session, batch, now);
            self.accumulator.clear();
        }
    }

    /// Reserves room in the session's window and in the transport.
    #[inline]
    fn try_reserve(&mut self, records_len: usize, options: &BatchOptions) -> bool {
        let is_reserved = self.session.outbox.has_room(records_len)
            && self.transport.reserve(&self.session, records_len, options);
        self.lacks_room = !is_reserved;
        is_reserved
    }

    /// Sends the first copy of the batch that room is reserved for, and retains the batch. It does
    /// not take `self`, because `batch` may borrow the accumulator.
    #[inline]
    fn send_reserved(
        transport: &mut dyn Transport,
        session: &mut PublisherSessionState,
        batch: BatchRef,
        now: MonotonicTime,
    ) -> BatchId {
        let id = session.outbox.next_id();
        let mut retained = transport.seal(batch);
        let header = session.header_for(id, &retained);
        let SendResult::Sent(guarantee) = transport.send(&header, &mut retained, now) else {
            unreachable!("a transport always sends the batch that it has just sealed");
        };
        retained.copies_sent = 1;
        let payload_len = retained.payload_len;
        session
            .outbox
            .push_sent(retained, payload_len, guarantee, now);
        id
    }

    /// Sends a batch that the program has built, or returns `None` if there is no room now.
    pub fn try_send_batch(&mut self, batch: &Batch) -> Result<Option<BatchId>> {
        if batch.is_empty() {
            return Err(Error::invalid("a batch needs a record"));
        }
        batch.check_setters()?;
        if batch.options.is_atomic {
            return self.try_send_atomic(batch);
        }
        check_batch_size(&self.session.policy, batch.size())?;
        if batch.options.checkpoint.is_some() {
            self.require_checkpoints()?;
        }
        if !(self.try_send_accumulated()? && self.try_reserve(batch.size(), &batch.options)) {
            return Ok(None);
        }
        if let Some(stream) = &batch.stream
            && !self.is_known_stream(stream)
            && !self.try_accept_stream(stream)?
        {
            return Ok(None);
        }
        let batch = BatchRef {
            stream: batch.stream.map(|stream| stream.id),
            records: batch.records,
            bytes_to_copy: &batch.framed,
        };
        let now = self.time_of_send();
        let id = Self::send_reserved(&mut *self.transport, &mut self.session, batch, now);
        Ok(Some(id))
    }

    /// Each part's payload gets the client's identity, since it becomes the payload of an entry.
    fn try_send_atomic(&mut self, batch: &Batch) -> Result<Option<BatchId>> {
        batch.check_parts()?;
        let mut parts = AtomicParts(&batch.framed);
        if parts.any(|part| part.header.flags & BatchHeader::CHECKPOINT != 0) {
            self.require_checkpoints()?;
        }
        if !self.try_send_accumulated()? {
            return Ok(None);
        }
        let identity = self.transport.client_identity(&self.session);
        let identity = identity.as_bytes();
        let unknown_len = ClientIdentity::UNKNOWN.as_bytes().len();
        let part_count = AtomicParts(&batch.framed).count();
        let size = batch.size() + part_count * (identity.len() - unknown_len);
        check_batch_size(&self.session.policy, size)?;
        if !self.try_reserve(size, &batch.options) {
            return Ok(None);
        }
        for stream in &batch.part_streams {
            if !self.is_known_stream(stream) && !self.try_accept_stream(stream)? {
                return Ok(None);
            }
        }
        let batch = BatchRef {
            stream: batch.stream.map(|stream| stream.id),
            records: batch.records,
            bytes_to_copy: &AtomicParts(&batch.framed).with_identity(identity),
        };
        let now = self.time_of_send();
        let id = Self::send_reserved(&mut *self.transport, &mut self.session, batch, now);
        Ok(Some(id))
    }

    /// True if `stream` must be in the log, because a stream at least as new is.
    #[inline]
    fn is_known_stream(&self, stream: &VersionedStreamId) -> bool {
        self.session.newest_stream.as_ref().is_some_and(|newest| {
            stream.log == newest.log
                && stream.incarnation == newest.incarnation
                && !stream.is_newer_than(newest)
        })
    }

    /// Checks that a stream's id means the same stream in the transport's incarnation. Returns
    /// false while the transport may have yet to notice the restart after which the stream was
    /// looked up.
    fn try_accept_stream(&mut self, stream: &VersionedStreamId) -> Result<bool> {
        if let Err(error) = stream.require_in(&self.inherited) {
            let current = self.inherited.identity;
            if stream.log != current.log || stream.incarnation < current.incarnation {
                return Err(error);
            }
            let now = self.now();
            let wait = match self.incarnation_wait {
                Some(wait) if wait.incarnation == stream.incarnation => wait,
                _ => StreamIncarnationWait {
                    incarnation: stream.incarnation,
                    since: now,
                },
            };
            self.incarnation_wait = Some(wait);
            return if now.since(wait.since) < self.timeout {
                Ok(false)
            } else {
                Err(error)
            };
        }
        let newest = &mut self.session.newest_stream;
        if newest.is_none_or(|newest| !newest.is_newer_than(stream)) {
            *newest = Some(*stream);
        }
        Ok(true)
    }

    /// Fails unless this publisher can have checkpoints.
    pub(super) fn require_checkpoints(&self) -> Result<()> {
        if self.session.config.client.is_none() {
            return Err(Error::invalid("only a named client has a checkpoint"));
        }
        if !self.session.policy.has_journal {
            return Err(no_journal("it keeps no checkpoints"));
        }
        Ok(())
    }

    /// Reserves a batch for one record of `len` bytes. Returns the record's offset in the
    /// transport's reserved records, or `None` if there is no room now.
    #[inline]
    pub(super) fn try_claim(&mut self, len: usize) -> Result<Option<usize>> {
        let max_record = self.session.policy.max_record;
        if len > max_record as usize {
            return Err(errors::too_large("record", len, max_record));
        }
        let prefix = RecordLengthPrefix::new(len as u32);
        let prefix = prefix.as_bytes();
        if !(self.try_send_accumulated()?
            && self.try_reserve(prefix.len() + len, &BatchOptions::NONE))
        {
            return Ok(None);
        }
        self.transport.reserved_records()[..prefix.len()].copy_from_slice(prefix);
        Ok(Some(prefix.len()))
    }

    /// Sends the claimed record. `tail` is the end of the record, and the rest is in place already.
    #[inline]
    pub(super) fn commit_claim(&mut self, tail: &[u8]) -> BatchId {
        let batch = BatchRef {
            stream: None,
            records: 1,
            bytes_to_copy: tail,
        };
        let now = self.time_of_send();
        Self::send_reserved(&mut *self.transport, &mut self.session, batch, now)
    }

    /// Sends a record as a batch of its own, or returns `None` if there is no room now.
    pub(super) fn try_send_alone(&mut self, record: &[u8]) -> Result<Option<BatchId>> {
        if self.try_claim(record.len())?.is_none() {
            return Ok(None);
        }
        Ok(Some(self.commit_claim(record)))
    }

    /// Like [`try_send_alone`](Self::try_send_alone), for a record that follows its length prefix
    /// in `framed`. A transport that keeps batches in buffers takes `framed` without a copy, and
    /// leaves another buffer in its place.
    pub(super) fn try_send_framed(&mut self, framed: &mut Vec<u8>) -> Result<Option<BatchId>> {
        check_batch_size(&self.session.policy, framed.len())?;
        if !(self.try_send_accumulated()? && self.try_reserve(framed.len(), &BatchOptions::NONE)) {
            return Ok(None);
        }
        let is_in_place = self.transport.exchange_reserved(framed);
        Ok(Some(self.commit_claim(if is_in_place {
            &[]
        } else {
            framed
        })))
    }

    /// Writes out the bytes that the transport has buffered, without waiting for more.
    pub(super) fn write_unsent(&mut self) {
        if self.transport.has_unsent() {
            self.advance();
        }
    }

    /// Asks to end the session, once. If there is no room for the request, or batches are still in
    /// flight, the server ends the session when it finds the lanes without an owner, or when the
    /// session expires.
    pub fn close(&mut self) {
        if let Some(session) = self.session.outbox.session()
            && self.session.outbox.is_empty()
            && !self.session.has_lost_outcomes
            && !self.has_sent_close
        {
            self.has_sent_close = true;
            let now = self.now();
            self.transport
                .send_control(SessionControlRequest::Close(session), now);
        }
    }
}

/// Receiving, resending and failing.
impl PublisherCore {
    /// Applies the sequencer's answers, and sends whatever has become due.
    pub fn advance(&mut self) {
        self.advance_at(self.now());
    }

    /// Like [`advance`](Self::advance), for a caller that waits for an outcome. If only one batch
    /// is in flight, this spins up to `spins` times for its commit, and then needs no clock and no
    /// poll.
    #[inline]
    pub(super) fn advance_after_spin(&mut self, spins: u32) {
        if !(self.accumulator.is_empty() && self.try_take_lone_commit(spins)) {
            self.advance();
        }
    }

    #[inline]
    fn try_take_lone_commit(&mut self, spins: u32) -> bool {
        let session = &mut self.session;
        if !session.outbox.has_only_batch_in_lane() {
            return false;
        }
        let durable = session.config.durable;
        let Some(commit) = self.transport.spin_for_commit(durable, spins) else {
            return false;
        };
        // A late verdict on another copy of an earlier batch says nothing new.
        let Some(batch) = session.outbox.pop_oldest_if(commit.batch) else {
            return false;
        };
        let outcome = Outcome::Committed {
            at: Some((commit.entry, commit.first)),
            deduplicated: false,
        };
        session.note_outcome_entry(commit.entry);
        session.record_outcome(commit.batch, batch.records, batch.streams(), outcome);
        session.outcomes.confirm_through(commit.durable);
        true
    }

    /// Like [`advance`](Self::advance), but does not poll again right after a poll. That spares a
    /// series of sends most of its system calls.
    fn advance_if_stale(&mut self, now: MonotonicTime) {
        if self.lacks_room || !self.transport.polled_recently(now) {
            self.advance_at(now);
        } else if self.session.outbox.is_empty() {
            self.send_accumulated(now);
        }
    }

    #[inline(never)]
    fn advance_at(&mut self, now: MonotonicTime) {
        if self.failure.is_some() {
            return;
        }
        self.polled_at = now;
        if let Err(failure) = self.receive(now) {
            return self.fail(failure);
        }
        self.send_resends(now);
        self.transport.flush(&self.session, now);
        if self.session.outbox.is_empty() {
            self.send_accumulated(now);
        }
    }

    /// Applies the transport's events, records the outcomes, and checks that the session can go on.
    fn receive(&mut self, now: MonotonicTime) -> Result<(), PublisherFailure> {
        while let Some(event) = self.transport.next_event(&self.session, now)? {
            self.apply(event, now)
                .map_err(|error| self.abandon_with(error))?;
        }
        self.record_outcomes();
        if let Some(refusal) = self.session.outbox.end() {
            return Err(self.finish_ended_session(refusal, now));
        }
        // This check comes before the session opens, which would fence the client's previous
        // session and replace a checkpoint, and before any batch is sent again.
        if self.identity != self.inherited.identity {
            self.check_streams_in_new_incarnation()?;
        }
        // A new server may have a lower limit than the previous server.
        if self.accumulator.capacity > self.session.policy.max_batch() {
            self.accumulator.limit_to(self.session.policy.max_batch());
            check_batch_size(&self.session.policy, self.accumulator.buffer.len)
                .map_err(|error| self.abandon_with(error))?;
        }
        Ok(())
    }

    #[inline]
    fn apply(&mut self, event: TransportEvent, now: MonotonicTime) -> Result<()> {
        let session = &mut self.session;
        match event {
            TransportEvent::Verdict {
                batch,
                verdict,
                entry,
            } => {
                // A lane reuses a payload's memory once the verdict has been read.
                let is_committed = matches!(
                    verdict,
                    Verdict::Committed(_) | Verdict::Refused(Refusal::Repeat(_), _)
                );
                if !is_committed && let Some(retained) = session.outbox.batch_mut(batch) {
                    self.transport.copy_out(retained);
                }
                if !matches!(
                    verdict,
                    Verdict::Pending | Verdict::Returned(_) | Verdict::Noted
                ) {
                    session.note_outcome_entry(entry);
                }
                session.outbox.on_verdict(batch, verdict, entry, now);
            }
            TransportEvent::Notice { notice, entry } => {
                session.note_outcome_entry(entry);
                session.outbox.on_notice(notice);
            }
            TransportEvent::Missing(batches) => {
                for batch in batches {
                    session.outbox.on_missing(batch);
                }
            }
            TransportEvent::Postponed(batch) => session.outbox.postpone(batch, now),
            TransportEvent::Connected { identity, policy } => {
                self.identity = identity;
                session.adopt_policy(policy)?;
            }
            TransportEvent::SessionOpened {
                session: id,
                entry,
                previous,
            } => session.on_opened(id, entry, previous),
            TransportEvent::OpenRefused { refusal, last } => session.outbox.close(refusal, last),
            TransportEvent::ResumeAnswered(verdict) => session
                .outbox
                .on_resume_answered(verdict, session.has_lost_outcomes),
            TransportEvent::SessionEnding => session.is_ending = true,
            TransportEvent::SessionEnded(end) => session.on_ended(end),
            TransportEvent::LeavingRegion { survivor } => {
                for retained in session.outbox.batches_mut() {
                    self.transport.copy_out(retained);
                }
                session.outbox.suspend();
                self.record_outcomes();
                self.session.rewind(survivor)?;
            }
            TransportEvent::BrokersChangedRegion { survivor } => {
                self.record_outcomes();
                self.session.rewind(survivor)?;
                self.session.outbox.retract_outcomes();
            }
        }
        Ok(())
    }

    /// Takes the batches that have outcomes out of the outbox, oldest first, and reports them.
    fn record_outcomes(&mut self) {
        let session = &mut self.session;
        let settled_before = session.outcomes.settled_through;
        while let Some((id, outcome, mut batch)) = session.outbox.pop_settled() {
            session.record_outcome(id, batch.records, batch.streams(), outcome);
            let is_handed_back = outcome == Outcome::Invalidated
                || (outcome == Outcome::Refused && session.config.stops_on_refusal);
            if is_handed_back {
                self.transport.copy_out(&mut batch);
                let uncommitted = batch.to_batch(session.newest_stream);
                session.outcomes.uncommitted.push(uncommitted);
            }
            if let RetainedPayloadLocation::Owned(buffer) = batch.payload {
                self.transport.release(id, buffer);
            }
        }
        if session.outcomes.settled_through != settled_before {
            session.outcomes.confirm_through(self.transport.durable());
        }
    }

    /// Sends the resends and `CannotRetry` requests that are due, while the transport has room.
    fn send_resends(&mut self, now: MonotonicTime) {
        if !self.session.is_ending {
            self.session.outbox.check_timers(now);
        }
        while let Some(resend) = self.session.outbox.next_resend() {
            let (ResendAction::Batch(id) | ResendAction::CannotRetry(id)) = resend;
            let session = &mut self.session;
            let batch = session.outbox.batch(id).expect("a resend is retained");
            let header = session.header_for(id, batch);
            let result = if resend == ResendAction::CannotRetry(id) {
                let request = SessionControlRequest::CannotRetry {
                    batch: id,
                    session: header.session,
                    client_seq: header.client_seq,
                };
                self.transport.send_control(request, now)
            } else {
                let batch = session.outbox.batch_mut(id).expect("a resend is retained");
                let result = self.transport.send(&header, batch, now);
                if let SendResult::Sent(_) = result {
                    batch.copies_sent += 1;
                    session.outcomes.count_resend();
                }
                result
            };
            let guarantee = match result {
                SendResult::Sent(guarantee) => guarantee,
                SendResult::AlreadyInFlight => TransportDeliveryGuarantee::InConnection,
                SendResult::NoRoom => return,
            };
            session.outbox.on_sent(id, guarantee, now);
        }
    }

    #[cold]
    fn finish_ended_session(&mut self, refusal: Refusal, now: MonotonicTime) -> PublisherFailure {
        let has_lost_outcomes = self.session.has_lost_outcomes;
        // A session that has stopped at a refusal is still open in the sequencer.
        if let Some(session) = self.session.outbox.session()
            && !has_lost_outcomes
        {
            self.transport
                .send_control(SessionControlRequest::Close(session), now);
        }
        let error = errors::session_ended(refusal, self.totals().last_committed, has_lost_outcomes);
        PublisherFailure::new(Outcome::Invalidated, error)
    }

    /// Fails unless the streams that the publisher has used exist in the new incarnation.
    #[cold]
    fn check_streams_in_new_incarnation(&mut self) -> Result<(), PublisherFailure> {
        self.inherited = self.log.known_history().inherited_by(self.identity);
        // A session that has lost outcomes commits nothing more, so its streams do not matter.
        if let Some(stream) = self.session.newest_stream
            && !self.session.has_lost_outcomes
            && let Err(error) = stream.require_in(&self.inherited)
        {
            let has_opened = self.session.latest_session != SessionId::NONE;
            return Err(if has_opened {
                self.abandon_with(error)
            } else {
                PublisherFailure::new(Outcome::Invalidated, error)
            });
        }
        Ok(())
    }

    /// The failure of a publisher that cannot go on with a new server.
    #[cold]
    fn abandon_with(&self, error: Error) -> PublisherFailure {
        PublisherFailure::new(self.transport_status().outcome_if_abandoned, error)
    }

    /// Follows the log to its next server, or ends the publisher if what it waits for will never
    /// come.
    pub fn check_health(&mut self) {
        self.advance();
        if self.failure.is_some() {
            return;
        }
        let now = self.now();
        let is_waiting = self.is_busy() || self.lacks_room;
        match self.transport.check_health(is_waiting, now) {
            Ok(false) => {}
            Ok(true) => self.advance_at(now),
            Err(failure) => self.fail(failure),
        }
    }

    /// Hands back a record that could not be sent. Ends the publisher with `error`, unless it has
    /// ended already.
    pub(super) fn hand_back(&mut self, record: &[u8], error: Error) -> BatchId {
        if self.failure.is_none() {
            self.fail(PublisherFailure::new(Outcome::Unknown, error));
        }
        let id = BatchId(self.newest_batch().0 + 1);
        let mut batch = Batch::new();
        batch.push(record);
        self.hand_back_unsent(id, batch);
        id
    }

    fn hand_back_unsent(&mut self, id: BatchId, batch: Batch) {
        self.session.record_outcome(
            id,
            batch.records,
            BatchStreams::OwnStream,
            Outcome::Invalidated,
        );
        self.session.outcomes.uncommitted.push(batch);
    }

    /// Ends the publisher: gives every batch its outcome, and disconnects the transport.
    fn fail(&mut self, PublisherFailure { outcome, error }: PublisherFailure) {
        self.session.outbox.abandon(outcome);
        self.record_outcomes();
        if !self.accumulator.is_empty() {
            let batch = self.accumulator.take();
            self.hand_back_unsent(self.session.outbox.next_id(), batch);
        }
        let unknown = self.totals().unknown;
        let consequence = errors::unknown_outcomes_text(unknown);
        self.failure = Some(if unknown == 0 {
            error
        } else if outcome == Outcome::Unknown && error.code() != ErrorCode::Unauthenticated {
            error.escalate(ErrorCode::OutcomeUnknown, consequence)
        } else if self.session.order() == Order::AtMostOnce {
            error
        } else {
            error.with_consequence(consequence)
        });
        self.transport.disconnect();
    }
}

/// Queries.
impl PublisherCore {
    /// The session's id, once the session is open.
    pub fn session(&self) -> Option<SessionId> {
        self.session.outbox.session()
    }

    /// The batch that is, or will be, the first of the current session. The simulator's oracle
    /// needs it.
    pub fn first_batch_of_session(&self) -> BatchId {
        self.session.outbox.id_of(ClientSeq(1))
    }

    /// Takes the batches that have been handed back.
    pub fn take_uncommitted(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.session.outcomes.uncommitted)
    }

    /// What has become of the batches so far.
    #[inline]
    pub fn totals(&self) -> Totals {
        self.session.outcomes.totals()
    }

    /// Returns the error that has ended this publisher, if there is one.
    #[inline]
    pub fn require_alive(&self) -> Result<()> {
        match &self.failure {
            None => Ok(()),
            Some(error) => Err(error.clone()),
        }
    }

    /// True if records wait in this process for more to share their batch or their write.
    #[inline]
    pub(super) fn is_lingering(&self) -> bool {
        !self.accumulator.is_empty() || self.transport.has_unsent()
    }

    /// True if the publisher is waiting for the sequencer.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.failure.is_none()
            && (!self.accumulator.is_empty()
                || !self.session.outbox.is_empty()
                || self.session.outbox.session().is_none()
                || self.transport_status().is_resuming)
    }

    /// The last batch that has been given a record.
    #[inline]
    pub fn newest_batch(&self) -> BatchId {
        let next = self.session.outbox.next_id();
        let newest = BatchId(next.0 - u64::from(self.accumulator.is_empty()));
        newest.max(self.session.outcomes.settled_through)
    }

    /// True if every batch up to `batch` has had its outcome recorded.
    pub(super) fn is_settled_through(&self, batch: BatchId) -> bool {
        self.session.outcomes.settled_through >= batch
    }

    /// True if an appender has the batch being filled, and is likely to send the batch itself soon.
    pub(super) fn is_in_burst(&self) -> bool {
        self.accumulator.is_in_burst(|| self.now())
    }

    pub(super) fn transport_status(&self) -> TransportStatus {
        self.transport.status(&self.session)
    }

    fn now(&self) -> MonotonicTime {
        self.log.clock().now()
    }

    /// The time to give the transport with a new batch. It is exact only if the transport needs it.
    #[inline]
    fn time_of_send(&self) -> MonotonicTime {
        if self.needs_clock {
            self.now()
        } else {
            self.polled_at
        }
    }
}
