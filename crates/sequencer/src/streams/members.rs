//! The members of the private streams.

use std::collections::TryReserveError;

use embarcadero_protocol::{ActorName, StreamId};
use serde::{Deserialize, Serialize};

use super::hash_index::{HashIndex, HashIndexKey};

/// A stream and an actor that may use it.
type MembershipGrant = (StreamId, ActorName);

/// A set of membership grants.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StreamMembers {
    grants: Vec<MembershipGrant>,
    #[serde(skip)]
    index: HashIndex,
}

impl StreamMembers {
    /// Builds the hash index after deserialization.
    pub fn rebuild_index(&mut self) {
        for at in 0..self.grants.len() {
            self.add_to_index(at);
        }
    }

    /// Removes grants to anonymous connections. Call it after deserialization, before the hash
    /// index is built.
    pub fn drop_anonymous(&mut self) {
        self.grants
            .retain(|(_, actor)| actor.as_str() != ActorName::ANONYMOUS);
    }

    pub fn reserve(&mut self, grants: usize) -> Result<(), TryReserveError> {
        self.grants
            .try_reserve(grants.saturating_sub(self.grants.len()))?;
        self.index.reserve(grants)
    }

    pub fn grants(&self) -> &[MembershipGrant] {
        &self.grants
    }

    fn hash(&self, (stream, actor): &MembershipGrant) -> HashIndexKey {
        self.index.hash(stream.0, actor.as_str().as_bytes())
    }

    fn add_to_index(&mut self, at: usize) {
        self.index
            .insert(self.hash(&self.grants[at]), at as u32, |_| true);
    }

    fn position(&self, grant: &MembershipGrant) -> Option<usize> {
        self.index
            .find(self.hash(grant), |at| self.grants[at as usize] == *grant)
            .map(|at| at as usize)
    }

    pub fn contains(&self, grant: &MembershipGrant) -> bool {
        self.position(grant).is_some()
    }

    pub fn insert(&mut self, grant: MembershipGrant) {
        if !self.contains(&grant) {
            self.grants.push(grant);
            self.add_to_index(self.grants.len() - 1);
        }
    }

    pub fn remove(&mut self, grant: &MembershipGrant) {
        let Some(at) = self.position(grant) else {
            return;
        };
        // The last grant moves into the freed position, so it is indexed again.
        let last = self.grants.len() - 1;
        for at in [at, last] {
            self.index.remove(self.hash(&self.grants[at]), at as u32);
        }
        self.grants.swap_remove(at);
        if at < last {
            self.add_to_index(at);
        }
    }
}
