//! A hash table from client names to session slots. Its chains are linked through the sessions
//! themselves, so the table costs four bytes for each session.

use std::hash::{BuildHasher, RandomState};

use crate::session_slots::{OptionalIndex, SessionSlots};

/// Finds the slots of named clients.
pub struct ClientNameIndex {
    /// The index of each chain's first slot plus one, so that untouched memory means an empty
    /// chain.
    heads: Vec<u32>,
    /// Randomly keyed, so that clients cannot choose names that collide. No decision depends on the
    /// order of a chain.
    hasher: RandomState,
}

impl ClientNameIndex {
    pub fn new(capacity: usize) -> Self {
        Self {
            heads: vec![0; capacity.max(1)],
            hasher: RandomState::new(),
        }
    }

    /// The slots of the clients with this name: one for each actor that has used the name.
    pub fn find<'a>(
        &self,
        slots: &'a SessionSlots,
        name: &'a str,
    ) -> impl Iterator<Item = u32> + use<'a> {
        self.chain(slots, name)
            .filter(move |&index| slots.cold(index).identity.client() == Some(name))
    }

    pub fn insert(&mut self, slots: &mut SessionSlots, index: u32, name: &str) {
        let chain = self.chain_number(name);
        let old_head = self.heads[chain].checked_sub(1);
        slots.cold_mut(index).chain = old_head.map_or(OptionalIndex::NONE, OptionalIndex::some);
        self.heads[chain] = index + 1;
    }

    pub fn remove(&mut self, slots: &mut SessionSlots, index: u32, name: &str) {
        let next = slots.cold(index).chain;
        let previous = self
            .chain(slots, name)
            .find(|&other| slots.cold(other).chain.get() == Some(index));
        if let Some(previous) = previous {
            slots.cold_mut(previous).chain = next;
        } else {
            let chain = self.chain_number(name);
            self.heads[chain] = next.get().map_or(0, |next| next + 1);
        }
    }

    fn chain_number(&self, name: &str) -> usize {
        self.hasher.hash_one(name) as usize % self.heads.len()
    }

    fn chain<'a>(
        &self,
        slots: &'a SessionSlots,
        name: &str,
    ) -> impl Iterator<Item = u32> + use<'a> {
        let head = self.heads[self.chain_number(name)].checked_sub(1);
        std::iter::successors(head, |&index| slots.cold(index).chain.get())
    }
}
