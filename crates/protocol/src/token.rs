//! Access tokens as the log stores them: a hash of the secret, and the actor that it stands for.

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, LogTimestamp, Result};

/// The SHA-256 of a token's secret. Secrets are random, so a slow hash would add no protection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TokenHash(pub [u8; 32]);

impl TokenHash {
    /// Hashes a secret.
    #[cfg(feature = "crypto")]
    pub fn of(secret: &str) -> Self {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, secret.as_bytes());
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

/// Proves that its sender holds a token's secret, to a server that stores only the secret's hash.
///
/// As in SCRAM, the secret is masked with bytes derived from its hash and a challenge. The server
/// removes the mask and hashes the result. A proof reveals nothing to someone without the hash, and
/// the hash alone is not enough to make a proof.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenProof {
    /// The challenge that the proof answers. A verifier must fill in the challenge that it issued,
    /// and never one that the prover supplied.
    pub challenge: [u8; 32],
    /// The secret, XORed with the mask.
    pub masked_secret: Vec<u8>,
}

#[cfg(feature = "crypto")]
impl TokenProof {
    /// Answers a challenge. The secret must have [the right form](StoredToken::is_secret).
    pub fn new(secret: &str, challenge: [u8; 32]) -> Self {
        assert!(StoredToken::is_secret(secret));
        let masked_secret =
            Self::toggle_mask(secret.as_bytes(), &TokenHash::of(secret), &challenge);
        Self {
            challenge,
            masked_secret,
        }
    }

    /// True if the proof was made with the secret that has this hash.
    pub fn matches(&self, hash: &TokenHash) -> bool {
        if self.masked_secret.len() != StoredToken::PREFIX.len() + 64 {
            return false;
        }
        let secret = Self::toggle_mask(&self.masked_secret, hash, &self.challenge);
        // The bytes are hashed without being validated, so timing reveals nothing about the mask.
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &secret).as_ref() == hash.0
    }

    fn toggle_mask(bytes: &[u8], hash: &TokenHash, challenge: &[u8; 32]) -> Vec<u8> {
        use aws_lc_rs::hkdf::{HKDF_SHA256, KeyType, Salt};

        /// The number of bytes that HKDF derives.
        struct HkdfOutputLength(usize);
        impl KeyType for HkdfOutputLength {
            fn len(&self) -> usize {
                self.0
            }
        }

        let mut mask = vec![0; bytes.len()];
        Salt::new(HKDF_SHA256, b"embarcadero token proof")
            .extract(&hash.0)
            .expand(&[challenge], HkdfOutputLength(mask.len()))
            .and_then(|output| output.fill(&mut mask))
            .expect("HKDF gives far more bytes than a secret has");
        bytes
            .iter()
            .zip(mask)
            .map(|(byte, mask)| byte ^ mask)
            .collect()
    }
}

/// A secret that a rotation has replaced, and that is valid for a while longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldSecret {
    pub hash: TokenHash,
    /// By the wall clock.
    pub valid_until: LogTimestamp,
}

/// A token as metadata records and snapshots store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredToken {
    /// The token's name.
    pub name: String,
    /// The hash of the token's secret.
    pub hash: TokenHash,
    /// True if the token stands for a person, and false if it stands for a program.
    pub is_user: bool,
    /// True if the token allows admin calls.
    pub is_admin: bool,
}

impl StoredToken {
    /// The start of every secret, before its 64 hexadecimal digits.
    pub const PREFIX: &str = "emb_";

    /// True if `text` has the form of a secret.
    pub fn is_secret(text: &str) -> bool {
        text.strip_prefix(Self::PREFIX).is_some_and(|digits| {
            digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    }

    /// Returns the secret in `text`, without the byte order mark and white space of a file.
    pub fn parse_secret(text: &str) -> Result<&str> {
        let secret = text.trim_start_matches('\u{FEFF}').trim();
        if Self::is_secret(secret) {
            return Ok(secret);
        }
        let message = "the secret is not a token, which is \"emb_\" and 64 hexadecimal digits";
        Err(Error::new(ErrorCode::Unauthenticated, message).with_help(
            "give the line that `embarcadero token create` has printed, alone and in UTF-8",
        ))
    }

    /// The longest token name, in bytes. A UUID fits.
    pub const MAX_NAME: usize = 36;

    /// The actor on whose behalf the token's holder acts.
    pub fn actor(&self) -> String {
        let kind = if self.is_user { "user" } else { "client" };
        format!("{kind}:{}", self.name)
    }
}
