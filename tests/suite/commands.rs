//! The command line, as a user or a script runs it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use embarcadero::Order;
use nix::sys::signal::Signal::{SIGINT, SIGTERM};
use serde_json::json;

use crate::support::lane::ScriptedLane;
use crate::support::process::{ChildProcess, TestServer, command, is_empty, lines};
use crate::support::{NO_JOURNAL, wait_until};

#[test]
fn every_byte_but_the_newline_is_kept() {
    let site = TestServer::serving(&[]);
    let input = b"\xEF\xBB\xBFbom\r\n\n\0nul\n\xFF\xFE\n\x1b[2Jlast";
    let summary = site
        .start_with_input(&["publish", "--json", "--client=a\"b"], input)
        .wait()
        .json();
    assert_eq!(
        summary,
        [json!({"records": 5, "first_seq": 1, "last_seq": 5, "deduplicated": false})]
    );
    assert_eq!(site.run(&["read"]).ok(), [&input[..], b"\n"].concat());

    let records = site
        .run(&["read", "--json", "--from=3", "--count=2"])
        .json();
    assert_eq!(
        (&records[0]["data"], &records[1]["data_base64"]),
        (&json!("\0nul"), &json!("//4="))
    );
    let fields =
        ["stream", "stream_seq", "client", "client_seq", "global_seq"].map(|it| &records[1][it]);
    assert_eq!(
        fields,
        [
            &json!("default"),
            &json!(4),
            &json!("a\"b"),
            &json!(1),
            &json!(3)
        ]
    );
    assert!(records[0]["actor"].as_str().unwrap().starts_with("user:"));
    records[0]["time"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap();
}

#[test]
fn records_can_end_with_nul_or_be_the_whole_input() {
    let site = TestServer::serving(&[]);
    site.start_with_input(&["publish", "-z"], b"a\nb\0c")
        .wait()
        .ok();
    site.start_with_input(&["publish", "--whole"], b"d\ne\n")
        .wait()
        .ok();
    assert_eq!(
        site.start_with_input(&["publish", "--json"], b"")
            .wait()
            .json()[0]["records"],
        0
    );
    assert_eq!(site.run(&["read", "-z"]).ok(), b"a\nb\0c\0d\ne\n\0");
    assert_eq!(site.run(&["read", "--last=2", "--count=1"]).ok(), b"c\n");
}

#[test]
fn every_order_level_publishes() {
    let site = TestServer::serving(&[]);
    for order in ["0", "2", "4", "5"] {
        site.start_with_input(&["publish", "--order", order], order.as_bytes())
            .wait()
            .ok();
    }
    assert_eq!(site.run(&["read"]).text(), "0\n2\n4\n5\n");
}

#[test]
fn line_from_a_slow_pipe_is_published_at_once() {
    let site = TestServer::serving(&[]);
    let reader = site.start(&["read", "--follow"]);
    let mut publisher = site.start(&["publish"]);
    let mut stdin = publisher.stdin();
    stdin.write_all(b"first\nsec").unwrap();
    wait_until("the line is read", || reader.stdout() == b"first\n");
    drop(stdin);
    publisher.wait().ok();
    wait_until("the rest is read", || reader.stdout() == b"first\nsec\n");
}

#[test]
fn closed_pipe_ends_a_follower_quietly() {
    let site = TestServer::serving(&[]);
    site.start_with_input(&["publish"], b"one\n").wait().ok();
    let mut follow = site.command(&["read", "--follow"]);
    let mut reader = follow
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    reader
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 4])
        .unwrap();
    let ended = reader.wait_with_output().unwrap();
    assert!(
        ended.status.success() && ended.stderr.is_empty(),
        "{ended:?}"
    );
}

#[test]
fn operator_sees_a_gap_skips_it_and_deletes_the_client() {
    let site = TestServer::serving(&["order4.hold=1h"]);
    let mut broker = ScriptedLane::new(&site.log());
    let session = broker.open(Some("feed\x1b[2J"), Order::Gapped);
    broker.send(session, 3);
    let listed = site.run(&["client", "list"]).text();
    assert!(
        listed.contains("feed\\u{1b}[2J") && listed.contains("1 to 2"),
        "{listed}"
    );
    site.run(&["client", "skip", "feed\x1b[2J"]).ok();
    assert_eq!(
        site.run(&["client", "show", "feed\x1b[2J", "--json"])
            .json()[0]["last_client_seq"],
        3
    );
    let log = site.run(&["read", "--events", "--json"]).json();
    assert_eq!(
        (&log[0]["event"], &log[0]["last_client_seq"]),
        (&json!("gap"), &json!(2))
    );
    assert_eq!(log[1]["data"], "3");
    site.run(&["client", "delete", "feed\x1b[2J"]).ok();
    site.run(&["client", "show", "feed\x1b[2J"])
        .fails(1, &["UNKNOWN_CLIENT"]);
}

#[test]
fn sigterm_exits_0_and_removes_the_region() {
    let mut site = TestServer::serving(&[]);
    assert!(fs::exists(site.status("/region/path").as_str().unwrap()).unwrap());
    assert_eq!(
        (site.status("/term"), site.status("/active")),
        (json!(1), json!("solo"))
    );
    site.server().signal(SIGTERM);
    site.server().wait().ok();
    assert!(is_empty(site.memory.path()));
    site.run(&["status"]).fails(1, &["NO_SERVER"]);
}

#[test]
fn printed_settings_are_a_settings_file_however_it_is_saved() {
    let site = TestServer::serving(&["profile=dedicated", "order4.hold=2.5ms"]);
    let printed = site.run(&["config"]).text();
    assert!(printed.contains("order5.deadline = \"15ms\"") && printed.contains("\"2.5ms\""));
    let saved = format!("\u{FEFF}{}", printed.trim_end().replace('\n', "\r\n"));
    let mut again = command(&["config", "--config"]);
    assert_eq!(
        ChildProcess::start(again.arg(site.file(saved.as_bytes())))
            .wait()
            .text(),
        printed
    );
}

#[test]
fn commands_fail_at_once_with_no_server() {
    let site = TestServer::new();
    for arguments in [
        &["publish"][..],
        &["read"],
        &["status"],
        &["client", "list"],
    ] {
        site.run(arguments)
            .fails(1, &["NO_SERVER", "help: start one"]);
    }
    assert!(!site.dir.exists());
}

#[test]
fn second_server_on_a_directory_is_refused_and_the_first_goes_on() {
    let site = TestServer::serving(&[]);
    site.start_with_input(&["publish"], b"kept\n").wait().ok();
    ChildProcess::start(&mut site.serve_command(&[]))
        .wait()
        .fails(1, &["another server"]);
    assert_eq!(site.run(&["read"]).text(), "kept\n");
    site.run(&["client", "list"]).ok();
}

#[test]
fn copied_directory_never_shares_the_originals_region() {
    let site = TestServer::serving(&[]);
    let mut copy = TestServer::new();
    site.start_with_input(&["publish"], b"kept\n").wait().ok();
    assert!(
        Command::new("cp")
            .arg("-r")
            .args([&site.dir, &copy.dir])
            .status()
            .unwrap()
            .success()
    );
    copy.run(&["publish"]).fails(1, &["NO_SERVER"]);
    copy.serve(&[]);
    copy.start_with_input(&["publish"], b"other\n").wait().ok();
    assert_eq!(site.run(&["read"]).text(), "kept\n");
}

#[test]
fn bad_settings_are_named_and_leave_nothing_behind() {
    let site = TestServer::new();
    for (change, phrases) in [
        (
            "region.size=900TiB",
            &["cannot reserve", "is free", "help: lower region.size"][..],
        ),
        ("region.size=64KiB", &["too small"]),
        (
            "region.sise=1MiB",
            &["no setting \"region.sise\"", "nearest is \"region.size\""],
        ),
        ("order4.hold=soon", &["order4.hold cannot be \"soon\""]),
        ("region.path=/nonexistent/region", &["/nonexistent"]),
        ("sequencer.cores=60000", &["cannot use the cores"]),
    ] {
        ChildProcess::start(&mut site.serve_command(&[change]))
            .wait()
            .fails(1, phrases);
        assert!(is_empty(site.memory.path()));
    }
}

#[test]
fn another_layout_version_is_refused() {
    let site = TestServer::serving(&[]);
    let region = fs::File::options()
        .write(true)
        .open(site.status("/region/path").as_str().unwrap());
    region
        .unwrap()
        .write_all_at(&999u64.to_le_bytes(), 8)
        .unwrap();
    site.run(&["publish"])
        .fails(1, &["layout version 999", "same release"]);
}

#[test]
fn leftover_region_of_another_layout_is_refused_and_deleting_it_keeps_what_is_durable() {
    let mut server = TestServer::serving(&[]);
    server.publish(b"durable\n");
    let path = server.status("/region/path");
    let path = path.as_str().unwrap();
    server.server = None;
    let region = fs::File::options().write(true).open(path).unwrap();

    // Release 0.1 writes version 2 for a lone server, and 3 for a committee.
    for version in [2u64, 3, 999] {
        region.write_all_at(&version.to_le_bytes(), 8).unwrap();
        let before = fs::read(path).unwrap();
        let found = format!("layout version {version}");
        ChildProcess::start(&mut server.serve_command(&[]))
            .wait()
            .fails(
                1,
                &[path, &found, "stop it cleanly", "delete the region's file"],
            );
        assert!(fs::read(path).unwrap() == before, "the region has changed");
    }

    fs::remove_file(path).unwrap();
    server.serve(&[]);
    assert_eq!(server.run(&["read"]).text(), "durable\n");
}

#[test]
fn endless_line_is_refused_at_once_and_the_lines_before_it_are_kept() {
    let site = TestServer::serving(&[]);
    let mut publisher = site.start(&["publish"]);
    let mut stdin = publisher.stdin();
    stdin.write_all(b"short\n").unwrap();
    let taken = (0..)
        .take_while(|_| stdin.write_all(&[b'x'; 4096]).is_ok())
        .count()
        * 4096;
    assert!(taken < 1 << 20, "it read {taken} bytes");
    publisher
        .wait()
        .fails(1, &["TOO_LARGE", "line 2", "1 of the 1 records"]);
    assert_eq!(site.run(&["read"]).text(), "short\n");
}

#[test]
fn publish_names_what_it_cannot_have() {
    let site = TestServer::serving(&["region.lanes=1", NO_JOURNAL]);
    site.run(&["publish", "--stream=orders"])
        .fails(1, &["UNKNOWN_STREAM"]);
    site.run(&["publish", "--ack=durable"])
        .fails(1, &["no journal"]);
    site.run(&["publish", "/nonexistent"])
        .fails(1, &["/nonexistent"]);
    site.run(&["publish", "--order=3"])
        .fails(2, &["0, 2, 4 and 5"]);
    let _owner = ScriptedLane::new(&site.log());
    site.run(&["publish", "--timeout=50ms"])
        .fails(1, &["NO_FREE_LANE"]);
}

/// Returns a `demo` command that creates all of its files in the test server's directories.
fn demo(site: &TestServer) -> Command {
    fs::create_dir_all(&site.dir).unwrap();
    let mut demo = command(&["demo", "--set=region.size=48MiB"]);
    demo.arg(format!(
        "--set=region.path={}",
        site.memory.path().display()
    ));
    demo.env("TMPDIR", &site.dir);
    demo
}

#[test]
fn demo_shows_its_faults_passes_its_checks_and_cleans_up() {
    let site = TestServer::new();
    for input in [lines("p", 20_000, 120), b"one line".to_vec()] {
        let report = ChildProcess::start(demo(&site).arg(site.file(&input)))
            .wait()
            .text();
        assert_eq!(report.matches(" ok: ").count(), 5, "{report}");
        assert!(
            report.contains("Invalidated") && report.contains("Latency"),
            "{report}"
        );
        assert!(is_empty(&site.dir) && is_empty(site.memory.path()));
    }
}

#[test]
fn interrupted_demo_cleans_up() {
    let site = TestServer::new();
    // With retries disabled, the demo waits for its dropped batches until it is interrupted.
    let stuck = [
        "retry.first_request",
        "retry.resend_after",
        "order5.deadline",
        "order4.hold",
    ];
    let mut demo = demo(&site);
    demo.args(stuck.map(|key| format!("--set={key}=1h")))
        .arg(site.file(&lines("p", 100, 9)));
    let mut demo = ChildProcess::start(&mut demo);
    let children = format!("/proc/{0}/task/{0}/children", demo.id());
    let children = || fs::read_to_string(&children).unwrap_or_default();
    wait_until("it is running", || !demo.stdout().is_empty());
    let parts = children();
    demo.signal(SIGINT);
    demo.wait().fails(1, &["interrupted"]);
    assert!(is_empty(&site.dir) && is_empty(site.memory.path()));
    assert!(
        parts
            .split_whitespace()
            .all(|part| !fs::exists(format!("/proc/{part}")).unwrap())
    );
}

#[test]
fn since_takes_ages_and_the_spellings_of_date_in_local_time() {
    let site = TestServer::serving(&[]);
    site.publish(b"a\n");
    let time = site
        .log()
        .reader()
        .open()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .time;
    let second = time
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap()
        .as_secs();
    // This zone is nine hours ahead of UTC, and needs no zone database.
    let zone = "JST-9";
    let read = |since: &str| {
        ChildProcess::start(site.command(&["read", "--since", since]).env("TZ", zone)).wait()
    };
    let spell = |second: u64, format: &str| {
        let mut date = std::process::Command::new("date");
        date.env("TZ", zone)
            .env("LC_ALL", "C")
            .args(["-d", &format!("@{second}"), format]);
        ChildProcess::start(&mut date)
            .wait()
            .text()
            .trim()
            .to_owned()
    };
    for (format, resolution) in [
        ("+%F", 86_400),
        ("+%Y%m%d", 86_400),
        ("+%m/%d/%Y", 86_400),
        ("+%d %b %Y", 86_400),
        ("+%F %R", 60),
        ("+%F %T", 1),
        ("+%FT%T", 1),
        ("+@%s", 1),
        ("+%a %b %e %T %Z %Y", 1),
        ("--rfc-email", 1),
        ("--rfc-3339=ns", 1),
        ("--iso-8601=seconds", 1),
    ] {
        assert_eq!(read(&spell(second, format)).text(), "a\n", "{format}");
        assert_eq!(
            read(&spell(second + resolution, format)).text(),
            "",
            "{format}"
        );
    }
    for past in [
        "10m",
        "1h",
        "3600s",
        "1 day",
        "2 hours ago",
        "-1 hour",
        "yesterday",
        "1960-01-01",
    ] {
        assert_eq!(read(past).text(), "a\n", "{past}");
    }
    for future in ["0s", "now", "tomorrow", "+1 hour", "9000-01-01"] {
        assert_eq!(read(future).text(), "", "{future}");
    }
    for wrong in ["", "soon", "2026-02-30", "--follow"] {
        read(wrong).fails(2, &["write an age such as 5m"]);
    }
}

#[test]
fn root_of_a_new_volume_takes_a_log_and_a_backup() {
    let mut site = TestServer::new();
    let mut copy = TestServer::new();
    for volume in [&site, &copy] {
        fs::create_dir_all(volume.dir.join("lost+found")).unwrap();
    }
    site.serve(&[]);
    site.publish(b"a\n");
    let backup = ["backup", copy.dir.to_str().unwrap()];

    fs::write(copy.dir.join("notes"), "").unwrap();
    site.run(&backup).fails(1, &["is not empty", "notes"]);
    fs::remove_file(copy.dir.join("notes")).unwrap();
    site.run(&backup).ok();

    copy.run(&["verify"]).ok();
    copy.serve(&[]);
    assert_eq!(copy.run(&["read"]).text(), "a\n");
    assert!(copy.dir.join("lost+found").is_dir());
}
