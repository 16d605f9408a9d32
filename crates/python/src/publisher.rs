//! The native side of the class `Publisher`.

use std::future::poll_fn;
use std::task::Waker;
use std::time::SystemTime;

use embarcadero_client as client;
use embarcadero_io::SharedMutex;
use embarcadero_protocol::Result;
use pyo3::prelude::*;

use crate::arguments::RecordArguments;
use crate::batch::Batch;
use crate::closing::PendingClose;
use crate::operation::{Operation, closed, exception, poll_once};
use crate::send_queue::{QueuePlace, SendQueue};
use crate::values::Receipt;

#[pyclass(frozen, module = "embarcadero._native")]
#[derive(Clone)]
pub struct Publisher {
    /// `None` once the publisher is closed.
    handle: SharedMutex<Option<client::Publisher>>,
    waiting: SendQueue,
    close: PendingClose,
}

impl Publisher {
    pub fn new(handle: client::Publisher) -> Self {
        Self {
            handle: SharedMutex::new(Some(handle)),
            waiting: SendQueue::default(),
            close: PendingClose::default(),
        }
    }

    fn with<T>(&self, use_it: impl FnOnce(&mut client::Publisher) -> Result<T>) -> Result<T> {
        use_it(
            self.handle
                .lock()
                .as_mut()
                .ok_or_else(|| closed("publisher"))?,
        )
    }

    /// Takes a place behind the sends that wait. A forked child has places that nobody will leave.
    fn join_queue(&self) -> Result<QueuePlace> {
        if !self.waiting.is_empty() {
            self.with(|it| it.require_alive())?;
        }
        Ok(self.waiting.join())
    }

    fn send_when_there_is_room(&self, batch: client::Batch) -> Result<Operation> {
        let place = self.join_queue()?;
        let publisher = self.clone();
        Ok(Operation::without_result(async move {
            place.wait_for_turn().await;
            poll_fn(|context| {
                publisher.with(|it| Ok(poll_once(it.send_batch_async(&batch), context.waker())))?
            })
            .await
        }))
    }
}

/// A second handle, with which a flush leaves the first to other threads and tasks.
struct PublisherForFlush {
    handle: Option<client::Publisher>,
    publisher: Publisher,
}

impl Drop for PublisherForFlush {
    fn drop(&mut self) {
        // After a close this may be the session's last handle, whose drop can wait for the server.
        if let Some(handle) = self.handle.take()
            && self.publisher.handle.lock().is_none()
        {
            drop(poll_once(handle.close_async(), Waker::noop()));
        }
    }
}

#[pymethods]
impl Publisher {
    /// Returns an operation only if the record has to wait for room.
    #[pyo3(signature = (data, record_key, headers, timestamp))]
    fn send<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        record_key: Option<&Bound<'py, PyAny>>,
        headers: Option<&Bound<'py, PyAny>>,
        timestamp: Option<SystemTime>,
    ) -> PyResult<Option<Operation>> {
        let record = RecordArguments {
            data,
            record_key,
            headers,
            timestamp,
        };
        record.lend(|record| {
            let is_sent = self.waiting.is_empty()
                && self.with(|it| match record.plain_data() {
                    Some(data) => Ok(it.try_send(data)?.is_some()),
                    None => Ok(poll_once(it.send_record_async(record), Waker::noop())?.is_ready()),
                })?;
            if is_sent {
                return Ok(None);
            }
            let mut batch = client::Batch::new();
            batch.push_record(record)?;
            self.send_when_there_is_room(batch).map(Some)
        })
    }

    fn send_batch(&self, batch: &Batch) -> PyResult<Operation> {
        self.send_when_there_is_room(batch.0.clone())
            .map_err(exception)
    }

    fn append(&self, batch: &Batch) -> PyResult<Operation> {
        let place = self.join_queue().map_err(exception)?;
        let (publisher, batch) = (self.clone(), batch.0.clone());
        Ok(Operation::new(async move {
            place.wait_for_turn().await;
            let append = publisher.with(|it| Ok(it.append_async(&batch)))?;
            drop((place, batch));
            append.await.map(Receipt::from)
        }))
    }

    fn flush(&self) -> Operation {
        let publisher = self.clone();
        Operation::without_result(async move {
            let handle = Some(publisher.with(|it| Ok(it.clone()))?);
            let mut flushing = PublisherForFlush { handle, publisher };
            let result = flushing
                .handle
                .as_mut()
                .expect("it has just been set")
                .flush_async()
                .await;
            // The second handle knows which failures have been reported, so it replaces the first.
            if let Some(first) = &mut *flushing.publisher.handle.lock() {
                *first = flushing.handle.take().expect("it has just been used");
            }
            result
        })
    }

    fn close(&self) -> Operation {
        if let Some(handle) = self.handle.lock().take() {
            self.close
                .begin(async { handle.close_async().await.map(drop) });
        }
        self.close.wait()
    }
}
