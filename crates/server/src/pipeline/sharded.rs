//! The sharded topology: the rings between stages on different threads, and the agents that read
//! them.
//!
//! Every collector has a ring to every shard, and every shard has a ring to the GOI writer. Each
//! ring has one producer and one consumer, and each of them moves its cursor only once in a step.

use embarcadero_protocol::{BatchHeader, ClockReading, Entry, IncomingLaneHeader, SessionNotice};
use embarcadero_sequencer::{LaneDrainProgress, ShardOutput};
use embarcadero_shm::Doorbell;

use super::Agent;
use super::collector::{HeaderSink, LanesDrainedReport};
use super::goi_writer::{GoiWriter, ShardDecisionSink};
use super::query::ShardQuery;
use super::shard_stage::ShardStage;

/// The most messages that are taken from one ring before the next ring has its turn.
const MESSAGES_PER_TURN: usize = 1024;
/// The most batches that are handed to a stage in one call.
const BATCHES_PER_CALL: usize = 256;

/// Creates a ring between two stages. `producer` and `consumer` wake the threads at its two ends.
pub fn stage_ring<T>(
    capacity: usize,
    producer: Doorbell,
    consumer: Doorbell,
) -> (StageSender<T>, StageReceiver<T>) {
    let (write_end, read_end) = rtrb::RingBuffer::new(capacity);
    let sender = StageSender {
        ring: write_end,
        pending: Vec::with_capacity(capacity),
        free: capacity,
        consumer,
    };
    let receiver = StageReceiver {
        ring: read_end,
        producer,
    };
    (sender, receiver)
}

/// The sending end of a ring between two stages.
pub struct StageSender<T> {
    ring: rtrb::Producer<T>,
    /// The messages that the next flush writes to the ring.
    pending: Vec<T>,
    /// The number of messages that the ring is known to have room for.
    free: usize,
    consumer: Doorbell,
}

impl<T> StageSender<T> {
    /// Reads how much room the consumer has made.
    fn refresh(&mut self) {
        self.free = self.ring.slots();
    }

    #[inline]
    fn room(&self) -> usize {
        self.free - self.pending.len()
    }

    /// Writes the pending messages and wakes the consumer. Returns true if there were any.
    fn flush(&mut self) -> bool {
        if self.pending.is_empty() {
            return false;
        }
        let chunk = self
            .ring
            .write_chunk_uninit(self.pending.len())
            .expect("messages are added only while the ring has room");
        self.free -= chunk.fill_from_iter(self.pending.drain(..));
        self.consumer.ring();
        true
    }
}

/// The receiving end of a ring between two stages.
pub struct StageReceiver<T> {
    ring: rtrb::Consumer<T>,
    producer: Doorbell,
}

impl<T> StageReceiver<T> {
    /// Passes the waiting messages to `consume`, in one or two slices. `consume` returns how many
    /// it has used, and the rest stay in the ring.
    fn drain(&mut self, mut consume: impl FnMut(&mut [T]) -> usize) {
        let waiting = self.ring.slots().min(MESSAGES_PER_TURN);
        if waiting == 0 {
            return;
        }
        let mut chunk = self
            .ring
            .read_chunk(waiting)
            .expect("the ring has that many messages");
        let (first, second) = chunk.as_mut_slices();
        let mut used = consume(first);
        if used == first.len() {
            used += consume(second);
        }
        chunk.commit(used);
        if used > 0 {
            self.producer.ring();
        }
    }
}

/// Copies the batches at the start of `messages` into `buffer`, up to `limit` and to the buffer's
/// capacity.
fn copy_leading_batches<'a, T>(
    buffer: &'a mut Vec<BatchHeader>,
    messages: &[T],
    limit: usize,
    as_batch: impl Fn(&T) -> Option<BatchHeader>,
) -> &'a [BatchHeader] {
    let limit = limit.min(buffer.capacity());
    buffer.clear();
    buffer.extend(messages.iter().take(limit).map_while(as_batch));
    buffer
}

/// A message from a collector to a shard.
#[derive(Clone, Copy)]
pub enum CollectorMessage {
    Header(IncomingLaneHeader),
    LaneProgress(LaneDrainProgress),
    SweepCompleted(LanesDrainedReport),
}

impl CollectorMessage {
    #[inline]
    fn as_batch(&self) -> Option<BatchHeader> {
        match self {
            Self::Header(IncomingLaneHeader::Batch(batch)) => Some(*batch),
            _ => None,
        }
    }
}

/// Sends each of a collector's headers to the shard that owns the header's bucket.
pub struct ShardRouter {
    shards: Box<[StageSender<CollectorMessage>]>,
    /// Every ring has room for at least this many more messages.
    room: usize,
}

impl ShardRouter {
    pub fn new(shards: Vec<StageSender<CollectorMessage>>) -> Self {
        Self {
            shards: shards.into(),
            room: 0,
        }
    }

    fn broadcast(&mut self, message: CollectorMessage) {
        for shard in &mut self.shards {
            shard.pending.push(message);
        }
        self.room -= 1;
    }
}

impl HeaderSink for ShardRouter {
    fn begin_step(&mut self, _: ClockReading) {
        for shard in &mut self.shards {
            shard.refresh();
        }
        self.room = self.shards.iter().map(StageSender::room).min().unwrap_or(0);
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.room > 0
    }

    fn batches(&mut self, batches: &[BatchHeader]) -> usize {
        let taken = batches.len().min(self.room);
        for &batch in &batches[..taken] {
            self.header(IncomingLaneHeader::Batch(batch));
        }
        taken
    }

    #[inline]
    fn header(&mut self, header: IncomingLaneHeader) {
        let shard = header.bucket() as u32 % self.shards.len() as u32;
        self.shards[shard as usize]
            .pending
            .push(CollectorMessage::Header(header));
        self.room -= 1;
    }

    fn lane_progress(&mut self, progress: LaneDrainProgress) {
        self.broadcast(CollectorMessage::LaneProgress(progress));
    }

    fn sweep_completed(&mut self, sweep: LanesDrainedReport) {
        self.broadcast(CollectorMessage::SweepCompleted(sweep));
    }

    fn flush(&mut self) -> bool {
        for shard in &mut self.shards {
            shard.flush();
        }
        // The shards are agents of their own, and report their own work.
        false
    }
}

/// The agent that feeds one shard from the collectors' rings.
pub struct ShardAgent {
    collectors: Vec<StageReceiver<CollectorMessage>>,
    stage: ShardStage<GoiWriterSender>,
    batch_buffer: Vec<BatchHeader>,
}

impl ShardAgent {
    pub fn new(
        collectors: Vec<StageReceiver<CollectorMessage>>,
        stage: ShardStage<GoiWriterSender>,
    ) -> Self {
        Self {
            collectors,
            stage,
            batch_buffer: Vec::with_capacity(BATCHES_PER_CALL),
        }
    }
}

impl Agent for ShardAgent {
    fn step(&mut self, now: ClockReading) -> bool {
        let stage = &mut self.stage;
        let mut worked = false;
        stage.begin_step(now);
        for collector in &mut self.collectors {
            collector.drain(|messages| {
                let mut used = 0;
                while used < messages.len() && stage.has_room() {
                    let message = messages[used];
                    worked |= matches!(message, CollectorMessage::Header(_));
                    match message {
                        CollectorMessage::Header(IncomingLaneHeader::Batch(_)) => {
                            let batches = copy_leading_batches(
                                &mut self.batch_buffer,
                                &messages[used..],
                                BATCHES_PER_CALL,
                                CollectorMessage::as_batch,
                            );
                            used += stage.batches(batches);
                            continue;
                        }
                        CollectorMessage::Header(header) => stage.header(header),
                        CollectorMessage::LaneProgress(progress) => stage.lane_progress(progress),
                        CollectorMessage::SweepCompleted(sweep) => stage.sweep_completed(sweep),
                    }
                    used += 1;
                }
                used
            });
        }
        // When room is short, the first ring takes it all, so the rings take turns to be first.
        self.collectors.rotate_left(1);
        worked |= stage.flush();
        worked
    }
}

/// A message from a shard to the GOI writer.
pub enum ShardMessage {
    Batch(BatchHeader),
    Entry(Entry),
    Notice(SessionNotice),
    /// An answered query. The `Option` lets the writer move it out while it is still in the ring.
    Reply(Option<Box<ShardQuery>>),
}

impl ShardMessage {
    #[inline]
    fn as_batch(&self) -> Option<BatchHeader> {
        match self {
            Self::Batch(batch) => Some(*batch),
            _ => None,
        }
    }
}

/// Sends a shard's decisions to the GOI writer's thread.
pub struct GoiWriterSender {
    pub sender: StageSender<ShardMessage>,
    /// The room to keep in reserve for the shard's outputs for one input.
    pub max_outputs_per_input: usize,
}

impl ShardOutput for GoiWriterSender {
    #[inline]
    fn room(&self) -> usize {
        self.sender
            .room()
            .saturating_sub(self.max_outputs_per_input)
    }

    #[inline]
    fn batches(&mut self, batches: &[BatchHeader]) {
        let messages = batches.iter().copied().map(ShardMessage::Batch);
        self.sender.pending.extend(messages);
    }

    fn entry(&mut self, entry: Entry) {
        self.sender.pending.push(ShardMessage::Entry(entry));
    }

    fn notice(&mut self, notice: SessionNotice) {
        self.sender.pending.push(ShardMessage::Notice(notice));
    }
}

impl ShardDecisionSink for GoiWriterSender {
    fn begin_step(&mut self, _: ClockReading) {
        self.sender.refresh();
    }

    fn reply(&mut self, query: Box<ShardQuery>) {
        self.sender.pending.push(ShardMessage::Reply(Some(query)));
    }

    fn flush(&mut self) -> bool {
        self.sender.flush()
    }
}

/// The agent that feeds the GOI writer from the shards' rings.
pub struct GoiWriterAgent {
    shards: Vec<StageReceiver<ShardMessage>>,
    writer: GoiWriter,
    batch_buffer: Vec<BatchHeader>,
}

impl GoiWriterAgent {
    pub fn new(shards: Vec<StageReceiver<ShardMessage>>, writer: GoiWriter) -> Self {
        Self {
            shards,
            writer,
            batch_buffer: Vec::with_capacity(BATCHES_PER_CALL),
        }
    }
}

impl Agent for GoiWriterAgent {
    fn step(&mut self, now: ClockReading) -> bool {
        let writer = &mut self.writer;
        writer.begin_step(now);
        for shard in &mut self.shards {
            shard.drain(|messages| {
                let mut used = 0;
                while used < messages.len() && writer.room() > 0 {
                    match &mut messages[used] {
                        ShardMessage::Batch(_) => {
                            let batches = copy_leading_batches(
                                &mut self.batch_buffer,
                                &messages[used..],
                                writer.room(),
                                ShardMessage::as_batch,
                            );
                            writer.batches(batches);
                            used += batches.len();
                            continue;
                        }
                        ShardMessage::Entry(entry) => writer.entry(*entry),
                        ShardMessage::Notice(notice) => writer.notice(*notice),
                        ShardMessage::Reply(query) => {
                            if let Some(query) = query.take() {
                                writer.reply(query);
                            }
                        }
                    }
                    used += 1;
                }
                used
            });
        }
        // When room is short, the first ring takes it all, so the rings take turns to be first.
        self.shards.rotate_left(1);
        writer.flush()
    }
}
