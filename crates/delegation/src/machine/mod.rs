//! The protocol, without clocks, threads or I/O. Each member is a sender, an endorser and, when its
//! turn comes, a coordinator.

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

/// Calls a function of the program's for a record that is not committed. Its panic is a reason like any other, so that
/// no intent can halt a member each time that it is opened.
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
    /// In order. A member is known by its index here.
    pub names: Vec<String>,
    /// The records after which the ranking changes.
    pub range: NonZeroU64,
    /// The members that must endorse a record.
    pub endorsements: usize,
    /// How long a coordinator may leave a delegation unanswered. Every other time is a part of this.
    pub dead_after: Duration,
}

/// A record for the log.
#[derive(Clone, Debug)]
pub struct Append {
    /// The appends of one run go through one session, which stops at its first refusal.
    pub run: u64,
    /// The intent's id.
    pub key: Key,
    /// The record that it is to follow.
    pub expect: u64,
    /// Empty for a revert.
    pub record: Vec<u8>,
}

/// What the machine asks of the world.
#[derive(Debug)]
pub enum Effect {
    /// A message for another member.
    Send(usize, Message),
    /// If it fails, the machine is to be told that its run has [stopped](Machine::stopped).
    Append(Append),
    /// One of this member's intents has ended.
    End(End),
}

/// What a member has done as a coordinator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Appends.
    pub dispatched: u64,
    /// Those that it gave up without having read them from the log.
    pub refused: u64,
}

/// One member. Tell it what has happened, and then let it [`step`](Self::step).
pub struct Machine<S> {
    /// As of the outlook's height.
    state: S,
    outlook: Outlook,
    sender: Sender,
    coordinator: Coordinator,
    /// By coordinator.
    mirrors: Vec<Option<Mirror<S>>>,
    /// The members that its coordinator has last said it waits for.
    awaited: Vec<usize>,
    effects: Vec<Effect>,
}

impl<S: State> Machine<S> {
    /// The member `me`, with the state after the record `height`. The `nonce` tells this run of it from all others.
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

    /// The state, and the record that it ends with.
    pub fn state(&self) -> (&S, u64) {
        (&self.state, self.outlook.height)
    }

    /// Whom it delegates to.
    pub fn choice(&self) -> usize {
        self.outlook.choice()
    }

    /// The members whose silence holds its intents up.
    pub fn awaited(&self) -> &[usize] {
        if self.pending() > 0 {
            &self.awaited
        } else {
            &[]
        }
    }

    /// What it has done as a coordinator.
    pub fn counts(&self) -> Counts {
        self.coordinator.counts
    }

    /// Its own intents that have not ended.
    pub fn pending(&self) -> usize {
        self.sender.pending()
    }

    /// How soon it wants its next step. `None` until something happens.
    pub fn patience(&self) -> Option<Duration> {
        (self.pending() > 0 || self.coordinator.has_work()).then(|| self.outlook.lag())
    }

    /// Takes on an intent. After a restart, it must be shown every record that could be this one's.
    pub fn submit(&mut self, id: Key, intent: Vec<u8>) {
        self.sender.submit(id, intent);
    }

    /// Takes in the log's next durable record, or one that the state has already.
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

    /// An append of this run has been refused, or its outcome is unknown.
    pub fn stopped(&mut self, run: u64, now: Tick) {
        self.outlook.now = now;
        self.coordinator.stopped(run, &self.outlook);
    }

    /// Takes in a member's message.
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
            // One that is far behind in the log lets go of the chain, and waits until it has read that part.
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

    /// Acts on all that it has been told, and on the time. The program's functions may be slow, so it reads the
    /// `clock` as it goes, and leaves its own work for the next step once the others are due to hear from it.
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
