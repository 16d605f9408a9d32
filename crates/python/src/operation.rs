//! Runs the client's futures for Python, and turns their errors into exceptions.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Error, ErrorCode, Result};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::arguments::Seconds;

/// How often a blocking call lets Python run its signal handlers.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static IS_POLLED_BY_WAIT: Cell<bool> = const { Cell::new(false) };
}

/// True in a future that a blocking call is polling.
pub fn is_blocking() -> bool {
    IS_POLLED_BY_WAIT.get()
}

/// The exception whose class stands for the error's code.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let details = (
            error.code().to_string(),
            error.message(),
            error.help(),
            error.number(),
            error.reader_continues(),
        );
        let errors = py.import("embarcadero.errors");
        match errors.and_then(|module| module.call_method1("_from_native", details)) {
            Ok(value) => PyErr::from_value(value),
            Err(failure) => failure,
        }
    })
}

/// The name of every error code.
#[pyfunction]
pub fn error_codes() -> Vec<String> {
    ErrorCode::ALL.iter().map(ErrorCode::to_string).collect()
}

pub fn closed(what: &str) -> Error {
    Error::invalid(format!("the {what} is closed"))
}

/// Polls a future once, and drops it.
pub fn poll_once<T>(future: impl Future<Output = T>, waker: &Waker) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(waker))
}

type PythonFuture = Pin<Box<dyn Future<Output = PyResult<Py<PyAny>>> + Send>>;

/// A call that may have to wait.
#[pyclass(frozen, generic, module = "embarcadero._native")]
pub struct Operation(SharedMutex<Option<PythonFuture>>);

impl Operation {
    pub fn new<T>(future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py>,
    {
        let converted = async {
            let value = future.await.map_err(exception)?;
            Python::attach(|py| value.into_py_any(py))
        };
        Self(SharedMutex::new(Some(Box::pin(converted))))
    }

    /// An operation whose result in Python is `None`.
    pub fn without_result<T>(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self::new(async { future.await.map(|_| None::<bool>) })
    }

    fn block(&self, py: Python<'_>, timeout: Duration) -> PyResult<Option<Py<PyAny>>> {
        let waker = embarcadero_io::current_thread_waker();
        let since = Instant::now();
        loop {
            let was_polled_by_wait = IS_POLLED_BY_WAIT.replace(true);
            let polled = self.poll_with(&waker);
            IS_POLLED_BY_WAIT.set(was_polled_by_wait);
            if let Some(result) = polled? {
                return Ok(Some(result));
            }
            let Some(left) = timeout.checked_sub(since.elapsed()) else {
                return Ok(None);
            };
            py.detach(|| thread::park_timeout(left.min(SIGNAL_CHECK_INTERVAL)));
            py.check_signals()?;
        }
    }

    fn poll_with(&self, waker: &Waker) -> PyResult<Option<Py<PyAny>>> {
        let future = self.0.lock().take();
        let mut future = future.ok_or_else(|| exception(closed("operation")))?;
        if let Poll::Ready(result) = poll_once(&mut future, waker) {
            return result.map(Some);
        }
        *self.0.lock() = Some(future);
        Ok(None)
    }
}

#[pymethods]
impl Operation {
    /// Blocks without the GIL, and returns a tuple of the result. The timeout gives `None`. Both
    /// the timeout and an exception give the call up.
    #[pyo3(signature = (timeout))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Option<(Py<PyAny>,)>> {
        let result = self.block(py, timeout.map_or(Duration::MAX, |it| it.0));
        self.cancel();
        Ok(result?.map(|result| (result,)))
    }

    /// Returns a tuple of the result, or `None`. The notifier then gives `ticket` when another poll
    /// is worthwhile.
    fn poll(&self, notifier: &Notifier, ticket: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let queue = notifier.0.clone();
        let waker = Waker::from(Arc::new(TicketWaker { queue, ticket }));
        Ok(self.poll_with(&waker)?.map(|result| (result,)))
    }

    /// Gives the call up. A traceback can keep the operation itself alive for long.
    fn cancel(&self) {
        let future = self.0.lock().take();
        drop(future);
    }
}

struct TicketQueue {
    tickets: SharedMutex<Vec<u64>>,
    descriptor: OwnedFd,
}

struct TicketWaker {
    queue: Arc<TicketQueue>,
    ticket: u64,
}

impl Wake for TicketWaker {
    fn wake(self: Arc<Self>) {
        let mut tickets = self.queue.tickets.lock();
        if tickets.is_empty() {
            // The counter cannot be full, since it is read whenever the tickets are taken.
            let _ = rustix::io::write(&self.queue.descriptor, &1u64.to_ne_bytes());
        }
        tickets.push(self.ticket);
    }
}

/// Tells one event loop which of its operations to poll again.
#[pyclass(frozen, module = "embarcadero._native")]
pub struct Notifier(Arc<TicketQueue>);

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        Ok(Self(Arc::new(TicketQueue {
            tickets: SharedMutex::default(),
            descriptor: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })))
    }

    /// A descriptor that is readable while there are tickets.
    fn fileno(&self) -> RawFd {
        self.0.descriptor.as_raw_fd()
    }

    fn take_tickets(&self) -> Vec<u64> {
        let mut tickets = self.0.tickets.lock();
        // The read fails only if there is nothing to clear.
        let _ = rustix::io::read(&self.0.descriptor, &mut [0; 8]);
        std::mem::take(&mut tickets)
    }
}
