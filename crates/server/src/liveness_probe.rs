//! Whether a server's process should be restarted. `/live` and systemd's watchdog both ask here.
//!
//! A restart helps only a process whose main loop is stuck. It does not help a server that is recovering, that
//! waits for other members, or whose disk is full or hung. Such a server is live, though it is not ready.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::Server;
use crate::admin::AdminService;

/// How long a check waits for the main loop to move.
const TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Checks one start of a server from any thread. The default value is for a server that has not started yet.
#[derive(Clone, Default)]
pub struct LivenessProbe(Weak<AdminService>);

impl LivenessProbe {
    pub fn of(node: &Server) -> Self {
        Self(Arc::downgrade(&node.admin))
    }

    /// Blocks until the server's main loop moves, for [`TIMEOUT`] at most. A server that is starting, stopping
    /// or starting over has no main loop, and is live.
    pub fn is_live(&self) -> bool {
        let Some(admin) = self.0.upgrade() else {
            return true;
        };
        let region = &admin.writer.region;
        // A member's own pulse counts. The heartbeat is that of the active member, which may be another.
        let member = region.committee().zip(region.member());
        let counter = || match &member {
            Some((committee, seat)) => committee.members[*seat].heartbeat(),
            None => region.active_slot().heartbeat(),
        };
        let before = counter();
        let since = Instant::now();
        while counter() == before && (admin.writer.is_running)() {
            if since.elapsed() > TIMEOUT {
                // A standby's main loop reads its journal, and so can be waiting for a hung disk.
                return member
                    .as_ref()
                    .is_some_and(|(_, seat)| region.member_slot(*seat).is_disk_stalled());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        true
    }
}
