//! Python's values as the client's arguments.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use embarcadero_client::{Log, Stream};
use embarcadero_protocol::attributes::{NewRecord, RecordHeader};
use embarcadero_protocol::{Key, Result};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMapping, PyString};

use crate::operation::exception;
use crate::values;

/// Reads one of a call's options, and names the option if its value is wrong.
pub fn option<'py, T: FromPyObjectOwned<'py>>(
    options: &Bound<'py, PyAny>,
    name: &str,
) -> PyResult<T> {
    let py = options.py();
    options
        .get_item(name)?
        .extract()
        .map_err(|error: T::Error| {
            let error: PyErr = error.into();
            let message = format!("the argument {name} is not valid: {}", error.value(py));
            if error.is_instance_of::<PyTypeError>(py) {
                PyTypeError::new_err(message)
            } else {
                PyValueError::new_err(message)
            }
        })
}

/// A number of seconds, where infinity means for ever.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds: f64 = object.extract()?;
        if seconds.is_nan() || seconds < 0.0 {
            return Err(PyValueError::new_err("a time must be 0 or more seconds"));
        }
        Ok(Self(
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        ))
    }
}

/// A stream's handle, or its name.
#[derive(FromPyObject)]
pub enum StreamArgument {
    #[pyo3(annotation = "str")]
    Name(String),
    #[pyo3(annotation = "Stream")]
    Handle(Py<values::Stream>),
}

impl StreamArgument {
    pub async fn resolve(self, log: &Log) -> Result<Stream> {
        match self {
            Self::Name(name) => log.stream_async(&name).await,
            Self::Handle(handle) => Ok(handle.get().0.clone()),
        }
    }
}

/// An idempotency key. A `uuid.UUID` is the same key as its text.
pub fn key_of(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Ok(text) = object.cast::<PyString>() {
        return Ok(text.to_str()?.into());
    }
    if object.is_instance(&object.py().import("uuid")?.getattr("UUID")?)? {
        return Ok(object.str()?.to_str()?.into());
    }
    Err(PyTypeError::new_err("a key must be a str or a uuid.UUID"))
}

pub fn bytes_of<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    Ok(PyBuffer::<u8>::get(object)?.to_vec(object.py())?.into())
}

fn optional_bytes_of<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<Option<Cow<'a, [u8]>>> {
    (!object.is_none()).then(|| bytes_of(object)).transpose()
}

/// A record as Python gives it. Each part may be `None`.
pub struct RecordArguments<'a, 'py> {
    pub data: &'a Bound<'py, PyAny>,
    pub record_key: Option<&'a Bound<'py, PyAny>>,
    pub headers: Option<&'a Bound<'py, PyAny>>,
    pub timestamp: Option<SystemTime>,
}

impl<'py> RecordArguments<'_, 'py> {
    /// Lends the record to `use_record`. No Python code runs during that call.
    pub fn lend<T>(&self, use_record: impl FnOnce(&NewRecord) -> Result<T>) -> PyResult<T> {
        let data = optional_bytes_of(self.data)?;
        let record_key = self.record_key.map(bytes_of).transpose()?;
        let pairs = self.header_pairs()?;
        let mut values = Vec::new();
        for (_, value) in &pairs {
            values.push(optional_bytes_of(value)?);
        }
        let headers = pairs
            .iter()
            .zip(&values)
            .map(|((name, _), value)| RecordHeader {
                name,
                value: value.as_deref(),
            });
        let headers = Vec::from_iter(headers);

        let mut record = data
            .as_deref()
            .map_or(NewRecord::null(), NewRecord::new)
            .headers(&headers);
        if let Some(record_key) = &record_key {
            record = record.record_key(record_key);
        }
        if let Some(timestamp) = self.timestamp {
            record = record.timestamp(timestamp);
        }
        use_record(&record).map_err(exception)
    }

    fn header_pairs(&self) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let Some(headers) = self.headers else {
            return Ok(Vec::new());
        };
        let pairs = match headers.cast::<PyMapping>() {
            Ok(mapping) => mapping.items()?.try_iter()?,
            Err(_) => headers.try_iter()?,
        };
        pairs.map(|pair| pair?.extract()).collect()
    }
}
