//! The ordering rules, case by case. `e2:{4}` means that batch 4 arrives in epoch 2.

use embarcadero::Order::{self, AtMostOnce, Gapped, Strict, Unordered};
use embarcadero::{ClientSeq, SessionId, StreamSeq};
use embarcadero_protocol::{BatchHeader, Counter, OutgoingLaneHeader, StreamId};

use crate::support::harness::on_both_topologies;

fn case(order: Order, arrivals: &str, story: &str) {
    on_both_topologies(&[], |harness| {
        let session = harness.open(order);
        harness.play(session, arrivals);
        assert_eq!(harness.final_history(session), story);
    });
}

#[test]
fn order4_declares_the_gap_on_timeout_and_releases_what_it_held_in_order() {
    case(Gapped, "e0:{3} e1:{2}", "e3: gap 1, 2, 3");
}

#[test]
fn order4_batch_released_by_a_timeout_is_not_released_again() {
    case(
        Gapped,
        "e0:{2} e2:{3} e4:{3}",
        "e3: gap 1, 2, 3; e4: 3 duplicate",
    );
}

#[test]
fn order4_timer_of_a_filled_gap_does_not_hit_the_next() {
    case(Gapped, "e0:{2} e1:{1} e2:{4} e4:{3}", "e1: 1, 2; e4: 3, 4");
}

#[test]
fn order4_declares_each_hole_below_an_overdue_batch() {
    case(Gapped, "e0:{2,4}", "e3: gap 1, 2, gap 3, 4");
}

#[test]
fn order4_gives_a_later_batch_its_own_full_hold() {
    case(Gapped, "e0:{2} e2:{5}", "e3: gap 1, 2; e5: gap 3-4, 5");
}

#[test]
fn late_batch_after_declared_gap_is_answered_lost_on_any_lane() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Gapped);
        harness.play(session, "e0:{2} e5:{1}");
        harness.until(6);
        harness.lanes[1].try_send(session, 1);
        assert_eq!(
            harness.final_history(session),
            "e3: gap 1, 2; e5: 1 lost; e6: 1 lost"
        );
    });
}

#[test]
fn skip_declares_the_current_gap_at_once() {
    on_both_topologies(&[], |harness| {
        let session = harness.open_as(Some("feed"), Gapped, 100);
        harness.play(session, "e0:{2}");
        harness.settle();
        let before = harness.call(|log| log.skip_gap("feed", None)).unwrap();
        assert_eq!(
            (before.held, before.gap),
            (1, Some((ClientSeq(1), ClientSeq(1))))
        );
        assert_eq!(harness.history(session), "e0: gap 1, 2");
        let error = harness.call(|log| log.skip_gap("feed", None)).unwrap_err();
        assert!(error.to_string().contains("no gap"), "{error}");
    });
}

#[test]
fn skip_never_makes_a_gap_in_order5() {
    on_both_topologies(&[], |harness| {
        let session = harness.open_as(Some("feed"), Strict, 100);
        harness.play(session, "e0:{2}");
        harness.settle();
        assert!(harness.call(|log| log.skip_gap("feed", None)).is_err());
        assert_eq!(harness.history(session), "");
    });
}

#[test]
fn order5_session_lives_on_when_the_first_copy_fills_its_gap() {
    case(Strict, "e0:{2} e1:{1} e200:{3}", "e1: 1, 2; e200: 3");
}

#[test]
fn order5_second_gap_has_a_deadline_and_retry_requests_of_its_own() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{2,4} e1:{1}");
        assert_eq!(
            harness.final_history(session),
            "e1: 1, 2; e31: invalidated after 2, 4 refused as invalidated after 2"
        );
        let requests = harness.retry_requests(session);
        assert!(
            requests.contains("e2: 3; e4: 3; e8: 3") && requests.ends_with("e28: 3"),
            "{requests}"
        );
    });
}

#[test]
fn order5_new_gap_does_not_inherit_an_old_deadline() {
    case(
        Strict,
        "e0:{2} e1:{1} e29:{4} e40:{3}",
        "e1: 1, 2; e40: 3, 4",
    );
}

#[test]
fn order5_deadline_starts_again_with_each_advance() {
    case(
        Strict,
        "e0:{4} e29:{1} e58:{2} e87:{3}",
        "e29: 1; e58: 2; e87: 3, 4",
    );
}

#[test]
fn order5_retry_that_arrives_leaves_no_gap() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{1,4,6}");
        harness.until(1);
        assert_eq!(harness.retry_requests(session), "e1: 2-3, 5");
        for number in [5, 2, 3, 3] {
            harness.lanes[1].try_send_to(StreamId::DEFAULT, BatchHeader::RESENT, session, number);
        }
        assert_eq!(
            harness.final_history(session),
            "e0: 1; e1: 2, 3, 4, 5, 6, 3 duplicate"
        );
        assert_eq!(harness.count(Counter::Order5RetriesSucceeded), 3);
    });
}

#[test]
fn order5_retry_that_never_arrives_invalidates_and_drops_all_that_was_held() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{1,3,4} e31:{2,1}");
        assert_eq!(
            harness.final_history(session),
            "e0: 1; e30: invalidated after 1, 3 refused as invalidated after 1, \
             4 refused as invalidated after 1; e31: 2 refused as invalidated after 1, 1 duplicate"
        );
        assert_eq!(
            (
                harness.count(Counter::Held),
                harness.count(Counter::DroppedOnInvalidation)
            ),
            (0, 2)
        );
    });
}

#[test]
fn cannot_retry_for_a_batch_that_came_is_ignored() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{2} e1:{1}");
        harness.cannot_retry(session, 1);
        harness.play(session, "e2:{3}");
        assert_eq!(
            harness.final_history(session),
            "e1: 1, 2, 1 duplicate; e2: 3"
        );
    });
}

#[test]
fn cannot_retry_for_a_missing_batch_invalidates_at_once() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{2}");
        harness.cannot_retry(session, 1);
        assert_eq!(
            harness.history(session),
            "e0: invalidated after 0, 2 refused as invalidated after 0, \
             1 refused as invalidated after 0"
        );
    });
}

#[test]
fn order5_session_is_whole_or_an_unbroken_prefix() {
    for (resent, committed) in [(true, 1000), (false, 499)] {
        on_both_topologies(&["region.size=64MiB"], |harness| {
            let session = harness.open(Strict);
            harness.send(session, (1..=1000).filter(|&number| number != 500));
            harness.until(if resent { 29 } else { 31 });
            harness.send(session, [500]);
            harness.until(100);
            assert_eq!(harness.committed(session), Vec::from_iter(1..=committed));
            assert_eq!(harness.count(Counter::Invalidated), u64::from(!resent));
        });
    }
}

#[test]
fn paused_sequencer_reads_every_lane_before_it_expires_anyone() {
    for order in [Gapped, Strict] {
        on_both_topologies(&[], |harness| {
            let session = harness.open(order);
            harness.play(session, "e0:{2}");
            harness.until(1);
            harness.lanes[1].try_send(session, 1);
            harness.pause(100);
            assert_eq!(harness.final_history(session), "e101: 1, 2");
        });
    }
}

#[test]
fn overflowing_hold_buffer_returns_the_batch_and_admits_the_expected_one() {
    for order in [Gapped, Strict] {
        on_both_topologies(&["hold.per_session=2"], |harness| {
            let session = harness.open(order);
            harness.play(session, "e0:{3,4,5} e1:{1,2} e9:{5}");
            assert_eq!(
                harness.final_history(session),
                "e0: 5 returned; e1: 1, 2, 3, 4; e9: 5"
            );
        });
    }
}

#[test]
fn returned_batch_that_comes_again_is_not_counted_as_a_retry() {
    on_both_topologies(&["hold.per_session=1"], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{2,3}");
        harness.settle();
        for number in [1, 3] {
            harness.lanes[0].try_send_to(StreamId::DEFAULT, BatchHeader::RESENT, session, number);
        }
        assert_eq!(harness.committed(session), [1, 2, 3]);
        assert_eq!(harness.count(Counter::Order5RetriesSucceeded), 1);
    });
}

#[test]
fn order4_overflow_advances_nothing_and_what_is_held_expires_as_usual() {
    on_both_topologies(&["hold.per_shard=2"], |harness| {
        let session = harness.open(Gapped);
        harness.play(session, "e0:{2,3,4} e50:{4}");
        assert_eq!(
            harness.final_history(session),
            "e0: 4 returned; e3: gap 1, 2, 3; e50: 4"
        );
    });
}

#[test]
fn nothing_is_held_above_a_returned_batch_so_no_deadline_can_lose_it() {
    on_both_topologies(&["hold.per_session=1"], |harness| {
        let session = harness.open(Gapped);
        harness.play(session, "e0:{2,3} e1:{1,4} e50:{3,4}");
        assert_eq!(
            harness.final_history(session),
            "e0: 3 returned; e1: 1, 2, 4 returned; e50: 3, 4"
        );
    });
}

#[test]
fn deadlines_stand_still_while_a_reliable_reader_keeps_a_lane_full() {
    for order in [Gapped, Strict] {
        on_both_topologies(&[], |harness| {
            let session = harness.open(order);
            let filler = harness.open(Strict);
            let reader = harness.log.reader().follow().reliable().start().unwrap();
            let mut next = 1;
            while harness.lanes[1].try_send(filler, next).is_some() {
                harness.settle();
                next += 1;
            }
            harness.play(session, "e0:{2}");
            harness.until(100);
            assert_eq!(harness.lanes[1].try_send(session, 1), None);
            drop(reader);
            harness.settle();
            harness.lanes[1].try_send(session, 1).unwrap();
            assert_eq!(harness.final_history(session), "e100: 1, 2");
        });
    }
}

#[test]
fn number_outside_the_window_is_refused_and_changes_nothing() {
    for order in [Unordered, Gapped, Strict] {
        case(
            order,
            "e0:{1,18446744073709551615,0,10002} e1:{2}",
            "e0: 1, 18446744073709551615 sequencegap after 1, 0 sequencegap after 1, \
             10002 sequencegap after 1; e1: 2",
        );
    }
}

#[test]
fn window_of_one_admits_only_the_next_batch() {
    on_both_topologies(&[], |harness| {
        let session = harness.open_as(None, Strict, 1);
        harness.play(session, "e0:{1,3}");
        assert_eq!(
            harness.final_history(session),
            "e0: 1, 3 sequencegap after 1"
        );
    });
}

#[test]
fn order2_commits_in_order_of_arrival_and_acknowledges_a_duplicate_again() {
    case(Unordered, "e0:{2,1,2}", "e0: 2, 1, 2 duplicate");
    case(Unordered, "e0:{3,3}", "e0: 3, 3 duplicate");
}

#[test]
fn order0_never_waits() {
    case(AtMostOnce, "e0:{7,2,90000}", "e0: 7, 2, 90000");
    case(AtMostOnce, "e0:{2,1}", "e0: 2, 1");
}

#[test]
fn refused_batch_is_refused_again_through_another_broker() {
    for order in [Unordered, Gapped, Strict] {
        on_both_topologies(&[], |harness| {
            let session = harness.open(order);
            harness.send(session, 1..=6);
            harness.lanes[0].try_send_to(StreamId(9), 0, session, 7);
            harness.play(session, "e1:{8}");
            harness.until(2);
            harness.lanes[1].try_send_to(StreamId(9), 0, session, 7);
            assert_eq!(
                harness.final_history(session),
                "e0: 1, 2, 3, 4, 5, 6, 7 unknownstream; e1: 8; e2: 7 unknownstream"
            );
            let last = harness
                .log
                .reader()
                .open()
                .unwrap()
                .last()
                .unwrap()
                .unwrap();
            assert_eq!(last.stream_seq, StreamSeq(7), "a refusal takes no number");
        });
    }
}

#[test]
fn refusal_stops_a_session_that_asked_for_that() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.play(session, "e0:{1,3}");
        harness.lanes[0].try_send_to(StreamId(9), BatchHeader::STOP_ON_REFUSAL, session, 2);
        assert_eq!(
            harness.final_history(session),
            "e0: 1, 2 unknownstream, 3 afterrefusal"
        );
    });
}

#[test]
fn batch_for_an_unknown_or_closed_session_is_refused() {
    on_both_topologies(&[], |harness| {
        let closed = harness.open(Strict);
        let unknown = SessionId(0x0123_4567_89AB_CDEF);
        harness.send(closed, [1]);
        harness.lanes[0].write(&[], |_| OutgoingLaneHeader::Close { session: closed });
        // One of the new sessions reuses the closed session's slot.
        for _ in 0..64 {
            assert_ne!(harness.open(Strict), closed);
        }
        harness.send(closed, [1]);
        harness.send(unknown, [1]);
        assert_eq!(
            harness.history(closed),
            "e0: 1, closed after 1, 0 noted, 1 unknownsession"
        );
        assert_eq!(harness.history(unknown), "e0: 1 unknownsession");
    });
}

#[test]
fn opening_a_name_again_fences_its_old_run() {
    on_both_topologies(&[], |harness| {
        let old = harness.open_as(Some("gateway"), Strict, 100);
        harness.play(old, "e0:{1,3}");
        let new = harness.open_as(Some("gateway"), Strict, 100);
        harness.play(old, "e1:{2}");
        harness.play(new, "e1:{1}");
        assert_eq!(
            harness.final_history(old),
            "e0: 1, fenced after 1, 3 refused as fenced after 1; e1: 2 refused as fenced after 0"
        );
        assert_eq!(harness.history(new), "e1: 1");
    });
}

#[test]
fn watermark_follows_the_one_busy_shard() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        harness.send(session, 1..=100);
        harness.settle();
        assert_eq!(harness.log.region().unwrap().active_slot().committed(), 101);
    });
}

#[test]
fn header_that_its_producer_never_finished_is_not_seen_and_stops_nobody() {
    on_both_topologies(&[], |harness| {
        let session = harness.open(Strict);
        let other = harness.open(Strict);
        let mut dying = crate::support::lane::ScriptedLane::new(&harness.log);
        assert!(dying.lane.reserve(0));
        let client_seq = ClientSeq(1);
        let stream = StreamId::DEFAULT;
        let request = OutgoingLaneHeader::Batch {
            session,
            client_seq,
            crc: 0,
            records: 0,
            stream,
            flags: 0,
        };
        dying.lane.push(request.encode());
        drop(dying);
        harness.play(other, "e0:{1} e50:{2}");
        assert_eq!(harness.final_history(other), "e0: 1; e50: 2");
        assert_eq!(harness.history(session), "");
    });
}
