//! The read-only objects that the client returns. `_native.pyi` describes their fields.

use std::time::{Duration, SystemTime};

use embarcadero_client as client;
use embarcadero_protocol::admin::CursorInfo;
use embarcadero_protocol::group::GroupInfo;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::batch::Batch;

fn seconds_of(time: Duration) -> f64 {
    if time == Duration::MAX {
        f64::INFINITY
    } else {
        time.as_secs_f64()
    }
}

/// A record that has been read.
#[pyclass(frozen, module = "embarcadero")]
pub struct Record(pub client::Record);

#[pymethods]
impl Record {
    /// The value, or None if it is null.
    #[getter]
    fn data(&self) -> Option<&[u8]> {
        (!self.0.is_null()).then_some(&self.0.data)
    }

    /// The record key, if the record has one.
    #[getter]
    fn record_key(&self) -> Option<&[u8]> {
        self.0.record_key()
    }

    /// The headers, as pairs of a name and a value, in the order sent.
    #[getter]
    fn headers(&self) -> Vec<(&str, Option<&[u8]>)> {
        self.0.headers().map(|it| (it.name, it.value)).collect()
    }

    /// The producer's own time, if it has given one.
    #[getter]
    fn timestamp(&self) -> Option<SystemTime> {
        self.0.timestamp()
    }

    /// When the record was ordered, by the server's clock.
    #[getter]
    fn time(&self) -> SystemTime {
        self.0.time
    }

    /// The name of the record's stream.
    #[getter]
    fn stream(&self) -> &str {
        &self.0.stream
    }

    /// The record's number in its stream, from 1.
    #[getter]
    fn stream_seq(&self) -> u64 {
        self.0.stream_seq.0
    }

    /// The entry of the record's batch in the log, whose order is the same for all streams.
    #[getter]
    fn global_seq(&self) -> u64 {
        self.0.global_seq.0
    }

    /// The number to save a cursor at. In a reader of one stream, it is stream_seq.
    #[getter]
    fn position(&self) -> u64 {
        self.0.position.0
    }

    /// The name of the client that has sent the record, if the client has one.
    #[getter]
    fn client(&self) -> Option<&str> {
        self.0.client.as_deref()
    }

    /// Who the client acted for.
    #[getter]
    fn actor(&self) -> &str {
        &self.0.actor
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let data = self
            .data()
            .map(|data| PyBytes::new(py, data))
            .into_pyobject(py)?;
        Ok(format!(
            "<Record {:?} #{} {}>",
            self.stream(),
            self.stream_seq(),
            data.repr()?
        ))
    }
}

/// A stream, as it was when it was looked up.
#[pyclass(frozen, module = "embarcadero")]
pub struct Stream(pub client::Stream);

#[pymethods]
impl Stream {
    /// The stream's name.
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    /// True if only the stream's members can use it.
    #[getter]
    fn private(&self) -> bool {
        self.0.private
    }

    /// The number of the last record, or 0.
    #[getter]
    fn last_seq(&self) -> u64 {
        self.0.last_seq.0
    }

    /// The seconds for which records are kept, if the stream has its own setting.
    #[getter]
    fn retain_age(&self) -> Option<f64> {
        self.0.settings.retain_age.map(seconds_of)
    }

    /// The bytes that are kept, if the stream has its own setting.
    #[getter]
    fn retain_size(&self) -> Option<u64> {
        self.0.settings.retain_size
    }

    /// True if a record is removed once a later one has the same record key.
    #[getter]
    fn compact(&self) -> bool {
        self.0.settings.compact
    }

    /// The seconds for which compaction keeps a null value, if the stream has its own setting.
    #[getter]
    fn tombstone_delay(&self) -> Option<f64> {
        self.0.settings.tombstone_delay.map(seconds_of)
    }

    /// The seconds for which an idempotency key lives, if the stream has its own setting.
    #[getter]
    fn key_ttl(&self) -> Option<f64> {
        self.0.settings.key_ttl.map(seconds_of)
    }

    fn __repr__(&self) -> String {
        format!("<Stream {:?} last_seq={}>", self.name(), self.last_seq())
    }
}

/// Where an appended batch is in the log.
#[pyclass(frozen, get_all, module = "embarcadero")]
#[derive(Debug)]
pub struct Receipt {
    /// The batch's entry in the log.
    global_seq: u64,
    /// The number of the batch's first record in its stream.
    stream_seq: u64,
    /// True if nothing was appended, and these are the numbers of an earlier batch with the key.
    deduplicated: bool,
}

impl From<client::Receipt> for Receipt {
    fn from(receipt: client::Receipt) -> Self {
        Self {
            global_seq: receipt.global_seq.0,
            stream_seq: receipt.stream_seq.0,
            deduplicated: receipt.deduplicated,
        }
    }
}

#[pymethods]
impl Receipt {
    fn __repr__(&self) -> String {
        format!("<{self:?}>")
    }
}

/// A saved position of a reader.
#[pyclass(frozen, get_all, module = "embarcadero")]
#[derive(Debug)]
pub struct Cursor {
    /// The cursor's name.
    name: String,
    /// The name of its stream, or None if it is for several.
    stream: Option<String>,
    /// The position of the last record that is done.
    position: u64,
    /// The number of records after that.
    lag: u64,
}

impl From<CursorInfo> for Cursor {
    fn from(cursor: CursorInfo) -> Self {
        Self {
            name: cursor.name,
            stream: cursor.stream,
            position: cursor.position.0,
            lag: cursor.lag,
        }
    }
}

#[pymethods]
impl Cursor {
    fn __repr__(&self) -> String {
        format!("<{self:?}>")
    }
}

/// A group, and how far its workers have come.
#[pyclass(frozen, get_all, module = "embarcadero")]
#[derive(Debug)]
pub struct Group {
    /// The group's name.
    name: String,
    /// The number of records that are neither acknowledged nor dead-lettered.
    lag: u64,
    /// The number of records that workers hold.
    leases: u64,
    /// The number of workers.
    workers: u64,
    /// The number of unacknowledged records that have failed at least once.
    failing: u64,
}

impl From<GroupInfo> for Group {
    fn from(group: GroupInfo) -> Self {
        Self {
            name: group.name,
            lag: group.lag,
            leases: group.leases,
            workers: group.workers,
            failing: group.failing,
        }
    }
}

#[pymethods]
impl Group {
    fn __repr__(&self) -> String {
        format!("<{self:?}>")
    }
}

/// A record that is leased to a worker.
#[pyclass(frozen, module = "embarcadero")]
pub struct Job(pub client::Job);

#[pymethods]
impl Job {
    /// The record.
    #[getter]
    fn record(&self) -> Record {
        Record(self.0.record.clone())
    }

    /// One more than the number of times that the record has failed.
    #[getter]
    fn attempt(&self) -> u32 {
        self.0.attempt
    }

    /// Returns a part for Batch.atomic that acknowledges the record. The atomic batch raises
    /// LeaseLostError unless the worker still holds the record.
    fn acknowledgement(&self) -> Batch {
        Batch(self.0.acknowledgement())
    }

    fn __repr__(&self) -> String {
        let record = &self.0.record;
        format!(
            "<Job {:?} #{} attempt={}>",
            &*record.stream, record.stream_seq, self.0.attempt
        )
    }
}
