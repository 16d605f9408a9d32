//! The unchanging facts about streams, and a cache that lets the readers of one log share them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use embarcadero_protocol::StreamId;
use embarcadero_shm::fork::ForkSafeMutex;

/// The facts about a stream that never change.
#[derive(PartialEq)]
pub struct StreamMeta {
    pub name: Box<str>,
    pub is_private: bool,
    /// The entry that created the stream. The stream's records all come after that entry.
    pub created: u64,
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
