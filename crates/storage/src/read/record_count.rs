//! How many records a reader's scope has up to some entry of a log with a journal.

use embarcadero_protocol::{Entry, ErrorCode, ReadScope, Result, StreamId};

use super::index_seek::IndexSeek;
use super::log_cursor::LogCursor;
use super::stream_cache::StreamCache;

#[derive(Clone, Copy)]
pub struct RecordCount {
    pub records: u64,
    /// Otherwise some of those may have been in a later hole.
    pub is_exact: bool,
}

impl RecordCount {
    pub fn exactly(records: u64) -> Self {
        Self {
            records,
            is_exact: true,
        }
    }

    /// The record that comes next, or zero if that is unknown.
    pub fn upcoming(self) -> u64 {
        if self.is_exact { self.records + 1 } else { 0 }
    }
}

/// The scope's stream, unless the scope has every record that the feed has seen on disk. The journal's
/// points count those.
pub fn stream_apart(feed: &LogCursor, scope: ReadScope) -> Result<Option<StreamId>> {
    Ok(match scope {
        ReadScope::All => None,
        ReadScope::DEFAULT => feed
            .journal()?
            .manifest
            .has_streams
            .then_some(StreamId::DEFAULT),
        ReadScope::Stream(stream) => Some(stream),
    })
}

/// The records up to the entry `end`, in a scope that the points count. `None` if the journal does not
/// have that entry: no longer, or not yet.
pub fn by_points(feed: &LogCursor, scope: ReadScope, end: u64) -> Result<Option<u64>> {
    let mut scout = feed.fork();
    let mut records = scout.seek(|point| point.seq <= end)?.records;
    if scout.position() > end {
        return Ok(None);
    }
    while scout.position() < end {
        match scout.advance_with_fallback()? {
            Some(Entry::Committed { batch, .. }) if scope.includes(batch.stream()) => {
                records += u64::from(batch.records())
            }
            Some(Entry::Hole { records: lost, .. }) => records += lost,
            Some(_) => {}
            None => return Ok(None),
        }
    }
    Ok(Some(records))
}

/// One stream's records up to an entry: those before its next batch, or with none all that it has. `None`
/// if that cannot be told now.
pub fn of_stream(
    feed: &LogCursor,
    atlas: &mut StreamCache,
    stream: StreamId,
    entry: u64,
) -> Result<Option<RecordCount>> {
    let Some(listing) = atlas.ask(feed, stream, 1, |listing| listing.as_of.0 >= entry)? else {
        return Ok(None);
    };
    let mut tally = RecordCount::exactly(listing.streams[0].last_seq.0);
    let mut scout = feed.fork();
    let mut guide = IndexSeek::new(stream);
    scout.go_to(entry);
    while tally.records > 0 && scout.position() < listing.as_of.0 {
        if guide.lead(&mut scout) {
            continue;
        }
        match scout.advance_with_fallback() {
            Ok(Some(Entry::Committed { batch, first })) if batch.stream() == stream => {
                tally.records = first.0.saturating_sub(1);
                break;
            }
            Ok(Some(Entry::Hole { .. })) => tally.is_exact = false,
            Ok(Some(_)) => {}
            Err(error) if error.code() != ErrorCode::Trimmed => return Err(error),
            Ok(None) | Err(_) => return Ok(None),
        }
    }
    Ok(Some(tally))
}
