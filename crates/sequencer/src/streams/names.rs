//! The streams' names, in one array. The space of a deleted stream's name is used again.

use std::collections::TryReserveError;

use embarcadero_protocol::StreamId;
use serde::{Deserialize, Serialize};

/// A name takes a multiple of this many bytes. That is its *size class*.
const UNIT: usize = 8;
const SIZE_CLASSES: usize = StreamId::MAX_NAME.div_ceil(UNIT) + 1;

/// Where a name is in a [`NameArena`]. The default is the empty name.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NameRef {
    /// Counted in units.
    start: u32,
    len: u8,
}

/// Stores names without an allocation for each.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NameArena {
    bytes: Vec<u8>,
    /// For each size class, one more than the start of its first free block, or zero. A free block
    /// begins with the same number for the next one.
    first_free: Vec<u32>,
}

impl NameArena {
    /// Reserves address space for this many names of any length.
    pub fn reserve(&mut self, names: usize) -> Result<(), TryReserveError> {
        self.first_free.resize(SIZE_CLASSES, 0);
        self.bytes.try_reserve(names * (StreamId::MAX_NAME + 1))
    }

    #[inline]
    pub fn get(&self, name: NameRef) -> &str {
        let start = name.start as usize * UNIT;
        let bytes = self.bytes.get(start..start + usize::from(name.len));
        str::from_utf8(bytes.unwrap_or_default()).unwrap_or_default()
    }

    /// Stores a name of 1 to [`StreamId::MAX_NAME`] bytes.
    pub fn insert(&mut self, name: &str) -> NameRef {
        let class = name.len().div_ceil(UNIT);
        let start = match self.first_free.get(class) {
            Some(&link @ 1..) => (link as usize - 1) * UNIT,
            _ => self.bytes.len(),
        };
        match self.bytes[start..].first_chunk() {
            Some(&next) => self.first_free[class] = u32::from_le_bytes(next),
            None => self.bytes.resize(start + class * UNIT, 0),
        }
        self.bytes[start..][..name.len()].copy_from_slice(name.as_bytes());
        NameRef {
            start: (start / UNIT) as u32,
            len: name.len() as u8,
        }
    }

    /// Frees a name's block, and overwrites the name, so that no later snapshot has it.
    pub fn remove(&mut self, name: NameRef) {
        let class = usize::from(name.len).div_ceil(UNIT);
        self.first_free.resize(SIZE_CLASSES, 0);
        let block = &mut self.bytes[name.start as usize * UNIT..][..class * UNIT];
        block.fill(0);
        block[..4].copy_from_slice(&self.first_free[class].to_le_bytes());
        self.first_free[class] = name.start + 1;
    }
}
