//! Decides whether a server's process should be restarted, for `/live` and systemd's watchdog.
//!
//! A restart helps only a process whose main loop is stuck. It does not help a server that is
//! recovering, that waits for other members, or whose disk is full or hung. Such a server is live,
//! though it is not ready.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::admin::AdminService;
use crate::server::Server;

/// How long a check waits for the server's heartbeat to advance.
const TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Checks one start of a server, from any thread. The default value is for a server that has not
/// started yet.
#[derive(Clone, Default)]
pub struct LivenessProbe(Weak<AdminService>);

impl LivenessProbe {
    pub fn of(server: &Server) -> Self {
        Self(Arc::downgrade(&server.admin))
    }

    /// Blocks until the server's heartbeat advances, for two seconds at most. A server that is
    /// starting, stopping or restarting has no main loop, and is live.
    pub fn is_live(&self) -> bool {
        let Some(admin) = self.0.upgrade() else {
            return true;
        };
        let region = &admin.writer.region;
        // For a member, its own heartbeat counts. The active slot's may be another member's.
        let membership = region.committee().zip(region.member());
        let heartbeat = || match &membership {
            Some((committee, slot)) => committee.members[*slot].heartbeat(),
            None => region.active_slot().heartbeat(),
        };
        let first_heartbeat = heartbeat();
        let started = Instant::now();
        while heartbeat() == first_heartbeat && (admin.writer.is_running)() {
            if started.elapsed() > TIMEOUT {
                // A standby's main loop reads the journal, so it can be waiting for a hung disk.
                return region
                    .member()
                    .is_some_and(|slot| region.member_slot(slot).is_disk_stalled());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        true
    }
}
