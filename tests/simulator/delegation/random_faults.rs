//! Seeded simulations of a group, with lost and late messages, partitions, crashes, slow readers
//! and other writers, and then a phase without faults.

use std::time::Duration;

use embarcadero::delegation::Outcome;
use embarcadero_delegation::machine::DelegationGroupConfig;
use fastrand::Rng;

use super::group::{DEAD_AFTER, GroupAction, SimulatedGroup};
use super::stream::StreamModel;
use crate::EventCounts;

const EXPECTED_EVENTS: &[&str] = &[
    "appends refused",
    "crashes",
    "intents confirmed",
    "intents reverted",
    "messages lost",
    "partitions",
    "sessions lost",
];

#[derive(Clone, Copy)]
enum GroupFault {
    LoseMessage,
    Partition,
    Crash,
    SlowReader,
    HoldBack,
    OutsideDeposit,
    LoseSession,
    CutOffFromLog,
    PassTime,
}

/// A fault that is listed twice is twice as likely.
const FAULTS: [GroupFault; 10] = [
    GroupFault::LoseMessage,
    GroupFault::LoseMessage,
    GroupFault::Partition,
    GroupFault::Crash,
    GroupFault::SlowReader,
    GroupFault::HoldBack,
    GroupFault::OutsideDeposit,
    GroupFault::LoseSession,
    GroupFault::CutOffFromLog,
    GroupFault::PassTime,
];

struct GroupSimulation<'a> {
    group: SimulatedGroup,
    random: Rng,
    /// A link or a session that is never stepped, so that its messages or appends come late.
    stuck: Option<GroupAction>,
    /// The log takes appends once in this many steps, so that coordinators hand over with appends
    /// still in flight.
    append_interval: u8,
    events: &'a mut EventCounts,
}

impl GroupSimulation<'_> {
    fn step(&mut self) {
        let Self {
            group,
            random,
            stuck,
            append_interval,
            ..
        } = self;
        let is_log_awake = random.u8(..*append_interval) == 0;
        let may_happen = |it: &GroupAction| {
            Some(it) != stuck.as_ref() && (is_log_awake || !matches!(it, GroupAction::Decide(_)))
        };
        let actions: Vec<_> = group.actions().filter(may_happen).collect();
        match random.choice(actions).filter(|_| random.u8(..50) > 0) {
            Some(action) => {
                let member = group.act(action);
                // A member may learn several things between two steps.
                if random.u8(..4) > 0 {
                    group.step(member);
                }
            }
            None => group.pass(Duration::from_micros(random.u64(..2000))),
        }
    }

    fn inject(&mut self, kind: GroupFault) {
        let Self {
            group,
            random,
            stuck,
            events,
            ..
        } = self;
        let member = random.usize(..group.members.len());
        match kind {
            GroupFault::LoseMessage => {
                let link = group
                    .links
                    .values_mut()
                    .filter(|it| !it.is_empty())
                    .collect::<Vec<_>>();
                let lost = random
                    .choice(link)
                    .and_then(|it| it.remove(random.usize(..it.len())));
                events.add("messages lost", lost.is_some().into());
            }
            GroupFault::Partition => {
                let sides = random.choice([1, 1, 2, 3]).unwrap();
                for node in &mut group.members {
                    node.side = random.u8(..sides);
                }
                events.add("partitions", (sides > 1).into());
            }
            GroupFault::Crash => {
                group.crash(member, random.bool());
                events.count("crashes");
            }
            GroupFault::SlowReader => group.members[member].is_behind = random.u8(..3) == 0,
            GroupFault::HoldBack => *stuck = random.choice(group.actions().collect::<Vec<_>>()),
            GroupFault::OutsideDeposit => {
                // Deposit as many records as are in flight, so that a record built on those finds
                // the length that it expects.
                let open = group
                    .sessions
                    .iter()
                    .filter(|it| !it.has_stopped && !it.waiting.is_empty());
                let count = random
                    .choice(open.collect::<Vec<_>>())
                    .map_or(1, |it| it.waiting.len());
                for _ in 0..count.min(20) {
                    group.stream.deposit();
                }
            }
            GroupFault::LoseSession if !group.sessions.is_empty() => {
                // The session's member is told that the outcome is unknown, and the appends in
                // flight may still arrive.
                let index = group.sessions.len() - 1;
                let had_stopped = group.sessions[index].has_stopped;
                group.stop(index);
                group.sessions[index].has_stopped = had_stopped || random.bool();
                events.count("sessions lost");
            }
            GroupFault::CutOffFromLog => {
                group.members[member].is_cut_off_from_log = random.u8(..3) == 0
            }
            GroupFault::PassTime | GroupFault::LoseSession => {
                group.pass(DEAD_AFTER.mul_f32(random.f32() * 1.5))
            }
        }
    }

    fn restart(&mut self, member: usize) {
        if self.group.members[member].machine.is_none() {
            self.group.start(
                member,
                self.random.u64(..=self.group.stream.records.len() as u64),
            );
        }
    }

    fn run_with_faults(&mut self) {
        let kinds: Vec<_> = FAULTS
            .into_iter()
            .filter(|_| self.random.u8(..3) > 0)
            .collect();
        let [rarity, submit_interval] =
            [[30, 200, 1000], [20, 100, 300]].map(|it| self.random.choice(it).unwrap());
        for _ in 0..5000 {
            let member = self.random.usize(..self.group.members.len());
            if let Some(&kind) = self
                .random
                .choice(&kinds)
                .filter(|_| self.random.u32(..rarity) == 0)
            {
                self.inject(kind);
            } else if self.random.u32(..submit_interval) == 0 {
                self.restart(member);
                for _ in 0..self.random.u8(1..6) {
                    let note = self
                        .random
                        .choice(
                            ["bad", "odd"]
                                .iter()
                                .chain(&["fine"; 18])
                                .collect::<Vec<_>>(),
                        )
                        .unwrap();
                    self.group
                        .submit(member, &format!("{} {note}", self.random.i8(-60..50)));
                }
            }
            self.step();
        }
    }

    /// Checks that every intent ends, first with only as many members as must endorse, and then
    /// with all.
    fn check_progress(&mut self) {
        self.stuck = None;
        self.append_interval = self.append_interval.min(3);
        let mut members: Vec<_> = (0..self.group.members.len()).collect();
        self.random.shuffle(&mut members);
        let (quorum, others) = members.split_at(self.group.config.endorsements);
        for &member in others.iter() {
            self.group.crash(member, false);
        }
        for member in quorum.iter().chain(others) {
            let node = &mut self.group.members[*member];
            node.side = 0;
            node.is_behind = false;
            node.is_cut_off_from_log = false;
        }
        for wave in [quorum, others] {
            for &member in wave.iter() {
                self.restart(member);
            }
            let deadline = self.group.now + 2000 * DEAD_AFTER;
            let is_at_rest = |group: &SimulatedGroup| {
                let mut machines = group.members.iter().flat_map(|it| &it.machine);
                group.is_still()
                    && (wave == quorum || group.has_ended())
                    && machines.all(|it| it.next_step_in().is_none())
            };
            while !is_at_rest(&self.group) {
                assert!(
                    self.group.now < deadline,
                    "no progress: intents are pending, or members busy"
                );
                self.step();
            }
        }
    }
}

fn run(seed: u64, events: &mut EventCounts) {
    let mut random = Rng::with_seed(seed);
    let members = random.usize(1..=5);
    let config = DelegationGroupConfig {
        names: (0..members).map(|it| format!("{seed}/{it}")).collect(),
        range: random.choice([3, 20, 1000]).unwrap().try_into().unwrap(),
        endorsements: if random.bool() {
            members
        } else {
            random.usize(1..=members)
        },
        dead_after: DEAD_AFTER,
    };
    let mut stream = StreamModel::default();
    stream.forgets_keys = random.u8(..4) == 0;
    let mut group = SimulatedGroup::new(config, stream);
    for member in (0..members).filter(|_| seed.is_multiple_of(4)) {
        group.members[member].costs =
            [(); 2].map(|()| DEAD_AFTER / random.choice([20, 500, 10_000]).unwrap());
        group.start(member, 0);
    }
    let mut simulation = GroupSimulation {
        group,
        append_interval: random.choice([1, 20]).unwrap(),
        random,
        stuck: None,
        events,
    };
    simulation.run_with_faults();
    simulation.check_progress();
    let GroupSimulation { group, events, .. } = simulation;
    group.audit();
    events.add("appends refused", group.refusals);
    for outcome in group.ends.values() {
        events.count(if let Outcome::Confirmed(_) = outcome {
            "intents confirmed"
        } else {
            "intents reverted"
        });
    }
}

#[test]
fn every_intent_ends_once_on_the_state_before_it_through_every_fault() {
    crate::check(run, 150, &[EXPECTED_EVENTS]);
}
