//! Threads for work that may block, so that an event loop or an async executor never does.
//!
//! [`BlockingPool::run`] runs a self-contained job. [`PoolOffloadableValue`] is for a job that
//! needs a value which its owner otherwise uses directly, such as a cursor that sometimes has to
//! read the disk.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use embarcadero_protocol::Result;

use crate::SharedMutex;

type BlockingJob = Box<dyn FnOnce() + Send>;

/// A fixed set of threads that take jobs from one queue. The threads end once the pool has been
/// dropped and the queue is empty.
pub struct BlockingPool {
    /// `None` if the pool has no threads.
    queue: Option<Sender<BlockingJob>>,
    /// Accessed with `Relaxed` ordering, since the count publishes no other data.
    pending_jobs: Arc<AtomicUsize>,
}

impl BlockingPool {
    /// Starts `threads` threads called `name`. A pool with no threads runs each job at once on the
    /// caller's thread, which keeps the simulator deterministic.
    pub fn start(name: &str, threads: usize) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let receiver = SharedMutex::new(receiver);
        for _ in 0..threads {
            let receiver = receiver.clone();
            crate::spawn(name, move || run_jobs(&receiver))?;
        }
        Ok(Self {
            queue: (threads > 0).then_some(sender),
            pending_jobs: Arc::default(),
        })
    }

    /// Runs one job on a new thread.
    pub async fn once<T: Send + 'static>(
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        Self::start("emb-helper", 1)?.run(job).await
    }

    /// The number of jobs that are queued or running. The queue has no bound of its own, so a
    /// caller that runs jobs for its peers must compare this with a limit.
    pub fn pending_jobs(&self) -> usize {
        self.pending_jobs.load(Relaxed)
    }

    /// Queues a job.
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> BlockingTask<T> {
        let (task, completer) = BlockingTask::pending();
        let pending_jobs = self.pending_jobs.clone();
        pending_jobs.fetch_add(1, Relaxed);
        let job = move || {
            let result = catch_unwind(AssertUnwindSafe(job));
            pending_jobs.fetch_sub(1, Relaxed);
            if let Some(waker) = completer.store(result) {
                waker.wake();
            }
        };
        match &self.queue {
            Some(queue) => queue
                .send(Box::new(job))
                .expect("the threads outlive the pool"),
            None => job(),
        }
        task
    }

    /// Runs `job` until it returns false. After each run, the jobs that have been queued meanwhile
    /// go first.
    pub fn run_in_turns(&self, mut job: impl FnMut() -> bool + Send + 'static) {
        match &self.queue {
            Some(queue) => queue_turn(queue.clone(), job),
            None => while job() {},
        }
    }
}

fn queue_turn(queue: Sender<BlockingJob>, mut job: impl FnMut() -> bool + Send + 'static) {
    let sender = queue.clone();
    let turn = move || {
        if job() {
            queue_turn(queue, job);
        }
    };
    sender
        .send(Box::new(turn))
        .expect("the threads outlive the pool");
}

fn run_jobs(queue: &SharedMutex<Receiver<BlockingJob>>) {
    loop {
        // The lock is released before the job runs, so that the other threads can take jobs.
        let Ok(job) = queue.lock().recv() else {
            return;
        };
        job();
    }
}

/// The future result of a job in a [`BlockingPool`]. Dropping the task does not stop the job. If
/// the job panics, the panic resumes in the thread that takes the result.
pub struct BlockingTask<T>(SharedMutex<TaskResultSlot<T>>);

struct TaskResultSlot<T> {
    result: Option<thread::Result<T>>,
    waker: Option<Waker>,
}

/// Gives a [`BlockingTask`] its result.
pub struct TaskCompleter<T>(SharedMutex<TaskResultSlot<T>>);

impl<T> TaskCompleter<T> {
    /// Stores the result, and returns the waker of whoever waits for it. An executor may run a task
    /// inside `wake`, so the caller must first release any lock that the task could take.
    #[must_use]
    pub fn complete(self, value: T) -> Option<Waker> {
        self.store(Ok(value))
    }

    /// True if the task has been dropped, so that nobody will get the result.
    pub fn is_abandoned(&self) -> bool {
        !self.0.is_shared()
    }

    fn store(self, result: thread::Result<T>) -> Option<Waker> {
        let mut slot = self.0.lock();
        slot.result = Some(result);
        slot.waker.take()
    }
}

impl<T> BlockingTask<T> {
    /// Returns a task whose result does not come from a job of its own.
    pub fn pending() -> (Self, TaskCompleter<T>) {
        let slot = SharedMutex::new(TaskResultSlot {
            result: None,
            waker: None,
        });
        (Self(slot.clone()), TaskCompleter(slot))
    }

    /// Returns the result if the job has ended. Otherwise `waker` is woken when the job ends.
    pub fn try_take(&mut self, waker: &Waker) -> Option<T> {
        let mut slot = self.0.lock();
        slot.waker = Some(waker.clone());
        match slot.result.take()? {
            Ok(value) => Some(value),
            Err(panic) => resume_unwind(panic),
        }
    }

    /// Blocks until the job has ended.
    pub fn wait(mut self) -> T {
        block_on_waker(Duration::MAX, |waker| self.try_take(waker)).expect("the wait has no limit")
    }
}

impl<T> Future for BlockingTask<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<T> {
        self.try_take(context.waker())
            .map_or(Poll::Pending, Poll::Ready)
    }
}

/// Calls `poll` at once, and again whenever its waker is woken, until it gives a value or `timeout`
/// has passed.
pub fn block_on_waker<T>(
    timeout: Duration,
    mut poll: impl FnMut(&Waker) -> Option<T>,
) -> Option<T> {
    let waker = current_thread_waker();
    let started = Instant::now();
    loop {
        if let Some(value) = poll(&waker) {
            return Some(value);
        }
        thread::park_timeout(timeout.checked_sub(started.elapsed())?);
    }
}

/// A waker that unparks the calling thread.
pub fn current_thread_waker() -> Waker {
    Waker::from(Arc::new(ThreadUnparker(thread::current())))
}

struct ThreadUnparker(Thread);

impl Wake for ThreadUnparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A value that its owner uses directly, and can move to a [`BlockingPool`] for one job at a time.
/// Each job returns an `R`, and the value comes back when the owner collects that result.
pub struct PoolOffloadableValue<S, R> {
    /// `None` exactly while there is a `task`.
    value: Option<S>,
    task: Option<BlockingTask<(S, R)>>,
}

impl<S: Send + 'static, R: Send + 'static> PoolOffloadableValue<S, R> {
    pub fn new(value: S) -> Self {
        Self {
            value: Some(value),
            task: None,
        }
    }

    /// The value, unless it is offloaded.
    #[inline]
    pub fn get(&self) -> Option<&S> {
        self.value.as_ref()
    }

    /// The value, unless it is offloaded.
    #[inline]
    pub fn get_mut(&mut self) -> Option<&mut S> {
        self.value.as_mut()
    }

    /// True from [`offload`](Self::offload) until the job's result has been collected.
    #[inline]
    pub fn is_offloaded(&self) -> bool {
        self.value.is_none()
    }

    /// Moves the value to `pool`, and runs `job` on it there.
    ///
    /// # Panics
    /// If the value is offloaded already.
    pub fn offload(&mut self, pool: &BlockingPool, job: impl FnOnce(&mut S) -> R + Send + 'static) {
        let mut value = self.value.take().expect("no other job has the value");
        self.task = Some(pool.run(move || {
            let result = job(&mut value);
            (value, result)
        }));
    }

    /// Collects the result of a job that has ended. Returns `None` if there is no job, or if the
    /// job still runs, in which case `waker` is woken when it ends.
    pub fn try_finish(&mut self, waker: &Waker) -> Option<R> {
        let (value, result) = self.task.as_mut()?.try_take(waker)?;
        self.task = None;
        self.value = Some(value);
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_that_runs_in_turns_lets_other_jobs_run() {
        let pool = BlockingPool::start("test", 1).unwrap();
        let (stop, stopped) = mpsc::channel();
        let (report, reported) = mpsc::channel();
        pool.run_in_turns(move || stopped.try_recv().is_err() || report.send(()).is_err());
        pool.run(move || stop.send(()).unwrap());
        assert_eq!(reported.recv_timeout(Duration::from_secs(60)), Ok(()));
    }

    #[test]
    fn offloaded_value_comes_back_with_the_result_of_its_job() {
        let pool = BlockingPool::start("test", 1).unwrap();
        let (release, released) = mpsc::channel();
        let mut counter = PoolOffloadableValue::new(1);
        counter.offload(&pool, move |count| {
            *count += released.recv().unwrap_or(0);
            "done"
        });
        assert_eq!(counter.try_finish(Waker::noop()), None);
        assert_eq!((counter.get(), pool.pending_jobs()), (None, 1));

        release.send(2).unwrap();
        let finished = block_on_waker(Duration::MAX, |waker| counter.try_finish(waker));
        assert_eq!(finished, Some("done"));
        assert_eq!((counter.get(), pool.pending_jobs()), (Some(&3), 0));
        assert_eq!(counter.try_finish(Waker::noop()), None);
    }
}
