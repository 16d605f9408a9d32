//! Finding where a reader starts in the journal: by bisecting it, or for one stream among many by the index.

use embarcadero_protocol::wire::ReadStart;
use embarcadero_protocol::{Entry, Error, ErrorCode, Result, StreamId, StreamSeq};

use super::index_seek::IndexSeek;
use super::log_cursor::LogCursor;
use super::record_count::{self, RecordCount};
use super::stream_cache::StreamCache;
use super::time_bound::TimeBound;
use crate::journal::LogPosition;

/// The most records that are looked through at once for the start of [`Start::Last`].
const LONGEST_STRETCH: u64 = 1 << 20;

/// The first record that is wanted, and the first that the feed will come to. Zero is any, and unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecordProgress {
    pub wanted: u64,
    pub upcoming: u64,
}

/// Moves the feed to the start, or a little before it, in a log that ends with the entry `end`. The
/// `events` before the first record may lie further back than it does. `None` if it cannot be found yet.
pub fn seek(
    feed: &mut LogCursor,
    atlas: &mut StreamCache,
    start: ReadStart,
    bound: TimeBound,
    end: u64,
    events: bool,
) -> Result<Option<RecordProgress>> {
    match record_count::stream_apart(feed, atlas.scope)? {
        Some(stream) => among_streams(feed, atlas, stream, start, bound, end, events),
        None => by_points(feed, atlas, start, bound, end, events),
    }
}

fn is_before(start: ReadStart, bound: TimeBound, point: &LogPosition) -> bool {
    match start {
        ReadStart::Entry(entry) => point.seq < entry.0,
        ReadStart::Since(_) => bound.is_before(point.seq, point.time),
        ReadStart::FirstKept | ReadStart::Record(_) | ReadStart::Last(_) => false,
    }
}

fn by_points(
    feed: &mut LogCursor,
    atlas: &mut StreamCache,
    start: ReadStart,
    bound: TimeBound,
    end: u64,
    events: bool,
) -> Result<Option<RecordProgress>> {
    let wanted = match start {
        ReadStart::Record(record) => record.0,
        ReadStart::Last(count) => match first_of_last(feed, atlas, count, end)? {
            Some(position) => position,
            None => return Ok(None),
        },
        _ => 0,
    };
    let found = feed.seek(|point| {
        is_before(start, bound, point) || point.records + u64::from(events) < wanted
    })?;
    require_kept(
        start,
        bound,
        wanted,
        &found,
        RecordCount::exactly(found.records),
    )
    .map(Some)
}

/// The position of the first of the last `count` records that the actor may read, up to the entry
/// `end`. `None` if that cannot be told yet.
///
/// Entries can only be read forwards, so it reads ever longer stretches from the end backwards.
fn first_of_last(
    feed: &LogCursor,
    atlas: &mut StreamCache,
    count: u64,
    end: u64,
) -> Result<Option<u64>> {
    let Some(records) = record_count::by_points(feed, atlas.scope, end)? else {
        return Ok(None);
    };
    if count == 0 || count >= records || !feed.journal()?.manifest.has_streams {
        return Ok(Some(records.saturating_sub(count) + 1));
    }
    let mut scout = feed.fork();
    let mut stretch_end = LogPosition {
        seq: end,
        records,
        ..LogPosition::default()
    };
    let mut stretch_len = count.min(LONGEST_STRETCH);
    let mut missing = count;
    loop {
        let start = scout.seek(|point| point.records + stretch_len <= stretch_end.records)?;
        if start.records >= stretch_end.records {
            return Ok(Some(start.records + 1));
        }
        let mut readable = Vec::new();
        let mut next = start.records + 1;
        while scout.position() < stretch_end.seq {
            let (len, is_readable) = match scout.advance_with_fallback()? {
                Some(Entry::Committed { batch, .. }) => {
                    match atlas.admits(batch.stream(), &scout)? {
                        Some(is_readable) => (batch.records().into(), is_readable),
                        None => return Ok(None),
                    }
                }
                Some(Entry::Hole { records, .. }) => (records, true),
                Some(_) => continue,
                None => return Ok(None),
            };
            if is_readable {
                readable.push(next..next + len);
            }
            next += len;
        }
        for positions in readable.into_iter().rev() {
            let len = positions.end - positions.start;
            if len >= missing {
                return Ok(Some(positions.end - missing));
            }
            missing -= len;
        }
        stretch_end = start;
        stretch_len = (2 * stretch_len).min(LONGEST_STRETCH);
    }
}

fn among_streams(
    feed: &mut LogCursor,
    atlas: &mut StreamCache,
    stream: StreamId,
    start: ReadStart,
    bound: TimeBound,
    end: u64,
    events: bool,
) -> Result<Option<RecordProgress>> {
    let wanted = match start {
        ReadStart::Record(record) => record.0,
        ReadStart::Last(count) => match record_count::of_stream(feed, atlas, stream, end)? {
            Some(tally) => tally.records.saturating_sub(count) + 1,
            None => return Ok(None),
        },
        _ => 0,
    };
    let found = match start {
        ReadStart::Entry(_) | ReadStart::Since(_) => {
            feed.seek(|point| is_before(start, bound, point))?
        }
        _ => feed
            .journal()
            .and_then(|journal| journal.start_of(journal.manifest.first_segment))?,
    };
    let row = (wanted > 1)
        .then(|| IndexSeek::last_before(feed, stream, StreamSeq(wanted)))
        .flatten();
    let (position, before) = row.map_or((atlas.created(stream), 0), |row| {
        (row.entry, row.last_record.0)
    });
    if position >= found.seq && !(events && matches!(start, ReadStart::Entry(_))) {
        feed.go_to(position);
        return Ok(Some(RecordProgress {
            wanted,
            upcoming: before + 1,
        }));
    }
    feed.go_to(found.seq);
    let tally = record_count::of_stream(feed, atlas, stream, found.seq)?;
    tally
        .map(|tally| require_kept(start, bound, wanted, &found, tally))
        .transpose()
}

/// The place at a point that has `tally` before it, unless retention has removed the start.
fn require_kept(
    start: ReadStart,
    bound: TimeBound,
    wanted: u64,
    found: &LogPosition,
    tally: RecordCount,
) -> Result<RecordProgress> {
    match start {
        ReadStart::Record(_) if tally.upcoming() > wanted => {
            Err(trimmed("record", tally.upcoming()))
        }
        ReadStart::Entry(_) if !is_before(start, bound, found) => {
            Err(trimmed("entry", found.seq + 1))
        }
        ReadStart::Since(_)
            if !is_before(start, bound, found) && found.seq > 0 && tally.records > 0 =>
        {
            Err(trimmed("record", tally.records + 1))
        }
        _ => Ok(RecordProgress {
            wanted,
            upcoming: tally.upcoming(),
        }),
    }
}

pub fn trimmed(what: &str, first_kept: u64) -> Error {
    Error::new(
        ErrorCode::Trimmed,
        format!("the first {what} that is still kept is {first_kept}"),
    )
    .with_help("retention has removed the older ones")
    .with_number(first_kept)
}
