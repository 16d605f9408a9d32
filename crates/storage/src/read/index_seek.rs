//! Uses the index to move a cursor through the journal, past the entries of other streams.
//!
//! The index only saves time. Where the index is missing, behind or damaged, the cursor is left to
//! read every entry.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use embarcadero_protocol::{Result, StreamId, StreamScope, StreamSeq};

use super::log_cursor::LogCursor;
use super::stream_cache::StreamMetaCache;
use crate::index::{HOLES, IndexCursor, IndexManifest, IndexRow};
use crate::journal::ReadOnlyJournal;

/// The number of entries to read without the index, before looking for the index again.
const INDEX_RETRY_ENTRIES: u64 = 1 << 14;
/// The most streams that one reader follows through the index. Each takes a block of memory.
const MAX_INDEXED_STREAMS: u64 = 1024;
/// Looking one more stream up in the index takes about as long as reading this many entries.
const ENTRIES_PER_LOOKUP: u64 = 256;

/// The index and the journal as they were at one time.
struct OpenIndex {
    journal: ReadOnlyJournal,
    manifest: IndexManifest,
}

impl OpenIndex {
    /// Returns `None` if there is no index, or if it reaches further than the cursor can read.
    fn open(cursor: &mut LogCursor) -> Result<Option<Self>> {
        let journal = cursor.journal()?;
        let manifest = IndexManifest::read(&journal, u64::MAX)?;
        cursor.refresh();
        // The index may lack the rows of all that has been cleaned by now.
        cursor.prefer_cleaned_segments()?;
        let manifest = manifest.filter(|manifest| manifest.end() <= cursor.stored());
        Ok(manifest.map(|manifest| Self { journal, manifest }))
    }
}

/// The index rows of some streams, merged in the order of the log.
struct MergedIndexRows {
    index: OpenIndex,
    /// The rows are complete up to this entry.
    end: u64,
    cursors: Vec<IndexCursor>,
    /// Each cursor's next row: its entry, the cursor's number, and the row.
    next_rows: BinaryHeap<Reverse<(u64, usize, IndexRow)>>,
}

impl MergedIndexRows {
    /// Opens the rows of the reader's streams after the cursor's position. Returns `None` if the
    /// index does not cover that position, or if reading every entry would be faster.
    fn open(cursor: &mut LogCursor, streams: &mut StreamMetaCache) -> Result<Option<Self>> {
        let position = cursor.position();
        let Some(index) = OpenIndex::open(cursor)? else {
            return Ok(None);
        };
        if !(index.manifest.after..index.manifest.end()).contains(&position) {
            return Ok(None);
        }
        let indexed_entries = index.manifest.end() - position;
        let max_selected = (indexed_entries / ENTRIES_PER_LOOKUP).min(MAX_INDEXED_STREAMS);
        let selected = match streams.scope {
            StreamScope::Stream(stream) => Some((vec![stream], u64::MAX)),
            _ => streams.list_selected(cursor, max_selected as usize, indexed_entries / 4)?,
        };
        let Some((ids, complete_through)) = selected.filter(|(_, end)| *end > position) else {
            return Ok(None);
        };
        let mut rows = Self {
            end: index.manifest.end().min(complete_through),
            index,
            // A reader of any stream must stop at a hole, which may have held the stream's records.
            cursors: ids
                .into_iter()
                .chain([HOLES])
                .map(IndexCursor::new)
                .collect(),
            next_rows: BinaryHeap::new(),
        };
        for number in 0..rows.cursors.len() {
            rows.advance_cursor(number, position)?;
        }
        Ok(Some(rows))
    }

    fn advance_cursor(&mut self, number: usize, position: u64) -> Result<()> {
        let OpenIndex { journal, manifest } = &self.index;
        if let Some(row) = self.cursors[number].next(manifest, journal.disk(), position)? {
            self.next_rows.push(Reverse((row.entry, number, row)));
        }
        Ok(())
    }

    /// Returns the first row after `position`, if there is one up to `end`.
    fn next_row(&mut self, position: u64) -> Result<Option<IndexRow>> {
        while let Some(&Reverse((entry, number, row))) = self.next_rows.peek() {
            if entry > position {
                return Ok((entry <= self.end).then_some(row));
            }
            self.next_rows.pop();
            self.advance_cursor(number, position)?;
        }
        Ok(None)
    }
}

/// Moves a cursor from one journal frame of a reader's streams to the next.
#[derive(Default)]
pub struct IndexSeek {
    rows: Option<MergedIndexRows>,
    /// The index is not consulted again until the cursor has reached this entry.
    pub next_lookup: u64,
}

impl IndexSeek {
    /// Moves the cursor as far forward as the index allows. Returns true if the cursor has moved.
    pub fn skip_ahead(&mut self, cursor: &mut LogCursor, streams: &mut StreamMetaCache) -> bool {
        let position = cursor.position();
        if position >= self.next_lookup && !cursor.is_in_region() {
            let target = try_twice(|| self.jump_to_next_row(cursor, streams));
            self.next_lookup = target.unwrap_or(position + INDEX_RETRY_ENTRIES);
        }
        cursor.position() > position
    }

    /// Returns the entry up to which the cursor must then read, or `None` if the index does not
    /// cover the cursor's position.
    fn jump_to_next_row(
        &mut self,
        cursor: &mut LogCursor,
        streams: &mut StreamMetaCache,
    ) -> Result<Option<u64>> {
        let position = cursor.position();
        let mut rows = match self.rows.take() {
            Some(rows) if position < rows.end => rows,
            _ => match MergedIndexRows::open(cursor, streams)? {
                Some(rows) => rows,
                None => return Ok(None),
            },
        };
        let target = match rows.next_row(position)? {
            Some(row) => {
                cursor.jump(&rows.index.journal, &row)?;
                row.entry
            }
            // A row names the last batch of a frame, so one after `end` may stand for earlier ones.
            None if !rows.next_rows.is_empty() => return Ok(None),
            None => {
                cursor.go_to(rows.end);
                rows.end
            }
        };
        self.rows = Some(rows);
        Ok(Some(target))
    }
}

/// Returns the stream's last index row that has only records before `wanted`, if there is one.
pub fn last_row_before(
    cursor: &mut LogCursor,
    stream: StreamId,
    wanted: StreamSeq,
) -> Option<IndexRow> {
    try_twice(|| match OpenIndex::open(cursor)? {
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
