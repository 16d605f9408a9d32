//! A batch that a program puts together itself.

use crate::protocol::Checkpoint;
use crate::protocol::records::{self, Records};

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
    pub(crate) checkpoint: Option<Checkpoint>,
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

    /// Adds 16 bytes of the publisher's own, such as its place in its input. They are committed with
    /// the batch, and the client's next run gets them from
    /// [`Publisher::checkpoint`](crate::Publisher::checkpoint).
    pub fn set_checkpoint(&mut self, checkpoint: [u8; 16]) {
        self.checkpoint = Some(checkpoint);
    }

    /// Removes the records and the checkpoint, and keeps the memory.
    pub fn clear(&mut self) {
        self.framed.clear();
        (self.records, self.checkpoint) = (0, None);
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
