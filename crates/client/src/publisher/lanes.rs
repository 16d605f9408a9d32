//! A publisher's transport over shared memory: it stripes batches over its lanes, and brings the
//! verdicts and notices back to the outbox.
//!
//! A lane keeps a payload until its verdict has been read, so the lane is the retention. A batch is
//! copied out only if it is not committed.

use std::time::Duration;

use embarcadero_io::net::WaitHandle;
use embarcadero_protocol::{
    self, AppendConditions, ClientIdentity, ClientSeq, Error, ErrorCode, GlobalSeq, LaneRequest,
    MonotonicTime, RawVerdict, Refusal, RegionIdentity, SessionId, StreamId, Verdict, crc32c,
    crc32c_append,
};
use embarcadero_shm::crc::stream_and_append;
use embarcadero_shm::{LaneWriter, Region};
use embarcadero_storage::local_log::server_monitor::{ServerEvent, ServerMonitor};

use super::inbox::Inbox;
use super::link::{Body, Bytes, Cargo, Failure, InjectedFault, Shape, Transport};
use super::run::{SessionState, lost_track};
use crate::outbox::{BatchId, Outcome, Resend, SendGuarantee};
use crate::wrapping::BatchOptions;

/// A send that follows an acknowledgement so closely does not look for news again.
const FRESH: Duration = Duration::from_micros(1);

/// What a header was for.
#[derive(Clone, Copy)]
enum Tag {
    Batch(BatchId),
    Open,
    Resume,
    Close,
}

struct Port {
    lane: LaneWriter,
    /// Parallel to the lane's headers, whose number is a power of two.
    tags: Box<[Tag]>,
}

impl Port {
    fn push(&mut self, request: LaneRequest, tag: Tag) -> u64 {
        let (position, payload_at) = self.lane.push(request.encode());
        self.tags[position as usize & (self.tags.len() - 1)] = tag;
        payload_at
    }
}

/// A copy that a fault is keeping back.
struct Delayed {
    until: MonotonicTime,
    id: BatchId,
    request: LaneRequest,
    payload: Vec<u8>,
}

pub struct ShmTransport {
    origin: ClientIdentity,
    watch: ServerMonitor,
    /// How many lanes it wants.
    count: usize,
    /// None, and no inbox, between two regions.
    ports: Vec<Port>,
    inbox: Option<Inbox>,
    /// The port in use. New batches move it on; resends stay on it, and so stay in order.
    port: usize,
    verdicts: Vec<(RawVerdict, Tag, u64)>,
    reserved: Shape,
    delayed: Vec<Delayed>,
    looked_at: MonotonicTime,
}

impl ShmTransport {
    pub fn new(
        origin: ClientIdentity,
        watch: ServerMonitor,
        region: &Region,
        lanes: Vec<LaneWriter>,
    ) -> Self {
        let (ports, inbox, port, verdicts, reserved, delayed, looked_at) = Default::default();
        let mut link = Self {
            origin,
            watch,
            count: lanes.len(),
            ports,
            inbox,
            port,
            verdicts,
            reserved,
            delayed,
            looked_at,
        };
        link.attach(region, lanes);
        link
    }

    fn attach(&mut self, region: &Region, lanes: Vec<LaneWriter>) {
        let slots = region.geometry().lane_slots as usize;
        let port = |lane| Port {
            lane,
            tags: vec![Tag::Close; slots].into(),
        };
        self.ports = lanes.into_iter().map(port).collect();
        self.port = 0;
        self.inbox = Some(Inbox::new(region));
    }

    /// Leaves a region whose entries after `survivor` will never count. What has no outcome by then
    /// is not in the log, and is taken along to the `next`.
    fn follow(
        &mut self,
        run: &mut SessionState,
        next: Option<&Region>,
        survivor: u64,
        now: MonotonicTime,
    ) -> Result<(), Error> {
        self.inbox.iter_mut().for_each(Inbox::follow);
        self.receive_up_to(run, survivor, now);
        run.outbox.bodies().for_each(|body| own(&self.ports, body));
        run.outbox.suspend();
        (self.ports, self.inbox, self.delayed) = Default::default();
        run.rewind(self, survivor)?;

        let Some(region) = next.filter(|_| run.outbox.end().is_none()) else {
            return Ok(());
        };
        run.adopt(region.policy())?;
        // Fewer lanes than before will do. With none, the watch tells us of the region again.
        let claims = std::iter::from_fn(|| region.claim_lane().ok().flatten());
        let lanes: Vec<_> = claims.take(self.count).collect();
        if !lanes.is_empty() {
            self.attach(region, lanes);
            self.watch.switch_region(region);
        }
        Ok(())
    }

    /// Whether every header has been answered.
    fn is_quiet(&self) -> bool {
        self.ports.iter().all(|port| port.lane.unanswered() == 0)
    }

    fn run_errand(
        &mut self,
        errand: Resend,
        run: &mut SessionState,
        now: MonotonicTime,
    ) -> Option<()> {
        let (Resend::Batch(id) | Resend::CannotRetry(id)) = errand;
        let session = run.outbox.session()?;
        let client_seq = run.outbox.client_seq(id);
        let heading = run.heading();
        let handover = if errand == Resend::CannotRetry(id) {
            self.reserve_anywhere(0).then_some(())?;
            self.ports[self.port].push(
                LaneRequest::CannotRetry {
                    session,
                    client_seq,
                },
                Tag::Batch(id),
            );
            SendGuarantee::InLane
        } else {
            let body = run.outbox.body_mut(id)?;
            own(&self.ports, body);
            self.reserve_anywhere(body.payload().len()).then_some(())?;
            self.ports[self.port]
                .lane
                .payload()
                .copy_from_slice(body.payload());
            let request = request(body, session, client_seq, heading(body));
            let copies = body.copies;
            body.copies += 1;
            self.lodge(id, request, run.fate(id, copies), now)
                .map_or(SendGuarantee::Uncertain, |_| SendGuarantee::InLane)
        };
        run.outbox.on_sent(id, handover, now);
        Some(())
    }

    /// Asks for a session, or for this one to go on in a new region. Either goes through the first
    /// lane, with whose owner the session is to end.
    fn open(&mut self, run: &SessionState) {
        let resumed = run.outbox.session();
        let payload = self
            .origin
            .open_payload(run.charter.checkpoint, run.stream());
        let len = if resumed.is_some() { 0 } else { payload.len() };
        let Some(port) = self.ports.first_mut() else {
            return;
        };
        if !port.lane.reserve(len) {
            return;
        }
        let owner = port.lane.generation();
        if let Some(session) = resumed {
            port.push(
                LaneRequest::Resume {
                    session,
                    owner,
                    broken: run.is_broken,
                },
                Tag::Resume,
            );
        } else {
            port.lane.payload().copy_from_slice(&payload);
            let any_bucket = port.lane.id().index() % embarcadero_protocol::BUCKETS;
            let bucket = self
                .origin
                .client()
                .map_or(any_bucket, ClientIdentity::bucket_of) as u8;
            let terms = embarcadero_protocol::SessionTerms {
                owner: Some(owner),
                ..run.charter.terms
            };
            let crc = crc32c(port.lane.payload());
            port.push(
                LaneRequest::Open {
                    bucket,
                    terms,
                    replaces: None,
                    crc,
                },
                Tag::Open,
            );
        }
        self.delayed.clear();
    }

    /// Gives the outbox the verdicts of all lanes in the order of the log, and then the notices.
    fn receive_up_to(&mut self, run: &mut SessionState, watermark: u64, now: MonotonicTime) {
        let Some(inbox) = &mut self.inbox else { return };
        for Port { lane, tags } in &mut self.ports {
            let start = self.verdicts.len();
            lane.follow(inbox.seat());
            lane.poll(watermark, |position, verdict| {
                let tag = tags[position as usize & (tags.len() - 1)];
                self.verdicts.push((verdict, tag, position));
            });
            for (raw, tag, extra) in &mut self.verdicts[start..] {
                if matches!(tag, Tag::Open) || Verdict::of(*raw).original().is_some() {
                    *extra = lane.extra(*extra);
                }
            }
        }
        self.verdicts
            .sort_unstable_by_key(|(verdict, ..)| verdict.global_seq);
        for (raw, tag, extra) in self.verdicts.drain(..) {
            let entry = GlobalSeq(raw.global_seq);
            let verdict = Verdict::of(raw).with_original(|| extra);
            match (tag, verdict) {
                (Tag::Batch(id), _) => {
                    if !matches!(
                        verdict,
                        Verdict::Committed(_) | Verdict::Refused(Refusal::Repeat(_), _)
                    ) && let Some(body) = run.outbox.body_mut(id)
                    {
                        own(&self.ports, body);
                    }
                    if !matches!(
                        verdict,
                        Verdict::Pending | Verdict::Returned(_) | Verdict::Noted
                    ) {
                        run.heard = entry.0;
                    }
                    run.outbox.on_verdict(id, verdict, entry, now);
                }
                (Tag::Open, Verdict::Opened(session)) => {
                    run.opened(session, entry, ClientSeq(extra))
                }
                (Tag::Open, Verdict::Refused(refusal, last)) => run.outbox.close(refusal, last),
                (Tag::Resume, _) => run.outbox.resumed(verdict, run.is_broken),
                (Tag::Open | Tag::Close, _) => {}
            }
        }
        run.heard = run.heard.max(inbox.deliver(&mut run.outbox, watermark));
    }

    fn reserve_anywhere(&mut self, len: usize) -> bool {
        (self.port..self.ports.len())
            .chain(0..self.port.min(self.ports.len()))
            .find(|&port| self.ports[port].lane.reserve(len))
            .map(|port| self.port = port)
            .is_some()
    }

    /// Pushes the reserved payload's header, unless a fault strikes. Returns where the payload lies.
    fn lodge(
        &mut self,
        id: BatchId,
        request: LaneRequest,
        fate: InjectedFault,
        now: MonotonicTime,
    ) -> Option<u64> {
        let port = &mut self.ports[self.port];
        if let InjectedFault::Delay(delay) | InjectedFault::Duplicate(delay) = fate {
            let payload = port.lane.payload().to_vec();
            self.delayed.push(Delayed {
                until: now + delay,
                id,
                request,
                payload,
            });
        }
        matches!(fate, InjectedFault::Deliver | InjectedFault::Duplicate(_))
            .then(|| port.push(request, Tag::Batch(id)))
    }
}

impl Transport for ShmTransport {
    /// Reads only lines that change when there may be some.
    #[inline]
    fn has_news(&self, durable: bool) -> bool {
        if durable {
            self.inbox.as_ref().is_some_and(Inbox::has_become_durable)
        } else {
            self.ports.iter().any(|port| port.lane.has_unread_verdict())
        }
    }

    fn is_fresh(&self, now: MonotonicTime) -> bool {
        now.since(self.looked_at) < FRESH && self.is_quiet()
    }

    fn is_resuming(&self, run: &SessionState) -> bool {
        run.outbox.is_suspended() && self.inbox.is_some()
    }

    fn is_closed(&self) -> bool {
        self.is_quiet()
    }

    fn identity(&self) -> RegionIdentity {
        self.watch.identity()
    }

    fn durable(&self) -> u64 {
        self.inbox.as_ref().map_or(0, Inbox::durable)
    }

    fn stamp(&self) -> u64 {
        self.inbox.as_ref().map_or(0, Inbox::stamp)
    }

    fn vigil(&self) -> WaitHandle {
        self.watch.wait_handle()
    }

    fn reserve(&mut self, _: &SessionState, size: usize, wrapping: &BatchOptions) -> bool {
        let shape = Shape::new(self.origin.as_bytes().len(), size, wrapping);
        self.port = if self.port + 1 < self.ports.len() {
            self.port + 1
        } else {
            0
        };
        self.reserved = shape;
        let reserved =
            self.reserve_anywhere(shape.framed().end + AppendConditions::encoded_len(shape.flags));
        if reserved {
            let (origin, rest) = self.ports[self.port]
                .lane
                .payload()
                .split_at_mut(self.origin.as_bytes().len());
            origin.copy_from_slice(self.origin.as_bytes());
            wrapping.write(size, rest);
        }
        reserved
    }

    fn framed(&mut self) -> &mut [u8] {
        &mut self.ports[self.port].lane.payload()[self.reserved.framed()]
    }

    fn send(&mut self, run: &mut SessionState, cargo: Cargo, now: MonotonicTime) -> BatchId {
        let id = run.outbox.next_id();
        let port = self.port;
        let shape = self.reserved;
        let payload = self.ports[port].lane.payload();
        let len = payload.len();
        let framed = shape.framed();
        let mut crc = stream_and_append(0, &mut payload[..framed.end], cargo.tail);
        if framed.end < len {
            AppendConditions::write_fingerprint(shape.flags, &mut payload[framed.start..]);
            crc = crc32c_append(crc, &payload[framed.end..]);
        }
        let mut body = Body::new(cargo, shape, crc, Bytes::Owned(Vec::new()));
        let session = run
            .outbox
            .session()
            .expect("batches are sent only in a session");
        let request = request(
            &body,
            session,
            run.outbox.client_seq(id),
            run.heading()(&body),
        );
        let handover;
        (body.bytes, handover) = match self.lodge(id, request, run.fate(id, 0), now) {
            Some(at) => (Bytes::InLane { port, at, len }, SendGuarantee::InLane),
            None => (
                Bytes::Owned(self.ports[port].lane.payload().to_vec()),
                SendGuarantee::Uncertain,
            ),
        };
        self.ports[port].lane.publish();
        run.outbox.push(Body { copies: 1, ..body }, len as u32);
        run.outbox.on_sent(id, handover, now);
        id
    }

    fn receive(&mut self, run: &mut SessionState, now: MonotonicTime) -> Result<(), Failure> {
        self.looked_at = now;
        // A session's id must not be used before it is sure never to be given out again.
        let durable = run.charter.durable || run.outbox.session().is_none();
        if let Some(watermark) = self.inbox.as_mut().map(|inbox| inbox.look(durable)) {
            self.receive_up_to(run, watermark, now);
        }
        Ok(())
    }

    fn transmit(&mut self, run: &mut SessionState, now: MonotonicTime) {
        if (run.outbox.session().is_none() || run.outbox.is_suspended()) && self.is_quiet() {
            self.open(run);
        }
        run.outbox.check_timers(now);
        while let Some(errand) = run.outbox.next_resend()
            && self.run_errand(errand, run, now).is_some()
        {}
        while let Some(index) = self.delayed.iter().position(|copy| copy.until <= now)
            && self.reserve_anywhere(self.delayed[index].payload.len())
        {
            let Delayed {
                id,
                request,
                payload,
                ..
            } = self.delayed.remove(index);
            self.ports[self.port]
                .lane
                .payload()
                .copy_from_slice(&payload);
            self.ports[self.port].push(request, Tag::Batch(id));
        }
        self.ports.iter_mut().for_each(|port| port.lane.publish());
    }

    fn check_health(
        &mut self,
        run: &mut SessionState,
        is_waiting: bool,
        now: MonotonicTime,
    ) -> Result<bool, Failure> {
        let unsure = |is_unsure| {
            if is_unsure {
                Outcome::Unknown
            } else {
                Outcome::Invalidated
            }
        };
        let failure = match self.watch.check(is_waiting) {
            Some(ServerEvent::RegionReplaced {
                next,
                survivor,
                is_exact: true,
            }) => {
                let followed = self.follow(run, next.as_ref(), survivor, now);
                return followed
                    .map(|()| true)
                    .map_err(|error| Failure(Outcome::Invalidated, error));
            }
            Some(ServerEvent::RegionReplaced { .. }) => {
                return Err(lost_track(unsure(self.inbox.is_some())));
            }
            Some(ServerEvent::Failed { error, is_final }) => Failure(unsure(!is_final), error),
            None if self.ports.iter().any(|port| port.lane.is_quarantined()) => {
                let why = "the server found garbage in this publisher's lane, and ignores it";
                Failure(
                    Outcome::Unknown,
                    Error::new(ErrorCode::SessionInvalidated, why),
                )
            }
            None => return Ok(false),
        };
        self.receive(run, now).and(Err(failure))
    }

    fn outcome_if_stopped(&self) -> Outcome {
        Outcome::Invalidated
    }

    fn close(&mut self, session: SessionId, _: MonotonicTime) {
        if self.reserve_anywhere(0) {
            self.ports[self.port].push(LaneRequest::Close { session }, Tag::Close);
            self.ports[self.port].lane.publish();
        }
    }

    fn reclaim(&self, body: &mut Body) {
        own(&self.ports, body);
    }

    fn let_go(&mut self) {
        (self.ports, self.inbox, self.delayed) = Default::default();
        self.watch.release_region();
    }
}

/// The header of a batch's next copy.
fn request(
    body: &Body,
    session: SessionId,
    client_seq: ClientSeq,
    (stream, flags): (StreamId, u8),
) -> LaneRequest {
    LaneRequest::Batch {
        session,
        client_seq,
        crc: body.crc,
        records: body.records,
        stream,
        flags,
    }
}

/// Copies a body out of its lane, if it is still there.
fn own(ports: &[Port], body: &mut Body) {
    if let Bytes::InLane { port, at, len } = body.bytes {
        let mut payload = vec![0; len];
        ports[port].lane.copy_back(at, &mut payload);
        body.bytes = Bytes::Owned(payload);
    }
}
