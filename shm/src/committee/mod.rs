//! A region that several servers share. Each *member* has a seat, and some words beside it in which it
//! tells the others how it is.

pub mod ballot;
mod membership;
mod note;
mod succession;

pub use membership::Membership;
pub use note::Note;
pub(crate) use succession::Mandate;

use crate::layout::{NOTE_WORDS, member};
use crate::lock::Resource;
use crate::memory::Memory;
use crate::{Bell, Region};

/// How far a member has got. One that has died still says what it last did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// It has never come, or has left.
    #[default]
    Absent,
    /// It has come, and has yet to learn or to accept what the log is.
    Joining,
    /// Its journal is a part of the log, and too short for it to take over.
    Behind,
    /// Its journal keeps up, and its state has yet to.
    Refolding,
    /// It could take over.
    Ready,
    /// It is taking over.
    Claiming,
    /// It is ordering.
    Leading,
}

impl Role {
    const ALL: [Self; 7] = [
        Self::Absent,
        Self::Joining,
        Self::Behind,
        Self::Refolding,
        Self::Ready,
        Self::Claiming,
        Self::Leading,
    ];
}

/// What a member tells the others, in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bulletin {
    /// How far it has got.
    pub role: Role,
    /// It has been asked to stop.
    pub is_leaving: bool,
    /// Its journal waits for space.
    pub is_full: bool,
    /// Its journal waits for a disk that does not respond.
    pub is_stalled: bool,
    /// The member that it asks to take over from it.
    pub heir: Option<u8>,
    /// A bit for each member that it takes to be alive.
    pub up: u8,
}

impl Bulletin {
    /// Whether the member's disk takes writes.
    pub fn has_working_disk(&self) -> bool {
        !self.is_full && !self.is_stalled
    }

    fn encode(self) -> u64 {
        let heir = self.heir.map_or(0, |heir| heir + 1);
        let [is_leaving, is_full, is_stalled] =
            [self.is_leaving, self.is_full, self.is_stalled].map(u8::from);
        u64::from_le_bytes([
            self.role as u8,
            is_leaving,
            is_full,
            heir,
            self.up,
            is_stalled,
            0,
            0,
        ])
    }

    fn decode(word: u64) -> Self {
        let [role, is_leaving, is_full, heir, up, is_stalled, ..] = word.to_le_bytes();
        let role = Role::ALL
            .get(usize::from(role))
            .copied()
            .unwrap_or_default();
        Self {
            role,
            is_leaving: is_leaving != 0,
            is_full: is_full != 0,
            is_stalled: is_stalled != 0,
            heir: heir.checked_sub(1),
            up,
        }
    }
}

/// A member as anyone may see it.
pub struct Member(Memory);

impl Member {
    /// The highest term that it has tried to start.
    pub fn claim(&self) -> u64 {
        self.0.observe(member::CLAIM)
    }

    /// The last entry on its disk.
    pub fn synced(&self) -> u64 {
        self.0.observe(member::SYNCED)
    }

    /// A counter that moves while it runs. Observers time it by their own clocks.
    pub fn pulse(&self) -> u64 {
        self.0.observe(member::PULSE)
    }

    /// What it last told the others.
    pub fn bulletin(&self) -> Bulletin {
        Bulletin::decode(self.0.observe(member::BULLETIN))
    }

    /// Stands for the start of the host that it last ran on. Zero if it has never taken its seat.
    pub fn boot(&self) -> u64 {
        self.0.observe(member::BOOT)
    }

    /// What it said of its directory when it came.
    pub fn note(&self) -> Note {
        Note(self.0.window(member::NOTE, NOTE_WORDS))
    }
}

/// A committee as anyone may see it.
pub struct Committee {
    region: Region,
    /// In the order of their seats.
    pub members: Box<[Member]>,
}

impl Region {
    /// Its committee, unless it is a lone server's.
    pub fn committee(&self) -> Option<Committee> {
        self.geometry().is_committee.then(|| Committee {
            region: self.clone(),
            members: self.parts().members().into_iter().map(Member).collect(),
        })
    }
}

impl Committee {
    /// What the founder wrote as it made the region.
    pub fn charter(&self) -> Note {
        Note(self.region.parts().note(0))
    }

    /// What the founder wrote once it had heard from the members.
    pub fn decision(&self) -> Note {
        Note(self.region.parts().note(1))
    }

    /// Rung when a member has told the others something new.
    pub fn bell(&self) -> Bell {
        self.region.parts().committee_bell()
    }

    /// Whether a member has given the region up. That is final.
    pub fn is_closing(&self) -> bool {
        self.members
            .iter()
            .any(|member| member.0.observe(member::CLOSING) != 0)
    }

    /// Whether a member is alive, as the one with the highest term last saw it.
    pub fn is_up(&self, seat: usize) -> bool {
        self.members[self.region.seat().index()].bulletin().up >> seat & 1 == 1
    }

    /// Whether it is certain that no process has a seat. Across hosts it never is.
    pub fn is_vacant(&self, seat: usize) -> bool {
        !self.region.spans_hosts() && !self.region.is_held(Resource::Seat(seat))
    }
}
