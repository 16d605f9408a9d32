//! The program's handle on one member of a group.

use std::future::poll_fn;
use std::sync::{Arc, MutexGuard};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use embarcadero_protocol::group::{Base64Bytes, Rejection};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::fork::ForkGeneration;

use super::Job;
use super::threads::{JobDecision, JobFetch, WorkerState, WorkerThreads};
use crate::Log;
use crate::reader::block_on;

/// One of the workers that share a group's records. [`Log::worker`] returns one.
///
/// Each record is leased to one worker at a time, and is delivered again unless it is acknowledged
/// within the group's `ack_wait`. So a record is processed at least once. Records with the same
/// record key are delivered in order, each only after the one before it is durably acknowledged.
///
/// A worker leases only what the program asks for. It follows restarts and takeovers, which end its
/// leases, and fails if no server has answered for 30 seconds. It has two threads, and over TCP two
/// connections. Dropping it sends its last decisions and leaves the group in the background;
/// [`close`](Self::close) waits for that. It cannot be used in a forked child.
///
/// ```
/// use embarcadero::GroupSettings;
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
/// # let log = server.log();
/// log.create_group("mailer", GroupSettings::of_streams(["default"]))?;
/// log.publisher().open()?.send(b"welcome, Ada")?;
///
/// let mut worker = log.worker("mailer")?;
/// let job = worker.next_job()?;
/// assert_eq!(job.record.data, b"welcome, Ada");
/// worker.acknowledge(&job)?;
/// worker.close()?;
/// assert_eq!(log.group("mailer")?.lag, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Worker {
    threads: Arc<WorkerThreads>,
    owner: ForkGeneration,
}

/// One call's wait for records.
struct JobWait {
    count: usize,
    deadline: Option<Instant>,
    has_fetched: bool,
}

impl JobWait {
    fn new(count: usize, timeout: Duration) -> Self {
        Self {
            count: count.max(1),
            deadline: Instant::now().checked_add(timeout),
            has_fetched: false,
        }
    }
}

/// Taking records.
impl Worker {
    pub(super) fn start(log: &Log, group: &str) -> Result<Self> {
        Ok(Self {
            threads: WorkerThreads::start(log, group)?,
            owner: ForkGeneration::current(),
        })
    }

    fn lock(&self) -> Result<MutexGuard<'_, WorkerState>> {
        self.owner.require_current().map_err(Error::inherited)?;
        let state = self.threads.lock();
        match &state.failure {
            Some(error) => Err(error.clone()),
            None => Ok(state),
        }
    }

    /// Leases the next record, and blocks until there is one.
    pub fn next_job(&mut self) -> Result<Job> {
        Ok(self.next_jobs(1, Duration::MAX)?.remove(0))
    }

    /// Like [`next_job`](Self::next_job), but never blocks. Works on any executor. If it is
    /// cancelled, a record that is on its way waits for the next call, while its lease runs.
    pub async fn next_job_async(&mut self) -> Result<Job> {
        Ok(self.next_jobs_async(1, Duration::MAX).await?.remove(0))
    }

    /// Leases up to `count` records with one call to the server. Blocks for up to `timeout` until
    /// there is any, and returns none after that. No two of the records have the same record key.
    /// A token that is over its rate can add up to 20 s to the timeout.
    pub fn next_jobs(&mut self, count: usize, timeout: Duration) -> Result<Vec<Job>> {
        let mut wait = JobWait::new(count, timeout);
        block_on(|waker| self.poll_jobs(&mut wait, waker))
    }

    /// Like [`next_jobs`](Self::next_jobs), but never blocks, and can be cancelled like
    /// [`next_job_async`](Self::next_job_async).
    pub async fn next_jobs_async(&mut self, count: usize, timeout: Duration) -> Result<Vec<Job>> {
        self.next_jobs_shared(count, timeout).await
    }

    /// Like [`next_jobs_async`](Self::next_jobs_async), while other tasks settle records.
    #[doc(hidden)]
    pub async fn next_jobs_shared(&self, count: usize, timeout: Duration) -> Result<Vec<Job>> {
        let mut wait = JobWait::new(count, timeout);
        poll_fn(|context| self.poll_jobs(&mut wait, context.waker())).await
    }

    /// The server keeps the time, so that no record arrives after the call has given up.
    fn poll_jobs(&self, wait: &mut JobWait, waker: &Waker) -> Poll<Result<Vec<Job>>> {
        let mut state = self.lock()?;
        if !state.jobs.is_empty() {
            let count = wait.count.min(state.jobs.len());
            return Poll::Ready(Ok(state.jobs.drain(..count).collect()));
        }
        if state.fetch.is_none() {
            let left = match wait.deadline {
                Some(deadline) => deadline.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            if wait.has_fetched && left < Duration::from_millis(1) {
                return Poll::Ready(Ok(Vec::new()));
            }
            wait.has_fetched = true;
            state.fetch = Some(JobFetch {
                count: wait.count.try_into().unwrap_or(u32::MAX),
                wait: left,
            });
            self.threads.fetcher.notify_one();
        }
        state.watch(waker);
        Poll::Pending
    }

    /// How long a lease lasts in this worker's group.
    pub fn ack_wait(&self) -> Result<Duration> {
        Ok(self.lock()?.ack_wait)
    }
}

/// Settling records. The first three methods never block: their decisions are sent in the
/// background, many in one call.
impl Worker {
    fn decide(&self, decision: JobDecision) -> Result<()> {
        let mut state = self.lock()?;
        if state.answered == state.queued || state.undecided == 1 {
            self.threads.settler.notify_one();
        }
        state.undecided = state.undecided.saturating_sub(1);
        state.decisions.push_back(decision);
        state.queued += 1;
        Ok(())
    }

    /// Says that the record is done, so that it is not delivered again. That is durable once
    /// [`flush`](Self::flush) returns.
    pub fn acknowledge(&self, job: &Job) -> Result<()> {
        self.decide(JobDecision::Acknowledge(job.lease))
    }

    /// Gives the record up, and counts a failure. The record is delivered again after `delay`, or
    /// without one after 100 ms, which doubles with each failure up to 30 s. A restart of the
    /// server ends the delay. The first 1,024 bytes of `reason` go into a header of any dead
    /// letter.
    pub fn reject(&self, job: &Job, delay: Option<Duration>, reason: &str) -> Result<()> {
        self.decide(JobDecision::Reject(Rejection {
            lease: Base64Bytes::encode(&job.lease.encode()),
            delay_ms: delay.map(|delay| delay.as_millis().min(u32::MAX.into()) as u64),
            reason: reason[..reason.floor_char_boundary(Rejection::MAX_REASON)].into(),
        }))
    }

    /// Makes the record's lease last for the group's `ack_wait` from now.
    pub fn extend(&self, job: &Job) -> Result<()> {
        self.decide(JobDecision::Extend(job.lease))
    }

    /// Blocks until the server has every earlier decision, and the acknowledgements are durable.
    ///
    /// Fails with `LEASE_LOST` if any acknowledgement or extension since the last flush came after
    /// its lease had gone. [`Error::number`] is their count. Those records are delivered again, and
    /// the worker can go on.
    pub fn flush(&self) -> Result<()> {
        let queued = self.lock()?.queued;
        block_on(|waker| self.poll_flush(queued, waker))
    }

    /// Like [`flush`](Self::flush), but never blocks. Safe to cancel.
    pub async fn flush_async(&self) -> Result<()> {
        let queued = self.lock()?.queued;
        poll_fn(|context| self.poll_flush(queued, context.waker())).await
    }

    fn poll_flush(&self, queued: u64, waker: &Waker) -> Poll<Result<()>> {
        let mut state = self.lock()?;
        if state.answered < queued {
            if std::mem::take(&mut state.undecided) > 0 {
                self.threads.settler.notify_one();
            }
            state.watch(waker);
            return Poll::Pending;
        }
        Poll::Ready(match std::mem::take(&mut state.lost) {
            0 => Ok(()),
            lost => {
                let why =
                    format!("the leases of {lost} records had gone, so they are delivered again");
                Err(Error::new(ErrorCode::LeaseLost, why)
                    .with_help(
                        "a restart or a failover ends all leases; otherwise extend a \
                         lease while its record takes long, or raise the ack-wait",
                    )
                    .with_number(lost))
            }
        })
    }

    /// [Flushes](Self::flush), and leaves the group. Each record that the worker still holds counts
    /// a failure, and goes to another worker at once. Unlike `flush`, this does not fail for leases
    /// that had gone, whose records are delivered again.
    pub fn close(self) -> Result<()> {
        self.begin_leaving();
        block_on(|waker| self.poll_close(waker))
    }

    /// Like [`close`](Self::close), but never blocks.
    pub async fn close_async(self) -> Result<()> {
        self.close_shared().await
    }

    /// Like [`close_async`](Self::close_async), for a worker that other tasks still refer to.
    #[doc(hidden)]
    pub async fn close_shared(&self) -> Result<()> {
        self.begin_leaving();
        poll_fn(|context| self.poll_close(context.waker())).await
    }

    fn begin_leaving(&self) {
        if self.owner.is_current() {
            self.threads.lock().is_leaving = true;
            self.threads.fetcher.notify_one();
            self.threads.settler.notify_one();
        }
    }

    fn poll_close(&self, waker: &Waker) -> Poll<Result<()>> {
        self.owner.require_current().map_err(Error::inherited)?;
        let mut state = self.threads.lock();
        if !state.has_left {
            state.watch(waker);
            return Poll::Pending;
        }
        // Only the failure of a decision matters now, and not that of the last fetch.
        if state.answered == state.queued {
            state.failure = None;
        }
        state.lost = 0;
        drop(state);
        self.poll_flush(0, waker)
    }

    /// Puts back a job that the program has not begun, so that leaving does not count its attempt.
    #[doc(hidden)]
    pub fn put_back(&mut self, job: Job) {
        self.threads.lock().jobs.push_front(job);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.begin_leaving();
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
