//! How a scan treats removed records, and the entries that remove them.
//!
//! Every reader passes over the records that have been erased or compacted away. A reader of one
//! stream fails if a trim or retention has removed a record that it wants, unless it has asked for
//! whatever is kept and has had no record yet. A reader of several streams goes on, since its other
//! streams may be whole. If it has a fixed start, it first gets an error for each such stream.

use std::ops::Range;

use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::{
    BatchHeader, BatchPayload, ClientIdentity, Error, ErrorCode, EventKind, GlobalSeq,
    LogTimestamp, Result, SessionId, StreamAdminChange, StreamAdminChangeKind, StreamId,
    StreamScope, StreamSeq,
};

use super::{LogScan, ReadFault, ScanItem, ScanItemBody};
use crate::read::partial_batch::{PartialBatch, common_runs};
use crate::read::start::ScanRecordProgress;
use crate::read::stream_cache::RemovalCheck;

/// A reader that has been told of this many streams may be told of each again.
const MAX_REPORTED_TRIMS: usize = 1 << 12;

/// Which records of a batch no removal covers.
pub(super) enum KeptRecords {
    All,
    /// As indexes in the batch. The payload may lack some of these, if it is sparse.
    Runs(Vec<Range<u32>>),
}

/// A batch whose runs a scan returns one by one.
pub(super) struct PartialDelivery {
    pub batch: PartialBatch,
    /// A copy, since the cache of streams is emptied if the reader moves to another region.
    pub stream_name: String,
    time: LogTimestamp,
    /// The number and the position of the whole batch's first record.
    first: StreamSeq,
    position: StreamSeq,
    /// The position after the whole batch's last record.
    end_position: u64,
}

impl LogScan {
    /// For a reader of one stream, the last record that a trim has removed, and otherwise zero.
    /// Returns `None` if that is not known yet.
    pub(super) fn trimmed_through(&mut self) -> Result<Option<u64>> {
        match self.streams.scope {
            StreamScope::Stream(stream) => self.streams.trimmed_through(stream, &self.cursor),
            _ => Ok(Some(0)),
        }
    }

    /// Makes the reader start after the record `through`. Returns false if the reader must be told
    /// that the records up to there are gone.
    fn start_after(&self, through: u64, progress: &mut ScanRecordProgress) -> bool {
        if self.start.is_fixed() || self.has_delivered_record {
            return false;
        }
        progress.first_wanted = through + 1;
        true
    }

    fn must_report_trim(&self, stream: StreamId, through: u64) -> bool {
        let reported = self.reported_trims.as_ref();
        self.streams.scope == StreamScope::All
            && reported.is_some_and(|it| it.get(&stream) < Some(&through))
    }

    /// Returns the error that tells a reader of several streams of one stream's loss. The scan then
    /// passes over that stream's records up to `through`.
    pub(super) fn report_trim(&mut self, stream: StreamId, through: u64) -> Error {
        if let Some(reported) = &mut self.reported_trims {
            if reported.len() >= MAX_REPORTED_TRIMS {
                reported.clear();
            }
            reported.insert(stream, through);
        }
        let message = format!(
            "a trim or retention has removed records of the stream {:?} that the reader had yet to read",
            self.streams.name(stream)
        );
        Error::new(ErrorCode::Trimmed, message).with_reader_continuing()
    }

    /// Applies the removals to the batch that the cursor has just returned.
    pub(super) fn find_kept_records(
        &mut self,
        batch: &BatchHeader,
        first: StreamSeq,
        position: StreamSeq,
        progress: &mut ScanRecordProgress,
    ) -> Result<KeptRecords, ReadFault> {
        let seq = self.cursor.position();
        let check = self.streams.check_removals(batch, first, seq, &self.cursor);
        match check.map_err(ReadFault::StreamLookup)? {
            RemovalCheck::NotKnownYet => Err(ReadFault::NotKnownYet),
            RemovalCheck::Untouched if batch.has_any_flag(BatchHeader::SPARSE) => Ok(
                KeptRecords::Runs(std::iter::once(0..batch.records()).collect()),
            ),
            RemovalCheck::Untouched => Ok(KeptRecords::All),
            RemovalCheck::Affected(removals) => {
                let through = removals.trimmed_through;
                if self.streams.scope != StreamScope::All
                    && through >= first.0.max(progress.first_wanted)
                    && !self.start_after(through, progress)
                {
                    return Err(ReadFault::Trimmed { through });
                }
                if through >= first.0 + progress.first_wanted.saturating_sub(position.0)
                    && self.must_report_trim(batch.stream(), through)
                {
                    return Err(ReadFault::StreamTrimmed(batch.stream(), through));
                }
                if !self.streams.was_allowed(batch.stream()) {
                    self.check_own_stream_next();
                }
                Ok(KeptRecords::Runs(removals.kept))
            }
        }
    }

    /// Copies the records that the reader wants among the runs `kept` of the batch that the cursor
    /// has just returned. Returns `None` if there are none.
    pub(super) fn load_runs(
        &mut self,
        batch: BatchHeader,
        first: StreamSeq,
        position: StreamSeq,
        time: LogTimestamp,
        kept: &[Range<u32>],
        progress: &ScanRecordProgress,
    ) -> Result<Option<Box<PartialDelivery>>, ReadFault> {
        let index_of = |at: u64| at.saturating_sub(position.0).min(batch.records().into()) as u32;
        let in_range =
            index_of(progress.first_wanted)..index_of(self.last_position.saturating_add(1));
        let wanted = common_runs(kept, &[in_range]);
        if wanted.is_empty() {
            return Ok(None);
        }
        self.cursor
            .load_payload(batch.source().lane, batch.payload())
            .map_err(ReadFault::Cursor)?;
        let stored = StoredRecords::parse(&batch, self.cursor.payload())
            .ok_or(ReadFault::BadPayload { batch, first })?;
        if let Some(events) = &mut self.session_events {
            let client = ClientIdentity::split(stored.head).and_then(|(client, ..)| client);
            events.learn_name(batch.session(), client);
        }
        let delivery = PartialDelivery {
            batch: PartialBatch::new(batch, &stored, &wanted),
            stream_name: self.streams.name(batch.stream()).into(),
            time,
            first,
            position,
            end_position: progress.next,
        };
        Ok(delivery.batch.has_more().then(|| Box::new(delivery)))
    }

    /// Returns the next run of `partial`. If there is none, this drops `partial`.
    pub(super) fn next_run(&mut self) -> Option<ScanItem> {
        let partial = self.partial.as_mut()?;
        let Some((batch, index)) = partial.batch.take_run() else {
            self.partial = None;
            return None;
        };
        let position = partial.position.0 + u64::from(index);
        if let Some(progress) = &mut self.progress {
            progress.next = if partial.batch.has_more() {
                position + u64::from(batch.records())
            } else {
                partial.end_position
            };
        }
        if let Some(lines) = &mut self.lines {
            let payload = BatchPayload::parse(batch.flags(), partial.batch.payload());
            lines.fill(payload.expect("a run's payload is well formed").records);
        }
        self.last_delivered_entry = self.cursor.position();
        self.has_delivered_record = true;
        Some(ScanItem {
            global_seq: GlobalSeq(self.last_delivered_entry),
            time: partial.time,
            body: ScanItemBody::Batch {
                batch,
                first: StreamSeq(partial.first.0 + u64::from(index)),
                position: StreamSeq(position),
                skip: 0,
            },
        })
    }

    /// Moves `progress` past the records that the cleaner has removed in the place of the entry
    /// that the cursor has just returned.
    pub(super) fn pass_removed(&mut self, progress: &mut ScanRecordProgress) {
        if self.streams.scope == StreamScope::All
            && let Some(records) = self.cursor.records_in_journal()
        {
            self.pass_records_through(records, progress);
        }
    }

    fn pass_records_through(&mut self, position: u64, progress: &mut ScanRecordProgress) {
        progress.next = progress.next.max(position + 1);
        if position >= self.last_position {
            self.end = self.cursor.position();
        }
    }

    /// Passes an entry that says that a stream's records up to `through` are gone.
    pub(super) fn pass_expired(
        &mut self,
        stream: StreamId,
        through: u64,
        is_before_start: bool,
        progress: &mut ScanRecordProgress,
    ) -> Result<(), ReadFault> {
        if self.streams.scope != StreamScope::Stream(stream) {
            self.pass_removed(progress);
            let was_wanted = !is_before_start && progress.next > progress.first_wanted;
            if was_wanted && self.must_report_trim(stream, through) && self.is_wanted(stream)? {
                return Err(ReadFault::StreamTrimmed(stream, through));
            }
            return Ok(());
        }
        let was_wanted = !is_before_start && through >= progress.first_wanted;
        if was_wanted && !self.start_after(through, progress) {
            return Err(ReadFault::Expired { through });
        }
        self.pass_records_through(through, progress);
        Ok(())
    }

    /// Returns the event for an [`Entry::Expired`](embarcadero_protocol::Entry::Expired), unless a
    /// trim has removed those records. A trim has an entry of its own.
    pub(super) fn examine_expiry(
        &mut self,
        stream: StreamId,
        through: u64,
    ) -> Result<Option<ScanItemBody>, ReadFault> {
        if !self.wants_events()
            || self.streams.scope != StreamScope::All
            || !self.is_wanted(stream)?
        {
            return Ok(None);
        }
        let trimmed = self.streams.trimmed_through(stream, &self.cursor);
        let trimmed = trimmed
            .map_err(ReadFault::StreamLookup)?
            .ok_or(ReadFault::NotKnownYet)?;
        if trimmed >= through || !self.is_wanted(stream)? {
            return Ok(None);
        }
        self.removal_stream_name = self.streams.name(stream).into();
        let before = StreamSeq(through + 1);
        Ok(Some(ScanItemBody::Event(
            SessionId::NONE,
            EventKind::Trimmed { before },
        )))
    }

    /// Returns the event of a deletion, a trim or an erasure, if the reader wants it and may see
    /// it.
    pub(super) fn examine_removal(
        &mut self,
        change: StreamAdminChange,
        progress: &mut ScanRecordProgress,
    ) -> Result<Option<ScanItemBody>, ReadFault> {
        let StreamAdminChange {
            stream,
            first,
            last,
            ..
        } = change;
        let kind = match change.kind {
            StreamAdminChangeKind::Delete => EventKind::Deleted,
            StreamAdminChangeKind::Trim => EventKind::Trimmed {
                before: StreamSeq(last.0 + 1),
            },
            StreamAdminChangeKind::Erase => EventKind::Erased { first, last },
            _ => return Ok(None),
        };
        // The removed records came before this entry, even if the cleaner has left no trace of
        // them.
        if self.streams.scope == StreamScope::Stream(stream) && progress.next > 0 {
            progress.next = progress.next.max(last.0 + 1);
        }
        if !self.wants_events() || !self.streams.scope.includes(stream) {
            return Ok(None);
        }
        let name = if kind == EventKind::Deleted {
            self.name_of_deleted(change)?
        } else {
            let is_wanted = self.is_wanted(stream)?;
            is_wanted.then(|| self.streams.name(stream).into())
        };
        Ok(name.map(|name| {
            self.removal_stream_name = name;
            ScanItemBody::Event(SessionId::NONE, kind)
        }))
    }

    /// A deleted stream has no members any more. So a reader learns of a private stream's deletion
    /// only if it has known the stream, and of no deletion whose name the cleaner has removed.
    fn name_of_deleted(&mut self, change: StreamAdminChange) -> Result<Option<String>, ReadFault> {
        let is_tenant = self.streams.tenant_prefix.is_some();
        let is_unknown = (change.was_private || is_tenant)
            && self.actor().is_some()
            && !self.streams.was_allowed(change.stream);
        if is_unknown && !is_tenant {
            return Ok(None);
        }
        self.cursor
            .load_payload(change.source.lane, change.payload)
            .map_err(ReadFault::Cursor)?;
        let name = String::from_utf8_lossy(self.cursor.payload());
        if is_unknown && !self.streams.is_within_prefix(&name) {
            return Ok(None);
        }
        let is_selected = self
            .selection()
            .is_none_or(|it| it.includes(change.stream, &name));
        Ok((is_selected && !name.is_empty()).then(|| name.into()))
    }
}
