//! Idempotency keys in files of their own, which snapshots refer to. Keys are only added at one end
//! and expire at the other, so each file is written once, and no snapshot has to hold them all.
//!
//! Like a snapshot, a key file outlives the entries that could rebuild it, and so is kept twice.

use std::collections::HashSet;

use embarcadero_protocol::{Error, GlobalSeq, LogAge, Result};
use embarcadero_sequencer::streams::IdempotencyKeyRow;
use serde::{Deserialize, Serialize};

use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{Disk, damaged};

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCKEY");

/// Describes the file that has the idempotency keys of the entries from `first` to `last`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct IdempotencyKeyFileMeta {
    pub first: GlobalSeq,
    pub last: GlobalSeq,
    /// The log's age at the entry `last`. The snapshot's format has this field; nothing reads it.
    pub age: LogAge,
}

/// The keys in a key file of which at least one copy is good.
pub struct IdempotencyKeyFileRows {
    pub keys: Vec<IdempotencyKeyRow>,
    /// Why the other copy is unusable, if it is.
    pub other_copy_error: Option<Error>,
}

impl IdempotencyKeyFileMeta {
    /// The name of every key file begins with this.
    pub(crate) const PREFIX: &str = "keys-";

    /// Whether a file name has the form of a key file's.
    pub(crate) fn is_name(name: &str) -> bool {
        name.strip_prefix(Self::PREFIX)
            .is_some_and(|rest| rest.len() < 64 && rest.chars().all(|c| "0123456789-.".contains(c)))
    }

    /// The number of keys in each file, in a log that keeps at most `max_keys`.
    pub(super) fn capacity(max_keys: u32) -> usize {
        (max_keys as usize / 8).clamp(1, 1 << 16)
    }

    /// Describes the file for these keys. There must be at least one.
    pub(super) fn for_keys(keys: &[IdempotencyKeyRow]) -> Self {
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
        [1, 2].map(|copy| format!("{}{}-{}.{copy}", Self::PREFIX, self.first, self.last))
    }

    /// Writes both copies. Their names are durable once the directory is synced, which is the first
    /// step of writing a snapshot.
    pub fn write(&self, disk: &dyn Disk, keys: &[IdempotencyKeyRow]) -> Result<()> {
        let bytes = FORMAT.encode(&keys);
        for name in self.names() {
            disk.write(&name, &bytes)?;
        }
        Ok(())
    }

    /// Reads both copies, and fails if neither is usable.
    pub fn read(&self, disk: &dyn Disk) -> Result<IdempotencyKeyFileRows> {
        let read_copy = |name: String| {
            FORMAT
                .read(disk, &name)?
                .ok_or_else(|| damaged(format!("{:?} is missing", disk.path(&name))))
        };
        match self.names().map(read_copy) {
            [Ok(keys), other] | [other, Ok(keys)] => Ok(IdempotencyKeyFileRows {
                keys,
                other_copy_error: other.err(),
            }),
            [Err(error), Err(_)] => Err(error.with_consequence("the other copy is unusable too")),
        }
    }

    /// Removes every key file that is not among `kept`.
    pub fn remove_other_files(disk: &dyn Disk, kept: &[Self]) -> Result<()> {
        let kept: HashSet<_> = kept.iter().flat_map(Self::names).collect();
        for name in disk.names()? {
            if name.starts_with(Self::PREFIX) && !kept.contains(&name) {
                disk.discard(&name)?;
            }
        }
        Ok(())
    }
}
