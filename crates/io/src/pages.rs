//! A buffer of whole pages, which a disk reads without a copy.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

/// Zeroed bytes that begin at a page. Once there are many, they lie in huge pages where the kernel allows
/// that: a device takes only so many pieces in one request, and each page would be one.
#[derive(Default)]
pub struct Pages(Option<MmapMut>);

impl Pages {
    /// Up to this size it stays in small pages, so that a trickle costs little memory.
    const SMALL: usize = 1 << 20;

    /// Has it hold at least `len` bytes, and keeps those that it has.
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
