//! Finding where a reader starts: by bisecting the journal, or with none by walking back through
//! the region.

use super::feed::{Feed, Flaw, Live};
use crate::journal::Point;
use crate::protocol::wire::Start;
use crate::protocol::{Entry, GlobalSeq, StreamSeq};
use crate::{Error, ErrorCode, Result};

pub const REGION_HELP: &str = "with the journal off, the log reaches back one lane's worth of its busiest \
    publisher at most; a larger region.size or fewer region.lanes keeps more";

/// The first record that is wanted, and the first that the feed will come to. Zero is any, and unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub wanted: u64,
    pub upcoming: u64,
}

/// Moves the feed to the start, or a little before it, in a log that ends with the entry `end`. The
/// `events` before the first record may lie further back than it does.
pub fn seek(feed: &mut Feed, start: Start, end: u64, events: bool) -> Result<Place> {
    if let Some(live) = feed.live().filter(|_| !feed.has_journal()) {
        let (after, place) =
            in_region(live, start, GlobalSeq(end)).map_err(|error| error.with_help(REGION_HELP))?;
        feed.go_to(after.0);
        return Ok(place);
    }
    let wanted = match start {
        Start::Record(record) => record.0,
        Start::Last(count) => records_through(feed, end)?.saturating_sub(count) + 1,
        _ => 0,
    };
    let is_early = |point: &Point| match start {
        Start::FirstKept => false,
        Start::Record(_) | Start::Last(_) => point.records + u64::from(events) < wanted,
        Start::Entry(entry) => point.seq < entry.0,
        Start::Since(time) => point.time < time,
    };
    let found = feed.seek(is_early)?;
    match start {
        Start::Record(_) if found.records >= wanted => Err(trimmed("record", found.records + 1)),
        Start::Entry(_) if !is_early(&found) => Err(trimmed("entry", found.seq + 1)),
        Start::Since(_) if !is_early(&found) && found.records > 0 => {
            Err(trimmed("record", found.records + 1))
        }
        _ => Ok(Place { wanted, upcoming: found.records + 1 }),
    }
}

fn records_through(feed: &mut Feed, end: u64) -> Result<u64> {
    let mut records = feed.seek(|point| point.seq <= end)?.records;
    while feed.position() < end {
        match feed.advance() {
            Ok(Some((Entry::Committed { batch, .. }, _))) => records += u64::from(batch.records()),
            Ok(Some((Entry::Hole { records: lost, .. }, _))) => records += lost,
            Ok(_) => {}
            Err(Flaw::Journal(error)) => return Err(error),
            Err(_) => feed.fall_back(feed.position()),
        }
    }
    Ok(records)
}

/// Lanes wrap at their own pace, so old entries outlive newer ones' payloads. What is *kept* begins
/// after the last batch whose payload is gone: from there on the log has no holes.
fn in_region(
    Live { seat, lanes }: &Live,
    start: Start,
    end: GlobalSeq,
) -> Result<(GlobalSeq, Place)> {
    let goi = seat.goi();
    let (mut after, mut place) = (end, Place::default());
    // The first record after `after`, once a batch has shown what it is.
    let mut next_record = None;
    let mut wanted = start;
    if let Start::Record(record) = start {
        place.wanted = record.0;
    }
    loop {
        let arrived = match wanted {
            Start::Record(record) => next_record.is_some_and(|next| next <= record),
            Start::Entry(entry) => after < entry,
            Start::Last(count) => count == 0,
            Start::FirstKept | Start::Since(_) => false,
        };
        if arrived || after.0 == 0 {
            return Ok((after, place));
        }
        let mut words = [[0; 8]];
        let intact = goi.copy(after.0 - 1, &mut words).is_ok();
        let Some((entry, time)) = intact.then(|| Entry::decode(words[0])).flatten() else { break };
        if matches!(start, Start::Since(since) if time < since) {
            return Ok((after, place));
        }
        if let Entry::Committed { batch, first } = entry
            && batch.records() > 0
        {
            let records = u64::from(batch.records());
            next_record = Some(StreamSeq(first.0 + records));
            if !lanes[batch.source().lane.index()].keeps(batch.payload().at) {
                break;
            }
            (next_record, place.upcoming) = (Some(first), first.0);
            if let Start::Last(count) = &mut wanted {
                place.wanted = first.0 + records.saturating_sub(*count);
                *count = count.saturating_sub(records);
            }
        }
        after.0 -= 1;
    }
    match (start, next_record) {
        (Start::Record(record), Some(next)) if record < next => Err(trimmed("record", next.0)),
        (Start::Entry(_), _) => Err(trimmed("entry", after.0 + 1)),
        (Start::Since(_), Some(next)) if next.0 > 1 => Err(trimmed("record", next.0)),
        _ => Ok((after, place)),
    }
}

pub fn trimmed(what: &str, first_kept: u64) -> Error {
    Error::new(ErrorCode::Trimmed, format!("the first {what} that is still kept is {first_kept}"))
        .with_help("retention has removed the older ones")
        .with_number(first_kept)
}
