//! A whole server, without its threads and its socket. The simulator runs this as it is.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::{Shared, cores};
use embarcadero_protocol::{
    Checkpoint, Error, ErrorCode, LogTime, Now, Result, SessionId, StreamId,
};
use embarcadero_shm::{Duties, Region, Seat, Tenure, TokenMark};
use embarcadero_storage::history::locator::Locator;
use embarcadero_storage::journal::{Disk, Spool};

use crate::committee::{Steward, Turn};
use crate::home;
use crate::persistence::{Archivist, Indexer, Registry, Scribe};
use crate::pipeline::{Crew, Pipeline, Wiring};
use crate::recovery::{self, Recovered, Stored};
use crate::settings::{Settings, Values};
use crate::topology::Topology;
use crate::warden::{DiskMonitor, Vacancies, Warden};

/// Its parts beside the sequencer's agents: the scribe, archivist, indexer, warden and steward.
const STAFF: usize = 5;

/// A server that has its seat, and that nothing runs yet. If it is just dropped, it leaves its directory and
/// region as a crash would.
pub struct Assembly {
    /// A standby and a follower have none.
    pub(super) pipeline: Option<Pipeline>,
    pub(super) staff: Staff,
    pub(super) topology: Topology,
    pub(super) remains: Remains,
}

/// What runs whether or not the server orders.
pub struct Staff {
    pub warden: Warden,
    pub vacancies: Vacancies,
    pub keepers: Option<(Scribe, Archivist)>,
    pub indexer: Option<Indexer>,
    pub registry: Shared<Registry>,
    pub tokens: TokenMark,
}

/// What is left to do once a server's agents have stopped.
pub struct Remains {
    pub disk: Arc<dyn Disk>,
    pub region: Region,
    pub post: Post,
}

pub enum Post {
    Alone(Box<Tenure>),
    Member(Box<Steward>),
}

impl Staff {
    pub fn new(
        region: &Region,
        duties: Duties,
        stored: Option<Stored>,
        settings: &Values,
    ) -> Result<Self> {
        let Duties {
            patrol,
            durable,
            counters,
            monitor_counters,
            mut tokens,
        } = duties;
        let (mut keepers, mut indexer, shared) = (None, None, Shared::new(Registry::default()));
        if let Some(Stored {
            catalog,
            writer,
            registry,
            secured,
        }) = stored
        {
            // Before the term starts, so that no broker takes the log for one without tokens. A member's seat
            // has the digest of the one that it has taken over from.
            if region.member().is_none() || region.seat().term() == 0 {
                tokens.publish(registry.tokens.digest());
            }
            *shared.lock() = registry;
            let segment_age = settings.retain_age.0.map(|age| age / 4);
            let scribe = Scribe::new(
                region,
                writer,
                durable,
                shared.clone(),
                segment_age,
                counters,
            );
            indexer = Some(Indexer::new(catalog.clone())?);
            let archivist = Archivist::new(
                catalog,
                scribe.digest(),
                shared.clone(),
                region.clone(),
                settings,
                secured,
            );
            keepers = Some((scribe, archivist));
        }
        let vacancies = Vacancies::new(region);
        let disk_monitor = keepers
            .as_ref()
            .map(|(scribe, _)| DiskMonitor::new(scribe.condition.clone(), monitor_counters));
        let warden = Warden::new(region.clone(), vacancies.clone(), patrol, disk_monitor);
        Ok(Self {
            warden,
            vacancies,
            keepers,
            indexer,
            registry: shared,
            tokens,
        })
    }
}

impl Assembly {
    /// Recovers the log in a directory that the caller has to itself, and starts a lone server's term.
    pub fn start(
        disk: Arc<dyn Disk>,
        settings: &Settings,
        spool: Box<dyn Spool>,
        now: LogTime,
    ) -> Result<Self> {
        let settings = &settings.values();
        if settings.roster()?.is_some() {
            return Err(
                Error::invalid("a committee's member cannot run inside a program").with_help(
                    "run `embarcadero serve --member NAME`, and attach to its directory",
                ),
            );
        }
        let topology = Topology::plan(settings, &cores::allowed())?;
        let Recovered {
            region,
            seat:
                Seat {
                    term,
                    duties,
                    tenure,
                },
            state,
            stored,
        } = match settings.journal {
            true => recovery::recover(&disk, settings, topology.shards, spool, now)?,
            false => recovery::afresh(&disk, settings, topology.shards)?,
        };
        region.note_home(&std::path::absolute(disk.location()).unwrap_or_default());
        let remove_region = |_: &Error| home::remove_if_unused(&region);
        let staff = Staff::new(&region, duties, stored, settings).inspect_err(remove_region)?;
        let wiring = Wiring {
            region: &region,
            settings,
            topology: &topology,
            vacancies: &staff.vacancies,
        };
        let pipeline = Some(wiring.build(term, state).inspect_err(remove_region)?);
        Ok(Self {
            pipeline,
            staff,
            topology,
            remains: Remains {
                disk,
                region,
                post: Post::Alone(tenure.into()),
            },
        })
    }

    /// Its region.
    pub fn region(&self) -> &Region {
        &self.remains.region
    }

    fn crews(&mut self) -> impl Iterator<Item = &mut Crew> {
        self.pipeline
            .iter_mut()
            .flat_map(|pipeline| &mut pipeline.crews)
    }

    /// Steps one of the parts that run beside each other, if it has so many. Says whether that had anything to do.
    pub fn step(&mut self, part: usize, now: Now) -> Result<bool> {
        let Staff {
            keepers,
            indexer,
            warden,
            ..
        } = &mut self.staff;
        match (part, keepers, &mut self.remains.post) {
            (0, Some((scribe, _)), _) => return scribe.step(now, Duration::ZERO),
            (1, Some((_, archivist)), _) => return archivist.step(now),
            (2, ..) => {
                return indexer
                    .as_mut()
                    .map_or(Ok(false), |indexer| indexer.step(now));
            }
            (4, _, Post::Member(steward)) => match steward.step(now)? {
                Turn::Lead(pipeline) => self.pipeline = Some(pipeline),
                Turn::StepDown => self.pipeline = None,
                Turn::Rest | Turn::Again | Turn::End => {}
            },
            (..STAFF, ..) => warden.patrol(now.tick),
            _ => {}
        }
        let mut agents = self.crews().flat_map(|crew| &mut crew.agents);
        Ok(part
            .checked_sub(STAFF)
            .and_then(|it| agents.nth(it))
            .is_some_and(|agent| agent.step(now)))
    }

    /// What decides when it orders, if it is a member.
    pub fn steward(&mut self) -> Option<&mut Steward> {
        self.remains.steward()
    }

    /// Whether it has a sequencer.
    pub fn orders(&self) -> bool {
        self.pipeline.is_some()
    }

    /// What it would tell a session of its client's checkpoint.
    pub fn checkpoint(&self, session: SessionId, stream: StreamId) -> Option<Checkpoint> {
        self.staff
            .registry
            .lock()
            .standings
            .checkpoint(session, stream)
    }

    /// Stops cleanly.
    pub fn stop(mut self) -> Result<()> {
        self.pipeline = None;
        self.remains.close(
            self.staff
                .keepers
                .as_mut()
                .map(|(scribe, archivist)| (scribe, &*archivist)),
        )
    }
}

impl Remains {
    pub fn steward(&mut self) -> Option<&mut Steward> {
        if let Post::Member(steward) = &mut self.post {
            Some(steward)
        } else {
            None
        }
    }

    /// Makes all that is committed durable, tells the clients, and removes the region. If the journal cannot
    /// take it all, or other members stay, so does the region.
    pub fn close(self, keepers: Option<(&mut Scribe, &Archivist)>) -> Result<()> {
        let (has_journal, mut is_whole) = (keepers.is_some(), true);
        if let Some((scribe, archivist)) = keepers {
            match scribe.finish() {
                Err(error) if error.code() == ErrorCode::DiskFull => {
                    let path = self.region.path();
                    tracing::warn!(
                        "leaving {path:?} for the next server, with entries that are not yet on disk: {error}"
                    );
                    is_whole = false;
                }
                finished => {
                    is_whole = finished?;
                    archivist.vouch(true)?;
                }
            }
        }
        match self.post {
            Post::Member(steward) => return steward.depart(is_whole),
            Post::Alone(_) if !is_whole => return Ok(()),
            Post::Alone(tenure) => tenure.stop(),
        }
        self.region.remove().map_err(Error::from)?;
        if !has_journal {
            [Locator::FILE, Locator::SPARE]
                .iter()
                .try_for_each(|name| self.disk.discard(name))?;
        }
        Ok(())
    }
}
