//! The module `embarcadero._native`, on which the Python package in `embarcadero/` is built.
//!
//! A call that may wait returns an [`Operation`](operation::Operation), which wraps one of the
//! client's futures. The package then blocks on it, or awaits it with `asyncio`.
//!
//! Futures are polled with the GIL, and no thread of the client ever takes it. Only a `Notifier` is
//! locked without the GIL, and a forked child's event loop makes its own. So a child finds every
//! lock that it uses free.
#![forbid(unsafe_code)]

mod arguments;
mod batch;
mod closing;
mod log;
mod operation;
mod publisher;
mod reader;
mod send_queue;
mod values;
mod worker;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        batch::Batch,
        log::Log,
        operation::{Notifier, Operation, error_codes},
        publisher::Publisher,
        reader::Reader,
        values::{Cursor, Group, Job, Receipt, Record, Stream},
        worker::Worker,
    };
}
