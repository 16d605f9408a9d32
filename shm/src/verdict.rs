//! The sequencer's answer to one header: two words in an array parallel to the lane's headers.
//!
//! A verdict is written with its entry, and counts only once `committed_seq` covers it. So the one
//! store that commits an entry commits its verdict too, and no crash can separate them.

use crate::layout::Mailbox;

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

impl Mailbox {
    /// The slot of a header, and the parity of its lap. A slot gets one verdict in each lap, so one
    /// bit tells this lap's from the last one's.
    #[inline]
    pub fn locate(&self, position: u64) -> (usize, u64) {
        let slots = self.extras.words();
        (position as usize & (slots - 1), u64::from(position as usize & slots != 0))
    }

    #[inline]
    pub fn write(&self, position: u64, verdict: RawVerdict) {
        debug_assert!((1..128).contains(&verdict.code) && verdict.global_seq < 1 << 56);
        let (slot, lap) = self.locate(position);
        let first = verdict.global_seq << 8 | u64::from(verdict.code) << 1 | lap;
        self.verdicts.store(slot * 2, [first, verdict.detail]);
        self.verdicts.write_back(slot * 2, 2);
    }

    /// The header's verdict, if `committed`, which was observed earlier, covers it.
    #[inline]
    pub fn read(&self, position: u64, committed: u64) -> Option<RawVerdict> {
        let (slot, lap) = self.locate(position);
        self.verdicts.invalidate(slot * 2, 2);
        let [first, detail] = self.verdicts.load(slot * 2);
        let verdict = RawVerdict { global_seq: first >> 8, code: first as u8 >> 1, detail };
        (first & 1 == lap && verdict.code != 0 && verdict.global_seq <= committed)
            .then_some(verdict)
    }
}
