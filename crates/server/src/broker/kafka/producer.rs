//! From a connection's `Produce` requests into the broker's lane, and from the verdicts back.
//!
//! `enqueue` converts each batch, and puts it into the lane with `../publishing.rs`. The verdict
//! returns through `LaneMux::collect`, `BrokerConnection::deliver` and `on_lane_output`. A batch is
//! answered once it is durable, whatever the request's `acks` says.
//!
//! Each connection that produces has one anonymous session, so its batches are ordered as they were
//! sent. The sequencer checks the batches of idempotent producers. Where the broker cannot tell
//! what has become of a batch, it closes the connection, and the client sends its batches again in
//! order.

use std::collections::{BTreeMap, HashMap, VecDeque};

use embarcadero_io::BlockingTask;
use embarcadero_kafka::api::{Request, RequestHeader};
use embarcadero_kafka::handlers::{FoundStream, find_partitions};
use embarcadero_kafka::produce::{self, BatchRefusal, ProduceOutcome, ProduceRequest};
use embarcadero_kafka::record_batch::ConvertedBatch;
use embarcadero_kafka::{KafkaError, PartitionItem};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame};
use embarcadero_protocol::{ClientSeq, Error, MonotonicTime, Order, Result, SessionId, StreamId};

use super::AuthenticatedKafkaPeer;
use super::calls::ReservedThread;
use crate::broker::context::{ATTACHED, BrokerContext, ConnectionWaitReason, SPEAKS_KAFKA};
use crate::broker::publishing::{LaneEnqueueResult, LaneMux, PublisherConnectionHandler};

/// The most batches of one connection that have no verdict.
const MAX_WINDOW: u16 = 1024;
/// No request is begun while this many requests and partitions wait for their responses.
const MAX_PENDING_ITEMS: usize = 4096;
const MAX_CACHED_STREAMS: usize = 4096;
/// A connection yields to the others once it has converted this many bytes in a round.
const MAX_BYTES_PER_ROUND: usize = 256 << 10;

/// A request has waited for its token's rate as a whole. Its batches wait again only if they take
/// the token this far ahead of the rate, as very many compressed batches can.
const MAX_EARLY_BYTES: usize = 16 << 20;

type LookupTask = BlockingTask<Result<Vec<Result<FoundStream, KafkaError>>>>;

#[derive(Clone, Copy)]
struct TargetStream {
    id: StreamId,
    is_compacted: bool,
}

/// The request whose frame is the socket's next, while its batches go into the lane.
struct CurrentRequest {
    request: ProduceRequest,
    lookup: Option<LookupTask>,
    /// The stream of each batch, once that is known.
    streams: Option<Vec<Result<TargetStream, KafkaError>>>,
    /// The index of the next batch.
    next: usize,
    /// Set if the next batch has been converted once, and has had to wait. All connections share
    /// one buffer, so the batch is converted again when it can go.
    delayed: Option<DelayedBatch>,
}

#[derive(Clone, Copy)]
struct DelayedBatch {
    len: usize,
    /// When the token's rate allows the batch.
    due: MonotonicTime,
}

struct PendingResponse {
    header: RequestHeader,
    is_wanted: bool,
    outcomes: Vec<PartitionItem<ProduceOutcome>>,
    /// The number of `outcomes` that are not known yet.
    missing: usize,
}

/// Where a batch's outcome belongs: the number of its request, and its index there.
struct OutcomePlace {
    request: u64,
    index: usize,
}

#[derive(Default)]
pub struct ProduceHandler {
    session: Option<PublisherConnectionHandler>,
    last_batch: ClientSeq,
    current: Option<CurrentRequest>,
    responses: VecDeque<PendingResponse>,
    /// The number of the request that the first of `responses` answers.
    first_request: u64,
    pending_items: usize,
    in_flight: BTreeMap<ClientSeq, OutcomePlace>,
    streams: HashMap<String, TargetStream>,
    /// The log's last removal when `streams` was emptied. A later one may have deleted a stream, or
    /// changed its settings.
    streams_valid_for: u64,
    bytes_in_round: usize,
    /// Why the connection must be closed.
    failure: Option<Error>,
}

impl ProduceHandler {
    pub fn is_idle(&self) -> bool {
        self.responses.is_empty()
    }

    pub fn takes_frames(&self) -> bool {
        self.current.is_some() || self.pending_items < MAX_PENDING_ITEMS
    }

    /// True if some batches of the socket's next frame may be in the lane.
    pub fn has_begun_request(&self) -> bool {
        self.current.is_some()
    }

    pub fn has_unanswered(&self) -> bool {
        self.session.as_ref().is_some_and(|it| it.unanswered > 0)
    }

    pub fn begin_round(&mut self) {
        self.bytes_in_round = 0;
    }

    /// Puts the batches of a request into the lane. If this returns something to wait for, it must
    /// be called again with the same frame.
    pub(super) fn enqueue(
        &mut self,
        frame: &[u8],
        client: AuthenticatedKafkaPeer,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let mut current = match self.current.take() {
            Some(current) => current,
            None => self.begin(frame, client)?,
        };
        let mut wait = self.find_streams(&mut current, client, context)?;
        while wait.is_none() && current.next < current.request.batches.len() {
            wait = self.enqueue_next(&mut current, frame, client, context)?;
        }
        if wait.is_some() {
            self.current = Some(current);
        }
        Ok(wait)
    }

    fn begin(&mut self, frame: &[u8], client: AuthenticatedKafkaPeer) -> Result<CurrentRequest> {
        let mut request = ProduceRequest::decode(Request::decode(frame)?)?;
        if client.principal.require_write_access("publish").is_err() {
            request.refusal = Some(KafkaError::TopicAuthorizationFailed);
        }
        let count = request.batches.len();
        self.pending_items += 1 + count;
        self.responses.push_back(PendingResponse {
            header: request.header,
            is_wanted: request.wants_response,
            outcomes: request
                .batches
                .iter()
                .map(|it| it.with(Err(KafkaError::UnknownServerError.into())))
                .collect(),
            missing: count,
        });
        let streams = request.refusal.map(|refusal| vec![Err(refusal); count]);
        Ok(CurrentRequest {
            request,
            lookup: None,
            streams,
            next: 0,
            delayed: None,
        })
    }

    fn find_streams(
        &mut self,
        current: &mut CurrentRequest,
        client: AuthenticatedKafkaPeer,
        context: &BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let batches = &current.request.batches;
        if current.streams.is_none() && current.lookup.is_none() {
            let last_removal = context.expect_attachment().slot.last_removal_in_any();
            if last_removal != self.streams_valid_for {
                self.streams_valid_for = last_removal;
                self.streams.clear();
            }
            let cached =
                |batch: &PartitionItem<_>| self.streams.get(&batch.stream_name()?).copied().map(Ok);
            current.streams = batches.iter().map(cached).collect();
            if current.streams.is_none()
                && let Some(thread) = ReservedThread::reserve(client, context)?
            {
                let batches = batches.clone();
                current.lookup =
                    Some(thread.run(move |context| find_partitions(&batches, context)));
            }
        }
        if let Some(found) = current
            .lookup
            .as_mut()
            .and_then(|it| it.try_take(client.waker))
        {
            current.lookup = None;
            let mut remember = |FoundStream { row, .. }| {
                if self.streams.len() >= MAX_CACHED_STREAMS {
                    self.streams.clear();
                }
                let target = TargetStream {
                    id: row.id,
                    is_compacted: row.settings.compact,
                };
                self.streams.insert(row.name, target);
                target
            };
            current.streams = Some(found?.into_iter().map(|it| it.map(&mut remember)).collect());
        }
        Ok(current
            .streams
            .is_none()
            .then_some(ConnectionWaitReason::Event))
    }

    fn enqueue_next(
        &mut self,
        current: &mut CurrentRequest,
        frame: &[u8],
        client: AuthenticatedKafkaPeer,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let place = OutcomePlace {
            request: self.first_request + self.responses.len() as u64 - 1,
            index: current.next,
        };
        let stream = match current
            .streams
            .as_ref()
            .expect("the streams have been found")[current.next]
        {
            Ok(stream) => stream,
            Err(error) => {
                self.set_outcome(&place, Err(error.into()));
                current.next += 1;
                return Ok(None);
            }
        };
        let now = context.now;
        let attachment = context.attachment.as_mut().expect(ATTACHED);
        let policy = attachment.policy;
        let lane = attachment.require_lane()?;
        let window = policy.max_window.min(MAX_WINDOW);
        if let Some(wait) = self.open_session(window, client, lane)? {
            return Ok(Some(wait));
        }
        if self.in_flight.len() >= usize::from(window) {
            return Ok(Some(ConnectionWaitReason::Event));
        }
        let session = self.session.as_mut().expect("the session is open");
        match current.delayed {
            Some(delayed) if now < delayed.due => return Ok(Some(ConnectionWaitReason::RateLimit)),
            Some(delayed) if !session.has_room_for(delayed.len, lane) => {
                return Ok(Some(ConnectionWaitReason::LaneSpace));
            }
            _ if self.bytes_in_round > MAX_BYTES_PER_ROUND => {
                return Ok(Some(ConnectionWaitReason::NextRound));
            }
            _ => {}
        }

        let converter = &mut context.kafka.as_mut().expect(SPEAKS_KAFKA).converter;
        let bytes = &frame[current.request.batches[current.next].value.clone()];
        let mut converted = converter
            .convert(bytes, policy.max_batch())
            .map_err(BatchRefusal::from);
        if stream.is_compacted {
            converted = converted.and_then(ConvertedBatch::require_keys);
        }
        // A batch that is refused may have cost as much work as the largest.
        let len = converted
            .as_ref()
            .map_or(policy.max_batch(), |it| it.payload.len());
        self.bytes_in_round += len;
        if current.delayed.is_none() {
            let charged = converted.as_ref().map_or(bytes.len(), |_| len);
            let due = client.principal.write_rate().map_or(now, |limiter| {
                let wait = limiter.reserve(charged, now).start.since(now);
                now + wait.saturating_sub(limiter.time_for(MAX_EARLY_BYTES))
            });
            current.delayed = Some(DelayedBatch {
                len: converted.as_ref().map_or(0, |_| len),
                due,
            });
            if now < due {
                return Ok(Some(ConnectionWaitReason::RateLimit));
            }
        }
        match converted {
            Ok(batch) => {
                let client_seq = ClientSeq(self.last_batch.0 + 1);
                if session.enqueue_converted(client_seq, stream.id, &batch, lane)?
                    == LaneEnqueueResult::LaneFull
                {
                    // The request's earlier batches may be what fills the lane.
                    lane.publish();
                    return Ok(Some(ConnectionWaitReason::LaneSpace));
                }
                self.last_batch = client_seq;
                self.in_flight.insert(client_seq, place);
            }
            Err(error) => self.set_outcome(&place, Err(error)),
        }
        current.delayed = None;
        current.next += 1;
        Ok(None)
    }

    /// Returns what the connection must wait for, unless its session is open.
    fn open_session(
        &mut self,
        window: u16,
        client: AuthenticatedKafkaPeer,
        lane: &mut LaneMux,
    ) -> Result<Option<ConnectionWaitReason>> {
        if self.session.is_none() {
            let open = ClientFrame::Open {
                order: Order::Strict,
                durable: true,
                window,
                window_bytes: u32::MAX,
                replaces: SessionId::NONE,
                checkpoint: None,
                stream: StreamId::DEFAULT,
                client: "",
            };
            self.session =
                PublisherConnectionHandler::open(open, client.connection, client.principal, lane)?;
            self.last_batch = ClientSeq(0);
        }
        Ok(match &self.session {
            None => Some(ConnectionWaitReason::LaneSpace),
            Some(session) => session
                .awaits_session
                .then_some(ConnectionWaitReason::Event),
        })
    }

    fn set_outcome(&mut self, place: &OutcomePlace, outcome: ProduceOutcome) {
        let response = &mut self.responses[(place.request - self.first_request) as usize];
        response.outcomes[place.index].value = outcome;
        response.missing -= 1;
    }

    /// Takes a verdict or a notice that has come out of the lane.
    pub fn on_lane_output(&mut self, frame: BrokerFrame<'static>, lane: &mut LaneMux) {
        let Some(session) = &mut self.session else {
            return;
        };
        match session.on_lane_output(frame, lane) {
            BrokerFrame::Session { verdict, .. } if session.session.is_none() => {
                self.failure = Some(Error::unavailable(format!(
                    "the server has refused a session: {verdict:?}"
                )));
            }
            BrokerFrame::Verdict {
                verdict,
                client_seq,
                ..
            } => match (
                self.in_flight.remove(&client_seq),
                produce::outcome_of(verdict),
            ) {
                (Some(place), Some(outcome)) => self.set_outcome(&place, outcome),
                _ => {
                    self.failure = Some(Error::unavailable(format!(
                        "the connection's session has ended: {verdict:?}"
                    )))
                }
            },
            // The session has been idle for long. The next batch opens another.
            BrokerFrame::Ended { .. } if session.unanswered == 0 => {
                session.unsubscribe(lane);
                self.session = None;
            }
            _ => {}
        }
    }

    pub(super) fn write_responses(
        &mut self,
        out: &mut Vec<u8>,
        client: AuthenticatedKafkaPeer,
        now: MonotonicTime,
    ) -> Result<()> {
        while let Some(response) = self.responses.pop_front_if(|it| it.missing == 0) {
            self.first_request += 1;
            self.pending_items -= 1 + response.outcomes.len();
            if response.is_wanted {
                let limiter = client.principal.write_rate();
                let next_turn = limiter.map_or(now, |it| it.reserve(0, now).start);
                produce::respond(
                    response.header,
                    &response.outcomes,
                    next_turn.since(now),
                    out,
                );
            } else if let Some(error) = response
                .outcomes
                .iter()
                .find_map(|it| it.value.as_ref().err())
            {
                // As with Kafka, only the close can tell the client.
                return Err(Error::invalid(format!(
                    "a batch with acks=0 has been refused: {:?}",
                    error.code
                )));
            }
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Ends the session of a connection that closes.
    pub fn close(&mut self, lane: &mut LaneMux) {
        if let Some(session) = self.session.take() {
            session.close_when_possible(lane);
        }
    }
}
