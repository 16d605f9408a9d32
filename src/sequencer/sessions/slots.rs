//! The arrays that a shard's sessions lie in. An index is a slot and a bucket, as in [`SessionId`].

use embarcadero_shm::prefetch;

use crate::protocol::{BUCKETS, Order, SessionId};
use crate::sequencer::session::{Hot, Session, Status};

pub struct Slots {
    /// A row for each slot, with a column for each of the shard's buckets.
    hot: Vec<Hot>,
    grid: Grid,
    rest: [Vec<Session>; BUCKETS],
    /// For each slot, a bit for each bucket in which its session's early batches wait for their turn.
    waits: Vec<u64>,
    /// No session so far has had an order in which they do not.
    all_wait: bool,
}

struct Grid {
    width: usize,
    /// That of another shard's bucket lies beyond any array.
    columns: [usize; BUCKETS],
}

impl Grid {
    #[inline]
    fn place(&self, index: usize) -> usize {
        index / BUCKETS * self.width + self.columns[index % BUCKETS]
    }
}

impl Slots {
    /// Reserves room for this many slots in each bucket that `is_own`.
    pub fn new(slots: usize, is_own: impl Fn(usize) -> bool) -> Self {
        let mut grid = Grid { width: 0, columns: [usize::MAX / 2; BUCKETS] };
        for bucket in (0..BUCKETS).filter(|&bucket| is_own(bucket)) {
            (grid.columns[bucket], grid.width) = (grid.width, grid.width + 1);
        }
        Self {
            hot: Vec::with_capacity(slots * grid.width),
            grid,
            rest: std::array::from_fn(|it| Vec::with_capacity(if is_own(it) { slots } else { 0 })),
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
        slot.is_some_and(|session| session.status != Status::Free)
    }

    /// What is in the slot that an id names, if any session has had that.
    pub fn get(&self, id: SessionId) -> Option<&Hot> {
        (id.slot() < self.len(id.bucket())).then(|| &self.hot[self.grid.place(id.index())])
    }

    /// Whether there are more sessions than a core's own caches hold.
    #[inline]
    pub fn is_large(&self) -> bool {
        size_of_val(&self.hot[..]) > 1 << 20
    }

    /// Hints that a session will be looked at soon.
    #[inline]
    pub fn expect(&self, id: SessionId) {
        prefetch(self.hot.as_ptr().wrapping_add(self.grid.place(id.index())));
    }

    /// For a loop over batches. A slot that no session has had may be there, with a gate that is shut.
    #[inline]
    pub fn hot_mut(&mut self, id: SessionId) -> Option<&mut Hot> {
        self.hot.get_mut(self.grid.place(id.index()))
    }

    pub fn hot(&self, index: u32) -> &Hot {
        &self.hot[self.grid.place(index as usize)]
    }

    pub fn session(&self, index: u32) -> &Session {
        &self.rest[index as usize % BUCKETS][index as usize / BUCKETS]
    }

    pub fn session_mut(&mut self, index: u32) -> &mut Session {
        self.both_mut(index).1
    }

    pub fn both_mut(&mut self, index: u32) -> (&mut Hot, &mut Session) {
        let index = index as usize;
        (&mut self.hot[self.grid.place(index)], &mut self.rest[index % BUCKETS][index / BUCKETS])
    }

    /// Whether the early batches of every session wait for their turn.
    #[inline]
    pub fn all_wait(&self) -> bool {
        self.all_wait
    }

    /// Whether this one's do.
    #[inline]
    pub fn waits(&self, id: SessionId) -> bool {
        self.waits.get(id.slot()).is_some_and(|bits| bits >> id.bucket() & 1 == 1)
    }

    /// Makes sure that a slot exists, for a session of this order.
    pub fn reach(&mut self, index: u32, order: Order) {
        let (bucket, slots) = (index as usize % BUCKETS, index as usize / BUCKETS + 1);
        if self.len(bucket) < slots {
            let rows = self.waits.len().max(slots);
            self.hot
                .resize(rows * self.grid.width, Hot { next: 1, gate: Hot::DETOUR, active_at: 0 });
            self.rest[bucket].resize(slots, Session::VACANT);
            self.waits.resize(rows, 0);
        }
        let (bits, waits) =
            (&mut self.waits[slots - 1], matches!(order, Order::Gapped | Order::Strict));
        *bits = *bits & !(1 << bucket) | u64::from(waits) << bucket;
        self.all_wait &= waits;
    }
}
