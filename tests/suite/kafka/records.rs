//! What Kafka's clients write and read, beside what native ones do.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use embarcadero::{NewRecord, RecordHeader};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::records::{Compression, Record};

use super::KafkaServer;
use super::wire_client::{
    decode_batches, encode_batch, fetch_request, numbered, offsets_in, produce_request, text,
};
use crate::support::hang::HungFile;
use crate::support::{NO_JOURNAL, numbers, seed, texts, wait_until};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const OFFSET_OUT_OF_RANGE: i16 = 1;
const UNKNOWN_TOPIC: i16 = 3;
const OUT_OF_ORDER: i16 = 45;
const OLD_EPOCH: i16 = 47;
const INVALID_RECORD: i16 = 87;
const ANY_SIZE: i32 = 1 << 20;

fn random_records(random: &mut fastrand::Rng) -> Vec<Record> {
    let field = |random: &mut fastrand::Rng| {
        let len = [0, 1, 63, 64, 127, 128, 9000][random.usize(..7)];
        random.bool().then(|| Bytes::from(vec![random.u8(..); len]))
    };
    let mut records = numbered(0, random.i64(1..12));
    for record in &mut records {
        record.key = field(random);
        record.value = field(random);
        record.timestamp = 1_700_000_000_000 + random.i64(-1_000_000..1_000_000);
        for index in 0..random.usize(..3) {
            record
                .headers
                .insert(text(&"é".repeat(index)), field(random));
        }
    }
    records
}

#[test]
fn random_records_reach_both_kinds_of_reader_unchanged() {
    let mut random = fastrand::Rng::with_seed(seed());
    let server = KafkaServer::start(&["sequencer.shadow=true"]);
    let mut client = server.client();
    let mut sent = Vec::new();
    for compression in [
        Compression::None,
        Compression::Gzip,
        Compression::Snappy,
        Compression::Zstd,
    ]
    .repeat(10)
    {
        let records = random_records(&mut random);
        assert_eq!(
            client.produce_batch("default", encode_batch(&records, compression)),
            Ok(sent.len() as i64)
        );
        sent.extend(records);
    }

    let native: Vec<_> = server
        .site
        .log()
        .reader()
        .open()
        .unwrap()
        .map(Result::unwrap)
        .collect();
    assert_eq!(native.len(), sent.len());
    for (read, sent) in native.iter().zip(&sent) {
        assert_eq!(read.record_key(), sent.key.as_deref());
        assert_eq!(
            (!read.is_null()).then_some(&*read.data),
            sent.value.as_deref()
        );
        let timestamp = SystemTime::UNIX_EPOCH + Duration::from_millis(sent.timestamp as u64);
        assert_eq!(read.timestamp(), Some(timestamp));
        let headers = sent
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_deref()));
        assert!(read.headers().map(|it| (it.name, it.value)).eq(headers));
    }

    // Each fetch begins anywhere, and may have a limit below the size of one record.
    let mut offset = 0;
    for _ in 0..200 {
        if offset == sent.len() || random.usize(..4) == 0 {
            offset = random.usize(..sent.len());
        }
        let max_bytes = [0, 100, 5000, ANY_SIZE][random.usize(..4)];
        let mut fetched = None;
        wait_until("a fetch has records", || {
            fetched = Some(client.fetch("default", offset as i64, max_bytes))
                .filter(|it| !offsets_in(it).is_empty());
            fetched.is_some()
        });
        let fetched = fetched.unwrap();
        assert_eq!(fetched.high_watermark, sent.len() as i64);
        for read in decode_batches(fetched.records.unwrap()) {
            let expected = &sent[offset];
            assert_eq!(
                (read.offset, read.timestamp),
                (offset as i64, expected.timestamp)
            );
            assert_eq!(
                (&read.key, &read.value, &read.headers),
                (&expected.key, &expected.value, &expected.headers)
            );
            offset += 1;
        }
    }
}

#[test]
fn waiting_fetch_gets_a_native_record_with_its_attributes_and_the_time_of_its_append() {
    for settings in [&[][..], &[NO_JOURNAL]] {
        let server = KafkaServer::start(settings);
        let mut client = server.client();
        assert_eq!(client.fetch("default", 0, ANY_SIZE).high_watermark, 0);
        client.send(
            &fetch_request("default", 0, ANY_SIZE).with_max_wait_ms(i32::MAX),
            11,
        );

        let mut publisher = server.site.log().publisher().open().unwrap();
        let headers = [RecordHeader {
            name: "null",
            value: None,
        }];
        publisher
            .send_record(&NewRecord::null().record_key(b"").headers(&headers))
            .unwrap();
        publisher.flush().unwrap();
        let fetched = client
            .receive::<FetchRequest>(11)
            .responses
            .remove(0)
            .partitions
            .remove(0);
        let record = decode_batches(fetched.records.unwrap()).remove(0);
        assert_eq!((record.key, record.value), (Some(Bytes::new()), None));
        assert_eq!(Vec::from_iter(record.headers), [(text("null"), None)]);
        let appended = server
            .site
            .log()
            .reader()
            .open()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .time;
        assert_eq!(
            record.timestamp as u128,
            appended
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap()
                .as_millis()
        );

        let since = Instant::now();
        assert!(offsets_in(&client.fetch("default", 1, ANY_SIZE)).is_empty());
        assert!(
            since.elapsed() >= Duration::from_millis(100),
            "the fetch has not waited"
        );
    }
}

#[test]
fn removals_move_a_partitions_start_and_leave_a_way_to_its_end() {
    let server = KafkaServer::start(&[]);
    server.run("stream create t");
    let mut client = server.client();
    client.produce("t", &numbered(0, 10)).unwrap();
    // The listener has read the whole batch by now, and must not hand out what is erased later.
    assert_eq!(offsets_in(&client.fetch("t", 0, 1)), [0]);
    server.run("stream erase t 2 5 9 10");
    let fetched = client.fetch("t", 1, ANY_SIZE);
    assert_eq!(
        (offsets_in(&fetched), fetched.high_watermark),
        (vec![2, 3, 5, 6, 7], 10)
    );

    // An empty batch, which begins with its offset, has the last offset.
    let at_hole = client.fetch("t", 8, ANY_SIZE);
    assert!(offsets_in(&at_hole).is_empty());
    assert!(at_hole.records.unwrap().starts_with(&9i64.to_be_bytes()));

    server.run("stream trim t --before 4");
    assert_eq!(
        [EARLIEST, LATEST].map(|it| client.offset_at("t", it)),
        [3, 10]
    );
    for offset in [-1, 2, 11] {
        assert_eq!(
            client.fetch("t", offset, ANY_SIZE).error_code,
            OFFSET_OUT_OF_RANGE
        );
    }
    assert_eq!(client.fetch("t", 3, ANY_SIZE).log_start_offset, 3);

    server.run("stream delete t --yes");
    assert_eq!(client.fetch("t", 10, ANY_SIZE).error_code, UNKNOWN_TOPIC);
    assert_eq!(client.produce("t", &numbered(0, 1)), Err(UNKNOWN_TOPIC));
    server.run("stream create t --compact");
    assert_eq!(client.produce("t", &numbered(0, 1)), Err(INVALID_RECORD));
    let mut keyed = numbered(0, 5);
    for record in &mut keyed {
        record.key = Some("same".into());
    }
    assert_eq!(client.produce("t", &keyed), Ok(0));
    server.run("clean");
    assert_eq!(offsets_in(&server.client().fetch("t", 1, ANY_SIZE)), [4]);
}

#[test]
fn search_by_time_finds_the_first_late_enough_record_whatever_the_order_of_timestamps() {
    let mut random = fastrand::Rng::with_seed(seed());
    let server = KafkaServer::start(&[]);
    let mut client = server.client();
    // Most of these lie in the future, and the log is long enough for a search to leave marks.
    let timestamps: Vec<_> = (0..150)
        .map(|index| (index + random.i64(0..20)) * 100_000_000_000)
        .collect();
    for &timestamp in &timestamps {
        let value = Some(vec![0; 100_000].into());
        client
            .produce(
                "default",
                &[Record {
                    timestamp,
                    value,
                    ..numbered(0, 1).remove(0)
                }],
            )
            .unwrap();
    }
    for wanted in [i64::MAX]
        .into_iter()
        .chain((0..25).map(|_| timestamps[random.usize(..150)] + random.i64(0..2)))
    {
        let expected = timestamps.iter().position(|&it| it >= wanted);
        assert_eq!(
            client.offset_at("default", wanted),
            expected.map_or(-1, |it| it as i64)
        );
    }
}

#[test]
fn nothing_is_acknowledged_fetched_or_counted_before_it_is_durable() {
    let server = KafkaServer::start(&["journal.segment_size=1MiB"]);
    server.run("stream create t");
    let mut producer = server.client();
    producer.produce("t", &numbered(0, 3)).unwrap();
    let hang = HungFile::writes_of(&server.site);
    let large = [Record {
        value: Some(vec![0; 200_000].into()),
        ..numbered(0, 1).remove(0)
    }];
    for _ in 0..8 {
        producer.send(
            &produce_request("t", encode_batch(&large, Compression::None)),
            8,
        );
    }
    let log = server.site.log();
    wait_until("the disk is stuck", || {
        serde_json::to_value(log.status().unwrap()).unwrap()["durable_waits"].is_string()
    });

    let mut consumer = server.client();
    let end = consumer.offset_at("t", LATEST);
    assert!(
        (3..log.stream("t").unwrap().last_seq.0 as i64).contains(&end),
        "{end}"
    );
    let fetched = consumer.fetch("t", end, ANY_SIZE);
    assert_eq!(
        (offsets_in(&fetched), fetched.high_watermark),
        (vec![], end)
    );
    for offset in 3..end {
        assert_eq!(producer.receive_produced(), Ok(offset));
    }
    producer.0.set_nonblocking(true).unwrap();
    assert!(
        producer.0.peek(&mut [0]).is_err(),
        "a batch has been acknowledged"
    );
    producer.0.set_nonblocking(false).unwrap();

    drop(hang);
    for offset in end..11 {
        assert_eq!(producer.receive_produced(), Ok(offset));
    }
}

/// The records of the producer 7 with the values and sequence numbers from `sequence`.
fn idempotent(epoch: i16, sequence: i32, count: i64) -> Vec<Record> {
    let mut records = numbered(sequence.into(), count);
    for record in &mut records {
        record.producer_id = 7;
        record.producer_epoch = epoch;
        record.sequence = sequence + record.offset as i32;
    }
    records
}

#[test]
fn idempotent_producer_is_remembered_through_crashes_and_cleaning() {
    let mut server = KafkaServer::start(&["sequencer.shadow=true"]);
    let mut client = server.client();
    assert_eq!(
        client.produce("default", &idempotent(0, 2, 2)),
        Err(OUT_OF_ORDER)
    );
    for sequence in [0, 2, 4] {
        assert_eq!(
            client.produce("default", &idempotent(0, sequence, 2)),
            Ok(sequence.into())
        );
    }
    // The first restart replays the batches, and the second finds them only in a snapshot.
    for is_cleaned in [false, true] {
        if is_cleaned {
            server.run("stream trim default --before 2");
            server.run("clean");
        }
        server.site.lose_region();
        server.serve();
        client = server.client();
        assert_eq!(client.produce("default", &idempotent(0, 2, 2)), Ok(2));
        assert_eq!(
            client.produce("default", &idempotent(0, 8, 2)),
            Err(OUT_OF_ORDER)
        );
    }
    assert_eq!(client.produce("default", &idempotent(0, 6, 1)), Ok(6));
    assert_eq!(texts(&server.site.log()), numbers(1..7));
    assert_eq!(client.produce("default", &idempotent(1, 0, 1)), Ok(7));
    assert_eq!(
        client.produce("default", &idempotent(0, 7, 1)),
        Err(OLD_EPOCH)
    );
    assert_eq!(server.site.status("/counters/keys"), 0);
    assert!(!server.site.stop().contains("ERROR"));
    server.run("verify");
}

#[test]
fn pipelined_batches_stay_in_order_through_a_full_lane_and_without_acks() {
    let server = KafkaServer::start(&[]);
    let mut clients = [(); 3].map(|()| server.client());
    server.run("stream create t0 t1 t2");
    std::thread::scope(|scope| {
        for (index, mut client) in clients
            .iter_mut()
            .map(|it| it.0.try_clone().unwrap())
            .map(super::KafkaClient)
            .enumerate()
        {
            scope.spawn(move || {
                for number in 0..100 {
                    let record = Record {
                        key: Some(vec![0; 100_000].into()),
                        ..numbered(number, 1).remove(0)
                    };
                    let batch = encode_batch(&[record], Compression::None);
                    client.send(
                        &produce_request(&format!("t{index}"), batch).with_acks(0),
                        8,
                    );
                }
                client.0.shutdown(std::net::Shutdown::Write).unwrap();
            });
        }
    });
    for (index, client) in clients.into_iter().enumerate() {
        client.assert_closed();
        assert_eq!(
            Vec::from_iter(server.run(&format!("read --stream t{index}")).lines()),
            numbers(0..100)
        );
    }
    wait_until("the sessions are closed", || {
        server.site.status("/counters/sessions") == 0
    });
}

#[test]
fn no_fetch_gets_a_record_that_was_erased_while_the_listener_read_ahead() {
    let server = KafkaServer::start(&[]);
    let mut client = server.client();
    for batch in 0..200 {
        let mut records = numbered(0, 50);
        for record in &mut records {
            record.value = Some(vec![7; 1000].into());
        }
        assert_eq!(client.produce("default", &records), Ok(50 * batch));
    }
    let log = server.site.log();
    let mut next = 0;
    while next < 9000 {
        let offsets = offsets_in(&client.fetch("default", next, 100_000));
        assert!(
            next == 0 || offsets.first() != Some(&next),
            "{next} has been erased"
        );
        if let Some(last) = offsets.last() {
            next = last + 1;
            log.erase_records("default", [next as u64 + 1]).unwrap();
        }
    }
}
