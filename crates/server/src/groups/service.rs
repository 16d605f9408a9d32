//! The thread that runs a coordinator whenever this server orders the log.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use embarcadero_io::{BlockingPool, BlockingTask, SharedMutex, ThreadCache};
use embarcadero_protocol::admin::{AdminReply, no_journal, read_only_follower};
use embarcadero_protocol::group::{GroupId, WorkReply, WorkRequest};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::{Doorbell, Region};

use super::{CoordinatorAppends, CoordinatorDependencies, GroupActivity, GroupCoordinator};
use crate::admin::{AdminService, ReplySender};
use crate::thread_group::ThreadGroup;

/// How late a lease may expire, or a delay end.
const TIMER_INTERVAL: Duration = Duration::from_millis(10);
const QUERY_POLL_INTERVAL: Duration = Duration::from_micros(100);
const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(2);

enum CoordinatorRequest {
    Work(WorkRequest, ReplySender),
    Activity(SyncSender<BTreeMap<GroupId, GroupActivity>>),
}

/// The way to the coordinator's thread. Each waiting call holds a file descriptor, which bounds
/// their number.
pub struct GroupInbox {
    /// `None` while there is no such thread.
    requests: SharedMutex<Option<Vec<CoordinatorRequest>>>,
    thread: OnceLock<Thread>,
    /// The thread sleeps here while a group has workers, since new entries must wake it too.
    doorbell: Doorbell,
}

impl GroupInbox {
    pub fn new(region: &Region) -> Self {
        Self {
            requests: SharedMutex::default(),
            thread: OnceLock::new(),
            doorbell: region.progress_doorbell(),
        }
    }

    fn send(&self, request: CoordinatorRequest) {
        match (&mut *self.requests.lock(), request) {
            (Some(requests), request) => requests.push(request),
            (None, CoordinatorRequest::Work(_, reply_to)) => reply_to(Ok(AdminReply::NotActive)),
            (None, CoordinatorRequest::Activity(_)) => {}
        }
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
        self.doorbell.ring();
    }

    pub(crate) fn add_call(&self, request: WorkRequest, reply_to: ReplySender) {
        self.send(CoordinatorRequest::Work(request, reply_to));
    }

    /// Asks the coordinator about the groups that have workers, and blocks for its answer.
    pub(crate) fn activity(&self) -> Result<BTreeMap<GroupId, GroupActivity>> {
        let (sender, answer) = mpsc::sync_channel(1);
        self.send(CoordinatorRequest::Activity(sender));
        let silent = |_| Error::unavailable("the groups' coordinator does not answer");
        answer.recv_timeout(ACTIVITY_TIMEOUT).map_err(silent)
    }
}

/// Sends a call's reply from a thread of its own, since a caller that is frozen makes that block. A
/// call that is dropped unanswered gets `NotActive`, and its caller tries again.
struct WorkerCallReplier {
    reply_to: Option<ReplySender>,
    threads: Arc<ThreadCache>,
}

impl WorkerCallReplier {
    fn send(&mut self, reply: Result<AdminReply>) {
        let Some(reply_to) = self.reply_to.take() else {
            return;
        };
        match self.threads.take() {
            Ok(thread) => drop(thread.run(move || reply_to(reply))),
            Err(_) => reply_to(reply),
        }
    }
}

impl Drop for WorkerCallReplier {
    fn drop(&mut self) {
        self.send(Ok(AdminReply::NotActive));
    }
}

/// A coordinator, and the threads that only it needs.
struct RunningCoordinator {
    coordinator: GroupCoordinator,
    reply_threads: Arc<ThreadCache>,
    write_pool: BlockingPool,
    write: Option<BlockingTask<()>>,
}

struct CoordinatorThread {
    admin: Arc<AdminService>,
    running: Option<RunningCoordinator>,
}

/// Starts the thread. It has no coordinator, and sleeps, until a worker calls.
pub(crate) fn spawn_coordinator(threads: &mut ThreadGroup, admin: Arc<AdminService>) -> Result<()> {
    *admin.group_inbox.requests.lock() = Some(Vec::new());
    let mut state = CoordinatorThread {
        admin,
        running: None,
    };
    threads.spawn("emb-groups", move || {
        state.step_or_wait();
        Ok(())
    })
}

impl CoordinatorThread {
    fn step_or_wait(&mut self) {
        let admin = self.admin.clone();
        admin.group_inbox.thread.get_or_init(thread::current);
        let armed = self
            .running
            .is_some()
            .then(|| admin.group_inbox.doorbell.arm());
        let term = admin.pipeline.lock().as_ref().map(|pipeline| pipeline.term);
        if self.running.as_ref().map(|it| it.coordinator.term()) != term {
            self.running = None;
        }
        let now = admin.clock.now().monotonic;
        let mut activity_senders = Vec::new();
        let requests = admin.group_inbox.requests.lock().replace(Vec::new());
        for request in requests.unwrap_or_default() {
            match request {
                CoordinatorRequest::Work(request, reply_to) => self.add_call(request, reply_to),
                CoordinatorRequest::Activity(sender) => activity_senders.push(sender),
            }
        }

        let has_more = self
            .running
            .as_mut()
            .is_some_and(|it| it.coordinator.step(now));
        for sender in activity_senders {
            let activity = self.running.as_ref().map(|it| it.coordinator.activity(now));
            let _ = sender.try_send(activity.unwrap_or_default());
        }
        let Some(running) = &mut self.running else {
            return thread::park();
        };
        running.continue_writing(&admin);
        match armed {
            _ if has_more => {}
            _ if running.coordinator.is_idle() && running.write.is_none() => self.running = None,
            Some(armed) if running.coordinator.awaits_query() => armed.wait(QUERY_POLL_INTERVAL),
            Some(armed) => armed.wait(TIMER_INTERVAL),
            None => {}
        }
    }

    fn add_call(&mut self, request: WorkRequest, reply_to: ReplySender) {
        match self.start_coordinator() {
            Ok(Some(running)) => {
                let mut reply = WorkerCallReplier {
                    reply_to: Some(reply_to),
                    threads: running.reply_threads.clone(),
                };
                let send =
                    move |result: Result<WorkReply>| reply.send(result.map(AdminReply::Work));
                running.coordinator.add_call(request, Box::new(send));
            }
            Ok(None) => reply_to(Ok(AdminReply::NotActive)),
            Err(error) => reply_to(Err(error)),
        }
    }

    /// Returns `None` if another member orders the log.
    fn start_coordinator(&mut self) -> Result<Option<&mut RunningCoordinator>> {
        let region = &self.admin.writer.region;
        if self.running.is_none() {
            if region.policy().is_follower {
                return Err(read_only_follower());
            }
            if !region.policy().has_journal {
                return Err(no_journal("it has no groups"));
            }
            let Some(queries) = self.admin.pipeline.lock().clone() else {
                return Ok(None);
            };
            self.running = Some(RunningCoordinator {
                reply_threads: Arc::new(ThreadCache::new("emb-jobs")),
                write_pool: BlockingPool::start("emb-acks", 1)?,
                write: None,
                coordinator: GroupCoordinator::new(CoordinatorDependencies {
                    log: self.admin.log.clone(),
                    region: region.clone(),
                    metadata: self.admin.metadata.clone(),
                    queries,
                }),
            });
        }
        Ok(self.running.as_mut())
    }
}

impl RunningCoordinator {
    /// Begins the next write once the last has ended. What is acknowledged meanwhile shares the
    /// next write's entries and its sync.
    fn continue_writing(&mut self, admin: &Arc<AdminService>) {
        let waker = admin.group_inbox.doorbell.waker();
        if self
            .write
            .as_mut()
            .is_some_and(|write| write.try_take(&waker).is_none())
        {
            return;
        }
        let writes = self.coordinator.take_writes();
        let (admin, term) = (admin.clone(), self.coordinator.term());
        self.write = (!writes.is_empty()).then(|| {
            self.write_pool
                .run(move || append_during_term(&writes, &admin, term))
        });
        // The first poll gives the task its waker.
        if self
            .write
            .as_mut()
            .is_some_and(|write| write.try_take(&waker).is_some())
        {
            self.write = None;
        }
    }
}

/// A write fails while the disk is full or a majority is missing, and is then tried again.
fn append_during_term(writes: &CoordinatorAppends, admin: &AdminService, term: u64) {
    let is_in_term = || {
        admin
            .pipeline
            .lock()
            .as_ref()
            .is_some_and(|it| it.term == term)
    };
    let mut has_warned = false;
    while is_in_term() && (admin.writer.is_running)() {
        let Err(error) = writes.append(&admin.writer) else {
            return;
        };
        if (admin.writer.is_running)() && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "cannot record the groups' acknowledgements, and will try again: {}",
                error.message()
            );
        }
        thread::sleep(TIMER_INTERVAL);
    }
}

impl Drop for CoordinatorThread {
    fn drop(&mut self) {
        let requests = self.admin.group_inbox.requests.lock().take();
        for request in requests.unwrap_or_default() {
            self.admin.group_inbox.send(request);
        }
    }
}
