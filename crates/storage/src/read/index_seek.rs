//! Uses the index to move a cursor through the journal, past the entries of other streams.
//!
//! The index only saves time. Where the index is missing, behind or damaged, the cursor is left to
//! read every entry.

use embarcadero_protocol::{Result, StreamId, StreamSeq};

use super::log_cursor::LogCursor;
use crate::index::{HOLES, IndexCursor, IndexManifest, IndexRow};
use crate::journal::ReadOnlyJournal;

/// The number of entries to read without the index, before looking for the index again.
const INDEX_RETRY_ENTRIES: u64 = 1 << 14;

/// The index and the journal as they were at one time, opened for one stream.
struct OpenStreamIndex {
    journal: ReadOnlyJournal,
    manifest: IndexManifest,
    stream_rows: IndexCursor,
    /// A reader of any stream must stop at a hole, which may have held the stream's records.
    hole_rows: IndexCursor,
}

impl OpenStreamIndex {
    /// Returns `None` if there is no index, or if it reaches further than the cursor can read.
    fn open(cursor: &mut LogCursor, stream: StreamId) -> Result<Option<Self>> {
        let journal = cursor.journal()?;
        let manifest = IndexManifest::read(&journal, u64::MAX)?;
        cursor.refresh();
        let Some(manifest) = manifest.filter(|manifest| manifest.end() <= cursor.stored()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            journal,
            manifest,
            stream_rows: IndexCursor::new(stream),
            hole_rows: IndexCursor::new(HOLES),
        }))
    }

    /// True if the entry after `position` is indexed.
    fn covers(&self, position: u64) -> bool {
        (self.manifest.after..self.manifest.end()).contains(&position)
    }

    /// Returns the first row after `position` that is the stream's or a hole's.
    fn next_row(&mut self, position: u64) -> Result<Option<IndexRow>> {
        let disk = self.journal.disk();
        let stream_row = self.stream_rows.next(&self.manifest, disk, position)?;
        let hole_row = self.hole_rows.next(&self.manifest, disk, position)?;
        let rows = stream_row.into_iter().chain(hole_row);
        Ok(rows.min_by_key(|row| row.entry))
    }
}

/// Moves a cursor from one journal frame of a stream to the next.
pub struct IndexSeek {
    stream: StreamId,
    index: Option<OpenStreamIndex>,
    /// The index is not consulted again until the cursor has reached this entry.
    pub next_lookup: u64,
}

impl IndexSeek {
    pub fn new(stream: StreamId) -> Self {
        Self {
            stream,
            index: None,
            next_lookup: 0,
        }
    }

    /// Moves the cursor as far forward as the index allows. Returns true if the cursor has moved.
    pub fn skip_ahead(&mut self, cursor: &mut LogCursor) -> bool {
        let position = cursor.position();
        if position >= self.next_lookup && !cursor.is_in_region() {
            let target = try_twice(|| self.jump_to_next_row(cursor));
            self.next_lookup = target.unwrap_or(position + INDEX_RETRY_ENTRIES);
        }
        cursor.position() > position
    }

    /// Returns the entry up to which the cursor must then read, or `None` if the index does not
    /// cover the cursor's position.
    fn jump_to_next_row(&mut self, cursor: &mut LogCursor) -> Result<Option<u64>> {
        let position = cursor.position();
        let mut index = match self.index.take() {
            Some(index) if index.covers(position) => index,
            _ => match OpenStreamIndex::open(cursor, self.stream)? {
                Some(index) if index.covers(position) => index,
                _ => return Ok(None),
            },
        };
        let target = match index.next_row(position)? {
            Some(row) => {
                cursor.jump(&index.journal, row.frame, row.entry)?;
                row.entry
            }
            None => {
                cursor.go_to(index.manifest.end());
                index.manifest.end()
            }
        };
        self.index = Some(index);
        Ok(Some(target))
    }
}

/// Returns the stream's last index row that has only records before `wanted`, if there is one.
pub fn last_row_before(
    cursor: &mut LogCursor,
    stream: StreamId,
    wanted: StreamSeq,
) -> Option<IndexRow> {
    try_twice(|| match OpenStreamIndex::open(cursor, stream)? {
        Some(index) => index
            .manifest
            .last_row_before(index.journal.disk(), stream, wanted),
        None => Ok(None),
    })
}

/// Repeats a failed lookup once, since a merge may remove an index file after the list of files has
/// been read. A second failure counts as finding nothing.
fn try_twice<T>(mut lookup: impl FnMut() -> Result<Option<T>>) -> Option<T> {
    lookup().or_else(|_| lookup()).unwrap_or(None)
}
