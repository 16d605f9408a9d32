//! Lets tokio's tasks wait for the non-blocking sockets that brokers use, with or without TLS.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::task::{Context, Poll};

use embarcadero_protocol::{Error, Result};
use tokio::io::unix::AsyncFd;

use super::{FramedSocket, SocketReadiness};

/// The least and the most bytes that one read asks for.
const READ_BYTES: Range<usize> = 64 << 10..4 << 20;

/// A [`FramedSocket`] that uses tokio as its edge-triggered poller. Every wait also writes the
/// socket's unsent bytes, and is safe to cancel.
pub struct AsyncSocket {
    /// The first field, so that the descriptor is deregistered before it is closed.
    readiness: AsyncFd<RawFd>,
    pub socket: FramedSocket,
    /// tokio reports a closed direction for ever, so it is asked only until it has.
    is_write_closed: bool,
}

impl AsyncSocket {
    pub fn new(mut socket: FramedSocket) -> io::Result<Self> {
        let descriptor = socket.poll_fd().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: `socket` keeps the descriptor open, and is dropped after `readiness`. No caller
        // replaces `socket`.
        let readiness = unsafe { AsyncFd::register(descriptor.as_raw_fd()) }?;
        socket.set_ready(SocketReadiness::ASSUMED);
        Ok(Self {
            readiness,
            socket,
            is_write_closed: false,
        })
    }

    /// Takes the socket's events, arranges for the task to be woken by the next, and writes.
    pub fn poll_events(&mut self, context: &mut Context) {
        let mut events = SocketReadiness {
            read: false,
            write: false,
            closed: self.socket.has_peer_closed(),
        };
        while !events.closed
            && let Poll::Ready(Ok(mut guard)) = self.readiness.poll_read_ready(context)
        {
            events.read = true;
            events.closed = guard.ready().is_read_closed();
            guard.clear_ready();
        }
        while !self.is_write_closed
            && let Poll::Ready(Ok(mut guard)) = self.readiness.poll_write_ready(context)
        {
            events.write = true;
            self.is_write_closed = guard.ready().is_write_closed();
            guard.clear_ready();
        }
        self.socket.set_ready(events);
        self.socket.flush();
    }

    /// Reads until `is_enough` says so of the socket, or returns why the connection has ended.
    pub async fn receive_until(&mut self, is_enough: impl Fn(&FramedSocket) -> bool) -> Result<()> {
        poll_fn(|context| {
            self.poll_events(context);
            while !is_enough(&self.socket) {
                let missing = self.socket.missing_bytes().unwrap_or(0);
                let wanted = (missing + READ_BYTES.start).min(READ_BYTES.end);
                if !self.socket.receive(wanted) && !self.socket.is_readable() {
                    return match self.socket.failure() {
                        Some(failure) => Poll::Ready(Err(connection_error(failure))),
                        None => Poll::Pending,
                    };
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Waits for a whole frame, which stays in the socket's buffer. A frame over `max_len` is an
    /// error.
    pub async fn receive_frame(&mut self, max_len: usize) -> Result<()> {
        let is_too_long =
            |socket: &FramedSocket| socket.peek_frame().is_some_and(|it| it.0 > max_len);
        self.receive_until(|socket| socket.missing_bytes() == Some(0) || is_too_long(socket))
            .await?;
        if is_too_long(&self.socket) {
            return Err(Error::unavailable(
                "it does not answer as a member would; do all members use TLS, or none?",
            ));
        }
        Ok(())
    }

    /// Waits until the kernel has taken all unsent bytes.
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|context| {
            self.poll_events(context);
            if self.socket.has_write_failed() {
                Poll::Ready(Err(Error::unavailable("the connection has been closed")))
            } else if self.socket.unsent_bytes() == 0 {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            }
        })
        .await
    }

    /// True if a connection on which nothing is expected has neither ended nor received anything.
    pub fn is_quiet(&mut self) -> bool {
        self.socket.set_ready(SocketReadiness::ASSUMED);
        !self.socket.receive(1) && self.socket.failure().is_none()
    }
}

fn connection_error(failure: &io::Error) -> Error {
    match failure.kind() {
        io::ErrorKind::UnexpectedEof => Error::unavailable("the connection has been closed"),
        _ => Error::unavailable(failure),
    }
}
