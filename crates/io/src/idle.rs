//! How a thread waits for something in shared memory: it spins, then yields, then parks.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{hint, thread};

use embarcadero_shm::Doorbell;

/// How many polls a spinning thread makes between two readings of the clock.
const SPINS: u32 = 64;
/// How long a thread spins and yields before it parks. This is longer than a round trip through a
/// sequencer that has to be woken.
const PARK_AFTER: Duration = Duration::from_micros(100);

/// False with one CPU, where spinning only keeps the awaited thread from running. It is first
/// evaluated before any of the process's threads is pinned.
static SPINNING_HELPS: LazyLock<bool> =
    LazyLock::new(|| thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1));

/// One thread's policy and state for waiting: spin, then yield, then park.
#[derive(Clone)]
pub struct IdleStrategy {
    spin_only: bool,
    spins: u32,
    /// True if the last wait found nothing, so that an idle thread does not spin at each timeout.
    parks_at_once: bool,
}

impl IdleStrategy {
    /// With `spin_only`, the thread never yields or parks.
    pub fn new(spin_only: bool) -> Self {
        let spins = if spin_only || *SPINNING_HELPS {
            SPINS
        } else {
            1
        };
        Self {
            spin_only,
            spins,
            parks_at_once: false,
        }
    }

    /// Like `new(false)`, but the thread yields after every poll. This is for a thread that takes
    /// turns on a core with the threads that give it work.
    pub fn yielding() -> Self {
        Self {
            spins: 1,
            ..Self::new(false)
        }
    }

    /// True if the process can run two threads at the same time.
    pub fn has_other_core() -> bool {
        *SPINNING_HELPS
    }

    /// How many polls are worth making in a row, before anything that takes longer than a poll.
    #[inline]
    pub fn spins(&self) -> u32 {
        self.spins
    }

    /// Calls `poll` until it returns a value, for about `timeout` at most. The wait also ends with
    /// `None` if the doorbell rings and `poll` still finds nothing.
    pub fn wait<T>(
        &mut self,
        doorbell: &Doorbell,
        timeout: Duration,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let found = if self.parks_at_once {
            None
        } else {
            self.spin_and_yield(timeout, &mut poll)
        };
        let found = found.or_else(|| self.park(doorbell, timeout, &mut poll));
        self.parks_at_once = found.is_none() && !self.spin_only;
        found
    }

    fn spin_and_yield<T>(
        &self,
        timeout: Duration,
        poll: &mut impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let limit = if self.spin_only {
            timeout
        } else {
            timeout.min(PARK_AFTER)
        };
        let mut started = None;
        loop {
            for _ in 0..self.spins {
                if let Some(found) = poll() {
                    return Some(found);
                }
                hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() >= limit {
                return None;
            }
            if !self.spin_only {
                thread::yield_now();
            }
        }
    }

    fn park<T>(
        &self,
        doorbell: &Doorbell,
        timeout: Duration,
        poll: &mut impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if self.spin_only {
            return None;
        }
        let armed = doorbell.arm();
        poll().or_else(|| {
            armed.wait(timeout);
            poll()
        })
    }
}
