//! Sessions as a snapshot stores them: plain rows, the same for any number of shards.

use embarcadero_protocol::{BUCKETS, ClientIdentity, LaneId, Order, SessionId};
use serde::{Deserialize, Serialize};

use super::SessionTable;
use crate::session::{ColdSessionState, HotSessionState, RecentGapCounts, SessionSlotStatus};

/// See [`HotSessionState`] and [`Session`] for the fields.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedSession {
    pub id: SessionId,
    pub next: u64,
    pub active_at: u32,
    pub status: SessionSlotStatus,
    pub order: Order,
    pub window: u16,
    pub ahead: Vec<(u64, u64)>,
    pub lost: Vec<(u64, u64)>,
    pub unheld: u16,
    pub has_lost: bool,
    pub forgot: bool,
    pub strikes: RecentGapCounts,
    pub first_generation: u32,
    pub origin: ClientIdentity,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedSessionTable {
    /// Free slots too, whose generations must never be given out again.
    pub slots: Vec<SavedSession>,
    /// The stacks of free slots, each from its top.
    free: Vec<u32>,
    /// Lane, session and owner.
    pub bound: Vec<(u16, SessionId, u32)>,
}

impl SavedSessionTable {
    pub fn of(shards: &[SessionTable]) -> Self {
        let mut saved = Self::default();
        for bucket in 0..BUCKETS {
            let shard = &shards[bucket % shards.len()];
            let indexes = (0..shard.slots.len(bucket)).map(|slot| slot * BUCKETS + bucket);
            saved
                .slots
                .extend(indexes.map(|index| shard.save(index as u32)));
            let below = |&index: &u32| shard.slots.session(index).chain.get();
            saved
                .free
                .extend(std::iter::successors(shard.free[bucket].get(), below));
            for (lane, bound) in shard.bound.iter().enumerate() {
                saved
                    .bound
                    .extend(bound[bucket].map(|(id, owner)| (lane as u16, id, owner)));
            }
        }
        saved
    }

    /// Fills shards that are empty.
    pub fn restore(&self, shards: &mut [SessionTable]) {
        let count = shards.len();
        self.slots
            .iter()
            .for_each(|row| shards[row.id.bucket() % count].restore(row));
        self.free
            .iter()
            .rev()
            .for_each(|&index| shards[index as usize % BUCKETS % count].free(index));
        for &(lane, id, owner) in &self.bound {
            shards[id.bucket() % count].bind(LaneId(lane), id, owner);
        }
    }
}

impl SessionTable {
    fn save(&self, index: u32) -> SavedSession {
        let hot = self.slots.hot(index);
        let session = self.slots.session(index);
        SavedSession {
            id: self.id(index),
            next: hot.next,
            active_at: hot.active_at,
            status: session.status,
            order: session.order,
            window: session.window,
            ahead: self.ahead.iter(session.ahead).collect(),
            lost: self.lost.iter(session.lost).collect(),
            unheld: session.unheld,
            has_lost: session.has_lost,
            forgot: session.forgot,
            strikes: session.strikes,
            first_generation: session.first_generation,
            origin: session.origin,
        }
    }

    fn restore(&mut self, row: &SavedSession) {
        let SavedSession {
            id,
            next,
            active_at,
            status,
            order,
            window,
            unheld,
            ..
        } = *row;
        let SavedSession {
            has_lost,
            forgot,
            strikes,
            first_generation,
            origin,
            ..
        } = *row;
        let index = id.index() as u32;
        self.slots.reach(index, order);
        let (hot, session) = self.slots.both_mut(index);
        *hot = HotSessionState {
            next,
            gate: id.generation(),
            active_at,
        };
        *session = ColdSessionState {
            status,
            order,
            window,
            unheld,
            has_lost,
            forgot,
            ..ColdSessionState::VACANT
        };
        *session = ColdSessionState {
            strikes,
            first_generation,
            origin,
            ..*session
        };
        row.ahead
            .iter()
            .for_each(|run| self.ahead.insert(&mut session.ahead, run.0, run.1));
        row.lost
            .iter()
            .for_each(|run| self.lost.insert(&mut session.lost, run.0, run.1));
        if session.is_live() {
            session.queued = true;
            self.watch_idleness(index, active_at);
        }
        if status != SessionSlotStatus::Free {
            self.enrol(index);
        }
        self.set_gate(index);
    }
}
