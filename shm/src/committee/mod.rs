//! A region that several servers share. Each *member* has a member slot, and status words through
//! which the other members see its health and progress.

pub mod ballot;
mod blob;
mod slot_owner;
mod takeover;

pub use blob::SharedBlob;
pub use slot_owner::CommitteeSlotOwner;
pub(crate) use takeover::CommitGuard;

use crate::layout::{BLOB_WORDS, member};
use crate::lock::LockTarget;
use crate::memory::SharedWords;
use crate::{Doorbell, Region};

/// How far a member has come towards leading. A dead member still shows its last phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemberPhase {
    /// The member has never joined, or has left.
    #[default]
    Absent,
    /// The member runs, and has yet to learn or accept the committee's history of the log.
    Joining,
    /// The member's journal is a prefix of the log, but too short for a takeover.
    Behind,
    /// The member's journal keeps up, and the member is still replaying it to rebuild its state.
    Replaying,
    /// The member could take over.
    Ready,
    /// The member is taking over.
    Claiming,
    /// The member is ordering batches.
    Leading,
}

impl MemberPhase {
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
    pub phase: MemberPhase,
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

    fn encode(self) -> u64 {
        let heir = self.successor.map_or(0, |heir| heir + 1);
        let [is_leaving, is_full, is_stalled] =
            [self.is_leaving, self.is_full, self.is_stalled].map(u8::from);
        u64::from_le_bytes([
            self.phase as u8,
            is_leaving,
            is_full,
            heir,
            self.live_members,
            is_stalled,
            0,
            0,
        ])
    }

    fn decode(word: u64) -> Self {
        let [role, is_leaving, is_full, heir, up, is_stalled, ..] = word.to_le_bytes();
        let role = MemberPhase::ALL
            .get(usize::from(role))
            .copied()
            .unwrap_or_default();
        Self {
            phase: role,
            is_leaving: is_leaving != 0,
            is_full: is_full != 0,
            is_stalled: is_stalled != 0,
            successor: heir.checked_sub(1),
            live_members: up,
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
        self.0.observe(member::PULSE)
    }

    /// The status that the member last published.
    pub fn status(&self) -> MemberStatusWord {
        MemberStatusWord::decode(self.0.observe(member::BULLETIN))
    }

    /// The boot id of the host that the member last ran on. Zero if it has never claimed its slot.
    pub fn boot_id(&self) -> u64 {
        self.0.observe(member::BOOT)
    }

    /// The summary of its data directory that the member published when it joined.
    pub fn journal_summary(&self) -> SharedBlob {
        SharedBlob(self.0.window(member::NOTE, BLOB_WORDS))
    }
}

/// The part of a region in which a committee keeps its configuration and its members' status.
pub struct CommitteeSharedState {
    region: Region,
    /// The members, in the order of their slots.
    pub members: Box<[CommitteeMemberView]>,
}

impl Region {
    /// The committee's shared state, or `None` in a lone server's region.
    pub fn committee(&self) -> Option<CommitteeSharedState> {
        self.geometry().is_committee.then(|| CommitteeSharedState {
            region: self.clone(),
            members: self
                .areas()
                .members()
                .into_iter()
                .map(CommitteeMemberView)
                .collect(),
        })
    }
}

impl CommitteeSharedState {
    /// The committee's configuration, written by the member that created the region.
    pub fn config(&self) -> SharedBlob {
        SharedBlob(self.region.areas().blob(0))
    }

    /// The history that the log continues from. The member that created the region writes it once
    /// it has the other members' journal summaries.
    pub fn start_decision(&self) -> SharedBlob {
        SharedBlob(self.region.areas().blob(1))
    }

    /// Rung when a member has published a new status.
    pub fn doorbell(&self) -> Doorbell {
        self.region.areas().committee_doorbell()
    }

    /// True if any member has closed the region. Closing is final.
    pub fn is_closing(&self) -> bool {
        self.members
            .iter()
            .any(|member| member.0.observe(member::CLOSING) != 0)
    }

    /// True if the member with the highest term last saw this member alive.
    pub fn is_up(&self, seat: usize) -> bool {
        self.members[self.region.active_slot().index()]
            .status()
            .live_members
            >> seat
            & 1
            == 1
    }

    /// True if no process holds this member's slot. Always false if the region spans hosts, since
    /// the locks of other hosts cannot be seen.
    pub fn is_vacant(&self, seat: usize) -> bool {
        !self.region.spans_hosts() && !self.region.is_held(LockTarget::MemberSlot(seat))
    }
}
