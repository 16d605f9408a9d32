//! The events of a session that a reader can ask for.

use crate::ClientSeq;

/// The kind of an event in a session, with the batches that it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// A range of batches was declared lost, and will never appear.
    Gap {
        /// The first lost batch.
        first: ClientSeq,
        /// The last lost batch.
        last: ClientSeq,
    },
    /// An Order 5 batch stayed missing, which ended the session.
    Invalidated {
        /// The session's last batch in the log, or zero.
        last_valid: ClientSeq,
    },
    /// The client lost too many Order 4 batches, which ended the session.
    Banned,
}

impl EventKind {
    /// Returns the event's wire form: a code, a first batch and a last batch.
    #[doc(hidden)]
    pub fn encode(self) -> (u8, ClientSeq, ClientSeq) {
        match self {
            Self::Gap { first, last } => (1, first, last),
            Self::Invalidated { last_valid } => (2, ClientSeq(0), last_valid),
            Self::Banned => (3, ClientSeq(0), ClientSeq(0)),
        }
    }

    /// The inverse of [`encode`](Self::encode). Returns `None` for an unknown code.
    #[doc(hidden)]
    pub fn decode(code: u8, first: ClientSeq, last: ClientSeq) -> Option<Self> {
        match code {
            1 => Some(Self::Gap { first, last }),
            2 => Some(Self::Invalidated { last_valid: last }),
            3 => Some(Self::Banned),
            _ => None,
        }
    }
}
