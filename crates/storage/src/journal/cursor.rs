//! Reading the journal in order, from any place in it. It is safe beside the server that writes it.

use std::sync::Arc;

use embarcadero_protocol::{Entry, EntryWords, Error, ErrorCode, LogTime, Result};
use nix::libc::{EINVAL, EROFS};

use super::segment_reader::{FrameEntry, ReadExtent, SegmentReader, UnreadEntries};
use super::{Disk, LogPosition, Manifest, SegmentHeader, damaged, segment_name, trimmed};

/// Where a frame lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameLocation {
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
        while let Some(next) = disk.find(&segment_name(manifest.last_segment + 1))?
            && next.size().is_ok_and(|size| size > SegmentHeader::LEN)
        {
            manifest.last_segment += 1;
        }
        Ok((manifest.last_segment > 0).then(|| Self {
            disk: disk.clone(),
            manifest,
        }))
    }

    /// Its directory.
    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// A journal that is taken to hold this, whatever its directory says.
    pub fn with_manifest(disk: &Arc<dyn Disk>, manifest: Manifest) -> Self {
        Self {
            disk: disk.clone(),
            manifest,
        }
    }

    /// An error unless every segment's file is there.
    pub fn require_segments(&self) -> Result<()> {
        let found = Manifest::segments_in(&*self.disk)?;
        let mut wanted = self.manifest.first_segment..=self.manifest.last_segment;
        wanted
            .find(|it| found.binary_search(it).is_err())
            .map_or(Ok(()), |it| Err(self.missing_segment_error(it)))
    }

    pub(super) fn open_segment(&self, number: u64) -> Result<SegmentReader> {
        SegmentReader::open(&*self.disk, self.manifest.log_id, number)?
            .ok_or_else(|| self.missing_segment_error(number))
    }

    /// Why a segment is not there.
    pub fn missing_segment_error(&self, number: u64) -> Error {
        match Manifest::read(&*self.disk) {
            Ok(Some(manifest)) if manifest.first_segment > number => trimmed(),
            _ => damaged(format!(
                "{:?} is missing",
                self.disk.path(&segment_name(number))
            )),
        }
    }

    /// Where a segment begins.
    pub fn start_of(&self, number: u64) -> Result<LogPosition> {
        Ok(self.open_segment(number)?.header.start)
    }

    /// What tells a segment from any other that has had its number.
    pub fn marker_of(&self, number: u64) -> Result<u64> {
        Ok(self.open_segment(number)?.header.marker)
    }

    /// A segment's bytes on disk, whatever state it is in.
    pub fn size_of(&self, number: u64) -> Result<u64> {
        SegmentReader::open_unchecked(&*self.disk, self.manifest.log_id, number)?
            .map_or(Ok(0), |it| it.size())
    }

    /// Syncs the last segment without writing to it.
    pub fn sync_last_segment(&self) -> Result<()> {
        let segment = self.open_segment(self.manifest.last_segment)?;
        match segment.file.sync() {
            // A read-only medium has nothing to sync, and may report that with these errors.
            Err(error) if matches!(error.raw_os_error(), Some(EINVAL | EROFS)) => Ok(()),
            synced => synced.map_err(Error::file("sync", &segment.path)),
        }
    }

    /// A cursor at the start of a segment.
    pub fn cursor_at_segment(&self, number: u64) -> Result<JournalCursor> {
        let segment = self.open_segment(number)?;
        Ok(self.cursor((SegmentHeader::LEN, segment.header.start), segment))
    }

    /// A cursor at the start of the last frame whose start `is_early`, or else of the first that is
    /// kept. It reads a few blocks for each doubling of the journal's size.
    pub fn seek(&self, is_early: impl Fn(&LogPosition) -> bool) -> Result<JournalCursor> {
        let mut low = self.manifest.first_segment;
        let mut high = self.manifest.last_segment + 1;
        while high > low + 1 {
            let middle = low.midpoint(high);
            // A damaged segment is in the way only of those who must read it.
            match (middle..high).find_map(|it| Some((it, self.start_of(it).ok()?))) {
                Some((number, start)) if is_early(&start) => low = number,
                _ => high = middle,
            }
        }
        let mut segment = self.open_segment(low)?;
        Ok(self.cursor(segment.bisect(is_early)?, segment))
    }

    /// A cursor whose next entry is the one after `seq`, or a hole that includes that entry. If
    /// retention has removed the entry, the cursor is at the first entry that is kept.
    pub fn cursor_after(&self, seq: u64) -> Result<JournalCursor> {
        let mut cursor = self.seek(|start| start.seq <= seq)?;
        cursor.skip_to(seq)?;
        Ok(cursor)
    }

    fn cursor(
        &self,
        (next_frame, point): (u64, LogPosition),
        segment: SegmentReader,
    ) -> JournalCursor {
        let (frame, (unread, last)) = (next_frame, Default::default());
        JournalCursor {
            journal: self.clone(),
            segment,
            frame,
            next_frame,
            extent: ReadExtent::FrameAndAhead,
            unread,
            last,
            position: point,
        }
    }
}

/// A place in the journal. Its user knows how far the journal is durable, and reads no further.
pub struct JournalCursor {
    journal: Journal,
    segment: SegmentReader,
    /// The offsets of the frame that is loaded, and of the next.
    frame: u64,
    next_frame: u64,
    extent: ReadExtent,
    unread: UnreadEntries,
    last: FrameEntry,
    position: LogPosition,
}

impl JournalCursor {
    /// Where it is.
    #[inline]
    pub fn position(&self) -> LogPosition {
        self.position
    }

    /// Where the last entry's frame lies.
    #[inline]
    pub fn frame_location(&self) -> FrameLocation {
        FrameLocation {
            segment: self.segment.header.number,
            offset: self.frame,
        }
    }

    /// From now on it reads only entries, and has no payloads to give.
    pub fn without_payloads(self) -> Self {
        Self {
            extent: ReadExtent::EntriesOnly,
            ..self
        }
    }

    /// Goes on from a frame, unless it is there already. After an error it is of no more use.
    pub fn jump(&mut self, spot: FrameLocation) -> Result<()> {
        let FrameLocation { segment, offset } = spot;
        if segment == self.segment.header.number && (self.frame..=self.next_frame).contains(&offset)
        {
            return Ok(());
        }
        if segment != self.segment.header.number {
            let mut next = self.journal.open_segment(segment)?;
            next.reuse_buffer_of(&mut self.segment);
            self.segment = next;
        }
        let frame = self
            .segment
            .header_at(offset)?
            .ok_or_else(|| self.segment.damage_at(offset, "no frame lies here"))?;
        self.frame = offset;
        self.next_frame = offset;
        self.position = frame.start;
        self.unread = UnreadEntries::default();
        self.extent = ReadExtent::FrameOnly;
        Ok(())
    }

    /// The next entry, which must exist.
    #[inline]
    pub fn advance(&mut self) -> Result<(Entry, LogTime)> {
        loop {
            if let Some(stored) = self.segment.next_entry(&mut self.unread) {
                self.last = stored;
                self.position.advance(&stored.words);
                return Entry::decode(stored.words).ok_or_else(|| self.unknown_entry_error());
            }
            self.load_next_frame()?;
        }
    }

    /// Passes the entries up to `seq`, which must exist. It stops before a hole that reaches beyond.
    pub fn skip_to(&mut self, seq: u64) -> Result<()> {
        while self.position.seq < seq {
            match self.segment.next_entry(&mut self.unread.clone()) {
                Some(next) if self.position.seq + Entry::extent(&next.words).0 > seq => break,
                Some(_) => drop(self.advance()?),
                None => self.load_next_frame()?,
            }
        }
        Ok(())
    }

    /// The last entry, as it is stored.
    pub fn words(&self) -> &EntryWords {
        &self.last.words
    }

    /// Checks the last entry's payload, and returns it.
    #[inline]
    pub fn checked_payload(&self) -> Result<&[u8]> {
        self.segment
            .check_payload(&self.last, self.position.seq)
            .map(|()| self.payload())
    }

    /// That payload again.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.segment.payload(&self.last)
    }

    #[cold]
    fn unknown_entry_error(&self) -> Error {
        Error::file("understand", &self.segment.path)(format!(
            "entry {} is of no known kind",
            self.position.seq
        ))
        .with_help("use a later release")
    }

    #[inline(never)]
    fn load_next_frame(&mut self) -> Result<()> {
        let loaded = self
            .segment
            .load_frame(self.next_frame, self.position, self.extent)
            .or_else(|_| {
                self.segment.clear_buffer();
                self.segment
                    .load_frame(self.next_frame, self.position, self.extent)
            });
        match loaded {
            Ok(frame) => {
                self.unread = UnreadEntries::of(&frame);
                self.frame = frame.offset;
                self.next_frame = frame.end();
                if self.extent == ReadExtent::FrameOnly {
                    self.extent = ReadExtent::FrameAndAhead;
                }
            }
            Err(flaw) => {
                let number = self.segment.header.number;
                let is_at_end = self.next_frame >= self.segment.size()?;
                match self.journal.open_segment(number + 1) {
                    Ok(next) if next.header.start == self.position => {
                        self.segment = next;
                        self.frame = SegmentHeader::LEN;
                        self.next_frame = SegmentHeader::LEN;
                    }
                    Err(error)
                        if is_at_end
                            && (number < self.journal.manifest.last_segment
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
