//! The size and position of every part of a region. [`RegionGeometry`] gives the sizes, and
//! `RegionLayout` the positions that follow from them, in 64-bit words from the region's start. The
//! inner modules name the control words within each kind of area.
//!
//! Any change to a position needs a new `LAYOUT_VERSION` in `superblock.rs`.

use embarcadero_protocol::LaneId;

use crate::error::RegionError;
use crate::memory::{LINE, STRIDE, SharedWords};

const PAGE: u64 = 4096;
pub(crate) const BLOB_WORDS: usize = 1024;
const SUPERBLOCK_WORDS: usize = 2 * STRIDE;

/// The number of reliable readers that can hold publishers back at once.
pub const READER_SLOTS: usize = 16;
/// The number of agents that can keep counters in one member slot.
pub(crate) const COUNTER_BLOCKS: usize = 80;
/// The number of counters that each agent can keep.
pub(crate) const COUNTERS_PER_BLOCK: usize = 7 * STRIDE;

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
    pub const CONGESTION_REPORTS: usize = 4;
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
pub(crate) mod member_slot {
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
    pub const TOKEN_DIGEST: usize = DURABLE + 8;
    /// For each reader slot, the generation whose pin is in force.
    pub const PINNED: usize = 5 * STRIDE;
    /// For each bucket of streams, an entry after which none of their records has been removed. In
    /// a follower's region, the journal agent writes these.
    pub const LAST_REMOVALS: usize = PINNED + READER_SLOTS.next_multiple_of(STRIDE);
    /// Under loom every word is a modelled atomic, and no model reads these.
    pub const REMOVAL_BUCKETS: usize = if cfg!(test) { 1 } else { 128 };
    pub const WORDS: usize = LAST_REMOVALS + REMOVAL_BUCKETS;
    pub const LAST_REMOVAL_WORDS: std::ops::Range<usize> = LAST_REMOVALS..WORDS;

    #[inline]
    pub fn last_removal_word(stream: embarcadero_protocol::StreamId) -> usize {
        LAST_REMOVALS + (stream.index() & (REMOVAL_BUCKETS - 1))
    }
}

/// The control words that a member slot has for each lane.
pub(crate) mod reply {
    use super::STRIDE;

    /// One past the highest header that has a verdict. Written by the GOI writer.
    pub const ANSWERED: usize = 0;
    // Written by the lane's collector.
    /// The quarantine token, or zero unless the lane is quarantined.
    pub const QUARANTINE: usize = STRIDE;
    /// Two words: the number of headers and of payload bytes collected. A repaired lane continues
    /// from these positions, and so does the next sequencer.
    pub const COLLECTED: usize = STRIDE + 1;
    /// The second of the two `COLLECTED` words: the end of the last collected payload.
    pub const COLLECTED_PAYLOAD_END: usize = COLLECTED + 1;
    pub const WORDS: usize = 2 * STRIDE;
}

/// A committee member's status words. Each of the member's threads has cache lines of its own.
pub(crate) mod member {
    use super::{BLOB_WORDS, LINE, READER_SLOTS, STRIDE};

    // The active member reads this line at every commit, so it holds nothing that changes often.
    /// The highest term that the member has tried to start.
    pub const CLAIM: usize = 0;
    /// Not zero once the member has closed the region.
    pub const CLOSING: usize = 1;
    /// The last entry in the member's slot that may have been committed. Written by the GOI writer.
    pub const PROPOSED: usize = STRIDE;
    /// The last entry on the member's disk. Written by the journal agent.
    pub const SYNCED: usize = 2 * STRIDE;
    pub const HEARTBEAT: usize = 3 * STRIDE;
    pub const STATUS: usize = 3 * STRIDE + 1;
    /// The boot id of the host that the member last ran on.
    pub const BOOT_ID: usize = 3 * STRIDE + 2;
    /// The last request to clean that the member has answered, and what it has had to leave.
    pub const CLEANED_THROUGH: usize = 3 * STRIDE + LINE;
    pub const CLEANING_LEFTOVERS: usize = CLEANED_THROUGH + 1;
    pub const JOURNAL_SUMMARY: usize = 4 * STRIDE;
    /// For each reader slot, and then for each lane, the last generation of owner that the member
    /// has found dead. Only the slots and lanes of the member's own host are filled in.
    pub const DEAD_READERS: usize = JOURNAL_SUMMARY + BLOB_WORDS;
    pub const DEAD_OWNERS: usize = DEAD_READERS + READER_SLOTS;
}

/// The sizes of a region's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionGeometry {
    /// The number of producers that can write at once. The last lanes are reserved for servers,
    /// one for each member slot.
    pub lanes: u16,
    /// The number of sequencers that can take turns.
    pub member_slots: u16,
    /// True if the member slots belong to a committee. Otherwise there is one slot.
    pub is_committee: bool,
    /// Headers in each lane: a power of two.
    pub lane_slots: u32,
    /// Payload bytes in each lane: a multiple of eight.
    pub lane_bytes: u64,
    /// Entries in each member slot's GOI: a power of two.
    pub goi_slots: u32,
    /// Notices in each member slot's ring: a power of two.
    pub notice_slots: u32,
}

impl RegionGeometry {
    /// The most lanes that a region can have for clients.
    pub const MAX_LANES: u16 = 1024;
    /// The most members of a committee. With that many, each member's host has two reader slots.
    pub const MAX_MEMBERS: u16 = 8;
    const MAX_LANE_BYTES: u64 = 1 << 40;

    /// Divides `size` bytes among `clients` lanes, and the slots of a committee's `members` or of a
    /// lone server. Each GOI gets at most a 32nd. Headers and their verdicts get at most a 16th of
    /// each lane's share. Payloads get the rest.
    ///
    /// However large the region, the rings that the sequencer walks stay small enough for a
    /// last-level cache, where a store costs half as much as in memory.
    pub fn fit(size: u64, clients: u16, members: Option<u16>) -> Result<Self, RegionError> {
        let member_slots = members.unwrap_or(1);
        assert!(
            (1..=Self::MAX_LANES).contains(&clients)
                && (1..=Self::MAX_MEMBERS).contains(&member_slots)
        );
        let lanes = clients + member_slots;
        let minimum = Self {
            lanes,
            member_slots,
            is_committee: members.is_some(),
            lane_slots: 128,
            lane_bytes: 32 << 10,
            goi_slots: 8192,
            notice_slots: 2048,
        };
        if size < minimum.bytes() {
            return Err(RegionError::TooSmall {
                size,
                lanes: clients,
                least: minimum.bytes(),
            });
        }
        let slots = |bytes: u64, slot_bytes: u64, min: u32, max: u32| {
            1 << (bytes / slot_bytes).clamp(min.into(), max.into()).ilog2()
        };
        let spare = size - minimum.bytes();
        let lanes = u64::from(lanes);
        let member_slots = u64::from(member_slots);
        let mut fitted = Self {
            goi_slots: slots(spare / 32, 64, minimum.goi_slots, 1 << 16),
            lane_slots: slots(
                spare / lanes / 16,
                64 + 24 * member_slots,
                minimum.lane_slots,
                1 << 13,
            ),
            ..minimum
        };
        let share = (size - fitted.bytes()) / lanes / PAGE * PAGE;
        fitted.lane_bytes = (fitted.lane_bytes + share).min(Self::MAX_LANE_BYTES);
        Ok(fitted)
    }

    /// The number of lanes that clients can claim.
    pub fn client_lanes(&self) -> u16 {
        self.lanes.saturating_sub(self.member_slots)
    }

    /// The index of the member on whose host a lane's owners run.
    pub fn host_of(&self, lane: LaneId) -> usize {
        lane.0
            .checked_sub(self.client_lanes())
            .unwrap_or(lane.0 % self.member_slots)
            .into()
    }

    /// The index of the member on whose host a reader slot's owners run.
    pub(crate) fn host_of_reader(&self, slot: usize) -> usize {
        slot % usize::from(self.member_slots)
    }

    /// The bytes that the region needs.
    pub fn bytes(&self) -> u64 {
        RegionLayout::of(self).words as u64 * 8
    }

    /// The largest payload: a quarter of a lane. So a lane that has no room is over half full.
    pub fn max_payload(&self) -> u32 {
        (self.lane_bytes / 4).min(1 << 30) as u32
    }

    pub(crate) fn is_valid(&self) -> bool {
        (1..=Self::MAX_LANES).contains(&self.client_lanes())
            && (1..=Self::MAX_MEMBERS).contains(&self.member_slots)
            && (8..=Self::MAX_LANE_BYTES).contains(&self.lane_bytes)
            && self.lane_bytes.is_multiple_of(8)
            && [self.lane_slots, self.goi_slots, self.notice_slots]
                .iter()
                .all(|slots| slots.is_power_of_two() && *slots <= 1 << 26)
    }
}

/// The position of `count` areas of equal size that lie end to end.
#[derive(Clone, Copy)]
pub(crate) struct RepeatedAreaLayout {
    at: usize,
    words: usize,
    stride: usize,
    pub count: usize,
}

impl RepeatedAreaLayout {
    pub fn get(self, memory: &SharedWords, index: usize) -> SharedWords {
        assert!(index < self.count);
        memory.window(self.at + index * self.stride, self.words)
    }
}

/// The position of each kind of area in a region of some geometry.
#[derive(Clone)]
pub(crate) struct RegionLayout {
    pub data_dir: RepeatedAreaLayout,
    pub doorbells: RepeatedAreaLayout,
    pub blobs: RepeatedAreaLayout,
    pub members: RepeatedAreaLayout,
    pub lane_controls: RepeatedAreaLayout,
    pub readers: RepeatedAreaLayout,
    pub slot_controls: RepeatedAreaLayout,
    pub reply_controls: RepeatedAreaLayout,
    pub counters: RepeatedAreaLayout,
    pub notices: RepeatedAreaLayout,
    pub verdicts: RepeatedAreaLayout,
    pub extras: RepeatedAreaLayout,
    pub headers: RepeatedAreaLayout,
    pub gois: RepeatedAreaLayout,
    pub payloads: RepeatedAreaLayout,
    pub words: usize,
}

impl RegionLayout {
    pub fn of(geometry: &RegionGeometry) -> Self {
        let lanes = usize::from(geometry.lanes);
        let member_slots = usize::from(geometry.member_slots);
        let slots = geometry.lane_slots as usize;
        let mut end = SUPERBLOCK_WORDS;
        let mut array = |count: usize, words: usize| {
            let array = RepeatedAreaLayout {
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
            members: array(member_slots * committee, member::DEAD_OWNERS + lanes),
            lane_controls: array(lanes, lane::WORDS),
            readers: array(1, READER_SLOTS * STRIDE),
            slot_controls: array(member_slots, member_slot::WORDS),
            reply_controls: array(member_slots * lanes, reply::WORDS),
            counters: array(member_slots, counter_blocks * COUNTERS_PER_BLOCK),
            notices: array(member_slots, geometry.notice_slots as usize * LINE),
            verdicts: array(member_slots * lanes, slots * 2),
            extras: array(member_slots * lanes, slots),
            headers: array(lanes, slots * LINE),
            gois: array(member_slots, geometry.goi_slots as usize * LINE),
            payloads: array(lanes, geometry.lane_bytes as usize / 8),
            words: end,
        }
    }

    /// The first word of the payloads. Every other area lies below it.
    pub fn payloads_at(&self) -> usize {
        self.payloads.at
    }
}
