//! Folding a log that has been repaired, in which a session's batches may be all that is left of it.

use embarcadero_protocol::{
    ClientIdentity, HeaderId, LaneId, LogAge, OpenHeader, Order, PayloadRef, SessionEndCause,
    SessionId, SessionTerms,
};

use super::SessionTable;
use crate::session::SessionSlotStatus;

impl SessionTable {
    /// A batch of this session is in the log, and has this `origin` unless it is void. If the session's
    /// open is gone, its id is still taken; and if its name is, the client gets that back.
    #[inline]
    pub(crate) fn recall(
        &mut self,
        id: SessionId,
        origin: impl FnOnce() -> Option<ClientIdentity>,
        age: LogAge,
    ) {
        let index = id.index() as u32;
        let hot = self.slots.get(id);
        if hot.is_none_or(|hot| hot.generation() < id.generation()) {
            let terms = SessionTerms {
                order: Order::Strict,
                window: 1,
                window_bytes: 0,
                owner: None,
            };
            let source = HeaderId {
                lane: LaneId(0),
                position: 0,
            };
            let open = OpenHeader {
                source,
                bucket: id.bucket() as u8,
                terms,
                replaces: None,
                payload: PayloadRef::default(),
            };
            self.open(&open, id, origin().as_ref(), age.seconds());
            self.delete_namesake(index, age);
            self.end(index, SessionEndCause::Abandoned, age.seconds());
            self.set_gate(index);
        } else if self.slots.session(index).origin.is_unknown()
            && self.slots.session(index).status != SessionSlotStatus::Free
            && let Some(origin) = origin()
        {
            self.slots.session_mut(index).origin = origin;
            origin
                .client()
                .inspect(|name| self.names.insert(&mut self.slots, index, name));
            self.delete_namesake(index, age);
        }
    }

    /// A client can move to this slot only by being deleted, even if the entry that says so is gone.
    pub(crate) fn delete_namesake(&mut self, index: u32, age: LogAge) {
        let origin = self.slots.session(index).origin;
        let is_namesake =
            |&other: &u32| other != index && self.slots.session(other).origin == origin;
        if let Some(other) = origin
            .client()
            .and_then(|name| self.named(name).find(is_namesake))
        {
            self.end(other, SessionEndCause::Deleted, age.seconds());
            self.set_gate(other);
        }
    }
}
