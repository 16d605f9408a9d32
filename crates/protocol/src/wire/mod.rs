//! The frames that clients and brokers exchange. `docs/protocol.md` gives the meaning of each.
//!
//! A frame consists of its length in four bytes, its kind in one byte, and its fields. A decoder
//! ignores bytes after the last field, so that a later release can add fields.

mod field;

pub use field::TrailingBytes;
use field::WireField;

use crate::{
    Checkpoint, ClientSeq, GlobalSeq, IncarnationHistory, IncarnationStart, LogTimestamp, Order,
    SessionId, StreamId, StreamScope, StreamSeq, Verdict,
};

/// The first field of a client's first frame.
pub const MAGIC: u32 = u32::from_le_bytes(*b"EMBR");
/// The latest protocol version. A broker uses the lower of its own version and the client's.
pub const VERSION: u16 = 2;
/// The size of a frame's length field. The length does not include these bytes.
pub const LENGTH_BYTES: usize = 4;
/// The longest frame that a broker accepts, apart from batches and calls. It is also the longest
/// frame that a client accepts before the broker's welcome.
pub const MAX_CONTROL_FRAME: usize = 4096;
/// The kind byte of a call frame.
pub const CALL_KIND: u8 = 9;
/// The kind byte of a request frame, which is a call with an id.
pub const REQUEST_KIND: u8 = 18;
/// The most requests that a client may have unanswered on one connection, and their most bytes. A
/// broker reads nothing more from a client that has sent more.
pub const MAX_REQUESTS: usize = 1024;
pub const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The most prefixes that one subscription can have.
pub const MAX_PREFIXES: usize = 64;
/// The most streams that one `Select` frame can name.
pub const MAX_STREAMS_PER_SELECT: usize = 1000;
/// The kind byte of a `Records` frame, and the offset of its field `flags` without the length field.
pub const RECORDS_KIND: u8 = 136;
pub const RECORDS_FLAGS_OFFSET: usize = 1 + 5 * 8 + 4;
/// A flag in a `Records` frame: the next frame has more records of the same entry.
pub const MORE_OF_ENTRY: u8 = 64;
/// The kind byte of an `Event` frame.
pub const EVENT_KIND: u8 = 137;
/// The offset of the field `position` in a `Records` frame with its length field.
pub const RECORDS_POSITION_OFFSET: usize = LENGTH_BYTES + RECORDS_FLAGS_OFFSET + 1 + 4;
/// The longest call frame or request frame.
pub const MAX_CALL_FRAME: usize = 64 << 10;
/// The largest call from one of the log's own processes. A Kafka request of 1 MiB fits, in base64.
pub const MAX_INTERNAL_CALL: usize = 2 << 20;
/// The kind byte of a batch frame.
pub const BATCH_KIND: u8 = 4;
/// The size of a batch frame without its length field and its payload.
pub const BATCH_HEAD_BYTES: usize = 22;
/// The `end` of a read that follows the log indefinitely.
pub const NO_END: u64 = u64::MAX;

/// The position at which a reader asks to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadStart {
    FirstKept,
    Record(StreamSeq),
    Entry(GlobalSeq),
    Last(u64),
    Since(LogTimestamp),
}

impl ReadStart {
    /// True if the start is a place in the log, as opposed to whatever the log still has.
    pub fn is_fixed(self) -> bool {
        !matches!(self, Self::FirstKept | Self::Last(_))
    }

    fn encode(self) -> (u8, u64) {
        match self {
            Self::FirstKept => (0, 0),
            Self::Record(record) => (1, record.0),
            Self::Entry(entry) => (2, entry.0),
            Self::Last(count) => (3, count),
            Self::Since(time) => (4, time.0),
        }
    }

    fn decode((kind, number): (u8, u64)) -> Option<Self> {
        Some(match kind {
            0 => Self::FirstKept,
            1 => Self::Record(StreamSeq(number.max(1))),
            2 => Self::Entry(GlobalSeq(number.max(1))),
            3 => Self::Last(number),
            4 => Self::Since(LogTimestamp(number)),
            _ => return None,
        })
    }
}

/// The last record that a reader asks for, even if the log goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadBound {
    None,
    Record(StreamSeq),
    Entry(GlobalSeq),
    Until(LogTimestamp),
}

impl ReadBound {
    fn encode(self) -> (u8, u64) {
        match self {
            Self::None => (0, 0),
            Self::Record(record) => (1, record.0),
            Self::Entry(entry) => (2, entry.0),
            Self::Until(time) => (4, time.0),
        }
    }

    fn decode((kind, number): (u8, u64)) -> Option<Self> {
        Some(match kind {
            0 => Self::None,
            1 => Self::Record(StreamSeq(number)),
            2 => Self::Entry(GlobalSeq(number)),
            4 => Self::Until(LogTimestamp(number)),
            _ => return None,
        })
    }

    /// The position of the last record that the bound allows.
    pub fn last_position(self) -> u64 {
        match self {
            Self::Record(record) => record.0,
            _ => u64::MAX,
        }
    }
}

/// Why bytes could not be decoded as a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameDecodeError {
    UnknownKind(u8),
    /// The frame is too short for its kind, or a field has an impossible value.
    Malformed,
}

/// Encodes and decodes the frames that one kind of peer sends.
pub trait WireFrame<'a>: Copy {
    /// Appends the frame without its [`TrailingBytes`], and returns those bytes.
    fn encode_head(self, out: &mut Vec<u8>) -> &'a [u8];

    /// Decodes the bytes that follow a frame's length field.
    fn decode(body: &'a [u8]) -> Result<Self, FrameDecodeError>;

    /// Appends the whole frame.
    #[inline]
    fn encode(self, out: &mut Vec<u8>) {
        let rest = self.encode_head(out);
        out.extend_from_slice(rest);
    }
}

macro_rules! frames {
    ($(#[$doc:meta])* $name:ident { $($kind:literal $variant:ident { $($field:ident: $type:ty),* $(,)? })* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name<'a> {
            $($variant { $($field: $type),* },)*
        }

        impl<'a> WireFrame<'a> for $name<'a> {
            #[inline]
            fn encode_head(self, out: &mut Vec<u8>) -> &'a [u8] {
                let start = out.len();
                out.extend_from_slice(&[0; LENGTH_BYTES]);
                let rest = match self {
                    $(Self::$variant { $($field),* } => {
                        let [.., rest] = [u8::put($kind, out) $(, $field.put(out))*];
                        rest
                    })*
                };
                let len = (out.len() - start - LENGTH_BYTES + rest.len()) as u32;
                out[start..][..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
                rest
            }

            #[inline]
            fn decode(mut body: &'a [u8]) -> Result<Self, FrameDecodeError> {
                match u8::take(&mut body).ok_or(FrameDecodeError::Malformed)? {
                    $($kind => Ok(Self::$variant {
                        $($field: WireField::take(&mut body).ok_or(FrameDecodeError::Malformed)?),*
                    }),)*
                    kind => Err(FrameDecodeError::UnknownKind(kind)),
                }
            }
        }
    };
}

frames! {
    /// A frame that a client sends to a broker.
    ClientFrame {
        1 Hello { magic: u32, version: u16, incarnation: u64, token: &'a str }
        2 Open {
            order: Order, durable: bool, window: u16, window_bytes: u32, replaces: SessionId,
            checkpoint: Option<Checkpoint>, stream: StreamId, client: &'a str,
        }
        3 Join { session: SessionId, durable: bool, broken: bool, client: &'a str }
        4 Batch { client_seq: ClientSeq, flags: u8, stream: StreamId, records: u32, crc: u32, payload: TrailingBytes<'a> }
        5 CannotRetry { client_seq: ClientSeq }
        6 Close {}
        7 Read { scope: StreamScope, start: ReadStart, end: u64, durable: bool, reliable: bool, events: bool }
        8 Relax { relaxed: bool }
        9 Call { json: TrailingBytes<'a> }
        10 Copy { after: u64, time: LogTimestamp, durable: bool, may_seed: bool, incarnation: u64 }
        11 Member { magic: u32 }
        12 Subscribe {
            id: u64, scope: StreamScope, start: ReadStart, end: u64, durable: bool, reliable: bool, events: bool,
            bound: ReadBound, reports_trims: bool,
        }
        13 Select { id: u64, selected: bool, streams: TrailingBytes<'a> }
        14 SelectPrefix { id: u64, prefix: &'a str }
        15 Credit { id: u64, bytes: u32 }
        16 Unsubscribe { id: u64 }
        17 RelaxSubscription { id: u64, relaxed: bool }
        18 Request { id: u64, json: TrailingBytes<'a> }
        19 Peer { magic: u32 }
        20 Relay { magic: u32, key: u128, actor: &'a str, token_hash: &'a [u8] }
    }
}

/// The most incarnations that a welcome lists. A welcome must fit in [`MAX_CONTROL_FRAME`].
const MAX_HISTORY_ROWS: usize = 128;

/// Encodes the latest rows of an incarnation history for a welcome.
pub fn encode_incarnation_history(history: &[IncarnationStart]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &row in &history[history.len().saturating_sub(MAX_HISTORY_ROWS)..] {
        (row.incarnation, row.base).put(&mut bytes);
    }
    bytes
}

/// Decodes the incarnation history of a welcome.
pub fn decode_incarnation_history(mut bytes: &[u8]) -> IncarnationHistory {
    std::iter::from_fn(|| <(u64, u64)>::take(&mut bytes))
        .map(Into::into)
        .collect()
}

frames! {
    /// A frame that a broker sends to a client.
    BrokerFrame {
        128 Welcome {
            version: u16, log: u128, incarnation: u64, survivor: u64, is_exact: bool, journal: bool,
            max_record: u32, max_window: u16, resend_after: u64, actor: &'a str,
            needs_token: bool, incarnation_history: &'a [u8],
        }
        129 Error { json: TrailingBytes<'a> }
        130 Pulse { heartbeat: u64, durable: u64 }
        131 Session { entry: GlobalSeq, verdict: Verdict, previous: ClientSeq, seed: u32 }
        132 Verdict { entry: GlobalSeq, verdict: Verdict, client_seq: ClientSeq, original: GlobalSeq }
        133 Retry { serial: u64, first: ClientSeq, last: ClientSeq }
        134 Gap { entry: GlobalSeq, first: ClientSeq, last: ClientSeq }
        135 Ended { entry: GlobalSeq, verdict: Verdict }
        136 Records {
            entry: GlobalSeq, time: LogTimestamp, session: SessionId, client_seq: ClientSeq, first: StreamSeq,
            skip: u32, flags: u8, crc: u32, position: StreamSeq, stream: &'a str, payload: TrailingBytes<'a>,
        }
        137 Event {
            entry: GlobalSeq, time: LogTimestamp, session: SessionId, kind: u8, first: u64, last: u64,
            name: &'a str,
        }
        138 Position { restart: ReadStart, end: u64, rests_on: u64, next_record: u64 }
        139 Skipped { json: TrailingBytes<'a> }
        140 End {}
        141 Reply { json: TrailingBytes<'a> }
        142 Entries { after: u64, count: u32, crc: u32, bytes: TrailingBytes<'a> }
        143 File { name: &'a str, offset: u64, crc: u32, bytes: TrailingBytes<'a> }
        144 Seeded { first: u64, has_streams: bool }
        145 Subscription { id: u64 }
        146 Selected { id: u64 }
        147 Failed { id: u64, json: TrailingBytes<'a> }
        148 Response { id: u64, json: TrailingBytes<'a> }
        149 Forwarding {}
    }
}

frames! {
    /// A frame between two members of a delegation group. The member that dialled sends the hello
    /// and the messages.
    DelegationFrame {
        64 Hello { magic: u32, version: u16, group: u64, from: &'a str, to: &'a str, key: &'a [u8] }
        65 Message { crc: u32, body: TrailingBytes<'a> }
        66 Proof { proof: &'a [u8] }
        67 Encrypted { body: TrailingBytes<'a> }
        129 Error { json: TrailingBytes<'a> }
        192 Welcome {}
        193 Challenge { key: &'a [u8] }
    }
}

frames! {
    /// A frame among the jobs that a worker has fetched. A `Batch` describes the jobs that follow it.
    JobFrame {
        160 Batch {
            entry: GlobalSeq, time: LogTimestamp, has_attributes: bool, stream: &'a str, client: &'a str, actor: &'a str,
        }
        162 BatchWithSameNames { entry: GlobalSeq, time: LogTimestamp, has_attributes: bool }
        161 Job { lease: &'a [u8], attempt: u32, record: TrailingBytes<'a> }
    }
}
