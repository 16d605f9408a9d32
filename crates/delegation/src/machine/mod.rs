//! The delegation protocol, without clocks, threads or I/O. Each member is a sender, an endorser
//! and, when it ranks first, a coordinator.

mod chain;
mod coordinator;
mod message;
mod mirror;
mod outlook;
mod sender;

use std::num::NonZeroU64;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use chain::Chain;
use coordinator::Coordinator;
use embarcadero_protocol::{Key, StreamSeq, Tick};
use mirror::Mirror;
use outlook::Outlook;
use sender::Sender;

use crate::{End, State};

pub use message::Message;

/// The most intents that one member has at once.
pub const MAX_PENDING: usize = 4096;
const MAX_REASON: usize = 1024;

/// Calls one of the program's functions for a record that is not committed. A panic becomes an
/// ordinary reason to revert, so that no stored intent can halt a member each time it is opened.
fn consult<T>(name: &str, function: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    let answer = catch_unwind(AssertUnwindSafe(function));
    answer
        .unwrap_or_else(|_| Err(format!("`{name}` has panicked")))
        .map_err(|mut reason| {
            reason.truncate(reason.floor_char_boundary(MAX_REASON));
            reason
        })
}

/// What all the members of a group must agree on.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Charter {
    /// The members' names, sorted. A member is identified by its index here.
    pub names: Vec<String>,
    /// The number of records after which the ranking changes.
    pub range: NonZeroU64,
    /// The number of members that must endorse a record.
    pub endorsements: usize,
    /// How long a coordinator may leave a delegation unanswered. All other timers derive from this.
    pub dead_after: Duration,
}

/// A record to append to the group's stream.
#[derive(Clone, Debug)]
pub struct Append {
    /// Appends with the same number go through one session, which stops at its first refusal.
    pub run: u64,
    /// The intent's id.
    pub key: Key,
    /// The `stream_seq` that this record must directly follow.
    pub expect: u64,
    /// Empty for a revert.
    pub record: Vec<u8>,
}

/// An action that the machine asks its caller to carry out.
#[derive(Debug)]
pub enum Effect {
    /// A message for another member.
    Send(usize, Message),
    /// An append. If it fails, call [`MemberMachine::on_append_failed`].
    Append(Append),
    /// One of this member's intents has ended.
    End(End),
}

/// What a member has done as a coordinator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// The appends that the member has requested.
    pub dispatched: u64,
    /// The appends that the member gave up on without having read them from the log.
    pub refused: u64,
}

/// The state machine of one member. Give it inputs, and then call [`step`](Self::step).
pub struct Machine<S> {
    /// The program's state after the records up to the view's height.
    state: S,
    outlook: Outlook,
    sender: Sender,
    coordinator: Coordinator,
    /// This member's copy of each coordinator's chain, by the coordinator's index.
    mirrors: Vec<Option<Mirror<S>>>,
    /// The members that the chosen coordinator last reported waiting for.
    awaited: Vec<usize>,
    effects: Vec<Effect>,
}

impl<S: State> Machine<S> {
    /// Creates the member `me`, with the state after the record `height`. The `nonce` is the first
    /// epoch, and must be random so that it differs from those of the member's earlier starts.
    pub fn new(
        charter: &Charter,
        me: usize,
        (state, height): (S, u64),
        max_record: usize,
        nonce: u64,
    ) -> Self {
        let outlook = Outlook::new(charter, me, height);
        Self {
            state,
            sender: Sender::new(&outlook, max_record),
            coordinator: Coordinator::new(charter, height, nonce),
            mirrors: charter.names.iter().map(|_| None).collect(),
            outlook,
            awaited: Vec::new(),
            effects: Vec::new(),
        }
    }

    /// The state, and the last record that it includes.
    pub fn state(&self) -> (&S, u64) {
        (&self.state, self.outlook.height)
    }

    /// The member to which this member delegates.
    pub fn choice(&self) -> usize {
        self.outlook.choice()
    }

    /// The members whose missing answers hold up this member's intents.
    pub fn awaited(&self) -> &[usize] {
        if self.pending() > 0 {
            &self.awaited
        } else {
            &[]
        }
    }

    /// What this member has done as a coordinator.
    pub fn counts(&self) -> Counts {
        self.coordinator.counts
    }

    /// The number of this member's own intents that have not ended.
    pub fn pending(&self) -> usize {
        self.sender.pending()
    }

    /// How soon the machine needs its next step. `None` if it needs none before the next input.
    pub fn patience(&self) -> Option<Duration> {
        (self.pending() > 0 || self.coordinator.has_work()).then(|| self.outlook.lag())
    }

    /// Adds one of this member's intents. After a restart, the caller must also pass every record
    /// that could be the intent's to [`on_record`](Self::on_record).
    pub fn submit(&mut self, id: Key, intent: Vec<u8>) {
        self.sender.submit(id, intent);
    }

    /// Handles the log's next durable record, or an earlier one that the state already includes.
    pub fn read(&mut self, stream_seq: StreamSeq, key: Option<Key>, record: &[u8], now: Tick) {
        let is_new = stream_seq.0 > self.outlook.height;
        let state = is_new.then_some(&self.state);
        let end = key.and_then(|id| self.sender.read(stream_seq, id, record, state));
        self.effects.extend(end.map(Effect::End));
        if !is_new {
            return;
        }
        if !record.is_empty() {
            self.state.apply(record);
        }
        self.outlook.now = now;
        self.outlook.rise(stream_seq.0);
        self.coordinator.read(key, record, &self.outlook);
        for mirror in &mut self.mirrors {
            mirror.take_if(|mirror| !mirror.read(stream_seq.0, key, record));
        }
    }

    /// Reports that an append of this session was refused, or that its outcome is unknown.
    pub fn stopped(&mut self, run: u64, now: Tick) {
        self.outlook.now = now;
        self.coordinator.stopped(run, &self.outlook);
    }

    /// Handles a message from a member.
    pub fn receive(&mut self, from: usize, message: Message, now: Tick) {
        let Self {
            outlook,
            sender,
            coordinator,
            ..
        } = self;
        outlook.now = now;
        outlook.hear(from);
        sender.hear(from);
        let mirror = self.mirrors[from].as_mut();
        match message {
            Message::Delegate { height, intents } => {
                let answer = coordinator.delegate(from, height, intents, outlook);
                self.effects.push(Effect::Send(from, answer));
            }
            Message::Accepted => {}
            Message::Rejected { height, intents } | Message::Returned { height, intents } => {
                sender.take_back(from, height, &intents, outlook);
            }
            Message::Resigned => {
                outlook.hear_resignation(from);
                sender.lose(from, outlook);
            }
            Message::Heartbeat {
                height,
                intents,
                awaited,
            } => {
                if from == outlook.choice() {
                    self.awaited = awaited;
                }
                outlook.hear_heartbeat(from);
                sender.reassure(from, &intents, outlook);
                mirror.into_iter().for_each(|mirror| mirror.height = height);
                if outlook.shares_range(height) && outlook.outranks(from) {
                    coordinator.announce();
                }
            }
            Message::Links {
                epoch,
                height,
                chain,
            } => {
                if from != outlook.me {
                    coordinator.defer(outlook);
                }
                self.reflect(from, epoch, height, chain);
            }
            Message::Assemble {
                epoch,
                after,
                intents,
            } => {
                if let Some(mirror) = mirror.filter(|it| it.epoch == epoch) {
                    mirror.requests.turn = Some((after, intents));
                }
            }
            Message::Confirm { epoch, first, last } => {
                if let Some(mirror) = mirror.filter(|it| it.epoch == epoch) {
                    mirror.requests.confirmation = Some((first, last));
                }
            }
            Message::HandOn { chain } => coordinator.inherit(chain, outlook),
            answer @ (Message::Assembled { .. }
            | Message::Endorsed { .. }
            | Message::Granted { .. }
            | Message::Denied { .. }) => coordinator.receive(from, answer, outlook),
        }
    }

    fn reflect(&mut self, from: usize, epoch: u64, height: u64, mut chain: Chain) {
        match &mut self.mirrors[from] {
            // A mirror grows only so far. A member that is far behind in the log drops the old
            // links, and waits until it has read that part from the log.
            Some(mirror)
                if mirror.epoch == epoch
                    && chain.base() <= mirror.chain.tip()
                    && !mirror.chain.is_full(3) =>
            {
                mirror.extend(height, chain);
            }
            mirror if chain.tip() < self.outlook.height => *mirror = None,
            mirror => {
                chain.skip_to(self.outlook.height);
                *mirror = Some(Mirror::new(epoch, height, chain));
            }
        }
    }

    /// Acts on the inputs so far and on the time, and returns the effects. The program's functions
    /// may be slow, so this reads `clock` as it goes. After a heartbeat interval it returns and
    /// leaves the remaining work for the next step, so that the others hear from this member.
    pub fn step(&mut self, clock: impl Fn() -> Tick) -> Vec<Effect> {
        let (me, since, mut outward) = (self.outlook.me, clock(), Vec::new());
        self.outlook.now = since;
        loop {
            self.sender.step(&mut self.outlook, &mut self.effects);
            self.serve_coordinators();
            self.coordinator.step(&self.outlook, &mut self.effects);
            if self.effects.is_empty() {
                return outward;
            }
            for effect in std::mem::take(&mut self.effects) {
                match effect {
                    Effect::Send(to, message) if to == me => self.receive(me, message, clock()),
                    effect => outward.push(effect),
                }
            }
            if self.outlook.now.since(since) > self.outlook.beat() {
                return outward;
            }
        }
    }

    /// Checks the new links of each mirrored chain, and answers its coordinator's requests.
    fn serve_coordinators(&mut self) {
        let Self {
            state,
            outlook,
            sender,
            effects,
            ..
        } = self;
        for (coordinator, mirror) in self.mirrors.iter_mut().enumerate() {
            let Some(mirror) = mirror
                .as_mut()
                .filter(|it| it.chain.base() == outlook.height)
            else {
                continue;
            };
            mirror.catch_up(state, outlook.me);
            sender.answer(coordinator, mirror, (state, outlook.me), effects);
            if outlook.recognises(coordinator, mirror.height) {
                effects.extend(mirror.endorsement().map(|it| Effect::Send(coordinator, it)));
            }
        }
    }
}
