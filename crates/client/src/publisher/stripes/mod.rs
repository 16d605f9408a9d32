//! A publisher's transport over TCP: it stripes one session's batches over its brokers.
//!
//! A connection loses nothing while it lives, so a copy needs no timer. It is sent again when its
//! connection breaks or falls silent, or when the sequencer asks, and then through another broker.

mod ending;
mod hearing;
mod routing;

use std::time::Duration;

use embarcadero_io::net::WaitHandle;
use embarcadero_protocol::wire::{ClientFrame, TrailingBytes};
use embarcadero_protocol::{
    ClientSeq, MonotonicTime, RegionIdentity, SessionId, SessionTerms, crc32c_append,
};
use embarcadero_shm::crc::copy_and_append;
use ending::Ending;
use routing::{Standing, Stripe};

use super::link::{Body, Bytes, Cargo, Failure, InjectedFault, Shape, Transport};
use super::run::SessionState;
use crate::outbox::{BatchId, Outcome, Resend, SendGuarantee};
use crate::remote::BrokerPool;
use crate::wrapping::BatchOptions;

/// A stream of sends looks for answers this often, and writes the small batches that have gathered.
const FRESH: Duration = Duration::from_micros(50);
/// The buffers that are kept for reuse, and the most bytes in one.
const SPARES: (usize, usize) = (64, 128 << 10);

/// How far the publisher has got in opening its session.
struct Opening {
    /// The client's latest session, as far as is known, and how far that had got.
    replaces: (SessionId, ClientSeq),
    /// An open has gone unanswered, so the latest session may be an empty one of this publisher's own.
    has_strayed: bool,
}

pub struct TcpTransport {
    fleet: BrokerPool,
    stripes: Box<[Stripe]>,
    /// The stripe in use. New batches move it on; resends stay on it, and so stay in order.
    current: usize,
    opening: Opening,
    ending: Option<Ending>,
    /// How far the session had got when it expired. The sequencer forgets that of an anonymous one.
    expired_after: Option<ClientSeq>,
    /// The checksum of the origin that brokers put before each payload.
    seed: u32,
    /// Every broker passes each retry request on. This is the next that is new.
    next_request: u64,
    reserved: (Vec<u8>, Shape),
    spares: Vec<Vec<u8>>,
    /// Copies that a fault is keeping back.
    delayed: Vec<(MonotonicTime, BatchId)>,
    looked_at: MonotonicTime,
    closing: Option<usize>,
}

impl TcpTransport {
    pub fn new(fleet: BrokerPool) -> Self {
        let (current, ending, seed, next_request, reserved, spares, delayed, looked_at, closing) =
            Default::default();
        Self {
            stripes: fleet.brokers().map(|_| Stripe::default()).collect(),
            opening: Opening {
                replaces: (SessionId::NONE, ClientSeq(0)),
                has_strayed: false,
            },
            fleet,
            current,
            ending,
            expired_after: None,
            seed,
            next_request,
            reserved,
            spares,
            delayed,
            looked_at,
            closing,
        }
    }

    /// Sends a frame that the broker answers.
    fn ask(&mut self, index: usize, frame: ClientFrame, now: MonotonicTime) {
        if self.stripes[index].owed == 0 {
            self.fleet.reset_silence(index, now);
        }
        self.stripes[index].owed += 1;
        self.fleet.send(index, frame);
    }

    /// Opens a session through one broker, and has the others join it.
    fn introduce(&mut self, run: &SessionState, now: MonotonicTime) {
        let charter = &run.charter;
        let client = run.charter.client.as_deref().unwrap_or_default();
        let SessionTerms {
            order,
            window,
            window_bytes,
            ..
        } = charter.terms;
        let durable = charter.durable;
        let checkpoint = charter.checkpoint;
        let replaces = self.opening.replaces.0;
        while let Some(index) = self
            .stripes
            .iter()
            .position(|stripe| stripe.standing == Standing::Greeted)
        {
            let frame = match run.outbox.session() {
                Some(session) => ClientFrame::Join {
                    session,
                    durable,
                    broken: run.is_broken,
                    client,
                },
                None if self
                    .stripes
                    .iter()
                    .any(|stripe| stripe.standing == Standing::Asking) =>
                {
                    return;
                }
                None => ClientFrame::Open {
                    order,
                    durable,
                    window,
                    window_bytes,
                    replaces,
                    checkpoint,
                    stream: run.stream(),
                    client,
                },
            };
            self.stripes[index].standing = Standing::Asking;
            self.ask(index, frame, now);
        }
    }

    /// Sends a copy of a retained batch through the current stripe, unless a fault strikes.
    fn dispatch(&mut self, run: &mut SessionState, id: BatchId, now: MonotonicTime) {
        let copies = run.outbox.body_mut(id).map_or(0, |body| body.copies);
        let fate = run.fate(id, copies);
        if let InjectedFault::Delay(delay) | InjectedFault::Duplicate(delay) = fate {
            self.delayed.push((now + delay, id));
        }
        let is_delivered = matches!(fate, InjectedFault::Deliver | InjectedFault::Duplicate(_));
        if is_delivered {
            self.deliver(run, id, now);
        }
        run.outbox
            .body_mut(id)
            .into_iter()
            .for_each(|body| body.copies += 1);
        run.outbox.on_sent(
            id,
            if is_delivered {
                SendGuarantee::InConnection
            } else {
                SendGuarantee::Uncertain
            },
            now,
        );
    }

    fn deliver(&mut self, run: &mut SessionState, id: BatchId, now: MonotonicTime) {
        let heading = run.heading();
        let session = run.outbox.session();
        let client_seq = session.map(|_| run.outbox.client_seq(id));
        let Some((body, client_seq)) = run.outbox.body_mut(id).zip(client_seq) else {
            return;
        };
        body.hand_to(self.current);
        let ((stream, flags), payload, Body { records, crc, .. }) =
            (heading(body), TrailingBytes(body.payload()), &*body);
        let frame = ClientFrame::Batch {
            client_seq,
            flags,
            stream,
            records: *records,
            crc: *crc,
            payload,
        };
        self.ask(self.current, frame, now);
    }

    fn run_errand(
        &mut self,
        errand: Resend,
        run: &mut SessionState,
        now: MonotonicTime,
    ) -> Option<()> {
        let (Resend::Batch(id) | Resend::CannotRetry(id)) = errand;
        let client_seq = run.outbox.client_seq(id);
        let body = run.outbox.body_mut(id)?;
        match self.route_again(body.carriers, now) {
            Some(index) if !self.has_room(index) => return None,
            Some(_) if errand == Resend::Batch(id) => self.dispatch(run, id, now),
            Some(index) => {
                body.hand_to(index);
                self.ask(index, ClientFrame::CannotRetry { client_seq }, now);
                run.outbox.on_sent(id, SendGuarantee::InConnection, now);
            }
            // Every broker that could take it has it already.
            None if body.carriers != 0 => run.outbox.on_sent(id, SendGuarantee::InConnection, now),
            None => return None,
        }
        Some(())
    }
}

impl Transport for TcpTransport {
    fn has_news(&self, _: bool) -> bool {
        false
    }

    fn is_fresh(&self, now: MonotonicTime) -> bool {
        now.since(self.looked_at) < FRESH
    }

    fn has_unsent(&self) -> bool {
        self.fleet
            .brokers()
            .any(|index| self.fleet.backlog(index) > 0 && self.stripes[index].is_usable())
    }

    fn is_resuming(&self, _: &SessionState) -> bool {
        self.ending.is_some()
            || self
                .stripes
                .iter()
                .any(|stripe| stripe.standing == Standing::Asking)
    }

    fn is_closed(&self) -> bool {
        self.closing
            .is_none_or(|index| self.stripes[index].owed == 0 || !self.stripes[index].is_usable())
    }

    fn must_see_close(&self) -> bool {
        true
    }

    fn identity(&self) -> RegionIdentity {
        self.fleet.identity()
    }

    fn durable(&self) -> u64 {
        self.fleet.durable()
    }

    fn stamp(&self) -> u64 {
        self.fleet.stamp()
    }

    fn vigil(&self) -> WaitHandle {
        self.fleet.wait_handle()
    }

    fn reserve(&mut self, run: &SessionState, size: usize, wrapping: &BatchOptions) -> bool {
        let laggards = run
            .outbox
            .open_batches()
            .next()
            .map_or(0, |(_, body)| body.carriers);
        if self.ending.is_some() || !self.route_anew(laggards, self.looked_at) {
            return false;
        }
        let (payload, shape) = &mut self.reserved;
        if payload.capacity() == 0 {
            *payload = self.spares.pop().unwrap_or_default();
        }
        *shape = Shape::new(0, size, wrapping);
        payload.resize(shape.framed().end + BatchOptions::margins(shape.flags).1, 0);
        wrapping.write(size, payload);
        true
    }

    fn framed(&mut self) -> &mut [u8] {
        &mut self.reserved.0[self.reserved.1.framed()]
    }

    fn send(&mut self, run: &mut SessionState, cargo: Cargo, now: MonotonicTime) -> BatchId {
        let (id, is_alone, (mut payload, shape)) = (
            run.outbox.next_id(),
            run.outbox.is_empty(),
            std::mem::take(&mut self.reserved),
        );
        let (len, (records, after)) = (payload.len(), payload.split_at_mut(shape.framed().end));
        let crc = crc32c_append(copy_and_append(self.seed, records, cargo.tail), after);
        run.outbox.push(
            Body::new(cargo, shape, crc, Bytes::Owned(payload)),
            len as u32,
        );
        self.dispatch(run, id, now);
        if is_alone {
            self.fleet.flush();
        }
        id
    }

    fn receive(&mut self, run: &mut SessionState, now: MonotonicTime) -> Result<(), Failure> {
        self.looked_at = now;
        self.listen(run, now)
    }

    fn transmit(&mut self, run: &mut SessionState, now: MonotonicTime) {
        if self.closing.is_none() {
            self.introduce(run, now);
        }
        if self.ending.is_none() {
            run.outbox.check_timers(now);
        }
        while let Some(errand) = run.outbox.next_resend()
            && self.run_errand(errand, run, now).is_some()
        {}
        while let Some(index) = self.delayed.iter().position(|copy| copy.0 <= now)
            && self.route_again(0, now).is_some()
        {
            let (_, id) = self.delayed.swap_remove(index);
            self.deliver(run, id, now);
        }
        self.fleet.flush();
    }

    fn check_health(
        &mut self,
        _: &mut SessionState,
        is_waiting: bool,
        now: MonotonicTime,
    ) -> Result<bool, Failure> {
        self.fleet
            .check_timeout(is_waiting, now)
            .map(|()| false)
            .map_err(|error| Failure(Outcome::Unknown, error))
    }

    fn outcome_if_stopped(&self) -> Outcome {
        Outcome::Unknown
    }

    fn close(&mut self, _: SessionId, now: MonotonicTime) {
        self.closing = self.route_again(0, now);
        self.closing
            .into_iter()
            .for_each(|index| self.ask(index, ClientFrame::Close {}, now));
        self.fleet.flush();
    }

    fn retire(&mut self, body: Body) {
        if let Bytes::Owned(payload) = body.bytes
            && self.spares.len() < SPARES.0
            && payload.capacity() <= SPARES.1
        {
            self.spares.push(payload);
        }
    }

    fn let_go(&mut self) {
        self.fleet.shut_down();
        self.stripes.fill_with(Stripe::default);
    }
}
