//! Answers a connection's `Fetch` requests.
//!
//! Each partition that the client fetches has a subscription, which stays open from one request to
//! the next. So a consumer that has caught up is served by the broker's dispatcher, like a native
//! reader. A subscription has credit while a request wants its records. For a consumer that is
//! behind it keeps that credit, and so reads ahead while the client works on the last response.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use embarcadero_io::BlockingTask;
use embarcadero_io::net::FramedSocket;
use embarcadero_kafka::fetch::{FetchOutcome, FetchPosition, FetchRequest};
use embarcadero_kafka::handlers::{RequestContext, find_partitions};
use embarcadero_kafka::{KafkaError, PartitionItem};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, ReadBound, ReadStart, WireFrame};
use embarcadero_protocol::{BatchPayload, Error, MonotonicTime, Result, StreamScope, StreamSeq};
use embarcadero_storage::read::frames::frames_in;

use super::AuthenticatedKafkaPeer;
use super::calls::ReservedThread;
use super::partition_reader::{PartitionReader, StreamLookup};
use crate::broker::budget::{BudgetPermit, ResourceBudget};
use crate::broker::context::BrokerContext;
use crate::broker::reading::SubscriptionSet;
use crate::broker::{ConnectionId, OWN_FRAMES};

/// About the most bytes that a connection buffers: by itself, and with a share of the broker's
/// memory for large frames.
const SMALL_BUFFER_BYTES: usize = 256 << 10;
const LARGE_BUFFER_BYTES: usize = 4 << 20;
/// How long a response that has enough bytes waits for more that are being read.
const FILL_TIME: Duration = Duration::from_millis(10);
/// How long an empty response waits beyond the request's time, for records that are being read.
const READ_GRACE: Duration = Duration::from_secs(1);
/// A partition that has not been fetched for this long loses its subscription.
const IDLE_TIME: Duration = Duration::from_secs(30);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a connection may keep what it has read ahead, while the broker's memory is short.
const MAX_HOLD_UNDER_PRESSURE: Duration = Duration::from_millis(250);
/// How long a waiting fetch leaves what has been read ahead for other partitions.
const PAUSED_READ_AHEAD_TIME: Duration = Duration::from_millis(250);

type SubscriptionId = u64;
type Lookups = Vec<Result<StreamLookup, KafkaError>>;

struct PendingFetch {
    request: FetchRequest,
    began_at: MonotonicTime,
    /// The reader of each of the request's partitions.
    readers: Vec<Result<SubscriptionId, KafkaError>>,
    /// The indexes of the partitions whose streams must be looked up before they have readers.
    unresolved: Vec<usize>,
    lookup: Option<BlockingTask<Result<Lookups>>>,
    has_given_credit: bool,
    /// When time alone may make the response ready.
    check_at: MonotonicTime,
}

pub struct FetchHandler {
    pub subscriptions: SubscriptionSet,
    readers: BTreeMap<SubscriptionId, PartitionReader>,
    /// By the names of the readers' streams.
    ids: HashMap<String, SubscriptionId>,
    last_id: SubscriptionId,
    fetch: Option<PendingFetch>,
    /// The right to buffer [`LARGE_BUFFER_BYTES`].
    memory: Option<BudgetPermit>,
    /// The memory for the large batches that are buffered or unsent, and since when, oldest first.
    batch_memory: VecDeque<(BudgetPermit, MonotonicTime)>,
    idle_check_at: MonotonicTime,
}

impl FetchHandler {
    pub fn new(connection: ConnectionId) -> Self {
        Self {
            subscriptions: SubscriptionSet::multiplexed(connection),
            readers: BTreeMap::new(),
            ids: HashMap::new(),
            last_id: 0,
            fetch: None,
            memory: None,
            batch_memory: VecDeque::new(),
            idle_check_at: MonotonicTime::default(),
        }
    }

    pub fn is_fetching(&self) -> bool {
        self.fetch.is_some()
    }

    pub fn holds_memory(&self) -> bool {
        self.memory.is_some() || !self.batch_memory.is_empty()
    }

    fn has_old_batch(&self, now: MonotonicTime) -> bool {
        let oldest = self.batch_memory.front();
        oldest.is_some_and(|(_, taken_at)| now.since(*taken_at) >= MAX_HOLD_UNDER_PRESSURE)
    }

    pub fn needs_round(&self, now: MonotonicTime) -> bool {
        let holds_anything = !self.readers.is_empty() || self.holds_memory();
        self.fetch.as_ref().is_some_and(|it| it.check_at <= now)
            || (holds_anything && self.idle_check_at <= now)
            || self.has_old_batch(now)
    }

    pub(super) fn begin(&mut self, request: FetchRequest, context: &BrokerContext) {
        let now = context.now;
        let last_removal = context.expect_attachment().slot.last_removal_in_any();
        let mut readers = Vec::new();
        let mut unresolved = Vec::new();
        for (index, item) in request.partitions.iter().enumerate() {
            let id = self.reader_at(item);
            if let Some(reader) = id.and_then(|id| self.readers.get_mut(&id)) {
                reader.fetched_at = now;
            }
            let usable = id.filter(|id| !self.readers[id].needs_lookup(last_removal, now));
            if usable.is_none() {
                unresolved.push(index);
            }
            readers.push(usable.ok_or(KafkaError::UnknownTopicOrPartition));
        }
        self.fetch = Some(PendingFetch {
            request,
            began_at: now,
            readers,
            unresolved,
            lookup: None,
            has_given_credit: false,
            check_at: now,
        });
    }

    /// The partition's reader, if it has one that is at the requested offset.
    fn reader_at(&self, item: &PartitionItem<FetchPosition>) -> Option<SubscriptionId> {
        let id = *self.ids.get(&item.stream_name()?)?;
        (u64::try_from(item.value.offset) == Ok(self.readers[&id].offset)).then_some(id)
    }

    /// Reads for the current fetch, and writes its response once that is due. Returns true if there
    /// is more to do at once.
    pub(super) fn serve(
        &mut self,
        client: AuthenticatedKafkaPeer,
        socket: &mut FramedSocket,
        context: &mut BrokerContext,
    ) -> Result<bool> {
        if self.last_id == 0 && self.fetch.is_none() {
            return Ok(false);
        }
        let Some(mut fetch) = self.fetch.take() else {
            let has_room = self.try_reserve_buffer_room(socket.unsent_bytes(), context);
            // A job that was running when the last response went out may have ended.
            let has_more = self.read(has_room, client, context)?;
            self.release_unused(socket, context);
            return Ok(has_room && has_more);
        };
        // The client has read the last response, so its memory can serve this one.
        self.release_memory(socket);
        if !self.resolve(&mut fetch, client, context)? {
            self.fetch = Some(fetch);
            return Ok(false);
        }
        if !std::mem::replace(&mut fetch.has_given_credit, true) {
            self.give_credit(&fetch);
        }
        let has_more =
            self.try_reserve_response_room(&fetch, context) && self.read(true, client, context)?;
        let is_full = !self.try_reserve_response_room(&fetch, context);
        if self.is_response_due(&mut fetch, is_full, context) {
            self.respond(&fetch, socket.write_buffer(), context);
            self.release_unused(socket, context);
            return Ok(self.readers.values().any(|it| it.credit() > 0));
        }
        // What has been read ahead for a paused partition must not outlast a long wait.
        if self.idle_check_at <= context.now
            && context.now.since(fetch.began_at) >= PAUSED_READ_AHEAD_TIME
        {
            self.remove_paused_readers();
        }
        self.remove_idle_readers(context.now);
        self.fetch = Some(fetch);
        Ok(has_more)
    }

    /// Returns true once each partition has a reader or an error.
    fn resolve(
        &mut self,
        fetch: &mut PendingFetch,
        client: AuthenticatedKafkaPeer,
        context: &mut BrokerContext,
    ) -> Result<bool> {
        if fetch.unresolved.is_empty() {
            return Ok(true);
        }
        if fetch.lookup.is_none()
            && let Some(thread) = ReservedThread::reserve(client, context)?
        {
            let partitions: Vec<_> = fetch
                .unresolved
                .iter()
                .map(|&index| fetch.request.partitions[index].clone())
                .collect();
            let last_removal = context.expect_attachment().slot.last_removal_in_any();
            let now = context.now;
            fetch.lookup =
                Some(thread.run(move |context| look_up(&partitions, last_removal, now, context)));
        }
        let Some(lookups) = fetch
            .lookup
            .as_mut()
            .and_then(|it| it.try_take(client.waker))
        else {
            return Ok(false);
        };
        for (index, lookup) in std::mem::take(&mut fetch.unresolved)
            .into_iter()
            .zip(lookups?)
        {
            fetch.readers[index] =
                self.position_reader(&fetch.request.partitions[index], lookup, client, context)?;
        }
        Ok(true)
    }

    /// Keeps the partition's reader if it can go on, and otherwise replaces it.
    fn position_reader(
        &mut self,
        item: &PartitionItem<FetchPosition>,
        lookup: Result<StreamLookup, KafkaError>,
        client: AuthenticatedKafkaPeer,
        context: &mut BrokerContext,
    ) -> Result<Result<SubscriptionId, KafkaError>> {
        let checked = lookup.and_then(|lookup| {
            let row = &lookup.found.row;
            let range = row.trimmed_through.0..=row.last_seq.0;
            let offset = u64::try_from(item.value.offset)
                .ok()
                .filter(|it| range.contains(it));
            Ok((offset.ok_or(KafkaError::OffsetOutOfRange)?, lookup))
        });
        let current = self.reader_at(item);
        let can_continue = |id: &SubscriptionId| {
            checked
                .as_ref()
                .is_ok_and(|(_, lookup)| self.readers[id].can_continue_after(lookup))
        };
        let kept = current.filter(can_continue);
        if kept.is_none()
            && let Some(&id) = item.stream_name().and_then(|name| self.ids.get(&name))
        {
            self.remove_reader(id);
        }
        let (offset, lookup) = match checked {
            Ok(checked) => checked,
            Err(error) => return Ok(Err(error)),
        };
        if let Some(id) = kept {
            let reader = self.readers.get_mut(&id).expect("the reader has been kept");
            reader.lookup = lookup;
            reader.has_been_behind = false;
            return Ok(Ok(id));
        }

        self.last_id += 1;
        let id = self.last_id;
        let subscribe = ClientFrame::Subscribe {
            id,
            scope: StreamScope::Stream(lookup.found.row.id),
            start: ReadStart::Record(StreamSeq(offset + 1)),
            end: wire::NO_END,
            durable: true,
            reliable: false,
            events: false,
            bound: ReadBound::None,
            reports_trims: false,
        };
        self.subscriptions
            .process(subscribe, client.principal, context)?;
        self.ids.insert(lookup.found.row.name.clone(), id);
        self.readers
            .insert(id, PartitionReader::new(lookup, offset));
        Ok(Ok(id))
    }

    fn remove_reader(&mut self, id: SubscriptionId) {
        if let Some(reader) = self.readers.remove(&id) {
            self.ids.remove(&reader.lookup.found.row.name);
            self.subscriptions.remove(id);
        }
    }

    fn remove_readers(&mut self, is_unused: impl Fn(&PartitionReader) -> bool) {
        let unused = self.readers.iter().filter(|(_, reader)| is_unused(reader));
        for id in Vec::from_iter(unused.map(|(&id, _)| id)) {
            self.remove_reader(id);
        }
    }

    /// Drops what has been read ahead for the partitions that the current fetch leaves out.
    fn remove_paused_readers(&mut self) {
        self.remove_readers(|it| it.wanted_bytes == 0 && it.buffered_bytes() > 0);
    }

    fn give_credit(&mut self, fetch: &PendingFetch) {
        for (&id, reader) in &mut self.readers {
            if std::mem::take(&mut reader.read_ahead_bytes) > 0 {
                self.subscriptions.set_credit(id, 0);
            }
        }
        for (item, id) in fetch.request.partitions.iter().zip(&fetch.readers) {
            if let Ok(id) = *id
                && let Some(reader) = self.readers.get_mut(&id)
            {
                reader.wanted_bytes = item.value.max_bytes.min(fetch.request.max_bytes).max(1);
                self.subscriptions.set_credit(id, reader.credit());
            }
        }
        // What was read ahead for partitions that are now paused must leave room for the others.
        if self.buffered_bytes(|it| it.wanted_bytes == 0) > self.buffer_limit() / 2 {
            self.remove_paused_readers();
        }
    }

    fn buffered_bytes(&self, is_counted: impl Fn(&PartitionReader) -> bool) -> usize {
        let counted = self.readers.values().filter(|reader| is_counted(reader));
        counted.map(PartitionReader::buffered_bytes).sum()
    }

    fn buffer_limit(&self) -> usize {
        if self.memory.is_some() {
            LARGE_BUFFER_BYTES
        } else {
            SMALL_BUFFER_BYTES
        }
    }

    /// False if the connection's buffers take no more records.
    fn try_reserve_buffer_room(&mut self, unsent: usize, context: &BrokerContext) -> bool {
        let buffered = self.buffered_bytes(|_| true);
        if buffered >= SMALL_BUFFER_BYTES && self.memory.is_none() {
            self.memory = buffer_budget(context).try_acquire(LARGE_BUFFER_BYTES);
        }
        buffered + unsent < self.buffer_limit()
    }

    /// False if the response or the connection's buffers take no more records.
    fn try_reserve_response_room(&mut self, fetch: &PendingFetch, context: &BrokerContext) -> bool {
        self.try_reserve_buffer_room(0, context)
            && self.buffered_bytes(|it| it.wanted_bytes > 0) < fetch.request.max_bytes.max(1)
    }

    /// Gives the subscriptions a turn, and converts their frames. Returns true if they have more.
    fn read(
        &mut self,
        has_room: bool,
        client: AuthenticatedKafkaPeer,
        context: &mut BrokerContext,
    ) -> Result<bool> {
        let mut frames = std::mem::take(&mut context.expect_kafka_mut().frames);
        frames.clear();
        let has_more = self
            .subscriptions
            .serve(&mut frames, has_room, context, client.waker)?;
        let permits = self.subscriptions.take_memory().into_iter();
        self.batch_memory
            .extend(permits.map(|it| (it, context.now)));
        let mut id = 0;
        for frame in frames_in(&frames) {
            let frame = BrokerFrame::decode(frame).expect(OWN_FRAMES);
            if let BrokerFrame::Subscription { id: named } | BrokerFrame::Failed { id: named, .. } =
                frame
            {
                id = named;
            }
            let Some(reader) = self.readers.get_mut(&id) else {
                continue;
            };
            match frame {
                BrokerFrame::Records {
                    time,
                    first,
                    skip,
                    flags,
                    payload,
                    ..
                } => {
                    let batch = BatchPayload::parse(flags, payload.0).expect(OWN_FRAMES);
                    reader.add_records(batch, first, skip, time);
                }
                BrokerFrame::Skipped { json } | BrokerFrame::Failed { json, .. } => {
                    reader.add_error(KafkaError::for_partition(&Error::from_json(json.0)));
                }
                _ => {}
            }
            self.subscriptions.set_credit(id, reader.credit());
        }
        context.expect_kafka_mut().frames = frames;
        Ok(has_more)
    }

    fn is_response_due(
        &mut self,
        fetch: &mut PendingFetch,
        is_full: bool,
        context: &BrokerContext,
    ) -> bool {
        let mut bytes = 0;
        let mut is_reading = false;
        let mut is_any_full = false;
        for id in &fetch.readers {
            let Some((id, reader)) = id
                .ok()
                .and_then(|id| Some((id, self.readers.get_mut(&id)?)))
            else {
                return true;
            };
            if reader.has_error() {
                return true;
            }
            match self.subscriptions.caught_up_through(id, context) {
                Some(entry) => reader.note_caught_up(entry),
                None => is_reading |= reader.credit() > 0,
            }
            is_any_full |= reader.credit() == 0;
            bytes += reader.buffered_bytes();
        }
        let FetchRequest {
            max_wait,
            min_bytes,
            ..
        } = fetch.request;
        let has_enough = bytes >= min_bytes || is_any_full;
        let wait = match (bytes, is_reading) {
            _ if is_full || fetch.request.is_incremental => Duration::ZERO,
            (_, false) if has_enough => Duration::ZERO,
            (1.., true) if has_enough => FILL_TIME,
            (0, true) => max_wait + READ_GRACE,
            _ => max_wait,
        };
        fetch.check_at = fetch.began_at + wait;
        fetch.check_at <= context.now
    }

    fn respond(&mut self, fetch: &PendingFetch, out: &mut Vec<u8>, context: &BrokerContext) {
        let mut outcomes = Vec::new();
        let mut bytes = 0;
        for (item, id) in fetch.request.partitions.iter().zip(&fetch.readers) {
            let room = fetch
                .request
                .max_bytes
                .saturating_sub(bytes)
                .min(item.value.max_bytes);
            let outcome = id.and_then(|id| self.take_batches(id, room, bytes == 0, context));
            let batches = outcome.iter().flat_map(|it| &it.batches);
            bytes += batches.map(|it| it.bytes.len()).sum::<usize>();
            outcomes.push(item.with(outcome));
        }
        out.reserve(bytes + 64 * (1 + outcomes.len()));
        fetch.request.respond(&outcomes, out);
    }

    fn take_batches(
        &mut self,
        id: SubscriptionId,
        room: usize,
        is_first: bool,
        context: &BrokerContext,
    ) -> FetchOutcome {
        let reader = self
            .readers
            .get_mut(&id)
            .expect("no reader of a pending fetch is removed");
        let outcome = reader.take(room, is_first);
        let is_behind = self.subscriptions.caught_up_through(id, context).is_none();
        reader.has_been_behind |= is_behind;
        let wanted_bytes = std::mem::take(&mut reader.wanted_bytes);
        reader.read_ahead_bytes = if is_behind { wanted_bytes } else { 0 };
        reader.fetched_at = context.now;
        self.subscriptions.set_credit(id, reader.credit());
        // After damage the subscription goes on, so the same fetch then gets the later records.
        let has_ended = match outcome {
            Ok(_) => false,
            Err(KafkaError::CorruptMessage) => !self.subscriptions.contains(id),
            Err(_) => true,
        };
        if has_ended {
            self.remove_reader(id);
        }
        outcome
    }

    /// Frees the readers and the memory that the client has stopped using. No fetch is pending.
    fn release_unused(&mut self, socket: &FramedSocket, context: &BrokerContext) {
        let now = context.now;
        // A slow consumer keeps little from one fetch to the next while memory is scarce.
        if self.holds_memory() && !buffer_budget(context).has_room(LARGE_BUFFER_BYTES) {
            let has_old_batch = self.has_old_batch(now);
            self.remove_readers(|it| {
                it.buffered_bytes() > 0
                    && (has_old_batch || now.since(it.fetched_at) >= MAX_HOLD_UNDER_PRESSURE)
            });
        }
        self.remove_idle_readers(now);
        self.release_memory(socket);
    }

    fn remove_idle_readers(&mut self, now: MonotonicTime) {
        if self.idle_check_at <= now {
            self.idle_check_at = now + IDLE_CHECK_INTERVAL;
            self.remove_readers(|it| it.wanted_bytes == 0 && now.since(it.fetched_at) >= IDLE_TIME);
        }
    }

    fn release_memory(&mut self, socket: &FramedSocket) {
        if !self.holds_memory() {
            return;
        }
        let in_use = self.buffered_bytes(|_| true) + socket.unsent_bytes();
        if in_use < SMALL_BUFFER_BYTES / 2 {
            self.memory = None;
            self.batch_memory.clear();
        }
        let mut held: usize = self
            .batch_memory
            .iter()
            .map(|(permit, _)| permit.amount())
            .sum();
        while let Some((oldest, _)) = self
            .batch_memory
            .pop_front_if(|(permit, _)| held - permit.amount() >= in_use)
        {
            held -= oldest.amount();
        }
    }
}

/// The memory for connections' large buffers. The other half of the budget is for large batches,
/// whose readers cannot do without it.
fn buffer_budget(context: &BrokerContext) -> ResourceBudget {
    let budget = &context.outbound_memory;
    budget.with_capacity(budget.capacity() / 2)
}

/// Finds the partitions' streams and their ends. This blocks.
fn look_up(
    partitions: &[PartitionItem<FetchPosition>],
    last_removal: u64,
    at: MonotonicTime,
    context: &RequestContext,
) -> Result<Lookups> {
    let complete = |found| {
        let end = context
            .log
            .end_offset(&found)
            .map_err(|error| KafkaError::for_partition(&error))?;
        Ok(StreamLookup {
            found,
            end,
            at,
            last_removal,
        })
    };
    Ok(find_partitions(partitions, context)?
        .into_iter()
        .map(|it| it.and_then(complete))
        .collect())
}
