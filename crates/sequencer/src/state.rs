//! The sequencer's lasting state, separate from the agents that use it. Recovery and snapshots
//! build this state by replaying the log.

use embarcadero_protocol::{
    BatchHeader, ClientIdentity, Entry, GlobalSeq, LogAge, LogTimeAndAge, LogTimestamp,
};
use serde::{Deserialize, Serialize};

use crate::limits::SequencerLimits;
use crate::producers::ProducerTable;
use crate::refusals::SavedRefusalHistory;
use crate::session_table::{SavedSessionTable, SessionTable};
use crate::stream_rules::{EntrySeqAndAge, StreamRuleEnforcer};

/// The sessions, streams and clock that result from applying a log's entries.
pub struct SequencerState {
    /// The session table of each shard.
    pub shards: Vec<SessionTable>,
    /// The streams, with their idempotency keys and refusals.
    pub rules: StreamRuleEnforcer,
    /// The clock at the last entry.
    pub clock: LogTimeAndAge,
    /// The incarnation of the last region that began.
    pub incarnation: u64,
}

impl SequencerState {
    /// Restores a saved state, and distributes its sessions over `shards` shards.
    pub fn restore(limits: SequencerLimits, shards: usize, saved: &SavedSequencerState) -> Self {
        let mut tables: Vec<_> = (0..shards)
            .map(|shard| SessionTable::new(limits, shard, shards))
            .collect();
        saved.sessions.restore(&mut tables);
        let mut rules = StreamRuleEnforcer::restore(&limits, &saved.refusals);
        rules.producers = saved.producers.clone();
        rules.keys.expire_before(saved.keys_expired_before);
        Self {
            shards: tables,
            rules,
            clock: saved.clock,
            incarnation: saved.incarnation,
        }
    }

    /// The inverse of [`restore`](Self::restore).
    pub fn save(&self) -> SavedSequencerState {
        SavedSequencerState {
            sessions: SavedSessionTable::of(&self.shards),
            refusals: self.rules.refusals.save(),
            clock: self.clock,
            keys_expired_before: self.rules.keys.expiry().appended_before,
            incarnation: self.incarnation,
            producers: self.rules.producers.clone(),
        }
    }

    /// Adopts the limits of the region that the state is about to serve.
    pub fn set_limits(&mut self, limits: SequencerLimits) {
        for table in &mut self.shards {
            table.set_limits(limits);
        }
    }

    /// Applies the entry that has the number `seq` and the timestamp `time`.
    pub fn apply(&mut self, entry: &Entry, payload: &[u8], seq: GlobalSeq, time: LogTimestamp) {
        self.clock.apply(entry, time);
        let age = self.clock.age;
        self.rules
            .apply(entry, payload, EntrySeqAndAge { seq, age });
        let shard = entry.session().bucket() % self.shards.len();
        let sessions = &mut self.shards[shard];
        match *entry {
            Entry::Clock {
                keys_expired_before,
                ..
            } => self.rules.keys.expire_before(keys_expired_before),
            Entry::IncarnationBegan { incarnation } => {
                self.incarnation = incarnation;
                for table in &mut self.shards {
                    table.apply(entry, None, age);
                }
            }
            // Of an atomic batch's entries, only the last counts for the session.
            Entry::Committed { batch, .. } if batch.has_any_flag(BatchHeader::ATOMIC) => {}
            Entry::Committed { batch, .. } => {
                sessions.recover_from_batch(
                    batch.session(),
                    || ClientIdentity::parse(payload),
                    age,
                );
                sessions.apply(entry, None, age);
            }
            Entry::Opened { session, .. } => {
                sessions.apply(entry, ClientIdentity::parse(payload).as_ref(), age);
                sessions.delete_duplicate_client(session.index() as u32, age);
            }
            _ => sessions.apply(entry, None, age),
        }
    }
}

/// A [`SequencerState`] as a snapshot stores it, without the streams and their keys, which are
/// stored separately. The default is the state of an empty log.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedSequencerState {
    pub(crate) sessions: SavedSessionTable,
    pub(crate) refusals: SavedRefusalHistory,
    clock: LogTimeAndAge,
    keys_expired_before: LogAge,
    incarnation: u64,
    producers: ProducerTable,
}

impl SavedSequencerState {
    /// The state of a log of which only the last timestamp is known.
    pub fn empty_at(time: LogTimestamp) -> Self {
        Self {
            clock: LogTimeAndAge::without_steps(time),
            ..Self::default()
        }
    }

    /// The incarnation of the last region that began, or zero if it is not known.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }
}

/// The sequencer's state as snapshots of version 3 store it.
#[derive(Deserialize)]
pub struct SavedSequencerStateV3 {
    sessions: SavedSessionTable,
    refusals: SavedRefusalHistory,
    time: LogTimestamp,
    incarnation: u64,
}

impl From<SavedSequencerStateV3> for SavedSequencerState {
    fn from(saved: SavedSequencerStateV3) -> Self {
        Self {
            sessions: saved.sessions,
            refusals: saved.refusals,
            incarnation: saved.incarnation,
            ..Self::empty_at(saved.time)
        }
    }
}

/// The sequencer's state as snapshots of versions 1 and 2 store it.
#[derive(Deserialize)]
pub struct SavedSequencerStateV2 {
    sessions: SavedSessionTable,
    /// The record count of the log's only stream. The snapshot's header has the same number.
    _records: u64,
    refusals: SavedRefusalHistory,
    time: LogTimestamp,
    incarnation: u64,
}

impl From<SavedSequencerStateV2> for SavedSequencerState {
    fn from(saved: SavedSequencerStateV2) -> Self {
        Self {
            sessions: saved.sessions,
            refusals: saved.refusals,
            incarnation: saved.incarnation,
            ..Self::empty_at(saved.time)
        }
    }
}
