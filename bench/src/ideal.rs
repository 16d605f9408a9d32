//! The ideal loop: the least that a sequencer can do.
//!
//! One pinned thread writes 64-byte headers from uniformly random clients, in order, into a ring of
//! 65,536 slots. Another checks and increments `next_seq[client]`, writes a 64-byte entry into a
//! second ring, and publishes a watermark. Both publish their cursors every 256 slots.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use embarcadero_shm::prefetch;

use crate::core_distance::on_two_cores;
use crate::producer::draw;

const SLOTS: usize = 65_536;
const CHUNK: usize = 256;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct AlignedCacheLine([u64; 8]);

/// Headers ordered each second.
pub fn rate(clients: u32, duration: Duration) -> anyhow::Result<f64> {
    let (mut headers, mut inbox) = rtrb::RingBuffer::<AlignedCacheLine>::new(SLOTS);
    let produce = move || {
        let mut next = vec![0u64; clients as usize];
        let mut random = fastrand::Rng::with_seed(1);
        let chosen = |random_bits: u64| ((random_bits >> 32) * u64::from(clients)) >> 32;
        let mut ahead = draw::lookahead(&next, &random);
        while !headers.is_abandoned() {
            let Ok(chunk) = headers.write_chunk_uninit(CHUNK) else {
                continue;
            };
            chunk.fill_from_iter(std::iter::repeat_with(|| {
                if let Some(ahead) = &mut ahead {
                    prefetch(&next[chosen(ahead.u64(..)) as usize]);
                }
                let client = chosen(random.u64(..));
                let next = &mut next[client as usize];
                *next += 1;
                AlignedCacheLine([client, *next, 0, 0, 0, 0, 0, 0])
            }));
        }
    };
    let order = move || {
        let mut next_seq = vec![1u64; clients as usize];
        let mut entries = vec![AlignedCacheLine::default(); SLOTS];
        let watermark = CachePadded::new(AtomicU64::new(0));
        let mut ordered = 0;
        let began = Instant::now();
        while !(ordered % SLOTS == 0 && began.elapsed() >= duration) {
            let Ok(chunk) = inbox.read_chunk(CHUNK) else {
                continue;
            };
            let slots = &mut entries[ordered % SLOTS..][..CHUNK];
            for (header, entry) in chunk.as_slices().0.iter().zip(slots) {
                let next = &mut next_seq[header.0[0] as usize];
                assert_eq!(*next, header.0[1]);
                *next += 1;
                ordered += 1;
                *entry = *header;
                entry.0[7] = ordered as u64;
            }
            chunk.commit_all();
            black_box((&watermark, &entries))
                .0
                .store(ordered as u64, Ordering::Release);
        }
        ordered as f64 / began.elapsed().as_secs_f64()
    };
    on_two_cores(produce, order)
}
