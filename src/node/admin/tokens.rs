//! The calls about tokens.

use super::{Admin, check_name};
use crate::client::admin::{Reply, TokenInfo};
use crate::node::home::random_id;
use crate::node::store::Memo;
use crate::protocol::{Token, TokenHash};
use crate::{Error, ErrorCode, Result};

const MAX_TOKENS: usize = 65_536;

impl Admin {
    pub(super) fn tokens(&self) -> Reply {
        let describe =
            |it: &Token| TokenInfo { name: it.name.clone(), actor: it.actor(), admin: it.is_admin };
        Reply::Tokens(self.registry.lock().tokens.by_name.values().map(describe).collect())
    }

    pub(super) fn token_hashes(&self) -> Reply {
        let tokens = &self.registry.lock().tokens;
        Reply::TokenHashes {
            digest: tokens.digest,
            tokens: tokens.by_name.values().cloned().collect(),
        }
    }

    pub(super) fn create_token(
        &self,
        name: String,
        is_user: bool,
        is_admin: bool,
    ) -> Result<Reply> {
        check_name("token", &name, Token::MAX_NAME)?;
        let registry = self.registry.lock();
        if registry.tokens.by_name.contains_key(&name) {
            return Err(Error::invalid(format!("there is a token {name:?} already"))
                .with_help("revoke it first, to give the name a new secret"));
        }
        if registry.tokens.by_name.len() >= MAX_TOKENS {
            return Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has {MAX_TOKENS} tokens already"),
            ));
        }
        drop(registry);
        let secret = format!("{}{:032x}{:032x}", Token::PREFIX, random_id()?, random_id()?);
        self.record(Memo::CreateToken(Token {
            name,
            hash: TokenHash::of(&secret),
            is_user,
            is_admin,
        }))?;
        Ok(Reply::Secret(secret))
    }

    pub(super) fn revoke_token(&self, name: String) -> Result<Reply> {
        if !self.registry.lock().tokens.by_name.contains_key(&name) {
            return Err(Error::new(ErrorCode::UnknownToken, format!("there is no token {name:?}")));
        }
        self.record(Memo::RevokeToken { name })
    }

    /// Lets the brokers know if the tokens have changed.
    pub fn announce_tokens(&self) {
        // A member's registry may be behind the digest that it has taken over.
        let (mut mark, synced) = (self.mark.lock(), self.clerk.region.seat().synced());
        if synced.is_some_and(|synced| !self.office().is_ok_and(|office| synced >= office.since)) {
            return;
        }
        mark.publish(self.registry.lock().tokens.digest);
    }
}
