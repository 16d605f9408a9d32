//! A publisher's transport over shared memory: it stripes batches over its lanes, and brings the
//! verdicts and notices back to the [`Outbox`].
//!
//! A lane keeps a payload until its verdict has been read, so the lane is the retention. A batch is
//! copied out only if it is not committed.

use std::time::Duration;

use embarcadero_shm::{LaneWriter, RawVerdict, Region};

use super::inbox::Inbox;
use crate::client::Batch;
use crate::client::outbox::{BatchId, Errand, Handover, Outbox};
use crate::protocol::{
    self, Checkpoint, ClientSeq, GlobalSeq, Order, Origin, Policy, Request, SessionId, StreamId,
    Terms, Tick, Verdict,
};

/// What an injected fault does to one copy of a batch, as a network between brokers might.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Deliver,
    Delay(Duration),
    Duplicate(Duration),
    Drop,
}

/// Decides the fate of a batch's copy. The first is copy zero.
pub type Faults = Box<dyn FnMut(BatchId, u32) -> Fate + Send>;

/// A retained batch.
pub struct Body {
    pub records: u32,
    /// Of its framed records.
    pub size: usize,
    has_checkpoint: bool,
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
    Resume,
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

/// What a link is to ask for when it opens a session.
pub struct Charter {
    pub origin: Origin,
    pub terms: Terms,
    /// Replaces the client's checkpoint when the first session opens.
    pub checkpoint: Option<Checkpoint>,
    /// Whether a verdict counts only once it is on disk.
    pub durable: bool,
}

pub struct Link {
    /// None, and no inbox, between two regions.
    ports: Vec<Port>,
    inbox: Option<Inbox>,
    /// The port in use. New batches move it on; resends stay on it, and so stay in order.
    port: usize,
    verdicts: Vec<(RawVerdict, Tag, u64)>,
    charter: Charter,
    /// Whether the batch that is reserved has a checkpoint.
    has_checkpoint: bool,
    faults: Option<Faults>,
    delayed: Vec<Delayed>,
    /// The entry that opened the session, and the last that has given the outbox an outcome.
    pub opened_at: u64,
    pub heard: u64,
    /// Outcomes that the outbox was given have been lost with their region.
    pub is_broken: bool,
    /// How far the client's session before the first of ours got.
    pub previous: Option<ClientSeq>,
    pub resends: u64,
}

impl Link {
    pub fn new(charter: Charter, faults: Option<Faults>) -> Self {
        let (ports, inbox, verdicts, delayed) = Default::default();
        let (port, has_checkpoint, opened_at, heard, is_broken, previous, resends) =
            Default::default();
        Self {
            ports,
            inbox,
            port,
            verdicts,
            charter,
            has_checkpoint,
            faults,
            delayed,
            opened_at,
            heard,
            is_broken,
            previous,
            resends,
        }
    }

    /// Begins to use these lanes of a region.
    pub fn attach(&mut self, region: &Region, lanes: Vec<LaneWriter>) {
        let (slots, terms) = (region.geometry().lane_slots as usize, &mut self.charter.terms);
        terms.owner = Some(lanes[0].generation());
        terms.window = terms.window.min(Policy::of(region).max_window);
        let port = |lane| Port { lane, tags: vec![Tag::Close; slots].into() };
        (self.ports, self.port) = (lanes.into_iter().map(port).collect(), 0);
        self.inbox = Some(Inbox::new(region));
    }

    /// Leaves a region whose entries after `survivor` will never count. What has no outcome by then
    /// is not in the log, and is taken along.
    pub fn detach(&mut self, outbox: &mut Outbox<Body>, survivor: u64, now: Tick) {
        self.receive_up_to(outbox, survivor, now);
        outbox.bodies().for_each(|body| _ = own(&self.ports, body));
        outbox.suspend();
        (self.ports, self.inbox, self.delayed) = Default::default();
    }

    pub fn is_attached(&self) -> bool {
        self.inbox.is_some()
    }

    /// The last entry on disk, or zero between two regions.
    pub fn durable(&self) -> u64 {
        self.inbox.as_ref().map_or(0, Inbox::durable)
    }

    pub fn is_named(&self) -> bool {
        self.charter.origin.client().is_some()
    }

    pub fn order(&self) -> Order {
        self.charter.terms.order
    }

    /// Whether a verdict is waiting. Reads only lines that change when one may be.
    #[inline]
    pub fn has_news(&self) -> bool {
        match self.charter.durable {
            true => self.inbox.as_ref().is_some_and(Inbox::has_become_durable),
            false => self.ports.iter().any(|port| port.lane.has_news()),
        }
    }

    /// Whether every header has been answered.
    pub fn is_quiet(&self) -> bool {
        self.ports.iter().all(|port| port.lane.unanswered() == 0)
    }

    pub fn is_quarantined(&self) -> bool {
        self.ports.iter().any(|port| port.lane.is_quarantined())
    }

    /// Makes room for a new batch with `size` bytes of framed records.
    pub fn reserve(&mut self, size: usize, checkpoint: Option<&Checkpoint>) -> bool {
        (self.port, self.has_checkpoint) =
            ((self.port + 1) % self.ports.len(), checkpoint.is_some());
        let reserved = self.reserve_anywhere(self.preamble(self.has_checkpoint) + size);
        if reserved {
            write_preamble(self.ports[self.port].lane.payload(), &self.charter.origin, checkpoint);
        }
        reserved
    }

    /// The bytes of a payload before its records.
    fn preamble(&self, has_checkpoint: bool) -> usize {
        self.charter.origin.as_bytes().len() + usize::from(has_checkpoint) * size_of::<Checkpoint>()
    }

    /// Where the reserved batch's framed records go.
    pub fn framed(&mut self) -> &mut [u8] {
        let preamble = self.preamble(self.has_checkpoint);
        &mut self.ports[self.port].lane.payload()[preamble..]
    }

    /// Sends the reserved batch, and has the outbox retain it.
    pub fn send(&mut self, outbox: &mut Outbox<Body>, records: u32, now: Tick) -> BatchId {
        let (id, port, has_checkpoint, size) =
            (outbox.next_id(), self.port, self.has_checkpoint, self.framed().len());
        let payload = self.ports[port].lane.payload();
        let (len, crc) = (payload.len(), crc32c::crc32c(payload));
        let mut body =
            Body { records, size, has_checkpoint, crc, copies: 0, bytes: Bytes::Owned(Vec::new()) };
        let request = body.request(outbox.session(), outbox.client_seq(id), self.order());
        let handover;
        (body.bytes, handover) = match self.transmit(id, request, 0, now) {
            Some(at) => (Bytes::InLane { port, at, len }, Handover::Lodged),
            None => (Bytes::Owned(self.ports[port].lane.payload().to_vec()), Handover::Uncertain),
        };
        outbox.push(Body { copies: 1, ..body }, len as u32, handover, now);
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
                let (session, client_seq) = (outbox.session(), outbox.client_seq(id));
                let body = outbox.body_mut(id)?;
                let payload = own(&self.ports, body);
                self.reserve_anywhere(payload.len()).then_some(())?;
                self.ports[self.port].lane.payload().copy_from_slice(payload);
                let (request, copies) =
                    (body.request(session, client_seq, self.order()), body.copies);
                body.copies += 1;
                self.resends += 1;
                let lodged = self.transmit(id, request, copies, now);
                (id, lodged.map_or(Handover::Uncertain, |_| Handover::Lodged))
            }
        };
        outbox.sent(id, handover, now);
        Some(())
    }

    /// Asks for a session, or for this one to go on in a new region. Either goes through the first
    /// lane, with whose owner the session is to end.
    pub fn open(&mut self, resumed: Option<SessionId>) {
        let len =
            if resumed.is_some() { 0 } else { self.preamble(self.charter.checkpoint.is_some()) };
        let Some(port) = self.ports.first_mut() else { return };
        if !port.lane.reserve(len) {
            return;
        }
        let Charter { ref origin, terms, ref checkpoint, .. } = self.charter;
        if let Some(session) = resumed {
            let (owner, broken) = (port.lane.generation(), self.is_broken);
            port.push(Request::Resume { session, owner, broken }, Tag::Resume);
        } else {
            write_preamble(port.lane.payload(), origin, checkpoint.as_ref());
            let any_bucket = port.lane.id().index() % protocol::BUCKETS;
            let bucket = origin.client().map_or(any_bucket, Origin::bucket_of) as u8;
            let crc = crc32c::crc32c(port.lane.payload());
            port.push(Request::Open { bucket, terms, crc }, Tag::Open);
        }
        port.lane.publish();
        self.delayed.clear();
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
        // A session's id must not be used before it is sure never to be given out again.
        let durable = self.charter.durable || outbox.session().is_none();
        if let Some(watermark) = self.inbox.as_mut().map(|inbox| inbox.look(durable)) {
            self.receive_up_to(outbox, watermark, now);
        }
    }

    fn receive_up_to(&mut self, outbox: &mut Outbox<Body>, watermark: u64, now: Tick) {
        let Some(inbox) = &mut self.inbox else { return };
        for Port { lane, tags } in &mut self.ports {
            let start = self.verdicts.len();
            lane.poll(watermark, |position, verdict| {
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
                    if !matches!(verdict, Verdict::Pending | Verdict::Returned(_) | Verdict::Noted)
                    {
                        self.heard = raw.global_seq;
                    }
                    outbox.verdict(id, verdict, GlobalSeq(raw.global_seq), now);
                }
                (Tag::Open, Verdict::Opened(session)) => {
                    (self.opened_at, self.charter.checkpoint) = (raw.global_seq, None);
                    outbox.opened(session);
                }
                (Tag::Open, Verdict::Refused(refusal, last)) => outbox.close(refusal, last),
                (Tag::Resume, _) => outbox.resumed(verdict, self.is_broken),
                (Tag::Open | Tag::Close, _) => {}
            }
        }
        self.heard = self.heard.max(inbox.deliver(outbox, watermark));
    }

    /// The records of a batch that was not committed.
    pub fn hand_back(&self, mut body: Body) -> Batch {
        let Body { records, has_checkpoint, .. } = body;
        let (preamble, framed) =
            own(&self.ports, &mut body).split_at(self.preamble(has_checkpoint));
        Batch {
            framed: framed.to_vec(),
            records,
            checkpoint: preamble.last_chunk().copied().filter(|_| has_checkpoint),
        }
    }

    fn reserve_anywhere(&mut self, len: usize) -> bool {
        let count = self.ports.len();
        let mut ports = (self.port..self.port + count).map(|port| port % count);
        ports
            .find(|&port| self.ports[port].lane.reserve(len))
            .map(|port| self.port = port)
            .is_some()
    }

    /// Pushes the reserved payload's header, unless a fault strikes. Returns where the payload lies.
    fn transmit(&mut self, id: BatchId, request: Request, copy: u32, now: Tick) -> Option<u64> {
        let port = &mut self.ports[self.port];
        let fate = self.faults.as_mut().map_or(Fate::Deliver, |faults| faults(id, copy));
        if let Fate::Delay(delay) | Fate::Duplicate(delay) = fate {
            let payload = port.lane.payload().to_vec();
            self.delayed.push(Delayed { until: now + delay, id, request, payload });
        }
        matches!(fate, Fate::Deliver | Fate::Duplicate(_))
            .then(|| port.push(request, Tag::Batch(id)))
    }
}

impl Body {
    /// The header of its next copy.
    fn request(&self, session: Option<SessionId>, client_seq: ClientSeq, order: Order) -> Request {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        Request::Batch {
            session: session.expect("batches are sent only in a session"),
            client_seq,
            crc: self.crc,
            records: self.records,
            stream: StreamId::DEFAULT,
            flags: flag(order == Order::Strict, protocol::Batch::STOP_ON_REFUSAL)
                | flag(self.copies > 0, protocol::Batch::RESENT)
                | flag(self.has_checkpoint, protocol::Batch::CHECKPOINT),
        }
    }
}

fn write_preamble(payload: &mut [u8], origin: &Origin, checkpoint: Option<&Checkpoint>) {
    let (start, rest) = payload.split_at_mut(origin.as_bytes().len());
    start.copy_from_slice(origin.as_bytes());
    checkpoint.inspect(|checkpoint| rest[..checkpoint.len()].copy_from_slice(*checkpoint));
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
