//! Counts the records of a reader's scope up to a given entry, in a log with a journal.

use embarcadero_protocol::{Entry, ErrorCode, Result, StreamId, StreamScope};

use super::index_seek::IndexSeek;
use super::log_cursor::LogCursor;
use super::stream_cache::{StreamMetaCache, stream_deleted};

/// The number of a scope's records up to some entry.
#[derive(Clone, Copy)]
pub struct RecordCount {
    pub records: u64,
    /// False if some of the counted records may have been in a hole after that entry.
    is_exact: bool,
}

impl RecordCount {
    pub fn exactly(records: u64) -> Self {
        Self {
            records,
            is_exact: true,
        }
    }

    /// Returns the number of the next record, or zero if that is unknown.
    pub fn next_record(self) -> u64 {
        if self.is_exact { self.records + 1 } else { 0 }
    }
}

/// Returns the stream to count with [`count_in_stream`]. Returns `None` if the scope has all of the
/// journal's records, so that the journal's own running count applies.
pub fn stream_to_count(cursor: &LogCursor, scope: StreamScope) -> Result<Option<StreamId>> {
    match scope {
        StreamScope::All | StreamScope::Several(_) => Ok(None),
        StreamScope::DEFAULT if cursor.journal()?.manifest.is_all_in(scope) => Ok(None),
        StreamScope::Stream(stream) => Ok(Some(stream)),
    }
}

/// Counts the records up to the entry `through`, in a scope that has all of the journal's records.
/// Returns `None` if the journal no longer has that entry, or does not have it yet.
pub fn count_by_journal(
    cursor: &LogCursor,
    scope: StreamScope,
    through: u64,
) -> Result<Option<u64>> {
    let mut cursor = cursor.fork();
    let mut records = cursor.seek(|position| position.seq <= through)?.records;
    if cursor.position() > through {
        return Ok(None);
    }
    while cursor.position() < through {
        match cursor.advance_with_fallback()? {
            Some(Entry::Committed { batch, .. }) if scope.includes(batch.stream()) => {
                records += u64::from(batch.records());
            }
            Some(Entry::Hole { records: lost, .. }) => records += lost,
            Some(Entry::Removed { .. } | Entry::Expired { .. }) => {
                records = cursor.records_in_journal().unwrap_or(records);
            }
            Some(_) => {}
            None => return Ok(None),
        }
    }
    Ok(Some(records))
}

/// Counts the records of all streams up to the cursor's position, after a jump to there.
pub fn count_after_jump(cursor: &LogCursor) -> Result<Option<u64>> {
    match cursor.records_in_journal() {
        Some(records) => Ok(Some(records)),
        None => count_by_journal(cursor, StreamScope::All, cursor.position()),
    }
}

/// Counts the reader's one stream's records up to the entry `through`. The stream's next batch
/// gives the count, which so takes in any later records that the cleaner has removed before that
/// batch. If there is no next batch, the count is the stream's total. Returns `None` if the count
/// cannot be found yet.
pub fn count_in_stream(
    cursor: &LogCursor,
    streams: &mut StreamMetaCache,
    stream: StreamId,
    through: u64,
) -> Result<Option<RecordCount>> {
    let Some(listing) = streams.query(cursor, stream, 1, |listing| listing.as_of.0 >= through)?
    else {
        return Ok(None);
    };
    if listing.streams[0].deleted || listing.streams[0].id != stream {
        return Err(stream_deleted());
    }
    let mut count = RecordCount::exactly(listing.streams[0].last_seq.0);
    let mut index_seek = IndexSeek::default();
    let mut cursor = cursor.fork();
    cursor.go_to(through);
    while count.records > 0 && cursor.position() < listing.as_of.0 {
        if index_seek.skip_ahead(&mut cursor, streams) {
            continue;
        }
        match cursor.advance_with_fallback() {
            Ok(Some(Entry::Committed { batch, first })) if batch.stream() == stream => {
                count.records = first.0.saturating_sub(1);
                break;
            }
            Ok(Some(Entry::Hole { .. })) => count.is_exact = false,
            Ok(Some(_)) => {}
            Err(error) if error.code() != ErrorCode::Trimmed => return Err(error),
            Ok(None) | Err(_) => return Ok(None),
        }
    }
    Ok(Some(count))
}
