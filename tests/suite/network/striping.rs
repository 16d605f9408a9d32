//! One session over several brokers, while the brokers, their connections and the server fail.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use embarcadero::{Ack, Batch, ErrorCode, EventKind, Item, Level, Log, Order, Outcome};
use embarcadero_protocol::Entry;
use embarcadero_storage::journal::{Directory, Disk, ReadOnlyJournal};
use nix::sys::signal::{SIGCONT, SIGSTOP};
use serde_json::json;

use crate::support::hang::HungFile;
use crate::support::network::{ServerWithBrokers, client, on_both_backends};
use crate::support::process::TestServer;
use crate::support::proxy::{FaultyProxy, ProxyFaultRates};
use crate::support::{NO_JOURNAL, counter, numbers, seed, texts, wait_until};

on_both_backends!(
    file_comes_back_exactly_once_while_brokers_and_the_server_are_killed_and_frozen,
    file_comes_back_exactly_once_through_proxies_that_cut_delay_and_stall,
    order4_reports_exactly_the_ranges_that_were_lost,
    invalidated_publisher_gets_back_exactly_what_was_not_committed,
    largest_records_get_through_beside_each_other,
);

/// Returns realistic text, which is this project's source code repeated.
fn real_file(bytes: usize) -> Vec<u8> {
    let mut paths = vec![std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("crates")];
    let mut text = Vec::new();
    while let Some(path) = paths.pop() {
        match std::fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => text.extend(std::fs::read(path).unwrap()),
        }
    }
    text.repeat(bytes.div_ceil(text.len()))
}

fn summary_of(text: &[u8]) -> serde_json::Value {
    let lines = text.iter().filter(|&&byte| byte == b'\n').count();
    json!({"records": lines, "first_seq": 1, "last_seq": lines, "deduplicated": false})
}

/// The lanes that have carried a committed batch.
fn lanes_used(site: &TestServer) -> BTreeSet<u16> {
    let disk: Arc<dyn Disk> = Arc::new(Directory::open(&site.dir).unwrap());
    let mut cursor = ReadOnlyJournal::open(&disk)
        .unwrap()
        .unwrap()
        .seek(|_| false)
        .unwrap();
    let entries =
        (0..site.log().status().unwrap().durable_seq.0).map(|_| cursor.advance().unwrap().0);
    entries
        .filter_map(|it| {
            if let Entry::Committed { batch, .. } = it {
                Some(batch.source().lane.0)
            } else {
                None
            }
        })
        .collect()
}

fn file_comes_back_exactly_once_while_brokers_and_the_server_are_killed_and_frozen(backend: &str) {
    let mut cluster = ServerWithBrokers::start(3, &[backend]);
    let text = real_file(48 << 20);
    let mut publisher = cluster.client(&["publish", "--json", "--client=importer"]);
    let follower = cluster.client(&["read", "--follow"]);
    let faults: [fn(&mut ServerWithBrokers); 12] = [
        |it| {
            wait_until("every broker has carried batches", || {
                lanes_used(&it.site).len() == 3
            });
            it.kill(0)
        },
        |it| it.brokers[1].signal(SIGSTOP),
        |it| it.restart_broker(0),
        |it| it.kill(2),
        |it| it.brokers[1].signal(SIGCONT),
        |it| it.restart_broker(2),
        |it| {
            it.site.server = None;
            it.serve()
        },
        |it| {
            it.site.stop();
            it.serve()
        },
        |it| {
            it.site.lose_region();
            it.serve()
        },
        |it| {
            for index in 0..3 {
                it.kill(index);
            }
            it.restart_broker(1)
        },
        |it| {
            for index in [0, 2].into_iter() {
                it.restart_broker(index);
            }
        },
        |it| it.brokers[1].signal(SIGSTOP),
    ];
    let mut input = publisher.stdin();
    let (cue, cues) = mpsc::channel();
    std::thread::scope(|scope| {
        // Each fault is injected when a part of the file is half written. The next part waits until
        // the fault has happened.
        let (struck, strikes) = mpsc::channel();
        let text = &text;
        scope.spawn(move || {
            for part in text.chunks(text.len().div_ceil(faults.len())) {
                let (first, second) = part.split_at(part.len() / 2);
                input.write_all(first).unwrap();
                cue.send(()).unwrap();
                input.write_all(second).unwrap();
                strikes.recv().unwrap()
            }
        });
        for (fault, ()) in faults.iter().zip(cues) {
            wait_until("the follower has begun", || !follower.stdout().is_empty());
            fault(&mut cluster);
            struck.send(()).unwrap();
        }
    });
    assert_eq!(publisher.wait().json(), [summary_of(&text)]);
    assert!(
        cluster.run(&["read"]).ok() == text,
        "the log differs from the file"
    );
    wait_until("the follower has it all", || {
        follower.stdout_len() >= text.len()
    });
    assert!(
        follower.stdout() == text,
        "the follower has a hole or a repeat"
    );
    cluster.site.run(&["verify"]).ok();
}

fn behind_proxies(
    cluster: &ServerWithBrokers,
    rates: ProxyFaultRates,
) -> (Vec<FaultyProxy>, String) {
    let proxies: Vec<_> = cluster
        .addresses
        .iter()
        .zip(seed()..)
        .map(|(address, seed)| FaultyProxy::start(address, rates, seed))
        .collect();
    let list = proxies
        .iter()
        .map(|proxy| proxy.address.as_str())
        .collect::<Vec<_>>()
        .join(",");
    (proxies, list)
}

fn file_comes_back_exactly_once_through_proxies_that_cut_delay_and_stall(backend: &str) {
    let cluster = ServerWithBrokers::start(3, &[backend]);
    let text = real_file(24 << 20);
    let (proxies, list) = behind_proxies(
        &cluster,
        ProxyFaultRates {
            cut: 2 << 20,
            delay: 1 << 20,
            stall: 4 << 20,
        },
    );
    let follower = client(&list, &["read", "--follow"]);
    let published = client(
        &list,
        &[
            "publish",
            "--json",
            cluster.site.file(&text).to_str().unwrap(),
        ],
    )
    .wait();
    assert_eq!(published.json(), [summary_of(&text)]);
    assert!(
        client(&list, &["read"]).wait().ok() == text,
        "the log differs from the file"
    );
    wait_until("the follower has it all", || {
        follower.stdout_len() >= text.len()
    });
    assert!(
        follower.stdout() == text,
        "the follower has a hole or a repeat"
    );
    let tallies = proxies.iter().map(|it| {
        [&it.counters.cuts, &it.counters.delays, &it.counters.stalls]
            .map(|count| count.load(Relaxed))
    });
    let totals = tallies.fold([0; 3], |sums, it| {
        [0, 1, 2].map(|kind| sums[kind] + it[kind])
    });
    assert!(
        totals.iter().all(|&count| count > 0),
        "cuts, delays and stalls: {totals:?}"
    );
}

fn numbered(number: u64) -> Batch {
    let mut batch = Batch::new();
    batch.push(format!("{number} {}", ".".repeat(2000)).as_bytes());
    batch
}

fn number_of(record: &[u8]) -> u64 {
    str::from_utf8(record)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn order4_reports_exactly_the_ranges_that_were_lost(backend: &str) {
    let cluster = ServerWithBrokers::start(
        3,
        &[
            backend,
            "order4.ban_gaps=1000000",
            "order4.ban_batches=1000000",
            "order4.hold=100ms",
        ],
    );
    let (_proxies, list) = behind_proxies(
        &cluster,
        ProxyFaultRates {
            cut: 500 << 10,
            delay: 500 << 10,
            stall: 8 << 20,
        },
    );
    let (reports, outcomes) = mpsc::channel();
    let builder = Log::connect(list)
        .unwrap()
        .publisher()
        .order(Order::Gapped)
        .resends(0)
        .window(100, u32::MAX);
    let mut publisher = builder.outcomes(reports).open().unwrap();
    let mut sent = 0;
    while publisher.totals().lost < 100 || publisher.totals().records < 2000 {
        sent += 1;
        publisher.send_batch(&numbered(sent)).unwrap();
    }
    assert_eq!(publisher.close().unwrap_err().code(), ErrorCode::Lost);

    let mut reader = cluster.log().reader().events().open().unwrap();
    let mut story = Vec::new();
    while let Some(item) = reader.next_item().unwrap() {
        match item {
            Item::Batch(batch) => {
                story.extend(batch.records().map(|record| (number_of(record), true)))
            }
            Item::Event(embarcadero::Event {
                kind: EventKind::Gap { first, last },
                ..
            }) => story.extend((first.0..=last.0).map(|it| (it, false))),
            other => panic!("{other:?}"),
        }
    }
    let is_committed = |outcome| {
        matches!(outcome, Outcome::Committed { .. })
            || (outcome != Outcome::Lost && panic!("{outcome:?}"))
    };
    assert_eq!(
        story,
        outcomes
            .iter()
            .map(|it| (it.batch.0, is_committed(it.outcome)))
            .collect::<Vec<_>>()
    );
    assert_eq!(story.len() as u64, sent);
}

fn invalidated_publisher_gets_back_exactly_what_was_not_committed(backend: &str) {
    let cluster = ServerWithBrokers::start(3, &[backend]);
    let (_proxies, list) = behind_proxies(
        &cluster,
        ProxyFaultRates {
            cut: 1 << 20,
            delay: 1 << 20,
            stall: 0,
        },
    );
    let log = Log::connect(list).unwrap();
    let mut next = 1;
    let mut handed_back = 0;
    for _ in 0..10 {
        let mut publisher = log
            .publisher()
            .client("forgetful")
            .resends(0)
            .open()
            .unwrap();
        let first = next;
        let (unsent, error) = (first..)
            .find_map(|it| Some((it, publisher.send_batch(&numbered(it)).err()?)))
            .unwrap();
        assert_eq!(error.code(), ErrorCode::SessionInvalidated, "{error}");
        next = first + error.number().unwrap();
        assert_eq!(
            publisher.take_uncommitted(),
            (next..unsent).map(numbered).collect::<Vec<_>>()
        );
        handed_back += unsent - next;
    }
    let found: Vec<_> = cluster
        .log()
        .reader()
        .open()
        .unwrap()
        .map(|it| number_of(&it.unwrap().data))
        .collect();
    assert_eq!(found, (1..next).collect::<Vec<_>>());
    assert!(handed_back >= 10);
}

fn largest_records_get_through_beside_each_other(backend: &str) {
    // With this limit, a broker can hold only two frames of the longest record at once.
    let cluster = ServerWithBrokers::start(2, &[backend, "broker.large_frames=700KiB"]);
    let log = cluster.log();
    let longest = cluster.log().status().unwrap().max_record as usize;
    let record = |writer: u8, number: u8| {
        [[writer, number].repeat(longest / 2), vec![0; longest % 2]].concat()
    };
    let follow = |reader: embarcadero::Reader| {
        reader
            .take(80)
            .map(|it| it.unwrap().data)
            .collect::<Vec<_>>()
    };
    let seen = std::thread::scope(|scope| {
        let readers = [(); 3]
            .map(|()| log.reader().follow().open().unwrap())
            .map(|reader| scope.spawn(move || follow(reader)));
        for writer in 0..4 {
            let mut publisher = log.publisher().open().unwrap();
            assert_eq!(
                publisher.send(&vec![0; longest + 1]).unwrap_err().code(),
                ErrorCode::TooLarge
            );
            scope.spawn(move || {
                (0..20).for_each(|number| _ = publisher.send(&record(writer, number)).unwrap())
            });
        }
        readers.map(|reader| reader.join().unwrap())
    });
    assert!(seen[0] == seen[1] && seen[1] == seen[2]);
    for writer in 0..4 {
        assert!(
            seen[0]
                .iter()
                .filter(|it| it[0] == writer)
                .cloned()
                .eq((0..20).map(|number| record(writer, number)))
        );
    }
}

#[test]
fn broker_that_does_not_keep_up_is_given_little() {
    let cluster = ServerWithBrokers::start(2, &[]);
    let fast = FaultyProxy::start(&cluster.addresses[0], ProxyFaultRates::default(), seed());
    let slow = FaultyProxy::start(
        &cluster.addresses[1],
        ProxyFaultRates {
            delay: 1,
            ..ProxyFaultRates::default()
        },
        seed(),
    );
    let mut publisher = Log::connect(format!("{},{}", fast.address, slow.address))
        .unwrap()
        .publisher()
        .open()
        .unwrap();
    for number in 1..=20_000 {
        publisher.send_batch(&numbered(number)).unwrap();
    }
    assert_eq!(publisher.close().unwrap().records, 20_000);
    let [fast, slow] = [fast, slow].map(|proxy| proxy.counters.bytes.load(Relaxed));
    assert!(
        slow < fast / 2,
        "{slow} bytes went the slow way, and {fast} the fast"
    );
}

#[test]
fn ordered_publisher_and_reader_are_told_what_was_lost_with_the_region() {
    let mut cluster = ServerWithBrokers::start(2, &["journal.segment_size=64KiB"]);
    let mut publisher = cluster.log().publisher().ack(Ack::Ordered).open().unwrap();
    let mut reader = cluster
        .log()
        .reader()
        .level(Level::Ordered)
        .follow()
        .open()
        .unwrap();
    publisher
        .send(b"1")
        .and_then(|_| publisher.flush())
        .unwrap();
    cluster.site.stop();
    cluster.serve();

    // The second record needs a new segment, and so never reaches the disk.
    let hang = HungFile::writes_of(&cluster.site);
    publisher
        .send(&[b'2'; 100_000])
        .and_then(|_| publisher.flush())
        .unwrap();
    assert_eq!(reader.by_ref().take(2).count(), 2);
    cluster.site.lose_region();
    drop(hang);
    cluster.serve();
    let error = publisher
        .send(b"3")
        .and_then(|_| publisher.flush())
        .unwrap_err();
    assert_eq!(
        (error.code(), error.number()),
        (ErrorCode::SessionInvalidated, Some(1)),
        "{error}"
    );
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Rewound
    );
    assert_eq!(texts(&cluster.log()), numbers([1]));
}

#[test]
fn publisher_that_loses_every_broker_says_what_it_cannot_know() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let mut publisher = cluster
        .log()
        .publisher()
        .timeout(Duration::from_secs(3))
        .open()
        .unwrap();
    cluster.brokers[0].signal(SIGSTOP);
    publisher.send(b"in doubt").unwrap();
    cluster.kill(0);
    let error = publisher.flush().unwrap_err();
    assert_eq!(error.code(), ErrorCode::OutcomeUnknown, "{error}");
    assert!(error.to_string().contains(&cluster.addresses[0]), "{error}");
    assert_eq!(
        (
            publisher.totals().unknown,
            publisher.take_uncommitted().len()
        ),
        (1, 0)
    );
}

#[test]
fn publisher_does_not_go_on_in_a_new_log() {
    let mut cluster = ServerWithBrokers::start(1, &[NO_JOURNAL]);
    let log = cluster.log();
    let mut publisher = cluster.log().publisher().open().unwrap();
    publisher
        .send(b"old")
        .and_then(|_| publisher.flush())
        .unwrap();
    cluster.site.stop();
    cluster.serve();
    let error = publisher
        .send(b"stray")
        .and_then(|_| publisher.flush())
        .unwrap_err();
    assert!(error.to_string().contains("another log"), "{error}");
    log.publisher().open().unwrap().send(b"new").unwrap();
    assert_eq!(texts(&log), ["new"]);
}

#[test]
fn broker_of_another_log_is_refused_however_late_it_answers() {
    for changes in [&[][..], &[NO_JOURNAL]] {
        let mut ours = ServerWithBrokers::start(1, changes);
        let mut theirs = ServerWithBrokers::start(1, changes);
        theirs.site.publish(b"theirs");
        theirs.kill(0);
        let log = Log::connect(format!("{},{}", ours.broker_list(), theirs.broker_list())).unwrap();
        theirs.restart_broker(0);
        ours.kill(0);

        let results = [
            log.reader().open().map(drop),
            log.publisher().open().map(drop),
            log.create_stream("room", embarcadero::Visibility::Public)
                .map(drop),
        ];
        for result in results {
            let error = result.unwrap_err().to_string();
            assert!(
                error.contains(&format!("{} serves another log", theirs.broker_list())),
                "{error}"
            );
        }
    }
}

#[test]
fn totals_have_no_number_that_the_answer_to_a_resend_leaves_in_doubt() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let proxy = FaultyProxy::start(&cluster.addresses[0], ProxyFaultRates::default(), 0);
    let direct = cluster.site.log();
    let log = Log::connect(&proxy.address).unwrap();
    // Each publisher sends three records, and the answer to one of them is lost.
    let cases = [
        (Order::Strict, 0, [false, true]),
        (Order::Strict, 1, [true, true]),
        (Order::Strict, 2, [true, false]),
        (Order::Unordered, 1, [false, false]),
    ];
    for (order, unanswered, [knows_first, knows_last]) in cases {
        let first = texts(&direct).len() as u64 + 1;
        let mut publisher = log.publisher().order(order).open().unwrap();
        for record in 0..3 {
            let mut commit = || {
                publisher.send(b"record").unwrap();
                wait_until("it is committed", || {
                    texts(&direct).len() as u64 == first + record
                });
            };
            if record == unanswered {
                proxy.lose_answers(commit);
            } else {
                commit();
            }
            publisher.flush().unwrap();
        }
        let totals = publisher.close().unwrap();
        assert_eq!(
            (
                totals.records,
                totals.first_seq.map(|it| it.0),
                totals.last_seq.map(|it| it.0)
            ),
            (
                3,
                knows_first.then_some(first),
                knows_last.then_some(first + 2)
            ),
            "{order:?}, record {unanswered}"
        );
    }
}

#[test]
fn publish_reports_the_first_number_of_a_session_that_has_expired() {
    let cluster = ServerWithBrokers::start(1, &["sessions.anonymous_ttl=2s"]);
    let proxy = FaultyProxy::start(&cluster.addresses[0], ProxyFaultRates::default(), 0);
    let direct = cluster.site.log();
    let mut publish = client(&proxy.address, &["publish", "--json"]);
    let mut input = publish.stdin();
    let mut commit = |records: usize| {
        input.write_all(b"line\n").unwrap();
        wait_until("it is committed", || texts(&direct).len() == records);
    };
    commit(1);
    wait_until("the session expires", || counter(&direct, "sessions") == 0);
    commit(2);
    proxy.lose_answers(|| commit(3));
    drop(input);
    let summary = json!({"records": 3, "first_seq": 1, "last_seq": 3, "deduplicated": false});
    assert_eq!(publish.wait().json(), [summary]);
}
