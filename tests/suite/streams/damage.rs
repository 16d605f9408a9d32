//! What happens to streams when their files are damaged or their server cannot answer.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use embarcadero::{Broker, Log};

use super::handles::assert_refused;
use super::{batch, filled, keyed, writer};
use crate::support::process::{ChildProcess, TestServer, lines};
use crate::support::{settings, wait_until};

const SMALL_SEGMENTS: &str = "journal.segment_size=8KiB";

fn begin_segment(site: &TestServer) {
    let before = site.segments().len();
    wait_until("a segment begins", || {
        site.publish(&lines("p", 200, 100));
        site.segments().len() > before
    });
}

/// Deletes the segments that `work` writes and the snapshots that cover them, and then repairs the
/// log.
fn lose<T>(
    site: &mut TestServer,
    work: impl FnOnce(&TestServer) -> T,
    later: impl FnOnce(&TestServer, T),
) {
    begin_segment(site);
    let first = site.segments().len() - 1;
    let made = work(site);
    begin_segment(site);
    let end = site.segments().len() - 1;
    later(site, made);
    site.stop();
    for path in site.segments()[first..end].iter() {
        fs::remove_file(path).unwrap();
    }
    for name in ["snapshot.1", "snapshot.2"].iter() {
        drop(fs::remove_file(site.dir.join(name)));
    }
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("look the streams up again")
    );
    site.serve(&[SMALL_SEGMENTS]);
}

#[test]
fn stream_whose_creation_is_given_up_never_gives_a_number_out_again() {
    let mut site = TestServer::serving(&[SMALL_SEGMENTS]);
    lose(
        &mut site,
        |site| {
            [
                filled(&site.log(), "quiet", 7),
                filled(&site.log(), "busy", 2),
            ]
        },
        |site, [_, busy]| _ = writer(&site.log()).append(&batch(&busy, "3")).unwrap(),
    );
    let streams = site.log().streams().unwrap();
    let found: Vec<_> = streams[1..]
        .iter()
        .map(|it| (&*it.name, it.private))
        .collect();
    assert_eq!(found, [("lost-1", true), ("lost-2", true)]);
    assert!(
        streams[1].last_seq.0 >= 7 && streams[2].last_seq.0 == 3,
        "{streams:?}"
    );
    site.run(&["verify"]).ok();
}

#[test]
fn stream_that_takes_a_lost_ones_place_inherits_no_cursor_or_checkpoint() {
    let mut site = TestServer::serving(&[SMALL_SEGMENTS]);
    lose(
        &mut site,
        |site| filled(&site.log(), "old", 2),
        |site, old| {
            site.run(&["read", "--stream=old", "--cursor=c"]).ok();
            site.log()
                .publisher()
                .client("p")
                .stream(&old)
                .checkpoint([1; 16])
                .open()
                .unwrap();
        },
    );
    let new = filled(&site.log(), "new", 3);
    assert_eq!(
        site.run(&["read", "--stream=new", "--cursor=c"]).text(),
        "1\n2\n3\n"
    );
    let mut publisher = site
        .log()
        .publisher()
        .client("p")
        .stream(&new)
        .open()
        .unwrap();
    assert_eq!(publisher.checkpoint().unwrap(), None);
}

#[test]
fn handle_is_refused_after_a_repair_has_given_up_its_stream() {
    let mut site = TestServer::serving(&[SMALL_SEGMENTS]);
    let mut lost = None;
    let log = site.log();
    lose(
        &mut site,
        |_| filled(&log, "lost", 2),
        |_, stream| lost = Some(stream),
    );
    let lost = lost.unwrap();
    let successor = filled(&log, "successor", 1);
    assert_refused(&log, &lost, &successor);
    let broker = Broker::start(&log, "127.0.0.1:0", &settings(&[])).unwrap();
    assert_refused(
        &Log::connect(broker.address().to_string()).unwrap(),
        &lost,
        &successor,
    );
}

#[test]
fn handle_is_refused_after_its_stream_was_given_up_with_the_snapshots() {
    let mut site = TestServer::serving(&[SMALL_SEGMENTS, "journal.retain_size=32KiB"]);
    let lost = filled(&site.log(), "lost", 0);
    let first = site.segments().remove(0);
    wait_until("retention removes the stream's creation", || {
        site.publish(&lines("p", 200, 100));
        !first.exists()
    });
    site.stop();
    for name in ["snapshot.1", "snapshot.2"] {
        fs::remove_file(site.dir.join(name)).unwrap();
    }
    site.run(&["repair", "--yes"]).ok();
    site.serve(&[]);
    assert_refused(&site.log(), &lost, &filled(&site.log(), "successor", 1));
}

#[test]
fn snapshots_are_given_up_for_lost_keys_only_if_the_journal_can_stand_in() {
    let settings = [SMALL_SEGMENTS, "keys.max=16"];
    let mut site = TestServer::serving(&settings);
    let room = filled(&site.log(), "room", 0);
    let append = |site: &TestServer, key| {
        writer(&site.log())
            .append(&keyed(&room, key, "first segment"))
            .unwrap()
    };
    for key in ["a", "b"].into_iter() {
        _ = append(&site, key)
    }
    let shelves = |site: &TestServer| {
        let paths = fs::read_dir(&site.dir)
            .unwrap()
            .map(|it| it.unwrap().path());
        paths
            .filter(|it| it.to_str().unwrap().contains("/keys-"))
            .collect::<Vec<_>>()
    };
    wait_until("they are shelved", || {
        begin_segment(&site);
        shelves(&site).len() == 2
    });
    site.stop();
    for path in shelves(&site).iter() {
        fs::remove_file(path).unwrap();
    }
    let segment = site.segments().remove(0);
    let intact = fs::read(&site.segments()[0]).unwrap();
    fs::write(&segment, &intact[..200]).unwrap();
    ChildProcess::start(&mut site.serve_command(&settings))
        .wait()
        .fails(1, &["DAMAGED"]);
    assert!(site.dir.join("snapshot.1").exists() && site.dir.join("snapshot.2").exists());

    fs::write(segment, intact).unwrap();
    site.serve(&settings);
    assert!(append(&site, "a").deduplicated);
}

#[test]
fn stream_is_read_from_the_journal_while_its_server_is_frozen() {
    let mut site = TestServer::serving(&[]);
    filled(&site.log(), "room", 2);
    site.server().freeze();
    assert_eq!(
        site.run(&["read", "--stream=room", "--timeout=1s"]).text(),
        "1\n2\n"
    );
}

#[test]
fn lookups_are_answered_however_many_changes_wait() {
    let site = TestServer::serving(&[]);
    filled(&site.log(), "room", 1);
    // Each reply is larger than a socket's buffer and is never read, so sending it takes the
    // server's whole timeout.
    let names = vec!["room"; 5000];
    let slow = serde_json::json!({"call": "create_streams", "names": names, "private": false});
    let call = |call: &serde_json::Value| {
        let mut socket = UnixStream::connect(site.dir.join("admin.sock")).unwrap();
        writeln!(socket, "{call}").map(|()| socket).unwrap()
    };
    let _unread: Vec<_> = (0..30)
        .map(|_| call(&slow))
        .chain((0..300).map(|_| call(&serde_json::json!({"call": "tokens"}))))
        .collect();
    assert_eq!(site.log().stream("room").unwrap().last_seq.0, 1);
    site.run(&["token", "list"])
        .fails(1, &["TABLE_FULL", "too many calls"]);
}

#[test]
fn stream_that_has_lost_its_name_never_takes_that_of_another() {
    let mut site = TestServer::serving(&[]);
    for name in ["PAYROLL", "lost-1"].into_iter() {
        _ = filled(&site.log(), name, 1)
    }
    site.start_with_input(&["publish", "--stream=lost-1"], b"two\nTHREE\n")
        .wait()
        .ok();
    site.stop();
    let segment = site.segments().remove(0);
    let mut bytes = fs::read(&site.segments()[0]).unwrap();
    for text in ["PAYROLL", "THREE"] {
        let at = bytes
            .windows(text.len())
            .position(|it| it == text.as_bytes())
            .unwrap();
        bytes[at] ^= 1;
    }
    fs::write(segment, bytes).unwrap();
    assert!(
        site.run(&["repair", "--yes"])
            .text()
            .contains("records 2 to 3 of the stream with the id 2")
    );
    site.serve(&[]);
    let names: Vec<_> = site
        .log()
        .streams()
        .unwrap()
        .into_iter()
        .map(|it| it.name)
        .collect();
    assert_eq!(names, ["default", "lost_1", "lost-1"]);
    assert_eq!(site.run(&["read", "--stream=lost_1"]).text(), "1\n");
    site.run(&["read", "--stream=lost-1"])
        .fails(1, &["records 2 to 3 of the stream \"lost-1\""]);
}
