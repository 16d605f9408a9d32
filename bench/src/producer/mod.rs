//! One thread of load: it plays some brokers and their clients, and reads the log to check it and
//! to learn its outcomes. It retains nothing, since it can make any batch again from its number.

pub mod draw;
mod follow;
mod template;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use embarcadero::{ClientSeq, Order, SessionId};
use embarcadero_protocol::{
    self, BUCKETS, Counter, Origin, Policy, Request, StreamId, Terms, Tick, crc32c,
};
use embarcadero_shm::{LaneView, LaneWriter, ReaderPin, Region, RingReader, SeatView};
use hdrhistogram::Histogram;
use template::Template;

use crate::checker::Checker;
use crate::faults::{Debt, Debts, Kind};
use crate::workload::Workload;

/// Headers written to a lane between two publications of its cursor, as in the ideal loop.
const CHUNK: usize = 256;
/// The run fails if the log stands still for this long while batches have no outcome.
const PATIENCE: Duration = Duration::from_secs(30);

/// What became of a producer's batches.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub sent: u64,
    pub committed: u64,
    pub dropped: u64,
    /// Dropped in Order 0, and so never sent again.
    pub vanished: u64,
    pub lost: u64,
    pub handed_back: u64,
    pub order5: Order5,
}

/// What the faults have come to in Order 5, counted apart from the sequencer.
#[derive(Clone, Copy, Default)]
pub struct Order5 {
    /// Requests that were heard.
    pub retry_requests: u64,
    /// Dropped batches that were sent again for one of those.
    pub retries: u64,
    pub invalidations: u64,
    /// Batches that were being held when their session said that it could not retry.
    pub dropped_on_invalidation: u64,
}

#[derive(Clone, Copy)]
struct Client {
    session: SessionId,
    /// Its next number, with `PAUSED` set while it has no session or has batches to send again.
    next: u64,
}

const PAUSED: u64 = 1 << 63;
/// The time that is noted for a cannot-retry.
const NEVER: Tick = Tick(u64::MAX);

struct Broker {
    lane: LaneWriter,
    view: LaneView,
    /// Parallel to the headers: when a batch was meant to be sent, or which client an open is for.
    notes: Box<[u64]>,
}

impl Broker {
    /// Writes as many of these as fit, each payload stamped with its batch's name. Returns how many.
    #[inline(never)]
    fn write(&mut self, debts: &[Debt], template: &Template) -> usize {
        let header = |debt: &Debt, (crc, records, stream, flags): (u32, u32, StreamId, u8)| {
            let (session, client_seq) = (debt.session, ClientSeq(debt.client_seq));
            let flags = flags
                | if debt.kind == Kind::Resend {
                    embarcadero_protocol::Batch::RESENT
                } else {
                    0
                };
            match debt.kind {
                Kind::CannotRetry => Request::CannotRetry {
                    session,
                    client_seq,
                }
                .encode(),
                _ => Request::Batch {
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
            0 => self.lane.push_many(debts, 0, |debt, _| {
                header(debt, (0, 0, StreamId::DEFAULT, 0))
            }),
            len => self.lane.push_many(debts, len, |debt, payload| {
                let (session, client_seq) = (debt.session, ClientSeq(debt.client_seq));
                template.fill(session, client_seq, payload);
                header(
                    debt,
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
        for (position, debt) in positions.clone().zip(debts) {
            notes[position as usize & (notes.len() - 1)] = debt.intended.0;
        }
        positions.count()
    }

    #[inline]
    fn note(&mut self, position: u32) -> &mut u64 {
        &mut self.notes[position as usize & (self.notes.len() - 1)]
    }
}

pub struct Producer {
    workload: Workload,
    policy: Policy,
    seat: SeatView,
    brokers: Vec<Broker>,
    /// For each lane of the region, which of `brokers` it is.
    broker_of: Vec<Option<usize>>,
    clients: Vec<Client>,
    orders: Vec<Order>,
    /// By session index.
    client_of: Vec<Option<u32>>,
    unopened: Vec<u32>,
    opening: usize,
    template: Template,
    /// For reading a payload back.
    read_back: Vec<u8>,
    origin: Origin,
    /// The batches that get through before the next is dropped.
    undropped: u64,
    /// A threshold for a random `u32`.
    reorder_below: u64,
    random: fastrand::Rng,
    debts: Debts,
    /// Sessions that have been invalidated, and whose cannot-retry has yet to be answered.
    ending: HashSet<SessionId>,
    /// Headers that are about to be written.
    queue: Vec<Debt>,
    reviewed_at: Tick,
    goi: RingReader,
    /// Entries read, and a buffer for the next.
    read: u64,
    entries: Vec<[u64; 8]>,
    /// Entries between two pauses for checking.
    burst: u64,
    pin: Option<ReaderPin>,
    notices: (RingReader, u64),
    checker: Checker,
    /// Verdicts that said "committed". They must agree with the entries.
    acknowledged: u64,
    began: Instant,
    pub tally: Tally,
    pub latency: Histogram<u64>,
}

impl Producer {
    /// All producers must be made before any of them sends.
    pub fn new(workload: &Workload, region: &Region, index: u16) -> Result<Self> {
        let (seat, step) = (region.seat(), workload.producers.into());
        let claim = |_| {
            let lane = region
                .claim_lane()?
                .context("there are more brokers than region.lanes")?;
            let notes = vec![0; region.geometry().lane_slots as usize].into();
            Ok(Broker {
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
        let (policy, origin) = (
            region.policy(),
            Origin::new(None, "user:bench").expect("it is short"),
        );
        let size = workload.batch_size.0;
        ensure!(
            size <= policy.max_record.into(),
            "the largest record has {} bytes",
            policy.max_record
        );
        let (template, read) = (Template::new(workload, &origin), seat.committed());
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
                Client {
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
            debts: Debts::default(),
            ending: HashSet::new(),
            queue: Vec::with_capacity(CHUNK),
            reviewed_at: Tick(0),
            goi: seat.goi(),
            read,
            burst: u64::from(region.geometry().goi_slots) / 8 * 7,
            entries: vec![[0; 8]; CHUNK],
            pin: Some(pin),
            notices: (seat.notices(), 0),
            checker: Checker::new(workload.streams),
            acknowledged: 0,
            began: Instant::now(),
            tally: Tally::default(),
            latency: Histogram::new_with_max(3_600_000_000_000, 3)?,
            workload: workload.clone(),
            policy,
            seat,
        })
    }

    /// Opens the sessions, and goes on reading the log until `others_are_ready`. `order` steps a sequencer
    /// that has no thread.
    pub fn open_sessions(
        &mut self,
        order: impl Fn(),
        mut others_are_ready: impl FnMut() -> bool,
    ) -> Result<()> {
        self.work_until(order, |this| {
            this.unopened.is_empty() && this.opening == 0 && others_are_ready()
        })
    }

    /// Like [`run`](Self::run), but it writes a chunk to each lane, has them ordered, and then checks them.
    pub fn take_turns(&mut self, order: impl Fn()) -> Result<()> {
        (self.began, self.reviewed_at) = (Instant::now(), Tick(0));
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
        self.reviewed_at = Tick(0);
        // A pin would keep the lanes from being reused between pauses.
        self.pin.take_if(|_| self.workload.check_in_pauses);
        let end = Tick(0) + self.workload.duration;
        // Picoseconds between this producer's batches. At a fixed rate every batch of the schedule
        // is sent, however late that is.
        let second = 1_000_000_000_000 * u64::from(self.workload.producers);
        let interval = self.workload.rate.map(|rate| (second / rate).max(1));
        let due_by =
            |time: Tick| interval.map_or(u64::MAX, |interval| time.0 * 1000 / interval + 1);
        let mut progress = (0, end);
        for broker in (0..self.brokers.len()).cycle() {
            let now = self.now();
            let due = due_by(now.min(end));
            if now >= end {
                if interval.is_none() || self.tally.sent >= due {
                    break;
                }
                if self.tally.sent != progress.0 {
                    progress = (self.tally.sent, now);
                }
                ensure!(
                    now.since(progress.1) < PATIENCE,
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
            let Tally {
                sent,
                committed,
                vanished,
                lost,
                handed_back,
                ..
            } = this.tally;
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

    /// Reads only verdicts until the GOI is nearly full. Then, or if the run `is_over`, it waits for
    /// all that are not held, stops the clock, and checks every entry.
    fn check_in_a_pause(&mut self, is_over: bool) -> Result<()> {
        let unanswered = |this: &Self| {
            this.brokers
                .iter()
                .map(|it| it.lane.unanswered())
                .sum::<u64>()
        };
        let committed = self.seat.committed();
        self.read_verdicts(committed);
        if !is_over && committed + unanswered(self) - self.read < self.burst {
            return Ok(());
        }
        while unanswered(self) > self.seat.total_counters()[Counter::Held] {
            ensure!(
                self.now().since(Tick(0)) < self.workload.duration + PATIENCE,
                "some headers were never answered"
            );
            self.read_verdicts(self.seat.committed());
        }
        let stopped = Instant::now();
        self.follow()?;
        self.began += stopped.elapsed();
        Ok(())
    }

    /// Stops holding the other producers back.
    pub fn finish(self) -> (Duration, Tally, Histogram<u64>) {
        (self.began.elapsed(), self.tally, self.latency)
    }

    /// Pays debts and reads the log, but sends nothing new.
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
                progress.1.elapsed() < PATIENCE + self.workload.retry_delay,
                "some batches never got an outcome"
            );
            std::thread::yield_now();
        }
        Ok(())
    }

    fn now(&self) -> Tick {
        Tick(0) + self.began.elapsed()
    }

    /// Writes a chunk to one lane: opens, debts, and new batches until `due` have been sent. At a fixed
    /// rate those are `interval` picoseconds apart.
    #[inline(never)]
    fn fill(&mut self, broker: usize, due: u64, interval: Option<u64>, now: Tick) -> Result<()> {
        self.open_some(broker);
        if self.queue.is_empty() {
            self.debts.collect(&mut self.queue);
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
        let (broker, origin) = (&mut self.brokers[broker], self.origin.as_bytes());
        while let Some(client) = self.unopened.pop_if(|_| broker.lane.reserve(origin.len())) {
            broker.lane.payload().copy_from_slice(origin);
            let (order, window) = (self.orders[client as usize], self.policy.max_window);
            let terms = Terms {
                order,
                window,
                window_bytes: u32::MAX,
                owner: None,
            };
            let (bucket, crc) = ((client as usize % BUCKETS) as u8, crc32c(origin));
            let (position, _) = broker.lane.push(
                Request::Open {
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

impl std::ops::AddAssign for Tally {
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
