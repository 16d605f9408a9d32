//! All that the sequencer remembers, apart from the agents that use it. Recovery and snapshots
//! build it by folding the log.

use embarcadero_protocol::{Entry, GlobalSeq, LogClock, LogTime, Origin};
use serde::{Deserialize, Serialize};

use crate::refusals::SavedRefusals;
use crate::sessions::SavedSessions;
use crate::{Ledger, Limits, Sessions, Stamp};

/// The fold of a log.
pub struct State {
    /// One for each shard.
    pub shards: Vec<Sessions>,
    /// The streams.
    pub ledger: Ledger,
    /// The clock at the last entry.
    pub clock: LogClock,
    /// The log has recorded that the keys of the entries up to this one have expired.
    pub expired_keys: GlobalSeq,
    /// The last region that began.
    pub incarnation: u64,
}

/// A [`State`] as a snapshot stores it, but for the streams and their keys. The default is an empty log's.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    pub(super) sessions: SavedSessions,
    pub(super) refusals: SavedRefusals,
    clock: LogClock,
    expired_keys: GlobalSeq,
    incarnation: u64,
}

/// The same in version 3.
#[derive(Deserialize)]
pub struct SavedStateV3(SavedSessions, SavedRefusals, LogTime, u64);

impl From<SavedStateV3> for SavedState {
    fn from(SavedStateV3(sessions, refusals, time, incarnation): SavedStateV3) -> Self {
        Self {
            sessions,
            refusals,
            incarnation,
            ..Self::forgotten(time)
        }
    }
}

/// The same in versions 1 and 2, with the count of their one stream's records.
#[derive(Deserialize)]
pub struct SavedStateV2(SavedSessions, u64, SavedRefusals, LogTime, u64);

impl From<SavedStateV2> for SavedState {
    fn from(SavedStateV2(sessions, _records, refusals, time, incarnation): SavedStateV2) -> Self {
        SavedStateV3(sessions, refusals, time, incarnation).into()
    }
}

impl SavedState {
    /// The state of a log of which only this is known.
    pub fn forgotten(time: LogTime) -> Self {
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

impl State {
    /// Deals a saved state out to any number of shards.
    pub fn restore(limits: Limits, shards: usize, saved: &SavedState) -> Self {
        let mut shards: Vec<_> = (0..shards)
            .map(|shard| Sessions::new(limits, shard, shards))
            .collect();
        saved.sessions.restore(&mut shards);
        let ledger = Ledger::restore(&limits, &saved.refusals);
        Self {
            shards,
            ledger,
            clock: saved.clock,
            expired_keys: saved.expired_keys,
            incarnation: saved.incarnation,
        }
    }

    /// The inverse of [`restore`](Self::restore).
    pub fn save(&self) -> SavedState {
        let (sessions, refusals) = (SavedSessions::of(&self.shards), self.ledger.refusals.save());
        SavedState {
            sessions,
            refusals,
            clock: self.clock,
            expired_keys: self.expired_keys,
            incarnation: self.incarnation,
        }
    }

    /// Takes the limits of the region that it is to serve.
    pub fn fit(&mut self, limits: Limits) {
        self.shards.iter_mut().for_each(|shard| shard.fit(limits));
    }

    /// Folds in one entry, with its payload, its number and its timestamp.
    pub fn apply(&mut self, entry: &Entry, payload: &[u8], seq: GlobalSeq, time: LogTime) {
        self.clock.apply(entry, time);
        let age = self.clock.age;
        self.ledger.apply(entry, payload, Stamp { seq, age });
        let shard = entry.session().bucket() % self.shards.len();
        match *entry {
            Entry::Clock { expired_keys, .. } => {
                self.expired_keys = expired_keys;
                self.ledger.keys.expire_through(expired_keys);
            }
            Entry::Began { incarnation } => {
                self.incarnation = incarnation;
                self.shards
                    .iter_mut()
                    .for_each(|shard| shard.apply(entry, None, age));
            }
            Entry::Committed { batch, .. } => {
                self.shards[shard].recall(batch.session(), || Origin::parse(payload), age);
                self.shards[shard].apply(entry, None, age);
            }
            Entry::Opened { session, .. } => {
                self.shards[shard].apply(entry, Origin::parse(payload).as_ref(), age);
                self.shards[shard].delete_namesake(session.index() as u32, age);
            }
            _ => self.shards[shard].apply(entry, None, age),
        }
    }
}
