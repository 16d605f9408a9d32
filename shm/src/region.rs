//! A mapped region, and the claims that can be made on it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use memmap2::{Advice, MmapRaw};

use crate::backing::{self, Opened};
use crate::layout::{
    COUNTER_BLOCKS, COUNTERS_PER_BLOCK, Layout, Parts, READER_SLOTS, STRIDE, reader,
};
use crate::lock::{Lock, Resource};
use crate::memory::Memory;
use crate::pin::RELAXED;
use crate::superblock::Superblock;
use crate::{
    Backing, Bell, Coherence, CounterBlock, DurableMark, Error, Geometry, Identity, LaneId,
    LaneReader, LaneView, LaneWriter, PinWatch, Pins, ReaderPin, Seat, SeatView, SeatWriter, Site,
    Tenure, TokenMark, cache,
};

/// A region, mapped into this process. Clones share the mapping.
#[derive(Clone)]
pub struct Region(Arc<Mapped>);

/// Finds a [`Region`] again, without keeping its memory.
#[derive(Clone, Default)]
pub struct WeakRegion(Weak<Mapped>);

impl WeakRegion {
    /// The region, if anything else has it mapped.
    pub fn upgrade(&self) -> Option<Region> {
        self.0.upgrade().map(Region)
    }
}

struct Mapped {
    path: PathBuf,
    opened: Opened,
    superblock: Superblock,
    memory: Memory,
    parts: Parts,
}

impl Region {
    /// Reserves the site's memory and lays a new region out in it.
    pub fn create(
        site: &Site,
        geometry: Geometry,
        coherence: Coherence,
        identity: Identity,
    ) -> Result<Self, Error> {
        assert!(geometry.is_valid() && geometry.bytes() <= site.size());
        require(coherence)?;
        let opened = site.reserve()?;
        let path = site.path();
        let memory = Memory::mapped(opened.map.clone(), coherence);
        let indexes = Layout::of(&geometry).payloads_at();
        if opened.backing == Backing::Device {
            take_device(&opened.file, path)?;
            if !site.may_overwrite() && !Superblock::is_vacant(&memory) {
                return Err(Error::ForeignBytes { path: path.to_owned() });
            }
            // The mark stays through the wipe, so that a crash in it leaves the device usable.
            Superblock::retire(&memory);
            (1..indexes).for_each(|at| memory.store(at, [0]));
            memory.write_back(0, indexes);
        }
        prefault(&opened.map, indexes * 8);
        Superblock { identity, geometry, coherence }.write(&memory);
        Self::attach(path, opened)
    }

    /// Maps an existing region.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::attach(path, backing::open(path)?)
    }

    fn attach(path: &Path, opened: Opened) -> Result<Self, Error> {
        if !Resource::Mapping.try_share(&opened.file).map_err(Error::io("lock", path))? {
            return Err(Error::NotARegion { path: path.to_owned(), why: "it is being formatted" });
        }
        // Until the superblock is read, assume that this host's cache of it may be stale.
        let wary = if cache::available() { Coherence::Flush } else { Coherence::Coherent };
        let superblock = Superblock::read(&Memory::mapped(opened.map.clone(), wary), path)?;
        require(superblock.coherence)?;
        let memory = Memory::mapped(opened.map.clone(), superblock.coherence);
        let parts = Parts::new(memory.clone(), superblock.geometry);
        Ok(Self(Arc::new(Mapped { path: path.to_owned(), opened, superblock, memory, parts })))
    }

    /// Gives the memory back. Those who have the region mapped can still read what it holds.
    pub fn remove(&self) -> Result<(), Error> {
        if self.backing() == Backing::Device {
            Superblock::retire(&self.0.memory);
            return Ok(());
        }
        backing::unlink(self.path())
    }

    /// Removes the region of `identity` that a crash left at `path`, finished or not. Whatever else
    /// is there now is left alone.
    pub fn remove_leftover(path: &Path, identity: Identity) -> Result<(), Error> {
        if fs::symlink_metadata(path).is_err() {
            return Ok(());
        }
        match Self::open(path) {
            Ok(region) if region.identity() != identity => Ok(()),
            Ok(region) if region.is_served() => Err(Error::InUse { path: path.to_owned() }),
            Ok(region) => region.remove(),
            Err(Error::NotARegion { .. }) if backing::is_unfinished(path) => backing::unlink(path),
            Err(Error::NotARegion { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A handle that does not keep the mapping.
    pub fn downgrade(&self) -> WeakRegion {
        WeakRegion(Arc::downgrade(&self.0))
    }

    /// Whether it is mapped elsewhere on this host. Its memory is freed only when it is not.
    pub fn is_shared(&self) -> bool {
        self.is_held(Resource::Mapping)
    }

    /// Whether it is a device, or a file of this process's user. Others can write to `/dev/shm` too.
    pub fn is_ours(&self) -> bool {
        self.backing() == Backing::Device || backing::is_ours(self.file())
    }

    /// Where the region lives.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The data directory that its last server [noted](Self::note_home), for people to read.
    pub fn home(&self) -> PathBuf {
        let home = self.0.parts.home();
        let bytes = (0..home.words()).flat_map(|at| home.observe(at).to_le_bytes());
        OsString::from_vec(bytes.take_while(|&byte| byte != 0).collect()).into()
    }

    /// Says whose region it is. Only its server may.
    pub fn note_home(&self, dir: &Path) {
        let (home, mut bytes) = (self.0.parts.home(), dir.as_os_str().as_bytes().to_vec());
        bytes.resize(home.words() * 8, 0);
        let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        words.enumerate().for_each(|(at, word)| home.store(at, [word]));
        home.write_back(0, home.words());
    }

    /// Keeps it out of swap while this mapping lasts. Huge pages and devices are never swapped.
    pub fn lock_memory(&self) -> std::io::Result<()> {
        match self.backing() {
            Backing::Tmpfs | Backing::File => self.0.opened.map.lock(),
            Backing::HugePages | Backing::Device => Ok(()),
        }
    }

    /// What kind of memory it is.
    pub fn backing(&self) -> Backing {
        self.0.opened.backing
    }

    /// The bytes that are mapped.
    pub fn size(&self) -> u64 {
        self.0.opened.map.len() as u64
    }

    /// Which log it holds.
    pub fn identity(&self) -> Identity {
        self.0.superblock.identity
    }

    /// The sizes of its parts.
    pub fn geometry(&self) -> &Geometry {
        &self.0.parts.geometry
    }

    /// How its users make their stores visible.
    pub fn coherence(&self) -> Coherence {
        self.0.superblock.coherence
    }

    /// Rung when there is work for the sequencer.
    pub fn work_bell(&self) -> Bell {
        self.0.parts.work_bell()
    }

    /// Rung when the sequencer has published something.
    pub fn progress_bell(&self) -> Bell {
        self.0.parts.progress_bell()
    }

    /// All lanes' numbers.
    pub fn lane_ids(&self) -> impl ExactSizeIterator<Item = LaneId> + use<> {
        (0..self.geometry().lanes).map(LaneId)
    }

    /// A lane, for reading.
    pub fn lane(&self, lane: LaneId) -> LaneView {
        LaneView(self.0.parts.lane(lane))
    }

    /// The seat with the highest started term.
    pub fn seat(&self) -> SeatView {
        let seats =
            (0..self.geometry().seats.into()).map(|seat| SeatView::new(&self.0.parts, seat));
        seats.max_by_key(SeatView::term).expect("a region has a seat")
    }

    /// Whether a process on this host holds that seat. It may be paused.
    pub fn is_served(&self) -> bool {
        self.is_held(Resource::Seat(self.seat().index()))
    }

    /// Whether a process on this host owns the lane.
    pub fn is_owned(&self, lane: LaneId) -> bool {
        self.is_held(Resource::Lane(lane))
    }

    /// The live reliable readers, slowest first: each one's position, and its process id as that sees it.
    pub fn reliable_readers(&self) -> Vec<(u64, u32)> {
        let (pins, slots) = (Pins::new(&self.0.parts), self.0.parts.readers());
        let live = (0..READER_SLOTS).filter(|&slot| self.is_held(Resource::Reader(slot)));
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
    /// It takes the one with the fewest headers so far. Short-lived publishers then spread over the
    /// whole region, which keeps as much as it can for late readers.
    pub fn claim_lane(&self) -> Result<Option<LaneWriter>, Error> {
        let mut lanes: Vec<_> = (0..self.geometry().client_lanes()).map(LaneId).collect();
        lanes.sort_by_cached_key(|&lane| self.lane(lane).head());
        lanes.into_iter().find_map(|lane| self.try_claim(lane).transpose()).transpose()
    }

    /// Claims the lane that the active seat keeps for its server.
    pub fn claim_server_lane(&self) -> Result<Option<LaneWriter>, Error> {
        self.try_claim(LaneId(self.geometry().client_lanes() + self.seat().index() as u16))
    }

    fn try_claim(&self, lane: LaneId) -> Result<Option<LaneWriter>, Error> {
        let (parts, seat) = (&self.0.parts, self.seat().index());
        let lock = self.try_lock(Resource::Lane(lane))?;
        Ok(lock.and_then(|lock| LaneWriter::inherit(parts, seat, lane, Some(lock))))
    }

    /// Claims a free reader slot, if there is one.
    pub fn claim_pin(&self) -> Result<Option<ReaderPin>, Error> {
        for slot in 0..READER_SLOTS {
            if let Some(lock) = self.try_lock(Resource::Reader(slot))? {
                let seat = self.seat().index();
                self.0
                    .parts
                    .readers()
                    .publish(slot * STRIDE + reader::PROCESS, std::process::id().into());
                return Ok(Some(ReaderPin::new(&self.0.parts, seat, slot, Some(lock))));
            }
        }
        Ok(None)
    }

    /// Claims a seat, new or as its last sequencer left it. `journal` is the last entry on disk, if
    /// there is a journal: nothing later is then reused before its [`DurableMark`] has passed it.
    pub fn claim_seat(&self, index: usize, journal: Option<u64>) -> Result<Seat, Error> {
        let parts = &self.0.parts;
        let view = SeatView::new(parts, index);
        let lock = self.try_lock(Resource::Seat(index))?;
        let lock = Arc::new(lock.ok_or_else(|| Error::InUse { path: self.path().to_owned() })?);
        let pins = Pins::new(parts);
        let block = |block| {
            let words =
                parts.counters(index).window(block * COUNTERS_PER_BLOCK, COUNTERS_PER_BLOCK);
            let mut block = CounterBlock { words, _lock: lock.clone() };
            block.publish(0, [0; COUNTERS_PER_BLOCK]);
            block
        };
        Ok(Seat {
            // First: it revokes what the lanes' readers must not take for verdicts.
            writer: SeatWriter::new(&view, journal, pins.clone(), Some(lock.clone())),
            lanes: self.lane_ids().map(|lane| LaneReader::new(parts, index, lane)).collect(),
            counters: (0..COUNTER_BLOCKS).map(block).collect(),
            pins: PinWatch { region: self.clone(), pins },
            durable: DurableMark::new(&view, lock.clone()),
            tokens: TokenMark { view: view.clone(), _lock: lock.clone() },
            tenure: Tenure { view, _lock: lock },
        })
    }

    /// Overwrites everything that the lane's owner writes, as a wild pointer in it might. This is
    /// for fault tests.
    pub fn scribble(&self, owner: &mut LaneWriter, mut noise: impl FnMut() -> u64) {
        let lane = self.0.parts.lane(owner.id());
        for part in [lane.payload, lane.headers, lane.control] {
            (0..part.words()).for_each(|at| part.publish(at, noise()));
        }
    }

    pub(crate) fn is_held(&self, resource: Resource) -> bool {
        resource.is_held(self.file())
    }

    fn try_lock(&self, resource: Resource) -> Result<Option<Lock>, Error> {
        Lock::try_acquire(self.file(), resource).map_err(Error::io("lock", self.path()))
    }

    fn file(&self) -> &File {
        &self.0.opened.file
    }
}

/// Waits until nobody else has a device mapped. A client that looks for a server maps it for a moment.
fn take_device(file: &File, path: &Path) -> Result<(), Error> {
    for _ in 0..100 {
        if Resource::Mapping.try_own(file).map_err(Error::io("lock", path))? {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(Error::InUse { path: path.to_owned() })
}

fn require(coherence: Coherence) -> Result<(), Error> {
    match coherence {
        Coherence::Flush if !cache::available() => Err(Error::NoFlush),
        _ => Ok(()),
    }
}

/// Spares the sequencer the page faults of its first lap. Older kernels refuse, which is harmless.
fn prefault(map: &MmapRaw, bytes: usize) {
    let _ = map.advise_range(Advice::PopulateWrite, 0, bytes);
}
