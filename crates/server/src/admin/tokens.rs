//! The calls that create, list, check and revoke tokens. The log stores only a secret's hash.

use embarcadero_protocol::admin::{AdminReply, BrokerTokenTable, TokenInfo, check_name};
use embarcadero_protocol::{
    Error, ErrorCode, MetadataRecord, Result, StoredToken, TokenHash, TokenProof,
};
use embarcadero_storage::metadata::HighestTokenPrivilege;

use super::AdminService;
use crate::region_lifecycle::random_id;

const MAX_TOKENS: usize = 65_536;

pub(super) fn list(admin: &AdminService) -> AdminReply {
    let tokens = &admin.metadata.lock().tokens;
    let describe = |token: &StoredToken| {
        let suspended = tokens.is_suspended(&token.name);
        TokenInfo::new(token.name.clone(), token.actor(), token.is_admin, suspended)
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
            table.tokens.push(token.clone());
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
    if token.is_some_and(|token| proof.matches(&token.hash)) {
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
) -> Result<AdminReply> {
    check_name("token", &name, StoredToken::MAX_NAME)?;
    let metadata = admin.metadata.lock();
    if metadata.tokens.contains(&name) {
        return Err(Error::invalid(format!("there is a token {name:?} already"))
            .with_help("revoke it first, to give the name a new secret"));
    }
    if metadata.tokens.iter().len() >= MAX_TOKENS {
        return Err(Error::new(
            ErrorCode::TableFull,
            format!("the log has {MAX_TOKENS} tokens already"),
        ));
    }
    drop(metadata);
    let secret = format!(
        "{}{:032x}{:032x}",
        StoredToken::PREFIX,
        random_id()?,
        random_id()?
    );
    admin.write_metadata(MetadataRecord::CreateToken(StoredToken {
        name,
        hash: TokenHash::of(&secret),
        is_user,
        is_admin,
    }))?;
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
    require_token(admin, &name)?;
    admin.write_metadata(MetadataRecord::ResumeToken { name })
}

fn require_token(admin: &AdminService, name: &str) -> Result<()> {
    if admin.metadata.lock().tokens.contains(name) {
        return Ok(());
    }
    Err(Error::new(
        ErrorCode::UnknownToken,
        format!("there is no token {name:?}"),
    ))
}
