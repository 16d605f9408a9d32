//! Clients that append and read through any member, and the check of their history.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embarcadero::{Batch, Brokers, ErrorCode, Log, Publisher, Result, Stream};
use fastrand::Rng;
use porcupine_rs::{CheckResult, Model, Operation};

use super::hosts::address_of;
use crate::support::TEST_TIMEOUT;
use crate::support::cluster::NAMES;

/// The clients move on to the next stream this often, since the checker's memory grows with the
/// square of a stream's operations.
pub const TIME_PER_STREAM: Duration = Duration::from_secs(2);

/// The number and the value of a stream's last record. Both are zero for an empty stream.
type LastRecord = (u64, u64);

#[derive(Clone, Debug)]
pub struct StreamOperation {
    stream: usize,
    action: StreamAction,
}

#[derive(Clone, Debug)]
enum StreamAction {
    Appended {
        expect: Option<u64>,
        record: LastRecord,
    },
    Mismatched {
        expect: u64,
        actual: u64,
    },
    Read(LastRecord),
}

/// A stream as a single process would keep it.
#[derive(Clone, Debug)]
pub struct StreamModel;

impl Model for StreamModel {
    type State = LastRecord;
    type Op = StreamOperation;
    type Metadata = ();

    fn init() -> LastRecord {
        (0, 0)
    }

    fn step(&last: &LastRecord, operation: &StreamOperation) -> (bool, LastRecord) {
        match operation.action {
            StreamAction::Appended { expect, record } => (
                record.0 == last.0 + 1 && expect.is_none_or(|expect| expect == last.0),
                record,
            ),
            StreamAction::Mismatched { expect, actual } => {
                (actual == last.0 && expect != actual, last)
            }
            StreamAction::Read(record) => (record == last, last),
        }
    }
}

pub type History = Vec<Operation<StreamModel>>;

pub fn connect(hosts: impl Iterator<Item = usize>, timeout: Duration) -> Result<Log> {
    let addresses: Vec<_> = hosts.map(address_of).collect();
    Log::connect(
        Brokers::new(addresses.join(","))
            .insecure()
            .timeout(timeout),
    )
}

fn parse(record: embarcadero::Record) -> LastRecord {
    (
        record.stream_seq.0,
        u64::from_le_bytes(record.data.try_into().unwrap()),
    )
}

struct ClientConnection {
    log: Log,
    publisher: Option<Publisher>,
    /// A lookup waits for a majority. If each append had one first, hardly any append would reach a
    /// leader that has just been cut off.
    streams: BTreeMap<usize, Stream>,
}

impl ClientConnection {
    fn stream(&mut self, number: usize) -> Result<Stream> {
        if let Entry::Vacant(entry) = self.streams.entry(number) {
            entry.insert(self.log.stream(&number.to_string())?);
        }
        Ok(self.streams[&number].clone())
    }
}

/// One client, which makes one operation at a time.
pub struct HistoryClient {
    pub id: u32,
    pub random: Rng,
    /// The streams are named by their numbers, from 0.
    pub stream_count: usize,
    pub started: Instant,
}

impl HistoryClient {
    /// Every other client names one member at a time, and so stays with a member that is cut off
    /// until it times out. The rest name all members.
    fn connect(&mut self) -> Result<ClientConnection> {
        let host = self.random.usize(..NAMES.len());
        let log = if self.id.is_multiple_of(2) {
            connect(
                host..=host,
                Duration::from_millis(self.random.u64(300..3000)),
            )?
        } else {
            connect(0..NAMES.len(), Duration::from_secs(10))?
        };
        Ok(ClientConnection {
            log,
            publisher: None,
            streams: BTreeMap::new(),
        })
    }

    /// Repeats each operation until it has an answer, so that no outcome stays unknown. An append
    /// keeps its key, and must therefore take effect once.
    pub fn run(mut self, should_stop: &AtomicBool) -> History {
        let mut history = History::new();
        let mut connection = None;
        let mut seen = vec![0; self.stream_count];
        while !should_stop.load(Relaxed) {
            let current = self.started.elapsed().div_duration_f64(TIME_PER_STREAM) as usize;
            let stream = current
                .saturating_sub(self.random.usize(..2))
                .min(self.stream_count - 1);
            let value = (history.len() as u64 + 1) << 8 | u64::from(self.id);
            let is_read = self.random.usize(..3) == 0;
            let expect = self.random.bool().then_some(seen[stream]);
            let called = self.started.elapsed();
            let action = loop {
                let outcome = connection
                    .take()
                    .map_or_else(|| self.connect(), Ok)
                    .and_then(|mut open| {
                        let handle = open.stream(stream)?;
                        let ClientConnection { log, publisher, .. } = &mut open;
                        let action = if is_read {
                            let mut reader = log.reader().stream(&handle).last(1).open()?;
                            StreamAction::Read(reader.next().transpose()?.map_or((0, 0), parse))
                        } else {
                            Self::append(log, publisher, &handle, value, expect)?
                        };
                        connection = Some(open);
                        Ok(action)
                    });
                match outcome {
                    Ok(action) => break action,
                    Err(error) => {
                        assert!(self.started.elapsed() - called < TEST_TIMEOUT, "{error}");
                        assert!(error.code() != ErrorCode::IdempotencyKeyReused, "{error}");
                        std::thread::sleep(Duration::from_millis(20));
                    }
                }
            };
            seen[stream] = match action {
                StreamAction::Appended { record, .. } | StreamAction::Read(record) => record.0,
                StreamAction::Mismatched { actual, .. } => actual,
            };
            history.push(Operation {
                client_id: Some(self.id),
                call_time: called.as_nanos() as i64,
                return_time: self.started.elapsed().as_nanos() as i64,
                op: StreamOperation { stream, action },
                metadata: None,
            });
            std::thread::sleep(Duration::from_millis(self.random.u64(..20)));
        }
        history
    }

    fn append(
        log: &Log,
        publisher: &mut Option<Publisher>,
        stream: &Stream,
        value: u64,
        expect: Option<u64>,
    ) -> Result<StreamAction> {
        let publisher = match publisher {
            Some(publisher) => publisher,
            None => publisher.insert(log.publisher().stop_on_refusal(false).open()?),
        };
        let mut batch = Batch::new();
        batch.set_stream(stream);
        batch.set_key(&*value.to_string());
        if let Some(expect) = expect {
            batch.set_expect(expect);
        }
        batch.push(&value.to_le_bytes());
        match publisher.append(&batch) {
            Ok(receipt) => Ok(StreamAction::Appended {
                expect,
                record: (receipt.stream_seq.0, value),
            }),
            Err(error) if error.code() == ErrorCode::SequenceMismatch => {
                Ok(StreamAction::Mismatched {
                    expect: expect.unwrap(),
                    actual: error.number().unwrap(),
                })
            }
            Err(error) => Err(error),
        }
    }
}

/// Checks that each stream's history is linearizable, and that the log has exactly the appends that
/// were acknowledged.
pub fn check_history(history: History, log: &Log, stream_count: usize) {
    let mut histories = vec![History::new(); stream_count];
    for operation in history {
        histories[operation.op.stream].push(operation);
    }
    for (number, history) in histories.iter().enumerate() {
        let stream = &log.stream(&number.to_string()).unwrap();
        let verdict = porcupine_rs::check_operations_timeout(history, TEST_TIMEOUT);
        assert!(
            verdict == CheckResult::Ok,
            "the history of {stream:?} is {verdict:?}: {history:?}"
        );
        let mut acknowledged = Vec::new();
        for operation in history {
            if let StreamAction::Appended { record, .. } = operation.op.action {
                acknowledged.push(record);
            }
        }
        acknowledged.sort();
        let stored: Vec<_> = log
            .reader()
            .stream(stream)
            .open()
            .unwrap()
            .map(|it| parse(it.unwrap()))
            .collect();
        assert_eq!(
            stored, acknowledged,
            "{stream:?} differs from what was acknowledged"
        );
    }
}

#[test]
fn checker_rejects_a_read_that_misses_an_acknowledged_record() {
    let operation = |call_time, action| Operation::<StreamModel> {
        client_id: None,
        call_time,
        return_time: call_time + 10,
        op: StreamOperation { stream: 0, action },
        metadata: None,
    };
    let append = operation(
        0,
        StreamAction::Appended {
            expect: None,
            record: (1, 7),
        },
    );
    let empty_read = |call_time| operation(call_time, StreamAction::Read((0, 0)));
    assert!(porcupine_rs::check_operations(&[
        append.clone(),
        empty_read(5)
    ]));
    assert!(!porcupine_rs::check_operations(&[append, empty_read(15)]));
}
