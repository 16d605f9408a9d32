//! The two ways to write and sync a group of frames: in the background through io_uring, or at
//! once with `pwrite` and `fdatasync`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::uring::{Completion, SyncedWrites, Write};

use super::{DiskFile, Group};

/// A group of frames to write and sync, and its destination.
pub struct Job {
    /// The segment's file.
    pub file: Arc<dyn DiskFile>,
    /// The offset in that file.
    pub offset: u64,
    /// The frames, already sealed.
    pub group: Group,
}

/// Why a [`WriteRequest`] did not become durable.
pub enum Failure {
    /// The write failed, perhaps after writing a part.
    Write(io::Error),
    /// The sync failed, so nobody knows what is on disk.
    Sync(io::Error),
}

/// Writes and syncs one [`WriteRequest`] at a time.
pub trait Spool: Send {
    /// The backend's name, for the log.
    fn name(&self) -> &'static str;
    /// Starts a request.
    fn submit(&mut self, job: Job);
    /// Returns the request and its result, if the request completes within `wait`.
    fn reap(&mut self, wait: Duration) -> Option<(Job, Result<(), Failure>)>;
}

impl Job {
    fn run(self) -> (Self, Result<(), Failure>) {
        let written = self
            .file
            .write(self.offset, self.group.bytes())
            .map_err(Failure::Write);
        let synced = written.and_then(|()| self.file.sync().map_err(Failure::Sync));
        (self, synced)
    }
}

/// Writes and syncs with blocking calls, at the moment that it is asked for the result.
#[derive(Default)]
pub struct PlainSpool(Option<Job>);

impl Spool for PlainSpool {
    fn name(&self) -> &'static str {
        "pwrite"
    }

    fn submit(&mut self, job: Job) {
        self.0 = Some(job);
    }

    fn reap(&mut self, _: Duration) -> Option<(Job, Result<(), Failure>)> {
        self.0.take().map(Job::run)
    }
}

/// Leaves the write and the sync to the kernel, so that the next group is filled meanwhile.
///
/// The whole pages of a bulk group go straight to the disk with `O_DIRECT`. Allocating and filling
/// page cache for them would take several times as long as the disk does. No page is ever written
/// both directly and through the cache.
pub struct UringSpool {
    /// Each request comes with its file opened for `O_DIRECT`, if it has pages to write that way.
    ring: SyncedWrites<(Job, Option<File>)>,
    /// Takes small requests, and any request that the ring refuses.
    plain: PlainSpool,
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

fn pieces((job, direct): &(Job, Option<File>)) -> Option<[Write<'_>; 3]> {
    let (file, offset, bytes) = (job.file.as_file()?, job.offset, job.group.bytes());
    let Some(direct) = direct else {
        return Some([(file, offset, bytes), (file, 0, &[]), (file, 0, &[])]);
    };
    let start = offset.next_multiple_of(Group::PAGE as u64);
    let (head, rest) = bytes.split_at((start - offset) as usize);
    let (pages, tail) = rest.split_at(rest.len() / Group::PAGE * Group::PAGE);
    Some([
        (file, offset, head),
        (direct, start, pages),
        (file, start + pages.len() as u64, tail),
    ])
}

impl UringSpool {
    /// Fails where io_uring is blocked, or is too old.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ring: SyncedWrites::new()?,
            plain: PlainSpool::default(),
        })
    }
}

impl Spool for UringSpool {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn submit(&mut self, job: Job) {
        // The ring would hand the write to a kernel worker and back, at two more wake-ups.
        if job.group.is_small() {
            return self.plain.submit(job);
        }
        let direct = job
            .file
            .as_file()
            .filter(|_| job.group.is_bulky())
            .and_then(open_direct);
        if let Err((job, _)) = self.ring.submit((job, direct), pieces) {
            self.plain.submit(job);
        }
    }

    fn reap(&mut self, wait: Duration) -> Option<(Job, Result<(), Failure>)> {
        self.plain.reap(wait).or_else(|| {
            Some(match self.ring.reap(wait)? {
                ((job, _), Completion::Synced(synced)) => (job, synced.map_err(Failure::Sync)),
                // A short write gives no reason. Blocking calls either finish it or report why not.
                ((job, _), Completion::Unfinished) => job.run(),
            })
        })
    }
}
