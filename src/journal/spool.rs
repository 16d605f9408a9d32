//! Writing and syncing one group: in the background through io_uring, or at once with plain calls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::{DiskFile, Group};
use crate::sys::uring::{Completion, SyncedWrites};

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
        let written = self.file.write(self.offset, self.group.bytes()).map_err(Failure::Write);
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
pub struct UringSpool {
    ring: SyncedWrites<Job>,
    /// Takes a job that the ring does not.
    plain: PlainSpool,
}

impl UringSpool {
    /// Fails where io_uring is blocked, or is too old.
    pub fn new() -> io::Result<Self> {
        Ok(Self { ring: SyncedWrites::new()?, plain: PlainSpool::default() })
    }
}

impl Spool for UringSpool {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn submit(&mut self, job: Job) {
        if let Err(job) =
            self.ring.submit(job, |job| Some((job.file.as_file()?, job.offset, job.group.bytes())))
        {
            self.plain.submit(job);
        }
    }

    fn reap(&mut self, wait: Duration) -> Option<(Job, Result<(), Failure>)> {
        self.plain.reap(wait).or_else(|| {
            Some(match self.ring.reap(wait)? {
                (job, Completion::Synced(synced)) => (job, synced.map_err(Failure::Sync)),
                // A short write does not say why. Plain calls finish it, or do.
                (job, Completion::Unfinished) => job.run(),
            })
        })
    }
}
