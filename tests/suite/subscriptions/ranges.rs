//! Reads with an end, and reads backwards.

use std::time::{Duration, SystemTime};

use embarcadero::{ErrorCode, Item, Record, Visibility};

use super::{append, next_texts, read_texts};
use crate::support::awaiting::{block_on, on_both_transports};
use crate::support::process::{TestServer, lines};
use crate::support::{NO_JOURNAL, numbers, seed};

#[test]
fn random_ranges_match_a_slice_of_the_whole_log() {
    on_both_transports(|cluster, log| {
        let mut random = fastrand::Rng::with_seed(seed());
        let streams = log.create_streams(["a", "b", "c"], Visibility::Public);
        let streams = streams.unwrap();
        for is_restarted in [false, true] {
            for _ in 0..60 {
                let records = vec!["record"; random.usize(1..60)];
                append(&log, &streams[random.usize(..3)], &records);
            }
            if !is_restarted {
                // The first half is then only in the journal.
                cluster.site.stop();
                cluster.serve();
            }
        }
        let builders = [
            log.reader().stream(&streams[0]),
            log.reader().streams(&streams[1..]),
            log.reader().all(),
        ];
        for whole in builders {
            let all: Vec<Record> = whole.clone().open().unwrap().map(Result::unwrap).collect();
            for _ in 0..40 {
                let mut builder = whole.clone();
                let mut expected = all.clone();
                let end = &all[random.usize(..all.len())];
                match random.u8(..4) {
                    0 => {
                        builder = builder.to(end.position.0);
                        expected.retain(|it| it.position <= end.position);
                    }
                    1 => {
                        builder = builder.to_entry(end.global_seq.0);
                        expected.retain(|it| it.global_seq <= end.global_seq);
                    }
                    2 => {
                        builder = builder.until(end.time);
                        expected.retain(|it| it.time <= end.time);
                    }
                    _ => {}
                }
                let start = &all[random.usize(..all.len())];
                match random.u8(..4) {
                    0 => {
                        builder = builder.from(start.position.0);
                        expected.retain(|it| it.position >= start.position);
                    }
                    1 => {
                        builder = builder.since(start.time);
                        expected.retain(|it| it.time >= start.time);
                    }
                    2 => {
                        let count = random.usize(..500);
                        builder = builder.last(count as u64);
                        expected.drain(..expected.len().saturating_sub(count));
                    }
                    _ => {}
                }
                if random.bool() {
                    builder = builder.reverse();
                    expected.reverse();
                }
                let found = builder.clone().open().unwrap().map(Result::unwrap);
                let numbers = |record: Record| (record.position.0, record.stream_seq.0);
                assert_eq!(
                    found.map(numbers).collect::<Vec<_>>(),
                    expected.into_iter().map(numbers).collect::<Vec<_>>(),
                    "{builder:?}"
                );
            }
        }
    });
}

#[test]
fn follower_waits_for_its_last_record_and_then_ends() {
    on_both_transports(|_, log| {
        let room = log.create_stream("room", Visibility::Public).unwrap();
        let of_room = || log.reader().stream(&room);
        append(&log, &room, &["1"]);
        assert_eq!(read_texts(of_room().to(3)), ["1"]);
        assert!(read_texts(of_room().to(0)).is_empty());
        assert!(read_texts(of_room().until(SystemTime::UNIX_EPOCH)).is_empty());

        let mut reader = of_room().to(3).follow().open().unwrap();
        append(&log, &room, &["2", "3", "4"]);
        assert_eq!(next_texts(&mut reader, usize::MAX), numbers(1..=3));
        assert!(reader.is_finished());

        let error = of_room().reverse().follow().open().unwrap_err();
        assert_eq!(error.code(), ErrorCode::Invalid);
    });
}

#[test]
fn reverse_reader_waits_for_a_server_that_restarts_between_its_pages() {
    on_both_transports(|cluster, log| {
        cluster.site.publish(numbers(1..=500).join("\n").as_bytes());
        let mut reader = log.reader().reverse().open().unwrap();
        assert_eq!(next_texts(&mut reader, 64), numbers((437..=500).rev()));
        cluster.site.stop();
        // The next page begins once the client has lost its connection.
        for broker in 0..2 {
            cluster.kill(broker);
        }
        assert!(block_on(log.status_async()).is_err());
        let mut rest = Vec::new();
        if let Some(Item::Batch(batch)) =
            reader.next_item_within(Duration::from_millis(300)).unwrap()
        {
            rest.push(batch.stream_seq.to_string());
        }
        cluster.serve();
        cluster.restart_broker(0);
        rest.extend(next_texts(&mut reader, usize::MAX));
        assert_eq!(rest, numbers((1..=436).rev()));
    });
}

#[test]
fn reverse_reader_does_not_continue_in_another_log() {
    let mut site = TestServer::serving(&[NO_JOURNAL]);
    site.publish(&lines("old", 500, 10));
    let mut reader = site.log().reader().reverse().open().unwrap();
    assert_eq!(next_texts(&mut reader, 64).len(), 64);
    site.stop();
    site.serve(&[NO_JOURNAL]);
    site.publish(&lines("new", 500, 10));
    let error = reader.next().unwrap().unwrap_err();
    assert_eq!(error.code(), ErrorCode::NoServer);
}

#[test]
fn reverse_reader_does_not_skip_records_that_a_shorter_copy_lacks() {
    let mut site = TestServer::serving(&[]);
    site.publish(&lines("a", 300, 10));
    let earlier = site.copy();
    site.publish(&lines("b", 200, 10));
    let mut reader = site.log().reader().all().reverse().open().unwrap();
    assert_eq!(next_texts(&mut reader, 64).len(), 64);
    site.lose_region();
    for (segment, shorter) in site.segments().iter().zip(earlier.segments()) {
        std::fs::copy(shorter, segment).unwrap();
    }
    let error = reader.next().unwrap().unwrap_err();
    assert_eq!(error.code(), ErrorCode::Rewound, "{error}");
}
