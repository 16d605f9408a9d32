//! Decides whether a server's process should be restarted, for `/live` and systemd's watchdog.
//!
//! A restart helps only a process whose main loop is stuck. It does not help a server that is
//! recovering, that waits for other members, or whose disk is full or hung. Such a server is live,
//! though it is not ready.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::admin::AdminService;
use crate::server::RunningServer;

/// How long a check waits for the server's heartbeat to advance.
const TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Checks one start of a server, from any thread. The default value is for a server that has not
/// started yet.
#[derive(Clone, Default)]
pub struct LivenessProbe(Weak<AdminService>);

impl LivenessProbe {
    pub fn of(server: &RunningServer) -> Self {
        Self(Arc::downgrade(server.admin))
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
        let heartbeat = || match (&membership, &admin.cluster) {
            (Some((committee, slot)), _) => committee.members[*slot].heartbeat(),
            (_, Some(cluster)) => cluster.main_loop_steps(),
            (None, None) => region.active_slot().heartbeat(),
        };
        let first_heartbeat = heartbeat();
        let started = Instant::now();
        while heartbeat() == first_heartbeat && (admin.writer.is_running)() {
            if started.elapsed() > TIMEOUT {
                // A member's main loop uses the disk, so it can be waiting for one that hangs.
                let is_member = region.member().is_some() || admin.cluster.is_some();
                return is_member
                    && region
                        .member_slot(region.member().unwrap_or(0))
                        .is_disk_stalled();
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        true
    }
}
