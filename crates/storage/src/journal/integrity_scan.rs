//! Reading every byte of a journal that may be damaged, and going on after each flaw.

use embarcadero_protocol::{EntryWords, Error, ErrorCode, Result};

use super::segment_format::{FrameHeader, read_words};
use super::segment_reader::{ReadExtent, SegmentReader, UnreadEntries};
use super::{Journal, LogPosition, SegmentHeader};

/// What a survey comes across, in the order of the log.
pub enum IntegrityEvent<'a> {
    /// A segment begins, here if that is known.
    SegmentStart(u64, Option<LogPosition>),
    /// An entry, where the log is after it, and its payload unless that is damaged.
    Entry(&'a EntryWords, LogPosition, Option<&'a [u8]>),
    /// Something is wrong with the current segment.
    Damage(Error),
    /// The entries between these points cannot be read. They belong in the current segment.
    LostEntries(LogPosition, LogPosition),
    /// The last segment ends with this many bytes of a write that was never vouched for, or with only zeros.
    TornTail(u64),
}

struct IntegrityScan<'a, F> {
    journal: &'a Journal,
    known_synced: u64,
    /// Unknown at the start of a journal that retention has shortened.
    position: Option<LogPosition>,
    visit: F,
}

impl Journal {
    /// Shows `visit` all that the journal holds, and returns its end. Entries up to `vouched` have
    /// been on disk. `landmarks` are the starts of some segments, in case their headers are gone.
    pub fn survey(
        &self,
        vouched: u64,
        landmarks: &[(u64, LogPosition)],
        visit: impl FnMut(IntegrityEvent) -> Result<()>,
    ) -> Result<LogPosition> {
        let point = (self.manifest.first_segment == 1).then(LogPosition::default);
        let mut survey = IntegrityScan {
            journal: self,
            known_synced: vouched,
            position: point,
            visit,
        };
        for number in self.manifest.first_segment..=self.manifest.last_segment {
            let (segment, flaw) = match self.open_segment(number) {
                Ok(segment) => (Some(segment), None),
                Err(error) if error.code() == ErrorCode::Trimmed => {
                    survey.position = None;
                    continue;
                }
                Err(error) if error.code() == ErrorCode::Damaged => {
                    (self.headless(number)?, Some(error))
                }
                Err(error) => return Err(error),
            };
            let landmark = landmarks.iter().find(|it| it.0 == number).map(|it| it.1);
            let start = segment
                .as_ref()
                .filter(|_| flaw.is_none())
                .map(|it| it.header.start)
                .or(landmark);
            let fits = start.map_or(Ok(true), |start| survey.skip_to(start))?;
            (survey.visit)(IntegrityEvent::SegmentStart(number, survey.position))?;
            let misfit = segment
                .as_ref()
                .filter(|_| !fits)
                .map(|it| it.damage_at(0, "it does not follow the segment before it"));
            flaw.or(misfit)
                .map_or(Ok(()), |flaw| (survey.visit)(IntegrityEvent::Damage(flaw)))?;
            segment.map_or(Ok(()), |segment| survey.scan_frames(segment))?;
        }
        Ok(survey.position.unwrap_or_default())
    }

    /// A segment whose header is no use. Its marker is in any frame that says where it lies.
    fn headless(&self, number: u64) -> Result<Option<SegmentReader>> {
        let Some(mut segment) =
            SegmentReader::open_unchecked(self.disk(), self.manifest.log_id, number)?
        else {
            return Ok(None);
        };
        // An intact header means that the file is somebody else's.
        if SegmentHeader::decode(segment.read(0, SegmentHeader::LEN, 0)?).is_some() {
            return Ok(None);
        }
        for offset in SegmentHeader::LEN..segment.size()?.saturating_sub(FrameHeader::LEN as u64) {
            let bytes = segment.read(offset, FrameHeader::LEN as u64, 1 << 20)?;
            let [marker, its_offset] = read_words(bytes);
            if its_offset == offset && FrameHeader::decode(bytes, marker, offset).is_some() {
                segment.header.marker = marker;
                return Ok(Some(segment));
            }
        }
        Ok(None)
    }
}

impl<F: FnMut(IntegrityEvent) -> Result<()>> IntegrityScan<'_, F> {
    /// Moves on to a point, unless that lies behind.
    fn skip_to(&mut self, next: LogPosition) -> Result<bool> {
        match self.position {
            Some(point) if point.seq < next.seq && point.records <= next.records => {
                (self.visit)(IntegrityEvent::LostEntries(point, next))?
            }
            Some(point) if point != next => return Ok(false),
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
            let may_be_torn = is_last && start.seq >= self.known_synced && self.position.is_some();
            let loaded = if may_be_torn {
                segment
                    .load_checked_frame(offset, start)
                    .map(|(frame, _)| frame)
            } else {
                segment.load_frame(offset, start, ReadExtent::FrameAndAhead)
            };
            offset = match loaded {
                Ok(frame) => self.scan_entries(&segment, &frame).map(|()| frame.end())?,
                Err(error) if error.code() != ErrorCode::Damaged => return Err(error),
                Err(_)
                    if may_be_torn
                        && segment.synced_according_to_later_frames(offset, start)?
                            <= start.seq =>
                {
                    return (self.visit)(IntegrityEvent::TornTail(
                        segment.written_len_from(offset)?,
                    ));
                }
                Err(flaw) => (self.visit)(IntegrityEvent::Damage(flaw))
                    .and_then(|()| self.find_next_frame(&mut segment, offset, size))?,
            };
        }
        Ok(())
    }

    fn scan_entries(&mut self, segment: &SegmentReader, frame: &FrameHeader) -> Result<()> {
        let mut unread = UnreadEntries::of(frame);
        let mut point = frame.start;
        while let Some(stored) = segment.next_entry(&mut unread) {
            point.advance(&stored.words);
            let checked = segment.check_payload(&stored, point.seq);
            let payload = checked.is_ok().then(|| segment.payload(&stored));
            checked.or_else(|flaw| (self.visit)(IntegrityEvent::Damage(flaw)))?;
            (self.visit)(IntegrityEvent::Entry(&stored.words, point, payload))?;
        }
        self.position = Some(point);
        Ok(())
    }

    /// The offset of the next frame that can follow, once the one at `offset` has not.
    fn find_next_frame(
        &mut self,
        segment: &mut SegmentReader,
        offset: u64,
        size: u64,
    ) -> Result<u64> {
        let mut from = offset;
        while let Some(frame) = segment.find_frame(from..size)? {
            let is_tried = frame.offset == offset && self.position == Some(frame.start);
            if !is_tried && self.skip_to(frame.start)? {
                return Ok(frame.offset);
            }
            from = frame.offset + 1;
        }
        Ok(size)
    }
}
