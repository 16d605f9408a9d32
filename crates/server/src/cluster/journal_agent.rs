//! The duty cycle of a member's journal thread: it writes Raft's entries, and applies those that
//! are committed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero_io::heap;
use embarcadero_protocol::{
    Counter, CounterValues, ErrorCode, LatencyHistogram, MonotonicTime, Result,
};
use embarcadero_shm::LatencyKind;

use super::applier::EntryApplier;
use super::storage::RaftLogWriter;
use crate::clock::{LogIdleTimer, ServerClock};
use crate::persistence::{DiskFullBackoff, FREE_BUFFERS_AFTER, JournalHealth};

/// How often the agent looks for other work while a large group is being written.
const WRITE_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// How often the disk's free space is measured.
const SPACE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct MemberJournalAgent {
    pub health: Arc<JournalHealth>,
    writer: RaftLogWriter,
    applier: EntryApplier,
    clock: ServerClock,
    /// With retention by age, a new segment is started once the last one is this old.
    max_segment_age: Option<Duration>,
    pub idle: LogIdleTimer,
    /// When the agent last had work. `None` once the buffers have been freed.
    worked_at: Option<MonotonicTime>,
    disk_full: DiskFullBackoff,
    /// Whether the disk's free space was within the margin, when it was last measured.
    is_low_on_space: bool,
    next_space_check_at: MonotonicTime,
    write_began_at: MonotonicTime,
    latencies: LatencyHistogram,
    counters: CounterValues,
}

impl MemberJournalAgent {
    pub fn new(
        writer: RaftLogWriter,
        applier: EntryApplier,
        clock: ServerClock,
        max_segment_age: Option<Duration>,
    ) -> Self {
        Self {
            health: Arc::default(),
            writer,
            applier,
            clock,
            max_segment_age,
            idle: LogIdleTimer::default(),
            worked_at: None,
            disk_full: DiskFullBackoff::default(),
            is_low_on_space: false,
            next_space_check_at: MonotonicTime::default(),
            write_began_at: MonotonicTime::default(),
            latencies: LatencyHistogram::default(),
            counters: CounterValues::default(),
        }
    }

    /// Returns true if there was work, or still is. After an error, the agent must not be stepped
    /// again.
    pub fn step(&mut self) -> Result<bool> {
        let now = self.clock.now().monotonic;
        if !self.writer.journal.writer.is_writing() {
            self.health.progress.fetch_add(1, Relaxed);
        }
        if now >= self.next_space_check_at {
            self.check_space(now);
        }
        if !self.disk_full.may_write(now) {
            return Ok(false);
        }
        match self.work(now) {
            Ok(has_worked) => {
                if !self.is_low_on_space && self.writer.journal.writer.is_between_writes() {
                    self.disk_full.on_success();
                    self.set_disk_full(false);
                }
                if has_worked {
                    self.worked_at = Some(now);
                } else {
                    self.free_buffers_if_idle(now);
                }
                Ok(has_worked)
            }
            Err(error) if error.code() == ErrorCode::DiskFull => {
                self.disk_full.on_failure(&error, now);
                self.set_disk_full(true);
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Applying comes first, because a small write blocks until it is synced.
    fn work(&mut self, now: MonotonicTime) -> Result<bool> {
        let has_applied = self.applier.step(self.writer.truncations)?;
        let has_taken = self.writer.take_changes()?;
        self.end_segment_if_due(now)?;
        if !self.writer.journal.writer.is_writing() {
            self.write_began_at = now;
        }
        let has_synced = self.writer.write(WRITE_POLL_INTERVAL)?;
        if has_synced {
            let latency = self.clock.now().monotonic.since(self.write_began_at);
            self.counters[Counter::JournalSyncs] += 1;
            self.applier.progress.with_counters(|block| {
                block.record_latency(&mut self.latencies, latency, LatencyKind::Sync);
                block.publish_counters(&self.counters);
            });
        }
        Ok(has_applied || has_taken || has_synced || self.writer.journal.writer.is_writing())
    }

    fn check_space(&mut self, now: MonotonicTime) {
        self.next_space_check_at = now + SPACE_CHECK_INTERVAL;
        let log = self.writer.log.clone();
        let journal = log.files.catalog.journal();
        let Some(space) = journal.disk().space() else {
            return;
        };
        self.is_low_on_space = log.space.renew(space);
        if self.is_low_on_space {
            let (path, free) = (journal.disk().location(), space.free_bytes);
            let why = format_args!("the disk of {path:?} has only {free} bytes free");
            self.disk_full.warn(why, now);
            self.set_disk_full(true);
        }
    }

    fn set_disk_full(&mut self, is_full: bool) {
        // A full disk is published each time, since the member may have a new region.
        if self.health.is_full.swap(is_full, Relaxed) || is_full {
            self.counters[Counter::DiskFull] = is_full.into();
            let progress = &self.applier.progress;
            progress.with_counters(|block| block.publish_counters(&self.counters));
        }
    }

    fn end_segment_if_due(&mut self, now: MonotonicTime) -> Result<()> {
        let writer = &mut self.writer.journal.writer;
        if writer.is_seal_requested() {
            return writer.roll_if_idle();
        }
        let Some(max_age) = self.max_segment_age else {
            return Ok(());
        };
        let start = writer.segment_start();
        let age_at_last_entry = self
            .applier
            .metadata
            .lock()
            .timeline
            .running_time_since(start);
        if age_at_last_entry + self.idle.idle_for(writer.end().seq, now) > max_age {
            writer.roll_if_idle()?;
        }
        Ok(())
    }

    fn free_buffers_if_idle(&mut self, now: MonotonicTime) {
        if let Some(worked_at) = self.worked_at
            && now.since(worked_at) > FREE_BUFFERS_AFTER
            && self.writer.journal.writer.free_buffers()
        {
            self.worked_at = None;
            self.applier.free_buffers();
            heap::trim();
        }
    }

    /// Gives up the writes that have not been begun, none of which has been acknowledged.
    pub fn abandon_writes(&mut self) {
        self.writer.abandon();
    }

    /// Finishes the writes that have been begun, and applies what is committed, for a clean stop.
    pub fn finish(&mut self) -> Result<()> {
        while !self.writer.journal.writer.is_synced() {
            self.writer.write(WRITE_POLL_INTERVAL)?;
        }
        while self.applier.step(self.writer.truncations)? {}
        self.writer.journal.writer.cut_padding()
    }
}
