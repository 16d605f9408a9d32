//! CRC32C, the checksum of payloads and of every stored format. Its instructions are chosen at run time.

use crc_fast::{CrcAlgorithm, Digest};

/// The checksum of these bytes.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of whatever has the checksum `before`, followed by these bytes.
pub fn crc32c_append(before: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!before).into());
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bit_by_bit(bytes: &[u8]) -> u32 {
        let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82F6_3B78);
        !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
    }

    #[test]
    fn agrees_with_the_definition_at_any_length_alignment_and_split() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        let (mut random, mut noise) = (fastrand::Rng::with_seed(1), vec![0; 70_000]);
        random.fill(&mut noise);
        for len in (0..1100).chain([4095, 4096, 65_535, 65_536]) {
            let bytes = &noise[random.usize(..64)..][..len];
            let (expected, (head, tail)) =
                (bit_by_bit(bytes), bytes.split_at(random.usize(..=len)));
            assert_eq!(crc32c(bytes), expected, "{len} bytes");
            assert_eq!(crc32c_append(crc32c(head), tail), expected, "{len} bytes in two parts");
        }
    }
}
