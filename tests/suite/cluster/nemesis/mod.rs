//! A cluster on separate hosts under seeded faults, while clients append and read.
//!
//! The test injects each kind of fault once. `EMBARCADERO_NEMESIS=30m` goes on for that long. The
//! seed decides the faults, but not the timing of the processes.

mod clients;
mod hosts;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embarcadero::{Log, Visibility};
use embarcadero_protocol::Entry;
use embarcadero_test_skip::skip;
use fastrand::Rng;
use nix::sys::signal::Signal;

use self::clients::{HistoryClient, TIME_PER_STREAM, check_history, connect};
use self::hosts::{CLIENTS, NamespaceHost, address_of};
use crate::support::cluster::{NAMES, state_of};
use crate::support::journals::{assert_same_journals, entries};
use crate::support::{TEST_TIMEOUT, seed, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    KillAll,
    KillDuringPartition,
    Stop,
    Freeze,
    Handover,
    Isolate,
    OneWayPartition,
    PartialPartition,
    PacketLoss,
    WipeDisk,
    FlipBit,
    StepClock,
    AddMember,
    RemoveMember,
}

const FAULTS: [Fault; 15] = [
    Fault::Kill,
    Fault::KillAll,
    Fault::KillDuringPartition,
    Fault::Stop,
    Fault::Freeze,
    Fault::Handover,
    Fault::Isolate,
    Fault::OneWayPartition,
    Fault::PartialPartition,
    Fault::PacketLoss,
    Fault::WipeDisk,
    Fault::FlipBit,
    Fault::StepClock,
    Fault::AddMember,
    Fault::RemoveMember,
];

struct Nemesis {
    hosts: Vec<NamespaceHost>,
    /// The hosts that are in the cluster.
    members: Vec<usize>,
    random: Rng,
}

impl Nemesis {
    fn start(&mut self, host: usize) {
        self.hosts[host].start(&self.members);
    }

    fn restart(&mut self, host: usize) {
        self.hosts[host].crash();
        self.start(host);
    }

    fn pause(&mut self, max_millis: u64) {
        std::thread::sleep(Duration::from_millis(self.random.u64(..max_millis)));
    }

    fn log(&self) -> embarcadero::Result<Log> {
        connect(self.members.iter().copied(), Duration::from_secs(5))
    }

    /// Waits until every member has caught up, and returns the leader.
    fn settle(&mut self) -> usize {
        let mut leader = None;
        wait_until("every member has caught up", || {
            for &member in &self.members {
                assert!(
                    !self.hosts[member].server.server().has_ended(),
                    "member {} has ended",
                    NAMES[member]
                );
            }
            std::thread::sleep(Duration::from_millis(20));
            let Ok(status) = self.log().and_then(|log| log.status()) else {
                return false;
            };
            let status = serde_json::to_value(status).unwrap();
            leader = self
                .members
                .iter()
                .copied()
                .find(|&it| state_of(&status, it) == "active");
            let is_in = |&it: &usize| ["active", "standby"].contains(&state_of(&status, it));
            leader.is_some() && status["durable_waits"].is_null() && self.members.iter().all(is_in)
        });
        leader.unwrap()
    }

    /// Starts a member that has to copy the log, and waits until it has.
    fn start_and_await_copy(&mut self, host: usize) {
        self.start(host);
        let server = self.hosts[host].server.server();
        wait_until("the member has copied the log", || {
            std::thread::sleep(Duration::from_millis(20));
            let log = server.stderr();
            log.split_once("copied the log")
                .is_some_and(|(_, later)| later.contains("serving"))
        });
    }

    fn cut(&self, first: usize, second: usize) {
        self.hosts[first].drop_packets_from(second, 100);
        self.hosts[second].drop_packets_from(first, 100);
    }

    /// Injects a fault, mostly into the leader, and ends it after a while.
    fn inject(&mut self, fault: Fault) {
        let leader = self.settle();
        self.pause(300);
        let is_leader = self.random.usize(..4) > 0;
        let victim = if is_leader {
            leader
        } else {
            *self.random.choice(&self.members).unwrap()
        };
        let mut others = self.members.clone();
        others.retain(|&it| it != victim);
        self.random.shuffle(&mut others);
        println!(
            "{fault:?} at {}, while {} leads",
            NAMES[victim], NAMES[leader]
        );
        match fault {
            Fault::Kill => {
                self.hosts[victim].crash();
                self.pause(1000);
                self.start(victim);
            }
            Fault::KillAll => {
                for &member in &self.members {
                    self.hosts[member].server.server().signal(Signal::SIGKILL);
                }
                for member in others.into_iter().chain([victim]) {
                    self.restart(member);
                    self.pause(600);
                }
            }
            Fault::KillDuringPartition => {
                for &other in &others {
                    self.cut(victim, other);
                }
                self.pause(1500);
                self.restart(others[0]);
                self.pause(1000);
                self.restart(victim);
            }
            Fault::Stop => {
                self.hosts[victim].server.stop();
                self.start(victim);
            }
            Fault::Freeze => {
                self.hosts[victim].server.server().freeze();
                self.pause(3000);
                self.hosts[victim].server.server().signal(Signal::SIGCONT);
            }
            Fault::Handover => self.hand_over(others[0]),
            Fault::Isolate | Fault::PartialPartition => {
                let count = if fault == Fault::Isolate {
                    others.len()
                } else {
                    self.random.usize(1..others.len())
                };
                others[..count]
                    .iter()
                    .for_each(|&other| self.cut(victim, other));
                std::thread::sleep(Duration::from_secs(1));
                self.pause(2500);
            }
            Fault::OneWayPartition => {
                let is_deaf = self.random.bool();
                for other in others {
                    let (receiver, sender) = if is_deaf {
                        (victim, other)
                    } else {
                        (other, victim)
                    };
                    self.hosts[receiver].drop_packets_from(sender, 100);
                }
                self.pause(3500);
            }
            Fault::PacketLoss => {
                for sender in others.into_iter().chain([CLIENTS]) {
                    self.hosts[victim].drop_packets_from(sender, self.random.u32(5..50));
                }
                self.pause(4000);
            }
            Fault::WipeDisk => {
                self.wipe(victim);
                self.start_and_await_copy(victim);
            }
            Fault::FlipBit => {
                self.hosts[victim].crash();
                self.flip_bit(victim);
                self.start_and_await_copy(victim);
            }
            // The steps add up to less than `keys.ttl`, on which the clients' retries rely.
            Fault::StepClock => self.hosts[victim].set_clock(self.random.i64(-3600..3600)),
            Fault::AddMember | Fault::RemoveMember => {
                let spare = (0..NAMES.len()).find(|host| !self.members.contains(host));
                match spare.filter(|_| fault == Fault::AddMember || self.members.len() == 3) {
                    Some(spare) => self.add(spare),
                    None => self.remove(victim, others[0]),
                }
            }
        }
        for &member in &self.members {
            self.hosts[member].heal_network();
        }
    }

    fn hand_over(&self, member: usize) {
        wait_until("the handover succeeds", || {
            self.log()
                .and_then(|log| log.hand_over(NAMES[member]))
                .is_ok()
        });
    }

    fn wipe(&mut self, host: usize) {
        self.hosts[host].crash();
        fs::remove_dir_all(&self.hosts[host].server.dir).unwrap();
    }

    /// Damages a segment before its padding, or the file with the member's vote.
    fn flip_bit(&mut self, host: usize) {
        let server = &self.hosts[host].server;
        let mut paths = server.segments();
        paths.retain(|path| fs::metadata(path).unwrap().len() > 0);
        paths.push(server.dir.join("cluster"));
        let path = self.random.choice(&paths).unwrap();
        let mut bytes = fs::read(path).unwrap();
        // The end of the last segment may be a write that was never synced.
        let used = bytes.iter().rposition(|&byte| byte != 0).unwrap();
        let offset = self.random.usize(..used / 2);
        bytes[offset] ^= 1 << self.random.usize(..8);
        println!("flipping a bit at {offset} of {used} in {path:?}");
        fs::write(path, bytes).unwrap();
    }

    fn add(&mut self, host: usize) {
        let add = || self.log()?.add_member(NAMES[host], &address_of(host));
        wait_until("the member is added", || add().is_ok());
        self.members.push(host);
        self.start_and_await_copy(host);
    }

    fn remove(&mut self, host: usize, successor: usize) {
        self.members.retain(|&member| member != host);
        wait_until("the member is removed", || {
            self.hand_over(successor);
            match self.log().and_then(|log| log.remove_member(NAMES[host])) {
                Ok(()) => true,
                Err(error) => error.message().contains("there is no member"),
            }
        });
        // The removed member runs on for a while, and must disturb nobody.
        self.pause(1500);
        self.wipe(host);
    }
}

/// Stops the clients also when the nemesis panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn run_nemesis() {
    let duration = std::env::var("EMBARCADERO_NEMESIS")
        .map_or(Duration::ZERO, |it| humantime::parse_duration(&it).unwrap());
    let mut random = Rng::with_seed(seed());
    let mut nemesis = Nemesis {
        hosts: NamespaceHost::create_all(),
        members: vec![0, 1, 2],
        random: random.fork(),
    };
    (0..3).for_each(|host| nemesis.start(host));
    nemesis.settle();
    let stream_count = (duration + TEST_TIMEOUT).div_duration_f64(TIME_PER_STREAM) as usize;
    let names = (0..stream_count).map(|number| number.to_string());
    nemesis
        .log()
        .unwrap()
        .create_streams(names, Visibility::Public)
        .unwrap();

    let started = Instant::now();
    let should_stop = AtomicBool::new(false);
    let mut counts = BTreeMap::<Fault, usize>::new();
    let history: Vec<_> = std::thread::scope(|scope| {
        let stop = SetOnDrop(&should_stop);
        let mut clients = Vec::new();
        for id in 0..6 {
            let client = HistoryClient {
                id,
                random: random.fork(),
                stream_count,
                started,
            };
            clients.push(scope.spawn(|| client.run(&should_stop)));
        }
        while counts.is_empty() || started.elapsed() < duration {
            let mut faults = FAULTS;
            random.shuffle(&mut faults);
            for fault in faults {
                nemesis.inject(fault);
                *counts.entry(fault).or_default() += 1;
            }
        }
        nemesis.settle();
        drop(stop);
        clients
            .into_iter()
            .flat_map(|client| client.join().unwrap())
            .collect()
    });

    let operations = history.len();
    let elapsed = started.elapsed();
    check_history(history, &nemesis.log().unwrap(), stream_count);
    for &member in &nemesis.members {
        // A read waits until its member has every durable entry.
        connect(member..=member, TEST_TIMEOUT)
            .unwrap()
            .reader()
            .last(1)
            .open()
            .unwrap();
    }
    for &member in &nemesis.members {
        nemesis.hosts[member].server.stop();
    }
    let servers = || {
        nemesis
            .members
            .iter()
            .map(|&member| &nemesis.hosts[member].server)
    };
    assert_same_journals(servers());
    let journal = entries(servers().next().unwrap());
    let begins_term = |words| {
        matches!(
            Entry::decode(words),
            Some((Entry::IncarnationBegan { .. }, _))
        )
    };
    let failovers = journal.iter().filter(|entry| begins_term(entry.1)).count() - 1;
    println!(
        "{operations} operations and {failovers} failovers in {elapsed:.0?}, after {counts:?}"
    );
    assert!(
        operations >= 200 && failovers >= 3,
        "too little has happened"
    );
}

#[test]
fn history_is_linearizable_and_journals_are_equal_through_every_fault() {
    const MARKER: &str = "EMBARCADERO_TEST_HAS_NAMESPACES";
    if std::env::var_os(MARKER).is_some() {
        return run_nemesis();
    }
    let path = format!(
        "{}:/usr/sbin:/sbin",
        std::env::var("PATH").unwrap_or_default()
    );
    let in_namespaces = || {
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--map-root-user", "--net", "--mount"])
            .env("PATH", &path);
        unshare
    };
    let probe = "ip link add br0 type bridge; ip link add v0 type veth peer name v1; nft add table ip t; command -v faketime";
    match in_namespaces().args(["sh", "-ec", probe]).output() {
        Ok(output) if output.status.success() => {}
        Ok(output) => {
            return skip(
                "network-namespaces",
                String::from_utf8_lossy(&output.stderr),
            );
        }
        Err(error) => return skip("network-namespaces", error),
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut test = in_namespaces();
    test.arg(std::env::current_exe().unwrap())
        .args(["--exact", &name, "--nocapture"])
        .env(MARKER, "1");
    let output = test.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    println!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(stdout.contains("1 passed"));
}
