//! A reader's source behind brokers. It always knows the query with which another broker would go on
//! exactly where this one has got to.

use std::ops::Range;
use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, NO_END, ReadStart, TrailingBytes};
use embarcadero_protocol::{
    BatchPayload, Error, ErrorCode, EventKind, GlobalSeq, MonotonicTime, Result, StreamSeq, crc32c,
};
use embarcadero_storage::read::{ReadQuery, rewound};

use super::{Delivery, Event, Item, NamedCursor, ReaderSource};
use crate::remote::{BrokerPool, ConnectTo, PoolEvent, RemoteAdminClient, RemoteLog};
use crate::streams::StreamAddress;

pub struct RemoteSource {
    fleet: BrokerPool,
    /// The line that is reading.
    line: Option<usize>,
    query: ReadQuery,
    stream: Option<StreamAddress>,
    /// The start that the program asked for.
    start: ReadStart,
    /// The last entry that must stand for what the program has been told to be true.
    rests_on: u64,
    passed: Option<StreamSeq>,
    is_placed: bool,
    is_at_end: bool,
    timeout: Duration,
    /// It saves the cursor on a connection of its own, where no records are in the way.
    caller: Option<RemoteAdminClient>,
    lines: Option<DelimitedRecords>,
}

impl RemoteSource {
    pub fn new(
        remote: &RemoteLog,
        query: ReadQuery,
        stream: Option<StreamAddress>,
        timeout: Duration,
    ) -> Result<Self> {
        let (line, rests_on, passed, is_placed, is_at_end, caller) = Default::default();
        let fleet = BrokerPool::new(remote, ConnectTo::One, timeout)?;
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

    fn now(&self) -> MonotonicTime {
        self.fleet.remote().clock.now()
    }

    /// Keeps one line reading.
    fn connect(&mut self, now: MonotonicTime) -> Result<()> {
        self.fleet.maintain(now);
        while let Some(change) = self
            .fleet
            .next_event()
            .map_err(|error| self.explain(error))?
        {
            match change {
                PoolEvent::Connected(line) => {
                    if let Some(stream) = &self.stream {
                        let lineage = &self.fleet.remote().known_history;
                        stream.require_in(&lineage.inherited_by(self.fleet.identity()))?;
                    }
                    let ReadQuery {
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
                            ClientFrame::Read {
                                scope,
                                start,
                                end,
                                durable,
                                reliable,
                                events,
                            },
                        );
                    }
                    self.fleet.reset_silence(line, now);
                    self.line = Some(line);
                }
                PoolEvent::Disconnected(_) => self.line = None,
                PoolEvent::RegionReplaced { survivor, is_exact } => {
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
        if let ReadStart::Entry(next) = &mut self.query.start {
            let first = if let ReadStart::Entry(first) = self.start {
                first
            } else {
                GlobalSeq(1)
            };
            *next = (*next)
                .min(GlobalSeq(survivor.saturating_add(1)))
                .max(first);
        }
        if self.query.end != NO_END && self.is_placed {
            self.query.end = self.query.end.min(survivor);
            self.is_at_end |= self.query.end == 0;
        }
        Ok(())
    }

    /// Without a journal, a start that is gone by the time of a move is a lap.
    fn explain(&self, error: Error) -> Error {
        let has_begun = self.rests_on > 0 || self.query.reliable && self.is_placed;
        match error.code() {
            ErrorCode::Trimmed if has_begun && !self.fleet.policy().has_journal => error.escalate(
                ErrorCode::Lagged,
                "the rest was overwritten while the reader changed brokers",
            ),
            _ => error,
        }
    }

    /// The frame of the next item, if it has come. With `only_place` it stops once the start is known.
    fn find(&mut self, only_place: bool) -> Result<Option<Range<usize>>> {
        let now = self.now();
        let mut has_looked = false;
        while !(self.is_at_end || only_place && self.is_placed) {
            match self
                .line
                .and_then(|line| Some((line, self.fleet.next_frame(line, now)?)))
            {
                Some((line, frame)) if self.examine(line, frame.clone(), now)? => {
                    return Ok(Some(frame));
                }
                Some(_) => {}
                None if has_looked => {
                    self.line
                        .into_iter()
                        .for_each(|line| self.fleet.disconnect_if_silent(line, now));
                    return self.fleet.check_timeout(true, now).map(|()| None);
                }
                None => has_looked = self.connect(now).map(|()| true)?,
            }
        }
        Ok(None)
    }

    /// Moves the query past a frame, and says whether that is an item.
    fn examine(&mut self, line: usize, frame: Range<usize>, now: MonotonicTime) -> Result<bool> {
        let entry = match self.fleet.decode_frame(line, frame) {
            BrokerFrame::Records {
                entry,
                position,
                flags,
                crc,
                payload: TrailingBytes(payload),
                ..
            } => {
                let contents =
                    BatchPayload::parse(flags, payload).filter(|_| crc32c(payload) == crc);
                let count =
                    contents.and_then(|BatchPayload { records, .. }| match &mut self.lines {
                        Some(lines) => lines.fill(records),
                        None => Some(records.count() as u64),
                    });
                let Some(count) = count else {
                    self.fleet.disconnect(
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
                self.fleet.note_intact_batch();
                entry
            }
            BrokerFrame::Event {
                entry,
                kind,
                first,
                last,
                ..
            } if EventKind::decode(kind, first, last).is_some() => entry,
            BrokerFrame::Position {
                restart,
                end,
                rests_on,
                next_record,
            } => {
                self.query.start = restart;
                self.query.end = end;
                self.is_placed = true;
                self.rests_on = self.rests_on.max(rests_on);
                self.passed = next_record.checked_sub(1).map(StreamSeq).or(self.passed);
                // As an end, zero would ask the next broker for more.
                self.is_at_end = end == 0;
                return Ok(false);
            }
            BrokerFrame::Skipped {
                json: TrailingBytes(json),
            } => return Err(Error::from_json(json)),
            BrokerFrame::End {} => {
                self.is_at_end = true;
                return Ok(false);
            }
            _ => return Ok(false),
        };
        self.rests_on = self.rests_on.max(entry.0);
        // By record where it can be, since retention may remove entries that hold none.
        self.query.start = match self.passed.filter(|_| !self.query.events) {
            Some(last) => ReadStart::Record(StreamSeq(last.0.saturating_add(1))),
            None => ReadStart::Entry(GlobalSeq(entry.0.saturating_add(1))),
        };
        Ok(true)
    }

    fn view(&self, frame: Range<usize>) -> Option<Item<'_>> {
        Some(match self.fleet.decode_frame(self.line?, frame) {
            BrokerFrame::Records {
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
                let BatchPayload {
                    client,
                    actor,
                    mut records,
                    key,
                    ..
                } = BatchPayload::parse(flags, payload.0)?;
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
            BrokerFrame::Event {
                entry,
                time,
                session,
                kind,
                first,
                last,
                client,
            } => {
                let client = Some(client).filter(|name| !name.is_empty());
                let kind = EventKind::decode(kind, first, last)?;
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
        let mut found = look(self).transpose();
        let mut since = None;
        while found.is_none()
            && !timeout.is_zero()
            && since.get_or_insert_with(Instant::now).elapsed() < timeout
        {
            let left =
                timeout.saturating_sub(since.map_or(Duration::ZERO, |since| since.elapsed()));
            found = self.fleet.wait_handle().wait(
                &mut IdleStrategy::new(false),
                left.min(HEALTH_CHECK_INTERVAL),
                || look(self).transpose(),
            );
        }
        found.transpose().inspect_err(|error| {
            if super::is_last_word(error) {
                self.fleet.shut_down();
            }
        })
    }

    fn relax(&mut self, relaxed: bool) {
        if let Some(line) = self.line.filter(|_| self.query.reliable && !self.is_at_end) {
            self.fleet.send(line, ClientFrame::Relax { relaxed });
            self.fleet.flush();
        }
    }

    /// Finds out whether the log has a new region, and whether what was read is still in it.
    fn reconnect(&mut self) -> Result<()> {
        let now = self.now();
        if let Some(line) = self.line.take() {
            self.fleet.disconnect(
                line,
                Error::new(ErrorCode::NoServer, "its server is restarting"),
                now,
            );
        }
        let is_up = |this: &mut Self| {
            let now = this.now();
            this.connect(now)
                .and_then(|()| this.fleet.check_timeout(true, now))
                .map(|()| this.line)
        };
        self.wait(Duration::MAX, is_up).map(drop)
    }
}

impl ReaderSource for RemoteSource {
    fn join_into(&mut self, lines: DelimitedRecords) {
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

    fn save_cursor(&mut self, cursor: &NamedCursor, position: StreamSeq) -> Result<Result<()>> {
        let since = Instant::now();
        loop {
            let call = cursor.moving(position, self.fleet.incarnation());
            let mut caller = self.caller.take().map_or_else(
                || RemoteAdminClient::new(self.fleet.remote(), self.timeout),
                Ok,
            )?;
            self.relax(true);
            let reply = caller.call(&call);
            self.relax(false);
            match reply {
                Err(error)
                    if error.code() == ErrorCode::NoServer && since.elapsed() < self.timeout =>
                {
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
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
