//! How many of each part a region has, and how a given size is divided among them.

use embarcadero_protocol::LaneId;

use crate::RegionError;
use crate::layout::{PAGE, RegionLayout};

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
        let seats = members.unwrap_or(1);
        assert!(
            (1..=Self::MAX_LANES).contains(&clients) && (1..=Self::MAX_MEMBERS).contains(&seats)
        );
        let lanes = clients + seats;
        let least = Self {
            lanes,
            member_slots: seats,
            is_committee: members.is_some(),
            lane_slots: 128,
            lane_bytes: 32 << 10,
            goi_slots: 8192,
            notice_slots: 2048,
        };
        if size < least.bytes() {
            return Err(RegionError::TooSmall {
                size,
                lanes: clients,
                least: least.bytes(),
            });
        }
        let slots = |bytes: u64, each: u64, least: u32, most: u32| {
            1 << (bytes / each).clamp(least.into(), most.into()).ilog2()
        };
        let spare = size - least.bytes();
        let lanes = u64::from(lanes);
        let seats = u64::from(seats);
        let mut fitted = Self {
            goi_slots: slots(spare / 32, 64, least.goi_slots, 1 << 16),
            lane_slots: slots(
                spare / lanes / 16,
                64 + 24 * seats,
                least.lane_slots,
                1 << 13,
            ),
            ..least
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
