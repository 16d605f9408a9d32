//! Decides what a cleaned segment keeps of each entry.
//!
//! The snapshot has the effects of all these entries, so a cleaned segment needs only what readers
//! get, and what a repair needs if the snapshot is lost.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::sparse::{SparsePayloadBuilder, StoredRecords};
use embarcadero_protocol::{
    BatchHeader, Entry, LogTimestamp, MetadataRecord, Result, SessionEndCause, StreamAdminChange,
    StreamAdminChangeKind, StreamId, StreamSeq, StreamSettings,
};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::{JournalCursor, LogPosition};
use embarcadero_storage::summary::stored_bytes;

use super::key_map::LatestByRecordKey;
use super::progress::CompactionHistory;
use crate::persistence::retention::EntryAges;

/// What becomes of one entry.
pub enum EntryDecision {
    Keep,
    /// The entry stays, with an empty payload.
    DropPayload,
    /// The batch stays, with this sparse payload.
    KeepSome(Vec<u8>),
    /// The batch goes, and so have all of its stream's earlier ones.
    Expire,
    Drop,
}

/// Where retention by size ends in one stream.
#[derive(Clone, Copy)]
pub struct SizeRetentionBoundary {
    /// The batches up to `after` have expired, and none after `through` has.
    pub after: u64,
    pub through: u64,
    /// Between those entries, the oldest batches have expired that have this many bytes together.
    pub excess: u64,
}

/// How the records of one segment expire in a round.
#[derive(Clone, Copy, Default)]
pub struct SegmentExpiry {
    /// False if an earlier segment that stays as it is may have older records of the same streams.
    pub is_applied: bool,
    /// The age after which the records of the streams without settings expire in this segment.
    /// `Duration::ZERO` stands for all of them.
    pub default_age: Option<Duration>,
}

impl SegmentExpiry {
    pub fn max_age(&self, settings: &StreamSettings) -> Option<Duration> {
        if settings.has_own_retention() {
            settings.retain_age
        } else {
            self.default_age
        }
    }
}

/// The state of compaction in one round.
pub struct CompactionRound {
    pub keys: LatestByRecordKey,
    /// The last entry whose records are in `keys`.
    pub through: u64,
    pub history: CompactionHistory,
    /// False once a segment could not be rewritten, or a stream is left out. Either may have a
    /// value that a later null value deletes, so no null value may go.
    pub is_complete: bool,
    pub has_tombstones: bool,
    /// The streams for which it has been decided that a null value goes.
    pub streams_with_dropped_tombstone: HashSet<StreamId>,
    /// The streams that have got new settings during the round, and so perhaps a longer delay.
    pub streams_keeping_tombstones: HashSet<StreamId>,
    /// The streams whose compaction has been turned off during the round.
    pub streams_left_out: HashSet<StreamId>,
}

/// The facts that are the same for every segment of a round.
pub struct CleaningRules {
    pub ages: EntryAges,
    /// No later entry may expire, because a reliable reader has yet to read it.
    pub read_by_all: u64,
    pub fully_cleaned_through: u64,
    pub size_boundaries: HashMap<StreamId, SizeRetentionBoundary>,
    /// For each stream, the last record of its last [`Entry::Expired`].
    pub expired_through: HashMap<StreamId, u64>,
    /// The streams that have new settings, and those of the segments that could not be rewritten.
    /// Their later records must not expire.
    pub streams_kept_from_expiry: HashSet<StreamId>,
    /// The streams for which it has been decided that a batch expires.
    pub streams_with_expired_batch: HashSet<StreamId>,
    pub compaction: Option<CompactionRound>,
}

/// The state of one reading of one segment.
pub struct SegmentScanState {
    expiry: SegmentExpiry,
    /// For each stream whose [`SizeRetentionBoundary`] is in the segment, the bytes of its batches
    /// so far.
    bytes_in_boundary: HashMap<StreamId, u64>,
    streams_with_batch: HashSet<StreamId>,
}

impl SegmentScanState {
    pub fn new(expiry: SegmentExpiry) -> Self {
        Self {
            expiry,
            bytes_in_boundary: HashMap::new(),
            streams_with_batch: HashSet::new(),
        }
    }
}

/// True if a trim or an erasure has removed the record.
pub fn is_removed(table: &StreamTable, stream: StreamId, record: u64) -> bool {
    record <= table.trimmed_through(stream) || table.erasures().covers(stream, record..=record)
}

fn keep_if(is_needed: bool) -> EntryDecision {
    if is_needed {
        EntryDecision::Keep
    } else {
        EntryDecision::Drop
    }
}

impl CleaningRules {
    pub fn is_older_than(&self, position: LogPosition, age: Duration) -> bool {
        position.seq <= self.read_by_all && (age.is_zero() || self.ages.of(position) > age)
    }

    /// Decides on the entry that the cursor has just returned. This loads the payload if it
    /// matters.
    pub fn decide(
        &mut self,
        (entry, time): (Entry, LogTimestamp),
        cursor: &mut JournalCursor,
        table: &StreamTable,
        reading: &mut SegmentScanState,
    ) -> Result<EntryDecision> {
        Ok(match entry {
            Entry::Committed { batch, first } => {
                return self.decide_batch(&batch, first, cursor, table, reading);
            }
            Entry::Expired {
                stream,
                first,
                records,
            } => {
                let last = self.expired_through.get(&stream).copied().unwrap_or(0);
                if table.exists(stream) && first.last_of(records).0 >= last {
                    EntryDecision::Expire
                } else {
                    EntryDecision::Drop
                }
            }
            Entry::StreamChanged(change) => {
                self.decide_change(change, cursor.position().seq, table)
            }
            // A void entry may have revoked a token.
            Entry::Metadata { .. } => keep_if(
                MetadataRecord::decode(cursor.load_payload()?).is_none_or(|it| it.concerns_token()),
            ),
            Entry::Ended { cause, .. } => keep_if(matches!(
                cause,
                SessionEndCause::Invalidated | SessionEndCause::Banned
            )),
            Entry::Clock { before, .. } => keep_if(before > time),
            Entry::Gap { .. } | Entry::IncarnationBegan { .. } | Entry::Hole { .. } => {
                EntryDecision::Keep
            }
            Entry::Refused { .. }
            | Entry::Acknowledged { .. }
            | Entry::Opened { .. }
            | Entry::Resumed { .. }
            | Entry::Answered { .. }
            | Entry::Removed { .. } => EntryDecision::Drop,
        })
    }

    fn decide_change(
        &self,
        change: StreamAdminChange,
        seq: u64,
        table: &StreamTable,
    ) -> EntryDecision {
        let stream = change.stream;
        match change.kind {
            // Until a full clean, other segments may still have the stream's records.
            StreamAdminChangeKind::Delete if seq > self.fully_cleaned_through => {
                match change.payload.len {
                    0 => EntryDecision::Keep,
                    _ => EntryDecision::DropPayload,
                }
            }
            _ if !table.exists(stream) => EntryDecision::Drop,
            StreamAdminChangeKind::Trim => keep_if(change.last.0 >= table.trimmed_through(stream)),
            StreamAdminChangeKind::Erase => keep_if(change.last.0 > table.trimmed_through(stream)),
            _ => EntryDecision::Keep,
        }
    }

    fn has_expired(
        &self,
        stream: StreamId,
        settings: &StreamSettings,
        cursor: &JournalCursor,
        reading: &mut SegmentScanState,
    ) -> bool {
        let position = cursor.position();
        if !reading.expiry.is_applied
            || position.seq > self.read_by_all
            || self.streams_kept_from_expiry.contains(&stream)
        {
            return false;
        }
        let is_beyond_size = self.size_boundaries.get(&stream).is_some_and(|boundary| {
            if position.seq <= boundary.after || position.seq > boundary.through {
                return position.seq <= boundary.after;
            }
            let bytes = reading.bytes_in_boundary.entry(stream).or_default();
            *bytes += stored_bytes(cursor.words());
            *bytes <= boundary.excess
        });
        let max_age = reading.expiry.max_age(settings);
        is_beyond_size || max_age.is_some_and(|age| self.is_older_than(position, age))
    }

    fn decide_batch(
        &mut self,
        batch: &BatchHeader,
        first: StreamSeq,
        cursor: &mut JournalCursor,
        table: &StreamTable,
        reading: &mut SegmentScanState,
    ) -> Result<EntryDecision> {
        let stream = batch.stream();
        if !table.exists(stream) || batch.records() == 0 {
            return Ok(EntryDecision::Drop);
        }
        let settings = table.settings(stream);
        let records = first.0..=first.last_of(batch.records()).0;
        let trimmed_through = table.trimmed_through(stream);
        if self.has_expired(stream, &settings, cursor, reading) {
            self.streams_with_expired_batch.insert(stream);
            return Ok(EntryDecision::Expire);
        }
        if *records.end() <= trimmed_through {
            return Ok(EntryDecision::Expire);
        }
        // A stream's first batch in the segment stays, if only empty, and so does its last batch of
        // all. They show where retention has ended, and which numbers have been given out.
        let must_keep_entry = reading.streams_with_batch.insert(stream)
            || table
                .count(stream)
                .is_some_and(|count| count.last().0 == *records.end());
        if !must_keep_entry && table.erasures().covers(stream, records.clone()) {
            return Ok(EntryDecision::Drop);
        }
        let has_removals = first.0 <= trimmed_through
            || table
                .erasures()
                .overlapping(stream, records)
                .next()
                .is_some();
        let is_compacted = settings.compact
            && self
                .compaction
                .as_ref()
                .is_some_and(|it| !it.streams_left_out.contains(&stream))
            && batch.has_any_flag(BatchHeader::ATTRIBUTES);
        if !(has_removals || is_compacted) || batch.payload().len == 0 {
            return Ok(EntryDecision::Keep);
        }

        let position = cursor.position();
        let Some(stored) = StoredRecords::parse(batch, cursor.load_payload()?) else {
            // No reader can get any of these records, and nothing says which bytes are whose.
            return Ok(if has_removals {
                EntryDecision::DropPayload
            } else {
                EntryDecision::Keep
            });
        };
        let delay = settings
            .tombstone_delay
            .unwrap_or(StreamSettings::DEFAULT_TOMBSTONE_DELAY);
        let may_drop_tombstone = self.compaction.as_ref().is_some_and(|compaction| {
            let due_through = compaction
                .history
                .compacted_before(self.ages.log_age(), delay);
            position.seq <= due_through.min(self.read_by_all)
                && !compaction.streams_keeping_tombstones.contains(&stream)
        });
        let mut compaction = self.compaction.as_mut().filter(|_| is_compacted);
        let mut survivors = SparsePayloadBuilder::default();
        let (mut kept, mut dropped) = (0, 0);
        for (index, bytes) in stored.iter() {
            let record = first.0 + u64::from(index);
            let is_gone = (has_removals && is_removed(table, stream, record))
                || compaction.as_mut().is_some_and(|compaction| {
                    compaction.drops(
                        stream,
                        record,
                        RecordView::of(bytes, true),
                        may_drop_tombstone,
                    )
                });
            if is_gone {
                dropped += 1;
            } else {
                survivors.push(index, bytes);
                kept += 1;
            }
        }
        Ok(match (kept, dropped) {
            (0, _) if !must_keep_entry => EntryDecision::Drop,
            (_, 0) => EntryDecision::Keep,
            _ => EntryDecision::KeepSome(survivors.finish(stored.head)),
        })
    }
}

impl CompactionRound {
    fn drops(
        &mut self,
        stream: StreamId,
        record: u64,
        view: RecordView,
        may_drop_tombstone: bool,
    ) -> bool {
        let Some(key) = view.record_key else {
            return false;
        };
        let is_tombstone = view.data.is_none();
        if self.keys.is_superseded(stream, key, record) {
            return true;
        }
        if is_tombstone && may_drop_tombstone && self.is_complete {
            self.streams_with_dropped_tombstone.insert(stream);
            return true;
        }
        self.has_tombstones |= is_tombstone;
        false
    }
}
