//! Random batches with attributes, and the client that sends them.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, SystemTime};

use embarcadero::{
    Ack, Batch, ErrorCode, Log, NewRecord, Order, RecordHeader, RecordView, Report, Stream,
};
use embarcadero_client::PublisherCore;
use embarcadero_protocol::StreamId;
use embarcadero_shm::crash;
use fastrand::Rng;

use super::oracle::RemovalOracle;
use crate::EventCounts;

/// Names one record by its batch, its part and its index. The record carries the marker in its
/// bytes, so that the oracle can find the record in a payload or in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Marker {
    pub batch: usize,
    pub part: usize,
    pub index: usize,
}

impl Marker {
    const PREFIX: &[u8] = b"<record ";

    fn encode(self) -> Vec<u8> {
        format!("<record {} {} {}>", self.batch, self.part, self.index).into_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.strip_prefix(Self::PREFIX)?;
        let end = bytes.iter().position(|&byte| byte == b'>')?;
        let mut numbers = str::from_utf8(&bytes[..end]).ok()?.split(' ');
        let mut next = || numbers.next()?.parse().ok();
        Some(Self {
            batch: next()?,
            part: next()?,
            index: next()?,
        })
    }

    pub fn find_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        let starts = (0..bytes.len()).filter(|&at| bytes[at] == Self::PREFIX[0]);
        starts.filter_map(|at| Self::decode(&bytes[at..]))
    }
}

/// A record's value and attributes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecordContents {
    pub value: Option<Vec<u8>>,
    pub key: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
    timestamp: Option<SystemTime>,
}

impl RecordContents {
    pub fn of(view: RecordView) -> Self {
        let headers = view.headers;
        Self {
            value: view.data.map(Vec::from),
            key: view.record_key.map(Vec::from),
            headers: headers
                .map(|header| (header.name.into(), header.value.map(Vec::from)))
                .collect(),
            timestamp: view.timestamp,
        }
    }

    fn random(marker: Marker, shape: WorkloadShape, is_plain: bool, random: &mut Rng) -> Self {
        let mut value = marker.encode();
        value.resize(value.len() + random.usize(..shape.longest), b'.');
        let mut record = Self {
            value: Some(value),
            ..Self::default()
        };
        if is_plain {
            return record;
        }
        if random.u8(..8) > 0 {
            // The first key is empty, which is not the same as no key.
            let key = random.usize(..shape.record_keys);
            record.key = Some(format!("key {key}").repeat(key.min(1)).into_bytes());
        }
        if random.u8(..4) == 0 {
            record.timestamp = Some(SystemTime::UNIX_EPOCH + Duration::from_nanos(random.u64(..)));
        }
        for _ in 0..random.choice([0, 0, 1, 3]).unwrap() {
            let name = random.choice(["a", "trace"]).unwrap();
            let value = random.choice([None, Some(Vec::new()), Some(marker.encode())]);
            record.headers.push((name.into(), value.unwrap()));
        }
        if random.u8(..4) == 0 {
            record.value = (random.u8(..8) == 0).then(Vec::new);
            // A part is recognized by the marker of its first record.
            if marker.index == 0 {
                record.headers.push(("id".into(), Some(marker.encode())));
            }
        }
        record
    }

    fn push_to(&self, batch: &mut Batch) {
        let mut headers = Vec::new();
        for (name, value) in &self.headers {
            let value = value.as_deref();
            headers.push(RecordHeader { name, value });
        }
        let mut record = match &self.value {
            Some(value) => NewRecord::new(value),
            None => NewRecord::null(),
        };
        if let Some(key) = &self.key {
            record = record.record_key(key);
        }
        if let Some(timestamp) = self.timestamp {
            record = record.timestamp(timestamp);
        }
        batch.push_record(&record.headers(&headers)).unwrap();
    }
}

pub struct SentPart {
    pub stream: StreamId,
    pub expect: Option<u64>,
    pub records: Vec<RecordContents>,
}

/// A batch that a client has composed. It is atomic if it has several parts.
pub struct SentBatch {
    pub parts: Vec<SentPart>,
    /// Only a batch with an idempotency key is sent more than once.
    pub has_key: bool,
    /// The entry of the last part, while the log has the batch.
    pub entry: Option<u64>,
}

/// What the batches of one seed have in common.
#[derive(Clone, Copy)]
pub struct WorkloadShape {
    longest: usize,
    record_keys: usize,
}

impl WorkloadShape {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            longest: random.choice([8, 100, 600]).unwrap(),
            record_keys: random.choice([3, 12, 100]).unwrap(),
        }
    }
}

struct RunningPublisher {
    core: PublisherCore,
    reports: Receiver<Report>,
    /// The oracle's number for each batch that the publisher has accepted.
    accepted: Vec<usize>,
}

/// Runs one production publisher after another, each with durable acknowledgements.
pub struct AppendingClient {
    log: Log,
    shape: WorkloadShape,
    running: Option<RunningPublisher>,
    /// The latest batches that have an idempotency key, with the oracle's numbers for them.
    repeatable: VecDeque<(usize, Batch)>,
}

impl AppendingClient {
    const MAX_REPEATABLE: usize = 30;

    pub fn new(log: Log, shape: WorkloadShape) -> Self {
        Self {
            log,
            shape,
            running: None,
            repeatable: VecDeque::new(),
        }
    }

    fn start(&self) -> Option<RunningPublisher> {
        let (sender, reports) = mpsc::channel();
        let builder = self.log.publisher().order(Order::Strict).ack(Ack::Durable);
        let builder = builder.stop_on_refusal(false).window(8, 1 << 20);
        match builder.outcomes(sender).timeout(Duration::MAX).build_core() {
            Err(error) if error.code() == ErrorCode::NoServer => None,
            started => Some(RunningPublisher {
                core: started.unwrap().0,
                reports,
                accepted: Vec::new(),
            }),
        }
    }

    /// Does the work of the publisher's threads, and offers one batch unless `streams` is empty.
    pub fn step(
        &mut self,
        streams: &[Stream],
        oracle: &mut RemovalOracle,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        let Some(mut running) = self.running.take() else {
            self.running = self.start();
            return;
        };
        running.core.check_health();
        running.core.advance();
        if !streams.is_empty() {
            let (number, batch) = match random.choice(&self.repeatable) {
                Some(earlier) if random.u8(..10) == 0 => earlier.clone(),
                _ => self.compose(streams, oracle, random),
            };
            match running.core.try_send_batch(&batch) {
                Ok(Some(_)) => running.accepted.push(number),
                Ok(None) => {}
                Err(error) => assert!(running.core.require_alive().is_err(), "{error}"),
            }
        }
        for report in running.reports.try_iter() {
            let number = running.accepted[report.batch.0 as usize - 1];
            oracle.check_report(number, &report, events);
        }
        match running.core.require_alive() {
            Ok(()) => self.running = Some(running),
            Err(error) => panic!("a publisher has failed for no reason: {error}"),
        }
    }

    fn compose(
        &mut self,
        streams: &[Stream],
        oracle: &mut RemovalOracle,
        random: &mut Rng,
    ) -> (usize, Batch) {
        let number = oracle.sent.len();
        let mut streams: Vec<_> = streams.iter().collect();
        random.shuffle(&mut streams);
        streams.truncate(random.choice([1, 1, 2, 4]).unwrap());
        let mut parts = Vec::new();
        let mut batches = Vec::new();
        for (part, handle) in streams.into_iter().enumerate() {
            let stream = StreamId(handle.id());
            let mut batch = Batch::new();
            batch.set_stream(handle);
            let expect = (random.u8(..10) == 0).then(|| oracle.stream(stream).last());
            if let Some(last) = expect {
                batch.set_expect(last);
            }
            let is_plain = random.u8(..6) == 0;
            let mut records = Vec::new();
            for index in 0..random.choice([1, 1, 2, 5]).unwrap() {
                let marker = Marker {
                    batch: number,
                    part,
                    index,
                };
                let record = RecordContents::random(marker, self.shape, is_plain, random);
                record.push_to(&mut batch);
                records.push(record);
            }
            batches.push(batch);
            parts.push(SentPart {
                stream,
                expect,
                records,
            });
        }
        let mut batch = Batch::atomic(&batches).unwrap();
        let has_key = random.u8(..5) == 0;
        if has_key {
            batch.set_key((number as u128).to_le_bytes());
            self.repeatable.push_front((number, batch.clone()));
            self.repeatable.truncate(Self::MAX_REPEATABLE);
        }
        oracle.sent.push(SentBatch {
            parts,
            has_key,
            entry: None,
        });
        (number, batch)
    }

    pub fn is_idle(&self) -> bool {
        self.running.as_ref().is_some_and(|it| !it.core.is_busy())
    }

    pub fn kill(&mut self) {
        crash::drop_as_killed(self.running.take());
    }
}
