//! Requests that claim too much, or that are cut short.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use embarcadero_protocol::crc32c;
use kafka_protocol::records::{Compression, Record};

use super::KafkaServer;
use super::requests::{commit_request, committed_request, create_request, metadata_request};
use super::wire_client::{
    encode_batch, encode_request, fetch_request, numbered, offset_request, offsets_in,
    produce_request,
};
use crate::decoders::kafka;
use crate::support::{seed, wait_until};

const CORRUPT_MESSAGE: i16 = 2;
const MESSAGE_TOO_LARGE: i16 = 10;
const INVALID_TIMESTAMP: i16 = 32;
const INVALID_RECORD: i16 = 87;
const CODECS: [Compression; 4] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Zstd,
];

fn valid_requests() -> Vec<Vec<u8>> {
    let produce = |codec| {
        encode_request(
            &produce_request("default", encode_batch(&numbered(0, 3), codec)),
            8,
        )
    };
    let mut requests = Vec::from(CODECS.map(produce));
    requests.extend([
        encode_request(&fetch_request("default", 0, 100), 11),
        encode_request(&offset_request("default", 5), 5),
        encode_request(&metadata_request("default"), 8),
        encode_request(&create_request("t", 3, &[("retention.ms", "5")]), 4),
        encode_request(&commit_request("g", "default", 0), 7),
        encode_request(&committed_request("g", "default"), 5),
    ]);
    requests
}

/// A batch of one record with these bytes in the place of its records.
fn batch_with(codec: u8, records: &[u8]) -> Vec<u8> {
    let mut batch = encode_batch(&numbered(0, 1), Compression::None);
    batch.splice(61.., records.iter().copied());
    batch[22] = codec;
    let len = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&len.to_be_bytes());
    let crc = crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

#[test]
fn changed_requests_are_decoded_or_refused_without_a_large_allocation() {
    let mut random = fastrand::Rng::with_seed(seed());
    let mut inputs = valid_requests();
    inputs.extend([
        encode_request(&fetch_request("default", 0, 100), 12),
        encode_request(&metadata_request("default"), 10),
        encode_request(&create_request("t", 3, &[("retention.ms", "5")]), 7),
    ]);
    inputs.extend(CODECS.map(|codec| encode_batch(&numbered(0, 3), codec)));
    for _ in 0..20_000 {
        let mut bytes = inputs[random.usize(..inputs.len())].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = [0, 1, 0x7F, 0xFF, random.u8(..)][random.usize(..5)];
        }
        // A panic must not unwind through the allocation counter, so it is caught and resumed.
        let mut checked = Ok(());
        let check = AssertUnwindSafe(|| kafka::request_and_batch(&bytes));
        let allocated = allocation_counter::measure(|| checked = catch_unwind(check)).bytes_max;
        checked.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(allocated < 16 << 20, "{allocated} bytes for {bytes:?}");
    }
}

#[test]
fn truncated_or_oversized_request_closes_its_connection_and_changes_nothing() {
    let mut server = KafkaServer::start(&["broker.timeout=1h"]);
    for request in valid_requests() {
        for len in (0..request.len()).step_by(7) {
            let mut client = server.client();
            client.send_frame(&request[..len]);
            client.assert_closed();
        }
    }
    let mut huge_count = encode_request(&metadata_request("t"), 1);
    huge_count[14..18].copy_from_slice(&i32::MAX.to_be_bytes());
    let mut client = server.client();
    client.send_frame(&huge_count);
    client.assert_closed();
    // These are refused by their first bytes: sizes, a transaction, a native hello, and HTTP.
    for start in [
        &b"\x7F\xFF\xFF\xFF"[..],
        b"\xFF\xFF\xFF\xFF",
        b"\0\x20\0\0\0\x03",
        b"\0\0\0\x40\0\x1A",
        b"\x11\0\0\0\x01EMBR",
        b"GET / ",
    ] {
        let mut client = server.client();
        client.0.write_all(start).unwrap();
        client.assert_closed();
    }
    assert_eq!(server.run("read --all"), "");
    assert_eq!(server.site.log().streams().unwrap().len(), 1);
    assert!(server.site.stop().contains("malformed Kafka request"));
}

#[test]
fn bombs_and_damaged_batches_are_refused_within_a_bound_on_memory() {
    let mut server = KafkaServer::start(&[]);
    let mut client = server.client();
    client.produce("default", &numbered(0, 1)).unwrap();
    let before = server.site.server().status_field("VmHWM");

    // Each is a part of 1 MiB of zeros, repeated to make 1 GiB or more.
    let zeros = [Record {
        value: Some(vec![0; 1 << 20].into()),
        ..numbered(0, 1).remove(0)
    }];
    let repeated = |codec| encode_batch(&zeros, codec)[61..].repeat(1024);
    let lz4_block = [
        &[0x1F, 0, 1, 0][..],
        &[0xFF; 4000],
        &[0, 0x50, 0, 0, 0, 0, 0],
    ]
    .concat();
    let lz4_block = [&(lz4_block.len() as u32).to_le_bytes()[..], &lz4_block].concat();
    let lz4 = [
        &b"\x04\x22\x4D\x18\x60\x70\x73"[..],
        &lz4_block.repeat(1024),
        &[0; 4],
    ]
    .concat();
    let snappy_length = b"\xFF\xFF\xFF\xFF\x07".to_vec();
    for (codec, records) in [
        (1, repeated(Compression::Gzip)),
        (2, snappy_length),
        (3, lz4),
        (4, repeated(Compression::Zstd)),
    ] {
        assert_eq!(
            client.produce_batch("default", batch_with(codec, &records)),
            Err(MESSAGE_TOO_LARGE),
            "{codec}"
        );
        assert_eq!(
            client.produce_batch("default", batch_with(codec, b"\x05garbage")),
            Err(INVALID_RECORD),
            "{codec}"
        );
    }
    let mut flipped = encode_batch(&numbered(0, 1), Compression::None);
    *flipped.last_mut().unwrap() ^= 1;
    assert_eq!(
        client.produce_batch("default", flipped),
        Err(CORRUPT_MESSAGE)
    );
    let too_late = Record {
        timestamp: i64::MAX,
        ..numbered(0, 1).remove(0)
    };
    assert_eq!(
        client.produce("default", &[too_late]),
        Err(INVALID_TIMESTAMP)
    );

    assert_eq!(client.produce("default", &numbered(1, 1)), Ok(1));
    let growth = server.site.server().status_field("VmHWM") - before;
    assert!(growth < 64 << 10, "{growth} KiB");
}

#[test]
fn consumers_that_do_not_read_take_no_more_than_the_memory_for_large_frames() {
    let mut server = KafkaServer::start(&[
        "region.size=256MiB",
        "broker.large_frames=16MiB",
        "broker.timeout=1s",
    ]);
    let record = Record {
        value: Some(vec![7; 1_900_000].into()),
        ..numbered(0, 1).remove(0)
    };
    assert_eq!(server.client().produce("default", &[record]), Ok(0));
    let before = server.site.server().status_field("VmHWM");
    let request = fetch_request("default", 0, 100).with_max_wait_ms(60_000);
    let mut idle = Vec::from_iter((0..100).map(|_| server.client()));
    for client in &mut idle {
        client.send(&request, 11);
    }
    // The first of the idle consumers to get memory is dropped in the end, to make room.
    wait_until("a consumer is dropped", || {
        server
            .site
            .server()
            .stderr()
            .contains("other clients wait for memory")
    });
    let growth = server.site.server().status_field("VmHWM") - before;
    assert!(growth < 100 << 10, "{growth} KiB");
    drop(idle);
    assert_eq!(
        offsets_in(&server.client().ask(&request, 11).responses[0].partitions[0]),
        [0]
    );
}

#[test]
fn slow_consumers_of_large_batches_leave_memory_for_the_others() {
    let server = KafkaServer::start(&["region.size=256MiB", "broker.large_frames=16MiB"]);
    let mut records = numbered(0, 1900);
    for record in &mut records {
        record.value = Some(vec![7; 1000].into());
    }
    assert_eq!(server.client().produce("default", &records), Ok(0));
    // Each fetch takes one record, so nobody comes near the end of the batch.
    let mut consumers = Vec::from_iter((0..8).map(|_| (server.client(), 0)));
    wait_until("every consumer has had a record", || {
        for (client, offset) in &mut consumers {
            *offset += offsets_in(&client.fetch("default", *offset, 1)).len() as i64;
            assert!(*offset < 1000);
        }
        consumers.iter().all(|(_, offset)| *offset > 0)
    });
}
