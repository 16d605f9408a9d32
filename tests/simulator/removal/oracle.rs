//! A model of every record that the log has had, and of the reasons for which each may be gone.
//!
//! Each server cleans at its own time, so the model cannot say which records a reader gets. It says
//! which records a reader must get, and which records a reader must not get.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use embarcadero::{Delivery, ErrorCode, GlobalSeq, Outcome, Report, StreamSettings};
use embarcadero_protocol::{
    BatchHeader, Entry, MetadataRecord, StreamAdminChange, StreamAdminChangeKind, StreamId,
    StreamSeq,
};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Disk;
use embarcadero_storage::read::GoiCursor;

use super::workload::{Marker, RecordContents, SentBatch};
use crate::EventCounts;

const ENTRY_BYTES: u64 = 64;
/// The most that the log's age gains on the running time at each start of a server.
const AGE_GAIN_PER_START: Duration = Duration::from_secs(1);
/// The cleaner leaves these files to the operator.
const FILES_SET_ASIDE: [&str; 2] = ["torn-", "aside-"];

#[derive(Debug)]
pub struct ExpectedRecord {
    pub entry: u64,
    pub stream: StreamId,
    pub number: u64,
    marker: Marker,
    /// The oracle's `age` when the record was committed.
    born: Duration,
    /// The bytes of the stream's batches, up to and including this record's batch.
    stream_bytes: u64,
    /// The first entries that removed the record in each way.
    trimmed_by: Option<u64>,
    erased_by: Option<u64>,
}

#[derive(Debug, Default)]
pub struct ExpectedStream {
    pub name: String,
    pub created: u64,
    pub deleted_by: Option<u64>,
    /// The index in the oracle's `records` of each of the stream's records.
    pub records: Vec<usize>,
    /// All the settings that the stream has had, each with the entry that set them.
    settings: Vec<(u64, StreamSettings)>,
}

impl ExpectedStream {
    fn new(name: String, created: u64) -> Self {
        Self {
            name,
            created,
            settings: vec![(created, StreamSettings::default())],
            ..Self::default()
        }
    }

    pub fn last(&self) -> u64 {
        self.records.len() as u64
    }

    /// The settings that have been in effect at any time from `entry` on.
    fn settings_since(&self, entry: u64) -> impl Iterator<Item = &StreamSettings> {
        let first = self.settings.partition_point(|it| it.0 <= entry);
        self.settings[first.max(1) - 1..].iter().map(|it| &it.1)
    }
}

/// The server's retention, which applies to the streams that have none of their own.
#[derive(Clone, Copy)]
pub struct ServerRetention {
    pub age: Option<Duration>,
    pub has_size: bool,
}

pub struct RemovalOracle {
    pub sent: Vec<SentBatch>,
    /// The records of all streams. A record's position is its index plus one.
    pub records: Vec<ExpectedRecord>,
    pub streams: BTreeMap<u32, ExpectedStream>,
    pub durable: u64,
    /// For each region that a server has run in, the last entry that was durable there.
    pub durable_by_region: Vec<u64>,
    /// The entries that ask the server to clean.
    pub clean_requests: Vec<u64>,
    /// The number of regions that were lost together with entries.
    pub losses: usize,
    retention: ServerRetention,
    /// For each entry, true if it is a part of an atomic batch, and not the last part.
    is_continued: Vec<bool>,
    /// The batch and the part that the next entry must be, inside an atomic batch.
    next_part: Option<(usize, usize)>,
    /// This grows at least as fast as the log's age does.
    age: Duration,
}

/// Following the log.
impl RemovalOracle {
    pub fn new(retention: ServerRetention) -> Self {
        let default = ExpectedStream::new(StreamId::DEFAULT_NAME.into(), 0);
        Self {
            sent: Vec::new(),
            records: Vec::new(),
            streams: BTreeMap::from([(StreamId::DEFAULT.0, default)]),
            durable: 0,
            durable_by_region: vec![0],
            clean_requests: Vec::new(),
            losses: 0,
            retention,
            is_continued: Vec::new(),
            next_part: None,
            age: Duration::ZERO,
        }
    }

    pub fn end(&self) -> u64 {
        self.is_continued.len() as u64
    }

    pub fn stream(&self, id: StreamId) -> &ExpectedStream {
        &self.streams[&id.0]
    }

    pub fn pass_time(&mut self, time: Duration) {
        self.age += time;
    }

    pub fn note_server_start(&mut self) {
        self.age += AGE_GAIN_PER_START;
    }

    fn assert_between_batches(&self, entry: u64, what: &str) {
        assert!(
            entry == 0 || !self.is_continued[entry as usize - 1],
            "{what} ends inside an atomic batch, at entry {entry}"
        );
    }

    /// Checks and records the entries that the region has committed since the last call.
    pub fn observe(&mut self, region: &Region, events: &mut EventCounts) {
        let slot = region.active_slot();
        assert!(slot.committed() >= self.end(), "committed entries are gone");
        let mut cursor = GoiCursor::new(&slot, GlobalSeq(self.end()));
        while let Some((entry, time)) = cursor.advance(slot.committed()).unwrap() {
            let mut payload = Vec::new();
            if let Some((lane, place)) = Entry::payload(&entry.encode(time)) {
                payload.resize(place.len as usize, 0);
                region.lane(lane).copy(place.offset, &mut payload).unwrap();
            }
            let seq = self.end() + 1;
            if let Entry::Committed { batch, first } = entry {
                self.commit(seq, &batch, first, &payload, events);
            } else {
                assert_eq!(self.next_part, None, "an atomic batch lacks a part");
            }
            match entry {
                Entry::StreamChanged(change) => self.apply_change(seq, change, &payload, events),
                Entry::Metadata { .. } => {
                    if let Some(MetadataRecord::Clean) = MetadataRecord::decode(&payload) {
                        self.clean_requests.push(seq);
                    }
                }
                _ => {}
            }
            self.is_continued.push(self.next_part.is_some());
        }
        self.durable = self.durable.max(slot.durable());
        *self.durable_by_region.last_mut().unwrap() = slot.durable();
        self.assert_between_batches(self.end(), "the committed log");
        self.assert_between_batches(slot.durable(), "the durable log");
    }

    fn commit(
        &mut self,
        entry: u64,
        header: &BatchHeader,
        first: StreamSeq,
        payload: &[u8],
        events: &mut EventCounts,
    ) {
        let marker = Marker::find_all(payload).next().unwrap();
        let expected_part = self.next_part.take().unwrap_or((marker.batch, 0));
        assert_eq!(
            (marker.batch, marker.part),
            expected_part,
            "an atomic batch lacks a part"
        );
        let batch = &mut self.sent[marker.batch];
        assert_eq!(batch.entry, None, "{marker:?} is committed twice");
        if marker.part + 1 < batch.parts.len() {
            self.next_part = Some((marker.batch, marker.part + 1));
        } else {
            batch.entry = Some(entry);
            events.add("atomic batches", (marker.part > 0).into());
        }

        let part = &batch.parts[marker.part];
        let stream = self.streams.get_mut(&part.stream.0).unwrap();
        assert_eq!(header.stream(), part.stream);
        assert_eq!(header.records() as usize, part.records.len());
        assert_eq!(stream.deleted_by, None, "a deleted stream has grown");
        assert_eq!(first.0, stream.last() + 1, "a number is reused or skipped");
        assert!(
            part.expect.is_none_or(|last| last == stream.last()),
            "{marker:?} is committed against its expectation"
        );
        let previous = stream.records.last().map(|&last| &self.records[last]);
        let stream_bytes =
            previous.map_or(0, |it| it.stream_bytes) + ENTRY_BYTES + payload.len() as u64;
        for index in 0..part.records.len() {
            stream.records.push(self.records.len());
            self.records.push(ExpectedRecord {
                entry,
                stream: part.stream,
                number: stream.last(),
                marker: Marker { index, ..marker },
                born: self.age,
                stream_bytes,
                trimmed_by: None,
                erased_by: None,
            });
        }
    }

    fn apply_change(
        &mut self,
        entry: u64,
        change: StreamAdminChange,
        payload: &[u8],
        events: &mut EventCounts,
    ) {
        if change.kind.creates() {
            let name = String::from_utf8(payload.into()).unwrap();
            for earlier in self.streams.values().filter(|it| it.name == name) {
                assert!(earlier.deleted_by.is_some(), "{name} exists already");
                events.count("names used again");
            }
            let stream = ExpectedStream::new(name, entry);
            let replaced = self.streams.insert(change.stream.0, stream);
            assert!(replaced.is_none(), "{:?} is reused", change.stream);
            return;
        }
        let stream = self.streams.get_mut(&change.stream.0).unwrap();
        assert_eq!(stream.deleted_by, None, "a deleted stream has changed");
        match change.kind {
            StreamAdminChangeKind::Delete => {
                assert_eq!(stream.name.as_bytes(), payload);
                stream.deleted_by = Some(entry);
            }
            StreamAdminChangeKind::Configure => {
                let settings = StreamSettings::decode(payload).unwrap();
                stream.settings.push((entry, settings));
            }
            kind => {
                for number in StreamAdminChange::decode_range(payload).unwrap() {
                    let record = &mut self.records[stream.records[number as usize - 1]];
                    if kind == StreamAdminChangeKind::Trim {
                        record.trimmed_by.get_or_insert(entry);
                    } else {
                        record.erased_by.get_or_insert(entry);
                    }
                }
            }
        }
    }

    /// Forgets the entries after `base`, which the next region has not inherited.
    pub fn cut(&mut self, base: u64, events: &mut EventCounts) {
        assert!(
            (self.durable..=self.end()).contains(&base),
            "{base} entries have survived of {}, of which {} were durable",
            self.end(),
            self.durable
        );
        self.assert_between_batches(base, "the recovered log");
        self.durable = base;
        events.add("entries lost with a region", self.end() - base);
        self.losses += usize::from(base < self.end());
        let forget = |entry: &mut Option<u64>| *entry = entry.filter(|&it| it <= base);
        self.is_continued.truncate(base as usize);
        self.clean_requests.retain(|&entry| entry <= base);
        self.records.retain(|record| record.entry <= base);
        self.streams.retain(|_, stream| stream.created <= base);
        for batch in &mut self.sent {
            forget(&mut batch.entry);
        }
        for record in &mut self.records {
            forget(&mut record.trimmed_by);
            forget(&mut record.erased_by);
        }
        for stream in self.streams.values_mut() {
            forget(&mut stream.deleted_by);
            stream.records.retain(|&index| index < self.records.len());
            stream.settings.retain(|it| it.0 <= base);
        }
    }
}

/// The reasons for which a record may be gone.
impl RemovalOracle {
    fn contents(&self, record: &ExpectedRecord) -> &RecordContents {
        let Marker { batch, part, index } = record.marker;
        &self.sent[batch].parts[part].records[index]
    }

    /// The first entry that has trimmed or erased the record, or has deleted its stream.
    pub fn removed_by(&self, record: &ExpectedRecord) -> Option<u64> {
        let deleted_by = self.stream(record.stream).deleted_by;
        let removals = [record.trimmed_by, record.erased_by, deleted_by];
        removals.into_iter().flatten().min()
    }

    /// The later records of the same stream that have the same record key.
    fn successors(&self, record: &ExpectedRecord) -> impl Iterator<Item = &ExpectedRecord> {
        let key = &self.contents(record).key;
        let later = &self.stream(record.stream).records[record.number as usize..];
        let later = later.iter().map(|&index| &self.records[index]);
        later.filter(move |it| key.is_some() && self.contents(it).key == *key)
    }

    fn is_superseded(&self, record: &ExpectedRecord, through: u64) -> bool {
        self.successors(record).any(|it| it.entry <= through)
    }

    /// False while the cleaner has no work, and so writes no file.
    pub fn has_removals(&self) -> bool {
        let is_changed = |it: &ExpectedStream| it.deleted_by.is_some() || it.settings.len() > 1;
        self.streams.values().any(is_changed)
            || self.records.iter().any(|it| self.removed_by(it).is_some())
    }

    pub fn has_server_retention(&self) -> bool {
        self.retention.has_size || self.retention.age.is_some()
    }

    /// True if a trim or retention may have removed the record, and with it all earlier ones.
    pub fn may_be_in_removed_prefix(&self, record: &ExpectedRecord) -> bool {
        let stream = self.stream(record.stream);
        let newest = &self.records[*stream.records.last().unwrap()];
        let later_bytes = newest.stream_bytes - record.stream_bytes;
        let is_older = |age: Option<Duration>| age.is_some_and(|it| self.age - record.born >= it);
        let may_have_expired = |settings: &StreamSettings| {
            if settings.has_own_retention() {
                is_older(settings.retain_age)
                    || settings.retain_size.is_some_and(|size| later_bytes >= size)
            } else {
                self.retention.has_size || is_older(self.retention.age)
            }
        };
        record.trimmed_by.is_some() || stream.settings_since(record.entry).any(may_have_expired)
    }

    /// True if the record may be gone while an earlier record of its stream is not, once the
    /// entries up to `through` have taken effect.
    pub fn may_leave_hole(&self, record: &ExpectedRecord, through: u64) -> bool {
        let stream = self.stream(record.stream);
        let contents = self.contents(record);
        let may_be_compacted = |settings: &StreamSettings| {
            let delay = settings
                .tombstone_delay
                .unwrap_or(StreamSettings::DEFAULT_TOMBSTONE_DELAY);
            let is_due_tombstone = contents.value.is_none() && self.age - record.born >= delay;
            settings.compact
                && contents.key.is_some()
                && (is_due_tombstone || self.is_superseded(record, through))
        };
        record.erased_by.is_some_and(|entry| entry <= through)
            || stream.deleted_by.is_some_and(|entry| entry <= through)
            || stream.settings_since(record.entry).any(may_be_compacted)
    }

    pub fn describe(&self, record: &ExpectedRecord) -> String {
        let stream = self.stream(record.stream);
        format!(
            "{record:?} of {:?}, with {:?}",
            stream.name, stream.settings
        )
    }
}

/// Checking what clients are told, and what the files have.
impl RemovalOracle {
    pub fn check_report(&self, number: usize, report: &Report, events: &mut EventCounts) {
        let batch = &self.sent[number];
        if let Outcome::Committed {
            at, deduplicated, ..
        } = report.outcome
        {
            let entry = batch
                .entry
                .expect("an acknowledged batch is not in the log");
            assert!(entry <= self.durable, "entry {entry} is not durable");
            let first = &self.records[self.records.partition_point(|it| it.entry < entry)];
            assert!(at.is_none_or(|at| at == (GlobalSeq(entry), StreamSeq(first.number))));
            events.add("batches deduplicated", deduplicated.into());
        }
        let Some(error) = report.error() else {
            return;
        };
        let mut parts = batch.parts.iter();
        let has_cause = match error.code() {
            ErrorCode::SequenceMismatch => parts.any(|it| it.expect.is_some()),
            ErrorCode::UnknownStream => parts.any(|it| self.stream(it.stream).deleted_by.is_some()),
            _ => false,
        };
        assert!(
            has_cause,
            "batch {number} is refused for no reason: {error}"
        );
        assert!(
            batch.has_key || batch.entry.is_none(),
            "batch {number} is refused, and is in the log"
        );
        events.add("atomic batches refused", (batch.parts.len() > 1).into());
    }

    /// Checks a delivery against what was sent, and returns the indexes of its records. No entry up
    /// to `removals_through` may have removed any of them.
    pub fn check_delivery(
        &self,
        delivery: &Delivery,
        removals_through: u64,
    ) -> std::ops::Range<usize> {
        let entry = delivery.global_seq.0;
        let batch_start = self.records.partition_point(|it| it.entry < entry);
        let start =
            batch_start + (delivery.stream_seq.0 - self.records[batch_start].number) as usize;
        let mut end = start;
        for view in delivery.records_with_attributes() {
            let record = &self.records[end];
            assert_eq!(record.entry, entry, "a delivery has records of no batch");
            assert_eq!(delivery.stream, self.stream(record.stream).name);
            assert_eq!(&RecordContents::of(view), self.contents(record));
            assert!(
                self.removed_by(record)
                    .is_none_or(|removal| removal > removals_through),
                "a reader has got a removed record: {}",
                self.describe(record)
            );
            end += 1;
        }
        assert!(end > start, "a delivery is empty");
        start..end
    }

    /// Checks all that a reader has got of the durable log while nothing else ran. The reader has
    /// read the stream `only`, or else all streams, from the record with the index `start` on.
    pub fn check_kept(
        &self,
        kept: &[usize],
        only: Option<StreamId>,
        start: usize,
        events: &mut EventCounts,
    ) {
        assert!(kept.is_sorted_by(|earlier, later| earlier < later));
        assert!(kept.iter().all(|&index| index >= start));
        let kept: HashSet<_> = kept.iter().copied().collect();
        let through = self.durable;
        for (&id, stream) in &self.streams {
            if only.is_some_and(|only| only.0 != id) {
                continue;
            }
            let mut has_kept_any = false;
            // For each record key, the last record that is kept.
            let mut folded = HashMap::new();
            for index in stream.records.iter().filter(|&&index| index >= start) {
                let record = &self.records[*index];
                let contents = self.contents(record);
                if kept.contains(index) {
                    has_kept_any = true;
                    folded.insert(&contents.key, record);
                    continue;
                }
                if record.entry > through || self.removed_by(record).is_some_and(|it| it <= through)
                {
                    continue;
                }
                let may_leave_hole = self.may_leave_hole(record, through);
                assert!(
                    may_leave_hole || (!has_kept_any && self.may_be_in_removed_prefix(record)),
                    "a record is lost: {}",
                    self.describe(record)
                );
                if !may_leave_hole {
                    events.count("expired records missed");
                } else if self.is_superseded(record, through) {
                    events.count("superseded records missed");
                } else {
                    events.count("null values missed");
                    let revived = folded.get(&contents.key);
                    assert!(
                        revived.is_none_or(|it| self.contents(it).value.is_none()),
                        "{revived:?} has outlived the null value {}",
                        self.describe(record)
                    );
                }
            }
        }
    }

    /// Checks that no file has a record that was removed up to the entry `swept_through`, or that
    /// was superseded before the request to clean in the entry `answered`.
    pub fn check_files(&self, disk: &dyn Disk, swept_through: u64, answered: u64) {
        let mut found = HashMap::new();
        for name in disk.list().unwrap() {
            if FILES_SET_ASIDE.iter().any(|it| name.starts_with(it)) {
                continue;
            }
            let file = disk.open(&name, false).unwrap();
            let mut bytes = vec![0; file.size().unwrap() as usize];
            file.read(0, &mut bytes).unwrap();
            found.extend(Marker::find_all(&bytes).map(|marker| (marker, name.clone())));
        }
        for record in &self.records {
            let Some(name) = found.get(&record.marker) else {
                continue;
            };
            let is_removed = self
                .removed_by(record)
                .is_some_and(|removal| removal <= swept_through.max(answered));
            let stream = self.stream(record.stream);
            // A round that cannot rewrite the record's segment may still compact the later values
            // away. An erasure of the value that has superseded those then uncovers the record.
            let is_certain_to_supersede = |later: &ExpectedRecord| {
                later.entry <= answered
                    && self.removed_by(later).is_none()
                    && (found.contains_key(&later.marker)
                        || self.successors(later).all(|it| it.erased_by.is_none()))
            };
            let is_superseded = stream.settings_since(answered).all(|it| it.compact)
                && self.successors(record).any(is_certain_to_supersede);
            assert!(
                !is_removed && !is_superseded,
                "after a sweep through {swept_through} for request {answered}, {name} still has {}",
                self.describe(record)
            );
        }
    }
}
