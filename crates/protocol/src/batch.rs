//! A batch's header in the form in which it travels through the sequencer.

use std::fmt;

use crate::header::{BATCH, pack, unpack};
use crate::{ClientSeq, HeaderId, LaneId, PayloadRef, RawHeader, SessionId, StreamId};

/// The header of a batch: one or more records for one stream, committed together or not at all.
//
// The representation is the first six words of the lane's header slot, with the lane id added.
// Those are also the first six words of the batch's entry, so each stage copies whole words and
// unpacks only the fields that it needs.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct BatchHeader(pub(super) [u64; 6]);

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
    /// The flags that give a batch [`AppendConditions`](super::AppendConditions).
    pub const CONDITION_FLAGS: u8 = Self::KEY | Self::EXPECT;
    /// Every valid flag.
    pub const ALL_FLAGS: u8 =
        Self::STOP_ON_REFUSAL | Self::RESENT | Self::CHECKPOINT | Self::CONDITION_FLAGS;

    /// Decodes a copy of a header slot. Returns `None` if the slot holds another kind of header, or
    /// if no correct producer could have written it.
    #[inline(always)]
    pub fn decode(lane: LaneId, slot: RawHeader) -> Option<Self> {
        const FLAGS: u32 = (BatchHeader::ALL_FLAGS as u32) << 8;
        let [session, client_seq, contents, tags, spare, more_spare] = slot.words;
        let place = pack(slot.len, slot.position);
        // Every record takes at least one byte. Checking that keeps a garbage header from using up
        // a stream's record numbers.
        let is_valid = unpack(tags).1 & !FLAGS == u32::from(BATCH)
            && spare | more_spare == 0
            && unpack(contents).1 <= slot.len;
        is_valid.then_some(Self([
            slot.payload_at,
            place,
            session,
            client_seq,
            contents,
            tags | u64::from(lane.0) << 48,
        ]))
    }

    /// The header's lane and position.
    #[inline]
    pub fn source(&self) -> HeaderId {
        HeaderId {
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

    /// The location of the payload. [`BatchPayload`](super::BatchPayload) describes its layout.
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
        (self.0[5] ^ other.0[5]) & (0xFFFF_0000_FFFF_FFFF | (Self::CONDITION_FLAGS as u64) << 40)
            == 0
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
