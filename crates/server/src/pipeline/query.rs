//! Questions for the shards. A query travels through its shard and the GOI writer like a batch, in
//! memory that the asker provides. So its answer is committed state, and costs them no allocation.
//!
//! Questions about the streams go straight to the writer, and so are answered even while the log is held back.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use embarcadero_io::Shared;
use embarcadero_protocol::admin::Action;
use embarcadero_protocol::{GlobalSeq, Tick};
use embarcadero_sequencer::ClientRow;
use embarcadero_sequencer::streams::Streams;
use embarcadero_shm::Bell;

/// Queries that may wait for one shard.
pub const QUEUE: usize = 8;
const ROWS: usize = 512;

pub enum Ask {
    /// Just come back.
    Nothing,
    /// The named clients in some slots from this one on.
    Page(u32),
    /// Some of the sessions that hold batches.
    Holding,
    /// The clients of this name. If there is exactly one, the action is taken on it.
    Client {
        action: Action,
        name: String,
        actor: Option<String>,
    },
}

pub struct Query {
    serial: u64,
    /// It waits until the lanes have been drained past this, to see all that was sent before it.
    pub after: Tick,
    pub ask: Ask,
    pub rows: Vec<ClientRow>,
    pub next_page: Option<u32>,
}

/// Looks at the streams as they are after an entry. It runs on the writer's thread, so it must be brief.
pub type Enquiry = Box<dyn FnOnce(&Streams, GlobalSeq) + Send>;

/// Where the sequencer of one term takes questions.
#[derive(Clone)]
pub struct Office {
    pub desk: Shared<Desk>,
    pub window: Shared<Window>,
    pub term: u64,
    /// The last entry that the term took over.
    pub since: u64,
}

/// Where enquiries are handed in.
pub struct Window {
    pub(super) enquiries: rtrb::Producer<Enquiry>,
    pub(super) writer: Bell,
}

impl Window {
    /// Returns what its answer will come through. That closes at once if too many wait already.
    pub fn enquire<T: Send + 'static>(
        &mut self,
        look: impl FnOnce(&Streams, GlobalSeq) -> T + Send + 'static,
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
pub struct Desk {
    pub(super) shards: Vec<(rtrb::Producer<Box<Query>>, Bell)>,
    pub(super) replies: rtrb::Consumer<Box<Query>>,
    pub(super) collectors: Bell,
    pub(super) serial: u64,
}

impl Desk {
    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    /// Asks one shard, and calls `pause` until the answer, the deadline or the end of the term comes.
    pub fn ask(
        &mut self,
        shard: usize,
        ask: Ask,
        after: Tick,
        deadline: Instant,
        mut pause: impl FnMut(),
    ) -> Option<Box<Query>> {
        self.serial += 1;
        let (serial, (queue, bell)) = (self.serial, &mut self.shards[shard]);
        let rows = Vec::with_capacity(ROWS);
        queue
            .push(Box::new(Query {
                serial,
                after,
                ask,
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
    pub fn nap() {
        std::thread::sleep(Duration::from_micros(100));
    }
}
