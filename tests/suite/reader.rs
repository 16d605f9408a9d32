//! Where a `Reader` starts, and that it either returns intact bytes or says why it cannot.

use std::time::{Duration, SystemTime};

use embarcadero::{Batch, ClientSeq, ErrorCode, EventKind, Item, Log, Order, ReaderBuilder};
use embarcadero_protocol::{OutgoingLaneHeader, StreamId};
use nix::sys::signal::SIGKILL;

use crate::support::lane::ScriptedLane;
use crate::support::process::TestServer;
use crate::support::{EmbeddedSequencer, NO_JOURNAL, numbers, wait_until};

/// Publishes numbers, three to a batch.
fn publish(log: &Log, range: std::ops::RangeInclusive<u64>) {
    let mut publisher = log.publisher().open().unwrap();
    for chunk in numbers(range).chunks(3) {
        let mut batch = Batch::new();
        for text in chunk.iter() {
            batch.push(text.as_bytes());
        }
        publisher.send_batch(&batch).unwrap();
    }
    publisher.close().unwrap();
}

fn read(builder: ReaderBuilder) -> Vec<String> {
    let text = |record: embarcadero::Result<embarcadero::Record>| {
        let record = record.unwrap();
        assert_eq!(record.data, record.stream_seq.to_string().as_bytes());
        record.stream_seq.to_string()
    };
    builder.open().unwrap().map(text).collect()
}

#[test]
fn reader_starts_at_any_record_even_inside_a_batch() {
    starts_at_any_record(&EmbeddedSequencer::start(&[]).log, 4);
    starts_at_any_record(&EmbeddedSequencer::start(&[NO_JOURNAL]).log, 3);
}

fn starts_at_any_record(log: &Log, second_batch: u64) {
    publish(log, 1..=10);
    let between = SystemTime::now();
    std::thread::sleep(Duration::from_millis(5));
    publish(log, 11..=20);
    for from in 1..=22 {
        assert_eq!(read(log.reader().from(from)), numbers(from..=20));
        assert_eq!(
            read(log.reader().last(from - 1)),
            numbers(22u64.saturating_sub(from).max(1)..=20)
        );
    }
    assert_eq!(read(log.reader().since(between)), numbers(11..=20));
    assert_eq!(read(log.reader().from_entry(second_batch)), numbers(4..=20));
}

#[test]
fn lapped_reader_is_told_and_a_late_one_learns_the_first_record_kept() {
    let EmbeddedSequencer { log, .. } = &EmbeddedSequencer::start(&[NO_JOURNAL]);
    publish(log, 1..=3);
    let mut slow = log.reader().follow().open().unwrap();
    assert_eq!(slow.by_ref().take(3).count(), 3);
    publish(log, 4..=100_000);
    assert_eq!(slow.next().unwrap().unwrap_err().code(), ErrorCode::Lagged);
    assert!(slow.next().is_none());

    let trimmed = log.reader().from(1).open().unwrap_err();
    assert_eq!(trimmed.code(), ErrorCode::Trimmed);
    let kept = numbers(trimmed.number().unwrap()..=100_000);
    assert_eq!(read(log.reader().from(trimmed.number().unwrap())), kept);
    assert_eq!(read(log.reader()), kept);
}

#[test]
fn reader_that_races_a_wrapping_lane_never_sees_torn_bytes() {
    let EmbeddedSequencer { log, .. } =
        &EmbeddedSequencer::start(&["region.size=4MiB", NO_JOURNAL]);
    let mut intact = 0;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut publisher = log.publisher().open().unwrap();
            for number in 1..=40_000u32 {
                publisher.send(&[number as u8; 5000]).unwrap();
            }
        });
        while !writer.is_finished() || intact == 0 {
            for record in log.reader().open().unwrap() {
                match record {
                    Ok(record) => assert!(record.data == [record.stream_seq.0 as u8; 5000]),
                    Err(error) => assert_eq!(error.code(), ErrorCode::Lagged),
                }
                intact += 1;
            }
        }
    });
}

#[test]
fn damaged_batch_is_reported_and_the_reader_goes_on() {
    let EmbeddedSequencer { log, .. } = &EmbeddedSequencer::start(&[]);
    let mut broker = ScriptedLane::new(log);
    let session = broker.open(None, Order::Strict);
    let client_seq = ClientSeq(1);
    let stream = StreamId::DEFAULT;
    broker.write(b"\0\0\x01x", |crc| OutgoingLaneHeader::Batch {
        session,
        client_seq,
        crc: !crc,
        records: 1,
        stream,
        flags: 0,
    });
    broker.send(session, 2);
    let mut reader = log.reader().follow().open().unwrap();
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Corrupt
    );
    assert_eq!(reader.next().unwrap().unwrap().data, b"2");
}

#[test]
fn gaps_and_invalidations_reach_a_reader_that_asks_with_their_clients_names() {
    let EmbeddedSequencer { log, .. } =
        &EmbeddedSequencer::start(&["order4.hold=1ms", "order5.deadline=1ms"]);
    let mut reader = log.reader().follow().events().open().unwrap();
    let mut broker = ScriptedLane::new(log);
    let gap = EventKind::Gap {
        first: ClientSeq(1),
        last: ClientSeq(2),
    };
    let invalidated = EventKind::Invalidated {
        last_valid: ClientSeq(0),
    };
    for (name, order, kind) in [
        ("strict", Order::Strict, invalidated),
        ("lossy", Order::Gapped, gap),
    ] {
        let session = broker.open(Some(name), order);
        broker.send(session, 3);
        let Some(Item::Event(event)) = reader.next_item().unwrap() else {
            panic!("no event")
        };
        assert_eq!(
            (event.client, event.session, event.kind),
            (Some(name), session, kind)
        );
    }
}

#[test]
fn seventeenth_reliable_reader_is_refused_until_one_leaves() {
    let EmbeddedSequencer { log, .. } = &EmbeddedSequencer::start(&[]);
    let open = || log.reader().follow().reliable().open();
    let mut readers: Vec<_> = (0..16).map(|_| open().unwrap()).collect();
    assert_eq!(open().unwrap_err().code(), ErrorCode::TableFull);
    readers.pop();
    wait_until("a slot is free", || open().is_ok());
}

/// True if `bytes` lie in a shared mapping of this process.
fn is_in_shared_memory(bytes: &[u8]) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().any(|line| {
        let fields: Vec<&str> = line.split([' ', '-']).collect();
        let address = |field| usize::from_str_radix(field, 16).unwrap();
        (address(fields[0])..address(fields[1])).contains(&bytes.as_ptr().addr())
            && line.split(' ').nth(1).unwrap().ends_with('s')
    })
}

#[test]
fn batch_that_is_read_in_place_stays_intact_through_a_crash_of_the_server() {
    let mut site = TestServer::serving(&[]);
    let log = site.log();
    let mut reader = log.reader().follow().in_place().open().unwrap();
    let builder = log.publisher().batch_size(0);
    let mut publisher = builder.open().unwrap();
    // A reader that has started in the journal returns to the region once it has caught up.
    publisher.send(b"first").unwrap();
    assert_eq!(reader.next().unwrap().unwrap().data, b"first");
    assert!(reader.next_item_within(Duration::ZERO).unwrap().is_none());
    publisher.send(&[1; 5000]).unwrap();
    let Some(Item::Batch(batch)) = reader.next_item().unwrap() else {
        panic!("the first item is not a batch");
    };
    let held = batch.records().next().unwrap();
    assert!(is_in_shared_memory(held));

    let mut sent = 1u64;
    for _ in 0..2 {
        // Fill the lane, and give the server every chance to release it.
        for _ in 0..20 {
            while publisher
                .try_send(&[(sent + 1) as u8; 5000])
                .unwrap()
                .is_some()
            {
                sent += 1;
                assert!(sent < 10_000, "the reader does not hold the lane");
            }
            publisher.flush().unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        assert!(held == [1; 5000]);
        site.server().signal(SIGKILL);
        site.server().wait();
        site.serve(&[]);
    }
    for number in 2..=sent {
        assert!(reader.next().unwrap().unwrap().data == [number as u8; 5000]);
    }
}

#[test]
fn reliable_reader_gets_a_private_copy_by_default() {
    let server = EmbeddedSequencer::start(&[NO_JOURNAL]);
    let mut reader = server.log.reader().follow().reliable().open().unwrap();
    let mut publisher = server.log.publisher().open().unwrap();
    publisher.send(&[1; 5000]).unwrap();
    let Some(Item::Batch(batch)) = reader.next_item().unwrap() else {
        panic!("the first item is not a batch");
    };
    assert!(!is_in_shared_memory(batch.records().next().unwrap()));
}

#[test]
fn error_of_the_operating_system_is_the_source() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let dir = file.path().join("log");
    let started = embarcadero::Sequencer::start(dir, &crate::support::settings(&[]));
    let error = started.err().unwrap();
    let source = std::error::Error::source(&error).unwrap();
    let kind = source.downcast_ref::<std::io::Error>().unwrap().kind();
    assert_eq!(kind, std::io::ErrorKind::NotADirectory);
}
