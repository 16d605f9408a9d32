//! A ring of 64-byte slots with one writer and any number of readers. The GOI (the global order
//! index, which has one entry per slot) and the notices to sessions are such rings.
//!
//! The writer never waits for a reader. It publishes the `reclaimed` cursor before it overwrites a
//! slot. A reader copies slots and then checks `reclaimed`, and so gets either intact slots or
//! [`RingOverwrittenError`].

use crate::memory::{
    AtomicU64, LINE, PREFETCH_DISTANCE, SharedWords, full_fence, validation_fence,
};

/// The error of reading slots or payload bytes that their writer has already reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingOverwrittenError;

/// Reads a broadcast ring. Positions count slots from zero.
#[derive(Clone)]
pub struct BroadcastRingReader {
    pub(crate) slots: SharedWords,
    pub(crate) control: SharedWords,
    pub(crate) head_at: usize,
    pub(crate) reclaimed_at: usize,
}

impl BroadcastRingReader {
    /// The number of slots published so far.
    #[inline]
    pub fn head(&self) -> u64 {
        self.control.observe(self.head_at)
    }

    /// The first position that is still intact.
    #[inline]
    pub fn oldest(&self) -> u64 {
        self.control.observe(self.reclaimed_at)
    }

    /// Copies slots, starting at position `from`. All of them must lie below a
    /// [`head`](Self::head) that the caller has seen.
    #[inline]
    pub fn copy(&self, from: u64, into: &mut [[u64; LINE]]) -> Result<(), RingOverwrittenError> {
        self.slots.flush_slots(
            LINE,
            from,
            from + into.len() as u64,
            SharedWords::invalidate,
        );
        self.slots.ring().copy(from, into);
        validation_fence();
        if self.oldest() > from {
            Err(RingOverwrittenError)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn capacity(&self) -> u64 {
        (self.slots.words() / LINE) as u64
    }
}

/// Writes a broadcast ring.
pub(crate) struct BroadcastRingWriter {
    ring: BroadcastRingReader,
    head: u64,
    published: u64,
    /// Positions below this one can be written without advancing `reclaimed`.
    writable: u64,
    /// Slots from this position on must not be overwritten.
    kept: u64,
}

impl BroadcastRingWriter {
    pub(crate) fn new(ring: BroadcastRingReader) -> Self {
        let head = ring.head();
        let writable = ring.oldest() + ring.capacity();
        Self {
            ring,
            head,
            published: head,
            writable,
            kept: u64::MAX,
        }
    }

    /// The number of slots written so far, published or not.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The first position that is still intact.
    #[inline]
    pub(crate) fn oldest(&self) -> u64 {
        self.writable - self.ring.capacity()
    }

    /// How many slots can be pushed without overwriting a slot that must be kept.
    #[inline]
    pub fn room(&self) -> u64 {
        self.kept
            .saturating_add(self.ring.capacity())
            .saturating_sub(self.head)
    }

    /// Writes slots, which readers see once they are published.
    ///
    /// # Panics
    /// When there is no [`room`](Self::room).
    #[inline(always)]
    pub fn push<T>(&mut self, items: &[T], mut slot: impl FnMut(&T) -> [u64; LINE]) {
        let head = self.head + items.len() as u64;
        if head > self.writable {
            self.reclaim(head);
        }
        let ring = self.ring.slots.ring();
        for (item, position) in items.iter().zip(self.head..) {
            ring.preown(position + PREFETCH_DISTANCE);
            ring.fill(position, slot(item));
        }
        self.head = head;
    }

    /// Returns the next `count` slots, or as many as lie before the end of the ring, for the caller
    /// to write. [`resume_at`](Self::resume_at) then counts those that it has written.
    ///
    /// # Panics
    /// When there is no [`room`](Self::room).
    #[inline]
    pub fn next_slots(&mut self, count: usize) -> &[[AtomicU64; LINE]] {
        let end = self.head + count as u64;
        if end > self.writable {
            self.reclaim(end);
        }
        self.ring.slots.ring().contiguous(self.head, end)
    }

    /// Advances `reclaimed` so that positions below `head` can be written. It takes a 16th of the
    /// ring more than needed, so that the fence is rare and readers still keep most of the ring.
    #[cold]
    fn reclaim(&mut self, head: u64) {
        assert!(head - self.head <= self.room(), "pushed to a full ring");
        let capacity = self.ring.capacity();
        let reclaimed = (head - capacity + capacity / 16).min(self.kept);
        self.ring.control.publish(self.ring.reclaimed_at, reclaimed);
        // Pairs with the fence in `BroadcastRingReader::copy`: a reader that sees an overwritten
        // slot also sees the new `reclaimed`.
        full_fence();
        self.writable = reclaimed + capacity;
    }

    pub(crate) fn keep_from(&mut self, position: u64) {
        self.kept = position;
    }

    #[inline]
    pub(crate) fn has_unpublished(&self) -> bool {
        self.head != self.published
    }

    /// Treats the slots below `head`, which are in the ring already, as pushed.
    pub(crate) fn resume_at(&mut self, head: u64) {
        self.head = head;
    }

    /// In flush mode, starts writing back the unpublished slots. They reach memory before the next
    /// cursor that this thread publishes.
    #[inline]
    pub(crate) fn write_back(&self) {
        self.ring
            .slots
            .flush_slots(LINE, self.published, self.head, SharedWords::write_back);
    }

    /// Publishes the pushed slots. Returns false if there were none.
    #[inline]
    pub(crate) fn publish(&mut self) -> bool {
        if !self.has_unpublished() {
            return false;
        }
        self.write_back();
        self.ring.control.publish(self.ring.head_at, self.head);
        self.published = self.head;
        true
    }
}
