//! A log's tokens, and what must be remembered about the tokens that have been revoked.

use std::collections::{BTreeMap, BTreeSet};

use embarcadero_protocol::{Entry, MetadataRecord, Result, StoredToken};
use embarcadero_storage::journal::Journal;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::progress;

/// The length of the shortest metadata record that creates a token: its kind, a name of one byte,
/// the hash and two flags.
const SHORTEST_CREATION: u32 = 37;

/// The privilege of the most privileged token that a log has ever had. It never falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HighestTokenPrivilege {
    #[default]
    None,
    Plain,
    /// A log that has lost entries counts as this too, since they may have created an admin token.
    Admin,
}

/// The tokens that a log has now.
#[derive(Default, Serialize, Deserialize)]
pub struct TokenStore {
    by_name: BTreeMap<String, StoredToken>,
    /// The tokens whose revocation a repair may have given up. Brokers refuse them.
    suspended: BTreeSet<String>,
    /// The exclusive or of each token's [`fingerprint`](Self::fingerprint).
    fingerprints: u64,
    pub highest_privilege: HighestTokenPrivilege,
}

/// [`TokenStore`] as snapshots of versions 1 to 3 store it.
#[derive(Deserialize)]
pub struct TokenStoreV3(BTreeMap<String, StoredToken>, #[expect(dead_code)] u64);

impl From<TokenStoreV3> for TokenStore {
    fn from(stored: TokenStoreV3) -> Self {
        let mut tokens = Self::default();
        for token in stored.0.into_values() {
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

    /// What a token adds to the digest, or zero if there is no such token.
    fn fingerprint(&self, name: &str) -> u64 {
        let seed = self.is_suspended(name).into();
        self.by_name
            .get(name)
            .map_or(0, |token| xxh3_64_with_seed(&token.hash.0, seed))
    }

    pub fn create(&mut self, token: StoredToken) {
        let name = token.name.clone();
        self.revoke(&name);
        self.highest_privilege = self
            .highest_privilege
            .max(HighestTokenPrivilege::of(&token));
        self.by_name.insert(name.clone(), token);
        self.fingerprints ^= self.fingerprint(&name);
    }

    pub fn revoke(&mut self, name: &str) {
        self.fingerprints ^= self.fingerprint(name);
        self.by_name.remove(name);
        self.suspended.remove(name);
    }

    pub fn resume(&mut self, name: &str) {
        self.fingerprints ^= self.fingerprint(name);
        self.suspended.remove(name);
        self.fingerprints ^= self.fingerprint(name);
    }

    /// Applies a lost entry, which may have revoked any token or created an admin token.
    pub fn suspend_all(&mut self) {
        self.suspended = self.by_name.keys().cloned().collect();
        self.fingerprints = self
            .by_name
            .keys()
            .fold(0, |all, name| all ^ self.fingerprint(name));
        self.highest_privilege = HighestTokenPrivilege::Admin;
    }
}

impl HighestTokenPrivilege {
    fn of(token: &StoredToken) -> Self {
        if token.is_admin {
            Self::Admin
        } else {
            Self::Plain
        }
    }
}

/// The tokens that the journal shows were created before a snapshot. Snapshots of versions 2 and 3
/// record nothing about revoked tokens, so the journal is searched for them.
#[derive(Default)]
pub struct PastTokens {
    pub highest_privilege: HighestTokenPrivilege,
    pub actors: BTreeSet<String>,
}

impl PastTokens {
    /// Reads the entries up to `end`. Entries that retention has removed, or that cannot be read,
    /// count as lost. Unless the caller `wants_actors`, the search stops at the first admin token.
    pub fn search(journal: &Journal, end: u64, wants_actors: bool) -> Self {
        let mut past = Self::default();
        if journal.manifest.first_segment > 1 {
            past.highest_privilege = HighestTokenPrivilege::Admin;
        }
        if let Err(error) = past.scan(journal, end, wants_actors) {
            tracing::warn!("assuming that the log has had an admin token: {error}");
            past.highest_privilege = HighestTokenPrivilege::Admin;
        }
        progress::report("looking for tokens", "entries", end, end);
        past
    }

    fn scan(&mut self, journal: &Journal, end: u64, wants_actors: bool) -> Result<()> {
        let mut entries = journal
            .cursor_at_segment(journal.manifest.first_segment)?
            .without_payloads();
        let mut payloads = journal.cursor_at_segment(journal.manifest.first_segment)?;
        while entries.position().seq < end
            && (wants_actors || self.highest_privilege != HighestTokenPrivilege::Admin)
        {
            match entries.advance()?.0 {
                Entry::Hole { .. } => self.highest_privilege = HighestTokenPrivilege::Admin,
                Entry::Metadata { payload, .. } if payload.len == 0 => {
                    self.highest_privilege = HighestTokenPrivilege::Admin;
                }
                Entry::Metadata { payload, .. } if payload.len >= SHORTEST_CREATION => {
                    payloads.jump(entries.frame_location())?;
                    payloads.skip_to(entries.position().seq)?;
                    if let Some(MetadataRecord::CreateToken(token)) =
                        MetadataRecord::decode(payloads.checked_payload()?)
                    {
                        self.highest_privilege = self
                            .highest_privilege
                            .max(HighestTokenPrivilege::of(&token));
                        self.actors.insert(token.actor());
                    }
                }
                _ => {}
            }
            if entries.position().seq.is_multiple_of(1 << 16) {
                progress::report("looking for tokens", "entries", entries.position().seq, end);
            }
        }
        Ok(())
    }
}
