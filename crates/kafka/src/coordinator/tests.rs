use embarcadero_protocol::CursorOwner;

use super::group::INITIAL_DELAY;
use super::*;
use crate::server_call::ConsumerGroupReply;

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(30);

/// A coordinator with one group, a clock, and a log for the saved states.
#[derive(Default)]
struct Fixture {
    coordinator: Coordinator,
    now: MonotonicTime,
    saved: BTreeMap<KafkaGroupId, Vec<u8>>,
}

fn group_id() -> KafkaGroupId {
    KafkaGroupId {
        owner: CursorOwner::Shared,
        name: "g".into(),
    }
}

/// An id with a slash is that of a static member, whose instance comes before the slash.
fn name(id: &str) -> MemberName {
    MemberName {
        id: id.into(),
        instance: id.split_once('/').map(|(instance, _)| instance.into()),
    }
}

fn member(id: &str, generation: i32) -> Membership {
    Membership {
        name: name(id),
        generation,
    }
}

fn request(id: &str, is_new: bool, protocols: &[&str]) -> JoinRequest {
    let protocol = |name: &&str| GroupProtocol {
        name: name.to_string(),
        metadata: id.into(),
    };
    JoinRequest {
        name: name(id),
        is_new,
        must_confirm_id: false,
        client_id: String::new(),
        client_host: String::new(),
        session_timeout: SESSION,
        rebalance_timeout: REBALANCE,
        protocol_type: CONSUMER_PROTOCOL_TYPE.into(),
        protocols: protocols.iter().map(protocol).collect(),
    }
}

#[track_caller]
fn joined(outcome: GroupOutcome) -> JoinResult {
    match outcome {
        Ok(ConsumerGroupReply::Joined(result)) => result,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_waits(outcome: GroupOutcome) {
    assert!(
        matches!(outcome, Ok(ConsumerGroupReply::Waiting)),
        "{outcome:?}"
    );
}

#[track_caller]
fn assert_assigned(outcome: GroupOutcome, expected: &str) {
    assert!(
        matches!(&outcome, Ok(ConsumerGroupReply::Assignment(it)) if it == expected.as_bytes()),
        "{outcome:?}"
    );
}

impl Fixture {
    /// A stable group in generation 1, which the first member leads. Each is assigned its own id.
    fn stable(ids: &[&str]) -> Self {
        let mut it = Self::default();
        for id in ids {
            assert_waits(it.join(request(id, true, &["range"])));
        }
        it.pass(INITIAL_DELAY);
        assert_eq!(joined(it.await_join(ids[0])).members.len(), ids.len());
        assert_assigned(it.sync(ids[0], 1, ids), ids[0]);
        it
    }

    fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
    }

    fn call<T>(&mut self, action: impl FnOnce(&mut ConsumerGroup, MonotonicTime) -> T) -> T {
        let now = self.now;
        self.coordinator
            .with_group(&group_id(), now, |group| action(group, now))
    }

    fn join(&mut self, request: JoinRequest) -> GroupOutcome {
        self.coordinator.join(&group_id(), request, false, self.now)
    }

    fn await_join(&mut self, id: &str) -> GroupOutcome {
        self.call(|group, now| group.await_join(&name(id), now))
    }

    fn sync(&mut self, id: &str, generation: i32, assigned: &[&str]) -> GroupOutcome {
        let assignments = assigned.iter().map(|&id| (id.into(), id.into())).collect();
        self.call(|group, now| group.sync(&member(id, generation), assignments, false, now))
    }

    fn heartbeat(&mut self, id: &str, generation: i32) -> Option<KafkaError> {
        self.call(|group, now| group.heartbeat(&member(id, generation), now))
            .err()
    }

    fn commit(&mut self, id: &str, generation: i32) -> Option<KafkaError> {
        self.call(|group, now| group.check_commit(&member(id, generation), now))
            .err()
    }

    fn fail_over(&mut self) {
        for (id, state) in self.coordinator.take_unsaved() {
            self.saved.remove(&id);
            self.saved.extend(state.map(|state| (id, state)));
        }
        self.pass(10 * SESSION);
        self.coordinator = Coordinator::restore(&self.saved, self.now);
    }
}

#[test]
fn follower_gets_its_assignment_after_the_leader_and_after_the_next_rebalance_has_begun() {
    let mut it = Fixture::stable(&["a", "b"]);
    assert_waits(it.join(request("a", false, &["range"])));
    assert_assigned(it.sync("b", 1, &[]), "b");
    assert_eq!(it.heartbeat("b", 1), Some(KafkaError::RebalanceInProgress));
    assert_eq!(
        joined(it.join(request("b", false, &["range"]))).generation,
        2
    );
    assert_waits(it.sync("b", 2, &["b"]));
}

#[test]
fn only_a_member_of_the_current_generation_commits() {
    let mut it = Fixture::stable(&["a"]);
    assert_eq!(it.commit("", -1), Some(KafkaError::UnknownMemberId));
    assert_waits(it.join(request("b", true, &["range"])));
    assert_eq!(it.commit("a", 1), None);
    joined(it.join(request("a", false, &["range"])));
    assert_eq!(it.commit("a", 1), Some(KafkaError::IllegalGeneration));
    assert_eq!(it.commit("a", 2), Some(KafkaError::RebalanceInProgress));
    it.pass(SESSION);
    assert_eq!(it.commit("a", 2), Some(KafkaError::UnknownMemberId));
    assert_eq!(it.commit("", -1), None);
}

#[test]
fn member_that_does_not_rejoin_or_a_leader_that_does_not_sync_is_removed_in_time() {
    let mut it = Fixture::stable(&["a", "b", "c"]);
    it.call(|group, now| group.leave(&name("c"), now)).unwrap();
    assert_waits(it.join(request("b", false, &["range"])));
    for _ in 0..6 {
        assert_waits(it.await_join("b"));
        assert_eq!(it.heartbeat("a", 1), Some(KafkaError::RebalanceInProgress));
        it.pass(REBALANCE / 6);
    }
    assert_eq!(joined(it.await_join("b")).leader, "b");
    assert_eq!(it.heartbeat("a", 1), Some(KafkaError::UnknownMemberId));
    for _ in 0..6 {
        assert_eq!(it.heartbeat("b", 2), None);
        it.pass(REBALANCE / 6);
    }
    assert_eq!(it.heartbeat("b", 2), Some(KafkaError::UnknownMemberId));
}

#[test]
fn restarted_static_member_keeps_its_assignment_and_fences_its_old_process() {
    let mut it = Fixture::stable(&["x/1", "y/1"]);
    let result = joined(it.join(request("x/2", true, &["range"])));
    assert_eq!((result.generation, &*result.leader), (1, "x/1"));
    it.fail_over();
    assert_assigned(it.sync("x/2", 1, &[]), "x/1");
    assert_eq!(it.heartbeat("y/1", 1), None);
    assert_eq!(it.heartbeat("x/1", 1), Some(KafkaError::FencedInstanceId));
}

#[test]
fn failover_keeps_a_stable_group_and_forgets_one_that_all_have_left() {
    let mut it = Fixture::stable(&["a"]);
    it.fail_over();
    assert_eq!(it.commit("a", 1), None);
    it.call(|group, now| group.leave(&name("a"), now)).unwrap();
    it.fail_over();
    assert_eq!(it.heartbeat("a", 1), Some(KafkaError::UnknownMemberId));
    assert_eq!((it.saved.len(), it.coordinator.bytes), (0, 0));
}

#[test]
fn group_takes_a_protocol_that_all_members_have() {
    let mut it = Fixture::default();
    assert_waits(it.join(request("a", true, &["sticky", "range"])));
    assert_waits(it.join(request("b", true, &["other", "range"])));
    let outcome = it.join(request("c", true, &["sticky", "other"]));
    assert_eq!(outcome.err(), Some(KafkaError::InconsistentGroupProtocol));
    it.pass(INITIAL_DELAY);
    assert_eq!(joined(it.await_join("b")).protocol, "range");
}

#[test]
fn tenant_fills_only_its_share_and_abandoned_groups_are_freed() {
    let mut it = Fixture::default();
    let join = |it: &mut Fixture, number: usize, is_tenant: bool| {
        let id = KafkaGroupId {
            owner: CursorOwner::Actor(is_tenant.to_string()),
            name: number.to_string(),
        };
        it.coordinator.join(
            &id,
            request(&"m".repeat(20_000), true, &["range"]),
            is_tenant,
            it.now,
        )
    };
    let refusal = (0..MAX_BYTES / 40_000).find_map(|number| join(&mut it, number, true).err());
    assert_eq!(refusal, Some(KafkaError::GroupMaxSizeReached));
    assert!(it.coordinator.bytes <= MAX_BYTES / 4);
    assert_waits(join(&mut it, 0, false));
    for _ in 0..2 {
        it.pass(Duration::from_secs(3600));
        it.coordinator.sweep_if_due(it.now);
    }
    assert_eq!((it.coordinator.groups.len(), it.coordinator.bytes), (0, 0));
}

#[test]
fn waiting_member_misses_no_generation_and_joins_again_after_a_failover() {
    let mut it = Fixture::stable(&["a", "b"]);
    assert_waits(it.join(request("a", false, &["range"])));
    assert_eq!(joined(it.await_join("b")).generation, 1);
    assert_waits(it.await_join("a"));

    let mut it = Fixture::stable(&["a", "b"]);
    it.fail_over();
    assert_eq!(
        it.await_join("b").err(),
        Some(KafkaError::RebalanceInProgress)
    );
}
