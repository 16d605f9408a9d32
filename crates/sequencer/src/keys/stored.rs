//! The sequencer's view of the keys that are in files. Storage implements the view, and replaces it
//! after each snapshot.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use embarcadero_protocol::{GlobalSeq, Key, Result, StreamId};

use super::{IdempotencyKeyRow, KeyExpiry};

/// The live keys of the entries up to [`through`](Self::through). Only [`find`](Self::find) reads
/// the disk.
pub trait StoredKeys: Send + Sync {
    /// The last entry whose keys are in the files.
    fn through(&self) -> GlobalSeq;

    /// Loads the memory that [`may_contain`](Self::may_contain) reads into the cache.
    fn prefetch(&self, stream: StreamId, key: &Key);

    /// False if the key is certainly not stored.
    fn may_contain(&self, stream: StreamId, key: &Key) -> bool;

    /// The key's latest stored use, which may have expired. This blocks.
    fn find(&self, stream: StreamId, key: &Key) -> Result<Option<IdempotencyKeyRow>>;

    /// The number of keys in the files whose keys have not all expired.
    fn count(&self, expiry: KeyExpiry) -> u64;
}

/// A key that must be looked for in the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredKeyRequest {
    pub stream: StreamId,
    pub key: Key,
}

/// What the files have of one key.
#[derive(Clone, Copy, Debug)]
pub struct StoredKeyAnswer {
    pub request: StoredKeyRequest,
    /// The answer covers the keys of the entries up to this one.
    pub through: GlobalSeq,
    pub outcome: StoredKeyOutcome,
}

#[derive(Clone, Copy, Debug)]
pub enum StoredKeyOutcome {
    Found(IdempotencyKeyRow),
    Absent,
    /// Neither copy of a file that may have the key can be read.
    Unreadable,
}

/// Passes the latest [`StoredKeys`] from the snapshot agent to the sequencer, and the sequencer's
/// need for a snapshot back.
pub struct SharedStoredKeys {
    latest: Mutex<Arc<dyn StoredKeys>>,
    /// Copies of what `latest` has, and the number of times that it has been replaced. The release
    /// stores in `publish` pair with the acquire loads here, so a reader of either value then finds
    /// a view that is at least as new.
    through: AtomicU64,
    version: AtomicU64,
    /// Both are relaxed, since they publish no other data.
    wanted_through: AtomicU64,
    is_blocked: AtomicBool,
}

impl SharedStoredKeys {
    pub fn new(first: Arc<dyn StoredKeys>) -> Self {
        Self {
            through: AtomicU64::new(first.through().0),
            latest: Mutex::new(first),
            version: AtomicU64::new(1),
            wanted_through: AtomicU64::new(0),
            is_blocked: AtomicBool::new(false),
        }
    }

    /// Replaces the view, and returns the previous one. The new view must reach at least as far.
    pub fn publish(&self, keys: Arc<dyn StoredKeys>) -> Arc<dyn StoredKeys> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        self.through.store(keys.through().0, Release);
        self.version.fetch_add(1, Release);
        std::mem::replace(&mut *latest, keys)
    }

    pub fn latest(&self) -> Arc<dyn StoredKeys> {
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.clone()
    }

    /// Like [`latest`](Self::latest), but returns `None` rather than wait for the lock.
    pub(super) fn try_latest(&self) -> Option<Arc<dyn StoredKeys>> {
        Some(self.latest.try_lock().ok()?.clone())
    }

    #[inline]
    pub(super) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    #[inline]
    pub fn through(&self) -> GlobalSeq {
        GlobalSeq(self.through.load(Acquire))
    }

    /// The entry that the next snapshot must cover, if a table waits for one to make room.
    pub fn wanted_through(&self) -> Option<GlobalSeq> {
        let wanted = GlobalSeq(self.wanted_through.load(Relaxed));
        (wanted > self.through()).then_some(wanted)
    }

    pub(super) fn request_through(&self, entry: GlobalSeq) {
        self.wanted_through.store(entry.0, Relaxed);
    }

    /// Says whether a full or damaged disk prevents snapshots. A full table then refuses new keys,
    /// where it would otherwise make them wait.
    pub fn set_blocked(&self, is_blocked: bool) {
        self.is_blocked.store(is_blocked, Relaxed);
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked.load(Relaxed)
    }

    /// Looks a key up in the latest view. This blocks. An error comes with an answer that says so.
    pub fn look_up(&self, request: StoredKeyRequest) -> (StoredKeyAnswer, Result<()>) {
        loop {
            let version = self.version();
            let keys = self.latest();
            let (outcome, result) = match keys.find(request.stream, &request.key) {
                Ok(Some(row)) => (StoredKeyOutcome::Found(row), Ok(())),
                Ok(None) => (StoredKeyOutcome::Absent, Ok(())),
                // A file is removed only once a view without it has been published.
                Err(_) if self.version() != version => continue,
                Err(error) => (StoredKeyOutcome::Unreadable, Err(error)),
            };
            let answer = StoredKeyAnswer {
                request,
                through: keys.through(),
                outcome,
            };
            return (answer, result);
        }
    }
}
