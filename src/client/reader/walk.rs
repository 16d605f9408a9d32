//! Picking what a reader asked for out of its feed, and saying why when it cannot be had.

use std::collections::HashMap;

use embarcadero_shm::{READER_SLOTS, ReaderPin, Region};

use super::feed::{Feed, Flaw};
use super::seek::{self, Place};
use super::{Delivery, Event, EventKind, Item};
use crate::client::local::Local;
use crate::protocol::wire::{ENDLESS, Start};
use crate::protocol::{
    Batch, Contents, EndCause, Entry, GlobalSeq, LogTime, Origin, Policy, SessionId, StreamId,
    StreamSeq,
};
use crate::{Error, ErrorCode, Result};

/// A reliable reader that is behind lets go of what it has read after about this many bytes, each
/// entry counting for its 64 as well.
const RELEASE_EVERY: usize = 16 << 10;

/// What a reader asks for.
#[derive(Clone, Copy)]
pub struct Query {
    pub start: Start,
    /// The last entry to read, or [`ENDLESS`]. Zero is the end of the log when the start is found.
    pub end: u64,
    /// Whether it reads only what is on disk, if there is a journal.
    pub durable: bool,
    pub reliable: bool,
    pub events: bool,
}

/// The part of a reader that never waits.
pub struct Walk {
    pub feed: Feed,
    start: Start,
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
    /// The names of the live sessions seen, kept only to label events.
    names: Option<HashMap<SessionId, String>>,
}

/// An item whose bytes are in the feed.
#[derive(Clone, Copy)]
pub struct Found {
    pub global_seq: GlobalSeq,
    pub time: LogTime,
    pub what: What,
}

#[derive(Clone, Copy)]
pub enum What {
    /// With its first record's number, and how many of its records to skip.
    Batch(Batch, StreamSeq, u64),
    Event(SessionId, EventKind),
}

enum Trouble {
    Feed(Flaw),
    /// The batch has no bytes, or not those of its records.
    Void,
    /// A repair has given up these records.
    Hole(u64, u64),
    Trimmed(StreamSeq),
}

impl Walk {
    pub fn new(feed: Feed, Query { start, end, reliable, events, .. }: Query) -> Self {
        let (place, told, basis, pin, unreleased, retried) = Default::default();
        let (names, is_open_ended) = (events.then(HashMap::new), end == 0);
        Self {
            feed,
            start,
            place,
            told,
            basis,
            end,
            is_open_ended,
            is_reliable: reliable,
            pin,
            unreleased,
            retried,
            names,
        }
    }

    pub fn in_region(log: &Local, region: &Region, query: Query) -> Result<Self> {
        let disk = Policy::of(region).journal.then(|| log.disk.clone());
        let durable_only = query.durable && disk.is_some();
        let mut walk = Self::new(Feed::new(disk, 0, durable_only), query);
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
        if let Some(region) = region.filter(|_| self.is_reliable) {
            let full = || {
                Error::new(
                    ErrorCode::TableFull,
                    format!("the log has {READER_SLOTS} reliable readers already"),
                )
            };
            self.pin = Some(region.claim_pin().map_err(Error::region)?.ok_or_else(full)?);
            self.release(self.feed.position());
        }
        Ok(())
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
            Some(Found { global_seq, what: What::Batch(batch, first, _), .. })
                if !fits(batch.payload().len as usize) =>
            {
                self.feed.go_to(global_seq.0 - 1);
                self.place.iter_mut().for_each(|place| place.upcoming = first.0);
                self.told = told;
                Ok(None)
            }
            found => Ok(found),
        }
    }

    /// Finds the start, unless that must wait for a pin to be in force. Says whether it is known.
    pub fn place(&mut self) -> Result<bool> {
        if self.place.is_none()
            && (self.feed.has_journal() || self.pin.as_ref().is_none_or(ReaderPin::is_in_force))
        {
            let end = self.feed.refresh();
            self.place = Some(seek::seek(&mut self.feed, self.start, end, self.names.is_some())?);
            self.basis = if matches!(self.start, Start::Last(_)) { end } else { 0 };
            if self.is_open_ended {
                self.end = end;
            }
            self.release(self.feed.position());
        }
        Ok(self.place.is_some())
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
            let (done, next) = (self.feed.position(), self.feed.advance());
            if self.unreleased > if matches!(next, Ok(None)) { 0 } else { RELEASE_EVERY } {
                self.release(done);
            }
            let examined = match next {
                Ok(None) => return Ok(None),
                Ok(Some((entry, time))) => {
                    self.examine(entry, time, &mut place).map(|what| (what, time))
                }
                Err(flaw) => Err(Trouble::Feed(flaw)),
            };
            match examined {
                Ok((None, _)) => self.place = Some(place),
                Ok((Some(what), time)) => {
                    (self.place, self.told) = (Some(place), done + 1);
                    return Ok(Some(Found { global_seq: GlobalSeq(done + 1), time, what }));
                }
                Err(trouble) => self.recover(trouble, done + 1, place)?,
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
            Start::Since(since) => time < since,
            Start::Entry(first) => self.feed.position() < first.0,
            _ => false,
        };
        let (batch, first) = match entry {
            Entry::Committed { batch, first } => (batch, first),
            Entry::Hole { records, .. } => {
                let first = place.upcoming.max(place.wanted);
                place.upcoming += records;
                let is_missed = !is_early && first < place.upcoming;
                return if is_missed {
                    Err(Trouble::Hole(first, place.upcoming - 1))
                } else {
                    Ok(None)
                };
            }
            _ => {
                let is_early = is_early || (1..place.wanted).contains(&place.upcoming);
                return Ok(self.examine_event(entry).filter(|_| !is_early));
            }
        };
        self.unreleased += batch.payload().len as usize;
        let is_first =
            std::mem::replace(&mut place.upcoming, first.0 + u64::from(batch.records())) == 0;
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
        self.feed.load(batch.source().lane, batch.payload()).map_err(Trouble::Feed)?;
        let contents = Contents::parse(&batch, self.feed.payload());
        let contents = contents
            .filter(|it| it.records.clone().are_exactly(batch.records()))
            .ok_or(Trouble::Void)?;
        if let Some((names, client)) = self.names.as_mut().zip(contents.client) {
            names.entry(batch.session()).or_insert_with(|| client.into());
        }
        Ok(Some(What::Batch(batch, first, place.wanted.saturating_sub(first.0))))
    }

    fn examine_event(&mut self, entry: Entry) -> Option<What> {
        let names = self.names.as_mut()?;
        let kind = match entry {
            Entry::Gap { first, last, .. } => EventKind::Gap { first, last },
            Entry::Ended { last, cause: EndCause::Invalidated, .. } => {
                EventKind::Invalidated { last_valid: last }
            }
            Entry::Ended { cause: EndCause::Banned, .. } => EventKind::Banned,
            Entry::Ended { session, .. } => return names.remove(&session).and(None),
            Entry::Opened { open, session, .. } => {
                self.feed.load(open.source.lane, open.payload).ok()?;
                let client = Origin::split(self.feed.payload())?.0?.into();
                return self.names.as_mut()?.insert(session, client).and(None);
            }
            _ => return None,
        };
        Some(What::Event(entry.session(), kind))
    }

    /// Finds another way to the entry `at`, or says why there is none. `past` is the place after it.
    #[cold]
    fn recover(&mut self, trouble: Trouble, at: u64, past: Place) -> Result<()> {
        // Under a pin, only a broken publisher overwrites. That is damage, and the reader goes on.
        let is_lapped = matches!(trouble, Trouble::Feed(Flaw::Lapped))
            && !self.feed.has_journal()
            && self.pin.is_none();
        let why = match trouble {
            Trouble::Feed(Flaw::Journal(error)) if error.code() == ErrorCode::Trimmed => {
                return self.pass_trimmed(past);
            }
            _ if is_lapped && self.takes_any_start() => {
                self.place = None;
                return Ok(());
            }
            _ if is_lapped => {
                return Err(Error::new(
                    ErrorCode::Lagged,
                    format!("entry {at} was overwritten before it was read"),
                )
                .with_help(
                    "a reliable reader makes publishers wait; with the journal on, none is lapped",
                )
                .with_number(at));
            }
            Trouble::Trimmed(first) => {
                return Err(seek::trimmed("record", first.0).with_help(seek::REGION_HELP));
            }
            // What was read ahead may have been a torn tail that a restart has replaced since.
            Trouble::Feed(Flaw::Journal(error))
                if std::mem::replace(&mut self.retried, at) == at =>
            {
                return Err(error);
            }
            Trouble::Feed(_) if self.feed.has_journal() => {
                self.feed.fall_back(at - 1);
                return Ok(());
            }
            Trouble::Feed(_) | Trouble::Void => {
                format!("the bytes of the batch in entry {at} were damaged, and are gone")
            }
            Trouble::Hole(first, last) => {
                format!("a repair has given up the records {first} to {last}")
            }
        };
        (self.place, self.told) = (Some(past), self.feed.position());
        Err(Error::new(ErrorCode::Corrupt, why).with_number(at))
    }

    /// The oldest records are the next to go. Until one has been returned, any will do as the first.
    fn takes_any_start(&self) -> bool {
        self.start == Start::FirstKept && self.told == 0
    }

    /// Retention has overtaken the reader, which goes on if it has missed nothing that it wants.
    fn pass_trimmed(&mut self, place: Place) -> Result<()> {
        let first_kept = self.feed.seek(|_| false)?;
        let is_before_start = match self.start {
            Start::Entry(entry) => first_kept.seq < entry.0,
            Start::Since(time) => first_kept.time < time,
            _ => first_kept.records + 1 < place.wanted,
        };
        let has_every_record = first_kept.records < place.wanted.max(place.upcoming);
        if !(self.takes_any_start() || is_before_start || has_every_record && self.names.is_none())
        {
            return Err(seek::trimmed("record", first_kept.records + 1));
        }
        self.place = Some(Place { upcoming: first_kept.records + 1, ..place });
        Ok(())
    }

    /// The last record that it has returned or passed over, once it has come to its start.
    pub fn passed(&self) -> Option<StreamSeq> {
        let is_by_record = !matches!(self.start, Start::Since(_) | Start::Entry(_));
        let place = self
            .place
            .filter(|place| place.upcoming >= place.wanted && (is_by_record || self.told > 0))?;
        place.upcoming.checked_sub(1).map(StreamSeq)
    }

    /// The name of a session's client, if the reader has asked for events and has seen it.
    pub fn client_of(&self, session: SessionId) -> Option<&str> {
        self.names.as_ref()?.get(&session).map(String::as_str)
    }

    #[inline]
    pub fn view(&self, Found { global_seq, time, what }: Found) -> Item<'_> {
        let time = time.into();
        match what {
            What::Batch(batch, first, skipped) => {
                let (session, client_seq) = (batch.session(), batch.client_seq());
                let Contents { client, actor, mut records, .. } =
                    Contents::parse(&batch, self.feed.payload()).expect("it was checked");
                records.by_ref().take(skipped as usize).for_each(drop);
                let (stream, stream_seq) = (StreamId::DEFAULT_NAME, StreamSeq(first.0 + skipped));
                Item::Batch(Delivery {
                    global_seq,
                    stream,
                    stream_seq,
                    client,
                    actor,
                    session,
                    client_seq,
                    time,
                    records,
                })
            }
            What::Event(session, kind) => Item::Event(Event {
                global_seq,
                session,
                client: self.client_of(session),
                time,
                kind,
            }),
        }
    }
}
