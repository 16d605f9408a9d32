//! The system calls that the sequencer must not make: finding dead clients, a region that has been deleted and a
//! disk that hangs, and logging what it has counted. A thread of its own makes them, and leaves the results where the agents look.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use embarcadero_protocol::{Counter, Counters, LaneId, Tick};
use embarcadero_shm::{CounterBlock, Patrol, Region, SeatWriter};

use crate::persistence::Condition;

/// The longest that a dead client goes unnoticed.
pub const ROUND: Duration = Duration::from_millis(100);

/// How often it logs what has gone wrong for clients, if anything has.
const REPORT_EVERY: Duration = Duration::from_secs(1);

/// A disk is reported as stalled once the journal has waited this long for it. A wrong report costs a takeover at
/// most.
const DISK_STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Reports a disk that does not respond. The journal's own thread cannot, since it may be blocked in the kernel.
pub struct DiskMonitor {
    journal: Arc<Condition>,
    block: CounterBlock,
    last_progress: u64,
    waited: Duration,
}

impl DiskMonitor {
    pub fn new(journal: Arc<Condition>, block: CounterBlock) -> Self {
        Self {
            journal,
            block,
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
        self.block.publish_disk_stalled(is_stalled);
        if is_stalled {
            tracing::warn!("the disk has not responded to the journal for {DISK_STALL_TIMEOUT:?}");
        } else {
            tracing::info!("the disk responds again");
        }
    }
}

/// For each lane, the generation of the last owner that is known to be gone.
#[derive(Clone)]
pub struct Vacancies(Arc<[AtomicU32]>);

impl Vacancies {
    pub fn new(region: &Region) -> Self {
        Self(region.lane_ids().map(|_| AtomicU32::new(0)).collect())
    }

    pub fn last_dead(&self, lane: LaneId) -> u32 {
        // Acquire: pairs with the Release in `Warden::patrol`.
        self.0[lane.index()].load(Acquire)
    }
}

pub struct Warden {
    region: Region,
    vacancies: Vacancies,
    patrol: Patrol,
    /// A follower's seat, which has no sequencer to show that it is alive.
    pub beacon: Option<SeatWriter>,
    /// `None` with the journal off.
    disk: Option<DiskMonitor>,
    is_deleted: bool,
    patrolled_at: Tick,
    reported: (Tick, Counters),
}

impl Warden {
    pub fn new(
        region: Region,
        vacancies: Vacancies,
        patrol: Patrol,
        disk: Option<DiskMonitor>,
    ) -> Self {
        Self {
            reported: Default::default(),
            region,
            vacancies,
            patrol,
            beacon: None,
            disk,
            is_deleted: false,
            patrolled_at: Tick(0),
        }
    }

    pub fn patrol(&mut self, now: Tick) {
        let path = self.region.path();
        if !self.is_deleted && matches!(path.try_exists(), Ok(false)) {
            self.is_deleted = true;
            tracing::error!(
                "the region {path:?} has been deleted (by logind's RemoveIPC?): no new client can attach until a restart"
            );
        }
        self.beacon.iter_mut().for_each(SeatWriter::beat);
        // If the whole process was paused, that time is not held against the disk or a lease.
        let elapsed = now.since(self.patrolled_at).min(2 * ROUND);
        self.patrolled_at = now;
        if let Some(disk) = &mut self.disk {
            disk.check(elapsed);
        }
        self.patrol.sweep(elapsed);
        for lane in self.region.lane_ids() {
            let dead = self.patrol.last_dead(lane, self.vacancies.last_dead(lane));
            self.vacancies.0[lane.index()].store(dead, Release);
        }
        if now.since(self.reported.0) >= REPORT_EVERY {
            self.report(now);
        }
    }

    fn report(&mut self, now: Tick) {
        let seat = self.region.seat_at(self.region.member().unwrap_or(0));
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
