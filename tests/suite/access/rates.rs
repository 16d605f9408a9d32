//! A rate limit slows its token down, and drops nothing.

use std::time::{Duration, Instant};

use embarcadero::{GroupSettings, Log, Order, TokenKind, TokenLimits};

use super::{connect, texts};
use crate::support::network::ServerWithBrokers;
use crate::support::{counter, wait_until};

const RATE: u64 = 200_000;
const LARGE_RECORDS: &str = "region.size=64MiB";

fn limited_log(served: &ServerWithBrokers) -> Log {
    let limits = TokenLimits::default().rate(RATE);
    let token = served
        .site
        .log()
        .create_token_with("slow", TokenKind::default(), limits);
    connect(&served.broker_list(), &token.unwrap()).unwrap()
}

fn records(name: &str, count: usize, size: usize) -> Vec<String> {
    (0..count)
        .map(|number| format!("{name} {number} {}", "x".repeat(size)))
        .collect()
}

fn publish(log: &Log, order: Order, records: &[String]) {
    let mut publisher = log.publisher().order(order).batch_size(0).open().unwrap();
    for record in records {
        publisher.send(record.as_bytes()).unwrap();
    }
    publisher.close().unwrap();
}

/// A limit only ever makes things slower, so a busy machine cannot make this fail.
#[track_caller]
fn assert_takes_at_least(seconds: f64, work: impl FnOnce()) {
    let began = Instant::now();
    work();
    assert!(
        began.elapsed() >= Duration::from_secs_f64(seconds),
        "{:?}",
        began.elapsed()
    );
}

#[test]
fn publishers_of_one_token_share_its_rate_and_its_readers_have_as_much() {
    let served = ServerWithBrokers::start(1, &[]);
    let log = limited_log(&served);
    let inputs = [
        records("a", 200, 1000),
        records("b", 200, 1000),
        records("c", 1, 150_000),
    ];
    assert_takes_at_least(1.5, || {
        std::thread::scope(|scope| {
            for input in &inputs {
                scope.spawn(|| publish(&log, Order::Strict, input));
            }
        });
    });
    assert_takes_at_least(1.0, || {
        let mut stored = texts(log.reader());
        stored.sort_by_key(|text| text.as_bytes()[0]);
        assert!(stored == inputs.concat());
    });
}

#[test]
fn session_that_is_slowed_unevenly_at_two_brokers_loses_nothing() {
    let served = ServerWithBrokers::start(2, &["order5.deadline=1s", LARGE_RECORDS]);
    let log = limited_log(&served);
    // Each large batch keeps its broker waiting for longer than the deadline, while the other goes
    // on.
    let mut input = Vec::new();
    // A publisher may send all before its second connection is open, so this can take several.
    wait_until("a session has used both brokers", || {
        let mut session = Vec::new();
        for round in ["a", "b"] {
            session.extend(records(round, 1, 400_000));
            session.extend(records(round, 20, 100));
        }
        publish(&log, Order::Strict, &session);
        input.extend(session);
        counter(&served.site.log(), "out_of_order") > 0
    });
    assert!(texts(served.site.log().reader()) == input);
}

#[test]
fn slowed_session_loses_nothing_when_one_of_its_brokers_is_killed() {
    let mut served = ServerWithBrokers::start(2, &["order5.deadline=2s"]);
    let log = limited_log(&served);
    // What waits in the other broker's socket takes longer than the deadline.
    let input = records("a", 160, 10_000);
    std::thread::scope(|scope| {
        scope.spawn(|| publish(&log, Order::Strict, &input));
        wait_until("the publisher has begun", || {
            counter(&served.site.log(), "records") > 10
        });
        served.kill(0);
    });
    assert!(texts(served.site.log().reader()) == input);
}

#[test]
fn short_reads_on_new_connections_and_workers_are_slowed_too() {
    let served = ServerWithBrokers::start(1, &[]);
    let local = served.site.log();
    publish(&local, Order::Strict, &records("a", 4, 100_000));
    local
        .create_group("g", GroupSettings::of_streams(["default"]))
        .unwrap();
    let limits = TokenLimits::default().rate(RATE);
    let token = local
        .create_token_with("slow", TokenKind::default(), limits)
        .unwrap();
    let new_log = || connect(&served.broker_list(), &token).unwrap();
    assert_takes_at_least(1.0, || {
        for _ in 0..4 {
            assert_eq!(texts(new_log().reader().last(1)).len(), 1);
        }
    });
    let mut worker = new_log().worker("g").unwrap();
    assert_takes_at_least(1.0, || {
        for _ in 0..4 {
            worker.next_job().unwrap();
        }
    });
}

#[test]
fn publisher_that_is_slowed_for_longer_than_its_timeout_loses_nothing() {
    let served = ServerWithBrokers::start(1, &[LARGE_RECORDS]);
    let log = limited_log(&served);
    let input = records("a", 3, 500_000);
    let builder = log
        .publisher()
        .timeout(Duration::from_secs(2))
        .batch_size(0);
    let mut publisher = builder.open().unwrap();
    for record in &input {
        publisher.send(record.as_bytes()).unwrap();
    }
    publisher.close().unwrap();
    assert!(texts(served.site.log().reader()) == input);
}
