//! The role of a follower: a copy of a log's durable entries, on a host that does not share the
//! log's region. The log that it copies is its *source*.
//!
//! A follower has a small region of its own, in which nothing is ordered, so readers and brokers
//! use its directory as they would a server's. That region carries the source's incarnation, and
//! the follower restarts with a new region whenever the source has a new one.

use std::time::{Duration, Instant};

use embarcadero_client::remote::{
    BrokerConnectPolicy, BrokerPool, BrokerPoolEvent, RemoteAdminClient, RemoteLog,
};
use embarcadero_protocol::admin::{self, AdminCall, AdminReply};
use embarcadero_protocol::{
    ClockReading, Error, IncarnationHistory, LogTimestamp, RegionIdentity, Result,
    ServerPolicyForClients,
};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::{MemberSlotLockGuard, MemberSlotWriter, Region};
use embarcadero_storage::history::region_file::{MAX_HISTORY_LEN, RegionLocatorFile};

use crate::background_agents::BackgroundAgents;
use crate::lone::LoneOrFollowerController;
use crate::persistence::{FollowedLogAuthMonitor, ReplicaFetcher};
use crate::recovery::{RecoveredJournal, WritableJournal};
use crate::region_lifecycle;
use crate::role::{
    ActivatedServerRole, AgreedLogHistory, ClaimedMemberSlot, RoleStartup, StartupContext,
};
use crate::stop_cause::AgentStopCause;

/// How long a follower that already has a copy waits for the source. It then serves that copy.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a follower waits, once one broker has answered, for the other brokers to say whether
/// they need tokens.
const TOKEN_POLICY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a follower waits for the source to show that it continues the copy, or to list its
/// incarnations.
const HISTORY_TIMEOUT: Duration = Duration::from_secs(3);

const OTHER_DIRECTORY_HELP: &str = "follow into another directory";

/// A follower's steps of the start-up sequence.
pub(crate) struct FollowerStartup {
    source: RemoteLog,
    /// The log and the last incarnation of the directory's copy, if the directory has one.
    copied: Option<RegionIdentity>,
    /// Set by `agree_on_history`.
    status: Option<FollowedLogStatus>,
    /// Set by `claim_slot`.
    claimed: Option<FollowerRegionHandles>,
}

/// What the source's brokers report as a follower starts.
struct FollowedLogStatus {
    /// The log and the incarnation that the brokers serve, or those of the copy if none answers.
    identity: RegionIdentity,
    /// If the source has a newer incarnation than the copy: the last entry of the copy's
    /// incarnation that is sure to have survived.
    last_surviving_entry: Option<u64>,
    is_reachable: bool,
}

/// The handles that `claim_slot` leaves for `activate`.
struct FollowerRegionHandles {
    writer: MemberSlotWriter,
    guard: MemberSlotLockGuard,
    auth_monitor: FollowedLogAuthMonitor,
}

impl RoleStartup for FollowerStartup {
    fn check_directory(&mut self, context: &StartupContext, log_id: Option<u128>) -> Result<u64> {
        let region_file = context.region_file.as_ref();
        let without = &context.settings.without.0;
        region_lifecycle::require_members_accounted_for(region_file, without, &[])
            .map_err(|error| error.with_help(OTHER_DIRECTORY_HELP))?;
        if let Some(log_id) = log_id
            && let Some(region) = region_lifecycle::surviving_region(region_file, log_id)?
        {
            return Err(Error::invalid(format!(
                "a server has left entries in {:?} that may not be on disk",
                region.path()
            ))
            .with_help(OTHER_DIRECTORY_HELP));
        }
        Ok(0)
    }

    /// Blocks until a broker answers or a timeout has passed. A follower never truncates its copy:
    /// if the source has diverged from the copy, the follower fails.
    fn agree_on_history(
        &mut self,
        context: &StartupContext,
        journal: Option<&RecoveredJournal>,
        _now: ClockReading,
    ) -> Result<Option<AgreedLogHistory>> {
        let region_file = context.region_file.as_ref();
        self.copied = journal.map(|journal| RegionIdentity {
            log: journal.log_id(),
            incarnation: region_lifecycle::last_incarnation(region_file, journal.incarnation()),
        });
        let status = self.ask_source()?;
        let log_id = self.copied.unwrap_or(status.identity).log;
        self.status = Some(status);
        Ok(Some(AgreedLogHistory::whole_journal(log_id)))
    }

    fn claim_slot(
        &mut self,
        context: &StartupContext,
        journal: Option<&WritableJournal>,
        state: &mut SequencerState,
        _now: LogTimestamp,
    ) -> Result<ClaimedMemberSlot> {
        let journal = journal.expect("a follower has a journal");
        let status = self.status.take().expect("the source has been asked");
        let disk = &context.disk;
        let previous = context.region_file.as_ref();
        let end = journal.writer.end().seq;

        let timeout = if status.is_reachable {
            TOKEN_POLICY_TIMEOUT
        } else {
            Duration::ZERO
        };
        let auth_monitor =
            FollowedLogAuthMonitor::connect(&self.source, status.identity, disk.clone(), timeout)?;

        let identity = self.identity_to_serve(context, journal, &status)?;
        let surviving = status.last_surviving_entry.unwrap_or(0);
        let mut file =
            RegionLocatorFile::new(&**disk, identity, Some(surviving.max(end)), previous)?;
        file.set_parent_incarnation(state.incarnation);
        file.is_follower = true;
        let last_copied = self.copied.map_or(0, |copied| copied.incarnation);
        if identity.incarnation > last_copied && surviving >= end {
            self.add_missed_incarnations(last_copied, &mut file.history);
        }
        let region = region_lifecycle::replace_region(&**disk, &context.settings, file, previous)?;
        region.set_data_dir(disk.location());

        let handles = region.claim_lone_slot(Some(end))?;
        let mut background = handles.background;
        background.durable = background.durable.for_follower();
        self.claimed = Some(FollowerRegionHandles {
            writer: handles.sequencer.writer,
            guard: handles.guard,
            auth_monitor,
        });
        Ok(ClaimedMemberSlot { region, background })
    }

    fn activate(
        &mut self,
        context: &StartupContext,
        region: &Region,
        agents: &mut BackgroundAgents,
        _state: SequencerState,
    ) -> Result<ActivatedServerRole> {
        let FollowerRegionHandles {
            mut writer,
            guard,
            auth_monitor,
        } = self.claimed.take().expect("the slot has been claimed");
        let mut policy = ServerPolicyForClients {
            spin_only: false,
            is_follower: true,
            ..context.settings.policy(region.geometry())
        };
        policy.needs_tokens |= auth_monitor.needs_tokens();

        let fetcher = self
            .new_fetcher(context, region.identity())
            .with_auth_monitor(auth_monitor);
        let persistence = agents.persistence.as_mut();
        let journal_agent = &mut persistence.expect("a follower has a journal").journal;
        journal_agent.set_fetcher(fetcher, u64::MAX);

        writer.start(policy.encode());
        agents.liveness.keep_heartbeat(writer);
        Ok(ActivatedServerRole {
            controller: Box::new(LoneOrFollowerController::new(context, region, guard)),
            pipeline: None,
        })
    }
}

impl FollowerStartup {
    pub fn new(source: RemoteLog) -> Self {
        Self {
            source,
            copied: None,
            status: None,
            claimed: None,
        }
    }

    fn new_fetcher(&self, context: &StartupContext, identity: RegionIdentity) -> ReplicaFetcher {
        ReplicaFetcher::new(self.source.clone(), identity, context.disk.clone(), false)
    }

    /// Connects to one of the source's brokers, to learn the source's incarnation.
    fn ask_source(&self) -> Result<FollowedLogStatus> {
        let mut brokers =
            BrokerPool::new(&self.source, BrokerConnectPolicy::One, self.source.timeout)?;
        if let Some(copied) = self.copied {
            brokers = brokers.with_known_log(copied);
        }
        let deadline = self.source.clock.now() + CONNECT_TIMEOUT;
        let mut last_surviving_entry = None;
        brokers.block_on(|brokers, now| {
            brokers.maintain(now);
            while let Some(event) = brokers.next_event()? {
                if let BrokerPoolEvent::RegionReplaced { survivor, is_exact } = event {
                    last_surviving_entry = Some(if is_exact { survivor } else { 0 });
                }
            }
            let serves_copy_alone = self.copied.is_some() && now >= deadline;
            Ok((brokers.any_connected().is_some() || serves_copy_alone).then_some(()))
        })?;
        let is_reachable = brokers.any_connected().is_some();
        if is_reachable && !brokers.policy().has_journal {
            return Err(admin::no_journal("it cannot be followed"));
        }
        Ok(FollowedLogStatus {
            identity: brokers.identity(),
            last_surviving_entry,
            is_reachable,
        })
    }

    /// The source's identity, unless it is in doubt whether the source continues the copy. The copy
    /// then keeps its own incarnation, so that clients cannot take one history for the other.
    fn identity_to_serve(
        &self,
        context: &StartupContext,
        journal: &WritableJournal,
        status: &FollowedLogStatus,
    ) -> Result<RegionIdentity> {
        let end = journal.writer.end().seq;
        let is_in_doubt = status.last_surviving_entry.is_some_and(|last| last < end);
        let Some(copied) = self.copied.filter(|_| is_in_doubt) else {
            return Ok(status.identity);
        };
        match source_continues_copy(journal, self.new_fetcher(context, status.identity)) {
            Ok(true) => Ok(status.identity),
            Ok(false) => Ok(copied),
            Err(error) => {
                // The follower exits, so its previous region would only hold memory.
                if let Some(previous) = &context.region_file {
                    let _ = region_lifecycle::remove_previous_region(previous);
                }
                Err(error)
            }
        }
    }

    /// Adds the source's incarnations after `last_copied` to a history that ends with the source's
    /// present one. Without them, a reader that comes from an incarnation which this follower has
    /// missed is told that its records may be lost. The copy must be a prefix of the source.
    fn add_missed_incarnations(&self, last_copied: u64, history: &mut IncarnationHistory) {
        let reply = RemoteAdminClient::new(&self.source, HISTORY_TIMEOUT)
            .and_then(|mut client| client.call(&AdminCall::IncarnationHistory));
        let mut missed = match reply {
            Ok(AdminReply::IncarnationHistory(source_history)) => source_history,
            Ok(_) => Vec::new(),
            Err(error) => {
                tracing::warn!("cannot learn the log's earlier starts: {}", error.message());
                return;
            }
        };
        missed.retain(|start| start.incarnation > last_copied);
        // If the source has started again since it was asked, this follower is about to restart
        // too.
        let latest = |history: &IncarnationHistory| history.last().map(|start| start.incarnation);
        if latest(&missed) == latest(history) {
            history.pop();
            history.append(&mut missed);
            history.drain(..history.len().saturating_sub(MAX_HISTORY_LEN));
        }
    }
}

/// True if the source sends, in time, the entry that follows the copy's last. Fails if the source
/// reports that it has diverged from the copy.
fn source_continues_copy(journal: &WritableJournal, mut fetcher: ReplicaFetcher) -> Result<bool> {
    let end = journal.writer.end();
    let incarnation = journal.metadata.timeline.index.incarnation_of(end.seq);
    let started = Instant::now();
    while started.elapsed() < HISTORY_TIMEOUT {
        match fetcher.receive(end, incarnation, |_| {}) {
            Ok(true) => return Ok(true),
            Ok(false) => std::thread::sleep(Duration::from_millis(1)),
            Err(AgentStopCause::Restart(_)) => break,
            Err(AgentStopCause::Failed(error)) => return Err(error),
        }
    }
    Ok(false)
}
