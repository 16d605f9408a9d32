//! Finds and reads the groups of frames that end with a *mark*.
//!
//! A mark is a frame without entries, whose payload the journal does not interpret. A cluster's
//! member stores each Raft entry as the entry's frames and then a mark. Every other reader passes
//! over marks. No marked group spans two segments, and a cleaned segment has no marks.

use embarcadero_protocol::{EntryWords, Result};

use super::segment_reader::{FrameReadExtent, SegmentReader, UnreadFrameEntries};
use super::{LogPosition, ReadOnlyJournal, SegmentFrameHeader, SegmentFrameLocation};

/// Reads marked groups in order. Between two calls it is at the start of a group.
pub struct MarkedWriteGroupCursor {
    journal: ReadOnlyJournal,
    segment: SegmentReader,
    offset: u64,
    position: LogPosition,
}

impl ReadOnlyJournal {
    /// A cursor after the last mark that `is_early`, or else at the start of `first_segment`. From
    /// that segment on, every group must end with a mark.
    pub fn seek_mark(
        &self,
        first_segment: u64,
        is_early: impl Fn(&[u8]) -> bool,
    ) -> Result<MarkedWriteGroupCursor> {
        let mut low = first_segment.max(self.manifest.first_whole_segment());
        let mut high = self.manifest.last_segment + 1;
        while high > low + 1 {
            let middle = low.midpoint(high);
            let mut segment = self.open_segment(middle)?;
            let offset = segment.first_frame().offset;
            match next_intact_mark(&mut segment, offset)? {
                Some((_, mark)) if is_early(&mark) => low = middle,
                _ => high = middle,
            }
        }

        let segment = self.open_segment(low)?;
        let mut high = segment.size()?;
        let mut cursor = MarkedWriteGroupCursor {
            journal: self.clone(),
            offset: segment.first_frame().offset,
            position: segment.header.start,
            segment,
        };
        while high > cursor.offset {
            let middle = cursor.offset.midpoint(high);
            let found = match cursor.segment.find_frame(middle..high)? {
                Some(frame) => next_intact_mark(&mut cursor.segment, frame.offset)?,
                None => None,
            };
            match found {
                Some((frame, mark)) if is_early(&mark) => {
                    cursor.offset = frame.end();
                    cursor.position = frame.start;
                }
                _ => high = middle,
            }
        }
        // The buffer may hold the start of a write that was still in progress.
        cursor.segment.clear_buffer();
        cursor.leave_finished_segment()?;
        Ok(cursor)
    }

    /// Checks every checksum of a segment's frames before `end`, or of all its frames.
    pub fn check_segment(&self, number: u64, end: Option<u64>) -> Result<()> {
        let mut segment = self.open_segment(number)?;
        let mut frame = segment.first_frame();
        let end_offset = match end {
            Some(offset) => offset,
            None => segment.size()?,
        };
        while frame.offset < end_offset {
            let checked = segment.load_checked_frame(frame.offset, frame.position)?;
            frame.offset = checked.header.end();
            frame.position = checked.end;
        }
        if end.is_none() && self.start_of(segment.header.last_number + 1)? != frame.position {
            return Err(segment.damage_at(frame.offset, "the file ends before the next begins"));
        }
        Ok(())
    }
}

/// Follows the frames from `offset` to the first mark. Returns `None` if they end or break first.
fn next_intact_mark(
    segment: &mut SegmentReader,
    mut offset: u64,
) -> Result<Option<(SegmentFrameHeader, Vec<u8>)>> {
    while let Some(frame) = segment.header_at(offset)? {
        if frame.is_mark() {
            let loaded = segment.load_frame(offset, frame.start, FrameReadExtent::FrameOnly);
            return Ok(loaded
                .ok()
                .map(|_| (frame, segment.bytes(frame.payload_range()).to_vec())));
        }
        offset = frame.end();
    }
    Ok(None)
}

impl MarkedWriteGroupCursor {
    /// Where the next group begins.
    pub fn location(&self) -> SegmentFrameLocation {
        SegmentFrameLocation {
            segment: self.segment.header.number,
            offset: self.offset,
        }
    }

    /// The position before the next group.
    pub fn position(&self) -> LogPosition {
        self.position
    }

    /// Checks the next group, calls `each` with its entries and their payloads, and returns its
    /// mark. Returns `None`, and stays, if the frames reach `end` without a mark.
    pub fn next_group(
        &mut self,
        end: Option<SegmentFrameLocation>,
        mut each: impl FnMut(&EntryWords, &[u8]),
    ) -> Result<Option<Vec<u8>>> {
        let segment = self.segment.header.number;
        let mut offset = self.offset;
        let mut position = self.position;
        while end.is_none_or(|end| SegmentFrameLocation { segment, offset } < end) {
            let frame = self.segment.load_checked_frame(offset, position)?;
            offset = frame.header.end();
            position = frame.end;
            if frame.header.is_mark() {
                let mark = self.segment.bytes(frame.header.payload_range()).to_vec();
                self.offset = offset;
                self.position = position;
                self.leave_finished_segment()?;
                return Ok(Some(mark));
            }
            let mut unread = UnreadFrameEntries::of(&frame.header);
            while let Some(entry) = self.segment.next_entry(&mut unread) {
                each(&entry.words, self.segment.payload(&entry));
            }
        }
        Ok(None)
    }

    /// Moves to the next segment, if there is one and this segment has no more frames.
    fn leave_finished_segment(&mut self) -> Result<()> {
        let number = self.segment.header.number;
        if number < self.journal.manifest.last_segment && self.offset >= self.segment.size()? {
            self.segment = self.journal.open_segment(number + 1)?;
            self.offset = self.segment.first_frame().offset;
        }
        Ok(())
    }
}
