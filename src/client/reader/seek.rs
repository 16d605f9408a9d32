//! Finding where a reader starts, by walking back from the end of the log.
//!
//! Lanes wrap at their own pace, so old entries outlive newer ones' payloads. What is *kept* begins
//! after the last batch whose payload is gone: from there on the log has no holes.

use embarcadero_shm::{LaneView, SeatView};

use crate::protocol::{Entry, GlobalSeq, LogTime, StreamSeq};
use crate::{Error, ErrorCode, Result};

/// Where a reader asks to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    FirstKept,
    Record(StreamSeq),
    Entry(GlobalSeq),
    Last(u64),
    Since(LogTime),
}

/// Where it does: after this entry, and at this record at the earliest.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub after: GlobalSeq,
    pub record: StreamSeq,
}

pub fn seek(seat: &SeatView, lanes: &[LaneView], start: Start, end: GlobalSeq) -> Result<Place> {
    let goi = seat.goi();
    let mut place = Place { after: end, record: StreamSeq(0) };
    // The first record after `place.after`, once a batch has shown what it is.
    let mut next_record = None;
    let mut wanted = start;
    if let Start::Record(record) = start {
        place.record = record;
    }
    loop {
        let arrived = match wanted {
            Start::Record(record) => next_record.is_some_and(|next| next <= record),
            Start::Entry(entry) => place.after < entry,
            Start::Last(count) => count == 0,
            Start::FirstKept | Start::Since(_) => false,
        };
        if arrived || place.after.0 == 0 {
            if let Start::Entry(entry) = start {
                place.after = GlobalSeq(entry.0.saturating_sub(1));
            }
            return Ok(place);
        }
        let mut words = [[0; 8]];
        let intact = goi.copy(place.after.0 - 1, &mut words).is_ok();
        let Some((entry, time)) = intact.then(|| Entry::decode(words[0])).flatten() else { break };
        if matches!(start, Start::Since(since) if time < since) {
            return Ok(place);
        }
        if let Entry::Committed { batch, first } = entry
            && batch.records() > 0
        {
            let records = u64::from(batch.records());
            next_record = Some(StreamSeq(first.0 + records));
            if !lanes[batch.source().lane.index()].keeps(batch.payload().at) {
                break;
            }
            next_record = Some(first);
            if let Start::Last(count) = &mut wanted {
                place.record = StreamSeq(first.0 + records.saturating_sub(*count));
                *count = count.saturating_sub(records);
            }
        }
        place.after.0 -= 1;
    }
    match (start, next_record) {
        (Start::Record(record), Some(next)) if record < next => Err(trimmed("record", next.0)),
        (Start::Entry(_), _) => Err(trimmed("entry", place.after.0 + 1)),
        (Start::Since(_), Some(next)) if next.0 > 1 => Err(trimmed("record", next.0)),
        _ => Ok(place),
    }
}

pub fn trimmed(what: &str, first_kept: u64) -> Error {
    Error::new(ErrorCode::Trimmed, format!("the first {what} that is still kept is {first_kept}"))
        .with_help("with the journal off, the log keeps only what fits its region")
        .with_number(first_kept)
}
