//! A few kilobytes that one party leaves for the others. A reader gets all of one version, or nothing.

use embarcadero_protocol::crc32c_append;

use crate::layout::NOTE_WORDS;
use crate::memory::Memory;

/// A place for bytes: their length and checksum in one word, and then they.
pub struct Note(pub(super) Memory);

impl Note {
    /// The most bytes that one holds.
    pub const MAX_LEN: usize = (NOTE_WORDS - 1) * 8;

    /// `None` if there are none, or they are being written.
    pub fn read(&self) -> Option<Vec<u8>> {
        let head = self.0.observe(0);
        let len = Some(head as u32 as usize).filter(|len| (1..=Self::MAX_LEN).contains(len))?;
        let mut bytes = vec![0; len];
        self.0.read_bytes(8, &mut bytes);
        (crc32c_append(0, &bytes) == (head >> 32) as u32).then_some(bytes)
    }

    /// Only its one writer may.
    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= Self::MAX_LEN);
        for (chunk, at) in bytes.chunks(8).zip(1..) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.0.store(at, [u64::from_le_bytes(word)]);
        }
        self.0.write_back_bytes(8, bytes.len());
        self.0.publish(
            0,
            u64::from(crc32c_append(0, bytes)) << 32 | bytes.len() as u64,
        );
    }
}
