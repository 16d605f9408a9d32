//! Rebuilding the server's state from the newest good snapshot and the journal after it. Recovery
//! does this to the journal's end, and the archivist to the start of its last segment.

use embarcadero_protocol::{Entry, ErrorCode, GlobalSeq, Result};
use embarcadero_sequencer::streams::IdempotencyKeyTable;
use embarcadero_sequencer::{SequencerLimits, SequencerState};
use embarcadero_storage::journal::{Disk, Journal, JournalCursor, LogPosition};
use embarcadero_storage::stored::SnapshotHeader;

use super::key_file::KeyFile;
use super::snapshot::{self, Snapshot};
use super::tokens::PastTokens;
use super::{HighestTokenPrivilege, MetadataState, RecentEntries};
use crate::progress;

pub struct ReplayedState {
    pub state: SequencerState,
    pub metadata: MetadataState,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    pub snapshot_segment: u64,
    /// The keys that are older than those in the state.
    key_files: Vec<KeyFile>,
    limits: SequencerLimits,
    cursor: JournalCursor,
}

impl ReplayedState {
    /// One whose state leaves the keys that are on shelves there.
    pub fn begin(journal: &Journal, limits: SequencerLimits, shards: usize) -> Result<Self> {
        let mut copies = Vec::new();
        for name in snapshot::FILES {
            match Snapshot::read_matching(journal, name) {
                Err(error) if error.code() == ErrorCode::Damaged => {
                    tracing::warn!("not using a snapshot: {error}")
                }
                copy => copies.extend(copy?),
            }
        }
        let secured = copies
            .iter()
            .map(|it| it.header.segment)
            .min()
            .filter(|_| copies.len() == 2)
            .unwrap_or(0);
        let newest = copies.into_iter().max_by_key(|it| it.header.segment);
        Ok(Self {
            snapshot_segment: secured,
            ..Self::from(newest, journal, limits, shards)?
        })
    }

    fn from(
        snapshot: Option<Snapshot>,
        journal: &Journal,
        limits: SequencerLimits,
        shards: usize,
    ) -> Result<Self> {
        let Snapshot {
            header: at,
            streams,
            state,
            metadata: mut registry,
            key_files: shelves,
            keys,
            lacks_token_history,
        } = match snapshot {
            Some(snapshot) => snapshot,
            None if journal.manifest.first_segment == 1 => {
                Snapshot::empty(journal.manifest.log_id, 1, LogPosition::default())
            }
            None => return Err(snapshot::no_usable_snapshot(journal.disk())),
        };
        let has_unowned_cursors = !registry.cursors.unowned.is_empty();
        if lacks_token_history
            && (has_unowned_cursors
                || registry.tokens.highest_privilege != HighestTokenPrivilege::Admin)
        {
            let past = PastTokens::search(journal, at.position.seq, has_unowned_cursors);
            registry.tokens.highest_privilege = registry
                .tokens
                .highest_privilege
                .max(past.highest_privilege);
            if has_unowned_cursors {
                registry.cursors.add_early_actors(past.actors);
            }
        }
        let mut state = SequencerState::restore(limits, shards, &state);
        state.rules.streams = streams.indexed();
        for row in keys.into_iter() {
            state.rules.keys.insert_or_replace(row);
        }
        Ok(Self {
            state,
            metadata: registry,
            snapshot_segment: 0,
            key_files: shelves,
            limits,
            cursor: journal.cursor_at_segment(at.segment)?,
        })
    }

    /// The fold up to the entry `end`, with every key in its state. It mends a shelf that has lost one copy.
    /// It calls `pause` after each fraction of a millisecond of folding.
    pub fn load(
        journal: &Journal,
        end: u64,
        limits: SequencerLimits,
        shards: usize,
        pause: fn(),
    ) -> Result<Self> {
        let mut fold = Self::begin(journal, limits, shards)?;
        let disk = journal.disk();
        let recent = std::mem::replace(
            &mut fold.state.rules.keys,
            IdempotencyKeyTable::new(limits.key_ttl),
        );
        let shelves = std::mem::take(&mut fold.key_files);
        for (shelf, done) in shelves.iter().zip(1..) {
            progress::report("loading keys", "files", done, shelves.len() as u64);
            let (keys, flaw) = match shelf.read(disk) {
                Err(error)
                    if error.code() == ErrorCode::Damaged
                        && journal.manifest.first_segment == 1 =>
                {
                    tracing::warn!("rebuilding the snapshots: {error}");
                    fold = Self::from(None, journal, limits, shards)?;
                    fold.catch_up(end, pause)?;
                    // Only now that the journal is known to stand in for them.
                    snapshot::FILES
                        .iter()
                        .try_for_each(|name| disk.discard(name))?;
                    return Ok(fold);
                }
                read => read?,
            };
            if let Some(flaw) = flaw {
                tracing::warn!("using the other copy of some keys: {flaw}");
                shelf.write(disk, &keys).or_else(|it| {
                    if it.code() == ErrorCode::DiskFull {
                        Ok(())
                    } else {
                        Err(it)
                    }
                })?;
            }
            for row in keys.into_iter() {
                fold.state.rules.keys.insert_or_replace(row);
            }
        }
        recent
            .iter()
            .for_each(|row| fold.state.rules.keys.insert_or_replace(row));
        fold.state
            .rules
            .keys
            .expire_through(fold.state.expired_keys);
        fold.catch_up(end, pause).map(|()| fold)
    }

    fn catch_up(&mut self, end: u64, pause: fn()) -> Result<()> {
        let start = self.cursor.position().seq;
        while self.cursor.position().seq < end {
            self.advance(end, 64 << 10)?;
            pause();
            progress::report(
                "recovering",
                "entries",
                self.cursor.position().seq - start,
                end - start,
            );
        }
        Ok(())
    }

    /// Folds in entries up to `seq`, but stops after about `bytes`. Says whether it has got there.
    pub fn advance(&mut self, seq: u64, mut bytes: usize) -> Result<bool> {
        while self.cursor.position().seq < seq && bytes > 0 {
            let (entry, time) = self.cursor.advance()?;
            let payload = self.cursor.checked_payload()?;
            self.state
                .apply(&entry, payload, GlobalSeq(self.cursor.position().seq), time);
            self.metadata.apply(self.cursor.words(), payload);
            bytes = bytes.saturating_sub(64 + payload.len());
        }
        Ok(self.cursor.position().seq >= seq)
    }

    /// Moves the oldest keys out of the state and onto shelves, as far as they fill those.
    pub fn shelve(&mut self, disk: &dyn Disk) -> Result<()> {
        let keys = &mut self.state.rules.keys;
        let size = KeyFile::capacity(self.limits.max_keys);
        while keys.live() >= size as u64 {
            let oldest: Vec<_> = keys.iter().take(size).collect();
            self.key_files
                .push_mut(KeyFile::for_keys(&oldest))
                .write(disk, &oldest)?;
            keys.remove_oldest(size as u64);
        }
        Ok(())
    }

    /// Folds in the rest of a digest, which it has reached, and which ends where the segment starts.
    pub fn into_snapshot(
        mut self,
        digest: &RecentEntries,
        journal: &Journal,
        segment: u64,
    ) -> Result<Snapshot> {
        let mut point = self.cursor.position();
        for (words, payload) in digest.iter().skip((point.seq - digest.after) as usize) {
            point.advance(words);
            let (entry, time) = Entry::decode(*words).expect("the sequencer writes valid entries");
            self.state
                .apply(&entry, payload, GlobalSeq(point.seq), time);
            self.metadata.apply(words, payload);
        }
        self.shelve(journal.disk())?;
        let Self {
            state,
            metadata: registry,
            key_files: mut shelves,
            ..
        } = self;
        shelves.retain(|shelf| shelf.last > state.expired_keys);
        Ok(Snapshot {
            header: SnapshotHeader {
                log_id: journal.manifest.log_id,
                segment,
                position: point,
            },
            state: state.save(),
            keys: state.rules.keys.iter().collect(),
            streams: state.rules.streams,
            metadata: registry,
            key_files: shelves,
            lacks_token_history: false,
        })
    }
}
