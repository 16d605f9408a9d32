//! A committee member's data directory, as an attached client reads it.
//!
//! An operator may remove the directory, or move it away, and start the member in a new directory
//! at the same path. The member then copies the log. The region and its clients outlive the old
//! directory, so the clients must switch to the new one. They switch only once the new directory
//! belongs to the same member of the same log.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::history::region_file::RegionLocatorFile;
use crate::journal::{Directory, Disk, DiskFile};

/// Returns `directory` as a disk. If it is a member's, the disk follows the directory's
/// replacements.
pub fn follow_if_member(directory: Directory) -> Arc<dyn Disk> {
    match DirectoryLogAndMember::of(&directory) {
        Some(owner) => Arc::new(MemberDirectory {
            directory,
            owner,
            successor: OnceLock::new(),
        }),
        None => Arc::new(directory),
    }
}

/// The log and the committee member that a data directory belongs to.
#[derive(Clone, Copy, PartialEq)]
struct DirectoryLogAndMember {
    log: u128,
    slot: usize,
}

impl DirectoryLogAndMember {
    fn of(directory: &Directory) -> Option<Self> {
        let region_file = RegionLocatorFile::read(directory).ok()??;
        Some(Self {
            log: region_file.identity().log,
            slot: region_file.member?.slot,
        })
    }
}

/// A member's data directory, and the chain of directories that have replaced it.
struct MemberDirectory {
    directory: Directory,
    owner: DirectoryLogAndMember,
    /// The directory that has replaced this one.
    successor: OnceLock<Box<Self>>,
}

impl MemberDirectory {
    fn current(&self) -> &Directory {
        let mut latest = self;
        while let Some(successor) = latest.successor.get() {
            latest = successor;
        }
        match latest.find_successor() {
            Some(found) => &latest.successor.get_or_init(|| Box::new(found)).directory,
            None => &latest.directory,
        }
    }

    /// Opens the directory that is now at this one's path, if that is another directory with the
    /// same owner.
    fn find_successor(&self) -> Option<Self> {
        let path = self.directory.location();
        let at_path = std::fs::metadata(path).ok()?;
        if self.directory.device_and_inode().ok() == Some((at_path.dev(), at_path.ino())) {
            return None;
        }
        let directory = Directory::open(path).ok()?;
        let owner = DirectoryLogAndMember::of(&directory).filter(|owner| *owner == self.owner)?;
        Some(Self {
            directory,
            owner,
            successor: OnceLock::new(),
        })
    }
}

impl Disk for MemberDirectory {
    fn location(&self) -> &Path {
        self.directory.location()
    }

    fn device_and_inode(&self) -> io::Result<(u64, u64)> {
        self.current().device_and_inode()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.current().list()
    }

    fn open(&self, name: &str, writable: bool) -> io::Result<Arc<dyn DiskFile>> {
        self.current().open(name, writable)
    }

    fn exchange(&self, from: &str, to: &str) -> io::Result<()> {
        self.current().exchange(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.current().remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.current().sync()
    }
}
