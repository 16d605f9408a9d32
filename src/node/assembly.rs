//! A whole server, without its threads and its socket. The simulator runs this as it is.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_shm::{Region, Seat, Tenure, TokenMark};

use super::agents::{Crew, Desk, Pipeline, Window, Wiring};
use super::recovery::{self, Recovered, Stored};
use super::settings::Settings;
use super::store::{Archivist, Indexer, Registry, Scribe};
use super::topology::Topology;
use super::warden::{Vacancies, Warden};
use crate::client::locator::Locator;
use crate::journal::{Disk, Spool};
use crate::protocol::{Checkpoint, LogTime, Now, SessionId, StreamId};
use crate::sys::Shared;
use crate::sys::cores;
use crate::{Error, ErrorCode, Result};

/// A server whose term has started, and that nothing runs yet. If it is just dropped, it leaves its
/// directory and region as a crash would.
pub struct Assembly {
    /// The topology's, then the shadow's.
    pub(super) crews: Vec<Crew>,
    pub(super) desk: Desk,
    pub(super) window: Window,
    pub(super) warden: Warden,
    pub(super) keepers: Option<(Scribe, Archivist)>,
    pub(super) indexer: Option<Indexer>,
    pub(super) registry: Shared<Registry>,
    pub(super) tokens: TokenMark,
    pub(super) topology: Topology,
    pub(super) remains: Remains,
}

/// What is left to do once a server's agents have stopped.
pub struct Remains {
    disk: Arc<dyn Disk>,
    pub(super) region: Region,
    tenure: Tenure,
}

impl Assembly {
    /// Recovers the log in a directory that the caller has to itself.
    pub fn start(
        disk: Arc<dyn Disk>,
        settings: &Settings,
        spool: Box<dyn Spool>,
        now: LogTime,
    ) -> Result<Self> {
        let settings = &settings.values();
        let topology = Topology::plan(settings, &cores::allowed())?;
        let Recovered { region, seat, state, stored } = match settings.journal {
            true => recovery::recover(&disk, settings, topology.shards, spool, now)?,
            false => recovery::afresh(&disk, settings, topology.shards)?,
        };
        region.note_home(&std::path::absolute(disk.location()).unwrap_or_default());
        let Seat { writer, lanes, mut counters, pins, durable, mut tokens, tenure } = seat;
        let (mut keepers, mut indexer, shared) = (None, None, Shared::new(Registry::default()));
        if let Some(Stored { catalog, writer, registry, secured }) = stored {
            // Before the term starts, so that no broker takes the log for one without tokens.
            tokens.publish(registry.tokens.digest);
            *shared.lock() = registry;
            let (segment_age, block) =
                (settings.retain_age.0.map(|age| age / 4), counters.remove(0));
            let scribe = Scribe::new(&region, writer, durable, shared.clone(), segment_age, block);
            indexer = Some(Indexer::new(catalog.clone(), region.seat())?);
            let archivist =
                Archivist::new(catalog, scribe.digest(), region.clone(), settings, secured);
            keepers = Some((scribe, archivist));
        }
        let vacancies = Vacancies::new(&region);
        let wiring =
            Wiring { region: &region, settings, topology: &topology, vacancies: &vacancies };
        let Pipeline { mut crews, shadow, desk, window } =
            wiring.build(writer, lanes, counters, state)?;
        crews.extend(shadow);
        let warden = Warden::new(region.clone(), vacancies, pins);
        Ok(Self {
            crews,
            desk,
            window,
            warden,
            keepers,
            indexer,
            registry: shared,
            tokens,
            topology,
            remains: Remains { disk, region, tenure },
        })
    }

    /// Its region.
    pub fn region(&self) -> &Region {
        &self.remains.region
    }

    /// How many parts it has that run beside each other.
    pub fn parts(&self) -> usize {
        4 + self.crews.iter().map(|crew| crew.agents.len()).sum::<usize>()
    }

    /// Steps one of them, and says whether it had anything to do.
    pub fn step(&mut self, part: usize, now: Now) -> Result<bool> {
        match (part, &mut self.keepers) {
            (0, Some((scribe, _))) => return scribe.step(now, Duration::ZERO),
            (1, Some((_, archivist))) => return archivist.step(now),
            (2, _) => return self.indexer.as_mut().map_or(Ok(false), |indexer| indexer.step(now)),
            (..=3, _) => self.warden.patrol(now.tick),
            _ => {}
        }
        let mut agents = self.crews.iter_mut().flat_map(|crew| &mut crew.agents);
        Ok(part.checked_sub(4).and_then(|it| agents.nth(it)).is_some_and(|agent| agent.step(now)))
    }

    /// What it would tell a session of its client's checkpoint.
    pub fn checkpoint(&self, session: SessionId, stream: StreamId) -> Option<Checkpoint> {
        self.registry.lock().standings.checkpoint(session, stream)
    }

    /// Stops cleanly.
    pub fn stop(mut self) -> Result<()> {
        self.crews.clear();
        self.remains.close(self.keepers.as_mut().map(|(scribe, archivist)| (scribe, &*archivist)))
    }
}

impl Remains {
    /// Makes all that is committed durable, tells the clients, and removes the region. If the journal
    /// cannot take it all, the region stays for the next server.
    pub(super) fn close(self, keepers: Option<(&mut Scribe, &Archivist)>) -> Result<()> {
        let has_journal = keepers.is_some();
        if let Some((scribe, archivist)) = keepers {
            match scribe.finish() {
                Err(error) if error.code() == ErrorCode::DiskFull => {
                    let path = self.region.path();
                    tracing::warn!(
                        "leaving {path:?} for the next server, with entries that are not yet on disk: {error}"
                    );
                    return Ok(());
                }
                finished => finished.and_then(|()| archivist.vouch(true))?,
            }
        }
        self.tenure.stop();
        self.region.remove().map_err(Error::region)?;
        if !has_journal {
            [Locator::FILE, Locator::SPARE].iter().try_for_each(|name| self.disk.discard(name))?;
        }
        Ok(())
    }
}
