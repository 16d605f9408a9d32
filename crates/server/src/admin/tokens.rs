//! The calls that create, list, check, rotate and revoke tokens. The log stores only a secret's
//! hash.

use std::time::Duration;

use embarcadero_protocol::admin::{
    AdminReply, BrokerToken, BrokerTokenTable, TokenInfo, check_name,
};
use embarcadero_protocol::tenant::TokenLimits;
use embarcadero_protocol::{
    Error, ErrorCode, LogTimestamp, MetadataRecord, OldSecret, Result, StoredToken, TokenHash,
    TokenProof,
};
use embarcadero_storage::metadata::HighestTokenPrivilege;

use super::{AdminService, confinement};
use crate::region_lifecycle::random_id;

const MAX_TOKENS: usize = 65_536;
/// The most earlier secrets of one token that are valid at a time.
const MAX_OLD_SECRETS: usize = 8;

pub(super) fn list(admin: &AdminService) -> AdminReply {
    let tokens = &admin.metadata.lock().tokens;
    let describe = |token: &StoredToken| {
        TokenInfo::new(
            token,
            tokens.limits(&token.name),
            tokens.is_suspended(&token.name),
        )
    };
    AdminReply::Tokens(tokens.iter().map(describe).collect())
}

/// The table with which a broker authenticates its connections.
pub(super) fn hashes(admin: &AdminService) -> AdminReply {
    let tokens = &admin.metadata.lock().tokens;
    let mut table = BrokerTokenTable {
        digest: tokens.digest(),
        has_had_admin: tokens.highest_privilege == HighestTokenPrivilege::Admin,
        ..BrokerTokenTable::default()
    };
    for token in tokens.iter() {
        if tokens.is_suspended(&token.name) {
            table.suspended.push(token.hash);
        } else {
            table.tokens.push(BrokerToken {
                token: token.clone(),
                limits: tokens.limits(&token.name),
                old_secrets: tokens.old_secrets(&token.name).into(),
            });
        }
    }
    AdminReply::TokenHashes(table)
}

/// Checks that a peer holds the token `name`. Any connection may ask, so the error does not say
/// whether a token has this name.
pub(super) fn check_proof(
    admin: &AdminService,
    name: &str,
    proof: &TokenProof,
) -> Result<AdminReply> {
    let tokens = &admin.metadata.lock().tokens;
    let token = tokens.get(name).filter(|_| !tokens.is_suspended(name));
    let now = admin.clock.now().wall;
    let is_old_secret = |old: &OldSecret| old.valid_until > now && proof.matches(&old.hash);
    let old_secrets = tokens.old_secrets(name);
    if token
        .is_some_and(|token| proof.matches(&token.hash) || old_secrets.iter().any(is_old_secret))
    {
        return Ok(AdminReply::Done);
    }
    let why =
        format!("the token of {name:?} is unknown, is revoked or suspended, or has another name");
    Err(Error::new(ErrorCode::Unauthenticated, why))
}

/// Creates a token, and returns its secret.
pub(super) fn create(
    admin: &AdminService,
    name: String,
    is_user: bool,
    is_admin: bool,
    limits: TokenLimits,
) -> Result<AdminReply> {
    check_name("token", &name, StoredToken::MAX_NAME)?;
    limits.check(is_user, is_admin)?;
    let metadata = admin.metadata.lock();
    if metadata.tokens.contains(&name) {
        return Err(Error::invalid(format!("there is a token {name:?} already"))
            .with_help("`embarcadero token rotate` gives it a new secret"));
    }
    if metadata.tokens.iter().len() >= MAX_TOKENS {
        return Err(Error::new(
            ErrorCode::TableFull,
            format!("the log has {MAX_TOKENS} tokens already"),
        ));
    }
    drop(metadata);
    let secret = new_secret()?;
    let token = StoredToken {
        name,
        hash: TokenHash::of(&secret),
        is_user,
        is_admin,
    };
    // The first confinement is for a follower, which may serve any prefix of the log. The second is
    // for a repair, which suspends only the tokens before the entries that it gives up.
    if let Some(prefix) = &limits.prefix {
        super::kafka::check_prefix(admin, prefix)?;
        confinement::release_revoked_if_full(admin)?;
        confinement::confine(admin, &token.actor(), Some(prefix))?;
    }
    admin.write_metadata(if limits == TokenLimits::default() {
        MetadataRecord::CreateToken(token.clone())
    } else {
        MetadataRecord::CreateLimitedToken(token.clone(), limits.clone())
    })?;
    confinement::confine(admin, &token.actor(), limits.prefix.as_deref())?;
    Ok(AdminReply::Secret(secret))
}

fn new_secret() -> Result<String> {
    let prefix = StoredToken::PREFIX;
    Ok(format!(
        "{prefix}{:032x}{:032x}",
        random_id()?,
        random_id()?
    ))
}

/// Gives a token a new secret, and returns it. An earlier secret whose own grace ends sooner keeps
/// that end.
pub(super) fn rotate(admin: &AdminService, name: String, grace: Duration) -> Result<AdminReply> {
    // An earlier call may have timed out with its rotation pending. Wait until that shows.
    admin.writer.wait_until_ordered_is_applied()?;
    let replaced = require_token(admin, &name)?;
    let now = admin.clock.now().wall;
    let grace_nanos = u64::try_from(grace.as_nanos()).unwrap_or(u64::MAX);
    let valid_until = LogTimestamp(now.0.saturating_add(grace_nanos));
    let mut old = admin.metadata.lock().tokens.old_secrets(&name).to_vec();
    old.push(OldSecret {
        hash: replaced.hash,
        valid_until,
    });
    for secret in &mut old {
        secret.valid_until = secret.valid_until.min(valid_until);
    }
    old.retain(|secret| secret.valid_until > now);
    if old.len() > MAX_OLD_SECRETS {
        let why = format!("the token has {MAX_OLD_SECRETS} earlier secrets that are still valid");
        return Err(Error::new(ErrorCode::TableFull, why)
            .with_help("wait until one expires, or end them all with --grace 0s"));
    }
    confine_again(admin, &replaced)?;
    let secret = new_secret()?;
    let hash = TokenHash::of(&secret);
    admin.write_metadata(MetadataRecord::RotateToken { name, hash, old })?;
    // The caller needs the secret even if this fails, since the old one may be valid no longer.
    if let Err(error) = admin.persist_durable_position("rotation") {
        tracing::warn!("{error}");
    }
    Ok(AdminReply::Secret(secret))
}

pub(super) fn revoke(admin: &AdminService, name: String) -> Result<AdminReply> {
    require_token(admin, &name)?;
    admin.write_metadata(MetadataRecord::RevokeToken { name })?;
    admin.persist_durable_position("revocation")
}

/// Records the change even if the token is not suspended here. A copy of the log that was
/// replayed without this server's snapshot may have suspended more tokens.
pub(super) fn resume(admin: &AdminService, name: String) -> Result<AdminReply> {
    confine_again(admin, &require_token(admin, &name)?)?;
    admin.write_metadata(MetadataRecord::ResumeToken { name })
}

/// A crash during the token's creation, or a repair, may have left its actor with another prefix.
fn confine_again(admin: &AdminService, token: &StoredToken) -> Result<()> {
    let prefix = admin.metadata.lock().tokens.limits(&token.name).prefix;
    confinement::confine(admin, &token.actor(), prefix.as_deref())
}

fn require_token(admin: &AdminService, name: &str) -> Result<StoredToken> {
    let token = admin.metadata.lock().tokens.get(name).cloned();
    token.ok_or_else(|| {
        Error::new(
            ErrorCode::UnknownToken,
            format!("there is no token {name:?}"),
        )
    })
}
