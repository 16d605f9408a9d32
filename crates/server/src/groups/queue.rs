//! The records of one group that have been read from the log and are not yet done.
//!
//! Of the records with one record key, only the oldest can be leased. The next becomes free once
//! the oldest one's acknowledgement is durable, so not even a restart shows a key's records out of
//! order.
//!
//! So that one key's backlog cannot fill the queue, its later records can be *postponed*: they are
//! left in the log, and read again once the queue has no record of that key.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::group::{GroupDefinition, GroupId, GroupProgress, Lease};
use embarcadero_protocol::{GlobalSeq, LogTimestamp, MonotonicTime, StreamId};
use embarcadero_sequencer::LeaseTable;

use super::record_table::RecordTable;
use super::writer::DeadLetter;

/// The delay after a record's first rejection, which doubles with each failure up to the longest.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// If a dead letter has not been appended by then, its record goes back to the workers.
const DEAD_LETTER_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon an expired lease that a batch has claimed is looked at again.
const CLAIMED_RECHECK: Duration = Duration::from_millis(100);
/// The memory that a record takes beside its bytes.
const RECORD_OVERHEAD: usize = 320;

/// The first entry of the span that has `entry`. Counting records by spans of entries saves a row
/// for each small batch.
fn span_of(entry: GlobalSeq) -> GlobalSeq {
    const SPAN_ENTRIES: u64 = 64;
    GlobalSeq(entry.0 - (entry.0 - 1) % SPAN_ENTRIES)
}

/// What the records of one batch have in common.
#[derive(Clone)]
pub struct BatchOrigin {
    pub entry: GlobalSeq,
    pub time: LogTimestamp,
    pub stream: StreamId,
    pub has_attributes: bool,
    pub is_private: bool,
    pub names: Arc<OriginNames>,
}

/// Consecutive batches with the same names share them.
#[derive(Default)]
pub struct OriginNames {
    pub stream: String,
    pub client: Option<String>,
    pub actor: String,
}

/// A record as it has been read from the log.
pub struct QueuedRecord {
    pub origin: BatchOrigin,
    /// See [`Lease::first`].
    pub first: u64,
    pub number: u64,
    /// With its attributes, if the batch has any.
    pub bytes: Box<[u8]>,
    /// The hash of the record key. A collision only makes two keys take turns.
    pub key: Option<u64>,
    pub failures: u32,
}

/// Identifies a record. Ids sort in the order of the log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    pub entry: GlobalSeq,
    pub stream: StreamId,
    pub number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseHolder {
    Worker {
        id: u64,
        fetch: u64,
    },
    /// The record is on its way to the dead-letter stream.
    DeadLetter,
}

#[derive(Clone, Copy)]
struct HeldLease {
    lease: Lease,
    holder: LeaseHolder,
    since: MonotonicTime,
    deadline: MonotonicTime,
}

#[derive(Clone, Copy)]
enum RecordState {
    /// An earlier record has the same key.
    Blocked,
    Free,
    Delayed {
        until: MonotonicTime,
    },
    Leased(HeldLease),
    /// The acknowledgement is on its way to the disk.
    Acknowledged,
}

impl RecordState {
    /// When the lease or the delay ends.
    fn timer(&self) -> Option<MonotonicTime> {
        match self {
            Self::Delayed { until } => Some(*until),
            Self::Leased(held) => Some(held.deadline),
            _ => None,
        }
    }
}

struct PendingRecord {
    record: QueuedRecord,
    state: RecordState,
    /// Set if, during a lease, the record has been removed from the log, or an acknowledgement of
    /// an earlier term has become durable. No worker gets the record again.
    is_obsolete: bool,
}

impl PendingRecord {
    fn id(&self) -> RecordId {
        RecordId {
            entry: self.record.origin.entry,
            stream: self.record.origin.stream,
            number: self.record.number,
        }
    }
}

/// Why a lease has ended without an acknowledgement.
pub enum LeaseFailure {
    Rejected {
        delay: Option<Duration>,
        reason: String,
    },
    Expired,
    WorkerGone,
}

/// Hands out the slots of the [`LeaseTable`], for all groups.
pub struct LeaseSlots {
    table: Arc<LeaseTable>,
    free: Vec<u32>,
    never_used: u32,
}

impl LeaseSlots {
    pub fn new(table: Arc<LeaseTable>) -> Self {
        Self {
            table,
            free: Vec::new(),
            never_used: 0,
        }
    }

    pub fn used(&self) -> usize {
        self.never_used as usize - self.free.len()
    }

    fn grant(&mut self, group: GroupId, record: &QueuedRecord) -> Lease {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.never_used += 1;
            self.never_used - 1
        });
        let lease = Lease {
            group,
            stream: record.origin.stream,
            first: record.first,
            last: record.number,
            slot,
            nonce: self.table.new_nonce(),
        };
        self.table.grant(&lease);
        lease
    }

    /// Returns false if an atomic batch has claimed the lease.
    fn revoke(&mut self, lease: &Lease) -> bool {
        let is_revoked = self.table.revoke(lease);
        if is_revoked {
            self.free.push(lease.slot);
        }
        is_revoked
    }
}

/// One group's unfinished records.
pub struct GroupQueue {
    id: GroupId,
    pub definition: GroupDefinition,
    records: RecordTable<PendingRecord>,
    /// The number of records in each span of entries, by the span's first entry.
    count_by_span: BTreeMap<GlobalSeq, u32>,
    /// The memory of all records.
    bytes: usize,
    /// For each record key, its records in order.
    by_key: HashMap<u64, VecDeque<RecordId>>,
    free: BTreeSet<RecordId>,
    /// The records that are leased or delayed, by the time at which that ends.
    timers: BTreeSet<(MonotonicTime, RecordId)>,
    /// The number of records in the state `Blocked`.
    blocked: usize,
    /// The keys whose later records are postponed, and those keys by the entry of the first such
    /// record.
    postponed: HashMap<u64, GlobalSeq>,
    postponed_by_entry: BTreeSet<(GlobalSeq, u64)>,
    /// The first entry with a postponed record that could be leased now.
    pub reread_from: Option<GlobalSeq>,
    /// What has yet to be written to the log. Each has at most one item for each record.
    unwritten_done: Vec<(StreamId, RangeInclusive<u64>)>,
    unwritten_failures: BTreeMap<RecordId, u32>,
    dead_letters: BTreeMap<RecordId, DeadLetter>,
    max_batch: usize,
}

impl GroupQueue {
    /// `max_batch` bounds the size of a dead letter.
    pub fn new(id: GroupId, definition: GroupDefinition, max_batch: usize) -> Self {
        Self {
            id,
            definition,
            records: RecordTable::new(),
            count_by_span: BTreeMap::new(),
            bytes: 0,
            by_key: HashMap::new(),
            free: BTreeSet::new(),
            timers: BTreeSet::new(),
            blocked: 0,
            postponed: HashMap::new(),
            postponed_by_entry: BTreeSet::new(),
            reread_from: None,
            unwritten_done: Vec::new(),
            unwritten_failures: BTreeMap::new(),
            dead_letters: BTreeMap::new(),
            max_batch,
        }
    }

    pub fn has_unwritten_progress(&self) -> bool {
        !self.unwritten_done.is_empty() || !self.unwritten_failures.is_empty()
    }

    pub fn take_progress(&mut self, done_through_entry: u64) -> GroupProgress {
        let failures = std::mem::take(&mut self.unwritten_failures).into_iter();
        GroupProgress {
            done_through_entry,
            done: std::mem::take(&mut self.unwritten_done),
            failures: failures
                .map(|(id, count)| (id.stream, id.number, count))
                .collect(),
        }
    }

    pub fn take_dead_letters(&mut self) -> impl Iterator<Item = DeadLetter> {
        std::mem::take(&mut self.dead_letters).into_values()
    }

    /// True if the queue lacks none of the unfinished records that have been examined.
    pub fn is_complete(&self) -> bool {
        self.postponed.is_empty()
    }

    /// Frees memory by postponing the later half of each key's records.
    pub fn postpone_blocked(&mut self) {
        if self.blocked == 0 {
            return;
        }
        let mut dropped = Vec::new();
        for (&key, same_key) in &self.by_key {
            let is_blocked = |id: &&RecordId| {
                matches!(
                    self.records[&(id.stream, id.number)].state,
                    RecordState::Blocked
                )
            };
            let later = same_key.iter().rev().take(same_key.len() / 2);
            dropped.extend(later.take_while(is_blocked).map(|&id| (key, id)));
        }
        // The order of a hash table must not decide anything, so that a simulation replays exactly.
        dropped.sort_unstable_by_key(|&(_, id)| std::cmp::Reverse(id));
        for (key, id) in dropped {
            if let Some(later) = self.postponed.insert(key, id.entry) {
                self.postponed_by_entry.remove(&(later, key));
            }
            self.postponed_by_entry.insert((id.entry, key));
            self.remove(id);
        }
    }

    /// Takes the postponed records again, for a source that now goes back to this entry.
    pub fn resume_from(&mut self, entry: GlobalSeq) {
        self.reread_from = None;
        for (_, key) in self.postponed_by_entry.split_off(&(entry, 0)) {
            self.postponed.remove(&key);
        }
    }

    pub fn is_postponed(&self, key: u64) -> bool {
        self.postponed.contains_key(&key)
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// The number of records that are leased or delayed.
    pub fn timer_count(&self) -> usize {
        self.timers.len()
    }

    /// The first entry with a record that is queued or postponed, or an entry shortly before that
    /// one.
    pub fn oldest_entry(&self) -> Option<GlobalSeq> {
        let postponed = self.postponed_by_entry.first().map(|(entry, _)| entry);
        let queued = self.count_by_span.keys().next();
        queued.into_iter().chain(postponed).min().copied()
    }

    pub fn contains(&self, stream: StreamId, number: u64) -> bool {
        self.records.contains_key(&(stream, number))
    }

    pub fn ids(&self) -> impl Iterator<Item = RecordId> {
        self.records.values().map(PendingRecord::id)
    }

    /// The records that can be leased, oldest first.
    pub fn free_ids(&self) -> impl Iterator<Item = RecordId> {
        self.free.iter().copied()
    }

    /// Each lease that a worker holds, with the time at which it began.
    pub fn worker_leases(&self) -> impl Iterator<Item = (Lease, LeaseHolder, MonotonicTime)> {
        self.timers.iter().filter_map(|&(_, id)| {
            match self.records[&(id.stream, id.number)].state {
                RecordState::Leased(held) if held.holder != LeaseHolder::DeadLetter => {
                    Some((held.lease, held.holder, held.since))
                }
                _ => None,
            }
        })
    }

    /// Adds the group's next record.
    pub fn push(&mut self, record: QueuedRecord) {
        self.bytes += record.bytes.len() + RECORD_OVERHEAD;
        *self
            .count_by_span
            .entry(span_of(record.origin.entry))
            .or_default() += 1;
        let mut pending = PendingRecord {
            record,
            state: RecordState::Free,
            is_obsolete: false,
        };
        let id = pending.id();
        if let Some(key) = pending.record.key {
            let same_key = self.by_key.entry(key).or_default();
            if !same_key.is_empty() {
                pending.state = RecordState::Blocked;
                self.blocked += 1;
            }
            same_key.push_back(id);
        }
        if let RecordState::Free = pending.state {
            self.free.insert(id);
        }
        self.records.insert((id.stream, id.number), pending);
    }

    fn pending(&mut self, id: RecordId) -> &mut PendingRecord {
        let pending = self.records.get_mut(&(id.stream, id.number));
        pending.expect("the id is of a record in the queue")
    }

    /// Every change of state goes through here, which keeps `free`, `timers` and `blocked` in step.
    /// No record ever becomes blocked here.
    fn set_state(&mut self, id: RecordId, state: RecordState) {
        let old = std::mem::replace(&mut self.pending(id).state, state);
        match old {
            RecordState::Free => {
                self.free.remove(&id);
            }
            RecordState::Blocked => self.blocked -= 1,
            _ => {}
        }
        if let Some(time) = old.timer() {
            self.timers.remove(&(time, id));
        }
        if let Some(time) = state.timer() {
            self.timers.insert((time, id));
        }
        if let RecordState::Free = state {
            self.free.insert(id);
        }
    }

    /// Leases a record that nobody holds. The caller must have made sure that a slot is free.
    pub fn lease(
        &mut self,
        id: RecordId,
        holder: LeaseHolder,
        slots: &mut LeaseSlots,
        now: MonotonicTime,
    ) -> (Lease, &QueuedRecord) {
        let lease = slots.grant(self.id, &self.pending(id).record);
        let duration = match holder {
            LeaseHolder::Worker { .. } => self.definition.settings.ack_wait,
            LeaseHolder::DeadLetter => DEAD_LETTER_TIMEOUT,
        };
        let held = HeldLease {
            lease,
            holder,
            since: now,
            deadline: now + duration,
        };
        self.set_state(id, RecordState::Leased(held));
        (lease, &self.pending(id).record)
    }

    fn find_held(&self, lease: &Lease) -> Option<(RecordId, HeldLease)> {
        let pending = self.records.get(&(lease.stream, lease.last))?;
        match pending.state {
            RecordState::Leased(held) if held.lease == *lease => Some((pending.id(), held)),
            _ => None,
        }
    }

    /// Returns false if the lease has gone.
    pub fn extend(&mut self, lease: &Lease, now: MonotonicTime) -> bool {
        let Some((id, mut held)) = self.find_held(lease) else {
            return false;
        };
        held.deadline = now + self.definition.settings.ack_wait;
        self.set_state(id, RecordState::Leased(held));
        true
    }

    pub fn delay_expiry(&mut self, lease: &Lease, by: Duration) {
        if let Some((id, mut held)) = self.find_held(lease) {
            held.deadline = held.deadline + by;
            self.set_state(id, RecordState::Leased(held));
        }
    }

    /// True if the record waits only for its acknowledgement to become durable.
    pub fn is_acknowledged(&self, stream: StreamId, number: u64) -> bool {
        let pending = self.records.get(&(stream, number));
        pending.is_some_and(|it| matches!(it.state, RecordState::Acknowledged))
    }

    /// Returns true if the record's acknowledgement is on its way to the disk now.
    pub fn acknowledge(&mut self, lease: &Lease, slots: &mut LeaseSlots) -> bool {
        let Some((id, _)) = self.find_held(lease) else {
            return self.is_acknowledged(lease.stream, lease.last);
        };
        // A lease that an atomic batch has claimed needs no second acknowledgement.
        if slots.revoke(lease) {
            self.write_acknowledgement(id);
        }
        true
    }

    fn write_acknowledgement(&mut self, id: RecordId) {
        self.set_state(id, RecordState::Acknowledged);
        let first = self.pending(id).record.first;
        match self.unwritten_done.last_mut() {
            Some((stream, range)) if *stream == id.stream && *range.end() + 1 == first => {
                *range = *range.start()..=id.number;
            }
            _ => self.unwritten_done.push((id.stream, first..=id.number)),
        }
    }

    /// Ends a lease that its worker has never seen, so that the attempt does not count.
    pub fn take_back(&mut self, lease: &Lease, slots: &mut LeaseSlots) {
        if let Some((id, _)) = self.find_held(lease)
            && slots.revoke(lease)
        {
            self.retry(id, Duration::ZERO, MonotonicTime(0));
        }
    }

    /// Ends a lease, and counts a failure of its record. Returns false if the lease has gone, or if
    /// an atomic batch has claimed it.
    pub fn fail(
        &mut self,
        lease: &Lease,
        failure: LeaseFailure,
        slots: &mut LeaseSlots,
        now: MonotonicTime,
    ) -> bool {
        let Some((id, held)) = self.find_held(lease).filter(|_| slots.revoke(lease)) else {
            return false;
        };
        if held.holder == LeaseHolder::DeadLetter {
            let group = &self.definition.name;
            tracing::warn!(
                "a dead letter of the group {group:?} has not been appended in {DEAD_LETTER_TIMEOUT:?}, so its \
                 record is delivered again; check that the log takes writes and has room for a session"
            );
            self.dead_letters.remove(&id);
            self.retry(id, Duration::ZERO, now);
            return true;
        }
        let pending = self.pending(id);
        pending.record.failures = pending.record.failures.saturating_add(1);
        let (failures, is_obsolete) = (pending.record.failures, pending.is_obsolete);
        self.unwritten_failures.insert(id, failures);

        let is_exhausted = failures >= self.definition.settings.max_attempts;
        if let Some(stream) = self
            .definition
            .dead_letter
            .filter(|_| is_exhausted && !is_obsolete)
        {
            let (lease, _) = self.lease(id, LeaseHolder::DeadLetter, slots, now);
            let record = &self.records[&(id.stream, id.number)].record;
            let letter = DeadLetter::new(
                stream,
                lease,
                &self.definition,
                record,
                &failure,
                self.max_batch,
            );
            self.dead_letters.insert(id, letter);
            return true;
        }
        let backoff = MAX_BACKOFF.min(FIRST_BACKOFF * (1 << (failures - 1).min(16)));
        let delay = match failure {
            LeaseFailure::Rejected { delay, .. } => delay.unwrap_or(backoff),
            LeaseFailure::Expired | LeaseFailure::WorkerGone => Duration::ZERO,
        };
        self.retry(
            id,
            if is_exhausted {
                delay.max(backoff)
            } else {
                delay
            },
            now,
        );
        true
    }

    fn retry(&mut self, id: RecordId, delay: Duration, now: MonotonicTime) {
        if self.pending(id).is_obsolete {
            self.write_acknowledgement(id);
        } else if delay.is_zero() {
            self.set_state(id, RecordState::Free);
        } else {
            self.set_state(id, RecordState::Delayed { until: now + delay });
        }
    }

    /// Ends the leases and the delays that are over.
    pub fn run_timers(&mut self, slots: &mut LeaseSlots, now: MonotonicTime) {
        while let Some(&(_, id)) = self.timers.first().filter(|(time, _)| *time <= now) {
            let RecordState::Leased(mut held) = self.pending(id).state else {
                self.set_state(id, RecordState::Free);
                continue;
            };
            if !self.fail(&held.lease, LeaseFailure::Expired, slots, now) {
                held.deadline = now + CLAIMED_RECHECK;
                self.set_state(id, RecordState::Leased(held));
            }
        }
    }

    /// Notes that a record has been deleted, trimmed or erased, so that no worker gets it any more.
    pub fn drop_removed(&mut self, id: RecordId) {
        let Some(pending) = self.records.get_mut(&(id.stream, id.number)) else {
            return;
        };
        pending.is_obsolete = true;
        if !matches!(
            pending.state,
            RecordState::Leased(_) | RecordState::Acknowledged
        ) {
            self.write_acknowledgement(id);
        }
    }

    /// Removes the records whose acknowledgements are durable, and frees their successors.
    pub fn finish(
        &mut self,
        stream: StreamId,
        numbers: RangeInclusive<u64>,
        slots: &mut LeaseSlots,
    ) {
        let describe = |pending: &PendingRecord| (pending.id(), pending.state);
        let mut finished = Vec::new();
        // A range can cover far more numbers than the queue has records.
        if numbers.end() - numbers.start() < self.records.len() as u64 {
            let found = numbers.filter_map(|number| self.records.get(&(stream, number)));
            finished.extend(found.map(describe));
        } else {
            let all = self.records.values().map(describe);
            finished
                .extend(all.filter(|(id, _)| id.stream == stream && numbers.contains(&id.number)));
            finished.sort_unstable_by_key(|(id, _)| *id);
        }
        for (id, state) in finished {
            if let RecordState::Leased(held) = state {
                // The acknowledgement is of an earlier term, and a worker has the record again.
                if !slots.table.is_claimed(&held.lease) {
                    self.pending(id).is_obsolete = true;
                    continue;
                }
                slots.free.push(held.lease.slot);
            }
            self.remove(id);
        }
    }

    fn remove(&mut self, id: RecordId) {
        self.set_state(id, RecordState::Acknowledged);
        let removed = self.records.remove(&(id.stream, id.number));
        let record = removed.expect("`set_state` has found the record").record;
        self.bytes -= record.bytes.len() + RECORD_OVERHEAD;
        if let Entry::Occupied(mut count) = self.count_by_span.entry(span_of(id.entry)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        let Some(key) = record.key else {
            return;
        };
        let same_key = self.by_key.entry(key).or_default();
        if let Ok(index) = same_key.binary_search(&id) {
            same_key.remove(index);
        }
        match same_key.front().copied() {
            Some(next) if matches!(self.pending(next).state, RecordState::Blocked) => {
                self.set_state(next, RecordState::Free);
            }
            Some(_) => {}
            None => {
                self.by_key.remove(&key);
                let postponed = self.postponed.get(&key).copied();
                self.reread_from = self.reread_from.into_iter().chain(postponed).min();
            }
        }
    }

    /// Gives up every lease, for a group that has been deleted.
    pub fn release_slots(&mut self, slots: &mut LeaseSlots) {
        for pending in self.records.values() {
            if let RecordState::Leased(held) = pending.state
                && !slots.revoke(&held.lease)
            {
                slots.free.push(held.lease.slot);
            }
        }
    }
}
