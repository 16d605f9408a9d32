//! The archivist does the journal's slow chores, off the path of any acknowledgement: it vouches for
//! what is durable, takes snapshots, and removes what retention no longer keeps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ClockReading, ErrorCode, MonotonicTime, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{Journal, LogPosition, SegmentCatalog};
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::snapshot::KeyFile;
use embarcadero_storage::snapshot::RecentEntries;
use embarcadero_storage::snapshot::ReplayedState;

use crate::clock::IdleTimer;
use crate::settings::ResolvedSettings;

const VOUCH_EVERY: Duration = Duration::from_secs(1);
/// The bytes that one step folds.
const STRIDE: usize = 4 << 20;
/// The journal grows by this many times a snapshot's size before the next is due.
const SNAPSHOT_SPACING: u64 = 8;
/// How long it leaves a damaged journal alone.
const DAMAGE_PAUSE: Duration = Duration::from_secs(60);

/// A request for the fold of the whole journal. The archivist meets it, since it alone removes the files that a
/// fold reads.
#[derive(Default)]
pub enum ReplayRequest {
    #[default]
    Idle,
    /// For this many shards.
    Pending(usize),
    /// With the last entry in it.
    Done(Box<SequencerState>, u64),
}

pub struct SnapshotAgent {
    pub replay_request: SharedMutex<ReplayRequest>,
    catalog: Arc<SegmentCatalog>,
    recent_entries: SharedMutex<RecentEntries>,
    metadata: SharedMutex<MetadataState>,
    idle: IdleTimer,
    region: Region,
    limits: SequencerLimits,
    segment_size: u64,
    retain_size: Option<u64>,
    retain_age: Option<Duration>,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    snapshot_segment: u64,
    snapshot_size: u64,
    /// The snapshot in the making, with its segment and the last entries before that.
    folding: Option<(Box<ReplayedState>, u64, RecentEntries)>,
    /// With retention on: the size and the end of each segment but the last.
    sealed: VecDeque<(u64, LogPosition)>,
    vouched_at: MonotonicTime,
    paused_until: MonotonicTime,
}

impl SnapshotAgent {
    /// How often it is stepped while it has nothing to do.
    pub const IDLE_INTERVAL: Duration = Duration::from_millis(100);

    pub fn new(
        catalog: Arc<SegmentCatalog>,
        digest: SharedMutex<RecentEntries>,
        registry: SharedMutex<MetadataState>,
        region: Region,
        settings: &ResolvedSettings,
        secured: u64,
    ) -> Self {
        Self {
            replay_request: SharedMutex::default(),
            catalog,
            recent_entries: digest,
            metadata: registry,
            idle: IdleTimer::default(),
            region,
            limits: settings.replay_limits(),
            segment_size: settings.segment_bytes(),
            retain_size: settings.retain_size.0.map(|size| size.0),
            retain_age: settings.retain_age.0,
            snapshot_segment: secured,
            snapshot_size: 0,
            folding: None,
            sealed: VecDeque::new(),
            vouched_at: MonotonicTime(0),
            paused_until: MonotonicTime(0),
        }
    }

    pub fn catalog(&self) -> Arc<SegmentCatalog> {
        self.catalog.clone()
    }

    /// Does a bounded piece of work, and says whether there is more. An error is final.
    pub fn step(&mut self, now: ClockReading) -> Result<bool> {
        if now.monotonic.since(self.vouched_at) >= VOUCH_EVERY {
            self.vouched_at = now.monotonic;
            self.record_durable(false)?;
        }
        self.meet_request()?;
        if now.monotonic < self.paused_until {
            return Ok(false);
        }
        self.tidy(now).or_else(|error| {
            let pause = match error.code() {
                ErrorCode::DiskFull => VOUCH_EVERY,
                ErrorCode::Damaged => {
                    tracing::error!("no snapshot can be taken: {error}");
                    DAMAGE_PAUSE
                }
                _ => return Err(error),
            };
            self.folding = None;
            self.paused_until = now.monotonic + pause;
            Ok(false)
        })
    }

    fn meet_request(&mut self) -> Result<()> {
        let ReplayRequest::Pending(shards) = *self.replay_request.lock() else {
            return Ok(());
        };
        // In this order, the manifest names every segment that has those entries.
        let end = self.catalog.durable().seq;
        let journal = self.catalog.journal();
        // The log is live meanwhile, and a publisher or a scribe may be waiting for this core.
        let ReplayedState {
            state,
            snapshot_segment: secured,
            ..
        } = ReplayedState::load(&journal, end, self.limits, shards, std::thread::yield_now)?;
        self.snapshot_segment = self.snapshot_segment.min(secured);
        *self.replay_request.lock() = ReplayRequest::Done(Box::new(state), end);
        Ok(())
    }

    /// Records in the manifest how far the journal is durable, if the disk has room for that.
    pub fn record_durable(&self, is_closed: bool) -> Result<()> {
        self.catalog
            .record_durable(is_closed, self.region.active_slot().durable())
            .or_else(|error| {
                if error.code() == ErrorCode::DiskFull {
                    Ok(())
                } else {
                    Err(error)
                }
            })
    }

    fn tidy(&mut self, now: ClockReading) -> Result<bool> {
        let journal = self.catalog.journal();
        let manifest = journal.manifest;
        if let Some((mut fold, segment, digest)) = self.folding.take() {
            if fold.replay_journal(digest.after, STRIDE)?
                == embarcadero_storage::replay::ReplayStop::CaughtUp
            {
                let snapshot = fold.into_snapshot(&digest, &journal, segment)?;
                self.snapshot_size = snapshot.write(journal.disk())?;
                self.snapshot_segment = segment;
                KeyFile::remove_other_files(journal.disk(), &snapshot.key_files)?;
            } else {
                fold.write_full_key_files(journal.disk())?;
                self.folding = Some((fold, segment, digest));
            }
            return Ok(true);
        }

        let wanted = self.first_to_keep(&journal, now)?;
        let first = wanted.min(self.snapshot_segment);
        if first > manifest.first_segment {
            self.catalog.trim(first)?;
            self.sealed
                .drain(..(first - manifest.first_segment) as usize);
            return Ok(true);
        }
        let growth =
            (manifest.last_segment - self.snapshot_segment).saturating_mul(self.segment_size);
        if wanted > self.snapshot_segment || growth > SNAPSHOT_SPACING * self.snapshot_size {
            let fold = Box::new(ReplayedState::from_newest_snapshot(
                &journal,
                self.limits,
                1,
            )?);
            let start = journal.start_of(manifest.last_segment)?;
            self.folding = Some((
                fold,
                manifest.last_segment,
                self.recent_entries.lock().take_through(start.seq),
            ));
        }
        Ok(self.folding.is_some())
    }

    /// The first segment that the settings, or a reliable reader, want kept.
    fn first_to_keep(&mut self, journal: &Journal, now: ClockReading) -> Result<u64> {
        let first = journal.manifest.first_segment;
        let last = journal.manifest.last_segment;
        if self.retain_size.is_none() && self.retain_age.is_none() {
            return Ok(first);
        }
        for number in first + self.sealed.len() as u64..last {
            // A damaged header must not keep retention from removing its segment.
            let end = (number + 1..last).find_map(|next| journal.start_of(next).ok());
            self.sealed.push_back((
                journal.size_of(number)?,
                end.map_or_else(|| journal.start_of(last), Ok)?,
            ));
        }
        let mut kept =
            journal.size_of(last)? + self.sealed.iter().map(|(size, _)| size).sum::<u64>();
        let read_by_all = self
            .region
            .reliable_readers()
            .first()
            .map_or(u64::MAX, |slowest| slowest.0);
        let registry = self.metadata.lock();
        let idle = self
            .idle
            .idle_for(registry.timeline.last_entry(), now.monotonic);
        let unwanted = self.sealed.iter().take_while(|(size, end)| {
            kept -= size;
            let mut age = registry.timeline.running_time_since(*end) + idle;
            // A log from before the timeline may have taken a wrong clock for the passing of time.
            if end.time <= now.wall {
                age = age.min(now.wall.since(end.time));
            }
            end.seq <= read_by_all
                && (self.retain_size.is_some_and(|it| kept >= it)
                    || self.retain_age.is_some_and(|it| age > it))
        });
        Ok(first + unwanted.count() as u64)
    }
}
