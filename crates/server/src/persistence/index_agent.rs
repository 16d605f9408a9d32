//! The index agent follows the durable journal and keeps the streams' index, off the path of any
//! acknowledgement. It has nothing to do while the log has only the default stream.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{ClockReading, ErrorCode, MonotonicTime, Result, StreamScope};
use embarcadero_storage::index::{
    ENTRIES_PER_FILE, IndexEndSegment, IndexFileMeta, IndexFileReader, IndexFileRebuild,
    IndexManifest, IndexMerge, write_index_file,
};
use embarcadero_storage::journal::{Disk, JournalCatalog, ReadOnlyJournal};

const CHECKED_ROWS_PER_STEP: u64 = 1 << 17;
const MERGED_ROWS_PER_STEP: usize = 1 << 19;
/// A backlog of this many entries is indexed after the short delay, and a smaller one after the
/// long delay. A backlog that fills a step is indexed at once.
const SHORT_DELAY_BACKLOG: u64 = 1024;
const SHORT_DELAY: Duration = Duration::from_millis(100);
const LONG_DELAY: Duration = Duration::from_secs(1);
/// An outdated file still leads readers to their entries, only more slowly. So after rebuilding
/// one, the agent waits this many times as long before it looks for another.
const REBUILD_SPACING: u32 = 10;
/// How long the agent pauses after each of these errors.
const PAUSE_AFTER_DISK_FULL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_DAMAGE: Duration = Duration::from_secs(60);

/// Writes index files for new entries, merges them, and rebuilds those that are damaged or
/// outdated.
pub struct IndexAgent {
    catalog: Arc<JournalCatalog>,
    index: IndexManifest,
    /// A stack. Each merge is of newer files than the merge below it, and only the top one makes
    /// progress. So a long merge never delays the short merges that become due meanwhile.
    merges: Vec<IndexMerge>,
    /// The files that existed at the start, and whose checksums have not been checked yet.
    unchecked_files: Vec<IndexFileMeta>,
    /// The next row to check in the last of those files.
    next_unchecked_row: u64,
    /// Set while a file that the cleaner has outdated is being replaced, with when that began.
    rebuild: Option<(IndexFileRebuild, MonotonicTime)>,
    next_rebuild_at: MonotonicTime,
    /// The journal's last generation when no file was found to be outdated.
    checked_generation: u32,
    indexed_at: MonotonicTime,
    paused_until: MonotonicTime,
}

impl IndexAgent {
    /// Must be called before the journal grows. After that, an index that was written for a longer
    /// journal could pass for this journal's.
    pub fn new(catalog: Arc<JournalCatalog>) -> Result<Self> {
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
            rebuild: None,
            next_rebuild_at: MonotonicTime(0),
            checked_generation: 0,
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
        let pause = match self.work(&journal, now.monotonic) {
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
        self.rebuild = None;
        self.remove_unused_files(journal.disk())?;
        Ok(false)
    }

    fn work(&mut self, journal: &ReadOnlyJournal, now: MonotonicTime) -> Result<bool> {
        let disk = journal.disk();
        let has_merged_or_checked = match self.merge_or_check(disk) {
            Err(error) if error.code() == ErrorCode::Damaged => {
                tracing::warn!("rebuilding the index: {error}");
                self.discard_index(disk)?;
                true
            }
            outcome => outcome?,
        };
        let has_indexed = self.is_indexing_due(now) && self.index_new_entries(now)?;
        let has_rebuilt = self.rebuild_outdated_file(journal, now)?;
        Ok(has_merged_or_checked || has_indexed || has_rebuilt)
    }

    /// Continues or begins to replace a file. Returns false if there was nothing to do.
    fn rebuild_outdated_file(
        &mut self,
        journal: &ReadOnlyJournal,
        now: MonotonicTime,
    ) -> Result<bool> {
        let Some((rebuild, began_at)) = &mut self.rebuild else {
            let generation = journal.manifest.last_generation;
            if generation != self.checked_generation
                && now >= self.next_rebuild_at
                && self.merges.is_empty()
            {
                self.next_rebuild_at = now + PAUSE_AFTER_DAMAGE;
                let rebuild = match IndexFileRebuild::begin(journal, &self.index.files) {
                    // Indexing goes on beside a damaged segment.
                    Err(error) if error.code() == ErrorCode::Damaged => return Ok(false),
                    rebuild => rebuild?,
                };
                if rebuild.is_none() {
                    self.checked_generation = generation;
                    self.next_rebuild_at = now + LONG_DELAY;
                }
                self.rebuild = rebuild.map(|rebuild| (rebuild, now));
            }
            return Ok(self.rebuild.is_some());
        };
        if let Some(replacement) = rebuild.step(journal, MERGED_ROWS_PER_STEP)? {
            let mut index = self.index.clone();
            // The replacement has no rows for the segments that retention has removed.
            let current = self.catalog.journal();
            let kept_after = current.start_of(current.manifest.first_segment)?.seq;
            index.after = index.after.max(kept_after);
            for file in index.files.iter_mut().filter(|it| **it == rebuild.outdated) {
                *file = replacement;
            }
            self.next_rebuild_at = now + SHORT_DELAY.max(REBUILD_SPACING * now.since(*began_at));
            self.rebuild = None;
            self.publish(journal.disk(), index)?;
        }
        Ok(true)
    }

    fn discard_index(&mut self, disk: &dyn Disk) -> Result<()> {
        self.index = IndexManifest::default();
        self.merges.clear();
        self.rebuild = None;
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
        let rebuilding_through = self.rebuild.as_ref().map_or(0, |it| it.0.outdated.through);
        let last_merge = self.merges.last();
        let merging_through = last_merge.map_or(rebuilding_through, |it| it.output().through);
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
            ENTRIES_PER_FILE.. => true,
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
        let after = cursor.position().seq.max(index.end());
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
        } else if self.merges.is_empty() && self.rebuild.is_none() {
            index.files.retain(|file| file.through > index.after);
        }

        index
            .files
            .push(write_index_file(&journal, &mut cursor, after, durable)?);
        let header = cursor.segment_header();
        index.anchor = IndexEndSegment {
            segment: header.number,
            marker: header.marker,
        };
        self.publish(journal.disk(), index)?;
        Ok(true)
    }
}
