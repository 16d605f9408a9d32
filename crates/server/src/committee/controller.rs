//! The steward shows the other members that this one is alive, watches them, and takes over, hands over, steps
//! down and leaves.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::ranking::RankingRing;
use embarcadero_protocol::{ClockReading, MonotonicTime, Result};
use embarcadero_shm::CommitteeSlotOwner;
use embarcadero_shm::committee::{CommitteeSharedState, MemberPhase, MemberStatusWord};
use embarcadero_shm::{BackingKind, Doorbell, MemberSlotView, Region, SequencerHandles};
use embarcadero_storage::history::committee_messages::CommitteeConfig;

use super::region_finder;
use super::standby_replay::StandbyReplay;
use crate::committee::{CommitteeView, FailureDetector, MemberObservation};
use crate::liveness_monitor::DeadLaneOwners;
use crate::persistence::JournalHealth;
use crate::pipeline::{Pipeline, PipelineBuilder};
use crate::settings::ResolvedSettings;
use crate::topology::Topology;

/// How long a member that is to stop waits for another to become able to take over, or to close the region.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// What whoever runs a member is to do next.
pub enum RoleAction {
    /// Step the steward again after a while.
    Rest,
    /// Step it again now.
    Again,
    /// Run this sequencer.
    Lead(Pipeline),
    /// Drop that sequencer, before the next step.
    StepDown,
    /// Stop the member.
    End,
}

enum LeadershipState {
    Standby,
    /// Its term has started, and its state has yet to reach the end of the log.
    Assuming(Box<SequencerHandles>),
    /// With the range in which it was last the one to lead.
    Leading(u64),
}

/// A member's place among the others, and its view of them.
pub struct MemberContext {
    pub region: Region,
    pub committee: CommitteeSharedState,
    pub charter: CommitteeConfig,
    pub membership: CommitteeSlotOwner,
    pub me: usize,
    pub outlook: CommitteeView,
    lookout: FailureDetector,
    seats: Vec<MemberSlotView>,
}

impl MemberContext {
    pub fn new(
        region: Region,
        charter: CommitteeConfig,
        membership: CommitteeSlotOwner,
        dead_after: Duration,
    ) -> Self {
        let members = charter.members.len();
        Self {
            committee: region.committee().expect("it has a charter"),
            me: region.member().expect("it has a seat"),
            outlook: CommitteeView::default(),
            lookout: FailureDetector::new(members, dead_after),
            seats: (0..members).map(|seat| region.member_slot(seat)).collect(),
            region,
            charter,
            membership,
        }
    }

    pub fn look(&mut self, now: MonotonicTime) {
        let sight = |(seat, member): (usize, &embarcadero_shm::committee::CommitteeMemberView)| {
            MemberObservation {
                // Before the bulletin, which says that the member is claiming by the time that it does.
                claim: member.claim(),
                pulse: member.heartbeat(),
                status: member.status(),
                heartbeat: self.seats[seat].heartbeat(),
                is_vacant: seat != self.me && self.committee.is_vacant(seat),
            }
        };
        self.outlook = self
            .lookout
            .observe(self.committee.members.iter().enumerate().map(sight), now);
    }
}

/// All that it needs to build a sequencer.
pub struct PipelineDependencies {
    pub settings: ResolvedSettings,
    pub topology: Topology,
    pub vacancies: DeadLaneOwners,
}

/// Decides when a member orders.
pub struct MemberController {
    sitting: MemberContext,
    workshop: PipelineDependencies,
    understudy: StandbyReplay,
    journal: Arc<JournalHealth>,
    ring: RankingRing,
    /// The last entry that the region took over.
    base: u64,
    stance: LeadershipState,
    /// The member that an operator wants to take over.
    wish: SharedMutex<Option<usize>>,
    posted: MemberStatusWord,
    is_leaving: bool,
    leaves_by: Option<MonotonicTime>,
    stepped_at: MonotonicTime,
    has_exited: bool,
}

impl MemberController {
    pub(super) fn new(
        sitting: MemberContext,
        workshop: PipelineDependencies,
        understudy: StandbyReplay,
        journal: Arc<JournalHealth>,
        base: u64,
    ) -> Self {
        let range = NonZeroU64::new(workshop.settings.range.0.into()).expect("it is a count");
        let (wish, posted, is_leaving, leaves_by, stepped_at, has_ended) = Default::default();
        Self {
            ring: RankingRing::new(
                sitting.charter.members.iter().map(|member| &member.name),
                range,
            ),
            stance: LeadershipState::Standby,
            sitting,
            workshop,
            understudy,
            journal,
            base,
            wish,
            posted,
            is_leaving,
            leaves_by,
            stepped_at,
            has_exited: has_ended,
        }
    }

    /// Where to put the member that it is to hand over to.
    pub fn heir(&self) -> SharedMutex<Option<usize>> {
        self.wish.clone()
    }

    pub(super) fn bell(&self) -> Doorbell {
        self.sitting.committee.doorbell()
    }

    /// Has it hand over if it must, and then end.
    pub fn request_stop(&mut self) {
        self.is_leaving = true;
    }

    /// Whether the member is to be stopped now.
    pub fn has_exited(&self) -> bool {
        self.has_exited
    }

    pub(super) fn is_last(&self) -> bool {
        !self.sitting.committee.is_closing() && self.sitting.outlook.is_last(self.sitting.me)
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.sitting.outlook.alive.iter().flatten().count() >= self.sitting.charter.copies
    }

    /// Does a bounded piece of work. An error is final.
    pub fn step(&mut self, now: ClockReading) -> Result<RoleAction> {
        let has_more =
            !matches!(self.stance, LeadershipState::Leading(_)) && self.understudy.step()?;
        self.stepped_at = now.monotonic;
        self.post(self.role());
        self.look(now.monotonic);
        self.has_exited |= self.sitting.committee.is_closing() || self.may_leave(now.monotonic);
        if self.has_exited {
            return Ok(RoleAction::End);
        }
        let MemberContext { me, outlook, .. } = &self.sitting;
        let is_claimant = outlook
            .claimant
            .is_some_and(|(claimant, _)| claimant == *me);
        match self.stance {
            LeadershipState::Standby if self.is_called() => self.take_over(),
            LeadershipState::Standby => {}
            LeadershipState::Assuming(_) if !is_claimant => self.stance = LeadershipState::Standby,
            LeadershipState::Assuming(_) => {}
            LeadershipState::Leading(_) if !is_claimant => {
                tracing::info!("another member has taken over, and this one stands by");
                (self.stance, *self.wish.lock()) = (LeadershipState::Standby, None);
                self.understudy.request_rebuild();
                return Ok(RoleAction::StepDown);
            }
            LeadershipState::Leading(_) => {}
        }
        Ok(self.assume()?.map_or(
            if has_more {
                RoleAction::Again
            } else {
                RoleAction::Rest
            },
            RoleAction::Lead,
        ))
    }

    fn role(&self) -> MemberPhase {
        let has_caught_up = |position| {
            position
                >= self
                    .sitting
                    .region
                    .active_slot()
                    .goi()
                    .oldest()
                    .max(self.base)
        };
        match self.stance {
            LeadershipState::Leading(_) => MemberPhase::Leading,
            LeadershipState::Assuming(_) => MemberPhase::Claiming,
            LeadershipState::Standby if self.journal.is_fetching.load(Relaxed) => {
                MemberPhase::Behind
            }
            LeadershipState::Standby if self.understudy.position().is_some_and(has_caught_up) => {
                MemberPhase::Ready
            }
            LeadershipState::Standby
                if self.sitting.committee.members[self.sitting.me].synced() < self.base =>
            {
                MemberPhase::Behind
            }
            LeadershipState::Standby => MemberPhase::Replaying,
        }
    }

    fn post(&mut self, role: MemberPhase) {
        let living = self.sitting.outlook.alive.iter();
        self.posted = MemberStatusWord {
            phase: role,
            is_leaving: self.is_leaving,
            is_full: self.journal.is_full.load(Relaxed),
            is_stalled: self.journal.is_stalled.load(Relaxed),
            live_members: living.rfold(0, |up, member| up << 1 | u8::from(member.is_some())),
            successor: self.choose_heir().map(|heir| heir as u8),
        };
        self.sitting.membership.publish_status(self.posted);
    }

    fn look(&mut self, now: MonotonicTime) {
        let before = std::mem::take(&mut self.sitting.outlook.alive);
        self.sitting.look(now);
        let MemberContext {
            outlook, charter, ..
        } = &self.sitting;
        for (seat, (was, is)) in before.iter().zip(&outlook.alive).enumerate() {
            match (was, is, &self.stance) {
                (Some(was), None, _) if was.is_leaving => {
                    tracing::info!("member {} has left", charter.name(seat))
                }
                (Some(_), None, _) => tracing::warn!("member {} is down", charter.name(seat)),
                (None, Some(_), _) => tracing::info!("member {} is up", charter.name(seat)),
                _ => {}
            }
        }
    }

    fn length(&self) -> u64 {
        self.sitting.region.active_slot().committed()
    }

    /// Whether it is the one to take over now.
    fn is_called(&self) -> bool {
        let MemberContext {
            me,
            outlook,
            charter,
            committee,
            region,
            ..
        } = &self.sitting;
        if self.posted.phase != MemberPhase::Ready {
            return false;
        }
        if let Some(active) = outlook.active_member() {
            let heir = committee.members[active].status().successor;
            return heir == Some(*me as u8) && !self.is_leaving;
        }
        // No later region may take this one's number, so each member must have stored that first.
        let has_accepted = |seat| {
            charter.without.contains(&seat)
                || committee.members[seat].status().phase > MemberPhase::Joining
        };
        (region.active_slot().term() > 0 || (0..charter.members.len()).all(has_accepted))
            && outlook.successor(&self.ring.ranking(self.length())) == Some(*me)
    }

    fn take_over(&mut self) {
        self.post(MemberPhase::Claiming);
        let MemberContext {
            membership,
            region,
            charter,
            ..
        } = &mut self.sitting;
        let policy = self.workshop.settings.policy(region.geometry()).encode();
        if let Some(term) = membership.take_over(policy, charter.copies) {
            self.stance = LeadershipState::Assuming(Box::new(term));
        }
    }

    /// Builds the sequencer, once the state has caught up with the term.
    fn assume(&mut self) -> Result<Option<Pipeline>> {
        let LeadershipState::Assuming(term) = &self.stance else {
            return Ok(None);
        };
        let head = term.writer.head();
        while self
            .understudy
            .position()
            .is_some_and(|position| position < head)
            && self.understudy.step()?
        {}
        let Some(state) = self.understudy.take_at(head) else {
            return Ok(None);
        };
        let leading = LeadershipState::Leading(self.ring.range_of(head));
        let LeadershipState::Assuming(term) = std::mem::replace(&mut self.stance, leading) else {
            unreachable!()
        };
        let PipelineDependencies {
            settings,
            topology,
            vacancies,
        } = &self.workshop;
        let wiring = PipelineBuilder {
            region: &self.sitting.region,
            settings,
            topology,
            dead_owners: vacancies,
        };
        wiring.build(*term, state).map(Some)
    }

    /// The member that an active one asks to take over, if it has a reason to.
    fn choose_heir(&mut self) -> Option<usize> {
        let (
            LeadershipState::Leading(range),
            MemberContext {
                me,
                outlook,
                region,
                ..
            },
        ) = (&mut self.stance, &self.sitting)
        else {
            return None;
        };
        // The region keeps each entry until the active member's journal has it, so a stalled disk here stops the log.
        // A handover helps only if enough other journals have got further, which they have not on a shared disk.
        let seat = region.active_slot();
        let holds_others_back = self.journal.is_stalled.load(Relaxed)
            && seat.synced().is_some_and(|synced| synced < seat.durable());
        let must_go = self.is_leaving || self.journal.is_full.load(Relaxed) || holds_others_back;
        let (wish, length) = (
            self.wish.lock().filter(|&it| outlook.is_eligible(it)),
            seat.committed(),
        );
        let is_due = self.workshop.settings.rotate && *range != self.ring.range_of(length);
        if wish.is_some() || !(must_go || is_due) {
            return wish;
        }
        let is_fit = |member: &usize| outlook.is_eligible(*member) || member == me && !must_go;
        let best = self.ring.ranking(length).into_iter().find(is_fit)?;
        if best == *me {
            *range = self.ring.range_of(length);
        }
        (best != *me).then_some(best)
    }

    fn is_open(&self) -> bool {
        self.sitting.region.active_slot().durable() > self.base
    }

    fn may_leave(&mut self, now: MonotonicTime) -> bool {
        if !self.is_leaving {
            return false;
        }
        let MemberContext { me, outlook, .. } = &self.sitting;
        let anyone_stays = outlook.alive.iter().flatten().any(|it| !it.is_leaving);
        let is_needed = match self.stance {
            _ if !self.is_open() => false,
            LeadershipState::Leading(_) => anyone_stays,
            LeadershipState::Assuming(_) => true,
            // When all stop at once, the last entries need their journals. And one must close the region.
            LeadershipState::Standby => {
                !anyone_stays
                    && (outlook.active_member().is_some()
                        || outlook.is_last(*me) && self.posted.phase > MemberPhase::Behind)
            }
        };
        !is_needed || now >= *self.leaves_by.get_or_insert(now + LEAVE_TIMEOUT)
    }

    /// Leaves, once its sequencer has stopped. The last member gives the region up, if its journal `is_whole`.
    pub(crate) fn depart(mut self, is_whole: bool) -> Result<()> {
        self.sitting.look(self.stepped_at);
        let (
            MemberContext {
                region,
                me,
                outlook,
                ..
            },
            seat,
        ) = (&self.sitting, self.sitting.region.active_slot());
        // Clients read what has survived from their old region, and a device's next one is written over that.
        let is_settled =
            region.backing() != BackingKind::Device || seat.durable() == seat.committed();
        let is_active = outlook
            .claimant
            .is_some_and(|(claimant, _)| claimant == *me)
            && matches!(self.stance, LeadershipState::Leading(_));
        let closes = self.is_leaving
            && self.is_last()
            && (!self.is_open() || is_active && is_whole && is_settled);
        region_finder::leave(&mut self.sitting, closes)
    }
}
