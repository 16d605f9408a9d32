//! The ways in which a region's server can be out of service, and the error for each.

use std::time::Duration;

use embarcadero_protocol::{Error, Result};
use embarcadero_shm::{MemberSlotState, Region};

const RESTART_HELP: &str = "start it with `embarcadero serve`";

/// Why a region's server is not ordering batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerOutage {
    /// The server has shut down cleanly.
    Stopped,
    /// The server's process has ended without a clean shutdown.
    Died,
    /// The server holds its member slot, but its heartbeat has stood still for this long.
    Frozen(Duration),
}

impl ServerOutage {
    /// Returns whether the region's server has stopped or died. A frozen server counts as running.
    pub(super) fn detect(region: &Region) -> Option<Self> {
        // Check the lock first: a clean shutdown stores its state before it releases the lock, so
        // the other order could take a shutdown for a death.
        let is_served = region.is_served();
        if region.active_slot().state() == MemberSlotState::Stopped {
            Some(Self::Stopped)
        } else if is_served {
            None
        } else {
            Some(Self::Died)
        }
    }

    /// Fails if the region's server has stopped or died.
    pub fn require_none(region: &Region) -> Result<()> {
        match Self::detect(region) {
            Some(outage) => Err(outage.error(region.member().is_some())),
            None => Ok(()),
        }
    }

    pub(super) fn error(self, is_committee: bool) -> Error {
        let (problem, help) = match self {
            Self::Stopped => ("has stopped".into(), RESTART_HELP),
            Self::Died if is_committee => {
                ("has no member running on this host".into(), RESTART_HELP)
            }
            Self::Died => ("has died".into(), RESTART_HELP),
            Self::Frozen(time) if is_committee => (
                format!("has had no active member for {time:?}"),
                "check the members' logs; at least one member that has caught up must be running",
            ),
            Self::Frozen(time) => (
                format!("has shown no sign of life for {time:?}"),
                "the server's process is alive; check whether it is paused or gets no CPU time",
            ),
        };
        let subject = if is_committee { "committee" } else { "server" };
        Error::unavailable(format!("the {subject} {problem}")).with_help(help)
    }
}
