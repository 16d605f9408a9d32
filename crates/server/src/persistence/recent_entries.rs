//! The journal's latest entries without their records, kept in memory. A snapshot is built from
//! these where possible, because bulk writes bypass the page cache and would be read back from disk.

use embarcadero_protocol::{BatchPayload, Entry, EntryWords};

/// A segment with more entries than this has small payloads, and is cheap to read back.
const MAX_ENTRIES: usize = 1 << 17;

/// The entries that were last appended to the journal, with the parts of their payloads that a
/// replay reads.
#[derive(Default)]
pub struct RecentEntries {
    /// The entry before the first one held.
    pub after: u64,
    /// Each entry, with the length of its part of `payloads`.
    entries: Vec<(EntryWords, usize)>,
    payloads: Vec<u8>,
}

impl RecentEntries {
    /// An empty list, whose first entry will be the one after `after`.
    pub fn after(after: u64) -> Self {
        Self {
            after,
            ..Self::default()
        }
    }

    #[inline]
    pub fn push(&mut self, words: &EntryWords, payload: &[u8]) {
        if self.entries.len() == MAX_ENTRIES {
            self.after += MAX_ENTRIES as u64;
            self.entries.clear();
            self.payloads.clear();
        }
        let kept = match Entry::decode_committed(words) {
            Some((batch, _)) => {
                BatchPayload::without_records(batch.flags(), payload).unwrap_or_default()
            }
            None => [payload, &[]],
        };
        for part in kept.iter() {
            self.payloads.extend_from_slice(part);
        }
        self.entries.push((*words, kept[0].len() + kept[1].len()));
    }

    /// Each entry, with as much of its payload as a fold looks at.
    pub fn iter(&self) -> impl Iterator<Item = (&EntryWords, &[u8])> {
        let mut payloads = &self.payloads[..];
        self.entries
            .iter()
            .map(move |(words, len)| (words, payloads.split_off(..*len).expect("it was pushed")))
    }

    /// Removes and returns the entries up to `seq`, which must have been pushed.
    pub fn take_through(&mut self, seq: u64) -> Self {
        let entries = self
            .entries
            .split_off(seq.saturating_sub(self.after) as usize);
        let payloads = self
            .payloads
            .split_off(self.entries.iter().map(|(_, len)| len).sum());
        let taken = std::mem::replace(
            self,
            Self {
                after: self.after.max(seq),
                entries,
                payloads,
            },
        );
        Self {
            after: taken.after.min(seq),
            ..taken
        }
    }

    /// Drops every entry, and frees the memory.
    pub fn clear(&mut self) {
        self.take_through(self.after + self.entries.len() as u64);
    }
}
