//! The faults that a simulation injects, and how often.

use super::{ACTORS, AGENTS, BROKERS, MILLISECOND, NO_CRASH, SUBSCRIBERS, Simulation};
use crate::server::SimulatedServer;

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

use SimulatedFault::*;

const COMMON_FAULTS: &[SimulatedFault] = &[
    KillMidStep,
    KillMidStep,
    KillServer,
    StopServer,
    LoseRegion,
    CutAllPower,
    FillDisk,
    FailSync,
    PauseActor,
    PauseActor,
    EndClient,
    CutConnection,
    StallConnection,
    KillBroker,
    PauseBroker,
    SetClock,
];
const COMMITTEE_FAULTS: &[SimulatedFault] = &[
    PauseMember,
    PauseMember,
    HandOver,
    HandOver,
    CutHostPower,
    WipeDisk,
    GoOnWithout,
];

impl Simulation<'_> {
    pub(super) fn run_with_faults(&mut self) {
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
            KillMidStep => {
                for _ in 0..20 {
                    let range = self.random.choice([..10, ..10, ..100]).unwrap();
                    let crash_after = self.random.u32(range);
                    self.step(crash_after);
                }
            }
            KillServer => self.deployment.on(host, SimulatedServer::kill),
            StopServer => {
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
            LoseRegion => self.deployment.lose_region(),
            CutAllPower => {
                for host in 0..hosts {
                    self.cut_power(host);
                }
                self.deployment.lose_region();
                self.events.count("power cuts");
            }
            FillDisk => {
                let is_full = self.random.u8(..3) == 0;
                self.deployment.servers[any].disk.state().is_full = is_full;
                self.events.add("full disks", is_full.into());
            }
            FailSync => self.deployment.servers[host].disk.state().fails_next_sync = true,
            PauseActor => match (self.random.usize(..ACTORS), after(self.random.u64(..500))) {
                (agent @ ..AGENTS, until) => self.servers_paused_until[host][agent] = until,
                (actor, until) => self.paused_until[actor] = until,
            },
            EndClient => {
                self.deployment.enter(self.host_of(client));
                match self.random.u8(..3) {
                    0 => self.clients[client].kill(),
                    1 => self.clients[client].leave(),
                    _ => self.subscribers[self.random.usize(..SUBSCRIBERS)].kill(),
                }
            }
            CutConnection => self
                .events
                .add("connections cut", self.network.state().cut().into()),
            StallConnection => {
                let until = after(self.random.choice([10, 100, 3000]).unwrap());
                self.events.add(
                    "connections stalled",
                    self.network.state().stall(until).into(),
                );
            }
            KillBroker | PauseBroker if self.brokers.is_empty() => {}
            KillBroker | PauseBroker => {
                let index = self.random.usize(..self.brokers.len());
                self.paused_until[ACTORS - BROKERS + index] =
                    after(self.random.choice([1, 100, 3000]).unwrap());
                if let KillBroker = fault {
                    self.brokers[index].kill();
                    self.events.count("brokers killed");
                }
            }
            SetClock if self.random.u8(..4) == 0 => {
                // Any time from 2001 to 2096.
                self.wall = self.random.u64(1_000_000_000..4_000_000_000) * 1000 * MILLISECOND;
                self.events.count("clocks set by years");
            }
            SetClock => {
                self.wall = self.wall + self.random.u64(..9000 * MILLISECOND) - 2000 * MILLISECOND
            }
            PauseMember => {
                // The agents wake one by one, so the sequencer may run before the member's
                // controller knows of a takeover.
                let until = after(self.random.choice([30, 150, 500]).unwrap());
                self.servers_paused_until[host] =
                    std::array::from_fn(|_| until + self.random.u64(..20 * MILLISECOND));
            }
            HandOver => {
                if let Some(server) = &mut self.deployment.servers[host].running {
                    *server.controller().handover_target().lock() = Some(any);
                }
            }
            CutHostPower => {
                self.cut_power(host);
                self.events.count("hosts lost");
            }
            WipeDisk if self.deployment.try_spend_journal_loss() => {
                self.kill_host(host);
                self.deployment.servers[host].disk.state().wipe();
                self.events.count("disks wiped");
            }
            GoOnWithout if self.deployment.try_spend_journal_loss() => {
                self.kill_host(host);
                self.deployment.go_on_without(host);
            }
            WipeDisk | GoOnWithout => {}
        }
        self.deployment.observe(&mut self.oracle, self.events);
    }
}
