//! Copies into and out of the region that compute a CRC32C on the way. The instructions are chosen
//! at run time.

#[cfg(target_arch = "x86_64")]
mod blocks;
mod store_choice;

use embarcadero_protocol::crc32c_append;
pub use store_choice::AdaptivePayloadCopier;

/// Up to this length, setting up a faster checksum takes longer than a simple loop does.
#[cfg(target_arch = "x86_64")]
const MAX_SHORT_BYTES: usize = 256;

/// Returns what [`crc32c_append`] would. It is faster for a few bytes, and for many bytes that may
/// not be in this core's cache.
#[inline]
pub fn payload_crc(before: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.2") {
        match bytes.len() {
            // SAFETY: the processor has SSE 4.2.
            ..=MAX_SHORT_BYTES => return unsafe { blocks::sum_short(before, bytes) },
            // SAFETY: as above.
            blocks::BLOCK.. => return unsafe { blocks::sum_in_place(before, bytes) },
            _ => {}
        }
    }
    crc32c_append(before, bytes)
}

/// Copies `tail` to the end of `into`, and returns what [`crc32c_append`] would for all of `into`.
#[inline]
pub fn copy_with_crc(before: u32, into: &mut [u8], tail: &[u8]) -> u32 {
    let start = into.len().checked_sub(tail.len()).expect("the tail fits");
    if tail.is_empty() {
        return payload_crc(before, into);
    }
    // SAFETY: `tail` has `into.len() - start` bytes, and a shared slice cannot overlap `into`.
    unsafe { fill(before, into, start, tail.as_ptr()) }
}

/// Like [`copy_with_crc`], but a large copy bypasses the caches.
#[inline]
fn copy_nontemporal_with_crc(before: u32, into: &mut [u8], tail: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if tail.len() >= store_choice::MIN_NONTEMPORAL_BYTES && is_x86_feature_detected!("sse4.2") {
        let start = into.len() - tail.len();
        let (lead, tail) = tail.split_at(into[start..].as_ptr().align_offset(blocks::LINE));
        let (head, aligned) = into.split_at_mut(start + lead.len());
        // SAFETY: the processor has SSE 4.2.
        return unsafe { blocks::stream(copy_with_crc(before, head, lead), aligned, tail) };
    }
    copy_with_crc(before, into, tail)
}

/// Like [`copy_with_crc`], from memory that may be changing. The checksum is of the copy.
///
/// # Safety
/// `from` must be readable for `into.len() - start` bytes, and must not overlap `into`.
#[inline]
pub(crate) unsafe fn fill(before: u32, into: &mut [u8], start: usize, from: *const u8) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if into.len() - start >= 2 * blocks::BLOCK && is_x86_feature_detected!("sse4.2") {
        let (head, tail) = into.split_at_mut(start);
        // SAFETY: the processor has SSE 4.2, and the caller guarantees that `from` is valid.
        return unsafe { blocks::fill(payload_crc(before, head), tail, from) };
    }
    let tail = &mut into[start..];
    // SAFETY: the caller guarantees that `from` is valid.
    unsafe { from.copy_to_nonoverlapping(tail.as_mut_ptr(), tail.len()) };
    payload_crc(before, into)
}

/// The definition of CRC32C: the remainder after one more zero bit.
#[cfg(any(test, target_arch = "x86_64"))]
const fn shift(remainder: u32) -> u32 {
    (remainder >> 1) ^ ((remainder & 1) * 0x82F6_3B78)
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::crc32c;

    use super::*;

    fn bit_by_bit(bytes: &[u8]) -> u32 {
        !bytes.iter().fold(!0, |crc, &byte| {
            (0..8).fold(crc ^ u32::from(byte), |it, _| shift(it))
        })
    }

    #[test]
    fn agrees_with_the_definition_at_any_length_alignment_and_split() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        let mut random = fastrand::Rng::with_seed(1);
        let mut noise = vec![0; 70_000];
        random.fill(&mut noise);
        for len in (0..1100)
            .chain((3000..14_000).step_by(23))
            .chain([3071, 3072, 4608, 65_535, 65_536])
        {
            let bytes = &noise[random.usize(..64)..][..len];
            let (expected, (head, tail)) =
                (bit_by_bit(bytes), bytes.split_at(random.usize(..=len)));
            assert_eq!(crc32c(bytes), expected, "{len} bytes");
            assert_eq!(
                crc32c_append(crc32c(head), tail),
                expected,
                "{len} bytes in two parts"
            );
            assert_eq!(payload_crc(crc32c(head), tail), expected);
            for copy in [copy_with_crc, copy_nontemporal_with_crc] {
                for (summed, kept) in [(0, 0), (0, len.min(random.usize(..64))), (len / 9, len / 5)]
                {
                    let mut into = [&bytes[summed..kept], &vec![0; len - kept]].concat();
                    let sum = copy(crc32c(&bytes[..summed]), &mut into, &bytes[kept..]);
                    assert!(
                        sum == expected && into == bytes[summed..],
                        "{len} bytes copied"
                    );
                }
            }
        }
    }
}
