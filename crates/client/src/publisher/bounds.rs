//! The lowest and highest numbers of a publisher's records in its own stream.

use embarcadero_protocol::StreamSeq;

/// The answer to a resend has no numbers, so either bound can be in doubt.
#[derive(Clone, Copy, Default)]
pub struct Bounds {
    /// The lowest and the highest of the numbers that are known, or zero.
    lowest: u64,
    highest: u64,
    pub is_first_in_doubt: bool,
    pub is_last_in_doubt: bool,
}

impl Bounds {
    pub fn first(&self) -> Option<StreamSeq> {
        (self.lowest > 0 && !self.is_first_in_doubt).then_some(StreamSeq(self.lowest))
    }

    pub fn last(&self) -> Option<StreamSeq> {
        (self.highest > 0 && !self.is_last_in_doubt).then_some(StreamSeq(self.highest))
    }

    /// Takes in a batch whose numbers are known. If it `is_latest`, it lies after all earlier batches.
    #[inline]
    pub fn include(&mut self, first: StreamSeq, records: u32, is_latest: bool) {
        self.lowest = if self.lowest == 0 {
            first.0
        } else {
            self.lowest.min(first.0)
        };
        self.highest = self.highest.max(first.last_of(records).0);
        self.is_last_in_doubt &= !is_latest;
    }

    /// Takes in a batch whose numbers are not known.
    pub fn include_unknown(&mut self, is_latest: bool) {
        self.is_first_in_doubt |= self.lowest == 0 || !is_latest;
        self.is_last_in_doubt = true;
    }
}
