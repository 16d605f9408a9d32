//! Sets of `client_seq` numbers, stored as ranges in one array that a shard's sessions share.

use crate::sorted_lists::{SortedList, SortedListArena};

/// Stores many sets of numbers. A node's key is the first number of a range, and its value is the
/// last.
pub struct RangeSetArena {
    ranges: SortedListArena<u64>,
}

impl RangeSetArena {
    pub fn new(capacity: u32) -> Self {
        Self {
            ranges: SortedListArena::new(capacity),
        }
    }

    /// True if one more range fits without an allocation.
    pub fn has_room(&self) -> bool {
        self.ranges.has_room()
    }

    /// The first and last number of a set's lowest range.
    pub fn first(&self, set: SortedList) -> Option<(u64, u64)> {
        self.iter(set).next()
    }

    /// The first and last number of each of a set's ranges, lowest first.
    pub fn iter(&self, set: SortedList) -> impl Iterator<Item = (u64, u64)> {
        std::iter::successors(set.first(), |&node| self.ranges.next(node))
            .map(|node| (self.ranges.key(node), *self.ranges.value(node)))
    }

    pub fn contains(&self, set: SortedList, number: u64) -> bool {
        let floor = self.ranges.floor(set, number);
        floor.is_some_and(|node| number <= *self.ranges.value(node))
    }

    /// Adds a range and merges it with its neighbours. The range must be either wholly new or
    /// wholly in the set already.
    pub fn insert(&mut self, set: &mut SortedList, first: u64, mut last: u64) {
        let below = self.ranges.floor(*set, first);
        if let Some(above) = self.ranges.after(*set, below)
            && self.ranges.key(above) == last + 1
        {
            last = self.ranges.remove(set, above);
        }
        if let Some(below) = below
            && *self.ranges.value(below) + 1 >= first
        {
            let last_below = self.ranges.value_mut(below);
            *last_below = last.max(*last_below);
        } else {
            self.ranges.insert(set, below, first, last);
        }
    }

    /// Removes every number below `number`.
    pub fn remove_below(&mut self, set: &mut SortedList, number: u64) {
        while let Some(node) = set.first()
            && self.ranges.key(node) < number
        {
            if *self.ranges.value(node) < number {
                self.ranges.remove(set, node);
            } else {
                self.ranges.set_key(node, number);
            }
        }
    }

    pub fn clear(&mut self, set: &mut SortedList) {
        self.remove_below(set, u64::MAX);
    }
}
