//! One partition that a connection fetches: the record batches that its subscription has given, and
//! that the client has yet to get.

use std::collections::VecDeque;
use std::time::Duration;

use embarcadero_kafka::KafkaError;
use embarcadero_kafka::fetch::{FetchOutcome, FetchedPartition};
use embarcadero_kafka::handlers::FoundStream;
use embarcadero_kafka::record_batch::{RecordBatch, RecordBatchBuilder, timestamp_millis};
use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::{BatchPayload, LogTimestamp, MonotonicTime, StreamSeq};

/// The largest batch that is made of several records.
const MAX_BATCH_BYTES: usize = 64 << 10;
/// How often the end of a stream is looked up for a consumer that is behind.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);

/// A stream as a lookup has found it.
pub struct StreamLookup {
    pub found: FoundStream,
    /// The offset after the last durable record.
    pub end: u64,
    pub at: MonotonicTime,
    /// The log's last removal before the lookup began.
    pub last_removal: u64,
}

pub struct PartitionReader {
    pub lookup: StreamLookup,
    /// True if a response since the lookup has left records out.
    pub has_been_behind: bool,
    /// The offset at which the client's next fetch is expected.
    pub offset: u64,
    /// The offset after the last record that has been converted.
    converted_through: u64,
    ready: VecDeque<Result<RecordBatch, KafkaError>>,
    ready_bytes: usize,
    open: Option<RecordBatchBuilder>,
    /// The most bytes that the current fetch takes of this partition. Zero between fetches.
    pub wanted_bytes: usize,
    /// The bytes to have ready for the next fetch.
    pub read_ahead_bytes: usize,
    pub fetched_at: MonotonicTime,
}

impl PartitionReader {
    pub fn new(lookup: StreamLookup, offset: u64) -> Self {
        Self {
            fetched_at: lookup.at,
            lookup,
            has_been_behind: false,
            offset,
            converted_through: offset,
            ready: VecDeque::new(),
            ready_bytes: 0,
            open: None,
            wanted_bytes: 0,
            read_ahead_bytes: 0,
        }
    }

    /// True if the stream's start or end may have moved without the subscription showing it.
    pub fn needs_lookup(&self, last_removal: u64, now: MonotonicTime) -> bool {
        last_removal != self.lookup.last_removal
            || (self.has_been_behind && now.since(self.lookup.at) >= LOOKUP_INTERVAL)
    }

    /// False if the stream has been replaced, or if records have been removed that may wait here or
    /// in a job of the subscription.
    pub fn can_continue_after(&self, lookup: &StreamLookup) -> bool {
        let (old, new) = (&self.lookup.found.row, &lookup.found.row);
        old.id == new.id && old.last_removal == new.last_removal
    }

    pub fn buffered_bytes(&self) -> usize {
        self.ready_bytes + self.open.as_ref().map_or(0, RecordBatchBuilder::size)
    }

    /// The bytes to buffer for the current fetch, or else for the next.
    fn target_bytes(&self) -> usize {
        self.wanted_bytes.max(self.read_ahead_bytes)
    }

    /// The bytes that the subscription may still give.
    pub fn credit(&self) -> usize {
        self.target_bytes().saturating_sub(self.buffered_bytes())
    }

    pub fn has_error(&self) -> bool {
        self.ready.iter().any(Result::is_err)
    }

    /// Converts the records of a batch that begins with the record `first`, but for the first `skip`.
    pub fn add_records(
        &mut self,
        batch: BatchPayload,
        first: StreamSeq,
        skip: u32,
        time: LogTimestamp,
    ) {
        let max_size = match self.target_bytes() {
            0 => MAX_BATCH_BYTES,
            wanted => wanted.min(MAX_BATCH_BYTES),
        };
        for (record, offset) in batch.records.zip(first.0 - 1..).skip(skip as usize) {
            let record = RecordView::of(record, batch.has_attributes);
            let timestamp = timestamp_millis(&record, time);
            let push =
                |open: &mut RecordBatchBuilder| open.try_push(offset, timestamp, &record, max_size);
            if !self.open.as_mut().is_some_and(push) {
                self.seal();
                push(self.open.insert(RecordBatchBuilder::new(offset, timestamp)));
            }
            self.converted_through = offset + 1;
        }
    }

    pub fn add_error(&mut self, error: KafkaError) {
        self.seal();
        self.ready.push_back(Err(error));
    }

    /// Notes that the subscription has given all that it had up to this entry. If the stream's last
    /// records have been removed, an empty batch takes the consumer to the end.
    pub fn note_caught_up(&mut self, entry: u64) {
        let FoundStream { row, as_of, .. } = &self.lookup.found;
        let end = row.last_seq.0;
        if entry >= as_of.0 && self.converted_through < end {
            self.seal();
            self.open = Some(RecordBatchBuilder::new(end - 1, -1));
            self.seal();
            self.converted_through = end;
        }
    }

    fn seal(&mut self) {
        if let Some(open) = self.open.take() {
            self.ready_bytes += open.size();
            self.ready.push_back(Ok(open.finish()));
        }
    }

    /// Takes the batches that fit in `max_bytes`, or the error that comes before them. With
    /// `takes_any_batch`, the first batch is taken whatever its size.
    pub fn take(&mut self, max_bytes: usize, takes_any_batch: bool) -> FetchOutcome {
        self.seal();
        if let Some(Err(error)) = self.ready.pop_front_if(|item| item.is_err()) {
            return Err(error);
        }
        let mut batches = Vec::<RecordBatch>::new();
        let mut bytes = 0;
        while let Some(Ok(batch)) = self.ready.pop_front_if(|item| {
            let fits = |it: &RecordBatch| {
                bytes + it.bytes.len() <= max_bytes || (takes_any_batch && bytes == 0)
            };
            item.as_ref().is_ok_and(fits)
        }) {
            bytes += batch.bytes.len();
            self.offset = batch.next_offset;
            batches.push(batch);
        }
        self.ready_bytes -= bytes;
        Ok(FetchedPartition {
            start_offset: self.lookup.found.row.trimmed_through.0,
            high_watermark: self.lookup.end.max(self.converted_through),
            batches,
        })
    }
}
