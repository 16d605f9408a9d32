//! The coordinator's role. It builds a chain of records from the delegated intents, and dispatches
//! (appends) each record once the members have endorsed it and its sender has confirmed it.
//!
//! A link is dispatched only when each earlier link has been read from the log, or was dispatched
//! in the same session, which stops at its first refusal. So a link is committed directly after
//! exactly those links, or not at all.

mod approvals;
mod queue;
mod window;

use approvals::{EndorsementResult, GroupEndorsementProgress};
use embarcadero_protocol::{Key, MonotonicTime};
use queue::IntentQueue;
use window::DispatchCongestionWindow;

use super::chain::{PlannedRecord, PlannedRecordChain, PlannedRecordMatch};
use super::group_view::DelegationGroupView;
use super::message::{ChainEpoch, DelegationMessage};
use super::{
    CoordinatorDispatchCounts, DelegationAppendRequest, DelegationEffect, DelegationGroupConfig,
};

/// A resignation doubles the wait before the next one, up to this many times.
const MAX_RESIGNATION_BACKOFFS: u32 = 5;

/// A request to one sender to assemble intents at the chain's end. One turn is open at a time.
struct IntentAssemblyTurn {
    sender: usize,
    intents: Vec<Key>,
    since: MonotonicTime,
}

/// One member's state as a coordinator. It is idle until a sender delegates to this member.
pub struct DelegationCoordinator {
    /// The range in which this member last accepted a delegation. `None` once it gives the role up.
    active_range: Option<u64>,
    queue: IntentQueue,
    turn: Option<IntentAssemblyTurn>,
    window: DispatchCongestionWindow,
    epoch: ChainEpoch,
    chain: PlannedRecordChain,
    approvals: GroupEndorsementProgress,
    /// The last link that a previous coordinator dispatched.
    inherited: u64,
    /// The last link that any coordinator has dispatched.
    dispatched: u64,
    /// The last link that has enough endorsements.
    endorsed: u64,
    /// When the first undispatched link became the first.
    front_since: MonotonicTime,
    /// The members whose answers were overdue, unless a link has been dispatched since.
    awaited: Vec<usize>,
    /// Since when the coordinator has waited for a record from the log without reading one.
    unread_since: Option<MonotonicTime>,
    /// The resignations since the log last caught up with this member's appends, or refused one.
    resignations: u32,
    /// Numbers the session through which records are appended.
    append_session: u64,
    /// No turn begins before this time.
    next_turn_at: MonotonicTime,
    /// The last record that any sender has read. No turn begins on a chain that ends before it.
    highest_sender_height: u64,
    next_heartbeat: MonotonicTime,
    must_announce: bool,
    pub counts: CoordinatorDispatchCounts,
}

impl DelegationCoordinator {
    pub fn new(config: &DelegationGroupConfig, height: u64, epoch: ChainEpoch) -> Self {
        Self {
            active_range: None,
            queue: IntentQueue::new(config.names.len()),
            turn: None,
            window: DispatchCongestionWindow::INITIAL,
            epoch,
            chain: PlannedRecordChain::empty_at(height),
            approvals: GroupEndorsementProgress::new(config.names.len(), config.endorsements),
            inherited: height,
            dispatched: height,
            endorsed: height,
            front_since: MonotonicTime::default(),
            awaited: Vec::new(),
            unread_since: None,
            resignations: 0,
            append_session: 0,
            next_turn_at: MonotonicTime::default(),
            highest_sender_height: 0,
            next_heartbeat: MonotonicTime::default(),
            must_announce: false,
            counts: CoordinatorDispatchCounts::default(),
        }
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    fn members(&self) -> std::ops::Range<usize> {
        0..self.approvals.members.len()
    }

    /// Handles a member's answer to `Assemble`, `Links` or `Confirm`.
    pub fn on_answer(
        &mut self,
        from: usize,
        answer: DelegationMessage,
        view: &DelegationGroupView,
    ) {
        let approval = &mut self.approvals.members[from];
        match answer {
            DelegationMessage::Assembled {
                epoch,
                after,
                links,
            } if epoch == self.epoch && after == self.chain.tip() => {
                self.end_turn(from, links, view);
            }
            DelegationMessage::Endorsed {
                epoch,
                through,
                objections,
            } if epoch == self.epoch && through >= approval.checked => {
                approval.checked = through;
                approval.objections = objections;
            }
            DelegationMessage::Granted { epoch, through } if epoch == self.epoch => {
                approval.granted = approval.granted.max(through);
            }
            DelegationMessage::Denied { epoch, position }
                if epoch == self.epoch && position > self.dispatched =>
            {
                self.truncate_chain(position - 1, view);
            }
            _ => {}
        }
    }

    fn end_turn(&mut self, from: usize, links: Vec<PlannedRecord>, view: &DelegationGroupView) {
        let Some(turn) = self.turn.take_if(|turn| turn.sender == from) else {
            return;
        };
        if self.chain.tip() == self.dispatched {
            self.front_since = view.now;
        }
        for intent in &turn.intents {
            self.queue.forget(intent);
        }
        for link in links {
            self.queue.adopt(from, link.intent);
            self.chain.push(link);
        }
        // The sender has already added the links to its own mirror.
        self.approvals.members[from].sent = Some(self.chain.tip());
    }

    /// Drops the links after `position`, queues their intents again, and begins a new epoch.
    fn truncate_chain(&mut self, position: u64, view: &DelegationGroupView) {
        if let Some(turn) = self.turn.take() {
            for intent in turn.intents.into_iter().rev() {
                self.queue.put_back(turn.sender, intent);
            }
        }
        for link in self.chain.split_off_after(position).into_iter().rev() {
            self.queue.put_back(link.sender, link.intent);
        }
        self.approvals.reset();
        self.window.note_truncation();
        self.epoch = self.epoch.wrapping_add(1);
        self.endorsed = self.dispatched;
        self.front_since = view.now;
    }

    /// Drops the whole chain. If appends are in flight, later ones use a new session.
    fn discard_chain(&mut self, view: &DelegationGroupView) {
        let unread = self
            .dispatched
            .saturating_sub(self.inherited.max(self.chain.base()));
        if unread > 0 {
            self.counts.refused += unread;
            self.append_session += 1;
            self.window.note_stall();
        }
        self.inherited = view.height;
        self.dispatched = view.height;
        self.truncate_chain(0, view);
        self.chain = PlannedRecordChain::empty_at(view.height);
    }

    /// Handles the log's record at the view's height.
    pub fn on_record(&mut self, key: Option<Key>, record: &[u8], view: &DelegationGroupView) {
        self.unread_since = None;
        match self.chain.match_record(view.height, key, record) {
            PlannedRecordMatch::BeforeChain => {}
            PlannedRecordMatch::Committed(link) => {
                self.queue.forget(&link.intent);
                if self.dispatched == view.height && self.inherited < view.height {
                    self.resignations = 0;
                }
                // Another coordinator may have appended the very same link.
                self.dispatched = self.dispatched.max(view.height);
                self.endorsed = self.endorsed.max(view.height);
            }
            PlannedRecordMatch::Diverged => self.discard_chain(view),
        }
    }

    /// Handles the failure of an append session, from which the log takes nothing more.
    pub fn on_append_failed(&mut self, session: u64, view: &DelegationGroupView) {
        if session == self.append_session {
            self.discard_chain(view);
            self.append_session = session + 1;
            self.next_turn_at = view.now + view.retry_interval();
            // The log has answered, so it is not slow, and the backoff starts again.
            self.resignations = 0;
        }
    }

    pub fn step(&mut self, view: &DelegationGroupView, effects: &mut Vec<DelegationEffect>) {
        self.resign_if_log_is_stuck(view, effects);
        self.step_down_if_replaced(view, effects);
        if self.has_work() {
            self.count_endorsements(view, effects);
            self.dispatch(view, effects);
            self.retry_if_stalled(view);
            self.begin_turn(view, effects);
            if self.chain.tip() > self.dispatched {
                for member in self.members() {
                    self.send_links(member, view, effects);
                }
            }
        }
        self.send_heartbeats(view, effects);
    }

    /// When an answer is overdue, begins a new epoch, which asks all members again. If a sender
    /// owes the answer, its intents are dropped.
    fn retry_if_stalled(&mut self, view: &DelegationGroupView) {
        let is_front_overdue = self.window.is_overdue(self.front_since, view);
        if view.height < self.inherited && is_front_overdue {
            // The previous coordinator's appends have not reached the log.
            self.discard_chain(view);
            return;
        }
        let late_sender = if let Some(turn) = &self.turn
            && self.window.is_overdue(turn.since, view)
        {
            Some(turn.sender)
        } else if is_front_overdue
            && let Some((_, link)) = self.chain.links_after(self.dispatched).next()
        {
            // An endorsed link waits only for its sender's confirmation.
            (self.endorsed > self.dispatched).then_some(link.sender)
        } else {
            return;
        };
        self.awaited = match late_sender {
            Some(sender) => vec![sender],
            None => self.approvals.yet_to_check(self.dispatched + 1),
        };
        self.truncate_chain(self.dispatched, view);
        if let Some(sender) = late_sender {
            self.queue.take_waiting(sender);
        }
        self.window.note_stall();
    }

    /// Asks the senders to confirm newly endorsed links, and turns a vetoed link into a revert.
    fn count_endorsements(
        &mut self,
        view: &DelegationGroupView,
        effects: &mut Vec<DelegationEffect>,
    ) {
        let before = self.endorsed;
        let mut veto = None;
        let is_overdue = self.window.is_overdue(self.front_since, view);
        for (position, link) in self.chain.links_after(before) {
            match self
                .approvals
                .tally(position, is_overdue && position == self.dispatched + 1)
            {
                EndorsementResult::Undecided => break,
                EndorsementResult::Endorsed => {
                    self.approvals.members[link.sender].confirm_requested = position
                }
                EndorsementResult::Vetoed(why) => {
                    veto = Some(PlannedRecord {
                        result: Err(why.into()),
                        ..*link
                    });
                    break;
                }
            }
            self.endorsed = position;
        }
        if let Some(link) = veto {
            self.truncate_chain(self.endorsed, view);
            self.queue.adopt(link.sender, link.intent);
            self.chain.push(link);
            return;
        }
        for (member, approval) in self.approvals.members.iter().enumerate() {
            if approval.confirm_requested > before {
                let request = DelegationMessage::Confirm {
                    epoch: self.epoch,
                    first: approval.granted.max(self.dispatched) + 1,
                    last: approval.confirm_requested,
                };
                effects.push(DelegationEffect::Send(member, request));
            }
        }
    }

    /// Appends the links that are endorsed and confirmed.
    fn dispatch(&mut self, view: &DelegationGroupView, effects: &mut Vec<DelegationEffect>) {
        // Inherited links went through another member's session, so they must be in the log first.
        if view.height < self.inherited {
            return;
        }
        for (position, link) in self.chain.links_after(self.dispatched) {
            if position > self.endorsed || position > self.approvals.members[link.sender].granted {
                break;
            }
            effects.push(DelegationEffect::Append(DelegationAppendRequest {
                session: self.append_session,
                key: link.intent,
                expect: position - 1,
                record: link.record().into(),
            }));
            self.dispatched = position;
            self.front_since = view.now;
            self.counts.dispatched += 1;
            self.window.note_dispatch(position, view);
            self.awaited.clear();
        }
    }

    /// Asks the next sender to assemble its waiting intents, if the chain may grow.
    fn begin_turn(&mut self, view: &DelegationGroupView, effects: &mut Vec<DelegationEffect>) {
        let after = self.chain.tip();
        let waiting = self.chain.tip() - self.dispatched;
        let has_room =
            self.turn.is_none() && self.window.room(waiting) > 0 && !self.chain.is_full(1);
        // Members check the whole chain again in each epoch, and that may have caused the stall. So
        // after a stall, let the dispatched links reach the log before adding more.
        let is_draining = self.window.has_stalled() && view.height < self.dispatched;
        if !has_room
            || is_draining
            || view.now < self.next_turn_at
            || after < self.highest_sender_height
        {
            return;
        }
        let Some((sender, intents)) = self.queue.next_turn(self.window.room(waiting)) else {
            return;
        };
        self.window
            .note_turn(after, intents.len(), waiting, view.now);
        self.send_links(sender, view, effects);
        let request = DelegationMessage::Assemble {
            epoch: self.epoch,
            after,
            intents: intents.clone(),
        };
        effects.push(DelegationEffect::Send(sender, request));
        self.turn = Some(IntentAssemblyTurn {
            sender,
            intents,
            since: view.now,
        });
    }

    /// Sends a member the links that it has not been sent in this epoch.
    fn send_links(
        &mut self,
        to: usize,
        view: &DelegationGroupView,
        effects: &mut Vec<DelegationEffect>,
    ) {
        let sent = self.approvals.members[to].sent.replace(self.chain.tip());
        if sent != Some(self.chain.tip()) {
            let links = DelegationMessage::Links {
                epoch: self.epoch,
                height: view.height,
                chain: self.chain.copy_after(sent.unwrap_or(0)),
            };
            effects.push(DelegationEffect::Send(to, links));
        }
    }

    /// Accepts or turns away the intents of a sender that has read up to `height`, and returns the
    /// answer.
    pub fn on_delegate(
        &mut self,
        from: usize,
        height: u64,
        intents: Vec<Key>,
        view: &DelegationGroupView,
    ) -> DelegationMessage {
        if view.has_resigned(view.me) && view.chosen_coordinator() != view.me {
            return DelegationMessage::Resigned;
        }
        if !view.shares_range(height) || view.active_member_above(view.me).is_some() {
            return DelegationMessage::Rejected {
                height: view.height,
                intents,
            };
        }
        self.queue.admit(from, intents);
        self.active_range = Some(view.range());
        self.highest_sender_height = self.highest_sender_height.max(height);
        DelegationMessage::Accepted
    }

    /// Sends a heartbeat at the next step even without work. A lower-ranked member is coordinating,
    /// and the heartbeat brings its senders back to this member.
    pub fn request_heartbeat(&mut self) {
        self.must_announce = true;
    }

    /// Waits a heartbeat interval, because another member is building a chain. That member hands
    /// the chain on if it stops.
    pub fn delay_next_turn(&mut self, view: &DelegationGroupView) {
        self.next_turn_at = view.now + view.heartbeat_interval();
    }

    /// Builds on the links that the previous coordinator had dispatched when it stepped down.
    pub fn inherit_chain(&mut self, mut chain: PlannedRecordChain, view: &DelegationGroupView) {
        self.next_turn_at = view.now;
        chain.skip_to(view.height);
        if chain.tip() <= self.dispatched {
            return;
        }
        self.truncate_chain(self.dispatched, view);
        for link in self.chain.split_off_after(0) {
            self.queue.forget(&link.intent);
        }
        for (_, link) in chain.links_after(0) {
            self.queue.adopt(link.sender, link.intent);
        }
        self.inherited = chain.tip();
        self.dispatched = chain.tip();
        self.endorsed = chain.tip();
        self.chain = chain;
    }

    fn send_heartbeats(&mut self, view: &DelegationGroupView, effects: &mut Vec<DelegationEffect>) {
        let is_due = self.has_work() && view.now >= self.next_heartbeat;
        if !is_due && !self.must_announce {
            return;
        }
        self.must_announce = false;
        self.next_heartbeat = view.now + view.heartbeat_interval();
        for member in self.members() {
            let heartbeat = DelegationMessage::Heartbeat {
                height: view.height,
                intents: self.intents_in_flight(member),
                awaited: self.awaited.clone(),
            };
            effects.push(DelegationEffect::Send(member, heartbeat));
        }
    }

    /// A sender's intents that are in the chain, in the open turn, or in the queue.
    fn intents_in_flight(&self, sender: usize) -> Vec<Key> {
        let mut intents = Vec::new();
        for (_, link) in self.chain.links_after(0) {
            if link.sender == sender {
                intents.push(link.intent);
            }
        }
        if let Some(turn) = &self.turn
            && turn.sender == sender
        {
            intents.extend(&turn.intents);
        }
        intents.extend(self.queue.waiting_of(sender));
        intents
    }

    /// Resigns if this member's appends do not show up in the log, or it cannot read as far as a
    /// sender has. Another member may have a better connection to the log.
    fn resign_if_log_is_stuck(
        &mut self,
        view: &DelegationGroupView,
        effects: &mut Vec<DelegationEffect>,
    ) {
        if !self.has_work() {
            self.unread_since = None;
        } else if self.dispatched > self.inherited.max(view.height)
            || self.chain.tip() < self.highest_sender_height
        {
            self.unread_since.get_or_insert(view.now);
        }
        // A log that is only slow must not be sent the same records again and again.
        let timeout = view.dead_after * (1 << self.resignations.min(MAX_RESIGNATION_BACKOFFS));
        if let Some(since) = self.unread_since
            && view.now.since(since) > timeout
            && view.has_alternative()
        {
            self.unread_since = None;
            self.discard_chain(view);
            for member in self.members() {
                self.queue.take_waiting(member);
                effects.push(DelegationEffect::Send(member, DelegationMessage::Resigned));
            }
            self.active_range = None;
            self.resignations = self.resignations.saturating_add(1);
        }
    }

    /// Gives the role up if another member should have it. The dispatched links are handed on to
    /// the successor, and the other intents are returned to their senders.
    fn step_down_if_replaced(
        &mut self,
        view: &DelegationGroupView,
        effects: &mut Vec<DelegationEffect>,
    ) {
        if let Some(range) = self.active_range {
            let chosen = view.chosen_coordinator();
            let successor = if range != view.range() && chosen != view.me {
                Some(chosen)
            } else {
                view.active_member_above(view.me)
            };
            let Some(successor) = successor else {
                self.active_range = Some(view.range());
                return;
            };
            self.truncate_chain(self.dispatched, view);
            effects.push(DelegationEffect::Send(
                successor,
                DelegationMessage::HandOn {
                    chain: self.chain.clone(),
                },
            ));
            self.active_range = None;
        }
        for sender in self.members() {
            let intents = self.queue.take_waiting(sender);
            if !intents.is_empty() {
                let returned = DelegationMessage::Returned {
                    height: view.height,
                    intents,
                };
                effects.push(DelegationEffect::Send(sender, returned));
            }
        }
    }
}
