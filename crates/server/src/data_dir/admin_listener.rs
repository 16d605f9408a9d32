//! The Unix socket on which a server accepts administrative calls.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use embarcadero_shm::fork::CloseOnFork;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};

/// The listening admin socket. A forked child keeps neither the socket nor its connections, so
/// callers notice when the server dies.
pub struct AdminListener(CloseOnFork<UnixListener>);

impl AdminListener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let listener = CloseOnFork::open(|| UnixListener::bind(path))?;
        listener.get()?.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// Blocks until there is a caller, and returns a blocking socket to that caller. Fails after
    /// [`stop`](Self::stop).
    pub fn accept(&self) -> io::Result<CloseOnFork<UnixStream>> {
        let listener = self.0.get()?;
        // A fork waits for `CloseOnFork::open` to return, so the thread must block here instead.
        poll(
            &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
            PollTimeout::NONE,
        )?;
        CloseOnFork::open(|| listener.accept().map(|(socket, _)| socket))
    }

    /// Refuses new callers, and wakes the thread that is blocked in `accept`.
    pub fn stop(&self) {
        if let Ok(listener) = self.0.get() {
            let _ = shutdown(listener.as_raw_fd(), Shutdown::Both);
        }
    }
}
