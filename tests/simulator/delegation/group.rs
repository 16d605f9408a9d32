//! A simulated delegation group: its members, the links between them, and the invariants that hold
//! through every fault.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero::delegation::{End, Outcome, State};
use embarcadero::{Key, StreamSeq};
use embarcadero_delegation::machine::{
    DelegationEffect, DelegationGroupConfig, DelegationMessage, DelegationStateMachine,
};
use embarcadero_protocol::MonotonicTime;

use super::stream::{DigestAccount, InFlightAppends, StreamModel};

pub const DEAD_AFTER: Duration = Duration::from_millis(100);

/// An event that can happen next in the group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupAction {
    /// The first message on the link from one member to another arrives.
    Deliver(usize, usize),
    /// The log decides a session's first append.
    Decide(usize),
    /// A member reads one record.
    Read(usize),
}

#[derive(Default)]
pub struct SimulatedMember {
    pub machine: Option<DelegationStateMachine<DigestAccount>>,
    starts: u64,
    /// The member's stored intents, each with the record after which it was submitted.
    stored: BTreeMap<Key, (u64, Vec<u8>)>,
    /// The member reads no records for now.
    pub is_behind: bool,
    /// The member's side of a partition. It reaches only the members on the same side.
    pub side: u8,
    /// None of the member's appends reaches the log.
    pub is_cut_off_from_log: bool,
    /// The time that `assemble` and `endorse` take, from the member's next start on.
    pub costs: [Duration; 2],
    /// The member's own clock. While it is ahead of the group's, the member is busy, and the
    /// effects of its last step are pending.
    clock: Arc<AtomicU64>,
    effects: Vec<DelegationEffect>,
}

pub struct SimulatedGroup {
    pub config: DelegationGroupConfig,
    pub now: MonotonicTime,
    pub members: Vec<SimulatedMember>,
    pub links: BTreeMap<(usize, usize), VecDeque<DelegationMessage>>,
    pub stream: StreamModel,
    pub sessions: Vec<InFlightAppends>,
    pub intents: BTreeMap<Key, Vec<u8>>,
    pub ends: BTreeMap<Key, Outcome>,
    pub refusals: u64,
}

impl SimulatedGroup {
    /// Starts a group. Its last member objects to the note "odd".
    pub fn new(config: DelegationGroupConfig, stream: StreamModel) -> Self {
        let members = config
            .names
            .iter()
            .map(|_| SimulatedMember::default())
            .collect();

        let mut group = Self {
            config,
            now: Default::default(),
            members,
            links: BTreeMap::new(),
            stream,
            sessions: Vec::new(),
            intents: BTreeMap::new(),
            ends: BTreeMap::new(),
            refusals: 0,
        };
        for member in 0..group.members.len() {
            group.start(member, 0);
        }
        group
    }

    pub fn height(&self, member: usize) -> u64 {
        self.members[member]
            .machine
            .as_ref()
            .map_or(0, |it| it.height())
    }

    /// Kills a member. Messages on their way to it are lost, and so are its appends unless they
    /// `have_left`.
    pub fn crash(&mut self, member: usize, have_left: bool) {
        self.members[member].machine = None;
        self.members[member].effects = Vec::new();
        self.links.retain(|&(_, to), _| to != member);
        self.sessions.retain(|it| it.member != member || have_left);
    }

    /// Opens a member with the state after the record `after`, as the library does.
    pub fn start(&mut self, member: usize, after: u64) {
        let mut state = DigestAccount::after(&self.stream.records[..after as usize]);
        state.rejects_odd = member == self.members.len() - 1;
        let node = &mut self.members[member];
        node.starts += 1;
        node.clock = Arc::default();
        state.work_costs = Some((
            node.clock.clone(),
            node.costs.map(|it| it.as_nanos() as u64),
        ));
        let machine = node.machine.insert(DelegationStateMachine::new(
            &self.config,
            member,
            state,
            after,
            99,
            node.starts << 32,
        ));
        for (&id, (_, intent)) in &node.stored {
            machine.submit(id, intent.clone());
        }
        let first = node.stored.values().map(|it| it.0).fold(after, u64::min);
        for ((key, record), number) in self.stream.records.iter().zip(1..).skip(first as usize) {
            machine.on_record(StreamSeq(number), *key, record, self.now);
        }
        self.step(member);
    }

    pub fn submit(&mut self, member: usize, intent: &str) -> Key {
        let id = Key::from(self.intents.len() as u128);
        let after = self.height(member);
        self.intents.insert(id, intent.into());
        self.members[member]
            .stored
            .insert(id, (after, intent.into()));
        self.members[member]
            .machine
            .as_mut()
            .unwrap()
            .submit(id, intent.into());
        id
    }

    fn is_busy(&self, member: usize) -> bool {
        self.members[member].clock.load(Relaxed) > self.now.0
    }

    pub fn step(&mut self, member: usize) {
        let is_busy = self.is_busy(member);
        let node = &mut self.members[member];
        if let Some(machine) = node
            .machine
            .as_mut()
            .filter(|_| !is_busy && node.effects.is_empty())
        {
            node.clock.store(self.now.0, Relaxed);
            node.effects = machine.step(|| MonotonicTime(node.clock.load(Relaxed)));
        }
        if self.is_busy(member) {
            return;
        }
        for effect in std::mem::take(&mut self.members[member].effects) {
            match effect {
                DelegationEffect::Send(to, message) => {
                    let [sender, recipient] = [member, to].map(|it| &self.members[it]);
                    assert!(message.is_in_bounds(self.members.len()));
                    if recipient.machine.is_some() && sender.side == recipient.side {
                        self.links
                            .entry((member, to))
                            .or_default()
                            .push_back(message);
                    }
                }
                DelegationEffect::Append(append) => {
                    let origin = (self.members[member].starts, append.session);
                    match self
                        .sessions
                        .iter_mut()
                        .find(|it| (it.member, it.origin) == (member, origin))
                    {
                        Some(session) => session.waiting.push_back(append),
                        None => self.sessions.push(InFlightAppends {
                            member,
                            origin,
                            waiting: [append].into(),
                            has_stopped: false,
                        }),
                    }
                }
                DelegationEffect::End(end) => self.end(member, end),
            }
        }
    }

    /// Checks the end of an intent. Only every other intent is removed from the store, so that
    /// restarts repeat some ends.
    fn end(
        &mut self,
        member: usize,
        End {
            id,
            intent,
            outcome,
            ..
        }: End,
    ) {
        assert_eq!(intent, self.members[member].stored[&id].1);
        if id.0[15] % 2 == 0 {
            self.members[member].stored.remove(&id);
        }
        let index = self
            .stream
            .records
            .iter()
            .rposition(|it| it.0 == Some(id))
            .expect("it has a record");
        match &outcome {
            Outcome::Reverted(_) => assert!(self.stream.records[index].1.is_empty()),
            Outcome::Confirmed(at) => assert_eq!(at.0, index as u64 + 1),
        }
        self.ends.entry(id).or_insert(outcome);
    }

    /// The actions that are possible now: messages first, then appends, then reads.
    pub fn actions(&self) -> impl Iterator<Item = GroupAction> {
        let links = self
            .links
            .iter()
            .filter(|((_, to), link)| !link.is_empty() && !self.is_busy(*to));
        let sessions = self.sessions.iter().enumerate().filter(|(_, it)| {
            !it.has_stopped
                && !it.waiting.is_empty()
                && !self.members[it.member].is_cut_off_from_log
        });
        let can_read = |&member: &usize| {
            let node = &self.members[member];
            node.machine.is_some()
                && !(node.is_behind || self.is_busy(member))
                && self.height(member) < self.stream.records.len() as u64
        };
        (links.map(|(&(from, to), _)| GroupAction::Deliver(from, to)))
            .chain(sessions.map(|(index, _)| GroupAction::Decide(index)))
            .chain(
                (0..self.members.len())
                    .filter(can_read)
                    .map(GroupAction::Read),
            )
    }

    /// Performs an action, and returns the member that it affects, which the caller must step.
    pub fn act(&mut self, action: GroupAction) -> usize {
        match action {
            GroupAction::Deliver(from, to) => {
                let message = self
                    .links
                    .get_mut(&(from, to))
                    .unwrap()
                    .pop_front()
                    .unwrap();
                self.members[to]
                    .machine
                    .as_mut()
                    .unwrap()
                    .receive(from, message, self.now);
                to
            }
            GroupAction::Decide(index) => {
                let append = self.sessions[index].waiting.pop_front().unwrap();
                if !self.stream.append(append) {
                    self.refusals += 1;
                    self.stop(index);
                }
                self.sessions[index].member
            }
            GroupAction::Read(member) => {
                let height = self.height(member);
                let (key, record) = &self.stream.records[height as usize];
                self.members[member].machine.as_mut().unwrap().on_record(
                    StreamSeq(height + 1),
                    *key,
                    record,
                    self.now,
                );
                member
            }
        }
    }

    pub fn stop(&mut self, session: usize) {
        let InFlightAppends {
            member,
            origin: (starts, run),
            has_stopped,
            ..
        } = &mut self.sessions[session];
        *has_stopped = true;
        let node = &mut self.members[*member];
        if let Some(machine) = &mut node.machine
            && node.starts == *starts
        {
            machine.on_append_failed(*run, self.now);
        }
    }

    pub fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        for member in 0..self.members.len() {
            self.step(member);
        }
    }

    pub fn is_still(&self) -> bool {
        self.actions().next().is_none() && self.members.iter().all(|it| it.effects.is_empty())
    }

    pub fn has_ended(&self) -> bool {
        self.ends.len() == self.intents.len()
    }

    /// Checks that each intent has one record, which was assembled on the state that precedes it.
    pub fn audit(&self) {
        let mut account = DigestAccount::OPENING;
        let mut unseen = self.intents.clone();
        let is_unanimous = self.config.endorsements == self.members.len();
        for (key, record) in &self.stream.records {
            if let Some(id) = key {
                let intent = unseen.remove(id).expect("an intent is in the log twice");
                let endorser = DigestAccount {
                    rejects_odd: is_unanimous,
                    ..account.clone()
                };
                let made = account
                    .assemble(&intent)
                    .and_then(|it| endorser.endorse(&it).map(|()| it));
                match (&self.ends[id], made) {
                    (Outcome::Confirmed(_), made) => assert_eq!(Ok(record), made.as_ref()),
                    (Outcome::Reverted(reason), Err(why)) => {
                        assert!(
                            *reason == why
                                || reason.contains("restarted")
                                || !why.contains("balance"),
                            "{reason}; {why}"
                        );
                    }
                    // The other members' answers were overdue.
                    (Outcome::Reverted(_), Ok(_)) if intent.ends_with(b"odd") => {}
                    (reverted, Ok(_)) => panic!("{reverted:?}, though it was sound"),
                }
            }
            if !record.is_empty() {
                account.apply(record);
            }
        }
        assert!(unseen.is_empty());
    }
}
