//! Sets of `client_seq` numbers, stored as ranges in one array that a shard's sessions share.

use crate::sorted_lists::{SortedList, SortedListArena};

/// Stores many sets of numbers. A node's key is the first number of a range, and its value is the
/// last.
pub struct RangeSetArena(SortedListArena<u64>);

impl RangeSetArena {
    pub fn new(capacity: u32) -> Self {
        Self(SortedListArena::new(capacity))
    }

    pub fn has_room(&self) -> bool {
        self.0.has_room()
    }

    pub fn first(&self, set: SortedList) -> Option<(u64, u64)> {
        set.first()
            .map(|node| (self.0.key(node), *self.0.value(node)))
    }

    pub fn iter(&self, set: SortedList) -> impl Iterator<Item = (u64, u64)> {
        std::iter::successors(set.first(), |&node| self.0.next(node))
            .map(|node| (self.0.key(node), *self.0.value(node)))
    }

    pub fn contains(&self, set: SortedList, number: u64) -> bool {
        self.0
            .floor(set, number)
            .is_some_and(|node| number <= *self.0.value(node))
    }

    /// Adds a range and merges it with its neighbours. The range must be either wholly new or
    /// wholly in the set already.
    pub fn insert(&mut self, set: &mut SortedList, first: u64, mut last: u64) {
        let below = self.0.floor(*set, first);
        if let Some(above) = self
            .0
            .after(*set, below)
            .filter(|&it| self.0.key(it) == last + 1)
        {
            last = self.0.remove(set, above);
        }
        match below.filter(|&below| *self.0.value(below) + 1 >= first) {
            Some(below) => *self.0.value_mut(below) = last.max(*self.0.value(below)),
            None => drop(self.0.insert(set, below, first, last)),
        }
    }

    /// Removes every number below `number`.
    pub fn remove_below(&mut self, set: &mut SortedList, number: u64) {
        while let Some(node) = set.first().filter(|&node| self.0.key(node) < number) {
            if *self.0.value(node) < number {
                self.0.remove(set, node);
            } else {
                self.0.set_key(node, number);
            }
        }
    }

    pub fn clear(&mut self, set: &mut SortedList) {
        self.remove_below(set, u64::MAX);
    }
}
