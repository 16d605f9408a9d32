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

/// Three members, each on a file system of 32 MiB. The cluster must be dropped first.
fn serve_on_small_disks(changes: &[&str]) -> Option<(Vec<Volume>, ClusterProcesses)> {
    let mut cluster = ClusterProcesses::new(3, changes);
    let mut volumes = Vec::new();
    for member in &mut cluster.members {
        let volume = Volume::tmpfs(32)?;
        member.dir = volume.root.join("log");
        volumes.push(volume);
    }
    cluster.start_all();
    Some((volumes, cluster))
}

fn full_disks(status: &Value) -> usize {
    let members = status["members"].as_array().unwrap();
    members.iter().filter(|it| it["disk_full"] == true).count()
}

#[test]
fn leader_whose_disk_is_full_gives_way_and_catches_up_later() {
    let Some((volumes, mut cluster)) = serve_on_small_disks(&[SMALL_SEGMENTS]) else {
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
fn cluster_whose_disks_are_all_full_serves_reads_elects_and_is_cured_by_retention() {
    let Some((_volumes, mut cluster)) = serve_on_small_disks(&[SMALL_SEGMENTS]) else {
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
        let mut read = Vec::new();
        wait_until("a member serves reads", || {
            let output = cluster.run(&["read"]);
            read = output.stdout;
            output.status.success()
        });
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
    let last = cluster.run(&["read", "--last", "1"]).ok();
    assert!(everything.ends_with(&last) && !last.is_empty());
}

#[test]
fn retention_by_age_frees_the_disks_of_a_cluster_that_has_filled_them() {
    let settings = [SMALL_SEGMENTS, "journal.retain_age=8s"];
    let Some((_volumes, mut cluster)) = serve_on_small_disks(&settings) else {
        return;
    };
    let input = lines("p", 7000, 10_000);
    let file = cluster.members[0].file(&input);
    cluster
        .run(&["publish", "--timeout=90s", file.to_str().unwrap()])
        .ok();
    let has_waited = |member: usize| {
        cluster.members[member]
            .server()
            .stderr()
            .contains("wait for space")
    };
    assert!((0..3).any(has_waited));
    let last = cluster.run(&["read", "--last", "1"]).ok();
    assert!(input.ends_with(&last) && !last.is_empty());
    cluster.stop_and_compare();
}
