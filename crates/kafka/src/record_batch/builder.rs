//! From the log's records to the record batches that a consumer gets.

use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::{LogTimestamp, crc32c};

use super::{ATTRIBUTES_OFFSET, HEADER_BYTES, LENGTH_END, VERSION};
use crate::wire::Encoder;

/// The timestamp that Kafka's clients see: the producer's, or else the time of the append.
#[inline]
pub fn timestamp_millis(record: &RecordView, appended_at: LogTimestamp) -> i64 {
    let time = record.timestamp.map_or(appended_at, LogTimestamp::from);
    (time.0 / 1_000_000).cast_signed()
}

/// An encoded record batch.
pub struct RecordBatch {
    pub bytes: Vec<u8>,
    /// The offset at which a consumer goes on after the batch.
    pub next_offset: u64,
}

/// Builds one uncompressed batch, from records with ascending offsets.
pub struct RecordBatchBuilder {
    bytes: Vec<u8>,
    first_offset: u64,
    last_offset: u64,
    base_timestamp: i64,
    max_timestamp: i64,
    count: i32,
}

impl RecordBatchBuilder {
    /// Begins a batch whose first record has this offset and timestamp. A batch that gets no record
    /// moves its consumer past the offset.
    pub fn new(first_offset: u64, timestamp: i64) -> Self {
        Self {
            bytes: vec![0; HEADER_BYTES],
            first_offset,
            last_offset: first_offset,
            base_timestamp: timestamp,
            max_timestamp: timestamp,
            count: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Adds a record, unless the batch has one already and would grow beyond `max_size`.
    #[inline]
    pub fn try_push(
        &mut self,
        offset: u64,
        timestamp: i64,
        record: &RecordView,
        max_size: usize,
    ) -> bool {
        let Ok(offset_delta) = i32::try_from(offset - self.first_offset) else {
            return false;
        };
        let timestamp_delta = timestamp - self.base_timestamp;
        let mut header_count = 0;
        let mut len = 1 + number_len(timestamp_delta) + number_len(offset_delta.into());
        len += field_len(record.record_key) + field_len(record.data);
        for header in record.headers.clone() {
            header_count += 1;
            len += field_len(Some(header.name.as_bytes())) + field_len(header.value);
        }
        len += number_len(header_count);
        if self.count > 0 && self.bytes.len() + number_len(len as i64) + len > max_size {
            return false;
        }

        let out = &mut self.bytes;
        write_number(out, len as i64);
        out.push(0);
        write_number(out, timestamp_delta);
        write_number(out, offset_delta.into());
        write_field(out, record.record_key);
        write_field(out, record.data);
        write_number(out, header_count);
        for header in record.headers.clone() {
            write_field(out, Some(header.name.as_bytes()));
            write_field(out, header.value);
        }
        self.count += 1;
        self.last_offset = offset;
        self.max_timestamp = self.max_timestamp.max(timestamp);
        true
    }

    pub fn finish(mut self) -> RecordBatch {
        let mut header = Vec::with_capacity(HEADER_BYTES);
        let mut out = Encoder {
            buffer: &mut header,
            is_flexible: false,
        };
        out.i64(self.first_offset.cast_signed());
        out.len(self.bytes.len() - LENGTH_END);
        out.no_leader_epoch();
        out.i8(VERSION.cast_signed());
        // The checksum, and the attributes.
        out.i32(0);
        out.i16(0);
        out.i32((self.last_offset - self.first_offset) as i32);
        out.i64(self.base_timestamp);
        out.i64(self.max_timestamp);
        // No producer, epoch or sequence number.
        out.i64(-1);
        out.i16(-1);
        out.i32(-1);
        out.i32(self.count);
        self.bytes[..HEADER_BYTES].copy_from_slice(&header);
        let crc = crc32c(&self.bytes[ATTRIBUTES_OFFSET..]).to_be_bytes();
        self.bytes[ATTRIBUTES_OFFSET - crc.len()..ATTRIBUTES_OFFSET].copy_from_slice(&crc);
        RecordBatch {
            bytes: self.bytes,
            next_offset: self.last_offset + 1,
        }
    }
}

#[inline]
fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)).cast_unsigned()
}

#[inline]
fn number_len(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

#[inline]
fn field_len(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| number_len(bytes.len() as i64) + bytes.len())
}

#[inline]
fn write_number(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[inline]
fn write_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    write_number(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}
