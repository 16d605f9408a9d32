//! The duty cycles of a member's slow work on its journal: snapshots and retention, rebuilding the
//! standby state, and looking for damage.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embarcadero_protocol::{ClockReading, ErrorCode, Result};
use embarcadero_sequencer::SequencerLimits;
use embarcadero_storage::journal::ignore_disk_full;
use tokio::runtime::Handle;

use super::member::RunningMember;
use crate::persistence::{JournalUsers, SnapshotAgent, StandbyStateRequest};
use crate::pipeline::PipelineBuilder;

/// How often the applied point is stored. A restart applies the later entries again.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
/// The scrubber rests this many times as long as it has worked: after a segment, and after a pass
/// over the whole journal.
const REST_AFTER_SEGMENT: u32 = 20;
const REST_AFTER_PASS: u32 = 1000;
const MIN_REST_AFTER_PASS: Duration = Duration::from_secs(2);

/// Keeps retention from removing what Raft or a copy still needs.
pub struct RaftJournalUsers {
    pub member: Arc<RunningMember>,
    pub runtime: Handle,
}

impl JournalUsers for RaftJournalUsers {
    fn durable(&self) -> u64 {
        self.member.progress.position_and_scope().0.seq
    }

    fn slowest_reader(&self) -> Option<u64> {
        let region = self.member.region.borrow().clone();
        region?.admin.writer.region.slowest_reader()
    }

    fn slowest_member(&self) -> Option<u64> {
        super::status::slowest_member(&self.member)
    }

    /// Raft purges its entries some time after it is asked to, and a later call then succeeds.
    fn release_segments_before(&self, wanted: u64) -> Result<u64> {
        let member = &self.member;
        if Instant::now() < *member.retain_until.lock() {
            return Ok(0);
        }
        let purged = member.log.purged().map(|id| id.index);
        let last_unwanted = member.log.files.last_index_before(wanted)?;
        let Some(last_unwanted) = last_unwanted.filter(|&last| Some(last) > purged) else {
            return Ok(wanted);
        };
        let raft = member.raft.clone();
        self.runtime.spawn(async move {
            // Raft purges only what its last snapshot covers.
            let _ = raft.trigger().snapshot().await;
            let _ = raft.trigger().purge_log(last_unwanted).await;
        });
        Ok(wanted.min(member.log.files.cursor_after(purged)?.location().segment))
    }
}

/// Runs the snapshot agent, and the work that must not overlap with that agent's removal of files.
pub struct MemberMaintenance {
    pub snapshot: SnapshotAgent,
    member: Arc<RunningMember>,
    limits: SequencerLimits,
    shards: usize,
    saved_at: Instant,
    /// The journal's last segment and the last applied Raft entry, at the last save.
    saved: Option<(u64, Option<u64>)>,
}

impl MemberMaintenance {
    pub fn new(
        snapshot: SnapshotAgent,
        member: Arc<RunningMember>,
        limits: SequencerLimits,
        shards: usize,
    ) -> Self {
        Self {
            snapshot,
            member,
            limits,
            shards,
            saved_at: Instant::now(),
            saved: None,
        }
    }

    /// Does a piece of work, and returns true if there is more.
    pub fn step(&mut self, now: ClockReading) -> Result<bool> {
        let needs_state = !self.member.standby.is_ready() && !self.member.is_ordering.load(Relaxed);
        if needs_state || self.saved_at.elapsed() >= SAVE_INTERVAL {
            ignore_disk_full(self.save_applied())?;
        }
        if needs_state {
            let shards = self.shards;
            *self.snapshot.replay_request.lock() = StandbyStateRequest::Pending { shards };
        }
        let has_more = self.snapshot.step(now)?;
        let request = std::mem::take(&mut *self.snapshot.replay_request.lock());
        if let StandbyStateRequest::Done { mut state, end } = request {
            PipelineBuilder::prepare(&mut state, self.limits)?;
            self.member.standby.restore(*state, end, &self.member.log)?;
            self.member.controller.unpark();
        }
        Ok(has_more)
    }

    pub fn save_applied(&mut self) -> Result<()> {
        self.saved_at = Instant::now();
        let applied = self.member.progress.applied();
        let last_segment = self
            .member
            .log
            .files
            .catalog
            .journal()
            .manifest
            .last_segment;
        let current = Some((last_segment, applied.log_id.map(|id| id.index)));
        if current != self.saved {
            self.member.log.save_applied(applied)?;
            self.saved = current;
        }
        Ok(())
    }
}

/// Reads the committed journal again and again, so that damage is found while the other members
/// still have good copies.
pub struct Scrubber {
    member: Arc<RunningMember>,
    next_segment: u64,
    worked_in_pass: Duration,
}

impl Scrubber {
    pub fn new(member: Arc<RunningMember>) -> Self {
        Self {
            member,
            next_segment: 0,
            worked_in_pass: Duration::ZERO,
        }
    }

    /// Checks one segment, and returns how long to rest.
    pub fn step(&mut self) -> Result<Duration> {
        let started = Instant::now();
        let catalog = &self.member.log.files.catalog;
        let end = catalog.committed().expect("recovery has set it").location;
        let journal = catalog.journal();
        let number = self.next_segment.max(journal.manifest.first_segment);
        let is_last = number >= end.segment;
        match journal.check_segment(number, is_last.then_some(end.offset)) {
            Err(error) if error.code() == ErrorCode::Damaged => {
                self.member.report_if_damage(&error)
            }
            Err(error) if error.code() == ErrorCode::Trimmed => {}
            checked => checked?,
        }
        let worked = started.elapsed();
        self.worked_in_pass += worked;
        if !is_last {
            self.next_segment = journal.number_after(number)?;
            return Ok(worked * REST_AFTER_SEGMENT);
        }
        self.next_segment = 0;
        Ok((std::mem::take(&mut self.worked_in_pass) * REST_AFTER_PASS).max(MIN_REST_AFTER_PASS))
    }
}
