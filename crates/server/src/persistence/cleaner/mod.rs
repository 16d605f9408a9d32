//! The cleaner rewrites sealed segments without the records that have been removed, have expired or
//! are superseded, and merges what becomes small. The snapshot agent steps it.
//!
//! It works in *rounds*. A round brings the cleaner's copy of the table of streams up to date
//! ([`replica`]), chooses segments from their summaries ([`plan`]), waits until nobody copies those
//! segments, and rewrites them ([`pass`]). [`rules`] decides on each record, and [`rewrite`] writes
//! the new files. A round is part of a *full clean* if an administrator has asked for one, or if
//! something has waited for `cleaner.max_delay`. A full clean rewrites every segment that has
//! anything to remove, and any other round only those for which that pays.
//!
//! Only the segments before the snapshot are rewritten, since recovery replays the later ones. Each
//! server cleans its own journal, at its own time.

mod key_map;
mod pass;
mod plan;
mod progress;
mod replica;
mod rewrite;
mod rules;

use std::time::Duration;

use embarcadero_io::{SharedMutex, heap};
use embarcadero_protocol::{ClockReading, ErrorCode, MonotonicTime, Result, StreamId};
use embarcadero_storage::journal::{
    CleaningStatus, JournalCatalog, ReadOnlyJournal, ignore_disk_full,
};
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::snapshot::Snapshot;
use pass::{CleaningPass, PassOutcome};
use plan::{CleaningPlan, CleaningPlanner};
use progress::SavedCleanerState;
use replica::StreamTableReplica;

use super::retention::{EntryAges, RetentionLimits};
use super::snapshot_agent::JournalUsers;
use super::uncleaned_copies::UncleanedCopies;
use crate::settings::ResolvedSettings;

/// The bytes of entries and payloads that one step reads.
const BYTES_PER_STEP: u64 = 1 << 20;
/// While the log grows, the cleaner works for this long, and then rests for the longer time.
const BURST: Duration = Duration::from_millis(25);
const REST_AFTER_BURST: Duration = Duration::from_millis(90);
/// The time between two rounds is at least this many times as long as planning takes.
const ROUND_SPACING: u32 = 10;
const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// While the log has no new entry, only the passing of time can give the cleaner work.
const MAX_IDLE_ROUND_INTERVAL: Duration = Duration::from_secs(10);
/// How long a round waits until Raft, or a copy that is being made, gives up the segments.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a segment is left alone for a member or a follower that may still lack its entries. A
/// copy that is further behind than this must copy the whole log again.
const COPY_GRACE: Duration = Duration::from_secs(60);
const COPY_GRACE_IN_FULL_CLEAN: Duration = Duration::from_secs(1);
/// How long the cleaner pauses after each of these obstacles, unless it is asked to clean.
const PAUSE_AFTER_DISK_FULL: Duration = Duration::from_secs(2);
const PAUSE_AFTER_DAMAGE: Duration = Duration::from_secs(60);

/// The settings that the cleaner uses.
#[derive(Clone, Copy)]
struct CleanerSettings {
    segment_size: u64,
    retention: RetentionLimits,
    max_delay: Duration,
    memory: u64,
}

/// What the snapshot agent lends the cleaner for one step.
pub struct CleanerContext<'a> {
    pub catalog: &'a JournalCatalog,
    pub users: &'a dyn JournalUsers,
    pub metadata: &'a SharedMutex<MetadataState>,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    pub snapshot_segment: u64,
    pub snapshot_size: u64,
    pub now: ClockReading,
    /// For how long the log has had no new entry.
    pub idle_time: Duration,
}

impl CleanerContext<'_> {
    /// The last entry of this journal that can never be lost.
    fn durable(&self) -> u64 {
        self.catalog.durable().seq.min(self.users.durable())
    }
}

/// A full clean that has been begun. It may take several rounds.
#[derive(Clone, Copy)]
struct FullClean {
    /// The full clean covers the removals up to this entry, which is in this segment or before it.
    through: u64,
    segment: u64,
    /// The last request to clean among those entries.
    request: u64,
    /// Set once a round has done all the work, apart from what it has kept for the changes of
    /// settings up to this entry. A crash could lose those, so the full clean ends only when the
    /// entry is durable.
    spared_for_entry: Option<u64>,
}

enum RoundPhase {
    Resting,
    /// The replica is being brought up to this entry.
    CatchingUp {
        through: u64,
    },
    Planning(Box<CleaningPlanner>),
    /// Waits until Raft, and any copy that is being made, have given up the segments, and until
    /// retention has removed the whole segments before them.
    Releasing {
        plan: Box<CleaningPlan>,
        deadline: MonotonicTime,
    },
    Rewriting(Box<CleaningPass>),
}

/// Removes records from a journal's files.
pub struct Cleaner {
    /// The cleaner waits for a snapshot of the start of this segment, or of a later one.
    pub wanted_snapshot: u64,
    first_wanted_segment: u64,
    settings: CleanerSettings,
    /// `None` until the first step.
    stored_progress: Option<SavedCleanerState>,
    progress: SavedCleanerState,
    replica: Option<StreamTableReplica>,
    phase: RoundPhase,
    full_clean: Option<FullClean>,
    /// True if new settings have kept the whole segments that the last plan would have removed. The
    /// next plan rewrites those, so that changes to one stream cannot hold up the others' expiry.
    rewrites_whole_segments: bool,
    /// The last request to clean that has begun a round.
    seen_request: u64,
    round_began_at: MonotonicTime,
    next_round_at: MonotonicTime,
    /// The time of the next round if the log stays at the replica's entry.
    next_idle_round_at: MonotonicTime,
    /// When the current burst of work began, and the last durable entry then.
    burst: Option<(MonotonicTime, u64)>,
    resting_until: MonotonicTime,
    /// In a log without removals, the first segment that is not known to have a summary.
    next_to_summarize: u64,
}

impl Cleaner {
    pub fn new(settings: &ResolvedSettings) -> Self {
        Self {
            wanted_snapshot: 0,
            first_wanted_segment: 0,
            settings: CleanerSettings {
                segment_size: settings.segment_bytes(),
                retention: RetentionLimits::of(settings),
                max_delay: settings.max_cleaning_delay,
                memory: settings.cleaner_memory.0,
            },
            stored_progress: None,
            progress: SavedCleanerState::default(),
            replica: None,
            phase: RoundPhase::Resting,
            full_clean: None,
            rewrites_whole_segments: false,
            seen_request: 0,
            round_began_at: MonotonicTime(0),
            next_round_at: MonotonicTime(0),
            next_idle_round_at: MonotonicTime(0),
            burst: None,
            resting_until: MonotonicTime(0),
            next_to_summarize: 0,
        }
    }

    /// True once the log has had a removal or a stream's own settings. The cleaner then decides on
    /// retention as well.
    pub fn is_needed(journal: &ReadOnlyJournal, metadata: &SharedMutex<MetadataState>) -> bool {
        journal.manifest.cleaned_before > 0 || metadata.lock().last_removal > 0
    }

    /// Retention may remove the whole segments before this one. Those have only streams without
    /// their own retention, so new settings for any such stream need a new plan first.
    pub fn first_wanted_segment(&self, metadata: &SharedMutex<MetadataState>) -> u64 {
        let had_default_retention = |stream: &StreamId| {
            self.replica.as_ref().is_none_or(|replica| {
                replica.table.exists(*stream)
                    && !replica.table.settings(*stream).has_own_retention()
            })
        };
        if metadata
            .lock()
            .settings_changes
            .keys()
            .any(had_default_retention)
        {
            return 0;
        }
        self.first_wanted_segment
    }

    /// Does a bounded piece of work, and returns true if there is more to do now.
    pub fn step(&mut self, context: &CleanerContext) -> Result<bool> {
        let now = context.now.monotonic;
        if now < self.resting_until {
            return Ok(false);
        }
        let (began_at, durable_then) = *self.burst.get_or_insert((now, context.durable()));
        if now.since(began_at) >= BURST {
            self.burst = None;
            if context.durable() > durable_then {
                self.resting_until = now + REST_AFTER_BURST;
                return Ok(false);
            }
        }
        let (obstacle, error) = match self.work(context) {
            Ok(has_more) => {
                self.burst = self.burst.filter(|_| has_more);
                return Ok(has_more);
            }
            Err(error) if error.code() == ErrorCode::DiskFull => (CleaningStatus::DISK_FULL, error),
            Err(error) if error.code() == ErrorCode::Damaged => {
                (CleaningStatus::DAMAGED_SEGMENT, error)
            }
            // Retention has overtaken the replica before the cleaner was needed.
            Err(error) if error.code() == ErrorCode::Trimmed => (0, error),
            Err(error) => return Err(error),
        };
        self.replica = None;
        self.phase = RoundPhase::Resting;
        self.burst = None;
        if obstacle != 0 {
            tracing::warn!("the cleaner cannot go on: {error}");
            self.report_obstacle(context.catalog, obstacle);
        }
        self.pause(obstacle, now);
        Ok(false)
    }

    /// Tells whoever has asked to clean that this cannot be done now. The cleaner keeps trying.
    pub fn report_obstacle(&self, catalog: &JournalCatalog, obstacle: u64) {
        if self.seen_request > self.progress.answered {
            publish_status(catalog, self.seen_request, obstacle);
        }
    }

    fn pause(&mut self, obstacle: u64, now: MonotonicTime) {
        if obstacle == CleaningStatus::DAMAGED_SEGMENT {
            self.schedule_round(now + PAUSE_AFTER_DAMAGE);
        } else {
            self.schedule_round(now + PAUSE_AFTER_DISK_FULL);
        }
    }

    /// Makes the next round begin at this time, whether or not the log moves.
    fn schedule_round(&mut self, at: MonotonicTime) {
        self.next_round_at = at;
        self.next_idle_round_at = at;
    }

    fn work(&mut self, context: &CleanerContext) -> Result<bool> {
        // The manifest is read second, so that it lists every segment with a durable entry.
        let durable = context.durable();
        let journal = context.catalog.journal();
        if self.stored_progress.is_none() {
            rewrite::remove_unfinished(&journal)?;
            self.progress = SavedCleanerState::read(journal.disk(), durable)?;
            self.stored_progress = Some(self.progress);
            publish_status(context.catalog, self.progress.answered, 0);
        }
        match std::mem::replace(&mut self.phase, RoundPhase::Resting) {
            RoundPhase::Resting => return self.begin_round_if_due(context, &journal, durable),
            RoundPhase::CatchingUp { through } => {
                let replica = self.replica.as_mut().expect("a round has a replica");
                if !replica.follow(&journal, through)? {
                    self.phase = RoundPhase::CatchingUp { through };
                    return Ok(true);
                }
                return self.begin_planning(context, &journal);
            }
            RoundPhase::Planning(mut planner) => {
                let replica = self.replica.as_ref().expect("a round has a replica");
                if planner.step(&journal, replica)? {
                    self.act_on_plan(context, &journal, planner.finish())?;
                } else {
                    self.phase = RoundPhase::Planning(planner);
                }
            }
            RoundPhase::Releasing { plan, deadline } => {
                // A stream's records must expire in order, so the whole segments go first.
                let has_dropped_prefix =
                    journal.manifest.first_segment >= plan.first_wanted_segment;
                if !has_dropped_prefix && self.first_wanted_segment(context.metadata) == 0 {
                    self.schedule_round(context.now.monotonic);
                    return Ok(true);
                }
                let wanted = plan.rewrites_before;
                if context.users.release_segments_before(wanted)? >= wanted && has_dropped_prefix {
                    let pass = CleaningPass::new(*plan, self.settings, self.progress)?;
                    self.phase = RoundPhase::Rewriting(Box::new(pass));
                    return Ok(true);
                }
                if context.now.monotonic < deadline {
                    self.phase = RoundPhase::Releasing { plan, deadline };
                }
                return Ok(false);
            }
            RoundPhase::Rewriting(mut pass) => {
                let replica = self.replica.as_ref().expect("a round has a replica");
                let changes = context.metadata.lock().settings_changes.clone();
                pass.spare(&changes, &journal, replica)?;
                match pass.step(context.catalog, replica)? {
                    Some(outcome) => {
                        drop(pass);
                        heap::trim();
                        self.end_round(context, &journal, outcome)?;
                    }
                    None => self.phase = RoundPhase::Rewriting(pass),
                }
            }
        }
        Ok(true)
    }

    fn begin_round_if_due(
        &mut self,
        context: &CleanerContext,
        journal: &ReadOnlyJournal,
        durable: u64,
    ) -> Result<bool> {
        let now = context.now.monotonic;
        let request = context.metadata.lock().clean_requested;
        let is_requested =
            request > self.seen_request.max(self.progress.answered) && request <= durable;
        if is_requested {
            self.seen_request = request;
        }
        if !Self::is_needed(journal, context.metadata) {
            if is_requested {
                self.progress.answered = request;
                publish_status(context.catalog, request, 0);
            }
            return self.summarize_next_segment(journal, durable, now);
        }
        let has_log_moved = self
            .replica
            .as_ref()
            .is_none_or(|it| it.position() < durable);
        let due_at = if has_log_moved {
            self.next_round_at
        } else {
            self.next_idle_round_at
        };
        if !is_requested && now < due_at {
            return Ok(false);
        }
        // The replica is about to move, and will then no longer show what the last plan went by.
        if self.first_wanted_segment > journal.manifest.first_segment {
            self.first_wanted_segment = self.first_wanted_segment(context.metadata);
            self.rewrites_whole_segments = self.first_wanted_segment == 0;
        }
        if self.replica.is_none() {
            self.replica = Some(StreamTableReplica::load(journal)?);
        }
        self.phase = RoundPhase::CatchingUp { through: durable };
        Ok(true)
    }

    /// A log without removals needs summaries only so that listing its streams is fast.
    fn summarize_next_segment(
        &mut self,
        journal: &ReadOnlyJournal,
        durable: u64,
        now: MonotonicTime,
    ) -> Result<bool> {
        let manifest = journal.manifest;
        let number = self.next_to_summarize.max(manifest.first_segment);
        if !manifest.has_streams || number >= manifest.last_segment || now < self.next_round_at {
            return Ok(false);
        }
        if journal
            .start_of(number + 1)
            .is_ok_and(|end| end.seq > durable)
        {
            return Ok(false);
        }
        self.next_to_summarize = number + 1;
        match replica::sealed_summary(journal, number) {
            // Reporting damage is up to those who need the entries.
            Err(error) if error.code() != ErrorCode::Damaged => Err(error),
            _ => Ok(true),
        }
    }

    fn begin_planning(
        &mut self,
        context: &CleanerContext,
        journal: &ReadOnlyJournal,
    ) -> Result<bool> {
        let now = context.now.monotonic;
        self.round_began_at = now;
        self.schedule_round(now + ROUND_INTERVAL);
        let replica = self.replica.as_ref().expect("a round has a replica");
        // A committee member's snapshot may have removals that the log can still lose.
        if replica.position() > context.durable() {
            return Ok(false);
        }
        let mut metadata = context.metadata.lock();
        metadata
            .settings_changes
            .retain(|_, changes| changes.last > replica.position());
        let timeline = metadata.timeline.clone();
        drop(metadata);
        let ages = EntryAges::new(timeline, context.idle_time, context.now.wall);
        self.progress.restart_compaction_if_enabled(&replica.table);
        let is_overdue = self.progress.has_waited(&ages, self.settings.max_delay);
        let answered = self
            .full_clean
            .map_or(self.progress.answered, |full_clean| full_clean.request);
        // A later request does not prolong a full clean that is under way, unless that one is
        // stuck.
        let is_stuck = context.catalog.cleaning.lock().leftovers & CleaningStatus::OBSTACLES != 0;
        let is_wanted = self.seen_request > answered || (is_overdue && self.full_clean.is_none());
        if is_wanted && (self.full_clean.is_none() || is_stuck) {
            self.full_clean = Some(FullClean {
                through: replica.position(),
                segment: replica.open_segment,
                request: self.seen_request.max(answered),
                spared_for_entry: None,
            });
        }
        if let Some(full_clean) = self.full_clean
            && context.snapshot_segment <= full_clean.segment
        {
            self.ask_for_segments_before(full_clean.segment + 1, context.catalog);
            self.schedule_round(now);
            return Ok(false);
        }

        let RetentionLimits { size, age } = self.settings.retention;
        if size.is_some() || age.is_some() {
            context.catalog.admit_expiry()?;
        }
        let copied_by_all = if UncleanedCopies::find(journal.disk())?.followers.is_empty() {
            context.users.slowest_member().unwrap_or(u64::MAX)
        } else {
            0
        };
        let conditions = plan::PlanningConditions {
            settings: self.settings,
            progress: self.progress,
            full_clean_through: self.full_clean.map(|full_clean| full_clean.through),
            snapshot_segment: context.snapshot_segment,
            snapshot_size: context.snapshot_size,
            read_by_all: context.users.slowest_reader().unwrap_or(u64::MAX),
            copied_by_all,
            rewrites_whole_segments: self.rewrites_whole_segments,
            copy_grace: match self.full_clean {
                Some(_) => COPY_GRACE_IN_FULL_CLEAN,
                None => COPY_GRACE,
            },
        };
        let planner = CleaningPlanner::begin(journal, replica, conditions, ages)?;
        self.phase = RoundPhase::Planning(Box::new(planner));
        Ok(true)
    }

    /// Has the segment before `segment` sealed, and a snapshot taken after it.
    fn ask_for_segments_before(&mut self, segment: u64, catalog: &JournalCatalog) {
        self.wanted_snapshot = self.wanted_snapshot.max(segment);
        catalog.request_seal(self.wanted_snapshot - 1);
    }

    fn act_on_plan(
        &mut self,
        context: &CleanerContext,
        journal: &ReadOnlyJournal,
        plan: CleaningPlan,
    ) -> Result<()> {
        let now = context.now.monotonic;
        let interval = ROUND_INTERVAL.max(ROUND_SPACING * now.since(self.round_began_at));
        let mut idle_interval = MAX_IDLE_ROUND_INTERVAL
            .min(plan.shortest_wait / 4)
            .max(interval);
        self.first_wanted_segment = plan.first_wanted_segment;
        if plan.wanted_snapshot > 0 {
            self.ask_for_segments_before(plan.wanted_snapshot, context.catalog);
            idle_interval = interval;
        }
        if plan.has_waiting_work {
            self.progress.begin_waiting(&plan.rules.ages);
        }
        self.schedule_round(now + interval);
        if self.full_clean.is_some() && !plan.covers_full_clean {
            return self.save_progress(journal);
        }
        if plan.rewrites_before > 0 {
            self.phase = RoundPhase::Releasing {
                plan: Box::new(plan),
                deadline: now + RELEASE_TIMEOUT,
            };
        } else {
            self.next_idle_round_at = now + idle_interval;
            let outcome = PassOutcome::of_plan(&plan);
            return self.end_round(context, journal, outcome);
        }
        self.save_progress(journal)
    }

    fn end_round(
        &mut self,
        context: &CleanerContext,
        journal: &ReadOnlyJournal,
        outcome: PassOutcome,
    ) -> Result<()> {
        let now = context.now.monotonic;
        self.rewrites_whole_segments = false;
        if let Some(compaction) = outcome.compaction.filter(|it| it.is_complete) {
            self.progress.compacted_through = compaction.through;
            self.progress.has_tombstones = compaction.has_tombstones;
            let log_age = context.metadata.lock().timeline.age() + context.idle_time;
            self.progress.compactions.add(compaction.through, log_age);
        }
        let has_dropped_prefix = journal.manifest.first_segment >= self.first_wanted_segment;
        if outcome.obstacles != 0 {
            // The space that this round has freed may be enough for the next.
            if outcome.has_freed_space {
                self.schedule_round(now);
            } else {
                self.report_obstacle(context.catalog, outcome.obstacles);
                self.pause(outcome.obstacles, now);
            }
        } else if let Some(full_clean) = &mut self.full_clean {
            let has_compacted = outcome
                .compaction
                .is_none_or(|it| it.through >= full_clean.through);
            if has_compacted && has_dropped_prefix {
                full_clean
                    .spared_for_entry
                    .get_or_insert(outcome.spared_for_entry);
            }
            let full_clean = *full_clean;
            let durable = context.durable();
            let awaited = full_clean
                .spared_for_entry
                .unwrap_or(outcome.spared_for_entry);
            if awaited > durable {
                if context.users.is_disk_full() {
                    self.report_obstacle(context.catalog, CleaningStatus::DISK_FULL);
                }
            } else if full_clean.spared_for_entry.is_some() {
                self.end_full_clean(full_clean, context.catalog, journal)?;
            }
            if self.full_clean.is_some() || self.seen_request > self.progress.answered {
                let delay = if awaited > durable || !has_dropped_prefix {
                    ROUND_INTERVAL
                } else {
                    Duration::ZERO
                };
                self.schedule_round(now + delay);
            }
        }
        self.save_progress(journal)
    }

    fn end_full_clean(
        &mut self,
        full_clean: FullClean,
        catalog: &JournalCatalog,
        journal: &ReadOnlyJournal,
    ) -> Result<()> {
        Snapshot::overwrite_spare(journal.disk())?;
        // The removal of the old files must be on disk before anyone is told of it.
        journal.disk().sync_names()?;
        self.full_clean = None;
        self.progress.fully_cleaned_through = full_clean.through;
        self.progress.answered = full_clean.request;
        self.progress.waiting_since = None;
        publish_status(catalog, full_clean.request, 0);
        Ok(())
    }

    fn save_progress(&mut self, journal: &ReadOnlyJournal) -> Result<()> {
        if self.stored_progress != Some(self.progress) {
            ignore_disk_full(self.progress.write(journal.disk()))?;
            self.stored_progress = Some(self.progress);
        }
        Ok(())
    }
}

fn publish_status(catalog: &JournalCatalog, answered: u64, obstacles: u64) {
    let copies = UncleanedCopies::find(catalog.journal().disk()).unwrap_or_default();
    *catalog.cleaning.lock() = CleaningStatus {
        answered,
        leftovers: obstacles | copies.leftovers(),
    };
}
