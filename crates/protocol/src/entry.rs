//! The log's entries, the notices to sessions, and the encoding of both in eight words.
//!
//! | word | holds |
//! | --- | --- |
//! | 0 | the payload's offset; in the answer to a repeated key, the original's entry |
//! | 1 | the payload's length, and above it the header's position |
//! | 2, 3 | the session; a `client_seq`; in a stream change, `was_private` and the first record |
//! | 4 | the payload's CRC32C, and above it the number of records |
//! | 5 | the stream (in an open, the window's bytes), and above it the kind, a code and the lane |
//! | 6 | a number that depends on the kind; in a refusal, its code and above that its number |
//! | 7 | the timestamp; in a notice, the last entry before it |
//!
//! The journal stores entries in this encoding. A new kind of entry therefore needs a new manifest
//! version, which keeps earlier builds from opening the journal. A change to an existing kind needs
//! a new segment version.

use crate::header::{BATCH, pack, unpack};
use crate::{
    BatchHeader, ClientSeq, GlobalSeq, LaneHeaderPosition, LaneId, LogAge, LogTimestamp,
    PayloadRef, Refusal, SessionEndCause, SessionId, SessionOpenHeader, SessionOpenParameters,
    StreamAdminChange, StreamAdminChangeKind, StreamId, StreamSeq, Verdict,
};

/// An encoded entry or notice.
pub type EntryWords = [u64; 8];

/// Why batches were declared lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GapCause {
    /// A later batch has been held for the longest time allowed.
    Timeout,
    /// The publisher said that it cannot send the batch again.
    CannotRetry,
    /// An operator skipped the gap.
    Skipped,
    /// The publisher closed the session or died.
    PublisherLeft,
}

impl GapCause {
    const ALL: [Self; 4] = [
        Self::Timeout,
        Self::CannotRetry,
        Self::Skipped,
        Self::PublisherLeft,
    ];
}

/// One entry of the log. All lasting state is the result of applying the entries.
///
/// Every header gets exactly one entry that names it. `Gap` and the variants after it are events,
/// which name no header. Nor do the parts of an [atomic batch](crate::atomic) before its last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A batch is committed, and its records are numbered from `first`.
    Committed {
        batch: BatchHeader,
        first: StreamSeq,
    },
    /// A batch was in order, but the stream's rules did not append it. See [`Entry::refused`].
    Refused {
        batch: BatchHeader,
        refusal: Refusal,
    },
    /// A session begins. `previous` is the last batch of the client's previous session.
    Opened {
        open: SessionOpenHeader,
        session: SessionId,
        previous: ClientSeq,
    },
    /// A session from an earlier region continues, and ends when this `owner` of the source's lane
    /// dies.
    Resumed {
        source: LaneHeaderPosition,
        session: SessionId,
        owner: u32,
    },
    /// A [`MetadataRecord`](crate::MetadataRecord) of the server's, such as a cursor's position.
    Metadata {
        source: LaneHeaderPosition,
        payload: PayloadRef,
    },
    /// A stream is created, changed or deleted.
    StreamChanged(StreamAdminChange),
    /// The verdict on a header that none of the variants above covers.
    Answered {
        source: LaneHeaderPosition,
        session: SessionId,
        client_seq: ClientSeq,
        verdict: Verdict,
    },
    /// The batches from `first` to `last` will never appear.
    Gap {
        session: SessionId,
        first: ClientSeq,
        last: ClientSeq,
        cause: GapCause,
    },
    /// A session ends. `last` is the last batch up to which every batch has an outcome.
    Ended {
        session: SessionId,
        last: ClientSeq,
        cause: SessionEndCause,
    },
    /// The first part of an atomic batch, which acknowledges records of groups. The payload has a
    /// client's identity, and then [leases](crate::group::Lease).
    Acknowledged { lane: LaneId, payload: PayloadRef },
    /// A new region begins. The lanes and positions in earlier entries do not refer to it.
    IncarnationBegan { incarnation: u64 },
    /// Replaces entries that a repair discarded from the journal, and keeps their numbers in use.
    Hole { entries: u64, records: u64 },
    /// Replaces entries that the cleaner has removed from a segment, and keeps their numbers in
    /// use.
    Removed { entries: u64, records: u64 },
    /// Replaces a batch that the cleaner has removed by a trim or by retention. No earlier record
    /// of the stream is kept either, and a reader that wanted one learns that from this entry.
    Expired {
        stream: StreamId,
        first: StreamSeq,
        records: u32,
    },
    /// A reading of the clock. The timestamp would have been `before` if the wall clock had not
    /// been set since the previous entry. The idempotency keys that live for `keys.ttl` have
    /// expired permanently if they were appended before the age `keys_expired_before`.
    Clock {
        before: LogTimestamp,
        keys_expired_before: LogAge,
    },
}

/// A message from the sequencer to a session's publisher.
///
/// A notice may be overwritten before it is read. That is safe, because a retry request is
/// repeated, and an event is repeated in the verdict of every batch that the event affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionNotice {
    /// Send the batches from `first` to `last` again.
    Retry {
        session: SessionId,
        first: ClientSeq,
        last: ClientSeq,
    },
    /// A copy of an [`Entry::Gap`] or an [`Entry::Ended`].
    Event(Entry),
}

// The kinds of entry and notice, in word 5.
const COMMITTED: u8 = BATCH;
const REFUSED: u8 = 2;
const OPENED: u8 = 3;
const ANSWERED: u8 = 4;
const GAP: u8 = 5;
const ENDED: u8 = 6;
const RETRY: u8 = 7;
const RESUMED: u8 = 8;
const METADATA: u8 = 9;
const INCARNATION_BEGAN: u8 = 10;
const HOLE: u8 = 11;
const STREAM_CHANGED: u8 = 12;
const CLOCK: u8 = 13;
const REMOVED: u8 = 14;
const EXPIRED: u8 = 15;
const ACKNOWLEDGED: u8 = 16;
/// XOR with this mask switches the kind in word 5 between `COMMITTED` and `REFUSED`.
const TO_REFUSED: u64 = ((COMMITTED ^ REFUSED) as u64) << 32;

/// The unpacked fields of an encoded entry. The table at the top of this file gives their places.
#[derive(Default)]
struct EntryFields {
    kind: u8,
    code: u8,
    lane: u16,
    position: u32,
    session: u64,
    client_seq: u64,
    payload: PayloadRef,
    stream: u32,
    number: u64,
}

impl EntryFields {
    /// The fields that most kinds of entry use. The others are zero.
    #[inline]
    fn new(kind: u8, code: u8, session: SessionId, client_seq: ClientSeq, number: u64) -> Self {
        Self {
            kind,
            code,
            session: session.0,
            client_seq: client_seq.0,
            number,
            ..Self::default()
        }
    }

    #[inline]
    fn with_source(self, source: LaneHeaderPosition) -> Self {
        Self {
            lane: source.lane.0,
            position: source.position,
            ..self
        }
    }

    #[inline]
    fn encode(self, time: LogTimestamp) -> EntryWords {
        let tags = u32::from(self.lane) << 16 | u32::from(self.code) << 8 | u32::from(self.kind);
        [
            self.payload.offset,
            pack(self.payload.len, self.position),
            self.session,
            self.client_seq,
            self.payload.crc.into(),
            pack(self.stream, tags),
            self.number,
            time.0,
        ]
    }

    #[inline]
    fn decode(words: EntryWords) -> Self {
        let [
            offset,
            place,
            session,
            client_seq,
            contents,
            tags,
            number,
            _,
        ] = words;
        let (len, position) = unpack(place);
        let (crc, _) = unpack(contents);
        let (stream, tags) = unpack(tags);
        let kind = tags as u8;
        let code = (tags >> 8) as u8;
        let lane = (tags >> 16) as u16;
        let payload = PayloadRef { offset, len, crc };
        Self {
            kind,
            code,
            lane,
            position,
            session,
            client_seq,
            payload,
            stream,
            number,
        }
    }
}

impl Entry {
    /// The entry for a batch that is not appended. The log does not keep such a batch's payload, so
    /// a repeat stores its original's entry number in place of the payload's offset.
    #[inline]
    pub fn refused(mut batch: BatchHeader, refusal: Refusal) -> Self {
        if let Refusal::Repeat(original) = refusal {
            batch.0[0] = original.entry.0;
        }
        Self::Refused { batch, refusal }
    }

    /// Encodes the entry with its timestamp.
    #[inline(always)]
    pub fn encode(self, time: LogTimestamp) -> EntryWords {
        let fields = match self {
            Self::Committed {
                batch: BatchHeader([a, b, c, d, e, tags]),
                first,
            } => {
                return [a, b, c, d, e, tags, first.0, time.0];
            }
            Self::Refused {
                batch: BatchHeader([a, b, c, d, e, tags]),
                refusal,
            } => {
                let (code, number) = refusal.encode();
                let reason = number.unwrap_or(0) << 8 | u64::from(code);
                return [a, b, c, d, e, tags ^ TO_REFUSED, reason, time.0];
            }
            Self::Opened {
                open,
                session,
                previous,
            } => EntryFields {
                payload: open.payload,
                stream: open.terms.window_bytes,
                ..EntryFields::new(OPENED, 0, session, previous, open.terms.to_word())
                    .with_source(open.source)
            },
            Self::Answered {
                source,
                session,
                client_seq,
                verdict,
            } => {
                let (code, number) = verdict.encode();
                let payload = PayloadRef {
                    offset: verdict.original().unwrap_or_default().0,
                    ..PayloadRef::default()
                };
                EntryFields {
                    payload,
                    ..EntryFields::new(ANSWERED, code, session, client_seq, number)
                        .with_source(source)
                }
            }
            Self::Gap {
                session,
                first,
                last,
                cause,
            } => EntryFields::new(GAP, cause as u8, session, first, last.0),
            Self::Ended {
                session,
                last,
                cause,
            } => EntryFields::new(ENDED, cause as u8, session, last, 0),
            Self::Resumed {
                source,
                session,
                owner,
            } => EntryFields::new(RESUMED, 0, session, ClientSeq(0), owner.into())
                .with_source(source),
            Self::Metadata { source, payload } => EntryFields {
                kind: METADATA,
                payload,
                ..EntryFields::default()
            }
            .with_source(source),
            Self::Acknowledged { lane, payload } => EntryFields {
                kind: ACKNOWLEDGED,
                lane: lane.0,
                payload,
                ..EntryFields::default()
            },
            Self::StreamChanged(change) => EntryFields {
                kind: STREAM_CHANGED,
                code: change.kind as u8,
                stream: change.stream.0,
                payload: change.payload,
                session: change.was_private.into(),
                client_seq: change.first.0,
                number: change.last.0,
                ..EntryFields::default()
            }
            .with_source(change.source),
            Self::IncarnationBegan { incarnation } => EntryFields {
                kind: INCARNATION_BEGAN,
                number: incarnation,
                ..EntryFields::default()
            },
            Self::Hole { entries, records } => {
                EntryFields::new(HOLE, 0, SessionId::NONE, ClientSeq(entries), records)
            }
            Self::Removed { entries, records } => {
                EntryFields::new(REMOVED, 0, SessionId::NONE, ClientSeq(entries), records)
            }
            Self::Expired {
                stream,
                first,
                records,
            } => EntryFields {
                stream: stream.0,
                ..EntryFields::new(
                    EXPIRED,
                    0,
                    SessionId::NONE,
                    ClientSeq(records.into()),
                    first.0,
                )
            },
            Self::Clock {
                before,
                keys_expired_before,
            } => EntryFields::new(
                CLOCK,
                0,
                SessionId::NONE,
                ClientSeq(keys_expired_before.0),
                before.0,
            ),
        };
        fields.encode(time)
    }

    /// The inverse of [`encode`](Self::encode).
    #[inline]
    pub fn decode(words: EntryWords) -> Option<(Self, LogTimestamp)> {
        let entry = match Self::decode_committed(&words) {
            Some((batch, first)) => Self::Committed { batch, first },
            None => Self::decode_other(words)?,
        };
        Some((entry, LogTimestamp(words[7])))
    }

    /// Decodes an [`Entry::Committed`]. Returns `None` for every other kind of entry.
    #[inline(always)]
    pub fn decode_committed(
        &[a, b, c, d, e, tags, first, _]: &EntryWords,
    ) -> Option<(BatchHeader, StreamSeq)> {
        ((tags >> 32) as u8 == COMMITTED)
            .then_some((BatchHeader([a, b, c, d, e, tags]), StreamSeq(first)))
    }

    /// True if the next entry is another part of the same [atomic batch](crate::atomic).
    #[inline]
    pub fn is_continued(words: &EntryWords) -> bool {
        match Self::decode_committed(words) {
            Some((batch, _)) => batch.has_any_flag(BatchHeader::ATOMIC),
            None => EntryFields::decode(*words).kind == ACKNOWLEDGED,
        }
    }

    /// The location of the payload that the log keeps with an encoded entry, if it keeps one.
    #[inline]
    pub fn payload(words: &EntryWords) -> Option<(LaneId, PayloadRef)> {
        let EntryFields {
            kind,
            lane,
            payload,
            ..
        } = EntryFields::decode(*words);
        matches!(
            kind,
            COMMITTED | OPENED | METADATA | STREAM_CHANGED | ACKNOWLEDGED
        )
        .then_some((LaneId(lane), payload))
    }

    /// Removes a damaged payload from an encoded entry, which makes the entry *void*. The entry
    /// keeps its sequence numbers.
    pub fn clear_payload(words: &mut EntryWords) {
        let (_len, position) = unpack(words[1]);
        let (_crc, records) = unpack(words[4]);
        words[1] = pack(0, position);
        words[4] = pack(0, records);
    }

    /// True if the entry's stream id and sequence numbers are in the range that a sequencer writes.
    /// Readers do arithmetic on those numbers, and rely on this check against overflow.
    #[inline]
    pub fn has_valid_numbers(words: &EntryWords) -> bool {
        let fields = EntryFields::decode(*words);
        if matches!(fields.kind, COMMITTED | STREAM_CHANGED | EXPIRED)
            && !StreamId(fields.stream).is_valid()
        {
            return false;
        }
        let both_numbers = fields.client_seq | fields.number;
        match fields.kind {
            COMMITTED | REFUSED | GAP => both_numbers < 1 << 62,
            HOLE | STREAM_CHANGED => both_numbers < 1 << 56,
            REMOVED => both_numbers < 1 << 56 && fields.client_seq > 0,
            EXPIRED => both_numbers < 1 << 56 && fields.client_seq <= u32::MAX.into(),
            _ => true,
        }
    }

    /// The count of `global_seq` numbers, and then of record numbers, that an encoded entry uses.
    #[inline]
    pub fn extent(words: &EntryWords) -> (u64, u64) {
        let fields = EntryFields::decode(*words);
        match fields.kind {
            COMMITTED => {
                let (_crc, records) = unpack(words[4]);
                (1, records.into())
            }
            HOLE | REMOVED => (fields.client_seq, fields.number),
            EXPIRED => (1, fields.client_seq),
            _ => (1, 0),
        }
    }

    /// Decodes any entry but a `Committed`.
    fn decode_other(words: EntryWords) -> Option<Self> {
        let fields = EntryFields::decode(words);
        let EntryFields {
            code,
            payload,
            number,
            ..
        } = fields;
        let session = SessionId(fields.session);
        let client_seq = ClientSeq(fields.client_seq);
        let source = LaneHeaderPosition {
            lane: LaneId(fields.lane),
            position: fields.position,
        };
        Some(match fields.kind {
            REFUSED => {
                let [a, b, c, d, e, tags, ..] = words;
                let batch = BatchHeader([a, b, c, d, e, tags ^ TO_REFUSED]);
                Self::Refused {
                    batch,
                    refusal: Refusal::decode(number as u8, number >> 8, payload.offset)?,
                }
            }
            OPENED => {
                let terms = SessionOpenParameters::from_word(number, fields.stream)?;
                let open = SessionOpenHeader {
                    source,
                    bucket: session.bucket() as u8,
                    terms,
                    replaces: None,
                    payload,
                };
                Self::Opened {
                    open,
                    session,
                    previous: client_seq,
                }
            }
            ANSWERED => {
                let verdict = Verdict::decode(code, number)?.with_original(|| payload.offset);
                Self::Answered {
                    source,
                    session,
                    client_seq,
                    verdict,
                }
            }
            GAP => {
                let cause = *GapCause::ALL.get(usize::from(code))?;
                Self::Gap {
                    session,
                    first: client_seq,
                    last: ClientSeq(number),
                    cause,
                }
            }
            ENDED => Self::Ended {
                session,
                last: client_seq,
                cause: SessionEndCause::from_code(code)?,
            },
            RESUMED => Self::Resumed {
                source,
                session,
                owner: number as u32,
            },
            METADATA => Self::Metadata { source, payload },
            ACKNOWLEDGED => Self::Acknowledged {
                lane: source.lane,
                payload,
            },
            STREAM_CHANGED => {
                let kind = StreamAdminChangeKind::from_code(code.into())?;
                let stream = StreamId(fields.stream);
                Self::StreamChanged(StreamAdminChange {
                    source,
                    kind,
                    stream,
                    payload,
                    first: StreamSeq(client_seq.0),
                    last: StreamSeq(number),
                    was_private: session.0 != 0,
                })
            }
            INCARNATION_BEGAN => Self::IncarnationBegan {
                incarnation: number,
            },
            HOLE => Self::Hole {
                entries: client_seq.0,
                records: number,
            },
            REMOVED => Self::Removed {
                entries: client_seq.0,
                records: number,
            },
            EXPIRED => Self::Expired {
                stream: StreamId(fields.stream),
                first: StreamSeq(number),
                records: client_seq.0 as u32,
            },
            CLOCK => Self::Clock {
                before: LogTimestamp(number),
                keys_expired_before: LogAge(client_seq.0),
            },
            _ => return None,
        })
    }

    /// The session that the entry concerns, or `SessionId::NONE`.
    pub fn session(&self) -> SessionId {
        match *self {
            Self::Committed { batch, .. } | Self::Refused { batch, .. } => batch.session(),
            Self::Opened { session, .. }
            | Self::Answered { session, .. }
            | Self::Gap { session, .. }
            | Self::Resumed { session, .. }
            | Self::Ended { session, .. } => session,
            Self::Metadata { .. }
            | Self::StreamChanged(_)
            | Self::Acknowledged { .. }
            | Self::IncarnationBegan { .. }
            | Self::Hole { .. }
            | Self::Removed { .. }
            | Self::Expired { .. }
            | Self::Clock { .. } => SessionId::NONE,
        }
    }

    /// The header that the entry names, and that header's verdict. Events have neither.
    #[inline]
    pub fn verdict(&self) -> Option<(LaneHeaderPosition, Verdict)> {
        match *self {
            Self::Committed { batch, .. } if batch.has_any_flag(BatchHeader::ATOMIC) => None,
            Self::Committed { batch, first } => Some((batch.source(), Verdict::Committed(first))),
            Self::Refused { batch, refusal } => {
                Some((batch.source(), Verdict::Refused(refusal, ClientSeq(0))))
            }
            Self::Opened { open, session, .. } => Some((open.source, Verdict::Opened(session))),
            Self::Answered {
                source, verdict, ..
            } => Some((source, verdict)),
            Self::Resumed { source, .. }
            | Self::Metadata { source, .. }
            | Self::StreamChanged(StreamAdminChange { source, .. }) => {
                Some((source, Verdict::Noted))
            }
            Self::Gap { .. }
            | Self::Ended { .. }
            | Self::Acknowledged { .. }
            | Self::IncarnationBegan { .. }
            | Self::Hole { .. }
            | Self::Removed { .. }
            | Self::Expired { .. }
            | Self::Clock { .. } => None,
        }
    }
}

impl SessionNotice {
    /// Encodes the notice. `after` is the last entry that was written before it.
    pub fn encode(self, after: GlobalSeq) -> EntryWords {
        let time = LogTimestamp(after.0);
        match self {
            Self::Retry {
                session,
                first,
                last,
            } => EntryFields::new(RETRY, 0, session, first, last.0).encode(time),
            Self::Event(entry) => entry.encode(time),
        }
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: EntryWords) -> Option<Self> {
        let fields = EntryFields::decode(words);
        if fields.kind == RETRY {
            return Some(Self::Retry {
                session: SessionId(fields.session),
                first: ClientSeq(fields.client_seq),
                last: ClientSeq(fields.number),
            });
        }
        let (entry, _) = Entry::decode(words)?;
        Some(Self::Event(entry))
    }

    /// The last entry that was written before an encoded notice. An event notice is durable only
    /// once that entry is durable.
    pub fn preceding_entry(words: &EntryWords) -> GlobalSeq {
        GlobalSeq(words[7])
    }

    /// The session to which the notice is addressed.
    pub fn session(&self) -> SessionId {
        match self {
            Self::Retry { session, .. } => *session,
            Self::Event(entry) => entry.session(),
        }
    }
}
