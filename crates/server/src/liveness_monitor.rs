//! The agent that detects dead clients, a deleted region and a hung disk, and logs the problems
//! that the sequencer has counted.
//!
//! All of this takes system calls, which the sequencer must not make. So the monitor has its own
//! thread, and leaves its findings in memory that the sequencer's agents read.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use embarcadero_protocol::{Counter, CounterValues, LaneId, MonotonicTime};
use embarcadero_shm::{AgentCounterWriter, DeadOwnerScan, MemberSlotWriter, Region};

use crate::persistence::JournalHealth;

/// How often the monitor steps, and so the longest that a dead client goes unnoticed.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How often the monitor logs what has gone wrong for clients, if anything has.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// A disk is reported as stalled once the journal has waited this long for it. A wrong report costs
/// a takeover at most.
const DISK_STALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Reports a disk that does not respond. The journal agent cannot, since its thread may be blocked
/// in the kernel.
pub struct DiskStallMonitor {
    journal: Arc<JournalHealth>,
    counter_block: AgentCounterWriter,
    last_progress: u64,
    /// For how long the journal agent has made no progress.
    waited: Duration,
}

impl DiskStallMonitor {
    /// A stall that the monitor of an earlier region has found goes on in this one.
    pub fn new(journal: Arc<JournalHealth>, mut counter_block: AgentCounterWriter) -> Self {
        let mut waited = Duration::ZERO;
        if journal.is_stalled.load(Relaxed) {
            waited = DISK_STALL_TIMEOUT;
            counter_block.publish_disk_stalled(true);
        }
        Self {
            last_progress: journal.progress.load(Relaxed),
            journal,
            counter_block,
            waited,
        }
    }

    fn check(&mut self, elapsed: Duration) {
        // Relaxed, here and below: the journal's health publishes no other data.
        let progress = self.journal.progress.load(Relaxed);
        if progress == self.last_progress {
            self.waited += elapsed;
        } else {
            self.last_progress = progress;
            self.waited = Duration::ZERO;
        }

        let is_stalled = self.waited >= DISK_STALL_TIMEOUT;
        let was_stalled = self.journal.is_stalled.swap(is_stalled, Relaxed);
        if is_stalled == was_stalled {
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

/// For each lane, the generation of the last owner that is known to be gone. Clones share the
/// table.
#[derive(Clone)]
pub struct DeadLaneOwners(Arc<[AtomicU32]>);

impl DeadLaneOwners {
    fn new(region: &Region) -> Self {
        Self(region.lane_ids().map(|_| AtomicU32::new(0)).collect())
    }

    pub fn last_dead(&self, lane: LaneId) -> u32 {
        // Acquire: pairs with the Release in `set_last_dead`.
        self.0[lane.index()].load(Acquire)
    }

    fn set_last_dead(&self, lane: LaneId, generation: u32) {
        // Release: pairs with the Acquire in `last_dead`.
        self.0[lane.index()].store(generation, Release);
    }
}

/// Checks the server's clients, region and disk at each step.
pub struct ClientAndDiskMonitor {
    region: Region,
    dead_owners: DeadLaneOwners,
    dead_owner_scan: DeadOwnerScan,
    /// The slot of a server that has no sequencer to keep its heartbeat.
    heartbeat_writer: Option<MemberSlotWriter>,
    /// `None` with the journal off.
    disk_monitor: Option<DiskStallMonitor>,
    is_region_deleted: bool,
    stepped_at: MonotonicTime,
    reported_at: MonotonicTime,
    reported_counters: CounterValues,
}

impl ClientAndDiskMonitor {
    pub fn new(
        region: Region,
        dead_owner_scan: DeadOwnerScan,
        disk_monitor: Option<DiskStallMonitor>,
    ) -> Self {
        Self {
            dead_owners: DeadLaneOwners::new(&region),
            region,
            dead_owner_scan,
            heartbeat_writer: None,
            disk_monitor,
            is_region_deleted: false,
            stepped_at: MonotonicTime(0),
            reported_at: MonotonicTime(0),
            reported_counters: CounterValues::default(),
        }
    }

    /// The table in which the monitor tells the sequencer about dead clients.
    pub fn dead_owners(&self) -> &DeadLaneOwners {
        &self.dead_owners
    }

    /// Makes each step publish a slot's heartbeat, for a server that has no sequencer to do so.
    pub fn keep_heartbeat(&mut self, writer: MemberSlotWriter) {
        self.heartbeat_writer = Some(writer);
    }

    pub fn step(&mut self, now: MonotonicTime) {
        let path = self.region.path();
        if !self.is_region_deleted && matches!(path.try_exists(), Ok(false)) {
            self.is_region_deleted = true;
            tracing::error!(
                "the region {path:?} has been deleted (by logind's RemoveIPC?): no new client can \
                 attach until a restart"
            );
        }
        if let Some(writer) = &mut self.heartbeat_writer {
            writer.publish_heartbeat();
        }
        // If the whole process was paused, that time is not held against the disk or a lease.
        let elapsed = now.since(self.stepped_at).min(2 * CHECK_INTERVAL);
        self.stepped_at = now;
        if let Some(disk_monitor) = &mut self.disk_monitor {
            disk_monitor.check(elapsed);
        }
        for process in self.dead_owner_scan.scan_readers(elapsed) {
            tracing::warn!(
                process,
                "a broker has not run for twice broker.timeout, so its reliable reader no longer \
                 holds publishers back"
            );
        }
        for lane in self.region.lane_ids() {
            let known = self.dead_owners.last_dead(lane);
            let generation = self.dead_owner_scan.last_dead(lane, known);
            self.dead_owners.set_last_dead(lane, generation);
        }
        if now.since(self.reported_at) >= REPORT_INTERVAL {
            self.reported_at = now;
            self.log_new_problems();
        }
    }

    /// Logs each counter of problems that has grown since the last report.
    fn log_new_problems(&mut self) {
        let slot = self.region.member_slot(self.region.member().unwrap_or(0));
        let counters = slot.total_counters();
        let before = std::mem::replace(&mut self.reported_counters, counters);
        let increase = |counter| {
            let count = counters[counter].saturating_sub(before[counter]);
            (count > 0).then_some(count)
        };
        if let Some(sessions) = increase(Counter::Invalidated) {
            tracing::warn!(sessions, "Order 5 sessions were invalidated");
        }
        if let Some(gaps) = increase(Counter::Gaps) {
            let batches = increase(Counter::Lost);
            tracing::warn!(gaps, batches, "batches were declared lost");
        }
        if let Some(clients) = increase(Counter::Banned) {
            tracing::warn!(clients, "clients were banned for losing too many batches");
        }
        if let Some(entries) = increase(Counter::JournalVoids) {
            tracing::error!(
                entries,
                "payloads were damaged in their lanes, and are journaled as void"
            );
        }
        if let Some(times) = increase(Counter::Quarantines) {
            let lanes: Vec<_> = self
                .region
                .lane_ids()
                .filter(|&lane| slot.is_quarantined(lane))
                .map(|lane| lane.0)
                .collect();
            tracing::warn!(
                times,
                ?lanes,
                "a lane holds garbage, and is ignored until it has a new owner"
            );
        }
    }
}
