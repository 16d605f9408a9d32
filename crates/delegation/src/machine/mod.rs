//! The delegation protocol, without clocks, threads or I/O. Each member is a sender, an endorser
//! and, when it ranks first, a coordinator.

mod chain;
mod coordinator;
mod group_view;
mod message;
mod mirror;
mod sender;

use std::num::NonZeroU64;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use chain::PlannedRecordChain;
use coordinator::DelegationCoordinator;
use embarcadero_protocol::{Key, MonotonicTime, StreamSeq};
use group_view::DelegationGroupView;
pub use message::DelegationMessage;
use mirror::{AssembleIntentsRequest, CoordinatorChainMirror};
use sender::IntentSender;

use crate::{End, State};

/// The most intents that one member has at once.
pub const MAX_PENDING: usize = 4096;
/// The most bytes in the reason for a revert or an objection. The rest is cut off.
const MAX_REASON: usize = 1024;

/// Calls one of the program's functions for a record that is not committed. A panic becomes an
/// ordinary reason to revert, so that no stored intent can halt a member each time it is opened.
fn call_guarded<T>(name: &str, function: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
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
pub struct DelegationGroupConfig {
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
pub struct DelegationAppendRequest {
    /// Appends with the same number go through one session, which stops at its first refusal.
    pub session: u64,
    /// The intent's id.
    pub key: Key,
    /// The `stream_seq` that this record must directly follow.
    pub expect: u64,
    /// Empty for a revert.
    pub record: Vec<u8>,
}

/// An action that the machine asks its caller to carry out.
#[derive(Debug)]
pub enum DelegationEffect {
    /// A message for another member.
    Send(usize, DelegationMessage),
    /// An append. If it fails, call [`DelegationStateMachine::on_append_failed`].
    Append(DelegationAppendRequest),
    /// One of this member's intents has ended.
    End(End),
}

/// What a member has done as a coordinator.
#[derive(Clone, Copy, Debug, Default)]
pub struct CoordinatorDispatchCounts {
    /// The appends that the member has requested.
    pub dispatched: u64,
    /// The appends that the member gave up on without having read them from the log.
    pub refused: u64,
}

/// The state machine of one member. Give it inputs, and then call [`step`](Self::step).
pub struct DelegationStateMachine<S> {
    /// The program's state after the records up to the view's height.
    state: S,
    view: DelegationGroupView,
    sender: IntentSender,
    coordinator: DelegationCoordinator,
    /// This member's copy of each coordinator's chain, by the coordinator's index.
    mirrors: Vec<Option<CoordinatorChainMirror<S>>>,
    /// The members that the chosen coordinator last reported waiting for.
    awaited: Vec<usize>,
    effects: Vec<DelegationEffect>,
}

impl<S: State> DelegationStateMachine<S> {
    /// Creates the member `me`, with the state after the record `height`. The `nonce` is the first
    /// epoch, and must be random so that it differs from those of the member's earlier starts.
    pub fn new(
        config: &DelegationGroupConfig,
        me: usize,
        state: S,
        height: u64,
        max_record: usize,
        nonce: u64,
    ) -> Self {
        let view = DelegationGroupView::new(config, me, height);
        Self {
            state,
            sender: IntentSender::new(&view, max_record),
            coordinator: DelegationCoordinator::new(config, height, nonce),
            mirrors: config.names.iter().map(|_| None).collect(),
            view,
            awaited: Vec::new(),
            effects: Vec::new(),
        }
    }

    /// The program's state after the records up to [`height`](Self::height).
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The last record that this member has read.
    pub fn height(&self) -> u64 {
        self.view.height
    }

    /// The member to which this member delegates.
    pub fn chosen_coordinator(&self) -> usize {
        self.view.chosen_coordinator()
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
    pub fn counts(&self) -> CoordinatorDispatchCounts {
        self.coordinator.counts
    }

    /// The number of this member's own intents that have not ended.
    pub fn pending(&self) -> usize {
        self.sender.pending()
    }

    /// How soon the machine needs its next step. `None` if it needs none before the next input.
    pub fn next_step_in(&self) -> Option<Duration> {
        (self.pending() > 0 || self.coordinator.has_work()).then(|| self.view.retry_interval())
    }

    /// Adds one of this member's intents. After a restart, the caller must also pass every record
    /// that could be the intent's to [`on_record`](Self::on_record).
    pub fn submit(&mut self, id: Key, intent: Vec<u8>) {
        self.sender.submit(id, intent);
    }

    /// Handles the log's next durable record, or an earlier one that the state already includes.
    pub fn on_record(
        &mut self,
        stream_seq: StreamSeq,
        key: Option<Key>,
        record: &[u8],
        now: MonotonicTime,
    ) {
        let is_new = stream_seq.0 > self.view.height;
        let state = is_new.then_some(&self.state);
        if let Some(id) = key
            && let Some(end) = self.sender.on_record(stream_seq, id, record, state)
        {
            self.effects.push(DelegationEffect::End(end));
        }
        if !is_new {
            return;
        }
        if !record.is_empty() {
            self.state.apply(record);
        }
        self.view.now = now;
        self.view.advance_to(stream_seq.0);
        self.coordinator.on_record(key, record, &self.view);
        for slot in &mut self.mirrors {
            if let Some(mirror) = slot
                && !mirror.on_record(stream_seq.0, key, record)
            {
                *slot = None;
            }
        }
    }

    /// Reports that an append of this session was refused, or that its outcome is unknown.
    pub fn on_append_failed(&mut self, session: u64, now: MonotonicTime) {
        self.view.now = now;
        self.coordinator.on_append_failed(session, &self.view);
    }

    /// Handles a message from a member.
    pub fn receive(&mut self, from: usize, message: DelegationMessage, now: MonotonicTime) {
        let Self {
            view,
            sender,
            coordinator,
            ..
        } = self;
        view.now = now;
        view.note_message(from);
        sender.note_message(from);
        let mirror = self.mirrors[from].as_mut();
        match message {
            DelegationMessage::Delegate { height, intents } => {
                let answer = coordinator.on_delegate(from, height, intents, view);
                self.effects.push(DelegationEffect::Send(from, answer));
            }
            DelegationMessage::Accepted => {}
            DelegationMessage::Rejected { height, intents }
            | DelegationMessage::Returned { height, intents } => {
                sender.take_back(from, height, &intents, view);
            }
            DelegationMessage::Resigned => {
                view.note_resignation(from);
                sender.on_resignation(from, view);
            }
            DelegationMessage::Heartbeat {
                height,
                intents,
                awaited,
            } => {
                if from == view.chosen_coordinator() {
                    self.awaited = awaited;
                }
                view.note_heartbeat(from);
                sender.on_heartbeat(from, &intents, view);
                if let Some(mirror) = mirror {
                    mirror.height = height;
                }
                if view.shares_range(height) && view.outranks(from) {
                    coordinator.request_heartbeat();
                }
            }
            DelegationMessage::Links {
                epoch,
                height,
                chain,
            } => {
                if from != view.me {
                    coordinator.delay_next_turn(view);
                }
                self.update_mirror(from, epoch, height, chain);
            }
            DelegationMessage::Assemble {
                epoch,
                after,
                intents,
            } => {
                if let Some(mirror) = mirror.filter(|mirror| mirror.epoch == epoch) {
                    mirror.requests.assemble = Some(AssembleIntentsRequest { after, intents });
                }
            }
            DelegationMessage::Confirm { epoch, first, last } => {
                if let Some(mirror) = mirror.filter(|mirror| mirror.epoch == epoch) {
                    mirror.requests.confirm = Some(first..=last);
                }
            }
            DelegationMessage::HandOn { chain } => coordinator.inherit_chain(chain, view),
            answer @ (DelegationMessage::Assembled { .. }
            | DelegationMessage::Endorsed { .. }
            | DelegationMessage::Granted { .. }
            | DelegationMessage::Denied { .. }) => coordinator.on_answer(from, answer, view),
        }
    }

    fn update_mirror(
        &mut self,
        from: usize,
        epoch: u64,
        height: u64,
        mut chain: PlannedRecordChain,
    ) {
        let slot = &mut self.mirrors[from];
        // A mirror grows only so far. A member that is far behind in the log drops the old links,
        // and waits until it has read that part from the log.
        if let Some(mirror) = slot
            && mirror.epoch == epoch
            && chain.base() <= mirror.chain.tip()
            && !mirror.chain.is_full(3)
        {
            mirror.extend(height, chain);
        } else if chain.tip() < self.view.height {
            *slot = None;
        } else {
            chain.skip_to(self.view.height);
            *slot = Some(CoordinatorChainMirror::new(epoch, height, chain));
        }
    }

    /// Acts on the inputs so far and on the time, and returns the effects. The program's functions
    /// may be slow, so this reads `clock` as it goes. After a heartbeat interval it returns and
    /// leaves the remaining work for the next step, so that the others hear from this member.
    pub fn step(&mut self, clock: impl Fn() -> MonotonicTime) -> Vec<DelegationEffect> {
        let me = self.view.me;
        let started = clock();
        let mut outward = Vec::new();
        self.view.now = started;
        loop {
            self.sender.step(&mut self.view, &mut self.effects);
            self.serve_coordinators();
            self.coordinator.step(&self.view, &mut self.effects);
            if self.effects.is_empty() {
                return outward;
            }
            for effect in std::mem::take(&mut self.effects) {
                match effect {
                    DelegationEffect::Send(to, message) if to == me => {
                        self.receive(me, message, clock())
                    }
                    effect => outward.push(effect),
                }
            }
            if self.view.now.since(started) > self.view.heartbeat_interval() {
                return outward;
            }
        }
    }

    /// Checks the new links of each mirrored chain, and answers its coordinator's requests.
    fn serve_coordinators(&mut self) {
        let view = &self.view;
        for (coordinator, mirror) in self.mirrors.iter_mut().enumerate() {
            let Some(mirror) = mirror else { continue };
            if mirror.chain.base() != view.height {
                continue;
            }
            mirror.catch_up(&self.state, view.me);
            let sender = &mut self.sender;
            let tip = mirror.chain.tip();
            if let Some(answer) = sender.assemble_turn(coordinator, mirror, &self.state, view.me) {
                self.effects
                    .push(DelegationEffect::Send(coordinator, answer));
            }
            if let Some(answer) = sender.confirm_links(coordinator, mirror, tip, view.me) {
                self.effects
                    .push(DelegationEffect::Send(coordinator, answer));
            }
            if view.recognises(coordinator, mirror.height)
                && let Some(answer) = mirror.take_endorsement()
            {
                self.effects
                    .push(DelegationEffect::Send(coordinator, answer));
            }
        }
    }
}
