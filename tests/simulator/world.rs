//! One seed's run: a storm of faults, a calm in which everything must get going again, and an audit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use embarcadero::Log;
use embarcadero::unstable::journal::Journal;
use embarcadero::unstable::protocol::{Entry, LogTime, Now, Policy, Tick};
use embarcadero::unstable::{Stopwatch, net, verify};
use embarcadero_shm::crash;
use fastrand::Rng;

use crate::Tally;
use crate::broker::Broker;
use crate::network::SimulatedNetwork;
use crate::oracle::Oracle;
use crate::publisher::Client;
use crate::reader::Subscriber;
use crate::server::Server;
use crate::streams::Operator;

const MILLISECOND: u64 = 1_000_000;
const FOREVER: u32 = u32::MAX;
/// The most parts that a server has, and the most clients, subscribers and brokers.
const PARTS: usize = 13;
const CLIENTS: usize = 4;
const SUBSCRIBERS: usize = 3;
const BROKERS: usize = 3;
const ACTORS: usize = PARTS + CLIENTS + SUBSCRIBERS + BROKERS;
/// The virtual time in which a calm world must have done what it is waited for.
const PATIENCE: u64 = 120_000 * MILLISECOND;

pub struct World<'a> {
    random: Rng,
    clock: Arc<AtomicU64>,
    /// The wall clock's lead over the other.
    wall: u64,
    is_calm: Arc<AtomicBool>,
    server: Server,
    has_retention: bool,
    clients: Vec<Client>,
    subscribers: Vec<Subscriber>,
    brokers: Vec<Broker>,
    network: SimulatedNetwork,
    operator: Operator,
    /// Once in how many steps the operator does something. With zero there is only the default stream.
    leisure: u32,
    /// When each actor runs again: the server's parts, the clients, the subscribers, then the brokers.
    paused_until: [u64; ACTORS],
    restart_at: u64,
    /// The most batches that a client offers in one step.
    load: u32,
    oracle: Oracle,
    tally: &'a mut Tally,
}

impl<'a> World<'a> {
    pub fn run(seed: u64, tally: &'a mut Tally) {
        let (mut random, clock, is_calm) =
            (Rng::with_seed(seed), Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let server = Server::new(&mut random);
        let log = || Log::on(server.disk(), Stopwatch::Virtual(clock.clone()));
        let brokers = random.usize(..=BROKERS);
        let network = SimulatedNetwork::new(brokers, random.fork());
        let route = |random: &mut Rng| match brokers > 0 && random.u8(..3) > 0 {
            true => {
                // What a first welcome would have said.
                let policy = Policy {
                    max_record: 8000,
                    max_window: 10_000,
                    journal: true,
                    ..Policy::default()
                };
                (
                    net::connect(
                        Arc::new(network.clone()),
                        Stopwatch::Virtual(clock.clone()),
                        policy,
                    ),
                    true,
                )
            }
            false => (log(), false),
        };
        let mut world = Self {
            clients: (0..random.usize(2..=CLIENTS))
                .map(|it| Client::new(it, route(&mut random), is_calm.clone(), &mut random))
                .collect(),
            subscribers: (0..SUBSCRIBERS)
                .map(|_| Subscriber::new(route(&mut random), &mut random))
                .collect(),
            brokers: (0..brokers).map(|it| Broker::new(it, log(), network.clone())).collect(),
            network,
            operator: Operator::new(log()),
            leisure: random.choice([0, 50, 500]).unwrap(),
            load: random.choice([1, 3, 30]).unwrap(),
            has_retention: server.has_retention(),
            wall: 1_800_000_000_000 * MILLISECOND,
            paused_until: [0; _],
            restart_at: 0,
            oracle: Oracle::new(server.key_ttl()),
            random,
            clock,
            is_calm,
            server,
            tally,
        };
        world.storm();
        world.calm();
        world.audit();
    }

    fn now(&self) -> Now {
        let tick = self.clock.load(Relaxed);
        Now { tick: Tick(tick), time: LogTime(tick + self.wall) }
    }

    /// Lets time pass, and one actor take a step, in which it dies if it comes to more than `life` points.
    fn step(&mut self, life: u32) {
        self.clock.fetch_add(self.random.u64(..MILLISECOND / 4), Relaxed);
        let (now, actor) = (self.now(), self.random.usize(..self.paused_until.len()));
        let Self { server, oracle, random, tally, .. } = self;
        if server.running.is_none() && now.tick.0 >= self.restart_at {
            let is_doomed = !self.is_calm.load(Relaxed) && random.u8(..4) == 0;
            server.start(
                if is_doomed { random.u32(..40) } else { FOREVER },
                now,
                oracle,
                random,
                tally,
            );
        }
        if server.running.is_some() {
            self.restart_at = now.tick.0 + random.choice([1, 20, 150]).unwrap() * MILLISECOND;
        }
        if random.u8(..4) == 0 {
            self.network.fabric().step(now.tick.0);
        }
        if let Some(server) =
            server.running.as_ref().filter(|_| self.leisure > 0 && random.u32(..self.leisure) == 0)
        {
            self.operator.step(server.region(), &oracle.book, random);
        }
        let streams = &self.operator.handles;
        if now.tick.0 < self.paused_until[actor] {
            return;
        }
        if actor < PARTS {
            server.step(actor, life, now, oracle, tally);
        } else if let Some(client) = self.clients.get_mut(actor - PARTS) {
            // In the calm they offer no more than the disk takes, so that the wait for it is short.
            let is_sated = self.is_calm.load(Relaxed) && oracle.end() > oracle.durable + 50;
            let load = if is_sated { 0 } else { random.u32(..=self.load) };
            if crash::after(life, || {
                client.step(load, streams, server.running.as_ref(), oracle, random, tally)
            })
            .is_none()
            {
                tally.count("publishers killed while writing");
                client.introduce(oracle);
                client.kill();
            }
        } else if let Some(index) = actor.checked_sub(ACTORS - BROKERS) {
            if let Some(broker) = self.brokers.get_mut(index)
                && crash::after(life, || broker.step()).is_none()
            {
                tally.count("brokers killed while writing");
                broker.kill();
            }
        } else if let Some(subscriber) =
            actor.checked_sub(PARTS + CLIENTS).map(|it| &mut self.subscribers[it])
        {
            // A reader with no server syncs, and cannot know of a sync that failed before it came.
            let is_sound =
                |disk: &crate::disk::Platter| !disk.has_phantoms && !disk.fails_next_sync;
            if !subscriber.is_running()
                && server.has_started
                && (server.running.is_some() || is_sound(&server.disk.platter()))
            {
                subscriber.start(streams, oracle, self.has_retention, random);
            }
            subscriber.step(oracle, self.has_retention, random, tally);
        }
    }

    fn storm(&mut self) {
        // Each seed leaves some kinds of fault out, so that the others get far.
        let faults: Vec<_> = (0..16).filter(|_| self.random.u8(..3) > 0).collect();
        let rarity = self.random.choice([100, 400, 2000]).unwrap();
        for _ in 0..self.random.choice([3_000, 10_000, 30_000]).unwrap() {
            match self.random.choice(&faults).filter(|_| self.random.u32(..rarity) == 0) {
                Some(&fault) => self.strike(fault),
                None => self.step(FOREVER),
            }
        }
    }

    fn strike(&mut self, fault: u8) {
        let (now, client) = (self.now().tick.0, self.random.usize(..self.clients.len()));
        match fault {
            0 | 1 => (0..20).for_each(|_| {
                let life = self.random.u32(..10);
                self.step(life);
            }),
            2 => self.server.kill(),
            3 => self.server.stop(
                self.random.choice([FOREVER, FOREVER, 1, 4, 8, 12]).unwrap(),
                &mut self.oracle,
                self.tally,
            ),
            4 => self.server.lose_region(),
            5 => {
                self.clients.iter_mut().for_each(Client::kill);
                self.subscribers.iter_mut().for_each(Subscriber::kill);
                self.brokers.iter_mut().for_each(Broker::kill);
                self.server.lose_region();
                self.server.disk.platter().cut_power();
                self.tally.count("power cuts");
            }
            6 => {
                let is_full = self.random.u8(..3) == 0;
                self.server.disk.platter().is_full = is_full;
                self.tally.add("full disks", is_full.into());
            }
            7 => self.server.disk.platter().fails_next_sync = true,
            8 | 9 => {
                self.paused_until[self.random.usize(..ACTORS)] =
                    now + self.random.u64(..500 * MILLISECOND)
            }
            10 => match self.random.u8(..3) {
                0 => self.clients[client].kill(),
                1 => self.clients[client].leave(),
                _ => self.subscribers[self.random.usize(..SUBSCRIBERS)].kill(),
            },
            11 => self.tally.add("connections cut", self.network.fabric().cut().into()),
            12 => {
                let until = now + self.random.choice([10, 100, 3000]).unwrap() * MILLISECOND;
                self.tally.add("connections stalled", self.network.fabric().stall(until).into());
            }
            13 | 14 if self.brokers.is_empty() => {}
            13 | 14 => {
                let index = self.random.usize(..self.brokers.len());
                self.paused_until[ACTORS - BROKERS + index] =
                    now + self.random.choice([1, 100, 3000]).unwrap() * MILLISECOND;
                if fault == 13 {
                    self.brokers[index].kill();
                    self.tally.count("brokers killed");
                }
            }
            _ => self.wall = self.wall + self.random.u64(..9000 * MILLISECOND) - 2000 * MILLISECOND,
        }
    }

    fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now().tick.0 + PATIENCE;
        while !holds(self) {
            assert!(self.now().tick.0 < deadline, "no progress: it never came true that {what}");
            self.step(FOREVER);
        }
    }

    fn calm(&mut self) {
        self.is_calm.store(true, Relaxed);
        let mut platter = self.server.disk.platter();
        (platter.is_full, platter.fails_next_sync) = (false, false);
        drop(platter);
        self.paused_until.fill(0);

        self.paused_until[PARTS] = u64::MAX;
        if !self.subscribers[0].is_reliable {
            self.paused_until[PARTS + CLIENTS] = u64::MAX;
        }
        // A frozen broker would go on holding the place of a reliable reader.
        if self.brokers.len() > 1 && !self.subscribers.iter().any(|it| it.is_reliable) {
            self.paused_until[ACTORS - BROKERS] = u64::MAX;
        }
        let before: Vec<_> = self.clients.iter().map(|it| it.progress).collect();
        let has_progressed =
            |world: &Self, index: usize| world.clients[index].progress > before[index] + 20;
        self.until("G9: the others go on beside a frozen client and broker", |it| {
            (1..before.len()).all(|index| has_progressed(it, index))
        });
        self.paused_until.fill(0);
        self.until("the frozen client goes on", |it| has_progressed(it, 0));

        (self.load, self.leisure) = (0, 0);
        self.until("every batch has its outcome", |it| it.clients.iter().all(Client::is_idle));
        self.until("all is durable", |it| it.oracle.durable == it.oracle.end());
        self.until("every reader has it all", |it| {
            it.subscribers.iter().all(|reader| reader.is_at_end(&it.oracle))
        });
        self.clients.iter_mut().for_each(|client| client.review(&self.oracle));
    }

    /// After a clean stop and a power cut, the journal is the log.
    fn audit(&mut self) {
        self.server.stop(FOREVER, &mut self.oracle, self.tally);
        self.server.disk.platter().cut_power();
        let summary =
            verify(&self.server.disk(), |problem| panic!("verify has found: {problem}")).unwrap();
        assert_eq!(
            (summary.last_global_seq, summary.void_records, summary.torn_bytes),
            (self.oracle.end(), 0, 0)
        );
        let mut cursor =
            Journal::open(&self.server.disk()).unwrap().unwrap().seek(|_| false).unwrap();
        assert!(
            self.has_retention || cursor.point().seq == 0,
            "G6: the journal has lost its start"
        );
        for expected in &self.oracle.log[cursor.point().seq as usize..] {
            cursor.advance().unwrap();
            assert!(
                (cursor.words(), cursor.checked_payload().unwrap())
                    == (&expected.words, &expected.payload),
                "G6: the journal is not the log"
            );
        }
        self.tally.add("entries", self.oracle.end());
    }
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let Oracle { log, durable, cuts, .. } = &self.oracle;
            for (index, entry) in log.iter().enumerate().skip(log.len().saturating_sub(16)) {
                eprintln!("{} {:?}", index + 1, Entry::decode(entry.words).map(|it| it.0));
            }
            self.clients.iter().for_each(|client| eprintln!("{client}"));
            eprintln!("durable through {durable}; regions began after {cuts:?}");
        }
    }
}
