//! What a publisher puts around a batch's records: its checkpoint before them, and its conditions after.

use embarcadero_protocol::{BatchHeader, Checkpoint, Key, StreamSeq};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchOptions {
    pub checkpoint: Option<Checkpoint>,
    pub expect: Option<StreamSeq>,
    pub key: Option<Key>,
}

impl BatchOptions {
    pub const NONE: Self = Self {
        checkpoint: None,
        expect: None,
        key: None,
    };

    #[inline]
    pub fn flags(&self) -> u8 {
        u8::from(self.checkpoint.is_some()) * BatchHeader::CHECKPOINT
            + u8::from(self.expect.is_some()) * BatchHeader::EXPECT
            + u8::from(self.key.is_some()) * BatchHeader::KEY
    }

    /// Its bytes before the records, and after them. A key's fingerprint is not among them.
    #[inline]
    pub fn margins(flags: u8) -> (usize, usize) {
        let len = |flag, len| usize::from(flags & flag != 0) * len;
        let conditions = len(BatchHeader::EXPECT, size_of::<StreamSeq>())
            + len(BatchHeader::KEY, size_of::<Key>());
        (
            len(BatchHeader::CHECKPOINT, size_of::<Checkpoint>()),
            conditions,
        )
    }

    /// Writes it around the room for `size` bytes of records.
    #[inline]
    pub fn write(&self, size: usize, mut out: &mut [u8]) {
        let mut next = |len| {
            out.split_off_mut(..len)
                .expect("there is room for its margins")
        };
        self.checkpoint
            .inspect(|it| next(it.len()).copy_from_slice(it));
        next(size);
        self.expect
            .inspect(|it| next(size_of_val(it)).copy_from_slice(&it.0.to_le_bytes()));
        self.key
            .inspect(|it| next(size_of_val(it)).copy_from_slice(&it.0));
    }

    /// The inverse of [`write`](Self::write), with the records.
    pub fn read(flags: u8, size: usize, bytes: &[u8]) -> (Self, &[u8]) {
        let has = |flag| flags & flag != 0;
        let (framed, after) = bytes[Self::margins(flags).0..].split_at(size);
        let key_at = Self::margins(flags & BatchHeader::EXPECT).1;
        let wrapping = Self {
            checkpoint: bytes
                .first_chunk()
                .copied()
                .filter(|_| has(BatchHeader::CHECKPOINT)),
            expect: after
                .first_chunk()
                .map(|it| StreamSeq(u64::from_le_bytes(*it)))
                .filter(|_| has(BatchHeader::EXPECT)),
            key: after[key_at..]
                .first_chunk()
                .map(|it| Key(*it))
                .filter(|_| has(BatchHeader::KEY)),
        };
        (wrapping, framed)
    }
}
