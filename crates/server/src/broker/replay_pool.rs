//! Reads the journal for the readers that are far behind, in the time that publishers leave.
//!
//! A read of the disk delays the sync that comes after it, and on a small host the work that a
//! replay causes also takes a publisher's core. So after a job during which the log was being
//! written, the pool pauses for several times as long as that job may have been in the way.

use std::time::{Duration, Instant};

use embarcadero_io::{BlockingPool, SharedMutex};
use embarcadero_shm::MemberSlotView;
use nix::time::ClockId;

/// Beside a busy publisher, replays get about one part in this many of the time.
const PAUSE_FACTOR: u32 = 16;
/// The longest pause. A job that has waited longer for the disk is no sign of a busy disk.
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// With more cores than this, only a job's waiting counts, and not its processor time.
const MAX_CORES_OF_SMALL_HOST: usize = 4;

/// One thread for the fills of all replays, and the pace of those fills.
pub struct ReplayPool {
    pub pool: BlockingPool,
    /// `None` in the simulator, whose jobs take no time.
    pub pacer: Option<ReplayPacer>,
}

/// Decides when the next job may start.
#[derive(Clone)]
pub struct ReplayPacer {
    resume_at: SharedMutex<Instant>,
    is_small_host: bool,
}

impl ReplayPacer {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            resume_at: SharedMutex::new(Instant::now()),
            is_small_host: cores <= MAX_CORES_OF_SMALL_HOST,
        }
    }

    /// Waits out the pause that the last job has earned, and runs `job`.
    pub fn run<T>(&self, log: &MemberSlotView, job: impl FnOnce() -> T) -> T {
        let resume_at = *self.resume_at.lock();
        std::thread::sleep(resume_at.saturating_duration_since(Instant::now()));
        let durable = log.durable();
        let started = Instant::now();
        let processor_time = thread_processor_time();
        let result = job();
        if log.committed() > durable {
            let mut cost = started.elapsed();
            if !self.is_small_host {
                cost = cost.saturating_sub(thread_processor_time() - processor_time);
            }
            *self.resume_at.lock() = Instant::now() + (cost * (PAUSE_FACTOR - 1)).min(MAX_PAUSE);
        }
        result
    }
}

fn thread_processor_time() -> Duration {
    let time = ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    time.map_or(Duration::ZERO, Duration::from)
}
