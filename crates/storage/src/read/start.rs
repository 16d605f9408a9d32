//! Finds the entry at which a reader starts.
//!
//! With a journal, the search bisects the journal, or uses the index for one stream among several.
//! Without a journal, the search walks backwards through the GOI.

use embarcadero_protocol::wire::ReadStart;
use embarcadero_protocol::{
    Counter, Entry, Error, ErrorCode, Result, StreamId, StreamScope, StreamSeq,
};

use super::index_seek;
use super::last_records::{count_back, kept_positions};
use super::log_cursor::{LogCursor, ReaderRegionView};
use super::record_count::{self, RecordCount};
use super::stream_cache::StreamMetaCache;
use super::time_bound::SinceTimeBoundary;
use crate::journal::LogPosition;

/// The help for a start that has been overwritten in a log without a journal.
pub const NO_JOURNAL_HELP: &str = "with the journal off, the log keeps at most one lane's worth of \
    its busiest publisher's records; a larger region.size or fewer region.lanes keeps more";

/// How far a scan has come among the records of the reader's scope.
#[derive(Clone, Copy, Debug)]
pub struct ScanRecordProgress {
    /// The first record that the reader wants, or zero if it wants any.
    pub first_wanted: u64,
    /// The next record that the cursor will reach, or zero if that is unknown.
    pub next: u64,
}

/// One search for a reader's start.
pub struct ReadStartSearch<'a> {
    pub cursor: &'a mut LogCursor,
    pub streams: &'a mut StreamMetaCache,
    pub start: ReadStart,
    pub time_bound: SinceTimeBoundary,
    /// The log's last entry. A search without a journal may replace this with a later entry.
    pub end: u64,
    /// The last entry and the last record that the reader wants. [`ReadStart::Last`] counts back
    /// from there.
    pub last_entry: u64,
    pub last_position: u64,
    /// True if the reader wants events, which may lie before the batch of its first record.
    pub wants_events: bool,
    /// The last record that a trim has removed from the reader's one stream, or zero.
    pub trimmed_through: u64,
}

impl ReadStartSearch<'_> {
    /// Moves the cursor to the start, or shortly before it. Returns `None` if the start cannot be
    /// found yet.
    pub fn run(&mut self) -> Result<Option<ScanRecordProgress>> {
        if matches!(self.start, ReadStart::Record(it) if (1..=self.trimmed_through).contains(&it.0))
        {
            return Err(trimmed("record", self.trimmed_through + 1));
        }
        if !self.cursor.has_journal() {
            return self.search_region();
        }
        if matches!(self.start, ReadStart::Last(_)) && self.last_entry < self.end {
            let journal = self.cursor.journal()?;
            // Nothing can be counted back from an entry that retention has removed.
            if self.last_entry < journal.start_of(journal.manifest.first_segment)?.seq {
                self.start = ReadStart::FirstKept;
            }
            self.end = self.last_entry;
        }
        match record_count::stream_to_count(self.cursor, self.streams.scope)? {
            Some(stream) => self.search_index(stream),
            None => self.bisect_journal(),
        }
    }

    /// Finds the start in a scope that has all of the journal's records.
    fn bisect_journal(&mut self) -> Result<Option<ScanRecordProgress>> {
        let first_wanted = match self.start {
            ReadStart::Record(record) => record.0,
            ReadStart::Last(count) => match self.first_of_last(count)? {
                Some(record) => record,
                None => return Ok(None),
            },
            _ => 0,
        };
        let found = self.cursor.seek(|position| {
            is_before(self.start, self.time_bound, position)
                || position.records + u64::from(self.wants_events) < first_wanted
        })?;
        self.require_kept(first_wanted, &found, RecordCount::exactly(found.records))
            .map(Some)
    }

    /// Finds the start in one stream of a journal that has several.
    fn search_index(&mut self, stream: StreamId) -> Result<Option<ScanRecordProgress>> {
        let first_wanted = match self.start {
            ReadStart::Record(record) => record.0,
            ReadStart::Last(count) => match self.count_in_stream(stream, self.end)? {
                Some(total) => match self.first_of_last_in_stream(stream, total.records, count)? {
                    Some(record) => record,
                    None => return Ok(None),
                },
                None => return Ok(None),
            },
            ReadStart::FirstKept if self.trimmed_through > 0 => self.trimmed_through + 1,
            _ => 0,
        };
        let found = match self.start {
            ReadStart::Entry(_) | ReadStart::Since(_) => self
                .cursor
                .seek(|position| is_before(self.start, self.time_bound, position))?,
            _ => {
                let journal = self.cursor.journal()?;
                journal.start_of(journal.manifest.first_segment)?
            }
        };

        // The index, or else the stream's creation, may give a later entry with a known count.
        let row = if first_wanted > 1 {
            index_seek::last_row_before(self.cursor, stream, StreamSeq(first_wanted))
        } else {
            None
        };
        let (known_entry, records_before) = match row {
            Some(row) => (row.entry, row.last_record.0),
            None => (self.streams.created(stream), 0),
        };
        let would_skip_events = self.wants_events && matches!(self.start, ReadStart::Entry(_));
        if known_entry >= found.seq && !would_skip_events {
            self.cursor.go_to(known_entry);
            return Ok(Some(ScanRecordProgress {
                first_wanted,
                next: records_before + 1,
            }));
        }

        self.cursor.go_to(found.seq);
        let Some(count) = self.count_in_stream(stream, found.seq)? else {
            return Ok(None);
        };
        self.require_kept(first_wanted, &found, count).map(Some)
    }

    fn count_in_stream(&mut self, stream: StreamId, through: u64) -> Result<Option<RecordCount>> {
        record_count::count_in_stream(self.cursor, self.streams, stream, through)
    }

    /// Returns the progress at `found`, which has `count` records before it. Fails if retention has
    /// removed the start.
    fn require_kept(
        &self,
        first_wanted: u64,
        found: &LogPosition,
        count: RecordCount,
    ) -> Result<ScanRecordProgress> {
        let is_past_start = !is_before(self.start, self.time_bound, found);
        match self.start {
            ReadStart::Record(_) if count.next_record() > first_wanted => {
                Err(trimmed("record", count.next_record()))
            }
            ReadStart::Entry(_) if is_past_start => Err(trimmed("entry", found.seq + 1)),
            ReadStart::Since(_) if is_past_start && found.seq > 0 && count.records > 0 => {
                Err(trimmed("record", count.records + 1))
            }
            _ => Ok(ScanRecordProgress {
                first_wanted,
                next: count.next_record(),
            }),
        }
    }

    /// Finds the start in a log without a journal.
    fn search_region(&mut self) -> Result<Option<ScanRecordProgress>> {
        let region = self.cursor.region().expect(NEEDS_REGION);
        let has_streams = region.slot.total_counters()[Counter::Streams] > 0;
        let scope = self.streams.scope;
        let mut next_record = None;
        // While the default stream has every record, its batches give the count. Otherwise the
        // server must say how many records the scope has.
        if has_streams || scope == StreamScope::All {
            let stream = match scope {
                StreamScope::Stream(stream) => stream,
                _ => StreamId::DEFAULT,
            };
            match self.streams.query(self.cursor, stream, 1, |_| true) {
                Ok(Some(listing)) => {
                    let records = match scope {
                        StreamScope::Stream(_) => listing.streams[0].last_seq.0,
                        _ => listing.records,
                    };
                    self.end = listing.as_of.0;
                    next_record = Some(records + 1);
                }
                Ok(None) => return Ok(None),
                Err(error) if !has_streams && error.code() == ErrorCode::NoServer => {}
                Err(error) => return Err(error),
            }
        }
        self.walk_goi_backwards(next_record)
    }

    /// Walks from `end` back to the start. `next_record` is the record after `end`, if known.
    ///
    /// Lanes wrap at their own pace, so an entry's payload may outlive that of a newer entry. The
    /// *kept* part of the log begins after the last batch whose payload is gone, so that it has no
    /// holes.
    fn walk_goi_backwards(
        &mut self,
        mut next_record: Option<u64>,
    ) -> Result<Option<ScanRecordProgress>> {
        let ReaderRegionView { slot, lanes } = self.cursor.region().expect(NEEDS_REGION);
        let goi = slot.goi();
        let scope = self.streams.scope;
        let mut progress = ScanRecordProgress {
            first_wanted: match self.start {
                ReadStart::Record(record) => record.0,
                _ => 0,
            },
            next: next_record.unwrap_or(0),
        };
        // For `ReadStart::Last`, the number of records that have yet to be passed.
        let mut missing = match self.start {
            ReadStart::Last(count) => count,
            _ => 0,
        };
        let mut position = self.end;
        let has_reached_start = loop {
            let is_at_start = match self.start {
                ReadStart::Record(record) => next_record.is_some_and(|next| next <= record.0),
                ReadStart::Entry(entry) => position < entry.0,
                ReadStart::Last(_) => missing == 0,
                ReadStart::FirstKept | ReadStart::Since(_) => false,
            };
            if is_at_start || position == 0 {
                break true;
            }
            let mut words = [[0; 8]];
            if goi.copy(position - 1, &mut words).is_err() {
                break false;
            }
            let Some((entry, time)) = Entry::decode(words[0]) else {
                break false;
            };
            if self.time_bound.is_before(position, time) {
                break true;
            }
            if let Entry::Committed { batch, first } = entry
                && batch.records() > 0
                && scope.includes(batch.stream())
            {
                let records = u64::from(batch.records());
                let first_in_stream = first;
                let first = next_record.map_or(first.0, |next| next - records);
                if !lanes[batch.source().lane.index()].is_retained(batch.payload().offset) {
                    next_record = Some(first + records);
                    break false;
                }
                next_record = Some(first);
                progress.next = first;
                if matches!(self.start, ReadStart::Last(_))
                    && position <= self.last_entry
                    && first <= self.last_position
                {
                    // A reader of one stream is told later if its actor is not a member.
                    let may_read = match scope {
                        StreamScope::Stream(_) => Some(true),
                        _ => self.streams.is_wanted(batch.stream(), self.cursor)?,
                    };
                    match may_read {
                        Some(true) => {
                            let check = self.streams.check_removals(
                                &batch,
                                first_in_stream,
                                position,
                                self.cursor,
                            )?;
                            let Some(runs) = check.into_runs(&batch) else {
                                return Ok(None);
                            };
                            let kept = kept_positions(&runs, first, self.last_position);
                            if let Some(oldest) = count_back(kept, &mut missing) {
                                progress.first_wanted = oldest;
                            }
                        }
                        Some(false) => {}
                        None => return Ok(None),
                    }
                }
            }
            position -= 1;
        };

        if !has_reached_start {
            let error = match (self.start, next_record) {
                (ReadStart::Record(record), Some(next)) if record.0 < next => {
                    Some(trimmed("record", next))
                }
                (ReadStart::Entry(_), _) => Some(trimmed("entry", position + 1)),
                (ReadStart::Since(_), Some(next)) if next > 1 => Some(trimmed("record", next)),
                _ => None,
            };
            if let Some(error) = error {
                return Err(error.with_help(NO_JOURNAL_HELP));
            }
        }
        self.cursor.go_to(position);
        Ok(Some(progress))
    }
}

const NEEDS_REGION: &str = "a log without a journal has a region";

/// True if `position` is before a start by entry or by time.
fn is_before(start: ReadStart, time_bound: SinceTimeBoundary, position: &LogPosition) -> bool {
    match start {
        ReadStart::Entry(entry) => position.seq < entry.0,
        ReadStart::Since(_) => time_bound.is_before(position.seq, position.time),
        ReadStart::FirstKept | ReadStart::Record(_) | ReadStart::Last(_) => false,
    }
}

/// The error for a start that is no longer kept. `unit` is "record" or "entry".
pub fn trimmed(unit: &str, first_kept: u64) -> Error {
    let message = format!("the first {unit} that is still kept is {first_kept}");
    Error::new(ErrorCode::Trimmed, message)
        .with_help("a trim or retention has removed the older ones")
        .with_number(first_kept)
}
