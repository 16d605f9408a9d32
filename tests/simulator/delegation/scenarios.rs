//! One scenario at a time, with four members, and everything happening in a fixed order.

use std::time::Duration;

use embarcadero::delegation::Outcome::{Confirmed, Reverted};
use embarcadero::{Key, StreamSeq};
use embarcadero_delegation::machine::{GroupConfig, GroupMessage};
use embarcadero_protocol::MonotonicTime;
use embarcadero_protocol::ranking::RankingRing;

use super::group::{DEAD_AFTER, GroupAction, SimulatedGroup};
use super::stream::{InFlightAppends, StreamModel};

const RANGE: u64 = 100;
/// The parts are the members' ranks in the first range. `NEW` leads the second.
const OLD: usize = 0;
const STAND_IN: usize = 1;
const NEW: usize = 2;
const SENDER: usize = 3;
const PARTS: [&str; 4] = ["old", "stand-in", "new", "sender"];

struct TracedGroup {
    group: SimulatedGroup,
    /// What has happened, as in "sender>old Delegate", "old appends" and "old reads".
    trace: Vec<String>,
    /// What would be traced with one of these endings does not happen for now.
    held: Vec<&'static str>,
}

impl TracedGroup {
    /// The stream is this many records short of the second range.
    fn new(endorsements: usize, short: u64) -> Self {
        let range = RANGE.try_into().unwrap();
        let casts = (0..).map(|it| PARTS.map(|part| format!("{part} {it}")).to_vec());
        let mut casts = casts.filter(|names| {
            let ring = RankingRing::new(names, range);
            ring.ranking(0) == [OLD, STAND_IN, NEW, SENDER] && ring.ranking(RANGE)[0] == NEW
        });
        let charter = GroupConfig {
            names: casts.next().unwrap(),
            range,
            endorsements,
            dead_after: DEAD_AFTER,
        };
        let mut stream = StreamModel::default();
        (short..RANGE).for_each(|_| stream.deposit());
        Self {
            group: SimulatedGroup::new(charter, stream),
            trace: Vec::new(),
            held: Vec::new(),
        }
    }

    fn describe(&self, action: GroupAction) -> String {
        match action {
            GroupAction::Deliver(from, to) => {
                let message = &self.group.links[&(from, to)][0];
                let text = format!("{message:?}");
                let kind = text.split(' ').next().unwrap();
                let detail = match message {
                    GroupMessage::Rejected { height, .. } => format!(" at {height}"),
                    GroupMessage::Heartbeat { intents, .. } => format!(" of {}", intents.len()),
                    _ => String::new(),
                };
                format!("{}>{} {kind}{detail}", PARTS[from], PARTS[to])
            }
            GroupAction::Decide(index) => {
                format!("{} appends", PARTS[self.group.sessions[index].member])
            }
            GroupAction::Read(member) => format!("{} reads", PARTS[member]),
        }
    }

    /// One thing happens, or else a moment passes.
    fn tick(&mut self) {
        let mut actions = self.group.actions().map(|it| (it, self.describe(it)));
        let next = actions.find(|(_, text)| !self.held.iter().any(|it| text.ends_with(it)));
        drop(actions);
        let Some((action, text)) = next else {
            return self.group.pass(Duration::from_micros(100));
        };
        self.trace.push(text);
        let member = self.group.act(action);
        self.group.step(member);
    }

    #[track_caller]
    fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        let deadline = self.group.now + 10 * DEAD_AFTER;
        while !holds(self) {
            assert!(
                self.group.now < deadline,
                "it never happens: {:#?}",
                self.trace
            );
            self.tick();
        }
    }

    /// Runs until this happens anew.
    #[track_caller]
    fn through(&mut self, event: &str) {
        let before = self.trace.len();
        self.until(|it| it.trace.len() > before && it.trace.last().unwrap() == event);
    }

    fn wait(&mut self, time: Duration) {
        let end = self.group.now + time;
        self.until(|it| it.group.now >= end);
    }

    fn pay(&mut self, member: usize) -> Key {
        self.group.submit(member, "-1 fine")
    }

    #[track_caller]
    fn finish(&mut self) {
        self.held.clear();
        self.until(|it| it.group.has_ended() && it.group.actions().next().is_none());
        self.group.audit();
    }

    fn count(&self, ending: &str) -> usize {
        self.trace.iter().filter(|it| it.ends_with(ending)).count()
    }

    #[track_caller]
    fn has_seen(&self, events: &[&str]) {
        let mut trace = self.trace.iter();
        for event in events {
            assert!(
                trace.any(|it| it == event),
                "no {event:?} in its place: {:#?}",
                self.trace
            );
        }
    }
}

#[test]
fn happy_path_and_then_silence() {
    let mut stage = TracedGroup::new(4, RANGE);
    let id = stage.pay(SENDER);
    stage.finish();
    assert_eq!(stage.group.ends[&id], Confirmed(StreamSeq(1)));
    stage.has_seen(&[
        "sender>old Delegate",
        "old>sender Accepted",
        "old>sender Assemble",
        "sender>old Assembled",
    ]);
    for endorser in ["stand-in", "new"] {
        let links = format!("old>{endorser} Links");
        let endorsed = format!("{endorser}>old Endorsed");
        stage.has_seen(&[
            "sender>old Assembled",
            &links,
            &endorsed,
            "old>sender Confirm",
        ]);
    }
    stage.has_seen(&[
        "old>sender Heartbeat of 1",
        "old>sender Confirm",
        "sender>old Granted",
        "old appends",
    ]);
    stage.trace.clear();
    stage.wait(3 * DEAD_AFTER);
    assert_eq!(stage.trace, [""; 0]);
}

#[test]
fn nothing_is_dispatched_without_each_endorsement_or_without_the_senders_word() {
    for lacking in ["new>old Endorsed", "Granted"] {
        let mut stage = TracedGroup::new(4, RANGE);
        stage.held.push(lacking);
        stage.pay(SENDER);
        stage.wait(3 * DEAD_AFTER);
        assert!(stage.group.sessions.is_empty());
        stage.finish();
    }
}

#[test]
fn records_of_all_senders_are_dispatched_before_the_first_is_committed() {
    let mut stage = TracedGroup::new(4, RANGE);
    stage.held.push("appends");
    (0..40).for_each(|it| _ = stage.pay(it % 4));
    stage.until(|it| {
        it.group
            .sessions
            .first()
            .is_some_and(|it| it.waiting.len() == 40)
    });
    stage.finish();
    assert_eq!((stage.group.refusals, stage.count("old appends")), (0, 40));
}

#[test]
fn intent_is_reverted_for_the_state_before_it_or_by_too_many_objections() {
    for (endorsements, odd) in [
        (4, Reverted("it is odd".into())),
        (3, Confirmed(StreamSeq(4))),
    ] {
        let mut stage = TracedGroup::new(endorsements, RANGE);
        let ids = ["-70 fine", "-70 fine", "-1 bad", "-1 odd", "-29 fine"]
            .map(|it| stage.group.submit(NEW, it));
        stage.finish();
        let overdraft = Reverted("the balance is 30".into());
        let bad = Reverted("it is bad".into());
        let ends = [
            Confirmed(StreamSeq(1)),
            overdraft,
            bad,
            odd,
            Confirmed(StreamSeq(5)),
        ];
        assert_eq!(ids.map(|id| stage.group.ends[&id].clone()), ends);
    }
}

#[test]
fn switchover_flushes_what_is_dispatched_returns_the_rest_and_hands_the_state_on() {
    let mut stage = TracedGroup::new(4, 1);
    stage.held.push("old appends");
    let dispatched = [SENDER, STAND_IN, SENDER].map(|it| stage.pay(it));
    stage.until(|it| {
        it.group
            .sessions
            .first()
            .is_some_and(|it| it.waiting.len() == 3)
    });
    stage.held.push("old>sender Assemble");
    let returned = stage.pay(SENDER);
    stage.through("sender>old Delegate");
    stage.group.act(GroupAction::Decide(0));
    stage.until(|it| it.count("old reads") == 1);
    stage.held.pop();
    stage.through("sender>new Granted");
    stage.has_seen(&["old>new HandOn", "new>sender Assemble"]);
    stage.has_seen(&["old>sender Returned"]);
    stage.wait(DEAD_AFTER / 4);
    assert_eq!(
        stage.group.sessions.len(),
        1,
        "the new one has not waited for the flush"
    );
    stage.finish();
    assert!(
        dispatched
            .iter()
            .all(|id| matches!(stage.group.ends[id], Confirmed(StreamSeq(100..=102))))
    );
    assert_eq!(stage.group.ends[&returned], Confirmed(StreamSeq(103)));
    let counts = ["old appends", "new appends", "new>sender Assemble"].map(|it| stage.count(it));
    assert_eq!((counts, stage.group.refusals), ([2, 1, 1], 0));
}

/// The second range begins, unknown to this member, once the old coordinator has an intent that waits for its sender's word.
fn switch_over_without(laggard: usize) -> TracedGroup {
    let mut stage = TracedGroup::new(4, 1);
    stage.held.push("old>sender Confirm");
    stage.pay(SENDER);
    stage.until(|it| it.count("Endorsed") >= 4 && it.group.actions().count() == 1);
    stage.group.members[laggard].is_behind = true;
    stage.group.stream.deposit();
    stage.until(|it| it.count("reads") == 3);
    stage.held.clear();
    stage
}

fn catch_up_and_finish(mut stage: TracedGroup, laggard: usize) {
    stage.group.members[laggard].is_behind = false;
    stage.finish();
    assert_eq!((stage.count("new appends"), stage.group.refusals), (1, 0));
}

#[test]
fn new_coordinator_that_is_behind_rejects_with_its_height_until_it_catches_up() {
    let mut stage = switch_over_without(NEW);
    (0..3).for_each(|_| stage.through("new>sender Rejected at 99"));
    catch_up_and_finish(stage, NEW);
}

#[test]
fn old_coordinator_that_is_behind_cannot_dispatch() {
    let mut stage = switch_over_without(OLD);
    stage.through("sender>new Assembled");
    stage.has_seen(&["old>sender Confirm"]);
    stage.wait(2 * DEAD_AFTER);
    assert_eq!(stage.count("sender>old Granted"), 0);
    catch_up_and_finish(stage, OLD);
}

#[test]
fn sender_that_is_behind_is_rejected_with_the_height_and_waits_for_it() {
    let mut stage = TracedGroup::new(4, 1);
    stage.group.members[SENDER].is_behind = true;
    stage.group.stream.deposit();
    stage.until(|it| it.count("reads") == 3);
    stage.pay(SENDER);
    stage.wait(3 * DEAD_AFTER);
    assert_eq!(
        stage.trace[3..],
        ["sender>old Delegate", "old>sender Rejected at 100"]
    );
    catch_up_and_finish(stage, SENDER);
}

/// Every point of the happy path, which includes those before and after the sender gives its word, and those before and
/// after the coordinator dispatches. Neither stores anything there.
#[test]
fn sender_or_coordinator_restarts_at_each_point() {
    let mut model = TracedGroup::new(4, RANGE);
    model.pay(SENDER);
    model.finish();
    model.has_seen(&[
        "old>sender Confirm",
        "sender>old Granted",
        "old appends",
        "old reads",
        "sender reads",
    ]);
    for point in 0..=model.trace.len() {
        for (member, have_left) in [(SENDER, true), (OLD, true), (OLD, false)] {
            let mut stage = TracedGroup::new(4, RANGE);
            let id = stage.pay(SENDER);
            stage.until(|it| it.trace.len() == point);
            stage.group.crash(member, have_left);
            stage.group.start(member, 0);
            stage.finish();
            assert_eq!(
                stage.group.ends[&id],
                Confirmed(StreamSeq(1)),
                "{:#?}",
                stage.trace
            );
        }
    }
}

#[test]
fn sender_denies_a_coordinator_that_it_has_left() {
    let mut stage = TracedGroup::new(2, RANGE);
    stage.held.extend([
        "old>sender Confirm",
        "stand-in appends",
        "old>stand-in Heartbeat of 0",
        "old>new Heartbeat of 0",
    ]);
    stage.pay(SENDER);
    stage.through("sender>old Endorsed");
    stage.until(|it| it.count("sender>stand-in Granted") == 1);
    stage.held.remove(0);
    stage.through("sender>old Denied");
    stage.finish();
}

#[test]
fn next_ranked_member_stands_in_until_the_preferred_one_returns() {
    for last_word in [
        "sender>old Delegate",
        "sender>old Assembled",
        "sender>old Granted",
    ] {
        let mut stage = TracedGroup::new(3, RANGE);
        stage.pay(SENDER);
        stage.through(last_word);
        stage.group.crash(OLD, false);
        stage.finish();
        assert_eq!(stage.count("stand-in appends"), 1);

        stage.group.start(OLD, 0);
        stage.wait(DEAD_AFTER);
        stage.trace.clear();
        stage.pay(SENDER);
        stage.finish();
        stage.pay(SENDER);
        stage.finish();
        stage.has_seen(&[
            "sender>stand-in Delegate",
            "stand-in>old Heartbeat of 0",
            "old>sender Heartbeat of 0",
            "sender>old Delegate",
            "old appends",
        ]);
        assert_eq!(stage.group.refusals, 0);
    }
}

#[test]
fn intent_that_the_heartbeats_leave_out_is_delegated_again() {
    let mut stage = TracedGroup::new(4, RANGE);
    stage.pay(SENDER);
    stage.through("old>sender Accepted");
    stage.group.crash(OLD, false);
    stage.group.links.clear();
    stage.group.start(OLD, 0);
    stage.held.push("appends");
    stage.pay(NEW);
    stage.through("old>sender Heartbeat of 1");
    stage.has_seen(&[
        "old>sender Accepted",
        "old>sender Heartbeat of 0",
        "sender>old Delegate",
    ]);
    stage.wait(3 * DEAD_AFTER);
    assert_eq!(
        stage.count("sender>old Delegate"),
        2,
        "one that is listed is left alone"
    );
    stage.finish();
}

#[test]
fn two_coordinators_in_a_partition_keep_the_log_right_and_one_remains_when_it_heals() {
    let mut stage = TracedGroup::new(2, RANGE);
    for it in [STAND_IN, SENDER].into_iter() {
        stage.group.members[it].side = 1;
    }
    stage.group.submit(SENDER, "0 fine");
    stage.finish();
    stage.held.push("appends");
    // Each alone can be paid, and not both.
    let ids = [NEW, SENDER].map(|it| stage.group.submit(it, "-60 fine"));
    stage.until(|it| {
        it.group
            .sessions
            .iter()
            .filter(|it| !it.waiting.is_empty())
            .count()
            == 2
    });
    stage.finish();
    assert_eq!(stage.group.refusals, 1);
    let ends = [
        Reverted("the balance is 40".into()),
        Confirmed(StreamSeq(2)),
    ];
    assert_eq!(ids.map(|id| stage.group.ends[&id].clone()), ends);

    stage.held.push("Granted");
    for it in [NEW, SENDER].into_iter() {
        _ = stage.pay(it)
    }
    stage.trace.clear();
    stage.until(|it| it.count("Confirm") == 2);
    stage.group.links.clear();
    stage.group.members.iter_mut().for_each(|it| it.side = 0);
    stage.trace.clear();
    stage.finish();
    stage.has_seen(&["old>stand-in Heartbeat of 0", "stand-in>sender Returned"]);
    assert_eq!(
        (stage.count("old appends"), stage.count("stand-in appends")),
        (2, 0)
    );
}

#[test]
fn slow_functions_slow_the_group_down_and_no_more() {
    let cases = [
        ([0, 200], 300),
        ([500, 0], 300),
        ([10_000, 0], 12),
        ([30_000, 30_000], 4),
    ];
    for (microseconds, count) in cases {
        for slow in [&[SENDER][..], &[OLD], &[OLD, STAND_IN, NEW, SENDER]] {
            let mut stage = TracedGroup::new(4, RANGE);
            for &member in slow {
                stage.group.members[member].costs = microseconds.map(Duration::from_micros);
                stage.group.start(member, 0);
            }
            (0..count).for_each(|it| _ = stage.group.submit([OLD, SENDER][it % 2], "1 fine"));
            let work = Duration::from_micros(microseconds.iter().sum()) * count as u32;
            (1..=count).for_each(|ended| stage.until(|it| it.group.ends.len() >= ended));
            stage.finish();
            assert!(
                stage.group.now.since(MonotonicTime(0)) < 4 * work,
                "{microseconds:?} for {slow:?}: {:?}",
                stage.group.now
            );
        }
    }
}

#[test]
fn split_vote_that_waits_for_a_member_which_is_down_is_a_revert() {
    let mut stage = TracedGroup::new(3, RANGE);
    stage.group.crash(STAND_IN, false);
    let ids = ["-1 odd", "-1 fine"].map(|it| stage.group.submit(NEW, it));
    stage.finish();
    assert_eq!(
        ids.map(|id| stage.group.ends[&id].clone()),
        [Reverted("it is odd".into()), Confirmed(StreamSeq(2))]
    );
}

#[test]
fn coordinator_that_cannot_append_or_cannot_read_resigns() {
    for is_gagged in [true, false] {
        let mut stage = TracedGroup::new(2, RANGE);
        (
            stage.group.members[OLD].is_cut_off_from_log,
            stage.group.members[OLD].is_behind,
        ) = (is_gagged, !is_gagged);
        stage.group.stream.deposit();
        stage.wait(DEAD_AFTER);
        stage.pay(SENDER);
        stage.finish();
        stage.has_seen(&[
            "old>sender Resigned",
            "sender>stand-in Delegate",
            "stand-in appends",
        ]);
        assert!(stage.group.now.since(MonotonicTime(0)) < 3 * DEAD_AFTER);
    }
}

#[test]
fn coordinator_whose_appends_are_refused_resigns_as_soon_each_time() {
    let mut stage = TracedGroup::new(2, RANGE);
    stage.group.members[OLD].is_cut_off_from_log = true;
    for round in 1..=4 {
        let deadline = stage.group.now + 2 * DEAD_AFTER;
        stage.pay(SENDER);
        while !stage.group.has_ended() {
            stage.tick();
            let is_refused = |it: &InFlightAppends| it.member == OLD && !it.has_stopped;
            stage
                .group
                .sessions
                .iter()
                .position(is_refused)
                .inspect(|&it| stage.group.stop(it));
            assert!(stage.group.now < deadline, "round {round} takes too long");
        }
        stage.wait(6 * DEAD_AFTER);
        assert_eq!(stage.count("old>sender Resigned"), round);
    }
}
