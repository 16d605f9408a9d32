//! Makes a read at a cluster's member see every record that was acknowledged before it began.
//!
//! The broker asks its member to catch up with the leader, and serves the read once it has. One
//! such *barrier* runs at a time, and the next one serves all reads that have arrived meanwhile.

use std::task::Waker;

use embarcadero_io::net::FramedSocket;
use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_protocol::Result;
use embarcadero_protocol::admin::AdminCall;
use embarcadero_storage::local_log::{LocalLog, admin_socket};

/// The barriers of one broker, numbered from 1.
#[derive(Default)]
pub struct ReadBarriers {
    started: u64,
    running: Option<BlockingTask<Result<()>>>,
    /// The last barrier that has succeeded.
    passed: u64,
    /// The last barrier that has failed, and why.
    failed: Option<(u64, embarcadero_protocol::Error)>,
    /// The connections that wait for the running barrier, and for the next.
    waiting: Vec<Waker>,
    waiting_for_next: Vec<Waker>,
}

impl ReadBarriers {
    /// Wakes the connections whose barrier has ended, and starts the next barrier if any wants it.
    pub fn step(&mut self, log: &LocalLog, pool: &BlockingPool, thread_waker: &Waker) {
        loop {
            if let Some(running) = &mut self.running {
                match running.try_take(thread_waker) {
                    None => return,
                    Some(Ok(())) => self.passed = self.started,
                    Some(Err(error)) => self.failed = Some((self.started, error)),
                }
                self.running = None;
                for waker in self.waiting.drain(..) {
                    waker.wake();
                }
            }
            if self.waiting_for_next.is_empty() {
                return;
            }
            std::mem::swap(&mut self.waiting, &mut self.waiting_for_next);
            self.started += 1;
            let log = log.clone();
            self.running = Some(pool.run(move || {
                log.call_own_server(&AdminCall::ReadBarrier, admin_socket::ADMIN_TIMEOUT)
                    .map(drop)
            }));
        }
    }

    /// True if [`step`](Self::step) has a barrier to start.
    pub fn is_due(&self) -> bool {
        self.running.is_none() && !self.waiting_for_next.is_empty()
    }
}

/// Which of one connection's frames have passed a barrier.
#[derive(Default)]
pub struct ConnectionBarrier {
    /// The frames that began in this many of the connection's first bytes have.
    passed_bytes: u64,
    /// The barrier that is awaited, and the bytes that had arrived before it began.
    awaited: Option<(u64, u64)>,
}

impl ConnectionBarrier {
    /// Returns true if a barrier has succeeded that began after the socket's next frame arrived.
    /// Otherwise `waker` is woken when one has ended.
    pub fn pass(
        &mut self,
        socket: &FramedSocket,
        barriers: &mut ReadBarriers,
        waker: &Waker,
    ) -> Result<bool> {
        if let Some((number, bytes)) = self.awaited {
            match &barriers.failed {
                _ if barriers.passed >= number => self.passed_bytes = bytes,
                Some((failed, error)) if *failed >= number => return Err(error.clone()),
                _ => return Ok(false),
            }
            self.awaited = None;
        }
        let frame_start = socket.total_received() - socket.unread().len() as u64;
        if frame_start < self.passed_bytes {
            return Ok(true);
        }
        self.awaited = Some((barriers.started + 1, socket.total_received()));
        barriers.waiting_for_next.push(waker.clone());
        Ok(false)
    }
}
