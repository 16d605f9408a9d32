//! The named cursors in which readers save their positions.
//!
//! Release 0.1 stored cursors without an owner, and nothing says who used them. An unowned cursor
//! never moves again. Each owner that could have used it *inherits* its position, until that owner
//! sets or deletes the cursor of that name, or an admin deletes the unowned cursor.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use embarcadero_protocol::{CursorOwner, NamedCursorId, StreamId, StreamScope};
use serde::{Deserialize, Serialize};

use super::tokens::TokenStore;

/// A cursor that release 0.1 stored.
#[derive(Serialize, Deserialize)]
pub struct UnownedCursor {
    pub position: u64,
    /// The owners that no longer inherit this cursor.
    superseded_for: BTreeSet<CursorOwner>,
}

/// The positions of all named cursors in a log.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedCursors {
    pub owned: BTreeMap<NamedCursorId, u64>,
    pub unowned: BTreeMap<(String, StreamScope), UnownedCursor>,
    /// The number of cursors in `owned` that each owner has.
    counts: BTreeMap<CursorOwner, usize>,
    /// What a Kafka consumer has committed with a cursor's position, unless it is empty.
    metadata: BTreeMap<NamedCursorId, Vec<u8>>,
    /// The bytes in `metadata`, by owner.
    metadata_bytes: BTreeMap<CursorOwner, usize>,
    /// The actors that may have used an unowned cursor with a token. Later tokens inherit nothing.
    early_actors: BTreeSet<String>,
    /// The digest of the tokens that were last added to `early_actors`.
    #[serde(skip)]
    early_digest: u64,
}

impl SavedCursors {
    /// The position at which a reader with this key resumes.
    pub fn position(&self, key: &NamedCursorId, has_token: bool) -> Option<u64> {
        self.owned
            .get(key)
            .copied()
            .or_else(|| self.inherited(key, has_token))
    }

    /// The position of the unowned cursor that this key inherits, if any.
    pub fn inherited(&self, key: &NamedCursorId, has_token: bool) -> Option<u64> {
        let cursor = self.unowned.get(&(key.name.clone(), key.scope))?;
        let could_have_used_it = match &key.owner {
            CursorOwner::Shared => true,
            CursorOwner::Actor(actor) if self.early_actors.contains(actor) => true,
            // Logins and anonymous connections own only their cursors of all streams. A `--user`
            // token has the same kind of actor as a login, so only `has_token` tells them apart.
            CursorOwner::Actor(actor) => {
                !has_token && key.scope == StreamScope::All && !actor.starts_with("client:")
            }
        };
        let is_inherited = could_have_used_it && !cursor.superseded_for.contains(&key.owner);
        is_inherited.then_some(cursor.position)
    }

    /// Whether another owner may inherit an unowned cursor of this key's name and scope.
    pub fn is_inherited_by_others(&self, key: &NamedCursorId) -> bool {
        let Some(cursor) = self.unowned.get(&(key.name.clone(), key.scope)) else {
            return false;
        };
        let actors = self.early_actors.iter().cloned().map(CursorOwner::Actor);
        let mut owners = actors.chain([CursorOwner::Shared]);
        // Any login may inherit a cursor of all streams.
        key.scope == StreamScope::All
            || owners.any(|owner| owner != key.owner && !cursor.superseded_for.contains(&owner))
    }

    /// The owned cursors of one name.
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a NamedCursorId> {
        let first = NamedCursorId {
            name: name.into(),
            scope: StreamScope::DEFAULT,
            owner: CursorOwner::Shared,
        };
        self.owned
            .range(first..)
            .map(|(key, _)| key)
            .take_while(move |key| key.name == name)
    }

    /// The scopes in which there is any cursor of this name.
    pub fn scopes_of(&self, name: &str) -> BTreeSet<StreamScope> {
        let unowned = self
            .unowned
            .range((name.into(), StreamScope::DEFAULT)..=(name.into(), StreamScope::All));
        self.named(name)
            .map(|key| key.scope)
            .chain(unowned.map(|((_, scope), _)| *scope))
            .collect()
    }

    pub(super) fn set(&mut self, key: NamedCursorId, position: u64) {
        self.supersede(&key);
        self.remove_metadata(&key);
        if let Some(stored) = self.owned.get_mut(&key) {
            *stored = position;
        } else {
            *self.counts.entry(key.owner.clone()).or_default() += 1;
            self.owned.insert(key, position);
        }
    }

    pub(super) fn set_with_metadata(
        &mut self,
        key: NamedCursorId,
        position: u64,
        metadata: Vec<u8>,
    ) {
        self.set(key.clone(), position);
        if !metadata.is_empty() {
            *self.metadata_bytes.entry(key.owner.clone()).or_default() += metadata.len();
            self.metadata.insert(key, metadata);
        }
    }

    pub fn metadata(&self, key: &NamedCursorId) -> &[u8] {
        self.metadata.get(key).map_or(&[], Vec::as_slice)
    }

    /// The bytes of the cursors' metadata, for each owner that has any.
    pub fn metadata_bytes(&self) -> &BTreeMap<CursorOwner, usize> {
        &self.metadata_bytes
    }

    fn remove_metadata(&mut self, key: &NamedCursorId) {
        let Some(metadata) = self.metadata.remove(key) else {
            return;
        };
        match self.metadata_bytes.get_mut(&key.owner) {
            Some(bytes) if *bytes > metadata.len() => *bytes -= metadata.len(),
            _ => drop(self.metadata_bytes.remove(&key.owner)),
        }
    }

    pub(super) fn delete(&mut self, key: &NamedCursorId) {
        self.remove_metadata(key);
        self.supersede(key);
        if self.owned.remove(key).is_some() {
            self.count_deletion(&key.owner);
        }
    }

    /// The number of cursors that an owner has.
    pub fn count_of(&self, owner: &CursorOwner) -> usize {
        self.counts.get(owner).copied().unwrap_or(0)
    }

    fn count_deletion(&mut self, owner: &CursorOwner) {
        match self.counts.get_mut(owner) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.counts.remove(owner)),
        }
    }

    pub(super) fn drop_streams(&mut self, deleted: &HashSet<StreamId>) {
        let is_kept = |scope| !matches!(scope, StreamScope::Stream(id) if deleted.contains(&id));
        let dropped: Vec<_> = self
            .owned
            .extract_if(.., |key, _| !is_kept(key.scope))
            .collect();
        for (key, _) in dropped {
            self.remove_metadata(&key);
            self.count_deletion(&key.owner);
        }
        self.unowned.retain(|(_, scope), _| is_kept(*scope));
    }

    fn supersede(&mut self, key: &NamedCursorId) {
        if self.inherited(key, false).is_some()
            && let Some(cursor) = self.unowned.get_mut(&(key.name.clone(), key.scope))
        {
            cursor.superseded_for.insert(key.owner.clone());
        }
    }

    /// Lets these actors inherit. Their tokens may be revoked, but may have used unowned cursors.
    pub(crate) fn add_early_actors(&mut self, actors: BTreeSet<String>) {
        self.early_actors.extend(actors);
    }

    /// Applies the move of an unowned cursor, which happened while the log had these tokens.
    pub(super) fn set_unowned(
        &mut self,
        name: String,
        scope: StreamScope,
        position: u64,
        tokens: &TokenStore,
    ) {
        if self.early_digest != tokens.digest() {
            self.early_digest = tokens.digest();
            self.early_actors
                .extend(tokens.iter().map(|token| token.actor()));
        }
        let cursor = UnownedCursor {
            position,
            superseded_for: BTreeSet::new(),
        };
        self.unowned.insert((name, scope), cursor);
    }
}
