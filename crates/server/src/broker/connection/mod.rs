//! One client's connection to a broker, from its hello to its close.
//!
//! [`BrokerConnection::serve`] decodes the frames that have arrived. The first frame authenticates
//! the client (`greeting.rs`), and the next frame gives the connection its [`ConnectionRole`]. A
//! publisher's batches then go to [`PublisherConnectionHandler::enqueue_batch`], and a reader's
//! frames come from [`SubscriptionSet::serve`]. `timers.rs` sends pulses and enforces the timeouts.

mod greeting;
mod timers;

use std::task::Waker;
use std::time::Duration;

use embarcadero_io::BlockingTask;
use embarcadero_io::net::committee_key::CommitteeTlsKey;
use embarcadero_io::net::{FramedSocket, handshake};
use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::wire::{
    self, BrokerFrame, ClientFrame, FrameDecodeError, ReadBound, TrailingBytes, WireFrame,
};
use embarcadero_protocol::{AppendConditions, Checkpoint, Error, MonotonicTime, Result};
use embarcadero_storage::read::ReadQuery;

use self::greeting::not_a_hello;
use self::timers::ConnectionTimers;
pub use self::timers::PULSE_INTERVAL;
use super::admin_proxy::{AuthorizedCall, encode_reply, too_many_calls};
use super::auth::{AccessRights, Principal, needs_admin};
use super::budget::BudgetPermit;
use super::context::{ATTACHED, BrokerContext, ConnectionWaitReason};
use super::copying::{ReplicationHandler, ReplicationRequest};
use super::forwarding::ForwardingHandler;
use super::gateway::PeerSocket;
use super::kafka::{ConnectionParts, KafkaConnection};
use super::publishing::{
    BatchFrameFields, HEAD_READ_BYTES, LaneEnqueueResult, LaneMux, PublisherConnectionHandler,
    batch_too_large,
};
use super::read_barrier::ConnectionBarrier;
use super::reading::{SubscriptionSet, misplaced_frame};
use super::requests::PendingRequests;
use super::stats::BrokerStats;
use super::vanished_peer::VanishedPeerDetector;
use super::{ConnectionId, LARGE_FRAME_BYTES, protocol_error};

/// The bytes that one read asks for, beyond those that the next frame lacks.
pub const READ_BYTES: usize = 32 << 10;
/// If at least this many bytes of a batch have yet to be read, they go straight into the lane.
const MIN_DIRECT_READ_BYTES: usize = 4 << 10;
/// Nothing is read from a client while this many bytes wait for the client to read them.
const MAX_UNSENT_BYTES: usize = 64 << 10;
/// The same for a connection with subscriptions, where unsent records are normal.
const MAX_UNSENT_READER_BYTES: usize = 1 << 20;
/// The bytes of frames after which a connection yields to the others until the next round.
const MAX_BYTES_PER_ROUND: usize = 256 << 10;

/// The most bytes by which a token may get ahead of its rate to fill its sessions' gaps.
const MAX_EARLY_BYTES: usize = 64 << 20;

/// How long a client has to read the error that ends its connection.
const CLOSE_LINGER: Duration = Duration::from_secs(1);
/// What a connection is being used for.
enum ConnectionRole {
    /// The client has yet to say, or has had the reply to its last admin call.
    Idle,
    AdminCall(BlockingTask<Result<AdminReply>>),
    Publisher(Box<PublisherConnectionHandler>),
    ForwardedPublisher(Box<ForwardingHandler>),
    Reader(Box<ReaderConnection>),
    /// The connection is another member's, and is about to be given to this process's member.
    Peer,
    Replica(ReplicationHandler),
    /// The connection speaks Kafka's protocol, from its first byte to its last.
    Kafka(Box<KafkaConnection>),
    /// The client has been sent the reason for the close, and has `time_left` to read it.
    Closing {
        time_left: Duration,
    },
}

/// The state of a connection that has subscriptions, or calls with ids.
struct ReaderConnection {
    subscriptions: SubscriptionSet,
    requests: PendingRequests,
}

impl ReaderConnection {
    fn role(subscriptions: SubscriptionSet) -> ConnectionRole {
        ConnectionRole::Reader(Box::new(Self {
            subscriptions,
            requests: PendingRequests::default(),
        }))
    }
}

/// The broker's state for one client's TCP connection.
pub struct BrokerConnection {
    pub id: ConnectionId,
    /// The client's address, for log lines.
    pub peer: String,
    pub socket: FramedSocket,
    /// The result of the last [`serve`](Self::serve), which the core stores here.
    pub waits_for: ConnectionWaitReason,
    /// Schedules this connection when a blocking job for it ends.
    waker: Waker,
    /// Who the client is. `None` until the client has been welcomed.
    pub principal: Option<Principal>,
    /// The key with which the socket has been secured, if the client is a committee's member. Only
    /// a client that holds this key can then send a frame.
    committee_key: Option<CommitteeTlsKey>,
    /// The publisher that a cluster's member relays on this connection, until it is welcomed.
    relayed: Option<Principal>,
    /// Set if the broker is full, and has taken the connection only in case it is another member's.
    pub refusal: Option<Error>,
    read_barrier: ConnectionBarrier,
    role: ConnectionRole,
    /// True if the last frame was worth reading straight into the lane. The next read then takes
    /// only a frame's head, so that the next payload can go there too.
    expects_direct_read: bool,
    /// The memory for the next frame, if that is large.
    memory: Option<BudgetPermit>,
    epoch_start: MonotonicTime,
    frames_in_epoch: u32,
    pub frames_processed: u64,
    timers: ConnectionTimers,
    vanished_peer: VanishedPeerDetector,
    /// The socket's share of the broker's file descriptors.
    descriptor: Option<BudgetPermit>,
    /// Counts the connection against its tenant's share.
    tenant_share: Option<BudgetPermit>,
    /// For a publisher with a rate limit, when its next frame may be processed.
    next_frame_at: Option<MonotonicTime>,
}

impl BrokerConnection {
    pub fn new(
        id: ConnectionId,
        peer: String,
        socket: FramedSocket,
        waker: Waker,
        descriptor: Option<BudgetPermit>,
    ) -> Self {
        Self {
            id,
            peer,
            socket,
            waits_for: ConnectionWaitReason::NextRound,
            waker,
            principal: None,
            committee_key: None,
            relayed: None,
            refusal: None,
            read_barrier: ConnectionBarrier::default(),
            role: ConnectionRole::Idle,
            expects_direct_read: false,
            memory: None,
            epoch_start: MonotonicTime::default(),
            frames_in_epoch: 0,
            frames_processed: 0,
            timers: ConnectionTimers::default(),
            vanished_peer: VanishedPeerDetector::default(),
            descriptor,
            tenant_share: None,
            next_frame_at: None,
        }
    }

    /// Makes a new connection speak Kafka's protocol.
    pub fn speak_kafka(&mut self) {
        self.socket.is_big_endian = true;
        self.role = ConnectionRole::Kafka(Box::new(KafkaConnection::new(self.id)));
    }

    fn kafka_parts(&mut self) -> Option<(&mut KafkaConnection, ConnectionParts<'_>)> {
        let ConnectionRole::Kafka(kafka) = &mut self.role else {
            return None;
        };
        let parts = ConnectionParts {
            id: self.id,
            peer: &self.peer,
            socket: &mut self.socket,
            waker: &self.waker,
            principal: &mut self.principal,
            tenant_share: &mut self.tenant_share,
            read_barrier: &mut self.read_barrier,
        };
        Some((kafka, parts))
    }

    /// Like [`serve`](Self::serve), for a Kafka connection.
    fn serve_kafka(&mut self, context: &mut BrokerContext) -> Result<ConnectionWaitReason> {
        const IS_KAFKA: &str = "a Kafka connection keeps its role until it is closed";
        if self.principal.is_some() && context.attachment.is_none() {
            return Ok(ConnectionWaitReason::Event);
        }
        let (kafka, parts) = self.kafka_parts().expect(IS_KAFKA);
        kafka.producer.begin_round();
        let mut has_more = kafka.write_responses(parts, context)?;
        let frames_before = self.frames_processed;
        let input_wait = self.process_frames(context)?;
        if self.frames_processed > frames_before {
            let (kafka, parts) = self.kafka_parts().expect(IS_KAFKA);
            let was_blocked = !kafka.takes_frames() || !kafka.producer.is_idle();
            has_more = kafka.write_responses(parts, context)?;
            // The responses may have made way for the next request.
            has_more |= was_blocked && kafka.takes_frames() && kafka.producer.is_idle();
        }
        Ok(match input_wait {
            ConnectionWaitReason::Event if self.socket.unsent_bytes() >= MAX_UNSENT_BYTES => {
                ConnectionWaitReason::SocketSpace
            }
            ConnectionWaitReason::Event if has_more => ConnectionWaitReason::NextRound,
            wait => wait,
        })
    }

    /// How many bytes the core should read from the socket in this round.
    pub fn bytes_to_read(&self) -> usize {
        if !self.socket.is_readable() {
            return 0;
        }
        if self.is_closing() {
            return READ_BYTES;
        }
        if let ConnectionRole::ForwardedPublisher(forwarding) = &self.role {
            return forwarding.room();
        }
        if !self.takes_frames() || self.can_read_into_lane() {
            return 0;
        }
        let read_ahead = if self.expects_direct_read {
            HEAD_READ_BYTES
        } else {
            READ_BYTES
        };
        let Some((len, body)) = self.socket.peek_frame() else {
            return read_ahead;
        };
        let missing = len - body.len();
        let has_head = self.socket.unread().len() >= HEAD_READ_BYTES;
        if missing == 0 {
            0
        } else if len > LARGE_FRAME_BYTES && self.memory.is_none() {
            // Until a large frame has its memory, only its head is read.
            if has_head { 0 } else { HEAD_READ_BYTES }
        } else if has_head {
            missing + read_ahead
        } else {
            read_ahead
        }
    }

    fn takes_frames(&self) -> bool {
        let has_room = self.socket.unsent_bytes() < MAX_UNSENT_BYTES;
        match &self.role {
            ConnectionRole::Idle => has_room,
            ConnectionRole::Kafka(kafka) => has_room && kafka.takes_frames(),
            ConnectionRole::Publisher(publisher) => has_room && !publisher.awaits_session,
            ConnectionRole::Reader(reader) if reader.subscriptions.is_multiplexed => {
                self.socket.unsent_bytes() < MAX_UNSENT_READER_BYTES
                    && reader.subscriptions.takes_frames()
                    && reader.requests.takes_frames()
            }
            // Unsent bytes are normal here, and are not replies that the client has caused.
            ConnectionRole::Reader(_) | ConnectionRole::Replica(_) => true,
            ConnectionRole::AdminCall(_)
            | ConnectionRole::ForwardedPublisher(_)
            | ConnectionRole::Peer
            | ConnectionRole::Closing { .. } => false,
        }
    }

    /// True if the rest of the next frame should go from the socket straight into the lane.
    fn can_read_into_lane(&self) -> bool {
        let head_bytes = wire::LENGTH_BYTES + wire::BATCH_HEAD_BYTES;
        matches!(self.role, ConnectionRole::Publisher(_))
            && self.socket.missing_bytes().unwrap_or(0) >= MIN_DIRECT_READ_BYTES
            && (head_bytes..=READ_BYTES + HEAD_READ_BYTES).contains(&self.socket.unread().len())
    }

    /// Processes the frames that have arrived, and gives a reader or a replica its next frames.
    /// After an error, the caller must [`close`](Self::close) the connection.
    pub fn serve(&mut self, context: &mut BrokerContext) -> Result<ConnectionWaitReason> {
        match &mut self.role {
            ConnectionRole::Closing { .. } => {
                self.socket.discard_unread();
                if self.socket.unsent_bytes() > 0 {
                    return Ok(ConnectionWaitReason::SocketSpace);
                }
                self.socket.shutdown_write();
                return Ok(wait_for_bytes(&self.socket));
            }
            ConnectionRole::AdminCall(task) => {
                let Some(reply) = task.try_take(&self.waker) else {
                    return Ok(ConnectionWaitReason::Event);
                };
                self.send_admin_reply(reply);
                self.role = ConnectionRole::Idle;
            }
            ConnectionRole::Kafka(_) => return self.serve_kafka(context),
            _ => {}
        }
        let input_wait = self.process_frames(context)?;
        let took_frames = self.takes_frames();
        let output_wait = match &mut self.role {
            ConnectionRole::Reader(reader) => {
                let has_room = self.socket.unsent_bytes() == 0;
                let out = self.socket.write_buffer();
                let has_records =
                    reader
                        .subscriptions
                        .serve(out, has_room, context, &self.waker)?;
                let has_replies =
                    reader
                        .requests
                        .serve(self.socket.write_buffer(), context, &self.waker);
                if !took_frames && self.takes_frames() {
                    ConnectionWaitReason::NextRound
                } else if has_records
                    || has_replies
                    || input_wait == ConnectionWaitReason::SocketSpace
                {
                    ConnectionWaitReason::SocketSpace
                } else {
                    ConnectionWaitReason::Event
                }
            }
            ConnectionRole::Replica(copy) => copy.serve(&mut self.socket, context, &self.waker)?,
            ConnectionRole::ForwardedPublisher(forwarding) => {
                return forwarding.serve(&mut self.socket);
            }
            // The next round polls the new call, and so registers the waker.
            ConnectionRole::AdminCall(_) => ConnectionWaitReason::NextRound,
            _ => input_wait,
        };
        if input_wait == ConnectionWaitReason::NextRound {
            return Ok(input_wait);
        }
        Ok(output_wait)
    }

    /// Processes frames until one has to wait, or the connection has had its share of the round.
    fn process_frames(&mut self, context: &mut BrokerContext) -> Result<ConnectionWaitReason> {
        if context.now.since(self.epoch_start) >= MonotonicTime::EPOCH {
            self.epoch_start = context.now;
            self.frames_in_epoch = 0;
        }
        let mut bytes_in_round = 0;
        while self.takes_frames() && !context.is_stopping {
            let Some((len, body)) = self.socket.peek_frame() else {
                break;
            };
            self.check_frame_length(len, body, context)?;
            let is_whole = body.len() == len;
            if bytes_in_round > MAX_BYTES_PER_ROUND
                || self.frames_in_epoch >= context.limits.frames_per_epoch
            {
                return Ok(ConnectionWaitReason::NextRound);
            }
            if self.is_over_rate(len, context.now) {
                return Ok(ConnectionWaitReason::RateLimit);
            }
            if len > LARGE_FRAME_BYTES && self.memory.is_none() {
                self.memory = context.inbound_memory.try_acquire(len);
                if self.memory.is_none() {
                    return Ok(ConnectionWaitReason::Memory);
                }
            }
            let can_proceed = is_whole || (self.can_read_into_lane() && self.socket.is_readable());
            if !can_proceed {
                break;
            }
            if let Some(wait) = self.process_frame(context)? {
                return Ok(wait);
            }
            bytes_in_round += len;
            self.frames_in_epoch += 1;
            self.frames_processed += 1;
            self.expects_direct_read = len >= 4 * MIN_DIRECT_READ_BYTES && context.kafka.is_none();
            self.memory = None;
            self.next_frame_at = None;
            self.timers.holding_memory = Duration::ZERO;
        }
        Ok(if context.is_stopping {
            ConnectionWaitReason::Event
        } else if self.bytes_to_read() > 0 {
            ConnectionWaitReason::NextRound
        } else if self.socket.unsent_bytes() >= MAX_UNSENT_BYTES {
            ConnectionWaitReason::SocketSpace
        } else {
            ConnectionWaitReason::Event
        })
    }

    /// Charges a publisher's next frame to its token's rate, once. Returns true while the frame
    /// must wait. If a frame goes early, later frames wait the longer.
    #[inline]
    fn is_over_rate(&mut self, len: usize, now: MonotonicTime) -> bool {
        if let (Some(principal), ConnectionRole::Kafka(kafka)) = (&self.principal, &mut self.role) {
            return kafka.pacer.is_over_rate(&self.socket, principal, now);
        }
        let limiter = self.principal.as_ref().and_then(Principal::write_rate);
        let (Some(limiter), ConnectionRole::Publisher(publisher)) = (limiter, &self.role) else {
            return false;
        };
        let due = *self
            .next_frame_at
            .get_or_insert_with(|| limiter.reserve(len, now).start);
        let wait = due.since(now);
        if wait.is_zero() {
            return false;
        }
        let may_go_early = match decode_next_frame(&self.socket) {
            Ok(ClientFrame::Batch { client_seq, .. }) => publisher
                .gaps
                .as_ref()
                .is_some_and(|gaps| gaps.is_urgent(client_seq)),
            Ok(ClientFrame::Close {} | ClientFrame::CannotRetry { .. }) => true,
            _ => false,
        };
        !may_go_early || wait > limiter.time_for(MAX_EARLY_BYTES)
    }

    /// Refuses an oversized frame from its first bytes, before any memory is spent on it.
    fn check_frame_length(&self, len: usize, body: &[u8], context: &BrokerContext) -> Result<()> {
        if let ConnectionRole::Kafka(kafka) = &self.role {
            return kafka.check_frame(&self.socket, self.principal.is_some(), context);
        }
        if self.principal.is_none() {
            return match handshake::peek_frame(&self.socket) {
                Ok(_) => Ok(()),
                Err(_) => Err(not_a_hello(self.socket.unread())),
            };
        }
        if len <= wire::MAX_CONTROL_FRAME {
            return Ok(());
        }
        let max_call = if self.principal.as_ref().is_some_and(|it| it.is_member) {
            wire::MAX_INTERNAL_CALL
        } else {
            wire::MAX_CALL_FRAME
        };
        // The byte with the frame's kind may not have arrived yet.
        let may_be = |kind: u8| body.first().is_none_or(|&first| first == kind);
        match (&self.role, &context.attachment) {
            (ConnectionRole::Idle, _) if len <= max_call && may_be(wire::CALL_KIND) => Ok(()),
            (ConnectionRole::Idle | ConnectionRole::Reader(_), _)
                if len <= wire::MAX_CALL_FRAME && may_be(wire::REQUEST_KIND) =>
            {
                Ok(())
            }
            (ConnectionRole::Publisher(_), Some(attachment)) if may_be(wire::BATCH_KIND) => {
                let size = len - wire::BATCH_HEAD_BYTES;
                let overhead = size_of::<Checkpoint>() + AppendConditions::MAX_LEN;
                if size > attachment.policy.max_batch() + overhead {
                    return Err(batch_too_large(size, &attachment.policy));
                }
                Ok(())
            }
            _ => Err(protocol_error(format_args!(
                "a frame of {len} bytes is over the limit of {}, or {} for a call",
                wire::MAX_CONTROL_FRAME,
                wire::MAX_CALL_FRAME
            ))),
        }
    }

    /// Processes the next frame and consumes it, or returns what the frame has to wait for.
    fn process_frame(
        &mut self,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        use ConnectionRole::{Idle, Publisher, Reader};

        if context.kafka.is_some() {
            return self.process_kafka_frame(context);
        }
        let Some(principal) = &self.principal else {
            return self.process_handshake_frame(context);
        };
        let frame = decode_next_frame(&self.socket).map_err(undecodable_frame)?;
        if let ClientFrame::Open { .. } | ClientFrame::Join { .. } = frame {
            principal.require_write_access("publish")?;
        }
        let policy = &context.expect_attachment().policy;
        if policy.is_cluster {
            if policy.is_follower
                && let (ClientFrame::Open { .. } | ClientFrame::Join { .. }, Idle) =
                    (frame, &self.role)
            {
                let forwarding = ForwardingHandler::new(principal, context)?;
                self.role = ConnectionRole::ForwardedPublisher(Box::new(forwarding));
                return Ok(Some(ConnectionWaitReason::Event));
            }
            if needs_read_barrier(frame)
                && !self
                    .read_barrier
                    .pass(&self.socket, &mut context.read_barriers, &self.waker)?
            {
                return Ok(Some(ConnectionWaitReason::Event));
            }
        }
        if let (ClientFrame::Subscribe { .. } | ClientFrame::Request { .. }, Idle) =
            (frame, &self.role)
        {
            self.role = ReaderConnection::role(SubscriptionSet::multiplexed(self.id));
        }
        let attachment = context.attachment.as_mut().expect(ATTACHED);
        match (frame, &mut self.role) {
            (
                ClientFrame::Batch {
                    client_seq,
                    flags,
                    stream,
                    records,
                    crc,
                    ..
                },
                Publisher(publisher),
            ) => {
                let head = BatchFrameFields {
                    client_seq,
                    flags,
                    stream,
                    records,
                    crc,
                };
                let policy = attachment.policy;
                let lane = attachment.require_lane()?;
                // `enqueue_batch` consumes the frame itself, since it may read a part of it.
                return Ok(
                    match publisher.enqueue_batch(head, &mut self.socket, &policy, lane)? {
                        LaneEnqueueResult::Enqueued => None,
                        LaneEnqueueResult::LaneFull => Some(ConnectionWaitReason::LaneSpace),
                        LaneEnqueueResult::Incomplete => Some(wait_for_bytes(&self.socket)),
                    },
                );
            }
            (ClientFrame::CannotRetry { client_seq }, Publisher(publisher)) => {
                let lane = attachment.require_lane()?;
                if publisher.enqueue_cannot_retry(client_seq, lane)? == LaneEnqueueResult::LaneFull
                {
                    return Ok(Some(ConnectionWaitReason::LaneSpace));
                }
            }
            (ClientFrame::Close {}, Publisher(publisher)) => {
                if publisher.enqueue_close(attachment.require_lane()?)?
                    == LaneEnqueueResult::LaneFull
                {
                    return Ok(Some(ConnectionWaitReason::LaneSpace));
                }
            }
            // A connection changes its session only once the old session has all of its answers.
            (ClientFrame::Open { .. } | ClientFrame::Join { .. }, Publisher(publisher))
                if publisher.unanswered > 0 =>
            {
                return Ok(Some(ConnectionWaitReason::Event));
            }
            (ClientFrame::Open { .. } | ClientFrame::Join { .. }, Idle | Publisher(_)) => {
                let lane = attachment.require_lane()?;
                let Some(publisher) =
                    PublisherConnectionHandler::open(frame, self.id, principal, lane)?
                else {
                    return Ok(Some(ConnectionWaitReason::LaneSpace));
                };
                self.set_role(Publisher(Box::new(publisher)), Some(lane));
            }
            (
                ClientFrame::Read {
                    scope,
                    start,
                    end,
                    durable,
                    reliable,
                    events,
                },
                Idle,
            ) => {
                let query = ReadQuery {
                    scope,
                    start,
                    end,
                    bound: ReadBound::None,
                    durable,
                    reliable,
                    events,
                    reports_trims: false,
                };
                let subscriptions = SubscriptionSet::single(self.id, query, principal, context)?;
                self.role = ReaderConnection::role(subscriptions);
            }
            // These depend on the client's rights, so they wait for the latest tokens.
            (ClientFrame::Call { .. } | ClientFrame::Copy { .. }, Idle)
            | (ClientFrame::Request { .. }, Reader(_))
                if !principal.is_member
                    && !context
                        .authenticator
                        .is_current(attachment.slot.token_digest()) =>
            {
                return Ok(Some(ConnectionWaitReason::Event));
            }
            (
                ClientFrame::Copy {
                    after,
                    time,
                    durable,
                    may_seed,
                    incarnation,
                },
                Idle,
            ) => {
                let is_public_only = match context.authenticator.rights(principal) {
                    AccessRights::PublishAndRead => return Err(needs_admin("copying the log")),
                    AccessRights::AdministerPublic => true,
                    AccessRights::Administer => false,
                };
                let request = ReplicationRequest {
                    after,
                    time,
                    incarnation,
                    // The server can say only of durable entries whether they are public.
                    durable: durable || is_public_only,
                    accepts_snapshot: may_seed,
                    is_public_only,
                };
                let follower = durable.then(|| self.peer.clone());
                self.role =
                    ConnectionRole::Replica(ReplicationHandler::new(request, follower, context)?);
            }
            (ClientFrame::Call { json }, Idle) => {
                let rights = context.authenticator.rights(principal);
                match AuthorizedCall::new(json.0, principal, rights) {
                    Ok(call) if context.admin_proxy.has_room_for(&call) => {
                        let task = context.admin_proxy.forward(call, &context.log);
                        self.role = ConnectionRole::AdminCall(task);
                    }
                    // Callers that have hung up must not fill the broker while its server is stuck.
                    Ok(_) if self.socket.has_peer_closed() => {
                        self.send_admin_reply(Err(too_many_calls()))
                    }
                    Ok(_) => return Ok(Some(ConnectionWaitReason::Event)),
                    Err(error) => self.send_admin_reply(Err(error)),
                }
            }
            (ClientFrame::Request { id, json }, Reader(reader))
                if reader.subscriptions.is_multiplexed =>
            {
                let rights = context.authenticator.rights(principal);
                let call = AuthorizedCall::new(json.0, principal, rights);
                reader.requests.add(id, json.0.len(), call, context);
            }
            (_, Reader(reader)) => reader.subscriptions.process(frame, principal, context)?,
            _ => return Err(misplaced_frame()),
        }
        self.socket.take_frame();
        Ok(None)
    }

    fn process_kafka_frame(
        &mut self,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let is_served = || {
            context
                .attachment
                .as_ref()
                .is_some_and(|it| self.may_enter(it))
        };
        if self.principal.is_none() && !is_served() {
            return self.wait_for_server(context);
        }
        let (kafka, parts) = self
            .kafka_parts()
            .expect("a closing connection takes no frames");
        kafka.process_frame(parts, context)
    }

    fn send_admin_reply(&mut self, reply: Result<AdminReply>) {
        let json = TrailingBytes(&encode_reply(reply));
        self.socket.send(BrokerFrame::Reply { json });
    }

    /// Sends a publisher a verdict or a notice that has come out of the lane.
    #[inline]
    pub fn deliver(&mut self, frame: BrokerFrame<'static>, lane: &mut LaneMux, now: MonotonicTime) {
        let publisher = match &mut self.role {
            ConnectionRole::Publisher(publisher) => publisher,
            ConnectionRole::Kafka(kafka) => return kafka.producer.on_lane_output(frame, lane),
            _ => return,
        };
        if let Some(gaps) = &mut publisher.gaps {
            gaps.observe(&frame, now);
        }
        // The sequencer repeats notices, so a client that does not read can do without some.
        let is_answer = matches!(
            frame,
            BrokerFrame::Verdict { .. } | BrokerFrame::Session { .. }
        );
        if is_answer || self.socket.unsent_bytes() < MAX_UNSENT_BYTES {
            self.socket.send(publisher.on_lane_output(frame, lane));
        }
    }

    /// Changes the role. A connection that was a publisher stops getting its session's notices.
    fn set_role(&mut self, role: ConnectionRole, lane: Option<&mut LaneMux>) {
        match (std::mem::replace(&mut self.role, role), lane) {
            (ConnectionRole::Publisher(publisher), Some(lane)) => publisher.unsubscribe(lane),
            (ConnectionRole::Kafka(mut kafka), Some(lane)) => kafka.producer.close(lane),
            _ => {}
        }
    }

    /// Returns true if this is a Kafka connection that can wait for the broker's next region.
    pub fn leave_region(&mut self, lane: Option<&mut LaneMux>) -> bool {
        match &mut self.role {
            ConnectionRole::Kafka(kafka) => kafka.leave_region(self.id, &self.socket, lane),
            _ => false,
        }
    }

    /// Begins to close the connection, and sends the client `error` if there is one.
    pub fn close(&mut self, error: Option<&Error>, lane: Option<&mut LaneMux>) {
        if self.is_closing() {
            return;
        }
        // Kafka's protocol has no frame for the reason of a close.
        let error = error.filter(|_| !matches!(self.role, ConnectionRole::Kafka(_)));
        self.set_role(
            ConnectionRole::Closing {
                time_left: CLOSE_LINGER,
            },
            lane,
        );
        if let Some(error) = error {
            handshake::send_error(&mut self.socket, error);
        }
        self.socket.discard_unread();
        self.memory = None;
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.role, ConnectionRole::Closing { .. })
    }

    pub fn is_peer(&self) -> bool {
        matches!(self.role, ConnectionRole::Peer)
    }

    pub fn into_peer_socket(self) -> PeerSocket {
        PeerSocket {
            socket: self.socket,
            descriptor: self.descriptor,
        }
    }

    /// The state of a connection whose publisher is forwarded to a cluster's leader.
    pub fn forwarding(&mut self) -> Option<&mut ForwardingHandler> {
        match &mut self.role {
            ConnectionRole::ForwardedPublisher(forwarding) => Some(forwarding),
            _ => None,
        }
    }

    pub fn is_reader(&self) -> bool {
        matches!(self.role, ConnectionRole::Reader(_))
    }

    /// True if the connection takes its turns with the readers, after the publishers.
    pub fn is_reading(&self) -> bool {
        self.is_reader()
            || matches!(&self.role, ConnectionRole::Kafka(kafka) if kafka.fetcher.is_fetching())
    }

    /// The subscriptions of a connection that reads.
    pub fn subscriptions(&mut self) -> Option<&mut SubscriptionSet> {
        match &mut self.role {
            ConnectionRole::Reader(reader) => Some(&mut reader.subscriptions),
            ConnectionRole::Kafka(kafka) => Some(&mut kafka.fetcher.subscriptions),
            _ => None,
        }
    }

    /// Adds this connection to a broker's figures. The lags count back from the entry `end`.
    pub fn add_to_stats(&self, stats: &mut BrokerStats, end: u64, context: &BrokerContext) {
        stats.received_bytes += self.socket.total_received();
        stats.sent_bytes += self.socket.total_sent();
        let mut add_subscriptions = |subscriptions: &SubscriptionSet| {
            stats.subscriptions += subscriptions.len() as u64;
            let position = subscriptions.followed_through(context).unwrap_or(end);
            stats.reader_lag = stats.reader_lag.max(end.saturating_sub(position));
        };
        match &self.role {
            ConnectionRole::Reader(reader) => add_subscriptions(&reader.subscriptions),
            ConnectionRole::Kafka(kafka) => add_subscriptions(&kafka.fetcher.subscriptions),
            ConnectionRole::Replica(copy) => {
                stats.follower_lag = stats.follower_lag.max(end.saturating_sub(copy.position));
            }
            _ => {}
        }
    }

    /// True if the sequencer has yet to answer something that this client has sent.
    pub fn has_unanswered_requests(&self) -> bool {
        match &self.role {
            ConnectionRole::Publisher(publisher) => publisher.unanswered > 0,
            ConnectionRole::Kafka(kafka) => kafka.producer.has_unanswered(),
            _ => false,
        }
    }

    fn has_whole_frame(&self) -> bool {
        self.socket.missing_bytes() == Some(0)
    }

    /// True if nothing remains to be done for the connection, so that its socket can be closed.
    pub fn is_finished(&self) -> bool {
        if self.socket.has_write_failed() {
            return true;
        }
        let has_input_ended = self.socket.failure().is_some();
        let is_flushed = self.socket.unsent_bytes() == 0;
        match self.role {
            ConnectionRole::Closing { time_left } => {
                time_left.is_zero() || (has_input_ended && is_flushed)
            }
            ConnectionRole::Reader(_) | ConnectionRole::Replica(_) => has_input_ended,
            // A client that has only shut down its writing still gets its reply or its verdicts.
            ConnectionRole::AdminCall(_) | ConnectionRole::ForwardedPublisher(_) => false,
            ConnectionRole::Peer => true,
            ConnectionRole::Kafka(ref kafka) if kafka.is_busy() => {
                kafka.is_waiting_for_others() && self.socket.has_peer_closed()
            }
            ConnectionRole::Idle | ConnectionRole::Publisher(_) | ConnectionRole::Kafka(_) => {
                has_input_ended
                    && is_flushed
                    && !self.has_unanswered_requests()
                    && !self.has_whole_frame()
            }
        }
    }
}

/// True if a cluster's member must first catch up with its leader. Calls wait too, because the
/// member may have yet to learn that the caller's token has been revoked.
fn needs_read_barrier(frame: ClientFrame) -> bool {
    match frame {
        ClientFrame::Read { .. }
        | ClientFrame::Subscribe { .. }
        | ClientFrame::Select { .. }
        | ClientFrame::Copy { .. } => true,
        ClientFrame::Call { json } | ClientFrame::Request { json, .. } => {
            !AuthorizedCall::is_status(json.0)
        }
        _ => false,
    }
}

/// What a connection waits for when it needs more bytes from its client.
fn wait_for_bytes(socket: &FramedSocket) -> ConnectionWaitReason {
    if socket.is_readable() {
        ConnectionWaitReason::NextRound
    } else {
        ConnectionWaitReason::Event
    }
}

#[inline]
fn decode_next_frame(socket: &FramedSocket) -> Result<ClientFrame<'_>, FrameDecodeError> {
    let (_, body) = socket.peek_frame().expect("the caller has seen the frame");
    ClientFrame::decode(body)
}

fn undecodable_frame(error: FrameDecodeError) -> Error {
    match error {
        FrameDecodeError::UnknownKind(kind) => {
            protocol_error(format_args!("there is no frame of kind {kind}"))
        }
        FrameDecodeError::Malformed => {
            protocol_error("a frame is too short for its kind, or has a field out of range")
        }
    }
}
