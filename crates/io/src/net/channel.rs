//! A stream with a buffer in each direction, and frames in those.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use embarcadero_protocol::wire::{Frame, PREFIX};

use super::Stream;
use crate::tcp::TcpInfo;

/// From this size on, a payload is written from where it lies.
const GATHERED: usize = 8 << 10;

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
pub struct Channel {
    stream: Box<dyn Stream>,
    ready: Readiness,
    inbox: Vec<u8>,
    unread: Range<usize>,
    outbox: Vec<u8>,
    written: usize,
    /// Bytes read and written so far.
    traffic: (u64, u64),
    /// After a failed write the peer's last words may still be there to read.
    is_mute: bool,
    failure: Option<io::Error>,
}

impl Channel {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        let (inbox, unread, outbox, written, traffic, is_mute, failure) = Default::default();
        Self {
            stream,
            ready: Readiness::ASSUMED,
            inbox,
            unread,
            outbox,
            written,
            traffic,
            is_mute,
            failure,
        }
    }

    /// Puts another stream around this one, such as TLS. Nothing may be unread or unwritten. After an
    /// error the channel is at its end.
    pub fn wrap(
        &mut self,
        wrap: impl FnOnce(Box<dyn Stream>) -> io::Result<Box<dyn Stream>>,
    ) -> io::Result<()> {
        self.stream = wrap(std::mem::replace(&mut self.stream, Box::new(io::empty())))?;
        Ok(())
    }

    pub fn note(&mut self, news: Readiness) {
        let Readiness {
            read,
            write,
            closed,
        } = &mut self.ready;
        (*read, *write, *closed) = (
            *read | news.read | news.closed,
            *write | news.write | news.closed,
            *closed | news.closed,
        );
    }

    /// Why nothing more will be read, once that is so.
    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Whether writing has failed.
    pub fn is_mute(&self) -> bool {
        self.is_mute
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
        self.stream.tcp_info()
    }

    /// What has been read and not taken.
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.inbox[self.unread.clone()]
    }

    /// The length that the next frame claims, and as much of it as has come.
    #[inline]
    pub fn peek(&self) -> Option<(usize, &[u8])> {
        let (prefix, rest) = self.unread().split_first_chunk::<PREFIX>()?;
        let len = u32::from_le_bytes(*prefix) as usize;
        Some((len, &rest[..rest.len().min(len)]))
    }

    /// The bytes that the next frame still lacks, once its length has come.
    #[inline]
    pub fn lacking(&self) -> Option<usize> {
        self.peek().map(|(len, body)| len - body.len())
    }

    /// Takes what [`peek`](Self::peek) shows. It can be [recalled](Self::recall) until the next read.
    #[inline]
    pub fn take(&mut self) -> Range<usize> {
        let body = self.unread.start + PREFIX;
        self.unread.start = body + self.peek().expect("a frame has been seen").1.len();
        body..self.unread.start
    }

    #[inline]
    pub fn recall(&self, frame: Range<usize>) -> &[u8] {
        &self.inbox[frame]
    }

    pub fn discard_unread(&mut self) {
        self.unread = 0..0;
    }

    fn make_room(&mut self, len: usize) -> &mut [u8] {
        if self.unread.is_empty() || self.inbox.len() - self.unread.end < len {
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.inbox.len() < self.unread.end + len {
            self.inbox
                .reserve_exact(self.unread.end + len - self.inbox.len());
            self.inbox.resize(self.unread.end + len, 0);
        }
        &mut self.inbox[self.unread.end..][..len]
    }

    /// Reads up to `len` bytes, and says whether there were any.
    pub fn fill(&mut self, len: usize) -> bool {
        let before = self.traffic.0;
        if self.is_readable() {
            self.make_room(len);
            let result = self.stream.read(&mut self.inbox[self.unread.end..][..len]);
            self.filled(result, len);
        }
        self.traffic.0 > before
    }

    /// Reads the `rest` of the next frame into other memory, and up to `len` bytes beyond it into the
    /// inbox. If it is all there the frame is taken, and if not, what has come is added to it.
    pub fn divert(&mut self, rest: &mut [u8], len: usize) -> bool {
        self.make_room(len);
        let (wanted, room) = (rest.len(), &mut self.inbox[self.unread.end..][..len]);
        let result = self
            .stream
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
    pub fn lend_inbox(&mut self, len: usize) -> Option<(BorrowedFd<'_>, &mut [u8])> {
        if self.stream.socket().is_none() {
            self.fill(len);
            return None;
        }
        self.make_room(len);
        Some((
            self.stream.socket()?,
            &mut self.inbox[self.unread.end..][..len],
        ))
    }

    /// Takes in the result of that read.
    pub fn filled(&mut self, result: io::Result<usize>, len: usize) {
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
    pub fn backlog(&self) -> usize {
        self.outbox.len() - self.written
    }

    /// Where frames are appended.
    #[inline]
    pub fn outbox(&mut self) -> &mut Vec<u8> {
        if self.written > self.backlog() {
            self.outbox.drain(..std::mem::take(&mut self.written));
        }
        &mut self.outbox
    }

    /// Adds a frame to the backlog. A large one is written at once, and only what is left of it is copied.
    #[inline]
    pub fn send<'a>(&mut self, frame: impl Frame<'a>) {
        let mut rest = frame.encode_head(self.outbox());
        if rest.len() >= GATHERED && !self.is_mute {
            let backlog = &self.outbox[self.written..];
            let asked = backlog.len() + rest.len();
            let result = self
                .stream
                .write_vectored(&[IoSlice::new(backlog), IoSlice::new(rest)]);
            rest = &rest[self.count_written(result, asked)..];
        }
        self.outbox.extend_from_slice(rest);
    }

    /// Writes what it can of the backlog.
    pub fn flush(&mut self) {
        if self.is_mute {
            self.written = self.outbox.len();
        } else if self.ready.write {
            let result = match self.backlog() {
                0 => self.stream.flush().map(|()| 0),
                _ => self.stream.write(&self.outbox[self.written..]),
            };
            self.flushed(result);
        }
    }

    /// For a poller that writes many sockets at once: the socket, and its backlog if that can be
    /// written. Any other stream is flushed here and now.
    pub fn lend_outbox(&mut self) -> Option<(BorrowedFd<'_>, &[u8])> {
        if self.stream.socket().is_none() || self.is_mute {
            self.flush();
            return None;
        }
        let backlog = &self.outbox[self.written..];
        Some((self.stream.socket()?, backlog)).filter(|_| self.ready.write && !backlog.is_empty())
    }

    /// Takes in the result of that write.
    pub fn flushed(&mut self, result: io::Result<usize>) {
        self.count_written(result, self.backlog());
    }

    /// Returns the bytes that were written beyond the backlog.
    fn count_written(&mut self, result: io::Result<usize>, asked: usize) -> usize {
        let count = result.unwrap_or_else(|error| {
            if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
                self.is_mute = true;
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
        let beyond = count.saturating_sub(self.backlog());
        self.written += count - beyond;
        if self.backlog() == 0 {
            self.outbox.clear();
            self.written = 0;
        }
        self.ready.write &= count == asked;
        self.traffic.1 += count as u64;
        beyond
    }

    /// Tells the peer that nothing more will be written.
    pub fn finish(&mut self) {
        self.stream.finish();
    }

    /// Gives it a buffer to read into, if its own has under `len` bytes and there is a larger one to spare.
    pub fn borrow_inbox(&mut self, len: usize, spares: &mut Vec<Vec<u8>>) {
        if let Some(mut spare) = spares.pop_if(|spare| self.inbox.len() < len.min(spare.len())) {
            spare[..self.unread.len()].copy_from_slice(self.unread());
            (self.inbox, self.unread) = (spare, 0..self.unread.len());
        }
    }

    /// Gives up an inbox that is over twice what its next frame needs, and keeps only what is unread.
    pub fn slim_inbox(&mut self) -> Option<Vec<u8>> {
        let unread = self.unread.len();
        (2 * (unread + self.lacking().unwrap_or(0)) < self.inbox.len()).then(|| {
            let kept = self.unread().to_vec();
            self.unread = 0..unread;
            std::mem::replace(&mut self.inbox, kept)
        })
    }

    /// Frees an outbox that has been written, if it has room for over `kept` bytes.
    pub fn slim_outbox(&mut self, kept: usize) {
        if self.backlog() == 0 && self.outbox.capacity() > kept {
            (self.outbox, self.written) = (Vec::new(), 0);
        }
    }
}
