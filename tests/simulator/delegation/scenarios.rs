//! One scenario at a time, with four members, and everything happening in a fixed order.

use std::time::Duration;

use embarcadero::delegation::Outcome::{Confirmed, Reverted};
use embarcadero::{Key, StreamSeq};
use embarcadero_delegation::machine::{DelegationGroupConfig, DelegationMessage};
use embarcadero_protocol::MonotonicTime;
use embarcadero_protocol::ranking::MemberRankingRing;

use super::group::{DEAD_AFTER, GroupAction, SimulatedGroup};
use super::stream::{InFlightAppends, StreamModel};

const RANGE: u64 = 100;
/// These roles are the members' ranks in the first range. `NEW` leads the second range.
const OLD: usize = 0;
const STAND_IN: usize = 1;
const NEW: usize = 2;
const SENDER: usize = 3;
const ROLES: [&str; 4] = ["old", "stand-in", "new", "sender"];

struct TracedGroup {
    group: SimulatedGroup,
    /// The trace of events, such as "sender>old Delegate", "old appends" and "old reads".
    trace: Vec<String>,
    /// An event whose trace has one of these endings is held back for now.
    held: Vec<&'static str>,
}

impl TracedGroup {
    /// Starts a group whose stream is this many records short of the second range.
    fn new(endorsements: usize, short: u64) -> Self {
        let range = RANGE.try_into().unwrap();
        let casts = (0..).map(|it| ROLES.map(|part| format!("{part} {it}")).to_vec());
        let mut casts = casts.filter(|names| {
            let ring = MemberRankingRing::new(names, range);
            ring.ranking(0) == [OLD, STAND_IN, NEW, SENDER] && ring.ranking(RANGE)[0] == NEW
        });
        let config = DelegationGroupConfig {
            names: casts.next().unwrap(),
            range,
            endorsements,
            dead_after: DEAD_AFTER,
        };
        let mut stream = StreamModel::default();
        for _ in short..RANGE {
            stream.deposit();
        }
        Self {
            group: SimulatedGroup::new(config, stream),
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
                    DelegationMessage::Rejected { height, .. } => format!(" at {height}"),
                    DelegationMessage::Heartbeat { intents, .. } => {
                        format!(" of {}", intents.len())
                    }
                    _ => String::new(),
                };
                format!("{}>{} {kind}{detail}", ROLES[from], ROLES[to])
            }
            GroupAction::Decide(index) => {
                format!("{} appends", ROLES[self.group.sessions[index].member])
            }
            GroupAction::Read(member) => format!("{} reads", ROLES[member]),
        }
    }

    /// Performs one action, or else lets a moment pass.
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

    /// Runs until this event is traced again.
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
    let mut traced = TracedGroup::new(4, RANGE);
    let id = traced.pay(SENDER);
    traced.finish();
    assert_eq!(traced.group.ends[&id], Confirmed(StreamSeq(1)));
    traced.has_seen(&[
        "sender>old Delegate",
        "old>sender Accepted",
        "old>sender Assemble",
        "sender>old Assembled",
    ]);
    for endorser in ["stand-in", "new"] {
        let links = format!("old>{endorser} Links");
        let endorsed = format!("{endorser}>old Endorsed");
        traced.has_seen(&[
            "sender>old Assembled",
            &links,
            &endorsed,
            "old>sender Confirm",
        ]);
    }
    traced.has_seen(&[
        "old>sender Heartbeat of 1",
        "old>sender Confirm",
        "sender>old Granted",
        "old appends",
    ]);
    traced.trace.clear();
    traced.wait(3 * DEAD_AFTER);
    assert_eq!(traced.trace, [""; 0]);
}

#[test]
fn nothing_is_dispatched_without_each_endorsement_or_without_the_senders_approval() {
    for lacking in ["new>old Endorsed", "Granted"] {
        let mut traced = TracedGroup::new(4, RANGE);
        traced.held.push(lacking);
        traced.pay(SENDER);
        traced.wait(3 * DEAD_AFTER);
        assert!(traced.group.sessions.is_empty());
        traced.finish();
    }
}

#[test]
fn records_of_all_senders_are_dispatched_before_the_first_is_committed() {
    let mut traced = TracedGroup::new(4, RANGE);
    traced.held.push("appends");
    for it in 0..40 {
        traced.pay(it % 4);
    }
    traced.until(|it| {
        it.group
            .sessions
            .first()
            .is_some_and(|it| it.waiting.len() == 40)
    });
    traced.finish();
    assert_eq!(
        (traced.group.refusals, traced.count("old appends")),
        (0, 40)
    );
}

#[test]
fn intent_is_reverted_for_the_state_before_it_or_by_too_many_objections() {
    for (endorsements, odd) in [
        (4, Reverted("it is odd".into())),
        (3, Confirmed(StreamSeq(4))),
    ] {
        let mut traced = TracedGroup::new(endorsements, RANGE);
        let ids = ["-70 fine", "-70 fine", "-1 bad", "-1 odd", "-29 fine"]
            .map(|it| traced.group.submit(NEW, it));
        traced.finish();
        let overdraft = Reverted("the balance is 30".into());
        let bad = Reverted("it is bad".into());
        let ends = [
            Confirmed(StreamSeq(1)),
            overdraft,
            bad,
            odd,
            Confirmed(StreamSeq(5)),
        ];
        assert_eq!(ids.map(|id| traced.group.ends[&id].clone()), ends);
    }
}

#[test]
fn switchover_flushes_what_is_dispatched_returns_the_rest_and_hands_the_state_on() {
    let mut traced = TracedGroup::new(4, 1);
    traced.held.push("old appends");
    let dispatched = [SENDER, STAND_IN, SENDER].map(|it| traced.pay(it));
    traced.until(|it| {
        it.group
            .sessions
            .first()
            .is_some_and(|it| it.waiting.len() == 3)
    });
    traced.held.push("old>sender Assemble");
    let returned = traced.pay(SENDER);
    traced.through("sender>old Delegate");
    traced.group.act(GroupAction::Decide(0));
    traced.until(|it| it.count("old reads") == 1);
    traced.held.pop();
    traced.through("sender>new Granted");
    traced.has_seen(&["old>new HandOn", "new>sender Assemble"]);
    traced.has_seen(&["old>sender Returned"]);
    traced.wait(DEAD_AFTER / 4);
    assert_eq!(
        traced.group.sessions.len(),
        1,
        "the new one has not waited for the flush"
    );
    traced.finish();
    assert!(
        dispatched
            .iter()
            .all(|id| matches!(traced.group.ends[id], Confirmed(StreamSeq(100..=102))))
    );
    assert_eq!(traced.group.ends[&returned], Confirmed(StreamSeq(103)));
    let counts = ["old appends", "new appends", "new>sender Assemble"].map(|it| traced.count(it));
    assert_eq!((counts, traced.group.refusals), ([2, 1, 1], 0));
}

/// Begins the second range, unknown to `laggard`, once the old coordinator has an intent that waits
/// for its sender's approval.
fn switch_over_without(laggard: usize) -> TracedGroup {
    let mut traced = TracedGroup::new(4, 1);
    traced.held.push("old>sender Confirm");
    traced.pay(SENDER);
    traced.until(|it| it.count("Endorsed") >= 4 && it.group.actions().count() == 1);
    traced.group.members[laggard].is_behind = true;
    traced.group.stream.deposit();
    traced.until(|it| it.count("reads") == 3);
    traced.held.clear();
    traced
}

fn catch_up_and_finish(mut traced: TracedGroup, laggard: usize) {
    traced.group.members[laggard].is_behind = false;
    traced.finish();
    assert_eq!((traced.count("new appends"), traced.group.refusals), (1, 0));
}

#[test]
fn new_coordinator_that_is_behind_rejects_with_its_height_until_it_catches_up() {
    let mut traced = switch_over_without(NEW);
    for _ in 0..3 {
        traced.through("new>sender Rejected at 99");
    }
    catch_up_and_finish(traced, NEW);
}

#[test]
fn old_coordinator_that_is_behind_cannot_dispatch() {
    let mut traced = switch_over_without(OLD);
    traced.through("sender>new Assembled");
    traced.has_seen(&["old>sender Confirm"]);
    traced.wait(2 * DEAD_AFTER);
    assert_eq!(traced.count("sender>old Granted"), 0);
    catch_up_and_finish(traced, OLD);
}

#[test]
fn sender_that_is_behind_is_rejected_with_the_height_and_waits_for_it() {
    let mut traced = TracedGroup::new(4, 1);
    traced.group.members[SENDER].is_behind = true;
    traced.group.stream.deposit();
    traced.until(|it| it.count("reads") == 3);
    traced.pay(SENDER);
    traced.wait(3 * DEAD_AFTER);
    assert_eq!(
        traced.trace[3..],
        ["sender>old Delegate", "old>sender Rejected at 100"]
    );
    catch_up_and_finish(traced, SENDER);
}

/// Restarts at every point of the happy path, including before and after the sender approves, and
/// before and after the coordinator dispatches. Neither member stores anything at those points.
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
            let mut traced = TracedGroup::new(4, RANGE);
            let id = traced.pay(SENDER);
            traced.until(|it| it.trace.len() == point);
            traced.group.crash(member, have_left);
            traced.group.start(member, 0);
            traced.finish();
            assert_eq!(
                traced.group.ends[&id],
                Confirmed(StreamSeq(1)),
                "{:#?}",
                traced.trace
            );
        }
    }
}

#[test]
fn sender_denies_a_coordinator_that_it_has_left() {
    let mut traced = TracedGroup::new(2, RANGE);
    traced.held.extend([
        "old>sender Confirm",
        "stand-in appends",
        "old>stand-in Heartbeat of 0",
        "old>new Heartbeat of 0",
    ]);
    traced.pay(SENDER);
    traced.through("sender>old Endorsed");
    traced.until(|it| it.count("sender>stand-in Granted") == 1);
    traced.held.remove(0);
    traced.through("sender>old Denied");
    traced.finish();
}

#[test]
fn next_ranked_member_stands_in_until_the_preferred_one_returns() {
    for last_word in [
        "sender>old Delegate",
        "sender>old Assembled",
        "sender>old Granted",
    ] {
        let mut traced = TracedGroup::new(3, RANGE);
        traced.pay(SENDER);
        traced.through(last_word);
        traced.group.crash(OLD, false);
        traced.finish();
        assert_eq!(traced.count("stand-in appends"), 1);

        traced.group.start(OLD, 0);
        traced.wait(DEAD_AFTER);
        traced.trace.clear();
        traced.pay(SENDER);
        traced.finish();
        traced.pay(SENDER);
        traced.finish();
        traced.has_seen(&[
            "sender>stand-in Delegate",
            "stand-in>old Heartbeat of 0",
            "old>sender Heartbeat of 0",
            "sender>old Delegate",
            "old appends",
        ]);
        assert_eq!(traced.group.refusals, 0);
    }
}

#[test]
fn intent_that_the_heartbeats_leave_out_is_delegated_again() {
    let mut traced = TracedGroup::new(4, RANGE);
    traced.pay(SENDER);
    traced.through("old>sender Accepted");
    traced.group.crash(OLD, false);
    traced.group.links.clear();
    traced.group.start(OLD, 0);
    traced.held.push("appends");
    traced.pay(NEW);
    traced.through("old>sender Heartbeat of 1");
    traced.has_seen(&[
        "old>sender Accepted",
        "old>sender Heartbeat of 0",
        "sender>old Delegate",
    ]);
    traced.wait(3 * DEAD_AFTER);
    assert_eq!(
        traced.count("sender>old Delegate"),
        2,
        "one that is listed is left alone"
    );
    traced.finish();
}

#[test]
fn two_coordinators_in_a_partition_keep_the_log_right_and_one_remains_when_it_heals() {
    let mut traced = TracedGroup::new(2, RANGE);
    for it in [STAND_IN, SENDER].into_iter() {
        traced.group.members[it].side = 1;
    }
    traced.group.submit(SENDER, "0 fine");
    traced.finish();
    traced.held.push("appends");
    // The account can pay either intent, but not both.
    let ids = [NEW, SENDER].map(|it| traced.group.submit(it, "-60 fine"));
    traced.until(|it| {
        it.group
            .sessions
            .iter()
            .filter(|it| !it.waiting.is_empty())
            .count()
            == 2
    });
    traced.finish();
    assert_eq!(traced.group.refusals, 1);
    let ends = [
        Reverted("the balance is 40".into()),
        Confirmed(StreamSeq(2)),
    ];
    assert_eq!(ids.map(|id| traced.group.ends[&id].clone()), ends);

    traced.held.push("Granted");
    for it in [NEW, SENDER].into_iter() {
        _ = traced.pay(it)
    }
    traced.trace.clear();
    traced.until(|it| it.count("Confirm") == 2);
    traced.group.links.clear();
    for it in &mut traced.group.members {
        it.side = 0;
    }
    traced.trace.clear();
    traced.finish();
    traced.has_seen(&["old>stand-in Heartbeat of 0", "stand-in>sender Returned"]);
    assert_eq!(
        (
            traced.count("old appends"),
            traced.count("stand-in appends")
        ),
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
            let mut traced = TracedGroup::new(4, RANGE);
            for &member in slow {
                traced.group.members[member].costs = microseconds.map(Duration::from_micros);
                traced.group.start(member, 0);
            }
            for it in 0..count {
                traced.group.submit([OLD, SENDER][it % 2], "1 fine");
            }
            let work = Duration::from_micros(microseconds.iter().sum()) * count as u32;
            for ended in 1..=count {
                traced.until(|it| it.group.ends.len() >= ended);
            }
            traced.finish();
            assert!(
                traced.group.now.since(MonotonicTime(0)) < 4 * work,
                "{microseconds:?} for {slow:?}: {:?}",
                traced.group.now
            );
        }
    }
}

#[test]
fn split_vote_that_waits_for_a_member_which_is_down_is_a_revert() {
    let mut traced = TracedGroup::new(3, RANGE);
    traced.group.crash(STAND_IN, false);
    let ids = ["-1 odd", "-1 fine"].map(|it| traced.group.submit(NEW, it));
    traced.finish();
    assert_eq!(
        ids.map(|id| traced.group.ends[&id].clone()),
        [Reverted("it is odd".into()), Confirmed(StreamSeq(2))]
    );
}

#[test]
fn coordinator_that_cannot_append_or_cannot_read_resigns() {
    for is_gagged in [true, false] {
        let mut traced = TracedGroup::new(2, RANGE);
        traced.group.members[OLD].is_cut_off_from_log = is_gagged;
        traced.group.members[OLD].is_behind = !is_gagged;
        traced.group.stream.deposit();
        traced.wait(DEAD_AFTER);
        traced.pay(SENDER);
        traced.finish();
        traced.has_seen(&[
            "old>sender Resigned",
            "sender>stand-in Delegate",
            "stand-in appends",
        ]);
        assert!(traced.group.now.since(MonotonicTime(0)) < 3 * DEAD_AFTER);
    }
}

#[test]
fn coordinator_whose_appends_are_refused_resigns_as_soon_each_time() {
    let mut traced = TracedGroup::new(2, RANGE);
    traced.group.members[OLD].is_cut_off_from_log = true;
    for round in 1..=4 {
        let deadline = traced.group.now + 2 * DEAD_AFTER;
        traced.pay(SENDER);
        while !traced.group.has_ended() {
            traced.tick();
            let is_refused = |it: &InFlightAppends| it.member == OLD && !it.has_stopped;
            traced
                .group
                .sessions
                .iter()
                .position(is_refused)
                .inspect(|&it| traced.group.stop(it));
            assert!(traced.group.now < deadline, "round {round} takes too long");
        }
        traced.wait(6 * DEAD_AFTER);
        assert_eq!(traced.count("old>sender Resigned"), round);
    }
}
