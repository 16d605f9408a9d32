//! The source of a reader behind brokers.
//!
//! The source sends one broker a `Read` frame, and the broker answers with a `Records` frame for
//! each batch. After each frame the source updates its query, so that another broker could continue
//! exactly where this one has stopped.

use std::ops::Range;
use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, NO_END, ReadStart, TrailingBytes};
use embarcadero_protocol::{
    BatchPayload, Error, ErrorCode, EventKind, GlobalSeq, MonotonicTime, Result, StreamSeq, crc32c,
};
use embarcadero_storage::read::{ReadQuery, rewound};

use super::item::{Delivery, Event, Item};
use super::{NamedCursor, ReaderSource, ReaderSourceOptions, SaveCursorError, is_fatal};
use crate::remote::{
    BrokerConnectPolicy, BrokerPool, BrokerPoolEvent, RemoteAdminClient, RemoteLog,
};
use crate::streams::VersionedStreamId;

/// Gives a reader its items from a broker, and moves to another broker when that one fails.
pub struct RemoteReaderSource {
    pool: BrokerPool,
    /// The index of the broker that is being read from.
    broker: Option<usize>,
    /// The query with which a broker would continue after the last frame.
    query: ReadQuery,
    stream: Option<VersionedStreamId>,
    /// The start that the program asked for.
    first_start: ReadStart,
    /// The last entry that must stay in the log for all that the program has been told to remain
    /// true.
    depends_on: u64,
    last_passed: Option<StreamSeq>,
    /// True once a broker has found the start.
    has_start: bool,
    is_at_end: bool,
    timeout: Duration,
    /// Saves the cursor on a separate connection, where the reply does not queue behind records.
    admin: Option<RemoteAdminClient>,
    lines: Option<DelimitedRecords>,
}

/// The point at which [`RemoteReaderSource::receive`] stops taking frames.
#[derive(Clone, Copy, PartialEq)]
enum ReceiveStopCondition {
    StartKnown,
    NextItem,
}

impl ReaderSource for RemoteReaderSource {
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        let mut frame = None;
        self.wait_until(timeout, |source| {
            frame = source.receive(ReceiveStopCondition::NextItem)?;
            Ok(frame.is_some() || source.is_at_end)
        })?;
        Ok(frame.and_then(|frame| self.to_item(frame)))
    }

    fn look_for_start(&mut self) -> Result<()> {
        self.maintain_connection(self.now())
    }

    fn wait_for_start(&mut self) -> Result<()> {
        self.wait_until(Duration::MAX, |source| {
            source.receive(ReceiveStopCondition::StartKnown)?;
            Ok(source.has_start || source.is_at_end)
        })
    }

    fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    fn last_passed(&self) -> Option<StreamSeq> {
        self.last_passed
    }

    fn save_cursor(
        &mut self,
        cursor: &NamedCursor,
        position: StreamSeq,
    ) -> Result<(), SaveCursorError> {
        let since = Instant::now();
        loop {
            let call = cursor.move_call(position, self.pool.incarnation());
            let mut admin = match self.admin.take() {
                Some(admin) => admin,
                None => RemoteAdminClient::new(self.pool.remote(), self.timeout)
                    .map_err(SaveCursorError::Fatal)?,
            };
            // The cursor is saved in the log, so the reader must not hold the log back meanwhile.
            self.set_relaxed(true);
            let reply = admin.call(&call);
            self.set_relaxed(false);
            match reply {
                Err(error)
                    if error.code() == ErrorCode::NoServer && since.elapsed() < self.timeout =>
                {
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
                    self.reconnect().map_err(SaveCursorError::Fatal)?;
                }
                reply => {
                    self.admin = Some(admin);
                    return reply.map(drop).map_err(SaveCursorError::Refused);
                }
            }
        }
    }
}

impl RemoteReaderSource {
    pub fn new(remote: &RemoteLog, options: ReaderSourceOptions) -> Result<Self> {
        options.check_journal(remote.policy().has_journal)?;
        Ok(Self {
            pool: BrokerPool::new(remote, BrokerConnectPolicy::One, options.timeout)?,
            broker: None,
            query: options.query,
            stream: options.stream,
            first_start: options.query.start,
            depends_on: 0,
            last_passed: None,
            has_start: false,
            is_at_end: false,
            timeout: options.timeout,
            admin: None,
            lines: options.lines,
        })
    }

    /// Takes the frames that have arrived, without waiting. Returns the place of the next item's
    /// frame in the connection's buffer, if that frame has arrived.
    fn receive(&mut self, until: ReceiveStopCondition) -> Result<Option<Range<usize>>> {
        let now = self.now();
        let mut has_polled = false;
        loop {
            if self.is_at_end || (until == ReceiveStopCondition::StartKnown && self.has_start) {
                return Ok(None);
            }
            if let Some(broker) = self.broker
                && let Some(frame) = self.pool.next_frame(broker, now)
            {
                if self.apply_frame(broker, frame.clone(), now)? {
                    return Ok(Some(frame));
                }
            } else if has_polled {
                if let Some(broker) = self.broker {
                    self.pool.disconnect_if_silent(broker, now);
                }
                self.pool.check_timeout(true, now)?;
                return Ok(None);
            } else {
                self.maintain_connection(now)?;
                has_polled = true;
            }
        }
    }

    /// Checks a frame, and moves the query past it. Returns true if the frame holds an item.
    fn apply_frame(
        &mut self,
        broker: usize,
        frame: Range<usize>,
        now: MonotonicTime,
    ) -> Result<bool> {
        let entry = match self.pool.decode_frame(broker, frame) {
            BrokerFrame::Records {
                entry,
                position,
                flags,
                crc,
                payload: TrailingBytes(bytes),
                ..
            } => {
                let count = match BatchPayload::parse(flags, bytes) {
                    Some(payload) if crc32c(bytes) == crc => match &mut self.lines {
                        Some(lines) => lines.fill(payload.records),
                        None => Some(payload.records.count() as u64),
                    },
                    _ => None,
                };
                let Some(count) = count else {
                    // The next connection asks for the same batch again.
                    let error = Error::new(ErrorCode::Corrupt, "a batch was damaged on its way");
                    self.pool.disconnect(broker, error, now);
                    return Ok(false);
                };
                let next_record = position.0.saturating_add(count);
                self.last_passed = next_record.checked_sub(1).map(StreamSeq);
                self.pool.note_intact_batch();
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
                self.has_start = true;
                self.depends_on = self.depends_on.max(rests_on);
                if next_record > 0 {
                    self.last_passed = Some(StreamSeq(next_record - 1));
                }
                // The log was empty. Stop here, since the next broker would take an end of zero to
                // mean the current end of the log.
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
        self.depends_on = self.depends_on.max(entry.0);
        // Continue by record where possible, since retention may remove entries that hold none.
        self.query.start = match self.last_passed {
            Some(last) if !self.query.events => {
                ReadStart::Record(StreamSeq(last.0.saturating_add(1)))
            }
            _ => ReadStart::Entry(GlobalSeq(entry.0.saturating_add(1))),
        };
        Ok(true)
    }

    /// Builds the item that the program gets. The item borrows its bytes from the connection.
    fn to_item(&self, frame: Range<usize>) -> Option<Item<'_>> {
        match self.pool.decode_frame(self.broker?, frame) {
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
                payload: TrailingBytes(bytes),
                ..
            } => {
                let mut payload = BatchPayload::parse(flags, bytes)?;
                if skip > 0 {
                    // `nth` drops `skip` records, and stops early if the batch has fewer.
                    payload.records.nth(skip as usize - 1);
                }
                Some(Item::Batch(Delivery {
                    global_seq: entry,
                    stream,
                    stream_seq: StreamSeq(first.0.saturating_add(skip.into())),
                    position: StreamSeq(position.0.saturating_add(skip.into())),
                    client: payload.client,
                    actor: payload.actor,
                    session,
                    client_seq,
                    time: time.into(),
                    records: payload.records,
                    key: payload.key,
                    lines: self.lines.as_ref().filter(|_| skip == 0),
                }))
            }
            BrokerFrame::Event {
                entry,
                time,
                session,
                kind,
                first,
                last,
                client,
            } => Some(Item::Event(Event {
                global_seq: entry,
                session,
                client: Some(client).filter(|name| !name.is_empty()),
                time: time.into(),
                kind: EventKind::decode(kind, first, last)?,
            })),
            _ => None,
        }
    }

    /// Calls `poll` at once, and then whenever the sockets may be ready, until it returns true or
    /// `timeout` has passed. A fatal error closes the connections.
    fn wait_until(
        &mut self,
        timeout: Duration,
        mut poll: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut attempt = |source: &mut Self| match poll(source) {
            Ok(false) => None,
            Ok(true) => Some(Ok(())),
            Err(error) => Some(Err(error)),
        };
        let mut outcome = attempt(self);
        if outcome.is_none() && !timeout.is_zero() {
            let since = Instant::now();
            while outcome.is_none() && since.elapsed() < timeout {
                let left = timeout.saturating_sub(since.elapsed());
                outcome = self.pool.wait_handle().wait(
                    &mut IdleStrategy::new(false),
                    left.min(HEALTH_CHECK_INTERVAL),
                    || attempt(self),
                );
            }
        }
        if let Some(Err(error)) = &outcome
            && is_fatal(error)
        {
            self.pool.shut_down();
        }
        outcome.unwrap_or(Ok(()))
    }

    /// Keeps one broker connected, and sends the query to each newly connected broker.
    fn maintain_connection(&mut self, now: MonotonicTime) -> Result<()> {
        self.pool.maintain(now);
        loop {
            match self.pool.next_event() {
                Ok(Some(BrokerPoolEvent::Connected(broker))) => self.start_reading(broker, now)?,
                Ok(Some(BrokerPoolEvent::Disconnected(_))) => self.broker = None,
                Ok(Some(BrokerPoolEvent::RegionReplaced {
                    mut survivor,
                    is_exact,
                })) => {
                    // A reader of durable entries has seen only entries that were on disk.
                    if !is_exact && !self.query.durable {
                        survivor = survivor.min(self.pool.durable());
                    }
                    self.rewind(survivor)?;
                }
                Ok(None) => break,
                Err(error) => return Err(self.report_lag(error)),
            }
        }
        self.pool.flush();
        Ok(())
    }

    fn start_reading(&mut self, broker: usize, now: MonotonicTime) -> Result<()> {
        if let Some(stream) = &self.stream {
            let history = &self.pool.remote().known_history;
            stream.require_in(&history.inherited_by(self.pool.identity()))?;
        }
        if !self.is_at_end {
            let read = ClientFrame::Read {
                scope: self.query.scope,
                start: self.query.start,
                end: self.query.end,
                durable: self.query.durable,
                reliable: self.query.reliable,
                events: self.query.events,
            };
            self.pool.send(broker, read);
        }
        self.pool.reset_silence(broker, now);
        self.broker = Some(broker);
        Ok(())
    }

    /// Adjusts the query to a log that has kept only the entries up to `survivor`. Fails if the
    /// program has been told anything that depends on a later entry.
    fn rewind(&mut self, survivor: u64) -> Result<()> {
        if self.depends_on > survivor {
            return Err(rewound(survivor));
        }
        // The reader may have passed entries that held nothing for it. Their numbers are reused.
        if let ReadStart::Entry(next) = &mut self.query.start {
            let first_wanted = match self.first_start {
                ReadStart::Entry(first) => first,
                _ => GlobalSeq(1),
            };
            let first_new = GlobalSeq(survivor.saturating_add(1));
            *next = first_new.min(*next).max(first_wanted);
        }
        if self.query.end != NO_END && self.has_start {
            self.query.end = self.query.end.min(survivor);
            self.is_at_end |= self.query.end == 0;
        }
        Ok(())
    }

    /// Turns a new broker's `TRIMMED` into `LAGGED`, if the reader had begun and the log has no
    /// journal: publishers overwrote the reader's place while it had no broker.
    fn report_lag(&self, error: Error) -> Error {
        let has_begun = self.depends_on > 0 || (self.query.reliable && self.has_start);
        if error.code() == ErrorCode::Trimmed && has_begun && !self.pool.policy().has_journal {
            let consequence = "the rest was overwritten while the reader changed brokers";
            return error.escalate(ErrorCode::Lagged, consequence);
        }
        error
    }

    /// Tells the broker to let publishers pass a reliable reader, or to hold them back again.
    fn set_relaxed(&mut self, relaxed: bool) {
        if let Some(broker) = self.broker
            && self.query.reliable
            && !self.is_at_end
        {
            self.pool.send(broker, ClientFrame::Relax { relaxed });
            self.pool.flush();
        }
    }

    /// Connects again, to learn whether the log has a new region and still has the entries that the
    /// reader has returned.
    fn reconnect(&mut self) -> Result<()> {
        if let Some(broker) = self.broker.take() {
            let error = Error::new(ErrorCode::NoServer, "its server is restarting");
            self.pool.disconnect(broker, error, self.now());
        }
        self.wait_until(Duration::MAX, |source| {
            let now = source.now();
            source.maintain_connection(now)?;
            source.pool.check_timeout(true, now)?;
            Ok(source.broker.is_some())
        })
    }

    fn now(&self) -> MonotonicTime {
        self.pool.remote().clock.now()
    }
}
