//! All that the sequencer remembers, apart from the agents that use it. Recovery and snapshots
//! build it by folding the log.

use embarcadero_protocol::{ClientIdentity, Entry, GlobalSeq, LogClock, LogTime};
use serde::{Deserialize, Serialize};

use crate::refusals::SavedRefusals;
use crate::sessions::SavedSessionTable;
use crate::{EntryStamp, SequencerLimits, SessionTable, StreamRules};

/// The fold of a log.
pub struct SequencerState {
    /// One for each shard.
    pub shards: Vec<SessionTable>,
    /// The streams.
    pub rules: StreamRules,
    /// The clock at the last entry.
    pub clock: LogClock,
    /// The log has recorded that the keys of the entries up to this one have expired.
    pub expired_keys: GlobalSeq,
    /// The last region that began.
    pub incarnation: u64,
}

/// A [`State`] as a snapshot stores it, but for the streams and their keys. The default is an empty log's.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedSequencerState {
    pub(super) sessions: SavedSessionTable,
    pub(super) refusals: SavedRefusals,
    clock: LogClock,
    expired_keys: GlobalSeq,
    incarnation: u64,
}

/// The same in version 3.
#[derive(Deserialize)]
pub struct SavedSequencerStateV3(SavedSessionTable, SavedRefusals, LogTime, u64);

impl From<SavedSequencerStateV3> for SavedSequencerState {
    fn from(
        SavedSequencerStateV3(sessions, refusals, time, incarnation): SavedSequencerStateV3,
    ) -> Self {
        Self {
            sessions,
            refusals,
            incarnation,
            ..Self::empty_at(time)
        }
    }
}

/// The same in versions 1 and 2, with the count of their one stream's records.
#[derive(Deserialize)]
pub struct SavedSequencerStateV2(SavedSessionTable, u64, SavedRefusals, LogTime, u64);

impl From<SavedSequencerStateV2> for SavedSequencerState {
    fn from(
        SavedSequencerStateV2(sessions, _records, refusals, time, incarnation): SavedSequencerStateV2,
    ) -> Self {
        SavedSequencerStateV3(sessions, refusals, time, incarnation).into()
    }
}

impl SavedSequencerState {
    /// The state of a log of which only this is known.
    pub fn empty_at(time: LogTime) -> Self {
        Self {
            clock: LogClock::without_steps(time),
            ..Self::default()
        }
    }

    /// The last region that began, or zero if that is not known.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }
}

impl SequencerState {
    /// Deals a saved state out to any number of shards.
    pub fn restore(limits: SequencerLimits, shards: usize, saved: &SavedSequencerState) -> Self {
        let mut shards: Vec<_> = (0..shards)
            .map(|shard| SessionTable::new(limits, shard, shards))
            .collect();
        saved.sessions.restore(&mut shards);
        let ledger = StreamRules::restore(&limits, &saved.refusals);
        Self {
            shards,
            rules: ledger,
            clock: saved.clock,
            expired_keys: saved.expired_keys,
            incarnation: saved.incarnation,
        }
    }

    /// The inverse of [`restore`](Self::restore).
    pub fn save(&self) -> SavedSequencerState {
        let sessions = SavedSessionTable::of(&self.shards);
        let refusals = self.rules.refusals.save();
        SavedSequencerState {
            sessions,
            refusals,
            clock: self.clock,
            expired_keys: self.expired_keys,
            incarnation: self.incarnation,
        }
    }

    /// Takes the limits of the region that it is to serve.
    pub fn set_limits(&mut self, limits: SequencerLimits) {
        self.shards.iter_mut().for_each(|shard| shard.fit(limits));
    }

    /// Folds in one entry, with its payload, its number and its timestamp.
    pub fn apply(&mut self, entry: &Entry, payload: &[u8], seq: GlobalSeq, time: LogTime) {
        self.clock.apply(entry, time);
        let age = self.clock.age;
        self.rules.apply(entry, payload, EntryStamp { seq, age });
        let shard = entry.session().bucket() % self.shards.len();
        match *entry {
            Entry::Clock { expired_keys, .. } => {
                self.expired_keys = expired_keys;
                self.rules.keys.expire_through(expired_keys);
            }
            Entry::IncarnationBegan { incarnation } => {
                self.incarnation = incarnation;
                self.shards
                    .iter_mut()
                    .for_each(|shard| shard.apply(entry, None, age));
            }
            Entry::Committed { batch, .. } => {
                self.shards[shard].recall(batch.session(), || ClientIdentity::parse(payload), age);
                self.shards[shard].apply(entry, None, age);
            }
            Entry::Opened { session, .. } => {
                self.shards[shard].apply(entry, ClientIdentity::parse(payload).as_ref(), age);
                self.shards[shard].delete_namesake(session.index() as u32, age);
            }
            _ => self.shards[shard].apply(entry, None, age),
        }
    }
}
