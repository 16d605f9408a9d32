//! Finding idle sessions, with no look at one before it could have expired.

use std::cmp::Reverse;

use super::SessionTable;

impl SessionTable {
    /// The least time for which a slot's session lasts while it is idle.
    fn least_ttl(&self, index: u32) -> u32 {
        let is_named = self.slots.session(index).origin.client().is_some();
        if is_named {
            self.limits.ttl_seconds
        } else {
            self.limits.orphan_seconds
        }
    }

    pub(super) fn watch_idleness(&mut self, index: u32, since: u32) {
        self.expiry.push(Reverse((
            since.saturating_add(self.least_ttl(index)),
            index,
        )));
    }

    /// Whether it is anonymous, and nothing would end it if its publisher died.
    fn is_orphan(&self, index: u32) -> bool {
        let id = self.id(index);
        self.slots.session(index).origin.client().is_none()
            && !self
                .bound
                .iter()
                .any(|lane| lane[id.bucket()].is_some_and(|(bound, _)| bound == id))
    }

    /// A live session that has been idle for too long. The caller ends it.
    pub(crate) fn next_idle(&mut self, now: u32) -> Option<u32> {
        let awake_since = *self.awake_since.get_or_insert(now);
        while let Some(&Reverse((_, index))) = self.expiry.peek().filter(|due| due.0.0 < now) {
            self.expiry.pop();
            let session = self.slots.session(index);
            let is_live = session.is_live();
            let active_at = session
                .stall()
                .map_or(self.slots.hot(index).active_at, |_| now);
            let mut due = active_at.saturating_add(self.limits.ttl_seconds);
            if is_live && self.is_orphan(index) {
                // Its publisher cannot be blamed for the time in which there was no sequencer.
                due = due.min(
                    active_at
                        .max(awake_since)
                        .saturating_add(self.limits.orphan_seconds),
                );
            }
            self.slots.session_mut(index).queued = is_live && due >= now;
            if is_live && due < now {
                return Some(index);
            } else if is_live {
                self.expiry.push(Reverse((
                    due.min(now.saturating_add(self.least_ttl(index))),
                    index,
                )));
            }
        }
        None
    }
}
