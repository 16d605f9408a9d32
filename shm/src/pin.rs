//! Reader slots: a reliable reader's *pin* keeps publishers from overwriting what the reader has
//! yet to read. A pin ends when its reader leaves, dies, or lets its lease expire.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use embarcadero_protocol::LaneId;

use crate::layout::{READER_SLOTS, RegionAreas, STRIDE, member, reader, seat};
use crate::lock::RegionLock;
use crate::memory::SharedWords;
use crate::{Doorbell, Region};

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
        parts: &RegionAreas,
        seat: usize,
        index: usize,
        lock: Option<RegionLock>,
    ) -> Self {
        let slot = parts.readers().window(index * STRIDE, STRIDE);
        let generation = slot.observe(reader::GENERATION).wrapping_add(1).max(1);
        slot.publish(reader::POSITION, 0);
        slot.publish(reader::LEASE, 0);
        slot.publish(reader::GENERATION, generation);
        let acknowledgement = parts.slot_control(seat).window(seat::PINNED + index, 1);
        let work = parts.work_doorbell();
        work.ring();
        Self {
            slot,
            acknowledgement,
            generation,
            work_doorbell: work,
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

    /// True if the pin's lease has expired. This becomes true before any pinned entry is overwritten.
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

/// Measures for how long a slot's lease has not been renewed.
#[derive(Clone, Copy, Default)]
struct LeaseTimer {
    generation: u64,
    renewals: u64,
    silence: Duration,
}

/// The sequencer's view of the reader slots.
#[derive(Clone)]
pub struct ReaderPinTable {
    slots: SharedWords,
    /// For each slot, the generation that the last scan found dead, or zero.
    dead: Arc<[AtomicU64; READER_SLOTS]>,
}

impl ReaderPinTable {
    pub(crate) fn new(parts: &RegionAreas) -> Self {
        Self {
            slots: parts.readers(),
            dead: Arc::default(),
        }
    }

    /// The generation and position of the slot's reader, unless it is gone or known to be dead.
    #[inline]
    pub fn get(&self, index: usize) -> Option<(u64, u64)> {
        let generation = self.slots.observe(index * STRIDE + reader::GENERATION);
        // Acquire: pairs with the Release in `DeadOwnerScan::scan_readers`.
        if generation == 0 || generation == self.dead[index].load(Acquire) {
            return None;
        }
        let position = self.slots.observe(index * STRIDE + reader::POSITION);
        (position != GONE).then_some((generation, position))
    }
}

/// Finds the owners of lanes and pins that have died.
///
/// The scan makes system calls, so it does not run on the GOI writer's thread. Locks are visible
/// only within one host, so each committee member reports the dead owners of its own host.
pub struct DeadOwnerScan {
    region: Region,
    pins: ReaderPinTable,
    /// This member's status words, if members on other hosts rely on its reports.
    report: Option<SharedWords>,
    leases: [LeaseTimer; READER_SLOTS],
}

impl DeadOwnerScan {
    pub(crate) fn new(region: Region, pins: ReaderPinTable, report: Option<SharedWords>) -> Self {
        Self {
            region,
            pins,
            report,
            leases: Default::default(),
        }
    }

    /// Ends the pins of dead readers, and the pins whose leases have expired. `elapsed` is the time
    /// since the last scan that counts against a lease.
    pub fn scan_readers(&mut self, elapsed: Duration) {
        for index in 0..READER_SLOTS {
            // A reader takes the lock before it takes a generation. So if the lock is free after
            // this load, the loaded generation is dead, whoever claims the slot meanwhile.
            let generation = self.pins.slots.observe(index * STRIDE + reader::GENERATION);
            self.check_lease(index, generation, elapsed);
            let is_dead = generation != 0 && !self.region.has_reader(index);
            let dead = if is_dead { generation } else { 0 };
            // Release: pairs with the Acquire in `ReaderPinTable::get`, so that a reader which
            // finds an entry overwritten also finds its lease expired.
            if self.pins.dead[index].swap(dead, Release) != dead {
                self.region.work_doorbell().ring();
            }
            self.report_dead(
                self.region.host_of_reader(index),
                member::DEAD_READERS + index,
                dead,
            );
        }
    }

    /// Marks a lease as expired if its time is up. Another host's slots are left to that host.
    fn check_lease(&mut self, index: usize, generation: u64, elapsed: Duration) {
        if self
            .region
            .remote_member_words(self.region.host_of_reader(index))
            .is_some()
        {
            return;
        }
        let slot = self.pins.slots.window(index * STRIDE, STRIDE);
        let duration = Duration::from_millis(slot.observe(reader::LEASE));
        let renewals = slot.observe(reader::RENEWALS);
        let timer = &mut self.leases[index];
        if duration.is_zero() || timer.generation != generation || timer.renewals != renewals {
            *timer = LeaseTimer {
                generation,
                renewals,
                silence: Duration::ZERO,
            };
            return;
        }
        timer.silence += elapsed;
        if timer.silence >= duration && slot.observe(reader::EXPIRED) != generation {
            slot.publish(reader::EXPIRED, generation);
        }
    }

    /// The last generation of a lane's owner that is known to be gone. `before` is the result of
    /// the previous call.
    pub fn last_dead(&self, lane: LaneId, before: u32) -> u32 {
        let host = self.region.geometry().host_of(lane);
        let at = member::DEAD_OWNERS + lane.index();
        if let Some(report) = self.region.remote_member_words(host) {
            return report.observe(at) as u32;
        }
        // An owner takes the lock before it takes a generation. So the loaded generation is dead if
        // the lock is free afterwards, and the previous generation is dead in any case.
        let generation = self.region.lane(lane).generation();
        let dead = generation
            .wrapping_sub((generation != before && self.region.is_lane_owned(lane)).into());
        self.report_dead(host, at, dead.into());
        dead
    }

    fn report_dead(&self, host: usize, at: usize, generation: u64) {
        if let Some(report) = self
            .report
            .as_ref()
            .filter(|_| self.region.member() == Some(host))
            && report.observe(at) != generation
        {
            report.publish(at, generation);
        }
    }
}
