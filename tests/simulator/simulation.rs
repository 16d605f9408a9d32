//! One seed's simulation: a phase of random faults, a phase without faults in which everything must
//! make progress again, and an audit of the journals.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use embarcadero::Log;
use embarcadero_io::MonotonicClock;
use embarcadero_protocol::{ClockReading, Entry, LogTimestamp, MonotonicTime};
use embarcadero_server::maintenance::verify;
use embarcadero_shm::crash;
use embarcadero_storage::journal::ReadOnlyJournal;
use fastrand::Rng;

use crate::EventCounts;
use crate::broker::SimulatedBroker;
use crate::deployment::{DeploymentKind, MEMBERS, SimulatedDeployment};
use crate::network::SimulatedNetwork;
use crate::oracle::LogOracle;
use crate::publisher::SimulatedClient;
use crate::reader::SimulatedSubscriber;
use crate::server::{AGENTS, NO_CRASH, SimulatedServer};
use crate::streams::SimulatedOperator;

const MILLISECOND: u64 = 1_000_000;
/// The most clients, subscribers and brokers.
const CLIENTS: usize = 4;
const SUBSCRIBERS: usize = 3;
const BROKERS: usize = 3;
const ACTORS: usize = AGENTS + CLIENTS + SUBSCRIBERS + BROKERS;
/// The virtual time within which an awaited condition must hold, once faults have stopped.
const PROGRESS_TIMEOUT: u64 = 120_000 * MILLISECOND;

pub struct Simulation<'a> {
    random: Rng,
    clock: Arc<AtomicU64>,
    /// The wall clock's lead over the monotonic clock.
    wall: u64,
    faults_stopped: Arc<AtomicBool>,
    has_retention: bool,
    clients: Vec<SimulatedClient>,
    subscribers: Vec<SimulatedSubscriber>,
    brokers: Vec<SimulatedBroker>,
    network: SimulatedNetwork,
    operator: SimulatedOperator,
    /// The operator acts once in this many steps. With zero there is only the default stream.
    operator_interval: u32,
    /// When each actor resumes: the servers' agents, the clients, the subscribers, then the
    /// brokers.
    paused_until: [u64; ACTORS],
    /// When each agent of each server resumes.
    servers_paused_until: [[u64; AGENTS]; MEMBERS],
    /// The most batches that a client offers in one step.
    load: u32,
    oracle: LogOracle,
    events: &'a mut EventCounts,
    deployment: SimulatedDeployment,
}

impl<'a> Simulation<'a> {
    pub fn run(kind: DeploymentKind, seed: u64, events: &'a mut EventCounts) {
        let mut random = Rng::with_seed(seed);
        let clock = Arc::<AtomicU64>::default();
        let faults_stopped = Arc::<AtomicBool>::default();
        // Each committee member has one broker.
        let brokers = if kind == DeploymentKind::Lone {
            random.usize(..=BROKERS)
        } else {
            BROKERS
        };
        let network = SimulatedNetwork::new(brokers, random.fork());
        let remote = || network.log(&clock);
        let deployment = SimulatedDeployment::new(kind, &remote(), &mut random);
        let log = |index: usize| {
            Log::on_disk(
                deployment.servers[index % deployment.servers.len()].disk(),
                MonotonicClock::Virtual(clock.clone()),
            )
        };
        let route = |index, random: &mut Rng| {
            if brokers > 0 && random.u8(..3) > 0 {
                (remote(), true)
            } else {
                (log(index), false)
            }
        };
        let mut simulation = Self {
            clients: (0..random.usize(2..=CLIENTS))
                .map(|it| {
                    SimulatedClient::new(
                        it,
                        route(it, &mut random),
                        faults_stopped.clone(),
                        &mut random,
                    )
                })
                .collect(),
            subscribers: (0..SUBSCRIBERS)
                .map(|it| SimulatedSubscriber::new(route(it, &mut random), &mut random))
                .collect(),
            brokers: (0..brokers)
                .map(|it| SimulatedBroker::new(it, log(it), network.clone()))
                .collect(),
            network,
            operator: SimulatedOperator::default(),
            operator_interval: random.choice([0, 50, 500]).unwrap(),
            load: random.choice([1, 3, 30]).unwrap(),
            has_retention: ["journal.retain_size", "journal.retain_age"]
                .map(|it| deployment.setting(it))
                != ["off"; 2],
            wall: 1_800_000_000_000 * MILLISECOND,
            paused_until: [0; _],
            servers_paused_until: [[0; _]; _],
            oracle: LogOracle::new(
                humantime::parse_duration(&deployment.setting("keys.ttl")).unwrap(),
            ),
            random,
            clock,
            faults_stopped,
            deployment,
            events,
        };
        simulation.run_with_faults();
        simulation.check_progress();
        simulation.audit();
    }

    fn now(&self) -> ClockReading {
        let tick = self.clock.load(Relaxed);
        ClockReading {
            monotonic: MonotonicTime(tick),
            wall: LogTimestamp(tick + self.wall),
        }
    }

    /// The host of the client, subscriber or broker with this number.
    fn host_of(&self, index: usize) -> usize {
        index % self.deployment.servers.len()
    }

    /// Advances time and steps one random actor, which is killed after `crash_after` crash points.
    fn step(&mut self, crash_after: u32) {
        self.clock
            .fetch_add(self.random.u64(..MILLISECOND / 4), Relaxed);
        let now = self.now();
        let actor = self.random.usize(..ACTORS);
        self.restart_a_server(now);
        self.deployment.evict(&mut self.random);
        if self.random.u8(..4) == 0 {
            self.network.state().step(now.monotonic.0);
        }
        if self.operator_interval > 0
            && self.random.u32(..self.operator_interval) == 0
            && let Some((host, server, synced)) = self.deployment.active()
            && synced >= self.oracle.durable
        {
            let log = Log::on_disk(
                self.deployment.servers[host].disk(),
                MonotonicClock::Virtual(self.clock.clone()),
            );
            self.deployment.enter(host);
            self.operator.step(
                &log,
                server.region(),
                &self.oracle.streams,
                &mut self.random,
            );
        }
        match actor {
            _ if now.monotonic.0 < self.paused_until[actor] => {}
            ..AGENTS => self.step_servers(actor, crash_after, now),
            _ if actor < AGENTS + CLIENTS => self.step_client(actor - AGENTS, crash_after),
            _ if actor < ACTORS - BROKERS => self.step_subscriber(actor - AGENTS - CLIENTS),
            _ => self.step_broker(actor - (ACTORS - BROKERS), crash_after),
        }
    }

    fn restart_a_server(&mut self, now: ClockReading) {
        let Self {
            deployment,
            oracle,
            random,
            events,
            ..
        } = self;
        let host = random.usize(..deployment.servers.len());
        let server = &mut deployment.servers[host];
        if server.running.is_some() || server.is_joining() {
            server.restart_at =
                now.monotonic.0 + random.choice([1, 20, 150]).unwrap() * MILLISECOND;
        }
        let is_due =
            now.monotonic.0 >= server.restart_at || server.is_joining() && random.u8(..4) == 0;
        if server.running.is_none()
            && is_due
            && now.monotonic.0 >= self.servers_paused_until[host][0]
        {
            let will_crash = !self.faults_stopped.load(Relaxed)
                && random.u8(..if server.is_joining() { 40 } else { 4 }) == 0;
            let crash_after = if will_crash {
                random.u32(..40)
            } else {
                NO_CRASH
            };
            deployment.start(host, crash_after, now, oracle, random, events);
        }
    }

    /// Steps the same agent of every server, so that a committee is about as fast as a lone server.
    fn step_servers(&mut self, agent: usize, crash_after: u32, now: ClockReading) {
        let first = self.random.usize(..self.deployment.servers.len());
        let count = self.deployment.servers.len();
        for host in (first..count).chain(0..first) {
            if now.monotonic.0 >= self.servers_paused_until[host][agent] {
                let crash_after = if host == first { crash_after } else { NO_CRASH };
                self.deployment.on(host, |server| {
                    server.step(agent, crash_after, now, self.events)
                });
                self.deployment.observe(&mut self.oracle, self.events);
            }
        }
    }

    fn step_client(&mut self, index: usize, crash_after: u32) {
        let host = self.host_of(index);
        let Self {
            deployment,
            oracle,
            random,
            operator,
            ..
        } = self;
        let Some(client) = self.clients.get_mut(index) else {
            return;
        };
        // Once faults have stopped, clients offer no more than the disk takes, so that the wait for
        // durability is short.
        let is_throttled = self.faults_stopped.load(Relaxed) && oracle.end() > oracle.durable + 50;
        let load = if is_throttled {
            0
        } else {
            random.u32(..=self.load)
        };
        let server = deployment.active().map(|it| (it.1, it.2));
        deployment.enter(host);
        if crash::kill_after(crash_after, || {
            client.step(load, &operator.handles, server, oracle, random, self.events)
        })
        .is_none()
        {
            self.events.count("publishers killed while writing");
            client.register_session(oracle);
            client.kill();
        }
    }

    fn step_subscriber(&mut self, index: usize) {
        let host = self.host_of(index);
        let Self {
            deployment,
            oracle,
            random,
            has_retention,
            ..
        } = self;
        let subscriber = &mut self.subscribers[index];
        let server = &deployment.servers[host];
        // Until an entry is durable, a committee may still begin another log.
        let has_log = if deployment.is_committee() {
            oracle.durable > 0
        } else {
            server.has_started
        };
        let is_serving = deployment.is_serving(host);
        let is_at_stopped_member = deployment.is_committee() && !is_serving;
        let may_start = !subscriber.is_running() && server.has_started && (is_serving || has_log);
        deployment.enter(host);
        if may_start {
            subscriber.start(
                &self.operator.handles,
                is_at_stopped_member,
                oracle,
                *has_retention,
                random,
            );
        }
        if is_serving && random.u8(..50) == 0 {
            subscriber.change_streams(&self.operator.handles, oracle, random, self.events);
        }
        subscriber.step(oracle, *has_retention, random, self.events);
    }

    fn step_broker(&mut self, index: usize, crash_after: u32) {
        self.deployment.enter(self.host_of(index));
        if let Some(broker) = self.brokers.get_mut(index)
            && crash::kill_after(crash_after, || broker.step()).is_none()
        {
            self.events.count("brokers killed while writing");
            broker.kill();
        }
    }

    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now().monotonic.0 + PROGRESS_TIMEOUT;
        while !holds(self) {
            assert!(
                self.now().monotonic.0 < deadline,
                "no progress: it never came true that {what}"
            );
            self.step(NO_CRASH);
        }
    }

    fn resume_all(&mut self) {
        self.paused_until = [0; _];
        self.servers_paused_until = [[0; _]; _];
    }

    fn check_progress(&mut self) {
        self.faults_stopped.store(true, Relaxed);
        for mut state in self
            .deployment
            .servers
            .iter()
            .map(|server| server.disk.state())
        {
            state.is_full = false;
            state.fails_next_sync = false;
        }
        self.resume_all();
        if self.deployment.is_committee() {
            let load = std::mem::take(&mut self.load);
            self.until("every member has caught up", |it| {
                it.deployment.all_members_ready(0) && it.deployment.active().is_some()
            });
            self.load = load;
            if self.deployment.setting("committee.copies") != "3" {
                let frozen = self.deployment.active().unwrap().0;
                self.servers_paused_until[frozen] = [u64::MAX; _];
            }
        }

        self.paused_until[AGENTS] = u64::MAX;
        if !self.subscribers[0].is_reliable {
            self.paused_until[AGENTS + CLIENTS] = u64::MAX;
        }
        // A member may need any broker.
        if self.brokers.len() > 1 && !self.deployment.is_committee() {
            self.paused_until[ACTORS - BROKERS] = u64::MAX;
        }
        let before: Vec<_> = self.clients.iter().map(|it| it.progress).collect();
        let has_progressed = |simulation: &Self, index: usize| {
            simulation.clients[index].progress > before[index] + 20
        };
        self.until(
            "G9: the others go on beside a frozen client, and a frozen broker or member",
            |it| (1..before.len()).all(|index| has_progressed(it, index)),
        );
        self.resume_all();
        self.until("the frozen client goes on", |it| has_progressed(it, 0));

        self.load = 0;
        self.operator_interval = 0;
        self.until("every batch has its outcome", |it| {
            it.clients.iter().all(SimulatedClient::is_idle)
        });
        self.until("all is durable", |it| it.oracle.durable == it.oracle.end());
        self.until("every reader has it all", |it| {
            it.subscribers
                .iter()
                .all(|reader| reader.is_at_end(&it.oracle))
        });
        self.until("every journal has it all", |it| {
            it.deployment.all_members_ready(it.oracle.end())
        });
        for client in &mut self.clients {
            client.check_final_state(&self.oracle);
        }
    }

    /// Checks that after a clean stop and a power cut, each journal equals the log.
    fn audit(&mut self) {
        self.paused_until[AGENTS..].fill(u64::MAX);
        let hosts = 0..self.deployment.servers.len();
        let settled = self.oracle.end();
        for host in hosts.clone() {
            self.deployment
                .on(host, |it| it.leave(NO_CRASH, self.events))
        }
        while self
            .deployment
            .servers
            .iter()
            .any(|server| server.running.is_some())
        {
            self.clock.fetch_add(MILLISECOND / 8, Relaxed);
            let agent = self.random.usize(..AGENTS);
            self.step_servers(agent, NO_CRASH, self.now());
        }
        self.deployment.observe(&mut self.oracle, self.events);
        assert!(
            self.deployment.has_no_region(),
            "the last server has left the region behind"
        );
        let ends = hosts
            .map(|host| self.audit_journal(&self.deployment.servers[host]))
            .collect::<Vec<_>>();
        assert!(
            ends.iter().all(|&end| end >= settled) && ends.contains(&self.oracle.end()),
            "G6: the journals end at {ends:?}"
        );
        self.events.add("entries", self.oracle.end());
        for server in &self.deployment.servers {
            let has_set_aside = server
                .disk()
                .list()
                .unwrap()
                .iter()
                .any(|it| it.starts_with("aside-"));
            self.events.add("tails set aside", has_set_aside.into());
        }
    }

    /// Checks one server's journal against the log, and returns the journal's last entry.
    fn audit_journal(&self, server: &SimulatedServer) -> u64 {
        server.disk.state().cut_power();
        let summary = verify(&server.disk(), |problem| {
            panic!("verify has found: {problem}")
        })
        .unwrap();
        assert_eq!((summary.void_records, summary.torn_bytes), (0, 0));
        let mut cursor = ReadOnlyJournal::open(&server.disk())
            .unwrap()
            .unwrap()
            .seek(|_| false)
            .unwrap();
        assert!(
            self.has_retention || cursor.position().seq == 0,
            "G6: the journal has lost its start"
        );
        for expected in
            &self.oracle.log[cursor.position().seq as usize..summary.last_global_seq as usize]
        {
            cursor.advance().unwrap();
            assert!(
                (cursor.words(), cursor.checked_payload().unwrap())
                    == (&expected.words, &expected.payload),
                "G6: the journal is not the log"
            );
        }
        summary.last_global_seq
    }
}

#[derive(Clone, Copy)]
enum SimulatedFault {
    /// The next actors to step may die between two stores.
    KillMidStep,
    KillServer,
    StopServer,
    LoseRegion,
    CutAllPower,
    FillDisk,
    FailSync,
    PauseActor,
    EndClient,
    CutConnection,
    StallConnection,
    KillBroker,
    PauseBroker,
    SetClock,
    PauseMember,
    HandOver,
    CutHostPower,
    WipeDisk,
    GoOnWithout,
}

/// A fault that is listed twice is twice as likely.
const COMMON_FAULTS: &[SimulatedFault] = &[
    SimulatedFault::KillMidStep,
    SimulatedFault::KillMidStep,
    SimulatedFault::KillServer,
    SimulatedFault::StopServer,
    SimulatedFault::LoseRegion,
    SimulatedFault::CutAllPower,
    SimulatedFault::FillDisk,
    SimulatedFault::FailSync,
    SimulatedFault::PauseActor,
    SimulatedFault::PauseActor,
    SimulatedFault::EndClient,
    SimulatedFault::CutConnection,
    SimulatedFault::StallConnection,
    SimulatedFault::KillBroker,
    SimulatedFault::PauseBroker,
    SimulatedFault::SetClock,
];
const COMMITTEE_FAULTS: &[SimulatedFault] = &[
    SimulatedFault::PauseMember,
    SimulatedFault::PauseMember,
    SimulatedFault::HandOver,
    SimulatedFault::HandOver,
    SimulatedFault::CutHostPower,
    SimulatedFault::WipeDisk,
    SimulatedFault::GoOnWithout,
];

/// Injecting faults.
impl Simulation<'_> {
    fn run_with_faults(&mut self) {
        let all = COMMON_FAULTS.iter().chain(
            COMMITTEE_FAULTS
                .iter()
                .filter(|_| self.deployment.is_committee()),
        );
        // Each seed leaves some kinds of fault out, so that the other kinds can reach deep states.
        let faults: Vec<_> = all.copied().filter(|_| self.random.u8(..3) > 0).collect();
        let rarity = self.random.choice([100, 400, 2000]).unwrap();
        for _ in 0..self.random.choice([3_000, 10_000, 30_000]).unwrap() {
            match self
                .random
                .choice(&faults)
                .filter(|_| self.random.u32(..rarity) == 0)
            {
                Some(&fault) => self.inject(fault),
                None => self.step(NO_CRASH),
            }
        }
        // Each term of a sequencer may gain a second, and a simulation has fewer than a thousand
        // terms.
        let age = self.oracle.age().0;
        let ran = self.now().monotonic.0;
        assert!(
            age <= ran + 1_000_000 * MILLISECOND,
            "the log has aged by {age} ns in {ran} ns"
        );
    }

    /// Kills every process of a host.
    fn kill_host(&mut self, host: usize) {
        self.deployment.on(host, SimulatedServer::kill);
        let hosts = self.deployment.servers.len();
        for client in self.clients.iter_mut().skip(host).step_by(hosts) {
            client.kill();
        }
        for subscriber in self.subscribers.iter_mut().skip(host).step_by(hosts) {
            subscriber.kill();
        }
        for broker in self.brokers.iter_mut().skip(host).step_by(hosts) {
            broker.kill();
        }
    }

    fn cut_power(&mut self, host: usize) {
        self.kill_host(host);
        self.deployment.cut_power(host, &mut self.random);
    }

    fn inject(&mut self, fault: SimulatedFault) {
        let now = self.now().monotonic.0;
        let hosts = self.deployment.servers.len();
        let client = self.random.usize(..self.clients.len());
        let any = self.random.usize(..hosts);
        // Half of the faults go to the active member, and the rest to any member.
        let host = self
            .deployment
            .active()
            .filter(|_| self.random.bool())
            .map_or(any, |it| it.0);
        let after = |milliseconds: u64| now + milliseconds * MILLISECOND;
        match fault {
            SimulatedFault::KillMidStep => {
                for _ in 0..20 {
                    let range = self.random.choice([..10, ..10, ..100]).unwrap();
                    let crash_after = self.random.u32(range);
                    self.step(crash_after);
                }
            }
            SimulatedFault::KillServer => self.deployment.on(host, SimulatedServer::kill),
            SimulatedFault::StopServer => {
                let crash_after = self
                    .random
                    .choice([NO_CRASH, NO_CRASH, 1, 4, 8, 12])
                    .unwrap();
                let all = self.random.u8(..4) == 0;
                for host in (0..hosts).filter(|&it| all || it == host) {
                    self.deployment
                        .on(host, |server| server.leave(crash_after, self.events));
                }
            }
            SimulatedFault::LoseRegion => self.deployment.lose_region(),
            SimulatedFault::CutAllPower => {
                for host in 0..hosts {
                    self.cut_power(host);
                }
                self.deployment.lose_region();
                self.events.count("power cuts");
            }
            SimulatedFault::FillDisk => {
                let is_full = self.random.u8(..3) == 0;
                self.deployment.servers[any].disk.state().is_full = is_full;
                self.events.add("full disks", is_full.into());
            }
            SimulatedFault::FailSync => {
                self.deployment.servers[host].disk.state().fails_next_sync = true
            }
            SimulatedFault::PauseActor => {
                match (self.random.usize(..ACTORS), after(self.random.u64(..500))) {
                    (agent @ ..AGENTS, until) => self.servers_paused_until[host][agent] = until,
                    (actor, until) => self.paused_until[actor] = until,
                }
            }
            SimulatedFault::EndClient => {
                self.deployment.enter(self.host_of(client));
                match self.random.u8(..3) {
                    0 => self.clients[client].kill(),
                    1 => self.clients[client].leave(),
                    _ => self.subscribers[self.random.usize(..SUBSCRIBERS)].kill(),
                }
            }
            SimulatedFault::CutConnection => self
                .events
                .add("connections cut", self.network.state().cut().into()),
            SimulatedFault::StallConnection => {
                let until = after(self.random.choice([10, 100, 3000]).unwrap());
                self.events.add(
                    "connections stalled",
                    self.network.state().stall(until).into(),
                );
            }
            SimulatedFault::KillBroker | SimulatedFault::PauseBroker if self.brokers.is_empty() => {
            }
            SimulatedFault::KillBroker | SimulatedFault::PauseBroker => {
                let index = self.random.usize(..self.brokers.len());
                self.paused_until[ACTORS - BROKERS + index] =
                    after(self.random.choice([1, 100, 3000]).unwrap());
                if let SimulatedFault::KillBroker = fault {
                    self.brokers[index].kill();
                    self.events.count("brokers killed");
                }
            }
            SimulatedFault::SetClock if self.random.u8(..4) == 0 => {
                // Any time from 2001 to 2096.
                self.wall = self.random.u64(1_000_000_000..4_000_000_000) * 1000 * MILLISECOND;
                self.events.count("clocks set by years");
            }
            SimulatedFault::SetClock => {
                self.wall = self.wall + self.random.u64(..9000 * MILLISECOND) - 2000 * MILLISECOND
            }
            SimulatedFault::PauseMember => {
                // The agents wake one by one, so the sequencer may run before the member's
                // controller knows of a takeover.
                let until = after(self.random.choice([30, 150, 500]).unwrap());
                self.servers_paused_until[host] =
                    std::array::from_fn(|_| until + self.random.u64(..20 * MILLISECOND));
            }
            SimulatedFault::HandOver => {
                if let Some(server) = &mut self.deployment.servers[host].running {
                    *server.controller().handover_target().lock() = Some(any);
                }
            }
            SimulatedFault::CutHostPower => {
                self.cut_power(host);
                self.events.count("hosts lost");
            }
            SimulatedFault::WipeDisk if self.deployment.try_spend_journal_loss() => {
                self.kill_host(host);
                self.deployment.servers[host].disk.state().wipe();
                self.events.count("disks wiped");
            }
            SimulatedFault::GoOnWithout if self.deployment.try_spend_journal_loss() => {
                self.kill_host(host);
                self.deployment.go_on_without(host);
            }
            SimulatedFault::WipeDisk | SimulatedFault::GoOnWithout => {}
        }
        self.deployment.observe(&mut self.oracle, self.events);
    }
}

impl Drop for Simulation<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let LogOracle {
                log, durable, cuts, ..
            } = &self.oracle;
            for (index, entry) in log.iter().enumerate().skip(log.len().saturating_sub(16)) {
                eprintln!(
                    "{} {:?}",
                    index + 1,
                    Entry::decode(entry.words).map(|it| it.0)
                );
            }
            for client in &self.clients {
                eprintln!("{client}");
            }
            eprintln!("{}", self.deployment);
            eprintln!("durable through {durable}; regions began after {cuts:?}");
        }
    }
}
