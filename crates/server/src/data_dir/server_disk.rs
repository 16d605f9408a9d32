//! The data directory as its server uses it: space is set aside for a full disk, and an open waits
//! for a free file descriptor instead of failing.
//!
//! A restart and retention both have to write before they can free anything. A full XFS cannot
//! create the server's socket, and a full btrfs cannot overwrite a block. So the server keeps a
//! file of allocated, unwritten blocks, and shrinks it for the moment that such a write takes.
//! The journal grows only while that file has its full size, so records never take its place.
//!
//! btrfs keeps metadata in separate space, which can run out on its own. On btrfs the server
//! therefore also keeps a file of extended attributes, which occupy metadata space.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{ErrorCode, Result};
use embarcadero_storage::journal::{
    Directory, Disk, DiskFile, DiskSpace, is_out_of_space, write_failed,
};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, statfs};
use nix::unistd::syncfs;
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};

const RESERVE_FILE: &str = "reserve";
/// The reserve grows and shrinks by multiples of this, since btrfs frees only whole allocations.
const RESERVE_UNIT: u64 = 256 << 10;
const METADATA_FILE: &str = "reserve.metadata";
/// The attributes add up to 8 MiB. btrfs begins to exchange two names only with more than 4 MiB of
/// metadata space free.
const ATTRIBUTES: usize = 1 << 12;
const ATTRIBUTE_SIZE: usize = 2 << 10;
/// How long the server waits for a file descriptor before it fails.
const DESCRIPTOR_TIMEOUT: Duration = Duration::from_secs(30);

/// A data directory with a space reserve.
pub struct DiskWithSpaceReserve {
    directory: Arc<Directory>,
    reserve: SharedMutex<DiskSpaceReserve>,
}

struct DiskSpaceReserve {
    /// The bytes that the reserve file has allocated.
    allocated: u64,
    /// The most that the reserve file may allocate on this file system.
    ceiling: u64,
    metadata: BtrfsMetadataReserve,
}

#[derive(Clone, Copy, PartialEq)]
enum BtrfsMetadataReserve {
    Unneeded,
    /// This many attributes are known to exist.
    AttributesWritten(usize),
}

impl DiskWithSpaceReserve {
    /// The caller must hold the directory's lock. This changes nothing on disk.
    pub fn new(directory: Arc<Directory>) -> Self {
        // In a copied directory the reserve file may be sparse, and then reserves nothing.
        let metadata = std::fs::metadata(directory.short_path(RESERVE_FILE)).ok();
        let full_file = metadata.filter(|file| file.blocks() * 512 >= file.len());
        let allocated = full_file.map_or(0, |file| file.len() / RESERVE_UNIT * RESERVE_UNIT);

        let disk_size = directory.space().map_or(0, |space| space.total_bytes);
        let max_file_size = getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft);
        let ceiling = (disk_size / 16).min(max_file_size) / RESERVE_UNIT * RESERVE_UNIT;
        let is_btrfs = statfs(&directory.short_path(""))
            .is_ok_and(|file_system| file_system.filesystem_type() == BTRFS_SUPER_MAGIC);
        let metadata = if is_btrfs && ceiling >= (ATTRIBUTES * ATTRIBUTE_SIZE) as u64 {
            BtrfsMetadataReserve::AttributesWritten(0)
        } else {
            BtrfsMetadataReserve::Unneeded
        };
        Self {
            directory,
            reserve: SharedMutex::new(DiskSpaceReserve {
                allocated,
                ceiling,
                metadata,
            }),
        }
    }

    fn grow_metadata_reserve(&self, reserve: &mut DiskSpaceReserve) -> io::Result<()> {
        let BtrfsMetadataReserve::AttributesWritten(next @ ..ATTRIBUTES) = &mut reserve.metadata
        else {
            return Ok(());
        };
        let file = self.open(METADATA_FILE, true)?;
        let file = file.as_file().expect("a directory has real files");
        while *next < ATTRIBUTES {
            let name = format!("user.{next}");
            if fgetxattr(file, &name, &mut [0; 0]).is_err() {
                fsetxattr(file, &name, &[0; ATTRIBUTE_SIZE], XattrFlags::empty())?;
            }
            *next += 1;
        }
        Ok(())
    }

    /// Removes the metadata reserve, and returns whether there was one. btrfs can remove a file
    /// even when it can change nothing else.
    fn release_metadata_reserve(&self, reserve: &mut DiskSpaceReserve) -> bool {
        if reserve.metadata == BtrfsMetadataReserve::Unneeded || self.remove(METADATA_FILE).is_err()
        {
            return false;
        }
        reserve.metadata = BtrfsMetadataReserve::AttributesWritten(0);
        // The space is free only once the removal is committed.
        if let Ok(directory) = std::fs::File::open(self.directory.short_path("")) {
            let _ = syncfs(directory);
        }
        true
    }

    fn grow_reserve(&self, reserve: &mut DiskSpaceReserve, size: u64) -> io::Result<()> {
        let file = self.open(RESERVE_FILE, true)?;
        let file = file.as_file().expect("a directory has real files");
        while reserve.allocated < size {
            match fallocate(
                file,
                FallocateFlags::empty(),
                reserve.allocated as i64,
                RESERVE_UNIT as i64,
            ) {
                Ok(()) => reserve.allocated += RESERVE_UNIT,
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn shrink_reserve(&self, reserve: &mut DiskSpaceReserve, size: u64) -> io::Result<()> {
        reserve.allocated = size;
        if size > 0 {
            let file = self.open(RESERVE_FILE, true)?;
            file.truncate(size)?;
            return file.sync();
        }
        // Removing the file also frees its inode, which may be what the file system lacks.
        self.remove(RESERVE_FILE)?;
        self.sync()
    }
}

/// Retries `open` while no file descriptor is free. Clients cannot use up the server's descriptors,
/// but the program that embeds the server can, and so can other processes under the host's limit.
fn wait_for_descriptor<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut deadline = None;
    loop {
        let error = match open() {
            Ok(opened) => return Ok(opened),
            Err(error) => error,
        };
        if !matches!(
            error.raw_os_error(),
            Some(nix::libc::EMFILE | nix::libc::ENFILE)
        ) {
            return Err(error);
        }
        let deadline = *deadline.get_or_insert_with(|| {
            tracing::warn!("the server waits for a file descriptor: {error}");
            Instant::now() + DESCRIPTOR_TIMEOUT
        });
        if Instant::now() > deadline {
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn is_disk_full(outcome: &Result<()>) -> bool {
    matches!(outcome, Err(error) if error.code() == ErrorCode::DiskFull)
}

impl Disk for DiskWithSpaceReserve {
    fn location(&self) -> &Path {
        self.directory.location()
    }

    fn space(&self) -> Option<DiskSpace> {
        self.directory.space()
    }

    fn device_and_inode(&self) -> io::Result<(u64, u64)> {
        self.directory.device_and_inode()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        wait_for_descriptor(|| self.directory.list())
    }

    fn open(&self, name: &str, writable: bool) -> io::Result<Arc<dyn DiskFile>> {
        wait_for_descriptor(|| self.directory.open(name, writable))
    }

    fn exchange(&self, from: &str, to: &str) -> io::Result<()> {
        self.directory.exchange(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.directory.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.directory.sync()
    }

    fn keep_reserve(&self, size: u64) -> Result<()> {
        let mut reserve = self.reserve.lock();
        match self.grow_metadata_reserve(&mut reserve) {
            Ok(()) => {}
            Err(error) if is_out_of_space(&error) => {
                return Err(write_failed(&self.location().join(METADATA_FILE))(error));
            }
            Err(error) => {
                tracing::info!("no metadata space is set aside for a full disk: {error}");
                reserve.metadata = BtrfsMetadataReserve::Unneeded;
            }
        }
        let size = size.min(reserve.ceiling);
        if reserve.allocated >= size {
            return Ok(());
        }
        let Err(error) = self.grow_reserve(&mut reserve, size) else {
            return Ok(());
        };
        let path = self.location().join(RESERVE_FILE);
        if is_out_of_space(&error) {
            return Err(write_failed(&path)(error));
        }
        tracing::info!(
            "no space is set aside for a full disk, since {path:?} cannot grow: {error}"
        );
        reserve.ceiling = reserve.allocated;
        Ok(())
    }

    fn with_reserve(&self, growth: u64, write: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let mut outcome = write();
        if !is_disk_full(&outcome) {
            return outcome;
        }
        // The lock keeps the journal from growing into the space that is released.
        let mut reserve = self.reserve.lock();
        let size = reserve.allocated;
        if size == 0 || growth > size / 2 {
            return outcome;
        }
        let mut has_released_metadata = false;
        // Another program may take whatever is released, so release little at first.
        let mut released = (growth + 1).next_multiple_of(RESERVE_UNIT);
        while is_disk_full(&outcome) && reserve.allocated > 0 {
            // If shrinking fails for lack of metadata space, the next round has released some.
            let _ = self.shrink_reserve(&mut reserve, size.saturating_sub(released));
            outcome = write();
            released *= 2;
            if is_disk_full(&outcome) && !has_released_metadata {
                has_released_metadata = self.release_metadata_reserve(&mut reserve);
            }
        }
        // If the reserve cannot be restored now, `keep_reserve` does so before the journal's next
        // write.
        let _ = self.grow_reserve(&mut reserve, size);
        if has_released_metadata {
            let _ = self.grow_metadata_reserve(&mut reserve);
        }
        outcome
    }
}
