//! Reading and writing for the kernel's connected sockets, both TCP and Unix.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::AsRawFd;

use embarcadero_shm::fork::CloseOnFork;
use nix::sys::socket::{MsgFlags, sendmsg};

/// One end of an established connection. A forked child does not keep it.
pub struct StreamSocket<Stream: AsRawFd>(pub(super) CloseOnFork<Stream>);

impl<Stream: AsRawFd> Read for StreamSocket<Stream>
where
    for<'a> &'a Stream: Read,
{
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.get()?.read(into)
    }

    /// The default method fills only the first buffer, and callers would take that short read to
    /// mean that the socket is empty.
    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        self.0.get()?.read_vectored(parts)
    }
}

impl<Stream: AsRawFd> Write for StreamSocket<Stream>
where
    for<'a> &'a Stream: Write,
{
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get()?.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        send_vectored(self.0.get()?, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The standard library's `write_vectored` would raise SIGPIPE, which ends a program that is not
/// Rust's.
pub(super) fn send_vectored(socket: &impl AsRawFd, parts: &[IoSlice]) -> io::Result<usize> {
    let flags = MsgFlags::MSG_NOSIGNAL;
    Ok(sendmsg::<()>(socket.as_raw_fd(), parts, &[], flags, None)?)
}
