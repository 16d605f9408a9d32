//! Picking what a reader asked for out of its feed.

mod found;
mod trouble;

use std::collections::HashMap;
use std::time::Duration;

use embarcadero_io::MonotonicClock;
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{NO_END, ReadStart};
use embarcadero_protocol::{
    BatchPayload, ClientIdentity, Entry, Error, ErrorCode, EventKind, GlobalSeq, LogTime,
    MonotonicTime, ReadScope, RegionIdentity, Result, SessionEndCause, SessionId, StreamSeq,
};
use embarcadero_shm::{ReaderLease, ReaderPin, Region};
use trouble::ReadFault;

use super::index_seek::IndexSeek;
use super::log_cursor::LogCursor;
use super::record_count;
use super::retrace::retrace;
use super::seek::{self, RecordProgress};
use super::stream_cache::StreamCache;
use super::time_bound::TimeBound;
use crate::local_log::LocalLog;

pub use found::{ScanItem, ScanItemBody};

/// The most entries that a walk passes between two looks around.
const STRIDE: u64 = 4096;
/// A reliable reader that is behind lets go of what it has read after about this many bytes, each
/// entry counting for its 64 as well.
const RELEASE_EVERY: usize = 16 << 10;

/// What a reader asks for.
#[derive(Clone, Copy)]
pub struct ReadQuery {
    pub scope: ReadScope,
    pub start: ReadStart,
    /// The last entry to read, or [`NO_END`]. Zero is the end of the log when the start is found.
    pub end: u64,
    /// Whether it reads only what is on disk, if there is a journal.
    pub durable: bool,
    pub reliable: bool,
    pub events: bool,
}

/// The part of a reader that never waits for the log to move.
pub struct LogScan {
    pub cursor: LogCursor,
    /// The last batch's records, if they are to be joined.
    pub lines: Option<DelimitedRecords>,
    atlas: StreamCache,
    /// Only for one stream's records, without events.
    guide: Option<IndexSeek>,
    /// It looks around once it has got to this entry, and may do so this many more times.
    next_look: u64,
    looks_left: u64,
    start: ReadStart,
    /// Where a start by time lies, once the start has been found.
    time_bound: TimeBound,
    /// `None` until the start has been found.
    place: Option<RecordProgress>,
    /// The last entry that the program has been told of, and the last that its start rests on.
    told: u64,
    basis: u64,
    /// As in [`Query`], until the start has been found.
    end: u64,
    is_open_ended: bool,
    is_reliable: bool,
    pin: Option<ReaderPin>,
    unreleased: usize,
    /// The entry that is being read for a second time.
    retried: u64,
    /// How long it waits for its member's journal, while that does not grow.
    pub journal_timeout: Duration,
    /// Where that ended when the wait began, and when that was.
    stranded: Option<(u64, MonotonicTime)>,
    stopwatch: MonotonicClock,
    /// The names of the live sessions seen, kept only to label events.
    names: Option<HashMap<SessionId, String>>,
    pub name_access: ClientNameAccess,
}

/// Which clients' names a reader learns from the opening of their sessions. It learns any other
/// name with the first batch of that session that it is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientNameAccess {
    /// All of them, for a reader that can open the log's files anyway.
    All,
    /// All of them while the log has only the default stream, and after that only its own.
    UntilStreams,
    /// Those of its own actor. Another's client may write only to private streams.
    Own,
}

impl LogScan {
    pub fn new(
        feed: LogCursor,
        log: &LocalLog,
        identity: RegionIdentity,
        query: ReadQuery,
        actor: String,
    ) -> Self {
        let ReadQuery {
            scope,
            start,
            end,
            reliable,
            events,
            ..
        } = query;
        let (place, told, basis, pin, unreleased, retried) = Default::default();
        let names = events.then(HashMap::new);
        let is_open_ended = end == 0;
        let mut walk = Self {
            cursor: feed,
            lines: None,
            atlas: StreamCache::new(log, identity, scope, actor),
            guide: None,
            next_look: 0,
            looks_left: u64::MAX,
            start,
            time_bound: TimeBound::NONE,
            place,
            told,
            basis,
            end,
            is_open_ended,
            is_reliable: reliable,
            pin,
            unreleased,
            retried,
            journal_timeout: Duration::MAX,
            stranded: None,
            stopwatch: log.clock.clone(),
            names,
            name_access: ClientNameAccess::All,
        };
        walk.look_again();
        walk
    }

    pub fn in_region(
        log: &LocalLog,
        region: &Region,
        query: ReadQuery,
        actor: String,
    ) -> Result<Self> {
        let disk = region.policy().has_journal.then(|| log.disk.clone());
        let durable_only = query.durable && disk.is_some();
        let mut walk = Self::new(
            LogCursor::new(disk, 0, durable_only),
            log,
            region.identity(),
            query,
            actor,
        );
        walk.switch_region(Some(region), u64::MAX).map(|()| walk)
    }

    /// Goes on in this region, or in none, in a log that has kept the entries up to `survivor`.
    pub fn switch_region(&mut self, region: Option<&Region>, survivor: u64) -> Result<()> {
        if self.depends_on() > survivor {
            return Err(super::rewound(survivor));
        }
        if self.cursor.position() > survivor {
            self.place.iter_mut().for_each(|place| place.upcoming = 0);
        }
        if self.end != NO_END {
            self.end = self.end.min(survivor);
        }
        self.pin = None;
        self.cursor.switch_region(region, survivor);
        self.atlas.switch(region.map(Region::identity));
        self.look_again();
        if let Some(region) = region.filter(|_| self.is_reliable) {
            let full = || {
                let slots = region.local_reader_slots().count();
                let whose = region.member().map_or("log", |_| "member");
                Error::new(
                    ErrorCode::TableFull,
                    format!("the {whose} has {slots} reliable readers already"),
                )
            };
            self.pin = Some(region.claim_pin().map_err(Error::from)?.ok_or_else(full)?);
            self.release(self.cursor.position());
        }
        Ok(())
    }

    /// Has it stop after about this many entries. Unless it `may_block`, it also stops before it would
    /// wait for the server or the disk.
    pub fn set_budget(&mut self, entries: u64, may_block: bool) {
        self.looks_left = entries / STRIDE + 1;
        self.atlas.may_block = may_block;
        self.atlas.is_held_up = false;
    }

    /// Whether it has found nothing only because of its ration.
    pub fn is_out_of_budget(&self) -> bool {
        self.atlas.is_held_up
    }

    /// Makes a reliable reader's hold end once the returned lease has not been renewed for `duration`.
    pub fn lease(&mut self, duration: Duration) -> Option<ReaderLease> {
        self.pin.as_mut().map(|pin| pin.lease(duration))
    }

    /// Stops holding publishers back.
    pub fn unpin(&mut self) {
        self.pin = None;
    }

    /// Lets publishers go on for now, or holds them back again. It is for when the reader waits for
    /// something that needs the log to move.
    pub fn set_relaxed(&mut self, is_relaxed: bool) {
        let position = self.cursor.position();
        match &mut self.pin {
            Some(pin) if is_relaxed => pin.relax(position),
            _ => self.release(position),
        }
    }

    /// The last entry that must stand for what the reader has been told to be true.
    pub fn depends_on(&self) -> u64 {
        self.told.max(self.basis)
    }

    /// The start and the end with which another walk would go on exactly where this one is.
    pub fn resume_point(&self) -> (ReadStart, u64) {
        let next = GlobalSeq(self.cursor.position() + 1);
        let start = match (self.start, self.place) {
            (start, None) => start,
            (_, Some(place)) if self.told > 0 && self.names.is_none() && place.upcoming > 0 => {
                ReadStart::Record(StreamSeq(place.upcoming))
            }
            (ReadStart::Entry(first), _) => ReadStart::Entry(first.max(next)),
            _ if self.told > 0 => ReadStart::Entry(next),
            // The other walk's oldest record may be a later one, and a reliable reader must hear of that.
            (ReadStart::FirstKept, _) if self.is_reliable => ReadStart::Entry(next),
            (ReadStart::Last(_), Some(RecordProgress { wanted: 0, .. })) => ReadStart::Entry(next),
            (ReadStart::Last(_), Some(place)) => {
                ReadStart::Record(StreamSeq(place.wanted.max(place.upcoming)))
            }
            (start, _) => start,
        };
        (start, self.end)
    }

    /// Like [`find`](Self::find), but leaves a batch for later unless the size of its payload `fits`.
    pub fn next_item_if(&mut self, fits: impl FnOnce(usize) -> bool) -> Result<Option<ScanItem>> {
        let told = self.told;
        match self.next_item()? {
            Some(ScanItem {
                global_seq,
                body:
                    ScanItemBody::Batch {
                        batch, position, ..
                    },
                ..
            }) if !fits(batch.payload().len as usize) => {
                self.cursor.go_to(global_seq.0 - 1);
                self.place
                    .iter_mut()
                    .for_each(|place| place.upcoming = position.0);
                self.told = told;
                Ok(None)
            }
            found => Ok(found),
        }
    }

    /// Finds the start, unless that must wait, as for a pin to be in force. Says whether it is known.
    pub fn place(&mut self) -> Result<bool> {
        self.seek().or_else(|error| self.outlast(error))
    }

    fn seek(&mut self) -> Result<bool> {
        if self.place.is_some()
            || !(self.cursor.has_journal() || self.pin.as_ref().is_none_or(ReaderPin::is_in_force))
        {
            return Ok(self.place.is_some());
        }
        let Self {
            cursor: feed,
            atlas,
            start,
            ..
        } = self;
        let end = feed.refresh();
        self.time_bound = TimeBound::of(*start, feed)?;
        let found = match feed.has_journal() {
            _ if !atlas.is_cleared(feed)? => None,
            true => seek::seek(
                feed,
                atlas,
                *start,
                self.time_bound,
                end,
                self.names.is_some(),
            )?
            .map(|place| (place, end)),
            false => retrace(feed, atlas, *start, self.time_bound, end)?,
        };
        let Some((place, end)) = found else {
            return Ok(false);
        };
        atlas.leap_to(feed.position());
        self.place = Some(place);
        self.basis = if matches!(start, ReadStart::Last(_)) {
            end
        } else {
            0
        };
        if let ReadScope::Stream(stream) = atlas.scope {
            self.basis = self.basis.max(atlas.created(stream));
        }
        if self.is_open_ended {
            self.end = end;
        }
        self.look_again();
        self.release(self.cursor.position());
        Ok(true)
    }

    /// Has it look around before the next entry, as if it had just begun.
    fn look_again(&mut self) {
        self.next_look = 0;
        if let ReadScope::Stream(stream) = self.atlas.scope {
            self.guide =
                (self.names.is_none() && self.cursor.has_journal()).then(|| IndexSeek::new(stream));
        }
    }

    /// Does what need not be done for each entry, and says whether the walk can go on now.
    #[inline(never)]
    fn look_around(&mut self) -> Result<bool> {
        if self.looks_left == 0 || !(self.atlas.may_block || self.cursor.is_in_region()) {
            self.atlas.is_held_up = true;
            return Ok(false);
        }
        self.looks_left -= 1;
        // The atlas asks again only once it sees that the log has moved.
        self.cursor.refresh();
        if self
            .guide
            .as_mut()
            .is_some_and(|guide| guide.lead(&mut self.cursor))
        {
            self.atlas.leap_to(self.cursor.position());
            self.release(self.cursor.position());
        }
        let position = self.cursor.position();
        // No batch says what its number is among all records.
        if let Some(place @ RecordProgress { upcoming: 0, .. }) = &mut self.place
            && self.atlas.scope == ReadScope::All
            && self.cursor.has_journal()
        {
            match record_count::by_points(&self.cursor, ReadScope::All, position)? {
                Some(records) => place.upcoming = records + 1,
                // The journal will say whether it has yet to get there, or has been trimmed.
                None => self.cursor.fall_back_to_journal(position),
            }
        }
        let is_cleared = self.is_at_end() || self.atlas.is_cleared(&self.cursor)?;
        let until = self
            .guide
            .as_ref()
            .map(|guide| guide.until)
            .filter(|&until| until >= position && !self.cursor.is_in_region());
        self.next_look = if is_cleared {
            until.unwrap_or(u64::MAX).min(position + STRIDE)
        } else {
            0
        };
        Ok(is_cleared)
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        self.place.is_some() && self.cursor.position() >= self.end
    }

    /// The next item that is wanted, if it can be read yet.
    #[inline]
    pub fn next_item(&mut self) -> Result<Option<ScanItem>> {
        while !self.is_at_end() {
            let Some(mut place) = self.place else {
                if self.place()? {
                    continue;
                }
                return Ok(None);
            };
            if self.cursor.position() >= self.next_look {
                if self.look_around().or_else(|error| self.outlast(error))? {
                    continue;
                }
                return Ok(None);
            }
            let done = self.cursor.position();
            let next = self.cursor.advance();
            if self.unreleased
                > if matches!(next, Ok(None)) {
                    0
                } else {
                    RELEASE_EVERY
                }
            {
                self.release(done);
            }
            let examined = match next {
                Ok(None) if self.cursor.is_waiting_for_journal() => {
                    return self.await_journal().map(|()| None);
                }
                Ok(None) => return Ok(None),
                Ok(Some((entry, time))) => self
                    .examine(entry, time, &mut place)
                    .map(|what| (what, time)),
                Err(flaw) => Err(ReadFault::Feed(flaw)),
            };
            match examined {
                Ok((None, _)) => self.place = Some(place),
                Ok((Some(what), time)) => {
                    self.place = Some(place);
                    self.told = done + 1;
                    return Ok(Some(ScanItem {
                        global_seq: GlobalSeq(done + 1),
                        time,
                        body: what,
                    }));
                }
                Err(trouble) => {
                    if !self.recover(trouble, done + 1, place)? {
                        return Ok(None);
                    }
                }
            }
        }
        self.unpin();
        Ok(None)
    }

    fn release(&mut self, through: u64) {
        self.unreleased = 0;
        if let Some(pin) = &mut self.pin {
            pin.advance(through);
        }
    }

    /// Moves `place` past an entry.
    #[inline]
    fn examine(
        &mut self,
        entry: Entry,
        time: LogTime,
        place: &mut RecordProgress,
    ) -> Result<Option<ScanItemBody>, ReadFault> {
        self.unreleased += 64;
        let is_early = match self.start {
            ReadStart::Since(_) => self.time_bound.pass(self.cursor.position(), time),
            ReadStart::Entry(first) => self.cursor.position() < first.0,
            _ => false,
        };
        let (batch, first) = match entry {
            Entry::Committed { batch, first } => (batch, first),
            Entry::Hole { records, .. } => return Err(ReadFault::Hole { records, is_early }),
            Entry::StreamChanged(change) => {
                if self.name_access == ClientNameAccess::UntilStreams {
                    self.name_access = ClientNameAccess::Own;
                }
                if self.atlas.note(change, &mut self.cursor) {
                    self.next_look = 0;
                }
                return Ok(None);
            }
            _ => {
                let is_early = is_early || (1..place.wanted).contains(&place.upcoming);
                return Ok(self.examine_event(entry).filter(|_| !is_early));
            }
        };
        self.unreleased += batch.payload().len as usize;
        let scope = self.atlas.scope;
        if !scope.includes(batch.stream()) {
            return Ok(None);
        }
        let position = match (scope, place.upcoming) {
            (ReadScope::All, 0) if self.cursor.has_journal() => return Err(ReadFault::Unsettled),
            (ReadScope::All, upcoming @ 1..) => StreamSeq(upcoming),
            _ => first,
        };
        let is_first =
            std::mem::replace(&mut place.upcoming, position.0 + u64::from(batch.records())) == 0;
        if is_early || batch.records() == 0 || place.upcoming <= place.wanted {
            return Ok(None);
        }
        // The entries that could have told `seek` this were gone.
        if is_first
            && matches!(self.start, ReadStart::Record(record) if first > record)
            && !self.cursor.has_journal()
        {
            return Err(ReadFault::Trimmed(first));
        }
        if !self
            .atlas
            .admits(batch.stream(), &self.cursor)
            .map_err(ReadFault::Failed)?
            .ok_or(ReadFault::Unsettled)?
        {
            // The positions of the records after it count it in.
            self.basis = self.basis.max(self.cursor.position());
            return Ok(None);
        }
        self.cursor
            .load_payload(batch.source().lane, batch.payload())
            .map_err(ReadFault::Feed)?;
        let contents = BatchPayload::parse(batch.flags(), self.cursor.payload());
        let contents = contents
            .filter(|BatchPayload { records, .. }| match &mut self.lines {
                Some(lines) => lines.fill(records.clone()) == Some(batch.records().into()),
                None => records.clone().has_exactly(batch.records()),
            })
            .ok_or(ReadFault::Void(batch, first))?;
        if let Some((names, client)) = self.names.as_mut().zip(contents.client) {
            names
                .entry(batch.session())
                .or_insert_with(|| client.into());
        }
        Ok(Some(ScanItemBody::Batch {
            batch,
            first,
            position,
            skip: place.wanted.saturating_sub(position.0),
        }))
    }

    fn examine_event(&mut self, entry: Entry) -> Option<ScanItemBody> {
        let names = self.names.as_mut()?;
        let kind = match entry {
            Entry::Gap { first, last, .. } => EventKind::Gap { first, last },
            Entry::Ended {
                last,
                cause: SessionEndCause::Invalidated,
                ..
            } => EventKind::Invalidated { last_valid: last },
            Entry::Ended {
                cause: SessionEndCause::Banned,
                ..
            } => EventKind::Banned,
            Entry::Ended { session, .. } => return names.remove(&session).and(None),
            Entry::Opened { open, session, .. } => {
                self.cursor
                    .load_payload(open.source.lane, open.payload)
                    .ok()?;
                let (client, actor, _) = ClientIdentity::split(self.cursor.payload())?;
                if self.name_access != ClientNameAccess::Own || actor == self.atlas.actor() {
                    self.names.as_mut()?.insert(session, client?.into());
                }
                return None;
            }
            _ => return None,
        };
        Some(ScanItemBody::Event(entry.session(), kind))
    }

    /// The last record that it has returned or passed over, once it has come to its start.
    pub fn last_passed(&self) -> Option<StreamSeq> {
        let is_by_record = !matches!(self.start, ReadStart::Since(_) | ReadStart::Entry(_));
        let place = self
            .place
            .filter(|place| place.upcoming >= place.wanted && (is_by_record || self.told > 0))?;
        place.upcoming.checked_sub(1).map(StreamSeq)
    }
}
