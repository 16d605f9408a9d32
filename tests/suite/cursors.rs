//! Named cursors, from the command line.

use std::fs::File;

use serde_json::json;

use crate::support::process::{TestServer, lines};
use crate::support::{NO_JOURNAL, wait_until};

#[test]
fn cursor_goes_on_after_the_last_record_printed_through_a_lost_region() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"a\nb\nc\nd\ne\n");
    assert_eq!(
        site.run(&["read", "--cursor=c", "--from=2", "--count=2"])
            .text(),
        "b\nc\n"
    );
    assert_eq!(
        site.run(&["cursor", "list", "--json"]).json(),
        [json!({"name": "c", "stream": "default", "position": 3, "lag": 2})]
    );
    site.lose_region();
    site.run(&["read", "--cursor=c"]).fails(1, &["NO_SERVER"]);
    site.serve(&[]);
    assert_eq!(
        site.run(&["read", "--cursor=c", "--from=2"]).text(),
        "d\ne\n"
    );
    assert_eq!(site.run(&["read", "--cursor=c"]).text(), "");

    site.run(&["cursor", "set", "c", "4"]).ok();
    assert_eq!(site.run(&["read", "--cursor=c"]).text(), "e\n");
    site.run(&["cursor", "set", "c", "6"])
        .fails(1, &["the last is 5"]);
    site.run(&["cursor", "delete", "c"]).ok();
    site.run(&["cursor", "delete", "c"])
        .fails(1, &["UNKNOWN_CURSOR"]);
    site.run(&["read", "--cursor", &"x".repeat(65)])
        .fails(1, &["1 to 64 bytes"]);
    site.run(&["cursor", "set", "\x1b[2J/../\"", "0"]).ok();
    assert!(
        site.run(&["cursor", "list"])
            .text()
            .contains("\\u{1b}[2J/../\"")
    );
}

#[test]
fn cursor_stays_where_it_is_when_the_records_cannot_be_delivered() {
    let site = TestServer::serving(&[]);
    site.publish(b"a\nb\n");
    let (unread, closed) = std::io::pipe().unwrap();
    drop(unread);
    assert!(
        site.command(&["read", "--cursor=c"])
            .stdout(closed)
            .status()
            .unwrap()
            .success()
    );
    assert!(
        !site
            .command(&["read", "--cursor=c"])
            .stdout(File::create("/dev/full").unwrap())
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(site.run(&["read", "--cursor=c"]).text(), "a\nb\n");
}

#[test]
fn follower_saves_its_cursor_as_it_goes_and_through_a_restart() {
    let mut site = TestServer::serving(&[]);
    let input = lines("p", 20_000, 400);
    let reader = site.reliable_reader(&["--cursor=c"]);
    for round in 1..=2 {
        site.publish(&input);
        wait_until("it has saved", || {
            site.log()
                .cursors()
                .unwrap()
                .first()
                .is_some_and(|it| it.position.0 == round * 20_000)
        });
        site.stop();
        site.serve(&[]);
    }
    assert!(reader.stdout() == input.repeat(2));
}

#[test]
fn what_needs_the_journal_is_refused_without_it() {
    let site = TestServer::serving(&[NO_JOURNAL]);
    for arguments in [
        &["cursor", "list"][..],
        &["read", "--cursor=c"],
        &["publish", "--client=p", "--resume"],
        &["verify"],
    ] {
        site.run(arguments).fails(1, &["no journal"]);
    }
}

#[test]
fn new_cursor_is_saved_even_if_nothing_is_printed() {
    let site = TestServer::serving(&[]);
    site.publish(b"old\n");
    assert_eq!(site.run(&["read", "--cursor=c", "--last=0"]).text(), "");
    site.publish(b"new\n");
    assert_eq!(
        site.run(&["read", "--cursor=c", "--last=0"]).text(),
        "new\n"
    );
    site.run(&["read", "--cursor=future", "--since=2100-01-01T00:00:00Z"])
        .ok();
    assert_eq!(site.log().cursors().unwrap().len(), 1);
}

#[test]
fn reliable_reader_is_seen_at_its_place_while_it_saves_its_cursor() {
    let site = TestServer::serving(&[]);
    site.publish(b"a\n");
    let log = site.log();
    let region = log.region().unwrap();
    let mut reader = log.reader().reliable().cursor("c").open().unwrap();
    let before = region.reliable_readers();
    std::thread::scope(|scope| {
        let saver = scope.spawn(|| {
            (0..50).for_each(|it| reader.save_cursor(embarcadero::StreamSeq(it % 2)).unwrap())
        });
        while !saver.is_finished() {
            assert_eq!(region.reliable_readers(), before);
        }
    });
}
