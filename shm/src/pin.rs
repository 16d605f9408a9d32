//! Reader slots: a reliable reader's *pin* keeps publishers from overwriting what the reader has
//! yet to read. A pin ends when its reader leaves, dies, or lets its lease expire.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use embarcadero_protocol::{LaneId, PayloadRef};

use crate::areas::RegionAreas;
use crate::doorbell::Doorbell;
use crate::lane::LanePayloadView;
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
    /// The last entry that the reader has released.
    position: u64,
    /// The lanes whose payloads can be held in place. Empty if the pin could end, or stop holding,
    /// while its reader still uses a payload.
    lanes: Box<[LanePayloadView]>,
    held: Option<HeldPayload>,
    work_doorbell: Doorbell,
    _lock: Option<RegionLock>,
}

/// The place of a payload that a pin keeps intact.
#[derive(Clone, Copy)]
struct HeldPayload {
    lane: LaneId,
    /// The offset in the lane's ring.
    offset: usize,
    len: usize,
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
            position: 0,
            lanes: Box::default(),
            held: None,
            work_doorbell,
            _lock: lock,
        }
    }

    /// Allows [`hold_payload`](Self::hold_payload) in these lanes, which must be all of the
    /// region's. The region must be coherent, must have no committee, and must not be a device's,
    /// which the next server writes over.
    pub(crate) fn allow_holding(&mut self, lanes: Box<[LanePayloadView]>) {
        self.lanes = lanes;
    }

    /// Makes the payload of the entry `global_seq` the [held payload](Self::held_payload), and
    /// returns it. Returns `None`, and holds nothing, unless the pin is sure to keep the payload
    /// intact. The caller must then copy the payload and validate the copy.
    #[inline]
    pub fn hold_payload(
        &mut self,
        global_seq: u64,
        lane: LaneId,
        payload: PayloadRef,
    ) -> Option<&[u8]> {
        self.held = None;
        let view = self.lanes.get(lane.index())?;
        let offset = payload.offset % view.0.bytes();
        let is_safe = global_seq > self.position
            && offset + u64::from(payload.len) <= view.0.bytes()
            && self.is_in_force()
            && view.is_retained(payload.offset);
        self.held = is_safe.then_some(HeldPayload {
            lane,
            offset: offset as usize,
            len: payload.len as usize,
        });
        self.held_payload()
    }

    /// The held payload, in its lane. Any call that changes the pin ends the hold.
    #[inline]
    pub fn held_payload(&self) -> Option<&[u8]> {
        let HeldPayload { lane, offset, len } = self.held?;
        // SAFETY: `hold_payload` has found the payload intact under this pin, which has not moved
        // since. So the lane's owner cannot reclaim the bytes. An owner that writes them regardless
        // breaks the rule by which every process that maps the region is trusted.
        Some(unsafe { self.lanes[lane.index()].0.payload.bytes(offset, len) })
    }

    /// Ends the hold on a payload, without releasing its entry.
    #[inline]
    pub fn forget_payload(&mut self) {
        self.held = None;
    }

    /// True once the pin holds the sequencer back. From then on, intact entries stay intact. With a
    /// journal, that is only after the reader has caught up with the GOI.
    #[inline]
    pub fn is_in_force(&self) -> bool {
        self.acknowledgement.observe(0) == self.generation
    }

    /// Makes the pin end permanently once the returned lease has not been renewed for `duration`.
    pub fn lease(&mut self, duration: Duration) -> ReaderLease {
        self.stop_holding();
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
        self.stop_holding();
        self.advance(global_seq | RELAXED);
    }

    fn stop_holding(&mut self) {
        self.held = None;
        self.lanes = Box::default();
    }

    /// Releases the entries up to and including `global_seq`.
    pub fn advance(&mut self, global_seq: u64) {
        // The sequencer may have released the entries that a pin moves back over.
        if global_seq < self.position {
            self.stop_holding();
        }
        self.held = None;
        self.position = global_seq;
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

    /// One bit for each slot that has ever had a reader.
    #[inline]
    pub fn used_slots(&self) -> u32 {
        let slots = &self.slots.all().as_chunks::<STRIDE>().0[..READER_SLOTS];
        let mut used = 0;
        for (index, slot) in slots.iter().enumerate() {
            self.slots.invalidate(index * STRIDE, 1);
            // Relaxed: `get` observes the generation again.
            used |= u32::from(slot[reader::GENERATION].load(Relaxed) != 0) << index;
        }
        used
    }

    /// Records the generation of a slot's dead reader, or zero. Returns true if that is a change.
    pub fn set_dead(&self, index: usize, generation: u64) -> bool {
        // Release: pairs with the Acquire in `get`, so that a reader which finds an entry
        // overwritten also finds its lease expired.
        self.dead[index].swap(generation, Release) != generation
    }
}
