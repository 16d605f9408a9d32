//! Reading the log from shared memory: copy, validate, check, deliver.

use std::collections::HashMap;

use embarcadero_shm::{LaneView, Lapped, ReaderPin, Region, SeatView};

use super::seek::{self, Start};
use super::{Delivery, Event, EventKind, Item};
use crate::client::Cursor;
use crate::protocol::records::Records;
use crate::protocol::{
    Batch, EndCause, Entry, GlobalSeq, LaneId, LogTime, Origin, Payload, SessionId, StreamId,
    StreamSeq,
};
use crate::{Error, ErrorCode, Result};

/// A reliable reader that is behind lets go of what it has read after about this many bytes, each
/// entry counting for its 64 as well.
const RELEASE_EVERY: usize = 16 << 10;

/// The part of a reader that never waits.
pub struct Walk {
    seat: SeatView,
    lanes: Box<[LaneView]>,
    start: Start,
    /// `None` until the start has been found.
    cursor: Option<Cursor>,
    /// Records before this one are skipped.
    first_record: StreamSeq,
    has_delivered: bool,
    follow: bool,
    /// The end of the log when the start was found.
    end: GlobalSeq,
    pin: Option<ReaderPin>,
    unreleased: usize,
    /// The names of the live sessions seen, kept only to label events.
    names: Option<HashMap<SessionId, String>>,
    payload: Vec<u8>,
}

/// An item whose bytes are in [`Walk::payload`].
#[derive(Clone, Copy)]
pub struct Found {
    global_seq: GlobalSeq,
    time: LogTime,
    what: What,
}

#[derive(Clone, Copy)]
enum What {
    /// With its first record's number, and how many of its records to skip.
    Batch(Batch, StreamSeq, u64),
    Event(SessionId, EventKind),
}

enum Flaw {
    Lapped,
    Damaged,
    Trimmed(StreamSeq),
}

impl Walk {
    pub fn new(
        region: &Region,
        start: Start,
        follow: bool,
        events: bool,
        pin: Option<ReaderPin>,
    ) -> Self {
        Self {
            lanes: region.lane_ids().map(|lane| region.lane(lane)).collect(),
            start,
            cursor: None,
            first_record: StreamSeq(0),
            has_delivered: false,
            follow,
            end: GlobalSeq(0),
            seat: region.seat(),
            pin,
            unreleased: 0,
            names: events.then(HashMap::new),
            payload: Vec::new(),
        }
    }

    /// Stops holding publishers back.
    pub fn unpin(&mut self) {
        self.pin = None;
    }

    /// Finds the start, unless a pin is not yet in force. Says whether the start is known.
    pub fn place(&mut self) -> Result<bool> {
        if self.cursor.is_none() && self.pin.as_ref().is_none_or(ReaderPin::is_in_force) {
            self.end = GlobalSeq(self.seat.committed());
            let place = seek::seek(&self.seat, &self.lanes, self.start, self.end)?;
            self.cursor = Some(Cursor::new(&self.seat, place.after));
            self.first_record = place.record;
            self.release(place.after);
        }
        Ok(self.cursor.is_some())
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        !self.follow && self.cursor.as_ref().is_some_and(|cursor| cursor.position() >= self.end)
    }

    /// The next item that is wanted, if it has been committed.
    #[inline]
    pub fn find(&mut self) -> Result<Option<Found>> {
        while !self.is_at_end() {
            let Some(cursor) = &mut self.cursor else {
                if self.place()? {
                    continue;
                }
                return Ok(None);
            };
            let (done, next) = (cursor.position(), cursor.advance());
            if self.unreleased > if matches!(next, Ok(None)) { 0 } else { RELEASE_EVERY } {
                self.release(done);
            }
            let global_seq = GlobalSeq(done.0 + 1);
            let examined = match next {
                Ok(None) => return Ok(None),
                Ok(Some((entry, time))) => self.examine(entry, time).map(|what| (what, time)),
                Err(Lapped) => Err(Flaw::Lapped),
            };
            match examined {
                Ok((Some(what), time)) => {
                    self.has_delivered = true;
                    return Ok(Some(Found { global_seq, time, what }));
                }
                Ok((None, _)) => {}
                Err(flaw) => self.recover(flaw, global_seq)?,
            }
        }
        self.unpin();
        Ok(None)
    }

    fn release(&mut self, through: GlobalSeq) {
        self.unreleased = 0;
        if let Some(pin) = &mut self.pin {
            pin.advance(through.0);
        }
    }

    #[inline]
    fn examine(&mut self, entry: Entry, time: LogTime) -> Result<Option<What>, Flaw> {
        self.unreleased += 64;
        if matches!(self.start, Start::Since(since) if time < since) {
            return Ok(None);
        }
        let Entry::Committed { batch, first } = entry else { return Ok(self.examine_event(entry)) };
        self.unreleased += batch.payload().len as usize;
        if batch.records() == 0 || first.0 + u64::from(batch.records()) <= self.first_record.0 {
            return Ok(None);
        }
        // The entries that could have told `seek` this were gone.
        if matches!(self.start, Start::Record(_)) && first > self.first_record {
            return Err(Flaw::Trimmed(first));
        }
        let skipped = self.first_record.0.saturating_sub(first.0);
        self.first_record = StreamSeq(first.0 + u64::from(batch.records()));
        self.copy(batch.source().lane, batch.payload())?;
        let (client, _, framed) = Origin::split(&self.payload).ok_or(Flaw::Damaged)?;
        if !Records(framed).are_exactly(batch.records()) {
            return Err(Flaw::Damaged);
        }
        if let Some((names, client)) = self.names.as_mut().zip(client) {
            names.entry(batch.session()).or_insert_with(|| client.into());
        }
        Ok(Some(What::Batch(batch, first, skipped)))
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
                self.copy(open.source.lane, open.payload).ok()?;
                let client = Origin::split(&self.payload)?.0?.into();
                return self.names.as_mut()?.insert(session, client).and(None);
            }
            _ => return None,
        };
        // An event before the first record asked for is not wanted either.
        let wanted =
            self.has_delivered || !matches!(self.start, Start::Record(record) if record.0 > 1);
        wanted.then_some(What::Event(entry.session(), kind))
    }

    #[inline]
    fn copy(&mut self, lane: LaneId, payload: Payload) -> Result<(), Flaw> {
        self.payload.resize(payload.len as usize, 0);
        let lapped = self.lanes[lane.index()].copy(payload.at, &mut self.payload).is_err();
        // Under a pin, only a broken publisher overwrites. That is damage, and the reader goes on.
        if lapped && self.pin.is_none() {
            Err(Flaw::Lapped)
        } else if crc32c::crc32c(&self.payload) != payload.crc {
            Err(Flaw::Damaged)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn recover(&mut self, flaw: Flaw, at: GlobalSeq) -> Result<()> {
        Err(match flaw {
            // The oldest records are the next to go. Nothing has been returned, so start again.
            Flaw::Lapped if self.start == Start::FirstKept && !self.has_delivered => {
                self.cursor = None;
                return Ok(());
            }
            Flaw::Lapped => Error::new(
                ErrorCode::Lagged,
                format!("entry {at} was overwritten before it was read"),
            )
            .with_help("a reliable reader makes publishers wait; a larger region.size keeps more")
            .with_number(at.0),
            Flaw::Damaged => {
                self.has_delivered = true;
                Error::new(
                    ErrorCode::Corrupt,
                    format!("the batch in entry {at} was damaged in its publisher's lane"),
                )
                .with_number(at.0)
            }
            Flaw::Trimmed(first) => seek::trimmed("record", first.0),
        })
    }

    #[inline]
    pub fn view(&self, Found { global_seq, time, what }: Found) -> Item<'_> {
        let time = time.into();
        match what {
            What::Batch(batch, first, skipped) => {
                let (session, client_seq) = (batch.session(), batch.client_seq());
                let (client, actor, framed) = Origin::split(&self.payload).expect("it was checked");
                let mut records = Records(framed);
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
            What::Event(session, kind) => {
                let client = self.names.as_ref().and_then(|names| names.get(&session));
                Item::Event(Event {
                    global_seq,
                    session,
                    client: client.map(String::as_str),
                    time,
                    kind,
                })
            }
        }
    }
}
