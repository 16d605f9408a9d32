//! Idempotency keys in files of their own, which snapshots refer to. Keys are only added at one end
//! and expire at the other, so each file is written once, and no snapshot has to hold them all.
//!
//! Like a snapshot, a key file outlives the entries that could rebuild it, and so is kept twice.

use embarcadero_protocol::{Error, GlobalSeq, LogAge, Result};
use embarcadero_sequencer::streams::IdempotencyKeyRow;
use embarcadero_storage::journal::file_format::FileFormat;
use embarcadero_storage::journal::{Disk, damaged};
use embarcadero_storage::stored::KEY_FILE_PREFIX as PREFIX;
use serde::{Deserialize, Serialize};

const FORMAT: FileFormat = FileFormat {
    magic: *b"EMBRCKEY",
    additions: &[],
};

/// Describes the file that has the idempotency keys of the entries from `first` to `last`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KeyFile {
    pub first: GlobalSeq,
    pub last: GlobalSeq,
    /// The log's age at the entry `last`. The snapshot's format has this field; nothing reads it.
    pub age: LogAge,
}

impl KeyFile {
    /// The number of keys in each file, in a log that keeps at most `max_keys`.
    pub fn capacity(max_keys: u32) -> usize {
        (max_keys as usize / 8).clamp(1, 1 << 16)
    }

    /// Describes the file for these keys. There must be at least one.
    pub fn for_keys(keys: &[IdempotencyKeyRow]) -> Self {
        let oldest = keys[0];
        let newest = keys[keys.len() - 1];
        Self {
            first: oldest.original.entry,
            last: newest.original.entry,
            age: newest.age,
        }
    }

    /// The file names of the two copies.
    pub fn names(&self) -> [String; 2] {
        [1, 2].map(|copy| format!("{PREFIX}{}-{}.{copy}", self.first, self.last))
    }

    /// Writes both copies. Their names are durable once the directory is synced, which is the first
    /// step of writing a snapshot.
    pub fn write(&self, disk: &dyn Disk, keys: &[IdempotencyKeyRow]) -> Result<()> {
        let bytes = FORMAT.encode(&keys);
        self.names()
            .iter()
            .try_for_each(|name| disk.write(name, &bytes).map(drop))
    }

    /// Returns the keys, and the error of one copy if it is unusable. Fails if both are.
    pub fn read(&self, disk: &dyn Disk) -> Result<(Vec<IdempotencyKeyRow>, Option<Error>)> {
        let read = |name: &String| {
            FORMAT
                .read(disk, name)?
                .ok_or_else(|| damaged(format!("{:?} is missing", disk.path(name))))
        };
        match self.names().each_ref().map(read) {
            [Ok(keys), other] | [other, Ok(keys)] => Ok((keys, other.err())),
            [Err(error), Err(_)] => Err(error.with_consequence("its other copy is no use either")),
        }
    }

    /// Removes every key file that is not among `kept`.
    pub fn remove_other_files(disk: &dyn Disk, kept: &[Self]) -> Result<()> {
        let kept: std::collections::HashSet<_> = kept.iter().flat_map(Self::names).collect();
        let mut strays = disk
            .names()?
            .into_iter()
            .filter(|it| it.starts_with(PREFIX) && !kept.contains(it));
        strays.try_for_each(|name| disk.discard(&name))
    }
}
