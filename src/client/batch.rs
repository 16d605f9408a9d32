//! A batch that a program puts together itself.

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

    /// Removes the records and keeps the memory.
    pub fn clear(&mut self) {
        self.framed.clear();
        self.records = 0;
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
