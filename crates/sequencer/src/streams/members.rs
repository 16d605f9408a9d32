//! The members of the private streams.

use std::collections::TryReserveError;

use embarcadero_protocol::{ActorName, StreamId};
use serde::{Deserialize, Serialize};

use super::hash_index::{HashIndex, HashIndexKey};

/// A stream and an actor that may use it.
type MembershipGrant = (StreamId, ActorName);

/// The end of a list of grants.
const NO_GRANT: u32 = u32::MAX;

/// A grant's neighbours in the list of its stream's grants.
#[derive(Clone, Copy)]
struct GrantLinks {
    previous: u32,
    next: u32,
}

/// A set of membership grants.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StreamMembers {
    grants: Vec<MembershipGrant>,
    #[serde(skip)]
    index: HashIndex,
    /// One for each grant. With these, deleting a stream takes time only for its own members.
    #[serde(skip)]
    links: Vec<GrantLinks>,
    /// For each stream's slot, the head of its list.
    #[serde(skip)]
    first_of_stream: Vec<u32>,
}

impl StreamMembers {
    /// Builds the hash index and the lists after deserialization.
    pub fn rebuild_index(&mut self) {
        for grant in std::mem::take(&mut self.grants) {
            self.push(grant);
        }
    }

    /// Removes grants to anonymous connections. Call it after deserialization, before the hash
    /// index is built.
    pub fn drop_anonymous(&mut self) {
        self.grants
            .retain(|(_, actor)| actor.as_str() != ActorName::ANONYMOUS);
    }

    pub fn reserve(&mut self, grants: usize, slots: usize) -> Result<(), TryReserveError> {
        let more = grants.saturating_sub(self.grants.len());
        self.grants.try_reserve(more)?;
        self.links.try_reserve(more)?;
        self.first_of_stream
            .try_reserve(slots.saturating_sub(self.first_of_stream.len()))?;
        self.index.reserve(grants)
    }

    pub fn grants(&self) -> &[MembershipGrant] {
        &self.grants
    }

    fn hash(&self, (stream, actor): &MembershipGrant) -> HashIndexKey {
        self.index.hash(stream.0, actor.as_str().as_bytes())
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
            self.push(grant);
        }
    }

    pub fn remove(&mut self, grant: &MembershipGrant) {
        if let Some(at) = self.position(grant) {
            self.remove_at(at);
        }
    }

    /// The number of grants of the stream in a slot.
    pub fn count_of(&self, stream: StreamId) -> usize {
        let is_grant = |at: &u32| *at != NO_GRANT;
        let first = self.first_of_stream.get(stream.index()).copied();
        let next = |&at: &u32| Some(self.links[at as usize].next).filter(is_grant);
        std::iter::successors(first.filter(is_grant), next).count()
    }

    /// Removes every grant of the stream in a slot.
    pub fn remove_all_of(&mut self, stream: StreamId) {
        while let Some(&first) = self.first_of_stream.get(stream.index())
            && first != NO_GRANT
        {
            self.remove_at(first as usize);
        }
    }

    fn push(&mut self, grant: MembershipGrant) {
        self.grants.push(grant);
        self.links.push(GrantLinks {
            previous: NO_GRANT,
            next: NO_GRANT,
        });
        self.attach(self.grants.len() - 1);
    }

    /// The last grant moves into the freed position.
    fn remove_at(&mut self, at: usize) {
        let last = self.grants.len() - 1;
        self.detach(at);
        if at < last {
            self.detach(last);
        }
        self.grants.swap_remove(at);
        self.links.pop();
        if at < last {
            self.attach(at);
        }
    }

    /// Puts the grant at a position into the hash index, and at the head of its stream's list.
    fn attach(&mut self, at: usize) {
        self.index
            .insert(self.hash(&self.grants[at]), at as u32, |_| true);
        let slot = self.grants[at].0.index();
        if self.first_of_stream.len() <= slot {
            self.first_of_stream.resize(slot + 1, NO_GRANT);
        }
        let next = std::mem::replace(&mut self.first_of_stream[slot], at as u32);
        self.links[at] = GrantLinks {
            previous: NO_GRANT,
            next,
        };
        if next != NO_GRANT {
            self.links[next as usize].previous = at as u32;
        }
    }

    /// The inverse of [`attach`](Self::attach).
    fn detach(&mut self, at: usize) {
        self.index.remove(self.hash(&self.grants[at]), at as u32);
        let GrantLinks { previous, next } = self.links[at];
        if previous == NO_GRANT {
            self.first_of_stream[self.grants[at].0.index()] = next;
        } else {
            self.links[previous as usize].next = next;
        }
        if next != NO_GRANT {
            self.links[next as usize].previous = previous;
        }
    }
}
