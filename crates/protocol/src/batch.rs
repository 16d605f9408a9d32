//! A batch's header on its way through the sequencer.

use std::fmt;

use crate::header::{BATCH, pack, unpack};
use crate::{ClientSeq, LaneId, Payload, SessionId, Slot, Source, StreamId};

/// One or more records for one stream, committed together or not at all.
//
// It stays as the first six words of its header, with the lane added, and those are also the first
// six of its entry. So the stages copy whole words, and unpack only the fields that they look at.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Batch(pub(super) [u64; 6]);

impl Batch {
    /// If this batch is refused, so is the rest of its session.
    pub const STOP_ON_REFUSAL: u8 = 1;
    /// This is not the batch's first copy.
    pub const RESENT: u8 = 2;
    /// Its payload has a checkpoint.
    pub const CHECKPOINT: u8 = 4;
    /// Its payload ends with an idempotency key.
    pub const KEY: u8 = 8;
    /// Its payload says which record its stream must end with.
    pub const EXPECT: u8 = 16;
    /// Those that give it [`Conditions`](super::Conditions).
    pub const CONDITIONS: u8 = Self::KEY | Self::EXPECT;
    /// All of those.
    pub const FLAGS: u8 =
        Self::STOP_ON_REFUSAL | Self::RESENT | Self::CHECKPOINT | Self::CONDITIONS;

    /// Interprets a copy of a slot, if it is a batch's and a correct producer wrote it.
    #[inline(always)]
    pub fn decode(lane: LaneId, slot: Slot) -> Option<Self> {
        const FLAGS: u32 = (Batch::FLAGS as u32) << 8;
        let [session, client_seq, contents, tags, spare, more_spare] = slot.words;
        let place = pack(slot.len, slot.position);
        // Every record takes a byte at least, so garbage cannot use up a stream's numbers.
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

    /// Its header.
    #[inline]
    pub fn source(&self) -> Source {
        Source {
            lane: LaneId((self.0[5] >> 48) as u16),
            position: unpack(self.0[1]).1,
        }
    }

    /// Its session.
    #[inline]
    pub fn session(&self) -> SessionId {
        SessionId(self.0[2])
    }

    /// Its place in the session.
    #[inline]
    pub fn client_seq(&self) -> ClientSeq {
        ClientSeq(self.0[3])
    }

    /// Its bytes: see [`Contents`](super::Contents).
    #[inline]
    pub fn payload(&self) -> Payload {
        Payload {
            at: self.0[0],
            len: unpack(self.0[1]).0,
            crc: unpack(self.0[4]).0,
        }
    }

    /// How many records it has.
    #[inline]
    pub fn records(&self) -> u32 {
        unpack(self.0[4]).1
    }

    /// Where they go.
    #[inline]
    pub fn stream(&self) -> StreamId {
        StreamId(unpack(self.0[5]).0)
    }

    /// Whether it has the same lane, stream and kinds of conditions as another.
    #[inline]
    pub fn goes_with(&self, other: &Self) -> bool {
        (self.0[5] ^ other.0[5]) & (0xFFFF_0000_FFFF_FFFF | (Self::CONDITIONS as u64) << 40) == 0
    }

    /// Its flags.
    #[inline]
    pub fn flags(&self) -> u8 {
        (self.0[5] >> 40) as u8
    }

    /// Whether it has any of these flags.
    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.flags() & flags != 0
    }
}

impl fmt::Debug for Batch {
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
