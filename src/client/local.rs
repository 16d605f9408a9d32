//! A log on this host: finding its region through its data directory.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_shm::{Region, WeakRegion};

use super::Status;
use super::admin::{self, Call, Reply};
use super::locator::Locator;
use super::watch::{CHECK_EVERY, Outage, Stopwatch};
use crate::journal::{Directory, Disk, Manifest};
use crate::protocol::Tick;
use crate::sys::Shared;
use crate::{Error, ErrorCode, Result};

/// How long a new client waits for a server that is starting.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a status waits for a heartbeat.
const PULSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Local {
    pub disk: Arc<dyn Disk>,
    pub stopwatch: Stopwatch,
    /// The region that was last found. Only publishers, readers and brokers keep it mapped.
    mapped: Shared<WeakRegion>,
}

impl Local {
    pub fn attach(dir: &Path) -> Result<Self> {
        let log = match Directory::open(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(no_server(dir));
            }
            opened => {
                Self::new(Arc::new(opened.map_err(Error::file("open", dir))?), Stopwatch::real())
            }
        };
        if log.locate()?.is_none() && Manifest::read(&*log.disk)?.is_none() {
            log.served_region()?;
        }
        Ok(log)
    }

    pub fn new(disk: Arc<dyn Disk>, stopwatch: Stopwatch) -> Self {
        Self { disk, stopwatch, mapped: Shared::new(WeakRegion::default()) }
    }

    fn status(&self) -> Result<Status> {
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

    pub fn call(&self, call: &Call) -> Result<Reply> {
        if let Call::Status = call {
            return Ok(Reply::Status(Box::new(self.status()?)));
        }
        self.served_region()?;
        admin::call(self.disk.location(), call)
    }

    /// Spares later clients a mapping of their own, while this one lasts.
    pub fn remember(&self, region: &Region) {
        *self.mapped.lock() = region.downgrade();
    }

    /// The log's region, if it has one. Its server may have died.
    pub fn locate(&self) -> Result<Option<Region>> {
        Locator::read(&*self.disk)?.map_or(Ok(None), |locator| self.open_region(&locator))
    }

    pub fn open_region(&self, locator: &Locator) -> Result<Option<Region>> {
        let mapped = self.mapped.lock().upgrade();
        match mapped.filter(|it| it.identity() == locator.identity()) {
            None => Ok(locator.open()?.inspect(|region| self.remember(region))),
            found => Ok(found),
        }
    }

    pub fn region(&self) -> Result<Region> {
        self.locate()?.ok_or_else(|| no_server(self.disk.location()))
    }

    /// A server listens before it recovers the log, so one that is starting can be waited for.
    pub fn served_region(&self) -> Result<Region> {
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
}

pub fn no_server(dir: &Path) -> Error {
    Error::new(ErrorCode::NoServer, format!("no server is serving {dir:?}"))
        .with_help(format!("start one with `embarcadero serve --dir {dir:?}`"))
}
