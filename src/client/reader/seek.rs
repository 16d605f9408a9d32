//! Finding where a reader starts in the journal: by bisecting it, or for one stream among many by the index.

use super::atlas::Atlas;
use super::feed::Feed;
use super::guide::Guide;
use super::tally::{self, Tally};
use crate::journal::Point;
use crate::protocol::wire::Start;
use crate::protocol::{Scope, StreamId, StreamSeq};
use crate::{Error, ErrorCode, Result};

/// The first record that is wanted, and the first that the feed will come to. Zero is any, and unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub wanted: u64,
    pub upcoming: u64,
}

/// Moves the feed to the start, or a little before it, in a log that ends with the entry `end`. The
/// `events` before the first record may lie further back than it does. `None` if it cannot be found yet.
pub fn seek(
    feed: &mut Feed,
    atlas: &mut Atlas,
    start: Start,
    end: u64,
    events: bool,
) -> Result<Option<Place>> {
    match tally::stream_apart(feed, atlas.scope)? {
        Some(stream) => among_streams(feed, atlas, stream, start, end, events),
        None => by_points(feed, atlas.scope, start, end, events),
    }
}

fn is_before(start: Start, point: &Point) -> bool {
    match start {
        Start::Entry(entry) => point.seq < entry.0,
        Start::Since(time) => point.time < time,
        Start::FirstKept | Start::Record(_) | Start::Last(_) => false,
    }
}

fn by_points(
    feed: &mut Feed,
    scope: Scope,
    start: Start,
    end: u64,
    events: bool,
) -> Result<Option<Place>> {
    let wanted = match start {
        Start::Record(record) => record.0,
        Start::Last(count) => match tally::by_points(feed, scope, end)? {
            Some(records) => records.saturating_sub(count) + 1,
            None => return Ok(None),
        },
        _ => 0,
    };
    let found =
        feed.seek(|point| is_before(start, point) || point.records + u64::from(events) < wanted)?;
    require_kept(start, wanted, &found, Tally::exactly(found.records)).map(Some)
}

fn among_streams(
    feed: &mut Feed,
    atlas: &mut Atlas,
    stream: StreamId,
    start: Start,
    end: u64,
    events: bool,
) -> Result<Option<Place>> {
    let wanted = match start {
        Start::Record(record) => record.0,
        Start::Last(count) => match tally::of_stream(feed, atlas, stream, end)? {
            Some(tally) => tally.records.saturating_sub(count) + 1,
            None => return Ok(None),
        },
        _ => 0,
    };
    let found = match start {
        Start::Entry(_) | Start::Since(_) => feed.seek(|point| is_before(start, point))?,
        _ => feed.journal().and_then(|journal| journal.start_of(journal.manifest.first))?,
    };
    let row = (wanted > 1).then(|| Guide::last_before(feed, stream, StreamSeq(wanted))).flatten();
    let (position, before) = row.map_or((atlas.created(stream), 0), |row| (row.entry, row.last.0));
    if position >= found.seq && !(events && matches!(start, Start::Entry(_))) {
        feed.go_to(position);
        return Ok(Some(Place { wanted, upcoming: before + 1 }));
    }
    feed.go_to(found.seq);
    let tally = tally::of_stream(feed, atlas, stream, found.seq)?;
    tally.map(|tally| require_kept(start, wanted, &found, tally)).transpose()
}

/// The place at a point that has `tally` before it, unless retention has removed the start.
fn require_kept(start: Start, wanted: u64, found: &Point, tally: Tally) -> Result<Place> {
    match start {
        Start::Record(_) if tally.upcoming() > wanted => Err(trimmed("record", tally.upcoming())),
        Start::Entry(_) if !is_before(start, found) => Err(trimmed("entry", found.seq + 1)),
        Start::Since(_) if !is_before(start, found) && found.seq > 0 && tally.records > 0 => {
            Err(trimmed("record", tally.records + 1))
        }
        _ => Ok(Place { wanted, upcoming: tally.upcoming() }),
    }
}

pub fn trimmed(what: &str, first_kept: u64) -> Error {
    Error::new(ErrorCode::Trimmed, format!("the first {what} that is still kept is {first_kept}"))
        .with_help("retention has removed the older ones")
        .with_number(first_kept)
}
