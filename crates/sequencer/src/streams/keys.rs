//! The live idempotency keys, oldest first. The log's age never goes back, so keys expire from the
//! front, and any number of them expires with one move of a cursor.

use std::collections::{TryReserveError, VecDeque};
use std::time::Duration;

use embarcadero_protocol::{Age, Fingerprint, GlobalSeq, Key, Original, StreamId};
use serde::{Deserialize, Serialize};

use super::finder::{Finder, Tag};

/// The number of rows in one allocation.
const BLOCK: u64 = 1 << 16;
/// The bits of a row's position that the hash index stores. They are unique among the live rows.
const POSITION: u64 = (1 << 31) - 1;

/// An idempotency key, with the result of the first batch that used it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(Rust, packed(4))]
#[allow(missing_docs, reason = "they are those of its batch")]
pub struct KeyRow {
    pub stream: StreamId,
    pub key: Key,
    pub fingerprint: Fingerprint,
    pub original: Original,
    pub age: Age,
}

const _: () = assert!(size_of::<KeyRow>() == 52);

/// The live idempotency keys of all streams.
pub struct Keys {
    ttl: Duration,
    /// The rows. The first block holds position `oldest`, or will hold it once that row is added.
    blocks: VecDeque<Vec<KeyRow>>,
    /// A stack with the most recently used block on top, so that touched memory is reused first.
    spares: Vec<Vec<KeyRow>>,
    /// The position of the oldest live row. A position counts all rows that were ever added.
    oldest: u64,
    next: u64,
    finder: Finder,
    /// The entry of the newest key that has expired.
    expired_through: GlobalSeq,
}

impl Keys {
    /// Creates an empty table whose keys live for `ttl`.
    pub fn new(ttl: Duration) -> Self {
        Self {
            ttl,
            blocks: VecDeque::new(),
            spares: Vec::new(),
            oldest: 0,
            next: 0,
            finder: Finder::default(),
            expired_through: GlobalSeq(0),
        }
    }

    /// Reserves address space for `keys` live keys.
    pub fn reserve(&mut self, keys: usize) -> Result<(), TryReserveError> {
        let blocks = keys.div_ceil(BLOCK as usize) + 1;
        self.blocks.try_reserve(blocks)?;
        self.spares.try_reserve(blocks + self.blocks.len())?;
        while self.blocks.len() + self.spares.len() < blocks {
            let mut block = Vec::new();
            block.try_reserve_exact(BLOCK as usize)?;
            self.spares.insert(0, block);
        }
        self.finder.reserve(keys)
    }

    /// The number of live keys.
    #[inline]
    pub fn live(&self) -> u64 {
        self.next - self.oldest
    }

    /// The live row that has `older` live rows before it.
    #[inline]
    fn row(&self, older: u64) -> &KeyRow {
        let at = self.oldest % BLOCK + older;
        &self.blocks[(at / BLOCK) as usize][(at % BLOCK) as usize]
    }

    /// The live rows, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = KeyRow> {
        (0..self.live()).map(|older| *self.row(older))
    }

    /// Removes the keys that have expired by `now`.
    #[inline]
    pub fn expire(&mut self, now: Age) {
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
    fn expire_while(&mut self, has_expired: impl Fn(&KeyRow) -> bool) {
        let is_expired = |older| older < self.live() && has_expired(self.row(older));
        if is_expired(0) {
            // An exponential search, because usually only a few keys have expired.
            let (mut last, mut step) = (0, 1);
            while is_expired(last + step) {
                (last, step) = (last + step, 2 * step);
            }
            while step > 1 {
                step /= 2;
                last += step * u64::from(is_expired(last + step));
            }
            self.expired_through = self.row(last).original.entry;
            self.forget(last + 1);
        }
    }

    /// Removes the `count` oldest keys.
    pub fn forget(&mut self, count: u64) {
        for _ in 0..(self.oldest % BLOCK + count) / BLOCK {
            self.spares.extend(self.blocks.pop_front());
        }
        self.oldest += count;
    }

    /// The hash that [`find`](Self::find) and [`insert`](Self::insert) need for a key.
    #[inline]
    pub fn tag(&self, stream: StreamId, key: &Key) -> Tag {
        self.finder.tag(stream.0, &key.0)
    }

    /// Loads the first memory that [`find`](Self::find) reads into the cache.
    #[inline]
    pub fn touch(&self, tag: Tag) {
        self.finder.touch(tag);
    }

    #[inline]
    fn at(&self, position: u32) -> Option<&KeyRow> {
        let older = u64::from(position).wrapping_sub(self.oldest) & POSITION;
        (older < self.live()).then(|| self.row(older))
    }

    #[inline]
    fn position(&self, tag: Tag, stream: StreamId, key: &Key) -> Option<u32> {
        self.finder.find(tag, |it| {
            self.at(it)
                .is_some_and(|row| row.key == *key && row.stream == stream)
        })
    }

    /// The row of a live key.
    #[inline]
    pub fn find(&self, tag: Tag, stream: StreamId, key: &Key) -> Option<&KeyRow> {
        self.at(self.position(tag, stream, key)?)
    }

    /// Adds a key, which must not be live.
    #[inline]
    pub fn insert(&mut self, tag: Tag, row: KeyRow) {
        if self.next.is_multiple_of(BLOCK) {
            let mut block = self
                .spares
                .pop()
                .unwrap_or_else(|| Vec::with_capacity(BLOCK as usize));
            block.clear();
            self.blocks.push_back(block);
        }
        self.blocks
            .back_mut()
            .expect("there is one for each position")
            .push(row);
        let (oldest, live) = (self.oldest, self.live());
        let is_live = |position| u64::from(position).wrapping_sub(oldest) & POSITION < live;
        self.finder
            .insert(tag, (self.next & POSITION) as u32, is_live);
        self.next += 1;
    }

    /// Adds a key while the log is replayed. An earlier use of the key may still be live here, if
    /// that use had expired under a shorter `keys.ttl`.
    pub fn recall(&mut self, row: KeyRow) {
        let tag = self.tag(row.stream, &row.key);
        if let Some(earlier) = self.position(tag, row.stream, &row.key) {
            self.finder.remove(tag, earlier);
        }
        self.insert(tag, row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use embarcadero_protocol::StreamSeq;

    fn row(key: u64, time: u64) -> KeyRow {
        let original = Original {
            entry: GlobalSeq(time),
            first: StreamSeq(time),
        };
        let (stream, key) = (StreamId(1), u128::from(key).into());
        KeyRow {
            stream,
            key,
            fingerprint: Fingerprint::default(),
            original,
            age: Age(time),
        }
    }

    fn find(keys: &Keys, key: u64) -> Option<KeyRow> {
        let KeyRow { stream, key, .. } = row(key, 0);
        keys.find(keys.tag(stream, &key), stream, &key).copied()
    }

    #[test]
    fn key_lives_for_exactly_its_ttl_across_blocks_and_the_wrap_of_positions() {
        let start = POSITION + 1 - 2 * BLOCK;
        let mut keys = Keys {
            oldest: start,
            next: start,
            ..Keys::new(Duration::from_nanos(100_000))
        };
        for now in 0..400_000 {
            keys.recall(row(now, now));
            if now % 997 == 0 {
                keys.expire(Age(now));
                assert_eq!(keys.live(), (now + 1).min(100_000));
                let oldest = now + 1 - keys.live();
                assert_eq!(find(&keys, oldest), Some(row(oldest, oldest)));
                assert_eq!(find(&keys, oldest.wrapping_sub(1)), None);
            }
        }
        assert!(keys.blocks.len() + keys.spares.len() <= 3);
        keys.expire(Age(u64::MAX));
        assert_eq!(keys.live(), 0);
    }

    #[test]
    fn later_use_of_a_key_hides_the_earlier() {
        let mut keys = Keys::new(Duration::from_nanos(10));
        [row(7, 1), row(7, 5)]
            .into_iter()
            .for_each(|it| keys.recall(it));
        assert_eq!(find(&keys, 7), Some(row(7, 5)));
        keys.expire(Age(12));
        assert_eq!(find(&keys, 7), Some(row(7, 5)));
    }
}
