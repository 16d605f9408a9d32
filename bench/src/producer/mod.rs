//! One thread of load. It acts as some brokers and their clients, and reads the log to check the
//! entries and to learn its batches' outcomes. It retains no batch, since it can rebuild any batch
//! from its number.

pub mod draw;

mod template;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use embarcadero::{ClientSeq, Order, SessionId};
use embarcadero_protocol::{
    self, BUCKETS, ClientIdentity, Counter, Entry, LaneHeaderPosition, LaneId, MonotonicTime,
    OutgoingLaneHeader, Refusal, ServerPolicyForClients, SessionEndCause, SessionNotice,
    SessionOpenParameters, StreamId, Verdict, crc32c,
};
use embarcadero_shm::{
    BroadcastRingReader, LanePayloadView, LaneWriter, MemberSlotView, ReaderPin, Region, prefetch,
};
use hdrhistogram::Histogram;
use template::PayloadTemplate;

use crate::checker::OrderChecker;
use crate::resends::{PendingHeader, ResendSchedule, SendAttempt};
use crate::workload::Workload;

/// Headers written to a lane between two publications of its cursor, as in the ideal loop.
const CHUNK: usize = 256;
/// The run fails if the log stands still for this long while batches have no outcome.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Latency is recorded for one batch in this many, a power of two, unless the rate is fixed and at
/// most `RECORDS_ALL`. Recording more would make the harness the bottleneck.
const SAMPLE_EVERY: u64 = 64;
const RECORDS_ALL: u64 = 2_000_000;
const REVIEW_EVERY: Duration = Duration::from_micros(50);

/// What became of a producer's batches.
#[derive(Clone, Copy, Default)]
pub struct BatchCounts {
    pub sent: u64,
    pub committed: u64,
    pub dropped: u64,
    /// Dropped in Order 0, and so never sent again.
    pub vanished: u64,
    pub lost: u64,
    pub handed_back: u64,
    pub order5: Order5Counts,
}

/// The effects of the faults on Order 5 sessions, counted independently of the sequencer.
#[derive(Clone, Copy, Default)]
pub struct Order5Counts {
    /// Retry requests that were received.
    pub retry_requests: u64,
    /// Dropped batches that were resent because of a retry request.
    pub retries: u64,
    pub invalidations: u64,
    /// Batches that were being held when their session said that it could not retry.
    pub dropped_on_invalidation: u64,
}

#[derive(Clone, Copy)]
struct LoadSession {
    session: SessionId,
    /// The session's next number, with `PAUSED` set while it is not open or has batches to resend.
    next: u64,
}

const PAUSED: u64 = 1 << 63;
/// The time that is noted for a cannot-retry.
const NEVER: MonotonicTime = MonotonicTime(u64::MAX);

struct LoadLane {
    lane: LaneWriter,
    view: LanePayloadView,
    /// Parallel to the headers: when a batch was meant to be sent, or which client an open is for.
    notes: Box<[u64]>,
}

impl LoadLane {
    /// Writes as many of these headers as fit, each payload stamped with its batch's name. Returns
    /// how many.
    #[inline(never)]
    fn write(&mut self, pending_headers: &[PendingHeader], template: &PayloadTemplate) -> usize {
        let header =
            |pending: &PendingHeader, (crc, records, stream, flags): (u32, u32, StreamId, u8)| {
                let session = pending.session;
                let client_seq = ClientSeq(pending.client_seq);
                let flags = flags
                    | if pending.kind == SendAttempt::Resend {
                        embarcadero_protocol::BatchHeader::RESENT
                    } else {
                        0
                    };
                match pending.kind {
                    SendAttempt::CannotRetry => OutgoingLaneHeader::CannotRetry {
                        session,
                        client_seq,
                    }
                    .encode(),
                    _ => OutgoingLaneHeader::Batch {
                        session,
                        client_seq,
                        crc,
                        records,
                        stream,
                        flags,
                    }
                    .encode(),
                }
            };
        let positions = match template.len() {
            0 => self.lane.push_many(pending_headers, 0, |pending, _| {
                header(pending, (0, 0, StreamId::DEFAULT, 0))
            }),
            len => self
                .lane
                .push_many(pending_headers, len, |pending, payload| {
                    let session = pending.session;
                    let client_seq = ClientSeq(pending.client_seq);
                    template.fill(session, client_seq, payload);
                    header(
                        pending,
                        (
                            crc32c(payload),
                            1,
                            template.stream(session, client_seq),
                            template.flags,
                        ),
                    )
                }),
        };
        let notes = &mut *self.notes;
        for (position, pending) in positions.clone().zip(pending_headers) {
            notes[position as usize & (notes.len() - 1)] = pending.intended.0;
        }
        positions.count()
    }

    #[inline]
    fn note(&mut self, position: u32) -> &mut u64 {
        &mut self.notes[position as usize & (self.notes.len() - 1)]
    }
}

pub struct LoadGenerator {
    workload: Workload,
    policy: ServerPolicyForClients,
    slot: MemberSlotView,
    brokers: Vec<LoadLane>,
    /// For each lane of the region, which of `brokers` it is.
    broker_of: Vec<Option<usize>>,
    clients: Vec<LoadSession>,
    orders: Vec<Order>,
    /// For each session index, the client that has the session.
    client_of: Vec<Option<u32>>,
    unopened: Vec<u32>,
    opening: usize,
    template: PayloadTemplate,
    /// A buffer for reading a payload back.
    read_back: Vec<u8>,
    origin: ClientIdentity,
    /// The batches that get through before the next is dropped.
    undropped: u64,
    /// A batch overtakes its predecessor if a random `u32` is below this threshold.
    reorder_below: u64,
    random: fastrand::Rng,
    resends: ResendSchedule,
    /// Sessions that have been invalidated, and whose cannot-retry has yet to be answered.
    ending: HashSet<SessionId>,
    /// Headers that are about to be written.
    queue: Vec<PendingHeader>,
    reviewed_at: MonotonicTime,
    goi: BroadcastRingReader,
    /// The number of entries read. `entries` is a buffer for the next entries.
    read: u64,
    entries: Vec<[u64; 8]>,
    /// Entries between two pauses for checking.
    burst: u64,
    pin: Option<ReaderPin>,
    notices: (BroadcastRingReader, u64),
    checker: OrderChecker,
    /// The number of verdicts that said "committed", which must agree with the entries.
    acknowledged: u64,
    began: Instant,
    pub counts: BatchCounts,
    pub latency: Histogram<u64>,
}

impl LoadGenerator {
    /// All producers must be made before any of them sends.
    pub fn new(workload: &Workload, region: &Region, index: u16) -> Result<Self> {
        let slot = region.active_slot();
        let step = workload.producers.into();
        let claim = |_| {
            let lane = region
                .claim_lane()?
                .context("there are more brokers than region.lanes")?;
            let notes = vec![0; region.geometry().lane_slots as usize].into();
            Ok(LoadLane {
                view: region.lane(lane.id()),
                lane,
                notes,
            })
        };
        let brokers: Vec<_> = (index..workload.brokers)
            .step_by(step)
            .map(claim)
            .collect::<Result<_>>()?;
        let orders: Vec<_> = (index.into()..workload.clients)
            .step_by(step)
            .map(|it| workload.order_of(it))
            .collect();
        let policy = region.policy();
        let origin = ClientIdentity::new(None, "user:bench").expect("it is short");
        let size = workload.batch_size.0;
        ensure!(
            size <= policy.max_record.into(),
            "the largest record has {} bytes",
            policy.max_record
        );
        let template = PayloadTemplate::new(workload, &origin);
        let read = slot.committed();
        let mut pin = region
            .claim_pin()?
            .context("there are more producers than reader slots")?;
        pin.advance(read);
        let mut random = fastrand::Rng::with_seed(workload.seed ^ u64::from(index) << 32);
        let threshold = |probability: f64| (probability * 2f64.powi(32)) as u64;
        Ok(Self {
            broker_of: region
                .lane_ids()
                .map(|id| brokers.iter().position(|it| it.lane.id() == id))
                .collect(),
            brokers,
            clients: vec![
                LoadSession {
                    session: SessionId(0),
                    next: PAUSED
                };
                orders.len()
            ],
            client_of: Vec::new(),
            unopened: (0..orders.len() as u32).rev().collect(),
            opening: 0,
            orders,
            read_back: vec![0; template.len()],
            template,
            origin,
            undropped: draw::until_a_drop(&mut random, workload.drop),
            // Each overtaking makes two batches, of which one is out of order.
            reorder_below: threshold(workload.reorder / (1.0 - workload.reorder)),
            random,
            resends: ResendSchedule::default(),
            ending: HashSet::new(),
            queue: Vec::with_capacity(CHUNK),
            reviewed_at: MonotonicTime(0),
            goi: slot.goi(),
            read,
            burst: u64::from(region.geometry().goi_slots) / 8 * 7,
            entries: vec![[0; 8]; CHUNK],
            pin: Some(pin),
            notices: (slot.notices(), 0),
            checker: OrderChecker::new(workload.streams),
            acknowledged: 0,
            began: Instant::now(),
            counts: BatchCounts::default(),
            latency: Histogram::new_with_max(3_600_000_000_000, 3)?,
            workload: workload.clone(),
            policy,
            slot,
        })
    }

    /// Opens the sessions, and goes on reading the log until `others_are_ready`. `order` steps a
    /// sequencer that has no thread.
    pub fn open_sessions(
        &mut self,
        order: impl Fn(),
        mut others_are_ready: impl FnMut() -> bool,
    ) -> Result<()> {
        self.work_until(order, |this| {
            this.unopened.is_empty() && this.opening == 0 && others_are_ready()
        })
    }

    /// Like [`run`](Self::run), but it writes a chunk to each lane, calls `order`, and then checks
    /// the entries.
    pub fn take_turns(&mut self, order: impl Fn()) -> Result<()> {
        self.began = Instant::now();
        self.reviewed_at = MonotonicTime(0);
        while self.began.elapsed() < self.workload.duration {
            let now = self.now();
            (0..self.brokers.len())
                .try_for_each(|broker| self.fill(broker, u64::MAX, None, now))?;
            order();
            self.follow()?;
        }
        self.await_outcomes(order)
    }

    /// Sends for the workload's duration, and returns once every batch has its outcome.
    pub fn run(&mut self) -> Result<()> {
        self.began = Instant::now();
        self.reviewed_at = MonotonicTime(0);
        // A pin would keep the lanes from being reused between pauses.
        self.pin.take_if(|_| self.workload.check_in_pauses);
        let end = MonotonicTime(0) + self.workload.duration;
        // Picoseconds between this producer's batches. At a fixed rate every batch of the schedule
        // is sent, however late that is.
        let second = 1_000_000_000_000 * u64::from(self.workload.producers);
        let interval = self.workload.rate.map(|rate| (second / rate).max(1));
        let due_by = |time: MonotonicTime| {
            interval.map_or(u64::MAX, |interval| time.0 * 1000 / interval + 1)
        };
        let mut progress = (0, end);
        for broker in (0..self.brokers.len()).cycle() {
            let now = self.now();
            let due = due_by(now.min(end));
            if now >= end {
                if interval.is_none() || self.counts.sent >= due {
                    break;
                }
                if self.counts.sent != progress.0 {
                    progress = (self.counts.sent, now);
                }
                ensure!(
                    now.since(progress.1) < STALL_TIMEOUT,
                    "the sequencer takes no more batches"
                );
            }
            self.fill(broker, due, interval, now)?;
            if self.workload.check_in_pauses {
                self.check_in_a_pause(false)?;
                self.review_at_times(now);
            } else {
                self.follow()?;
            }
        }
        if self.workload.check_in_pauses {
            self.check_in_a_pause(true)?;
        }
        self.await_outcomes(|| {})
    }

    fn await_outcomes(&mut self, order: impl Fn()) -> Result<()> {
        self.work_until(order, |this| {
            let BatchCounts {
                sent,
                committed,
                vanished,
                lost,
                handed_back,
                ..
            } = this.counts;
            sent == committed + vanished + lost + handed_back
                && this.acknowledged == committed
                && this.brokers.iter().all(|it| it.lane.unanswered() == 0)
        })?;
        self.review(self.now());
        let mut open = self.clients.iter().filter(|client| client.next != PAUSED);
        let unfinished = open.find(|it| self.checker.next(it.session) != it.next & !PAUSED);
        unfinished.map_or(Ok(()), |client| {
            Err(anyhow!(
                "session {} is not all accounted for",
                client.session
            ))
        })
    }

    /// Reads only verdicts until the GOI is nearly full. Then, or if the run `is_over`, waits for
    /// every header that is not held, stops the clock, and checks every entry.
    fn check_in_a_pause(&mut self, is_over: bool) -> Result<()> {
        let unanswered = |this: &Self| {
            this.brokers
                .iter()
                .map(|it| it.lane.unanswered())
                .sum::<u64>()
        };
        let committed = self.slot.committed();
        self.read_verdicts(committed);
        if !is_over && committed + unanswered(self) - self.read < self.burst {
            return Ok(());
        }
        while unanswered(self) > self.slot.total_counters()[Counter::Held] {
            ensure!(
                self.now().since(MonotonicTime(0)) < self.workload.duration + STALL_TIMEOUT,
                "some headers were never answered"
            );
            self.read_verdicts(self.slot.committed());
        }
        let stopped = Instant::now();
        self.follow()?;
        self.began += stopped.elapsed();
        Ok(())
    }

    /// Returns the results. Dropping the pin stops holding the other producers back.
    pub fn finish(self) -> (Duration, BatchCounts, Histogram<u64>) {
        (self.began.elapsed(), self.counts, self.latency)
    }

    /// Resends batches and reads the log until `done`, but sends nothing new.
    fn work_until(&mut self, order: impl Fn(), mut done: impl FnMut(&Self) -> bool) -> Result<()> {
        let mut progress = (self.read, Instant::now());
        while !done(self) {
            let now = self.now();
            self.fill(0, 0, None, now)?;
            order();
            self.follow()?;
            if self.read != progress.0 {
                progress = (self.read, Instant::now());
            }
            ensure!(
                progress.1.elapsed() < STALL_TIMEOUT + self.workload.retry_delay,
                "some batches never got an outcome"
            );
            std::thread::yield_now();
        }
        Ok(())
    }

    fn now(&self) -> MonotonicTime {
        MonotonicTime(0) + self.began.elapsed()
    }

    /// Writes a chunk to one lane: opens, resends, and new batches until `due` have been sent. At a
    /// fixed rate, new batches are `interval` picoseconds apart.
    #[inline(never)]
    fn fill(
        &mut self,
        broker: usize,
        due: u64,
        interval: Option<u64>,
        now: MonotonicTime,
    ) -> Result<()> {
        self.open_some(broker);
        if self.queue.is_empty() {
            self.resends.collect(&mut self.queue);
            self.draw(
                CHUNK.saturating_sub(self.queue.len()) as u64,
                due,
                interval,
                now,
            )?;
        }
        let broker = &mut self.brokers[broker];
        let written = broker.write(&self.queue[..self.queue.len().min(CHUNK)], &self.template);
        broker.lane.publish();
        self.queue.drain(..written);
        Ok(())
    }

    fn open_some(&mut self, broker: usize) {
        let broker = &mut self.brokers[broker];
        let origin = self.origin.as_bytes();
        while let Some(client) = self.unopened.pop_if(|_| broker.lane.reserve(origin.len())) {
            broker.lane.payload().copy_from_slice(origin);
            let order = self.orders[client as usize];
            let window = self.policy.max_window;
            let terms = SessionOpenParameters {
                order,
                window,
                window_bytes: u32::MAX,
                owner: None,
                is_tenant: false,
            };
            let bucket = (client as usize % BUCKETS) as u8;
            let crc = crc32c(origin);
            let (position, _) = broker.lane.push(
                OutgoingLaneHeader::Open {
                    bucket,
                    terms,
                    replaces: None,
                    crc,
                }
                .encode(),
            );
            *broker.note(position as u32) = client.into();
            self.opening += 1;
        }
    }
}

/// Choosing the next batches, and the faults that hit them.
impl LoadGenerator {
    /// Queues the next batches of random clients, except the batches that a fault keeps back.
    #[inline(never)]
    fn draw(
        &mut self,
        most: u64,
        due: u64,
        interval: Option<u64>,
        now: MonotonicTime,
    ) -> Result<()> {
        let start = self.queue.len();
        let count = most.min(due.saturating_sub(self.counts.sent)) as usize;
        let blank = PendingHeader {
            session: SessionId(0),
            client_seq: 0,
            intended: now,
            kind: SendAttempt::First,
        };
        self.queue.resize(start + count, blank);
        let paused = match self.reorder_below {
            0 => self.choose::<false>(start),
            _ => self.choose::<true>(start),
        };
        if paused {
            self.queue
                .retain(|pending| pending.client_seq & PAUSED == 0);
            self.resends
                .overtaken
                .retain(|pending| pending.client_seq & PAUSED == 0);
        }
        if let Some(interval) = interval {
            let drawn = self.queue[start..]
                .iter_mut()
                .chain(&mut self.resends.overtaken);
            for (pending, sent) in drawn.zip(self.counts.sent..) {
                pending.intended = MonotonicTime(sent.min(due - 1) * interval / 1000);
            }
        }
        self.counts.sent += (self.queue.len() - start + self.resends.overtaken.len()) as u64;
        let mut at = start;
        while self.undropped < (self.queue.len() - at) as u64 {
            at += self.undropped as usize;
            self.undropped = draw::until_a_drop(&mut self.random, self.workload.drop);
            let pending = self.queue.remove(at);
            self.drop_batch(pending, now)?;
        }
        self.undropped -= (self.queue.len() - at) as u64;
        Ok(())
    }

    /// Numbers the queue from `start` on, and returns true if it has chosen a paused client. With
    /// `REORDERS`, a client may send a batch ahead of its predecessor. No branch depends on a
    /// random number, so that the harness keeps up.
    #[inline(always)]
    fn choose<const REORDERS: bool>(&mut self, start: usize) -> bool {
        let clients = &mut self.clients[..];
        let queue = &mut self.queue[start..];
        let overtaken = &mut self.resends.overtaken;
        let mut random = self.random.fork();
        let reorder_below = self.reorder_below;
        let mut paused = 0;
        let mut count = 0;
        if REORDERS {
            overtaken.extend_from_slice(queue);
        }
        let chosen = |random_bits: u64, clients: &[_]| {
            (((random_bits >> 32) * clients.len() as u64) >> 32) as usize
        };
        let mut ahead = draw::lookahead(clients, &random);
        for pending in queue {
            if let Some(ahead) = &mut ahead {
                prefetch(&clients[chosen(ahead.u64(..), clients)]);
            }
            let random_bits = random.u64(..);
            let client = &mut clients[chosen(random_bits, clients)];
            let overtakes = u64::from(REORDERS && random_bits & 0xFFFF_FFFF < reorder_below);
            pending.session = client.session;
            pending.client_seq = client.next + overtakes;
            if REORDERS {
                (overtaken[count].session, overtaken[count].client_seq) =
                    (client.session, client.next);
                count += overtakes as usize;
            }
            paused |= client.next;
            client.next += u64::from(client.next & PAUSED == 0) << overtakes;
        }
        overtaken.truncate(count);
        paused & PAUSED != 0
    }

    #[cold]
    fn drop_batch(&mut self, pending: PendingHeader, now: MonotonicTime) -> Result<()> {
        self.counts.dropped += 1;
        if self
            .client(pending.session)
            .is_some_and(|client| self.orders[client] == Order::AtMostOnce)
        {
            self.counts.vanished += 1;
            return self.checker.account(pending.session, pending.client_seq);
        }
        let answer = if self.random.f64() < self.workload.retry_success {
            PendingHeader {
                kind: SendAttempt::Resend,
                ..pending
            }
        } else {
            PendingHeader {
                kind: SendAttempt::CannotRetry,
                intended: NEVER,
                ..pending
            }
        };
        self.resends.dropped(
            answer,
            now + self.policy.resend_after + self.workload.retry_delay,
        );
        Ok(())
    }
}

/// Reading the log, checking each entry, and acting on the outcomes.
impl LoadGenerator {
    /// Reads what is new in the log: entries, verdicts and notices.
    #[inline(never)]
    fn follow(&mut self) -> Result<()> {
        let committed = self.slot.committed();
        let now = self.now();
        if self.read < committed {
            let mut buffer = std::mem::take(&mut self.entries);
            while self.read < committed {
                let entries = &mut buffer[..CHUNK.min((committed - self.read) as usize)];
                self.goi
                    .copy(self.read, entries)
                    .map_err(|_| anyhow!("a pinned entry was overwritten"))?;
                self.check(entries, now)
                    .with_context(|| format!("entry {} is wrong", self.read))?;
            }
            self.entries = buffer;
            if let Some(pin) = &mut self.pin {
                pin.advance(committed);
            }
            self.read_verdicts(committed);
        }
        self.review_at_times(now);
        Ok(())
    }

    fn review_at_times(&mut self, now: MonotonicTime) {
        if now.since(self.reviewed_at) >= REVIEW_EVERY {
            self.review(now);
        }
    }

    /// Reads the verdicts up to `committed`.
    fn read_verdicts(&mut self, committed: u64) {
        let mut acknowledged = 0;
        let (code, _) = Verdict::Committed(Default::default()).encode();
        for broker in &mut self.brokers {
            broker.lane.poll(committed, |_, verdict| {
                acknowledged += u64::from(verdict.code == code)
            });
        }
        self.acknowledged += acknowledged;
    }

    fn check(&mut self, mut entries: &[[u64; 8]], now: MonotonicTime) -> Result<()> {
        while let [first, ..] = entries {
            let run = self.checker.check_in_order_prefix(entries);
            self.read += run.max(1) as u64;
            match Entry::decode_committed(first) {
                _ if run > 0 => self.committed(&entries[..run], now)?,
                Some((batch, stream_seq)) => {
                    self.checker.numbered(&batch, stream_seq)?;
                    if self.broker_of[batch.source().lane.index()].is_some() {
                        self.checker
                            .account(batch.session(), batch.client_seq().0)?;
                        self.committed(&entries[..1], now)?;
                    }
                }
                None => self.event(first, now)?,
            }
            entries = &entries[run.max(1)..];
        }
        Ok(())
    }

    /// Checks the payloads of our committed batches, and records their latency.
    fn committed(&mut self, entries: &[[u64; 8]], now: MonotonicTime) -> Result<()> {
        let batch = |words| Entry::decode_committed(words).expect("these are batches").0;
        let with_payloads = if self.template.len() == 0 {
            &[]
        } else {
            entries
        };
        for batch in with_payloads.iter().map(batch) {
            let broker =
                self.broker_of[batch.source().lane.index()].context("it is in another's lane")?;
            let intact = batch.payload().len as usize == self.template.len()
                && self.brokers[broker]
                    .view
                    .copy(batch.payload().offset, &mut self.read_back)
                    .is_ok()
                && crc32c(&self.read_back) == batch.payload().crc
                && self.template.is_of(&batch, &self.read_back);
            ensure!(intact, "a payload up to it is not the one that was sent");
        }
        let every = if self.workload.rate.is_some_and(|it| it <= RECORDS_ALL) {
            1
        } else {
            SAMPLE_EVERY
        };
        let skip = self.counts.committed.wrapping_neg() & (every - 1);
        let timed = if self.workload.check_in_pauses {
            &[]
        } else {
            entries
        };
        for words in timed.iter().skip(skip as usize).step_by(every as usize) {
            let intended = self
                .note(batch(words).source())
                .context("it is in another's lane")?;
            self.latency
                .saturating_record(now.0.saturating_sub(intended));
        }
        self.counts.committed += entries.len() as u64;
        Ok(())
    }

    #[inline(never)]
    fn event(&mut self, words: &[u64; 8], now: MonotonicTime) -> Result<()> {
        let (entry, _) = Entry::decode(*words).context("it cannot be decoded")?;
        let session = entry.session();
        let note = entry.verdict().and_then(|(source, _)| self.note(source));
        match (entry, note, self.client(session)) {
            (Entry::Opened { .. }, Some(client), _) => {
                self.client_of
                    .resize(self.client_of.len().max(session.index() + 1), None);
                self.client_of[session.index()] = Some(client as u32);
                self.clients[client as usize] = LoadSession { session, next: 1 };
                self.checker.watch(session, self.orders[client as usize]);
                self.opening -= 1;
            }
            (Entry::Answered { .. }, Some(intended), _) if self.ending.contains(&session) => {
                match MonotonicTime(intended) {
                    NEVER => _ = self.ending.remove(&session),
                    _ => self.counts.order5.dropped_on_invalidation += 1,
                }
            }
            (
                Entry::Answered {
                    client_seq,
                    verdict,
                    ..
                },
                Some(intended),
                Some(client),
            ) => {
                let pending = PendingHeader {
                    session,
                    client_seq: client_seq.0,
                    intended: MonotonicTime(intended),
                    kind: SendAttempt::Resend,
                };
                self.answered(client, pending, verdict, now)?;
            }
            (
                Entry::Answered {
                    verdict: Verdict::Refused(Refusal::TableFull, _),
                    ..
                },
                Some(_),
                _,
            ) => {
                bail!("the sequencer has no room for another session: raise sessions.max");
            }
            (Entry::Gap { first, last, .. }, _, Some(_)) => {
                self.checker.gap(session, first.0, last.0)?;
                self.counts.lost += last.0 - first.0 + 1;
            }
            (Entry::Ended { last, cause, .. }, _, Some(client)) => {
                if cause == SessionEndCause::Invalidated {
                    self.counts.order5.invalidations += 1;
                    self.ending.insert(session);
                }
                let ended = std::mem::replace(
                    &mut self.clients[client],
                    LoadSession {
                        session: SessionId(0),
                        next: PAUSED,
                    },
                );
                self.counts.handed_back +=
                    (ended.next & !PAUSED) - 1 - self.checker.ended(session, last.0)?;
                self.resends.forget(session);
                self.unopened.push(client as u32);
            }
            (Entry::Refused { refusal, .. }, ..) => bail!("a batch is refused: {refusal:?}"),
            _ => {}
        }
        Ok(())
    }

    fn answered(
        &mut self,
        client: usize,
        pending: PendingHeader,
        verdict: Verdict,
        now: MonotonicTime,
    ) -> Result<()> {
        let missing = match verdict {
            Verdict::Returned(expected) => expected.0,
            // The harness keeps no window, and lets the sequencer tell it where that ends.
            Verdict::Refused(Refusal::SequenceGap, last) => last.0 + 1,
            Verdict::Duplicate | Verdict::Pending => {
                bail!("a batch that was sent once is answered {verdict:?}")
            }
            _ => return Ok(()),
        };
        self.clients[client].next |= PAUSED;
        self.resends.returned(pending);
        self.resends.requested(
            pending.session,
            missing,
            missing,
            now + self.workload.retry_delay,
        );
        Ok(())
    }

    fn review(&mut self, now: MonotonicTime) {
        self.reviewed_at = now;
        let (notices, read) = &mut self.notices;
        for position in std::mem::replace(read, notices.head()).max(notices.oldest())..*read {
            let mut words = [[0; 8]];
            if notices.copy(position, &mut words).is_ok()
                && let Some(SessionNotice::Retry {
                    session,
                    first,
                    last,
                }) = SessionNotice::decode(words[0])
            {
                let resends = self.resends.requested(
                    session,
                    first.0,
                    last.0,
                    now + self.workload.retry_delay,
                );
                let client = self.client_of.get(session.index()).copied().flatten();
                if client.is_some_and(|it| self.orders[it as usize] == Order::Strict) {
                    self.counts.order5.retry_requests += 1;
                    self.counts.order5.retries += resends;
                }
            }
        }
        let resumed = |session: SessionId| {
            let client =
                self.client_of[session.index()].expect("only our sessions have pending headers");
            self.clients[client as usize].next &= !PAUSED;
        };
        self.resends.review(
            now,
            self.policy.resend_after,
            |session| self.checker.next(session),
            resumed,
        );
    }

    /// The value noted for a header, if the header is in one of this generator's lanes.
    fn note(
        &mut self,
        LaneHeaderPosition {
            lane: LaneId(lane),
            position,
        }: LaneHeaderPosition,
    ) -> Option<u64> {
        Some(*self.brokers[self.broker_of[usize::from(lane)]?].note(position))
    }

    /// The client whose current session this is, if it is ours.
    fn client(&self, session: SessionId) -> Option<usize> {
        let client = (*self.client_of.get(session.index())?)? as usize;
        (self.clients[client].session == session && session.0 != 0).then_some(client)
    }
}

impl std::ops::AddAssign for BatchCounts {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.committed += other.committed;
        self.dropped += other.dropped;
        self.vanished += other.vanished;
        self.lost += other.lost;
        self.handed_back += other.handed_back;
        self.order5.retry_requests += other.order5.retry_requests;
        self.order5.retries += other.order5.retries;
        self.order5.invalidations += other.order5.invalidations;
        self.order5.dropped_on_invalidation += other.order5.dropped_on_invalidation;
    }
}
