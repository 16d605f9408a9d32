//! The calls on a shared connection. Many can be in flight, and each ends when its reply comes.

use std::collections::{BTreeMap, BTreeSet};

use embarcadero_io::TaskCompleter;
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{MonotonicTime, Result, wire};

use super::silence::SilenceTimer;

/// A call that has no reply yet.
pub struct PendingCall {
    pub call: AdminCall,
    /// The subscription whose cursor the call saves, if it saves one.
    pub saves_for: Option<u64>,
    pub completer: TaskCompleter<Result<AdminReply>>,
    pub timer: SilenceTimer,
    pub started_at: MonotonicTime,
}

/// The pending calls by their ids, and which of them a broker has.
#[derive(Default)]
pub struct PendingCalls {
    calls: BTreeMap<u64, PendingCall>,
    unsent: BTreeSet<u64>,
    /// The size of each call that the broker has yet to answer. The caller may have given up.
    in_flight: BTreeMap<u64, usize>,
    in_flight_bytes: usize,
    /// The calls that are sent again after a pause.
    postponed: Vec<u64>,
}

impl PendingCalls {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn has_any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn is_in_flight(&self, id: u64) -> bool {
        self.in_flight.contains_key(&id)
    }

    pub fn add(&mut self, id: u64, call: PendingCall) {
        self.calls.insert(id, call);
        self.unsent.insert(id);
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut PendingCall> {
        self.calls.get_mut(&id)
    }

    pub fn remove(&mut self, id: u64) -> Option<PendingCall> {
        self.unsent.remove(&id);
        self.calls.remove(&id)
    }

    /// The ids of the calls for which `is_wanted` returns true.
    pub fn ids_where(&mut self, mut is_wanted: impl FnMut(&mut PendingCall) -> bool) -> Vec<u64> {
        let calls = self.calls.iter_mut();
        calls
            .filter_map(|(&id, call)| is_wanted(call).then_some(id))
            .collect()
    }

    /// Takes the oldest unsent call, if the protocol's limits leave room for any call.
    pub fn next_to_send(&mut self) -> Option<u64> {
        let has_room = self.in_flight.len() < wire::MAX_REQUESTS
            && self.in_flight_bytes + wire::MAX_CALL_FRAME <= wire::MAX_REQUEST_BYTES;
        if has_room {
            self.unsent.pop_first()
        } else {
            None
        }
    }

    pub fn on_sent(&mut self, id: u64, bytes: usize) {
        self.in_flight.insert(id, bytes);
        self.in_flight_bytes += bytes;
    }

    pub fn on_reply(&mut self, id: u64) {
        self.in_flight_bytes -= self.in_flight.remove(&id).unwrap_or(0);
    }

    /// Queues the calls in flight again, and returns those that must not be repeated.
    pub fn on_disconnect(&mut self) -> Vec<u64> {
        self.in_flight_bytes = 0;
        let mut unrepeatable = Vec::new();
        for id in std::mem::take(&mut self.in_flight).into_keys() {
            match self.calls.get(&id) {
                Some(pending) if pending.call.is_idempotent() => {
                    self.unsent.insert(id);
                }
                Some(_) => unrepeatable.push(id),
                None => {}
            }
        }
        unrepeatable
    }

    pub fn postpone(&mut self, id: u64) {
        self.postponed.push(id);
    }

    /// Queues the postponed calls again.
    pub fn resume_postponed(&mut self) {
        let postponed = self.postponed.drain(..);
        self.unsent
            .extend(postponed.filter(|id| self.calls.contains_key(id)));
    }
}
