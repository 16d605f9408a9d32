//! The events of a session that a reader can ask for.

use crate::ClientSeq;

/// What happened to a session.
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

    #[doc(hidden)]
    pub fn decode(code: u8, first: ClientSeq, last: ClientSeq) -> Option<Self> {
        let kinds = [
            Self::Gap { first, last },
            Self::Invalidated { last_valid: last },
            Self::Banned,
        ];
        kinds.into_iter().find(|kind| kind.encode().0 == code)
    }
}
