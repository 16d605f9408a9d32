//! The agent that decides when a committee's member orders. It keeps the member's heartbeat,
//! watches the other members, and takes over, hands over, steps down and leaves.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::ranking::MemberRankingRing;
use embarcadero_protocol::{ClockReading, MonotonicTime, Result};
use embarcadero_shm::committee::{MemberReadinessPhase, MemberStatusWord};
use embarcadero_shm::{Doorbell, RegionBackingKind, SequencerRegionHandles};
use embarcadero_storage::journal::CleaningStatus;

use super::context::CommitteeMemberContext;
use super::standby_replay::StandbyReplay;
use crate::liveness_monitor::DeadLaneOwners;
use crate::persistence::JournalHealth;
use crate::pipeline::{Pipeline, PipelineBuilder};
use crate::role::{RoleAction, RoleController};
use crate::settings::ResolvedSettings;
use crate::topology::SequencerTopology;

/// How long a member that is asked to stop waits for another member to become able to take over,
/// or to close the region.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

enum LeadershipState {
    Standby,
    /// The member's term has started, but its replayed state has yet to reach the end of the log.
    TakingOver(Box<SequencerRegionHandles>),
    Active {
        /// The last range of the log for which the ranking left this member active.
        ranked_range: u64,
    },
}

/// What a controller needs to build a sequencer for each of its terms.
pub(super) struct PipelineDependencies {
    pub settings: ResolvedSettings,
    pub topology: SequencerTopology,
    pub dead_owners: DeadLaneOwners,
}

/// The [`RoleController`] of a committee's member.
pub(super) struct CommitteeController {
    context: CommitteeMemberContext,
    dependencies: PipelineDependencies,
    standby: StandbyReplay,
    /// Read with Relaxed: its flags publish no other data.
    journal_health: Arc<JournalHealth>,
    cleaning: SharedMutex<CleaningStatus>,
    ring: MemberRankingRing,
    /// The last entry that the region inherited from the previous incarnation.
    base: u64,
    state: LeadershipState,
    /// The slot of the member that an operator wants to take over.
    handover_target: SharedMutex<Option<usize>>,
    published_status: MemberStatusWord,
    is_leaving: bool,
    leave_deadline: Option<MonotonicTime>,
    stepped_at: MonotonicTime,
    has_exited: bool,
}

impl RoleController for CommitteeController {
    fn step(&mut self, now: ClockReading) -> Result<RoleAction> {
        let has_more_to_replay = !self.is_active() && self.standby.step()?;
        self.stepped_at = now.monotonic;
        self.publish_status(self.phase());
        self.observe_members(now.monotonic);

        self.has_exited |= self.context.committee.is_closing() || self.may_leave(now.monotonic);
        if self.has_exited {
            return Ok(if self.is_active() && self.is_last() {
                RoleAction::DrainAndExit
            } else {
                RoleAction::Exit
            });
        }

        let is_deposed = !self.has_highest_claim();
        match self.state {
            LeadershipState::Standby if self.should_take_over() => self.take_over(),
            LeadershipState::TakingOver(_) if is_deposed => self.state = LeadershipState::Standby,
            LeadershipState::Active { .. } if is_deposed => {
                self.step_down();
                return Ok(RoleAction::StopSequencer);
            }
            _ => {}
        }

        if let Some(pipeline) = self.finish_takeover()? {
            Ok(RoleAction::StartSequencer(pipeline))
        } else if has_more_to_replay {
            Ok(RoleAction::Continue)
        } else {
            Ok(RoleAction::Wait(self.heartbeat_interval()))
        }
    }

    fn request_stop(&mut self) {
        self.is_leaving = true;
    }

    /// The last member to leave closes the region, unless the region may still be needed.
    fn release_slot(mut self: Box<Self>, is_journal_complete: bool) -> Result<()> {
        self.context.observe(self.stepped_at);
        let region = &self.context.region;
        let slot = region.active_slot();
        // Clients look in their old region for the outcome of batches that were not yet durable,
        // and on a device the next region overwrites the old one.
        let may_be_overwritten =
            region.backing() != RegionBackingKind::Device || slot.durable() == slot.committed();
        let has_saved_log = self.is_active() && self.has_highest_claim() && is_journal_complete;
        let closes_region = self.is_leaving
            && self.is_last()
            && (!self.admits_clients() || (has_saved_log && may_be_overwritten));
        self.context.leave(closes_region)
    }

    fn doorbell(&self) -> Option<Doorbell> {
        Some(self.context.committee.doorbell())
    }

    fn handover_target(&self) -> SharedMutex<Option<usize>> {
        self.handover_target.clone()
    }

    fn awaits_durability(&self) -> bool {
        let slot = self.context.region.active_slot();
        let live_members = self.context.view.alive.iter().flatten().count();
        slot.durable() < slot.committed() && live_members >= self.context.config.copies
    }
}

impl CommitteeController {
    pub fn new(
        context: CommitteeMemberContext,
        dependencies: PipelineDependencies,
        standby: StandbyReplay,
        journal_health: Arc<JournalHealth>,
        cleaning: SharedMutex<CleaningStatus>,
        base: u64,
    ) -> Self {
        let range_length = NonZeroU64::new(dependencies.settings.ranking_range.0.into())
            .expect("committee.range is at least 1");
        let names = context.config.members.iter().map(|member| &member.name);
        Self {
            ring: MemberRankingRing::new(names, range_length),
            context,
            dependencies,
            standby,
            journal_health,
            cleaning,
            base,
            state: LeadershipState::Standby,
            handover_target: SharedMutex::default(),
            published_status: MemberStatusWord::default(),
            is_leaving: false,
            leave_deadline: None,
            stepped_at: MonotonicTime::default(),
            has_exited: false,
        }
    }

    /// The longest pause between two steps, each of which advances the member's heartbeat.
    fn heartbeat_interval(&self) -> Duration {
        let dead_after = self.dependencies.settings.dead_after;
        (dead_after / 8).clamp(Duration::from_micros(250), Duration::from_millis(2))
    }

    fn is_active(&self) -> bool {
        matches!(self.state, LeadershipState::Active { .. })
    }

    fn has_highest_claim(&self) -> bool {
        let claimant = self.context.view.claimant;
        claimant.is_some_and(|claimant| claimant.slot == self.context.own_slot)
    }

    /// True if every other member has gone or is leaving, and none has closed the region.
    fn is_last(&self) -> bool {
        !self.context.committee.is_closing() && self.context.view.is_last(self.context.own_slot)
    }

    /// True once the region's first entry is durable. Until then no client has entered the region.
    fn admits_clients(&self) -> bool {
        self.context.region.active_slot().durable() > self.base
    }

    fn phase(&self) -> MemberReadinessPhase {
        match self.state {
            LeadershipState::Active { .. } => MemberReadinessPhase::Leading,
            LeadershipState::TakingOver(_) => MemberReadinessPhase::Claiming,
            LeadershipState::Standby => self.standby_phase(),
        }
    }

    fn standby_phase(&self) -> MemberReadinessPhase {
        let context = &self.context;
        let is_within_region = |position| {
            let oldest = context.region.active_slot().goi().oldest();
            position >= oldest.max(self.base)
        };
        if self.journal_health.is_fetching.load(Relaxed) {
            MemberReadinessPhase::Behind
        } else if self.standby.position().is_some_and(is_within_region) {
            MemberReadinessPhase::Ready
        } else if context.committee.members[context.own_slot].synced() < self.base {
            MemberReadinessPhase::Behind
        } else {
            MemberReadinessPhase::Replaying
        }
    }

    /// Publishes the member's status, which also advances its heartbeat.
    fn publish_status(&mut self, phase: MemberReadinessPhase) {
        let mut live_members = 0;
        for (slot, status) in self.context.view.alive.iter().enumerate() {
            live_members |= u8::from(status.is_some()) << slot;
        }
        self.published_status = MemberStatusWord {
            phase,
            is_leaving: self.is_leaving,
            is_full: self.journal_health.is_full.load(Relaxed),
            is_stalled: self.journal_health.is_stalled.load(Relaxed),
            live_members,
            successor: self.choose_successor().map(|slot| slot as u8),
        };
        let cleaning = *self.cleaning.lock();
        let slot = &mut self.context.slot_owner;
        slot.publish_cleaning(cleaning.answered, cleaning.leftovers);
        slot.publish_status(self.published_status);
    }

    /// Updates the view of the committee, and logs each member that has come or gone.
    fn observe_members(&mut self, now: MonotonicTime) {
        let before = std::mem::take(&mut self.context.view.alive);
        self.context.observe(now);
        for (slot, change) in before.iter().zip(&self.context.view.alive).enumerate() {
            let name = self.context.config.name(slot);
            match change {
                (Some(last), None) if last.is_leaving => tracing::info!("member {name} has left"),
                (Some(_), None) => tracing::warn!("member {name} is down"),
                (None, Some(_)) => tracing::info!("member {name} is up"),
                _ => {}
            }
        }
    }

    /// True if the active member has named this standby as its successor, or if no member is active
    /// and this standby ranks best.
    fn should_take_over(&self) -> bool {
        let CommitteeMemberContext {
            region,
            committee,
            config,
            own_slot,
            view,
            ..
        } = &self.context;
        if self.published_status.phase != MemberReadinessPhase::Ready {
            return false;
        }
        if let Some(active) = view.active_member() {
            let successor = committee.members[active].status().successor;
            return successor == Some(*own_slot as u8) && !self.is_leaving;
        }
        // The first term waits until every member has stored the region's incarnation, so that no
        // later region can be given the same number.
        let has_stored_incarnation = |slot| {
            config.without.contains(&slot)
                || committee.members[slot].status().phase > MemberReadinessPhase::Joining
        };
        if region.active_slot().term() == 0
            && !(0..config.members.len()).all(has_stored_incarnation)
        {
            return false;
        }
        let ranking = self.ring.ranking(region.active_slot().committed());
        view.successor(&ranking) == Some(*own_slot)
    }

    /// Tries to start a term. The member stays a standby if another claims a later term meanwhile.
    fn take_over(&mut self) {
        self.publish_status(MemberReadinessPhase::Claiming);
        let geometry = self.context.region.geometry();
        let policy = self.dependencies.settings.policy(geometry).encode();
        let copies = self.context.config.copies;
        if let Some(handles) = self.context.slot_owner.take_over(policy, copies) {
            self.state = LeadershipState::TakingOver(Box::new(handles));
        }
    }

    /// During a takeover, replays the rest of the log, and then builds the sequencer.
    fn finish_takeover(&mut self) -> Result<Option<Pipeline>> {
        let LeadershipState::TakingOver(handles) = &self.state else {
            return Ok(None);
        };
        let end = handles.writer.head();
        let Some(sequencer_state) = self.standby.take_state_at(end)? else {
            return Ok(None);
        };
        let active = LeadershipState::Active {
            ranked_range: self.ring.range_of(end),
        };
        let LeadershipState::TakingOver(handles) = std::mem::replace(&mut self.state, active)
        else {
            unreachable!("the state was checked above")
        };
        let builder = PipelineBuilder {
            region: &self.context.region,
            settings: &self.dependencies.settings,
            topology: &self.dependencies.topology,
            dead_owners: &self.dependencies.dead_owners,
        };
        builder.build(*handles, sequencer_state).map(Some)
    }

    fn step_down(&mut self) {
        tracing::info!("another member has taken over, and this one stands by");
        self.state = LeadershipState::Standby;
        *self.handover_target.lock() = None;
        self.standby.request_rebuild();
    }

    /// The member that this member asks to take over, if it is active and has a reason to hand
    /// over.
    fn choose_successor(&mut self) -> Option<usize> {
        let LeadershipState::Active { ranked_range } = &mut self.state else {
            return None;
        };
        let view = &self.context.view;
        if let Some(target) = *self.handover_target.lock()
            && view.is_eligible(target)
        {
            return Some(target);
        }

        // The region keeps each entry until the active member's journal has it, so a stalled disk
        // here stops the log. A handover helps only if enough other journals have got further,
        // which they have not if the members share the disk.
        let slot = self.context.region.active_slot();
        let holds_others_back = self.journal_health.is_stalled.load(Relaxed)
            && slot.synced().is_some_and(|synced| synced < slot.durable());
        let must_hand_over =
            self.is_leaving || self.journal_health.is_full.load(Relaxed) || holds_others_back;
        let length = slot.committed();
        let range = self.ring.range_of(length);
        let is_rotation_due = self.dependencies.settings.rotate && *ranked_range != range;
        if !must_hand_over && !is_rotation_due {
            return None;
        }

        let own_slot = self.context.own_slot;
        let can_be_active =
            |&member: &usize| view.is_eligible(member) || (member == own_slot && !must_hand_over);
        let best = self.ring.ranking(length).into_iter().find(can_be_active)?;
        if best == own_slot {
            *ranked_range = range;
            return None;
        }
        Some(best)
    }

    /// True if the member has been asked to stop, and is no longer needed or has waited long
    /// enough.
    fn may_leave(&mut self, now: MonotonicTime) -> bool {
        if !self.is_leaving {
            return false;
        }
        if !self.is_needed() {
            return true;
        }
        now >= *self.leave_deadline.get_or_insert(now + LEAVE_TIMEOUT)
    }

    /// True if the committee needs this leaving member to stay for now.
    fn is_needed(&self) -> bool {
        if !self.admits_clients() {
            return false;
        }
        let view = &self.context.view;
        match self.state {
            LeadershipState::Active { .. } => view.has_staying_member(),
            LeadershipState::TakingOver(_) => true,
            // When all members stop at once, the active member needs the standbys' journals for its
            // last entries. If no member is active, one must take over to close the region.
            LeadershipState::Standby => {
                let can_close_region = view.is_last(self.context.own_slot)
                    && self.published_status.phase > MemberReadinessPhase::Behind;
                !view.has_staying_member() && (view.active_member().is_some() || can_close_region)
            }
        }
    }
}
