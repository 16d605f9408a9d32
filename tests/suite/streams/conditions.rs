//! Conditional appends, and what a refusal does to its session.

use std::sync::mpsc;

use embarcadero::{Batch, ErrorCode, Order, Outcome, Stream};
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};

use super::{batch, both_ways, contents, filled, writer};
use crate::support::network::ServerWithBrokers;
use crate::support::{EmbeddedSequencer, numbers};

fn expecting(stream: &Stream, last: u64, text: &str) -> Batch {
    let mut batch = batch(stream, text);
    batch.set_expect(last);
    batch
}

#[test]
fn of_thirty_that_race_to_be_first_one_wins() {
    let cluster = ServerWithBrokers::start(2, &[]);
    cluster.run(&["stream", "create", "lock"]).ok();
    let arguments = ["publish", "--stream=lock", "--expect=0"];
    let mut racers: Vec<_> = (0..30)
        .map(|it| {
            if it % 4 == 0 {
                cluster.site.start(&arguments)
            } else {
                cluster.client(&arguments)
            }
        })
        .collect();
    for (index, racer) in racers.iter_mut().enumerate() {
        std::io::Write::write_all(&mut racer.stdin(), format!("{index}\n{index}\n").as_bytes())
            .unwrap();
    }
    let (won, lost): (Vec<_>, Vec<_>) = racers
        .iter_mut()
        .map(|it| it.wait())
        .enumerate()
        .partition(|(_, it)| it.status.success());
    assert_eq!(won.len(), 1);
    assert_eq!(
        cluster.run(&["read", "--stream=lock"]).text(),
        format!("{0}\n{0}\n", won[0].0)
    );
    for (_, it) in lost.into_iter() {
        it.fails(1, &["SEQUENCE_MISMATCH", "ends with record 2"]);
    }
}

#[test]
fn refused_batch_takes_no_number_and_is_told_the_actual_one() {
    both_ways(&[], |log| {
        let room = filled(log, "room", 3);
        let mut publisher = writer(log);
        for wrong in [0, 2, 4, u64::MAX] {
            let error = publisher
                .append(&expecting(&room, wrong, "x y z"))
                .unwrap_err();
            assert_eq!(
                (error.code(), error.number()),
                (ErrorCode::SequenceMismatch, Some(3))
            );
        }
        assert_eq!(
            publisher
                .append(&expecting(&room, 3, "4 5 6"))
                .unwrap()
                .stream_seq
                .0,
            4
        );
        assert_eq!(publisher.close().unwrap().refused, 4);
        assert_eq!(contents(log, &room), numbers(1..=6));
    });
}

#[test]
fn session_that_stops_commits_nothing_after_a_refusal_and_is_handed_back_the_rest() {
    both_ways(&[], |log| {
        for order in [Order::Strict, Order::Gapped] {
            let (room, (reports, outcomes)) =
                (filled(log, &format!("{order:?}"), 0), mpsc::channel());
            let mut last = expecting(&room, 1, "c");
            last.set_key("k");
            last.set_checkpoint([7; 16]);
            let batches = [
                expecting(&room, 0, "1"),
                expecting(&room, 9, "a"),
                batch(&room, "b"),
                last,
            ];
            // The first copy of batch 1 is dropped, so all four batches are sent before any has an
            // outcome.
            let fate = |id: embarcadero::BatchId, copy| {
                if id.0 == 1 && copy == 0 {
                    InjectedFault::Drop
                } else {
                    InjectedFault::Deliver
                }
            };
            let builder = log
                .publisher()
                .client("c")
                .order(order)
                .stop_on_refusal(true)
                .outcomes(reports);
            let mut publisher = builder.faults(fate).open().unwrap();
            let sent = batches
                .iter()
                .take_while(|batch| publisher.send_batch(batch).is_ok())
                .count();
            let error = publisher.flush().unwrap_err();
            assert_eq!(
                (error.code(), error.number()),
                (ErrorCode::SequenceMismatch, Some(1))
            );
            let outcomes: Vec<_> = outcomes
                .try_iter()
                .map(|it| (it.outcome, it.error().map(|it| it.code())))
                .collect();
            assert!(matches!(
                outcomes[..2],
                [
                    (Outcome::Committed { .. }, None),
                    (Outcome::Refused, Some(ErrorCode::SequenceMismatch))
                ]
            ));
            assert_eq!(outcomes[2..], [(Outcome::Invalidated, None); 2][..sent - 2]);
            assert_eq!(publisher.take_uncommitted(), batches[1..sent]);
            assert_eq!(contents(log, &room), ["1"]);
            assert_eq!(
                log.publisher()
                    .client("c")
                    .open()
                    .unwrap()
                    .previous()
                    .unwrap()
                    .0,
                1
            );
        }
    });
}

#[test]
fn append_after_a_stop_does_not_take_the_refusal_for_its_own() {
    both_ways(&[], |log| {
        let room = filled(log, "room", 3);
        let hold_back = |_, copy| {
            if copy == 0 {
                InjectedFault::Drop
            } else {
                InjectedFault::Deliver
            }
        };
        let mut publisher = log.publisher().faults(hold_back).open().unwrap();
        publisher.send_batch(&expecting(&room, 0, "wrong")).unwrap();
        // The first append is in flight when the session stops, and the second is made afterwards.
        for _ in 0..2 {
            let error = publisher.append(&expecting(&room, 3, "right")).unwrap_err();
            assert_eq!(
                (error.code(), error.number()),
                (ErrorCode::SessionInvalidated, Some(0))
            );
        }
        assert_eq!(
            publisher.flush().unwrap_err().code(),
            ErrorCode::SequenceMismatch
        );
    });
}

#[test]
fn session_that_goes_on_hears_of_each_refusal_once() {
    both_ways(&[], |log| {
        for order in [Order::Unordered, Order::Gapped, Order::Strict] {
            let room = filled(log, &format!("{order:?}"), 0);
            let mut publisher = log
                .publisher()
                .order(order)
                .stop_on_refusal(false)
                .open()
                .unwrap();
            for it in [expecting(&room, 5, "x"), batch(&room, "1")].iter() {
                _ = publisher.send_batch(it).unwrap()
            }
            assert_eq!(
                publisher.flush().unwrap_err().code(),
                ErrorCode::SequenceMismatch
            );
            assert_eq!(
                publisher
                    .flush()
                    .map(|it| (it.records, it.refused))
                    .unwrap(),
                (1, 1)
            );
            assert!(publisher.take_uncommitted().is_empty() && contents(log, &room) == ["1"]);
        }
    });
}

#[test]
fn what_an_order_cannot_promise_is_refused() {
    let server = EmbeddedSequencer::start(&[]);
    let with = |order| server.log.publisher().order(order);
    assert_eq!(
        with(Order::Unordered)
            .stop_on_refusal(true)
            .open()
            .unwrap_err()
            .code(),
        ErrorCode::Invalid
    );
    let room = filled(&server.log, "room", 0);
    assert_eq!(
        with(Order::AtMostOnce)
            .open()
            .unwrap()
            .append(&batch(&room, "x"))
            .unwrap_err()
            .code(),
        ErrorCode::Invalid
    );
}

#[test]
fn batch_whose_stream_key_or_expectation_changes_between_records_is_refused() {
    super::both_ways(&[], |log| {
        let streams = ["x", "y"].map(|name| super::filled(log, name, 0));
        let mut publisher = super::writer(log);
        for setter in ["set_stream", "set_key", "set_expect"] {
            // A digit calls the setter with that value, and a letter pushes a record.
            for calls in ["a0b", "a0b0", "0a1b", "a0b1", "0a1b0", "0a1b1c"] {
                let mut batch = embarcadero::Batch::new();
                for call in calls.bytes() {
                    match (call, setter) {
                        (b'a'.., _) => batch.push(&[call]),
                        (_, "set_stream") => batch.set_stream(&streams[usize::from(call - b'0')]),
                        (_, "set_key") => batch.set_key([call; 16]),
                        _ => batch.set_expect(u64::from(call - b'0')),
                    }
                }
                let error = publisher.append(&batch).unwrap_err();
                assert_eq!(
                    error.code(),
                    embarcadero::ErrorCode::Invalid,
                    "{setter} {calls}"
                );
                assert!(error.to_string().contains(setter), "{error}");
                assert!(publisher.send_batch(&batch).is_err());
            }
        }
        assert_eq!(publisher.close().unwrap().records, 0);
    });
}

#[test]
fn complete_batch_can_be_sent_to_another_stream_and_a_cleared_one_starts_anew() {
    super::both_ways(&[], |log| {
        let [x, y] = ["x", "y"].map(|name| super::filled(log, name, 0));
        let mut publisher = log.publisher().client("importer").open().unwrap();
        let mut batch = embarcadero::Batch::new();
        for record in [b"a", b"b"] {
            batch.set_stream(&x);
            batch.push(record);
            batch.set_checkpoint([record[0]; 16]);
        }
        publisher.append(&batch).unwrap();
        batch.set_stream(&y);
        publisher.append(&batch).unwrap();

        batch.push(b"refused");
        publisher.append(&batch).unwrap_err();
        batch.clear();
        batch.set_stream(&x);
        for record in [b"c", b"d", b"e"] {
            batch.push(record);
        }
        publisher.append(&batch).unwrap();

        // The first call of each setter may also follow the last record.
        batch.clear();
        batch.push(b"f");
        batch.push(b"g");
        batch.set_stream(&y);
        batch.set_key("k");
        batch.set_expect(2);
        publisher.append(&batch).unwrap();
        assert_eq!(super::contents(log, &x), ["a", "b", "c", "d", "e"]);
        assert_eq!(super::contents(log, &y), ["a", "b", "f", "g"]);
    });
}
