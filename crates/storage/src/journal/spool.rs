//! Writing and syncing one group: in the background through io_uring, or at once with plain calls.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::uring::{Completion, SyncedWrites, Write};

use super::{DiskFile, Group};

/// A group, and where it goes.
pub struct Job {
    /// The segment.
    pub file: Arc<dyn DiskFile>,
    /// The place in it.
    pub offset: u64,
    /// The bytes.
    pub group: Group,
}

/// Why a job is not durable.
pub enum Failure {
    /// Not all of it was written.
    Write(io::Error),
    /// Nobody knows what is on disk.
    Sync(io::Error),
}

/// Does one job at a time.
pub trait Spool: Send {
    /// How it writes, for people to read.
    fn name(&self) -> &'static str;
    /// Begins a job.
    fn submit(&mut self, job: Job);
    /// Gives the job back if it is over, or is within `wait`.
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

/// Does its job when it is asked for the result.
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

/// Leaves its job to the kernel, so that the next group is gathered meanwhile.
///
/// The whole pages of a bulky group go straight to the disk. Allocating and filling page cache for them
/// would take several times as long as the disk does. No page is ever written both ways.
pub struct UringSpool {
    /// With each job, its file opened for direct writes, if it is to have any.
    ring: SyncedWrites<(Job, Option<File>)>,
    /// Takes a job that the ring does not.
    plain: PlainSpool,
}

/// Not every file system allows this.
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
        // The ring would hand it to a worker of the kernel's and back, which is two more wake-ups.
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
                // A short write does not say why. Plain calls finish it, or do.
                ((job, _), Completion::Unfinished) => job.run(),
            })
        })
    }
}
