//! A committee member's steps of the start-up sequence, from its directory in any state to a slot
//! in the committee's region.
//!
//! If there is no region, the *founder*, which is the first member by name, creates one. Each
//! member then publishes a summary of its journal, and the founder decides on the best journal.
//! Each member sets aside the entries that are no part of that history, and stores the new
//! incarnation. A member that joins a running committee goes through the same steps, and finds the
//! decision made.

use std::time::Duration;

use embarcadero_client::relay;
use embarcadero_client::remote::RemoteLog;
use embarcadero_protocol::{
    ClockReading, Entry, Error, LogTimestamp, MonotonicTime, RegionIdentity, Result,
};
use embarcadero_sequencer::SequencerState;
use embarcadero_shm::committee::{CommitteeMemberView, MemberReadinessPhase, MemberStatusWord};
use embarcadero_shm::{CommitteeSlotLock, Region, RegionError};
use embarcadero_storage::history::committee_messages::{
    self, ColdStartDecision, CommitteeConfig, MemberJournalSummary,
};
use embarcadero_storage::history::region_file::{DirectoryMembership, RegionLocatorFile};

use super::context::CommitteeMemberContext;
use super::controller::{CommitteeController, PipelineDependencies};
use super::history;
use super::region_finder::{CommitteeRegionFinder, boot_hash};
use super::standby_replay::StandbyReplay;
use crate::background_agents::BackgroundAgents;
use crate::persistence::ReplicaFetcher;
use crate::recovery::{RecoveredJournal, WritableJournal};
use crate::region_lifecycle;
use crate::role::{
    ActivatedServerRole, AgreedLogHistory, ClaimedMemberSlot, RoleStartup, StartupContext,
};
use crate::settings::{CommitteeSettings, ResolvedSettings};

/// A member first logs what it is waiting for after this time.
const FIRST_WAIT_LOG: Duration = Duration::from_millis(500);
const WAIT_LOG_INTERVAL: Duration = Duration::from_secs(30);
/// A longer path of the data directory is not published. Administrative calls then reach the member
/// through its broker.
const MAX_DATA_DIR_BYTES: usize = 512;

/// A committee member's steps of the start-up sequence.
pub(crate) struct MemberStartup {
    committee: CommitteeSettings,
    /// The other members' brokers, if they are not to be reached by their configured addresses.
    peers: Option<RemoteLog>,
    finder: CommitteeRegionFinder,
    /// `None` until the member has a slot. It stays here until nothing can fail any more, so that
    /// `abandon` can give the slot up after an error.
    member: Option<CommitteeMemberContext>,
    /// Set while the member's slot seems to be in use on another host.
    remote_heartbeat: Option<HeartbeatSample>,
    has_joined_before: bool,
    wait_logger: ColdStartWaitLogger,
    /// Set by `agree_on_history`.
    decision: Option<ColdStartDecision>,
    /// Set by `claim_slot`, like the next field.
    journal_end: u64,
    fetcher: Option<ReplicaFetcher>,
}

/// A heartbeat's value, and when it was read.
#[derive(Clone, Copy)]
struct HeartbeatSample {
    value: u64,
    read_at: MonotonicTime,
}

/// Logs what a member is waiting for, at a limited rate.
#[derive(Default)]
struct ColdStartWaitLogger {
    next_log_at: Option<MonotonicTime>,
}

impl ColdStartWaitLogger {
    fn log(&mut self, now: MonotonicTime, message: &str) {
        if now >= *self.next_log_at.get_or_insert(now + FIRST_WAIT_LOG) {
            self.next_log_at = Some(now + WAIT_LOG_INTERVAL);
            tracing::info!("{message}");
        }
    }

    fn log_missing_members(&mut self, now: MonotonicTime, names: &[&str]) {
        // The message does not suggest `--without`. A member cannot tell a peer that is gone from
        // one that runs with other memory, and if each of two such members were told to give the
        // other up, both would continue with a log of their own.
        let names = names.join(" and ");
        let message = format!(
            "waiting for {names} to join; start any member that is not running, and check the logs \
             of any that is: all members must share one memory, on one host or one CXL device, and \
             have the same region.path and member list"
        );
        self.log(now, &message);
    }
}

impl RoleStartup for MemberStartup {
    fn check_directory(&mut self, context: &StartupContext, _log_id: Option<u128>) -> Result<u64> {
        let region_file = context.region_file.as_ref();
        if let Some(file) = region_file.filter(|file| file.has_journal) {
            self.require_own_directory(file)?;
        }
        let names: Vec<_> = self.committee.names().collect();
        let without = &context.settings.without.0;
        region_lifecycle::require_members_accounted_for(region_file, without, &names)?;
        Ok(0)
    }

    fn agree_on_history(
        &mut self,
        context: &StartupContext,
        journal: Option<&RecoveredJournal>,
        now: ClockReading,
    ) -> Result<Option<AgreedLogHistory>> {
        let summary = summarize_directory(context, journal);
        let Some(member) = &mut self.member else {
            self.member = self.join_region(&context.settings, &summary, now.monotonic)?;
            return Ok(None);
        };
        if member.committee.is_closing() || !member.region.is_in_place() {
            member.leave(false)?;
            self.member = None;
            return Ok(None);
        }
        member.slot_owner.publish_status(MemberStatusWord {
            phase: MemberReadinessPhase::Joining,
            ..MemberStatusWord::default()
        });
        member.observe(now.monotonic);

        let Some(decision) = ColdStartDecision::of(&member.committee) else {
            decide_if_founder(member, context, &mut self.wait_logger, now)?;
            return Ok(None);
        };
        // An empty directory must not revive a region that exists only because of a crash.
        if summary.log.is_none() && admits_clients(&member.region) {
            if are_all_members_empty(member) {
                tracing::warn!(
                    "every member's directory is empty, so a new log replaces the one in the region"
                );
                member.slot_owner.close();
            }
            let mut live_members = member.view.alive.iter().flatten();
            if !live_members.any(|status| status.phase > MemberReadinessPhase::Joining) {
                let message =
                    "waiting for a member that has the log, since this directory is empty";
                self.wait_logger.log(now.monotonic, message);
                return Ok(None);
            }
        }
        if summary.log.is_some_and(|log| log != decision.log) {
            return Err(Error::invalid(format!(
                "{:?} holds another log than its committee's",
                context.disk.location()
            ))
            .with_help("move the directory away, and this member copies the committee's log"));
        }
        let history = AgreedLogHistory {
            log_id: decision.log,
            last_shared_entry: history::last_shared_entry(&summary, &decision),
        };
        self.decision = Some(decision);
        Ok(Some(history))
    }

    fn claim_slot(
        &mut self,
        context: &StartupContext,
        journal: Option<&WritableJournal>,
        _state: &mut SequencerState,
        now: LogTimestamp,
    ) -> Result<ClaimedMemberSlot> {
        let decision = self.decision.as_ref().expect("the history is agreed");
        let member = self.member.as_mut().expect("the member has a slot");
        let start = decision.new_incarnation();
        let identity = RegionIdentity {
            log: decision.log,
            incarnation: start.incarnation,
        };
        write_region_file(context, &self.committee, &member.region, identity, decision)?;

        let peers = peer_brokers(&self.committee, &member.config, self.peers.as_ref())?;
        self.fetcher =
            peers.map(|peers| ReplicaFetcher::new(peers, identity, context.disk.clone(), true));

        self.journal_end = journal.expect("a member has a journal").writer.end().seq;
        member.slot_owner.publish_synced(self.journal_end);
        // Only a member that has the whole of the best journal can start the region's first term.
        if self.journal_end == start.base && member.region.active_slot().term() == 0 {
            let began = Entry::IncarnationBegan {
                incarnation: start.incarnation,
            };
            let words = began.encode(decision.time.next(now));
            member.slot_owner.propose_first_entry(start.base, words);
        }
        Ok(ClaimedMemberSlot {
            region: member.region.clone(),
            background: member.slot_owner.background_handles(),
        })
    }

    fn activate(
        &mut self,
        context: &StartupContext,
        region: &Region,
        agents: &mut BackgroundAgents,
        state: SequencerState,
    ) -> Result<ActivatedServerRole> {
        let decision = self.decision.as_ref().expect("the history is agreed");
        let base = decision.new_incarnation().base;
        let persistence = agents.persistence.as_mut().expect("a member has a journal");
        if let Some(fetcher) = self.fetcher.take() {
            persistence.journal.set_fetcher(fetcher, base);
        }
        let standby = StandbyReplay::new(
            state,
            self.journal_end,
            context.disk.clone(),
            region,
            context.settings.limits(region.geometry())?,
            persistence.snapshot.replay_request.clone(),
        )?;
        let dependencies = PipelineDependencies {
            settings: context.settings.clone(),
            topology: context.topology.clone(),
            dead_owners: agents.liveness.dead_owners().clone(),
        };
        let member = self.member.take().expect("the member has a slot");
        let health = persistence.journal.health.clone();
        let cleaning = persistence.snapshot.catalog().cleaning.clone();
        let controller =
            CommitteeController::new(member, dependencies, standby, health, cleaning, base);
        Ok(ActivatedServerRole {
            controller: Box::new(controller),
            pipeline: None,
        })
    }

    /// The last member to leave closes a region that no client has entered.
    fn abandon(&mut self) -> Result<()> {
        let Some(mut member) = self.member.take() else {
            return Ok(());
        };
        let closes_region = !admits_clients(&member.region) && member.view.is_last(member.own_slot);
        member.leave(closes_region)
    }
}

impl MemberStartup {
    pub fn new(settings: &ResolvedSettings, peers: Option<RemoteLog>) -> Result<Self> {
        let committee = settings
            .committee()?
            .ok_or_else(|| Error::invalid("committee.member is not set"))?;
        Ok(Self {
            finder: CommitteeRegionFinder::new(settings, &committee)?,
            committee,
            peers,
            member: None,
            remote_heartbeat: None,
            has_joined_before: false,
            wait_logger: ColdStartWaitLogger::default(),
            decision: None,
            journal_end: 0,
            fetcher: None,
        })
    }

    /// Refuses another member's directory, and a directory whose region is still needed but is not
    /// the region that this member would join.
    fn require_own_directory(&self, region_file: &RegionLocatorFile) -> Result<()> {
        let own_name = &self.committee.own_endpoint().name;
        if let Some(identity) = &region_file.member {
            let owner = &identity.names[identity.slot];
            if owner != own_name {
                return Err(Error::invalid(format!(
                    "this directory belongs to the member {owner:?}, not to {own_name:?}"
                ))
                .with_help("give each member a directory of its own"));
            }
        }
        let region = region_file.open_region()?;
        let Some(region) = region.filter(|region| !region_lifecycle::is_disposable(region)) else {
            return Ok(());
        };
        if region.member().is_none() {
            return Err(Error::invalid(format!(
                "a lone server has left entries in {:?} that may not be on disk",
                region.path()
            ))
            .with_help("serve this directory alone once more, and stop that server cleanly"));
        }
        if !self.finder.searches(region.path()) {
            return Err(region_lifecycle::committee_region_in_use(&region)
                .with_consequence("this member has a different member list or region.path"));
        }
        Ok(())
    }

    /// Claims the member's slot in the committee's region, and publishes its journal's summary.
    /// Returns `None` if the member must try again later.
    fn join_region(
        &mut self,
        settings: &ResolvedSettings,
        summary: &MemberJournalSummary,
        now: MonotonicTime,
    ) -> Result<Option<CommitteeMemberContext>> {
        let Some((region, config)) = self.finder.find_or_create(settings, &self.committee, now)?
        else {
            let founder = &self.committee.members[self.committee.founder()].name;
            self.wait_logger.log_missing_members(now, &[founder]);
            return Ok(None);
        };
        // Settings that do not fit the region are refused before the slot is touched.
        settings.limits(region.geometry())?;
        let shared = region.committee().expect("the region is a committee's");
        let own_state = &shared.members[self.committee.own_slot];
        if !self.is_slot_free_on_other_hosts(own_state, settings.dead_after, now)? {
            return Ok(None);
        }
        let mut slot_owner = CommitteeSlotLock::claim(&region).map_err(|error| match error {
            RegionError::InUse { .. } => self
                .already_running()
                .with_help("give each server a name of its own"),
            error => Error::from(error),
        })?;
        if !slot_owner.bind_to_host(boot_hash()) {
            let message = "waiting for this host's clients to let go of the device's last region";
            self.wait_logger.log(now, message);
            return Ok(None);
        }

        // A region that no client has entered holds nothing. If its decision may rest on outdated
        // facts, the simplest way out is to close it, so that the founder creates another.
        let may_have_changed = MemberJournalSummary::of(own_state)
            .is_some_and(|earlier| region.active_slot().term() == 0 || earlier.end > summary.end);
        let mut given_up = self.committee.without.iter();
        let gives_up_more_members =
            self.committee.is_founder() && given_up.any(|slot| !config.without.contains(slot));
        if !self.has_joined_before
            && !admits_clients(&region)
            && (may_have_changed || gives_up_more_members)
        {
            slot_owner.close();
        }
        self.has_joined_before = true;
        self.remote_heartbeat = None;

        slot_owner.publish_synced(own_state.synced().min(summary.end));
        slot_owner.publish_journal_summary(&committee_messages::encode(summary));
        let mut member =
            CommitteeMemberContext::new(region, config, slot_owner, settings.dead_after);
        member.observe(now);
        Ok(Some(member))
    }

    /// No lock spans hosts. So if the slot was last used under another boot id, this returns false
    /// until the slot's heartbeat has stood still for `dead_after`, and fails if it advances.
    fn is_slot_free_on_other_hosts(
        &mut self,
        own_state: &CommitteeMemberView,
        dead_after: Duration,
        now: MonotonicTime,
    ) -> Result<bool> {
        let boot = own_state.boot_id();
        if boot == 0
            || boot == boot_hash()
            || own_state.status().phase == MemberReadinessPhase::Absent
        {
            return Ok(true);
        }
        let first = *self.remote_heartbeat.get_or_insert(HeartbeatSample {
            value: own_state.heartbeat(),
            read_at: now,
        });
        if own_state.heartbeat() != first.value {
            return Err(self
                .already_running()
                .with_consequence("it is on another host"));
        }
        Ok(now.since(first.read_at) > dead_after)
    }

    fn already_running(&self) -> Error {
        let name = &self.committee.own_endpoint().name;
        Error::invalid(format!("member {name:?} is running already"))
    }
}

/// Describes the member's directory for the founder.
fn summarize_directory(
    context: &StartupContext,
    journal: Option<&RecoveredJournal>,
) -> MemberJournalSummary {
    let region_file = context.region_file.as_ref();
    let mut summary = match journal {
        Some(journal) => summarize_journal(journal, region_file),
        None => MemberJournalSummary::default(),
    };
    let identity = region_file.and_then(|file| file.member.as_ref());
    summary.is_blank = summary.log.is_none() && identity.is_none();
    if let Some(identity) = identity
        && journal.is_some_and(|journal| journal.manifest().committee_durable != Some(0))
    {
        summary.earlier_members = identity.names.clone();
    }
    if let Some(path) = context.disk.location().to_str()
        && path.len() <= MAX_DATA_DIR_BYTES
    {
        summary.data_dir = path.into();
    }
    summary
}

fn summarize_journal(
    journal: &RecoveredJournal,
    region_file: Option<&RegionLocatorFile>,
) -> MemberJournalSummary {
    let log_id = journal.log_id();
    let end = journal.end();
    let in_journal = journal.incarnation();
    let own_file = region_file
        .filter(|file| file.identity().log == log_id && !file.is_foreign_incarnation(in_journal));
    let matching_file = own_file.filter(|file| file.matches_journal(in_journal, end.seq));
    let mut summary = MemberJournalSummary {
        incarnation: in_journal,
        end: end.seq,
        time: end.time,
        history: matching_file.map_or_else(Vec::new, |file| file.history.clone()),
        ..MemberJournalSummary::default()
    };
    if end.seq > 0 {
        summary.log = Some(log_id);
        // A repair begins an incarnation that has yet to reach the journal.
        let lone_file = own_file.filter(|file| file.is_lone());
        summary.incarnation = region_lifecycle::last_incarnation(lone_file, in_journal);
        let is_backup_of_member =
            region_file.is_none() && journal.manifest().committee_durable.is_some();
        let was_served_by_member = matching_file.is_some_and(|file| file.member.is_some());
        summary.is_from_outside = !is_backup_of_member && !was_served_by_member;
    }
    summary
}

/// True once a region's first entry is durable. Until then no client has entered the region.
fn admits_clients(region: &Region) -> bool {
    let decision = region.committee().as_ref().and_then(ColdStartDecision::of);
    decision
        .is_some_and(|decision| region.active_slot().durable() > decision.new_incarnation().base)
}

/// True if every member is joining with a journal that has no entry.
fn are_all_members_empty(member: &CommitteeMemberContext) -> bool {
    let mut members = member.view.alive.iter().zip(&member.committee.members);
    members.all(|(status, state)| {
        status.is_some_and(|status| status.phase == MemberReadinessPhase::Joining)
            && MemberJournalSummary::of(state).is_some_and(|summary| summary.log.is_none())
    })
}

/// Publishes the decision on the region's history, if this member is the founder and has every
/// summary that it needs. Otherwise logs what the committee is waiting for.
fn decide_if_founder(
    member: &CommitteeMemberContext,
    context: &StartupContext,
    wait_logger: &mut ColdStartWaitLogger,
    now: ClockReading,
) -> Result<()> {
    let config = &member.config;
    let members = member.committee.members.iter();
    let summaries: Vec<_> = members.map(MemberJournalSummary::of).collect();

    let missing: Vec<_> = (0..summaries.len())
        .filter(|slot| summaries[*slot].is_none() && !config.without.contains(slot))
        .map(|slot| config.name(slot))
        .collect();
    if !missing.is_empty() {
        wait_logger.log_missing_members(now.monotonic, &missing);
        return Ok(());
    }
    let blank = history::blank_members_to_await(&summaries, config);
    if !blank.is_empty() {
        wait_logger.log(now.monotonic, &blank_members_message(config, &blank));
        return Ok(());
    }
    if config.founder != member.own_slot {
        wait_logger.log_missing_members(now.monotonic, &[config.name(config.founder)]);
        return Ok(());
    }

    let decision = decide(config, summaries, now.wall)?;
    member.region.set_identity(RegionIdentity {
        log: decision.log,
        incarnation: decision.new_incarnation().incarnation,
    });
    member.region.set_data_dir(context.disk.location());
    let encoded = committee_messages::encode(&decision);
    member.committee.start_decision().write(&encoded);
    Ok(())
}

fn blank_members_message(config: &CommitteeConfig, blank: &[&str]) -> String {
    let mut without: Vec<_> = config
        .without
        .iter()
        .map(|&slot| config.name(slot))
        .collect();
    without.extend(blank);
    let without = without.join(",");
    let blank = blank.join(",");
    format!(
        "waiting, since the directories of {blank} are empty, and may have had the only copies of \
         durable entries; mount or restore them and restart those members; only if their disks are \
         lost for good, stop all members, start the others with --without {without} and a \
         committee.copies that they can meet, start the empty ones with that committee.copies, and \
         once they have caught up restart all with the usual settings"
    )
}

/// Chooses the journal to continue, from summaries that are indexed by member slot. Fails where
/// only an operator can choose.
fn decide(
    config: &CommitteeConfig,
    summaries_by_slot: Vec<Option<MemberJournalSummary>>,
    now: LogTimestamp,
) -> Result<ColdStartDecision> {
    let mut names = Vec::new();
    let mut summaries = Vec::new();
    for (slot, summary) in summaries_by_slot.into_iter().enumerate() {
        if let Some(summary) = summary {
            names.push(config.name(slot));
            summaries.push(summary);
        }
    }

    let mut logs = names
        .iter()
        .zip(&summaries)
        .filter_map(|(name, summary)| Some((name, summary.log?)));
    let log_id = match logs.next() {
        Some((first_name, log_id)) => {
            if let Some((other_name, _)) = logs.find(|&(_, other)| other != log_id) {
                return Err(Error::invalid(format!(
                    "the members {first_name:?} and {other_name:?} have journals of different logs"
                ))
                .with_help("move the directory with the wrong log away"));
            }
            log_id
        }
        None => region_lifecycle::new_log_id()?,
    };

    if let Some(index) = history::diverged_best_journal(&summaries) {
        let name = names[index];
        return Err(Error::invalid(format!(
            "the directory of {name:?} has been served or repaired outside the committee, and \
             would displace the other members' journals"
        ))
        .with_help(format!(
            "stop all members; move the directory of {name:?} away, or, to continue from that \
             directory, move all the others away"
        )));
    }
    let random = region_lifecycle::random_id()? as u64;
    Ok(history::decide(&summaries, log_id, now, random))
}

/// Stores the region's path and incarnation in the member's directory.
fn write_region_file(
    context: &StartupContext,
    committee: &CommitteeSettings,
    region: &Region,
    identity: RegionIdentity,
    decision: &ColdStartDecision,
) -> Result<()> {
    // A region from the directory's time as a lone server or follower is not needed any more.
    if let Some(previous) = &context.region_file
        && previous.member.is_none()
    {
        region_lifecycle::remove_previous_region(previous)?;
    }
    let base = decision.new_incarnation().base;
    let mut file = RegionLocatorFile::new(&*context.disk, identity, Some(base), None)?;
    file.path = region.path().into();
    file.history = decision.history.clone();
    file.set_parent_incarnation(decision.parent);
    file.member = Some(DirectoryMembership {
        names: committee.names().map(String::from).collect(),
        slot: committee.own_slot,
        ca_file: committee.ca_file.clone(),
    });
    file.write(&*context.disk)
}

/// The brokers from which the member fetches entries that it lacks: `given`, or else the other
/// members' configured addresses. A committee of one has none.
fn peer_brokers(
    committee: &CommitteeSettings,
    config: &CommitteeConfig,
    given: Option<&RemoteLog>,
) -> Result<Option<RemoteLog>> {
    if let Some(given) = given {
        return given.as_member(&config.secret).map(Some);
    }
    if committee.members.len() == 1 {
        return Ok(None);
    }
    let others = (0..committee.members.len()).filter(|&slot| slot != committee.own_slot);
    relay::member_brokers(config, others, committee.ca_file.as_deref()).map(Some)
}
