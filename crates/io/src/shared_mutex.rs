//! A mutex that threads share by cloning it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// An `Arc<Mutex<T>>` that ignores poisoning, since the thread that panics reports its own panic.
#[derive(Default)]
pub struct SharedMutex<T>(Arc<Mutex<T>>);

impl<T> SharedMutex<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    /// True if there is another clone.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for SharedMutex<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
