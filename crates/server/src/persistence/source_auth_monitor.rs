//! Whether a follower's log serves connections that have no token.
//!
//! Each broker has its own `auth.required`. The follower needs tokens as soon as one of the brokers
//! that it names does, and until all of them have said that they do not.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_client::remote::{BrokerPool, ConnectTo, RemoteLog};
use embarcadero_protocol::{ErrorCode, MonotonicTime, RegionIdentity, Result};
use embarcadero_storage::journal::Disk;

use crate::stop_cause::{RestartReason, StopCause};

/// An empty file, which exists only if the log was last seen to serve them. The follower goes by it
/// when it starts while the log is down. Without the file it asks for tokens, so losing it opens nothing.
const FILE: &str = "source-allows-anonymous";
const POLL_EVERY: Duration = Duration::from_millis(50);
/// The connections are replaced this often, since one that is idle does not show that its broker's
/// host has restarted, and a fleet stops dialling after a refusal.
const REDIAL_EVERY: Duration = Duration::from_secs(10);

/// Keeps a connection to each broker, only to hear its welcome.
pub struct SourceAuthMonitor {
    remote: RemoteLog,
    identity: RegionIdentity,
    disk: Arc<dyn Disk>,
    brokers: BrokerPool,
    /// Whether each broker needs tokens, as it last said.
    answers: Vec<Option<bool>>,
    needs_tokens: bool,
    polled_at: MonotonicTime,
    dialled_at: MonotonicTime,
}

fn connect_to_all(remote: &RemoteLog, identity: RegionIdentity) -> Result<BrokerPool> {
    Ok(BrokerPool::new(remote, ConnectTo::All, Duration::MAX)?.with_known_log(identity))
}

impl SourceAuthMonitor {
    /// Waits up to `timeout` for each broker to answer or to fail.
    pub fn connect(
        remote: &RemoteLog,
        identity: RegionIdentity,
        disk: Arc<dyn Disk>,
        timeout: Duration,
    ) -> Result<Self> {
        let fleet = connect_to_all(remote, identity)?;
        let now = remote.clock.now();
        let mut policy = Self {
            remote: remote.clone(),
            identity,
            answers: vec![None; fleet.brokers().len()],
            needs_tokens: disk.find(FILE)?.is_none(),
            disk,
            brokers: fleet,
            polled_at: now,
            dialled_at: now,
        };
        policy.brokers.block_on(|fleet, later| {
            fleet.maintain(later);
            Ok((fleet.has_tried_all() || later.since(now) >= timeout).then_some(()))
        })?;
        policy.listen(remote.clock.now());
        // On a full disk the follower goes on asking for tokens, and `check` tries again.
        match policy.decide() {
            Err(error) if error.code() != ErrorCode::DiskFull => Err(error),
            _ => Ok(policy),
        }
    }

    pub fn needs_tokens(&self) -> bool {
        self.needs_tokens
    }

    /// Takes in what a broker has said on another connection. Fails as [`check`](Self::check) does.
    pub fn record_answer(&mut self, broker: usize, needs_tokens: bool) -> Result<(), StopCause> {
        self.answers[broker] = Some(needs_tokens);
        self.require_unchanged()
    }

    /// Fails with a request to start over once the follower's need has changed. It never blocks.
    pub fn check(&mut self, now: MonotonicTime) -> Result<(), StopCause> {
        if now.since(self.polled_at) < POLL_EVERY {
            return Ok(());
        }
        self.polled_at = now;
        if now.since(self.dialled_at) >= REDIAL_EVERY {
            self.brokers = connect_to_all(&self.remote, self.identity)?;
            self.dialled_at = now;
        }
        self.listen(now);
        self.require_unchanged()
    }

    fn listen(&mut self, now: MonotonicTime) {
        self.brokers.maintain(now);
        for broker in self.brokers.brokers() {
            // Reading finds out that a connection has ended, so that no stale welcome counts.
            while self.brokers.is_connected(broker)
                && self.brokers.next_frame(broker, now).is_some()
            {}
            if let Some(answer) = self.brokers.needs_tokens(broker) {
                self.answers[broker] = Some(answer);
            }
        }
        // Whether the log can still be followed is for the courier to find out.
        while let Ok(Some(_)) = self.brokers.next_event() {}
    }

    fn require_unchanged(&mut self) -> Result<(), StopCause> {
        let before = self.needs_tokens;
        let recorded = self.decide();
        if self.needs_tokens != before {
            return Err(StopCause::Restart(RestartReason::TokenPolicyChanged));
        }
        match recorded {
            Err(error) if error.code() == ErrorCode::DiskFull => Ok(()),
            recorded => Ok(recorded?),
        }
    }

    /// Follows the answers. No failure of the disk leaves the follower open where the log is not.
    fn decide(&mut self) -> Result<()> {
        if !self.needs_tokens && self.answers.contains(&Some(true)) {
            self.needs_tokens = true;
            self.disk.discard(FILE)?;
            self.disk.sync_names()?;
        } else if self.needs_tokens && self.answers.iter().all(|answer| *answer == Some(false)) {
            self.disk.write(FILE, &[])?;
            self.disk.sync_names()?;
            self.needs_tokens = false;
        }
        Ok(())
    }
}
