//! Ownership through open file description (OFD) locks, which the kernel releases when their
//! holder dies.
//!
//! Each part of a region that can be owned is represented by one byte of the region's file. No
//! timeout ever takes a lock away, since its holder may only be paused.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use embarcadero_protocol::LaneId;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::fork::CloseOnFork;

/// A part of a region that a process can lock.
#[derive(Clone, Copy)]
pub(crate) enum RegionLockTarget {
    /// Shared by every process that has the region mapped, and exclusive during formatting.
    Mapping,
    MemberSlot(usize),
    Reader(usize),
    Lane(LaneId),
}

impl RegionLockTarget {
    fn request(self, kind: libc::c_int) -> libc::flock {
        let byte = match self {
            Self::Mapping => 0,
            Self::MemberSlot(index) => 0x100 + index,
            Self::Reader(slot) => 0x200 + slot,
            Self::Lane(lane) => 0x400 + lane.index(),
        };
        libc::flock {
            l_type: kind as libc::c_short,
            l_whence: libc::SEEK_SET as libc::c_short,
            l_start: byte as libc::off_t,
            l_len: 1,
            l_pid: 0,
        }
    }

    fn try_set(self, file: &File, kind: libc::c_int) -> io::Result<bool> {
        match fcntl(file, FcntlArg::F_OFD_SETLK(&self.request(kind))) {
            Ok(_) => Ok(true),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn try_own(self, file: &File) -> io::Result<bool> {
        self.try_set(file, libc::F_WRLCK)
    }

    pub fn try_share(self, file: &File) -> io::Result<bool> {
        self.try_set(file, libc::F_RDLCK)
    }

    /// True if another open file holds the lock. An error also gives true, because callers free
    /// memory when the answer is false.
    pub fn is_held(self, file: &File) -> bool {
        let mut request = self.request(libc::F_WRLCK);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut request)).is_err()
            || request.l_type != libc::F_UNLCK as libc::c_short
    }
}

/// Opens the same file again. The new open file description shares no lock with `file`.
pub(crate) fn reopen(file: &File) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Ownership of one part of a region, until this value is dropped or the process dies.
pub(crate) struct RegionLock {
    file: CloseOnFork<File>,
    target: RegionLockTarget,
}

impl RegionLock {
    /// Takes the lock, or returns `None` if it is held.
    ///
    /// The lock is on a new open file that is never mapped. So the lock conflicts with other claims
    /// by the same process, and neither a mapping nor a forked child can keep it alive.
    pub fn try_acquire(region: &File, target: RegionLockTarget) -> io::Result<Option<Self>> {
        let file = CloseOnFork::open(|| reopen(region))?;
        Ok(target
            .try_own(file.get()?)?
            .then_some(Self { file, target }))
    }
}

impl Drop for RegionLock {
    /// Unlocks explicitly. Closing is not enough, because a child of `posix_spawn` shares the open
    /// file until its exec.
    fn drop(&mut self) {
        if let Ok(file) = self.file.get() {
            let _ = self.target.try_set(file, libc::F_UNLCK);
        }
    }
}
