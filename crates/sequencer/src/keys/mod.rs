//! The live idempotency keys of all streams.
//!
//! The keys since the last snapshot are in memory, in `recent.rs`. Older keys are in files, of
//! which the sequencer sees only a filter, through `stored.rs`. A batch whose key passes that
//! filter cannot be decided until another thread has looked the key up. Where a key happens to be
//! has no effect on any decision.

mod recent;
mod row;
mod stored;

use std::collections::TryReserveError;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{GlobalSeq, Key, LogAge, StreamId};
use recent::RecentKeys;
pub use row::{IdempotencyKeyRow, KeyExpiry, KeyLifetime};
pub use stored::{
    SharedStoredKeys, StoredKeyAnswer, StoredKeyOutcome, StoredKeyRequest, StoredKeys,
};

use crate::limits::SequencerLimits;
use crate::streams::{HashIndexKey, StreamTable};

/// What the table knows of a key.
pub(crate) enum KeyState {
    New,
    Live(IdempotencyKeyRow),
    NeedsLookup,
    Unreadable,
}

/// Whether the table can take another key.
#[derive(PartialEq, Eq)]
pub(crate) enum KeyRoom {
    Free,
    AfterSnapshot,
    None,
}

/// Finds and adds idempotency keys.
pub struct IdempotencyKeyTable {
    recent: RecentKeys,
    max_recent: u64,
    ttl: Duration,
    expiry: KeyExpiry,
    /// Set when a key in memory expires. The GOI writer clears it once the log says so.
    pub has_unrecorded_expiry: bool,
    /// `None` without a journal, and while a snapshot is being built.
    shared: Option<Arc<SharedStoredKeys>>,
    /// The view that decisions go by, and its version. Only a running sequencer holds a view.
    view: Option<Arc<dyn StoredKeys>>,
    view_version: u64,
    /// `recent` has no key of an entry up to this one.
    stored_through: GlobalSeq,
    /// The entry that this table last asked a snapshot to cover.
    requested_through: GlobalSeq,
    /// The streams' last removal, and the log's age, when dead keys were last dropped from the
    /// middle.
    purged_at: GlobalSeq,
    purged_at_age: LogAge,
}

impl IdempotencyKeyTable {
    pub fn new(limits: &SequencerLimits) -> Self {
        Self {
            recent: RecentKeys::default(),
            max_recent: limits.max_keys.into(),
            ttl: limits.key_ttl,
            expiry: KeyExpiry::default(),
            has_unrecorded_expiry: false,
            shared: None,
            view: None,
            view_version: 0,
            stored_through: GlobalSeq(0),
            requested_through: GlobalSeq(0),
            purged_at: GlobalSeq(0),
            purged_at_age: LogAge(0),
        }
    }

    /// Reserves address space for the most keys that are kept in memory.
    pub(crate) fn reserve(&mut self) -> Result<(), TryReserveError> {
        self.recent.reserve(self.max_recent as usize)
    }

    /// Makes the table leave the older keys to these files.
    pub fn use_files(&mut self, shared: Arc<SharedStoredKeys>) {
        self.shared = Some(shared);
    }

    pub fn files(&self) -> Option<&Arc<SharedStoredKeys>> {
        self.shared.as_ref()
    }

    /// Takes the first view of the files. A sequencer must call this before its first decision.
    pub fn begin_deciding(&mut self) {
        self.has_unrecorded_expiry = false;
        if let Some(shared) = &self.shared {
            self.view_version = shared.version();
            self.use_view(shared.latest());
        }
    }

    /// Takes any newer view of the files, without blocking. Returns true if there was one.
    #[inline]
    pub fn refresh_view(&mut self) -> bool {
        let Some(shared) = &self.shared else {
            return false;
        };
        let version = shared.version();
        if version == self.view_version {
            return false;
        }
        let Some(view) = shared.try_latest() else {
            return false;
        };
        self.view_version = version;
        self.use_view(view);
        true
    }

    fn use_view(&mut self, view: Arc<dyn StoredKeys>) {
        self.forget_through(view.through());
        self.view = Some(view);
    }

    fn forget_through(&mut self, entry: GlobalSeq) {
        self.stored_through = self.stored_through.max(entry);
        self.recent.remove_through(entry);
    }

    /// The number of keys in memory. A key that has expired counts until the older ones have gone.
    #[inline]
    pub fn recent_count(&self) -> u64 {
        self.recent.len()
    }

    /// See [`StoredKeys::count`]. This takes time for each file.
    pub fn stored_count(&self) -> u64 {
        self.view.as_ref().map_or(0, |view| view.count(self.expiry))
    }

    /// The keys in memory, oldest first.
    pub fn recent_rows(&self) -> impl Iterator<Item = IdempotencyKeyRow> {
        self.recent.iter()
    }

    /// Empties the memory of a table whose keys have been copied out for a snapshot.
    pub fn clear_recent(&mut self) {
        self.recent.remove_through(GlobalSeq(u64::MAX));
    }

    pub fn expiry(&self) -> KeyExpiry {
        self.expiry
    }

    /// Expires the keys whose time is up at the age `now`.
    #[inline]
    pub fn expire(&mut self, now: LogAge) {
        self.expiry.now = self.expiry.now.max(now);
        let ttl = u64::try_from(self.ttl.as_nanos()).unwrap_or(u64::MAX);
        self.expire_before(LogAge(now.0.saturating_add(1).saturating_sub(ttl)));
    }

    /// Expires the keys that live for `keys.ttl` and were appended before `age`.
    #[inline]
    pub fn expire_before(&mut self, age: LogAge) {
        self.expiry.appended_before = self.expiry.appended_before.max(age);
        self.has_unrecorded_expiry |= self.recent.remove_expired(self.expiry);
    }

    /// The hash that [`find`](Self::find) and [`insert`](Self::insert) need for a key.
    #[inline]
    pub(crate) fn hash(&self, stream: StreamId, key: &Key) -> HashIndexKey {
        self.recent.hash(stream, key)
    }

    /// Loads the first memory that [`find`](Self::find) reads into the cache.
    #[inline]
    pub(crate) fn prefetch(&self, hash: HashIndexKey, stream: StreamId, key: &Key) {
        self.recent.prefetch(hash);
        if let Some(view) = &self.view {
            view.prefetch(stream, key);
        }
    }

    /// `answer` is that of any lookup which the batch has waited for.
    #[inline]
    pub(crate) fn find(
        &self,
        hash: HashIndexKey,
        stream: StreamId,
        key: &Key,
        answer: Option<&StoredKeyAnswer>,
    ) -> KeyState {
        // Any stored use of a key had expired before its recent use was added.
        if let Some(&row) = self.recent.find(hash, stream, key) {
            return if row.lifetime.has_ended(self.expiry) {
                KeyState::New
            } else {
                KeyState::Live(row)
            };
        }
        match &self.view {
            Some(view) if view.may_contain(stream, key) => {
                self.find_in_answer(stream, *key, answer)
            }
            _ => KeyState::New,
        }
    }

    /// An answer is of no use once later keys have left the memory, since the key may be among
    /// them.
    #[cold]
    fn find_in_answer(
        &self,
        stream: StreamId,
        key: Key,
        answer: Option<&StoredKeyAnswer>,
    ) -> KeyState {
        let request = StoredKeyRequest { stream, key };
        let is_usable =
            |it: &&StoredKeyAnswer| it.request == request && it.through >= self.stored_through;
        match answer.filter(is_usable).map(|it| it.outcome) {
            Some(StoredKeyOutcome::Found(row)) if !row.lifetime.has_ended(self.expiry) => {
                KeyState::Live(row)
            }
            Some(StoredKeyOutcome::Found(_) | StoredKeyOutcome::Absent) => KeyState::New,
            Some(StoredKeyOutcome::Unreadable) => KeyState::Unreadable,
            None => KeyState::NeedsLookup,
        }
    }

    /// `last_entry` is the log's last entry.
    #[inline]
    pub(crate) fn room(&mut self, streams: &StreamTable, last_entry: GlobalSeq) -> KeyRoom {
        if self.recent.len() < self.max_recent {
            KeyRoom::Free
        } else {
            self.try_make_room(streams, last_entry)
        }
    }

    #[cold]
    fn try_make_room(&mut self, streams: &StreamTable, last_entry: GlobalSeq) -> KeyRoom {
        self.request_snapshot(last_entry);
        if let Some(shared) = &self.shared {
            return if shared.is_blocked() {
                KeyRoom::None
            } else {
                KeyRoom::AfterSnapshot
            };
        }
        // Without a journal, nothing else frees the room of a deleted stream's keys, or of brief
        // keys behind a lasting one.
        let expiry = self.expiry;
        if self.purged_at < streams.last_removal()
            || (self.recent.has_fixed_lifetimes()
                && expiry.now.since(self.purged_at_age) >= Key::BRIEF_TTL)
        {
            self.purged_at = streams.last_removal();
            self.purged_at_age = expiry.now;
            self.recent
                .retain(|row| streams.exists(row.stream) && !row.lifetime.has_ended(expiry));
        }
        if self.recent.len() < self.max_recent {
            KeyRoom::Free
        } else {
            KeyRoom::None
        }
    }

    /// Adds a key, in the place of any earlier use that is still in memory.
    #[inline]
    pub(crate) fn insert(&mut self, hash: HashIndexKey, row: IdempotencyKeyRow) {
        self.recent.hide(hash, row.stream, &row.key);
        self.recent.insert(hash, row);
        if 2 * self.recent.len() >= self.max_recent {
            self.request_snapshot(row.original.entry);
        }
    }

    fn request_snapshot(&mut self, through: GlobalSeq) {
        if let Some(shared) = &self.shared
            && self.requested_through <= self.stored_through
        {
            self.requested_through = through;
            shared.request_through(through);
        }
    }

    /// Adds a key while the log is replayed. An earlier use of the key may still be live here, if
    /// that use had expired under a shorter `keys.ttl`.
    pub fn replay(&mut self, row: IdempotencyKeyRow) {
        if let Some(shared) = &self.shared {
            self.forget_through(shared.through());
        }
        if { row.original.entry } > self.stored_through {
            self.insert(self.hash(row.stream, &row.key), row);
        }
    }
}
