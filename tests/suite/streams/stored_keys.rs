//! Idempotency keys that have left the memory for files, and keys with lifetimes of their own.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use embarcadero::{Batch, ErrorCode, Key, Log, Stream, StreamSettings, Visibility};

use super::{batch, both_ways, contents, filled, keyed, writer};
use crate::support::cluster::ClusterProcesses;
use crate::support::process::{TestServer, lines};
use crate::support::{EmbeddedSequencer, counter, numbers, wait_until};

/// Sends each number with itself as its key, without waiting. Returns how many were deduplicated.
fn send_all(log: &Log, stream: &Stream, numbers: Range<u64>) -> u64 {
    let mut publisher = log.publisher().open().unwrap();
    for number in numbers {
        let text = number.to_string();
        publisher.send_batch(&keyed(stream, &text, &text)).unwrap();
    }
    publisher.close().unwrap().deduplicated
}

fn key_files(site: &TestServer) -> Vec<PathBuf> {
    let paths = fs::read_dir(&site.dir)
        .unwrap()
        .map(|it| it.unwrap().path());
    let is_key_file = |path: &PathBuf| path.to_str().unwrap().contains("/keys-");
    let mut files: Vec<_> = paths.filter(is_key_file).collect();
    files.sort();
    files
}

#[test]
fn far_more_keys_than_fit_in_memory_are_all_taken_and_all_remembered() {
    for topology in ["sequencer.topology=fused", "sequencer.topology=sharded"] {
        let settings = [
            "keys.max=20000",
            "journal.retain_size=4MiB",
            "sequencer.shadow=true",
            topology,
        ];
        let mut site = TestServer::serving(&settings);
        let log = site.log();
        let room = filled(&log, "room", 0);
        assert_eq!(send_all(&log, &room, 0..150_000), 0);
        assert_eq!(send_all(&log, &room, 0..20_000), 20_000);
        assert_eq!(counter(&log, "keys"), 150_000);
        assert!(!site.server().stderr().contains("model"));

        site.server = None;
        site.serve(&settings);
        assert_eq!(send_all(&log, &room, 120_000..160_000), 30_000);
        let reused = writer(&log)
            .append(&keyed(&room, "7", "other"))
            .unwrap_err();
        assert_eq!(reused.code(), ErrorCode::IdempotencyKeyReused);
        let oldest = writer(&log).append(&keyed(&room, "0", "0")).unwrap();
        assert_eq!((oldest.stream_seq.0, oldest.deduplicated), (1, true));
        assert_eq!(log.stream("room").unwrap().last_seq.0, 160_000);
        site.run(&["verify"]).ok();
    }
}

#[test]
fn batches_stay_in_order_around_those_whose_keys_are_looked_up() {
    both_ways(&["keys.max=200"], |log| {
        let [old, new] = ["old", "new"].map(|name| filled(log, name, 0));
        let atomic = |number: u64| {
            let mut whole = Batch::atomic(&[batch(&new, "0"), batch(&old, "part")]).unwrap();
            whole.set_key(u128::from(number));
            whole
        };
        writer(log).append(&atomic(1)).unwrap();
        send_all(log, &old, 0..1000);
        let mut publisher = log.publisher().open().unwrap();
        for number in 1..=1000 {
            let text = (number % 700).to_string();
            publisher.send_batch(&keyed(&old, &text, &text)).unwrap();
            if number % 100 == 0 {
                publisher.send_batch(&atomic(1)).unwrap();
            }
            publisher
                .send_batch(&batch(&new, &number.to_string()))
                .unwrap();
        }
        assert_eq!(publisher.close().unwrap().deduplicated, 1010);
        assert_eq!(contents(log, &new), numbers(0..=1000));
    });
}

#[test]
fn next_leader_of_a_cluster_knows_the_keys_in_its_own_files() {
    let mut cluster = ClusterProcesses::serving(&["keys.max=1000"]);
    let log = cluster.log();
    let room = filled(&log, "room", 0);
    for round in 0..2 {
        assert_eq!(send_all(&log, &room, 0..4000 * (round + 1)), 4000 * round);
        let leader = cluster.settle();
        cluster.kill(leader);
        cluster.start(leader);
        cluster.settle();
    }
    assert_eq!(send_all(&log, &room, 0..8000), 8000);
    assert_eq!(contents(&log, &room), numbers(0..8000));
}

#[test]
fn damaged_copy_is_passed_over_and_a_key_in_two_damaged_copies_is_never_taken_for_new() {
    let settings = ["keys.max=2"];
    let mut site = TestServer::serving(&settings);
    let log = site.log();
    let room = filled(&log, "room", 0);
    send_all(&log, &room, 0..6);
    wait_until("the files have been merged", || key_files(&site).len() == 2);
    site.stop();
    site.serve(&["keys.max=1000"]);
    let files = key_files(&site);
    let damage = |path: &PathBuf| {
        let mut bytes = fs::read(path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
    };
    for path in files.iter().filter(|it| it.extension().unwrap() == "1") {
        damage(path);
    }
    assert_eq!(send_all(&log, &room, 0..6), 6);
    for path in files.iter().filter(|it| it.extension().unwrap() == "2") {
        damage(path);
    }
    let refusal = writer(&log).append(&keyed(&room, "0", "0")).unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Damaged);
    assert_eq!(send_all(&log, &room, 6..9), 0);

    // The journal still has every entry, so the next start rebuilds the files.
    site.stop();
    site.serve(&settings);
    assert_eq!(send_all(&log, &room, 0..9), 9);
}

#[test]
fn stream_has_its_own_lifetime_for_keys_through_restarts() {
    let settings = ["keys.max=4", "keys.ttl=1s"];
    let mut site = TestServer::serving(&settings);
    let log = site.log();
    site.run(&["stream", "create", "long", "--key-ttl=forever"])
        .ok();
    site.run(&["stream", "create", "short", "--key-ttl=100ms"])
        .ok();
    let listed = site
        .run(&["stream", "list", "--prefix=short", "--json"])
        .json();
    assert_eq!(listed[0]["key_ttl"], "100ms");
    let [long, short] = ["long", "short"].map(|name| log.stream(name).unwrap());
    let plain = filled(&log, "plain", 0);
    for stream in [&long, &plain, &short] {
        assert_eq!(send_all(&log, stream, 0..5), 0);
    }
    wait_until("only the lasting keys are left", || {
        counter(&log, "keys") == 5
    });
    site.server = None;
    site.serve(&settings);
    wait_until("the time has passed again", || counter(&log, "keys") == 5);
    let repeated = [&long, &plain, &short].map(|stream| send_all(&log, stream, 0..5));
    assert_eq!(repeated, [5, 0, 0]);
}

#[test]
fn brief_key_expires_whatever_the_settings_say() {
    use embarcadero_protocol::LogAge;
    use embarcadero_sequencer::keys::KeyLifetime;

    let forever = Some(Duration::MAX);
    let end = KeyLifetime::new(&Key::brief(7), forever, LogAge(0)).fixed_end();
    assert_eq!(end, Some(LogAge(0) + Key::BRIEF_TTL));
    assert_eq!(
        KeyLifetime::new(&Key::from(7), None, LogAge(0)).fixed_end(),
        None
    );
}

#[test]
fn keys_of_a_deleted_stream_leave_the_disk_although_they_would_never_expire() {
    let site = TestServer::serving(&["keys.max=100", "journal.segment_size=64KiB"]);
    let log = site.log();
    let forever = StreamSettings::default().key_ttl(Duration::MAX);
    let rooms = log
        .create_streams_with(["room"], Visibility::Public, forever)
        .unwrap();
    send_all(&log, &rooms[0], 0..500);
    assert!(!key_files(&site).is_empty());
    log.delete_stream("room").unwrap();
    wait_until("no key file is left", || {
        site.publish(&lines("p", 500, 200));
        key_files(&site).is_empty()
    });
}

#[test]
fn without_a_journal_the_table_is_the_limit_and_a_deleted_stream_frees_its_share() {
    let server = EmbeddedSequencer::start(&["journal.enabled=false", "keys.max=4"]);
    let log = &server.log;
    let [kept, deleted] = ["kept", "deleted"].map(|name| filled(log, name, 0));
    send_all(log, &kept, 0..2);
    send_all(log, &deleted, 0..2);
    let refusal = writer(log).append(&keyed(&kept, "2", "2")).unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::TableFull);
    log.delete_stream("deleted").unwrap();
    assert_eq!(send_all(log, &kept, 0..4), 2);
}
