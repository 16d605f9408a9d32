//! Finds the first of a log's or a stream's last records, counting only those that the reader would
//! get.
//!
//! Entries can only be read forwards, so the search reads ever longer windows of the log, from the
//! end backwards.

use std::ops::Range;

use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::{BatchHeader, Entry, Result, StreamId, StreamScope, StreamSeq};

use super::index_seek::{self, IndexSeek};
use super::log_cursor::LogCursor;
use super::partial_batch::common_runs;
use super::record_count;
use super::start::ReadStartSearch;
use crate::journal::LogPosition;

/// The most records in one window.
const MAX_WINDOW_RECORDS: u64 = 1 << 20;

/// The positions up to `last` of some runs of a batch whose first record has the position `first`.
pub fn kept_positions(
    runs: &[Range<u32>],
    first: u64,
    last: u64,
) -> impl DoubleEndedIterator<Item = Range<u64>> {
    let position = move |index: u32| (first + u64::from(index)).min(last.saturating_add(1));
    runs.iter()
        .map(move |run| position(run.start)..position(run.end))
}

/// Counts back through ascending ranges until `missing` is zero. Returns the oldest position that
/// it has counted.
pub fn count_back(
    ranges: impl DoubleEndedIterator<Item = Range<u64>>,
    missing: &mut u64,
) -> Option<u64> {
    let mut oldest = None;
    for range in ranges.rev().filter(|range| !range.is_empty()) {
        if *missing == 0 {
            break;
        }
        let taken = (range.end - range.start).min(*missing);
        *missing -= taken;
        oldest = Some(range.end - taken);
    }
    oldest
}

impl ReadStartSearch<'_> {
    /// Returns the position of the first of the last `count` records, in a scope that has all of
    /// the journal's records. Returns `None` if that cannot be told yet.
    pub(super) fn first_of_last(&mut self, count: u64) -> Result<Option<u64>> {
        let scope = self.streams.scope;
        let Some(records) = record_count::count_by_journal(self.cursor, scope, self.end)? else {
            return Ok(None);
        };
        let records = records.min(self.last_position);
        // Anyone may read the default stream, so its records need no check.
        let is_public = self
            .cursor
            .journal()?
            .manifest
            .is_all_in(StreamScope::DEFAULT)
            && self.streams.selection.is_none();
        if count == 0 || count >= records || is_public {
            return Ok(Some(records.saturating_sub(count) + 1));
        }
        let mut cursor = self.cursor.fork();
        let mut window_end = LogPosition {
            seq: self.end,
            records,
            ..LogPosition::default()
        };
        let mut window_len = count.min(MAX_WINDOW_RECORDS);
        let mut missing = count;
        loop {
            let window_start =
                cursor.seek(|position| position.records + window_len <= window_end.records)?;
            if window_start.records >= window_end.records {
                // The journal has kept nothing before the previous window.
                return Ok(Some(window_start.records + 1));
            }
            let first = window_start.records + 1;
            let Some(readable) = self.readable_in_window(&mut cursor, first, window_end)? else {
                return Ok(None);
            };
            let oldest = count_back(readable.into_iter(), &mut missing);
            if missing == 0 {
                return Ok(oldest);
            }
            window_end = window_start;
            window_len = (2 * window_len).min(MAX_WINDOW_RECORDS);
        }
    }

    /// The positions that the reader would get from the cursor, whose next record is `next`, to
    /// `end`.
    fn readable_in_window(
        &mut self,
        cursor: &mut LogCursor,
        mut next: u64,
        end: LogPosition,
    ) -> Result<Option<Vec<Range<u64>>>> {
        let mut readable = Vec::new();
        let mut index_seek = self.streams.selection.is_some().then(IndexSeek::default);
        while cursor.position() < end.seq && next <= end.records {
            if let Some(index_seek) = &mut index_seek
                && index_seek.skip_ahead(cursor, self.streams)
            {
                let Some(passed) = record_count::count_after_jump(cursor)? else {
                    return Ok(None);
                };
                next = passed + 1;
                continue;
            }
            match cursor.advance_with_fallback()? {
                Some(Entry::Committed { batch, first }) => {
                    let runs = match self.streams.is_wanted(batch.stream(), cursor)? {
                        Some(true) => self.kept_runs(cursor, &batch, first)?,
                        Some(false) => Some(Vec::new()),
                        None => None,
                    };
                    let Some(runs) = runs else {
                        return Ok(None);
                    };
                    readable.extend(kept_positions(&runs, next, end.records));
                    next += u64::from(batch.records());
                }
                Some(Entry::Hole { records, .. }) => {
                    readable.push(next..(next + records).min(end.records + 1));
                    next += records;
                }
                Some(Entry::Removed { .. } | Entry::Expired { .. }) => {
                    next = cursor
                        .records_in_journal()
                        .map_or(next, |passed| passed + 1);
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
        Ok(Some(readable))
    }

    /// Like [`first_of_last`](Self::first_of_last), in a stream whose last record is `total`.
    pub(super) fn first_of_last_in_stream(
        &mut self,
        stream: StreamId,
        total: u64,
        count: u64,
    ) -> Result<Option<u64>> {
        let mut window_last = total.min(self.last_position);
        let first_if_all_kept = window_last.saturating_sub(count).max(self.trimmed_through) + 1;
        if count == 0 || self.streams.last_removal(stream, self.cursor)? == 0 {
            return Ok(Some(first_if_all_kept));
        }
        let Some(meta) = self.streams.current_meta(stream, self.cursor)? else {
            return Ok(None);
        };
        let created = meta.created;
        if meta.last_removal <= created {
            return Ok(Some(first_if_all_kept));
        }
        let mut oldest = window_last.max(self.trimmed_through) + 1;
        let mut window_len = count.min(MAX_WINDOW_RECORDS);
        let mut missing = count;
        while missing > 0 && window_last > self.trimmed_through {
            let window = window_last.saturating_sub(window_len) + 1..window_last + 1;
            let Some(kept) = self.kept_in_stream(stream, created, &window)? else {
                return Ok(None);
            };
            oldest = count_back(kept.positions.into_iter(), &mut missing).unwrap_or(oldest);
            if kept.has_oldest {
                break;
            }
            window_last = window.start - 1;
            window_len = (2 * window_len).min(MAX_WINDOW_RECORDS);
        }
        Ok(Some(oldest))
    }

    fn kept_in_stream(
        &mut self,
        stream: StreamId,
        created: u64,
        window: &Range<u64>,
    ) -> Result<Option<KeptInWindow>> {
        let mut cursor = self.cursor.fork();
        let row = index_seek::last_row_before(&mut cursor, stream, StreamSeq(window.start));
        let journal = cursor.journal()?;
        let kept_after = journal.start_of(journal.manifest.first_segment)?.seq;
        let start = row.map_or(created, |row| row.entry).max(kept_after);
        cursor.go_to(start);
        let mut kept = KeptInWindow {
            positions: Vec::new(),
            has_oldest: row.is_none_or(|row| row.entry <= kept_after),
        };
        let mut index_seek = IndexSeek::default();
        while cursor.position() < self.end {
            if index_seek.skip_ahead(&mut cursor, self.streams) {
                continue;
            }
            match cursor.advance_with_fallback()? {
                Some(Entry::Committed { batch, first }) if batch.stream() == stream => {
                    if first.0 >= window.end {
                        break;
                    }
                    kept.has_oldest &= first.0 >= window.start;
                    if first.last_of(batch.records()).0 < window.start {
                        continue;
                    }
                    let Some(runs) = self.kept_runs(&mut cursor, &batch, first)? else {
                        return Ok(None);
                    };
                    let positions = kept_positions(&runs, first.0, window.end - 1);
                    kept.positions
                        .extend(positions.map(|it| it.start.max(window.start)..it.end));
                }
                Some(Entry::Expired {
                    stream: expired, ..
                }) if expired == stream => {
                    kept.has_oldest = true;
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
        Ok(Some(kept))
    }

    /// The runs that are left of the batch that `cursor` has just returned. A damaged batch counts
    /// as whole, and the scan reports it.
    fn kept_runs(
        &mut self,
        cursor: &mut LogCursor,
        batch: &BatchHeader,
        first: StreamSeq,
    ) -> Result<Option<Vec<Range<u32>>>> {
        let check = self
            .streams
            .check_removals(batch, first, cursor.position(), cursor)?;
        let runs = check.into_runs(batch);
        if batch.has_any_flag(BatchHeader::SPARSE)
            && cursor
                .load_payload(batch.source().lane, batch.payload())
                .is_ok()
            && let Some(stored) = StoredRecords::parse(batch, cursor.payload())
        {
            return Ok(runs.map(|runs| common_runs(&runs, &stored.runs)));
        }
        Ok(runs)
    }
}

/// The records that a stream has kept among a window of its numbers.
struct KeptInWindow {
    positions: Vec<Range<u64>>,
    /// True if the stream has kept no earlier record.
    has_oldest: bool,
}
