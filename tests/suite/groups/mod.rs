//! Groups: workers that share a stream, through the library and through `consume`.

mod commands;
mod failures;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use embarcadero::{
    Batch, ErrorCode, GroupSettings, Job, Log, NewRecord, StreamSeq, Visibility, Worker,
};

use crate::support::awaiting::{block_on, on_both_transports};
use crate::support::process::TestServer;
use crate::support::{TEST_TIMEOUT, wait_until};

/// Creates the streams "jobs", "out" and "dead", and the group "g" of the first.
fn create_group(log: &Log, settings: impl FnOnce(GroupSettings) -> GroupSettings) {
    log.create_streams(["jobs", "out", "dead"], Visibility::Public)
        .unwrap();
    log.create_group("g", settings(GroupSettings::of_streams(["jobs"])))
        .unwrap();
}

/// Publishes these numbers to "jobs". With `keys`, each has its remainder as its record key.
fn publish_jobs(log: &Log, numbers: std::ops::RangeInclusive<u64>, keys: Option<u64>) {
    let stream = log.stream("jobs").unwrap();
    let mut publisher = log.publisher().stream(&stream).open().unwrap();
    for number in numbers {
        let (text, key) = (number.to_string(), keys.map(|it| (number % it).to_string()));
        let mut record = NewRecord::new(text.as_bytes());
        if let Some(key) = &key {
            record = record.record_key(key.as_bytes());
        }
        publisher.send_record(&record).unwrap();
    }
    publisher.close().unwrap();
}

fn number_of(job: &Job) -> u64 {
    str::from_utf8(&job.record.data).unwrap().parse().unwrap()
}

#[track_caller]
fn take(worker: &mut Worker, count: usize) -> Vec<Job> {
    let mut jobs = Vec::new();
    while jobs.len() < count {
        let more = worker.next_jobs(count - jobs.len(), TEST_TIMEOUT).unwrap();
        assert!(
            !more.is_empty(),
            "only {} of {count} records have come",
            jobs.len()
        );
        jobs.extend(more);
    }
    jobs
}

#[track_caller]
fn take_numbers(worker: &mut Worker, count: usize) -> Vec<u64> {
    take(worker, count).iter().map(number_of).collect()
}

#[track_caller]
fn assert_nothing_is_free(worker: &mut Worker) {
    let jobs = worker.next_jobs(100, Duration::from_millis(50)).unwrap();
    assert!(jobs.is_empty(), "{jobs:?}");
}

fn numbers_in(log: &Log, stream: &str) -> Vec<u64> {
    let reader = log
        .reader()
        .stream(&log.stream(stream).unwrap())
        .open()
        .unwrap();
    let parse = |data: Vec<u8>| String::from_utf8(data).unwrap().parse().unwrap();
    reader.map(|record| parse(record.unwrap().data)).collect()
}

/// Acknowledges the jobs, and copies them to "out", in one atomic batch.
fn copy_batch(log: &Log, jobs: &[Job]) -> Batch {
    let mut output = Batch::new();
    output.set_stream(&log.stream("out").unwrap());
    let mut parts = Vec::new();
    for job in jobs {
        output.push(&job.record.data);
        parts.push(job.acknowledgement());
    }
    parts.push(output);
    Batch::atomic(&parts).unwrap()
}

#[test]
fn workers_share_the_records_and_one_that_is_busy_holds_nobody_up() {
    on_both_transports(|_, log| {
        create_group(&log, |it| it);
        publish_jobs(&log, 1..=1000, None);
        let mut busy = log.worker("g").unwrap();
        let held = busy.next_job().unwrap();
        assert_eq!(
            (number_of(&held), held.attempt, &*held.record.stream),
            (1, 1, "jobs")
        );
        assert_eq!(held.record.stream_seq, StreamSeq(1));

        let mut seen = HashSet::new();
        let mut workers = [(); 3].map(|()| block_on(log.worker_async("g")).unwrap());
        for turn in 0..333 {
            let worker = &mut workers[turn % 3];
            for _ in 0..3 {
                let job = block_on(worker.next_job_async()).unwrap();
                assert!(seen.insert(number_of(&job)));
                worker.acknowledge(&job).unwrap();
            }
        }
        for worker in workers {
            block_on(worker.close_async()).unwrap();
        }
        assert_eq!(seen, (2..=1000).collect());
        let group = log.group("g").unwrap();
        assert_eq!((group.lag, group.leases, group.workers), (1, 1, 1));
        assert!(group.oldest_lease.is_some());

        drop(busy);
        let again = log.worker("g").unwrap().next_job().unwrap();
        assert_eq!((number_of(&again), again.attempt), (1, 2));
    });
}

#[test]
fn record_waits_for_the_one_before_it_with_its_key_and_for_no_other() {
    on_both_transports(|_, log| {
        create_group(&log, |it| it);
        publish_jobs(&log, 1..=6, Some(2));
        let mut worker = log.worker("g").unwrap();
        let jobs = take(&mut worker, 2);
        assert_nothing_is_free(&mut worker);
        worker.acknowledge(&jobs[1]).unwrap();
        assert_eq!(take_numbers(&mut worker, 1), [4]);

        let since = Instant::now();
        worker
            .reject(&jobs[0], Some(Duration::from_millis(300)), "")
            .unwrap();
        let again = worker.next_job().unwrap();
        assert_eq!((number_of(&again), again.attempt), (1, 2));
        assert!(since.elapsed() >= Duration::from_millis(300));
        worker.acknowledge(&again).unwrap();
        assert_eq!(take_numbers(&mut worker, 1), [3]);
    });
}

#[test]
fn expired_lease_fails_its_atomic_batch_and_the_next_lease_appends_once() {
    on_both_transports(|_, log| {
        create_group(&log, |it| it.ack_wait(Duration::from_secs(1)));
        publish_jobs(&log, 1..=1, None);
        let mut slow = log.worker("g").unwrap();
        let expired = take(&mut slow, 1);
        let mut other = log.worker("g").unwrap();
        let mut publisher = log.publisher().stop_on_refusal(false).open().unwrap();
        // On a busy machine the second lease can expire too.
        let current = loop {
            let jobs = take(&mut other, 1);
            let refused = publisher.append(&copy_batch(&log, &expired)).unwrap_err();
            assert_eq!(refused.code(), ErrorCode::LeaseLost);
            slow.acknowledge(&expired[0]).unwrap();
            assert_eq!(slow.flush().unwrap_err().code(), ErrorCode::LeaseLost);
            if publisher.append(&copy_batch(&log, &jobs)).is_ok() {
                break jobs;
            }
        };
        let repeated = publisher.append(&copy_batch(&log, &current)).unwrap_err();
        assert_eq!(repeated.code(), ErrorCode::LeaseLost);
        assert_eq!(numbers_in(&log, "out"), [1]);
        wait_until("the group has no lag", || log.group("g").unwrap().lag == 0);
    });
}

#[test]
fn refused_atomic_batch_leaves_its_lease_and_an_extended_lease_outlasts_the_ack_wait() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |it| it.ack_wait(Duration::from_secs(3)));
    publish_jobs(&log, 1..=1, None);
    let mut worker = log.worker("g").unwrap();
    let jobs = take(&mut worker, 1);
    let mut unexpected = Batch::new();
    unexpected.set_stream(&log.stream("default").unwrap());
    unexpected.set_expect(99);
    unexpected.push(b"never");
    let batch = Batch::atomic(&[jobs[0].acknowledgement(), unexpected]).unwrap();
    let mut publisher = log.publisher().stop_on_refusal(false).open().unwrap();
    assert_ne!(
        publisher.append(&batch).unwrap_err().code(),
        ErrorCode::LeaseLost
    );
    wait_until("the lease is older than the ack-wait", || {
        worker.extend(&jobs[0]).unwrap();
        worker.flush().unwrap();
        log.group("g").unwrap().oldest_lease > Some(Duration::from_millis(3500))
    });
    publisher.append(&copy_batch(&log, &jobs)).unwrap();
    server.run(&["verify"]).ok();
}

#[test]
fn dead_letter_says_where_it_came_from_and_frees_its_key_and_attempts_outlast_a_restart() {
    let mut server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |it| it.max_attempts(3).dead_letter("dead"));
    publish_jobs(&log, 1..=2, Some(1));
    let mut worker = log.worker("g").unwrap();
    for attempt in 1..=3 {
        let job = worker.next_job().unwrap();
        assert_eq!((number_of(&job), job.attempt), (1, attempt));
        worker
            .reject(&job, Some(Duration::ZERO), "no such \"user\"")
            .unwrap();
        if attempt == 1 {
            wait_until("the failure is stored", || {
                log.group("g").unwrap().failing == 1
            });
            server.stop();
            server.serve(&[]);
        }
    }
    assert_eq!(take_numbers(&mut worker, 1), [2]);
    let letters = server.run(&["read", "--stream", "dead", "--json"]).json();
    assert_eq!(letters.len(), 1);
    let letter = log
        .reader()
        .stream(&log.stream("dead").unwrap())
        .open()
        .unwrap()
        .next();
    let letter = letter.unwrap().unwrap();
    assert_eq!(
        (&letter.data[..], letter.record_key()),
        (&b"1"[..], Some(&b"0"[..]))
    );
    let header = |name: &str| {
        let found = letter
            .headers()
            .find(|it| it.name == format!("embarcadero.{name}"));
        str::from_utf8(found.unwrap().value.unwrap())
            .unwrap()
            .to_owned()
    };
    assert_eq!(
        ["group", "stream", "stream_seq", "attempts", "reason"].map(header),
        ["g", "jobs", "1", "3", "rejected: no such \"user\""]
    );
    server.run(&["verify"]).ok();
}

#[test]
fn record_without_a_dead_letter_stream_is_retried_with_backoff_and_never_dropped() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |it| it.max_attempts(1));
    publish_jobs(&log, 1..=1, None);
    let mut worker = log.worker("g").unwrap();
    let since = Instant::now();
    for attempt in 1..=4 {
        let job = worker.next_job().unwrap();
        assert_eq!(job.attempt, attempt);
        worker.reject(&job, Some(Duration::ZERO), "").unwrap();
    }
    assert!(since.elapsed() >= Duration::from_millis(100 + 200 + 400));
    assert_eq!(log.group("g").unwrap().lag, 1);
}

#[test]
fn removed_records_reach_no_worker_and_a_deleted_group_ends_its_workers() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |it| it);
    publish_jobs(&log, 1..=6, None);
    let mut worker = log.worker("g").unwrap();
    let first = worker.next_job().unwrap();
    log.erase_records("jobs", [1, 2, 4]).unwrap();
    worker.reject(&first, Some(Duration::ZERO), "").unwrap();
    assert_eq!(take_numbers(&mut worker, 3), [3, 5, 6]);
    assert_nothing_is_free(&mut worker);
    wait_until("only the leased records count", || {
        log.group("g").unwrap().lag == 3
    });

    log.delete_group("g").unwrap();
    assert_eq!(
        worker.next_job().unwrap_err().code(),
        ErrorCode::UnknownGroup
    );
    assert_eq!(log.worker("g").unwrap_err().code(), ErrorCode::UnknownGroup);
}

#[test]
fn group_of_a_prefix_has_later_streams_and_a_group_starts_where_it_is_told() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    log.create_group("prefix", GroupSettings::of_prefix("jo"))
        .unwrap();
    let mut worker = log.worker("prefix").unwrap();
    create_group(&log, |it| it);
    publish_jobs(&log, 1..=5, None);
    server.publish(b"99\n");
    assert_eq!(take_numbers(&mut worker, 5), [1, 2, 3, 4, 5]);
    assert_nothing_is_free(&mut worker);

    let later = GroupSettings::of_streams(["jobs"]);
    log.create_group("from", later.clone().from(4)).unwrap();
    let moved = log.create_group("from", later.clone().from(5));
    assert_eq!(moved.unwrap_err().code(), ErrorCode::Invalid);
    log.create_group("since", later.since(std::time::SystemTime::now()))
        .unwrap();
    publish_jobs(&log, 6..=6, None);
    let lags: Vec<_> = log
        .groups()
        .unwrap()
        .into_iter()
        .map(|it| (it.name, it.lag))
        .collect();
    let expected = [("from", 3), ("g", 6), ("prefix", 6), ("since", 1)];
    assert_eq!(lags, expected.map(|(name, lag)| (name.to_owned(), lag)));
    assert_eq!(take_numbers(&mut log.worker("from").unwrap(), 3), [4, 5, 6]);
    assert_eq!(take_numbers(&mut log.worker("since").unwrap(), 1), [6]);
}

#[test]
fn one_record_that_is_never_acknowledged_does_not_make_memory_grow() {
    const ROUND: u64 = 100_000;
    let mut server = TestServer::serving(&["region.size=16MiB"]);
    let log = server.log();
    create_group(&log, |it| it.ack_wait(Duration::from_secs(3600)));
    publish_jobs(&log, 0..=0, None);
    let mut worker = log.worker("g").unwrap();
    worker.next_job().unwrap();
    let mut kibibytes = Vec::new();
    for round in 0..6 {
        publish_jobs(&log, round * ROUND + 1..=(round + 1) * ROUND, None);
        for _ in 0..ROUND / 1000 {
            for job in take(&mut worker, 1000) {
                worker.acknowledge(&job).unwrap();
            }
        }
        worker.flush().unwrap();
        kibibytes.push(server.server().status_field("RssAnon"));
    }
    // Keeping 16 bytes of each later record would add more than this in every round. A single
    // round can add megabytes, when the server first fills one of its buffers.
    let growth = kibibytes.windows(2).map(|it| it[1].saturating_sub(it[0]));
    assert!(growth.min().unwrap() < 800, "{kibibytes:?}");

    server.stop();
    server.serve(&["region.size=16MiB"]);
    assert_eq!(take_numbers(&mut worker, 1), [0]);
    assert_nothing_is_free(&mut worker);
    assert_eq!(log.group("g").unwrap().lag, 1);
}

#[test]
fn backlog_of_a_stuck_key_holds_up_no_other_key_and_comes_in_order_afterwards() {
    const RECORDS: u64 = 300;
    let mut server = TestServer::serving(&["region.size=64MiB"]);
    let log = server.log();
    create_group(&log, |it| it.ack_wait(Duration::from_secs(3600)));
    // Each of the two keys has more than fits in the queue.
    let mut publisher = log
        .publisher()
        .stream(&log.stream("jobs").unwrap())
        .open()
        .unwrap();
    let value = vec![0; 250_000];
    for number in 1..=RECORDS {
        let key = [(number % 2) as u8];
        publisher
            .send_record(&NewRecord::new(&value).record_key(&key))
            .unwrap();
    }
    publisher.close().unwrap();

    let mut worker = log.worker("g").unwrap();
    let stuck = worker.next_job().unwrap();
    let finish = |worker: &mut Worker, number: u64| {
        let job = take(worker, 1).remove(0);
        assert_eq!(job.record.stream_seq.0, number);
        worker.acknowledge(&job).unwrap();
    };
    for number in (2..=RECORDS).step_by(2) {
        finish(&mut worker, number);
    }
    worker.acknowledge(&stuck).unwrap();
    for number in (3..=201).step_by(2) {
        finish(&mut worker, number);
    }
    worker.flush().unwrap();
    assert_eq!(log.group("g").unwrap().lag, 49);
    server.stop();
    server.serve(&["region.size=64MiB"]);
    for number in (203..=RECORDS).step_by(2) {
        finish(&mut worker, number);
    }
    worker.flush().unwrap();
    assert_eq!(log.group("g").unwrap().lag, 0);
}

#[test]
fn dead_letter_omits_an_original_that_is_too_large_or_private_and_its_stream_cannot_be_deleted() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    let large = log.create_stream("jobs/large", Visibility::Public).unwrap();
    let dead = log.create_stream("dead", Visibility::Public).unwrap();
    let settings = GroupSettings::of_prefix("jobs/")
        .max_attempts(1)
        .dead_letter("dead");
    log.create_group("g", settings).unwrap();
    let secret = log
        .create_stream("jobs/secret", Visibility::Private)
        .unwrap();
    log.grant("jobs/secret", &embarcadero_io::process_actor())
        .unwrap();
    let mut worker = log.worker("g").unwrap();
    for (stream, len) in [(&large, log.max_record().unwrap()), (&secret, 10)] {
        let mut publisher = log.publisher().stream(stream).open().unwrap();
        publisher
            .send(&vec![7; len])
            .and(publisher.close())
            .unwrap();
        let job = worker.next_job().unwrap();
        worker.reject(&job, None, "").unwrap();
        wait_until("the letter is appended", || {
            log.group("g").unwrap().lag == 0
        });
    }
    let letters = log
        .reader()
        .stream(&dead)
        .open()
        .unwrap()
        .map(Result::unwrap);
    let omissions: Vec<_> = letters
        .map(|letter| {
            assert!(letter.data.is_empty());
            letter.headers().last().unwrap().value.unwrap().to_vec()
        })
        .collect();
    assert_eq!(omissions, [&b"too large"[..], b"private"]);
    assert_eq!(
        log.delete_stream("dead").unwrap_err().code(),
        ErrorCode::Invalid
    );
}

#[test]
fn lease_from_before_a_group_was_idle_is_not_valid_again() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |it| it);
    publish_jobs(&log, 1..=1, None);
    let mut first = log.worker("g").unwrap();
    let stale = take(&mut first, 1);
    first.close().unwrap();
    wait_until("the failure is stored", || {
        log.group("g").unwrap().failing == 1
    });
    let mut second = log.worker("g").unwrap();
    let current = take(&mut second, 1);
    let mut publisher = log.publisher().stop_on_refusal(false).open().unwrap();
    let refusal = publisher.append(&copy_batch(&log, &stale)).unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::LeaseLost);
    publisher.append(&copy_batch(&log, &current)).unwrap();
}

#[test]
fn lag_goes_on_growing_after_the_last_worker_has_left_a_delayed_record() {
    let server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |settings| settings);
    publish_jobs(&log, 1..=1, None);
    let mut worker = log.worker("g").unwrap();
    let job = worker.next_job().unwrap();
    worker
        .reject(&job, Some(Duration::from_secs(3600)), "later")
        .unwrap();
    worker.close().unwrap();
    publish_jobs(&log, 2..=50, None);
    wait_until("the lag has them all", || log.group("g").unwrap().lag == 50);
}

#[test]
fn worker_closes_without_an_error_after_a_restart_has_ended_its_lease() {
    let mut server = TestServer::serving(&[]);
    let log = server.log();
    create_group(&log, |settings| settings);
    publish_jobs(&log, 1..=1, None);
    let mut worker = log.worker("g").unwrap();
    let job = worker.next_job().unwrap();
    server.stop();
    server.serve(&[]);
    worker.acknowledge(&job).unwrap();
    worker.close().unwrap();
    assert_eq!(log.group("g").unwrap().lag, 1);
}
