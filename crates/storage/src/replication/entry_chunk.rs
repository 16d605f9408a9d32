//! Consecutive entries and their payloads, encoded for sending from one journal to another.
//!
//! The bytes are the entries as they are stored, and then their payloads end to end. One CRC32C
//! covers the entries, and each entry has the CRC32C of its own payload.

use embarcadero_protocol::{Entry, EntryWords, crc32c};
use serde::{Deserialize, Serialize};

use crate::journal::{ENTRY_LEN, JournalWriter, LogPosition, PayloadCopyResult, read_words};

/// Collects entries and payloads for sending.
#[derive(Default)]
pub struct ReplicatedChunkBuilder {
    entries: Vec<u8>,
    payloads: Vec<u8>,
}

/// A chunk of entries that is ready to send.
#[derive(Serialize, Deserialize)]
pub struct EncodedReplicatedChunk {
    /// The number of entries.
    pub count: u32,
    /// The CRC32C of the entries, without the payloads.
    pub crc: u32,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl EncodedReplicatedChunk {
    /// The entries and payloads of a chunk that has been built or checked in this process.
    pub fn split(&self) -> ReplicatedEntryChunk<'_> {
        let (entry_bytes, payloads) = self.bytes.split_at(self.count as usize * ENTRY_LEN);
        let entries = entry_bytes.chunks(ENTRY_LEN).map(read_words).collect();
        ReplicatedEntryChunk { entries, payloads }
    }
}

impl ReplicatedChunkBuilder {
    /// Adds the next entry. `payload` is ignored if the entry has none.
    #[inline]
    pub fn push(&mut self, words: &EntryWords, payload: &[u8]) {
        self.entries
            .extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
        if Entry::payload(words).is_some() {
            self.payloads.extend_from_slice(payload);
        }
    }

    /// Adds the next entry, and lets `copy` fill in its payload. If `copy` returns false, the entry
    /// is added as void.
    #[inline]
    pub fn push_copied(&mut self, mut words: EntryWords, copy: impl FnOnce(&mut [u8]) -> bool) {
        let start = self.payloads.len();
        let len = Entry::payload(&words).map_or(0, |(_, payload)| payload.len as usize);
        self.payloads.resize(start + len, 0);
        if !copy(&mut self.payloads[start..]) {
            self.payloads.truncate(start);
            Entry::clear_payload(&mut words);
        }
        self.entries
            .extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    /// True if the last entry is a part of an atomic batch, and not its last. No chunk may end
    /// there.
    #[inline]
    pub fn is_within_batch(&self) -> bool {
        let last = self.entries.last_chunk::<ENTRY_LEN>();
        last.is_some_and(|last| Entry::is_continued(&read_words(last)))
    }

    /// Drops the entries of an atomic batch whose last part has not been added.
    pub fn drop_partial_batch(&mut self) {
        while self.is_within_batch() {
            let last = self.entries.split_off(self.entries.len() - ENTRY_LEN);
            let len = Entry::payload(&read_words(&last)).map_or(0, |(_, it)| it.len as usize);
            self.payloads.truncate(self.payloads.len() - len);
        }
    }

    /// The number of entries so far.
    pub fn count(&self) -> u32 {
        (self.entries.len() / ENTRY_LEN) as u32
    }

    /// The bytes of the entries and payloads so far.
    pub fn byte_len(&self) -> usize {
        self.entries.len() + self.payloads.len()
    }

    pub fn finish(self) -> EncodedReplicatedChunk {
        let count = self.count();
        let crc = crc32c(&self.entries);
        let mut bytes = self.entries;
        bytes.extend_from_slice(&self.payloads);
        EncodedReplicatedChunk { count, crc, bytes }
    }
}

/// A chunk of entries that has been received and checked.
pub struct ReplicatedEntryChunk<'a> {
    pub entries: Vec<EntryWords>,
    /// The entries' payloads, end to end.
    pub payloads: &'a [u8],
}

impl<'a> ReplicatedEntryChunk<'a> {
    /// Each entry with its payload.
    pub fn iter(&self) -> impl Iterator<Item = (&EntryWords, &'a [u8])> {
        let mut payloads = self.payloads;
        self.entries.iter().map(move |words| {
            let len = Entry::payload(words).map_or(0, |(_, payload)| payload.len as usize);
            let payload = payloads.split_off(..len);
            (words, payload.expect("a checked chunk has every payload"))
        })
    }

    /// Appends the whole chunk to a journal, even if that overfills the journal's next group.
    pub fn append_to(&self, writer: &mut JournalWriter) {
        let mut entries = &self.entries[..];
        let mut payloads = self.payloads;
        while !entries.is_empty() {
            let appended = writer.append(entries, usize::MAX, |_, bytes| {
                let payload = payloads.split_off(..bytes.len());
                bytes.copy_from_slice(payload.expect("a checked chunk has every payload"));
                PayloadCopyResult::Intact
            });
            entries = &entries[appended..];
        }
    }

    /// Decodes `count` entries that are to follow `start`, and checks everything that the journal
    /// and its readers will rely on. Returns `None` if any check fails.
    pub fn decode(start: LogPosition, count: u32, crc: u32, bytes: &'a [u8]) -> Option<Self> {
        let (entry_bytes, payloads) = bytes.split_at_checked(count as usize * ENTRY_LEN)?;
        if crc32c(entry_bytes) != crc {
            return None;
        }
        let entries: Vec<EntryWords> = entry_bytes.chunks(ENTRY_LEN).map(read_words).collect();
        let mut position = start;
        let mut unchecked_payloads = payloads;
        for words in &entries {
            position = position.checked_after(words)?;
            Entry::decode(*words)?;
            if let Some((_, payload)) = Entry::payload(words) {
                let payload_bytes = unchecked_payloads.split_off(..payload.len as usize)?;
                if !payload.crc_matches(payload_bytes) {
                    return None;
                }
            }
        }
        if entries.last().is_some_and(Entry::is_continued) {
            return None;
        }
        Some(Self { entries, payloads })
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::LogTimestamp;

    use super::*;

    /// Whether a chunk of holes, each given as its entries and its records, passes the checks.
    fn accepts(holes: &[(u64, u64)]) -> bool {
        let mut builder = ReplicatedChunkBuilder::default();
        for &(entries, records) in holes {
            builder.push(
                &Entry::Hole { entries, records }.encode(LogTimestamp(1)),
                &[],
            );
        }
        let chunk = builder.finish();
        let start = LogPosition {
            seq: 10,
            records: 10,
            time: LogTimestamp(1),
        };
        ReplicatedEntryChunk::decode(start, chunk.count, chunk.crc, &chunk.bytes).is_some()
    }

    #[test]
    fn holes_that_would_take_the_log_past_its_largest_numbers_are_refused() {
        assert!(accepts(&[(5, 7), (1 << 40, 0)]));
        assert!(!accepts(&[(u64::MAX, 0)]));
        assert!(!accepts(&[(1, u64::MAX)]));
        assert!(!accepts(&[(1 << 55, 0), (1 << 55, 0)]));
    }
}
