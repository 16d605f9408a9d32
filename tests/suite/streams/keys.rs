//! Idempotency keys, and the other ways to recognise a retry.

use std::io::Write;

use embarcadero::{ClientSeq, ErrorCode, Log, Order, StreamSeq};
use embarcadero_protocol::{Refusal, Verdict};

use super::{batch, both_ways, contents, filled, keyed, read, writer};
use crate::support::network::{RawWireClient, ServerWithBrokers};
use crate::support::process::{TestServer, lines};
use crate::support::{counter, numbers, wait_until};

#[test]
fn retry_from_any_process_session_or_broker_gets_the_first_result() {
    let cluster = ServerWithBrokers::start(2, &[]);
    let room = filled(&cluster.site.log(), "room", 10);
    let first = writer(&cluster.site.log())
        .append(&keyed(&room, "k", "11 12"))
        .unwrap();
    for log in [
        Log::connect(&cluster.addresses[0]).unwrap(),
        Log::connect(&cluster.addresses[1]).unwrap(),
        cluster.site.log(),
    ] {
        let again = log
            .publisher()
            .client("other")
            .open()
            .unwrap()
            .append(&keyed(&room, "k", "11 12"))
            .unwrap();
        assert_eq!(
            (again.global_seq, again.stream_seq.0, again.deduplicated),
            (first.global_seq, 11, true)
        );
    }
    let printed = cluster
        .run_with_input(
            &["publish", "--stream=room", "--key=k", "--json"],
            b"11\n12",
        )
        .text();
    assert_eq!(
        printed,
        "{\"records\":2,\"first_seq\":11,\"last_seq\":12,\"deduplicated\":true}\n"
    );
    assert_eq!(contents(&cluster.log(), &room), numbers(1..=12));
    assert_eq!(counter(&cluster.log(), "deduplicated"), 4);
}

#[test]
fn key_with_other_records_or_another_expectation_is_refused_and_each_stream_has_its_own() {
    both_ways(&[], |log| {
        let [room, other] = ["room", "other"].map(|name| filled(log, name, 0));
        let mut publisher = writer(log);
        publisher.append(&keyed(&room, "k", "a b")).unwrap();
        let mut expecting = keyed(&room, "k", "a b");
        expecting.set_expect(0);
        for different in [
            keyed(&room, "k", "a c"),
            keyed(&room, "k", "ab"),
            keyed(&room, "k", "a b "),
            expecting,
        ] {
            assert_eq!(
                publisher.append(&different).unwrap_err().code(),
                ErrorCode::IdempotencyKeyReused
            );
        }
        assert!(
            !publisher
                .append(&keyed(&other, "k", "a c"))
                .unwrap()
                .deduplicated
        );
        assert_eq!(contents(log, &room), ["a", "b"]);
    });
}

#[test]
fn retry_stops_no_session_and_a_refused_batch_does_not_use_its_key_up() {
    both_ways(&[], |log| {
        let room = filled(log, "room", 0);
        let mut early = keyed(&room, "2", "2");
        early.set_expect(1);
        assert_eq!(
            writer(log).append(&early).unwrap_err().code(),
            ErrorCode::SequenceMismatch
        );
        let mut strict = log.publisher().stream(&room).open().unwrap();
        for batch in [
            &keyed(&room, "1", "1"),
            &keyed(&room, "1", "1"),
            &early,
            &early,
            &batch(&room, "3"),
        ] {
            strict.send_batch(batch).unwrap();
        }
        let totals = strict.close().unwrap();
        assert_eq!(
            (totals.deduplicated, totals.refused, totals.last_seq),
            (2, 0, Some(StreamSeq(3)))
        );
        assert_eq!(contents(log, &room), numbers(1..=3));
    });
}

#[test]
fn keys_outlive_crashes_and_retention() {
    // The limits are so small that most keys are kept in key files.
    let settings = [
        "journal.segment_size=8KiB",
        "journal.retain_size=32KiB",
        "keys.max=160",
    ];
    let mut site = TestServer::serving(&settings);
    let (log, append_all) = (site.log(), |log: &Log, room| {
        let mut publisher = writer(log);
        (1..=150)
            .map(|it| {
                publisher
                    .append(&keyed(room, &it.to_string(), "x"))
                    .unwrap()
            })
            .collect::<Vec<_>>()
    });
    let room = filled(&log, "room", 0);
    let firsts = append_all(&log, &room);
    wait_until("their records are gone", || {
        site.publish(&lines("p", 200, 100));
        read(log.reader().stream(&room)).is_empty()
    });
    for crash in [
        |site: &mut TestServer| site.server = None,
        TestServer::lose_region,
        |site: &mut TestServer| drop(site.stop()),
    ] {
        crash(&mut site);
        site.serve(&settings);
        for (first, again) in firsts.iter().zip(append_all(&log, &room)) {
            assert_eq!(
                (again.global_seq, again.stream_seq, again.deduplicated),
                (first.global_seq, first.stream_seq, true)
            );
        }
    }
    let copy = TestServer::new();
    site.run(&["backup", copy.dir.to_str().unwrap()]).ok();
    let mut copy = copy;
    copy.serve(&settings);
    let restored = copy.log().stream("room").unwrap();
    assert!(
        append_all(&copy.log(), &restored)
            .iter()
            .all(|it| it.deduplicated)
    );
}

#[test]
fn expired_key_is_new_again_and_every_replay_agrees() {
    let mut site = TestServer::serving(&["keys.ttl=300ms"]);
    let log = site.log();
    let room = filled(&site.log(), "room", 0);
    writer(&log).append(&keyed(&room, "k", "old")).unwrap();
    wait_until("it has expired", || counter(&log, "keys") == 0);
    assert_eq!(
        writer(&log)
            .append(&keyed(&room, "k", "new"))
            .unwrap()
            .stream_seq
            .0,
        2
    );
    // The server restarts with a longer `keys.ttl`. Both uses of the key are in the log, and the
    // later use counts.
    site.lose_region();
    site.serve(&[]);
    assert_eq!(
        writer(&log)
            .append(&keyed(&room, "k", "new"))
            .unwrap()
            .stream_seq
            .0,
        2
    );
    site.run(&["verify"]).ok();
}

#[test]
fn batch_number_that_is_old_next_ahead_or_beyond_the_window_has_its_own_answer() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let (mut peer, _) = RawWireClient::opened(&cluster.addresses[0], Order::Strict, "c");
    let mut answer = |numbers: &[u64]| {
        for &it in numbers.iter() {
            peer.socket
                .write_all(&peer.batch(it, it.to_string().as_bytes()))
                .unwrap()
        }
        let mut verdicts: Vec<_> = numbers.iter().map(|_| peer.verdict()).collect();
        verdicts.sort_by_key(|verdict| verdict.encode());
        verdicts
    };
    let committed = |number| Verdict::Committed(StreamSeq(number));
    assert_eq!(answer(&[1]), [committed(1)]);
    assert_eq!(answer(&[1]), [Verdict::Duplicate]);
    assert_eq!(answer(&[3, 2]), [committed(2), committed(3)]);
    assert_eq!(
        answer(&[20_000]),
        [Verdict::Refused(Refusal::SequenceGap, ClientSeq(3))]
    );
    let resumed = cluster.log().client("c", None).unwrap().last_client_seq.0 + 1;
    assert_eq!(answer(&[resumed]), [committed(4)]);
}

#[test]
fn client_state_is_kept_as_a_whole_and_for_each_stream() {
    both_ways(&[], |log| {
        let [a, b] = ["a", "b"].map(|name| filled(log, name, 5));
        let mut publisher = log.publisher().client("c").open().unwrap();
        for (stream, text, checkpoint) in [(&a, "x y", 1), (&b, "z", 2), (&a, "w", 3)] {
            let mut batch = batch(stream, text);
            batch.set_checkpoint([checkpoint; 16]);
            publisher.send_batch(&batch).unwrap();
        }
        publisher.close().unwrap();
        let client = log.client("c", None).unwrap();
        let streams: Vec<_> = client
            .streams
            .iter()
            .map(|it| (&*it.stream, it.records, it.last_seq.0, it.checkpoint))
            .collect();
        assert_eq!(
            (client.last_client_seq.0, &streams[..]),
            (
                3,
                &[("a", 3, 8, Some([3; 16])), ("b", 1, 6, Some([2; 16]))][..]
            )
        );
        assert_eq!(
            log.publisher()
                .client("c")
                .stream(&b)
                .open()
                .unwrap()
                .checkpoint()
                .unwrap(),
            Some([2; 16])
        );
        assert_eq!(
            log.publisher()
                .client("c")
                .open()
                .unwrap()
                .checkpoint()
                .unwrap(),
            None
        );
        log.publisher()
            .client("c")
            .checkpoint([4; 16])
            .open()
            .unwrap();
        let default = log.client("c", None).unwrap().streams.remove(0);
        assert_eq!(
            (&*default.stream, default.records, default.checkpoint),
            ("default", 0, Some([4; 16]))
        );
    });
}
