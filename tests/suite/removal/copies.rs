//! Removal in every copy of a log: members, followers, backups, and what a repair leaves.

use std::fs;

use super::{SMALL_SEGMENTS, assert_gone, files_with, fill, numbers_in, publish, read};
use crate::support::cluster::{ClusterProcesses, NAMES};
use crate::support::committee::CommitteeProcesses;
use crate::support::network::ServerWithBrokers;
use crate::support::process::TestServer;
use crate::support::wait_until;

fn fill_and_remove_later(log: &embarcadero::Log) -> impl Fn() {
    fill(log, "kept", "kept", 1500);
    fill(log, "doomed", "doomed", 1500);
    move || {
        log.erase_records("kept", [7]).unwrap();
        log.delete_stream("doomed").unwrap();
    }
}

#[track_caller]
fn assert_cleaned(server: &TestServer) {
    assert_gone(server, "doomed");
    assert_gone(server, "kept-7-");
    server.run(&["verify"]).ok();
    assert_eq!(server.run(&["read", "--all"]).text().lines().count(), 1499);
}

#[test]
fn cluster_cleans_every_member_and_names_one_that_is_down_which_revives_nothing() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    let log = cluster.log();
    let remove = fill_and_remove_later(&log);
    let leader = cluster.settle();
    let absent = (leader + 1) % 3;
    cluster.kill(absent);
    remove();
    cluster
        .run(&["clean"])
        .fails(1, &[&format!("member {:?} is down", NAMES[absent])]);
    for member in (0..3).filter(|&member| member != absent) {
        assert_cleaned(&cluster.members[member]);
    }
    assert!(!files_with(&cluster.members[absent].dir, "doomed").is_empty());

    cluster.start(absent);
    cluster.settle();
    log.hand_over(NAMES[absent]).unwrap();
    cluster.run(&["clean"]).ok();
    cluster.members.iter().for_each(assert_cleaned);
}

#[test]
fn committee_cleans_every_member_and_a_new_active_member_revives_nothing() {
    let mut committee = CommitteeProcesses::serving(&[SMALL_SEGMENTS]);
    let active = committee.settle();
    let log = committee.members[(active + 1) % 3].log();
    fill_and_remove_later(&log)();
    committee.kill(active);
    committee.settle();
    assert_eq!(log.reader().all().open().unwrap().count(), 1499);
    assert_eq!(log.clean().unwrap().not_cleaned.len(), 1);
    committee.start(active, &[]);
    committee.settle();
    assert_eq!(log.clean().unwrap(), Default::default());
    committee.members.iter().for_each(assert_cleaned);
}

#[test]
fn follower_is_named_and_cleans_itself_even_if_it_was_away() {
    let original = ServerWithBrokers::start(1, &[SMALL_SEGMENTS]);
    let log = original.site.log();
    let remove = fill_and_remove_later(&log);
    let mut copy = TestServer::new();
    let follow = |copy: &mut TestServer| {
        copy.serve_with(&mut copy.command(&["follow", "--brokers", &original.broker_list()]));
    };
    let await_copy = |copy: &TestServer| {
        let end = log.status().unwrap().durable_seq;
        wait_until("the copy has it all", || {
            copy.log().status().is_ok_and(|it| it.durable_seq >= end)
        });
    };
    follow(&mut copy);
    await_copy(&copy);
    log.erase_records("kept", [7]).unwrap();
    await_copy(&copy);
    assert_eq!(read(&copy, "kept", &[]).text().lines().count(), 1499);
    assert!(log.clean().unwrap().copies[0].contains("a follower at"));
    wait_until("the follower has cleaned", || {
        files_with(&copy.dir, "kept-7-").is_empty()
    });

    copy.stop();
    remove();
    log.clean().unwrap();
    // With the region full of later entries, the follower's next entries are only in the journal.
    fill(&log, "later", "later", 20_000);
    log.delete_stream("later").unwrap();
    log.clean().unwrap();
    follow(&mut copy);
    await_copy(&copy);
    wait_until("the follower has cleaned", || {
        files_with(&copy.dir, "doomed").is_empty()
    });
    assert_cleaned(&copy);
}

#[test]
fn backup_of_a_cleaned_log_is_whole() {
    let server = TestServer::serving(&[SMALL_SEGMENTS]);
    let log = server.log();
    fill_and_remove_later(&log)();
    log.clean().unwrap();
    let mut backup = TestServer::new();
    server.run(&["backup", backup.dir.to_str().unwrap()]).ok();
    backup.serve(&[]);
    assert_cleaned(&backup);
    let log = backup.log();
    assert_eq!(
        numbers_in(&log, &log.stream("kept").unwrap()).last(),
        Some(&1500)
    );
}

#[test]
fn repair_of_a_lost_removal_revives_nothing_and_clean_names_the_damaged_files() {
    let mut server = TestServer::serving(&[]);
    server.run(&["stream", "create", "room", "doomed"]).ok();
    publish(&server, "room", "one\nsecret\nthree\n");
    publish(&server, "doomed", "secret\n");
    server.stop();
    let segment = server.segments().remove(0);
    let intact_len = fs::read(&segment).unwrap().len();
    server.serve(&[]);
    server.run(&["stream", "erase", "room", "2"]).ok();
    server.run(&["stream", "delete", "doomed", "--yes"]).ok();
    server.lose_region();
    let mut bytes = fs::read(&segment).unwrap();
    bytes[intact_len..].fill(0);
    fs::write(&segment, bytes).unwrap();

    server.run(&["repair", "--yes"]).ok();
    server.serve(&[]);
    assert_eq!(server.run(&["read", "--all"]).stdout, b"one\nthree\n");
    let report = server.run(&["clean", "--json"]).json().remove(0);
    assert!(report["copies"][0].as_str().unwrap().contains("damaged.1"));
    assert_gone(&server, "secret");
    server.run(&["verify"]).ok();
}

#[test]
fn damaged_cleaned_segment_is_named_by_clean_and_can_be_repaired() {
    let mut server = TestServer::serving(&[SMALL_SEGMENTS]);
    let log = server.log();
    fill_and_remove_later(&log)();
    log.clean().unwrap();
    let path = server.dir.join(&files_with(&server.dir, "kept-500-")[0]);
    let mut bytes = fs::read(&path).unwrap();
    let at = memchr::memmem::find(&bytes, b"kept-500-").unwrap();
    bytes[at] ^= 1;
    fs::write(&path, bytes).unwrap();
    log.erase_records("kept", [499]).unwrap();
    server.run(&["clean"]).fails(1, &["damaged segment"]);
    server.stop();
    server.run(&["repair", "--yes"]).ok();
    server.serve(&[]);
    server.run(&["clean"]).ok();
    server.run(&["verify"]).ok();
    assert_eq!(
        read(&server, "kept", &["--from=501"])
            .text()
            .lines()
            .count(),
        1000
    );
}

#[test]
fn follower_keeps_its_copy_if_the_original_has_lost_records_to_retention() {
    let original = ServerWithBrokers::start(1, &[SMALL_SEGMENTS, "journal.retain_size=2MiB"]);
    original
        .site
        .run(&["stream", "create", "quiet", "--retain-age=forever"])
        .ok();
    let log = original.site.log();
    fill(&log, "ticks", "tick", 100);
    let mut copy = TestServer::new();
    let follow = ["follow", "--brokers", &original.broker_list()];
    copy.serve_with(&mut copy.command(&follow));
    let end = log.status().unwrap().durable_seq;
    wait_until("the copy has it all", || {
        copy.log().status().is_ok_and(|it| it.durable_seq >= end)
    });
    copy.stop();
    fill(&log, "ticks", "tick", 20_000);
    log.clean().unwrap();
    copy.run(&follow).fails(1, &["TRIMMED"]);
    assert_eq!(
        read(&copy, "ticks", &["--from=1", "--count=100"])
            .text()
            .lines()
            .count(),
        100
    );
}
