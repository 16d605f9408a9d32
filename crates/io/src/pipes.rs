//! Polls standard input and output without reading or writing them.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// True if `file` is a pipe that its reader has closed.
pub fn is_hung_up(file: &File) -> bool {
    poll(
        &mut [PollFd::new(file.as_fd(), PollFlags::empty())],
        PollTimeout::ZERO,
    ) == Ok(1)
}

/// Waits until a read from `file` would not block. Returns false if the timeout passes first.
pub fn wait_until_readable(file: &File, timeout: Duration) -> bool {
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], timeout) != Ok(0)
}
