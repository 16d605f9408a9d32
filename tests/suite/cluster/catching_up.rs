//! Members that lack entries: after downtime, a lost disk, retention or damage.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::SMALL_SEGMENTS;
use crate::support::cluster::ClusterProcesses;
use crate::support::process::lines;
use crate::support::wait_until;

#[test]
fn member_catches_up_after_downtime_and_from_an_empty_disk_and_then_leads() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    let mut expected = Vec::new();
    for is_wiped in [false, true] {
        cluster.kill(2);
        if is_wiped {
            cluster.wipe(2);
        }
        // This is more than the leader keeps in memory.
        let input = lines("p", 5000, 8000);
        cluster.publish(&input);
        expected.extend(input);
        cluster.start(2);
        cluster.settle();
        assert_eq!(
            cluster.members[2]
                .server()
                .stderr()
                .contains("copied the log"),
            is_wiped
        );
        cluster.run(&["handover", "c"]).ok();
        assert!(cluster.members[2].run(&["read"]).ok() == expected);
    }
    cluster.stop_and_compare();
}

/// Returns a cluster whose member c is down, and lacks entries that the others have removed.
fn with_member_behind_retention() -> ClusterProcesses {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS, "journal.retain_size=1MiB"]);
    cluster.run(&["stream", "create", "room"]).ok();
    cluster.kill(2);
    let last_seen = cluster.members[2].segments().len();
    wait_until("the others have removed what c lacks", || {
        cluster.publish(&lines("p", 1000, 2000));
        (0..2).all(|member| {
            let first = cluster.members[member].segments().remove(0);
            first
                .file_stem()
                .unwrap()
                .to_str()
                .unwrap()
                .parse::<usize>()
                .unwrap()
                > last_seen + 5
        })
    });
    cluster.publish(b"last\n");
    cluster
}

#[test]
fn member_that_is_behind_retention_restores_a_majority() {
    let mut cluster = with_member_behind_retention();
    cluster.kill(1);
    cluster.start(2);
    cluster.await_line(2, "copied the log");
    cluster.publish(b"without b\n");
    assert_eq!(
        cluster.members[2].run(&["read", "--last", "2"]).text(),
        "last\nwithout b\n"
    );
    cluster.start(1);
    cluster.stop_and_compare();
}

#[test]
fn member_that_is_behind_retention_copies_the_log() {
    let mut cluster = with_member_behind_retention();
    cluster.start(2);
    cluster.await_line(2, "copied the log");
    cluster.settle();
    cluster.run(&["handover", "c"]).ok();
    assert_eq!(
        cluster.members[2].run(&["read", "--last", "1"]).text(),
        "last\n"
    );
    assert!(
        cluster.members[2]
            .run(&["stream", "list"])
            .text()
            .contains("room")
    );
    cluster.stop_and_compare();
}

#[test]
fn member_repairs_damage_from_the_others() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    let input = lines("p", 1000, 4000);
    cluster.publish(&input);
    for file in ["first segment", "last write", "cluster"] {
        let leader = cluster.settle();
        cluster.publish(b"the last record\n");
        cluster.kill(leader);
        let segments = cluster.members[leader].segments();
        let has_last_record = |bytes: &[u8]| bytes.windows(8).rposition(|it| it == b"the last");
        let path = match file {
            "first segment" => segments
                .into_iter()
                .find(|it| fs::metadata(it).unwrap().len() > 100_000),
            "last write" => segments
                .into_iter()
                .rfind(|it| has_last_record(&fs::read(it).unwrap()).is_some()),
            _ => Some(cluster.members[leader].dir.join(file)),
        };
        let path = path.unwrap();
        let mut bytes = fs::read(&path).unwrap();
        let offset = has_last_record(&bytes).unwrap_or(bytes.len() / 2);
        bytes[offset] ^= 1;
        fs::write(path, bytes).unwrap();
        cluster.start(leader);
        cluster.await_line(leader, "copied the log");
        cluster.settle();
        assert!(
            cluster.members[leader]
                .run(&["read"])
                .ok()
                .starts_with(&input),
            "{file}"
        );
    }
    assert_eq!(
        cluster.run(&["read", "--from", "1001"]).text(),
        "the last record\n".repeat(3)
    );
    cluster.stop_and_compare();
}

#[test]
fn damaged_member_of_two_stays_in_the_majority_until_there_is_a_third() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    cluster.run(&["handover", "a"]).ok();
    cluster.run(&["cluster", "remove", "c"]).ok();
    cluster.wipe(2);
    let input = lines("p", 1000, 4000);
    cluster.publish(&input);
    // This takes a snapshot, so that a start does not read the first segments.
    cluster.publish(b"erased\n");
    cluster.run(&["stream", "erase", "default", "1001"]).ok();
    cluster.run(&["clean"]).ok();
    let mut segments = cluster.members[1].segments().into_iter();
    let path = segments
        .find(|it| fs::metadata(it).unwrap().len() > 100_000)
        .unwrap();
    let file = fs::OpenOptions::new().write(true).open(path).unwrap();
    file.write_all_at(b"damage", 50_000).unwrap();
    cluster.start(1);
    cluster.await_line(1, "journal is damaged");

    // A member runs for a second before it stops for a copy.
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(3) {
        cluster.publish(b"more\n");
    }
    let said = cluster.members[1].server().stderr();
    assert_eq!(said.matches("as member b").count(), 1, "{said}");

    cluster.start(2);
    let address = cluster.addresses[2].clone();
    cluster.run(&["cluster", "add", "c", &address]).ok();
    cluster.await_line(1, "copied the log");
    cluster.settle();
    assert!(cluster.members[1].run(&["read"]).ok().starts_with(&input));
}

#[test]
fn members_that_have_lost_their_disks_neither_vote_nor_found_a_cluster() {
    let mut cluster = ClusterProcesses::serving(&[]);
    cluster.run(&["handover", "a"]).ok();
    cluster.kill(2);
    cluster.publish(b"only a and b have this\n");
    cluster.kill(0);
    cluster.wipe(1);
    cluster.start(1);
    cluster.start(2);
    cluster.await_line(1, "waiting for");
    cluster.members[2]
        .run(&["read", "--timeout", "2s"])
        .fails(1, &["no leader"]);
    cluster.start(0);
    cluster.settle();
    assert_eq!(
        cluster.members[1].run(&["read"]).text(),
        "only a and b have this\n"
    );

    for member in 0..3 {
        cluster.kill(member);
    }
    for member in [0, 1] {
        cluster.wipe(member);
        cluster.start(member);
    }
    cluster.await_line(0, "waiting for member c");
    assert!(cluster.members[0].segments().is_empty());
}
