//! The steward shows the other members that this one is alive, watches them, and takes over, hands over, steps
//! down and leaves.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero_io::Shared;
use embarcadero_protocol::ranking::Ring;
use embarcadero_protocol::{Now, Result, Tick};
use embarcadero_shm::committee::{Bulletin, Committee, Membership, Role};
use embarcadero_shm::{Backing, Bell, Region, SeatView, Term};
use embarcadero_storage::history::notes::Charter;

use super::understudy::Understudy;
use super::venue;
use crate::committee::{Lookout, Outlook, Sighting};
use crate::persistence::Condition;
use crate::pipeline::{Pipeline, Wiring};
use crate::settings::Values;
use crate::topology::Topology;
use crate::warden::Vacancies;

/// How long a member that is to stop waits for another to become able to take over, or to close the region.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// What whoever runs a member is to do next.
pub enum Turn {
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

enum Stance {
    Standby,
    /// Its term has started, and its state has yet to reach the end of the log.
    Assuming(Box<Term>),
    /// With the range in which it was last the one to lead.
    Leading(u64),
}

/// A member's place among the others, and its view of them.
pub struct Sitting {
    pub region: Region,
    pub committee: Committee,
    pub charter: Charter,
    pub membership: Membership,
    pub me: usize,
    pub outlook: Outlook,
    lookout: Lookout,
    seats: Vec<SeatView>,
}

impl Sitting {
    pub fn new(
        region: Region,
        charter: Charter,
        membership: Membership,
        dead_after: Duration,
    ) -> Self {
        let members = charter.members.len();
        Self {
            committee: region.committee().expect("it has a charter"),
            me: region.member().expect("it has a seat"),
            outlook: Outlook::default(),
            lookout: Lookout::new(members, dead_after),
            seats: (0..members).map(|seat| region.seat_at(seat)).collect(),
            region,
            charter,
            membership,
        }
    }

    pub fn look(&mut self, now: Tick) {
        let sight = |(seat, member): (usize, &embarcadero_shm::committee::Member)| Sighting {
            // Before the bulletin, which says that the member is claiming by the time that it does.
            claim: member.claim(),
            pulse: member.pulse(),
            bulletin: member.bulletin(),
            heartbeat: self.seats[seat].heartbeat(),
            is_vacant: seat != self.me && self.committee.is_vacant(seat),
        };
        self.outlook = self
            .lookout
            .look(self.committee.members.iter().enumerate().map(sight), now);
    }
}

/// All that it needs to build a sequencer.
pub struct Workshop {
    pub settings: Values,
    pub topology: Topology,
    pub vacancies: Vacancies,
}

/// Decides when a member orders.
pub struct Steward {
    sitting: Sitting,
    workshop: Workshop,
    understudy: Understudy,
    journal: Arc<Condition>,
    ring: Ring,
    /// The last entry that the region took over.
    base: u64,
    stance: Stance,
    /// The member that an operator wants to take over.
    wish: Shared<Option<usize>>,
    posted: Bulletin,
    is_leaving: bool,
    leaves_by: Option<Tick>,
    stepped_at: Tick,
    has_ended: bool,
}

impl Steward {
    pub(super) fn new(
        sitting: Sitting,
        workshop: Workshop,
        understudy: Understudy,
        journal: Arc<Condition>,
        base: u64,
    ) -> Self {
        let range = NonZeroU64::new(workshop.settings.range.0.into()).expect("it is a count");
        let (wish, posted, is_leaving, leaves_by, stepped_at, has_ended) = Default::default();
        Self {
            ring: Ring::new(sitting.charter.members.iter().map(|(name, _)| name), range),
            stance: Stance::Standby,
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
            has_ended,
        }
    }

    /// Where to put the member that it is to hand over to.
    pub fn heir(&self) -> Shared<Option<usize>> {
        self.wish.clone()
    }

    pub(super) fn bell(&self) -> Bell {
        self.sitting.committee.bell()
    }

    /// Has it hand over if it must, and then end.
    pub fn leave(&mut self) {
        self.is_leaving = true;
    }

    /// Whether the member is to be stopped now.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn is_last(&self) -> bool {
        !self.sitting.committee.is_closing() && self.sitting.outlook.is_last(self.sitting.me)
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.sitting.outlook.living.iter().flatten().count() >= self.sitting.charter.copies
    }

    /// Does a bounded piece of work. An error is final.
    pub fn step(&mut self, now: Now) -> Result<Turn> {
        let has_more = !matches!(self.stance, Stance::Leading(_)) && self.understudy.step()?;
        self.stepped_at = now.tick;
        self.post(self.role());
        self.look(now.tick);
        self.has_ended |= self.sitting.committee.is_closing() || self.may_leave(now.tick);
        if self.has_ended {
            return Ok(Turn::End);
        }
        let Sitting { me, outlook, .. } = &self.sitting;
        let is_claimant = outlook
            .claimant
            .is_some_and(|(claimant, _)| claimant == *me);
        match self.stance {
            Stance::Standby if self.is_called() => self.take_over(),
            Stance::Standby => {}
            Stance::Assuming(_) if !is_claimant => self.stance = Stance::Standby,
            Stance::Assuming(_) => {}
            Stance::Leading(_) if !is_claimant => {
                tracing::info!("another member has taken over, and this one stands by");
                (self.stance, *self.wish.lock()) = (Stance::Standby, None);
                self.understudy.start_over();
                return Ok(Turn::StepDown);
            }
            Stance::Leading(_) => {}
        }
        Ok(self
            .assume()?
            .map_or(if has_more { Turn::Again } else { Turn::Rest }, Turn::Lead))
    }

    fn role(&self) -> Role {
        let has_caught_up =
            |position| position >= self.sitting.region.seat().goi().oldest().max(self.base);
        match self.stance {
            Stance::Leading(_) => Role::Leading,
            Stance::Assuming(_) => Role::Claiming,
            Stance::Standby if self.journal.is_fetching.load(Relaxed) => Role::Behind,
            Stance::Standby if self.understudy.position().is_some_and(has_caught_up) => Role::Ready,
            Stance::Standby
                if self.sitting.committee.members[self.sitting.me].synced() < self.base =>
            {
                Role::Behind
            }
            Stance::Standby => Role::Refolding,
        }
    }

    fn post(&mut self, role: Role) {
        let living = self.sitting.outlook.living.iter();
        self.posted = Bulletin {
            role,
            is_leaving: self.is_leaving,
            is_full: self.journal.is_full.load(Relaxed),
            is_stalled: self.journal.is_stalled.load(Relaxed),
            up: living.rfold(0, |up, member| up << 1 | u8::from(member.is_some())),
            heir: self.choose_heir().map(|heir| heir as u8),
        };
        self.sitting.membership.post(self.posted);
    }

    fn look(&mut self, now: Tick) {
        let before = std::mem::take(&mut self.sitting.outlook.living);
        self.sitting.look(now);
        let Sitting {
            outlook, charter, ..
        } = &self.sitting;
        for (seat, (was, is)) in before.iter().zip(&outlook.living).enumerate() {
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
        self.sitting.region.seat().committed()
    }

    /// Whether it is the one to take over now.
    fn is_called(&self) -> bool {
        let Sitting {
            me,
            outlook,
            charter,
            committee,
            region,
            ..
        } = &self.sitting;
        if self.posted.role != Role::Ready {
            return false;
        }
        if let Some(active) = outlook.in_charge() {
            let heir = committee.members[active].bulletin().heir;
            return heir == Some(*me as u8) && !self.is_leaving;
        }
        // No later region may take this one's number, so each member must have stored that first.
        let has_accepted = |seat| {
            charter.without.contains(&seat)
                || committee.members[seat].bulletin().role > Role::Joining
        };
        (region.seat().term() > 0 || (0..charter.members.len()).all(has_accepted))
            && outlook.successor(&self.ring.ranking(self.length())) == Some(*me)
    }

    fn take_over(&mut self) {
        self.post(Role::Claiming);
        let Sitting {
            membership,
            region,
            charter,
            ..
        } = &mut self.sitting;
        let policy = self.workshop.settings.policy(region.geometry()).encode();
        if let Some(term) = membership.take_over(policy, charter.copies) {
            self.stance = Stance::Assuming(Box::new(term));
        }
    }

    /// Builds the sequencer, once the state has caught up with the term.
    fn assume(&mut self) -> Result<Option<Pipeline>> {
        let Stance::Assuming(term) = &self.stance else {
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
        let leading = Stance::Leading(self.ring.range_of(head));
        let Stance::Assuming(term) = std::mem::replace(&mut self.stance, leading) else {
            unreachable!()
        };
        let Workshop {
            settings,
            topology,
            vacancies,
        } = &self.workshop;
        let wiring = Wiring {
            region: &self.sitting.region,
            settings,
            topology,
            vacancies,
        };
        wiring.build(*term, state).map(Some)
    }

    /// The member that an active one asks to take over, if it has a reason to.
    fn choose_heir(&mut self) -> Option<usize> {
        let (
            Stance::Leading(range),
            Sitting {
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
        let seat = region.seat();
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
        self.sitting.region.seat().durable() > self.base
    }

    fn may_leave(&mut self, now: Tick) -> bool {
        if !self.is_leaving {
            return false;
        }
        let Sitting { me, outlook, .. } = &self.sitting;
        let anyone_stays = outlook.living.iter().flatten().any(|it| !it.is_leaving);
        let is_needed = match self.stance {
            _ if !self.is_open() => false,
            Stance::Leading(_) => anyone_stays,
            Stance::Assuming(_) => true,
            // When all stop at once, the last entries need their journals. And one must close the region.
            Stance::Standby => {
                !anyone_stays
                    && (outlook.in_charge().is_some()
                        || outlook.is_last(*me) && self.posted.role > Role::Behind)
            }
        };
        !is_needed || now >= *self.leaves_by.get_or_insert(now + LEAVE_TIMEOUT)
    }

    /// Leaves, once its sequencer has stopped. The last member gives the region up, if its journal `is_whole`.
    pub(crate) fn depart(mut self, is_whole: bool) -> Result<()> {
        self.sitting.look(self.stepped_at);
        let (
            Sitting {
                region,
                me,
                outlook,
                ..
            },
            seat,
        ) = (&self.sitting, self.sitting.region.seat());
        // Clients read what has survived from their old region, and a device's next one is written over that.
        let is_settled = region.backing() != Backing::Device || seat.durable() == seat.committed();
        let is_active = outlook
            .claimant
            .is_some_and(|(claimant, _)| claimant == *me)
            && matches!(self.stance, Stance::Leading(_));
        let closes = self.is_leaving
            && self.is_last()
            && (!self.is_open() || is_active && is_whole && is_settled);
        venue::leave(&mut self.sitting, closes)
    }
}
