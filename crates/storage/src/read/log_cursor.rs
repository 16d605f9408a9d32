//! Reads a log's entries in order: from the region while the region has them, and otherwise from
//! the journal.
//!
//! An ordered batch is an entry in the GOI, which points to a payload in the publisher's lane.
//! [`LogCursor::advance`] copies the entry out of the GOI, through a [`GoiCursor`], and
//! [`LogCursor::load_payload`] copies the payload out of the lane. Both rings may be overwritten at
//! any time, so each copy is validated after it is made.

use std::ops::Range;
use std::sync::Arc;

use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{
    Entry, EntryWords, Error, GlobalSeq, LaneId, LogTimestamp, PayloadRef, Result,
};
use embarcadero_shm::{
    BroadcastRingReader, LanePayloadView, MemberSlotView, Region, RingOverwrittenError,
};

use crate::history::region_file::RegionLocatorFile;
use crate::index::IndexRow;
use crate::journal::{
    self, BackgroundReadOptions, Disk, JournalCursor, JournalManifest, LogPosition,
    ReadOnlyJournal, SegmentHeader,
};

/// The most entries that are copied out of the GOI, and validated, at once.
const GOI_CHUNK_ENTRIES: usize = 256;
/// Reading this many entries takes less time than bisecting the journal.
const MAX_ENTRIES_IN_PLACE_OF_SEEK: u64 = 64;

/// Reads the entries of one member slot's GOI, in order.
pub struct GoiCursor {
    goi: BroadcastRingReader,
    /// The `global_seq` of the last entry returned.
    position: u64,
    chunk: Box<[EntryWords; GOI_CHUNK_ENTRIES]>,
    /// The indexes in `chunk` of the entries that have not been returned yet.
    unread: Range<usize>,
}

impl GoiCursor {
    /// Returns a cursor whose first entry is the one after `position`.
    pub fn new(slot: &MemberSlotView, position: GlobalSeq) -> Self {
        Self {
            goi: slot.goi(),
            position: position.0,
            chunk: Box::new([[0; 8]; GOI_CHUNK_ENTRIES]),
            unread: 0..0,
        }
    }

    /// Returns the `global_seq` of the last entry returned.
    #[inline]
    pub fn position(&self) -> GlobalSeq {
        GlobalSeq(self.position)
    }

    /// Returns the next entry, or `None` if that entry is beyond `watermark`. The watermark must
    /// have been read from the same member slot.
    ///
    /// # Panics
    /// On an entry that no sequencer of this layout version writes.
    #[inline]
    pub fn advance(
        &mut self,
        watermark: u64,
    ) -> Result<Option<(Entry, LogTimestamp)>, RingOverwrittenError> {
        if self.unread.is_empty() {
            self.refill(watermark)?;
        }
        let Some(index) = self.unread.next() else {
            return Ok(None);
        };
        self.position += 1;
        let entry = Entry::decode(self.chunk[index]).expect("the sequencer writes valid entries");
        Ok(Some(entry))
    }

    #[inline(never)]
    fn refill(&mut self, watermark: u64) -> Result<(), RingOverwrittenError> {
        let available = watermark.saturating_sub(self.position);
        let count = available.min(GOI_CHUNK_ENTRIES as u64) as usize;
        if count > 0 {
            self.goi.copy(self.position, &mut self.chunk[..count])?;
            self.unread = 0..count;
        }
        Ok(())
    }
}

/// Why a [`LogCursor`] cannot read an entry or its payload.
pub enum LogCursorError {
    /// The entry or the payload has been overwritten in the region.
    Overwritten,
    /// The payload in the region fails its checksum.
    BadChecksum,
    /// Reading the journal failed.
    Journal(Error),
}

/// The parts of a region that a reader reads: the active member's slot, and every lane.
#[derive(Clone)]
pub struct ReaderRegionView {
    pub slot: MemberSlotView,
    pub lanes: Box<[LanePayloadView]>,
}

/// How far the log went at a cursor's last refresh. A read that has found nothing can find more
/// only once these have changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LogWatermarks {
    visible: u64,
    durable: u64,
    stored: u64,
}

/// Where a [`LogCursor`] reads its next entry.
enum LogCursorSource {
    /// The source is chosen when the next entry is asked for.
    Undecided,
    Goi(GoiCursor),
    Journal(Box<JournalCursor>),
}

/// A position in a log, from which entries and their payloads are read in order.
pub struct LogCursor {
    /// The journal's directory, or `None` for a log without a journal.
    disk: Option<Arc<dyn Disk>>,
    /// The log id of the latest region. The journal must have the same id.
    log_id: Option<u128>,
    /// True if the latest region was a committee's, so that `disk` is a member's directory.
    is_member: bool,
    region: Option<ReaderRegionView>,
    /// True if the cursor stops at `durable_seq`, and not at `committed_seq`.
    durable_only: bool,
    source: LogCursorSource,
    /// The last entry returned.
    position: u64,
    /// `durable_seq` at the last refresh.
    durable: u64,
    /// False for a stopped member's journal of release 0.1, which does not say what was durable.
    pub knows_durable: bool,
    /// The last entry that the cursor may return, at the last refresh.
    visible: u64,
    /// The last entry that the cursor can read from the journal. A member's journal may be behind
    /// `durable`, or ahead of it.
    stored: u64,
    /// The entries up to this one are read from the journal, because the region failed to give one.
    journal_only_through: u64,
    /// The entries up to this one are read from the journal too, since the region may still have
    /// records that the cleaner has removed.
    cleaned_through: u64,
    /// The header of the last cleaned segment that has been read. A cursor that went from there to
    /// an older copy of the later entries could miss the entry that says which records have
    /// expired.
    last_cleaned: Option<SegmentHeader>,
    /// The last payload that was copied out of a lane.
    payload: Vec<u8>,
    /// Set if a long read of the journal may use a second thread.
    pub background_read: Option<BackgroundReadOptions>,
}

impl LogCursor {
    /// Returns a cursor with no region, whose journal is known to reach the entry `durable`.
    pub fn new(disk: Option<Arc<dyn Disk>>, durable: u64, durable_only: bool) -> Self {
        Self {
            disk,
            log_id: None,
            is_member: false,
            region: None,
            durable_only,
            source: LogCursorSource::Undecided,
            position: 0,
            durable,
            knows_durable: true,
            visible: durable,
            stored: durable,
            journal_only_through: 0,
            cleaned_through: 0,
            last_cleaned: None,
            payload: Vec::new(),
            background_read: None,
        }
    }

    /// Lets a cursor with no region also read the entries up to `end`, which are in the journal but
    /// may not be durable.
    pub fn extend_to(&mut self, end: u64) {
        self.visible = end;
        self.stored = end;
    }

    /// Continues in `region`, or with the journal alone. Of the entries seen so far, the log has
    /// kept those up to `survivor`, so the cursor moves back to that entry if it was further on.
    pub fn switch_region(&mut self, region: Option<&Region>, survivor: u64) {
        self.refresh();
        if let Some(region) = region {
            self.log_id = Some(region.identity().log);
            self.is_member = region.member().is_some();
        }
        self.region = region.map(|region| ReaderRegionView {
            slot: region.active_slot(),
            lanes: region.lane_ids().map(|id| region.lane(id)).collect(),
        });
        self.journal_only_through = 0;
        self.go_to(self.position.min(survivor));
        self.refresh();
    }

    /// Returns another cursor at the start of the same log, which can read every ordered entry.
    pub fn fork(&self) -> Self {
        let mut fork = Self {
            region: self.region.clone(),
            stored: self.stored,
            visible: self.visible,
            log_id: self.log_id,
            is_member: self.is_member,
            cleaned_through: self.cleaned_through,
            ..Self::new(self.disk.clone(), self.durable, false)
        };
        fork.refresh();
        fork
    }

    #[inline]
    pub fn region(&self) -> Option<&ReaderRegionView> {
        self.region.as_ref()
    }

    #[inline]
    pub fn has_journal(&self) -> bool {
        self.disk.is_some()
    }

    /// Returns the `global_seq` of the last entry returned.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The number of records in all streams up to the cursor's position, if the cursor is reading
    /// the journal, which counts them.
    pub fn records_in_journal(&self) -> Option<u64> {
        match &self.source {
            LogCursorSource::Journal(cursor) => Some(cursor.position().records),
            _ => None,
        }
    }

    #[inline]
    pub fn watermarks(&self) -> LogWatermarks {
        LogWatermarks {
            visible: self.visible,
            durable: self.durable,
            stored: self.stored,
        }
    }

    /// Refreshes the watermarks, and returns true if any has changed.
    pub fn has_log_moved(&mut self) -> bool {
        let before = self.watermarks();
        self.refresh();
        self.watermarks() != before
    }

    /// True if the cursor stops at `durable_seq`, and not at `committed_seq`.
    pub fn is_durable_only(&self) -> bool {
        self.durable_only
    }

    /// True if the cursor holds a file of the journal, and a buffer for it.
    pub fn has_open_journal(&self) -> bool {
        matches!(self.source, LogCursorSource::Journal(_))
    }

    /// Returns the last entry that is known to be durable.
    #[inline]
    pub fn durable(&self) -> u64 {
        self.durable
    }

    /// Returns the result of the last [`refresh`](Self::refresh).
    #[inline]
    pub fn visible(&self) -> u64 {
        self.visible
    }

    /// Returns the last entry that can be read from the journal.
    #[inline]
    pub fn stored(&self) -> u64 {
        self.stored
    }

    /// Tells why [`advance`](Self::advance) returned `None`. True if the next entry exists, but the
    /// region has overwritten it and this member's journal does not have it yet.
    #[inline]
    pub fn is_waiting_for_journal(&self) -> bool {
        self.position < self.visible
    }

    /// Switches to the slot of a member that has taken over. Returns true if one has.
    #[inline]
    fn follow_takeover(&mut self) -> bool {
        let Some(region) = &mut self.region else {
            return false;
        };
        let has_switched = region.slot.follow();
        if has_switched && matches!(self.source, LogCursorSource::Goi(_)) {
            self.source = LogCursorSource::Undecided;
        }
        has_switched
    }

    /// Reads the region's watermarks again. Returns the last entry that can be read now.
    #[inline]
    pub fn refresh(&mut self) -> u64 {
        self.follow_takeover();
        if let Some(ReaderRegionView { slot, .. }) = &self.region {
            if self.disk.is_some() {
                self.durable = slot.durable();
            }
            self.visible = if self.durable_only {
                self.durable
            } else {
                slot.committed()
            };
            self.stored = match slot.synced() {
                Some(synced) => synced.min(self.visible),
                None => self.durable,
            };
        }
        self.visible
    }

    /// Moves the cursor so that its next entry is the one after `position`.
    pub fn go_to(&mut self, position: u64) {
        self.position = position;
        self.source = LogCursorSource::Undecided;
    }

    /// Bisects the journal. Moves to a position that `is_early`, shortly before the first position
    /// that is not. If none is early, moves to the start of what the journal has kept.
    pub fn seek(&mut self, is_early: impl Fn(&LogPosition) -> bool) -> Result<LogPosition> {
        let cursor = self
            .journal()?
            .seek(|position| position.seq <= self.stored && is_early(position))?;
        let position = cursor.position();
        self.position = position.seq;
        self.source = LogCursorSource::Journal(Box::new(cursor));
        Ok(position)
    }

    /// Moves forward to the frame of an index row. The cursor never moves back, even if the frame
    /// starts before the current position.
    pub(super) fn jump(&mut self, journal: &ReadOnlyJournal, row: &IndexRow) -> Result<()> {
        // The cleaner never splits a frame, so the frame that has the row's entry now also has what
        // is left of the row's other batches.
        let seek = || journal.seek(|start| start.seq < row.entry).map(Box::new);
        let mut cursor = match std::mem::replace(&mut self.source, LogCursorSource::Undecided) {
            LogCursorSource::Journal(cursor) => cursor,
            _ => journal
                .cursor_at_segment(row.frame.segment)
                .map(Box::new)
                .or_else(|_| seek())?,
        };
        let is_near = row.entry < cursor.position().seq + MAX_ENTRIES_IN_PLACE_OF_SEEK
            && cursor.position().seq <= self.position;
        if !cursor.jump(row.frame, row.generation)? && !is_near {
            cursor = seek()?;
        }
        self.leave_leftover(journal, &mut cursor, |start| start.seq < row.entry);
        if cursor.position().seq >= row.entry {
            let why = format!("the index does not lead to entry {}", row.entry);
            return Err(journal::damaged(why));
        }
        cursor.skip_to(self.position)?;
        self.position = self.position.max(cursor.position().seq);
        self.source = LogCursorSource::Journal(cursor);
        Ok(())
    }

    /// If `cursor` is in a leftover of the last cleaned segment, moves it into that segment. Only
    /// a `journal` that is older than the merge leads to a leftover.
    fn leave_leftover(
        &self,
        journal: &ReadOnlyJournal,
        cursor: &mut JournalCursor,
        is_early: impl Fn(&LogPosition) -> bool,
    ) {
        let number = cursor.segment_header().number;
        let covers =
            |header: &SegmentHeader| header.number < number && number <= header.last_number;
        // The journal may have been replaced by another server's since that segment was read.
        if let Some(merged) = self.last_cleaned.filter(covers)
            && let Ok(in_merged) = journal.seek_in(merged.number, is_early)
            && covers(in_merged.segment_header())
        {
            *cursor = in_merged;
        }
    }

    /// True if the entry that was last returned came from a segment that the cleaner has rewritten.
    #[inline]
    pub fn is_in_cleaned_segment(&self) -> bool {
        matches!(&self.source, LogCursorSource::Journal(it) if it.segment_header().is_cleaned())
    }

    /// The last entry that is durable at this moment. In a log without a journal, every committed
    /// entry counts as durable.
    pub fn durable_now(&self) -> u64 {
        match &self.region {
            Some(region) if self.has_journal() => region.slot.durable(),
            Some(region) => region.slot.committed(),
            None => self.durable,
        }
    }

    /// True if the entry `seq` may yet be lost in a crash, and may also become durable.
    pub fn is_pending(&self, seq: u64) -> bool {
        self.region.is_some() && seq > self.durable_now()
    }

    /// True if the entry that was last returned came from the GOI.
    #[inline]
    pub fn is_reading_goi(&self) -> bool {
        matches!(self.source, LogCursorSource::Goi(_))
    }

    /// True if the cursor will look for its next entry in the region.
    #[inline]
    pub fn is_in_region(&self) -> bool {
        match self.source {
            LogCursorSource::Goi(_) => true,
            LogCursorSource::Journal(_) if self.position < self.stored => false,
            _ => self.region_to_try().is_some(),
        }
    }

    /// Returns the region, if the next entry may be there or there is no journal to try instead.
    fn region_to_try(&self) -> Option<&ReaderRegionView> {
        let region = self.region.as_ref()?;
        let journal_only_through = self
            .journal_only_through
            .max(self.cleaned_through.min(self.stored));
        let is_worth_trying = self.disk.is_none()
            || self.position >= journal_only_through.max(region.slot.goi().oldest());
        is_worth_trying.then_some(region)
    }

    /// Makes the cursor read from the journal all that the cleaner may have rewritten so far. Only
    /// the journal shows which records have expired or are superseded.
    pub fn prefer_cleaned_segments(&mut self) -> Result<()> {
        let has_removals = self
            .region
            .as_ref()
            .is_some_and(|it| it.slot.last_removal_in_any() > 0);
        if has_removals && self.has_journal() {
            let journal = self.journal()?;
            let start = journal.start_of(journal.manifest.first_whole_segment());
            self.cleaned_through = start.map_or(0, |start| start.seq);
        }
        Ok(())
    }

    /// Opens the journal as it is now, and checks that it still belongs to the same log.
    ///
    /// # Panics
    /// If the log has no journal.
    pub fn journal(&self) -> Result<ReadOnlyJournal> {
        let disk = self.disk.as_ref().expect("the log has a journal");
        let journal =
            ReadOnlyJournal::open(disk)?.ok_or_else(|| journal::journal_missing(&**disk))?;
        if self.log_id.is_some_and(|id| id != journal.manifest.log_id) {
            let message = format!("{:?} holds another log now", disk.location());
            return Err(Error::unavailable(message)
                .with_help("attach again to read the log that is there now"));
        }
        Ok(journal)
    }

    /// True if the journal's directory is known to have the file `name`.
    fn has_file(&self, name: &str) -> bool {
        let found = self.disk.as_ref().map(|disk| disk.find(name));
        matches!(found, Some(Ok(Some(_))))
    }

    /// True if the journal's directory is known not to have the file `name`.
    fn lacks_file(&self, name: &str) -> bool {
        let found = self.disk.as_ref().map(|disk| disk.find(name));
        matches!(found, Some(Ok(None)))
    }

    /// True if the server is replacing the journal's files, or if a member's directory has been
    /// emptied or removed and the member has yet to copy the log again. Files that look damaged are
    /// then not an error.
    pub fn is_journal_being_replaced(&mut self) -> bool {
        // A member that starts may set aside the entries that were not durable when it stopped.
        let is_in_undurable_tail =
            self.region.is_none() && self.knows_durable && self.position >= self.durable;
        // Neither a member's old region nor an earlier look at its files shows that the member has
        // since begun a shorter journal. Its manifest then does not claim the next entry.
        let may_have_shrunk = self.knows_durable
            && (self.region.is_none() || self.is_member)
            && self.journal().is_ok_and(|journal| {
                journal.manifest.durable.seq < self.stored.min(self.position + 1)
            });
        let is_being_replaced = is_in_undurable_tail
            || may_have_shrunk
            || self.has_file(journal::REWRITE_PLAN_FILE)
            || (self.is_member
                && (self.lacks_file(RegionLocatorFile::FILE)
                    || self.lacks_file(JournalManifest::FILE)));
        let stored_before = self.stored;
        self.refresh();
        is_being_replaced || self.stored < stored_before
    }

    /// Fails if the data directory has been removed or emptied. Another log may be at its path now.
    pub fn require_directory(&self) -> Result<()> {
        if let Some(disk) = &self.disk
            && self.lacks_file(RegionLocatorFile::FILE)
            && self.lacks_file(JournalManifest::FILE)
        {
            let message = format!(
                "{:?} has been removed or emptied since it was opened",
                disk.location()
            );
            return Err(Error::unavailable(message)
                .with_help("attach again to read the log that is there now"));
        }
        Ok(())
    }

    /// Moves to `position`, and reads the next entry from the journal. Call this after the region
    /// has failed to give that entry or its payload.
    pub fn fall_back_to_journal(&mut self, position: u64) {
        // `stored` may have gone back, if the member has begun a new journal.
        self.refresh();
        self.journal_only_through = position + 1;
        self.go_to(position);
    }

    /// Returns the next entry, or `None` if it cannot be read yet. A hole moves the position past
    /// all the entries that the hole stands for.
    #[inline]
    pub fn advance(&mut self) -> Result<Option<(Entry, LogTimestamp)>, LogCursorError> {
        if self.position >= self.visible && self.position >= self.refresh() {
            self.return_to_region();
            return Ok(None);
        }
        let LogCursorSource::Goi(goi) = &mut self.source else {
            return self.advance_outside_goi();
        };
        let Ok(next) = goi.advance(self.visible) else {
            return self.advance_after_overwrite();
        };
        self.position = goi.position().0;
        Ok(next)
    }

    /// Closes the journal for a cursor that has caught up, if the region holds the latest entries.
    /// A follower's region holds none.
    #[inline]
    fn return_to_region(&mut self) {
        if matches!(self.source, LogCursorSource::Journal(_))
            && let Some(region) = &self.region
            && region.slot.goi().oldest() < self.position
        {
            self.source = LogCursorSource::Undecided;
        }
    }

    /// Retries in the active member's slot, if there has been a takeover. A deposed member
    /// overwrites its own slot when it takes over again, which does not mean that the reader lags.
    #[cold]
    fn advance_after_overwrite(&mut self) -> Result<Option<(Entry, LogTimestamp)>, LogCursorError> {
        if !self.follow_takeover() {
            return Err(LogCursorError::Overwritten);
        }
        self.refresh();
        self.advance()
    }

    /// Like [`advance`](Self::advance), but reads the journal if the GOI has been overwritten.
    pub fn advance_with_fallback(&mut self) -> Result<Option<Entry>> {
        loop {
            match self.advance() {
                Ok(next) => return Ok(next.map(|(entry, _)| entry)),
                Err(LogCursorError::Journal(error)) => return Err(error),
                Err(_) => self.fall_back_to_journal(self.position),
            }
        }
    }

    /// Reads the next entry from the journal, or chooses a source. A cursor stays in the journal
    /// until it has read all of it, so that the cursor is not lapped again at once in the region.
    #[inline(never)]
    fn advance_outside_goi(&mut self) -> Result<Option<(Entry, LogTimestamp)>, LogCursorError> {
        if self.position >= self.stored && self.position >= self.refresh() {
            return Ok(None);
        }
        let is_stored = self.position < self.stored;
        if let LogCursorSource::Journal(cursor) = &mut self.source
            && is_stored
        {
            if let Some(options) = self.background_read {
                cursor.allow_second_thread(options);
            }
            let next = cursor.advance().map_err(LogCursorError::Journal)?;
            let header = cursor.segment_header();
            let is_known = |known: &SegmentHeader| known.marker == header.marker;
            let newly_cleaned = (header.is_cleaned()
                && !self.last_cleaned.as_ref().is_some_and(is_known))
            .then_some(*header);
            self.position = cursor.position().seq;
            if newly_cleaned.is_some() {
                self.last_cleaned = newly_cleaned;
                self.prefer_cleaned_segments()
                    .map_err(LogCursorError::Journal)?;
            }
            return Ok(Some(next));
        }
        self.source = if let Some(region) = self.region_to_try() {
            LogCursorSource::Goi(GoiCursor::new(&region.slot, GlobalSeq(self.position)))
        } else if is_stored {
            let cursor = self.open_journal_cursor();
            LogCursorSource::Journal(Box::new(cursor.map_err(LogCursorError::Journal)?))
        } else {
            return Ok(None);
        };
        self.advance()
    }

    /// Opens a journal cursor at the current position.
    fn open_journal_cursor(&self) -> Result<JournalCursor> {
        let mut cursor = self.journal()?.seek(|start| start.seq <= self.position)?;
        if cursor.position().seq > self.position {
            return Err(journal::trimmed());
        }
        cursor.skip_to(self.position)?;
        Ok(cursor)
    }

    /// Loads the payload of the entry that was last returned, and verifies its checksum.
    /// [`payload`](Self::payload) then returns the bytes.
    #[inline]
    pub fn load_payload(
        &mut self,
        lane: LaneId,
        payload: PayloadRef,
    ) -> Result<(), LogCursorError> {
        if let LogCursorSource::Journal(cursor) = &self.source {
            cursor.checked_payload().map_err(LogCursorError::Journal)?;
            return Ok(());
        }
        let region = self.region.as_ref().expect("the entry came from a region");
        self.payload.resize(payload.len as usize, 0);
        match region.lanes[lane.index()].copy_with_checksum(payload.offset, &mut self.payload) {
            (_, Err(RingOverwrittenError)) => Err(LogCursorError::Overwritten),
            (crc, Ok(())) if crc == payload.crc => Ok(()),
            (_, Ok(())) => Err(LogCursorError::BadChecksum),
        }
    }

    /// Returns the payload that was last loaded.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        match &self.source {
            LogCursorSource::Journal(cursor) => cursor.payload(),
            _ => &self.payload,
        }
    }

    /// If a second thread has joined the records of the entry that was last returned, puts them in
    /// `lines` and returns true.
    #[inline]
    pub fn take_joined(&mut self, lines: &mut DelimitedRecords) -> bool {
        match &mut self.source {
            LogCursorSource::Journal(cursor) => cursor.take_joined(lines),
            _ => false,
        }
    }

    /// Frees the payload buffer if it holds more than `max_kept` bytes, and closes the journal if
    /// the cursor has read all of it.
    pub fn release_buffers(&mut self, max_kept: usize) {
        if matches!(self.source, LogCursorSource::Journal(_)) && self.position >= self.stored {
            self.source = LogCursorSource::Undecided;
        }
        if self.payload.capacity() > max_kept {
            self.payload = Vec::new();
        }
    }
}
