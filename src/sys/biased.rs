//! A mutex that can favour one of its handles, which then gets in without an atomic instruction.
//!
//! The favourite says that it is inside and then looks whether it is still favoured. Whoever takes the
//! favour away does the reverse. That needs a fence on both sides, and the one who takes it away pays
//! for both, with `membarrier`.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{hint, thread};

use super::barrier;

/// Looks at a favourite before it is taken for idle. One that is busy leaves sooner, which spares the
/// process's other threads an interrupt.
const PATIENCE: u32 = 64;

const BETWEEN_VISITS: usize = 0;
const INSIDE: usize = 1;
/// It will not come in again before it is favoured again.
const GONE: usize = 2;

/// One handle's standing.
#[derive(Default)]
#[repr(align(128))]
struct Pass {
    /// Written under the mutex.
    is_favoured: AtomicBool,
    /// Written by the handle alone. As a byte beside the other, its store would hold up the load of that.
    presence: AtomicUsize,
}

struct Locked<T> {
    /// The only pass that may be favoured.
    favourite: Mutex<Arc<Pass>>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value: the holder of the mutex, or else the favourite.
unsafe impl<T: Send> Sync for Locked<T> {}

/// A handle on a value that threads share. Poisoning is ignored.
pub struct Biased<T> {
    locked: Arc<Locked<T>>,
    pass: Arc<Pass>,
}

impl<T> Biased<T> {
    pub fn new(value: T) -> Self {
        let pass = Arc::<Pass>::default();
        let locked = Locked { favourite: Mutex::new(pass.clone()), value: value.into() };
        Self { locked: Arc::new(locked), pass }
    }

    /// Works on the value if this handle is [favoured](Guard::favour). Others wait for that work by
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

    /// Ends any favour.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let favourite = self.locked.favourite.lock().unwrap_or_else(PoisonError::into_inner);
        if favourite.is_favoured.load(Relaxed) {
            favourite.is_favoured.store(false, Relaxed);
            // This handle is borrowed, so it is not inside.
            if !Arc::ptr_eq(&favourite, &self.pass) {
                favourite.revoke();
            }
        }
        Guard { handle: self, favourite, value: PhantomData }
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
        barrier::on_all_threads();
        while is(INSIDE) {
            // A yield would not let a thread of a lower real-time priority finish.
            thread::sleep(std::time::Duration::from_micros(1));
        }
    }
}

impl<T> Clone for Biased<T> {
    fn clone(&self) -> Self {
        Self { locked: self.locked.clone(), pass: Arc::default() }
    }
}

impl<T> Drop for Biased<T> {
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

pub struct Guard<'a, T> {
    handle: &'a Biased<T>,
    favourite: MutexGuard<'a, Arc<Pass>>,
    value: PhantomData<&'a mut T>,
}

impl<T> Guard<'_, T> {
    /// Unlocks, and favours this guard's handle until the next `lock`, if the kernel has the means.
    pub fn favour(mut self) {
        if barrier::is_ready() {
            let pass = &self.handle.pass;
            if !Arc::ptr_eq(&self.favourite, pass) {
                *self.favourite = pass.clone();
            }
            pass.presence.store(BETWEEN_VISITS, Relaxed);
            pass.is_favoured.store(true, Relaxed);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this holds the mutex, and no handle is favoured or inside.
        unsafe { &*self.handle.locked.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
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

    use super::*;

    fn can_favour() -> bool {
        let can = barrier::register();
        if !can {
            eprintln!("skipped: this kernel, or its sandbox, has no membarrier");
        }
        can
    }

    #[test]
    fn favour_is_for_one_handle_and_ends_with_any_lock_even_after_a_panic() {
        if !can_favour() {
            return;
        }
        let mut first = Biased::new(7);
        let (mut second, read) = (first.clone(), |value: &mut i32| Some(*value));
        assert_eq!(first.if_favoured(read), None);
        second.lock().favour();
        assert_eq!((first.if_favoured(read), second.if_favoured(read)), (None, Some(7)));
        let visit = || second.if_favoured::<()>(|_| panic!("inside"));
        assert!(catch_unwind(AssertUnwindSafe(visit)).is_err());
        assert_eq!(*first.lock(), 7);
        assert_eq!(second.if_favoured(read), None);
    }

    #[test]
    fn no_update_is_lost_while_threads_take_the_favour_from_each_other() {
        if !can_favour() {
            return;
        }
        let add_slowly = |sum: &mut u64, pauses| {
            let before = *black_box(&*sum);
            (0..pauses).for_each(|_| hint::spin_loop());
            *black_box(sum) = before + 1;
        };
        let sum = Biased::new(0);
        let work = |seed| {
            let (mut sum, mut random) = (sum.clone(), fastrand::Rng::with_seed(seed));
            let (mut visits, mut locks) = (0, 0);
            while locks < 20_000 {
                // Some visits outlast the patience of a thread that waits.
                let pauses = if random.u8(..) == 0 { 4 * PATIENCE } else { 0 };
                if random.u8(..16) > 0
                    && sum.if_favoured(|it| Some(it).map(|it| add_slowly(it, pauses))).is_some()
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
