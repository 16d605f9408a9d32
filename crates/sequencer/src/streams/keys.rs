//! The live idempotency keys, oldest first. The log's age never goes back, so keys expire from the
//! front, and any number of them expires with one move of a cursor.

use std::collections::{TryReserveError, VecDeque};
use std::time::Duration;

use embarcadero_protocol::{BatchContentHash, FirstAppendOfKey, GlobalSeq, Key, LogAge, StreamId};
use serde::{Deserialize, Serialize};

use super::hash_index::{HashIndex, HashIndexKey};

/// The number of rows in one allocation.
const BLOCK_ROWS: u64 = 1 << 16;
/// The bits of a row's position that the hash index stores. They are unique among the live rows.
const POSITION_MASK: u64 = (1 << 31) - 1;

/// An idempotency key, with the result of the first batch that used it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(Rust, packed(4))]
pub struct IdempotencyKeyRow {
    /// The stream in which the key is unique.
    pub stream: StreamId,
    /// The key.
    pub key: Key,
    /// The hash of the first batch's contents.
    pub fingerprint: BatchContentHash,
    /// Where the first batch was appended.
    pub original: FirstAppendOfKey,
    /// The log's age when the first batch was appended.
    pub age: LogAge,
}

const _: () = assert!(size_of::<IdempotencyKeyRow>() == 52);

/// The live idempotency keys of all streams.
pub struct IdempotencyKeyTable {
    ttl: Duration,
    /// The rows. The first block holds position `oldest`, or will hold it once that row is added.
    blocks: VecDeque<Vec<IdempotencyKeyRow>>,
    /// A stack with the most recently used block on top, so that touched memory is reused first.
    spare_blocks: Vec<Vec<IdempotencyKeyRow>>,
    /// The position of the oldest live row. A position counts all rows that were ever added.
    oldest: u64,
    /// The position that the next row will get.
    next: u64,
    index: HashIndex,
    /// The entry of the newest key that has expired.
    expired_through: GlobalSeq,
}

impl IdempotencyKeyTable {
    /// Creates an empty table whose keys live for `ttl`.
    pub fn new(ttl: Duration) -> Self {
        Self {
            ttl,
            blocks: VecDeque::new(),
            spare_blocks: Vec::new(),
            oldest: 0,
            next: 0,
            index: HashIndex::default(),
            expired_through: GlobalSeq(0),
        }
    }

    /// Reserves address space for `keys` live keys.
    pub fn reserve(&mut self, keys: usize) -> Result<(), TryReserveError> {
        let blocks = keys.div_ceil(BLOCK_ROWS as usize) + 1;
        self.blocks.try_reserve(blocks)?;
        self.spare_blocks.try_reserve(blocks + self.blocks.len())?;
        while self.blocks.len() + self.spare_blocks.len() < blocks {
            let mut block = Vec::new();
            block.try_reserve_exact(BLOCK_ROWS as usize)?;
            self.spare_blocks.insert(0, block);
        }
        self.index.reserve(keys)
    }

    /// The number of live keys.
    #[inline]
    pub fn live(&self) -> u64 {
        self.next - self.oldest
    }

    /// The live row that has `older` live rows before it.
    #[inline]
    fn row(&self, older: u64) -> &IdempotencyKeyRow {
        let at = self.oldest % BLOCK_ROWS + older;
        &self.blocks[(at / BLOCK_ROWS) as usize][(at % BLOCK_ROWS) as usize]
    }

    /// The live rows, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = IdempotencyKeyRow> {
        (0..self.live()).map(|older| *self.row(older))
    }

    /// Removes the keys that have expired by `now`.
    #[inline]
    pub fn expire(&mut self, now: LogAge) {
        let ttl = self.ttl;
        self.expire_while(|row| row.age + ttl <= now);
    }

    /// Removes the keys of the entries up to `last`, whatever their age.
    pub fn expire_through(&mut self, last: GlobalSeq) {
        self.expire_while(|row| { row.original.entry } <= last);
    }

    /// The entry of the newest key that has expired, or zero.
    #[inline]
    pub fn expired_through(&self) -> GlobalSeq {
        self.expired_through
    }

    #[inline]
    fn expire_while(&mut self, has_expired: impl Fn(&IdempotencyKeyRow) -> bool) {
        let is_expired = |older| older < self.live() && has_expired(self.row(older));
        if is_expired(0) {
            // An exponential search, because usually only a few keys have expired.
            let mut last = 0;
            let mut step = 1;
            while is_expired(last + step) {
                last += step;
                step *= 2;
            }
            while step > 1 {
                step /= 2;
                last += step * u64::from(is_expired(last + step));
            }
            self.expired_through = self.row(last).original.entry;
            self.remove_oldest(last + 1);
        }
    }

    /// Removes the `count` oldest keys.
    pub fn remove_oldest(&mut self, count: u64) {
        for _ in 0..(self.oldest % BLOCK_ROWS + count) / BLOCK_ROWS {
            if let Some(block) = self.blocks.pop_front() {
                self.spare_blocks.push(block);
            }
        }
        self.oldest += count;
    }

    /// The hash that [`find`](Self::find) and [`insert`](Self::insert) need for a key.
    #[inline]
    pub fn hash(&self, stream: StreamId, key: &Key) -> HashIndexKey {
        self.index.hash(stream.0, &key.0)
    }

    /// Loads the first memory that [`find`](Self::find) reads into the cache.
    #[inline]
    pub fn prefetch(&self, hash: HashIndexKey) {
        self.index.prefetch(hash);
    }

    #[inline]
    fn row_at(&self, position: u32) -> Option<&IdempotencyKeyRow> {
        let older = u64::from(position).wrapping_sub(self.oldest) & POSITION_MASK;
        (older < self.live()).then(|| self.row(older))
    }

    #[inline]
    fn position(&self, hash: HashIndexKey, stream: StreamId, key: &Key) -> Option<u32> {
        self.index.find(hash, |position| {
            self.row_at(position)
                .is_some_and(|row| row.key == *key && row.stream == stream)
        })
    }

    /// The row of a live key.
    #[inline]
    pub fn find(
        &self,
        hash: HashIndexKey,
        stream: StreamId,
        key: &Key,
    ) -> Option<&IdempotencyKeyRow> {
        self.row_at(self.position(hash, stream, key)?)
    }

    /// Adds a key, which must not be live.
    #[inline]
    pub fn insert(&mut self, hash: HashIndexKey, row: IdempotencyKeyRow) {
        if self.next.is_multiple_of(BLOCK_ROWS) {
            let mut block = self
                .spare_blocks
                .pop()
                .unwrap_or_else(|| Vec::with_capacity(BLOCK_ROWS as usize));
            block.clear();
            self.blocks.push_back(block);
        }
        self.blocks
            .back_mut()
            .expect("a block was added for the new row")
            .push(row);
        let oldest = self.oldest;
        let live = self.live();
        let is_live = |position| u64::from(position).wrapping_sub(oldest) & POSITION_MASK < live;
        self.index
            .insert(hash, (self.next & POSITION_MASK) as u32, is_live);
        self.next += 1;
    }

    /// Adds a key while the log is replayed. An earlier use of the key may still be live here, if
    /// that use had expired under a shorter `keys.ttl`.
    pub fn insert_or_replace(&mut self, row: IdempotencyKeyRow) {
        let hash = self.hash(row.stream, &row.key);
        if let Some(earlier) = self.position(hash, row.stream, &row.key) {
            self.index.remove(hash, earlier);
        }
        self.insert(hash, row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use embarcadero_protocol::StreamSeq;

    fn row(key: u64, time: u64) -> IdempotencyKeyRow {
        let original = FirstAppendOfKey {
            entry: GlobalSeq(time),
            first: StreamSeq(time),
        };
        let stream = StreamId(1);
        let key = u128::from(key).into();
        IdempotencyKeyRow {
            stream,
            key,
            fingerprint: BatchContentHash::default(),
            original,
            age: LogAge(time),
        }
    }

    fn find(keys: &IdempotencyKeyTable, key: u64) -> Option<IdempotencyKeyRow> {
        let IdempotencyKeyRow { stream, key, .. } = row(key, 0);
        keys.find(keys.hash(stream, &key), stream, &key).copied()
    }

    #[test]
    fn key_lives_for_exactly_its_ttl_across_blocks_and_the_wrap_of_positions() {
        let start = POSITION_MASK + 1 - 2 * BLOCK_ROWS;
        let mut keys = IdempotencyKeyTable {
            oldest: start,
            next: start,
            ..IdempotencyKeyTable::new(Duration::from_nanos(100_000))
        };
        for now in 0..400_000 {
            keys.insert_or_replace(row(now, now));
            if now % 997 == 0 {
                keys.expire(LogAge(now));
                assert_eq!(keys.live(), (now + 1).min(100_000));
                let oldest = now + 1 - keys.live();
                assert_eq!(find(&keys, oldest), Some(row(oldest, oldest)));
                assert_eq!(find(&keys, oldest.wrapping_sub(1)), None);
            }
        }
        assert!(keys.blocks.len() + keys.spare_blocks.len() <= 3);
        keys.expire(LogAge(u64::MAX));
        assert_eq!(keys.live(), 0);
    }

    #[test]
    fn later_use_of_a_key_hides_the_earlier() {
        let mut keys = IdempotencyKeyTable::new(Duration::from_nanos(10));
        keys.insert_or_replace(row(7, 1));
        keys.insert_or_replace(row(7, 5));
        assert_eq!(find(&keys, 7), Some(row(7, 5)));
        keys.expire(LogAge(12));
        assert_eq!(find(&keys, 7), Some(row(7, 5)));
    }
}
