//! Rebuilding the server's state from the newest good snapshot and the journal after it. Recovery
//! does this to the journal's end, and the archivist to the start of its last segment.

use embarcadero_protocol::{Entry, ErrorCode, GlobalSeq, Result};
use embarcadero_sequencer::streams::Keys;
use embarcadero_sequencer::{Limits, State};
use embarcadero_storage::journal::{Cursor, Disk, Journal, Point};
use embarcadero_storage::stored::Landmark;

use super::shelf::Shelf;
use super::snapshot::{self, Snapshot};
use super::tokens::PastTokens;
use super::{Digest, Registry, TokenHistory};
use crate::progress;

pub struct Fold {
    pub state: State,
    pub registry: Registry,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    pub secured: u64,
    /// The keys that are older than those in the state.
    shelves: Vec<Shelf>,
    limits: Limits,
    cursor: Cursor,
}

impl Fold {
    /// One whose state leaves the keys that are on shelves there.
    pub fn begin(journal: &Journal, limits: Limits, shards: usize) -> Result<Self> {
        let mut copies = Vec::new();
        for name in snapshot::FILES {
            match Snapshot::read_for(journal, name) {
                Err(error) if error.code() == ErrorCode::Damaged => {
                    tracing::warn!("not using a snapshot: {error}")
                }
                copy => copies.extend(copy?),
            }
        }
        let secured = copies
            .iter()
            .map(|it| it.at.segment)
            .min()
            .filter(|_| copies.len() == 2)
            .unwrap_or(0);
        let newest = copies.into_iter().max_by_key(|it| it.at.segment);
        Ok(Self {
            secured,
            ..Self::from(newest, journal, limits, shards)?
        })
    }

    fn from(
        snapshot: Option<Snapshot>,
        journal: &Journal,
        limits: Limits,
        shards: usize,
    ) -> Result<Self> {
        let Snapshot {
            at,
            streams,
            state,
            mut registry,
            shelves,
            keys,
            lacks_token_history,
        } = match snapshot {
            Some(snapshot) => snapshot,
            None if journal.manifest.first == 1 => {
                Snapshot::blank(journal.manifest.log, 1, Point::default())
            }
            None => return Err(snapshot::lost(journal.disk())),
        };
        let has_unowned_cursors = !registry.cursors.unowned.is_empty();
        if lacks_token_history
            && (has_unowned_cursors || registry.tokens.history != TokenHistory::Admin)
        {
            let past = PastTokens::search(journal, at.point.seq, has_unowned_cursors);
            registry.tokens.history = registry.tokens.history.max(past.history);
            if has_unowned_cursors {
                registry.cursors.add_early_actors(past.actors);
            }
        }
        let mut state = State::restore(limits, shards, &state);
        state.ledger.streams = streams.indexed();
        keys.into_iter()
            .for_each(|row| state.ledger.keys.recall(row));
        Ok(Self {
            state,
            registry,
            secured: 0,
            shelves,
            limits,
            cursor: journal.at_segment(at.segment)?,
        })
    }

    /// The fold up to the entry `end`, with every key in its state. It mends a shelf that has lost one copy.
    /// It calls `pause` after each fraction of a millisecond of folding.
    pub fn whole(
        journal: &Journal,
        end: u64,
        limits: Limits,
        shards: usize,
        pause: fn(),
    ) -> Result<Self> {
        let (mut fold, disk) = (Self::begin(journal, limits, shards)?, journal.disk());
        let recent = std::mem::replace(&mut fold.state.ledger.keys, Keys::new(limits.key_ttl));
        let shelves = std::mem::take(&mut fold.shelves);
        for (shelf, done) in shelves.iter().zip(1..) {
            progress::report("loading keys", "files", done, shelves.len() as u64);
            let (keys, flaw) = match shelf.read(disk) {
                Err(error) if error.code() == ErrorCode::Damaged && journal.manifest.first == 1 => {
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
            keys.into_iter()
                .for_each(|row| fold.state.ledger.keys.recall(row));
        }
        recent
            .iter()
            .for_each(|row| fold.state.ledger.keys.recall(row));
        fold.state
            .ledger
            .keys
            .expire_through(fold.state.expired_keys);
        fold.catch_up(end, pause).map(|()| fold)
    }

    fn catch_up(&mut self, end: u64, pause: fn()) -> Result<()> {
        let start = self.cursor.point().seq;
        while self.cursor.point().seq < end {
            self.advance(end, 64 << 10)?;
            pause();
            progress::report(
                "recovering",
                "entries",
                self.cursor.point().seq - start,
                end - start,
            );
        }
        Ok(())
    }

    /// Folds in entries up to `seq`, but stops after about `bytes`. Says whether it has got there.
    pub fn advance(&mut self, seq: u64, mut bytes: usize) -> Result<bool> {
        while self.cursor.point().seq < seq && bytes > 0 {
            let (entry, time) = self.cursor.advance()?;
            let payload = self.cursor.checked_payload()?;
            self.state
                .apply(&entry, payload, GlobalSeq(self.cursor.point().seq), time);
            self.registry.apply(self.cursor.words(), payload);
            bytes = bytes.saturating_sub(64 + payload.len());
        }
        Ok(self.cursor.point().seq >= seq)
    }

    /// Moves the oldest keys out of the state and onto shelves, as far as they fill those.
    pub fn shelve(&mut self, disk: &dyn Disk) -> Result<()> {
        let (keys, size) = (
            &mut self.state.ledger.keys,
            Shelf::size(self.limits.max_keys),
        );
        while keys.live() >= size as u64 {
            let oldest: Vec<_> = keys.iter().take(size).collect();
            self.shelves
                .push_mut(Shelf::of(&oldest))
                .write(disk, &oldest)?;
            keys.forget(size as u64);
        }
        Ok(())
    }

    /// Folds in the rest of a digest, which it has reached, and which ends where the segment starts.
    pub fn into_snapshot(
        mut self,
        digest: &Digest,
        journal: &Journal,
        segment: u64,
    ) -> Result<Snapshot> {
        let mut point = self.cursor.point();
        for (words, payload) in digest.iter().skip((point.seq - digest.after) as usize) {
            point.pass(words);
            let (entry, time) = Entry::decode(*words).expect("the sequencer writes valid entries");
            self.state
                .apply(&entry, payload, GlobalSeq(point.seq), time);
            self.registry.apply(words, payload);
        }
        self.shelve(journal.disk())?;
        let Self {
            state,
            registry,
            mut shelves,
            ..
        } = self;
        shelves.retain(|shelf| shelf.last > state.expired_keys);
        Ok(Snapshot {
            at: Landmark {
                log: journal.manifest.log,
                segment,
                point,
            },
            state: state.save(),
            keys: state.ledger.keys.iter().collect(),
            streams: state.ledger.streams,
            registry,
            shelves,
            lacks_token_history: false,
        })
    }
}
