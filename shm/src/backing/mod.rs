//! The memory behind a region: a devdax device, a file on hugetlbfs, or a file on tmpfs.

mod host;
mod placement;

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

pub use host::huge_page_mounts;
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::statfs::{self, Statfs};
pub use placement::{RegionLocationCandidate, RegionPlacementOptions};

use crate::error::RegionError;
use crate::incoherent_hosts;

/// The kind of memory behind a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionBackingKind {
    /// A devdax character device, such as CXL memory.
    Device,
    /// A file on hugetlbfs.
    HugePages,
    /// A file on tmpfs, such as `/dev/shm`.
    Tmpfs,
    /// A file on any other file system.
    File,
}

impl RegionBackingKind {
    fn of(file_system: &Statfs) -> Self {
        match file_system.filesystem_type() {
            statfs::HUGETLBFS_MAGIC => Self::HugePages,
            statfs::TMPFS_MAGIC => Self::Tmpfs,
            _ => Self::File,
        }
    }

    /// `devdax`, `hugetlbfs`, `tmpfs` or `file`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "devdax",
            Self::HugePages => "hugetlbfs",
            Self::Tmpfs => "tmpfs",
            Self::File => "file",
        }
    }
}

/// An open file or device, and a mapping of all of it.
pub(crate) struct MappedFile {
    pub file: File,
    pub map: Arc<MmapRaw>,
    pub backing: RegionBackingKind,
}

impl MappedFile {
    /// Maps `len` bytes from offset zero. Given an unaligned offset, a devdax device silently maps
    /// the wrong addresses.
    fn map(
        file: File,
        path: &Path,
        backing: RegionBackingKind,
        len: u64,
    ) -> Result<Self, RegionError> {
        let map = MmapOptions::new().len(len as usize).map_raw(&file);
        Ok(Self {
            map: incoherent_hosts::view(&file, map.map_err(RegionError::io("map", path))?),
            file,
            backing,
        })
    }
}

/// Opens and maps the whole of an existing file or device.
pub(crate) fn open(path: &Path) -> Result<MappedFile, RegionError> {
    let file = open_options()
        .open(path)
        .map_err(RegionError::io("open", path))?;
    let metadata = file.metadata().map_err(RegionError::io("examine", path))?;
    if metadata.file_type().is_char_device() {
        let size = host::device_size(path, metadata.rdev())?;
        return MappedFile::map(file, path, RegionBackingKind::Device, size);
    }
    if !metadata.is_file() || metadata.len() == 0 {
        return Err(RegionError::NotARegion {
            path: path.to_owned(),
            why: "it has no superblock",
        });
    }
    let file_system = statfs::fstatfs(&file).map_err(RegionError::io("examine", path))?;
    MappedFile::map(
        file,
        path,
        RegionBackingKind::of(&file_system),
        metadata.len(),
    )
}

/// Opens for reading and writing, and never follows a symbolic link, since other users can create
/// links in `/dev/shm`.
fn open_options() -> fs::OpenOptions {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOFOLLOW);
    options
}

pub(crate) fn is_owned_by_this_user(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| {
        metadata.is_file() && metadata.uid() == nix::unistd::geteuid().as_raw()
    })
}

/// True if `path` is a file of this process's user in which no superblock was ever written.
pub(crate) fn is_unfinished(path: &Path) -> bool {
    let Ok(file) = open_options().open(path) else {
        return false;
    };
    let mut magic = Vec::new();
    is_owned_by_this_user(&file)
        && file.take(8).read_to_end(&mut magic).is_ok()
        && magic.iter().all(|&byte| byte == 0)
}

pub(crate) fn unlink(path: &Path) -> Result<(), RegionError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(RegionError::io("remove", path)(error))
        }
        _ => Ok(()),
    }
}
