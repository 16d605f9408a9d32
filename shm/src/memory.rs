//! The publish/observe layer: every access to shared memory goes through [`SharedWords`].
//!
//! A writer stores its data, writes the data back and *publishes* a cursor. A reader *observes* the
//! cursor, invalidates the data and loads it. Write-backs and invalidations do nothing where the
//! hardware keeps caches coherent.
//!
//! This crate's unit tests replace the atomics with `loom`'s, and the bulk copies with loops over
//! those atomics. `model_check.rs` says what that leaves unchecked.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(test))]
pub(crate) use std::sync::atomic::{AtomicU64, fence};

#[cfg(test)]
pub(crate) use loom::sync::atomic::{AtomicU64, fence};
use memmap2::MmapRaw;

use crate::incoherent_hosts::{self, SimulatedCacheInstruction};
use crate::{cache, crc};

/// Words in a cache line.
pub(crate) const LINE: usize = 8;

/// Words between the lines of different writers: two lines, since processors fetch them in pairs.
pub(crate) const STRIDE: usize = 2 * LINE;

/// How many cache lines ahead a loop prefetches in a ring. The lines are in another core's cache or
/// in the last-level cache, and the processor's own prefetcher stops at each page boundary.
pub(crate) const PREFETCH_DISTANCE: u64 = 32;

/// How one process's stores to a region become visible to other processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coherence {
    /// The hardware keeps caches coherent: release and acquire are enough.
    Coherent,
    /// Caches are not coherent: writers write lines back, and readers invalidate them first.
    Flush,
}

impl Coherence {
    /// True if this processor has the instructions that the mode needs.
    pub fn is_available(self) -> bool {
        self == Self::Coherent || cache::can_flush()
    }
}

/// A window of shared 64-bit words, which keeps the underlying memory alive.
#[derive(Clone)]
pub(crate) struct SharedWords {
    base: NonNull<AtomicU64>,
    words: usize,
    coherence: Coherence,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: `_owner` owns the memory and is `Send`. The memory is accessed as atomics or by copying.
unsafe impl Send for SharedWords {}
// SAFETY: as for `Send`. The only `&mut` into the memory is from `bytes_mut`, given `&mut self`.
unsafe impl Sync for SharedWords {}

impl SharedWords {
    pub fn mapped(map: Arc<MmapRaw>, coherence: Coherence) -> Self {
        let base = NonNull::new(map.as_mut_ptr().cast()).expect("a mapping is never at zero");
        Self {
            base,
            words: map.len() / 8,
            coherence,
            _owner: map,
        }
    }

    /// Zeroed memory that only this process sees.
    pub fn private(words: usize) -> Self {
        let owner: Arc<Vec<_>> = Arc::new((0..words).map(|_| AtomicU64::new(0)).collect());
        let base = NonNull::from(owner.as_slice()).cast();
        Self {
            base,
            words,
            coherence: Coherence::Coherent,
            _owner: owner,
        }
    }

    pub fn window(&self, at: usize, words: usize) -> Self {
        let base = NonNull::from(&self.all()[at..at + words]).cast();
        Self {
            base,
            words,
            ..self.clone()
        }
    }

    #[inline]
    pub fn words(&self) -> usize {
        self.words
    }

    #[inline]
    pub fn all(&self) -> &[AtomicU64] {
        // SAFETY: `base` is aligned and valid for `words` words while `_owner` lives. Atomics may
        // be changed by anyone at any time, another process included.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.words) }
    }

    #[inline]
    pub fn flushes(&self) -> bool {
        self.coherence == Coherence::Flush
    }

    #[inline]
    pub fn load<const N: usize>(&self, at: usize) -> [u64; N] {
        let words = &self.all()[at..][..N];
        std::array::from_fn(|i| words[i].load(Relaxed))
    }

    #[inline]
    pub fn store<const N: usize>(&self, at: usize, values: [u64; N]) {
        for (word, value) in self.all()[at..][..N].iter().zip(values) {
            word.store(value, Relaxed);
        }
    }

    /// The window as a ring of `N`-word slots. The number of slots must be a power of two.
    #[inline]
    pub fn ring<const N: usize>(&self) -> SlotRing<'_, N> {
        let slots = self.all().as_chunks().0;
        assert!(!slots.is_empty());
        SlotRing(slots)
    }

    /// Stores a cursor. A reader that observes the value also sees all data written back before.
    #[inline]
    pub fn publish(&self, at: usize, value: u64) {
        if cfg!(debug_assertions) && !crate::crash::point() {
            return;
        }
        let word = &self.all()[at];
        if self.flushes() {
            cache::fence();
        }
        // Release: pairs with the Acquire in `observe`.
        word.store(value, Release);
        if self.flushes() {
            cache::write_back(word);
            cache::fence();
        }
    }

    /// Loads a cursor that another thread or process publishes.
    #[inline]
    pub fn observe(&self, at: usize) -> u64 {
        self.invalidate(at, 1);
        if cfg!(debug_assertions) && self.flushes() {
            incoherent_hosts::simulates(SimulatedCacheInstruction::LoadCursor);
        }
        // Acquire: pairs with the Release in `publish`.
        self.all()[at].load(Acquire)
    }

    /// In flush mode, starts writing words back. They reach memory before the next `publish`.
    #[inline]
    pub fn write_back(&self, at: usize, words: usize) {
        if self.flushes() {
            self.each_line(at, words, cache::write_back);
        }
    }

    /// In flush mode, makes the next loads of these words come from memory.
    #[inline]
    pub fn invalidate(&self, at: usize, words: usize) {
        if self.flushes() {
            // `clflushopt` is not ordered after earlier loads. Without this fence the eviction
            // could run before the load of the cursor that covers these words, and a prefetch in
            // between could bring the old line back.
            cache::fence();
            self.each_line(at, words, cache::evict);
            cache::fence();
        }
    }

    /// Copies words from the same offset in another writer's window, and writes them back. The
    /// other writer may be changing the words, so the caller must validate the copy afterwards.
    pub fn copy_from(&self, source: &Self, at: usize, words: usize) {
        source.invalidate(at, words);
        let from = &source.all()[at..][..words];
        let into = &self.all()[at..][..words];
        // SAFETY: both ranges were bounds-checked above, and two writers' windows do not overlap.
        // The read is as in `read_bytes`, and the write as in `SlotRing::fill`.
        unsafe {
            into.as_ptr()
                .cast_mut()
                .copy_from_nonoverlapping(from.as_ptr(), words)
        }
        self.write_back(at, words);
    }

    /// In flush mode, calls `each(self, at, words)` on the [`spans`](Self::spans) of `from..to`.
    #[inline]
    pub fn flush_slots(&self, width: usize, from: u64, to: u64, each: fn(&Self, usize, usize)) {
        if self.flushes() {
            for (at, words) in self.spans(width, from, to) {
                each(self, at, words);
            }
        }
    }

    /// The offset and length of the two pieces of a ring that hold the slots `from..to`, of `width`
    /// words each. The second piece is empty unless the slots wrap.
    pub fn spans(&self, width: usize, from: u64, to: u64) -> [(usize, usize); 2] {
        let at = from as usize * width % self.words;
        let words = (to - from) as usize * width;
        let first = words.min(self.words - at);
        [(at, first), (0, (words - first).min(at))]
    }

    #[cold]
    fn each_line(&self, at: usize, words: usize, each: fn(&AtomicU64)) {
        let words = &self.all()[at..at + words];
        // The range need not start at a line, so its last word may be in one more line.
        for word in words.iter().step_by(LINE).chain(words.last()) {
            each(word);
        }
    }

    /// Like `write_back`, for bytes that were written through `bytes_mut`.
    #[inline]
    pub fn write_back_bytes(&self, at: usize, len: usize) {
        self.write_back(at / 8, (at + len).div_ceil(8) - at / 8);
    }

    /// Copies bytes out. The writer may be overwriting them, so the caller must validate the copy.
    pub fn read_bytes(&self, at: usize, into: &mut [u8]) {
        assert!(at + into.len() <= self.words * 8);
        self.invalidate(at / 8, (at + into.len()).div_ceil(8) - at / 8);
        #[cfg(not(test))]
        // SAFETY: the range is inside the window, and `into` is not shared memory. This is a
        // seqlock's read: the bytes are plain data, and are trusted only once validated.
        unsafe {
            let from = self.base.cast::<u8>().add(at);
            from.copy_to_nonoverlapping(NonNull::from(&mut *into).cast(), into.len());
        }
        #[cfg(test)]
        for (i, word) in into.chunks_exact_mut(8).enumerate() {
            word.copy_from_slice(&self.load::<1>(at / 8 + i)[0].to_le_bytes());
        }
    }

    /// Like `read_bytes`, and returns the checksum `before` extended by the copied bytes.
    #[inline]
    pub fn read_with_checksum(&self, at: usize, into: &mut [u8], before: u32) -> u32 {
        assert!(at + into.len() <= self.words * 8);
        self.invalidate(at / 8, (at + into.len()).div_ceil(8) - at / 8);
        // SAFETY: as in `read_bytes`.
        unsafe { crc::fill(before, into, 0, self.base.cast::<u8>().add(at).as_ptr()) }
    }

    /// Hints that the byte at `at` will be written soon. The byte may lie outside the window.
    #[inline]
    pub fn preown_byte(&self, at: usize) {
        cache::preown(self.base.as_ptr().wrapping_byte_add(at));
    }

    /// Borrows bytes of the window.
    ///
    /// # Safety
    /// The window's writer must not change the bytes while they are borrowed.
    #[inline]
    pub unsafe fn bytes(&self, at: usize, len: usize) -> &[u8] {
        assert!(at + len <= self.words * 8);
        // SAFETY: the range is inside the window, and the caller keeps it from being written.
        unsafe { std::slice::from_raw_parts(self.base.cast::<u8>().add(at).as_ptr(), len) }
    }

    /// Lends bytes of the window to its writer.
    ///
    /// # Safety
    /// The caller must hold the lock that makes it the only writer of this window.
    #[inline]
    pub unsafe fn bytes_mut(&mut self, at: usize, len: usize) -> &mut [u8] {
        assert!(at + len <= self.words * 8);
        // SAFETY: the range is inside the window. Nobody else writes it. Readers copy it, or borrow
        // only bytes that their pins keep the writer from reserving.
        unsafe { std::slice::from_raw_parts_mut(self.base.cast::<u8>().add(at).as_ptr(), len) }
    }
}

/// A power-of-two ring of `N`-word slots, indexed by position. A loop over it checks no bounds.
#[derive(Clone, Copy)]
pub(crate) struct SlotRing<'a, const N: usize>(&'a [[AtomicU64; N]]);

impl<'a, const N: usize> SlotRing<'a, N> {
    #[inline]
    pub fn load(self, position: u64) -> [u64; N] {
        self.0[position as usize & (self.0.len() - 1)]
            .each_ref()
            .map(|word| word.load(Relaxed))
    }

    #[inline]
    pub fn store(self, position: u64, values: [u64; N]) {
        for (word, value) in self.0[position as usize & (self.0.len() - 1)]
            .iter()
            .zip(values)
        {
            word.store(value, Relaxed);
        }
    }

    /// Like `store`, but lets the compiler use wide, non-atomic stores. Use it only for slots that
    /// are read after a `publish`, or are validated after they are read.
    #[inline]
    pub fn fill(self, position: u64, values: [u64; N]) {
        fill_slot(&self.0[position as usize & (self.0.len() - 1)], values);
    }

    /// Copies slots out. The writer may be overwriting them, so the caller must validate the copy.
    #[inline]
    pub fn copy(self, from: u64, into: &mut [[u64; N]]) {
        if cfg!(test) {
            for (slot, position) in into.iter_mut().zip(from..) {
                *slot = self.load(position);
            }
            return;
        }
        let start = from as usize & (self.0.len() - 1);
        let (first, second) = into.split_at_mut(into.len().min(self.0.len() - start));
        for (from, into) in [(&self.0[start..], first), (&self.0[..second.len()], second)] {
            // SAFETY: as in `read_bytes`. Neither piece is longer than its source.
            unsafe {
                into.as_mut_ptr()
                    .copy_from_nonoverlapping(from.as_ptr().cast(), into.len())
            }
        }
    }

    /// Hints that a slot will be read soon.
    #[inline(always)]
    pub fn prefetch(self, position: u64) {
        cache::prefetch(&self.0[position as usize & (self.0.len() - 1)]);
    }

    /// Hints that a slot will be written soon.
    #[inline(always)]
    pub fn preown(self, position: u64) {
        cache::preown(&self.0[position as usize & (self.0.len() - 1)]);
    }

    /// The slots from `position` on, up to `end` or to the end of the ring.
    #[inline]
    pub fn contiguous(self, position: u64, end: u64) -> &'a [[AtomicU64; N]] {
        let slots = &self.0[position as usize & (self.0.len() - 1)..];
        &slots[..slots.len().min((end - position) as usize)]
    }

    /// The parity, 0 or 1, of the number of times that `position` has wrapped around the ring.
    #[inline]
    pub fn lap(self, position: u64) -> u64 {
        (position as usize & self.0.len() != 0).into()
    }
}

/// See [`SlotRing::fill`].
#[inline(always)]
pub(crate) fn fill_slot<const N: usize>(slot: &[AtomicU64; N], values: [u64; N]) {
    if cfg!(test) {
        for (word, value) in slot.iter().zip(values) {
            word.store(value, Relaxed);
        }
        return;
    }
    // SAFETY: atomics may be written through a shared reference, and have the layout of `u64`. A
    // ring has one writer, and its readers do not use a slot that was being written.
    unsafe {
        std::ptr::from_ref(slot)
            .cast::<[u64; N]>()
            .cast_mut()
            .write(values)
    }
}

/// Orders a `publish` before a later `observe` or overwrite. Each use names its partner.
#[inline]
pub(crate) fn full_fence() {
    fence(SeqCst);
}

/// Orders the copy of some data before the `observe` that validates it.
#[inline]
pub(crate) fn validation_fence() {
    // Acquire: pairs with the writer's `full_fence` between publishing `reclaimed` and overwriting.
    fence(Acquire);
}
