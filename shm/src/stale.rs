//! Simulated hosts whose caches are not coherent, for tests that run many hosts' code on one thread.
//!
//! Each host has a copy of every line of a region. A line reaches memory, whole, only when it is written
//! back or evicted, and is read from there only when it is evicted. Neither happens before a fence. An
//! eviction that follows the load of a cursor with no fence between them leaves the line stale, since a processor
//! may run it before that load. Without debug assertions all of this compiles to nothing.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

type Line = [u8; 64];

#[derive(Clone, Copy)]
pub(crate) enum Instruction {
    WriteBack(usize),
    Evict(usize),
    Fence,
    LoadCursor,
}

/// One host's copy of one region.
struct Cache {
    host: usize,
    file: File,
    inode: u64,
    memory: MmapRaw,
    cached: Arc<MmapRaw>,
    /// Each line as it was last read or written back. One that differs from this is dirty.
    clean: Vec<Line>,
    /// The lines that wait for a fence, and whether each is to be evicted.
    pending: Vec<(usize, bool)>,
    /// True if a cursor has been loaded since the last fence.
    has_unfenced_load: bool,
}

#[derive(Default)]
struct Pod {
    host: usize,
    caches: Vec<Cache>,
}

thread_local!(static POD: RefCell<Option<Pod>> = const { RefCell::new(None) });

impl Cache {
    /// A line in memory, and in this cache.
    fn lines(&self, index: usize) -> [*mut Line; 2] {
        assert!(index < self.clean.len());
        [&self.memory, &*self.cached].map(|map| map.as_mut_ptr().cast::<Line>().wrapping_add(index))
    }

    fn write_back(&mut self, index: usize) {
        let [memory, cached] = self.lines(index);
        // SAFETY: both lie in their mappings, which only this thread uses.
        unsafe {
            if *cached != self.clean[index] {
                (*memory, self.clean[index]) = (*cached, *cached);
            }
        }
    }

    fn reload(&mut self, index: usize) {
        let [memory, cached] = self.lines(index);
        // SAFETY: as above.
        unsafe { (*cached, self.clean[index]) = (*memory, *memory) }
    }

    fn complete(&mut self, (index, is_evicted): (usize, bool)) {
        self.write_back(index);
        if is_evicted {
            self.reload(index);
        }
    }

    fn begin(&mut self, address: usize, is_evicted: bool) {
        let index = address.wrapping_sub(self.cached.as_ptr().addr()) / size_of::<Line>();
        self.pending
            .extend((index < self.clean.len()).then_some((index, is_evicted)));
    }
}

fn each_cache(host: Option<usize>, each: impl FnMut(&mut Cache)) -> bool {
    POD.with_borrow_mut(|pod| {
        let Some(Pod {
            host: current,
            caches,
        }) = pod
        else {
            return false;
        };
        caches
            .iter_mut()
            .filter(|it| it.host == host.unwrap_or(*current))
            .for_each(each);
        true
    })
}

/// Whether there are simulated hosts, of which the current one has then carried the instruction out.
#[inline]
pub(crate) fn simulates(instruction: Instruction) -> bool {
    cfg!(debug_assertions)
        && each_cache(None, |cache| match instruction {
            Instruction::WriteBack(address) => cache.begin(address, false),
            Instruction::Evict(address) => cache.begin(address, !cache.has_unfenced_load),
            Instruction::LoadCursor => cache.has_unfenced_load = true,
            Instruction::Fence => {
                cache.has_unfenced_load = false;
                while let Some(line) = cache.pending.pop() {
                    cache.complete(line);
                }
            }
        })
}

/// A mapping as the current host sees it.
pub(crate) fn view(file: &File, memory: MmapRaw) -> Arc<MmapRaw> {
    if !cfg!(debug_assertions) {
        return Arc::new(memory);
    }
    POD.with_borrow_mut(|pod| {
        let Some(Pod { host, caches }) = pod else {
            return Arc::new(memory);
        };
        let about = |file: &File| file.metadata().expect("the file is open");
        let inode = about(file).ino();
        if let Some(cache) = caches
            .iter()
            .find(|it| (it.host, it.inode) == (*host, inode))
        {
            return cache.cached.clone();
        }
        caches.retain(|it| Arc::strong_count(&it.cached) > 1 || about(&it.file).nlink() > 0);
        let lines = memory.len() / size_of::<Line>();
        let cache = caches.push_mut(Cache {
            host: *host,
            // Not a clone of `file`, which would keep its locks.
            file: crate::lock::reopen(file).expect("the file is open"),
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
        (0..lines).for_each(|index| cache.reload(index));
        cache.cached.clone()
    })
}

/// Until this is dropped, the regions that this thread maps are seen through simulated hosts' caches.
pub struct Hosts(());

impl Hosts {
    /// `None` without debug assertions.
    pub fn simulate() -> Option<Self> {
        cfg!(debug_assertions).then(|| {
            POD.set(Some(Pod::default()));
            Self(())
        })
    }

    /// What this thread does from now on, it does on this host.
    pub fn enter(&self, host: usize) {
        POD.with_borrow_mut(|pod| pod.iter_mut().for_each(|pod| pod.host = host));
    }

    /// Has a host evict `count` lines of each region. `below` draws a number that is under the one it is given.
    pub fn evict(&self, host: usize, count: usize, mut below: impl FnMut(usize) -> usize) {
        each_cache(Some(host), |cache| {
            for _ in 0..count {
                cache.complete((below(cache.clean.len()), true));
            }
        });
    }

    /// A host dies with its caches. Of the lines that were on their way to memory, some `arrive`.
    pub fn crash(&self, host: usize, mut arrive: impl FnMut() -> bool) {
        each_cache(Some(host), |cache| {
            let pending = std::mem::take(&mut cache.pending);
            pending
                .into_iter()
                .filter(|_| arrive())
                .for_each(|line| cache.complete(line));
            (0..cache.clean.len()).for_each(|index| cache.reload(index));
        });
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        POD.set(None);
    }
}
