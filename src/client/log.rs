//! A handle on one log, from which publishers and readers are made.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use embarcadero_shm::{Region, SeatState};

use super::admin::{self, Action, Call, Reply};
use super::locator::Locator;
use super::watch::Outage;
use super::{ClientInfo, PublisherBuilder, ReaderBuilder, Status};
use crate::protocol::{Policy, Tick};
use crate::sys::Idler;
use crate::{Error, ErrorCode, Result};

/// How long [`Log::status`] waits for a heartbeat.
const PULSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A log on this host, reached through shared memory. Clones are cheap.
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
    dir: PathBuf,
    pub(crate) region: Region,
}

impl Log {
    /// Attaches to the log whose data directory this is. What a crashed server left in its region
    /// can still be read.
    pub fn attach(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let no_server = |why: &str| {
            Error::new(ErrorCode::NoServer, format!("no server is serving {dir:?}{why}"))
                .with_help(format!("start one with `embarcadero serve --dir {dir:?}`"))
        };
        let locator = Locator::read(dir)?.ok_or_else(|| no_server(""))?;
        let region = match Region::open(&locator.path) {
            Err(embarcadero_shm::Error::NotARegion { why, .. }) => {
                return Err(no_server(&format!(
                    ": its region {:?} is not ready: {why}",
                    locator.path
                )));
            }
            Err(_) if matches!(locator.path.try_exists(), Ok(false)) => {
                return Err(no_server(&format!(": its region {:?} is gone", locator.path)));
            }
            region => region.map_err(Error::region)?,
        };
        if region.identity() != locator.identity() || region.seat().state() == SeatState::Vacant {
            return Err(no_server(""));
        }
        Self::new(dir, region)
    }

    pub(crate) fn new(dir: &Path, region: Region) -> Result<Self> {
        Ok(Self { dir: std::path::absolute(dir).map_err(Error::file("resolve", dir))?, region })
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
        let (seat, since) = (self.region.seat(), Instant::now());
        let heartbeat = seat.heartbeat();
        while seat.heartbeat() == heartbeat {
            self.require_server()?;
            if since.elapsed() > PULSE_TIMEOUT {
                return Err(Outage::Frozen(PULSE_TIMEOUT).error());
            }
            self.region.work_bell().ring();
            std::thread::sleep(Tick::EPOCH);
        }
        Ok(Status::of(&self.region))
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

    /// The server's settings, as TOML.
    pub(crate) fn settings(&self) -> Result<String> {
        match self.call(&Call::Settings)? {
            Reply::Settings(settings) => Ok(settings),
            _ => Err(unexpected_reply()),
        }
    }

    fn call(&self, call: &Call) -> Result<Reply> {
        self.require_server()?;
        admin::call(&self.dir, call)
    }

    pub(crate) fn require_server(&self) -> Result<()> {
        Outage::of(&self.region).map_or(Ok(()), |outage| Err(outage.error()))
    }

    pub(crate) fn policy(&self) -> Policy {
        Policy::decode(self.region.seat().policy())
    }

    /// Waits for the sequencer's progress.
    pub(crate) fn idler(&self) -> Idler {
        Idler::new(self.region.progress_bell(), self.policy().spin_only)
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Log").field("dir", &self.dir).finish_non_exhaustive()
    }
}

fn unexpected_reply() -> Error {
    Error::new(ErrorCode::System, "the server's answer does not fit the question")
}

/// The answer to whoever asks for `durable`.
pub(crate) fn no_journal() -> Error {
    Error::invalid("this server has no journal, so nothing becomes durable")
        .with_help("ask for `ordered`")
}
