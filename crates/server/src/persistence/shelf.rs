//! Idempotency keys in files of their own, which snapshots name. Keys are only added at one end and expire
//! at the other, so each file is written once, and no snapshot has to hold or copy them all.
//!
//! Like a snapshot, a shelf outlives the entries that could rebuild it, and so is kept twice.

use embarcadero_protocol::{Age, Error, GlobalSeq, Result};
use embarcadero_sequencer::streams::KeyRow;
use embarcadero_storage::journal::envelope::Envelope;
use embarcadero_storage::journal::{Disk, damaged};
use embarcadero_storage::stored::SHELF_PREFIX as PREFIX;
use serde::{Deserialize, Serialize};

const ENVELOPE: Envelope = Envelope {
    magic: *b"EMBRCKEY",
    additions: &[],
};

/// The keys of the entries from `first` to `last`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Shelf {
    pub first: GlobalSeq,
    pub last: GlobalSeq,
    /// The log's age at the entry `last`. It is a part of the snapshot's format, and decides nothing.
    pub age: Age,
}

impl Shelf {
    /// How many keys go on one, where there are `max_keys` at most.
    pub fn size(max_keys: u32) -> usize {
        (max_keys as usize / 8).clamp(1, 1 << 16)
    }

    /// The shelf for these keys, of which there is one at least.
    pub fn of(keys: &[KeyRow]) -> Self {
        let (oldest, newest) = (keys[0], keys[keys.len() - 1]);
        Self {
            first: oldest.original.entry,
            last: newest.original.entry,
            age: newest.age,
        }
    }

    /// Its two copies.
    pub fn files(&self) -> [String; 2] {
        [1, 2].map(|copy| format!("{PREFIX}{}-{}.{copy}", self.first, self.last))
    }

    /// Their names are durable once the directory is synced, which writing a snapshot begins with.
    pub fn write(&self, disk: &dyn Disk, keys: &[KeyRow]) -> Result<()> {
        let bytes = ENVELOPE.seal(&keys);
        self.files()
            .iter()
            .try_for_each(|name| disk.write(name, &bytes).map(drop))
    }

    /// Its keys, and what is wrong with the other copy if anything is. An error is that of both.
    pub fn read(&self, disk: &dyn Disk) -> Result<(Vec<KeyRow>, Option<Error>)> {
        let read = |name: &String| {
            ENVELOPE
                .read(disk, name)?
                .ok_or_else(|| damaged(format!("{:?} is missing", disk.path(name))))
        };
        match self.files().each_ref().map(read) {
            [Ok(keys), other] | [other, Ok(keys)] => Ok((keys, other.err())),
            [Err(error), Err(_)] => Err(error.and_so("its other copy is no use either")),
        }
    }

    /// Removes the files of any shelves but these.
    pub fn sweep(disk: &dyn Disk, kept: &[Self]) -> Result<()> {
        let kept: std::collections::HashSet<_> = kept.iter().flat_map(Self::files).collect();
        let mut strays = disk
            .names()?
            .into_iter()
            .filter(|it| it.starts_with(PREFIX) && !kept.contains(it));
        strays.try_for_each(|name| disk.discard(&name))
    }
}
