//! The coordinator's role. It builds a chain of records from the delegated intents, and dispatches
//! (appends) each record once the members have endorsed it and its sender has confirmed it.
//!
//! A link is dispatched only when each earlier link has been read from the log, or was dispatched
//! in the same session, which stops at its first refusal. So a link is committed directly after
//! exactly those links, or not at all.

mod approvals;
mod queue;
mod role;
mod window;

use approvals::{ChainApprovals, EndorsementResult};
use embarcadero_protocol::MonotonicTime;
use queue::IntentQueue;
use window::DispatchWindow;

use super::chain::{ChainLink, ChainMatch, RecordChain};
use super::group_view::GroupView;
use super::message::{ChainEpoch, GroupMessage};
use super::{AppendRequest, DispatchCounts, GroupConfig, Key, MemberEffect};

/// A request to one sender to assemble intents at the chain's end. One turn is open at a time.
struct AssemblyTurn {
    sender: usize,
    intents: Vec<Key>,
    since: MonotonicTime,
}

pub struct GroupCoordinator {
    /// The range in which this member last accepted a delegation. `None` once it gives the role up.
    active_range: Option<u64>,
    queue: IntentQueue,
    turn: Option<AssemblyTurn>,
    window: DispatchWindow,
    epoch: ChainEpoch,
    chain: RecordChain,
    approvals: ChainApprovals,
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
    pub counts: DispatchCounts,
}

impl GroupCoordinator {
    pub fn new(charter: &GroupConfig, height: u64, epoch: ChainEpoch) -> Self {
        Self {
            active_range: None,
            queue: IntentQueue::new(charter.names.len()),
            turn: None,
            window: DispatchWindow::INITIAL,
            epoch,
            chain: RecordChain::empty_at(height),
            approvals: ChainApprovals::new(charter.names.len(), charter.endorsements),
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
            counts: DispatchCounts::default(),
        }
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    fn members(&self) -> std::ops::Range<usize> {
        0..self.approvals.members.len()
    }

    /// Handles a member's answer to `Assemble`, `Links` or `Confirm`.
    pub fn on_answer(&mut self, from: usize, answer: GroupMessage, outlook: &GroupView) {
        let standing = &mut self.approvals.members[from];
        match answer {
            GroupMessage::Assembled {
                epoch,
                after,
                links,
            } if (epoch, after) == (self.epoch, self.chain.tip()) => {
                self.end_turn(from, links, outlook);
            }
            GroupMessage::Endorsed {
                epoch,
                through,
                objections,
            } if epoch == self.epoch && through >= standing.checked => {
                standing.checked = through;
                standing.objections = objections;
            }
            GroupMessage::Granted { epoch, through } if epoch == self.epoch => {
                standing.granted = standing.granted.max(through);
            }
            GroupMessage::Denied { epoch, position }
                if epoch == self.epoch && position > self.dispatched =>
            {
                self.truncate_chain(position - 1, outlook);
            }
            _ => {}
        }
    }

    fn end_turn(&mut self, from: usize, links: Vec<ChainLink>, outlook: &GroupView) {
        let Some(turn) = self.turn.take_if(|turn| turn.sender == from) else {
            return;
        };
        if self.chain.tip() == self.dispatched {
            self.front_since = outlook.now;
        }
        turn.intents
            .iter()
            .for_each(|intent| self.queue.forget(intent));
        for link in links {
            self.queue.adopt(from, link.intent);
            self.chain.push(link);
        }
        // The sender has already added the links to its own mirror.
        self.approvals.members[from].sent = Some(self.chain.tip());
    }

    /// Drops the links after `position`, queues their intents again, and begins a new epoch.
    fn truncate_chain(&mut self, position: u64, outlook: &GroupView) {
        if let Some(AssemblyTurn {
            sender, intents, ..
        }) = self.turn.take()
        {
            intents
                .into_iter()
                .rev()
                .for_each(|intent| self.queue.put_back(sender, intent));
        }
        for link in self.chain.split_off_after(position).into_iter().rev() {
            self.queue.put_back(link.sender, link.intent);
        }
        self.approvals.reset();
        self.window.note_truncation();
        self.epoch = self.epoch.wrapping_add(1);
        self.endorsed = self.dispatched;
        self.front_since = outlook.now;
    }

    /// Drops the whole chain. If appends are in flight, later ones use a new session.
    fn discard_chain(&mut self, outlook: &GroupView) {
        let unread = self
            .dispatched
            .saturating_sub(self.inherited.max(self.chain.base()));
        self.counts.refused += unread;
        self.append_session += unread.min(1);
        if unread > 0 {
            self.window.note_stall();
        }
        [self.inherited, self.dispatched] = [outlook.height; 2];
        self.truncate_chain(0, outlook);
        self.chain = RecordChain::empty_at(outlook.height);
    }

    /// Handles the log's record at the view's height.
    pub fn on_record(&mut self, key: Option<Key>, record: &[u8], outlook: &GroupView) {
        self.unread_since = None;
        match self.chain.match_record(outlook.height, key, record) {
            ChainMatch::BeforeChain => {}
            ChainMatch::Committed(link) => {
                self.queue.forget(&link.intent);
                if self.dispatched == outlook.height && self.inherited < outlook.height {
                    self.resignations = 0;
                }
                // Another coordinator may have appended the very same link.
                self.dispatched = self.dispatched.max(outlook.height);
                self.endorsed = self.endorsed.max(outlook.height);
            }
            ChainMatch::Diverged => self.discard_chain(outlook),
        }
    }

    /// Handles the failure of an append session, from which the log takes nothing more.
    pub fn on_append_failed(&mut self, run: u64, outlook: &GroupView) {
        if run == self.append_session {
            self.discard_chain(outlook);
            self.append_session = run + 1;
            self.next_turn_at = outlook.now + outlook.retry_interval();
            // The log has answered, so it is not slow, and the backoff starts again.
            self.resignations = 0;
        }
    }

    pub fn step(&mut self, outlook: &GroupView, effects: &mut Vec<MemberEffect>) {
        self.resign_if_log_is_stuck(outlook, effects);
        self.step_down_if_replaced(outlook, effects);
        if self.has_work() {
            self.count_endorsements(outlook, effects);
            self.dispatch(outlook, effects);
            self.retry_if_stalled(outlook);
            self.begin_turn(outlook, effects);
            if self.chain.tip() > self.dispatched {
                self.members()
                    .for_each(|member| self.send_links(member, outlook, effects));
            }
        }
        self.send_heartbeats(outlook, effects);
    }

    /// When an answer is overdue, begins a new epoch, which asks all members again. If a sender
    /// owes the answer, its intents are dropped.
    fn retry_if_stalled(&mut self, outlook: &GroupView) {
        let is_overdue = |since| self.window.is_overdue(since, outlook);
        let front = self
            .chain
            .links_after(self.dispatched)
            .next()
            .map(|(_, link)| link.sender);
        let is_inheriting = outlook.height < self.inherited;
        let laggard = match (&self.turn, front) {
            _ if is_inheriting && is_overdue(self.front_since) => {
                return self.discard_chain(outlook);
            }
            (Some(turn), _) if is_overdue(turn.since) => Some(turn.sender),
            (_, Some(sender)) if is_overdue(self.front_since) => {
                (self.endorsed > self.dispatched).then_some(sender)
            }
            _ => return,
        };
        self.awaited = laggard.map_or_else(
            || self.approvals.yet_to_check(self.dispatched + 1),
            |it| vec![it],
        );
        self.truncate_chain(self.dispatched, outlook);
        for sender in laggard.into_iter() {
            drop(self.queue.take_waiting(sender));
        }
        self.window.note_stall();
    }

    /// Asks the senders to confirm newly endorsed links, and turns a vetoed link into a revert.
    fn count_endorsements(&mut self, outlook: &GroupView, effects: &mut Vec<MemberEffect>) {
        let before = self.endorsed;
        let mut veto = None;
        let is_overdue = self.window.is_overdue(self.front_since, outlook);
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
                    veto = Some(ChainLink {
                        result: Err(why.into()),
                        ..*link
                    });
                    break;
                }
            }
            self.endorsed = position;
        }
        if let Some(link) = veto {
            self.truncate_chain(self.endorsed, outlook);
            self.queue.adopt(link.sender, link.intent);
            return self.chain.push(link);
        }
        for (member, it) in self
            .approvals
            .members
            .iter()
            .enumerate()
            .filter(|it| it.1.confirm_requested > before)
        {
            let first = it.granted.max(self.dispatched) + 1;
            let last = it.confirm_requested;
            effects.push(MemberEffect::Send(
                member,
                GroupMessage::Confirm {
                    epoch: self.epoch,
                    first,
                    last,
                },
            ));
        }
    }

    fn dispatch(&mut self, outlook: &GroupView, effects: &mut Vec<MemberEffect>) {
        let is_ready = |&(position, link): &(u64, &ChainLink)| {
            outlook.height >= self.inherited
                && position
                    <= self
                        .endorsed
                        .min(self.approvals.members[link.sender].granted)
        };
        for (position, link) in self.chain.links_after(self.dispatched).take_while(is_ready) {
            let run = self.append_session;
            let key = link.intent;
            let record = link.record().into();
            effects.push(MemberEffect::Append(AppendRequest {
                session: run,
                key,
                expect: position - 1,
                record,
            }));
            self.dispatched = position;
            self.front_since = outlook.now;
            self.counts.dispatched += 1;
            self.window.note_dispatch(position, outlook);
            self.awaited.clear();
        }
    }

    fn begin_turn(&mut self, outlook: &GroupView, effects: &mut Vec<MemberEffect>) {
        let after = self.chain.tip();
        let waiting = self.chain.tip() - self.dispatched;
        let has_room =
            self.turn.is_none() && self.window.room(waiting) > 0 && !self.chain.is_full(1);
        // Members check the whole chain again in each epoch, and that may have caused the stall. So
        // after a stall, let the dispatched links reach the log before adding more.
        let is_draining = self.window.has_stalled() && outlook.height < self.dispatched;
        if !has_room
            || is_draining
            || outlook.now < self.next_turn_at
            || after < self.highest_sender_height
        {
            return;
        }
        let Some((sender, intents)) = self.queue.next_turn(self.window.room(waiting)) else {
            return;
        };
        self.window
            .note_turn(after, intents.len(), waiting, outlook.now);
        self.send_links(sender, outlook, effects);
        let request = GroupMessage::Assemble {
            epoch: self.epoch,
            after,
            intents: intents.clone(),
        };
        effects.push(MemberEffect::Send(sender, request));
        self.turn = Some(AssemblyTurn {
            sender,
            intents,
            since: outlook.now,
        });
    }

    fn send_links(&mut self, to: usize, outlook: &GroupView, effects: &mut Vec<MemberEffect>) {
        let sent = self.approvals.members[to].sent.replace(self.chain.tip());
        if sent != Some(self.chain.tip()) {
            let epoch = self.epoch;
            let chain = self.chain.copy_after(sent.unwrap_or(0));
            effects.push(MemberEffect::Send(
                to,
                GroupMessage::Links {
                    epoch,
                    height: outlook.height,
                    chain,
                },
            ));
        }
    }
}
