//! The calls about tokens.

use embarcadero_protocol::admin::{Reply, TokenInfo, TokenTable};
use embarcadero_protocol::{Error, ErrorCode, Memo, Result, Token, TokenHash, TokenProof};

use super::{Admin, check_name};
use crate::home::random_id;
use crate::persistence::TokenHistory;

const MAX_TOKENS: usize = 65_536;

impl Admin {
    pub(super) fn tokens(&self) -> Reply {
        let tokens = &self.registry.lock().tokens;
        let describe = |token: &Token| {
            let suspended = tokens.is_suspended(&token.name);
            TokenInfo::new(token.name.clone(), token.actor(), token.is_admin, suspended)
        };
        Reply::Tokens(tokens.iter().map(describe).collect())
    }

    pub(super) fn token_hashes(&self) -> Reply {
        let tokens = &self.registry.lock().tokens;
        let mut table = TokenTable {
            digest: tokens.digest(),
            has_had_admin: tokens.history == TokenHistory::Admin,
            ..TokenTable::default()
        };
        for token in tokens.iter() {
            if tokens.is_suspended(&token.name) {
                table.suspended.push(token.hash);
            } else {
                table.tokens.push(token.clone());
            }
        }
        Reply::TokenHashes(table)
    }

    /// Any connection may ask, so the error does not say whether a token has this name.
    pub(super) fn check_proof(&self, name: &str, proof: &TokenProof) -> Result<Reply> {
        let tokens = &self.registry.lock().tokens;
        let token = tokens.get(name).filter(|_| !tokens.is_suspended(name));
        if token.is_some_and(|token| proof.is_of(&token.hash)) {
            return Ok(Reply::Done);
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
    ) -> Result<Reply> {
        check_name("token", &name, Token::MAX_NAME)?;
        let registry = self.registry.lock();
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
            Token::PREFIX,
            random_id()?,
            random_id()?
        );
        self.record(Memo::CreateToken(Token {
            name,
            hash: TokenHash::of(&secret),
            is_user,
            is_admin,
        }))?;
        Ok(Reply::Secret(secret))
    }

    pub(super) fn revoke_token(&self, name: String) -> Result<Reply> {
        self.require_token(&name)?;
        self.record(Memo::RevokeToken { name })?;
        self.vouch_for_revocation()
    }

    /// Records the change even if the token is not suspended here. A copy of the log that was
    /// replayed without this server's snapshot may have suspended more tokens.
    pub(super) fn resume_token(&self, name: String) -> Result<Reply> {
        self.require_token(&name)?;
        self.record(Memo::ResumeToken { name })
    }

    fn require_token(&self, name: &str) -> Result<()> {
        if self.registry.lock().tokens.contains(name) {
            return Ok(());
        }
        Err(Error::new(
            ErrorCode::UnknownToken,
            format!("there is no token {name:?}"),
        ))
    }

    /// Publishes the digest of the tokens in the region, so that brokers notice a change.
    pub fn announce_tokens(&self) {
        // After a takeover the metadata may be older than the digest that the previous active member
        // published. Publish nothing until the metadata has caught up.
        let (mut mark, synced) = (self.mark.lock(), self.clerk.region.seat().synced());
        if synced.is_some_and(|synced| !self.office().is_ok_and(|office| synced >= office.since)) {
            return;
        }
        mark.publish(self.registry.lock().tokens.digest());
    }
}
