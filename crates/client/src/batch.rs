//! [`Batch`]: records that a program groups itself, with the options that apply to all of them.

use embarcadero_protocol::attributes::{self, NO_ATTRIBUTES, NewRecord, RecordView};
use embarcadero_protocol::records::{self, RecordIter, RecordLengthPrefix};
use embarcadero_protocol::{BatchHeader, Checkpoint, Error, Key, Result, StreamSeq};

use crate::streams::{Stream, VersionedStreamId};

/// Records that are committed together or not at all.
///
/// A batch has one stream, one key and one expectation, which apply to all of its records. Set each
/// before the first record or after the last. Each can be replaced once the records are complete,
/// to send the same records again. If one is set or changed between two [`push`](Self::push)es,
/// sending the batch fails with [`ErrorCode::Invalid`](embarcadero_protocol::ErrorCode::Invalid)
/// until the batch is [cleared](Self::clear).
///
/// ```
/// let mut batch = embarcadero::Batch::new();
/// batch.push(b"debit alice 10");
/// batch.push(b"credit bob 10");
/// assert_eq!(batch.records().next(), Some(&b"debit alice 10"[..]));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The records, each after its length prefix.
    #[doc(hidden)]
    pub framed: Vec<u8>,
    /// The number of records in `framed`.
    #[doc(hidden)]
    pub records: u32,
    pub(crate) stream: Option<VersionedStreamId>,
    pub(crate) options: BatchOptions,
    history: BatchSetterHistory,
}

/// Batches are equal if they would append the same, in whichever order they were put together.
impl PartialEq for Batch {
    fn eq(&self, other: &Self) -> bool {
        self.framed == other.framed && self.stream == other.stream && self.options == other.options
    }
}

impl Eq for Batch {}

impl Batch {
    /// Creates an empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn from_framed(framed: Vec<u8>, records: u32) -> Self {
        Self {
            framed,
            records,
            ..Self::default()
        }
    }

    /// Adds a copy of a record.
    ///
    /// # Panics
    /// When the record has 4 GiB or more.
    #[inline]
    pub fn push(&mut self, record: &[u8]) {
        if self.options.has_attributes {
            attributes::append_parts(&mut self.framed, NO_ATTRIBUTES, record);
        } else {
            records::append(&mut self.framed, record);
        }
        self.records += 1;
    }

    /// Adds a copy of a record with its attributes. Fails, and adds nothing, if an attribute is
    /// over its limit.
    ///
    /// ```
    /// use embarcadero::{Batch, NewRecord, RecordHeader};
    ///
    /// let mut batch = Batch::new();
    /// let headers = [RecordHeader::new("trace", b"7f3a")];
    /// batch.push_record(&NewRecord::new(b"online").record_key(b"alice").headers(&headers))?;
    /// batch.push_record(&NewRecord::null().record_key(b"bob"))?;
    /// # Ok::<(), embarcadero::Error>(())
    /// ```
    pub fn push_record(&mut self, record: &NewRecord) -> Result<()> {
        if let Some(data) = record.plain_data() {
            self.push(data);
            return Ok(());
        }
        let prefix = RecordLengthPrefix::new(record.checked_len()? as u32);
        if !std::mem::replace(&mut self.options.has_attributes, true) && !self.is_empty() {
            let plain = std::mem::take(&mut self.framed);
            for earlier in RecordIter(&plain) {
                attributes::append_parts(&mut self.framed, NO_ATTRIBUTES, earlier);
            }
        }
        self.framed.extend_from_slice(prefix.as_bytes());
        record.encode(&mut self.framed);
        self.records += 1;
        Ok(())
    }

    /// True if the records in `framed` begin with their attributes.
    #[doc(hidden)]
    pub fn has_attributes(&self) -> bool {
        self.options.has_attributes
    }

    /// Sends the whole batch to this stream, in place of the
    /// [publisher's own](crate::PublisherBuilder::stream).
    pub fn set_stream(&mut self, stream: &Stream) {
        self.history
            .stream
            .set(&mut self.stream, stream.address, self.records);
    }

    /// Gives the batch an idempotency key, which its stream keeps for `keys.ttl`. In that time the
    /// same batch from any publisher gets the first batch's result. A batch with the same key but
    /// other records, or another expectation, gets
    /// [`ErrorCode::IdempotencyKeyReused`](embarcadero_protocol::ErrorCode::IdempotencyKeyReused).
    pub fn set_key(&mut self, key: impl Into<Key>) {
        self.history
            .key
            .set(&mut self.options.key, key.into(), self.records);
    }

    /// Appends the batch only if its stream then ends with the record `last_seq`, where zero means
    /// that the stream is empty. Otherwise the batch gets
    /// [`ErrorCode::SequenceMismatch`](embarcadero_protocol::ErrorCode::SequenceMismatch).
    pub fn set_expect(&mut self, last_seq: u64) {
        self.history
            .expect
            .set(&mut self.options.expect, StreamSeq(last_seq), self.records);
    }

    /// Adds 16 bytes of the program's own, such as its position in its input. They are committed
    /// with the batch, and the client's next publisher on that stream gets them from
    /// [`Publisher::checkpoint`](crate::Publisher::checkpoint). A later call replaces them, so they
    /// can be set after each record.
    pub fn set_checkpoint(&mut self, checkpoint: [u8; 16]) {
        self.options.checkpoint = Some(checkpoint);
    }

    /// Removes the records and everything that was set, and keeps the memory.
    pub fn clear(&mut self) {
        self.framed.clear();
        self.records = 0;
        self.stream = None;
        self.options = BatchOptions::NONE;
        self.history = BatchSetterHistory::default();
    }

    /// Fails if the setters were used as if they applied to single records.
    #[inline]
    pub(crate) fn check_setters(&self) -> Result<()> {
        let (setter, what) = if self.history.stream.splits_batch(self.records) {
            ("set_stream", "stream")
        } else if self.history.key.splits_batch(self.records) {
            ("set_key", "key")
        } else if self.history.expect.splits_batch(self.records) {
            ("set_expect", "expectation")
        } else {
            return Ok(());
        };
        let why = format!(
            "a batch has one {what} for all of its records, but {setter} was called between two \
             of them"
        );
        Err(Error::invalid(why).with_help(format!(
            "call {setter} before the first record, and send a separate batch for each {what}"
        )))
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.records as usize
    }

    /// True if the batch has no records.
    pub fn is_empty(&self) -> bool {
        self.records == 0
    }

    /// The bytes that count against the server's limit: the records with their attributes, and a
    /// few more for each.
    pub fn size(&self) -> usize {
        self.framed.len()
    }

    /// The records' values, in order. A null value is empty here.
    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        let records = self.records_with_attributes();
        records.map(|record| record.data.unwrap_or_default())
    }

    /// The records with their attributes, in order.
    pub fn records_with_attributes(&self) -> impl Iterator<Item = RecordView<'_>> {
        RecordIter(&self.framed).map(|record| RecordView::of(record, self.has_attributes()))
    }
}

/// Where among a batch's records its stream, key and expectation were set.
#[derive(Clone, Copy, Debug, Default)]
struct BatchSetterHistory {
    stream: BatchSetterCalls,
    key: BatchSetterCalls,
    expect: BatchSetterCalls,
}

/// The calls of one setter. A call's position is the number of records that the batch had then.
#[derive(Clone, Copy, Debug, Default)]
struct BatchSetterCalls {
    /// The first position, other than zero, at which a new value was set.
    first_after_a_record: Option<u32>,
}

impl BatchSetterCalls {
    fn set<T: PartialEq>(&mut self, field: &mut Option<T>, value: T, records: u32) {
        if records > 0 && field.as_ref() != Some(&value) {
            self.first_after_a_record.get_or_insert(records);
        }
        *field = Some(value);
    }

    /// True if the calls give different values to different records of a batch of this length.
    #[inline]
    fn splits_batch(self, records: u32) -> bool {
        self.first_after_a_record
            .is_some_and(|position| position < records)
    }
}

/// The optional parts of a batch's payload. The checkpoint goes before the records, and the
/// expectation and the key go after them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BatchOptions {
    pub checkpoint: Option<Checkpoint>,
    pub expect: Option<StreamSeq>,
    pub key: Option<Key>,
    /// This takes no bytes of its own, and changes the layout of each record.
    pub has_attributes: bool,
}

impl BatchOptions {
    pub const NONE: Self = Self {
        checkpoint: None,
        expect: None,
        key: None,
        has_attributes: false,
    };

    /// The header flags that say which options are present.
    #[inline]
    pub fn flags(&self) -> u8 {
        u8::from(self.checkpoint.is_some()) * BatchHeader::CHECKPOINT
            + u8::from(self.expect.is_some()) * BatchHeader::EXPECT
            + u8::from(self.key.is_some()) * BatchHeader::KEY
            + u8::from(self.has_attributes) * BatchHeader::ATTRIBUTES
    }

    /// The bytes that options with these flags take before the records.
    #[inline]
    pub fn len_before_records(flags: u8) -> usize {
        size_if_set::<Checkpoint>(flags, BatchHeader::CHECKPOINT)
    }

    /// The bytes that options with these flags take after the records, not counting the
    /// fingerprint that follows a key in a lane.
    #[cfg(feature = "tcp")]
    #[inline]
    pub fn len_after_records(flags: u8) -> usize {
        size_if_set::<StreamSeq>(flags, BatchHeader::EXPECT)
            + size_if_set::<Key>(flags, BatchHeader::KEY)
    }

    /// Writes the options into `out`, around a gap for `records_len` bytes of records.
    #[inline]
    pub fn write(&self, records_len: usize, mut out: &mut [u8]) {
        let mut next = |len| {
            out.split_off_mut(..len)
                .expect("the caller has made room for the options")
        };
        if let Some(checkpoint) = &self.checkpoint {
            next(checkpoint.len()).copy_from_slice(checkpoint);
        }
        next(records_len);
        if let Some(expect) = self.expect {
            next(size_of::<StreamSeq>()).copy_from_slice(&expect.0.to_le_bytes());
        }
        if let Some(key) = &self.key {
            next(size_of::<Key>()).copy_from_slice(&key.0);
        }
    }

    /// The inverse of [`write`](Self::write). Returns the options and the framed records.
    pub fn read(flags: u8, records_len: usize, bytes: &[u8]) -> (Self, &[u8]) {
        let (before, rest) = bytes.split_at(Self::len_before_records(flags));
        let (framed, rest) = rest.split_at(records_len);
        let (expect, rest) = rest.split_at(size_if_set::<StreamSeq>(flags, BatchHeader::EXPECT));
        let key = &rest[..size_if_set::<Key>(flags, BatchHeader::KEY)];
        // The slice of an option that is absent is empty, and so converts to `None`.
        let options = Self {
            checkpoint: before.try_into().ok(),
            expect: expect
                .try_into()
                .ok()
                .map(u64::from_le_bytes)
                .map(StreamSeq),
            key: key.try_into().ok().map(Key),
            has_attributes: flags & BatchHeader::ATTRIBUTES != 0,
        };
        (options, framed)
    }
}

/// The size of `T` if `flag` is among `flags`, and otherwise zero.
#[inline]
fn size_if_set<T>(flags: u8, flag: u8) -> usize {
    usize::from(flags & flag != 0) * size_of::<T>()
}
