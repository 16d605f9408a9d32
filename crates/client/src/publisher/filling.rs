//! The batch that `send` gathers records in, and how long that is left to fill.

use std::time::Duration;

use embarcadero_protocol::MonotonicTime;
use embarcadero_protocol::records::{LengthPrefix, MAX_PREFIX};

use super::link::Cargo;
use crate::Batch;

/// Records that come this close together are a *flood*. A batch for each round trip would cost more than
/// its records do, so a flood's batch is left to fill for the second of these times.
const FLOOD: (Duration, Duration) = (Duration::from_nanos(200), Duration::from_micros(16));
/// The most records of a flood between two readings of the clock.
const STRIDE: u32 = 512;
/// A flood is sustained from this many records, in batches that begin no further apart than this. A shorter
/// one is not worth a way round the lock, whose end interrupts every thread of the process.
const SUSTAINED: (u32, Duration) = (4096, Duration::from_micros(64));

pub struct Filling {
    /// Its framed records are the first `size` bytes. It is sent when it has no room, even though earlier
    /// batches are on their way.
    buffer: Vec<u8>,
    size: usize,
    records: u32,
    /// When its first record came, and how many it may have before anything is looked at again.
    begun_at: MonotonicTime,
    unwatched: u32,
    /// The records of the flood's earlier batches.
    flooded: u32,
}

impl Filling {
    pub fn new(capacity: usize) -> Self {
        Self {
            buffer: vec![0; capacity],
            size: 0,
            records: 0,
            begun_at: MonotonicTime(0),
            unwatched: 0,
            flooded: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.records == 0
    }

    #[inline]
    pub fn cargo(&self) -> Cargo<'_> {
        Cargo {
            stream: None,
            records: self.records,
            tail: &self.buffer[..self.size],
        }
    }

    /// Whether it has room for this record now.
    #[inline]
    pub fn takes(&self, record: &[u8]) -> bool {
        self.size + MAX_PREFIX + record.len() <= self.buffer.len()
    }

    /// Whether it will once it is empty.
    pub fn could_take(&self, record: &[u8]) -> bool {
        MAX_PREFIX + record.len() <= self.buffer.len()
    }

    /// Takes no more than `capacity` bytes from now on, unless it has more already.
    #[inline]
    pub fn narrow(&mut self, capacity: usize) {
        self.buffer.truncate(capacity.max(self.size));
    }

    /// Adds a record if it is part of a flood, and that is all there is to do.
    #[inline(always)]
    pub fn gather(&mut self, record: &[u8]) -> bool {
        self.records < self.unwatched && (self.push_short(record) || self.push(record))
    }

    /// Adds a record that it [`takes`](Self::takes), and says whether it is to be left to fill.
    #[inline]
    pub fn add(&mut self, record: &[u8], now: MonotonicTime) -> bool {
        if self.is_empty() {
            if now.since(self.begun_at) > SUSTAINED.1 {
                self.flooded = 0;
            }
            self.begun_at = now;
        }
        let age = now.since(self.begun_at);
        let is_flood = age < FLOOD.0 * self.records;
        assert!(self.push_short(record) || self.push(record));
        self.unwatched = if is_flood {
            self.records + self.records.min(STRIDE)
        } else {
            0
        };
        is_flood && age < FLOOD.1
    }

    /// Whether many more records are likely to need nothing but [`gather`](Self::gather).
    #[inline]
    pub fn is_flooded(&self) -> bool {
        self.records < self.unwatched && self.flooded >= SUSTAINED.0
    }

    /// Has the next record looked at.
    #[inline]
    pub fn watch(&mut self) {
        self.unwatched = 0;
    }

    #[inline]
    pub fn clear(&mut self) {
        // A steady stream of small batches is no flood.
        if self.records >= 16 {
            self.flooded = self.flooded.saturating_add(self.records);
        }
        self.size = 0;
        self.records = 0;
        self.unwatched = 0;
    }

    pub fn take(&mut self) -> Batch {
        let Cargo { records, tail, .. } = self.cargo();
        let batch = Batch {
            framed: tail.to_vec(),
            records,
            ..Batch::new()
        };
        self.clear();
        batch
    }

    /// Two copies of a fixed size, which may overlap, take less time than a call of `memcpy`.
    #[inline(always)]
    fn push_short(&mut self, record: &[u8]) -> bool {
        let size = self.size;
        let len = record.len();
        let room = self
            .buffer
            .get_mut(size..)
            .and_then(<[u8]>::first_chunk_mut::<{ MAX_PREFIX + 64 }>);
        let Some([prefix, room @ ..]) = room else {
            return false;
        };
        match len {
            16..=32 => copy_ends::<16>(room, record),
            33..=64 => copy_ends::<32>(room, record),
            8..16 => copy_ends::<8>(room, record),
            _ => return false,
        }
        *prefix = len as u8;
        self.size = size + 1 + len;
        self.records += 1;
        true
    }

    fn push(&mut self, record: &[u8]) -> bool {
        if !self.takes(record) {
            return false;
        }
        let prefix = LengthPrefix::new(record.len() as u32);
        let room = &mut self.buffer[self.size..];
        room[..MAX_PREFIX].copy_from_slice(&prefix.padded());
        let at = prefix.as_bytes().len();
        room[at..][..record.len()].copy_from_slice(record);
        self.size = self.size + at + record.len();
        self.records += 1;
        true
    }
}

#[inline(always)]
fn copy_ends<const N: usize>(into: &mut [u8], from: &[u8]) {
    for at in [0, from.len() - N] {
        // As arrays, or the compiler joins the copies of all sizes into one call again.
        let bytes: [u8; N] = from[at..at + N].try_into().expect("it is that long");
        *into[at..at + N].as_mut_array().expect("it is that long") = bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_of_every_length_are_framed_as_a_batch_frames_them() {
        let mut filling = Filling::new(64 << 10);
        let mut expected = Batch::new();
        for len in 0..300 {
            let record: Vec<_> = (0..len).map(|at| (len + 7 * at) as u8).collect();
            _ = filling.gather(&record) || filling.add(&record, MonotonicTime(0));
            expected.push(&record);
        }
        assert_eq!(filling.take(), expected);
    }

    #[test]
    fn only_a_sustained_flood_goes_round_the_lock_and_a_pause_ends_it() {
        let mut filling = Filling::new(64 << 10);
        let mut now = MonotonicTime(0);
        let mut burst = |pause_in_microseconds| {
            now = now + Duration::from_micros(pause_in_microseconds);
            (0..100).for_each(|_| _ = filling.gather(b"tick") || filling.add(b"tick", now));
            let is_flooded = filling.is_flooded();
            filling.clear();
            is_flooded
        };
        assert!((0..1000).all(|_| !burst(500)));
        assert_eq!((0..1000).position(|_| burst(10)), Some(40));
        assert!(!burst(500));
    }
}
