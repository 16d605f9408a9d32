//! One file of idempotency keys. It outlives the entries that could rebuild it, and so is kept
//! twice.
//!
//! A file of version 2 is *sorted* by its keys' hashes. It consists of sections, each of which ends
//! with a CRC32C of the file's id, the section's offset and the section's other bytes:
//!
//! 1. The header: the magic, the version, and the number of keys in each partition.
//! 2. For each partition, its keys' hashes. The filter is built from these alone.
//! 3. The rows, in blocks of [`BLOCK_ROWS`].
//!
//! Release 0.1 wrote version 1, which is one `postcard` value with the rows in the order of the
//! log.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::{
    BatchContentHash, Error, FirstAppendOfKey, GlobalSeq, Key, LogAge, Result, StreamId, StreamSeq,
    crc32c, crc32c_append,
};
use embarcadero_sequencer::keys::{IdempotencyKeyRow, KeyLifetime};
use serde::{Deserialize, Serialize};

use super::{KeyHasher, PARTITIONS, partition_of, scale};
use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{Disk, DiskFile, damaged, damaged_at};

const MAGIC: [u8; 8] = *b"EMBRCKEY";
const FORMAT_V1: VersionedFileCodec = VersionedFileCodec::new(MAGIC);
const SORTED_VERSION: u32 = 2;
const CHECKSUM_LEN: usize = 4;
const HEADER_LEN: usize = MAGIC.len() + 4 + 4 * PARTITIONS;
const HASH_LEN: usize = 8;
const ROW_LEN: usize = 52;
const BLOCK_ROWS: usize = 64;

/// Describes a key file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KeyFileMeta {
    /// The first and the last entry that have a key in the file.
    pub first: GlobalSeq,
    pub last: GlobalSeq,
    /// A random number, or zero for a file of version 1, of which the other fields say nothing.
    #[serde(with = "postcard::fixint::le")]
    pub(super) id: u64,
    pub(super) rows: u32,
    /// The lifetime that ends last. All of a file's lifetimes are of one kind.
    pub(super) lifetime: KeyLifetime,
    /// Most of the keys were of streams that still existed at this entry.
    pub(super) checked_at: GlobalSeq,
}

/// A [`KeyFileMeta`] as snapshots of version 3 store it.
#[derive(Deserialize)]
pub(crate) struct KeyFileMetaV1 {
    first: GlobalSeq,
    last: GlobalSeq,
    _age: LogAge,
}

impl From<KeyFileMetaV1> for KeyFileMeta {
    fn from(old: KeyFileMetaV1) -> Self {
        Self {
            first: old.first,
            last: old.last,
            id: 0,
            rows: 0,
            lifetime: KeyLifetime::default(),
            checked_at: GlobalSeq(0),
        }
    }
}

impl PartialEq for KeyFileMeta {
    fn eq(&self, other: &Self) -> bool {
        (self.id, self.first, self.last) == (other.id, other.first, other.last)
    }
}

/// The contents of a key file of which at least one copy is good.
pub struct IntactKeyFile {
    pub bytes: Vec<u8>,
    pub rows: Vec<IdempotencyKeyRow>,
    /// The name of the other copy, and why it is unusable, if it is.
    pub bad_copy: Option<(String, Error)>,
}

impl KeyFileMeta {
    /// The name of every key file begins with this.
    pub(crate) const PREFIX: &str = "keys-";
    /// The most keys in one file.
    pub(super) const MAX_ROWS: usize = 1 << 16;

    /// Whether a file name has the form of a key file's.
    pub(crate) fn is_name(name: &str) -> bool {
        name.strip_prefix(Self::PREFIX)
            .is_some_and(|rest| rest.len() < 72 && rest.chars().all(|c| "0123456789-.".contains(c)))
    }

    /// Puts first the files that the next snapshots are likeliest to remove, which a copy of the
    /// log must take first. Small files get merged. Then the two kinds of lifetime take turns, each
    /// with the file that expires next.
    pub fn sort_for_copy(files: &mut Vec<Self>) {
        files.sort_by_key(|file| file.lifetime);
        let (mut fixed, mut others) = (0, 0);
        let mut ranked = Vec::new();
        for file in files.drain(..) {
            let rank = if file.lifetime.fixed_end().is_some() {
                &mut fixed
            } else {
                &mut others
            };
            *rank += 1;
            let is_large = 2 * file.rows as usize >= Self::MAX_ROWS;
            ranked.push(((is_large, *rank), file));
        }
        ranked.sort_by_key(|(order, _)| *order);
        files.extend(ranked.into_iter().map(|(_, file)| file));
    }

    pub(super) fn is_sorted(&self) -> bool {
        self.id != 0
    }

    /// The file names of the two copies.
    pub fn names(&self) -> [String; 2] {
        let mut stem = format!("{}{}-{}", Self::PREFIX, self.first, self.last);
        if self.is_sorted() {
            stem = format!("{stem}-{}", self.id);
        }
        [1, 2].map(|copy| format!("{stem}.{copy}"))
    }

    /// Writes a new file. There must be at least one row, and all lifetimes must be of one kind.
    pub(super) fn create(
        disk: &dyn Disk,
        hasher: KeyHasher,
        rows: &[IdempotencyKeyRow],
        checked_at: GlobalSeq,
    ) -> Result<Self> {
        let hash_of = |row: &IdempotencyKeyRow| hasher.hash(row.stream, &row.key);
        let mut order: Vec<(u64, u32)> = rows.iter().map(hash_of).zip(0..).collect();
        order.sort_unstable_by_key(|&(hash, _)| hash);
        let entries = || rows.iter().map(|row| row.original.entry);
        let id = getrandom::u64().map_err(Error::system("choose a random file name"))?;
        let meta = Self {
            first: entries().min().expect("a key file has a row"),
            last: entries().max().expect("a key file has a row"),
            id: id.max(1),
            rows: rows.len() as u32,
            lifetime: rows
                .iter()
                .map(|row| row.lifetime)
                .max()
                .unwrap_or_default(),
            checked_at,
        };
        meta.write(disk, &meta.encode(rows, &order))?;
        Ok(meta)
    }

    /// `order` has each row's hash and index, sorted by the hashes.
    fn encode(&self, rows: &[IdempotencyKeyRow], order: &[(u64, u32)]) -> Vec<u8> {
        let partitions: [Range<usize>; PARTITIONS] = std::array::from_fn(|partition| {
            order.partition_point(|&(hash, _)| partition_of(hash) < partition)
                ..order.partition_point(|&(hash, _)| partition_of(hash) <= partition)
        });
        let mut bytes = Vec::with_capacity(4096 + rows.len() * (HASH_LEN + ROW_LEN + 1));
        bytes.extend_from_slice(&MAGIC);
        bytes.extend_from_slice(&SORTED_VERSION.to_le_bytes());
        for partition in &partitions {
            bytes.extend_from_slice(&(partition.len() as u32).to_le_bytes());
        }
        self.end_section(&mut bytes, 0);
        for partition in partitions {
            let start = bytes.len();
            for (hash, _) in &order[partition] {
                bytes.extend_from_slice(&hash.to_le_bytes());
            }
            self.end_section(&mut bytes, start);
        }
        for block in order.chunks(BLOCK_ROWS) {
            let start = bytes.len();
            for &(_, index) in block {
                encode_row(&rows[index as usize], &mut bytes);
            }
            self.end_section(&mut bytes, start);
        }
        bytes
    }

    fn end_section(&self, bytes: &mut Vec<u8>, start: usize) {
        let checksum = self.checksum(start, &bytes[start..]);
        bytes.extend_from_slice(&checksum);
    }

    fn checksum(&self, offset: usize, section: &[u8]) -> [u8; CHECKSUM_LEN] {
        let place = crc32c(
            [self.id, offset as u64]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        crc32c_append(place, section).to_le_bytes()
    }

    /// Writes both copies. Their names are durable once the directory is synced, which is the first
    /// step of writing a snapshot.
    pub fn write(&self, disk: &dyn Disk, bytes: &[u8]) -> Result<()> {
        // Retention waits for the snapshot, so the files may use the reserve of a full disk.
        disk.with_reserve(2 * bytes.len() as u64, &mut || {
            for name in self.names() {
                disk.write(&name, bytes)?;
            }
            Ok(())
        })
    }

    /// Replaces a file that is lost by one without keys.
    pub fn write_empty(&self, disk: &dyn Disk) -> Result<()> {
        if self.is_sorted() {
            self.write(disk, &self.encode(&[], &[]))
        } else {
            self.write(disk, &FORMAT_V1.encode(&Vec::<IdempotencyKeyRow>::new()))
        }
    }

    /// Reads and checks all of both copies, and fails if neither is usable.
    pub fn read(&self, disk: &dyn Disk) -> Result<IntactKeyFile> {
        let read_copy = |name: String| self.read_copy(disk, &name).map_err(|error| (name, error));
        match self.names().map(read_copy) {
            [Ok(file), other] | [other, Ok(file)] => Ok(IntactKeyFile {
                bad_copy: other.err(),
                ..file
            }),
            [Err((_, error)), Err(_)] => Err(both_copies_unusable(error)),
        }
    }

    fn read_copy(&self, disk: &dyn Disk, name: &str) -> Result<IntactKeyFile> {
        let path = disk.path(name);
        let bytes = disk.read(name)?.ok_or_else(|| missing(&path))?;
        let mut rows = Vec::new();
        if self.is_sorted() {
            let copy = SortedCopy::new(self, path, CopySource::Memory(&bytes))?;
            for partition in 0..PARTITIONS {
                copy.hashes(partition)?;
            }
            for block in 0..copy.block_count() {
                rows.extend(copy.block(block)?);
            }
        } else {
            rows = FORMAT_V1.decode(&path, bytes.clone(), |_, it| postcard::from_bytes(it))?;
        }
        Ok(IntactKeyFile {
            bytes,
            rows,
            bad_copy: None,
        })
    }

    /// The hashes of the keys in one partition, in ascending order.
    pub(super) fn hashes(&self, disk: &dyn Disk, partition: usize) -> Result<Vec<u64>> {
        self.with_either_copy(disk, |copy| copy.hashes(partition))
    }

    /// Finds the latest use of a key.
    pub(super) fn find(
        &self,
        disk: &dyn Disk,
        hasher: KeyHasher,
        stream: StreamId,
        key: &Key,
    ) -> Result<Option<IdempotencyKeyRow>> {
        self.with_either_copy(disk, |copy| copy.find(hasher, stream, key))
    }

    fn with_either_copy<T>(
        &self,
        disk: &dyn Disk,
        read: impl Fn(&SortedCopy) -> Result<T>,
    ) -> Result<T> {
        let read_copy = |name: &str| {
            let path = disk.path(name);
            let file = disk.find(name)?.ok_or_else(|| missing(&path))?;
            read(&SortedCopy::new(self, path, CopySource::File(file))?)
        };
        let [first, second] = self.names();
        read_copy(&first).or_else(|_| read_copy(&second).map_err(both_copies_unusable))
    }
}

enum CopySource<'a> {
    File(Arc<dyn DiskFile>),
    Memory(&'a [u8]),
}

/// One copy of a sorted file, whose header has been read.
struct SortedCopy<'a> {
    meta: &'a KeyFileMeta,
    path: PathBuf,
    source: CopySource<'a>,
    /// The number of keys in each partition. A repair may have left fewer than `meta` says.
    counts: [usize; PARTITIONS],
}

impl<'a> SortedCopy<'a> {
    fn new(meta: &'a KeyFileMeta, path: PathBuf, source: CopySource<'a>) -> Result<Self> {
        let mut copy = Self {
            meta,
            path,
            source,
            counts: [0; PARTITIONS],
        };
        let header = copy.section(0, HEADER_LEN)?;
        let (counts, _) = header[HEADER_LEN - 4 * PARTITIONS..].as_chunks();
        copy.counts = std::array::from_fn(|at| u32::from_le_bytes(counts[at]) as usize);
        if copy.row_count() > meta.rows as usize {
            return Err(damaged_at(&copy.path, 0, "the file has too many keys"));
        }
        Ok(copy)
    }

    /// Reads and checks the section that has `len` bytes before its checksum.
    fn section(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let damaged = |why: &dyn std::fmt::Display| damaged_at(&self.path, offset as u64, why);
        let mut bytes = vec![0; len + CHECKSUM_LEN];
        let is_whole = match &self.source {
            CopySource::File(file) => {
                let read = file.read(offset as u64, &mut bytes);
                read.map_err(|why| damaged(&why))? == bytes.len()
            }
            CopySource::Memory(all) => {
                let section = all.get(offset..offset + bytes.len());
                section.map(|it| bytes.copy_from_slice(it)).is_some()
            }
        };
        if !is_whole || bytes[len..] != self.meta.checksum(offset, &bytes[..len]) {
            return Err(damaged(&"a section fails its checksum"));
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    fn row_count(&self) -> usize {
        self.counts.iter().sum()
    }

    fn block_count(&self) -> usize {
        self.row_count().div_ceil(BLOCK_ROWS)
    }

    /// The offset of a partition's hashes. The rows follow the last partition.
    fn hashes_offset(&self, partition: usize) -> usize {
        let earlier_keys: usize = self.counts[..partition].iter().sum();
        HEADER_LEN + earlier_keys * HASH_LEN + (1 + partition) * CHECKSUM_LEN
    }

    fn hashes(&self, partition: usize) -> Result<Vec<u64>> {
        let len = self.counts[partition] * HASH_LEN;
        let bytes = self.section(self.hashes_offset(partition), len)?;
        let (hashes, _) = bytes.as_chunks();
        Ok(hashes.iter().copied().map(u64::from_le_bytes).collect())
    }

    fn block(&self, block: usize) -> Result<Vec<IdempotencyKeyRow>> {
        let offset = self.hashes_offset(PARTITIONS) + block * (BLOCK_ROWS * ROW_LEN + CHECKSUM_LEN);
        let rows = BLOCK_ROWS.min(self.row_count() - block * BLOCK_ROWS);
        let bytes = self.section(offset, rows * ROW_LEN)?;
        Ok(bytes.as_chunks().0.iter().map(decode_row).collect())
    }

    /// Hashes are spread evenly, so the search starts where the hash should be, and is usually
    /// within two blocks of it.
    fn find(
        &self,
        hasher: KeyHasher,
        stream: StreamId,
        key: &Key,
    ) -> Result<Option<IdempotencyKeyRow>> {
        if self.row_count() == 0 {
            return Ok(None);
        }
        let wanted = hasher.hash(stream, key);
        let mut found = Vec::new();
        // Returns the block's lowest and highest hash.
        let mut search_block = |block| -> Result<(u64, u64)> {
            let rows = self.block(block)?;
            found.extend(
                rows.iter()
                    .filter(|row| row.key == *key && row.stream == stream),
            );
            let hash_of = |row: &IdempotencyKeyRow| hasher.hash(row.stream, &row.key);
            Ok((hash_of(&rows[0]), hash_of(&rows[rows.len() - 1])))
        };
        let start = scale(wanted, self.row_count()) / BLOCK_ROWS;
        let (mut lowest, mut highest) = search_block(start)?;
        for block in (0..start).rev() {
            if lowest < wanted {
                break;
            }
            (lowest, _) = search_block(block)?;
        }
        for block in start + 1..self.block_count() {
            if highest > wanted {
                break;
            }
            (_, highest) = search_block(block)?;
        }
        Ok(latest_use(found))
    }
}

/// Of several uses of one key, only the latest can be live.
pub(super) fn latest_use(rows: Vec<IdempotencyKeyRow>) -> Option<IdempotencyKeyRow> {
    rows.into_iter().max_by_key(|row| row.original.entry)
}

fn encode_row(row: &IdempotencyKeyRow, out: &mut Vec<u8>) {
    let FirstAppendOfKey { entry, first } = row.original;
    out.extend_from_slice(&row.key.0);
    out.extend_from_slice(&row.fingerprint.0);
    let numbers = [entry.0, first.0, row.lifetime.0];
    out.extend_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
    out.extend_from_slice(&row.stream.0.to_le_bytes());
}

fn decode_row(bytes: &[u8; ROW_LEN]) -> IdempotencyKeyRow {
    let words: &[[u8; 8]] = bytes.as_chunks().0;
    IdempotencyKeyRow {
        key: Key(bytes.as_chunks().0[0]),
        fingerprint: BatchContentHash(words[2]),
        original: FirstAppendOfKey {
            entry: GlobalSeq(u64::from_le_bytes(words[3])),
            first: StreamSeq(u64::from_le_bytes(words[4])),
        },
        lifetime: KeyLifetime(u64::from_le_bytes(words[5])),
        stream: StreamId(u32::from_le_bytes(bytes.as_chunks().0[12])),
    }
}

fn missing(path: &std::path::Path) -> Error {
    damaged(format!("{path:?} is missing"))
}

fn both_copies_unusable(error: Error) -> Error {
    error.with_consequence("the other copy is unusable too")
}
