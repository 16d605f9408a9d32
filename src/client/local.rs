//! A log on this host: finding its region through its data directory.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_shm::fork::ForkSafeCache;
use embarcadero_shm::{Region, WeakRegion};

use super::admin::{self, Call, Listing, Reply, Silence};
use super::ancestry::KnownLineage;
use super::locator::Locator;
use super::member_directory::follow_if_member;
use super::offline::Folded;
use super::reader::Nameplates;
use super::watch::{CHECK_EVERY, Outage, Stopwatch};
use super::{Status, relay};
use crate::journal::{Directory, Disk, Journal, Manifest};
use crate::protocol::Tick;
use crate::sys;
use crate::{Error, ErrorCode, Result};

/// How long a new client waits for a server that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a status waits for a heartbeat.
const PULSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Local {
    pub disk: Arc<dyn Disk>,
    pub stopwatch: Stopwatch,
    /// How long a question about the streams waits for the server, before the journal is asked instead.
    patience: Duration,
    /// The region that was last found. Only publishers, readers and brokers keep it mapped.
    mapped: ForkSafeCache<WeakRegion>,
    /// Kept only while there is no server to ask about the streams.
    pub(super) folded: ForkSafeCache<Option<Folded>>,
    pub(super) nameplates: Nameplates,
    pub(super) lineage: KnownLineage,
}

impl Local {
    pub fn attach(dir: &Path) -> Result<Self> {
        let log = match Directory::open(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(no_server(dir));
            }
            opened => {
                let directory = opened.map_err(Error::file("open", dir))?;
                Self::new(follow_if_member(directory), Stopwatch::real())
            }
        };
        if log.locate()?.is_none() && Manifest::read(&*log.disk)?.is_none() {
            log.served_region()?;
        }
        Ok(log)
    }

    pub fn new(disk: Arc<dyn Disk>, stopwatch: Stopwatch) -> Self {
        Self {
            disk,
            stopwatch,
            patience: admin::TIMEOUT,
            mapped: ForkSafeCache::default(),
            folded: ForkSafeCache::default(),
            nameplates: Nameplates::default(),
            lineage: KnownLineage::default(),
        }
    }

    /// The same log, for a client that waits this long for a sign of life.
    pub fn within(&self, timeout: Duration) -> Self {
        Self {
            patience: timeout.clamp(PULSE_TIMEOUT, admin::TIMEOUT),
            ..self.clone()
        }
    }

    fn status(&self) -> Result<Status> {
        let region = self.served_region()?;
        let (heartbeat, since) = (region.seat().heartbeat(), Instant::now());
        while region.seat().heartbeat() == heartbeat {
            Outage::require_none(&region)?;
            if since.elapsed() > PULSE_TIMEOUT {
                return Err(Outage::Frozen(PULSE_TIMEOUT).error(&region));
            }
            region.work_bell().ring();
            std::thread::sleep(Tick::EPOCH);
        }
        Ok(Status::of(&region))
    }

    pub fn call(&self, call: &Call) -> Result<Reply> {
        match call {
            Call::Status => Ok(Reply::Status(Box::new(self.status()?))),
            Call::Stream { name, actor } => self.look_up(call, |journal| {
                let actor = actor.as_deref();
                self.list_stored(journal, true, |all| Listing::named(all, name, actor))?
                    .require(name, actor)
            }),
            Call::Streams { from, count, actor } => self.look_up(call, |journal| {
                self.list_stored(journal, actor.is_some(), |all| {
                    Listing::page(all, *from, *count, actor.as_deref())
                })
            }),
            _ => self.ask(call, admin::TIMEOUT),
        }
    }

    fn ask(&self, call: &Call, timeout: Duration) -> Result<Reply> {
        let region = self.served_region()?;
        let is_for_this_server = region.member().is_none()
            || matches!(call, Call::Settings)
            || matches!(self.stopwatch, Stopwatch::Virtual(_));
        let reply = match is_for_this_server {
            true => self.ask_here(call, timeout),
            false => relay::to_active(self, call, timeout),
        };
        reply.inspect(|_| *self.folded.lock() = None)
    }

    /// Asks the server of this directory, whether or not it is the active one.
    pub fn ask_here(&self, call: &Call, timeout: Duration) -> Result<Reply> {
        admin::exchange(self.disk.location(), call, timeout, || false)
            .map_err(Silence::into_error)?
            .into_result()
    }

    /// What a reader asks is answered without a server too, if there is a journal.
    fn look_up(
        &self,
        call: &Call,
        alone: impl FnOnce(&Journal) -> Result<Listing>,
    ) -> Result<Reply> {
        match self.ask(call, self.patience) {
            Err(outage) if outage.code() == ErrorCode::NoServer => {
                alone(&Journal::open(&self.disk)?.ok_or(outage)?).map(Reply::Streams)
            }
            reply => reply,
        }
    }

    /// Spares later clients a mapping of their own, while this one lasts.
    pub fn remember(&self, region: &Region) {
        *self.mapped.lock() = region.downgrade();
    }

    /// The log's region, if it has one. Its server may have died.
    pub fn locate(&self) -> Result<Option<Region>> {
        Locator::read(&*self.disk)?.map_or(Ok(None), |locator| self.open_region(&locator))
    }

    /// The locator's region, if clients may enter it.
    pub fn open_region(&self, locator: &Locator) -> Result<Option<Region>> {
        let region = self
            .map_region(locator)?
            .filter(|region| locator.is_open(region));
        if region.is_some() {
            self.lineage.learn(locator.identity().log, &locator.lineage);
        }
        Ok(region)
    }

    pub fn map_region(&self, locator: &Locator) -> Result<Option<Region>> {
        let mapped = self.mapped.lock().upgrade();
        let is_named =
            |it: &Region| it.identity() == locator.identity() && it.path() == locator.path;
        match mapped.filter(|it| is_named(it) && it.seat().term() > 0) {
            None => Ok(locator.open()?.inspect(|region| self.remember(region))),
            found => Ok(found),
        }
    }

    pub fn region(&self) -> Result<Region> {
        self.locate()?
            .ok_or_else(|| no_server(self.disk.location()))
    }

    /// A server listens before it recovers the log, so one that is starting can be waited for.
    pub fn served_region(&self) -> Result<Region> {
        let (dir, since) = (self.disk.location(), Instant::now());
        loop {
            match self
                .region()
                .and_then(|region| Outage::require_none(&region).map(|()| region))
            {
                Err(error)
                    if error.code() == ErrorCode::NoServer && admin::connect(dir).is_ok() =>
                {
                    if since.elapsed() > START_TIMEOUT {
                        let why = format!(
                            "the server of {dir:?} is still starting, waits for its committee, or has had its region deleted"
                        );
                        return Err(Error::new(ErrorCode::NoServer, why)
                            .with_help("see what it has logged"));
                    }
                    std::thread::sleep(CHECK_EVERY);
                }
                found => return found,
            }
        }
    }
}

/// Whom this process acts for, on the log's own host.
pub fn actor() -> String {
    // Stored clients and grants depend on this limit, so it does not follow that of an actor.
    const LONGEST_LOGIN: usize = 35;
    let by_name = Some(sys::login())
        .filter(|it| it.len() <= LONGEST_LOGIN)
        .map(|it| format!("user:{it}"));
    by_name.unwrap_or_else(|| format!("user:{}", nix::unistd::geteuid()))
}

pub fn no_server(dir: &Path) -> Error {
    Error::new(ErrorCode::NoServer, format!("no server is serving {dir:?}"))
        .with_help(format!("start one with `embarcadero serve --dir {dir:?}`"))
}
