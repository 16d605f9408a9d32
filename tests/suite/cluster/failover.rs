//! What clients see when a cluster's leader changes.

use std::io::Write;

use embarcadero::{Batch, ErrorCode, Log, Order, Visibility};
use embarcadero_protocol::Verdict;
use nix::sys::signal::Signal;

use super::SMALL_SEGMENTS;
use crate::support::cluster::{ClusterProcesses, NAMES, state_of};
use crate::support::hang::HungFile;
use crate::support::network::{RawWireClient, client};
use crate::support::process::{is_empty, lines, lines_of, split_lines};
use crate::support::{texts, wait_until};

#[test]
fn empty_members_form_a_cluster_and_each_serves_its_directory_and_its_broker() {
    let mut cluster = ClusterProcesses::serving(&[]);
    let mut expected = Vec::new();
    for writer in 0..3 {
        let local = format!("local {writer}\n");
        cluster.members[writer].publish(local.as_bytes());
        let remote = format!("remote {writer}\n");
        let mut publisher = client(&cluster.addresses[writer], &["publish"]);
        publisher.stdin().write_all(remote.as_bytes()).unwrap();
        publisher.wait().ok();
        expected.extend([local, remote].concat().bytes());
        for reader in 0..3 {
            assert_eq!(cluster.members[reader].run(&["read"]).ok(), expected);
            assert_eq!(
                client(&cluster.addresses[reader], &["read"]).wait().ok(),
                expected
            );
        }
    }
    cluster.stop_and_compare();
    assert!(cluster.members.iter().all(|it| is_empty(it.memory.path())));
}

#[test]
fn publishers_and_readers_go_on_through_kills_stops_freezes_and_handovers() {
    let mut cluster = ClusterProcesses::new(5, &[SMALL_SEGMENTS]);
    cluster.start_all();
    let inputs = ["remote", "local"].map(|name| lines(name, 8000, 200));
    let mut publishers = [
        client(&cluster.brokers(), &["publish"]),
        cluster.members[4].start(&["publish"]),
    ];
    let mut pipes = publishers.each_mut().map(|it| it.stdin());
    let follow = ["read", "--follow", "--count", "16000"];
    let readers = [
        client(&cluster.brokers(), &follow),
        cluster.members[3].start(&follow),
    ];
    let mut rest = inputs.each_ref().map(Vec::as_slice);
    for round in 0..8 {
        let leader = cluster.settle();
        let read_before = readers[0].stdout_len();
        for (pipe, rest) in pipes.iter_mut().zip(&mut rest) {
            let (part, later) = split_lines(rest, 1000);
            pipe.write_all(part).unwrap();
            *rest = later;
        }
        wait_until("records are on their way", || {
            readers[0].stdout_len() > read_before
        });
        match round % 4 {
            0 => cluster.start(leader),
            1 => {
                cluster.members[leader].stop();
                cluster.start(leader);
            }
            2 => {
                let frozen = cluster.members[leader].server.take().unwrap();
                frozen.freeze();
                cluster.settle();
                frozen.signal(Signal::SIGCONT);
                cluster.members[leader].server = Some(frozen);
            }
            _ => {
                let next = NAMES[(leader + 1) % 5];
                cluster.run(&["handover", next]).ok();
                assert_eq!(cluster.members[leader].status("/active"), next);
            }
        }
    }
    drop(pipes);
    for publisher in &mut publishers {
        publisher.wait().ok();
    }
    let [remote, local] = readers.map(|mut it| it.wait().ok());
    assert!(remote == local);
    assert!(lines_of("remote", &remote) == inputs[0] && lines_of("local", &remote) == inputs[1]);
    cluster.stop_and_compare();
}

#[test]
fn streams_keys_cursors_and_tokens_outlive_the_leader_and_a_cold_start() {
    let mut cluster = ClusterProcesses::serving(&[]);
    let log = cluster.log();
    let room = log.create_stream("room", Visibility::Public).unwrap();
    let mut batch = Batch::new();
    batch.set_stream(&room);
    batch.set_key("greeting");
    batch.push(b"hello");
    let mut publisher = log.publisher().open().unwrap();
    let first = publisher.append(&batch).unwrap();
    cluster
        .run(&["read", "--stream", "room", "--cursor", "bot"])
        .ok();
    let secret = cluster.members[1].run(&["token", "create", "app"]).text();
    let secret = cluster.members[1].file(secret.as_bytes());

    for is_cold in [false, true] {
        let leader = cluster.settle();
        cluster.kill(leader);
        if is_cold {
            (0..3).for_each(|member| cluster.kill(member));
            cluster.start((leader + 1) % 3);
            cluster.start((leader + 2) % 3);
        }
        let again = publisher.append(&batch).unwrap();
        assert!(again.deduplicated && again.global_seq == first.global_seq);
        assert_eq!(log.cursors().unwrap()[0].position.0, 1);
        let read = client(
            &cluster.brokers(),
            &[
                "read",
                "--stream",
                "room",
                "--token-file",
                secret.to_str().unwrap(),
            ],
        )
        .wait();
        assert_eq!(read.text(), "hello\n");
        cluster.start(leader);
    }
}

#[test]
fn nothing_is_acknowledged_or_read_without_a_majority() {
    let mut cluster = ClusterProcesses::serving(&[]);
    cluster.publish(b"kept\n");
    let leader = cluster.settle();
    let log = cluster.members[leader].log();
    let timeout = std::time::Duration::from_secs(2);
    let mut publisher = log.publisher().timeout(timeout).open().unwrap();
    let others = [(leader + 1) % 3, (leader + 2) % 3];
    for &member in &others {
        cluster.kill(member);
    }
    publisher.send(b"alone").unwrap();
    assert!(publisher.flush().is_err());
    drop(publisher);
    let refusal = log.reader().timeout(timeout).open().err().unwrap();
    assert_eq!(refusal.code(), ErrorCode::NoServer);
    cluster.await_status("it says why", |status| {
        status["durable_waits"]
            .as_str()
            .is_some_and(|why| why.matches("is down").count() == 2)
    });

    // The majority goes on without the entry, which the former leader then removes.
    cluster.kill(leader);
    for &member in &others {
        cluster.start(member);
    }
    cluster.settle();
    cluster.publish(b"later\n");
    cluster.start(leader);
    cluster.settle();
    assert_eq!(
        texts(&Log::attach(&cluster.members[leader].dir).unwrap()),
        ["kept", "later"]
    );
    cluster.stop_and_compare();
}

#[test]
fn client_of_wire_version_1_publishes_through_any_member_and_resumes_after_a_failover() {
    let mut cluster = ClusterProcesses::serving(&[]);
    let leader = cluster.settle();
    let follower = cluster.addresses[(leader + 1) % 3].clone();
    let (mut peer, session) = RawWireClient::opened(&follower, Order::Strict, "raw");
    peer.publish(1);
    assert!(matches!(peer.verdict(), Verdict::Committed(_)));
    wait_until("it is durable", || texts(&cluster.log()) == ["1"]);
    cluster.kill(leader);
    peer.final_error();
    cluster.settle();
    // The raw client does not retry, so this waits until the broker takes publishers again.
    let log = embarcadero::Log::connect(&follower).unwrap();
    log.publisher().open().unwrap().close().unwrap();
    let mut peer = RawWireClient::joined(&follower, session, "raw");
    for number in [1, 2] {
        peer.publish(number);
        peer.verdict();
    }
    wait_until("each batch is there once", || {
        texts(&cluster.log()) == ["1", "2"]
    });
}

#[test]
fn leader_whose_disk_hangs_gives_way() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    let leader = cluster.settle();
    let hang = HungFile::writes_of(&cluster.members[leader]);
    let input = lines("p", 2000, 4000);
    cluster.publish(&input);
    let healthy = &cluster.members[(leader + 1) % 3];
    let status = healthy.status("");
    assert!(
        state_of(&status, leader) != "active" && status["members"][leader]["disk_stalled"] == true,
        "{status}"
    );
    healthy
        .run(&["handover", NAMES[leader]])
        .fails(1, &["has a disk that does not respond"]);
    assert!(cluster.run(&["read"]).ok() == input);
    drop(hang);
    cluster.await_status("the disk responds", |status| {
        status["members"][leader]["disk_stalled"] == false
    });
    cluster.stop_and_compare();
}

#[test]
fn member_without_memory_for_a_region_is_passed_over() {
    let mut cluster = ClusterProcesses::serving(&[]);
    cluster.run(&["handover", "a"]).ok();
    // The next spare region of a cannot be created.
    let memory = cluster.members[0].memory.path().to_owned();
    std::fs::remove_dir_all(&memory).unwrap();
    std::os::unix::fs::symlink(memory.with_extension("missing").join("region"), &memory).unwrap();
    cluster.run(&["handover", "b"]).ok();
    cluster.await_line(0, "has no region to lead in");
    wait_until("the leader knows", || {
        let refusal = cluster.run(&["handover", "a"]).stderr;
        refusal.contains("has no memory for a region")
    });

    cluster.run(&["cluster", "remove", "b"]).ok();
    cluster.kill(1);
    cluster.publish(b"c leads\n");
    assert_eq!(cluster.settle(), 2);

    std::fs::remove_file(&memory).unwrap();
    std::fs::create_dir(&memory).unwrap();
    wait_until("a can lead again", || {
        cluster.run(&["handover", "a"]).status.success()
    });
    assert_eq!(cluster.run(&["read"]).text(), "c leads\n");
}
