//! Turns a buffer of a subscription's frames into a reader's items.

use std::ops::Range;

use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{self, BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{BatchPayload, Error, EventKind, Result, StreamSeq};

use super::item::{Delivery, Event, Item};

/// The largest empty buffer that a reader keeps while it waits.
const IDLE_BUFFER_BYTES: usize = 4 << 10;
const CHECKED: &str = "the frames were checked as they arrived";

/// Frames that have been checked, and the reader's place among them.
pub struct FrameBuffer {
    bytes: Vec<u8>,
    /// The body of the frame that was looked at last.
    current: Range<usize>,
    /// The last record before the current frame.
    passed: Option<StreamSeq>,
    pub is_at_end: bool,
    lines: Option<DelimitedRecords>,
}

impl FrameBuffer {
    /// With `lines`, each batch's records are also joined. `passed` is the reader's last record.
    pub fn new(lines: Option<DelimitedRecords>, passed: Option<StreamSeq>) -> Self {
        Self {
            bytes: Vec::new(),
            current: 0..0,
            passed,
            is_at_end: false,
            lines,
        }
    }

    /// Moves to the next item. Returns false if the buffer has none, and is then empty.
    pub fn advance(&mut self) -> Result<bool> {
        while let Some(len) = self.bytes[self.current.end..].first_chunk() {
            let start = self.current.end + wire::LENGTH_BYTES;
            let next = start..start + u32::from_le_bytes(*len) as usize;
            let frame = BrokerFrame::decode(&self.bytes[next.clone()]).expect(CHECKED);
            // A batch says by itself what has been passed, so the previous one need not be counted.
            if !matches!(frame, BrokerFrame::Records { .. }) {
                self.passed = self.last_passed();
            }
            self.current = next;
            match frame {
                BrokerFrame::Records { flags, payload, .. } => {
                    if let Some(lines) = &mut self.lines {
                        lines.fill(
                            BatchPayload::parse(flags, payload.0)
                                .expect(CHECKED)
                                .records,
                        );
                    }
                    return Ok(true);
                }
                BrokerFrame::Event { .. } => return Ok(true),
                BrokerFrame::Position {
                    next_record: next @ 1..,
                    ..
                } => self.passed = Some(StreamSeq(next - 1)),
                BrokerFrame::Skipped { json } => return Err(Error::from_json(json.0)),
                BrokerFrame::End {} => self.is_at_end = true,
                _ => {}
            }
        }
        self.passed = self.last_passed();
        self.current = 0..0;
        self.bytes.clear();
        Ok(false)
    }

    /// The buffer, for the next frames. [`advance`](Self::advance) must have emptied it.
    pub fn empty_buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Frees a large buffer, so that thousands of waiting readers cost little.
    pub fn shrink(&mut self) {
        if self.bytes.is_empty() && self.bytes.capacity() > IDLE_BUFFER_BYTES {
            self.bytes = Vec::new();
        }
    }

    fn current_frame(&self) -> Option<BrokerFrame<'_>> {
        BrokerFrame::decode(&self.bytes[self.current.clone()]).ok()
    }

    /// The last record that has been returned or skipped.
    pub fn last_passed(&self) -> Option<StreamSeq> {
        let Some(BrokerFrame::Records {
            position,
            flags,
            payload,
            ..
        }) = self.current_frame()
        else {
            return self.passed;
        };
        let count = BatchPayload::parse(flags, payload.0)?.records.count() as u64;
        position
            .0
            .saturating_add(count)
            .checked_sub(1)
            .map(StreamSeq)
    }

    /// The item that [`advance`](Self::advance) has moved to.
    pub fn item(&self) -> Item<'_> {
        match self.current_frame() {
            Some(BrokerFrame::Records {
                entry,
                time,
                session,
                client_seq,
                first,
                skip,
                flags,
                position,
                stream,
                payload: TrailingBytes(bytes),
                ..
            }) => {
                let mut payload = BatchPayload::parse(flags, bytes).expect(CHECKED);
                if skip > 0 {
                    // `nth` drops `skip` records, and stops early if the batch has fewer.
                    payload.records.nth(skip as usize - 1);
                }
                Item::Batch(Delivery {
                    global_seq: entry,
                    stream,
                    stream_seq: StreamSeq(first.0.saturating_add(skip.into())),
                    position: StreamSeq(position.0.saturating_add(skip.into())),
                    client: payload.client,
                    actor: payload.actor,
                    session,
                    client_seq,
                    time: time.into(),
                    records: payload.records,
                    has_attributes: payload.has_attributes,
                    key: payload.key,
                    lines: self
                        .lines
                        .as_ref()
                        .filter(|_| skip == 0 && !payload.has_attributes),
                })
            }
            Some(BrokerFrame::Event {
                entry,
                time,
                session,
                kind,
                first,
                last,
                name,
            }) => {
                let kind = EventKind::decode(kind, first, last).expect(CHECKED);
                let name = Some(name).filter(|name| !name.is_empty());
                Item::Event(Event::new(entry, time.into(), session, kind, name))
            }
            _ => unreachable!("`advance` has stopped at an item"),
        }
    }
}
