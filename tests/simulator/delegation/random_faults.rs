//! Seeded runs of a group: lost and late messages, partitions, crashes, slow readers and other writers, and then calm.

use std::time::Duration;

use embarcadero::delegation::Outcome;
use embarcadero_delegation::machine::GroupConfig;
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

struct GroupSimulation<'a> {
    group: SimulatedGroup,
    random: Rng,
    /// A wire or a session that is left alone, so that what it has comes late.
    stuck: Option<GroupAction>,
    /// The log takes appends in one step of this many, so that chains are handed on with some still on their way.
    append_interval: u8,
    events: &'a mut EventCounts,
}

impl GroupSimulation<'_> {
    fn step(&mut self) {
        let Self {
            group,
            random,
            stuck,
            append_interval: sloth,
            ..
        } = self;
        let is_log_awake = random.u8(..*sloth) == 0;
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

    fn inject(&mut self, kind: u8) {
        let Self {
            group,
            random,
            stuck,
            events: tally,
            ..
        } = self;
        let member = random.usize(..group.members.len());
        match kind {
            0 | 1 => {
                let wire = group
                    .links
                    .values_mut()
                    .filter(|it| !it.is_empty())
                    .collect::<Vec<_>>();
                let lost = random
                    .choice(wire)
                    .and_then(|it| it.remove(random.usize(..it.len())));
                tally.add("messages lost", lost.is_some().into());
            }
            2 => {
                let sides = random.choice([1, 1, 2, 3]).unwrap();
                group
                    .members
                    .iter_mut()
                    .for_each(|node| node.side = random.u8(..sides));
                tally.add("partitions", (sides > 1).into());
            }
            3 => {
                group.crash(member, random.bool());
                tally.count("crashes");
            }
            4 => group.members[member].is_behind = random.u8(..3) == 0,
            5 => *stuck = random.choice(group.actions().collect::<Vec<_>>()),
            6 => {
                // Just as many as are on their way, so that whatever was built on those finds the length that it expects.
                let open = group
                    .sessions
                    .iter()
                    .filter(|it| !it.has_stopped && !it.waiting.is_empty());
                let count = random
                    .choice(open.collect::<Vec<_>>())
                    .map_or(1, |it| it.waiting.len());
                (0..count.min(20)).for_each(|_| group.stream.deposit());
            }
            7 if !group.sessions.is_empty() => {
                // Its member is told that the outcome is unknown, and what was on its way may still arrive.
                let index = group.sessions.len() - 1;
                let had_stopped = group.sessions[index].has_stopped;
                group.stop(index);
                group.sessions[index].has_stopped = had_stopped || random.bool();
                tally.count("sessions lost");
            }
            8 => group.members[member].is_cut_off_from_log = random.u8(..3) == 0,
            _ => group.pass(DEAD_AFTER.mul_f32(random.f32() * 1.5)),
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
        let kinds: Vec<_> = (0..10).filter(|_| self.random.u8(..3) > 0).collect();
        let [rarity, leisure] =
            [[30, 200, 1000], [20, 100, 300]].map(|it| self.random.choice(it).unwrap());
        for _ in 0..5000 {
            let member = self.random.usize(..self.group.members.len());
            if let Some(&kind) = self
                .random
                .choice(&kinds)
                .filter(|_| self.random.u32(..rarity) == 0)
            {
                self.inject(kind);
            } else if self.random.u32(..leisure) == 0 {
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

    /// First only as many members run as must endorse, and their intents must end. Then all do.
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

fn run(seed: u64, tally: &mut EventCounts) {
    let mut random = Rng::with_seed(seed);
    let members = random.usize(1..=5);
    let charter = GroupConfig {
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
    let mut group = SimulatedGroup::new(charter, stream);
    for member in (0..members).filter(|_| seed.is_multiple_of(4)) {
        group.members[member].costs =
            [(); 2].map(|()| DEAD_AFTER / random.choice([20, 500, 10_000]).unwrap());
        group.start(member, 0);
    }
    let mut storm = GroupSimulation {
        group,
        append_interval: random.choice([1, 20]).unwrap(),
        random,
        stuck: None,
        events: tally,
    };
    storm.run_with_faults();
    storm.check_progress();
    let GroupSimulation {
        group,
        events: tally,
        ..
    } = storm;
    group.audit();
    tally.add("appends refused", group.refusals);
    for outcome in group.ends.values() {
        tally.count(if let Outcome::Confirmed(_) = outcome {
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
