//! A worker's two threads, and the state that they share with the program. One thread fetches
//! records when the program asks for some. The other sends what the program has done with them, and
//! shows the server that the worker is alive.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use embarcadero_io::{DEFAULT_TIMEOUT, process_actor};
use embarcadero_protocol::admin::{AdminCall, AdminReply, unexpected_reply};
use embarcadero_protocol::group::{
    Base64Bytes, Lease, Rejection, Settlement, WorkAction, WorkReply, WorkRequest,
};
use embarcadero_protocol::{Error, ErrorCode, Result};

use super::Job;
use crate::Log;
use crate::log::AdminCallFn;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a decision waits for those on the other records of its fetch, to share a call with
/// them.
const SETTLEMENT_LINGER: Duration = Duration::from_micros(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// A settlement stays this far below the largest call, even if JSON escapes all of its reasons.
const MAX_SETTLEMENT_BYTES: usize = 48 << 10;
const LEASE_JSON_BYTES: usize = Lease::LEN * 4 / 3;

/// What the program has done with one record.
pub(super) enum JobDecision {
    Acknowledge(Lease),
    Extend(Lease),
    Reject(Rejection),
}

#[derive(Clone, Copy)]
pub(super) struct JobFetch {
    pub count: u32,
    pub wait: Duration,
}

#[derive(Default)]
pub(super) struct WorkerState {
    /// Set from when the program asks for records until the server has answered.
    pub fetch: Option<JobFetch>,
    fetch_serial: u64,
    pub jobs: VecDeque<Job>,
    pub decisions: VecDeque<JobDecision>,
    /// About how many records of the last fetch have no decision yet. A flush sets this to zero.
    pub undecided: usize,
    /// The number of decisions that have ever been queued, and that the server has answered.
    /// Joining the group counts as the first.
    pub queued: u64,
    pub answered: u64,
    /// The leases that had gone, since the last flush.
    pub lost: u64,
    pub ack_wait: Duration,
    pub failure: Option<Error>,
    pub is_leaving: bool,
    pub has_left: bool,
    wakers: Vec<Waker>,
}

impl WorkerState {
    /// Has `waker` woken at the next change.
    pub fn watch(&mut self, waker: &Waker) {
        if !self.wakers.iter().any(|known| known.will_wake(waker)) {
            self.wakers.push(waker.clone());
        }
    }

    /// Takes as many decisions as fit in one call, and returns their number.
    fn take_settlement(&mut self) -> (Settlement, u64) {
        let (mut acknowledge, mut extend, mut reject) = (Vec::new(), Vec::new(), Vec::new());
        let (mut bytes, mut count) = (0, 0);
        while bytes < MAX_SETTLEMENT_BYTES
            && let Some(decision) = self.decisions.pop_front()
        {
            bytes += LEASE_JSON_BYTES;
            count += 1;
            match decision {
                JobDecision::Acknowledge(lease) => acknowledge.extend(lease.encode()),
                JobDecision::Extend(lease) => extend.extend(lease.encode()),
                JobDecision::Reject(rejection) => {
                    bytes += 64 + 6 * rejection.reason.len();
                    reject.push(rejection);
                }
            }
        }
        let settlement = Settlement {
            acknowledge: Base64Bytes::encode(&acknowledge),
            extend: Base64Bytes::encode(&extend),
            reject,
        };
        (settlement, count)
    }
}

pub(super) struct WorkerThreads {
    group: String,
    id: u64,
    state: Mutex<WorkerState>,
    pub fetcher: Condvar,
    pub settler: Condvar,
}

impl WorkerThreads {
    pub fn start(log: &Log, group: &str) -> Result<Arc<Self>> {
        let threads = Arc::new(Self {
            group: group.into(),
            // JSON in other languages keeps only 53 bits of a number.
            id: std::hash::BuildHasher::hash_one(
                &std::hash::RandomState::new(),
                std::process::id(),
            ) >> 11,
            state: Mutex::new(WorkerState {
                queued: 1,
                ..WorkerState::default()
            }),
            fetcher: Condvar::new(),
            settler: Condvar::new(),
        });
        threads.spawn("emb-settle", log, Self::settle_until_left)?;
        threads
            .spawn("emb-fetch", log, Self::fetch_until_left)
            .inspect_err(|error| threads.fail(error.clone()))?;
        Ok(threads)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        log: &Log,
        run: fn(&Self, &mut AdminCallFn) -> Result<()>,
    ) -> Result<()> {
        let (threads, log) = (self.clone(), log.clone());
        let work = move || {
            if let Err(error) = log
                .admin_connection()
                .and_then(|mut call| run(&threads, &mut call))
            {
                threads.fail(error);
            }
        };
        embarcadero_io::spawn(name, work).map(drop)
    }

    pub fn lock(&self) -> MutexGuard<'_, WorkerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes the program.
    fn update(&self, change: impl FnOnce(&mut WorkerState)) {
        let mut state = self.lock();
        change(&mut state);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        for waker in wakers {
            waker.wake();
        }
    }

    /// Ends the worker. The settling thread, if it still runs, sends the last decisions and leaves
    /// the group. Otherwise the leases end when the server notices the silence.
    fn fail(&self, error: Error) {
        self.update(|state| {
            state.failure.get_or_insert(error);
        });
        self.fetcher.notify_one();
        self.settler.notify_one();
    }

    /// Repeats the call through a restart or a takeover, but not once the worker has left.
    fn call(&self, connection: &mut AdminCallFn, action: WorkAction) -> Result<WorkReply> {
        let is_worth_retrying = !matches!(action, WorkAction::Leave { .. });
        let call = AdminCall::Work(WorkRequest {
            group: self.group.clone(),
            worker: self.id,
            actor: process_actor(),
            action,
        });
        let since = Instant::now();
        loop {
            let error = match connection(&call) {
                Ok(AdminReply::Work(reply)) => return Ok(reply),
                Ok(AdminReply::NotActive) => Error::unavailable("no server is active"),
                Ok(_) => return Err(unexpected_reply()),
                Err(error) => error,
            };
            let has_joined = {
                let state = self.lock();
                state.answered > 0 && !state.has_left
            };
            let is_transient = matches!(error.code(), ErrorCode::NoServer | ErrorCode::TableFull);
            if !(is_transient && has_joined && is_worth_retrying)
                || since.elapsed() > DEFAULT_TIMEOUT
            {
                return Err(error);
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    fn fetch_until_left(&self, connection: &mut AdminCallFn) -> Result<()> {
        loop {
            let is_idle =
                |it: &mut WorkerState| it.fetch.is_none() && !it.is_leaving && it.failure.is_none();
            let state = self.fetcher.wait_while(self.lock(), is_idle);
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            let Some(fetch) = state
                .fetch
                .filter(|_| !state.is_leaving && state.failure.is_none())
            else {
                return Ok(());
            };
            state.fetch_serial += 1;
            let serial = state.fetch_serial;
            drop(state);
            let action = WorkAction::Fetch {
                serial,
                count: fetch.count,
                wait_ms: fetch.wait.min(WorkRequest::MAX_WAIT).as_millis() as u64,
            };
            let frames = self.call(connection, action)?.jobs.decode();
            let jobs = frames.as_deref().and_then(Job::decode_all);
            let jobs = jobs.ok_or_else(unexpected_reply)?;
            // The fetch may have reached the server after the worker's farewell.
            if !jobs.is_empty() && self.lock().has_left {
                return self
                    .call(
                        connection,
                        WorkAction::Leave {
                            unread: Some(serial),
                        },
                    )
                    .map(drop);
            }
            self.update(|state| {
                state.undecided = jobs.len();
                state.jobs.extend(jobs);
                state.fetch = None;
            });
        }
    }

    fn settle_until_left(&self, connection: &mut AdminCallFn) -> Result<()> {
        let mut joining = 1;
        loop {
            let is_idle = |it: &mut WorkerState| {
                it.answered == it.queued && !it.is_leaving && it.failure.is_none()
            };
            let woken = self
                .settler
                .wait_timeout_while(self.lock(), HEARTBEAT_INTERVAL, is_idle);
            let (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
            let expects_more = |it: &mut WorkerState| it.undecided > 0 && !it.is_leaving;
            let woken = self
                .settler
                .wait_timeout_while(state, SETTLEMENT_LINGER, expects_more);
            let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
            let is_over = state.is_leaving || state.failure.is_some();
            if is_over && state.decisions.is_empty() {
                let has_unread = state.fetch.is_some() || !state.jobs.is_empty();
                let unread = has_unread.then_some(state.fetch_serial);
                drop(state);
                // If the server does not get this, it notices the worker's silence instead.
                let _ = self.call(connection, WorkAction::Leave { unread });
                self.update(|state| state.has_left = true);
                return Ok(());
            }
            let (settlement, count) = state.take_settlement();
            drop(state);
            let reply = self.call(connection, WorkAction::Settle(settlement));
            let reply = reply.inspect_err(|error| {
                self.update(|state| {
                    state.failure.get_or_insert(error.clone());
                    state.has_left = true;
                });
            })?;
            self.update(|state| {
                state.answered += count + std::mem::take(&mut joining);
                state.lost += reply.lost;
                state.ack_wait = Duration::from_millis(reply.ack_wait_ms);
            });
        }
    }
}
