//! A log's tokens, and what must be remembered about the tokens that have been revoked.

use std::collections::{BTreeMap, BTreeSet};

use embarcadero_protocol::tenant::TokenLimits;
use embarcadero_protocol::{OldSecret, StoredToken, TokenHash};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The privilege of the most privileged token that a log has ever had. It never falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HighestTokenPrivilege {
    #[default]
    None,
    Plain,
    /// A log that has lost entries counts as this too, since they may have created an admin token.
    Admin,
}

impl HighestTokenPrivilege {
    pub(crate) fn raise_to_that_of(&mut self, token: &StoredToken) {
        let privilege = if token.is_admin {
            Self::Admin
        } else {
            Self::Plain
        };
        *self = privilege.max(*self);
    }
}

/// The tokens that a log has now.
#[derive(Default, Serialize, Deserialize)]
pub struct TokenStore {
    by_name: BTreeMap<String, StoredToken>,
    /// The limits of each token that has any limit.
    limits: BTreeMap<String, TokenLimits>,
    /// For the tokens that have been rotated. Some of the secrets may have expired.
    old_secrets: BTreeMap<String, Vec<OldSecret>>,
    /// The tokens whose revocation a repair may have given up. Brokers refuse them.
    suspended: BTreeSet<String>,
    /// The exclusive or of each token's [`fingerprint`](Self::fingerprint).
    fingerprints: u64,
    pub highest_privilege: HighestTokenPrivilege,
}

/// [`TokenStore`] as snapshots of versions 1 to 3 store it.
#[derive(Deserialize)]
pub(super) struct TokenStoreV3 {
    by_name: BTreeMap<String, StoredToken>,
    _digest: u64,
}

impl From<TokenStoreV3> for TokenStore {
    fn from(stored: TokenStoreV3) -> Self {
        let mut tokens = Self::default();
        for token in stored.by_name.into_values() {
            tokens.create(token);
        }
        tokens
    }
}

impl TokenStore {
    /// Every token, suspended or not, in the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &StoredToken> {
        self.by_name.values()
    }

    pub fn get(&self, name: &str) -> Option<&StoredToken> {
        self.by_name.get(name)
    }

    pub fn limits(&self, name: &str) -> TokenLimits {
        self.limits.get(name).cloned().unwrap_or_default()
    }

    pub fn old_secrets(&self, name: &str) -> &[OldSecret] {
        self.old_secrets.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn is_suspended(&self, name: &str) -> bool {
        self.suspended.contains(name)
    }

    /// A number that changes whenever brokers must fetch the tokens again. It is zero for a log
    /// that has no token and has never had an admin token.
    pub fn digest(&self) -> u64 {
        self.fingerprints ^ u64::from(self.highest_privilege == HighestTokenPrivilege::Admin)
    }

    /// What a token adds to the digest, or zero if there is no such token. Its limits and old
    /// secrets change only together with its secret.
    fn fingerprint(&self, name: &str) -> u64 {
        let seed = self.is_suspended(name).into();
        self.by_name
            .get(name)
            .map_or(0, |token| xxh3_64_with_seed(&token.hash.0, seed))
    }

    pub(super) fn create(&mut self, token: StoredToken) {
        let name = token.name.clone();
        self.revoke(&name);
        self.highest_privilege.raise_to_that_of(&token);
        self.by_name.insert(name.clone(), token);
        self.fingerprints ^= self.fingerprint(&name);
    }

    pub(super) fn create_limited(&mut self, token: StoredToken, limits: TokenLimits) {
        let name = token.name.clone();
        self.create(token);
        self.limits.insert(name, limits);
    }

    pub(super) fn rotate(&mut self, name: String, hash: TokenHash, old: Vec<OldSecret>) {
        self.fingerprints ^= self.fingerprint(&name);
        if let Some(token) = self.by_name.get_mut(&name) {
            token.hash = hash;
            self.fingerprints ^= self.fingerprint(&name);
            self.old_secrets.insert(name, old);
        }
    }

    pub(super) fn revoke(&mut self, name: &str) {
        self.fingerprints ^= self.fingerprint(name);
        self.by_name.remove(name);
        self.limits.remove(name);
        self.old_secrets.remove(name);
        self.suspended.remove(name);
    }

    pub(super) fn resume(&mut self, name: &str) {
        self.fingerprints ^= self.fingerprint(name);
        self.suspended.remove(name);
        self.fingerprints ^= self.fingerprint(name);
    }

    /// Applies a lost entry, which may have revoked any token or created an admin token.
    pub(super) fn suspend_all(&mut self) {
        self.suspended = self.by_name.keys().cloned().collect();
        self.fingerprints = self
            .by_name
            .keys()
            .fold(0, |all, name| all ^ self.fingerprint(name));
        self.highest_privilege = HighestTokenPrivilege::Admin;
    }
}
