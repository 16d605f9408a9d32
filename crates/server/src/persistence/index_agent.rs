//! The indexer follows the durable journal and keeps its index, off the path of any acknowledgement. It
//! has nothing to do while the log has only the default stream.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::{ClockReading, Entry, ErrorCode, MonotonicTime, Result, StreamSeq};
use embarcadero_storage::index::{
    HOLES, IndexFile, IndexFileReader, IndexFileWriter, IndexManifest, IndexRow,
};
use embarcadero_storage::journal::{Journal, SegmentCatalog};

use super::index_merge::IndexMerge;

/// The most entries that one step indexes, and rows that it merges or checks.
const STRIDE: usize = 1 << 17;
/// A run is written once this many entries have waited this long, and for any at all after the next.
const SOON: (u64, Duration) = (1024, Duration::from_millis(100));
const LATEST: Duration = Duration::from_secs(1);
/// How long it leaves a journal alone that it cannot read.
const DAMAGE_PAUSE: Duration = Duration::from_secs(60);

pub struct IndexAgent {
    catalog: Arc<SegmentCatalog>,
    index: IndexManifest,
    /// Each is of runs that are later than the one's before it, and goes first. So a long one holds up nothing.
    merges: Vec<IndexMerge>,
    /// The runs that were there at the start and have yet to be checked, and the next row of the last.
    unchecked: (Vec<IndexFile>, u64),
    indexed_at: MonotonicTime,
    paused_until: MonotonicTime,
}

impl IndexAgent {
    /// Comes before the journal grows, after which the index of a longer one could pass for its own.
    pub fn new(catalog: Arc<SegmentCatalog>) -> Result<Self> {
        let journal = catalog.journal();
        let found = match IndexManifest::read(&journal, catalog.durable().seq) {
            Err(error) if error.code() == ErrorCode::Damaged => None,
            found => found?,
        };
        let index = found.clone().unwrap_or_default();
        let merges = Vec::new();
        let indexed_at = MonotonicTime(0);
        let paused_until = MonotonicTime(0);
        let mut indexer = Self {
            unchecked: (index.files.clone(), 0),
            catalog,
            index,
            merges,
            indexed_at,
            paused_until,
        };
        match found {
            Some(_) => indexer.sweep(&journal)?,
            None => indexer.start_over(&journal)?,
        }
        Ok(indexer)
    }

    /// Does a bounded piece of work, and says whether there was any. An error is final.
    pub fn step(&mut self, now: ClockReading) -> Result<bool> {
        let journal = self.catalog.journal();
        if !journal.manifest.has_streams || now.monotonic < self.paused_until {
            return Ok(false);
        }
        let tidied = self.tidy(&journal).or_else(|error| {
            if error.code() != ErrorCode::Damaged {
                return Err(error);
            }
            tracing::warn!("rebuilding the index: {error}");
            self.start_over(&journal).map(|()| true)
        });
        tidied
            .and_then(|worked| Ok(self.extend(now.monotonic)? | worked))
            .or_else(|error| {
                let pause = match error.code() {
                    ErrorCode::Trimmed => Duration::ZERO,
                    ErrorCode::DiskFull => LATEST,
                    ErrorCode::Damaged => {
                        tracing::error!("the index cannot grow: {error}");
                        DAMAGE_PAUSE
                    }
                    _ => return Err(error),
                };
                self.paused_until = now.monotonic + pause;
                self.merges.clear();
                self.sweep(&journal).map(|()| false)
            })
    }

    fn start_over(&mut self, journal: &Journal) -> Result<()> {
        (self.index, self.merges, self.unchecked) = Default::default();
        if journal.disk().find(IndexManifest::FILE)?.is_some() {
            journal
                .disk()
                .discard(IndexManifest::FILE)
                .and_then(|()| journal.disk().sync_names())?;
        }
        self.sweep(journal)
    }

    fn sweep(&self, journal: &Journal) -> Result<()> {
        IndexManifest::remove_other_files(
            journal.disk(),
            self.index
                .files
                .iter()
                .chain(self.merges.iter().map(|it| it.output.info())),
        )
    }

    /// Makes a change to the list, and removes the files that it no longer names.
    fn publish(&mut self, journal: &Journal, index: IndexManifest) -> Result<()> {
        index.write(journal.disk())?;
        let before = std::mem::replace(&mut self.index, index);
        if self
            .unchecked
            .0
            .extract_if(.., |run| !self.index.files.contains(run))
            .count()
            > 0
        {
            self.unchecked.1 = 0;
        }
        let mut gone = before
            .files
            .iter()
            .filter(|run| !self.index.files.contains(run));
        gone.try_for_each(|run| journal.disk().discard(&run.name()))
    }

    /// Merges, or else checks what it has found at the start.
    fn tidy(&mut self, journal: &Journal) -> Result<bool> {
        let taken = self
            .merges
            .last()
            .map_or(0, |merge| merge.output.info().through);
        let free =
            &self.index.files[self.index.files.partition_point(|run| run.through <= taken)..];
        if let Some(runs) = IndexMerge::files_due(free) {
            self.merges
                .push(IndexMerge::begin(journal.disk(), runs, self.index.after)?);
        }
        let Some(mut merge) = self.merges.pop() else {
            return self.check(journal);
        };
        if !merge.advance(4 * STRIDE)? {
            self.merges.push(merge);
            return Ok(true);
        }
        let merged = merge.output.finish()?;
        let mut index = self.index.clone();
        let [first, end] = [merged.after, merged.through]
            .map(|it| index.files.partition_point(|run| run.through <= it));
        index.files.splice(first..end, [merged]);
        self.publish(journal, index).map(|()| true)
    }

    fn check(&mut self, journal: &Journal) -> Result<bool> {
        let (runs, next) = &mut self.unchecked;
        let Some(&run) = runs.last() else {
            return Ok(false);
        };
        let mut reader = IndexFileReader::open(journal.disk(), run)?;
        let until = run.rows.min(*next + STRIDE as u64);
        (*next..until).try_for_each(|at| reader.row(at).map(drop))?;
        *next = if runs.pop_if(|_| until == run.rows).is_some() {
            0
        } else {
            until
        };
        Ok(true)
    }

    /// Adds a run for the entries that have become durable, and drops those that retention has overtaken.
    fn extend(&mut self, now: MonotonicTime) -> Result<bool> {
        let durable = self.catalog.durable().seq;
        let waited = now.since(self.indexed_at);
        let backlog = durable - self.index.end();
        if !(backlog >= STRIDE as u64
            || backlog >= SOON.0 && waited >= SOON.1
            || backlog > 0 && waited >= LATEST)
        {
            return Ok(false);
        }
        self.indexed_at = now;
        // The manifest names every segment that was durable before it was read.
        let journal = &self.catalog.journal();
        let mut index = self.index.clone();
        let mut cursor = journal
            .seek(|point| point.seq <= index.end())?
            .without_payloads();
        cursor.skip_to(index.end())?;
        let after = cursor.position().seq;
        if after >= durable {
            return Ok(false);
        }
        index.after = index.after.max(
            journal
                .start_of(journal.manifest.first_segment)
                .map_or(0, |start| start.seq),
        );
        if after > index.end() {
            self.start_over(journal)?;
            index = IndexManifest {
                after,
                ..IndexManifest::default()
            };
        } else if self.merges.is_empty() {
            index.files.retain(|run| run.through > index.after);
        }
        let mut rows = Vec::new();
        while cursor.position().seq < durable.min(after + STRIDE as u64) {
            let (stream, last) = match cursor.advance()?.0 {
                Entry::Committed { batch, first } => {
                    (batch.stream(), first.last_of(batch.records()))
                }
                Entry::Hole { .. } => (HOLES, StreamSeq(0)),
                _ => continue,
            };
            let row = IndexRow {
                stream,
                entry: cursor.position().seq,
                last_record: last,
                frame: cursor.frame_location(),
            };
            rows.pop_if(|earlier| is_superseded(earlier, &row));
            rows.push(row);
        }
        rows.sort_unstable_by_key(|row| (row.stream, row.entry));
        let mut writer = IndexFileWriter::create(journal.disk(), after, cursor.position().seq)?;
        rows.chunk_by(is_superseded)
            .try_for_each(|same| writer.push(&same[same.len() - 1]))?;
        index.files.push(writer.finish()?);
        index.anchor = (
            cursor.frame_location().segment,
            journal.marker_of(cursor.frame_location().segment)?,
        );
        self.publish(journal, index).map(|()| true)
    }
}

fn is_superseded(earlier: &IndexRow, later: &IndexRow) -> bool {
    (earlier.stream, earlier.frame) == (later.stream, later.frame)
}
