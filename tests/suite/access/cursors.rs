//! Cursor ownership, and which records `read --last` and a cursor's lag count.

use embarcadero::ErrorCode::{Invalid, NotAMember, Unauthenticated, UnknownCursor};
use embarcadero::{Log, ReaderBuilder};
use serde_json::json;

use super::{ListeningServer, SMALL_SEGMENTS, append, assert_fails, texts};
use crate::support::{NO_JOURNAL, numbers, seed, wait_until};

/// Reads `count` records with the cursor `billing`, and saves the cursor.
fn take(reader: ReaderBuilder, count: usize) -> Vec<String> {
    let mut reader = reader.cursor("billing").open().unwrap();
    let records: Vec<_> = reader.by_ref().take(count).map(Result::unwrap).collect();
    if let Some(last) = records.last() {
        reader.save_cursor(last.position).unwrap();
    }
    records
        .into_iter()
        .map(|it| String::from_utf8(it.data).unwrap())
        .collect()
}

fn lags(log: &Log) -> Vec<u64> {
    log.cursors().unwrap().iter().map(|it| it.lag).collect()
}

#[test]
fn tokens_never_share_a_cursor_and_readers_without_one_share_all_but_those_of_all_streams() {
    let mut server = ListeningServer::start(&[SMALL_SEGMENTS]);
    let [one, two] = ["one", "two"].map(|name| server.with_token(&server.token(name)));
    let local = server.site.log();
    let anonymous = server.anonymous();
    append(&local, "default", 1..=20);
    let logs = [&one, &two, &local, &anonymous];
    assert_eq!(
        logs.map(|log| take(log.reader(), 1).concat()),
        ["1", "1", "1", "2"]
    );
    assert_eq!(
        logs.map(|log| take(log.reader().all(), 2).concat()),
        ["12"; 4]
    );

    server.await_snapshot();
    server.site.stop();
    server.serve(&[]);
    assert_eq!(
        logs.map(|log| take(log.reader(), 1).concat()),
        ["2", "2", "3", "4"]
    );
    assert_eq!(
        logs.map(|log| take(log.reader().all(), 1).concat()),
        ["3"; 4]
    );
}

#[test]
fn actor_manages_its_own_cursors_and_only_an_admin_those_of_others() {
    let server = ListeningServer::start(&[]);
    let [one, two] = ["one", "two"].map(|name| server.with_token(&server.token(name)));
    let root = server.with_token(&server.admin_token("root"));
    append(&one, "default", 1..=9);
    one.set_cursor("billing", 4).unwrap();
    assert_eq!((lags(&one), lags(&two)), (vec![5], vec![]));
    assert_fails(two.delete_cursor("billing"), UnknownCursor);
    assert_fails(
        two.set_cursor_of("client:one", "billing", 9),
        Unauthenticated,
    );
    assert_fails(two.delete_cursor_of("shared", "billing"), Unauthenticated);
    assert_fails(root.delete_cursor("billing"), UnknownCursor);

    let site = &server.site;
    site.run(&["cursor", "delete", "billing"])
        .fails(1, &["client:one", "--actor"]);
    site.run(&["cursor", "set", "billing", "9"])
        .fails(1, &["client:one", "--actor"]);
    assert_fails(root.set_cursor("billing", 9), Invalid);
    assert_eq!(lags(&root), [5]);
    site.run(&["cursor", "set", "billing", "8", "--actor=shared"])
        .ok();
    site.run(&["cursor", "set", "billing", "9"])
        .fails(0, &["client:one", "has not moved"]);
    site.run(&["cursor", "set", "billing", "0", "--actor=one"])
        .fails(1, &["is not a valid actor"]);
    assert_eq!(take(one.reader(), 1), ["5"]);
    site.run(&["cursor", "set", "billing", "7", "--actor=client:one"])
        .ok();
    assert_eq!(
        site.run(&["cursor", "list", "--json", "--actor=client:one"])
            .json(),
        [
            json!({"name": "billing", "stream": "default", "position": 7, "lag": 2, "actor": "client:one"})
        ]
    );
    assert_eq!(
        site.run(&["cursor", "list", "--json", "--actor=shared"])
            .json()[0]["position"],
        9
    );
    let owners: Vec<_> = root
        .cursors()
        .unwrap()
        .into_iter()
        .map(|it| it.actor.unwrap())
        .collect();
    assert_eq!(owners, ["shared", "client:one"]);
    root.delete_cursor_of("shared", "billing").unwrap();
    one.delete_cursor("billing").unwrap();
    assert_eq!(root.cursors().unwrap(), []);
}

#[test]
fn cursor_in_a_stream_that_its_actor_has_left_shows_no_lag_and_can_only_be_deleted() {
    let server = ListeningServer::start(&[]);
    let one = server.with_token(&server.token("one"));
    server.private_stream("staff", &["client:one"]);
    append(&one, "staff", 1..=3);
    take(one.reader().stream(&one.stream("staff").unwrap()), 1);
    assert_eq!(lags(&one), [2]);
    server.site.log().revoke("staff", "client:one").unwrap();
    assert_eq!(lags(&one), [0]);
    assert_fails(one.set_cursor("billing", 99), NotAMember);
    one.delete_cursor("billing").unwrap();
}

#[test]
fn last_counts_only_the_records_that_the_actor_may_read() {
    for journal in [SMALL_SEGMENTS, NO_JOURNAL] {
        let server = ListeningServer::start(&[journal]);
        let [one, two] = ["one", "two"].map(|name| server.with_token(&server.token(name)));
        server.private_stream("one", &["client:one"]);
        server.private_stream("two", &["client:two"]);
        append(&one, "one", 1..=5);
        append(&two, "two", 1001..=1300);
        server.site.publish(b"6\n7\n8\n");
        append(&one, "one", 9..=10);
        append(&two, "two", 1301..=1600);
        for count in [0, 1, 2, 4, 7, 10, 11, 5000] {
            let expected = numbers(11 - count.min(10)..=10);
            assert_eq!(texts(one.reader().all().last(count)), expected, "{journal}");
        }
        assert_eq!(
            server.site.run(&["read", "--all", "--last=2"]).text(),
            "7\n8\n"
        );
    }
}

#[test]
fn lag_in_all_streams_is_always_what_the_reader_has_yet_to_get() {
    let mut random = fastrand::Rng::with_seed(seed());
    let server = ListeningServer::start(&[SMALL_SEGMENTS]);
    let [reader, writer] = ["reader", "writer"].map(|it| server.with_token(&server.token(it)));
    server.private_stream("hidden", &["client:writer"]);
    server.private_stream("varying", &["client:writer"]);
    append(&writer, "default", [0]);
    take(reader.reader().all(), 1);
    let local = server.site.log();
    let mut is_member = false;
    for _ in 0..60 {
        match random.u8(..10) {
            0 if is_member => local
                .revoke("varying", "client:reader")
                .map(|()| is_member = false)
                .unwrap(),
            0 => local
                .grant("varying", "client:reader")
                .map(|()| is_member = true)
                .unwrap(),
            1..=3 => drop(take(reader.reader().all(), random.usize(..30))),
            _ => {
                let stream = random.choice(["default", "hidden", "varying"]).unwrap();
                let stream = writer.stream(stream).unwrap();
                let mut publisher = writer.publisher().stream(&stream).open().unwrap();
                for _ in 0..random.usize(1..30) {
                    publisher.send(b"record").unwrap();
                }
                publisher.close().unwrap();
            }
        }
        let unread = texts(reader.reader().all().cursor("billing")).len() as u64;
        assert_eq!((lags(&reader), lags(&local)), (vec![unread], vec![unread]));
    }
}

#[test]
fn lag_in_all_streams_tells_only_an_admin_of_private_records_that_retention_has_removed() {
    let server = ListeningServer::start(&[SMALL_SEGMENTS, "journal.retain_size=8KiB"]);
    let [reader, writer] = ["reader", "writer"].map(|it| server.with_token(&server.token(it)));
    server.private_stream("hidden", &["client:writer"]);
    append(&writer, "default", [0]);
    take(reader.reader().all(), 1);
    append(&writer, "hidden", 1..=3);
    let last = server.site.segments().pop().unwrap();
    wait_until("retention has removed those records", || {
        append(&writer, "hidden", ["x".repeat(3000)]);
        !last.exists()
    });
    append(&writer, "default", 1..=2);
    assert_eq!([lags(&reader), lags(&reader)], [[2]; 2]);
    assert!(lags(&server.site.log())[0] >= 5);
}
