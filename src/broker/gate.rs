//! Who a connection acts for. The broker keeps a copy of the log's token hashes, and fetches it again
//! whenever their digest in the region changes.

use std::collections::HashMap;
use std::task::Waker;

use crate::client::admin::{Call, Reply};
use crate::client::local::Local;
use crate::client::unknown_token;
use crate::protocol::{Token, TokenHash};
use crate::sys::{Helper, Task};
use crate::{Error, ErrorCode, Result};

/// The actor of a connection without a token. No token can have it.
const NOBODY: &str = "system:anonymous";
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
        Self { actor: MEMBER.into(), token: None, is_member: true }
    }
}

pub struct Gate {
    digest: u64,
    tokens: HashMap<TokenHash, Token>,
    has_admin: bool,
    /// A thread of its own, so that no slow call delays a revocation.
    helper: Helper,
    fetch: Option<Task<Result<Reply>>>,
}

pub fn unauthenticated(why: &str) -> Error {
    Error::new(ErrorCode::Unauthenticated, why)
}

pub fn needs_admin(what: &str) -> Error {
    unauthenticated(&format!("{what} needs an admin token"))
        .with_help("make one with `embarcadero token create NAME --admin --dir DIR`")
}

impl Gate {
    pub fn new(helper: Helper) -> Self {
        Self { digest: 0, tokens: HashMap::new(), has_admin: false, helper, fetch: None }
    }

    pub fn is_at(&self, digest: u64) -> bool {
        self.digest == digest
    }

    /// Begins to fetch the tokens, unless it has those with this digest.
    pub fn request(&mut self, digest: u64, log: &Local) {
        if !self.is_at(digest) && self.fetch.is_none() {
            let log = log.clone();
            self.fetch = Some(self.helper.run(move || match digest {
                0 => Ok(Reply::TokenHashes { digest, tokens: Vec::new() }),
                _ => log.call(&Call::TokenHashes),
            }));
        }
    }

    /// Takes in the tokens if they have come, and says whether they have.
    pub fn update(&mut self, waker: &Waker) -> bool {
        let Some(reply) = self.fetch.as_mut().and_then(|fetch| fetch.check(waker)) else {
            return false;
        };
        self.fetch = None;
        let Ok(Reply::TokenHashes { digest, tokens }) = reply else { return false };
        (self.digest, self.has_admin) = (digest, tokens.iter().any(|token| token.is_admin));
        self.tokens = tokens.into_iter().map(|token| (token.hash, token)).collect();
        true
    }

    pub fn admit(&self, secret: &str, needs_token: bool) -> Result<Pass> {
        let help = "get one from `embarcadero token create`, and give it with --token-file or EMBARCADERO_TOKEN";
        let hash = TokenHash::of(secret);
        match self.tokens.get(&hash) {
            Some(token) => Ok(Pass { actor: token.actor(), token: Some(hash), is_member: false }),
            None if !secret.is_empty() => Err(unknown_token().with_help(help)),
            None if needs_token => {
                Err(unauthenticated("this broker needs a token").with_help(help))
            }
            None => Ok(Pass { actor: NOBODY.into(), token: None, is_member: false }),
        }
    }

    pub fn is_revoked(&self, pass: &Pass) -> bool {
        pass.token.is_some_and(|hash| !self.tokens.contains_key(&hash))
    }

    /// Where no token is needed, anyone administers a log until it has an admin token.
    pub fn is_admin(&self, pass: &Pass) -> bool {
        pass.token.map_or(pass.is_member || !self.has_admin, |hash| {
            self.tokens.get(&hash).is_some_and(|token| token.is_admin)
        })
    }
}
