//! The native side of the class `Worker`.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use embarcadero_client as client;
use embarcadero_io::SharedMutex;
use embarcadero_protocol::Result;
use pyo3::prelude::*;

use crate::arguments::Seconds;
use crate::closing::PendingClose;
use crate::operation::{Operation, closed, exception};
use crate::values::Job;

#[pyclass(frozen, module = "embarcadero._native")]
pub struct Worker {
    /// `None` once the worker is closed.
    handle: SharedMutex<Option<Arc<client::Worker>>>,
    close: PendingClose,
}

impl Worker {
    pub fn new(worker: client::Worker) -> Self {
        Self {
            handle: SharedMutex::new(Some(Arc::new(worker))),
            close: PendingClose::default(),
        }
    }

    fn handle(&self) -> PyResult<Arc<client::Worker>> {
        let handle = self.handle.lock().clone();
        handle.ok_or_else(|| exception(closed("worker")))
    }

    fn decide(&self, send: impl FnOnce(&client::Worker) -> Result<()>) -> PyResult<()> {
        send(&*self.handle()?).map_err(exception)
    }
}

#[pymethods]
impl Worker {
    /// Gives no jobs if the worker is closed meanwhile.
    #[pyo3(signature = (count, timeout))]
    fn next_jobs(&self, count: usize, timeout: Option<Seconds>) -> PyResult<Operation> {
        let (worker, slot) = (self.handle()?, self.handle.clone());
        let timeout = timeout.map_or(Duration::MAX, |it| it.0);
        let mut next = Box::pin(async move {
            let jobs = worker.next_jobs_shared(count, timeout).await?;
            Ok(Vec::from_iter(jobs.into_iter().map(Job)))
        });
        // Leaving the group wakes every task that waits on the worker.
        Ok(Operation::new(poll_fn(move |context| {
            if slot.lock().is_none() {
                return Poll::Ready(Ok(Vec::new()));
            }
            next.as_mut().poll(context)
        })))
    }

    fn acknowledge(&self, job: &Job) -> PyResult<()> {
        self.decide(|worker| worker.acknowledge(&job.0))
    }

    #[pyo3(signature = (job, delay, reason))]
    fn reject(&self, job: &Job, delay: Option<Seconds>, reason: &str) -> PyResult<()> {
        self.decide(|worker| worker.reject(&job.0, delay.map(|it| it.0), reason))
    }

    fn extend(&self, job: &Job) -> PyResult<()> {
        self.decide(|worker| worker.extend(&job.0))
    }

    fn flush(&self) -> PyResult<Operation> {
        let worker = self.handle()?;
        Ok(Operation::without_result(async move {
            worker.flush_async().await
        }))
    }

    fn close(&self) -> Operation {
        if let Some(worker) = self.handle.lock().take() {
            self.close.begin(async move { worker.close_shared().await });
        }
        self.close.wait()
    }
}
