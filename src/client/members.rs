//! How the members of a committee are, as the active one sees them.

use std::fmt;

use embarcadero_shm::Region;
use embarcadero_shm::committee::{Bulletin, Role};
use serde::{Deserialize, Serialize};

use crate::protocol::GlobalSeq;
use crate::protocol::committee::Charter;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub name: String,
    pub address: String,
    pub state: MemberState,
    /// The last entry on its disk.
    pub synced_seq: u64,
    pub disk_full: bool,
    /// Its journal waits for a disk that does not respond.
    #[serde(default)]
    pub disk_stalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    Active,
    Standby,
    CatchingUp,
    Down,
}

impl fmt::Display for MemberState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Active => "active",
            Self::Standby => "standby",
            Self::CatchingUp => "catching up",
            Self::Down => "down",
        })
    }
}

impl MemberStatus {
    /// For people to read, in a log that ends with the entry `committed`.
    pub fn describe(&self, committed: GlobalSeq) -> String {
        let Self {
            state,
            address,
            synced_seq,
            ..
        } = self;
        let lag = committed.0.saturating_sub(*synced_seq);
        let disk = if self.disk_stalled {
            ", and its disk does not respond"
        } else if self.disk_full {
            ", and its disk is full"
        } else {
            ""
        };
        format!("{state} at {address}; its journal is {lag} entries behind{disk}")
    }

    /// What keeps its journal from taking new entries.
    pub fn trouble(&self) -> Option<&'static str> {
        match self.state {
            MemberState::Down => Some("is down"),
            _ if self.disk_stalled => Some("has a disk that does not respond"),
            _ if self.disk_full => Some("has a full disk"),
            MemberState::CatchingUp => Some("is catching up"),
            MemberState::Active | MemberState::Standby => None,
        }
    }
}

pub fn of(region: &Region, charter: &Charter) -> Vec<MemberStatus> {
    let (committee, active) = (
        region.committee().expect("it has a charter"),
        region.seat().index(),
    );
    let describe = |(seat, (name, address)): (usize, (String, String))| {
        let member = &committee.members[seat];
        let state = match member.bulletin().role {
            _ if seat == active => MemberState::Active,
            _ if !committee.is_up(seat) => MemberState::Down,
            Role::Absent => MemberState::Down,
            Role::Joining | Role::Behind => MemberState::CatchingUp,
            Role::Refolding | Role::Ready | Role::Claiming | Role::Leading => MemberState::Standby,
        };
        let Bulletin {
            is_full: disk_full,
            is_stalled: disk_stalled,
            ..
        } = member.bulletin();
        MemberStatus {
            name,
            address,
            state,
            synced_seq: member.synced(),
            disk_full,
            disk_stalled,
        }
    };
    charter
        .members
        .iter()
        .cloned()
        .enumerate()
        .map(describe)
        .collect()
}

/// Why too few journals take new entries, if that is so.
pub fn shortage(members: &[MemberStatus], copies: usize) -> Option<String> {
    let trouble = |it: &MemberStatus| Some(format!("{} {}", it.name, it.trouble()?));
    let troubles: Vec<_> = members.iter().filter_map(trouble).collect();
    let sound = members.len() - troubles.len();
    (sound < copies).then(|| {
        format!(
            "only {sound} of the {copies} journals that committee.copies asks for take entries: {}",
            troubles.join(", ")
        )
    })
}
