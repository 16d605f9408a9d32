//! The scribe follows the committed GOI, appends entries and payloads to the journal, and publishes
//! `durable_seq`. It is the only agent that touches every byte.

use std::time::Duration;

use embarcadero_shm::{CounterBlock, DurableMark, LaneView, Region, RingReader};

use super::{Digest, Registry};
use crate::journal::Writer;
use crate::protocol::{Counter, Counters, Entry, Latencies, LogTime, Now, Tick, Timed, Words};
use crate::sys::{Shared, heap};
use crate::{ErrorCode, Result};

/// Entries that are copied from the GOI at once.
const CHUNK: usize = 1024;
/// How often a full disk is tried again.
const RETRY: Duration = Duration::from_millis(100);
/// How often one is logged.
const WARN_EVERY: Duration = Duration::from_secs(60);
/// How long an idle journal keeps its buffers.
const SHRINK_AFTER: Duration = Duration::from_secs(1);

pub struct Scribe {
    goi: RingReader,
    lanes: Box<[LaneView]>,
    chunk: Box<[Words; CHUNK]>,
    writer: Writer,
    mark: DurableMark,
    registry: Shared<Registry>,
    digest: Shared<Digest>,
    /// A segment is ended once it is this old.
    segment_age: Option<Duration>,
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
        let (goi, lanes) =
            (region.seat().goi(), region.lane_ids().map(|it| region.lane(it)).collect());
        let (chunk, retry_at, counters) = (Box::new([[0; 8]; CHUNK]), Tick(0), Counters::default());
        let digest = Shared::new(Digest::after(writer.end().seq));
        let has_streams =
            (registry.lock().has_streams(), writer.catalog().journal().manifest.has_streams);
        Self {
            has_streams,
            digest,
            goi,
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
        if let Some(since) = self.set_out.1.take() {
            self.latencies.record(now.tick.since(since), Timed::Sync, &mut self.block);
        }
        let gathered = self.gather();
        if gathered {
            self.gathered_at = Some(now.tick);
        } else if self.gathered_at.is_some_and(|it| now.tick.since(it) > SHRINK_AFTER)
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

    /// Makes all that is committed durable, once nothing commits any more.
    pub fn finish(&mut self) -> Result<()> {
        while self.writer.durable().seq < self.goi.head() {
            self.gather();
            self.write(Now::default(), Duration::from_secs(1))?;
        }
        self.writer.cut_runway()
    }

    fn gather(&mut self) -> bool {
        let (start, committed) = (self.writer.end().seq, self.goi.head());
        while self.writer.end().seq < committed && self.writer.room() > 0 {
            let from = self.writer.end().seq;
            let mut entries = &mut self.chunk[..(committed - from).min(CHUNK as u64) as usize];
            self.goi.copy(from, entries).expect("an entry is kept until it is durable");
            let (mut registry, mut digest) = (self.registry.lock(), self.digest.lock());
            while !entries.is_empty() && self.writer.room() > 0 {
                let appended = self.writer.append(entries, |entry, bytes| {
                    // Only a broken publisher overwrites what is not durable, and the checksum shows it.
                    let is_intact = Entry::payload(entry).is_none_or(|(lane, payload)| {
                        self.lanes[lane.index()].copy_summed(payload.at, bytes).0 == payload.crc
                    });
                    let kept = if is_intact { &*bytes } else { &[] };
                    registry.apply(entry, kept);
                    digest.push(entry, kept);
                    self.counters[Counter::JournalVoids] += u64::from(!is_intact);
                    is_intact
                });
                entries = &mut entries[appended..];
            }
            self.has_streams.0 = registry.has_streams();
        }
        self.writer.end().seq > start
    }

    fn write(&mut self, now: Now, wait: Duration) -> Result<bool> {
        if self.has_streams == (true, false) {
            self.writer.catalog().note_streams()?;
            self.has_streams.1 = true;
        }
        if let Some(age) = self.segment_age {
            self.writer
                .roll_if_older_than(LogTime(now.time.0.saturating_sub(age.as_nanos() as u64)))?;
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
        self.counters[Counter::DiskFull] = is_full.into();
        self.counters.publish(&mut self.block);
    }
}
