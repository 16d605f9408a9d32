//! Start-up: from a data directory in any state to a seat, and the state that goes with it.
//!
//! It loads the newest good snapshot, folds the journal after it, and then whatever a surviving
//! region holds beyond that. Nothing is changed until all of that has been found sound, and it can be
//! killed at any point.

use std::sync::Arc;

use embarcadero_protocol::{Batch, Entry, Error, GlobalSeq, Identity, LogTime, Result};
use embarcadero_sequencer::{SavedState, State};
use embarcadero_shm::{Region, Seat};
use embarcadero_storage::history::locator::{Locator, incarnation_after};
use embarcadero_storage::journal::{self, Catalog, Disk, Journal, Spool, Tail, Writer};
use embarcadero_storage::read::GoiCursor;

use crate::home;
use crate::persistence::{Fold, Registry, graft};
use crate::settings::Values;

pub struct Recovered {
    pub region: Region,
    pub seat: Seat,
    /// The fold of all that the seat has committed.
    pub state: State,
    pub stored: Option<Stored>,
}

/// A journal, ready for more.
pub struct Stored {
    pub catalog: Arc<Catalog>,
    pub writer: Writer,
    /// The fold of the journal.
    pub registry: Registry,
    /// See [`Fold::secured`].
    pub secured: u64,
}

/// A journal that has been found sound, and has not been changed.
pub struct Found {
    pub catalog: Arc<Catalog>,
    pub tail: Tail,
    pub fold: Fold,
}

/// What every start begins with. Returns the directory's locator, and whether it has a journal.
pub fn survey(disk: &Arc<dyn Disk>) -> Result<(Option<Locator>, bool)> {
    graft::complete(&**disk)?;
    let (locator, has_journal) = (Locator::read(&**disk)?, Journal::open(disk)?.is_some());
    match locator {
        Some(Locator { journal: true, .. }) if !has_journal => Err(journal::vanished(&**disk)),
        locator => Ok((locator, has_journal)),
    }
}

impl Found {
    /// `vouched` is what a region says was on disk.
    pub fn examine(
        catalog: Catalog,
        vouched: u64,
        settings: &Values,
        shards: usize,
    ) -> Result<Self> {
        let journal = catalog.journal();
        journal.require_segments()?;
        let mut tail = journal.tail(vouched)?;
        tail.damage().map_or(Ok(()), Err)?;
        // The fold reads the tail again, and a member promises it to the others.
        tail.make_durable(journal.disk())?;
        let fold = Fold::whole(
            &journal,
            tail.end.seq,
            settings.limits_at_rest(),
            shards,
            || {},
        )?;
        Ok(Self {
            catalog: Arc::new(catalog),
            tail,
            fold,
        })
    }

    /// Readies the journal for more entries, and returns it with its fold.
    pub fn resume(
        self,
        spool: Box<dyn Spool>,
        settings: &Values,
        is_member: bool,
    ) -> Result<(Stored, State)> {
        let Self {
            catalog,
            tail,
            fold:
                Fold {
                    state,
                    registry,
                    secured,
                    ..
                },
        } = self;
        let writer = Writer::resume(catalog.clone(), &tail, spool, settings.segment_bytes())?;
        catalog.reopen(is_member)?;
        Ok((
            Stored {
                catalog,
                writer,
                registry,
                secured,
            },
            state,
        ))
    }
}

/// Begins a new log that has no journal.
pub fn afresh(disk: &Arc<dyn Disk>, settings: &Values, shards: usize) -> Result<Recovered> {
    if Journal::open(disk)?.is_some() {
        return Err(Error::invalid(format!(
            "{:?} holds a journal, and journal.enabled is false",
            disk.location()
        ))
        .with_help("leave the journal on, or choose another directory"));
    }
    let before = Locator::read(&**disk)?;
    let identity = Identity {
        log: home::random_id()?,
        incarnation: 1,
    };
    let locator = Locator::new(&**disk, identity, None, before.as_ref())?;
    let region = home::place(&**disk, settings, locator, before.as_ref())?;
    if before.is_some() {
        tracing::warn!(
            "the last server did not stop cleanly; with the journal off, its log is gone"
        );
    }
    let seat = region.claim_seat(None).map_err(Error::from)?;
    let state = State::restore(settings.limits_at_rest(), shards, &SavedState::default());
    Ok(Recovered {
        region,
        seat,
        state,
        stored: None,
    })
}

/// Goes on with the directory's log, or begins one.
pub fn recover(
    disk: &Arc<dyn Disk>,
    settings: &Values,
    shards: usize,
    spool: Box<dyn Spool>,
    now: LogTime,
) -> Result<Recovered> {
    let (locator, _) = survey(disk)?;
    home::require_leave(locator.as_ref(), &settings.without.0, &[])?;
    let catalog = Catalog::open(disk, home::random_id()?)?;
    let journal = catalog.journal();
    let survivor = home::survivor(locator.as_ref(), journal.manifest.log)?;
    let vouched = survivor
        .as_ref()
        .map_or(0, |region| region.seat().durable());
    let (stored, mut state) =
        Found::examine(catalog, vouched, settings, shards)?.resume(spool, settings, false)?;
    let end = stored.writer.end().seq;
    // Another history's journal may have been copied over this one's.
    let past = locator.as_ref().filter(|it| !it.disowns(state.incarnation));
    let (region, seat) = match survivor.filter(|it| past.is_some() && it.seat().committed() >= end)
    {
        Some(region) => {
            settings.limits(region.geometry())?;
            if let Some(locator) = &locator {
                locator.note_remount(&**disk)?;
            }
            let seat = region.claim_seat(Some(end)).map_err(Error::from)?;
            fold_region(&region, end, &mut state);
            let ordered = seat.term.writer.head() - end;
            tracing::warn!(
                "the last server did not stop cleanly; adopted its region as it is, with {ordered} entries that are not yet on disk"
            );
            (region, seat)
        }
        None => {
            if let Some(Locator { path, .. }) =
                locator.as_ref().filter(|_| !journal.manifest.is_closed)
            {
                tracing::warn!(
                    "the last server did not stop cleanly, and its region {path:?} is gone or unusable; the log goes on from what is on disk"
                );
            }
            let last = locator
                .iter()
                .map(|it| it.identity().incarnation)
                .fold(state.incarnation, u64::max);
            let incarnation = if (last, end) == (0, 0) {
                1
            } else {
                incarnation_after(last, now, home::random_id()? as u64)
            };
            let identity = Identity {
                log: journal.manifest.log,
                incarnation,
            };
            let base = if past.is_none_or(|it| it.describes(state.incarnation, end)) {
                end
            } else {
                0
            };
            let mut next = Locator::new(&**disk, identity, Some(base), past)?;
            next.descend_from(state.incarnation);
            let region = home::place(&**disk, settings, next, locator.as_ref())?;
            let mut seat = region.claim_seat(Some(end)).map_err(Error::from)?;
            // Before the term starts, so that a region which can be adopted has it.
            let (began, time) = (Entry::Began { incarnation }, state.clock.time.next(now));
            seat.term.writer.append(began.encode(time));
            seat.term.writer.commit();
            state.apply(&began, &[], GlobalSeq(end + 1), time);
            (region, seat)
        }
    };
    Ok(Recovered {
        region,
        seat,
        state,
        stored: Some(stored),
    })
}

/// Folds in what the region has committed after the entry `end`.
fn fold_region(region: &Region, end: u64, state: &mut State) {
    let (seat, mut bytes) = (region.seat(), Vec::new());
    let mut cursor = GoiCursor::new(&seat, GlobalSeq(end));
    while let Some((entry, time)) = cursor
        .advance(seat.committed())
        .expect("an entry is kept until it is durable")
    {
        bytes.clear();
        let is_plain = matches!(entry, Entry::Committed { batch, .. } if !batch.has(Batch::KEY));
        if let Some((lane, payload)) = Entry::payload(&entry.encode(time)).filter(|_| !is_plain) {
            bytes.resize(payload.len as usize, 0);
            let _ = region.lane(lane).copy(payload.at, &mut bytes);
            bytes.truncate(if payload.matches(&bytes) {
                usize::MAX
            } else {
                0
            });
        }
        state.apply(&entry, &bytes, cursor.position(), time);
    }
}
