//! Limits on the server's allocations, memory, CPU time while idle, and cores.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use embarcadero::Order;
use embarcadero_io::cores;
use embarcadero_protocol::{
    BatchHeader, Counter, OutgoingLaneHeader, StreamAdminChangeKind, StreamId, Verdict,
};
use embarcadero_test_skip::skip;

use crate::support::harness::SequencerHarness;
use crate::support::lane::ScriptedLane;
use crate::support::process::{ChildProcess, PROGRAM, TestServer, lines};
use crate::support::{EmbeddedSequencer, counter, seed, wait_until};

#[test]
fn sequencer_allocates_nothing_whatever_arrives() {
    for topology in ["sequencer.topology=fused", "sequencer.shards=3"] {
        let mut harness = SequencerHarness::new(&[
            topology,
            "hold.per_session=3",
            "order4.ban_gaps=10",
            "keys.ttl=500ms",
        ]);
        let mut random = fastrand::Rng::with_seed(seed());
        let orders = [
            Order::AtMostOnce,
            Order::Unordered,
            Order::Gapped,
            Order::Strict,
        ];
        let mut sessions = Vec::new();
        let mut allocations = 0;
        for round in 0..4000 {
            let broker = &mut harness.lanes[round % 2];
            if round % 8 == 0 {
                let name = format!("client {}", random.u8(..40));
                broker.try_open(
                    random.bool().then_some(&name),
                    orders[random.usize(..4)],
                    100,
                );
            }
            let kinds = [
                StreamAdminChangeKind::CreatePublic,
                StreamAdminChangeKind::CreatePrivate,
                StreamAdminChangeKind::Grant,
                StreamAdminChangeKind::Revoke,
            ];
            let kind = kinds[random.usize(..4)];
            let stream = StreamId(random.u32(..40));
            let text = if kind.creates() {
                format!("stream {round}")
            } else {
                "user:test".into()
            };
            broker.write(text.as_bytes(), |crc| OutgoingLaneHeader::ChangeStream {
                kind,
                stream,
                crc,
            });
            for (_, verdict) in broker.verdicts.drain(..) {
                if let Verdict::Opened(session) = verdict {
                    sessions.insert(0, (session, 0));
                }
            }
            sessions.truncate(12);
            for (session, last) in &mut sessions {
                *last += 1;
                match random.u8(..100) {
                    0 => broker.write(&[], |_| OutgoingLaneHeader::Close { session: *session }),
                    1..6 => None,
                    6..9 => broker.try_send(*session, *last - 1),
                    9..50 => broker.try_send_to(
                        StreamId(random.u32(..40)),
                        BatchHeader::KEY,
                        *session,
                        *last,
                    ),
                    _ => broker.try_send(*session, *last),
                };
            }
            harness.pause(1);
            allocations += allocation_counter::measure(|| while harness.step() {}).count_total;
        }
        assert_eq!(allocations, 0);
        for counter in [
            Counter::Batches,
            Counter::Returned,
            Counter::Gaps,
            Counter::Duplicates,
            Counter::Refused,
            Counter::Deduplicated,
            Counter::Keys,
            Counter::Streams,
            Counter::Order5RetryRequests,
        ] {
            assert!(harness.count(counter) > 0, "the load had no {counter:?}");
        }
        assert_eq!(
            allocation_counter::measure(|| drop(sessions.clone())).count_total,
            1
        );
    }
}

#[test]
fn record_takes_one_allocation() {
    let server = EmbeddedSequencer::start(&[]);
    let builder = server.log.publisher().client("named").batch_size(100);
    let mut publisher = builder.open().unwrap();
    for _ in 0..2000 {
        publisher.send(&[7; 40]).unwrap();
    }
    publisher.close().unwrap();
    let mut reader = server.log.reader().open().unwrap();
    assert_eq!(reader.by_ref().take(1000).count(), 1000);
    let measured = allocation_counter::measure(|| assert_eq!(reader.take(900).count(), 900));
    // The reader copies a whole batch, of up to three records, at a time.
    assert!(measured.count_total <= 903, "{measured:?}");
}

#[test]
fn a_million_idle_sessions_take_at_most_200_bytes_each() {
    const SESSIONS: u64 = 1_000_000;
    let mut site = TestServer::serving(&["sessions.max=1048576"]);
    let log = site.log();
    let before = site.server().status_field("RssAnon:");
    let mut broker = ScriptedLane::new(&log);
    for client in 0..SESSIONS {
        let name = format!("{client:064}");
        while broker.try_open(Some(&name), Order::Strict, 100).is_none() {
            std::thread::yield_now();
        }
        broker.verdicts.clear();
    }
    wait_until("all are open", || counter(&log, "sessions") == SESSIONS);
    // The test waits, because the server uses more memory while it builds a snapshot.
    let mut each = || (site.server().status_field("RssAnon:") - before) * 1024 / SESSIONS;
    wait_until("they take 200 bytes each", || (100..=200).contains(&each()));
    println!("{} bytes for each session", each());
}

/// The time that all of a process's threads have spent on a core.
fn cpu_time(process: &ChildProcess) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let nanoseconds = threads.map(|thread| {
        let statistics = fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
        statistics
            .split(' ')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    });
    Duration::from_nanos(nanoseconds.sum())
}

#[test]
fn idle_server_reader_and_publisher_use_under_3_percent_of_a_core() {
    if !fs::exists("/proc/self/schedstat").unwrap() {
        return skip("schedstat", "this kernel has no /proc/self/schedstat");
    }
    let site = TestServer::serving(&["region.lanes=32"]);
    let reader = site.reliable_reader(&[]);
    let publisher = site.start(&["publish"]);
    wait_until("the publisher is open", || {
        site.status("/counters/sessions") == 1
    });
    let used = || {
        [site.server.as_ref().unwrap(), &reader, &publisher]
            .map(cpu_time)
            .iter()
            .sum::<Duration>()
    };
    let before = used();
    let since = Instant::now();
    std::thread::sleep(Duration::from_secs(3));
    let share = (used() - before).div_duration_f64(since.elapsed());
    println!("{:.2}% of a core", share * 100.0);
    assert!(share < 0.03, "{share}");
}

#[test]
fn everything_works_confined_to_one_cpu() {
    let core = cores::allowed()[0];
    // Children inherit this thread's affinity.
    let confined = std::thread::spawn(move || {
        assert!(cores::pin(core));
        for variant in [
            "sequencer.topology=auto",
            "sequencer.shards=2",
            "profile=dedicated",
        ] {
            let mut site = TestServer::serving(&[variant]);
            assert!(
                site.server()
                    .stderr()
                    .contains(&format!("on core {core}\n"))
            );
            let input = lines("p", 30_000, 200);
            let mut reader = site.reliable_reader(&["--count=30000"]);
            site.start_with_input(&["publish"], &input).wait().ok();
            assert!(reader.wait().ok() == input);
        }
        let input = TestServer::new();
        ChildProcess::start(
            Command::new(PROGRAM)
                .arg("demo")
                .arg(input.file(&lines("p", 5000, 80))),
        )
        .wait()
        .ok();
    });
    confined.join().unwrap();
}
