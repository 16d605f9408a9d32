//! From a producer's record batch to the log's records.

use std::time::{Duration, SystemTime};

use embarcadero_protocol::attributes::{NewRecord, RecordHeader, RecordView};
use embarcadero_protocol::records::{RecordIter, RecordLengthPrefix};
use embarcadero_protocol::{BatchHeader, ProducerSequence, Result, crc32c};

use super::{ATTRIBUTES_OFFSET, LENGTH_END, VERSION, VERSION_OFFSET};
use crate::produce::BatchRefusal;
use crate::wire::Decoder;
use crate::{KafkaError, compression};

const CODEC_BITS: u16 = 0b111;
const TRANSACTION_BITS: u16 = 0b11_0000;
/// The most records that a refusal names.
const MAX_NAMED_RECORDS: usize = 32;
const NO_TIMESTAMP: i64 = -1;
/// The log's timestamps are 64 bits of nanoseconds.
const MAX_TIMESTAMP: u64 = u64::MAX / 1_000_000;

/// A batch as a publisher would have made it.
pub struct ConvertedBatch<'a> {
    pub flags: u8,
    pub records: u32,
    /// The payload after the client's identity.
    pub payload: &'a [u8],
}

impl ConvertedBatch<'_> {
    /// Fails unless every record has a key. Compaction would never remove one without.
    pub fn require_keys(self) -> Result<Self, BatchRefusal> {
        let records = RecordIter(self.payload).zip(0..self.records.cast_signed());
        let without_key =
            records.filter(|(record, _)| RecordView::of(record, true).record_key.is_none());
        let indexes: Vec<_> = without_key
            .map(|(_, index)| index)
            .take(MAX_NAMED_RECORDS)
            .collect();
        if indexes.is_empty() {
            return Ok(self);
        }
        Err(BatchRefusal {
            code: KafkaError::InvalidRecord,
            records_without_key: indexes,
        })
    }
}

/// Has the buffers, which serve one batch at a time.
#[derive(Default)]
pub struct BatchConverter {
    decompressed: Vec<u8>,
    payload: Vec<u8>,
}

/// The fields of a batch's header that the conversion needs.
struct BatchFields<'a> {
    length: i32,
    crc: u32,
    attributes: u16,
    last_offset_delta: i32,
    base_timestamp: i64,
    producer: i64,
    epoch: i16,
    sequence: i32,
    count: i32,
    records: &'a [u8],
}

/// True if a batch is from an idempotent producer.
pub(crate) fn has_producer(batch: &[u8]) -> bool {
    BatchFields::decode(batch).is_ok_and(|fields| fields.producer >= 0)
}

impl<'a> BatchFields<'a> {
    fn decode(batch: &'a [u8]) -> Result<Self> {
        let mut fields = Decoder::new(batch);
        let _base_offset = fields.i64()?;
        let length = fields.i32()?;
        let _leader_epoch = fields.i32()?;
        let _version = fields.i8()?;
        let crc = fields.i32()?.cast_unsigned();
        let attributes = fields.i16()?.cast_unsigned();
        let last_offset_delta = fields.i32()?;
        let base_timestamp = fields.i64()?;
        let _max_timestamp = fields.i64()?;
        Ok(Self {
            length,
            crc,
            attributes,
            last_offset_delta,
            base_timestamp,
            producer: fields.i64()?,
            epoch: fields.i16()?,
            sequence: fields.i32()?,
            count: fields.i32()?,
            records: fields.rest(),
        })
    }

    fn producer_sequence(&self) -> Result<Option<ProducerSequence>, KafkaError> {
        let Ok(producer) = u64::try_from(self.producer) else {
            return Ok(None);
        };
        match (self.epoch.try_into(), self.sequence.try_into()) {
            (Ok(epoch), Ok(first)) => Ok(Some(ProducerSequence {
                producer,
                epoch,
                first,
            })),
            _ => Err(KafkaError::InvalidRecord),
        }
    }
}

impl BatchConverter {
    /// Checks and converts the one batch that a request has for a partition. Its records may have
    /// `max_bytes` with their lengths.
    pub fn convert(
        &mut self,
        batch: &[u8],
        max_bytes: usize,
    ) -> Result<ConvertedBatch<'_>, KafkaError> {
        self.decompressed.clear();
        self.payload.clear();
        if batch
            .get(VERSION_OFFSET)
            .is_some_and(|&version| version < VERSION)
        {
            return Err(KafkaError::UnsupportedForMessageFormat);
        }
        let fields = BatchFields::decode(batch).map_err(|_| KafkaError::InvalidRecord)?;
        if batch[VERSION_OFFSET] != VERSION
            || usize::try_from(fields.length) != Ok(batch.len() - LENGTH_END)
        {
            return Err(KafkaError::InvalidRecord);
        }
        if crc32c(&batch[ATTRIBUTES_OFFSET..]) != fields.crc {
            return Err(KafkaError::CorruptMessage);
        }
        if fields.attributes & TRANSACTION_BITS != 0 {
            return Err(KafkaError::TransactionalIdAuthorizationFailed);
        }
        if fields.count < 1 || fields.last_offset_delta != fields.count - 1 {
            return Err(KafkaError::InvalidRecord);
        }
        let producer = fields.producer_sequence()?;

        let mut records = fields.records;
        let codec = fields.attributes & CODEC_BITS;
        if codec != 0 {
            compression::decompress(codec, records, max_bytes, &mut self.decompressed)?;
            records = &self.decompressed;
        }
        convert_records(records, &fields, max_bytes, &mut self.payload)?;

        let mut flags = BatchHeader::ATTRIBUTES;
        if let Some(producer) = producer {
            flags |= ProducerSequence::FLAGS;
            self.payload.extend(producer.encode());
        }
        Ok(ConvertedBatch {
            flags,
            records: fields.count.cast_unsigned(),
            payload: &self.payload,
        })
    }
}

fn convert_records(
    records: &[u8],
    batch: &BatchFields,
    max_bytes: usize,
    out: &mut Vec<u8>,
) -> Result<(), KafkaError> {
    let mut records = RecordFields(records);
    let mut headers = Vec::new();
    for index in 0..batch.count {
        let mut fields = RecordFields(records.bytes()?);
        fields.take(1)?;
        let timestamp = batch.base_timestamp.wrapping_add(fields.number()?);
        if fields.number()? != i64::from(index) {
            return Err(KafkaError::InvalidRecord);
        }
        let key = fields.nullable_bytes()?;
        let mut record = fields
            .nullable_bytes()?
            .map_or(NewRecord::null(), NewRecord::new);
        if let Some(key) = key {
            record = record.record_key(key);
        }
        if timestamp != NO_TIMESTAMP {
            let millis = u64::try_from(timestamp)
                .ok()
                .filter(|&it| it <= MAX_TIMESTAMP);
            let millis = millis.ok_or(KafkaError::InvalidTimestamp)?;
            record = record.timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
        }
        fields.read_headers(&mut headers)?;
        let record = record.headers(&headers);

        let len = record
            .checked_len()
            .map_err(|_| KafkaError::MessageTooLarge)?;
        let prefix = RecordLengthPrefix::new(len as u32);
        if out.len() + prefix.as_bytes().len() + len > max_bytes {
            return Err(KafkaError::MessageTooLarge);
        }
        out.extend_from_slice(prefix.as_bytes());
        record.encode(out);
    }
    records.require_end()
}

/// Reads the fields of records. Numbers and lengths are zigzag varints.
struct RecordFields<'a>(&'a [u8]);

impl<'a> RecordFields<'a> {
    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8], KafkaError> {
        self.0.split_off(..len).ok_or(KafkaError::InvalidRecord)
    }

    #[inline]
    fn number(&mut self) -> Result<i64, KafkaError> {
        let mut zigzag = 0u64;
        let mut shift = 0;
        while shift < u64::BITS {
            let byte = *self.0.split_off_first().ok_or(KafkaError::InvalidRecord)?;
            zigzag |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
            shift += 7;
        }
        Err(KafkaError::InvalidRecord)
    }

    #[inline]
    fn nullable_bytes(&mut self) -> Result<Option<&'a [u8]>, KafkaError> {
        match usize::try_from(self.number()?) {
            Ok(len) => self.take(len).map(Some),
            Err(_) => Ok(None),
        }
    }

    #[inline]
    fn bytes(&mut self) -> Result<&'a [u8], KafkaError> {
        self.nullable_bytes()?.ok_or(KafkaError::InvalidRecord)
    }

    /// Reads the headers, which end the record.
    #[inline]
    fn read_headers(&mut self, headers: &mut Vec<RecordHeader<'a>>) -> Result<(), KafkaError> {
        headers.clear();
        let count = usize::try_from(self.number()?).map_err(|_| KafkaError::InvalidRecord)?;
        if count > NewRecord::MAX_HEADERS {
            return Err(KafkaError::MessageTooLarge);
        }
        for _ in 0..count {
            let name = str::from_utf8(self.bytes()?).map_err(|_| KafkaError::InvalidRecord)?;
            headers.push(RecordHeader {
                name,
                value: self.nullable_bytes()?,
            });
        }
        self.require_end()
    }

    fn require_end(&self) -> Result<(), KafkaError> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(KafkaError::InvalidRecord)
        }
    }
}
