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
use crate::operation::{Operation, closed, exception, poll_once};
use crate::values::Receipt;

/// The handle is `None` once the publisher is closed.
#[pyclass(frozen, module = "embarcadero._native")]
#[derive(Clone)]
pub struct Publisher(SharedMutex<Option<client::Publisher>>);

impl Publisher {
    pub fn new(handle: client::Publisher) -> Self {
        Self(SharedMutex::new(Some(handle)))
    }

    fn with<T>(&self, use_it: impl FnOnce(&mut client::Publisher) -> Result<T>) -> Result<T> {
        use_it(self.0.lock().as_mut().ok_or_else(|| closed("publisher"))?)
    }

    fn send_when_there_is_room(&self, batch: client::Batch) -> Operation {
        let publisher = self.clone();
        Operation::without_result(poll_fn(move |context| {
            publisher.with(|it| Ok(poll_once(it.send_batch_async(&batch), context.waker())))?
        }))
    }
}

/// A second handle, with which a flush leaves the first to other threads and tasks.
struct FlushHandle {
    handle: Option<client::Publisher>,
    publisher: Publisher,
}

impl Drop for FlushHandle {
    fn drop(&mut self) {
        // After a close this may be the session's last handle, whose drop can wait for the server.
        if let Some(handle) = self.handle.take()
            && self.publisher.0.lock().is_none()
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
            let is_sent = self.with(|it| match record.plain_data() {
                Some(data) => Ok(it.try_send(data)?.is_some()),
                None => Ok(poll_once(it.send_record_async(record), Waker::noop())?.is_ready()),
            })?;
            if is_sent {
                return Ok(None);
            }
            let mut batch = client::Batch::new();
            batch.push_record(record)?;
            Ok(Some(self.send_when_there_is_room(batch)))
        })
    }

    fn send_batch(&self, batch: &Batch) -> Operation {
        self.send_when_there_is_room(batch.0.clone())
    }

    fn append(&self, batch: &Batch) -> PyResult<Operation> {
        let append = self
            .with(|it| Ok(it.append_async(&batch.0)))
            .map_err(exception)?;
        Ok(Operation::new(async { append.await.map(Receipt::from) }))
    }

    fn flush(&self) -> Operation {
        let publisher = self.clone();
        Operation::without_result(async move {
            let handle = Some(publisher.with(|it| Ok(it.clone()))?);
            let mut flushing = FlushHandle { handle, publisher };
            let result = flushing
                .handle
                .as_mut()
                .expect("it has just been set")
                .flush_async()
                .await;
            // The second handle knows which failures have been reported, so it replaces the first.
            if let Some(first) = &mut *flushing.publisher.0.lock() {
                *first = flushing.handle.take().expect("it has just been used");
            }
            result
        })
    }

    fn close(&self) -> Operation {
        let handle = self.0.lock().take();
        Operation::without_result(async {
            if let Some(handle) = handle {
                handle.close_async().await?;
            }
            Ok(())
        })
    }
}
