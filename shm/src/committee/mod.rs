//! What the members of a committee tell each other through their region. Beside its member slot,
//! each member has status words through which the other members see its health and progress.

mod blob;

use std::sync::Arc;

pub use blob::SharedBlob;

use crate::doorbell::Doorbell;
use crate::layout::{BLOB_WORDS, member};
use crate::lock::RegionLockTarget;
use crate::mapping::RegionMapping;
use crate::member_slot::MemberSlotView;
use crate::memory::SharedWords;

/// How far a member has come towards leading. A dead member still shows its last phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemberReadinessPhase {
    /// The member has never joined, or has left.
    #[default]
    Absent,
    /// The member runs, and has yet to learn or accept the committee's history of the log.
    Joining,
    /// The member's journal is a prefix of the log, but too short for a takeover.
    Behind,
    /// The member's journal keeps live_members, and the member is still replaying it to rebuild its
    /// state.
    Replaying,
    /// The member could take over.
    Ready,
    /// The member is taking over.
    Claiming,
    /// The member is ordering batches.
    Leading,
}

impl MemberReadinessPhase {
    const ALL: [Self; 7] = [
        Self::Absent,
        Self::Joining,
        Self::Behind,
        Self::Replaying,
        Self::Ready,
        Self::Claiming,
        Self::Leading,
    ];
}

/// The status that a member publishes to the other members, encoded in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemberStatusWord {
    /// How far the member has come towards leading.
    pub phase: MemberReadinessPhase,
    /// The member has been asked to stop.
    pub is_leaving: bool,
    /// The member's journal waits for disk space.
    pub is_full: bool,
    /// The member's journal waits for a disk that does not respond.
    pub is_stalled: bool,
    /// The member that this member asks to take over.
    pub successor: Option<u8>,
    /// A bit for each member that this member considers alive.
    pub live_members: u8,
}

impl MemberStatusWord {
    /// Whether the member's disk takes writes.
    pub fn has_working_disk(&self) -> bool {
        !self.is_full && !self.is_stalled
    }

    pub(crate) fn encode(self) -> u64 {
        let successor = self.successor.map_or(0, |successor| successor + 1);
        let [is_leaving, is_full, is_stalled] =
            [self.is_leaving, self.is_full, self.is_stalled].map(u8::from);
        u64::from_le_bytes([
            self.phase as u8,
            is_leaving,
            is_full,
            successor,
            self.live_members,
            is_stalled,
            0,
            0,
        ])
    }

    fn decode(word: u64) -> Self {
        let [
            phase,
            is_leaving,
            is_full,
            successor,
            live_members,
            is_stalled,
            ..,
        ] = word.to_le_bytes();
        let phase = MemberReadinessPhase::ALL
            .get(usize::from(phase))
            .copied()
            .unwrap_or_default();
        Self {
            phase,
            is_leaving: is_leaving != 0,
            is_full: is_full != 0,
            is_stalled: is_stalled != 0,
            successor: successor.checked_sub(1),
            live_members,
        }
    }
}

/// Read-only access to one member's status words.
pub struct CommitteeMemberView(SharedWords);

impl CommitteeMemberView {
    /// The highest term that the member has tried to start.
    pub fn claim(&self) -> u64 {
        self.0.observe(member::CLAIM)
    }

    /// The last entry on the member's disk.
    pub fn synced(&self) -> u64 {
        self.0.observe(member::SYNCED)
    }

    /// A counter that advances while the member runs. Observers time it by their own clocks.
    pub fn heartbeat(&self) -> u64 {
        self.0.observe(member::HEARTBEAT)
    }

    /// The status that the member last published.
    pub fn status(&self) -> MemberStatusWord {
        MemberStatusWord::decode(self.0.observe(member::STATUS))
    }

    /// The last request to clean that the member has answered, and what it has had to leave.
    pub fn cleaning(&self) -> (u64, u64) {
        let answered = self.0.observe(member::CLEANED_THROUGH);
        (answered, self.0.observe(member::CLEANING_LEFTOVERS))
    }

    /// The boot id of the host that the member last ran on. Zero if it has never claimed its slot.
    pub fn boot_id(&self) -> u64 {
        self.0.observe(member::BOOT_ID)
    }

    /// The summary of its data directory that the member published when it joined.
    pub fn journal_summary(&self) -> SharedBlob {
        SharedBlob(self.0.window(member::JOURNAL_SUMMARY, BLOB_WORDS))
    }
}

/// The part of a region in which a committee keeps its configuration and its members' status.
pub struct CommitteeSharedState {
    mapping: Arc<RegionMapping>,
    /// The members, in the order of their slots.
    pub members: Box<[CommitteeMemberView]>,
}

impl CommitteeSharedState {
    /// Returns `None` for a lone server's region.
    pub(crate) fn of(mapping: &Arc<RegionMapping>) -> Option<Self> {
        if !mapping.areas.geometry.is_committee {
            return None;
        }
        let members = mapping.areas.members();
        Some(Self {
            mapping: mapping.clone(),
            members: members.into_iter().map(CommitteeMemberView).collect(),
        })
    }

    /// The committee's configuration, written by the member that created the region.
    pub fn config(&self) -> SharedBlob {
        SharedBlob(self.mapping.areas.blob(0))
    }

    /// The history that the log continues from. The member that created the region writes it once
    /// it has the other members' journal summaries.
    pub fn start_decision(&self) -> SharedBlob {
        SharedBlob(self.mapping.areas.blob(1))
    }

    /// Rung when a member has published a new status.
    pub fn doorbell(&self) -> Doorbell {
        self.mapping.areas.committee_doorbell()
    }

    /// True if any member has closed the region. Closing is final.
    pub fn is_closing(&self) -> bool {
        self.members
            .iter()
            .any(|member| member.0.observe(member::CLOSING) != 0)
    }

    /// True if the member with the highest term last saw this member alive.
    pub fn is_up(&self, member: usize) -> bool {
        let active = MemberSlotView::active(&self.mapping.areas, None).index();
        let live_members = self.members[active].status().live_members;
        (live_members >> member) & 1 == 1
    }

    /// True if no process holds this member's slot. Always false if the region spans hosts, since
    /// the locks of other hosts cannot be seen.
    pub fn is_vacant(&self, member: usize) -> bool {
        !self.mapping.areas.spans_hosts()
            && !self.mapping.is_held(RegionLockTarget::MemberSlot(member))
    }
}
