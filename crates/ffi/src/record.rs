//! Records and their attributes, in both directions.

use std::ffi::c_void;
use std::time::{Duration, SystemTime};
use std::{ptr, slice};

use embarcadero_protocol::attributes::{NewRecord, RecordHeader, RecordHeaders};
use embarcadero_protocol::{Error, Result};

use crate::arguments::array;

/// Bytes, or a text without a NUL at its end. If `data` is NULL, there are none: that is a null
/// value or an absent key, which is not the same as an empty one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct emb_bytes {
    pub data: *const c_void,
    pub len: usize,
}

impl emb_bytes {
    #[inline(always)]
    pub(crate) fn of(bytes: Option<&[u8]>) -> Self {
        Self {
            data: bytes.map_or(ptr::null(), |it| it.as_ptr().cast()),
            len: bytes.map_or(0, <[u8]>::len),
        }
    }

    pub(crate) fn of_text(text: &str) -> Self {
        Self::of(Some(text.as_bytes()))
    }

    /// # Safety
    /// `data` is NULL, or points to `len` bytes.
    unsafe fn get(&self) -> Result<Option<&[u8]>> {
        if self.data.is_null() && self.len > 0 {
            return Err(Error::invalid(
                "an emb_bytes has a length, and NULL for its data",
            ));
        }
        // SAFETY: the caller guarantees this.
        let bytes = || unsafe { slice::from_raw_parts(self.data.cast(), self.len) };
        Ok((!self.data.is_null()).then(bytes))
    }
}

/// One of a record's headers. The name is UTF-8, and the value may be null.
#[repr(C)]
pub struct emb_header {
    pub name: emb_bytes,
    pub value: emb_bytes,
}

/// What a record has beside its value. All zeros means none.
#[repr(C)]
pub struct emb_attributes {
    /// The record key, which says what the record is about. It is not an idempotency key.
    pub record_key: emb_bytes,
    pub headers: *const emb_header,
    pub header_count: usize,
    pub has_timestamp: bool,
    /// The producer's own time, in nanoseconds since 1970.
    pub timestamp_ns: u64,
}

pub(crate) fn nanoseconds_of(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.map_or(0, |it| it.as_nanos() as u64)
}

pub(crate) fn time_of(nanoseconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds)
}

/// Lends the record that C has described to `use_record`.
///
/// # Safety
/// Every pointer in the value and the attributes is NULL or valid.
pub(crate) unsafe fn with_record<T>(
    value: emb_bytes,
    attributes: Option<&emb_attributes>,
    use_record: impl FnOnce(&NewRecord) -> Result<T>,
) -> Result<T> {
    let mut headers = Vec::new();
    // SAFETY: the caller guarantees that the pointers are valid.
    let record = unsafe {
        let mut record = value.get()?.map_or(NewRecord::null(), NewRecord::new);
        if let Some(attributes) = attributes {
            for header in array(attributes.headers, attributes.header_count, "headers")? {
                let name = str::from_utf8(header.name.get()?.unwrap_or_default())
                    .map_err(|_| Error::invalid("a header's name is not UTF-8"))?;
                let value = header.value.get()?;
                headers.push(RecordHeader { name, value });
            }
            record = record.headers(&headers);
            if let Some(record_key) = attributes.record_key.get()? {
                record = record.record_key(record_key);
            }
            if attributes.has_timestamp {
                record = record.timestamp(time_of(attributes.timestamp_ns));
            }
        }
        record
    };
    use_record(&record)
}

/// The attributes of records that are lent to C.
#[derive(Default)]
pub(crate) struct AttributeBuffer {
    attributes: Vec<emb_attributes>,
    headers: Vec<emb_header>,
}

impl AttributeBuffer {
    pub fn clear(&mut self) {
        self.attributes.clear();
        self.headers.clear();
    }

    pub fn push(&mut self, key: Option<&[u8]>, headers: RecordHeaders, time: Option<SystemTime>) {
        let before = self.headers.len();
        self.headers.extend(headers.map(|header| emb_header {
            name: emb_bytes::of_text(header.name),
            value: emb_bytes::of(header.value),
        }));
        self.attributes.push(emb_attributes {
            record_key: emb_bytes::of(key),
            headers: ptr::null(),
            header_count: self.headers.len() - before,
            has_timestamp: time.is_some(),
            timestamp_ns: time.map_or(0, nanoseconds_of),
        });
    }

    /// Points each record's attributes to its headers, which no longer move.
    pub fn finish(&mut self) {
        let mut rest = &self.headers[..];
        for attributes in &mut self.attributes {
            attributes.headers = rest.as_ptr();
            rest = &rest[attributes.header_count..];
        }
    }

    pub fn as_ptr(&self) -> *const emb_attributes {
        self.attributes.as_ptr()
    }
}
