//! Backups and copies can give one log two histories. No client may mistake one history for the
//! other.

use std::path::Path;
use std::process::Command;

use embarcadero::{ErrorCode, Log};

use crate::support::committee::CommitteeProcesses;
use crate::support::network::private_address;
use crate::support::process::TestServer;
use crate::support::{texts, wait_until};

fn serve(site: &mut TestServer, address: &str) {
    site.serve_with(site.serve_command(&[]).args(["--listen", address]));
}

fn backup(original: &TestServer) -> TestServer {
    let backup = TestServer::new();
    original.run(&["backup", backup.dir.to_str().unwrap()]).ok();
    backup
}

/// Copies the files of one directory into another, and overwrites files of the same name.
fn copy(from: &TestServer, to: &TestServer) {
    let copied = Command::new("cp")
        .arg("-aT")
        .args([&from.dir, &to.dir])
        .status();
    assert!(copied.unwrap().success());
}

/// Connects clients to `first`, where they write and read the second record. Then replaces that log
/// with `second`, and checks that the clients notice.
fn switch(address: &str, first: &mut TestServer, second: impl FnOnce(&mut TestServer) -> Log) {
    if first.server.is_none() {
        serve(first, address);
    }
    let log = Log::connect(address).unwrap();
    let mut reader = log.reader().follow().open().unwrap();
    let mut publisher = log.publisher().open().unwrap();
    publisher
        .send(b"only in the first")
        .and_then(|_| publisher.flush())
        .unwrap();
    assert_eq!(reader.nth(1).unwrap().unwrap().data, b"only in the first");
    first.stop();

    let second = second(first);
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Rewound
    );
    let error = publisher
        .send(b"after it")
        .and_then(|_| publisher.flush())
        .unwrap_err();
    assert!(
        matches!(
            error.code(),
            ErrorCode::SessionInvalidated | ErrorCode::OutcomeUnknown
        ),
        "{error}"
    );
    assert_eq!(texts(&second), ["1", "2", "3", "4"]);
}

/// Gives this log more entries than the other history has.
fn lengthen(site: &TestServer) {
    for record in [b"2", b"3", b"4"].into_iter() {
        site.publish(record);
    }
}

/// Returns a running log that has the records 1 to 4, and a backup that has only record 1.
fn log_and_early_backup() -> (TestServer, TestServer) {
    let original = TestServer::serving(&[]);
    original.publish(b"1");
    let early = backup(&original);
    lengthen(&original);
    (original, early)
}

#[test]
fn clients_of_one_backup_do_not_go_on_in_a_later_one() {
    let (mut original, mut earlier) = log_and_early_backup();
    let address = private_address();
    let mut later = backup(&original);
    original.stop();
    switch(&address, &mut earlier, |_| {
        serve(&mut later, &address);
        later.log()
    });
    later.stop();
}

#[test]
fn clients_of_a_backup_do_not_go_on_in_that_of_a_later_start() {
    let mut original = TestServer::serving(&[]);
    let mut later = None;
    let address = private_address();
    original.publish(b"1");
    let mut earlier = backup(&original);
    original.stop();
    switch(&address, &mut earlier, |_| {
        original.serve(&[]);
        lengthen(&original);
        let later = later.insert(backup(&original));
        original.stop();
        serve(later, &address);
        later.log()
    });
    later.unwrap().stop();
}

#[test]
fn clients_do_not_go_on_in_files_that_were_copied_back_into_the_directory() {
    let mut site = TestServer::serving(&[]);
    let saved = TestServer::new();
    let address = private_address();
    site.publish(b"1");
    site.stop();
    copy(&site, &saved);
    switch(&address, &mut site, |site| {
        copy(&saved, site);
        // The server has no broker until its log has grown past every entry that the clients have
        // seen.
        site.serve(&[]);
        lengthen(site);
        site.stop();
        serve(site, &address);
        site.log()
    });
    site.stop();
}

#[test]
fn clients_do_not_go_on_in_a_fuller_backup_that_was_copied_over_the_first() {
    let (mut original, mut restored) = log_and_early_backup();
    let address = private_address();
    let fuller = backup(&original);
    original.stop();
    switch(&address, &mut restored, |site| {
        copy(&fuller, site);
        serve(site, &address);
        site.log()
    });
    restored.stop();
}

#[test]
fn clients_of_a_backup_do_not_go_on_in_a_follower_that_has_refused_it() {
    let mut original = TestServer::new();
    let mut follower = TestServer::new();
    let address = private_address();
    serve(&mut original, &address);
    original.publish(b"1");
    let mut restored = backup(&original);
    lengthen(&original);
    let mut following = follower.start(&["follow", "--brokers", &address]);
    wait_until("it has copied all", || {
        follower.run(&["read"]).stdout == b"1\n2\n3\n4\n"
    });
    original.stop();
    serve(&mut restored, &address);
    following.wait().fails(1, &["REWOUND"]);
    switch(&address, &mut restored, |_| {
        serve(&mut follower, &address);
        follower.log()
    });
    follower.stop();
}

#[test]
fn clients_of_a_backup_do_not_go_on_in_the_repaired_original() {
    let (mut original, mut restored) = log_and_early_backup();
    let address = private_address();
    original.stop();
    std::fs::write(original.dir.join("region"), b"damaged").unwrap();
    switch(&address, &mut restored, |_| {
        original.run(&["repair", "--yes"]).ok();
        serve(&mut original, &address);
        original.log()
    });
    original.stop();
}

/// Returns a stopped committee that has the records 1 to 4, and a backup from a recovery drill
/// whose history diverged after record 1.
fn committee_and_fork() -> (CommitteeProcesses, TestServer) {
    let mut committee = CommitteeProcesses::serving(&[]);
    committee.members[2].publish(b"1");
    committee.await_status("c has it", |it| {
        it["members"][2]["synced_seq"] == it["committed_seq"]
    });
    let mut drill = backup(&committee.members[2]);
    drill.serve(&[]);
    drill.publish(b"only in the drill");
    drill.stop();
    lengthen(&committee.members[0]);
    committee.stop_and_compare();
    (committee, backup(&drill))
}

#[test]
fn fork_that_was_copied_over_a_members_files_does_not_pass_for_that_members() {
    let (mut committee, fork) = committee_and_fork();
    copy(&fork, &committee.members[2]);
    for member in 0..3 {
        committee.start(member, &[]);
    }
    committee.members[0]
        .server()
        .wait()
        .fails(1, &["\"c\" has been served or repaired outside"]);
    for member in [1, 2].into_iter() {
        drop(committee.members[member].stop());
    }
    for member in [0, 1].into_iter() {
        committee.start(member, &["--without=c"]);
    }
    committee.settle();
    committee.start(2, &[]);
    committee.stop_and_compare();
    assert_eq!(texts(&committee.members[2].log()), ["1", "2", "3", "4"]);
}

#[test]
fn reader_of_a_fork_does_not_go_on_once_that_has_become_a_member() {
    let (mut committee, fork) = committee_and_fork();
    committee.start_all();
    committee.members[2].stop();
    std::fs::remove_dir_all(&committee.members[2].dir).unwrap();
    copy(&fork, &committee.members[2]);
    let mut reader = committee.members[2].log().reader().follow().open().unwrap();
    assert_eq!(reader.nth(1).unwrap().unwrap().data, b"only in the drill");
    committee.start(2, &[]);
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Rewound
    );
    committee.stop_and_compare();
}

#[test]
fn readers_go_on_in_a_backup_that_has_all_they_have_read() {
    let mut original = TestServer::new();
    let address = private_address();
    serve(&mut original, &address);
    original.publish(b"1");
    let reader = Log::connect(&address)
        .unwrap()
        .reader()
        .follow()
        .open()
        .unwrap();
    let mut restored = backup(&original);
    let mut readers = [reader, restored.log().reader().follow().open().unwrap()];
    for it in readers.iter_mut() {
        assert_eq!(it.next().unwrap().unwrap().data, b"1");
    }
    original.stop();
    serve(&mut restored, &address);
    restored.publish(b"2");
    for it in readers.iter_mut() {
        assert_eq!(it.next().unwrap().unwrap().data, b"2");
    }
    restored.stop();
}

#[test]
fn copy_that_has_been_served_follows_no_more_and_says_why() {
    let mut original = TestServer::new();
    let address = private_address();
    serve(&mut original, &address);
    original.publish(b"1");
    let mut copy = backup(&original);
    copy.serve(&[]);
    copy.stop();
    let mut follower = copy.start(&["follow", "--brokers", &address]);
    wait_until("it objects", || {
        follower.stderr().contains("an earlier start of the log")
    });
    original.stop();
    serve(&mut original, &address);
    follower
        .wait()
        .fails(1, &["REWOUND", "move this directory away"]);
    let locator =
        String::from_utf8_lossy(&std::fs::read(copy.dir.join("region")).unwrap()).into_owned();
    let region = &locator[locator.find("/dev/shm/embarcadero-").unwrap()..][..21 + 32];
    assert!(!Path::new(region).exists());
    original.stop();
}
