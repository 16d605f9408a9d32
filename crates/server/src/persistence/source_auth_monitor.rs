//! Finds out whether the log that a follower copies serves connections that have no token.
//!
//! Each of that log's brokers has its own `auth.required`. The follower requires tokens as soon as
//! one of the brokers does, and until all of them have said that they do not.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_client::remote::{BrokerConnectPolicy, BrokerPool, RemoteLog};
use embarcadero_protocol::{MonotonicTime, RegionIdentity, Result};
use embarcadero_storage::journal::{Disk, ignore_disk_full};

use crate::stop_cause::{AgentStopCause, RestartReason};

/// An empty file, which exists only if the log was last seen to serve connections without a token.
/// A follower that starts while the log is down relies on it. Without the file the follower
/// requires tokens, so losing the file grants no access.
const ANONYMOUS_FILE: &str = "source-allows-anonymous";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The connections are replaced this often, because an idle connection does not show that its
/// broker's host has restarted, and a pool stops dialling after a refusal.
const REDIAL_INTERVAL: Duration = Duration::from_secs(10);

/// Keeps a connection to each of the source's brokers, only to read whether it requires tokens.
pub struct FollowedLogAuthMonitor {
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
    Ok(BrokerPool::new(remote, BrokerConnectPolicy::All, Duration::MAX)?.with_known_log(identity))
}

impl FollowedLogAuthMonitor {
    /// Waits up to `timeout` for each broker to answer or to fail.
    pub fn connect(
        remote: &RemoteLog,
        identity: RegionIdentity,
        disk: Arc<dyn Disk>,
        timeout: Duration,
    ) -> Result<Self> {
        let brokers = connect_to_all(remote, identity)?;
        let now = remote.clock.now();
        let mut monitor = Self {
            remote: remote.clone(),
            identity,
            answers: vec![None; brokers.brokers().len()],
            needs_tokens: disk.find(ANONYMOUS_FILE)?.is_none(),
            disk,
            brokers,
            polled_at: now,
            dialled_at: now,
        };
        monitor.brokers.block_on(|brokers, later| {
            brokers.maintain(later);
            Ok((brokers.has_tried_all() || later.since(now) >= timeout).then_some(()))
        })?;
        monitor.read_answers(remote.clock.now());
        // On a full disk the follower goes on asking for tokens, and `check` tries again.
        ignore_disk_full(monitor.apply_answers())?;
        Ok(monitor)
    }

    pub fn needs_tokens(&self) -> bool {
        self.needs_tokens
    }

    /// Records what a broker has said on the fetcher's connection. Like [`check`](Self::check),
    /// this may ask for a restart.
    pub fn record_answer(
        &mut self,
        broker: usize,
        needs_tokens: bool,
    ) -> Result<(), AgentStopCause> {
        self.answers[broker] = Some(needs_tokens);
        self.require_unchanged()
    }

    /// Asks for a restart once the follower must begin or may cease to require tokens. Never
    /// blocks.
    pub fn check(&mut self, now: MonotonicTime) -> Result<(), AgentStopCause> {
        if now.since(self.polled_at) < POLL_INTERVAL {
            return Ok(());
        }
        self.polled_at = now;
        if now.since(self.dialled_at) >= REDIAL_INTERVAL {
            self.brokers = connect_to_all(&self.remote, self.identity)?;
            self.dialled_at = now;
        }
        self.read_answers(now);
        self.require_unchanged()
    }

    fn read_answers(&mut self, now: MonotonicTime) {
        self.brokers.maintain(now);
        for broker in self.brokers.brokers() {
            // Only reading shows that a connection has ended, and that its welcome is stale.
            while self.brokers.is_connected(broker)
                && self.brokers.next_frame(broker, now).is_some()
            {}
            if let Some(answer) = self.brokers.needs_tokens(broker) {
                self.answers[broker] = Some(answer);
            }
        }
        // The fetcher, and not this monitor, finds out whether the log can still be followed.
        while let Ok(Some(_)) = self.brokers.next_event() {}
    }

    fn require_unchanged(&mut self) -> Result<(), AgentStopCause> {
        let before = self.needs_tokens;
        let recorded = self.apply_answers();
        if self.needs_tokens != before {
            return Err(AgentStopCause::Restart(RestartReason::TokenPolicyChanged));
        }
        Ok(ignore_disk_full(recorded)?)
    }

    /// Updates `needs_tokens` and the file from the answers. The steps are ordered so that no disk
    /// failure leaves the follower open to anonymous clients while the log is not.
    fn apply_answers(&mut self) -> Result<()> {
        if !self.needs_tokens && self.answers.contains(&Some(true)) {
            self.needs_tokens = true;
            self.disk.discard(ANONYMOUS_FILE)?;
            self.disk.sync_names()?;
        } else if self.needs_tokens && self.answers.iter().all(|answer| *answer == Some(false)) {
            self.disk.write(ANONYMOUS_FILE, &[])?;
            self.disk.sync_names()?;
            self.needs_tokens = false;
        }
        Ok(())
    }
}
