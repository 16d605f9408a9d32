//! Rebuilds a server's state from the newest good snapshot and the journal after it. Recovery
//! replays to the journal's end. The snapshot agent replays to the start of the last segment, and
//! saves the result as the next snapshot.

use embarcadero_protocol::{Entry, ErrorCode, GlobalSeq, Result};
use embarcadero_sequencer::{SequencerLimits, SequencerState};

use super::file::{Snapshot, no_usable_snapshot};
use super::head::{FILES, SnapshotHeader};
use super::past_tokens::add_past_tokens;
use super::recent_entries::RecentEntryBuffer;
use crate::journal::{Disk, JournalCursor, LogPosition, ReadOnlyJournal};
use crate::keys::{KeyFileBuilder, KeyStore};
use crate::metadata::MetadataState;
use crate::progress;
use crate::replay::{ReplayEntry, ReplayStopReason, ReplayTarget, replay};

/// The bytes that [`ReplayedState::load`] replays between two calls of its `pause`.
const BYTES_BETWEEN_PAUSES: usize = 64 << 10;

/// The sequencer's state and the metadata after some entry, with a cursor at that entry.
pub struct ReplayedState {
    pub state: SequencerState,
    pub metadata: MetadataState,
    /// The older segment of the snapshot's two copies, or zero unless both copies are good.
    /// Retention may remove only the segments before this one.
    pub snapshot_segment: u64,
    /// The files of the live keys that are older than the keys in `state`.
    key_files: KeyFileBuilder,
    cursor: JournalCursor,
}

/// Applies each entry to both parts of a server's state.
struct ServerReplayTarget<'a> {
    state: &'a mut SequencerState,
    metadata: &'a mut MetadataState,
}

impl ReplayTarget for ServerReplayTarget<'_> {
    /// Every batch's payload names its client, and may have a checkpoint.
    #[inline]
    fn needs_payload(_: &Entry) -> bool {
        true
    }

    #[inline]
    fn apply_entry(&mut self, next: &ReplayEntry<'_>) {
        self.state.apply_entry(next);
        self.metadata.apply(&next.words, next.payload);
    }
}

impl ReplayedState {
    /// The state of the newest good snapshot. It cannot find the keys that are in files, so it is
    /// enough for building the next snapshot, and not for running a sequencer.
    pub fn from_newest_snapshot(
        journal: &ReadOnlyJournal,
        limits: SequencerLimits,
        shards: usize,
    ) -> Result<Self> {
        let mut copies = Vec::new();
        for name in FILES {
            match Snapshot::read_matching(journal, name) {
                Ok(Some(copy)) => copies.push(copy),
                Ok(None) => {}
                Err(error) if error.code() == ErrorCode::Damaged => {
                    tracing::warn!("not using a snapshot: {error}");
                }
                Err(error) => return Err(error),
            }
        }
        let snapshot_segment = match &copies[..] {
            [first, second] => first.header.segment.min(second.header.segment),
            _ => 0,
        };
        let mut replayed = match copies.into_iter().max_by_key(|copy| copy.header.segment) {
            Some(newest) => Self::from_snapshot(newest, journal, limits, shards)?,
            None => Self::from_start_of_log(journal, limits, shards)?,
        };
        replayed.snapshot_segment = snapshot_segment;
        Ok(replayed)
    }

    fn from_start_of_log(
        journal: &ReadOnlyJournal,
        limits: SequencerLimits,
        shards: usize,
    ) -> Result<Self> {
        if journal.manifest.lacks_history() {
            return Err(no_usable_snapshot(journal.disk()));
        }
        let empty = Snapshot::empty(journal.manifest.log_id, 1, LogPosition::default());
        Self::from_snapshot(empty, journal, limits, shards)
    }

    fn from_snapshot(
        snapshot: Snapshot,
        journal: &ReadOnlyJournal,
        limits: SequencerLimits,
        shards: usize,
    ) -> Result<Self> {
        let mut metadata = snapshot.metadata;
        if snapshot.lacks_revoked_tokens {
            add_past_tokens(&mut metadata, journal, snapshot.header.position.seq);
        }
        let mut state = SequencerState::restore(limits, shards, &snapshot.state);
        state.rules.streams = snapshot.streams.indexed();
        for key in snapshot.keys {
            state.rules.keys.replay(key);
        }
        Ok(Self {
            state,
            metadata,
            snapshot_segment: 0,
            key_files: KeyFileBuilder::new(snapshot.key_files)?,
            cursor: journal.cursor_at_segment(snapshot.header.segment)?,
        })
    }

    /// The state after the entry `end`, ready for a sequencer, which will find the older keys
    /// through `keys`. `pause` is called after each fraction of a millisecond.
    pub fn load(
        journal: &ReadOnlyJournal,
        end: u64,
        keys: &mut KeyStore,
        limits: SequencerLimits,
        shards: usize,
        pause: fn(),
    ) -> Result<Self> {
        let mut replayed = Self::from_newest_snapshot(journal, limits, shards)?;
        match replayed.open_key_files(keys) {
            Ok(()) => replayed.catch_up(end, pause)?,
            Err(error)
                if error.code() == ErrorCode::Damaged && !journal.manifest.lacks_history() =>
            {
                tracing::warn!("rebuilding the snapshots: {error}");
                replayed = Self::from_start_of_log(journal, limits, shards)?;
                replayed.open_key_files(keys)?;
                replayed.catch_up(end, pause)?;
                // The snapshots are removed only now that the journal is known to replace them.
                for name in FILES {
                    journal.disk().discard(name)?;
                }
            }
            Err(error) => return Err(error),
        }
        Ok(replayed)
    }

    fn open_key_files(&mut self, keys: &mut KeyStore) -> Result<()> {
        let files = self.key_files.previous();
        keys.open(files)?;
        // The table is in the order of the log, so any keys of release 0.1's files go in first.
        let table = &mut self.state.rules.keys;
        let newest_keys: Vec<_> = table.recent_rows().collect();
        table.clear_recent();
        table.use_files(keys.shared().clone());
        for file in files.unsorted_files() {
            for key in keys.read_unsorted(file)? {
                table.replay(key);
            }
        }
        for key in newest_keys {
            table.replay(key);
        }
        Ok(())
    }

    fn catch_up(&mut self, end: u64, pause: fn()) -> Result<()> {
        let start = self.cursor.position().seq;
        while self.cursor.position().seq < end {
            self.replay_journal(end, BYTES_BETWEEN_PAUSES)?;
            pause();
            let done = self.cursor.position().seq - start;
            progress::report("recovering", "entries", done, end - start);
        }
        Ok(())
    }

    /// Applies the journal's entries up to `through`, but stops after about `max_bytes`.
    pub fn replay_journal(&mut self, through: u64, max_bytes: usize) -> Result<ReplayStopReason> {
        let mut target = ServerReplayTarget {
            state: &mut self.state,
            metadata: &mut self.metadata,
        };
        replay(&mut self.cursor, &mut target, through, max_bytes)
    }

    /// Moves the keys out of the state, and into key files as far as they fill any.
    pub fn write_full_key_files(&mut self, disk: &dyn Disk) -> Result<()> {
        let at = GlobalSeq(self.cursor.position().seq);
        self.key_files.take_keys(disk, &mut self.state.rules, at)
    }

    /// Applies the remaining entries from memory, and returns the snapshot at the start of
    /// `segment`. The replay must have reached `recent`, which must end where that segment starts.
    pub fn into_snapshot(
        mut self,
        recent: &RecentEntryBuffer,
        journal: &ReadOnlyJournal,
        segment: u64,
    ) -> Result<Snapshot> {
        let mut source = recent.source_at(self.cursor.position());
        let mut target = ServerReplayTarget {
            state: &mut self.state,
            metadata: &mut self.metadata,
        };
        replay(&mut source, &mut target, u64::MAX, usize::MAX)?;
        self.metadata.drop_deleted_streams();
        let at = GlobalSeq(source.position.seq);
        let key_files = self
            .key_files
            .finish(journal.disk(), &mut self.state.rules, at)?;
        Ok(Snapshot {
            header: SnapshotHeader {
                log_id: journal.manifest.log_id,
                segment,
                position: source.position,
            },
            state: self.state.save(),
            keys: Vec::new(),
            streams: self.state.rules.streams,
            metadata: self.metadata,
            key_files,
            lacks_revoked_tokens: false,
        })
    }
}
