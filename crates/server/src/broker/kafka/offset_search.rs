//! Finds where a stream's durable records end, and the first record with a given timestamp.
//!
//! Kafka's clients search by their producers' timestamps, which need not ascend, and which the log
//! does not index. So a search reads the stream from its start, and leaves marks in memory from
//! which later searches can begin. All of this blocks.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::task::Poll;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_kafka::handlers::{FoundRecord, FoundStream};
use embarcadero_kafka::record_batch::timestamp_millis;
use embarcadero_protocol::attributes::RecordView;
use embarcadero_protocol::wire::{ReadBound, ReadStart};
use embarcadero_protocol::{
    BatchPayload, Counter, Error, ErrorCode, Result, StreamDescription, StreamId, StreamScope,
    StreamSeq,
};
use embarcadero_shm::Region;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::outage::ServerOutage;
use embarcadero_storage::read::{LogScan, ReadQuery, ScanItem, ScanItemBody};

/// How long a lookup waits to become durable, before the durable records are counted instead.
const SYNC_WAIT: Duration = Duration::from_millis(100);
/// After this long, a search gives its thread up at the next mark.
const TIME_SLICE: Duration = Duration::from_secs(1);
const SCAN_TIMEOUT: Duration = Duration::from_secs(30);
const ENTRIES_PER_STEP: u64 = 1 << 16;
const BYTES_PER_MARK: usize = 4 << 20;
/// These take 4 MiB, and cover 1 TiB.
const MAX_MARKS: usize = 1 << 18;

/// No record before `offset` has a timestamp above `max_timestamp`.
#[derive(Clone, Copy)]
struct TimestampMark {
    offset: u64,
    max_timestamp: i64,
}

/// A log's id, an incarnation, and a stream.
type MarkedStream = (u128, u64, StreamId);

#[derive(Default)]
struct TimestampMarks {
    /// Both fields of each stream's marks ascend.
    streams: HashMap<MarkedStream, Vec<TimestampMark>>,
    count: usize,
}

/// The marks of one listener. Clones share them.
#[derive(Clone, Default)]
pub struct TimestampIndex(SharedMutex<TimestampMarks>);

impl TimestampIndex {
    fn last_before(&self, stream: MarkedStream, timestamp: i64) -> Option<TimestampMark> {
        let index = self.0.lock();
        let marks = index.streams.get(&stream)?;
        marks[..marks.partition_point(|it| it.max_timestamp < timestamp)]
            .last()
            .copied()
    }

    fn add(&self, stream: MarkedStream, mark: TimestampMark) {
        let mut index = self.0.lock();
        if index.count >= MAX_MARKS {
            *index = TimestampMarks::default();
        }
        let marks = index.streams.entry(stream).or_default();
        // A search that has paused goes on from its new mark, so no mark with a later timestamp may
        // stay.
        marks.truncate(marks.partition_point(|it| it.max_timestamp <= mark.max_timestamp));
        if marks.last().is_some_and(|last| last.offset >= mark.offset) {
            return;
        }
        marks.push(mark);
        index.count += 1;
    }
}

pub struct OffsetSearch {
    pub log: LocalLog,
    pub region: Region,
    pub index: TimestampIndex,
}

impl OffsetSearch {
    /// The offset after the last record that was durable when the stream was found, or later.
    pub fn end_offset(&self, stream: &FoundStream) -> Result<u64> {
        if self.wait_until_durable(stream.as_of.0) {
            return Ok(stream.row.last_seq.0);
        }
        let mut scan = self.scan(stream.row.id, ReadStart::Last(0))?;
        run_scan(&mut scan, |_, _| ControlFlow::<()>::Continue(()))?;
        let last = scan.last_passed();
        last.map(|it| it.0)
            .ok_or_else(|| Error::unavailable("the stream's end is not known"))
    }

    /// Returns false at once if the disk is known not to keep up.
    fn wait_until_durable(&self, entry: u64) -> bool {
        let doorbell = self.region.progress_doorbell();
        let started = Instant::now();
        loop {
            let armed = doorbell.arm();
            let slot = self.region.active_slot();
            if !self.region.policy().has_journal || slot.durable() >= entry {
                return true;
            }
            if slot.is_disk_stalled()
                || slot.total_counters()[Counter::DiskFull] > 0
                || started.elapsed() > SYNC_WAIT
            {
                return false;
            }
            armed.wait(Duration::from_millis(5));
        }
    }

    pub fn find_record(
        &self,
        stream: &StreamDescription,
        min_timestamp: i64,
    ) -> Result<Poll<Option<FoundRecord>>> {
        if stream.last_seq == stream.trimmed_through {
            return Ok(Poll::Ready(None));
        }
        let identity = self.region.identity();
        let key = (identity.log, identity.incarnation, stream.id);
        let mut mark = self.index.last_before(key, min_timestamp);
        let started = Instant::now();
        loop {
            match self.search_from(mark.take(), key, min_timestamp) {
                // A trim or retention has passed the mark, or has overtaken the search.
                Err(error)
                    if matches!(error.code(), ErrorCode::Trimmed | ErrorCode::Lagged)
                        && started.elapsed() < SCAN_TIMEOUT => {}
                outcome => return outcome,
            }
        }
    }

    fn search_from(
        &self,
        mark: Option<TimestampMark>,
        key: MarkedStream,
        min_timestamp: i64,
    ) -> Result<Poll<Option<FoundRecord>>> {
        let (_, _, stream) = key;
        let start = mark.map_or(ReadStart::FirstKept, |it| {
            ReadStart::Record(StreamSeq(it.offset + 1))
        });
        let mut max_timestamp = mark.map_or(i64::MIN, |it| it.max_timestamp);
        let mut unmarked_bytes = 0;
        let started = Instant::now();
        let outcome = run_scan(&mut self.scan(stream, start)?, |item, payload| {
            let ScanItemBody::Batch {
                batch, first, skip, ..
            } = item.body
            else {
                return ControlFlow::Continue(());
            };
            let contents = BatchPayload::parse(batch.flags(), payload)
                .expect("the scan has checked the batch");
            let mut offset = first.0 - 1 + skip;
            for record in contents.records.skip(skip as usize) {
                let timestamp =
                    timestamp_millis(&RecordView::of(record, contents.has_attributes), item.time);
                if timestamp >= min_timestamp {
                    return ControlFlow::Break(Poll::Ready(Some(FoundRecord {
                        offset,
                        timestamp,
                    })));
                }
                max_timestamp = max_timestamp.max(timestamp);
                offset += 1;
            }
            unmarked_bytes += payload.len();
            let is_slice_over = started.elapsed() > TIME_SLICE;
            if unmarked_bytes >= BYTES_PER_MARK || is_slice_over {
                unmarked_bytes = 0;
                self.index.add(
                    key,
                    TimestampMark {
                        offset,
                        max_timestamp,
                    },
                );
            }
            if is_slice_over {
                ControlFlow::Break(Poll::Pending)
            } else {
                ControlFlow::Continue(())
            }
        })?;
        Ok(outcome.unwrap_or(Poll::Ready(None)))
    }

    /// A scan up to the durable end. The caller has checked that the client may read the stream.
    fn scan(&self, stream: StreamId, start: ReadStart) -> Result<LogScan> {
        // The next server may have acknowledged records in another region already.
        ServerOutage::require_none(&self.region)?;
        let query = ReadQuery {
            scope: StreamScope::Stream(stream),
            start,
            end: 0,
            bound: ReadBound::None,
            durable: true,
            reliable: false,
            events: false,
            reports_trims: false,
        };
        LogScan::in_region(&self.log, &self.region, query, None)
    }
}

/// Gives `visit` each item with its payload, until that breaks with a value or the scan ends.
fn run_scan<T>(
    scan: &mut LogScan,
    mut visit: impl FnMut(ScanItem, &[u8]) -> ControlFlow<T>,
) -> Result<Option<T>> {
    let started = Instant::now();
    while started.elapsed() < SCAN_TIMEOUT {
        scan.cursor.refresh();
        scan.set_budget(ENTRIES_PER_STEP, true);
        match scan.next_item() {
            Ok(Some(item)) => {
                if let ControlFlow::Break(value) = visit(item, scan.payload()) {
                    return Ok(Some(value));
                }
            }
            Ok(None) if scan.is_at_end() => return Ok(None),
            Ok(None) if scan.is_out_of_budget() => {}
            Ok(None) => std::thread::sleep(Duration::from_millis(1)),
            // A damaged batch has no timestamps.
            Err(error) if error.reader_continues() => {}
            Err(error) => return Err(error),
        }
    }
    Err(Error::unavailable(
        "the search of the journal has timed out",
    ))
}
