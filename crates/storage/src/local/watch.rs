//! Following the sequencer: telling a slow one from one that has stopped, died or frozen, and
//! finding the one that comes after it.

use std::time::Duration;

use embarcadero_io::net::Vigil;
use embarcadero_io::{CHECK_EVERY, Patience};
use embarcadero_protocol::{Error, ErrorCode, Identity, Policy, Result};
use embarcadero_shm::{Bell, Region, SeatState};

use super::Local;
use crate::history::locator::Locator;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    Stopped,
    Died,
    /// It holds its seat, but its heartbeat has stood still for this long.
    Frozen(Duration),
}

impl Outage {
    fn of(region: &Region) -> Option<Self> {
        // The lock first: a clean stop writes its state before it lets go.
        let served = region.is_served();
        match region.seat().state() {
            SeatState::Stopped => Some(Self::Stopped),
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
            Self::Stopped => ("has stopped".into(), RESTART),
            Self::Died if is_committee => ("has no member running on this host".into(), RESTART),
            Self::Died => ("has died".into(), RESTART),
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

const RESTART: &str = "start it with `embarcadero serve`";

/// What a client must do something about.
pub enum News {
    /// The client's region has been given up, and the next server needs its memory. Of what the client
    /// has seen, the entries after `survivor` are gone; if that `is_exact`, all the others stand. Once
    /// there is a `next` region, this is told until the client [`follow`](Watch::follow)s.
    Moved {
        next: Option<Region>,
        survivor: u64,
        is_exact: bool,
    },
    /// The client gives up. If that `is_final`, nothing will be committed beyond what it can see.
    Failed { error: Error, is_final: bool },
}

pub struct Watch {
    log: Local,
    identity: Identity,
    /// The first incarnation that is news.
    awaited: u64,
    journal: bool,
    is_committee: bool,
    region: Option<Region>,
    heartbeat: u64,
    patience: Patience,
}

impl Watch {
    /// Watches for a server to start on a journal.
    pub fn without_region(log: &Local, identity: Identity, timeout: Duration) -> Self {
        Self {
            log: log.clone(),
            identity,
            // Its server may be starting at this moment.
            awaited: identity.incarnation,
            journal: true,
            is_committee: false,
            region: None,
            heartbeat: 0,
            patience: Patience::new(timeout, log.stopwatch.now()),
        }
    }

    pub fn new(log: &Local, region: &Region, timeout: Duration) -> Self {
        let mut watch = Self::without_region(log, region.identity(), timeout);
        watch.follow(region);
        watch
    }

    pub fn follow(&mut self, region: &Region) {
        let Policy {
            journal, is_copy, ..
        } = region.policy();
        (self.identity, self.journal) = (region.identity(), journal);
        self.is_committee = region.member().is_some();
        self.heartbeat = region.seat().heartbeat();
        self.patience.renew();
        // A follower's regions have the incarnation of the log that it copies.
        self.awaited = self.identity.incarnation + u64::from(!is_copy);
        self.region = Some(region.clone());
    }

    /// For a client that has failed, and checks no more.
    pub fn let_go(&mut self) {
        self.region = None;
    }

    pub fn log(&self) -> &Local {
        &self.log
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Whether the region that the client is in has a server, which may be paused.
    pub fn is_served(&self) -> bool {
        self.region
            .as_ref()
            .is_some_and(|region| Outage::of(region).is_none())
    }

    /// Waits for the sequencer to make progress.
    pub fn vigil(&self) -> Vigil {
        Vigil::Bell(
            self.region
                .as_ref()
                .map_or_else(Bell::private, Region::progress_bell),
        )
    }

    /// Cheap enough to call after every wake-up. The timeout runs only while the client `is_waiting`.
    pub fn check(&mut self, is_waiting: bool) -> Option<News> {
        let now = self.log.stopwatch.now();
        let (elapsed, seat) = (
            now.since(self.patience.checked_at),
            self.region.as_ref().map(Region::seat),
        );
        if elapsed < CHECK_EVERY
            && seat
                .as_ref()
                .is_none_or(|it| it.state() != SeatState::Stopped)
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
            return Some(News::Failed {
                error,
                is_final: false,
            });
        }
        let heartbeat = seat.map_or(self.heartbeat, |seat| seat.heartbeat());
        let is_silent = std::mem::replace(&mut self.heartbeat, heartbeat) == heartbeat;
        let is_overdue = self.patience.is_over(is_silent && is_waiting, now);
        match self
            .region
            .as_ref()
            .map_or(Some(Outage::Stopped), Outage::of)
        {
            None => is_overdue.then(|| {
                self.failed(Outage::Frozen(self.patience.timeout).describe(self.is_committee))
            }),
            Some(outage) if !self.journal => Some(News::Failed {
                error: outage.describe(false),
                is_final: true,
            }),
            Some(Outage::Stopped) if self.region.is_some() => {
                let survivor = self.region.take()?.seat().durable();
                Some(News::Moved {
                    next: None,
                    survivor,
                    is_exact: true,
                })
            }
            Some(outage) if is_overdue => {
                let wait = format_args!("none has taken its place in {:?}", self.patience.timeout);
                Some(self.failed(outage.describe(self.is_committee).and_so(wait)))
            }
            Some(_) => self.successor(),
        }
    }

    fn failed(&self, error: Error) -> News {
        News::Failed {
            error,
            is_final: self.region.is_none(),
        }
    }

    /// A server that adopts our region is not news: its heartbeat just goes on.
    fn successor(&mut self) -> Option<News> {
        // What cannot be read in the middle of a start is read again at the next check.
        let locator = Locator::read(&*self.log.disk).ok()??;
        let identity = locator.identity();
        if identity.log != self.identity.log {
            return Some(self.failed(Error::new(
                ErrorCode::NoServer,
                "the directory holds another log now",
            )));
        }
        let is_ours = |it: &Region| it.identity() == identity && it.path() == locator.path;
        if identity.incarnation < self.awaited || self.region.as_ref().is_some_and(is_ours) {
            return None;
        }
        let next = self.log.open_region(&locator).ok().flatten();
        // What a committee goes on from is not settled until its region is open.
        if next.is_none() && locator.seating.is_some() {
            return None;
        }
        let (survivor, is_exact) = locator.survivor_of(self.identity.incarnation);
        (self.region.take().is_some() || next.is_some()).then_some(News::Moved {
            next,
            survivor,
            is_exact,
        })
    }
}
