//! Readers that stay open while the cleaner works, and audits that read the whole log at once.

use std::time::Duration;

use embarcadero::{Error, ErrorCode, Item, Level, Log, Reader, ReaderBuilder, Stream};
use embarcadero_protocol::StreamId;
use embarcadero_shm::crash;
use fastrand::Rng;

use super::oracle::{ExpectedRecord, RemovalOracle};
use crate::EventCounts;

/// A reader that returns nothing this many times in a row is waiting for the server.
const POLLS: usize = 20;

/// Runs one production reader after another, each following the log from a random start.
pub struct FollowingReader {
    log: Log,
    /// The reader takes a step in one of this many turns, so that it can fall behind the cleaner.
    slowness: u8,
    running: Option<RunningReader>,
}

struct RunningReader {
    reader: Reader,
    level: Level,
    /// `None` for a reader of all streams.
    stream: Option<StreamId>,
    /// The position of the first record that the reader has not passed, if that is known.
    next: Option<u64>,
    /// True if the reader may pass over trimmed and expired records without an error.
    may_skip_prefix: bool,
    has_fixed_start: bool,
    /// The entry of the last delivery, and the last durable entry when that batch was reached.
    current_batch: (u64, u64),
    /// The index of the newest region when the reader began. A reader moves to a later region only
    /// once it has caught up, and until then knows of no removal that was made there.
    region: usize,
    /// The oracle's `losses` when the reader began.
    losses: usize,
}

/// The records from a position on, of one stream or of all.
fn records_from(
    oracle: &RemovalOracle,
    stream: Option<StreamId>,
    position: u64,
) -> impl Iterator<Item = &ExpectedRecord> {
    (position as usize - 1..).map_while(move |index| match stream {
        Some(id) => Some(&oracle.records[*oracle.stream(id).records.get(index)?]),
        None => oracle.records.get(index),
    })
}

fn select(log: &Log, stream: Option<&Stream>) -> ReaderBuilder {
    let builder = log.reader().timeout(Duration::MAX);
    match stream {
        Some(stream) => builder.stream(stream),
        None => builder.all(),
    }
}

/// Asserts that a reader that wanted the record at `next` had a reason to fail.
fn check_failure(oracle: &RemovalOracle, stream: Option<StreamId>, next: u64, error: &Error) {
    let has_cause = match error.code() {
        ErrorCode::UnknownStream => stream.is_some_and(|id| oracle.stream(id).deleted_by.is_some()),
        ErrorCode::Trimmed => {
            let mut wanted = records_from(oracle, stream, next);
            oracle.has_server_retention()
                || (stream.is_some() && wanted.any(|it| oracle.may_be_in_removed_prefix(it)))
        }
        // A reader with no server syncs the journal's tail.
        _ => error.to_string().ends_with("injected"),
    };
    assert!(
        has_cause,
        "a reader of {stream:?} at {next} has failed for no reason: {error}"
    );
}

impl RunningReader {
    /// Asserts that the reader may pass over the records before the position `end`.
    fn check_skipped(&self, end: u64, oracle: &RemovalOracle) {
        let Some(next) = self.next else {
            return;
        };
        assert!(next <= end, "a reader has gone back from {next} to {end}");
        for record in records_from(oracle, self.stream, next).take((end - next) as usize) {
            assert!(
                oracle.may_leave_hole(record, oracle.end())
                    || (self.may_skip_prefix && oracle.may_be_in_removed_prefix(record)),
                "a reader of {:?} has gone from {next} to {end}, past {}",
                self.stream,
                oracle.describe(record)
            );
        }
    }

    /// Checks the next delivery, and returns false if there is none.
    fn read(&mut self, oracle: &mut RemovalOracle) -> Result<bool, Error> {
        let Some(Item::Batch(delivery)) = self.reader.next_item_within(Duration::ZERO)? else {
            return Ok(false);
        };
        let entry = delivery.global_seq.0;
        // A reader applies the removals to a whole batch, before it returns the batch's first run.
        if entry != self.current_batch.0 {
            self.current_batch = (entry, oracle.durable_by_region[self.region]);
        }
        let indexes = oracle.check_delivery(&delivery, self.current_batch.1);
        let first = &oracle.records[indexes.start];
        let position = match self.stream {
            Some(_) => first.number,
            None => indexes.start as u64 + 1,
        };
        assert!(self.stream.is_none_or(|id| id == first.stream));
        assert_eq!(delivery.position.0, position, "a position has changed");
        self.check_skipped(position, oracle);
        self.next = Some(position + indexes.len() as u64);
        self.may_skip_prefix = self.stream.is_none();
        if self.level == Level::Durable {
            oracle.durable = oracle.durable.max(entry);
        }
        Ok(true)
    }
}

impl FollowingReader {
    pub fn new(log: Log, random: &mut Rng) -> Self {
        Self {
            log,
            slowness: random.choice([1, 4, 20]).unwrap(),
            running: None,
        }
    }

    fn start(&mut self, streams: &[Stream], oracle: &RemovalOracle, random: &mut Rng) {
        let handle = random.choice(streams).filter(|_| random.u8(..3) > 0);
        let stream = handle.map(|it| StreamId(it.id()));
        let level = random.choice([Level::Ordered, Level::Durable]).unwrap();
        let builder = select(&self.log, handle).level(level).follow();
        let from = random.u64(1..=records_from(oracle, stream, 1).count() as u64 + 1);
        let start = random.u8(..3);
        let (builder, next, may_skip_prefix) = match start {
            0 => (builder, Some(1), true),
            1 => (builder.from(from), Some(from), stream.is_none()),
            _ => (builder.last(random.u64(..50)), None, true),
        };
        match builder.start() {
            Ok(reader) => {
                self.running = Some(RunningReader {
                    reader,
                    level,
                    stream,
                    next,
                    may_skip_prefix,
                    has_fixed_start: start == 1,
                    current_batch: (0, 0),
                    region: oracle.durable_by_region.len() - 1,
                    losses: oracle.losses,
                });
            }
            Err(error) => check_failure(oracle, stream, next.unwrap_or(1), &error),
        }
    }

    pub fn step(
        &mut self,
        streams: &[Stream],
        oracle: &mut RemovalOracle,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        if random.u8(..self.slowness) > 0 {
            return;
        }
        if self.running.is_none() {
            self.start(streams, oracle, random);
        } else {
            self.read_some(random.usize(1..10), oracle, events);
        }
    }

    /// Returns true if the reader has had `count` deliveries.
    fn read_some(
        &mut self,
        count: usize,
        oracle: &mut RemovalOracle,
        events: &mut EventCounts,
    ) -> bool {
        // The main simulation covers the readers of entries that are lost with a region.
        self.running
            .take_if(|it| it.level == Level::Ordered && it.losses != oracle.losses);
        let Some(running) = &mut self.running else {
            return false;
        };
        for _ in 0..count {
            match running.read(oracle) {
                Ok(true) => events.count("deliveries to followers"),
                Ok(false) => return false,
                Err(error) if is_stream_trimmed(&error) => {
                    assert!(
                        running.stream.is_none() && running.has_fixed_start,
                        "{error}"
                    );
                    events.count("trims reported to readers of all streams");
                }
                Err(error) => {
                    check_failure(oracle, running.stream, running.next.unwrap_or(1), &error);
                    events.add(
                        "readers trimmed",
                        (error.code() == ErrorCode::Trimmed).into(),
                    );
                    let is_deleted = error.code() == ErrorCode::UnknownStream;
                    events.add("readers of deleted streams", is_deleted.into());
                    self.running = None;
                    return false;
                }
            }
        }
        true
    }

    /// Reads what there is, and returns true if the reader lacks no record that it must get.
    pub fn catch_up(&mut self, oracle: &mut RemovalOracle, events: &mut EventCounts) -> bool {
        self.read_some(usize::MAX, oracle, events);
        let Some(running) = &self.running else {
            return true;
        };
        let Some(next) = running.next else {
            return true;
        };
        records_from(oracle, running.stream, next).all(|record| {
            oracle.may_leave_hole(record, oracle.end()) || oracle.may_be_in_removed_prefix(record)
        })
    }

    pub fn kill(&mut self) {
        crash::drop_as_killed(self.running.take());
    }
}

fn is_stream_trimmed(error: &Error) -> bool {
    error.code() == ErrorCode::Trimmed && error.reader_continues()
}

/// Returns the indexes of a reader's records, or `None` if the reader has to wait for the server.
fn read_to_end(
    builder: ReaderBuilder,
    passes_trims: bool,
    oracle: &RemovalOracle,
) -> Result<Option<Vec<usize>>, Error> {
    let mut reader = builder.start()?;
    let mut indexes = Vec::new();
    let mut empty_polls = 0;
    while !reader.is_finished() {
        let item = match reader.next_item_within(Duration::ZERO) {
            Err(error) if is_stream_trimmed(&error) && passes_trims => continue,
            item => item?,
        };
        if let Some(Item::Batch(delivery)) = item {
            indexes.extend(oracle.check_delivery(&delivery, oracle.durable));
            empty_polls = 0;
        } else if empty_polls == POLLS {
            return Ok(None);
        } else {
            empty_polls += 1;
        }
    }
    Ok(Some(indexes))
}

/// Reads the durable log in several ways while nothing else runs, and checks what is kept. Returns
/// false if a reader has to wait for the server.
///
/// The region may still have records that the cleaner has removed. Each reader chooses its own
/// source, so readers must agree exactly only if the records are in the journal alone.
pub fn audit(
    log: &Log,
    streams: &[Stream],
    is_journal_only: bool,
    oracle: &RemovalOracle,
    random: &mut Rng,
    events: &mut EventCounts,
) -> bool {
    let Some(kept) = read_to_end(select(log, None), false, oracle).unwrap() else {
        return false;
    };
    oracle.check_kept(&kept, None, 0, events);

    for handle in streams.iter().map(Some).chain([None]) {
        let stream = handle.map(|it| StreamId(it.id()));
        if stream.is_some_and(|id| oracle.stream(id).deleted_by.is_some()) {
            continue;
        }
        let mut own = kept.clone();
        own.retain(|&index| stream.is_none_or(|id| oracle.records[index].stream == id));
        let mut builder = select(log, handle);
        let mut start = 0;
        let mut count = usize::MAX;
        match (random.u8(..3), random.choice(&own)) {
            // The start may be in a hole, but not in a removed prefix.
            (0, Some(&index)) if is_journal_only || stream.is_none() => {
                start = random.usize(own[0]..=index);
                let position = match stream {
                    Some(id) => oracle.stream(id).records.partition_point(|&it| it < start),
                    None => start,
                };
                builder = builder.from(position as u64 + 1);
            }
            (1, _) => {
                count = random.usize(1..40);
                builder = builder.last(count as u64);
            }
            _ => {}
        }
        let reader = format!("a reader of the last {count} of {stream:?} from index {start}");
        let read = match read_to_end(builder, is_journal_only, oracle) {
            Ok(Some(read)) => read,
            Ok(None) => return false,
            // The reader may have begun with stale copies of expired records, and has been told.
            Err(error) if is_stream_trimmed(&error) => continue,
            Err(error) => panic!("{reader} has failed: {error}"),
        };
        if is_journal_only {
            own.retain(|&index| index >= start);
            let expected = &own[own.len().saturating_sub(count)..];
            assert_eq!(read, expected, "{reader} disagrees with one of all");
        }
        assert!(read.len() <= count, "{reader} has got {read:?}");
        // A reader of the last records may have counted stale copies, which it then does not get.
        if read.len() == count || (count != usize::MAX && !is_journal_only) {
            start = read.first().copied().unwrap_or(usize::MAX);
        }

        oracle.check_kept(&read, stream, start, events);
    }
    events.count("audits");
    events.add("audits of the journal alone", is_journal_only.into());
    true
}
