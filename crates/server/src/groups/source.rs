//! Reads one group's records from the log, and leaves out those that are done.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::group::{GroupDefinition, GroupId};
use embarcadero_protocol::records::RecordIter;
use embarcadero_protocol::wire::{NO_END, ReadBound, ReadStart};
use embarcadero_protocol::{BatchPayload, ErrorCode, GlobalSeq, Result, StreamId, StreamScope};
use embarcadero_storage::read::{LogScan, ReadQuery, ScanItemBody, SelectionChange};

use super::coordinator::CoordinatorDependencies;
use super::queue::{BatchOrigin, GroupQueue, OriginNames, QueuedRecord};

/// About the most entries that one group scans in a step, and the most records that it examines.
/// A large record counts once more for each KiB.
const ENTRIES_PER_STEP: u64 = 1 << 13;
const RECORDS_PER_STEP: usize = 1 << 12;

/// Each postponed record can leave a gap among the records that are done. A group with this many
/// gaps reads past no more postponed records.
const MAX_DONE_RANGES: usize = 1 << 18;

/// A batch of which some records have not been examined yet.
struct OpenBatch {
    origin: BatchOrigin,
    /// The next record's offset in [`GroupSource::framed`], and its number.
    offset: usize,
    number: u64,
}

/// Why [`GroupSource::fill`] has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GroupFillEnd {
    CaughtUp,
    QueueFull,
    /// The step is used up.
    HasMore,
}

pub struct GroupSource {
    id: GroupId,
    scan: LogScan,
    open: Option<OpenBatch>,
    /// The records of the open batch.
    framed: Vec<u8>,
    last_names: Arc<OriginNames>,
    /// The last record of each stream that has been examined while the queue was not empty.
    last_examined: foldhash::HashMap<StreamId, u64>,
    /// The batches at or before this entry are skipped.
    started_after: u64,
    key_hasher: RandomState,
}

impl GroupSource {
    /// Starts after the entry `after`.
    pub fn new(
        id: GroupId,
        definition: &GroupDefinition,
        after: u64,
        deps: &CoordinatorDependencies,
    ) -> Result<Self> {
        let start = match after {
            0 => ReadStart::FirstKept,
            _ => ReadStart::Entry(GlobalSeq(after + 1)),
        };
        Ok(Self {
            id,
            scan: new_scan(definition, start, deps)?,
            open: None,
            framed: Vec::new(),
            last_names: Arc::default(),
            last_examined: foldhash::HashMap::default(),
            started_after: after,
            key_hasher: RandomState::new(),
        })
    }

    /// Every record up to this entry has been examined.
    pub fn examined_through(&self) -> u64 {
        let position = self.scan.cursor.position();
        match &self.open {
            Some(open) => open.origin.entry.0 - 1,
            None if !self.scan.has_start() => self.started_after,
            None => position - u64::from(self.scan.has_more_of_entry()),
        }
    }

    /// True while a part of a batch has been read from the log, and has not been examined.
    pub fn has_open_batch(&self) -> bool {
        self.open.is_some() || self.scan.has_more_of_entry()
    }

    /// Reads the log again from the entry `first`, or from the first that has not been examined in
    /// full. That finds postponed records, and forgets those that have been removed since they were
    /// read.
    pub fn reread(
        &mut self,
        first: GlobalSeq,
        queue: &GroupQueue,
        deps: &CoordinatorDependencies,
    ) -> Result<()> {
        let first = first.min(GlobalSeq(self.examined_through() + 1));
        self.scan = new_scan(&queue.definition, ReadStart::Entry(first), deps)?;
        self.started_after = first.0 - 1;
        self.open = None;
        Ok(())
    }

    /// Moves records into the queue while `has_room` allows.
    pub fn fill(
        &mut self,
        queue: &mut GroupQueue,
        deps: &CoordinatorDependencies,
        has_room: impl Fn(&GroupQueue) -> bool,
    ) -> Result<GroupFillEnd> {
        if let Some(first) = queue.reread_from {
            self.reread(first, queue, deps)?;
            queue.resume_from(GlobalSeq(self.started_after + 1));
        }
        if queue.oldest_entry().is_none() && !self.has_open_batch() {
            self.last_examined.clear();
        }
        if !queue.is_complete() {
            let metadata = deps.metadata.lock();
            let saved = metadata.groups.by_id.get(&self.id);
            if saved.is_some_and(|saved| saved.range_count() >= MAX_DONE_RANGES) {
                return Ok(GroupFillEnd::QueueFull);
            }
        }
        self.scan.set_budget(ENTRIES_PER_STEP, true);
        let mut budget = RECORDS_PER_STEP;
        while budget > 0 {
            if !has_room(queue) {
                return Ok(GroupFillEnd::QueueFull);
            }
            if self.open.is_none() && !self.open_next_batch(&queue.definition, deps)? {
                self.scan.cursor.release_buffers(0);
                self.framed = Vec::new();
                let is_caught_up = self.scan.has_start() && !self.scan.is_out_of_budget();
                return Ok(if is_caught_up {
                    GroupFillEnd::CaughtUp
                } else {
                    GroupFillEnd::HasMore
                });
            }
            self.examine_records(queue, deps, &has_room, &mut budget);
        }
        Ok(GroupFillEnd::HasMore)
    }

    /// Returns false if the scan has nothing now.
    fn open_next_batch(
        &mut self,
        definition: &GroupDefinition,
        deps: &CoordinatorDependencies,
    ) -> Result<bool> {
        loop {
            let item = match self.scan.next_item() {
                Ok(Some(item)) => item,
                Ok(None) => return Ok(false),
                Err(error) if error.reader_continues() || error.code() == ErrorCode::Trimmed => {
                    let group = &definition.name;
                    tracing::warn!("the group {group:?} passes over records: {error}");
                    if !error.reader_continues() {
                        self.started_after = self.examined_through();
                        self.scan = new_scan(definition, ReadStart::FirstKept, deps)?;
                    }
                    continue;
                }
                Err(error) => return Err(error),
            };
            let ScanItemBody::Batch { batch, first, .. } = item.body else {
                continue;
            };
            if Some(batch.stream()) == definition.dead_letter
                || item.global_seq.0 <= self.started_after
            {
                continue;
            }
            let payload = BatchPayload::parse(batch.flags(), self.scan.payload());
            let payload = payload.expect("the scan has checked the payload");
            let stream_name = self.scan.stream_name(&batch);
            let last = &self.last_names;
            if last.stream != stream_name
                || last.client.as_deref() != payload.client
                || last.actor != payload.actor
            {
                self.last_names = Arc::new(OriginNames {
                    stream: stream_name.into(),
                    client: payload.client.map(Into::into),
                    actor: payload.actor.into(),
                });
            }
            self.framed.clear();
            self.framed.extend_from_slice(payload.records.0);
            let origin = BatchOrigin {
                entry: item.global_seq,
                time: item.time,
                stream: batch.stream(),
                has_attributes: payload.has_attributes,
                is_private: self.scan.is_private(&batch),
                names: self.last_names.clone(),
            };
            self.open = Some(OpenBatch {
                origin,
                offset: 0,
                number: first.0,
            });
            return Ok(true);
        }
    }

    fn examine_records(
        &mut self,
        queue: &mut GroupQueue,
        deps: &CoordinatorDependencies,
        has_room: impl Fn(&GroupQueue) -> bool,
        budget: &mut usize,
    ) {
        let open = self.open.as_mut().expect("the caller has opened a batch");
        let stream = open.origin.stream;
        let last_examined = self.last_examined.entry(stream).or_default();
        let metadata = deps.metadata.lock();
        let saved = metadata.groups.by_id.get(&self.id);
        // An acknowledgement that is not durable yet can still be lost, so its record is queued
        // again.
        let is_done = metadata.groups.durably_done(self.id, stream, open.number);
        let mut records = RecordIter(&self.framed[open.offset..]);
        while *budget > 0
            && has_room(queue)
            && let Some(bytes) = records.next()
        {
            *budget = budget.saturating_sub(1 + (bytes.len() >> 10));
            let number = open.number;
            open.number += 1;
            // The scan has skipped the numbers `first..number`, which are erased, expired or before
            // the group's start, and acknowledging this record marks them done too. When the scan
            // has gone back, `last_examined` is ahead, so that range is empty.
            let first = number.min(std::mem::replace(last_examined, number) + 1);
            if saved.is_none() || is_done(number) || queue.contains(stream, number) {
                continue;
            }
            let key = RecordView::of(bytes, open.origin.has_attributes).record_key;
            let key = key.map(|key| self.key_hasher.hash_one(key));
            if key.is_some_and(|key| queue.is_postponed(key)) {
                continue;
            }
            let failures = saved.and_then(|saved| saved.failures.get(&(stream, number)));
            queue.push(QueuedRecord {
                origin: open.origin.clone(),
                first,
                number,
                bytes: bytes.into(),
                key,
                failures: failures.copied().unwrap_or(0),
            });
        }
        open.offset = self.framed.len() - records.0.len();
        if records.0.is_empty() {
            self.open = None;
        }
    }
}

/// A scan that may read every stream. Each worker's rights are checked when it gets a record.
fn new_scan(
    definition: &GroupDefinition,
    start: ReadStart,
    deps: &CoordinatorDependencies,
) -> Result<LogScan> {
    let query = ReadQuery {
        scope: StreamScope::several(&[]),
        start,
        end: NO_END,
        bound: ReadBound::None,
        durable: true,
        reliable: false,
        events: false,
        reports_trims: start.is_fixed(),
    };
    let mut scan = LogScan::in_region(&deps.log, &deps.region, query, None)?;
    scan.change_selection(&SelectionChange::Add(definition.streams.clone()));
    if let Some(prefix) = &definition.settings.prefix {
        scan.change_selection(&SelectionChange::AddPrefix(prefix.clone()));
    }
    Ok(scan)
}
