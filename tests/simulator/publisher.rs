//! A simulated client, which runs one production publisher after another.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use embarcadero::{Ack, Batch, ErrorCode, Log, Order, Outcome, Report, Stream};
use embarcadero_client::PublisherCore;
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};
use embarcadero_server::ServerWithoutThreads;
use embarcadero_shm::crash;
use fastrand::Rng;

use crate::EventCounts;
use crate::oracle::{BatchLabel, LogOracle, PublisherSpec, keyed_records};

pub const MAX_LANES: usize = 2;

pub struct SimulatedClient {
    index: usize,
    log: Log,
    is_remote: bool,
    name: Option<String>,
    order: Order,
    stops: bool,
    ack: Ack,
    /// True if the client sends batches that may be refused or deduplicated.
    sends_conditions: bool,
    /// The percentage of copies of batches that are dropped, delayed or duplicated.
    fault_percent: u8,
    longest: usize,
    faults_stopped: Arc<AtomicBool>,
    running: Option<RunningPublisher>,
    /// A publisher has died with its open in flight, which may be ordered after the next
    /// publisher's open.
    has_stray_open: bool,
    /// The number of the client's batches that were committed.
    pub progress: u64,
}

struct RunningPublisher {
    core: PublisherCore,
    reports: Receiver<Report>,
    id: usize,
    sent: u64,
    /// The input line before the publisher's first batch, once the publisher has read its
    /// checkpoint.
    resumed_at: Option<u64>,
    /// The durable entry when the checkpoint was requested. A member answers once its own journal
    /// has that entry.
    asked_at: Option<u64>,
    /// The number of regions that had been replaced when the publisher began.
    cuts: usize,
}

impl SimulatedClient {
    pub fn new(
        index: usize,
        (log, is_remote): (Log, bool),
        faults_stopped: Arc<AtomicBool>,
        random: &mut Rng,
    ) -> Self {
        let order = random
            .choice([
                Order::AtMostOnce,
                Order::Unordered,
                Order::Gapped,
                Order::Strict,
                Order::Strict,
            ])
            .unwrap();
        let ack = match order {
            Order::AtMostOnce => Ack::None,
            _ => random
                .choice([Ack::None, Ack::Ordered, Ack::Durable, Ack::Durable])
                .unwrap(),
        };
        let fault_percent = random.choice([0, 0, 2, 20]).unwrap();
        let longest = random.choice([8, 200, 2000]).unwrap();
        let name = (random.u8(..3) > 0).then(|| format!("client {index}"));
        let sends_conditions = order != Order::AtMostOnce && random.u8(..3) == 0;
        let stops = match order {
            Order::Gapped | Order::Strict if sends_conditions => random.bool(),
            _ => order == Order::Strict,
        };
        Self {
            stops,
            sends_conditions,
            index,
            log,
            is_remote,
            name,
            order,
            ack,
            fault_percent,
            longest,
            faults_stopped,
            running: None,
            has_stray_open: false,
            progress: 0,
        }
    }

    fn resumes(&self) -> bool {
        self.name.is_some() && self.order == Order::Strict && !self.sends_conditions
    }

    fn start(&self, oracle: &mut LogOracle, random: &mut Rng) -> Option<RunningPublisher> {
        let (sender, reports) = mpsc::channel();
        let mut fault_random = random.fork();
        let fault_percent = self.fault_percent;
        let faults_stopped = self.faults_stopped.clone();
        let order = self.order;
        let choose_fault = move |_, _| match (
            fault_random.u8(..3),
            Duration::from_micros(fault_random.u64(..50_000)),
        ) {
            _ if faults_stopped.load(Relaxed) || fault_random.u8(..100) >= fault_percent => {
                InjectedFault::Deliver
            }
            (0, delay) => InjectedFault::Delay(delay),
            // Order 0 never sends a second copy, and so the sequencer looks for none.
            (1, delay) if order != Order::AtMostOnce => InjectedFault::Duplicate(delay),
            _ => InjectedFault::Drop,
        };
        let builder = self
            .log
            .publisher()
            .order(order)
            .stop_on_refusal(self.stops)
            .ack(self.ack)
            .outcomes(sender)
            .faults(choose_fault)
            .timeout(Duration::MAX);
        let builder = builder
            .lanes(random.usize(1..=MAX_LANES))
            .window(random.choice([1, 8, 500]).unwrap(), 1 << 20);
        let builder = builder.resends(random.choice([1, u32::MAX, u32::MAX]).unwrap());
        match self
            .name
            .iter()
            .fold(builder, |builder, name| builder.client(name))
            .build_core()
        {
            Err(error) if error.code() == ErrorCode::NoServer => None,
            started => {
                let id = oracle.add_publisher(PublisherSpec {
                    client: self.index,
                    order,
                    stops: self.stops,
                    ack: self.ack,
                    longest: self.longest,
                });
                let resumed_at = (!self.resumes()).then_some(0);
                Some(RunningPublisher {
                    core: started.unwrap().0,
                    reports,
                    id,
                    sent: 0,
                    resumed_at,
                    asked_at: None,
                    cuts: oracle.cuts.len(),
                })
            }
        }
    }

    /// Does the work of the publisher's threads, and offers up to `load` batches. `server` is the
    /// active server and the last entry in its journal.
    pub fn step(
        &mut self,
        load: u32,
        streams: &[Stream],
        server: Option<(&ServerWithoutThreads, u64)>,
        oracle: &mut LogOracle,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        let resumes = self.resumes();
        let Some(running) = &mut self.running else {
            self.running = self.start(oracle, random);
            return;
        };
        running.core.check_health();
        running.core.advance();
        if let (None, Some((server, synced)), Some(session)) =
            (running.resumed_at, server, running.core.session())
            && synced >= (*running.asked_at.get_or_insert(oracle.durable)).min(oracle.durable)
        {
            running.resumed_at = Some(
                server
                    .checkpoint(session, Default::default())
                    .map_or(0, u128::from_le_bytes) as u64,
            );
        }
        for _ in 0..load {
            let Some(resumed_at) = running.resumed_at else {
                break;
            };
            let number = running.sent + 1;
            let label = BatchLabel {
                publisher: running.id,
                batch: number,
                line: if resumes { resumed_at + number } else { 0 },
            };
            let batch = compose(
                label,
                self.longest,
                self.sends_conditions && random.u8(..3) == 0,
                streams,
                oracle,
                random,
            );
            let Ok(Some(id)) = running.core.try_send_batch(&batch) else {
                break;
            };
            running.sent = id.0;
        }
        self.register_session(oracle);
        let Some(running) = &mut self.running else {
            return;
        };
        // A network can delay batches for longer than any deadline, and can lose answers.
        let may_lose_batches = self.fault_percent > 0 || self.is_remote;
        let may_have_lost_acks = self.ack != Ack::Durable && oracle.cuts.len() > running.cuts;
        // As its session ends, a publisher asks once more about the batches in doubt, and that copy
        // may be dropped.
        let may_go_unanswered =
            self.fault_percent > 0 && !(self.order == Order::Strict && self.stops);
        let has_forgotten = oracle.has_expired_any
            || may_go_unanswered
            || may_have_lost_acks && self.order == Order::Unordered;
        for report @ Report { batch, outcome, .. } in running.reports.try_iter() {
            events.add(
                "batches deduplicated",
                matches!(
                    outcome,
                    Outcome::Committed {
                        deduplicated: true,
                        ..
                    }
                )
                .into(),
            );
            if let Some(error) = report.error() {
                events.count(refusal_of(error.code()).unwrap());
            }
            oracle.report(
                running.id,
                batch.0,
                outcome,
                self.is_remote && has_forgotten,
            );
            let is_committed = matches!(outcome, Outcome::Committed { .. });
            self.progress += u64::from(is_committed);
            events.add(
                "batches committed through brokers",
                (is_committed && self.is_remote).into(),
            );
            assert!(
                outcome != Outcome::Lost || may_lose_batches,
                "G8: a batch was lost to overload"
            );
        }
        if let Err(error) = running.core.require_alive() {
            let may_have_expired_with_holes =
                self.order == Order::Unordered && oracle.has_expired_any;
            let has_cause = match error.code() {
                ErrorCode::SessionInvalidated => {
                    may_lose_batches || may_have_lost_acks || may_have_expired_with_holes
                }
                ErrorCode::Banned => may_lose_batches,
                ErrorCode::Fenced => self.has_stray_open && !self.is_remote,
                ErrorCode::NoServer => self.is_remote && running.sent == 0,
                code => self.stops && self.sends_conditions && refusal_of(code).is_some(),
            };
            assert!(
                has_cause,
                "G8: publisher {} has failed for no reason: {error}",
                running.id
            );
            events.add(
                "sessions invalidated",
                (error.code() != ErrorCode::NoServer).into(),
            );
            self.check_final_state(oracle);
            self.running = None;
        }
    }

    /// Tells the oracle which session the publisher's batches are in.
    pub fn register_session(&self, oracle: &mut LogOracle) {
        if let Some(RunningPublisher { core, id, .. }) = &self.running {
            oracle.sessions.extend(
                core.session()
                    .map(|session| (session, (*id, core.first_batch_of_session().0))),
            );
        }
    }

    /// Checks the outcomes and totals of a publisher that has no batch in flight.
    pub fn check_final_state(&mut self, oracle: &LogOracle) {
        let Some(RunningPublisher {
            core,
            id,
            sent,
            cuts,
            ..
        }) = &mut self.running
        else {
            return;
        };
        let outcomes = &oracle.publishers[*id].outcomes;
        assert_eq!(
            outcomes.len() as u64,
            *sent,
            "G7: every batch has its outcome"
        );
        let uncommitted = outcomes
            .iter()
            .filter(|&&it| it == Outcome::Invalidated || it == Outcome::Refused && self.stops)
            .count();
        assert_eq!(
            core.take_uncommitted().len(),
            uncommitted,
            "G4: what is not committed is handed back"
        );
        if self.order != Order::AtMostOnce && core.require_alive().is_ok() {
            assert!(
                !oracle.has_lost_acknowledged(*id),
                "G6: publisher {id} has lost acknowledged batches, and goes on"
            );
        }
        // Unless the publisher commits a prefix, it does not count a resend whose acknowledgement
        // was lost with the region.
        let may_be_short = self.is_remote
            && !(self.order == Order::Strict && self.stops)
            && self.ack != Ack::Durable
            && oracle.cuts.len() > *cuts;
        let is_exact =
            self.order != Order::AtMostOnce && !may_be_short && core.totals().unknown == 0;
        if is_exact && (self.ack == Ack::Durable || !oracle.has_lost_acknowledged(*id)) {
            assert_eq!(
                core.totals().records,
                oracle.records_of(*id),
                "G7: the totals of publisher {id} are true"
            );
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.as_ref().is_some_and(|it| !it.core.is_busy())
    }

    pub fn kill(&mut self) {
        crash::drop_as_killed(self.end());
    }

    /// Closes the session as an exiting program would, if no batch is in flight.
    pub fn leave(&mut self) {
        if let Some(mut running) = self.end() {
            running.core.close();
        }
    }

    fn end(&mut self) -> Option<RunningPublisher> {
        let running = self.running.take()?;
        self.has_stray_open |= running.core.session().is_none();
        Some(running)
    }
}

fn refusal_of(code: ErrorCode) -> Option<&'static str> {
    Some(match code {
        ErrorCode::IdempotencyKeyReused => "refusals for a key",
        ErrorCode::NotAMember => "refusals for a member",
        ErrorCode::SequenceMismatch => "refusals for an expectation",
        ErrorCode::TableFull => "refusals for room",
        _ => return None,
    })
}

/// Builds a batch for a random stream. The batch cannot be refused unless `sends_conditions`.
fn compose(
    label: BatchLabel,
    longest: usize,
    sends_conditions: bool,
    streams: &[Stream],
    oracle: &LogOracle,
    random: &mut Rng,
) -> Batch {
    let mut batch = Batch::new();
    let mut records = label.records(longest);
    let mut stream = 0;
    if label.line > 0 {
        batch.set_checkpoint(u128::from(label.line).to_le_bytes());
    } else if let Some((index, handle)) = random.choice(streams.iter().enumerate())
        && (sends_conditions || !handle.private)
        && (handle.name != "rare" || random.u8(..50) == 0)
    {
        batch.set_stream(handle);
        stream = index;
    }
    match random.u8(..8) {
        _ if !sends_conditions => {}
        0 => batch.set_expect(oracle.streams.streams[stream].records.len() as u64),
        1 => {}
        _ => {
            let key = random.u8(..14);
            batch.set_key([key; 16]);
            records = keyed_records(key, random.u8(..20) == 0);
        }
    }
    for record in records.iter() {
        batch.push(record);
    }
    batch
}

impl std::fmt::Display for SimulatedClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            name,
            order,
            stops,
            ack,
            fault_percent,
            is_remote,
            ..
        } = self;
        let running = self
            .running
            .as_ref()
            .map(|it| (it.id, it.core.session(), it.sent, it.core.totals()));
        write!(
            f,
            "{name:?}, {order:?}, stops: {stops}, {ack:?}, remote: {is_remote}, {fault_percent}% faults; publisher, session, batches sent: {running:?}"
        )
    }
}
