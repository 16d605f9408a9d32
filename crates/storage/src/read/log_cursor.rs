//! The log's entries in order, from the region while it has them and from the journal when not.

use std::sync::Arc;

use embarcadero_protocol::{
    Entry, Error, ErrorCode, GlobalSeq, LaneId, LogTime, PayloadRef, Result,
};
use embarcadero_shm::{LaneView, MemberSlotView, Overwritten, Region};

use crate::history::region_file::RegionFile;
use crate::journal::{self, Disk, FrameLocation, Journal, LogPosition, Manifest};
use crate::read::GoiCursor;

/// Why an entry cannot be had.
pub enum LogCursorError {
    /// The region has overwritten it.
    Lapped,
    /// Its bytes in the region fail their checksum.
    BadChecksum,
    Journal(Error),
}

/// A region, as a reader uses it.
#[derive(Clone)]
pub struct RegionView {
    pub seat: MemberSlotView,
    pub lanes: Box<[LaneView]>,
}

enum EntrySource {
    /// It is chosen when the next entry is asked for.
    Undecided,
    Ring(GoiCursor),
    Journal(Box<journal::JournalCursor>),
}

pub struct LogCursor {
    /// The journal's directory, if there is a journal.
    disk: Option<Arc<dyn Disk>>,
    /// The log of the last region, and whether that was a committee's.
    log: Option<u128>,
    is_member: bool,
    region: Option<RegionView>,
    durable_only: bool,
    source: EntrySource,
    /// The last entry returned.
    position: u64,
    /// The watermarks as they were last seen.
    durable: u64,
    visible: u64,
    /// The last entry that it can read from its journal. A member's may be behind `durable`, or ahead.
    stored: u64,
    /// The region is not tried for entries up to this one.
    spoiled: u64,
    payload: Vec<u8>,
}

impl LogCursor {
    /// One that has no region yet, and a journal that is known to reach `durable`.
    pub fn new(disk: Option<Arc<dyn Disk>>, durable: u64, durable_only: bool) -> Self {
        let (live, position, spoiled, payload) = Default::default();
        Self {
            disk,
            log: None,
            is_member: false,
            region: live,
            durable_only,
            source: EntrySource::Undecided,
            position,
            durable,
            visible: durable,
            stored: durable,
            spoiled,
            payload,
        }
    }

    /// Has a feed without a region also read the entries up to `end`, which are stored and may not be durable.
    pub fn extend_to(&mut self, end: u64) {
        self.visible = end;
        self.stored = end;
    }

    /// Goes on in this region, or with the journal alone, in a log that has kept the entries up to
    /// `survivor` of those that this has seen.
    pub fn switch_region(&mut self, region: Option<&Region>, survivor: u64) {
        self.refresh();
        let live = |region: &Region| RegionView {
            seat: region.active_slot(),
            lanes: region.lane_ids().map(|it| region.lane(it)).collect(),
        };
        if let Some(region) = region {
            self.log = Some(region.identity().log);
            self.is_member = region.member().is_some();
        }
        self.region = region.map(live);
        self.spoiled = 0;
        self.go_to(self.position.min(survivor));
        self.refresh();
    }

    /// Another feed of the same log, which sees all that is ordered.
    pub fn fork(&self) -> Self {
        let live = self.region.clone();
        let stored = self.stored;
        let Self { log, is_member, .. } = *self;
        let mut scout = Self {
            region: live,
            stored,
            visible: self.visible,
            log,
            is_member,
            ..Self::new(self.disk.clone(), self.durable, false)
        };
        scout.refresh();
        scout
    }

    pub fn region(&self) -> Option<&RegionView> {
        self.region.as_ref()
    }

    pub fn has_journal(&self) -> bool {
        self.disk.is_some()
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The last entry that is known to be on disk.
    pub fn durable(&self) -> u64 {
        self.durable
    }

    /// What the last [`refresh`](Self::refresh) returned.
    pub fn visible(&self) -> u64 {
        self.visible
    }

    /// The last entry that can be read from the journal.
    pub fn stored(&self) -> u64 {
        self.stored
    }

    /// After it has given nothing: whether that is because the region has lost the next entry before the journal
    /// of its member has got it.
    #[inline]
    pub fn is_waiting_for_journal(&self) -> bool {
        self.position < self.visible
    }

    /// Goes on with the seat of a member that has taken over, and says whether one has.
    #[inline]
    fn follow(&mut self) -> bool {
        let has_moved = self.region.as_mut().is_some_and(|live| live.seat.follow());
        if has_moved && matches!(self.source, EntrySource::Ring(_)) {
            self.source = EntrySource::Undecided;
        }
        has_moved
    }

    /// Returns the last entry that can be read now.
    #[inline]
    pub fn refresh(&mut self) -> u64 {
        self.follow();
        if let Some(RegionView { seat, .. }) = &self.region {
            if self.disk.is_some() {
                self.durable = seat.durable();
            }
            self.visible = if self.durable_only {
                self.durable
            } else {
                seat.committed()
            };
            self.stored = seat
                .synced()
                .map_or(self.durable, |synced| synced.min(self.visible));
        }
        self.visible
    }

    /// Makes the entry after `position` the next.
    pub fn go_to(&mut self, position: u64) {
        self.position = position;
        self.source = EntrySource::Undecided;
    }

    /// Goes to a point that `is_early`, close before the first that is not, or else to the start of
    /// what the journal has kept.
    pub fn seek(&mut self, is_early: impl Fn(&LogPosition) -> bool) -> Result<LogPosition> {
        let cursor = self
            .journal()?
            .seek(|point| point.seq <= self.stored && is_early(point))?;
        let point = cursor.position();
        self.position = point.seq;
        self.source = EntrySource::Journal(Box::new(cursor));
        Ok(point)
    }

    /// Goes on from the frame that has the entry `wanted`, which is yet to come.
    pub fn jump(&mut self, journal: &Journal, spot: FrameLocation, wanted: u64) -> Result<()> {
        let mut cursor = match std::mem::replace(&mut self.source, EntrySource::Undecided) {
            EntrySource::Journal(cursor) => cursor,
            _ => Box::new(journal.cursor_at_segment(spot.segment)?),
        };
        cursor.jump(spot)?;
        if cursor.position().seq >= wanted {
            return Err(journal::damaged(format!(
                "the index does not lead to entry {wanted}"
            )));
        }
        cursor.skip_to(self.position)?;
        self.position = cursor.position().seq;
        self.source = EntrySource::Journal(cursor);
        Ok(())
    }

    /// Whether the next entry will be looked for in the region.
    pub fn is_in_region(&self) -> bool {
        match self.source {
            EntrySource::Ring(_) => true,
            EntrySource::Journal(_) if self.position < self.stored => false,
            _ => self.region_to_try().is_some(),
        }
    }

    fn region_to_try(&self) -> Option<&RegionView> {
        self.region.as_ref().filter(|live| {
            self.disk.is_none() || self.position >= self.spoiled.max(live.seat.goi().oldest())
        })
    }

    pub fn journal(&self) -> Result<Journal> {
        let disk = self
            .disk
            .as_ref()
            .expect("only a log with a journal is read from it");
        let journal = Journal::open(disk)?.ok_or_else(|| journal::journal_missing(&**disk))?;
        if self.log.is_some_and(|log| log != journal.manifest.log_id) {
            let why = format!("{:?} holds another log now", disk.location());
            return Err(Error::new(ErrorCode::NoServer, why));
        }
        Ok(journal)
    }

    fn has_file(&self, name: &str) -> Option<bool> {
        Some(self.disk.as_ref()?.find(name).ok()?.is_some())
    }

    /// Whether the server is replacing the journal's files, or a member is to copy the log into a
    /// directory that has been emptied or removed. Files that look damaged are then no fault.
    pub fn is_journal_being_replaced(&mut self) -> bool {
        let lacks = |name| self.has_file(name) == Some(false);
        let is_replaced = self.has_file(journal::REWRITE_PLAN_FILE) == Some(true)
            || self.is_member && (lacks(RegionFile::FILE) || lacks(Manifest::FILE));
        let stored = self.stored;
        self.refresh();
        is_replaced || self.stored < stored
    }

    /// An error if the directory has been removed or emptied. Another log may be at its path by now.
    pub fn require_directory(&self) -> Result<()> {
        let lacks = |name| self.has_file(name) == Some(false);
        let Some(disk) = self
            .disk
            .as_ref()
            .filter(|_| lacks(RegionFile::FILE) && lacks(Manifest::FILE))
        else {
            return Ok(());
        };
        let why = format!(
            "{:?} has been removed or emptied since it was opened",
            disk.location()
        );
        Err(Error::new(ErrorCode::NoServer, why)
            .with_help("attach again to read the log that is there now"))
    }

    /// Has the entry after `position`, which the region could not give, read from the journal.
    pub fn fall_back_to_journal(&mut self, position: u64) {
        // A member that has begun a new journal has stored less than it had.
        self.refresh();
        self.spoiled = position + 1;
        self.go_to(position);
    }

    /// The next entry, if it can be read yet. A hole moves the position past all that it stands for.
    #[inline]
    pub fn advance(&mut self) -> Result<Option<(Entry, LogTime)>, LogCursorError> {
        if self.position >= self.visible && self.position >= self.refresh() {
            return Ok(None);
        }
        let EntrySource::Ring(cursor) = &mut self.source else {
            return self.advance_elsewhere();
        };
        let Ok(next) = cursor.advance(self.visible) else {
            return self.advance_if_moved();
        };
        self.position = cursor.position().0;
        Ok(next)
    }

    /// A seat that has lost its term is written over when its member takes over again.
    #[cold]
    fn advance_if_moved(&mut self) -> Result<Option<(Entry, LogTime)>, LogCursorError> {
        if !self.follow() {
            return Err(LogCursorError::Lapped);
        }
        self.refresh();
        self.advance()
    }

    /// The same, from the journal if the region has lapped the feed.
    pub fn advance_with_fallback(&mut self) -> Result<Option<Entry>> {
        loop {
            match self.advance() {
                Ok(next) => return Ok(next.map(|(entry, _)| entry)),
                Err(LogCursorError::Journal(error)) => return Err(error),
                Err(_) => self.fall_back_to_journal(self.position),
            }
        }
    }

    /// Once in the journal it stays there until it has caught up, and so is not soon lapped again.
    #[inline(never)]
    fn advance_elsewhere(&mut self) -> Result<Option<(Entry, LogTime)>, LogCursorError> {
        if self.position >= self.stored && self.position >= self.refresh() {
            return Ok(None);
        }
        let is_stored = self.position < self.stored;
        if let EntrySource::Journal(cursor) = &mut self.source
            && is_stored
        {
            let next = cursor.advance().map_err(LogCursorError::Journal)?;
            self.position = cursor.position().seq;
            return Ok(Some(next));
        }
        self.source = match self.region_to_try() {
            Some(live) => EntrySource::Ring(GoiCursor::new(&live.seat, GlobalSeq(self.position))),
            None if is_stored => EntrySource::Journal(Box::new(
                self.find_position().map_err(LogCursorError::Journal)?,
            )),
            None => return Ok(None),
        };
        self.advance()
    }

    fn find_position(&self) -> Result<journal::JournalCursor> {
        let mut cursor = self.journal()?.seek(|point| point.seq <= self.position)?;
        if cursor.position().seq > self.position {
            return Err(journal::trimmed());
        }
        cursor.skip_to(self.position).map(|()| cursor)
    }

    /// Fetches and checks the payload of the entry that was last returned.
    #[inline]
    pub fn load_payload(
        &mut self,
        lane: LaneId,
        payload: PayloadRef,
    ) -> Result<(), LogCursorError> {
        if let EntrySource::Journal(cursor) = &self.source {
            return cursor
                .checked_payload()
                .map(drop)
                .map_err(LogCursorError::Journal);
        }
        let live = self.region.as_ref().expect("the entry came from a region");
        self.payload.resize(payload.len as usize, 0);
        match live.lanes[lane.index()].copy_with_checksum(payload.offset, &mut self.payload) {
            (_, Err(Overwritten)) => Err(LogCursorError::Lapped),
            (crc, Ok(())) => (crc == payload.crc)
                .then_some(())
                .ok_or(LogCursorError::BadChecksum),
        }
    }

    /// Frees the copy of a payload that has more than this many bytes, and closes a journal that it has
    /// read to the end.
    pub fn release_buffers(&mut self, kept: usize) {
        if matches!(self.source, EntrySource::Journal(_)) && self.position >= self.stored {
            self.source = EntrySource::Undecided;
        }
        if self.payload.capacity() > kept {
            self.payload = Vec::new();
        }
    }

    /// The payload that was last loaded.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        match &self.source {
            EntrySource::Journal(cursor) => cursor.payload(),
            _ => &self.payload,
        }
    }
}
