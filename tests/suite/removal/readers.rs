//! Every kind of read, compared with a model, while records are removed and the cleaner runs.

use std::collections::BTreeMap;

use embarcadero::{Batch, ErrorCode, Log, Reader, Stream, Visibility};
use embarcadero_storage::index::IndexManifest;
use embarcadero_storage::journal::ReadOnlyJournal;
use fastrand::Rng;

use super::{SMALL_SEGMENTS, fill, numbers_in};
use crate::support::network::ServerWithBrokers;
use crate::support::process::TestServer;
use crate::support::{seed, wait_until};

struct StreamModel {
    stream: Stream,
    last: u64,
    trimmed_through: u64,
    /// Each record that is left, by its number, with its position among all records.
    kept: BTreeMap<u64, u64>,
}

impl StreamModel {
    fn create(log: &Log, index: usize) -> Self {
        Self {
            stream: log
                .create_stream(&format!("s{index}"), Visibility::Public)
                .unwrap(),
            last: 0,
            trimmed_through: 0,
            kept: BTreeMap::new(),
        }
    }
}

fn value_at(position: u64) -> Vec<u8> {
    format!("{position:width$}", width = (position % 7 * 300) as usize).into_bytes()
}

/// Each record's number in its stream, and its position among all records as its value gives that.
fn contents(reader: Reader, counts_all: bool) -> Vec<(u64, u64)> {
    let check = |record: embarcadero::Record| {
        let position = str::from_utf8(&record.data)
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        assert_eq!(record.data, value_at(position));
        assert_eq!(
            record.position.0,
            if counts_all {
                position
            } else {
                record.stream_seq.0
            }
        );
        (record.stream_seq.0, position)
    };
    reader.map(|record| check(record.unwrap())).collect()
}

fn check_reads(log: &Log, models: &[StreamModel], records: u64, random: &mut Rng) {
    let last_of =
        |all: &[(u64, u64)], count: usize| all[all.len().saturating_sub(count)..].to_vec();
    let count = random.usize(..60);
    let model = &models[random.usize(..models.len())];
    let expected: Vec<_> = model.kept.clone().into_iter().collect();
    let one = || log.reader().stream(&model.stream);
    assert_eq!(contents(one().open().unwrap(), false), expected);
    assert_eq!(
        contents(one().last(count as u64).open().unwrap(), false),
        last_of(&expected, count)
    );
    assert!(
        contents(one().reverse().open().unwrap(), false)
            .iter()
            .rev()
            .eq(&expected)
    );
    let from = random.u64(1..=model.last + 1);
    if from <= model.trimmed_through {
        let error = one()
            .from(from)
            .open()
            .and_then(|mut it| it.next().transpose())
            .unwrap_err();
        assert_eq!(
            (error.code(), error.number()),
            (ErrorCode::Trimmed, Some(model.trimmed_through + 1))
        );
    } else {
        let later = expected.iter().filter(|it| it.0 >= from);
        assert!(
            contents(one().from(from).open().unwrap(), false)
                .iter()
                .eq(later)
        );
    }

    let merged = |models: &[StreamModel]| {
        let mut merged: Vec<_> = models.iter().flat_map(|it| it.kept.clone()).collect();
        merged.sort_by_key(|it| it.1);
        merged
    };
    let expected = merged(models);
    let all = || log.reader().all();
    assert_eq!(
        contents(all().last(count as u64).open().unwrap(), true),
        last_of(&expected, count)
    );
    let from = random.u64(1..=records + 1);
    let mut positions = Vec::new();
    for record in all().from(from).open().unwrap() {
        match record {
            Ok(record) => positions.push(record.position.0),
            Err(error) => assert!(error.code() == ErrorCode::Trimmed && error.reader_continues()),
        }
    }
    let later = expected.iter().map(|it| it.1).filter(|&it| it >= from);
    assert!(positions.into_iter().eq(later));
    let two = log
        .reader()
        .streams(models[..2].iter().map(|it| &it.stream));
    assert_eq!(contents(two.open().unwrap(), true), merged(&models[..2]));
}

#[test]
fn every_read_gets_exactly_the_records_that_are_left() {
    let mut random = Rng::with_seed(seed());
    let mut server = ServerWithBrokers::start(1, &[SMALL_SEGMENTS]);
    let logs = [
        server.site.log(),
        Log::connect(server.broker_list()).unwrap(),
    ];
    let mut models: Vec<_> = (0..4)
        .map(|index| StreamModel::create(&logs[0], index))
        .collect();
    let mut records = 0;
    for _ in 0..50 {
        let log = &logs[random.usize(..2)];
        let mut publisher = log.publisher().open().unwrap();
        for _ in 0..20 {
            let model = &mut models[random.usize(..4)];
            let mut batch = Batch::new();
            batch.set_stream(&model.stream);
            for _ in 0..random.usize(1..20) {
                records += 1;
                model.last += 1;
                model.kept.insert(model.last, records);
                batch.push(&value_at(records));
            }
            publisher.send_batch(&batch).unwrap();
        }
        publisher.close().unwrap();

        let index = random.usize(..4);
        let model = &mut models[index];
        let name = model.stream.name.clone();
        match random.usize(..10) {
            0 => {
                log.delete_stream(&name).unwrap();
                *model = StreamModel::create(log, index);
            }
            1..4 => {
                let before = random.u64(1..=model.last + 1);
                log.trim_stream(&name, before).unwrap();
                model.trimmed_through = model.trimmed_through.max(before - 1);
                model.kept = model.kept.split_off(&before);
            }
            _ => {
                let first = random.u64(1..=model.last.max(1));
                let erased: Vec<_> = (first..=model.last)
                    .take(80)
                    .filter(|_| random.usize(..4) > 0)
                    .collect();
                model.kept.retain(|number, _| !erased.contains(number));
                log.erase_records(&name, erased).unwrap();
            }
        }
        if random.usize(..5) == 0 {
            assert_eq!(log.clean().unwrap(), Default::default());
        }
        for log in &logs {
            check_reads(log, &models, records, &mut random);
        }
    }
    server.site.stop();
    check_reads(&server.site.log(), &models, records, &mut random);
    server.site.run(&["verify"]).ok();
}

#[test]
fn reader_with_a_segment_open_goes_on_through_a_merge_and_sees_removals_at_once() {
    let mut server = TestServer::serving(&[SMALL_SEGMENTS]);
    for _ in 0..8 {
        fill(&server.log(), "kept", "kept", 100);
        fill(&server.log(), "doomed", "doomed", 900);
    }
    // In a new region, the reader must use the journal.
    server.stop();
    server.serve(&[SMALL_SEGMENTS]);
    let log = server.log();
    let mut reader = log
        .reader()
        .stream(&log.stream("kept").unwrap())
        .open()
        .unwrap();
    assert_eq!(reader.next().unwrap().unwrap().stream_seq.0, 1);
    let segments = server.segments().len();
    log.delete_stream("doomed").unwrap();
    log.erase_records("kept", [50, 700]).unwrap();
    log.clean().unwrap();
    // How many are merged depends on what the cleaner had begun by itself after the deletion.
    assert!(server.segments().len() < segments);
    let rest = reader.map(|record| record.unwrap().stream_seq.0);
    assert!(rest.eq((2..=800).filter(|it| ![50, 700].contains(it))));
}

#[test]
fn batch_with_more_erased_ranges_than_one_answer_has_is_read_exactly() {
    let server = ServerWithBrokers::start(1, &[]);
    let log = Log::connect(server.broker_list()).unwrap();
    let mut batch = Batch::new();
    for _ in 0..6000 {
        batch.push(b"x");
    }
    log.publisher().open().unwrap().append(&batch).unwrap();
    log.erase_records("default", (2..=6000).step_by(2)).unwrap();
    let numbers = log
        .reader()
        .open()
        .unwrap()
        .map(|it| it.unwrap().stream_seq.0);
    assert!(numbers.eq((1..6000).step_by(2)));
}

#[test]
fn index_is_rebuilt_for_the_segments_that_the_cleaner_has_rewritten() {
    let server = TestServer::serving(&[SMALL_SEGMENTS]);
    let log = server.log();
    let kept = fill(&log, "kept", "kept", 100);
    fill(&log, "doomed", "doomed", 3000);
    let index = || {
        let journal = ReadOnlyJournal::open(&log.local().unwrap().disk)
            .unwrap()
            .unwrap();
        let index = IndexManifest::read(&journal, u64::MAX)
            .unwrap()
            .unwrap_or_default();
        (
            index.files.iter().map(|file| file.rows).sum::<u64>(),
            index.end(),
        )
    };
    let durable = log.status().unwrap().durable_seq;
    wait_until("the index has it all", || index().1 >= durable.0);
    assert!(index().0 > 20);
    log.delete_stream("doomed").unwrap();
    log.clean().unwrap();
    wait_until("the index has only the kept stream", || {
        (1..=5).contains(&index().0)
    });
    assert!(numbers_in(&log, &kept).into_iter().eq(1..=100));
}

#[test]
fn reader_that_is_behind_sees_the_removals_of_the_next_server() {
    for is_killed in [false, true] {
        let mut server = TestServer::serving(&[]);
        let log = server.log();
        let kept = fill(&log, "kept", "kept", 100);
        let mut reader = log.reader().stream(&kept).open().unwrap();
        assert_eq!(reader.next().unwrap().unwrap().stream_seq.0, 1);
        if is_killed {
            server.lose_region();
        } else {
            server.stop();
        }
        server.serve(&[]);
        log.erase_records("kept", [30]).unwrap();
        // A reader looks for another server at most this often.
        std::thread::sleep(embarcadero_io::HEALTH_CHECK_INTERVAL);
        let rest = reader.map(|record| record.unwrap().stream_seq.0);
        assert!(rest.eq((2..=100).filter(|&it| it != 30)));
    }
}

#[test]
fn cursor_of_several_streams_is_told_of_a_trim_ahead_of_it_and_misses_nothing_else() {
    let server = ServerWithBrokers::start(1, &[SMALL_SEGMENTS]);
    let log = server.site.log();
    let run = |is_remote: bool, arguments: &[&str]| {
        if is_remote {
            server.run(arguments)
        } else {
            server.site.run(arguments)
        }
    };
    log.create_streams(["r/a", "r/b", "other"], Visibility::Public)
        .unwrap();
    super::publish(&server.site, "r/a", "a1\na2\n");
    super::publish(&server.site, "r/b", "b1\n");
    super::publish(&server.site, "other", "o1\n");
    super::publish(&server.site, "r/a", "a3\n");
    for is_remote in [false, true] {
        for (cursor, count) in [("hidden", "1"), ("cleaned", "1"), ("past", "2")] {
            run(
                is_remote,
                &["read", "--prefix=r/", "--cursor", cursor, "-n", count],
            )
            .ok();
        }
    }
    log.trim_stream("r/a", 3).unwrap();
    log.trim_stream("other", 2).unwrap();

    for cursor in ["hidden", "cleaned"] {
        for is_remote in [false, true] {
            let read = ["read", "--prefix=r/", "--cursor", cursor];
            let told = run(is_remote, &read);
            assert_eq!(told.stdout, b"b1\na3\n");
            assert_eq!(told.stderr.matches("of the stream").count(), 1);
            told.fails(1, &["TRIMMED", "\"r/a\""]);
            assert_eq!(run(is_remote, &read).text(), "");
        }
        log.clean().unwrap();
    }
    for is_remote in [false, true] {
        let past = run(is_remote, &["read", "--prefix=r/", "--cursor=past"]);
        assert_eq!(past.text(), "b1\na3\n");
        assert_eq!(run(is_remote, &["read", "--all"]).text(), "b1\na3\n");
    }
}

#[test]
fn more_replays_than_a_broker_has_open_files_for_miss_nothing_of_a_partly_erased_batch() {
    // This allows four open files.
    let mut cluster = ServerWithBrokers::start(1, &["broker.max_connections=32"]);
    let log = cluster.log();
    let stream = log.create_stream("s", Visibility::Public).unwrap();
    let mut publisher = log.publisher().stream(&stream).open().unwrap();
    let mut batch = Batch::new();
    for _ in 0..200 {
        batch.push(&[b'x'; 1000]);
    }
    for _ in 0..10 {
        publisher.append(&batch).unwrap();
    }
    publisher.close().unwrap();
    log.erase_records("s", (2..=2000).step_by(2)).unwrap();
    // The records are then in the journal alone.
    cluster.site.stop();
    cluster.serve();

    let log = cluster.log();
    let open = |_| log.reader().stream(&stream).open().unwrap();
    let mut readers: Vec<_> = (0..12).map(open).collect();
    for expected in (1..2000).step_by(2) {
        for reader in &mut readers {
            assert_eq!(reader.next().unwrap().unwrap().stream_seq.0, expected);
        }
    }
}
