//! Threads for work that may block, so that an event loop or an executor never does.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use embarcadero_protocol::Result;

use crate::SharedMutex;

type BlockingJob = Box<dyn FnOnce() + Send>;

/// Some threads that take jobs in turn. They end once this has been dropped and the jobs are done.
pub struct BlockingPool(Option<Sender<BlockingJob>>);

/// A job's result, once there is one. Dropping this does not stop the job.
pub struct BlockingTask<T>(SharedMutex<(Option<thread::Result<T>>, Option<Waker>)>);

impl BlockingPool {
    /// With no threads, each job is done at once by its caller.
    pub fn start(name: &str, threads: usize) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<BlockingJob>();
        let queue = SharedMutex::new(queue);
        for _ in 0..threads {
            let queue = queue.clone();
            super::spawn(name, move || {
                std::iter::from_fn(|| queue.lock().recv().ok()).for_each(|job| job())
            })?;
        }
        Ok(Self((threads > 0).then_some(jobs)))
    }

    /// Does one job on a thread of its own.
    pub async fn once<T: Send + 'static>(
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        Self::start("emb-helper", 1)?.run(job).await
    }

    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> BlockingTask<T> {
        let slot = SharedMutex::new((None, None::<Waker>));
        let task = BlockingTask(slot.clone());
        let job = move || {
            let result = catch_unwind(AssertUnwindSafe(job));
            let (_, waker) = std::mem::replace(&mut *slot.lock(), (Some(result), None));
            waker.into_iter().for_each(Waker::wake);
        };
        match &self.0 {
            Some(jobs) => jobs
                .send(Box::new(job))
                .expect("the threads outlive the helper"),
            None => job(),
        }
        task
    }
}

impl<T> BlockingTask<T> {
    /// The result, or else a wake-up when there is one. A job's panic goes on from here.
    pub fn try_take(&mut self, waker: &Waker) -> Option<T> {
        let (result, waiting) = &mut *self.0.lock();
        *waiting = Some(waker.clone());
        result
            .take()
            .map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    pub fn wait(mut self) -> T {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let waker = Arc::new(Unpark(thread::current())).into();
        loop {
            match self.try_take(&waker) {
                Some(result) => return result,
                None => thread::park(),
            }
        }
    }
}

impl<T> Future for BlockingTask<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<T> {
        self.try_take(context.waker())
            .map_or(Poll::Pending, Poll::Ready)
    }
}
