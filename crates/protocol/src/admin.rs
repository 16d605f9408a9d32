//! Administrative calls and their replies, which are JSON. On the server's host, a call is one line
//! on a Unix socket in the data directory. Over TCP, a call is one frame to a broker.

use serde::{Deserialize, Serialize};

use crate::group::{Base64Bytes, GroupInfo, GroupSettings, WorkReply, WorkRequest};
pub use crate::listing::StreamListing;
use crate::status::Status;
use crate::tenant::TokenLimits;
use crate::{
    Checkpoint, ClientSeq, CursorOwner, Error, ErrorCode, GlobalSeq, IncarnationHistory, OldSecret,
    Order, Result, SessionId, StoredToken, StreamId, StreamScope, StreamSeq, StreamSettings,
    TokenHash, TokenProof,
};

/// A request to the server. The names of the variants and fields are part of the wire format.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum AdminCall {
    /// Returns the server's settings.
    Settings,
    /// Lists the named clients.
    #[serde(rename = "list")]
    Clients,
    /// Lists some of the sessions that have held batches. An anonymous session has an empty name.
    #[serde(rename = "holding")]
    HoldingSessions,
    /// Shows or changes one named client.
    Client {
        action: ClientAdminAction,
        name: String,
        actor: Option<String>,
    },
    /// Returns the checkpoint of this session's client. A broker finds the client by name, among
    /// the clients of the calling actor.
    Checkpoint {
        session: SessionId,
        stream: StreamId,
        client: Option<String>,
    },
    /// Lists every cursor for an admin, and only the caller's own cursors for anyone else.
    Cursors {
        caller: Option<CursorCallerIdentity>,
    },
    /// Returns a list with this one cursor, or an empty list if the cursor does not exist.
    Cursor {
        name: String,
        #[serde(flatten)]
        of: CursorSelector,
    },
    SetCursor(CursorMove),
    /// Makes several `SetCursor` calls with one wait for the disk. The reply has their outcomes.
    SetCursors {
        moves: Vec<CursorMove>,
    },
    DeleteCursor {
        name: String,
        #[serde(flatten)]
        of: CursorSelector,
    },
    /// Returns a listing of this one stream, if the actor may use it.
    Stream {
        name: String,
        actor: Option<String>,
    },
    /// Lists up to one [page](StreamListing::PAGE_ROWS) of streams, with the actor's rights in
    /// each.
    Streams {
        from: StreamId,
        count: u32,
        actor: Option<String>,
        /// Makes the first row list its erased records, from this record on.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        erased_from: Option<StreamSeq>,
        /// Makes the broker, or the caller's own process, add what each stream has in its journal.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        with_usage: bool,
    },
    CreateStreams {
        names: Vec<String>,
        private: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        settings: Option<StreamSettings>,
        /// A broker sets this to the prefix of a tenant's token.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tenant: Option<String>,
    },
    /// Replaces a stream's settings.
    ConfigureStream {
        stream: String,
        settings: StreamSettings,
    },
    DeleteStreams {
        names: Vec<String>,
    },
    TrimStream {
        stream: String,
        before: StreamSeq,
    },
    EraseRecords {
        stream: String,
        records: Vec<StreamSeq>,
        /// A broker sets this to the prefix of a tenant's token.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tenant: Option<String>,
    },
    /// Asks every server to clean its journal. With `entry`, it only reports on the request that
    /// has that entry.
    Clean {
        entry: Option<GlobalSeq>,
    },
    Grant {
        stream: String,
        member: String,
        #[serde(default)]
        read_only: bool,
        /// A broker sets this to the prefix of a tenant's token.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tenant: Option<String>,
    },
    Revoke {
        stream: String,
        member: String,
    },
    CreateGroup {
        name: String,
        settings: GroupSettings,
        /// A broker sets this to the prefix of a tenant's token.
        tenant: Option<String>,
    },
    /// Describes one group, or else those whose names have the prefix.
    Groups {
        name: Option<String>,
        #[serde(default)]
        prefix: String,
    },
    DeleteGroup {
        name: String,
    },
    /// A worker's call, which may wait for records.
    Work(WorkRequest),
    /// A call of a Kafka listener. The crate `embarcadero-kafka` encodes it and its reply.
    Kafka {
        request: Base64Bytes,
        /// True if the call writes nothing, and so need not wait for its turn.
        is_quick: bool,
    },
    /// Lists a stream's members, or only those that cannot write.
    Members {
        stream: String,
        #[serde(default)]
        read_only: bool,
    },
    /// Lists the members that a repair has suspended, in all streams.
    SuspendedMembers,
    Status,
    /// Returns the log's latest incarnations, for a follower. A broker answers this call itself.
    #[serde(rename = "lineage")]
    IncarnationHistory,
    /// Asks whether the log has never had a token or a private stream.
    IsPublic,
    Tokens,
    /// Returns the [`BrokerTokenTable`] to a broker. A broker never forwards this call from the
    /// network.
    TokenHashes,
    /// Succeeds if `proof` was made with the secret of the token `name`.
    CheckProof {
        name: String,
        proof: TokenProof,
    },
    CreateToken {
        name: String,
        user: bool,
        admin: bool,
        #[serde(default)]
        limits: TokenLimits,
    },
    /// Gives a token a new secret. Its earlier secrets stay valid for `grace_ms` at most.
    RotateToken {
        name: String,
        grace_ms: u64,
    },
    RevokeToken {
        name: String,
    },
    ResumeToken {
        name: String,
    },
    /// Makes a member of a committee or a cluster the active one.
    Handover {
        member: String,
    },
    /// Adds a member to a cluster, or gives a member a new address.
    AddMember {
        member: String,
        address: String,
    },
    RemoveMember {
        member: String,
    },
    /// Returns once a cluster's member serves every entry that was durable when the call began.
    ReadBarrier,
    /// Turns the connection to the admin socket of a cluster's member into a publisher's connection
    /// to the leader's broker. There is no reply, and a broker never forwards this call.
    Relay {
        actor: String,
        /// The token with which the actor has authenticated to a broker.
        token: Option<TokenHash>,
    },
}

/// Creates or moves a cursor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CursorMove {
    pub name: String,
    #[serde(flatten)]
    pub of: CursorSelector,
    pub position: u64,
    /// A reader sets this to the incarnation in which it read the record `position`.
    pub seen_in: Option<u64>,
}

/// Selects among the cursors that share a name: by the stream that they count, and by their owner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CursorSelector {
    pub stream: Option<String>,
    /// True for a cursor of readers of all streams.
    pub all: bool,
    /// Set for a cursor of readers of a list of streams and of these prefixes, which may be none.
    pub prefixes: Option<Vec<String>>,
    /// In a reader's call, the reader's actor. A broker replaces this with the connection's actor.
    pub actor: Option<String>,
    /// For an admin, the cursor's owner: an actor, `shared` or `unowned`. The default is the
    /// caller.
    pub owner: Option<String>,
    pub caller: Option<CursorCallerIdentity>,
}

impl CursorSelector {
    /// Returns a selector for a call that does not come from a reader. With neither `stream` nor
    /// `all`, the server infers the stream from the cursor's name.
    pub fn new(
        stream: Option<String>,
        all: bool,
        owner: Option<String>,
        caller: CursorCallerIdentity,
    ) -> Self {
        Self {
            stream,
            all,
            prefixes: None,
            actor: None,
            owner,
            caller: Some(caller),
        }
    }
}

/// The identity behind a call about cursors. A broker replaces it with the connection's identity.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CursorCallerIdentity {
    pub actor: String,
    pub has_token: bool,
    pub is_admin: bool,
    #[serde(default)]
    pub is_tenant: bool,
}

impl CursorCallerIdentity {
    /// Returns the identity of a process on the log's own host, which acts for `actor`.
    pub fn local(actor: String) -> Self {
        Self {
            actor,
            has_token: false,
            is_admin: true,
            is_tenant: false,
        }
    }

    /// Returns the owner of the cursors that this caller's readers use in `scope`. Readers of
    /// several streams never share a cursor, since each skips the records that its actor may not
    /// read.
    pub fn owner_in(&self, scope: StreamScope) -> CursorOwner {
        if self.has_token || scope.counts_all_streams() {
            CursorOwner::Actor(self.actor.clone())
        } else {
            CursorOwner::Shared
        }
    }
}

/// What an [`AdminCall::Client`] does: show the client, skip its current gap, or delete it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientAdminAction {
    Show,
    Skip,
    Delete,
}

/// The server's answer to an [`AdminCall`]. The names of the variants are part of the wire format.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdminReply {
    Settings(String),
    #[serde(rename = "lineage")]
    IncarnationHistory(IncarnationHistory),
    Clients(Vec<ClientInfo>),
    Checkpoint(Option<Checkpoint>),
    Cursors(Vec<CursorInfo>),
    Streams(StreamListing),
    Cleaning(CleanCallReply),
    Groups(Vec<GroupInfo>),
    Work(WorkReply),
    Kafka(Base64Bytes),
    Members(Vec<String>),
    SuspendedMembers(Vec<SuspendedMember>),
    Status(Box<Status>),
    IsPublic(bool),
    Tokens(Vec<TokenInfo>),
    TokenHashes(BrokerTokenTable),
    Secret(String),
    Done,
    /// The error of each move of a `SetCursors` call, or `None` if that move is durable.
    Outcomes(Vec<Option<Error>>),
    /// The server has no room for the call now, and has done nothing.
    Busy,
    /// The committee member is not the active one. The member has done nothing, or only work that
    /// is safe to repeat.
    NotActive,
    Error(Error),
}

impl AdminCall {
    /// The most rows in the reply, if the call is for a page of streams.
    pub fn page_size(&self) -> Option<usize> {
        match *self {
            Self::Streams { count, .. } => Some(count.min(StreamListing::PAGE_ROWS) as usize),
            _ => None,
        }
    }

    /// True if making the call twice has the same effect as making it once.
    pub fn is_idempotent(&self) -> bool {
        use ClientAdminAction::{Delete, Skip};
        !matches!(
            self,
            Self::Client {
                action: Skip | Delete,
                ..
            } | Self::DeleteCursor { .. }
                | Self::DeleteStreams { .. }
                | Self::DeleteGroup { .. }
                | Self::Revoke { .. }
                | Self::CreateToken { .. }
                | Self::RotateToken { .. }
                | Self::RevokeToken { .. }
                | Self::RemoveMember { .. }
        )
    }
}

impl AdminReply {
    /// Parses a reply from a broker, and escapes control characters in its error text.
    pub fn from_json(json: &[u8]) -> Self {
        match serde_json::from_slice(json) {
            Ok(Self::Error(error)) => Self::Error(error.escape_control_chars()),
            reply => reply.unwrap_or_else(|why| {
                Self::Error(
                    Error::system("understand the broker's reply")(why).escape_control_chars(),
                )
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

/// How far the servers have come with one request to clean.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CleanCallReply {
    /// The request's entry.
    pub entry: GlobalSeq,
    /// True while a server that can be reached is still cleaning.
    pub is_working: bool,
    pub report: CleanReport,
}

/// The places that may still have removed records after `Log::clean`. Each is a sentence for an
/// operator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CleanReport {
    /// The journals of the log's own servers that have not been cleaned, such as that of a member
    /// which is down. Each server catches up by itself once it can.
    pub not_cleaned: Vec<String>,
    /// The copies that the log does not control, such as a follower or a `damaged.N` directory.
    pub copies: Vec<String>,
}

/// The token hashes that a broker needs to authenticate connections.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BrokerTokenTable {
    pub digest: u64,
    /// The tokens that are valid.
    pub tokens: Vec<BrokerToken>,
    pub suspended: Vec<TokenHash>,
    pub has_had_admin: bool,
}

/// One token of a [`BrokerTokenTable`].
#[derive(Debug, Serialize, Deserialize)]
pub struct BrokerToken {
    pub token: StoredToken,
    pub limits: TokenLimits,
    pub old_secrets: Vec<OldSecret>,
}

/// A member of a private stream whose revocation may have been lost in a repair. The member has no
/// rights in the stream until `Log::grant` grants it the stream again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SuspendedMember {
    /// The stream's name.
    pub stream: String,
    /// The suspended actor.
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
    /// The token's name.
    pub name: String,
    /// The actor that the token's holder acts for: `user:` or `client:`, then the token's name.
    pub actor: String,
    /// True if the token allows administrative calls.
    pub admin: bool,
    /// True if the token's revocation may have been lost in a repair. Brokers refuse such a token
    /// until `Log::resume_token` resumes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// The token's restrictions.
    #[serde(flatten, skip_serializing_if = "is_unrestricted")]
    pub limits: TokenLimits,
}

fn is_unrestricted(limits: &TokenLimits) -> bool {
    *limits == TokenLimits::default()
}

impl TokenInfo {
    #[doc(hidden)]
    pub fn new(token: &StoredToken, limits: TokenLimits, suspended: bool) -> Self {
        Self {
            name: token.name.clone(),
            actor: token.actor(),
            admin: token.is_admin,
            suspended,
            limits,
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
    /// Makes the token stand for a person. Its actor is `user:` and the token's name, like the
    /// actor of a local login.
    pub fn user(self) -> Self {
        Self { user: true, ..self }
    }

    /// Makes the token also allow administrative calls.
    pub fn admin(self) -> Self {
        Self {
            admin: true,
            ..self
        }
    }
}

/// A named cursor, which is a reader's saved position.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CursorInfo {
    /// The cursor's name.
    pub name: String,
    /// The cursor's stream, or `None` for a cursor of readers of all streams or of several.
    pub stream: Option<String>,
    /// True for a cursor of readers of a list of streams or of prefixes. The server does not know
    /// which streams those readers read, so `lag` counts the records of all streams.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub several: bool,
    /// For a cursor of prefixes, a hash of the prefixes. The server does not store their texts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefixes_hash: Option<String>,
    /// The last record that was delivered, or zero.
    pub position: StreamSeq,
    /// The number of records after `position` that the cursor's actor may read.
    pub lag: u64,
    /// The cursor's owner: an actor, `shared` for the readers without a token, or, in an admin's
    /// list, `unowned` for a cursor that release 0.1 stored. It is `None` for the cursors that the
    /// caller's own readers use.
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
            several: false,
            prefixes_hash: None,
            position,
            lag,
            actor,
        }
    }
}

/// The log's record of a named client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientInfo {
    /// The client's name.
    pub name: String,
    /// The actor that the name belongs to.
    pub actor: String,
    /// The client's latest session.
    pub session: SessionId,
    /// The session's order level.
    pub order: Order,
    /// Whether the session is open, or how it ended.
    pub state: ClientState,
    /// Every batch of the session up to this one has its outcome in the log.
    pub last_client_seq: ClientSeq,
    /// The number of the session's batches that are held, waiting for an earlier batch.
    pub held: u32,
    /// The first and last batch of the next gap that the held batches wait for.
    pub gap: Option<(ClientSeq, ClientSeq)>,
    /// The client's durable records in each stream, from all of its sessions. Only
    /// `Log::client` fills this in.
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

/// A named client's records in one stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClientStream {
    /// The stream's name.
    pub stream: String,
    /// The number of the stream's records that the client sent.
    pub records: u64,
    /// The client's last record in the stream.
    pub last_seq: StreamSeq,
    /// The client's last checkpoint in the stream, from `Batch::set_checkpoint`.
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
    /// The session can publish.
    Open,
    /// The publisher closed the session.
    Closed,
    /// The session's publisher died.
    Abandoned,
    /// The session was idle for longer than `sessions.ttl`.
    Expired,
    /// An Order 5 batch stayed missing.
    Invalidated,
    /// The session lost too many Order 4 batches.
    Banned,
}

/// Fails unless `name` has 1 to `longest` bytes. `what` is the kind of thing named, for the error.
pub fn check_name(what: &str, name: &str, longest: usize) -> Result<()> {
    match name.len() {
        len if (1..=longest).contains(&len) => Ok(()),
        len => Err(Error::invalid(format!(
            "a {what}'s name has 1 to {longest} bytes, and this one has {len}"
        ))),
    }
}

/// The error for a reply of another kind than the call expects.
pub fn unexpected_reply() -> Error {
    Error::new(
        ErrorCode::System,
        "the server's reply is not of the kind that the call expects",
    )
    .with_help("use the same release for the client and the server")
}

/// The error for an attempt to change a follower's copy of the log.
pub fn read_only_follower() -> Error {
    Error::invalid("this is a follower's copy of the log, which can only be read")
        .with_help("send this to the log that the follower copies")
}

/// The error for a request that needs the journal, on a server that has none.
pub fn no_journal(consequence: &str) -> Error {
    Error::invalid(format!("this server has no journal, so {consequence}"))
        .with_help("do without, or serve with journal.enabled=true")
}

/// The error for a call that only a cluster's member can answer.
pub fn not_a_cluster() -> Error {
    Error::invalid("this log is not served by a cluster").with_help(
        "set cluster.members, and start each member with `serve --member NAME --listen ADDR`",
    )
}

/// The error for a token that the log does not hold.
pub fn unknown_token() -> Error {
    Error::new(
        ErrorCode::Unauthenticated,
        "the token is unknown, has been revoked, or has a newer secret",
    )
}
