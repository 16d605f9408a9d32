//! [`TcpTransport`]: a publisher's transport over TCP. It stripes one session's batches over the
//! brokers.
//!
//! `reserve` picks a broker and a buffer, `seal` copies the records there, and `send` gives the
//! frame to the [`BrokerPool`], which writes it to the broker's socket.
//!
//! A connection loses nothing while it lives, so a batch needs no resend timer of its own. A batch
//! is sent again, through another broker, when its connection breaks or falls silent, or when the
//! sequencer asks.
//!
//! The report of a session's end may overtake the commit of an earlier batch, and a copy that a
//! broken connection carried is never answered. So the transport reports the end only when every
//! answer is in, together with the batches that are still in doubt.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{
    ClientIdentity, ClientSeq, Entry, Error, GapCause, GlobalSeq, MonotonicTime, Order, Refusal,
    SessionEndCause, SessionId, SessionNotice, Verdict, crc32c_append,
};
use embarcadero_shm::crc::copy_with_crc;

use super::errors::{self, PublisherFailure};
use super::retained::{
    BatchRef, OutgoingHeader, PayloadLayout, RetainedBatch, RetainedPayloadLocation,
};
use super::session::{PublisherSessionState, SessionEnd};
use super::transport::{
    SendResult, SessionControlRequest, Transport, TransportEvent, TransportStatus,
};
use crate::batch::BatchOptions;
use crate::outbox::{BatchId, Outcome, TransportDeliveryGuarantee};
use crate::remote::{BrokerPool, BrokerPoolEvent};

/// A series of sends polls for answers this often, and writes the small batches that have gathered.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
/// The most payload buffers that are kept for reuse.
const MAX_SPARE_BUFFERS: usize = 64;
/// A larger payload buffer is not kept.
const MAX_SPARE_CAPACITY: usize = 128 << 10;
/// A broker gets no new batch while this many bytes wait for its socket.
const MAX_BACKLOG: usize = 64 << 10;
/// How long a slow broker is passed over. The time doubles if the broker is soon slow again.
const PENALTY: Range<Duration> = Duration::from_millis(50)..Duration::from_secs(2);

pub struct TcpTransport {
    pool: BrokerPool,
    /// Indexed like the pool's brokers.
    routes: Box<[BrokerRoutingState]>,
    /// The broker in use. Each new batch moves on to the next broker. Resends stay on one broker,
    /// and so stay in order.
    current: usize,
    copies: InFlightBatchTable,
    /// The checksum of the client identity that a broker puts before each payload.
    crc_seed: u32,
    reserved_buffer: Vec<u8>,
    reserved_layout: PayloadLayout,
    spare_buffers: Vec<Vec<u8>>,
    polled_at: MonotonicTime,
    poll_phase: TcpPollPhase,
    /// Every broker forwards each retry request. Requests with a lower serial have been handled.
    next_retry_serial: u64,
    /// The client's latest session, as far as is known, which an open asks to replace.
    replaced_session: SessionId,
    /// The last batch of `replaced_session`.
    replaced_last: ClientSeq,
    /// True if an open has gone unanswered. The client's latest session may then be an empty
    /// session of this publisher's own.
    has_unanswered_open: bool,
    pending_end: Option<PendingSessionEnd>,
    /// The session's last batch when it expired. The sequencer forgets this number if the client is
    /// anonymous.
    last_before_expiry: Option<ClientSeq>,
    /// The broker that was asked to close the session.
    closing_broker: Option<usize>,
}

/// Where `next_event` is in one poll. It returns each event as it arises, and goes on from here.
#[derive(Clone, Copy)]
enum TcpPollPhase {
    NotStarted,
    /// Handling the connections that have come up or gone down since the last poll.
    BeforeFrames,
    /// Reading this broker's frames.
    Frames(usize),
    /// Handling the connections that went down while frames were read.
    AfterFrames,
    /// Reporting the session's end, if it is pending and every answer is in.
    SessionEnd,
}

/// A session's end that a broker has reported, held back until the other answers are in.
#[derive(Clone, Copy)]
struct PendingSessionEnd {
    refusal: Refusal,
    /// The session's last batch in the log, if any broker has reported it.
    last: Option<ClientSeq>,
    entry: GlobalSeq,
    /// True if the batches in doubt have been sent once more, to learn their outcomes.
    has_resent: bool,
}

impl Transport for TcpTransport {
    fn reserve(
        &mut self,
        session: &PublisherSessionState,
        records_len: usize,
        options: &BatchOptions,
    ) -> bool {
        let oldest = session.outbox.unsettled_ids().next();
        let lagging = oldest.map_or(BrokerIndexSet::EMPTY, |id| self.copies.carriers(id));
        if self.pending_end.is_some() || !self.route_new_batch(lagging) {
            return false;
        }
        if self.reserved_buffer.capacity() == 0 {
            self.reserved_buffer = self.spare_buffers.pop().unwrap_or_default();
        }
        let layout = PayloadLayout::new(0, records_len, options);
        let payload_len = layout.records().end + BatchOptions::len_after_records(layout.flags);
        self.reserved_layout = layout;
        self.reserved_buffer.resize(payload_len, 0);
        options.write(records_len, &mut self.reserved_buffer);
        true
    }

    fn client_identity(&self, session: &PublisherSessionState) -> ClientIdentity {
        let identity = ClientIdentity::new(session.config.client.as_deref(), &self.pool.actor);
        identity.unwrap_or(ClientIdentity::UNKNOWN)
    }

    fn reserved_records(&mut self) -> &mut [u8] {
        &mut self.reserved_buffer[self.reserved_layout.records()]
    }

    fn exchange_reserved(&mut self, payload: &mut Vec<u8>) -> bool {
        std::mem::swap(&mut self.reserved_buffer, payload);
        true
    }

    fn seal(&mut self, batch: BatchRef) -> RetainedBatch {
        let layout = self.reserved_layout;
        let (through_records, conditions) = self.reserved_buffer.split_at_mut(layout.records().end);
        let crc = copy_with_crc(self.crc_seed, through_records, batch.bytes_to_copy);
        let crc = crc32c_append(crc, conditions);
        self.copies
            .batches
            .push_back(InFlightBatchCopies::default());
        RetainedBatch::sealed(batch, layout, self.reserved_buffer.len(), crc)
    }

    fn send(
        &mut self,
        header: &OutgoingHeader,
        batch: &mut RetainedBatch,
        now: MonotonicTime,
    ) -> SendResult {
        // `reserve` has picked the broker for a new batch.
        let is_new = matches!(batch.payload, RetainedPayloadLocation::Reserved);
        if is_new {
            self.copy_out(batch);
        } else if let Err(result) = self.route_resend(header.batch, header.needs_other_route, now) {
            return result;
        }
        let frame = ClientFrame::Batch {
            client_seq: header.client_seq,
            flags: header.flags,
            stream: header.stream,
            records: batch.records,
            crc: batch.crc,
            payload: TrailingBytes(batch.owned_payload()),
        };
        self.copies.on_sent(header.batch, self.current);
        self.send_request(self.current, frame, now);
        // A lone batch is written at once. Later batches wait for a poll, and share its write.
        if is_new && self.copies.batches.len() == 1 {
            self.pool.flush();
        }
        SendResult::Sent(TransportDeliveryGuarantee::InConnection)
    }

    fn send_control(&mut self, request: SessionControlRequest, now: MonotonicTime) -> SendResult {
        match request {
            SessionControlRequest::CannotRetry {
                batch, client_seq, ..
            } => {
                if let Err(result) = self.route_resend(batch, true, now) {
                    return result;
                }
                self.copies.on_sent(batch, self.current);
                self.send_request(self.current, ClientFrame::CannotRetry { client_seq }, now);
            }
            SessionControlRequest::Close(_) => {
                self.closing_broker = self.route_avoiding(BrokerIndexSet::EMPTY, now);
                if let Some(broker) = self.closing_broker {
                    self.send_request(broker, ClientFrame::Close {}, now);
                }
                self.pool.flush();
                if self.closing_broker.is_none() {
                    return SendResult::NoRoom;
                }
            }
        }
        SendResult::Sent(TransportDeliveryGuarantee::InConnection)
    }

    fn flush(&mut self, session: &PublisherSessionState, now: MonotonicTime) {
        if self.closing_broker.is_none() {
            self.open_or_join(session, now);
        }
        self.pool.flush();
    }

    fn copy_out(&mut self, batch: &mut RetainedBatch) {
        if let RetainedPayloadLocation::Reserved = batch.payload {
            batch.payload =
                RetainedPayloadLocation::Owned(std::mem::take(&mut self.reserved_buffer));
        }
    }

    fn release(&mut self, id: BatchId, buffer: Vec<u8>) {
        self.copies.remove_oldest(id);
        if self.spare_buffers.len() < MAX_SPARE_BUFFERS && buffer.capacity() <= MAX_SPARE_CAPACITY {
            self.spare_buffers.push(buffer);
        }
    }

    fn next_event(
        &mut self,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Result<Option<TransportEvent>, PublisherFailure> {
        loop {
            let mut event = None;
            match self.poll_phase {
                TcpPollPhase::NotStarted => {
                    self.polled_at = now;
                    self.pool.maintain(now);
                    self.poll_phase = TcpPollPhase::BeforeFrames;
                }
                TcpPollPhase::BeforeFrames => match self.pool.next_event() {
                    Ok(Some(change)) => event = Some(self.on_pool_event(change, session)?),
                    // The pool repeats its error after the frames, which may still hold verdicts.
                    Ok(None) | Err(_) => self.poll_phase = TcpPollPhase::Frames(0),
                },
                TcpPollPhase::Frames(broker) if broker == self.routes.len() => {
                    self.poll_phase = TcpPollPhase::AfterFrames;
                }
                TcpPollPhase::Frames(broker) => {
                    if self.routes[broker].state != SessionJoinState::Disconnected
                        && let Some(frame) = self.pool.next_frame(broker, now)
                    {
                        event = self.on_frame(broker, frame, session, now);
                    } else {
                        event = self.check_silence(broker, session, now);
                        self.poll_phase = TcpPollPhase::Frames(broker + 1);
                    }
                }
                TcpPollPhase::AfterFrames => match self.pool.next_event().map_err(in_doubt)? {
                    Some(change) => event = Some(self.on_pool_event(change, session)?),
                    None => self.poll_phase = TcpPollPhase::SessionEnd,
                },
                TcpPollPhase::SessionEnd => {
                    event = self.try_finish_session(session, now);
                    if event.is_none() {
                        self.poll_phase = TcpPollPhase::NotStarted;
                        return Ok(None);
                    }
                }
            }
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn check_health(
        &mut self,
        is_waiting: bool,
        now: MonotonicTime,
    ) -> Result<bool, PublisherFailure> {
        self.pool.check_timeout(is_waiting, now).map_err(in_doubt)?;
        Ok(false)
    }

    fn disconnect(&mut self) {
        self.pool.shut_down();
        self.routes.fill_with(BrokerRoutingState::default);
    }

    /// Finding out would take a system call.
    fn has_unread_verdict(&self, _: bool) -> bool {
        false
    }

    fn polled_recently(&self, now: MonotonicTime) -> bool {
        now.since(self.polled_at) < MIN_POLL_INTERVAL
    }

    fn has_unsent(&self) -> bool {
        self.pool
            .brokers()
            .any(|broker| self.pool.backlog(broker) > 0 && self.routes[broker].is_usable())
    }

    fn durable(&self) -> u64 {
        self.pool.durable()
    }

    fn stamp(&self) -> u64 {
        self.pool.stamp()
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        self.pool.wait_handle()
    }

    fn status(&self, _: &PublisherSessionState) -> TransportStatus {
        let closing_route = self.closing_broker.map(|broker| &self.routes[broker]);
        TransportStatus {
            uses_shared_memory: false,
            needs_clock: true,
            is_resuming: self.pending_end.is_some()
                || self.find(SessionJoinState::Joining).is_some(),
            is_closed: closing_route
                .is_none_or(|route| route.unanswered == 0 || !route.is_usable()),
            must_wait_for_close: true,
            outcome_if_abandoned: Outcome::Unknown,
        }
    }
}

/// Sending requests, and choosing their brokers.
impl TcpTransport {
    pub fn new(pool: BrokerPool) -> Self {
        Self {
            routes: pool
                .brokers()
                .map(|_| BrokerRoutingState::default())
                .collect(),
            pool,
            current: 0,
            copies: InFlightBatchTable {
                first_id: 1,
                batches: VecDeque::new(),
            },
            crc_seed: 0,
            reserved_buffer: Vec::new(),
            reserved_layout: PayloadLayout::default(),
            spare_buffers: Vec::new(),
            polled_at: MonotonicTime(0),
            poll_phase: TcpPollPhase::NotStarted,
            next_retry_serial: 0,
            replaced_session: SessionId::NONE,
            replaced_last: ClientSeq(0),
            has_unanswered_open: false,
            pending_end: None,
            last_before_expiry: None,
            closing_broker: None,
        }
    }

    /// Sends a frame that the broker will answer.
    fn send_request(&mut self, broker: usize, frame: ClientFrame, now: MonotonicTime) {
        if self.routes[broker].unanswered == 0 {
            self.pool.reset_silence(broker, now);
        }
        self.routes[broker].unanswered += 1;
        self.pool.send(broker, frame);
    }

    /// Opens a session through one broker, and has the other brokers join it.
    fn open_or_join(&mut self, session: &PublisherSessionState, now: MonotonicTime) {
        let config = &session.config;
        let client = config.client.as_deref().unwrap_or_default();
        while let Some(broker) = self.find(SessionJoinState::Connected) {
            let frame = match session.outbox.session() {
                Some(id) => ClientFrame::Join {
                    session: id,
                    durable: config.durable,
                    broken: session.has_lost_outcomes,
                    client,
                },
                None if self.find(SessionJoinState::Joining).is_some() => return,
                None => ClientFrame::Open {
                    order: config.terms.order,
                    durable: config.durable,
                    window: config.terms.window,
                    window_bytes: config.terms.window_bytes,
                    replaces: self.replaced_session,
                    checkpoint: config.checkpoint,
                    stream: session.own_stream(),
                    client,
                },
            };
            self.routes[broker].state = SessionJoinState::Joining;
            self.send_request(broker, frame, now);
        }
    }

    /// The first broker in this state.
    fn find(&self, state: SessionJoinState) -> Option<usize> {
        self.routes.iter().position(|route| route.state == state)
    }

    fn has_room(&self, broker: usize) -> bool {
        self.pool.backlog(broker) < MAX_BACKLOG
    }

    /// Makes the next broker in turn that keeps up and has room the current broker. Returns false
    /// if there is none. The `lagging` brokers carry the batch that all later batches wait for, so
    /// they come last.
    fn route_new_batch(&mut self, lagging: BrokerIndexSet) -> bool {
        let candidates = self.candidates(BrokerIndexSet::EMPTY, |route| {
            route.keeps_up(self.polled_at)
        });
        let count = self.routes.len();
        let found = (1..=count)
            .map(|step| (self.current + step) % count)
            .filter(|&broker| candidates.contains(broker) && self.has_room(broker))
            .min_by_key(|&broker| lagging.contains(broker));
        self.current = found.unwrap_or(self.current);
        found.is_some()
    }

    /// Picks the broker for another copy of a batch, and makes it the current broker. If no broker
    /// can take the copy now, the error is the result to give the caller.
    fn route_resend(
        &mut self,
        batch: BatchId,
        needs_other_route: bool,
        now: MonotonicTime,
    ) -> Result<(), SendResult> {
        let carriers = match self.copies.get(batch) {
            Some(copies) if needs_other_route => copies.carriers,
            Some(_) => BrokerIndexSet::EMPTY,
            // The batch has its outcome, so another copy would be of no use.
            None => return Err(SendResult::AlreadyInFlight),
        };
        match self.route_avoiding(carriers, now) {
            Some(broker) if self.has_room(broker) => Ok(()),
            None if !carriers.is_empty() => Err(SendResult::AlreadyInFlight),
            _ => Err(SendResult::NoRoom),
        }
    }

    /// Stays on the current broker if it is usable and not `avoided`, and otherwise moves on to the
    /// next that is. Returns that broker.
    fn route_avoiding(&mut self, avoided: BrokerIndexSet, now: MonotonicTime) -> Option<usize> {
        let candidates = self.candidates(avoided, |route| now >= route.penalized_until);
        let count = self.routes.len();
        self.current = (0..count)
            .map(|step| (self.current + step) % count)
            .find(|&broker| candidates.contains(broker))?;
        Some(self.current)
    }

    /// Of the usable brokers that are not `avoided`, returns the preferred brokers. If none is
    /// preferred, it returns the brokers with the shortest penalty. A broker that forwards counts
    /// only if all of them do.
    fn candidates(
        &self,
        avoided: BrokerIndexSet,
        is_preferred: impl Fn(&BrokerRoutingState) -> bool,
    ) -> BrokerIndexSet {
        let any_usable = || {
            let routes = self.routes.iter().enumerate();
            routes.filter(|&(broker, route)| route.is_usable() && !avoided.contains(broker))
        };
        let has_direct_route = any_usable().any(|(_, route)| !route.is_forwarding);
        let usable = || any_usable().filter(|(_, route)| route.is_forwarding != has_direct_route);
        let mut candidates = BrokerIndexSet::EMPTY;
        for (broker, route) in usable() {
            if is_preferred(route) {
                candidates.insert(broker);
            }
        }
        if candidates.is_empty() {
            let shortest = usable().map(|(_, route)| route.penalty).min();
            for (broker, route) in usable() {
                if Some(route.penalty) == shortest {
                    candidates.insert(broker);
                }
            }
        }
        candidates
    }
}

/// Turning the brokers' frames, and their silence, into events.
impl TcpTransport {
    fn on_pool_event(
        &mut self,
        event: BrokerPoolEvent,
        session: &PublisherSessionState,
    ) -> Result<TransportEvent, PublisherFailure> {
        match event {
            BrokerPoolEvent::Connected(broker) => {
                let policy = self.pool.policy();
                if policy.has_journal != session.policy.has_journal {
                    let why = "the brokers serve another log than when this client connected";
                    return Err(in_doubt(Error::unavailable(why)));
                }
                self.routes[broker].state = SessionJoinState::Connected;
                let identity = self.pool.identity();
                Ok(TransportEvent::Connected { identity, policy })
            }
            BrokerPoolEvent::Disconnected(broker) => {
                let route = &mut self.routes[broker];
                self.has_unanswered_open |= route.state == SessionJoinState::Joining;
                route.state = SessionJoinState::Disconnected;
                route.unanswered = 0;
                route.is_stalled = false;
                route.is_forwarding = false;
                let missing = self.batches_stuck_at(broker, session);
                for copies in &mut self.copies.batches {
                    copies.carriers.remove(broker);
                }
                Ok(TransportEvent::Missing(missing))
            }
            BrokerPoolEvent::RegionReplaced {
                is_exact: false, ..
            } => Err(in_doubt(errors::history_unknown())),
            BrokerPoolEvent::RegionReplaced { survivor, .. } => {
                // The core retracts the outcomes that it has not reported yet. The copies that had
                // those outcomes may still be in the log, so they count as unanswered again.
                for (id, copies) in (self.copies.first_id..).zip(&mut self.copies.batches) {
                    if !session.outbox.is_unsettled(BatchId(id)) {
                        copies.unanswered += 1;
                    }
                }
                self.pending_end = None;
                self.last_before_expiry = None;
                self.next_retry_serial = 0;
                Ok(TransportEvent::BrokersChangedRegion { survivor })
            }
        }
    }

    /// The batches without an outcome that `broker` carries, and that no usable broker carries.
    fn batches_stuck_at(&self, broker: usize, session: &PublisherSessionState) -> Vec<BatchId> {
        let is_stuck = |&id: &BatchId| {
            let carriers = self.copies.carriers(id);
            let is_usable_carrier =
                |other| carriers.contains(other) && self.routes[other].is_usable();
            carriers.contains(broker) && !self.pool.brokers().any(is_usable_carrier)
        };
        session.outbox.unsettled_ids().filter(is_stuck).collect()
    }

    /// Marks a broker as stalled if it owes answers and has been silent for too long.
    fn check_silence(
        &mut self,
        broker: usize,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Option<TransportEvent> {
        let route = &mut self.routes[broker];
        let was_stalled = route.is_stalled;
        route.is_stalled =
            route.unanswered > 0 && self.pool.silent_for(broker, now) > session.policy.resend_after;
        if !route.is_stalled {
            return None;
        }
        self.pool.disconnect_if_silent(broker, now);
        if was_stalled {
            return None;
        }
        route.penalize(now);
        // Order 0 never resends, and without another broker there is nothing to do but wait.
        if session.order() == Order::AtMostOnce
            || !self.routes.iter().any(BrokerRoutingState::is_usable)
        {
            return None;
        }
        let missing = self.batches_stuck_at(broker, session);
        Some(TransportEvent::Missing(missing))
    }

    fn on_frame(
        &mut self,
        broker: usize,
        frame: Range<usize>,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Option<TransportEvent> {
        let frame = self.pool.decode_frame(broker, frame);
        let route = &mut self.routes[broker];
        if let BrokerFrame::Session { .. } | BrokerFrame::Verdict { .. } = frame {
            route.unanswered = route.unanswered.saturating_sub(1);
        }
        match frame {
            BrokerFrame::Session {
                entry,
                verdict,
                previous,
                seed,
            } if route.state == SessionJoinState::Joining => {
                self.crc_seed = seed;
                return if session.outbox.session().is_some() {
                    self.on_join_answer(broker, verdict, entry)
                } else {
                    self.on_open_answer(broker, verdict, entry, previous)
                };
            }
            BrokerFrame::Forwarding {} => {
                route.is_forwarding = true;
                return None;
            }
            // An expired session is replaced only when there is something to send.
            BrokerFrame::Ended {
                verdict: Verdict::Refused(Refusal::Ended(SessionEndCause::Expired), last),
                ..
            } => {
                self.last_before_expiry = Some(last);
                return None;
            }
            _ if route.state != SessionJoinState::Joined => return None,
            _ => {}
        }
        let session_id = session.outbox.session()?;
        match frame {
            BrokerFrame::Verdict {
                entry,
                verdict,
                client_seq,
                original,
            } if client_seq.0 > 0 => {
                let batch = session.outbox.id_of(client_seq);
                let verdict = verdict.with_original(|| original.0);
                self.on_verdict(broker, batch, verdict, entry, session, now)
            }
            BrokerFrame::Retry {
                serial,
                first,
                last,
            } if serial >= self.next_retry_serial => {
                self.next_retry_serial = serial.saturating_add(1);
                self.penalize_carrier(session.outbox.id_of(first), now);
                let notice = SessionNotice::Retry {
                    session: session_id,
                    first,
                    last,
                };
                let entry = GlobalSeq(0);
                Some(TransportEvent::Notice { notice, entry })
            }
            BrokerFrame::Gap { entry, first, last } => {
                let notice = SessionNotice::Event(Entry::Gap {
                    session: session_id,
                    first,
                    last,
                    cause: GapCause::Timeout,
                });
                Some(TransportEvent::Notice { notice, entry })
            }
            BrokerFrame::Ended {
                entry,
                verdict: Verdict::Refused(refusal, last),
            } => Some(self.hold_session_end(refusal, Some(last), entry)),
            _ => None,
        }
    }

    fn on_open_answer(
        &mut self,
        broker: usize,
        verdict: Verdict,
        entry: GlobalSeq,
        mut previous: ClientSeq,
    ) -> Option<TransportEvent> {
        // An empty session of this publisher's own hides how far the session before it got.
        if self.has_unanswered_open && previous.0 == 0 {
            previous = self.replaced_last;
        }
        let state = &mut self.routes[broker].state;
        match verdict {
            Verdict::Opened(session) => {
                *state = SessionJoinState::Joined;
                self.replaced_session = session;
                self.replaced_last = ClientSeq(0);
                Some(TransportEvent::SessionOpened {
                    session,
                    entry,
                    previous,
                })
            }
            Verdict::NameTaken(latest) => {
                // The next flush asks again, to replace the right session.
                *state = SessionJoinState::Connected;
                self.replaced_session = latest;
                self.replaced_last = previous;
                None
            }
            Verdict::Refused(refusal, last) => {
                *state = SessionJoinState::Rejected;
                Some(TransportEvent::OpenRefused { refusal, last })
            }
            _ => {
                *state = SessionJoinState::Rejected;
                None
            }
        }
    }

    fn on_join_answer(
        &mut self,
        broker: usize,
        verdict: Verdict,
        entry: GlobalSeq,
    ) -> Option<TransportEvent> {
        self.routes[broker].state = match verdict {
            Verdict::Refused(Refusal::UnknownSession, _) => SessionJoinState::Rejected,
            // A session that has ended still repeats its outcomes to a broker that joins it.
            Verdict::Refused(..) | Verdict::Noted => SessionJoinState::Joined,
            _ => SessionJoinState::Rejected,
        };
        let Verdict::Refused(refusal, last) = verdict else {
            return None;
        };
        Some(self.hold_session_end(refusal, last_if_known(refusal, last), entry))
    }

    fn on_verdict(
        &mut self,
        broker: usize,
        batch: BatchId,
        verdict: Verdict,
        entry: GlobalSeq,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Option<TransportEvent> {
        let copies = self.copies.get_mut(batch)?;
        copies.carriers.remove(broker);
        copies.unanswered = copies.unanswered.saturating_sub(1);
        match verdict {
            Verdict::Refused(refusal @ (Refusal::UnknownSession | Refusal::Ended(_)), last) => {
                return Some(self.hold_session_end(refusal, last_if_known(refusal, last), entry));
            }
            // The copy that the sequencer holds may be in the lane of a broker that has died.
            Verdict::Pending if copies.carriers.is_empty() => {
                return Some(TransportEvent::Postponed(batch));
            }
            Verdict::Returned(expected) => {
                self.penalize_carrier(session.outbox.id_of(expected), now);
            }
            Verdict::Pending | Verdict::Noted => {}
            _ => {
                self.pool.note_intact_batch();
                self.routes[broker].on_outcome();
            }
        }
        Some(TransportEvent::Verdict {
            batch,
            verdict,
            entry,
        })
    }

    /// Penalizes the broker that carries a batch which the sequencer is waiting for. If several
    /// brokers carry the batch, there is no telling which is slow.
    fn penalize_carrier(&mut self, batch: BatchId, now: MonotonicTime) {
        if let Some(broker) = self.copies.carriers(batch).only_member() {
            self.routes[broker].penalize(now);
        }
    }
}

/// Ending a session.
impl TcpTransport {
    /// Keeps the first report of the session's end, unless a later report adds the last batch.
    fn hold_session_end(
        &mut self,
        refusal: Refusal,
        last: Option<ClientSeq>,
        entry: GlobalSeq,
    ) -> TransportEvent {
        let last = last.or(self.last_before_expiry);
        if self
            .pending_end
            .is_none_or(|end| end.last.is_none() && last.is_some())
        {
            self.pending_end = Some(PendingSessionEnd {
                refusal,
                last,
                entry,
                has_resent: false,
            });
        }
        TransportEvent::SessionEnding
    }

    /// Reports the pending end once no more answers can be had.
    fn try_finish_session(
        &mut self,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Option<TransportEvent> {
        let end = self.pending_end.as_mut()?;
        let will_answer = |route: &BrokerRoutingState| route.unanswered > 0 && !route.is_stalled;
        if self.routes.iter().any(will_answer) {
            return None;
        }
        // A session that is invalidated or banned still repeats its outcomes, so a resend can
        // settle a batch in doubt. That is needless if the last batch implies every outcome.
        let implies_outcomes = session.outbox.commits_a_prefix() && end.last.is_some();
        if !implies_outcomes && end.refusal != Refusal::UnknownSession {
            // A stalled broker is no place to ask. It will answer or be disconnected, or another
            // broker will connect.
            if self.routes.iter().any(|route| route.unanswered > 0)
                && !self.routes.iter().any(BrokerRoutingState::is_usable)
            {
                end.has_resent = false;
                return None;
            }
            if !end.has_resent {
                end.has_resent = true;
                return Some(TransportEvent::Missing(self.copies.in_doubt(session)));
            }
            if session.outbox.has_resend() {
                return None;
            }
        }
        let end = SessionEnd {
            refusal: end.refusal,
            last: end.last,
            entry: end.entry,
            in_doubt: self.copies.in_doubt(session),
        };
        self.forget_session(now);
        Some(TransportEvent::SessionEnded(end))
    }

    /// Prepares for another session, which must not receive any answer meant for this session.
    fn forget_session(&mut self, now: MonotonicTime) {
        self.pending_end = None;
        self.last_before_expiry = None;
        for copies in &mut self.copies.batches {
            *copies = InFlightBatchCopies::default();
        }
        for (broker, route) in self.routes.iter_mut().enumerate() {
            if route.unanswered > 0 {
                let error = Error::unavailable("the broker has stopped answering");
                self.pool.disconnect(broker, error, now);
                route.state = SessionJoinState::Disconnected;
            } else if route.state != SessionJoinState::Disconnected {
                route.state = SessionJoinState::Connected;
            }
        }
    }
}

/// The failure for an error after which any batch in flight may have been committed.
fn in_doubt(error: Error) -> PublisherFailure {
    PublisherFailure::new(Outcome::Unknown, error)
}

/// The last batch that a refusal names, unless the sequencer has forgotten how far the session got.
fn last_if_known(refusal: Refusal, last: ClientSeq) -> Option<ClientSeq> {
    let may_be_forgotten = matches!(
        refusal,
        Refusal::UnknownSession | Refusal::Ended(SessionEndCause::Fenced)
    );
    if may_be_forgotten && last.0 == 0 {
        None
    } else {
        Some(last)
    }
}

/// How far a broker has got in joining the publisher's session.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SessionJoinState {
    #[default]
    Disconnected,
    /// The broker is connected, and knows nothing of the session.
    Connected,
    /// The broker has been asked to open or join the session.
    Joining,
    Joined,
    /// The broker has found no session to join.
    Rejected,
}

/// What the publisher knows of one broker, to decide whether to route batches through it.
#[derive(Default)]
struct BrokerRoutingState {
    state: SessionJoinState,
    /// The number of requests that the broker has yet to answer.
    unanswered: u32,
    /// True if the broker owes answers, and has been silent for so long that its batches go through
    /// other brokers.
    is_stalled: bool,
    /// True if the broker passes the batches on to the broker of its cluster's leader.
    is_forwarding: bool,
    penalized_until: MonotonicTime,
    /// The length of the latest penalty.
    penalty: Duration,
    /// After a penalty, the most answers that the broker may owe. Each outcome through the broker
    /// adds one, like TCP's slow start.
    max_unanswered: Option<u32>,
}

impl BrokerRoutingState {
    fn is_usable(&self) -> bool {
        self.state == SessionJoinState::Joined && !self.is_stalled
    }

    fn keeps_up(&self, now: MonotonicTime) -> bool {
        now >= self.penalized_until && self.max_unanswered.is_none_or(|max| self.unanswered < max)
    }

    /// Records that a batch has had its outcome through this broker.
    fn on_outcome(&mut self) {
        self.max_unanswered = self.max_unanswered.and_then(|max| max.checked_add(1));
    }

    /// Passes the broker over for a while, because a batch that it carries was late.
    fn penalize(&mut self, now: MonotonicTime) {
        self.max_unanswered = Some(1);
        if now >= self.penalized_until {
            let is_repeat = now.since(self.penalized_until) < PENALTY.end;
            self.penalty = if is_repeat {
                (self.penalty * 2).clamp(PENALTY.start, PENALTY.end)
            } else {
                PENALTY.start
            };
            self.penalized_until = now + self.penalty;
        }
    }
}

/// A set of brokers, with one bit for each index.
#[derive(Clone, Copy, Default)]
struct BrokerIndexSet(u64);

impl BrokerIndexSet {
    const EMPTY: Self = Self(0);

    fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn contains(self, broker: usize) -> bool {
        self.0 & (1 << broker) != 0
    }

    fn insert(&mut self, broker: usize) {
        self.0 |= 1 << broker;
    }

    fn remove(&mut self, broker: usize) {
        self.0 &= !(1 << broker);
    }

    /// The broker in the set, if there is exactly one.
    fn only_member(self) -> Option<usize> {
        self.0
            .is_power_of_two()
            .then_some(self.0.trailing_zeros() as usize)
    }
}

/// The copies of one batch that have been given to brokers. A cannot-retry counts as a copy.
#[derive(Clone, Copy, Default)]
struct InFlightBatchCopies {
    /// The brokers that are expected to answer a copy.
    carriers: BrokerIndexSet,
    /// The number of copies that have had no answer, including copies whose connection has broken.
    /// Any of them may be in the log.
    unanswered: u32,
}

/// The [`InFlightBatchCopies`] of each batch in the outbox, from `seal` until `release`.
struct InFlightBatchTable {
    /// The id of `batches[0]`.
    first_id: u64,
    batches: VecDeque<InFlightBatchCopies>,
}

impl InFlightBatchTable {
    fn get(&self, id: BatchId) -> Option<&InFlightBatchCopies> {
        self.batches.get(id.0.checked_sub(self.first_id)? as usize)
    }

    fn get_mut(&mut self, id: BatchId) -> Option<&mut InFlightBatchCopies> {
        self.batches
            .get_mut(id.0.checked_sub(self.first_id)? as usize)
    }

    fn carriers(&self, id: BatchId) -> BrokerIndexSet {
        self.get(id)
            .map_or(BrokerIndexSet::EMPTY, |copies| copies.carriers)
    }

    fn on_sent(&mut self, id: BatchId, broker: usize) {
        let copies = self.get_mut(id).expect("only a retained batch is sent");
        copies.carriers.insert(broker);
        copies.unanswered += 1;
    }

    fn remove_oldest(&mut self, id: BatchId) {
        debug_assert_eq!(id.0, self.first_id, "batches are released in order");
        self.batches.pop_front();
        self.first_id += 1;
    }

    /// The batches that have no outcome and an unanswered copy.
    fn in_doubt(&self, session: &PublisherSessionState) -> Vec<BatchId> {
        let has_unanswered = |&id: &BatchId| self.get(id).is_some_and(|it| it.unanswered > 0);
        session
            .outbox
            .unsettled_ids()
            .filter(has_unanswered)
            .collect()
    }
}
