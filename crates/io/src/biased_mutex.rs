//! [`BiasedMutex`]: a mutex that can be biased to one of its handles, which then enters without an
//! atomic read-modify-write or a fence.
//!
//! The biased handle stores that it is inside, and then checks that it still has the bias. A thread
//! that revokes the bias does the reverse. This needs a full fence on both sides, and the revoker
//! pays for both with `membarrier`. If the kernel refuses every such fence, the revoker waits until
//! the biased handle is next used.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{hint, thread};

use crate::membarrier;

/// How often a revoker checks the biased handle before it takes the handle for idle. A busy handle
/// notices the revocation sooner, which spares the process's other threads an interrupt.
const SPINS_BEFORE_FENCE: u32 = 64;

// The values of `MutexBiasState::presence`.
/// The handle is outside, and may enter again without the mutex.
const OUTSIDE: usize = 0;
const INSIDE: usize = 1;
/// The handle is outside, and will not enter without the mutex until it is given the bias again.
const UNBIASED: usize = 2;

/// Whether one handle has the bias, and whether it is using the bias now.
#[repr(align(128))]
struct MutexBiasState {
    /// Written only under the mutex.
    has_bias: AtomicBool,
    /// Written only by the handle. If this were a byte beside `has_bias`, storing it would delay
    /// the load of `has_bias`.
    presence: AtomicUsize,
}

impl Default for MutexBiasState {
    fn default() -> Self {
        Self {
            has_bias: AtomicBool::new(false),
            presence: AtomicUsize::new(UNBIASED),
        }
    }
}

impl MutexBiasState {
    /// Waits until the handle is outside, and is sure to see that `has_bias` has been cleared.
    #[cold]
    fn wait_until_revoked(&self) {
        // Acquire: pairs with the Release stores of `UNBIASED` and `OUTSIDE`, so that the revoker
        // sees what the handle wrote to the value.
        let presence = || self.presence.load(Acquire);
        for _ in 0..SPINS_BEFORE_FENCE {
            if presence() == UNBIASED {
                return;
            }
            hint::spin_loop();
        }
        if !membarrier::fence_all_threads() {
            // Without a fence the handle may have entered unseen, so only `UNBIASED` proves that it
            // is outside.
            while presence() != UNBIASED {
                thread::sleep(Duration::from_micros(100));
            }
        }
        while presence() == INSIDE {
            // A yield would not let a thread of a lower real-time priority finish.
            thread::sleep(Duration::from_micros(1));
        }
    }
}

/// The value that the handles of a [`BiasedMutex`] share, and the mutex that guards it.
struct BiasedMutexShared<T> {
    /// Holds the only handle that may have the bias.
    mutex: Mutex<Arc<MutexBiasState>>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value: the holder of the mutex, or else the thread of
// the biased handle.
unsafe impl<T: Send> Sync for BiasedMutexShared<T> {}

/// One thread's handle on a value that threads share. A clone is another handle on the same value.
/// Poisoning is ignored.
pub struct BiasedMutex<T> {
    shared: Arc<BiasedMutexShared<T>>,
    bias: Arc<MutexBiasState>,
}

impl<T> BiasedMutex<T> {
    /// Returns the first handle, which does not have the bias.
    pub fn new(value: T) -> Self {
        let bias = Arc::<MutexBiasState>::default();
        let shared = Arc::new(BiasedMutexShared {
            mutex: Mutex::new(bias.clone()),
            value: value.into(),
        });
        Self { shared, bias }
    }

    /// Runs `work` without the mutex if this handle has
    /// [the bias](BiasedMutexGuard::unlock_with_bias), and otherwise returns `None`. Other threads
    /// wait for `work` by spinning, so it must be short.
    #[inline(always)]
    pub fn with_bias<R>(&mut self, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let bias = &*self.bias;
        bias.presence.store(INSIDE, Relaxed);
        // Orders the store above and the load below. Pairs with `fence_all_threads` in
        // `wait_until_revoked`, which makes this a full fence.
        compiler_fence(SeqCst);
        if !bias.has_bias.load(Relaxed) {
            // Release: pairs with the Acquire in `wait_until_revoked`.
            bias.presence.store(UNBIASED, Release);
            return None;
        }
        let _section = BiasedSectionGuard(&bias.presence);
        // SAFETY: this handle was the last to hold the mutex, and `&mut self` shows that it holds
        // no guard. Any other handle waits in `wait_until_revoked` until `_section` is dropped.
        work(unsafe { &mut *self.shared.value.get() })
    }

    /// Ends this handle's bias, if it may have the bias.
    pub fn give_up_bias(&self) {
        // Relaxed: only this handle writes `presence`.
        if self.bias.presence.load(Relaxed) != UNBIASED {
            drop(self.lock());
        }
    }

    /// Takes the mutex, and revokes the bias of whichever handle has it.
    #[inline]
    pub fn lock(&self) -> BiasedMutexGuard<'_, T> {
        // Release: pairs with the Acquire in `wait_until_revoked`, where the mutex's holder may be
        // waiting for this store. The handle is borrowed until it has the mutex, and by then its
        // bias has ended.
        self.bias.presence.store(UNBIASED, Release);
        let mutex = &self.shared.mutex;
        let last_biased = mutex.lock().unwrap_or_else(PoisonError::into_inner);
        // Relaxed: the mutex orders the writes of `has_bias`.
        if last_biased.has_bias.load(Relaxed) {
            last_biased.has_bias.store(false, Relaxed);
            // This handle is borrowed, so it cannot be inside `with_bias`.
            if !Arc::ptr_eq(&last_biased, &self.bias) {
                last_biased.wait_until_revoked();
            }
        }
        BiasedMutexGuard {
            handle: self,
            last_biased,
            value: PhantomData,
        }
    }
}

impl<T> Clone for BiasedMutex<T> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            bias: Arc::default(),
        }
    }
}

impl<T> Drop for BiasedMutex<T> {
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `wait_until_revoked`.
        self.bias.presence.store(UNBIASED, Release);
    }
}

/// Marks the biased handle as outside when dropped, even if its work has panicked.
struct BiasedSectionGuard<'a>(&'a AtomicUsize);

impl Drop for BiasedSectionGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `wait_until_revoked`.
        self.0.store(OUTSIDE, Release);
    }
}

/// Holds the mutex of a [`BiasedMutex`], and gives access to the value.
pub struct BiasedMutexGuard<'a, T> {
    handle: &'a BiasedMutex<T>,
    last_biased: MutexGuard<'a, Arc<MutexBiasState>>,
    value: PhantomData<&'a mut T>,
}

impl<T> BiasedMutexGuard<'_, T> {
    /// Unlocks, and gives this guard's handle the bias until the next `lock` of any handle. It
    /// gives no bias unless the kernel offers `membarrier`.
    pub fn unlock_with_bias(mut self) {
        if membarrier::is_ready() {
            let bias = &self.handle.bias;
            if !Arc::ptr_eq(&self.last_biased, bias) {
                *self.last_biased = bias.clone();
            }
            // Relaxed: unlocking the mutex publishes both stores to the next revoker.
            bias.presence.store(OUTSIDE, Relaxed);
            bias.has_bias.store(true, Relaxed);
        }
    }
}

impl<T> Deref for BiasedMutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the mutex, and `lock` has waited until no handle has the bias or
        // is inside `with_bias`.
        unsafe { &*self.handle.shared.value.get() }
    }
}

impl<T> DerefMut for BiasedMutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`, and `&mut self` excludes any other reference from this guard.
        unsafe { &mut *self.handle.shared.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use nix::libc;

    use super::*;

    /// A refused `membarrier` stops all biasing in the process, so these tests run one at a time.
    fn lock_if_bias_is_possible() -> Option<MutexGuard<'static, ()>> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        if membarrier::register() {
            return Some(turn);
        }
        embarcadero_test_skip::skip("membarrier", "the kernel or its sandbox refuses the call");
        None
    }

    /// Makes these system calls fail on the calling thread.
    fn refuse(calls: &[i64]) {
        use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
        let filter = SeccompFilter::new(
            calls.iter().map(|&call| (call, Vec::new())).collect(),
            SeccompAction::Allow,
            SeccompAction::Errno(libc::EPERM as u32),
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    }

    #[test]
    fn idle_biased_handle_is_fenced_by_preemption_when_membarrier_is_refused() {
        let Some(_turn) = lock_if_bias_is_possible() else {
            return;
        };
        let mut biased = BiasedMutex::new(0);
        let other = biased.clone();
        biased.lock().unlock_with_bias();
        assert_eq!(
            biased.with_bias(|value| Some(std::mem::replace(value, 1))),
            Some(0)
        );
        let locker = thread::spawn(move || {
            refuse(&[libc::SYS_membarrier]);
            let affinity = || nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0));
            let before = affinity();
            assert_eq!(*other.lock(), 1);
            assert_eq!(affinity(), before);
        });
        locker.join().unwrap();
        assert_eq!(biased.with_bias(|value| Some(*value)), None);
    }

    #[test]
    fn without_any_fence_the_lock_waits_until_the_biased_handle_is_used() {
        let Some(_turn) = lock_if_bias_is_possible() else {
            return;
        };
        let uses: [fn(&mut BiasedMutex<i32>); 3] = [
            |handle| assert_eq!(handle.with_bias(|value| Some(*value)), None),
            |handle| drop(handle.lock()),
            |handle| handle.give_up_bias(),
        ];
        for use_handle in uses {
            assert!(membarrier::register());
            let mut biased = BiasedMutex::new(0);
            let other = biased.clone();
            biased.lock().unlock_with_bias();
            let locker = thread::spawn(move || {
                refuse(&[libc::SYS_membarrier, libc::SYS_sched_setaffinity]);
                drop(other.lock());
            });
            while biased.bias.has_bias.load(Relaxed) {
                thread::yield_now();
            }
            // No length of time may stand in for the fence.
            thread::sleep(Duration::from_millis(100));
            assert!(!locker.is_finished());
            use_handle(&mut biased);
            locker.join().unwrap();
        }
    }

    #[test]
    fn bias_is_for_one_handle_and_ends_with_any_lock_even_after_a_panic() {
        let Some(_turn) = lock_if_bias_is_possible() else {
            return;
        };
        let mut first = BiasedMutex::new(7);
        let mut second = first.clone();
        let read = |value: &mut i32| Some(*value);
        assert_eq!(first.with_bias(read), None);
        second.lock().unlock_with_bias();
        assert_eq!(
            (first.with_bias(read), second.with_bias(read)),
            (None, Some(7))
        );
        let panicking = || second.with_bias::<()>(|_| panic!("inside"));
        assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
        assert_eq!(*first.lock(), 7);
        assert_eq!(second.with_bias(read), None);
    }

    #[test]
    fn no_update_is_lost_while_threads_take_the_bias_from_each_other() {
        let Some(_turn) = lock_if_bias_is_possible() else {
            return;
        };
        let add_slowly = |sum: &mut u64, pauses| {
            let before = *black_box(&*sum);
            for _ in 0..pauses {
                hint::spin_loop();
            }
            *black_box(sum) = before + 1;
        };
        let sum = BiasedMutex::new(0);
        let work = |seed| {
            let mut sum = sum.clone();
            let mut random = fastrand::Rng::with_seed(seed);
            let mut biased_adds = 0;
            let mut locks = 0;
            while locks < 20_000 {
                // Some biased sections outlast the spinning of a revoker.
                let pauses = if random.u8(..) == 0 {
                    4 * SPINS_BEFORE_FENCE
                } else {
                    0
                };
                if random.u8(..16) > 0
                    && sum
                        .with_bias(|sum| {
                            add_slowly(sum, pauses);
                            Some(())
                        })
                        .is_some()
                {
                    biased_adds += 1;
                } else {
                    let mut guard = sum.lock();
                    add_slowly(&mut guard, 1);
                    guard.unlock_with_bias();
                    locks += 1;
                }
            }
            assert!(biased_adds > 0);
            biased_adds + locks
        };
        let added: u64 = thread::scope(|scope| {
            let threads = [1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
            threads.into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert_eq!(*sum.lock(), added);
    }
}
