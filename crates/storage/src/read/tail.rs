//! The one scan that reads the end of the log for all subscribers of a
//! [`Dispatcher`](super::Dispatcher), and encodes each batch's frame once.

use embarcadero_protocol::wire::{NO_END, ReadBound, ReadStart, WireFrame};
use embarcadero_protocol::{BatchHeader, LogTimestamp, Result, StreamId, StreamScope, StreamSeq};
use embarcadero_shm::Region;

use super::frames::item_frame;
use super::log_cursor::LogWatermarks;
use super::scan::{LogScan, ReadQuery, ScanItemBody, ScanPlace, StreamEntry};
use crate::local_log::LocalLog;

/// A batch with a larger payload is not shared. Each subscriber reads it when it has the memory.
const MAX_SHARED_PAYLOAD: u32 = 128 << 10;
/// About the most entries that one read passes, and the most bytes of frames that it returns.
const ENTRIES_PER_READ: u64 = 4096;
const BYTES_PER_READ: usize = 256 << 10;

/// An entry that waits in the queues of the subscribers that it concerns.
pub struct SharedEntry {
    pub before: ScanPlace,
    /// `None` if each subscriber must read on from `before` with its own scan.
    pub batch: Option<SharedBatch>,
}

/// A batch that has been read and checked for all of its subscribers.
pub struct SharedBatch {
    pub header: BatchHeader,
    pub first: StreamSeq,
    pub time: LogTimestamp,
    pub is_private: bool,
    /// The `Records` frame. Only its field `position` differs between the subscribers.
    pub frame: Vec<u8>,
}

/// Which subscribers an entry concerns.
pub enum EntryAudience {
    Stream {
        stream: StreamId,
        name: String,
    },
    /// The actor is empty if it is not known.
    MemberChange {
        stream: StreamId,
        actor: String,
    },
}

/// The result of one read of the tail.
pub struct TailChunk {
    pub entries: Vec<(EntryAudience, SharedEntry)>,
    /// The place after the entries. `None` until the scan has found the end of the log.
    pub end: Option<ScanPlace>,
    pub outcome: TailReadOutcome,
    /// How far the log went when the scan last looked.
    pub seen: LogWatermarks,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TailReadOutcome {
    CaughtUp,
    HasMore,
    /// The next read must be one that may block.
    MustBlock,
}

/// Reads every stream from the end of the log on.
pub struct TailReader {
    pub scan: LogScan,
}

impl TailReader {
    pub fn new(log: &LocalLog, region: &Region, durable: bool) -> Result<Self> {
        let query = ReadQuery {
            scope: StreamScope::All,
            start: ReadStart::Last(0),
            end: NO_END,
            bound: ReadBound::None,
            durable,
            reliable: false,
            events: false,
            reports_trims: false,
        };
        let scan = LogScan::in_region(log, region, query, None)?;
        Ok(Self { scan })
    }

    /// Reads on. A batch's payload is loaded only if its stream `has_subscribers`. After an error,
    /// the reader is of no further use.
    pub fn read(
        &mut self,
        may_block: bool,
        has_subscribers: impl Fn(StreamId, &str) -> bool,
    ) -> Result<TailChunk> {
        self.scan.set_budget(ENTRIES_PER_READ, may_block);
        let started_at = self.scan.cursor.position();
        let mut entries = Vec::new();
        let mut bytes = 0;
        let outcome = loop {
            if bytes >= BYTES_PER_READ {
                break TailReadOutcome::HasMore;
            }
            let item = self.scan.next_item_where(|entry, before| {
                let audience = match entry {
                    StreamEntry::Batch {
                        batch,
                        stream_name,
                        may_be_partial,
                    } => {
                        if !has_subscribers(batch.stream(), stream_name) {
                            return false;
                        }
                        if batch.payload().len <= MAX_SHARED_PAYLOAD && !may_be_partial {
                            return true;
                        }
                        EntryAudience::Stream {
                            stream: batch.stream(),
                            name: stream_name.into(),
                        }
                    }
                    // Only the readers that have named the stream need this entry.
                    StreamEntry::Removal { stream } => EntryAudience::Stream {
                        stream,
                        name: String::new(),
                    },
                    StreamEntry::MemberChange { stream, actor } => EntryAudience::MemberChange {
                        stream,
                        actor: str::from_utf8(actor).unwrap_or_default().into(),
                    },
                };
                entries.push((
                    audience,
                    SharedEntry {
                        before,
                        batch: None,
                    },
                ));
                false
            })?;
            let Some(item) = item else {
                break if !self.scan.is_out_of_budget() {
                    TailReadOutcome::CaughtUp
                } else if self.scan.cursor.position() > started_at {
                    TailReadOutcome::HasMore
                } else {
                    TailReadOutcome::MustBlock
                };
            };
            let ScanItemBody::Batch {
                batch,
                first,
                position,
                ..
            } = item.body
            else {
                unreachable!("the scan has not asked for events");
            };
            let name = self.scan.stream_name(&batch);
            let mut frame = Vec::with_capacity(64 + name.len() + self.scan.payload().len());
            item_frame(&self.scan, item).encode(&mut frame);
            bytes += frame.len();
            let audience = EntryAudience::Stream {
                stream: batch.stream(),
                name: name.into(),
            };
            let entry = SharedEntry {
                before: ScanPlace {
                    entry: item.global_seq.0 - 1,
                    next_record: position.0,
                },
                batch: Some(SharedBatch {
                    header: batch,
                    first,
                    time: item.time,
                    is_private: self.scan.is_private(&batch),
                    frame,
                }),
            };
            entries.push((audience, entry));
        };
        self.scan
            .cursor
            .release_buffers(MAX_SHARED_PAYLOAD as usize);
        Ok(TailChunk {
            entries,
            end: self
                .scan
                .has_reached_first_record()
                .then(|| self.scan.place()),
            outcome,
            seen: self.scan.cursor.watermarks(),
        })
    }
}
