//! The last record of each record key, among the records that compaction has not seen yet.

use std::collections::HashMap;

use embarcadero_protocol::{Error, Result, StreamId};
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// A bucket has a hash, a record's number and a control byte. While the table doubles, the old
/// table takes half as much again.
const PEAK_BYTES_PER_BUCKET: u64 = (16 + 8 + 1) * 3 / 2 + 1;

/// Keys are known by 128-bit hashes. The seed is random, so nobody can choose two keys that
/// collide.
pub struct LatestByRecordKey {
    last_records: HashMap<[u64; 2], u64>,
    max_keys: usize,
    seed: u64,
}

impl LatestByRecordKey {
    pub fn new(memory: u64) -> Result<Self> {
        let buckets = 1_usize << (memory / PEAK_BYTES_PER_BUCKET).max(16).ilog2();
        Ok(Self {
            last_records: HashMap::new(),
            // The table doubles at seven eighths, which leaves room for the rest of a batch.
            max_keys: buckets / 4 * 3,
            seed: getrandom::u64().map_err(Error::system("choose a seed for hashing keys"))?,
        })
    }

    fn hash(&self, stream: StreamId, key: &[u8]) -> [u64; 2] {
        let hash = xxh3_128_with_seed(key, self.seed);
        [hash as u64 ^ u64::from(stream.0), (hash >> 64) as u64]
    }

    /// True if no further batch should be added.
    pub fn is_full(&self) -> bool {
        self.last_records.len() >= self.max_keys
    }

    /// A stream's records must be added in order.
    pub fn insert(&mut self, stream: StreamId, key: &[u8], record: u64) {
        self.last_records.insert(self.hash(stream, key), record);
    }

    pub fn is_superseded(&self, stream: StreamId, key: &[u8], record: u64) -> bool {
        let last = self.last_records.get(&self.hash(stream, key));
        last.is_some_and(|&last| last > record)
    }
}
