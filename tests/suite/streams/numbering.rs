//! Each stream numbers its records 1, 2, 3 and so on, despite races, refusals and crashes.

use std::collections::BTreeSet;
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{fs, thread};

use embarcadero::{Ack, ErrorCode, Log, Outcome, Receipt, Visibility};

use super::{batch, both_ways, contents, filled, keyed, read, writer};
use crate::support::network::ServerWithBrokers;
use crate::support::process::{ChildProcess, TestServer, lines};
use crate::support::proxy::{FaultyProxy, ProxyFaultRates};
use crate::support::{NO_JOURNAL, counter, numbers, seed, wait_until};

/// Runs `racer` on `count` threads that start together, and returns each thread's result.
fn racing<T: Send>(count: usize, racer: impl Fn(usize, &Barrier) -> T + Sync) -> Vec<T> {
    let start = &Barrier::new(count);
    let racer = &racer;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count)
            .map(|index| scope.spawn(move || racer(index, start)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn first_record_of_a_new_stream_is_1() {
    both_ways(&[], |log| {
        filled(log, "older", 10);
        let new = filled(log, "new", 0);
        assert_eq!(
            writer(log)
                .append(&keyed(&new, "k", "hi"))
                .unwrap()
                .stream_seq
                .0,
            1
        );
        assert_eq!(log.stream("new").unwrap().last_seq.0, 1);
    });
}

#[test]
fn append_takes_the_next_number_and_its_receipt_says_where_it_is() {
    both_ways(&[], |log| {
        let room = filled(log, "room", 10);
        let Receipt {
            global_seq,
            stream_seq,
            deduplicated,
            ..
        } = writer(log).append(&keyed(&room, "k", "hi")).unwrap();
        assert_eq!(
            (stream_seq.0, deduplicated, counter(log, "keys")),
            (11, false, 1)
        );
        let record = log
            .reader()
            .stream(&room)
            .from(11)
            .open()
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
        assert_eq!(
            (record.global_seq, &*record.stream, &*record.data),
            (global_seq, "room", &b"hi"[..])
        );
    });
}

#[test]
fn hundred_writers_that_each_send_twice_get_exactly_1_to_100() {
    both_ways(&["region.size=64MiB", "region.lanes=104"], |log| {
        let room = filled(log, "room", 0);
        let firsts = racing(100, |index, start| {
            let mut publisher = writer(log);
            let batch = keyed(&room, &format!("key {index}"), &index.to_string());
            start.wait();
            let [first, second] = [(); 2].map(|()| publisher.append(&batch).unwrap());
            assert_eq!(
                (first.global_seq, first.stream_seq),
                (second.global_seq, second.stream_seq)
            );
            assert_eq!((first.deduplicated, second.deduplicated), (false, true));
            first.stream_seq.0
        });
        assert!(
            firsts
                .iter()
                .copied()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .eq(1..=100)
        );
        let found = contents(log, &room);
        assert_eq!(found.len(), 100);
        assert!(
            firsts
                .iter()
                .enumerate()
                .all(|(index, &first)| found[first as usize - 1] == index.to_string())
        );
    });
}

#[test]
fn writers_that_race_with_one_key_get_one_number_and_leave_no_hole() {
    both_ways(&[], |log| {
        let room = filled(log, "room", 10);
        let receipts = racing(8, |_, start| {
            let mut publisher = writer(log);
            start.wait();
            publisher.append(&keyed(&room, "k", "11")).unwrap()
        });
        assert!(receipts.iter().all(|it| it.stream_seq.0 == 11));
        assert_eq!(receipts.iter().filter(|it| !it.deduplicated).count(), 1);
        writer(log).append(&batch(&room, "12")).unwrap();
        assert_eq!(contents(log, &room), numbers(1..=12));
    });
}

#[test]
fn crashes_between_numbering_and_the_disk_leave_no_hole_and_no_double() {
    let mut site = TestServer::serving(&[]);
    let mut random = fastrand::Rng::with_seed(seed());
    let log = site.log();
    let mut next = 1;
    let room = filled(&log, "room", 0);
    for round in 0..6 {
        // Each round starts again from the first record, so it resends anything that the previous
        // round lost.
        let mut publisher = log
            .publisher()
            .ack(Ack::Ordered)
            .timeout(Duration::ZERO)
            .open()
            .unwrap();
        next += random.u64(100..400);
        for it in 1..next {
            _ = publisher
                .send_batch(&keyed(&room, &it.to_string(), &it.to_string()))
                .unwrap()
        }
        if round % 2 == 0 {
            site.lose_region()
        } else {
            site.server = None
        }
        drop(publisher);
        site.serve(&[]);
    }
    let mut publisher = writer(&log);
    for number in 1..next {
        assert_eq!(
            publisher
                .append(&keyed(&room, &number.to_string(), &number.to_string()))
                .unwrap()
                .stream_seq
                .0,
            number
        );
    }
    assert_eq!(contents(&log, &room), numbers(1..next));
    site.run(&["verify"]).ok();
}

#[test]
fn lost_counts_are_rebuilt_from_the_journal_or_else_stop_the_server() {
    let lose_snapshots = |site: &TestServer| {
        ["snapshot.1", "snapshot.2"].map(|name| fs::remove_file(site.dir.join(name)).unwrap())
    };
    let mut site = TestServer::serving(&["journal.segment_size=8KiB"]);
    let room = filled(&site.log(), "room", 10);
    for _ in 0..5 {
        site.publish(&lines("p", 200, 100));
    }
    wait_until("there is a snapshot", || {
        site.dir.join("snapshot.2").exists()
    });
    site.stop();
    lose_snapshots(&site);
    site.serve(&["journal.segment_size=8KiB", "journal.retain_size=32KiB"]);
    assert_eq!(
        writer(&site.log())
            .append(&batch(&room, "11"))
            .unwrap()
            .stream_seq
            .0,
        11
    );

    wait_until("its records are gone", || {
        site.publish(&lines("p", 200, 100));
        read(site.log().reader().stream(&room)).is_empty()
    });
    site.lose_region();
    site.serve(&[]);
    assert_eq!(
        writer(&site.log())
            .append(&batch(&room, "12"))
            .unwrap()
            .stream_seq
            .0,
        12
    );
    site.run(&["read", "--stream=room", "--from=11"])
        .fails(1, &["TRIMMED", "is 12"]);
    site.stop();
    lose_snapshots(&site);
    ChildProcess::start(&mut site.serve_command(&[]))
        .wait()
        .fails(1, &["DAMAGED", "no usable snapshot"]);
}

#[test]
fn one_session_writes_to_many_streams_and_hears_both_numbers() {
    for journal in ["journal.enabled=true", NO_JOURNAL] {
        // The verdict on a resent batch has no sequence numbers, so this test must cause no resend.
        // The timers are disabled, and the window is small, because a batch is returned once a
        // window has filled half of a lane.
        both_ways(
            &[journal, "retry.first_request=1h", "retry.resend_after=1h"],
            |log| {
                let streams = log
                    .create_streams((0..700).map(|it| format!("s{it}")), Visibility::Public)
                    .unwrap();
                let (reports, outcomes) = mpsc::channel();
                let mut publisher = log
                    .publisher()
                    .window(64, 1 << 20)
                    .outcomes(reports)
                    .open()
                    .unwrap();
                for round in ["1 2", "3 4"] {
                    for stream in streams.iter() {
                        _ = publisher.send_batch(&batch(stream, round)).unwrap()
                    }
                }
                assert_eq!(publisher.close().unwrap().first_seq, None);
                let mut records = log.reader().all().open().unwrap().map(Result::unwrap);
                for (index, report) in outcomes.iter().enumerate() {
                    let (Outcome::Committed { at, .. }, record) =
                        (report.outcome, records.next().unwrap())
                    else {
                        panic!("{report:?}")
                    };
                    assert_eq!(at, Some((record.global_seq, record.stream_seq)));
                    assert_eq!(
                        (&*record.stream, record.stream_seq.0),
                        (&*streams[index % 700].name, index as u64 / 700 * 2 + 1)
                    );
                    assert_eq!(
                        [record.position.0, records.next().unwrap().position.0],
                        [1, 2].map(|it| 2 * index as u64 + it)
                    );
                }
                assert!(records.next().is_none() && counter(log, "log_records") == 2800);
                assert_eq!(contents(log, &streams[333]), numbers(1..=4));
                assert_eq!(read(log.reader().all().last(3)), ["4", "3", "4"]);
                assert_eq!(
                    log.streams()
                        .unwrap()
                        .iter()
                        .map(|it| it.last_seq.0)
                        .collect::<Vec<_>>(),
                    [[0].as_slice(), &[4; 700]].concat()
                );
            },
        );
    }
}

#[test]
fn receipt_has_its_numbers_even_if_only_a_resend_was_answered() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let proxy = FaultyProxy::start(
        &cluster.addresses[0],
        ProxyFaultRates {
            cut: 3000,
            ..ProxyFaultRates::default()
        },
        seed(),
    );
    let direct = cluster.log();
    let mut connected = None;
    let room = filled(&direct, "room", 0);
    wait_until("a session opens", || {
        connected = Log::connect(&proxy.address)
            .and_then(|log| log.publisher().open())
            .ok();
        connected.is_some()
    });
    let mut publisher = connected.unwrap();
    let mut last = 0;
    wait_until("answers have been lost", || {
        last += 1;
        match publisher.append(&keyed(&room, &last.to_string(), &last.to_string())) {
            Ok(receipt) => assert_eq!((receipt.stream_seq.0, receipt.deduplicated), (last, false)),
            // The proxy has also cut the read that looks up the committed batch in the log.
            Err(error) => assert!(error.to_string().contains("is committed"), "{error}"),
        }
        counter(&direct, "duplicates") >= 10
    });
    assert_eq!(contents(&direct, &room), numbers(1..=last));
}

#[test]
fn tables_that_are_full_refuse_and_lose_nothing() {
    both_ways(&["streams.max=2", "streams.max_members=1"], |log| {
        let code = |error: embarcadero::Error| error.code();
        let room = filled(log, "room", 0);
        let _ = log.create_stream("staff", Visibility::Private).unwrap();
        assert_eq!(
            log.create_stream("third", Visibility::Public).map_err(code),
            Err(ErrorCode::TableFull)
        );
        assert_eq!(log.create_stream("room", Visibility::Public).unwrap(), room);
        assert_eq!(
            ["user:a", "user:a", "user:b"].map(|it| log.grant("staff", it).map_err(code)),
            [Ok(()), Ok(()), Err(ErrorCode::TableFull)]
        );
    });
}

#[test]
fn handle_from_another_log_is_refused() {
    let other = filled(
        &crate::support::EmbeddedSequencer::start(&[]).log,
        "theirs",
        0,
    );
    both_ways(&[], |log| {
        let ours = filled(log, "ours", 1);
        let errors = [
            writer(log).append(&batch(&other, "x")).map(drop),
            log.publisher()
                .client("c")
                .stream(&other)
                .checkpoint([1; 16])
                .open()
                .map(drop),
            log.reader().stream(&other).open().map(drop),
        ];
        assert!(
            errors.iter().all(|it| it
                .as_ref()
                .is_err_and(|it| it.to_string().contains("another log"))),
            "{errors:?}"
        );
        assert_eq!(contents(log, &ours), ["1"]);
        assert!(log.clients().unwrap().is_empty());
    });
}
