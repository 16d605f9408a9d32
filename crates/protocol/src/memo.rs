//! The changes to cursors and tokens that the server records in the log.

use serde::{Deserialize, Serialize};

use crate::{Scope, Token};

/// Whom a cursor belongs to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CursorOwner {
    /// All readers that have no token.
    Shared,
    /// One actor.
    Actor(String),
}

impl CursorOwner {
    /// What [`Shared`](Self::Shared) is called in calls and listings. Every actor has a colon in it.
    pub const SHARED: &str = "shared";
    /// What calls and listings have in the place of the owner of a cursor that release 0.1 stored.
    pub const UNOWNED: &str = "unowned";

    /// The actor, or [`SHARED`](Self::SHARED).
    pub fn as_str(&self) -> &str {
        match self {
            Self::Shared => Self::SHARED,
            Self::Actor(actor) => actor,
        }
    }
}

/// What identifies a cursor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CursorKey {
    /// The name that its reader has chosen.
    pub name: String,
    /// The records that its position counts.
    pub scope: Scope,
    /// Whom it belongs to.
    pub owner: CursorOwner,
}

/// The payload of an [`Entry::Memo`](super::Entry::Memo), in `postcard`'s encoding. New kinds go at
/// the end. Only release 0.1 has created or moved cursors without an owner.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are described with their variants")]
pub enum Memo {
    /// Moves a cursor without an owner, in a log without streams.
    SetDefaultCursor { name: String, position: u64 },
    /// Deletes the cursors of this name that have no owner.
    DeleteCursors { name: String },
    /// Creates a token.
    CreateToken(Token),
    /// Deletes a token.
    RevokeToken { name: String },
    /// Moves a cursor without an owner.
    SetCursor {
        name: String,
        scope: Scope,
        position: u64,
    },
    /// Deletes a cursor without an owner.
    DeleteCursor { name: String, scope: Scope },
    /// Creates or moves a cursor.
    SetOwnedCursor { key: CursorKey, position: u64 },
    /// Deletes cursors.
    DeleteOwnedCursors(Vec<CursorKey>),
    /// Ends the suspension of a token.
    ResumeToken { name: String },
}

impl Memo {
    /// `None` if a repair has given the payload up, or if it is of an unknown kind.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(payload).ok()
    }

    /// Whether it names a token.
    pub fn concerns_token(&self) -> bool {
        matches!(
            self,
            Self::CreateToken(_) | Self::RevokeToken { .. } | Self::ResumeToken { .. }
        )
    }
}
