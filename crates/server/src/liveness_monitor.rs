//! The system calls that the sequencer must not make: finding dead clients, a region that has been deleted and a
//! disk that hangs, and logging what it has counted. A thread of its own makes them, and leaves the results where the agents look.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use embarcadero_protocol::{Counter, CounterValues, LaneId, MonotonicTime};
use embarcadero_shm::{CounterBlock, DeadOwnerScan, MemberSlotWriter, Region};

use crate::persistence::JournalHealth;

/// The longest that a dead client goes unnoticed.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How often it logs what has gone wrong for clients, if anything has.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// A disk is reported as stalled once the journal has waited this long for it. A wrong report costs a takeover at
/// most.
const DISK_STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Reports a disk that does not respond. The journal's own thread cannot, since it may be blocked in the kernel.
pub struct DiskStallMonitor {
    journal: Arc<JournalHealth>,
    counter_block: CounterBlock,
    last_progress: u64,
    waited: Duration,
}

impl DiskStallMonitor {
    pub fn new(journal: Arc<JournalHealth>, block: CounterBlock) -> Self {
        Self {
            journal,
            counter_block: block,
            last_progress: 0,
            waited: Duration::ZERO,
        }
    }

    fn check(&mut self, elapsed: Duration) {
        let progress = self.journal.progress.load(Relaxed);
        if progress == self.last_progress {
            self.waited += elapsed;
        } else {
            self.last_progress = progress;
            self.waited = Duration::ZERO;
        }

        let is_stalled = self.waited >= DISK_STALL_TIMEOUT;
        if self.journal.is_stalled.swap(is_stalled, Relaxed) == is_stalled {
            return;
        }
        self.counter_block.publish_disk_stalled(is_stalled);
        if is_stalled {
            tracing::warn!("the disk has not responded to the journal for {DISK_STALL_TIMEOUT:?}");
        } else {
            tracing::info!("the disk responds again");
        }
    }
}

/// For each lane, the generation of the last owner that is known to be gone.
#[derive(Clone)]
pub struct DeadLaneOwners(Arc<[AtomicU32]>);

impl DeadLaneOwners {
    pub fn new(region: &Region) -> Self {
        Self(region.lane_ids().map(|_| AtomicU32::new(0)).collect())
    }

    pub fn last_dead(&self, lane: LaneId) -> u32 {
        // Acquire: pairs with the Release in `LivenessMonitor::patrol`.
        self.0[lane.index()].load(Acquire)
    }
}

pub struct LivenessMonitor {
    region: Region,
    dead_owners: DeadLaneOwners,
    step: DeadOwnerScan,
    /// A follower's seat, which has no sequencer to show that it is alive.
    pub follower_heartbeat: Option<MemberSlotWriter>,
    /// `None` with the journal off.
    disk: Option<DiskStallMonitor>,
    is_region_deleted: bool,
    stepped_at: MonotonicTime,
    reported: (MonotonicTime, CounterValues),
}

impl LivenessMonitor {
    pub fn new(
        region: Region,
        vacancies: DeadLaneOwners,
        patrol: DeadOwnerScan,
        disk: Option<DiskStallMonitor>,
    ) -> Self {
        Self {
            reported: Default::default(),
            region,
            dead_owners: vacancies,
            step: patrol,
            follower_heartbeat: None,
            disk,
            is_region_deleted: false,
            stepped_at: MonotonicTime(0),
        }
    }

    pub fn step(&mut self, now: MonotonicTime) {
        let path = self.region.path();
        if !self.is_region_deleted && matches!(path.try_exists(), Ok(false)) {
            self.is_region_deleted = true;
            tracing::error!(
                "the region {path:?} has been deleted (by logind's RemoveIPC?): no new client can attach until a restart"
            );
        }
        self.follower_heartbeat
            .iter_mut()
            .for_each(MemberSlotWriter::publish_heartbeat);
        // If the whole process was paused, that time is not held against the disk or a lease.
        let elapsed = now.since(self.stepped_at).min(2 * CHECK_INTERVAL);
        self.stepped_at = now;
        if let Some(disk) = &mut self.disk {
            disk.check(elapsed);
        }
        self.step.scan_readers(elapsed);
        for lane in self.region.lane_ids() {
            let dead = self.step.last_dead(lane, self.dead_owners.last_dead(lane));
            self.dead_owners.0[lane.index()].store(dead, Release);
        }
        if now.since(self.reported.0) >= REPORT_INTERVAL {
            self.report(now);
        }
    }

    fn report(&mut self, now: MonotonicTime) {
        let seat = self.region.member_slot(self.region.member().unwrap_or(0));
        let counters = seat.total_counters();
        let (_, before) = std::mem::replace(&mut self.reported, (now, counters));
        let news = |counter| {
            Some(counters[counter].saturating_sub(before[counter])).filter(|&count| count > 0)
        };
        if let Some(sessions) = news(Counter::Invalidated) {
            tracing::warn!(sessions, "Order 5 sessions were invalidated");
        }
        if let Some(gaps) = news(Counter::Gaps) {
            tracing::warn!(
                gaps,
                batches = news(Counter::Lost),
                "batches were declared lost"
            );
        }
        if let Some(clients) = news(Counter::Banned) {
            tracing::warn!(clients, "clients were banned for losing too many batches");
        }
        if let Some(entries) = news(Counter::JournalVoids) {
            tracing::error!(
                entries,
                "payloads were damaged in their lanes, and are journaled as void"
            );
        }
        if let Some(times) = news(Counter::Quarantines) {
            let lanes: Vec<_> = self
                .region
                .lane_ids()
                .filter(|&it| seat.is_quarantined(it))
                .map(|it| it.0)
                .collect();
            tracing::warn!(
                times,
                ?lanes,
                "a lane holds garbage, and is ignored until it has a new owner"
            );
        }
    }
}
