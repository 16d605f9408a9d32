//! A batch that a program puts together itself.

use super::streams::{Address, Stream};
use super::wrapping::Wrapping;
use crate::protocol::records::{self, Records};
use crate::protocol::{Key, StreamSeq};

/// Records that are committed together or not at all.
///
/// ```
/// let mut batch = embarcadero::Batch::new();
/// batch.push(b"debit alice 10");
/// batch.push(b"credit bob 10");
/// assert_eq!(batch.records().next(), Some(&b"debit alice 10"[..]));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub(crate) framed: Vec<u8>,
    pub(crate) records: u32,
    pub(super) stream: Option<Address>,
    pub(super) wrapping: Wrapping,
}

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

    /// Sends it to this stream, and not to its [publisher's](crate::PublisherBuilder::stream).
    pub fn set_stream(&mut self, stream: &Stream) {
        self.stream = Some(stream.address);
    }

    /// Gives it an idempotency key. While its stream has the key, which is for `keys.ttl`, the same batch
    /// from any publisher gets the first one's result. One with other records, or another expectation,
    /// gets [`ErrorCode::IdempotencyKeyReused`](crate::ErrorCode::IdempotencyKeyReused).
    pub fn set_key(&mut self, key: impl Into<Key>) {
        self.wrapping.key = Some(key.into());
    }

    /// Has it appended only if its stream then ends with this record, or with zero is empty. Otherwise it
    /// gets [`ErrorCode::SequenceMismatch`](crate::ErrorCode::SequenceMismatch).
    pub fn set_expect(&mut self, last_seq: u64) {
        self.wrapping.expect = Some(StreamSeq(last_seq));
    }

    /// Adds 16 bytes of the publisher's own, such as its place in its input. They are committed with
    /// the batch, and the client's next run on that stream gets them from
    /// [`Publisher::checkpoint`](crate::Publisher::checkpoint).
    pub fn set_checkpoint(&mut self, checkpoint: [u8; 16]) {
        self.wrapping.checkpoint = Some(checkpoint);
    }

    /// Removes the records and all that was set, and keeps the memory.
    pub fn clear(&mut self) {
        self.framed.clear();
        (self.records, self.stream, self.wrapping) = (0, None, Wrapping::NONE);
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
        Records(&self.framed)
    }
}
