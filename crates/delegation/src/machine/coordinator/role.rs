//! Taking the coordinator's role, showing that it is taken, and giving it up.

use embarcadero_protocol::{Key, Tick};

use super::Coordinator;
use crate::machine::chain::Chain;
use crate::machine::outlook::Outlook;
use crate::machine::{Effect, Message};

/// A resignation doubles the wait for the next, up to this many times.
const BACKOFFS: u32 = 5;

impl Coordinator {
    pub fn delegate(
        &mut self,
        from: usize,
        height: u64,
        intents: Vec<Key>,
        at: &Outlook,
    ) -> Message {
        if at.has_resigned(at.me) && at.choice() != at.me {
            return Message::Resigned;
        } else if !at.shares_range(height) || at.rival_of(at.me).is_some() {
            return Message::Rejected {
                height: at.height,
                intents,
            };
        }
        self.queue.admit(from, intents);
        (self.term, self.horizon) = (Some(at.range()), self.horizon.max(height));
        Message::Accepted
    }

    /// Sends a heartbeat at the next step even without work. A lower-ranked member is coordinating,
    /// and the heartbeat brings its senders back to this member.
    pub fn announce(&mut self) {
        self.must_announce = true;
    }

    /// Waits a heartbeat interval, because another member is building a chain. That member hands
    /// the chain on if it stops.
    pub fn defer(&mut self, outlook: &Outlook) {
        self.not_before = outlook.now + outlook.beat();
    }

    /// Builds on the links that the previous coordinator had dispatched when it stepped down.
    pub fn inherit(&mut self, mut chain: Chain, outlook: &Outlook) {
        self.not_before = outlook.now;
        chain.skip_to(outlook.height);
        if chain.tip() > self.dispatched {
            self.cut(self.dispatched, outlook);
            self.chain
                .cut(0)
                .iter()
                .for_each(|link| self.queue.forget(&link.intent));
            chain
                .after(0)
                .for_each(|(_, link)| self.queue.adopt(link.sender, link.intent));
            [self.inherited, self.dispatched, self.endorsed] = [chain.tip(); 3];
            self.chain = chain;
        }
    }

    pub(super) fn beat(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        let is_due = self.has_work() && outlook.now >= self.next_heartbeat;
        if std::mem::take(&mut self.must_announce) || is_due {
            self.next_heartbeat = outlook.now + outlook.beat();
            let heartbeat = |to| Message::Heartbeat {
                height: outlook.height,
                intents: self.of(to),
                awaited: self.awaited.clone(),
            };
            effects.extend(self.members().map(|to| Effect::Send(to, heartbeat(to))));
        }
    }

    /// A sender's intents that are in flight.
    fn of(&self, sender: usize) -> Vec<Key> {
        let linked = self
            .chain
            .after(0)
            .map(|(_, link)| link)
            .filter(|it| it.sender == sender);
        let turn = self
            .turn
            .iter()
            .filter(|it| it.sender == sender)
            .flat_map(|it| &it.intents);
        linked
            .map(|link| link.intent)
            .chain(turn.copied())
            .chain(self.queue.of(sender))
            .collect()
    }

    /// Resigns if this member's appends do not show up in the log, or it cannot read as far as a
    /// sender has. Another member may have a better connection to the log.
    pub(super) fn review_log(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        if !self.has_work() {
            self.unread_since = None;
        } else if self.dispatched > self.inherited.max(outlook.height)
            || self.chain.tip() < self.horizon
        {
            self.unread_since.get_or_insert(outlook.now);
        }
        // A log that is only slow must not be sent the same records again and again.
        let patience = outlook.dead_after * (1 << self.resignations.min(BACKOFFS));
        let is_over =
            |since: &mut Tick| outlook.now.since(*since) > patience && outlook.has_alternative();
        if self.unread_since.take_if(is_over).is_some() {
            self.start_over(outlook);
            self.members()
                .for_each(|sender| drop(self.queue.dismiss(sender)));
            effects.extend(self.members().map(|to| Effect::Send(to, Message::Resigned)));
            (self.term, self.resignations) = (None, self.resignations.saturating_add(1));
        }
    }

    /// Gives the role up if another member should have it. The dispatched links are handed on to
    /// the successor, and the other intents are returned to their senders.
    pub(super) fn review_role(&mut self, outlook: &Outlook, effects: &mut Vec<Effect>) {
        if let Some(range) = self.term {
            let by_range =
                Some(outlook.choice()).filter(|&it| it != outlook.me && range != outlook.range());
            let Some(successor) = by_range.or_else(|| outlook.rival_of(outlook.me)) else {
                return self.term = Some(outlook.range());
            };
            self.cut(self.dispatched, outlook);
            effects.push(Effect::Send(
                successor,
                Message::HandOn {
                    chain: self.chain.clone(),
                },
            ));
            self.term = None;
        }
        for sender in self.members() {
            let intents = self.queue.dismiss(sender);
            if !intents.is_empty() {
                let returned = Message::Returned {
                    height: outlook.height,
                    intents,
                };
                effects.push(Effect::Send(sender, returned));
            }
        }
    }
}
