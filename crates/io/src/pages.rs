//! A buffer of whole pages, from which a disk can write with `O_DIRECT`.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

/// Zeroed bytes that begin at a page boundary. A large buffer uses huge pages where the kernel
/// allows them, because a device takes only so many segments in one request, and each page is one.
#[derive(Default)]
pub struct Pages(Option<MmapMut>);

impl Pages {
    /// Up to this size the buffer uses small pages, so that light traffic costs little memory.
    const SMALL: usize = 1 << 20;

    /// Makes the buffer at least `len` bytes long, and keeps its contents.
    pub fn grow(&mut self, len: usize) {
        if len > self.len() {
            let len = len.next_power_of_two();
            let mut larger = MmapMut::map_anon(len).expect("memory for a buffer");
            if len > Self::SMALL {
                let _ = larger.advise(Advice::HugePage);
            }
            larger[..self.len()].copy_from_slice(self);
            self.0 = Some(larger);
        }
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}
