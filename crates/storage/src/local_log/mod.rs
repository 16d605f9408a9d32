//! A log on this host: finding its region through its data directory.

pub mod admin_socket;
mod member_directory;
pub mod server_monitor;
mod status;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, MonotonicClock};
use embarcadero_protocol::admin::{AdminCall, AdminReply, StreamListing};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::fork::ForkSafeCache;
use embarcadero_shm::{Region, WeakRegion};

use self::admin_socket::AdminCallFailure;
use crate::history::inherited_entries::IncarnationHistoryCache;
use crate::history::region_file::RegionFile;
use crate::journal::{Directory, Disk, Journal, Manifest};
use crate::local_log::member_directory::follow_if_member;
use crate::local_log::server_monitor::ServerOutage;
use crate::read::SharedStreamMeta;
use crate::read::offline::ReplayedStreams;

pub use status::read_status;

/// How long a new client waits for a server that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a status waits for a heartbeat.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// Takes an admin call to the active member of a committee, which may be on another host. The client
/// crate supplies it, because that needs a connection to a broker.
pub type Relay = fn(&LocalLog, &AdminCall, Duration) -> Result<AdminReply>;

#[derive(Clone)]
pub struct LocalLog {
    relay: Relay,
    pub disk: Arc<dyn Disk>,
    pub clock: MonotonicClock,
    /// How long a question about the streams waits for the server, before the journal is asked instead.
    lookup_timeout: Duration,
    /// The region that was last found. Only publishers, readers and brokers keep it mapped.
    last_region: ForkSafeCache<WeakRegion>,
    /// Kept only while there is no server to ask about the streams.
    pub replayed_streams: ForkSafeCache<Option<ReplayedStreams>>,
    pub stream_meta: SharedStreamMeta,
    pub known_history: IncarnationHistoryCache,
}

impl LocalLog {
    pub fn attach(dir: &Path, relay: Relay) -> Result<Self> {
        let log = match Directory::open(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(no_server(dir));
            }
            opened => {
                let directory = opened.map_err(Error::file("open", dir))?;
                Self::new(follow_if_member(directory), MonotonicClock::real(), relay)
            }
        };
        if log.find_region()?.is_none() && Manifest::read(&*log.disk)?.is_none() {
            log.served_region()?;
        }
        Ok(log)
    }

    pub fn new(disk: Arc<dyn Disk>, stopwatch: MonotonicClock, relay: Relay) -> Self {
        Self {
            relay,
            disk,
            clock: stopwatch,
            lookup_timeout: admin_socket::ADMIN_TIMEOUT,
            last_region: ForkSafeCache::default(),
            replayed_streams: ForkSafeCache::default(),
            stream_meta: SharedStreamMeta::default(),
            known_history: IncarnationHistoryCache::default(),
        }
    }

    /// The same log, for a client that waits this long for a sign of life.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            lookup_timeout: timeout.clamp(HEARTBEAT_TIMEOUT, admin_socket::ADMIN_TIMEOUT),
            ..self.clone()
        }
    }

    fn status(&self) -> Result<Status> {
        let region = self.served_region()?;
        let heartbeat = region.active_slot().heartbeat();
        let since = Instant::now();
        while region.active_slot().heartbeat() == heartbeat {
            ServerOutage::require_none(&region)?;
            if since.elapsed() > HEARTBEAT_TIMEOUT {
                return Err(ServerOutage::Frozen(HEARTBEAT_TIMEOUT).error(&region));
            }
            region.work_doorbell().ring();
            std::thread::sleep(MonotonicTime::EPOCH);
        }
        Ok(read_status(&region))
    }

    pub fn call(&self, call: &AdminCall) -> Result<AdminReply> {
        match call {
            AdminCall::Status => Ok(AdminReply::Status(Box::new(self.status()?))),
            AdminCall::Stream { name, actor } => self.look_up_streams(call, |journal| {
                let actor = actor.as_deref();
                self.list_stored(journal, true, |all| all.rows_named(name, actor))?
                    .require_access(name, actor)
            }),
            AdminCall::Streams { from, count, actor } => self.look_up_streams(call, |journal| {
                self.list_stored(journal, actor.is_some(), |all| {
                    all.page(*from, *count, actor.as_deref())
                })
            }),
            _ => self.call_active_server(call, admin_socket::ADMIN_TIMEOUT),
        }
    }

    fn call_active_server(&self, call: &AdminCall, timeout: Duration) -> Result<AdminReply> {
        let region = self.served_region()?;
        let is_for_this_server = region.member().is_none()
            || matches!(call, AdminCall::Settings)
            || matches!(self.clock, MonotonicClock::Virtual(_));
        let reply = if is_for_this_server {
            self.call_own_server(call, timeout)
        } else {
            (self.relay)(self, call, timeout)
        };
        reply.inspect(|_| *self.replayed_streams.lock() = None)
    }

    /// Asks the server of this directory, whether or not it is the active one.
    pub fn call_own_server(&self, call: &AdminCall, timeout: Duration) -> Result<AdminReply> {
        admin_socket::exchange(self.disk.location(), call, timeout, || false)
            .map_err(AdminCallFailure::into_error)?
            .into_result()
    }

    /// What a reader asks is answered without a server too, if there is a journal.
    fn look_up_streams(
        &self,
        call: &AdminCall,
        alone: impl FnOnce(&Journal) -> Result<StreamListing>,
    ) -> Result<AdminReply> {
        match self.call_active_server(call, self.lookup_timeout) {
            Err(outage) if outage.code() == ErrorCode::NoServer => {
                alone(&Journal::open(&self.disk)?.ok_or(outage)?).map(AdminReply::Streams)
            }
            reply => reply,
        }
    }

    /// Spares later clients a mapping of their own, while this one lasts.
    pub fn cache_region(&self, region: &Region) {
        *self.last_region.lock() = region.downgrade();
    }

    /// The log's region, if it has one. Its server may have died.
    pub fn find_region(&self) -> Result<Option<Region>> {
        RegionFile::read(&*self.disk)?.map_or(Ok(None), |locator| self.open_region(&locator))
    }

    /// The locator's region, if clients may enter it.
    pub fn open_region(&self, locator: &RegionFile) -> Result<Option<Region>> {
        let region = self
            .map_region(locator)?
            .filter(|region| locator.admits_clients(region));
        if region.is_some() {
            self.known_history
                .learn(locator.identity().log, &locator.history);
        }
        Ok(region)
    }

    pub fn map_region(&self, locator: &RegionFile) -> Result<Option<Region>> {
        let mapped = self.last_region.lock().upgrade();
        let is_named =
            |it: &Region| it.identity() == locator.identity() && it.path() == locator.path;
        match mapped.filter(|it| is_named(it) && it.active_slot().term() > 0) {
            None => Ok(locator
                .open_region()?
                .inspect(|region| self.cache_region(region))),
            found => Ok(found),
        }
    }

    pub fn region(&self) -> Result<Region> {
        self.find_region()?
            .ok_or_else(|| no_server(self.disk.location()))
    }

    /// A server listens before it recovers the log, so one that is starting can be waited for.
    pub fn served_region(&self) -> Result<Region> {
        let dir = self.disk.location();
        let since = Instant::now();
        loop {
            match self
                .region()
                .and_then(|region| ServerOutage::require_none(&region).map(|()| region))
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
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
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
