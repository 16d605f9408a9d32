//! Clients that stay attached while their directory is replaced, and the advice that they give.

use std::fs;
use std::path::Path;
use std::time::Duration;

use embarcadero::{ErrorCode, Log};

use crate::support::committee::CommitteeProcesses;
use crate::support::process::{TestServer, lines};
use crate::support::texts;

/// Returns a text many times larger than a lane, so that its start can be read only from a journal.
fn long_text() -> Vec<u8> {
    lines("p", 2000, 4000)
}

fn read_all(log: &Log) -> Vec<u8> {
    texts(log)
        .into_iter()
        .flat_map(|line| (line + "\n").into_bytes())
        .collect()
}

fn remove(dir: &Path) {
    fs::remove_dir_all(dir).unwrap();
}

fn move_away(dir: &Path) {
    fs::rename(dir, dir.with_extension("old")).unwrap();
}

fn empty(dir: &Path) {
    for entry in fs::read_dir(dir).unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
}

#[test]
fn attached_clients_go_on_once_their_member_has_a_new_directory() {
    let mut committee = CommitteeProcesses::serving(&["journal.segment_size=1MiB"]);
    let log = committee.members[0].log();
    let text = long_text();
    committee.members[1].publish(&text);
    let mut expected = text.clone();
    let mut publisher = log.publisher().open().unwrap();
    for replace in [remove, move_away, empty] {
        committee.settle();
        // This reader has a segment open, and knows how far the old journal reached.
        let mut reader = log.reader().open().unwrap();
        let mut read = reader.next().unwrap().unwrap().data;
        read.push(b'\n');
        committee.kill(0);
        replace(&committee.members[0].dir);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for record in reader {
                    read.extend(record.unwrap().data);
                    read.push(b'\n');
                }
            });
            committee.start(0, &[]);
            committee.settle();
        });
        assert!(read == expected);

        publisher
            .send(b"more")
            .and_then(|_| publisher.flush())
            .unwrap();
        committee.members[1].publish(&text);
        expected.extend([b"more\n", &text[..]].concat());
        committee.settle();
        assert!(read_all(&log) == expected);
    }
}

#[test]
fn reader_of_a_member_that_has_no_directory_waits_for_the_member() {
    let mut committee = CommitteeProcesses::serving(&["journal.segment_size=1MiB"]);
    committee.members[0].publish(&long_text());
    let log = committee.members[0].log();
    let mut reader = log
        .reader()
        .timeout(Duration::from_millis(500))
        .open()
        .unwrap();
    committee.kill(0);
    remove(&committee.members[0].dir);
    let error = reader.find_map(Result::err).unwrap();
    assert_eq!(error.code(), ErrorCode::NoServer, "{error}");
    assert!(error.help().unwrap().contains("start the member"));
}

#[test]
fn reader_of_a_removed_log_neither_reads_nor_blames_the_log_in_its_place() {
    for replace in [remove, empty] {
        let mut site = TestServer::serving(&["journal.segment_size=1MiB"]);
        site.publish(&long_text());
        let reader = site.log().reader().open().unwrap();
        site.server = None;
        replace(&site.dir);
        site.serve(&["journal.segment_size=1MiB"]);
        site.publish(&lines("other", 2000, 4000));

        let mut records = reader.inspect(|it| assert!(it.iter().all(|it| it.data[0] == b'p')));
        let error = records.find_map(Result::err).unwrap();
        assert_eq!(error.code(), ErrorCode::NoServer, "{error}");
        assert!(!format!("{:?}", error.help()).contains("empty"));
    }
}

#[test]
fn doctor_keeps_a_region_that_any_member_still_needs() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let place = format!(
        "--set=region.path={}",
        committee.members[0].memory.path().display()
    );
    let region = committee.members[0].status("/region/path");
    for member in 0..3 {
        committee.kill(member);
    }
    for (removed, site) in committee.members.iter().enumerate() {
        remove(&site.dir);
        let findings = String::from_utf8(site.run(&["doctor", &place]).stdout).unwrap();
        assert_eq!(
            findings.contains(region.as_str().unwrap()),
            removed == 2,
            "{findings}"
        );
    }
}
