//! A handle on one log, from which publishers and readers are made.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_shm::{Region, WeakRegion};

use super::admin::{self, Action, Call, Reply};
use super::locator::Locator;
use super::watch::{CHECK_EVERY, Outage, Stopwatch};
use super::{ClientInfo, CursorInfo, PublisherBuilder, ReaderBuilder, Status};
use crate::journal::{Directory, Disk, Manifest};
use crate::protocol::{Policy, Tick};
use crate::sys::Shared;
use crate::{Error, ErrorCode, Result};

/// How long a new client waits for a server that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long [`Log::status`] waits for a heartbeat.
const PULSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A log on this host, reached through shared memory. It stays good across restarts of the server.
/// Clones are cheap.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let _server = embarcadero::Sequencer::start(&dir, &settings)?;
/// let log = embarcadero::Log::attach(&dir)?;
/// let mut publisher = log.publisher().client("gateway-1").open()?;
/// publisher.send(b"buy 100 ACME")?;
/// publisher.flush()?;
/// for record in log.reader().from(1).open()? {
///     assert_eq!(record?.data, b"buy 100 ACME");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Log {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) stopwatch: Stopwatch,
    /// The region that was last found. Only publishers and readers keep it mapped.
    mapped: Shared<WeakRegion>,
}

impl Log {
    /// Attaches to the log whose data directory this is. It can be read while no server runs.
    pub fn attach(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let log = match Directory::open(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(no_server(dir));
            }
            opened => {
                Self::on(Arc::new(opened.map_err(Error::file("open", dir))?), Stopwatch::real())
            }
        };
        if log.locate()?.is_none() && Manifest::read(&*log.disk)?.is_none() {
            log.served_region()?;
        }
        Ok(log)
    }

    /// A log on any disk and any clock, for the simulator.
    #[doc(hidden)]
    pub fn on(disk: Arc<dyn Disk>, stopwatch: Stopwatch) -> Self {
        Self { disk, stopwatch, mapped: Shared::new(WeakRegion::default()) }
    }

    /// Begins to describe a publisher.
    pub fn publisher(&self) -> PublisherBuilder {
        PublisherBuilder::new(self)
    }

    /// Begins to describe a reader.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self)
    }

    /// The log's state. It fails unless a sequencer is serving, and shows so with a heartbeat.
    pub fn status(&self) -> Result<Status> {
        let region = self.served_region()?;
        let (seat, since) = (region.seat(), Instant::now());
        let heartbeat = seat.heartbeat();
        while seat.heartbeat() == heartbeat {
            Outage::require_none(&region)?;
            if since.elapsed() > PULSE_TIMEOUT {
                return Err(Outage::Frozen(PULSE_TIMEOUT).error());
            }
            region.work_bell().ring();
            std::thread::sleep(Tick::EPOCH);
        }
        Ok(Status::of(&region))
    }

    /// Every named client, by name.
    pub fn clients(&self) -> Result<Vec<ClientInfo>> {
        self.ask_about_clients(&Call::List)
    }

    /// One named client. Names belong to actors, so `actor` is needed if several have used this one.
    pub fn client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(Action::Show, name, actor)
    }

    /// Declares an Order 4 client's current gap lost now. Returns the client as it was before.
    pub fn skip_gap(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(Action::Skip, name, actor)
    }

    /// Forgets a client, ending its session and any ban. Returns the client as it was before.
    pub fn delete_client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(Action::Delete, name, actor)
    }

    fn act_on_client(&self, action: Action, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        let call = Call::Client { action, name: name.into(), actor: actor.map(Into::into) };
        self.ask_about_clients(&call)?.pop().ok_or_else(unexpected_reply)
    }

    fn ask_about_clients(&self, call: &Call) -> Result<Vec<ClientInfo>> {
        match self.call(call)? {
            Reply::Clients(clients) => Ok(clients),
            _ => Err(unexpected_reply()),
        }
    }

    /// Every named cursor, by name.
    pub fn cursors(&self) -> Result<Vec<CursorInfo>> {
        self.ask_about_cursors(&Call::Cursors)
    }

    /// Creates or moves a cursor, durably. A reader that uses it starts after the record `position`.
    pub fn set_cursor(&self, name: &str, position: u64) -> Result<()> {
        self.call(&Call::SetCursor { name: name.into(), position, seen_in: None }).map(drop)
    }

    /// Forgets a cursor.
    pub fn delete_cursor(&self, name: &str) -> Result<()> {
        self.call(&Call::DeleteCursor { name: name.into() }).map(drop)
    }

    pub(super) fn ask_about_cursors(&self, call: &Call) -> Result<Vec<CursorInfo>> {
        match self.call(call)? {
            Reply::Cursors(cursors) => Ok(cursors),
            _ => Err(unexpected_reply()),
        }
    }

    /// The server's settings, as TOML.
    pub(crate) fn settings(&self) -> Result<String> {
        match self.call(&Call::Settings)? {
            Reply::Settings(settings) => Ok(settings),
            _ => Err(unexpected_reply()),
        }
    }

    pub(super) fn call(&self, call: &Call) -> Result<Reply> {
        self.served_region()?;
        admin::call(self.disk.location(), call)
    }

    /// Spares later clients a mapping of their own, while this one lasts.
    pub(crate) fn remember(&self, region: &Region) {
        *self.mapped.lock() = region.downgrade();
    }

    /// The log's region, if it has one. Its server may have died.
    pub(crate) fn locate(&self) -> Result<Option<Region>> {
        Locator::read(&*self.disk)?.map_or(Ok(None), |locator| self.open_region(&locator))
    }

    pub(super) fn open_region(&self, locator: &Locator) -> Result<Option<Region>> {
        let mapped = self.mapped.lock().upgrade();
        match mapped.filter(|it| it.identity() == locator.identity()) {
            None => Ok(locator.open()?.inspect(|region| self.remember(region))),
            found => Ok(found),
        }
    }

    pub(crate) fn region(&self) -> Result<Region> {
        self.locate()?.ok_or_else(|| no_server(self.disk.location()))
    }

    /// A server listens before it recovers the log, so one that is starting can be waited for.
    pub(crate) fn served_region(&self) -> Result<Region> {
        let (dir, since) = (self.disk.location(), Instant::now());
        loop {
            match self.region().and_then(|region| Outage::require_none(&region).map(|()| region)) {
                Err(error)
                    if error.code() == ErrorCode::NoServer && admin::connect(dir).is_ok() =>
                {
                    if since.elapsed() > START_TIMEOUT {
                        let why = format!(
                            "the server of {dir:?} is still starting, or its region has been deleted"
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

    /// What the server that is serving asks of its clients.
    pub(crate) fn policy(&self) -> Result<Policy> {
        Ok(Policy::of(&self.served_region()?))
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Log").field("dir", &self.disk.location()).finish_non_exhaustive()
    }
}

pub(super) fn no_server(dir: &Path) -> Error {
    Error::new(ErrorCode::NoServer, format!("no server is serving {dir:?}"))
        .with_help(format!("start one with `embarcadero serve --dir {dir:?}`"))
}

pub(super) fn unexpected_reply() -> Error {
    Error::new(ErrorCode::System, "the server's answer does not fit the question")
}

/// The answer to whoever asks for something that needs the journal.
pub(crate) fn no_journal(consequence: &str) -> Error {
    Error::invalid(format!("this server has no journal, so {consequence}"))
        .with_help("do without, or serve with journal.enabled=true")
}
