//! Simulated hosts whose caches are not coherent, for tests that run the code of many hosts on one
//! thread.
//!
//! Each host has a copy of every cache line of a region. A line reaches memory, whole, only when it
//! is written back or evicted, and is reloaded from memory only when it is evicted. Neither happens
//! before a fence. An eviction that follows the load of a cursor with no fence in between leaves
//! the line stale, since a processor may run the eviction before that load.
//!
//! Without debug assertions, all of this compiles to nothing.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use crate::lock;

type LineBytes = [u8; 64];

#[derive(Clone, Copy)]
pub(crate) enum SimulatedCacheInstruction {
    WriteBack(usize),
    Evict(usize),
    Fence,
    LoadCursor,
}

/// One host's copy of one region.
struct SimulatedCache {
    host: usize,
    file: File,
    inode: u64,
    memory: MmapRaw,
    cached: Arc<MmapRaw>,
    /// Each line as it was last loaded or written back. A cached line that differs is dirty.
    clean: Vec<LineBytes>,
    /// The lines that wait for a fence, and whether each is to be evicted.
    pending: Vec<(usize, bool)>,
    /// True if a cursor has been loaded since the last fence.
    has_unfenced_load: bool,
}

#[derive(Default)]
struct SimulatedHostCaches {
    host: usize,
    caches: Vec<SimulatedCache>,
}

thread_local!(static CACHES: RefCell<Option<SimulatedHostCaches>> = const { RefCell::new(None) });

impl SimulatedCache {
    /// Pointers to a line in memory and to the same line in this cache.
    fn lines(&self, index: usize) -> [*mut LineBytes; 2] {
        assert!(index < self.clean.len());
        [&self.memory, &*self.cached]
            .map(|map| map.as_mut_ptr().cast::<LineBytes>().wrapping_add(index))
    }

    fn write_back(&mut self, index: usize) {
        let [memory, cached] = self.lines(index);
        // SAFETY: both lines lie within their mappings, which only this thread uses.
        unsafe {
            if *cached != self.clean[index] {
                *memory = *cached;
                self.clean[index] = *cached;
            }
        }
    }

    fn reload(&mut self, index: usize) {
        let [memory, cached] = self.lines(index);
        // SAFETY: both lines lie within their mappings, which only this thread uses.
        unsafe {
            *cached = *memory;
            self.clean[index] = *memory;
        }
    }

    fn reload_all(&mut self) {
        for index in 0..self.clean.len() {
            self.reload(index);
        }
    }

    fn complete(&mut self, (index, is_evicted): (usize, bool)) {
        self.write_back(index);
        if is_evicted {
            self.reload(index);
        }
    }

    fn begin(&mut self, address: usize, is_evicted: bool) {
        let index = address.wrapping_sub(self.cached.as_ptr().addr()) / size_of::<LineBytes>();
        if index < self.clean.len() {
            self.pending.push((index, is_evicted));
        }
    }
}

/// Calls `each` on the caches of `host`, or of the current host. Returns false if no hosts are
/// simulated.
fn each_cache(host: Option<usize>, mut each: impl FnMut(&mut SimulatedCache)) -> bool {
    CACHES.with_borrow_mut(|simulation| {
        let Some(SimulatedHostCaches {
            host: current,
            caches,
        }) = simulation
        else {
            return false;
        };
        let host = host.unwrap_or(*current);
        for cache in caches.iter_mut().filter(|cache| cache.host == host) {
            each(cache);
        }
        true
    })
}

/// If hosts are simulated, runs the instruction on the current host's caches and returns true.
#[inline]
pub(crate) fn simulates(instruction: SimulatedCacheInstruction) -> bool {
    cfg!(debug_assertions)
        && each_cache(None, |cache| match instruction {
            SimulatedCacheInstruction::WriteBack(address) => cache.begin(address, false),
            SimulatedCacheInstruction::Evict(address) => {
                cache.begin(address, !cache.has_unfenced_load)
            }
            SimulatedCacheInstruction::LoadCursor => cache.has_unfenced_load = true,
            SimulatedCacheInstruction::Fence => {
                cache.has_unfenced_load = false;
                while let Some(line) = cache.pending.pop() {
                    cache.complete(line);
                }
            }
        })
}

/// Returns the current simulated host's cached copy of a mapping, or else the mapping itself.
pub(crate) fn view(file: &File, memory: MmapRaw) -> Arc<MmapRaw> {
    if !cfg!(debug_assertions) {
        return Arc::new(memory);
    }
    CACHES.with_borrow_mut(|simulation| {
        let Some(SimulatedHostCaches { host, caches }) = simulation else {
            return Arc::new(memory);
        };
        let metadata = |file: &File| file.metadata().expect("the file is open");
        let inode = metadata(file).ino();
        if let Some(cache) = caches
            .iter()
            .find(|cache| (cache.host, cache.inode) == (*host, inode))
        {
            return cache.cached.clone();
        }
        caches.retain(|cache| {
            Arc::strong_count(&cache.cached) > 1 || metadata(&cache.file).nlink() > 0
        });
        let lines = memory.len() / size_of::<LineBytes>();
        let cache = caches.push_mut(SimulatedCache {
            host: *host,
            // A clone of `file` would keep the file's locks alive.
            file: lock::reopen(file).expect("the file is open"),
            inode,
            cached: Arc::new(
                MmapMut::map_anon(memory.len())
                    .expect("memory for a cache")
                    .into(),
            ),
            memory,
            clean: vec![[0; _]; lines],
            pending: Vec::new(),
            has_unfenced_load: false,
        });
        cache.reload_all();
        cache.cached.clone()
    })
}

/// While this value exists, this thread sees the regions that it maps through simulated caches.
pub struct IncoherentCacheSimulation(());

impl IncoherentCacheSimulation {
    /// Starts the simulation. Returns `None` without debug assertions.
    pub fn simulate() -> Option<Self> {
        cfg!(debug_assertions).then(|| {
            CACHES.set(Some(SimulatedHostCaches::default()));
            Self(())
        })
    }

    /// Makes this thread act as `host` from now on.
    pub fn enter(&self, host: usize) {
        CACHES.with_borrow_mut(|simulation| {
            if let Some(simulation) = simulation {
                simulation.host = host;
            }
        });
    }

    /// Evicts `count` random lines of each region from a host's cache. `below(n)` must return a
    /// random number below `n`.
    pub fn evict(&self, host: usize, count: usize, mut below: impl FnMut(usize) -> usize) {
        each_cache(Some(host), |cache| {
            for _ in 0..count {
                cache.complete((below(cache.clean.len()), true));
            }
        });
    }

    /// Discards a host's caches. `arrive` decides for each unfenced write-back whether it still
    /// reaches memory.
    pub fn crash(&self, host: usize, mut arrive: impl FnMut() -> bool) {
        each_cache(Some(host), |cache| {
            for line in std::mem::take(&mut cache.pending) {
                if arrive() {
                    cache.complete(line);
                }
            }
            cache.reload_all();
        });
    }
}

impl Drop for IncoherentCacheSimulation {
    fn drop(&mut self) {
        CACHES.set(None);
    }
}
