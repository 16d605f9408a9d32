//! Metadata records: the changes to cursors, groups and tokens that the server writes to the log.

use serde::{Deserialize, Serialize};

use crate::group::{GroupDefinition, GroupId, GroupProgress};
use crate::tenant::TokenLimits;
use crate::{OldSecret, StoredToken, StreamScope, TokenHash};

/// The owner of a cursor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CursorOwner {
    /// All readers that have no token.
    Shared,
    /// One actor.
    Actor(String),
}

impl CursorOwner {
    /// The name of [`Shared`](Self::Shared) in admin calls and listings. It cannot be mistaken for
    /// an actor, because every actor contains a colon.
    pub const SHARED: &str = "shared";
    /// The owner that admin calls and listings show for a cursor that release 0.1 stored.
    pub const UNOWNED: &str = "unowned";

    /// The actor, or [`SHARED`](Self::SHARED).
    pub fn as_str(&self) -> &str {
        match self {
            Self::Shared => Self::SHARED,
            Self::Actor(actor) => actor,
        }
    }
}

/// Identifies a cursor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NamedCursorId {
    /// The name that the reader chose.
    pub name: String,
    /// The records that the cursor's position counts.
    pub scope: StreamScope,
    /// The cursor's owner.
    pub owner: CursorOwner,
}

/// Identifies a Kafka consumer group. Its committed offsets are the cursors of this name and owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KafkaGroupId {
    pub owner: CursorOwner,
    pub name: String,
}

/// The payload of an [`Entry::Metadata`](crate::Entry::Metadata), encoded with `postcard`.
///
/// The encoding stores the variant's index, so new variants go at the end. Only release 0.1 wrote
/// the variants that create or move a cursor without an owner.
#[derive(Serialize, Deserialize)]
pub enum MetadataRecord {
    /// Moves a cursor without an owner, in a log without streams.
    SetDefaultCursor {
        name: String,
        position: u64,
    },
    /// Deletes the cursors of this name that have no owner.
    DeleteCursors {
        name: String,
    },
    /// Creates a token.
    CreateToken(StoredToken),
    /// Deletes a token.
    RevokeToken {
        name: String,
    },
    /// Moves a cursor without an owner.
    SetCursor {
        name: String,
        scope: StreamScope,
        position: u64,
    },
    /// Deletes a cursor without an owner.
    DeleteCursor {
        name: String,
        scope: StreamScope,
    },
    /// Creates cursors or moves them, each to the position that comes with it.
    SetOwnedCursors(Vec<(NamedCursorId, u64)>),
    /// Deletes cursors.
    DeleteOwnedCursors(Vec<NamedCursorId>),
    /// Ends the suspension of a token.
    ResumeToken {
        name: String,
    },
    /// Makes every server that has this entry clean its journal of all that has been removed or
    /// superseded before the entry.
    Clean,
    /// Creates a group, which has finished what `start` says.
    CreateGroup {
        group: GroupId,
        definition: GroupDefinition,
        start: GroupProgress,
    },
    DeleteGroup {
        group: GroupId,
    },
    AdvanceGroup {
        group: GroupId,
        progress: GroupProgress,
    },
    /// Creates a token that has restrictions.
    CreateLimitedToken(StoredToken, TokenLimits),
    /// Gives a token a new secret. Of its earlier secrets, only those in `old` stay valid.
    RotateToken {
        name: String,
        hash: TokenHash,
        old: Vec<OldSecret>,
    },
    /// Like `SetOwnedCursors`, with the metadata that a Kafka consumer has committed with each position.
    SetCursorsWithMetadata(Vec<(NamedCursorId, u64, Vec<u8>)>),
    /// Stores the members and assignments of a Kafka group, or with `None` forgets them.
    SetKafkaGroup(KafkaGroupId, Option<Vec<u8>>),
}

impl MetadataRecord {
    /// Decodes a payload. Returns `None` if a repair discarded it, or if its variant is unknown.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(payload).ok()
    }

    /// True if the record creates, changes or revokes a token.
    pub fn concerns_token(&self) -> bool {
        matches!(
            self,
            Self::CreateToken(_)
                | Self::CreateLimitedToken(..)
                | Self::RotateToken { .. }
                | Self::RevokeToken { .. }
                | Self::ResumeToken { .. }
        )
    }
}
