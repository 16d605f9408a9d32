//! Finding where a reader starts in a log without a journal, by walking back through the region.

use embarcadero_protocol::wire::ReadStart;
use embarcadero_protocol::{
    Counter, Entry, ErrorCode, GlobalSeq, ReadScope, Result, StreamId, StreamSeq,
};

use super::log_cursor::{LogCursor, RegionView};
use super::seek::{RecordProgress, trimmed};
use super::stream_cache::StreamCache;
use super::time_bound::TimeBound;

pub const HELP: &str = "with the journal off, the log reaches back one lane's worth of its busiest \
    publisher at most; a larger region.size or fewer region.lanes keeps more";

/// Moves the feed to the start, in a log that ends with the entry `end` or a little later. Returns that end
/// too, or `None` if it cannot be found yet.
pub fn retrace(
    feed: &mut LogCursor,
    atlas: &mut StreamCache,
    start: ReadStart,
    bound: TimeBound,
    mut end: u64,
) -> Result<Option<(RecordProgress, u64)>> {
    let live = feed.region().expect("there is nothing else to read");
    let scope = atlas.scope;
    let has_streams = live.seat.total_counters()[Counter::Streams] > 0;
    let mut next_record = None;
    // While the default stream has every record, its batches tell the count.
    if has_streams || scope == ReadScope::All {
        let first = if let ReadScope::Stream(stream) = scope {
            stream
        } else {
            StreamId::DEFAULT
        };
        match atlas.ask(feed, first, 1, |_| true) {
            Ok(Some(listing)) => {
                let records = if scope == ReadScope::All {
                    listing.records
                } else {
                    listing.streams[0].last_seq.0
                };
                end = listing.as_of.0;
                next_record = Some(StreamSeq(records + 1));
            }
            Ok(None) => return Ok(None),
            Err(error) if has_streams || error.code() != ErrorCode::NoServer => return Err(error),
            Err(_) => {}
        }
    }
    let Some((after, place)) = walk_back(feed, atlas, start, bound, GlobalSeq(end), next_record)?
    else {
        return Ok(None);
    };
    feed.go_to(after.0);
    Ok(Some((place, end)))
}

/// Lanes wrap at their own pace, so old entries outlive newer ones' payloads. What is *kept* begins
/// after the last batch whose payload is gone: from there on the log has no holes.
fn walk_back(
    feed: &LogCursor,
    atlas: &mut StreamCache,
    start: ReadStart,
    bound: TimeBound,
    mut after: GlobalSeq,
    mut next_record: Option<StreamSeq>,
) -> Result<Option<(GlobalSeq, RecordProgress)>> {
    let RegionView { seat, lanes } = feed.region().expect("there is nothing else to read");
    let scope = atlas.scope;
    let goi = seat.goi();
    let mut place = RecordProgress {
        wanted: 0,
        upcoming: next_record.map_or(0, |next| next.0),
    };
    let mut wanted = start;
    if let ReadStart::Record(record) = start {
        place.wanted = record.0;
    }
    loop {
        let arrived = match wanted {
            ReadStart::Record(record) => next_record.is_some_and(|next| next <= record),
            ReadStart::Entry(entry) => after < entry,
            ReadStart::Last(count) => count == 0,
            ReadStart::FirstKept | ReadStart::Since(_) => false,
        };
        if arrived || after.0 == 0 {
            return Ok(Some((after, place)));
        }
        let mut words = [[0; 8]];
        let intact = goi.copy(after.0 - 1, &mut words).is_ok();
        let Some((entry, time)) = intact.then(|| Entry::decode(words[0])).flatten() else {
            break;
        };
        if bound.is_before(after.0, time) {
            return Ok(Some((after, place)));
        }
        if let Entry::Committed { batch, first } = entry
            && batch.records() > 0
            && scope.includes(batch.stream())
        {
            let records = u64::from(batch.records());
            let first = next_record.map_or(first, |next| StreamSeq(next.0 - records));
            next_record = Some(StreamSeq(first.0 + records));
            if !lanes[batch.source().lane.index()].is_retained(batch.payload().offset) {
                break;
            }
            next_record = Some(first);
            place.upcoming = first.0;
            if let ReadStart::Last(count) = &mut wanted {
                // A reader of one stream is told later if it is no member.
                let is_counted = if scope == ReadScope::All {
                    atlas.admits(batch.stream(), feed)?
                } else {
                    Some(true)
                };
                let Some(is_counted) = is_counted else {
                    return Ok(None);
                };
                if is_counted {
                    place.wanted = first.0 + records.saturating_sub(*count);
                    *count = count.saturating_sub(records);
                }
            }
        }
        after.0 -= 1;
    }
    let error = match (start, next_record) {
        (ReadStart::Record(record), Some(next)) if record < next => trimmed("record", next.0),
        (ReadStart::Entry(_), _) => trimmed("entry", after.0 + 1),
        (ReadStart::Since(_), Some(next)) if next.0 > 1 => trimmed("record", next.0),
        _ => return Ok(Some((after, place))),
    };
    Err(error.with_help(HELP))
}
