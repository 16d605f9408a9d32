//! The servers of one log, their hosts, and the regions that they have had. The deployment shows
//! the oracle each entry as it is committed.

use embarcadero::{Log, Settings};
use embarcadero_protocol::ClockReading;
use embarcadero_server::ServerWithoutThreads;
use embarcadero_shm::Region;
use embarcadero_shm::committee::MemberReadinessPhase;
use embarcadero_shm::incoherent_hosts::IncoherentCacheSimulation;
use embarcadero_storage::history::committee_messages::ColdStartDecision;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use fastrand::Rng;
use tempfile::TempDir;

use crate::EventCounts;
use crate::oracle::LogOracle;
use crate::server::{CHOICES, SettingChoices, SimulatedServer, choose};

pub const MEMBERS: usize = 3;
pub const NAMES: [&str; MEMBERS] = ["a", "b", "c"];
pub const COMMITTEE_CHOICES: SettingChoices = &[
    ("committee.members", &["a=a:1,b=b:1,c=c:1"]),
    ("committee.copies", &["2", "2", "2", "1", "3"]),
    ("committee.dead_after", &["20ms", "100ms"]),
    ("committee.range", &["300"]),
    ("committee.rotate", &["false", "true"]),
    ("region.lanes", &["27"]),
    ("region.size", &["3800KiB"]),
];

/// The kind of deployment that a seed runs on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeploymentKind {
    Lone,
    /// Three members on one host.
    Committee,
    /// Three members on hosts whose caches are not coherent, with this `region.coherence`.
    IncoherentHosts(&'static str),
}

pub struct SimulatedDeployment {
    /// Server `n` runs on host `n`. The oracle runs on host `MEMBERS`.
    pub servers: Vec<SimulatedServer>,
    pub settings: Settings,
    /// The last region that clients could enter, as the oracle's host sees it.
    region: Option<Region>,
    /// Later regions, which the committee has yet to open to clients.
    unopened: Vec<Region>,
    may_have_lost_entries: bool,
    /// The member that is left out of the next cold start.
    excluded_member: Option<usize>,
    /// At most one journal may be lost, since two losses could take every copy of a durable entry.
    has_lost_a_journal: bool,
    memory: TempDir,
    hosts: Option<IncoherentCacheSimulation>,
}

impl SimulatedDeployment {
    pub fn new(kind: DeploymentKind, peers: &Log, random: &mut Rng) -> Self {
        let memory = TempDir::new_in("/dev/shm").unwrap();
        let mut settings = Settings::default()
            .with("region.path", memory.path().to_str().unwrap())
            .unwrap();
        settings = choose(settings, CHOICES, random);
        let mut hosts = None;
        if let DeploymentKind::IncoherentHosts(coherence) = kind {
            settings = settings.with("region.coherence", coherence).unwrap();
            hosts = IncoherentCacheSimulation::simulate();
        }
        let servers = match kind {
            DeploymentKind::Lone => vec![SimulatedServer::new(settings.clone(), None, random)],
            _ => {
                settings = choose(settings, COMMITTEE_CHOICES, random);
                let member = |name| settings.clone().with("committee.member", name).unwrap();
                NAMES
                    .map(|name| SimulatedServer::new(member(name), Some(peers.clone()), random))
                    .into()
            }
        };

        Self {
            servers,
            settings,
            region: None,
            unopened: Vec::new(),
            may_have_lost_entries: false,
            excluded_member: None,
            has_lost_a_journal: false,
            memory,
            hosts,
        }
    }

    pub fn is_committee(&self) -> bool {
        self.servers.len() > 1
    }

    /// The value of a setting, without its quotes.
    pub fn setting(&self, key: &str) -> String {
        let settings = self.settings.to_string();
        let line = settings
            .lines()
            .find(|line| line.split(' ').next() == Some(key))
            .unwrap();
        line.split(' ').nth(2).unwrap().replace('"', "")
    }

    /// Makes the calling thread act as this host from now on.
    pub fn enter(&self, host: usize) {
        if let Some(hosts) = &self.hosts {
            hosts.enter(host);
        }
    }

    /// Evicts random lines from a random host's cache.
    pub fn evict(&self, random: &mut Rng) {
        if let Some(hosts) = &self.hosts {
            let count = if random.u16(..200) == 0 { 20_000 } else { 8 };
            hosts.evict(random.usize(..=MEMBERS), count, |lines| {
                random.usize(..lines)
            });
        }
    }

    /// True if a host's server runs in the region that clients can enter.
    pub fn is_serving(&self, host: usize) -> bool {
        self.enter(host);
        let own = self.servers[host]
            .running
            .as_ref()
            .map(|it| it.region().identity());
        self.enter(MEMBERS);
        own.is_some() && own == self.region.as_ref().map(Region::identity)
    }

    /// The host of the active server, that server, and the last entry in its journal.
    pub fn active(&self) -> Option<(usize, &ServerWithoutThreads, u64)> {
        self.enter(MEMBERS);
        let region = self.region.as_ref()?;
        let slot = region.active_slot();
        let synced = region
            .committee()
            .map_or(u64::MAX, |it| it.members[slot.index()].synced());
        let server = self.servers[slot.index()]
            .running
            .as_ref()
            .filter(|it| it.has_sequencer())?;
        self.is_serving(slot.index())
            .then_some((slot.index(), server, synced))
    }

    /// True if every member runs, could take over, and has the entries up to `end`.
    pub fn all_members_ready(&self, end: u64) -> bool {
        let is_ready = |it: &embarcadero_shm::committee::CommitteeMemberView| {
            it.status().phase >= MemberReadinessPhase::Ready && it.synced() >= end
        };
        (0..self.servers.len()).all(|host| self.is_serving(host))
            && self
                .region
                .as_ref()
                .and_then(Region::committee)
                .is_none_or(|it| it.members.iter().all(is_ready))
    }

    /// Starts a server, or advances a start that is under way.
    pub fn start(
        &mut self,
        host: usize,
        crash_after: u32,
        now: ClockReading,
        oracle: &mut LogOracle,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        if self.excluded_member == Some(host) {
            return;
        }
        self.enter(host);
        let server = &mut self.servers[host];
        let without = self.excluded_member.map_or("", |it| NAMES[it]);
        if !server.is_joining() {
            server.settings = server
                .settings
                .clone()
                .with("committee.without", without)
                .unwrap();
        }
        server.start(crash_after, now, random, events);
        let started = server.running.as_ref().map(|it| it.region().clone());
        if self.is_committee() {
            self.enter(MEMBERS);
            let seen = started.map(|region| Region::open(region.path()).unwrap());
            // An incarnation that only a wiped member has accepted is given out again.
            let is_new = |it: &Region| {
                self.region
                    .iter()
                    .chain(&self.unopened)
                    .all(|known| known.identity() != it.identity() || !known.is_in_place())
            };
            let seen = seen.filter(is_new);
            self.unopened.extend(seen);
        } else {
            self.follow_lone(started, oracle, events);
        }
        self.observe(oracle, events);
    }

    fn follow_lone(
        &mut self,
        started: Option<Region>,
        oracle: &mut LogOracle,
        events: &mut EventCounts,
    ) {
        self.observe(oracle, events);
        // Clients learn that their region is closed even from a start that then fails.
        let survivor =
            |region: &Region| survivor_of(&self.servers[0].disk, region.identity().incarnation);
        if let Some(base) = self.region.as_ref().and_then(survivor) {
            events.add(
                "entries lost with a region",
                oracle.end().saturating_sub(base),
            );
            oracle.cut(base, std::mem::take(&mut self.may_have_lost_entries));
            self.region = None;
        }
        let Some(region) = started else { return };
        if self
            .region
            .replace(region.clone())
            .is_some_and(|it| it.identity() == region.identity())
        {
            events.count("regions adopted");
        } else {
            oracle.cut(region.active_slot().durable(), false);
            self.may_have_lost_entries = false;
        }
    }

    /// Shows the oracle the entries committed since the last call.
    pub fn observe(&mut self, oracle: &mut LogOracle, events: &mut EventCounts) {
        self.enter(MEMBERS);
        if let Some(region) = &self.region {
            oracle.observe(region);
        }
        let Some(newest) = self.unopened.last() else {
            return;
        };
        let decision = ColdStartDecision::of(&newest.committee().unwrap())
            .expect("G1: a member has joined no decision");
        if newest.active_slot().durable() <= decision.new_incarnation().base {
            return;
        }
        // The log may go through regions that were lost before they opened.
        for region in std::mem::take(&mut self.unopened) {
            let own = decision
                .history
                .iter()
                .find(|it| it.incarnation == region.identity().incarnation);
            if let Some(base) = own
                .map(|start| start.base)
                .filter(|_| region.active_slot().term() > 0)
            {
                events.add(
                    "entries lost with a region",
                    oracle.end().saturating_sub(base),
                );
                oracle.cut(base, self.may_have_lost_entries);
                oracle.observe(self.region.insert(region));
            }
        }
        match self.excluded_member.take() {
            Some(_) => events.count("cold starts without a member"),
            None => events.count("cold starts"),
        }
        self.may_have_lost_entries = false;
    }

    pub fn has_no_region(&self) -> bool {
        std::fs::read_dir(&self.memory).unwrap().next().is_none()
    }

    /// Calls `act` on a server, as that server's host.
    pub fn on<T>(&mut self, host: usize, act: impl FnOnce(&mut SimulatedServer) -> T) -> T {
        self.enter(host);
        act(&mut self.servers[host])
    }

    /// Kills every server and unlinks the region. Clients that have the region mapped can still
    /// read it.
    pub fn lose_region(&mut self) {
        for host in 0..self.servers.len() {
            self.on(host, SimulatedServer::kill);
        }
        for it in std::fs::read_dir(&self.memory).unwrap() {
            std::fs::remove_file(it.unwrap().path()).unwrap();
        }
        self.may_have_lost_entries = true;
    }

    /// Discards a host's caches and unsynced disk writes. The host's processes must be dead
    /// already.
    pub fn cut_power(&mut self, host: usize, random: &mut Rng) {
        if let Some(hosts) = &self.hosts {
            hosts.crash(host, || random.bool());
        }
        self.servers[host].disk.state().cut_power();
    }

    /// Returns true, at most once, if a member may lose its journal now, either for good or for the
    /// next region.
    pub fn try_spend_journal_loss(&mut self) -> bool {
        let may = self.setting("committee.copies") == "2" && self.region.is_some();
        self.may_have_lost_entries |= may && !self.has_lost_a_journal;
        may && !std::mem::replace(&mut self.has_lost_a_journal, true)
    }

    /// Loses the region, and keeps a member away until the others have opened the next.
    pub fn go_on_without(&mut self, host: usize) {
        self.lose_region();
        self.excluded_member = Some(host);
    }
}

impl std::fmt::Display for SimulatedDeployment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.enter(MEMBERS);
        writeln!(
            f,
            "copies: {}; without: {:?}",
            self.setting("committee.copies"),
            self.excluded_member
        )?;
        for region in self.region.iter().chain(&self.unopened) {
            for (slot, member) in region
                .committee()
                .iter()
                .flat_map(|it| it.members.iter().enumerate())
            {
                let view = region.member_slot(slot);
                let server = &self.servers[slot];
                let state = (server.is_joining(), server.running.is_some());
                let marks = [
                    view.term(),
                    member.claim(),
                    view.committed(),
                    view.durable(),
                    member.synced(),
                ];
                writeln!(
                    f,
                    "{slot}: joining, running: {state:?}; term, claim, committed, durable, synced: {marks:?}; {:?}",
                    member.status()
                )?;
            }
        }
        Ok(())
    }
}

/// The last entry of an incarnation that has survived, as clients are told once its region is
/// closed.
pub fn survivor_of(disk: &dyn embarcadero_storage::journal::Disk, incarnation: u64) -> Option<u64> {
    let region_file = RegionLocatorFile::read(disk).ok()??;
    (region_file.identity().incarnation > incarnation)
        .then(|| region_file.surviving_entries(incarnation).through)
}
