//! What the log keeps of a token: a hash of its secret, and whom it stands for.

use serde::{Deserialize, Serialize};

/// The SHA-256 of a secret. Secrets are random, so a slow hash would add nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TokenHash(pub [u8; 32]);

impl TokenHash {
    /// Hashes a secret.
    #[cfg(any(feature = "server", feature = "delegation"))]
    pub fn of(secret: &str) -> Self {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, secret.as_bytes());
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

/// A token, as memos and snapshots store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    /// Its name.
    pub name: String,
    /// Its secret's hash.
    pub hash: TokenHash,
    /// Whether it stands for a person.
    pub is_user: bool,
    /// Whether it allows administrative calls.
    pub is_admin: bool,
}

impl Token {
    /// What every secret begins with, before its 64 hexadecimal digits.
    pub const PREFIX: &str = "emb_";

    /// Whether a text has the form of a secret.
    pub fn is_secret(text: &str) -> bool {
        text.strip_prefix(Self::PREFIX)
            .is_some_and(|it| it.len() == 64 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }

    /// The longest name, in bytes. A UUID fits.
    pub const MAX_NAME: usize = 36;

    /// Whom its holder acts for.
    pub fn actor(&self) -> String {
        format!("{}:{}", if self.is_user { "user" } else { "client" }, self.name)
    }
}
