//! Questions for the shards. A query travels through its shard and the GOI writer like a batch, in
//! memory that the asker provides. So its answer is committed state, and costs them no allocation.

use std::time::{Duration, Instant};

use embarcadero_shm::Bell;

use crate::client::admin::Action;
use crate::protocol::Tick;
use crate::sequencer::ClientRow;

/// Queries that may wait for one shard.
pub const QUEUE: usize = 8;
const ROWS: usize = 512;

pub enum Ask {
    /// Just come back.
    Nothing,
    /// The named clients in some slots from this one on.
    Page(u32),
    /// The clients of this name. If there is exactly one, the action is taken on it.
    Client { action: Action, name: String, actor: Option<String> },
}

pub struct Query {
    serial: u64,
    /// It waits until the lanes have been drained past this, to see all that was sent before it.
    pub after: Tick,
    pub ask: Ask,
    pub rows: Vec<ClientRow>,
    pub next_page: Option<u32>,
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

    /// Asks one shard, and calls `pause` until the answer or the deadline comes.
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
        queue.push(Box::new(Query { serial, after, ask, rows, next_page: None })).ok()?;
        while Instant::now() < deadline {
            bell.ring();
            self.collectors.ring();
            pause();
            // Any other is the late answer to a query that was given up.
            let mut replies = std::iter::from_fn(|| self.replies.pop().ok());
            if let Some(reply) = replies.find(|reply| reply.serial == serial) {
                return Some(reply);
            }
        }
        None
    }

    /// A `pause` for when other threads run the sequencer.
    pub fn nap() {
        std::thread::sleep(Duration::from_micros(100));
    }
}
