//! When a batch is sent again, and when its publisher gives it up.

use embarcadero_protocol::{MonotonicTime, Order};

use super::{Outbox, OutboxConfig, Outcome, SendGuarantee, Slot, State};

/// Resends back off to this many times the first wait.
const MAX_BACKOFF: u32 = 16;

impl<B> Outbox<B> {
    /// Looks at the timers, and at whether the returned batches' turn has come.
    pub fn check_timers(&mut self, now: MonotonicTime) {
        if self.unsettled(self.first) == Some(State::Premature) {
            self.miss(self.first);
        }
        let first = self.ids().find_map(|id| self.unsettled(id));
        if first == Some(State::Returned) {
            // In order, and only up to one that is still on its way: any that overtook another would be
            // returned again.
            for id in self.ids() {
                match self.unsettled(id) {
                    Some(State::Returned) => self.want(id, State::Wanted),
                    Some(_) => break,
                    None => {}
                }
            }
        }
        if self.next_due.is_none_or(|due| now < due) {
            return;
        }
        self.next_due = None;
        // Returned batches go before their turn only so that a deadline can end the wait for it. There is
        // no call for that while the first is in a connection.
        let is_moving = matches!(
            first,
            Some(State::Sent(SendGuarantee::InConnection) | State::Returned)
        );
        let mut resend_returned = false;
        for id in self.ids() {
            let Slot { state, due, .. } = self.slots[(id - self.first) as usize];
            match state {
                State::Sent(SendGuarantee::InLane | SendGuarantee::InConnection)
                | State::Wanted
                | State::Settled(_) => {}
                State::Returned if is_moving => self.start_timer(id, now),
                State::Returned if resend_returned || due <= now => {
                    resend_returned = true;
                    self.want(id, State::Wanted);
                }
                _ if due <= now => self.miss(id),
                _ => self.next_due = Some(self.next_due.map_or(due, |next| next.min(due))),
            }
        }
    }

    /// The sequencer does not seem to have this batch.
    pub(super) fn miss(&mut self, id: u64) {
        let OutboxConfig {
            order,
            max_resends: resends,
            ..
        } = self.rules;
        let Some(slot) = self.slot(id) else { return };
        let state = match slot.state {
            State::Sent(SendGuarantee::InLane) => return,
            State::Sent(_) if order == Order::AtMostOnce => {
                return self.settle(id, Outcome::Unknown);
            }
            State::Sent(_) if slot.misses < resends => State::Wanted,
            State::Sent(_) | State::GivenUp { told: true } | State::Premature => {
                State::GivenUp { told: false }
            }
            State::Returned => return self.want(id, State::Wanted),
            _ => return,
        };
        slot.misses = slot.misses.saturating_add(1);
        self.want(id, state);
    }

    pub(super) fn want(&mut self, id: u64, state: State) {
        self.set(id, state);
        self.errands.push_back(id);
        self.slot(id)
            .into_iter()
            .for_each(|slot| slot.repeats = slot.repeats.saturating_add(1));
    }

    pub(super) fn start_timer(&mut self, id: u64, now: MonotonicTime) {
        let wait = self.rules.resend_after;
        let Some(slot) = self.slot(id) else { return };
        let due = now + wait * 2u32.saturating_pow(slot.repeats).min(MAX_BACKOFF);
        slot.due = due;
        self.next_due = Some(self.next_due.map_or(due, |next| next.min(due)));
    }
}
