//! Creates, opens and removes a region, and claims its lanes, reader slots and member slots.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use embarcadero_protocol::{ClientPolicy, LaneId, RegionIdentity};
use memmap2::{Advice, MmapRaw};

use crate::backing::{self, MappedFile};
use crate::committee::CommitteeSharedState;
use crate::layout::{READER_SLOTS, RegionAreas, RegionLayout, STRIDE, member, reader, seat};
use crate::lock::{LockTarget, RegionLock};
use crate::memory::SharedWords;
use crate::pin::RELAXED;
use crate::superblock::Superblock;
use crate::{
    BackgroundHandles, BackingKind, CandidateLocation, Coherence, DeadOwnerScan, Doorbell,
    LaneView, LaneWriter, LoneServerHandles, MemberSlotGuard, MemberSlotView, MemberSlotWriter,
    ReaderPin, ReaderPinTable, RegionError, RegionGeometry, SequencerHandles, cache,
};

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

struct RegionMapping {
    path: PathBuf,
    mapped: MappedFile,
    superblock: Superblock,
    memory: SharedWords,
    areas: RegionAreas,
    member: OnceLock<usize>,
}

impl Region {
    /// The settings that the active sequencer asks its clients to follow.
    pub fn policy(&self) -> ClientPolicy {
        ClientPolicy::decode(self.active_slot().policy())
    }

    /// Reserves the memory at a location, and formats a new region there.
    pub fn create(
        site: &CandidateLocation,
        geometry: RegionGeometry,
        coherence: Coherence,
        identity: RegionIdentity,
    ) -> Result<Self, RegionError> {
        assert!(geometry.is_valid() && geometry.bytes() <= site.size());
        require_available(coherence)?;
        let opened = site.reserve()?;
        let path = site.path();
        let memory = SharedWords::mapped(opened.map.clone(), coherence);
        let indexes = RegionLayout::of(&geometry).payloads_at();
        if opened.backing == BackingKind::Device {
            lock_device(&opened.file, path)?;
            if !site.may_overwrite() && !Superblock::is_vacant(&memory) {
                return Err(RegionError::ForeignBytes {
                    path: path.to_owned(),
                });
            }
            // The retired mark stays during the wipe, so that a crash leaves the device usable.
            Superblock::retire(&memory);
            (1..indexes).for_each(|at| memory.store(at, [0]));
            memory.write_back(0, indexes);
        }
        prefault(&opened.map, indexes * 8);
        Superblock {
            identity,
            geometry,
            coherence,
        }
        .write(&memory);
        Self::attach(path, opened)
    }

    /// Maps an existing region.
    pub fn open(path: &Path) -> Result<Self, RegionError> {
        Self::attach(path, backing::open(path)?)
    }

    fn attach(path: &Path, opened: MappedFile) -> Result<Self, RegionError> {
        if !LockTarget::Mapping
            .try_share(&opened.file)
            .map_err(RegionError::io("lock", path))?
        {
            return Err(RegionError::NotARegion {
                path: path.to_owned(),
                why: "it is being formatted",
            });
        }
        // Until the superblock gives the coherence mode, assume that this host's cache is stale.
        let wary = if cache::can_flush() {
            Coherence::Flush
        } else {
            Coherence::Coherent
        };
        let superblock = Superblock::read(&SharedWords::mapped(opened.map.clone(), wary), path)?;
        require_available(superblock.coherence)?;
        let memory = SharedWords::mapped(opened.map.clone(), superblock.coherence);
        let spans_hosts = superblock.geometry.is_committee
            && (opened.backing == BackingKind::Device || superblock.coherence == Coherence::Flush);
        let parts = RegionAreas::new(memory.clone(), superblock.geometry, spans_hosts);
        let path = path.to_owned();
        let member = OnceLock::new();
        Ok(Self(Arc::new(RegionMapping {
            path,
            mapped: opened,
            superblock,
            memory,
            areas: parts,
            member,
        })))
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
        self.0.member.get().copied()
    }

    /// True if other hosts may have the region mapped. Locks and wake-ups do not cross hosts.
    pub fn spans_hosts(&self) -> bool {
        self.0.areas.spans_hosts()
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

    /// True if the region's path still leads to the region.
    pub fn is_in_place(&self) -> bool {
        match self.backing() {
            BackingKind::Device => Superblock::read(&self.0.memory, self.path()).is_ok(),
            _ => self.file().metadata().is_ok_and(|it| it.nlink() > 0),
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
        if self.backing() == BackingKind::Device {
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
        self.is_held(LockTarget::Mapping)
    }

    /// True for a device, or for a file of this process's user. Other users can also create files
    /// in `/dev/shm`.
    pub fn is_owned_by_this_user(&self) -> bool {
        self.backing() == BackingKind::Device || backing::is_owned_by_this_user(self.file())
    }

    /// The region's file or device.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The data directory that the region's last server [recorded](Self::set_data_dir). It is for
    /// diagnostics only.
    pub fn data_dir(&self) -> PathBuf {
        let home = self.0.areas.data_dir();
        let bytes = (0..home.words()).flat_map(|at| home.observe(at).to_le_bytes());
        OsString::from_vec(bytes.take_while(|&byte| byte != 0).collect()).into()
    }

    /// Records the server's data directory. Only the region's server may call this.
    pub fn set_data_dir(&self, dir: &Path) {
        let home = self.0.areas.data_dir();
        let mut bytes = dir.as_os_str().as_bytes().to_vec();
        bytes.resize(home.words() * 8, 0);
        let words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word));
        words
            .enumerate()
            .for_each(|(at, word)| home.store(at, [word]));
        home.write_back(0, home.words());
    }

    /// Keeps the region out of swap while this mapping lasts. Huge pages and devices are never
    /// swapped.
    pub fn lock_memory(&self) -> std::io::Result<()> {
        match self.backing() {
            BackingKind::Tmpfs | BackingKind::File => self.0.mapped.map.lock(),
            BackingKind::HugePages | BackingKind::Device => Ok(()),
        }
    }

    /// The kind of memory behind the region.
    pub fn backing(&self) -> BackingKind {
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
    pub fn lane(&self, lane: LaneId) -> LaneView {
        LaneView(self.0.areas.lane(lane))
    }

    /// The member slot with the highest started term.
    pub fn active_slot(&self) -> MemberSlotView {
        let mut seat = self.member_slot(0);
        seat.follow();
        seat
    }

    /// One member slot, whatever its term.
    pub fn member_slot(&self, index: usize) -> MemberSlotView {
        MemberSlotView::new(&self.0.areas, index, self.member())
    }

    /// True if a process on this host holds any member slot. The process may be paused.
    pub fn is_served(&self) -> bool {
        (0..self.geometry().member_slots.into()).any(|seat| self.is_member_slot_held(seat))
    }

    /// True if a server on this host holds this member slot.
    pub fn is_member_slot_held(&self, seat: usize) -> bool {
        self.is_held(LockTarget::MemberSlot(seat))
    }

    /// The status words of member `host`, if its locks cannot be seen from this process's host.
    pub(crate) fn remote_member_words(&self, host: usize) -> Option<SharedWords> {
        (self.spans_hosts() && self.member() != Some(host)).then(|| self.0.areas.member(host))
    }

    /// True if a process owns the lane. For a lane of another host, this is what that host's member
    /// last reported.
    pub fn is_lane_owned(&self, lane: LaneId) -> bool {
        match self.remote_member_words(self.geometry().host_of(lane)) {
            Some(report) => {
                report.observe(member::DEAD_OWNERS + lane.index()) as u32
                    != self.lane(lane).generation()
            }
            None => self.is_held(LockTarget::Lane(lane)),
        }
    }

    pub(crate) fn host_of_reader(&self, slot: usize) -> usize {
        slot % usize::from(self.geometry().member_slots)
    }

    /// True if a reader slot's last owner is alive.
    ///
    /// An owner whose lease has expired counts as dead. So does an owner whose member is silent,
    /// since the owner may be a part of that member, or have died with the host. A wrong guess is
    /// safe, because the reader can continue from a journal.
    pub(crate) fn has_reader(&self, slot: usize) -> bool {
        let word = |at: usize| self.0.areas.readers().observe(slot * STRIDE + at);
        let generation = word(reader::GENERATION);
        if word(reader::EXPIRED) == generation {
            return false;
        }
        let host = self.host_of_reader(slot);
        let is_alive = match self.remote_member_words(host) {
            Some(report) => report.observe(member::DEAD_READERS + slot) != generation,
            None => self.is_held(LockTarget::Reader(slot)),
        };
        let counts = |it: CommitteeSharedState| {
            self.is_on_this_host(host) || it.is_up(host) || it.is_vacant(host)
        };
        is_alive && self.committee().is_none_or(counts)
    }

    fn is_on_this_host(&self, host: usize) -> bool {
        host == self.member().unwrap_or(0)
    }

    /// The lanes that clients on this host can claim.
    pub fn local_lanes(&self) -> Vec<LaneId> {
        let lanes = (0..self.geometry().client_lanes()).map(LaneId);
        lanes
            .filter(|&lane| self.is_on_this_host(self.geometry().host_of(lane)))
            .collect()
    }

    /// The reader slots that clients on this host can claim.
    pub fn local_reader_slots(&self) -> impl Iterator<Item = usize> {
        (0..READER_SLOTS).filter(|&slot| self.is_on_this_host(self.host_of_reader(slot)))
    }

    /// The position and process id of each live reliable reader, slowest first. The id is as seen in
    /// the reader's own PID namespace.
    pub fn reliable_readers(&self) -> Vec<(u64, u32)> {
        let pins = ReaderPinTable::new(&self.0.areas);
        let slots = self.0.areas.readers();
        let live = (0..READER_SLOTS).filter(|&slot| self.has_reader(slot));
        let describe = |slot| {
            Some((
                pins.get(slot)?.1 & !RELAXED,
                slots.observe(slot * STRIDE + reader::PROCESS) as u32,
            ))
        };
        let mut readers: Vec<_> = live.filter_map(describe).collect();
        readers.sort_unstable();
        readers
    }

    /// Claims a free lane, if there is one.
    ///
    /// The lane with the fewest headers so far is preferred. Short-lived publishers then spread over
    /// the whole region, which keeps as many payloads as possible for late readers.
    pub fn claim_lane(&self) -> Result<Option<LaneWriter>, RegionError> {
        let mut lanes = self.local_lanes();
        lanes.sort_by_cached_key(|&lane| self.lane(lane).head());
        lanes
            .into_iter()
            .find_map(|lane| self.try_claim(lane).transpose())
            .transpose()
    }

    /// Claims the lane that is reserved for the server on this host.
    pub fn claim_server_lane(&self) -> Result<Option<LaneWriter>, RegionError> {
        self.try_claim(LaneId(
            self.geometry().client_lanes() + self.member().unwrap_or(0) as u16,
        ))
    }

    fn try_claim(&self, lane: LaneId) -> Result<Option<LaneWriter>, RegionError> {
        let lock = self.try_lock(LockTarget::Lane(lane))?;
        // The active slot is read after locking, so the last owner cannot have used a later one.
        let parts = &self.0.areas;
        let seat = self.active_slot().index();
        Ok(lock.and_then(|lock| LaneWriter::inherit(parts, seat, lane, Some(lock))))
    }

    /// Claims a free reader slot, if there is one.
    pub fn claim_pin(&self) -> Result<Option<ReaderPin>, RegionError> {
        for slot in self.local_reader_slots() {
            if let Some(lock) = self.try_lock(LockTarget::Reader(slot))? {
                let seat = self.active_slot().index();
                self.0
                    .areas
                    .readers()
                    .publish(slot * STRIDE + reader::PROCESS, std::process::id().into());
                return Ok(Some(ReaderPin::new(&self.0.areas, seat, slot, Some(lock))));
            }
        }
        Ok(None)
    }

    /// Claims a lone server's member slot. `journal` is the last entry on disk, if there is a
    /// journal. A new slot begins after that entry, and a used slot continues from its last commit.
    pub fn claim_lone_slot(&self, journal: Option<u64>) -> Result<LoneServerHandles, RegionError> {
        assert!(!self.geometry().is_committee);
        let view = self.member_slot(0);
        let pins = ReaderPinTable::new(&self.0.areas);
        let lock = self.lock_member_slot(0)?;
        if let Some(durable) = journal {
            let begun = [seat::COMMITTED, seat::RELEASED, seat::GOI_RECLAIMED];
            let cursors = begun
                .into_iter()
                .filter(|_| view.term() == 0)
                .chain([seat::DURABLE]);
            cursors.for_each(|cursor| view.control.publish(cursor, durable));
        }
        let head = view.committed();
        let patrol = DeadOwnerScan::new(self.clone(), pins.clone(), None);
        let writer = MemberSlotWriter::new(
            &view,
            head,
            journal.is_some(),
            pins,
            None,
            Some(lock.clone()),
        );
        Ok(LoneServerHandles {
            sequencer: SequencerHandles::new(writer, view.clone(), &lock),
            background: BackgroundHandles::new(&view, patrol, &lock),
            guard: MemberSlotGuard { view, _lock: lock },
        })
    }

    pub(crate) fn lock_member_slot(&self, index: usize) -> Result<Arc<RegionLock>, RegionError> {
        let lock = self.try_lock(LockTarget::MemberSlot(index))?;
        lock.map(Arc::new).ok_or_else(|| RegionError::InUse {
            path: self.path().to_owned(),
        })
    }

    /// For fault tests: overwrites everything that the lane's owner writes, as a wild pointer might.
    pub fn corrupt_lane(&self, owner: &mut LaneWriter, mut noise: impl FnMut() -> u64) {
        let lane = self.0.areas.lane(owner.id());
        for part in [lane.payload, lane.headers, lane.control] {
            (0..part.words()).for_each(|at| part.publish(at, noise()));
        }
    }

    pub(crate) fn is_held(&self, resource: LockTarget) -> bool {
        resource.is_held(self.file())
    }

    fn try_lock(&self, resource: LockTarget) -> Result<Option<RegionLock>, RegionError> {
        RegionLock::try_acquire(self.file(), resource).map_err(RegionError::io("lock", self.path()))
    }

    fn file(&self) -> &File {
        &self.0.mapped.file
    }
}

/// Locks a device exclusively, waiting up to a second for other processes to unmap it. A client
/// that looks for a server maps the device briefly.
fn lock_device(file: &File, path: &Path) -> Result<(), RegionError> {
    for _ in 0..100 {
        if LockTarget::Mapping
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

fn require_available(coherence: Coherence) -> Result<(), RegionError> {
    coherence
        .is_available()
        .then_some(())
        .ok_or(RegionError::NoFlush)
}

/// Faults in the first `bytes` of a mapping. Older kernels refuse, which only costs speed.
fn prefault(map: &MmapRaw, bytes: usize) {
    let _ = map.advise_range(Advice::PopulateWrite, 0, bytes);
}
