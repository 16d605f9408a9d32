//! From a member's directory, in any state, to a seat in its committee's region.
//!
//! If there is no region, the founder makes one. Each member then says what its journal holds, and the founder
//! decides on the best. Each sets aside what is no part of that history, and stores the new incarnation. A member
//! that comes to a running committee goes through the same steps, and finds the decision made.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_client::remote::RemoteLog;
use embarcadero_client::{Log, relay};
use embarcadero_io::cores;
use embarcadero_protocol::{
    ClockReading, Entry, Error, ErrorCode, MonotonicTime, RegionIdentity, Result,
};
use embarcadero_shm::CommitteeSlotOwner;
use embarcadero_shm::committee::{CommitteeMemberView, MemberPhase, MemberStatusWord};
use embarcadero_shm::{Region, RegionError};
use embarcadero_storage::history::committee_messages::{
    self, CommitteeConfig, HistoryDecision, JournalSummary,
};
use embarcadero_storage::history::region_file::{MemberIdentity, RegionFile};
use embarcadero_storage::journal::{Disk, SegmentCatalog, WriteBackend};
use embarcadero_storage::replication;

use super::controller::{MemberContext, MemberController, PipelineDependencies};
use super::region_finder::{self, CommitteeRegionFinder};
use super::standby_replay::StandbyReplay;
use crate::committee::history;
use crate::persistence::ReplicaFetcher;
use crate::recovery::{self, CheckedJournal};
use crate::server_core::{BackgroundAgents, Post, Remains, ServerCore};
use crate::settings::{CommitteeSettings, ResolvedSettings, Settings};
use crate::{Topology, region_lifecycle};

/// It says what it waits for after this long, and then this often.
const REMIND: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));
/// A longer path is not passed on, and calls then go through the member's broker.
const MAX_HOME: usize = 512;

/// A member that has yet to take its seat.
pub struct Startup {
    disk: Arc<dyn Disk>,
    settings: ResolvedSettings,
    roster: CommitteeSettings,
    topology: Topology,
    spool: Option<Box<dyn WriteBackend>>,
    peers: Option<RemoteLog>,
    locator: Option<RegionFile>,
    found: Option<CheckedJournal>,
    testimony: JournalSummary,
    venue: CommitteeRegionFinder,
    sitting: Option<MemberContext>,
    /// The pulse of its own seat on another host, and since when that has been watched.
    double: Option<(u64, MonotonicTime)>,
    is_first_sitting: bool,
    reminds_at: Option<MonotonicTime>,
}

impl Startup {
    /// Reads the directory, which the caller has to itself. It reaches the other members through the brokers of
    /// `peers`, or by their addresses.
    pub fn begin(
        disk: Arc<dyn Disk>,
        settings: &Settings,
        spool: Box<dyn WriteBackend>,
        peers: Option<&Log>,
    ) -> Result<Self> {
        let settings = settings.resolve();
        let roster = settings
            .committee()?
            .ok_or_else(|| Error::invalid("committee.member is not set"))?;
        let topology = Topology::plan(&settings, &cores::allowed())?;
        let venue = CommitteeRegionFinder::new(&settings, &roster)?;
        let (locator, has_journal) = recovery::survey(&disk)?;
        require_own(locator.as_ref(), &roster, &venue)?;
        region_lifecycle::require_members_accounted_for(
            locator.as_ref(),
            &settings.without.0,
            &roster.names().collect::<Vec<_>>(),
        )?;
        let examine = || {
            CheckedJournal::examine(
                SegmentCatalog::open(&disk, 0)?,
                0,
                &settings,
                topology.shards,
            )
        };
        let found = has_journal.then(examine).transpose().map_err(as_member)?;
        let mut testimony = JournalSummary::default();
        if let Some(CheckedJournal {
            catalog,
            tail,
            fold,
        }) = &found
        {
            let log = catalog.journal().manifest.log_id;
            let last = fold.state.incarnation;
            let is_members_backup =
                locator.is_none() && catalog.journal().manifest.committee_durable.is_some();
            let locator = locator
                .as_ref()
                .filter(|it| it.identity().log == log && !it.is_foreign_incarnation(last));
            let past = locator.filter(|it| it.matches_journal(last, tail.end.seq));
            // A repair begins an incarnation, which has yet to reach the journal.
            let own = locator
                .iter()
                .filter(|it| it.is_lone())
                .map(|it| it.identity().incarnation);
            let has_entries = tail.end.seq > 0;
            testimony = JournalSummary {
                log: has_entries.then_some(log),
                incarnation: own.filter(|_| has_entries).fold(last, u64::max),
                is_from_outside: has_entries
                    && !is_members_backup
                    && past.is_none_or(|it| it.member.is_none()),
                end: tail.end.seq,
                time: tail.end.time,
                history: past.map(|it| it.history.clone()).unwrap_or_default(),
                ..testimony
            };
        }
        let seating = locator.as_ref().and_then(|it| it.member.as_ref());
        testimony.is_blank = testimony.log.is_none() && seating.is_none();
        if let (Some(seating), Some(found)) = (seating, &found)
            && found.catalog.journal().manifest.committee_durable != Some(0)
        {
            testimony.earlier_members = seating.names.clone();
        }
        testimony.data_dir = disk
            .location()
            .to_str()
            .filter(|it| it.len() <= MAX_HOME)
            .unwrap_or_default()
            .into();
        let (sitting, double, reminds_at) = Default::default();
        Ok(Self {
            spool: Some(spool),
            peers: peers.and_then(Log::remote),
            is_first_sitting: true,
            disk,
            settings,
            roster,
            topology,
            locator,
            found,
            testimony,
            venue,
            sitting,
            double,
            reminds_at,
        })
    }

    /// Goes as far as the other members let it. Once it returns the member, it is of no more use.
    pub fn step(&mut self, now: ClockReading) -> Result<Option<ServerCore>> {
        let Some(sitting) = &mut self.sitting else {
            return self.sit(now.monotonic).map(|()| None);
        };
        if sitting.committee.is_closing() || !sitting.region.is_in_place() {
            let mut sitting = self.sitting.take().expect("it has just been used");
            return region_finder::leave(&mut sitting, false).map(|()| None);
        }
        sitting.membership.publish_status(MemberStatusWord {
            phase: MemberPhase::Joining,
            ..MemberStatusWord::default()
        });
        sitting.look(now.monotonic);
        let Some(decision) = HistoryDecision::of(&sitting.committee) else {
            return self.decide(now).map(|()| None);
        };
        // An empty directory must not bring a region back to life that only a crash has kept.
        if self.testimony.log.is_none() && is_open(&sitting.region) {
            let is_blank = |(living, member): (&Option<MemberStatusWord>, &CommitteeMemberView)| {
                living.is_some_and(|it| it.phase == MemberPhase::Joining)
                    && JournalSummary::of(member).is_some_and(|it| it.log.is_none())
            };
            if sitting
                .outlook
                .alive
                .iter()
                .zip(&sitting.committee.members)
                .all(is_blank)
            {
                tracing::warn!(
                    "every member's directory is empty, so a new log begins in place of the region's"
                );
                sitting.membership.close();
            }
            if !sitting
                .outlook
                .alive
                .iter()
                .flatten()
                .any(|it| it.phase > MemberPhase::Joining)
            {
                self.remind(
                    now.monotonic,
                    "this directory is empty, so it waits for a member that has the log",
                );
                return Ok(None);
            }
        }
        self.accept(&decision, now).map(Some)
    }

    /// Leaves the region, if it is in one.
    pub fn leave(self) -> Result<()> {
        let Some(mut sitting) = self.sitting else {
            return Ok(());
        };
        let closes = !is_open(&sitting.region) && sitting.outlook.is_last(sitting.me);
        region_finder::leave(&mut sitting, closes)
    }

    fn remind(&mut self, now: MonotonicTime, what: &str) {
        if now >= *self.reminds_at.get_or_insert(now + REMIND.0) {
            self.reminds_at = Some(now + REMIND.1);
            tracing::info!("{what}");
        }
    }

    fn await_members(&mut self, now: MonotonicTime, seats: impl Iterator<Item = usize>) {
        let names = seats
            .map(|seat| self.roster.members[seat].name.as_str())
            .collect::<Vec<_>>()
            .join(" and ");
        // This member cannot tell one that is gone from one that runs with other memory. If each of two such
        // members were told to give the other up, both would go on with a log of their own.
        self.remind(now, &format!(
            "waiting for {names} to join; start any member that is not running, and check the logs of any that is: all members must share one memory, on one host or one CXL device, and have the same region.path and member list"
        ));
    }

    fn sit(&mut self, now: MonotonicTime) -> Result<()> {
        let Some((region, charter)) = self.venue.find(&self.settings, &self.roster, now)? else {
            self.await_members(now, [self.roster.founder()].into_iter());
            return Ok(());
        };
        self.settings.limits(region.geometry())?;
        let committee = region.committee().expect("it has a charter");
        let me = self.roster.own_slot;
        let own = &committee.members[me];
        let running =
            || Error::invalid(format!("member {:?} is running already", charter.name(me)));
        if ![0, region_finder::boot_hash()].contains(&own.boot_id())
            && own.status().phase != MemberPhase::Absent
        {
            let (pulse, since) = *self.double.get_or_insert((own.heartbeat(), now));
            if own.heartbeat() != pulse {
                return Err(running().with_consequence("it is on another host"));
            } else if now.since(since) <= self.settings.dead_after {
                return Ok(());
            }
        }
        let mut membership = CommitteeSlotOwner::claim(&region).map_err(|error| match error {
            RegionError::InUse { .. } => running().with_help("give each server a name of its own"),
            error => Error::from(error),
        })?;
        if !membership.bind_to_host(region_finder::boot_hash()) {
            self.remind(
                now,
                "waiting for this host's clients to let go of the device's last region",
            );
            return Ok(());
        }
        // A region that is not open holds nothing. Making another is the simplest way out of any doubt about it.
        let has_changed = JournalSummary::of(own)
            .is_some_and(|it| region.active_slot().term() == 0 || it.end > self.testimony.end);
        let gives_up_more = self.roster.founder() == me
            && self
                .roster
                .without
                .iter()
                .any(|it| !charter.without.contains(it));
        if std::mem::take(&mut self.is_first_sitting)
            && !is_open(&region)
            && (has_changed || gives_up_more)
        {
            membership.close();
        }
        membership.publish_synced(own.synced().min(self.testimony.end));
        membership.publish_journal_summary(&committee_messages::encode(&self.testimony));
        let mut sitting = MemberContext::new(region, charter, membership, self.settings.dead_after);
        sitting.look(now);
        self.sitting = Some(sitting);
        self.double = None;
        Ok(())
    }

    fn decide(&mut self, now: ClockReading) -> Result<()> {
        let MemberContext {
            region,
            committee,
            charter,
            me,
            ..
        } = self.sitting.as_ref().expect("it sits");
        let heard: Vec<_> = committee.members.iter().map(JournalSummary::of).collect();
        let awaited: Vec<_> = (0..heard.len())
            .filter(|it| heard[*it].is_none() && !charter.without.contains(it))
            .collect();
        let blank = history::blank_members_to_await(&heard, charter);
        if awaited.is_empty() && !blank.is_empty() {
            let given_up = charter.without.iter().map(|&seat| charter.name(seat));
            let missing = given_up
                .chain(blank.iter().copied())
                .collect::<Vec<_>>()
                .join(",");
            let blank = blank.join(",");
            self.remind(now.monotonic, &format!(
                "waiting, since the directories of {blank} are empty, and may have had the only copies of durable entries; mount or restore them and restart those members; only if their disks are lost for good, stop all members, start the others with --without {missing} and a committee.copies that they can meet, start the empty ones with that committee.copies, and once they have caught up restart all with the usual settings"
            ));
            return Ok(());
        }
        if !awaited.is_empty() || charter.founder != *me {
            let founder = awaited.is_empty().then_some(charter.founder);
            self.await_members(now.monotonic, awaited.into_iter().chain(founder));
            return Ok(());
        }
        let mut logs = heard
            .iter()
            .enumerate()
            .filter_map(|(seat, it)| Some((charter.name(seat), it.as_ref()?.log?)));
        let first = logs.next();
        if let Some(((one, _), (other, _))) =
            first.zip(logs.find(|it| Some(it.1) != first.map(|it| it.1)))
        {
            return Err(Error::invalid(format!(
                "the members {one:?} and {other:?} have journals of different logs"
            ))
            .with_help("move the wrong one's directory away"));
        }
        let log = first.map_or_else(region_lifecycle::random_id, |it| Ok(it.1))?;
        let (seats, heard): (Vec<_>, Vec<_>) = heard
            .into_iter()
            .enumerate()
            .filter_map(|(seat, it)| Some((seat, it?)))
            .unzip();
        if let Some(name) = history::diverged_best_journal(&heard).map(|it| charter.name(seats[it]))
        {
            let why = format!(
                "the directory of {name:?} has been served or repaired outside the committee, and would displace the others' journals"
            );
            return Err(Error::invalid(why).with_help(format!(
                "stop all members; move the directory of {name:?} away, or to go on from that one, all the others'"
            )));
        }
        let decision =
            history::decide(&heard, log, now.wall, region_lifecycle::random_id()? as u64);
        region.set_identity(RegionIdentity {
            log,
            incarnation: decision.new_incarnation().incarnation,
        });
        region.set_data_dir(self.disk.location());
        committee
            .start_decision()
            .write(&committee_messages::encode(&decision));
        Ok(())
    }

    /// Makes its journal a part of the decided history.
    fn conform(&mut self, decision: &HistoryDecision) -> Result<CheckedJournal> {
        if self.testimony.log.is_some_and(|log| log != decision.log) {
            return Err(Error::invalid(format!(
                "{:?} holds another log than its committee's",
                self.disk.location()
            ))
            .with_help("move the directory away, and this member copies the committee's"));
        }
        let shared = history::last_shared_entry(&self.testimony, decision);
        match self.found.take() {
            Some(found)
                if found.tail.end.seq <= shared
                    && found.catalog.journal().manifest.log_id == decision.log =>
            {
                return Ok(found);
            }
            Some(CheckedJournal { catalog, tail, .. }) => {
                replication::truncate(&catalog.journal(), tail.end, shared, decision.log)?
            }
            None => {}
        }
        CheckedJournal::examine(
            SegmentCatalog::open(&self.disk, decision.log)?,
            0,
            &self.settings,
            self.topology.shards,
        )
    }

    fn accept(&mut self, decision: &HistoryDecision, now: ClockReading) -> Result<ServerCore> {
        let found = self.conform(decision)?;
        let spool = self.spool.take().expect("it joins once");
        let (stored, state) = found.resume(spool, &self.settings, true)?;
        let region = self.sitting.as_ref().expect("it sits").region.clone();
        let (end, (incarnation, base)) =
            (stored.writer.end().seq, decision.new_incarnation().into());
        let identity = RegionIdentity {
            log: decision.log,
            incarnation,
        };
        self.note_region(&region, identity, decision)?;
        let peers = self.peers(&self.sitting.as_ref().expect("it sits").charter)?;
        // The seat stays in `self` until nothing can fail, so that `leave` gives it up after an error.
        let sitting = self.sitting.as_mut().expect("it sits");
        sitting.membership.publish_synced(end);
        if end == base && region.active_slot().term() == 0 {
            let began =
                Entry::IncarnationBegan { incarnation }.encode(decision.time.next(now.wall));
            sitting.membership.propose_first_entry(base, began);
        }

        let disk = self.disk.clone();
        let settings = self.settings.clone();
        let topology = self.topology.clone();
        let mut staff = BackgroundAgents::new(
            &region,
            sitting.membership.background_handles(),
            Some(stored),
            &settings,
        )?;
        let (scribe, archivist) = staff.keepers.as_mut().expect("it has a journal");
        if let Some(peers) = peers {
            scribe.set_fetcher(
                ReplicaFetcher::new(peers, identity, disk.clone(), true),
                base,
            );
        }
        let limits = settings.limits(region.geometry())?;
        let understudy = StandbyReplay::new(
            (state, end),
            disk.clone(),
            &region,
            limits,
            archivist.replay_request.clone(),
        )?;
        let workshop = PipelineDependencies {
            settings,
            topology: topology.clone(),
            vacancies: staff.vacancies.clone(),
        };
        let sitting = self.sitting.take().expect("it sits");
        let steward =
            MemberController::new(sitting, workshop, understudy, scribe.health.clone(), base);
        let remains = Remains {
            disk,
            region,
            post: Post::Member(Box::new(steward)),
        };
        Ok(ServerCore {
            pipeline: None,
            staff,
            topology,
            remains,
        })
    }

    fn note_region(
        &self,
        region: &Region,
        identity: RegionIdentity,
        decision: &HistoryDecision,
    ) -> Result<()> {
        let before = self.locator.as_ref().filter(|it| it.member.is_none());
        before.map_or(Ok(()), region_lifecycle::remove_previous_region)?;
        let (
            names,
            CommitteeSettings {
                own_slot: seat,
                ca_file: authority,
                ..
            },
        ) = (
            self.roster.names().map(Into::into).collect(),
            self.roster.clone(),
        );
        let mut locator = RegionFile::new(
            &*self.disk,
            identity,
            Some(decision.new_incarnation().base),
            None,
        )?;
        locator.path = region.path().into();
        locator.history = decision.history.clone();
        locator.set_parent_incarnation(decision.parent);
        locator.member = Some(MemberIdentity {
            names,
            slot: seat,
            ca_file: authority,
        });
        locator.write(&*self.disk)
    }

    /// A committee of one has none.
    fn peers(&self, charter: &CommitteeConfig) -> Result<Option<RemoteLog>> {
        let CommitteeSettings {
            members,
            own_slot: me,
            ca_file: authority,
            ..
        } = &self.roster;
        let others = (0..members.len()).filter(|seat| seat != me);
        let by_address = || relay::member_brokers(charter, others, authority.as_deref());
        let given = self
            .peers
            .as_ref()
            .map(|peers| peers.as_member(&charter.secret));
        given
            .or_else(|| (members.len() > 1).then(by_address))
            .transpose()
    }
}

fn as_member(error: Error) -> Error {
    match error.code() {
        ErrorCode::Damaged => error.with_help(region_lifecycle::RECOPY_HELP),
        _ => error,
    }
}

/// See [`RegionFile::is_open`].
fn is_open(region: &Region) -> bool {
    let decision = region.committee().as_ref().and_then(HistoryDecision::of);
    decision
        .is_some_and(|decision| region.active_slot().durable() > decision.new_incarnation().base)
}

/// Refuses a directory whose region is still needed, and is not the one that this member would join.
fn require_own(
    locator: Option<&RegionFile>,
    roster: &CommitteeSettings,
    venue: &CommitteeRegionFinder,
) -> Result<()> {
    let Some(locator) = locator.filter(|it| it.has_journal) else {
        return Ok(());
    };
    let name = &roster.members[roster.own_slot].name;
    if let Some(MemberIdentity {
        names, slot: seat, ..
    }) = locator
        .member
        .as_ref()
        .filter(|it| it.names[it.slot] != *name)
    {
        return Err(Error::invalid(format!(
            "this directory is that of the member {:?}, and not of {name:?}",
            names[*seat]
        ))
        .with_help("give each member a directory of its own"));
    }
    match locator
        .open_region()?
        .filter(|region| !region_lifecycle::is_disposable(region))
    {
        Some(region) if region.member().is_none() => Err(Error::invalid(format!(
            "a lone server has left entries in {:?} that may not be on disk",
            region.path()
        ))
        .with_help("serve this directory alone once more, and stop it cleanly")),
        Some(region) if !venue.has(region.path()) => {
            Err(region_lifecycle::committee_region_in_use(&region)
                .with_consequence("this member has a different member list or region.path"))
        }
        _ => Ok(()),
    }
}
