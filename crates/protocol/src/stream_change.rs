//! The changes that an administrator makes to streams. Each is a header in the server's lane, and
//! then an entry of the log.

use std::ops::RangeInclusive;

use crate::{LaneHeaderPosition, PayloadRef, StreamId, StreamSeq};

/// The operation that a [`StreamAdminChange`] performs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamAdminChangeKind {
    /// Creates a stream that anyone may use. The payload is its name.
    CreatePublic,
    /// Creates a stream that only its members may use. The payload is its name.
    CreatePrivate,
    /// Adds a member. The payload is the member's actor.
    Grant,
    /// Removes a member. The payload is the member's actor.
    Revoke,
    /// Removes a stream with its records and members. The payload is its name.
    Delete,
    /// Removes a stream's oldest records. The payload is a range that ends with the last of them.
    Trim,
    /// Removes some records from the middle of a stream. The payload is their range.
    Erase,
    /// Replaces a stream's [settings](crate::StreamSettings), which are the payload.
    Configure,
    /// Adds a member that cannot write, or takes that right from a member. The payload is the
    /// actor.
    GrantReadOnly,
    /// Makes an actor a tenant, or ends that. The payload is a
    /// [`Confinement`](crate::tenant::Confinement), and the stream is the default one.
    Confine,
}

impl StreamAdminChangeKind {
    pub(crate) fn from_code(code: u64) -> Option<Self> {
        [
            Self::CreatePublic,
            Self::CreatePrivate,
            Self::Grant,
            Self::Revoke,
            Self::Delete,
            Self::Trim,
            Self::Erase,
            Self::Configure,
            Self::GrantReadOnly,
            Self::Confine,
        ]
        .into_iter()
        .find(|&kind| kind as u64 == code)
    }

    /// True if the change creates a stream.
    pub fn creates(self) -> bool {
        matches!(self, Self::CreatePublic | Self::CreatePrivate)
    }

    /// True if the change adds or removes a member.
    pub fn changes_members(self) -> bool {
        matches!(self, Self::Grant | Self::GrantReadOnly | Self::Revoke)
    }

    /// True if the change removes records at once.
    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::Trim | Self::Erase)
    }

    /// True if the change removes records, or lets the cleaner remove some.
    pub fn removes_or_configures(self) -> bool {
        self.removes() || self == Self::Configure
    }
}

/// A change to a stream.
///
/// The GOI writer fills in what the request leaves open: the id of a stream that is created or
/// deleted, and the fields after `payload`. So a removal's entry takes effect even if its payload
/// is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamAdminChange {
    /// The location of the header that requested the change.
    pub source: LaneHeaderPosition,
    /// The operation.
    pub kind: StreamAdminChangeKind,
    /// The stream to change.
    pub stream: StreamId,
    /// See [`StreamAdminChangeKind`].
    pub payload: PayloadRef,
    /// In a trim or an erasure, the first record that is removed.
    pub first: StreamSeq,
    /// In a trim or an erasure, the last record that is removed.
    pub last: StreamSeq,
    /// In a deletion, true if the stream was private.
    pub was_private: bool,
}

impl StreamAdminChange {
    /// A change as it is requested.
    pub fn requested(
        source: LaneHeaderPosition,
        kind: StreamAdminChangeKind,
        stream: StreamId,
        payload: PayloadRef,
    ) -> Self {
        Self {
            source,
            kind,
            stream,
            payload,
            first: StreamSeq(0),
            last: StreamSeq(0),
            was_private: false,
        }
    }

    /// The payload of a request to trim or to erase these records.
    pub fn encode_range(records: RangeInclusive<u64>) -> Vec<u8> {
        [records.start().to_le_bytes(), records.end().to_le_bytes()].concat()
    }

    /// The inverse of [`encode_range`](Self::encode_range). Returns `None` unless the range has
    /// only numbers that records can have, and at least one.
    pub fn decode_range(payload: &[u8]) -> Option<RangeInclusive<u64>> {
        let (&[first, last], []) = payload.as_chunks() else {
            return None;
        };
        let range = u64::from_le_bytes(first)..=u64::from_le_bytes(last);
        (*range.start() > 0 && !range.is_empty()).then_some(range)
    }
}
