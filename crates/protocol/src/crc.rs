//! CRC32C, the checksum of payloads and of every stored format.

use crc_fast::{CrcAlgorithm, Digest};

/// The checksum of these bytes.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Extends a checksum: `before` is the checksum of the bytes that precede `bytes`.
#[inline]
pub fn crc32c_append(before: u32, bytes: &[u8]) -> u32 {
    match (before, bytes) {
        (_, []) => before,
        (0, _) => crc32c(bytes),
        _ => {
            let mut sum = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!before).into());
            sum.update(bytes);
            sum.finalize() as u32
        }
    }
}
