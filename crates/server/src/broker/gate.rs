//! Who a connection acts for. The broker keeps a copy of the log's token hashes, and fetches it again
//! whenever their digest in the region changes.

use std::collections::{HashMap, HashSet};
use std::task::Waker;

use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, TokenTable, unexpected_reply, unknown_token,
};
use embarcadero_protocol::{ActorName, Error, ErrorCode, Result, StoredToken, TokenHash};
use embarcadero_storage::local_log::LocalLog;

const MEMBER: &str = "system:member";

/// What a connection has shown.
pub struct Pass {
    pub actor: String,
    token: Option<TokenHash>,
    /// It can read the committee's region, and so is trusted as a local client is.
    pub is_member: bool,
}

impl Pass {
    pub fn of_member() -> Self {
        Self {
            actor: MEMBER.into(),
            token: None,
            is_member: true,
        }
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }
}

/// What a connection may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    /// Publish and read.
    Use,
    /// Also administer what is public. An anonymous connection may until the log has had an admin token.
    AdministerPublic,
    /// Everything.
    Administer,
}

pub struct Gate {
    pub anonymous_actor: &'static str,
    digest: u64,
    tokens: HashMap<TokenHash, StoredToken>,
    suspended: HashSet<TokenHash>,
    has_had_admin: bool,
    /// A thread of its own, so that no slow call delays a revocation.
    helper: BlockingPool,
    fetch: Option<BlockingTask<Result<AdminReply>>>,
}

pub fn unauthenticated(why: &str) -> Error {
    Error::new(ErrorCode::Unauthenticated, why)
}

pub fn needs_admin(what: &str) -> Error {
    unauthenticated(&format!("{what} needs an admin token"))
        .with_help("make one with `embarcadero token create NAME --admin --dir DIR`")
}

/// Refuses an anonymous connection unless the log has never had a token or a private stream. It
/// blocks, since it asks the server.
pub fn require_public(log: &LocalLog, what: &str) -> Result<()> {
    match log.call(&AdminCall::IsPublic)? {
        AdminReply::IsPublic(true) => Ok(()),
        AdminReply::IsPublic(false) => Err(not_public(what)),
        _ => Err(unexpected_reply()),
    }
}

pub fn not_public(what: &str) -> Error {
    needs_admin(&format!(
        "the log has had a private stream or a token, so {what}"
    ))
}

impl Gate {
    pub fn new(helper: BlockingPool) -> Self {
        Self {
            anonymous_actor: ActorName::ANONYMOUS,
            digest: 0,
            tokens: HashMap::new(),
            suspended: HashSet::new(),
            has_had_admin: false,
            helper,
            fetch: None,
        }
    }

    pub fn is_at(&self, digest: u64) -> bool {
        self.digest == digest
    }

    /// Begins to fetch the tokens, unless it has those with this digest.
    pub fn request(&mut self, digest: u64, log: &LocalLog) {
        if !self.is_at(digest) && self.fetch.is_none() {
            let log = log.clone();
            self.fetch = Some(self.helper.run(move || match digest {
                0 => Ok(AdminReply::TokenHashes(TokenTable::default())),
                _ => log.call(&AdminCall::TokenHashes),
            }));
        }
    }

    /// Takes in the tokens if they have come, and says whether they have.
    pub fn update(&mut self, waker: &Waker) -> bool {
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

    pub fn admit(&self, secret: &str, needs_token: bool) -> Result<Pass> {
        let help = "get one from `embarcadero token create`, and give it with --token-file or EMBARCADERO_TOKEN";
        let hash = TokenHash::of(secret);
        match self.tokens.get(&hash) {
            Some(token) => Ok(Pass { actor: token.actor(), token: Some(hash), is_member: false }),
            None if self.suspended.contains(&hash) => Err(unauthenticated(
                "the token is suspended, since a repair of the log may have given up its revocation",
            )
            .with_help("if it was not revoked, an admin can run `embarcadero token resume NAME`")),
            None if !secret.is_empty() => Err(unknown_token().with_help(help)),
            None if needs_token => {
                Err(unauthenticated("this broker needs a token").with_help(help))
            }
            None => Ok(Pass { actor: self.anonymous_actor.into(), token: None, is_member: false }),
        }
    }

    pub fn is_revoked(&self, pass: &Pass) -> bool {
        pass.token
            .is_some_and(|hash| !self.tokens.contains_key(&hash))
    }

    pub fn rights(&self, pass: &Pass) -> Rights {
        match pass.token {
            Some(hash) if self.tokens.get(&hash).is_some_and(|it| it.is_admin) => {
                Rights::Administer
            }
            None if pass.is_member => Rights::Administer,
            None if !self.has_had_admin => Rights::AdministerPublic,
            _ => Rights::Use,
        }
    }
}
