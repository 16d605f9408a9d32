//! Keeps a member's intents on its own disk, from their submission until the program forgets them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, ErrorCode, Key, Result};
use embarcadero_storage::journal::file_format::VersionedFileCodec;
use embarcadero_storage::journal::{Directory, DirectoryLock, Disk};
use serde::{Deserialize, Serialize};

use crate::MAX_SIZE;
use crate::machine::MAX_PENDING;

const FILE: &str = "intents";
const SPARE: &str = "intents.spare";
const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBINTNT");
/// The file is written whole, so this bounds what one submission costs.
const MAX_BYTES: usize = 4 << 20;

/// How long a forgotten intent may stay in the file, if nothing is submitted.
const SAVE_DELAY: Duration = Duration::from_secs(1);

/// The member, stream and log that a file of intents belongs to.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IntentFileOwner {
    pub log: u128,
    pub stream: String,
    pub member: String,
}

#[derive(Serialize, Deserialize)]
pub struct StoredIntent {
    /// The member's height at submission. The intent's record, if it has one, comes after this.
    pub after: u64,
    pub intent: Vec<u8>,
}

pub struct IntentStore {
    directory: Directory,
    _lock: DirectoryLock,
    owner: IntentFileOwner,
    intents: BTreeMap<Key, StoredIntent>,
    /// Counts up from a random number of 80 bits, which is what a brief key has room for.
    next_id: u128,
    /// The time of the first unsaved change.
    changed_at: Option<Instant>,
}

impl IntentStore {
    pub fn open(dir: &Path, owner: IntentFileOwner, nonce: u64) -> Result<Self> {
        let directory = Directory::create(dir, 0o600)?;
        let _lock = directory.lock_with_message("a member or a server has it open")?;
        let found = FORMAT
            .read::<(IntentFileOwner, BTreeMap<_, _>)>(&directory, FILE)
            .map_err(|error| match error.code() {
                ErrorCode::Damaged => {
                    error.with_help("remove the file to go on without its intents")
                }
                _ => error,
            })?;
        let intents = match found {
            Some((theirs, intents)) if theirs != owner && !intents.is_empty() => {
                let IntentFileOwner {
                    log,
                    stream,
                    member,
                } = theirs;
                let place = if log == owner.log {
                    ""
                } else {
                    " in another log"
                };
                let why = format!("it has intents of the member {member:?} for {stream:?}{place}");
                return Err(Error::invalid(format!("cannot use {dir:?}: {why}"))
                    .with_help("give each member of each group a directory of its own"));
            }
            found => found.map(|(_, intents)| intents).unwrap_or_default(),
        };
        let next_id = u128::from(nonce) << 16;
        Ok(Self {
            directory,
            _lock,
            owner,
            intents,
            next_id,
            changed_at: None,
        })
    }

    pub fn intents(&self) -> &BTreeMap<Key, StoredIntent> {
        &self.intents
    }

    /// Stores all the intents or none, and returns their ids.
    pub fn add(
        &mut self,
        intents: impl IntoIterator<Item = impl AsRef<[u8]>>,
        after: u64,
    ) -> Result<Vec<Key>> {
        let mut new = Vec::new();
        let mut bytes = self
            .intents
            .values()
            .map(|stored| stored.intent.len())
            .sum::<usize>();
        for intent in intents {
            let intent = intent.as_ref();
            bytes += intent.len();
            check_room(intent.len(), self.intents.len() + new.len(), bytes)?;
            self.next_id += 1;
            new.push((
                Key::brief(self.next_id),
                StoredIntent {
                    after,
                    intent: intent.into(),
                },
            ));
        }
        let ids: Vec<_> = new.iter().map(|(id, _)| *id).collect();
        self.intents.extend(new);
        if !ids.is_empty() {
            self.changed_at.get_or_insert_with(Instant::now);
        }
        let Err(error) = self.save() else {
            return Ok(ids);
        };
        for id in &ids {
            self.forget(id);
        }
        if error.code() == ErrorCode::DiskFull {
            return Err(error);
        }
        Err(error.escalate(
            ErrorCode::OutcomeUnknown,
            "the intents may have been stored, and would resume when the member is reopened",
        ))
    }

    /// Removes an intent. The removal becomes durable with the next save.
    pub fn forget(&mut self, id: &Key) {
        if self.intents.remove(id).is_some() {
            self.changed_at.get_or_insert_with(Instant::now);
        }
    }

    /// Saves changes that are older than `SAVE_DELAY`. If the save keeps failing, the member only
    /// repeats some ends when it is next opened.
    pub fn save_if_due(&mut self) {
        let is_due = self
            .changed_at
            .is_some_and(|changed_at| changed_at.elapsed() >= SAVE_DELAY);
        if is_due && self.save().is_err() {
            // Try again after another delay.
            self.changed_at = Some(Instant::now());
        }
    }

    pub fn save(&mut self) -> Result<()> {
        if self.changed_at.is_some() {
            let bytes = FORMAT.encode(&(&self.owner, &self.intents));
            <dyn Disk>::replace(&self.directory, FILE, SPARE, &bytes)?;
            self.changed_at = None;
        }
        Ok(())
    }
}

/// Checks the limits for an intent of `len` bytes that joins `count` others, with `bytes` in all.
fn check_room(len: usize, count: usize, bytes: usize) -> Result<()> {
    if len > MAX_SIZE {
        let why = format!("an intent has at most {MAX_SIZE} bytes, and this one has {len}");
        return Err(Error::new(ErrorCode::TooLarge, why).with_number(MAX_SIZE as u64));
    }
    if count >= MAX_PENDING || bytes > MAX_BYTES {
        let why =
            format!("a member keeps at most {MAX_PENDING} intents, of {MAX_BYTES} bytes in all");
        return Err(Error::new(ErrorCode::TableFull, why)
            .with_help("wait for some intents to end, and `forget` the ended ones"));
    }
    Ok(())
}
