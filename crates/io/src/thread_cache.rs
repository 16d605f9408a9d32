//! Runs each job on a thread of its own, and keeps a few idle threads for the next jobs.

use std::sync::Arc;

use embarcadero_protocol::Result;

use crate::{BlockingPool, BlockingTask, SharedMutex};

const MAX_IDLE_THREADS: usize = 32;

/// For jobs that may each wait long, so that none must queue behind another. The caller bounds
/// their number.
pub struct ThreadCache {
    name: &'static str,
    /// Each pool has one thread.
    idle: SharedMutex<Vec<Arc<BlockingPool>>>,
}

/// A thread that has no job. It goes back to its cache after running one.
pub struct CachedThread {
    pool: Arc<BlockingPool>,
    idle: SharedMutex<Vec<Arc<BlockingPool>>>,
}

impl ThreadCache {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            idle: SharedMutex::default(),
        }
    }

    /// Fails if no thread is idle, and the system refuses another.
    pub fn take(&self) -> Result<CachedThread> {
        let idle = self.idle.lock().pop();
        let pool = match idle {
            Some(pool) => pool,
            None => Arc::new(BlockingPool::start(self.name, 1)?),
        };
        Ok(CachedThread {
            pool,
            idle: self.idle.clone(),
        })
    }
}

impl CachedThread {
    pub fn run<T: Send + 'static>(
        self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> BlockingTask<T> {
        self.pool.clone().run(move || {
            let result = job();
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE_THREADS {
                idle.push(self.pool);
            }
            result
        })
    }
}
