//! A socket with a buffer in each direction, which sends and receives length-prefixed frames.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use embarcadero_protocol::wire::{LENGTH_BYTES, WireFrame};

use super::Socket;
use crate::tcp::TcpInfo;

/// A payload of this size or more is written straight from the caller's memory, without a copy.
const MIN_VECTORED_WRITE: usize = 8 << 10;

/// The events that a poller has reported for a socket.
#[derive(Clone, Copy, Debug)]
pub struct SocketReadiness {
    /// There are bytes to read.
    pub read: bool,
    /// There is room to write.
    pub write: bool,
    /// The peer has hung up, which a read will find after the last bytes.
    pub closed: bool,
}

impl SocketReadiness {
    /// For a caller that has no poller, and simply tries to read and write.
    pub const ASSUMED: Self = Self {
        read: true,
        write: true,
        closed: false,
    };
}

/// A buffered, non-blocking connection. A read error is stored and not returned, so that the frames
/// which arrived before the error can still be taken.
pub struct FramedSocket {
    socket: Box<dyn Socket>,
    /// The byte order of the frames' lengths. Only Kafka's protocol is big-endian.
    pub is_big_endian: bool,
    ready: SocketReadiness,
    read_buffer: Vec<u8>,
    /// The part of `read_buffer` that has been received and not taken.
    unread: Range<usize>,
    write_buffer: Vec<u8>,
    /// How many bytes at the start of `write_buffer` the socket has taken.
    written: usize,
    total_received: u64,
    total_sent: u64,
    /// Kept apart from `failure`, because the peer's last frames may still be there to read.
    has_write_failed: bool,
    failure: Option<io::Error>,
}

impl FramedSocket {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            socket,
            is_big_endian: false,
            ready: SocketReadiness::ASSUMED,
            read_buffer: Vec::new(),
            unread: 0..0,
            write_buffer: Vec::new(),
            written: 0,
            total_received: 0,
            total_sent: 0,
            has_write_failed: false,
            failure: None,
        }
    }

    /// Puts a layer such as TLS around the socket. Both buffers must be empty. After an error, the
    /// connection reads as closed.
    pub fn wrap(
        &mut self,
        wrap: impl FnOnce(Box<dyn Socket>) -> io::Result<Box<dyn Socket>>,
    ) -> io::Result<()> {
        self.socket = wrap(std::mem::replace(&mut self.socket, Box::new(io::empty())))?;
        Ok(())
    }

    /// Records a poller's events. They stay set until a short read or write clears them.
    #[inline]
    pub fn set_ready(&mut self, events: SocketReadiness) {
        self.ready.read |= events.read || events.closed;
        self.ready.write |= events.write || events.closed;
        self.ready.closed |= events.closed;
    }

    /// The error that has ended reading. The peer's hanging up is `UnexpectedEof`.
    #[inline]
    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    #[inline]
    pub fn has_write_failed(&self) -> bool {
        self.has_write_failed
    }

    /// True if a poller has reported that the peer will send nothing more.
    pub fn has_peer_closed(&self) -> bool {
        self.ready.closed
    }

    /// True if a read may return bytes.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.ready.read && self.failure.is_none()
    }

    /// The bytes received since the connection began.
    #[inline]
    pub fn total_received(&self) -> u64 {
        self.total_received
    }

    /// The bytes that the socket has taken since the connection began.
    #[inline]
    pub fn total_sent(&self) -> u64 {
        self.total_sent
    }

    /// See [`Socket::tcp_info`]. This makes a system call.
    pub fn tcp_info(&self) -> Option<TcpInfo> {
        self.socket.tcp_info()
    }

    /// See [`Socket::poll_fd`].
    pub fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.socket.poll_fd()
    }

    /// The bytes that have been received and not taken.
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.read_buffer[self.unread.clone()]
    }

    /// The length that the next frame claims, and as much of the frame's body as has arrived.
    #[inline]
    pub fn peek_frame(&self) -> Option<(usize, &[u8])> {
        let (prefix, rest) = self.unread().split_first_chunk::<LENGTH_BYTES>()?;
        let len = if self.is_big_endian {
            u32::from_be_bytes(*prefix)
        } else {
            u32::from_le_bytes(*prefix)
        } as usize;
        Some((len, &rest[..rest.len().min(len)]))
    }

    /// How many bytes of the next frame have yet to arrive, or `None` until its length has arrived.
    #[inline]
    pub fn missing_bytes(&self) -> Option<usize> {
        self.peek_frame().map(|(len, body)| len - body.len())
    }

    /// Consumes the bytes that [`peek_frame`](Self::peek_frame) shows. The returned range is valid
    /// for [`frame_bytes`](Self::frame_bytes) until the next read.
    #[inline]
    pub fn take_frame(&mut self) -> Range<usize> {
        let body = self.unread.start + LENGTH_BYTES;
        self.unread.start = body + self.peek_frame().expect("a frame has been seen").1.len();
        body..self.unread.start
    }

    /// The body of a frame that [`take_frame`](Self::take_frame) has consumed.
    #[inline]
    pub fn frame_bytes(&self, frame: Range<usize>) -> &[u8] {
        &self.read_buffer[frame]
    }

    /// Consumes the first `len` of the unread bytes, which are no frame.
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.unread.len());
        self.unread.start += len;
    }

    pub fn discard_unread(&mut self) {
        self.unread = 0..0;
    }

    /// Returns `len` bytes of the read buffer directly after the unread bytes.
    fn make_room(&mut self, len: usize) -> &mut [u8] {
        if self.unread.is_empty() || self.read_buffer.len() - self.unread.end < len {
            self.read_buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.read_buffer.len() < self.unread.end + len {
            self.read_buffer
                .reserve_exact(self.unread.end + len - self.read_buffer.len());
            self.read_buffer.resize(self.unread.end + len, 0);
        }
        &mut self.read_buffer[self.unread.end..][..len]
    }

    /// Reads up to `len` bytes into the read buffer. Returns true if there were any.
    pub fn receive(&mut self, len: usize) -> bool {
        let before = self.total_received;
        if self.is_readable() {
            self.make_room(len);
            let result = self
                .socket
                .read(&mut self.read_buffer[self.unread.end..][..len]);
            self.complete_receive(result, len);
        }
        self.total_received > before
    }

    /// Reads the missing bytes of the next frame straight into `rest`, such as a lane, and up to
    /// `len` further bytes into the read buffer.
    ///
    /// Returns true, and consumes the frame, if all of `rest` was filled. Otherwise the bytes that
    /// did arrive are copied to the read buffer, so the caller can give `rest` up.
    pub fn receive_rest_into(&mut self, rest: &mut [u8], len: usize) -> bool {
        self.make_room(len);
        let wanted = rest.len();
        let room = &mut self.read_buffer[self.unread.end..][..len];
        let result = self
            .socket
            .read_vectored(&mut [IoSliceMut::new(rest), IoSliceMut::new(room)]);
        let count = self.count_read(result, wanted + len);
        if count >= wanted {
            self.unread = self.unread.end..self.unread.end + count - wanted;
        } else {
            self.make_room(count).copy_from_slice(&rest[..count]);
            self.unread.end += count;
        }
        count >= wanted
    }

    /// Begins a read that the caller submits itself, through io_uring. Returns the descriptor and
    /// a buffer of `len` bytes. A socket with no [raw descriptor](Socket::raw_fd) is read at once
    /// instead, and the result is `None`.
    pub fn begin_receive(&mut self, len: usize) -> Option<(BorrowedFd<'_>, &mut [u8])> {
        if self.socket.raw_fd().is_none() {
            self.receive(len);
            return None;
        }
        self.make_room(len);
        Some((
            self.socket.raw_fd()?,
            &mut self.read_buffer[self.unread.end..][..len],
        ))
    }

    /// Records the result of a read from [`begin_receive`](Self::begin_receive).
    #[inline]
    pub fn complete_receive(&mut self, result: io::Result<usize>, len: usize) {
        self.unread.end += self.count_read(result, len);
    }

    fn count_read(&mut self, result: io::Result<usize>, requested: usize) -> usize {
        match result {
            Ok(0) => self.failure = Some(ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                self.ready.read = count == requested || self.ready.closed;
                self.total_received += count as u64;
                return count;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.ready.read = false,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => self.failure = Some(error),
        }
        0
    }

    /// Bytes that wait to be written.
    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.write_buffer.len() - self.written
    }

    /// The write buffer, for a caller that appends encoded frames itself.
    #[inline]
    pub fn write_buffer(&mut self) -> &mut Vec<u8> {
        if self.written > self.unsent_bytes() {
            self.write_buffer.drain(..std::mem::take(&mut self.written));
        }
        &mut self.write_buffer
    }

    /// Queues a frame for the next flush. A large frame is written at once, and only the part that
    /// the socket does not take is copied.
    #[inline]
    pub fn send<'a>(&mut self, frame: impl WireFrame<'a>) {
        let mut rest = frame.encode_head(self.write_buffer());
        if rest.len() >= MIN_VECTORED_WRITE && !self.has_write_failed {
            let unsent = &self.write_buffer[self.written..];
            let requested = unsent.len() + rest.len();
            let result = self
                .socket
                .write_vectored(&[IoSlice::new(unsent), IoSlice::new(rest)]);
            rest = &rest[self.count_written(result, requested)..];
        }
        self.write_buffer.extend_from_slice(rest);
    }

    /// Writes as much of the write buffer as the socket takes.
    pub fn flush(&mut self) {
        if self.has_write_failed {
            self.written = self.write_buffer.len();
        } else if self.ready.write {
            let result = match self.unsent_bytes() {
                0 => self.socket.flush().map(|()| 0),
                _ => self.socket.write(&self.write_buffer[self.written..]),
            };
            self.complete_flush(result);
        }
    }

    /// Begins a write that the caller submits itself, through io_uring. Returns the descriptor and
    /// the unsent bytes, if there are any and the socket has room. A socket with no
    /// [raw descriptor](Socket::raw_fd) is flushed at once instead, and the result is `None`.
    pub fn begin_flush(&mut self) -> Option<(BorrowedFd<'_>, &[u8])> {
        if self.socket.raw_fd().is_none() || self.has_write_failed {
            self.flush();
            return None;
        }
        let unsent = &self.write_buffer[self.written..];
        if !self.ready.write || unsent.is_empty() {
            return None;
        }
        Some((self.socket.raw_fd()?, unsent))
    }

    /// Records the result of a write from [`begin_flush`](Self::begin_flush).
    #[inline]
    pub fn complete_flush(&mut self, result: io::Result<usize>) {
        self.count_written(result, self.unsent_bytes());
    }

    /// Records the result of a write. Returns how many bytes it took beyond the write buffer's.
    fn count_written(&mut self, result: io::Result<usize>, requested: usize) -> usize {
        let count = result.unwrap_or_else(|error| {
            if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
                self.has_write_failed = true;
                self.ready = SocketReadiness {
                    read: true,
                    write: false,
                    closed: true,
                };
                // A socket reports its error only once, and one that never connected has nothing
                // left to read.
                if self.failure.is_none() && self.total_sent == 0 {
                    self.failure = Some(error);
                }
            }
            0
        });
        let beyond = count.saturating_sub(self.unsent_bytes());
        self.written += count - beyond;
        if self.unsent_bytes() == 0 {
            self.write_buffer.clear();
            self.written = 0;
        }
        self.ready.write &= count == requested;
        self.total_sent += count as u64;
        beyond
    }

    /// Tells the peer that nothing more will be written.
    pub fn shutdown_write(&mut self) {
        self.socket.shutdown_write();
    }

    /// Replaces the read buffer with the last of `spares`, if the read buffer has under `len` bytes
    /// and that spare is larger.
    pub fn reuse_read_buffer(&mut self, len: usize, spares: &mut Vec<Vec<u8>>) {
        if let Some(mut spare) =
            spares.pop_if(|spare| self.read_buffer.len() < len.min(spare.len()))
        {
            spare[..self.unread.len()].copy_from_slice(self.unread());
            self.read_buffer = spare;
            self.unread = 0..self.unread.len();
        }
    }

    /// If the read buffer is over twice the size that the next frame needs, replaces it with a copy
    /// of the unread bytes, and returns the old buffer for reuse.
    pub fn shrink_read_buffer(&mut self) -> Option<Vec<u8>> {
        let needed = self.unread.len() + self.missing_bytes().unwrap_or(0);
        if 2 * needed >= self.read_buffer.len() {
            return None;
        }
        let unread = self.unread().to_vec();
        self.unread = 0..unread.len();
        Some(std::mem::replace(&mut self.read_buffer, unread))
    }

    /// Frees the write buffer if it is empty and its capacity is over `max_capacity`.
    #[inline]
    pub fn shrink_write_buffer(&mut self, max_capacity: usize) {
        if self.unsent_bytes() == 0 && self.write_buffer.capacity() > max_capacity {
            self.write_buffer = Vec::new();
            self.written = 0;
        }
    }
}
