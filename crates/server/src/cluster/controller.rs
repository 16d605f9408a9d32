//! The main loop of a running member. It follows Raft: it starts a sequencer when the member has
//! been elected, stops that sequencer when the member has lost its majority or hands over, and
//! otherwise keeps a region open for readers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, ErrorCode, Result};
use tokio::time::timeout;

use super::member::{KnownLeader, PurgedEntry, RunningMember};
use super::membership;
use super::regions::{MemberRegions, RegionRoleResources, ServedRegion};
use super::types::{LeaderId, NodeId};
use crate::main_loop::LifecycleHooks;
use crate::stop_cause::AgentStopCause;
use crate::thread_group::ThreadGroup;

const STEP_INTERVAL: Duration = Duration::from_millis(25);
/// The interval while the member has been elected, and does not serve clients yet.
const TAKEOVER_STEP_INTERVAL: Duration = Duration::from_millis(1);
/// How long a leader that hands over waits for its ordered entries to become durable.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// A member that has found damage runs this long before it stops to copy the log, so that it does
/// not keep stopping while there is no good copy to be had.
const MIN_RUN_BEFORE_RECOPY: Duration = Duration::from_secs(1);

/// Why a member stops taking part in Raft.
pub enum ControllerExit {
    StopRequested,
    Damaged,
    LacksPurgedEntry(PurgedEntry),
}

/// Decides which region a member serves.
pub struct ClusterController {
    member: Arc<RunningMember>,
    regions: MemberRegions,
    served: Option<ServedRegion>,
    /// Whether the region's readers have been able to count on new entries.
    was_current: bool,
    has_reported_no_room: bool,
    /// The leader and the term that were last logged.
    announced: Option<LeaderId>,
    started: Instant,
    /// The member does not hand over by itself again before this time.
    next_handover_at: Instant,
}

impl ClusterController {
    pub fn new(regions: MemberRegions) -> Self {
        Self {
            member: regions.member.clone(),
            regions,
            served: None,
            was_current: false,
            has_reported_no_room: false,
            announced: None,
            started: Instant::now(),
            next_handover_at: Instant::now(),
        }
    }

    /// Runs until `hooks` asks for a stop, or the member needs another journal.
    /// `background` has the threads that write the journal.
    pub fn run(
        mut self,
        background: &ThreadGroup,
        hooks: &mut dyn LifecycleHooks,
    ) -> Result<ControllerExit> {
        let outcome = self.step_until_exit(background, hooks);
        self.member.is_leaving.store(true, Relaxed);
        let closed = self.close_region();
        outcome.and_then(|exit| closed.map(|()| exit))
    }

    fn step_until_exit(
        &mut self,
        background: &ThreadGroup,
        hooks: &mut dyn LifecycleHooks,
    ) -> Result<ControllerExit> {
        loop {
            self.member.controller_steps.fetch_add(1, Relaxed);
            self.check(background)?;
            if hooks.should_stop()? {
                return self.leave().map(|()| ControllerExit::StopRequested);
            }
            if let Some(exit) = self.reason_to_copy() {
                return Ok(exit);
            }
            self.announce_leader();
            let interval = match self.step(hooks) {
                // The next step tries to write the file `region` again.
                Err(error) if error.code() == ErrorCode::DiskFull => {
                    if !std::mem::replace(&mut self.has_reported_no_room, true) {
                        tracing::warn!("this member has no room to open a region: {error}");
                    }
                    STEP_INTERVAL
                }
                outcome => outcome?,
            };
            thread::park_timeout(interval);
        }
    }

    fn check(&self, background: &ThreadGroup) -> Result<()> {
        let region_check = self.served.as_ref().map_or(Ok(()), ServedRegion::check);
        if let Err(AgentStopCause::Failed(error)) = background.check().and(region_check) {
            return Err(error);
        }
        self.member
            .with_metrics(|metrics| metrics.running_state.clone())
            .map_err(|fatal| {
                let cause = self.member.log.failure.get().cloned();
                cause.unwrap_or_else(|| Error::system("go on with Raft")(fatal.to_string()))
            })
    }

    fn reason_to_copy(&self) -> Option<ControllerExit> {
        let member = &self.member;
        if member.peers.lacks_room_for_copy() {
            return None;
        }
        if let Some(entry) = member.requests.lock().purged_entry.clone() {
            return Some(ControllerExit::LacksPurgedEntry(entry));
        }
        let is_damaged = member.requests.lock().damage.is_some();
        let can_recopy = || {
            member
                .peers
                .leader()
                .is_some_and(|(_, leader)| !leader.is_damaged)
                && member.own_leadership().is_none()
                && membership::can_do_without(member)
        };
        (is_damaged && self.started.elapsed() > MIN_RUN_BEFORE_RECOPY && can_recopy())
            .then_some(ControllerExit::Damaged)
    }

    fn announce_leader(&mut self) {
        let Some(leader) = self.member.leader.borrow().clone() else {
            return;
        };
        let id = *leader.vote.leader_id();
        if self.announced.replace(id) != Some(id) {
            tracing::info!(term = id.term, "member {} is the leader", leader.name);
        }
    }

    /// Returns how long to wait for the next step.
    fn step(&mut self, hooks: &mut dyn LifecycleHooks) -> Result<Duration> {
        // A new leader has had no time yet to hear from a majority.
        let max_wait = self.member.peers.silence_timeout();
        let leadership = self.member.own_leadership();
        let leadership = leadership
            .filter(|it| it.known_since.elapsed() < max_wait || self.member.has_recent_contact());
        let requested = self.member.requests.lock().hand_over_to.take();
        if leadership.is_some()
            && let Some(successor) = requested.or_else(|| self.successor_if_unfit())
        {
            self.hand_over(successor)?;
            return Ok(Duration::ZERO);
        }

        if let Some(served) = &mut self.served
            && let RegionRoleResources::Leading(leading) = &mut served.role
        {
            if leadership.is_none_or(|it| *it.vote.leader_id() != leading.leader) {
                tracing::warn!(
                    "this member has lost its majority or been replaced, and stops ordering"
                );
                self.close_region()?;
                return Ok(Duration::ZERO);
            }
            if !leading.is_open {
                if served.region.active_slot().durable() == leading.base {
                    return Ok(TAKEOVER_STEP_INTERVAL);
                }
                self.regions.admit_clients(served)?;
                if let RegionRoleResources::Leading(leading) = &mut served.role {
                    leading.is_open = true;
                    tracing::info!(term = leading.leader.term, "this member is active");
                }
                hooks.started(&self.regions.view(served))?;
            }
            return Ok(STEP_INTERVAL);
        }

        let has_spare = self.regions.spare.maintain();
        self.member.has_spare_region.store(has_spare, Relaxed);
        self.member
            .has_spare_region_failed
            .store(self.regions.spare.has_failed, Relaxed);
        let mut interval = STEP_INTERVAL;
        if let Some(leadership) = leadership.filter(|_| !self.member.is_forming()) {
            if has_spare && self.member.standby.is_ready() && self.take_over(&leadership)? {
                return Ok(Duration::ZERO);
            }
            if !self.regions.spare.has_failed {
                interval = TAKEOVER_STEP_INTERVAL;
            }
        }
        self.follow(hooks)?;
        Ok(interval)
    }

    /// Keeps a small region open on what has been applied.
    fn follow(&mut self, hooks: &mut dyn LifecycleHooks) -> Result<()> {
        let is_current = self.member.has_recent_contact() && !self.member.has_disk_problem();
        let has_fallen_behind = std::mem::replace(&mut self.was_current, is_current) && !is_current;
        let (_, scope) = self.member.progress.position_and_scope();
        // A broker closes its connections with the region, so its readers move to another member.
        if self
            .served
            .as_ref()
            .is_some_and(|served| served.scope != scope || has_fallen_behind)
        {
            self.close_region()?;
        }
        if self.served.is_none() {
            self.served = self.regions.open_read_only()?;
            if let Some(served) = &self.served {
                self.has_reported_no_room = false;
                hooks.started(&self.regions.view(served))?;
            }
        }
        if let Some(ServedRegion {
            role: RegionRoleResources::Following(writer),
            ..
        }) = &mut self.served
            && is_current
        {
            writer.publish_heartbeat();
        }
        Ok(())
    }

    /// Starts a sequencer, once all of Raft's log is committed and applied. Returns false if that
    /// cannot be done just now.
    fn take_over(&mut self, leadership: &KnownLeader) -> Result<bool> {
        let member = &self.member;
        let commit_log = async {
            let blank = member.raft.write_blank().await.ok()?.log_id;
            member
                .wait_for_indexes(|it| it.applied >= Some(blank.index))
                .await;
            Some(blank.leader_id)
        };
        let max_wait = member.peers.silence_timeout();
        let committed = self
            .regions
            .runtime
            .block_on(async { timeout(max_wait, commit_log).await });
        let leader = *leadership.vote.leader_id();
        if committed != Ok(Some(leader)) {
            return Ok(false);
        }
        self.close_region()?;
        self.member.is_ordering.store(true, Relaxed);
        let (state, position) = self.member.standby.take().expect("the state is ready");
        self.member.has_spare_region.store(false, Relaxed);
        self.served = Some(self.regions.begin_incarnation(leader, state, position)?);
        Ok(true)
    }

    fn successor_if_unfit(&self) -> Option<NodeId> {
        let why = self.member.describe().unfit_to_lead()?;
        if Instant::now() < self.next_handover_at {
            return None;
        }
        let successor = membership::successor(&self.member)?;
        tracing::warn!("this member {why}, and hands over");
        Some(successor)
    }

    /// Stops ordering, and has Raft elect `successor` at once.
    fn hand_over(&mut self, successor: NodeId) -> Result<()> {
        self.next_handover_at = Instant::now() + self.member.peers.silence_timeout();
        self.drain();
        let (raft, runtime) = (self.member.raft.clone(), self.regions.runtime.clone());
        // If Raft has stopped, the next step finds out.
        let transfer = || drop(runtime.block_on(raft.trigger().transfer_leader(successor)));
        match self.served.take() {
            Some(served) => self.regions.close(served, transfer),
            None => {
                transfer();
                Ok(())
            }
        }
    }

    /// Stops the sequencer, if there is one, and waits for what it has ordered to become durable.
    fn drain(&mut self) {
        let Some(served) = &mut self.served else {
            return;
        };
        let RegionRoleResources::Leading(leading) = &mut served.role else {
            return;
        };
        leading.sequencer = None;
        let slot = served.region.active_slot();
        let doorbell = served.region.progress_doorbell();
        let started = Instant::now();
        while started.elapsed() < DRAIN_TIMEOUT && !self.member.has_disk_problem() {
            let armed = doorbell.arm();
            if slot.durable() >= slot.committed() {
                return;
            }
            armed.wait(STEP_INTERVAL);
        }
    }

    /// Hands over if this member leads, and waits a moment for the next leader.
    fn leave(&mut self) -> Result<()> {
        self.member.is_leaving.store(true, Relaxed);
        self.member.raft.runtime_config().elect(false);
        let successor = self
            .member
            .own_leadership()
            .and_then(|_| membership::successor(&self.member));
        let Some(successor) = successor else {
            self.drain();
            return Ok(());
        };
        self.hand_over(successor)?;
        let node = self.member.node();
        let mut leaders = self.member.leader.subscribe();
        let replaced = leaders.wait_for(|leader| leader.as_ref().is_some_and(|it| it.node != node));
        let max_wait = self.member.peers.settings.election_timeout;
        self.regions
            .runtime
            .block_on(async { drop(timeout(max_wait, replaced).await) });
        Ok(())
    }

    fn close_region(&mut self) -> Result<()> {
        match self.served.take() {
            Some(served) => self.regions.close(served, || {}),
            None => Ok(()),
        }
    }
}
