//! Authenticates a broker's clients, and decides their rights. The broker keeps a copy of the log's
//! token hashes, and fetches it again whenever their digest in the region changes.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::SystemTime;

use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, BrokerToken, BrokerTokenTable, unexpected_reply, unknown_token,
};
use embarcadero_protocol::tenant::TokenLimits;
use embarcadero_protocol::{
    ActorName, Error, ErrorCode, LogTimestamp, OldSecret, Result, TokenHash,
};
use embarcadero_storage::local_log::LocalLog;

use super::rate_limit::RateLimiter;
use super::restrictions::{Tenant, TokenRestrictions};

/// The actor of a connection from a committee's member.
const MEMBER_ACTOR: &str = "system:member";

/// The identity that a client has proved in its handshake.
#[derive(Clone)]
pub struct Principal {
    pub actor: String,
    pub token: Option<TokenHash>,
    /// True if the client holds the committee's secret. Such a client can read the region, and so
    /// is trusted as a local client is.
    pub is_member: bool,
    /// `None` unless the client has a token with a prefix, a rate or no right to write.
    pub restrictions: Option<Arc<TokenRestrictions>>,
}

impl Principal {
    pub fn committee_member() -> Self {
        Self {
            actor: MEMBER_ACTOR.into(),
            token: None,
            is_member: true,
            restrictions: None,
        }
    }

    /// The principal that a cluster's member claims for a publisher which it relays.
    /// [`BrokerAuthenticator::admit_relayed`] completes it.
    pub fn relayed(actor: &str, token_hash: &[u8]) -> Self {
        Self {
            actor: actor.into(),
            token: token_hash.try_into().ok().map(TokenHash),
            is_member: false,
            restrictions: None,
        }
    }

    pub fn tenant(&self) -> Option<&Arc<Tenant>> {
        self.restrictions.as_ref()?.tenant.as_ref()
    }

    pub fn write_rate(&self) -> Option<&RateLimiter> {
        self.restrictions.as_ref()?.write_rate.as_ref()
    }

    pub fn kafka_group_rate(&self) -> Option<&RateLimiter> {
        self.restrictions.as_ref()?.kafka_group_rate.as_ref()
    }

    pub fn read_rate(&self) -> Option<&RateLimiter> {
        self.restrictions.as_ref()?.read_rate.as_ref()
    }

    /// Fails if the client's token is read-only.
    pub fn require_write_access(&self, action: &str) -> Result<()> {
        if self
            .restrictions
            .as_ref()
            .is_some_and(|it| it.limits.read_only)
        {
            return Err(unauthenticated(&format!(
                "the token is read-only, so it cannot {action}"
            )));
        }
        Ok(())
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

/// What a broker knows of the token that has a secret.
#[derive(Clone)]
struct KnownToken {
    actor: String,
    is_admin: bool,
    restrictions: Option<Arc<TokenRestrictions>>,
}

impl KnownToken {
    fn principal(&self, hash: TokenHash) -> Principal {
        Principal {
            actor: self.actor.clone(),
            token: Some(hash),
            is_member: false,
            restrictions: self.restrictions.clone(),
        }
    }
}

/// Checks clients' tokens against the broker's copy of the log's token hashes.
pub struct BrokerAuthenticator {
    /// The actor of a connection without a token.
    pub anonymous_actor: &'static str,
    /// The digest of the tokens that have been fetched. Zero means that the log has none.
    digest: u64,
    /// By each secret that is valid.
    tokens: HashMap<TokenHash, KnownToken>,
    /// The secrets in `tokens` that rotations have replaced, with the one that expires first at the
    /// end.
    old_secrets: Vec<OldSecret>,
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
            old_secrets: Vec::new(),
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
        self.suspended = table.suspended.into_iter().collect();
        self.replace_tokens(table.tokens);
        self.expire_old_secrets();
        true
    }

    /// The tokens and the tenants that stay keep their counts of what they use.
    fn replace_tokens(&mut self, tokens: Vec<BrokerToken>) {
        let mut previous = HashMap::new();
        let mut tenants = HashMap::new();
        for (_, known) in self.tokens.drain() {
            if let Some(restrictions) = known.restrictions {
                if let Some(tenant) = &restrictions.tenant {
                    tenants.insert(tenant.prefix.to_string(), tenant.clone());
                }
                previous.insert(known.actor, restrictions);
            }
        }
        self.old_secrets.clear();
        for BrokerToken {
            token,
            limits,
            old_secrets,
        } in tokens
        {
            let actor = token.actor();
            let kept = previous.remove(&actor).filter(|it| it.limits == limits);
            let restrictions = (limits != TokenLimits::default()).then(|| {
                let tenant = limits.prefix.as_ref().map(|prefix| {
                    let new = || Arc::new(Tenant::new(prefix));
                    tenants.entry(prefix.clone()).or_insert_with(new).clone()
                });
                kept.unwrap_or_else(|| Arc::new(TokenRestrictions::new(limits, tenant)))
            });
            let known = KnownToken {
                actor,
                is_admin: token.is_admin,
                restrictions,
            };
            for old in old_secrets {
                self.tokens.insert(old.hash, known.clone());
                self.old_secrets.push(old);
            }
            self.tokens.insert(token.hash, known);
        }
        self.old_secrets
            .sort_unstable_by_key(|old| Reverse(old.valid_until));
    }

    /// Forgets the old secrets whose grace has ended. Returns true if there were any.
    pub fn expire_old_secrets(&mut self) -> bool {
        let count = self.old_secrets.len();
        let has_expired =
            |old: &mut OldSecret| old.valid_until <= LogTimestamp::from(SystemTime::now());
        while let Some(old) = self.old_secrets.pop_if(has_expired) {
            self.tokens.remove(&old.hash);
        }
        self.old_secrets.len() < count
    }

    /// Fails unless a relayed publisher's token is valid here too, and adds its restrictions.
    pub fn admit_relayed(&self, relayed: Principal) -> Result<Principal> {
        let Some(hash) = relayed.token else {
            return Ok(relayed);
        };
        let known = self.tokens.get(&hash).ok_or_else(unknown_token)?;
        Ok(known.principal(hash))
    }

    /// Checks the token from a hello. An empty `secret` means that the client has none.
    pub fn authenticate(&self, secret: &str, needs_token: bool) -> Result<Principal> {
        let hash = TokenHash::of(secret);
        if let Some(token) = self.tokens.get(&hash) {
            return Ok(token.principal(hash));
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
            restrictions: None,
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
