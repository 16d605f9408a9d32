//! Reading the journal in order, from any place in it. It is safe beside the server that writes it.

use std::sync::Arc;

use embarcadero_protocol::{Entry, Error, ErrorCode, LogTime, Result, Words};

use super::segment::{Reach, Segment, Stored, Unread};
use super::{Disk, Manifest, Point, SegmentHeader, damaged, segment_name, trimmed};

/// Where a frame lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot {
    /// Its segment's number.
    pub segment: u64,
    /// Its offset there.
    pub offset: u64,
}

/// A journal as it was when it was opened.
#[derive(Clone)]
pub struct Journal {
    pub(super) disk: Arc<dyn Disk>,
    /// What it holds.
    pub manifest: Manifest,
}

impl Journal {
    /// `None` if the directory holds no journal.
    pub fn open(disk: &Arc<dyn Disk>) -> Result<Option<Self>> {
        let Some(mut manifest) = Manifest::read(&**disk)? else {
            return Ok(None);
        };
        // Frames follow the manifest, so only a copy of a live directory has any beyond it.
        while let Some(next) = disk.find(&segment_name(manifest.last + 1))?
            && next.size().is_ok_and(|size| size > SegmentHeader::LEN)
        {
            manifest.last += 1;
        }
        Ok((manifest.last > 0).then(|| Self {
            disk: disk.clone(),
            manifest,
        }))
    }

    /// Its directory.
    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// A journal that is taken to hold this, whatever its directory says.
    pub fn with(disk: &Arc<dyn Disk>, manifest: Manifest) -> Self {
        Self {
            disk: disk.clone(),
            manifest,
        }
    }

    /// An error unless every segment's file is there.
    pub fn require_segments(&self) -> Result<()> {
        let found = Manifest::segments_in(&*self.disk)?;
        let mut wanted = self.manifest.first..=self.manifest.last;
        wanted
            .find(|it| found.binary_search(it).is_err())
            .map_or(Ok(()), |it| Err(self.missing(it)))
    }

    pub(super) fn segment(&self, number: u64) -> Result<Segment> {
        Segment::open(&*self.disk, self.manifest.log, number)?.ok_or_else(|| self.missing(number))
    }

    /// Why a segment is not there.
    pub fn missing(&self, number: u64) -> Error {
        match Manifest::read(&*self.disk) {
            Ok(Some(manifest)) if manifest.first > number => trimmed(),
            _ => damaged(format!(
                "{:?} is missing",
                self.disk.path(&segment_name(number))
            )),
        }
    }

    /// Where a segment begins.
    pub fn start_of(&self, number: u64) -> Result<Point> {
        Ok(self.segment(number)?.header.start)
    }

    /// What tells a segment from any other that has had its number.
    pub fn marker_of(&self, number: u64) -> Result<u64> {
        Ok(self.segment(number)?.header.marker)
    }

    /// A segment's bytes on disk, whatever state it is in.
    pub fn size_of(&self, number: u64) -> Result<u64> {
        Segment::unchecked(&*self.disk, self.manifest.log, number)?.map_or(Ok(0), |it| it.size())
    }

    /// A cursor at the start of a segment.
    pub fn at_segment(&self, number: u64) -> Result<Cursor> {
        let segment = self.segment(number)?;
        Ok(self.cursor((SegmentHeader::LEN, segment.header.start), segment))
    }

    /// A cursor at the start of the last frame whose start `is_early`, or else of the first that is
    /// kept. It reads a few blocks for each doubling of the journal's size.
    pub fn seek(&self, is_early: impl Fn(&Point) -> bool) -> Result<Cursor> {
        let (mut low, mut high) = (self.manifest.first, self.manifest.last + 1);
        while high > low + 1 {
            let middle = low.midpoint(high);
            // A damaged segment is in the way only of those who must read it.
            match (middle..high).find_map(|it| Some((it, self.start_of(it).ok()?))) {
                Some((number, start)) if is_early(&start) => low = number,
                _ => high = middle,
            }
        }
        let mut segment = self.segment(low)?;
        Ok(self.cursor(segment.bisect(is_early)?, segment))
    }

    fn cursor(&self, (next_frame, point): (u64, Point), segment: Segment) -> Cursor {
        let (frame, (unread, last)) = (next_frame, Default::default());
        Cursor {
            journal: self.clone(),
            segment,
            frame,
            next_frame,
            reach: Reach::Onward,
            unread,
            last,
            point,
        }
    }
}

/// A place in the journal. Its user knows how far the journal is durable, and reads no further.
pub struct Cursor {
    journal: Journal,
    segment: Segment,
    /// The offsets of the frame that is loaded, and of the next.
    frame: u64,
    next_frame: u64,
    reach: Reach,
    unread: Unread,
    last: Stored,
    point: Point,
}

impl Cursor {
    /// Where it is.
    #[inline]
    pub fn point(&self) -> Point {
        self.point
    }

    /// Where the last entry's frame lies.
    #[inline]
    pub fn spot(&self) -> Spot {
        Spot {
            segment: self.segment.header.number,
            offset: self.frame,
        }
    }

    /// From now on it reads only entries, and has no payloads to give.
    pub fn skimming(self) -> Self {
        Self {
            reach: Reach::Entries,
            ..self
        }
    }

    /// Goes on from a frame, unless it is there already. After an error it is of no more use.
    pub fn jump(&mut self, spot: Spot) -> Result<()> {
        let Spot { segment, offset } = spot;
        if segment == self.segment.header.number && (self.frame..=self.next_frame).contains(&offset)
        {
            return Ok(());
        }
        if segment != self.segment.header.number {
            let mut next = self.journal.segment(segment)?;
            next.inherit(&mut self.segment);
            self.segment = next;
        }
        let frame = self
            .segment
            .header_at(offset)?
            .ok_or_else(|| self.segment.damage(offset, "no frame lies here"))?;
        (self.frame, self.next_frame, self.point) = (offset, offset, frame.start);
        (self.unread, self.reach) = (Unread::default(), Reach::Frame);
        Ok(())
    }

    /// The next entry, which must exist.
    #[inline]
    pub fn advance(&mut self) -> Result<(Entry, LogTime)> {
        loop {
            if let Some(stored) = self.segment.take(&mut self.unread) {
                self.last = stored;
                self.point.pass(&stored.words);
                return Entry::decode(stored.words).ok_or_else(|| self.not_understood());
            }
            self.load()?;
        }
    }

    /// Passes the entries up to `seq`, which must exist. It stops before a hole that reaches beyond.
    pub fn skip_to(&mut self, seq: u64) -> Result<()> {
        while self.point.seq < seq {
            match self.segment.take(&mut self.unread.clone()) {
                Some(next) if self.point.seq + Entry::extent(&next.words).0 > seq => break,
                Some(_) => drop(self.advance()?),
                None => self.load()?,
            }
        }
        Ok(())
    }

    /// The last entry, as it is stored.
    pub fn words(&self) -> &Words {
        &self.last.words
    }

    /// Checks the last entry's payload, and returns it.
    #[inline]
    pub fn checked_payload(&self) -> Result<&[u8]> {
        self.segment
            .check(&self.last, self.point.seq)
            .map(|()| self.payload())
    }

    /// That payload again.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.segment.payload(&self.last)
    }

    #[cold]
    fn not_understood(&self) -> Error {
        Error::file("understand", &self.segment.path)(format!(
            "entry {} is of no known kind",
            self.point.seq
        ))
        .with_help("use a later release")
    }

    #[inline(never)]
    fn load(&mut self) -> Result<()> {
        let loaded = self
            .segment
            .load(self.next_frame, self.point, self.reach)
            .or_else(|_| {
                self.segment.refresh();
                self.segment.load(self.next_frame, self.point, self.reach)
            });
        match loaded {
            Ok(frame) => {
                (self.unread, self.frame, self.next_frame) =
                    (Unread::of(&frame), frame.offset, frame.end());
                if self.reach == Reach::Frame {
                    self.reach = Reach::Onward;
                }
            }
            Err(flaw) => {
                let (number, is_at_end) = (
                    self.segment.header.number,
                    self.next_frame >= self.segment.size()?,
                );
                match self.journal.segment(number + 1) {
                    Ok(next) if next.header.start == self.point => {
                        (self.segment, self.frame, self.next_frame) =
                            (next, SegmentHeader::LEN, SegmentHeader::LEN);
                    }
                    Err(error)
                        if is_at_end
                            && (number < self.journal.manifest.last
                                || error.code() != ErrorCode::Damaged) =>
                    {
                        return Err(error);
                    }
                    _ => return Err(flaw),
                }
            }
        }
        Ok(())
    }
}
