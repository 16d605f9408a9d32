//! Authenticates a broker's clients, and decides their rights. The broker keeps a copy of the log's
//! token hashes, and fetches it again whenever their digest in the region changes.

use std::collections::{HashMap, HashSet};
use std::task::Waker;

use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, BrokerTokenTable, unexpected_reply, unknown_token,
};
use embarcadero_protocol::{ActorName, Error, ErrorCode, Result, StoredToken, TokenHash};
use embarcadero_storage::local_log::LocalLog;

/// The actor of a connection from a committee's member.
const MEMBER_ACTOR: &str = "system:member";

/// The identity that a client has proved in its handshake.
pub struct Principal {
    pub actor: String,
    pub token: Option<TokenHash>,
    /// True if the client holds the committee's secret. Such a client can read the region, and so
    /// is trusted as a local client is.
    pub is_member: bool,
}

impl Principal {
    pub fn committee_member() -> Self {
        Self {
            actor: MEMBER_ACTOR.into(),
            token: None,
            is_member: true,
        }
    }

    /// The principal of a publisher that a cluster's member has authenticated, and relays.
    pub fn relayed(actor: &str, token_hash: &[u8]) -> Self {
        Self {
            actor: actor.into(),
            token: token_hash.try_into().ok().map(TokenHash),
            is_member: false,
        }
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }
}

/// What a connection may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessRights {
    PublishAndRead,
    /// Also administer public streams and their clients. An anonymous connection has these rights
    /// until the log has had an admin token.
    AdministerPublic,
    /// Make any administrative call, and copy the whole log.
    Administer,
}

/// Checks clients' tokens against the broker's copy of the log's token hashes.
pub struct BrokerAuthenticator {
    /// The actor of a connection without a token.
    pub anonymous_actor: &'static str,
    /// The digest of the tokens that have been fetched. Zero means that the log has none.
    digest: u64,
    tokens: HashMap<TokenHash, StoredToken>,
    suspended: HashSet<TokenHash>,
    has_had_admin: bool,
    /// Used only for fetching tokens, so that no slow call delays a revocation.
    pool: BlockingPool,
    fetch: Option<BlockingTask<Result<AdminReply>>>,
}

pub fn unauthenticated(why: &str) -> Error {
    Error::new(ErrorCode::Unauthenticated, why)
}

pub fn needs_admin(action: &str) -> Error {
    unauthenticated(&format!("{action} needs an admin token"))
        .with_help("make one with `embarcadero token create NAME --admin --dir DIR`")
}

/// Refuses an anonymous connection unless the log has never had a token or a private stream. This
/// blocks, since it asks the server.
pub fn require_public(log: &LocalLog, action: &str) -> Result<()> {
    match log.call(&AdminCall::IsPublic)? {
        AdminReply::IsPublic(true) => Ok(()),
        AdminReply::IsPublic(false) => Err(not_public(action)),
        _ => Err(unexpected_reply()),
    }
}

pub fn not_public(action: &str) -> Error {
    needs_admin(&format!(
        "the log has had a private stream or a token, so {action}"
    ))
}

impl BrokerAuthenticator {
    pub fn new(pool: BlockingPool) -> Self {
        Self {
            anonymous_actor: ActorName::ANONYMOUS,
            digest: 0,
            tokens: HashMap::new(),
            suspended: HashSet::new(),
            has_had_admin: false,
            pool,
            fetch: None,
        }
    }

    /// True if the broker's copy of the tokens has this digest.
    pub fn is_current(&self, digest: u64) -> bool {
        self.digest == digest
    }

    /// Begins to fetch the tokens, unless the broker's copy has this digest or a fetch is running.
    pub fn fetch_if_stale(&mut self, digest: u64, log: &LocalLog) {
        if !self.is_current(digest) && self.fetch.is_none() {
            let log = log.clone();
            self.fetch = Some(self.pool.run(move || match digest {
                0 => Ok(AdminReply::TokenHashes(BrokerTokenTable::default())),
                _ => log.call(&AdminCall::TokenHashes),
            }));
        }
    }

    /// Stores the tokens from a fetch that has ended. Returns true if there were any to store.
    pub fn poll_fetch(&mut self, waker: &Waker) -> bool {
        let Some(reply) = self.fetch.as_mut().and_then(|fetch| fetch.try_take(waker)) else {
            return false;
        };
        self.fetch = None;
        let Ok(AdminReply::TokenHashes(table)) = reply else {
            return false;
        };
        self.digest = table.digest;
        self.has_had_admin = table.has_had_admin;
        self.tokens = table
            .tokens
            .into_iter()
            .map(|token| (token.hash, token))
            .collect();
        self.suspended = table.suspended.into_iter().collect();
        true
    }

    /// Checks the token from a hello. An empty `secret` means that the client has none.
    pub fn authenticate(&self, secret: &str, needs_token: bool) -> Result<Principal> {
        let hash = TokenHash::of(secret);
        if let Some(token) = self.tokens.get(&hash) {
            return Ok(Principal {
                actor: token.actor(),
                token: Some(hash),
                is_member: false,
            });
        }
        if self.suspended.contains(&hash) {
            let why = "the token is suspended, since a repair of the log may have given up its \
                       revocation";
            let help = "if it was not revoked, an admin can run `embarcadero token resume NAME`";
            return Err(unauthenticated(why).with_help(help));
        }
        let help = "get one from `embarcadero token create`, and give it with --token-file or \
                    EMBARCADERO_TOKEN";
        if !secret.is_empty() {
            return Err(unknown_token().with_help(help));
        }
        if needs_token {
            return Err(unauthenticated("this broker needs a token").with_help(help));
        }
        Ok(Principal {
            actor: self.anonymous_actor.into(),
            token: None,
            is_member: false,
        })
    }

    pub fn is_revoked(&self, principal: &Principal) -> bool {
        principal
            .token
            .is_some_and(|hash| !self.tokens.contains_key(&hash))
    }

    pub fn rights(&self, principal: &Principal) -> AccessRights {
        match principal.token {
            Some(hash) if self.tokens.get(&hash).is_some_and(|token| token.is_admin) => {
                AccessRights::Administer
            }
            None if principal.is_member => AccessRights::Administer,
            None if !self.has_had_admin => AccessRights::AdministerPublic,
            _ => AccessRights::PublishAndRead,
        }
    }
}
