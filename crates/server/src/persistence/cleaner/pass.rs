//! Rewrites the segments that a plan has chosen, from the oldest to the newest.
//!
//! In that order, a crash never leaves a value whose later null value is gone, or a record that is
//! older than one that has expired. A rewrite takes in its small neighbours, if they are no more
//! than twice as large as what it keeps. So there are few small files, and a byte is copied only
//! each time that its file grows by half.

use std::collections::{HashMap, HashSet, VecDeque};

use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::{BatchHeader, Entry, Error, ErrorCode, Result, StreamId};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::{
    CleaningStatus, JournalCatalog, JournalCursor, ReadOnlyJournal, ignore_disk_full,
};
use embarcadero_storage::metadata::SettingsChanges;
use embarcadero_storage::summary::stored_bytes;

use super::key_map::LatestByRecordKey;
use super::plan::{CleaningPlan, PlannedSegment};
use super::progress::SavedCleanerState;
use super::replica::{StreamTableReplica, sealed_summary};
use super::rewrite::{LastExpiredEntries, RewriteDryRun, SegmentMerge};
use super::rules::{CleaningRules, CompactionRound, is_removed};
use super::{BYTES_PER_STEP, CleanerSettings};

/// A merge has at most this many inputs, so that it frees their space soon.
const MAX_INPUTS: usize = 16;
/// A neighbour of 1/256 of a segment's size is taken in, however little the rewrite keeps.
const TINY_SEGMENT_DIVISOR: u64 = 256;
/// A replacement of this size is attempted even on a full disk, in the space that the server has
/// set aside. A larger one needs its own size and this much more, which is left for the journal.
const SMALL_REPLACEMENT: u64 = 256 << 10;

/// How far a round has compacted.
#[derive(Clone, Copy)]
pub struct CompactionOutcome {
    pub through: u64,
    pub has_tombstones: bool,
    /// False if a segment or a stream has been left out, so that a later round must compact the
    /// same entries again.
    pub is_complete: bool,
}

#[derive(Clone, Copy)]
pub struct PassOutcome {
    /// Why segments have been left as they are, as constants of [`CleaningStatus`].
    pub obstacles: u64,
    pub has_freed_space: bool,
    /// The last change of settings for which the round has kept records, or zero.
    pub spared_for_entry: u64,
    /// `None` unless the round has compacted.
    pub compaction: Option<CompactionOutcome>,
}

impl PassOutcome {
    /// The outcome of a round before any rewrite.
    pub fn of_plan(plan: &CleaningPlan) -> Self {
        // If there was nothing to compact, the null values have gone with their streams.
        let nothing_left = CompactionOutcome {
            through: plan.rewritable_through,
            has_tombstones: false,
            is_complete: true,
        };
        Self {
            obstacles: u64::from(plan.has_damage) * CleaningStatus::DAMAGED_SEGMENT,
            has_freed_space: false,
            spared_for_entry: 0,
            compaction: (plan.compacts && plan.rewrites_before == 0 && !plan.has_damage)
                .then_some(nothing_left),
        }
    }
}

/// Consecutive segments that will be merged into one.
#[derive(Default)]
struct SegmentsToMerge {
    inputs: Vec<PlannedSegment>,
    kept_bytes: u64,
    last_expired: LastExpiredEntries,
}

enum PassTask {
    /// Fills the key map from the segment with this index, which the cursor has open if it is set.
    MapKeys(usize, Option<Box<JournalCursor>>),
    ChooseNext,
    DryRun(Box<RewriteDryRun>),
    Merge(Box<SegmentMerge>, Vec<PlannedSegment>),
    /// This is a step of its own, so that new settings during the merge's sync still count.
    Install(Box<SegmentMerge>, Vec<PlannedSegment>),
}

pub struct CleaningPass {
    settings: CleanerSettings,
    rules: CleaningRules,
    unvisited: VecDeque<PlannedSegment>,
    /// The segments before `to_merge` that may be taken into it, oldest first.
    visited: Vec<PlannedSegment>,
    to_merge: SegmentsToMerge,
    /// A segment that has been analyzed, and waits until `to_merge` has been written.
    waiting: Option<Box<RewriteDryRun>>,
    task: PassTask,
    /// The last entry that the round can compact.
    rewritable_through: u64,
    outcome: PassOutcome,
}

impl CleaningPass {
    pub fn new(
        plan: CleaningPlan,
        settings: CleanerSettings,
        progress: SavedCleanerState,
    ) -> Result<Self> {
        let outcome = PassOutcome::of_plan(&plan);
        let mut rules = plan.rules;
        let mut task = PassTask::ChooseNext;
        if plan.compacts {
            rules.compaction = Some(CompactionRound {
                keys: LatestByRecordKey::new(settings.memory)?,
                through: progress.compacted_through,
                history: progress.compactions,
                is_complete: !plan.has_damage,
                has_tombstones: false,
                streams_with_dropped_tombstone: HashSet::new(),
                streams_keeping_tombstones: HashSet::new(),
                streams_left_out: HashSet::new(),
            });
            task = PassTask::MapKeys(0, None);
        }
        Ok(Self {
            settings,
            rules,
            unvisited: plan.segments.into(),
            visited: Vec::new(),
            to_merge: SegmentsToMerge::default(),
            waiting: None,
            task,
            rewritable_through: plan.rewritable_through,
            outcome,
        })
    }

    /// Makes the rest of the pass keep what these changes of settings, which `replica` lacks, may
    /// want kept. A change counts before it is durable, since keeping records loses nothing.
    ///
    /// The pass repeats its unwritten work if it has decided against such records. It does so at
    /// most twice for each stream, so changes cannot keep the pass from ending.
    pub fn spare(
        &mut self,
        changes_by_stream: &HashMap<StreamId, SettingsChanges>,
        journal: &ReadOnlyJournal,
        replica: &StreamTableReplica,
    ) -> Result<()> {
        let mut must_redo = false;
        for (&stream, changes) in changes_by_stream {
            let mut is_newly_spared = self.rules.streams_kept_from_expiry.insert(stream);
            must_redo |= self.rules.streams_with_expired_batch.remove(&stream);
            if let Some(compaction) = &mut self.rules.compaction
                && replica.table.exists(stream)
                && replica.table.settings(stream).compact
            {
                is_newly_spared |= compaction.streams_keeping_tombstones.insert(stream);
                must_redo |= compaction.streams_with_dropped_tombstone.remove(&stream);
                if changes.last_without_compaction > replica.position()
                    && compaction.streams_left_out.insert(stream)
                {
                    compaction.is_complete = false;
                    is_newly_spared = true;
                    must_redo = true;
                }
            }
            if is_newly_spared {
                self.outcome.spared_for_entry = self.outcome.spared_for_entry.max(changes.last);
            }
        }
        if !must_redo {
            return Ok(());
        }
        let in_progress = match std::mem::replace(&mut self.task, PassTask::ChooseNext) {
            PassTask::DryRun(dry_run) => vec![dry_run.segment],
            PassTask::Merge(merge, inputs) | PassTask::Install(merge, inputs) => {
                drop(merge);
                SegmentMerge::remove_output(journal.disk())?;
                inputs
            }
            other => {
                self.task = other;
                Vec::new()
            }
        };
        self.analyze_again(in_progress);
        Ok(())
    }

    /// Forgets what the old rules have found for the segments that are not rewritten yet. The
    /// segments `in_progress` come after `to_merge`, and before `waiting`.
    fn analyze_again(&mut self, in_progress: Vec<PlannedSegment>) {
        let mut segments = std::mem::take(&mut self.to_merge).inputs;
        segments.extend(in_progress);
        segments.extend(self.waiting.take().map(|dry_run| dry_run.segment));
        for segment in segments.into_iter().rev() {
            self.unvisited.push_front(segment);
        }
    }

    /// Does a bounded piece of work, and returns the outcome once there is none left.
    pub fn step(
        &mut self,
        catalog: &JournalCatalog,
        replica: &StreamTableReplica,
    ) -> Result<Option<PassOutcome>> {
        let journal = catalog.journal();
        match std::mem::replace(&mut self.task, PassTask::ChooseNext) {
            PassTask::MapKeys(index, cursor) => {
                if let Err(error) = self.map_keys(&journal, &replica.table, index, cursor) {
                    self.note_failure(&journal, error, &[])?;
                }
            }
            PassTask::ChooseNext => return self.choose_next(&journal),
            PassTask::DryRun(mut dry_run) => match dry_run.step(&mut self.rules, &replica.table) {
                Ok(false) => self.task = PassTask::DryRun(dry_run),
                Ok(true) => {
                    if !dry_run.is_worth_rewriting && dry_run.segment.is_chosen {
                        let number = dry_run.segment.header.number;
                        let mut summary = sealed_summary(&journal, number)?;
                        summary.cleaned_through = replica.position();
                        ignore_disk_full(summary.write(journal.disk(), number))?;
                    }
                    self.waiting = Some(dry_run);
                }
                Err(error) => self.note_failure(&journal, error, &[dry_run.segment])?,
            },
            PassTask::Merge(mut merge, inputs) => {
                match merge.step(&journal, &mut self.rules, &replica.table) {
                    Ok(false) => self.task = PassTask::Merge(merge, inputs),
                    Ok(true) => self.task = PassTask::Install(merge, inputs),
                    Err(error) => self.note_failure(&journal, error, &inputs)?,
                }
            }
            PassTask::Install(merge, inputs) => {
                match merge.install(catalog, journal.disk(), replica.position()) {
                    Ok(segment) => {
                        self.outcome.has_freed_space = true;
                        self.visited.push(segment);
                    }
                    Err(error) => self.note_failure(&journal, error, &inputs)?,
                }
            }
        }
        Ok(None)
    }

    /// Leaves these segments as they are, unless `error` is one that must stop the server.
    fn note_failure(
        &mut self,
        journal: &ReadOnlyJournal,
        error: Error,
        segments: &[PlannedSegment],
    ) -> Result<()> {
        let obstacle = match error.code() {
            ErrorCode::DiskFull => CleaningStatus::DISK_FULL,
            ErrorCode::Damaged => CleaningStatus::DAMAGED_SEGMENT,
            _ => return Err(error),
        };
        if self.outcome.obstacles & obstacle == 0 {
            tracing::warn!("the cleaner leaves a segment as it is: {error}");
        }
        self.outcome.obstacles |= obstacle;
        SegmentMerge::remove_output(journal.disk())?;
        self.visited.clear();
        for segment in segments {
            if let Ok(summary) = sealed_summary(journal, segment.header.number) {
                let stored = summary.streams.iter().filter(|(_, row)| row.bytes > 0);
                self.rules
                    .streams_kept_from_expiry
                    .extend(stored.map(|(stream, _)| stream));
            }
        }
        if let Some(compaction) = &mut self.rules.compaction {
            compaction.is_complete = false;
        }
        self.analyze_again(Vec::new());
        Ok(())
    }

    /// Adds the keys of some more records to the map, until that is full.
    fn map_keys(
        &mut self,
        journal: &ReadOnlyJournal,
        table: &StreamTable,
        index: usize,
        cursor: Option<Box<JournalCursor>>,
    ) -> Result<()> {
        let compaction = self.rules.compaction.as_mut().expect("the round compacts");
        let Some(segment) = self.unvisited.get(index) else {
            compaction.through = compaction.through.max(self.rewritable_through);
            return Ok(());
        };
        if !segment.has_compacted_streams || segment.end.seq <= compaction.through {
            self.task = PassTask::MapKeys(index + 1, None);
            return Ok(());
        }
        let mut cursor = match cursor {
            Some(cursor) => cursor,
            None => {
                let after = compaction.through.max(segment.header.start.seq);
                Box::new(journal.cursor_after(after)?.without_payloads())
            }
        };
        let mut read = 0;
        while cursor.position().seq < segment.end.seq && read < BYTES_PER_STEP {
            if compaction.keys.is_full() {
                return Ok(());
            }
            let (entry, _) = cursor.advance()?;
            read += stored_bytes(cursor.words());
            if let Entry::Committed { batch, first } = entry
                && batch.has_any_flag(BatchHeader::ATTRIBUTES)
                && table.settings(batch.stream()).compact
                && let Some(stored) = StoredRecords::parse(&batch, cursor.load_payload()?)
            {
                for (index, bytes) in stored.iter() {
                    let record = first.0 + u64::from(index);
                    if let Some(key) = RecordView::of(bytes, true).record_key
                        && !is_removed(table, batch.stream(), record)
                    {
                        compaction.keys.insert(batch.stream(), key, record);
                    }
                }
            }
            compaction.through = cursor.position().seq;
        }
        self.task = PassTask::MapKeys(index, Some(cursor));
        Ok(())
    }

    fn choose_next(&mut self, journal: &ReadOnlyJournal) -> Result<Option<PassOutcome>> {
        if let Some(dry_run) = self.waiting.take() {
            if !dry_run.is_worth_rewriting {
                let mut segment = dry_run.segment;
                segment.is_chosen = false;
                segment.has_compacted_streams = false;
                segment.expiry.is_applied = false;
                self.unvisited.push_front(segment);
            } else if self.to_merge.inputs.is_empty()
                || self.can_append(journal, &dry_run.segment, dry_run.kept_bytes)
            {
                self.to_merge.inputs.push(dry_run.segment);
                self.to_merge.kept_bytes += dry_run.kept_bytes;
                self.to_merge.last_expired.extend(dry_run.last_expired);
            } else {
                self.waiting = Some(dry_run);
                self.begin_merge(journal)?;
            }
            return Ok(None);
        }
        let Some(next) = self.unvisited.front().copied() else {
            if self.to_merge.inputs.is_empty() {
                return Ok(Some(self.finish()));
            }
            self.begin_merge(journal)?;
            return Ok(None);
        };
        let compacted_through = self.rules.compaction.as_ref().map_or(0, |it| it.through);
        if next.is_chosen
            || (next.has_compacted_streams && next.header.start.seq < compacted_through)
        {
            self.unvisited.pop_front();
            match RewriteDryRun::begin(journal, next) {
                Ok(dry_run) => self.task = PassTask::DryRun(Box::new(dry_run)),
                Err(error) => self.note_failure(journal, error, &[next])?,
            }
        } else if self.to_merge.inputs.is_empty() {
            self.visited.extend(self.unvisited.pop_front());
        } else if self.is_small(&next) && self.can_append(journal, &next, next.size) {
            self.to_merge.inputs.extend(self.unvisited.pop_front());
            self.to_merge.kept_bytes += next.size;
        } else {
            self.begin_merge(journal)?;
        }
        Ok(None)
    }

    fn is_small(&self, neighbour: &PlannedSegment) -> bool {
        neighbour.size
            <= (2 * self.to_merge.kept_bytes).max(self.settings.segment_size / TINY_SEGMENT_DIVISOR)
    }

    fn can_grow(&self, journal: &ReadOnlyJournal, bytes: u64) -> bool {
        let total = self.to_merge.kept_bytes + bytes;
        self.to_merge.inputs.len() < MAX_INPUTS
            && total <= self.settings.segment_size
            && self.outcome.obstacles & CleaningStatus::DISK_FULL == 0
            && journal
                .disk()
                .space()
                .is_none_or(|space| space.free_bytes >= 4 * total + SMALL_REPLACEMENT)
    }

    fn can_append(&self, journal: &ReadOnlyJournal, segment: &PlannedSegment, bytes: u64) -> bool {
        let last = self.to_merge.inputs.last();
        last.is_some_and(|last| last.header.last_number + 1 == segment.header.number)
            && self.can_grow(journal, bytes)
    }

    fn begin_merge(&mut self, journal: &ReadOnlyJournal) -> Result<()> {
        while let Some(earlier) = self.visited.last().copied()
            && earlier.header.last_number + 1 == self.to_merge.inputs[0].header.number
            && self.is_small(&earlier)
            && self.can_grow(journal, earlier.size)
        {
            self.visited.pop();
            self.to_merge.inputs.insert(0, earlier);
            self.to_merge.kept_bytes += earlier.size;
        }
        let to_merge = std::mem::take(&mut self.to_merge);
        let needed = to_merge.kept_bytes + SMALL_REPLACEMENT;
        let begun = match journal.disk().space() {
            Some(space) if to_merge.kept_bytes > SMALL_REPLACEMENT && space.free_bytes < needed => {
                let path = journal.disk().location();
                let why = format!("a rewrite needs {needed} free bytes in {path:?}");
                Err(Error::new(ErrorCode::DiskFull, why))
            }
            _ => SegmentMerge::begin(journal, to_merge.inputs.clone(), to_merge.last_expired),
        };
        match begun {
            Ok(merge) => self.task = PassTask::Merge(Box::new(merge), to_merge.inputs),
            Err(error) => self.note_failure(journal, error, &to_merge.inputs)?,
        }
        Ok(())
    }

    fn finish(&self) -> PassOutcome {
        PassOutcome {
            compaction: self
                .rules
                .compaction
                .as_ref()
                .map(|compaction| CompactionOutcome {
                    through: compaction.through,
                    has_tombstones: compaction.has_tombstones,
                    is_complete: compaction.is_complete,
                }),
            ..self.outcome
        }
    }
}
