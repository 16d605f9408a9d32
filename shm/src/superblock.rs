//! The first words of a region: the magic, the layout version, the log's identity and the geometry.

use std::path::Path;

use embarcadero_protocol::RegionIdentity;

use crate::error::RegionError;
use crate::layout::RegionGeometry;
use crate::memory::{Coherence, SharedWords};

/// The version of the region's layout, and of the formats that other crates store in a region. A
/// program opens only regions of its own version. The magic and the version must stay the first two
/// words, so that every release can tell another release's region from a damaged one.
const LAYOUT_VERSION: u64 = 4;

const MAGIC: u64 = u64::from_le_bytes(*b"EMBARCAD");
/// Replaces the magic on a device whose region has been removed.
const RETIRED: u64 = u64::from_le_bytes(*b"EMBARCAx");
/// The number of words after the magic.
const FIELDS: usize = 13;

/// The decoded header at the start of a region.
#[derive(Clone, Copy)]
pub(crate) struct Superblock {
    pub identity: RegionIdentity,
    pub geometry: RegionGeometry,
    pub coherence: Coherence,
}

impl Superblock {
    /// Writes the superblock. The magic goes last, so a region that has its magic is complete.
    pub fn write(&self, memory: &SharedWords) {
        let Self {
            identity,
            geometry,
            coherence,
        } = *self;
        let fields: [u64; FIELDS] = [
            LAYOUT_VERSION,
            identity.log as u64,
            (identity.log >> 64) as u64,
            identity.incarnation,
            (coherence == Coherence::Flush).into(),
            geometry.is_committee.into(),
            geometry.lanes.into(),
            geometry.member_slots.into(),
            geometry.lane_slots.into(),
            geometry.lane_bytes,
            geometry.goi_slots.into(),
            geometry.notice_slots.into(),
            geometry.bytes(),
        ];
        memory.store(1, fields);
        memory.write_back(1, FIELDS);
        memory.publish(0, MAGIC);
    }

    pub fn read(memory: &SharedWords, path: &Path) -> Result<Self, RegionError> {
        let unusable = |why| RegionError::NotARegion {
            path: path.to_owned(),
            why,
        };
        if memory.words() <= FIELDS || memory.observe(0) != MAGIC {
            return Err(unusable("it has no superblock"));
        }
        memory.invalidate(1, FIELDS);
        let [version, _, _, _, flush, is_committee, sizes @ .., bytes] = memory.load::<FIELDS>(1);
        if version != LAYOUT_VERSION {
            return Err(RegionError::LayoutVersion {
                path: path.to_owned(),
                found: version,
                expected: LAYOUT_VERSION,
            });
        }
        let [
            lanes,
            member_slots,
            lane_slots,
            lane_bytes,
            goi_slots,
            notice_slots,
        ] = sizes;
        let geometry = RegionGeometry {
            lanes: lanes as u16,
            member_slots: member_slots as u16,
            is_committee: is_committee == 1,
            lane_slots: lane_slots as u32,
            lane_bytes,
            goi_slots: goi_slots as u32,
            notice_slots: notice_slots as u32,
        };
        if !geometry.is_valid() || geometry.bytes() != bytes || flush > 1 || is_committee > 1 {
            return Err(unusable("its superblock is damaged"));
        }
        if bytes > memory.words() as u64 * 8 {
            return Err(unusable("it is shorter than its superblock says"));
        }
        let coherence = if flush == 1 {
            Coherence::Flush
        } else {
            Coherence::Coherent
        };
        Ok(Self {
            identity: Self::identity(memory),
            geometry,
            coherence,
        })
    }

    pub fn identity(memory: &SharedWords) -> RegionIdentity {
        let [low, high, incarnation] = [2, 3, 4].map(|at| memory.observe(at));
        RegionIdentity {
            log: u128::from(high) << 64 | u128::from(low),
            incarnation,
        }
    }

    /// Marks a device as free for any log.
    pub fn retire(memory: &SharedWords) {
        memory.publish(0, RETIRED);
    }

    /// True if a device may be formatted, because it is retired or holds only zeros.
    pub fn is_vacant(memory: &SharedWords) -> bool {
        memory.observe(0) == RETIRED || (0..memory.words()).all(|at| memory.load(at) == [0])
    }
}
