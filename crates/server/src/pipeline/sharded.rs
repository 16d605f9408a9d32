//! The sharded topology: rings between the stages, and the agents at their far ends.
//!
//! Each ring has one producer. Both ends move their cursor once a step, not once an item.

use embarcadero_protocol::{BatchHeader, ClockReading, Entry, LaneHeader, SessionNotice};
use embarcadero_sequencer::{LaneProgress, ShardOutput};
use embarcadero_shm::Doorbell;

use super::goi_writer::GoiWriter;
use super::query::ShardQuery;
use super::shard_stage::ShardStage;
use super::{Agent, CompletedLaneSweep, DecisionSink, HeaderSink};

/// The most items taken from one ring before the next has its turn.
const DRAIN: usize = 1024;
/// The most batches handed to a stage at once.
const RUN: usize = 256;

pub struct StageSender<T> {
    ring: rtrb::Producer<T>,
    gathered: Vec<T>,
    /// Items that the ring is known to have room for.
    free: usize,
    consumer: Doorbell,
}

pub struct StageReceiver<T> {
    ring: rtrb::Consumer<T>,
    producer: Doorbell,
}

/// A ring, with the bells of the threads at its two ends.
pub fn link<T>(
    capacity: usize,
    producer: Doorbell,
    consumer: Doorbell,
) -> (StageSender<T>, StageReceiver<T>) {
    let (sending, receiving) = rtrb::RingBuffer::new(capacity);
    let gathered = Vec::with_capacity(capacity);
    (
        StageSender {
            ring: sending,
            gathered,
            free: capacity,
            consumer,
        },
        StageReceiver {
            ring: receiving,
            producer,
        },
    )
}

impl<T> StageSender<T> {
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

impl<T> StageReceiver<T> {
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
    run: &'a mut Vec<BatchHeader>,
    items: &[T],
    limit: usize,
    batch: impl Fn(&T) -> Option<BatchHeader>,
) -> &'a [BatchHeader] {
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
pub enum CollectorMessage {
    Header(LaneHeader),
    Mark(LaneProgress),
    Sweep(CompletedLaneSweep),
}

/// A collector's links to all the shards.
pub struct ShardRouter {
    shards: Box<[StageSender<CollectorMessage>]>,
    /// Every link has room for this many more.
    credit: usize,
}

impl ShardRouter {
    pub fn new(shards: Vec<StageSender<CollectorMessage>>) -> Self {
        Self {
            shards: shards.into(),
            credit: 0,
        }
    }

    fn broadcast(&mut self, item: CollectorMessage) {
        self.shards
            .iter_mut()
            .for_each(|shard| shard.gathered.push(item));
        self.credit -= 1;
    }
}

impl HeaderSink for ShardRouter {
    fn begin(&mut self, _: ClockReading) {
        self.shards.iter_mut().for_each(StageSender::refresh);
        self.credit = self.shards.iter().map(StageSender::room).min().unwrap_or(0);
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.credit > 0
    }

    fn batches(&mut self, batches: &[BatchHeader]) -> usize {
        let taken = batches.len().min(self.credit);
        batches[..taken]
            .iter()
            .for_each(|&batch| self.header(LaneHeader::Batch(batch)));
        taken
    }

    #[inline]
    fn header(&mut self, header: LaneHeader) {
        let shard = header.bucket() as u32 % self.shards.len() as u32;
        self.shards[shard as usize]
            .gathered
            .push(CollectorMessage::Header(header));
        self.credit -= 1;
    }

    fn mark(&mut self, mark: LaneProgress) {
        self.broadcast(CollectorMessage::Mark(mark));
    }

    fn sweep(&mut self, sweep: CompletedLaneSweep) {
        self.broadcast(CollectorMessage::Sweep(sweep));
    }

    fn finish(&mut self) -> bool {
        for shard in &mut self.shards {
            shard.flush();
        }
        false
    }
}

/// From a shard to the GOI writer.
pub enum ShardMessage {
    Batch(BatchHeader),
    Entry(Entry),
    Notice(SessionNotice),
    /// The writer takes it out.
    Reply(Option<Box<ShardQuery>>),
}

/// A shard's link to the GOI writer.
pub struct GoiWriterSender {
    pub link: StageSender<ShardMessage>,
    pub burst: usize,
}

impl ShardOutput for GoiWriterSender {
    #[inline]
    fn room(&self) -> usize {
        self.link.room().saturating_sub(self.burst)
    }

    #[inline]
    fn batches(&mut self, batches: &[BatchHeader]) {
        self.link
            .gathered
            .extend(batches.iter().copied().map(ShardMessage::Batch));
    }

    fn entry(&mut self, entry: Entry) {
        self.link.gathered.push(ShardMessage::Entry(entry));
    }

    fn notice(&mut self, notice: SessionNotice) {
        self.link.gathered.push(ShardMessage::Notice(notice));
    }
}

impl DecisionSink for GoiWriterSender {
    fn begin(&mut self, _: ClockReading) {
        self.link.refresh();
    }

    fn reply(&mut self, query: Box<ShardQuery>) {
        self.link.gathered.push(ShardMessage::Reply(Some(query)));
    }

    fn finish(&mut self) -> bool {
        self.link.flush()
    }
}

pub struct ShardAgent {
    collectors: Vec<StageReceiver<CollectorMessage>>,
    stage: ShardStage<GoiWriterSender>,
    run: Vec<BatchHeader>,
}

impl ShardAgent {
    pub fn new(
        collectors: Vec<StageReceiver<CollectorMessage>>,
        stage: ShardStage<GoiWriterSender>,
    ) -> Self {
        Self {
            collectors,
            stage,
            run: Vec::with_capacity(RUN),
        }
    }
}

impl Agent for ShardAgent {
    fn step(&mut self, now: ClockReading) -> bool {
        let Self {
            collectors,
            stage,
            run,
        } = self;
        let batch = |item: &CollectorMessage| match item {
            CollectorMessage::Header(LaneHeader::Batch(batch)) => Some(*batch),
            _ => None,
        };
        let mut worked = false;
        stage.begin(now);
        for collector in collectors.iter_mut() {
            collector.drain(|items| {
                let mut used = 0;
                while let Some(&item) = items.get(used).filter(|_| stage.has_room()) {
                    worked |= matches!(item, CollectorMessage::Header(_));
                    match item {
                        CollectorMessage::Header(LaneHeader::Batch(_)) => {
                            used += stage.batches(gather(run, &items[used..], RUN, batch));
                            continue;
                        }
                        CollectorMessage::Header(header) => stage.header(header),
                        CollectorMessage::Mark(mark) => stage.mark(mark),
                        CollectorMessage::Sweep(sweep) => stage.sweep(sweep),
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

pub struct GoiWriterAgent {
    shards: Vec<StageReceiver<ShardMessage>>,
    writer: GoiWriter,
    run: Vec<BatchHeader>,
}

impl GoiWriterAgent {
    pub fn new(shards: Vec<StageReceiver<ShardMessage>>, writer: GoiWriter) -> Self {
        Self {
            shards,
            writer,
            run: Vec::with_capacity(RUN),
        }
    }
}

impl Agent for GoiWriterAgent {
    fn step(&mut self, now: ClockReading) -> bool {
        let Self {
            shards,
            writer,
            run,
        } = self;
        let batch = |item: &ShardMessage| match item {
            ShardMessage::Batch(batch) => Some(*batch),
            _ => None,
        };
        writer.begin(now);
        for shard in shards.iter_mut() {
            shard.drain(|items| {
                let mut used = 0;
                while used < items.len() && writer.room() > 0 {
                    match &mut items[used] {
                        ShardMessage::Batch(_) => {
                            writer.batches(gather(run, &items[used..], writer.room(), batch));
                            used += run.len();
                            continue;
                        }
                        ShardMessage::Entry(entry) => writer.entry(*entry),
                        ShardMessage::Notice(notice) => writer.notice(*notice),
                        ShardMessage::Reply(query) => {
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
