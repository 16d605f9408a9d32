//! A few kilobytes in the region that one member writes and the other members read.

use embarcadero_protocol::crc32c_append;

use crate::layout::BLOB_WORDS;
use crate::memory::SharedWords;

/// Shared bytes with one writer. A reader gets one whole version or nothing, because the first
/// word holds the length and checksum of the bytes that follow.
pub struct SharedBlob(pub(crate) SharedWords);

impl SharedBlob {
    /// The most bytes that a blob holds.
    pub const MAX_LEN: usize = (BLOB_WORDS - 1) * 8;

    /// Returns the bytes, or `None` if the blob is empty or is being written.
    pub fn read(&self) -> Option<Vec<u8>> {
        let head = self.0.observe(0);
        let len = Some(head as u32 as usize).filter(|len| (1..=Self::MAX_LEN).contains(len))?;
        let mut bytes = vec![0; len];
        self.0.read_bytes(8, &mut bytes);
        (crc32c_append(0, &bytes) == (head >> 32) as u32).then_some(bytes)
    }

    /// Replaces the bytes. Only the blob's one writer may call this.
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
