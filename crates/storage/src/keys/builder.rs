//! Moves the keys of a snapshot that is being built into files.
//!
//! A file is removed when its last key has expired. So keys that will expire at very different
//! times go into different files, and one long-lived key cannot keep thousands of brief ones.

use std::collections::BTreeMap;

use embarcadero_protocol::{Error, ErrorCode, GlobalSeq, Result};
use embarcadero_sequencer::StreamRuleEnforcer;
use embarcadero_sequencer::keys::{IdempotencyKeyRow, KeyExpiry, KeyLifetime};

use super::{KeyFileMeta, KeyFileSet};
use crate::journal::Disk;

/// Files are merged or rewritten only while the disk has this much room.
const MIN_FREE_BYTES: u64 = 64 << 20;

/// The keys that may share a file. `None` is for those that live for `keys.ttl`. Otherwise the
/// times that they have left are within a factor of four, or all under about four minutes.
type LifetimeClass = Option<u32>;

fn class_of(lifetime: KeyLifetime, expiry: KeyExpiry) -> LifetimeClass {
    let seconds_left = lifetime.fixed_end()?.since(expiry.now).as_secs();
    Some(seconds_left.max(64).ilog(4))
}

/// The key files of the previous snapshot, and the keys that have come since.
pub(crate) struct KeyFileBuilder {
    set: KeyFileSet,
    /// The keys that do not fill a file yet.
    pending: BTreeMap<LifetimeClass, Vec<IdempotencyKeyRow>>,
}

impl KeyFileBuilder {
    pub fn new(mut previous: KeyFileSet) -> Result<Self> {
        if previous.through.0 == 0 {
            previous.hasher.seed = getrandom::u64().map_err(Error::system("choose a seed"))?;
        }
        Ok(Self {
            set: previous,
            pending: BTreeMap::new(),
        })
    }

    pub fn previous(&self) -> &KeyFileSet {
        &self.set
    }

    /// Takes the keys out of the memory of `rules`, which are as of the entry `at`, and writes
    /// those that fill files.
    pub fn take_keys(
        &mut self,
        disk: &dyn Disk,
        rules: &mut StreamRuleEnforcer,
        at: GlobalSeq,
    ) -> Result<()> {
        self.add_rows(disk, rules.keys.recent_rows(), rules, at)?;
        rules.keys.clear_recent();
        Ok(())
    }

    fn add_rows(
        &mut self,
        disk: &dyn Disk,
        rows: impl Iterator<Item = IdempotencyKeyRow>,
        rules: &StreamRuleEnforcer,
        at: GlobalSeq,
    ) -> Result<()> {
        for row in rows.filter(|row| is_live(row, rules)) {
            let class = class_of(row.lifetime, rules.keys.expiry());
            let pending = self.pending.entry(class).or_default();
            pending.push(row);
            if pending.len() == KeyFileMeta::MAX_ROWS {
                let file = KeyFileMeta::create(disk, self.set.hasher, pending, at)?;
                self.set.files.push(file);
                pending.clear();
            }
        }
        Ok(())
    }

    /// Writes all remaining keys, and returns the files of the snapshot after the entry `at`.
    pub fn finish(
        mut self,
        disk: &dyn Disk,
        rules: &mut StreamRuleEnforcer,
        at: GlobalSeq,
    ) -> Result<KeyFileSet> {
        self.take_keys(disk, rules, at)?;
        let unsorted: Vec<_> = self.set.unsorted_files().copied().collect();
        let expiry = rules.keys.expiry();
        self.set
            .files
            .retain(|file| file.is_sorted() && !file.lifetime.has_ended(expiry));
        for file in unsorted {
            self.add_rows(disk, file.read(disk)?.rows.into_iter(), rules, at)?;
        }
        if disk
            .space()
            .is_none_or(|it| it.free_bytes >= MIN_FREE_BYTES)
        {
            self.check_for_deleted_streams(disk, rules, at)?;
            self.merge_small_files(disk, rules, at)?;
        }
        for rows in self.pending.values().filter(|rows| !rows.is_empty()) {
            let file = KeyFileMeta::create(disk, self.set.hasher, rows, at)?;
            self.set.files.push(file);
        }
        self.set.through = at;
        Ok(self.set)
    }

    /// Reads one file that is older than the last removal, and replaces it if half of its keys can
    /// go. A deleted stream's keys might otherwise never expire.
    fn check_for_deleted_streams(
        &mut self,
        disk: &dyn Disk,
        rules: &StreamRuleEnforcer,
        at: GlobalSeq,
    ) -> Result<()> {
        let oldest = self.set.files.iter_mut().min_by_key(|file| file.checked_at);
        let Some(file) = oldest.filter(|file| file.checked_at < rules.streams.last_removal())
        else {
            return Ok(());
        };
        file.checked_at = at;
        let file = *file;
        let Some(rows) = read_unless_damaged(&file, disk)? else {
            return Ok(());
        };
        if 2 * rows.iter().filter(|row| is_live(row, rules)).count() <= file.rows as usize {
            self.set.files.retain(|other| *other != file);
            self.add_rows(disk, rows.into_iter(), rules, at)?;
        }
        Ok(())
    }

    /// Takes in the files that are under half full, in each class that gets a new file anyway.
    fn merge_small_files(
        &mut self,
        disk: &dyn Disk,
        rules: &StreamRuleEnforcer,
        at: GlobalSeq,
    ) -> Result<()> {
        let is_due = |file: &&KeyFileMeta| {
            let pending = self
                .pending
                .get(&class_of(file.lifetime, rules.keys.expiry()));
            2 * (file.rows as usize) < KeyFileMeta::MAX_ROWS
                && pending.is_some_and(|rows| !rows.is_empty())
        };
        let small: Vec<_> = self.set.files.iter().filter(is_due).copied().collect();
        for file in small {
            if let Some(rows) = read_unless_damaged(&file, disk)? {
                self.set.files.retain(|other| *other != file);
                self.add_rows(disk, rows.into_iter(), rules, at)?;
            }
        }
        Ok(())
    }
}

fn is_live(row: &IdempotencyKeyRow, rules: &StreamRuleEnforcer) -> bool {
    !row.lifetime.has_ended(rules.keys.expiry()) && rules.streams.exists(row.stream)
}

/// A damaged file stays as it is, since its good blocks still answer lookups.
fn read_unless_damaged(
    file: &KeyFileMeta,
    disk: &dyn Disk,
) -> Result<Option<Vec<IdempotencyKeyRow>>> {
    match file.read(disk) {
        Ok(contents) => Ok(Some(contents.rows)),
        Err(error) if error.code() == ErrorCode::Damaged => Ok(None),
        Err(error) => Err(error),
    }
}
