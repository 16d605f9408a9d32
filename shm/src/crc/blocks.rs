//! Copies that compute a CRC32C on the way, with SSE 4.2. A copy to or from another core mostly
//! waits for memory, for about as long as the checksum takes, so the wait hides the checksum.

use std::arch::x86_64::{
    __m128i, _mm_crc32_u8, _mm_crc32_u32, _mm_crc32_u64, _mm_sfence, _mm_stream_si128,
};

use super::copy_with_crc;
use crate::cache;

pub const LINE: usize = 64;
/// The CRC instruction takes three cycles, and one can start in each cycle. So a block is summed
/// as three independent stripes.
const STRIPE: usize = 8 * LINE;
pub const BLOCK: usize = 3 * STRIPE;

/// For each byte of a CRC remainder, the byte's contribution after a stripe of zeros follows.
static SHIFT_BY_STRIPE: [[u32; 256]; 4] = {
    let mut table = [[0; 256]; 4];
    let mut bit = 0;
    while bit < 32 {
        let mut moved = 1 << bit;
        let mut step = 0;
        while step < 8 * STRIPE {
            moved = super::shift(moved);
            step = step + 1;
        }
        let row = &mut table[bit / 8];
        let high = 1 << (bit % 8);
        let mut low = 0;
        while low < high {
            row[high | low] = row[low] ^ moved;
            low += 1;
        }
        bit += 1;
    }
    table
};

/// Appends a block to a checksum. Calls `meanwhile` with the index of each line of the block.
#[inline]
#[target_feature(enable = "sse4.2")]
fn append(before: u32, block: &[u8; BLOCK], mut meanwhile: impl FnMut(usize)) -> u32 {
    let words = block.as_chunks().0;
    let mut stripes = [0; 3];
    for line in 0..STRIPE / LINE {
        for index in 3 * line..3 * line + 3 {
            meanwhile(index);
        }
        for word in 8 * line..8 * line + 8 {
            for (stripe, sum) in stripes.iter_mut().enumerate() {
                *sum = _mm_crc32_u64(*sum, u64::from_le_bytes(words[stripe * STRIPE / 8 + word]));
            }
        }
    }
    !stripes.into_iter().fold(!before, |remainder, stripe| {
        let parts = remainder.to_le_bytes().into_iter().zip(&SHIFT_BY_STRIPE);
        parts.fold(stripe as u32, |sum, (byte, row)| {
            sum ^ row[usize::from(byte)]
        })
    })
}

/// Appends less than a few blocks to the checksum `before`, as one stripe.
#[inline]
#[target_feature(enable = "sse4.2")]
pub fn sum_short(before: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let mut sum = u64::from(!before);
    for &word in words {
        sum = _mm_crc32_u64(sum, u64::from_le_bytes(word));
    }
    let mut sum = sum as u32;
    let (halves, rest) = rest.as_chunks();
    if let Some(&half) = halves.first() {
        sum = _mm_crc32_u32(sum, u32::from_le_bytes(half));
    }
    for &byte in rest {
        sum = _mm_crc32_u8(sum, byte);
    }
    !sum
}

/// Appends bytes to the checksum `sum`, and prefetches them on the way.
#[target_feature(enable = "sse4.2")]
pub fn sum_in_place(mut sum: u32, bytes: &[u8]) -> u32 {
    let last = bytes.len() - 1;
    let mut at = 0;
    let (blocks, rest) = bytes.as_chunks::<BLOCK>();
    for block in blocks {
        at += BLOCK;
        sum = append(sum, block, |line| {
            cache::prefetch(
                bytes
                    .as_ptr()
                    .wrapping_add(last.min(at + BLOCK + line * LINE)),
            );
        });
    }
    sum_short(sum, rest)
}

/// Fills `into` from `from`, and appends the copied bytes to the checksum `sum`.
///
/// # Safety
/// `from` must be readable for `into.len()` bytes, and must not overlap `into`.
#[target_feature(enable = "sse4.2")]
pub unsafe fn fill(mut sum: u32, into: &mut [u8], from: *const u8) -> u32 {
    let to = into.as_ptr();
    let last = into.len() - 1;
    let mut at = 0;
    let (blocks, rest) = into.as_chunks_mut::<BLOCK>();
    for block in blocks {
        // SAFETY: the block lies within `into`, so the block's source lies within `from`.
        unsafe {
            from.add(at)
                .copy_to_nonoverlapping(block.as_mut_ptr(), BLOCK)
        };
        at += BLOCK;
        sum = append(sum, block, |line| {
            // Never prefetch past the end, where another core may be writing.
            let ahead = last.min(at + BLOCK + line * LINE);
            cache::prefetch(from.wrapping_add(ahead));
            cache::preown(to.wrapping_add(ahead));
        });
    }
    // SAFETY: `rest` lies within `into`, so its source lies within `from`.
    unsafe {
        from.add(at)
            .copy_to_nonoverlapping(rest.as_mut_ptr(), rest.len())
    };
    sum_short(sum, rest)
}

/// Copies with non-temporal stores, and appends the bytes to the checksum `sum`. `into` must start
/// at a cache line, and be as long as `from`.
#[target_feature(enable = "sse4.2")]
pub fn stream(mut sum: u32, into: &mut [u8], from: &[u8]) -> u32 {
    assert!(into.as_ptr().addr().is_multiple_of(LINE) && into.len() == from.len());
    let (blocks, rest) = into.as_chunks_mut::<BLOCK>();
    let (sources, tail) = from.as_chunks();
    for (block, source) in blocks.iter_mut().zip(sources) {
        let to = block.as_mut_ptr().cast::<__m128i>();
        let from = source.as_ptr().cast::<__m128i>();
        sum = append(sum, source, |line| {
            for at in 4 * line..4 * line + 4 {
                // SAFETY: both addresses lie within their blocks, `to` is aligned, and the fence
                // below comes before any other use of these bytes.
                unsafe { _mm_stream_si128(to.add(at), from.add(at).read_unaligned()) }
            }
        });
    }
    // A release store does not order non-temporal stores, so they need their own fence.
    _mm_sfence();
    copy_with_crc(sum, rest, tail)
}
