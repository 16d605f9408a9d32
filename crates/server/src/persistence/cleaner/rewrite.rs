//! Reads one segment to see what it would lose, and writes the segment that replaces some.
//!
//! A replacement is written under a temporary name, and synced. It then takes the name of its first
//! input, in one step, and the other inputs are removed. After a crash at any point, the journal
//! has either all the inputs or the replacement, and [`remove_unfinished`] removes the rest.

use std::collections::{HashMap, VecDeque};

use embarcadero_protocol::{
    BatchHeader, Entry, EntryWords, LogTimestamp, PayloadRef, Result, StreamId,
};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::{
    Disk, JournalCatalog, JournalCursor, JournalManifest, LogPosition, MERGE_FILE, ReadOnlyJournal,
    SegmentHeader, SegmentRewriter, ignore_disk_full, segment_name, write_failed,
};
use embarcadero_storage::summary::{SegmentSummary, stored_bytes};

use super::BYTES_PER_STEP;
use super::plan::PlannedSegment;
use super::rules::{CleaningRules, EntryDecision, SegmentExpiry, SegmentScanState};

const ENTRY_BYTES: u64 = size_of::<EntryWords>() as u64;

/// Removes the files that a crash has left: those of an interrupted rewrite, and those of the
/// segments that retention has already taken out of the manifest.
pub fn remove_unfinished(journal: &ReadOnlyJournal) -> Result<()> {
    let disk = journal.disk();
    if journal.manifest.cleaned_before > 0 {
        journal.manifest.remove_leftovers(disk)?;
    }
    disk.discard(MERGE_FILE)?;
    let (expired, numbers): (Vec<_>, Vec<_>) = JournalManifest::segments_in(disk)?
        .into_iter()
        .partition(|&number| number < journal.manifest.first_segment);
    for number in expired {
        disk.discard(&segment_name(number))?;
    }
    SegmentSummary::remove_files(disk, |number| numbers.binary_search(&number).is_ok())
}

/// For each stream, the last entry among some segments that expires. Only that entry becomes an
/// [`Entry::Expired`].
pub type LastExpiredEntries = HashMap<StreamId, u64>;

fn stream_of(entry: &Entry) -> StreamId {
    match *entry {
        Entry::Committed { batch, .. } => batch.stream(),
        Entry::Expired { stream, .. } => stream,
        _ => unreachable!("only batches expire"),
    }
}

/// Finds what a rewrite would leave of one segment.
pub struct RewriteDryRun {
    pub segment: PlannedSegment,
    /// About the size that the segment would have.
    pub kept_bytes: u64,
    /// True if the rewrite is worth doing: it would remove records, names, or half of the bytes.
    pub is_worth_rewriting: bool,
    pub last_expired: LastExpiredEntries,
    cursor: JournalCursor,
    reading: SegmentScanState,
}

impl RewriteDryRun {
    pub fn begin(journal: &ReadOnlyJournal, segment: PlannedSegment) -> Result<Self> {
        Ok(Self {
            cursor: journal
                .cursor_at_segment(segment.header.number)?
                .without_payloads(),
            segment,
            kept_bytes: SegmentHeader::LEN,
            is_worth_rewriting: false,
            last_expired: LastExpiredEntries::new(),
            reading: SegmentScanState::new(segment.expiry),
        })
    }

    /// Reads some entries, and returns true once there are none left.
    pub fn step(&mut self, rules: &mut CleaningRules, table: &StreamTable) -> Result<bool> {
        let mut read = 0;
        while self.cursor.position().seq < self.segment.end.seq {
            if read >= BYTES_PER_STEP {
                return Ok(false);
            }
            let (entry, time) = self.cursor.advance()?;
            let bytes = stored_bytes(self.cursor.words());
            read += bytes;
            let decision =
                rules.decide((entry, time), &mut self.cursor, table, &mut self.reading)?;
            self.is_worth_rewriting |= !matches!(decision, EntryDecision::Keep)
                && match entry {
                    Entry::Committed { .. } | Entry::StreamChanged(_) => true,
                    Entry::Expired { stream, .. } => !table.exists(stream),
                    _ => false,
                };
            self.kept_bytes += match decision {
                EntryDecision::Keep => bytes,
                EntryDecision::DropPayload => ENTRY_BYTES,
                EntryDecision::KeepSome(payload) => ENTRY_BYTES + payload.len() as u64,
                EntryDecision::Expire => {
                    let seq = self.cursor.position().seq;
                    let earlier = self.last_expired.insert(stream_of(&entry), seq);
                    earlier.map_or(ENTRY_BYTES, |_| 0)
                }
                EntryDecision::Drop => 0,
            };
        }
        self.is_worth_rewriting |= !self.segment.header.is_cleaned()
            && self.segment.is_chosen
            && 2 * self.kept_bytes <= self.segment.size;
        Ok(true)
    }
}

/// Writes one segment in the place of some consecutive ones.
pub struct SegmentMerge {
    header: SegmentHeader,
    input_numbers: Vec<u64>,
    unread: VecDeque<PlannedSegment>,
    /// The state of the first unread input, once it has been opened.
    current: Option<(JournalCursor, SegmentScanState)>,
    last_expired: LastExpiredEntries,
    output: MergeOutput,
}

/// The replacement's file and summary.
struct MergeOutput {
    rewriter: SegmentRewriter,
    summary: SegmentSummary,
}

impl MergeOutput {
    fn push(&mut self, entry: Entry, time: LogTimestamp, payload: &[u8]) {
        let words = entry.encode(time);
        self.summary.add(&entry, &words);
        self.rewriter.push(words, Some(payload));
    }

    /// Adds one entry for all that have been dropped since the last push, up to `position`.
    fn fill_to(&mut self, position: LogPosition) {
        let end = self.summary.end;
        if position.seq > end.seq {
            let removed = Entry::Removed {
                entries: position.seq - end.seq,
                records: position.records - end.records,
            };
            self.push(removed, position.time, &[]);
        }
    }
}

impl SegmentMerge {
    pub fn begin(
        journal: &ReadOnlyJournal,
        inputs: Vec<PlannedSegment>,
        last_expired: LastExpiredEntries,
    ) -> Result<Self> {
        let (first, last) = (inputs[0].header, inputs[inputs.len() - 1].header);
        let header = SegmentHeader {
            last_number: last.last_number,
            generation: journal.manifest.last_generation + 1,
            ..SegmentHeader::new(first.log_id, first.number, first.start)?
        };
        // A file of this name may be a replaced segment, which a reader still has open.
        journal.disk().discard(MERGE_FILE)?;
        Ok(Self {
            header,
            input_numbers: inputs.iter().map(|it| it.header.number).collect(),
            unread: inputs.into(),
            current: None,
            last_expired,
            output: MergeOutput {
                rewriter: SegmentRewriter::begin(journal.disk(), MERGE_FILE, header)?,
                summary: SegmentSummary::empty(&header),
            },
        })
    }

    /// Copies some entries. Once there are none left, syncs the replacement and returns true.
    pub fn step(
        &mut self,
        journal: &ReadOnlyJournal,
        rules: &mut CleaningRules,
        table: &StreamTable,
    ) -> Result<bool> {
        let mut read = 0;
        while let Some(input) = self.unread.front().copied() {
            let (cursor, reading) = match &mut self.current {
                Some(current) => current,
                none => {
                    let cursor = journal.cursor_at_segment(input.header.number)?;
                    none.insert((
                        cursor.without_payloads(),
                        SegmentScanState::new(input.expiry),
                    ))
                }
            };
            while cursor.position().seq < input.end.seq {
                if read >= BYTES_PER_STEP {
                    return Ok(false);
                }
                let (before, frame) = (cursor.position(), cursor.frame_location());
                let (entry, time) = cursor.advance()?;
                read += stored_bytes(cursor.words());
                // Index rows point to whole frames, so a new frame ends only where an old one did.
                let is_new_frame = cursor.frame_location() != frame || before == input.header.start;
                if is_new_frame && self.output.rewriter.is_frame_full() {
                    self.output.fill_to(before);
                    self.output.rewriter.allow_frame_end(journal.disk())?;
                }
                let decision = rules.decide((entry, time), cursor, table, reading)?;
                let seq = cursor.position().seq;
                let is_last_expired = || {
                    self.last_expired
                        .get(&stream_of(&entry))
                        .is_none_or(|&last| last <= seq)
                };
                let (kept, payload) = match &decision {
                    EntryDecision::Keep => (without_atomic_flag(entry), cursor.load_payload()?),
                    EntryDecision::KeepSome(payload) => {
                        (with_sparse_payload(entry, payload), &payload[..])
                    }
                    EntryDecision::DropPayload => {
                        (without_payload(without_atomic_flag(entry), time), &[][..])
                    }
                    EntryDecision::Expire if is_last_expired() => (expired(entry), &[][..]),
                    EntryDecision::Expire | EntryDecision::Drop => continue,
                };
                self.output.fill_to(before);
                self.output.push(kept, time, payload);
            }
            self.current = None;
            self.unread.pop_front();
            if self.unread.is_empty() {
                self.output.fill_to(input.end);
            }
        }
        self.output.rewriter.finish(journal.disk())?;
        Ok(true)
    }

    /// Puts the replacement in place. The table had applied the entries up to `cleaned_through`.
    pub fn install(
        self,
        catalog: &JournalCatalog,
        disk: &dyn Disk,
        cleaned_through: u64,
    ) -> Result<PlannedSegment> {
        let MergeOutput {
            rewriter,
            mut summary,
        } = self.output;
        let size = rewriter.size();
        catalog.admit_cleaned(&self.header)?;
        let name = segment_name(self.header.number);
        disk.with_reserve(0, &mut || {
            disk.exchange(MERGE_FILE, &name)
                .map_err(write_failed(&disk.path(&name)))
        })?;
        disk.sync_names()?;
        // The order and the syncs leave no gap between leftovers, which readers rely on.
        for &number in self.input_numbers[1..].iter().rev() {
            disk.discard(&segment_name(number))?;
            disk.sync_names()?;
            SegmentSummary::remove_file(disk, number)?;
        }
        // This file, which is now the first input, has told readers of the leftovers.
        disk.discard(MERGE_FILE)?;
        summary.cleaned_through = cleaned_through;
        ignore_disk_full(summary.write(disk, self.header.number))?;
        Ok(PlannedSegment {
            header: self.header,
            end: summary.end,
            size,
            is_chosen: false,
            has_compacted_streams: false,
            expiry: SegmentExpiry::default(),
        })
    }

    /// Removes the replacement of a merge that has failed.
    pub fn remove_output(disk: &dyn Disk) -> Result<()> {
        disk.discard(MERGE_FILE)
    }
}

/// Makes a part of an atomic batch stand alone, since its other parts may go.
fn without_atomic_flag(entry: Entry) -> Entry {
    let Entry::Committed { batch, first } = entry else {
        return entry;
    };
    let flags = batch.flags() & !BatchHeader::ATOMIC;
    let batch = batch.with_contents(flags, batch.records(), batch.payload());
    Entry::Committed { batch, first }
}

fn with_sparse_payload(entry: Entry, payload: &[u8]) -> Entry {
    let Entry::Committed { batch, first } = entry else {
        unreachable!("only a batch has records");
    };
    let flags = (batch.flags() & !BatchHeader::CHECKED_FLAGS) | BatchHeader::SPARSE;
    let batch = batch.with_contents(flags, batch.records(), PayloadRef::of(payload));
    Entry::Committed { batch, first }
}

fn without_payload(entry: Entry, time: LogTimestamp) -> Entry {
    let mut words = entry.encode(time);
    Entry::clear_payload(&mut words);
    Entry::decode(words).expect("a void entry is valid").0
}

fn expired(entry: Entry) -> Entry {
    match entry {
        Entry::Committed { batch, first } => Entry::Expired {
            stream: batch.stream(),
            first,
            records: batch.records(),
        },
        already_expired => already_expired,
    }
}
