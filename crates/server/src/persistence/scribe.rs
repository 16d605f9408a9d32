//! The scribe follows the committed GOI, appends entries and payloads to the journal, and publishes how far
//! that is on disk. It is the only agent that touches every byte.
//!
//! A lone server's region keeps each entry until its journal has it. A committee's does not wait for every
//! member, so what one finds overwritten its courier fetches. A follower has only a courier.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use embarcadero_io::net::Vigil;
use embarcadero_io::{Shared, heap};
use embarcadero_protocol::{
    Counter, Counters, Entry, ErrorCode, Latencies, Now, Result, Tick, Words,
};
use embarcadero_shm::Timed;
use embarcadero_shm::{Bell, CounterBlock, DurableMark, LaneView, Region, RingReader, SeatView};
use embarcadero_storage::journal::{Filled, TimelineIndex, Writer};

use super::{Courier, Digest, Registry};
use crate::clock::IdleTimer;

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
pub struct Condition {
    pub is_fetching: AtomicBool,
    pub is_full: AtomicBool,
    /// Counts the scribe's steps, except those that only wait for a write. It stands still while the disk hangs.
    pub progress: AtomicU64,
    /// Set by the warden while `progress` stands still.
    pub is_stalled: AtomicBool,
}

pub struct Scribe {
    pub condition: Arc<Condition>,
    seat: SeatView,
    goi: RingReader,
    bell: Bell,
    courier: Option<Courier>,
    /// The entries up to this one are to come from the courier, and so are any that the region has released.
    fetch_through: u64,
    lanes: Box<[LaneView]>,
    chunk: Box<[Words; CHUNK]>,
    writer: Writer,
    mark: DurableMark,
    registry: Shared<Registry>,
    digest: Shared<Digest>,
    /// A segment is ended once it is this old.
    segment_age: Option<Duration>,
    idle: IdleTimer,
    /// The last change of the timeline in the entries that it has gathered, and in the timeline's file.
    timeline_gathered: u64,
    timeline_written: Option<u64>,
    /// When it last had something to copy, until it has freed its buffers.
    gathered_at: Option<Tick>,
    retry_at: Tick,
    /// Whether the entries that it has gathered have any other stream, and whether the manifest says so.
    has_streams: (bool, bool),
    /// When the group that is on its way set out, and when the one did that the last step found synced.
    set_out: (Tick, Option<Tick>),
    latencies: Latencies,
    /// Until when a full disk is not logged again, and whether its end is still to be.
    warned: (Tick, bool),
    counters: Counters,
    block: CounterBlock,
}

impl Scribe {
    pub fn new(
        region: &Region,
        writer: Writer,
        mark: DurableMark,
        registry: Shared<Registry>,
        segment_age: Option<Duration>,
        block: CounterBlock,
    ) -> Self {
        let (seat, lanes) = (
            region.seat(),
            region.lane_ids().map(|it| region.lane(it)).collect(),
        );
        let (chunk, retry_at, counters) = (Box::new([[0; 8]; CHUNK]), Tick(0), Counters::default());
        let digest = Shared::new(Digest::after(writer.end().seq));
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
            digest,
            condition: Arc::default(),
            goi: seat.goi(),
            seat,
            bell: region.progress_bell(),
            courier: None,
            fetch_through: 0,
            lanes,
            chunk,
            writer,
            mark,
            registry,
            segment_age,
            gathered_at: None,
            retry_at,
            set_out: Default::default(),
            latencies: Latencies::default(),
            warned: Default::default(),
            counters,
            block,
        }
    }

    /// Has the courier fetch the entries up to `through`, and any later ones that the region loses.
    pub fn employ(&mut self, courier: Courier, through: u64) {
        (self.courier, self.fetch_through) = (Some(courier), through);
    }

    /// What to wait on while it has nothing to do.
    pub fn vigil(&self) -> Vigil {
        self.courier
            .as_ref()
            .and_then(Courier::vigil)
            .unwrap_or_else(|| Vigil::Bell(self.bell.clone()))
    }

    /// What it has appended lately.
    pub fn digest(&self) -> Shared<Digest> {
        self.digest.clone()
    }

    /// How it writes, for people to read.
    pub fn backend(&self) -> &'static str {
        self.writer.backend()
    }

    /// Gathers the next group, and waits about `wait` for the one that is on its way to the disk.
    /// Returns whether there is or was anything to do. An error is final.
    pub fn step(&mut self, now: Now, wait: Duration) -> Result<bool> {
        // A write that ends is reaped by a step that begins no other, so this also counts under a steady load.
        if !self.writer.is_writing() {
            self.condition.progress.fetch_add(1, Relaxed);
        }
        if let Some(since) = self.set_out.1.take() {
            self.block
                .record_latency(&mut self.latencies, now.tick.since(since), Timed::Sync);
        }
        let gathered = self.gather() | self.fetch()?;
        if gathered {
            self.gathered_at = Some(now.tick);
        } else if self
            .gathered_at
            .is_some_and(|it| now.tick.since(it) > SHRINK_AFTER)
            && self.writer.shrink()
        {
            self.gathered_at = None;
            self.digest.lock().forget();
            heap::trim();
        }
        if now.tick < self.retry_at {
            return Ok(gathered);
        }
        match self.write(now, wait) {
            Err(error) if error.code() == ErrorCode::DiskFull => {
                self.note_disk_full(true);
                if now.tick >= self.warned.0 {
                    self.warned = (now.tick + WARN_EVERY, true);
                    tracing::warn!("publishers wait for space: {error}");
                }
                self.retry_at = now.tick + RETRY;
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
            self.write(Now::default(), Duration::from_secs(1))?;
        }
        self.writer
            .cut_runway()
            .map(|()| self.writer.durable().seq >= committed)
    }

    fn follow(&mut self) -> bool {
        let has_moved = self.seat.follow();
        if has_moved {
            self.goi = self.seat.goi();
        }
        has_moved
    }

    fn fetch(&mut self) -> Result<bool> {
        let Self {
            courier: Some(courier),
            writer,
            ..
        } = self
        else {
            return Ok(false);
        };
        let start = writer.end().seq;
        while writer.end().seq < self.fetch_through && writer.room() > 0 {
            let incarnation = self
                .registry
                .lock()
                .timeline
                .index
                .incarnation_of(writer.end().seq);
            let has_come =
                courier.receive(writer.end(), incarnation, |(entries, mut payloads)| {
                    let (mut registry, mut digest) = (self.registry.lock(), self.digest.lock());
                    let mut entries = &entries[..];
                    while !entries.is_empty() {
                        let appended = writer.append(entries, usize::MAX, |entry, bytes| {
                            bytes.copy_from_slice(
                                payloads.split_off(..bytes.len()).expect("it was checked"),
                            );
                            registry.apply(entry, bytes);
                            digest.push(entry, bytes);
                            Filled::Intact
                        });
                        entries = &entries[appended..];
                    }
                    self.has_streams.0 = registry.has_streams();
                    self.timeline_gathered = registry.timeline.index.last_change();
                })?;
            if !has_come {
                break;
            }
            self.fetch_through = self.fetch_through.max(self.seat.released());
        }
        let is_fetching = writer.end().seq < self.fetch_through;
        if self.condition.is_fetching.swap(is_fetching, Relaxed) && !is_fetching {
            courier.rest(writer.end());
        }
        let cut_off = courier.is_cut_off().into();
        if std::mem::replace(&mut self.counters[Counter::CutOff], cut_off) != cut_off {
            self.block.publish_counters(&self.counters);
        }
        Ok(writer.end().seq > start)
    }

    fn gather(&mut self) -> bool {
        self.follow();
        let (start, committed) = (self.writer.end().seq, self.goi.head());
        while (self.fetch_through..committed).contains(&self.writer.end().seq)
            && self.writer.room() > 0
        {
            let from = self.writer.end().seq;
            let mut entries = &mut self.chunk[..(committed - from).min(CHUNK as u64) as usize];
            if self.goi.copy(from, entries).is_err() {
                assert!(
                    self.courier.is_some(),
                    "an entry is kept until it is durable"
                );
                self.fetch_through = if self.follow() { 0 } else { from + 1 };
                break;
            }
            let (mut registry, mut digest) = (self.registry.lock(), self.digest.lock());
            let mut seq = from;
            while !entries.is_empty() && self.writer.room() > 0 && self.fetch_through <= seq {
                let appended = self
                    .writer
                    .append(entries, self.writer.room(), |entry, bytes| {
                        let is_intact = Entry::payload(entry).is_none_or(|(lane, payload)| {
                            let (crc, kept) =
                                self.lanes[lane.index()].copy_summed(payload.at, bytes);
                            crc == payload.crc
                                && (kept.is_ok() || self.seat.durable_in_any() <= seq)
                        });
                        // Only a broken publisher overwrites what is not durable.
                        if !is_intact && self.courier.is_some() && self.seat.durable_in_any() > seq
                        {
                            self.fetch_through = seq + 1;
                            return Filled::Missing;
                        }
                        let kept = if is_intact { &*bytes } else { &[] };
                        registry.apply(entry, kept);
                        digest.push(entry, kept);
                        self.counters[Counter::JournalVoids] += u64::from(!is_intact);
                        seq += 1;
                        if is_intact {
                            Filled::Intact
                        } else {
                            Filled::Void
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
            self.registry.lock().timeline.index.clone(),
            self.writer.catalog().journal(),
        );
        if TimelineIndex::read(journal.disk()).ok().flatten().as_ref() != Some(&index) {
            index.write(journal.disk())?;
        }
        self.timeline_written = Some(self.timeline_gathered);
        Ok(())
    }

    fn write(&mut self, now: Now, wait: Duration) -> Result<bool> {
        if self.has_streams == (true, false) {
            self.writer.catalog().note_streams()?;
            self.has_streams.1 = true;
        }
        if self.timeline_written != Some(self.timeline_gathered) {
            self.write_timeline()?;
        }
        if let Some(limit) = self.segment_age {
            let age = self
                .registry
                .lock()
                .timeline
                .running_time_since(self.writer.segment_start());
            if age + self.idle.idle_for(self.writer.end().seq, now.tick) > limit {
                self.writer.roll_if_idle()?;
            }
        }
        if !self.writer.is_writing() {
            self.set_out.0 = now.tick;
        }
        self.writer.flush()?;
        let synced = self.writer.reap(wait)?;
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
        self.condition.is_full.store(is_full, Relaxed);
        self.counters[Counter::DiskFull] = is_full.into();
        self.block.publish_counters(&self.counters);
    }
}
