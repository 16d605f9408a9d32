//! Tells a reader which records of a batch have been deleted, trimmed or erased.
//!
//! A removal comes later in the log than its records, so a reader cannot learn of it by reading.
//! The region has the last removal of each bucket of streams, and only for a batch before that
//! entry does the reader ask the server. A reader never acts on a removal that a crash could undo.

use std::collections::HashMap;
use std::ops::Range;

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{
    BatchHeader, Error, ErrorCode, Result, StreamDescription, StreamId, StreamSeq,
};

use super::StreamMetaCache;
use crate::local_log::stream_meta::StreamMeta;
use crate::read::log_cursor::LogCursor;

/// The most streams whose erased ranges one reader keeps.
const MAX_ERASURE_LISTS: usize = 1024;

/// What a [`StreamMetaCache`] knows of removals beside its rows.
#[derive(Default)]
pub(super) struct RemovalCache {
    /// True once a reader of one stream has passed the entry that deletes the stream.
    pub has_passed_deletion: bool,
    /// For a reader without a region, whether the journal's manifest admits removals.
    journal_has_removals: Option<bool>,
    erasures: HashMap<StreamId, ErasureList>,
}

/// The erased ranges among some of a stream's records.
struct ErasureList {
    /// The stream's row in the answer that had the last of the ranges.
    meta: StreamMeta,
    covered: Range<u64>,
    erased: Vec<Range<u64>>,
}

/// The answer to [`StreamMetaCache::check_removals`].
pub enum RemovalCheck {
    Untouched,
    Affected(BatchRemovals),
    NotKnownYet,
}

impl RemovalCheck {
    /// The runs of the batch that are left, or `None` if those are not known yet.
    pub fn into_runs(self, batch: &BatchHeader) -> Option<Vec<Range<u32>>> {
        match self {
            Self::Untouched => Some(std::iter::once(0..batch.records()).collect()),
            Self::Affected(removals) => Some(removals.kept),
            Self::NotKnownYet => None,
        }
    }
}

/// What removals have left of a batch.
pub struct BatchRemovals {
    /// The last record that a trim has removed from the batch's stream, or zero.
    pub trimmed_through: u64,
    /// The runs of records that are left, as indexes in the batch.
    pub kept: Vec<Range<u32>>,
}

/// The error for a reader of one stream that has been deleted.
pub fn stream_deleted() -> Error {
    Error::new(ErrorCode::UnknownStream, "the stream has been deleted")
        .with_help("a stream that is created with the same name is another stream")
}

impl StreamMetaCache {
    /// An entry after which no record of the stream has been removed.
    #[inline]
    pub fn last_removal(&mut self, stream: StreamId, cursor: &LogCursor) -> Result<u64> {
        if let Some(region) = cursor.region() {
            return Ok(region.slot.last_removal(stream));
        }
        let has_removals = match self.removals.journal_has_removals {
            Some(known) => known,
            None => cursor.journal()?.manifest.has_removals,
        };
        self.removals.journal_has_removals = Some(has_removals);
        Ok(if has_removals { u64::MAX } else { 0 })
    }

    /// Returns a stream's row with every removal that is durable now, or `None` if there is no such
    /// row yet.
    pub fn current_meta(
        &mut self,
        stream: StreamId,
        cursor: &LogCursor,
    ) -> Result<Option<&StreamMeta>> {
        let needed = self.last_removal(stream, cursor)?.min(cursor.durable_now());
        let is_current = |cache: &Self| cache.get(stream).is_some_and(|it| it.0.as_of >= needed);
        if !is_current(self) {
            self.fetch_page(stream, cursor, needed)?;
        }
        Ok(self.meta(stream).filter(|_| is_current(self)))
    }

    /// Returns the last record that a trim has removed from a stream, or `None` if that is not
    /// known yet.
    pub fn trimmed_through(&mut self, stream: StreamId, cursor: &LogCursor) -> Result<Option<u64>> {
        if self.last_removal(stream, cursor)? == 0 {
            return Ok(Some(0));
        }
        let meta = self.current_meta(stream, cursor)?;
        let settled =
            meta.filter(|it| it.trimmed_through == 0 || !cursor.is_pending(it.last_removal));
        Ok(settled.map(|meta| meta.trimmed_through))
    }

    /// Finds what the removals after the entry `seq` have left of that entry's batch.
    pub fn check_removals(
        &mut self,
        batch: &BatchHeader,
        first: StreamSeq,
        seq: u64,
        cursor: &LogCursor,
    ) -> Result<RemovalCheck> {
        let stream = batch.stream();
        let records = first.0..first.0 + u64::from(batch.records());
        if self.last_removal(stream, cursor)? <= seq {
            return Ok(RemovalCheck::Untouched);
        }
        let Some(meta) = self.current_meta(stream, cursor)? else {
            return Ok(RemovalCheck::NotKnownYet);
        };
        if meta.last_removal <= seq {
            return Ok(RemovalCheck::Untouched);
        }
        if !meta.has_erasures || meta.is_deletion_of(stream) {
            return Ok(apply(meta, stream, &[], records, cursor));
        }
        let last_removal = meta.last_removal;
        let is_cached = self.removals.erasures.get(&stream).is_some_and(|list| {
            list.meta.last_removal >= last_removal
                && list.covered.start <= records.start
                && list.covered.end >= records.end
        });
        if !is_cached && !self.fetch_erasures(stream, &records, last_removal, cursor)? {
            return Ok(RemovalCheck::NotKnownYet);
        }
        let list = &self.removals.erasures[&stream];
        Ok(apply(&list.meta, stream, &list.erased, records, cursor))
    }

    /// Asks for the erased ranges among `records`, and for some later ones. Returns false if no
    /// usable answer comes.
    fn fetch_erasures(
        &mut self,
        stream: StreamId,
        records: &Range<u64>,
        min_as_of: u64,
        cursor: &LogCursor,
    ) -> Result<bool> {
        let mut erased: Vec<Range<u64>> = Vec::new();
        loop {
            let from = StreamSeq(erased.last().map_or(records.start, |last| last.end));
            let is_usable = |it: &StreamListing| it.as_of.0 >= min_as_of && !it.streams.is_empty();
            let listing = self.query_with_erasures(cursor, stream, 1, Some(from), is_usable)?;
            let Some(row) = listing.and_then(|it| it.streams.into_iter().next()) else {
                return Ok(false);
            };
            let covered_end = match row.erased.last() {
                Some(last) if row.erased.len() >= StreamDescription::MAX_ERASED_RANGES => last.end,
                _ => u64::MAX,
            };
            let meta = StreamMeta::of(&row);
            erased.extend(row.erased);
            if covered_end >= records.end {
                if self.removals.erasures.len() >= MAX_ERASURE_LISTS {
                    self.removals.erasures.clear();
                }
                let list = ErasureList {
                    meta,
                    covered: records.start..covered_end,
                    erased,
                };
                self.removals.erasures.insert(stream, list);
                return Ok(true);
            }
        }
    }
}

/// Applies a row and its erased ranges to the records of one batch.
fn apply(
    meta: &StreamMeta,
    stream: StreamId,
    erased: &[Range<u64>],
    records: Range<u64>,
    cursor: &LogCursor,
) -> RemovalCheck {
    let is_deleted = meta.is_deletion_of(stream);
    let trimmed_through = if is_deleted { 0 } else { meta.trimmed_through };
    let first_relevant = erased.partition_point(|range| range.end <= records.start);
    let erased = erased[first_relevant..]
        .iter()
        .take_while(|it| it.start < records.end);
    if !is_deleted && trimmed_through < records.start && erased.clone().next().is_none() {
        return RemovalCheck::Untouched;
    }
    if cursor.is_pending(meta.last_removal) {
        return RemovalCheck::NotKnownYet;
    }
    let mut kept = Vec::new();
    if !is_deleted {
        let index = |record: u64| (record - records.start) as u32;
        let mut next = records.start.max(trimmed_through + 1);
        for gap in erased.chain([&(records.end..records.end)]) {
            if next < gap.start {
                kept.push(index(next)..index(gap.start));
            }
            next = next.max(gap.end);
        }
    }
    RemovalCheck::Affected(BatchRemovals {
        trimmed_through,
        kept,
    })
}
