//! One partition of the filter, which finds the files that may have a key.
//!
//! A key takes one slot of 32 bits: 20 bits of its hash, and the *tag* of its file. The slot is in
//! the bucket that other bits of the hash choose, or if that is full in the next one with room. So
//! about one new key in 60,000 passes the filter by chance, however many keys there are. Nothing is
//! ever removed: a partition is built again from the files when it is too full or too empty.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::{KeyFileMeta, PARTITIONS, scale};

const BUCKET_SLOTS: usize = 16;
const TAG_BITS: u32 = 12;
const TAG_MASK: u32 = (1 << TAG_BITS) - 1;
const EMPTY: u32 = 0;
/// The slots that a partition has beyond its share, so that a small one is seldom built again.
pub(super) const SPARE_SLOTS: usize = 4096;

/// One bucket: a cache line of slots, which fill from the first on. One thread adds keys while
/// others search. Every access is relaxed: a search needs only the keys that were added before its
/// view of the files was published, which the view's mutex orders.
#[derive(Default)]
#[repr(align(64))]
struct FilterCacheLine([AtomicU32; BUCKET_SLOTS]);

impl FilterCacheLine {
    #[inline]
    fn slots(&self) -> [u32; BUCKET_SLOTS] {
        std::array::from_fn(|at| self.0[at].load(Relaxed))
    }

    /// The index of the first empty slot, or of the last slot if there is none.
    #[inline]
    fn first_empty(&self) -> usize {
        let mut at = 0;
        for step in [8, 4, 2, 1] {
            at += step * usize::from(self.0[at + step - 1].load(Relaxed) != EMPTY);
        }
        at
    }
}

pub(super) struct FilterPartition {
    buckets: Box<[FilterCacheLine]>,
}

/// Several files can have one tag.
pub(super) fn tag_of(file: &KeyFileMeta) -> u32 {
    file.id as u32 & TAG_MASK
}

/// The bits of a hash that its slot has, with a tag of zero. The result is never [`EMPTY`].
#[inline]
fn fingerprint_of(hash: u64) -> u32 {
    ((hash as u32) << TAG_BITS).max(1 << TAG_BITS)
}

impl FilterPartition {
    /// An empty partition that `keys` keys fill to two thirds, which is six bytes for each.
    pub fn for_keys(keys: usize) -> Self {
        let buckets = (keys + keys / 2 + SPARE_SLOTS) / BUCKET_SLOTS;
        Self {
            buckets: (0..buckets).map(|_| FilterCacheLine::default()).collect(),
        }
    }

    pub fn slot_count(&self) -> usize {
        self.buckets.len() * BUCKET_SLOTS
    }

    #[inline]
    fn home_of(&self, hash: u64) -> usize {
        scale(hash << PARTITIONS.ilog2(), self.buckets.len())
    }

    #[inline]
    fn next_bucket(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() {
            0
        } else {
            bucket + 1
        }
    }

    /// Loads a hash's bucket into the cache. In a loop of such loads, the misses overlap.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        std::hint::black_box(self.buckets[self.home_of(hash)].0[0].load(Relaxed));
    }

    /// Adds the keys of one file. They must leave a slot empty, and only one thread may add keys.
    pub fn insert(&self, hashes: &[u64], tag: u32) {
        for group in hashes.chunks(64) {
            for &hash in group {
                self.prefetch(hash);
            }
            for &hash in group {
                let mut bucket = self.home_of(hash);
                loop {
                    let slot = &self.buckets[bucket].0[self.buckets[bucket].first_empty()];
                    if slot.load(Relaxed) == EMPTY {
                        slot.store(fingerprint_of(hash) | tag, Relaxed);
                        break;
                    }
                    bucket = self.next_bucket(bucket);
                }
            }
        }
    }

    /// Calls `on_tag` with the tag of each file that may have a key with this hash.
    #[inline]
    pub fn search(&self, hash: u64, mut on_tag: impl FnMut(u32)) {
        let fingerprint = fingerprint_of(hash);
        let mut bucket = self.home_of(hash);
        loop {
            let slots = self.buckets[bucket].slots();
            for slot in slots {
                if slot & !TAG_MASK == fingerprint {
                    on_tag(slot & TAG_MASK);
                }
            }
            if slots[BUCKET_SLOTS - 1] == EMPTY {
                return;
            }
            bucket = self.next_bucket(bucket);
        }
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    #[test]
    fn nearly_full_partition_finds_every_key_and_few_others() {
        let hash_of = |number: u64| xxh3_64(&number.to_le_bytes());
        let partition = FilterPartition::for_keys(100_000);
        for tag in 0..140 {
            let hashes: Vec<_> = (tag * 1000..(tag + 1) * 1000).map(hash_of).collect();
            partition.insert(&hashes, tag as u32);
        }
        let tags_of = |number| {
            let mut tags = Vec::new();
            partition.search(hash_of(number), |tag| tags.push(u64::from(tag)));
            tags
        };
        assert!((0..140_000).all(|number| tags_of(number).contains(&(number / 1000))));
        let passed = (140_000..1_140_000).filter(|&number| !tags_of(number).is_empty());
        assert!(passed.count() < 200);
    }
}
