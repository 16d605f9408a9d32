//! The coordinator's role. It builds a chain of records from the delegated intents, and dispatches
//! (appends) each record once the members have endorsed it and its sender has confirmed it.
//!
//! A link is dispatched only when each earlier link has been read from the log, or was dispatched
//! in the same session, which stops at its first refusal. So a link is committed directly after
//! exactly those links, or not at all.

mod approvals;
mod pace;
mod queue;
mod role;

use approvals::{Approvals, Judgement};
use embarcadero_protocol::Tick;
use pace::Pace;
use queue::Queue;

use super::chain::{Chain, Fit, Link};
use super::message::{Epoch, Message};
use super::outlook::Outlook;
use super::{Append, Charter, Counts, Effect, Key};

/// A request to one sender to assemble intents at the chain's end. One turn is open at a time.
struct Turn {
    sender: usize,
    intents: Vec<Key>,
    since: Tick,
}

pub struct Coordinator {
    /// The range in which this member last accepted a delegation. `None` once it gives the role up.
    term: Option<u64>,
    queue: Queue,
    turn: Option<Turn>,
    pace: Pace,
    epoch: Epoch,
    chain: Chain,
    approvals: Approvals,
    /// The last link that a previous coordinator dispatched.
    inherited: u64,
    /// The last link that any coordinator has dispatched.
    dispatched: u64,
    /// The last link that has enough endorsements.
    endorsed: u64,
    /// When the first undispatched link became the first.
    front_since: Tick,
    /// The members whose answers were overdue, unless a link has been dispatched since.
    awaited: Vec<usize>,
    /// Since when the coordinator has waited for a record from the log without reading one.
    unread_since: Option<Tick>,
    /// The resignations since the log last caught up with this member's appends, or refused one.
    resignations: u32,
    /// Numbers the session through which records are appended.
    run: u64,
    /// No turn begins before this time.
    not_before: Tick,
    /// The last record that any sender has read. No turn begins on a chain that ends before it.
    horizon: u64,
    next_heartbeat: Tick,
    must_announce: bool,
    pub counts: Counts,
}

impl Coordinator {
    pub fn new(charter: &Charter, height: u64, epoch: Epoch) -> Self {
        Self {
            term: None,
            queue: Queue::new(charter.names.len()),
            turn: None,
            pace: Pace::START,
            epoch,
            chain: Chain::at(height),
            approvals: Approvals::new(charter.names.len(), charter.endorsements),
            inherited: height,
            dispatched: height,
            endorsed: height,
            front_since: Tick::default(),
            awaited: Vec::new(),
            unread_since: None,
            resignations: 0,
            run: 0,
            not_before: Tick::default(),
            horizon: 0,
            next_heartbeat: Tick::default(),
            must_announce: false,
            counts: Counts::default(),
        }
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    fn members(&self) -> std::ops::Range<usize> {
        0..self.approvals.members.len()
    }

    /// Handles a member's answer to `Assemble`, `Links` or `Confirm`.
    pub fn receive(&mut self, from: usize, answer: Message, outlook: &Outlook) {
        let standing = &mut self.approvals.members[from];
        match answer {
            Message::Assembled {
                epoch,
                after,
                links,
            } if (epoch, after) == (self.epoch, self.chain.tip()) => {
                self.end_turn(from, links, outlook);
            }
            Message::Endorsed {
                epoch,
                through,
                objections,
            } if epoch == self.epoch && through >= standing.checked => {
                (standing.checked, standing.objections) = (through, objections);
            }
            Message::Granted { epoch, through } if epoch == self.epoch => {
                standing.granted = standing.granted.max(through);
            }
            Message::Denied { epoch, position }
                if epoch == self.epoch && position > self.dispatched =>
            {
                self.cut(position - 1, outlook);
            }
            _ => {}
        }
    }

    fn end_turn(&mut self, from: usize, links: Vec<Link>, outlook: &Outlook) {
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
    fn cut(&mut self, position: u64, outlook: &Outlook) {
        if let Some(Turn {
            sender, intents, ..
        }) = self.turn.take()
        {
            intents
                .into_iter()
                .rev()
                .for_each(|intent| self.queue.put_back(sender, intent));
        }
        for link in self.chain.cut(position).into_iter().rev() {
            self.queue.put_back(link.sender, link.intent);
        }
        self.approvals.reset();
        self.pace.note_cut();
        self.epoch = self.epoch.wrapping_add(1);
        (self.endorsed, self.front_since) = (self.dispatched, outlook.now);
    }

    /// Drops the whole chain. If appends are in flight, later ones use a new session.
    fn start_over(&mut self, outlook: &Outlook) {
        let unread = self
            .dispatched
            .saturating_sub(self.inherited.max(self.chain.base()));
        (self.counts.refused, self.run) = (self.counts.refused + unread, self.run + unread.min(1));
        if unread > 0 {
            self.pace.note_stall();
        }
        [self.inherited, self.dispatched] = [outlook.height; 2];
        self.cut(0, outlook);
        self.chain = Chain::at(outlook.height);
    }

    /// Handles the log's record at the view's height.
    pub fn read(&mut self, key: Option<Key>, record: &[u8], outlook: &Outlook) {
        self.unread_since = None;
        match self.chain.meet(outlook.height, key, record) {
            Fit::Earlier => {}
            Fit::Same(link) => {
                self.queue.forget(&link.intent);
                if self.dispatched == outlook.height && self.inherited < outlook.height {
                    self.resignations = 0;
                }
                // Another coordinator may have appended the very same link.
                self.dispatched = self.dispatched.max(outlook.height);
                self.endorsed = self.endorsed.max(outlook.height);
            }
            Fit::Other => self.start_over(outlook),
        }
    }

    /// Handles the failure of an append session, from which the log takes nothing more.
    pub fn stopped(&mut self, run: u64, outlook: &Outlook) {
        if run == self.run {
            self.start_over(outlook);
            (self.run, self.not_before) = (run + 1, outlook.now + outlook.lag());
            // The log has answered, so it is not slow, and the backoff starts again.
            self.resignations = 0;
        }
    }

    pub fn step(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        self.review_log(outlook, effects);
        self.review_role(outlook, effects);
        if self.has_work() {
            self.count_endorsements(outlook, effects);
            self.dispatch(outlook, effects);
            self.end_stall(outlook);
            self.begin_turn(outlook, effects);
            if self.chain.tip() > self.dispatched {
                self.members()
                    .for_each(|member| self.send_links(member, outlook, effects));
            }
        }
        self.beat(outlook, effects);
    }

    /// When an answer is overdue, begins a new epoch, which asks all members again. If a sender
    /// owes the answer, its intents are dropped.
    fn end_stall(&mut self, outlook: &Outlook) {
        let is_overdue = |since| self.pace.is_overdue(since, outlook);
        let front = self
            .chain
            .after(self.dispatched)
            .next()
            .map(|(_, link)| link.sender);
        let is_inheriting = outlook.height < self.inherited;
        let laggard = match (&self.turn, front) {
            _ if is_inheriting && is_overdue(self.front_since) => return self.start_over(outlook),
            (Some(turn), _) if is_overdue(turn.since) => Some(turn.sender),
            (_, Some(sender)) if is_overdue(self.front_since) => {
                (self.endorsed > self.dispatched).then_some(sender)
            }
            _ => return,
        };
        self.awaited =
            laggard.map_or_else(|| self.approvals.silent(self.dispatched + 1), |it| vec![it]);
        self.cut(self.dispatched, outlook);
        laggard
            .into_iter()
            .for_each(|sender| drop(self.queue.dismiss(sender)));
        self.pace.note_stall();
    }

    /// Asks the senders to confirm newly endorsed links, and turns a vetoed link into a revert.
    fn count_endorsements(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        let (before, mut veto) = (self.endorsed, None);
        let is_overdue = self.pace.is_overdue(self.front_since, outlook);
        for (position, link) in self.chain.after(before) {
            match self
                .approvals
                .judge(position, is_overdue && position == self.dispatched + 1)
            {
                Judgement::Open => break,
                Judgement::Endorsed => self.approvals.members[link.sender].asked = position,
                Judgement::Vetoed(why) => {
                    veto = Some(Link {
                        result: Err(why.into()),
                        ..*link
                    });
                    break;
                }
            }
            self.endorsed = position;
        }
        if let Some(link) = veto {
            self.cut(self.endorsed, outlook);
            self.queue.adopt(link.sender, link.intent);
            return self.chain.push(link);
        }
        for (member, it) in self
            .approvals
            .members
            .iter()
            .enumerate()
            .filter(|it| it.1.asked > before)
        {
            let (first, last) = (it.granted.max(self.dispatched) + 1, it.asked);
            effects.push(Effect::Send(
                member,
                Message::Confirm {
                    epoch: self.epoch,
                    first,
                    last,
                },
            ));
        }
    }

    fn dispatch(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        let is_ready = |&(position, link): &(u64, &Link)| {
            outlook.height >= self.inherited
                && position
                    <= self
                        .endorsed
                        .min(self.approvals.members[link.sender].granted)
        };
        for (position, link) in self.chain.after(self.dispatched).take_while(is_ready) {
            let (run, key, record) = (self.run, link.intent, link.record().into());
            effects.push(Effect::Append(Append {
                run,
                key,
                expect: position - 1,
                record,
            }));
            (self.dispatched, self.front_since) = (position, outlook.now);
            self.counts.dispatched += 1;
            self.pace.note_dispatch(position, outlook);
            self.awaited.clear();
        }
    }

    fn begin_turn(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        let (after, waiting) = (self.chain.tip(), self.chain.tip() - self.dispatched);
        let has_room = self.turn.is_none() && self.pace.room(waiting) > 0 && !self.chain.is_full(1);
        // Members check the whole chain again in each epoch, and that may have caused the stall. So
        // after a stall, let the dispatched links reach the log before adding more.
        let is_draining = self.pace.has_stalled() && outlook.height < self.dispatched;
        if !has_room || is_draining || outlook.now < self.not_before || after < self.horizon {
            return;
        }
        let Some((sender, intents)) = self.queue.next_turn(self.pace.room(waiting)) else {
            return;
        };
        self.pace
            .note_turn(after, intents.len(), waiting, outlook.now);
        self.send_links(sender, outlook, effects);
        let request = Message::Assemble {
            epoch: self.epoch,
            after,
            intents: intents.clone(),
        };
        effects.push(Effect::Send(sender, request));
        self.turn = Some(Turn {
            sender,
            intents,
            since: outlook.now,
        });
    }

    fn send_links(&mut self, to: usize, outlook: &Outlook, effects: &mut Vec<Effect>) {
        let sent = self.approvals.members[to].sent.replace(self.chain.tip());
        if sent != Some(self.chain.tip()) {
            let (epoch, chain) = (self.epoch, self.chain.copy_after(sent.unwrap_or(0)));
            effects.push(Effect::Send(
                to,
                Message::Links {
                    epoch,
                    height: outlook.height,
                    chain,
                },
            ));
        }
    }
}
