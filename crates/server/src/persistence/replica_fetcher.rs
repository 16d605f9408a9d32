//! The courier fetches entries from another journal, through a broker. It never blocks.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_client::remote::{BrokerPool, ConnectTo, PoolEvent, RemoteLog};
use embarcadero_io::net::WaitHandle;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, RegionIdentity, Result, crc32c};
use embarcadero_storage::journal::{Disk, LogPosition};
use embarcadero_storage::replication::{EntryChunk, SnapshotReceiver};

use super::SourceAuthMonitor;
use crate::stop_cause::{RestartReason, StopCause};

/// How long it pauses after a failure that may pass.
const RETRY: Duration = Duration::from_millis(200);
/// It says that no broker serves it after this long, and then at most this often.
const COMPLAIN: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));

pub struct ReplicaFetcher {
    remote: RemoteLog,
    identity: RegionIdentity,
    receiver: SnapshotReceiver,
    /// A member takes all that is ordered, gives up a journal that retention has overtaken, and never gives up.
    is_member: bool,
    /// Whether it has said that it would start over from a snapshot.
    may_seed: bool,
    brokers: Option<BrokerPool>,
    /// A follower's, while it serves.
    auth_monitor: Option<SourceAuthMonitor>,
    resumes_at: MonotonicTime,
    complains_at: Option<MonotonicTime>,
}

fn garbled() -> Error {
    Error::new(
        ErrorCode::Corrupt,
        "what it has sent is damaged, or is not what was asked for",
    )
}

impl ReplicaFetcher {
    pub fn new(
        remote: RemoteLog,
        identity: RegionIdentity,
        disk: Arc<dyn Disk>,
        is_member: bool,
    ) -> Self {
        let (may_seed, fleet, resumes_at, complains_at) = Default::default();
        Self {
            remote,
            identity,
            receiver: SnapshotReceiver::new(disk),
            is_member,
            may_seed,
            brokers: fleet,
            auth_monitor: None,
            resumes_at,
            complains_at,
        }
    }

    /// Has it ask for a new start whenever the follower's need for tokens changes.
    pub fn with_auth_monitor(self, source_policy: SourceAuthMonitor) -> Self {
        Self {
            auth_monitor: Some(source_policy),
            ..self
        }
    }

    /// What to wait on, while it is at work.
    pub fn wait_handle(&self) -> Option<WaitHandle> {
        self.brokers.as_ref().map(BrokerPool::wait_handle)
    }

    /// Whether it is a follower's, and reaches no broker.
    pub fn is_cut_off(&self) -> bool {
        !self.is_member
            && self
                .brokers
                .as_ref()
                .and_then(BrokerPool::any_connected)
                .is_none()
    }

    /// Hangs up.
    pub fn disconnect(&mut self, end: LogPosition) {
        tracing::debug!("has caught up with the region at entry {}", end.seq);
        self.brokers = None;
        self.complains_at = None;
    }

    /// Gives `take` the next entries after `end`, and says whether they have come. `incarnation` has written
    /// the entry at `end`. An error is final.
    pub fn receive(
        &mut self,
        end: LogPosition,
        incarnation: Option<u64>,
        take: impl FnOnce(EntryChunk),
    ) -> Result<bool, StopCause> {
        let now = self.remote.clock.now();
        match self.pull(end, incarnation, now, take) {
            Ok(has_come) => {
                self.complains_at = self.complains_at.filter(|_| !has_come);
                Ok(has_come)
            }
            Err(StopCause::Failed(error)) => {
                self.fail(error, now)?;
                Ok(false)
            }
            Err(restart) => Err(restart),
        }
    }

    fn pull(
        &mut self,
        end: LogPosition,
        incarnation: Option<u64>,
        now: MonotonicTime,
        take: impl FnOnce(EntryChunk),
    ) -> Result<bool, StopCause> {
        if let Some(policy) = &mut self.auth_monitor {
            policy.check(now)?;
        }
        if now < self.resumes_at {
            return Ok(false);
        }
        let fleet = match &mut self.brokers {
            Some(fleet) => fleet,
            none => none.insert(
                BrokerPool::new(&self.remote, ConnectTo::One, Duration::MAX)?
                    .with_known_log(self.identity),
            ),
        };
        fleet.maintain(now);
        while let Some(change) = fleet.next_event()? {
            match change {
                PoolEvent::Connected(line) => {
                    if let Some(policy) = &mut self.auth_monitor {
                        policy.record_answer(line, fleet.policy().needs_tokens)?;
                    }
                    self.receiver.begin()?;
                    self.may_seed = self.is_member || end.seq == 0;
                    let durable = !self.is_member;
                    let may_seed = self.may_seed;
                    fleet.send(
                        line,
                        ClientFrame::Copy {
                            after: end.seq,
                            time: end.time,
                            durable,
                            may_seed,
                            incarnation: incarnation.unwrap_or(0),
                        },
                    );
                }
                PoolEvent::Disconnected(_) => {}
                PoolEvent::RegionReplaced { .. } => {
                    return Err(StopCause::Restart(RestartReason::NewSourceRegion));
                }
            }
        }
        fleet.flush();
        let Some(line) = fleet.any_connected() else {
            let error = fleet.unreachable_error();
            self.complain(&error, now);
            return Ok(false);
        };
        while let Some(frame) = fleet.next_frame(line, now) {
            match fleet.decode_frame(line, frame) {
                BrokerFrame::Entries {
                    after,
                    count,
                    crc,
                    bytes: TrailingBytes(bytes),
                } if after == end.seq
                    && let Some(parcel) = EntryChunk::decode(end, count, crc, bytes) =>
                {
                    take(parcel);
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
                BrokerFrame::Seeded { first, has_streams } if self.may_seed => {
                    self.receiver
                        .install(self.identity.log, first, has_streams)?;
                    return Err(StopCause::Restart(RestartReason::SnapshotInstalled));
                }
                _ => fleet.disconnect(line, garbled(), now),
            }
        }
        fleet.disconnect_if_silent(line, now);
        Ok(false)
    }

    fn fail(&mut self, error: Error, now: MonotonicTime) -> Result<()> {
        let help = "to copy the log anew, move this directory away";
        match error.code() {
            ErrorCode::Rewound => return Err(error.with_help(help)),
            ErrorCode::Trimmed if !self.is_member => return Err(error.with_help(help)),
            ErrorCode::DiskFull | ErrorCode::Damaged => {}
            _ if self.is_member => {}
            _ => return Err(error),
        }
        self.brokers = None;
        self.resumes_at = now + RETRY;
        self.complain(&error, now);
        Ok(())
    }

    fn complain(&mut self, error: &Error, now: MonotonicTime) {
        if now >= *self.complains_at.get_or_insert(now + COMPLAIN.0) {
            self.complains_at = Some(now + COMPLAIN.1);
            tracing::warn!("cannot fetch the entries that this journal lacks: {error}");
        }
    }
}
