//! The arrays that a shard's sessions lie in. An index is a slot and a bucket, as in [`SessionId`].

use embarcadero_protocol::{BUCKETS, Order, SessionId};
use prefetch_index::prefetch_index;

use crate::session::{ColdSessionState, HotSessionState, SessionSlotStatus};

pub struct SessionSlots {
    /// Not one array: once glibc has freed a block that large, as each snapshot would have it do, it keeps
    /// twice as much free memory from the kernel.
    hot: [Vec<HotSessionState>; BUCKETS],
    rest: [Vec<ColdSessionState>; BUCKETS],
    /// For each slot, a bit for each bucket in which its session's early batches wait for their turn.
    waits: Vec<u64>,
    /// No session so far has had an order in which they do not.
    all_wait: bool,
}

impl SessionSlots {
    /// Reserves room for this many slots in each bucket that `is_own`.
    pub fn new(slots: usize, is_own: impl Fn(usize) -> bool) -> Self {
        let room = |bucket| if is_own(bucket) { slots } else { 0 };
        Self {
            hot: std::array::from_fn(|bucket| Vec::with_capacity(room(bucket))),
            rest: std::array::from_fn(|bucket| Vec::with_capacity(room(bucket))),
            waits: Vec::with_capacity(slots),
            all_wait: true,
        }
    }

    /// The slots that a bucket has had.
    pub fn len(&self, bucket: usize) -> usize {
        self.rest[bucket].len()
    }

    /// One more than the highest index in use, or a little more.
    pub fn end(&self) -> u32 {
        (self.waits.len() * BUCKETS) as u32
    }

    pub fn is_taken(&self, index: u32) -> bool {
        let slot = self.rest[index as usize % BUCKETS].get(index as usize / BUCKETS);
        slot.is_some_and(|session| session.status != SessionSlotStatus::Free)
    }

    /// What is in the slot that an id names, if any session has had that.
    pub fn get(&self, id: SessionId) -> Option<&HotSessionState> {
        self.hot[id.bucket()].get(id.slot())
    }

    /// Whether there are more sessions than a core's own caches hold.
    #[inline]
    pub fn is_large(&self) -> bool {
        self.end() as usize * size_of::<HotSessionState>() > 1 << 20
    }

    /// Hints that a session will be looked at soon.
    #[inline]
    pub fn expect(&self, id: SessionId) {
        prefetch_index(&self.hot[id.bucket()], id.slot());
    }

    #[inline]
    pub fn hot_mut(&mut self, id: SessionId) -> Option<&mut HotSessionState> {
        self.hot[id.bucket()].get_mut(id.slot())
    }

    pub fn hot(&self, index: u32) -> &HotSessionState {
        &self.hot[index as usize % BUCKETS][index as usize / BUCKETS]
    }

    pub fn session(&self, index: u32) -> &ColdSessionState {
        &self.rest[index as usize % BUCKETS][index as usize / BUCKETS]
    }

    pub fn session_mut(&mut self, index: u32) -> &mut ColdSessionState {
        self.both_mut(index).1
    }

    pub fn both_mut(&mut self, index: u32) -> (&mut HotSessionState, &mut ColdSessionState) {
        let bucket = index as usize % BUCKETS;
        let slot = index as usize / BUCKETS;
        (&mut self.hot[bucket][slot], &mut self.rest[bucket][slot])
    }

    /// Whether the early batches of every session wait for their turn.
    #[inline]
    pub fn all_wait(&self) -> bool {
        self.all_wait
    }

    /// Whether this one's do.
    #[inline]
    pub fn waits(&self, id: SessionId) -> bool {
        self.waits
            .get(id.slot())
            .is_some_and(|bits| bits >> id.bucket() & 1 == 1)
    }

    /// Makes sure that a slot exists, for a session of this order.
    pub fn reach(&mut self, index: u32, order: Order) {
        let bucket = index as usize % BUCKETS;
        let slots = index as usize / BUCKETS + 1;
        if self.len(bucket) < slots {
            self.hot[bucket].resize(
                slots,
                HotSessionState {
                    next: 1,
                    gate: HotSessionState::DETOUR,
                    active_at: 0,
                },
            );
            self.rest[bucket].resize(slots, ColdSessionState::VACANT);
            self.waits.resize(self.waits.len().max(slots), 0);
        }
        let bits = &mut self.waits[slots - 1];
        let waits = matches!(order, Order::Gapped | Order::Strict);
        *bits = *bits & !(1 << bucket) | u64::from(waits) << bucket;
        self.all_wait &= waits;
    }
}
