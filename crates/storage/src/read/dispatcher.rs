//! [`Dispatcher`] reads the end of the log once for many readers, and hands each entry only to the
//! readers of its stream. So a reader of a silent stream costs nothing.
//!
//! Every reader has a [`LogScan`] of its own, which alone decides what the reader gets. A scan that
//! has caught up *joins* the tail, and stops reading. The dispatcher then queues the entries that
//! concern it, and [`Dispatcher::drain`] passes each through the scan and copies its shared frame.
//! For anything but a plain batch, the reader *leaves* the tail at that entry, reads on by itself,
//! and joins again. The same happens to a reader that lets its queue grow for too long.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use embarcadero_io::{BlockingPool, PoolOffloadableValue, SharedMutex};
use embarcadero_protocol::{Result, StreamScope, wire};
use embarcadero_shm::Region;

use super::log_cursor::LogWatermarks;
use super::routes::{SubscriberIndex, SubscribersByStream};
use super::scan::{LogScan, ScanPlace, SharedBatchDecision};
use super::selection::{SelectionChange, StreamIdsAndPrefixes};
use super::tail::{EntryAudience, SharedEntry, TailChunk, TailReadOutcome, TailReader};
use crate::local_log::LocalLog;

/// The memory for one place in a queue, with the queue's room to grow.
const QUEUE_SLOT_BYTES: usize = 2 * size_of::<usize>();
/// All queues and their entries together may take this much memory, and more for each reader, up to
/// a maximum.
const BASE_QUEUED_BYTES: usize = 4 << 20;
const QUEUED_BYTES_PER_READER: usize = 28 << 10;
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// The places that an empty queue keeps.
const IDLE_QUEUE_SLOTS: usize = 16;

/// A reader's registration with a dispatcher. Dropping the handle ends the registration.
pub struct SubscriberHandle {
    index: SubscriberIndex,
    dropped: SharedMutex<Vec<SubscriberIndex>>,
}

impl Drop for SubscriberHandle {
    fn drop(&mut self) {
        self.dropped.lock().push(self.index);
    }
}

/// The dispatcher's state for one reader.
struct Subscriber<K> {
    key: K,
    is_durable: bool,
    actor: String,
    streams: StreamIdsAndPrefixes,
    /// True if the reader has joined, and the queue does not end with an entry at which it leaves.
    takes_entries: bool,
    /// True if the reader has been told of its queue since it last drained the queue.
    is_notified: bool,
    queue: VecDeque<Arc<SharedEntry>>,
}

/// The reading of the log's end at one read level.
#[derive(Default)]
struct Tail {
    reader: Option<PoolOffloadableValue<Box<TailReader>, Result<TailChunk>>>,
    /// Every entry before this place has been dispatched. `None` until readers can join.
    place: Option<ScanPlace>,
    must_block: bool,
    /// The cursor's watermarks at a read that found nothing more. Only a change is worth a read.
    caught_up_at: Option<LogWatermarks>,
    /// True if the tail has advanced, or been at the end of the log, since the last check.
    is_keeping_up: bool,
    /// The number of subscribers that take entries.
    subscribers: usize,
    /// True if a reader has tried to join since the last check.
    is_wanted: bool,
}

/// The result of [`Dispatcher::try_join`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinOutcome {
    Joined,
    /// The tail is further on, so the reader must first read more by itself.
    Behind,
    /// The reader cannot join now, and must watch the log by itself.
    Refused,
}

/// Why [`Dispatcher::drain`] has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DrainEnd {
    /// The queue is empty. The reader is notified of its next entry.
    Empty,
    /// The buffer has reached its limit. The reader must drain again without a notification.
    Full,
    /// The reader has left the tail, and its scan is at the next entry that concerns it.
    Left,
}

/// What a [`Dispatcher`] needs to read the log.
pub struct DispatcherEnvironment<'a> {
    pub log: &'a LocalLog,
    pub region: &'a Region,
    /// Runs the reads that may block.
    pub pool: &'a BlockingPool,
    /// Is woken when such a read has ended.
    pub waker: &'a Waker,
}

/// Hands the log's new entries to the readers that have caught up. `K` identifies a reader in a
/// notification.
pub struct Dispatcher<K> {
    subscribers: Vec<Option<Subscriber<K>>>,
    free_indexes: Vec<SubscriberIndex>,
    dropped: SharedMutex<Vec<SubscriberIndex>>,
    routes: SubscribersByStream,
    ordered: Tail,
    durable: Tail,
    /// The memory of all queues and their entries.
    queued_bytes: usize,
    memory_limit: usize,
    notified: Vec<K>,
}

const REGISTERED: &str = "a subscriber is removed only after its handle has been dropped";

/// The calls of one reader.
impl<K: Clone> Dispatcher<K> {
    /// Registers the reader of `scan`. Later changes of its selection must be reported.
    pub fn register(&mut self, key: K, scan: &LogScan) -> SubscriberHandle {
        self.remove_dropped();
        let index = self.free_indexes.pop().unwrap_or_else(|| {
            self.subscribers.push(None);
            self.subscribers.len() - 1
        });
        let actor = scan.actor().unwrap_or_default();
        let mut streams = scan.selection().cloned().unwrap_or_default();
        if let StreamScope::Stream(stream) = scan.scope() {
            streams.ids.insert(stream);
        } else {
            self.routes.add_actor(actor, index);
            if scan.selection().is_none() {
                streams.prefixes.push(String::new());
            }
        }
        for &stream in &streams.ids {
            self.routes.add_stream(stream, index);
        }
        for prefix in &streams.prefixes {
            self.routes.add_prefix(prefix, index);
        }
        self.subscribers[index] = Some(Subscriber {
            key,
            is_durable: scan.cursor.is_durable_only(),
            actor: actor.into(),
            streams,
            takes_entries: false,
            is_notified: false,
            queue: VecDeque::new(),
        });
        SubscriberHandle {
            index,
            dropped: self.dropped.clone(),
        }
    }

    /// Changes the streams of a reader of several, which must not be on the tail.
    pub fn change_selection(&mut self, handle: &SubscriberHandle, change: &SelectionChange) {
        self.subscriber(handle.index).streams.apply(change);
        match change {
            SelectionChange::Add(streams) => {
                for &stream in streams {
                    self.routes.add_stream(stream, handle.index);
                }
            }
            SelectionChange::Remove(streams) => {
                for &stream in streams {
                    self.routes.remove_stream(stream, handle.index);
                }
            }
            SelectionChange::AddPrefix(prefix) => self.routes.add_prefix(prefix, handle.index),
        }
    }

    /// Lets a reader that has caught up join the tail. It must not use its scan to read until it
    /// has left again.
    pub fn try_join(&mut self, handle: &SubscriberHandle, scan: &mut LogScan) -> JoinOutcome {
        if !scan.can_share_reading() {
            return JoinOutcome::Refused;
        }
        let tail = self.tail(scan.cursor.is_durable_only());
        tail.is_wanted = true;
        match tail.place {
            None => JoinOutcome::Refused,
            Some(place) if place.entry > scan.cursor.position() => JoinOutcome::Behind,
            Some(_) => {
                tail.subscribers += 1;
                let subscriber = self.subscriber(handle.index);
                subscriber.takes_entries = true;
                subscriber.is_notified = false;
                scan.release_resources();
                JoinOutcome::Joined
            }
        }
    }

    /// Appends the frames of a joined reader's queued batches to `out`, until that has `limit`
    /// bytes.
    pub fn drain(
        &mut self,
        handle: &SubscriberHandle,
        scan: &mut LogScan,
        out: &mut Vec<u8>,
        limit: usize,
    ) -> DrainEnd {
        let subscriber = self.subscribers[handle.index].as_mut().expect(REGISTERED);
        while let Some(entry) = subscriber.queue.front() {
            if out.len() >= limit {
                return DrainEnd::Full;
            }
            let Some(batch) = &entry.batch else { break };
            // The reader's own scan may have been ahead of the tail when it joined.
            if entry.before.entry >= scan.cursor.position() {
                scan.pass_to(entry.before);
                match scan.pass_shared_batch(
                    &batch.header,
                    batch.first,
                    batch.time,
                    batch.is_private,
                ) {
                    SharedBatchDecision::Deliver(position) => {
                        let at = out.len() + wire::RECORDS_POSITION_OFFSET;
                        out.extend_from_slice(&batch.frame);
                        out[at..at + 8].copy_from_slice(&position.0.to_le_bytes());
                    }
                    SharedBatchDecision::Skip => {}
                    SharedBatchDecision::ReadItself => break,
                }
            }
            self.queued_bytes -= subscriber.queue.pop_front().map_or(0, release);
        }
        if !subscriber.queue.is_empty() {
            self.leave(handle, scan);
            return DrainEnd::Left;
        }
        subscriber.is_notified = false;
        subscriber.queue.shrink_to(IDLE_QUEUE_SLOTS);
        DrainEnd::Empty
    }

    /// Takes a joined reader off the tail, and moves its scan as far as the tail has read for it.
    pub fn leave(&mut self, handle: &SubscriberHandle, scan: &mut LogScan) {
        if let Some(place) = self.place_of(handle) {
            scan.pass_to(place);
        }
        self.clear_queue(handle.index);
    }

    /// The place up to which a joined reader has had all that concerns it.
    pub fn place_of(&self, handle: &SubscriberHandle) -> Option<ScanPlace> {
        let subscriber = self.subscribers[handle.index].as_ref().expect(REGISTERED);
        match subscriber.queue.front() {
            Some(entry) => Some(entry.before),
            None if !subscriber.takes_entries => None,
            None if subscriber.is_durable => self.durable.place,
            None => self.ordered.place,
        }
    }
}

/// The calls of the thread that drives the dispatcher.
impl<K: Clone> Dispatcher<K> {
    /// The queues never take much more than `memory_limit` bytes, however many readers there are.
    pub fn new(memory_limit: usize) -> Self {
        Self {
            subscribers: Vec::new(),
            free_indexes: Vec::new(),
            dropped: SharedMutex::default(),
            routes: SubscribersByStream::default(),
            ordered: Tail::default(),
            durable: Tail::default(),
            queued_bytes: 0,
            memory_limit: memory_limit.min(MAX_QUEUED_BYTES),
            notified: Vec::new(),
        }
    }

    /// Dispatches a bounded number of new entries, and never blocks. Returns true if there may
    /// be more. Otherwise, step again when the log has moved or the environment's waker is woken.
    pub fn step(&mut self, environment: &DispatcherEnvironment) -> bool {
        self.step_tail(false, environment) | self.step_tail(true, environment)
    }

    /// Takes the keys of the readers whose queues have become worth draining.
    pub fn take_notified(&mut self) -> impl Iterator<Item = K> {
        self.notified.drain(..)
    }

    /// True if any reader depends on the dispatcher to see the log move.
    pub fn has_joined_readers(&self) -> bool {
        self.ordered.subscribers + self.durable.subscribers > 0
    }

    /// Closes a tail that no reader has used since the last call, or that has been stuck since
    /// then, so that its readers' own timeouts apply. Call this about once a second.
    pub fn check_tails(&mut self) {
        self.remove_dropped();
        for is_durable in [false, true] {
            let tail = self.tail(is_durable);
            let is_used = std::mem::take(&mut tail.is_wanted) || tail.subscribers > 0;
            let is_stuck = !std::mem::take(&mut tail.is_keeping_up) && tail.place.is_some();
            if !is_used || is_stuck {
                self.close_tail(is_durable);
            }
        }
    }

    /// Makes every reader leave, and lets go of the region.
    pub fn close_tails(&mut self) {
        self.close_tail(false);
        self.close_tail(true);
    }

    fn step_tail(&mut self, is_durable: bool, environment: &DispatcherEnvironment) -> bool {
        match self.read_tail(is_durable, environment) {
            Ok(Some(chunk)) => {
                let tail = self.tail(is_durable);
                let entry = |place: Option<ScanPlace>| place.map(|place| place.entry);
                tail.is_keeping_up |= entry(chunk.end) > entry(tail.place);
                tail.place = chunk.end;
                tail.caught_up_at =
                    (chunk.outcome == TailReadOutcome::CaughtUp).then_some(chunk.seen);
                tail.must_block = chunk.outcome == TailReadOutcome::MustBlock;
                for (audience, entry) in chunk.entries {
                    self.dispatch(is_durable, &audience, entry);
                    if self.queued_bytes > self.max_queued_bytes() {
                        self.evict_slowest();
                    }
                }
                // Even after `CaughtUp`, the log may have moved since a thread of the pool looked.
                true
            }
            Ok(None) => false,
            // Each reader meets the error in its own scan, if the error concerns that reader.
            Err(_) => {
                self.close_tail(is_durable);
                false
            }
        }
    }

    /// Reads the next entries, or starts or collects a read in the pool.
    fn read_tail(
        &mut self,
        is_durable: bool,
        environment: &DispatcherEnvironment,
    ) -> Result<Option<TailChunk>> {
        let tail = if is_durable {
            &mut self.durable
        } else {
            &mut self.ordered
        };
        if tail.reader.is_none() && tail.is_wanted {
            let reader = TailReader::new(environment.log, environment.region, is_durable)?;
            tail.reader = Some(PoolOffloadableValue::new(Box::new(reader)));
        }
        let Some(offloadable) = &mut tail.reader else {
            return Ok(None);
        };
        if let Some(reader) = offloadable.get_mut() {
            let cursor = &mut reader.scan.cursor;
            cursor.refresh();
            if tail.caught_up_at == Some(cursor.watermarks()) {
                tail.is_keeping_up |= cursor.position() >= cursor.visible();
                return Ok(None);
            }
            if tail.place.is_some() && !tail.must_block && cursor.is_in_region() {
                let routes = &self.routes;
                let has_subscribers = |id, name: &str| routes.of_stream(id, name).next().is_some();
                return reader.read(false, has_subscribers).map(Some);
            }
            // Readers may subscribe to any stream while the pool has the scan.
            offloadable.offload(environment.pool, |reader| reader.read(true, |_, _| true));
        }
        offloadable.try_finish(environment.waker).transpose()
    }

    /// Queues an entry for the readers that it concerns.
    fn dispatch(&mut self, is_durable: bool, audience: &EntryAudience, entry: SharedEntry) {
        let entry = Arc::new(entry);
        self.queued_bytes += entry_bytes(&entry);
        match audience {
            EntryAudience::Stream { stream, name } => {
                // The loop needs the rest of the dispatcher, and changes no route.
                let routes = std::mem::take(&mut self.routes);
                for index in routes.of_stream(*stream, name) {
                    self.enqueue(index, is_durable, &entry);
                }
                self.routes = routes;
            }
            EntryAudience::MemberChange { stream, actor } => {
                for index in self.routes.of_member_change(*stream, actor) {
                    if actor.is_empty() || self.subscriber(index).actor == *actor {
                        self.enqueue(index, is_durable, &entry);
                    }
                }
            }
        }
        self.queued_bytes -= Arc::into_inner(entry).map_or(0, |entry| entry_bytes(&entry));
    }

    #[inline]
    fn enqueue(&mut self, index: SubscriberIndex, is_durable: bool, entry: &Arc<SharedEntry>) {
        let subscriber = self.subscribers[index].as_mut().expect(REGISTERED);
        if !subscriber.takes_entries || subscriber.is_durable != is_durable {
            return;
        }
        // A reader that has selected the stream in two ways gets the entry twice, and `drain` skips
        // the second.
        subscriber.queue.push_back(entry.clone());
        self.queued_bytes += QUEUE_SLOT_BYTES;
        if !std::mem::replace(&mut subscriber.is_notified, true) {
            self.notified.push(subscriber.key.clone());
        }
        if entry.batch.is_none() {
            self.stop_taking_entries(index);
        }
    }

    fn max_queued_bytes(&self) -> usize {
        let readers = self.subscribers.len() - self.free_indexes.len();
        (BASE_QUEUED_BYTES + readers * QUEUED_BYTES_PER_READER).min(self.memory_limit)
    }

    /// Frees a quarter of the memory for queues, by making the readers with the oldest queues
    /// leave.
    fn evict_slowest(&mut self) {
        let mut queues = Vec::new();
        for (index, subscriber) in self.subscribers.iter().enumerate() {
            if let Some(oldest) = subscriber.as_ref().and_then(|it| it.queue.front())
                && oldest.batch.is_some()
            {
                queues.push((index, oldest.before));
            }
        }
        queues.sort_by_key(|(_, before)| before.entry);
        for (index, before) in queues {
            if self.queued_bytes <= self.max_queued_bytes() / 4 * 3 {
                break;
            }
            self.clear_queue(index);
            self.queue_leaving(index, before);
        }
    }

    fn close_tail(&mut self, is_durable: bool) {
        if let Some(place) = self.tail(is_durable).place {
            for index in 0..self.subscribers.len() {
                if let Some(subscriber) = &self.subscribers[index]
                    && subscriber.takes_entries
                    && subscriber.is_durable == is_durable
                {
                    self.queue_leaving(index, place);
                }
            }
        }
        *self.tail(is_durable) = Tail::default();
    }

    /// Ends a reader's queue with an entry at which the reader leaves the tail.
    fn queue_leaving(&mut self, index: SubscriberIndex, before: ScanPlace) {
        self.stop_taking_entries(index);
        let entry = SharedEntry {
            before,
            batch: None,
        };
        self.queued_bytes += QUEUE_SLOT_BYTES + entry_bytes(&entry);
        let subscriber = self.subscribers[index].as_mut().expect(REGISTERED);
        subscriber.queue.push_back(Arc::new(entry));
        if !std::mem::replace(&mut subscriber.is_notified, true) {
            self.notified.push(subscriber.key.clone());
        }
    }

    fn stop_taking_entries(&mut self, index: SubscriberIndex) {
        let subscriber = self.subscriber(index);
        if std::mem::take(&mut subscriber.takes_entries) {
            let is_durable = subscriber.is_durable;
            self.tail(is_durable).subscribers -= 1;
        }
    }

    fn clear_queue(&mut self, index: SubscriberIndex) {
        self.stop_taking_entries(index);
        let queue = std::mem::take(&mut self.subscriber(index).queue);
        self.queued_bytes -= queue.into_iter().map(release).sum::<usize>();
    }

    fn remove_dropped(&mut self) {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        for index in dropped {
            self.clear_queue(index);
            let subscriber = self.subscribers[index].take().expect(REGISTERED);
            for stream in subscriber.streams.ids {
                self.routes.remove_stream(stream, index);
            }
            for prefix in &subscriber.streams.prefixes {
                self.routes.remove_prefix(prefix, index);
            }
            self.routes.remove_actor(&subscriber.actor, index);
            self.free_indexes.push(index);
        }
    }

    fn subscriber(&mut self, index: SubscriberIndex) -> &mut Subscriber<K> {
        self.subscribers[index].as_mut().expect(REGISTERED)
    }

    fn tail(&mut self, is_durable: bool) -> &mut Tail {
        if is_durable {
            &mut self.durable
        } else {
            &mut self.ordered
        }
    }
}

fn entry_bytes(entry: &SharedEntry) -> usize {
    size_of::<SharedEntry>() + entry.batch.as_ref().map_or(0, |batch| batch.frame.len())
}

/// Drops one queue's reference to an entry, and returns the memory that this frees.
#[inline]
fn release(entry: Arc<SharedEntry>) -> usize {
    QUEUE_SLOT_BYTES + Arc::into_inner(entry).map_or(0, |entry| entry_bytes(&entry))
}
