//! Copies that take their checksum on the way. A copy to or from another core mostly waits for memory, and
//! for about as long as its checksum takes, so one hides the other.

use std::arch::x86_64::{__m128i, _mm_crc32_u64, _mm_sfence, _mm_stream_si128};

use embarcadero_protocol::crc32c_append;

use super::copy_and_append;
use crate::cache;

pub const LINE: usize = 64;
/// The instruction takes three cycles, and one can start in each. So a block is summed in three legs.
const LEG: usize = 8 * LINE;
pub const BLOCK: usize = 3 * LEG;

/// What each byte of a remainder becomes when a leg of zeros follows it.
static PAST_A_LEG: [[u32; 256]; 4] = {
    let (mut table, mut bit) = ([[0; 256]; 4], 0);
    while bit < 32 {
        let (mut moved, mut step) = (1 << bit, 0);
        while step < 8 * LEG {
            (moved, step) = (super::shift(moved), step + 1);
        }
        let (row, high, mut low) = (&mut table[bit / 8], 1 << (bit % 8), 0);
        while low < high {
            (row[high | low], low) = (row[low] ^ moved, low + 1);
        }
        bit += 1;
    }
    table
};

/// Appends a block to a checksum, and calls `meanwhile` with the number of each of its lines in turn.
#[inline]
#[target_feature(enable = "sse4.2")]
fn append(before: u32, block: &[u8; BLOCK], mut meanwhile: impl FnMut(usize)) -> u32 {
    let (words, mut legs) = (block.as_chunks().0, [0; 3]);
    for line in 0..LEG / LINE {
        (3 * line..3 * line + 3).for_each(&mut meanwhile);
        for word in 8 * line..8 * line + 8 {
            for (leg, sum) in legs.iter_mut().enumerate() {
                *sum = _mm_crc32_u64(*sum, u64::from_le_bytes(words[leg * LEG / 8 + word]));
            }
        }
    }
    !legs.into_iter().fold(!before, |remainder, leg| {
        let parts = remainder.to_le_bytes().into_iter().zip(&PAST_A_LEG);
        parts.fold(leg as u32, |sum, (byte, row)| sum ^ row[usize::from(byte)])
    })
}

/// # Safety
/// `from` can be read for as many bytes as `into` has, and does not overlap it.
#[target_feature(enable = "sse4.2")]
pub unsafe fn fill(mut sum: u32, into: &mut [u8], from: *const u8) -> u32 {
    let (to, last, mut at) = (into.as_ptr(), into.len() - 1, 0);
    let (blocks, rest) = into.as_chunks_mut::<BLOCK>();
    for block in blocks {
        // SAFETY: the block lies within `into`, so its source does within `from`.
        unsafe {
            from.add(at)
                .copy_to_nonoverlapping(block.as_mut_ptr(), BLOCK)
        };
        at += BLOCK;
        sum = append(sum, block, |line| {
            // Never past the end, where another core may be writing.
            let ahead = last.min(at + BLOCK + line * LINE);
            cache::prefetch(from.wrapping_add(ahead));
            cache::preown(to.wrapping_add(ahead));
        });
    }
    // SAFETY: as above.
    unsafe {
        from.add(at)
            .copy_to_nonoverlapping(rest.as_mut_ptr(), rest.len())
    };
    crc32c_append(sum, rest)
}

/// `into` starts at a line, and is as long as `from`.
#[target_feature(enable = "sse4.2")]
pub fn stream(mut sum: u32, into: &mut [u8], from: &[u8]) -> u32 {
    assert!(into.as_ptr().addr().is_multiple_of(LINE) && into.len() == from.len());
    let ((blocks, rest), (sources, tail)) = (into.as_chunks_mut::<BLOCK>(), from.as_chunks());
    for (block, source) in blocks.iter_mut().zip(sources) {
        let (to, from) = (
            block.as_mut_ptr().cast::<__m128i>(),
            source.as_ptr().cast::<__m128i>(),
        );
        sum = append(sum, source, |line| {
            for at in 4 * line..4 * line + 4 {
                // SAFETY: both lie within their blocks, `to` is aligned, and the fence below comes before
                // any other use of these bytes.
                unsafe { _mm_stream_si128(to.add(at), from.add(at).read_unaligned()) }
            }
        });
    }
    // No release orders these stores.
    _mm_sfence();
    copy_and_append(sum, rest, tail)
}
