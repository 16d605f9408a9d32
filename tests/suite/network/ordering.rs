//! The ordering rules that can be tested only through a broker.

use std::io::Write;
use std::time::Duration;

use embarcadero::{BatchId, ClientSeq, ErrorCode, Order, SessionId, StreamSeq};
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame};
use embarcadero_protocol::{Refusal, SessionEndCause, StreamId, Verdict};
use nix::sys::signal::{SIGCONT, SIGSTOP};

use crate::support::network::{RawWireClient, ServerWithBrokers, on_both_backends, open};
use crate::support::{NO_JOURNAL, counter, numbers, texts, wait_until};

on_both_backends!(
    batch_that_waits_in_the_socket_of_a_broker_with_a_full_lane_is_not_lost,
    refused_batch_is_refused_again_after_its_broker_dies,
    lost_batch_is_answered_lost_after_a_reconnect_and_a_restart,
    retry_request_comes_through_any_broker,
);

fn batch_that_waits_in_the_socket_of_a_broker_with_a_full_lane_is_not_lost(backend: &str) {
    const HOLD: Duration = Duration::from_millis(200);
    let cluster = ServerWithBrokers::start(
        2,
        &[
            backend,
            NO_JOURNAL,
            "order4.hold=200ms",
            "order5.deadline=200ms",
        ],
    );
    let (log, [full, free]) = (cluster.site.log(), &cluster.addresses[..]) else {
        unreachable!()
    };
    let sessions = [Order::Gapped, Order::Strict].map(|order| {
        let (first, session) = RawWireClient::opened(full, order, "");
        (first, RawWireClient::joined(free, session, ""))
    });
    let reader = log.reader().follow().reliable().open().unwrap();
    // A lane holds between 1 and 2 MiB.
    let (mut filler, _) = RawWireClient::opened(full, Order::Strict, "");
    let frames: Vec<_> = (1..=40)
        .flat_map(|number| filler.batch(number, &[b'.'; 50_000]))
        .collect();
    let filling = std::thread::spawn(move || filler.socket.write_all(&frames).map(|()| filler));
    let fitting = log.status().unwrap().max_record as u64 * 4 / 50_030;
    wait_until("the lane is full", || counter(&log, "batches") >= fitting);

    let sessions = sessions.map(|(mut first, mut second)| {
        first
            .socket
            .write_all(&first.batch(1, &[b'1'; 60_000]))
            .unwrap();
        second.publish(2);
        [first, second]
    });
    wait_until("the second batches are held", || counter(&log, "held") == 2);
    std::thread::sleep(4 * HOLD);
    assert_eq!(counter(&log, "held"), 2);
    drop(reader);
    for mut peer in sessions.into_iter().flatten() {
        assert!(matches!(peer.verdict(), Verdict::Committed(_)));
    }
    filling.join().unwrap().unwrap();
}

fn refused_batch_is_refused_again_after_its_broker_dies(backend: &str) {
    let mut cluster = ServerWithBrokers::start(2, &[backend]);
    for order in [Order::Unordered, Order::Gapped, Order::Strict] {
        let (mut first, session) = RawWireClient::opened(&cluster.addresses[0], order, "");
        let frame = first.batch_to(StreamId(9), 1, b"astray");
        let refused = Verdict::Refused(Refusal::UnknownStream, ClientSeq(0));
        first.socket.write_all(&frame).unwrap();
        assert_eq!(first.verdict(), refused);
        cluster.kill(0);
        let mut second = RawWireClient::joined(&cluster.addresses[1], session, "");
        second.socket.write_all(&frame).unwrap();
        assert_eq!(second.verdict(), refused);
        cluster.restart_broker(0);
    }
}

fn lost_batch_is_answered_lost_after_a_reconnect_and_a_restart(backend: &str) {
    let mut cluster = ServerWithBrokers::start(1, &[backend, "order4.hold=20ms"]);
    let (mut peer, session) = RawWireClient::opened(&cluster.addresses[0], Order::Gapped, "sensor");
    peer.publish(2);
    assert_eq!(peer.verdict(), Verdict::Committed(StreamSeq(1)));
    for restarts in [false, true] {
        if restarts {
            cluster.site.stop();
            cluster.serve();
        }
        let mut peer = RawWireClient::joined(&cluster.addresses[0], session, "sensor");
        let verdicts = [1, 2].map(|number| {
            peer.publish(number);
            peer.verdict()
        });
        assert_eq!(verdicts, [Verdict::Lost, Verdict::Duplicate]);
    }
}

fn retry_request_comes_through_any_broker(backend: &str) {
    let mut cluster = ServerWithBrokers::start(2, &[backend, "order5.deadline=10m"]);
    let (mut first, session) = RawWireClient::opened(&cluster.addresses[0], Order::Strict, "");
    let mut second = RawWireClient::joined(&cluster.addresses[1], session, "");
    first.publish(3);
    wait_until("it is held", || counter(&cluster.site.log(), "held") == 1);
    cluster.kill(0);
    assert!(matches!(
        second.next(),
        Some(BrokerFrame::Retry {
            first: ClientSeq(1),
            last: ClientSeq(2),
            ..
        })
    ));
    second.publish(1);
    assert_eq!(second.verdict(), Verdict::Committed(StreamSeq(1)));
    let verdict = second.ask(ClientFrame::CannotRetry {
        client_seq: ClientSeq(2),
    });
    assert_eq!(
        verdict,
        Verdict::Refused(Refusal::Ended(SessionEndCause::Invalidated), ClientSeq(1))
    );
}

#[test]
fn last_batch_of_a_session_is_sent_again_if_it_is_dropped() {
    let cluster = ServerWithBrokers::start(2, &["retry.resend_after=20ms"]);
    let fate = |batch, copy| {
        if batch == BatchId(3) && copy < 2 {
            InjectedFault::Drop
        } else {
            InjectedFault::Deliver
        }
    };
    let mut publisher = cluster
        .log()
        .publisher()
        .batch_size(0)
        .faults(fate)
        .open()
        .unwrap();
    for number in numbers(1..=3).iter() {
        _ = publisher.send(number.as_bytes()).unwrap()
    }
    assert!(publisher.flush().unwrap().resends >= 2);
    assert_eq!(texts(&cluster.log()), numbers(1..=3));
}

#[test]
fn open_that_a_frozen_broker_delivers_late_does_not_fence_the_one_sent_in_its_place() {
    let cluster = ServerWithBrokers::start(2, &[]);
    let (_, earlier) = RawWireClient::opened(&cluster.addresses[0], Order::Strict, "gateway");
    let mut late = RawWireClient::greeted(&cluster.addresses[0], "");
    cluster.brokers[0].freeze();
    late.send(open(Order::Strict, "gateway", earlier));
    let mut publisher = cluster.log().publisher().client("gateway").open().unwrap();
    cluster.brokers[0].signal(SIGCONT);
    assert!(matches!(late.verdict(), Verdict::NameTaken(SessionId(_))));
    assert_eq!(
        publisher
            .send(b"1")
            .and_then(|_| publisher.close())
            .unwrap()
            .records,
        1
    );
}

#[test]
fn name_that_is_opened_again_fences_its_run_on_every_broker() {
    let cluster = ServerWithBrokers::start(2, &[]);
    let mut old = cluster
        .log()
        .publisher()
        .client("gateway")
        .batch_size(0)
        .open()
        .unwrap();
    for number in numbers(1..=5).iter() {
        _ = old.send(number.as_bytes()).unwrap()
    }
    old.flush().unwrap();
    let mut new = cluster.log().publisher().client("gateway").open().unwrap();
    assert_eq!(new.previous(), Some(ClientSeq(5)));
    assert_eq!(
        old.send(b"stale")
            .and_then(|_| old.flush())
            .unwrap_err()
            .code(),
        ErrorCode::Fenced
    );
    new.send(b"6").and_then(|_| new.close()).unwrap();
    assert_eq!(texts(&cluster.log()), numbers(1..=6));
}

#[test]
fn order0_is_never_sent_twice() {
    let mut cluster = ServerWithBrokers::start(2, &[]);
    let mut publisher = cluster
        .log()
        .publisher()
        .order(Order::AtMostOnce)
        .batch_size(0)
        .open()
        .unwrap();
    for (number, text) in numbers(1..=3000).iter().enumerate() {
        match number {
            1000 => cluster.brokers[0].signal(SIGSTOP),
            2000 => cluster.kill(0),
            _ => {}
        }
        publisher.send(text.as_bytes()).unwrap();
    }
    let totals = publisher.close().unwrap();
    assert_eq!((totals.records + totals.unknown, totals.resends), (3000, 0));
    let mut found = texts(&cluster.log());
    assert!(found.len() as u64 >= totals.records);
    found.sort();
    assert!(found.windows(2).all(|pair| pair[0] != pair[1]));
}

/// Over TCP the publisher keeps the buffer of each claim, and lends another buffer for the next.
#[test]
fn claimed_record_is_sent_again_intact_after_later_claims() {
    let cluster = ServerWithBrokers::start(2, &["retry.resend_after=20ms"]);
    let fate = |batch: BatchId, copy| {
        if batch.0.is_multiple_of(7) && copy == 0 {
            InjectedFault::Drop
        } else {
            InjectedFault::Deliver
        }
    };
    let mut publisher = cluster.log().publisher().faults(fate).open().unwrap();
    let record = |number: usize| vec![number as u8; number * 7919 % [100, 300, 70_000][number % 3]];
    for number in 0..200 {
        let record = record(number);
        let mut claim = publisher.claim(record.len()).unwrap();
        claim.bytes().copy_from_slice(&record);
        claim.commit();
    }
    assert!(publisher.flush().unwrap().resends >= 200 / 7);
    let read = cluster.log().reader().open().unwrap();
    assert!(read.map(|it| it.unwrap().data).eq((0..200).map(record)));
}
