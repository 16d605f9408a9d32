//! A record's attributes: its record key, headers and timestamp, and whether its value is null.
//!
//! In a batch with [`BatchHeader::ATTRIBUTES`](crate::BatchHeader::ATTRIBUTES), every record has
//! this layout within its usual length prefix. Counting and skipping records is therefore the same
//! in all batches.
//!
//! | bytes | contents |
//! | --- | --- |
//! | 1 | the bits that say which parts are present |
//! | 8 | the timestamp, in nanoseconds since 1970 |
//! | a length, and that many | the record key |
//! | a length, and that many | the headers |
//! | the rest | the value |
//!
//! A header is its name after a length, a byte that is 0 for a null value and otherwise 1, and any
//! value after a length.

use std::fmt;
use std::time::SystemTime;

use crate::records::{self, RecordIter, RecordLengthPrefix, prefixed_len};
use crate::{Error, ErrorCode, LogTimestamp, Result};

const HAS_TIMESTAMP: u8 = 1;
const HAS_RECORD_KEY: u8 = 2;
const HAS_HEADERS: u8 = 4;
const IS_NULL: u8 = 8;
const KNOWN_BITS: u8 = HAS_TIMESTAMP | HAS_RECORD_KEY | HAS_HEADERS | IS_NULL;

/// The bytes before the value of a record that has no attributes, in a batch that has some.
pub const NO_ATTRIBUTES: &[u8] = &[0];

/// A name and a value that go with a record. A record may have the same name several times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordHeader<'a> {
    /// The name, of at most [`NewRecord::MAX_HEADER_NAME`] bytes.
    pub name: &'a str,
    /// The value, or `None` for a null value.
    pub value: Option<&'a [u8]>,
}

impl<'a> RecordHeader<'a> {
    /// Creates a header with a value.
    pub fn new(name: &'a str, value: &'a [u8]) -> Self {
        Self {
            name,
            value: Some(value),
        }
    }

    #[inline]
    fn encoded_len(&self) -> usize {
        prefixed_len(self.name.len()) + 1 + self.value.map_or(0, |it| prefixed_len(it.len()))
    }
}

/// A record to be sent, with its attributes. The attributes count towards the limit on a record's
/// size.
#[derive(Clone, Copy, Debug, Default)]
pub struct NewRecord<'a> {
    data: Option<&'a [u8]>,
    record_key: Option<&'a [u8]>,
    headers: &'a [RecordHeader<'a>],
    timestamp: Option<SystemTime>,
}

impl<'a> NewRecord<'a> {
    /// The most bytes in a record key.
    pub const MAX_RECORD_KEY: usize = 1 << 20;
    /// The most headers of a record.
    pub const MAX_HEADERS: usize = 1024;
    /// The most bytes in a header's name.
    pub const MAX_HEADER_NAME: usize = 1024;

    /// Creates a record with this value.
    pub fn new(data: &'a [u8]) -> Self {
        Self {
            data: Some(data),
            ..Self::default()
        }
    }

    /// Creates a record with a null value, which is not the same as an empty one.
    pub fn null() -> Self {
        Self::default()
    }

    /// Sets the record key, which says what the record is about. Any number of records can have the
    /// same one, unlike a batch's idempotency key.
    pub fn record_key(mut self, record_key: &'a [u8]) -> Self {
        self.record_key = Some(record_key);
        self
    }

    /// Sets the headers. Readers get them in this order.
    pub fn headers(mut self, headers: &'a [RecordHeader<'a>]) -> Self {
        self.headers = headers;
        self
    }

    /// Sets a time of the producer's own, in the years 1970 to 2553. The log only stores it.
    pub fn timestamp(mut self, timestamp: SystemTime) -> Self {
        self.timestamp = Some(timestamp);
        self
    }

    /// The value, if the record has nothing else.
    #[doc(hidden)]
    #[inline]
    pub fn plain_data(&self) -> Option<&'a [u8]> {
        let is_plain =
            self.record_key.is_none() && self.headers.is_empty() && self.timestamp.is_none();
        self.data.filter(|_| is_plain)
    }

    /// Checks the limits on the attributes, and returns the length of the record's encoding.
    #[doc(hidden)]
    #[inline]
    pub fn checked_len(&self) -> Result<usize> {
        if self
            .timestamp
            .is_some_and(|it| SystemTime::from(LogTimestamp::from(it)) != it)
        {
            let why = "a record's timestamp must be in the years 1970 to 2553";
            return Err(Error::invalid(why));
        }
        let key_len = self.record_key.map_or(0, <[u8]>::len);
        require_at_most(key_len, Self::MAX_RECORD_KEY, "bytes in its record key")?;
        require_at_most(self.headers.len(), Self::MAX_HEADERS, "headers")?;
        for RecordHeader { name, .. } in self.headers {
            require_at_most(
                name.len(),
                Self::MAX_HEADER_NAME,
                "bytes in a header's name",
            )?;
        }
        let len = self.encoded_len();
        require_at_most(len, u32::MAX as usize, "bytes")?;
        Ok(len)
    }

    #[inline]
    fn encoded_len(&self) -> usize {
        let mut len = 1 + self.data.map_or(0, <[u8]>::len);
        len += self.timestamp.map_or(0, |_| size_of::<u64>());
        len += self.record_key.map_or(0, |key| prefixed_len(key.len()));
        if !self.headers.is_empty() {
            len += prefixed_len(self.headers_len());
        }
        len
    }

    #[inline]
    fn headers_len(&self) -> usize {
        self.headers.iter().map(RecordHeader::encoded_len).sum()
    }

    /// Appends the encoding, without a length prefix. [`checked_len`](Self::checked_len) must have
    /// succeeded.
    #[doc(hidden)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.encoded_len(), 0);
        self.write(&mut out[start..]);
    }

    /// Writes the encoding with its length prefix at the start of `room`, and returns the number of
    /// bytes. Returns `None` if the record does not fit, or is over a limit.
    #[doc(hidden)]
    #[inline]
    pub fn write_framed(&self, room: &mut [u8]) -> Option<usize> {
        let len = self.checked_len().ok()?;
        if records::MAX_PREFIX + len > room.len() {
            return None;
        }
        let start = RecordLengthPrefix::write(len as u32, room);
        self.write(&mut room[start..]);
        Some(start + len)
    }

    #[inline]
    fn write(&self, into: &mut [u8]) {
        let mut out = FieldWriter { into, at: 0 };
        let bit_if = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
        out.put(&[bit_if(self.timestamp.is_some(), HAS_TIMESTAMP)
            | bit_if(self.record_key.is_some(), HAS_RECORD_KEY)
            | bit_if(!self.headers.is_empty(), HAS_HEADERS)
            | bit_if(self.data.is_none(), IS_NULL)]);
        if let Some(timestamp) = self.timestamp {
            out.put(&LogTimestamp::from(timestamp).0.to_le_bytes());
        }
        if let Some(key) = self.record_key {
            out.put_with_length(key);
        }
        if !self.headers.is_empty() {
            out.put_length(self.headers_len());
            for header in self.headers {
                out.put_with_length(header.name.as_bytes());
                out.put(&[header.value.is_some().into()]);
                if let Some(value) = header.value {
                    out.put_with_length(value);
                }
            }
        }
        if let Some(data) = self.data {
            out.put(data);
        }
    }
}

/// Writes fields one after another, into a slice that is known to have room.
struct FieldWriter<'a> {
    into: &'a mut [u8],
    at: usize,
}

impl FieldWriter<'_> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.into[self.at..][..bytes.len()].copy_from_slice(bytes);
        self.at += bytes.len();
    }

    #[inline(always)]
    fn put_length(&mut self, len: usize) {
        self.at += RecordLengthPrefix::write(len as u32, &mut self.into[self.at..]);
    }

    #[inline(always)]
    fn put_with_length(&mut self, bytes: &[u8]) {
        self.put_length(bytes.len());
        self.put(bytes);
    }
}

#[inline]
fn require_at_most(count: usize, limit: usize, what: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(over_limit(count, limit, what))
}

#[cold]
fn over_limit(count: usize, limit: usize, what: &str) -> Error {
    let why = format!("a record has {count} {what}, and the limit is {limit}");
    Error::new(ErrorCode::TooLarge, why)
}

/// A record with its attributes, borrowed from a batch.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RecordView<'a> {
    /// The value, or `None` for a null value.
    pub data: Option<&'a [u8]>,
    /// The record key.
    pub record_key: Option<&'a [u8]>,
    /// The headers, in the order sent.
    pub headers: RecordHeaders<'a>,
    /// The producer's timestamp.
    pub timestamp: Option<SystemTime>,
}

impl<'a> RecordView<'a> {
    /// The view of a record from a batch that has been checked. `has_attributes` is the batch's
    /// flag.
    #[doc(hidden)]
    #[inline]
    pub fn of(record: &'a [u8], has_attributes: bool) -> Self {
        if has_attributes {
            return Self::parse(record).expect("the batch has been checked");
        }
        Self {
            data: Some(record),
            ..Self::default()
        }
    }

    /// Does not look into the headers.
    #[inline]
    fn parse(record: &'a [u8]) -> Option<Self> {
        let (&bits, mut rest) = record.split_first()?;
        let mut view = Self::default();
        if bits & HAS_TIMESTAMP != 0 {
            let (nanoseconds, after) = rest.split_first_chunk()?;
            view.timestamp = Some(LogTimestamp(u64::from_le_bytes(*nanoseconds)).into());
            rest = after;
        }
        let mut fields = RecordIter(rest);
        if bits & HAS_RECORD_KEY != 0 {
            view.record_key = Some(fields.next()?);
        }
        if bits & HAS_HEADERS != 0 {
            view.headers = RecordHeaders(fields.next()?);
        }
        let value = fields.0;
        if bits & IS_NULL == 0 {
            view.data = Some(value);
        } else if !value.is_empty() {
            return None;
        }
        (bits & !KNOWN_BITS == 0).then_some(view)
    }
}

/// Iterates over a record's headers.
#[derive(Clone, Default)]
pub struct RecordHeaders<'a>(&'a [u8]);

impl<'a> RecordHeaders<'a> {
    /// Takes the next header's name, which may not be text, and its value.
    #[inline]
    fn next_fields(&mut self) -> Option<(&'a [u8], Option<&'a [u8]>)> {
        let mut fields = RecordIter(self.0);
        let name = fields.next()?;
        let value = match fields.0.split_off_first()? {
            0 => None,
            1 => Some(fields.next()?),
            _ => return None,
        };
        self.0 = fields.0;
        Some((name, value))
    }
}

impl<'a> Iterator for RecordHeaders<'a> {
    type Item = RecordHeader<'a>;

    fn next(&mut self) -> Option<RecordHeader<'a>> {
        let (name, value) = self.next_fields()?;
        let name = str::from_utf8(name).ok()?;
        Some(RecordHeader { name, value })
    }
}

impl fmt::Debug for RecordHeaders<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// True if each record has well-formed attributes that are within the limits.
pub fn are_valid(mut records: RecordIter) -> bool {
    records.all(is_valid)
}

/// [`are_valid`] for one record.
#[inline]
pub fn is_valid(record: &[u8]) -> bool {
    let Some(mut view) = RecordView::parse(record) else {
        return false;
    };
    for _ in 0..NewRecord::MAX_HEADERS {
        let Some((name, _)) = view.headers.next_fields() else {
            break;
        };
        let is_text = name.is_ascii() || str::from_utf8(name).is_ok();
        if !is_text || name.len() > NewRecord::MAX_HEADER_NAME {
            return false;
        }
    }
    view.headers.0.is_empty() && view.record_key.map_or(0, <[u8]>::len) <= NewRecord::MAX_RECORD_KEY
}

/// Splits a record of a checked batch into the encoding of its attributes, and its value.
#[inline]
pub fn split_off_value(record: &[u8], has_attributes: bool) -> (&[u8], &[u8]) {
    if !has_attributes {
        return (&[], record);
    }
    let value = RecordView::of(record, true).data.unwrap_or_default();
    record.split_at(record.len() - value.len())
}

/// Appends a record to a batch with attributes, from the encoding of its attributes and its value.
pub fn append_record(framed: &mut Vec<u8>, attributes: &[u8], value: &[u8]) {
    let len = u32::try_from(attributes.len() + value.len());
    let prefix = RecordLengthPrefix::new(len.expect("a record is shorter than 4 GiB"));
    for part in [prefix.as_bytes(), attributes, value] {
        framed.extend_from_slice(part);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn framed(record: &NewRecord) -> Vec<u8> {
        let mut encoded = Vec::new();
        record.encode(&mut encoded);
        assert_eq!(record.checked_len().unwrap(), encoded.len());
        let mut framed = Vec::new();
        records::append(&mut framed, &encoded);
        framed
    }

    #[test]
    fn stored_encoding_stays_the_same() {
        let null = RecordHeader {
            name: "n",
            value: None,
        };
        let headers = [RecordHeader::new("h", b"xy"), null];
        let record = NewRecord::new(b"value")
            .record_key(b"k")
            .headers(&headers)
            .timestamp(SystemTime::UNIX_EPOCH + Duration::from_nanos(258));
        let expected = b"\x1a\x07\x02\x01\0\0\0\0\0\0\x01k\x09\x01h\x01\x02xy\x01n\0value";
        assert_eq!(framed(&record), expected);
        assert_eq!(framed(&NewRecord::null()), b"\x01\x08");
    }

    #[test]
    fn every_combination_comes_back_and_no_damage_to_it_causes_a_panic() {
        let long = [7; 200];
        let values = [None, Some(&b""[..]), Some(&long[..])];
        let all_headers = values.map(|value| RecordHeader { name: "é", value });
        for (data, record_key) in values.iter().flat_map(|&a| values.map(|b| (a, b))) {
            for (count, timestamp) in [(0, None), (1, Some(SystemTime::now())), (3, None)] {
                let record = NewRecord {
                    data,
                    record_key,
                    headers: &all_headers[..count],
                    timestamp,
                };
                let bytes = framed(&record);
                assert!(are_valid(RecordIter(&bytes)));
                let view = RecordView::of(RecordIter(&bytes).next().unwrap(), true);
                assert_eq!((view.data, view.record_key), (data, record_key));
                assert_eq!(view.timestamp, timestamp);
                assert!(view.headers.eq(record.headers.iter().copied()));

                for (at, bit) in (0..bytes.len()).flat_map(|at| [(at, 1), (at, 16), (at, 128)]) {
                    let mut damaged = bytes.clone();
                    damaged[at] ^= bit;
                    if are_valid(RecordIter(&damaged)) {
                        for record in RecordIter(&damaged) {
                            split_off_value(record, true);
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn sender_and_receiver_agree_on_each_limit() {
        let key = vec![0; NewRecord::MAX_RECORD_KEY + 1];
        let name = "n".repeat(NewRecord::MAX_HEADER_NAME + 1);
        let many = vec![RecordHeader::new("", b""); NewRecord::MAX_HEADERS + 1];
        for (spare, is_allowed) in [(1, true), (0, false)] {
            let named = [RecordHeader::new(&name[spare..], b"")];
            for record in [
                NewRecord::null().record_key(&key[spare..]),
                NewRecord::null().headers(&named),
                NewRecord::null().headers(&many[spare..]),
            ] {
                assert_eq!(record.checked_len().is_ok(), is_allowed);
                let (mut encoded, mut bytes) = (Vec::new(), Vec::new());
                record.encode(&mut encoded);
                records::append(&mut bytes, &encoded);
                assert_eq!(are_valid(RecordIter(&bytes)), is_allowed);
            }
        }
        let before_1970 = SystemTime::UNIX_EPOCH - Duration::from_nanos(1);
        assert!(
            NewRecord::null()
                .timestamp(before_1970)
                .checked_len()
                .is_err()
        );
    }
}
