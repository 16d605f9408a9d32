//! The commands that remove records, as a script uses them.

use serde_json::json;

use super::{assert_gone, files_with, publish, read};
use crate::support::network::{client, private_address};
use crate::support::process::TestServer;
use crate::support::{NO_JOURNAL, wait_until};

fn with_room(changes: &[&str]) -> TestServer {
    let server = TestServer::serving(changes);
    server.run(&["stream", "create", "room"]).ok();
    publish(&server, "room", "one\ntwo\nthree\nfour\nfive\nsix\n");
    server
}

#[test]
fn readers_pass_over_removed_records_before_and_after_cleaning_and_without_a_server() {
    let mut server = with_room(&[]);
    read(&server, "room", &["--cursor=slow", "--count=1"]).ok();
    server.run(&["stream", "trim", "room", "--before=3"]).ok();
    server.run(&["stream", "erase", "room", "6", "4"]).ok();
    let check = |server: &TestServer| {
        assert_eq!(read(server, "room", &[]).text(), "three\nfive\n");
        assert_eq!(server.run(&["read", "--all"]).text(), "three\nfive\n");
        assert_eq!(read(server, "room", &["--from=4"]).text(), "five\n");
        assert_eq!(read(server, "room", &["--last=2"]).text(), "three\nfive\n");
        assert_eq!(read(server, "room", &["--reverse"]).text(), "five\nthree\n");
        read(server, "room", &["--from=2"]).fails(1, &["TRIMMED", "is 3"]);
        let lines = read(server, "room", &["--events", "--json"]).json();
        let events: Vec<_> = lines.iter().filter_map(|it| it["event"].as_str()).collect();
        assert_eq!(events, ["trimmed", "erased", "erased"]);
        assert_eq!(lines[1]["stream_seq"], 5);
        assert_eq!(
            (&lines[2]["stream"], &lines[2]["before"]),
            (&json!("room"), &json!(3))
        );
    };
    check(&server);
    read(&server, "room", &["--cursor=slow"]).fails(1, &["TRIMMED"]);
    assert_eq!(
        read(&server, "room", &["--cursor=new"]).text(),
        "three\nfive\n"
    );
    assert!(!files_with(&server.dir, "four").is_empty());
    server.run(&["clean"]).ok();
    check(&server);
    for removed in ["one", "two", "four", "six"] {
        assert_gone(
            &server,
            &format!("{}{removed}", char::from(removed.len() as u8)),
        );
    }
    server.stop();
    check(&server);
    assert_eq!(
        server.run(&["verify", "--json"]).json()[0]["removed_records"],
        4
    );

    server.serve(&[]);
    publish(&server, "room", "seven");
    let listed = &server
        .run(&["stream", "list", "--prefix=ro", "--json"])
        .json()[..];
    assert_eq!(
        (
            listed.len(),
            &listed[0]["first_seq"],
            &listed[0]["last_seq"]
        ),
        (1, &json!(3), &json!(7))
    );
}

#[test]
fn removal_works_with_the_journal_off() {
    let server = with_room(&[NO_JOURNAL]);
    server.run(&["stream", "trim", "room", "--before=3"]).ok();
    server.run(&["stream", "erase", "room", "5"]).ok();
    server.run(&["clean"]).ok();
    assert_eq!(read(&server, "room", &[]).text(), "three\nfour\nsix\n");
    assert_eq!(read(&server, "room", &["--last=2"]).text(), "four\nsix\n");
    server
        .run(&["stream", "set", "room", "--compact"])
        .fails(1, &["journal"]);
}

#[test]
fn deleted_name_becomes_a_new_stream_that_inherits_nothing_and_counts_against_no_limit() {
    let address = private_address();
    let mut server = TestServer::new();
    let changes = ["streams.max=1", "cursors.max=1", "streams.max_members=1"];
    server.serve_with(server.serve_command(&changes).args(["--listen", &address]));
    let keyed = |text: &str| {
        let arguments = ["publish", "--stream=secret-room", "--key=k", "--json"];
        server
            .start_with_input(&arguments, text.as_bytes())
            .wait()
            .json()
            .remove(0)
    };
    for round in 0..3 {
        server.run(&["stream", "create", "secret-room"]).ok();
        let summary = keyed(&format!("message {round}"));
        assert_eq!(
            (&summary["first_seq"], &summary["deduplicated"]),
            (&json!(1), &json!(false))
        );
        let cursor = format!("--cursor=c{round}");
        assert_eq!(
            read(&server, "secret-room", &[&cursor]).text(),
            format!("message {round}\n")
        );

        let follow = ["read", "--stream=secret-room", "--follow"];
        let mut readers = [server.start(&follow), client(&address, &follow)];
        let mut watcher = client(
            &address,
            &["read", "--all", "--follow", "--events", "--json"],
        );
        wait_until("all have begun", || {
            readers
                .iter()
                .chain([&watcher])
                .all(|it| it.stdout_len() > 0)
        });
        server
            .run(&["stream", "delete", "secret-room"])
            .fails(1, &["--yes"]);
        server
            .run(&["stream", "delete", "secret-room", "--yes"])
            .ok();
        for reader in &mut readers {
            reader.wait().fails(1, &["UNKNOWN_STREAM", "deleted"]);
        }
        wait_until("the deletion is shown", || {
            assert!(!watcher.has_ended());
            String::from_utf8(watcher.stdout())
                .unwrap()
                .matches(r#""event":"deleted""#)
                .count()
                > round
        });
        assert_eq!(server.run(&["read", "--all"]).text(), "");
        assert!(server.run(&["cursor", "list", "--json"]).json().is_empty());
    }
    server.run(&["clean"]).ok();
    assert_gone(&server, "message");
    assert_gone(&server, "secret-room");
    server.run(&["verify"]).ok();
}

#[test]
fn bad_removal_names_its_cause_and_removes_nothing() {
    let server = with_room(&["streams.max_erased=1"]);
    let stream = |arguments: &[&str]| server.run(&[&["stream"], arguments].concat());
    stream(&["erase", "room", "2", "7"]).fails(1, &["no record 7"]);
    stream(&["erase", "room", "0", "2"]).fails(1, &["no record 0"]);
    stream(&["trim", "room", "--before=8"]).fails(1, &["no record 7"]);
    stream(&["delete", "room", "nope", "--yes"]).fails(1, &["UNKNOWN_STREAM", "nope"]);
    stream(&["delete", "default", "--yes"]).fails(1, &["cannot be deleted"]);
    stream(&["create", "room", "--compact"]).fails(1, &["other settings"]);
    stream(&["set", "room"]).fails(2, &["required"]);
    stream(&["set", "room", "--retain-size=5"]).fails(2, &["unit"]);
    assert_eq!(read(&server, "room", &[]).text().lines().count(), 6);
    stream(&["erase", "room", "2"]).ok();
    stream(&["erase", "room", "4"]).fails(1, &["TABLE_FULL", "streams.max_erased"]);

    stream(&["set", "room", "--retain-age=forever", "--compact"]).ok();
    stream(&["set", "room", "--retain-size=2MiB"]).ok();
    let row = stream(&["list", "--json"]).json().remove(1);
    let settings = ["retain_age", "retain_size", "compact"].map(|name| row[name].clone());
    assert_eq!(settings, [json!("forever"), json!("2MiB"), json!(true)]);
}

#[test]
fn only_an_administrator_removes() {
    let address = private_address();
    let mut server = TestServer::new();
    server.serve_with(server.serve_command(&[]).args(["--listen", &address]));
    server.run(&["stream", "create", "room"]).ok();
    server.run(&["stream", "create", "staff", "--private"]).ok();
    publish(&server, "room", "one\ntwo\n");
    let calls = |name: &'static str| {
        [
            vec!["stream", "erase", name, "1"],
            vec!["stream", "trim", name, "--before=1"],
            vec!["stream", "set", name, "--compact"],
            vec!["stream", "delete", name, "--yes"],
        ]
    };
    for call in calls("staff") {
        client(&address, &call).wait().fails(1, &["private stream"]);
    }
    let token = |arguments: &[&str]| {
        server
            .run(&[&["token", "create"], arguments].concat())
            .text()
    };
    let (user, admin) = (token(&["user"]), token(&["boss", "--admin"]));
    for call in calls("room").into_iter().chain([vec!["clean"]]) {
        let run_as = |secret: &str| {
            let mut command = crate::support::process::command(&call);
            command
                .args(["--brokers", &address])
                .env("EMBARCADERO_TOKEN", secret.trim());
            crate::support::process::ChildProcess::start(&mut command).wait()
        };
        run_as(&user).fails(1, &["UNAUTHENTICATED"]);
        run_as(&admin).ok();
    }
}
