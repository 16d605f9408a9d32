//! Start-up: from a data directory in any state to a seat, and the state that goes with it.
//!
//! It loads the newest good snapshot, folds the journal after it, and then whatever a surviving
//! region holds beyond that. Nothing is changed until all of that has been found sound, and it can be
//! killed at any point.

use std::sync::Arc;

use embarcadero_protocol::{BatchHeader, Entry, Error, GlobalSeq, LogTime, RegionIdentity, Result};
use embarcadero_sequencer::{SavedSequencerState, SequencerState};
use embarcadero_shm::{LoneServerHandles, Region};
use embarcadero_storage::history::region_file::{RegionFile, incarnation_after};
use embarcadero_storage::journal::{
    self, Disk, Journal, JournalTail, JournalWriter, SegmentCatalog, WriteBackend,
};
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::read::GoiCursor;
use embarcadero_storage::replication;
use embarcadero_storage::snapshot::ReplayedState;

use crate::region_lifecycle;
use crate::settings::ResolvedSettings;

pub struct Recovered {
    pub region: Region,
    pub seat: LoneServerHandles,
    /// The fold of all that the seat has committed.
    pub state: SequencerState,
    pub stored: Option<OpenJournal>,
}

/// A journal, ready for more.
pub struct OpenJournal {
    pub catalog: Arc<SegmentCatalog>,
    pub writer: JournalWriter,
    /// The fold of the journal.
    pub registry: MetadataState,
    /// See [`ReplayedState::secured`].
    pub secured: u64,
}

/// A journal that has been found sound, and has not been changed.
pub struct CheckedJournal {
    pub catalog: Arc<SegmentCatalog>,
    pub tail: JournalTail,
    pub fold: ReplayedState,
}

/// What every start begins with. Returns the directory's locator, and whether it has a journal.
pub fn survey(disk: &Arc<dyn Disk>) -> Result<(Option<RegionFile>, bool)> {
    replication::finish_pending(&**disk)?;
    let locator = RegionFile::read(&**disk)?;
    let has_journal = Journal::open(disk)?.is_some();
    match locator {
        Some(RegionFile {
            has_journal: true, ..
        }) if !has_journal => Err(journal::journal_missing(&**disk)),
        locator => Ok((locator, has_journal)),
    }
}

impl CheckedJournal {
    /// `vouched` is what a region says was on disk.
    pub fn examine(
        catalog: SegmentCatalog,
        vouched: u64,
        settings: &ResolvedSettings,
        shards: usize,
    ) -> Result<Self> {
        let journal = catalog.journal();
        journal.require_segments()?;
        let mut tail = JournalTail::read(&journal, vouched)?;
        tail.require_undamaged()?;
        // The fold reads the tail again, and a member promises it to the others.
        tail.make_durable(journal.disk())?;
        let fold = ReplayedState::load(
            &journal,
            tail.end.seq,
            settings.replay_limits(),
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
        spool: Box<dyn WriteBackend>,
        settings: &ResolvedSettings,
        is_member: bool,
    ) -> Result<(OpenJournal, SequencerState)> {
        let Self {
            catalog,
            tail,
            fold:
                ReplayedState {
                    state,
                    metadata: registry,
                    snapshot_segment: secured,
                    ..
                },
        } = self;
        let writer =
            JournalWriter::resume(catalog.clone(), &tail, spool, settings.segment_bytes())?;
        catalog.reopen(is_member)?;
        Ok((
            OpenJournal {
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
pub fn afresh(
    disk: &Arc<dyn Disk>,
    settings: &ResolvedSettings,
    shards: usize,
) -> Result<Recovered> {
    if Journal::open(disk)?.is_some() {
        return Err(Error::invalid(format!(
            "{:?} holds a journal, and journal.enabled is false",
            disk.location()
        ))
        .with_help("leave the journal on, or choose another directory"));
    }
    let before = RegionFile::read(&**disk)?;
    let identity = RegionIdentity {
        log: region_lifecycle::random_id()?,
        incarnation: 1,
    };
    let locator = RegionFile::new(&**disk, identity, None, before.as_ref())?;
    let region = region_lifecycle::replace_region(&**disk, settings, locator, before.as_ref())?;
    if before.is_some() {
        tracing::warn!(
            "the last server did not stop cleanly; with the journal off, its log is gone"
        );
    }
    let seat = region.claim_lone_slot(None).map_err(Error::from)?;
    let state = SequencerState::restore(
        settings.replay_limits(),
        shards,
        &SavedSequencerState::default(),
    );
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
    settings: &ResolvedSettings,
    shards: usize,
    spool: Box<dyn WriteBackend>,
    now: LogTime,
) -> Result<Recovered> {
    let (locator, _) = survey(disk)?;
    region_lifecycle::require_members_accounted_for(locator.as_ref(), &settings.without.0, &[])?;
    let catalog = SegmentCatalog::open(disk, region_lifecycle::random_id()?)?;
    let journal = catalog.journal();
    let survivor = region_lifecycle::surviving_region(locator.as_ref(), journal.manifest.log_id)?;
    let vouched = survivor
        .as_ref()
        .map_or(0, |region| region.active_slot().durable());
    let (stored, mut state) = CheckedJournal::examine(catalog, vouched, settings, shards)?
        .resume(spool, settings, false)?;
    let end = stored.writer.end().seq;
    // Another history's journal may have been copied over this one's.
    let past = locator
        .as_ref()
        .filter(|it| !it.is_foreign_incarnation(state.incarnation));
    let (region, seat) = match survivor
        .filter(|it| past.is_some() && it.active_slot().committed() >= end)
    {
        Some(region) => {
            settings.limits(region.geometry())?;
            if let Some(locator) = &locator {
                locator.record_remount(&**disk)?;
            }
            let seat = region.claim_lone_slot(Some(end)).map_err(Error::from)?;
            fold_region(&region, end, &mut state);
            let ordered = seat.sequencer.writer.head() - end;
            tracing::warn!(
                "the last server did not stop cleanly; adopted its region as it is, with {ordered} entries that are not yet on disk"
            );
            (region, seat)
        }
        None => {
            if let Some(RegionFile { path, .. }) =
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
                incarnation_after(last, now, region_lifecycle::random_id()? as u64)
            };
            let identity = RegionIdentity {
                log: journal.manifest.log_id,
                incarnation,
            };
            let base = if past.is_none_or(|it| it.matches_journal(state.incarnation, end)) {
                end
            } else {
                0
            };
            let mut next = RegionFile::new(&**disk, identity, Some(base), past)?;
            next.set_parent_incarnation(state.incarnation);
            let region =
                region_lifecycle::replace_region(&**disk, settings, next, locator.as_ref())?;
            let mut seat = region.claim_lone_slot(Some(end)).map_err(Error::from)?;
            // Before the term starts, so that a region which can be adopted has it.
            let began = Entry::IncarnationBegan { incarnation };
            let time = state.clock.time.next(now);
            seat.sequencer.writer.append(began.encode(time));
            seat.sequencer.writer.commit();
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
fn fold_region(region: &Region, end: u64, state: &mut SequencerState) {
    let seat = region.active_slot();
    let mut bytes = Vec::new();
    let mut cursor = GoiCursor::new(&seat, GlobalSeq(end));
    while let Some((entry, time)) = cursor
        .advance(seat.committed())
        .expect("an entry is kept until it is durable")
    {
        bytes.clear();
        let is_plain = matches!(entry, Entry::Committed { batch, .. } if !batch.has_any_flag(BatchHeader::KEY));
        if let Some((lane, payload)) = Entry::payload(&entry.encode(time)).filter(|_| !is_plain) {
            bytes.resize(payload.len as usize, 0);
            let _ = region.lane(lane).copy(payload.offset, &mut bytes);
            bytes.truncate(if payload.crc_matches(&bytes) {
                usize::MAX
            } else {
                0
            });
        }
        state.apply(&entry, &bytes, cursor.position(), time);
    }
}
