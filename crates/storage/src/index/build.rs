//! Writes index files from the journal: for new entries, and again for those that the cleaner has
//! moved or removed.

use embarcadero_protocol::{Entry, Result, StreamSeq};

use super::{HOLES, IndexFileMeta, IndexFileWriter, IndexMerge, IndexRow};
use crate::journal::{JournalCursor, ReadOnlyJournal};

/// The most entries that are read for one file.
pub const ENTRIES_PER_FILE: u64 = 1 << 17;

/// Writes the index file for some of the entries after `after`, and at most up to `through`. The
/// cursor must come from [`ReadOnlyJournal::cursor_after`].
pub fn write_index_file(
    journal: &ReadOnlyJournal,
    cursor: &mut JournalCursor,
    after: u64,
    through: u64,
) -> Result<IndexFileMeta> {
    let mut rows = Vec::new();
    for _ in 0..ENTRIES_PER_FILE {
        if cursor.position().seq >= through {
            break;
        }
        let (stream, last_record) = match cursor.advance()?.0 {
            Entry::Committed { batch, first } => (batch.stream(), first.last_of(batch.records())),
            Entry::Expired {
                stream,
                first,
                records,
            } => (stream, first.last_of(records)),
            Entry::Hole { .. } => (HOLES, StreamSeq(0)),
            _ => continue,
        };
        let row = IndexRow {
            stream,
            entry: cursor.position().seq,
            last_record,
            frame: cursor.frame_location(),
            generation: cursor.segment_header().indexed_generation(),
        };
        rows.pop_if(|earlier| have_same_stream_and_frame(earlier, &row));
        rows.push(row);
    }
    rows.sort_unstable_by_key(|row| (row.stream, row.entry));
    let through = through.min(cursor.position().seq);
    let generation = journal.manifest.last_generation;
    let mut writer = IndexFileWriter::create(journal.disk(), after, through, generation)?;
    for rows_of_frame in rows.chunk_by(have_same_stream_and_frame) {
        writer.push(&rows_of_frame[rows_of_frame.len() - 1])?;
    }
    writer.finish()
}

/// Of such rows, the index keeps only the last.
fn have_same_stream_and_frame(a: &IndexRow, b: &IndexRow) -> bool {
    a.stream == b.stream && a.frame == b.frame
}

/// Builds the replacement for one index file, in bounded steps.
pub struct IndexFileRebuild {
    pub outdated: IndexFileMeta,
    /// The files that cover the outdated file's first entries.
    pieces: Vec<IndexFileMeta>,
    merge: Option<IndexMerge>,
}

impl IndexFileRebuild {
    /// Chooses the file that has been outdated for longest, if the cleaner has outdated any.
    pub fn begin(journal: &ReadOnlyJournal, files: &[IndexFileMeta]) -> Result<Option<Self>> {
        let mut outdated: Option<IndexFileMeta> = None;
        let mut number = journal.manifest.first_segment;
        while number < journal.manifest.cleaned_before {
            let header = journal.header_of(number)?;
            number = header.last_number + 1;
            let end = journal.start_of(number)?.seq;
            for file in files {
                if file.generation < header.generation.min(journal.manifest.last_generation)
                    && file.after < end
                    && file.through > header.start.seq
                    && outdated.is_none_or(|other| file.generation < other.generation)
                {
                    outdated = Some(*file);
                }
            }
        }
        Ok(outdated.map(|outdated| Self {
            outdated,
            pieces: Vec::new(),
            merge: None,
        }))
    }

    /// Returns the replacement once it is complete.
    pub fn step(
        &mut self,
        journal: &ReadOnlyJournal,
        merged_rows: usize,
    ) -> Result<Option<IndexFileMeta>> {
        if let Some(mut merge) = self.merge.take() {
            if !merge.advance(merged_rows)? {
                self.merge = Some(merge);
                return Ok(None);
            }
            let merged = merge.finish()?;
            while let Some(input) = self.pieces.pop_if(|piece| piece.after >= merged.after) {
                journal.disk().discard(&input.name())?;
            }
            self.pieces.push(merged);
        }
        let after = self
            .pieces
            .last()
            .map_or(self.outdated.after, |it| it.through);
        let is_complete = after >= self.outdated.through;
        let inputs = match self.pieces[..] {
            [only] if is_complete => return Ok(Some(only)),
            _ if is_complete => Some(&self.pieces[..]),
            _ => IndexMerge::files_due(&self.pieces),
        };
        if let Some(inputs) = inputs {
            self.merge = Some(IndexMerge::begin(journal.disk(), inputs, 0)?);
        } else {
            let mut cursor = journal.cursor_after(after)?.without_payloads();
            let piece = write_index_file(journal, &mut cursor, after, self.outdated.through)?;
            self.pieces.push(piece);
        }
        Ok(None)
    }
}
