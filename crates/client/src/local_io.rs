//! The threads that serve the async readers and calls of one `Log` on this host.
//!
//! One thread watches the region, and steps a [`Dispatcher`], so that a reader which has caught up
//! is woken only for its own streams. Three more threads do the work that may block.

use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use embarcadero_io::{BlockingPool, BlockingTask, HEALTH_CHECK_INTERVAL, SharedMutex};
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, RegionIdentity, Result};
use embarcadero_shm::Region;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::cursor_saves::CursorSaveQueue;
use embarcadero_storage::local_log::outage::ServerOutage;
use embarcadero_storage::read::{Dispatcher, DispatcherEnvironment};

/// How often the readers that watch the log by themselves are woken, so that their timeouts run.
const WAKE_INTERVAL: Duration = Duration::from_millis(200);
/// After this long without a heartbeat, each reader checks the server for itself.
const MAX_HEARTBEAT_SILENCE: Duration = Duration::from_millis(500);
/// How often the dispatcher's tails are checked. The thread sleeps after as long without a reader.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The waker of a reader's task, while the reader waits for the dispatcher.
pub type ReaderWaker = SharedMutex<Option<Waker>>;

/// Names one period in which the thread has watched one healthy region without a break.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WatchPeriod {
    pub identity: RegionIdentity,
    number: u64,
}

/// What the readers and the thread share.
pub struct LocalTail {
    pub dispatcher: Dispatcher<ReaderWaker>,
    /// `None` while no server shows signs of life.
    pub period: Option<WatchPeriod>,
    /// The readers that have not joined the dispatcher. Any move of the log wakes them.
    pub waiting: Vec<Waker>,
    should_stop: bool,
}

/// A `Log`'s threads for async use. Dropping this ends them.
pub struct LocalIo {
    log: LocalLog,
    pub reads: Arc<BlockingPool>,
    /// Opening a reader may wait for the server, and a call for the disk. Neither holds up the
    /// other, nor any read.
    pub opens: BlockingPool,
    pub calls: BlockingPool,
    saves: CursorSaveQueue,
    /// When a reader last failed to open for lack of a server, and its error.
    pub last_outage: SharedMutex<Option<(Instant, Error)>>,
    pub tail: SharedMutex<LocalTail>,
    thread: Thread,
}

impl LocalIo {
    pub fn start(log: &LocalLog) -> Result<Self> {
        let reads = Arc::new(BlockingPool::start("emb-reads", 1)?);
        let opens = BlockingPool::start("emb-opens", 1)?;
        let calls = BlockingPool::start("emb-calls", 1)?;
        let tail = SharedMutex::new(LocalTail {
            dispatcher: Dispatcher::new(usize::MAX),
            period: None,
            waiting: Vec::new(),
            should_stop: false,
        });
        let watcher = RegionWatcher {
            log: log.clone(),
            reads: reads.clone(),
            tail: tail.clone(),
            periods: 0,
        };
        let handle = embarcadero_io::spawn("emb-io", move || watcher.run())?;
        Ok(Self {
            log: log.clone(),
            reads,
            opens,
            calls,
            saves: CursorSaveQueue::default(),
            last_outage: SharedMutex::default(),
            tail,
            thread: handle.thread().clone(),
        })
    }

    pub fn call(&self, call: AdminCall) -> BlockingTask<Result<AdminReply>> {
        if let AdminCall::SetCursor(cursor_move) = call {
            return self.saves.save(cursor_move, &self.log, &self.calls);
        }
        let log = self.log.clone();
        self.calls.run(move || log.call(&call))
    }

    /// Tells the thread that a reader has begun to wait.
    pub fn wake_thread(&self) {
        self.thread.unpark();
    }
}

impl Drop for LocalIo {
    fn drop(&mut self) {
        self.tail.lock().should_stop = true;
        self.thread.unpark();
    }
}

/// The state of the thread.
struct RegionWatcher {
    log: LocalLog,
    reads: Arc<BlockingPool>,
    tail: SharedMutex<LocalTail>,
    periods: u64,
}

impl RegionWatcher {
    fn run(mut self) {
        let mut stalled_heartbeat = None;
        loop {
            let tail = self.tail.lock();
            if tail.should_stop {
                return;
            }
            let has_readers = !tail.waiting.is_empty();
            drop(tail);
            if !has_readers {
                thread::park();
                continue;
            }
            let region = self.log.find_region().ok().flatten().filter(|region| {
                ServerOutage::require_none(region).is_ok()
                    && Some(region.active_slot().heartbeat()) != stalled_heartbeat
            });
            match region {
                Some(region) => {
                    self.watch(&region);
                    stalled_heartbeat = Some(region.active_slot().heartbeat());
                }
                None => thread::sleep(WAKE_INTERVAL),
            }
            self.wake_readers(true, |tail| {
                tail.period = None;
                tail.dispatcher.close_tails();
            });
        }
    }

    /// Dispatches a region's entries until its server falls silent, or no reader waits any more.
    fn watch(&mut self, region: &Region) {
        self.periods += 1;
        self.tail.lock().period = Some(WatchPeriod {
            identity: region.identity(),
            number: self.periods,
        });
        let doorbell = region.progress_doorbell();
        let waker = doorbell.clone().waker();
        let environment = DispatcherEnvironment {
            log: &self.log,
            region,
            pool: &self.reads,
            waker: &waker,
        };
        let mut stamp = None;
        let mut heartbeat = region.active_slot().heartbeat();
        let [
            mut heartbeat_at,
            mut health_checked_at,
            mut woken_at,
            mut checked_at,
            mut used_at,
        ] = [Instant::now(); _];
        loop {
            let armed = doorbell.arm();
            let now = Instant::now();
            let slot = region.active_slot();
            if std::mem::replace(&mut heartbeat, slot.heartbeat()) != heartbeat {
                heartbeat_at = now;
            }
            if now - health_checked_at >= HEALTH_CHECK_INTERVAL {
                health_checked_at = now;
                if now - heartbeat_at > MAX_HEARTBEAT_SILENCE
                    || now - used_at > CHECK_INTERVAL
                    || ServerOutage::require_none(region).is_err()
                {
                    return;
                }
            }
            let has_moved = stamp.replace(slot.stamp()) != stamp;
            let wakes_all = has_moved || now - woken_at >= WAKE_INTERVAL;
            if wakes_all {
                woken_at = now;
            }
            let (has_more, should_stop) = self.wake_readers(wakes_all, |tail| {
                if tail.dispatcher.has_joined_readers() || !tail.waiting.is_empty() {
                    used_at = now;
                }
                if now - checked_at >= CHECK_INTERVAL {
                    checked_at = now;
                    tail.dispatcher.check_tails();
                }
                (tail.dispatcher.step(&environment), tail.should_stop)
            });
            if should_stop {
                return;
            }
            if !has_more {
                armed.wait(HEALTH_CHECK_INTERVAL);
            }
        }
    }

    /// Runs `work` under the lock, and then wakes the readers that the dispatcher has notified.
    /// With `wakes_all`, it also wakes those that watch the log by themselves.
    fn wake_readers<T>(&self, wakes_all: bool, work: impl FnOnce(&mut LocalTail) -> T) -> T {
        let mut tail = self.tail.lock();
        let result = work(&mut tail);
        let notified = tail.dispatcher.take_notified();
        let mut wakers: Vec<_> = notified.filter_map(|reader| reader.lock().take()).collect();
        if wakes_all {
            wakers.append(&mut tail.waiting);
        }
        // An executor may run a task inside `wake`, and the task will take the lock.
        drop(tail);
        for waker in wakers {
            waker.wake();
        }
        result
    }
}
