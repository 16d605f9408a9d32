//! Reads every byte of a journal that may be damaged, and continues after each damaged part.
//! `verify` and `repair` are both built on this scan.

use std::collections::BTreeMap;

use embarcadero_protocol::{EntryWords, Error, ErrorCode, Result};

use super::segment_format::{SegmentFrameHeader, read_words};
use super::segment_reader::{FrameReadExtent, SegmentReader, UnreadFrameEntries};
use super::{LogPosition, ReadOnlyJournal, SegmentHeader};

/// One thing that a scan finds. Events come in the order of the log.
pub enum IntegrityScanFinding<'a> {
    /// A segment begins, at the position `start` if that is known.
    SegmentStart {
        number: u64,
        /// The number before the next segment's.
        last_number: u64,
        is_cleaned: bool,
        start: Option<LogPosition>,
    },
    Entry {
        words: &'a EntryWords,
        /// The position after the entry.
        end: LogPosition,
        /// `None` if the payload is damaged.
        payload: Option<&'a [u8]>,
    },
    /// Something is wrong with the current segment.
    Damage(Error),
    /// The entries between these positions cannot be read. They belong in the current segment.
    LostEntries { from: LogPosition, to: LogPosition },
    /// The last segment ends with a write that is not known to have been synced. `bytes` leaves out
    /// trailing zeros, so it is zero if the segment ends only with padding.
    TornTail { bytes: u64 },
}

/// What other files say about a journal, which a scan relies on where the segments are damaged.
pub struct IntegrityScanHints {
    /// The last entry that is known to have been on disk.
    pub known_synced: u64,
    /// The starts of some segments, by number, in case their headers are lost.
    pub segment_starts: BTreeMap<u64, LogPosition>,
}

/// Calls `visit` with everything that the journal holds, and returns the position at its end.
pub fn scan(
    journal: &ReadOnlyJournal,
    hints: &IntegrityScanHints,
    visit: impl FnMut(IntegrityScanFinding) -> Result<()>,
) -> Result<LogPosition> {
    let mut scan = IntegrityScan {
        journal,
        hints,
        position: None,
        visit,
    };
    let mut number = journal.manifest.first_segment;
    if number == 1 {
        scan.position = Some(LogPosition::default());
    }
    while number <= journal.manifest.last_segment {
        number = scan.scan_segment(number)? + 1;
    }
    Ok(scan.position.unwrap_or_default())
}

struct IntegrityScan<'a, Visit> {
    journal: &'a ReadOnlyJournal,
    hints: &'a IntegrityScanHints,
    /// Unknown at the start of a journal that retention has trimmed.
    position: Option<LogPosition>,
    visit: Visit,
}

impl<Visit: FnMut(IntegrityScanFinding) -> Result<()>> IntegrityScan<'_, Visit> {
    /// Returns the number before the next segment's.
    fn scan_segment(&mut self, number: u64) -> Result<u64> {
        match self.journal.open_segment(number) {
            Ok(segment) => {
                let last_number = segment.header.last_number;
                let follows = self.skip_to(segment.header.start)?;
                self.report_segment_start(number, last_number, segment.header.is_cleaned())?;
                if !follows {
                    let damage = segment.damage_at(0, "it does not follow the segment before it");
                    (self.visit)(IntegrityScanFinding::Damage(damage))?;
                }
                self.scan_frames(segment)?;
                Ok(last_number)
            }
            Err(damage) if damage.code() == ErrorCode::Damaged => {
                let last_number = self.journal.number_after(number)? - 1;
                let segment = open_without_header(self.journal, number)?;
                if let Some(&start) = self.hints.segment_starts.get(&number) {
                    self.skip_to(start)?;
                }
                let is_cleaned = number < self.journal.manifest.cleaned_before;
                self.report_segment_start(number, last_number, is_cleaned)?;
                (self.visit)(IntegrityScanFinding::Damage(damage))?;
                if let Some(segment) = segment {
                    self.scan_frames(segment)?;
                }
                Ok(last_number)
            }
            // A running server has removed the segment since the manifest was read.
            Err(error) if error.code() == ErrorCode::Trimmed => {
                self.position = None;
                Ok(self.journal.number_after(number)? - 1)
            }
            Err(error) => Err(error),
        }
    }

    fn report_segment_start(
        &mut self,
        number: u64,
        last_number: u64,
        is_cleaned: bool,
    ) -> Result<()> {
        (self.visit)(IntegrityScanFinding::SegmentStart {
            number,
            last_number,
            is_cleaned,
            start: self.position,
        })
    }

    /// Moves to `next`, and reports any entries in between as lost. Returns false, and stays, if
    /// `next` cannot follow the current position.
    fn skip_to(&mut self, next: LogPosition) -> Result<bool> {
        match self.position {
            Some(from) if from.seq < next.seq && from.records <= next.records => {
                (self.visit)(IntegrityScanFinding::LostEntries { from, to: next })?;
            }
            Some(position) if position != next => return Ok(false),
            _ => {}
        }
        self.position = Some(next);
        Ok(true)
    }

    fn scan_frames(&mut self, mut segment: SegmentReader) -> Result<()> {
        let size = segment.size()?;
        let is_last = segment.header.number == self.journal.manifest.last_segment;
        let mut offset = SegmentHeader::LEN;
        while offset < size {
            let start = self.position.unwrap_or_default();
            let may_be_torn =
                is_last && self.position.is_some() && start.seq >= self.hints.known_synced;
            // A torn write can also be torn in a payload, and must not be reported as damage.
            let loaded = if may_be_torn {
                segment
                    .load_checked_frame(offset, start)
                    .map(|frame| frame.header)
            } else {
                segment.load_frame(offset, start, FrameReadExtent::FrameAndAhead)
            };
            let damage = match loaded {
                Ok(frame) => {
                    self.scan_entries(&segment, &frame)?;
                    offset = frame.end();
                    continue;
                }
                Err(error) if error.code() == ErrorCode::Damaged => error,
                Err(error) => return Err(error),
            };
            if may_be_torn && segment.synced_according_to_later_frames(offset, start)? <= start.seq
            {
                let bytes = segment.written_len_from(offset)?;
                return (self.visit)(IntegrityScanFinding::TornTail { bytes });
            }
            (self.visit)(IntegrityScanFinding::Damage(damage))?;
            offset = self.find_next_frame(&mut segment, offset, size)?;
        }
        Ok(())
    }

    fn scan_entries(&mut self, segment: &SegmentReader, frame: &SegmentFrameHeader) -> Result<()> {
        let mut unread = UnreadFrameEntries::of(frame);
        let mut end = frame.start;
        while let Some(entry) = segment.next_entry(&mut unread) {
            end.advance(&entry.words);
            let payload = match segment.check_payload(&entry, end.seq) {
                Ok(()) => Some(segment.payload(&entry)),
                Err(damage) => {
                    (self.visit)(IntegrityScanFinding::Damage(damage))?;
                    None
                }
            };
            let words = &entry.words;
            (self.visit)(IntegrityScanFinding::Entry {
                words,
                end,
                payload,
            })?;
        }
        self.position = Some(end);
        Ok(())
    }

    /// After the frame at `failed_offset` could not be loaded: the offset of the next frame that
    /// can follow the current position, or `size` if there is none.
    fn find_next_frame(
        &mut self,
        segment: &mut SegmentReader,
        failed_offset: u64,
        size: u64,
    ) -> Result<u64> {
        let mut from = failed_offset;
        while let Some(frame) = segment.find_frame(from..size)? {
            // The failed frame gets another try if it failed only because of its position.
            let has_failed = frame.offset == failed_offset && self.position == Some(frame.start);
            if !has_failed && self.skip_to(frame.start)? {
                return Ok(frame.offset);
            }
            from = frame.offset + 1;
        }
        Ok(size)
    }
}

/// Opens a segment whose header is damaged. The segment's marker is recovered from the first intact
/// frame header, which can be recognised because it contains its own offset.
fn open_without_header(journal: &ReadOnlyJournal, number: u64) -> Result<Option<SegmentReader>> {
    let log_id = journal.manifest.log_id;
    let Some(mut segment) = SegmentReader::open_unchecked(journal.disk(), log_id, number)? else {
        return Ok(None);
    };
    // An intact header means that the file is another log's, or another segment.
    if SegmentHeader::decode(segment.read(0, SegmentHeader::LEN, 0)?).is_some() {
        return Ok(None);
    }
    for offset in SegmentHeader::LEN
        ..segment
            .size()?
            .saturating_sub(SegmentFrameHeader::LEN as u64)
    {
        let bytes = segment.read(offset, SegmentFrameHeader::LEN as u64, 1 << 20)?;
        let [marker, stored_offset] = read_words(bytes);
        if stored_offset == offset && SegmentFrameHeader::decode(bytes, marker, offset).is_some() {
            segment.header.marker = marker;
            return Ok(Some(segment));
        }
    }
    Ok(None)
}
