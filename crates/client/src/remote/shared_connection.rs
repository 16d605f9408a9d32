//! The lock and the one thread around a `Log`'s [`Multiplexer`].

use std::thread::{self, Thread};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy, MonotonicClock, SharedMutex};
use embarcadero_protocol::Result;

use super::RemoteLog;
use super::multiplexer::Multiplexer;

/// The connection that a `Log`'s readers and async calls share. Dropping it ends its thread.
pub struct SharedConnection {
    /// `None` once the connection has been dropped.
    multiplexer: SharedMutex<Option<Multiplexer>>,
    /// `None` in the simulator, where each use steps the multiplexer.
    thread: Option<Thread>,
}

impl SharedConnection {
    pub fn start(remote: &RemoteLog) -> Result<Self> {
        let multiplexer = SharedMutex::new(Some(Multiplexer::new(remote.clone())));
        let mut thread = None;
        if let MonotonicClock::Real(_) = remote.clock {
            let multiplexer = multiplexer.clone();
            let handle = embarcadero_io::spawn("emb-io", move || run(&multiplexer))?;
            thread = Some(handle.thread().clone());
        }
        Ok(Self {
            multiplexer,
            thread,
        })
    }

    /// Runs `work` under the lock, and sends whatever it has left to be sent.
    pub fn with<T>(&self, work: impl FnOnce(&mut Multiplexer) -> T) -> T {
        let result = with_multiplexer(&self.multiplexer, |multiplexer| {
            if self.thread.is_none() {
                multiplexer.step();
            }
            let result = work(multiplexer);
            multiplexer.send_pending();
            if let Some(thread) = self.thread.as_ref().filter(|_| multiplexer.needs_pool()) {
                thread.unpark();
            }
            result
        });
        result.expect("only `drop` takes the multiplexer")
    }
}

impl Drop for SharedConnection {
    fn drop(&mut self) {
        let multiplexer = self.multiplexer.lock().take();
        if let Some(mut multiplexer) = multiplexer {
            multiplexer.close();
        }
        if let Some(thread) = &self.thread {
            thread.unpark();
        }
    }
}

/// Runs `work` under the lock, and then wakes the tasks that can go on. An executor may run a task
/// inside `wake`, and the task will take the lock.
fn with_multiplexer<T>(
    multiplexer: &SharedMutex<Option<Multiplexer>>,
    work: impl FnOnce(&mut Multiplexer) -> T,
) -> Option<T> {
    let mut locked = multiplexer.lock();
    let multiplexer = locked.as_mut()?;
    let result = work(multiplexer);
    let wakers = std::mem::take(&mut multiplexer.wakers);
    drop(locked);
    for waker in wakers {
        waker.wake();
    }
    Some(result)
}

fn run(multiplexer: &SharedMutex<Option<Multiplexer>>) {
    let mut idle = IdleStrategy::new(false);
    let step = |it: &mut Multiplexer| (it.step() || it.wait_handle().is_none()).then_some(());
    let next_wait = |it: &mut Multiplexer| {
        if it.needs_pool() {
            it.step();
        }
        (it.wait_handle(), it.needs_pool())
    };
    while let Some((handle, needs_pool)) = with_multiplexer(multiplexer, next_wait) {
        if let Some(handle) = handle {
            let poll = || with_multiplexer(multiplexer, step).unwrap_or(Some(()));
            handle.wait(&mut idle, HEALTH_CHECK_INTERVAL, poll);
        } else if !needs_pool {
            thread::park();
        }
    }
}
