//! Reads a data directory at start-up: what it holds, whether its journal is sound, and the state
//! that the newest good snapshot and the entries after it add up to.
//!
//! The journal is opened for writing only after all of it has been found sound.

use std::sync::Arc;

use embarcadero_protocol::{Error, Result};
use embarcadero_sequencer::SequencerState;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::{
    self, Disk, JournalCatalog, JournalManifest, JournalTail, JournalWriteBackend, JournalWriter,
    LogPosition, ReadOnlyJournal,
};
use embarcadero_storage::keys::KeyStore;
use embarcadero_storage::metadata::MetadataState;
use embarcadero_storage::replication;
use embarcadero_storage::snapshot::ReplayedState;

use crate::region_lifecycle;
use crate::settings::ResolvedSettings;

/// What the previous server has left in a data directory.
pub(crate) struct DataDirStartupSurvey {
    pub region_file: Option<RegionLocatorFile>,
    /// The id of the journal's log, if the directory has a journal.
    pub log_id: Option<u128>,
}

impl DataDirStartupSurvey {
    /// Reads the directory, after finishing any truncation or snapshot installation that a crash
    /// has interrupted. With the journal turned off, it refuses a directory that has a journal.
    pub fn read(disk: &Arc<dyn Disk>, settings: &ResolvedSettings) -> Result<Self> {
        if settings.journal_enabled {
            replication::finish_pending(&**disk)?;
        } else if ReadOnlyJournal::open(disk)?.is_some() {
            return Err(Error::invalid(format!(
                "{:?} holds a journal, but journal.enabled is false",
                disk.location()
            ))
            .with_help("leave the journal on, or choose another directory"));
        }
        region_lifecycle::refuse_cluster_member(&**disk)?;
        let region_file = RegionLocatorFile::read(&**disk)?;
        let log_id = ReadOnlyJournal::open(disk)?.map(|journal| journal.manifest.log_id);
        let had_journal = region_file.as_ref().is_some_and(|file| file.has_journal);
        if settings.journal_enabled && had_journal && log_id.is_none() {
            return Err(journal::journal_missing(&**disk));
        }
        Ok(Self {
            region_file,
            log_id,
        })
    }
}

/// A journal that has been found sound and has been replayed, but is not open for writing.
pub(crate) struct RecoveredJournal {
    catalog: Arc<JournalCatalog>,
    tail: JournalTail,
    replayed: ReplayedState,
    keys: KeyStore,
}

/// A journal that is ready for more entries.
pub(crate) struct WritableJournal {
    pub catalog: Arc<JournalCatalog>,
    pub writer: JournalWriter,
    /// The metadata as of the journal's last entry.
    pub metadata: MetadataState,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    pub snapshot_segment: u64,
    pub keys: KeyStore,
}

impl RecoveredJournal {
    /// Checks and replays the directory's journal. If there is none, this creates an empty journal
    /// for the log `log_id`. A bad frame up to the entry `known_synced` is damage, and not a torn
    /// write. `shards` is `None` for a server that never orders.
    pub fn load(
        disk: &Arc<dyn Disk>,
        log_id: u128,
        known_synced: u64,
        settings: &ResolvedSettings,
        shards: Option<usize>,
    ) -> Result<Self> {
        let catalog = JournalCatalog::open(disk, log_id)?;
        let journal = catalog.journal();
        journal.require_segments()?;
        let mut tail = JournalTail::read(&journal, known_synced)?;
        tail.require_undamaged()?;
        // The replay reads the tail again, and a member reports it to the others as synced.
        tail.make_durable(journal.disk())?;
        let limits = settings.replay_limits();
        let mut keys = KeyStore::new(disk.clone(), shards.is_some());
        let shards = shards.unwrap_or(1);
        let replayed =
            ReplayedState::load(&journal, tail.end.seq, &mut keys, limits, shards, || {})?;
        Ok(Self {
            catalog: Arc::new(catalog),
            tail,
            replayed,
            keys,
        })
    }

    pub fn manifest(&self) -> JournalManifest {
        self.catalog.journal().manifest
    }

    pub fn log_id(&self) -> u128 {
        self.manifest().log_id
    }

    /// The position of the journal's last entry.
    pub fn end(&self) -> LogPosition {
        self.tail.end
    }

    /// The last incarnation that began in the journal.
    pub fn incarnation(&self) -> u64 {
        self.replayed.state.incarnation
    }

    /// Frees the replayed state, for a caller that is about to change the journal.
    pub fn into_journal_and_end(self) -> (ReadOnlyJournal, LogPosition) {
        (self.catalog.journal(), self.tail.end)
    }

    /// Opens the journal for more entries, and returns it with the sequencer's state as of its last
    /// entry. `is_member` says that a committee's member will write it.
    pub fn open_for_writing(
        self,
        write_backend: Box<dyn JournalWriteBackend>,
        settings: &ResolvedSettings,
        is_member: bool,
    ) -> Result<(WritableJournal, SequencerState)> {
        let writer = JournalWriter::resume(
            self.catalog.clone(),
            &self.tail,
            write_backend,
            settings.segment_bytes(),
        )?;
        self.catalog.reopen(is_member)?;
        let journal = WritableJournal {
            catalog: self.catalog,
            writer,
            metadata: self.replayed.metadata,
            snapshot_segment: self.replayed.snapshot_segment,
            keys: self.keys,
        };
        Ok((journal, self.replayed.state))
    }
}
