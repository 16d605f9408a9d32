//! A batch that a program puts together itself.

use embarcadero_protocol::records::{self, RecordIter};
use embarcadero_protocol::{Error, Key, Result, StreamSeq};

use crate::streams::{Stream, StreamAddress};
use crate::wrapping::BatchOptions;

/// Records that are committed together or not at all.
///
/// A batch has one stream, one key and one expectation, which apply to all of its records. Set each before the
/// first record or after the last. Each can be replaced once the records are complete, to send the same
/// records again. If one is set or changed between two [`push`](Self::push)es, sending the batch fails with
/// [`ErrorCode::Invalid`](crate::ErrorCode::Invalid) until it is [cleared](Self::clear).
///
/// ```
/// let mut batch = embarcadero::Batch::new();
/// batch.push(b"debit alice 10");
/// batch.push(b"credit bob 10");
/// assert_eq!(batch.records().next(), Some(&b"debit alice 10"[..]));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Batch {
    #[doc(hidden)]
    pub framed: Vec<u8>,
    #[doc(hidden)]
    pub records: u32,
    pub(super) stream: Option<StreamAddress>,
    pub(super) options: BatchOptions,
    pub(super) history: SetterHistory,
}

/// Where among a batch's records its stream, key and expectation were set.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SetterHistory {
    stream: SetterCalls,
    key: SetterCalls,
    expect: SetterCalls,
}

/// The calls of one setter. A call's position is the number of records that the batch had then.
#[derive(Clone, Copy, Debug, Default)]
struct SetterCalls {
    /// The first position, other than zero, at which a new value was set.
    first_after_a_record: Option<u32>,
}

impl SetterCalls {
    fn set<T: PartialEq>(&mut self, field: &mut Option<T>, value: T, records: u32) {
        if records > 0 && field.as_ref() != Some(&value) {
            self.first_after_a_record.get_or_insert(records);
        }
        *field = Some(value);
    }

    /// True if the calls give different values to different records of a batch of this length.
    #[inline]
    fn divides(self, records: u32) -> bool {
        self.first_after_a_record
            .is_some_and(|position| position < records)
    }
}

/// Batches are equal if they would append the same, in whichever order they were put together.
impl PartialEq for Batch {
    fn eq(&self, other: &Self) -> bool {
        self.framed == other.framed && self.stream == other.stream && self.options == other.options
    }
}

impl Eq for Batch {}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a copy of a record.
    ///
    /// # Panics
    /// When the record has 4 GiB or more.
    #[inline]
    pub fn push(&mut self, record: &[u8]) {
        records::append(&mut self.framed, record);
        self.records += 1;
    }

    /// Sends the whole batch to this stream, and not to its [publisher's](crate::PublisherBuilder::stream).
    pub fn set_stream(&mut self, stream: &Stream) {
        self.history
            .stream
            .set(&mut self.stream, stream.address, self.records);
    }

    /// Gives it an idempotency key. While its stream has the key, which is for `keys.ttl`, the same batch
    /// from any publisher gets the first one's result. One with other records, or another expectation,
    /// gets [`ErrorCode::IdempotencyKeyReused`](crate::ErrorCode::IdempotencyKeyReused).
    pub fn set_key(&mut self, key: impl Into<Key>) {
        self.history
            .key
            .set(&mut self.options.key, key.into(), self.records);
    }

    /// Has it appended only if its stream then ends with this record, or with zero is empty. Otherwise it
    /// gets [`ErrorCode::SequenceMismatch`](crate::ErrorCode::SequenceMismatch).
    pub fn set_expect(&mut self, last_seq: u64) {
        self.history
            .expect
            .set(&mut self.options.expect, StreamSeq(last_seq), self.records);
    }

    /// Adds 16 bytes of the publisher's own, such as its place in its input. They are committed with
    /// the batch, and the client's next run on that stream gets them from
    /// [`Publisher::checkpoint`](crate::Publisher::checkpoint). A later call replaces them, so they can be
    /// set after each record.
    pub fn set_checkpoint(&mut self, checkpoint: [u8; 16]) {
        self.options.checkpoint = Some(checkpoint);
    }

    /// Removes the records and all that was set, and keeps the memory.
    pub fn clear(&mut self) {
        self.framed.clear();
        self.records = 0;
        self.stream = None;
        self.options = BatchOptions::NONE;
        self.history = SetterHistory::default();
    }

    /// Fails if the setters were used as if they applied to single records.
    #[inline]
    pub(super) fn check_setters(&self) -> Result<()> {
        let (setter, what) = if self.history.stream.divides(self.records) {
            ("set_stream", "stream")
        } else if self.history.key.divides(self.records) {
            ("set_key", "key")
        } else if self.history.expect.divides(self.records) {
            ("set_expect", "expectation")
        } else {
            return Ok(());
        };
        let why = format!(
            "a batch has one {what} for all of its records, but {setter} was called between two of them"
        );
        Err(Error::invalid(why).with_help(format!(
            "call {setter} before the first record, and send a separate batch for each {what}"
        )))
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.records as usize
    }

    /// Whether it has no records.
    pub fn is_empty(&self) -> bool {
        self.records == 0
    }

    /// The bytes that count against the server's limit: the records, and one to five more for each.
    pub fn size(&self) -> usize {
        self.framed.len()
    }

    /// The records, in order.
    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        RecordIter(&self.framed)
    }
}
