//! Encodes what a scan finds as the frames that a reader is sent. A broker writes them to a socket,
//! and a local async reader keeps them in a buffer.

use embarcadero_protocol::wire::{self, BrokerFrame, MORE_OF_ENTRY, TrailingBytes, WireFrame};
use embarcadero_protocol::{BatchHeader, Result};

use super::scan::{LogScan, ScanItem, ScanItemBody};

/// About the most bytes of frames in one fill.
pub const FILL_BYTES: usize = 128 << 10;
/// About the most entries that one fill scans on a thread that must not block, and in a pool.
pub const INLINE_FILL_ENTRIES: u64 = 1 << 13;
pub const POOL_FILL_ENTRIES: u64 = 1 << 17;

/// The flags that a reader needs to parse a payload.
const PAYLOAD_FLAGS: u8 =
    BatchHeader::CHECKPOINT | BatchHeader::CONDITION_FLAGS | BatchHeader::ATTRIBUTES;

/// Why [`fill`] has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FillEnd {
    /// The buffer has reached its limit.
    Full,
    /// The scan has used up its budget, or would have to block.
    OutOfBudget,
    /// Nothing more can be read now.
    CaughtUp,
    /// The caller has found no room for the next batch's payload, which has this many bytes.
    NoRoom(usize),
    /// The reader has reached the end of its range, and has been sent `End`.
    Ended,
}

/// Appends frames to `out` until it has `limit` bytes. A batch is left for later unless `reserve`
/// returns true for the size of its payload. The caller sets the scan's budget first.
pub fn fill(
    scan: &mut LogScan,
    out: &mut Vec<u8>,
    limit: usize,
    mut reserve: impl FnMut(usize) -> bool,
) -> Result<FillEnd> {
    if !scan.has_start() {
        if !scan.find_start()? {
            return Ok(reason_for_no_item(scan, out));
        }
        position_frame(scan).encode(out);
    }
    while out.len() < limit {
        let mut refused = None;
        let fits = |len| {
            refused = (!reserve(len)).then_some(len);
            refused.is_none()
        };
        match scan.next_item_if(fits) {
            Ok(Some(item)) => item_frame(scan, item).encode(out),
            Ok(None) => {
                return Ok(refused.map_or_else(|| reason_for_no_item(scan, out), FillEnd::NoRoom));
            }
            Err(error) if error.reader_continues() => {
                let json = TrailingBytes(&error.to_json());
                BrokerFrame::Skipped { json }.encode(out);
                position_frame(scan).encode(out);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(FillEnd::Full)
}

/// Finds why the scan has returned no item, and tells the reader if its range has ended.
fn reason_for_no_item(scan: &LogScan, out: &mut Vec<u8>) -> FillEnd {
    if scan.is_at_end() {
        position_frame(scan).encode(out);
        BrokerFrame::End {}.encode(out);
        FillEnd::Ended
    } else if scan.is_out_of_budget() {
        FillEnd::OutOfBudget
    } else {
        FillEnd::CaughtUp
    }
}

/// The frame for the item that the scan has just returned.
#[inline]
pub fn item_frame(scan: &LogScan, item: ScanItem) -> BrokerFrame<'_> {
    match item.body {
        ScanItemBody::Batch {
            batch,
            first,
            position,
            skip,
        } => BrokerFrame::Records {
            entry: item.global_seq,
            time: item.time,
            first,
            session: batch.session(),
            client_seq: batch.client_seq(),
            skip: skip as u32,
            flags: (batch.flags() & PAYLOAD_FLAGS)
                | (u8::from(scan.has_more_of_entry()) * MORE_OF_ENTRY),
            position,
            crc: batch.payload().crc,
            stream: scan.stream_name(&batch),
            payload: TrailingBytes(scan.payload()),
        },
        ScanItemBody::Event(session, kind) => {
            let name = scan.event_name(session, kind).unwrap_or_default();
            let (kind, first, last) = kind.encode();
            BrokerFrame::Event {
                entry: item.global_seq,
                time: item.time,
                session,
                kind,
                first,
                last,
                name,
            }
        }
    }
}

/// The frame that tells the reader where to resume, at this broker or at another.
pub fn position_frame(scan: &LogScan) -> BrokerFrame<'static> {
    let (restart, end) = scan.resume_point();
    BrokerFrame::Position {
        restart,
        end,
        rests_on: scan.depends_on(),
        next_record: scan.last_passed().map_or(0, |record| record.0 + 1),
    }
}

/// Splits what [`fill`] has written into frames, without their length fields.
pub fn frames_in(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk::<{ wire::LENGTH_BYTES }>()?;
        let (body, rest) = rest.split_at(u32::from_le_bytes(*len) as usize);
        bytes = rest;
        Some(body)
    })
}
