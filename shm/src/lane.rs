//! A lane as anyone may see it: the shape of its header slots, and validated reads of its payloads.

use crate::Lapped;
use crate::layout::{LaneParts, lane};
use crate::memory::{LINE, full_fence, validation_fence};

/// No cursor is ever this far ahead of a payload that the GOI still names, nor one payload this far
/// past the one before it. A number that says so is garbage.
pub(crate) const IMPOSSIBLY_FAR: u64 = 1 << 46;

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
