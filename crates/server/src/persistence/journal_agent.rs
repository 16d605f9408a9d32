//! The scribe follows the committed GOI, appends entries and payloads to the journal, and publishes how far
//! that is on disk. It is the only agent that touches every byte.
//!
//! A lone server's region keeps each entry until its journal has it. A committee's does not wait for every
//! member, so what one finds overwritten its courier fetches. A follower has only a courier.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use embarcadero_io::net::WaitHandle;
use embarcadero_io::{SharedMutex, heap};
use embarcadero_protocol::{
    ClockReading, Counter, CounterValues, Entry, EntryWords, ErrorCode, LatencyHistogram,
    MonotonicTime, Result,
};
use embarcadero_shm::LatencyKind;
use embarcadero_shm::{
    BroadcastReader, CounterBlock, Doorbell, DurableSeqWriter, LaneView, MemberSlotView, Region,
};
use embarcadero_storage::journal::{JournalWriter, PayloadStatus, TimelineIndex};
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::snapshot::RecentEntries;

use super::ReplicaFetcher;
use crate::clock::IdleTimer;
use crate::stop_cause::StopCause;

/// Entries that are copied from the GOI at once.
const CHUNK: usize = 1024;
/// How often a full disk is tried again.
const RETRY: Duration = Duration::from_millis(100);
/// How often one is logged.
const WARN_EVERY: Duration = Duration::from_secs(60);
/// How long an idle journal keeps its buffers.
const SHRINK_AFTER: Duration = Duration::from_secs(1);

/// What keeps a journal from following its region.
#[derive(Default)]
pub struct JournalHealth {
    pub is_fetching: AtomicBool,
    pub is_full: AtomicBool,
    /// Counts the scribe's steps, except those that only wait for a write. It stands still while the disk hangs.
    pub progress: AtomicU64,
    /// Set by the warden while `progress` stands still.
    pub is_stalled: AtomicBool,
}

pub struct JournalAgent {
    pub health: Arc<JournalHealth>,
    seat: MemberSlotView,
    goi: BroadcastReader,
    doorbell: Doorbell,
    fetcher: Option<ReplicaFetcher>,
    /// The entries up to this one are to come from the courier, and so are any that the region has released.
    fetch_through: u64,
    lanes: Box<[LaneView]>,
    chunk: Box<[EntryWords; CHUNK]>,
    writer: JournalWriter,
    mark: DurableSeqWriter,
    metadata: SharedMutex<MetadataState>,
    recent_entries: SharedMutex<RecentEntries>,
    /// A segment is ended once it is this old.
    segment_age: Option<Duration>,
    idle: IdleTimer,
    /// The last change of the timeline in the entries that it has gathered, and in the timeline's file.
    timeline_gathered: u64,
    timeline_written: Option<u64>,
    /// When it last had something to copy, until it has freed its buffers.
    gathered_at: Option<MonotonicTime>,
    retry_at: MonotonicTime,
    /// Whether the entries that it has gathered have any other stream, and whether the manifest says so.
    has_streams: (bool, bool),
    /// When the group that is on its way set out, and when the one did that the last step found synced.
    set_out: (MonotonicTime, Option<MonotonicTime>),
    latencies: LatencyHistogram,
    /// Until when a full disk is not logged again, and whether its end is still to be.
    warned: (MonotonicTime, bool),
    counters: CounterValues,
    block: CounterBlock,
}

impl JournalAgent {
    pub fn new(
        region: &Region,
        writer: JournalWriter,
        mark: DurableSeqWriter,
        registry: SharedMutex<MetadataState>,
        segment_age: Option<Duration>,
        block: CounterBlock,
    ) -> Self {
        let seat = region.active_slot();
        let lanes = region.lane_ids().map(|it| region.lane(it)).collect();
        let chunk = Box::new([[0; 8]; CHUNK]);
        let retry_at = MonotonicTime(0);
        let counters = CounterValues::default();
        let digest = SharedMutex::new(RecentEntries::after(writer.end().seq));
        let has_streams = (
            registry.lock().has_streams(),
            writer.catalog().journal().manifest.has_streams,
        );
        let timeline_gathered = registry.lock().timeline.index.last_change();
        Self {
            idle: IdleTimer::default(),
            timeline_gathered,
            timeline_written: None,
            has_streams,
            recent_entries: digest,
            health: Arc::default(),
            goi: seat.goi(),
            seat,
            doorbell: region.progress_doorbell(),
            fetcher: None,
            fetch_through: 0,
            lanes,
            chunk,
            writer,
            mark,
            metadata: registry,
            segment_age,
            gathered_at: None,
            retry_at,
            set_out: Default::default(),
            latencies: LatencyHistogram::default(),
            warned: Default::default(),
            counters,
            block,
        }
    }

    /// Has the courier fetch the entries up to `through`, and any later ones that the region loses.
    pub fn set_fetcher(&mut self, courier: ReplicaFetcher, through: u64) {
        self.fetcher = Some(courier);
        self.fetch_through = through;
    }

    /// What to wait on while it has nothing to do.
    pub fn wait_handle(&self) -> WaitHandle {
        self.fetcher
            .as_ref()
            .and_then(ReplicaFetcher::wait_handle)
            .unwrap_or_else(|| WaitHandle::Doorbell(self.doorbell.clone()))
    }

    /// What it has appended lately.
    pub fn recent_entries(&self) -> SharedMutex<RecentEntries> {
        self.recent_entries.clone()
    }

    /// How it writes, for people to read.
    pub fn backend_name(&self) -> &'static str {
        self.writer.backend_name()
    }

    /// Gathers the next group, and waits about `wait` for the one that is on its way to the disk.
    /// Returns whether there is or was anything to do. An error is final.
    pub fn step(&mut self, now: ClockReading, wait: Duration) -> Result<bool, StopCause> {
        // A write that ends is reaped by a step that begins no other, so this also counts under a steady load.
        if !self.writer.is_writing() {
            self.health.progress.fetch_add(1, Relaxed);
        }
        if let Some(since) = self.set_out.1.take() {
            self.block.record_latency(
                &mut self.latencies,
                now.monotonic.since(since),
                LatencyKind::Sync,
            );
        }
        let gathered = self.gather() | self.fetch()?;
        if gathered {
            self.gathered_at = Some(now.monotonic);
        } else if self
            .gathered_at
            .is_some_and(|it| now.monotonic.since(it) > SHRINK_AFTER)
            && self.writer.free_buffers()
        {
            self.gathered_at = None;
            self.recent_entries.lock().clear();
            heap::trim();
        }
        if now.monotonic < self.retry_at {
            return Ok(gathered);
        }
        match self.write(now, wait) {
            Err(error) if error.code() == ErrorCode::DiskFull => {
                self.note_disk_full(true);
                if now.monotonic >= self.warned.0 {
                    self.warned = (now.monotonic + WARN_EVERY, true);
                    tracing::warn!("publishers wait for space: {error}");
                }
                self.retry_at = now.monotonic + RETRY;
                Ok(gathered)
            }
            synced => Ok(synced? | gathered | self.writer.is_writing()),
        }
    }

    /// Puts what is committed now on disk, as far as the region has it. Says whether that was all.
    pub fn finish(&mut self) -> Result<bool> {
        self.follow();
        let committed = self.goi.head();
        while self.writer.end().seq < committed && self.gather()
            || self.writer.durable() != self.writer.end()
        {
            self.write(ClockReading::default(), Duration::from_secs(1))?;
        }
        self.writer
            .cut_padding()
            .map(|()| self.writer.durable().seq >= committed)
    }

    fn follow(&mut self) -> bool {
        let has_moved = self.seat.follow();
        if has_moved {
            self.goi = self.seat.goi();
        }
        has_moved
    }

    fn fetch(&mut self) -> Result<bool, StopCause> {
        let Self {
            fetcher: Some(courier),
            writer,
            ..
        } = self
        else {
            return Ok(false);
        };
        let start = writer.end().seq;
        while writer.end().seq < self.fetch_through && writer.room() > 0 {
            let incarnation = self
                .metadata
                .lock()
                .timeline
                .index
                .incarnation_of(writer.end().seq);
            let has_come = courier.receive(
                writer.end(),
                incarnation,
                |embarcadero_storage::replication::EntryChunk {
                     entries,
                     mut payloads,
                 }| {
                    let (mut registry, mut digest) =
                        (self.metadata.lock(), self.recent_entries.lock());
                    let mut entries = &entries[..];
                    while !entries.is_empty() {
                        let appended = writer.append(entries, usize::MAX, |entry, bytes| {
                            bytes.copy_from_slice(
                                payloads.split_off(..bytes.len()).expect("it was checked"),
                            );
                            registry.apply(entry, bytes);
                            digest.push(entry, bytes);
                            PayloadStatus::Intact
                        });
                        entries = &entries[appended..];
                    }
                    self.has_streams.0 = registry.has_streams();
                    self.timeline_gathered = registry.timeline.index.last_change();
                },
            )?;
            if !has_come {
                break;
            }
            self.fetch_through = self.fetch_through.max(self.seat.released());
        }
        let is_fetching = writer.end().seq < self.fetch_through;
        if self.health.is_fetching.swap(is_fetching, Relaxed) && !is_fetching {
            courier.disconnect(writer.end());
        }
        let cut_off = courier.is_cut_off().into();
        if std::mem::replace(&mut self.counters[Counter::CutOff], cut_off) != cut_off {
            self.block.publish_counters(&self.counters);
        }
        Ok(writer.end().seq > start)
    }

    fn gather(&mut self) -> bool {
        self.follow();
        let start = self.writer.end().seq;
        let committed = self.goi.head();
        while (self.fetch_through..committed).contains(&self.writer.end().seq)
            && self.writer.room() > 0
        {
            let from = self.writer.end().seq;
            let mut entries = &mut self.chunk[..(committed - from).min(CHUNK as u64) as usize];
            if self.goi.copy(from, entries).is_err() {
                assert!(
                    self.fetcher.is_some(),
                    "an entry is kept until it is durable"
                );
                self.fetch_through = if self.follow() { 0 } else { from + 1 };
                break;
            }
            let (mut registry, mut digest) = (self.metadata.lock(), self.recent_entries.lock());
            let mut seq = from;
            while !entries.is_empty() && self.writer.room() > 0 && self.fetch_through <= seq {
                let appended = self
                    .writer
                    .append(entries, self.writer.room(), |entry, bytes| {
                        let is_intact = Entry::payload(entry).is_none_or(|(lane, payload)| {
                            let (crc, kept) =
                                self.lanes[lane.index()].copy_with_checksum(payload.offset, bytes);
                            crc == payload.crc
                                && (kept.is_ok() || self.seat.durable_in_any() <= seq)
                        });
                        // Only a broken publisher overwrites what is not durable.
                        if !is_intact && self.fetcher.is_some() && self.seat.durable_in_any() > seq
                        {
                            self.fetch_through = seq + 1;
                            return PayloadStatus::Missing;
                        }
                        let kept = if is_intact { &*bytes } else { &[] };
                        registry.apply(entry, kept);
                        digest.push(entry, kept);
                        self.counters[Counter::JournalVoids] += u64::from(!is_intact);
                        seq += 1;
                        if is_intact {
                            PayloadStatus::Intact
                        } else {
                            PayloadStatus::Void
                        }
                    });
                entries = &mut entries[appended..];
            }
            self.has_streams.0 = registry.has_streams();
            self.timeline_gathered = registry.timeline.index.last_change();
        }
        self.writer.end().seq > start
    }

    /// Comes before the entries are written, so that the file covers all that is in the journal.
    fn write_timeline(&mut self) -> Result<()> {
        let (index, journal) = (
            self.metadata.lock().timeline.index.clone(),
            self.writer.catalog().journal(),
        );
        if TimelineIndex::read(journal.disk()).ok().flatten().as_ref() != Some(&index) {
            index.write(journal.disk())?;
        }
        self.timeline_written = Some(self.timeline_gathered);
        Ok(())
    }

    fn write(&mut self, now: ClockReading, wait: Duration) -> Result<bool> {
        if self.has_streams == (true, false) {
            self.writer.catalog().record_has_streams()?;
            self.has_streams.1 = true;
        }
        if self.timeline_written != Some(self.timeline_gathered) {
            self.write_timeline()?;
        }
        if let Some(limit) = self.segment_age {
            let age = self
                .metadata
                .lock()
                .timeline
                .running_time_since(self.writer.segment_start());
            if age + self.idle.idle_for(self.writer.end().seq, now.monotonic) > limit {
                self.writer.roll_if_idle()?;
            }
        }
        if !self.writer.is_writing() {
            self.set_out.0 = now.monotonic;
        }
        self.writer.flush()?;
        let synced = self.writer.wait_for_sync(wait)?;
        if synced {
            self.counters[Counter::JournalSyncs] += 1;
            self.set_out.1 = Some(self.set_out.0);
        }
        if !self.writer.is_writing() {
            self.note_disk_full(false);
            if std::mem::take(&mut self.warned.1) {
                tracing::info!("the disk has space again");
            }
        }
        if synced {
            self.mark.publish(self.writer.durable().seq);
        }
        Ok(synced)
    }

    /// Publishes the counters.
    fn note_disk_full(&mut self, is_full: bool) {
        self.health.is_full.store(is_full, Relaxed);
        self.counters[Counter::DiskFull] = is_full.into();
        self.block.publish_counters(&self.counters);
    }
}
