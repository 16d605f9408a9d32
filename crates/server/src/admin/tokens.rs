//! The calls about tokens.

use embarcadero_protocol::admin::{AdminReply, TokenInfo, TokenTable};
use embarcadero_protocol::{
    Error, ErrorCode, MetadataRecord, Result, StoredToken, TokenHash, TokenProof,
};

use super::{AdminService, check_name};
use crate::persistence::HighestTokenPrivilege;
use crate::region_lifecycle::random_id;

const MAX_TOKENS: usize = 65_536;

impl AdminService {
    pub(super) fn tokens(&self) -> AdminReply {
        let tokens = &self.metadata.lock().tokens;
        let describe = |token: &StoredToken| {
            let suspended = tokens.is_suspended(&token.name);
            TokenInfo::new(token.name.clone(), token.actor(), token.is_admin, suspended)
        };
        AdminReply::Tokens(tokens.iter().map(describe).collect())
    }

    pub(super) fn token_hashes(&self) -> AdminReply {
        let tokens = &self.metadata.lock().tokens;
        let mut table = TokenTable {
            digest: tokens.digest(),
            has_had_admin: tokens.highest_privilege == HighestTokenPrivilege::Admin,
            ..TokenTable::default()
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

    /// Any connection may ask, so the error does not say whether a token has this name.
    pub(super) fn check_proof(&self, name: &str, proof: &TokenProof) -> Result<AdminReply> {
        let tokens = &self.metadata.lock().tokens;
        let token = tokens.get(name).filter(|_| !tokens.is_suspended(name));
        if token.is_some_and(|token| proof.matches(&token.hash)) {
            return Ok(AdminReply::Done);
        }
        let why = format!(
            "the token of {name:?} is unknown, is revoked or suspended, or has another name"
        );
        Err(Error::new(ErrorCode::Unauthenticated, why))
    }

    pub(super) fn create_token(
        &self,
        name: String,
        is_user: bool,
        is_admin: bool,
    ) -> Result<AdminReply> {
        check_name("token", &name, StoredToken::MAX_NAME)?;
        let registry = self.metadata.lock();
        if registry.tokens.contains(&name) {
            return Err(Error::invalid(format!("there is a token {name:?} already"))
                .with_help("revoke it first, to give the name a new secret"));
        }
        if registry.tokens.iter().len() >= MAX_TOKENS {
            return Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has {MAX_TOKENS} tokens already"),
            ));
        }
        drop(registry);
        let secret = format!(
            "{}{:032x}{:032x}",
            StoredToken::PREFIX,
            random_id()?,
            random_id()?
        );
        self.write_metadata(MetadataRecord::CreateToken(StoredToken {
            name,
            hash: TokenHash::of(&secret),
            is_user,
            is_admin,
        }))?;
        Ok(AdminReply::Secret(secret))
    }

    pub(super) fn revoke_token(&self, name: String) -> Result<AdminReply> {
        self.require_token(&name)?;
        self.write_metadata(MetadataRecord::RevokeToken { name })?;
        self.persist_revocation()
    }

    /// Records the change even if the token is not suspended here. A copy of the log that was
    /// replayed without this server's snapshot may have suspended more tokens.
    pub(super) fn resume_token(&self, name: String) -> Result<AdminReply> {
        self.require_token(&name)?;
        self.write_metadata(MetadataRecord::ResumeToken { name })
    }

    fn require_token(&self, name: &str) -> Result<()> {
        if self.metadata.lock().tokens.contains(name) {
            return Ok(());
        }
        Err(Error::new(
            ErrorCode::UnknownToken,
            format!("there is no token {name:?}"),
        ))
    }

    /// Publishes the digest of the tokens in the region, so that brokers notice a change.
    pub fn publish_token_digest(&self) {
        // After a takeover the metadata may be older than the digest that the previous active member
        // published. Publish nothing until the metadata has caught up.
        let (mut mark, synced) = (
            self.token_mark.lock(),
            self.writer.region.active_slot().synced(),
        );
        if synced.is_some_and(|synced| {
            !self
                .office()
                .is_ok_and(|office| synced >= office.inherited_through)
        }) {
            return;
        }
        mark.publish(self.metadata.lock().tokens.digest());
    }
}
