//! The journal's latest entries without their records, kept in memory. A snapshot is folded from these
//! where it can be, since the bulk of the journal bypasses the page cache.

use embarcadero_protocol::{Contents, Entry, Words};

/// A segment with more entries than this has no bulk, and is read back cheaply.
const MOST_ENTRIES: usize = 1 << 17;

#[derive(Default)]
pub struct Digest {
    /// The entry before the first of these.
    pub after: u64,
    /// Each with the length of what is kept of its payload.
    entries: Vec<(Words, usize)>,
    payloads: Vec<u8>,
}

impl Digest {
    /// An empty one, for the entries after this.
    pub fn after(after: u64) -> Self {
        Self {
            after,
            ..Self::default()
        }
    }

    #[inline]
    pub fn push(&mut self, words: &Words, payload: &[u8]) {
        if self.entries.len() == MOST_ENTRIES {
            self.after += MOST_ENTRIES as u64;
            self.entries.clear();
            self.payloads.clear();
        }
        let kept = match Entry::committed(words) {
            Some((batch, _)) => {
                Contents::without_records(batch.flags(), payload).unwrap_or_default()
            }
            None => [payload, &[]],
        };
        kept.iter()
            .for_each(|part| self.payloads.extend_from_slice(part));
        self.entries.push((*words, kept[0].len() + kept[1].len()));
    }

    /// Each entry, with as much of its payload as a fold looks at.
    pub fn iter(&self) -> impl Iterator<Item = (&Words, &[u8])> {
        let mut payloads = &self.payloads[..];
        self.entries
            .iter()
            .map(move |(words, len)| (words, payloads.split_off(..*len).expect("it was pushed")))
    }

    /// Takes out those up to the entry `seq`, which has been pushed.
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

    /// Frees its memory.
    pub fn forget(&mut self) {
        self.take_through(self.after + self.entries.len() as u64);
    }
}
