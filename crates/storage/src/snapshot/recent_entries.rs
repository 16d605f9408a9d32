//! The journal's latest entries without their records, kept in memory. A snapshot is built from
//! these where possible, because bulk writes bypass the page cache and would be read back from
//! disk.

use embarcadero_protocol::{BatchPayload, Entry, EntryWords, GlobalSeq, Result};

use crate::journal::LogPosition;
use crate::replay::{ReplayEntry, ReplaySource};

/// A segment with more entries than this has small payloads, and is cheap to read back.
const MAX_ENTRIES: usize = 1 << 17;

/// The entries that were last appended to the journal, with the parts of their payloads that a
/// replay reads.
#[derive(Default)]
pub struct RecentEntryBuffer {
    /// The entry before the first one held.
    pub after: u64,
    entries: Vec<RecentEntry>,
    payloads: Vec<u8>,
}

struct RecentEntry {
    words: EntryWords,
    /// The length of the entry's part of `payloads`.
    payload_len: usize,
}

fn total_payload_len(entries: &[RecentEntry]) -> usize {
    entries.iter().map(|entry| entry.payload_len).sum()
}

impl RecentEntryBuffer {
    /// An empty list, whose first entry will be the one after `after`.
    pub fn after(after: u64) -> Self {
        Self {
            after,
            ..Self::default()
        }
    }

    /// Adds the next entry. A list that is full drops all of its entries first.
    #[inline]
    pub fn push(&mut self, words: &EntryWords, payload: &[u8]) {
        if self.entries.len() == MAX_ENTRIES {
            self.after += MAX_ENTRIES as u64;
            self.entries.clear();
            self.payloads.clear();
        }
        let [before_records, after_records] = match Entry::decode_committed(words) {
            Some((batch, _)) => {
                BatchPayload::without_records(batch.flags(), payload).unwrap_or_default()
            }
            None => [payload, &[]],
        };
        self.payloads.extend_from_slice(before_records);
        self.payloads.extend_from_slice(after_records);
        self.entries.push(RecentEntry {
            words: *words,
            payload_len: before_records.len() + after_records.len(),
        });
    }

    /// Removes and returns the entries up to `seq`, which must have been pushed.
    pub fn take_through(&mut self, seq: u64) -> Self {
        let count = seq.saturating_sub(self.after) as usize;
        let later_entries = self.entries.split_off(count);
        let later_payloads = self.payloads.split_off(total_payload_len(&self.entries));
        let taken = Self {
            after: self.after.min(seq),
            entries: std::mem::replace(&mut self.entries, later_entries),
            payloads: std::mem::replace(&mut self.payloads, later_payloads),
        };
        self.after = self.after.max(seq);
        taken
    }

    /// Drops every entry, and frees the memory.
    pub fn clear(&mut self) {
        *self = Self::after(self.after + self.entries.len() as u64);
    }

    /// A source for the entries after `position`, which must not lie before `after`.
    pub(super) fn source_at(&self, position: LogPosition) -> RecentEntryReplaySource<'_> {
        let skipped = ((position.seq - self.after) as usize).min(self.entries.len());
        let (earlier, entries) = self.entries.split_at(skipped);
        RecentEntryReplaySource {
            position,
            entries,
            payloads: &self.payloads[total_payload_len(earlier)..],
        }
    }
}

/// Yields [`RecentEntryBuffer`] to a replay. The payloads of batches lack their records.
pub(super) struct RecentEntryReplaySource<'a> {
    /// The position after the last entry returned.
    pub position: LogPosition,
    entries: &'a [RecentEntry],
    payloads: &'a [u8],
}

impl ReplaySource for RecentEntryReplaySource<'_> {
    fn last_seq(&self) -> u64 {
        self.position.seq
    }

    fn next_entry(&mut self, _: impl Fn(&Entry) -> bool) -> Result<Option<ReplayEntry<'_>>> {
        let Some(next) = self.entries.split_off_first() else {
            return Ok(None);
        };
        let (payload, later_payloads) = self.payloads.split_at(next.payload_len);
        self.payloads = later_payloads;
        self.position.advance(&next.words);
        let (entry, time) = Entry::decode(next.words).expect("the sequencer writes valid entries");
        Ok(Some(ReplayEntry {
            seq: GlobalSeq(self.position.seq),
            time,
            entry,
            words: next.words,
            payload,
        }))
    }
}
