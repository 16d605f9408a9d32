//! The native side of the class `Reader`.

use std::task::{Poll, Waker};

use embarcadero_client as client;
use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Error, Result, StreamSeq};
use pyo3::prelude::*;

use crate::operation::{Operation, closed, exception, poll_once};
use crate::values::Record;

enum ReaderState {
    Idle(Box<client::Reader>),
    /// An operation has the reader. The waker is that of its last poll.
    InUse(Waker),
    Closed,
}

#[pyclass(frozen, module = "embarcadero._native")]
pub struct Reader(SharedMutex<ReaderState>);

/// The reader while an operation has it.
struct ReaderGuard {
    reader: Option<Box<client::Reader>>,
    state: SharedMutex<ReaderState>,
}

impl ReaderGuard {
    fn reader(&mut self) -> &mut client::Reader {
        self.reader.as_mut().expect("only `drop` takes the reader")
    }
}

impl Drop for ReaderGuard {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        if let (ReaderState::InUse(_), Some(reader)) = (&*state, self.reader.take()) {
            *state = ReaderState::Idle(reader);
        }
    }
}

impl Reader {
    pub fn new(reader: client::Reader) -> Self {
        Self(SharedMutex::new(ReaderState::Idle(Box::new(reader))))
    }

    fn borrow(&self) -> PyResult<ReaderGuard> {
        let mut state = self.0.lock();
        let error = match std::mem::replace(&mut *state, ReaderState::InUse(Waker::noop().clone()))
        {
            ReaderState::Idle(reader) => {
                return Ok(ReaderGuard {
                    reader: Some(reader),
                    state: self.0.clone(),
                });
            }
            other => {
                *state = other;
                match *state {
                    ReaderState::Closed => closed("reader"),
                    _ => Error::invalid("another thread or task is waiting on the reader"),
                }
            }
        };
        drop(state);
        Err(exception(error))
    }

    /// Runs a read, which ends with the default value if the reader is closed meanwhile.
    fn read<T>(&self, read: impl Future<Output = Result<T>> + Send + 'static) -> Operation
    where
        T: for<'py> IntoPyObject<'py> + Default + 'static,
    {
        let state = self.0.clone();
        let mut read = Box::pin(read);
        Operation::new(std::future::poll_fn(move |context| {
            match &mut *state.lock() {
                ReaderState::InUse(waker) => waker.clone_from(context.waker()),
                _ => return Poll::Ready(Ok(T::default())),
            }
            read.as_mut().poll(context)
        }))
    }
}

#[pymethods]
impl Reader {
    /// Returns the next record, if that needs no wait.
    fn try_next(&self) -> PyResult<Option<Record>> {
        let polled = match &mut *self.0.lock() {
            ReaderState::Idle(reader) => poll_once(reader.next_async(), Waker::noop()),
            _ => Poll::Pending,
        };
        match polled {
            Poll::Ready(Some(record)) => Ok(Some(Record(record.map_err(exception)?))),
            _ => Ok(None),
        }
    }

    fn next(&self) -> PyResult<Operation> {
        let mut guard = self.borrow()?;
        Ok(
            self.read(
                async move { Ok(guard.reader().next_async().await.transpose()?.map(Record)) },
            ),
        )
    }

    fn next_batch(&self) -> PyResult<Operation> {
        let mut guard = self.borrow()?;
        Ok(self.read(async move {
            let first = guard.reader().next_async().await.transpose()?;
            let records = first.into_iter().chain(guard.reader().rest_of_batch());
            Ok(Vec::from_iter(records.map(Record)))
        }))
    }

    fn save_cursor(&self, position: u64) -> PyResult<Operation> {
        let mut guard = self.borrow()?;
        Ok(Operation::without_result(async move {
            guard.reader().save_cursor_async(StreamSeq(position)).await
        }))
    }

    fn is_finished(&self) -> bool {
        match &*self.0.lock() {
            ReaderState::Idle(reader) => reader.is_finished(),
            ReaderState::InUse(_) => false,
            ReaderState::Closed => true,
        }
    }

    fn close(&self) {
        let earlier = std::mem::replace(&mut *self.0.lock(), ReaderState::Closed);
        if let ReaderState::InUse(waker) = earlier {
            waker.wake();
        }
    }
}
