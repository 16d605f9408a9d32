//! `Publisher`, against a sequencer on its own threads.

use std::sync::mpsc;
use std::time::Duration;

use embarcadero::{
    Ack, Batch, BatchId, ClientSeq, ClientState, ErrorCode, GlobalSeq, Order, Outcome, Publisher,
    SessionId, StreamSeq,
};
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};
use embarcadero_client::outbox::{Outbox, OutboxConfig, ResendAction, TransportDeliveryGuarantee};
use embarcadero_protocol::{MonotonicTime, Refusal, SessionEndCause, SessionNotice, Verdict};
use embarcadero_test_skip::skip;

use crate::support::harness::SequencerHarness;
use crate::support::{EmbeddedSequencer, NO_JOURNAL, counter, numbers, seed, texts, wait_until};

/// Sends the numbers in `range`. Every record is its own batch, so batch `n` holds the text of `n`.
fn send(publisher: &mut Publisher, range: std::ops::RangeInclusive<u64>) {
    for number in range {
        publisher.send(number.to_string().as_bytes()).unwrap();
    }
}

fn drop_if(is_dropped: bool) -> InjectedFault {
    if is_dropped {
        InjectedFault::Drop
    } else {
        InjectedFault::Deliver
    }
}

#[test]
fn dropped_batch_is_asked_for_sent_again_and_committed_in_its_place() {
    // The resend timer is too long to fire, so only a retry request can bring the batch back.
    let server = EmbeddedSequencer::start(&["retry.resend_after=1h"]);
    let builder = server.log.publisher().batch_size(0).lanes(3);
    let mut publisher = builder
        .faults(|id, copy| drop_if(id.0 == 5 && copy == 0))
        .open()
        .unwrap();
    send(&mut publisher, 1..=10);
    assert_eq!(publisher.flush().unwrap().resends, 1);
    assert_eq!(texts(&server.log), numbers(1..=10));
    assert!(counter(&server.log, "order5_retry_requests") >= 1);
    assert_eq!(counter(&server.log, "order5_retries_succeeded"), 1);
}

#[test]
fn dropped_last_batch_is_resent_though_nothing_follows_it() {
    for order in [Order::Unordered, Order::Gapped, Order::Strict] {
        let server = EmbeddedSequencer::start(&["retry.resend_after=5ms"]);
        let builder = server.log.publisher().order(order).batch_size(0);
        let mut publisher = builder
            .faults(|id, copy| drop_if(id.0 == 3 && copy < 2))
            .open()
            .unwrap();
        send(&mut publisher, 1..=3);
        assert_eq!(publisher.flush().unwrap().records, 3);
        assert_eq!(texts(&server.log), numbers(1..=3));
    }
}

#[test]
fn invalidated_publisher_learns_its_last_valid_batch_and_is_handed_the_rest() {
    let server = EmbeddedSequencer::start(&[
        "retry.first_request=1h",
        "retry.resend_after=1h",
        "order5.deadline=2s",
    ]);
    let builder = server
        .log
        .publisher()
        .client("gateway")
        .batch_size(0)
        .lanes(2);
    let mut publisher = builder.faults(|id, _| drop_if(id.0 == 4)).open().unwrap();
    send(&mut publisher, 1..=9);
    let error = publisher.flush().unwrap_err();
    assert_eq!(
        (error.code(), error.number()),
        (ErrorCode::SessionInvalidated, Some(3))
    );
    assert_eq!(texts(&server.log), numbers(1..=3));

    let mut successor = server.log.publisher().client("gateway").open().unwrap();
    assert_eq!(successor.previous(), Some(ClientSeq(3)));
    for batch in publisher.take_uncommitted() {
        successor.send_batch(&batch).unwrap();
    }
    successor.flush().unwrap();
    assert_eq!(texts(&server.log), numbers(1..=9));
}

#[test]
fn order4_publisher_hears_exactly_which_batches_were_lost_and_goes_on() {
    let server = EmbeddedSequencer::start(&["order4.hold=50ms"]);
    let (reports, outcomes) = mpsc::channel();
    let builder = server
        .log
        .publisher()
        .order(Order::Gapped)
        .batch_size(0)
        .outcomes(reports);
    let mut publisher = builder
        .faults(|id, _| drop_if([2, 3].contains(&id.0)))
        .open()
        .unwrap();
    send(&mut publisher, 1..=5);
    let error = publisher.flush().unwrap_err();
    assert_eq!((error.code(), error.number()), (ErrorCode::Lost, Some(2)));
    send(&mut publisher, 6..=6);
    publisher.close().unwrap();
    let lost = outcomes
        .iter()
        .map(|report| (report.batch.0, report.outcome == Outcome::Lost));
    assert!(lost.eq((1..=6).map(|id| (id, [2, 3].contains(&id)))));
    assert_eq!(texts(&server.log), numbers([1, 4, 5, 6]));
}

#[test]
fn records_survive_drops_delays_and_returns_in_every_topology_and_mode() {
    let seed = seed();
    let cramped = [
        "hold.per_session=16",
        "retry.first_request=1ms",
        "retry.resend_after=10ms",
    ];
    for variant in [
        "sequencer.topology=fused",
        "sequencer.shards=3",
        "region.coherence=flush",
    ] {
        if variant.ends_with("flush") && !embarcadero_shm::Coherence::Flush.is_available() {
            skip("cache-flush", "this processor cannot flush cache lines");
            continue;
        }
        let patient = [variant, "sequencer.shadow=true", "order5.deadline=1h"];
        let server = EmbeddedSequencer::start(&[&cramped[..], &patient].concat());
        let mut random = fastrand::Rng::with_seed(seed);
        let faults = move |_, _| match random.u8(..100) {
            0 => InjectedFault::Drop,
            1..10 => InjectedFault::Delay(Duration::from_micros(random.u64(..3000))),
            _ => InjectedFault::Deliver,
        };
        let builder = server
            .log
            .publisher()
            .batch_size(0)
            .lanes(4)
            .window(64, u32::MAX);
        let mut publisher = builder.faults(faults).open().unwrap();
        let reader = server.log.reader().follow().reliable().open().unwrap();
        let reading = std::thread::spawn(|| {
            reader
                .take(1500)
                .map(|it| String::from_utf8(it.unwrap().data).unwrap())
                .collect()
        });
        send(&mut publisher, 1..=1500);
        assert_eq!(publisher.close().unwrap().records, 1500);
        let read: Vec<_> = reading.join().unwrap();
        assert_eq!(read, numbers(1..=1500));
        assert!(counter(&server.log, "returned") > 0);
        assert_eq!(counter(&server.log, "shadow_differences"), 0);
    }
}

#[test]
fn threads_that_share_a_session_each_keep_their_own_order() {
    let server = EmbeddedSequencer::start(&[]);
    let mut publisher = server.log.publisher().open().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let mut publisher = publisher.clone();
            scope.spawn(move || send(&mut publisher, thread * 10_000..=thread * 10_000 + 1999));
        }
    });
    assert_eq!(publisher.flush().unwrap().records, 8000);
    let mut next = [0, 10_000, 20_000, 30_000];
    for number in texts(&server.log)
        .iter()
        .map(|text| text.parse::<usize>().unwrap())
    {
        assert_eq!(number, next[number / 10_000]);
        next[number / 10_000] += 1;
    }
    assert_eq!(next, [2000, 12_000, 22_000, 32_000]);
}

#[test]
fn record_is_published_without_a_flush() {
    let server = EmbeddedSequencer::start(&[]);
    let mut publisher = server.log.publisher().open().unwrap();
    send(&mut publisher, 1..=100);
    wait_until("all are in the log", || {
        texts(&server.log) == numbers(1..=100)
    });
}

#[test]
fn claim_sends_only_when_committed_and_keeps_its_place_among_sends() {
    let server = EmbeddedSequencer::start(&[]);
    let mut publisher = server.log.publisher().open().unwrap();
    send(&mut publisher, 1..=2);
    publisher.claim(3).unwrap().bytes().copy_from_slice(b"not");
    let mut claim = publisher.claim(1).unwrap();
    claim.bytes()[0] = b'3';
    claim.commit();
    send(&mut publisher, 4..=4);
    let totals = publisher.close().unwrap();
    assert_eq!(
        (totals.first_seq, totals.last_seq),
        (Some(StreamSeq(1)), Some(StreamSeq(4)))
    );
    assert_eq!(texts(&server.log), numbers(1..=4));
}

#[test]
fn try_send_says_when_there_is_no_room_and_loses_nothing() {
    let server = EmbeddedSequencer::start(&[]);
    let reader = server.log.reader().follow().reliable().open().unwrap();
    let mut publisher = server.log.publisher().batch_size(0).open().unwrap();
    let record = |number: u64| format!("{number:10000}").into_bytes();
    let sent = (0..)
        .take_while(|&it| publisher.try_send(&record(it)).unwrap().is_some())
        .count();
    assert!(sent > 50);
    assert!(
        reader
            .take(sent)
            .map(|it| it.unwrap().data)
            .eq((0..sent as u64).map(record))
    );
    assert_eq!(publisher.close().unwrap().records, sent as u64);
}

#[test]
fn largest_record_fits_and_one_byte_more_is_refused_without_harm() {
    let server = EmbeddedSequencer::start(&[]);
    let largest = server.log.status().unwrap().max_record as usize;
    let mut publisher = server
        .log
        .publisher()
        .client("n".repeat(64))
        .open()
        .unwrap();
    let error = publisher.send(&vec![0; largest + 1]).unwrap_err();
    assert_eq!(
        (error.code(), error.number()),
        (ErrorCode::TooLarge, Some(largest as u64))
    );
    let mut batch = Batch::new();
    for _ in 0..2 {
        batch.push(&vec![0; largest / 2 + 8]);
    }
    assert_eq!(
        publisher.send_batch(&batch).unwrap_err().code(),
        ErrorCode::TooLarge
    );
    for _ in 0..9 {
        publisher.send(&vec![7; largest]).unwrap();
    }
    assert_eq!(publisher.flush().unwrap().last_committed, BatchId(9));
    let last = server
        .log
        .reader()
        .last(1)
        .open()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert!(last.data == vec![7; largest]);
}

#[test]
fn fenced_publisher_is_told_and_commits_nothing_more() {
    let server = EmbeddedSequencer::start(&[]);
    let mut old = server.log.publisher().client("gateway").open().unwrap();
    send(&mut old, 1..=1);
    old.flush().unwrap();
    let mut new = server.log.publisher().client("gateway").open().unwrap();
    let fenced = old.send(b"stale").and_then(|_| old.flush()).unwrap_err();
    assert_eq!(fenced.code(), ErrorCode::Fenced);
    send(&mut new, 2..=2);
    new.close().unwrap();
    assert_eq!(texts(&server.log), numbers(1..=2));
    assert_eq!(
        server.log.client("gateway", None).unwrap().state,
        ClientState::Closed
    );
}

#[test]
fn publisher_whose_session_expired_just_opens_another() {
    let server = EmbeddedSequencer::start(&["sessions.ttl=1s"]);
    let mut publisher = server.log.publisher().open().unwrap();
    send(&mut publisher, 1..=2);
    publisher.flush().unwrap();
    wait_until("it expires", || counter(&server.log, "sessions") == 0);
    send(&mut publisher, 3..=4);
    assert_eq!(publisher.flush().unwrap().records, 4);
    assert_eq!(texts(&server.log), numbers(1..=4));
}

#[test]
fn publisher_waits_for_a_lane_and_names_the_cause_if_none_comes() {
    let server = EmbeddedSequencer::start(&["region.lanes=1"]);
    let first = server.log.publisher().open().unwrap();
    let error = server
        .log
        .publisher()
        .timeout(Duration::from_millis(20))
        .open()
        .unwrap_err();
    assert_eq!(error.code(), ErrorCode::NoFreeLane);
    let waiting = server.log.publisher();
    let waiting = std::thread::spawn(|| waiting.open()?.close());
    drop(first);
    waiting.join().unwrap().unwrap();
}

#[test]
fn without_a_journal_durable_is_refused_and_a_stop_hands_batches_back() {
    let mut server = EmbeddedSequencer::start(&[NO_JOURNAL]);
    assert!(server.log.publisher().ack(Ack::Durable).open().is_err());
    let mut publisher = server.log.publisher().open().unwrap();
    server.sequencer = None;
    let error = publisher
        .send(b"late")
        .and_then(|_| publisher.flush())
        .unwrap_err();
    assert_eq!(error.code(), ErrorCode::NoServer);
    assert!(
        publisher
            .take_uncommitted()
            .iter()
            .flat_map(Batch::records)
            .eq([b"late"])
    );
}

#[test]
fn flush_fails_when_a_batch_is_handed_back_though_a_later_one_is_committed() {
    let server = EmbeddedSequencer::start(&["retry.resend_after=1h"]);
    let builder = || {
        server
            .log
            .publisher()
            .client("c")
            .order(Order::Unordered)
            .batch_size(0)
    };
    let mut publisher = builder().faults(|id, _| drop_if(id.0 == 1)).open().unwrap();
    send(&mut publisher, 1..=2);
    wait_until("the second is committed", || texts(&server.log) == ["2"]);
    let _successor = builder().open().unwrap();
    assert_eq!(publisher.flush().unwrap_err().code(), ErrorCode::Fenced);
    assert!(
        publisher
            .take_uncommitted()
            .iter()
            .flat_map(Batch::records)
            .eq([b"1"])
    );
}

#[test]
fn deleted_client_that_missed_the_notice_does_not_open_its_name_again() {
    let rules = OutboxConfig {
        order: Order::Strict,
        stops_on_refusal: true,
        is_named: true,
        window: 9,
        window_bytes: 9,
        resend_after: Duration::MAX,
        max_resends: 0,
    };
    let mut outbox = Outbox::new(rules);
    outbox.on_opened(SessionId(1));
    outbox.push_sent((), 1, TransportDeliveryGuarantee::InLane, MonotonicTime(0));
    outbox.on_verdict(
        BatchId(1),
        Verdict::Refused(Refusal::UnknownSession, ClientSeq(0)),
        GlobalSeq(1),
        MonotonicTime(0),
    );
    assert_eq!(outbox.end(), Some(Refusal::Ended(SessionEndCause::Deleted)));
}

#[test]
fn cannot_retry_that_came_before_its_turn_is_repeated_at_its_turn() {
    let hour = Duration::from_secs(3600);
    let now = MonotonicTime(0);
    let mut outbox = Outbox::new(OutboxConfig {
        order: Order::Gapped,
        stops_on_refusal: false,
        is_named: false,
        window: 9,
        window_bytes: 9,
        resend_after: hour,
        max_resends: 0,
    });
    outbox.on_opened(SessionId(1));
    for (id, handover) in [
        (1, TransportDeliveryGuarantee::InLane),
        (2, TransportDeliveryGuarantee::Uncertain),
    ] {
        assert_eq!(outbox.next_id(), BatchId(id));
        outbox.push_sent((), 1, handover, now);
    }
    outbox.on_notice(SessionNotice::Retry {
        session: SessionId(1),
        first: ClientSeq(2),
        last: ClientSeq(2),
    });
    outbox.on_sent(BatchId(2), TransportDeliveryGuarantee::InLane, now);
    outbox.on_verdict(BatchId(2), Verdict::Noted, GlobalSeq(1), now);
    outbox.check_timers(now);
    assert_eq!(outbox.next_resend(), None);
    outbox.on_verdict(
        BatchId(1),
        Verdict::Committed(StreamSeq(1)),
        GlobalSeq(2),
        now,
    );
    outbox.pop_settled();
    outbox.check_timers(now);
    assert_eq!(
        outbox.next_resend(),
        Some(ResendAction::CannotRetry(BatchId(2)))
    );
}

#[test]
fn dead_publishers_batch_in_another_lane_is_ordered_though_its_first_lane_is_reused() {
    let mut harness = SequencerHarness::new(&["region.lanes=4"]);
    let mut striped = harness.log.publisher().lanes(2).build_core().unwrap().0;
    striped.advance();
    harness.settle();
    striped.advance();
    let session = striped.session().unwrap();
    assert!(striped.try_send(b"last words").unwrap().is_some());
    drop(striped);
    let mut heir = harness.log.publisher().build_core().unwrap().0;
    heir.advance();
    harness.until(10);
    heir.advance();
    assert!(heir.session().is_some());
    assert_eq!(harness.committed(session), [1]);
}

/// During a burst of sends, the sending handle fills its batch without the lock. The flusher thread
/// and a clone must each be able to take the batch back.
#[test]
fn burst_of_any_sizes_arrives_whole_and_in_order_through_pauses_and_clones() {
    let server = EmbeddedSequencer::start(&[NO_JOURNAL]);
    let seed = seed();
    let mut noise = vec![0; 40_000];
    let mut pace = fastrand::Rng::with_seed(seed);
    pace.fill(&mut noise);
    let records = || {
        let mut random = fastrand::Rng::with_seed(seed);
        let noise = &noise;
        (0..500_000).map(move |_| {
            let longest = if random.u16(..2000) == 0 { 20_000 } else { 80 };
            &noise[random.usize(..20_000)..][..random.usize(..longest)]
        })
    };
    let reader = server.log.reader().follow().reliable().open().unwrap();
    std::thread::scope(|scope| {
        // Moving the server into the scope stops it if the test panics. Otherwise the reader would
        // wait for ever.
        let server = server;
        let reading = scope.spawn(|| {
            let pairs = records().zip(reader);
            pairs
                .take_while(|(sent, read)| read.as_ref().unwrap().data == *sent)
                .count()
        });
        let mut publisher = server.log.publisher().open().unwrap();
        for record in records() {
            match pace.u32(..20_000) {
                0 => std::thread::sleep(Duration::from_micros(pace.u64(..400))),
                1 => publisher = publisher.clone(),
                2 => _ = publisher.clone().totals(),
                _ => {}
            }
            publisher.send(record).unwrap();
        }
        // Nothing flushes the last records, and the reader must still receive them.
        wait_until("every record is committed", || {
            counter(&server.log, "records") == 500_000
        });
        assert_eq!(publisher.close().unwrap().records, 500_000);
        assert_eq!(reading.join().unwrap(), 500_000);
    });
}

#[test]
fn send_in_a_burst_returns_the_batch_that_carries_its_record() {
    let server = EmbeddedSequencer::start(&[NO_JOURNAL]);
    let (reports, outcomes) = mpsc::channel();
    let mut publisher = server.log.publisher().outcomes(reports).open().unwrap();
    let mut random = fastrand::Rng::with_seed(seed());
    let mut records_by_batch: Vec<(BatchId, u32)> = Vec::new();
    for _ in 0..1_000_000 {
        // A pause makes the flusher take the batch away from the handle.
        if random.u32(..30_000) == 0 {
            std::thread::sleep(Duration::from_micros(random.u64(..400)));
        }
        let id = publisher.send(&[0; 16]).unwrap();
        match records_by_batch.last_mut() {
            Some((last, records)) if *last == id => *records += 1,
            _ => records_by_batch.push((id, 1)),
        }
    }
    publisher.close().unwrap();
    let reported = outcomes.iter().map(|it| (it.batch, it.records));
    assert!(reported.eq(records_by_batch));
}

#[test]
fn clone_sends_and_flushes_on_the_thread_that_holds_a_claim() {
    let server = EmbeddedSequencer::start(&[]);
    let settings = crate::support::settings(&[]);
    let broker = embarcadero::Broker::start(&server.log, "127.0.0.1:0", &settings).unwrap();
    let remote = embarcadero::Log::connect(broker.address().to_string()).unwrap();
    for (log, first) in [(server.log.clone(), 1u8), (remote, 4)] {
        let worker = std::thread::spawn(move || {
            let mut publisher = log.publisher().open().unwrap();
            let mut clone = publisher.clone();
            let mut claim = publisher.claim(1).unwrap();
            claim.bytes()[0] = b'0' + first + 2;

            let mut context = std::task::Context::from_waker(std::task::Waker::noop());
            let record = [b'0' + first];
            {
                let mut sending = std::pin::pin!(clone.send_async(&record));
                wait_until("the send ends", || {
                    sending.as_mut().poll(&mut context).is_ready()
                });
            }
            let earlier = clone.send(&[b'0' + first + 1]).unwrap();
            assert_eq!(clone.flush().unwrap().records, 2);

            assert!(claim.commit() > earlier);
            assert_eq!(publisher.flush().unwrap().records, 3);
        });
        wait_until("the thread has not deadlocked", || worker.is_finished());
        worker.join().unwrap();
    }
    assert_eq!(texts(&server.log), numbers(1..=6));
}

#[test]
fn claim_that_outlives_its_session_is_handed_back() {
    let server = EmbeddedSequencer::start(&[]);
    let open = || server.log.publisher().client("gateway").open().unwrap();
    let mut publisher = open();
    let mut clone = publisher.clone();
    let mut claim = publisher.claim(4).unwrap();
    claim.bytes().copy_from_slice(b"late");

    let _successor = open();
    let fenced = clone
        .send(b"early")
        .and_then(|_| clone.flush())
        .unwrap_err();
    assert_eq!(fenced.code(), ErrorCode::Fenced);
    clone.take_uncommitted();

    claim.commit();
    assert_eq!(publisher.flush().unwrap_err().code(), ErrorCode::Fenced);
    let handed_back = publisher.take_uncommitted();
    assert!(handed_back.iter().flat_map(Batch::records).eq([b"late"]));
    assert!(texts(&server.log).is_empty());
}
