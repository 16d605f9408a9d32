//! Keeps a forked child from acting on what its parent owns.
//!
//! A child inherits its parent's memory and descriptors, but none of the parent's other threads.
//! That gives two hazards:
//!
//! - The child could use or drop its copy of a handle, and so write to the parent's lane or end
//!   the parent's session. [`ForkGeneration`] and [`NoDropAfterFork`] prevent this.
//! - The child's copy of a descriptor would keep a lock or a connection alive after the parent has
//!   died. [`CloseOnFork`] prevents this.
//!
//! Forks are noticed through `pthread_atfork`, so a check costs one load and no system call. A raw
//! `clone` system call runs no such handler, and is not noticed.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};

/// The number of forks between the first process that used this module and this process. The
/// number changes only while the process has one thread, so it needs no ordering.
static FORK_DEPTH: AtomicU64 = AtomicU64::new(0);

/// The descriptors that a child closes.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The forking thread holds the lock across the fork, so the child finds a complete set.
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> =
        const { RefCell::new(None) };
}

fn descriptors() -> MutexGuard<'static, BTreeSet<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    // An exiting thread has no thread-local storage. A child that it forks keeps the descriptors.
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some(descriptors())));
}

extern "C" fn after_fork_in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

extern "C" fn after_fork_in_child() {
    FORK_DEPTH.fetch_add(1, Relaxed);
    if let Ok(Some(mut descriptors)) = HELD_ACROSS_FORK.try_with(RefCell::take) {
        for &descriptor in descriptors.iter() {
            // SAFETY: a `CloseOnFork` owns the descriptor, and in a child that value neither lends
            // nor closes the descriptor.
            unsafe { libc::close(descriptor) };
        }
        // The set is leaked because `free` is not async-signal-safe.
        std::mem::forget(std::mem::take(&mut *descriptors));
    }
}

/// The error of using, in a forked child, a handle that the parent opened.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("this handle was opened before a fork, and belongs to the parent process")]
pub struct InheritedHandleError;

/// Distinguishes a process from the children that it forks, and from their descendants.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration(u64);

impl ForkGeneration {
    /// The generation of the calling process.
    pub fn current() -> Self {
        static INSTALL_HANDLERS: Once = Once::new();
        INSTALL_HANDLERS.call_once(|| {
            // SAFETY: the handlers do not unwind, and the child's handler neither allocates nor
            // waits for a lock.
            let status = unsafe {
                libc::pthread_atfork(
                    Some(before_fork),
                    Some(after_fork_in_parent),
                    Some(after_fork_in_child),
                )
            };
            assert_eq!(status, 0, "pthread_atfork is out of memory");
        });
        Self(FORK_DEPTH.load(Relaxed))
    }

    /// True unless the caller is a forked descendant of this process.
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORK_DEPTH.load(Relaxed)
    }

    /// Fails if the caller is a forked descendant of this process.
    #[inline]
    pub fn require_current(self) -> Result<(), InheritedHandleError> {
        if self.is_current() {
            Ok(())
        } else {
            Err(InheritedHandleError)
        }
    }
}

/// A value that is dropped only in the process that made it. A forked child leaks its copy.
pub struct NoDropAfterFork<T> {
    value: ManuallyDrop<T>,
    owner: ForkGeneration,
}

impl<T> NoDropAfterFork<T> {
    /// Binds a value to the calling process.
    pub fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            owner: ForkGeneration::current(),
        }
    }

    /// The process that made the value. Check this before any use that could affect that process.
    #[inline]
    pub fn owner(&self) -> ForkGeneration {
        self.owner
    }
}

impl<T> Deref for NoDropAfterFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for NoDropAfterFork<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for NoDropAfterFork<T> {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // SAFETY: this is the destructor, so the value is never used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A file or socket that is closed in a forked child, as `O_CLOEXEC` closes one at an exec.
pub struct CloseOnFork<T: AsRawFd> {
    file: ManuallyDrop<T>,
    owner: ForkGeneration,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Calls `open`, which must return the sole owner of a descriptor. Forks wait until `open`
    /// returns, so it should not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let owner = ForkGeneration::current();
        let mut descriptors = descriptors();
        let file = open()?;
        descriptors.insert(file.as_raw_fd());
        Ok(Self {
            file: ManuallyDrop::new(file),
            owner,
        })
    }

    /// Returns the file, or fails in a forked child, where the descriptor is closed.
    #[inline]
    pub fn get(&self) -> io::Result<&T> {
        self.owner.require_current().map_err(io::Error::other)?;
        Ok(&self.file)
    }

    /// Like [`get`](Self::get). The caller must not replace the file.
    #[inline]
    pub fn get_mut(&mut self) -> io::Result<&mut T> {
        self.owner.require_current().map_err(io::Error::other)?;
        Ok(&mut self.file)
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if self.owner.is_current() {
            let mut descriptors = descriptors();
            descriptors.remove(&self.file.as_raw_fd());
            // SAFETY: this is the destructor, so the file is never used again.
            unsafe { ManuallyDrop::drop(&mut self.file) }
        }
    }
}

/// A cache behind a mutex, which clones share, and which stays usable in a forked child.
///
/// A thread that held the mutex at the fork never releases it in the child. So a child moves the
/// value to a mutex of its own, or begins with the default value if the old mutex is held.
/// Poisoning is ignored.
#[derive(Default)]
pub struct ForkSafeMutex<T>(Arc<ForkSafeMutexSlot<T>>);

/// One process's value in a [`ForkSafeMutex`], with a link to the value of a forked child.
struct ForkSafeMutexSlot<T> {
    value: Mutex<T>,
    owner: ForkGeneration,
    in_child: OnceLock<Box<ForkSafeMutexSlot<T>>>,
}

impl<T> ForkSafeMutexSlot<T> {
    fn new(value: T) -> Self {
        Self {
            value: Mutex::new(value),
            owner: ForkGeneration::current(),
            in_child: OnceLock::new(),
        }
    }
}

impl<T: Default> Default for ForkSafeMutexSlot<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Default> ForkSafeMutex<T> {
    /// A cache that holds this value.
    pub fn new(value: T) -> Self {
        Self(Arc::new(ForkSafeMutexSlot::new(value)))
    }

    /// Locks the calling process's value.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let mut slot = &*self.0;
        while !slot.owner.is_current() {
            slot = slot.in_child.get_or_init(|| {
                let inherited = slot
                    .value
                    .try_lock()
                    .map(|mut value| std::mem::take(&mut *value));
                Box::new(ForkSafeMutexSlot::new(inherited.unwrap_or_default()))
            });
        }
        slot.value.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for ForkSafeMutex<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
