//! Fetches entries from another server's journal, through that server's broker, without blocking.
//!
//! This file has the connection and its retries. The storage crate's `replication` module checks
//! and stores what arrives.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_client::remote::{BrokerConnectPolicy, BrokerPool, BrokerPoolEvent, RemoteLog};
use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, RegionIdentity, Result, crc32c};
use embarcadero_storage::journal::{Disk, LogPosition};
use embarcadero_storage::replication::{ReplicatedEntryChunk, SnapshotReceiver};

use super::source_auth_monitor::FollowedLogAuthMonitor;
use crate::stop_cause::{AgentStopCause, RestartReason};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// A failure to fetch is logged once it has lasted for the delay, and then at the interval.
const FIRST_WARNING_DELAY: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// Copies the log from a broker, for a committee's member that is behind or for a follower.
pub struct ReplicaFetcher {
    remote: RemoteLog,
    identity: RegionIdentity,
    receiver: SnapshotReceiver,
    /// A member copies all that is ordered, replaces a journal that retention has overtaken, and
    /// retries after every error but `REWOUND`. A follower copies only durable entries, and takes
    /// a snapshot only into an empty journal, or from one that retention has not shortened.
    is_member: bool,
    /// Whether the current request told the broker that it may answer with a snapshot.
    accepts_snapshot: bool,
    /// `None` while the fetcher is not needed, or waits to retry.
    brokers: Option<BrokerPool>,
    /// Only a follower that serves reads has one.
    auth_monitor: Option<FollowedLogAuthMonitor>,
    retry_at: MonotonicTime,
    next_warning_at: Option<MonotonicTime>,
}

fn bad_frame() -> Error {
    Error::new(
        ErrorCode::Corrupt,
        "the broker sent a frame that is damaged, or is not what was asked for",
    )
}

impl ReplicaFetcher {
    pub fn new(
        remote: RemoteLog,
        identity: RegionIdentity,
        disk: Arc<dyn Disk>,
        is_member: bool,
    ) -> Self {
        Self {
            remote,
            identity,
            receiver: SnapshotReceiver::new(disk),
            is_member,
            accepts_snapshot: false,
            brokers: None,
            auth_monitor: None,
            retry_at: MonotonicTime(0),
            next_warning_at: None,
        }
    }

    /// Makes the fetcher ask for a restart whenever the log begins or ceases to require tokens.
    pub fn with_auth_monitor(self, monitor: FollowedLogAuthMonitor) -> Self {
        Self {
            auth_monitor: Some(monitor),
            ..self
        }
    }

    /// Returns a handle that blocks until a broker has sent something, unless the fetcher is idle.
    pub fn wait_handle(&self) -> Option<ProgressWaitHandle> {
        self.brokers.as_ref().map(BrokerPool::wait_handle)
    }

    /// Whether this is a follower that reaches no broker.
    pub fn is_cut_off(&self) -> bool {
        !self.is_member
            && self
                .brokers
                .as_ref()
                .and_then(BrokerPool::any_connected)
                .is_none()
    }

    /// Closes the connection. The next [`receive`](Self::receive) opens another.
    pub fn disconnect(&mut self) {
        self.brokers = None;
        self.next_warning_at = None;
    }

    /// Passes the next entries after `end` to `append`, and returns false if none have arrived.
    /// `incarnation` wrote the entry at `end`. Errors that may pass are retried, and not returned.
    pub fn receive(
        &mut self,
        end: LogPosition,
        incarnation: Option<u64>,
        append: impl FnOnce(ReplicatedEntryChunk),
    ) -> Result<bool, AgentStopCause> {
        let now = self.remote.clock.now();
        match self.try_receive(end, incarnation, now, append) {
            Ok(false) => Ok(false),
            Ok(true) => {
                self.next_warning_at = None;
                Ok(true)
            }
            Err(AgentStopCause::Failed(error)) => {
                self.retry_or_fail(error, now)?;
                Ok(false)
            }
            Err(restart) => Err(restart),
        }
    }

    fn try_receive(
        &mut self,
        end: LogPosition,
        incarnation: Option<u64>,
        now: MonotonicTime,
        append: impl FnOnce(ReplicatedEntryChunk),
    ) -> Result<bool, AgentStopCause> {
        if let Some(monitor) = &mut self.auth_monitor {
            monitor.check(now)?;
        }
        if now < self.retry_at {
            return Ok(false);
        }
        let brokers = match &mut self.brokers {
            Some(brokers) => brokers,
            none => none.insert(
                BrokerPool::new(&self.remote, BrokerConnectPolicy::One, Duration::MAX)?
                    .with_known_log(self.identity),
            ),
        };
        brokers.maintain(now);
        while let Some(event) = brokers.next_event()? {
            match event {
                BrokerPoolEvent::Connected(broker) => {
                    if let Some(monitor) = &mut self.auth_monitor {
                        monitor.record_answer(broker, brokers.policy().needs_tokens)?;
                    }
                    self.receiver.begin()?;
                    self.accepts_snapshot = self.is_member || end.seq == 0;
                    brokers.send(
                        broker,
                        ClientFrame::Copy {
                            after: end.seq,
                            time: end.time,
                            durable: !self.is_member,
                            may_seed: self.accepts_snapshot,
                            incarnation: incarnation.unwrap_or(0),
                        },
                    );
                }
                BrokerPoolEvent::Disconnected(_) => {}
                BrokerPoolEvent::RegionReplaced { .. } => {
                    return Err(AgentStopCause::Restart(RestartReason::NewSourceRegion));
                }
            }
        }
        brokers.flush();
        let Some(broker) = brokers.any_connected() else {
            let error = brokers.unreachable_error();
            self.warn_if_due(&error, now);
            return Ok(false);
        };
        while let Some(frame) = brokers.next_frame(broker, now) {
            match brokers.decode_frame(broker, frame) {
                BrokerFrame::Entries {
                    after,
                    count,
                    crc,
                    bytes: TrailingBytes(bytes),
                } if after == end.seq
                    && let Some(chunk) = ReplicatedEntryChunk::decode(end, count, crc, bytes) =>
                {
                    append(chunk);
                    return Ok(true);
                }
                BrokerFrame::File {
                    name,
                    offset,
                    crc,
                    bytes: TrailingBytes(bytes),
                } if crc32c(bytes) == crc && SnapshotReceiver::accepts_file(name) => {
                    self.receiver.write_chunk(name, offset, bytes)?;
                }
                BrokerFrame::Seeded { first, has_streams }
                    if self.accepts_snapshot || first == 1 =>
                {
                    self.receiver
                        .install(self.identity.log, first, has_streams, None)?;
                    return Err(AgentStopCause::Restart(RestartReason::SnapshotInstalled));
                }
                _ => brokers.disconnect(broker, bad_frame(), now),
            }
        }
        brokers.disconnect_if_silent(broker, now);
        Ok(false)
    }

    /// Returns the error if no retry can help.
    fn retry_or_fail(&mut self, error: Error, now: MonotonicTime) -> Result<()> {
        let help = "to copy the log anew, move this directory away";
        match error.code() {
            ErrorCode::Rewound => return Err(error.with_help(help)),
            ErrorCode::Trimmed if !self.is_member => return Err(error.with_help(help)),
            ErrorCode::DiskFull | ErrorCode::Damaged => {}
            _ if self.is_member => {}
            _ => return Err(error),
        }
        self.brokers = None;
        self.retry_at = now + RETRY_DELAY;
        self.warn_if_due(&error, now);
        Ok(())
    }

    fn warn_if_due(&mut self, error: &Error, now: MonotonicTime) {
        if now
            >= *self
                .next_warning_at
                .get_or_insert(now + FIRST_WARNING_DELAY)
        {
            self.next_warning_at = Some(now + WARNING_INTERVAL);
            tracing::warn!("cannot fetch the entries that this journal lacks: {error}");
        }
    }
}
