//! Changes to who is in a cluster.

use crate::support::cluster::{ClusterProcesses, NAMES, state_of};
use crate::support::process::{ChildProcess, TestServer};
use crate::support::wait_until;

#[test]
fn members_are_added_and_removed_while_the_log_serves() {
    let mut cluster = ClusterProcesses::serving(&[]);
    let log = cluster.log();
    let mut publisher = log.publisher().open().unwrap();
    let mut append = |text: &str| {
        publisher.send(text.as_bytes()).unwrap();
        publisher.flush().unwrap();
    };
    append("three");
    // One member runs before it is added, and the other afterwards.
    cluster.configure_another();
    cluster.start(3);
    cluster.await_line(3, "is not a member");
    cluster
        .run(&["cluster", "add", "d", &cluster.addresses[3]])
        .ok();
    cluster.configure_another();
    cluster
        .run(&["cluster", "add", "e", &cluster.addresses[4]])
        .ok();
    cluster.start(4);
    cluster.settle();
    append("five");

    cluster.run(&["handover", "a"]).ok();
    cluster
        .run(&["cluster", "remove", "z"])
        .fails(1, &["there is no member"]);
    // One member is down when it is removed, and the other is the leader.
    cluster.kill(1);
    for member in [1, 0] {
        cluster.run(&["cluster", "remove", NAMES[member]]).ok();
        assert_eq!(state_of(&cluster.members[4].status(""), member), "");
    }
    wait_until("the removed member says why it has no leader", || {
        let status = cluster.members[0].run(&["status"]).stdout;
        String::from_utf8_lossy(&status).contains("is not a member of the cluster")
    });
    cluster.kill(0);
    cluster.run(&["handover", "e"]).ok();
    // Two of the three that remain are a majority.
    cluster.kill(4);
    append("two");
    assert_eq!(
        cluster.members[3].run(&["read"]).text(),
        "three\nfive\ntwo\n"
    );
    cluster.stop_and_compare();
}

#[test]
fn wiped_member_with_stale_settings_founds_no_second_log() {
    // The founder waits this long for the other members' calls.
    let mut cluster = ClusterProcesses::new(1, &["cluster.election_timeout=2s"]);
    let mut stale_command = cluster.command(0);
    cluster.start_all();
    cluster.publish(b"old\n");
    for member in [1, 2] {
        cluster.configure_another();
        let address = &cluster.addresses[member];
        cluster.members[0]
            .run(&["cluster", "add", NAMES[member], address])
            .ok();
        cluster.start(member);
        cluster.settle();
    }
    cluster.wipe(0);
    cluster.members[0].server = Some(ChildProcess::start(&mut stale_command));
    cluster.await_line(0, "is in a running cluster with this member");
    // The member must stay empty beyond the time at which it would have founded.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(cluster.members[0].segments().is_empty());
    cluster.start(0);
    cluster.settle();
    assert_eq!(cluster.members[0].run(&["read"]).text(), "old\n");
}

#[test]
fn lone_servers_directory_becomes_the_first_member_after_a_stop_or_a_crash() {
    for has_crashed in [false, true] {
        let mut cluster = ClusterProcesses::new(3, &[]);
        let lone = &mut cluster.members[1];
        lone.serve(&[]);
        lone.run(&["stream", "create", "room"]).ok();
        lone.start_with_input(&["publish", "--stream", "room", "--key", "k"], b"old\n")
            .wait()
            .ok();
        if !has_crashed {
            lone.stop();
        }
        cluster.start_all();
        cluster.run(&["handover", "c"]).ok();
        let last = &cluster.members[2];
        last.start_with_input(&["publish", "--stream", "room", "--key", "k"], b"old\n")
            .wait()
            .ok();
        last.start_with_input(&["publish", "--stream", "room"], b"new\n")
            .wait()
            .ok();
        assert_eq!(
            cluster.members[0].run(&["read", "--stream", "room"]).text(),
            "old\nnew\n"
        );
        cluster.stop_and_compare();
    }
}

#[test]
fn directory_of_another_log_or_another_member_is_refused_by_name() {
    let mut cluster = ClusterProcesses::serving(&[]);
    let mut other = ClusterProcesses::serving(&[]);
    cluster.publish(b"ours\n");
    other.publish(b"theirs\n");
    cluster.kill(2);
    other.kill(2);
    other.kill(1);

    std::mem::swap(&mut cluster.members[2], &mut other.members[1]);
    ChildProcess::start(&mut cluster.command(2))
        .wait()
        .fails(1, &["belongs to member \"b\""]);

    cluster.members[2] = TestServer::serving(&[]);
    cluster.members[2].stop();
    ChildProcess::start(&mut cluster.command(2))
        .wait()
        .fails(1, &["member \"c\" belongs to another log"]);

    std::mem::swap(&mut cluster.members[2], &mut other.members[2]);
    cluster.start(2);
    cluster.await_line(0, "member \"a\" belongs to another log than member \"c\"");
    assert_eq!(cluster.members[0].run(&["read"]).text(), "ours\n");
}

#[test]
fn members_directory_is_served_alone_only_after_cluster_recover() {
    let mut cluster = ClusterProcesses::serving(&[]);
    cluster.publish(b"before\n");
    cluster.members[2].run(&["read"]).ok();
    cluster.members[2]
        .run(&["cluster", "recover", "--yes"])
        .fails(1, &["already serving"]);
    cluster.kill(2);
    cluster.wipe(0);
    cluster.wipe(1);
    let survivor = &mut cluster.members[2];
    ChildProcess::start(&mut survivor.serve_command(&[]))
        .wait()
        .fails(1, &["cluster recover"]);
    survivor
        .run(&["cluster", "recover"])
        .fails(1, &["nothing has been changed"]);
    survivor.run(&["cluster", "recover", "--yes"]).ok();
    survivor.serve(&[]);
    survivor.publish(b"alone\n");
    survivor.stop();

    cluster.start_all();
    cluster.publish(b"after\n");
    assert_eq!(
        cluster.members[0].run(&["read"]).text(),
        "before\nalone\nafter\n"
    );
    cluster.stop_and_compare();
}
