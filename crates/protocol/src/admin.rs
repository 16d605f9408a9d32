//! Administrative calls and their replies, which are JSON. On the server's host each is one line and its
//! answer, on a socket in the data directory.

use serde::{Deserialize, Serialize};

use crate::status::Status;
use crate::{
    Checkpoint, ClientSeq, CursorOwner, Error, ErrorCode, Lineage, Order, Result, Scope, SessionId,
    StreamId, StreamSeq, Token, TokenHash, TokenProof,
};

pub use crate::listing::Listing;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum Call {
    Settings,
    List,
    /// Some of the sessions that hold batches. An anonymous one has an empty name.
    Holding,
    Client {
        action: Action,
        name: String,
        actor: Option<String>,
    },
    /// The checkpoint of this session's client. A broker goes by the name, among its caller's own.
    Checkpoint {
        session: SessionId,
        #[serde(default)]
        stream: StreamId,
        client: Option<String>,
    },
    /// Every cursor, or the caller's own unless it is an admin.
    Cursors {
        caller: Option<CursorCaller>,
    },
    /// A list of this one, or of none.
    Cursor {
        name: String,
        #[serde(flatten)]
        of: CursorOf,
    },
    /// A reader says in which incarnation it has seen that record.
    SetCursor {
        name: String,
        #[serde(flatten)]
        of: CursorOf,
        position: u64,
        seen_in: Option<u64>,
    },
    DeleteCursor {
        name: String,
        #[serde(flatten)]
        of: CursorOf,
    },
    /// A list of this one, if the actor may use it.
    Stream {
        name: String,
        actor: Option<String>,
    },
    /// Up to a [page](Listing::PAGE) of them, as they are to the actor.
    Streams {
        from: StreamId,
        count: u32,
        actor: Option<String>,
    },
    CreateStreams {
        names: Vec<String>,
        private: bool,
    },
    Grant {
        stream: String,
        member: String,
    },
    Revoke {
        stream: String,
        member: String,
    },
    Members {
        stream: String,
    },
    /// The members that a repair has suspended, of all streams.
    SuspendedMembers,
    Status,
    /// The log's latest incarnations, for a follower. A broker answers this itself.
    Lineage,
    /// Whether the log has never had a token or a private stream.
    IsPublic,
    Tokens,
    /// For a broker, which never passes it on from the network.
    TokenHashes,
    /// Succeeds if the proof is of the token that has this name.
    CheckProof {
        name: String,
        proof: TokenProof,
    },
    CreateToken {
        name: String,
        user: bool,
        admin: bool,
    },
    RevokeToken {
        name: String,
    },
    ResumeToken {
        name: String,
    },
    Handover {
        member: String,
    },
}

/// What a cursor counts the records of.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CursorOf {
    pub stream: Option<String>,
    pub all: bool,
    /// In a reader's call: whom that acts for. A broker puts its caller's in its place.
    pub actor: Option<String>,
    /// For an admin: the actor whose cursor is meant, `shared` or `unowned`. The default is the caller's own.
    pub owner: Option<String>,
    pub caller: Option<CursorCaller>,
}

impl CursorOf {
    /// For a call that is not a reader's. With neither a stream nor `all`, the name implies the scope.
    pub fn new(
        stream: Option<String>,
        all: bool,
        owner: Option<String>,
        caller: CursorCaller,
    ) -> Self {
        Self {
            stream,
            all,
            actor: None,
            owner,
            caller: Some(caller),
        }
    }
}

/// Who makes a call about cursors. A broker replaces this with what it knows of the connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CursorCaller {
    pub actor: String,
    pub has_token: bool,
    pub is_admin: bool,
}

impl CursorCaller {
    /// This process, on the log's own host.
    pub fn local(actor: String) -> Self {
        Self {
            actor,
            has_token: false,
            is_admin: true,
        }
    }

    /// The owner of the cursors that its readers use in a scope. Readers of all streams never
    /// share a cursor, since each passes over the records that it may not read.
    pub fn owner_in(&self, scope: Scope) -> CursorOwner {
        if self.has_token || scope == Scope::All {
            CursorOwner::Actor(self.actor.clone())
        } else {
            CursorOwner::Shared
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Show,
    Skip,
    Delete,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Settings(String),
    Lineage(Lineage),
    Clients(Vec<ClientInfo>),
    Checkpoint(Option<Checkpoint>),
    Cursors(Vec<CursorInfo>),
    Streams(Listing),
    Members(Vec<String>),
    SuspendedMembers(Vec<SuspendedMember>),
    Status(Box<Status>),
    IsPublic(bool),
    Tokens(Vec<TokenInfo>),
    TokenHashes(TokenTable),
    Secret(String),
    Done,
    /// From a member of a committee. It has done nothing, or only what can be repeated.
    NotActive,
    Error(Error),
}

impl Call {
    /// Whether making it twice does no more than making it once.
    pub fn is_repeatable(&self) -> bool {
        use Action::{Delete, Skip};
        !matches!(
            self,
            Self::Client {
                action: Skip | Delete,
                ..
            } | Self::DeleteCursor { .. }
                | Self::Revoke { .. }
                | Self::CreateToken { .. }
                | Self::RevokeToken { .. }
        )
    }
}

impl Reply {
    /// What a broker has sent.
    pub fn from_json(json: &[u8]) -> Self {
        match serde_json::from_slice(json) {
            Ok(Self::Error(error)) => Self::Error(error.tamed()),
            reply => reply.unwrap_or_else(|why| {
                Self::Error(Error::system("understand the broker's reply")(why).tamed())
            }),
        }
    }

    pub fn into_result(self) -> Result<Self> {
        match self {
            Self::Error(error) => Err(error),
            reply => Ok(reply),
        }
    }
}

/// What a broker needs to know of the log's tokens.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TokenTable {
    pub digest: u64,
    /// The tokens that are valid.
    pub tokens: Vec<Token>,
    pub suspended: Vec<TokenHash>,
    pub has_had_admin: bool,
}

/// A member of a private stream whose revocation a repair may have given up. It has no rights
/// there until it is [granted](crate::Log::grant) the stream again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SuspendedMember {
    /// The stream's name.
    pub stream: String,
    /// The member.
    pub actor: String,
}

impl SuspendedMember {
    #[doc(hidden)]
    pub fn new(stream: String, actor: String) -> Self {
        Self { stream, actor }
    }
}

/// A token, without its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenInfo {
    /// Its name.
    pub name: String,
    /// Whom its holder acts for: `user:` or `client:`, and its name.
    pub actor: String,
    /// Whether it allows administrative calls.
    pub admin: bool,
    /// Whether a repair may have given up its revocation. Brokers refuse such a token until it is
    /// [resumed](crate::Log::resume_token).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
}

impl TokenInfo {
    #[doc(hidden)]
    pub fn new(name: String, actor: String, admin: bool, suspended: bool) -> Self {
        Self {
            name,
            actor,
            admin,
            suspended,
        }
    }
}

/// What a new token is for. The default stands for a program, which can publish and read.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct TokenKind {
    #[doc(hidden)]
    pub user: bool,
    #[doc(hidden)]
    pub admin: bool,
}

impl TokenKind {
    /// It stands for a person: its actor is `user:` and its name, as that of a local login is.
    pub fn user(self) -> Self {
        Self { user: true, ..self }
    }

    /// It also allows administrative calls.
    pub fn admin(self) -> Self {
        Self {
            admin: true,
            ..self
        }
    }
}

/// A reader's saved place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CursorInfo {
    /// Its name.
    pub name: String,
    /// Its stream, or `None` if it is for readers of all streams.
    pub stream: Option<String>,
    /// The last record that was delivered, or zero.
    pub position: StreamSeq,
    /// The records after that one which its actor may read.
    pub lag: u64,
    /// Whose it is: an actor, `shared` for the readers without a token, or in an admin's list
    /// `unowned` for a cursor that release 0.1 stored. It is `None` for the
    /// cursors that the caller's own readers use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
}

impl CursorInfo {
    #[doc(hidden)]
    pub fn new(
        name: String,
        stream: Option<String>,
        position: StreamSeq,
        lag: u64,
        actor: Option<String>,
    ) -> Self {
        Self {
            name,
            stream,
            position,
            lag,
            actor,
        }
    }
}

/// What the log holds of a named client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientInfo {
    /// Its name.
    pub name: String,
    /// Whom the name belongs to.
    pub actor: String,
    /// Its latest session.
    pub session: SessionId,
    /// That session's order level.
    pub order: Order,
    /// Whether that session is open, or how it ended.
    pub state: ClientState,
    /// Every batch of it up to this one has its outcome in the log.
    pub last_client_seq: ClientSeq,
    /// Its batches that wait for an earlier one.
    pub held: u32,
    /// The first and last of the batches that they wait for next.
    pub gap: Option<(ClientSeq, ClientSeq)>,
    /// What it has on disk in each stream, from all of its sessions. Only [`Log::client`](crate::Log::client)
    /// fills this in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub streams: Vec<ClientStream>,
}

impl ClientInfo {
    #[doc(hidden)]
    pub fn new(
        name: String,
        actor: String,
        session: SessionId,
        order: Order,
        state: ClientState,
        last_client_seq: ClientSeq,
    ) -> Self {
        Self {
            name,
            actor,
            session,
            order,
            state,
            last_client_seq,
            held: 0,
            gap: None,
            streams: Vec::new(),
        }
    }
}

/// What one stream holds of a named client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientStream {
    /// The stream's name.
    pub stream: String,
    /// How many of its records are the client's.
    pub records: u64,
    /// The last of those.
    pub last_seq: StreamSeq,
    /// The client's last [checkpoint](crate::Batch::set_checkpoint) there.
    pub checkpoint: Option<[u8; 16]>,
}

impl ClientStream {
    #[doc(hidden)]
    pub fn new(
        stream: String,
        records: u64,
        last_seq: StreamSeq,
        checkpoint: Option<[u8; 16]>,
    ) -> Self {
        Self {
            stream,
            records,
            last_seq,
            checkpoint,
        }
    }
}

/// The state of a client's latest session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ClientState {
    /// It can publish.
    Open,
    /// Its publisher closed it.
    Closed,
    /// Its publisher died.
    Abandoned,
    /// It was idle for longer than `sessions.ttl`.
    Expired,
    /// An Order 5 batch stayed missing.
    Invalidated,
    /// It lost too many Order 4 batches.
    Banned,
}

pub fn check_name(what: &str, name: &str, longest: usize) -> Result<()> {
    match name.len() {
        len if (1..=longest).contains(&len) => Ok(()),
        len => Err(Error::invalid(format!(
            "a {what}'s name has 1 to {longest} bytes, and this one has {len}"
        ))),
    }
}

pub fn unexpected_reply() -> Error {
    Error::new(
        ErrorCode::System,
        "the server's answer does not fit the question",
    )
}

/// The answer to whoever would change a follower's copy.
pub fn only_a_copy() -> Error {
    Error::invalid("this is a follower's copy of the log, which can only be read")
        .with_help("use the log that it follows")
}

/// The answer to whoever asks for something that needs the journal.
pub fn no_journal(consequence: &str) -> Error {
    Error::invalid(format!("this server has no journal, so {consequence}"))
        .with_help("do without, or serve with journal.enabled=true")
}

pub fn unknown_token() -> Error {
    Error::new(
        ErrorCode::Unauthenticated,
        "the token is unknown, or has been revoked",
    )
}
