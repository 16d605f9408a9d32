//! Walks the GOI, one entry after another.

use embarcadero_protocol::{Entry, EntryWords, GlobalSeq, LogTime};
use embarcadero_shm::{BroadcastReader, MemberSlotView, Overwritten};

/// Entries that are copied, and validated, at once.
const GOI_CHUNK_ENTRIES: usize = 256;

/// A place in the GOI.
pub struct GoiCursor {
    goi: BroadcastReader,
    /// The `global_seq` of the last entry returned.
    position: u64,
    chunk: Box<[EntryWords; GOI_CHUNK_ENTRIES]>,
    unread: std::ops::Range<usize>,
}

impl GoiCursor {
    /// A cursor whose first entry is the one after `position`.
    pub fn new(seat: &MemberSlotView, position: GlobalSeq) -> Self {
        Self {
            goi: seat.goi(),
            position: position.0,
            chunk: Box::new([[0; 8]; GOI_CHUNK_ENTRIES]),
            unread: 0..0,
        }
    }

    /// The last entry returned.
    #[inline]
    pub fn position(&self) -> GlobalSeq {
        GlobalSeq(self.position)
    }

    /// The next entry, unless it lies beyond `watermark`, which is one of the seat's.
    ///
    /// # Panics
    /// On an entry that no sequencer of this layout version writes.
    #[inline]
    pub fn advance(&mut self, watermark: u64) -> Result<Option<(Entry, LogTime)>, Overwritten> {
        if self.unread.is_empty() {
            self.refill(watermark)?;
        }
        let Some(index) = self.unread.next() else {
            return Ok(None);
        };
        self.position += 1;
        Ok(Some(
            Entry::decode(self.chunk[index]).expect("the sequencer writes valid entries"),
        ))
    }

    #[inline(never)]
    fn refill(&mut self, watermark: u64) -> Result<(), Overwritten> {
        let count = watermark
            .saturating_sub(self.position)
            .min(GOI_CHUNK_ENTRIES as u64) as usize;
        if count > 0 {
            self.goi.copy(self.position, &mut self.chunk[..count])?;
            self.unread = 0..count;
        }
        Ok(())
    }
}
