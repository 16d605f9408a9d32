//! Following the sequencer: telling a slow one from one that has stopped, died or frozen, and
//! finding the one that comes after it.

use std::time::Duration;

use embarcadero_io::net::WaitHandle;
use embarcadero_io::{Deadline, HEALTH_CHECK_INTERVAL};
use embarcadero_protocol::{ClientPolicy, Error, ErrorCode, RegionIdentity, Result};
use embarcadero_shm::{Doorbell, MemberSlotState, Region};

use super::LocalLog;
use crate::history::region_file::RegionFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerOutage {
    Stopped,
    Died,
    /// It holds its seat, but its heartbeat has stood still for this long.
    Frozen(Duration),
}

impl ServerOutage {
    fn of(region: &Region) -> Option<Self> {
        // The lock first: a clean stop writes its state before it lets go.
        let served = region.is_served();
        match region.active_slot().state() {
            MemberSlotState::Stopped => Some(Self::Stopped),
            _ => (!served).then_some(Self::Died),
        }
    }

    pub fn require_none(region: &Region) -> Result<()> {
        Self::of(region).map_or(Ok(()), |outage| Err(outage.error(region)))
    }

    pub fn error(self, region: &Region) -> Error {
        self.describe(region.member().is_some())
    }

    fn describe(self, is_committee: bool) -> Error {
        let (what, help) = match self {
            Self::Stopped => ("has stopped".into(), RESTART_HELP),
            Self::Died if is_committee => {
                ("has no member running on this host".into(), RESTART_HELP)
            }
            Self::Died => ("has died".into(), RESTART_HELP),
            Self::Frozen(time) if is_committee => (
                format!("has had no active member for {time:?}"),
                "see what its members have logged: one that has caught up must be running",
            ),
            Self::Frozen(time) => (
                format!("has shown no sign of life for {time:?}"),
                "its process is alive: see whether it is paused or has no CPU",
            ),
        };
        let who = if is_committee { "committee" } else { "server" };
        Error::new(ErrorCode::NoServer, format!("the {who} {what}")).with_help(help)
    }
}

const RESTART_HELP: &str = "start it with `embarcadero serve`";

/// What a client must do something about.
pub enum ServerEvent {
    /// The client's region has been given up, and the next server needs its memory. Of what the client
    /// has seen, the entries after `survivor` are gone; if that `is_exact`, all the others stand. Once
    /// there is a `next` region, this is told until the client [`follow`](Watch::follow)s.
    RegionReplaced {
        next: Option<Region>,
        survivor: u64,
        is_exact: bool,
    },
    /// The client gives up. If that `is_final`, nothing will be committed beyond what it can see.
    Failed { error: Error, is_final: bool },
}

pub struct ServerMonitor {
    log: LocalLog,
    identity: RegionIdentity,
    /// The first incarnation that is news.
    next_incarnation: u64,
    has_journal: bool,
    is_committee: bool,
    region: Option<Region>,
    heartbeat: u64,
    deadline: Deadline,
}

impl ServerMonitor {
    /// Watches for a server to start on a journal.
    pub fn without_region(log: &LocalLog, identity: RegionIdentity, timeout: Duration) -> Self {
        Self {
            log: log.clone(),
            identity,
            // Its server may be starting at this moment.
            next_incarnation: identity.incarnation,
            has_journal: true,
            is_committee: false,
            region: None,
            heartbeat: 0,
            deadline: Deadline::new(timeout, log.clock.now()),
        }
    }

    pub fn new(log: &LocalLog, region: &Region, timeout: Duration) -> Self {
        let mut watch = Self::without_region(log, region.identity(), timeout);
        watch.switch_region(region);
        watch
    }

    pub fn switch_region(&mut self, region: &Region) {
        let ClientPolicy {
            has_journal: journal,
            is_follower: is_copy,
            ..
        } = region.policy();
        self.identity = region.identity();
        self.has_journal = journal;
        self.is_committee = region.member().is_some();
        self.heartbeat = region.active_slot().heartbeat();
        self.deadline.renew();
        // A follower's regions have the incarnation of the log that it copies.
        self.next_incarnation = self.identity.incarnation + u64::from(!is_copy);
        self.region = Some(region.clone());
    }

    /// For a client that has failed, and checks no more.
    pub fn release_region(&mut self) {
        self.region = None;
    }

    pub fn log(&self) -> &LocalLog {
        &self.log
    }

    pub fn identity(&self) -> RegionIdentity {
        self.identity
    }

    /// Whether the region that the client is in has a server, which may be paused.
    pub fn is_served(&self) -> bool {
        self.region
            .as_ref()
            .is_some_and(|region| ServerOutage::of(region).is_none())
    }

    /// Waits for the sequencer to make progress.
    pub fn wait_handle(&self) -> WaitHandle {
        WaitHandle::Doorbell(
            self.region
                .as_ref()
                .map_or_else(Doorbell::private, Region::progress_doorbell),
        )
    }

    /// Cheap enough to call after every wake-up. The timeout runs only while the client `is_waiting`.
    pub fn check(&mut self, is_waiting: bool) -> Option<ServerEvent> {
        let now = self.log.clock.now();
        let elapsed = now.since(self.deadline.checked_at);
        let seat = self.region.as_ref().map(Region::active_slot);
        if elapsed < HEALTH_CHECK_INTERVAL
            && seat
                .as_ref()
                .is_none_or(|it| it.state() != MemberSlotState::Stopped)
        {
            return None;
        }
        if self
            .region
            .take_if(|region| region.identity() != self.identity)
            .is_some()
        {
            let error = Error::new(
                ErrorCode::Rewound,
                "the region's device has been formatted anew",
            );
            return Some(ServerEvent::Failed {
                error,
                is_final: false,
            });
        }
        let heartbeat = seat.map_or(self.heartbeat, |seat| seat.heartbeat());
        let is_silent = std::mem::replace(&mut self.heartbeat, heartbeat) == heartbeat;
        let is_overdue = self.deadline.has_expired(is_silent && is_waiting, now);
        match self
            .region
            .as_ref()
            .map_or(Some(ServerOutage::Stopped), ServerOutage::of)
        {
            None => is_overdue.then(|| {
                self.failed(ServerOutage::Frozen(self.deadline.timeout).describe(self.is_committee))
            }),
            Some(outage) if !self.has_journal => Some(ServerEvent::Failed {
                error: outage.describe(false),
                is_final: true,
            }),
            Some(ServerOutage::Stopped) if self.region.is_some() => {
                let survivor = self.region.take()?.active_slot().durable();
                Some(ServerEvent::RegionReplaced {
                    next: None,
                    survivor,
                    is_exact: true,
                })
            }
            Some(outage) if is_overdue => {
                let wait = format_args!("none has taken its place in {:?}", self.deadline.timeout);
                Some(self.failed(outage.describe(self.is_committee).with_consequence(wait)))
            }
            Some(_) => self.find_successor(),
        }
    }

    fn failed(&self, error: Error) -> ServerEvent {
        ServerEvent::Failed {
            error,
            is_final: self.region.is_none(),
        }
    }

    /// A server that adopts our region is not news: its heartbeat just goes on.
    fn find_successor(&mut self) -> Option<ServerEvent> {
        // What cannot be read in the middle of a start is read again at the next check.
        let locator = RegionFile::read(&*self.log.disk).ok()??;
        let identity = locator.identity();
        if identity.log != self.identity.log {
            return Some(self.failed(Error::new(
                ErrorCode::NoServer,
                "the directory holds another log now",
            )));
        }
        let is_ours = |it: &Region| it.identity() == identity && it.path() == locator.path;
        if identity.incarnation < self.next_incarnation || self.region.as_ref().is_some_and(is_ours)
        {
            return None;
        }
        let next = self.log.open_region(&locator).ok().flatten();
        // What a committee goes on from is not settled until its region is open.
        if next.is_none() && locator.member.is_some() {
            return None;
        }
        let (survivor, is_exact) = locator.surviving_entries(self.identity.incarnation);
        (self.region.take().is_some() || next.is_some()).then_some(ServerEvent::RegionReplaced {
            next,
            survivor,
            is_exact,
        })
    }
}
