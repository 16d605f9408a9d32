//! Opens the data directories in `tests/fixtures`, which earlier builds wrote. Never regenerate a
//! fixture with a later build: every future build must open the original files.
//!
//! | fixture | last written by | covers |
//! | --- | --- | --- |
//! | `release-lone` | release 0.1 | segment 1, manifest 2, snapshot 3, keys 1, index 1, region 1 |
//! | `release-truncating` | release 0.1 | rewrite plan (the file `graft`) 1, region 2 |
//! | `intents-v1` | release 0.1 | intents 1 |
//! | `v1`, `v2` | release 0.1 | snapshots 1 and 2, which the release found and left in place |
//! | `v3`, `v3-tokens`, `v3-private`, `v4` | builds with the release's formats | tokens, cursors, grants, a member |

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use embarcadero::{Brokers, ErrorCode, Log, TokenKind, Visibility};
use embarcadero_protocol::{crc32c, crc32c_append};
use serde_json::json;

use crate::support::committee::CommitteeProcesses;
use crate::support::network::private_address;
use crate::support::process::{ChildProcess, TestServer};
use crate::support::{numbers, texts, wait_until};

fn copy_of(fixture: &str) -> TestServer {
    let server = TestServer::new();
    fs::create_dir(&server.dir).unwrap();
    for entry in fs::read_dir(format!(
        "{}/tests/fixtures/{fixture}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
    .map(Result::unwrap)
    {
        fs::copy(entry.path(), server.dir.join(entry.file_name())).unwrap();
    }
    server
}

/// In the fixture, the client `early` sent records 1 and 2, which retention has since removed. They
/// were followed by the numbers 3 to 302, a restart, record 303 from the client `late`, and a
/// repair that gave up record 304.
#[test]
fn version_1_opens_whole() {
    let mut server = copy_of("v1");
    assert_eq!(
        server.run(&["verify", "--json"]).json()[0]["void_records"],
        1
    );
    server.serve(&[]);
    let read = server.run(&["read", "--from=290"]);
    assert_eq!(
        read.stdout,
        (290..=303)
            .map(|number| format!("{number}\n"))
            .collect::<String>()
            .as_bytes()
    );
    read.fails(1, &["CORRUPT"]);
    server.run(&["read", "--from=2"]).fails(1, &["TRIMMED"]);
    let cursors = [
        json!({"name": "early", "stream": "default", "position": 2, "lag": 302, "actor": "unowned"}),
        json!({"name": "late", "stream": "default", "position": 303, "lag": 1, "actor": "unowned"}),
    ];
    assert_eq!(server.run(&["cursor", "list", "--json"]).json(), cursors);
    assert_eq!(
        server
            .start_with_input(&["publish", "--json"], b"305\n")
            .wait()
            .json()[0]["first_seq"],
        305
    );

    // The client names belong to the user who wrote the fixture, so the test makes the `checkpoint`
    // call directly, as those clients' publishers would.
    for (name, records) in [("early", 2), ("late", 1)] {
        let client = server.log().client(name, None).unwrap();
        let mut socket = UnixStream::connect(server.dir.join("admin.sock")).unwrap();
        let mut reply = String::new();
        writeln!(
            socket,
            "{}",
            json!({"call": "checkpoint", "session": client.session, "stream": 0})
        )
        .unwrap();
        socket.read_to_string(&mut reply).unwrap();
        assert!(
            reply.starts_with(&format!("{{\"checkpoint\":[{records},0,")),
            "{reply}"
        );
    }
}

/// The fixture's snapshot has the tokens `early` and `gone`. With the token `early`, the client
/// `remote` sent the numbers 1 to 300 through a broker, ten in each session. Then `gone` was
/// revoked, and the token `late` was created.
#[test]
fn version_2_opens_whole() {
    const EARLY: &str = "emb_65ac2a34cecb5ec9f83f07891f5df2dad71cbe20654b3dd35cd29ae30596fb26";
    let mut server = copy_of("v2");
    let address = private_address();
    server.run(&["verify"]).ok();
    server.serve_with(
        server
            .serve_command(&["auth.required=true"])
            .args(["--listen", &address]),
    );
    let log = Log::connect(Brokers::new(address).token(EARLY)).unwrap();
    let tokens: Vec<_> = log
        .tokens()
        .unwrap()
        .into_iter()
        .map(|token| (token.actor, token.admin))
        .collect();
    assert_eq!(
        tokens,
        [("user:early".into(), true), ("client:late".into(), false)]
    );
    assert!(texts(&log).ends_with(&numbers(281..=300)));
    let checkpoint = log
        .publisher()
        .client("remote")
        .open()
        .unwrap()
        .checkpoint()
        .unwrap();
    assert_eq!(checkpoint.unwrap()[..8], 10u64.to_le_bytes());
}

/// In the fixture, the client `keyed` appended the numbers 1 to 40 to `room`, each with itself as
/// its key, and retention has removed the earliest records. Most keys are in key files. The stream
/// `staff` is private, and the grant of `client:bob` was revoked after the last snapshot. The
/// writer's clock was set to 2086, so that the keys have not expired.
#[test]
fn version_3_opens_whole() {
    let mut server = copy_of("v3");
    server.run(&["verify"]).ok();
    assert_eq!(
        server.run(&["read", "--stream=room", "--from=39"]).text(),
        "39\n40\n"
    );
    server.serve(&[]);
    let log = server.log();
    let streams: Vec<_> = log
        .streams()
        .unwrap()
        .into_iter()
        .map(|stream| (stream.name, stream.private, stream.last_seq.0))
        .collect();
    assert_eq!(
        streams[1..],
        [("room".into(), false, 40), ("staff".into(), true, 0)]
    );
    assert_eq!(log.members("staff").unwrap(), ["user:alice"]);
    let cursors: Vec<_> = log
        .cursors()
        .unwrap()
        .into_iter()
        .map(|cursor| (cursor.stream, cursor.position.0))
        .collect();
    assert_eq!(cursors, [(Some("room".into()), 2), (None, 3)]);
    assert_eq!(log.client("keyed", None).unwrap().streams[0].records, 40);
    for number in 1..=41 {
        let (key, arguments) = (
            number.to_string(),
            ["publish", "--stream=room", "--json", "--key"],
        );
        let summary = server
            .start_with_input(&[&arguments[..], &[&key]].concat(), key.as_bytes())
            .wait()
            .json();
        assert_eq!(
            (&summary[0]["first_seq"], &summary[0]["deduplicated"]),
            (&json!(number), &json!(number <= 40))
        );
    }
}

#[test]
fn log_whose_timestamps_were_stuck_in_the_future_follows_the_clock_again() {
    let mut server = copy_of("v3");
    server.serve(&[]);
    let before = SystemTime::now();
    server
        .start_with_input(&["publish", "--stream=room"], b"now")
        .wait()
        .ok();
    let log = server.log();
    let records = log
        .reader()
        .stream(&log.stream("room").unwrap())
        .since(before)
        .open()
        .unwrap();
    let records: Vec<_> = records.map(Result::unwrap).collect();
    assert_eq!((records.len(), &records[0].data[..]), (1, &b"now"[..]));
    assert!((before..=SystemTime::now()).contains(&records[0].time));
}

/// The fixture is the directory of member `a`, in a committee with `b`. The client `early` sent the
/// numbers 1 to 40, with a handover after 20, and the cursor `c` read five records.
#[test]
fn version_4_opens_whole() {
    let stopped = copy_of("v4");
    stopped
        .run(&["read"])
        .fails(1, &["does not say which entries were durable"]);
    assert_eq!(
        stopped
            .run(&["read", "--level=ordered"])
            .text()
            .lines()
            .count(),
        40
    );

    let mut committee = CommitteeProcesses::new(&[]);
    fs::rename(&copy_of("v4").dir, &committee.members[0].dir).unwrap();
    committee.start_all();
    committee.members[2].run(&["handover", "c"]).ok();
    let log = committee.members[2].log();
    assert_eq!(texts(&log), numbers(1..=40));
    assert_eq!(log.cursors().unwrap()[0].position.0, 5);
    assert_eq!(log.client("early", None).unwrap().streams[0].records, 40);
    committee.stop_and_compare();
}

/// Serves a fixture with a broker, and returns the broker's address.
fn listen(server: &mut TestServer) -> String {
    let address = private_address();
    let mut command = server.serve_command(&["journal.segment_size=2KiB"]);
    server.serve_with(command.args(["--listen", &address]));
    address
}

/// Restarts the server once it has replaced both snapshots.
fn restart_from_new_snapshot(server: &mut TestServer) -> String {
    let path = server.dir.join("snapshot.2");
    let before = fs::read(&path).ok();
    wait_until("there is a new snapshot", || {
        server.publish(&[b'x'; 1000]);
        fs::read(&path).ok() != before
    });
    server.stop();
    listen(server)
}

/// `v1` was written before tokens existed. In `v3-tokens`, the admin token was revoked before the
/// snapshot. In `v3`, retention has removed the entries that would show whether there was an admin
/// token.
#[test]
fn older_logs_know_whether_they_have_had_an_admin_token() {
    for (fixture, has_had_one) in [("v3-tokens", true), ("v3", true), ("v1", false)] {
        let mut server = copy_of(fixture);
        let check = |address: String| {
            let created = Log::connect(address)
                .unwrap()
                .create_stream("new", Visibility::Public);
            let expected = has_had_one.then_some(ErrorCode::Unauthenticated);
            assert_eq!(
                created.err().map(|error| error.code()),
                expected,
                "{fixture}"
            );
        };
        check(listen(&mut server));
        check(restart_from_new_snapshot(&mut server));
    }
}

/// `v3-tokens` has the numbers 1 to 70. Before the snapshot, the token `one` read 3 records with
/// the cursor `billing`, and 4 records of all streams with the cursor `everything`. After the
/// snapshot, the token `two` read 5 records with the cursor `late`.
#[test]
fn cursors_without_an_owner_go_on_for_each_actor_that_could_have_used_them() {
    const ONE: &str = "emb_cde14fc0816fd96c566e2e9e65f9a392e2dd4141107ba5171d191aa549f23893";
    const TWO: &str = "emb_bb8fe34d8a3b56c7cbf6ffb386aa9b996d22716a299d1f773f5f3bd323ee1bd3";
    let mut server = copy_of("v3-tokens");
    let address = listen(&mut server);
    let newcomer = server
        .log()
        .create_token("newcomer", TokenKind::default())
        .unwrap();
    let connect = |address: &str, token| Log::connect(Brokers::new(address).token(token)).unwrap();
    let take = |log: &Log, cursor| {
        let builder = log.reader().cursor(cursor);
        let mut reader = if cursor == "everything" {
            builder.all()
        } else {
            builder
        }
        .open()
        .unwrap();
        let position = reader.next().unwrap().unwrap().position;
        reader.save_cursor(position).unwrap();
        position.0
    };
    let take_each = |log: &Log| ["billing", "everything", "late"].map(|cursor| take(log, cursor));

    let listed: Vec<_> = server
        .log()
        .cursors()
        .unwrap()
        .into_iter()
        .map(|cursor| (cursor.name, cursor.position.0))
        .collect();
    assert_eq!(
        listed,
        [
            ("billing".into(), 3),
            ("everything".into(), 4),
            ("late".into(), 5)
        ]
    );
    assert_eq!(take_each(&server.log()), [4, 5, 6]);
    assert_eq!(take_each(&connect(&address, ONE)), [4, 5, 6]);
    assert_eq!(take_each(&connect(&address, &newcomer)), [1, 1, 1]);
    connect(&address, TWO).delete_cursor("billing").unwrap();

    let address = restart_from_new_snapshot(&mut server);
    assert_eq!(take_each(&connect(&address, ONE)), [5, 6, 7]);
    assert_eq!(take_each(&connect(&address, TWO)), [1, 5, 6]);
    assert_eq!(take_each(&server.log()), [5, 6, 7]);
}

/// The member `a` of the stream `account` in the log of `v4` has stored the intents `5` and `-9`.
#[cfg(feature = "delegation")]
#[test]
fn intents_of_version_1_go_on() {
    use embarcadero::delegation::Outcome::{Confirmed, Reverted};

    use crate::delegation::{TestAccount, builder, next_end, roster};

    let mut server = copy_of("v4");
    let home = copy_of("intents-v1");
    server.serve_with(server.serve_command(&[]).arg("--without=b"));
    let log = server.log();
    let member = builder(&log, "a", &roster(&log, &["a"]))
        .open(&home.dir, TestAccount::default())
        .unwrap();
    let outcomes = [
        Confirmed(embarcadero::StreamSeq(1)),
        Reverted("the balance is 5".into()),
    ];
    assert_eq!([(); 2].map(|()| next_end(&member).outcome), outcomes);
}

/// The client `keyed` appended the numbers 1 to 40 to `room`, each with itself as its key.
/// Retention has removed the first seven, and most keys are in key files.
#[test]
fn lone_directory_of_the_release_opens_whole() {
    let mut server = copy_of("release-lone");
    server.run(&["verify"]).ok();
    let kept: String = (8..=40).map(|number| format!("{number}\n")).collect();
    let read = ["read", "--stream=room", "--from=8"];
    assert_eq!(server.run(&read).text(), kept);

    server.serve(&[]);
    assert_eq!(server.run(&read).text(), kept);
    assert!(
        server.dir.join("index-32-162").exists(),
        "the index is used, and not rebuilt"
    );
    assert_eq!(
        server.log().client("keyed", None).unwrap().streams[0].records,
        40
    );
    for number in [1, 20, 40, 41] {
        let key = number.to_string();
        let publish = ["publish", "--stream=room", "--json", "--key", &key];
        let summary = server
            .start_with_input(&publish, key.as_bytes())
            .wait()
            .json();
        assert_eq!(summary[0]["first_seq"], number);
        assert_eq!(summary[0]["deduplicated"], number <= 40);
    }
    server.stop();
    server.run(&["verify"]).ok();
    assert_eq!(
        fs::read(server.dir.join("region")).unwrap()[VERSION_OFFSET],
        2
    );
}

/// In the fixture, member `a` had the numbers 1 to 30, and its committee continued with `b`, which
/// had only 20. When `a` rejoined, it was killed just after it had committed the plan to truncate
/// its last three segments.
#[test]
fn truncation_that_the_release_began_is_finished() {
    let mut server = copy_of("release-truncating");
    server.serve_with(server.serve_command(&[]).arg("--without=b"));
    assert_eq!(texts(&server.log()), numbers(1..=20));
    server.stop();
    server.run(&["verify"]).ok();
    let names: Vec<_> = fs::read_dir(&server.dir)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    let count = |prefix| names.iter().filter(|name| name.starts_with(prefix)).count();
    assert_eq!(["aside-", "incoming-", "graft"].map(count), [3, 0, 0]);
}

/// The offset of the format version in each small file.
const VERSION_OFFSET: usize = 8;

/// Writes `version` into a manifest, and checks that no command accepts or changes the manifest.
fn assert_manifest_is_refused(version: u8, phrases: &[&str]) {
    let server = copy_of("v1");
    let mut manifest = fs::read(server.dir.join("manifest")).unwrap();
    manifest[VERSION_OFFSET] = version;
    let crc = crc32c_append(crc32c(&manifest[..12]), &manifest[16..]);
    manifest[12..16].copy_from_slice(&crc.to_le_bytes());
    fs::write(server.dir.join("manifest"), &manifest).unwrap();
    for mut command in [
        server.serve_command(&[]),
        server.command(&["read"]),
        server.command(&["repair", "--yes"]),
    ] {
        ChildProcess::start(&mut command).wait().fails(1, phrases);
    }
    assert_eq!(fs::read(server.dir.join("manifest")).unwrap(), manifest);
}

#[test]
fn later_version_is_refused_and_left_alone() {
    assert_manifest_is_refused(9, &["format version 9", "later release"]);
}

#[test]
fn version_from_before_the_release_is_refused_and_left_alone() {
    assert_manifest_is_refused(1, &["format version 1", "once with release 0.1"]);
}

#[test]
fn directory_of_the_release_can_be_cleaned() {
    let mut server = copy_of("release-lone");
    server.serve(&[]);
    let read_all = |server: &TestServer| server.run(&["read", "--all", "--json"]).json();
    let mut records = read_all(&server);
    let erased = records.remove(records.len() / 2);
    let (stream, number) = (
        erased["stream"].as_str().unwrap(),
        erased["stream_seq"].to_string(),
    );
    server.run(&["stream", "erase", stream, &number]).ok();
    server.run(&["clean"]).ok();
    server.stop();
    assert_eq!(
        server.run(&["verify", "--json"]).json()[0]["removed_records"],
        1
    );
    server.serve(&[]);
    assert_eq!(read_all(&server), records);
}
