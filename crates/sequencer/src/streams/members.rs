//! The members of the private streams.

use std::collections::TryReserveError;

use embarcadero_protocol::{Actor, StreamId};
use serde::{Deserialize, Serialize};

use super::finder::{Finder, Tag};

/// A stream and an actor that may use it.
type Grant = (StreamId, Actor);

/// A set of membership grants.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Members {
    grants: Vec<Grant>,
    #[serde(skip)]
    finder: Finder,
}

impl Members {
    /// Builds the hash index after deserialization.
    pub fn index(&mut self) {
        (0..self.grants.len()).for_each(|at| self.enrol(at));
    }

    /// Removes grants to anonymous connections. Call it after deserialization, before the hash
    /// index is built.
    pub fn drop_anonymous(&mut self) {
        self.grants
            .retain(|(_, actor)| actor.as_str() != Actor::ANONYMOUS);
    }

    pub fn reserve(&mut self, grants: usize) -> Result<(), TryReserveError> {
        self.grants
            .try_reserve(grants.saturating_sub(self.grants.len()))?;
        self.finder.reserve(grants)
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    fn tag(&self, (stream, actor): &Grant) -> Tag {
        self.finder.tag(stream.0, actor.as_str().as_bytes())
    }

    fn enrol(&mut self, at: usize) {
        self.finder
            .insert(self.tag(&self.grants[at]), at as u32, |_| true);
    }

    fn position(&self, grant: &Grant) -> Option<usize> {
        self.finder
            .find(self.tag(grant), |at| self.grants[at as usize] == *grant)
            .map(|at| at as usize)
    }

    pub fn contains(&self, grant: &Grant) -> bool {
        self.position(grant).is_some()
    }

    pub fn insert(&mut self, grant: Grant) {
        if !self.contains(&grant) {
            self.grants.push(grant);
            self.enrol(self.grants.len() - 1);
        }
    }

    pub fn remove(&mut self, grant: &Grant) {
        let Some(at) = self.position(grant) else {
            return;
        };
        let last = self.grants.len() - 1;
        for at in [at, last] {
            self.finder.remove(self.tag(&self.grants[at]), at as u32);
        }
        self.grants.swap_remove(at);
        if at < last {
            self.enrol(at);
        }
    }
}
