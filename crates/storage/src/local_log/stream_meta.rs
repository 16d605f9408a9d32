//! The facts about streams that are the same for every actor, and a cache that lets the readers of
//! one log share them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use embarcadero_protocol::{StreamDescription, StreamId};
use embarcadero_shm::fork::ForkSafeMutex;

/// The facts about the stream in one slot, as of the query that returned them.
#[derive(PartialEq)]
pub struct StreamMeta {
    pub id: StreamId,
    pub name: Box<str>,
    pub is_private: bool,
    pub is_deleted: bool,
    pub has_erasures: bool,
    /// The entry that created the stream. The stream's records all come after that entry.
    pub created: u64,
    pub trimmed_through: u64,
    /// See [`StreamDescription::last_removal`].
    pub last_removal: u64,
}

impl StreamMeta {
    pub fn of(row: &StreamDescription) -> Self {
        Self {
            id: row.id,
            name: row.name.as_str().into(),
            is_private: row.private,
            is_deleted: row.deleted,
            has_erasures: row.has_erasures,
            created: row.created.0,
            trimmed_through: row.trimmed_through.0,
            last_removal: row.last_removal.0,
        }
    }

    /// True if `stream`, which has had this slot, is gone.
    #[inline]
    pub fn is_deletion_of(&self, stream: StreamId) -> bool {
        self.is_deleted || self.id != stream
    }
}

/// The pages of [`StreamMeta`] that readers of all streams hold, by each page's first stream. A
/// broker has many such readers, which would otherwise each keep a copy.
#[derive(Clone, Default)]
pub struct SharedStreamMetaCache(ForkSafeMutex<HashMap<StreamId, Weak<[StreamMeta]>>>);

impl SharedStreamMetaCache {
    /// Returns an equal page that another reader holds already, or else registers `page`.
    pub fn intern(&self, first: StreamId, page: Arc<[StreamMeta]>) -> Arc<[StreamMeta]> {
        let mut pages = self.0.lock();
        if let Some(shared) = pages.get(&first).and_then(Weak::upgrade)
            && shared == page
        {
            return shared;
        }
        pages.insert(first, Arc::downgrade(&page));
        page
    }
}
