//! Socket I/O through io_uring. Multishot polls report readiness, and many non-blocking reads or
//! writes go in one system call. The kernel holds no buffer between calls, so an idle socket costs
//! no memory.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use embarcadero_shm::fork::CloseOnFork;
use io_uring::types::{Fd, SubmitArgs};
use io_uring::{IoUring, cqueue, opcode, squeue};
use nix::libc::{MSG_DONTWAIT, MSG_NOSIGNAL, POLLERR, POLLIN, POLLOUT, POLLRDHUP};

/// A transfer's user data is this value plus its index. A poll's user data is its token.
const TRANSFER: u64 = 1 << 62;
/// The user data of a poll's cancellation.
const UNWATCH: u64 = 1 << 63;

const NOT_FORKED: &str = "a forked child does not have the ring's thread";

/// One non-blocking read or write of a socket.
pub enum SocketIoRequest<'a> {
    Receive(BorrowedFd<'a>, &'a mut [u8]),
    Send(BorrowedFd<'a>, &'a [u8]),
}

/// An io_uring for sockets. Only the thread that has created the ring can use it.
pub struct SocketUring {
    /// A forked child must not keep the ring, because the polls keep their sockets open for as long
    /// as any process has the ring's descriptor or mappings.
    ring: CloseOnFork<IoUring>,
    watched: HashMap<u64, RawFd>,
    /// Tokens with the `poll(2)` events that have been reported for them.
    events: Vec<(u64, i16)>,
    /// Tokens whose polls the kernel has ended, as it does when its queue overflows.
    ended_polls: Vec<u64>,
    results: Vec<(usize, io::Result<usize>)>,
}

impl SocketUring {
    /// Creates a ring with room for this many transfers at once. This needs Linux 6.1.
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
        // A seccomp filter may allow creating a ring and still forbid entering it.
        ring.get()?.submit()?;
        Ok(Self {
            ring,
            watched: HashMap::new(),
            events: Vec::new(),
            ended_polls: Vec::new(),
            results: Vec::new(),
        })
    }

    /// Reports the readiness of `descriptor` under `token`. Once the descriptor is closed,
    /// [`unwatch`](Self::unwatch) must be the next call on the ring.
    pub fn watch(&mut self, descriptor: BorrowedFd, token: u64) {
        assert!(token < TRANSFER);
        self.watched.insert(token, descriptor.as_raw_fd());
        self.arm(token);
        // Submit now, before the descriptor's number can be closed and reused.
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

    /// Cancels a token's poll. A poll keeps its socket open, so this call must follow each close.
    pub fn unwatch(&mut self, token: u64) {
        self.watched.remove(&token);
        // SAFETY: a cancellation refers to no memory.
        unsafe { self.push(&opcode::AsyncCancel::new(token).build().user_data(UNWATCH)) };
    }

    /// Performs each transfer that is `Some`, and returns its index in `transfers` with its result.
    pub fn transfer<'a>(
        &mut self,
        transfers: impl Iterator<Item = Option<SocketIoRequest<'a>>>,
    ) -> Vec<(usize, io::Result<usize>)> {
        // Run the iterator first, so that no panic can unwind between a submission and its
        // completion.
        let transfers: Vec<_> = transfers
            .zip(TRANSFER..)
            .filter_map(|(transfer, user_data)| Some((transfer?, user_data)))
            .collect();
        let count = transfers.len();
        let len = |bytes: &[u8]| bytes.len().min(1 << 30) as u32;
        for (transfer, user_data) in transfers {
            let operation = match transfer {
                SocketIoRequest::Receive(socket, room) => {
                    opcode::Recv::new(Fd(socket.as_raw_fd()), room.as_mut_ptr(), len(room))
                        .flags(MSG_DONTWAIT)
                        .build()
                }
                SocketIoRequest::Send(socket, bytes) => {
                    opcode::Send::new(Fd(socket.as_raw_fd()), bytes.as_ptr(), len(bytes))
                        .flags(MSG_DONTWAIT | MSG_NOSIGNAL)
                        .build()
                }
            };
            // SAFETY: the socket and the bytes are borrowed for longer than this call, which does
            // not return before every transfer has completed.
            unsafe { self.push(&operation.user_data(user_data)) };
        }
        while self.results.len() < count {
            self.enter(1, None);
        }
        std::mem::take(&mut self.results)
    }

    /// Waits up to `timeout` for readiness, and returns each ready token with its `poll(2)` events.
    pub fn wait(&mut self, timeout: Duration) -> impl Iterator<Item = (u64, i16)> {
        let has_ended_polls = !self.ended_polls.is_empty();
        for token in std::mem::take(&mut self.ended_polls).into_iter() {
            self.arm(token);
        }
        let queue = self.ring.get_mut().expect(NOT_FORKED).submission();
        let has_work =
            has_ended_polls || !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if self.events.is_empty() && !timeout.is_zero() {
            self.enter(1, Some(timeout));
        } else if has_work {
            // With nothing to submit or reap, a spinning thread makes no system call.
            self.enter(0, None);
        }
        self.events.drain(..)
    }

    /// # Safety
    /// The memory to which `operation` refers must stay valid until the operation has completed.
    unsafe fn push(&mut self, operation: &squeue::Entry) {
        // SAFETY: the caller keeps the operation's memory valid until its completion.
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

    /// Submits the queued operations, waits for `min_completions`, and files each completion under
    /// `results`, `events` or `ended_polls`.
    fn enter(&mut self, min_completions: usize, timeout: Option<Duration>) {
        let timeout = timeout.map(Into::into);
        let arguments = match &timeout {
            Some(timeout) => SubmitArgs::new().timespec(timeout),
            None => SubmitArgs::new(),
        };
        let ring = self.ring.get_mut().expect(NOT_FORKED);
        // After a timeout, a signal or a full completion queue, take the completions that there
        // are. The caller enters again if it needs more.
        let _ = ring
            .submitter()
            .submit_with_args(min_completions, &arguments);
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
