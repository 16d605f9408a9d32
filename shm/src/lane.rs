//! A lane as anyone may see it: the shape of its header slots, and validated reads of its payloads.

use crate::Lapped;
use crate::layout::{LaneParts, lane};
use crate::memory::{LINE, full_fence, validation_fence};

/// No cursor is ever this far ahead of a payload that the GOI still names, nor one payload this far
/// past the one before it. A number that says so is garbage.
pub(crate) const IMPOSSIBLY_FAR: u64 = 1 << 46;

/// A lane's number, from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u16);

impl LaneId {
    /// The number as an array index.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

impl std::fmt::Display for LaneId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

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
    pub(crate) fn encode(self) -> [u64; LINE] {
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
    pub(crate) fn decode([payload_at, place, words @ ..]: [u64; LINE]) -> Self {
        Self {
            position: (place >> 32) as u32,
            payload_at,
            len: place as u32,
            words,
        }
    }
}

impl LaneParts {
    #[inline]
    pub fn slots(&self) -> u64 {
        (self.headers.words() / LINE) as u64
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.payload.words() as u64 * 8
    }

    pub fn copy_payload(&self, at: u64, into: &mut [u8]) {
        self.pieces(at, into)
            .for_each(|(offset, piece)| self.payload.read_bytes(offset, piece));
    }

    /// Only a broken producer's payload crosses the end of the ring, and has two.
    #[inline]
    fn pieces<'a>(
        &self,
        at: u64,
        into: &'a mut [u8],
    ) -> impl Iterator<Item = (usize, &'a mut [u8])> {
        let offset = (at % self.bytes()) as usize;
        let (first, rest) = into.split_at_mut(into.len().min(self.bytes() as usize - offset));
        [(offset, first), (0, rest)]
            .into_iter()
            .filter(|(_, piece)| !piece.is_empty())
    }
}

/// Reads a lane's payloads.
#[derive(Clone)]
pub struct LaneView(pub(crate) LaneParts);

impl LaneView {
    /// Copies the payload that starts at `at`. It was intact unless this returns [`Lapped`].
    ///
    /// Garbage in the lane's cursors is not taken for a lap, so that it costs readers only the
    /// payloads whose checksums fail.
    pub fn copy(&self, at: u64, into: &mut [u8]) -> Result<(), Lapped> {
        self.0.copy_payload(at, into);
        self.validate(at)
    }

    /// The same, and returns the copy's CRC32C, which takes little longer.
    #[inline]
    pub fn copy_summed(&self, at: u64, into: &mut [u8]) -> (u32, Result<(), Lapped>) {
        let read = |sum, (offset, piece)| self.0.payload.read_summed(offset, piece, sum);
        (self.0.pieces(at, into).fold(0, read), self.validate(at))
    }

    #[inline]
    fn validate(&self, at: u64) -> Result<(), Lapped> {
        validation_fence();
        if self.has_passed(lane::RECLAIMED, at) {
            Err(Lapped)
        } else {
            Ok(())
        }
    }

    /// Whether the payload at `at` is intact, and stays so under a pin that is already in force.
    pub fn keeps(&self, at: u64) -> bool {
        // Pairs with the first fence in `LaneWriter::reclaim`: either we see the owner's intent, or
        // it sees the pin and backs off.
        full_fence();
        !self.has_passed(lane::INTENT, at)
    }

    /// Counts the lane's owners.
    pub fn generation(&self) -> u32 {
        self.0.control.observe(lane::GENERATION) as u32
    }

    /// Headers published, if the lane is in order.
    pub fn head(&self) -> u64 {
        self.0.control.observe(lane::HEAD)
    }

    fn has_passed(&self, cursor: usize, at: u64) -> bool {
        (1..IMPOSSIBLY_FAR).contains(&self.0.control.observe(cursor).wrapping_sub(at))
    }
}
