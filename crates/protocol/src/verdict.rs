//! Verdicts: the sequencer's answers to headers. A verdict is encoded as a code and a number. A few
//! verdicts come with one extra number, which travels separately.

use crate::{ClientSeq, ErrorCode, GlobalSeq, ProducerRefusal, SessionId, StreamSeq};

/// Why a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum SessionEndCause {
    /// The publisher closed the session.
    Closed,
    /// The publisher died.
    Abandoned,
    /// The session was idle for too long.
    Expired,
    /// The same client opened a new session.
    Fenced,
    /// An operator deleted the client.
    Deleted,
    /// An Order 5 batch stayed missing.
    Invalidated,
    /// The client lost too many Order 4 batches.
    Banned,
}

impl SessionEndCause {
    const ALL: [Self; 7] = [
        Self::Closed,
        Self::Abandoned,
        Self::Expired,
        Self::Fenced,
        Self::Deleted,
        Self::Invalidated,
        Self::Banned,
    ];

    /// True if the sequencer may forget the session's outcomes. An invalidated or banned session
    /// still answers resends, until it ends a second time for one of the other causes.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Invalidated | Self::Banned)
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}

/// The position at which the first batch with a given idempotency key was appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct FirstAppendOfKey {
    /// The batch's entry.
    pub entry: GlobalSeq,
    /// The number of the batch's first record.
    pub first: StreamSeq,
}

/// Why a header was refused. Snapshots store the variant's index, so new variants go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Refusal {
    /// There is no such stream.
    UnknownStream,
    /// An earlier batch was refused, and the session stops on refusals.
    AfterRefusal,
    /// The `client_seq` is outside the window.
    SequenceGap,
    /// No such session is known.
    UnknownSession,
    /// There is no room for another session, stream or member.
    TableFull,
    /// An open has an invalid name, bucket or window, or a stream change has an invalid payload.
    Malformed,
    /// The session has ended, or the client may not open a session.
    Ended(SessionEndCause),
    /// The stream is private, and the actor is not a member.
    NotAMember,
    /// The stream already has the key, from a batch with different contents.
    KeyReused,
    /// The stream does not end with the expected record. The value is the stream's last record.
    Mismatch(StreamSeq),
    /// There is no room for another key.
    KeysFull,
    /// The stream already has the key, from a batch with the same contents. The publisher treats
    /// this as a commit, and it does not stop the session.
    Repeat(FirstAppendOfKey),
    /// Like `Mismatch`, for the part of an atomic batch that has this index.
    PartMismatch { part: u8, last: StreamSeq },
    /// A file that may have the key cannot be read.
    KeyUnreadable,
    /// An atomic batch acknowledges a lease that has gone.
    LeaseLost,
    /// The batch is not the next of its Kafka producer.
    Producer(ProducerRefusal),
}

impl Refusal {
    const REPEAT: u8 = 10;

    /// True if the stream's rules refused the batch. Such a batch has used up its `client_seq`.
    pub fn is_from_stream_rules(self) -> bool {
        matches!(
            self,
            Self::UnknownStream
                | Self::AfterRefusal
                | Self::NotAMember
                | Self::KeyReused
                | Self::Mismatch(_)
                | Self::PartMismatch { .. }
                | Self::KeysFull
                | Self::KeyUnreadable
                | Self::LeaseLost
                | Self::Producer(_)
        )
    }

    /// The error code that the publishing program sees.
    pub fn code(self) -> ErrorCode {
        match self {
            Self::UnknownStream => ErrorCode::UnknownStream,
            Self::NotAMember => ErrorCode::NotAMember,
            Self::KeyReused => ErrorCode::IdempotencyKeyReused,
            Self::Mismatch(_) | Self::PartMismatch { .. } => ErrorCode::SequenceMismatch,
            Self::SequenceGap => ErrorCode::SequenceGap,
            Self::TableFull | Self::KeysFull | Self::Producer(ProducerRefusal::NoRoom) => {
                ErrorCode::TableFull
            }
            Self::Producer(_) => ErrorCode::SequenceMismatch,
            Self::KeyUnreadable => ErrorCode::Damaged,
            Self::LeaseLost => ErrorCode::LeaseLost,
            Self::Malformed => ErrorCode::Invalid,
            Self::Ended(SessionEndCause::Fenced | SessionEndCause::Deleted) => ErrorCode::Fenced,
            Self::Ended(SessionEndCause::Banned) => ErrorCode::Banned,
            Self::Ended(_) | Self::UnknownSession | Self::AfterRefusal | Self::Repeat(_) => {
                ErrorCode::SessionInvalidated
            }
        }
    }

    /// The refusal's code on the wire, and its number if it has one.
    pub(crate) fn encode(self) -> (u8, Option<u64>) {
        match self {
            Self::Repeat(original) => (Self::REPEAT, Some(original.first.0)),
            Self::UnknownStream => (32, None),
            Self::AfterRefusal => (33, None),
            Self::SequenceGap => (34, None),
            Self::UnknownSession => (35, None),
            Self::TableFull => (36, None),
            Self::Malformed => (37, None),
            Self::NotAMember => (38, None),
            Self::KeyReused => (39, None),
            Self::Mismatch(last) => (40, Some(last.0)),
            Self::KeysFull => (41, None),
            Self::PartMismatch { part, last } => (42, Some(last.0 << 8 | u64::from(part))),
            Self::KeyUnreadable => (43, None),
            Self::LeaseLost => (44, None),
            Self::Producer(ProducerRefusal::Duplicate(first)) => (45, Some(first.0)),
            Self::Producer(ProducerRefusal::OutOfOrder) => (46, None),
            Self::Producer(ProducerRefusal::OldEpoch) => (47, None),
            Self::Producer(ProducerRefusal::Forgotten) => (48, None),
            Self::Producer(ProducerRefusal::NoRoom) => (49, None),
            Self::Ended(cause) => (64 + cause as u8, None),
        }
    }

    /// The inverse of [`encode`](Self::encode). `extra` is the original's entry in a repeat.
    pub(crate) fn decode(code: u8, number: u64, extra: u64) -> Option<Self> {
        Some(match code {
            Self::REPEAT => Self::Repeat(FirstAppendOfKey {
                entry: GlobalSeq(extra),
                first: StreamSeq(number),
            }),
            32 => Self::UnknownStream,
            33 => Self::AfterRefusal,
            34 => Self::SequenceGap,
            35 => Self::UnknownSession,
            36 => Self::TableFull,
            37 => Self::Malformed,
            38 => Self::NotAMember,
            39 => Self::KeyReused,
            40 => Self::Mismatch(StreamSeq(number)),
            41 => Self::KeysFull,
            42 => Self::PartMismatch {
                part: number as u8,
                last: StreamSeq(number >> 8),
            },
            43 => Self::KeyUnreadable,
            44 => Self::LeaseLost,
            45 => Self::Producer(ProducerRefusal::Duplicate(StreamSeq(number))),
            46 => Self::Producer(ProducerRefusal::OutOfOrder),
            47 => Self::Producer(ProducerRefusal::OldEpoch),
            48 => Self::Producer(ProducerRefusal::Forgotten),
            49 => Self::Producer(ProducerRefusal::NoRoom),
            _ => Self::Ended(SessionEndCause::from_code(code.checked_sub(64)?)?),
        })
    }
}

/// The answer to one header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The batch is in the log. The value is the number of its first record.
    Committed(StreamSeq),
    /// The session is open.
    Opened(SessionId),
    /// An earlier copy of the batch was committed.
    Duplicate,
    /// An earlier copy of the batch is in the hold buffer, so the batch has no outcome yet.
    Pending,
    /// The batch is early and cannot be held, so the publisher must send it again. The value is the
    /// batch that the session is waiting for.
    Returned(ClientSeq),
    /// The batch has been declared lost.
    Lost,
    /// The batch has an outcome, but the sequencer no longer remembers which.
    Forgotten,
    /// The sequencer has processed a header that is neither a batch nor an open.
    Noted,
    /// The open did not name the client's latest session as the one to replace. The value is that
    /// latest session.
    NameTaken(SessionId),
    /// The header is refused. The second value is the session's last batch in the log, or zero.
    Refused(Refusal, ClientSeq),
}

impl Verdict {
    /// Encodes the verdict as a code and a number.
    #[inline]
    pub fn encode(self) -> (u8, u64) {
        match self {
            Self::Committed(first) => (1, first.0),
            Self::Opened(session) => (2, session.0),
            Self::Duplicate => (3, 0),
            Self::Pending => (4, 0),
            Self::Returned(expected) => (5, expected.0),
            Self::Lost => (6, 0),
            Self::Forgotten => (7, 0),
            Self::Noted => (8, 0),
            Self::NameTaken(session) => (9, session.0),
            Self::Refused(refusal, last) => {
                let (code, number) = refusal.encode();
                (code, number.unwrap_or(last.0))
            }
        }
    }

    /// The original's entry, if the verdict is a repeat. [`encode`](Self::encode) leaves it out.
    #[inline]
    pub fn original(self) -> Option<GlobalSeq> {
        let Self::Refused(Refusal::Repeat(original), _) = self else {
            return None;
        };
        Some(original.entry)
    }

    /// Restores the original's entry in a decoded repeat. `entry` is called only for a repeat.
    #[inline]
    pub fn with_original(mut self, entry: impl FnOnce() -> u64) -> Self {
        if let Self::Refused(Refusal::Repeat(original), _) = &mut self {
            original.entry = GlobalSeq(entry());
        }
        self
    }

    /// Decodes a verdict that a lane's owner has read from the region.
    #[inline]
    pub fn of(raw: crate::RawVerdict) -> Self {
        Self::decode(raw.code, raw.detail).expect("the sequencer writes valid verdicts")
    }

    /// The inverse of [`encode`](Self::encode).
    #[inline]
    pub fn decode(code: u8, number: u64) -> Option<Self> {
        Some(match code {
            1 => Self::Committed(StreamSeq(number)),
            2 => Self::Opened(SessionId(number)),
            3 => Self::Duplicate,
            4 => Self::Pending,
            5 => Self::Returned(ClientSeq(number)),
            6 => Self::Lost,
            7 => Self::Forgotten,
            8 => Self::Noted,
            9 => Self::NameTaken(SessionId(number)),
            _ => {
                let refusal = Refusal::decode(code, number, 0)?;
                // A refusal that has a number of its own leaves no room for the session's last
                // batch.
                let (_, own_number) = refusal.encode();
                let last = if own_number.is_some() { 0 } else { number };
                Self::Refused(refusal, ClientSeq(last))
            }
        })
    }
}
