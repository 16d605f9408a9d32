//! Removes the records' attributes, and the events of removals, from the answers to a `Read` frame.
//! Clients of version 1 read with that frame, and would take the attributes for a part of the
//! value.

use embarcadero_protocol::wire::{self, BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{BatchHeader, BatchPayload, EventKind, attributes, crc32c, records};
use embarcadero_storage::read::frames::frames_in;

use super::OWN_FRAMES;

/// Rewrites the frames that begin at `start` in `out`.
pub fn remove_attributes(out: &mut Vec<u8>, start: usize) {
    // Most frames have no attributes, and decoding them all would slow their readers down.
    let has_attributes = |body: &[u8]| {
        body[0] == wire::RECORDS_KIND
            && body[wire::RECORDS_FLAGS_OFFSET] & BatchHeader::ATTRIBUTES != 0
    };
    if !frames_in(&out[start..]).any(|body| has_attributes(body) || is_removal(body)) {
        return;
    }
    let original = out.split_off(start);
    let mut plain_payload;
    for body in frames_in(&original).filter(|body| !is_removal(body)) {
        let mut frame = BrokerFrame::decode(body).expect(OWN_FRAMES);
        if let BrokerFrame::Records {
            flags,
            crc,
            payload,
            ..
        } = &mut frame
            && *flags & BatchHeader::ATTRIBUTES != 0
        {
            plain_payload = with_only_values(*flags, payload.0);
            *flags &= !BatchHeader::ATTRIBUTES;
            *crc = crc32c(&plain_payload);
            *payload = TrailingBytes(&plain_payload);
        }
        frame.encode(out);
    }
}

fn is_removal(body: &[u8]) -> bool {
    body[0] == wire::EVENT_KIND
        && matches!(BrokerFrame::decode(body), Ok(BrokerFrame::Event { kind, first, last, .. })
            if EventKind::decode(kind, first, last).is_some_and(EventKind::is_removal))
}

fn with_only_values(flags: u8, payload: &[u8]) -> Vec<u8> {
    let [before, after] = BatchPayload::without_records(flags, payload).expect(OWN_FRAMES);
    let mut plain = Vec::with_capacity(payload.len());
    plain.extend_from_slice(before);
    for record in BatchPayload::parse(flags, payload)
        .expect(OWN_FRAMES)
        .records
    {
        records::append(&mut plain, attributes::split_off_value(record, true).1);
    }
    plain.extend_from_slice(after);
    plain
}
