//! A stream with a buffer in each direction, and frames in those.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use embarcadero_protocol::wire::{LENGTH_BYTES, WireFrame};

use super::Socket;
use crate::tcp::TcpInfo;

/// From this size on, a payload is written from where it lies.
const MIN_VECTORED_WRITE: usize = 8 << 10;

/// What a poller has seen happen to a socket.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    /// Bytes have come.
    pub read: bool,
    /// There is room to write.
    pub write: bool,
    /// The peer has hung up, which a read will find after the last bytes.
    pub closed: bool,
}

impl Readiness {
    /// For a caller that has no poller, and just tries.
    pub const ASSUMED: Self = Self {
        read: true,
        write: true,
        closed: false,
    };
}

/// A connection. Its failure is kept, so that the frames which came before it can still be taken.
pub struct FramedSocket {
    socket: Box<dyn Socket>,
    ready: Readiness,
    read_buffer: Vec<u8>,
    unread: Range<usize>,
    write_buffer: Vec<u8>,
    written: usize,
    /// Bytes read and written so far.
    traffic: (u64, u64),
    /// After a failed write the peer's last words may still be there to read.
    has_write_failed: bool,
    failure: Option<io::Error>,
}

impl FramedSocket {
    pub fn new(stream: Box<dyn Socket>) -> Self {
        let (inbox, unread, outbox, written, traffic, is_mute, failure) = Default::default();
        Self {
            socket: stream,
            ready: Readiness::ASSUMED,
            read_buffer: inbox,
            unread,
            write_buffer: outbox,
            written,
            traffic,
            has_write_failed: is_mute,
            failure,
        }
    }

    /// Puts another stream around this one, such as TLS. Nothing may be unread or unwritten. After an
    /// error the channel is at its end.
    pub fn wrap(
        &mut self,
        wrap: impl FnOnce(Box<dyn Socket>) -> io::Result<Box<dyn Socket>>,
    ) -> io::Result<()> {
        self.socket = wrap(std::mem::replace(&mut self.socket, Box::new(io::empty())))?;
        Ok(())
    }

    pub fn set_ready(&mut self, news: Readiness) {
        let Readiness {
            read,
            write,
            closed,
        } = &mut self.ready;
        *read = *read | news.read | news.closed;
        *write = *write | news.write | news.closed;
        *closed |= news.closed;
    }

    /// Why nothing more will be read, once that is so.
    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Whether writing has failed.
    pub fn has_write_failed(&self) -> bool {
        self.has_write_failed
    }

    pub fn is_readable(&self) -> bool {
        self.ready.read && self.failure.is_none()
    }

    /// The bytes read, and the bytes written.
    pub fn traffic(&self) -> (u64, u64) {
        self.traffic
    }

    /// See [`Stream::tcp_info`]. It makes a system call.
    pub fn tcp_info(&self) -> Option<TcpInfo> {
        self.socket.tcp_info()
    }

    /// What has been read and not taken.
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.read_buffer[self.unread.clone()]
    }

    /// The length that the next frame claims, and as much of it as has come.
    #[inline]
    pub fn peek_frame(&self) -> Option<(usize, &[u8])> {
        let (prefix, rest) = self.unread().split_first_chunk::<LENGTH_BYTES>()?;
        let len = u32::from_le_bytes(*prefix) as usize;
        Some((len, &rest[..rest.len().min(len)]))
    }

    /// The bytes that the next frame still lacks, once its length has come.
    #[inline]
    pub fn missing_bytes(&self) -> Option<usize> {
        self.peek_frame().map(|(len, body)| len - body.len())
    }

    /// Takes what [`peek`](Self::peek) shows. It can be [recalled](Self::recall) until the next read.
    #[inline]
    pub fn take_frame(&mut self) -> Range<usize> {
        let body = self.unread.start + LENGTH_BYTES;
        self.unread.start = body + self.peek_frame().expect("a frame has been seen").1.len();
        body..self.unread.start
    }

    #[inline]
    pub fn frame_bytes(&self, frame: Range<usize>) -> &[u8] {
        &self.read_buffer[frame]
    }

    pub fn discard_unread(&mut self) {
        self.unread = 0..0;
    }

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

    /// Reads up to `len` bytes, and says whether there were any.
    pub fn receive(&mut self, len: usize) -> bool {
        let before = self.traffic.0;
        if self.is_readable() {
            self.make_room(len);
            let result = self
                .socket
                .read(&mut self.read_buffer[self.unread.end..][..len]);
            self.complete_receive(result, len);
        }
        self.traffic.0 > before
    }

    /// Reads the `rest` of the next frame into other memory, and up to `len` bytes beyond it into the
    /// inbox. If it is all there the frame is taken, and if not, what has come is added to it.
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

    /// For a poller that reads many sockets at once: the socket, and room for `len` bytes from it.
    /// Any other stream is read here and now.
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

    /// Takes in the result of that read.
    pub fn complete_receive(&mut self, result: io::Result<usize>, len: usize) {
        self.unread.end += self.count_read(result, len);
    }

    fn count_read(&mut self, result: io::Result<usize>, asked: usize) -> usize {
        match result {
            Ok(0) => self.failure = Some(ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                self.ready.read = count == asked || self.ready.closed;
                self.traffic.0 += count as u64;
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

    /// Where frames are appended.
    #[inline]
    pub fn write_buffer(&mut self) -> &mut Vec<u8> {
        if self.written > self.unsent_bytes() {
            self.write_buffer.drain(..std::mem::take(&mut self.written));
        }
        &mut self.write_buffer
    }

    /// Adds a frame to the backlog. A large one is written at once, and only what is left of it is copied.
    #[inline]
    pub fn send<'a>(&mut self, frame: impl WireFrame<'a>) {
        let mut rest = frame.encode_head(self.write_buffer());
        if rest.len() >= MIN_VECTORED_WRITE && !self.has_write_failed {
            let backlog = &self.write_buffer[self.written..];
            let asked = backlog.len() + rest.len();
            let result = self
                .socket
                .write_vectored(&[IoSlice::new(backlog), IoSlice::new(rest)]);
            rest = &rest[self.count_written(result, asked)..];
        }
        self.write_buffer.extend_from_slice(rest);
    }

    /// Writes what it can of the backlog.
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

    /// For a poller that writes many sockets at once: the socket, and its backlog if that can be
    /// written. Any other stream is flushed here and now.
    pub fn begin_flush(&mut self) -> Option<(BorrowedFd<'_>, &[u8])> {
        if self.socket.raw_fd().is_none() || self.has_write_failed {
            self.flush();
            return None;
        }
        let backlog = &self.write_buffer[self.written..];
        Some((self.socket.raw_fd()?, backlog)).filter(|_| self.ready.write && !backlog.is_empty())
    }

    /// Takes in the result of that write.
    pub fn complete_flush(&mut self, result: io::Result<usize>) {
        self.count_written(result, self.unsent_bytes());
    }

    /// Returns the bytes that were written beyond the backlog.
    fn count_written(&mut self, result: io::Result<usize>, asked: usize) -> usize {
        let count = result.unwrap_or_else(|error| {
            if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
                self.has_write_failed = true;
                self.ready = Readiness {
                    read: true,
                    write: false,
                    closed: true,
                };
                // A socket reports why only once, and a stream that never connected has nothing to read.
                self.failure = self
                    .failure
                    .take()
                    .or(Some(error).filter(|_| self.traffic.1 == 0));
            }
            0
        });
        let beyond = count.saturating_sub(self.unsent_bytes());
        self.written += count - beyond;
        if self.unsent_bytes() == 0 {
            self.write_buffer.clear();
            self.written = 0;
        }
        self.ready.write &= count == asked;
        self.traffic.1 += count as u64;
        beyond
    }

    /// Tells the peer that nothing more will be written.
    pub fn shutdown_write(&mut self) {
        self.socket.shutdown_write();
    }

    /// Gives it a buffer to read into, if its own has under `len` bytes and there is a larger one to spare.
    pub fn reuse_read_buffer(&mut self, len: usize, spares: &mut Vec<Vec<u8>>) {
        if let Some(mut spare) =
            spares.pop_if(|spare| self.read_buffer.len() < len.min(spare.len()))
        {
            spare[..self.unread.len()].copy_from_slice(self.unread());
            self.read_buffer = spare;
            self.unread = 0..self.unread.len();
        }
    }

    /// Gives up an inbox that is over twice what its next frame needs, and keeps only what is unread.
    pub fn shrink_read_buffer(&mut self) -> Option<Vec<u8>> {
        let unread = self.unread.len();
        (2 * (unread + self.missing_bytes().unwrap_or(0)) < self.read_buffer.len()).then(|| {
            let kept = self.unread().to_vec();
            self.unread = 0..unread;
            std::mem::replace(&mut self.read_buffer, kept)
        })
    }

    /// Frees an outbox that has been written, if it has room for over `kept` bytes.
    pub fn shrink_write_buffer(&mut self, kept: usize) {
        if self.unsent_bytes() == 0 && self.write_buffer.capacity() > kept {
            self.write_buffer = Vec::new();
            self.written = 0;
        }
    }
}
