//! Walks the GOI, one entry after another.

use embarcadero_shm::{Lapped, RingReader, SeatView};

use crate::protocol::{Entry, GlobalSeq, LogTime};

/// Entries that are copied, and validated, at once.
const CHUNK: usize = 256;

/// A place in the GOI.
pub struct Cursor {
    goi: RingReader,
    /// The `global_seq` of the last entry returned.
    position: u64,
    committed: u64,
    chunk: Box<[[u64; 8]; CHUNK]>,
    unread: std::ops::Range<usize>,
}

impl Cursor {
    /// A cursor whose first entry is the one after `position`.
    pub fn new(seat: &SeatView, position: GlobalSeq) -> Self {
        let chunk = Box::new([[0; 8]; CHUNK]);
        Self { goi: seat.goi(), position: position.0, committed: 0, chunk, unread: 0..0 }
    }

    /// The last entry returned.
    #[inline]
    pub fn position(&self) -> GlobalSeq {
        GlobalSeq(self.position)
    }

    /// The next committed entry, if there is one yet.
    ///
    /// # Panics
    /// On an entry that no sequencer of this layout version writes.
    #[inline]
    pub fn advance(&mut self) -> Result<Option<(Entry, LogTime)>, Lapped> {
        if self.unread.is_empty() {
            self.refill()?;
        }
        let Some(index) = self.unread.next() else { return Ok(None) };
        self.position += 1;
        Ok(Some(Entry::decode(self.chunk[index]).expect("the sequencer writes valid entries")))
    }

    #[inline(never)]
    fn refill(&mut self) -> Result<(), Lapped> {
        if self.committed <= self.position {
            self.committed = self.goi.head();
        }
        let count = self.committed.saturating_sub(self.position).min(CHUNK as u64) as usize;
        if count > 0 {
            self.goi.copy(self.position, &mut self.chunk[..count])?;
            self.unread = 0..count;
        }
        Ok(())
    }
}
