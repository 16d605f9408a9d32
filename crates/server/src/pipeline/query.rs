//! Questions for the shards. A query travels through its shard and the GOI writer like a batch, in
//! memory that the asker provides. So its answer is committed state, and costs them no allocation.
//!
//! Questions about the streams go straight to the writer, and so are answered even while the log is held back.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::admin::ClientAction;
use embarcadero_protocol::{GlobalSeq, MonotonicTime};
use embarcadero_sequencer::ClientSessionRow;
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_shm::Doorbell;

/// Queries that may wait for one shard.
pub const QUEUE: usize = 8;
const ROWS: usize = 512;

pub enum ShardQueryKind {
    /// Just come back.
    Ping,
    /// The named clients in some slots from this one on.
    ClientPage(u32),
    /// Some of the sessions that hold batches.
    HoldingSessions,
    /// The clients of this name. If there is exactly one, the action is taken on it.
    Client {
        action: ClientAction,
        name: String,
        actor: Option<String>,
    },
}

pub struct ShardQuery {
    serial: u64,
    /// It waits until the lanes have been drained past this, to see all that was sent before it.
    pub after: MonotonicTime,
    pub kind: ShardQueryKind,
    pub rows: Vec<ClientSessionRow>,
    pub next_page: Option<u32>,
}

/// Looks at the streams as they are after an entry. It runs on the writer's thread, so it must be brief.
pub type StreamTableQuery = Box<dyn FnOnce(&StreamTable, GlobalSeq) + Send>;

/// Where the sequencer of one term takes questions.
#[derive(Clone)]
pub struct PipelineQueryClients {
    pub shards: SharedMutex<ShardQueryClient>,
    pub streams: SharedMutex<StreamTableQueryClient>,
    pub term: u64,
    /// The last entry that the term took over.
    pub inherited_through: u64,
}

/// Where enquiries are handed in.
pub struct StreamTableQueryClient {
    pub(super) enquiries: rtrb::Producer<StreamTableQuery>,
    pub(super) writer: Doorbell,
}

impl StreamTableQueryClient {
    /// Returns what its answer will come through. That closes at once if too many wait already.
    pub fn query<T: Send + 'static>(
        &mut self,
        look: impl FnOnce(&StreamTable, GlobalSeq) -> T + Send + 'static,
    ) -> mpsc::Receiver<T> {
        let (answer, answered) = mpsc::sync_channel(1);
        let _ = self.enquiries.push(Box::new(move |streams, seq| {
            drop(answer.try_send(look(streams, seq)))
        }));
        self.writer.ring();
        answered
    }
}

/// The asker's end.
pub struct ShardQueryClient {
    pub(super) shards: Vec<(rtrb::Producer<Box<ShardQuery>>, Doorbell)>,
    pub(super) replies: rtrb::Consumer<Box<ShardQuery>>,
    pub(super) collectors: Doorbell,
    pub(super) serial: u64,
}

impl ShardQueryClient {
    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    /// Asks one shard, and calls `pause` until the answer, the deadline or the end of the term comes.
    pub fn query(
        &mut self,
        shard: usize,
        ask: ShardQueryKind,
        after: MonotonicTime,
        deadline: Instant,
        mut pause: impl FnMut(),
    ) -> Option<Box<ShardQuery>> {
        self.serial += 1;
        let (serial, (queue, bell)) = (self.serial, &mut self.shards[shard]);
        let rows = Vec::with_capacity(ROWS);
        queue
            .push(Box::new(ShardQuery {
                serial,
                after,
                kind: ask,
                rows,
                next_page: None,
            }))
            .ok()?;
        while Instant::now() < deadline {
            bell.ring();
            self.collectors.ring();
            pause();
            // Any other is the late answer to a query that was given up.
            let is_over = self.replies.is_abandoned();
            let mut replies = std::iter::from_fn(|| self.replies.pop().ok());
            if let Some(reply) = replies.find(|reply| reply.serial == serial) {
                return Some(reply);
            } else if is_over {
                break;
            }
        }
        None
    }

    /// A `pause` for when other threads run the sequencer.
    pub fn sleep_briefly() {
        std::thread::sleep(Duration::from_micros(100));
    }
}
