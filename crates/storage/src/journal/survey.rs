//! Reading every byte of a journal that may be damaged, and going on after each flaw.

use embarcadero_protocol::{Error, ErrorCode, Result, Words};

use super::format::{FrameHeader, words};
use super::segment::{Reach, Segment, Unread};
use super::{Journal, Point, SegmentHeader};

/// What a survey comes across, in the order of the log.
pub enum Finding<'a> {
    /// A segment begins, here if that is known.
    Segment(u64, Option<Point>),
    /// An entry, where the log is after it, and its payload unless that is damaged.
    Entry(&'a Words, Point, Option<&'a [u8]>),
    /// Something is wrong with the current segment.
    Flaw(Error),
    /// The entries between these points cannot be read. They belong in the current segment.
    Lost(Point, Point),
    /// The last segment ends with this many bytes of a write that was never vouched for, or with only zeros.
    Torn(u64),
}

struct Survey<'a, F> {
    journal: &'a Journal,
    vouched: u64,
    /// Unknown at the start of a journal that retention has shortened.
    point: Option<Point>,
    visit: F,
}

impl Journal {
    /// Shows `visit` all that the journal holds, and returns its end. Entries up to `vouched` have
    /// been on disk. `landmarks` are the starts of some segments, in case their headers are gone.
    pub fn survey(
        &self,
        vouched: u64,
        landmarks: &[(u64, Point)],
        visit: impl FnMut(Finding) -> Result<()>,
    ) -> Result<Point> {
        let point = (self.manifest.first == 1).then(Point::default);
        let mut survey = Survey {
            journal: self,
            vouched,
            point,
            visit,
        };
        for number in self.manifest.first..=self.manifest.last {
            let (segment, flaw) = match self.segment(number) {
                Ok(segment) => (Some(segment), None),
                Err(error) if error.code() == ErrorCode::Trimmed => {
                    survey.point = None;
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
            let fits = start.map_or(Ok(true), |start| survey.reach(start))?;
            (survey.visit)(Finding::Segment(number, survey.point))?;
            let misfit = segment
                .as_ref()
                .filter(|_| !fits)
                .map(|it| it.damage(0, "it does not follow the segment before it"));
            flaw.or(misfit)
                .map_or(Ok(()), |flaw| (survey.visit)(Finding::Flaw(flaw)))?;
            segment.map_or(Ok(()), |segment| survey.frames(segment))?;
        }
        Ok(survey.point.unwrap_or_default())
    }

    /// A segment whose header is no use. Its marker is in any frame that says where it lies.
    fn headless(&self, number: u64) -> Result<Option<Segment>> {
        let Some(mut segment) = Segment::unchecked(self.disk(), self.manifest.log, number)? else {
            return Ok(None);
        };
        // An intact header means that the file is somebody else's.
        if SegmentHeader::decode(segment.read(0, SegmentHeader::LEN, 0)?).is_some() {
            return Ok(None);
        }
        for offset in SegmentHeader::LEN..segment.size()?.saturating_sub(FrameHeader::LEN as u64) {
            let bytes = segment.read(offset, FrameHeader::LEN as u64, 1 << 20)?;
            let [marker, its_offset] = words(bytes);
            if its_offset == offset && FrameHeader::decode(bytes, marker, offset).is_some() {
                segment.header.marker = marker;
                return Ok(Some(segment));
            }
        }
        Ok(None)
    }
}

impl<F: FnMut(Finding) -> Result<()>> Survey<'_, F> {
    /// Moves on to a point, unless that lies behind.
    fn reach(&mut self, next: Point) -> Result<bool> {
        match self.point {
            Some(point) if point.seq < next.seq && point.records <= next.records => {
                (self.visit)(Finding::Lost(point, next))?
            }
            Some(point) if point != next => return Ok(false),
            _ => {}
        }
        self.point = Some(next);
        Ok(true)
    }

    fn frames(&mut self, mut segment: Segment) -> Result<()> {
        let (size, is_last) = (
            segment.size()?,
            segment.header.number == self.journal.manifest.last,
        );
        let mut offset = SegmentHeader::LEN;
        while offset < size {
            let start = self.point.unwrap_or_default();
            let may_be_torn = is_last && start.seq >= self.vouched && self.point.is_some();
            let loaded = match may_be_torn {
                true => segment.load_whole(offset, start).map(|(frame, _)| frame),
                false => segment.load(offset, start, Reach::Onward),
            };
            offset = match loaded {
                Ok(frame) => self.entries(&segment, &frame).map(|()| frame.end())?,
                Err(error) if error.code() != ErrorCode::Damaged => return Err(error),
                Err(_) if may_be_torn && segment.vouched_beyond(offset, start)? <= start.seq => {
                    return (self.visit)(Finding::Torn(segment.written_from(offset)?));
                }
                Err(flaw) => (self.visit)(Finding::Flaw(flaw))
                    .and_then(|()| self.pass_over(&mut segment, offset, size))?,
            };
        }
        Ok(())
    }

    fn entries(&mut self, segment: &Segment, frame: &FrameHeader) -> Result<()> {
        let (mut unread, mut point) = (Unread::of(frame), frame.start);
        while let Some(stored) = segment.take(&mut unread) {
            point.pass(&stored.words);
            let checked = segment.check(&stored, point.seq);
            let payload = checked.is_ok().then(|| segment.payload(&stored));
            checked.or_else(|flaw| (self.visit)(Finding::Flaw(flaw)))?;
            (self.visit)(Finding::Entry(&stored.words, point, payload))?;
        }
        self.point = Some(point);
        Ok(())
    }

    /// The offset of the next frame that can follow, once the one at `offset` has not.
    fn pass_over(&mut self, segment: &mut Segment, offset: u64, size: u64) -> Result<u64> {
        let mut from = offset;
        while let Some(frame) = segment.find(from..size)? {
            let is_tried = frame.offset == offset && self.point == Some(frame.start);
            if !is_tried && self.reach(frame.start)? {
                return Ok(frame.offset);
            }
            from = frame.offset + 1;
        }
        Ok(size)
    }
}
