//! A group that has workers. It answers their calls from its queue, and keeps the queue filled.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::group::{
    Base64Bytes, EncodedJobs, GroupDefinition, GroupId, GroupProgress, Lease, Rejection,
    Settlement, WorkAction, WorkReply, WorkRequest,
};
use embarcadero_protocol::wire::{JobFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{Error, ErrorCode, GlobalSeq, MonotonicTime, Result, StreamId};
use embarcadero_sequencer::LeaseTable;
use embarcadero_sequencer::streams::StreamTable;

use super::MAX_GROUPS;
use super::coordinator::CoordinatorDependencies;
use super::queue::{BatchOrigin, GroupQueue, LeaseFailure, LeaseHolder, LeaseSlots, RecordId};
use super::source::{GroupFillEnd, GroupSource};

/// The leases that each group may have, however many the other groups have.
const RESERVED_LEASES: usize = 64;
const SHARED_LEASES: usize = LeaseTable::SLOTS - MAX_GROUPS * RESERVED_LEASES;
/// The free records that are kept ready beyond those of one fetch.
const READ_AHEAD_RECORDS: usize = 256;
/// A reply gets no more records once it has this many bytes, so that it fits a socket's buffer.
const REPLY_BYTES: usize = 128 << 10;
/// A settlement that takes a quarter of the ack-wait, within these bounds, means that the disk or
/// the majority of a cluster is stalled.
const SLOW_SETTLEMENT: Range<Duration> = Duration::from_millis(25)..Duration::from_millis(250);
const TYPICAL_JOB_BYTES: usize = 256;
const MAX_WORKERS: usize = 4096;
/// Any actor can join a group, so one must not be able to keep the others out.
const MAX_WORKERS_OF_ACTOR: usize = MAX_WORKERS / 4;
/// An idle group saves its place once it has passed this many entries of other streams.
const IDLE_PROGRESS_ENTRIES: u64 = 1 << 16;
/// The most streams in one query about a worker's rights.
const STREAMS_PER_QUERY: usize = 1024;

pub type WorkReplySender = Box<dyn FnOnce(Result<WorkReply>) + Send>;

/// What the groups of one coordinator share.
pub(super) struct GroupQueueBudget {
    pub slots: LeaseSlots,
    /// The memory that the queues may still take beyond their reserves.
    pub spare_bytes: usize,
    /// The memory that each queue may take, however much the others have.
    pub reserved_bytes: usize,
    /// The most memory of one queue.
    pub max_bytes: usize,
}

/// What only the coordinator knows of a group.
#[derive(Clone, Copy, Default)]
pub struct GroupActivity {
    pub workers: u64,
    pub leases: u64,
    pub oldest_lease: Option<Duration>,
    /// Known only while the queue has all of the group's unfinished records.
    pub lag: Option<u64>,
}

struct JoinedWorker {
    actor: String,
    last_call_at: MonotonicTime,
    last_fetch: Option<u64>,
}

struct WaitingFetch {
    worker: u64,
    serial: u64,
    actor: String,
    count: usize,
    deadline: MonotonicTime,
    reply_to: WorkReplySender,
}

struct WaitingSettlement {
    worker: u64,
    /// When the settlement came, or when the worker's leases were last extended for it.
    since: MonotonicTime,
    /// The acknowledged records that may still be in the queue.
    undurable: Vec<(StreamId, u64)>,
    lost: u64,
    reply_to: WorkReplySender,
}

/// The GOI writer's answer to a question about its table of streams.
enum StreamTableReply {
    /// The queue's records that have been removed, as of this entry.
    Removed(Vec<RecordId>, u64),
    /// Whether an actor may read some streams.
    Rights(String, Vec<(StreamId, bool)>),
}

pub(super) struct ActiveGroup {
    id: GroupId,
    pub queue: GroupQueue,
    source: GroupSource,
    fill_end: GroupFillEnd,
    workers: BTreeMap<u64, JoinedWorker>,
    fetches: VecDeque<WaitingFetch>,
    settlements: Vec<WaitingSettlement>,
    query: Option<Receiver<StreamTableReply>>,
    /// Whether each actor may read each stream, as of `access_version`.
    rights: HashMap<String, foldhash::HashMap<StreamId, bool>>,
    access_version: u64,
    /// `access_version` covers every revocation up to this entry, so no later record is leased yet.
    /// In a committee, other members' journals can make an entry durable before this server has
    /// applied it.
    rights_known_through: GlobalSeq,
    /// The queue has no record that an entry up to this one has removed.
    removals_checked: u64,
    /// The most records that a fetch has asked for, when any last waited.
    fetch_size: usize,
    saved_through_entry: u64,
}

impl ActiveGroup {
    pub fn new(
        id: GroupId,
        definition: GroupDefinition,
        done_through_entry: u64,
        deps: &CoordinatorDependencies,
    ) -> Result<Self> {
        Ok(Self {
            id,
            source: GroupSource::new(id, &definition, done_through_entry, deps)?,
            queue: GroupQueue::new(id, definition, deps.region.policy().max_batch()),
            fill_end: GroupFillEnd::HasMore,
            workers: BTreeMap::new(),
            fetches: VecDeque::new(),
            settlements: Vec::new(),
            query: None,
            rights: HashMap::new(),
            access_version: 0,
            rights_known_through: GlobalSeq(0),
            removals_checked: 0,
            fetch_size: 0,
            saved_through_entry: done_through_entry,
        })
    }

    /// True if the group can be forgotten until a worker calls again.
    pub fn is_unused(&self) -> bool {
        self.workers.is_empty()
            && self.settlements.is_empty()
            && self.queue.timer_count() == 0
            && !self.queue.has_unwritten_progress()
    }

    pub fn awaits_query(&self) -> bool {
        self.query.is_some()
    }

    pub fn activity(&self, now: MonotonicTime) -> GroupActivity {
        let began = || self.queue.worker_leases().map(|(_, _, since)| since);
        // Without a worker, the group does not read the log.
        let has_whole_backlog = !self.workers.is_empty()
            && self.fill_end == GroupFillEnd::CaughtUp
            && self.queue.is_complete();
        GroupActivity {
            workers: self.workers.len() as u64,
            leases: began().count() as u64,
            oldest_lease: began().min().map(|since| now.since(since)),
            lag: has_whole_backlog.then_some(self.queue.len() as u64),
        }
    }

    fn reply(&self, jobs: &[u8], lost: u64) -> Result<WorkReply> {
        Ok(WorkReply {
            ack_wait_ms: self.queue.definition.settings.ack_wait.as_millis() as u64,
            jobs: EncodedJobs::encode(jobs),
            lost,
        })
    }

    pub fn fail_fetches(&mut self, error: &Error) {
        for fetch in self.fetches.drain(..) {
            (fetch.reply_to)(Err(error.clone()));
        }
    }

    /// Answers every waiting call with this error, and gives up the leases.
    pub fn close(mut self, error: &Error, slots: &mut LeaseSlots) {
        self.queue.release_slots(slots);
        self.fail_fetches(error);
        for settlement in self.settlements {
            (settlement.reply_to)(Err(error.clone()));
        }
    }
}

/// Taking the workers' calls.
impl ActiveGroup {
    pub fn take_call(
        &mut self,
        request: WorkRequest,
        reply_to: WorkReplySender,
        slots: &mut LeaseSlots,
        deps: &CoordinatorDependencies,
        now: MonotonicTime,
    ) {
        let WorkRequest {
            worker,
            actor,
            action,
            ..
        } = request;
        let state = match self.admit_worker(worker, &actor, now) {
            Ok(state) => state,
            Err(error) => return reply_to(Err(error)),
        };
        match action {
            // The network has delayed this fetch, and the worker has given up on it.
            WorkAction::Fetch { serial, .. } if Some(serial) < state.last_fetch => {
                reply_to(self.reply(&[], 0));
            }
            WorkAction::Fetch {
                serial,
                count,
                wait_ms,
            } => {
                if state.last_fetch.replace(serial) == Some(serial) {
                    self.take_back_fetch(worker, serial, slots);
                }
                self.cancel_fetch(worker);
                self.fetches.push_back(WaitingFetch {
                    worker,
                    serial,
                    actor,
                    count: count.max(1) as usize,
                    deadline: now + WorkRequest::MAX_WAIT.min(Duration::from_millis(wait_ms)),
                    reply_to,
                });
                // The fetch must not end for lack of records before the log has been looked at.
                self.fill_end = GroupFillEnd::HasMore;
            }
            WorkAction::Settle(settlement) => match self.settle(settlement, slots, deps, now) {
                Ok((undurable, lost)) => self.settlements.push(WaitingSettlement {
                    worker,
                    since: now,
                    undurable,
                    lost,
                    reply_to,
                }),
                Err(error) => reply_to(Err(error)),
            },
            WorkAction::Leave { unread } => {
                if let Some(serial) = unread {
                    self.take_back_fetch(worker, serial, slots);
                }
                self.remove_worker(worker, slots, now);
                reply_to(self.reply(&[], 0));
            }
        }
    }

    fn admit_worker(
        &mut self,
        id: u64,
        actor: &str,
        now: MonotonicTime,
    ) -> Result<&mut JoinedWorker> {
        if !self.workers.contains_key(&id) {
            let own = self.workers.values().filter(|state| state.actor == actor);
            if self.workers.len() >= MAX_WORKERS || own.count() >= MAX_WORKERS_OF_ACTOR {
                let why = format!(
                    "a group can have {MAX_WORKERS} workers, and {MAX_WORKERS_OF_ACTOR} of one actor"
                );
                return Err(Error::new(ErrorCode::TableFull, why)
                    .with_help("let each worker take several records at a time"));
            }
        }
        let state = self.workers.entry(id).or_insert_with(|| JoinedWorker {
            actor: actor.into(),
            last_call_at: now,
            last_fetch: None,
        });
        if state.actor != actor {
            return Err(Error::invalid("another actor's worker has this id")
                .with_help("choose the id at random"));
        }
        state.last_call_at = now;
        Ok(state)
    }

    fn leases_of(&self, is_wanted: impl Fn(LeaseHolder) -> bool) -> Vec<Lease> {
        let leases = self.queue.worker_leases();
        leases
            .filter(|&(_, holder, _)| is_wanted(holder))
            .map(|(lease, ..)| lease)
            .collect()
    }

    fn take_back_fetch(&mut self, id: u64, fetch: u64, slots: &mut LeaseSlots) {
        for lease in self.leases_of(|holder| holder == LeaseHolder::Worker { id, fetch }) {
            self.queue.take_back(&lease, slots);
        }
    }

    fn cancel_fetch(&mut self, worker: u64) {
        let index = self.fetches.iter().position(|fetch| fetch.worker == worker);
        if let Some(fetch) = index.and_then(|index| self.fetches.remove(index)) {
            (fetch.reply_to)(self.reply(&[], 0));
        }
    }

    fn remove_worker(&mut self, worker: u64, slots: &mut LeaseSlots, now: MonotonicTime) {
        self.workers.remove(&worker);
        self.cancel_fetch(worker);
        let is_own = |holder| matches!(holder, LeaseHolder::Worker { id, .. } if id == worker);
        for lease in self.leases_of(is_own) {
            self.queue
                .fail(&lease, LeaseFailure::WorkerGone, slots, now);
        }
    }

    /// Returns the records whose acknowledgements must become durable, and the number of leases
    /// that have gone.
    fn settle(
        &mut self,
        settlement: Settlement,
        slots: &mut LeaseSlots,
        deps: &CoordinatorDependencies,
        now: MonotonicTime,
    ) -> Result<(Vec<(StreamId, u64)>, u64)> {
        let mut gone = Vec::new();
        for lease in decode_leases(&settlement.extend)? {
            if !self.queue.extend(&lease, now) {
                gone.push(lease);
            }
        }
        for Rejection {
            lease,
            delay_ms,
            mut reason,
        } in settlement.reject
        {
            reason.truncate(reason.floor_char_boundary(Rejection::MAX_REASON));
            for lease in decode_leases(&lease)? {
                let failure = LeaseFailure::Rejected {
                    delay: delay_ms.map(Duration::from_millis),
                    reason: reason.clone(),
                };
                self.queue.fail(&lease, failure, slots, now);
            }
        }
        let mut undurable = Vec::new();
        for lease in decode_leases(&settlement.acknowledge)? {
            if self.queue.acknowledge(&lease, slots) {
                undurable.push((lease.stream, lease.last));
            } else {
                gone.push(lease);
            }
        }
        // The call may be the repeat of one whose reply was lost.
        if !gone.is_empty() {
            let groups = &deps.metadata.lock().groups;
            gone.retain(|lease| {
                !groups.durably_done(self.id, lease.stream, lease.last)(lease.last)
            });
        }
        Ok((undurable, gone.len() as u64))
    }
}

/// The work of one step.
impl ActiveGroup {
    /// Returns true if there is more to do at once.
    pub fn step(
        &mut self,
        budget: &mut GroupQueueBudget,
        deps: &CoordinatorDependencies,
        now: MonotonicTime,
    ) -> Result<bool> {
        self.answer_settlements();
        self.extend_leases_during_slow_settlements(now);
        let is_silent =
            |it: &JoinedWorker| now.since(it.last_call_at) > WorkRequest::WORKER_TIMEOUT;
        let silent = self.workers.iter().filter(|(_, state)| is_silent(state));
        for worker in silent.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.remove_worker(worker, &mut budget.slots, now);
        }
        self.queue.run_timers(&mut budget.slots, now);
        if self.workers.is_empty() {
            return Ok(false);
        }

        self.collect_reply();
        if self.query.is_none() {
            self.check_removals(deps)?;
        }
        if self.query.is_some() {
            return Ok(false);
        }
        let wanted: usize = self.fetches.iter().map(|fetch| fetch.count).sum();
        let bytes_before = self.queue.bytes();
        let max_bytes = (bytes_before + budget.spare_bytes)
            .max(budget.reserved_bytes)
            .min(budget.max_bytes);
        if bytes_before >= max_bytes && self.queue.free_count() < wanted {
            self.queue.postpone_blocked();
        }
        // Reading for only one fetch at a time lets its worker begin while the next is being
        // served.
        let counts = self.fetches.iter().map(|fetch| fetch.count);
        self.fetch_size = counts.max().unwrap_or(self.fetch_size);
        let enough = self.fetch_size + READ_AHEAD_RECORDS;
        let has_room =
            |queue: &GroupQueue| queue.free_count() < enough && queue.bytes() < max_bytes;
        self.fill_end = self.source.fill(&mut self.queue, deps, has_room)?;
        budget.spare_bytes = budget
            .spare_bytes
            .saturating_sub(self.queue.bytes().saturating_sub(bytes_before));

        let metadata = deps.metadata.lock();
        let access_version = metadata.access_version;
        self.rights_known_through = GlobalSeq(metadata.timeline.last_entry());
        drop(metadata);
        if std::mem::replace(&mut self.access_version, access_version) != access_version {
            self.rights.clear();
        }
        let has_leased = self.answer_fetches(&mut budget.slots, deps, now);
        Ok(has_leased || self.fill_end == GroupFillEnd::HasMore)
    }

    fn answer_settlements(&mut self) {
        for mut settlement in std::mem::take(&mut self.settlements) {
            let is_durable = |&mut (stream, number): &mut _| !self.queue.contains(stream, number);
            while settlement.undurable.pop_if(is_durable).is_some() {}
            if settlement.undurable.is_empty() {
                (settlement.reply_to)(self.reply(&[], settlement.lost));
            } else {
                self.settlements.push(settlement);
            }
        }
    }

    /// A worker sends no heartbeat and no extension while it waits for its last settlement, so a
    /// slow disk must not count against it.
    fn extend_leases_during_slow_settlements(&mut self, now: MonotonicTime) {
        let ack_wait = self.queue.definition.settings.ack_wait;
        let slow = (ack_wait / 4).clamp(SLOW_SETTLEMENT.start, SLOW_SETTLEMENT.end);
        let mut waits = BTreeMap::new();
        for settlement in &mut self.settlements {
            let wait = now.since(settlement.since);
            let is_on_its_way = |&(stream, number): &_| self.queue.is_acknowledged(stream, number);
            if wait >= slow
                && settlement.undurable.last().is_some_and(is_on_its_way)
                && let Some(worker) = self.workers.get_mut(&settlement.worker)
            {
                settlement.since = now;
                worker.last_call_at = now;
                waits.insert(settlement.worker, wait);
            }
        }
        for (worker, wait) in waits {
            let is_own = |holder| matches!(holder, LeaseHolder::Worker { id, .. } if id == worker);
            for lease in self.leases_of(is_own) {
                self.queue.delay_expiry(&lease, wait);
            }
        }
    }

    /// A query that the GOI writer has had no room for is asked again by a later step.
    fn collect_reply(&mut self) {
        match self.query.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return,
            Some(Err(TryRecvError::Disconnected)) => {}
            Some(Ok(StreamTableReply::Removed(records, as_of))) => {
                for id in records {
                    self.queue.drop_removed(id);
                }
                self.removals_checked = as_of;
            }
            Some(Ok(StreamTableReply::Rights(actor, rights))) => {
                if self.rights.len() >= MAX_WORKERS {
                    self.rights.clear();
                }
                let known = self.rights.entry(actor).or_default();
                if known.len() >= 16 * STREAMS_PER_QUERY {
                    known.clear();
                }
                known.extend(rights);
            }
        }
        self.query = None;
    }

    /// Asks which records have been removed since they were read, if any may have been.
    fn check_removals(&mut self, deps: &CoordinatorDependencies) -> Result<()> {
        let slot = deps.region.active_slot();
        // A scan leaves out what has been removed durably, and only that.
        let last_removal = slot.last_removal_in_any().min(slot.durable());
        if last_removal <= self.removals_checked {
            return Ok(());
        }
        if self.source.has_open_batch() {
            self.source.reread(GlobalSeq(u64::MAX), &self.queue, deps)?;
        }
        let is_in_doubt = |id: &RecordId| slot.last_removal(id.stream) > self.removals_checked;
        let mut records: Vec<_> = self.queue.ids().filter(is_in_doubt).collect();
        if records.is_empty() {
            self.removals_checked = last_removal;
            return Ok(());
        }
        self.query = Some(deps.queries.streams.lock().query(move |table, _| {
            records.retain(|id| is_removed(table, id));
            StreamTableReply::Removed(records, last_removal)
        }));
        Ok(())
    }

    /// Shares the free records among the waiting fetches. With a backlog, each fetch gets all that
    /// it has asked for, in this step or a later one. Returns true if any has got some.
    fn answer_fetches(
        &mut self,
        slots: &mut LeaseSlots,
        deps: &CoordinatorDependencies,
        now: MonotonicTime,
    ) -> bool {
        let mut has_leased = false;
        let has_backlog = self.queue.free_count() >= self.fetch_size + READ_AHEAD_RECORDS;
        for fetches_left in (1..=self.fetches.len()).rev() {
            let fetch = self.fetches.pop_front().expect("the loop has counted it");
            let free = self.queue.free_count();
            if has_backlog && free < fetch.count {
                self.fetches.push_back(fetch);
                continue;
            }
            let share = if has_backlog {
                free
            } else {
                free.div_ceil(fetches_left)
            };
            let catch_up_grace = match self.fill_end {
                GroupFillEnd::HasMore => WorkRequest::MAX_WAIT,
                _ => Duration::ZERO,
            };
            match self.lease_for(&fetch, share.min(fetch.count), slots, deps, now) {
                Ok(jobs) if !jobs.is_empty() => {
                    has_leased = true;
                    (fetch.reply_to)(self.reply(&jobs, 0));
                }
                Ok(_) if now >= fetch.deadline + catch_up_grace && self.query.is_none() => {
                    (fetch.reply_to)(self.reply(&[], 0));
                }
                Ok(_) => self.fetches.push_back(fetch),
                Err(error) => (fetch.reply_to)(Err(error)),
            }
        }
        has_leased
    }

    /// Leases up to `count` records, and returns their frames. Fails if the worker may not read the
    /// next record, since passing over it would break the order of its key.
    fn lease_for(
        &mut self,
        fetch: &WaitingFetch,
        count: usize,
        slots: &mut LeaseSlots,
        deps: &CoordinatorDependencies,
        now: MonotonicTime,
    ) -> Result<Vec<u8>> {
        let holder = LeaseHolder::Worker {
            id: fetch.worker,
            fetch: fetch.serial,
        };
        let rights = self.rights.get(&fetch.actor);
        let mut frames = Vec::with_capacity((count * TYPICAL_JOB_BYTES).min(REPLY_BYTES));
        let mut last_entry = None;
        let mut last_names = None;
        for _ in 0..count {
            let has_slot =
                slots.used() < SHARED_LEASES || self.queue.timer_count() < RESERVED_LEASES;
            let next = self
                .queue
                .free_ids()
                .next()
                .filter(|id| id.entry <= self.rights_known_through);
            let Some(id) = next.filter(|_| has_slot && frames.len() < REPLY_BYTES) else {
                break;
            };
            match rights.and_then(|rights| rights.get(&id.stream)) {
                Some(true) => {}
                _ if !frames.is_empty() => break,
                Some(false) => return Err(may_not_read(&fetch.actor)),
                None => {
                    self.ask_for_rights(fetch.actor.clone(), deps);
                    break;
                }
            }
            let (lease, record) = self.queue.lease(id, holder, slots, now);
            let origin = &record.origin;
            if last_entry.replace(origin.entry) != Some(origin.entry) {
                let &BatchOrigin {
                    entry,
                    time,
                    has_attributes,
                    ref names,
                    ..
                } = origin;
                let batch = if last_names
                    .as_ref()
                    .is_some_and(|last| Arc::ptr_eq(last, names))
                {
                    JobFrame::BatchWithSameNames {
                        entry,
                        time,
                        has_attributes,
                    }
                } else {
                    last_names = Some(names.clone());
                    JobFrame::Batch {
                        entry,
                        time,
                        has_attributes,
                        stream: &names.stream,
                        client: names.client.as_deref().unwrap_or_default(),
                        actor: &names.actor,
                    }
                };
                batch.encode(&mut frames);
            }
            let job = JobFrame::Job {
                lease: &lease.encode(),
                attempt: record.failures.saturating_add(1),
                record: TrailingBytes(&record.bytes),
            };
            job.encode(&mut frames);
        }
        Ok(frames)
    }

    fn ask_for_rights(&mut self, actor: String, deps: &CoordinatorDependencies) {
        if self.query.is_some() {
            return;
        }
        let free = self.queue.free_ids().take(STREAMS_PER_QUERY);
        let streams: BTreeSet<_> = free.map(|id| id.stream).collect();
        self.query = Some(deps.queries.streams.lock().query(move |table, _| {
            // The records of a stream that has just been deleted are about to be dropped.
            let existing = streams.into_iter().filter(|&stream| table.exists(stream));
            let rights = existing.map(|stream| (stream, table.may_read(stream, &actor)));
            let rights = rights.collect();
            StreamTableReply::Rights(actor, rights)
        }));
    }

    /// Takes what has to be written of the group's progress, if anything.
    pub fn take_progress(&mut self) -> Option<GroupProgress> {
        let before_queue = self
            .queue
            .oldest_entry()
            .map_or(u64::MAX, |entry| entry.0 - 1);
        let through = self.source.examined_through().min(before_queue);
        if !self.queue.has_unwritten_progress()
            && through < self.saved_through_entry + IDLE_PROGRESS_ENTRIES
        {
            return None;
        }
        self.saved_through_entry = through;
        Some(self.queue.take_progress(through))
    }
}

fn is_removed(table: &StreamTable, id: &RecordId) -> bool {
    !table.exists(id.stream)
        || id.number <= table.trimmed_through(id.stream)
        || table.erasures().covers(id.stream, id.number..=id.number)
}

fn decode_leases(encoded: &Base64Bytes) -> Result<Vec<Lease>> {
    let bytes = encoded.decode();
    let leases = bytes.as_deref().and_then(Lease::decode_all);
    let invalid = || {
        Error::invalid(format!(
            "leases must be base64 of {} bytes each",
            Lease::LEN
        ))
    };
    Ok(leases.ok_or_else(invalid)?.collect())
}

fn may_not_read(actor: &str) -> Error {
    let why = format!("{actor:?} may not read the stream of the group's next record");
    Error::new(ErrorCode::NotAMember, why).with_help(StreamListing::MEMBERS_HELP)
}
