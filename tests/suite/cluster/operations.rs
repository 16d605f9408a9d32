//! The operator's commands and probes, on a cluster.

use nix::sys::signal::SIGCONT;

use super::SMALL_SEGMENTS;
use crate::support::cluster::{ClusterProcesses, NAMES, state_of};
use crate::support::http::get;
use crate::support::network::private_address;
use crate::support::process::{TestServer, lines};
use crate::support::wait_until;

#[test]
fn status_metrics_and_doctor_show_a_member_that_is_down() {
    let mut cluster = ClusterProcesses::new(3, &[]);
    let metrics = [(); 3].map(|()| private_address());
    for (member, address) in metrics.iter().enumerate() {
        cluster.start_with(member, &["--metrics", address]);
    }
    let leader = cluster.settle();
    let (follower, down) = ((leader + 1) % 3, (leader + 2) % 3);
    cluster.kill(down);
    for member in [leader, follower] {
        wait_until("the member is down", || {
            state_of(&cluster.members[member].status(""), down) == "down"
        });
        let series = format!("\nembarcadero_member_up{{member=\"{}\"}} 0\n", NAMES[down]);
        wait_until(&series, || {
            get(&metrics[member], "/metrics").1.contains(&series)
        });
        assert_eq!(get(&metrics[member], "/ready").0, 200);
        let report = String::from_utf8(cluster.members[member].run(&["doctor"]).stdout).unwrap();
        assert!(
            report.contains(&format!("{} is down", NAMES[down])),
            "{report}"
        );
        // The follower's spare region is not left over.
        let left_regions = report.lines().find(|line| line.contains("left_regions"));
        let dir = cluster.members[follower].dir.to_str().unwrap();
        assert!(!left_regions.unwrap().contains(dir), "{report}");
    }
    cluster.kill(leader);
    wait_until("the last member is not ready", || {
        get(&metrics[follower], "/ready").0 == 503
    });
    assert_eq!(get(&metrics[follower], "/live").0, 200);
    cluster.members[follower]
        .run(&["status"])
        .fails(1, &["reaches no leader"]);
}

#[test]
fn backup_of_a_member_that_may_be_behind_fails_or_warns() {
    let mut cluster = ClusterProcesses::serving(&["cluster.election_timeout=250ms"]);
    let back_up = |cluster: &ClusterProcesses| {
        let copy = TestServer::new();
        cluster.members[2].run(&["backup", copy.dir.to_str().unwrap()])
    };
    assert!(!back_up(&cluster).stderr.contains("may lack"));
    cluster.kill(0);
    cluster.kill(1);
    let cut_off = back_up(&cluster);
    assert!(!cut_off.status.success() && cut_off.stderr.contains("may lack durable records"));
    cluster.members[2].stop();
    let stopped = back_up(&cluster);
    assert!(stopped.status.success() && stopped.stderr.contains("may lack the log's latest"));
}

#[test]
fn status_fails_until_a_cluster_on_a_lone_servers_journal_has_formed() {
    let mut cluster = ClusterProcesses::new(3, &[]);
    cluster.members[0].serve(&[]);
    cluster.members[0].publish(&lines("p", 5000, 8000));
    cluster.members[0].stop();
    for member in 0..3 {
        cluster.start(member);
    }
    cluster.await_line(0, "founded a cluster");
    cluster.members[1].server().freeze();
    cluster.await_line(0, "is the leader");
    let has_succeeded = cluster.members[0].run(&["status"]).status.success();
    // On a very busy host, b may have finished its copy before it was frozen.
    assert!(!has_succeeded || cluster.members[0].server().stderr().contains("and votes"));

    cluster.members[1].server().signal(SIGCONT);
    wait_until("status succeeds", || {
        cluster.run(&["status"]).status.success()
    });
    cluster.kill(0);
    cluster.publish(b"the others can do without the founder\n");
}

#[test]
fn backup_of_any_member_is_a_lone_servers_directory() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    let input = lines("p", 1000, 2000);
    cluster.publish(&input);
    for member in &mut cluster.members {
        member.run(&["verify"]).ok();
        let mut restored = TestServer::new();
        member.run(&["backup", restored.dir.to_str().unwrap()]).ok();
        restored.run(&["verify"]).ok();
        restored.serve(&[]);
        restored.publish(b"more\n");
        assert!(restored.run(&["read"]).ok() == [&input[..], b"more\n"].concat());
    }
}

#[test]
fn follower_copies_a_cluster_through_a_failover() {
    let mut cluster = ClusterProcesses::serving(&[SMALL_SEGMENTS]);
    let mut copy = TestServer::new();
    copy.server = Some(copy.start(&["follow", "--brokers", &cluster.brokers()]));
    let mut expected = Vec::new();
    for _ in 0..3 {
        let input = lines("p", 500, 2000);
        cluster.publish(&input);
        expected.extend(input);
        wait_until("the follower has it all", || {
            copy.run(&["read"]).stdout == expected
        });
        let leader = cluster.settle();
        cluster.start(leader);
    }
    copy.stop();
    copy.run(&["verify"]).ok();
}
