//! The sizes that are "auto", derived from the memory and the address space that the process has.
//!
//! Each of the two limits is divided in the same way. A fixed overhead comes off first. The region
//! takes its configured size from the remainder, up to three quarters. Of the rest, an eighth is
//! for a broker's large frames, and five eighths are for the four tables (keys, sessions, streams
//! and members), which shrink by one factor. The brokers' connections get whatever is left.

use std::fmt;
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::RegionPlacementOptions;

use super::process_limits::free_cgroup_memory;
use super::{ProcessLimits, ResolvedSettings};

const MIB: u64 = 1 << 20;

/// The memory for the journal's buffers, the threads' stacks and the tables of a fixed size.
const MEMORY_OVERHEAD: u64 = 48 * MIB;
/// The address space for the same things, whose untouched parts count too.
const ADDRESS_SPACE_OVERHEAD: u64 = 192 * MIB;
/// From this much address space on, the "auto" sizes fit.
const MIN_ADDRESS_SPACE: u64 = 224 * MIB;
/// A server can map two regions at once: its last and its next, or its own and its broker's view.
const REGION_MAPPINGS: u64 = 2;

const LARGE_FRAMES: u64 = 256 * MIB;
/// The memory for one connection: a stalled reader's frames, its socket's unsent bytes, and the
/// state of `SUBSCRIPTIONS_PER_CONNECTION` subscriptions, which take about 7 KiB each.
const CONNECTION_BYTES: u64 = 768 << 10;
const SUBSCRIPTIONS_PER_CONNECTION: u32 = 50;
/// The cursors shrink by the same factor as the tables, within this range.
const CURSORS: RangeInclusive<u64> = 1 << 16..=1 << 21;
const MAX_CONNECTIONS: u64 = 10_000;
/// A process serves this many connections however small its share of memory is. The overhead has
/// room for them.
const MIN_CONNECTIONS: u64 = 32;
/// The address space for one batch in a shard's hold buffer.
const HELD_BATCH_BYTES: u64 = 200;

/// What one of the sequencer's tables costs.
struct TableMemoryCost {
    /// The table's capacity where memory is plentiful.
    max_entries: u32,
    /// The bytes that one entry takes at the peak, when a snapshot has its own copies of the table.
    peak_bytes: u64,
    /// The address space that is reserved for one entry, in use or not.
    reserved_bytes: u64,
}

const KEYS: TableMemoryCost = TableMemoryCost {
    max_entries: 1 << 24,
    peak_bytes: 96,
    reserved_bytes: 92,
};
/// With a journal, the table has only the keys since the last snapshot.
const MAX_KEYS_BESIDE_FILES: u32 = 1 << 22;
/// Each snapshot reserves a second table of sessions.
const SESSIONS: TableMemoryCost = TableMemoryCost {
    max_entries: 1 << 20,
    peak_bytes: 1024,
    reserved_bytes: 2 * 230,
};
const STREAMS: TableMemoryCost = TableMemoryCost {
    max_entries: 1 << 20,
    peak_bytes: 512,
    reserved_bytes: 344,
};
const MEMBERS: TableMemoryCost = TableMemoryCost {
    max_entries: 1 << 22,
    peak_bytes: 256,
    reserved_bytes: 96,
};

/// The capacities in force, with each "auto" resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResolvedCapacities {
    pub keys: u32,
    pub sessions: u32,
    pub streams: u32,
    pub members: u32,
    pub large_frames: u64,
    pub connections: u32,
    pub subscriptions: u32,
    pub cursors: u32,
}

impl fmt::Display for ResolvedCapacities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            keys,
            sessions,
            streams,
            members,
            large_frames,
            connections,
            subscriptions,
            cursors,
        } = *self;
        write!(
            f,
            "keys.max={keys}, sessions.max={sessions}, streams.max={streams}, \
             streams.max_members={members}, broker.large_frames={}, \
             broker.max_connections={connections}, broker.max_subscriptions={subscriptions}, \
             cursors.max={cursors}",
            ByteSize(large_frames)
        )
    }
}

impl ResolvedSettings {
    /// The largest region that "auto" gives, as far as the address space decides that.
    fn auto_region_size(&self) -> u64 {
        let limit = self.process.address_space.unwrap_or(u64::MAX);
        let share = limit.saturating_sub(ADDRESS_SPACE_OVERHEAD) / 4 * 3 / REGION_MAPPINGS;
        (share / MIB * MIB).min(RegionPlacementOptions::DEFAULT_SIZE)
    }

    /// The size that a new region will have, as far as the settings and the limits tell.
    fn planned_region_size(&self) -> u64 {
        self.region_size
            .map_or_else(|| self.auto_region_size(), |size| size.0)
    }

    /// Where a new region may be created, and how large.
    pub fn placement(&self) -> RegionPlacementOptions {
        let free_memory = free_cgroup_memory().unwrap_or(u64::MAX);
        RegionPlacementOptions {
            path: self.region_path.clone(),
            size: self.region_size.map(|size| size.0),
            auto_size: self.auto_region_size(),
            free_memory: free_memory.saturating_sub(MEMORY_OVERHEAD),
            mode: self.file_mode.0,
            overwrite_device: self.overwrite_device,
        }
    }

    /// The memory that this process and its children can still take.
    pub fn free_memory(&self) -> u64 {
        self.process
            .memory
            .into_iter()
            .chain(free_cgroup_memory())
            .min()
            .unwrap_or(u64::MAX)
    }

    /// The bytes that the tighter limit leaves beside the overhead and the region.
    fn bytes_beside_region(&self) -> u64 {
        let rest = |limit: Option<u64>, overhead: u64, region: u64| {
            let room = limit.unwrap_or(u64::MAX).saturating_sub(overhead);
            room - region.min(room / 4 * 3)
        };
        let mapped = self.planned_region_size().saturating_mul(REGION_MAPPINGS);
        let memory = rest(
            self.process.memory,
            MEMORY_OVERHEAD,
            self.planned_region_size(),
        );
        memory.min(rest(
            self.process.address_space,
            ADDRESS_SPACE_OVERHEAD,
            mapped,
        ))
    }

    /// The capacities in a process with one broker. An explicit setting is never changed.
    pub fn sizes(&self) -> ResolvedCapacities {
        self.sizes_with_brokers(1)
    }

    /// The capacities in a process with this many brokers, which share the memory for connections.
    pub fn sizes_with_brokers(&self, brokers: usize) -> ResolvedCapacities {
        const STEPS: u64 = 1024;
        let rest = self.bytes_beside_region();
        let tables = [KEYS, SESSIONS, STREAMS, MEMBERS];
        let wanted: u64 = tables
            .iter()
            .map(|table| u64::from(table.max_entries) * table.peak_bytes)
            .sum();
        let steps = (rest / 8 * 5 / (wanted / STEPS)).clamp(1, STEPS);
        let auto = |table: TableMemoryCost| (u64::from(table.max_entries) * steps / STEPS) as u32;
        // A broker holds this much in each of two directions.
        let large_frames = (rest / 16).clamp(MIB, LARGE_FRAMES);
        let spare = rest.saturating_sub(wanted / STEPS * steps + 2 * large_frames);
        let connections = (spare / CONNECTION_BYTES).max(MIN_CONNECTIONS) / brokers.max(1) as u64;
        let connections = connections.clamp(1, MAX_CONNECTIONS) as u32;
        let subscriptions = connections * SUBSCRIPTIONS_PER_CONNECTION;
        let cursors = (CURSORS.end() * steps / STEPS).max(*CURSORS.start()) as u32;
        let mut keys = auto(KEYS);
        if self.journal_enabled {
            keys = keys.min(MAX_KEYS_BESIDE_FILES);
        }
        ResolvedCapacities {
            subscriptions: self
                .max_subscriptions
                .map_or(subscriptions, |count| count.0),
            cursors: self.max_cursors.map_or(cursors, |count| count.0),
            keys: self.max_keys.map_or(keys, |count| count.0),
            sessions: self.max_sessions.map_or(auto(SESSIONS), |count| count.0),
            streams: self.max_streams.map_or(auto(STREAMS), |count| count.0),
            members: self.max_members.map_or(auto(MEMBERS), |count| count.0),
            large_frames: self.large_frames.map_or(large_frames, |size| size.0),
            connections: self.max_connections.map_or(connections, |count| count.0),
        }
    }

    /// Whether a limit of the process has made any size smaller than it would otherwise be.
    pub fn has_reduced_sizes(&self) -> bool {
        let unlimited = Self {
            process: ProcessLimits::default(),
            ..self.clone()
        };
        self.sizes() != unlimited.sizes()
    }

    /// Refuses sizes that do not fit the address space beside a region of `region` bytes. A failed
    /// allocation would abort the process, perhaps not until its first snapshot.
    pub(super) fn require_address_space(&self, region: u64) -> Result<()> {
        let Some(limit) = self.process.address_space else {
            return Ok(());
        };
        let sizes = self.sizes();
        let tables = u64::from(sizes.keys) * KEYS.reserved_bytes
            + u64::from(sizes.sessions) * SESSIONS.reserved_bytes
            + u64::from(sizes.streams) * STREAMS.reserved_bytes
            + u64::from(sizes.members) * MEMBERS.reserved_bytes;
        // The overhead includes one shard's hold buffer of the default size.
        let shards = self.shards.map_or(1, |count| u64::from(count.0));
        let held = (u64::from(self.held_per_shard.0) * shards).saturating_sub(100_000);
        let needed =
            (ADDRESS_SPACE_OVERHEAD + tables + held * HELD_BATCH_BYTES).saturating_add(region);
        if needed <= limit {
            return Ok(());
        }
        if self.auto_region_size() == 0 {
            let why = format!(
                "the server needs {} of address space with the smallest automatic sizes, and \
                 has {}",
                ByteSize(MIN_ADDRESS_SPACE),
                ByteSize(limit)
            );
            let missing = (MIN_ADDRESS_SPACE - limit).div_ceil(1 << 10);
            return Err(Error::system("start")(why).with_help(format!(
                "raise `ulimit -v` and `ulimit -d` by at least {missing} KiB"
            )));
        }
        let why = format!(
            "the server needs {} of address space, with {} for its region and {} for its \
             tables, and has {}",
            ByteSize(needed),
            ByteSize(region),
            ByteSize(tables),
            ByteSize(limit)
        );
        Err(Error::system("start")(why).with_help(
            "raise `ulimit -v` and `ulimit -d`, or lower region.size, keys.max, sessions.max, \
             streams.max, streams.max_members or hold.per_shard",
        ))
    }

    /// Checks the address space at start-up, before the region or any table has been allocated.
    pub fn require_address_space_for_new_region(&self) -> Result<()> {
        self.require_address_space(self.planned_region_size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn with_limits(
        settings: &Settings,
        memory: Option<u64>,
        address_space: Option<u64>,
    ) -> ResolvedSettings {
        ResolvedSettings {
            process: ProcessLimits {
                memory,
                address_space,
                cpu_quota: None,
            },
            ..settings.resolve()
        }
    }

    #[test]
    fn fourteen_gibibytes_give_the_full_sizes() {
        let resolved = with_limits(&Settings::default(), Some(14 << 30), Some(14 << 30));
        let keys = MAX_KEYS_BESIDE_FILES;
        let sessions = 1 << 20;
        let streams = 1 << 20;
        let members = 1 << 22;
        assert_eq!(
            resolved.sizes(),
            ResolvedCapacities {
                keys,
                sessions,
                streams,
                members,
                large_frames: 256 * MIB,
                connections: 10_000,
                subscriptions: 500_000,
                cursors: 1 << 21,
            }
        );
        assert!(!resolved.has_reduced_sizes());
    }

    #[test]
    fn connections_follow_the_memory_and_are_shared_among_brokers() {
        let connections = |settings: &Settings, mebibytes: u64, brokers| {
            with_limits(settings, Some(mebibytes * MIB), None)
                .sizes_with_brokers(brokers)
                .connections
        };
        let auto = Settings::default();
        let documented = [
            (256, 32),
            (1024, 136),
            (2048, 477),
            (4096, 1160),
            (8192, 3946),
        ];
        for (mebibytes, expected) in documented {
            assert_eq!(connections(&auto, mebibytes, 1), expected);
        }
        assert_eq!(connections(&auto, 1024, 2), 68);
        assert_eq!(connections(&auto, 65_536, 2), 10_000);
        let given = auto.with("broker.max_connections", "500").unwrap();
        assert_eq!(connections(&given, 256, 2), 500);
    }

    #[test]
    fn automatic_sizes_fit_every_address_space_that_has_room_for_the_overhead() {
        for limit in (MIN_ADDRESS_SPACE..8 << 30).step_by(MIB as usize) {
            let resolved = with_limits(&Settings::default(), None, Some(limit));
            resolved
                .require_address_space(REGION_MAPPINGS * resolved.planned_region_size())
                .unwrap();
        }
    }

    #[test]
    fn size_that_is_given_is_kept_or_refused() {
        let settings = Settings::default().with("keys.max", "16777216").unwrap();
        let in_small_cgroup = with_limits(&settings, Some(256 * MIB), None).sizes();
        assert_eq!(
            (in_small_cgroup.keys, in_small_cgroup.sessions),
            (1 << 24, 8 << 10)
        );
        let refusal =
            with_limits(&settings, None, Some(1 << 30)).require_address_space_for_new_region();
        assert!(refusal.unwrap_err().help().unwrap().contains("keys.max"));
    }
}
