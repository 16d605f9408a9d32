//! From a publisher's frames into the broker's lane, and from the sequencer's verdicts back.
//!
//! [`PublisherConnectionHandler::enqueue_batch`] copies a batch's payload into the lane, checks it,
//! and adds its header. All of the broker's publishers share the one lane through a [`LaneMux`],
//! which remembers the connection behind each header. [`LaneMux::collect`] then turns the
//! sequencer's verdicts and notices into frames for those connections.

use std::collections::{BTreeMap, VecDeque};

use embarcadero_io::net::FramedSocket;
use embarcadero_kafka::record_batch::ConvertedBatch;
use embarcadero_protocol::atomic::{self, AtomicParts};
use embarcadero_protocol::attributes;
use embarcadero_protocol::records::RecordIter;
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame};
use embarcadero_protocol::{
    AppendConditions, BUCKETS, BatchContentHash, BatchHeader, Checkpoint, ClientIdentity,
    ClientSeq, Entry, Error, ErrorCode, GlobalSeq, OutgoingLaneHeader, Refusal, Result,
    ServerPolicyForClients, SessionId, SessionNotice, SessionOpenParameters, StreamId, Verdict,
    crc32c, crc32c_append,
};
use embarcadero_shm::crc::payload_crc;
use embarcadero_shm::{BroadcastRingReader, LaneWriter, MemberSlotView, Region};

use super::auth::Principal;
use super::rate_limit::SessionGaps;
use super::{ConnectionId, protocol_error};

/// The size of a read that gets a frame's head and little of its payload.
pub const HEAD_READ_BYTES: usize = 64;

/// The fields of a batch's frame apart from its payload. Unlike the decoded frame, they do not
/// borrow the socket's buffer.
pub struct BatchFrameFields {
    pub client_seq: ClientSeq,
    pub flags: u8,
    pub stream: StreamId,
    pub records: u32,
    pub crc: u32,
}

/// The result of trying to put a publisher's frame into the lane.
#[derive(PartialEq, Eq)]
pub enum LaneEnqueueResult {
    Enqueued,
    LaneFull,
    /// The rest of the frame has yet to arrive.
    Incomplete,
}

/// The state of a connection that publishes for one session.
pub struct PublisherConnectionHandler {
    reply_to: ReplyRoute,
    /// The client's name and actor, with which each of its payloads begins in the lane.
    identity: ClientIdentity,
    /// The checksum of `identity`. The client is sent this, and continues it over each batch.
    identity_crc: u32,
    pub session: Option<SessionId>,
    /// True until the open or the join has its answer. The frames behind it wait until then.
    pub awaits_session: bool,
    /// The number of this connection's headers whose verdicts it has yet to be sent.
    pub unanswered: u32,
    /// Set if the client's token has a rate limit.
    pub gaps: Option<SessionGaps>,
    is_tenant: bool,
}

impl PublisherConnectionHandler {
    /// Puts the batch that is the socket's next frame into the lane, and consumes the frame.
    ///
    /// Bytes of the batch that have not been read yet go from the socket straight into the lane. If
    /// they have not all arrived, they are moved back to the socket's buffer, so that a slow client
    /// never holds the lane. The payload in the lane is:
    ///
    /// ```text
    /// identity | [checkpoint] records [conditions] | [fingerprint]
    /// broker   | from the client                   | broker, if the batch has a key
    /// ```
    #[inline]
    pub fn enqueue_batch(
        &mut self,
        head: BatchFrameFields,
        socket: &mut FramedSocket,
        policy: &ServerPolicyForClients,
        lane: &mut LaneMux,
    ) -> Result<LaneEnqueueResult> {
        let BatchFrameFields {
            client_seq,
            flags,
            records,
            crc,
            ..
        } = head;
        let session = self.require_session()?;
        let identity = self.identity.as_bytes();
        let (frame_len, body) = socket
            .peek_frame()
            .expect("the frame's head has been decoded");
        let buffered = &body[wire::BATCH_HEAD_BYTES..];
        let missing = frame_len - body.len();

        let buffered_end = identity.len() + buffered.len();
        let client_end = buffered_end + missing;
        let mut records_start = identity.len();
        if flags & BatchHeader::CHECKPOINT != 0 {
            records_start += size_of::<Checkpoint>();
        }
        // The broker computes a keyed batch's fingerprint, so that no client needs the hash
        // function or can forge the result.
        let mut payload_len = client_end;
        if flags & BatchHeader::KEY != 0 {
            payload_len += size_of::<BatchContentHash>();
        }
        let records_range =
            records_start..payload_len.saturating_sub(AppendConditions::encoded_len(flags));
        if records_range.len() > policy.max_batch() {
            return Err(batch_too_large(records_range.len(), policy));
        }

        let Some(payload) = lane.reserve(payload_len) else {
            return Ok(LaneEnqueueResult::LaneFull);
        };
        payload[..identity.len()].copy_from_slice(identity);
        payload[identity.len()..buffered_end].copy_from_slice(buffered);
        if missing == 0 {
            socket.take_frame();
        } else if !socket.receive_rest_into(&mut payload[buffered_end..client_end], HEAD_READ_BYTES)
        {
            return Ok(LaneEnqueueResult::Incomplete);
        }

        let checksummed = &payload[..client_end];
        if payload_crc(0, checksummed) != crc {
            let why = format!("batch {client_seq} fails its checksum");
            return Err(Error::new(ErrorCode::Corrupt, why));
        }
        let has_claimed_records = match checksummed.get(records_range.clone()) {
            Some(parts) if flags & BatchHeader::ATOMIC != 0 => {
                flags & atomic::PART_FLAGS == 0 && AtomicParts(parts).are_valid(identity, records)
            }
            Some(framed) => RecordIter(framed).has_exactly(records),
            None => false,
        };
        if records == 0 || !has_claimed_records || flags & BatchHeader::FROM_TENANT != 0 {
            return Err(protocol_error(format_args!(
                "batch {client_seq} does not have the {records} records that it claims, or has \
                 unknown flags"
            )));
        }
        if flags & BatchHeader::ATTRIBUTES != 0
            && !attributes::are_valid(RecordIter(&checksummed[records_range]))
        {
            return Err(protocol_error(format_args!(
                "a record of batch {client_seq} has attributes that are malformed or over a limit"
            )));
        }
        let crc = match AppendConditions::write_fingerprint(flags, &mut payload[records_start..]) {
            Some(fingerprint) => crc32c_append(crc, &fingerprint.0),
            None => crc,
        };

        self.push_batch(session, BatchFrameFields { crc, ..head }, lane);
        Ok(LaneEnqueueResult::Enqueued)
    }

    /// Puts a batch into the lane that the broker has made, and so need not check.
    pub fn enqueue_converted(
        &mut self,
        client_seq: ClientSeq,
        stream: StreamId,
        batch: &ConvertedBatch,
        lane: &mut LaneMux,
    ) -> Result<LaneEnqueueResult> {
        let session = self.require_session()?;
        let identity = self.identity.as_bytes();
        let Some(payload) = lane.reserve(identity.len() + batch.payload.len()) else {
            return Ok(LaneEnqueueResult::LaneFull);
        };
        payload[..identity.len()].copy_from_slice(identity);
        payload[identity.len()..].copy_from_slice(batch.payload);
        let head = BatchFrameFields {
            client_seq,
            flags: batch.flags,
            stream,
            records: batch.records,
            crc: payload_crc(self.identity_crc, batch.payload),
        };
        self.push_batch(session, head, lane);
        Ok(LaneEnqueueResult::Enqueued)
    }

    /// True if the lane has room for a converted batch of this length.
    pub fn has_room_for(&self, len: usize, lane: &mut LaneMux) -> bool {
        lane.reserve(self.identity.as_bytes().len() + len).is_some()
    }

    /// Adds the header for the payload that has just been written into the lane.
    #[inline]
    fn push_batch(&mut self, session: SessionId, head: BatchFrameFields, lane: &mut LaneMux) {
        let request = OutgoingLaneHeader::Batch {
            session,
            client_seq: head.client_seq,
            crc: head.crc,
            records: head.records,
            stream: head.stream,
            flags: if self.is_tenant {
                head.flags | BatchHeader::FROM_TENANT
            } else {
                head.flags
            },
        };
        lane.push(
            request,
            self.reply_to,
            ReplyFrameKind::Verdict(head.client_seq),
        );
        self.unanswered += 1;
    }

    /// Stops the session's notices to this connection.
    pub fn unsubscribe(&self, lane: &mut LaneMux) {
        if let Some(session) = self.session {
            lane.subscribers
                .remove(&(session, self.reply_to.connection));
        }
    }

    /// Puts an `Open` or a `Join` frame into the lane. Returns `None` if the lane is full.
    pub fn open(
        frame: ClientFrame,
        connection: ConnectionId,
        principal: &Principal,
        lane: &mut LaneMux,
    ) -> Result<Option<Self>> {
        let (ClientFrame::Open {
            client, durable, ..
        }
        | ClientFrame::Join {
            client, durable, ..
        }) = frame
        else {
            return Err(protocol_error("a session begins with an open or a join"));
        };
        let is_tenant = principal.tenant().is_some();
        let name = (!client.is_empty()).then_some(client);
        let Some(identity) = ClientIdentity::new(name, &principal.actor) else {
            let max = ClientIdentity::MAX_NAME;
            return Err(protocol_error(format_args!(
                "a client's name has {max} bytes at most"
            )));
        };
        let payload = match frame {
            ClientFrame::Open {
                checkpoint, stream, ..
            } => identity.open_payload(checkpoint, stream),
            _ => identity.as_bytes().into(),
        };
        let Some(reserved) = lane.reserve(payload.len()) else {
            return Ok(None);
        };
        reserved.copy_from_slice(&payload);
        let crc = crc32c(&payload);

        let reply_to = ReplyRoute {
            connection,
            waits_for_durable: durable,
        };
        let session = match frame {
            ClientFrame::Open {
                order,
                window,
                window_bytes,
                replaces,
                ..
            } => {
                let bucket = match identity.client() {
                    Some(name) => ClientIdentity::bucket_of(name),
                    None => connection as usize % BUCKETS,
                };
                let request = OutgoingLaneHeader::Open {
                    bucket: bucket as u8,
                    terms: SessionOpenParameters {
                        order,
                        window,
                        window_bytes,
                        owner: None,
                        is_tenant,
                    },
                    replaces: Some(replaces),
                    crc,
                };
                // The client must not use its session's id before the id is durable. Otherwise a
                // restarted server could give the same id out again.
                let reply_when_durable = ReplyRoute {
                    connection,
                    waits_for_durable: true,
                };
                lane.push(request, reply_when_durable, ReplyFrameKind::Session);
                None
            }
            ClientFrame::Join {
                session, broken, ..
            } => {
                let request = OutgoingLaneHeader::Join {
                    session,
                    broken,
                    crc,
                };
                lane.push(request, reply_to, ReplyFrameKind::Session);
                Some(session)
            }
            _ => unreachable!("the frame is an open or a join"),
        };
        Ok(Some(Self {
            reply_to,
            identity_crc: crc32c(identity.as_bytes()),
            identity,
            session,
            awaits_session: true,
            unanswered: 1,
            gaps: principal.write_rate().map(|_| SessionGaps::default()),
            is_tenant,
        }))
    }

    /// Tells the sequencer that the client cannot send the batch `client_seq` again.
    pub fn enqueue_cannot_retry(
        &mut self,
        client_seq: ClientSeq,
        lane: &mut LaneMux,
    ) -> Result<LaneEnqueueResult> {
        let session = self.require_session()?;
        let request = OutgoingLaneHeader::CannotRetry {
            session,
            client_seq,
        };
        Ok(self.enqueue_without_payload(request, client_seq, lane))
    }

    /// Asks the sequencer to close the session.
    pub fn enqueue_close(&mut self, lane: &mut LaneMux) -> Result<LaneEnqueueResult> {
        let session = self.require_session()?;
        Ok(self.enqueue_without_payload(OutgoingLaneHeader::Close { session }, ClientSeq(0), lane))
    }

    /// Closes the session of a connection that is ending, as soon as the lane has room.
    pub fn close_when_possible(self, lane: &mut LaneMux) {
        self.unsubscribe(lane);
        if let Some(session) = self.session {
            lane.unsent_closes.push((session, self.reply_to));
            lane.send_closes();
        }
    }

    fn enqueue_without_payload(
        &mut self,
        request: OutgoingLaneHeader,
        client_seq: ClientSeq,
        lane: &mut LaneMux,
    ) -> LaneEnqueueResult {
        if lane.reserve(0).is_none() {
            return LaneEnqueueResult::LaneFull;
        }
        lane.push(request, self.reply_to, ReplyFrameKind::Verdict(client_seq));
        self.unanswered += 1;
        LaneEnqueueResult::Enqueued
    }

    fn require_session(&self) -> Result<SessionId> {
        self.session
            .ok_or_else(|| protocol_error("the connection has no session"))
    }

    /// Records a frame from [`LaneMux::collect`], and returns it as the client is to get it.
    #[inline]
    pub fn on_lane_output(
        &mut self,
        mut frame: BrokerFrame<'static>,
        lane: &mut LaneMux,
    ) -> BrokerFrame<'static> {
        match &mut frame {
            BrokerFrame::Verdict { .. } => self.unanswered -= 1,
            BrokerFrame::Session { verdict, seed, .. } => {
                self.unanswered -= 1;
                self.awaits_session = false;
                self.session = match *verdict {
                    Verdict::Opened(session) => Some(session),
                    // A session that has ended may still repeat its outcomes.
                    Verdict::Noted | Verdict::Refused(Refusal::Ended(_), _) => self.session,
                    _ => None,
                };
                if let Some(session) = self.session {
                    lane.subscribe(session, self.reply_to);
                }
                *seed = self.identity_crc;
            }
            _ => {}
        }
        frame
    }
}

pub fn batch_too_large(size: usize, policy: &ServerPolicyForClients) -> Error {
    let limit = policy.max_record;
    let why = format!("a batch of {size} bytes is over the limit of {limit}");
    Error::new(ErrorCode::TooLarge, why).with_number(limit.into())
}

/// Which connection gets a verdict or a notice, and when.
#[derive(Clone, Copy, Default)]
struct ReplyRoute {
    connection: ConnectionId,
    /// Whether the frame is held back until its entry is durable.
    waits_for_durable: bool,
}

/// The kind of frame that answers a header.
#[derive(Clone, Copy, Default)]
enum ReplyFrameKind {
    #[default]
    Session,
    Verdict(ClientSeq),
}

/// How to answer one of the lane's headers once it has its verdict.
#[derive(Clone, Copy, Default)]
struct VerdictRoute {
    route: ReplyRoute,
    kind: ReplyFrameKind,
}

/// A verdict that has been read from the lane, with the position of its header.
struct PolledVerdict {
    position: u64,
    entry: GlobalSeq,
    verdict: Verdict,
}

/// A frame, with the connection that is to send it.
pub struct FrameForConnection {
    pub connection: ConnectionId,
    pub frame: BrokerFrame<'static>,
}

/// The frames that are held back until their entries are durable, oldest first. The lane frees no
/// header before its entry is durable, which bounds this queue.
#[derive(Default)]
struct RepliesAwaitingDurability {
    frames: VecDeque<(GlobalSeq, FrameForConnection)>,
    /// The last durable entry.
    durable: GlobalSeq,
}

impl RepliesAwaitingDurability {
    /// Moves the frames whose entries are now durable to `output`.
    fn release(&mut self, durable: GlobalSeq, output: &mut Vec<FrameForConnection>) {
        self.durable = durable;
        while let Some((_, frame)) = self.frames.pop_front_if(|(entry, _)| *entry <= durable) {
            output.push(frame);
        }
    }

    /// Adds a frame to `output`, unless its route must wait until `entry` is durable.
    #[inline]
    fn send_or_hold(
        &mut self,
        route: ReplyRoute,
        entry: GlobalSeq,
        frame: BrokerFrame<'static>,
        output: &mut Vec<FrameForConnection>,
    ) {
        let frame = FrameForConnection {
            connection: route.connection,
            frame,
        };
        if route.waits_for_durable && entry > self.durable {
            self.frames.push_back((entry, frame));
        } else {
            output.push(frame);
        }
    }
}

/// Multiplexes all of a broker's publishers onto its one lane.
pub struct LaneMux {
    lane: LaneWriter,
    /// The active member's slot, where the sequencer publishes verdicts and notices.
    slot: MemberSlotView,
    has_journal: bool,
    /// One for each header slot of the lane.
    verdict_routes: Box<[VerdictRoute]>,
    /// Set when a reservation fails. Later reservations then fail too, so that no connection
    /// overtakes the one that waits. The core clears it before it serves the waiting connections.
    pub is_full: bool,
    notices: BroadcastRingReader,
    next_notice: u64,
    /// The connections that get each session's notices.
    subscribers: BTreeMap<(SessionId, ConnectionId), ReplyRoute>,
    undurable: RepliesAwaitingDurability,
    /// The sessions whose connections have ended while the lane was full.
    unsent_closes: Vec<(SessionId, ReplyRoute)>,
    /// A reused buffer.
    polled: Vec<PolledVerdict>,
}

impl LaneMux {
    pub fn new(region: &Region, lane: LaneWriter) -> Self {
        let slot = region.active_slot();
        let notices = slot.notices();
        let header_slots = region.geometry().lane_slots as usize;
        Self {
            lane,
            slot,
            has_journal: region.policy().has_journal,
            verdict_routes: vec![VerdictRoute::default(); header_slots].into(),
            is_full: false,
            next_notice: notices.head(),
            notices,
            subscribers: BTreeMap::new(),
            undurable: RepliesAwaitingDurability::default(),
            unsent_closes: Vec::new(),
            polled: Vec::new(),
        }
    }

    /// Closes the sessions of connections that have ended, as far as the lane has room.
    #[inline]
    pub fn send_closes(&mut self) {
        while let Some(&(session, route)) = self.unsent_closes.last()
            && self.reserve(0).is_some()
        {
            self.unsent_closes.pop();
            let close = OutgoingLaneHeader::Close { session };
            self.push(close, route, ReplyFrameKind::Verdict(ClientSeq(0)));
            self.publish();
        }
    }

    /// Reserves space for a payload, unless the lane is full. While the lane is full, the sequencer
    /// stops its deadlines for missing batches.
    #[inline]
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.is_full || !self.lane.reserve(len) {
            self.is_full = true;
            return None;
        }
        Some(self.lane.payload())
    }

    /// Writes the header for the reserved payload, and records how to answer it.
    #[inline]
    fn push(&mut self, request: OutgoingLaneHeader, route: ReplyRoute, kind: ReplyFrameKind) {
        let (position, _) = self.lane.push(request.encode());
        let index = position as usize % self.verdict_routes.len();
        self.verdict_routes[index] = VerdictRoute { route, kind };
    }

    /// Makes the headers that have been pushed visible to the sequencer.
    #[inline]
    pub fn publish(&mut self) {
        self.lane.publish();
    }

    /// Stops the sequencer's deadlines as a full lane does, because a batch waits in its socket for
    /// the broker's memory.
    pub fn report_congestion(&mut self) {
        self.lane.report_congestion();
    }

    pub fn is_quarantined(&self) -> bool {
        self.lane.is_quarantined()
    }

    /// True if a header has no verdict yet.
    pub fn has_unanswered(&self) -> bool {
        self.lane.unanswered() > 0
    }

    /// True if a header has no verdict yet, or a frame waits for its entry to become durable.
    pub fn has_pending_output(&self) -> bool {
        self.has_unanswered() || !self.undurable.frames.is_empty()
    }

    fn subscribe(&mut self, session: SessionId, route: ReplyRoute) {
        self.subscribers.insert((session, route.connection), route);
    }

    /// Appends to `output` the frames for the verdicts and notices that can be sent now.
    pub fn collect(&mut self, output: &mut Vec<FrameForConnection>) {
        if self.slot.follow() {
            self.notices = self.slot.notices();
        }
        self.lane.follow(&self.slot);
        // The notices' head is read first, so that no notice overtakes an earlier verdict.
        let notices_end = self.notices.head();
        let committed = self.slot.committed();
        let durable = if self.has_journal {
            self.slot.durable()
        } else {
            u64::MAX
        };
        self.undurable.release(GlobalSeq(durable), output);
        self.collect_verdicts(committed, output);
        self.collect_notices(notices_end, output);
    }

    fn collect_verdicts(&mut self, committed: u64, output: &mut Vec<FrameForConnection>) {
        self.lane.poll(committed, |position, raw| {
            self.polled.push(PolledVerdict {
                position,
                entry: GlobalSeq(raw.global_seq),
                verdict: Verdict::of(raw),
            });
        });
        for PolledVerdict {
            position,
            entry,
            verdict,
        } in self.polled.drain(..)
        {
            let reply = self.verdict_routes[position as usize % self.verdict_routes.len()];
            let frame = match reply.kind {
                ReplyFrameKind::Verdict(client_seq) => {
                    let verdict = verdict.with_original(|| self.lane.extra(position));
                    let original = verdict.original().unwrap_or_default();
                    BrokerFrame::Verdict {
                        entry,
                        verdict,
                        client_seq,
                        original,
                    }
                }
                ReplyFrameKind::Session => {
                    let previous = match verdict {
                        Verdict::Opened(_) | Verdict::NameTaken(_) => {
                            ClientSeq(self.lane.extra(position))
                        }
                        _ => ClientSeq(0),
                    };
                    // `PublisherConnectionHandler::on_lane_output` fills in the seed.
                    BrokerFrame::Session {
                        entry,
                        verdict,
                        previous,
                        seed: 0,
                    }
                }
            };
            self.undurable
                .send_or_hold(reply.route, entry, frame, output);
        }
    }

    /// Notices that the sequencer has overwritten already are skipped.
    fn collect_notices(&mut self, end: u64, output: &mut Vec<FrameForConnection>) {
        let start = self.next_notice.max(self.notices.oldest());
        self.next_notice = end;
        for serial in start..end {
            let mut words = [[0; 8]];
            if self.notices.copy(serial, &mut words).is_err() {
                continue;
            }
            let Some(notice) = SessionNotice::decode(words[0]) else {
                continue;
            };
            let session = notice.session();
            let mut entry = SessionNotice::preceding_entry(&words[0]);
            let frame = match notice {
                SessionNotice::Retry { first, last, .. } => {
                    // A request to retry has no entry to wait for.
                    entry = GlobalSeq(0);
                    BrokerFrame::Retry {
                        serial,
                        first,
                        last,
                    }
                }
                SessionNotice::Event(Entry::Gap { first, last, .. }) => {
                    BrokerFrame::Gap { entry, first, last }
                }
                SessionNotice::Event(Entry::Ended { last, cause, .. }) => BrokerFrame::Ended {
                    entry,
                    verdict: Verdict::Refused(Refusal::Ended(cause), last),
                },
                SessionNotice::Event(_) => continue,
            };
            for (_, &route) in self
                .subscribers
                .range((session, 0)..=(session, ConnectionId::MAX))
            {
                self.undurable.send_or_hold(route, entry, frame, output);
            }
        }
    }
}
