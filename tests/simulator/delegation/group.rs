//! Members, the wires between them, and what must be true whatever happens to those.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero::delegation::{End, Outcome, State};
use embarcadero::{Key, StreamSeq};
use embarcadero_delegation::machine::{GroupConfig, GroupMessage, MemberEffect, MemberMachine};
use embarcadero_protocol::MonotonicTime;

use super::stream::{DigestAccount, InFlightAppends, StreamModel};

pub const DEAD_AFTER: Duration = Duration::from_millis(100);

/// Something that can happen next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupAction {
    /// A wire's first message arrives.
    Deliver(usize, usize),
    /// The log decides a session's first append.
    Decide(usize),
    /// A member reads one record.
    Read(usize),
}

#[derive(Default)]
pub struct SimulatedMember {
    pub machine: Option<MemberMachine<DigestAccount>>,
    life: u64,
    /// Its intents, each with the record after which it was submitted.
    stored: BTreeMap<Key, (u64, Vec<u8>)>,
    /// It reads nothing for now.
    pub is_behind: bool,
    /// It reaches only the members on its own side.
    pub side: u8,
    /// None of its appends reaches the log.
    pub is_cut_off_from_log: bool,
    /// What `assemble` and `endorse` cost it, from its next start on.
    pub costs: [Duration; 2],
    /// While that is ahead of the group's it is busy, and what its last step asked for is yet to be done.
    clock: Arc<AtomicU64>,
    effects: Vec<MemberEffect>,
}

pub struct SimulatedGroup {
    pub config: GroupConfig,
    pub now: MonotonicTime,
    pub members: Vec<SimulatedMember>,
    pub links: BTreeMap<(usize, usize), VecDeque<GroupMessage>>,
    pub stream: StreamModel,
    pub sessions: Vec<InFlightAppends>,
    pub intents: BTreeMap<Key, Vec<u8>>,
    pub ends: BTreeMap<Key, Outcome>,
    pub refusals: u64,
}

impl SimulatedGroup {
    /// The last member is fussy.
    pub fn new(charter: GroupConfig, stream: StreamModel) -> Self {
        let nodes = charter
            .names
            .iter()
            .map(|_| SimulatedMember::default())
            .collect();
        let (now, wires, sessions, intents, ends, refusals) = Default::default();
        let mut group = Self {
            config: charter,
            now,
            members: nodes,
            links: wires,
            stream,
            sessions,
            intents,
            ends,
            refusals,
        };
        (0..group.members.len()).for_each(|member| group.start(member, 0));
        group
    }

    pub fn height(&self, member: usize) -> u64 {
        self.members[member]
            .machine
            .as_ref()
            .map_or(0, |it| it.height())
    }

    /// What was on its way to it is lost. Its appends are too, unless they have `left`.
    pub fn crash(&mut self, member: usize, have_left: bool) {
        (self.members[member].machine, self.members[member].effects) = (None, Vec::new());
        self.links.retain(|&(_, to), _| to != member);
        self.sessions.retain(|it| it.member != member || have_left);
    }

    /// Opens a member with the state after the record `after`, as the library does.
    pub fn start(&mut self, member: usize, after: u64) {
        let mut state = DigestAccount::after(&self.stream.records[..after as usize]);
        state.rejects_odd = member == self.members.len() - 1;
        let node = &mut self.members[member];
        node.life += 1;
        node.clock = Arc::default();
        state.work_costs = Some((
            node.clock.clone(),
            node.costs.map(|it| it.as_nanos() as u64),
        ));
        let machine = node.machine.insert(MemberMachine::new(
            &self.config,
            member,
            state,
            after,
            99,
            node.life << 32,
        ));
        node.stored
            .iter()
            .for_each(|(&id, (_, intent))| machine.submit(id, intent.clone()));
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
                MemberEffect::Send(to, message) => {
                    let [sender, recipient] = [member, to].map(|it| &self.members[it]);
                    assert!(message.is_in_bounds(self.members.len()));
                    if recipient.machine.is_some() && sender.side == recipient.side {
                        self.links
                            .entry((member, to))
                            .or_default()
                            .push_back(message);
                    }
                }
                MemberEffect::Append(append) => {
                    let origin = (self.members[member].life, append.session);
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
                MemberEffect::End(end) => self.end(member, end),
            }
        }
    }

    /// Every other end is forgotten at once, so that restarts repeat some.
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

    /// Messages first, then appends, then reads.
    pub fn actions(&self) -> impl Iterator<Item = GroupAction> {
        let wires = self
            .links
            .iter()
            .filter(|((_, to), wire)| !wire.is_empty() && !self.is_busy(*to));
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
        (wires.map(|(&(from, to), _)| GroupAction::Deliver(from, to)))
            .chain(sessions.map(|(index, _)| GroupAction::Decide(index)))
            .chain(
                (0..self.members.len())
                    .filter(can_read)
                    .map(GroupAction::Read),
            )
    }

    /// Returns the member that has been told something, and is yet to be stepped.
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
            origin: (life, run),
            has_stopped,
            ..
        } = &mut self.sessions[session];
        *has_stopped = true;
        let node = &mut self.members[*member];
        node.machine
            .iter_mut()
            .filter(|_| node.life == *life)
            .for_each(|it| it.on_append_failed(*run, self.now));
    }

    pub fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        (0..self.members.len()).for_each(|member| self.step(member));
    }

    pub fn is_still(&self) -> bool {
        self.actions().next().is_none() && self.members.iter().all(|it| it.effects.is_empty())
    }

    pub fn has_ended(&self) -> bool {
        self.ends.len() == self.intents.len()
    }

    /// Each intent has one record, which was made on the state that precedes it.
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
                    // The others' answers were overdue.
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
