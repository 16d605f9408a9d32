//! The events of a session that a reader can ask for.

use crate::ClientSeq;

/// What happened to a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// These batches were declared lost, and will never appear.
    Gap {
        /// The first.
        first: ClientSeq,
        /// The last.
        last: ClientSeq,
    },
    /// An Order 5 batch stayed missing, which ended the session.
    Invalidated {
        /// Its last batch in the log, or zero.
        last_valid: ClientSeq,
    },
    /// The client lost too many Order 4 batches, which ended the session.
    Banned,
}

impl EventKind {
    /// As it lies in a frame: a code and two numbers.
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
