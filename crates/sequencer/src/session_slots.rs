//! The memory layout of a shard's sessions. Each session has 16 *hot* bytes that every batch
//! touches, and *cold* state for everything else, in separate arrays.
//!
//! An `index` is a session's slot and bucket together, as [`SessionId::index`] gives them.

use std::cell::Cell;

use embarcadero_protocol::{BUCKETS, ClientIdentity, ClientSeq, Order, SessionEndCause, SessionId};
use prefetch_index::prefetch_index;
use serde::{Deserialize, Serialize};

use crate::hold_buffer::GapStateId;
use crate::sorted_lists::SortedList;

const _: () = assert!(size_of::<HotSessionState>() == 16 && size_of::<ColdSessionState>() <= 160);

/// The part of a session that the fast path reads and writes.
#[derive(Clone, Copy)]
pub struct HotSessionState {
    /// The lowest `client_seq` without an outcome.
    pub next: u64,
    /// The session's generation, with [`Self::SLOW_PATH`] set if even an in-order batch needs the
    /// slow path. One comparison with a batch's generation therefore checks both.
    pub tagged_generation: u32,
    /// The log's age at the session's last entry, in seconds.
    pub active_at: u32,
}

impl HotSessionState {
    pub const SLOW_PATH: u32 = !SessionId::LAST_GENERATION;

    const UNUSED: Self = Self {
        next: 1,
        tagged_generation: Self::SLOW_PATH,
        active_at: 0,
    };

    #[inline]
    pub fn generation(&self) -> u32 {
        self.tagged_generation & !Self::SLOW_PATH
    }

    /// The last `client_seq` up to which every batch has an outcome.
    #[inline]
    pub fn last(&self) -> ClientSeq {
        ClientSeq(self.next - 1)
    }
}

/// Whether a slot holds an open session, an ended one, or none. Snapshots store the variant's
/// index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionSlotStatus {
    Open,
    /// The session was invalidated or banned. It still answers resends with their outcomes.
    Broken(SessionEndCause),
    /// The session has ended permanently. Only a named client keeps its slot in this status.
    Closed(SessionEndCause),
    /// The slot is available for another session.
    Free,
}

/// A client's Order 4 gaps in the current minute, which decide whether the client is banned.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GapsPerMinute {
    /// The log's age in seconds when the minute began or, for a banned client, when the ban began.
    pub since: u32,
    pub gaps: u32,
    /// The number of batches lost in the gaps.
    pub batches: u32,
}

impl GapsPerMinute {
    pub const fn starting_at(since: u32) -> Self {
        Self {
            since,
            gaps: 0,
            batches: 0,
        }
    }
}

/// An `Option<u32>` that takes four bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OptionalIndex(u32);

impl OptionalIndex {
    pub const NONE: Self = Self(u32::MAX);

    #[inline]
    pub fn some(index: u32) -> Self {
        Self(index)
    }

    #[inline]
    pub fn get(self) -> Option<u32> {
        (self != Self::NONE).then_some(self.0)
    }
}

/// The part of a session that only the slow path needs.
#[derive(Clone, Copy)]
pub struct ColdSessionState {
    pub status: SessionSlotStatus,
    pub order: Order,
    pub window: u16,
    /// The session's [`GapStateId`] while it has held batches. This is the only part of a session's
    /// ordering state that a replay of the log does not rebuild.
    pub gap: OptionalIndex,
    /// A set of numbers above `next`. In Order 2 these batches have an outcome, and in Orders 4 and
    /// 5 they have been returned.
    pub ahead: SortedList,
    /// The set of recent numbers that were declared lost.
    pub lost: SortedList,
    /// No batch is held until `next` has advanced this far, because `ahead` had no room to record a
    /// returned batch.
    pub no_hold_distance: u16,
    /// True if any batch of the session was declared lost.
    pub has_lost: bool,
    /// True if `lost` had no room for a range. A number that is missing from `lost` may then still
    /// have been lost.
    pub is_lost_set_incomplete: bool,
    /// True if the slot is in the session table's expiry queue.
    pub is_in_expiry_queue: bool,
    pub recent_gaps: GapsPerMinute,
    /// The generation at which this client got the slot. The generations from this one up to the
    /// current one are the client's fenced sessions.
    pub first_generation: u32,
    /// The next slot in the same chain of the name index or, in a free slot, the next free slot.
    pub chain: OptionalIndex,
    pub identity: ClientIdentity,
}

impl ColdSessionState {
    /// The state of a slot that no session has used.
    pub const UNUSED: Self = Self {
        status: SessionSlotStatus::Free,
        order: Order::Strict,
        window: 0,
        gap: OptionalIndex::NONE,
        ahead: SortedList::EMPTY,
        lost: SortedList::EMPTY,
        no_hold_distance: 0,
        has_lost: false,
        is_lost_set_incomplete: false,
        is_in_expiry_queue: false,
        recent_gaps: GapsPerMinute::starting_at(0),
        first_generation: 0,
        chain: OptionalIndex::NONE,
        identity: ClientIdentity::UNKNOWN,
    };

    #[inline]
    pub fn gap(&self) -> Option<GapStateId> {
        self.gap.get()
    }

    /// True if the session has not ended permanently.
    #[inline]
    pub fn is_live(&self) -> bool {
        matches!(
            self.status,
            SessionSlotStatus::Open | SessionSlotStatus::Broken(_)
        )
    }

    #[inline]
    pub fn end_cause(&self) -> Option<SessionEndCause> {
        match self.status {
            SessionSlotStatus::Broken(cause) | SessionSlotStatus::Closed(cause) => Some(cause),
            SessionSlotStatus::Open | SessionSlotStatus::Free => None,
        }
    }

    /// True if an in-order batch changes nothing but the hot state.
    #[inline]
    pub fn allows_fast_path(&self) -> bool {
        self.status == SessionSlotStatus::Open
            && self.gap == OptionalIndex::NONE
            && self.ahead.is_empty()
            && self.no_hold_distance == 0
    }
}

/// Maps a session's index to its place in a shard's array of hot state. The array has a row for
/// each slot, and a column for each of the shard's buckets.
struct HotColumns {
    /// Each bucket's column. Another shard's bucket has one that lies beyond any array.
    of_bucket: [usize; BUCKETS],
    count: usize,
}

impl HotColumns {
    fn new(owns_bucket: impl Fn(usize) -> bool) -> Self {
        let mut of_bucket = [usize::MAX / 2; BUCKETS];
        let mut count = 0;
        for bucket in (0..BUCKETS).filter(|&bucket| owns_bucket(bucket)) {
            of_bucket[bucket] = count;
            count += 1;
        }
        Self { of_bucket, count }
    }

    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        index / BUCKETS * self.count + self.of_bucket[index % BUCKETS]
    }
}

/// The hot state of a shard's sessions, for a loop that prefetches one session as it changes
/// another.
#[derive(Clone, Copy)]
pub struct HotSessionCells<'a> {
    cells: &'a [Cell<HotSessionState>],
    /// `None` if a session's index is its place.
    columns: Option<&'a HotColumns>,
}

impl<'a> HotSessionCells<'a> {
    #[inline(always)]
    fn place(self, id: SessionId) -> usize {
        self.columns
            .map_or(id.index(), |columns| columns.place(id.index()))
    }

    /// Starts loading a session's hot state into the cache.
    #[inline(always)]
    pub fn prefetch(self, id: SessionId) {
        prefetch_index(self.cells, self.place(id));
    }

    /// See [`SessionSlots::get_mut`].
    #[inline(always)]
    pub fn get(self, id: SessionId) -> Option<&'a Cell<HotSessionState>> {
        self.cells.get(self.place(id))
    }
}

/// The arrays that hold a shard's sessions.
pub struct SessionSlots {
    /// One array for all buckets, because separate arrays would compete for the same cache sets.
    hot: Vec<HotSessionState>,
    columns: HotColumns,
    /// Each bucket has its own array. Every snapshot would free one large array, and after freeing
    /// a block of that size glibc keeps twice as much free memory from the kernel.
    cold: [Vec<ColdSessionState>; BUCKETS],
    /// One word for each slot and one bit for each bucket, set if that session holds its early
    /// batches, as Orders 4 and 5 do.
    holds_early_batches: Vec<u64>,
    /// True if every session so far has had Order 4 or 5.
    all_hold_early_batches: bool,
}

impl SessionSlots {
    /// Reserves room for `slots` slots in each bucket for which `owns_bucket` is true.
    pub fn new(slots: usize, owns_bucket: impl Fn(usize) -> bool) -> Self {
        let capacity = |bucket| if owns_bucket(bucket) { slots } else { 0 };
        let columns = HotColumns::new(&owns_bucket);
        Self {
            hot: Vec::with_capacity(slots * columns.count),
            columns,
            cold: std::array::from_fn(|bucket| Vec::with_capacity(capacity(bucket))),
            holds_early_batches: Vec::with_capacity(slots),
            all_hold_early_batches: true,
        }
    }

    /// The number of slots that exist in a bucket, including free ones.
    pub fn bucket_len(&self, bucket: usize) -> usize {
        self.cold[bucket].len()
    }

    /// A number that is higher than every index in use.
    #[inline]
    pub fn index_limit(&self) -> u32 {
        (self.holds_early_batches.len() * BUCKETS) as u32
    }

    pub fn is_occupied(&self, index: u32) -> bool {
        let slot = self.cold[index as usize % BUCKETS].get(index as usize / BUCKETS);
        slot.is_some_and(|session| session.status != SessionSlotStatus::Free)
    }

    /// True if the hot state of all sessions is larger than a core's private caches.
    #[inline]
    pub fn exceeds_cache(&self) -> bool {
        self.index_limit() as usize * size_of::<HotSessionState>() > 1 << 20
    }

    #[inline(always)]
    pub fn hot_cells(&mut self) -> HotSessionCells<'_> {
        HotSessionCells {
            cells: Cell::from_mut(&mut self.hot[..]).as_slice_of_cells(),
            columns: (self.columns.count < BUCKETS).then_some(&self.columns),
        }
    }

    /// The hot state in the slot that `id` names, if the slot exists. It may have another
    /// generation.
    #[inline]
    pub fn get(&self, id: SessionId) -> Option<&HotSessionState> {
        (id.slot() < self.bucket_len(id.bucket())).then(|| self.hot(id.index() as u32))
    }

    /// Like [`get`](Self::get), but a slot that does not exist may have a hot state, with which no
    /// batch is in order.
    #[inline]
    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut HotSessionState> {
        self.hot.get_mut(self.columns.place(id.index()))
    }

    #[inline]
    pub fn hot(&self, index: u32) -> &HotSessionState {
        &self.hot[self.columns.place(index as usize)]
    }

    #[inline]
    pub fn cold(&self, index: u32) -> &ColdSessionState {
        &self.cold[index as usize % BUCKETS][index as usize / BUCKETS]
    }

    #[inline]
    pub fn cold_mut(&mut self, index: u32) -> &mut ColdSessionState {
        &mut self.cold[index as usize % BUCKETS][index as usize / BUCKETS]
    }

    #[inline]
    pub fn both_mut(&mut self, index: u32) -> (&mut HotSessionState, &mut ColdSessionState) {
        let bucket = index as usize % BUCKETS;
        let slot = index as usize / BUCKETS;
        (
            &mut self.hot[self.columns.place(index as usize)],
            &mut self.cold[bucket][slot],
        )
    }

    #[inline]
    pub fn all_hold_early_batches(&self) -> bool {
        self.all_hold_early_batches
    }

    /// True if the session's order level makes its early batches wait.
    #[inline]
    pub fn holds_early_batches(&self, id: SessionId) -> bool {
        let buckets = self.holds_early_batches.get(id.slot());
        buckets.is_some_and(|bits| (bits >> id.bucket()) & 1 == 1)
    }

    /// Creates the slot at `index` if it does not exist yet, and records its session's order level.
    pub fn prepare_slot(&mut self, index: u32, order: Order) {
        let bucket = index as usize % BUCKETS;
        let slot = index as usize / BUCKETS;
        if self.bucket_len(bucket) <= slot {
            self.cold[bucket].resize(slot + 1, ColdSessionState::UNUSED);
        }
        if self.holds_early_batches.len() <= slot {
            self.holds_early_batches.resize(slot + 1, 0);
            self.hot
                .resize((slot + 1) * self.columns.count, HotSessionState::UNUSED);
        }
        if matches!(order, Order::Gapped | Order::Strict) {
            self.holds_early_batches[slot] |= 1 << bucket;
        } else {
            self.holds_early_batches[slot] &= !(1 << bucket);
            self.all_hold_early_batches = false;
        }
    }
}
