//! A disk that hangs, without root. While a test holds a lease on a file, the kernel blocks any
//! other process's `open` of that file, for `fs.lease-break-time` (45 s) at most.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::libc;

use super::process::TestServer;
use super::wait_until;

/// From `fcntl.h`. The `libc` crate does not have it.
const F_SETSIG: libc::c_int = 10;

/// A file whose `open` blocks in other processes until this value is dropped.
pub struct HungFile(File);

impl HungFile {
    /// Blocks the journal of a server when it begins its next segment.
    pub fn writes_of(test_server: &TestServer) -> Self {
        let last = test_server.segments().pop().unwrap();
        let number: u64 = last.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        let next = test_server.dir.join(format!("{:012}.segment", number + 1));
        File::create_new(&next).unwrap();
        Self::lease(&next, libc::F_RDLCK)
    }

    /// Blocks whoever opens this file, even to read it.
    pub fn reads_of(path: &Path) -> Self {
        Self::lease(path, libc::F_WRLCK)
    }

    fn lease(path: &Path, kind: libc::c_int) -> Self {
        let hang = Self(File::open(path).unwrap());
        // The kernel tells the holder of a blocked `open` by a signal. SIGURG is ignored, and SIGIO
        // would be fatal.
        assert!(hang.control(F_SETSIG, libc::SIGURG));
        wait_until("nobody else has the file open", || {
            hang.control(libc::F_SETLEASE, kind)
        });
        hang
    }

    fn control(&self, command: libc::c_int, value: libc::c_int) -> bool {
        // SAFETY: the descriptor is open, and these commands take an integer.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, value) == 0 }
    }
}

impl Drop for HungFile {
    /// Unlocks explicitly, since a child that another test has forked may share the open file.
    fn drop(&mut self) {
        self.control(libc::F_SETLEASE, libc::F_UNLCK);
    }
}
