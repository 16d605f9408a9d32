//! What each part costs on one thread, with no cache line crossing between cores.

#![allow(missing_docs, reason = "criterion's macros define public functions")]

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use embarcadero::{ClientSeq, Item, Order, SessionId, Settings, SteppedSequencer};
use embarcadero_protocol::{
    BUCKETS, ClientIdentity, OutgoingLaneHeader, SessionOpenParameters, StreamId, Verdict, crc32c,
};
use embarcadero_shm::LaneWriter;

/// Batches or records in one iteration.
const ROUND: usize = 256;

fn sequencer(changes: &[(&str, &str)]) -> (SteppedSequencer, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let settings = changes.iter().fold(
        Settings::default()
            .with("journal.enabled", "false")
            .unwrap(),
        |it, (k, v)| it.with(k, v).unwrap(),
    );
    (SteppedSequencer::start(&dir, &settings).unwrap(), dir)
}

/// A lane and its sessions, with each one's next number.
struct LaneFeeder {
    lane: LaneWriter,
    sessions: Vec<(SessionId, u64)>,
    random: fastrand::Rng,
}

impl LaneFeeder {
    fn new(sequencer: &mut SteppedSequencer, count: usize) -> Self {
        let log = sequencer.log();
        let region = log.region().unwrap();
        let mut sessions = Vec::new();
        let mut lane = region.claim_lane().unwrap().unwrap();
        let origin = ClientIdentity::new(None, "").unwrap();
        let terms = SessionOpenParameters {
            order: Order::Strict,
            window: 1000,
            window_bytes: 0,
            owner: None,
            is_tenant: false,
        };
        for bucket in (0..count).map(|index| (index % BUCKETS) as u8) {
            assert!(lane.reserve(origin.as_bytes().len()));
            lane.payload().copy_from_slice(origin.as_bytes());
            lane.push(
                OutgoingLaneHeader::Open {
                    bucket,
                    terms,
                    replaces: None,
                    crc: crc32c(origin.as_bytes()),
                }
                .encode(),
            );
            lane.publish();
            while sequencer.step() {}
            lane.poll(
                region.active_slot().committed(),
                |_, verdict| match Verdict::decode(verdict.code, verdict.detail) {
                    Some(Verdict::Opened(session)) => sessions.push((session, 1)),
                    other => panic!("an open is answered {other:?}"),
                },
            );
        }
        Self {
            lane,
            sessions,
            random: fastrand::Rng::with_seed(1),
        }
    }

    /// Publishes a round of batches from random sessions, in pairs that are swapped or not.
    fn feed(&mut self, swapped: bool) {
        let mut batches = Vec::with_capacity(ROUND);
        while batches.len() < ROUND {
            let index = self.random.usize(..self.sessions.len());
            let (session, next) = &mut self.sessions[index];
            let numbers = if swapped {
                &[*next + 1, *next][..]
            } else {
                &[*next]
            };
            batches.extend(numbers.iter().map(|&number| (*session, ClientSeq(number))));
            *next += numbers.len() as u64;
        }
        let mut rest = &batches[..];
        while !rest.is_empty() {
            let written = self.lane.push_many(rest, 0, |&(session, client_seq), _| {
                let stream = StreamId::DEFAULT;
                OutgoingLaneHeader::Batch {
                    session,
                    client_seq,
                    crc: 0,
                    records: 0,
                    stream,
                    flags: 0,
                }
                .encode()
            });
            rest = &rest[written.count()..];
        }
        self.lane.publish();
    }
}

/// From a header in its lane to its entry, verdict and watermark.
fn ordering(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("order");
    group.throughput(Throughput::Elements(ROUND as u64));
    for (name, topology, sessions, swapped) in [
        ("fused/10000 sessions", "fused", 10_000, false),
        ("fused/1000000 sessions", "fused", 1_000_000, false),
        ("fused/every other batch held", "fused", 10_000, true),
        (
            "sharded, on one thread/10000 sessions",
            "sharded",
            10_000,
            false,
        ),
    ] {
        let mut state = None;
        group.bench_function(name, |bencher| {
            let ((sequencer, _), feeder) = state.get_or_insert_with(|| {
                let mut running = sequencer(&[("sequencer.topology", topology)]);
                let feeder = LaneFeeder::new(&mut running.0, sessions);
                (running, feeder)
            });
            let slot = sequencer.log().region().unwrap().active_slot();
            bencher.iter_custom(|rounds| {
                let round = |_| {
                    feeder.feed(swapped);
                    let began = Instant::now();
                    sequencer.step();
                    let time = began.elapsed();
                    let mut committed = 0;
                    feeder.lane.poll(slot.committed(), |_, verdict| {
                        let verdict = Verdict::decode(verdict.code, verdict.detail);
                        committed += usize::from(matches!(verdict, Some(Verdict::Committed(_))));
                    });
                    assert_eq!(committed, ROUND);
                    time
                };
                (0..rounds).map(round).sum()
            });
        });
    }
}

/// From `send` to the reader, the sequencer's steps included.
fn records(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("send, order and read");
    group.throughput(Throughput::Elements(ROUND as u64));
    for size in [32, 1024] {
        group.bench_function(format!("{size} bytes"), |bencher| {
            let (mut sequencer, _dir) =
                sequencer(&[("region.lanes", "1"), ("region.size", "16MiB")]);
            let mut publisher = sequencer.log().publisher().start().unwrap();
            let mut reader = sequencer.log().reader().follow().open().unwrap();
            let record = vec![7; size];
            bencher.iter(|| {
                for _ in 0..ROUND {
                    while publisher.try_send(&record).unwrap().is_none() {
                        sequencer.step();
                    }
                }
                while publisher.try_flush().unwrap().is_none() {
                    sequencer.step();
                }
                let mut read = 0;
                while let Some(Item::Batch(batch)) =
                    reader.next_item_within(Duration::ZERO).unwrap()
                {
                    read += batch.records().map(black_box).count();
                }
                assert_eq!(read, ROUND);
            });
        });
    }
}

criterion_group!(benches, ordering, records);
criterion_main!(benches);
