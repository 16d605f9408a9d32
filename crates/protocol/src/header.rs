//! The requests that a producer writes into its lane, and their encoding in the six words of a
//! header slot that the lane itself does not use.
//!
//! | word | holds |
//! | --- | --- |
//! | 0 | the session; in an open, the bucket |
//! | 1 | `client_seq`; in an open, the terms; in a resume or a join, the owner and `broken`; in a stream change, its kind |
//! | 2 | the payload's CRC32C, and above it the number of records |
//! | 3 | the stream (in an open, the window's bytes), and above it the kind and the flags |
//! | 4, 5 | zero; in an open, the session to replace and whether one is given |

use std::fmt;

use crate::{
    BUCKETS, ClientSeq, LaneId, RawHeader, SessionId, StreamAdminChange, StreamAdminChangeKind,
    StreamId, crc32c,
};

/// The guarantee that a session has about the order of its batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(into = "u8", try_from = "u8")]
#[non_exhaustive]
pub enum Order {
    /// Order 0: fire and forget. A batch appears at most once.
    AtMostOnce = 0,
    /// Order 2: every batch appears once, in any order.
    Unordered = 2,
    /// Order 4: batches appear in the order sent. A batch that stays missing is declared lost.
    Gapped = 4,
    /// Order 5: the log holds an unbroken prefix of the session.
    #[default]
    Strict = 5,
}

impl From<Order> for u8 {
    fn from(order: Order) -> Self {
        order as Self
    }
}

impl TryFrom<u8> for Order {
    type Error = &'static str;

    fn try_from(level: u8) -> Result<Self, Self::Error> {
        let orders = [
            Self::AtMostOnce,
            Self::Unordered,
            Self::Gapped,
            Self::Strict,
        ];
        orders
            .into_iter()
            .find(|&order| order as u8 == level)
            .ok_or("the orders are 0, 2, 4 and 5")
    }
}

/// Identifies a header by its lane and its position in that lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneHeaderPosition {
    /// The lane that holds the header.
    pub lane: LaneId,
    /// The header's position in the lane, modulo 2³².
    pub position: u32,
}

/// The location and checksum of a header's payload in its lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PayloadRef {
    /// The offset of the first byte, counted from the first byte that the lane ever held.
    pub offset: u64,
    /// The length in bytes.
    pub len: u32,
    /// The CRC32C that the publisher computed over the payload.
    pub crc: u32,
}

impl PayloadRef {
    /// Describes a payload that is not in a lane.
    pub fn of(bytes: &[u8]) -> Self {
        Self {
            offset: 0,
            len: bytes.len() as u32,
            crc: crc32c(bytes),
        }
    }

    /// True if `bytes` have the checksum that the publisher computed.
    #[inline]
    pub fn crc_matches(&self, bytes: &[u8]) -> bool {
        crc32c(bytes) == self.crc
    }
}

/// The parameters that a client requests when it opens a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionOpenParameters {
    /// The session's order level.
    pub order: Order,
    /// The most batches that the client sends from its first batch without an outcome onwards.
    pub window: u16,
    /// The same window in payload bytes.
    pub window_bytes: u32,
    /// The generation of the lane's owner, if the session must end when that owner dies. Sessions
    /// that a broker opens outlive the broker, and have no owner.
    pub owner: Option<u32>,
    /// True if the client is a tenant's, and so may have only a share of the session table.
    pub is_tenant: bool,
}

impl SessionOpenParameters {
    /// Encodes all terms but `window_bytes`: the window in bits 0 to 15, the order in bits 16 to
    /// 23, a flag for the owner in bit 24, `is_tenant` in bit 25, and the owner in the high half.
    pub(crate) fn to_word(self) -> u64 {
        let owner = self
            .owner
            .map_or(0, |generation| u64::from(generation) << 32 | 1 << 24);
        owner | u64::from(self.is_tenant) << 25 | (self.order as u64) << 16 | u64::from(self.window)
    }

    pub(crate) fn from_word(word: u64, window_bytes: u32) -> Option<Self> {
        let order = Order::try_from((word >> 16) as u8).ok()?;
        let owner = (word & 1 << 24 != 0).then_some((word >> 32) as u32);
        Some(Self {
            order,
            window: word as u16,
            window_bytes,
            owner,
            is_tenant: word & 1 << 25 != 0,
        })
    }
}

/// A header that requests a new session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionOpenHeader {
    /// The header's location.
    pub source: LaneHeaderPosition,
    /// The bucket of the client's name. An anonymous client picks any bucket.
    pub bucket: u8,
    /// The requested parameters.
    pub terms: SessionOpenParameters,
    /// If set, the session opens only if the client is new or this is the client's latest session.
    /// An open that the network has delayed therefore cannot fence the open that was sent in its
    /// place. The log does not store this field.
    pub replaces: Option<SessionId>,
    /// A [`ClientIdentity`](crate::ClientIdentity), optionally followed by an initial checkpoint
    /// and the checkpoint's stream.
    pub payload: PayloadRef,
}

/// A header as the sequencer reads it from a lane: a [`OutgoingLaneHeader`] together with the
/// locations of the header and of its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IncomingLaneHeader {
    Batch(BatchHeader),
    Open(SessionOpenHeader),
    Close {
        source: LaneHeaderPosition,
        session: SessionId,
    },
    CannotRetry {
        source: LaneHeaderPosition,
        session: SessionId,
        client_seq: ClientSeq,
    },
    Resume {
        source: LaneHeaderPosition,
        session: SessionId,
        owner: u32,
        broken: bool,
    },
    Join {
        source: LaneHeaderPosition,
        session: SessionId,
        broken: bool,
        payload: PayloadRef,
    },
    Metadata {
        source: LaneHeaderPosition,
        payload: PayloadRef,
    },
    ChangeStream(StreamAdminChange),
}

/// A header as its producer writes it. The lane adds the header's position and the payload's
/// location.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutgoingLaneHeader {
    /// Commit the records in the payload.
    Batch {
        session: SessionId,
        client_seq: ClientSeq,
        crc: u32,
        records: u32,
        stream: StreamId,
        flags: u8,
    },
    /// Open a session.
    Open {
        bucket: u8,
        terms: SessionOpenParameters,
        replaces: Option<SessionId>,
        crc: u32,
    },
    /// End the session.
    Close { session: SessionId },
    /// The publisher will not send this batch again.
    CannotRetry {
        session: SessionId,
        client_seq: ClientSeq,
    },
    /// Continue a session from an earlier region, and end it when this lane's `owner` dies. The
    /// session is `broken` if outcomes that its publisher has seen were lost with that region.
    Resume {
        session: SessionId,
        owner: u32,
        broken: bool,
    },
    /// Check that the session belongs to the client identity in the payload. A broker asks this
    /// before it forwards batches for the session.
    Join {
        session: SessionId,
        broken: bool,
        crc: u32,
    },
    /// Append a metadata record to the log. The sequencer does not interpret the payload.
    Metadata { crc: u32 },
    /// Create, change or delete a stream.
    ChangeStream {
        kind: StreamAdminChangeKind,
        stream: StreamId,
        crc: u32,
    },
}

// The kinds of header, in word 3.
pub(crate) const BATCH: u8 = 1;
const OPEN: u8 = 2;
const CLOSE: u8 = 3;
const CANNOT_RETRY: u8 = 4;
const RESUME: u8 = 5;
const METADATA: u8 = 6;
const JOIN: u8 = 7;
const CHANGE_STREAM: u8 = 8;

/// Joins two halves into a word.
#[inline]
pub(crate) fn pack(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Splits a word into its low half and its high half.
#[inline]
pub(crate) fn unpack(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

impl OutgoingLaneHeader {
    /// Encodes the request as the six words of a header slot.
    #[inline]
    pub fn encode(self) -> [u64; 6] {
        match self {
            Self::Batch {
                session,
                client_seq,
                crc,
                records,
                stream,
                flags,
            } => {
                let kind = u32::from(flags) << 8 | u32::from(BATCH);
                [
                    session.0,
                    client_seq.0,
                    pack(crc, records),
                    pack(stream.0, kind),
                    0,
                    0,
                ]
            }
            Self::Open {
                bucket,
                terms,
                replaces,
                crc,
            } => {
                let kind = pack(terms.window_bytes, OPEN.into());
                let replaced = replaces.map_or(0, |session| session.0);
                [
                    bucket.into(),
                    terms.to_word(),
                    crc.into(),
                    kind,
                    replaced,
                    replaces.is_some().into(),
                ]
            }
            Self::Close { session } => [session.0, 0, 0, pack(0, CLOSE.into()), 0, 0],
            Self::CannotRetry {
                session,
                client_seq,
            } => [
                session.0,
                client_seq.0,
                0,
                pack(0, CANNOT_RETRY.into()),
                0,
                0,
            ],
            Self::Resume {
                session,
                owner,
                broken,
            } => [
                session.0,
                pack(owner, broken.into()),
                0,
                pack(0, RESUME.into()),
                0,
                0,
            ],
            Self::Join {
                session,
                broken,
                crc,
            } => [
                session.0,
                pack(0, broken.into()),
                crc.into(),
                pack(0, JOIN.into()),
                0,
                0,
            ],
            Self::Metadata { crc } => [0, 0, crc.into(), pack(0, METADATA.into()), 0, 0],
            Self::ChangeStream { kind, stream, crc } => [
                0,
                kind as u64,
                crc.into(),
                pack(stream.0, CHANGE_STREAM.into()),
                0,
                0,
            ],
        }
    }
}

impl IncomingLaneHeader {
    /// Decodes a copy of a header slot. Returns `None` if no correct producer could have written
    /// it.
    pub fn decode(lane: LaneId, raw: RawHeader) -> Option<Self> {
        let [session, number, contents, tags, replaced, has_replaced] = raw.words;
        let (crc, _) = unpack(contents);
        let (stream, kind) = unpack(tags);
        let source = LaneHeaderPosition {
            lane,
            position: raw.position,
        };
        let payload = PayloadRef {
            offset: raw.payload_at,
            len: raw.len,
            crc,
        };
        let session = SessionId(session);
        let client_seq = ClientSeq(number);
        match kind.try_into() {
            Ok(OPEN) if session.0 < BUCKETS as u64 && has_replaced <= 1 => {
                let terms = SessionOpenParameters::from_word(number, stream)?;
                let replaces = (has_replaced == 1).then_some(SessionId(replaced));
                Some(Self::Open(SessionOpenHeader {
                    source,
                    bucket: session.0 as u8,
                    terms,
                    replaces,
                    payload,
                }))
            }
            _ if replaced != 0 || has_replaced != 0 => None,
            Ok(JOIN) => Some(Self::Join {
                source,
                session,
                broken: number != 0,
                payload,
            }),
            Ok(CLOSE) => Some(Self::Close { source, session }),
            Ok(CANNOT_RETRY) => Some(Self::CannotRetry {
                source,
                session,
                client_seq,
            }),
            Ok(RESUME) => {
                let (owner, broken) = unpack(number);
                Some(Self::Resume {
                    source,
                    session,
                    owner,
                    broken: broken != 0,
                })
            }
            Ok(METADATA) => Some(Self::Metadata { source, payload }),
            Ok(CHANGE_STREAM) => {
                let kind = StreamAdminChangeKind::from_code(number)?;
                let stream = StreamId(stream);
                Some(Self::ChangeStream(StreamAdminChange::requested(
                    source, kind, stream, payload,
                )))
            }
            _ => BatchHeader::decode(lane, raw).map(Self::Batch),
        }
    }

    /// The payload that holds the client's identity, for the headers whose identity a shard needs.
    pub fn identity_payload(&self) -> Option<(LaneId, PayloadRef)> {
        match *self {
            Self::Open(SessionOpenHeader {
                source, payload, ..
            })
            | Self::Join {
                source, payload, ..
            } => Some((source.lane, payload)),
            _ => None,
        }
    }

    /// The bucket whose shard handles this header.
    #[inline]
    pub fn bucket(&self) -> usize {
        match self {
            Self::Open(open) => open.bucket.into(),
            Self::Batch(batch) => batch.session().bucket(),
            Self::Close { session, .. }
            | Self::CannotRetry { session, .. }
            | Self::Join { session, .. }
            | Self::Resume { session, .. } => session.bucket(),
            Self::Metadata { .. } | Self::ChangeStream(_) => SessionId::NONE.bucket(),
        }
    }
}

/// The header of a batch: one or more records for one stream, committed together or not at all.
//
// The representation is the first six words of the lane's header slot, with the lane id added.
// Those are also the first six words of the batch's entry, so each stage copies whole words and
// unpacks only the fields that it needs. From the low bits up, the words hold:
//
//   0  payload offset                      3  client_seq
//   1  payload length, header position     4  payload CRC32C, number of records
//   2  session                             5  stream, kind, flags, lane
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct BatchHeader(pub(crate) [u64; 6]);

impl BatchHeader {
    /// Flag: if this batch is refused, every later batch of the session is refused too.
    pub const STOP_ON_REFUSAL: u8 = 1;
    /// Flag: the publisher has sent this batch before.
    pub const RESENT: u8 = 2;
    /// Flag: the payload contains a checkpoint.
    pub const CHECKPOINT: u8 = 4;
    /// Flag: the payload ends with an idempotency key.
    pub const KEY: u8 = 8;
    /// Flag: the payload contains the record number at which the stream must end.
    pub const EXPECT: u8 = 16;
    /// Flag: each record begins with its [attributes](crate::attributes).
    pub const ATTRIBUTES: u8 = 32;
    /// Flag, only in the journal: the cleaner has removed some of the records. See
    /// [`sparse`](crate::sparse).
    pub const SPARSE: u8 = 64;
    /// Flag, only in a lane: the batch is a tenant's, so its rights are checked even in a public
    /// stream. A broker sets the flag. The GOI writer clears it, because it has the bit of
    /// [`SPARSE`](Self::SPARSE).
    pub const FROM_TENANT: u8 = 64;
    /// Flag: the batch has [parts](crate::atomic) for several streams. In a committed entry, the
    /// flag says that the next entry is another part of the same batch.
    pub const ATOMIC: u8 = 128;
    /// The flags that give a batch [`AppendConditions`](crate::AppendConditions).
    pub const CONDITION_FLAGS: u8 = Self::KEY | Self::EXPECT;
    /// The flags for which the GOI writer reads a batch's payload.
    pub const CHECKED_FLAGS: u8 = Self::CONDITION_FLAGS | Self::ATOMIC | Self::FROM_TENANT;
    /// Every flag that a header in a lane may have.
    pub const ALL_FLAGS: u8 = Self::STOP_ON_REFUSAL
        | Self::RESENT
        | Self::CHECKPOINT
        | Self::CHECKED_FLAGS
        | Self::ATTRIBUTES;

    /// Decodes a copy of a header slot. Returns `None` if the slot holds another kind of header, or
    /// if no correct producer could have written it.
    #[inline(always)]
    pub fn decode(lane: LaneId, raw: RawHeader) -> Option<Self> {
        const FLAGS: u32 = (BatchHeader::ALL_FLAGS as u32) << 8;
        let [session, client_seq, contents, tags, spare, more_spare] = raw.words;
        let place = pack(raw.len, raw.position);
        // Every record takes at least one byte. Checking that keeps a garbage header from using up
        // a stream's record numbers.
        let is_valid = unpack(tags).1 & !FLAGS == u32::from(BATCH)
            && spare | more_spare == 0
            && unpack(contents).1 <= raw.len;
        is_valid.then_some(Self([
            raw.payload_at,
            place,
            session,
            client_seq,
            contents,
            tags | u64::from(lane.0) << 48,
        ]))
    }

    /// Like [`decode`](Self::decode), for a header of this batch's lane. Also returns `None` unless
    /// the header [has the same route](Self::has_same_route) as this batch.
    #[inline(always)]
    pub fn decode_same_route(&self, raw: RawHeader) -> Option<Self> {
        const LANE: u64 = 0xFFFF << 48;
        const OTHER_FLAGS: u64 =
            ((BatchHeader::ALL_FLAGS & !BatchHeader::CHECKED_FLAGS) as u64) << 40;
        let [session, client_seq, contents, tags, spare, more_spare] = raw.words;
        let differences = (tags & !OTHER_FLAGS) ^ (self.0[5] & !(OTHER_FLAGS | LANE));
        let is_valid = differences | spare | more_spare == 0 && unpack(contents).1 <= raw.len;
        is_valid.then_some(Self([
            raw.payload_at,
            pack(raw.len, raw.position),
            session,
            client_seq,
            contents,
            tags | self.0[5] & LANE,
        ]))
    }

    /// The header of a batch from the same source, with other flags and another payload.
    #[must_use]
    pub fn with_contents(mut self, flags: u8, records: u32, payload: PayloadRef) -> Self {
        const FLAGS: u64 = 0xFF << 40;
        self.0[0] = payload.offset;
        self.0[1] = pack(payload.len, self.source().position);
        self.0[4] = pack(payload.crc, records);
        self.0[5] = (self.0[5] & !FLAGS) | u64::from(flags) << 40;
        self
    }

    /// Clears [`FROM_TENANT`](Self::FROM_TENANT), and returns whether it was set.
    #[inline]
    pub fn take_tenant_flag(&mut self) -> bool {
        let was_set = self.has_any_flag(Self::FROM_TENANT);
        self.0[5] &= !(u64::from(Self::FROM_TENANT) << 40);
        was_set
    }

    #[must_use]
    pub fn with_stream(mut self, stream: StreamId) -> Self {
        self.0[5] = pack(stream.0, unpack(self.0[5]).1);
        self
    }

    /// The header's lane and position.
    #[inline]
    pub fn source(&self) -> LaneHeaderPosition {
        LaneHeaderPosition {
            lane: LaneId((self.0[5] >> 48) as u16),
            position: unpack(self.0[1]).1,
        }
    }

    /// The session that sent the batch.
    #[inline]
    pub fn session(&self) -> SessionId {
        SessionId(self.0[2])
    }

    /// The batch's position in its session.
    #[inline]
    pub fn client_seq(&self) -> ClientSeq {
        ClientSeq(self.0[3])
    }

    /// The location of the payload. [`BatchPayload`](crate::BatchPayload) describes its layout.
    #[inline]
    pub fn payload(&self) -> PayloadRef {
        PayloadRef {
            offset: self.0[0],
            len: unpack(self.0[1]).0,
            crc: unpack(self.0[4]).0,
        }
    }

    /// The number of records in the batch.
    #[inline]
    pub fn records(&self) -> u32 {
        unpack(self.0[4]).1
    }

    /// The stream to which the records are appended.
    #[inline]
    pub fn stream(&self) -> StreamId {
        StreamId(unpack(self.0[5]).0)
    }

    /// True if `other` comes from the same lane, goes to the same stream, and has the same kinds of
    /// conditions.
    #[inline]
    pub fn has_same_route(&self, other: &Self) -> bool {
        const LANE_AND_STREAM: u64 = 0xFFFF_0000_FFFF_FFFF;
        const CONDITIONS: u64 = (BatchHeader::CHECKED_FLAGS as u64) << 40;
        (self.0[5] ^ other.0[5]) & (LANE_AND_STREAM | CONDITIONS) == 0
    }

    /// The batch's flags.
    #[inline]
    pub fn flags(&self) -> u8 {
        (self.0[5] >> 40) as u8
    }

    /// True if any of `flags` is set.
    #[inline]
    pub fn has_any_flag(&self, flags: u8) -> bool {
        self.flags() & flags != 0
    }
}

impl fmt::Debug for BatchHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "batch {} of {} at {:?}",
            self.client_seq(),
            self.session(),
            self.source()
        )
    }
}
