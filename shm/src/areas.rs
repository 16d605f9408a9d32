//! Divides a region's memory into the areas that its layout describes.

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use crate::doorbell::Doorbell;
use crate::layout::{RegionGeometry, RegionLayout};
use crate::memory::{LINE, STRIDE, SharedWords};
use crate::verdict::LaneReplyAreas;

/// A region's memory, divided into areas by its layout.
#[derive(Clone)]
pub(crate) struct RegionAreas {
    pub geometry: RegionGeometry,
    layout: RegionLayout,
    memory: SharedWords,
    /// Process-local doorbells that replace the region's if the region may span hosts.
    local_doorbells: Option<Arc<[Doorbell; 3]>>,
}

impl RegionAreas {
    pub fn new(memory: SharedWords, geometry: RegionGeometry, spans_hosts: bool) -> Self {
        let local_doorbells = spans_hosts.then(|| Arc::new([(); 3].map(|()| Doorbell::polled())));
        Self {
            geometry,
            layout: RegionLayout::of(&geometry),
            memory,
            local_doorbells,
        }
    }

    pub fn spans_hosts(&self) -> bool {
        self.local_doorbells.is_some()
    }

    /// The path of the server's data directory, terminated by a zero byte.
    pub fn data_dir(&self) -> SharedWords {
        self.layout.data_dir.get(&self.memory, 0)
    }

    fn doorbell(&self, index: usize) -> Doorbell {
        match &self.local_doorbells {
            Some(doorbells) => doorbells[index].clone(),
            None => Doorbell::shared(self.layout.doorbells.get(&self.memory, index)),
        }
    }

    pub fn work_doorbell(&self) -> Doorbell {
        self.doorbell(0)
    }

    pub fn progress_doorbell(&self) -> Doorbell {
        self.doorbell(1)
    }

    pub fn committee_doorbell(&self) -> Doorbell {
        self.doorbell(2)
    }

    pub fn blob(&self, index: usize) -> SharedWords {
        self.layout.blobs.get(&self.memory, index)
    }

    pub fn member(&self, slot_index: usize) -> SharedWords {
        self.layout.members.get(&self.memory, slot_index)
    }

    /// Every committee member's status words. A lone server's region has none.
    pub fn members(&self) -> Box<[SharedWords]> {
        (0..self.layout.members.count)
            .map(|slot_index| self.member(slot_index))
            .collect()
    }

    pub fn lane(&self, lane: LaneId) -> LaneAreas {
        LaneAreas {
            control: self.layout.lane_controls.get(&self.memory, lane.index()),
            headers: self.layout.headers.get(&self.memory, lane.index()),
            payload: self.layout.payloads.get(&self.memory, lane.index()),
        }
    }

    /// The words of one reader slot.
    pub fn reader(&self, index: usize) -> SharedWords {
        self.readers().window(index * STRIDE, STRIDE)
    }

    /// The words of all reader slots, `STRIDE` apart.
    pub fn readers(&self) -> SharedWords {
        self.layout.readers.get(&self.memory, 0)
    }

    pub fn slot_control(&self, slot_index: usize) -> SharedWords {
        self.layout.slot_controls.get(&self.memory, slot_index)
    }

    pub fn counters(&self, slot_index: usize) -> SharedWords {
        self.layout.counters.get(&self.memory, slot_index)
    }

    pub fn goi(&self, slot_index: usize) -> SharedWords {
        self.layout.gois.get(&self.memory, slot_index)
    }

    pub fn notices(&self, slot_index: usize) -> SharedWords {
        self.layout.notices.get(&self.memory, slot_index)
    }

    pub fn replies(&self, slot_index: usize, lane: LaneId) -> LaneReplyAreas {
        let index = slot_index * usize::from(self.geometry.lanes) + lane.index();
        LaneReplyAreas {
            control: self.layout.reply_controls.get(&self.memory, index),
            verdicts: self.layout.verdicts.get(&self.memory, index),
            extras: self.layout.extras.get(&self.memory, index),
        }
    }
}

/// The areas of a lane that its owner writes.
#[derive(Clone)]
pub(crate) struct LaneAreas {
    pub control: SharedWords,
    pub headers: SharedWords,
    pub payload: SharedWords,
}

impl LaneAreas {
    #[inline]
    pub fn slots(&self) -> u64 {
        (self.headers.words() / LINE) as u64
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.payload.words() as u64 * 8
    }

    pub fn copy_payload(&self, at: u64, into: &mut [u8]) {
        for (offset, piece) in self.pieces(at, into) {
            self.payload.read_bytes(offset, piece);
        }
    }

    /// Splits a read at the end of the ring. Only a broken producer's payload has two pieces.
    #[inline]
    pub fn pieces<'a>(
        &self,
        at: u64,
        into: &'a mut [u8],
    ) -> impl Iterator<Item = (usize, &'a mut [u8])> {
        let offset = (at % self.bytes()) as usize;
        let (first, rest) = into.split_at_mut(into.len().min(self.bytes() as usize - offset));
        [(offset, first), (0, rest)]
            .into_iter()
            .filter(|(_, piece)| !piece.is_empty())
    }
}
