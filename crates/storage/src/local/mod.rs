//! A log on this host: finding its region through its data directory.

pub mod admin_socket;
mod member_directory;
mod status;
pub mod watch;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::{CHECK_EVERY, Stopwatch};
use embarcadero_protocol::admin::{Call, Listing, Reply};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{Error, ErrorCode, Result, Tick};
use embarcadero_shm::fork::ForkSafeCache;
use embarcadero_shm::{Region, WeakRegion};

use self::admin_socket::Silence;
use crate::history::ancestry::KnownLineage;
use crate::history::locator::Locator;
use crate::journal::{Directory, Disk, Journal, Manifest};
use crate::local::member_directory::follow_if_member;
use crate::local::watch::Outage;
use crate::read::Nameplates;
use crate::read::offline::Folded;

pub use status::read_status;

/// How long a new client waits for a server that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a status waits for a heartbeat.
const PULSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Takes an admin call to the active member of a committee, which may be on another host. The client
/// crate supplies it, because that needs a connection to a broker.
pub type Relay = fn(&Local, &Call, Duration) -> Result<Reply>;

#[derive(Clone)]
pub struct Local {
    relay: Relay,
    pub disk: Arc<dyn Disk>,
    pub stopwatch: Stopwatch,
    /// How long a question about the streams waits for the server, before the journal is asked instead.
    patience: Duration,
    /// The region that was last found. Only publishers, readers and brokers keep it mapped.
    mapped: ForkSafeCache<WeakRegion>,
    /// Kept only while there is no server to ask about the streams.
    pub folded: ForkSafeCache<Option<Folded>>,
    pub nameplates: Nameplates,
    pub lineage: KnownLineage,
}

impl Local {
    pub fn attach(dir: &Path, relay: Relay) -> Result<Self> {
        let log = match Directory::open(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(no_server(dir));
            }
            opened => {
                let directory = opened.map_err(Error::file("open", dir))?;
                Self::new(follow_if_member(directory), Stopwatch::real(), relay)
            }
        };
        if log.locate()?.is_none() && Manifest::read(&*log.disk)?.is_none() {
            log.served_region()?;
        }
        Ok(log)
    }

    pub fn new(disk: Arc<dyn Disk>, stopwatch: Stopwatch, relay: Relay) -> Self {
        Self {
            relay,
            disk,
            stopwatch,
            patience: admin_socket::TIMEOUT,
            mapped: ForkSafeCache::default(),
            folded: ForkSafeCache::default(),
            nameplates: Nameplates::default(),
            lineage: KnownLineage::default(),
        }
    }

    /// The same log, for a client that waits this long for a sign of life.
    pub fn within(&self, timeout: Duration) -> Self {
        Self {
            patience: timeout.clamp(PULSE_TIMEOUT, admin_socket::TIMEOUT),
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
        Ok(read_status(&region))
    }

    pub fn call(&self, call: &Call) -> Result<Reply> {
        match call {
            Call::Status => Ok(Reply::Status(Box::new(self.status()?))),
            Call::Stream { name, actor } => self.look_up(call, |journal| {
                let actor = actor.as_deref();
                self.list_stored(journal, true, |all| all.rows_named(name, actor))?
                    .require(name, actor)
            }),
            Call::Streams { from, count, actor } => self.look_up(call, |journal| {
                self.list_stored(journal, actor.is_some(), |all| {
                    all.page(*from, *count, actor.as_deref())
                })
            }),
            _ => self.ask(call, admin_socket::TIMEOUT),
        }
    }

    fn ask(&self, call: &Call, timeout: Duration) -> Result<Reply> {
        let region = self.served_region()?;
        let is_for_this_server = region.member().is_none()
            || matches!(call, Call::Settings)
            || matches!(self.stopwatch, Stopwatch::Virtual(_));
        let reply = match is_for_this_server {
            true => self.ask_here(call, timeout),
            false => (self.relay)(self, call, timeout),
        };
        reply.inspect(|_| *self.folded.lock() = None)
    }

    /// Asks the server of this directory, whether or not it is the active one.
    pub fn ask_here(&self, call: &Call, timeout: Duration) -> Result<Reply> {
        admin_socket::exchange(self.disk.location(), call, timeout, || false)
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
                    if error.code() == ErrorCode::NoServer
                        && admin_socket::connect(dir).is_ok() =>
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

pub fn no_server(dir: &Path) -> Error {
    Error::new(ErrorCode::NoServer, format!("no server is serving {dir:?}"))
        .with_help(format!("start one with `embarcadero serve --dir {dir:?}`"))
}
