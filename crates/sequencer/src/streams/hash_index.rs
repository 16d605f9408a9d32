//! A hash index into an array that the caller owns. The index grows by one page at a time, so no
//! insertion has to rehash the whole table.
//!
//! The scheme is extendible hashing. A hash's top bits choose a page, and its low bits choose the
//! slot at which linear probing starts. A page that fills up first drops its dead slots, and splits
//! if that does not free enough room.

use std::collections::TryReserveError;
use std::hash::{BuildHasher, RandomState};

use xxhash_rust::xxh3::xxh3_64_with_seed;

const PAGE_SLOTS: usize = 512;
/// A page counts as full at this many used slots, because probes get long beyond it.
const MAX_USED_SLOTS: u16 = 416;
/// A slot that has never been used, which ends a probe.
const EMPTY: u64 = 0;
/// The value in a slot whose real value has been removed.
const REMOVED: u32 = u32::MAX;

/// The hash by which a `HashIndex` finds a value. A computed hash is never zero.
#[derive(Clone, Copy, Default)]
pub struct HashIndexKey(u32);

/// The fill level and hash depth of one page.
#[derive(Clone, Copy)]
struct HashPageFill {
    slots: u16,
    /// The number of top bits that all hashes in the page share.
    depth: u32,
}

/// Maps hashes to 32-bit values. The caller stores the keys, and resolves collisions.
#[derive(Clone)]
pub struct HashIndex {
    /// Random, so that a client cannot choose keys that collide. No decision depends on the seed.
    seed: u64,
    /// The page for each value of a hash's top `depth` bits.
    directory: Vec<u32>,
    depth: u32,
    /// Each slot has a hash in its upper half and a value in its lower half.
    pages: Vec<[u64; PAGE_SLOTS]>,
    usage: Vec<HashPageFill>,
}

impl Default for HashIndex {
    fn default() -> Self {
        let seed = RandomState::new().hash_one(0);
        let usage = vec![HashPageFill { slots: 0, depth: 0 }];
        Self {
            seed,
            directory: vec![0],
            depth: 0,
            pages: vec![[EMPTY; PAGE_SLOTS]],
            usage,
        }
    }
}

/// Puts `slot` into the first empty place of its probe sequence.
fn insert_slot(page: &mut [u64; PAGE_SLOTS], slot: u64) {
    let mut at = (slot >> 32) as usize;
    while page[at % PAGE_SLOTS] != EMPTY {
        at += 1;
    }
    page[at % PAGE_SLOTS] = slot;
}

impl HashIndex {
    /// Reserves address space for this many live values.
    pub fn reserve(&mut self, values: usize) -> Result<(), TryReserveError> {
        // A page splits into halves, and a page that is half full on average almost never splits.
        let halved = (2 * values)
            .div_ceil(usize::from(MAX_USED_SLOTS))
            .next_power_of_two();
        let pages = 1 + halved.min(4 * values / usize::from(MAX_USED_SLOTS));
        self.pages
            .try_reserve(pages.saturating_sub(self.pages.len()))?;
        self.usage
            .try_reserve(pages.saturating_sub(self.usage.len()))?;
        self.directory
            .try_reserve((2 * pages.next_power_of_two()).saturating_sub(self.directory.len()))
    }

    /// Hashes `bytes` that belong to the stream with the id `scope`.
    #[inline]
    pub fn hash(&self, scope: u32, bytes: &[u8]) -> HashIndexKey {
        let seed = self.seed ^ u64::from(scope).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        HashIndexKey((xxh3_64_with_seed(bytes, seed) as u32).max(1))
    }

    #[inline]
    fn page_of(&self, HashIndexKey(hash): HashIndexKey) -> usize {
        self.directory[(u64::from(hash) >> (32 - self.depth)) as usize] as usize
    }

    /// Loads the first slot for a hash into the cache. In a loop of such loads, the misses overlap.
    #[inline]
    pub fn prefetch(&self, hash: HashIndexKey) {
        std::hint::black_box(self.pages[self.page_of(hash)][hash.0 as usize % PAGE_SLOTS]);
    }

    /// The page and the slot of the value with this hash for which `is_match` returns true.
    #[inline]
    fn probe(
        &self,
        hash: HashIndexKey,
        mut is_match: impl FnMut(u32) -> bool,
    ) -> Option<(usize, usize)> {
        let index = self.page_of(hash);
        let mut at = hash.0 as usize % PAGE_SLOTS;
        let page = &self.pages[index];
        while page[at] != EMPTY {
            let slot_hash = (page[at] >> 32) as u32;
            let value = page[at] as u32;
            if slot_hash == hash.0 && value != REMOVED && is_match(value) {
                return Some((index, at));
            }
            at = (at + 1) % PAGE_SLOTS;
        }
        None
    }

    /// Finds the value with this hash for which `is_match` returns true.
    #[inline]
    pub fn find(&self, hash: HashIndexKey, is_match: impl FnMut(u32) -> bool) -> Option<u32> {
        self.probe(hash, is_match)
            .map(|(page, at)| self.pages[page][at] as u32)
    }

    pub fn remove(&mut self, hash: HashIndexKey, value: u32) {
        if let Some((page, at)) = self.probe(hash, |found| found == value) {
            self.pages[page][at] |= u64::from(REMOVED);
        }
    }

    /// Adds a value, which must not be `u32::MAX`. To make room, the index may drop any value for
    /// which `is_live` returns false.
    #[inline]
    pub fn insert(&mut self, hash: HashIndexKey, value: u32, is_live: impl Fn(u32) -> bool) {
        let mut page = self.page_of(hash);
        while self.usage[page].slots >= MAX_USED_SLOTS {
            self.compact_or_split(hash, &is_live);
            page = self.page_of(hash);
        }
        insert_slot(
            &mut self.pages[page],
            u64::from(hash.0) << 32 | u64::from(value),
        );
        self.usage[page].slots += 1;
    }

    /// Drops the dead slots of the page for `hash`, and splits the page if it is still nearly full.
    #[inline(never)]
    fn compact_or_split(&mut self, hash: HashIndexKey, is_live: &impl Fn(u32) -> bool) {
        let page = self.page_of(hash);
        let mut live = 0;
        let mut slots = std::mem::replace(&mut self.pages[page], [EMPTY; PAGE_SLOTS]);
        for at in 0..PAGE_SLOTS {
            let slot = slots[at];
            slots[live] = slot;
            live += usize::from(slot != EMPTY && slot as u32 != REMOVED && is_live(slot as u32));
        }
        self.usage[page].slots = 0;
        if live > usize::from(MAX_USED_SLOTS) * 3 / 4 {
            self.split(page, hash);
        }
        for &slot in &slots[..live] {
            let page = self.page_of(HashIndexKey((slot >> 32) as u32));
            insert_slot(&mut self.pages[page], slot);
            self.usage[page].slots += 1;
        }
    }

    /// Moves the upper half of an emptied page's hash range to a new page. `hash` is in that range.
    fn split(&mut self, page: usize, HashIndexKey(hash): HashIndexKey) {
        if self.usage[page].depth == self.depth {
            self.depth += 1;
            self.directory.resize(1 << self.depth, 0);
            for at in (0..1 << self.depth).rev() {
                self.directory[at] = self.directory[at / 2];
            }
        }
        let shared = self.usage[page].depth;
        let span = 1 << (self.depth - shared);
        let start = (u64::from(hash) >> (32 - shared)) as usize * span;
        self.directory[start + span / 2..start + span].fill(self.pages.len() as u32);
        self.usage[page].depth += 1;
        self.usage.push(self.usage[page]);
        self.pages.push([EMPTY; PAGE_SLOTS]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_of(index: &HashIndex, value: u32) -> HashIndexKey {
        index.hash(0, &value.to_le_bytes())
    }

    #[test]
    fn finds_its_values_through_splits_and_removals() {
        let mut index = HashIndex::default();
        for value in 0..100_000 {
            index.insert(hash_of(&index, value), value, |_| true);
        }
        for value in (0..100_000).step_by(3) {
            index.remove(hash_of(&index, value), value);
        }
        for value in 0..110_000 {
            let found = index.find(hash_of(&index, value), |found| found == value);
            assert_eq!(
                found.is_some(),
                value < 100_000 && value % 3 != 0,
                "{value}"
            );
        }
    }

    #[test]
    fn stays_within_its_reserved_memory_while_values_expire() {
        let mut index = HashIndex::default();
        index.reserve(20_000).unwrap();
        let reserved = (index.pages.capacity(), index.directory.capacity());
        for new in 0..1_000_000 {
            index.insert(hash_of(&index, new), new, |old| new - old < 20_000);
        }
        assert_eq!(
            (index.pages.capacity(), index.directory.capacity()),
            reserved
        );
        assert!((980_001..1_000_000).all(|value| {
            index
                .find(hash_of(&index, value), |found| found == value)
                .is_some()
        }));
    }
}
