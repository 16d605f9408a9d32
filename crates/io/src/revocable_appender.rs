//! A buffer of records that one thread appends to without a lock, and that another thread can take
//! back at any time.
//!
//! An append writes its record, stores the new end, and then checks that it has not been revoked.
//! A revocation does the reverse: it sets the flag, and then loads the end. This needs a full fence
//! on both sides, and the revoker pays for both with `membarrier`. So an append that finds no flag
//! is always in the revoked buffer. An append that finds the flag may or may not be, and the two
//! sides then agree on the end with one compare-and-swap. Neither side waits for the other, unless
//! the kernel refuses every way of forcing the fence.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(test))]
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence as appender_fence};
use std::time::Duration;

// In the model check, each side runs the fence that `membarrier` would force on it.
#[cfg(test)]
use loom::sync::atomic::{AtomicBool, AtomicU64, fence as appender_fence};

use crate::membarrier;
#[cfg(not(test))]
use crate::membarrier::fence_all_threads as revoker_fence;

#[cfg(test)]
fn revoker_fence() -> bool {
    loom::sync::atomic::fence(SeqCst);
    true
}

/// An *end* has the number of records in its high half, and their bytes in its low half.
const ONE_RECORD: u64 = 1 << 32;
/// The value of `agreed_end` until one side has proposed an end.
const NOT_AGREED: u64 = u64::MAX;

/// Records that fill the first `len` of `bytes`.
#[derive(Default)]
pub struct RecordBuffer {
    pub bytes: Vec<u8>,
    pub len: usize,
    pub records: u32,
}

impl RecordBuffer {
    /// True if appenders can be revoked cheaply in this process. The first call starts a thread
    /// that asks the kernel, so the answer may be false at first.
    pub fn can_share() -> bool {
        membarrier::is_ready()
    }

    /// Gives the buffer to an appender, which may fill it up to `max_records` records in total.
    pub fn share(mut self, max_records: u32) -> (RevocableAppender, AppenderRevoker) {
        assert!(self.len <= self.bytes.len() && u32::try_from(self.bytes.len()).is_ok());
        let end = u64::from(self.records) * ONE_RECORD + self.len as u64;
        let start = self.bytes.as_mut_ptr();
        let capacity = self.bytes.len();
        let shared = Arc::new(SharedRecordBuffer {
            bytes: self.bytes,
            end: AtomicU64::new(end),
            is_revoked: AtomicBool::new(false),
            agreed_end: AtomicU64::new(NOT_AGREED),
        });
        let appender = RevocableAppender {
            shared: shared.clone(),
            start,
            capacity,
            end,
            limit: u64::from(max_records) * ONE_RECORD,
        };
        (appender, AppenderRevoker(shared))
    }

    fn with_end(bytes: Vec<u8>, end: u64) -> Self {
        Self {
            bytes,
            len: len_at(end),
            records: (end / ONE_RECORD) as u32,
        }
    }
}

#[inline(always)]
fn len_at(end: u64) -> usize {
    (end % ONE_RECORD) as usize
}

/// The buffer while it has an appender.
struct SharedRecordBuffer {
    /// Reached only through raw pointers until the appender has been dropped.
    bytes: Vec<u8>,
    /// Written only by the appender.
    end: AtomicU64,
    is_revoked: AtomicBool,
    /// The end of the records that the revoker gets.
    agreed_end: AtomicU64,
}

impl SharedRecordBuffer {
    /// Returns the end that was proposed first, by either side.
    #[cold]
    fn agree_on(&self, proposed: u64) -> u64 {
        // The appender's Release pairs with the revoker's Acquire, here and in `revoke`, so that
        // the revoker sees the bytes up to an end that the appender has proposed.
        match self
            .agreed_end
            .compare_exchange(NOT_AGREED, proposed, AcqRel, Acquire)
        {
            Ok(_) => proposed,
            Err(earlier) => earlier,
        }
    }
}

/// Appends to a [`RecordBuffer`] with no atomic read-modify-write and no fence.
pub struct RevocableAppender {
    shared: Arc<SharedRecordBuffer>,
    start: *mut u8,
    capacity: usize,
    /// The end of the last append that succeeded.
    end: u64,
    /// Appends succeed only while `end` is below this.
    limit: u64,
}

// SAFETY: `start` points into memory that `shared` owns, which is `Send`.
unsafe impl Send for RevocableAppender {}
// SAFETY: only `append` uses `start`, and it takes `&mut self`.
unsafe impl Sync for RevocableAppender {}

impl RevocableAppender {
    /// Calls `write` with the buffer's free bytes. `write` returns the length of the record that it
    /// has put at their start, or `None` if the record does not fit.
    ///
    /// Returns true if the record is in the buffer, and so will be in the result of
    /// [`AppenderRevoker::revoke`]. Otherwise the record will not be in that result.
    #[inline(always)]
    pub fn append(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        if self.end >= self.limit {
            return false;
        }
        let used = len_at(self.end);
        let room = self.capacity - used;
        // SAFETY: `used` never exceeds the capacity. The revoker reads only bytes below the agreed
        // end, which is at most `self.end`.
        let free = unsafe { std::slice::from_raw_parts_mut(self.start.add(used), room) };
        let Some(written) = write(free).filter(|&written| written <= room) else {
            return false;
        };
        let end = self.end + ONE_RECORD + written as u64;
        let shared = &*self.shared;
        // Release: pairs with the Acquire in `revoke`.
        shared.end.store(end, Release);
        // Pairs with `revoker_fence`, which makes this a full fence.
        appender_fence(SeqCst);
        if shared.is_revoked.load(Relaxed) {
            self.limit = 0;
            if shared.agree_on(end) != end {
                return false;
            }
        }
        self.end = end;
        true
    }

    /// Makes all later appends fail. A revocation then needs no fence.
    pub fn close(&self) {
        // Relaxed: a later append borrows this appender mutably, and so comes after this store.
        self.shared.is_revoked.store(true, Relaxed);
        self.shared.agree_on(self.end);
    }
}

impl Drop for RevocableAppender {
    fn drop(&mut self) {
        self.close();
    }
}

/// The right to take a [`RecordBuffer`] back from its [`RevocableAppender`].
pub struct AppenderRevoker(Arc<SharedRecordBuffer>);

impl AppenderRevoker {
    /// Returns the buffer with exactly the records whose appends have returned true, or will.
    ///
    /// This costs nearly nothing once the appender has been dropped. Otherwise it copies the
    /// buffer, and unless the appender is closed, it interrupts every thread of the process. If the
    /// kernel refuses that, this blocks until the appender is next used, closed or dropped.
    pub fn revoke(self) -> RecordBuffer {
        let shared = match Arc::try_unwrap(self.0) {
            Ok(shared) => {
                return RecordBuffer::with_end(shared.bytes, shared.agreed_end.load(Acquire));
            }
            Err(shared) => shared,
        };
        shared.is_revoked.store(true, Relaxed);
        if shared.agreed_end.load(Acquire) == NOT_AGREED && revoker_fence() {
            shared.agree_on(shared.end.load(Acquire));
        }
        // Without a fence, an append may have succeeded unseen, so only the appender knows the end.
        let end = loop {
            match shared.agreed_end.load(Acquire) {
                NOT_AGREED => std::thread::sleep(Duration::from_micros(100)),
                end => break end,
            }
        };
        let mut bytes = vec![0; shared.bytes.len()];
        // SAFETY: the agreed end is within the buffer, and the appender writes only beyond it.
        let written = unsafe { std::slice::from_raw_parts(shared.bytes.as_ptr(), len_at(end)) };
        bytes[..written.len()].copy_from_slice(written);
        RecordBuffer::with_end(bytes, end)
    }
}

/// `loom` runs these through every interleaving, and through the reordered loads that the memory
/// model allows. It cannot see plain bytes, so each record also has a cell, in which `loom` finds
/// any read that is not ordered after the record's write.
#[cfg(test)]
mod model_check {
    use loom::cell::UnsafeCell;

    use super::*;

    const RECORDS: usize = 3;

    /// Checks a revocation that races with three appends. `between` runs after the first append.
    fn check(between: fn(&RevocableAppender)) {
        loom::model(move || {
            let buffer = RecordBuffer {
                bytes: vec![0; RECORDS],
                ..RecordBuffer::default()
            };
            let (mut appender, revoker) = buffer.share(RECORDS as u32);
            let cells = loom::sync::Arc::new([(); RECORDS].map(|()| UnsafeCell::new(())));
            let written_cells = cells.clone();
            let appending = loom::thread::spawn(move || {
                let mut appended = Vec::new();
                for index in 0..RECORDS {
                    let record = index as u8 + 1;
                    let write = |free: &mut [u8]| {
                        written_cells[index].with_mut(|_| {});
                        free[0] = record;
                        Some(1)
                    };
                    if appender.append(write) {
                        appended.push(record);
                    }
                    if index == 0 {
                        between(&appender);
                    }
                }
                // `loom` does not model `Arc`, so the appender must outlive the revocation.
                (appended, appender)
            });
            let revoked = revoker.revoke();
            for cell in &cells[..revoked.len] {
                cell.with(|_| {});
            }
            let (appended, _appender) = appending.join().unwrap();
            assert_eq!(revoked.bytes[..revoked.len], appended);
            assert_eq!(revoked.records as usize, appended.len());
        });
    }

    #[test]
    fn revoker_gets_exactly_the_records_whose_appends_succeed() {
        check(|_| {});
    }

    #[test]
    fn revoker_and_appender_agree_when_the_appender_is_closed_meanwhile() {
        check(RevocableAppender::close);
    }

    #[test]
    fn dropped_appender_gives_back_the_same_memory_with_no_more_than_its_limit() {
        loom::model(|| {
            let buffer = RecordBuffer {
                bytes: vec![7; 8],
                len: 1,
                records: 1,
            };
            let address = buffer.bytes.as_ptr();
            let (mut appender, revoker) = buffer.share(2);
            assert!(!appender.append(|free| Some(free.len() + 1)));
            assert!(appender.append(|_| Some(2)));
            assert!(!appender.append(|_| Some(2)));
            drop(appender);
            let revoked = revoker.revoke();
            assert_eq!((revoked.len, revoked.records), (3, 2));
            assert_eq!(revoked.bytes.as_ptr(), address);
        });
    }
}
