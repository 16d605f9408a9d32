//! Simulates a group whose workers are killed and frozen, while its lone server or its committee
//! goes through kills, freezes and power cuts. The coordinator, the sequencer and the journal are
//! the production ones. The workers are scripted, and call the coordinator without a network.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use embarcadero::{
    Ack, Batch, ErrorCode, GroupSettings, Item, Job, Log, NewRecord, Order, Settings, Stream,
};
use embarcadero_client::PublisherCore;
use embarcadero_io::MonotonicClock;
use embarcadero_protocol::group::{
    Base64Bytes, GroupDefinition, GroupId, GroupProgress, Lease, Rejection, Settlement, WorkAction,
    WorkReply, WorkRequest,
};
use embarcadero_protocol::{
    ClockReading, LogTimestamp, MetadataRecord, MonotonicTime, OutgoingLaneHeader,
    StreamAdminChangeKind, StreamId, crc32c,
};
use embarcadero_server::groups::GroupCoordinator;
use embarcadero_server::maintenance::verify;
use embarcadero_shm::{LaneWriter, crash};
use fastrand::Rng;
use tempfile::TempDir;

use crate::broker::SimulatedBroker;
use crate::deployment::{COMMITTEE_CHOICES, NAMES};
use crate::network::SimulatedNetwork;
use crate::server::{AGENTS, NO_CRASH, SettingChoices, SimulatedServer, choose};
use crate::streams::submit_to_server_lane;
use crate::{EventCounts, check};

const EVENTS: &[&str] = &[
    "confirmed acknowledgements",
    "copies",
    "dead letters",
    "leases lost",
    "power cuts",
    "redeliveries",
    "takeovers",
    "workers frozen",
    "workers killed",
];
const CHOICES: SettingChoices = &[
    ("region.lanes", &["12"]),
    ("sessions.max", &["4096"]),
    ("streams.max", &["8"]),
    ("streams.max_members", &["8"]),
    ("keys.max", &["24"]),
];
const WORKERS: usize = 3;
const KEYS: u64 = 5;
const MILLISECOND: u64 = 1_000_000;
const PROGRESS_STEPS: u32 = 1_000_000;
/// The group's records are in the default stream. Both copies and dead letters go to this one, with
/// the number of their original.
const OUTPUT: &str = "out";

/// Orders the terms of all of a log's regions: the incarnation, and the term in it.
type Epoch = (u64, u64);

/// A worker acknowledges the records with even keys plainly, and copies the others.
fn is_copied(job: &Job) -> bool {
    key_of(job.record.record_key()) % 2 == 1
}

fn key_of(record_key: Option<&[u8]>) -> u8 {
    record_key.unwrap()[0]
}

/// What the workers have seen. Records are known by their `stream_seq`.
#[derive(Default)]
struct GroupOracle {
    newest_epoch: Epoch,
    delivered: BTreeSet<u64>,
    last_of_key: BTreeMap<u8, u64>,
    acknowledgement_sent: BTreeSet<u64>,
    acknowledgement_confirmed: BTreeSet<u64>,
}

impl GroupOracle {
    fn check_delivery(&mut self, job: &Job, epoch: Epoch, events: &mut EventCounts) {
        // Such a lease is worth nothing, like that of a worker that has been frozen.
        if epoch < self.newest_epoch {
            return events.count("deliveries by a deposed coordinator");
        }
        self.newest_epoch = epoch;
        let number = job.record.stream_seq.0;
        assert!(
            !self.acknowledgement_confirmed.contains(&number),
            "record {number} has come again after its acknowledgement"
        );
        let before = self
            .last_of_key
            .insert(key_of(job.record.record_key()), number);
        assert!(
            before <= Some(number),
            "record {number} has come after {before:?}"
        );
        events.add("redeliveries", (!self.delivered.insert(number)).into());
    }
}

/// A production publisher, which is started again whenever it has ended.
struct RestartedPublisher {
    log: Log,
    core: Option<PublisherCore>,
}

impl RestartedPublisher {
    fn step(&mut self) {
        if self.core.is_none() {
            let builder = self.log.publisher().order(Order::Strict).ack(Ack::Durable);
            let builder = builder.stop_on_refusal(false).window(8, 1 << 20);
            self.core = match builder.timeout(Duration::MAX).build_core() {
                Err(error) if error.code() == ErrorCode::NoServer => None,
                started => Some(started.unwrap().0),
            };
        }
        if let Some(core) = &mut self.core {
            core.check_health();
            core.advance();
        }
        self.core.take_if(|core| core.require_alive().is_err());
    }

    /// A batch that is not taken now is dropped, as by a process that is killed.
    fn offer(&mut self, batch: &Batch) {
        if let Some(core) = &mut self.core {
            let _ = core.try_send_batch(batch);
        }
    }

    fn copy(&mut self, lease: Lease, output: &Stream) {
        let mut copy = Batch::new();
        copy.set_stream(output);
        copy.push(&lease.last.to_le_bytes());
        self.offer(&Batch::atomic(&[Batch::acknowledging(lease), copy]).unwrap());
    }

    fn kill(&mut self) {
        crash::drop_as_killed(self.core.take());
    }
}

/// A coordinator, with what its thread would do for it.
struct SimulatedCoordinator {
    coordinator: GroupCoordinator,
    epoch: Epoch,
    lane: LaneWriter,
    unsent: VecDeque<Vec<u8>>,
    /// The positions of the writes that have no verdict yet.
    unanswered: BTreeSet<u64>,
}

struct SimulatedHost {
    server: SimulatedServer,
    log: Log,
    broker: SimulatedBroker,
    coordinator: Option<SimulatedCoordinator>,
    /// A queue of a few records has to postpone some.
    queue_bytes: usize,
    frozen_until: u64,
}

impl SimulatedHost {
    fn kill(&mut self) {
        crash::drop_as_killed(self.coordinator.take());
        self.server.kill();
    }

    /// Returns the leases of new dead letters.
    fn step_coordinator(&mut self, now: MonotonicTime) -> Vec<Lease> {
        let Some(server) = self.server.running.as_ref().filter(|it| it.has_sequencer()) else {
            crash::drop_as_killed(self.coordinator.take());
            return Vec::new();
        };
        let region = server.region();
        let running = self.coordinator.get_or_insert_with(|| {
            let mut coordinator = server
                .new_coordinator(self.log.local().unwrap().clone())
                .unwrap();
            coordinator.limit_queues(self.queue_bytes);
            SimulatedCoordinator {
                epoch: (region.identity().incarnation, coordinator.term()),
                coordinator,
                lane: region.claim_server_lane().unwrap().unwrap(),
                unsent: VecDeque::new(),
                unanswered: BTreeSet::new(),
            }
        });
        running.coordinator.step(now);

        let slot = region.active_slot();
        running.lane.follow(&slot);
        let applied = slot.durable_and_synced();
        running.lane.poll(applied, |position, _| {
            running.unanswered.remove(&position);
        });
        let mut dead_letters = Vec::new();
        if running.unsent.is_empty() && running.unanswered.is_empty() {
            let writes = running.coordinator.take_writes();
            running.unsent = writes.progress_payloads().into();
            dead_letters.extend(writes.dead_letters.iter().map(|letter| letter.lease));
        }
        while let Some(payload) = running
            .unsent
            .pop_front_if(|it| running.lane.reserve(it.len()))
        {
            running.lane.payload().copy_from_slice(&payload);
            let header = OutgoingLaneHeader::Metadata {
                crc: crc32c(&payload),
            };
            running
                .unanswered
                .insert(running.lane.push(header.encode()).0);
        }
        running.lane.publish();
        dead_letters
    }
}

struct PendingCall {
    /// Gets the jobs once the oracle has seen them.
    reply: Receiver<WorkReply>,
    acknowledged: Option<u64>,
    began_at: u64,
}

struct SimulatedWorker {
    id: u64,
    fetches: u64,
    jobs: Vec<Job>,
    call: Option<PendingCall>,
    publisher: RestartedPublisher,
    frozen_until: u64,
}

struct GroupSimulation<'a> {
    random: Rng,
    clock: Arc<AtomicU64>,
    workers: Vec<SimulatedWorker>,
    /// Appends the group's records, and its dead letters.
    producer: RestartedPublisher,
    hosts: Vec<SimulatedHost>,
    network: SimulatedNetwork,
    /// `None` until the group exists.
    output: Option<Stream>,
    /// Every reply, in the order in which the coordinators have sent them.
    replies: Receiver<(Epoch, WorkReply)>,
    reply_sender: mpsc::Sender<(Epoch, WorkReply)>,
    has_faults: bool,
    oracle: GroupOracle,
    events: &'a mut EventCounts,
    memory: TempDir,
}

impl<'a> GroupSimulation<'a> {
    fn new(seed: u64, events: &'a mut EventCounts) -> Self {
        let mut random = Rng::with_seed(seed);
        let clock = Arc::<AtomicU64>::default();
        let memory = TempDir::new_in("/dev/shm").unwrap();
        let settings = Settings::default().with("region.path", memory.path().to_str().unwrap());
        let mut settings = choose(settings.unwrap(), CHOICES, &mut random);
        let is_committee = random.bool();
        let names = if is_committee {
            &NAMES[..]
        } else {
            &NAMES[..1]
        };
        if is_committee {
            settings = choose(settings, COMMITTEE_CHOICES, &mut random);
            settings = settings.with("committee.copies", "2").unwrap();
        }
        let network = SimulatedNetwork::new(names.len(), random.fork());
        let mut hosts = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let server = if is_committee {
                let own = settings.clone().with("committee.member", name).unwrap();
                SimulatedServer::new(own, Some(network.log(&clock)), &mut random)
            } else {
                SimulatedServer::new(settings.clone(), None, &mut random)
            };
            let log = Log::on_disk(server.disk(), MonotonicClock::Virtual(clock.clone()));
            hosts.push(SimulatedHost {
                broker: SimulatedBroker::new(index, log.clone(), network.clone()),
                server,
                log,
                coordinator: None,
                queue_bytes: [2000, 5000, 1 << 20][seed as usize % 3],
                frozen_until: 0,
            });
        }
        let publisher = |index: usize| RestartedPublisher {
            log: hosts[index % hosts.len()].log.clone(),
            core: None,
        };
        let new_worker = |index: usize| SimulatedWorker {
            id: index as u64,
            fetches: 0,
            jobs: Vec::new(),
            call: None,
            publisher: publisher(index),
            frozen_until: 0,
        };
        let (reply_sender, replies) = mpsc::channel();
        Self {
            workers: (0..WORKERS).map(new_worker).collect(),
            producer: publisher(0),
            random,
            clock,
            hosts,
            network,
            output: None,
            replies,
            reply_sender,
            has_faults: false,
            oracle: GroupOracle::default(),
            events,
            memory,
        }
    }

    fn now(&self) -> ClockReading {
        let tick = self.clock.load(Relaxed);
        ClockReading {
            monotonic: MonotonicTime(tick),
            wall: LogTimestamp(tick + 1_800_000_000_000 * MILLISECOND),
        }
    }

    fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        for _ in 0..PROGRESS_STEPS / 100 {
            if holds(self) {
                return;
            }
            for _ in 0..100 {
                self.step();
            }
        }
        panic!("no progress: it never came true that {what}");
    }

    fn active_host(&self) -> Option<&SimulatedHost> {
        self.hosts.iter().find(|host| {
            let server = host.server.running.as_ref();
            server.is_some_and(|it| it.has_sequencer() && it.region().active_slot().durable() > 0)
        })
    }

    fn create_group(&mut self) {
        self.until("a server orders the log", |it| it.active_host().is_some());
        let settings = GroupSettings::of_streams(["default"])
            .ack_wait(Duration::from_millis(
                self.random.choice([30, 300]).unwrap(),
            ))
            .max_attempts(self.random.choice([2, 5]).unwrap());
        let record = MetadataRecord::CreateGroup {
            group: GroupId(1),
            definition: GroupDefinition {
                name: "g".into(),
                settings,
                streams: vec![StreamId::DEFAULT],
                dead_letter: Some(StreamId(1)),
                is_dead_letter_private: false,
            },
            start: GroupProgress::default(),
        };
        let host = self.active_host().unwrap();
        let (log, region) = (
            host.log.clone(),
            host.server.running.as_ref().unwrap().region(),
        );
        let payload = postcard::to_allocvec(&record).unwrap();
        submit_to_server_lane(region, OUTPUT.as_bytes(), |crc| {
            OutgoingLaneHeader::ChangeStream {
                kind: StreamAdminChangeKind::CreatePublic,
                stream: StreamId::DEFAULT,
                crc,
            }
        });
        submit_to_server_lane(region, &payload, |crc| OutgoingLaneHeader::Metadata { crc });
        self.until("the group exists", |it| {
            it.output = log.stream(OUTPUT).ok();
            it.output.is_some()
        });
    }

    /// Advances time, and steps one random actor.
    fn step(&mut self) {
        self.clock
            .fetch_add(self.random.u64(..MILLISECOND / 4), Relaxed);
        let now = self.now();
        self.network.state().step(now.monotonic.0);
        match self.random.usize(..AGENTS + WORKERS + 4) {
            actor if actor < AGENTS + 3 => {
                for host in 0..self.hosts.len() {
                    self.step_host(host, actor, now);
                }
            }
            _ if self.output.is_none() => {}
            actor if actor == AGENTS + 3 => self.step_producer(),
            actor => self.step_worker(actor - AGENTS - 4, now.monotonic.0),
        }
        for (epoch, reply) in self.replies.try_iter() {
            for job in jobs_in(&reply) {
                self.oracle.check_delivery(&job, epoch, self.events);
            }
        }
    }

    fn step_host(&mut self, index: usize, actor: usize, now: ClockReading) {
        let host = &mut self.hosts[index];
        if now.monotonic.0 < host.frozen_until {
            return;
        }
        if actor == AGENTS {
            host.broker.step();
        } else if host.server.running.is_none() {
            host.server
                .start(NO_CRASH, now, &mut self.random, self.events);
        } else if actor < AGENTS {
            let will_crash = self.has_faults && self.random.u32(..3000) == 0;
            let crash_after = if will_crash {
                self.random.u32(..8)
            } else {
                NO_CRASH
            };
            host.server.step(actor, crash_after, now, self.events);
            if !host
                .server
                .running
                .as_ref()
                .is_some_and(|it| it.has_sequencer())
            {
                crash::drop_as_killed(host.coordinator.take());
            }
        } else if let Some(output) = &self.output {
            for lease in host.step_coordinator(now.monotonic) {
                self.producer.copy(lease, output);
                self.events.count("dead letters");
            }
        }
    }

    fn step_producer(&mut self) {
        self.producer.step();
        if self.has_faults && self.random.u8(..12) == 0 {
            let mut batch = Batch::new();
            for _ in 0..self.random.usize(1..5) {
                let key = [self.random.u64(..KEYS) as u8];
                batch
                    .push_record(&NewRecord::new(b"job").record_key(&key))
                    .unwrap();
            }
            self.producer.offer(&batch);
        }
    }

    fn step_worker(&mut self, index: usize, now: u64) {
        let worker = &mut self.workers[index];
        if now < worker.frozen_until {
            return;
        }
        worker.publisher.step();
        if let Some(call) = &worker.call {
            match call.reply.try_recv() {
                Err(TryRecvError::Empty) if now < call.began_at + 300 * MILLISECOND => return,
                Err(_) => {}
                Ok(reply) if reply.lost > 0 => self.events.count("leases lost"),
                Ok(reply) => {
                    worker.jobs.extend(jobs_in(&reply));
                    self.oracle
                        .acknowledgement_confirmed
                        .extend(call.acknowledged);
                    self.events.add(
                        "confirmed acknowledgements",
                        call.acknowledged.is_some().into(),
                    );
                }
            }
            worker.call = None;
        }

        let mut acknowledged = None;
        let action = if worker.jobs.is_empty() {
            worker.fetches += 1;
            WorkAction::Fetch {
                serial: worker.fetches,
                count: self.random.u32(1..4),
                wait_ms: 20,
            }
        } else {
            let job = worker
                .jobs
                .swap_remove(self.random.usize(..worker.jobs.len()));
            let lease = Base64Bytes::encode(&job.lease.encode());
            let mut settlement = Settlement::default();
            match self.random.u8(..10) {
                0 | 1 if self.has_faults => settlement.reject.push(Rejection {
                    lease,
                    delay_ms: Some(self.random.u64(..10)),
                    reason: String::new(),
                }),
                2 => {
                    settlement.extend = lease;
                    worker.jobs.push(job);
                }
                _ if is_copied(&job) => {
                    self.events.count("copies");
                    return worker
                        .publisher
                        .copy(job.lease, self.output.as_ref().unwrap());
                }
                _ => {
                    settlement.acknowledge = lease;
                    acknowledged = Some(job.lease.last);
                    self.oracle.acknowledgement_sent.insert(job.lease.last);
                }
            }
            WorkAction::Settle(settlement)
        };

        let coordinators = self
            .hosts
            .iter_mut()
            .filter_map(|host| host.coordinator.as_mut());
        let Some(running) = self.random.choice(coordinators.collect::<Vec<_>>()) else {
            return;
        };
        let request = WorkRequest {
            group: "g".into(),
            worker: worker.id,
            actor: "user:worker".into(),
            action,
        };
        let (sender, reply) = mpsc::channel();
        let (to_oracle, epoch) = (self.reply_sender.clone(), running.epoch);
        let reply_to = move |reply: embarcadero::Result<WorkReply>| {
            let reply = reply.expect("a call has failed for no reason");
            let _ = to_oracle.send((epoch, reply.clone()));
            let _ = sender.send(reply);
        };
        running.coordinator.add_call(request, Box::new(reply_to));
        worker.call = Some(PendingCall {
            reply,
            acknowledged,
            began_at: now,
        });
    }

    fn kill_worker(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        worker.id += WORKERS as u64;
        worker.jobs.clear();
        worker.call = None;
        worker.publisher.kill();
    }

    fn inject_fault(&mut self) {
        let until =
            self.now().monotonic.0 + self.random.choice([30, 150, 500]).unwrap() * MILLISECOND;
        let worker = self.random.usize(..WORKERS);
        let coordinating = self
            .hosts
            .iter()
            .position(|host| host.coordinator.is_some());
        let is_committee = self.hosts.len() > 1;
        match (self.random.u8(..9), coordinating) {
            (0 | 1, _) => {
                self.kill_worker(worker);
                self.events.count("workers killed");
            }
            (2 | 3, _) => {
                self.workers[worker].frozen_until = until;
                self.events.count("workers frozen");
            }
            (4..8, Some(host)) => {
                if self.random.bool() {
                    self.hosts[host].kill();
                }
                self.hosts[host].frozen_until = until;
                self.events.add("takeovers", is_committee.into());
            }
            (8, _) => self.cut_power(),
            _ => {}
        }
    }

    fn cut_power(&mut self) {
        for index in 0..WORKERS {
            self.kill_worker(index);
        }
        self.producer.kill();
        for host in &mut self.hosts {
            host.kill();
            host.broker.kill();
            host.server.disk.state().cut_power();
        }
        for file in std::fs::read_dir(&self.memory).unwrap() {
            std::fs::remove_file(file.unwrap().path()).unwrap();
        }
        self.events.count("power cuts");
    }

    /// The keys of the group's records, and the numbers in the output, in the order of the log.
    fn read_log(&self) -> Option<(Vec<u8>, Vec<u64>)> {
        let log = &self.active_host()?.log;
        let mut reader = log.reader().all().timeout(Duration::MAX).start().ok()?;
        let (mut keys, mut outputs) = (Vec::new(), Vec::new());
        let mut empty_polls = 0;
        while !reader.is_finished() {
            match reader.next_item_within(Duration::ZERO).unwrap() {
                Some(Item::Batch(batch)) if batch.stream == OUTPUT => {
                    let numbers = batch.records().map(|it| it.try_into().unwrap());
                    outputs.extend(numbers.map(u64::from_le_bytes));
                }
                Some(Item::Batch(batch)) => {
                    keys.extend(
                        batch
                            .records_with_attributes()
                            .map(|it| key_of(it.record_key)),
                    );
                }
                _ if empty_polls == 20 => return None,
                _ => empty_polls += 1,
            }
        }
        Some((keys, outputs))
    }

    /// Returns false while a record is unfinished.
    fn check_log(&self) -> bool {
        let Some((keys, outputs)) = self.read_log() else {
            return false;
        };
        let mut last_of_key = BTreeMap::new();
        for &number in &outputs {
            let before = last_of_key.insert(keys[number as usize - 1], number);
            assert!(
                before < Some(number),
                "the output has record {number} after {before:?}"
            );
        }
        let outputs = BTreeSet::from_iter(outputs);
        let sent = &self.oracle.acknowledgement_sent;
        (1..=keys.len() as u64).all(|number| outputs.contains(&number) || sent.contains(&number))
    }
}

fn jobs_in(reply: &WorkReply) -> Vec<Job> {
    Job::decode_all(&reply.jobs.decode().unwrap()).unwrap()
}

fn run_seed(seed: u64, events: &mut EventCounts) {
    let mut simulation = GroupSimulation::new(seed, events);
    simulation.create_group();
    simulation.has_faults = true;
    let fault_interval = simulation.random.choice([400, 2000]).unwrap();
    for _ in 0..20_000 {
        if simulation.random.u32(..fault_interval) == 0 {
            simulation.inject_fault();
        }
        simulation.step();
    }
    simulation.has_faults = false;
    simulation.until("every record is done", |it| {
        it.random.u8(..20) == 0 && it.check_log()
    });
    simulation.cut_power();
    for host in &simulation.hosts {
        verify(&host.server.disk(), |problem| {
            panic!("verify has found: {problem}")
        })
        .unwrap();
    }
}

#[test]
fn group_finishes_every_record_in_order_and_copies_each_once_through_every_fault() {
    check(run_seed, 40, &[EVENTS]);
}
