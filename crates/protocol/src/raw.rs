//! Headers and verdicts as the region stores them, before their contents are interpreted.

/// A copy of one 64-byte lane header, with the producer's words not yet interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawHeader {
    /// The low 32 bits of the header's position in its lane.
    pub position: u32,
    /// Where the payload starts, in bytes since the lane was created.
    pub payload_at: u64,
    /// The payload's length in bytes.
    pub len: u32,
    /// The producer's encoded [`OutgoingLaneHeader`](crate::OutgoingLaneHeader).
    pub words: [u64; 6],
}

impl RawHeader {
    /// The index in a slot of the first of [`words`](Self::words).
    pub const FIRST_PRODUCER_WORD: usize = 2;

    /// True if an encoded header has this position, and a payload of at most `max_len` bytes. One
    /// comparison checks both.
    #[inline(always)]
    pub fn has_position_and_fits(slot: &[u64; 8], position: u64, max_len: u64) -> bool {
        slot[1].wrapping_sub(position << 32) <= max_len
    }

    /// The eight words of the header's slot in the lane.
    #[inline]
    pub fn encode(self) -> [u64; 8] {
        let [a, b, c, d, e, f] = self.words;
        [
            self.payload_at,
            u64::from(self.position) << 32 | u64::from(self.len),
            a,
            b,
            c,
            d,
            e,
            f,
        ]
    }

    /// The inverse of [`encode`](Self::encode).
    #[inline]
    pub fn decode([payload_at, place, words @ ..]: [u64; 8]) -> Self {
        Self {
            position: (place >> 32) as u32,
            payload_at,
            len: place as u32,
            words,
        }
    }
}

/// A verdict as the region stores it, with its code and detail not yet interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawVerdict {
    /// The number of the GOI entry that answers the header. It is below 2⁵⁶.
    pub global_seq: u64,
    /// The kind of verdict, from 1 to 127.
    pub code: u8,
    /// A value whose meaning depends on the code.
    pub detail: u64,
}
