//! Members that join a running committee, a committee that is not running, or the wrong committee.

use std::fs;

use embarcadero::{Ack, ErrorCode, Level};
use nix::sys::signal::SIGTERM;

use crate::support::committee::CommitteeProcesses;
use crate::support::process::{ChildProcess, TestServer, is_empty, lines};
use crate::support::{numbers, texts, wait_until};

#[test]
fn member_that_was_down_or_has_an_empty_disk_catches_up_from_another() {
    let mut committee = CommitteeProcesses::serving(&[]);
    // This text is many times larger than a lane.
    let text = lines("a", 60_000, 400);
    committee.members[1].stop();
    committee.members[0].publish(&text);
    committee.start(1, &[]);
    committee.settle();
    committee.kill(0);
    fs::remove_dir_all(&committee.members[0].dir).unwrap();
    committee.start(0, &[]);
    committee.settle();
    committee.members[2].run(&["handover", "a"]).ok();
    assert!(committee.members[0].run(&["read"]).ok() == text);
    committee.stop_and_compare();
}

#[test]
fn member_that_retention_has_overtaken_goes_on_from_a_snapshot_with_all_its_state() {
    let mut committee = CommitteeProcesses::serving(&["journal.retain_size=1MiB", "keys.max=16"]);
    committee.members[2].stop();
    let site = &committee.members[0];
    site.run(&["stream", "create", "room"]).ok();
    let keyed = |site: &TestServer, key| {
        site.start_with_input(&["publish", "--json", "--stream=room", "--key", key], b"x")
            .wait()
            .json()
    };
    for key in ["1", "2", "3", "4", "5"].into_iter() {
        drop(keyed(site, key));
    }
    site.run(&["cursor", "set", "early", "2", "--stream=room"])
        .ok();
    site.publish(&lines("a", 30_000, 400));
    for site in &committee.members[..2] {
        wait_until("its start is gone", || {
            !site.segments()[0].ends_with("000000000001.segment")
        });
    }
    committee.start(2, &[]);
    committee.await_line(2, "retention has overtaken");
    committee.settle();
    let site = &committee.members[2];
    site.run(&["handover", "c"]).ok();
    assert_eq!(keyed(site, "1")[0]["deduplicated"], true);
    assert_eq!(site.log().cursors().unwrap()[0].lag, 3);
    assert!(
        site.run(&["read", "--last=1"])
            .text()
            .starts_with("a 30000 ")
    );
    committee.stop_and_compare();
}

/// Leaves member `a` with the records 1 to 3, and the other members with only record 1, which is
/// durable. Then the region is lost.
fn lose_region_with_a_longer_tail(committee: &mut CommitteeProcesses) {
    let log = committee.members[0].log();
    let mut publisher = log.publisher().ack(Ack::Ordered).open().unwrap();
    committee.members[1].publish(b"1");
    committee.await_status("all have it", |it| {
        (0..3).all(|member| it["members"][member]["synced_seq"] == it["committed_seq"])
    });
    for member in [1, 2].into_iter() {
        committee.kill(member);
    }
    for record in [b"2", b"3"].into_iter() {
        _ = publisher.send(record).unwrap()
    }
    publisher.flush().unwrap();
    committee.await_status("it is on one disk", |it| {
        it["members"][0]["synced_seq"] == it["committed_seq"]
    });
    committee.lose_region();
}

#[test]
fn cold_start_waits_for_every_member_and_takes_the_best_journal() {
    let mut committee = CommitteeProcesses::serving(&[]);
    lose_region_with_a_longer_tail(&mut committee);
    for member in [1, 2].into_iter() {
        committee.start(member, &[]);
    }
    committee.await_line(1, "waiting for a to join");
    committee.start(0, &[]);
    committee.settle();
    assert_eq!(texts(&committee.members[2].log()), numbers(1..=3));
    committee.stop_and_compare();

    // A member that is stopped while it waits for the others leaves no region behind.
    committee.start(0, &[]);
    committee.await_line(0, "waiting for b and c to join");
    committee.members[0].stop();
    assert!(is_empty(committee.members[0].memory.path()));
}

#[test]
fn members_that_do_not_share_memory_are_not_told_to_give_each_other_up() {
    let mut committee = CommitteeProcesses::new(&[]);
    for member in 0..3 {
        let own_memory = committee.members[member]
            .memory
            .path()
            .display()
            .to_string();
        committee.start(member, &[&format!("--set=region.path={own_memory}")]);
    }
    for member in 0..3 {
        committee.await_line(member, "all members must share one memory");
        assert!(
            !committee.members[member]
                .server()
                .stderr()
                .contains("--without")
        );
    }
}

#[test]
fn read_of_a_stopped_member_or_its_backup_returns_only_what_was_durable() {
    let mut committee = CommitteeProcesses::serving(&[]);
    lose_region_with_a_longer_tail(&mut committee);
    let backup = TestServer::new();
    committee.members[0]
        .run(&["backup", backup.dir.to_str().unwrap()])
        .ok();
    for site in [&committee.members[0], &backup] {
        assert!(numbers(1..=1).starts_with(&texts(&site.log())));
        assert!(
            site.run(&["read"])
                .stderr
                .contains("does not know to be durable")
        );
        assert_eq!(site.run(&["read", "--level=ordered"]).text(), "1\n2\n3\n");
        assert_eq!(
            site.run(&["read", "--level=ordered", "--last=2"]).text(),
            "2\n3\n"
        );
    }

    committee.start_all();
    committee.stop_and_compare();
    for site in &committee.members {
        assert_eq!(texts(&site.log()), numbers(1..=3));
    }
}

#[test]
fn ordered_read_of_a_stopped_member_has_the_streams_beyond_its_durable_mark() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let site = &committee.members[0];
    let earlier_manifest = fs::read(site.dir.join("manifest")).unwrap();
    site.run(&["stream", "create", "late"]).ok();
    site.start_with_input(&["publish", "--stream=late"], b"1\n2\n")
        .wait()
        .ok();
    committee.await_status("a has it", |it| {
        it["members"][0]["synced_seq"] == it["committed_seq"]
    });
    committee.lose_region();
    let site = &committee.members[0];
    fs::write(site.dir.join("manifest"), earlier_manifest).unwrap();

    assert_eq!(site.run(&["read", "--all"]).text(), "");
    assert!(!site.run(&["stream", "list"]).text().contains("late"));
    for scope in ["--all", "--stream=late"] {
        assert_eq!(
            site.run(&["read", "--level=ordered", scope]).text(),
            "1\n2\n"
        );
        assert_eq!(
            site.run(&["read", "--level=ordered", scope, "--last=1"])
                .text(),
            "2\n"
        );
    }
}

#[test]
fn lagging_member_is_not_served_alone_after_a_remount_or_from_a_copy() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[0].publish(b"1");
    committee.members[2].stop();
    committee.members[0].publish(b"2");
    committee.members[0].stop();
    committee.members[1].stop();
    for site in &committee.members {
        site.change_device_number();
    }
    for site in [&committee.members[2], &committee.members[2].copy()] {
        ChildProcess::start(&mut site.serve_command(&[]))
            .wait()
            .fails(1, &["--without a,b"]);
    }

    committee.start_all();
    assert_eq!(texts(&committee.members[2].log()), numbers(1..=2));
    committee.stop_and_compare();
}

#[test]
fn member_that_the_log_has_gone_on_without_sets_its_tail_aside() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let mut reader = committee.members[1]
        .log()
        .reader()
        .level(Level::Ordered)
        .follow()
        .open()
        .unwrap();
    lose_region_with_a_longer_tail(&mut committee);
    assert_eq!(reader.by_ref().take(3).filter(Result::is_ok).count(), 3);
    for member in [1, 2].into_iter() {
        committee.start(member, &["--without=a"]);
    }
    committee.settle();
    committee.members[2].publish(b"other");
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Rewound
    );

    committee.start(0, &[]);
    committee.await_line(0, "set aside");
    committee.stop_and_compare();
    assert_eq!(texts(&committee.members[0].log()), ["1", "other"]);
    let names = fs::read_dir(&committee.members[0].dir)
        .unwrap()
        .map(|it| it.unwrap().file_name());
    assert_eq!(
        names
            .filter(|it| it.to_str().unwrap().starts_with("aside-"))
            .count(),
        1
    );
}

#[test]
fn member_with_another_list_or_log_or_a_name_in_use_is_refused() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let region = format!(
        "region.path={}",
        committee.members[0]
            .status("/region/path")
            .as_str()
            .unwrap()
    );
    let stranger = |committee: &CommitteeProcesses, name: &str, changes: &[&str]| {
        let settings = committee
            .settings
            .iter()
            .map(String::as_str)
            .chain(changes.iter().copied());
        ChildProcess::start(
            TestServer::new()
                .serve_command(&settings.collect::<Vec<_>>())
                .args(["--member", name]),
        )
        .wait()
    };
    let longer = "committee.members.d=127.0.0.1:9";
    stranger(&committee, "d", &[longer]).fails(1, &["different member list", "d = 127.0.0.1:9"]);
    stranger(&committee, "d", &[longer, &region]).fails(1, &["different member list"]);
    stranger(&committee, "b", &[]).fails(1, &["running already"]);
    stranger(&committee, "z", &[]).fails(1, &["not among committee.members"]);
    stranger(&committee, "b", &["committee.copies=4"]).fails(1, &["only 3 members"]);
    stranger(&committee, "b", &["journal.enabled=false"]).fails(1, &["needs the journal"]);
    stranger(&committee, "b", &["committee.members.e=nowhere"]).fails(1, &["HOST:PORT"]);

    committee.members[2].stop();
    let start = |committee: &CommitteeProcesses, changes: &[&str]| {
        ChildProcess::start(&mut committee.command(2, changes)).wait()
    };
    start(&committee, &[longer]).fails(1, &["different member list"]);
    start(&committee, &["committee.copies=3"]).fails(1, &["different committee.copies"]);
    let site = &mut committee.members[2];
    ChildProcess::start(site.serve_command(&[]).arg("--without=a,b"))
        .wait()
        .fails(1, &["still has its region"]);
    site.run(&["repair", "--yes"])
        .fails(1, &["empty the directory"]);
    fs::remove_dir_all(&site.dir).unwrap();
    site.serve(&[]);
    site.stop();
    start(&committee, &[]).fails(1, &["another log"]);
}

#[test]
fn lone_log_becomes_a_committee_and_is_served_alone_again_only_when_told_to() {
    let mut committee = CommitteeProcesses::new(&[]);
    let text = lines("a", 5000, 100);
    committee.members[1].serve(&[]);
    committee.members[1].publish(&text);
    committee.members[1].stop();
    committee.start_all();
    committee.members[0].publish(b"more");
    committee.stop_and_compare();

    let site = &mut committee.members[2];
    ChildProcess::start(&mut site.serve_command(&[]))
        .wait()
        .fails(1, &["--without a,b"]);
    site.serve_with(site.serve_command(&[]).arg("--without=a,b"));
    assert!(site.run(&["read"]).ok() == [&text[..], b"more\n"].concat());
    site.run(&["handover", "a"]).fails(1, &["no committee"]);
}

#[test]
fn region_outlives_all_its_members_but_not_all_their_directories() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[0].publish(b"1");
    let incarnation = committee.members[0].status("/incarnation");
    for member in 0..3 {
        committee.kill(member);
    }
    committee.members[0]
        .run(&["status"])
        .fails(1, &["no member running"]);
    for member in [1, 2].into_iter() {
        committee.start(member, &[]);
    }
    committee.settle();
    committee.members[1].publish(b"2");
    assert_eq!(committee.members[1].status("/incarnation"), incarnation);

    for member in 0..3 {
        committee.kill(member);
    }
    for site in &committee.members {
        fs::remove_dir_all(&site.dir).unwrap();
    }
    committee.start_all();
    assert!(texts(&committee.members[0].log()).is_empty());
    committee.members[0].server().signal(SIGTERM);
    committee.members[0].server().wait().ok();
}

fn cut_short(site: &TestServer) {
    let segment = fs::File::options()
        .write(true)
        .open(site.segments().pop().unwrap())
        .unwrap();
    segment
        .set_len(segment.metadata().unwrap().len() - 100)
        .unwrap();
}

#[test]
fn repaired_journal_never_passes_for_a_members() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[0].publish(b"1\n2\n3");
    committee.stop_and_compare();
    assert_eq!(
        committee.members[0].run(&["repair"]).text(),
        "nothing needs repair\n"
    );
    cut_short(&committee.members[0]);
    ChildProcess::start(&mut committee.command(0, &[]))
        .wait()
        .fails(1, &["DAMAGED", "empty the directory"]);
    committee.members[0]
        .run(&["repair", "--yes"])
        .fails(1, &["empty the directory", "--without"]);
    committee.members[0]
        .run(&["repair", "--yes", "--without=b,c"])
        .ok();
    for member in 0..3 {
        committee.start(member, &[]);
    }
    committee.members[0]
        .server()
        .wait()
        .fails(1, &["\"a\" has been served or repaired outside"]);

    for member in [1, 2].into_iter() {
        drop(committee.members[member].stop());
    }
    committee.kill(0);
    for member in [1, 2].into_iter() {
        committee.start(member, &["--without=a"]);
    }
    committee.settle();
    committee.start(0, &[]);
    committee.await_line(0, "set aside");
    committee.stop_and_compare();
    assert_eq!(texts(&committee.members[0].log()), numbers(1..=3));
}

#[test]
fn backup_that_has_been_served_displaces_the_members_only_once_they_are_emptied() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let mut drill = TestServer::new();
    committee.members[2].publish(b"1");
    committee.await_status("c has it", |it| {
        it["members"][2]["synced_seq"] == it["committed_seq"]
    });
    committee.members[2]
        .run(&["backup", drill.dir.to_str().unwrap()])
        .ok();
    drill.serve(&[]);
    drill.stop();
    committee.members[0].publish(b"2");
    committee.stop_and_compare();
    fs::remove_dir_all(&committee.members[2].dir).unwrap();
    fs::rename(&drill.dir, &committee.members[2].dir).unwrap();
    for member in 0..3 {
        committee.start(member, &[]);
    }
    committee.members[0]
        .server()
        .wait()
        .fails(1, &["\"c\" has been served or repaired outside"]);
    assert_eq!(texts(&committee.members[0].log()), numbers(1..=2));

    for member in [1, 2].into_iter() {
        drop(committee.members[member].stop());
    }
    for site in committee.members[..2].iter() {
        fs::remove_dir_all(&site.dir).unwrap();
    }
    committee.start_all();
    assert_eq!(texts(&committee.members[2].log()), ["1"]);
    committee.stop_and_compare();
}

#[test]
fn served_backup_of_a_lagging_member_does_not_displace_the_backups_of_the_others() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[0].publish(b"1");
    committee.members[2].stop();
    committee.members[0].publish(b"2");
    committee.members[0].stop();
    committee.members[1].stop();
    for site in &committee.members {
        let backup = TestServer::new();
        site.run(&["backup", backup.dir.to_str().unwrap()]).ok();
        fs::remove_dir_all(&site.dir).unwrap();
        fs::rename(&backup.dir, &site.dir).unwrap();
    }
    committee.members[2].serve(&[]);
    committee.members[2].stop();

    for member in 0..3 {
        committee.start(member, &[]);
    }
    committee.members[0]
        .server()
        .wait()
        .fails(1, &["\"c\" has been served or repaired outside"]);
    committee.members[1].stop();
    committee.members[2].stop();
    fs::remove_dir_all(&committee.members[2].dir).unwrap();
    committee.start_all();
    assert_eq!(texts(&committee.members[2].log()), numbers(1..=2));
    committee.stop_and_compare();
}

#[test]
fn cold_start_waits_while_empty_directories_may_stand_for_the_only_copies() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[0].publish(b"1");
    committee.await_status("a has it", |it| {
        it["members"][0]["synced_seq"] == it["committed_seq"]
    });
    committee.members[0].stop();
    committee.members[1].publish(b"2");
    committee.members[1].stop();
    committee.members[2].stop();
    let unmounted = [1, 2].map(|member| committee.members[member].dir.with_extension("unmounted"));
    for member in 0..3 {
        if member > 0 {
            fs::rename(&committee.members[member].dir, &unmounted[member - 1]).unwrap();
        }
        committee.start(member, &[]);
    }
    committee.await_line(0, "the directories of b,c are empty");

    // The committee can start as soon as one member's journal has the entry.
    committee.members[1].stop();
    fs::remove_dir_all(&committee.members[1].dir).unwrap();
    fs::rename(&unmounted[0], &committee.members[1].dir).unwrap();
    committee.start(1, &[]);
    committee.settle();
    assert_eq!(texts(&committee.members[2].log()), numbers(1..=2));
    committee.stop_and_compare();

    for member in [0, 2] {
        fs::remove_dir_all(&committee.members[member].dir).unwrap();
    }
    for member in 0..3 {
        committee.start(member, &[]);
    }
    committee.await_line(0, "--without a,c");
    // The killed members leave behind a region that has the old value of `committee.copies`.
    for member in 0..3 {
        committee.kill(member);
    }
    committee.settings.push("committee.copies=1".into());
    committee.start(1, &["--without=a,c"]);
    committee.settle();
    committee.start(0, &[]);
    committee.start(2, &[]);
    committee.settle();
    assert_eq!(texts(&committee.members[0].log()), numbers(1..=2));
}

#[test]
fn member_that_has_gone_on_alone_sets_that_aside_when_the_others_have_too() {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[0].publish(b"1");
    committee.stop_and_compare();
    let site = &mut committee.members[0];
    site.serve_with(site.serve_command(&[]).arg("--without=b,c"));
    site.publish(b"alone");
    site.stop();
    for member in [1, 2].into_iter() {
        committee.start(member, &["--without=a"]);
    }
    committee.settle();
    for record in [b"2", b"3", b"4"].into_iter() {
        committee.members[1].publish(record);
    }
    committee.start(0, &[]);
    committee.stop_and_compare();
    assert_eq!(texts(&committee.members[0].log()), numbers(1..=4));
}

/// This test follows the steps in the runbook.
#[test]
fn region_that_has_outlived_the_journals_before_it_can_be_given_up() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let away = TestServer::new();
    committee.members[2].publish(b"1");
    committee.await_status("c has it", |it| {
        it["members"][2]["synced_seq"] == it["committed_seq"]
    });
    committee.members[2].stop();
    committee.members[0].publish(&lines("lost", 20_000, 400));
    let empty_all = |committee: &CommitteeProcesses| {
        committee
            .members
            .iter()
            .for_each(|it| _ = fs::remove_dir_all(&it.dir))
    };
    for member in 0..3 {
        committee.kill(member);
    }
    fs::rename(&committee.members[2].dir, &away.dir).unwrap();
    empty_all(&committee);
    committee.start_all();
    committee.stop_and_compare();
    empty_all(&committee);
    let site = &mut committee.members[2];
    fs::rename(&away.dir, &site.dir).unwrap();
    site.serve_with(site.serve_command(&[]).arg("--without=a,b"));
    site.stop();
    committee.start_all();
    committee.stop_and_compare();
    assert_eq!(texts(&committee.members[0].log()), ["1"]);
}
