//! The raw form of a header and of a verdict, as the region stores them.

/// A copy of one 64-byte header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The low half of the header's position in its lane.
    pub position: u32,
    /// Where its payload starts, in bytes since the lane began.
    pub payload_at: u64,
    /// Its payload's length.
    pub len: u32,
    /// The producer's own words.
    pub words: [u64; 6],
}

impl Slot {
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

/// A verdict, without its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawVerdict {
    /// The entry that names the header: below 2⁵⁶.
    pub global_seq: u64,
    /// From 1 to 127.
    pub code: u8,
    /// Depends on the code.
    pub detail: u64,
}
