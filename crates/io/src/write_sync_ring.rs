//! Submits a few file writes and a linked fdatasync through io_uring, in one system call.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, squeue, types};
use nix::libc::ECANCELED;

/// The sync's user data. A write's user data is its length.
const SYNC: u64 = u64::MAX;

/// One write of bytes at an offset in a file.
pub struct UringFileWrite<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub bytes: &'a [u8],
}

/// How the writes ended.
pub enum UringWriteCompletion {
    /// Every byte was written. This is the sync's result.
    Synced(io::Result<()>),
    /// A write failed or was short, or the sync never ran.
    Unfinished,
}

/// An io_uring that runs one group of writes and its sync at a time. `T` owns the group's files and
/// bytes, and the ring keeps it until the kernel is done with them.
pub struct WriteSyncUring<T> {
    ring: IoUring,
    /// Boxed, so that the bytes stay where they are even if they lie in `T` itself.
    owner: Option<Box<T>>,
    /// How many operations have been submitted for `owner`.
    operations: usize,
}

impl<T> WriteSyncUring<T> {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::new(4)?;
        if !ring.params().is_feature_ext_arg() {
            return Err(io::Error::other("the kernel is older than Linux 5.11"));
        }
        // A seccomp filter may allow creating a ring and still forbid entering it.
        ring.submit()?;
        Ok(Self {
            ring,
            owner: None,
            operations: 0,
        })
    }

    /// Submits the writes that `writes_of` finds in `owner`, in order, and then a sync. The writes
    /// must all go to one inode. Gives `owner` back if `writes_of` returns `None`.
    ///
    /// # Panics
    /// If the previous group has not been reaped.
    pub fn submit(
        &mut self,
        owner: T,
        writes_of: fn(&T) -> Option<[UringFileWrite<'_>; 3]>,
    ) -> Result<(), T> {
        assert!(self.owner.is_none());
        let Some(writes) = writes_of(self.owner.insert(Box::new(owner))) else {
            return Err(*self.owner.take().expect("it has just been put there"));
        };
        let mut queue = self.ring.submission();
        let mut push = |operation: squeue::Entry, user_data: u64| {
            let link = if user_data == SYNC {
                squeue::Flags::empty()
            } else {
                squeue::Flags::IO_LINK
            };
            // SAFETY: the files and the bytes are borrowed from `self.owner`, which is not touched,
            // moved or dropped until every operation has completed.
            unsafe { queue.push(&operation.flags(link).user_data(user_data)) }
                .expect("there is room");
        };
        let fd = |file: &File| types::Fd(file.as_raw_fd());
        for &UringFileWrite {
            file,
            offset,
            bytes,
        } in writes.iter().filter(|write| !write.bytes.is_empty())
        {
            let write = opcode::Write::new(fd(file), bytes.as_ptr(), bytes.len() as u32);
            push(write.offset(offset).build(), bytes.len() as u64);
        }
        push(
            opcode::Fsync::new(fd(writes[0].file))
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

    /// Waits up to `wait` for the group's operations. Once all have ended, returns their owner and
    /// their outcome.
    pub fn reap(&mut self, wait: Duration) -> Option<(T, UringWriteCompletion)> {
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
        let completions = self.ring.completion();
        if completions.len() != self.operations {
            return None;
        }
        let mut is_whole = true;
        let mut errno = 0;
        for completion in completions {
            match completion.user_data() {
                SYNC => errno = -completion.result(),
                expected => is_whole &= i64::from(completion.result()) == expected as i64,
            }
        }
        let completion = match errno {
            0 if is_whole => UringWriteCompletion::Synced(Ok(())),
            0 | ECANCELED => UringWriteCompletion::Unfinished,
            errno => UringWriteCompletion::Synced(Err(io::Error::from_raw_os_error(errno))),
        };
        Some((*self.owner.take()?, completion))
    }
}

impl<T> Drop for WriteSyncUring<T> {
    /// Waits for the operations, since the kernel may still be reading the owner's bytes.
    fn drop(&mut self) {
        while self.owner.is_some() {
            self.reap(Duration::from_secs(1));
        }
    }
}
