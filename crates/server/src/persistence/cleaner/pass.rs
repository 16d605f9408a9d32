//! Rewrites the segments that a survey has chosen, from the oldest to the newest.
//!
//! In that order, a crash never leaves a value whose later null value is gone, or a record that is
//! older than one that has expired. A rewrite takes in its small neighbours, if they are no more
//! than twice as large as what it keeps. So there are few small files, and a byte is copied only
//! each time that its file grows by half.

use std::collections::VecDeque;

use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::{BatchHeader, Entry, Error, ErrorCode, Result};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::{
    CleaningStatus, JournalCursor, ReadOnlyJournal, SegmentListWriter, ignore_disk_full,
};
use embarcadero_storage::summary::stored_bytes;

use super::key_map::KeyMap;
use super::progress::SavedCleanerState;
use super::replica::{StreamTableReplica, sealed_summary};
use super::rewrite::{LastExpiredEntries, SegmentAnalysis, SegmentMerge};
use super::rules::{CleaningRules, Compaction, is_removed};
use super::survey::{SurveyResult, SurveyedSegment};
use super::{BYTES_PER_STEP, CleanerSettings};

/// A merge has at most this many inputs, so that it frees their space soon.
const MAX_INPUTS: usize = 16;
/// A neighbour of this share of a segment's size is taken in, however little the rewrite keeps.
const TINY_SHARE: u64 = 256;
/// A replacement of this size is attempted even on a full disk, in the space that the server has
/// set aside. A larger one must leave as much again free, for the journal.
const SMALL_REPLACEMENT: u64 = 256 << 10;

/// How far a round has compacted.
#[derive(Clone, Copy)]
pub struct CompactionOutcome {
    pub through: u64,
    pub has_tombstones: bool,
}

#[derive(Clone, Copy)]
pub struct PassOutcome {
    /// Why segments have been left as they are, as constants of [`CleaningStatus`].
    pub obstacles: u64,
    pub has_freed_space: bool,
    /// `None` unless the round has compacted.
    pub compaction: Option<CompactionOutcome>,
}

impl PassOutcome {
    /// The outcome of a round before any rewrite.
    pub fn of_survey(survey: &SurveyResult) -> Self {
        // If there was nothing to compact, the null values have gone with their streams.
        let nothing_left = CompactionOutcome {
            through: survey.reach,
            has_tombstones: false,
        };
        Self {
            obstacles: u64::from(survey.has_damage) * CleaningStatus::DAMAGED_SEGMENT,
            has_freed_space: false,
            compaction: (survey.compacts && survey.rewrites_before == 0 && !survey.has_damage)
                .then_some(nothing_left),
        }
    }
}

/// Consecutive segments that will be merged into one.
#[derive(Default)]
struct MergeGroup {
    inputs: Vec<SurveyedSegment>,
    kept_bytes: u64,
    last_expired: LastExpiredEntries,
}

enum PassTask {
    /// Fills the key map from the segment with this index, which the cursor has open if it is set.
    MapKeys(usize, Option<Box<JournalCursor>>),
    ChooseNext,
    Analyze(Box<SegmentAnalysis>),
    Merge(Box<SegmentMerge>, Vec<SurveyedSegment>),
}

pub struct CleaningPass {
    settings: CleanerSettings,
    rules: CleaningRules,
    unvisited: VecDeque<SurveyedSegment>,
    /// The segments before `group` that may be taken into it, oldest first.
    visited: Vec<SurveyedSegment>,
    group: MergeGroup,
    /// A segment that has been analyzed, and waits until `group` has been written.
    waiting: Option<Box<SegmentAnalysis>>,
    task: PassTask,
    /// The last entry that the round can compact.
    reach: u64,
    outcome: PassOutcome,
}

impl CleaningPass {
    pub fn new(
        survey: SurveyResult,
        settings: CleanerSettings,
        progress: SavedCleanerState,
    ) -> Result<Self> {
        let outcome = PassOutcome::of_survey(&survey);
        let mut rules = survey.rules;
        let mut task = PassTask::ChooseNext;
        if survey.compacts {
            rules.compaction = Some(Compaction {
                keys: KeyMap::new(settings.memory)?,
                through: progress.compacted_through,
                history: progress.compactions,
                is_complete: !survey.has_damage,
                has_tombstones: false,
            });
            task = PassTask::MapKeys(0, None);
        }
        Ok(Self {
            settings,
            rules,
            unvisited: survey.segments.into(),
            visited: Vec::new(),
            group: MergeGroup::default(),
            waiting: None,
            task,
            reach: survey.reach,
            outcome,
        })
    }

    /// Does a bounded piece of work, and returns the outcome once there is none left.
    pub fn step(
        &mut self,
        catalog: &SegmentListWriter,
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
            PassTask::Analyze(mut analysis) => match analysis.step(&mut self.rules, &replica.table)
            {
                Ok(false) => self.task = PassTask::Analyze(analysis),
                Ok(true) => {
                    if !analysis.is_changed && analysis.segment.is_chosen {
                        let number = analysis.segment.header.number;
                        let mut summary = sealed_summary(&journal, number)?;
                        summary.cleaned_through = replica.position();
                        ignore_disk_full(summary.write(journal.disk(), number))?;
                    }
                    self.waiting = Some(analysis);
                }
                Err(error) => self.note_failure(&journal, error, &[analysis.segment])?,
            },
            PassTask::Merge(mut merge, inputs) => {
                let installed = match merge.step(&journal, &mut self.rules, &replica.table) {
                    Ok(false) => {
                        self.task = PassTask::Merge(merge, inputs);
                        return Ok(None);
                    }
                    Ok(true) => merge.install(catalog, journal.disk(), replica.position()),
                    Err(error) => Err(error),
                };
                match installed {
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
        segments: &[SurveyedSegment],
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
        // What has been found for a later segment may rest on these being rewritten.
        if let Some(analysis) = self.waiting.take() {
            self.unvisited.push_front(analysis.segment);
        }
        for segment in segments {
            if let Ok(summary) = sealed_summary(journal, segment.header.number) {
                let stored = summary.streams.iter().filter(|(_, row)| row.bytes > 0);
                self.rules
                    .held_streams
                    .extend(stored.map(|(stream, _)| stream));
            }
        }
        if let Some(compaction) = &mut self.rules.compaction {
            compaction.is_complete = false;
        }
        // The group's streams may be held now, so its segments are analyzed again.
        for segment in std::mem::take(&mut self.group).inputs.into_iter().rev() {
            self.unvisited.push_front(segment);
        }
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
            compaction.through = compaction.through.max(self.reach);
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
        if let Some(analysis) = self.waiting.take() {
            if !analysis.is_changed {
                let mut segment = analysis.segment;
                segment.is_chosen = false;
                segment.has_compacted_streams = false;
                segment.expiry.is_applied = false;
                self.unvisited.push_front(segment);
            } else if self.group.inputs.is_empty()
                || self.can_append(journal, &analysis.segment, analysis.kept_bytes)
            {
                self.group.inputs.push(analysis.segment);
                self.group.kept_bytes += analysis.kept_bytes;
                self.group.last_expired.extend(analysis.last_expired);
            } else {
                self.waiting = Some(analysis);
                self.begin_merge(journal)?;
            }
            return Ok(None);
        }
        let Some(next) = self.unvisited.front().copied() else {
            if self.group.inputs.is_empty() {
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
            match SegmentAnalysis::begin(journal, next) {
                Ok(analysis) => self.task = PassTask::Analyze(Box::new(analysis)),
                Err(error) => self.note_failure(journal, error, &[next])?,
            }
        } else if self.group.inputs.is_empty() {
            self.visited.extend(self.unvisited.pop_front());
        } else if self.is_small(&next) && self.can_append(journal, &next, next.size) {
            self.group.inputs.extend(self.unvisited.pop_front());
            self.group.kept_bytes += next.size;
        } else {
            self.begin_merge(journal)?;
        }
        Ok(None)
    }

    fn is_small(&self, neighbour: &SurveyedSegment) -> bool {
        neighbour.size <= (2 * self.group.kept_bytes).max(self.settings.segment_size / TINY_SHARE)
    }

    fn can_grow(&self, journal: &ReadOnlyJournal, bytes: u64) -> bool {
        let total = self.group.kept_bytes + bytes;
        self.group.inputs.len() < MAX_INPUTS
            && total <= self.settings.segment_size
            && self.outcome.obstacles & CleaningStatus::DISK_FULL == 0
            && journal
                .disk()
                .space()
                .is_none_or(|space| space.free_bytes >= 4 * total + SMALL_REPLACEMENT)
    }

    fn can_append(&self, journal: &ReadOnlyJournal, segment: &SurveyedSegment, bytes: u64) -> bool {
        let last = self.group.inputs.last();
        last.is_some_and(|last| last.header.last_number + 1 == segment.header.number)
            && self.can_grow(journal, bytes)
    }

    fn begin_merge(&mut self, journal: &ReadOnlyJournal) -> Result<()> {
        while let Some(earlier) = self.visited.last().copied()
            && earlier.header.last_number + 1 == self.group.inputs[0].header.number
            && self.is_small(&earlier)
            && self.can_grow(journal, earlier.size)
        {
            self.visited.pop();
            self.group.inputs.insert(0, earlier);
            self.group.kept_bytes += earlier.size;
        }
        let group = std::mem::take(&mut self.group);
        let needed = group.kept_bytes + SMALL_REPLACEMENT;
        let begun = match journal.disk().space() {
            Some(space) if group.kept_bytes > SMALL_REPLACEMENT && space.free_bytes < needed => {
                let path = journal.disk().location();
                let why = format!("a rewrite needs {needed} free bytes in {path:?}");
                Err(Error::new(ErrorCode::DiskFull, why))
            }
            _ => SegmentMerge::begin(journal, group.inputs.clone(), group.last_expired),
        };
        match begun {
            Ok(merge) => self.task = PassTask::Merge(Box::new(merge), group.inputs),
            Err(error) => self.note_failure(journal, error, &group.inputs)?,
        }
        Ok(())
    }

    fn finish(&self) -> PassOutcome {
        let complete = self.rules.compaction.as_ref().filter(|it| it.is_complete);
        PassOutcome {
            compaction: complete.map(|compaction| CompactionOutcome {
                through: compaction.through,
                has_tombstones: compaction.has_tombstones,
            }),
            ..self.outcome
        }
    }
}
