//! Reading one stream among many, with the index and without it.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use embarcadero::{ErrorCode, Log, Stream, Visibility};
use embarcadero_test_skip::skip;

use super::{batch, both_ways, filled, read};
use crate::support::process::TestServer;
use crate::support::{NO_JOURNAL, numbers, seed, wait_until};

const RECORDS: u64 = 300;
const SETTINGS: [&str; 1] = ["journal.segment_size=256KiB"];

/// Appends the numbers up to `RECORDS` to each of three streams, in batches of random size. Records
/// of the default stream keep the batches far apart.
fn scatter(log: &Log, noise: usize) -> Vec<Stream> {
    let streams = log
        .create_streams(["a", "b", "c"], Visibility::Public)
        .unwrap();
    let mut publisher = log.publisher().batch_size(0).open().unwrap();
    let mut random = fastrand::Rng::with_seed(seed());
    let mut lasts = [0; 3];
    while lasts != [RECORDS; 3] {
        let index = random.usize(..3);
        let records = numbers(lasts[index] + 1..=RECORDS.min(lasts[index] + random.u64(1..4)));
        lasts[index] += records.len() as u64;
        if !records.is_empty() {
            publisher
                .send_batch(&batch(&streams[index], &records.join(" ")))
                .unwrap();
        }
        for _ in 0..random.usize(..noise) {
            publisher.send(&[b'.'; 200]).unwrap();
        }
    }
    publisher.close().unwrap();
    streams
}

fn check_every_start(log: &Log, stream: &Stream) {
    let reader = || log.reader().stream(stream);
    let all: Vec<_> = reader().open().unwrap().map(Result::unwrap).collect();
    assert_eq!(read(reader()), numbers(1..=RECORDS));
    for number in [1, 2, 3, 4, 150, 151, 152, RECORDS, RECORDS + 1, RECORDS + 9] {
        assert_eq!(
            read(reader().from(number)),
            numbers(number..=RECORDS),
            "from {number}"
        );
        assert_eq!(
            read(reader().last(number)),
            numbers(RECORDS.saturating_sub(number) + 1..=RECORDS),
            "last {number}"
        );
    }
    let from = |is_wanted: &dyn Fn(&embarcadero::Record) -> bool| {
        numbers(
            all.iter()
                .filter(|it| is_wanted(it))
                .map(|it| it.stream_seq.0),
        )
    };
    let middle = &all[200];
    assert_eq!(
        read(reader().from_entry(middle.global_seq.0)),
        from(&|it| it.global_seq >= middle.global_seq)
    );
    assert_eq!(
        read(reader().since(middle.time)),
        from(&|it| it.time >= middle.time)
    );
    assert_eq!(
        read(reader().since(SystemTime::UNIX_EPOCH).events()),
        numbers(1..=RECORDS)
    );
    assert!(read(reader().last(0)).is_empty());
}

fn index_files(site: &TestServer) -> Vec<PathBuf> {
    let paths = fs::read_dir(&site.dir)
        .unwrap()
        .map(|it| it.unwrap().path());
    paths
        .filter(|it| {
            it.file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .starts_with("index")
        })
        .collect()
}

fn await_index(site: &TestServer) {
    wait_until("the index has it all", || {
        // A server that has just started may still add an entry of its own.
        let end = format!("-{}", site.status("/durable_seq"));
        site.dir.join("index").exists()
            && index_files(site)
                .iter()
                .any(|it| it.to_str().unwrap().ends_with(&end))
    });
}

/// The bytes that this thread has read from files.
fn bytes_read() -> u64 {
    let statistics = fs::read_to_string("/proc/thread-self/io").unwrap();
    statistics
        .lines()
        .find_map(|line| line.strip_prefix("rchar: "))
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn every_start_is_found_in_the_region_and_in_the_journal() {
    both_ways(&SETTINGS, |log| {
        check_every_start(log, &scatter(log, 100)[1])
    });
    both_ways(&[NO_JOURNAL], |log| {
        check_every_start(log, &scatter(log, 2)[1])
    });
}

#[test]
fn index_that_is_damaged_or_missing_changes_no_answer_and_is_rebuilt() {
    let mut site = TestServer::serving(&SETTINGS);
    let log = site.log();
    let streams = scatter(&site.log(), 100);
    let garble = |path: PathBuf| {
        fs::write(&path, vec![7; fs::metadata(&path).unwrap().len() as usize]).unwrap()
    };
    let harms: [&dyn Fn(PathBuf); 4] = [
        &drop,
        &|path| _ = (!path.ends_with("index")).then(|| garble(path)),
        &garble,
        &|path| fs::remove_file(path).unwrap(),
    ];
    for harm in harms {
        await_index(&site);
        site.stop();
        index_files(&site).into_iter().for_each(harm);
        check_every_start(&log, &streams[2]);
        site.serve(&SETTINGS);
        await_index(&site);
        wait_until("it is whole again", || {
            site.run(&["verify"]).status.success()
        });
    }
}

#[test]
fn page_of_one_stream_reads_little_of_a_large_log() {
    if !fs::exists("/proc/thread-self/io").unwrap() {
        return skip("io-accounting", "this kernel has no /proc/thread-self/io");
    }
    let mut site = TestServer::serving(&[]);
    let log = site.log();
    let streams = scatter(&site.log(), 1000);
    await_index(&site);
    site.stop();
    site.serve(&[]);
    let size = site
        .segments()
        .iter()
        .map(|it| fs::metadata(it).unwrap().len())
        .sum::<u64>();
    let before = bytes_read();
    for from in [1, 140, 296] {
        let page = log
            .reader()
            .stream(&streams[0])
            .from(from)
            .open()
            .unwrap()
            .take(5);
        assert!(page.map(|it| it.unwrap().stream_seq.0).eq(from..from + 5));
    }
    assert!(
        bytes_read() - before < size / 10,
        "{} of {size} bytes",
        bytes_read() - before
    );
}

#[test]
fn retention_trims_each_stream_at_its_own_number() {
    let site = TestServer::serving(&[SETTINGS[0], "journal.retain_size=1MiB"]);
    let log = site.log();
    let early = filled(&log, "early", 7);
    let mut idle = log
        .reader()
        .stream(&filled(&log, "idle", 2))
        .follow()
        .open()
        .unwrap();
    assert_eq!(idle.by_ref().take(2).count(), 2);
    let streams = scatter(&log, 300);
    wait_until("retention has caught up", || site.segments().len() <= 6);
    let kept = read(log.reader().stream(&streams[0]));
    let error = log.reader().stream(&streams[0]).from(1).open().unwrap_err();
    let first = error.number().unwrap();
    assert!(
        error.code() == ErrorCode::Trimmed
            && first > 1
            && kept.ends_with(&numbers(first..=RECORDS))
    );
    assert_eq!(
        log.reader()
            .stream(&early)
            .from(7)
            .open()
            .unwrap_err()
            .number(),
        Some(8)
    );
    assert!(
        read(log.reader().stream(&early).from(8)).is_empty()
            && read(log.reader().stream(&early)).is_empty()
    );
    // Retention has overtaken the idle reader, but the reader has missed no record of its own
    // stream.
    site.start_with_input(&["publish", "--stream=idle"], b"3")
        .wait()
        .ok();
    assert_eq!(idle.next().unwrap().unwrap().data, b"3");
}

#[test]
fn hole_that_a_repair_leaves_is_told_to_the_streams_that_had_records_in_it() {
    let mut site = TestServer::serving(&SETTINGS);
    let log = site.log();
    let quiet = filled(&log, "quiet", 1);
    let streams = scatter(&log, 100);
    site.start_with_input(&["publish", "--stream=quiet"], b"2")
        .wait()
        .ok();
    site.stop();
    fs::remove_file(&site.segments()[5]).unwrap();
    site.run(&["repair", "--yes"]).ok();
    site.serve(&SETTINGS);
    for is_indexed in [false, true] {
        is_indexed.then(|| await_index(&site));
        assert_eq!(read(log.reader().stream(&quiet)), ["1", "2"]);
        let found: Vec<_> = log
            .reader()
            .stream(&streams[0])
            .open()
            .unwrap()
            .map(|it| it.map(|it| it.stream_seq.0))
            .collect();
        let at = found.iter().position(Result::is_err).unwrap();
        let after = *found[at + 1].as_ref().unwrap();
        assert!(
            found[at]
                .as_ref()
                .unwrap_err()
                .to_string()
                .ends_with(&format!("records {} to {}", at + 1, after - 1))
        );
        assert!(
            found
                .into_iter()
                .flatten()
                .eq((1..=at as u64).chain(after..=RECORDS))
        );
    }
    assert_eq!(log.stream("a").unwrap().last_seq.0, RECORDS);
    site.run(&["verify"]).ok();
}
