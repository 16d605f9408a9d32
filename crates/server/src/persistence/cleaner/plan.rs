//! Chooses the segments that a round rewrites, from their summaries.
//!
//! The planner goes from the newest segment to the oldest. So at each segment it knows how many
//! bytes each stream has later on, and which streams lose records to retention later on. A stream's
//! records must expire in order, so such a stream's earlier segments are rewritten too.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use embarcadero_protocol::{ErrorCode, Result, StreamId, StreamSettings};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::{LogPosition, ReadOnlyJournal, SegmentHeader};
use embarcadero_storage::summary::{SegmentSummary, StreamSummary};

use super::CleanerSettings;
use super::progress::SavedCleanerState;
use super::replica::{StreamTableReplica, store_summary};
use super::rules::{CleaningRules, SegmentExpiry, SizeRetentionBoundary};
use crate::persistence::retention::EntryAges;

/// The rows of summaries that one step looks at. Opening a segment counts as some rows.
const ROWS_PER_STEP: usize = 1 << 15;
const ROWS_PER_SEGMENT: usize = 256;
/// Compaction pays once the bytes that it has not seen are 1/3 of the compacted streams' bytes, and
/// 1/16 of the segments that it would read.
const DIRTY_OF_STREAMS_DIVISOR: u64 = 3;
const DIRTY_OF_SEGMENTS_DIVISOR: u64 = 16;
/// Sealing a segment early, and taking a snapshot, must free 1/16 of a segment's size.
const SNAPSHOT_GAIN_DIVISOR: u64 = 16;

/// What a planner goes by, beside the table of streams.
pub struct PlanningConditions {
    pub settings: CleanerSettings,
    pub progress: SavedCleanerState,
    /// Set in a full clean: the segments that begin before this entry must lose all that can go.
    pub full_clean_through: Option<u64>,
    pub snapshot_segment: u64,
    pub snapshot_size: u64,
    pub read_by_all: u64,
    /// A segment with a later entry is not rewritten until it has the age `copy_grace`.
    pub copied_by_all: u64,
    pub copy_grace: Duration,
    /// True to rewrite even the segments that retention could remove whole.
    pub rewrites_whole_segments: bool,
}

/// A segment that the round may rewrite.
#[derive(Clone, Copy)]
pub struct PlannedSegment {
    pub header: SegmentHeader,
    pub end: LogPosition,
    pub size: u64,
    /// True if it is to be rewritten, provided that it really has anything to drop.
    pub is_chosen: bool,
    pub has_compacted_streams: bool,
    pub expiry: SegmentExpiry,
}

/// What a round is to do.
pub struct CleaningPlan {
    pub rules: CleaningRules,
    /// Oldest first, without the damaged ones.
    pub segments: Vec<PlannedSegment>,
    pub has_damage: bool,
    pub compacts: bool,
    /// The last entry of the segments that can be rewritten now.
    pub rewritable_through: u64,
    /// The streams that lose records to retention, in the segments that have been planned so far.
    expiring: HashSet<StreamId>,
    /// The round rewrites only segments before this one. Zero if it rewrites none.
    pub rewrites_before: u64,
    /// Retention may remove the whole segments before this one.
    pub first_wanted_segment: u64,
    /// Segments before this one are worth rewriting, and cannot be yet. Zero if there are none.
    pub wanted_snapshot: u64,
    /// False if a segment that the full clean needs cannot be rewritten yet.
    pub covers_full_clean: bool,
    /// True if something is left that only a full clean would remove.
    pub has_waiting_work: bool,
    /// The shortest of the ages and delays that may give a later round work.
    pub shortest_wait: Duration,
}

/// The bytes of the compacted streams.
#[derive(Default)]
struct CompactedBytes {
    total: u64,
    /// Those that compaction has not seen: all, and those in segments that can be rewritten now.
    dirty: u64,
    rewritable_dirty: u64,
    /// The size of the segments that have any.
    segment_bytes: u64,
    /// The segment after the last one that has dirty bytes.
    dirty_before: u64,
}

/// What one segment could lose.
#[derive(Default)]
struct ReclaimEstimate {
    dead_bytes: u64,
    has_dead: bool,
    is_overdue: bool,
    /// The streams that have expired records.
    expiring: Vec<StreamId>,
    /// True if any stream has settings of its own, so that the segment cannot be removed whole.
    has_own_retention: bool,
    own_retention_bytes: u64,
    compacted_bytes: u64,
    dirty_bytes: u64,
}

pub struct CleaningPlanner {
    conditions: PlanningConditions,
    plan: CleaningPlan,
    /// The segments that are left, oldest first.
    numbers: Vec<u64>,
    /// The bytes in later segments: of the streams without settings together, and of each stream
    /// that has a size of its own.
    later_default_bytes: u64,
    later_bytes: HashMap<StreamId, u64>,
    compacted: CompactedBytes,
    /// The end of the run of expired segments without a stream's own retention that the planner is
    /// in, or zero.
    droppable_before: u64,
}

impl CleaningPlanner {
    pub fn begin(
        journal: &ReadOnlyJournal,
        replica: &StreamTableReplica,
        conditions: PlanningConditions,
        ages: EntryAges,
    ) -> Result<Self> {
        let mut numbers = journal.segment_numbers()?;
        numbers.retain(|&number| number <= replica.open_segment);
        let CleanerSettings {
            retention,
            max_delay,
            ..
        } = conditions.settings;
        let progress = conditions.progress;
        let plan = CleaningPlan {
            rules: CleaningRules {
                ages,
                read_by_all: conditions.read_by_all,
                fully_cleaned_through: progress.fully_cleaned_through,
                size_boundaries: HashMap::new(),
                expired_through: HashMap::new(),
                streams_kept_from_expiry: HashSet::new(),
                streams_with_expired_batch: HashSet::new(),
                compaction: None,
            },
            segments: Vec::new(),
            has_damage: false,
            compacts: false,
            rewritable_through: 0,
            expiring: HashSet::new(),
            rewrites_before: 0,
            first_wanted_segment: 0,
            wanted_snapshot: 0,
            covers_full_clean: true,
            has_waiting_work: progress.has_tombstones
                || replica.table.last_removal().0 > progress.fully_cleaned_through,
            shortest_wait: max_delay.min(retention.age.unwrap_or(Duration::MAX)),
        };
        Ok(Self {
            conditions,
            plan,
            numbers,
            later_default_bytes: 0,
            later_bytes: HashMap::new(),
            compacted: CompactedBytes::default(),
            droppable_before: 0,
        })
    }

    /// Examines some segments, and returns true once there are none left.
    pub fn step(
        &mut self,
        journal: &ReadOnlyJournal,
        replica: &StreamTableReplica,
    ) -> Result<bool> {
        let mut rows = 0;
        while rows < ROWS_PER_STEP {
            let next = self.numbers.pop();
            let Some(number) = next.filter(|&number| number >= journal.manifest.first_segment)
            else {
                return Ok(true);
            };
            match self.plan_segment(journal, replica, number) {
                Ok(count) => rows += ROWS_PER_SEGMENT + count,
                Err(error) if error.code() == ErrorCode::Damaged => {
                    self.plan.has_damage = true;
                    self.droppable_before = 0;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Returns the number of rows in the segment's summary. Having to read the segment itself
    /// counts as the work of a whole step.
    fn plan_segment(
        &mut self,
        journal: &ReadOnlyJournal,
        replica: &StreamTableReplica,
        number: u64,
    ) -> Result<usize> {
        let header = journal.header_of(number)?;
        let is_whole = header.last_number < replica.open_segment
            || (header.last_number < journal.manifest.last_segment
                && journal.start_of(header.last_number + 1)?.seq <= replica.position());
        let mut rows = 0;
        let stored;
        let summary = if is_whole {
            stored = match SegmentSummary::read(journal.disk(), &header) {
                Some(stored) => stored,
                None => {
                    rows = ROWS_PER_STEP;
                    store_summary(journal, &header)?
                }
            };
            &stored
        } else {
            &replica.open_summary
        };
        let conditions = &self.conditions;
        let age = self.plan.rules.ages.of(summary.end);
        let retention = conditions.settings.retention;
        let has_expired = is_whole
            && summary.end.seq <= conditions.read_by_all
            && retention.has_expired(self.later_default_bytes, age);
        let is_rewritable = is_whole
            && header.last_number < conditions.snapshot_segment
            && (summary.end.seq <= conditions.copied_by_all || age >= conditions.copy_grace);
        let is_in_full_clean = conditions
            .full_clean_through
            .is_some_and(|through| header.start.seq < through);
        let mut expiry = SegmentExpiry {
            is_applied: false,
            // Only a merged segment can span much more time than retention allows a segment.
            default_age: if has_expired {
                Some(Duration::ZERO)
            } else {
                retention.age.filter(|_| header.is_cleaned())
            },
        };

        let size = journal.size_of(number)?;
        let estimate = self.examine(&header, summary, expiry, &replica.table);
        let used = if is_whole { size } else { summary.bytes() };
        self.later_default_bytes += used.saturating_sub(estimate.own_retention_bytes);
        if !has_expired || estimate.has_own_retention || self.conditions.rewrites_whole_segments {
            self.droppable_before = 0;
        } else if self.droppable_before == 0 {
            self.droppable_before = header.last_number + 1;
        }
        self.add_compacted(&estimate, used, is_rewritable, header.last_number + 1);

        let pays = estimate.dead_bytes > 0 && 2 * estimate.dead_bytes >= summary.bytes();
        let is_needed_by_later = estimate
            .expiring
            .iter()
            .any(|it| self.plan.expiring.contains(it));
        let is_chosen = pays
            || estimate.is_overdue
            || is_needed_by_later
            || (is_in_full_clean && estimate.has_dead);
        if is_rewritable {
            self.plan.rewritable_through = self.plan.rewritable_through.max(summary.end.seq);
            expiry.is_applied = is_chosen;
            if is_chosen {
                self.plan.expiring.extend(&estimate.expiring);
            }
            self.plan.segments.push(PlannedSegment {
                header,
                end: summary.end,
                size,
                is_chosen,
                has_compacted_streams: estimate.compacted_bytes > 0,
                expiry,
            });
        } else {
            self.plan.covers_full_clean &= !is_in_full_clean;
            let is_worth_snapshot =
                is_whole || estimate.dead_bytes >= self.min_bytes_for_snapshot();
            if estimate.is_overdue || (pays && is_worth_snapshot) {
                self.want_snapshot(header.last_number + 1);
            }
        }
        self.plan.has_waiting_work |= estimate.has_dead && !(is_chosen && is_rewritable);
        Ok(rows + summary.streams.len())
    }

    fn min_bytes_for_snapshot(&self) -> u64 {
        let share = self.conditions.settings.segment_size / SNAPSHOT_GAIN_DIVISOR;
        share.max(self.conditions.snapshot_size)
    }

    fn want_snapshot(&mut self, segment: u64) {
        self.plan.wanted_snapshot = self.plan.wanted_snapshot.max(segment);
    }

    fn add_compacted(
        &mut self,
        estimate: &ReclaimEstimate,
        size: u64,
        is_rewritable: bool,
        next_segment: u64,
    ) {
        let compacted = &mut self.compacted;
        compacted.total += estimate.compacted_bytes;
        compacted.dirty += estimate.dirty_bytes;
        if estimate.compacted_bytes > 0 {
            compacted.segment_bytes += size;
        }
        if estimate.dirty_bytes > 0 {
            compacted.dirty_before = compacted.dirty_before.max(next_segment);
        }
        if is_rewritable {
            compacted.rewritable_dirty += estimate.dirty_bytes;
        }
    }

    fn examine(
        &mut self,
        header: &SegmentHeader,
        summary: &SegmentSummary,
        expiry: SegmentExpiry,
        table: &StreamTable,
    ) -> ReclaimEstimate {
        let mut estimate = ReclaimEstimate::default();
        for (&stream, row) in &summary.streams {
            if !table.exists(stream) {
                estimate.dead_bytes += row.bytes + row.other_bytes;
                estimate.has_dead = true;
                continue;
            }
            if row.expired_through > 0 {
                let expired_through = &mut self.plan.rules.expired_through;
                expired_through.entry(stream).or_insert(row.expired_through);
            }
            let settings = table.settings(stream);
            if settings.has_own_retention() {
                estimate.has_own_retention = true;
                estimate.own_retention_bytes += row.bytes + row.other_bytes;
            }
            if row.bytes == 0 {
                continue;
            }
            if settings.compact {
                estimate.compacted_bytes += row.bytes;
                if row.newest.seq > self.conditions.progress.compacted_through {
                    estimate.dirty_bytes += row.bytes;
                }
            }
            let removed = removed_bytes(table, stream, row, summary.cleaned_through);
            let by_size = self.bytes_beyond_size(stream, &settings, row, header, summary.end);
            let by_age = self.bytes_beyond_age(expiry.max_age(&settings), row, &mut estimate);
            let expired = by_size.max(by_age);
            if expired.is_some() {
                estimate.expiring.push(stream);
            }
            estimate.has_dead |= removed.or(expired).is_some();
            estimate.dead_bytes += removed.max(expired).unwrap_or(0);
        }
        let has_expired = expiry.default_age == Some(Duration::ZERO);
        if !header.is_cleaned() && (estimate.has_dead || has_expired) {
            estimate.dead_bytes += summary.session_bytes;
        }
        if summary.end.seq <= self.conditions.progress.fully_cleaned_through {
            estimate.dead_bytes += summary.deletion_bytes;
        }
        estimate
    }

    /// Returns `None` if the stream's size lets none of the row's batches expire.
    fn bytes_beyond_size(
        &mut self,
        stream: StreamId,
        settings: &StreamSettings,
        row: &StreamSummary,
        header: &SegmentHeader,
        end: LogPosition,
    ) -> Option<u64> {
        let limit = settings.retain_size.filter(|&limit| limit < u64::MAX)?;
        let later = self.later_bytes.entry(stream).or_default();
        *later += row.bytes;
        let excess = later.checked_sub(limit)?.min(row.bytes);
        let boundary = SizeRetentionBoundary {
            after: header.start.seq,
            through: end.seq,
            excess,
        };
        self.plan
            .rules
            .size_boundaries
            .entry(stream)
            .or_insert(boundary);
        let read_by_all = self.conditions.read_by_all;
        if excess == 0 || row.oldest.seq > read_by_all {
            return None;
        }
        Some(if row.newest.seq <= read_by_all {
            excess
        } else {
            0
        })
    }

    /// Returns `None` if none of the row's batches has this age, and zero unless all have.
    fn bytes_beyond_age(
        &mut self,
        max_age: Option<Duration>,
        row: &StreamSummary,
        estimate: &mut ReclaimEstimate,
    ) -> Option<u64> {
        let mut max_age = max_age?;
        let rules = &self.plan.rules;
        let expired = rules.is_older_than(row.oldest, max_age).then(|| {
            if rules.is_older_than(row.newest, max_age) {
                row.bytes
            } else {
                0
            }
        });
        if max_age.is_zero() {
            max_age = self
                .conditions
                .settings
                .retention
                .age
                .unwrap_or(Duration::MAX);
        }
        // A record outlives its age by at most that age again, even where a rewrite does not pay.
        let grace = max_age.min(self.conditions.settings.max_delay);
        estimate.is_overdue |=
            expired.is_some() && rules.is_older_than(row.oldest, max_age.saturating_add(grace));
        self.plan.shortest_wait = self.plan.shortest_wait.min(max_age);
        expired
    }

    pub fn finish(mut self) -> CleaningPlan {
        let CompactedBytes {
            total,
            dirty,
            rewritable_dirty,
            segment_bytes,
            dirty_before,
        } = self.compacted;
        let pays = dirty * DIRTY_OF_STREAMS_DIVISOR >= total
            && dirty * DIRTY_OF_SEGMENTS_DIVISOR >= segment_bytes
            && dirty >= self.min_bytes_for_snapshot();
        let is_mostly_rewritable = 2 * rewritable_dirty >= dirty;
        if pays && !is_mostly_rewritable {
            self.want_snapshot(dirty_before);
        }
        let has_tombstones = self.conditions.progress.has_tombstones;
        let is_full_clean = self.conditions.full_clean_through.is_some();
        let mut plan = self.plan;
        plan.compacts = (pays && is_mostly_rewritable)
            || (is_full_clean && (rewritable_dirty > 0 || has_tombstones));
        plan.has_waiting_work |= dirty > 0;
        plan.first_wanted_segment = self.droppable_before;
        plan.segments
            .retain(|it| it.header.number >= self.droppable_before);
        plan.segments.reverse();
        let compacts = plan.compacts;
        let is_rewritten =
            |it: &&PlannedSegment| it.is_chosen || (compacts && it.has_compacted_streams);
        if let Some(last) = plan.segments.iter().rfind(is_rewritten) {
            let last_number = last.header.last_number;
            plan.rewrites_before = last_number + 1;
            plan.segments.retain(|it| it.header.number <= last_number);
        }
        plan
    }
}

/// Estimates the bytes of a row that trims and erasures after the entry `cleaned_through` have
/// removed. Returns `None` if they have removed none.
fn removed_bytes(
    table: &StreamTable,
    stream: StreamId,
    row: &StreamSummary,
    cleaned_through: u64,
) -> Option<u64> {
    if table.last_removal_from(stream).0 <= cleaned_through {
        return None;
    }
    let mut records = (table.trimmed_through(stream).min(row.last) + 1).saturating_sub(row.first);
    for range in table.erasures().overlapping(stream, row.first..=row.last) {
        if range.entry.0 > cleaned_through {
            records += range.last.min(row.last) + 1 - range.first.max(row.first);
        }
    }
    let all = (row.last + 1).saturating_sub(row.first).max(1);
    let share = u128::from(row.bytes) * u128::from(records.min(all)) / u128::from(all);
    (records > 0).then_some(share as u64)
}
