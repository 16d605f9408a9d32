//! Faults that random seeds have found, each staged step by step. A seed reaches such a fault only
//! until the next change to the code, so each test here builds its scenario, asserts that the
//! scenario has occurred, and then checks the promise that was broken.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use embarcadero::{Batch, BatchId, ErrorCode, Item, Level, Log, Order, Outcome, Reader, Settings};
use embarcadero_client::PublisherCore;
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};
use embarcadero_io::MonotonicClock;
use embarcadero_protocol::wire::{self, BrokerFrame, WireFrame};
use embarcadero_protocol::{
    ClockReading, Counter, LogTimestamp, MonotonicTime, StreamAdminChangeKind, StreamId,
};
use embarcadero_shm::Region;
use embarcadero_shm::committee::MemberReadinessPhase;
use embarcadero_storage::journal::{REWRITE_PLAN_FILE, ReadOnlyJournal};
use embarcadero_storage::snapshot;
use fastrand::Rng;
use tempfile::TempDir;

use crate::EventCounts;
use crate::broker::SimulatedBroker;
use crate::network::SimulatedNetwork;
use crate::server::{AGENTS, NO_CRASH, SimulatedServer};
use crate::streams::submit_stream_change;

/// The virtual time that one round takes.
const ROUND: Duration = Duration::from_millis(1);
/// The most rounds that a script waits for a condition.
const MAX_ROUNDS: u32 = 30_000;

/// The entry that journals are trimmed past, while a standby is away.
const TRIMMED_THROUGH: u64 = 100;

const SETTINGS: &[(&str, &str)] = &[
    ("region.size", "3800KiB"),
    ("region.lanes", "27"),
    ("sessions.max", "4096"),
    ("streams.max", "8"),
    ("keys.max", "24"),
    ("journal.segment_size", "8KiB"),
    ("journal.retain_size", "32KiB"),
    ("retry.resend_after", "20ms"),
    ("order5.deadline", "200ms"),
];

/// Servers and brokers that a test steps, pauses and kills by hand. No fault is random.
struct ScriptedDeployment {
    servers: Vec<SimulatedServer>,
    brokers: Vec<SimulatedBroker>,
    paused_server: Option<usize>,
    paused_broker: Option<usize>,
    network: SimulatedNetwork,
    clock: Arc<AtomicU64>,
    random: Rng,
    events: EventCounts,
    _memory: TempDir,
}

impl ScriptedDeployment {
    /// A lone server with two brokers.
    fn lone() -> Self {
        Self::start(&[], 2)
    }

    /// Three members, each with a broker.
    fn committee() -> Self {
        Self::start(&["a", "b", "c"], 3)
    }

    fn start(members: &[&str], brokers: usize) -> Self {
        let mut random = Rng::with_seed(1);
        let clock = Arc::<AtomicU64>::default();
        let network = SimulatedNetwork::new(brokers, random.fork());
        let memory = TempDir::new_in("/dev/shm").unwrap();
        let path = memory.path().to_str().unwrap();
        let mut settings = Settings::default().with("region.path", path).unwrap();
        for (key, value) in SETTINGS {
            settings = settings.with(key, value).unwrap();
        }
        let mut servers = Vec::new();
        if members.is_empty() {
            servers.push(SimulatedServer::new(settings.clone(), None, &mut random));
        }
        for name in members {
            let settings = settings
                .clone()
                .with("committee.members", "a=a:1,b=b:1,c=c:1")
                .unwrap();
            let settings = settings.with("committee.member", name).unwrap();
            servers.push(SimulatedServer::new(
                settings,
                Some(network.log(&clock)),
                &mut random,
            ));
        }
        for server in &mut servers {
            server.chosen_at_start = &[];
        }
        let mut deployment = Self {
            servers,
            brokers: Vec::new(),
            paused_server: None,
            paused_broker: None,
            network,
            clock,
            random,
            events: EventCounts::default(),
            _memory: memory,
        };
        for index in 0..brokers {
            let log = deployment.local_log(index % deployment.servers.len());
            deployment
                .brokers
                .push(SimulatedBroker::new(index, log, deployment.network.clone()));
        }
        deployment.run_until("every server runs", |deployment| {
            deployment
                .servers
                .iter()
                .all(|server| server.running.is_some())
        });
        deployment.run_until("every member is ready", |deployment| {
            let region = deployment.region();
            region.committee().is_none_or(|committee| {
                region.active_slot().durable() > 0
                    && committee
                        .members
                        .iter()
                        .all(|member| member.status().phase >= MemberReadinessPhase::Ready)
            })
        });
        deployment
    }

    fn local_log(&self, host: usize) -> Log {
        Log::on_disk(
            self.servers[host].disk(),
            MonotonicClock::Virtual(self.clock.clone()),
        )
    }

    fn region(&self) -> Region {
        let server = self
            .servers
            .iter()
            .find_map(|server| server.running.as_ref());
        server.expect("a server runs").region().clone()
    }

    fn now(&self) -> ClockReading {
        let nanoseconds = self.clock.load(Relaxed);
        ClockReading {
            monotonic: MonotonicTime(nanoseconds),
            wall: LogTimestamp(1_800_000_000_000_000_000 + nanoseconds),
        }
    }

    /// Advances the clock, and starts or steps every server that is not paused.
    fn step_servers(&mut self) {
        self.clock.fetch_add(ROUND.as_nanos() as u64, Relaxed);
        let now = self.now();
        for (host, server) in self.servers.iter_mut().enumerate() {
            if self.paused_server == Some(host) {
                continue;
            }
            if server.running.is_none() {
                server.start(NO_CRASH, now, &mut self.random, &mut self.events);
            }
            for agent in 0..AGENTS {
                server.step(agent, NO_CRASH, now, &mut self.events);
            }
        }
    }

    /// Delivers every byte that is on the network.
    fn deliver(&mut self) {
        // Each step delivers everything with a probability of three quarters.
        for _ in 0..16 {
            self.network.state().step(self.clock.load(Relaxed));
        }
    }

    fn round(&mut self) {
        self.step_servers();
        self.deliver();
        for (index, broker) in self.brokers.iter_mut().enumerate() {
            if self.paused_broker != Some(index) {
                broker.step();
            }
        }
        self.deliver();
    }

    #[track_caller]
    fn run_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        for _ in 0..MAX_ROUNDS {
            if holds(self) {
                return;
            }
            self.round();
        }
        panic!("it never came true that {what}");
    }

    /// Kills a standby, creates the stream "late", and publishes until neither the region nor any
    /// journal has the entries that the standby lacks. Returns the standby, which stays paused.
    fn leave_a_standby_behind(&mut self) -> usize {
        let active = self.region().active_slot().index();
        let standby = (active + 1) % 3;
        self.servers[standby].kill();
        self.paused_server = Some(standby);

        let region = self.servers[active].running.as_ref().unwrap().region();
        submit_stream_change(
            region,
            StreamAdminChangeKind::CreatePublic,
            StreamId::DEFAULT,
            "late",
        );
        let builder = self
            .local_log(active)
            .publisher()
            .lanes(1)
            .timeout(Duration::MAX);
        let (mut publisher, _) = builder.build_core().unwrap();
        let mut sent = 0;
        self.run_until("the lane has wrapped", |_| {
            step_publisher(&mut publisher);
            sent += u32::from(try_send(&mut publisher, &[b'x'; 2000]));
            sent == 200
        });
        self.run_until(
            "the other members have trimmed their journals",
            |deployment| {
                step_publisher(&mut publisher);
                (0..3).filter(|&host| host != standby).all(|host| {
                    let journal = ReadOnlyJournal::open(&deployment.servers[host].disk())
                        .unwrap()
                        .unwrap();
                    journal.seek(|_| false).unwrap().position().seq > TRIMMED_THROUGH
                })
            },
        );
        standby
    }
}

fn step_publisher(publisher: &mut PublisherCore) {
    publisher.check_health();
    publisher.advance();
}

/// Offers a batch of one record, and returns true if the publisher has taken it.
fn try_send(publisher: &mut PublisherCore, record: &[u8]) -> bool {
    let mut batch = Batch::new();
    batch.push(record);
    publisher.try_send_batch(&batch).unwrap().is_some()
}

/// True if these bytes from a broker hold the frame that reports a session's end.
fn has_ended_frame(mut bytes: &[u8]) -> bool {
    while let Some((len, rest)) = bytes.split_first_chunk::<{ wire::LENGTH_BYTES }>() {
        let (frame, rest) = rest.split_at(u32::from_le_bytes(*len) as usize);
        if matches!(BrokerFrame::decode(frame), Ok(BrokerFrame::Ended { .. })) {
            return true;
        }
        bytes = rest;
    }
    false
}

/// A publisher hears of its session's end, and is then left with one broker, which has stalled and
/// owes it the outcome of a committed batch.
#[test]
fn stalled_broker_does_not_make_outcomes_unknown() {
    let mut deployment = ScriptedDeployment::lone();
    let stalling = 0;
    let dying = 1;
    deployment.round();
    deployment.brokers[dying].kill();
    deployment.paused_broker = Some(dying);
    // Resends are dropped until the session has ended, so that only one broker has each batch.
    let has_ended = Arc::new(AtomicBool::new(false));
    let choose_fault = {
        let has_ended = has_ended.clone();
        let mut seen = HashSet::new();
        move |batch: BatchId, _| {
            if has_ended.load(Relaxed) || seen.insert(batch.0) {
                InjectedFault::Deliver
            } else {
                InjectedFault::Drop
            }
        }
    };
    let (sender, reports) = mpsc::channel();
    let log = deployment.network.log(&deployment.clock);
    let builder = log
        .publisher()
        .order(Order::Strict)
        .stop_on_refusal(false)
        .outcomes(sender)
        .faults(choose_fault)
        .timeout(Duration::MAX);
    let (mut publisher, _) = builder.build_core().unwrap();
    let run_for = |deployment: &mut ScriptedDeployment, publisher: &mut PublisherCore, rounds| {
        for _ in 0..rounds {
            deployment.round();
            step_publisher(publisher);
        }
    };
    run_for(&mut deployment, &mut publisher, 100);
    let count = |deployment: &ScriptedDeployment, counter| {
        deployment.region().active_slot().total_counters()[counter]
    };

    // The only live broker passes batch 1 on, and stalls before it can answer or read batch 2.
    assert!(try_send(&mut publisher, b"1"));
    step_publisher(&mut publisher);
    deployment.deliver();
    deployment.brokers[stalling].step();
    deployment.paused_broker = Some(stalling);
    assert!(try_send(&mut publisher, b"2"));
    run_for(&mut deployment, &mut publisher, 50);
    assert_eq!(count(&deployment, Counter::Batches), 1);

    // The other broker starts. Batch 3 goes through it, and waits for batch 2 until the session is
    // invalidated. That broker reports the session's end, and dies.
    deployment.run_until("the other broker takes a batch", |_| {
        step_publisher(&mut publisher);
        try_send(&mut publisher, b"3")
    });
    run_for(&mut deployment, &mut publisher, 5);
    deployment.run_until("a broker has reported the session's end", |deployment| {
        let unread = deployment.network.state().unread_by_clients();
        unread.iter().any(|bytes| has_ended_frame(bytes))
    });
    assert_eq!(count(&deployment, Counter::Invalidated), 1);
    has_ended.store(true, Relaxed);
    for _ in 0..5 {
        deployment.round();
    }
    deployment.brokers[dying].kill();
    for _ in 0..100 {
        deployment.step_servers();
        deployment.deliver();
        step_publisher(&mut publisher);
    }
    let unread = deployment.network.state().unread_by_clients();
    assert!(
        unread.concat().is_empty(),
        "the publisher has not read the session's end"
    );

    let early: Vec<_> = reports.try_iter().map(|report| report.outcome).collect();
    assert_eq!(
        early,
        [],
        "the publisher has not waited for its last broker"
    );
    deployment.paused_broker = None;
    deployment.run_until("the publisher reports the end", |_| {
        step_publisher(&mut publisher);
        publisher.require_alive().is_err()
    });
    let outcomes: Vec<_> = reports.try_iter().map(|report| report.outcome).collect();
    assert!(
        matches!(
            outcomes[..],
            [
                Outcome::Committed { .. },
                Outcome::Invalidated,
                Outcome::Invalidated
            ]
        ),
        "{outcomes:?}"
    );
}

/// A reader asks a member whose snapshot is ahead of what the member says it has synced.
#[test]
fn stream_in_a_members_snapshot_is_not_called_unknown() {
    let mut deployment = ScriptedDeployment::committee();
    let standby = deployment.leave_a_standby_behind();
    let active = deployment.region().active_slot().index();
    let late = deployment
        .local_log(active)
        .streams()
        .unwrap()
        .pop()
        .unwrap();
    assert_eq!(late.name, "late");
    let committee = deployment.region().committee().unwrap();
    let synced_before = committee.members[standby].synced();

    deployment.paused_server = None;
    let disk = deployment.servers[standby].disk();
    deployment.run_until("the standby has installed a snapshot", |_| {
        let journal = ReadOnlyJournal::open(&disk).unwrap().unwrap();
        snapshot::read_streams(&journal).is_ok_and(|snapshot| snapshot.seq > TRIMMED_THROUGH)
    });
    assert!(
        committee.members[standby].synced() <= synced_before,
        "the standby has already said that it has the stream's entry"
    );

    let log = deployment.local_log(standby);
    assert!(
        log.streams()
            .unwrap()
            .iter()
            .any(|stream| stream.name == "late")
    );
    let builder = log.reader().stream(&late).follow().timeout(Duration::MAX);
    builder
        .start()
        .unwrap()
        .next_item_within(Duration::ZERO)
        .unwrap();
}

/// A member is killed while it replaces its segments, which a reader then needs.
#[test]
fn journal_that_is_being_replaced_is_not_called_damaged() {
    let mut deployment = ScriptedDeployment::committee();
    let standby = deployment.leave_a_standby_behind();
    let disk = deployment.servers[standby].disk();
    let has_plan = || disk.find(REWRITE_PLAN_FILE).unwrap().is_some();

    // Stop the standby as soon as it has committed its plan to replace the segments.
    deployment.servers[standby].disk.state().fails_while_exists = Some(REWRITE_PLAN_FILE);
    deployment.paused_server = None;
    deployment.run_until("the standby has begun to replace its segments", |_| {
        has_plan()
    });
    deployment.servers[standby].kill();
    deployment.servers[standby].disk.state().fails_while_exists = None;

    // Each start carries the plan out, and is killed a little later than the start before.
    let mut readers: Vec<Reader> = Vec::new();
    for crash_after in 0.. {
        let now = deployment.now();
        deployment.servers[standby].start(
            crash_after,
            now,
            &mut deployment.random,
            &mut deployment.events,
        );
        if !has_plan() {
            break;
        }
        let opened =
            ReadOnlyJournal::open(&disk).and_then(|journal| journal.unwrap().seek(|_| false));
        if opened.is_err_and(|error| error.code() == ErrorCode::Damaged) {
            let builder = deployment.local_log(standby).reader().level(Level::Durable);
            readers.push(builder.follow().timeout(Duration::MAX).start().unwrap());
        }
        for reader in &mut readers {
            reader.next_item_within(Duration::ZERO).unwrap();
        }
    }
    assert!(
        !readers.is_empty(),
        "no kill has left files that do not fit together"
    );

    for mut reader in readers {
        deployment.run_until("the reader has a batch", |_| {
            matches!(
                reader.next_item_within(Duration::ZERO).unwrap(),
                Some(Item::Batch(_))
            )
        });
    }
}

/// A new reader uses the connection of an older one, while the broker has yet to notice that its
/// region has been replaced.
#[test]
fn new_reader_on_an_old_connection_gets_what_the_next_server_has_acknowledged() {
    let mut deployment = ScriptedDeployment::lone();
    let log = deployment.network.log(&deployment.clock);
    let builder = || log.reader().level(Level::Durable).timeout(Duration::MAX);
    let mut older = builder().follow().start().unwrap();
    for _ in 0..20 {
        deployment.round();
        assert!(older.next_item_within(Duration::ZERO).unwrap().is_none());
    }

    let path = deployment.region().path().to_owned();
    deployment.servers[0].kill();
    std::fs::remove_file(path).unwrap();
    deployment.run_until("the next server runs", |it| it.servers[0].running.is_some());
    let publisher = deployment.local_log(0).publisher().timeout(Duration::MAX);
    let (mut publisher, _) = publisher.build_core().unwrap();
    deployment.run_until("the publisher takes a batch", |_| {
        step_publisher(&mut publisher);
        try_send(&mut publisher, b"new")
    });
    deployment.run_until("the batch is durable", |deployment| {
        step_publisher(&mut publisher);
        let slot = deployment.region().active_slot();
        slot.total_counters()[Counter::Batches] == 1 && slot.durable() == slot.committed()
    });

    let mut newer = builder().start().unwrap();
    deployment.run_until("the new reader has the batch", |_| {
        let item = newer.next_item_within(Duration::ZERO).unwrap();
        matches!(item, Some(Item::Batch(_)))
    });
}
