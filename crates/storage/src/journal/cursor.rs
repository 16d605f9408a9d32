//! Opens a journal, and reads its entries in order from any position. Reading is safe while a
//! server writes the journal.

use std::ops::Range;
use std::sync::Arc;

use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{Entry, EntryWords, Error, ErrorCode, LogTimestamp, Result};
use nix::libc::{EINVAL, EROFS};

use super::background_read::{BackgroundRead, BackgroundReadOptions};
use super::segment_list::SegmentAbsence;
use super::segment_reader::{
    FrameReadExtent, SegmentFrameEntry, SegmentFrameStart, SegmentReader, UnreadFrameEntries,
};
use super::{Disk, JournalManifest, LogPosition, SegmentHeader, segment_name, trimmed};

/// The segment and the file offset of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentFrameLocation {
    pub segment: u64,
    pub offset: u64,
}

/// A read-only handle on a journal, with the manifest as it was when the handle was made.
#[derive(Clone)]
pub struct ReadOnlyJournal {
    pub(super) disk: Arc<dyn Disk>,
    pub manifest: JournalManifest,
    /// The segments with these numbers have been merged, whether or not their files still exist.
    leftovers: Range<u64>,
}

impl ReadOnlyJournal {
    /// Returns `None` if the directory holds no journal.
    pub fn open(disk: &Arc<dyn Disk>) -> Result<Option<Self>> {
        let Some(mut manifest) = JournalManifest::read(&**disk)? else {
            return Ok(None);
        };
        // The manifest lists a segment before the segment gets frames. So only a copy that was made
        // of a running server's directory can have frames in a later segment.
        while let Some(next) = disk.find(&segment_name(manifest.last_segment + 1))?
            && next.size().is_ok_and(|size| size > SegmentHeader::LEN)
        {
            manifest.last_segment += 1;
        }
        if manifest.last_segment == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            leftovers: manifest.leftover_numbers(&**disk)?,
            ..Self::with_manifest(disk, manifest)
        }))
    }

    /// The journal's directory.
    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// A journal with this manifest, whatever the directory's manifest says.
    pub fn with_manifest(disk: &Arc<dyn Disk>, manifest: JournalManifest) -> Self {
        Self {
            disk: disk.clone(),
            manifest,
            leftovers: 0..0,
        }
    }

    pub(super) fn try_open_segment(&self, number: u64) -> Result<Option<SegmentReader>> {
        if self.leftovers.contains(&number) {
            return Ok(None);
        }
        SegmentReader::open(&*self.disk, self.manifest.log_id, number)
    }

    pub(super) fn open_segment(&self, number: u64) -> Result<SegmentReader> {
        self.try_open_segment(number)?
            .ok_or_else(|| self.missing_segment_error(number))
    }

    /// The position at which a segment begins.
    pub fn start_of(&self, number: u64) -> Result<LogPosition> {
        Ok(self.open_segment(number)?.header.start)
    }

    /// A segment's random marker, which tells it from any other segment that has had its number.
    pub fn marker_of(&self, number: u64) -> Result<u64> {
        Ok(self.open_segment(number)?.header.marker)
    }

    /// The size of a segment's file, even if it is damaged. A missing file has size zero.
    pub fn size_of(&self, number: u64) -> Result<u64> {
        SegmentReader::open_unchecked(&*self.disk, self.manifest.log_id, number)?
            .map_or(Ok(0), |segment| segment.size())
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
        Ok(self.cursor_at(segment.first_frame(), segment))
    }

    /// A cursor at the start of the last frame whose start `is_early`, or else of the first frame
    /// that retention has kept. The search reads a few blocks for each doubling of the journal's
    /// size.
    pub fn seek(&self, is_early: impl Fn(&LogPosition) -> bool) -> Result<JournalCursor> {
        self.seek_in(self.find_segment(&is_early)?, is_early)
    }

    /// Like [`seek`](Self::seek), within the segment `number` or the one that it is merged into.
    pub(crate) fn seek_in(
        &self,
        mut number: u64,
        is_early: impl Fn(&LogPosition) -> bool,
    ) -> Result<JournalCursor> {
        let mut segment = loop {
            if let Some(segment) = self.try_open_segment(number)? {
                break segment;
            }
            match self.explain_absence(number) {
                SegmentAbsence::MergedInto(earlier) => number = earlier,
                _ => return Err(self.missing_segment_error(number)),
            }
        };
        Ok(self.cursor_at(segment.bisect(is_early)?, segment))
    }

    /// The last segment whose start `is_early`, or else the first segment.
    fn find_segment(&self, is_early: impl Fn(&LogPosition) -> bool) -> Result<u64> {
        let JournalManifest {
            first_segment,
            last_segment,
            ..
        } = self.manifest;
        let first_whole = self.manifest.first_whole_segment();
        // Only among the cleaned segments are many numbers unused, so only those are listed.
        let mut cleaned = Vec::new();
        if first_segment < first_whole && !self.start_of(first_whole).is_ok_and(|it| is_early(&it))
        {
            cleaned = JournalManifest::segments_in(&*self.disk)?;
            cleaned.retain(|number| (first_segment + 1..first_whole).contains(number));
            cleaned.insert(0, first_segment);
        }
        let number_at = |index: u64| match cleaned.get(index as usize) {
            Some(&number) => number,
            None => first_whole + index - cleaned.len() as u64,
        };
        let start_at = |index| Some(self.try_open_segment(number_at(index)).ok()??.header.start);
        let mut low = 0;
        let mut high = cleaned.len() as u64 + last_segment + 1 - first_whole;
        while high > low + 1 {
            let middle = low.midpoint(high);
            // The search passes over damaged segments, so they stop only readers that need them.
            match (middle..high).find_map(|index| Some((index, start_at(index)?))) {
                Some((index, start)) if is_early(&start) => low = index,
                _ => high = middle,
            }
        }
        Ok(number_at(low))
    }

    /// A cursor whose next entry is the one after `seq`, or one that stands for it among others. If
    /// retention has removed the entry, the cursor is at the first entry that is kept.
    pub fn cursor_after(&self, seq: u64) -> Result<JournalCursor> {
        let mut cursor = self.seek(|start| start.seq <= seq)?;
        cursor.skip_to(seq)?;
        Ok(cursor)
    }

    fn cursor_at(&self, frame: SegmentFrameStart, segment: SegmentReader) -> JournalCursor {
        JournalCursor {
            journal: self.clone(),
            segment,
            frame: frame.offset,
            frame_start: frame.position,
            has_payloads: false,
            next_frame: frame.offset,
            extent: FrameReadExtent::FrameAndAhead,
            background: None,
            unread: UnreadFrameEntries::default(),
            last: SegmentFrameEntry::default(),
            position: frame.position,
        }
    }
}

/// Reads a journal's entries in order. The cursor does not know where the journal ends: its user
/// knows how far the journal is durable, and reads no further.
pub struct JournalCursor {
    journal: ReadOnlyJournal,
    segment: SegmentReader,
    /// The file offset of the frame that is loaded.
    frame: u64,
    frame_start: LogPosition,
    /// False if only the entries of that frame have been read.
    has_payloads: bool,
    /// The file offset of the frame after it.
    next_frame: u64,
    extent: FrameReadExtent,
    /// Set if the cursor may use a second thread.
    background: Option<BackgroundRead>,
    unread: UnreadFrameEntries,
    /// The entry that was returned last.
    last: SegmentFrameEntry,
    position: LogPosition,
}

impl JournalCursor {
    /// The position after the entry that was returned last.
    #[inline]
    pub fn position(&self) -> LogPosition {
        self.position
    }

    /// The frame of the entry that was returned last.
    #[inline]
    pub fn frame_location(&self) -> SegmentFrameLocation {
        SegmentFrameLocation {
            segment: self.segment.header.number,
            offset: self.frame,
        }
    }

    /// The header of the segment of the entry that was returned last.
    #[inline]
    pub fn segment_header(&self) -> &SegmentHeader {
        &self.segment.header
    }

    /// Makes the cursor read only entries. After this, only [`load_payload`](Self::load_payload)
    /// gives a payload.
    pub fn without_payloads(self) -> Self {
        Self {
            extent: FrameReadExtent::EntriesOnly,
            ..self
        }
    }

    /// Lets the cursor share its work with a second thread, once it has read megabytes in a row.
    #[inline]
    pub fn allow_second_thread(&mut self, options: BackgroundReadOptions) {
        self.background
            .get_or_insert_with(|| BackgroundRead::new(options));
    }

    /// If the second thread has joined the last entry's records, puts them in `lines` and returns
    /// true.
    #[inline]
    pub fn take_joined(&mut self, lines: &mut DelimitedRecords) -> bool {
        let background = self.background.as_mut();
        background.is_some_and(|background| background.take_joined(&self.last, lines))
    }

    /// Moves to the start of a frame, unless that is the loaded frame or the next one. Returns
    /// false, and stays, if the cleaner has rewritten the segment since it had this
    /// [`generation`](SegmentHeader::indexed_generation). After an error the cursor is unusable.
    pub fn jump(&mut self, location: SegmentFrameLocation, generation: u32) -> Result<bool> {
        let SegmentFrameLocation { segment, offset } = location;
        let is_wanted = |header: &SegmentHeader| {
            header.number == segment && header.indexed_generation() == generation
        };
        if !is_wanted(&self.segment.header) {
            let next = self.journal.try_open_segment(segment)?;
            let Some(mut next) = next.filter(|next| is_wanted(&next.header)) else {
                return Ok(false);
            };
            next.reuse_buffer_of(&mut self.segment);
            self.segment = next;
        } else if (self.frame..=self.next_frame).contains(&offset) {
            return Ok(true);
        }
        if let Some(background) = &mut self.background {
            background.note_jump();
        }
        let frame = self
            .segment
            .header_at(offset)?
            .ok_or_else(|| self.segment.damage_at(offset, "no frame begins here"))?;
        self.frame = offset;
        self.next_frame = offset;
        self.position = frame.start;
        self.unread = UnreadFrameEntries::default();
        self.extent = FrameReadExtent::FrameOnly;
        Ok(true)
    }

    /// The next entry, which must exist.
    #[inline]
    pub fn advance(&mut self) -> Result<(Entry, LogTimestamp)> {
        loop {
            if let Some(entry) = self.segment.next_entry(&mut self.unread) {
                self.last = entry;
                self.position.advance(&entry.words);
                return Entry::decode(entry.words).ok_or_else(|| self.unknown_entry_error());
            }
            self.load_next_frame()?;
        }
    }

    /// Skips the entries up to `seq`, which must exist. Stops before an entry that stands for
    /// numbers on both sides of `seq`.
    pub fn skip_to(&mut self, seq: u64) -> Result<()> {
        while self.position.seq < seq {
            match self.segment.next_entry(&mut self.unread.clone()) {
                Some(next) if self.position.seq + Entry::extent(&next.words).0 > seq => break,
                Some(_) => {
                    self.advance()?;
                }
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

    /// Like [`checked_payload`](Self::checked_payload), for a cursor that reads only entries.
    pub fn load_payload(&mut self) -> Result<&[u8]> {
        if !self.has_payloads {
            self.segment
                .load_frame(self.frame, self.frame_start, FrameReadExtent::FrameOnly)?;
            self.has_payloads = true;
        }
        self.checked_payload()
    }

    /// The last entry's payload, without checking it.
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
        let mut loaded = match &mut self.background {
            Some(background) if self.extent == FrameReadExtent::FrameAndAhead => {
                background.load_frame(&mut self.segment, self.next_frame, self.position)
            }
            _ => self
                .segment
                .load_frame(self.next_frame, self.position, self.extent),
        };
        if loaded.is_err() {
            // The buffer may hold bytes from before the server wrote this frame.
            if let Some(background) = &mut self.background {
                background.discard();
            }
            self.segment.clear_buffer();
            loaded = self
                .segment
                .load_frame(self.next_frame, self.position, self.extent);
        }
        let frame = match loaded {
            Ok(frame) => frame,
            Err(frame_error) => return self.open_next_segment(frame_error),
        };
        self.unread = UnreadFrameEntries::of(&frame);
        self.frame = frame.offset;
        self.frame_start = frame.start;
        self.has_payloads = self.extent != FrameReadExtent::EntriesOnly;
        self.next_frame = frame.end();
        if self.extent == FrameReadExtent::FrameOnly {
            self.extent = FrameReadExtent::FrameAndAhead;
        }
        Ok(())
    }

    /// Continues in the next segment if that begins at the cursor's position. Otherwise returns
    /// whichever error explains the failure better: the next segment's or the frame's.
    fn open_next_segment(&mut self, frame_error: Error) -> Result<()> {
        let number = self.segment.header.last_number;
        let is_at_end_of_file = self.next_frame >= self.segment.size()?;
        match self.journal.open_segment(number + 1) {
            Ok(mut next) if next.header.start == self.position => {
                next.reuse_buffer_of(&mut self.segment);
                self.segment = next;
                self.frame = SegmentHeader::LEN;
                self.next_frame = SegmentHeader::LEN;
                Ok(())
            }
            Ok(_) => Err(frame_error),
            Err(segment_error) => {
                if is_at_end_of_file
                    && segment_error.code() == ErrorCode::Trimmed
                    && let SegmentAbsence::MergedInto(_) = self.journal.explain_absence(number + 1)
                {
                    return self.continue_in_merged_segment();
                }
                let is_listed = number < self.journal.manifest.last_segment;
                if is_at_end_of_file && (is_listed || segment_error.code() != ErrorCode::Damaged) {
                    Err(segment_error)
                } else {
                    Err(frame_error)
                }
            }
        }
    }

    /// Finds the cursor's position again, because the cleaner has merged the next segment into the
    /// one that the cursor has open. The position goes back if an [`Entry::Removed`] now spans it.
    #[cold]
    fn continue_in_merged_segment(&mut self) -> Result<()> {
        let seq = self.position.seq;
        let manifest = JournalManifest::read(self.journal.disk())?.ok_or_else(trimmed)?;
        self.journal.manifest = JournalManifest {
            log_id: self.journal.manifest.log_id,
            ..manifest
        };
        // A search of all segments could find a leftover of the merge, and end up here again.
        let next = self.segment.header.last_number + 1;
        let mut cursor = self.journal.seek_in(next, |start| start.seq <= seq)?;
        if cursor.position.seq > seq {
            return Err(trimmed());
        }
        cursor.extent = self.extent;
        cursor.skip_to(seq)?;
        *self = cursor;
        Ok(())
    }
}
