//! Directories that earlier builds wrote. They are never made anew: each must open in every later build.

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
    let site = TestServer::new();
    fs::create_dir(&site.dir).unwrap();
    for entry in fs::read_dir(format!(
        "{}/tests/fixtures/{fixture}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
    .map(Result::unwrap)
    {
        fs::copy(entry.path(), site.dir.join(entry.file_name())).unwrap();
    }
    site
}

/// The client `early` sent records 1 and 2, which retention has removed since. Then came the numbers
/// 3 to 302, a restart, `late` with record 303, and a repair that gave up record 304.
#[test]
fn version_1_opens_whole() {
    let mut site = copy_of("v1");
    assert_eq!(site.run(&["verify", "--json"]).json()[0]["void_records"], 1);
    site.serve(&[]);
    let read = site.run(&["read", "--from=290"]);
    assert_eq!(
        read.stdout,
        (290..=303)
            .map(|it| format!("{it}\n"))
            .collect::<String>()
            .as_bytes()
    );
    read.fails(1, &["CORRUPT"]);
    site.run(&["read", "--from=2"]).fails(1, &["TRIMMED"]);
    let cursors = [
        json!({"name": "early", "stream": "default", "position": 2, "lag": 302, "actor": "unowned"}),
        json!({"name": "late", "stream": "default", "position": 303, "lag": 1, "actor": "unowned"}),
    ];
    assert_eq!(site.run(&["cursor", "list", "--json"]).json(), cursors);
    assert_eq!(
        site.start_with_input(&["publish", "--json"], b"305\n")
            .wait()
            .json()[0]["first_seq"],
        305
    );

    // The names belong to the login that wrote them, so this asks as their publishers would.
    for (name, records) in [("early", 2), ("late", 1)] {
        let client = site.log().client(name, None).unwrap();
        let mut socket = UnixStream::connect(site.dir.join("admin.sock")).unwrap();
        let mut reply = String::new();
        writeln!(
            socket,
            "{}",
            json!({"call": "checkpoint", "session": client.session})
        )
        .unwrap();
        socket.read_to_string(&mut reply).unwrap();
        assert!(
            reply.starts_with(&format!("{{\"checkpoint\":[{records},0,")),
            "{reply}"
        );
    }
}

/// The snapshot has the tokens `early` and `gone`. With the first, the client `remote` sent the numbers 1
/// to 300 through a broker, ten in each run. Then `gone` was revoked, and `late` created.
#[test]
fn version_2_opens_whole() {
    const EARLY: &str = "emb_65ac2a34cecb5ec9f83f07891f5df2dad71cbe20654b3dd35cd29ae30596fb26";
    let mut site = copy_of("v2");
    let address = private_address();
    site.run(&["verify"]).ok();
    site.serve_with(
        site.serve_command(&["auth.required=true"])
            .args(["--listen", &address]),
    );
    let log = Log::connect(Brokers::new(address).token(EARLY)).unwrap();
    let tokens: Vec<_> = log
        .tokens()
        .unwrap()
        .into_iter()
        .map(|it| (it.actor, it.admin))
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

/// The client `keyed` appended the numbers 1 to 40 to `room`, each with itself as its key, and retention has
/// removed the first of those. Most keys are in files of their own. `staff` is private, and `client:bob` lost
/// his grant after the last snapshot. Its clock said 2086, so that the keys have not expired.
#[test]
fn version_3_opens_whole() {
    let mut site = copy_of("v3");
    site.run(&["verify"]).ok();
    assert_eq!(
        site.run(&["read", "--stream=room", "--from=39"]).text(),
        "39\n40\n"
    );
    site.serve(&[]);
    let log = site.log();
    let streams: Vec<_> = log
        .streams()
        .unwrap()
        .into_iter()
        .map(|it| (it.name, it.private, it.last_seq.0))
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
        .map(|it| (it.stream, it.position.0))
        .collect();
    assert_eq!(cursors, [(Some("room".into()), 2), (None, 3)]);
    assert_eq!(log.client("keyed", None).unwrap().streams[0].records, 40);
    for number in 1..=41 {
        let (key, arguments) = (
            number.to_string(),
            ["publish", "--stream=room", "--json", "--key"],
        );
        let summary = site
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
    let mut site = copy_of("v3");
    site.serve(&[]);
    let before = SystemTime::now();
    site.start_with_input(&["publish", "--stream=room"], b"now")
        .wait()
        .ok();
    let log = site.log();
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

/// The directory of `a`, in a committee with `b`. The client `early` sent the numbers 1 to 40, with a
/// handover after 20, and the cursor `c` read five.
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
fn listen(site: &mut TestServer) -> String {
    let address = private_address();
    let mut command = site.serve_command(&["journal.segment_size=2KiB"]);
    site.serve_with(command.args(["--listen", &address]));
    address
}

/// Restarts the server once it has replaced both snapshots.
fn restart_from_new_snapshot(site: &mut TestServer) -> String {
    let path = site.dir.join("snapshot.2");
    let before = fs::read(&path).ok();
    wait_until("there is a new snapshot", || {
        site.publish(&[b'x'; 1000]);
        fs::read(&path).ok() != before
    });
    site.stop();
    listen(site)
}

/// `v1` is from before tokens, `v3-tokens` has revoked its admin token before its
/// snapshot, and in `v3` retention has removed the entries that could tell.
#[test]
fn older_logs_know_whether_they_have_had_an_admin_token() {
    for (fixture, has_had_one) in [("v3-tokens", true), ("v3", true), ("v1", false)] {
        let mut site = copy_of(fixture);
        let check = |address: String| {
            let created = Log::connect(address)
                .unwrap()
                .create_stream("new", Visibility::Public);
            let expected = has_had_one.then_some(ErrorCode::Unauthenticated);
            assert_eq!(created.err().map(|it| it.code()), expected, "{fixture}");
        };
        check(listen(&mut site));
        check(restart_from_new_snapshot(&mut site));
    }
}

/// `v3-tokens` has the numbers 1 to 70. Before its snapshot the token `one` read 3 of them with the cursor
/// `billing`, and 4 with the cursor `everything` of all streams. After it, `two` read 5 with `late`.
#[test]
fn cursors_without_an_owner_go_on_for_each_actor_that_could_have_used_them() {
    const ONE: &str = "emb_cde14fc0816fd96c566e2e9e65f9a392e2dd4141107ba5171d191aa549f23893";
    const TWO: &str = "emb_bb8fe34d8a3b56c7cbf6ffb386aa9b996d22716a299d1f773f5f3bd323ee1bd3";
    let mut site = copy_of("v3-tokens");
    let address = listen(&mut site);
    let newcomer = site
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

    let listed: Vec<_> = site
        .log()
        .cursors()
        .unwrap()
        .into_iter()
        .map(|it| (it.name, it.position.0))
        .collect();
    assert_eq!(
        listed,
        [
            ("billing".into(), 3),
            ("everything".into(), 4),
            ("late".into(), 5)
        ]
    );
    assert_eq!(take_each(&site.log()), [4, 5, 6]);
    assert_eq!(take_each(&connect(&address, ONE)), [4, 5, 6]);
    assert_eq!(take_each(&connect(&address, &newcomer)), [1, 1, 1]);
    connect(&address, TWO).delete_cursor("billing").unwrap();

    let address = restart_from_new_snapshot(&mut site);
    assert_eq!(take_each(&connect(&address, ONE)), [5, 6, 7]);
    assert_eq!(take_each(&connect(&address, TWO)), [1, 5, 6]);
    assert_eq!(take_each(&site.log()), [5, 6, 7]);
}

/// The member `a` of the stream `account` in the log of `v4` has stored the intents `5` and `-9`.
#[cfg(feature = "delegation")]
#[test]
fn intents_of_version_1_go_on() {
    use embarcadero::delegation::Outcome::{Confirmed, Reverted};

    use crate::delegation::{TestAccount, builder, next_end, roster};

    let mut site = copy_of("v4");
    let home = copy_of("intents-v1");
    site.serve_with(site.serve_command(&[]).arg("--without=b"));
    let log = site.log();
    let member = builder(&log, "a", &roster(&log, &["a"]))
        .open(&home.dir, TestAccount::default())
        .unwrap();
    let outcomes = [
        Confirmed(embarcadero::StreamSeq(1)),
        Reverted("the balance is 5".into()),
    ];
    assert_eq!([(); 2].map(|()| next_end(&member).outcome), outcomes);
}

#[test]
fn later_version_is_refused_and_left_alone() {
    let site = copy_of("v1");
    let mut manifest = fs::read(site.dir.join("manifest")).unwrap();
    manifest[8] = 9;
    let crc = crc32c_append(crc32c(&manifest[..12]), &manifest[16..]);
    manifest[12..16].copy_from_slice(&crc.to_le_bytes());
    fs::write(site.dir.join("manifest"), &manifest).unwrap();
    for mut command in [
        site.serve_command(&[]),
        site.command(&["read"]),
        site.command(&["repair", "--yes"]),
    ] {
        ChildProcess::start(&mut command)
            .wait()
            .fails(1, &["format version 9", "later release"]);
    }
    assert_eq!(fs::read(site.dir.join("manifest")).unwrap(), manifest);
}
