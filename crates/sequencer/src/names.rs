//! Finds clients by name: a fixed table of chains that run through the sessions themselves, at four
//! bytes a session.

use std::hash::{BuildHasher, RandomState};

use crate::session::OptionalIndex;
use crate::sessions::SessionSlots;

pub struct ClientNameIndex {
    /// One more than the index of each chain's first slot, so that an untouched table is empty.
    heads: Vec<u32>,
    /// Keyed, so that nobody can choose names that collide. No decision depends on a chain's order.
    hasher: RandomState,
}

impl ClientNameIndex {
    pub fn new(capacity: usize) -> Self {
        Self {
            heads: vec![0; capacity.max(1)],
            hasher: RandomState::new(),
        }
    }

    fn chain_of(&self, name: &str) -> usize {
        self.hasher.hash_one(name) as usize % self.heads.len()
    }

    fn chain<'a>(
        &self,
        slots: &'a SessionSlots,
        name: &str,
    ) -> impl Iterator<Item = u32> + use<'a> {
        let head = self.heads[self.chain_of(name)].checked_sub(1);
        std::iter::successors(head, |&index| slots.session(index).chain.get())
    }

    /// The slots of the clients with this name: one for each actor that has used it.
    pub fn find<'a>(
        &self,
        slots: &'a SessionSlots,
        name: &'a str,
    ) -> impl Iterator<Item = u32> + use<'a> {
        self.chain(slots, name)
            .filter(move |&it| slots.session(it).origin.client() == Some(name))
    }

    pub fn insert(&mut self, slots: &mut SessionSlots, index: u32, name: &str) {
        let chain = self.chain_of(name);
        let head = std::mem::replace(&mut self.heads[chain], index + 1);
        slots.session_mut(index).chain = head
            .checked_sub(1)
            .map_or(OptionalIndex::NONE, OptionalIndex::to);
    }

    pub fn remove(&mut self, slots: &mut SessionSlots, index: u32, name: &str) {
        let next = slots.session(index).chain;
        let before = self
            .chain(slots, name)
            .find(|&it| slots.session(it).chain == OptionalIndex::to(index));
        match before {
            Some(before) => slots.session_mut(before).chain = next,
            None => {
                let chain = self.chain_of(name);
                self.heads[chain] = next.get().map_or(0, |next| next + 1);
            }
        }
    }
}
