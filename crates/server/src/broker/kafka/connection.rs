//! The requests of one Kafka client. Responses go out in the order of the requests. So several
//! `Produce` requests can be in flight together, and any other request is served alone.

use std::task::Waker;
use std::time::Duration;

use embarcadero_io::BlockingTask;
use embarcadero_io::net::{FramedSocket, handshake};
use embarcadero_kafka::api::{Api, Request};
use embarcadero_kafka::fetch::FetchRequest;
use embarcadero_kafka::handlers::{self, Answer, WaitingRequest};
use embarcadero_kafka::produce::ProduceRequest;
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};

use super::AuthenticatedKafkaPeer;
use super::authentication::{AuthenticationOutcome, AuthenticationStage};
use super::calls::ReservedThread;
use super::fetcher::FetchHandler;
use super::pacing::RequestPacer;
use super::producer::ProduceHandler;
use crate::broker::auth::Principal;
use crate::broker::budget::BudgetPermit;
use crate::broker::context::{BrokerContext, ConnectionWaitReason};
use crate::broker::publishing::LaneMux;
use crate::broker::read_barrier::ConnectionBarrier;
use crate::broker::{ConnectionId, LARGE_FRAME_BYTES, protocol_error};

/// The largest request from a client that has yet to authenticate.
const MAX_UNAUTHENTICATED_BYTES: usize = 16 << 10;
/// The largest request other than `Produce`.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// The largest `Produce` request, unless `batch.max_size` needs more.
const MAX_PRODUCE_BYTES: usize = 16 << 20;
/// A request that waits is tried again after a quarter of its age, within this range.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(200);

/// The parts of a broker's connection that its Kafka role works with.
pub struct ConnectionParts<'a> {
    pub id: ConnectionId,
    pub peer: &'a str,
    pub socket: &'a mut FramedSocket,
    pub waker: &'a Waker,
    pub principal: &'a mut Option<Principal>,
    pub tenant_share: &'a mut Option<BudgetPermit>,
    pub read_barrier: &'a mut ConnectionBarrier,
}

impl ConnectionParts<'_> {
    /// `None` until the client has authenticated.
    fn client(&mut self) -> Option<(AuthenticatedKafkaPeer<'_>, &mut FramedSocket)> {
        let client = AuthenticatedKafkaPeer {
            connection: self.id,
            peer: self.peer,
            principal: self.principal.as_ref()?,
            waker: self.waker,
        };
        Some((client, self.socket))
    }

    /// False while the broker may not know of a change to the tokens that came before the next
    /// frame.
    pub(super) fn poll_latest_tokens(&mut self, context: &mut BrokerContext) -> Result<bool> {
        let policy = context.expect_attachment().policy;
        if policy.is_cluster
            && policy.is_follower
            && !self
                .read_barrier
                .pass(self.socket, &mut context.read_barriers, self.waker)?
        {
            return Ok(false);
        }
        Ok(context
            .authenticator
            .is_current(context.expect_attachment().slot.token_digest()))
    }
}

/// A request that is answered on another thread.
enum CallState {
    Running(BlockingTask<Result<Answer>>),
    Waiting {
        request: WaitingRequest,
        retry_at: MonotonicTime,
    },
}

pub struct KafkaConnection {
    stage: AuthenticationStage,
    pub producer: ProduceHandler,
    pub fetcher: FetchHandler,
    pub pacer: RequestPacer,
    /// The memory for a large response to a call, until that has been sent.
    response_memory: Vec<BudgetPermit>,
    call: Option<CallState>,
    call_began_at: MonotonicTime,
}

impl KafkaConnection {
    pub fn new(id: ConnectionId) -> Self {
        Self {
            stage: AuthenticationStage::default(),
            producer: ProduceHandler::default(),
            fetcher: FetchHandler::new(id),
            pacer: RequestPacer::default(),
            response_memory: Vec::new(),
            call: None,
            call_began_at: MonotonicTime::default(),
        }
    }

    /// True while a request other than `Produce` has no response.
    pub fn is_busy(&self) -> bool {
        self.call.is_some() || self.fetcher.is_fetching()
    }

    /// Lets go of the broker's region, so that the connection can go on in the next. Returns false
    /// if a fetch or a batch is under way, which only a close makes the client repeat.
    pub fn leave_region(
        &mut self,
        id: ConnectionId,
        socket: &FramedSocket,
        lane: Option<&mut LaneMux>,
    ) -> bool {
        if self.fetcher.is_fetching() || self.holds_memory(socket) || !self.producer.is_idle() {
            return false;
        }
        if let Some(lane) = lane {
            self.producer.close(lane);
        }
        self.producer = ProduceHandler::default();
        self.fetcher = FetchHandler::new(id);
        true
    }

    pub fn takes_frames(&self) -> bool {
        !self.is_busy() && self.producer.takes_frames()
    }

    /// True if the connection has a share of the memory for large responses, which only a close can
    /// take back. The fetcher itself drops what it has read ahead.
    pub fn holds_memory(&self, socket: &FramedSocket) -> bool {
        let is_responding = self.fetcher.is_fetching() || socket.unsent_bytes() > 0;
        !self.response_memory.is_empty() || (self.fetcher.holds_memory() && is_responding)
    }

    /// True if a timer of the connection's is due.
    pub fn needs_round(&self, now: MonotonicTime) -> bool {
        matches!(self.call, Some(CallState::Waiting { retry_at, .. }) if retry_at <= now)
            || self.fetcher.needs_round(now)
            || !self.response_memory.is_empty()
    }

    /// Refuses a frame from its first bytes, before any memory is spent on it.
    pub fn check_frame(
        &self,
        socket: &FramedSocket,
        has_principal: bool,
        context: &BrokerContext,
    ) -> Result<()> {
        let (len, start) = socket.peek_frame().expect("the frame has begun");
        if self.stage == AuthenticationStage::Start
            && socket
                .unread()
                .starts_with(&handshake::TLS_HANDSHAKE_PREFIX)
        {
            return Err(protocol_error(
                "the client speaks TLS, and this broker has no tls.cert",
            ));
        }
        let api = Api::of_frame(start)
            .filter(|_| self.stage != AuthenticationStage::AwaitsBareFrame)
            .transpose()?;
        let limit = match api {
            _ if !has_principal && context.needs_token() => MAX_UNAUTHENTICATED_BYTES,
            None | Some(Api::Produce) => {
                let max_batch = context
                    .attachment
                    .as_ref()
                    .map_or(0, |it| it.policy.max_batch());
                MAX_PRODUCE_BYTES.max(max_batch + MAX_REQUEST_BYTES)
            }
            Some(_) => MAX_REQUEST_BYTES,
        };
        if len > limit {
            let why = format!("a Kafka request of {len} bytes is over the limit of {limit}");
            return Err(Error::new(ErrorCode::TooLarge, why));
        }
        Ok(())
    }

    /// Processes the next frame and consumes it, or returns what the frame has to wait for.
    pub fn process_frame(
        &mut self,
        mut parts: ConnectionParts,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        const WAIT: Option<ConnectionWaitReason> = Some(ConnectionWaitReason::Event);
        let (_, frame) = parts.socket.peek_frame().expect("the frame has arrived");
        let is_produce = matches!(Api::of_frame(frame), Some(Ok(Api::Produce)));
        if !is_produce && !self.producer.is_idle() {
            return Ok(WAIT);
        }
        match self.stage.handle_frame(&mut parts, context)? {
            AuthenticationOutcome::Waiting => return Ok(WAIT),
            AuthenticationOutcome::Answered => {}
            AuthenticationOutcome::Passed
                if !is_produce && !parts.poll_latest_tokens(context)? =>
            {
                return Ok(WAIT);
            }
            AuthenticationOutcome::Passed => {
                let (client, socket) = parts.client().expect("the client has passed");
                let (_, frame) = socket.peek_frame().expect("the frame has arrived");
                if is_produce && self.pacer.has_backlog() && !self.producer.has_begun_request() {
                    let request = ProduceRequest::decode(Request::decode(frame)?)?;
                    if self.pacer.may_be_given_up(&request, socket, context.now) {
                        // With the earlier responses, the client resends only what the log lacks.
                        if !self.producer.is_idle() {
                            return Ok(WAIT);
                        }
                        return Err(Error::unavailable(
                            "the client's requests wait too long for its token's rate",
                        ));
                    }
                }
                if let Some(wait) = self.begin_request(frame, client, context)? {
                    return Ok(Some(wait));
                }
            }
        }
        parts.socket.take_frame();
        self.pacer.finish_request(parts.socket);
        Ok(None)
    }

    fn begin_request(
        &mut self,
        frame: &[u8],
        client: AuthenticatedKafkaPeer,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let request = Request::decode(frame)?;
        match request.header.api {
            Api::Produce => return self.producer.enqueue(frame, client, context),
            Api::Fetch => self.fetcher.begin(FetchRequest::decode(request)?, context),
            _ => {
                let Some(thread) = ReservedThread::reserve(client, context)? else {
                    return Ok(Some(ConnectionWaitReason::Event));
                };
                let frame = frame.to_vec();
                let task =
                    thread.run(move |context| handlers::answer(Request::decode(&frame)?, context));
                self.call = Some(CallState::Running(task));
                self.call_began_at = context.now;
            }
        }
        Ok(None)
    }

    /// Writes the responses that are ready. Returns true if there is more to do at once.
    pub fn write_responses(
        &mut self,
        mut parts: ConnectionParts,
        context: &mut BrokerContext,
    ) -> Result<bool> {
        let Some((client, socket)) = parts.client() else {
            return Ok(false);
        };
        if socket.unsent_bytes() < LARGE_FRAME_BYTES {
            self.response_memory.clear();
        }
        self.producer
            .write_responses(socket.write_buffer(), client, context.now)?;
        self.advance_call(client, socket, context)?;
        self.fetcher.serve(client, socket, context)
    }

    fn advance_call(
        &mut self,
        client: AuthenticatedKafkaPeer,
        socket: &mut FramedSocket,
        context: &BrokerContext,
    ) -> Result<()> {
        let now = context.now;
        if matches!(self.call, Some(CallState::Waiting { retry_at, .. }) if retry_at <= now)
            && let Some(thread) = ReservedThread::reserve(client, context)?
            && let Some(CallState::Waiting { request, .. }) = self.call.take()
        {
            self.call = Some(CallState::Running(
                thread.run(|context| request.resume(context)),
            ));
        }
        if let Some(CallState::Running(task)) = &mut self.call
            && let Some(answer) = task.try_take(client.waker)
        {
            self.call = None;
            match answer? {
                Answer::Response(mut frame) => {
                    if frame.len() > LARGE_FRAME_BYTES {
                        self.response_memory = reserve_response(frame.len(), client, context)?;
                    }
                    socket.write_buffer().append(&mut frame);
                }
                Answer::Waiting(request) => {
                    let delay =
                        (now.since(self.call_began_at) / 4).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
                    self.call = Some(CallState::Waiting {
                        request,
                        retry_at: now + delay,
                    });
                }
            }
        }
        Ok(())
    }

    /// True if the connection waits for something that a client which has hung up does not need.
    pub fn is_waiting_for_others(&self) -> bool {
        matches!(self.call, Some(CallState::Waiting { .. })) || self.fetcher.is_fetching()
    }
}

/// Takes the memory for a large response, within the share of the client's tenant.
fn reserve_response(
    len: usize,
    client: AuthenticatedKafkaPeer,
    context: &BrokerContext,
) -> Result<Vec<BudgetPermit>> {
    let budget = &context.expect_kafka().response_memory;
    let tenant = client.principal.tenant();
    let share = tenant.map(|it| it.response_memory.share(budget.capacity(), budget.used()));
    let permits: Option<_> = share
        .iter()
        .chain([budget])
        .map(|it| it.try_acquire(len))
        .collect();
    permits
        .ok_or_else(|| Error::unavailable("other connections have not read their large responses"))
}
