//! Picking what a reader asked for out of its feed.

mod found;
mod trouble;

use std::collections::HashMap;
use std::time::Duration;

use embarcadero_io::Stopwatch;
use embarcadero_protocol::records::Lines;
use embarcadero_protocol::wire::{ENDLESS, Start};
use embarcadero_protocol::{
    Contents, EndCause, Entry, Error, ErrorCode, EventKind, GlobalSeq, Identity, LogTime, Origin,
    Result, Scope, SessionId, StreamSeq, Tick,
};
use embarcadero_shm::{Lease, ReaderPin, Region};
use trouble::Trouble;

use super::atlas::Atlas;
use super::feed::Feed;
use super::guide::Guide;
use super::retrace::retrace;
use super::seek::{self, Place};
use super::tally;
use super::time_seek::TimeBound;
use crate::local::Local;

pub use found::{Found, What};

/// The most entries that a walk passes between two looks around.
const STRIDE: u64 = 4096;
/// A reliable reader that is behind lets go of what it has read after about this many bytes, each
/// entry counting for its 64 as well.
const RELEASE_EVERY: usize = 16 << 10;

/// What a reader asks for.
#[derive(Clone, Copy)]
pub struct Query {
    pub scope: Scope,
    pub start: Start,
    /// The last entry to read, or [`ENDLESS`]. Zero is the end of the log when the start is found.
    pub end: u64,
    /// Whether it reads only what is on disk, if there is a journal.
    pub durable: bool,
    pub reliable: bool,
    pub events: bool,
}

/// The part of a reader that never waits for the log to move.
pub struct Walk {
    pub feed: Feed,
    /// The last batch's records, if they are to be joined.
    pub lines: Option<Lines>,
    atlas: Atlas,
    /// Only for one stream's records, without events.
    guide: Option<Guide>,
    /// It looks around once it has got to this entry, and may do so this many more times.
    next_look: u64,
    looks_left: u64,
    start: Start,
    /// Where a start by time lies, once the start has been found.
    time_bound: TimeBound,
    /// `None` until the start has been found.
    place: Option<Place>,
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
    pub patience: Duration,
    /// Where that ended when the wait began, and when that was.
    stranded: Option<(u64, Tick)>,
    stopwatch: Stopwatch,
    /// The names of the live sessions seen, kept only to label events.
    names: Option<HashMap<SessionId, String>>,
    pub name_access: NameAccess,
}

/// Which clients' names a reader learns from the opening of their sessions. It learns any other
/// name with the first batch of that session that it is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NameAccess {
    /// All of them, for a reader that can open the log's files anyway.
    All,
    /// All of them while the log has only the default stream, and after that only its own.
    UntilStreams,
    /// Those of its own actor. Another's client may write only to private streams.
    Own,
}

impl Walk {
    pub fn new(feed: Feed, log: &Local, identity: Identity, query: Query, actor: String) -> Self {
        let Query {
            scope,
            start,
            end,
            reliable,
            events,
            ..
        } = query;
        let (place, told, basis, pin, unreleased, retried) = Default::default();
        let (names, is_open_ended) = (events.then(HashMap::new), end == 0);
        let mut walk = Self {
            feed,
            lines: None,
            atlas: Atlas::new(log, identity, scope, actor),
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
            patience: Duration::MAX,
            stranded: None,
            stopwatch: log.stopwatch.clone(),
            names,
            name_access: NameAccess::All,
        };
        walk.look_again();
        walk
    }

    pub fn in_region(log: &Local, region: &Region, query: Query, actor: String) -> Result<Self> {
        let disk = region.policy().journal.then(|| log.disk.clone());
        let durable_only = query.durable && disk.is_some();
        let mut walk = Self::new(
            Feed::new(disk, 0, durable_only),
            log,
            region.identity(),
            query,
            actor,
        );
        walk.switch(Some(region), u64::MAX).map(|()| walk)
    }

    /// Goes on in this region, or in none, in a log that has kept the entries up to `survivor`.
    pub fn switch(&mut self, region: Option<&Region>, survivor: u64) -> Result<()> {
        if self.rests_on() > survivor {
            return Err(super::rewound(survivor));
        }
        if self.feed.position() > survivor {
            self.place.iter_mut().for_each(|place| place.upcoming = 0);
        }
        if self.end != ENDLESS {
            self.end = self.end.min(survivor);
        }
        self.pin = None;
        self.feed.switch(region, survivor);
        self.atlas.switch(region.map(Region::identity));
        self.look_again();
        if let Some(region) = region.filter(|_| self.is_reliable) {
            let full = || {
                let (slots, whose) = (
                    region.local_reader_slots().count(),
                    region.member().map_or("log", |_| "member"),
                );
                Error::new(
                    ErrorCode::TableFull,
                    format!("the {whose} has {slots} reliable readers already"),
                )
            };
            self.pin = Some(region.claim_pin().map_err(Error::from)?.ok_or_else(full)?);
            self.release(self.feed.position());
        }
        Ok(())
    }

    /// Has it stop after about this many entries. Unless it `may_block`, it also stops before it would
    /// wait for the server or the disk.
    pub fn ration(&mut self, entries: u64, may_block: bool) {
        (self.looks_left, self.atlas.may_block, self.atlas.is_held_up) =
            (entries / STRIDE + 1, may_block, false);
    }

    /// Whether it has found nothing only because of its ration.
    pub fn is_held_up(&self) -> bool {
        self.atlas.is_held_up
    }

    /// Makes a reliable reader's hold end once the returned lease has not been renewed for `duration`.
    pub fn lease(&mut self, duration: Duration) -> Option<Lease> {
        self.pin.as_mut().map(|pin| pin.lease(duration))
    }

    /// Stops holding publishers back.
    pub fn unpin(&mut self) {
        self.pin = None;
    }

    /// Lets publishers go on for now, or holds them back again. It is for when the reader waits for
    /// something that needs the log to move.
    pub fn relax(&mut self, is_relaxed: bool) {
        let position = self.feed.position();
        match &mut self.pin {
            Some(pin) if is_relaxed => pin.relax(position),
            _ => self.release(position),
        }
    }

    /// The last entry that must stand for what the reader has been told to be true.
    pub fn rests_on(&self) -> u64 {
        self.told.max(self.basis)
    }

    /// The start and the end with which another walk would go on exactly where this one is.
    pub fn bookmark(&self) -> (Start, u64) {
        let next = GlobalSeq(self.feed.position() + 1);
        let start = match (self.start, self.place) {
            (start, None) => start,
            (_, Some(place)) if self.told > 0 && self.names.is_none() && place.upcoming > 0 => {
                Start::Record(StreamSeq(place.upcoming))
            }
            (Start::Entry(first), _) => Start::Entry(first.max(next)),
            _ if self.told > 0 => Start::Entry(next),
            // The other walk's oldest record may be a later one, and a reliable reader must hear of that.
            (Start::FirstKept, _) if self.is_reliable => Start::Entry(next),
            (Start::Last(_), Some(Place { wanted: 0, .. })) => Start::Entry(next),
            (Start::Last(_), Some(place)) => {
                Start::Record(StreamSeq(place.wanted.max(place.upcoming)))
            }
            (start, _) => start,
        };
        (start, self.end)
    }

    /// Like [`find`](Self::find), but leaves a batch for later unless the size of its payload `fits`.
    pub fn find_if(&mut self, fits: impl FnOnce(usize) -> bool) -> Result<Option<Found>> {
        let told = self.told;
        match self.find()? {
            Some(Found {
                global_seq,
                what: What::Batch {
                    batch, position, ..
                },
                ..
            }) if !fits(batch.payload().len as usize) => {
                self.feed.go_to(global_seq.0 - 1);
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
            || !(self.feed.has_journal() || self.pin.as_ref().is_none_or(ReaderPin::is_in_force))
        {
            return Ok(self.place.is_some());
        }
        let Self {
            feed, atlas, start, ..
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
        (self.place, self.basis) = (
            Some(place),
            if matches!(start, Start::Last(_)) {
                end
            } else {
                0
            },
        );
        if let Scope::Stream(stream) = atlas.scope {
            self.basis = self.basis.max(atlas.created(stream));
        }
        if self.is_open_ended {
            self.end = end;
        }
        self.look_again();
        self.release(self.feed.position());
        Ok(true)
    }

    /// Has it look around before the next entry, as if it had just begun.
    fn look_again(&mut self) {
        self.next_look = 0;
        if let Scope::Stream(stream) = self.atlas.scope {
            self.guide =
                (self.names.is_none() && self.feed.has_journal()).then(|| Guide::new(stream));
        }
    }

    /// Does what need not be done for each entry, and says whether the walk can go on now.
    #[inline(never)]
    fn look_around(&mut self) -> Result<bool> {
        if self.looks_left == 0 || !(self.atlas.may_block || self.feed.is_in_region()) {
            self.atlas.is_held_up = true;
            return Ok(false);
        }
        self.looks_left -= 1;
        // The atlas asks again only once it sees that the log has moved.
        self.feed.refresh();
        if self
            .guide
            .as_mut()
            .is_some_and(|guide| guide.lead(&mut self.feed))
        {
            self.atlas.leap_to(self.feed.position());
            self.release(self.feed.position());
        }
        let position = self.feed.position();
        // No batch says what its number is among all records.
        if let Some(place @ Place { upcoming: 0, .. }) = &mut self.place
            && self.atlas.scope == Scope::All
            && self.feed.has_journal()
        {
            match tally::by_points(&self.feed, Scope::All, position)? {
                Some(records) => place.upcoming = records + 1,
                // The journal will say whether it has yet to get there, or has been trimmed.
                None => self.feed.fall_back(position),
            }
        }
        let is_cleared = self.is_at_end() || self.atlas.is_cleared(&self.feed)?;
        let until = self
            .guide
            .as_ref()
            .map(|guide| guide.until)
            .filter(|&until| until >= position && !self.feed.is_in_region());
        self.next_look = if is_cleared {
            until.unwrap_or(u64::MAX).min(position + STRIDE)
        } else {
            0
        };
        Ok(is_cleared)
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        self.place.is_some() && self.feed.position() >= self.end
    }

    /// The next item that is wanted, if it can be read yet.
    #[inline]
    pub fn find(&mut self) -> Result<Option<Found>> {
        while !self.is_at_end() {
            let Some(mut place) = self.place else {
                if self.place()? {
                    continue;
                }
                return Ok(None);
            };
            if self.feed.position() >= self.next_look {
                if self.look_around().or_else(|error| self.outlast(error))? {
                    continue;
                }
                return Ok(None);
            }
            let (done, next) = (self.feed.position(), self.feed.advance());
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
                Ok(None) if self.feed.is_stranded() => return self.await_journal().map(|()| None),
                Ok(None) => return Ok(None),
                Ok(Some((entry, time))) => self
                    .examine(entry, time, &mut place)
                    .map(|what| (what, time)),
                Err(flaw) => Err(Trouble::Feed(flaw)),
            };
            match examined {
                Ok((None, _)) => self.place = Some(place),
                Ok((Some(what), time)) => {
                    (self.place, self.told) = (Some(place), done + 1);
                    return Ok(Some(Found {
                        global_seq: GlobalSeq(done + 1),
                        time,
                        what,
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
        place: &mut Place,
    ) -> Result<Option<What>, Trouble> {
        self.unreleased += 64;
        let is_early = match self.start {
            Start::Since(_) => self.time_bound.pass(self.feed.position(), time),
            Start::Entry(first) => self.feed.position() < first.0,
            _ => false,
        };
        let (batch, first) = match entry {
            Entry::Committed { batch, first } => (batch, first),
            Entry::Hole { records, .. } => return Err(Trouble::Hole { records, is_early }),
            Entry::Changed(change) => {
                if self.name_access == NameAccess::UntilStreams {
                    self.name_access = NameAccess::Own;
                }
                if self.atlas.note(change, &mut self.feed) {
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
        if !scope.has(batch.stream()) {
            return Ok(None);
        }
        let position = match (scope, place.upcoming) {
            (Scope::All, 0) if self.feed.has_journal() => return Err(Trouble::Unsettled),
            (Scope::All, upcoming @ 1..) => StreamSeq(upcoming),
            _ => first,
        };
        let is_first =
            std::mem::replace(&mut place.upcoming, position.0 + u64::from(batch.records())) == 0;
        if is_early || batch.records() == 0 || place.upcoming <= place.wanted {
            return Ok(None);
        }
        // The entries that could have told `seek` this were gone.
        if is_first
            && matches!(self.start, Start::Record(record) if first > record)
            && !self.feed.has_journal()
        {
            return Err(Trouble::Trimmed(first));
        }
        if !self
            .atlas
            .admits(batch.stream(), &self.feed)
            .map_err(Trouble::Failed)?
            .ok_or(Trouble::Unsettled)?
        {
            // The positions of the records after it count it in.
            self.basis = self.basis.max(self.feed.position());
            return Ok(None);
        }
        self.feed
            .load(batch.source().lane, batch.payload())
            .map_err(Trouble::Feed)?;
        let contents = Contents::parse(batch.flags(), self.feed.payload());
        let contents = contents
            .filter(|Contents { records, .. }| match &mut self.lines {
                Some(lines) => lines.fill(records.clone()) == Some(batch.records().into()),
                None => records.clone().are_exactly(batch.records()),
            })
            .ok_or(Trouble::Void(batch, first))?;
        if let Some((names, client)) = self.names.as_mut().zip(contents.client) {
            names
                .entry(batch.session())
                .or_insert_with(|| client.into());
        }
        Ok(Some(What::Batch {
            batch,
            first,
            position,
            skip: place.wanted.saturating_sub(position.0),
        }))
    }

    fn examine_event(&mut self, entry: Entry) -> Option<What> {
        let names = self.names.as_mut()?;
        let kind = match entry {
            Entry::Gap { first, last, .. } => EventKind::Gap { first, last },
            Entry::Ended {
                last,
                cause: EndCause::Invalidated,
                ..
            } => EventKind::Invalidated { last_valid: last },
            Entry::Ended {
                cause: EndCause::Banned,
                ..
            } => EventKind::Banned,
            Entry::Ended { session, .. } => return names.remove(&session).and(None),
            Entry::Opened { open, session, .. } => {
                self.feed.load(open.source.lane, open.payload).ok()?;
                let (client, actor, _) = Origin::split(self.feed.payload())?;
                if self.name_access != NameAccess::Own || actor == self.atlas.actor() {
                    self.names.as_mut()?.insert(session, client?.into());
                }
                return None;
            }
            _ => return None,
        };
        Some(What::Event(entry.session(), kind))
    }

    /// The last record that it has returned or passed over, once it has come to its start.
    pub fn passed(&self) -> Option<StreamSeq> {
        let is_by_record = !matches!(self.start, Start::Since(_) | Start::Entry(_));
        let place = self
            .place
            .filter(|place| place.upcoming >= place.wanted && (is_by_record || self.told > 0))?;
        place.upcoming.checked_sub(1).map(StreamSeq)
    }
}
