//! A write with an fdatasync linked to it, through io_uring.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, squeue, types};

const WRITE: u64 = 0;
const SYNC: u64 = 1;

/// A file, an offset in it, and the bytes that go there.
pub type Write<'a> = (&'a File, u64, &'a [u8]);

/// How a write ended.
pub enum Completion {
    /// All of it was written, and this is what the sync said.
    Synced(io::Result<()>),
    /// The write failed or was short, or the sync never ran.
    Unfinished,
}

/// One write at a time. `T` owns its file and its bytes, and is kept until the kernel is done.
pub struct SyncedWrites<T> {
    ring: IoUring,
    /// Boxed, so that the bytes stay where they are even if they lie in `T` itself.
    owner: Option<Box<T>>,
    len: u32,
    results: [Option<i32>; 2],
}

impl<T> SyncedWrites<T> {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::new(2)?;
        if !ring.params().is_feature_ext_arg() {
            return Err(io::Error::other("it needs Linux 5.11"));
        }
        // A filter may allow a ring to be made and not to be entered.
        ring.submit()?;
        Ok(Self { ring, owner: None, len: 0, results: [None; 2] })
    }

    /// Begins to write the bytes that `what` finds, at the offset, to the file. Gives the owner back
    /// if it finds none that one call can write.
    ///
    /// # Panics
    /// When the last write has not been reaped.
    pub fn submit(&mut self, owner: T, what: fn(&T) -> Option<Write<'_>>) -> Result<(), T> {
        assert!(self.owner.is_none());
        let Some((file, offset, bytes)) =
            what(self.owner.insert(Box::new(owner))).filter(|it| it.2.len() < 1 << 30)
        else {
            return Err(*self.owner.take().expect("it has just been put there"));
        };
        let file = types::Fd(file.as_raw_fd());
        (self.len, self.results) = (bytes.len() as u32, [None; 2]);
        let write = opcode::Write::new(file, bytes.as_ptr(), self.len).offset(offset).build();
        let sync = opcode::Fsync::new(file).flags(types::FsyncFlags::DATASYNC).build();
        let linked = [write.flags(squeue::Flags::IO_LINK).user_data(WRITE), sync.user_data(SYNC)];
        // SAFETY: the file and the bytes are borrowed from `self.owner`, which is not touched, moved
        // or dropped until both operations have completed.
        unsafe { self.ring.submission().push_multiple(&linked) }.expect("the queue is empty");
        // If this is interrupted, `reap` submits them.
        let _ = self.ring.submit();
        Ok(())
    }

    /// The owner, if both operations are over, or are within `wait`.
    pub fn reap(&mut self, wait: Duration) -> Option<(T, Completion)> {
        self.owner.as_ref()?;
        let awaited = self.results.iter().filter(|result| result.is_none()).count();
        if self.ring.completion().len() < awaited && !wait.is_zero() {
            let timeout = wait.into();
            // A timeout or a signal only means that there is nothing yet.
            let _ = self
                .ring
                .submitter()
                .submit_with_args(awaited, &types::SubmitArgs::new().timespec(&timeout));
        }
        for completion in self.ring.completion() {
            self.results[completion.user_data() as usize] = Some(completion.result());
        }
        let [Some(written), Some(synced)] = self.results else { return None };
        let completion = match -synced {
            nix::libc::ECANCELED => Completion::Unfinished,
            0 if written != self.len as i32 => Completion::Unfinished,
            0 => Completion::Synced(Ok(())),
            errno => Completion::Synced(Err(io::Error::from_raw_os_error(errno))),
        };
        Some((*self.owner.take()?, completion))
    }
}

impl<T> Drop for SyncedWrites<T> {
    /// The kernel may still be reading the bytes.
    fn drop(&mut self) {
        while self.owner.is_some() {
            self.reap(Duration::from_secs(1));
        }
    }
}
