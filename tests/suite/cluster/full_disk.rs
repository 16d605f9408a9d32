//! Members whose disks fill up.

use std::fs::{self, File};
use std::io::Write;

use serde_json::Value;

use super::SMALL_SEGMENTS;
use crate::support::cluster::{ClusterProcesses, NAMES, state_of};
use crate::support::network::client;
use crate::support::process::lines;
use crate::support::volume::Volume;
use crate::support::wait_until;

/// Three members, each on a file system of its own. The cluster must be dropped first.
fn serve_on_disks(
    mebibytes: [u32; 3],
    changes: &[&str],
) -> Option<(Vec<Volume>, ClusterProcesses)> {
    let mut cluster = ClusterProcesses::new(3, changes);
    let mut volumes = Vec::new();
    for (member, size) in cluster.members.iter_mut().zip(mebibytes) {
        let volume = Volume::tmpfs(size)?;
        member.dir = volume.root.join("log");
        volumes.push(volume);
    }
    cluster.start_all();
    Some((volumes, cluster))
}

/// Reads the whole log, again if no member serves it or retention overtakes the reader.
fn read_all(cluster: &ClusterProcesses) -> Vec<u8> {
    let mut read = Vec::new();
    wait_until("a member serves reads", || {
        let output = cluster.run(&["read"]);
        read = output.stdout;
        output.status.success()
    });
    read
}

fn full_disks(status: &Value) -> usize {
    let members = status["members"].as_array().unwrap();
    members.iter().filter(|it| it["disk_full"] == true).count()
}

#[test]
fn leader_whose_disk_is_full_gives_way_and_catches_up_later() {
    let Some((volumes, mut cluster)) = serve_on_disks([32; 3], &[SMALL_SEGMENTS]) else {
        return;
    };
    let leader = cluster.settle();
    let filler_path = volumes[leader].root.join("filler");
    let mut filler = File::create(&filler_path).unwrap();
    while filler.write_all(&[1; 4096]).is_ok() {}
    drop(filler);

    let input = lines("p", 2000, 4000);
    cluster.publish(&input);
    let status = cluster.await_status("the disk is known to be full", |it| full_disks(it) == 1);
    assert_ne!(state_of(&status, leader), "active", "{status}");
    cluster.members[(leader + 1) % 3]
        .run(&["handover", NAMES[leader]])
        .fails(1, &["has a full disk"]);
    assert!(cluster.run(&["read"]).ok() == input);

    fs::remove_file(filler_path).unwrap();
    cluster.await_status("the disk has room", |it| full_disks(it) == 0);
    cluster.stop_and_compare();
}

#[test]
fn cluster_with_a_majority_of_full_disks_serves_reads_elects_and_is_cured_by_retention() {
    let Some((_volumes, mut cluster)) = serve_on_disks([64, 32, 32], &[SMALL_SEGMENTS]) else {
        return;
    };
    let first = lines("first", 1000, 10_000);
    cluster.publish(&first);
    let input = lines("p", 6000, 10_000);
    let file = cluster.members[0].file(&input);
    let arguments = ["publish", "--timeout=90s", file.to_str().unwrap()];
    let mut publisher = client(&cluster.brokers(), &arguments);
    let everything = [&first[..], &input].concat();

    for member in 0..3 {
        cluster.await_status("a majority is full", |it| full_disks(it) >= 2);
        let read = read_all(&cluster);
        assert!(everything.starts_with(&read) && read.len() > first.len());
        assert!(!publisher.has_ended());
        cluster.start(member);
        cluster.await_line(member, "serving");
    }

    cluster.settings.push("journal.retain_size=8MiB".into());
    for member in 0..3 {
        cluster.start(member);
    }
    publisher.wait().ok();
    let kept = read_all(&cluster);
    assert!(everything.ends_with(&kept) && kept.len() > 4 << 20);
    cluster.stop_and_compare();
}

#[test]
fn retention_by_age_frees_the_disks_of_a_cluster_that_has_filled_them() {
    let settings = [SMALL_SEGMENTS, "journal.retain_age=5s"];
    let Some((volumes, mut cluster)) = serve_on_disks([32; 3], &settings) else {
        return;
    };
    for volume in &volumes {
        // This leaves about 2 MiB for records, beyond the margin and the reserve.
        fs::write(volume.root.join("filler"), vec![1; 20 << 20]).unwrap();
    }
    let input = lines("p", 400, 10_000);
    wait_until("a disk has been full", || {
        cluster.publish(&input);
        let mut servers = cluster.members.iter().flat_map(|it| &it.server);
        servers.any(|server| server.stderr().contains("wait for space"))
    });
    cluster.publish(&input);

    // Retention would go on while the members stop, and leave no entries to compare.
    cluster.settings.pop();
    for volume in &volumes {
        fs::remove_file(volume.root.join("filler")).unwrap();
    }
    cluster.start_all();
    cluster.publish(b"last\n");
    let kept = read_all(&cluster);
    let mut rounds = kept.strip_suffix(b"last\n").unwrap().rchunks(input.len());
    assert!(rounds.all(|round| input.ends_with(round)));
    cluster.stop_and_compare();
}

#[test]
fn member_without_room_for_a_copy_says_so_applies_retention_and_tries_again() {
    let settings = [SMALL_SEGMENTS, "journal.retain_size=8MiB"];
    let Some((volumes, mut cluster)) = serve_on_disks([256, 256, 64], &settings) else {
        return;
    };
    cluster.publish(&lines("first", 600, 10_000));
    cluster.members[2].run(&["read", "--last", "1"]).ok();
    cluster.kill(2);
    cluster.publish(&lines("missed", 600, 10_000));
    cluster.publish(&lines("p", 2000, 10_000));
    wait_until("the member is behind retention", || {
        let output = |member: usize| cluster.members[member].run(&["read"]).stdout;
        [0, 1].into_iter().all(|it| output(it).starts_with(b"p "))
    });

    let filler = volumes[2].root.join("filler");
    fs::write(&filler, vec![1; 55 << 20]).unwrap();
    // The age is longer than the time between two attempts at a copy.
    cluster.start_with(2, &["--set", "journal.retain_age=33s"]);
    cluster.await_line(2, "no room for a copy");
    cluster.await_status("the disk is known to be full", |it| full_disks(it) == 1);
    wait_until("the member's retention has run", || {
        cluster.members[2].segments().len() <= 2
    });
    fs::remove_file(filler).unwrap();
    cluster.settle();
    cluster.start(2);
    cluster.publish(b"last\n");
    cluster.stop_and_compare();
}
