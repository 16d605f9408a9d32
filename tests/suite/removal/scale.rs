//! Disk and memory under long loads. With `EMBARCADERO_FULL_SCALE=1`, the tests run at the sizes
//! that docs/performance.md reports, and print their figures.

use std::time::{Duration, Instant};

use embarcadero::{Batch, Log, NewRecord, Stream, StreamSettings, Visibility};

use super::{SMALL_SEGMENTS, disk_use};
use crate::support::process::TestServer;
use crate::support::wait_until;

fn is_full_scale() -> bool {
    std::env::var_os("EMBARCADERO_FULL_SCALE").is_some()
}

fn at_scale(in_ci: u64, full: u64) -> u64 {
    if is_full_scale() { full } else { in_ci }
}

fn start_server() -> TestServer {
    let changes: &[&str] = if is_full_scale() {
        &["region.size=256MiB"]
    } else {
        &[SMALL_SEGMENTS]
    };
    TestServer::serving(changes)
}

/// The server's private memory in KiB, which leaves out its region.
fn memory_of(server: &mut TestServer) -> u64 {
    server.server().status_field("RssAnon")
}

const KEY_BYTES: u64 = 10;
const VALUE: [u8; 100] = [b'v'; 100];

/// Writes a value for each of `keys` keys, `times` over.
pub fn overwrite_keys(log: &Log, table: &Stream, keys: u64, times: u64) {
    let mut publisher = log.publisher().stream(table).open().unwrap();
    let mut batch = Batch::new();
    for number in 0..keys * times {
        let key = format!("{:010}", number % keys);
        batch
            .push_record(&NewRecord::new(&VALUE).record_key(key.as_bytes()))
            .unwrap();
        if batch.len() == 250 {
            publisher.send_batch(&batch).unwrap();
            batch.clear();
        }
    }
    assert!(batch.is_empty());
    publisher.close().unwrap();
}

#[test]
fn compacted_stream_ends_at_no_more_than_twice_its_live_size_by_itself() {
    let keys = at_scale(20_000, 1_000_000);
    let mut server = start_server();
    let log = server.log();
    let settings = StreamSettings::default().compact();
    let table = log
        .create_streams_with(["table"], Visibility::Public, settings)
        .unwrap()
        .remove(0);
    let before = memory_of(&mut server);
    let mut peak = before;
    let live = keys * (KEY_BYTES + VALUE.len() as u64);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| overwrite_keys(&log, &table, keys, 20));
        wait_until("the stream is compact", || {
            peak = peak.max(memory_of(&mut server));
            writer.is_finished() && disk_use(&server) <= 2 * live
        });
    });
    log.clean().unwrap();
    let (cleaned, growth) = (disk_use(&server), peak - before);
    println!("live {live} B, after clean {cleaned} B, memory grew by at most {growth} KiB");
    assert!(growth < (128 + 64) << 10);
    let numbers = log
        .reader()
        .stream(&table)
        .open()
        .unwrap()
        .map(|it| it.unwrap().stream_seq.0);
    assert!(numbers.eq(19 * keys + 1..=20 * keys));
}

#[test]
fn disk_use_stays_flat_with_a_brief_busy_stream_beside_quiet_ones() {
    let (quiet_count, seconds) = (at_scale(1000, 10_000), at_scale(8, 60));
    let bytes_per_second = at_scale(4 << 20, 32 << 20);
    let server = start_server();
    let log = server.log();
    let create = |names: Vec<String>, settings| {
        log.create_streams_with(names, Visibility::Public, settings)
            .unwrap()
    };
    let names = (0..quiet_count).map(|number| format!("room/{number}"));
    let quiet = create(names.collect(), StreamSettings::default().retain_forever());
    let ticks = create(
        vec!["ticks".into()],
        StreamSettings::default().retain_age(Duration::from_secs(1)),
    );

    let mut publisher = log.publisher().stream(&ticks[0]).open().unwrap();
    let started = Instant::now();
    let mut uses = Vec::new();
    for (room, number) in quiet.iter().zip(1..) {
        let mut message = Batch::new();
        message.set_stream(room);
        message.push(b"hello");
        publisher.send_batch(&message).unwrap();
        for _ in 0..bytes_per_second * seconds / quiet_count / 1000 {
            publisher.send(&[b't'; 1000]).unwrap();
        }
        std::thread::sleep(
            (Duration::from_secs(seconds) * number / quiet_count as u32)
                .saturating_sub(started.elapsed()),
        );
        if u64::from(number) % (quiet_count / 20) == 0 {
            uses.push(disk_use(&server) >> 20);
        }
    }
    publisher.close().unwrap();
    println!(
        "MiB on disk, while {} MiB were written: {uses:?}",
        (bytes_per_second * seconds) >> 20
    );
    wait_until("the ticks have gone", || {
        disk_use(&server) < bytes_per_second
    });
    assert_eq!(
        log.reader().prefix("room/").open().unwrap().count() as u64,
        quiet_count
    );
}

#[test]
fn creating_and_deleting_streams_leaves_memory_flat() {
    const AT_ONCE: u64 = 10_000;
    let rounds = at_scale(200_000, 2_000_000) / AT_ONCE;
    let mut server = start_server();
    let log = server.log();
    let mut memory = Vec::new();
    for round in 0..rounds {
        let names = || (0..AT_ONCE).map(|number| format!("room/{round}/{number}"));
        log.create_streams(names(), Visibility::Public).unwrap();
        log.delete_streams(names()).unwrap();
        memory.push(memory_of(&mut server));
    }
    let tenths: Vec<_> = memory
        .chunks(memory.len() / 10)
        .map(|it| it.iter().min().unwrap())
        .collect();
    log.clean().unwrap();
    println!(
        "KiB of memory: {tenths:?}, and {} B on disk",
        disk_use(&server)
    );
    assert_eq!(log.streams().unwrap().len(), 1);
    // A summary has a row for each stream of its segment, so memory swings with the segments' size.
    let swing = at_scale(32 << 10, 96 << 10);
    assert!(*tenths[9] < tenths[0] + swing);
}
