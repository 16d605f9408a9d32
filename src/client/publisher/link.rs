//! A publisher's transport over shared memory: it stripes batches over its lanes, and brings the
//! verdicts and notices back to the [`Outbox`].
//!
//! A lane keeps a payload until its verdict has been read, so the lane is the retention. A batch is
//! copied out only if it is not committed.

use std::time::Duration;

use embarcadero_shm::{LaneWriter, RawVerdict, Region, RingReader, SeatView};

use crate::client::Batch;
use crate::client::outbox::{BatchId, Errand, Handover, Outbox};
use crate::protocol::{
    ClientSeq, GlobalSeq, Notice, Order, Origin, Request, SessionId, StreamId, Terms, Tick, Verdict,
};

/// What an injected fault does to one copy of a batch, as a network between brokers might.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Deliver,
    Delay(Duration),
    Drop,
}

/// Decides the fate of a batch's copy. The first is copy zero.
pub type Faults = Box<dyn FnMut(BatchId, u32) -> Fate + Send>;

/// A retained batch.
pub struct Body {
    pub records: u32,
    crc: u32,
    copies: u32,
    bytes: Bytes,
}

enum Bytes {
    InLane { port: usize, at: u64, len: usize },
    Owned(Vec<u8>),
}

/// What a header was for.
#[derive(Clone, Copy)]
enum Tag {
    Batch(BatchId),
    Open,
    Close,
}

struct Port {
    lane: LaneWriter,
    /// Parallel to the lane's headers.
    tags: Box<[Tag]>,
}

impl Port {
    fn push(&mut self, request: Request, tag: Tag) -> u64 {
        let (position, payload_at) = self.lane.push(request.encode());
        self.tags[position as usize % self.tags.len()] = tag;
        payload_at
    }
}

/// A copy that a fault is keeping back.
struct Delayed {
    until: Tick,
    id: BatchId,
    request: Request,
    payload: Vec<u8>,
}

pub struct Link {
    ports: Vec<Port>,
    /// The port in use. New batches move it on; resends stay on it, and so stay in order.
    port: usize,
    seat: SeatView,
    notices: RingReader,
    notices_read: u64,
    verdicts: Vec<(RawVerdict, Tag, u64)>,
    origin: Origin,
    terms: Terms,
    faults: Option<Faults>,
    delayed: Vec<Delayed>,
    /// How far the client's session before the first of ours got.
    pub previous: Option<ClientSeq>,
    pub resends: u64,
}

impl Link {
    pub fn new(
        region: &Region,
        lanes: Vec<LaneWriter>,
        origin: Origin,
        terms: Terms,
        faults: Option<Faults>,
    ) -> Self {
        let (seat, slots) = (region.seat(), region.geometry().lane_slots as usize);
        let terms = Terms { owner: Some(lanes[0].generation()), ..terms };
        let port = |lane| Port { lane, tags: vec![Tag::Close; slots].into() };
        Self {
            ports: lanes.into_iter().map(port).collect(),
            port: 0,
            notices: seat.notices(),
            notices_read: seat.notices().head(),
            seat,
            verdicts: Vec::new(),
            origin,
            terms,
            faults,
            delayed: Vec::new(),
            previous: None,
            resends: 0,
        }
    }

    /// Whether a verdict is waiting. Reads only lines that change when one is.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.ports.iter().any(|port| port.lane.has_news())
    }

    /// Whether every header has been answered.
    pub fn is_quiet(&self) -> bool {
        self.ports.iter().all(|port| port.lane.unanswered() == 0)
    }

    pub fn is_quarantined(&self) -> bool {
        self.ports.iter().any(|port| port.lane.is_quarantined())
    }

    /// Makes room for a new batch with `size` bytes of framed records.
    pub fn reserve(&mut self, size: usize) -> bool {
        self.port = (self.port + 1) % self.ports.len();
        let reserved = self.reserve_anywhere(self.origin.as_bytes().len() + size);
        if reserved {
            let origin = self.origin.as_bytes();
            self.ports[self.port].lane.payload()[..origin.len()].copy_from_slice(origin);
        }
        reserved
    }

    /// Where the reserved batch's framed records go.
    pub fn framed(&mut self) -> &mut [u8] {
        &mut self.ports[self.port].lane.payload()[self.origin.as_bytes().len()..]
    }

    /// Sends the reserved batch, and has the outbox retain it.
    pub fn send(&mut self, outbox: &mut Outbox<Body>, records: u32, now: Tick) -> BatchId {
        let (id, port) = (outbox.next_id(), self.port);
        let payload = self.ports[port].lane.payload();
        let (len, crc) = (payload.len(), crc32c::crc32c(payload));
        let request = self.request(outbox, id, crc, records, 0);
        let (bytes, handover) = match self.transmit(id, request, 0, now) {
            Some(at) => (Bytes::InLane { port, at, len }, Handover::Lodged),
            None => (Bytes::Owned(self.ports[port].lane.payload().to_vec()), Handover::Uncertain),
        };
        outbox.push(Body { records, crc, copies: 1, bytes }, len as u32, handover, now);
        self.ports[port].lane.publish();
        id
    }

    /// Sends what the outbox wants sent, and the delayed copies that are due, while there is room.
    pub fn run_errands(&mut self, outbox: &mut Outbox<Body>, now: Tick) {
        while let Some(errand) = outbox.errand()
            && self.run(errand, outbox, now).is_some()
        {}
        while let Some(index) = self.delayed.iter().position(|copy| copy.until <= now)
            && self.reserve_anywhere(self.delayed[index].payload.len())
        {
            let Delayed { id, request, payload, .. } = self.delayed.remove(index);
            self.ports[self.port].lane.payload().copy_from_slice(&payload);
            self.ports[self.port].push(request, Tag::Batch(id));
        }
        self.ports.iter_mut().for_each(|port| port.lane.publish());
    }

    fn run(&mut self, errand: Errand, outbox: &mut Outbox<Body>, now: Tick) -> Option<()> {
        let (id, handover) = match errand {
            Errand::CannotRetry(id) => {
                let (session, client_seq) = (outbox.session()?, outbox.client_seq(id));
                self.reserve_anywhere(0).then_some(())?;
                self.ports[self.port]
                    .push(Request::CannotRetry { session, client_seq }, Tag::Batch(id));
                (id, Handover::Lodged)
            }
            Errand::Resend(id) => {
                let body = outbox.body_mut(id)?;
                let payload = own(&self.ports, body);
                self.reserve_anywhere(payload.len()).then_some(())?;
                self.ports[self.port].lane.payload().copy_from_slice(payload);
                let Body { crc, records, copies, .. } = *body;
                body.copies += 1;
                self.resends += 1;
                let request =
                    self.request(outbox, id, crc, records, crate::protocol::Batch::RESENT);
                let lodged = self.transmit(id, request, copies, now);
                (id, lodged.map_or(Handover::Uncertain, |_| Handover::Lodged))
            }
        };
        outbox.sent(id, handover, now);
        Some(())
    }

    /// Asks for a session. It goes through the first lane, with whose owner it is to end.
    pub fn open(&mut self) {
        let (origin, port) = (self.origin.as_bytes(), &mut self.ports[0]);
        if port.lane.reserve(origin.len()) {
            port.lane.payload().copy_from_slice(origin);
            let any_bucket = port.lane.id().index() % crate::protocol::BUCKETS;
            let bucket = self.origin.client().map_or(any_bucket, Origin::bucket_of) as u8;
            port.push(
                Request::Open { bucket, terms: self.terms, crc: crc32c::crc32c(origin) },
                Tag::Open,
            );
            port.lane.publish();
            self.delayed.clear();
        }
    }

    /// Asks to end the session, if there is room to.
    pub fn close(&mut self, session: SessionId) {
        if self.reserve_anywhere(0) {
            self.ports[self.port].push(Request::Close { session }, Tag::Close);
            self.ports[self.port].lane.publish();
        }
    }

    /// Gives the outbox the new verdicts of all lanes in the order of the log, and then the notices.
    pub fn receive(&mut self, outbox: &mut Outbox<Body>, now: Tick) {
        let (notices, committed) = (self.notices.head(), self.seat.committed());
        for Port { lane, tags } in &mut self.ports {
            let start = self.verdicts.len();
            lane.poll(committed, |position, verdict| {
                self.verdicts.push((verdict, tags[position as usize % tags.len()], position));
            });
            for (_, tag, position) in &mut self.verdicts[start..] {
                if let Tag::Open = tag {
                    self.previous.get_or_insert(ClientSeq(lane.extra(*position)));
                }
            }
        }
        self.verdicts.sort_unstable_by_key(|(verdict, ..)| verdict.global_seq);
        for (raw, tag, _) in self.verdicts.drain(..) {
            let verdict =
                Verdict::decode(raw.code, raw.detail).expect("the sequencer writes valid verdicts");
            match (tag, verdict) {
                (Tag::Batch(id), _) => {
                    if !matches!(verdict, Verdict::Committed(_))
                        && let Some(body) = outbox.body_mut(id)
                    {
                        own(&self.ports, body);
                    }
                    outbox.verdict(id, verdict, GlobalSeq(raw.global_seq), now);
                }
                (Tag::Open, Verdict::Opened(session)) => outbox.opened(session),
                (Tag::Open, Verdict::Refused(refusal, last)) => outbox.close(refusal, last),
                (Tag::Open | Tag::Close, _) => {}
            }
        }
        while self.notices_read < notices {
            let mut words = [[0; 8]];
            if self.notices.copy(self.notices_read, &mut words).is_err() {
                self.notices_read = self.notices.oldest();
                continue;
            }
            self.notices_read += 1;
            Notice::decode(words[0]).inspect(|&notice| outbox.notice(notice));
        }
    }

    /// The records of a batch that was not committed.
    pub fn hand_back(&self, mut body: Body) -> Batch {
        let framed = own(&self.ports, &mut body)[self.origin.as_bytes().len()..].to_vec();
        Batch { framed, records: body.records }
    }

    fn reserve_anywhere(&mut self, len: usize) -> bool {
        let count = self.ports.len();
        let mut ports = (self.port..self.port + count).map(|port| port % count);
        ports
            .find(|&port| self.ports[port].lane.reserve(len))
            .map(|port| self.port = port)
            .is_some()
    }

    fn request(
        &self,
        outbox: &Outbox<Body>,
        id: BatchId,
        crc: u32,
        records: u32,
        flags: u8,
    ) -> Request {
        let stops = self.terms.order == Order::Strict;
        Request::Batch {
            session: outbox.session().expect("batches are sent only in a session"),
            client_seq: outbox.client_seq(id),
            crc,
            records,
            stream: StreamId::DEFAULT,
            flags: flags | if stops { crate::protocol::Batch::STOP_ON_REFUSAL } else { 0 },
        }
    }

    /// Pushes the reserved payload's header, unless a fault strikes. Returns where the payload lies.
    fn transmit(&mut self, id: BatchId, request: Request, copy: u32, now: Tick) -> Option<u64> {
        let port = &mut self.ports[self.port];
        match self.faults.as_mut().map_or(Fate::Deliver, |faults| faults(id, copy)) {
            Fate::Deliver => return Some(port.push(request, Tag::Batch(id))),
            Fate::Delay(delay) => {
                let payload = port.lane.payload().to_vec();
                self.delayed.push(Delayed { until: now + delay, id, request, payload });
            }
            Fate::Drop => {}
        }
        None
    }
}

/// Copies a body out of its lane, if it is still there.
fn own<'a>(ports: &[Port], body: &'a mut Body) -> &'a [u8] {
    if let Bytes::InLane { port, at, len } = body.bytes {
        let mut payload = vec![0; len];
        ports[port].lane.copy_back(at, &mut payload);
        body.bytes = Bytes::Owned(payload);
    }
    match &body.bytes {
        Bytes::Owned(payload) => payload,
        Bytes::InLane { .. } => unreachable!("it has just been copied out"),
    }
}
