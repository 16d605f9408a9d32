//! The snapshot agent does the journal's slow work, off the path of any acknowledgement. It records
//! in the manifest how far the journal is durable, takes snapshots, moves idempotency keys into
//! files with them, applies retention, and steps the cleaner.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ClockReading, Counter, ErrorCode, GlobalSeq, MonotonicTime, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{
    CleaningStatus, JournalCatalog, LogPosition, ReadOnlyJournal, ignore_disk_full, removal_file,
};
use embarcadero_storage::keys::KeyStore;
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::replay::ReplayStopReason;
use embarcadero_storage::snapshot::{self, RecentEntryBuffer, ReplayedState, Snapshot};
use embarcadero_storage::summary::SegmentSummary;

use super::cleaner::{Cleaner, CleanerContext};
use super::retention::{EntryAges, RetentionLimits};
use crate::clock::LogIdleTimer;
use crate::settings::ResolvedSettings;

const MANIFEST_INTERVAL: Duration = Duration::from_secs(1);
const REPLAY_BYTES_PER_STEP: usize = 4 << 20;
/// The next snapshot is due once the journal has grown by this many times a snapshot's size.
const SNAPSHOT_SPACING: u64 = 8;
/// How long snapshots and retention pause after each of these errors.
const PAUSE_AFTER_DISK_FULL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_DAMAGE: Duration = Duration::from_secs(60);

/// A standby's request for the sequencer's state at the end of the journal. The snapshot agent does
/// the replay, because it is the only agent that removes the files which a replay reads.
#[derive(Default)]
pub enum StandbyStateRequest {
    #[default]
    Idle,
    Pending {
        shards: usize,
    },
    Done {
        state: Box<SequencerState>,
        /// The last entry that has been applied to the state.
        end: u64,
    },
}

/// Whoever relies on a journal's entries, as far as the manifest and retention must know.
pub trait JournalUsers: Send {
    /// The last entry that is durable.
    fn durable(&self) -> u64;

    /// True if entries that the metadata has applied cannot become durable for lack of space.
    fn is_disk_full(&self) -> bool {
        false
    }

    /// The position of the slowest reliable reader, whose entries retention keeps.
    fn slowest_reader(&self) -> Option<u64>;

    /// The last entry that every member is known to have, in a committee or a cluster.
    fn slowest_member(&self) -> Option<u64>;

    /// Announces that retention or the cleaner wants to remove entries from the segments before
    /// `wanted`, and returns the segment before which it may do so now.
    fn release_segments_before(&self, wanted: u64) -> Result<u64> {
        Ok(wanted)
    }
}

impl JournalUsers for Region {
    fn durable(&self) -> u64 {
        self.active_slot().durable()
    }

    fn is_disk_full(&self) -> bool {
        self.active_slot().total_counters()[Counter::DiskFull] > 0
    }

    fn slowest_reader(&self) -> Option<u64> {
        self.reliable_readers().first().map(|slowest| slowest.0)
    }

    fn slowest_member(&self) -> Option<u64> {
        self.committee()?
            .members
            .iter()
            .map(|member| member.synced())
            .min()
    }
}

/// Adds the removals up to the entry `durable` to their file, where a repair finds them.
pub fn save_removals(
    catalog: &JournalCatalog,
    metadata: &SharedMutex<MetadataState>,
    durable: u64,
) -> Result<()> {
    let _file = catalog.removal_file.lock();
    let mut removals = {
        let unsaved = &mut metadata.lock().unsaved_removals;
        let later = unsaved.split_off(&(durable + 1));
        std::mem::replace(unsaved, later)
    };
    if removals.is_empty() {
        return Ok(());
    }
    removal_file::append(catalog.journal().disk(), &removals)
        .inspect_err(|_| metadata.lock().unsaved_removals.append(&mut removals))
}

/// A snapshot that is being built, a bounded number of entries in each step.
struct PartialSnapshot {
    replayed: ReplayedState,
    /// The snapshot will be of the start of this segment.
    segment: u64,
    /// The last entries before that segment, which need not be read from disk.
    last_entries: RecentEntryBuffer,
}

/// What retention needs to know about a segment that is no longer written to.
struct SealedSegment {
    size: u64,
    end: LogPosition,
}

/// Updates the manifest, takes snapshots, and removes the segments that retention does not keep.
pub struct SnapshotAgent {
    pub replay_request: SharedMutex<StandbyStateRequest>,
    catalog: Arc<JournalCatalog>,
    recent_entries: SharedMutex<RecentEntryBuffer>,
    metadata: SharedMutex<MetadataState>,
    pub(crate) idle: LogIdleTimer,
    users: Box<dyn JournalUsers>,
    limits: SequencerLimits,
    segment_size: u64,
    retention: RetentionLimits,
    cleaner: Cleaner,
    keys: KeyStore,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    snapshot_segment: u64,
    snapshot_size: u64,
    partial_snapshot: Option<Box<PartialSnapshot>>,
    /// Every segment but the last, oldest first. Empty while retention is off, and unused once the
    /// cleaner is needed.
    sealed: VecDeque<SealedSegment>,
    manifest_updated_at: MonotonicTime,
    paused_until: MonotonicTime,
    /// The cause of the last pause, as a constant of [`CleaningStatus`].
    obstacle: u64,
}

impl SnapshotAgent {
    /// How often the agent is stepped while it has nothing to do.
    pub const IDLE_INTERVAL: Duration = Duration::from_millis(100);

    /// `snapshot_segment` is [`ReplayedState::snapshot_segment`], as recovery found it.
    pub fn new(
        catalog: Arc<JournalCatalog>,
        recent_entries: SharedMutex<RecentEntryBuffer>,
        metadata: SharedMutex<MetadataState>,
        users: Box<dyn JournalUsers>,
        settings: &ResolvedSettings,
        snapshot_segment: u64,
        keys: KeyStore,
    ) -> Self {
        Self {
            replay_request: SharedMutex::default(),
            catalog,
            recent_entries,
            metadata,
            idle: LogIdleTimer::default(),
            users,
            limits: settings.replay_limits(),
            segment_size: settings.segment_bytes(),
            retention: RetentionLimits::of(settings),
            cleaner: Cleaner::new(settings),
            keys,
            snapshot_segment,
            snapshot_size: 0,
            partial_snapshot: None,
            sealed: VecDeque::new(),
            manifest_updated_at: MonotonicTime(0),
            paused_until: MonotonicTime(0),
            obstacle: 0,
        }
    }

    pub fn catalog(&self) -> Arc<JournalCatalog> {
        self.catalog.clone()
    }

    /// Does a bounded piece of work, and returns true if there is more. After an error, the agent
    /// must not be stepped again.
    pub fn step(&mut self, now: ClockReading) -> Result<bool> {
        if now.monotonic.since(self.manifest_updated_at) >= MANIFEST_INTERVAL {
            self.manifest_updated_at = now.monotonic;
            self.record_durable(false)?;
            ignore_disk_full(save_removals(
                &self.catalog,
                &self.metadata,
                self.users.durable(),
            ))?;
            match self.keys.check_next_file() {
                Err(error) if error.code() == ErrorCode::Damaged => {
                    tracing::error!("some idempotency keys cannot be looked up: {error}");
                }
                checked => checked?,
            }
        }
        self.keys.free_retired_views();
        self.serve_replay_request()?;
        let has_worked =
            now.monotonic >= self.paused_until && self.expire_segments_or_take_snapshot(now)?;
        if now.monotonic < self.paused_until {
            self.cleaner.report_obstacle(&self.catalog, self.obstacle);
        }
        let idle_time = self.idle_time(now);
        let context = CleanerContext {
            catalog: &self.catalog,
            users: &*self.users,
            metadata: &self.metadata,
            snapshot_segment: self.snapshot_segment,
            snapshot_size: self.snapshot_size,
            now,
            idle_time,
        };
        Ok(self.cleaner.step(&context)? || has_worked)
    }

    fn idle_time(&mut self, now: ClockReading) -> Duration {
        let last_entry = self.metadata.lock().timeline.last_entry();
        self.idle.idle_for(last_entry, now.monotonic)
    }

    /// Returns true if there was anything to do.
    fn expire_segments_or_take_snapshot(&mut self, now: ClockReading) -> Result<bool> {
        let outcome = match self.partial_snapshot.take() {
            Some(partial) => self.continue_snapshot(partial).map(|()| true),
            None => self.expire_segments_or_begin_snapshot(now),
        };
        let pause;
        (pause, self.obstacle) = match outcome {
            Err(error) if error.code() == ErrorCode::DiskFull => {
                (PAUSE_AFTER_DISK_FULL, CleaningStatus::DISK_FULL)
            }
            Err(error) if error.code() == ErrorCode::Damaged => {
                tracing::error!("no snapshot can be taken: {error}");
                (PAUSE_AFTER_DAMAGE, CleaningStatus::DAMAGED_SEGMENT)
            }
            outcome => {
                self.keys.shared().set_blocked(false);
                return outcome;
            }
        };
        self.paused_until = now.monotonic + pause;
        self.keys.shared().set_blocked(true);
        self.remove_abandoned_key_files()?;
        Ok(false)
    }

    /// Removes the key files of snapshots that were never finished.
    fn remove_abandoned_key_files(&self) -> Result<()> {
        let journal = self.catalog.journal();
        let mut sets = Vec::new();
        for name in snapshot::FILES {
            match Snapshot::read(journal.disk(), name) {
                Ok(copy) => sets.extend(copy.map(|copy| copy.key_files)),
                Err(error) if error.code() == ErrorCode::Damaged => {}
                Err(error) => return Err(error),
            }
        }
        self.keys.remove_unused_files(&sets)
    }

    /// Records in the manifest how far the journal is durable, if the disk has room for that.
    /// `is_closed` says that nothing more will be written.
    pub fn record_durable(&self, is_closed: bool) -> Result<()> {
        ignore_disk_full(self.catalog.record_durable(is_closed, self.users.durable()))
    }

    fn serve_replay_request(&mut self) -> Result<()> {
        let StandbyStateRequest::Pending { shards } = *self.replay_request.lock() else {
            return Ok(());
        };
        // The manifest is read second, so that it lists every segment with an entry up to `end`.
        let end = self.catalog.durable().seq;
        let journal = self.catalog.journal();
        // The log is live meanwhile, and a publisher or the journal agent may need this core.
        let pause = std::thread::yield_now;
        let replayed =
            ReplayedState::load(&journal, end, &mut self.keys, self.limits, shards, pause)?;
        self.snapshot_segment = self.snapshot_segment.min(replayed.snapshot_segment);
        *self.replay_request.lock() = StandbyStateRequest::Done {
            state: Box::new(replayed.state),
            end,
        };
        Ok(())
    }

    /// Replays some more entries, and writes the snapshot once there are none left on disk.
    fn continue_snapshot(&mut self, mut partial: Box<PartialSnapshot>) -> Result<()> {
        let journal = self.catalog.journal();
        let through = partial.last_entries.after;
        match partial
            .replayed
            .replay_journal(through, REPLAY_BYTES_PER_STEP)?
        {
            ReplayStopReason::BudgetSpent => {
                partial.replayed.write_full_key_files(journal.disk())?;
                // Only the server's own metadata feeds the file of removals.
                partial.replayed.metadata.unsaved_removals.clear();
                self.partial_snapshot = Some(partial);
            }
            ReplayStopReason::CaughtUp => {
                let PartialSnapshot {
                    replayed,
                    segment,
                    last_entries,
                } = *partial;
                let snapshot = replayed.into_snapshot(&last_entries, &journal, segment)?;
                self.snapshot_size = snapshot.write(journal.disk())?;
                self.snapshot_segment = segment;
                self.keys.adopt(&snapshot.key_files)?;
                self.keys
                    .remove_unused_files(std::slice::from_ref(&snapshot.key_files))?;
                let _file = self.catalog.removal_file.lock();
                let covered = snapshot.header.position.seq;
                ignore_disk_full(removal_file::drop_through(journal.disk(), covered))?;
            }
        }
        Ok(())
    }

    /// Removes the unwanted segments that the snapshot covers. If there are none, begins a snapshot
    /// when retention waits for one, or when one is due. Returns true if it did either.
    fn expire_segments_or_begin_snapshot(&mut self, now: ClockReading) -> Result<bool> {
        let journal = self.catalog.journal();
        let manifest = journal.manifest;
        // In a cluster, the last segments can still be truncated.
        let settled_segment = match self.catalog.committed() {
            Some(committed) => committed.location.segment.min(manifest.last_segment),
            None => manifest.last_segment,
        };
        let first_wanted = if Cleaner::is_needed(&journal, &self.metadata) {
            self.sealed.clear();
            self.cleaner
                .first_wanted_segment(&self.metadata)
                .min(settled_segment)
        } else {
            self.first_wanted_segment(&journal, settled_segment, now)?
        };
        let mut first_kept = first_wanted.min(self.snapshot_segment);
        if first_kept > manifest.first_segment {
            first_kept = self.users.release_segments_before(first_kept)?;
        }
        if first_kept > manifest.first_segment {
            self.catalog.remove_segments_before(first_kept)?;
            let removed = (first_kept - manifest.first_segment) as usize;
            self.sealed.drain(..removed.min(self.sealed.len()));
            if manifest.has_streams {
                SegmentSummary::remove_files(journal.disk(), |number| number >= first_kept)?;
            }
            return Ok(true);
        }

        let new_segments = settled_segment.saturating_sub(self.snapshot_segment);
        let growth = new_segments.saturating_mul(self.segment_size);
        let is_due = growth > SNAPSHOT_SPACING * self.snapshot_size;
        let is_awaited = (self.snapshot_segment + 1..=settled_segment)
            .contains(&self.cleaner.wanted_snapshot)
            || self.do_keys_await_snapshot(&journal, settled_segment)?;
        if !is_due && !is_awaited && first_wanted <= self.snapshot_segment {
            return Ok(false);
        }
        let replayed = ReplayedState::from_newest_snapshot(&journal, self.limits, 1)?;
        let start = journal.start_of(settled_segment)?;
        self.partial_snapshot = Some(Box::new(PartialSnapshot {
            replayed,
            segment: settled_segment,
            last_entries: self.recent_entries.lock().take_through(start.seq),
        }));
        Ok(true)
    }

    /// True if the sequencer's table of keys is filling up, and a snapshot at the start of
    /// `settled_segment` would make room. If only a later one would, this has the last segment
    /// sealed.
    fn do_keys_await_snapshot(
        &self,
        journal: &ReadOnlyJournal,
        settled_segment: u64,
    ) -> Result<bool> {
        let Some(GlobalSeq(wanted)) = self.keys.shared().wanted_through() else {
            return Ok(false);
        };
        let last_segment = journal.manifest.last_segment;
        if wanted > journal.start_of(last_segment)?.seq && wanted <= self.catalog.durable().seq {
            self.catalog.request_seal(last_segment);
        }
        Ok(wanted <= journal.start_of(settled_segment)?.seq)
    }

    /// The first segment that the retention settings, or a reliable reader, want kept.
    fn first_wanted_segment(
        &mut self,
        journal: &ReadOnlyJournal,
        settled_segment: u64,
        now: ClockReading,
    ) -> Result<u64> {
        let mut first_wanted = journal.manifest.first_segment;
        if self.retention.size.is_none() && self.retention.age.is_none() {
            return Ok(first_wanted);
        }
        self.add_sealed_segments(journal, settled_segment)?;
        let sealed_size: u64 = self.sealed.iter().map(|segment| segment.size).sum();
        let mut later_size = sealed_size + journal.size_of(settled_segment)?;
        let read_by_all = self.users.slowest_reader().unwrap_or(u64::MAX);
        let idle_time = self.idle_time(now);
        let ages = EntryAges::new(self.metadata.lock().timeline.clone(), idle_time, now.wall);
        for segment in &self.sealed {
            later_size -= segment.size;
            let is_expired = self.retention.has_expired(later_size, ages.of(segment.end));
            if !is_expired || segment.end.seq > read_by_all {
                break;
            }
            first_wanted += 1;
        }
        Ok(first_wanted)
    }

    /// Adds the segments before `last` to `sealed`.
    fn add_sealed_segments(&mut self, journal: &ReadOnlyJournal, last: u64) -> Result<()> {
        let first_unknown = journal.manifest.first_segment + self.sealed.len() as u64;
        for number in first_unknown..last {
            // A damaged header must not stop retention, so a later header stands in for it.
            let later_start = (number + 1..last).find_map(|later| journal.start_of(later).ok());
            let size = journal.size_of(number)?;
            let end = match later_start {
                Some(start) => start,
                None => journal.start_of(last)?,
            };
            self.sealed.push_back(SealedSegment { size, end });
        }
        Ok(())
    }
}
