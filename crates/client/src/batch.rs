//! [`Batch`]: records that a program groups itself, with the options that apply to all of them.

use embarcadero_protocol::atomic::{self, AtomicPartHeader, AtomicParts};
use embarcadero_protocol::attributes::{self, NO_ATTRIBUTES, NewRecord, RecordView};
use embarcadero_protocol::group::Lease;
use embarcadero_protocol::records::{self, RecordIter, RecordLengthPrefix};
use embarcadero_protocol::{
    BatchHeader, BatchPayload, Checkpoint, ClientIdentity, Error, ErrorCode, Key, Result, StreamSeq,
};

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
    /// The streams of an atomic batch's parts. Their payloads are in `framed`, with no identity.
    pub(crate) part_streams: Vec<VersionedStreamId>,
    /// Set in a part that acknowledges a record of a group, and does nothing else.
    lease: Option<Lease>,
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

    /// Joins 1 to 256 batches, each for another stream, into one that is committed whole or not at
    /// all. No reader, crash or failover ever shows only some of the parts.
    ///
    /// Each part needs its [stream](Self::set_stream), and can have an
    /// [expectation](Self::set_expect) and a checkpoint. Only the whole can have a
    /// [key](Self::set_key), and nothing else can be added to it. The parts get consecutive
    /// entries. The key and the [receipt](crate::Receipt) belong to the last part.
    ///
    /// ```
    /// use embarcadero::{Batch, Visibility};
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// let mut parts = Vec::new();
    /// for (account, change) in [("alice", "-10"), ("bob", "+10")] {
    ///     let mut part = Batch::new();
    ///     part.set_stream(&log.create_stream(account, Visibility::Public)?);
    ///     part.set_expect(0);
    ///     part.push(change.as_bytes());
    ///     parts.push(part);
    /// }
    /// let mut transfer = Batch::atomic(&parts)?;
    /// transfer.set_key("transfer 1");
    /// log.publisher().open()?.append(&transfer)?;
    /// assert_eq!(log.reader().all().open()?.count(), 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn atomic(parts: &[Self]) -> Result<Self> {
        let (acknowledging, parts): (Vec<_>, Vec<_>) =
            parts.iter().partition(|it| it.lease.is_some());
        let size: usize = parts.iter().map(|part| part.size()).sum();
        let count = parts.len() + acknowledging.len().min(1);
        if count > atomic::MAX_PARTS || size > i32::MAX as usize {
            let why = format!(
                "an atomic batch has {size} bytes in {count} parts, and the limit is {} parts",
                atomic::MAX_PARTS
            );
            return Err(Error::new(ErrorCode::TooLarge, why));
        }
        let mut whole = Self::new();
        whole.add_acknowledgements(&acknowledging)?;
        for (part, number) in parts.iter().zip(1..) {
            whole
                .add_part(part)
                .map_err(|error| error.with_context(format_args!("part {number}")))?;
        }
        match parts[..] {
            [] => Err(Error::invalid("an atomic batch needs a part with records")),
            [only] if acknowledging.is_empty() => Ok(only.clone()),
            _ => Ok(whole),
        }
    }

    /// See [`Job::acknowledgement`](crate::Job::acknowledgement).
    #[doc(hidden)]
    pub fn acknowledging(lease: Lease) -> Self {
        Self {
            lease: Some(lease),
            ..Self::default()
        }
    }

    /// All acknowledgements share the first part.
    fn add_acknowledgements(&mut self, parts: &[&Self]) -> Result<()> {
        if parts.len() > Lease::MAX_IN_BATCH {
            let why = format!(
                "an atomic batch can acknowledge {} records",
                Lease::MAX_IN_BATCH
            );
            return Err(Error::new(ErrorCode::TooLarge, why));
        }
        if parts.iter().any(|part| **part != Self::default()) {
            return Err(Error::invalid("nothing can be added to an acknowledgement"));
        }
        let leases = parts.iter().filter_map(|part| part.lease);
        let body: Vec<_> = leases.flat_map(|lease| lease.encode()).collect();
        if !body.is_empty() {
            let header = AtomicPartHeader::ACKNOWLEDGEMENTS;
            let no_identity = ClientIdentity::UNKNOWN;
            atomic::append_part(&mut self.framed, header, no_identity.as_bytes(), &body);
        }
        Ok(())
    }

    fn add_part(&mut self, part: &Self) -> Result<()> {
        part.check_setters()?;
        let Some(stream) = part.stream else {
            return Err(Error::invalid("it has no stream").with_help("call set_stream"));
        };
        if part.is_empty() || part.options.is_atomic {
            return Err(Error::invalid("it has no record, or is atomic itself"));
        }
        if part.options.key.is_some() {
            return Err(Error::invalid("it has a key").with_help("set the key on the whole"));
        }
        if self.part_streams.contains(&stream) {
            return Err(Error::invalid("an earlier part has the same stream")
                .with_help("put all of a stream's records into one part"));
        }
        let flags = part.options.flags();
        let start = BatchOptions::len_before_records(flags);
        let mut body = vec![0; start + part.size() + BatchOptions::len_after_records(flags)];
        part.options.write(part.size(), &mut body);
        body[start..][..part.size()].copy_from_slice(&part.framed);
        let header = AtomicPartHeader {
            stream: stream.id,
            records: part.records,
            flags,
            ..AtomicPartHeader::default()
        };
        let no_identity = ClientIdentity::UNKNOWN;
        atomic::append_part(&mut self.framed, header, no_identity.as_bytes(), &body);
        self.part_streams.push(stream);
        self.stream = Some(stream);
        self.records += part.records;
        self.options.is_atomic = true;
        Ok(())
    }

    /// Restores what an atomic batch has lost by being sent. Its streams are no newer than
    /// `newest`.
    pub(crate) fn restore_parts(&mut self, newest: VersionedStreamId) {
        self.framed = AtomicParts(&self.framed).with_identity(ClientIdentity::UNKNOWN.as_bytes());
        let with_records = AtomicParts(&self.framed).filter(|part| !part.header.has_leases());
        let ids = with_records.map(|part| part.header.stream);
        self.part_streams = ids.map(|id| VersionedStreamId { id, ..newest }).collect();
    }

    /// Fails if an atomic batch has been given anything but a key.
    pub(crate) fn check_parts(&self) -> Result<()> {
        let parts = AtomicParts(&self.framed);
        let records: u64 = parts.map(|part| u64::from(part.header.records)).sum();
        let is_unchanged = records == u64::from(self.records)
            && self.options.flags() & atomic::PART_FLAGS == 0
            && self.stream.as_ref() == self.part_streams.last();
        if is_unchanged {
            return Ok(());
        }
        Err(Error::invalid("only a key can be added to an atomic batch")
            .with_help("give records, streams, expectations and checkpoints to its parts"))
    }

    /// Adds a copy of a record.
    ///
    /// # Panics
    /// When the record has 4 GiB or more.
    #[inline]
    pub fn push(&mut self, record: &[u8]) {
        if self.options.has_attributes {
            attributes::append_record(&mut self.framed, NO_ATTRIBUTES, record);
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
                attributes::append_record(&mut self.framed, NO_ATTRIBUTES, earlier);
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
        self.lease = None;
        self.records = 0;
        self.stream = None;
        self.part_streams.clear();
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
        let (own, parts) = if self.options.is_atomic {
            (&[][..], &self.framed[..])
        } else {
            (&self.framed[..], &[][..])
        };
        let parts = AtomicParts(parts)
            .filter_map(|part| BatchPayload::parse(part.header.flags, part.payload))
            .map(|part| (part.records, part.has_attributes));
        let groups = std::iter::once((RecordIter(own), self.has_attributes())).chain(parts);
        groups.flat_map(|(records, has_attributes)| {
            records.map(move |record| RecordView::of(record, has_attributes))
        })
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
    /// True if the batch has parts in the place of records.
    pub is_atomic: bool,
}

impl BatchOptions {
    pub const NONE: Self = Self {
        checkpoint: None,
        expect: None,
        key: None,
        has_attributes: false,
        is_atomic: false,
    };

    /// The header flags that say which options are present.
    #[inline]
    pub fn flags(&self) -> u8 {
        u8::from(self.checkpoint.is_some()) * BatchHeader::CHECKPOINT
            + u8::from(self.expect.is_some()) * BatchHeader::EXPECT
            + u8::from(self.key.is_some()) * BatchHeader::KEY
            + u8::from(self.has_attributes) * BatchHeader::ATTRIBUTES
            + u8::from(self.is_atomic) * BatchHeader::ATOMIC
    }

    /// The bytes that options with these flags take before the records.
    #[inline]
    pub fn len_before_records(flags: u8) -> usize {
        size_if_set::<Checkpoint>(flags, BatchHeader::CHECKPOINT)
    }

    /// The bytes that options with these flags take after the records, not counting the
    /// fingerprint that follows a key in a lane.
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
            is_atomic: flags & BatchHeader::ATOMIC != 0,
        };
        (options, framed)
    }
}

/// The size of `T` if `flag` is among `flags`, and otherwise zero.
#[inline]
fn size_if_set<T>(flags: u8, flag: u8) -> usize {
    usize::from(flags & flag != 0) * size_of::<T>()
}
