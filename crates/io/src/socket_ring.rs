//! Sockets through io_uring: standing polls say which have news, and many reads or writes that do not
//! wait go in one system call. The kernel holds no buffer between calls, so an idle socket costs none.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use embarcadero_shm::fork::CloseOnFork;
use io_uring::types::{Fd, SubmitArgs};
use io_uring::{IoUring, cqueue, opcode, squeue};
use nix::libc::{MSG_DONTWAIT, MSG_NOSIGNAL, POLLERR, POLLIN, POLLOUT, POLLRDHUP};

/// The user data of a transfer is this and its index. That of a poll is its token.
const TRANSFER: u64 = 1 << 62;
const UNWATCH: u64 = 1 << 63;

const NOT_FORKED: &str = "a forked child does not have the ring's thread";

pub enum SocketTransfer<'a> {
    Receive(BorrowedFd<'a>, &'a mut [u8]),
    Send(BorrowedFd<'a>, &'a [u8]),
}

/// It can be used only on the thread that has made it.
pub struct SocketRing {
    /// A ring's polls keep their sockets open for as long as any process has its descriptor or its mappings.
    ring: CloseOnFork<IoUring>,
    watched: HashMap<u64, RawFd>,
    /// Tokens and their events.
    events: Vec<(u64, i16)>,
    /// Tokens whose polls the kernel has ended, as it does when its queue overflows.
    ended_polls: Vec<u64>,
    results: Vec<(usize, io::Result<usize>)>,
}

impl SocketRing {
    /// One with room for this many transfers at once. It needs Linux 6.1.
    pub fn new(transfers: usize) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder
            .dontfork()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(4096);
        let ring = CloseOnFork::open(|| builder.build(2 * transfers as u32))?;
        // A filter may allow a ring to be made and not to be entered.
        ring.get()?.submit()?;
        let (watched, news, lapsed, results) = Default::default();
        Ok(Self {
            ring,
            watched,
            events: news,
            ended_polls: lapsed,
            results,
        })
    }

    /// The descriptor must stay open until it is unwatched, or until just before.
    pub fn watch(&mut self, descriptor: BorrowedFd, token: u64) {
        assert!(token < TRANSFER);
        self.watched.insert(token, descriptor.as_raw_fd());
        self.arm(token);
        // Now, while the number is sure to mean this descriptor.
        self.enter(0, None);
    }

    fn arm(&mut self, token: u64) {
        if let Some(&descriptor) = self.watched.get(&token) {
            let poll = opcode::PollAdd::new(Fd(descriptor), (POLLIN | POLLOUT | POLLRDHUP) as u32)
                .multi(true);
            // SAFETY: a poll refers to no memory.
            unsafe { self.push(&poll.build().user_data(token)) };
        }
    }

    /// A poll keeps its socket open, so this must follow each close.
    pub fn unwatch(&mut self, token: u64) {
        self.watched.remove(&token);
        // SAFETY: nor does its removal.
        unsafe { self.push(&opcode::AsyncCancel::new(token).build().user_data(UNWATCH)) };
    }

    /// Makes the transfers that there are, and returns each one's index and result.
    pub fn transfer<'a>(
        &mut self,
        transfers: impl Iterator<Item = Option<SocketTransfer<'a>>>,
    ) -> Vec<(usize, io::Result<usize>)> {
        // First, so that nothing can unwind between a submission and its completion.
        let transfers: Vec<_> = transfers
            .zip(TRANSFER..)
            .filter_map(|(it, index)| Some((it?, index)))
            .collect();
        let count = transfers.len();
        let len = |bytes: &[u8]| bytes.len().min(1 << 30) as u32;
        for (transfer, index) in transfers {
            let operation = match transfer {
                SocketTransfer::Receive(socket, room) => {
                    opcode::Recv::new(Fd(socket.as_raw_fd()), room.as_mut_ptr(), len(room))
                        .flags(MSG_DONTWAIT)
                        .build()
                }
                SocketTransfer::Send(socket, bytes) => {
                    opcode::Send::new(Fd(socket.as_raw_fd()), bytes.as_ptr(), len(bytes))
                        .flags(MSG_DONTWAIT | MSG_NOSIGNAL)
                        .build()
                }
            };
            // SAFETY: the socket and the bytes are borrowed for longer than this call, which does not
            // return before every transfer has completed.
            unsafe { self.push(&operation.user_data(index)) };
        }
        while self.results.len() < count {
            self.enter(1, None);
        }
        std::mem::take(&mut self.results)
    }

    /// The tokens that have news, or get some within the timeout, with their events.
    pub fn wait(&mut self, timeout: Duration) -> impl Iterator<Item = (u64, i16)> {
        let has_lapsed = !self.ended_polls.is_empty();
        for token in std::mem::take(&mut self.ended_polls).into_iter() {
            self.arm(token);
        }
        let queue = self.ring.get_mut().expect(NOT_FORKED).submission();
        let has_work = has_lapsed || !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        match self.events.is_empty() && !timeout.is_zero() {
            true => self.enter(1, Some(timeout)),
            // So a thread that spins makes no system call.
            false if has_work => self.enter(0, None),
            false => {}
        }
        self.events.drain(..)
    }

    /// # Safety
    /// Whatever the operation refers to stays valid until it has completed.
    unsafe fn push(&mut self, operation: &squeue::Entry) {
        // SAFETY: the caller has promised that.
        while unsafe {
            self.ring
                .get_mut()
                .expect(NOT_FORKED)
                .submission()
                .push(operation)
        }
        .is_err()
        {
            self.enter(0, None);
        }
    }

    /// Submits, waits for some completions, and sorts out those that have come.
    fn enter(&mut self, wanted: usize, timeout: Option<Duration>) {
        let timeout = timeout.map(Into::into);
        let arguments = timeout.iter().fold(SubmitArgs::new(), SubmitArgs::timespec);
        let ring = self.ring.get_mut().expect(NOT_FORKED);
        // A timeout, a signal or a full queue of completions all mean: take what there is, and come again.
        let _ = ring.submitter().submit_with_args(wanted, &arguments);
        for completion in ring.completion() {
            let token = completion.user_data();
            let result = completion.result();
            match token {
                UNWATCH => {}
                TRANSFER.. => {
                    let result =
                        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
                    self.results.push(((token - TRANSFER) as usize, result));
                }
                _ if cqueue::more(completion.flags()) => self.events.push((token, result as i16)),
                _ if self.watched.contains_key(&token) => {
                    self.events
                        .push((token, if result < 0 { POLLERR } else { result as i16 }));
                    self.ended_polls.push(token);
                }
                _ => {}
            }
        }
    }
}
