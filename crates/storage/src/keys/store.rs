//! Keeps the filter over a server's key files, and publishes the sequencer's view of both.

use std::collections::HashSet;
use std::sync::Arc;

use embarcadero_protocol::{GlobalSeq, Key, Result, StreamId};
use embarcadero_sequencer::keys::{IdempotencyKeyRow, KeyExpiry, SharedStoredKeys, StoredKeys};

use super::file::latest_use;
use super::filter::{FilterPartition, SPARE_SLOTS, tag_of};
use super::{KeyFileMeta, KeyFileSet, KeyHasher, PARTITIONS, partition_of};
use crate::journal::{Disk, ignore_disk_full};
use crate::progress;

/// A partition is built again when this share of its slots has been used.
const FULL_PERCENT: usize = 84;
/// It is also built again when its live keys fill less than this share.
const SPARSE_PERCENT: usize = 56;
/// Only one partition is built for each snapshot, unless others have used this share.
const OVERFULL_PERCENT: usize = 93;

/// The files and the filter at one time.
struct StoredKeysView {
    disk: Arc<dyn Disk>,
    hasher: KeyHasher,
    through: GlobalSeq,
    files: Vec<KeyFileMeta>,
    /// Empty if there are no files.
    partitions: Vec<Arc<FilterPartition>>,
}

impl StoredKeysView {
    #[inline]
    fn search(&self, stream: StreamId, key: &Key, on_tag: impl FnMut(u32)) {
        if !self.partitions.is_empty() {
            let hash = self.hasher.hash(stream, key);
            self.partitions[partition_of(hash)].search(hash, on_tag);
        }
    }
}

impl StoredKeys for StoredKeysView {
    fn through(&self) -> GlobalSeq {
        self.through
    }

    fn prefetch(&self, stream: StreamId, key: &Key) {
        if !self.partitions.is_empty() {
            let hash = self.hasher.hash(stream, key);
            self.partitions[partition_of(hash)].prefetch(hash);
        }
    }

    fn may_contain(&self, stream: StreamId, key: &Key) -> bool {
        let mut is_found = false;
        self.search(stream, key, |_| is_found = true);
        is_found
    }

    fn find(&self, stream: StreamId, key: &Key) -> Result<Option<IdempotencyKeyRow>> {
        let mut tags = Vec::new();
        self.search(stream, key, |tag| tags.push(tag));
        let mut rows = Vec::new();
        for file in self.files.iter().filter(|it| tags.contains(&tag_of(it))) {
            rows.extend(file.find(&*self.disk, self.hasher, stream, key)?);
        }
        Ok(latest_use(rows))
    }

    fn count(&self, expiry: KeyExpiry) -> u64 {
        let live = self
            .files
            .iter()
            .filter(|it| !it.lifetime.has_ended(expiry));
        live.map(|file| u64::from(file.rows)).sum()
    }
}

/// A partition of the filter, and the number of slots that it has used.
struct FilledPartition {
    filter: Arc<FilterPartition>,
    used: usize,
}

/// The key files that a server's sequencer relies on. The snapshot agent owns the store.
pub struct KeyStore {
    disk: Arc<dyn Disk>,
    shared: Arc<SharedStoredKeys>,
    /// False on a follower, which decides nothing.
    needs_filter: bool,
    /// The files of the last snapshot that has been adopted.
    adopted: KeyFileSet,
    /// The further files that some partitions refer to, while a snapshot is being adopted.
    incoming: Vec<KeyFileMeta>,
    /// Empty if there are no files.
    partitions: Vec<FilledPartition>,
    /// Replaced views that the sequencer may still hold. They are freed here, off its thread.
    retired: Vec<Arc<dyn StoredKeys>>,
    /// The files that existed at the start, and have not been read in full since.
    unchecked: Vec<KeyFileMeta>,
}

impl KeyStore {
    /// A store without files.
    pub fn new(disk: Arc<dyn Disk>, needs_filter: bool) -> Self {
        let view = StoredKeysView {
            disk: disk.clone(),
            hasher: KeyHasher::default(),
            through: GlobalSeq(0),
            files: Vec::new(),
            partitions: Vec::new(),
        };
        Self {
            disk,
            shared: Arc::new(SharedStoredKeys::new(Arc::new(view))),
            needs_filter,
            adopted: KeyFileSet::default(),
            incoming: Vec::new(),
            partitions: Vec::new(),
            retired: Vec::new(),
            unchecked: Vec::new(),
        }
    }

    pub fn shared(&self) -> &Arc<SharedStoredKeys> {
        &self.shared
    }

    /// Takes over the files of the snapshot that a server starts from, and reads the newest few in
    /// full. [`check_next_file`](Self::check_next_file) reads the others.
    pub(crate) fn open(&mut self, set: &KeyFileSet) -> Result<()> {
        const CHECKED_AT_START: usize = 16;
        if self.adopted.through.0 == 0 {
            let (older, newest) = set
                .files
                .split_at(set.files.len().saturating_sub(CHECKED_AT_START));
            for file in newest.iter().filter(|file| file.is_sorted()) {
                read_and_mend(file, &*self.disk)?;
            }
            self.unchecked = older.to_vec();
        }
        self.adopt(set)
    }

    /// Adds a snapshot's files to the filter, so that the sequencer can drop their keys from its
    /// memory. After an error, the sequencer goes on with the files that it had.
    pub fn adopt(&mut self, set: &KeyFileSet) -> Result<()> {
        if set.through.0 == 0 || set.through < self.adopted.through {
            return Ok(());
        }
        if set.files.is_empty() || !self.needs_filter {
            self.partitions.clear();
        } else if self.partitions.is_empty() || set.hasher != self.adopted.hasher {
            let mut partitions = Vec::new();
            for index in 0..PARTITIONS {
                progress::report("loading keys", "parts", index as u64 + 1, PARTITIONS as u64);
                partitions.push(self.build_partition(index, set)?);
            }
            self.partitions = partitions;
        } else {
            self.update_partitions(set)?;
        }
        self.adopted = set.clone();
        self.incoming.clear();
        self.publish();
        Ok(())
    }

    fn update_partitions(&mut self, set: &KeyFileSet) -> Result<()> {
        let known: HashSet<_> = self.adopted.files.iter().map(|file| file.id).collect();
        let mut added = set.files.clone();
        added.retain(|file| !known.contains(&file.id));
        self.incoming.extend(&added);
        let mut has_built = false;
        for index in 0..PARTITIONS {
            let partition = &mut self.partitions[index];
            let slots = partition.filter.slot_count();
            let used_percent = (partition.used + keys_per_partition(&added)) * 100 / slots;
            let live_percent = (keys_per_partition(&set.files) + SPARE_SLOTS) * 100 / slots;
            let is_due = used_percent >= FULL_PERCENT || live_percent < SPARSE_PERCENT;
            if used_percent >= OVERFULL_PERCENT || (is_due && !has_built) {
                self.partitions[index] = self.build_partition(index, set)?;
                self.publish();
                has_built = true;
            } else {
                partition.add_files(index, &added, &*self.disk)?;
            }
        }
        Ok(())
    }

    fn build_partition(&mut self, index: usize, set: &KeyFileSet) -> Result<FilledPartition> {
        self.free_retired_views();
        let mut partition = FilledPartition {
            filter: Arc::new(FilterPartition::for_keys(keys_per_partition(&set.files))),
            used: 0,
        };
        partition.add_files(index, &set.files, &*self.disk)?;
        Ok(partition)
    }

    fn publish(&mut self) {
        let view = StoredKeysView {
            disk: self.disk.clone(),
            hasher: self.adopted.hasher,
            through: self.adopted.through,
            files: [&self.adopted.files[..], &self.incoming].concat(),
            partitions: self.partitions.iter().map(|it| it.filter.clone()).collect(),
        };
        self.retired.push(self.shared.publish(Arc::new(view)));
    }

    pub fn free_retired_views(&mut self) {
        self.retired.retain(|view| Arc::strong_count(view) > 1);
    }

    /// Removes every key file that neither these snapshots nor the sequencer needs.
    pub fn remove_unused_files(&self, sets: &[KeyFileSet]) -> Result<()> {
        let used = sets
            .iter()
            .chain([&self.adopted])
            .flat_map(|set| &set.files);
        let kept: HashSet<_> = used
            .chain(&self.incoming)
            .flat_map(KeyFileMeta::names)
            .collect();
        for name in self.disk.names()? {
            if name.starts_with(KeyFileMeta::PREFIX) && !kept.contains(&name) {
                self.disk.discard(&name)?;
            }
        }
        Ok(())
    }

    /// Reads one more of the files that existed at the start, and mends a copy that is damaged.
    pub fn check_next_file(&mut self) -> Result<()> {
        match self.unchecked.pop() {
            Some(file) if self.adopted.files.contains(&file) => {
                read_and_mend(&file, &*self.disk).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Reads a file of version 1, whose keys must all be in memory.
    pub(crate) fn read_unsorted(&self, file: &KeyFileMeta) -> Result<Vec<IdempotencyKeyRow>> {
        read_and_mend(file, &*self.disk)
    }
}

impl FilledPartition {
    fn add_files(&mut self, index: usize, files: &[KeyFileMeta], disk: &dyn Disk) -> Result<()> {
        for file in files {
            let hashes = file.hashes(disk, index)?;
            self.used += hashes.len();
            assert!(
                self.used < self.filter.slot_count(),
                "the seeded hashes divide the keys evenly among the partitions"
            );
            self.filter.insert(&hashes, tag_of(file));
        }
        Ok(())
    }
}

fn keys_per_partition(files: &[KeyFileMeta]) -> usize {
    files.iter().map(|file| file.rows as usize).sum::<usize>() / PARTITIONS
}

fn read_and_mend(file: &KeyFileMeta, disk: &dyn Disk) -> Result<Vec<IdempotencyKeyRow>> {
    let contents = file.read(disk)?;
    if let Some((name, damage)) = contents.bad_copy {
        tracing::warn!("using the other copy of some keys: {damage}");
        ignore_disk_full(disk.write(&name, &contents.bytes).map(drop))?;
    }
    Ok(contents.rows)
}
