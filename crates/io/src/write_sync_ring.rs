//! Some writes with an fdatasync linked to them, through io_uring.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, squeue, types};
use nix::libc::ECANCELED;

/// The user data of the sync. A write's is its length.
const SYNC: u64 = u64::MAX;

/// A file, an offset in it, and the bytes that go there.
pub type FileWrite<'a> = (&'a File, u64, &'a [u8]);

/// How the writes ended.
pub enum WriteCompletion {
    /// All was written, and this is what the sync said.
    Synced(io::Result<()>),
    /// A write failed or was short, or the sync never ran.
    Unfinished,
}

/// One job at a time. `T` owns its files and its bytes, and is kept until the kernel is done.
pub struct WriteSyncRing<T> {
    ring: IoUring,
    /// Boxed, so that the bytes stay where they are even if they lie in `T` itself.
    owner: Option<Box<T>>,
    /// The operations that have been submitted for it.
    operations: usize,
}

impl<T> WriteSyncRing<T> {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::new(4)?;
        if !ring.params().is_feature_ext_arg() {
            return Err(io::Error::other("it needs Linux 5.11"));
        }
        // A filter may allow a ring to be made and not to be entered.
        ring.submit()?;
        Ok(Self {
            ring,
            owner: None,
            operations: 0,
        })
    }

    /// Begins the writes that `what` finds, which go to one inode, one after the other. Gives the owner
    /// back if it finds none.
    ///
    /// # Panics
    /// When the last job has not been reaped.
    pub fn submit(
        &mut self,
        owner: T,
        what: fn(&T) -> Option<[FileWrite<'_>; 3]>,
    ) -> Result<(), T> {
        assert!(self.owner.is_none());
        let Some(writes) = what(self.owner.insert(Box::new(owner))) else {
            return Err(*self.owner.take().expect("it has just been put there"));
        };
        let mut queue = self.ring.submission();
        let mut push = |operation: squeue::Entry, result: u64| {
            let link = if result == SYNC {
                squeue::Flags::empty()
            } else {
                squeue::Flags::IO_LINK
            };
            // SAFETY: the files and the bytes are borrowed from `self.owner`, which is not touched,
            // moved or dropped until every operation has completed.
            unsafe { queue.push(&operation.flags(link).user_data(result)) }.expect("there is room");
        };
        let fd = |file: &File| types::Fd(file.as_raw_fd());
        for (file, offset, bytes) in writes.into_iter().filter(|write| !write.2.is_empty()) {
            let write = opcode::Write::new(fd(file), bytes.as_ptr(), bytes.len() as u32);
            push(write.offset(offset).build(), bytes.len() as u64);
        }
        push(
            opcode::Fsync::new(fd(writes[0].0))
                .flags(types::FsyncFlags::DATASYNC)
                .build(),
            SYNC,
        );
        self.operations = queue.len();
        drop(queue);
        // If this is interrupted, `reap` submits them.
        let _ = self.ring.submit();
        Ok(())
    }

    /// The owner, if every operation is over, or is within `wait`.
    pub fn reap(&mut self, wait: Duration) -> Option<(T, WriteCompletion)> {
        self.owner.as_ref()?;
        if self.ring.completion().len() < self.operations && !wait.is_zero() {
            let timeout = wait.into();
            let arguments = types::SubmitArgs::new().timespec(&timeout);
            // A timeout or a signal only means that there is nothing yet.
            let _ = self
                .ring
                .submitter()
                .submit_with_args(self.operations, &arguments);
        }
        let completions = Some(self.ring.completion()).filter(|it| it.len() == self.operations)?;
        let mut is_whole = true;
        let mut errno = 0;
        for completion in completions {
            match completion.user_data() {
                SYNC => errno = -completion.result(),
                expected => is_whole &= i64::from(completion.result()) == expected as i64,
            }
        }
        let completion = match errno {
            0 if is_whole => WriteCompletion::Synced(Ok(())),
            0 | ECANCELED => WriteCompletion::Unfinished,
            errno => WriteCompletion::Synced(Err(io::Error::from_raw_os_error(errno))),
        };
        Some((*self.owner.take()?, completion))
    }
}

impl<T> Drop for WriteSyncRing<T> {
    /// The kernel may still be reading the bytes.
    fn drop(&mut self) {
        while self.owner.is_some() {
            self.reap(Duration::from_secs(1));
        }
    }
}
