//! The position of every part of a region, in 64-bit words from the region's start.
//!
//! Any change to these positions needs a new `LAYOUT_VERSION`.

use std::sync::Arc;

use embarcadero_protocol::LaneId;

use crate::memory::{LINE, SharedWords};
use crate::{Doorbell, RegionGeometry};

/// Words between the lines of different writers: two lines, since processors fetch them in pairs.
pub(crate) const STRIDE: usize = 2 * LINE;
pub(crate) const PAGE: u64 = 4096;
pub(crate) const BLOB_WORDS: usize = 1024;
pub(crate) const SUPERBLOCK_WORDS: usize = 2 * STRIDE;

/// The number of reliable readers that can hold publishers back at once.
pub const READER_SLOTS: usize = 16;
/// The number of agents that can keep counters in one member slot.
pub const COUNTER_BLOCKS: usize = 80;
/// The number of counters that each agent can keep.
pub const COUNTERS_PER_BLOCK: usize = 7 * STRIDE;

/// A lane's control words, all written by its owner.
pub(crate) mod lane {
    use super::STRIDE;

    // The sequencer's collector polls this line.
    /// The number of headers published.
    pub const HEAD: usize = 0;
    /// The `global_seq` that must be released before the owner has room.
    pub const WAITS_FOR: usize = 1;
    /// The number of owners that the lane has had.
    pub const GENERATION: usize = 2;
    /// Echoes the sequencer's quarantine token once a new owner has repaired the lane.
    pub const REPAIRED: usize = 3;
    /// Keeps changing while the owner has batches that are delayed on their way to the lane.
    pub const PLEAS: usize = 4;
    // Readers check this line.
    /// Payload bytes below this position may have been overwritten.
    pub const RECLAIMED: usize = STRIDE;
    /// The value that the owner is about to store in `RECLAIMED`, unless it finds a new pin.
    pub const INTENT: usize = STRIDE + 1;
    // The lane's next owner reads this line.
    /// Headers below this position are answered and released.
    pub const FREE: usize = 2 * STRIDE;
    /// The number of payload bytes written, including padding.
    pub const PAYLOAD_HEAD: usize = 2 * STRIDE + 1;
    pub const WORDS: usize = 3 * STRIDE;
}

/// A reader slot's words, written by its owner.
pub(crate) mod reader {
    /// The number of owners that the slot has had.
    pub const GENERATION: usize = 0;
    /// The last entry that the owner is done with.
    pub const POSITION: usize = 1;
    /// The owner's process id, for status reports only.
    pub const PROCESS: usize = 2;
    /// The milliseconds for which the pin outlasts the last change of `RENEWALS`. Zero means that
    /// the pin has no lease.
    pub const LEASE: usize = 3;
    /// Counts the renewals of the lease.
    pub const RENEWALS: usize = 4;
    /// The last generation whose lease has expired. The server's `DeadOwnerScan` writes this word,
    /// so it is not in the owner's cache line.
    pub const EXPIRED: usize = super::LINE;
}

/// A member slot's control words, written by its sequencer's GOI writer.
pub(crate) mod seat {
    use super::{READER_SLOTS, STRIDE};

    pub const TERM: usize = 0;
    pub const STATE: usize = 1;
    pub const POLICY: usize = 8;
    pub const HEARTBEAT: usize = STRIDE;
    // These three share a line, so that a client gets them in one transfer.
    pub const COMMITTED: usize = 2 * STRIDE;
    pub const RELEASED: usize = 2 * STRIDE + 1;
    pub const NOTICES_HEAD: usize = 2 * STRIDE + 2;
    pub const GOI_RECLAIMED: usize = 3 * STRIDE;
    pub const NOTICES_RECLAIMED: usize = 3 * STRIDE + 1;
    /// On a line of its own, since a lone server's journal agent writes it.
    pub const DURABLE: usize = 4 * STRIDE;
    /// A digest of the log's tokens, or zero if the log has none. On a line of its own, since the
    /// server's admin thread writes it.
    pub const TOKENS: usize = DURABLE + 8;
    /// For each reader slot, the generation whose pin is in force.
    pub const PINNED: usize = 5 * STRIDE;
    pub const WORDS: usize = PINNED + READER_SLOTS.next_multiple_of(STRIDE);
}

/// The control words that a member slot has for each lane.
pub(crate) mod mailbox {
    use super::STRIDE;

    /// One past the highest header that has a verdict. Written by the GOI writer.
    pub const ANSWERED: usize = 0;
    // Written by the lane's collector.
    /// The quarantine token, or zero unless the lane is quarantined.
    pub const QUARANTINE: usize = STRIDE;
    /// Two words: the number of headers and of payload bytes collected. A repaired lane continues
    /// from these positions, and so does the next sequencer.
    pub const COLLECTED: usize = STRIDE + 1;
    pub const WORDS: usize = 2 * STRIDE;
}

/// A committee member's status words. Each of the member's threads has cache lines of its own.
pub(crate) mod member {
    use super::{BLOB_WORDS, READER_SLOTS, STRIDE};

    // The active member reads this line at every commit, so it holds nothing that changes often.
    /// The highest term that the member has tried to start.
    pub const CLAIM: usize = 0;
    /// Not zero once the member has closed the region.
    pub const CLOSING: usize = 1;
    /// The last entry in the member's slot that may have been committed. Written by the GOI writer.
    pub const PROPOSED: usize = STRIDE;
    /// The last entry on the member's disk. Written by the journal agent.
    pub const SYNCED: usize = 2 * STRIDE;
    pub const PULSE: usize = 3 * STRIDE;
    pub const BULLETIN: usize = 3 * STRIDE + 1;
    /// The boot id of the host that the member last ran on.
    pub const BOOT: usize = 3 * STRIDE + 2;
    pub const NOTE: usize = 4 * STRIDE;
    /// For each reader slot, and then for each lane, the last generation of owner that the member
    /// has found dead. Only the slots and lanes of the member's own host are filled in.
    pub const DEAD_READERS: usize = NOTE + BLOB_WORDS;
    pub const DEAD_OWNERS: usize = DEAD_READERS + READER_SLOTS;
}

/// The position of `count` areas of equal size that lie end to end.
#[derive(Clone, Copy)]
struct AreaArray {
    at: usize,
    words: usize,
    stride: usize,
    count: usize,
}

impl AreaArray {
    fn get(self, memory: &SharedWords, index: usize) -> SharedWords {
        assert!(index < self.count);
        memory.window(self.at + index * self.stride, self.words)
    }
}

/// The position of each kind of area in a region of some geometry.
#[derive(Clone)]
pub(crate) struct RegionLayout {
    data_dir: AreaArray,
    doorbells: AreaArray,
    blobs: AreaArray,
    members: AreaArray,
    lane_controls: AreaArray,
    readers: AreaArray,
    slot_controls: AreaArray,
    reply_controls: AreaArray,
    counters: AreaArray,
    notices: AreaArray,
    verdicts: AreaArray,
    extras: AreaArray,
    headers: AreaArray,
    gois: AreaArray,
    payloads: AreaArray,
    pub words: usize,
}

impl RegionLayout {
    pub fn of(geometry: &RegionGeometry) -> Self {
        let lanes = usize::from(geometry.lanes);
        let seats = usize::from(geometry.member_slots);
        let slots = geometry.lane_slots as usize;
        let mut end = SUPERBLOCK_WORDS;
        let mut array = |count: usize, words: usize| {
            let array = AreaArray {
                at: end,
                words,
                stride: words.next_multiple_of(STRIDE),
                count,
            };
            end += count * array.stride;
            array
        };
        // Under loom every word is a modelled atomic, so the counters and the data directory,
        // which no model reads, are left out.
        let counter_blocks = if cfg!(test) { 0 } else { COUNTER_BLOCKS };
        let committee = usize::from(geometry.is_committee);
        Self {
            data_dir: array(usize::from(!cfg!(test)), PAGE as usize / 8),
            doorbells: array(2 + committee, 1),
            blobs: array(2 * committee, BLOB_WORDS),
            members: array(seats * committee, member::DEAD_OWNERS + lanes),
            lane_controls: array(lanes, lane::WORDS),
            readers: array(1, READER_SLOTS * STRIDE),
            slot_controls: array(seats, seat::WORDS),
            reply_controls: array(seats * lanes, mailbox::WORDS),
            counters: array(seats, counter_blocks * COUNTERS_PER_BLOCK),
            notices: array(seats, geometry.notice_slots as usize * LINE),
            verdicts: array(seats * lanes, slots * 2),
            extras: array(seats * lanes, slots),
            headers: array(lanes, slots * LINE),
            gois: array(seats, geometry.goi_slots as usize * LINE),
            payloads: array(lanes, geometry.lane_bytes as usize / 8),
            words: end,
        }
    }

    /// The first word of the payloads. Every other area lies below it.
    pub fn payloads_at(&self) -> usize {
        self.payloads.at
    }
}

/// A region's memory, divided into areas by its layout.
#[derive(Clone)]
pub(crate) struct RegionAreas {
    pub geometry: RegionGeometry,
    layout: RegionLayout,
    memory: SharedWords,
    /// Process-local doorbells that replace the region's if the region may span hosts.
    local_doorbells: Option<Arc<[Doorbell; 3]>>,
}

/// The areas of a lane that its owner writes.
#[derive(Clone)]
pub(crate) struct LaneAreas {
    pub control: SharedWords,
    pub headers: SharedWords,
    pub payload: SharedWords,
}

/// The areas in which one member slot's sequencer replies to one lane.
pub(crate) struct LaneReplyAreas {
    pub control: SharedWords,
    pub verdicts: SharedWords,
    pub extras: SharedWords,
}

impl RegionAreas {
    pub fn new(memory: SharedWords, geometry: RegionGeometry, spans_hosts: bool) -> Self {
        let bells = spans_hosts.then(|| Arc::new([(); 3].map(|()| Doorbell::polled())));
        Self {
            geometry,
            layout: RegionLayout::of(&geometry),
            memory,
            local_doorbells: bells,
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
            Some(bells) => bells[index].clone(),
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

    pub fn member(&self, seat: usize) -> SharedWords {
        self.layout.members.get(&self.memory, seat)
    }

    /// Every committee member's status words. A lone server's region has none.
    pub fn members(&self) -> Box<[SharedWords]> {
        (0..self.layout.members.count)
            .map(|seat| self.member(seat))
            .collect()
    }

    pub fn lane(&self, lane: LaneId) -> LaneAreas {
        LaneAreas {
            control: self.layout.lane_controls.get(&self.memory, lane.index()),
            headers: self.layout.headers.get(&self.memory, lane.index()),
            payload: self.layout.payloads.get(&self.memory, lane.index()),
        }
    }

    pub fn readers(&self) -> SharedWords {
        self.layout.readers.get(&self.memory, 0)
    }

    pub fn slot_control(&self, seat: usize) -> SharedWords {
        self.layout.slot_controls.get(&self.memory, seat)
    }

    pub fn counters(&self, seat: usize) -> SharedWords {
        self.layout.counters.get(&self.memory, seat)
    }

    pub fn goi(&self, seat: usize) -> SharedWords {
        self.layout.gois.get(&self.memory, seat)
    }

    pub fn notices(&self, seat: usize) -> SharedWords {
        self.layout.notices.get(&self.memory, seat)
    }

    pub fn replies(&self, seat: usize, lane: LaneId) -> LaneReplyAreas {
        let index = seat * usize::from(self.geometry.lanes) + lane.index();
        LaneReplyAreas {
            control: self.layout.reply_controls.get(&self.memory, index),
            verdicts: self.layout.verdicts.get(&self.memory, index),
            extras: self.layout.extras.get(&self.memory, index),
        }
    }
}
