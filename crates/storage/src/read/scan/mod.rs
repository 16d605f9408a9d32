//! [`LogScan`] picks the batches and events that one reader asked for out of a [`LogCursor`].
//!
//! The path of a batch is [`LogScan::next_item`], then `examine`. The child modules handle
//! removed records, the events of sessions, and an entry that cannot be read.

mod recovery;
mod removals;
mod session_events;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use embarcadero_io::MonotonicClock;
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{NO_END, ReadBound, ReadStart};
use embarcadero_protocol::{
    BatchHeader, BatchPayload, Entry, Error, ErrorCode, EventKind, GlobalSeq, LogTimestamp,
    MonotonicTime, RegionIdentity, Result, SessionId, StreamAdminChangeKind, StreamId, StreamScope,
    StreamSeq,
};
use embarcadero_shm::crc::payload_crc;
use embarcadero_shm::{ReaderLease, ReaderPin, Region};
use removals::{KeptRecords, PartialDelivery};
pub use session_events::ClientNameVisibility;
use session_events::SessionEvents;

use super::index_seek::IndexSeek;
use super::log_cursor::{LogCursor, LogCursorError};
use super::record_count;
use super::selection::{SelectionChange, StreamIdsAndPrefixes};
use super::start::{ReadStartSearch, ScanRecordProgress};
use super::stream_cache::StreamMetaCache;
use super::time_bound::SinceTimeBoundary;
use crate::local_log::LocalLog;

/// How long a new reader waits for the entries that are already ordered to reach the disk.
pub const INITIAL_SYNC_WAIT: Duration = Duration::from_secs(1);
/// The most entries that a scan passes between two periodic checks.
const ENTRIES_PER_CHECK: u64 = 4096;
/// A reliable reader that is behind advances its pin after reading about this many bytes of entries
/// and payloads.
const PIN_ADVANCE_BYTES: usize = 16 << 10;
/// A payload of this size or more can be read in its lane. A copy of a smaller payload costs less
/// than the fence that this needs.
const MIN_IN_PLACE_BYTES: u32 = 2 << 10;
/// In an idle log, a read that is bounded by a time ends this long after that time.
const TIME_BOUND_GRACE: Duration = Duration::from_secs(1);
/// The size of an entry in the GOI.
const ENTRY_BYTES: usize = 64;

/// The part of the log that a reader asks for, and how it is to be read.
#[derive(Clone, Copy)]
pub struct ReadQuery {
    pub scope: StreamScope,
    pub start: ReadStart,
    /// The last entry to read, or [`NO_END`]. Zero stands for the end of the log at the time when
    /// the start is found.
    pub end: u64,
    pub bound: ReadBound,
    /// True to read only durable entries. A log without a journal ignores this.
    pub durable: bool,
    /// True to make publishers wait rather than overwrite what the reader has yet to read.
    pub reliable: bool,
    /// True to return gaps, invalidations, bans and removals as well as batches.
    pub events: bool,
    /// True if a reader of several streams must be told of each stream that a trim or retention has
    /// made it miss records of.
    pub reports_trims: bool,
}

/// A batch or an event that a scan has found. A batch's bytes are in [`LogScan::payload`].
#[derive(Clone, Copy)]
pub struct ScanItem {
    pub global_seq: GlobalSeq,
    pub time: LogTimestamp,
    pub body: ScanItemBody,
}

/// The part of a [`ScanItem`] that differs between a batch and an event.
#[derive(Clone, Copy)]
pub enum ScanItemBody {
    Batch {
        batch: BatchHeader,
        /// The number of the batch's first record in its stream.
        first: StreamSeq,
        /// The number of the batch's first record among the records of the reader's scope.
        position: StreamSeq,
        /// The number of leading records that lie before the reader's start.
        skip: u64,
    },
    /// [`LogScan::event_name`] has the name of the event's client or stream.
    Event(SessionId, EventKind),
}

/// A place between two entries, to which a scan can move.
#[derive(Clone, Copy)]
pub struct ScanPlace {
    /// The entry before the place.
    pub entry: u64,
    /// The number of the next record among those of all streams, or zero if that is unknown.
    pub next_record: u64,
}

/// An entry that concerns the readers of a stream, as a scan of all streams passes it.
pub enum StreamEntry<'a> {
    Batch {
        batch: &'a BatchHeader,
        stream_name: &'a str,
        /// False if every record of the batch is known to be kept.
        may_be_partial: bool,
    },
    /// The stream's deletion, or what is left of a batch that has expired.
    Removal { stream: StreamId },
    /// A grant or a revocation. The actor is empty if it is not known.
    MemberChange { stream: StreamId, actor: &'a [u8] },
}

/// What a scan makes of a batch that another scan has read.
pub enum SharedBatchDecision {
    /// The reader gets the whole batch, whose first record has this position.
    Deliver(StreamSeq),
    Skip,
    /// The scan has stopped before the batch, and must read the batch itself.
    ReadItself,
}

/// Why a scan cannot simply return or skip an entry.
enum ReadFault {
    Cursor(LogCursorError),
    /// The payload is missing, or does not hold the batch's records.
    BadPayload {
        batch: BatchHeader,
        first: StreamSeq,
    },
    /// The entry stands for records that a repair has given up, `records` of them in all streams.
    Hole {
        records: u64,
        is_before_start: bool,
    },
    /// The reader's first record has been overwritten, in a log without a journal.
    StartOverwritten {
        first_kept: StreamSeq,
    },
    /// A trim has removed a record that the reader of one stream wants, and those up to `through`.
    Trimmed {
        through: u64,
    },
    /// The same, but found from an [`Entry::Expired`].
    Expired {
        through: u64,
    },
    /// A trim or retention has removed one of the reader's several streams up to this record.
    StreamTrimmed(StreamId, u64),
    /// The scan does not know yet whether the actor may read the batch, which of its records are
    /// kept, or its position.
    NotKnownYet,
    /// Asking the server about the batch's stream failed.
    StreamLookup(Error),
}

/// A wait for the journal of a committee member that is behind the log.
#[derive(Clone, Copy)]
struct JournalCatchUpWait {
    /// The journal's last entry when the wait began.
    stored: u64,
    since: MonotonicTime,
}

/// One reader's pass over the log. A scan never waits for new entries.
///
/// A reliable reader holds a *pin* in the region: a position beyond which publishers do not
/// overwrite, and retention does not remove.
pub struct LogScan {
    pub cursor: LogCursor,
    /// If set, the scan joins each batch's records into this buffer as it checks them.
    pub lines: Option<DelimitedRecords>,
    /// How long the scan waits for a member's journal that does not grow.
    pub journal_timeout: Duration,
    /// True if a reliable scan may leave a payload in its lane, in place of copying it.
    pub reads_in_place: bool,
    streams: StreamMetaCache,
    /// Set for a reader of one stream or several, without events, in a log with a journal.
    index_seek: Option<IndexSeek>,
    /// The cursor position at which the next periodic check is due.
    next_check: u64,
    /// The number of periodic checks that the budget still allows.
    checks_left: u64,
    start: ReadStart,
    /// Where a start by time lies. Valid once the start has been found.
    time_bound: SinceTimeBoundary,
    /// `None` until the start has been found.
    progress: Option<ScanRecordProgress>,
    /// The last entry that the program has been given, or been told is damaged. Zero if none.
    last_delivered_entry: u64,
    has_delivered_record: bool,
    /// Set while the last item is a run of a batch that has lost some records.
    partial: Option<Box<PartialDelivery>>,
    /// The last record of each stream whose loss has been reported. `None` unless the reader wants
    /// such reports.
    reported_trims: Option<HashMap<StreamId, u64>>,
    /// The stream of the last event, if that was a removal.
    removal_stream_name: String,
    /// The last entry that the start or the record positions were computed from.
    positions_depend_on_entry: u64,
    /// The last entry to read. Until the start has been found, this is [`ReadQuery::end`].
    end: u64,
    bound: ReadBound,
    /// The position of the last record that `bound` allows.
    last_position: u64,
    /// Set while `bound` is a time that the log has yet to reach.
    unreached_time: Option<SinceTimeBoundary>,
    /// True if `end` is to be the end of the log at the time when the start is found.
    stops_at_current_end: bool,
    is_reliable: bool,
    pin: Option<ReaderPin>,
    bytes_since_pin_advance: usize,
    /// The last entry that the journal failed to give. Each such entry gets one more attempt.
    retried_entry: u64,
    journal_wait: Option<JournalCatchUpWait>,
    clock: MonotonicClock,
    /// `None` unless the reader asked for events.
    session_events: Option<SessionEvents>,
}

impl LogScan {
    /// Returns a scan of `cursor`, for a reader that acts for `actor`. With no actor, the scan may
    /// read every stream.
    pub fn new(
        cursor: LogCursor,
        log: &LocalLog,
        identity: RegionIdentity,
        query: ReadQuery,
        actor: Option<String>,
    ) -> Self {
        let mut scan = Self {
            cursor,
            lines: None,
            journal_timeout: Duration::MAX,
            reads_in_place: false,
            streams: StreamMetaCache::new(log, identity, query.scope, actor),
            index_seek: None,
            next_check: 0,
            checks_left: u64::MAX,
            start: query.start,
            time_bound: SinceTimeBoundary::NONE,
            progress: None,
            last_delivered_entry: 0,
            has_delivered_record: false,
            partial: None,
            reported_trims: query.reports_trims.then(HashMap::new),
            removal_stream_name: String::new(),
            positions_depend_on_entry: 0,
            end: query.end,
            bound: query.bound,
            last_position: query.bound.last_position(),
            unreached_time: None,
            stops_at_current_end: query.end == 0,
            is_reliable: query.reliable,
            pin: None,
            bytes_since_pin_advance: 0,
            retried_entry: 0,
            journal_wait: None,
            clock: log.clock.clone(),
            session_events: query.events.then(SessionEvents::default),
        };
        scan.restart_checks();
        scan
    }

    /// Returns a scan of `region`, and of the journal if the log has one.
    pub fn in_region(
        log: &LocalLog,
        region: &Region,
        query: ReadQuery,
        actor: Option<String>,
    ) -> Result<Self> {
        let disk = region.policy().has_journal.then(|| log.disk.clone());
        let durable_only = query.durable && disk.is_some();
        let cursor = LogCursor::new(disk, 0, durable_only);
        let mut scan = Self::new(cursor, log, region.identity(), query, actor);
        scan.switch_region(Some(region), u64::MAX)?;
        Ok(scan)
    }

    /// Tells a new scan that its actor is the tenant with this prefix.
    pub fn confine(&mut self, prefix: Arc<str>) {
        self.streams.tenant_prefix = Some(prefix);
        if let Some(events) = &mut self.session_events {
            events.confine_to_tenant();
        }
    }

    /// Tells a new scan which clients' names its events may have. The default is all.
    pub fn set_name_visibility(&mut self, visibility: ClientNameVisibility) {
        if let Some(events) = &mut self.session_events {
            events.name_visibility = visibility;
        }
    }

    /// Continues in `region`, or with the journal alone, in a log that has kept the entries up to
    /// `survivor`. Fails if the program has been told anything that depends on a later entry.
    pub fn switch_region(&mut self, region: Option<&Region>, survivor: u64) -> Result<()> {
        if self.depends_on() > survivor {
            return Err(rewound(survivor));
        }
        if self.cursor.position() > survivor
            && let Some(progress) = &mut self.progress
        {
            progress.next = 0;
            self.partial = None;
        }
        if self.end != NO_END {
            self.end = self.end.min(survivor);
        }
        self.pin = None;
        self.cursor.switch_region(region, survivor);
        self.streams.switch_region(region.map(Region::identity));
        self.restart_checks();
        if let Some(region) = region
            && self.is_reliable
        {
            let pin = region.claim_pin().map_err(Error::from)?;
            self.pin = Some(pin.ok_or_else(|| too_many_reliable_readers(region))?);
            self.advance_pin(self.cursor.position());
        }
        Ok(())
    }

    /// Returns the next item that the reader asked for, or `None` if none can be read yet.
    #[inline]
    pub fn next_item(&mut self) -> Result<Option<ScanItem>> {
        self.next_item_where(|_, _| true)
    }

    /// Like [`next_item`](Self::next_item), but skips a batch, without loading its payload, unless
    /// `wants` returns true for it. A scan with no actor also shows `wants` each change of members.
    /// `wants` gets the place before the entry, and may be asked again about a batch that it wants.
    #[inline]
    pub fn next_item_where(
        &mut self,
        mut wants: impl FnMut(StreamEntry, ScanPlace) -> bool,
    ) -> Result<Option<ScanItem>> {
        if self.partial.is_some()
            && let Some(item) = self.next_run()
        {
            return Ok(Some(item));
        }
        while !self.is_at_end() {
            let Some(mut progress) = self.progress else {
                if self.find_start()? {
                    continue;
                }
                return Ok(None);
            };
            if self.cursor.position() >= self.next_check {
                if self.periodic_check()? {
                    continue;
                }
                return Ok(None);
            }
            let previous_seq = self.cursor.position();
            let seq = previous_seq + 1;
            let next = self.cursor.advance();
            // A reader that has caught up holds nothing back while it waits.
            let max_held_bytes = match next {
                Ok(None) => 0,
                _ => PIN_ADVANCE_BYTES,
            };
            if self.bytes_since_pin_advance > max_held_bytes {
                self.advance_pin(previous_seq);
            }
            let fault = match next {
                Ok(Some((entry, time))) => {
                    match self.examine(entry, time, &mut progress, &mut wants) {
                        Ok(Some(body)) => {
                            self.progress = Some(progress);
                            self.last_delivered_entry = seq;
                            return Ok(Some(ScanItem {
                                global_seq: GlobalSeq(seq),
                                time,
                                body,
                            }));
                        }
                        Ok(None) => {
                            self.progress = Some(progress);
                            if self.partial.is_some() {
                                return Ok(self.next_run());
                            }
                            continue;
                        }
                        Err(fault) => fault,
                    }
                }
                Ok(None) => {
                    if self.cursor.is_waiting_for_journal() {
                        self.check_journal_timeout()?;
                    } else if self.unreached_time.is_some() && self.has_bound_passed() {
                        self.end = self.cursor.position();
                        break;
                    }
                    return Ok(None);
                }
                Err(error) => ReadFault::Cursor(error),
            };
            if !self.recover(fault, seq, progress)? {
                return Ok(None);
            }
        }
        self.unpin();
        Ok(None)
    }

    /// Like [`next_item`](Self::next_item), but leaves a batch for a later call unless the size of
    /// its payload `fits`.
    #[inline]
    pub fn next_item_if(&mut self, fits: impl FnOnce(usize) -> bool) -> Result<Option<ScanItem>> {
        let last_delivered_entry = self.last_delivered_entry;
        let end = self.progress.map(|_| self.end);
        let Some(item) = self.next_item()? else {
            return Ok(None);
        };
        if let ScanItemBody::Batch {
            batch, position, ..
        } = item.body
            && !fits(batch.payload().len as usize)
        {
            if let Some(partial) = &mut self.partial {
                partial.batch.put_back_run();
            } else {
                self.cursor.go_to(item.global_seq.0 - 1);
                self.end = end.unwrap_or(self.end);
            }
            if let Some(progress) = &mut self.progress {
                progress.next = position.0;
            }
            self.last_delivered_entry = last_delivered_entry;
            return Ok(None);
        }
        Ok(Some(item))
    }

    /// Moves `progress` past the entry that the cursor has just returned. If the reader wants the
    /// entry, loads and checks its payload, and returns the item. For a batch that has lost some
    /// records, this sets `partial` instead.
    #[inline]
    fn examine(
        &mut self,
        entry: Entry,
        time: LogTimestamp,
        progress: &mut ScanRecordProgress,
        wants: &mut impl FnMut(StreamEntry, ScanPlace) -> bool,
    ) -> Result<Option<ScanItemBody>, ReadFault> {
        self.bytes_since_pin_advance += ENTRY_BYTES;
        let seq = self.cursor.position();
        if let Some(until) = &self.unreached_time
            && !until.is_before(seq, time)
        {
            self.end = seq - 1;
            return Ok(None);
        }
        let is_before_start = self.is_before_start(time);
        let (batch, first) = match entry {
            Entry::Committed { batch, first } => (batch, first),
            Entry::Hole { records, .. } => {
                return Err(ReadFault::Hole {
                    records,
                    is_before_start,
                });
            }
            _ => return self.examine_other(entry, is_before_start, progress, wants),
        };
        self.bytes_since_pin_advance += batch.payload().len as usize;
        let Some(position) = self.count_batch(&batch, first, is_before_start, progress)? else {
            return Ok(None);
        };
        if !self.is_wanted(batch.stream())? {
            return Ok(None);
        }
        if let Some(events) = &mut self.session_events
            && self
                .streams
                .is_within_prefix(self.streams.name(batch.stream()))
        {
            events.show_to_tenant(batch.session());
        }
        let last_removal = self.streams.last_removal(batch.stream(), &self.cursor);
        let may_be_partial = last_removal.map_err(ReadFault::StreamLookup)? > seq
            || batch.has_any_flag(BatchHeader::SPARSE);
        let entry = StreamEntry::Batch {
            batch: &batch,
            stream_name: self.streams.name(batch.stream()),
            may_be_partial,
        };
        let before = ScanPlace {
            entry: seq - 1,
            next_record: position.0,
        };
        if !wants(entry, before) {
            return Ok(None);
        }
        if may_be_partial
            && let KeptRecords::Runs(runs) =
                self.find_kept_records(&batch, first, position, progress)?
        {
            self.partial = self.load_runs(batch, first, position, time, &runs, progress)?;
            return Ok(None);
        }

        if !self.try_hold_in_place(&batch) {
            self.cursor
                .load_payload(batch.source().lane, batch.payload())
                .map_err(ReadFault::Cursor)?;
        }
        let lines = self.lines.as_mut();
        let is_joined = lines.is_some_and(|lines| self.cursor.take_joined(lines));
        let bytes = loaded_payload(&self.pin, &self.cursor);
        let Some(payload) = BatchPayload::parse(batch.flags(), bytes) else {
            return Err(ReadFault::BadPayload { batch, first });
        };
        let has_valid_attributes = payload.has_valid_attributes();
        let has_its_records = match &mut self.lines {
            Some(lines) if is_joined => lines.count() == u64::from(batch.records()),
            Some(lines) => lines.fill(payload.records) == Some(batch.records().into()),
            None => payload.records.has_exactly(batch.records()),
        };
        if !(has_its_records && has_valid_attributes) {
            return Err(ReadFault::BadPayload { batch, first });
        }
        if let Some(events) = &mut self.session_events {
            events.learn_name(batch.session(), payload.client);
        }
        self.has_delivered_record = true;
        Ok(Some(ScanItemBody::Batch {
            batch,
            first,
            position,
            skip: progress.first_wanted.saturating_sub(position.0),
        }))
    }

    /// Like [`examine`](Self::examine), for an entry that is neither a batch nor a hole.
    fn examine_other(
        &mut self,
        entry: Entry,
        is_before_start: bool,
        progress: &mut ScanRecordProgress,
        wants: &mut impl FnMut(StreamEntry, ScanPlace) -> bool,
    ) -> Result<Option<ScanItemBody>, ReadFault> {
        let before = ScanPlace {
            entry: self.cursor.position() - 1,
            next_record: progress.next,
        };
        let event = match entry {
            Entry::Removed { .. } => {
                self.pass_removed(progress);
                None
            }
            Entry::Expired {
                stream,
                first,
                records,
            } => {
                wants(StreamEntry::Removal { stream }, before);
                let through = first.last_of(records).0;
                self.pass_expired(stream, through, is_before_start, progress)?;
                self.examine_expiry(stream, through)?
            }
            Entry::StreamChanged(change) => {
                if let Some(events) = &mut self.session_events {
                    events.note_stream();
                }
                if self.streams.apply_change(change, &mut self.cursor) {
                    // The actor's rights have changed, so check them before the next entry.
                    self.next_check = 0;
                }
                let stream = change.stream;
                if change.kind == StreamAdminChangeKind::Delete {
                    wants(StreamEntry::Removal { stream }, before);
                } else if self.streams.actor().is_none() && change.kind.changes_members() {
                    let loaded = self.cursor.load_payload(change.source.lane, change.payload);
                    let actor = loaded.map_or(&[][..], |()| self.cursor.payload());
                    wants(StreamEntry::MemberChange { stream, actor }, before);
                }
                self.examine_removal(change, progress)?
            }
            _ => self.session_events.as_mut().and_then(|events| {
                let kind = events.examine(entry, &mut self.cursor, self.streams.actor())?;
                Some(ScanItemBody::Event(entry.session(), kind))
            }),
        };
        let is_position_known = progress.next != 0;
        if is_before_start || (is_position_known && progress.next < progress.first_wanted) {
            return Ok(None);
        }
        Ok(event)
    }

    /// True if the entry that the cursor has just returned lies before a start by entry or by time.
    #[inline]
    fn is_before_start(&mut self, time: LogTimestamp) -> bool {
        match self.start {
            ReadStart::Since(_) => self.time_bound.pass(self.cursor.position(), time),
            ReadStart::Entry(first) => self.cursor.position() < first.0,
            _ => false,
        }
    }

    /// Moves `progress` past the batch that the cursor has just returned. Returns the position of
    /// the batch's first record, if any of its records lies between the reader's start and bound.
    #[inline]
    fn count_batch(
        &mut self,
        batch: &BatchHeader,
        first: StreamSeq,
        is_before_start: bool,
        progress: &mut ScanRecordProgress,
    ) -> Result<Option<StreamSeq>, ReadFault> {
        let scope = self.streams.scope;
        if !scope.includes(batch.stream()) {
            return Ok(None);
        }

        // `progress.next` is zero until the scan knows the position of its next record.
        let is_first_batch = progress.next == 0;
        let position = if scope != StreamScope::All {
            first
        } else if !is_first_batch {
            StreamSeq(progress.next)
        } else if self.cursor.has_journal() {
            return Err(ReadFault::NotKnownYet);
        } else {
            first
        };
        progress.next = position.0 + u64::from(batch.records());
        if progress.next > self.last_position {
            self.end = self.cursor.position();
            if position.0 > self.last_position {
                return Ok(None);
            }
        }
        if is_before_start || batch.records() == 0 || progress.next <= progress.first_wanted {
            return Ok(None);
        }
        // The search for the start could not tell that the first wanted record was overwritten,
        // because the entries before this batch were gone.
        if is_first_batch
            && matches!(self.start, ReadStart::Record(record) if first > record)
            && !self.cursor.has_journal()
        {
            return Err(ReadFault::StartOverwritten { first_kept: first });
        }
        Ok(Some(position))
    }

    /// True if the reader has selected the stream of the batch just counted, and may read it.
    #[inline]
    fn is_wanted(&mut self, stream: StreamId) -> Result<bool, ReadFault> {
        let is_wanted = self.streams.is_wanted(stream, &self.cursor);
        let is_wanted = is_wanted.map_err(ReadFault::StreamLookup)?;
        if is_wanted == Some(false) {
            // The positions of later records count this batch, although the reader skips it.
            self.positions_depend_on_entry =
                self.positions_depend_on_entry.max(self.cursor.position());
            self.check_own_stream_next();
        }
        is_wanted.ok_or(ReadFault::NotKnownYet)
    }

    /// Makes a reader of one stream check at once that the stream exists, and that it may read it.
    fn check_own_stream_next(&mut self) {
        if self.streams.scope != StreamScope::All {
            self.next_check = 0;
        }
    }

    /// True if the wall clock is well past the reader's time bound, and nothing is left to read.
    #[cold]
    fn has_bound_passed(&self) -> bool {
        let ReadBound::Until(until) = self.bound else {
            return false;
        };
        let committed = self.cursor.region().map_or(0, |it| it.slot.committed());
        LogTimestamp::from(SystemTime::now()).since(until) > TIME_BOUND_GRACE
            && self.cursor.position() >= committed
    }

    /// Returns true if the reader's pin keeps the batch's payload in its lane, and the payload has
    /// its checksum there. The payload then needs no copy.
    #[inline]
    fn try_hold_in_place(&mut self, batch: &BatchHeader) -> bool {
        let Some(pin) = self.pin.as_mut().filter(|_| self.reads_in_place) else {
            return false;
        };
        let payload = batch.payload();
        let is_held = payload.len >= MIN_IN_PLACE_BYTES
            && self.cursor.is_reading_goi()
            && pin
                .hold_payload(self.cursor.position(), batch.source().lane, payload)
                .is_some_and(|bytes| payload_crc(0, bytes) == payload.crc);
        if !is_held {
            pin.forget_payload();
        }
        is_held
    }

    /// Returns the payload of the batch that was just found.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        match &self.partial {
            Some(partial) => partial.batch.payload(),
            None => loaded_payload(&self.pin, &self.cursor),
        }
    }

    /// True if the next item has more records of the same entry as the last one.
    #[inline]
    pub fn has_more_of_entry(&self) -> bool {
        self.partial.as_ref().is_some_and(|it| it.batch.has_more())
    }

    /// Returns the name of the stream of the batch that was just found.
    #[inline]
    pub fn stream_name(&self, batch: &BatchHeader) -> &str {
        match &self.partial {
            Some(partial) => &partial.stream_name,
            None => self.streams.name(batch.stream()),
        }
    }

    /// For the event that was just found, returns the name of a removal's stream, or else the name
    /// of the session's client, if the reader has seen that.
    pub fn event_name(&self, session: SessionId, kind: EventKind) -> Option<&str> {
        if kind.is_removal() {
            return Some(&self.removal_stream_name);
        }
        self.session_events.as_ref()?.client_name(session, kind)
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        self.cursor.position() >= self.end && self.progress.is_some() && !self.has_more_of_entry()
    }

    /// True once the scan skips no more records for lying before a start by record.
    pub fn has_reached_first_record(&self) -> bool {
        self.progress
            .is_some_and(|progress| progress.next >= progress.first_wanted)
    }

    /// Returns the last record that the scan has returned or skipped, once the scan has reached the
    /// reader's start.
    pub fn last_passed(&self) -> Option<StreamSeq> {
        let progress = self.progress?;
        let starts_by_record = !matches!(self.start, ReadStart::Since(_) | ReadStart::Entry(_));
        let has_reached_start =
            self.has_reached_first_record() && (starts_by_record || self.last_delivered_entry > 0);
        if !has_reached_start {
            return None;
        }
        let last = progress.next.checked_sub(1)?;
        Some(StreamSeq(last.min(self.last_position)))
    }

    /// Returns the last entry that must stay in the log for all that the reader has been told to
    /// remain true.
    #[inline]
    pub fn depends_on(&self) -> u64 {
        self.last_delivered_entry
            .max(self.positions_depend_on_entry)
    }

    /// Returns the start and the end with which another scan would continue exactly where this one
    /// is. A broker sends them to its client, which may have to move to another broker.
    pub fn resume_point(&self) -> (ReadStart, u64) {
        let Some(progress) = self.progress else {
            return (self.start, self.end);
        };
        let next_entry = GlobalSeq(self.cursor.position() + 1);
        let has_delivered = self.last_delivered_entry > 0;
        let start = match self.start {
            _ if self.has_more_of_entry() => ReadStart::Record(StreamSeq(progress.next)),
            _ if has_delivered && !self.wants_events() && progress.next > 0 => {
                ReadStart::Record(StreamSeq(progress.next))
            }
            ReadStart::Entry(first) => ReadStart::Entry(first.max(next_entry)),
            _ if has_delivered => ReadStart::Entry(next_entry),
            // A reliable reader must not restart at `FirstKept`, which may by now be a later
            // record. A fixed start makes the other scan report the loss.
            ReadStart::FirstKept if self.is_reliable && progress.first_wanted > 0 => {
                ReadStart::Record(StreamSeq(progress.first_wanted.max(progress.next)))
            }
            ReadStart::FirstKept if self.is_reliable => ReadStart::Entry(next_entry),
            ReadStart::Last(_) if progress.first_wanted == 0 => ReadStart::Entry(next_entry),
            ReadStart::Last(_) => {
                ReadStart::Record(StreamSeq(progress.first_wanted.max(progress.next)))
            }
            // A reader of several streams passes records that it does not want, and need not ask
            // for them again.
            ReadStart::Record(first) if !self.wants_events() => {
                ReadStart::Record(first.max(StreamSeq(progress.next)))
            }
            start => start,
        };
        (start, self.end)
    }

    /// Makes the scan stop after about this many entries. Unless it `may_block`, the scan also
    /// stops before it would wait for the server or the disk.
    pub fn set_budget(&mut self, entries: u64, may_block: bool) {
        self.checks_left = entries / ENTRIES_PER_CHECK + 1;
        self.streams.may_block = may_block;
        self.streams.is_out_of_budget = false;
    }

    /// True if the scan has found nothing only because of its [budget](Self::set_budget).
    #[inline]
    pub fn is_out_of_budget(&self) -> bool {
        self.streams.is_out_of_budget
    }

    /// Makes a reliable reader's pin expire once the returned lease has not been renewed for
    /// `duration`.
    pub fn lease(&mut self, duration: Duration) -> Option<ReaderLease> {
        self.pin.as_mut().map(|pin| pin.lease(duration))
    }

    /// Drops a reliable reader's pin, so that the reader no longer holds publishers back.
    pub fn unpin(&mut self) {
        self.pin = None;
    }

    /// Lets publishers pass the pin for now, or holds them back again. A reader relaxes its pin
    /// while it waits for something that needs the log to advance, such as saving a cursor.
    pub fn set_relaxed(&mut self, is_relaxed: bool) {
        let position = self.cursor.position();
        match &mut self.pin {
            Some(pin) if is_relaxed => pin.relax(position),
            _ => self.advance_pin(position),
        }
    }

    /// Lets publishers overwrite the entries up to `through`.
    #[inline]
    fn advance_pin(&mut self, through: u64) {
        self.bytes_since_pin_advance = 0;
        if let Some(pin) = &mut self.pin {
            pin.advance(through);
        }
    }

    fn wants_events(&self) -> bool {
        self.session_events.is_some()
    }

    /// What the reader's positions count.
    pub fn scope(&self) -> StreamScope {
        self.streams.scope
    }

    pub fn actor(&self) -> Option<&str> {
        self.streams.actor()
    }

    /// The streams of a reader of several.
    pub fn selection(&self) -> Option<&StreamIdsAndPrefixes> {
        self.streams.selection.as_ref()
    }

    /// Changes the streams of a reader of several, from the scan's position on.
    pub fn change_selection(&mut self, change: &SelectionChange) {
        if let Some(selection) = &mut self.streams.selection {
            selection.apply(change);
            self.restart_checks();
        }
    }

    pub fn has_start(&self) -> bool {
        self.progress.is_some()
    }

    /// True if a scan that has found nothing may get further although the log does not move: it
    /// has a timeout or a time bound, or waits to share its reading.
    pub fn needs_polling(&self) -> bool {
        self.progress.is_none()
            || self.cursor.position() < self.cursor.visible()
            || self.has_more_of_entry()
            || self.next_check == 0
            || self.unreached_time.is_some()
            || self.can_share_reading()
    }

    /// True if the stream of the batch that was just found has members.
    pub fn is_private(&self, batch: &BatchHeader) -> bool {
        self.streams.is_private(batch.stream())
    }

    /// The place after the last entry that the scan has passed. The scope must be all streams.
    pub fn place(&self) -> ScanPlace {
        ScanPlace {
            entry: self.cursor.position(),
            next_record: self.progress.map_or(0, |progress| progress.next),
        }
    }

    /// True if the scan has read all that there is, and from now on needs only its streams' batches
    /// and changes of members. It can then leave the other entries to another scan.
    pub fn can_share_reading(&self) -> bool {
        let position = self.cursor.position();
        self.progress.is_some()
            && position >= self.cursor.visible()
            && position < self.next_check
            && !self.has_more_of_entry()
            && self.end == NO_END
            && self.bound == ReadBound::None
            && !self.is_reliable
            && !self.wants_events()
            && self.time_bound.has_been_reached()
    }

    /// Moves forward to `place`. Another scan has found that nothing on the way concerns this one.
    pub fn pass_to(&mut self, place: ScanPlace) {
        if place.entry <= self.cursor.position() {
            return;
        }
        self.cursor.go_to(place.entry);
        if let Some(progress) = &mut self.progress
            && self.streams.scope == StreamScope::All
            && place.next_record > progress.next
        {
            progress.next = place.next_record;
            self.positions_depend_on_entry = place.entry;
        }
    }

    /// Passes the next entry, a batch of one of the reader's streams that another scan has read.
    /// This never blocks.
    #[inline]
    pub fn pass_shared_batch(
        &mut self,
        batch: &BatchHeader,
        first: StreamSeq,
        time: LogTimestamp,
        is_private: bool,
    ) -> SharedBatchDecision {
        let Some(mut progress) = self.progress else {
            return SharedBatchDecision::ReadItself;
        };
        let seq = self.cursor.position() + 1;
        let last_removal = self.streams.last_removal(batch.stream(), &self.cursor);
        if !last_removal.is_ok_and(|last_removal| last_removal < seq) {
            return SharedBatchDecision::ReadItself;
        }
        self.cursor.go_to(seq);
        self.streams.may_block = false;
        let is_before_start = self.is_before_start(time);
        let decision = match self.count_batch(batch, first, is_before_start, &mut progress) {
            Ok(None) => Ok(SharedBatchDecision::Skip),
            Ok(Some(position)) if position.0 < progress.first_wanted => Err(()),
            Ok(Some(position)) if !is_private && self.streams.tenant_prefix.is_none() => {
                Ok(SharedBatchDecision::Deliver(position))
            }
            Ok(Some(position)) => match self.is_wanted(batch.stream()) {
                Ok(true) => Ok(SharedBatchDecision::Deliver(position)),
                Ok(false) => Ok(SharedBatchDecision::Skip),
                Err(_) => Err(()),
            },
            Err(_) => Err(()),
        };
        let Ok(decision) = decision else {
            self.cursor.go_to(seq - 1);
            return SharedBatchDecision::ReadItself;
        };
        self.progress = Some(progress);
        if let SharedBatchDecision::Deliver(_) = decision {
            self.last_delivered_entry = seq;
            self.has_delivered_record = true;
        }
        decision
    }

    /// Frees all the memory and files that the scan needs only while it reads.
    pub fn release_resources(&mut self) {
        self.cursor.go_to(self.cursor.position());
        self.cursor.release_buffers(0);
        // The cursor has passed the entry, so nothing else has the records that are still to come.
        if !self.has_more_of_entry() {
            self.partial = None;
        }
        if let Some(index_seek) = &mut self.index_seek {
            *index_seek = IndexSeek::default();
        }
    }

    /// Moves the cursor to the reader's start. Returns false if the start cannot be found yet, as
    /// when the pin is not in force yet.
    pub fn find_start(&mut self) -> Result<bool> {
        self.try_find_start().or_else(|error| {
            self.excuse_replaced_journal(error)?;
            Ok(false)
        })
    }

    fn try_find_start(&mut self) -> Result<bool> {
        if self.progress.is_some() {
            return Ok(true);
        }
        // Without a journal, only the pin keeps the start from being overwritten.
        if !self.cursor.has_journal() && self.pin.as_ref().is_some_and(|pin| !pin.is_in_force()) {
            return Ok(false);
        }
        let end = self.cursor.refresh();
        self.cursor.prefer_cleaned_segments()?;
        if let ReadStart::Since(since) = self.start {
            self.time_bound = SinceTimeBoundary::find(since, &self.cursor)?;
        }
        let last_entry = self.find_last_entry()?;
        if !self.streams.check_membership(&self.cursor)? {
            return Ok(false);
        }
        let Some(trimmed_through) = self.trimmed_through()? else {
            return Ok(false);
        };
        let mut search = ReadStartSearch {
            trimmed_through,
            wants_events: self.wants_events(),
            cursor: &mut self.cursor,
            streams: &mut self.streams,
            start: self.start,
            time_bound: self.time_bound,
            end,
            last_entry,
            last_position: self.last_position,
        };
        let Some(progress) = search.run()? else {
            return Ok(false);
        };
        let end = search.end;

        self.streams.skip_to(self.cursor.position());
        self.progress = Some(progress);
        self.positions_depend_on_entry = match self.start {
            ReadStart::Last(_) => end,
            _ => 0,
        };
        if let StreamScope::Stream(stream) = self.streams.scope {
            self.positions_depend_on_entry = self
                .positions_depend_on_entry
                .max(self.streams.created(stream));
        }
        if self.stops_at_current_end {
            self.end = end;
        }
        self.end = self.end.min(last_entry);
        if progress.next.max(progress.first_wanted) > self.last_position {
            self.end = self.cursor.position();
        }
        self.restart_checks();
        self.advance_pin(self.cursor.position());
        Ok(true)
    }

    /// Returns the last entry that the reader's bound allows, as far as that is known yet.
    fn find_last_entry(&mut self) -> Result<u64> {
        match self.bound {
            ReadBound::None | ReadBound::Record(_) => Ok(NO_END),
            ReadBound::Entry(entry) => Ok(entry.0),
            ReadBound::Until(until) => {
                let after = LogTimestamp(until.0.saturating_add(1));
                let boundary = SinceTimeBoundary::find(after, &self.cursor)?;
                let last_entry = boundary.last_entry_before(&self.cursor)?;
                self.unreached_time = last_entry.is_none().then_some(boundary);
                Ok(last_entry.unwrap_or(NO_END))
            }
        }
    }

    /// Makes a periodic check due before the next entry, and forgets what the index has said.
    fn restart_checks(&mut self) {
        self.next_check = 0;
        let skips_streams = self.streams.scope != StreamScope::All || self.selection().is_some();
        let can_use_index = skips_streams && !self.wants_events() && self.cursor.has_journal();
        self.index_seek = can_use_index.then(IndexSeek::default);
    }

    /// Does the work that is not needed for each entry: checks the budget and the actor's
    /// membership, and skips ahead by the index. Returns true if the scan can continue now.
    #[inline(never)]
    fn periodic_check(&mut self) -> Result<bool> {
        self.try_periodic_check().or_else(|error| {
            self.excuse_replaced_journal(error)?;
            Ok(false)
        })
    }

    fn try_periodic_check(&mut self) -> Result<bool> {
        if self.checks_left == 0 || !(self.streams.may_block || self.cursor.is_in_region()) {
            self.streams.is_out_of_budget = true;
            return Ok(false);
        }
        self.checks_left -= 1;
        // The stream cache repeats a question only once the cursor shows that the log has moved.
        self.cursor.refresh();
        if let Some(index_seek) = &mut self.index_seek
            && index_seek.skip_ahead(&mut self.cursor, &mut self.streams)
        {
            if let Some(progress) = &mut self.progress
                && self.streams.scope == StreamScope::All
            {
                progress.next = 0;
                self.positions_depend_on_entry =
                    self.positions_depend_on_entry.max(self.cursor.position());
            }
            self.streams.skip_to(self.cursor.position());
            self.advance_pin(self.cursor.position());
        }

        let position = self.cursor.position();
        // No entry holds a batch's position among the records of all streams, so count them.
        if let Some(progress) = &mut self.progress
            && progress.next == 0
            && self.streams.scope == StreamScope::All
            && self.cursor.has_journal()
        {
            match record_count::count_after_jump(&self.cursor)? {
                Some(records) => progress.next = records + 1,
                // Reading the journal shows whether it is behind, or has been trimmed.
                None => self.cursor.fall_back_to_journal(position),
            }
        }

        if !self.is_at_end() && !self.streams.check_membership(&self.cursor)? {
            self.next_check = 0;
            return Ok(false);
        }
        self.next_check = position + ENTRIES_PER_CHECK;
        if let Some(index_seek) = &self.index_seek
            && index_seek.next_lookup >= position
            && !self.cursor.is_in_region()
        {
            self.next_check = self.next_check.min(index_seek.next_lookup);
        }
        Ok(true)
    }
}

/// The payload that the pin holds in its lane, or else the payload that the cursor has loaded.
#[inline]
fn loaded_payload<'a>(pin: &'a Option<ReaderPin>, cursor: &'a LogCursor) -> &'a [u8] {
    pin.as_ref()
        .and_then(ReaderPin::held_payload)
        .unwrap_or_else(|| cursor.payload())
}

/// The error for a reader that has been given entries after `survivor`, which the log may have
/// lost.
pub fn rewound(survivor: u64) -> Error {
    let message = format!("the entries after {survivor} may not be in the log as they were read");
    Error::new(ErrorCode::Rewound, message)
        .with_help(
            "those entries were lost with the region before they were durable, or the log has been \
             repaired or replaced by a copy; read again from that entry",
        )
        .with_number(survivor)
}

fn too_many_reliable_readers(region: &Region) -> Error {
    let slots = region.local_reader_slots().count();
    let owner = match region.member() {
        Some(_) => "member",
        None => "log",
    };
    let message = format!("the {owner} has {slots} reliable readers already");
    Error::new(ErrorCode::TableFull, message)
}
