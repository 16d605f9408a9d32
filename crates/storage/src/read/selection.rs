//! The streams that a reader of several streams has asked for.

use std::collections::BTreeSet;

use embarcadero_protocol::StreamId;

/// Streams by their ids, and by the prefixes of their names.
#[derive(Clone, Debug, Default)]
pub struct StreamIdsAndPrefixes {
    pub ids: BTreeSet<StreamId>,
    pub prefixes: Vec<String>,
}

impl StreamIdsAndPrefixes {
    /// False if the stream is not selected, whatever its name is.
    #[inline]
    pub fn may_include(&self, stream: StreamId) -> bool {
        !self.prefixes.is_empty() || self.ids.contains(&stream)
    }

    #[inline]
    pub fn includes(&self, stream: StreamId, name: &str) -> bool {
        self.ids.contains(&stream) || self.matches_prefix(name)
    }

    pub fn matches_prefix(&self, name: &str) -> bool {
        self.prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    pub fn apply(&mut self, change: &SelectionChange) {
        match change {
            SelectionChange::Add(streams) => self.ids.extend(streams),
            SelectionChange::Remove(streams) => {
                for stream in streams {
                    self.ids.remove(stream);
                }
            }
            SelectionChange::AddPrefix(prefix) => {
                if !self.prefixes.contains(prefix) {
                    self.prefixes.push(prefix.clone());
                }
            }
        }
    }
}

/// A change to the [`StreamIdsAndPrefixes`] of a running reader.
#[derive(Clone, Debug)]
pub enum SelectionChange {
    Add(Vec<StreamId>),
    Remove(Vec<StreamId>),
    AddPrefix(String),
}

impl SelectionChange {
    /// About the bytes of memory that the change takes in a queue.
    pub fn memory_size(&self) -> usize {
        const OVERHEAD: usize = 128;
        OVERHEAD
            + match self {
                Self::Add(streams) | Self::Remove(streams) => size_of_val(&streams[..]),
                Self::AddPrefix(prefix) => prefix.len(),
            }
    }
}
