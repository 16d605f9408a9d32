//! Queries from other threads to the running pipeline, for admin calls.
//!
//! A query about sessions travels through its shard and the GOI writer like a batch, so its answer
//! shows committed state. The sender provides the memory for the answer, so the pipeline does not
//! allocate. A query about streams goes straight to the GOI writer, and is therefore answered even
//! while the log has no room for new entries.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::admin::ClientAdminAction;
use embarcadero_protocol::{GlobalSeq, MonotonicTime};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_sequencer::{ClientSessionRow, LeaseTable};
use embarcadero_shm::Doorbell;

/// The most queries that may wait for one shard, or for the GOI writer.
pub(super) const MAX_WAITING_QUERIES: usize = 8;
/// The most rows in the answer to one query.
const MAX_ROWS: usize = 512;

/// The handles through which other threads query the pipeline of one term.
#[derive(Clone)]
pub struct PipelineQueryClients {
    pub shards: SharedMutex<ShardQueryClient>,
    pub streams: SharedMutex<StreamTableQueryClient>,
    pub leases: Arc<LeaseTable>,
    pub term: u64,
    /// The last entry that was committed before the term started.
    pub inherited_through: u64,
}

/// What a [`ShardQuery`] asks for.
pub enum ShardQueryKind {
    /// No rows. The answer only shows that the shard and the GOI writer are running.
    Ping,
    /// One page of the named clients, from this session index on.
    ClientPage(u32),
    /// The sessions that have held batches, as many as fit in the answer.
    HoldingSessions,
    /// The clients with this name and, if given, this actor. If exactly one client matches, the
    /// shard performs `action` on it.
    Client {
        action: ClientAdminAction,
        name: String,
        actor: Option<String>,
    },
}

/// A query to one shard, together with the space for its answer.
pub struct ShardQuery {
    /// Matches an answer to its query.
    serial: u64,
    /// The shard answers only once the lanes have been drained past this time, so that the answer
    /// reflects every header that was written before the query.
    pub after: MonotonicTime,
    pub kind: ShardQueryKind,
    pub rows: Vec<ClientSessionRow>,
    /// The index at which the next page of clients starts, if there is one.
    pub next_page: Option<u32>,
}

/// The ring of queries to one shard, and the doorbell of that shard's thread.
pub(super) struct ShardQueryQueue {
    pub ring: rtrb::Producer<Box<ShardQuery>>,
    pub doorbell: Doorbell,
}

/// Sends queries to the shards, and waits for their answers.
pub struct ShardQueryClient {
    queues: Vec<ShardQueryQueue>,
    replies: rtrb::Consumer<Box<ShardQuery>>,
    /// Wakes the collectors, which must complete a sweep before a shard answers.
    collectors: Doorbell,
    last_serial: u64,
}

impl ShardQueryClient {
    pub(super) fn new(
        queues: Vec<ShardQueryQueue>,
        replies: rtrb::Consumer<Box<ShardQuery>>,
        collectors: Doorbell,
    ) -> Self {
        Self {
            queues,
            replies,
            collectors,
            last_serial: 0,
        }
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.queues.len()
    }

    /// Sends a query to one shard, and calls `pause` in a loop until the answer arrives. Returns
    /// `None` if the shard's queue is full, the deadline passes, or the term ends.
    pub fn query(
        &mut self,
        shard: usize,
        kind: ShardQueryKind,
        after: MonotonicTime,
        deadline: Instant,
        mut pause: impl FnMut(),
    ) -> Option<Box<ShardQuery>> {
        self.last_serial += 1;
        let query = Box::new(ShardQuery {
            serial: self.last_serial,
            after,
            kind,
            rows: Vec::with_capacity(MAX_ROWS),
            next_page: None,
        });
        let queue = &mut self.queues[shard];
        queue.ring.push(query).ok()?;
        while Instant::now() < deadline {
            queue.doorbell.ring();
            self.collectors.ring();
            pause();
            let has_term_ended = self.replies.is_abandoned();
            while let Ok(reply) = self.replies.pop() {
                // A reply with another serial is the late answer to a query that timed out.
                if reply.serial == self.last_serial {
                    return Some(reply);
                }
            }
            if has_term_ended {
                break;
            }
        }
        None
    }

    /// The `pause` for a pipeline that runs on other threads.
    pub fn sleep_briefly() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// A function that reads the stream table as it is after the given entry. It runs on the GOI
/// writer's thread, so it must be brief.
pub type StreamTableQuery = Box<dyn FnOnce(&StreamTable, GlobalSeq) + Send>;

/// Sends queries about the streams to the GOI writer.
pub struct StreamTableQueryClient {
    pub(super) queries: rtrb::Producer<StreamTableQuery>,
    pub(super) writer: Doorbell,
}

impl StreamTableQueryClient {
    /// Has the GOI writer call `read`, and returns the channel on which the result arrives. The
    /// channel closes at once if too many queries are already waiting.
    pub fn query<T: Send + 'static>(
        &mut self,
        read: impl FnOnce(&StreamTable, GlobalSeq) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let _ = self.queries.push(Box::new(move |streams, seq| {
            let _ = sender.try_send(read(streams, seq));
        }));
        self.writer.ring();
        receiver
    }
}
