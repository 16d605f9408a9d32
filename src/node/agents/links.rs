//! The sharded topology: rings between the stages, and the agents at their far ends.
//!
//! Each ring has one producer. Both ends move their cursor once a step, not once an item.

use embarcadero_shm::Bell;

use super::query::Query;
use super::stage::Stage;
use super::writer::Writer;
use super::{Agent, Intake, Outlet, Sweep};
use crate::protocol::{Batch, Entry, Header, Notice, Now};
use crate::sequencer::{Effects, Mark};

/// The most items taken from one ring before the next has its turn.
const DRAIN: usize = 1024;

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
        LinkSender { ring: sending, gathered, free: capacity, consumer },
        LinkReceiver { ring: receiving, producer },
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
        let chunk = self.ring.write_chunk_uninit(self.gathered.len()).expect("there was room");
        self.free -= chunk.fill_from_iter(self.gathered.drain(..));
        self.consumer.ring();
        true
    }
}

impl<T> LinkReceiver<T> {
    /// Gives `to` each waiting item, for as long as it has room.
    #[inline]
    fn drain<S>(
        &mut self,
        to: &mut S,
        has_room: impl Fn(&S) -> bool,
        mut give: impl FnMut(&mut S, T),
    ) {
        let waiting = self.ring.slots().min(DRAIN);
        if waiting == 0 || !has_room(to) {
            return;
        }
        let mut items = self.ring.read_chunk(waiting).expect("they are waiting").into_iter();
        while has_room(to)
            && let Some(item) = items.next()
        {
            give(to, item);
        }
        drop(items);
        self.producer.ring();
    }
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
        Self { shards: shards.into(), credit: 0 }
    }

    fn broadcast(&mut self, item: Collected) {
        self.shards.iter_mut().for_each(|shard| shard.gathered.push(item));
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

    #[inline]
    fn header(&mut self, header: Header) {
        let shard = header.bucket() as u32 % self.shards.len() as u32;
        self.shards[shard as usize].gathered.push(Collected::Header(header));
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
    Reply(Box<Query>),
}

/// A shard's link to the GOI writer.
pub struct ToWriter {
    pub link: LinkSender<Decided>,
    pub burst: usize,
}

impl Effects for ToWriter {
    #[inline]
    fn has_room(&self) -> bool {
        self.link.room() >= self.burst
    }

    #[inline]
    fn batch(&mut self, batch: Batch) {
        self.link.gathered.push(Decided::Batch(batch));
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
        self.link.gathered.push(Decided::Reply(query));
    }

    fn finish(&mut self) -> bool {
        self.link.flush()
    }
}

pub struct ShardAgent {
    pub collectors: Vec<LinkReceiver<Collected>>,
    pub stage: Stage<ToWriter>,
}

impl Agent for ShardAgent {
    fn step(&mut self, now: Now) -> bool {
        self.stage.begin(now);
        let mut worked = false;
        for collector in &mut self.collectors {
            collector.drain(&mut self.stage, Stage::has_room, |stage, item| match item {
                Collected::Header(header) => {
                    worked = true;
                    stage.header(header);
                }
                Collected::Mark(mark) => stage.mark(mark),
                Collected::Sweep(sweep) => stage.sweep(sweep),
            });
        }
        // When room is short, the first to be served takes it all.
        self.collectors.rotate_left(1);
        self.stage.finish() | worked
    }
}

pub struct WriterAgent {
    pub shards: Vec<LinkReceiver<Decided>>,
    pub writer: Writer,
}

impl Agent for WriterAgent {
    fn step(&mut self, now: Now) -> bool {
        self.writer.begin(now);
        for shard in &mut self.shards {
            shard.drain(&mut self.writer, Writer::has_room, |writer, item| match item {
                Decided::Batch(batch) => writer.batch(batch),
                Decided::Entry(entry) => writer.entry(entry),
                Decided::Notice(notice) => writer.notice(notice),
                Decided::Reply(query) => writer.reply(query),
            });
        }
        self.shards.rotate_left(1);
        self.writer.finish()
    }
}
