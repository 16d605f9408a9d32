//! What the rest needs of the operating system.

#[cfg(feature = "server")]
pub mod cores;
mod idle;
#[cfg(feature = "cli")]
pub mod signals;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

pub use idle::Idler;
use nix::unistd::{User, geteuid};

use crate::{Error, Result};

/// The name that this process runs under, or its number if it has none.
pub fn login() -> String {
    let uid = geteuid();
    User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// Starts a thread with a name that shows in `top` and `perf`.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map_err(Error::system("start a thread"))
}

/// Whether this is a pipe that its reader has closed.
#[cfg(feature = "cli")]
pub fn is_hung_up(file: &File) -> bool {
    use std::os::fd::AsFd;

    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Calls `use_path` with a short path to a file in `dir`, as a socket's may have only 107 bytes.
pub fn with_short_path<T>(
    dir: &Path,
    name: &str,
    use_path: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let dir = File::open(dir)?;
    use_path(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into())
}
