//! Finds the publishers and reliable readers that have died, so that the sequencer stops waiting
//! for them.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::LaneId;

use crate::committee::CommitteeSharedState;
use crate::lane::LanePayloadView;
use crate::layout::{READER_SLOTS, member, reader};
use crate::lock::RegionLockTarget;
use crate::mapping::RegionMapping;
use crate::memory::SharedWords;
use crate::pin::ReaderPinTable;

/// Measures for how long a slot's lease has not been renewed.
#[derive(Clone, Copy, Default)]
struct LeaseTimer {
    generation: u64,
    renewals: u64,
    silence: Duration,
}

/// Finds the owners of lanes and pins that have died.
///
/// The scan makes system calls, so it does not run on the GOI writer's thread. Locks are visible
/// only within one host, so each committee member reports the dead owners of its own host.
pub struct DeadOwnerScan {
    mapping: Arc<RegionMapping>,
    pins: ReaderPinTable,
    /// This member's status words, if members on other hosts rely on its reports.
    report: Option<SharedWords>,
    leases: [LeaseTimer; READER_SLOTS],
}

impl DeadOwnerScan {
    pub(crate) fn new(
        mapping: Arc<RegionMapping>,
        pins: ReaderPinTable,
        report: Option<SharedWords>,
    ) -> Self {
        Self {
            mapping,
            pins,
            report,
            leases: Default::default(),
        }
    }

    /// Ends the pins of dead readers, and the pins whose leases have expired. `elapsed` is the time
    /// since the last scan that counts against a lease. Returns the id of the process that owned
    /// each lease which has just expired.
    pub fn scan_readers(&mut self, elapsed: Duration) -> Vec<u32> {
        let mut expired = Vec::new();
        for index in 0..READER_SLOTS {
            // A reader takes the lock before it takes a generation. So if the lock is free after
            // this load, the loaded generation is dead, whoever claims the slot meanwhile.
            let generation = self.mapping.areas.reader(index).observe(reader::GENERATION);
            if self.expire_lease_if_due(index, generation, elapsed)
                && self.mapping.is_held(RegionLockTarget::Reader(index))
            {
                expired.push(self.mapping.areas.reader(index).observe(reader::PROCESS) as u32);
            }
            let is_dead = generation != 0 && !is_reader_alive(&self.mapping, index);
            let dead = if is_dead { generation } else { 0 };
            if self.pins.set_dead(index, dead) {
                self.mapping.areas.work_doorbell().ring();
            }
            let host = self.mapping.areas.geometry.host_of_reader(index);
            self.report_dead(host, member::DEAD_READERS + index, dead);
        }
        expired
    }

    /// Marks a lease as expired if its time is up, and returns true if it does. Another host's
    /// slots are left to that host.
    fn expire_lease_if_due(&mut self, index: usize, generation: u64, elapsed: Duration) -> bool {
        let host = self.mapping.areas.geometry.host_of_reader(index);
        if self.mapping.remote_member_words(host).is_some() {
            return false;
        }
        let slot = self.mapping.areas.reader(index);
        let duration = Duration::from_millis(slot.observe(reader::LEASE));
        let renewals = slot.observe(reader::RENEWALS);
        let timer = &mut self.leases[index];
        if duration.is_zero() || timer.generation != generation || timer.renewals != renewals {
            *timer = LeaseTimer {
                generation,
                renewals,
                silence: Duration::ZERO,
            };
            return false;
        }
        timer.silence += elapsed;
        let is_due = timer.silence >= duration && slot.observe(reader::EXPIRED) != generation;
        if is_due {
            slot.publish(reader::EXPIRED, generation);
        }
        is_due
    }

    /// The last generation of a lane's owner that is known to be gone. `before` is the result of
    /// the previous call.
    pub fn last_dead(&self, lane: LaneId, before: u32) -> u32 {
        let host = self.mapping.areas.geometry.host_of(lane);
        let at = member::DEAD_OWNERS + lane.index();
        if let Some(report) = self.mapping.remote_member_words(host) {
            return report.observe(at) as u32;
        }
        // An owner takes the lock before it takes a generation. So the loaded generation is dead if
        // the lock is free afterwards, and the previous generation is dead in any case.
        let generation = LanePayloadView(self.mapping.areas.lane(lane)).generation();
        let is_alive = generation != before && self.mapping.is_lane_owned(lane);
        let dead = if is_alive {
            generation.wrapping_sub(1)
        } else {
            generation
        };
        self.report_dead(host, at, dead.into());
        dead
    }

    /// Publishes a dead generation in word `at` of this member's status, if `host` is this member.
    fn report_dead(&self, host: usize, at: usize, generation: u64) {
        if let Some(report) = &self.report
            && self.mapping.member() == Some(host)
            && report.observe(at) != generation
        {
            report.publish(at, generation);
        }
    }
}

/// True if a reader slot's last owner is alive.
///
/// An owner whose lease has expired counts as dead. So does an owner whose member is silent,
/// since the owner may be a part of that member, or have died with the host. A wrong guess is
/// safe, because the reader can continue from a journal.
pub(crate) fn is_reader_alive(mapping: &Arc<RegionMapping>, slot: usize) -> bool {
    let words = mapping.areas.reader(slot);
    let generation = words.observe(reader::GENERATION);
    if words.observe(reader::EXPIRED) == generation {
        return false;
    }
    let host = mapping.areas.geometry.host_of_reader(slot);
    let is_alive = match mapping.remote_member_words(host) {
        Some(report) => report.observe(member::DEAD_READERS + slot) != generation,
        None => mapping.is_held(RegionLockTarget::Reader(slot)),
    };
    if !is_alive {
        return false;
    }
    match CommitteeSharedState::of(mapping) {
        Some(committee) => {
            mapping.is_on_this_host(host) || committee.is_up(host) || committee.is_vacant(host)
        }
        None => true,
    }
}
