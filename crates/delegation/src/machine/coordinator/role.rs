//! Taking the coordinator's role, showing that it is taken, and giving it up.

use embarcadero_protocol::{Key, MonotonicTime};

use super::GroupCoordinator;
use crate::machine::chain::RecordChain;
use crate::machine::group_view::GroupView;
use crate::machine::{GroupMessage, MemberEffect};

/// A resignation doubles the wait for the next, up to this many times.
const MAX_BACKOFFS: u32 = 5;

impl GroupCoordinator {
    pub fn on_delegate(
        &mut self,
        from: usize,
        height: u64,
        intents: Vec<Key>,
        at: &GroupView,
    ) -> GroupMessage {
        if at.has_resigned(at.me) && at.chosen_coordinator() != at.me {
            return GroupMessage::Resigned;
        } else if !at.shares_range(height) || at.active_member_above(at.me).is_some() {
            return GroupMessage::Rejected {
                height: at.height,
                intents,
            };
        }
        self.queue.admit(from, intents);
        self.active_range = Some(at.range());
        self.highest_sender_height = self.highest_sender_height.max(height);
        GroupMessage::Accepted
    }

    /// Sends a heartbeat at the next step even without work. A lower-ranked member is coordinating,
    /// and the heartbeat brings its senders back to this member.
    pub fn request_heartbeat(&mut self) {
        self.must_announce = true;
    }

    /// Waits a heartbeat interval, because another member is building a chain. That member hands
    /// the chain on if it stops.
    pub fn delay_next_turn(&mut self, outlook: &GroupView) {
        self.next_turn_at = outlook.now + outlook.heartbeat_interval();
    }

    /// Builds on the links that the previous coordinator had dispatched when it stepped down.
    pub fn inherit_chain(&mut self, mut chain: RecordChain, outlook: &GroupView) {
        self.next_turn_at = outlook.now;
        chain.skip_to(outlook.height);
        if chain.tip() > self.dispatched {
            self.truncate_chain(self.dispatched, outlook);
            self.chain
                .split_off_after(0)
                .iter()
                .for_each(|link| self.queue.forget(&link.intent));
            chain
                .links_after(0)
                .for_each(|(_, link)| self.queue.adopt(link.sender, link.intent));
            [self.inherited, self.dispatched, self.endorsed] = [chain.tip(); 3];
            self.chain = chain;
        }
    }

    pub(super) fn send_heartbeats(&mut self, outlook: &GroupView, effects: &mut Vec<MemberEffect>) {
        let is_due = self.has_work() && outlook.now >= self.next_heartbeat;
        if std::mem::take(&mut self.must_announce) || is_due {
            self.next_heartbeat = outlook.now + outlook.heartbeat_interval();
            let heartbeat = |to| GroupMessage::Heartbeat {
                height: outlook.height,
                intents: self.intents_in_flight(to),
                awaited: self.awaited.clone(),
            };
            effects.extend(
                self.members()
                    .map(|to| MemberEffect::Send(to, heartbeat(to))),
            );
        }
    }

    /// A sender's intents that are in flight.
    fn intents_in_flight(&self, sender: usize) -> Vec<Key> {
        let linked = self
            .chain
            .links_after(0)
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
            .chain(self.queue.waiting_of(sender))
            .collect()
    }

    /// Resigns if this member's appends do not show up in the log, or it cannot read as far as a
    /// sender has. Another member may have a better connection to the log.
    pub(super) fn resign_if_log_is_stuck(
        &mut self,
        outlook: &GroupView,
        effects: &mut Vec<MemberEffect>,
    ) {
        if !self.has_work() {
            self.unread_since = None;
        } else if self.dispatched > self.inherited.max(outlook.height)
            || self.chain.tip() < self.highest_sender_height
        {
            self.unread_since.get_or_insert(outlook.now);
        }
        // A log that is only slow must not be sent the same records again and again.
        let patience = outlook.dead_after * (1 << self.resignations.min(MAX_BACKOFFS));
        let is_over = |since: &mut MonotonicTime| {
            outlook.now.since(*since) > patience && outlook.has_alternative()
        };
        if self.unread_since.take_if(is_over).is_some() {
            self.discard_chain(outlook);
            self.members()
                .for_each(|sender| drop(self.queue.take_waiting(sender)));
            effects.extend(
                self.members()
                    .map(|to| MemberEffect::Send(to, GroupMessage::Resigned)),
            );
            self.active_range = None;
            self.resignations = self.resignations.saturating_add(1);
        }
    }

    /// Gives the role up if another member should have it. The dispatched links are handed on to
    /// the successor, and the other intents are returned to their senders.
    pub(super) fn step_down_if_replaced(
        &mut self,
        outlook: &GroupView,
        effects: &mut Vec<MemberEffect>,
    ) {
        if let Some(range) = self.active_range {
            let by_range = Some(outlook.chosen_coordinator())
                .filter(|&it| it != outlook.me && range != outlook.range());
            let Some(successor) = by_range.or_else(|| outlook.active_member_above(outlook.me))
            else {
                return self.active_range = Some(outlook.range());
            };
            self.truncate_chain(self.dispatched, outlook);
            effects.push(MemberEffect::Send(
                successor,
                GroupMessage::HandOn {
                    chain: self.chain.clone(),
                },
            ));
            self.active_range = None;
        }
        for sender in self.members() {
            let intents = self.queue.take_waiting(sender);
            if !intents.is_empty() {
                let returned = GroupMessage::Returned {
                    height: outlook.height,
                    intents,
                };
                effects.push(MemberEffect::Send(sender, returned));
            }
        }
    }
}
