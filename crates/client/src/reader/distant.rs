//! A reader's source behind brokers. It always knows the query with which another broker would go on
//! exactly where this one has got to.

use std::ops::Range;
use std::time::{Duration, Instant};

use embarcadero_io::{CHECK_EVERY, Idler};
use embarcadero_protocol::records::Lines;
use embarcadero_protocol::wire::{ENDLESS, FromBroker, Rest, Start, ToBroker};
use embarcadero_protocol::{
    Contents, Error, ErrorCode, EventKind, GlobalSeq, Result, StreamSeq, Tick, crc32c,
};
use embarcadero_storage::read::{Query, rewound};

use super::{Cursor, Delivery, Event, Item, Source};
use crate::remote::{Caller, Change, Fleet, Remote, Spread};
use crate::streams::Address;

pub struct Distant {
    fleet: Fleet,
    /// The line that is reading.
    line: Option<usize>,
    query: Query,
    stream: Option<Address>,
    /// The start that the program asked for.
    start: Start,
    /// The last entry that must stand for what the program has been told to be true.
    rests_on: u64,
    passed: Option<StreamSeq>,
    is_placed: bool,
    is_at_end: bool,
    timeout: Duration,
    /// It saves the cursor on a connection of its own, where no records are in the way.
    caller: Option<Caller>,
    lines: Option<Lines>,
}

impl Distant {
    pub fn new(
        remote: &Remote,
        query: Query,
        stream: Option<Address>,
        timeout: Duration,
    ) -> Result<Self> {
        let (line, rests_on, passed, is_placed, is_at_end, caller) = Default::default();
        let fleet = Fleet::new(remote, Spread::One, timeout)?;
        Ok(Self {
            fleet,
            line,
            query,
            stream,
            start: query.start,
            rests_on,
            passed,
            is_placed,
            is_at_end,
            timeout,
            caller,
            lines: None,
        })
    }

    fn now(&self) -> Tick {
        self.fleet.remote().stopwatch.now()
    }

    /// Keeps one line reading.
    fn connect(&mut self, now: Tick) -> Result<()> {
        self.fleet.maintain(now);
        while let Some(change) = self.fleet.change().map_err(|error| self.explain(error))? {
            match change {
                Change::Up(line) => {
                    if let Some(stream) = &self.stream {
                        let lineage = &self.fleet.remote().lineage;
                        stream.require_in(&lineage.ancestry_of(self.fleet.identity()))?;
                    }
                    let Query {
                        scope,
                        start,
                        end,
                        durable,
                        reliable,
                        events,
                    } = self.query;
                    if !self.is_at_end {
                        self.fleet.send(
                            line,
                            ToBroker::Read {
                                scope,
                                start,
                                end,
                                durable,
                                reliable,
                                events,
                            },
                        );
                    }
                    self.fleet.expect(line, now);
                    self.line = Some(line);
                }
                Change::Down(_) => self.line = None,
                Change::Moved { survivor, is_exact } => {
                    let on_disk = if self.query.durable {
                        u64::MAX
                    } else {
                        self.fleet.durable()
                    };
                    self.rewind(if is_exact {
                        survivor
                    } else {
                        survivor.min(on_disk)
                    })?;
                }
            }
        }
        self.fleet.flush();
        Ok(())
    }

    fn rewind(&mut self, survivor: u64) -> Result<()> {
        if self.rests_on > survivor {
            return Err(rewound(survivor));
        }
        // It may have passed entries that had nothing for it, and whose numbers are given out again.
        if let Start::Entry(next) = &mut self.query.start {
            let first = if let Start::Entry(first) = self.start {
                first
            } else {
                GlobalSeq(1)
            };
            *next = (*next)
                .min(GlobalSeq(survivor.saturating_add(1)))
                .max(first);
        }
        if self.query.end != ENDLESS && self.is_placed {
            self.query.end = self.query.end.min(survivor);
            self.is_at_end |= self.query.end == 0;
        }
        Ok(())
    }

    /// Without a journal, a start that is gone by the time of a move is a lap.
    fn explain(&self, error: Error) -> Error {
        let has_begun = self.rests_on > 0 || self.query.reliable && self.is_placed;
        match error.code() {
            ErrorCode::Trimmed if has_begun && !self.fleet.policy().journal => error.recoded(
                ErrorCode::Lagged,
                "the rest was overwritten while the reader changed brokers",
            ),
            _ => error,
        }
    }

    /// The frame of the next item, if it has come. With `only_place` it stops once the start is known.
    fn find(&mut self, only_place: bool) -> Result<Option<Range<usize>>> {
        let (now, mut has_looked) = (self.now(), false);
        while !(self.is_at_end || only_place && self.is_placed) {
            match self
                .line
                .and_then(|line| Some((line, self.fleet.pull(line, now)?)))
            {
                Some((line, frame)) if self.examine(line, frame.clone(), now)? => {
                    return Ok(Some(frame));
                }
                Some(_) => {}
                None if has_looked => {
                    self.line
                        .into_iter()
                        .for_each(|line| self.fleet.hang_up_if_silent(line, now));
                    return self.fleet.check(true, now).map(|()| None);
                }
                None => has_looked = self.connect(now).map(|()| true)?,
            }
        }
        Ok(None)
    }

    /// Moves the query past a frame, and says whether that is an item.
    fn examine(&mut self, line: usize, frame: Range<usize>, now: Tick) -> Result<bool> {
        let entry = match self.fleet.frame(line, frame) {
            FromBroker::Records {
                entry,
                position,
                flags,
                crc,
                payload: Rest(payload),
                ..
            } => {
                let contents = Contents::parse(flags, payload).filter(|_| crc32c(payload) == crc);
                let count = contents.and_then(|Contents { records, .. }| match &mut self.lines {
                    Some(lines) => lines.fill(records),
                    None => Some(records.count() as u64),
                });
                let Some(count) = count else {
                    self.fleet.hang_up(
                        line,
                        Error::new(ErrorCode::Corrupt, "a batch was damaged on its way"),
                        now,
                    );
                    return Ok(false);
                };
                self.passed = position
                    .0
                    .saturating_add(count)
                    .checked_sub(1)
                    .map(StreamSeq);
                self.fleet.note_intact();
                entry
            }
            FromBroker::Event {
                entry,
                kind,
                first,
                last,
                ..
            } if EventKind::decode(kind, first, last).is_some() => entry,
            FromBroker::Position {
                restart,
                end,
                rests_on,
                next_record,
            } => {
                (self.query.start, self.query.end, self.is_placed) = (restart, end, true);
                self.rests_on = self.rests_on.max(rests_on);
                self.passed = next_record.checked_sub(1).map(StreamSeq).or(self.passed);
                // As an end, zero would ask the next broker for more.
                self.is_at_end = end == 0;
                return Ok(false);
            }
            FromBroker::Skipped { json: Rest(json) } => return Err(Error::from_json(json)),
            FromBroker::End {} => {
                self.is_at_end = true;
                return Ok(false);
            }
            _ => return Ok(false),
        };
        self.rests_on = self.rests_on.max(entry.0);
        // By record where it can be, since retention may remove entries that hold none.
        self.query.start = match self.passed.filter(|_| !self.query.events) {
            Some(last) => Start::Record(StreamSeq(last.0.saturating_add(1))),
            None => Start::Entry(GlobalSeq(entry.0.saturating_add(1))),
        };
        Ok(true)
    }

    fn view(&self, frame: Range<usize>) -> Option<Item<'_>> {
        Some(match self.fleet.frame(self.line?, frame) {
            FromBroker::Records {
                entry,
                time,
                session,
                client_seq,
                first,
                skip,
                flags,
                position,
                stream,
                payload,
                ..
            } => {
                let Contents {
                    client,
                    actor,
                    mut records,
                    key,
                    ..
                } = Contents::parse(flags, payload.0)?;
                records.by_ref().take(skip as usize).for_each(drop);
                let ([stream_seq, position], time) = (
                    [first, position].map(|it| StreamSeq(it.0.saturating_add(skip.into()))),
                    time.into(),
                );
                Item::Batch(Delivery {
                    global_seq: entry,
                    stream,
                    stream_seq,
                    position,
                    client,
                    actor,
                    session,
                    client_seq,
                    time,
                    records,
                    key,
                    lines: self.lines.as_ref().filter(|_| skip == 0),
                })
            }
            FromBroker::Event {
                entry,
                time,
                session,
                kind,
                first,
                last,
                client,
            } => {
                let (client, kind) = (
                    Some(client).filter(|name| !name.is_empty()),
                    EventKind::decode(kind, first, last)?,
                );
                Item::Event(Event {
                    global_seq: entry,
                    session,
                    client,
                    time: time.into(),
                    kind,
                })
            }
            _ => return None,
        })
    }

    /// Calls `look` whenever the sockets may have news, until it finds something or the time is up.
    fn wait<T>(
        &mut self,
        timeout: Duration,
        mut look: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (mut found, mut since) = (look(self).transpose(), None);
        while found.is_none()
            && !timeout.is_zero()
            && since.get_or_insert_with(Instant::now).elapsed() < timeout
        {
            let left =
                timeout.saturating_sub(since.map_or(Duration::ZERO, |since| since.elapsed()));
            found = self
                .fleet
                .vigil()
                .wait(&mut Idler::new(false), left.min(CHECK_EVERY), || {
                    look(self).transpose()
                });
        }
        found.transpose().inspect_err(|error| {
            if super::is_last_word(error) {
                self.fleet.disband();
            }
        })
    }

    fn relax(&mut self, relaxed: bool) {
        if let Some(line) = self.line.filter(|_| self.query.reliable && !self.is_at_end) {
            self.fleet.send(line, ToBroker::Relax { relaxed });
            self.fleet.flush();
        }
    }

    /// Finds out whether the log has a new region, and whether what was read is still in it.
    fn reconnect(&mut self) -> Result<()> {
        let now = self.now();
        if let Some(line) = self.line.take() {
            self.fleet.hang_up(
                line,
                Error::new(ErrorCode::NoServer, "its server is restarting"),
                now,
            );
        }
        let is_up = |this: &mut Self| {
            let now = this.now();
            this.connect(now)
                .and_then(|()| this.fleet.check(true, now))
                .map(|()| this.line)
        };
        self.wait(Duration::MAX, is_up).map(drop)
    }
}

impl Source for Distant {
    fn join_into(&mut self, lines: Lines) {
        self.lines = Some(lines);
    }

    fn begin(&mut self) -> Result<()> {
        self.connect(self.now())
    }

    fn await_place(&mut self) -> Result<()> {
        self.wait(Duration::MAX, |this| {
            this.find(true)
                .map(|_| (this.is_placed || this.is_at_end).then_some(()))
        })
        .map(drop)
    }

    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        let found = self.wait(timeout, |this| {
            this.find(false)
                .map(|found| found.map(Some).or(this.is_at_end.then_some(None)))
        })?;
        Ok(found.flatten().and_then(|frame| self.view(frame)))
    }

    fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    fn passed(&self) -> Option<StreamSeq> {
        self.passed
    }

    fn save_cursor(&mut self, cursor: &Cursor, position: StreamSeq) -> Result<Result<()>> {
        let since = Instant::now();
        loop {
            let call = cursor.moving(position, self.fleet.incarnation());
            let mut caller = self
                .caller
                .take()
                .map_or_else(|| Caller::new(self.fleet.remote(), self.timeout), Ok)?;
            self.relax(true);
            let reply = caller.call(&call);
            self.relax(false);
            match reply {
                Err(error)
                    if error.code() == ErrorCode::NoServer && since.elapsed() < self.timeout =>
                {
                    std::thread::sleep(CHECK_EVERY);
                    self.reconnect()?;
                }
                reply => {
                    self.caller = Some(caller);
                    return Ok(reply.map(drop));
                }
            }
        }
    }
}
