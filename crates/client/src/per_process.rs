//! A value with threads or sockets that the clones of a `Log` share, and that a forked child must
//! not use.

use std::sync::Arc;

use embarcadero_protocol::Result;
use embarcadero_shm::fork::{ForkSafeMutex, NoDropAfterFork};

/// A handle that keeps a [`PerProcess`] value alive.
pub type ProcessOwned<T> = Arc<NoDropAfterFork<T>>;

/// A value that each process starts when it first needs it.
pub struct PerProcess<T>(ForkSafeMutex<Option<ProcessOwned<T>>>);

impl<T> PerProcess<T> {
    pub fn get_or_start(&self, start: impl FnOnce() -> Result<T>) -> Result<ProcessOwned<T>> {
        let mut slot = self.0.lock();
        if let Some(value) = slot.as_ref().filter(|value| value.owner().is_current()) {
            return Ok(value.clone());
        }
        Ok(slot
            .insert(Arc::new(NoDropAfterFork::new(start()?)))
            .clone())
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self(ForkSafeMutex::new(None))
    }
}

impl<T> Clone for PerProcess<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
