//! A lane's memory, and validated reads of its payloads.
//!
//! A lane is one producer's ring of 64-byte headers and ring of payload bytes.

use crate::broadcast::Overwritten;
use crate::layout::lane;
use crate::memory::{LINE, SharedWords, full_fence, validation_fence};

/// No cursor is ever this many bytes ahead of a payload that the GOI still names, and no payload is
/// this far from the previous payload. A larger distance means that the lane holds garbage.
pub(crate) const MAX_PLAUSIBLE_DISTANCE: u64 = 1 << 46;

/// The areas of a lane that its owner writes.
#[derive(Clone)]
pub(crate) struct LaneAreas {
    pub control: SharedWords,
    pub headers: SharedWords,
    pub payload: SharedWords,
}

impl LaneAreas {
    #[inline]
    pub fn slots(&self) -> u64 {
        (self.headers.words() / LINE) as u64
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.payload.words() as u64 * 8
    }

    pub fn copy_payload(&self, at: u64, into: &mut [u8]) {
        for (offset, piece) in self.pieces(at, into) {
            self.payload.read_bytes(offset, piece);
        }
    }

    /// Splits a read at the end of the ring. Only a broken producer's payload has two pieces.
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
pub struct LaneView(pub(crate) LaneAreas);

impl LaneView {
    /// Copies the payload that starts at `at`. The copy is intact unless this returns
    /// [`Overwritten`].
    ///
    /// An implausible value in the lane's cursors does not count as an overwrite, so garbage there
    /// costs readers only the payloads whose checksums fail.
    pub fn copy(&self, at: u64, into: &mut [u8]) -> Result<(), Overwritten> {
        self.0.copy_payload(at, into);
        self.validate(at)
    }

    /// Like [`copy`](Self::copy), and also returns the copy's CRC32C at little extra cost.
    #[inline]
    pub fn copy_with_checksum(&self, at: u64, into: &mut [u8]) -> (u32, Result<(), Overwritten>) {
        let mut checksum = 0;
        for (offset, piece) in self.0.pieces(at, into) {
            checksum = self.0.payload.read_with_checksum(offset, piece, checksum);
        }
        (checksum, self.validate(at))
    }

    #[inline]
    fn validate(&self, at: u64) -> Result<(), Overwritten> {
        validation_fence();
        if self.has_passed(lane::RECLAIMED, at) {
            Err(Overwritten)
        } else {
            Ok(())
        }
    }

    /// True if the payload at `at` is intact, and will stay so under a pin that is in force.
    pub fn is_retained(&self, at: u64) -> bool {
        // Pairs with the first fence in `LaneWriter::reclaim`: either this thread sees the owner's
        // `INTENT`, or the owner sees the pin and backs off.
        full_fence();
        !self.has_passed(lane::INTENT, at)
    }

    /// The number of owners that the lane has had.
    pub fn generation(&self) -> u32 {
        self.0.control.observe(lane::GENERATION) as u32
    }

    /// The number of headers published. The value is arbitrary if the lane holds garbage.
    pub fn head(&self) -> u64 {
        self.0.control.observe(lane::HEAD)
    }

    fn has_passed(&self, cursor: usize, at: u64) -> bool {
        (1..MAX_PLAUSIBLE_DISTANCE).contains(&self.0.control.observe(cursor).wrapping_sub(at))
    }
}
