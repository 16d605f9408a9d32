//! `stateright` runs the production ballot through every interleaving of three members, on memory
//! with a store buffer for each member. Member 0 is active and may pause at any point. Then all
//! three members claim a term, at any times.
//!
//! A member's state is the list of values that it has read so far. A step replays the member's
//! program on that list, and then continues up to the next read of another member's word.

use std::collections::VecDeque;

use embarcadero_shm::ballot::{self, BallotField, BallotMemory};
use stateright::{Checker, Model, Property};

const MEMBERS: usize = 3;
const FIRST_TERM: u8 = MEMBERS as u8;

/// A member's words: claim, term, proposed and committed, then one entry in two halves that can be
/// torn.
type ModelSlot = [u8; 6];
const COMMITTED: usize = 3;
const HALVES: [usize; 2] = [4, 5];

#[derive(Clone, Copy, PartialEq)]
enum InjectedBallotBug {
    NoFence,
    NoSecondCheck,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct ModelMember {
    /// The member's words as the other members see them.
    slot: ModelSlot,
    /// The member's stores that the other members cannot see yet.
    buffer: VecDeque<(usize, u8)>,
    /// The result of each operation so far, or `None` once the member's program has ended.
    history: Option<Vec<u8>>,
}

type CommitteeModelState = [ModelMember; MEMBERS];

/// One step of one member.
struct MemberStep<'a> {
    state: &'a mut CommitteeModelState,
    me: usize,
    history: Vec<u8>,
    next: usize,
    /// The member has read another member's word in this step. No other operation is observable.
    has_read: bool,
    /// The member has reached an operation that must wait for a later step. Later operations in
    /// this step have no effect.
    is_waiting: bool,
    has_copied: bool,
    bug: Option<InjectedBallotBug>,
}

impl MemberStep<'_> {
    fn once(&mut self, act: impl FnOnce(&mut Self) -> Option<u8>) -> u8 {
        if self.next == self.history.len() && !self.is_waiting {
            match act(self) {
                Some(result) => self.history.push(result),
                None => self.is_waiting = true,
            }
        }
        let result = self.history.get(self.next).copied();
        self.next += usize::from(result.is_some());
        result.unwrap_or(0)
    }

    fn read(&mut self, member: usize, at: usize) -> u8 {
        self.once(|it| {
            let ModelMember { slot, buffer, .. } = &it.state[member];
            if member == it.me {
                return Some(
                    buffer
                        .iter()
                        .rfind(|store| store.0 == at)
                        .map_or(slot[at], |store| store.1),
                );
            }
            (!std::mem::replace(&mut it.has_read, true)).then_some(slot[at])
        })
    }

    fn write(&mut self, at: usize, value: u8) {
        self.once(|it| {
            it.state[it.me].buffer.push_back((at, value));
            Some(0)
        });
    }

    /// Commits as the GOI writer does: an entry that was taken over, or else a new entry.
    fn order(&mut self, term: u64, head: u64) -> bool {
        if head == 0 {
            for half in HALVES.into_iter() {
                self.write(half, term as u8);
            }
        }
        self.has_copied = false;
        let may_commit = ballot::propose(self, term, 1);
        if may_commit {
            self.write(COMMITTED, 1);
        }
        may_commit
    }

    fn run(&mut self) {
        if self.me == 0 && self.order(FIRST_TERM.into(), 0) {
            return;
        }
        if let Some((term, head)) = ballot::take_over(self) {
            self.order(term, head);
        }
    }
}

impl BallotMemory for MemberStep<'_> {
    fn own_index_and_count(&self) -> (usize, usize) {
        (self.me, MEMBERS)
    }

    fn load(&mut self, member: usize, word: BallotField) -> u64 {
        match word {
            BallotField::Claim
                if self.has_copied && self.bug == Some(InjectedBallotBug::NoSecondCheck) =>
            {
                0
            }
            _ => self.read(member, word as usize).into(),
        }
    }

    fn store(&mut self, word: BallotField, value: u64) {
        self.write(word as usize, value as u8);
    }

    fn fence(&mut self) {
        if self.bug != Some(InjectedBallotBug::NoFence) {
            self.once(|it| it.state[it.me].buffer.is_empty().then_some(0));
        }
    }

    fn copy_slot(&mut self, source: usize, proposed: u64) -> bool {
        for half in HALVES.into_iter().filter(|_| proposed > 0) {
            let value = self.read(source, half);
            self.write(half, value);
        }
        self.has_copied = true;
        true
    }
}

#[derive(Clone, Debug, PartialEq)]
enum ModelAction {
    Step(usize),
    /// The member's oldest buffered store becomes visible.
    Drain(usize),
}

struct TakeoverModel(Option<InjectedBallotBug>);

fn entry(slot: &ModelSlot) -> [u8; 2] {
    HALVES.map(|half| slot[half])
}

fn committed(state: &CommitteeModelState) -> impl Iterator<Item = [u8; 2]> {
    state
        .iter()
        .filter(|it| it.slot[COMMITTED] > 0)
        .map(|it| entry(&it.slot))
}

/// The slot with the highest term, which clients follow and the next claimer copies.
fn highest(state: &CommitteeModelState) -> &ModelSlot {
    state
        .iter()
        .map(|it| &it.slot)
        .max_by_key(|slot| slot[BallotField::Term as usize])
        .unwrap()
}

impl Model for TakeoverModel {
    type State = CommitteeModelState;
    type Action = ModelAction;

    fn init_states(&self) -> Vec<CommitteeModelState> {
        let mut state: CommitteeModelState = std::array::from_fn(|_| ModelMember {
            history: Some(Vec::new()),
            ..ModelMember::default()
        });
        state[0].slot[..2].fill(FIRST_TERM);
        vec![state]
    }

    fn actions(&self, _: &CommitteeModelState, actions: &mut Vec<ModelAction>) {
        actions.extend(
            (0..MEMBERS).flat_map(|member| [ModelAction::Step(member), ModelAction::Drain(member)]),
        );
    }

    fn next_state(
        &self,
        state: &CommitteeModelState,
        action: ModelAction,
    ) -> Option<CommitteeModelState> {
        let mut next = state.clone();
        match action {
            ModelAction::Drain(member) => {
                let (at, value) = next[member].buffer.pop_front()?;
                next[member].slot[at] = value;
            }
            ModelAction::Step(me) => {
                let history = next[me].history.take()?;
                let bug = self.0;

                let mut step = MemberStep {
                    state: &mut next,
                    me,
                    history,
                    next: 0,
                    has_read: false,
                    is_waiting: false,
                    has_copied: false,
                    bug,
                };
                step.run();
                next[me].history = step.is_waiting.then_some(step.history);
            }
        }
        (next != *state).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let kept = |_: &Self, state: &CommitteeModelState| {
            let slot = highest(state);
            committed(state).all(|it| slot[BallotField::Proposed as usize] > 0 && it == entry(slot))
        };
        let whole = |_: &Self, state: &CommitteeModelState| {
            let slot = highest(state);
            let [first, second] = entry(highest(state));
            slot[BallotField::Proposed as usize] == 0 || first == second && first > 0
        };
        let mut properties = Vec::new();
        // A search for a bug ends only once every property has failed, so it has just one.
        if self.0 != Some(InjectedBallotBug::NoSecondCheck) {
            properties.push(Property::always(
                "what any member has committed, the highest term has",
                kept,
            ));
        }
        if self.0 != Some(InjectedBallotBug::NoFence) {
            properties.push(Property::always(
                "what the highest term proposes, some member has written",
                whole,
            ));
        }
        if self.0.is_none() {
            properties.push(Property::sometimes(
                "a claimer commits what the paused member has proposed",
                |_, state: &CommitteeModelState| {
                    state[0].slot[COMMITTED] == 0
                        && committed(state).any(|it| it == [FIRST_TERM; 2])
                },
            ));
            properties.push(Property::sometimes(
                "every member commits",
                |_, state: &CommitteeModelState| committed(state).count() == MEMBERS,
            ));
        }
        properties
    }
}

fn check(bug: Option<InjectedBallotBug>) -> impl Checker<TakeoverModel> {
    let checker = TakeoverModel(bug).checker().threads(2).spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker
}

#[test]
fn no_interleaving_loses_changes_or_tears_an_entry() {
    check(None).assert_properties();
}

#[test]
fn without_the_fence_a_committed_entry_is_lost() {
    check(Some(InjectedBallotBug::NoFence))
        .assert_any_discovery("what any member has committed, the highest term has");
}

#[test]
fn without_the_second_check_a_torn_copy_is_taken_over() {
    check(Some(InjectedBallotBug::NoSecondCheck))
        .assert_any_discovery("what the highest term proposes, some member has written");
}
