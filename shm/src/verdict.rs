//! A verdict is the sequencer's answer to one header: two words in a ring parallel to the lane's
//! headers.
//!
//! A verdict is written with its GOI entry, and counts only once `committed_seq` covers that entry.
//! So the one store that commits an entry commits its verdict too, and no crash can separate them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_protocol::RawVerdict;

use crate::layout::reply;
use crate::memory::{AtomicU64, PREFETCH_DISTANCE, SharedWords, SlotRing};

/// The most headers that are answered before the lane's `COLLECTED` cursor has passed them.
pub(crate) const MAX_ANSWERED_AHEAD: usize = 256;

/// The first word of a verdict.
#[inline(always)]
pub(crate) fn first_word(global_seq: u64, code: u8, lap: u64) -> u64 {
    debug_assert!((1..128).contains(&code) && global_seq < 1 << 56);
    global_seq << 8 | u64::from(code) << 1 | lap
}

/// The verdict in a slot's words, if it is of this `lap` and `committed` covers it.
#[inline(always)]
fn decode([first, detail]: [u64; 2], lap: u64, committed: u64) -> Option<RawVerdict> {
    let verdict = RawVerdict {
        global_seq: first >> 8,
        code: first as u8 >> 1,
        detail,
    };
    let is_new = first & 1 == lap && verdict.code != 0;
    (is_new && verdict.global_seq <= committed).then_some(verdict)
}

/// Added to a verdict's first word, this names the next entry.
pub(crate) const NEXT_ENTRY: u64 = 1 << 8;

/// One lane's verdicts. Each slot gets one verdict per lap of the ring, so one bit is enough to
/// distinguish this lap's verdict from the previous lap's.
#[derive(Clone, Copy)]
pub(crate) struct VerdictRing<'a> {
    ring: SlotRing<'a, 2>,
    /// The ring's memory, in flush mode only.
    memory: Option<&'a SharedWords>,
}

/// The areas in which one member slot's sequencer replies to one lane.
pub(crate) struct LaneReplyAreas {
    pub control: SharedWords,
    pub verdicts: SharedWords,
    pub extras: SharedWords,
}

impl LaneReplyAreas {
    #[inline]
    pub fn verdicts(&self) -> VerdictRing<'_> {
        let memory = self.verdicts.flushes().then_some(&self.verdicts);
        VerdictRing {
            ring: self.verdicts.ring(),
            memory,
        }
    }

    /// The number of slots, from the start of the ring, that may ever have had a verdict.
    pub fn slots_used(&self) -> usize {
        let collected = self.control.observe(reply::COLLECTED);
        (collected + MAX_ANSWERED_AHEAD as u64).min(self.extras.words() as u64) as usize
    }

    /// Revokes each verdict that a dead sequencer wrote and never committed, by marking it as of
    /// the previous lap. The verdict's `global_seq` is about to be given to another entry.
    pub fn revoke_after(&self, committed: u64) {
        self.revoke_among(self.slots_used(), committed);
    }

    /// Like `revoke_after`, for the first `slots` slots.
    pub fn revoke_among(&self, slots: usize, committed: u64) {
        let words = 2 * slots;
        self.verdicts.invalidate(0, words);
        for at in (0..words).step_by(2) {
            let [first] = self.verdicts.load(at);
            if first >> 8 > committed {
                self.verdicts.publish(at, first & 0xFF ^ 1);
            }
        }
    }
}

impl<'a> VerdictRing<'a> {
    /// The slots of these headers, up to the end of the ring, and the lap that they are in.
    #[inline]
    pub fn slots(self, positions: Range<u64>) -> (&'a [[AtomicU64; 2]], u64) {
        let slots = self.ring.contiguous(positions.start, positions.end);
        (slots, self.ring.lap(positions.start))
    }

    /// Writes verdicts, each given with the low 32 bits of its header's position.
    #[inline(always)]
    pub fn write(self, verdicts: impl Iterator<Item = (u32, RawVerdict)>) {
        let write = |position: u64, verdict: RawVerdict| {
            let first = first_word(verdict.global_seq, verdict.code, self.ring.lap(position));
            self.ring.store(position, [first, verdict.detail]);
        };
        // There are two loops so that the coherent one has no call, and keeps its state in
        // registers.
        let Some(memory) = self.memory else {
            for (position, verdict) in verdicts {
                write(position.into(), verdict);
            }
            return;
        };
        for (position, verdict) in verdicts {
            write(position.into(), verdict);
            memory.flush_slots(
                2,
                position.into(),
                u64::from(position) + 1,
                SharedWords::write_back,
            );
        }
    }

    /// Hints that this header's verdict is about to be written.
    #[inline(always)]
    pub fn preown(self, position: u64) {
        self.ring.preown(position);
    }

    /// Prefetches a header's verdict. In flush mode it does nothing, since a prefetch could leave a
    /// stale line in the cache.
    #[inline]
    pub fn prefetch(self, position: u64) {
        if self.memory.is_none() {
            self.ring.prefetch(position);
        }
    }

    /// The header's verdict, if `committed` covers it. `committed` must have been observed earlier.
    #[inline]
    pub fn read(self, position: u64, committed: u64) -> Option<RawVerdict> {
        if let Some(memory) = self.memory {
            memory.flush_slots(2, position, position + 1, SharedWords::invalidate);
        }
        decode(self.ring.load(position), self.ring.lap(position), committed)
    }

    /// Calls `each` with the verdicts of these headers, up to the first header that has none.
    /// Returns the position at which it stopped, and the highest `global_seq` seen.
    #[inline(always)]
    pub fn read_consecutive(
        self,
        positions: Range<u64>,
        committed: u64,
        mut each: impl FnMut(u64, RawVerdict),
    ) -> (u64, u64) {
        if let Some(memory) = self.memory {
            memory.flush_slots(2, positions.start, positions.end, SharedWords::invalidate);
        }
        let mut through = 0;
        // Four verdicts share a line.
        let ahead = 4 * PREFETCH_DISTANCE;
        let first = positions.start;
        for position in (first..positions.end.min(first + ahead)).step_by(4) {
            self.prefetch(position);
        }
        let mut position = first;
        while position < positions.end {
            let (slots, lap) = self.slots(position..positions.end);
            for line in slots.chunks(4) {
                self.prefetch((position + ahead).min(positions.end - 1));
                for slot in line {
                    let words = slot.each_ref().map(|word| word.load(Relaxed));
                    let Some(verdict) = decode(words, lap, committed) else {
                        return (position, through);
                    };
                    through = through.max(verdict.global_seq);
                    each(position, verdict);
                    position += 1;
                }
            }
        }
        (positions.end, through)
    }
}
