//! Creates, opens and removes a region, and claims its lanes, reader slots and member slots.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use embarcadero_protocol::{LaneId, RegionIdentity, ServerPolicyForClients};
use memmap2::{Advice, MmapRaw};

use crate::areas::RegionAreas;
use crate::backing::{self, RegionBackingKind, RegionLocationCandidate};
use crate::committee::CommitteeSharedState;
use crate::dead_owners::{DeadOwnerScan, is_reader_alive};
use crate::doorbell::Doorbell;
use crate::error::RegionError;
use crate::handles::{
    BackgroundRegionHandles, LoneServerRegionHandles, MemberSlotLockGuard, SequencerRegionHandles,
};
use crate::lane::{LanePayloadView, LaneWriter};
use crate::layout::{READER_SLOTS, RegionGeometry, RegionLayout, member_slot, reader};
use crate::lock::{RegionLock, RegionLockTarget};
use crate::mapping::RegionMapping;
use crate::member_slot::{MemberSlotView, MemberSlotWriter};
use crate::memory::{Coherence, SharedWords};
use crate::pin::{RELAXED, ReaderPin, ReaderPinTable};
use crate::superblock::Superblock;

/// A shared-memory region, mapped into this process. Clones share the mapping.
#[derive(Clone)]
pub struct Region(Arc<RegionMapping>);

/// A handle to a [`Region`] that does not keep the mapping alive.
#[derive(Clone, Default)]
pub struct WeakRegion(Weak<RegionMapping>);

impl WeakRegion {
    /// The region, if another handle in this process still has it mapped.
    pub fn upgrade(&self) -> Option<Region> {
        self.0.upgrade().map(Region)
    }
}

impl Region {
    /// Reserves the memory at a location, and formats a new region there.
    pub fn create(
        location: &RegionLocationCandidate,
        geometry: RegionGeometry,
        coherence: Coherence,
        identity: RegionIdentity,
    ) -> Result<Self, RegionError> {
        assert!(geometry.is_valid() && geometry.bytes() <= location.size());
        if !coherence.is_available() {
            return Err(RegionError::NoFlush);
        }
        let mapped = location.reserve()?;
        let path = location.path();
        let memory = SharedWords::mapped(mapped.map.clone(), coherence);
        let payloads_at = RegionLayout::of(&geometry).payloads_at();
        if mapped.backing == RegionBackingKind::Device {
            lock_device(&mapped.file, path)?;
            if !location.may_overwrite() && !Superblock::is_vacant(&memory) {
                return Err(RegionError::ForeignBytes {
                    path: path.to_owned(),
                });
            }
            // The retired mark stays during the wipe, so that a crash leaves the device usable.
            Superblock::retire(&memory);
            for at in 1..payloads_at {
                memory.store(at, [0]);
            }
            memory.write_back(0, payloads_at);
        }
        prefault(&mapped.map, payloads_at * 8);
        Superblock {
            identity,
            geometry,
            coherence,
        }
        .write(&memory);
        Ok(Self(Arc::new(RegionMapping::new(path, mapped)?)))
    }

    /// Maps an existing region.
    pub fn open(path: &Path) -> Result<Self, RegionError> {
        let mapped = backing::open(path)?;
        Ok(Self(Arc::new(RegionMapping::new(path, mapped)?)))
    }

    /// Declares that this process runs on the host of `member`, and so uses that member's share of
    /// the lanes and that member's journal.
    pub fn for_member(self, member: usize) -> Self {
        assert!(self.geometry().is_committee && member < self.geometry().member_slots.into());
        assert_eq!(*self.0.member.get_or_init(|| member), member);
        self
    }

    /// The member that was given to [`for_member`](Self::for_member).
    pub fn member(&self) -> Option<usize> {
        self.0.member()
    }

    /// True if other hosts may have the region mapped. Locks and wake-ups do not cross hosts.
    pub fn spans_hosts(&self) -> bool {
        self.0.areas.spans_hosts()
    }

    pub(crate) fn mapping(&self) -> &Arc<RegionMapping> {
        &self.0
    }

    pub(crate) fn areas(&self) -> &RegionAreas {
        &self.0.areas
    }

    /// Records which log a committee's region holds. Only the member that created the region may
    /// call this, and only once.
    pub fn set_identity(&self, identity: RegionIdentity) {
        Superblock {
            identity,
            ..self.0.superblock
        }
        .write(&self.0.memory);
    }

    /// Gives a new region of a lone server another identity.
    ///
    /// # Panics
    /// If this is not the only handle on the region's mapping.
    pub fn with_identity(mut self, identity: RegionIdentity) -> Self {
        self.set_identity(identity);
        let mapping = Arc::get_mut(&mut self.0).expect("nothing uses the region yet");
        mapping.superblock.identity = identity;
        self
    }

    /// True if the region's path still leads to the region.
    pub fn is_in_place(&self) -> bool {
        match self.backing() {
            RegionBackingKind::Device => Superblock::read(&self.0.memory, self.path()).is_ok(),
            _ => self
                .0
                .file()
                .metadata()
                .is_ok_and(|metadata| metadata.nlink() > 0),
        }
    }

    /// Faults in everything but the payloads, so that a sequencer's first lap has no page faults.
    pub(crate) fn prefault(&self) {
        prefault(
            &self.0.mapped.map,
            RegionLayout::of(self.geometry()).payloads_at() * 8,
        );
    }

    /// Unlinks the file, or retires the device. Existing mappings stay readable.
    pub fn remove(&self) -> Result<(), RegionError> {
        if self.backing() == RegionBackingKind::Device {
            Superblock::retire(&self.0.memory);
            return Ok(());
        }
        // A committee's next region has the same path, and must not be unlinked.
        if self.is_in_place() {
            backing::unlink(self.path())
        } else {
            Ok(())
        }
    }

    /// Removes the region of `identity` that a crash left at `path`, even if its creation was not
    /// finished. Anything else at the path is left alone.
    pub fn remove_leftover(path: &Path, identity: RegionIdentity) -> Result<(), RegionError> {
        if fs::symlink_metadata(path).is_err() {
            return Ok(());
        }
        match Self::open(path) {
            Ok(region) if region.identity() != identity => Ok(()),
            Ok(region) if region.is_served() => Err(RegionError::InUse {
                path: path.to_owned(),
            }),
            Ok(region) => region.remove(),
            Err(RegionError::NotARegion { .. }) if backing::is_unfinished(path) => {
                backing::unlink(path)
            }
            Err(RegionError::NotARegion { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A handle that does not keep the mapping.
    pub fn downgrade(&self) -> WeakRegion {
        WeakRegion(Arc::downgrade(&self.0))
    }

    /// True if the region is mapped elsewhere on this host, which keeps its memory allocated.
    pub fn is_mapped_elsewhere(&self) -> bool {
        self.0.is_held(RegionLockTarget::Mapping)
    }

    /// True for a device, or for a file of this process's user. Other users can also create files
    /// in `/dev/shm`.
    pub fn is_owned_by_this_user(&self) -> bool {
        self.backing() == RegionBackingKind::Device || backing::is_owned_by_this_user(self.0.file())
    }

    /// The region's file or device.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The data directory that the region's last server [recorded](Self::set_data_dir). It is for
    /// diagnostics only.
    pub fn data_dir(&self) -> PathBuf {
        let data_dir = self.0.areas.data_dir();
        let bytes = (0..data_dir.words()).flat_map(|at| data_dir.observe(at).to_le_bytes());
        OsString::from_vec(bytes.take_while(|&byte| byte != 0).collect()).into()
    }

    /// Records the server's data directory. Only the region's server may call this.
    pub fn set_data_dir(&self, dir: &Path) {
        let data_dir = self.0.areas.data_dir();
        let mut bytes = dir.as_os_str().as_bytes().to_vec();
        bytes.resize(data_dir.words() * 8, 0);
        for (at, word) in bytes.as_chunks().0.iter().enumerate() {
            data_dir.store(at, [u64::from_le_bytes(*word)]);
        }
        data_dir.write_back(0, data_dir.words());
    }

    /// Keeps the region out of swap while this mapping lasts. Huge pages and devices are never
    /// swapped.
    pub fn lock_memory(&self) -> std::io::Result<()> {
        match self.backing() {
            RegionBackingKind::Tmpfs | RegionBackingKind::File => self.0.mapped.map.lock(),
            RegionBackingKind::HugePages | RegionBackingKind::Device => Ok(()),
        }
    }

    /// The kind of memory behind the region.
    pub fn backing(&self) -> RegionBackingKind {
        self.0.mapped.backing
    }

    /// The bytes that are mapped.
    pub fn size(&self) -> u64 {
        self.0.mapped.map.len() as u64
    }

    /// Which log the region holds. A committee's region has its identity only after
    /// [`set_identity`](Self::set_identity), and loses it if another host formats the device.
    pub fn identity(&self) -> RegionIdentity {
        if self.geometry().is_committee {
            Superblock::identity(&self.0.memory)
        } else {
            self.0.superblock.identity
        }
    }

    /// The sizes of the region's parts.
    pub fn geometry(&self) -> &RegionGeometry {
        &self.0.areas.geometry
    }

    /// How the region's users make their stores visible to each other.
    pub fn coherence(&self) -> Coherence {
        self.0.superblock.coherence
    }

    /// The settings that the active sequencer asks its clients to follow.
    pub fn policy(&self) -> ServerPolicyForClients {
        ServerPolicyForClients::decode(self.active_slot().policy())
    }

    /// The committee's shared state, or `None` in a lone server's region.
    pub fn committee(&self) -> Option<CommitteeSharedState> {
        CommitteeSharedState::of(&self.0)
    }

    /// Rung when there is work for the sequencer.
    pub fn work_doorbell(&self) -> Doorbell {
        self.0.areas.work_doorbell()
    }

    /// Rung when the sequencer has published something.
    pub fn progress_doorbell(&self) -> Doorbell {
        self.0.areas.progress_doorbell()
    }

    /// The id of every lane.
    pub fn lane_ids(&self) -> impl ExactSizeIterator<Item = LaneId> + use<> {
        (0..self.geometry().lanes).map(LaneId)
    }

    /// A lane, for reading.
    pub fn lane(&self, lane: LaneId) -> LanePayloadView {
        LanePayloadView(self.0.areas.lane(lane))
    }

    /// The member slot with the highest started term.
    pub fn active_slot(&self) -> MemberSlotView {
        MemberSlotView::active(&self.0.areas, self.member())
    }

    /// One member slot, whatever its term.
    pub fn member_slot(&self, index: usize) -> MemberSlotView {
        MemberSlotView::new(&self.0.areas, index, self.member())
    }

    /// True if a process on this host holds any member slot. The process may be paused.
    pub fn is_served(&self) -> bool {
        (0..self.geometry().member_slots.into()).any(|index| self.is_member_slot_held(index))
    }

    /// True if a server on this host holds this member slot.
    pub fn is_member_slot_held(&self, index: usize) -> bool {
        self.0.is_held(RegionLockTarget::MemberSlot(index))
    }

    /// True if a process owns the lane. For a lane of another host, this is what that host's member
    /// last reported.
    pub fn is_lane_owned(&self, lane: LaneId) -> bool {
        self.0.is_lane_owned(lane)
    }

    /// The lanes that clients on this host can claim.
    pub fn local_lanes(&self) -> Vec<LaneId> {
        let lanes = (0..self.geometry().client_lanes()).map(LaneId);
        lanes
            .filter(|&lane| self.0.is_on_this_host(self.geometry().host_of(lane)))
            .collect()
    }

    /// The reader slots that clients on this host can claim.
    pub fn local_reader_slots(&self) -> impl Iterator<Item = usize> {
        (0..READER_SLOTS)
            .filter(|&slot| self.0.is_on_this_host(self.geometry().host_of_reader(slot)))
    }

    /// The position and process id of each live reliable reader, slowest first. The id is as seen
    /// in the reader's own PID namespace.
    pub fn reliable_readers(&self) -> Vec<(u64, u32)> {
        let pins = ReaderPinTable::new(&self.0.areas);
        let mut readers = Vec::new();
        for slot in 0..READER_SLOTS {
            if is_reader_alive(&self.0, slot)
                && let Some((_, position)) = pins.get(slot)
            {
                let process = self.0.areas.reader(slot).observe(reader::PROCESS);
                readers.push((position & !RELAXED, process as u32));
            }
        }
        readers.sort_unstable();
        readers
    }

    /// Claims a free lane, if there is one.
    ///
    /// The lane with the fewest headers so far is preferred. Short-lived publishers then spread
    /// over the whole region, which keeps as many payloads as possible for late readers.
    pub fn claim_lane(&self) -> Result<Option<LaneWriter>, RegionError> {
        let mut lanes = self.local_lanes();
        lanes.sort_by_cached_key(|&lane| self.lane(lane).head());
        for lane in lanes {
            if let Some(writer) = self.try_claim(lane)? {
                return Ok(Some(writer));
            }
        }
        Ok(None)
    }

    /// Claims the lane that is reserved for the server on this host.
    pub fn claim_server_lane(&self) -> Result<Option<LaneWriter>, RegionError> {
        self.try_claim(LaneId(
            self.geometry().client_lanes() + self.member().unwrap_or(0) as u16,
        ))
    }

    fn try_claim(&self, lane: LaneId) -> Result<Option<LaneWriter>, RegionError> {
        let lock = self.0.try_lock(RegionLockTarget::Lane(lane))?;
        // The active slot is read after locking, so the last owner cannot have used a later one.
        let active = self.active_slot().index();
        Ok(lock.and_then(|lock| LaneWriter::inherit(&self.0.areas, active, lane, Some(lock))))
    }

    /// Claims a free reader slot, if there is one.
    pub fn claim_pin(&self) -> Result<Option<ReaderPin>, RegionError> {
        for slot in self.local_reader_slots() {
            if let Some(lock) = self.0.try_lock(RegionLockTarget::Reader(slot))? {
                let active = self.active_slot().index();
                let areas = &self.0.areas;
                areas
                    .reader(slot)
                    .publish(reader::PROCESS, std::process::id().into());
                let mut pin = ReaderPin::new(areas, active, slot, Some(lock));
                if self.coherence() == Coherence::Coherent
                    && self.backing() != RegionBackingKind::Device
                    && !self.geometry().is_committee
                {
                    pin.allow_holding(self.lane_ids().map(|id| self.lane(id)).collect());
                }
                return Ok(Some(pin));
            }
        }
        Ok(None)
    }

    /// Claims a lone server's member slot. `journal` is the last entry on disk, if there is a
    /// journal. A new slot begins after that entry, and a used slot continues from its last commit.
    pub fn claim_lone_slot(
        &self,
        journal: Option<u64>,
    ) -> Result<LoneServerRegionHandles, RegionError> {
        assert!(!self.geometry().is_committee);
        let view = self.member_slot(0);
        let pins = ReaderPinTable::new(&self.0.areas);
        let lock = self.lock_member_slot(0)?;
        if let Some(durable) = journal {
            if view.term() == 0 {
                view.control.publish(member_slot::COMMITTED, durable);
                view.control.publish(member_slot::RELEASED, durable);
                view.control.publish(member_slot::GOI_RECLAIMED, durable);
            }
            view.control.publish(member_slot::DURABLE, durable);
        }
        let head = view.committed();
        let dead_owner_scan = DeadOwnerScan::new(self.0.clone(), pins.clone(), None);
        let writer = MemberSlotWriter::new(
            &view,
            head,
            journal.is_some(),
            pins,
            None,
            Some(lock.clone()),
        );
        Ok(LoneServerRegionHandles {
            sequencer: SequencerRegionHandles::new(writer, view.clone(), &lock),
            background: BackgroundRegionHandles::new(&view, dead_owner_scan, &lock),
            guard: MemberSlotLockGuard { view, _lock: lock },
        })
    }

    pub(crate) fn lock_member_slot(&self, index: usize) -> Result<Arc<RegionLock>, RegionError> {
        let lock = self.0.try_lock(RegionLockTarget::MemberSlot(index))?;
        lock.map(Arc::new).ok_or_else(|| RegionError::InUse {
            path: self.path().to_owned(),
        })
    }

    /// For fault tests: overwrites everything that the lane's owner writes, as a wild pointer
    /// might.
    pub fn corrupt_lane(&self, owner: &mut LaneWriter, mut noise: impl FnMut() -> u64) {
        let lane = self.0.areas.lane(owner.id());
        for area in [lane.payload, lane.headers, lane.control] {
            for at in 0..area.words() {
                area.publish(at, noise());
            }
        }
    }
}

/// Locks a device exclusively, waiting up to a second for other processes to unmap it. A client
/// that looks for a server maps the device briefly.
fn lock_device(file: &File, path: &Path) -> Result<(), RegionError> {
    for _ in 0..100 {
        if RegionLockTarget::Mapping
            .try_own(file)
            .map_err(RegionError::io("lock", path))?
        {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(RegionError::InUse {
        path: path.to_owned(),
    })
}

/// Faults in the first `bytes` of a mapping. Older kernels refuse, which only costs speed.
fn prefault(map: &MmapRaw, bytes: usize) {
    let _ = map.advise_range(Advice::PopulateWrite, 0, bytes);
}
