//! What each stream has in one segment. With these *summaries* the cleaner finds its work, and
//! `stream list` its sizes, without reading the journal.
//!
//! A sealed segment's summary is a file beside it. It is derived from the segment, and is not
//! synced: whoever finds it missing, damaged or outdated reads the segment's entries instead.

use std::collections::{BTreeMap, HashMap};

use embarcadero_protocol::{
    Entry, EntryWords, ErrorCode, Result, StreamAdminChangeKind, StreamDescription, StreamId,
    StreamScope, StreamSeq,
};
use serde::{Deserialize, Serialize};

use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{
    Disk, JournalCursor, LogPosition, ReadOnlyJournal, SegmentHeader, write_failed,
};

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCSUM");
const SUFFIX: &str = ".summary";

/// The bytes that an entry and its payload take in a segment.
pub fn stored_bytes(words: &EntryWords) -> u64 {
    let payload = Entry::payload(words).map_or(0, |(_, payload)| payload.len);
    size_of::<EntryWords>() as u64 + u64::from(payload)
}

/// What one stream has in one segment.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StreamSummary {
    /// The bytes of the stream's batches. The next four fields say nothing if this is zero.
    pub bytes: u64,
    /// The first record of the first batch, and the last record of the last.
    pub first: u64,
    pub last: u64,
    /// The positions after those two batches.
    pub oldest: LogPosition,
    pub newest: LogPosition,
    /// The last record of the stream's last [`Entry::Expired`], or zero.
    pub expired_through: u64,
    /// The bytes of the stream's other entries, such as its creation.
    pub other_bytes: u64,
}

/// What a segment has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SegmentSummary {
    /// The marker of the segment's file, which changes when the segment is rewritten.
    marker: u64,
    /// The position after the last entry.
    pub end: LogPosition,
    pub streams: BTreeMap<StreamId, StreamSummary>,
    /// The bytes of the entries that concern no stream, few of which a cleaned segment keeps.
    pub session_bytes: u64,
    /// The bytes of the deletions whose names the cleaner has removed.
    pub deletion_bytes: u64,
    /// The segment has nothing that the trims and erasures up to this entry have removed.
    pub cleaned_through: u64,
}

impl SegmentSummary {
    /// The summary of a segment that has no entries yet.
    pub fn empty(header: &SegmentHeader) -> Self {
        Self {
            marker: header.marker,
            end: header.start,
            ..Self::default()
        }
    }

    /// Adds the segment's next entry.
    #[inline]
    pub fn add(&mut self, entry: &Entry, words: &EntryWords) {
        self.end.advance(words);
        let bytes = stored_bytes(words);
        match *entry {
            Entry::Committed { batch, first } => {
                let row = self.streams.entry(batch.stream()).or_default();
                if row.bytes == 0 {
                    row.first = first.0;
                    row.oldest = self.end;
                }
                row.bytes += bytes;
                row.last = first.last_of(batch.records()).0;
                row.newest = self.end;
            }
            Entry::Expired {
                stream,
                first,
                records,
            } => {
                let row = self.streams.entry(stream).or_default();
                row.expired_through = first.last_of(records).0;
                row.other_bytes += bytes;
            }
            Entry::StreamChanged(change)
                if change.kind == StreamAdminChangeKind::Delete && change.payload.len == 0 =>
            {
                self.deletion_bytes += bytes;
            }
            Entry::StreamChanged(change) => {
                self.streams.entry(change.stream).or_default().other_bytes += bytes;
            }
            Entry::Removed { .. } => {}
            _ => self.session_bytes += bytes,
        }
    }

    /// Adds the entries from the cursor up to the entry `through`.
    pub fn add_through(&mut self, cursor: &mut JournalCursor, through: u64) -> Result<()> {
        while cursor.position().seq < through {
            let (entry, _) = cursor.advance()?;
            self.add(&entry, cursor.words());
        }
        Ok(())
    }

    /// The bytes of the entries and their payloads, apart from those that stand for removed ones.
    pub fn bytes(&self) -> u64 {
        let of_streams: u64 = self
            .streams
            .values()
            .map(|row| row.bytes + row.other_bytes)
            .sum();
        of_streams + self.session_bytes + self.deletion_bytes
    }

    /// True if this describes the file that has this header, and not an earlier one of its number.
    pub fn is_of(&self, header: &SegmentHeader) -> bool {
        self.marker == header.marker
    }

    fn file_name(number: u64) -> String {
        format!("{number:012}{SUFFIX}")
    }

    /// The stored summary of a sealed segment, if there is one that describes its present file.
    pub fn read(disk: &dyn Disk, header: &SegmentHeader) -> Option<Self> {
        let stored: Self = FORMAT.read(disk, &Self::file_name(header.number)).ok()??;
        stored.is_of(header).then_some(stored)
    }

    /// Stores the summary of the sealed segment `number`.
    pub fn write(&self, disk: &dyn Disk, number: u64) -> Result<()> {
        let name = Self::file_name(number);
        let bytes = FORMAT.encode(self);
        disk.with_reserve(bytes.len() as u64, &mut || {
            let write = || {
                let file = disk.open(&name, true)?;
                file.truncate(0)?;
                file.write(0, &bytes)
            };
            write().map_err(write_failed(&disk.path(&name)))
        })
    }

    pub fn remove_file(disk: &dyn Disk, number: u64) -> Result<()> {
        disk.discard(&Self::file_name(number))
    }

    /// Removes the summaries of the segments for which `is_kept` returns false.
    pub fn remove_files(disk: &dyn Disk, is_kept: impl Fn(u64) -> bool) -> Result<()> {
        for name in disk.names()? {
            let number = name.strip_suffix(SUFFIX).and_then(|it| it.parse().ok());
            if number.is_some_and(|number| !is_kept(number)) {
                disk.discard(&name)?;
            }
        }
        Ok(())
    }
}

/// What one stream has in a whole journal.
#[derive(Clone, Copy, Default)]
struct StreamUsage {
    bytes: u64,
    first_stored: Option<u64>,
    expired_through: u64,
}

/// What each stream has in a journal.
#[derive(Default)]
pub struct JournalUsage {
    /// The entry before the journal's first.
    kept_after: u64,
    streams: HashMap<StreamId, StreamUsage>,
}

impl JournalUsage {
    /// Adds up the journal's entries, up to the entry `end`. A damaged segment is left out.
    pub fn measure(journal: &ReadOnlyJournal, end: u64) -> Result<Self> {
        let start = journal.start_of(journal.manifest.first_segment)?;
        let mut usage = Self {
            kept_after: start.seq,
            streams: HashMap::new(),
        };
        let has_only_default = journal.manifest.is_all_in(StreamScope::DEFAULT);
        for number in journal.segment_numbers()? {
            if has_only_default {
                let default = usage.streams.entry(StreamId::DEFAULT).or_default();
                default.bytes += journal.size_of(number)?.saturating_sub(SegmentHeader::LEN);
                default.first_stored = Some(start.records + 1);
                continue;
            }
            match summary_of(journal, number, end) {
                Ok(summary) => usage.add(&summary),
                Err(error) if matches!(error.code(), ErrorCode::Damaged | ErrorCode::Trimmed) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(usage)
    }

    fn add(&mut self, summary: &SegmentSummary) {
        for (&stream, row) in &summary.streams {
            let usage = self.streams.entry(stream).or_default();
            usage.bytes += row.bytes;
            usage.expired_through = usage.expired_through.max(row.expired_through);
            if row.bytes > 0 {
                usage.first_stored.get_or_insert(row.first);
            }
        }
    }

    /// Fills in a row's `first_seq` and `bytes`.
    pub fn describe(&self, row: &mut StreamDescription) {
        let usage = self.streams.get(&row.id).copied().unwrap_or_default();
        let mut first = row.trimmed_through.0.max(usage.expired_through) + 1;
        if row.created.0 < self.kept_after {
            first = first.max(usage.first_stored.unwrap_or(row.last_seq.0 + 1));
        }
        row.first_seq = StreamSeq(first);
        row.bytes = usage.bytes;
    }
}

fn summary_of(journal: &ReadOnlyJournal, number: u64, end: u64) -> Result<SegmentSummary> {
    let header = journal.header_of(number)?;
    match SegmentSummary::read(journal.disk(), &header) {
        Some(stored) => Ok(stored),
        None => summarize(journal, &header, end),
    }
}

/// Reads a segment, up to the entry `end` at most.
pub fn summarize(
    journal: &ReadOnlyJournal,
    header: &SegmentHeader,
    end: u64,
) -> Result<SegmentSummary> {
    let mut through = end;
    if header.last_number < journal.manifest.last_segment {
        through = end.min(journal.start_of(header.last_number + 1)?.seq);
    }
    let mut summary = SegmentSummary::empty(header);
    let mut cursor = journal.cursor_at_segment(header.number)?.without_payloads();
    summary.add_through(&mut cursor, through)?;
    Ok(summary)
}
