//! Streams from the command line.

use serde_json::json;

use crate::support::process::{TestServer, lines};

#[test]
fn stream_is_never_created_by_a_typo_and_creating_it_again_changes_nothing() {
    let site = TestServer::serving(&[]);
    site.run(&["stream", "create", "orders"]).ok();
    for arguments in [
        &["publish", "--stream=ordres"][..],
        &["read", "--stream=Orders"],
        &["stream", "grant", "order", "user:a"],
        &["cursor", "list", "--stream=o"],
    ] {
        site.run(arguments).fails(1, &["UNKNOWN_STREAM"]);
    }
    site.start_with_input(&["publish", "--stream=orders"], b"a\nb\n")
        .wait()
        .ok();
    site.run(&["stream", "create", "orders", "default"]).ok();
    site.run(&["stream", "create", "new", "orders", "--private"])
        .fails(1, &["already", "not private"]);
    site.run(&["stream", "grant", "orders", "user:a"])
        .fails(1, &["not private"]);
    let listed = site.run(&["stream", "list", "--json"]).json();
    let fields = |row: &serde_json::Value| json!([row["name"], row["private"], row["last_seq"]]);
    assert_eq!(
        listed.iter().map(fields).collect::<Vec<_>>(),
        [json!(["default", false, 0]), json!(["orders", false, 2])]
    );
}

#[test]
fn name_is_any_text_up_to_255_bytes_and_stays_text() {
    let mut site = TestServer::serving(&[]);
    let longest = "é".repeat(127) + "x";
    for name in ["../../etc", "a b\t\"c\"\n", "\x1b[2J", "日本語", &longest] {
        site.run(&["stream", "create", name]).ok();
        site.start_with_input(&["publish", "--stream", name], b"x")
            .wait()
            .ok();
        assert_eq!(
            site.run(&["read", "--json", "--stream", name]).json()[0]["stream"],
            name
        );
    }
    for name in ["", &(longest + "x")] {
        site.run(&["stream", "create", "good", name])
            .fails(1, &["1 to 255 bytes"]);
    }
    site.stop();
    let listed = site.run(&["stream", "list"]).text();
    assert!(
        listed.lines().count() == 7 && listed.contains("\\u{1b}[2J") && !listed.contains("good"),
        "{listed}"
    );
}

#[test]
fn input_with_a_key_or_an_expectation_is_one_batch() {
    let site = TestServer::serving(&["batch.max_size=100KiB"]);
    let fits = lines("p", 1000, 150);
    let too_much = lines("p", 2000, 150);
    site.start_with_input(&["publish", "--key=k"], &too_much)
        .wait()
        .fails(1, &["TOO_LARGE", "one batch"]);
    site.start_with_input(&["publish", "--expect=0"], b"")
        .wait()
        .fails(1, &["no record"]);
    for arguments in [
        &["publish", "--key=k", "--order=0"][..],
        &["publish", "--expect=0", "--client=c", "--resume"],
        &["publish", "--key="],
    ] {
        site.run(arguments).fails(2, &[]);
    }
    let uuid = "--key=123E4567-e89b-12d3-a456-426614174000";
    let summaries = [uuid, &uuid.to_lowercase()].map(|key| {
        site.start_with_input(&["publish", key, "--expect=0", "--json"], &fits)
            .wait()
            .json()
            .remove(0)
    });
    assert_eq!(
        summaries,
        [false, true].map(
            |it| json!({"records": 1000, "first_seq": 1, "last_seq": 1000, "deduplicated": it})
        )
    );
    site.start_with_input(&["publish", uuid], b"other")
        .wait()
        .fails(1, &["IDEMPOTENCY_KEY_REUSED"]);
    let records = site.run(&["read", "--json"]).json();
    assert!(
        records.len() == 1000
            && records
                .iter()
                .all(|it| it["global_seq"] == records[0]["global_seq"])
    );
}

#[test]
fn resuming_counts_for_each_stream() {
    let site = TestServer::serving(&[]);
    site.run(&["stream", "create", "a", "b"]).ok();
    let publish = |stream, input: &[u8]| {
        site.start_with_input(
            &[
                "publish",
                "--client=c",
                "--resume",
                "--json",
                "--stream",
                stream,
            ],
            input,
        )
        .wait()
        .json()[0]["skipped"]
            .clone()
    };
    assert_eq!(
        [
            publish("a", b"1\n2\n"),
            publish("b", b"x\n"),
            publish("a", b"1\n2\n3\n")
        ],
        [0, 0, 2]
    );
    site.start_with_input(&["publish", "--client=c", "--stream=b"], b"")
        .wait()
        .ok();
    assert_eq!([publish("a", b"1\n2\n3\n"), publish("b", b"y\n")], [3, 0]);
    let shown = &site.run(&["client", "show", "c", "--json"]).json()[0]["streams"];
    assert_eq!(
        [
            &shown[0]["stream"],
            &shown[0]["records"],
            &shown[1]["last_seq"]
        ],
        [&json!("a"), &json!(3), &json!(2)]
    );
    assert!(site.run(&["client", "show", "c"]).text().contains("STREAM"));
}

#[test]
fn cursor_belongs_to_its_stream_and_one_for_all_goes_on_when_streams_come() {
    let site = TestServer::serving(&[]);
    let read = |scope| site.run(&["read", "--cursor=c", "--count=2", scope]).text();
    site.publish(b"d1\nd2\nd3\n");
    assert_eq!(read("--all"), "d1\nd2\n");
    site.run(&["stream", "create", "a"]).ok();
    site.start_with_input(&["publish", "--stream=a"], b"a1\na2\na3\n")
        .wait()
        .ok();
    assert_eq!(
        [
            read("--all"),
            read("--stream=a"),
            read("--all"),
            read("--stream=a")
        ],
        ["d3\na1\n", "a1\na2\n", "a2\na3\n", "a3\n"]
    );
    assert_eq!(read("--stream=default"), "d1\nd2\n");
    site.run(&["cursor", "set", "c", "1"])
        .fails(1, &["several cursors"]);
    site.run(&["cursor", "set", "c", "1", "--stream=a"]).ok();
    site.run(&["cursor", "set", "c", "4", "--stream=a"])
        .fails(1, &["the last is 3"]);
    let listed = |scope| site.run(&["cursor", "list", "--json", scope]).json();
    assert_eq!(
        listed("--stream=a"),
        [json!({"name": "c", "stream": "a", "position": 1, "lag": 2})]
    );
    assert_eq!(
        listed("--all"),
        [json!({"name": "c", "stream": null, "position": 6, "lag": 0})]
    );
    site.run(&["cursor", "delete", "c"]).ok();
    assert!(site.log().cursors().unwrap().is_empty());
}
