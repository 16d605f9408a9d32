//! The events of a session or a stream that a reader can ask for.

use crate::{ClientSeq, StreamSeq};

/// The kind of an event, with the batches or the records that it concerns.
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
    /// The stream was deleted.
    Deleted,
    /// A trim, or retention, has removed the stream's oldest records.
    Trimmed {
        /// The record after the last one that was removed.
        before: StreamSeq,
    },
    /// A range of the stream's records was erased.
    Erased {
        /// The first erased record.
        first: StreamSeq,
        /// The last erased record.
        last: StreamSeq,
    },
}

impl EventKind {
    /// True if the event concerns a stream, and not a session.
    pub fn is_removal(self) -> bool {
        matches!(
            self,
            Self::Deleted | Self::Trimmed { .. } | Self::Erased { .. }
        )
    }

    /// Returns the event's wire form: a code, and a first and a last number.
    #[doc(hidden)]
    pub fn encode(self) -> (u8, u64, u64) {
        match self {
            Self::Gap { first, last } => (1, first.0, last.0),
            Self::Invalidated { last_valid } => (2, 0, last_valid.0),
            Self::Banned => (3, 0, 0),
            Self::Deleted => (4, 0, 0),
            Self::Trimmed { before } => (5, before.0, 0),
            Self::Erased { first, last } => (6, first.0, last.0),
        }
    }

    /// The inverse of [`encode`](Self::encode). Returns `None` for an unknown code.
    #[doc(hidden)]
    pub fn decode(code: u8, first: u64, last: u64) -> Option<Self> {
        match code {
            1 => Some(Self::Gap {
                first: ClientSeq(first),
                last: ClientSeq(last),
            }),
            2 => Some(Self::Invalidated {
                last_valid: ClientSeq(last),
            }),
            3 => Some(Self::Banned),
            4 => Some(Self::Deleted),
            5 => Some(Self::Trimmed {
                before: StreamSeq(first),
            }),
            6 => Some(Self::Erased {
                first: StreamSeq(first),
                last: StreamSeq(last),
            }),
            _ => None,
        }
    }
}
