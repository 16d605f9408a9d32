//! A member's slot in its committee's region, and its view of the other members.

use std::time::Duration;

use embarcadero_protocol::{MonotonicTime, Result};
use embarcadero_shm::committee::{CommitteeSharedState, MemberStatusWord};
use embarcadero_shm::{CommitteeSlotLock, MemberSlotView, Region};
use embarcadero_storage::history::committee_messages::CommitteeConfig;

use super::failure_detector::{CommitteeView, FailureDetector, MemberObservation};

/// What a member holds from the time that it joins a region until it leaves.
pub(super) struct CommitteeMemberContext {
    pub region: Region,
    pub committee: CommitteeSharedState,
    pub config: CommitteeConfig,
    pub slot_owner: CommitteeSlotLock,
    pub own_slot: usize,
    /// The committee as of the last [`observe`](Self::observe).
    pub view: CommitteeView,
    detector: FailureDetector,
    slots: Vec<MemberSlotView>,
}

impl CommitteeMemberContext {
    pub fn new(
        region: Region,
        config: CommitteeConfig,
        slot_owner: CommitteeSlotLock,
        dead_after: Duration,
    ) -> Self {
        let members = config.members.len();
        Self {
            committee: region.committee().expect("the region is a committee's"),
            own_slot: region.member().expect("the region was opened for a member"),
            view: CommitteeView::default(),
            detector: FailureDetector::new(members, dead_after),
            slots: (0..members).map(|slot| region.member_slot(slot)).collect(),
            region,
            config,
            slot_owner,
        }
    }

    /// Reads what every member has published, and updates `view`.
    pub fn observe(&mut self, now: MonotonicTime) {
        let members = self.committee.members.iter().enumerate();
        let observations = members.map(|(slot, member)| MemberObservation {
            // A member publishes the status `Claiming` before its claim. Reading in the opposite
            // order ensures that a new claim is never seen with the status from before it.
            claim: member.claim(),
            process_heartbeat: member.heartbeat(),
            status: member.status(),
            sequencer_heartbeat: self.slots[slot].heartbeat(),
            is_vacant: slot != self.own_slot && self.committee.is_vacant(slot),
        });
        self.view = self.detector.observe(observations, now);
    }

    /// Tells the other members that this member has gone. With `closes_region` it also closes and
    /// removes the region, so that the next start creates a new one.
    pub fn leave(&mut self, closes_region: bool) -> Result<()> {
        if closes_region {
            self.slot_owner.close();
        }
        self.slot_owner.publish_status(MemberStatusWord {
            is_leaving: true,
            ..MemberStatusWord::default()
        });
        // If a founder has formatted the device meanwhile, the region there is no longer closing.
        if closes_region && self.committee.is_closing() {
            self.region.remove()?;
        }
        Ok(())
    }
}
