//! Counts what each actor has of the sequencer's tables, to hold a tenant to its
//! [share](tenant_share).

use std::collections::HashMap;

use embarcadero_protocol::tenant::tenant_share;
use embarcadero_protocol::{ActorName, BUCKETS, Key, LogAge};

use crate::limits::SequencerLimits;

/// The number of actors for which a shard needs no allocation.
const RESERVED_ACTORS: usize = 128;

/// Occupied session slots, in all and in each bucket.
#[derive(Clone, Copy)]
struct SlotCounts {
    total: u32,
    by_bucket: [u32; BUCKETS],
}

impl SlotCounts {
    const ZERO: Self = Self {
        total: 0,
        by_bucket: [0; BUCKETS],
    };

    fn change(&mut self, bucket: usize, by: i32) {
        self.total = self.total.saturating_add_signed(by);
        self.by_bucket[bucket] = self.by_bucket[bucket].saturating_add_signed(by);
    }
}

/// The occupied slots of one shard's session table.
pub(crate) struct SessionCounts {
    all: SlotCounts,
    by_actor: HashMap<ActorName, SlotCounts>,
}

impl SessionCounts {
    pub fn new() -> Self {
        Self {
            all: SlotCounts::ZERO,
            by_actor: HashMap::with_capacity(RESERVED_ACTORS),
        }
    }

    #[inline]
    pub fn total(&self) -> u32 {
        self.all.total
    }

    pub fn add(&mut self, actor: &str, index: u32) {
        self.change(actor, index, 1);
    }

    pub fn remove(&mut self, actor: &str, index: u32) {
        self.change(actor, index, -1);
    }

    fn change(&mut self, actor: &str, index: u32, by: i32) {
        let bucket = index as usize % BUCKETS;
        self.all.change(bucket, by);
        let Some(actor) = ActorName::new(actor) else {
            return;
        };
        let own = self.by_actor.entry(actor).or_insert(SlotCounts::ZERO);
        own.change(bucket, by);
        if own.total == 0 {
            self.by_actor.remove(&actor);
        }
    }

    /// True if a tenant may take another slot. A client's name decides its bucket, so a tenant has
    /// a share of each bucket too.
    pub fn is_below_share(&self, actor: &str, bucket: usize, limits: &SequencerLimits) -> bool {
        let own = ActorName::new(actor).and_then(|actor| self.by_actor.get(&actor));
        let own = own.unwrap_or(&SlotCounts::ZERO);
        let in_table = tenant_share(limits.max_sessions as usize, self.all.total as usize);
        let free_in_bucket = limits
            .bucket_slots()
            .saturating_sub(self.all.by_bucket[bucket] as usize);
        (own.total as usize) < in_table && (own.by_bucket[bucket] as usize) < free_in_bucket
    }
}

/// The keys that an actor has added in the current period and in the one before. No key lives
/// longer than a period, so their sum bounds the actor's live keys.
#[derive(Default)]
struct RecentKeyCounts {
    period: u64,
    current: usize,
    previous: usize,
}

/// Bounds each tenant's idempotency keys in a log without a journal.
#[derive(Default)]
pub(crate) struct TenantKeyCounts {
    by_actor: HashMap<ActorName, RecentKeyCounts>,
}

impl TenantKeyCounts {
    /// Counts a new key, unless the actor has its share of a table that has `live_keys`.
    pub fn try_add(
        &mut self,
        actor: &str,
        now: LogAge,
        live_keys: usize,
        limits: &SequencerLimits,
    ) -> bool {
        let Some(actor) = ActorName::new(actor) else {
            return false;
        };
        let period = (u128::from(now.0) / limits.key_ttl.max(Key::BRIEF_TTL).as_nanos()) as u64;
        let counts = self.by_actor.entry(actor).or_default();
        if counts.period != period {
            let is_next = counts.period + 1 == period;
            *counts = RecentKeyCounts {
                period,
                current: 0,
                previous: if is_next { counts.current } else { 0 },
            };
        }
        let own = (counts.current + counts.previous).min(live_keys);
        let has_room = own < tenant_share(limits.max_keys as usize, live_keys);
        counts.current += usize::from(has_room);
        has_room
    }
}
