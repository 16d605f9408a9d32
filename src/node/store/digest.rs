//! The journal's latest entries without their records, kept in memory. A snapshot is folded from these
//! where it can be, since the bulk of the journal bypasses the page cache.

use crate::protocol::{Batch, Contents, Entry, Words};

/// A segment with more entries than this has no bulk, and is read back cheaply.
const MOST_ENTRIES: usize = 1 << 17;

#[derive(Default)]
pub struct Digest {
    /// The entry before the first of these.
    pub after: u64,
    /// Each with as much of its payload as a fold looks at.
    pub entries: Vec<(Words, Box<[u8]>)>,
}

impl Digest {
    #[inline]
    pub fn push(&mut self, words: &Words, payload: &[u8]) {
        if self.entries.len() == MOST_ENTRIES {
            self.after += MOST_ENTRIES as u64;
            self.entries.clear();
        }
        let len = match Entry::committed(words) {
            Some((batch, _)) if batch.has(Batch::CHECKPOINT) => {
                payload.len().min(Contents::MAX_PREAMBLE)
            }
            Some(_) => 0,
            None => payload.len(),
        };
        self.entries.push((*words, payload[..len].into()));
    }

    /// Takes out those up to the entry `seq`, which has been pushed.
    pub fn take_through(&mut self, seq: u64) -> Self {
        let later = self.entries.split_off(seq.saturating_sub(self.after) as usize);
        let taken = std::mem::replace(self, Self { after: self.after.max(seq), entries: later });
        Self { after: taken.after.min(seq), ..taken }
    }

    /// Frees its memory.
    pub fn forget(&mut self) {
        self.take_through(self.after + self.entries.len() as u64);
    }
}
