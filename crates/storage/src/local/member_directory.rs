//! A committee member's directory, as an attached client reads it.
//!
//! An operator may remove that directory, or move it away, and start the member in a new one, which
//! then copies the log. The region and its clients outlive that, so the clients must change to the
//! new directory. They do so only once it belongs to the same member of the same log.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::history::locator::Locator;
use crate::journal::{Directory, Disk, DiskFile};

/// The directory for a client that has just opened it.
pub fn follow_if_member(directory: Directory) -> Arc<dyn Disk> {
    match Owner::of(&directory) {
        Some(owner) => Arc::new(MemberDirectory {
            directory,
            owner,
            successor: OnceLock::new(),
        }),
        None => Arc::new(directory),
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Owner {
    log: u128,
    seat: usize,
}

impl Owner {
    fn of(directory: &Directory) -> Option<Self> {
        let locator = Locator::read(directory).ok()??;
        Some(Self {
            log: locator.identity().log,
            seat: locator.seating?.seat,
        })
    }
}

struct MemberDirectory {
    directory: Directory,
    owner: Owner,
    /// The directory that has taken this one's place.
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

    fn find_successor(&self) -> Option<Self> {
        let path = self.directory.location();
        let at_path = std::fs::metadata(path).ok()?;
        if self.directory.identity().ok() == Some((at_path.dev(), at_path.ino())) {
            return None;
        }
        let directory = Directory::open(path).ok()?;
        let owner = Owner::of(&directory).filter(|owner| *owner == self.owner)?;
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

    fn identity(&self) -> io::Result<(u64, u64)> {
        self.current().identity()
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
