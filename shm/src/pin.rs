//! Reader slots: a reliable reader's *pin* keeps publishers from overwriting what the reader has
//! yet to read. A pin ends when its reader leaves, dies, or lets its lease expire.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crate::areas::RegionAreas;
use crate::doorbell::Doorbell;
use crate::layout::{READER_SLOTS, member_slot, reader};
use crate::lock::RegionLock;
use crate::memory::{STRIDE, SharedWords};

/// The position of a reader that has left.
const GONE: u64 = u64::MAX;
/// A flag that puts a pinned position ahead of any entry, so that the pin holds nothing.
pub(crate) const RELAXED: u64 = 1 << 62;

/// A reliable reader's hold on every entry after its position.
pub struct ReaderPin {
    slot: SharedWords,
    acknowledgement: SharedWords,
    generation: u64,
    work_doorbell: Doorbell,
    _lock: Option<RegionLock>,
}

impl ReaderPin {
    pub(crate) fn new(
        areas: &RegionAreas,
        active_slot: usize,
        index: usize,
        lock: Option<RegionLock>,
    ) -> Self {
        let slot = areas.reader(index);
        let generation = slot.observe(reader::GENERATION).wrapping_add(1).max(1);
        slot.publish(reader::POSITION, 0);
        slot.publish(reader::LEASE, 0);
        slot.publish(reader::GENERATION, generation);
        let acknowledgement = areas
            .slot_control(active_slot)
            .window(member_slot::PINNED + index, 1);
        let work_doorbell = areas.work_doorbell();
        work_doorbell.ring();
        Self {
            slot,
            acknowledgement,
            generation,
            work_doorbell,
            _lock: lock,
        }
    }

    /// True once the sequencer has seen the pin. From then on, intact entries stay intact.
    pub fn is_in_force(&self) -> bool {
        self.acknowledgement.observe(0) == self.generation
    }

    /// Makes the pin end permanently once the returned lease has not been renewed for `duration`.
    pub fn lease(&mut self, duration: Duration) -> ReaderLease {
        let milliseconds = u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
        self.slot.publish(reader::LEASE, milliseconds.max(1));
        ReaderLease {
            slot: self.slot.clone(),
            generation: self.generation,
        }
    }

    /// True if the pin's lease has expired. This becomes true before any pinned entry is
    /// overwritten.
    pub fn has_expired(&self) -> bool {
        self.slot.observe(reader::EXPIRED) == self.generation
    }

    /// Suspends the pin until the next [`advance`](Self::advance). Status reports still show
    /// `global_seq` as the reader's position.
    pub fn relax(&mut self, global_seq: u64) {
        self.advance(global_seq | RELAXED);
    }

    /// Releases the entries up to and including `global_seq`.
    pub fn advance(&mut self, global_seq: u64) {
        self.slot.publish(reader::POSITION, global_seq);
        self.work_doorbell.ring();
    }
}

impl Drop for ReaderPin {
    fn drop(&mut self) {
        self.advance(GONE);
    }
}

/// Keeps a [`ReaderPin`] in force. One thread can renew the lease while another has the pin.
pub struct ReaderLease {
    slot: SharedWords,
    generation: u64,
}

impl ReaderLease {
    /// Shows that the pin's owner still runs. Returns false if the lease has expired already.
    pub fn renew(&mut self) -> bool {
        // The pin may have been dropped, and its slot taken by another reader.
        if self.slot.observe(reader::GENERATION) == self.generation {
            let renewals = self.slot.observe(reader::RENEWALS);
            self.slot
                .publish(reader::RENEWALS, renewals.wrapping_add(1));
        }
        self.slot.observe(reader::EXPIRED) != self.generation
    }
}

/// The sequencer's view of the reader slots.
#[derive(Clone)]
pub(crate) struct ReaderPinTable {
    slots: SharedWords,
    /// For each slot, the generation that the last scan found dead, or zero.
    dead: Arc<[AtomicU64; READER_SLOTS]>,
}

impl ReaderPinTable {
    pub(crate) fn new(areas: &RegionAreas) -> Self {
        Self {
            slots: areas.readers(),
            dead: Arc::default(),
        }
    }

    /// The generation and position of the slot's reader, unless it is gone or known to be dead.
    #[inline]
    pub fn get(&self, index: usize) -> Option<(u64, u64)> {
        let generation = self.slots.observe(index * STRIDE + reader::GENERATION);
        // Acquire: pairs with the Release in `set_dead`.
        if generation == 0 || generation == self.dead[index].load(Acquire) {
            return None;
        }
        let position = self.slots.observe(index * STRIDE + reader::POSITION);
        (position != GONE).then_some((generation, position))
    }

    /// Records the generation of a slot's dead reader, or zero. Returns true if that is a change.
    pub fn set_dead(&self, index: usize, generation: u64) -> bool {
        // Release: pairs with the Acquire in `get`, so that a reader which finds an entry
        // overwritten also finds its lease expired.
        self.dead[index].swap(generation, Release) != generation
    }
}
