//! Chooses where a new region goes, and reserves its memory.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FallocateFlags, fallocate};
use nix::sys::statfs::statfs;
use nix::unistd::{AccessFlags, access, linkat};

use super::{MappedFile, RegionBackingKind, host};
use crate::error::RegionError;

const MIB: u64 = 1 << 20;
/// An automatically sized region goes to `/dev/shm` if fewer bytes of huge pages are free.
const MIN_SIZE_ON_HUGE_PAGES: u64 = 32 * MIB;

/// The user's settings for where a region goes and how large it is.
#[derive(Clone, Debug)]
pub struct RegionPlacementOptions {
    /// A device, a directory to put the region in, or a file that does not exist yet.
    pub path: Option<PathBuf>,
    /// `None` means the whole of a device, or as much of `auto_size` as fits in the free space.
    pub size: Option<u64>,
    /// The size limit of a new file when `size` is `None`.
    pub auto_size: u64,
    /// The memory that the process may still be charged for. A file on tmpfs counts against it.
    pub free_memory: u64,
    /// The permissions of a new file.
    pub mode: u32,
    /// Whether a device's contents may be destroyed.
    pub overwrite_device: bool,
}

/// A path and size for a new region. The space was free when checked, and is not yet reserved.
#[derive(Clone, Debug)]
pub struct RegionLocationCandidate {
    path: PathBuf,
    backing: RegionBackingKind,
    size: u64,
    options: RegionPlacementOptions,
}

impl Default for RegionPlacementOptions {
    fn default() -> Self {
        Self {
            path: None,
            size: None,
            auto_size: Self::DEFAULT_SIZE,
            free_memory: u64::MAX,
            mode: 0o600,
            overwrite_device: false,
        }
    }
}

impl RegionPlacementOptions {
    /// The default `auto_size`. With 32 lanes, it has room for 4 MiB batches.
    pub const DEFAULT_SIZE: u64 = 576 * MIB;

    /// The locations to try, best first, for a new file called `name`. A configured path is the
    /// only location. Otherwise they are the hugetlbfs mounts with free pages, then `/dev/shm`.
    pub fn locations(&self, name: &str) -> Vec<Result<RegionLocationCandidate, RegionError>> {
        if let Some(path) = &self.path {
            return vec![self.configured_location(path, name)];
        }
        let huge = host::huge_page_mounts()
            .into_iter()
            .filter(|mount| access(mount, AccessFlags::W_OK).is_ok())
            .filter_map(|mount| self.file_location(mount.join(name)).ok())
            .filter(|location| self.size.is_some() || location.size >= MIN_SIZE_ON_HUGE_PAGES);
        huge.map(Ok)
            .chain([self.file_location(Path::new("/dev/shm").join(name))])
            .collect()
    }

    /// Every path at which these options could have put an existing region called `name`.
    pub fn candidate_paths(&self, name: &str) -> Vec<PathBuf> {
        let Some(path) = &self.path else {
            let directories = host::huge_page_mounts()
                .into_iter()
                .chain(["/dev/shm".into()]);
            return directories.map(|directory| directory.join(name)).collect();
        };
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path));
        path.into_iter()
            .map(|path| if path.is_dir() { path.join(name) } else { path })
            .collect()
    }

    fn configured_location(
        &self,
        path: &Path,
        name: &str,
    ) -> Result<RegionLocationCandidate, RegionError> {
        let path = std::path::absolute(path).map_err(RegionError::io("resolve", path))?;
        match fs::metadata(&path) {
            Ok(found) if found.is_dir() => self.file_location(path.join(name)),
            Ok(found) if found.file_type().is_char_device() => {
                let path = fs::canonicalize(&path).map_err(RegionError::io("resolve", &path))?;
                let free = host::device_size(&path, found.rdev())?;
                match self.size.unwrap_or(free) {
                    wanted if wanted > free => Err(RegionError::DeviceTooSmall {
                        path,
                        wanted,
                        size: free,
                    }),
                    size => Ok(self.location(path, RegionBackingKind::Device, size)),
                }
            }
            Ok(_) => Err(RegionError::Occupied { path }),
            Err(error) if error.kind() == ErrorKind::NotFound => self.file_location(path),
            Err(error) => Err(RegionError::io("examine", &path)(error)),
        }
    }

    fn file_location(&self, path: PathBuf) -> Result<RegionLocationCandidate, RegionError> {
        let directory = path.parent().unwrap_or(&path);
        let file_system = statfs(directory).map_err(RegionError::io("examine", directory))?;
        let backing = RegionBackingKind::of(&file_system);
        let free = host::free_bytes(&file_system, self.free_memory);
        let page = file_system.block_size() as u64;
        // Huge pages are reserved for uses like this one, so the region may take them all. Other
        // memory is shared with the rest of the host, so a quarter of it stays free.
        let share = if backing == RegionBackingKind::HugePages {
            free
        } else {
            free / 4 * 3 / MIB * MIB
        };
        let size = self.size.unwrap_or(self.auto_size.min(share).max(MIB));
        match size.checked_next_multiple_of(page) {
            Some(size) if size <= free => Ok(self.location(path, backing, size)),
            _ => Err(RegionError::NoSpace {
                path: directory.to_owned(),
                wanted: size,
                free,
            }),
        }
    }

    fn location(
        &self,
        path: PathBuf,
        backing: RegionBackingKind,
        size: u64,
    ) -> RegionLocationCandidate {
        RegionLocationCandidate {
            path,
            backing,
            size,
            options: self.clone(),
        }
    }
}

impl RegionLocationCandidate {
    /// The region's file or device.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The kind of memory at the path.
    pub fn backing(&self) -> RegionBackingKind {
        self.backing
    }

    /// The bytes that the region may use.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Treats an existing file as a device, which is formatted in place and never removed. Tests
    /// use this on hosts that have no device.
    pub fn emulated_device(path: &Path, size: u64, overwrite_device: bool) -> Self {
        let placement = RegionPlacementOptions {
            overwrite_device,
            ..RegionPlacementOptions::default()
        };
        placement.location(path.to_owned(), RegionBackingKind::Device, size)
    }

    pub(crate) fn may_overwrite(&self) -> bool {
        self.options.overwrite_device
    }

    /// Opens the device, or creates the file and allocates all of its memory. In a sparse file,
    /// the first touch of a page raises SIGBUS if memory has run out by then.
    pub(crate) fn reserve(&self) -> Result<MappedFile, RegionError> {
        let Self {
            path,
            backing,
            size,
            options: placement,
        } = self;
        if *backing == RegionBackingKind::Device {
            return Ok(MappedFile {
                backing: *backing,
                ..super::open(path)?
            });
        }
        let file = self.create_file()?;
        let mapped = file
            .set_permissions(Permissions::from_mode(placement.mode))
            .map_err(RegionError::io("set the permissions of", path))
            .and_then(|()| MappedFile::map(file, path, *backing, *size));
        mapped.inspect_err(|_| drop(super::unlink(path)))
    }

    /// Creates the file without a name, and links it only once it has all of its memory. If the
    /// OOM killer ends the process during the allocation, the kernel therefore frees the memory.
    fn create_file(&self) -> Result<fs::File, RegionError> {
        let path = &self.path;
        let creation_failed = |error: std::io::Error| match error.kind() {
            ErrorKind::AlreadyExists => RegionError::Occupied { path: path.clone() },
            _ => RegionError::io("create", path)(error),
        };
        let directory = path.parent().unwrap_or(path);
        let unnamed = super::open_options()
            .custom_flags(libc::O_TMPFILE)
            .mode(0o600)
            .open(directory);
        let Ok(unnamed) = unnamed else {
            // Not every file system supports `O_TMPFILE`.
            let created = super::open_options()
                .create_new(true)
                .mode(0o600)
                .open(path);
            let file = created.map_err(creation_failed)?;
            self.allocate(&file)
                .inspect_err(|_| drop(super::unlink(path)))?;
            return Ok(file);
        };
        self.allocate(&unnamed)?;
        let source = PathBuf::from(format!("/proc/self/fd/{}", unnamed.as_raw_fd()));
        linkat(
            AT_FDCWD,
            &source,
            AT_FDCWD,
            path,
            AtFlags::AT_SYMLINK_FOLLOW,
        )
        .map_err(|errno| creation_failed(errno.into()))?;
        // Reopen the file, because `/proc/PID/maps` shows the name that a file was opened by.
        let named = super::open_options()
            .open(path)
            .ok()
            .filter(super::is_owned_by_this_user);
        Ok(named.unwrap_or(unnamed))
    }

    /// Allocates in pieces, since tmpfs undoes a whole `fallocate` that a signal interrupts.
    fn allocate(&self, file: &fs::File) -> Result<(), RegionError> {
        let mut done = 0;
        while done < self.size {
            let piece = (self.size - done).min(16 * MIB);
            match fallocate(file, FallocateFlags::empty(), done as i64, piece as i64) {
                Ok(()) => done += piece,
                Err(Errno::EINTR) => {}
                Err(Errno::ENOSPC | Errno::ENOMEM) => {
                    let path = self.path.parent().unwrap_or(&self.path).to_owned();
                    return Err(RegionError::NoSpace {
                        path,
                        wanted: self.size,
                        free: done,
                    });
                }
                Err(errno) => return Err(RegionError::io("reserve memory for", &self.path)(errno)),
            }
        }
        Ok(())
    }
}
