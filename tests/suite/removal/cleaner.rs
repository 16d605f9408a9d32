//! Retention, compaction, and the cleaner's own decisions.

use std::fs;
use std::time::Duration;

use embarcadero::{ErrorCode, StreamSettings, Visibility};
use fastrand::Rng;

use super::{SMALL_SEGMENTS, assert_gone, disk_use, files_with, fill, numbers_in, publish, read};
use crate::support::hang::HungFile;
use crate::support::process::TestServer;
use crate::support::volume::Volume;
use crate::support::{seed, wait_until};

#[test]
fn busy_stream_does_not_take_a_quiet_one_with_it() {
    let server = TestServer::serving(&[SMALL_SEGMENTS, "journal.retain_size=2MiB"]);
    server
        .run(&["stream", "create", "quiet", "--retain-age=forever"])
        .ok();
    publish(&server, "quiet", "hello\n");
    let log = server.log();
    let ticks = fill(&log, "ticks", "tick", 12_000);
    wait_until("the old ticks have gone", || disk_use(&server) < 7 << 20);
    log.clean().unwrap();
    assert_eq!(read(&server, "quiet", &[]).text(), "hello\n");
    let kept = numbers_in(&log, &ticks);
    assert!((2000..4500).contains(&kept.len()) && kept.iter().copied().eq(kept[0]..=12_000));
    read(&server, "ticks", &["--from=1"]).fails(1, &["TRIMMED", &format!("is {}", kept[0])]);
    let lines = server.run(&["read", "--all", "--events", "--json"]).json();
    assert!(
        lines
            .iter()
            .any(|it| it["stream"] == "ticks" && it["before"] == kept[0])
    );
    assert_eq!(log.stream_usage().unwrap()[2].first_seq.0, kept[0]);
    server.run(&["verify"]).ok();
}

#[test]
fn stream_keeps_to_its_own_size_and_age_without_being_asked() {
    let server = TestServer::serving(&[SMALL_SEGMENTS]);
    server
        .run(&["stream", "create", "sized", "--retain-size=100KiB"])
        .ok();
    server
        .run(&["stream", "create", "brief", "--retain-age=1s"])
        .ok();
    let log = server.log();
    let others = fill(&log, "others", "other", 100);
    let brief = fill(&log, "brief", "brief", 3);
    let sized = fill(&log, "sized", "sized", 3000);
    wait_until("the brief records have gone", || {
        files_with(&server.dir, "brief-").is_empty()
    });
    assert!(numbers_in(&log, &brief).is_empty());
    let error = log
        .reader()
        .stream(&brief)
        .from(2)
        .open()
        .and_then(|mut it| it.next().transpose());
    assert_eq!(
        error.map_err(|it| (it.code(), it.number())),
        Err((ErrorCode::Trimmed, Some(4)))
    );
    log.clean().unwrap();
    assert!(numbers_in(&log, &sized).into_iter().eq(2881..=3000));
    assert_eq!(numbers_in(&log, &others).len(), 100);
}

#[test]
fn compaction_keeps_each_keys_last_value_and_drops_a_null_after_its_delay() {
    let server = TestServer::serving(&[]);
    server.run(&["stream", "create", "table", "--compact"]).ok();
    let input = r#"{"record_key":"a","data":"old-a"}
        {"record_key":"gone","data":"old-b"}
        {"data":"no key"}
        {"record_key":"a","data":"new-a"}
        {"record_key":"gone","data":null}"#;
    let arguments = ["publish", "--stream=table", "--input=json"];
    server
        .start_with_input(&arguments, input.as_bytes())
        .wait()
        .ok();
    let numbers = || numbers_in(&server.log(), &server.log().stream("table").unwrap());
    server.run(&["clean"]).ok();
    assert_eq!(numbers(), [3, 4, 5]);
    assert_gone(&server, "old-");
    assert_eq!(
        read(&server, "table", &["--from=1", "--count=1"]).text(),
        "no key\n"
    );

    server
        .run(&["stream", "set", "table", "--tombstone-delay=1ms"])
        .ok();
    wait_until("the null value has gone", || {
        server.run(&["clean"]).ok();
        numbers() == [3, 4]
    });
    assert_gone(&server, "gone");
    server.run(&["verify"]).ok();
}

#[test]
fn segment_is_rewritten_only_when_that_pays_or_a_removal_has_waited() {
    let mut server = TestServer::serving(&[SMALL_SEGMENTS]);
    let log = server.log();
    fill(&log, "kept", "kept", 3000);
    fill(&log, "doomed", "doomed", 3000);
    fill(&log, "later", "later", 1500);
    log.erase_records("kept", [7]).unwrap();
    log.delete_stream("doomed").unwrap();
    wait_until("the deleted stream's segments have gone", || {
        files_with(&server.dir, "doomed-1500-").is_empty()
    });
    assert_eq!(files_with(&server.dir, "kept-7-").len(), 1);
    server.stop();
    server.serve(&[SMALL_SEGMENTS, "cleaner.max_delay=1s"]);
    wait_until("all has gone", || {
        files_with(&server.dir, "kept-7-").is_empty()
            && files_with(&server.dir, "doomed").is_empty()
    });
}

#[test]
fn cleaner_that_is_killed_at_any_time_loses_nothing() {
    let mut random = Rng::with_seed(seed());
    let mut server = TestServer::serving(&[SMALL_SEGMENTS]);
    for round in 1..=8 {
        for _ in 0..5 {
            fill(&server.log(), "kept", "kept", 100);
            fill(&server.log(), "doomed", "doomed", 300);
        }
        server.log().delete_stream("doomed").unwrap();
        let cleaning = server.start(&["clean"]);
        let temporary = server.dir.join("cleaning");
        wait_until("a rewrite has begun", || {
            temporary.exists() || files_with(&server.dir, "doomed-").is_empty()
        });
        std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
        server.lose_region();
        drop(cleaning);
        server.run(&["verify"]).ok();
        server.serve(&[SMALL_SEGMENTS]);
        let log = server.log();
        assert!(
            numbers_in(&log, &log.stream("kept").unwrap())
                .into_iter()
                .eq(1..=round * 500)
        );
        assert_eq!(
            log.reader().all().open().unwrap().count() as u64,
            round * 500
        );
    }
    server.run(&["clean"]).ok();
    assert_gone(&server, "doomed");
}

#[test]
fn cleaner_frees_a_disk_that_has_less_room_than_a_segment() {
    let Some(volume) = Volume::tmpfs(64) else {
        return;
    };
    let mut server = TestServer::new();
    server.dir = volume.root.join("log");
    server.serve(&["journal.segment_size=4MiB"]);
    let log = server.log();
    for _ in 0..10 {
        fill(&log, "kept", "kept", 100);
        fill(&log, "doomed", "doomed", 1900);
    }
    let space = nix::sys::statvfs::statvfs(&volume.root).unwrap();
    let free = space.blocks_available() * space.fragment_size();
    fs::write(
        volume.root.join("filler"),
        vec![1; free as usize - (100 << 10)],
    )
    .unwrap();
    log.delete_stream("doomed").unwrap();
    assert_eq!(log.clean().unwrap(), Default::default());
    assert_gone(&server, "doomed");
    assert_eq!(numbers_in(&log, &log.stream("kept").unwrap()).len(), 1000);
    server.stop();
}

#[test]
fn compaction_with_too_little_memory_for_all_keys_takes_more_passes() {
    let server = TestServer::serving(&[SMALL_SEGMENTS, "cleaner.memory=64KiB"]);
    let log = server.log();
    let settings = StreamSettings::default().compact();
    let table = log
        .create_streams_with(["table"], Visibility::Public, settings)
        .unwrap()
        .remove(0);
    super::scale::overwrite_keys(&log, &table, 5000, 3);
    log.clean().unwrap();
    assert!(numbers_in(&log, &table).into_iter().eq(10_001..=15_000));
}

#[test]
fn null_value_outlives_the_values_before_it_and_its_number_outlives_the_snapshot() {
    let mut server = TestServer::serving(&[]);
    server
        .run(&[
            "stream",
            "create",
            "table",
            "--compact",
            "--tombstone-delay=1ms",
        ])
        .ok();
    for line in [
        r#"{"record_key":"k","data":"v"}"#,
        r#"{"record_key":"k","data":null}"#,
    ] {
        let arguments = ["publish", "--stream=table", "--input=json"];
        server
            .start_with_input(&arguments, line.as_bytes())
            .wait()
            .ok();
    }
    let log = server.log();
    let table = log.stream("table").unwrap();
    log.clean().unwrap();
    assert_eq!(numbers_in(&log, &table), [2]);
    wait_until("the null value has gone", || {
        log.clean().unwrap();
        numbers_in(&log, &table).is_empty()
    });
    server.stop();
    for name in embarcadero_storage::snapshot::FILES {
        fs::remove_file(server.dir.join(name)).unwrap();
    }
    server.run(&["repair", "--yes"]).ok();
    server.serve(&[]);
    assert_eq!(server.log().stream("table").unwrap().last_seq.0, 2);
}

#[test]
fn erased_records_do_not_pass_for_trimmed_once_retention_has_taken_the_streams_creation() {
    let server = TestServer::serving(&[SMALL_SEGMENTS, "journal.retain_size=2MiB"]);
    server.run(&["stream", "create", "room"]).ok();
    fill(&server.log(), "ticks", "tick", 6000);
    wait_until("the creation has gone", || {
        files_with(&server.dir, "tick-1-").is_empty()
    });
    publish(&server, "room", "one\ntwo\n");
    publish(&server, "room", "three\n");
    server.run(&["stream", "erase", "room", "1", "2"]).ok();
    server.run(&["clean"]).ok();
    assert_eq!(read(&server, "room", &["--from=1"]).text(), "three\n");
}

#[test]
fn round_that_has_begun_spares_a_stream_with_new_settings() {
    let server = TestServer::serving(&[SMALL_SEGMENTS]);
    let log = server.log();
    fill(&log, "other", "other", 1);
    fill(&log, "s", "record", 5000);
    log.delete_stream("other").unwrap();
    log.clean().unwrap();

    // The round that sees the limit waits for this file, until the limit has been lifted.
    let hung = HungFile::reads_of(&server.segments()[2]);
    server
        .run(&["stream", "set", "s", "--retain-size", "1KiB"])
        .ok();
    std::thread::sleep(Duration::from_millis(1500));
    server
        .run(&["stream", "set", "s", "--retain-size", "forever"])
        .ok();
    drop(hung);
    log.clean().unwrap();
    assert_eq!(read(&server, "s", &[]).text().lines().count(), 5000);
}

#[test]
fn round_that_has_begun_stops_compacting_a_stream_with_new_settings() {
    let server = TestServer::serving(&[SMALL_SEGMENTS]);
    let log = server.log();
    fill(&log, "other", "other", 1);
    server.run(&["stream", "create", "s"]).ok();
    let line = format!("{{\"record_key\":\"a\",\"data\":\"{:1000}\"}}\n", "");
    let arguments = ["publish", "--stream=s", "--input=json"];
    for _ in 0..5 {
        let input = line.repeat(1000);
        server
            .start_with_input(&arguments, input.as_bytes())
            .wait()
            .ok();
    }
    log.delete_stream("other").unwrap();
    log.clean().unwrap();

    let hung = HungFile::reads_of(&server.segments()[2]);
    server.run(&["stream", "set", "s", "--compact"]).ok();
    std::thread::sleep(Duration::from_millis(1500));
    server.run(&["stream", "set", "s", "--compact=false"]).ok();
    drop(hung);
    log.clean().unwrap();
    assert_eq!(numbers_in(&log, &log.stream("s").unwrap()).len(), 5000);
}

#[test]
fn stream_whose_settings_keep_changing_holds_up_no_other_streams_removal() {
    let server = TestServer::serving(&[SMALL_SEGMENTS, "journal.retain_size=2MiB"]);
    let log = server.log();
    fill(&log, "restless", "restless", 20);
    std::thread::scope(|scope| {
        let remover = scope.spawn(|| {
            fill(&log, "old", "old", 20);
            fill(&log, "doomed", "doomed", 20);
            fill(&log, "busy", "busy", 6000);
            wait_until("the oldest segment has expired", || {
                files_with(&server.dir, "old-1-").is_empty()
            });
            log.delete_stream("doomed").unwrap();
            log.clean().unwrap();
        });
        while !remover.is_finished() {
            log.configure_stream("restless", StreamSettings::default())
                .unwrap();
        }
    });
    assert_gone(&server, "doomed");
    assert_gone(&server, "busy-1-");
    server.run(&["verify"]).ok();
}

#[test]
fn reader_passes_over_the_inputs_that_an_interrupted_merge_has_left() {
    let mut server = TestServer::serving(&[SMALL_SEGMENTS]);
    fill(&server.log(), "s", "record", 5000);
    server.stop();
    let inputs: Vec<_> = server
        .segments()
        .into_iter()
        .map(|path| (fs::read(&path).unwrap(), path))
        .collect();
    server.serve(&[SMALL_SEGMENTS]);
    server
        .run(&["stream", "set", "s", "--retain-size=100KiB"])
        .ok();
    server.run(&["clean"]).ok();
    server.stop();
    let kept = read(&server, "s", &[]).text();
    assert!((100..200).contains(&kept.lines().count()));

    // The directory becomes what it was after the exchange of the merged segment's name.
    fs::write(server.dir.join("cleaning"), &inputs[0].0).unwrap();
    for (bytes, path) in &inputs[1..3] {
        assert!(!path.exists());
        fs::write(path, bytes).unwrap();
    }
    for arguments in [&[][..], &["--last=3000"]] {
        assert!(
            read(&server, "s", arguments).text() == kept,
            "{arguments:?}"
        );
    }
    let output = read(&server, "s", &["--from=1500", "--count=1"]);
    output.fails(1, &["TRIMMED"]);
}

#[test]
fn segment_that_a_crash_has_kept_from_retention_goes_at_the_next_start() {
    let mut server = TestServer::serving(&[SMALL_SEGMENTS]);
    fill(&server.log(), "s", "record", 5000);
    server.stop();
    let oldest = server.segments().remove(0);
    let bytes = fs::read(&oldest).unwrap();
    server.serve(&[SMALL_SEGMENTS, "journal.retain_size=2MiB"]);
    wait_until("retention has removed the segment", || !oldest.exists());
    server.stop();

    fs::write(&oldest, bytes).unwrap();
    server.serve(&[SMALL_SEGMENTS]);
    server.run(&["clean"]).ok();
    assert_gone(&server, "record-1-");
}
