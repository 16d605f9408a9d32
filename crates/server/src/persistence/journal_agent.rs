//! The journal agent follows the committed GOI, appends entries and payloads to the journal, and
//! publishes how far they are on disk. It is the only agent that touches every byte.
//!
//! A lone server's region keeps each entry until the journal has it. A committee's region does not
//! wait for every member, so a member's [`ReplicaFetcher`] fetches the entries that the region has
//! overwritten. A follower gets all of its entries from its fetcher.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_io::{SharedMutex, heap};
use embarcadero_protocol::{
    ClockReading, Counter, CounterValues, Entry, EntryWords, ErrorCode, LatencyHistogram,
    MonotonicTime, Result, StreamId,
};
use embarcadero_shm::{
    AgentCounterWriter, BroadcastRingReader, Doorbell, DurableSeqWriter, LanePayloadView,
    LatencyKind, MemberSlotView, Region,
};
use embarcadero_storage::journal::{IncarnationAndClockIndex, JournalWriter, PayloadCopyResult};
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::snapshot::RecentEntryBuffer;

use super::disk_full::DiskFullBackoff;
use super::replica_fetcher::ReplicaFetcher;
use crate::clock::LogIdleTimer;
use crate::stop_cause::AgentStopCause;

/// The entries that are copied from the GOI at once.
const GOI_COPY_ENTRIES: usize = 1024;
/// How long an idle journal keeps its buffers.
pub const FREE_BUFFERS_AFTER: Duration = Duration::from_secs(1);

/// Tells other threads why the journal is not keeping up with the region. Each field stands alone
/// and publishes no other memory, so all accesses are `Relaxed`.
#[derive(Default)]
pub struct JournalHealth {
    /// The journal is copying entries from another server.
    pub is_fetching: AtomicBool,
    /// The disk is full.
    pub is_full: AtomicBool,
    /// Counts the agent's steps, except those that only wait for a write. So the count stands still
    /// while the disk hangs.
    pub progress: AtomicU64,
    /// Set by the liveness monitor while `progress` stands still.
    pub is_stalled: AtomicBool,
}

/// The facts about a journal's entries that are also stored in small files. Each file is written
/// before the entries that change it, so that the file covers everything in the journal.
#[derive(Clone, Copy)]
struct ManifestAndTimelineVersions {
    /// The highest stream, which the manifest must admit.
    last_stream: StreamId,
    /// The last entry that may remove records. The manifest must admit that there is one.
    last_removal: u64,
    /// The last entry that changed the timeline, or `None` if that is unknown.
    timeline_change: Option<u64>,
}

impl ManifestAndTimelineVersions {
    fn needed_for(metadata: &MetadataState) -> Self {
        Self {
            last_stream: metadata.last_stream(),
            last_removal: metadata.last_removal,
            timeline_change: Some(metadata.timeline.index.last_change()),
        }
    }
}

/// The payloads of an atomic batch's parts. They are all copied before the first is appended, so
/// that either all or none of them are intact in the journal.
#[derive(Default)]
struct AtomicPartsCopy {
    bytes: Vec<u8>,
    taken_bytes: usize,
    remaining: usize,
    is_intact: bool,
}

impl AtomicPartsCopy {
    /// `entries` begin with the batch's first part. `copy` returns true if a payload is intact.
    #[cold]
    fn fill(&mut self, entries: &[EntryWords], copy: impl Fn(&EntryWords, &mut [u8]) -> bool) {
        self.bytes.clear();
        self.taken_bytes = 0;
        self.is_intact = true;
        self.remaining = entries
            .iter()
            .take_while(|it| Entry::is_continued(it))
            .count()
            + 1;
        for entry in &entries[..self.remaining] {
            let start = self.bytes.len();
            let len = Entry::payload(entry).map_or(0, |(_, payload)| payload.len as usize);
            self.bytes.resize(start + len, 0);
            self.is_intact &= copy(entry, &mut self.bytes[start..]);
        }
    }

    /// Copies the next part's payload, and returns true if the batch is intact.
    fn take(&mut self, payload: &mut [u8]) -> bool {
        payload.copy_from_slice(&self.bytes[self.taken_bytes..][..payload.len()]);
        self.taken_bytes += payload.len();
        self.remaining -= 1;
        self.is_intact
    }
}

/// Copies the log from the region into the journal, and publishes `durable_seq`.
pub struct JournalAgent {
    pub health: Arc<JournalHealth>,

    /// The slot of the member that orders the log, and that slot's GOI.
    active_slot: MemberSlotView,
    goi: BroadcastRingReader,
    goi_buffer: Box<[EntryWords; GOI_COPY_ENTRIES]>,
    lanes: Box<[LanePayloadView]>,
    doorbell: Doorbell,
    fetcher: Option<ReplicaFetcher>,
    /// The entries up to this one come from the fetcher, and not from the region.
    fetch_through: u64,

    writer: JournalWriter,
    durable_seq: DurableSeqWriter,
    /// Both of these are updated with each entry that is appended.
    metadata: SharedMutex<MetadataState>,
    recent_entries: SharedMutex<RecentEntryBuffer>,
    side_files_needed: ManifestAndTimelineVersions,
    side_files_written: ManifestAndTimelineVersions,
    /// With retention by age, a new segment is started once the last one is this old.
    max_segment_age: Option<Duration>,
    idle: LogIdleTimer,
    /// When an entry was last appended. `None` once the buffers have been freed.
    appended_at: Option<MonotonicTime>,
    disk_full: DiskFullBackoff,

    /// When the write that is in progress began.
    write_began_at: MonotonicTime,
    /// When the write began that the last step saw finish. The next step has a clock reading from
    /// after that write, and records its latency.
    finished_write_began_at: Option<MonotonicTime>,
    latencies: LatencyHistogram,
    counters: CounterValues,
    counter_block: AgentCounterWriter,
}

impl JournalAgent {
    /// `metadata` must be the state after the writer's last entry.
    pub fn new(
        region: &Region,
        writer: JournalWriter,
        mut durable_seq: DurableSeqWriter,
        metadata: SharedMutex<MetadataState>,
        max_segment_age: Option<Duration>,
        counter_block: AgentCounterWriter,
    ) -> Self {
        let active_slot = region.active_slot();
        let side_files_needed = ManifestAndTimelineVersions::needed_for(&metadata.lock());
        durable_seq.publish_last_removal(side_files_needed.last_removal);
        let side_files_written = ManifestAndTimelineVersions {
            last_stream: StreamId::DEFAULT,
            last_removal: 0,
            timeline_change: None,
        };
        Self {
            health: Arc::default(),
            goi: active_slot.goi(),
            active_slot,
            goi_buffer: Box::new([EntryWords::default(); GOI_COPY_ENTRIES]),
            lanes: region.lane_ids().map(|id| region.lane(id)).collect(),
            doorbell: region.progress_doorbell(),
            fetcher: None,
            fetch_through: 0,
            recent_entries: SharedMutex::new(RecentEntryBuffer::after(writer.end().seq)),
            writer,
            durable_seq,
            metadata,
            side_files_needed,
            side_files_written,
            max_segment_age,
            idle: LogIdleTimer::default(),
            appended_at: None,
            disk_full: DiskFullBackoff::default(),
            write_began_at: MonotonicTime::default(),
            finished_write_began_at: None,
            latencies: LatencyHistogram::default(),
            counters: CounterValues::default(),
            counter_block,
        }
    }

    /// Makes the fetcher supply the entries up to `through`, and any later entries that the region
    /// overwrites before the journal has them.
    pub fn set_fetcher(&mut self, fetcher: ReplicaFetcher, through: u64) {
        self.fetcher = Some(fetcher);
        self.fetch_through = through;
    }

    /// Returns a handle that blocks until the agent may have more to do.
    pub fn wait_handle(&self) -> ProgressWaitHandle {
        self.fetcher
            .as_ref()
            .and_then(ReplicaFetcher::wait_handle)
            .unwrap_or_else(|| ProgressWaitHandle::Doorbell(self.doorbell.clone()))
    }

    /// The entries that the agent has appended lately, for the snapshot agent.
    pub fn recent_entries(&self) -> SharedMutex<RecentEntryBuffer> {
        self.recent_entries.clone()
    }

    /// The write backend's name, for the log.
    pub fn backend_name(&self) -> &'static str {
        self.writer.backend_name()
    }

    /// Fills the next group, and waits about `wait` for the group that is being written. Returns
    /// true if there was work or still is. After an error, the agent must not be stepped again.
    pub fn step(&mut self, now: ClockReading, wait: Duration) -> Result<bool, AgentStopCause> {
        // The step that sees a write finish starts no other write, so the count also grows under a
        // steady load.
        if !self.writer.is_writing() {
            self.health.progress.fetch_add(1, Relaxed);
        }
        if let Some(began_at) = self.finished_write_began_at.take() {
            let latency = now.monotonic.since(began_at);
            self.counter_block
                .record_latency(&mut self.latencies, latency, LatencyKind::Sync);
        }

        let has_copied = self.append_from_region();
        let has_fetched = self.append_from_fetcher()?;
        let has_appended = has_copied || has_fetched;
        if has_appended {
            self.appended_at = Some(now.monotonic);
        } else {
            self.free_buffers_if_idle(now.monotonic);
        }

        if !self.disk_full.may_write(now.monotonic) {
            return Ok(has_appended);
        }
        match self.write(now, wait) {
            Ok(has_synced) => Ok(has_synced || has_appended || self.writer.is_writing()),
            Err(error) if error.code() == ErrorCode::DiskFull => {
                self.publish_counters(true);
                self.disk_full.on_failure(&error, now.monotonic);
                Ok(has_appended)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Puts the entries that are committed now on disk, for a clean stop. Returns false if the
    /// region has overwritten some of them.
    pub fn finish(&mut self) -> Result<bool> {
        self.follow_active_slot();
        let committed = self.goi.head();
        loop {
            let has_appended = self.writer.end().seq < committed && self.append_from_region();
            if !has_appended && self.writer.durable() == self.writer.end() {
                break;
            }
            self.write(ClockReading::default(), Duration::from_secs(1))?;
        }
        self.writer.cut_padding()?;
        Ok(self.writer.durable().seq >= committed)
    }

    /// Moves to the slot of a member that has taken over, and returns true if one has.
    fn follow_active_slot(&mut self) -> bool {
        let has_moved = self.active_slot.follow();
        if has_moved {
            self.goi = self.active_slot.goi();
        }
        has_moved
    }

    /// Appends committed entries until the next group is full. Returns true if there were any.
    fn append_from_region(&mut self) -> bool {
        self.follow_active_slot();
        let start = self.writer.end().seq;
        let committed = self.goi.head();
        loop {
            let end = self.writer.end().seq;
            if end < self.fetch_through || end >= committed || self.writer.room() == 0 {
                break;
            }
            let count = (committed - end).min(GOI_COPY_ENTRIES as u64) as usize;
            if self.goi.copy(end, &mut self.goi_buffer[..count]).is_err() {
                assert!(
                    self.fetcher.is_some(),
                    "a lone server's region keeps each entry until it is durable"
                );
                // After a takeover, the new member's slot may still have the entry.
                self.fetch_through = if self.follow_active_slot() {
                    0
                } else {
                    end + 1
                };
                break;
            }
            let copied = &self.goi_buffer[..count];
            let last_whole = copied.iter().rposition(|it| !Entry::is_continued(it));
            self.append_from_goi_buffer(
                last_whole.expect("a batch has fewer parts than the buffer") + 1,
            );
        }
        self.writer.end().seq > start
    }

    /// Appends the first `count` entries of `goi_buffer`, and copies their payloads from the lanes.
    /// Stops early if the group is full, or at a payload that must be fetched.
    fn append_from_goi_buffer(&mut self, count: usize) {
        let mut metadata = self.metadata.lock();
        let mut recent_entries = self.recent_entries.lock();
        let mut entries = &self.goi_buffer[..count];
        let first_seq = self.writer.end().seq;
        let mut last_seq = first_seq;
        let mut parts = AtomicPartsCopy::default();
        while !entries.is_empty() && self.writer.room() > 0 && self.fetch_through <= last_seq {
            let copy_payload = |entry: &EntryWords, bytes: &mut [u8]| {
                let is_durable_elsewhere = || self.active_slot.durable_in_any() > last_seq;
                let copy_from_lane = |entry: &EntryWords, bytes: &mut [u8]| {
                    Entry::payload(entry).is_none_or(|(lane, payload)| {
                        let (crc, still_in_lane) =
                            self.lanes[lane.index()].copy_with_checksum(payload.offset, bytes);
                        crc == payload.crc && (still_in_lane.is_ok() || !is_durable_elsewhere())
                    })
                };
                if parts.remaining == 0 && Entry::is_continued(entry) {
                    parts.fill(
                        &self.goi_buffer[(last_seq - first_seq) as usize..],
                        copy_from_lane,
                    );
                }
                let is_intact = if parts.remaining > 0 {
                    parts.take(bytes)
                } else {
                    copy_from_lane(entry, bytes)
                };
                // A lane may reuse the space of a durable entry, which another member then has.
                // Only a broken publisher overwrites any other entry, and that entry becomes void.
                if !is_intact && self.fetcher.is_some() && is_durable_elsewhere() {
                    self.fetch_through = last_seq + 1;
                    return PayloadCopyResult::Missing;
                }
                let payload = if is_intact { &*bytes } else { &[] };
                metadata.apply(entry, payload);
                recent_entries.push(entry, payload);
                last_seq += 1;
                if is_intact {
                    PayloadCopyResult::Intact
                } else {
                    self.counters[Counter::JournalVoids] += 1;
                    PayloadCopyResult::Void
                }
            };
            let appended = self
                .writer
                .append(entries, self.writer.room(), copy_payload);
            entries = &entries[appended..];
        }
        self.side_files_needed = ManifestAndTimelineVersions::needed_for(&metadata);
    }

    /// Appends the entries that the fetcher has received. Returns true if there were any.
    fn append_from_fetcher(&mut self) -> Result<bool, AgentStopCause> {
        let Some(fetcher) = &mut self.fetcher else {
            return Ok(false);
        };
        let start = self.writer.end().seq;
        while self.writer.end().seq < self.fetch_through && self.writer.room() > 0 {
            let end = self.writer.end();
            let incarnation = self.metadata.lock().timeline.index.incarnation_of(end.seq);
            let has_received = fetcher.receive(end, incarnation, |chunk| {
                let mut metadata = self.metadata.lock();
                let mut recent_entries = self.recent_entries.lock();
                chunk.append_to(&mut self.writer);
                for (entry, payload) in chunk.iter() {
                    metadata.apply(entry, payload);
                    recent_entries.push(entry, payload);
                }
                self.side_files_needed = ManifestAndTimelineVersions::needed_for(&metadata);
            })?;
            if !has_received {
                break;
            }
            // The region may overwrite the entries that it has released at any moment.
            self.fetch_through = self.fetch_through.max(self.active_slot.released());
        }

        let is_fetching = self.writer.end().seq < self.fetch_through;
        let was_fetching = self.health.is_fetching.swap(is_fetching, Relaxed);
        if was_fetching && !is_fetching {
            let end = self.writer.end().seq;
            tracing::debug!("the journal has caught up with the region at entry {end}");
            fetcher.disconnect();
        }
        let cut_off = u64::from(fetcher.is_cut_off());
        if self.counters[Counter::CutOff] != cut_off {
            self.counters[Counter::CutOff] = cut_off;
            self.counter_block.publish_counters(&self.counters);
        }
        Ok(self.writer.end().seq > start)
    }

    fn free_buffers_if_idle(&mut self, now: MonotonicTime) {
        if let Some(appended_at) = self.appended_at
            && now.since(appended_at) > FREE_BUFFERS_AFTER
            && self.writer.free_buffers()
        {
            self.appended_at = None;
            self.recent_entries.lock().clear();
            heap::trim();
        }
    }

    /// Starts to write the filled group, unless a write is in progress, and waits about `wait`.
    /// Returns true if a group has become durable.
    fn write(&mut self, now: ClockReading, wait: Duration) -> Result<bool> {
        self.write_side_files()?;
        self.end_segment_if_due(now.monotonic)?;
        if !self.writer.is_writing() {
            self.write_began_at = now.monotonic;
        }
        self.writer.flush()?;
        let has_synced = self.writer.wait_for_sync(wait)?;
        if has_synced {
            self.counters[Counter::JournalSyncs] += 1;
            self.finished_write_began_at = Some(self.write_began_at);
        }
        if !self.writer.is_writing() {
            self.publish_counters(false);
            self.disk_full.on_success();
        }
        // This comes after the counters, so that a client which sees its entry durable also sees
        // the sync counted.
        if has_synced {
            self.durable_seq
                .publish_last_removal(self.side_files_needed.last_removal);
            self.durable_seq.publish(self.writer.durable().seq);
        }
        Ok(has_synced)
    }

    fn write_side_files(&mut self) -> Result<()> {
        let needed = self.side_files_needed;
        let written = &mut self.side_files_written;
        // Only the first new stream changes the manifest. For later streams, this thread must not
        // wait for the manifest's lock, which the snapshot agent holds while it syncs.
        if written.last_stream == StreamId::DEFAULT && needed.last_stream != StreamId::DEFAULT {
            self.writer.catalog().admit_stream(needed.last_stream)?;
            written.last_stream = needed.last_stream;
        }
        if written.last_removal == 0 && needed.last_removal > 0 {
            self.writer.catalog().admit_removals()?;
            written.last_removal = needed.last_removal;
        }
        if needed.timeline_change != written.timeline_change {
            let index = self.metadata.lock().timeline.index.clone();
            let journal = self.writer.catalog().journal();
            let stored = IncarnationAndClockIndex::read(journal.disk())
                .ok()
                .flatten();
            if stored.as_ref() != Some(&index) {
                index.write(journal.disk())?;
            }
            written.timeline_change = needed.timeline_change;
        }
        Ok(())
    }

    fn end_segment_if_due(&mut self, now: MonotonicTime) -> Result<()> {
        if self.writer.is_seal_requested() {
            return self.writer.roll_if_idle();
        }
        let Some(max_age) = self.max_segment_age else {
            return Ok(());
        };
        let start = self.writer.segment_start();
        let age_at_last_entry = self.metadata.lock().timeline.running_time_since(start);
        if age_at_last_entry + self.idle.idle_for(self.writer.end().seq, now) > max_age {
            self.writer.roll_if_idle()?;
        }
        Ok(())
    }

    fn publish_counters(&mut self, is_disk_full: bool) {
        self.health.is_full.store(is_disk_full, Relaxed);
        self.counters[Counter::DiskFull] = is_disk_full.into();
        self.counter_block.publish_counters(&self.counters);
    }
}
