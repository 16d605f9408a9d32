//! Gathers a publisher's records into the next batch, and decides when that batch is due.

use std::time::Duration;

use embarcadero_io::{AppenderRevoker, RecordBuffer, RevocableAppender};
use embarcadero_protocol::MonotonicTime;
use embarcadero_protocol::attributes::{NO_ATTRIBUTES, NewRecord};
use embarcadero_protocol::records::{MAX_PREFIX, RecordLengthPrefix};

use super::retained::BatchRef;
use crate::batch::{Batch, BatchOptions};
use crate::outbox::BatchId;

/// Adds records to the batch being filled, without the publisher's lock.
pub(super) struct BurstAppender {
    appender: RevocableAppender,
    batch: BatchId,
    /// True if the batch's records begin with their attributes.
    has_attributes: bool,
}

impl BurstAppender {
    /// Returns the record's batch, or `None` if the record must go through the core.
    #[inline(always)]
    pub fn send(&mut self, record: &[u8]) -> Option<BatchId> {
        if self.has_attributes {
            return self.send_record(&NewRecord::new(record));
        }
        (self.send_short(record) || self.append_any(record)).then_some(self.batch)
    }

    /// Returns false, having done nothing, unless the record is short and the batch is plain.
    #[inline(always)]
    pub fn send_short(&mut self, record: &[u8]) -> bool {
        !self.has_attributes
            && self.appender.append(
                #[inline(always)]
                |room| write_framed_short(room, record),
            )
    }

    /// Like [`send`](Self::send), for a record with attributes.
    #[inline(never)]
    pub fn send_record(&mut self, record: &NewRecord) -> Option<BatchId> {
        let is_appended =
            self.has_attributes && self.appender.append(|room| record.write_framed(room));
        is_appended.then_some(self.batch)
    }

    #[inline(never)]
    fn append_any(&mut self, record: &[u8]) -> bool {
        self.appender.append(|room| write_framed(room, record))
    }

    /// Makes all later sends go through the core.
    pub fn close(&self) {
        self.appender.close();
    }
}

/// Records that arrive closer together than this, on average, are a *burst*.
const BURST_GAP: Duration = Duration::from_nanos(200);
/// How long a burst's batch is left to fill. A batch for each round trip would cost more than its
/// records do.
const BURST_LINGER: Duration = Duration::from_micros(16);
/// The most records of a burst between two readings of the clock.
const MAX_RECORDS_PER_CLOCK_READ: u32 = 512;
/// A burst is *sustained* from this many records. A shorter burst is not worth an appender,
/// because revoking an idle appender interrupts every thread of the process.
const SUSTAINED_RECORDS: u32 = 4096;
/// The batches of a sustained burst begin no further apart than this.
const SUSTAINED_BATCH_GAP: Duration = Duration::from_micros(64);
/// Smaller batches do not count towards a sustained burst, however steadily they come.
const MIN_BURST_BATCH_RECORDS: u32 = 16;

/// The batch that `send` is filling with records. It also detects bursts, and so decides how long
/// the batch is left to fill.
pub(super) struct RecordAccumulator {
    /// Holds the framed records. A full buffer is sent even while earlier batches are in flight.
    /// While there is a `revoker`, an appender has the real buffer, and this is an empty one.
    pub(super) buffer: RecordBuffer,
    revoker: Option<AppenderRevoker>,
    /// The size of the real buffer.
    pub(super) capacity: usize,
    first_record_at: MonotonicTime,
    /// Records need no reading of the clock until the batch has this many.
    fast_path_limit: u32,
    /// The number of records in the current burst's earlier batches.
    burst_records: u32,
    /// True if the records begin with their attributes.
    pub(super) has_attributes: bool,
}

impl RecordAccumulator {
    /// During a sustained burst, returns an appender for the batch being filled, whose id will be
    /// `batch`.
    #[inline]
    pub(super) fn burst_appender(&mut self, batch: BatchId) -> Option<BurstAppender> {
        Some(BurstAppender {
            appender: self.appender_for_burst()?,
            batch,
            has_attributes: self.has_attributes,
        })
    }

    /// True if an appender has the batch being filled, and is likely to send the batch itself soon.
    pub(super) fn is_in_burst(&self, now: impl FnOnce() -> MonotonicTime) -> bool {
        self.revoker.is_some() && now().since(self.first_record_at) < SUSTAINED_BATCH_GAP
    }

    pub(super) fn new(capacity: usize) -> Self {
        Self {
            buffer: RecordBuffer {
                bytes: vec![0; capacity],
                ..RecordBuffer::default()
            },
            revoker: None,
            capacity,
            first_record_at: MonotonicTime(0),
            fast_path_limit: 0,
            burst_records: 0,
            has_attributes: false,
        }
    }

    /// Adds a record if the fast path is open and the record fits.
    #[inline]
    pub(super) fn push_in_burst(&mut self, record: &[u8]) -> bool {
        self.buffer.records < self.fast_path_limit && !self.has_attributes && self.try_write(record)
    }

    /// Like [`push_in_burst`](Self::push_in_burst), for a record with attributes.
    pub(super) fn push_record_in_burst(&mut self, record: &NewRecord) -> bool {
        let buffer = &mut self.buffer;
        if buffer.records >= self.fast_path_limit || !self.has_attributes {
            return false;
        }
        let Some(written) = record.write_framed(&mut buffer.bytes[buffer.len..]) else {
            return false;
        };
        buffer.len += written;
        buffer.records += 1;
        true
    }

    /// Adds a record, which must [fit](Self::has_room_for), and opens the fast path if the record
    /// is part of a burst. Returns true if the batch should be left to fill.
    #[inline]
    pub(super) fn push(&mut self, record: &[u8], now: MonotonicTime) -> bool {
        if self.is_empty() {
            if now.since(self.first_record_at) > SUSTAINED_BATCH_GAP {
                self.burst_records = 0;
            }
            self.first_record_at = now;
        }
        let age = now.since(self.first_record_at);
        let is_burst = age < BURST_GAP * self.buffer.records;
        let is_written = self.try_write(record);
        assert!(is_written, "the caller has checked that the record fits");
        let records = self.buffer.records;
        self.fast_path_limit = if !is_burst {
            0
        } else if self.burst_records >= SUSTAINED_RECORDS {
            records + MAX_RECORDS_PER_CLOCK_READ
        } else {
            records + records.min(MAX_RECORDS_PER_CLOCK_READ)
        };
        is_burst && age < BURST_LINGER
    }

    #[inline]
    fn try_write(&mut self, record: &[u8]) -> bool {
        let buffer = &mut self.buffer;
        let room = &mut buffer.bytes[buffer.len..];
        let Some(written) = write_framed_short(room, record).or_else(|| write_framed(room, record))
        else {
            return false;
        };
        buffer.len += written;
        buffer.records += 1;
        true
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.buffer.records == 0 && self.revoker.is_none()
    }

    #[inline]
    pub(super) fn has_room_for(&self, record_len: usize) -> bool {
        self.buffer.len + MAX_PREFIX + record_len <= self.capacity
    }

    #[inline]
    pub(super) fn options(&self) -> BatchOptions {
        BatchOptions {
            has_attributes: self.has_attributes,
            ..BatchOptions::NONE
        }
    }

    /// True if the record would fit into the empty buffer.
    pub(super) fn could_hold(&self, record: &[u8]) -> bool {
        MAX_PREFIX + NO_ATTRIBUTES.len() + record.len() <= self.capacity
    }

    #[inline]
    fn is_in_sustained_burst(&self) -> bool {
        self.buffer.records < self.fast_path_limit && self.burst_records >= SUSTAINED_RECORDS
    }

    /// Gives the buffer to an appender, if many more records are likely to take the fast path.
    #[inline]
    fn appender_for_burst(&mut self) -> Option<RevocableAppender> {
        if !(self.is_in_sustained_burst() && RecordBuffer::can_share()) {
            return None;
        }
        let (appender, revoker) = std::mem::take(&mut self.buffer).share(self.fast_path_limit);
        self.revoker = Some(revoker);
        self.leave_fast_path();
        Some(appender)
    }

    /// Takes the buffer back from its appender, if it has one.
    #[inline]
    pub(super) fn revoke_appender(&mut self) {
        if let Some(revoker) = self.revoker.take() {
            self.buffer = revoker.revoke();
        }
    }

    #[inline]
    pub(super) fn as_batch(&self) -> BatchRef<'_> {
        BatchRef {
            stream: None,
            records: self.buffer.records,
            bytes_to_copy: &self.buffer.bytes[..self.buffer.len],
        }
    }

    /// Shrinks the buffer to `capacity` bytes, but not below what it holds.
    pub(super) fn limit_to(&mut self, capacity: usize) {
        self.revoke_appender();
        self.buffer.bytes.truncate(capacity.max(self.buffer.len));
        self.capacity = self.buffer.bytes.len();
    }

    /// Forces the next record onto the slow path.
    #[inline]
    pub(super) fn leave_fast_path(&mut self) {
        self.fast_path_limit = 0;
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        if self.buffer.records >= MIN_BURST_BATCH_RECORDS {
            self.burst_records = self.burst_records.saturating_add(self.buffer.records);
        }
        self.buffer.len = 0;
        self.buffer.records = 0;
        self.has_attributes = false;
        self.fast_path_limit = 0;
    }

    pub(super) fn take(&mut self) -> Batch {
        self.revoke_appender();
        let BatchRef {
            records,
            bytes_to_copy,
            ..
        } = self.as_batch();
        let mut batch = Batch::from_framed(bytes_to_copy.to_vec(), records);
        batch.options = self.options();
        self.clear();
        batch
    }
}

/// Writes a record with its length prefix at the start of `room`. Returns the number of bytes
/// written, or `None` if `room` is too short for the record and the longest prefix.
#[inline(always)]
fn write_framed(room: &mut [u8], record: &[u8]) -> Option<usize> {
    let room = room.get_mut(..MAX_PREFIX + record.len())?;
    let prefix_len = RecordLengthPrefix::write(record.len() as u32, room);
    room[prefix_len..][..record.len()].copy_from_slice(record);
    Some(prefix_len + record.len())
}

/// Like [`write_framed`], for a record of 8 to 64 bytes, and with some room to spare. Copies of a
/// fixed size, which may overlap, take less time than a call of `memcpy`.
#[inline(always)]
fn write_framed_short(room: &mut [u8], record: &[u8]) -> Option<usize> {
    let [prefix, into @ ..] = room.first_chunk_mut::<{ MAX_PREFIX + 64 }>()?;
    let len = record.len();
    // With arrays in place of integers, the compiler merges all sizes into one `memcpy` again.
    let mut copy_16 = |at: usize| {
        let bytes = u128::from_ne_bytes(record[at..at + 16].try_into().expect("it has 16 bytes"));
        into[at..at + 16].copy_from_slice(&bytes.to_ne_bytes());
    };
    match len {
        16..=32 => {
            copy_16(0);
            copy_16(len - 16);
        }
        33..=64 => {
            copy_16(0);
            copy_16(16);
            copy_16(len - 32);
            copy_16(len - 16);
        }
        8..16 => {
            for at in [0, len - 8] {
                let bytes = u64::from_ne_bytes(record[at..at + 8].try_into().expect("it has 8"));
                into[at..at + 8].copy_from_slice(&bytes.to_ne_bytes());
            }
        }
        _ => return None,
    }
    *prefix = len as u8;
    Some(1 + len)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(accumulator: &mut RecordAccumulator, record: &[u8], now: MonotonicTime) {
        if !accumulator.push_in_burst(record) {
            accumulator.push(record, now);
        }
    }

    #[test]
    fn records_of_every_length_are_framed_as_a_batch_frames_them() {
        let mut accumulator = RecordAccumulator::new(64 << 10);
        let mut expected = Batch::new();
        for len in 0..300 {
            let record: Vec<_> = (0..len).map(|at| (len + 7 * at) as u8).collect();
            add(&mut accumulator, &record, MonotonicTime(0));
            expected.push(&record);
        }
        assert_eq!(accumulator.take(), expected);
    }

    #[test]
    fn only_a_sustained_burst_bypasses_the_lock_and_a_pause_ends_it() {
        let mut accumulator = RecordAccumulator::new(64 << 10);
        let mut now = MonotonicTime(0);
        let mut burst = |pause_in_microseconds| {
            now = now + Duration::from_micros(pause_in_microseconds);
            for _ in 0..100 {
                add(&mut accumulator, b"tick", now);
            }
            let is_sustained = accumulator.is_in_sustained_burst();
            accumulator.clear();
            is_sustained
        };
        assert!((0..1000).all(|_| !burst(500)));
        assert_eq!((0..1000).position(|_| burst(10)), Some(40));
        assert!(!burst(500));
    }
}
