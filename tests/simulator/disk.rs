//! A simulated disk that guarantees no more than POSIX does. Unsynced writes may be torn, reordered
//! or lost. The disk can fill up. A failed sync leaves pages that are never written, and that can
//! be read only until the cache drops them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use embarcadero_shm::crash;
use embarcadero_storage::journal::{
    Disk, DiskFile, JournalWriteBackend, JournalWriteFailure, JournalWriteRequest,
};
use fastrand::Rng;

const SECTOR: usize = 512;
const BLOCK: usize = 4096;

enum UnsyncedChange {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl UnsyncedChange {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Resize(len) => bytes.resize(*len, 0),
            Self::Write(at, written) => {
                bytes.resize(bytes.len().max(at + written.len()), 0);
                bytes[*at..][..written.len()].copy_from_slice(written);
            }
        }
    }
}

#[derive(Default)]
struct SimulatedInode {
    cached: Vec<u8>,
    stored: Vec<u8>,
    dirty: Vec<UnsyncedChange>,
    /// After a failed sync, the number of reads until the cache drops the pages that were never
    /// written.
    reads_until_drop: Option<u32>,
}

impl SimulatedInode {
    fn change(&mut self, change: UnsyncedChange) {
        change.apply(&mut self.cached);
        self.dirty.push(change);
    }

    /// Drops the pages that count as written, as a kernel that needs memory does.
    fn drop_clean_pages(&mut self) {
        let len = self.cached.len();
        self.cached.clone_from(&self.stored);
        for change in &self.dirty {
            change.apply(&mut self.cached);
        }
        self.cached.resize(len, 0);
    }

    /// Stores a random subset of the unsynced changes, and forgets the rest.
    fn store_some(&mut self, random: &mut Rng) {
        let share = [0.0, 0.5, 0.95, 1.0][random.usize(..4)];
        for change in self.dirty.drain(..) {
            if random.f32() < share {
                change.apply(&mut self.stored);
            }
        }
    }
}

/// An atomic change to the directory: each name gets an inode, or is removed.
type DirectoryUpdate = Vec<(String, Option<usize>)>;

#[derive(Default)]
pub struct SimulatedDiskState {
    inodes: Vec<SimulatedInode>,
    names: BTreeMap<String, usize>,
    stored_names: BTreeMap<String, usize>,
    dirty_names: Vec<DirectoryUpdate>,
    random: Rng,
    /// While this is true, no file can grow by a block.
    pub is_full: bool,
    pub fails_next_sync: bool,
    /// Every change fails while the directory has a file with this name.
    pub fails_while_exists: Option<&'static str>,
}

fn rename(names: &mut BTreeMap<String, usize>, update: &DirectoryUpdate) {
    for (name, inode) in update {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

impl SimulatedDiskState {
    fn rename(&mut self, update: DirectoryUpdate) {
        rename(&mut self.names, &update);
        self.dirty_names.push(update);
    }

    fn find(&self, name: &str) -> io::Result<usize> {
        self.names
            .get(name)
            .copied()
            .ok_or(ErrorKind::NotFound.into())
    }

    /// Removes every file, as if the disk had been replaced.
    pub fn wipe(&mut self) {
        self.names.clear();
        self.stored_names.clear();
        self.dirty_names.clear();
    }

    pub fn cut_power(&mut self) {
        for inode in &mut self.inodes {
            inode.store_some(&mut self.random);
            inode.cached.clone_from(&inode.stored);
        }
        for update in self.dirty_names.drain(..) {
            if self.random.bool() {
                rename(&mut self.stored_names, &update);
            }
        }
        self.names = self.stored_names.clone();
    }
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<SimulatedDiskState>>);

impl SimulatedDisk {
    pub fn new(random: Rng) -> Self {
        Self(Arc::new(Mutex::new(SimulatedDiskState {
            random,
            ..SimulatedDiskState::default()
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, SimulatedDiskState> {
        self.0.lock().unwrap()
    }

    /// Locks the disk for a change. This is a crash point, just before the change.
    fn for_change(&self) -> io::Result<MutexGuard<'_, SimulatedDiskState>> {
        if !crash::point() {
            return Err(io::Error::other("the process is dead"));
        }
        let state = self.state();
        if state
            .fails_while_exists
            .is_some_and(|name| state.names.contains_key(name))
        {
            return Err(io::Error::other("injected"));
        }
        Ok(state)
    }
}

impl Disk for SimulatedDisk {
    fn location(&self) -> &Path {
        Path::new("/dev/null/simulated")
    }

    fn device_and_inode(&self) -> io::Result<(u64, u64)> {
        Ok((0, 0))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn open(&self, name: &str, writable: bool) -> io::Result<Arc<dyn DiskFile>> {
        if writable && self.state().find(name).is_err() {
            let mut state = self.for_change()?;
            let inode = state.inodes.len();
            state.inodes.push(SimulatedInode::default());
            state.rename(vec![(name.into(), Some(inode))]);
        }
        Ok(Arc::new(SimulatedFile {
            disk: self.clone(),
            inode: self.state().find(name)?,
        }))
    }

    fn exchange(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.for_change()?;
        let update = vec![
            (to.into(), Some(state.find(from)?)),
            (from.into(), state.find(to).ok()),
        ];
        state.rename(update);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.for_change()?;
        state.find(name)?;
        state.rename(vec![(name.into(), None)]);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.for_change()?;
        if std::mem::take(&mut state.fails_next_sync) {
            return Err(io::Error::other("injected"));
        }
        state.stored_names = state.names.clone();
        state.dirty_names = Vec::new();
        Ok(())
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
}

impl DiskFile for SimulatedFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.state().inodes[self.inode].cached.len() as u64)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<usize> {
        let inode = &mut self.disk.state().inodes[self.inode];
        if inode.reads_until_drop == Some(0) {
            inode.drop_clean_pages();
        }
        inode.reads_until_drop = inode
            .reads_until_drop
            .and_then(|reads| reads.checked_sub(1));
        io::Read::read(
            &mut inode.cached.get(offset as usize..).unwrap_or_default(),
            into,
        )
    }

    fn write(&self, offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        let mut at = offset as usize;
        let halfway = bytes.len() / 2;
        while !bytes.is_empty() {
            let len = bytes.len().min(SECTOR - at % SECTOR);
            let may_die =
                at == offset as usize || (at..at + len).contains(&(offset as usize + halfway));
            let state = &mut *if may_die {
                self.disk.for_change()?
            } else {
                self.disk.state()
            };
            let inode = &mut state.inodes[self.inode];
            if state.is_full && at + len > inode.cached.len().next_multiple_of(BLOCK) {
                return Err(ErrorKind::StorageFull.into());
            }
            inode.change(UnsyncedChange::Write(
                at,
                bytes.split_off(..len).unwrap().into(),
            ));
            at += len;
        }
        Ok(())
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.disk
            .for_change()
            .map(|mut state| state.inodes[self.inode].change(UnsyncedChange::Resize(len as usize)))
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.disk.for_change()?;
        let inode = &mut state.inodes[self.inode];
        if std::mem::take(&mut state.fails_next_sync) {
            inode.store_some(&mut state.random);
            inode.reads_until_drop = Some(state.random.u32(..60));
            return Err(io::Error::other("injected"));
        }
        for change in inode.dirty.drain(..) {
            change.apply(&mut inode.stored);
        }
        inode.stored.resize(inode.cached.len(), 0);
        Ok(())
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.disk.state().inodes[self.inode].drop_clean_pages();
        Ok(())
    }
}

/// A write backend that writes, and then syncs, at two random later times, as io_uring does.
pub struct DeferredWriteBackend {
    random: Rng,
    job: Option<(JournalWriteRequest, bool)>,
}

impl DeferredWriteBackend {
    pub fn new(random: Rng) -> Self {
        Self { random, job: None }
    }
}

impl JournalWriteBackend for DeferredWriteBackend {
    fn name(&self) -> &'static str {
        "a simulation"
    }

    fn submit(&mut self, job: JournalWriteRequest) {
        self.job = Some((job, false));
    }

    fn wait_for_completion(
        &mut self,
        _: Duration,
    ) -> Option<(JournalWriteRequest, Result<(), JournalWriteFailure>)> {
        let (job, is_written) = self.job.as_mut().filter(|_| self.random.bool())?;
        let result = if !std::mem::replace(is_written, true) {
            Err(JournalWriteFailure::Write(
                job.file.write(job.offset, job.group.bytes()).err()?,
            ))
        } else {
            job.file.sync().map_err(JournalWriteFailure::Sync)
        };
        self.job.take().map(|(job, _)| (job, result))
    }
}
