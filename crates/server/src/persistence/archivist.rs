//! The archivist does the journal's slow chores, off the path of any acknowledgement: it vouches for
//! what is durable, takes snapshots, and removes what retention no longer keeps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::Shared;
use embarcadero_protocol::{ErrorCode, Now, Result, Tick};
use embarcadero_sequencer::{Limits, State};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{Catalog, Journal, Point};

use super::{Digest, Fold, Registry, Shelf};
use crate::clock::IdleTimer;
use crate::settings::Values;

const VOUCH_EVERY: Duration = Duration::from_secs(1);
/// The bytes that one step folds.
const STRIDE: usize = 4 << 20;
/// The journal grows by this many times a snapshot's size before the next is due.
const SNAPSHOT_SPACING: u64 = 8;
/// How long it leaves a damaged journal alone.
const DAMAGE_PAUSE: Duration = Duration::from_secs(60);

/// A request for the fold of the whole journal. The archivist meets it, since it alone removes the files that a
/// fold reads.
#[derive(Default)]
pub enum Refold {
    #[default]
    Unwanted,
    /// For this many shards.
    Wanted(usize),
    /// With the last entry in it.
    Done(Box<State>, u64),
}

pub struct Archivist {
    pub refold: Shared<Refold>,
    catalog: Arc<Catalog>,
    digest: Shared<Digest>,
    registry: Shared<Registry>,
    idle: IdleTimer,
    region: Region,
    limits: Limits,
    segment_size: u64,
    retain_size: Option<u64>,
    retain_age: Option<Duration>,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    secured: u64,
    snapshot_size: u64,
    /// The snapshot in the making, with its segment and the last entries before that.
    folding: Option<(Box<Fold>, u64, Digest)>,
    /// With retention on: the size and the end of each segment but the last.
    sealed: VecDeque<(u64, Point)>,
    vouched_at: Tick,
    paused_until: Tick,
}

impl Archivist {
    /// How often it is stepped while it has nothing to do.
    pub const ROUND: Duration = Duration::from_millis(100);

    pub fn new(
        catalog: Arc<Catalog>,
        digest: Shared<Digest>,
        registry: Shared<Registry>,
        region: Region,
        settings: &Values,
        secured: u64,
    ) -> Self {
        Self {
            refold: Shared::default(),
            catalog,
            digest,
            registry,
            idle: IdleTimer::default(),
            region,
            limits: settings.limits_at_rest(),
            segment_size: settings.segment_bytes(),
            retain_size: settings.retain_size.0.map(|size| size.0),
            retain_age: settings.retain_age.0,
            secured,
            snapshot_size: 0,
            folding: None,
            sealed: VecDeque::new(),
            vouched_at: Tick(0),
            paused_until: Tick(0),
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.clone()
    }

    /// Does a bounded piece of work, and says whether there is more. An error is final.
    pub fn step(&mut self, now: Now) -> Result<bool> {
        if now.tick.since(self.vouched_at) >= VOUCH_EVERY {
            self.vouched_at = now.tick;
            self.vouch(false)?;
        }
        self.meet_request()?;
        if now.tick < self.paused_until {
            return Ok(false);
        }
        self.tidy(now).or_else(|error| {
            let pause = match error.code() {
                ErrorCode::DiskFull => VOUCH_EVERY,
                ErrorCode::Damaged => {
                    tracing::error!("no snapshot can be taken: {error}");
                    DAMAGE_PAUSE
                }
                _ => return Err(error),
            };
            (self.folding, self.paused_until) = (None, now.tick + pause);
            Ok(false)
        })
    }

    fn meet_request(&mut self) -> Result<()> {
        let Refold::Wanted(shards) = *self.refold.lock() else {
            return Ok(());
        };
        // In this order, the manifest names every segment that has those entries.
        let (end, journal) = (self.catalog.durable().seq, self.catalog.journal());
        // The log is live meanwhile, and a publisher or a scribe may be waiting for this core.
        let Fold { state, secured, .. } =
            Fold::whole(&journal, end, self.limits, shards, std::thread::yield_now)?;
        self.secured = self.secured.min(secured);
        *self.refold.lock() = Refold::Done(Box::new(state), end);
        Ok(())
    }

    /// Records in the manifest how far the journal is durable, if the disk has room for that.
    pub fn vouch(&self, is_closed: bool) -> Result<()> {
        self.catalog
            .vouch(is_closed, self.region.seat().durable())
            .or_else(|error| {
                if error.code() == ErrorCode::DiskFull {
                    Ok(())
                } else {
                    Err(error)
                }
            })
    }

    fn tidy(&mut self, now: Now) -> Result<bool> {
        let journal = self.catalog.journal();
        let manifest = journal.manifest;
        if let Some((mut fold, segment, digest)) = self.folding.take() {
            if fold.advance(digest.after, STRIDE)? {
                let snapshot = fold.into_snapshot(&digest, &journal, segment)?;
                (self.snapshot_size, self.secured) = (snapshot.write(journal.disk())?, segment);
                Shelf::sweep(journal.disk(), &snapshot.shelves)?;
            } else {
                fold.shelve(journal.disk())?;
                self.folding = Some((fold, segment, digest));
            }
            return Ok(true);
        }

        let wanted = self.first_to_keep(&journal, now)?;
        let first = wanted.min(self.secured);
        if first > manifest.first {
            self.catalog.trim(first)?;
            self.sealed.drain(..(first - manifest.first) as usize);
            return Ok(true);
        }
        let growth = (manifest.last - self.secured).saturating_mul(self.segment_size);
        if wanted > self.secured || growth > SNAPSHOT_SPACING * self.snapshot_size {
            let fold = Box::new(Fold::begin(&journal, self.limits, 1)?);
            let start = journal.start_of(manifest.last)?;
            self.folding = Some((
                fold,
                manifest.last,
                self.digest.lock().take_through(start.seq),
            ));
        }
        Ok(self.folding.is_some())
    }

    /// The first segment that the settings, or a reliable reader, want kept.
    fn first_to_keep(&mut self, journal: &Journal, now: Now) -> Result<u64> {
        let (first, last) = (journal.manifest.first, journal.manifest.last);
        if self.retain_size.is_none() && self.retain_age.is_none() {
            return Ok(first);
        }
        for number in first + self.sealed.len() as u64..last {
            // A damaged header must not keep retention from removing its segment.
            let end = (number + 1..last).find_map(|next| journal.start_of(next).ok());
            self.sealed.push_back((
                journal.size_of(number)?,
                end.map_or_else(|| journal.start_of(last), Ok)?,
            ));
        }
        let mut kept =
            journal.size_of(last)? + self.sealed.iter().map(|(size, _)| size).sum::<u64>();
        let read_by_all = self
            .region
            .reliable_readers()
            .first()
            .map_or(u64::MAX, |slowest| slowest.0);
        let registry = self.registry.lock();
        let idle = self.idle.idle_for(registry.timeline.last_entry(), now.tick);
        let unwanted = self.sealed.iter().take_while(|(size, end)| {
            kept -= size;
            let mut age = registry.timeline.running_time_since(*end) + idle;
            // A log from before the timeline may have taken a wrong clock for the passing of time.
            if end.time <= now.time {
                age = age.min(now.time.since(end.time));
            }
            end.seq <= read_by_all
                && (self.retain_size.is_some_and(|it| kept >= it)
                    || self.retain_age.is_some_and(|it| age > it))
        });
        Ok(first + unwanted.count() as u64)
    }
}
