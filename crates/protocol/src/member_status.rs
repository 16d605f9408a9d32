//! The health of the members of a committee or a cluster, as the active member sees it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::GlobalSeq;

/// One member's row in a log's status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberHealth {
    pub name: String,
    pub address: String,
    pub state: MemberState,
    /// The last entry that the member has synced to its disk.
    pub synced_seq: u64,
    pub disk_full: bool,
    /// True if the member's journal is waiting for a disk that does not respond.
    pub disk_stalled: bool,
}

/// A member's role, as shown to operators.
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

impl MemberHealth {
    /// Describes the member for people, in a log whose last entry is `committed`.
    pub fn describe(&self, committed: GlobalSeq) -> String {
        let Self {
            state,
            address,
            synced_seq,
            ..
        } = self;
        // A cluster does not know how far the journal of a member that is down goes.
        if *state == MemberState::Down && *synced_seq == 0 {
            return format!("{state} at {address}");
        }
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

    /// Says why the member's journal takes no new entries, as a phrase to follow the member's name.
    pub fn journal_problem(&self) -> Option<&'static str> {
        match self.state {
            MemberState::Down => Some("is down"),
            _ if self.disk_stalled => Some("has a disk that does not respond"),
            _ if self.disk_full => Some("has a full disk"),
            MemberState::CatchingUp => Some("is catching up"),
            MemberState::Active | MemberState::Standby => None,
        }
    }
}
