//! The idempotency keys of the entries before the snapshot, in files that the snapshot lists.
//!
//! | file | job |
//! | --- | --- |
//! | `file.rs` | the format of a key file, which is written once and kept twice |
//! | `builder.rs` | moves the keys of a snapshot that is being built into files |
//! | `filter.rs` | finds, in memory, the files that may have a key |
//! | `store.rs` | keeps the filter up to date, and gives the sequencer its view of the files |

mod builder;
mod file;
mod filter;
mod store;

pub(crate) use builder::KeyFileBuilder;
use embarcadero_protocol::{GlobalSeq, Key, StreamId};
pub(crate) use file::KeyFileMetaV1;
pub use file::{IntactKeyFile, KeyFileMeta};
use serde::{Deserialize, Serialize};
pub use store::KeyStore;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The hashes of keys are divided into this many partitions, by their top bits. The filter is built
/// one partition at a time, so that it is never in memory twice.
const PARTITIONS: usize = 8;

/// The key files of one snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KeyFileSet {
    hasher: KeyHasher,
    /// The files have the live keys of the entries up to this one. It is zero in a snapshot of
    /// release 0.1, whose keys are all loaded into memory.
    through: GlobalSeq,
    pub files: Vec<KeyFileMeta>,
}

impl KeyFileSet {
    pub(crate) fn from_v1(files: Vec<KeyFileMetaV1>) -> Self {
        Self {
            files: files.into_iter().map(KeyFileMeta::from).collect(),
            ..Self::default()
        }
    }

    /// The files of version 1, oldest first. No filter covers them.
    pub(crate) fn unsorted_files(&self) -> impl Iterator<Item = &KeyFileMeta> {
        self.files.iter().filter(|file| !file.is_sorted())
    }
}

/// Hashes keys with a random seed, so that no client can choose keys that collide.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct KeyHasher {
    #[serde(with = "postcard::fixint::le")]
    seed: u64,
}

impl KeyHasher {
    #[inline]
    fn hash(self, stream: StreamId, key: &Key) -> u64 {
        let seed = self.seed ^ u64::from(stream.0).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        xxh3_64_with_seed(&key.0, seed)
    }
}

#[inline]
fn partition_of(hash: u64) -> usize {
    (hash >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// Maps hashes evenly to the numbers below `count`, and keeps their order.
#[inline]
fn scale(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}
