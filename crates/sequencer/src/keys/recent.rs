//! The idempotency keys in memory, in the order of the log. Keys leave only from the front, so one
//! move of a cursor removes any number of them.

use std::collections::{TryReserveError, VecDeque};

use embarcadero_protocol::{GlobalSeq, Key, StreamId};

use super::{IdempotencyKeyRow, KeyExpiry};
use crate::streams::{HashIndex, HashIndexKey};

/// The number of rows in one allocation.
const BLOCK_ROWS: u64 = 1 << 16;
/// The bits of a row's position that the hash index stores. They are unique among the rows.
const POSITION_MASK: u64 = (1 << 31) - 1;

/// A queue of keys with a hash index.
#[derive(Default)]
pub(super) struct RecentKeys {
    /// The rows. The first block holds position `oldest`, or will hold it once that row is added.
    blocks: VecDeque<Vec<IdempotencyKeyRow>>,
    /// A stack with the most recently used block on top, so that touched memory is reused first.
    spare_blocks: Vec<Vec<IdempotencyKeyRow>>,
    /// The position of the oldest row. A position counts all rows that were ever added.
    oldest: u64,
    /// The position that the next row will get.
    next: u64,
    /// The position after the last row with a fixed lifetime. Later rows expire in their order.
    end_of_fixed: u64,
    index: HashIndex,
}

impl RecentKeys {
    /// The most rows that expire in one call, unless they are known to expire in their order.
    const MAX_SINGLE_EXPIRIES: u64 = 256;

    /// Reserves address space for `keys` keys.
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

    #[inline]
    pub fn len(&self) -> u64 {
        self.next - self.oldest
    }

    #[inline]
    pub fn has_fixed_lifetimes(&self) -> bool {
        self.end_of_fixed > self.oldest
    }

    /// The row that has `older` rows before it.
    #[inline]
    fn row(&self, older: u64) -> &IdempotencyKeyRow {
        let at = self.oldest % BLOCK_ROWS + older;
        &self.blocks[(at / BLOCK_ROWS) as usize][(at % BLOCK_ROWS) as usize]
    }

    /// The rows, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = IdempotencyKeyRow> {
        (0..self.len()).map(|older| *self.row(older))
    }

    /// Removes expired rows from the front, and returns true if there were any.
    #[inline]
    pub fn remove_expired(&mut self, expiry: KeyExpiry) -> bool {
        let has_expired = |row: &IdempotencyKeyRow| row.lifetime.has_ended(expiry);
        let count = if !self.has_fixed_lifetimes() {
            self.count_leading(has_expired)
        } else {
            let oldest = self.iter().take(Self::MAX_SINGLE_EXPIRIES as usize);
            oldest.take_while(has_expired).count() as u64
        };
        self.remove_oldest(count);
        count > 0
    }

    /// Removes the keys of the entries up to `last`.
    #[inline]
    pub fn remove_through(&mut self, last: GlobalSeq) {
        self.remove_oldest(self.count_leading(|row| { row.original.entry } <= last));
    }

    /// The number of rows for which `is_early` is true. Those must all come before the others.
    #[inline]
    fn count_leading(&self, is_early: impl Fn(&IdempotencyKeyRow) -> bool) -> u64 {
        let is_early = |older| older < self.len() && is_early(self.row(older));
        if !is_early(0) {
            return 0;
        }
        // An exponential search, because usually there are only a few.
        let mut last = 0;
        let mut step = 1;
        while is_early(last + step) {
            last += step;
            step *= 2;
        }
        while step > 1 {
            step /= 2;
            last += step * u64::from(is_early(last + step));
        }
        last + 1
    }

    #[inline]
    fn remove_oldest(&mut self, count: u64) {
        for _ in 0..(self.oldest % BLOCK_ROWS + count) / BLOCK_ROWS {
            if let Some(block) = self.blocks.pop_front() {
                self.spare_blocks.push(block);
            }
        }
        self.oldest += count;
    }

    /// Removes the rows for which `is_kept` is false. This takes time for every row.
    pub fn retain(&mut self, is_kept: impl Fn(&IdempotencyKeyRow) -> bool) {
        for _ in 0..self.len() {
            let row = *self.row(0);
            let hash = self.hash(row.stream, &row.key);
            let is_hidden = self.find(hash, row.stream, &row.key) != Some(&row);
            self.remove_oldest(1);
            if is_kept(&row) && !is_hidden {
                self.insert(hash, row);
            }
        }
    }

    #[inline]
    pub fn hash(&self, stream: StreamId, key: &Key) -> HashIndexKey {
        self.index.hash(stream.0, &key.0)
    }

    #[inline]
    pub fn prefetch(&self, hash: HashIndexKey) {
        self.index.prefetch(hash);
    }

    #[inline]
    fn row_at(&self, position: u32) -> Option<&IdempotencyKeyRow> {
        let older = u64::from(position).wrapping_sub(self.oldest) & POSITION_MASK;
        (older < self.len()).then(|| self.row(older))
    }

    #[inline]
    fn position(&self, hash: HashIndexKey, stream: StreamId, key: &Key) -> Option<u32> {
        self.index.find(hash, |position| {
            self.row_at(position)
                .is_some_and(|row| row.key == *key && row.stream == stream)
        })
    }

    #[inline]
    pub fn find(
        &self,
        hash: HashIndexKey,
        stream: StreamId,
        key: &Key,
    ) -> Option<&IdempotencyKeyRow> {
        self.row_at(self.position(hash, stream, key)?)
    }

    /// Takes a key's row out of the index. The row stays in the queue.
    #[inline]
    pub fn hide(&mut self, hash: HashIndexKey, stream: StreamId, key: &Key) {
        if let Some(position) = self.position(hash, stream, key) {
            self.index.remove(hash, position);
        }
    }

    /// Adds a key that [`find`](Self::find) does not find.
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
        let len = self.len();
        let is_kept = |position| u64::from(position).wrapping_sub(oldest) & POSITION_MASK < len;
        self.index
            .insert(hash, (self.next & POSITION_MASK) as u32, is_kept);
        self.next += 1;
        if row.lifetime.fixed_end().is_some() {
            self.end_of_fixed = self.next;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use embarcadero_protocol::{BatchContentHash, FirstAppendOfKey, LogAge, StreamSeq};

    use super::*;
    use crate::keys::KeyLifetime;

    fn row(number: u64, ttl: Option<u64>) -> IdempotencyKeyRow {
        let key = u128::from(number).into();
        IdempotencyKeyRow {
            stream: StreamId(1),
            key,
            fingerprint: BatchContentHash::default(),
            original: FirstAppendOfKey {
                entry: GlobalSeq(number),
                first: StreamSeq(number),
            },
            lifetime: KeyLifetime::new(&key, ttl.map(Duration::from_nanos), LogAge(number)),
        }
    }

    fn add(keys: &mut RecentKeys, row: IdempotencyKeyRow) {
        keys.insert(keys.hash(row.stream, &row.key), row);
    }

    fn has(keys: &RecentKeys, number: u64) -> bool {
        let IdempotencyKeyRow { stream, key, .. } = row(number, None);
        keys.find(keys.hash(stream, &key), stream, &key).is_some()
    }

    fn expiry(now: u64, ttl: u64) -> KeyExpiry {
        KeyExpiry {
            now: LogAge(now),
            appended_before: LogAge((now + 1).saturating_sub(ttl)),
        }
    }

    #[test]
    fn key_lives_for_exactly_its_ttl_across_blocks_and_the_wrap_of_positions() {
        let start = POSITION_MASK + 1 - 2 * BLOCK_ROWS;
        let mut keys = RecentKeys {
            oldest: start,
            next: start,
            ..RecentKeys::default()
        };
        for now in 0..400_000 {
            add(&mut keys, row(now, None));
            if now % 997 == 0 {
                keys.remove_expired(expiry(now, 100_000));
                assert_eq!(keys.len(), (now + 1).min(100_000));
                let oldest = now + 1 - keys.len();
                assert!(has(&keys, oldest) && !has(&keys, oldest.wrapping_sub(1)));
            }
        }
        assert!(keys.blocks.len() + keys.spare_blocks.len() <= 3);
    }

    #[test]
    fn key_with_a_long_lifetime_does_not_go_with_its_neighbours() {
        for long_lived in 0..20 {
            let mut keys = RecentKeys::default();
            for number in 0..20 {
                add(
                    &mut keys,
                    row(number, (number == long_lived).then_some(1000)),
                );
            }
            keys.remove_expired(expiry(100, 10));
            assert_eq!(keys.len(), 20 - long_lived);
            assert!(has(&keys, long_lived));
        }
    }
}
