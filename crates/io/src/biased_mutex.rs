//! A mutex that can favour one of its handles, which then gets in without an atomic instruction.
//!
//! The favourite says that it is inside and then looks whether it is still favoured. Whoever takes the
//! favour away does the reverse. That needs a fence on both sides, and the one who takes it away pays
//! for both, with `membarrier`. If the kernel refuses every such fence, the favour ends only when the
//! favourite next uses its handle.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{hint, thread};

use crate::membarrier;

/// Looks at a favourite before it is taken for idle. One that is busy leaves sooner, which spares the
/// process's other threads an interrupt.
const PATIENCE: u32 = 64;

const BETWEEN_VISITS: usize = 0;
const INSIDE: usize = 1;
/// It will not come in again before it is favoured again.
const GONE: usize = 2;

/// One handle's standing.
#[repr(align(128))]
struct Pass {
    /// Written under the mutex.
    is_favoured: AtomicBool,
    /// Written by the handle alone. As a byte beside the other, its store would hold up the load of that.
    presence: AtomicUsize,
}

impl Default for Pass {
    fn default() -> Self {
        Self {
            is_favoured: AtomicBool::new(false),
            presence: AtomicUsize::new(GONE),
        }
    }
}

struct Locked<T> {
    /// The only pass that may be favoured.
    favourite: Mutex<Arc<Pass>>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value: the holder of the mutex, or else the favourite.
unsafe impl<T: Send> Sync for Locked<T> {}

/// A handle on a value that threads share. Poisoning is ignored.
pub struct BiasedMutex<T> {
    locked: Arc<Locked<T>>,
    pass: Arc<Pass>,
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        let pass = Arc::<Pass>::default();
        let locked = Locked {
            favourite: Mutex::new(pass.clone()),
            value: value.into(),
        };
        Self {
            locked: Arc::new(locked),
            pass,
        }
    }

    /// Works on the value if this handle is [favoured](BiasedMutexGuard::favour). Others wait for that work by
    /// spinning, so it must be short.
    #[inline(always)]
    pub fn if_favoured<R>(&mut self, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let pass = &*self.pass;
        pass.presence.store(INSIDE, Relaxed);
        // Pairs with the barrier in `Pass::revoke`.
        compiler_fence(SeqCst);
        if !pass.is_favoured.load(Relaxed) {
            pass.presence.store(GONE, Release);
            return None;
        }
        let _visit = Visit(&pass.presence);
        // SAFETY: this handle was the last to hold the mutex, and `&mut self` outlives no guard of its
        // own. Any other handle waits in `Pass::revoke` until the visit has ended.
        work(unsafe { &mut *self.locked.value.get() })
    }

    /// Ends this handle's favour, if it may have it.
    pub fn end_favour(&self) {
        if self.pass.presence.load(Relaxed) != GONE {
            drop(self.lock());
        }
    }

    /// Ends any favour.
    #[inline]
    pub fn lock(&self) -> BiasedMutexGuard<'_, T> {
        // The mutex's holder may be waiting for this in `Pass::revoke`. This handle is borrowed until it
        // has the mutex, and by then its favour has ended.
        self.pass.presence.store(GONE, Release);
        let favourite = self
            .locked
            .favourite
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if favourite.is_favoured.load(Relaxed) {
            favourite.is_favoured.store(false, Relaxed);
            // This handle is borrowed, so it is not inside.
            if !Arc::ptr_eq(&favourite, &self.pass) {
                favourite.revoke();
            }
        }
        BiasedMutexGuard {
            handle: self,
            favourite,
            value: PhantomData,
        }
    }
}

impl Pass {
    /// Waits until its handle is out, and is sure to see that it is no longer favoured.
    #[cold]
    fn revoke(&self) {
        // Acquire: pairs with the stores of `GONE` and `BETWEEN_VISITS`, and so sees the visits' work.
        let is = |presence| self.presence.load(Acquire) == presence;
        for _ in 0..PATIENCE {
            if is(GONE) {
                return;
            }
            hint::spin_loop();
        }
        if !membarrier::on_all_threads() {
            // Without a fence, a visit may have begun unseen, so only `GONE` proves that the handle is out.
            while !is(GONE) {
                thread::sleep(std::time::Duration::from_micros(100));
            }
        }
        while is(INSIDE) {
            // A yield would not let a thread of a lower real-time priority finish.
            thread::sleep(std::time::Duration::from_micros(1));
        }
    }
}

impl<T> Clone for BiasedMutex<T> {
    fn clone(&self) -> Self {
        Self {
            locked: self.locked.clone(),
            pass: Arc::default(),
        }
    }
}

impl<T> Drop for BiasedMutex<T> {
    fn drop(&mut self) {
        self.pass.presence.store(GONE, Release);
    }
}

/// Ends even if its work panics.
struct Visit<'a>(&'a AtomicUsize);

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(BETWEEN_VISITS, Release);
    }
}

pub struct BiasedMutexGuard<'a, T> {
    handle: &'a BiasedMutex<T>,
    favourite: MutexGuard<'a, Arc<Pass>>,
    value: PhantomData<&'a mut T>,
}

impl<T> BiasedMutexGuard<'_, T> {
    /// Unlocks, and favours this guard's handle until the next `lock`, if the kernel has the means.
    pub fn favour(mut self) {
        if membarrier::is_ready() {
            let pass = &self.handle.pass;
            if !Arc::ptr_eq(&self.favourite, pass) {
                *self.favourite = pass.clone();
            }
            pass.presence.store(BETWEEN_VISITS, Relaxed);
            pass.is_favoured.store(true, Relaxed);
        }
    }
}

impl<T> Deref for BiasedMutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this holds the mutex, and no handle is favoured or inside.
        unsafe { &*self.handle.locked.value.get() }
    }
}

impl<T> DerefMut for BiasedMutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.handle.locked.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use nix::libc;

    use super::*;

    /// A refused barrier ends all favours in the process, so these tests run one at a time.
    fn can_favour() -> Option<MutexGuard<'static, ()>> {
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
    fn idle_favourite_is_fenced_by_preemption_when_membarrier_is_refused() {
        let Some(_turn) = can_favour() else { return };
        let mut favourite = BiasedMutex::new(0);
        let other = favourite.clone();
        favourite.lock().favour();
        assert_eq!(
            favourite.if_favoured(|value| Some(std::mem::replace(value, 1))),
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
        assert_eq!(favourite.if_favoured(|value| Some(*value)), None);
    }

    #[test]
    fn without_any_fence_the_lock_waits_until_the_favourite_uses_its_handle() {
        let Some(_turn) = can_favour() else { return };
        let uses: [fn(&mut BiasedMutex<i32>); 3] = [
            |handle| assert_eq!(handle.if_favoured(|value| Some(*value)), None),
            |handle| drop(handle.lock()),
            |handle| handle.end_favour(),
        ];
        for use_handle in uses {
            assert!(membarrier::register());
            let mut favourite = BiasedMutex::new(0);
            let other = favourite.clone();
            favourite.lock().favour();
            let locker = thread::spawn(move || {
                refuse(&[libc::SYS_membarrier, libc::SYS_sched_setaffinity]);
                drop(other.lock());
            });
            while favourite.pass.is_favoured.load(Relaxed) {
                thread::yield_now();
            }
            // No length of time may stand in for the fence.
            thread::sleep(std::time::Duration::from_millis(100));
            assert!(!locker.is_finished());
            use_handle(&mut favourite);
            locker.join().unwrap();
        }
    }

    #[test]
    fn favour_is_for_one_handle_and_ends_with_any_lock_even_after_a_panic() {
        let Some(_turn) = can_favour() else { return };
        let mut first = BiasedMutex::new(7);
        let mut second = first.clone();
        let read = |value: &mut i32| Some(*value);
        assert_eq!(first.if_favoured(read), None);
        second.lock().favour();
        assert_eq!(
            (first.if_favoured(read), second.if_favoured(read)),
            (None, Some(7))
        );
        let visit = || second.if_favoured::<()>(|_| panic!("inside"));
        assert!(catch_unwind(AssertUnwindSafe(visit)).is_err());
        assert_eq!(*first.lock(), 7);
        assert_eq!(second.if_favoured(read), None);
    }

    #[test]
    fn no_update_is_lost_while_threads_take_the_favour_from_each_other() {
        let Some(_turn) = can_favour() else { return };
        let add_slowly = |sum: &mut u64, pauses| {
            let before = *black_box(&*sum);
            (0..pauses).for_each(|_| hint::spin_loop());
            *black_box(sum) = before + 1;
        };
        let sum = BiasedMutex::new(0);
        let work = |seed| {
            let mut sum = sum.clone();
            let mut random = fastrand::Rng::with_seed(seed);
            let mut visits = 0;
            let mut locks = 0;
            while locks < 20_000 {
                // Some visits outlast the patience of a thread that waits.
                let pauses = if random.u8(..) == 0 { 4 * PATIENCE } else { 0 };
                if random.u8(..16) > 0
                    && sum
                        .if_favoured(|it| Some(it).map(|it| add_slowly(it, pauses)))
                        .is_some()
                {
                    visits += 1;
                } else {
                    let mut guard = sum.lock();
                    add_slowly(&mut guard, 1);
                    guard.favour();
                    locks += 1;
                }
            }
            assert!(visits > 0);
            visits + locks
        };
        let added: u64 = thread::scope(|scope| {
            let threads = [1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
            threads.into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert_eq!(*sum.lock(), added);
    }
}
