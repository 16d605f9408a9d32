//! The class `Batch`.

use std::time::SystemTime;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::arguments::{RecordArguments, key_of};
use crate::operation::exception;
use crate::values::Stream;

/// Records that are committed together or not at all.
///
/// `stream` replaces the publisher's own. A second batch with the same idempotency `key` gets the
/// receipt of the first, and is not appended. With `expect`, the batch is appended only if its
/// stream then ends with that record, where 0 means that the stream is empty.
#[pyclass(module = "embarcadero")]
pub struct Batch(pub embarcadero_client::Batch);

#[pymethods]
impl Batch {
    #[new]
    #[pyo3(signature = (records = None, *, stream = None, key = None, expect = None))]
    fn new(
        records: Option<&Bound<'_, PyAny>>,
        stream: Option<&Stream>,
        key: Option<&Bound<'_, PyAny>>,
        expect: Option<u64>,
    ) -> PyResult<Self> {
        let mut batch = Self(embarcadero_client::Batch::new());
        if let Some(stream) = stream {
            batch.0.set_stream(&stream.0);
        }
        if let Some(key) = key {
            batch.0.set_key(key_of(key)?);
        }
        if let Some(last_seq) = expect {
            batch.0.set_expect(last_seq);
        }
        if let Some(records) = records {
            if records.is_instance_of::<PyBytes>() || records.is_instance_of::<PyString>() {
                return Err(PyTypeError::new_err(
                    "a batch takes a list of records, and not one record",
                ));
            }
            for data in records.try_iter()? {
                batch.add(&data?, None, None, None)?;
            }
        }
        Ok(batch)
    }

    /// Adds a copy of a record. None is a null value.
    #[pyo3(signature = (data, *, record_key = None, headers = None, timestamp = None))]
    fn add<'py>(
        &mut self,
        data: &Bound<'py, PyAny>,
        record_key: Option<&Bound<'py, PyAny>>,
        headers: Option<&Bound<'py, PyAny>>,
        timestamp: Option<SystemTime>,
    ) -> PyResult<()> {
        let record = RecordArguments {
            data,
            record_key,
            headers,
            timestamp,
        };
        record.lend(|record| self.0.push_record(record))
    }

    /// Joins 1 to 256 batches, each with its own stream, into one that is committed whole or not at
    /// all. Only the whole can have a key.
    #[staticmethod]
    #[pyo3(signature = (parts, *, key = None))]
    fn atomic(parts: Vec<PyRef<'_, Self>>, key: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let parts = Vec::from_iter(parts.iter().map(|part| part.0.clone()));
        let mut batch = embarcadero_client::Batch::atomic(&parts).map_err(exception)?;
        if let Some(key) = key {
            batch.set_key(key_of(key)?);
        }
        Ok(Self(batch))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }
}
