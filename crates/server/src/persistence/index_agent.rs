//! The index agent follows the durable journal and keeps the streams' index, off the path of any
//! acknowledgement. It has nothing to do while the log has only the default stream.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{
    ClockReading, Entry, ErrorCode, MonotonicTime, Result, StreamScope, StreamSeq,
};
use embarcadero_storage::index::{
    HOLES, IndexEndSegment, IndexFileMeta, IndexFileReader, IndexFileWriter, IndexManifest,
    IndexMerge, IndexRow,
};
use embarcadero_storage::journal::{Disk, JournalCursor, ReadOnlyJournal, SegmentListWriter};

const INDEXED_ENTRIES_PER_STEP: u64 = 1 << 17;
const CHECKED_ROWS_PER_STEP: u64 = 1 << 17;
const MERGED_ROWS_PER_STEP: usize = 1 << 19;
/// A backlog of this many entries is indexed after the short delay, and a smaller one after the
/// long delay. A backlog that fills a step is indexed at once.
const SHORT_DELAY_BACKLOG: u64 = 1024;
const SHORT_DELAY: Duration = Duration::from_millis(100);
const LONG_DELAY: Duration = Duration::from_secs(1);
/// How long the agent pauses after each of these errors.
const PAUSE_AFTER_DISK_FULL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_DAMAGE: Duration = Duration::from_secs(60);

/// Writes index files for new entries, merges them, and rebuilds an index that is damaged.
pub struct IndexAgent {
    catalog: Arc<SegmentListWriter>,
    index: IndexManifest,
    /// A stack. Each merge is of newer files than the merge below it, and only the top one makes
    /// progress. So a long merge never delays the short merges that become due meanwhile.
    merges: Vec<IndexMerge>,
    /// The files that existed at the start, and whose checksums have not been checked yet.
    unchecked_files: Vec<IndexFileMeta>,
    /// The next row to check in the last of those files.
    next_unchecked_row: u64,
    indexed_at: MonotonicTime,
    paused_until: MonotonicTime,
}

impl IndexAgent {
    /// Must be called before the journal grows. After that, an index that was written for a longer
    /// journal could pass for this journal's.
    pub fn new(catalog: Arc<SegmentListWriter>) -> Result<Self> {
        let journal = catalog.journal();
        let stored = match IndexManifest::read(&journal, catalog.durable().seq) {
            Err(error) if error.code() == ErrorCode::Damaged => None,
            stored => stored?,
        };
        let mut agent = Self {
            catalog,
            index: IndexManifest::default(),
            merges: Vec::new(),
            unchecked_files: Vec::new(),
            next_unchecked_row: 0,
            indexed_at: MonotonicTime(0),
            paused_until: MonotonicTime(0),
        };
        match stored {
            Some(index) => {
                agent.unchecked_files = index.files.clone();
                agent.index = index;
                agent.remove_unused_files(journal.disk())?;
            }
            None => agent.discard_index(journal.disk())?,
        }
        Ok(agent)
    }

    /// Does a bounded piece of work, and returns true if there was any. After an error, the agent
    /// must not be stepped again.
    pub fn step(&mut self, now: ClockReading) -> Result<bool> {
        let journal = self.catalog.journal();
        if journal.manifest.is_all_in(StreamScope::DEFAULT) || now.monotonic < self.paused_until {
            return Ok(false);
        }
        let pause = match self.work(journal.disk(), now.monotonic) {
            Err(error) if error.code() == ErrorCode::Trimmed => Duration::ZERO,
            Err(error) if error.code() == ErrorCode::DiskFull => PAUSE_AFTER_DISK_FULL,
            Err(error) if error.code() == ErrorCode::Damaged => {
                tracing::error!("the index cannot grow: {error}");
                PAUSE_AFTER_DAMAGE
            }
            outcome => return outcome,
        };
        self.paused_until = now.monotonic + pause;
        self.merges.clear();
        self.remove_unused_files(journal.disk())?;
        Ok(false)
    }

    fn work(&mut self, disk: &dyn Disk, now: MonotonicTime) -> Result<bool> {
        let has_merged_or_checked = match self.merge_or_check(disk) {
            Err(error) if error.code() == ErrorCode::Damaged => {
                tracing::warn!("rebuilding the index: {error}");
                self.discard_index(disk)?;
                true
            }
            outcome => outcome?,
        };
        let has_indexed = self.is_indexing_due(now) && self.index_new_entries(now)?;
        Ok(has_merged_or_checked || has_indexed)
    }

    fn discard_index(&mut self, disk: &dyn Disk) -> Result<()> {
        self.index = IndexManifest::default();
        self.merges.clear();
        self.unchecked_files.clear();
        self.next_unchecked_row = 0;
        if disk.find(IndexManifest::FILE)?.is_some() {
            disk.discard(IndexManifest::FILE)?;
            disk.sync_names()?;
        }
        self.remove_unused_files(disk)
    }

    fn remove_unused_files(&self, disk: &dyn Disk) -> Result<()> {
        let merge_outputs = self.merges.iter().map(IndexMerge::output);
        IndexManifest::remove_other_files(disk, self.index.files.iter().chain(merge_outputs))
    }

    /// Replaces the index's manifest, and removes the files that it no longer lists.
    fn publish(&mut self, disk: &dyn Disk, index: IndexManifest) -> Result<()> {
        index.write(disk)?;
        let previous = std::mem::replace(&mut self.index, index);
        let unchecked_before = self.unchecked_files.len();
        self.unchecked_files
            .retain(|file| self.index.files.contains(file));
        if self.unchecked_files.len() < unchecked_before {
            self.next_unchecked_row = 0;
        }
        for file in &previous.files {
            if !self.index.files.contains(file) {
                disk.discard(&file.name())?;
            }
        }
        Ok(())
    }

    /// Continues or begins a merge. If none is due, checks the files that existed at the start.
    fn merge_or_check(&mut self, disk: &dyn Disk) -> Result<bool> {
        let merging_through = self.merges.last().map_or(0, |merge| merge.output().through);
        let newer_files = &self.index.files[self.index.count_files_through(merging_through)..];
        if let Some(due) = IndexMerge::files_due(newer_files) {
            self.merges
                .push(IndexMerge::begin(disk, due, self.index.after)?);
        }
        let Some(mut merge) = self.merges.pop() else {
            return self.check_old_files(disk);
        };
        if !merge.advance(MERGED_ROWS_PER_STEP)? {
            self.merges.push(merge);
            return Ok(true);
        }
        let merged = merge.finish()?;
        let mut index = self.index.clone();
        let inputs =
            index.count_files_through(merged.after)..index.count_files_through(merged.through);
        index.files.splice(inputs, [merged]);
        self.publish(disk, index)?;
        Ok(true)
    }

    fn check_old_files(&mut self, disk: &dyn Disk) -> Result<bool> {
        let Some(&file) = self.unchecked_files.last() else {
            return Ok(false);
        };
        let end = file
            .rows
            .min(self.next_unchecked_row + CHECKED_ROWS_PER_STEP);
        IndexFileReader::open(disk, file)?.check_rows(self.next_unchecked_row..end)?;
        if end == file.rows {
            self.unchecked_files.pop();
            self.next_unchecked_row = 0;
        } else {
            self.next_unchecked_row = end;
        }
        Ok(true)
    }

    fn is_indexing_due(&self, now: MonotonicTime) -> bool {
        let waited = now.since(self.indexed_at);
        match self.catalog.durable().seq - self.index.end() {
            0 => false,
            INDEXED_ENTRIES_PER_STEP.. => true,
            SHORT_DELAY_BACKLOG.. => waited >= SHORT_DELAY,
            _ => waited >= LONG_DELAY,
        }
    }

    /// Adds a file for entries that have become durable, and drops the files whose entries
    /// retention has removed.
    fn index_new_entries(&mut self, now: MonotonicTime) -> Result<bool> {
        self.indexed_at = now;
        // The manifest is read second, so that it lists every segment with an entry up to
        // `durable`.
        let durable = self.catalog.durable().seq;
        let journal = self.catalog.journal();
        let mut index = self.index.clone();
        let mut cursor = journal
            .seek(|start| start.seq <= index.end())?
            .without_payloads();
        cursor.skip_to(index.end())?;
        let after = cursor.position().seq;
        if after >= durable {
            return Ok(false);
        }

        if let Ok(journal_start) = journal.start_of(journal.manifest.first_segment) {
            index.after = index.after.max(journal_start.seq);
        }
        if after > index.end() {
            // Retention has removed entries that were never indexed.
            self.discard_index(journal.disk())?;
            index = IndexManifest {
                after,
                ..IndexManifest::default()
            };
        } else if self.merges.is_empty() {
            index.files.retain(|file| file.through > index.after);
        }

        let through = durable.min(after + INDEXED_ENTRIES_PER_STEP);
        index
            .files
            .push(write_index_file(&journal, &mut cursor, through)?);
        let segment = cursor.frame_location().segment;
        index.anchor = IndexEndSegment {
            segment,
            marker: journal.marker_of(segment)?,
        };
        self.publish(journal.disk(), index)?;
        Ok(true)
    }
}

/// Writes the index file for the entries from the cursor up to `through`.
fn write_index_file(
    journal: &ReadOnlyJournal,
    cursor: &mut JournalCursor,
    through: u64,
) -> Result<IndexFileMeta> {
    let after = cursor.position().seq;
    let mut rows = Vec::new();
    while cursor.position().seq < through {
        let (entry, _) = cursor.advance()?;
        let (stream, last_record) = match entry {
            Entry::Committed { batch, first } => (batch.stream(), first.last_of(batch.records())),
            Entry::Hole { .. } => (HOLES, StreamSeq(0)),
            _ => continue,
        };
        let row = IndexRow {
            stream,
            entry: cursor.position().seq,
            last_record,
            frame: cursor.frame_location(),
        };
        rows.pop_if(|earlier| have_same_stream_and_frame(earlier, &row));
        rows.push(row);
    }
    rows.sort_unstable_by_key(|row| (row.stream, row.entry));
    let mut writer = IndexFileWriter::create(journal.disk(), after, cursor.position().seq)?;
    for rows_of_frame in rows.chunk_by(have_same_stream_and_frame) {
        writer.push(&rows_of_frame[rows_of_frame.len() - 1])?;
    }
    writer.finish()
}

/// Of such rows, the index keeps only the last.
fn have_same_stream_and_frame(a: &IndexRow, b: &IndexRow) -> bool {
    a.stream == b.stream && a.frame == b.frame
}
