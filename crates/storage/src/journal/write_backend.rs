//! The two ways to write and sync a group of frames: in the background through io_uring, or at
//! once with `pwrite` and `fdatasync`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::write_sync_ring::{UringFileWrite, UringWriteCompletion, WriteSyncUring};

use super::{DiskFile, GroupCommitBuffer};

/// A group of frames to write and sync, and its destination.
pub struct JournalWriteRequest {
    /// The segment's file.
    pub file: Arc<dyn DiskFile>,
    /// The offset in that file.
    pub offset: u64,
    /// The frames, already sealed.
    pub group: GroupCommitBuffer,
}

/// Why a [`JournalWriteRequest`] did not become durable.
pub enum JournalWriteFailure {
    /// The write failed, perhaps after writing a part.
    Write(io::Error),
    /// The sync failed, so nobody knows what is on disk.
    Sync(io::Error),
}

/// Writes and syncs one [`JournalWriteRequest`] at a time.
pub trait JournalWriteBackend: Send {
    /// The backend's name, for the log.
    fn name(&self) -> &'static str;
    /// Starts a request.
    fn submit(&mut self, request: JournalWriteRequest);
    /// Returns the request and its result, if the request completes within `wait`.
    fn wait_for_completion(
        &mut self,
        wait: Duration,
    ) -> Option<(JournalWriteRequest, Result<(), JournalWriteFailure>)>;
}

impl JournalWriteRequest {
    /// Padding is written one page at a time. One large write would get one large folio in the page
    /// cache, all of which the file system would examine for each later record and each sync.
    fn write(&self) -> io::Result<()> {
        let (frames, mut padding) = self.group.bytes().split_at(self.group.size() as usize);
        self.file.write(self.offset, frames)?;
        let mut offset = self.offset + frames.len() as u64;
        while !padding.is_empty() {
            let to_page_end = GroupCommitBuffer::PAGE - offset as usize % GroupCommitBuffer::PAGE;
            let (piece, rest) = padding.split_at(to_page_end.min(padding.len()));
            self.file.write(offset, piece)?;
            offset += piece.len() as u64;
            padding = rest;
        }
        Ok(())
    }

    fn write_and_sync(self) -> (Self, Result<(), JournalWriteFailure>) {
        let written = self.write().map_err(JournalWriteFailure::Write);
        let synced = written.and_then(|()| self.file.sync().map_err(JournalWriteFailure::Sync));
        (self, synced)
    }
}

/// Writes and syncs with blocking calls, at the moment that it is asked for the result.
#[derive(Default)]
pub struct PwriteBackend(Option<JournalWriteRequest>);

impl JournalWriteBackend for PwriteBackend {
    fn name(&self) -> &'static str {
        "pwrite"
    }

    fn submit(&mut self, request: JournalWriteRequest) {
        self.0 = Some(request);
    }

    fn wait_for_completion(
        &mut self,
        _: Duration,
    ) -> Option<(JournalWriteRequest, Result<(), JournalWriteFailure>)> {
        self.0.take().map(JournalWriteRequest::write_and_sync)
    }
}

/// Leaves the write and the sync to the kernel, so that the next group is filled meanwhile.
///
/// The whole pages of a bulk group go straight to the disk with `O_DIRECT`. Allocating and filling
/// page cache for them would take several times as long as the disk does. No page is ever written
/// both directly and through the cache.
pub struct UringWriteBackend {
    ring: WriteSyncUring<InFlightUringWrite>,
    /// Takes small requests, and any request that the ring refuses.
    fallback: PwriteBackend,
}

/// A request, with all that must stay alive while the kernel writes it.
struct InFlightUringWrite {
    request: JournalWriteRequest,
    /// The request's file opened for `O_DIRECT`, if it has pages to write that way.
    direct: Option<File>,
}

/// Opens the file again with `O_DIRECT`, unless its file system refuses that.
fn open_direct(file: &File) -> Option<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::options()
        .write(true)
        .custom_flags(nix::libc::O_DIRECT)
        .open(path)
        .ok()
}

/// Splits a request into the bytes before its whole pages, those pages, and the bytes after them.
fn split_writes(
    InFlightUringWrite { request, direct }: &InFlightUringWrite,
) -> Option<[UringFileWrite<'_>; 3]> {
    let file = request.file.as_file()?;
    let offset = request.offset;
    let bytes = request.group.bytes();
    let write = |file, offset, bytes| UringFileWrite {
        file,
        offset,
        bytes,
    };
    let Some(direct) = direct else {
        return Some([
            write(file, offset, bytes),
            write(file, 0, &[]),
            write(file, 0, &[]),
        ]);
    };
    let start = offset.next_multiple_of(GroupCommitBuffer::PAGE as u64);
    let (head, rest) = bytes.split_at((start - offset) as usize);
    let (pages, tail) =
        rest.split_at(rest.len() / GroupCommitBuffer::PAGE * GroupCommitBuffer::PAGE);
    Some([
        write(file, offset, head),
        write(direct, start, pages),
        write(file, start + pages.len() as u64, tail),
    ])
}

impl UringWriteBackend {
    /// Fails where io_uring is blocked, or is too old.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ring: WriteSyncUring::new()?,
            fallback: PwriteBackend::default(),
        })
    }
}

impl JournalWriteBackend for UringWriteBackend {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn submit(&mut self, request: JournalWriteRequest) {
        // The ring would hand the write to a kernel worker and back, at two more wake-ups.
        if request.group.is_small() {
            return self.fallback.submit(request);
        }
        let direct = request
            .file
            .as_file()
            .filter(|_| request.group.is_bulk())
            .and_then(open_direct);
        if let Err(refused) = self
            .ring
            .submit(InFlightUringWrite { request, direct }, split_writes)
        {
            self.fallback.submit(refused.request);
        }
    }

    fn wait_for_completion(
        &mut self,
        wait: Duration,
    ) -> Option<(JournalWriteRequest, Result<(), JournalWriteFailure>)> {
        if let Some(completed) = self.fallback.wait_for_completion(wait) {
            return Some(completed);
        }
        let (submitted, completion) = self.ring.reap(wait)?;
        match completion {
            UringWriteCompletion::Synced(synced) => {
                Some((submitted.request, synced.map_err(JournalWriteFailure::Sync)))
            }
            // A short write gives no reason. Blocking calls either finish it or report why not.
            UringWriteCompletion::Unfinished => Some(submitted.request.write_and_sync()),
        }
    }
}
