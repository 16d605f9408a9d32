//! Leading a feed through the journal by the index, past the entries that are not one stream's.
//!
//! The index only saves time. Wherever it is missing, behind or damaged, the feed is left to read on.

use embarcadero_protocol::{Result, StreamId, StreamSeq};

use super::log_cursor::LogCursor;
use crate::index::{HOLES, IndexCursor, IndexManifest, IndexRow};
use crate::journal::Journal;

/// The entries that are read without the index, before it is looked for again.
const BLIND: u64 = 1 << 14;

struct OpenIndex {
    journal: Journal,
    index: IndexManifest,
    /// The stream's, and the holes'.
    trails: [IndexCursor; 2],
}

impl OpenIndex {
    fn read(feed: &mut LogCursor, stream: StreamId) -> Result<Option<Self>> {
        let journal = feed.journal()?;
        let index = journal
            .manifest
            .has_streams
            .then(|| IndexManifest::read(&journal, u64::MAX))
            .transpose()?
            .flatten();
        feed.refresh();
        let index = index.filter(|index| index.end() <= feed.stored());
        Ok(index.map(|index| Self {
            journal,
            index,
            trails: [stream, HOLES].map(IndexCursor::new),
        }))
    }
}

pub struct IndexSeek {
    stream: StreamId,
    map: Option<OpenIndex>,
    /// It has nothing to say until the feed has got to this entry.
    pub until: u64,
}

/// A merge may remove a run between the reading of the list and of the run.
fn twice<T>(mut attempt: impl FnMut() -> Result<T>) -> Option<T> {
    attempt().or_else(|_| attempt()).ok()
}

impl IndexSeek {
    pub fn new(stream: StreamId) -> Self {
        Self {
            stream,
            map: None,
            until: 0,
        }
    }

    /// A stream's last row that has only records before `wanted`, if the index has one.
    pub fn last_before(
        feed: &mut LogCursor,
        stream: StreamId,
        wanted: StreamSeq,
    ) -> Option<IndexRow> {
        let find = |map: OpenIndex| {
            map.index
                .last_row_before(map.journal.disk(), stream, wanted)
        };
        twice(|| OpenIndex::read(feed, stream)?.map_or(Ok(None), find))?
    }

    /// Moves the feed on as far as it can, and says whether it has.
    pub fn lead(&mut self, feed: &mut LogCursor) -> bool {
        let position = feed.position();
        if position >= self.until && !feed.is_in_region() {
            self.until = twice(|| self.leap(feed))
                .flatten()
                .unwrap_or(position + BLIND);
        }
        feed.position() > position
    }

    /// Returns the entry up to which the feed is then to read.
    fn leap(&mut self, feed: &mut LogCursor) -> Result<Option<u64>> {
        let position = feed.position();
        let covers = |map: &OpenIndex| (map.index.after..map.index.end()).contains(&position);
        let map = self
            .map
            .take()
            .filter(covers)
            .map_or_else(|| OpenIndex::read(feed, self.stream), |map| Ok(Some(map)))?;
        let Some(mut map) = map.filter(covers) else {
            return Ok(None);
        };
        let [own, hole] = map
            .trails
            .each_mut()
            .map(|trail| trail.next(&map.index, map.journal.disk(), position));
        let until = match own?.into_iter().chain(hole?).min_by_key(|row| row.entry) {
            Some(row) => feed
                .jump(&map.journal, row.frame, row.entry)
                .map(|()| row.entry)?,
            None => {
                feed.go_to(map.index.end());
                map.index.end()
            }
        };
        self.map = Some(map);
        Ok(Some(until))
    }
}
