//! A buffer of whole pages, from which a disk can write with `O_DIRECT`.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

/// Zeroed bytes that begin at a page boundary. A large buffer uses huge pages where the kernel
/// allows them, because a device takes only so many segments in one request, and each page is one.
#[derive(Default)]
pub struct PageAlignedBuffer(Option<MmapMut>);

impl PageAlignedBuffer {
    /// Up to this size the buffer uses small pages, so that light traffic costs little memory.
    const HUGE_PAGE_THRESHOLD: usize = 1 << 20;

    /// Makes the buffer at least `len` bytes long, and keeps its contents.
    pub fn grow(&mut self, len: usize) {
        if len > self.len() {
            let len = len.next_power_of_two();
            let mut larger = MmapMut::map_anon(len).expect("memory for a buffer");
            if len > Self::HUGE_PAGE_THRESHOLD {
                let _ = larger.advise(Advice::HugePage);
            }
            larger[..self.len()].copy_from_slice(self);
            self.0 = Some(larger);
        }
    }
}

impl Deref for PageAlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl DerefMut for PageAlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}
