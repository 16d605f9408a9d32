//! The sharded topology: rings between the stages, and the agents at their far ends.
//!
//! Each ring has one producer. Both ends move their cursor once a step, not once an item.

use embarcadero_protocol::{Batch, Entry, Header, Notice, Now};
use embarcadero_sequencer::{Effects, Mark};
use embarcadero_shm::Bell;

use super::query::Query;
use super::stage::Stage;
use super::writer::Writer;
use super::{Agent, Intake, Outlet, Sweep};

/// The most items taken from one ring before the next has its turn.
const DRAIN: usize = 1024;
/// The most batches handed to a stage at once.
const RUN: usize = 256;

pub struct LinkSender<T> {
    ring: rtrb::Producer<T>,
    gathered: Vec<T>,
    /// Items that the ring is known to have room for.
    free: usize,
    consumer: Bell,
}

pub struct LinkReceiver<T> {
    ring: rtrb::Consumer<T>,
    producer: Bell,
}

/// A ring, with the bells of the threads at its two ends.
pub fn link<T>(
    capacity: usize,
    producer: Bell,
    consumer: Bell,
) -> (LinkSender<T>, LinkReceiver<T>) {
    let (sending, receiving) = rtrb::RingBuffer::new(capacity);
    let gathered = Vec::with_capacity(capacity);
    (
        LinkSender {
            ring: sending,
            gathered,
            free: capacity,
            consumer,
        },
        LinkReceiver {
            ring: receiving,
            producer,
        },
    )
}

impl<T> LinkSender<T> {
    fn refresh(&mut self) {
        self.free = self.ring.slots();
    }

    #[inline]
    fn room(&self) -> usize {
        self.free - self.gathered.len()
    }

    fn flush(&mut self) -> bool {
        if self.gathered.is_empty() {
            return false;
        }
        let chunk = self
            .ring
            .write_chunk_uninit(self.gathered.len())
            .expect("there was room");
        self.free -= chunk.fill_from_iter(self.gathered.drain(..));
        self.consumer.ring();
        true
    }
}

impl<T> LinkReceiver<T> {
    /// Gives `take` the waiting items, in one or two slices. It returns how many it has used.
    fn drain(&mut self, mut take: impl FnMut(&mut [T]) -> usize) {
        let waiting = self.ring.slots().min(DRAIN);
        if waiting == 0 {
            return;
        }
        let mut chunk = self.ring.read_chunk(waiting).expect("they are waiting");
        let (first, second) = chunk.as_mut_slices();
        let mut used = take(first);
        if used == first.len() {
            used += take(second);
        }
        chunk.commit(used);
        if used > 0 {
            self.producer.ring();
        }
    }
}

/// Copies the batches at the start of `items` into `run`, up to `limit` and to its capacity.
fn gather<'a, T>(
    run: &'a mut Vec<Batch>,
    items: &[T],
    limit: usize,
    batch: impl Fn(&T) -> Option<Batch>,
) -> &'a [Batch] {
    run.clear();
    run.extend(
        items
            .iter()
            .take(limit.min(run.capacity()))
            .map_while(batch),
    );
    run
}

/// From a collector to a shard.
#[derive(Clone, Copy)]
pub enum Collected {
    Header(Header),
    Mark(Mark),
    Sweep(Sweep),
}

/// A collector's links to all the shards.
pub struct Router {
    shards: Box<[LinkSender<Collected>]>,
    /// Every link has room for this many more.
    credit: usize,
}

impl Router {
    pub fn new(shards: Vec<LinkSender<Collected>>) -> Self {
        Self {
            shards: shards.into(),
            credit: 0,
        }
    }

    fn broadcast(&mut self, item: Collected) {
        self.shards
            .iter_mut()
            .for_each(|shard| shard.gathered.push(item));
        self.credit -= 1;
    }
}

impl Intake for Router {
    fn begin(&mut self, _: Now) {
        self.shards.iter_mut().for_each(LinkSender::refresh);
        self.credit = self.shards.iter().map(LinkSender::room).min().unwrap_or(0);
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.credit > 0
    }

    fn batches(&mut self, batches: &[Batch]) -> usize {
        let taken = batches.len().min(self.credit);
        batches[..taken]
            .iter()
            .for_each(|&batch| self.header(Header::Batch(batch)));
        taken
    }

    #[inline]
    fn header(&mut self, header: Header) {
        let shard = header.bucket() as u32 % self.shards.len() as u32;
        self.shards[shard as usize]
            .gathered
            .push(Collected::Header(header));
        self.credit -= 1;
    }

    fn mark(&mut self, mark: Mark) {
        self.broadcast(Collected::Mark(mark));
    }

    fn sweep(&mut self, sweep: Sweep) {
        self.broadcast(Collected::Sweep(sweep));
    }

    fn finish(&mut self) -> bool {
        for shard in &mut self.shards {
            shard.flush();
        }
        false
    }
}

/// From a shard to the GOI writer.
pub enum Decided {
    Batch(Batch),
    Entry(Entry),
    Notice(Notice),
    /// The writer takes it out.
    Reply(Option<Box<Query>>),
}

/// A shard's link to the GOI writer.
pub struct ToWriter {
    pub link: LinkSender<Decided>,
    pub burst: usize,
}

impl Effects for ToWriter {
    #[inline]
    fn room(&self) -> usize {
        self.link.room().saturating_sub(self.burst)
    }

    #[inline]
    fn batches(&mut self, batches: &[Batch]) {
        self.link
            .gathered
            .extend(batches.iter().copied().map(Decided::Batch));
    }

    fn entry(&mut self, entry: Entry) {
        self.link.gathered.push(Decided::Entry(entry));
    }

    fn notice(&mut self, notice: Notice) {
        self.link.gathered.push(Decided::Notice(notice));
    }
}

impl Outlet for ToWriter {
    fn begin(&mut self, _: Now) {
        self.link.refresh();
    }

    fn reply(&mut self, query: Box<Query>) {
        self.link.gathered.push(Decided::Reply(Some(query)));
    }

    fn finish(&mut self) -> bool {
        self.link.flush()
    }
}

pub struct ShardAgent {
    collectors: Vec<LinkReceiver<Collected>>,
    stage: Stage<ToWriter>,
    run: Vec<Batch>,
}

impl ShardAgent {
    pub fn new(collectors: Vec<LinkReceiver<Collected>>, stage: Stage<ToWriter>) -> Self {
        Self {
            collectors,
            stage,
            run: Vec::with_capacity(RUN),
        }
    }
}

impl Agent for ShardAgent {
    fn step(&mut self, now: Now) -> bool {
        let Self {
            collectors,
            stage,
            run,
        } = self;
        let batch = |item: &Collected| match item {
            Collected::Header(Header::Batch(batch)) => Some(*batch),
            _ => None,
        };
        let mut worked = false;
        stage.begin(now);
        for collector in collectors.iter_mut() {
            collector.drain(|items| {
                let mut used = 0;
                while let Some(&item) = items.get(used).filter(|_| stage.has_room()) {
                    worked |= matches!(item, Collected::Header(_));
                    match item {
                        Collected::Header(Header::Batch(_)) => {
                            used += stage.batches(gather(run, &items[used..], RUN, batch));
                            continue;
                        }
                        Collected::Header(header) => stage.header(header),
                        Collected::Mark(mark) => stage.mark(mark),
                        Collected::Sweep(sweep) => stage.sweep(sweep),
                    }
                    used += 1;
                }
                used
            });
        }
        // When room is short, the first to be served takes it all.
        collectors.rotate_left(1);
        stage.finish() | worked
    }
}

pub struct WriterAgent {
    shards: Vec<LinkReceiver<Decided>>,
    writer: Writer,
    run: Vec<Batch>,
}

impl WriterAgent {
    pub fn new(shards: Vec<LinkReceiver<Decided>>, writer: Writer) -> Self {
        Self {
            shards,
            writer,
            run: Vec::with_capacity(RUN),
        }
    }
}

impl Agent for WriterAgent {
    fn step(&mut self, now: Now) -> bool {
        let Self {
            shards,
            writer,
            run,
        } = self;
        let batch = |item: &Decided| match item {
            Decided::Batch(batch) => Some(*batch),
            _ => None,
        };
        writer.begin(now);
        for shard in shards.iter_mut() {
            shard.drain(|items| {
                let mut used = 0;
                while used < items.len() && writer.room() > 0 {
                    match &mut items[used] {
                        Decided::Batch(_) => {
                            writer.batches(gather(run, &items[used..], writer.room(), batch));
                            used += run.len();
                            continue;
                        }
                        Decided::Entry(entry) => writer.entry(*entry),
                        Decided::Notice(notice) => writer.notice(*notice),
                        Decided::Reply(query) => {
                            query.take().into_iter().for_each(|it| writer.reply(it))
                        }
                    }
                    used += 1;
                }
                used
            });
        }
        shards.rotate_left(1);
        writer.finish()
    }
}
