//! All that the sequencer remembers, apart from the agents that use it. Recovery and snapshots
//! build it by folding the log.

use serde::{Deserialize, Serialize};

use super::refusals::SavedRefusals;
use super::sessions::SavedSessions;
use super::{Ledger, Limits, Sessions, Stamp};
use crate::protocol::{Entry, LogTime, Origin};

/// The fold of a log.
pub struct State {
    /// One for each shard.
    pub shards: Vec<Sessions>,
    /// The streams.
    pub ledger: Ledger,
    /// The time of the last entry.
    pub time: LogTime,
    /// The last region that began.
    pub incarnation: u64,
}

/// A [`State`] as a snapshot stores it, but for the streams and their keys. The default is an empty log's.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    pub(super) sessions: SavedSessions,
    pub(super) refusals: SavedRefusals,
    time: LogTime,
    incarnation: u64,
}

/// The same in versions 1 and 2, with the count of their one stream's records.
#[derive(Deserialize)]
pub struct SavedStateV2(SavedSessions, u64, SavedRefusals, LogTime, u64);

impl From<SavedStateV2> for SavedState {
    fn from(SavedStateV2(sessions, _records, refusals, time, incarnation): SavedStateV2) -> Self {
        Self { sessions, refusals, time, incarnation }
    }
}

impl SavedState {
    /// The state of a log of which only this is known.
    pub fn forgotten(time: LogTime) -> Self {
        Self { time, ..Self::default() }
    }
}

impl State {
    /// Deals a saved state out to any number of shards.
    pub fn restore(limits: Limits, shards: usize, saved: &SavedState) -> Self {
        let mut shards: Vec<_> =
            (0..shards).map(|shard| Sessions::new(limits, shard, shards)).collect();
        saved.sessions.restore(&mut shards);
        let ledger = Ledger::restore(&limits, &saved.refusals);
        Self { shards, ledger, time: saved.time, incarnation: saved.incarnation }
    }

    /// The inverse of [`restore`](Self::restore).
    pub fn save(&self) -> SavedState {
        let (sessions, refusals) = (SavedSessions::of(&self.shards), self.ledger.refusals.save());
        SavedState { sessions, refusals, time: self.time, incarnation: self.incarnation }
    }

    /// Takes the limits of the region that it is to serve.
    pub fn fit(&mut self, limits: Limits) {
        self.shards.iter_mut().for_each(|shard| shard.fit(limits));
    }

    /// Folds in one entry, with its payload.
    pub fn apply(&mut self, entry: &Entry, payload: &[u8], stamp @ Stamp { time, .. }: Stamp) {
        self.time = time;
        self.ledger.apply(entry, payload, stamp);
        let shard = entry.session().bucket() % self.shards.len();
        match *entry {
            Entry::Began { incarnation } => {
                self.incarnation = incarnation;
                self.shards.iter_mut().for_each(|shard| shard.apply(entry, None, time));
            }
            Entry::Committed { batch, .. } => {
                self.shards[shard].recall(batch.session(), || Origin::parse(payload), time);
                self.shards[shard].apply(entry, None, time);
            }
            Entry::Opened { session, .. } => {
                self.shards[shard].apply(entry, Origin::parse(payload).as_ref(), time);
                self.shards[shard].delete_namesake(session.index() as u32, time);
            }
            _ => self.shards[shard].apply(entry, None, time),
        }
    }
}
