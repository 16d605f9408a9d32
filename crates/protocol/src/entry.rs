//! The log's entries, the notices to sessions, and the encoding of both in eight words.
//!
//! | word | holds |
//! | --- | --- |
//! | 0 | the payload's offset; in the answer to a repeated key, the original's entry |
//! | 1 | the payload's length, and above it the header's position |
//! | 2, 3 | the session; a `client_seq` |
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
    Batch, Change, ChangeKind, ClientSeq, EndCause, GlobalSeq, LaneId, LogTime, Open, Payload,
    Refusal, SessionId, Source, StreamId, StreamSeq, Terms, Verdict,
};

/// An encoded entry or notice.
pub type Words = [u64; 8];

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
    Departed,
}

impl GapCause {
    const ALL: [Self; 4] = [
        Self::Timeout,
        Self::CannotRetry,
        Self::Skipped,
        Self::Departed,
    ];
}

/// One entry of the log. All lasting state is a fold of the entries.
///
/// Every header gets exactly one entry, which names the header. `Gap` and the variants after it are
/// events, which name no header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are described with their variants")]
pub enum Entry {
    /// A batch is committed, and its records are numbered from `first`.
    Committed { batch: Batch, first: StreamSeq },
    /// A batch was in order, but the stream's rules did not append it. See [`Entry::refused`].
    Refused { batch: Batch, refusal: Refusal },
    /// A session begins. `previous` is the last batch of the client's previous session.
    Opened {
        open: Open,
        session: SessionId,
        previous: ClientSeq,
    },
    /// A session from an earlier region continues, and ends when this `owner` of the source's lane
    /// dies.
    Resumed {
        source: Source,
        session: SessionId,
        owner: u32,
    },
    /// A [`MetadataRecord`](super::MetadataRecord) of the server's, such as a cursor's position.
    Memo { source: Source, payload: Payload },
    /// A stream is created, or gains or loses a member.
    Changed(Change),
    /// The verdict on a header that none of the variants above covers.
    Answered {
        source: Source,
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
        cause: EndCause,
    },
    /// A new region begins. The lanes and positions in earlier entries do not refer to it.
    Began { incarnation: u64 },
    /// Replaces entries that a repair discarded from the journal, and keeps their numbers in use.
    Hole { entries: u64, records: u64 },
    /// A reading of the clock. The timestamp would have been `before` if the wall clock had not
    /// been set since the previous entry. The idempotency keys of the entries up to `expired_keys`
    /// have expired permanently.
    Clock {
        before: LogTime,
        expired_keys: GlobalSeq,
    },
}

/// A message from the sequencer to a session's publisher.
///
/// A notice may be overwritten before it is read. That is safe, because a retry request is
/// repeated, and an event is repeated in the verdict of every batch that the event affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are described with their variants")]
pub enum Notice {
    /// Send the batches from `first` to `last` again.
    Retry {
        session: SessionId,
        first: ClientSeq,
        last: ClientSeq,
    },
    /// A copy of an [`Entry::Gap`] or an [`Entry::Ended`].
    Event(Entry),
}

const COMMITTED: u8 = BATCH;
const REFUSED: u8 = 2;
const OPENED: u8 = 3;
const ANSWERED: u8 = 4;
const GAP: u8 = 5;
const ENDED: u8 = 6;
const RETRY: u8 = 7;
const RESUMED: u8 = 8;
const MEMO: u8 = 9;
const BEGAN: u8 = 10;
const HOLE: u8 = 11;
const CHANGED: u8 = 12;
const CLOCK: u8 = 13;
/// XOR with this mask switches the kind in word 5 between `COMMITTED` and `REFUSED`.
const TO_REFUSED: u64 = ((COMMITTED ^ REFUSED) as u64) << 32;

/// The unpacked fields of an encoded entry. The table at the top of this file gives their places.
#[derive(Default)]
struct Fields {
    kind: u8,
    code: u8,
    lane: u16,
    position: u32,
    session: u64,
    client_seq: u64,
    payload: Payload,
    stream: u32,
    number: u64,
}

impl Fields {
    #[inline]
    fn event(kind: u8, code: u8, session: SessionId, client_seq: ClientSeq, number: u64) -> Self {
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
    fn naming(self, source: Source) -> Self {
        Self {
            lane: source.lane.0,
            position: source.position,
            ..self
        }
    }

    #[inline]
    fn encode(self, time: LogTime) -> Words {
        let tags = u32::from(self.lane) << 16 | u32::from(self.code) << 8 | u32::from(self.kind);
        [
            self.payload.at,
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
    fn decode([at, place, session, client_seq, contents, tags, number, _]: Words) -> Self {
        let ((len, position), (crc, _)) = (unpack(place), unpack(contents));
        let (stream, tags) = unpack(tags);
        let (kind, code, lane) = (tags as u8, (tags >> 8) as u8, (tags >> 16) as u16);
        let payload = Payload { at, len, crc };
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
    pub fn refused(mut batch: Batch, refusal: Refusal) -> Self {
        if let Refusal::Repeat(original) = refusal {
            batch.0[0] = original.entry.0;
        }
        Self::Refused { batch, refusal }
    }

    /// Encodes the entry with its timestamp.
    #[inline(always)]
    pub fn encode(self, time: LogTime) -> Words {
        let fields = match self {
            Self::Committed {
                batch: Batch([a, b, c, d, e, tags]),
                first,
            } => {
                return [a, b, c, d, e, tags, first.0, time.0];
            }
            Self::Refused {
                batch: Batch([a, b, c, d, e, tags]),
                refusal,
            } => {
                let (code, number) = refusal.encode();
                let why = number.unwrap_or(0) << 8 | u64::from(code);
                return [a, b, c, d, e, tags ^ TO_REFUSED, why, time.0];
            }
            Self::Opened {
                open,
                session,
                previous,
            } => Fields {
                payload: open.payload,
                stream: open.terms.window_bytes,
                ..Fields::event(OPENED, 0, session, previous, open.terms.word()).naming(open.source)
            },
            Self::Answered {
                source,
                session,
                client_seq,
                verdict,
            } => {
                let (code, number) = verdict.encode();
                let payload = Payload {
                    at: verdict.original().unwrap_or_default().0,
                    ..Payload::default()
                };
                Fields {
                    payload,
                    ..Fields::event(ANSWERED, code, session, client_seq, number).naming(source)
                }
            }
            Self::Gap {
                session,
                first,
                last,
                cause,
            } => Fields::event(GAP, cause as u8, session, first, last.0),
            Self::Ended {
                session,
                last,
                cause,
            } => Fields::event(ENDED, cause as u8, session, last, 0),
            Self::Resumed {
                source,
                session,
                owner,
            } => Fields::event(RESUMED, 0, session, ClientSeq(0), owner.into()).naming(source),
            Self::Memo { source, payload } => Fields {
                kind: MEMO,
                payload,
                ..Fields::default()
            }
            .naming(source),
            Self::Changed(Change {
                source,
                kind,
                stream: StreamId(stream),
                payload,
            }) => Fields {
                kind: CHANGED,
                code: kind as u8,
                stream,
                payload,
                ..Fields::default()
            }
            .naming(source),
            Self::Began { incarnation } => Fields {
                kind: BEGAN,
                number: incarnation,
                ..Fields::default()
            },
            Self::Hole { entries, records } => {
                Fields::event(HOLE, 0, SessionId::NONE, ClientSeq(entries), records)
            }
            Self::Clock {
                before,
                expired_keys,
            } => Fields::event(
                CLOCK,
                0,
                SessionId::NONE,
                ClientSeq(expired_keys.0),
                before.0,
            ),
        };
        fields.encode(time)
    }

    /// The inverse of [`encode`](Self::encode).
    #[inline]
    pub fn decode(words: Words) -> Option<(Self, LogTime)> {
        let entry = match Self::committed(&words) {
            Some((batch, first)) => Self::Committed { batch, first },
            None => Self::decode_other(words)?,
        };
        Some((entry, LogTime(words[7])))
    }

    /// Decodes an [`Entry::Committed`]. Returns `None` for every other kind of entry.
    #[inline(always)]
    pub fn committed(&[a, b, c, d, e, tags, first, _]: &Words) -> Option<(Batch, StreamSeq)> {
        ((tags >> 32) as u8 == COMMITTED)
            .then_some((Batch([a, b, c, d, e, tags]), StreamSeq(first)))
    }

    /// The location of the payload that the log keeps with an encoded entry, if it keeps one.
    #[inline]
    pub fn payload(words: &Words) -> Option<(LaneId, Payload)> {
        let Fields {
            kind,
            lane,
            payload,
            ..
        } = Fields::decode(*words);
        matches!(kind, COMMITTED | OPENED | MEMO | CHANGED).then_some((LaneId(lane), payload))
    }

    /// Removes a damaged payload from an encoded entry, which makes the entry *void*. The entry
    /// keeps its sequence numbers.
    pub fn void(words: &mut Words) {
        (words[1], words[4]) = (pack(0, unpack(words[1]).1), pack(0, unpack(words[4]).1));
    }

    /// True if the entry's stream id and sequence numbers are in the range that a sequencer writes.
    /// Readers do arithmetic on those numbers, and rely on this check against overflow.
    #[inline]
    pub fn is_possible(words: &Words) -> bool {
        match Fields::decode(*words) {
            Fields {
                kind: COMMITTED | CHANGED,
                stream,
                ..
            } if stream > StreamId::MAX.0 => false,
            Fields {
                kind: COMMITTED | REFUSED | GAP,
                client_seq,
                number,
                ..
            } => client_seq | number < 1 << 62,
            Fields {
                kind: HOLE,
                client_seq,
                number,
                ..
            } => client_seq | number < 1 << 56,
            _ => true,
        }
    }

    /// The count of `global_seq` numbers, and then of record numbers, that an encoded entry uses.
    #[inline]
    pub fn extent(words: &Words) -> (u64, u64) {
        match Fields::decode(*words) {
            Fields {
                kind: COMMITTED, ..
            } => (1, unpack(words[4]).1.into()),
            Fields {
                kind: HOLE,
                client_seq,
                number,
                ..
            } => (client_seq, number),
            _ => (1, 0),
        }
    }

    fn decode_other(words @ [a, b, c, d, e, tags, ..]: Words) -> Option<Self> {
        let fields = Fields::decode(words);
        let Fields {
            code,
            payload,
            number,
            ..
        } = fields;
        let (session, client_seq) = (SessionId(fields.session), ClientSeq(fields.client_seq));
        let source = Source {
            lane: LaneId(fields.lane),
            position: fields.position,
        };
        Some(match fields.kind {
            REFUSED => {
                let batch = Batch([a, b, c, d, e, tags ^ TO_REFUSED]);
                Self::Refused {
                    batch,
                    refusal: Refusal::decode(number as u8, number >> 8, a)?,
                }
            }
            OPENED => {
                let terms = Terms::from_word(number, fields.stream)?;
                let open = Open {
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
                let verdict = Verdict::decode(code, number)?.with_original(|| a);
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
                cause: EndCause::from_code(code)?,
            },
            RESUMED => Self::Resumed {
                source,
                session,
                owner: number as u32,
            },
            MEMO => Self::Memo { source, payload },
            CHANGED => {
                let (kind, stream) = (ChangeKind::from_code(code.into())?, StreamId(fields.stream));
                Self::Changed(Change {
                    source,
                    kind,
                    stream,
                    payload,
                })
            }
            BEGAN => Self::Began {
                incarnation: number,
            },
            HOLE => Self::Hole {
                entries: client_seq.0,
                records: number,
            },
            CLOCK => Self::Clock {
                before: LogTime(number),
                expired_keys: GlobalSeq(client_seq.0),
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
            Self::Memo { .. }
            | Self::Changed(_)
            | Self::Began { .. }
            | Self::Hole { .. }
            | Self::Clock { .. } => SessionId::NONE,
        }
    }

    /// The header that the entry names, and that header's verdict. Events have neither.
    #[inline]
    pub fn answer(&self) -> Option<(Source, Verdict)> {
        match *self {
            Self::Committed { batch, first } => Some((batch.source(), Verdict::Committed(first))),
            Self::Refused { batch, refusal } => {
                Some((batch.source(), Verdict::Refused(refusal, ClientSeq(0))))
            }
            Self::Opened { open, session, .. } => Some((open.source, Verdict::Opened(session))),
            Self::Answered {
                source, verdict, ..
            } => Some((source, verdict)),
            Self::Resumed { source, .. }
            | Self::Memo { source, .. }
            | Self::Changed(Change { source, .. }) => Some((source, Verdict::Noted)),
            Self::Gap { .. }
            | Self::Ended { .. }
            | Self::Began { .. }
            | Self::Hole { .. }
            | Self::Clock { .. } => None,
        }
    }
}

impl Notice {
    /// Encodes the notice. `after` is the last entry that was written before it.
    pub fn encode(self, after: GlobalSeq) -> Words {
        let time = LogTime(after.0);
        match self {
            Self::Retry {
                session,
                first,
                last,
            } => Fields::event(RETRY, 0, session, first, last.0).encode(time),
            Self::Event(entry) => entry.encode(time),
        }
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: Words) -> Option<Self> {
        match Fields::decode(words) {
            Fields {
                kind: RETRY,
                session,
                client_seq,
                number,
                ..
            } => Some(Self::Retry {
                session: SessionId(session),
                first: ClientSeq(client_seq),
                last: ClientSeq(number),
            }),
            _ => Entry::decode(words).map(|(entry, _)| Self::Event(entry)),
        }
    }

    /// The last entry that was written before an encoded notice. An event notice is durable only
    /// once that entry is durable.
    pub fn after(words: &Words) -> GlobalSeq {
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
