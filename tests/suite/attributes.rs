//! Record keys, headers, timestamps and null values.

use std::io::Write;
use std::time::{Duration, SystemTime};

use embarcadero::{Batch, ErrorCode, Log, NewRecord, Order, Record, RecordHeader};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, ReadStart, TrailingBytes};
use embarcadero_protocol::{
    BatchHeader, BatchPayload, ClientSeq, StreamId, StreamScope, crc32c, crc32c_append,
};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::cluster::ClusterProcesses;
use crate::support::network::{RawWireClient, encoded, private_address};
use crate::support::process::TestServer;
use crate::support::seed;

#[derive(Clone, Debug, Default, PartialEq)]
struct ExpectedRecord {
    data: Option<Vec<u8>>,
    record_key: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
    timestamp: Option<SystemTime>,
}

impl ExpectedRecord {
    /// Half of the records are plain, and a few are larger than a publisher's batches.
    fn random(random: &mut Rng) -> Self {
        let bytes = |random: &mut Rng, longest: usize| {
            let mut bytes = vec![b'a'; random.usize(..longest)];
            if random.bool() {
                random.fill(&mut bytes);
            }
            (random.usize(..4) > 0).then_some(bytes)
        };
        let longest = if random.usize(..200) == 0 {
            150_000
        } else {
            200
        };
        let mut record = Self {
            data: bytes(random, longest),
            ..Self::default()
        };
        if random.bool() {
            record.data.get_or_insert_default();
            return record;
        }
        record.record_key = bytes(random, 4);
        for _ in 0..random.usize(..4) {
            let name = ["", "trace", "ключ\n\""][random.usize(..3)];
            record.headers.push((name.into(), bytes(random, 150)));
        }
        if random.bool() {
            record.timestamp = Some(SystemTime::UNIX_EPOCH + Duration::from_nanos(random.u64(..)));
        }
        record
    }

    fn of(record: Record) -> Self {
        let headers = record.headers();
        Self {
            record_key: record.record_key().map(Into::into),
            headers: headers
                .map(|it| (it.name.into(), it.value.map(Into::into)))
                .collect(),
            timestamp: record.timestamp(),
            data: (!record.is_null()).then_some(record.data),
        }
    }

    fn with_new_record(&self, take: impl FnOnce(&NewRecord)) {
        let mut record = self
            .data
            .as_deref()
            .map_or(NewRecord::null(), NewRecord::new);
        if let Some(key) = &self.record_key {
            record = record.record_key(key);
        }
        if let Some(timestamp) = self.timestamp {
            record = record.timestamp(timestamp);
        }
        let mut headers = Vec::new();
        for (name, value) in &self.headers {
            let value = value.as_deref();
            headers.push(RecordHeader { name, value });
        }
        take(&record.headers(&headers));
    }
}

/// Sends random records one at a time, in batches, and after bursts of plain records.
fn publish_random(log: &Log, stream: &str, random: &mut Rng) -> Vec<ExpectedRecord> {
    let stream = log.stream(stream).unwrap();
    let mut publisher = log.publisher().stream(&stream).open().unwrap();
    let mut sent = Vec::new();
    for round in 0..60 {
        let mut batch = Batch::new();
        if round % 20 == 0 {
            for _ in 0..6000 {
                publisher.send(b"in a burst").unwrap();
            }
            let plain = ExpectedRecord {
                data: Some(b"in a burst".into()),
                ..ExpectedRecord::default()
            };
            sent.extend(vec![plain; 6000]);
        }
        for _ in 0..random.usize(1..30) {
            let record = ExpectedRecord::random(random);
            if round % 2 == 0 {
                record.with_new_record(|it| {
                    publisher.send_record(it).unwrap();
                });
            } else if batch.size() < 50_000 {
                record.with_new_record(|it| batch.push_record(it).unwrap());
            } else {
                break;
            }
            sent.push(record);
        }
        if !batch.is_empty() {
            publisher.send_batch(&batch).unwrap();
        }
    }
    publisher.flush().unwrap();
    sent
}

fn read(log: &Log, stream: &str) -> Vec<ExpectedRecord> {
    let reader = log.reader().stream(&log.stream(stream).unwrap()).open();
    let records = reader.unwrap();
    records.map(|it| ExpectedRecord::of(it.unwrap())).collect()
}

fn serve_with_broker() -> (TestServer, String) {
    let (mut server, address) = (TestServer::new(), private_address());
    server.serve_with(server.serve_command(&[]).args(["--listen", &address]));
    (server, address)
}

#[test]
fn attributes_reach_every_kind_of_reader_from_both_transports_and_from_the_journal() {
    let mut random = Rng::with_seed(seed());
    let (mut server, address) = serve_with_broker();
    let logs = [server.log(), Log::connect(address).unwrap()];
    let mut sent = Vec::new();
    for log in &logs {
        sent.extend(publish_random(log, "default", &mut random));
    }
    for log in &logs {
        assert!(read(log, "default") == sent);
        let backwards = log.reader().reverse().open().unwrap();
        assert!(
            backwards
                .map(|it| ExpectedRecord::of(it.unwrap()))
                .eq(sent.iter().rev().cloned())
        );
        let last = log.reader().last(3).open().unwrap();
        let last: Vec<_> = last.map(|it| ExpectedRecord::of(it.unwrap())).collect();
        assert_eq!(last, sent[sent.len() - 3..]);
    }

    server.lose_region();
    server.serve(&[]);
    assert!(read(&server.log(), "default") == sent);
    let values = sent.iter().map(|it| it.data.clone().unwrap_or_default());
    let lines: Vec<_> = values.flat_map(|it| it.into_iter().chain(*b"\n")).collect();
    assert!(server.run(&["read"]).ok() == lines);
    server.run(&["verify"]).ok();
}

#[test]
fn long_bursts_of_plain_records_and_of_others_keep_their_order_and_their_attributes() {
    const RECORDS: u64 = 600_000;
    // Runs of each kind, with a few records of the other kind among them.
    let has_key = |number: u64| (number / 100_000).is_multiple_of(2) != number.is_multiple_of(9973);
    let server = TestServer::serving(&[]);
    let log = server.log();
    let mut publisher = log.publisher().open().unwrap();
    for number in 0..RECORDS {
        let bytes = number.to_le_bytes();
        if has_key(number) {
            publisher
                .send_record(&NewRecord::new(&bytes).record_key(&bytes[..3]))
                .unwrap();
        } else {
            publisher.send(&bytes).unwrap();
        }
    }
    publisher.close().unwrap();
    let mut count = 0u64;
    for record in log.reader().open().unwrap() {
        let (record, bytes) = (record.unwrap(), count.to_le_bytes());
        assert_eq!(record.data, bytes);
        assert_eq!(record.record_key(), has_key(count).then_some(&bytes[..3]));
        count += 1;
    }
    assert_eq!(count, RECORDS);
}

#[test]
fn json_that_read_prints_reproduces_every_stream_in_a_cluster() {
    let mut random = Rng::with_seed(seed());
    let source = TestServer::serving(&[]);
    let mut cluster = ClusterProcesses::serving(&[]);
    source.run(&["stream", "create", "room"]).ok();
    cluster.run(&["stream", "create", "room"]).ok();
    for stream in ["room", "default", "room"] {
        publish_random(&source.log(), stream, &mut random);
    }
    let file = source.file(&source.run(&["read", "--all", "--json", "--events"]).ok());
    cluster
        .run(&["publish", "--input", "json", file.to_str().unwrap()])
        .ok();
    let leader = cluster.settle();
    cluster.kill(leader);
    for stream in ["room", "default"] {
        assert!(read(&cluster.log(), stream) == read(&source.log(), stream));
    }
}

/// The fields of each record that a publisher decides.
fn printed(server: &TestServer) -> Vec<Value> {
    let mut records = server.run(&["read", "--json"]).json();
    for record in &mut records {
        let is_wanted = |name: &str| ["data", "record_key", "headers", "timestamp"].contains(&name);
        record
            .as_object_mut()
            .unwrap()
            .retain(|name, _| is_wanted(name));
    }
    records
}

#[test]
fn flags_give_lines_their_record_keys_and_headers() {
    let server = TestServer::serving(&[]);
    let publish = |flags: &[&str], input: &[u8]| {
        let arguments = [&["publish"], flags].concat();
        server.start_with_input(&arguments, input).wait().ok();
    };
    publish(
        &["--record-key", "k", "--header", "a=b=c", "--header", "a="],
        b"one\n",
    );
    publish(
        &["--key-delimiter", "::", "--key", "once"],
        b"x::y::z\nno key\n::\n",
    );
    publish(
        &["--input", "json"],
        "\u{feff}{\"data\":null,\"timestamp\":\"2026-01-31T10:30:00+01:00\"}\r\n\r\n".as_bytes(),
    );
    let headers = json!([{"name": "a", "value": "b=c"}, {"name": "a", "value": ""}]);
    let expected = [
        json!({"record_key": "k", "headers": headers, "data": "one"}),
        json!({"record_key": "x", "data": "y::z"}),
        json!({"data": "no key"}),
        json!({"record_key": "", "data": ""}),
        json!({"timestamp": "2026-01-31T09:30:00.000000000Z", "data": null}),
    ];
    assert_eq!(printed(&server), expected);
}

#[test]
fn resume_skips_the_same_lines_however_they_were_batched() {
    let server = TestServer::serving(&[]);
    let arguments = [
        "publish",
        "--client",
        "c",
        "--resume",
        "--key-delimiter",
        ":",
    ];
    for input in ["plain\n", "plain\nk:v\n", "plain\nk:v\nlast\n"] {
        server
            .start_with_input(&arguments, input.as_bytes())
            .wait()
            .ok();
    }
    assert_eq!(server.run(&["read"]).text(), "plain\nv\nlast\n");
    let changed = server
        .start_with_input(&arguments, b"plain\nj:v\nlast\n")
        .wait();
    changed.fails(1, &["differ"]);
}

#[test]
fn bad_line_of_json_is_named_and_the_lines_before_it_are_kept() {
    let server = TestServer::serving(&[]);
    let long_key = json!({"data": "", "record_key": "k".repeat(NewRecord::MAX_RECORD_KEY + 1)});
    let max_record = server.status("/max_record").as_u64().unwrap() as usize;
    let too_large = json!({"data": "d".repeat(max_record), "record_key": "a key"});
    let cases = [
        ("text", "not a JSON object"),
        (r#"{"data": "cut"#, "EOF while parsing"),
        (r#"{"event": "signup"}"#, "unknown variant `signup`"),
        (r#"{"data": 5}"#, "expected a string"),
        (r#"{"record_key": "k"}"#, "missing field `data`"),
        (r#"{"data": "", "key": "k"}"#, "unknown field `key`"),
        (r#"{"data": "", "data_base64": ""}"#, "both present"),
        (r#"{"data_base64": "!"}"#, "not Base64"),
        (
            r#"{"data": "", "headers": [{"name": "h"}]}"#,
            "missing field `value`",
        ),
        (
            r#"{"data": "", "timestamp": "2026-01-31 09:30"}"#,
            "`timestamp` is not a time",
        ),
        (
            r#"{"data": "", "timestamp": "1969-12-31T00:00:00Z"}"#,
            "1970",
        ),
        (r#"{"data": "", "stream": "absent"}"#, "UNKNOWN_STREAM"),
        (&long_key.to_string(), "record key, and the limit"),
        (&too_large.to_string(), "TOO_LARGE"),
    ];
    for (line, cause) in cases {
        let input = format!("{{\"data\": \"good\"}}\n\n{line}\n{{\"data\": \"later\"}}\n");
        let mut publisher = server.start_with_input(&["publish", "--input=json"], input.as_bytes());
        publisher
            .wait()
            .fails(1, &["line 3: ", cause, "1 of the 1"]);
    }
    assert_eq!(server.run(&["read"]).text(), "good\n".repeat(cases.len()));
}

#[test]
fn idempotency_key_is_reused_if_only_the_attributes_differ() {
    let server = TestServer::serving(&[]);
    let mut publisher = server
        .log()
        .publisher()
        .stop_on_refusal(false)
        .open()
        .unwrap();
    let mut append = |record: NewRecord| {
        let mut batch = Batch::new();
        batch.set_key("once");
        batch.push_record(&record).unwrap();
        publisher.append(&batch)
    };
    let first = NewRecord::new(b"v").record_key(b"k");
    assert!(!append(first).unwrap().deduplicated);
    assert!(append(first).unwrap().deduplicated);
    // The value of the second has the bytes that encode the first record.
    for other in [first.record_key(b"j"), NewRecord::new(b"\x02\x01kv")] {
        assert_eq!(
            append(other).unwrap_err().code(),
            ErrorCode::IdempotencyKeyReused
        );
    }
}

#[test]
fn client_of_wire_version_1_reads_only_the_values() {
    let (server, address) = serve_with_broker();
    let sent = publish_random(&server.log(), "default", &mut Rng::with_seed(seed()));
    let mut reader = RawWireClient::greeted(&address, "");
    reader.send(ClientFrame::Read {
        scope: StreamScope::DEFAULT,
        start: ReadStart::FirstKept,
        end: 0,
        durable: true,
        reliable: false,
        events: false,
    });
    let mut values = Vec::new();
    loop {
        match reader.next().unwrap() {
            BrokerFrame::Records {
                flags,
                crc,
                payload,
                ..
            } => {
                assert_eq!((flags, crc), (0, crc32c(payload.0)));
                let records = BatchPayload::parse(flags, payload.0).unwrap().records;
                values.extend(records.map(<[u8]>::to_vec));
            }
            BrokerFrame::End {} => break,
            _ => {}
        }
    }
    assert!(
        values
            .into_iter()
            .eq(sent.into_iter().map(|it| it.data.unwrap_or_default()))
    );
}

#[test]
fn broker_refuses_malformed_attributes() {
    let (server, address) = serve_with_broker();
    // No first byte, an unknown bit, a key that is cut off, and a null value with bytes.
    for payload in [&b"\0"[..], b"\x01\x40", b"\x02\x02\x05", b"\x02\x08x"] {
        let (mut peer, _) = RawWireClient::opened(&address, Order::Strict, "");
        let frame = encoded(ClientFrame::Batch {
            client_seq: ClientSeq(1),
            flags: BatchHeader::ATTRIBUTES,
            stream: StreamId::DEFAULT,
            records: 1,
            crc: crc32c_append(peer.seed, payload),
            payload: TrailingBytes(payload),
        });
        peer.socket.write_all(&frame).unwrap();
        assert!(peer.final_error().contains("attributes that are malformed"));
    }
    assert_eq!(server.run(&["read"]).text(), "");
}
